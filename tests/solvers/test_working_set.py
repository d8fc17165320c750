"""The working-set method on wide data, forced on problems that are otherwise too small for it."""

import numpy as np
import pytest
import scipy.sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import fastlin as fl
from fastlin.solvers import dispatch
from fastlin.solvers.dual import elastic_net as dual
from fastlin.solvers.gram.elastic_net import refine_in_double_double
from fastlin.solvers.iterative import elastic_net as iterative
from fastlin.solvers.working_set import search, sets
from tests import exact
from tests.estimators.test_penalised import assert_optimal, make_correlated
from tests.integration import test_solver_equivalence as equivalence
from tests.problems import COARSE_FORMS, FORMS, make_problem


@pytest.fixture(autouse=True)
def force_working_set(monkeypatch):
    monkeypatch.setattr(dispatch, "_MIN_WORKING_SET_NS", 0)


def is_wide(seed):
    n, p = make_problem(seed).X.shape
    return n < p


def assert_optimal_in_forms(seed, l1_ratio, forms):
    problem = make_problem(seed)
    options = equivalence.make_options(seed, problem.X.shape[1]) | {"positive": seed % 7 < 2}
    model = fl.ElasticNet([1e-4, 0.02, 0.3][seed % 3], l1_ratio=l1_ratio, **options)
    factors, units = equivalence.get_penalty_scales(model, problem)
    strengths = model.alpha * factors * units
    l1, l2 = strengths * l1_ratio, strengths * units * (1 - l1_ratio)
    products = exact.moments(*problem, centre=model.fit_intercept)
    for name, form in forms.items():
        model.fit(form(problem.X), *problem[1:])
        equivalence.assert_optimal(name, model, problem, products, l1, l2)
        assert model.dual_gap_ <= 1e-8 * np.var(problem.y), name


@pytest.mark.parametrize("l1_ratio", [1, 0.5, 0.01])
@pytest.mark.parametrize("seed", [*filter(is_wide, equivalence.SEEDS)])
def test_degenerate_columns_satisfy_exact_kkt(seed, l1_ratio, monkeypatch):
    monkeypatch.setattr(dual, "_MAX_PRIMAL_FEATURES", 0 if l1_ratio == 0.01 or seed % 2 else 500)
    assert_optimal_in_forms(seed, l1_ratio, FORMS | COARSE_FORMS)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("l1_ratio", [1, 0.5, 0.02])
@pytest.mark.parametrize("is_degenerate", [False, True])
def test_every_point_of_a_path_is_optimal(rng, form, l1_ratio, is_degenerate):
    X, y = make_correlated(rng, 40, 900, 0.5)
    options, weights = {"l1_ratio": l1_ratio}, None
    if is_degenerate:
        X[:, 6], X[:, 7], X[:, 8] = X[:, 0], 0.7, X[:, 1] + X[:, 2]
        X[:, 3] += 1e9
        weights = rng.random(40) * (np.arange(40) != 5)
        options |= {"standardize": True, "positive": l1_ratio == 0.5}
    cv_model = fl.ElasticNetCV(alphas=50, cv=2, **options).fit(form(X), y, weights)
    X[:, 3] -= 1e9 * is_degenerate  # This is exact, and avoids rounding in the oracle.
    fractions = np.ones(40) / 40 if weights is None else weights / weights.sum()
    for alpha, coef in zip(cv_model.alphas_, cv_model.coef_path_.T, strict=True):
        point = fl.ElasticNet(alpha, **options)
        point.coef_, point.intercept_ = coef, fractions @ (y - X @ coef)
        assert_optimal(point, X, y, weights)


def test_fold_errors_match_separate_fits(rng):
    (X, y), weights = make_correlated(rng, 30, 400), rng.random(30)
    cv_model = fl.LassoCV(alphas=[9, 1, 0.8, 0.6, 0.05], cv=3).fit(X, y, weights)
    for fold, test in enumerate(np.split(np.arange(30), 3)):
        train = np.delete(np.arange(30), test)
        models = (fl.Lasso(a).fit(X[train], y[train], weights[train]) for a in cv_model.alphas_)
        errors = [(y[test] - model.predict(X[test])) ** 2 for model in models]
        expected = np.average(errors, 1, weights[test])
        np.testing.assert_allclose(cv_model.mse_path_[:, fold], expected)


def test_zero_alpha_on_a_path_allows_sign_changes(rng):
    X, y = make_correlated(rng, 12, 14, 0)
    coef = fl.LassoCV(alphas=[1, 0], cv=2).fit(X, y).coef_path_[:, -1]
    assert np.ptp(y - X @ coef) < 1e-9


@pytest.mark.parametrize("use_working_set", [False, True])
def test_multiple_targets_match_separate_fits(rng, monkeypatch, use_working_set):
    monkeypatch.setattr(dispatch, "_MIN_WORKING_SET_NS", 0 if use_working_set else 1e6)
    X = rng.standard_normal((30, 400))
    Y = X[:, :9] * np.logspace(-1, 3, 9) + rng.standard_normal((30, 9))
    Y[:, 4] = 7
    model = fl.Lasso(0.1).fit(X, Y)
    for k, y in enumerate(Y.T):
        separate = fl.Lasso(0.1).fit(X, y)
        assert_optimal(separate, X, y)
        np.testing.assert_allclose(model.coef_[k], separate.coef_, atol=1e-9 * y.std())
        assert model.intercept_[k] == pytest.approx(separate.intercept_)
    assert not model.dual_gap_.any()


@pytest.mark.parametrize("shape", [(40, 700), (300, 140)])
def test_bits_do_not_depend_on_the_threads(rng, monkeypatch, shape):
    monkeypatch.setattr(dispatch, "_CONCURRENT_ELEMENTS", range(5_000_000))
    X, y = make_correlated(rng, *shape)
    for model, target, name in (
        (fl.ElasticNetCV(l1_ratio=[0.05, 1], alphas=12), y, "mse_path_"),
        (fl.LassoCV(alphas=12), y, "coef_path_"),
        (fl.Lasso(0.05), y[:, None] + X[:, :9], "coef_"),
    ):
        one, three = (clone(model).set_params(n_jobs=k).fit(X, target) for k in (1, 3))
        np.testing.assert_array_equal(getattr(one, name), getattr(three, name))


@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, np.float32])
@pytest.mark.parametrize("shape", [(61, 1100), (703, 520)])
def test_non_finite_dropped_rows_do_not_affect_gradients(rng, shape, layout, monkeypatch):
    monkeypatch.setattr("fastlin.matrix.rows._MAX_COPIED_ELEMENTS", 0)
    X, y = make_correlated(rng, *shape, 0.3)
    X, weights = layout(X), np.ones(len(y))
    complete = np.delete(np.arange(len(y)), [0, 17, -1])
    expected = fl.Lasso(0.1).fit(X[complete], y[complete])
    X[0, 0], X[17], X[-1, -1], weights[17] = np.nan, np.inf, np.nan, 0
    model = fl.Lasso(0.1, missing="drop").fit(X, y, weights)
    np.testing.assert_allclose(model.coef_, expected.coef_, rtol=0, atol=1e-10)


@pytest.fixture
def iterations(monkeypatch):
    """Make sparse fits iterate, and record whether each call reached the optimum."""
    outcomes = []

    def record_outcome(*arguments):
        result = iterative.iterate_elastic_net(*arguments)
        outcomes.append(result.is_optimal)
        return result

    monkeypatch.setattr(dispatch, "MAX_SPARSE_LASSO_FEATURES", 0)
    monkeypatch.setattr(search, "_MIN_PASSES", 0)
    monkeypatch.setattr(search, "iterate_elastic_net", record_outcome)
    monkeypatch.setattr(iterative, "estimate_moments_cost_in_passes", lambda *_: 2000)
    return outcomes


@pytest.mark.parametrize("shape", [(400, 90), (150, 400)])
@pytest.mark.parametrize(
    "options",
    [{}, {"l1_ratio": 0.3}, {"positive": True}, {"fit_intercept": False}, {"standardize": True}],
)
@pytest.mark.parametrize("is_degenerate", [False, True])
def test_iterative_step_matches_dense_fit(rng, iterations, shape, options, is_degenerate):
    X = rng.random(shape) * (rng.random(shape) < 0.1)
    y, weights = X[:, :40] @ rng.standard_normal(40) + rng.normal(3, 0.1, len(X)), None
    model = fl.ElasticNet(**{"alpha": 0.003, "l1_ratio": 1} | options)
    if is_degenerate:
        X[:, 5], X[:, 6] = 0, 1e3 * X[:, 6]
        X[:, 7] += 1e6 * model.fit_intercept
        weights = rng.random(len(X)) * (np.arange(len(X)) != 9)
        model.set_params(penalty_factor=rng.random(X.shape[1]) + 0.5 * (np.arange(X.shape[1]) > 1))
        model.penalty_factor[0] = 0
    expected = clone(model).fit(X, y, weights).coef_
    model.fit(scipy.sparse.csr_array(X), y, weights)
    assert iterations == [True]
    np.testing.assert_allclose(model.coef_, expected, rtol=0, atol=1e-9)
    np.testing.assert_array_equal(model.coef_ != 0, expected != 0)
    assert model.dual_gap_ < 1e-12


@pytest.mark.parametrize("l1_ratio", [1, 0.5])
@pytest.mark.parametrize("seed", equivalence.SEEDS)
def test_iterative_step_satisfies_exact_kkt(seed, l1_ratio, iterations):
    assert_optimal_in_forms(seed, l1_ratio, {"sparse": scipy.sparse.csr_array})


def test_iterative_step_gives_zeros_for_constant_target(rng, iterations):
    X = scipy.sparse.random_array((300, 40), density=0.1, rng=rng)
    model = fl.Lasso(0.001, warm_start=True).fit(X, rng.random(300))
    assert model.coef_.any()
    assert not model.fit(X, np.full(300, 7)).coef_.any()
    assert (model.intercept_, iterations) == (7, [True, True])


@pytest.mark.parametrize("n_passes", [3, 5000])
def test_path_is_optimal_for_any_pass_limit(rng, iterations, monkeypatch, n_passes):
    monkeypatch.setattr(iterative, "estimate_moments_cost_in_passes", lambda *_: n_passes)
    monkeypatch.setattr(sets, "MAX_SPARSE_GRAM_SIZE", 0)
    X = rng.random((120, 300)) * (rng.random((120, 300)) < 0.1)
    y = X[:, :20].sum(axis=1) + rng.normal(0, 0.1, 120)
    cv_model = fl.LassoCV(alphas=9, eps=0.1, cv=2).fit(scipy.sparse.csr_array(X), y)
    assert all(iterations) == (n_passes > 3)
    for alpha, coef in zip(cv_model.alphas_, cv_model.coef_path_.T, strict=True):
        point = fl.Lasso(alpha)
        point.coef_, point.intercept_ = coef, np.mean(y - X @ coef)
        assert_optimal(point, X, y)


def test_small_alpha_uses_continuation(rng, monkeypatch):
    X, y = make_correlated(rng, 60, 900, 0.3)
    solved, solve = [], search._Search._solve_on_set

    def record_alphas(self, batch):
        solved.extend(batch.alphas)
        return solve(self, batch)

    monkeypatch.setattr(search._Search, "_solve_on_set", record_alphas)
    model = fl.Lasso(1e-5).fit(X, y)
    assert len(set(solved)) > 5
    assert_optimal(model, X, y, tolerance=1e-12)


def test_refinement_resolves_200_tied_features_in_8_steps(rng):
    base, scales = rng.integers(-9, 9, (400, 40)), rng.integers(1, 99, 200)
    X, y = np.tile(base, 5) * scales, base @ rng.uniform(1, 2, 40) + rng.standard_normal(400)
    sums = fl.Moments.from_data(X, y).sums
    separate = fl.Lasso(0.1, standardize=True).fit(base, y).coef_
    start, l1 = np.tile(separate, 5) / scales / 5, 0.1 * X.std(axis=0)
    coef, _, is_optimal = refine_in_double_double(
        sums, start, l1, 0 * l1, positive=False, max_steps=8
    )
    assert is_optimal
    np.testing.assert_allclose((coef * scales).reshape(5, -1).sum(axis=0), separate, rtol=1e-12)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_n_iter_is_at_most_max_iter(rng, iterations, form):
    X = rng.random((150, 400)) * (rng.random((150, 400)) < 0.1)
    model = fl.Lasso(0.003, max_iter=6).fit(form(X), y := X[:, :40].sum(axis=1))
    assert model.n_iter_ == 6
    assert_optimal(model, X, y)


@pytest.mark.parametrize("method", [dispatch.Method.GRAM, dispatch.Method.WORKING_SET])
def test_largest_alpha_with_unpenalised_offsets_and_no_intercept(rng, force_method, method):
    force_method(method)
    X = 1e8 + rng.standard_normal((40, 4))
    y = X @ [1, 0.5, -2, 0] + rng.standard_normal(40)
    total, _, products = exact.moments(X, y, centre=False)
    expected = abs(products[1:4, 4] - products[1:4, 0] * products[0, 4] / products[0, 0]) / total
    model = fl.LassoCV(alphas=2, eps=0.5, cv=2, fit_intercept=False, penalty_factor=[0, 1, 1, 1])
    assert model.fit(X, y).alphas_[0] == pytest.approx(float(expected.max()), rel=1e-9)


@pytest.mark.parametrize("shape", [(100, 80), (40, 600)])
@pytest.mark.parametrize("model", [fl.Lasso(1e-3), fl.LassoCV(alphas=3, cv=2)], ids=["lasso", "cv"])
def test_each_fit_warns_once(rng, model, shape):
    X, y = make_correlated(rng, *shape, 0.99)
    for _ in range(2):
        with pytest.warns(ConvergenceWarning, match="max_iter=1") as caught:
            model.set_params(max_iter=1).fit(X, y)
        assert len(caught) == 1
