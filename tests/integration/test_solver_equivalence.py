"""Every solver method gives the same solution: each is forced on every form of the same problems.

Set `FASTLIN_SEEDS=1000:2000` to test other problems.
"""

import itertools
import os

import numpy as np
import pytest
import scipy.sparse
from sklearn.base import clone

import fastlin as fl
from fastlin.moments import passes, strategy
from fastlin.solvers import ridge
from fastlin.solvers.dispatch import Method, Task, select_method_by_shape
from fastlin.solvers.dual import elastic_net as dual
from fastlin.solvers.gram import nonnegative
from tests import exact
from tests.problems import COARSE_FORMS, FORMS, METHODS, STREAMS, Problem, make_problem

SEEDS = [*range(*map(int, os.environ.get("FASTLIN_SEEDS", "0:20").split(":")))]
SEEDS += [7007, 7045]  # A timestamp with a dummy trap, and dependences at very different scales.


@pytest.fixture(params=SEEDS)
def seed(request, monkeypatch):
    """Small input always selects the exact dense kernel, so some seeds force the others."""
    if request.param % 2:
        monkeypatch.setattr(strategy, "_MAX_SHORT_PASS_NS", 0)
    if request.param % 3:
        monkeypatch.setattr(passes, "estimate_sparse_row_ns", lambda data: 0.1)
    return request.param


@pytest.fixture
def iter_fits(force_method):
    """Yield a label, the method, the fitted model and its X, for each method and input form."""

    def generate_fits(model, problem, task, forms):
        for method, name in itertools.product(METHODS[task], forms):
            force_method(method)
            X = forms[name](problem.X)
            yield f"{method.name} on {name}", method, clone(model).fit(X, *problem[1:]), X
        force_method(None)
        streams = STREAMS if hasattr(model, "partial_fit") else []
        for entry, name in itertools.product(streams, forms):
            if entry != "dask" or name == "array":
                fitted = STREAMS[entry](clone(model), problem, forms[name])
                yield f"{entry} on {name}", Method.GRAM, fitted, forms[name](problem.X)

    return generate_fits


def compute_rms(problem, fit_intercept):
    """Return the weighted root mean square of each feature and of y."""
    _, _, products = exact.moments(*problem, centre=fit_intercept)
    total = len(problem.y) if problem.weights is None else problem.weights.sum()
    return np.sqrt(products.diagonal().astype(float) / total)


def assert_close(label, method, model, expected, rms, problem):
    digits = 6 if method is Method.ITERATIVE else 9
    margin = 10.0**-digits * max(np.abs(expected[0] * rms[:-1]).max(), rms[-1])
    actual, reference = (coef * rms[:-1] for coef in (model.coef_, expected[0]))
    np.testing.assert_allclose(actual, reference, rtol=0, atol=margin, err_msg=label)
    offsets = np.abs(problem.X).max(axis=0) / np.where(rms[:-1] > 0, rms[:-1], np.inf)
    assert abs(model.intercept_ - expected[1]) <= margin * (1 + offsets.sum()) + 1e-12, label


def make_options(seed, p):
    rng = np.random.default_rng([seed, 1])
    factors = [None, rng.uniform(0.5, 2, p), np.append(0, rng.uniform(0.5, 2, p - 1))]
    return {
        "fit_intercept": rng.random() < 0.7,
        "standardize": rng.random() < 0.3,
        "penalty_factor": factors[rng.integers(3)],
    }


def get_penalty_scales(model, problem):
    """Return each coefficient's penalty factor and scale."""
    deviations = compute_rms(problem, True)[:-1]
    scales = np.where(deviations > 0, deviations, 1) if model.standardize else 1 + 0 * deviations
    return (1 if model.penalty_factor is None else model.penalty_factor), scales


def test_least_squares(seed, iter_fits):
    problem, fit_intercept = make_problem(seed), seed % 7 > 1
    expected = exact.least_squares(*problem, fit_intercept)
    rms = compute_rms(problem, fit_intercept)
    model = fl.LinearRegression(fit_intercept=fit_intercept)
    ranks = set()
    for label, method, fitted, X in iter_fits(model, problem, Task.RIDGE, FORMS):
        assert_close(label, method, fitted, expected, rms, problem)
        ranks |= {fitted.rank_} if method is not Method.ITERATIVE else set()
        if method is Method.GRAM and fit_intercept:
            assert fitted.score(X, *problem[1:]) == pytest.approx(fitted.summary().r2, abs=1e-7)
    assert len(ranks) == 1


@pytest.mark.parametrize("seed", [s for s in SEEDS if s % 5 < 2])
def test_coarse_dtype_increases_mse_insignificantly(seed, iter_fits):
    X, y, weights = problem = make_problem(seed)
    coef, intercept = exact.least_squares(*problem)
    min_mse = np.average((y - X @ coef - intercept) ** 2, weights=weights)
    model = fl.LinearRegression()
    for label, method, fitted, coarse_X in iter_fits(model, problem, Task.RIDGE, COARSE_FORMS):
        error = np.average((y - fitted.predict(coarse_X)) ** 2, weights=weights)
        assert error <= min_mse * (1 + 30 / (len(y) - X.shape[1])), label
        if method is Method.GRAM:
            r2 = fitted.score(coarse_X, y, weights)
            assert r2 == pytest.approx(fitted.summary().r2, abs=1e-7)


def test_ridge(seed, iter_fits):
    problem = make_problem(seed)
    model = fl.Ridge([1e-3, 1.0, 300.0][seed % 3], **make_options(seed, problem.X.shape[1]))
    factors, units = get_penalty_scales(model, problem)
    expected = exact.least_squares(*problem, model.fit_intercept, model.alpha * factors * units**2)
    rms = compute_rms(problem, model.fit_intercept)
    for label, method, fitted, _ in iter_fits(model, problem, Task.RIDGE, FORMS | COARSE_FORMS):
        assert_close(label, method, fitted, expected, rms, problem)


def assert_optimal(label, model, problem, products, l1, l2, is_iterative=False):
    """Check the Karush-Kuhn-Tucker conditions, with gradients in rational arithmetic."""
    total, means, products = products
    rms, coef = np.sqrt((products.diagonal() / total).astype(float)), model.coef_
    neg_gradient = (products[:-1] @ exact.rational(np.append(-coef, 1)) / total).astype(float)
    neg_gradient -= l2 * coef
    at_zero = (neg_gradient if model.positive else abs(neg_gradient)) - l1
    excess = np.where(coef, abs(neg_gradient - l1 * np.sign(coef)), at_zero)
    fit_size = np.abs(coef) @ rms[:-1]
    rms[:-1] += is_iterative * np.sqrt(l2)  # That method's tolerance includes the L2 curvature.
    tolerance = 1e-10 * rms[-1] + 1e-12 * fit_size
    assert (excess <= (rms[:-1] + l2 * abs(coef) / rms[-1]) * tolerance).all(), label
    assert not model.positive or coef.min() >= 0, label
    intercept = float(means[-1] - means[:-1] @ exact.rational(coef))
    rounding = 1e-12 * (np.abs(problem.X).max(axis=0) @ np.abs(coef) + np.abs(problem.y).max())
    assert abs(model.intercept_ - intercept) <= rounding, label


def test_elastic_net(seed, iter_fits, monkeypatch):
    problem = make_problem(seed)
    monkeypatch.setattr(dual, "_MAX_PRIMAL_FEATURES", 0 if seed % 2 else 500)
    options = make_options(seed, problem.X.shape[1]) | {"positive": seed % 7 < 2}
    alpha, l1_ratio = [1e-4, 0.02, 0.3][seed % 3], [1, 0.5, 0.01, 1][seed % 4]
    model = fl.ElasticNet(alpha, l1_ratio=l1_ratio, **options)
    factors, units = get_penalty_scales(model, problem)
    strengths = model.alpha * factors * units
    l1, l2 = strengths * model.l1_ratio, strengths * units * (1 - model.l1_ratio)
    products = exact.moments(*problem, centre=model.fit_intercept)
    for label, _, fitted, _ in iter_fits(model, problem, Task.LASSO, FORMS | COARSE_FORMS):
        assert_optimal(label, fitted, problem, products, l1, l2)
        assert fitted.dual_gap_ <= 1e-8 * np.var(problem.y), label


@pytest.mark.parametrize("alpha", [0, 0.5])
def test_nonnegative_fit(seed, iter_fits, alpha, monkeypatch):
    is_iterative = seed % 4 > 1
    if seed % 4:  # Force the searches that are otherwise selected only for many features.
        monkeypatch.setattr(nonnegative, "_MAX_NNLS_FEATURES", 0)
        monkeypatch.setattr(ridge, "should_iterate_for_positive", lambda data: is_iterative)
    problem, options = make_problem(seed), {"positive": True, "fit_intercept": seed % 7 > 1}
    model = fl.Ridge(alpha, **options) if alpha else fl.LinearRegression(**options)
    products = exact.moments(*problem, centre=model.fit_intercept)
    forms = {name: FORMS[name] for name in ("array", "csr", "pandas")}
    for label, _, fitted, _ in iter_fits(model, problem, Task.LARGE_ACTIVE_SET, forms):
        l2 = alpha / float(products[0])
        assert_optimal(label, fitted, problem, products, 0, l2, is_iterative)


def test_leave_one_out(seed, iter_fits):
    X, y, weights = make_problem(seed)
    weights = np.ones(len(y)) if weights is None else weights
    X, y, weights = problem = Problem(X[:16], y[:16], weights[:16])
    alpha, options = [1e-3, 1.0][seed % 2], make_options(seed, X.shape[1])
    model = fl.RidgeCV([alpha], store_cv_results=True, **options)
    factors, units = get_penalty_scales(model, problem)
    errors = [
        exact.left_out_error(X, y, weights, row, model.fit_intercept, alpha * factors * units**2)
        for row in (0, 4)
    ]
    forms = {name: FORMS[name] for name in ("array", "csr", "polars")}
    for label, _, fitted, _ in iter_fits(model, problem, Task.LEAVE_ONE_OUT, forms):
        actual = np.sqrt(fitted.cv_results_[[0, 4], 0] / weights[[0, 4]])
        np.testing.assert_allclose(actual, np.abs(errors), 1e-5, 1e-6 * y.std(), err_msg=label)


@pytest.mark.parametrize("seed", [s for s in SEEDS if s % 5 < 2][::2])
@pytest.mark.parametrize(
    ("model", "task"),
    [
        (fl.RidgeCV([0.01, 10], cv=3), Task.RIDGE),
        (fl.LassoCV(alphas=[1, 0.01], cv=3), Task.LARGE_ACTIVE_SET),
    ],
    ids=["ridge", "lasso"],
)
def test_cross_validation(seed, iter_fits, model, task):
    problem, forms = make_problem(seed), {name: FORMS[name] for name in ("array", "csr")}
    curves = {label: m.cv_curve_.mean for label, _, m, _ in iter_fits(model, problem, task, forms)}
    for label, curve in curves.items():
        np.testing.assert_allclose(curve, curves["GRAM on array"], 1e-5, 1e-7, err_msg=label)


@pytest.mark.parametrize(
    ("shape", "is_sparse", "task", "method"),
    [
        ((16_384, 16_384), False, Task.RIDGE, Method.GRAM),
        ((17_000, 16_400), False, Task.RIDGE, Method.ITERATIVE),
        ((17_000, 16_400), False, Task.LASSO, Method.WORKING_SET),
        ((17_000, 16_400), False, Task.LARGE_ACTIVE_SET, Method.WORKING_SET),
        ((10**6, 2048), True, Task.RIDGE, Method.GRAM),
        ((10**6, 2049), True, Task.RIDGE, Method.ITERATIVE),
        ((2048, 10**6), True, Task.RIDGE, Method.DUAL),
        ((10**6, 5000), True, Task.LEAVE_ONE_OUT, Method.GRAM),
    ],
)
def test_method_selection_by_shape(shape, is_sparse, task, method):
    assert select_method_by_shape(*shape, 1, is_sparse, task) is method


@pytest.mark.parametrize(
    ("p", "has_moments"), [(499, True), (500, False), (999, True), (1000, False)]
)
@pytest.mark.parametrize("alpha", [1e-3, 10])
def test_lasso_partial_fit_support_depends_only_on_shape(rng, p, has_moments, alpha):
    X, y = scipy.sparse.random_array((1200, p), density=0.02, rng=rng), rng.standard_normal(1200)
    X = X.toarray() if p <= 500 else X
    model = fl.Lasso(alpha).fit(X, y)
    if has_moments:
        assert model.partial_fit(X, y).moments_.n_samples == 2400
    else:
        with pytest.raises(ValueError, match="499 for each target"):
            model.partial_fit(X, y)
