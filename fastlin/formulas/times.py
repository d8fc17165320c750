"""The `time` column of HAC and Driscoll-Kraay errors: the order of the rows, and their lags."""

from typing import Any

import numpy as np
import pandas as pd

from fastlin.formulas.variables import EvaluatedCategorical
from fastlin.inputs.labels import Labels
from fastlin.inputs.levels import format_label
from fastlin.kernels.runtime.jit import Floats, Ints

PANEL_HINT = 'For a panel, pass the unit as groups, or use cov_type="DK".'
_STEP_TOLERANCE = 1e-2  # A month as a fraction of a year may be rounded.


def encode_periods(time: EvaluatedCategorical, maxlags: int) -> Labels:
    """Label each row with its period's number. Two numbers differ by the lag between them."""
    order = _sort_times(time)
    if maxlags >= len(order):
        raise ValueError(
            f"maxlags must be below the number of periods in time={time.source!r}, {len(order)}, "
            f"but it is {maxlags}."
        )
    periods = np.empty(len(order), np.int64)
    periods[order] = _accumulate_lags(_count_steps(time.labels, order), maxlags)
    return Labels(np.maximum(time.labels.codes, 0), periods)


def sort_by_time(
    time: EvaluatedCategorical, units: Labels | None, counts: np.ndarray, maxlags: int
) -> tuple[Ints, Ints | None]:
    """Return the rows with positive `counts`, by unit and time. For a panel, number them too.

    Two rows' numbers differ by their lag, or by more than `maxlags` if their units differ.
    """
    rows = np.flatnonzero(counts)
    if units:
        periods = encode_periods(time, maxlags).keys
        keys = units.codes[rows] * (periods.max() + maxlags + 1) + periods[time.labels.codes[rows]]
    else:
        keys = np.argsort(_sort_times(time))[time.labels.codes[rows]]
    if ((steps := np.diff(keys)) < 0).any():
        order = np.argsort(keys)
        rows, steps = rows[order], np.diff(keys[order])
    if (is_repeated := np.append(steps == 0, False) | (counts[rows] > 1)).any():
        row = rows[is_repeated.argmax(keepdims=True)]
        label = format_label(*time.labels.decode(time.labels.codes[row]))
        problem = f". {PANEL_HINT}"
        if units:
            (unit,) = units.decode(units.codes[row])
            problem = f' in the unit {unit!r} of groups. Use finer units, or cov_type="cluster".'
        raise ValueError(
            f'cov_type="HAC" needs one row for each time, but time={time.source!r} has several at '
            f"{label}{problem}"
        )
    return rows, _accumulate_lags(steps, maxlags) if units else None


def _accumulate_lags(steps: np.ndarray, maxlags: int) -> Ints:
    """Number the ends of `steps`. Longer lags than `maxlags` are equivalent, so shorten them."""
    return np.append(0, np.minimum(steps, maxlags + 1).astype(np.int64).cumsum())


def _sort_times(time: EvaluatedCategorical) -> Ints:
    """Return the codes in time order. Raise if that order is ambiguous."""
    labels = time.labels
    if labels.is_declared:
        return np.arange(labels.n_codes)
    if labels.keys.dtype.kind in "OSTU" and {*map(type, labels.decode())} & {str, bytes}:
        raise ValueError(
            f"time={time.source!r} holds text, such as {labels.decode()[0]!r}, which may not sort "
            "in time order. Convert it to dates, numbers or ordered categories."
        )
    return np.argsort(labels.keys)  # An unordered categorical dtype has its keys in any order.


def _count_steps(labels: Labels, order: Ints) -> Floats:
    """Return the periods from each time to the next. Times with no regular grid are consecutive."""
    if not labels.is_declared and (values := _to_numbers(labels.keys[order])) is not None:
        steps = np.diff(values) / np.diff(values).min(initial=np.iinfo(np.int64).max)
        if np.allclose(steps, steps.round(), _STEP_TOLERANCE / 10, _STEP_TOLERANCE):
            return steps.round()
    return np.ones(len(order) - 1)


def _to_numbers(times: np.ndarray) -> Any:
    """Return sorted times on the scale of their periods, or None if they have no such scale."""
    index = pd.Index(times.tolist() if times.dtype == object else times)
    if index.inferred_type in ("date", "datetime", "datetime64"):
        index = pd.DatetimeIndex([time.replace(tzinfo=None) for time in map(pd.Timestamp, index)])
        if (months := index.to_period("M")).is_unique:
            return months.asi8
        days = index.to_period("D").asi8
        return days if (np.diff(days) > 1).all() else None  # Monday follows Friday in daily data.
    if index.inferred_type in ("period", "timedelta64"):
        return index.asi8
    if index.dtype.kind not in "iuf":
        return None
    values = index.to_numpy(np.int64 if index.dtype.kind in "iu" else float)
    # Codes such as 20244, 202412 and 20241231 jump at each new year, though no period is missing.
    is_code = any(1800 * k <= values[0] <= values[-1] < 2200 * k for k in (10, 100, 10_000))
    return None if is_code or np.isinf(values).any() else values
