"""Rank-deficient groups and windows, against rational arithmetic on each fit's rows."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastlin as fl
from tests import exact
from tests.grouped.test_fits import assert_results, fit_reference, stack_results


def fit_exact(X, y, weights, new_X, fit_intercept=True, decays=None):
    """Return one row of results, and the predictions for `new_X`. Undetermined ones are NaN."""
    d = np.ones(len(y)) if decays is None else decays
    p, n_effective = X.shape[1], d.sum() ** 2 / (d @ d)
    Z, new_Z = (np.column_stack([A, np.full(len(A), int(fit_intercept))]) for A in (X, new_X))
    products = exact.moments(Z, y, weights * d, centre=False)[2]
    gram, xty = products[:-1, :-1], products[:-1, -1]
    solved = exact.solve(gram, np.column_stack([xty, gram, np.eye(p + 1)]))
    coef, projection, inverse = solved[:, 0], solved[:, 1 : p + 2], solved[:, p + 2 :]

    def flag_undetermined(rows):
        rows = exact.rational(rows.astype(float))
        return np.where((rows @ projection == rows).all(axis=1), 0, np.nan)

    rss, df = float(products[-1, -1] - coef @ xty), n_effective - int(projection.trace())
    total = float(exact.moments(X[:, :0], y, weights * d, fit_intercept)[2][0, 0])
    std = np.sqrt(rss / df) if df > 1e-9 else np.nan
    nan_flags = flag_undetermined(np.diag([1] * p + [fit_intercept]))
    stderr = std * np.sqrt(np.abs(inverse.diagonal().astype(float))) + nan_flags
    stderr[-1] *= fit_intercept
    r2, residual_std = 1 - rss / total if total else 1, std * np.sqrt(n_effective / d.sum())
    results = [*coef.astype(float) + nan_flags, *stderr, r2, residual_std, len(y)]
    predictions = exact.rational(new_Z.astype(float)) @ coef
    return results, predictions.astype(float) + flag_undetermined(new_Z)


def make_deficient_features(rng, n, p):
    """Return small integers, in columns that are often zero, constant, sparse or collinear."""
    X = rng.integers(-9, 10, (n, p)).astype(float)
    for j in range(p):
        combination = X[:, :j] @ rng.integers(-1, 2, j) + rng.choice([0, 0, 5])
        X[:, j] = [X[:, j], X[:, j], 0, 3, rng.random(n) < 0.2, combination][rng.integers(6)]
    return X[:, rng.permutation(p)]


PROBLEMS = {
    "seed": st.integers(0, 9999),
    "p": st.sampled_from([1, 2, 4, 7]),
    "dtype": st.sampled_from(["f8", "f4"]),
    "fit_intercept": st.booleans(),
    "is_weighted": st.booleans(),
}


@settings(max_examples=20)
@given(**PROBLEMS)
def test_groups_match_exact_oracle(seed, p, dtype, fit_intercept, is_weighted):
    rng, sizes = np.random.default_rng(seed), [1, 2, 3, 5, 8, 12, 20, 70, 90]
    groups = np.repeat(np.arange(len(sizes)), sizes)
    X = np.vstack([make_deficient_features(rng, size, p) for size in sizes])
    y = X.sum(axis=1) + rng.standard_normal(len(X))
    weights = rng.uniform(0.1, 3, len(X)) if is_weighted else np.ones(len(X))
    fits = fl.fit_groups(X.astype(dtype), y, groups, weights, fit_intercept=fit_intercept)
    for group, actual in enumerate(stack_results(fits)):
        mask = groups == group
        first, last = X[mask][[0, -1]]
        new_X = np.vstack([first, 100 * last - 99 * first, first + np.eye(p), np.zeros(p)])
        results, predictions = fit_exact(X[mask], y[mask], weights[mask], new_X, fit_intercept)
        assert_allclose(actual, results, 1e-9, 1e-11)
        assert_allclose(fits.predict(new_X, groups=[group] * len(new_X)), predictions, 1e-9, 1e-9)


@settings(max_examples=20)
@given(**PROBLEMS, window=st.sampled_from([3, 9, None]), half_life=st.sampled_from([None, 6]))
def test_windows_match_exact_oracle(seed, p, dtype, fit_intercept, is_weighted, window, half_life):
    rng = np.random.default_rng(seed)
    X = np.vstack([make_deficient_features(rng, 12, p) for _ in range(2)])
    y = X.sum(axis=1) + rng.standard_normal(24)
    weights = rng.uniform(0.1, 3, 24) if is_weighted else np.ones(24)
    options = {"half_life": half_life, "sample_weight": weights, "fit_intercept": fit_intercept}
    fits = fl.fit_rolling(X.astype(dtype), y, window, 1, **options)
    fitted, forecasts = fits.predict(X), fits.predict(X, lag=1)
    for row in range(0, 23, 2):
        rows = np.arange(row + 1)[-(window or 24) :]
        decays = half_life and 0.5 ** ((row - rows) / half_life)
        results, predictions = fit_exact(
            X[rows], y[rows], weights[rows], X[row : row + 2], fit_intercept, decays
        )
        assert_allclose(stack_results(fits)[row], results, 1e-8, 1e-10)
        assert_allclose([fitted[row], forecasts[row + 1]], predictions, 1e-8, 1e-9)


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("n", [12, 3000])
def test_dependence_to_within_rounding_keeps_other_coefficients(rng, dtype, n):
    celsius, z = rng.normal(15, 8, (2, n)).astype(dtype)
    X, y = np.column_stack([z, celsius, celsius * 1.8 + 32]), z + celsius + rng.standard_normal(n)
    fits, reduced = (fl.fit_groups(A, y, np.zeros(n)) for A in (X, X[:, :2]))
    assert_allclose(fits.coef[0], [reduced.coef[0, 0], np.nan, np.nan])
    assert_allclose(fits.stderr[0], [reduced.stderr[0, 0], np.nan, np.nan])
    assert_allclose([fits.intercept[0], *fits.residual_std], [np.nan, *reduced.residual_std])
    assert_allclose(fits.predict(X, groups=[0] * n), reduced.predict(X[:, :2], groups=[0] * n))
    assert np.isnan(fits.predict(X + np.array([0, 0, 0.01]), groups=[0] * n)).all()


def test_exact_dependence_is_found_below_float32_rounding(rng):
    salary, flag, z = rng.integers(4e6, 8e6, 50), rng.integers(2, size=50), rng.random(50)
    X = np.column_stack([salary, flag, z, salary + flag]).astype("f4")
    fits = fl.fit_groups(X, rng.random(50), np.zeros(50))
    assert list(np.isnan(fits.coef[0])) == [True, True, False, True]


def test_near_collinearity_does_not_hide_a_dependence(rng):
    x, z = rng.standard_normal((2, 50))
    fits = fl.fit_groups(np.column_stack([x, x + 1e-9 * z, x + 1e9]), z, np.zeros(50))
    assert np.isnan(fits.coef[0, [0, 2]]).all()


@pytest.mark.parametrize("p", [80, 140])
def test_tiled_groups_keep_determined_coefficients(rng, p):
    X, y = rng.standard_normal((900, p)), rng.standard_normal(900)
    X[:, 3], X[:, -1] = 0, X[:, 1] + X[:, 5]
    fits = fl.fit_groups(X, y, np.zeros(900))
    assert list(np.flatnonzero(np.isnan(fits.coef))) == [1, 3, 5, p - 1]
    assert_results(fits, [fit_reference(X, y, np.ones(900))])
    assert np.isfinite(fits.predict(X, groups=np.zeros(900))).all()


@pytest.mark.parametrize("fit_intercept", [False, True])
def test_fully_decayed_dummy_keeps_other_coefficients(rng, fit_intercept):
    x, y = rng.standard_normal((2, 6000))
    X, options = np.column_stack([np.arange(6000) < 9, x]), {"fit_intercept": fit_intercept}
    fits, reduced = (fl.fit_rolling(A, y, None, half_life=5, **options) for A in (X, x))
    assert_allclose(fits.coef[400:, 1], reduced.coef[400:, 0], 1e-9)
    assert_allclose(fits.predict(X, lag=1)[400:], reduced.predict(x, lag=1)[400:], 1e-9)
    assert np.isnan(fits.coef[-1, 0])


def test_predictions_follow_targets_units_and_pickling(rng):
    X, Y, groups = rng.random((40, 3)), rng.random((40, 3)), np.arange(40) % 2
    X[:30, 2], X[groups == 1, 1] = 0, 2 * X[groups == 1, 0]
    Y[30:, 1] = np.nan  # Only this target's rows have a zero column.
    x_units, y_units = np.array([1e150, 1e-150, 1e-90]), np.array([1, 1e100, 1e-100])
    fits = pickle.loads(pickle.dumps(fl.fit_groups(X * x_units, Y * y_units, groups)))
    actual = fits.predict(X * x_units, groups=groups) / y_units
    assert_array_equal(np.isnan(actual), np.isnan(Y))
    for group, target in np.ndindex(2, 3):
        mask = (groups == group) & np.isfinite(Y[:, target])
        expected = fit_exact(X[mask], Y[mask, target], np.ones(mask.sum()), X[mask])[1]
        assert_allclose(actual[mask, target], expected)


def test_rows_lost_in_rounding_give_nan_or_the_right_coefficients(rng):
    """After 80 to 110 half-lives, the old rows' sums are near the rank tolerance."""
    X, groups = rng.standard_normal((300 * 24, 3)), np.arange(300).repeat(24)
    X[:, 1] += X[:, 0]
    X[:, 0] += 100
    times = np.arange(24.0) + np.outer(np.linspace(800, 1100, 300), np.arange(24) >= 20)
    fits = fl.fit_rolling(X, X @ [1, 2, 3], None, half_life=10, times=times.ravel(), groups=groups)
    assert np.nanmax(np.abs(fits.coef - [1, 2, 3])) < 0.1
    assert np.isfinite(fits.coef[23::24]).all()
