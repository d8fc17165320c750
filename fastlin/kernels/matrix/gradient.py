"""The gradient `Zᵀ W (Z @ model - offset)`, computed from users' arrays without a copy.

Rows are read once from memory for their residuals, and once more from the cache.
Each segment is read along the axis with the smaller stride.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fastlin.kernels.runtime import packing, simd
from fastlin.kernels.runtime.jit import Floats, Ints, Ints1, Ints2, Out1, Out2, helper, kernel
from fastlin.kernels.runtime.packing import DTYPE_CODE, ITEM_SIZE, ROW_STRIDE, WIDTH, Span
from fastlin.kernels.runtime.simd import LANES, lane_sum, load, muladd, store
from fastlin.kernels.runtime.sparse import N_COLUMNS, add_matvec, add_transpose_matvec

Line = tuple[int, int, int, int]
"""The address, stride, item size and dtype code of a row or a column."""
Tuple4 = tuple[Any, Any, Any, Any]

_FLOAT64 = packing.DTYPE_CODES[np.dtype(np.float64)]
_MIN_SWEEP_WIDTH = 1024  # Contiguous rows with this many elements or more use `_sweep_lines`.
_SWEEP_ROWS = 1024


@helper
def _mask_nan(element: Any, factor: Any, is_masked: bool) -> Any:
    """Return `element`. If `is_masked`, return zero where `factor` is zero, to skip NaN."""
    return simd.where_positive(abs(factor), element, 0.0) if is_masked else element


@helper
def _dot_line(line: Line, values: Floats, is_masked: bool) -> float:
    address, stride, size, code = line
    n_done = len(values) & -(2 * LANES) if stride == size else 0
    even = odd = simd.broadcast(0.0)
    for k in range(0, n_done, 2 * LANES):
        a, b = load(values, k), load(values, k + LANES)
        x = packing.read_vector(address + k * size, code)
        even = muladd(_mask_nan(x, a, is_masked), a, even)
        x = packing.read_vector(address + (k + LANES) * size, code)
        odd = muladd(_mask_nan(x, b, is_masked), b, odd)
    total: float = lane_sum(even + odd)
    for k in range(n_done, len(values)):
        if not is_masked or values[k] != 0:
            total += packing.read_element(address + k * stride, code) * values[k]
    return total


@helper
def _add_multiple(line: Line, factor: float, totals: Floats, prefetch_address: int) -> None:
    address, stride, size, code = line
    n_done = len(totals) & -LANES if stride == size else 0
    for k in range(0, n_done, LANES):
        simd.prefetch(prefetch_address + k * size)
        x = packing.read_vector(address + k * size, code)
        store(totals, k, muladd(x, factor, load(totals, k)))
    for k in range(n_done, len(totals)):
        totals[k] += packing.read_element(address + k * stride, code) * factor


@helper
def _add_dense_matvec(
    segments: Ints,
    first: int,
    row_values: Floats,
    col_values: Floats,
    transpose: bool,
    is_masked: bool,
) -> None:
    """Add `Z @ col_values` to `row_values`. With `transpose`, swap the two and use Zᵀ."""
    column = 0
    for s in range(len(segments)):
        row_stride, col_stride = segments[s, ROW_STRIDE], segments[s, packing.COLUMN_STRIDE]
        width, size, code = segments[s, WIDTH], segments[s, ITEM_SIZE], segments[s, DTYPE_CODE]
        origin = segments[s, packing.ADDRESS] + first * row_stride
        inner, outer = col_values[column : column + width], row_values
        stride, pitch, is_dot = col_stride, row_stride, not transpose
        if width == 1 or abs(row_stride) < abs(col_stride):
            inner, outer, stride, pitch, is_dot = outer, inner, row_stride, col_stride, transpose
        for k in range(len(outer)):
            line = origin + k * pitch, stride, size, code
            if is_dot:
                outer[k] += _dot_line(line, inner, is_masked)
            elif not is_masked or outer[k] != 0:
                prefetch_address = line[0] + (len(outer) if transpose else 1) * pitch
                _add_multiple(line, outer[k], inner, prefetch_address)
        column += width


@helper
def _sweep_lines(
    line: Line,
    pitch: int,
    vector: Floats,
    factors: Floats,
    steps: Floats,
    products: Floats,
    out: Floats,
) -> None:
    """Compute `products = L @ vector`, `steps += factors * products` and `out += steps @ L`.

    The rows of L are lines `pitch` bytes apart. While four lines are loaded from memory for
    `products`, the previous four are added to `out` from the cache, so memory is never idle.
    """
    address, stride, size, code = line
    last, n_done = len(steps) - 1, len(vector) & -LANES if stride == size else 0
    old = address, address, address, address
    a = b = c = d = 0.0
    for first in range(0, len(steps) + 4, 4):
        new = (
            address + min(first, last) * pitch,
            address + min(first + 1, last) * pitch,
            address + min(first + 2, last) * pitch,
            address + min(first + 3, last) * pitch,
        )
        old_steps = a, b, c, d
        if code == _FLOAT64:  # With the dtype known, more loads are in flight at once.
            sums = _sweep_vectors(new, old, old_steps, 8, _FLOAT64, vector[:n_done], out)
        else:
            sums = _sweep_vectors(new, old, old_steps, size, code, vector[:n_done], out)
        for i in range(4):
            product = sums[i]
            for k in range(n_done, len(vector)):
                product += packing.read_element(new[i] + k * stride, code) * vector[k]
                out[k] += packing.read_element(old[i] + k * stride, code) * old_steps[i]
            j, step = first + i, 0.0
            if j <= last:
                products[j] = product
                step = steps[j] = steps[j] + factors[j] * product
            a, b, c, d = b, c, d, step
        old = new


@helper
def _sweep_vectors(
    new: Tuple4, old: Tuple4, steps: Tuple4, size: int, code: int, vector: Floats, out: Floats
) -> Tuple4:
    p = q = r = s = simd.broadcast(0.0)
    for k in range(0, len(vector), LANES):
        offset, values = k * size, load(vector, k)
        p = muladd(packing.read_vector(new[0] + offset, code), values, p)
        q = muladd(packing.read_vector(new[1] + offset, code), values, q)
        r = muladd(packing.read_vector(new[2] + offset, code), values, r)
        s = muladd(packing.read_vector(new[3] + offset, code), values, s)
        total = muladd(packing.read_vector(old[0] + offset, code), steps[0], load(out, k))
        total = muladd(packing.read_vector(old[1] + offset, code), steps[1], total)
        total = muladd(packing.read_vector(old[2] + offset, code), steps[2], total)
        store(out, k, muladd(packing.read_vector(old[3] + offset, code), steps[3], total))
    return lane_sum(p), lane_sum(q), lane_sum(r), lane_sum(s)


def sum_gradient(
    spans: Iterable[Span],
    csr: Ints,
    is_weighted: bool,
    model: Floats,
    offset: float,
    block_rows: int,
    has_missing: bool,
) -> Floats:
    """Return `Zᵀ W (Z @ model - offset)`, with a last entry for a column of ones.

    Z is the sparse columns that `csr` describes, then the dense ones. Any weights are the last
    segment. Blocks have `block_rows` rows. With `has_missing`, dense rows of zero weight
    may hold NaN or infinity.
    """
    workspace = np.empty((3, max(block_rows, _SWEEP_ROWS)))
    totals = packing.make_aligned_zeros(len(model) + 1)
    if not csr[N_COLUMNS]:
        model = _copy_aligned(model)
    arguments = csr, is_weighted, model, offset, block_rows, has_missing, workspace, totals
    for span in spans:
        _add_gradient(*(span + arguments))
    return totals


def sum_squared_errors(
    spans: Iterable[Span],
    csr: Ints,
    is_weighted: bool,
    model: Floats,
    offset: float,
    block_rows: int,
    has_missing: bool,
) -> float:
    """Return the weighted sum of the squares of `Z @ model - offset`."""
    workspace, no_totals = np.empty((3, max(block_rows, _SWEEP_ROWS))), np.empty(0)
    arguments = csr, is_weighted, model, offset, block_rows, has_missing, workspace, no_totals
    return sum(_add_gradient(*(span + arguments)) for span in spans)


def sweep_columns(
    segments: Ints, columns: range, vector: Floats, factors: Floats, steps: Floats, products: Floats
) -> Floats:
    """Take a step on `columns` in one pass, and return the change in the residuals, `Z @ steps`.

    It sets `products = Zᵀ @ vector` and `steps += factors * products`.
    """
    change, vector = packing.make_aligned_zeros(len(vector)), _copy_aligned(vector)
    _sweep_columns(segments, columns.start, columns.stop, vector, factors, steps, products, change)
    return change


def _copy_aligned(values: Floats) -> Floats:
    copy = packing.make_aligned_zeros(len(values))
    copy[:] = values
    return copy


@kernel
def _sweep_columns(
    segments: Ints2,
    start: int,
    stop: int,
    vector: Out1,
    factors: Out1,
    steps: Out1,
    products: Out1,
    out: Out1,
) -> None:
    first = 0
    for s in range(len(segments)):
        low, high = max(start, first), min(stop, first + segments[s, WIDTH])
        if low < high:
            pitch = segments[s, packing.COLUMN_STRIDE]
            address = segments[s, packing.ADDRESS] + (low - first) * pitch
            line = address, segments[s, ROW_STRIDE], segments[s, ITEM_SIZE], segments[s, DTYPE_CODE]
            part = slice(low, high)
            _sweep_lines(line, pitch, vector, factors[part], steps[part], products[part], out)
        first += segments[s, WIDTH]


@kernel
def _add_gradient(
    segments: Ints2,
    start: int,
    stop: int,
    csr: Ints1,
    is_weighted: bool,
    model: Out1,
    offset: float,
    block_rows: int,
    has_missing: bool,
    workspace: Out2,
    totals: Out1,
) -> float:
    """Add the gradient to `totals`, or if that is empty, return the squared error."""
    n_sparse, squares = csr[N_COLUMNS], 0.0
    width, size, row_stride = segments[0, WIDTH], segments[0, ITEM_SIZE], segments[0, ROW_STRIDE]
    is_wide = width >= _MIN_SWEEP_WIDTH and segments[0, packing.COLUMN_STRIDE] == size
    is_swept = is_wide and len(totals) > 0 and not (n_sparse or has_missing)
    n_leading, block_rows = (width, _SWEEP_ROWS) if is_swept else (n_sparse, block_rows)
    others = segments[int(is_swept) : len(segments) - is_weighted]
    for first in range(start, stop, block_rows):
        n = min(block_rows, stop - first)
        residuals, weights, products = workspace[0, :n], workspace[1, :n], workspace[2, :n]
        for i in range(n):
            residuals[i], weights[i] = -offset, 1.0
        if n_sparse:
            add_matvec(csr, first, model, residuals)
        _add_dense_matvec(others, first, residuals, model[n_leading:], False, False)
        for i in range(n):
            if is_weighted:
                address = segments[-1, packing.ADDRESS] + (first + i) * segments[-1, ROW_STRIDE]
                weights[i] = packing.read_element(address, segments[-1, DTYPE_CODE])
            residual = residuals[i] if weights[i] else 0.0
            residuals[i] = weights[i] * residual
            squares += residuals[i] * residual
        if not len(totals):
            continue
        if is_swept:
            address = segments[0, packing.ADDRESS] + first * row_stride
            line = address, size, size, segments[0, DTYPE_CODE]
            _sweep_lines(line, row_stride, model[:width], weights, residuals, products, totals)
        total = 0.0
        for i in range(n):
            total += residuals[i]
        totals[-1] += total
        _add_dense_matvec(others, first, residuals, totals[n_leading:], True, has_missing)
        if n_sparse:
            add_transpose_matvec(csr, first, residuals, totals)
    return squares
