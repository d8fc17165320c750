"""Solving from moments with the largest factor's levels eliminated first."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastlin as fl
from fastlin.linalg import basis
from fastlin.solvers.gram import least_squares, levels
from tests import exact


def make_table(seed, n_levels=9, n_rows=80):
    """Return a frame whose largest factor is between other columns, y, and weights."""
    rng = np.random.default_rng(seed)
    codes = np.append(np.arange(n_levels), rng.zipf(1.5, n_rows - n_levels) % n_levels)
    X = pd.DataFrame({"time": 1.7e9 + 64.0 * codes + rng.integers(8, size=n_rows)})
    X["small"], X["large"] = pd.Categorical(rng.integers(3, size=n_rows)), pd.Categorical(codes)
    X["x"] = rng.integers(99, size=n_rows) / 2**20
    return X, np.sin(codes) + rng.integers(9, size=n_rows), 2.0 ** rng.integers(-4, 4, n_rows)


def spy_on_dense_solves(patch):
    calls = []
    patch.setattr(least_squares, "find_basis", lambda s: calls.append(s) or basis.find_basis(s))
    return calls


@settings(max_examples=12)
@given(st.integers(0, 999), st.sampled_from([0, 1e-2, 1e3]), st.booleans())
def test_matches_rational_arithmetic(seed, alpha, fit_intercept):
    X, y, weights = make_table(seed)
    X["time"] -= 0 if fit_intercept else 1.7e9
    model = fl.Ridge(alpha) if alpha else fl.LinearRegression()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(levels, "_MIN_LEVELS_PER_TARGET", 1)
        dense_solves = spy_on_dense_solves(patch)
        model.set_params(fit_intercept=fit_intercept).fit(X, np.column_stack([y, -y]), weights)
    assert not dense_solves
    dummies = np.column_stack([X.time, pd.get_dummies(X.small), pd.get_dummies(X.large), X.x])
    references = [] if alpha else [1, 4] if fit_intercept else [4]
    dummies = np.delete(dummies.astype(float), references, axis=1)
    coef, intercept = exact.least_squares(dummies, y, weights, fit_intercept, alpha)
    assert_allclose(np.delete(model.coef_, references, axis=1), [coef, -coef], rtol=1e-10)
    assert_allclose(model.intercept_, [intercept, -intercept], rtol=1e-10)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_column_that_depends_on_levels_is_reported(dtype):
    X, y, _ = make_table(0, n_levels=300, n_rows=2000)
    X["x"] = np.sqrt(X.large.to_numpy(float)).astype(dtype)
    expected = fl.LinearRegression().fit(X.drop(columns="x"), y)
    actual = fl.LinearRegression().fit(X, y)
    assert actual.rank_ == expected.rank_
    assert_allclose(actual.predict(X), expected.predict(X.drop(columns="x")), atol=1e-6)


def test_hundreds_of_levels_need_no_dense_solve(monkeypatch):
    X, y, weights = make_table(0, n_levels=300, n_rows=2000)
    dense_solves = spy_on_dense_solves(monkeypatch)
    models = fl.LinearRegression(), fl.Ridge(standardize=True), fl.RidgeCV(cv=2)
    actual = [model.fit(X, y, weights).coef_ for model in models]
    assert not dense_solves
    monkeypatch.setattr(levels, "_MIN_LEVELS_PER_TARGET", np.inf)
    assert_allclose(actual, [model.fit(X, y, weights).coef_ for model in models], 1e-8, 1e-11)
    assert dense_solves
