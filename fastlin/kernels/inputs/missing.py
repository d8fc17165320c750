"""Detection of NaN and infinity, and imputation of missing values."""

from collections.abc import Iterable

import numpy as np

from fastlin.kernels.runtime import packing
from fastlin.kernels.runtime.jit import Floats, Floats1, Ints, Ints1, Ints2, Out1, Out2, kernel
from fastlin.kernels.runtime.simd import (
    LANES,
    broadcast,
    lane_max,
    lane_sum,
    load,
    maximum,
    store,
    where_positive,
)

FINITE, MISSING, INFINITE = 0.0, 1.0, 2.0
N_COLUMN_SUMS = 4
OBSERVED_WEIGHT, TOTAL, MISSING_WEIGHT, NAN_FLAG = range(N_COLUMN_SUMS)


def classify_rows(spans: Iterable[packing.Span], rows: range, n_columns: int) -> Floats:
    """Return the maximum status of each row's elements: `FINITE` < `MISSING` < `INFINITE`."""
    out, workspace = np.empty(len(rows) + LANES), packing.make_workspace(n_columns)
    for span in spans:
        _classify_span(*span, rows.start, workspace, out)
    return out[: len(rows)]


@kernel
def _classify_span(
    segments: Ints2, start: int, stop: int, first_row: int, workspace: Out2, out: Out1
) -> None:
    block = packing.align_block(workspace)
    for first in range(start, stop, packing.BLOCK_ROWS):
        n_rows = min(packing.BLOCK_ROWS, stop - first)
        packing.pack_rows(segments, first, n_rows, stop, None, block, packing.LOOKAHEAD_ROWS)
        for i in range(0, n_rows, LANES):
            max_abs = zeros = broadcast(0.0)
            for j in range(len(block)):
                value = load(block, (j, i))
                max_abs, zeros = maximum(abs(value), max_abs), zeros + (value - value)
            status = where_positive(zeros + 1.0, FINITE, MISSING)
            status = where_positive(max_abs - max_abs + 1.0, status, INFINITE)
            store(out, first - first_row + i, status)


def sum_columns(spans: Iterable[packing.Span], shift: Floats) -> Floats:
    """Return the column sums of rows whose last column is their weight.

    `TOTAL` is the weighted sum of `x - shift` where x is not NaN. `NAN_FLAG` is zero if all rows
    are finite, whatever their weights, and otherwise NaN.
    """
    out, workspace = np.zeros((N_COLUMN_SUMS, len(shift))), packing.make_workspace(len(shift) + 1)
    for span in spans:
        _sum_span(*span, np.append(shift, 0), workspace, out)
    return out


@kernel
def _sum_span(
    segments: Ints2, start: int, stop: int, shift: Floats1, workspace: Out2, out: Out2
) -> None:
    block = packing.align_block(workspace)
    weights = block[len(block) - 1]
    for first in range(start, stop, packing.BLOCK_ROWS):
        n_rows = min(packing.BLOCK_ROWS, stop - first)
        packing.pack_rows(segments, first, n_rows, stop, shift, block, packing.LOOKAHEAD_ROWS)
        for j in range(len(block) - 1):
            observed_weight = total = missing_weight = nan_flag = broadcast(0.0)
            for i in range(0, n_rows, LANES):
                value, weight = load(block, (j, i)), load(weights, i)
                observed = where_positive(abs(value) + 1.0, weight, 0.0)
                observed_weight += observed
                total += where_positive(observed, value * observed, 0.0)
                missing_weight += weight - observed
                nan_flag += value - value
            out[OBSERVED_WEIGHT, j] += lane_sum(observed_weight)
            out[TOTAL, j] += lane_sum(total)
            out[MISSING_WEIGHT, j] += lane_sum(missing_weight)
            out[NAN_FLAG, j] += lane_sum(nan_flag)


def fill_rows(
    spans: Iterable[packing.Span], rows: range, n_columns: int, columns: Ints, fill_values: Floats
) -> tuple[Floats, bool]:
    """Return `columns` with their non-finite elements replaced by `fill_values`.

    Where the fill value is NaN, return the indicator of those elements instead. Also return
    whether any element is infinite, before or after it is filled.
    """
    out, workspace = np.empty((len(columns), len(rows) + LANES)), packing.make_workspace(n_columns)
    maxima = [_fill_span(*span, rows.start, columns, fill_values, workspace, out) for span in spans]
    return out[:, : len(rows)].T, np.inf in maxima


@kernel
def _fill_span(
    segments: Ints2,
    start: int,
    stop: int,
    first_row: int,
    columns: Ints1,
    fill_values: Floats1,
    workspace: Out2,
    out: Out2,
) -> float:
    block, max_abs = packing.align_block(workspace), broadcast(0.0)
    for first in range(start, stop, packing.BLOCK_ROWS):
        n_rows = min(packing.BLOCK_ROWS, stop - first)
        packing.pack_rows(segments, first, n_rows, stop, None, block, packing.LOOKAHEAD_ROWS)
        for k in range(len(columns)):
            column, is_indicator = block[columns[k]], np.isnan(fill_values[k])
            factor, fill_value = (0.0, 1.0) if is_indicator else (1.0, fill_values[k])
            for i in range(0, n_rows, LANES):
                value = load(column, i)
                filled = where_positive(value - value + 1.0, value * factor, fill_value)
                store(out, (k, first - first_row + i), filled + 0.0)  # Turns -0.0 into 0.0.
                max_abs = maximum(maximum(abs(value), abs(filled)), max_abs)
    return float(lane_max(max_abs))
