"""The dual method, for more columns than rows."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import fastlin as fl
from tests import exact


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_100_000_columns_are_fitted_without_a_copy(rng, fit_intercept):
    X, y = rng.standard_normal((100, 100_000)), rng.standard_normal((100, 2))
    model = fl.LinearRegression(fit_intercept=fit_intercept, n_jobs=2).fit(X[:, :200], y)
    tracemalloc.start()
    model.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    centred = X - fit_intercept * X.mean(axis=0)
    expected = centred.T @ (np.linalg.pinv(centred @ centred.T, rcond=1e-10) @ y)
    np.testing.assert_allclose(model.coef_, expected.T, rtol=0, atol=1e-16)
    np.testing.assert_allclose(model.predict(X), y, rtol=0, atol=1e-12)
    assert model.rank_ == 100 - fit_intercept
    assert peak < X.nbytes / 2


@given(
    seed=st.integers(0, 999),
    n=st.integers(1, 6),
    n_large=st.integers(0, 7),
    log_unit=st.sampled_from([4, 9, 18, 100]),
    repeats=st.integers(0, 2),
    fit_intercept=st.booleans(),
)
def test_agrees_with_rational_arithmetic(seed, n, n_large, log_unit, repeats, fit_intercept):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, 9))
    X[:, :n_large] *= 10.0**log_unit
    X[:, -1] += 1.7e9
    X = X[[*range(n), *rng.integers(n, size=repeats)]]
    y, weights = rng.standard_normal(len(X)), rng.lognormal(size=len(X))
    model = fl.LinearRegression(fit_intercept=fit_intercept).fit(X, y, weights)
    assert model.rank_ == n - fit_intercept
    exact.assert_fit(model, X, y, weights, digits=9)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_low_rank_up_to_rounding(rng, dtype):
    X = rng.standard_normal((80, 3)) @ rng.standard_normal((3, 500))
    y = rng.standard_normal(80)
    model = fl.LinearRegression().fit(X.astype(dtype), y)
    expected = np.linalg.pinv(X - X.mean(axis=0), rcond=1e-10) @ y
    assert model.rank_ == 3
    np.testing.assert_allclose(model.coef_, expected, rtol=0, atol=np.finfo(dtype).eps)


def test_small_scale_column_contributes_to_rank(rng):
    X = rng.integers(-9, 9, (5, 2)) @ rng.integers(-9, 9, (2, 9)) * 1.0
    X[:, 0] = 1e-20 * rng.standard_normal(5)
    y = rng.standard_normal(5)
    model = fl.LinearRegression().fit(X, y)
    unscaled = fl.LinearRegression().fit(X * [1e20, *[1] * 8], y)
    assert model.rank_ == 3
    np.testing.assert_allclose(model.predict(X), unscaled.predict(X * [1e20, *[1] * 8]), atol=1e-10)


def test_constant_columns_only():
    model = fl.LinearRegression().fit(np.full((3, 5), 0.1), [1, 2, 6])
    assert (model.rank_, model.intercept_, model.coef_.any()) == (0, 3, False)


def test_nan_error_reports_row_and_column(rng):
    X = rng.standard_normal((5, 50))
    X[3, 41] = np.nan
    with pytest.raises(ValueError, match="row 3, column 41"):
        fl.LinearRegression().fit(X, np.arange(5))


@pytest.mark.parametrize("alpha", [0, 1])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_start_and_end_times_in_milliseconds(rng, alpha, form, method):
    X = rng.standard_normal((8, 16))
    X[:, 0] = 1.7e12 + rng.integers(3e10, size=8)
    X[:, 1] = X[:, 0] + rng.integers(10, size=8)
    y = X[:, 1] - X[:, 0]
    model = getattr(fl.Ridge(alpha), method)(form(X), y)
    np.testing.assert_allclose(model.coef_, exact.least_squares(X, y, penalty=alpha)[0], atol=1e-8)


def test_singular_values_with_a_large_column(rng):
    X, weights = rng.standard_normal((6, 20)) * np.append(1e5, np.ones(19)), rng.random(6)
    centred = (X - np.average(X, 0, weights)) * np.sqrt(weights)[:, None]
    actual = fl.LinearRegression().fit(X, rng.random(6), weights).singular_
    np.testing.assert_allclose(actual, np.linalg.svdvals(centred), atol=1e-9)
