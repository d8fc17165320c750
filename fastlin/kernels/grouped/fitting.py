"""Summing, merging and solving the moments of many ranges of rows.

Ranges are indices into `KernelDesign.order`. A `workspace` holds moments with a last axis of lanes;
the moments of one range are passed with a last axis of length one.
"""

import threading
from typing import NamedTuple

import numpy as np

from fastlin.kernels.grouped import deficiency, lane_fits, lanes
from fastlin.kernels.grouped.lane_fits import append_predictors, copy_results, solve_lanes
from fastlin.kernels.grouped.lanes import MOMENTS_INDEX, START, STOP, add_rows, merge_in_order
from fastlin.kernels.grouped.long_ranges import sum_long_ranges
from fastlin.kernels.runtime import jit
from fastlin.kernels.runtime.jit import Floats, Ints, Ints1, as_int64, kernel
from fastlin.kernels.runtime.packing import make_aligned_zeros
from fastlin.kernels.runtime.simd import LANES

_MIN_LONG_RANGE_ROWS = 64  # For shorter ranges, the sums across lanes cost more than is saved.


class Decay(NamedTuple):
    """The exponential decay of weights with age."""

    rate: float = 0.0
    """Half-lives per unit of time."""
    times: Floats = np.empty((0, 2))
    """The time at each index, as a high and a low part. If empty, the time is the index."""


class KernelDesign(NamedTuple):
    """The features, some targets and the weights, as the kernels read them."""

    layout: Ints
    """The address, row stride and dtype code of each column."""
    params: Floats
    """The `SCALE`, `EPSILON` and `PENALTY` of each column."""
    order: Ints
    """The row at each index. If empty, rows are read in storage order."""
    targets: Ints
    """Each target's index along the second axis of `out`."""
    fit_intercept: bool
    decay: Decay

    @property
    def n_features(self) -> int:
        """The number of features."""
        return len(self.layout) - len(self.targets) - 1

    @property
    def moments_shape(self) -> tuple[int, int, int]:
        """The shape that `kernels.moments.sums` describes."""
        return 2, self.n_features + 2, len(self.layout)

    @property
    def row_ns(self) -> float:
        """The approximate cost of adding one row to the moments, in nanoseconds."""
        return 5 + (self.n_features + 1) * (self.n_features + 2 * len(self.targets) - 1) / 6


def _allocate_lanes(design: KernelDesign, count: int) -> Floats:
    return make_aligned_zeros(count, *design.moments_shape, LANES)


def _allocate_indices() -> Ints:
    return np.empty(3 * LANES, np.int64)


def _allocate_solver_arrays(design: KernelDesign) -> tuple[Floats, Floats]:
    p, n_targets = design.n_features, len(design.targets)
    n_rows = deficiency.WORK_ROWS + lane_fits.count_float64_rows(p, n_targets)
    work = make_aligned_zeros(n_rows, p + 1, LANES)
    return work, make_aligned_zeros(*lane_fits.get_results_shape(p, n_targets))


def _allocate_predictors(design: KernelDesign, n_fits: int) -> Floats:
    """Return a buffer for `append_predictors`. Full-rank fits never touch its pages."""
    n_entries = lane_fits.count_predictor_entries(design.n_features)
    return np.empty((n_fits * len(design.targets), 1 + n_entries))


def _sort_by_length(ranges: Ints) -> Ints:
    """Sort short ranges by length, so that the lanes of a vector finish together."""
    lengths = (ranges[:, STOP] - ranges[:, START]).astype(np.uint16)
    return ranges[np.argsort(lengths, kind="stable")]


def sum_ranges(design: KernelDesign, ranges: Ints, moments: Floats) -> bool:
    """Write each range's moments to `moments[MOMENTS_INDEX]`. Return whether all rows are valid."""
    is_long = ranges[:, STOP] - ranges[:, START] >= _MIN_LONG_RANGE_ROWS
    if is_long.any() and not design.decay.rate:
        long = ranges[is_long]
        rejected = sum_long_ranges(design.layout, design.params, design.order, long, moments)
        ranges = np.concatenate([ranges[~is_long], rejected])
    indices = _allocate_indices()
    return not len(ranges) or _sum_ranges(
        design.layout, design.params, design.order, design.decay.times, design.decay.rate,
        _sort_by_length(ranges), _allocate_lanes(design, 2), indices, moments[..., None],
    )  # fmt: skip


@kernel
def _sum_ranges(
    layout: jit.Ints2,
    params: jit.Floats2,
    order: Ints1,
    times: jit.Floats2,
    rate: float,
    ranges: jit.Ints2,
    workspace: jit.Out5,
    indices: jit.OutInts1,
    moments: jit.Out5,
) -> bool:
    sums, point, is_valid = workspace[0], workspace[1], True
    forward = as_int64(1)
    for first in range(0, len(ranges), LANES):
        batch, max_length = ranges[first : first + LANES], 0
        lanes.zero_lanes(sums)
        for lane in range(len(batch)):
            max_length = max(max_length, batch[lane, STOP] - batch[lane, START])
        for step in range(max_length):
            for lane in range(LANES):
                is_active = lane < len(batch) and batch[lane, START] + step < batch[lane, STOP]
                indices[lane] = batch[lane, START] + step if is_active else -1
            is_valid &= add_rows(sums, point, layout, params, order, times, rate, indices, forward)
        for lane in range(len(batch)):
            lanes.copy_lane(moments[batch[lane, MOMENTS_INDEX]], 0, sums, lane)
    return is_valid


@kernel
def merge_by_index(parts: jit.Out4, indices: Ints1, rate: float, moments: jit.Out4) -> None:
    """Merge each `parts[k]` into `moments[indices[k]]`, overwriting `parts`."""
    for k in range(len(parts)):
        merge_in_order(moments[indices[k]], moments[indices[k]], parts[k], parts[k], rate)


def merge_ranges(parts: Floats, starts: Ints, stops: Ints, rate: float) -> Floats:
    """Return the merge of each `parts[start:stop]`, overwriting `parts`.

    `starts` and `stops` must be non-decreasing.
    """
    merged = np.zeros((len(starts), *parts.shape[1:]))
    _merge_ranges(parts, starts, stops, rate, np.zeros((2, *parts.shape[1:])), merged)
    return merged


@kernel
def _merge_ranges(
    parts: jit.Out4, starts: Ints1, stops: Ints1, rate: float, workspace: jit.Out4, merged: jit.Out4
) -> None:
    """Maintain the range as a two-stack queue.

    Each `parts[k]` before `pivot` is overwritten with the merge of `parts[k:pivot]`, and `back`
    holds the merge of `parts[pivot:end]`. So each part takes three merges, however long the ranges.
    """
    back, work = workspace[0], workspace[1]
    pivot = end = 0
    for k in range(len(starts)):
        start, stop = starts[k], stops[k]
        if start >= stop:
            continue
        if start >= pivot:
            for part in range(stop - 2, start - 1, -1):
                merge_in_order(parts[part], parts[part], parts[part + 1], work, rate)
            back[:] = 0.0
            pivot = end = stop
        for part in range(end, stop):
            merge_in_order(back, back, parts[part], work, rate)
        end = stop
        merge_in_order(merged[k], parts[start], back, work, rate)


def solve_moments(design: KernelDesign, moments: Floats, first_fit: int, out: Floats) -> Floats:
    """Write the fit of each `moments[k]` to `out[first_fit + k]`.

    Return the rows of `append_predictors`, whose indices are into the first two axes of `out`.
    """
    work, results = _allocate_solver_arrays(design)
    predictors, workspace = _allocate_predictors(design, len(moments)), _allocate_lanes(design, 2)
    n_predictors = _solve_moments(
        moments.reshape(len(moments), -1), design.params, design.targets, design.fit_intercept,
        first_fit, workspace, workspace[0].reshape(-1, LANES), work, results, out, predictors,
    )  # fmt: skip
    return predictors[:n_predictors].copy()


@kernel
def _solve_moments(
    moments: jit.Floats2,
    params: jit.Floats2,
    targets: Ints1,
    fit_intercept: bool,
    first_fit: int,
    workspace: jit.Out5,
    elements: jit.Out2,
    work: jit.Out3,
    results: jit.Out3,
    out: jit.Out3,
    predictors: jit.Out2,
) -> int:
    """`elements` is a flat view of `workspace[0]`, into which `moments` is transposed."""
    sums, backup, fits, count = workspace[0], workspace[1], out[first_fit:], 0
    for first in range(0, len(moments), LANES):
        for element in range(moments.shape[1]):
            for lane in range(LANES):
                elements[element, lane] = moments[min(first + lane, len(moments) - 1), element]
        is_deficient = solve_lanes(sums, params, fit_intercept, 1, False, backup, work, results)
        n_lanes = min(LANES, len(moments) - first)
        for lane in range(n_lanes):
            copy_results(results, lane, targets, fits[first + lane])
        for lane in range(n_lanes if is_deficient else 0):
            index = (first_fit + first + lane) * out.shape[1]
            count += append_predictors(results, lane, targets, index, predictors[count:])
    return count


class RunSolver(threading.local):
    """Fits rolling windows. Each thread reuses its workspace, which is slow to allocate."""

    def __init__(self, design: KernelDesign, window_starts: Ints, min_rows: int) -> None:
        self.design, self.window_starts, self.min_rows = design, window_starts, min_rows
        self.workspace = _allocate_lanes(design, 0)

    def solve(self, runs: Ints, overlaps: Floats, out: Floats) -> tuple[bool, Floats]:
        """Fit the windows that end in each run. Return if all rows are valid, and the predictors.

        All windows of a run contain the rows from the start of its last window to the start of the
        run, whose moments are `overlaps[MOMENTS_INDEX]`. Each window adds a prefix and a suffix of
        rows. Prefixes grow backwards and suffixes forwards, so no row is ever subtracted.
        """
        design, starts = self.design, self.window_starts
        n_prefixes = 1 + int((starts[runs[:, STOP] - 1] - starts[runs[:, START]]).max())
        if len(self.workspace) < 3 + n_prefixes:
            self.workspace = _allocate_lanes(design, 3 + n_prefixes)
        work, results = _allocate_solver_arrays(design)
        predictors = _allocate_predictors(design, int(runs[-1, STOP] - runs[0, START]))
        is_valid, n_predictors = _solve_runs(
            design.layout, design.params, design.order, design.decay.times, design.decay.rate,
            design.targets, design.fit_intercept, _sort_by_length(runs), overlaps[..., None],
            starts, self.min_rows, self.workspace, _allocate_indices(), work, results, out,
            predictors,
        )  # fmt: skip
        return is_valid, predictors[:n_predictors].copy()


@kernel
def _solve_runs(
    layout: jit.Ints2,
    params: jit.Floats2,
    order: Ints1,
    times: jit.Floats2,
    rate: float,
    targets: Ints1,
    fit_intercept: bool,
    runs: jit.Ints2,
    overlaps: jit.Out5,
    window_starts: Ints1,
    min_rows: int,
    workspace: jit.Out5,
    indices: jit.OutInts1,
    work: jit.Out3,
    results: jit.Out3,
    out: jit.Out3,
    predictors: jit.Out2,
) -> tuple[bool, int]:
    sums, point, window, prefixes = workspace[0], workspace[1], workspace[2], workspace[3:]
    is_valid, forward, count = True, as_int64(1), 0
    for first in range(0, len(runs), LANES):
        batch, max_length, max_depth = runs[first : first + LANES], 0, 0
        lanes.zero_lanes(sums)  # Holds the overlap, and then the suffix too.
        for lane in range(len(batch)):
            start, stop = batch[lane, START], batch[lane, STOP]
            max_length = max(max_length, stop - start)
            max_depth = max(max_depth, window_starts[stop - 1] - window_starts[start])
            if batch[lane, MOMENTS_INDEX] >= 0:
                lanes.copy_lane(sums, lane, overlaps[batch[lane, MOMENTS_INDEX]], 0)

        for depth in range(1, max_depth + 1):
            for lane in range(LANES):
                indices[lane] = window_starts[batch[min(lane, len(batch) - 1), STOP] - 1] - depth
            lanes.copy_lanes(prefixes[depth], prefixes[depth - 1])
            add_rows(prefixes[depth], point, layout, params, order, times, rate, indices, -forward)

        for step in range(max_length):
            depth, is_uniform = -1, True
            for lane in range(LANES):
                indices[lane] = -1
                if lane < len(batch) and batch[lane, START] + step < batch[lane, STOP]:
                    indices[lane] = batch[lane, START] + step
                    offset = window_starts[batch[lane, STOP] - 1] - window_starts[indices[lane]]
                    is_uniform &= depth < 0 or offset == depth
                    depth = offset
            prefix = prefixes[depth] if is_uniform else window
            for lane in range(0 if is_uniform else len(batch)):
                if indices[lane] >= 0:
                    offset = window_starts[batch[lane, STOP] - 1] - window_starts[indices[lane]]
                    lanes.copy_lane(window, lane, prefixes[offset], lane)
            is_valid &= add_rows(sums, point, layout, params, order, times, rate, indices, forward)
            if max_depth:
                merge_in_order(window, prefix, sums, point, rate)
            else:
                lanes.copy_lanes(window, sums)
            is_deficient = solve_lanes(
                window, params, fit_intercept, min_rows, rate > 0, point, work, results
            )
            for lane in range(LANES):
                if indices[lane] >= 0:
                    row = order[indices[lane]] if len(order) else indices[lane]
                    copy_results(results, lane, targets, out[row])
                    if is_deficient:
                        index, unused = row * out.shape[1], predictors[count:]
                        count += append_predictors(results, lane, targets, index, unused)
    return is_valid, count
