"""The sums for each group of rows, within one batch of the data."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from fastlin.inputs import Dataset, as_table
from fastlin.inputs.factor import drop_unused_levels, mark_unused_levels
from fastlin.inputs.frame import Frame
from fastlin.inputs.labels import Labels, combine_as_tuples, encode_column
from fastlin.inputs.table import as_index, as_range
from fastlin.inputs.validation import (
    NoWeightError,
    has_user_weights,
    require_valid_weights,
    unwrap_zero_filled,
)
from fastlin.kernels.moments import products
from fastlin.kernels.moments.grouped import BUFFER_ROWS, GroupSums
from fastlin.kernels.moments.tiles import TILE_ELEMENTS
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.moments import passes
from fastlin.moments.accumulator import Accumulator
from fastlin.moments.passes import RawSums
from fastlin.moments.strategy import compute_sums
from fastlin.moments.sums import CentredSums
from fastlin.parallel import threads
from fastlin.parallel.blas import serial_blas

_SAMPLE_ROWS = 1 << 14  # A group with no row among these is so small that gathering it is cheap.
_MAX_BUFFER_ELEMENTS = 1 << 21  # Larger buffers for the groups' rows would not stay in the cache.
_MIN_ROWS_PER_COLUMN = 20  # With fewer, a group's float64 sums would often be too inaccurate.
_MAX_UNSCANNED_FEATURES = 64  # Up to this, summing empty levels costs less than finding them first.


def compute_group_sums(
    data: Dataset, groups: Any, drop_missing: bool, n_jobs: int | None
) -> dict[Any, CentredSums]:
    """Return the sums by label. Skip rows with a missing label if `drop_missing`; else raise."""
    grouping = _encode_groups(data, groups, drop_missing)
    by_code, is_present = _sum_large_groups(data, grouping, n_jobs)
    remaining = [int(group) for group in np.flatnonzero(is_present) if group not in by_code]
    if remaining:
        rows = _find_group_rows(grouping, remaining)
        group_jobs = n_jobs if len(remaining) < threads.count_threads(n_jobs) else 1

        def sum_group(group: int) -> CentredSums | None:
            try:
                return _sum_used_levels(data.take(rows[group]), group_jobs)
            except NoWeightError:
                return None
            except ValueError:
                data.require_valid()  # Its error indexes rows in the batch, not in the group.
                raise

        remaining = [*rows]
        results = threads.run_tasks(sum_group, remaining, n_jobs) if remaining else []
        by_code |= {group: sums for group, sums in zip(remaining, results, strict=True) if sums}
    labels = grouping.decode(np.array([*by_code], np.int64))
    return dict(zip(labels, by_code.values(), strict=True))


def _encode_groups(data: Dataset, groups: Any, drop_missing: bool) -> Labels:
    if frame := Frame.from_table(groups, "by"):
        labels = combine_as_tuples([encode_column(c, "by") for c in frame.list_columns()])
    else:
        labels = encode_column(groups, "by")
    if labels.has_missing and not drop_missing:
        rows = np.flatnonzero(labels.codes < 0)
        if len(rows := rows[data.read_weights(rows) != 0]):
            raise ValueError(
                f"The label to group by is missing at row {rows[0]}. To leave such rows out, pass "
                'missing="drop".'
            )
    return labels


def _find_group_rows(grouping: Labels, groups: list[int]) -> dict[int, range | Ints]:
    """Return the row indices of each of `groups` that is not empty."""
    indices = np.full(grouping.n_codes + 1, -1, np.min_scalar_type(-len(groups) - 1))
    indices[groups] = np.arange(len(groups))
    codes = indices[grouping.codes]
    edges = np.cumsum(np.bincount(codes + 1, minlength=len(groups) + 1))
    order = np.argsort(codes, kind="stable")
    group_rows: dict[int, range | Ints] = {}
    for group, start, stop in zip(groups, edges, edges[1:], strict=False):
        if len(rows := order[start:stop]):
            group_rows[group] = as_range(rows)
    return group_rows


def _sum_used_levels(data: Dataset, n_jobs: int | None) -> CentredSums:
    """Return the sums of one group's rows, with only the levels that occur in them."""
    if data.X.encoding and data.X.n_columns > max(_MAX_UNSCANNED_FEATURES, data.X.n_rows**0.5):
        require_valid_weights(data.weights)
        data = data._replace(X=drop_unused_levels(mark_unused_levels(data.X, data.weights, n_jobs)))
    return _drop_unused_features(compute_sums(data, n_jobs))


def _drop_unused_features(sums: CentredSums) -> CentredSums:
    """Keep the levels and indicators that the group has, and fill it with its own means."""
    if not (encoding := sums.mark_unused_levels()):
        return sums
    has_rows = sums.means[0, encoding.indicator_features] > 0
    indicators = tuple(itertools.compress(encoding.indicators, has_rows))
    used = dataclasses.replace(encoding.drop_unused(), indicators=indicators)
    is_used = np.append(encoding.is_used[: sums.n_features - len(has_rows)], has_rows)
    sums = sums if is_used.all() else sums.select(np.flatnonzero(is_used))._replace(encoding=used)
    return sums.refill_with_means()


def _sum_large_groups(
    data: Dataset, grouping: Labels, n_jobs: int | None
) -> tuple[dict[int, CentredSums], np.ndarray]:
    """Sum large groups of dense numeric rows in one pass, and return the accurate sums.

    Also return, for each group, whether it may have rows. Each group's rows are collected in a
    buffer: see `fastlin.kernels.moments.grouped`.
    """
    n, p, q = data.X.n_rows, data.X.n_columns, data.X.n_columns + data.y.n_columns
    may_have_rows = np.ones(grouping.n_codes, bool)
    if data.X.has_sparse_columns or n < _SAMPLE_ROWS:
        return {}, may_have_rows
    groups, shifts = _sample_shifts(data, grouping)
    max_columns = min(_MAX_BUFFER_ELEMENTS // BUFFER_ROWS, n // _MIN_ROWS_PER_COLUMN)
    if not 0 < len(groups) * q <= max_columns:
        return {}, may_have_rows

    # A last buffer collects the groups that the sample missed, only to detect whether any exist.
    buffer_indices = np.full(grouping.n_codes + 1, len(groups))
    buffer_indices[0], buffer_indices[groups + 1] = -1, np.arange(len(groups))
    shifts, tiles = np.pad(shifts, [(0, 1), (0, 0)]), products.list_tiles(p, q)
    codes = as_table(grouping.codes, "by")
    table = unwrap_zero_filled(data.X.concatenate_columns(data.y, codes, data.weights))

    def sum_chunk(rows: range) -> RawSums:
        group_sums = GroupSums(shifts, tiles, buffer_indices, data.weights is not None)
        group_sums.add(table.iter_spans(rows), 0)
        sums = np.ascontiguousarray(group_sums.sums.swapaxes(0, 1)).reshape(2, -1, TILE_ELEMENTS)
        return RawSums(sums, np.empty(0), group_sums.n_samples)  # type: ignore[arg-type]

    n_elements = len(shifts) * (len(tiles) * TILE_ELEMENTS + BUFFER_ROWS * q)
    total = passes.sum_chunks(sum_chunk, n, 2 * passes.estimate_row_ns(p, q), n_elements, n_jobs)
    tiled, counts = total[0], np.asarray(total[2])
    by_group = tiled.reshape(2, len(shifts), len(tiles), -1)
    accumulator, by_code = Accumulator(data, 1), {}
    log_weights = _sum_log_weights(data, grouping)
    with serial_blas:
        for k, group in enumerate(groups.tolist()):
            sums = np.zeros((2, p + 2, q + 1))
            products.scatter_tiles(tiles, np.ascontiguousarray(by_group[:, k]), sums)
            squares = np.append(sums[0].diagonal()[:p], sums[0, -1, p:-1])
            raw = RawSums(sums, squares, int(counts[k]))
            result = accumulator.centre(raw, np.append(shifts[k], 0))
            is_accurate, near_exact_coef = result.check_accuracy() if result else (False, None)
            if result and is_accurate and near_exact_coef is None:
                accurate = result.sums._replace(log_weights=float(log_weights[group]))
                by_code[group] = _drop_unused_features(accurate._replace(encoding=data.X.encoding))
    if not counts[-1]:
        may_have_rows[:] = False
        may_have_rows[groups] = True
    return by_code, may_have_rows


def _sample_shifts(data: Dataset, grouping: Labels) -> tuple[Ints, Floats]:
    """Return the groups that have rows of positive weight in a sample, and shifts for each.

    A group's shifts are the values in its sampled row of median index.
    """
    sample = as_index(range(0, data.X.n_rows, data.X.n_rows // _SAMPLE_ROWS | 1))
    assert isinstance(sample, slice)
    codes = np.where(data.read_weights(sample) > 0, grouping.codes[sample].astype(np.int64), -1)
    order = np.argsort(codes, kind="stable")
    groups, first, count = np.unique(codes[order], return_index=True, return_counts=True)
    rows = order[(first + count // 2)[groups >= 0]] * sample.step
    return groups[groups >= 0], data.X.concatenate_columns(data.y).read(rows)


def _sum_log_weights(data: Dataset, grouping: Labels) -> Floats:
    """Return each group's sum of the logarithms of its weights."""
    totals = np.zeros(grouping.n_codes + 1)
    for rows in data.y.iter_blocks() if has_user_weights(data.weights) else ():
        weights = data.read_weights(rows)
        logs = np.log(np.where(weights > 0, weights, 1))
        totals += np.bincount(grouping.codes[rows].astype(np.intp) + 1, logs, len(totals))
    return totals[1:]
