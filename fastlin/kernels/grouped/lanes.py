"""The moments of short ranges of rows, one in each lane of a SIMD vector.

The layout is that of `kernels.moments.sums`, with three more entries:

- `[p + SQUARES, q]` is the number of rows;
- `[0, q]` is the time of the newest row, as a high and a low part;
- `[p + SQUARES, 0]` is Σd and Σd², where `d = 2^(−rate · age)` multiplies a row's weight.

Ages are relative to the newest row in the same moments. So no weight grows, the newest never
underflows, and two sets of moments merge once the older has decayed by their time difference.
"""

import math
from typing import Any

from numba import types
from numba.extending import intrinsic

from fastlin.kernels.moments.sums import MEANS, SQUARES, add_weighted_row, merge_into
from fastlin.kernels.runtime import simd
from fastlin.kernels.runtime.double_double import (
    DoubleDouble,
    get_element,
    multiply,
    select,
    set_element,
)
from fastlin.kernels.runtime.jit import Floats, Ints, helper
from fastlin.kernels.runtime.packing import read_element
from fastlin.kernels.runtime.simd import LANES, Vector, broadcast, load, maximum, where_positive

SCALE, EPSILON, PENALTY = range(3)
"""The rows of `params`, which has a column for each feature, each target and the weights."""

START, STOP, MOMENTS_INDEX = range(3)
"""The columns of `ranges` and `runs`. `MOMENTS_INDEX` is -1 for a run with an empty overlap."""

_LINE_ELEMENTS = simd.CACHE_LINE // 8


@intrinsic
def _exp2(typing_context: Any, power: types.Type) -> simd.Definition:
    return power(power), lambda context, builder, _, args: simd.emit_call(builder, "exp2", args[0])


@helper
def get_row_count(sums: Floats) -> Vector:
    """Return the number of rows, without decay."""
    return get_element(sums, sums.shape[1] - 2 + SQUARES, sums.shape[2] - 1)[0]


@helper
def get_decay_sums(sums: Floats) -> DoubleDouble:
    """Return Σd and Σd²."""
    return get_element(sums, sums.shape[1] - 2 + SQUARES, 0)


@helper
def _decay_to_time(
    out: Floats, sums: Floats, time: DoubleDouble, mask: Vector, rate: float
) -> None:
    """Write `sums` to `out`, decayed to the later `time` in lanes where `mask` is positive."""
    p, q = sums.shape[1] - 2, sums.shape[2] - 1
    newest = get_element(sums, 0, q)
    age = maximum((time[0] - newest[0]) + (time[1] - newest[1]), 0.0)
    d = _exp2(where_positive(mask, -rate * age, 0.0))
    factor, (total, squares) = (d, d - d), get_decay_sums(sums)
    for i in range(p):
        for j in range(i, q):
            set_element(out, i, j, multiply(factor, get_element(sums, i, j)))
    for j in range(p, q):
        set_element(out, p + SQUARES, j, multiply(factor, get_element(sums, p + SQUARES, j)))
    for j in range(q):
        set_element(out, p + MEANS, j, get_element(sums, p + MEANS, j))
    set_element(out, p + MEANS, q, multiply(factor, get_element(sums, p + MEANS, q)))
    set_element(out, p + SQUARES, q, get_element(sums, p + SQUARES, q))
    set_element(out, p + SQUARES, 0, (d * total, d * d * squares))
    set_element(out, 0, q, select(mask, time, newest))


@helper
def _add_decay_sums(sums: Floats, added: DoubleDouble) -> None:
    total, squares = get_decay_sums(sums)
    set_element(sums, sums.shape[1] - 2 + SQUARES, 0, (total + added[0], squares + added[1]))


@helper
def _decay_row(
    sums: Floats, time: DoubleDouble, is_used: Vector, is_newest: bool, rate: float
) -> Vector:
    """Update the decay state for a new row, either the newest or the oldest. Return its d."""
    d = where_positive(is_used, 1.0, 0.0)
    if is_newest:
        _decay_to_time(sums, sums, time, is_used, rate)
    else:
        q = sums.shape[2] - 1
        newest = select(get_row_count(sums), get_element(sums, 0, q), time)
        set_element(sums, 0, q, newest)
        d = d * _exp2(-rate * maximum((newest[0] - time[0]) + (newest[1] - time[1]), 0.0))
    _add_decay_sums(sums, (d, d * d))
    return d


@helper
def merge_in_order(merged: Floats, older: Floats, newer: Floats, work: Floats, rate: float) -> None:
    """Call `merge_into`, with decay unless `rate` is zero. `merged` may alias `older`."""
    if rate:
        _decay_to_time(
            merged, older, get_element(newer, 0, newer.shape[2] - 1), get_row_count(newer), rate
        )
        _add_decay_sums(merged, get_decay_sums(newer))
    merge_into(merged, merged if rate else older, newer, work)


@helper
def zero_lanes(sums: Floats) -> None:
    """Set the moments in all lanes to zero."""
    for i in range(sums.shape[1]):
        for j in range(sums.shape[2]):
            set_element(sums, i, j, (broadcast(0.0), broadcast(0.0)))


@helper
def copy_lanes(target: Floats, source: Floats) -> None:
    """Copy the moments in all lanes."""
    for i in range(target.shape[1]):
        for j in range(i if i < target.shape[1] - 2 else 0, target.shape[2]):
            set_element(target, i, j, get_element(source, i, j))


@helper
def copy_lane(target: Floats, lane: int, source: Floats, source_lane: int) -> None:
    """Copy the moments in one lane. Moments without lanes need a last axis of length one."""
    for i in range(target.shape[1]):
        for j in range(i if i < target.shape[1] - 2 else 0, target.shape[2]):
            target[0, i, j, lane] = source[0, i, j, source_lane]
            target[1, i, j, lane] = source[1, i, j, source_lane]


@helper
def _gather_times(times: Floats, indices: Ints, workspace: Floats) -> DoubleDouble:
    for lane in range(LANES):
        index = max(indices[lane], 0)
        workspace[0, 0, 0, lane] = times[index, 0] if len(times) else index
        workspace[1, 0, 0, lane] = times[index, 1] if len(times) else 0.0
    return get_element(workspace, 0, 0)


@helper
def add_rows(
    sums: Floats,
    point: Floats,
    layout: Ints,
    params: Floats,
    order: Ints,
    times: Floats,
    rate: float,
    indices: Ints,
    step: int,
) -> bool:
    """Add row `order[indices[lane]]` to each lane, unless the index is negative or it has a NaN.

    `layout`, `params` and `order` are those of a `KernelDesign`, and `times` and `rate` those of a
    `Decay`. `indices` has a length of three vectors. `step` is 1 if the rows follow those in
    `sums`, and -1 if they precede them. Return whether no row has an infinite value or a negative
    weight.
    """
    n_features, n_columns = sums.shape[1] - 2, sums.shape[2] - 1
    means = n_features + MEANS
    values = point[0, means]
    rows, upcoming = indices[LANES:], indices[2 * LANES :]
    for lane in range(LANES):
        rows[lane] = max(indices[lane], 0)
        upcoming[lane] = rows[lane] + _LINE_ELEMENTS * step
        if len(order):
            upcoming[lane] = order[min(max(rows[lane] + 4 * step, 0), len(order) - 1)]
            rows[lane] = order[rows[lane]]
    # Prefetch even in row order: each lane of each column is a separate stream of addresses, too
    # many for the hardware prefetcher.
    should_prefetch = len(order) > 0 or rows[0] % _LINE_ELEMENTS == 0
    for j in range(n_columns + 1):
        address, stride, code = layout[j, 0], layout[j, 1], layout[j, 2]
        for lane in range(LANES if should_prefetch and stride else 0):
            simd.prefetch(address + upcoming[lane] * stride)
        for lane in range(LANES):
            value = read_element(address + rows[lane] * stride, code)
            values[j, lane] = value if indices[lane] >= 0 else 0.0

    weight = load(values, (n_columns, 0))
    max_abs, nan_flag = where_positive(-weight, math.inf, abs(weight)), broadcast(0.0)
    for j in range(n_columns + 1):
        column = load(values, (j, 0))
        max_abs, nan_flag = (
            maximum(abs(column), maximum(max_abs, 0.0)),
            nan_flag + (column - column),
        )
        set_element(point, means, j, (column * params[SCALE, j], broadcast(0.0)))
    weight = where_positive(nan_flag + 1.0, weight * params[SCALE, n_columns], 0.0)
    count = get_row_count(sums) + where_positive(weight, 1.0, 0.0)
    if rate:
        time = _gather_times(times, indices, point)
        weight = weight * _decay_row(sums, time, weight, step > 0, rate)
    set_element(point, means, n_columns, (weight, broadcast(0.0)))
    set_element(sums, n_features + SQUARES, n_columns, (count, broadcast(0.0)))
    add_weighted_row(sums, point, point)
    return bool(simd.is_zero(max_abs - max_abs))
