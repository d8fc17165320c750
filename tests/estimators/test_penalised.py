"""Ridge, lasso and elastic net: against rational arithmetic, optimality and scikit-learn."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import sklearn.linear_model
from hypothesis import given
from hypothesis import strategies as st
from sklearn.exceptions import ConvergenceWarning

import fastlin as fl
from fastlin.inputs import Dataset
from fastlin.matrix import RowMatrix
from fastlin.solvers.dispatch import Method
from fastlin.solvers.problem import Options
from fastlin.solvers.ridge import solve_ridge_path
from tests import exact


def make_correlated(rng, n, p, correlation=0.3):
    independent, common = rng.standard_normal((n, p)), rng.standard_normal((n, 1))
    X = np.sqrt(1 - correlation) * independent + np.sqrt(correlation) * common
    return X + 1, X[:, :5] @ np.array([3, -2, 1, 1, -1])[:p] + rng.standard_normal(n) + 2


def assert_optimal(model, X, y, weights=None, tolerance=1e-9):
    """Check the Karush-Kuhn-Tucker conditions of the elastic net on the rows."""
    w = np.ones(len(y)) if weights is None else weights
    w = w / w.sum()
    std = np.sqrt(w @ (X - w @ X) ** 2)
    scales = np.where(std > 1e-12, std, 1) if model.standardize else 1
    penalties = model.alpha * scales * (1 if model.penalty_factor is None else model.penalty_factor)
    X = X - model.fit_intercept * (means := w @ X)
    residuals = y - X @ model.coef_ - model.fit_intercept * (w @ y)
    neg_gradient = (w * residuals) @ X - penalties * (1 - model.l1_ratio) * scales * model.coef_
    l1, signs = penalties * model.l1_ratio, np.sign(model.coef_)
    inactive_excess = (neg_gradient if model.positive else abs(neg_gradient)) - l1
    excess = np.where(signs, abs(neg_gradient - l1 * signs), inactive_excess)
    assert (excess <= tolerance * np.sqrt(w @ X**2 + 1e-20) * np.sqrt(w @ y**2)).all()
    assert model.intercept_ == pytest.approx(model.fit_intercept * (w @ y - means @ model.coef_))
    assert not model.positive or model.coef_.min() >= 0


def test_ridge_does_not_penalise_the_intercept(problem):
    X, y = problem
    exact.assert_fit(fl.Ridge(10).fit(X + 3, y + 1000), X + 3, y + 1000, digits=13, penalty=10)


@given(
    seed=st.integers(0, 999),
    shape=st.sampled_from([(40, 5), (4, 9), (8, 9)]),
    alpha=st.sampled_from([1e-6, 1.0, 1e5]),
    log_scale=st.sampled_from([0, 4, 16]),
    fit_intercept=st.booleans(),
    standardize=st.booleans(),
    has_factors=st.booleans(),
)
def test_ridge_agrees_with_rational_arithmetic(
    seed, shape, alpha, log_scale, fit_intercept, standardize, has_factors
):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal(shape)
    y = rng.standard_normal(shape[0])
    weights = rng.lognormal(size=shape[0])
    X[:, :2] = (X[:, :2] + np.array([1e4, 0])) * [10.0**log_scale, 10.0**-log_scale]
    factors = np.append(rng.uniform(0.1, 5, shape[1] - 1), 0) if has_factors else np.ones(shape[1])
    model = fl.Ridge(
        alpha, fit_intercept=fit_intercept, standardize=standardize, penalty_factor=factors
    )
    variances = np.cov(X.T, aweights=weights, ddof=0).diagonal() if standardize else 1
    penalty = alpha * factors * variances
    exact.assert_fit(model.fit(X, y, weights), X, y, weights, digits=9, penalty=penalty)


@pytest.mark.parametrize("unit", [1, 1e9])
@pytest.mark.parametrize("shape", [(60, 6), (5, 8)])
def test_ridge_path_is_accurate_in_any_units(rng, shape, unit):
    X, y, alphas = rng.standard_normal(shape), rng.standard_normal(shape[0]), np.logspace(-3, 3, 7)
    X[:, 2] *= unit
    path = solve_ridge_path(RowMatrix(Dataset.from_arguments(X, y), None), alphas, Options(True))
    for alpha, coef in zip(alphas, path.coef[:, 0], strict=True):
        np.testing.assert_allclose(coef, exact.least_squares(X, y, penalty=alpha)[0], rtol=1e-9)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_ridge_on_columns_whose_squares_are_out_of_range(rng, unit):
    X, y = rng.standard_normal((20, 2)) * [unit, 1], rng.standard_normal(20)
    expected = exact.least_squares(X, y, penalty=3)[0]
    np.testing.assert_allclose(fl.Ridge(3).fit(X, y).coef_, expected, rtol=1e-12)


@pytest.mark.parametrize("shape", [(50, 5), (5, 50)])
@pytest.mark.parametrize("model", [fl.Ridge(0), fl.Lasso(0)], ids=repr)
def test_no_penalty_is_least_squares(rng, model, shape):
    X, y = make_correlated(rng, *shape)
    X[:, 1] = X[:, 0]
    expected = fl.LinearRegression().fit(X, y).coef_
    np.testing.assert_allclose(model.fit(X, y).coef_, expected, atol=1e-12)


@pytest.mark.parametrize("targets", [(), (1,), (3,)])
@pytest.mark.parametrize("shape", [(80, 6), (15, 40)])
@pytest.mark.parametrize("options", [{}, {"fit_intercept": False}, {"positive": True}], ids=str)
@pytest.mark.parametrize("name", ["Ridge", "Lasso", "ElasticNet"])
def test_matches_scikit_learn(rng, name, options, shape, targets):
    X, _ = make_correlated(rng, *shape)
    y, weights = X[:, :4] @ rng.standard_normal((4, *targets)) + 1, rng.random(len(X))
    model = getattr(fl, name)(0.1, **options).fit(X, y, weights)
    reference = getattr(sklearn.linear_model, name)(0.1, tol=1e-12, max_iter=10**6, **options)
    reference.fit(X, y, weights)
    # scikit-learn's L-BFGS stops early.
    atol = 1e-4 if name == "Ridge" and model.positive else 1e-8
    np.testing.assert_allclose(model.coef_, reference.coef_, atol=atol, strict=True)
    np.testing.assert_allclose(model.intercept_, reference.intercept_, atol=atol, strict=True)
    np.testing.assert_allclose(model.predict(X), reference.predict(X), atol=atol, strict=True)
    if name != "Ridge":
        np.testing.assert_allclose(model.dual_gap_, reference.dual_gap_, atol=1e-9, strict=True)
        np.testing.assert_array_equal(model.sparse_coef_.toarray(), np.atleast_2d(model.coef_))


@pytest.mark.parametrize("shape", [(50, 4), (4, 50)])
def test_an_alpha_for_each_target(rng, shape):
    X, y = rng.standard_normal(shape), rng.standard_normal((shape[0], 2))
    expected = sklearn.linear_model.Ridge([1, 30]).fit(X, y)
    np.testing.assert_allclose(fl.Ridge([1, 30]).fit(X, y).coef_, expected.coef_, atol=1e-12)


def test_the_lasso_on_highly_correlated_columns(rng):
    X, _ = make_correlated(rng, 300, 2, 0.9999)
    y = X @ [0.1, 3.9]
    model = fl.Lasso(1e-3).fit(X, y)
    _, _, products = exact.moments(X, y)
    expected = exact.solve(products[:2, :2], products[:2, 2] - exact.rational(1e-3) * 300)
    np.testing.assert_allclose(model.coef_, expected.astype(float), rtol=1e-10)
    np.testing.assert_allclose(model.coef_, [0.1, 3.9], atol=0.03)


@given(
    seed=st.integers(0, 999),
    shape=st.sampled_from([(200, 12), (30, 30), (20, 150), (300, 120), (15, 2000), (2500, 520)]),
    correlation=st.sampled_from([0, 0.9, 0.999999]),
    alpha=st.sampled_from([1e-4, 0.05, 1.0]),
    l1_ratio=st.sampled_from([1, 0.5, 0.01]),
    flags=st.fixed_dictionaries(
        dict.fromkeys(["fit_intercept", "positive", "standardize"], st.booleans())
    ),
    is_degenerate=st.booleans(),
)
def test_kkt_conditions_hold(seed, shape, correlation, alpha, l1_ratio, flags, is_degenerate):
    rng = np.random.default_rng(seed)
    X, y = make_correlated(rng, *shape, correlation)
    weights = factors = None
    if is_degenerate:
        X[:, 6], X[:, 7], X[:, 8] = X[:, 0], 0.7, X[:, 1] + X[:, 2]
        X[:, 3:5] *= [1e6, 1e-6]
        weights, factors = rng.random(shape[0]), np.append(rng.uniform(0.5, 2, shape[1] - 1), 0)
    model = fl.ElasticNet(alpha, l1_ratio=l1_ratio, penalty_factor=factors, **flags)
    assert_optimal(model.fit(X, y, weights), X, y, weights)


@pytest.mark.parametrize(
    "model",
    [fl.Lasso(0.1), fl.ElasticNet(0.1, l1_ratio=1e-3), fl.Ridge(), fl.Ridge(positive=True)],
    ids=repr,
)
def test_memory_is_not_quadratic_in_the_columns(rng, model):
    X, y = make_correlated(rng, 40, 30_000, 0)
    model.fit(X[:, :3000], y)
    tracemalloc.start()
    model.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6
    assert model.score(X, y) > 0.9


@pytest.mark.parametrize("p", [30, 2000])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize(
    "model",
    [fl.Ridge(2, tol=1e-10), fl.Lasso(2e-3), fl.ElasticNet(2e-3, fit_intercept=False)],
    ids=repr,
)
def test_sparse_equals_dense(rng, model, standardize, p):
    X = scipy.sparse.random_array((400, p), density=0.02, rng=rng).tocsr()
    y, weights = X[:, :20] @ np.arange(20) + rng.standard_normal(400), rng.random(400)
    model.set_params(
        standardize=standardize, alpha=model.alpha if isinstance(model, fl.Ridge) else 0.02
    )
    dense = model.fit(X.toarray(), y, weights).predict(X)
    np.testing.assert_allclose(model.fit(X, y, weights).predict(X), dense, atol=1e-7)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("l1_ratio", [1, 0.5])
def test_the_optimum_on_start_and_end_times(events, l1_ratio, fit_intercept):
    X, y = events
    model = fl.ElasticNet(1e-4, l1_ratio=l1_ratio, fit_intercept=fit_intercept).fit(X, y)
    products = exact.moments(X, y, centre=fit_intercept)[2] / 400
    gram = products[:5, :5] + exact.rational(1e-4 * (1 - l1_ratio) * np.eye(5))
    l1_gradient = exact.rational(1e-4 * l1_ratio * np.sign(model.coef_))
    expected = exact.solve(gram, products[:5, 5] - l1_gradient)
    np.testing.assert_allclose(model.coef_, expected.astype(float), rtol=0, atol=1e-8)
    assert model.dual_gap_ < 1e-9
    assert fl.LassoCV(alphas=[1e-2, 1e-3, 1e-4]).fit(X, y).mse_path_.max() < 0.02


@pytest.mark.parametrize("l1_ratio", [1, 0.5, 0.01])
@pytest.mark.parametrize("shape", [(100, 80), (40, 300)])
def test_duality_gap_bounds_an_unconverged_fit(rng, l1_ratio, shape):
    X, y = make_correlated(rng, *shape, 0.99)

    def compute_objective(model):
        penalty = l1_ratio * abs(model.coef_).sum() + (1 - l1_ratio) * (model.coef_**2).sum() / 2
        return np.mean((y - model.predict(X)) ** 2) / 2 + 1e-3 * penalty

    converged = fl.ElasticNet(1e-3, l1_ratio=l1_ratio).fit(X, y)
    with pytest.warns(ConvergenceWarning):
        unconverged = fl.ElasticNet(1e-3, l1_ratio=l1_ratio, max_iter=1).fit(X, y)
    assert converged.dual_gap_ < 1e-12
    assert (
        unconverged.dual_gap_
        >= compute_objective(unconverged) - compute_objective(converged) - 1e-12
    )


def test_warm_start_and_max_iter(rng):
    X, y = make_correlated(rng, 100, 80, 0.99)
    model = fl.Lasso(1e-3, warm_start=True)
    assert model.fit(X, y).n_iter_ > model.fit(X, y).n_iter_ == 1
    with pytest.warns(ConvergenceWarning):
        assert fl.Lasso(1e-3, max_iter=1).fit(X, y).dual_gap_ > 1e-6


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (fl.Ridge(-1), "alpha"),
        (fl.Ridge([1, 2]), "alpha has 2 values"),
        (fl.Ridge(solver="qr"), "solver"),
        (fl.Lasso(np.nan), "alpha"),
        (fl.ElasticNet(l1_ratio=1.1), "l1_ratio"),
        (fl.Lasso(penalty_factor=[1]), "penalty_factor has 1 values"),
        (fl.Lasso(penalty_factor=[1, -1]), "penalty_factor"),
        (fl.RidgeCV([0, 1]), "alphas"),
        (fl.RidgeCV(cv=2, store_cv_results=True), "store_cv_results"),
        (fl.LassoCV(alphas=[1, -1]), "alphas"),
        (fl.LassoCV(cv=7), "cv=7 and n_samples=6"),
        (fl.LassoCV(cv=[([0, 1], [9])]), "Fold 0"),
        (fl.ElasticNetCV(l1_ratio=[0.5, 2]), "l1_ratio"),
        (fl.ElasticNetCV(l1_ratio=0), "l1_ratio=0"),
    ],
    ids=str,
)
def test_error_names_invalid_parameter(rng, model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(rng.random((6, 2)), rng.random(6))


@pytest.mark.parametrize("method", [Method.GRAM, Method.WORKING_SET])
@pytest.mark.parametrize("n_extra", [0, 200])
def test_lasso_resolves_the_difference_of_two_timestamps(rng, force_method, method, n_extra):
    force_method(method)
    start, length = 1.7e9 + 3e8 * rng.random(300), 10 * rng.random(300)
    X = np.column_stack([start, start + length, start[:, None] + rng.random((300, n_extra))])
    y = start + 2 * length
    models = fl.Lasso(0.3), fl.ElasticNet(0.3, l1_ratio=0.999), fl.LassoCV(alphas=[1, 0.3], cv=2)
    for model in models:
        # Adding c to the second coefficient and -c to the first costs a penalty of 2·alpha·c.
        expected = 2 - 2 * 0.3 / length.var()
        assert model.fit(X, y).coef_[1] == pytest.approx(expected, abs=0.02)


def test_many_penalties_below_rounding_error_warn(rng):
    X = rng.standard_normal((20, 1600)) + 1e8 * rng.standard_normal((20, 1))
    with pytest.warns(ConvergenceWarning, match="lost in rounding"):
        fl.Lasso(0.1).fit(X, X[:, 0] + X[:, 1] - X[:, 2])
