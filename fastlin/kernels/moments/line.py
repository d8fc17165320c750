"""The sums for one feature and one target. There are only six, so the rows need no packing."""

import math
from collections.abc import Iterable

import numpy as np

from fastlin.kernels.runtime import jit, packing, simd
from fastlin.kernels.runtime.double_double import add, add_to_element, multiply
from fastlin.kernels.runtime.jit import Floats, Floats1, Ints, Ints2, Out1, Out2, Out3
from fastlin.kernels.runtime.packing import ADDRESS, DTYPE_CODE, ITEM_SIZE, ROW_STRIDE, Span
from fastlin.kernels.runtime.simd import LANES, Vector, maximum, muladd, where_positive

# Indices into the packed sums of `fastlin.kernels.moments.sums`, before they are centred.
XX, XY, X, Y, WEIGHT, YY = (0, 0), (0, 1), (1, 0), (1, 1), (1, 2), (2, 1)

_BLOCK_ROWS = 32 * LANES  # Rounding errors grow with the number of terms that a lane adds up.
_LOOKAHEAD_BYTES = 2048


def is_readable(parts: Iterable[object]) -> bool:
    """Return whether every part is an in-memory array with one column."""
    return all(isinstance(part, np.ndarray) and part.shape[1] == 1 for part in parts)


def sum_line(span: Span, shift: Floats, exact: bool) -> tuple[Floats, Floats, int]:
    """Return the packed sums, `max_deviation` and the number of rows with positive weight."""
    segments, start, stop = span
    sums, max_deviation, workspace = np.zeros((2, 3, 3)), np.zeros(2), np.empty((3, _BLOCK_ROWS))
    vector_stop = start if exact else stop - (stop - start) % LANES
    n_samples = _sum_line(segments, start, vector_stop, stop, shift, workspace, sums, max_deviation)
    return sums, max_deviation, n_samples


@jit.kernel
def _sum_line(
    segments: Ints2,
    start: int,
    vector_stop: int,
    stop: int,
    shift: Floats1,
    workspace: Out2,
    sums: Out3,
    max_deviation: Out1,
) -> int:
    """Add the rows before `vector_stop` in float64 vectors, and the others in double-double."""
    weighted, count = len(segments) > 2, 0.0
    x_shift, y_shift = shift[0], shift[1]
    x_max = y_max = simd.broadcast(0.0)
    for first in range(start, vector_stop, _BLOCK_ROWS):
        end = min(first + _BLOCK_ROWS, vector_stop)
        xs = _make_contiguous(segments[0], first, end, workspace[0])
        ys = _make_contiguous(segments[1], first, end, workspace[1])
        ws = _make_contiguous(segments[2], first, end, workspace[2]) if weighted else ys
        n = sw = sx = sy = sxx = sxy = syy = simd.broadcast(0.0)
        for i in range(first, end, LANES):
            x = wx = _read_vector(xs, i) - x_shift
            y = wy = _read_vector(ys, i) - y_shift
            w = has_weight = simd.broadcast(1.0)
            if weighted:  # Zero-weight rows may hold NaN, and a negative weight gives NaN.
                w = _read_vector(ws, i)
                has_weight, w = where_positive(w, 1.0, 0.0), where_positive(-w, math.nan, w)
                x, y = where_positive(w, x, 0.0), where_positive(w, y, 0.0)
                wx, wy = w * x, w * y
            n, sw, sx, sy = n + has_weight, sw + w, sx + wx, sy + wy
            sxx, sxy, syy = muladd(wx, x, sxx), muladd(wx, y, sxy), muladd(wy, y, syy)
            x_max, y_max = maximum(abs(x), x_max), maximum(abs(y), y_max)
        count += simd.lane_sum(n)
        for index, total in (WEIGHT, sw), (X, sx), (Y, sy), (XX, sxx), (XY, sxy), (YY, syy):
            add_to_element(sums, index[0], index[1], (simd.lane_sum(total), 0.0))
    max_deviation[0], max_deviation[1] = simd.lane_max(x_max), simd.lane_max(y_max)

    for i in range(vector_stop, stop):
        weight = _read_element(segments[2], i) if weighted else 1.0
        if weight != 0:
            count += 1
            u = add((_read_element(segments[0], i), 0.0), (-x_shift, 0.0))
            v = add((_read_element(segments[1], i), 0.0), (-y_shift, 0.0))
            w_dd = weight if weight > 0 else math.nan, 0.0
            wu, wv = multiply(w_dd, u), multiply(w_dd, v)
            uu, uv, vv = multiply(wu, u), multiply(wu, v), multiply(wv, v)
            for index, term in (WEIGHT, w_dd), (X, wu), (Y, wv), (XX, uu), (XY, uv), (YY, vv):
                add_to_element(sums, index[0], index[1], term)
            max_deviation[0] = maximum(abs(u[0]), max_deviation[0])
            max_deviation[1] = maximum(abs(v[0]), max_deviation[1])
    return int(count)


_Column = tuple[int, int, int]


@jit.helper
def _make_contiguous(segment: Ints, first: int, end: int, workspace: Floats) -> _Column:
    """Return a column's address, stride and dtype code. Strided rows are copied first."""
    origin, stride, code = segment[ADDRESS], segment[ROW_STRIDE], segment[DTYPE_CODE]
    if stride == segment[ITEM_SIZE]:
        return origin, stride, code
    for i in range(first, end, LANES):
        simd.prefetch(origin + (i + _BLOCK_ROWS) * stride)
        simd.store(workspace, i - first, packing.read_strided(origin + i * stride, stride, code))
    return np.int64(workspace.ctypes.data) - 8 * first, 8, 0  # type: ignore[return-value]


@jit.helper
def _read_vector(column: _Column, row: int) -> Vector:
    address = column[0] + row * column[1]
    simd.prefetch(address + _LOOKAHEAD_BYTES)
    return packing.read_vector(address, column[2])


@jit.helper
def _read_element(segment: Ints, row: int) -> float:
    address = segment[ADDRESS] + row * segment[ROW_STRIDE]
    return float(packing.read_element(address, segment[DTYPE_CODE]))
