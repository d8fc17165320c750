"""A regression for the rolling window that ends at each row.

A window's moments are built by merging, never by subtracting rows. So the cost does not depend on
the window's length, and a row that has left the window leaves no rounding error. In a run of
consecutive windows, each is the overlap of them all, plus a prefix and a suffix of rows.
"""

import dataclasses
import math
import numbers
import sys
from fractions import Fraction
from typing import Any

import numpy as np

from fastlin.grouped import grouped_input
from fastlin.grouped.features import materialise_table
from fastlin.grouped.fits import Fits
from fastlin.grouped.grouped_input import IN_ROW_ORDER, GroupedInput, sort_rows
from fastlin.inputs.dask import collect_dask
from fastlin.inputs.labels import combine_labels, encode_columns
from fastlin.inputs.times import UNITS, as_duration, read_times
from fastlin.kernels.grouped import lane_fits, lanes, ordering
from fastlin.kernels.grouped.fitting import Decay, KernelDesign, RunSolver
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.kernels.runtime.simd import LANES
from fastlin.parallel import threads
from fastlin.serialization.pickling import public

_DAY_US = 86_400 * 10**6
_MAX_MONTH_US = 31 * _DAY_US
_LOW_BITS = (1 << 11) - 1  # Without these, any int64 is exact as a float64.
_MAX_RUN_WINDOWS = 256  # Longer runs save few merges, and their prefixes exceed the cache.
_MAX_PREFIX_ELEMENTS = 1 << 21  # The moments of prefixes that one thread holds.
_WORKSPACE_SETUP_NS = 1e5  # The approximate cost of allocating them.


@public
def fit_rolling(
    X: Any,
    y: Any,
    window: Any,
    min_periods: int | None = None,
    *,
    half_life: Any = None,
    times: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
    fit_intercept: bool = True,
    alpha: float = 0.0,
    categorical_features: Any = "from_dtype",
    n_jobs: int | None = None,
) -> Fits:
    """Fit least squares, or ridge with `alpha`, to the window that ends at each row.

    `window` is a number of rows, None for all rows so far, or a duration. With a duration, a
    window holds the rows so far whose time is later than this row's time minus the duration.
    Months, quarters and years follow the calendar, so "60M" holds 60 rows of any monthly series.
    With `groups`, windows stay within each group. Results are in the order of the input.

    With `half_life`, a row's weight is `2**(-age / half_life)`, where age is measured from the
    newest row that the fit uses. Give a number of rows, or with `times` a fixed duration.

    Each target excludes the rows where it or a feature is missing, and a window with fewer than
    `min_periods` rows left is NaN. As in pandas, that defaults to `window` for a number of rows,
    and else to 1. A coefficient that a window's rows do not determine is NaN. Categorical
    features are as in `fit_groups`.
    """
    X, y, groups, times, sample_weight = collect_dask(
        X=X, y=y, groups=groups, times=times, sample_weight=sample_weight
    )
    options = fit_intercept, alpha, categorical_features, n_jobs
    inputs = GroupedInput(X, y, sample_weight, *options, groups=groups, times=times)
    inputs.table = materialise_table(inputs.table)  # Any dummies are far smaller than the results.
    n = inputs.data.X.n_rows
    order, edges, out = IN_ROW_ORDER, np.array([0, n]), inputs.allocate_results(n)
    if groups is not None:
        labels = combine_labels(encode_columns(groups, "groups", n, allow_missing=True)[0])[0]
        order, edges = sort_rows(labels, n_jobs)
        out[labels.codes < 0] = np.append(np.full(out.shape[2] + lane_fits.N_SAMPLES, np.nan), 0)
    timeline = Timeline(times, n, order, edges)
    starts, decay = timeline.find_starts(window), timeline.find_decay(half_life)
    n_window_rows = window if times is None else None
    if n_window_rows == 1 and fit_intercept and not alpha:
        raise ValueError("window=1 cannot determine a slope and an intercept. Use a longer window.")
    min_rows = _resolve_min_periods(min_periods, n_window_rows)
    for design in inputs.build_designs(order, decay):
        _fit_windows(inputs, design, starts, min_rows, out, n_jobs)
    return dataclasses.replace(inputs.build_fits(out), row_order=order, group_edges=edges)


def _resolve_min_periods(min_periods: Any, n_rows: int | None) -> int:
    if min_periods is None:
        return min(int(n_rows or 1), 2**62)
    limit = n_rows or 2**62
    if not (isinstance(min_periods, numbers.Integral) and 0 <= int(min_periods) <= limit):
        raise ValueError(f"min_periods must be an integer from 0 to window, not {min_periods!r}.")
    return int(min_periods)


def _fit_windows(
    inputs: GroupedInput,
    design: KernelDesign,
    starts: Ints,
    min_rows: int,
    out: Floats,
    n_jobs: int | None,
) -> None:
    max_prefixes = _MAX_PREFIX_ELEMENTS // (LANES * math.prod(design.moments_shape))
    edges = ordering.split_runs(starts, max(1, min(max_prefixes, _MAX_RUN_WINDOWS)))
    lefts, rights = starts[edges[1:] - 1], edges[:-1]  # The bounds of each run's overlap.
    window_ns = design.row_ns * (3 + design.n_features / 2)
    solver = RunSolver(design, starts, min_rows)

    def solve_batch(batch: slice, overlaps: Floats) -> None:
        indices = np.where(lefts[batch] < rights[batch], np.arange(len(overlaps)), -1)
        runs = np.column_stack([edges[:-1][batch], edges[1:][batch], indices])

        def solve_chunk(chunk: range) -> None:
            is_valid, predictors = solver.solve(runs[chunk.start : chunk.stop], overlaps, out)
            inputs.require_valid(is_valid)
            inputs.predictors.append(predictors)

        run_ns = window_ns * (runs[-1, lanes.STOP] - runs[0, lanes.START]) / len(runs)
        chunks = threads.split_rows(len(runs), run_ns, _WORKSPACE_SETUP_NS, multiple=LANES)
        threads.run_tasks(solve_chunk, chunks, n_jobs)

    first = 0
    for overlaps in grouped_input.iter_sliding_moments(inputs, design, lefts, rights, n_jobs):
        solve_batch(slice(first, first + len(overlaps)), overlaps)
        first += len(overlaps)


class Timeline:
    """The rows' group starts and optional times, sorted by group. `edges` bound the groups."""

    def __init__(self, times: Any, n_rows: int, order: Ints, edges: Ints) -> None:
        self.group_starts = np.repeat(edges[:-1], np.diff(edges))
        self.times, self.rows = times, order if len(order) else slice(None)
        self.values = None if times is None else self._read_sorted_times(n_rows)

    def _read_sorted_times(self, n_rows: int) -> np.ndarray:
        values = read_times(self.times)
        if len(values) != n_rows:
            raise ValueError(f"X has {n_rows} rows, but times has {len(values)}.")
        values = values[self.rows]
        decreases = (values[1:] < values[:-1]) & (self.group_starts[1:] == self.group_starts[:-1])
        if decreases.any():
            row = np.arange(n_rows)[self.rows][decreases.argmax() + 1]
            raise ValueError(f"times must be sorted in each group, but goes back at row {row}.")
        return values

    def find_starts(self, window: Any) -> Ints:
        """Return the start index of the window that ends at each index."""
        values, group_starts = self.values, self.group_starts
        if window is None:
            return group_starts
        if values is None:
            return _find_row_starts(window, group_starts)
        if values.dtype.kind not in "Mm":
            return _find_numeric_starts(window, values, group_starts)
        months = as_duration(window, "window").months
        if months and values.dtype.kind == "M":
            local = read_times(self.times, local=True)[self.rows]
            return _find_month_starts(int(months), local, group_starts)
        n_ticks = math.ceil(_count_ticks(window, "window", values.dtype))
        return _find_tick_starts(n_ticks, values.view(np.int64), group_starts)

    def find_decay(self, half_life: Any) -> Decay:
        """Return the decay rate of the weights, and the times from which ages are computed."""
        values = self.values
        if half_life is None:
            return Decay()
        if values is not None and values.dtype.kind in "Mm":
            length = _count_ticks(half_life, "half_life", values.dtype)
            values = values.view(np.int64)
        elif _is_positive_number(half_life) and not isinstance(half_life, bool):
            length = half_life
        else:
            expected = (
                "of rows, or a duration with times=" if values is None else "as times holds numbers"
            )
            raise ValueError(f"half_life must be a positive number {expected}; not {half_life!r}.")
        rate = min(1 / float(length), sys.float_info.max)
        if values is None:
            return Decay(rate)
        time_parts = np.zeros((len(values), 2))
        low = values & _LOW_BITS if values.dtype.kind == "i" else 0
        time_parts[:, 0], time_parts[:, 1] = values - low, low
        return Decay(rate, time_parts)


def _count_ticks(length: Any, argument: str, dtype: np.dtype) -> Fraction:
    """Return the fixed duration `length` in the time unit of `dtype`."""
    duration, (unit, step) = as_duration(length, argument), np.datetime_data(dtype)
    if duration.months and argument == "half_life":
        raise ValueError(
            f"half_life is {length!r}, but months differ in length. Give it in days, such as "
            f"'{round(duration.months * 365.25 / 12)}D'."
        )
    if duration.months or unit not in UNITS or UNITS[unit].months:
        raise ValueError(
            f"times holds durations ({dtype}) and {argument} is {length!r}, but months have a "
            "length only on a calendar. Pass dates as times, or give both in days."
        )
    return duration.seconds / (step * UNITS[unit].seconds)


def _is_positive_number(value: Any) -> bool:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, np.timedelta64)
    return bool(is_number and 0 < value < math.inf)


def _find_row_starts(window: Any, group_starts: Ints) -> Ints:
    is_integer = isinstance(window, numbers.Integral)
    if not is_integer or isinstance(window, bool | np.timedelta64) or window < 1:
        raise ValueError(
            "window must be a positive number of rows, None, or a duration with times=; not "
            f"{window!r}."
        )
    max_lag = min(int(window), len(group_starts)) - 1
    starts = np.arange(-max_lag, len(group_starts) - max_lag)
    return np.maximum(group_starts, starts, out=starts)


def _find_numeric_starts(window: Any, times: np.ndarray, group_starts: Ints) -> Ints:
    if not _is_positive_number(window):
        raise ValueError(f"window must be a positive number for numeric times, not {window!r}.")
    if times.dtype.kind == "i":
        return _find_tick_starts(math.ceil(window), times, group_starts)
    cutoffs = _to_sort_keys(times - float(window))
    return ordering.find_window_starts(_to_sort_keys(times), cutoffs, group_starts)


def _find_tick_starts(length: int, ticks: Ints, group_starts: Ints) -> Ints:
    limits = np.iinfo(np.int64)
    length = min(length, limits.max)
    cutoffs = np.maximum(ticks, limits.min + length) - length
    return ordering.find_window_starts(ticks, cutoffs, group_starts)


def _find_month_starts(n_months: int, times: np.ndarray, group_starts: Ints) -> Ints:
    """Start each window after the same day and time, `n_months` earlier.

    If that month's rows all have one date, the data is treated as monthly and they are all
    excluded. So a monthly series may fall on any day of each month, such as the last business day.
    """
    floors = times.astype("M8[M]")
    months = floors.view(np.int64)
    # With every month padded to 31 days, a month is a fixed length.
    ticks = months * _MAX_MONTH_US + (times.astype("M8[us]") - floors).view(np.int64)
    same_day = _find_tick_starts(n_months * _MAX_MONTH_US, ticks, group_starts)
    month_start = _find_tick_starts(n_months + 1, months, group_starts)
    month_stop = _find_tick_starts(n_months, months, group_starts)
    has_one_date = ticks[month_start] // _DAY_US == ticks[month_stop - 1] // _DAY_US
    # Daily or weekly rows that begin late in a month may have one date in it too.
    is_first_month = month_start == _find_tick_starts(n_months + 2, months, group_starts)
    has_short_interval = ticks[month_stop] - ticks[month_stop - 1] < _MAX_MONTH_US // 2
    return np.where(has_one_date & ~(is_first_month & has_short_interval), month_stop, same_day)


def _to_sort_keys(values: Floats) -> Ints:
    """Return integers that sort in the same order as the float `values`."""
    return np.abs(values).view(np.int64) * np.sign(values).astype(np.int64)
