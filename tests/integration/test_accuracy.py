"""Right by default: against certified values and rational arithmetic."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastlin as fl
from tests import exact, nist


def count_nist_digits(X, y, certified, weights=None):
    has_intercept = certified["model"]["intercept"]
    model = fl.LinearRegression(fit_intercept=has_intercept).fit(X, y, weights)
    return nist.digits(
        [model.intercept_] * has_intercept + [*model.coef_], certified["coefficients"]
    )


@pytest.mark.parametrize("weight", [None, 0.37])
@pytest.mark.parametrize("name", nist.NAMES)
def test_nist_is_within_half_a_digit_of_the_ceiling(reference_data, name, weight):
    X, y, certified = nist.load(reference_data, name)
    assert count_nist_digits(X, y, certified, weight) > certified["ceiling"] - 0.5


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", nist.NAMES)
def test_nist_repeated_to_a_million_rows(reference_data, rng, name, weighted):
    X, y, certified = nist.load(reference_data, name)
    copies = 1_000_000 // len(y)
    weights = np.repeat(rng.uniform(0.1, 9, copies), len(y)) if weighted else None
    digits = count_nist_digits(np.tile(X, (copies, 1)), np.tile(y, copies), certified, weights)
    assert digits > (7 if name == "Filip" else 10)


def test_diamonds(reference_data):
    frame = pd.get_dummies(pd.read_csv(reference_data / "real" / "diamonds.csv"))
    X, y = frame.drop(columns="price"), frame["price"]
    model = fl.LinearRegression().fit(X, y)
    assert (model.n_features_in_, model.rank_) == (26, 23)
    assert model.score(X, y) == pytest.approx(0.919791, abs=5e-7)
    assert model.coef_[0] == pytest.approx(11256.978, abs=5e-4)
    assert list(model.dependent_features_) == list(X.columns[6:])


def test_housing(reference_data):
    frame = pd.read_csv(reference_data / "real" / "housing.csv")
    y = frame.pop("median_house_value")
    with pytest.raises(ValueError, match="'ocean_proximity' of X holds text"):
        fl.LinearRegression().fit(frame, y)
    with pytest.raises(ValueError, match="row 290, column 'total_bedrooms'"):
        fl.LinearRegression().fit(frame.iloc[:, :8], y)
    X = frame.iloc[:, :8].dropna()
    y = y[X.index]
    assert fl.LinearRegression().fit(X, y).score(X, y) == pytest.approx(0.636912, abs=5e-7)


def test_timestamps(rng):
    x = 1.7e9 + np.arange(600)
    y = 0.01 * np.arange(600) + 0.1 * rng.standard_normal(600)
    exact.assert_fit(fl.LinearRegression().fit(x[:, None], y), x[:, None], y, digits=15)


@pytest.mark.parametrize("units", [(1e6, 1e-2), (1e-200, 1e200), (1e-300, 1), (1, 1e300)])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_columns_in_very_different_units(problem, units, fit_intercept):
    X, y = problem
    unscaled = fl.LinearRegression(fit_intercept=fit_intercept).fit(X, y)
    scaled = fl.LinearRegression(fit_intercept=fit_intercept).fit(X * units, y)
    np.testing.assert_allclose(scaled.coef_ * units, unscaled.coef_, rtol=1e-13)
    assert scaled.intercept_ == pytest.approx(unscaled.intercept_, rel=1e-13)


@pytest.mark.parametrize("unit", [1e-300, 1e300])
def test_extreme_targets_and_weights(problem, rng, unit):
    X, y = problem
    weights = rng.uniform(1, 2, len(y))
    unscaled = fl.LinearRegression().fit(X, y, weights)
    scaled = fl.LinearRegression().fit(X, y * unit, weights / unit)
    np.testing.assert_allclose(scaled.coef_ / unit, unscaled.coef_, rtol=1e-13)
    assert scaled.intercept_ / unit == pytest.approx(unscaled.intercept_, rel=1e-13)


def test_a_tiny_column_that_is_mostly_zero_is_not_taken_for_a_constant(problem):
    X, y = problem
    flag = np.zeros(len(y))
    flag[[7, 8]] = 1
    unscaled = fl.LinearRegression().fit(np.column_stack([X, flag]), y)
    tiny = fl.LinearRegression().fit(np.column_stack([X, flag * 1e-200]), y)
    np.testing.assert_allclose(tiny.coef_ * [1, 1, 1e-200], unscaled.coef_, rtol=1e-12)


def test_rows_of_zero_weight_leave_no_trace(problem, rng):
    X, y = problem
    X = X + np.array([1e9, 0])
    weights = rng.integers(2, size=len(y)) * (np.arange(len(y)) > 5)
    X[weights == 0], y[weights == 0] = 1e300, -1e300
    retained = weights > 0
    exact.assert_fit(fl.LinearRegression().fit(X, y, weights), X[retained], y[retained], digits=13)


def test_weight_in_a_few_rows_far_from_the_rest(problem):
    X, y = problem
    weights = np.full(len(y), 1e-30)
    X[11:31] += 1e7
    weights[11:31] = 1
    exact.assert_fit(fl.LinearRegression().fit(X, y, weights), X, y, weights)


def test_an_offset_column_with_one_stray_value(problem):
    X, y = problem
    X = np.column_stack([X[:, 0] + 1e8, X[:, 0] + 1e8 + 0.1 * X[:, 1]])
    X[123] = 0.1, 0.1001
    exact.assert_fit(fl.LinearRegression().fit(X, y), X, y)


@given(
    seed=st.integers(0, 999),
    n=st.sampled_from([12, 129, 1000, 25_000]),
    p=st.integers(1, 7),
    log_condition=st.integers(0, 8),
    weighted=st.booleans(),
    fit_intercept=st.booleans(),
    shifted=st.booleans(),
)
def test_agrees_with_rational_arithmetic(
    seed, n, p, log_condition, weighted, fit_intercept, shifted
):
    rng = np.random.default_rng(seed)
    rotation = np.linalg.qr(rng.standard_normal((p, p)))[0]
    X = rng.standard_t(3, (n, p)) * np.logspace(0, -log_condition, p) @ rotation
    y = X @ rng.standard_normal(p) + rng.standard_normal(n) + 100
    X += shifted * 10 ** rng.uniform(0, 9 - log_condition, p)
    X *= 10 ** rng.uniform(-9, 9, p)
    weights = rng.lognormal(0, 2, n) if weighted else None
    model = fl.LinearRegression(fit_intercept=fit_intercept).fit(X, y, weights)
    assert model.rank_ == p
    exact.assert_fit(model, X, y, weights)


@pytest.mark.parametrize("closeness", [1, 1e-3, 1e-7])
def test_many_features_at_each_level_of_conditioning(rng, closeness):
    # Every row appears with opposite errors, and all values are exact, so the answer is known.
    X = rng.integers(-1000, 1000, (400, 70)).astype(float)
    X[:, 1] += X[:, 0] * round(1 / closeness)
    coef, errors = rng.integers(1, 9, 70), rng.integers(-999, 999, 400)
    y = np.concatenate([X @ coef + errors, X @ coef - errors]) + 5
    model = fl.LinearRegression().fit(np.vstack([X, X]), y)
    np.testing.assert_allclose(model.coef_, coef, rtol=1e-10)


@given(seed=st.integers(0, 999), n=st.sampled_from([30, 40_000]), power=st.integers(-400, 400))
def test_shifting_and_scaling_a_column_change_only_what_they_should(seed, n, power):
    rng = np.random.default_rng(seed)
    X, y = rng.integers(-99, 99, (n, 3)).astype(float), rng.standard_normal(n)
    y += X.sum(axis=1)
    unscaled = fl.LinearRegression().fit(X, y)
    moved = fl.LinearRegression().fit((X + np.array([0, 1e12, 0])) * [2.0**power, 1, 1], y)
    np.testing.assert_allclose(moved.coef_ * [2.0**power, 1, 1], unscaled.coef_, rtol=1e-13)
    assert moved.intercept_ == pytest.approx(
        unscaled.intercept_ - 1e12 * unscaled.coef_[1], rel=1e-13
    )


@given(seed=st.integers(0, 999), shape=st.sampled_from([(40, 3), (30_000, 5), (9, 40)]))
def test_integer_weights_equal_repeated_rows(seed, shape):
    rng = np.random.default_rng(seed)
    X, y = rng.standard_normal(shape), rng.standard_normal(shape[0])
    counts = np.append(1, rng.integers(4, size=shape[0] - 1))
    weighted = fl.LinearRegression().fit(X, y, counts)
    repeated = fl.LinearRegression().fit(X.repeat(counts, axis=0), y.repeat(counts))
    np.testing.assert_allclose(weighted.coef_, repeated.coef_, rtol=0, atol=1e-13)
    assert weighted.intercept_ == pytest.approx(repeated.intercept_, abs=1e-13)


@pytest.mark.parametrize("n", [127, 70_000])
@pytest.mark.parametrize("heavy", [[1e14], [1e20, 1e8]])
def test_very_heavy_rows_do_not_drown_the_errors_of_the_rest(rng, n, heavy):
    X, weights = rng.standard_normal((n, 2)) + 1, np.append(heavy, np.ones(n - len(heavy)))
    y = X @ [1, 2] + 1e-5 * rng.standard_normal(n)
    products = exact.moments(X, y, weights)[2]
    errors = products[2, 2] - products[2, :2] @ exact.solve(products[:2, :2], products[:2, 2])
    actual = fl.LinearRegression().fit(X, y, weights).summary().residual_std
    assert actual == pytest.approx(float(errors / (n - 3)) ** 0.5, rel=1e-6)


def test_many_targets_with_no_noise_take_linear_memory(rng):
    X = rng.standard_normal((200, 10))
    Y = X @ rng.standard_normal((10, 5000))
    assert measure_peak_bytes(lambda: fl.LinearRegression().fit(X, Y)) < 50e6


def test_leave_one_out_with_many_rows_that_fit_themselves(rng):
    X, y = 5000 * np.eye(400, 120), rng.standard_normal(400)
    model = fl.RidgeCV([1.0], store_cv_results=True)
    assert measure_peak_bytes(lambda: model.fit(X, y)) < 15e6
    refitted = fl.Ridge().fit(X[1:], y[1:])
    assert model.cv_results_[0, 0] == pytest.approx((y[0] - refitted.predict(X[:1])[0]) ** 2)


def measure_peak_bytes(call):
    call()  # Compiling takes memory too.
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
