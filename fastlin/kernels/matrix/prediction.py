"""Linear combinations of columns."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fastlin.kernels.runtime import jit, packing, simd
from fastlin.kernels.runtime.jit import Floats, Ints, helper, kernel
from fastlin.kernels.runtime.packing import (
    ADDRESS,
    COLUMN_STRIDE,
    ITEM_SIZE,
    ROW_STRIDE,
    WIDTH,
    Span,
)
from fastlin.kernels.runtime.simd import LANES, lane_sum, load, muladd, store

_PACKED_ELEMENTS = 4096  # A packed block this size stays in the L1 cache.
_BLOCK_ROWS = 16384  # Their predictions stay in the L2 cache while columns are added.
_MIN_STRIDED_WIDTH = 8  # From this width, a strided row is best read one element at a time.
_N_STREAMS = 4  # Rows or columns that are read concurrently.
_PREFETCH_BYTES = 2048


def combine_columns(spans: Iterable[Span], coef: Floats, intercept: Floats, out: Floats) -> bool:
    """Write `coef @ row + intercept` to `out[:, row]`, and return whether all are finite.

    Each element is used only once per target, so rows are packed only if their layout requires it.
    Each layout has its own kernel, since a test of the stride in the inner loop costs up to 80%.
    """
    n_features, is_finite = coef.shape[1], True
    for segments, start, stop in spans:
        layouts = segments.tolist()
        first = layouts[0]
        if all(layout[ROW_STRIDE] == layout[ITEM_SIZE] for layout in layouts):
            columns = np.empty((n_features, 3), np.int64)
            is_finite &= _combine_by_columns(segments, start, stop, coef, intercept, columns, out)
        elif first[WIDTH] == n_features >= LANES and first[COLUMN_STRIDE] == first[ITEM_SIZE]:
            tail_coef = coef[:, -LANES:].copy()
            tail_coef[:, : -n_features % LANES] = 0
            is_finite &= _combine_by_rows(segments[0], start, stop, coef, tail_coef, intercept, out)
        elif first[WIDTH] == n_features >= _MIN_STRIDED_WIDTH and _is_row_major(first):
            is_finite &= _combine_strided_rows(segments[0], start, stop, coef, intercept, out)
        else:
            n_rows = min(packing.BLOCK_ROWS - 1, out.shape[1], _PACKED_ELEMENTS // n_features)
            workspace = packing.make_workspace(n_features + 1, (n_rows // LANES + 1) * LANES)
            is_finite &= _combine_packed(segments, start, stop, coef, intercept, workspace, out)
    return is_finite


def _is_row_major(layout: list[int]) -> bool:
    return abs(layout[COLUMN_STRIDE]) < abs(layout[ROW_STRIDE])


@kernel
def _combine_by_rows(
    segment: jit.Ints1,
    start: int,
    stop: int,
    coef: jit.Floats2,
    tail_coef: jit.Floats2,
    intercept: jit.Floats1,
    out: jit.Out2,
) -> bool:
    """Take a row from each quarter of the span at a time, as memory is fastest in a few streams.

    A row's last vector may overlap the one before, so its coefficients are given as `tail_coef`.
    """
    origin, stride = segment[ADDRESS], segment[ROW_STRIDE]
    size, code = segment[ITEM_SIZE], segment[packing.DTYPE_CODE]
    nan_flag, quarter, last = 0.0, (stop - start) // _N_STREAMS, coef.shape[1] - LANES
    for i in range(start, stop - 3 * quarter):  # Quarters overlap if rows are left over.
        rows = i, i + quarter, i + 2 * quarter, i + 3 * quarter
        first, offset = origin + i * stride, quarter * stride
        addresses = first, first + offset, first + 2 * offset, first + 3 * offset
        for target in range(len(coef)):
            factors = load(tail_coef, (target, 0))
            a, b, c, d = _read_rows(addresses, last * size, code)
            a, b, c, d = a * factors, b * factors, c * factors, d * factors
            for j in range(0, last, LANES):
                factors = load(coef, (target, j))
                values = _read_rows(addresses, j * size, code)
                a, b = muladd(values[0], factors, a), muladd(values[1], factors, b)
                c, d = muladd(values[2], factors, c), muladd(values[3], factors, d)
            totals = lane_sum(a), lane_sum(b), lane_sum(c), lane_sum(d)
            for k in range(_N_STREAMS):
                out[target, np.uintp(rows[k])] = value = totals[k] + intercept[target]
                nan_flag += value - value
    return nan_flag == 0


@helper
def _read_rows(addresses: tuple[int, ...], offset: int, code: int) -> Any:
    """Read a vector from each of four rows, `offset` bytes from their starts."""
    for address in addresses:
        simd.prefetch_l1(address + offset + _PREFETCH_BYTES)
    return packing.read_vectors(addresses, offset, code)


@kernel
def _combine_strided_rows(
    segment: jit.Ints1,
    start: int,
    stop: int,
    coef: jit.Floats2,
    intercept: jit.Floats1,
    out: jit.Out2,
) -> bool:
    step, code, n_features = segment[COLUMN_STRIDE], segment[packing.DTYPE_CODE], coef.shape[1]
    nan_flag = 0.0
    for i in range(start, stop):
        for target in range(len(coef)):
            address, factors = segment[ADDRESS] + i * segment[ROW_STRIDE], coef[target]
            a = b = c = d = 0.0
            for j in range(0, n_features - 3, 4):
                simd.prefetch(address + _PREFETCH_BYTES)
                a = muladd(packing.read_element(address, code), factors[j], a)
                b = muladd(packing.read_element(address + step, code), factors[j + 1], b)
                c = muladd(packing.read_element(address + 2 * step, code), factors[j + 2], c)
                d = muladd(packing.read_element(address + 3 * step, code), factors[j + 3], d)
                address += 4 * step
            for j in range(n_features - n_features % 4, n_features):
                a = muladd(packing.read_element(address, code), factors[j], a)
                address += step
            out[target, i] = value = (a + b) + (c + d) + intercept[target]
            nan_flag += value - value
    return nan_flag == 0


@kernel
def _combine_by_columns(
    segments: jit.Ints2,
    start: int,
    stop: int,
    coef: jit.Floats2,
    intercept: jit.Floats1,
    columns: jit.OutInts2,
    out: jit.Out2,
) -> bool:
    n_features = 0
    for s in range(len(segments)):
        for j in range(segments[s, WIDTH]):
            columns[n_features, 0] = segments[s, ADDRESS] + j * segments[s, COLUMN_STRIDE]
            columns[n_features, 1] = segments[s, ITEM_SIZE]
            columns[n_features, 2] = segments[s, packing.DTYPE_CODE]
            n_features += 1
    nan_flag, vector_stop = simd.broadcast(0.0), stop - (stop - start) % LANES
    for first in range(start, vector_stop, _BLOCK_ROWS):
        for target in range(len(coef)):
            base, factors = simd.broadcast(intercept[target]), coef[target]
            for left in range(0, n_features, _N_STREAMS):
                a, b = _get_term(columns, factors, left), _get_term(columns, factors, left + 1)
                c, d = _get_term(columns, factors, left + 2), _get_term(columns, factors, left + 3)
                for i in range(first, min(first + _BLOCK_ROWS, vector_stop), LANES):
                    total = load(out, (target, i)) if left else base
                    total = _add_term(b, i, _add_term(a, i, total))
                    total = _add_term(d, i, _add_term(c, i, total))
                    store(out, (target, i), total)
                    nan_flag += total - total
    for i in range(vector_stop, stop):
        for target in range(len(coef)):
            value = intercept[target]
            for j in range(n_features):
                address, size, code, factor = _get_term(columns, coef[target], j)
                value = muladd(packing.read_element(address + i * size, code), factor, value)
            out[target, i] = value
            nan_flag += value - value
    return bool(lane_sum(nan_flag) == 0)


_Term = tuple[int, int, int, float]


@helper
def _get_term(columns: Ints, factors: Floats, j: int) -> _Term:
    """Return a column's address, item size, dtype code and factor (0 past the last)."""
    k = min(j, len(factors) - 1)
    return columns[k, 0], columns[k, 1], columns[k, 2], factors[k] * (j == k)


@helper
def _add_term(term: _Term, row: int, total: simd.Vector) -> simd.Vector:
    address, size, code, factor = term
    return muladd(packing.read_vector(address + row * size, code), factor, total)


@kernel
def _combine_packed(
    segments: jit.Ints2,
    start: int,
    stop: int,
    coef: jit.Floats2,
    intercept: jit.Floats1,
    workspace: jit.Out2,
    out: jit.Out2,
) -> bool:
    block = packing.align_block(workspace)
    block_rows, n_features = block.shape[1] - packing.PADDING_ROWS, coef.shape[1]
    nan_flag = simd.broadcast(0.0)
    for first in range(start, stop, block_rows):
        n_rows = min(block_rows, stop - first)
        packing.pack_rows(segments, first, n_rows, stop, None, block, 2 * block_rows)
        for target in range(len(coef)):
            for i in range(0, n_rows, LANES):
                even, odd = simd.broadcast(0.0), simd.broadcast(0.0)
                for j in range(1, n_features, 2):
                    even = muladd(load(block, (j - 1, i)), coef[target, j - 1], even)
                    odd = muladd(load(block, (j, i)), coef[target, j], odd)
                if n_features % 2:
                    even = muladd(load(block, (n_features - 1, i)), coef[target, -1], even)
                total = even + odd + intercept[target]
                nan_flag += total - total
                if i + LANES <= n_rows:
                    store(out, (target, first + i), total)
                else:  # The block's last column holds the partial vector.
                    store(block, (n_features, 0), total)
                    for k in range(n_rows - i):
                        out[target, first + i + k] = block[n_features, k]
    return bool(lane_sum(nan_flag) == 0)
