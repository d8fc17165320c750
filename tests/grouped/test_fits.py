"""Grouped and rolling fits: each group and window against a separate fit of its rows."""

import datetime
import pickle
import pickletools
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastlin as fl
from fastlin.grouped import grouped_input, rolling
from fastlin.grouped import groups as groups_module
from fastlin.kernels.grouped import lane_fits
from tests import exact
from tests.inputs.test_inputs import FORMS, make_integer_problem


def fit_reference(X, y, weights, min_rows=1, fit_intercept=True, alpha=0):
    """Return one row of results, by NumPy's SVD."""
    is_used = np.isfinite(X.sum(axis=1) + y) & (weights > 0)
    X, y, weights, p = X[is_used], y[is_used], weights[is_used], X.shape[1]
    Z = np.column_stack([X, np.ones(len(y))][: 1 + fit_intercept])
    A = np.vstack([Z * np.sqrt(weights)[:, None], np.sqrt(alpha) * np.eye(p, Z.shape[1])])
    if len(y) < max(min_rows, 1):
        return [np.nan] * (2 * p + 4) + [len(y)]
    inverse = np.linalg.pinv(A, 1e-13)
    projection = (inverse * A.T).sum(axis=1)  # Its diagonal is 1 for determined coefficients.
    coef = inverse[:, : len(y)] @ (y * np.sqrt(weights))
    rss, df = weights @ (y - Z @ coef) ** 2, len(y) - round(projection.sum())
    total = weights @ (y - fit_intercept * np.average(y, weights=weights)) ** 2
    std = np.sqrt(rss / df) if df > 0 else np.nan
    nan_flags = np.where(projection > 1 - 1e-11, 0, np.nan)
    coef = np.append(coef + nan_flags, 0)
    stderr = std * np.append(np.linalg.norm(inverse, axis=1) + nan_flags, 0)
    r2 = 1 - rss / total if total > 1e-25 else 1
    return [*coef[: p + 1], *stderr[: p + 1], r2, std, len(y)]


def stack_results(fits, target=0):
    names = "coef", "intercept", "stderr", "intercept_stderr", "r2", "residual_std", "n_samples"
    arrays = [getattr(fits, name) for name in names]
    return np.column_stack([array[:, target] if fits.r2.ndim > 1 else array for array in arrays])


def assert_results(fits, expected, target=0):
    assert_allclose(stack_results(fits, target), expected, rtol=1e-7, atol=1e-9)


def make_missing_data(rng, n, p):
    X, y, weights = rng.standard_normal((n, p)) + 1, rng.standard_normal(n), rng.uniform(0.5, 2, n)
    X[rng.random(n) < 0.03, -1], y[rng.random(n) < 0.03] = np.nan, np.nan
    weights[rng.random(n) < 0.03], weights[rng.random(n) < 0.02] = 0, np.nan
    return X, y, weights


OPTIONS = st.fixed_dictionaries(
    {"fit_intercept": st.booleans(), "alpha": st.sampled_from([0, 0, 2.0])}
)


@given(
    seed=st.integers(0, 999),
    p=st.sampled_from([1, 3, 14]),
    n_groups=st.sampled_from([1, 9, 200]),
    options=OPTIONS,
)
def test_each_group_matches_reference(seed, p, n_groups, options):
    rng = np.random.default_rng(seed)
    X, y, weights = make_missing_data(rng, 3000, p)
    groups = (n_groups * rng.random(3000) ** 5).astype(int) * 3 - 5
    fits = fl.fit_groups(X, y, groups, weights, **options)
    assert list(fits.keys) == sorted({*groups})
    masks = groups == fits.keys[:, None]
    assert_results(fits, [fit_reference(X[m], y[m], weights[m], **options) for m in masks])


@pytest.mark.parametrize("p", [2, 20])
def test_mixed_group_sizes_match_reference(rng, p):
    X, y = rng.standard_normal((90_000, p)), rng.standard_normal(90_000)
    groups = np.where(
        rng.random(90_000) < 0.99, rng.integers(2, size=90_000), rng.integers(40, size=90_000)
    )
    X[np.argmax(groups == 1), 0] = np.nan
    fits = fl.fit_groups(X, y, groups)
    masks = groups == fits.keys[:, None]
    assert_results(fits, [fit_reference(X[m], y[m], 1.0 * m[m]) for m in masks])
    assert fits.coef.tobytes() == fl.fit_groups(X, y, groups, n_jobs=1).coef.tobytes()


@given(
    seed=st.integers(0, 999),
    p=st.sampled_from([1, 3, 30]),
    window=st.sampled_from([None, 31, 256, 257, 600, 5000]),
    by_time=st.booleans(),
    n_groups=st.sampled_from([None, 2, 40]),
    options=OPTIONS,
)
def test_each_window_matches_reference(seed, p, window, by_time, n_groups, options):
    rng, n = np.random.default_rng(seed), 900 if p < 30 else 330
    X, y, weights = make_missing_data(rng, n, p)
    times = (
        np.cumsum(rng.integers(3, size=n) + 300 * (rng.random(n) < 0.005)) - 500.0
        if by_time
        else None
    )
    groups = rng.integers(n_groups or 1, size=n)
    fits = fl.fit_rolling(
        X, y, window, 5, times=times, groups=n_groups and groups, sample_weight=weights, **options
    )
    expected = []
    for row in range(n):
        rows = np.flatnonzero(groups[: row + 1] == groups[row])
        if window:
            rows = rows[times[rows] > times[row] - window] if by_time else rows[-window:]
        expected.append(fit_reference(X[rows], y[rows], weights[rows], 5, **options))
    assert_results(fits, expected)


@given(
    seed=st.integers(0, 999),
    window=st.sampled_from([None, 4, 30, 170, 400]),
    by_time=st.booleans(),
    n_groups=st.sampled_from([1, 3]),
    max_run=st.sampled_from([1, 3]),
)
def test_results_do_not_depend_on_batch_size(seed, window, by_time, n_groups, max_run):
    rng = np.random.default_rng(seed)
    X, y, weights = make_missing_data(rng, 700, 2)
    times = np.cumsum(rng.integers(3, size=700) + 300 * (rng.random(700) < 0.005))
    groups = rng.integers(n_groups, size=700)
    options = {"times": times if by_time else None, "groups": groups, "sample_weight": weights}
    windows, by_group = fl.fit_rolling(X, y, window, 4, **options), fl.fit_groups(X, y, groups)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grouped_input, "_MAX_BATCH_ELEMENTS", 1)
        patch.setattr(grouped_input, "_MAX_SUBRANGE_ROWS", 7)
        patch.setattr(rolling, "_MAX_RUN_WINDOWS", max_run)
        assert_results(fl.fit_rolling(X, y, window, 4, **options), stack_results(windows))
        assert_results(fl.fit_groups(X, y, groups), stack_results(by_group))


@pytest.mark.parametrize("window", [100, 1500, None, "groups"])
def test_moments_memory_is_independent_of_row_count(rng, monkeypatch, window):
    for module, name in (grouped_input, "_MAX_BATCH_ELEMENTS"), (rolling, "_MAX_PREFIX_ELEMENTS"):
        monkeypatch.setattr(module, name, 1)  # As with hundreds of columns.
    monkeypatch.setattr(grouped_input, "_MAX_SUBRANGE_ROWS", 2)
    X, y = rng.standard_normal((2000, 30)), rng.standard_normal(2000)
    y[0] = np.nan

    def fit(n):
        if window == "groups":
            return fl.fit_groups(X[:n], y[:n], np.zeros(n), n_jobs=1)
        return fl.fit_rolling(X[:n], y[:n], window, n_jobs=1)

    fit(200)
    tracemalloc.start()
    try:
        fit(2000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5e6  # The results take 1 MB, and moments for each row would take 32 MB.


def assert_exact_windows(fits, X, y, window, rows):
    for row in rows:
        included = slice(row + 1 - window, row + 1)
        coef, intercept = exact.least_squares(X[included], y[included])
        actual = [*fits.coef[row], fits.intercept[row]]
        assert_allclose(actual, [*coef, intercept], rtol=1e-12)


@pytest.mark.parametrize("outlier", [1e9, 1e200])
@pytest.mark.parametrize("window", [30, 280])
def test_outlier_does_not_affect_later_windows(rng, window, outlier):
    X, y = rng.standard_normal((700, 2)), rng.standard_normal(700)
    X[300, 0] = outlier
    rows = [row for row in range(window - 1, 700) if outlier < 1e100 or not 0 <= row - 300 < window]
    assert_exact_windows(fl.fit_rolling(X, y, window), X, y, window, rows)


def test_constant_feature_is_nan_and_later_windows_exact(rng):
    X, y = rng.standard_normal((200, 2)), rng.standard_normal(200)
    X[50:110, 0] = 0.1
    fits = fl.fit_rolling(X, y, 20)
    is_nan = np.isnan(fits.coef[:, 0])
    assert list(np.flatnonzero(is_nan)) == [*range(19), *range(69, 110)]
    assert_exact_windows(fits, X, y, 20, np.flatnonzero(~is_nan))
    assert_allclose(fits.coef[69, 1], np.polyfit(X[50:70, 1], y[50:70], 1)[0])


def test_timestamps_and_near_dependence(rng):
    X, y = rng.standard_normal((90, 3)), rng.standard_normal(90)
    X = np.column_stack([1.7e9 + np.arange(90), X[:, 1], X[:, 1] + 1e-8 * X[:, 2]])
    assert_exact_windows(fl.fit_rolling(X, y, 12), X, y, 12, range(11, 90))
    by_group = fl.fit_groups(X, y, np.arange(90) // 89)
    summary = fl.LinearRegression().fit(X[:89], y[:89]).summary()
    assert_allclose([by_group.intercept_stderr[0], *by_group.stderr[0]], summary.stderr, rtol=1e-12)
    assert np.isnan(by_group.coef[1]).all()


def test_dependence_to_within_rounding_is_nan(rng):
    celsius = rng.standard_normal(50, np.float32)
    X = np.column_stack([celsius, celsius + 273.15])
    assert np.isnan(fl.fit_groups(X, rng.random(50), [0] * 50).coef).all()


def make_float32_data(rng, kind, n, p):
    X = rng.standard_normal((n, p)).astype("f4")
    if kind == "timestamps":
        X[:, 0] = 1.7e9 + 1200 * rng.random(n)
    elif kind == "huge row":
        X[0] = 1e9
    elif kind == "fahrenheit":
        X[:, 1] = X[:, 0] * 1.8 + 32
    elif kind == "doubled":
        X[:, 1] = X[:, 0] * 2
    signal = (X - X[1].astype(float)) @ np.arange(1, p + 1)
    return X, np.column_stack([signal + rng.standard_normal(n), rng.standard_normal(n), X[:, 0]])


@pytest.mark.parametrize(("n", "p"), [(40, 3), (9000, 14)], ids=["lanes", "tiles"])
@pytest.mark.parametrize(
    ("kind", "is_determined"),
    [
        ("timestamps", [True, False, True]),
        ("huge row", [True, False, False]),
        ("fahrenheit", [False] * 3),
        ("doubled", [False] * 3),
    ],
)
def test_float32_dependence_is_nan_unless_significant(rng, kind, is_determined, n, p):
    X, Y = make_float32_data(rng, kind, n, p)
    for fit in (lambda X: fl.fit_groups(X, Y, [0] * n)), (lambda X: fl.fit_rolling(X, Y, n)):
        actual, as_float64 = fit(X), fit(X.astype(float))
        assert list(np.isfinite(actual.coef[-1, :, 0])) == is_determined
        assert np.isfinite(as_float64.coef[-1]).all() == (kind != "doubled")
        for target in np.flatnonzero(is_determined):
            assert_allclose(actual.coef[-1, target], as_float64.coef[-1, target], 1e-9, 1e-12)


@pytest.mark.parametrize("n", [3, 4, 6, 30, 500])
def test_float32_rank_decision_matches_f_test(rng, n):
    """A column of three values, and one that may mask its effect, in groups of n rows."""
    steps = rng.permuted(np.tile(np.arange(n) % 3, (200, 1)), axis=1)
    X = np.stack([2**30 + 128 * steps, steps + rng.standard_normal(steps.shape)], 2).astype("f4")
    noise = 10 ** rng.uniform(-6, 2, (200, 1)) * rng.standard_normal(steps.shape)
    y = X[..., 1] - steps + noise
    fits = fl.fit_groups(X.reshape(-1, 2), y.ravel(), np.arange(200).repeat(n))
    exact_fits = np.array(
        [fit_reference(x - x[0].astype(float), t, np.ones(n)) for x, t in zip(X, y, strict=True)]
    )
    p_value = 2 * scipy.stats.t.sf(np.abs(exact_fits[:, 0] / exact_fits[:, 3]), n - 3)
    is_decisive = ~(np.abs(p_value / 1e-4 - 1) < 0.1)
    assert_array_equal(np.isfinite(fits.coef[is_decisive, 0]), p_value[is_decisive] < 1e-4)
    assert np.isfinite(fits.r2).any() == (n > 3)


@pytest.mark.parametrize("df", [1, 2, 5, 40, 1e4, 1e8])
@pytest.mark.parametrize("n_added", [1, 2, 7, 900])
def test_p_value_estimate_matches_beta_distribution(n_added, df):
    estimate, ratios = lane_fits.estimate_p_value.py_func, scipy.stats.beta(df / 2, n_added / 2)
    assert estimate(ratios.ppf(1e-4), n_added, df) == pytest.approx(1e-4, rel=0.07)
    assert all(
        estimate(ratios.ppf(p), n_added, df) > 1e-4 for p in (2e-4, 0.1, 0.5, 0.99, 1 - 1e-9)
    )


@pytest.mark.parametrize("kind", ["normal", "timestamps", "huge row", "fahrenheit"])
@pytest.mark.parametrize("options", [{}, {"fit_intercept": False}, {"alpha": 2.0}], ids=str)
def test_tiles_and_lanes_agree(rng, monkeypatch, kind, options):
    X, Y = make_float32_data(rng, kind, 20_000, 14)
    Y = np.column_stack([Y[:, :2], np.full(20_000, 0.1), np.r_[np.nan, Y[1:, 0]]])
    arguments = X, Y, np.arange(20_000) % 2, rng.integers(3, size=20_000) + np.eye(1, 20_000)[0]
    monkeypatch.setattr(groups_module, "_MIN_TILED_FEATURES", 1)
    tiled = fl.fit_groups(*arguments, **options)
    monkeypatch.setattr(groups_module, "_MAX_LANE_NS", np.inf)
    for target in range(4):
        assert_results(tiled, stack_results(fl.fit_groups(*arguments, **options), target), target)


@pytest.mark.parametrize("separation", [1, 3e-2, 1e-2, 1e-5])
@pytest.mark.parametrize("kind", ["normal", "weights", "offsets", "large weight", "outlier row"])
def test_long_groups_are_accurate_around_fast_path_thresholds(rng, kind, separation):
    X, weights = rng.standard_normal((203, 7)), rng.uniform(0.5, 2, 203)
    X[:, 1] = X[:, 0] + separation * X[:, 1]
    X += [0, 0, 1e12, -1e9, 5, 15, -7] if kind == "offsets" else 0
    y = (X - X[0]) @ rng.uniform(1, 2, 7) + 1e-8 * rng.standard_normal(203)
    weights[9], X[9, 3] = (1e18, 1) if kind == "large weight" else (1, X[9, 3])
    X[1:, 4] += 1e6 * (kind == "outlier row")
    weights = None if kind == "normal" else weights
    coef, _ = exact.least_squares(X, y, weights)
    products = exact.moments(X, y, weights)[2]
    rss = products[7, 7] - exact.solve(products[:7, :7], products[:7, 7]) @ products[:7, 7]
    std = float(rss / (203 - 8)) ** 0.5
    stderr = std * float(exact.solve(products[:7, :7], np.eye(7)[1])[1]) ** 0.5
    fits = fl.fit_groups(X, y, np.zeros(203), weights)
    assert_allclose(fits.coef[0], coef, rtol=1e-10)
    assert_allclose([fits.residual_std[0], fits.stderr[0, 1]], [std, stderr], 1e-9)


def test_ill_conditioned_lane_does_not_change_other_lanes(rng):
    X, y, groups = rng.standard_normal((200, 8)), rng.random(200), np.arange(200) // 100
    before = stack_results(fl.fit_groups(X, y, groups))[0]
    X[100:, 1] = X[100:, 0] + 1e-9 * X[100:, 1]
    assert_array_equal(stack_results(fl.fit_groups(X, y, groups))[0], before)


@pytest.mark.parametrize("unit", [1e-170, 1e200])
def test_squares_out_of_range_give_nan(rng, unit):
    X, y, groups = rng.random((300, 2)), rng.random(300), np.arange(300) % 30
    y[groups == 0] *= unit
    X[groups == 1, 0] *= unit**0.95
    fits = fl.fit_groups(X, y, groups)
    assert list(np.flatnonzero(np.isnan(fits.r2))) == [0, 1]
    assert list(np.flatnonzero(np.isnan(fits.residual_std))) == [0, 1]


def test_a_penalty_determines_a_large_constant_column(rng):
    X, y = np.column_stack([rng.random(50), np.full(50, 1e6)]).astype("f4"), rng.random(50)
    assert_allclose(fl.fit_groups(X, y, [0] * 50, alpha=1).coef[0], fl.Ridge().fit(X, y).coef_)


@pytest.mark.parametrize(
    "keys",
    [
        pa.array([2**60, 2**60 + 1]),
        pa.array(["a", "b"], pa.string_view()),
        pl.Series([1, 2]).cast(pl.Decimal(9, 2)),
        pl.Series([1, 2]).cast(pl.Datetime("ms", "Asia/Tokyo")),
        pl.Series(["z", "a"], dtype=pl.Enum(["z", "a"])),
        np.array(["2020-01-01", "2020-01-02"], "M8[s]"),
        [datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)],
    ],
    ids=lambda keys: str(getattr(keys, "dtype", type(keys).__name__)),
)
def test_frame_preserves_key_values(keys):
    column = fl.fit_groups(pl.DataFrame({"x": [1, 2]}), [1, 2], keys).to_frame()["group"]
    assert column.to_list() == (keys.tolist() if hasattr(keys, "tolist") else list(keys))
    assert column.dtype == keys.dtype if isinstance(keys, pl.Series) else column.dtype != pl.Object


def test_a_duration_of_centuries_on_nanosecond_times():
    times = np.arange(3).astype("M8[ns]")
    fits = fl.fit_rolling([1, 2, 3], [1, 2, 3], datetime.timedelta(200_000), times=times)
    assert list(fits.n_samples) == [1, 2, 3]


def test_results_scale_with_extreme_units(rng):
    X, y, weights = make_missing_data(rng, 100, 2)
    unscaled = fl.fit_rolling(X, y, 20, 9, sample_weight=weights)
    scaled = fl.fit_rolling(X * [1e200, 1e-100], y * 1e150, 20, 9, sample_weight=weights * 1e-200)
    assert_allclose(scaled.stderr * [1e50, 1e-250], unscaled.stderr, rtol=1e-12)
    assert_allclose(scaled.residual_std * 1e-50, unscaled.residual_std, rtol=1e-12)
    assert_allclose(scaled.intercept * 1e-150, unscaled.intercept, rtol=1e-11)


@pytest.mark.parametrize("form", [*FORMS.values(), scipy.sparse.csr_array], ids=[*FORMS, "sparse"])
def test_input_types_give_identical_results(form):
    X, y = make_integer_problem(100, 3)
    assert_array_equal(fl.fit_rolling(form(X), y, 30).coef, fl.fit_rolling(X, y, 30).coef)


def test_multiple_targets_match_single_target(rng):
    X, Y = rng.random((50, 2)), rng.random((50, 3))
    fits = fl.fit_rolling(X, Y, 9)
    assert_array_equal(fits.stderr[:, 2], fl.fit_rolling(X, Y[:, 2], 9).stderr)
    assert_array_equal(fits.to_frame()["y1_r2"], fits.r2[:, 1])


@pytest.mark.parametrize("fit", [fl.fit_groups, fl.fit_rolling])
def test_missing_values_are_excluded_per_target(rng, fit):
    X, y, weights = make_missing_data(rng, 200, 2)
    Y = np.column_stack([y, rng.random((200, 3)), 1e120 * y, np.full(200, np.nan)])
    Y[:150, 2] = np.nan
    grouping, ends = (
        (np.arange(200) // 50, [50, 100, 150, 200]) if fit is fl.fit_groups else (50, range(1, 201))
    )
    options = {} if fit is fl.fit_groups else {"min_periods": 1}
    fits = fit(X, Y, grouping, sample_weight=weights, **options)
    windows = [slice(max(end - 50, 0), end) for end in ends]
    for t in 0, 1, 2, 3, 5:
        assert_results(fits, [fit_reference(X[w], Y[w, t], weights[w]) for w in windows], t)
        assert_array_equal(fits.to_frame()[f"y{t}_n_samples"], fits.n_samples[:, t])
    assert_allclose(fits.coef[:, 4], 1e120 * fits.coef[:, 0])
    assert fit(X, Y[:, :1], grouping).n_samples.shape == (len(ends), 1)


@pytest.mark.parametrize("fit", [fl.fit_groups, fl.fit_rolling])
def test_thousands_of_targets_take_linear_memory(rng, fit):
    X, Y = np.column_stack([rng.random(80), np.zeros(80)]), rng.random((80, 3000))
    Y[0, ::700], grouping = np.nan, np.zeros(80) if fit is fl.fit_groups else None
    fit(X, Y[:, :2], grouping)
    tracemalloc.start()
    try:
        fits = fit(X, Y, grouping, n_jobs=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3e7 + 3 * 72 * fits.r2.size  # The products of all targets would take 144 MB.
    expected = np.polyfit(X[:, 0], np.nan_to_num(Y), 1)
    expected[:, ::700] = np.polyfit(X[1:, 0], Y[1:, ::700], 1)
    assert_allclose([fits.coef[-1, :, 0], fits.intercept[-1]], expected)
    assert_allclose(fits.predict(X, groups=grouping)[-1], [X[-1, 0], 1] @ expected)


def test_targets_are_partitioned_by_missing_rows():
    Y = np.ones((200_000, 6))
    Y[0, [1, 2, 4]] = Y[-1, [2, 5]] = np.nan
    designs = rolling.GroupedInput(Y[:, 0], Y, None, True, 0, None, None).build_designs(
        rolling.IN_ROW_ORDER
    )
    assert sorted(design.targets.tolist() for design in designs) == [[0, 3], [1, 4], [2], [5]]


@pytest.mark.parametrize("name", ["y", "sample_weight", "groups", "times"])
def test_reordered_index_raises(name):
    column = pd.Series([1.0, 2, 3, 4])
    arguments = {"X": column, "y": column, "groups": column} | {name: column[::-1]}
    with pytest.raises(ValueError, match=f"X and {name} have the same index"):
        fl.fit_rolling(**arguments, window=3)
    if name != "times":
        with pytest.raises(ValueError, match=f"X and {name} have the same index"):
            fl.fit_groups(**arguments)


@pytest.mark.parametrize(
    "keys",
    [
        pd.Series(pd.Categorical(["z", "a"], ["z", "a"])),
        pd.CategoricalIndex(["z", "a"], ["z", "a"]),
        pd.period_range("2020", periods=2, freq="Q"),
        pd.MultiIndex.from_tuples([(1, "a"), (2, "b")]),
        pd.Series([1, "a"]),
        pd.Series([2**70, 2**70 + 1]),
        pd.Series([1, 2], dtype="Int8"),
        pl.Series([1, 2]).cast(pl.Duration("ms")),
        pa.array([1, 2], pa.timestamp("ns", "Asia/Tokyo")),
        pa.array(["a", "b"]).dictionary_encode(),
    ],
    ids=lambda keys: f"{type(keys).__name__}-{getattr(keys, 'dtype', None) or keys.type}",
)
def test_pickle_preserves_key_types(keys):
    content = pickle.dumps(fl.fit_groups([1, 2], [1, 2], keys))
    strings = {value for _, value, _ in pickletools.genops(content) if isinstance(value, str)}
    assert {w for w in strings if w.startswith(("fastlin", "narwhals"))} == {"fastlin"}
    assert "Keys" not in strings
    frame = pickle.loads(content).to_frame()
    column = frame.index if isinstance(frame, pd.DataFrame) else frame["group"]
    assert list(column) == list(keys)
    assert column.type == keys.type if isinstance(keys, pa.Array) else column.dtype == keys.dtype


@pytest.mark.parametrize("keys", [[1, "a"], [1, 2.5], [1, 2**70]], ids=str)
def test_polars_frame_accepts_mixed_type_keys(keys):
    frame = fl.fit_groups(pl.Series([1, 2]), [1, 2], keys).to_frame()
    assert repr(frame["group"].to_list()) == repr(keys)


def test_duplicate_frame_column_raises():
    with pytest.raises(ValueError, match="'r2'"):
        fl.fit_groups([1, 2], [1, 2], pd.Series([0, 0], name="r2")).to_frame()


@pytest.mark.parametrize(
    "window", [7, "36h", datetime.timedelta(hours=36), np.timedelta64(2160, "m")]
)
@pytest.mark.parametrize(
    "convert", [pd.Series, pd.DatetimeIndex, list, lambda t: pl.Series(t.to_pydatetime().tolist())]
)
def test_row_counts_match_pandas(rng, window, convert):
    times = pd.Timestamp("2024-03-30", tz="Europe/Paris") + pd.to_timedelta(
        np.cumsum(rng.integers(9, size=80)), "h"
    )
    y = pd.Series(np.where(rng.random(80) < 0.1, np.nan, rng.random(80)), times)
    fits = fl.fit_rolling(
        rng.random(80), y, window, times=None if isinstance(window, int) else convert(times)
    )
    rolled = y.rolling(window if isinstance(window, int) else "36h", min_periods=0)
    assert_array_equal(fits.n_samples, rolled.count())
    assert_array_equal(np.isnan(fits.r2), fits.n_samples < (7 if isinstance(window, int) else 1))
    assert fits.to_frame().index.equals(y.index)


@pytest.mark.parametrize("library", [pd, pl])
def test_frames_keys_and_missing_labels(rng, library):
    shops, years = ["b", "a", None, "b"] * 9, [1, 1, 1, 2] * 9
    frame = library.DataFrame(
        {"x": rng.random(36), "y": rng.random(36), "shop": shops, "year": years}
    )
    fits = fl.fit_groups(frame[["x"]], frame["y"], frame[["shop", "year"]])
    assert (fits.keys.tolist(), list(fits.n_samples)) == ([["a", 1], ["b", 1], ["b", 2]], [9, 9, 9])
    table = fits.to_frame()
    assert isinstance(table, library.DataFrame)
    assert list((table.reset_index() if library is pd else table)["shop"]) == ["a", "b", "b"]
    assert list(table["coef_x"]) == list(fits.coef[:, 0])
    expanding = fl.fit_rolling(frame[["x"]], frame["y"], None, groups=frame["shop"])
    assert list(expanding.n_samples[:4]) == [1, 1, 0, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": [1, 2, np.inf, 4]}, "y contains infinity at row 2"),
        ({"X": [[1], [np.nan], [3], [-np.inf]]}, "X contains infinity at row 3, column 0"),
        ({"sample_weight": [1, -1, 1, 1]}, "sample_weight is negative at row 1"),
        ({"window": 0}, "window must be"),
        ({"window": np.timedelta64(3, "ns")}, "window must be"),
        ({"times": list("1234")}, "Parse it"),
        ({"times": [pd.Timestamp(0), pd.NaT] * 2, "window": "1D"}, "missing value at row 1"),
        ({"window": 2.5}, "window must be"),
        ({"window": "3D"}, "with times="),
        ({"window": 1}, "window=1 cannot determine a slope"),
        ({"min_periods": 4}, "min_periods"),
        ({"times": [1, 3, 2, 4]}, "goes back at row 2"),
        ({"times": [1, 2, np.nan, 4]}, "times contains NaN"),
        ({"times": [1, 2, 3]}, "times has 3"),
        ({"times": np.arange(4).astype("M8[D]")}, "fixed duration"),
        ({"times": np.arange(4).astype("M8[D]"), "window": "1 moon"}, "fixed duration"),
        ({"times": [1, 2, 3, 4], "window": "3D"}, "must be a positive number"),
        ({"groups": [1, 2]}, "groups has 2"),
        ({"alpha": -1}, "alpha"),
        ({"X": np.ones((4, 1001))}, "X has 1,001 features, but the limit is 1,000"),
    ],
)
def test_invalid_input_raises(options, message):
    with pytest.raises(ValueError, match=message):
        fl.fit_rolling(**{"X": [1, 2, 3, 5], "y": [1, 2, 3, 4], "window": 3} | options)


def test_infinity_in_a_group_is_an_error():
    with pytest.raises(ValueError, match="X contains infinity at row 1"):
        fl.fit_groups([1, np.inf, 3], [1, 2, 3], [0, 1, 0])
