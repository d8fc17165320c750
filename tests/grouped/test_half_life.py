"""Rolling fits with a half-life, against weighted fits of each window's rows."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastlin as fl
from fastlin.grouped import grouped_input, rolling
from tests.grouped.test_fits import assert_results, fit_reference, make_missing_data


def fit_decayed(X, y, weights, ages, **options):
    """Return one row of results, from ages in half-lives. Errors use Kish's effective size."""
    is_used = np.isfinite(X.sum(axis=1) + y) & (weights > 0)
    if not is_used.any():
        return fit_reference(X, y, weights, **options)
    d, p = 0.5 ** (ages[is_used] - ages[is_used].min()), X.shape[1]
    row = np.array(fit_reference(X[is_used], y[is_used], weights[is_used] * d, **options))
    k = p + options.get("fit_intercept", True)  # With fewer rows, df is negative either way.
    df = d.sum() ** 2 / (d @ d) - k
    ratio = np.sqrt((len(d) - k) / df) if df > 1e-9 else np.nan
    row[p + 1 : 2 * p + 2] *= ratio
    row[-2] *= ratio * np.sqrt(d.sum() / (d @ d))
    return row


@settings(max_examples=25)
@given(
    seed=st.integers(0, 99),
    p=st.sampled_from([1, 2, 6]),
    window=st.sampled_from([None, 12, 40]),
    is_timed=st.booleans(),
    n_groups=st.sampled_from([1, 3]),
    fit_intercept=st.booleans(),
    alpha=st.sampled_from([0, 2.0]),
    max_run=st.sampled_from([3, 256]),
)
def test_each_window_matches_reference(
    seed, p, window, is_timed, n_groups, fit_intercept, alpha, max_run
):
    rng, n = np.random.default_rng(seed), 110
    options = {"fit_intercept": fit_intercept, "alpha": alpha}
    (X, y, weights), groups = make_missing_data(rng, n, p), rng.integers(n_groups, size=n)
    times = rng.integers(0, 3, n).cumsum() * 0.75 if is_timed else None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grouped_input, "_MAX_BATCH_ELEMENTS", 1)
        patch.setattr(grouped_input, "_MAX_SUBRANGE_ROWS", 2)
        patch.setattr(rolling, "_MAX_RUN_WINDOWS", max_run)
        row_arguments = {"times": times, "groups": groups, "sample_weight": weights}
        fits = fl.fit_rolling(X, y, window, 1, half_life=7.5, **row_arguments, **options)
    expected = []
    for row in range(n):
        rows = np.flatnonzero(groups[: row + 1] == groups[row])
        ages = times[row] - times[rows] if is_timed else np.arange(len(rows))[::-1]
        rows, ages = (a[ages < (window or np.inf)] for a in (rows, ages))
        expected.append(fit_decayed(X[rows], y[rows], weights[rows], ages / 7.5, **options))
    assert_results(fits, expected)


def test_one_feature_agrees_with_pandas_on_a_long_series(rng):
    x = pd.Series(rng.standard_normal(20_000))
    y = 2 * x + rng.standard_normal(len(x))
    fits = fl.fit_rolling(x + 2.0**20, y, None, half_life=60)
    expected = x.ewm(halflife=60).cov(y) / x.ewm(halflife=60).var()
    np.testing.assert_allclose(fits.coef[5:, 0], expected[5:], rtol=1e-8)


def test_standard_errors_match_empirical_std(rng):
    X, noise = rng.standard_normal((200_000, 2)), rng.normal(0, 3, 200_000)
    fits = fl.fit_rolling(X, noise, None, half_life=30)
    assert fits.stderr[500:].mean() == pytest.approx(fits.coef[500:].std(), rel=0.05)
    assert (fits.residual_std[500:] ** 2).mean() == pytest.approx(9, rel=0.01)


def test_nanosecond_timestamp_differences_are_exact(rng):
    X, y, ticks = rng.random((300, 2)), rng.random(300), rng.integers(1, 90, 300).cumsum()
    times = pd.Timestamp("2026-01-01", tz="Asia/Tokyo") + pd.to_timedelta(ticks, "ns")
    fits = fl.fit_rolling(X, y, None, half_life="1us", times=times)
    expected = fit_decayed(X, y, np.ones(300), (ticks[-1] - ticks) / 1000)
    np.testing.assert_allclose(fits.coef[-1], expected[:2], rtol=1e-11)


def test_missing_rows_leave_the_fit_unchanged(rng):
    X, y = rng.random((9000, 2)), rng.random(9000)
    y[100:] = np.nan
    fits = fl.fit_rolling(X, y, None, half_life=3)
    assert np.isfinite(fits.stderr[99]).all()
    np.testing.assert_allclose(fits.coef[100:] / fits.coef[99], 1, rtol=1e-13)
    np.testing.assert_allclose(fits.stderr[100:] / fits.stderr[99], 1, rtol=1e-13)


@pytest.mark.parametrize("interval", [300, 1030, 1070, 1e6, 1e12])
@pytest.mark.parametrize("window", [None, 1e14])
def test_old_rows_have_no_effect_after_a_long_interval(rng, interval, window):
    X, y, times = rng.random((900, 2)), rng.random(900), np.arange(900.0)
    times[400:] += 10 * interval
    fits = fl.fit_rolling(X, y, window, half_life=10, times=times)
    restarted = fl.fit_rolling(X[400:], y[400:], None, half_life=10)
    np.testing.assert_allclose(fits.coef[400:], restarted.coef, rtol=1e-9)
    np.testing.assert_allclose(fits.stderr[403:], restarted.stderr[3:], rtol=1e-9)
    assert fits.n_samples[-1] == 900


@pytest.mark.parametrize(
    ("half_life", "times", "message"),
    [
        *(
            (bad, None, "half_life must be a positive")
            for bad in (0, -1, np.nan, np.inf, True, "3D")
        ),
        ("3D", np.arange(9), "as times holds numbers"),
        (3, np.arange(9).astype("M8[D]"), "half_life must be a positive fixed duration"),
        ("6M", np.arange(9).astype("M8[D]"), "months differ in length.*'183D'"),
    ],
)
def test_invalid_half_life_raises(half_life, times, message):
    with pytest.raises(ValueError, match=message):
        fl.fit_rolling(np.arange(9), np.arange(9), None, half_life=half_life, times=times)
