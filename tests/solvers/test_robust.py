"""Huber and quantile fits reach the optimum, by a linear programme and by duality."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.exceptions import ConvergenceWarning

import fastlin as fl
from fastlin.matrix.batches import BatchMatrix
from fastlin.solvers.robust.objective import Objective
from fastlin.solvers.robust.search import Search

CASES = "heavy_tails sorted rare_levels ties integer_y collinear constant perfect zero_inflated"


def make_problem(case, n_rows, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, 3))
    if case == "ties":
        X = X.round()
    elif case == "collinear":
        X[:, 2] = 2 * X[:, 0]
    elif case == "rare_levels":
        X[:, 1:] = np.arange(n_rows)[:, None] // [2, 3] == [0, 1]
    fitted = 1 + X @ [1, -2, 30]
    y = fitted + (1 + np.abs(X[:, 0])) * rng.standard_t(2, n_rows)
    if case == "sorted":
        return X[y.argsort()], np.sort(y)
    targets = {"ties": (y / 9).round(), "integer_y": (y / 30).round(), "constant": 0 * y + 0.3}
    targets |= {"perfect": fitted, "zero_inflated": y * (rng.random(n_rows) < 0.3)}
    return X, targets.get(case, y)


def assert_quantile_is_optimal(model, X, y, weights):
    """Compare the objective with the optimum of the dual linear programme."""
    q, alpha, (n, p) = model.quantile, model.alpha * weights.sum(), X.shape
    residuals = y - model.predict(X)
    actual = weights @ np.maximum(q * residuals, (q - 1) * residuals)
    actual += alpha * np.abs(model.coef_).sum()
    rows = np.block([[X, np.ones((n, 1))], [np.eye(p, p + 1)]])[:, : p + model.fit_intercept]
    bounds = np.vstack([np.outer(weights, [q - 1, q]), np.full((p, 2), [-alpha, alpha])])
    result = scipy.optimize.linprog(
        -np.append(y, np.zeros(p)), A_eq=rows.T, b_eq=0 * rows[0], bounds=bounds,
        options={"presolve": False},
    )  # fmt: skip
    assert actual == pytest.approx(-result.fun, rel=1e-9, abs=1e-12 * weights @ np.abs(y))


def assert_huber_is_optimal(model, X, y, weights, tolerance=1e-8):
    """Check that the gradient is zero or, with no scale, that nearby models are no better."""
    epsilon, residuals = model.epsilon, y - model.predict(X)
    rows = np.column_stack([X, np.full(len(y), model.fit_intercept)])
    if model.scale_:
        scores = np.clip(residuals / model.scale_, -epsilon, epsilon)
        gradient = (weights * scores) @ rows - np.append(model.alpha * model.coef_, 0)
        assert np.abs(gradient).max() < tolerance * weights.sum()
        assert np.average(scores**2, weights=weights) == pytest.approx(1, abs=1e-8)
        return
    optimum = 2 * epsilon * weights @ np.abs(residuals) + model.alpha * model.coef_ @ model.coef_
    for *change, scale in np.random.default_rng(0).normal(0, 1e-4, (50, X.shape[1] + 2)):
        sizes, coef = np.abs((residuals - rows @ change) / scale), model.coef_ + change[:-1]
        losses = np.where(sizes < epsilon, sizes**2, 2 * epsilon * sizes - epsilon**2)
        assert abs(scale) * weights @ (1 + losses) + model.alpha * coef @ coef > optimum


@pytest.mark.parametrize("case", CASES.split())
@pytest.mark.parametrize(("quantile", "alpha"), [(0.5, 0), (0.001, 0), (0.8, 0.01)])
def test_quantile_with_sampling(case, quantile, alpha):
    X, y = make_problem(case, 2000)
    model = fl.QuantileRegressor(quantile=quantile, alpha=alpha).fit(X, y)
    assert_quantile_is_optimal(model, X, y, np.ones(len(y)))


@pytest.mark.parametrize("case", CASES.split())
def test_huber_with_sampling(case):
    X, y = make_problem(case, 20_000)
    model = fl.HuberRegressor().fit(X, y)
    assert_huber_is_optimal(model, X, y, np.ones(len(y)))
    assert (model.scale_ == 0) == (case in ("constant", "perfect", "zero_inflated"))
    expected = np.abs(y - model.predict(X)) > 1.35 * model.scale_ + 1e-11
    np.testing.assert_array_equal(model.outliers_, expected)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("form", ["C", "F", "batches"])
def test_huber_with_the_inliers_moments(form, fit_intercept, rng, monkeypatch):
    """Convergence is quadratic only if the moments are exact, and the last step needs no pass."""
    X, weights = rng.lognormal(size=(30_011, 9)), rng.integers(3, size=30_011)
    y = X.sum(axis=1) + (1 + X[:, 0]) * rng.standard_t(3, len(X))
    X[weights == 0] = 1e200
    passes, scan = [], BatchMatrix.scan
    monkeypatch.setattr(BatchMatrix, "scan", lambda *args: passes.append(1) or scan(*args))
    model = fl.HuberRegressor(alpha=100, fit_intercept=fit_intercept)
    if form == "batches":
        model.fit_batches([(X[k::3], y[k::3], weights[k::3]) for k in range(3)])
    else:
        model.fit(np.asarray(X, order=form), y, weights)
    assert len(passes) <= 5
    scores = np.clip((y - model.predict(X)) / model.scale_, -1.35, 1.35)
    np.testing.assert_allclose((weights * scores) @ X, 100 * model.coef_, atol=1e-9 * len(X))
    assert np.average(scores**2, weights=weights) == pytest.approx(1, abs=1e-9)


@settings(max_examples=25)
@given(
    case=st.sampled_from(CASES.split()),
    n_rows=st.sampled_from([1, 3, 4, 30]),
    quantile=st.sampled_from([0.001, 0.5, 0.999]),
    epsilon=st.sampled_from([1, 1.35, 100]),
    alpha=st.sampled_from([0, 1e-4, 1]),
    fit_intercept=st.booleans(),
    seed=st.integers(0, 99),
)
def test_small_weighted_problems(case, n_rows, quantile, epsilon, alpha, fit_intercept, seed):
    X, y = make_problem(case, n_rows, seed)
    weights = np.random.default_rng(seed).lognormal(size=n_rows)
    options = {"alpha": alpha, "fit_intercept": fit_intercept}
    model = fl.QuantileRegressor(quantile=quantile, **options).fit(X, y, weights)
    assert_quantile_is_optimal(model, X, y, weights)
    model = fl.HuberRegressor(epsilon=epsilon, **options).fit(X, y, weights)
    assert_huber_is_optimal(model, X, y, weights)


@pytest.mark.parametrize("kind", [fl.HuberRegressor, fl.QuantileRegressor])
class TestInvariance:
    def test_units_and_offsets(self, kind):
        X, y = (np.round(a * 1024) for a in make_problem("heavy_tails", 5000))
        expected, units = kind(alpha=0).fit(X, y).coef_, np.array([2.0**-400, 1, 2.0**300])
        for form in np.asarray, scipy.sparse.csr_array:
            model = kind(alpha=0).fit(form((X + 1e12) * units), (y - 1e11) * 2.0**200)
            np.testing.assert_allclose(model.coef_ * units / 2.0**200, expected, 1e-8)

    def test_the_size_of_outliers(self, kind):
        X, y = make_problem("heavy_tails", 5000)
        is_outlier = np.arange(len(y)) % 50 == 0
        expected, actual = (kind(alpha=0).fit(X, y + size * is_outlier) for size in (1e4, 1e12))
        np.testing.assert_allclose(actual.predict(X), expected.predict(X), atol=1e-7)

    def test_huge_features_in_few_rows(self, kind):
        X, y = make_problem("heavy_tails", 40_000)
        X[[101, 202, 1303], [0, 1, 2]] = 1e12
        model = kind(alpha=0).fit(X, y)
        assert model.n_iter_ < 12
        assert np.abs(y - model.predict(X))[[101, 202, 1303]].max() < 100

    def test_threads(self, kind):
        X, y = make_problem("heavy_tails", 300_000)
        first, second = (kind(alpha=0, n_jobs=n_jobs).fit(X, y) for n_jobs in (1, 3))
        np.testing.assert_array_equal(first.coef_, second.coef_)

    def test_copies_share_a_coefficient_by_minimum_norm(self, kind):
        X, y = make_problem("collinear", 500)
        coef = kind(alpha=0).fit(X, y).coef_
        assert coef[2] == pytest.approx(2 * coef[0])

    @pytest.mark.parametrize("is_dense", [False, True])
    def test_tied_optima_do_not_depend_on_row_order(self, kind, is_dense, rng):
        X, y = pd.DataFrame({"c": pd.Categorical(np.arange(6000) // 2 % 5)}), rng.random(6000)
        X["c"] = pd.Categorical(np.where(np.arange(6000) < 2, 5, X["c"]))
        X, y[:2] = pd.get_dummies(X, dtype=float) if is_dense else X, (-9, 9)
        first, second = (kind(alpha=0).fit(X[::step], y[::step]) for step in (1, -1))
        np.testing.assert_allclose(first.predict(X), second.predict(X), atol=1e-8)

    @pytest.mark.parametrize("case", ["heavy_tails", "zero_inflated"])
    def test_memory(self, kind, case):
        X, y = make_problem(case, 600_000)
        kind(alpha=0).fit(X[:9], y[:9])
        tracemalloc.start()
        kind(alpha=0).fit(X, y)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 8 * len(y)

    def test_a_fit_without_proof_warns(self, kind, monkeypatch):
        monkeypatch.setattr(Objective, "prove_optimal", lambda *_: False)
        with pytest.warns(ConvergenceWarning, match="not optimal"):
            kind().fit(*make_problem("perfect", 9))


@pytest.mark.parametrize(
    ("case", "quantile", "alpha"),
    [("outliers", 0.999, 0), ("levels", 0.001, 0), ("levels", 0.5, 1e-4)],
)
def test_the_sample_stays_small(case, quantile, alpha, rng, monkeypatch):
    X, y = make_problem("heavy_tails", 100_000)
    if case == "outliers":
        y[::100] = 1e12
    else:
        codes = rng.integers(60, size=len(y))
        X, y = pd.DataFrame(X).assign(level=pd.Categorical(codes)), np.round(y + codes % 7)
        X.columns = X.columns.astype(str)
    searches, advance = set(), Search.advance
    monkeypatch.setattr(Search, "advance", lambda s, scan: searches.add(s) or advance(s, scan))
    fl.QuantileRegressor(quantile=quantile, alpha=alpha).fit(X, y)
    assert searches.pop().sample_size < len(y) / 5


@pytest.mark.parametrize("outlier", [1e12, 1e20])
@pytest.mark.parametrize(
    ("model", "n_rows", "is_outlier"),
    [
        (fl.HuberRegressor(alpha=0), 20_000, [1] + [0] * 9),
        (fl.QuantileRegressor(alpha=0), 40_000, [1, 0, 0, 0, 0]),
        (fl.QuantileRegressor(alpha=0, quantile=0.1), 5000, [1, 1, 1, 0, 0]),
        (fl.QuantileRegressor(alpha=0, quantile=0.01), 20_000, [1] * 9 + [0]),
    ],
    ids=["huber", "median", "majority", "nine_in_ten"],
)
def test_the_size_of_periodic_outliers_does_not_matter(model, n_rows, is_outlier, outlier, rng):
    X, mask = rng.standard_normal((n_rows, 2)), np.resize(is_outlier, n_rows)
    y = X @ [1, -2] + rng.standard_t(3, n_rows)
    order = rng.permutation(n_rows)
    expected = model.fit(X[order], np.where(mask, 1e4, y)[order]).predict(X)
    actual = model.fit(X, np.where(mask, outlier, y)).predict(X)
    np.testing.assert_allclose(actual, expected, atol=1e-8)


@pytest.mark.parametrize("outlier", [1e155, -1e300])
def test_huber_with_an_outlier_whose_square_overflows(outlier):
    for seed in range(5):
        X, y = make_problem("heavy_tails", 1000, seed)
        expected, actual = (
            fl.HuberRegressor(alpha=0).fit(X, np.append(value, y[1:])).coef_
            for value in (np.sign(outlier) * 1e6, outlier)
        )
        np.testing.assert_allclose(actual, expected, rtol=1e-8)


def test_integer_data_has_exact_predictions():
    X, y = make_problem("integer_y", 20_000)
    model = fl.QuantileRegressor(quantile=0.7).fit(X, y)
    assert (model.intercept_, *model.coef_) == (np.quantile(y, 0.7), 0, 0, 0)


@pytest.mark.parametrize(("quantile", "alpha"), [(0.5, 1e-3), (1e-3, 1e-3), (1e-6, 1e-4)])
@pytest.mark.parametrize("difference", [1e-6, 1e-10])
def test_an_l1_penalty_on_unscaled_columns_with_a_near_copy(quantile, alpha, difference, rng):
    for _ in range(5):
        X = rng.standard_normal((60, 11))
        X[:, 1] = X[:, 0] + difference * X[:, 1]
        X *= 10 ** rng.uniform(-2, 3, 11)
        y = X[:, :2].sum(axis=1) / 2 + rng.standard_t(2, 60)
        model = fl.QuantileRegressor(quantile=quantile, alpha=alpha).fit(X, y)
        assert_quantile_is_optimal(model, X, y, np.ones(len(y)))


@pytest.mark.parametrize("shape", [(3, 5), (12, 12), (13, 11)])
def test_penalties_on_nearly_square_data_with_a_near_copy(shape, rng):
    for difference in np.geomspace(1e-4, 1e-10, 25):
        X, weights = rng.standard_normal(shape), np.ones(shape[0])
        X[:, 1] = X[:, 0] + difference * X[:, 1]
        X *= 10 ** rng.uniform(-2, 3, shape[1])
        y = X[:, :2].sum(axis=1) / 2 + rng.standard_t(2, len(X))
        model = fl.HuberRegressor(epsilon=3, alpha=100, fit_intercept=False).fit(X, y)
        assert_huber_is_optimal(model, X, y, weights, tolerance=5e-8)
        model = fl.QuantileRegressor(quantile=0.01, alpha=1e-3).fit(X, y)
        assert_quantile_is_optimal(model, X, y, weights)
        # Below 1 / n no row is under the plane, so only the ratio of alpha to the quantile matters.
        extreme = fl.QuantileRegressor(quantile=1e-9, alpha=1e-10).fit(X, y)
        np.testing.assert_allclose(extreme.predict(X), model.predict(X), atol=1e-6 * abs(y).max())


def test_an_l1_penalty_on_wide_rows_with_a_near_copy():
    for seed in range(40):
        rng = np.random.default_rng(seed)
        X, y = rng.standard_normal((4, 9)), rng.standard_normal(4)
        X[:, -1] = X[:, 0] + 1e-4 * X[:, -1]
        assert_quantile_is_optimal(fl.QuantileRegressor(alpha=0.01).fit(X, y), X, y, np.ones(4))
