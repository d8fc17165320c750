"""Of several tied lasso optima, every solver method returns the one of minimum norm."""

import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.model_selection import KFold

import fastlin as fl
from fastlin.solvers import elastic_net, ties
from fastlin.solvers.dispatch import Method
from fastlin.solvers.working_set import search
from tests import exact
from tests.problems import STREAMS, Problem, make_problem


def solve_with_tiny_ridge(model, X, y, weights=None):
    """Return the limit of the optimum as an added ridge penalty vanishes, in rational arithmetic.

    That optimum is unique. The feature-sign search of Lee et al. (2007) finds it exactly.
    """
    total, _, products = exact.moments(X, y, weights, centre=model.fit_intercept)
    p = X.shape[1]
    scales = np.ones(p)
    if model.standardize:
        variances = exact.moments(X, y, weights)[2].diagonal()[:p] / total
        scales = np.sqrt(np.where(variances > 0, variances, 1).astype(float))
    factors = exact.rational(np.ones(p) if model.penalty_factor is None else model.penalty_factor)
    scales, (alpha, ratio) = exact.rational(scales), exact.rational([model.alpha, model.l1_ratio])
    l1 = alpha * ratio * factors * scales
    l2 = (alpha * (1 - ratio) * factors + exact.rational(2.0**-120)) * scales**2
    gram, rhs = products[:p, :p] / total + np.diag(l2), products[:p, p] / total
    coef, signs = exact.rational(np.zeros(p)), np.zeros(p, int)
    while True:
        active, endpoint = np.flatnonzero(signs), 0 * coef
        endpoint[active] = exact.solve(gram[np.ix_(active, active)], (rhs - l1 * signs)[active])
        if len(crossing := np.flatnonzero(endpoint * signs < 0)):
            fractions = coef[crossing] / (coef - endpoint)[crossing]
            coef += fractions.min() * (endpoint - coef)
            signs[crossing[fractions.argmin()]] = 0
            continue
        coef, neg_gradient = endpoint, rhs - gram @ endpoint
        excess = ((neg_gradient if model.positive else abs(neg_gradient)) - l1) * (signs == 0)
        if excess.max() <= 0:
            return coef.astype(float)
        signs[excess.argmax()] = 1 if neg_gradient[excess.argmax()] > 0 else -1


def make_tied_problem(seed):
    """Return integer columns with complete dummies, nested dummies, copies and an average."""
    rng = np.random.default_rng(seed)
    n = [40, 9, 25][seed % 3]
    a, b = 2.0 * rng.integers(-4, 5, (2, n))
    arm, town = np.eye(2)[rng.integers(2, size=n)], np.eye(4)[rng.integers(4, size=n)]
    region = town[:, :3].sum(axis=1)
    X = np.column_stack([a, b, (a + b) / 2, 3 - a, 4 * b, arm, town, region])
    y = X @ rng.standard_normal(X.shape[1]) + rng.standard_normal(n)
    weights = rng.integers(1, 4, n).astype(float) if seed % 4 == 0 else None
    return Problem(X[:, rng.permutation(X.shape[1])], y, weights)


def make_lasso(seed):
    rng = np.random.default_rng([seed, 1])
    return fl.ElasticNet(
        rng.choice([1e-3, 0.03, 0.3]),
        l1_ratio=0.5 if seed % 10 == 9 else 1,
        fit_intercept=rng.random() < 0.8,
        positive=rng.random() < 0.25,
        standardize=rng.random() < 0.3,
        penalty_factor=rng.choice([0.0, 0, 1, 1, 2], 12) if seed % 5 == 4 else None,
    )


@pytest.fixture(params=[Method.GRAM, Method.WORKING_SET], ids=["gram", "working_set"])
def method(request, force_method, monkeypatch):
    force_method(request.param)
    monkeypatch.setattr(elastic_net, "has_cheap_moments", lambda *_: False)


@pytest.mark.parametrize("seed", range(20))
def test_every_entry_point_returns_the_minimum_norm_optimum(seed, force_method, monkeypatch):
    problem, model = make_tied_problem(seed), make_lasso(seed)
    X, y, weights = problem
    expected = solve_with_tiny_ridge(model, *problem)
    fits = {"default": clone(model).fit(*problem)}
    fits["fit_batches"] = STREAMS["fit_batches"](clone(model), problem, np.asarray)
    monkeypatch.setattr(elastic_net, "has_cheap_moments", lambda *_: False)
    for method, form in itertools.product(
        [Method.GRAM, Method.WORKING_SET], [np.asarray, scipy.sparse.csr_array]
    ):
        force_method(method)
        warm = clone(model).set_params(warm_start=True)
        warm.coef_ = np.random.default_rng(seed).standard_normal(len(expected))
        fits[f"{method.name} on {form.__name__}"] = clone(model).fit(form(X), y, weights)
        fits[f"warm {method.name} on {form.__name__}"] = warm.fit(form(X), y, weights)
    for label, fitted in fits.items():
        assert_allclose(fitted.coef_, expected, atol=1e-9, err_msg=label)
        assert not fitted.coef_[np.abs(expected) < 1e-20].any(), label
        assert fitted.dual_gap_ < 1e-9, label


def test_two_levels_get_opposite_coefficients_for_each_target(rng, method):
    X = pd.DataFrame({"x": rng.normal(size=200), "arm": pd.Categorical(rng.integers(2, size=200))})
    is_treated = X.arm.to_numpy(float)
    y = np.outer(is_treated, [2, -1]) + rng.normal(size=(200, 2))
    expected = fl.Lasso(0.05).fit(np.column_stack([X.x, is_treated]), y)
    model = fl.Lasso(0.05).fit(X, y)
    assert_allclose(model.coef_, expected.coef_[:, [0, 1, 1]] * [1, -0.5, 0.5], atol=1e-12)
    assert_allclose(model.predict(X), expected.predict(np.column_stack([X.x, is_treated])))


@pytest.mark.parametrize("seed", [1, 2])
def test_cross_validation_uses_the_minimum_norm_optimum(seed, method):
    X, y, _ = make_tied_problem(seed)
    model = fl.LassoCV(alphas=30, cv=2).fit(X, y)
    (train, test), _ = KFold(2).split(X)
    for k in (1, 14, 29):
        lasso = fl.Lasso(model.alphas_[k])
        assert_allclose(model.coef_path_[:, k], solve_with_tiny_ridge(lasso, X, y), atol=1e-9)
        residuals = y - X @ solve_with_tiny_ridge(lasso, X[train], y[train])
        expected = np.mean((residuals[test] - residuals[train].mean()) ** 2)
        assert model.mse_path_[k, 0] == pytest.approx(expected, rel=1e-8)


def test_path_ends_at_minimum_norm_least_squares(method):
    X, y, _ = make_tied_problem(1)
    path = fl.LassoCV(alphas=[0.1, 0], cv=2).fit(X, y).coef_path_
    assert_allclose(path[:, 0], solve_with_tiny_ridge(fl.Lasso(0.1), X, y), atol=1e-9)
    assert_allclose(path[:, 1], exact.least_squares(X, y)[0], atol=1e-9)


@pytest.mark.parametrize("alpha", [1e-10, 1e-13])
def test_tie_at_a_penalty_below_rounding(method, alpha):
    X, y, _ = make_tied_problem(1)
    model = fl.Lasso(alpha).fit(X, y)
    assert_allclose(model.coef_, solve_with_tiny_ridge(model, X, y), atol=1e-9)


@pytest.mark.parametrize("scale", [1e-9, 1e15])
def test_copies_tie_in_any_units_but_near_copies_do_not(rng, events, method, scale):
    X, y = events
    X = X * [1, 1, scale, 1, 1]
    y = y + X[:, 2] / scale
    alpha = 1e-3 * min(scale, 1)
    expected = fl.Lasso(alpha).fit(X, y).coef_[[0, 1, 2, 3, 4, 2]] * [1, 1, 0.5, 1, 1, -0.5]
    assert_allclose(fl.Lasso(alpha).fit(np.column_stack([X, -X[:, 2]]), y).coef_, expected, 1e-6)


@pytest.mark.parametrize(("seed", "copied"), [(51, [3, 9]), (65, [0, 5]), (65, [3, 4])])
def test_ties_among_columns_of_very_different_scales(method, seed, copied):
    X, y, weights = make_problem(seed)
    X = np.column_stack([X[:, :10], -X[:, copied]])
    model = fl.Lasso(1e-4).fit(X, y, weights)
    assert_allclose(model.coef_, solve_with_tiny_ridge(model, X, y, weights), rtol=1e-7)


@pytest.mark.parametrize("should_iterate", [False, True])
def test_copies_among_many_sparse_columns_tie(rng, monkeypatch, should_iterate):
    monkeypatch.setattr(search._Search, "_should_iterate", lambda *_: should_iterate)
    monkeypatch.setattr(ties, "_BLOCK_FEATURES", 4)
    monkeypatch.setattr(search, "estimate_moments_cost_in_passes", lambda *_: 1000)
    X = scipy.sparse.random_array((6000, 1000), density=0.005, rng=rng, format="csc")
    y = X @ rng.standard_normal(1000) + rng.standard_normal(6000)
    expected = fl.Lasso(1e-4).fit(X, y).coef_
    model = fl.Lasso(1e-4, warm_start=True)
    model.coef_ = np.append(0.9 * expected, 0.1 * expected[:20])
    model.fit(scipy.sparse.hstack([X, X[:, :20]]), y)
    expected[:20] /= 2
    assert_allclose(model.coef_, np.append(expected, expected[:20]), atol=1e-9)


def test_a_gradient_lost_in_rounding_is_not_a_tie(rng, monkeypatch):
    X, y = rng.standard_normal((12, 300)) + 1e8 * rng.standard_normal((12, 1)), rng.random(12)
    X[:, 0] += 20 * y
    X[:, 1] = X[:, 0]
    sizes, minimise_norm = [], ties._minimise_norm

    def record_size(values, *arguments):
        sizes.append(values.size)
        return minimise_norm(values, *arguments)

    monkeypatch.setattr(ties, "_minimise_norm", record_size)
    coef = fl.Lasso(0.1).fit(X, y).coef_
    assert coef[0] == pytest.approx(coef[1])
    assert coef[0] > 0
    assert max(sizes) < 30
