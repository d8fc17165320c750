"""Tables whose units, categories or near copies are too ill-conditioned for float64 alone."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastlin as fl
from fastlin.linalg import basis
from fastlin.solvers.dual import system
from fastlin.solvers.gram import elastic_net
from tests import exact

ALPHAS = np.geomspace(1e-3, 1e4, 8)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_leave_one_out_with_categories_and_a_near_copy(rng, fit_intercept):
    n = 300
    X = pd.DataFrame(rng.integers(1000, size=(n, 3)) * [1, 1000, 1000]).add_prefix("x")
    X["x2"] = X["x1"] + rng.integers(9, size=n)
    X.insert(1, "a", pd.Categorical(np.arange(n) % 17))
    X["b"] = pd.Categorical(np.append(13, rng.integers(13, size=n - 1)))  # Row 0 is alone.
    design = pd.get_dummies(X).to_numpy(float)
    y, weights = rng.normal(X["x0"], 50), rng.uniform(1, 4, n)
    X.loc[7, "a"] = np.nan
    model = fl.RidgeCV(ALPHAS, fit_intercept=fit_intercept, store_cv_results=True, missing="drop")
    squares = model.fit(X, y, weights).cv_results_
    for row, k in (0, 0), (5, 0), (9, -1):
        others = weights * ~np.isin(np.arange(n), [row, 7])
        refit = fl.Ridge(ALPHAS[k], fit_intercept=fit_intercept).fit(design, y, others)
        expected = weights[row] * (y - refit.predict(design))[row] ** 2
        assert squares[row, k] == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize(("max_unit", "fit_intercept"), [(4, True), (4, False), (7, True)])
def test_nearly_square_table_in_many_units(rng, max_unit, fit_intercept):
    X = rng.integers(-99, 99, (9, 10)) * np.logspace(0, max_unit, 10).round()
    y, weights = rng.integers(99, size=9) * 1.0, np.append(4, rng.integers(1, 4, 8))
    for alpha in 0, 1:
        model = fl.Ridge(alpha, fit_intercept=fit_intercept).fit(X, y, weights)
        exact.assert_fit(model, X, y, weights, penalty=alpha)
    X[2] = X[1]
    model = fl.RidgeCV(ALPHAS, fit_intercept=fit_intercept, store_cv_results=True)
    squares = model.fit(X, y, weights).cv_results_
    for row, k in (0, 0), (1, 0), (5, -1):
        expected = exact.left_out_error(X, y, weights, row, fit_intercept, ALPHAS[k])
        assert squares[row, k] == pytest.approx(weights[row] * expected**2, rel=1e-9)


@settings(max_examples=8)
@given(st.integers(0, 999), st.integers(-1, 3), st.booleans(), st.booleans())
def test_refinement_on_nearly_square_rows(seed, n_extra_columns, fit_intercept, standardize):
    rng, p = np.random.default_rng(seed), 8 + n_extra_columns
    X = rng.integers(-99, 99, (8, p)) * np.logspace(0, 2.5, p).round()
    X[:, -3], X[2] = X[:, -1] + X[:, -2], X[1]  # Dependent large columns, and a repeated row.
    X[:, 0] += 1e6 * fit_intercept
    Y, weights = rng.integers(99, size=(8, 2)) * 1.0, rng.integers(1, 4, 8)
    options = {"fit_intercept": fit_intercept, "standardize": standardize}
    variances = np.cov(X.T, aweights=weights, ddof=0).diagonal() if standardize else 1
    alphas = np.geomspace(1, 1e7, 9) / (1e7 if standardize else 1)
    with (
        mock.patch.object(system, "_MIN_REFINED_ROWS", 3),
        mock.patch.object(system.DualSystem, "_build_matrix_dd", side_effect=AssertionError),
    ):
        model = fl.RidgeCV(alphas, store_cv_results=True, **options).fit(X, Y, weights)
        if n_extra_columns > 0:
            ridge = fl.Ridge(alphas[0], **options).fit(X, Y[:, 1], weights)
            exact.assert_fit(ridge, X, Y[:, 1], weights, penalty=alphas[0] * variances)
    for row, k in (0, 0), (1, 0), (5, -1):
        problem = X, Y[:, 1], weights
        coef, _ = exact.least_squares(*problem, fit_intercept, alphas[k] * variances)
        expected = coef * X.std(axis=0)
        actual = model.coef_path_[1, :, k] * X.std(axis=0)
        np.testing.assert_allclose(actual, expected, atol=1e-10 * np.abs(expected).max(), rtol=0)
        error = exact.left_out_error(*problem, row, fit_intercept, alphas[k] * variances)
        assert model.cv_results_[row, 1, k] == pytest.approx(weights[row] * error**2, rel=1e-7)


@pytest.mark.parametrize("difference", [1, 1e-4, 1e-9])
def test_inverse_with_near_copies(rng, difference):
    X = rng.standard_normal((300, 70)) * np.logspace(-2, 3, 70)
    X[:, :3] = X[:, -3:] * (1 + difference * rng.standard_normal((300, 3)))
    y = X[:, 5] + rng.standard_normal(300)
    summary = fl.LinearRegression().fit(X, y).summary()
    system = fl.Moments.from_data(X, y).sums.system
    inverse_factor = basis.eliminate_largest_first(system).compute_inverse_factor()
    expected = summary.residual_std * np.linalg.norm(inverse_factor, axis=0)
    np.testing.assert_allclose(summary.stderr[1:], expected, rtol=1e-10)


def test_refining_a_tied_lasso_takes_few_solves(rng, monkeypatch):
    X = pd.DataFrame(rng.zipf(1.3, (3000, 8)) % 20).astype("category").add_prefix("c")
    y = pd.get_dummies(X).to_numpy(float) @ rng.standard_normal(160) + rng.standard_normal(3000)
    calls = []
    monkeypatch.setattr(
        elastic_net, "find_basis", lambda *a, **k: calls.append(1) or basis.find_basis(*a, **k)
    )
    fl.LassoCV(alphas=5, eps=1e-5, cv=3).fit(X, y)
    assert 0 < len(calls) < 12


@pytest.mark.parametrize(
    ("n_rows", "n_numeric"), [(150, 2), (900, 0)], ids=["tridiagonal", "eigen"]
)
def test_leave_one_out_on_levels_equals_that_on_dummies(rng, n_rows, n_numeric):
    X = pd.DataFrame(rng.standard_normal((n_rows, n_numeric))).add_prefix("x")
    for name in "ab":
        X[name] = pd.Categorical(rng.integers(30, size=n_rows), categories=range(33))
    y, model = rng.standard_normal((n_rows, 2)), fl.RidgeCV(np.r_[1:9], store_cv_results=True)
    design = pd.get_dummies(X).to_numpy(float)
    expected = model.fit(design[:, design.any(axis=0)], y).cv_results_
    np.testing.assert_allclose(model.fit(X, y).cv_results_, expected, atol=1e-10)
