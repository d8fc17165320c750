"""The moments of long ranges of rows, gathered so that SIMD vectors run along the rows.

That takes a third of the operations of adding rows one by one. A range is rejected, and left to the
caller, if its sums would be less precise this way or if it has an invalid row.

A `block` has a row of ones (zeros for excluded rows), a row for each column of `[X y]`, one for the
weights, and padding rows for a partial tile.
"""

import math

import numpy as np

from fastlin.kernels.grouped.lanes import MOMENTS_INDEX, SCALE, START, STOP
from fastlin.kernels.moments.sums import MEANS, SQUARES
from fastlin.kernels.runtime import jit, simd
from fastlin.kernels.runtime.double_double import (
    DoubleDouble,
    add,
    divide,
    get_element,
    multiply,
    negate,
    set_element,
)
from fastlin.kernels.runtime.jit import Floats, Ints, as_int64, helper, kernel
from fastlin.kernels.runtime.packing import make_aligned_zeros, pad_to_lanes, read_element
from fastlin.kernels.runtime.simd import LANES, Vector, broadcast, fma, load, store, where_positive

_TILE = 4  # Independent sums per loop, to hide the latency of an FMA.
_MAX_CANCELLATION = 256  # Squares that centring shrinks by at most this meet `SUM_PRECISION`.
_MAX_SQUARES = 1e250  # Squares above this, or below its reciprocal, could lose their low parts.
_SHIFT, _NORM = range(2)  # The rows of `stats`, which has an entry for each row of the block.


def sum_long_ranges(
    layout: Ints, params: Floats, order: Ints, ranges: Ints, moments: Floats
) -> Ints:
    """Write each range's moments to `moments[MOMENTS_INDEX]`. Return the rejected ranges."""
    max_length = int((ranges[:, STOP] - ranges[:, START]).max())
    # One vector of padding keeps the rows from mapping to the same cache sets.
    block = make_aligned_zeros(len(layout) + _TILE, pad_to_lanes(max_length) + LANES)
    stats, is_accepted = np.zeros((2, len(block))), np.empty(len(ranges), np.int64)
    products = np.empty((2, len(block), len(block)))
    _sum_long_ranges(layout, params, order, ranges, block, stats, products, moments, is_accepted)
    return ranges[is_accepted == 0]


@kernel
def _sum_long_ranges(
    layout: jit.Ints2,
    params: jit.Floats2,
    order: jit.Ints1,
    ranges: jit.Ints2,
    block: jit.Out2,
    stats: jit.Out2,
    products: jit.Out3,
    moments: jit.Out4,
    is_accepted: jit.OutInts1,
) -> None:
    weights, prefetch_row = block[len(layout)], 0
    is_weighted = layout[-1, 1] != 0 or read_element(layout[-1, 0], layout[-1, 2]) != 1
    for k in range(len(ranges)):
        start, stop = ranges[k, START], ranges[k, STOP]
        width = (stop - start + LANES - 1) // LANES * LANES
        for j in range(len(layout)):
            _gather_rows(layout[j], params[SCALE, j], order, start, stop, block[1 + j, :width])
        count, total, is_valid = _mask_weights(block, len(layout), width)
        stats[_NORM, 0] = math.sqrt(total)
        is_valid &= 1 / _MAX_SQUARES < total < _MAX_SQUARES
        # Ranges are sorted by first row, so later ones mostly read higher addresses.
        prefetch_row = max(prefetch_row + width, order[stop - 1] if len(order) else stop)
        for j in range(len(layout) - 1):
            upcoming = layout[j, 0] + prefetch_row * layout[j, 1], layout[j, 1]
            is_valid &= _shift_column(block, 1 + j, weights, width, upcoming, stats)
        sums = moments[ranges[k, MOMENTS_INDEX]]
        if is_weighted:
            _sum_products(block, sums.shape[1] - 2, weights, width, stats[_NORM], products)
        else:
            _sum_products(block, sums.shape[1] - 2, None, width, stats[_NORM], products)
        is_accepted[k] = is_valid and _centre_products(products, stats[_SHIFT], sums)
        set_element(sums, sums.shape[1] - 2 + SQUARES, sums.shape[2] - 1, (count, 0.0))


@helper
def _gather_rows(
    column: Ints, scale: float, order: Ints, start: int, stop: int, out: Floats
) -> None:
    address, stride, code = column[0], column[1], column[2]
    if len(order) and stride:
        rows = order[start:stop]
        for k in range(len(rows)):
            out[k] = read_element(address + rows[k] * stride, code) * scale
    elif stride:
        for k in range(stop - start):
            out[k] = read_element(address + (start + k) * stride, code) * scale
    else:
        value = read_element(address, code) * scale
        for k in range(stop - start):
            out[k] = value
    for k in range(stop - start, len(out)):
        out[k] = 0.0


@helper
def _mask_weights(block: Floats, weights: int, width: int) -> tuple[float, float, bool]:
    """Zero the weights of rows with NaN. Return the row count, total weight and validity."""
    count = total = max_abs = broadcast(0.0)
    for k in range(0, width, LANES):
        weight = load(block, (weights, k))
        row_max, nan_flag = where_positive(-weight, math.inf, 0.0), broadcast(0.0)
        for j in range(1, weights + 1):
            value = load(block, (j, k))
            row_max, nan_flag = simd.maximum(abs(value), row_max), nan_flag + (value - value)
        weight = where_positive(nan_flag + 1.0, weight, 0.0)
        store(block, (weights, k), weight)
        is_used = where_positive(weight, 1.0, 0.0)
        store(block, (0, k), is_used)
        count, total, max_abs = count + is_used, total + weight, simd.maximum(row_max, max_abs)
    return simd.lane_sum(count), simd.lane_sum(total), simd.lane_max(max_abs) < math.inf


@helper
def _shift_column(
    block: Floats, j: int, weights: Floats, width: int, upcoming: tuple[int, int], stats: Floats
) -> bool:
    """Shift column j towards zero if that is exact. Return whether its squares are in range.

    Also prefetch `width` elements from the address and stride in `upcoming`.
    """
    highest, negated_lowest = broadcast(-math.inf), broadcast(-math.inf)
    for k in range(0, width, LANES):
        value = where_positive(load(weights, k), load(block, (j, k)), math.nan)
        highest, negated_lowest = simd.maximum(value, highest), simd.maximum(-value, negated_lowest)
    low, high = -simd.lane_max(negated_lowest), simd.lane_max(highest)
    # Numbers within a factor of two have an exact difference (Sterbenz).
    shift = low if high <= 2 * low or low >= 2 * high else 0.0
    squares = broadcast(0.0)
    for k in range(0, width, LANES):
        simd.prefetch(upcoming[0] + (k + j % LANES) * upcoming[1])
        weight = load(weights, k)
        value = where_positive(weight, load(block, (j, k)) - shift, 0.0)
        store(block, (j, k), value)
        squares += weight * value * value
    total = simd.lane_sum(squares)
    stats[_SHIFT, j], stats[_NORM, j] = shift, math.sqrt(total)
    return bool(1 / _MAX_SQUARES < total < _MAX_SQUARES or low == high == shift)


@helper
def _add_product(
    total: DoubleDouble, left: DoubleDouble, right: Vector, weights: Floats | None
) -> DoubleDouble:
    """Add `left * right` to a sum that starts so large that changes to its high part are exact."""
    high = fma(left[0], right, total[0])
    error = fma(left[0], right, total[0] - high)
    if weights is not None:  # Resolved at compile time. Only a weight gives `left` a low part.
        error = fma(left[1], right, error)
    return high, total[1] + error


@helper
def _sum_tile(
    block: Floats, i: int, j: int, weights: Floats | None, width: int, norms: Floats, out: Floats
) -> None:
    """Write the products of row `i` with the `_TILE` rows from `j` on."""
    bound, zero = 4 * norms[i], broadcast(0.0)
    a, b = (broadcast(bound * norms[j]), zero), (broadcast(bound * norms[j + 1]), zero)
    c, d = (broadcast(bound * norms[j + 2]), zero), (broadcast(bound * norms[j + 3]), zero)
    for offset in range(0, width, LANES):
        left = load(block, (i, offset)), zero
        if weights is not None:
            high = load(weights, offset) * left[0]
            left = high, fma(load(weights, offset), left[0], -high)
        a = _add_product(a, left, load(block, (j, offset)), weights)
        b = _add_product(b, left, load(block, (j + 1, offset)), weights)
        c = _add_product(c, left, load(block, (j + 2, offset)), weights)
        d = _add_product(d, left, load(block, (j + 3, offset)), weights)
    for k, (high, error) in enumerate((a, b, c, d)):
        total = simd.lane_sum(high - bound * norms[j + k])
        set_element(out, i, j + k, add((total, 0.0), (simd.lane_sum(error), 0.0)))


@helper
def _sum_products(
    block: Floats, p: int, weights: Floats | None, width: int, norms: Floats, out: Floats
) -> None:
    """Write the upper triangle of the block's products, except those of two different targets."""
    n_rows = len(block) - _TILE
    # Align the tiles with the last row. The partly wasted tile is then the first, which is
    # multiplied by the fewest rows.
    for stop in range(n_rows, 0, -_TILE):
        first = max(stop - _TILE, 0)  # These rows stay in the level-1 cache.
        for i in range(stop):
            if i <= p or i >= first:
                _sum_tile(block, i, first, weights, width, norms, out)


@helper
def _centre_products(products: Floats, shifts: Floats, sums: Floats) -> bool:
    """Write the moments, except the row count. Return whether they are precise after centring."""
    p, q = sums.shape[1] - 2, sums.shape[2] - 1
    ones, means, is_precise = as_int64(0), p + MEANS, True
    weight = get_element(products, ones, ones)
    set_element(sums, means, q, weight)
    for j in range(q):
        set_element(sums, means, j, divide(get_element(products, ones, 1 + j), weight))
    for i in range(q):
        row, stop = (i, q) if i < p else (p + SQUARES, i + 1)
        total = negate(get_element(products, ones, 1 + i))
        for j in range(i, stop):
            centring = multiply(total, get_element(sums, means, j))
            set_element(sums, row, j, add(get_element(products, 1 + i, 1 + j), centring))
        is_precise &= products[0, 1 + i, 1 + i] <= _MAX_CANCELLATION * sums[0, row, i]
        set_element(sums, means, i, add(get_element(sums, means, i), (shifts[1 + i], 0.0)))
    return is_precise
