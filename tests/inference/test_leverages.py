"""Leverages by each method: looked up by level, whitened, and from a tridiagonal form."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st

import fastlin as fl
from fastlin.moments import residuals
from fastlin.solvers import leave_one_out
from fastlin.solvers.gram import ridge
from tests import exact


def make_data(rng, n, kind):
    """Return a frame, the same with a column for each level, and a target."""
    town = rng.permutation(n) % 6
    other = town // 2 if kind == "nested" else rng.permutation(n) % 3
    X = pd.DataFrame({"town": pd.Categorical(town), "other": pd.Categorical(other)})
    if kind == "times":  # The town nearly determines the time.
        X.insert(1, "time", 1.7e9 + 1e6 * town + rng.integers(9, size=n))
    elif kind == "numbers":
        X.insert(0, "a", rng.standard_normal(n))
        X["b"] = 1e4 * rng.random(n)
    dummies = np.column_stack(
        [pd.get_dummies(X[name]) if X[name].dtype == "category" else X[name] for name in X]
    )
    return X, dummies.astype(float), town + rng.standard_normal(n)


@given(
    seed=st.integers(0, 999),
    kind=st.sampled_from(["levels", "nested", "times", "numbers"]),
    alpha=st.sampled_from([1e-9, 1e-3, 5.0]),
    fit_intercept=st.booleans(),
    weighted=st.booleans(),
)
def test_leave_one_out_errors_by_level_are_exact(seed, kind, alpha, fit_intercept, weighted):
    rng = np.random.default_rng(seed)
    X, dummies, y = make_data(rng, 30, kind)
    weights = 10 ** rng.uniform(-1, 2, 30) if weighted else np.ones(30)
    model = fl.RidgeCV([alpha], fit_intercept=fit_intercept, store_cv_results=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(leave_one_out, "_MIN_LOOKUP_RATIO", 0)
        actual = model.fit(X, y, weights).cv_results_[:3, 0]
    errors = [exact.left_out_error(dummies, y, weights, i, fit_intercept, alpha) for i in range(3)]
    np.testing.assert_allclose(actual, weights[:3] * np.square(errors), rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("use_lookup", [True, False])
@pytest.mark.parametrize("kind", ["levels", "numbers"])
def test_hc3_and_intervals_match_statsmodels(rng, monkeypatch, kind, use_lookup):
    monkeypatch.setattr(residuals, "_MAX_LEVERAGE", 1e3 if use_lookup else 0)
    (X, _, y), weights = make_data(rng, 300, kind), rng.uniform(0.1, 9, 300)
    design = sm.add_constant(pd.get_dummies(X, drop_first=True, dtype=float))
    reference, model = sm.WLS(y, design, weights), fl.LinearRegression().fit(X, y, weights)
    summary = model.summary(X, y, weights, cov_type="HC3")
    stderr = np.sort(summary.stderr[summary.stderr > 0])
    np.testing.assert_allclose(stderr, np.sort(reference.fit(cov_type="HC3").bse), rtol=1e-9)
    bounds = reference.fit().get_prediction(design).conf_int()
    np.testing.assert_allclose(model.predict_interval(X, kind="mean"), bounds, atol=1e-9)


@pytest.mark.parametrize("cv", [None, 3])
@pytest.mark.parametrize("is_collinear", [False, True])
@pytest.mark.parametrize(("n", "p"), [(130, 61), (2000, 50)])
def test_tridiagonal_ridge_paths_match_qr_solutions(rng, n, p, is_collinear, cv):
    assert p >= ridge._MIN_TRIDIAGONAL_FEATURES
    X, Y, alphas = rng.standard_normal((n, p)), rng.standard_normal((n, 2)), np.logspace(-4, 2, 7)
    X[:, 0] = X[:, 1] if is_collinear else X[:, 0] + 5
    factors, weights = rng.uniform(0.5, 2, p), rng.uniform(0.5, 2, n)
    model = fl.RidgeCV(alphas, cv=cv, penalty_factor=factors, store_cv_results=not cv)
    model.fit(X, Y, weights)
    design, sqrt_weights = np.column_stack([X, np.ones(n)]), np.sqrt(weights)[:, None]
    for k, alpha in enumerate(alphas):
        penalty = np.diag(np.sqrt(alpha * np.append(factors, 0)))
        q, r = np.linalg.qr(np.vstack([design * sqrt_weights, penalty]))
        coef = np.linalg.solve(r, q[:n].T @ (Y * sqrt_weights))
        np.testing.assert_allclose(model.coef_path_[:, :, k], coef[:p].T, atol=1e-8)
        if not cv:
            leverages = np.square(q[:n]).sum(axis=1)
            errors = (Y - design @ coef) * sqrt_weights / (1 - leverages)[:, None]
            np.testing.assert_allclose(model.cv_results_[:, :, k], errors**2, 1e-8, 1e-10)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("depends_on_time", [True, False])
def test_wide_leave_one_out_with_large_columns_is_exact(rng, fit_intercept, depends_on_time):
    X, weights = rng.standard_normal((9, 14)), rng.uniform(0.5, 2, 9)
    X[:, 0] = 1.7e9 + 1e8 * rng.random(9)
    X[4, 1] = 1e7  # Only this row can fit that column, so its terms cancel.
    y = X[:, 2] + depends_on_time * X[:, 0]
    model = fl.RidgeCV([0.1], fit_intercept=fit_intercept, store_cv_results=True).fit(X, y, weights)
    errors = [exact.left_out_error(X, y, weights, i, fit_intercept, 0.1) for i in range(9)]
    np.testing.assert_allclose(model.cv_results_[:, 0], weights * np.square(errors), rtol=1e-10)
