"""Copying rows of users' data into a float64 block, with each column contiguous.

Data is described as *segments*: groups of adjacent columns that share a dtype and strides, each
given by one row of an integer array. Dtypes and layouts are run-time values, so every kernel
compiles once for all of them. Elements are read by address, and need no alignment.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastlin.kernels.runtime import jit, simd
from fastlin.kernels.runtime.jit import Floats, Floats1, Ints, Ints2, Out2
from fastlin.kernels.runtime.simd import CACHE_LINE, DOUBLE, INT32, LANES, VECTOR, Definition

STRIP_WIDTH = 4  # The number of columns that `read_transposed` returns.

# A dtype's code is its index in this list.
DTYPES = [np.dtype(name) for name in ("f8", "f4", "i8", "i4", "i2", "i1", "u1", "bool")]
DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
ADDRESS, ROW_STRIDE, COLUMN_STRIDE, WIDTH, DTYPE_CODE, ITEM_SIZE = range(6)

Span = tuple[Ints, int, int]
"""Rows as a kernel reads them: segments, first row and end."""

BLOCK_ROWS = 128
LOOKAHEAD_ROWS = jit.as_int64(2 * BLOCK_ROWS)

# One cache line of padding in each column of a block allows for its alignment, and keeps the
# columns out of each other's cache sets.
PADDING_ROWS = CACHE_LINE // 8

_NO_SHIFT = np.empty(0)


def describe_array(array: np.ndarray, first_row: int = 0) -> tuple[int, ...]:
    """Return the segment for a 2-D array that holds the rows from `first_row` on.

    The segment holds a bare address: the caller must keep the array alive.
    """
    row_stride, column_stride = array.strides
    address = array.ctypes.data - first_row * row_stride
    code = DTYPE_CODES[array.dtype]
    return address, row_stride, column_stride, array.shape[1], code, array.itemsize


def list_columns(arrays: Sequence[np.ndarray]) -> Ints:
    """Return the address, row stride and dtype code of each column, to read single elements."""
    columns = [
        (address + j * column_stride, row_stride, code)
        for address, row_stride, column_stride, width, code, _ in map(describe_array, arrays)
        for j in range(width)
    ]
    return np.array(columns)


def make_aligned_zeros(*shape: int) -> Floats:
    """Return zeros that start on a cache line, so that no vector is split between two."""
    buffer = np.zeros(math.prod(shape) + PADDING_ROWS)
    first = -buffer.ctypes.data // 8 % PADDING_ROWS
    return buffer[first : first + math.prod(shape)].reshape(shape)


def pad_to_lanes(n_rows: int) -> int:
    """Round `n_rows` up to a multiple of `LANES`."""
    return -(-n_rows // LANES) * LANES


def make_workspace(n_columns: int, n_rows: int = BLOCK_ROWS) -> Floats:
    """Return a workspace from which `align_block` makes a block."""
    return np.zeros((n_columns, n_rows + PADDING_ROWS))


@intrinsic
def align_block(typing_context: Any, workspace: Any) -> Definition:
    """Return the block in `workspace`, indexed [column, row], with cache-aligned columns."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        block = context.make_array(workspace)(context, builder, args[0])
        address = builder.ptrtoint(block.data, cgutils.intp_t)
        address = builder.add(address, address.type(CACHE_LINE - 1))
        address = builder.and_(address, address.type(-CACHE_LINE))
        block.data = builder.inttoptr(address, block.data.type)
        return block._getvalue()

    return workspace(workspace), codegen


@jit.helper
def round_up(n_rows: int) -> int:
    """Round `n_rows` up to a multiple of `LANES`, in compiled code."""
    return (n_rows + LANES - 1) & -LANES


@jit.helper
def pack_rows(
    segments: Ints,
    first: int,
    n_rows: int,
    end: int,
    shift: Floats | None,
    block: Floats,
    lookahead: int,
) -> None:
    """Write `n_rows` rows from `first` on, minus any `shift`, and zero-pad the last vector.

    The segments have no rows from `end` on. The prefetch distance is `lookahead` rows.
    """
    if shift is None:
        _pack_segments(segments, first, n_rows, end, _NO_SHIFT, block, lookahead)
    else:
        _pack_segments(segments, first, n_rows, end, shift, block, lookahead)


def copy_rows(segments: Ints, rows: range, n_columns: int) -> Floats:
    """Return consecutive rows as float64, with each column contiguous."""
    block = np.empty((n_columns, pad_to_lanes(len(rows))))
    _copy_rows(segments, rows.start, rows.stop, block)
    return block[:, : len(rows)].T


@jit.kernel
def _copy_rows(segments: Ints2, start: int, stop: int, block: Out2) -> None:
    pack_rows(segments, start, stop - start, stop, None, block, jit.as_int64(0))


@jit.routine
def _pack_segments(
    segments: Ints2, first: int, n_rows: int, end: int, shift: Floats1, block: Out2, lookahead: int
) -> None:
    column = jit.as_int64(0)
    for s in range(len(segments)):
        row_stride, column_stride = segments[s, ROW_STRIDE], segments[s, COLUMN_STRIDE]
        width, code, size = segments[s, WIDTH], segments[s, DTYPE_CODE], segments[s, ITEM_SIZE]
        origin = segments[s, ADDRESS] + first * row_stride
        n_done = 0
        if row_stride == size:
            n_done = n_rows & -LANES
            for j in range(width):
                offset = _get_shift(shift, column + j)
                for i in range(0, n_done, LANES):
                    address = origin + j * column_stride + i * size
                    simd.prefetch(address + lookahead * size)
                    simd.store(block, (column + j, i), read_vector(address, code) - offset)
                simd.prefetch(origin + j * column_stride + (lookahead + n_rows - 1) * size)
        elif column_stride == size and row_stride >= width * size and width > 1:
            # A strip can read past the end of a row, so the last row is left to the scalar loop.
            n_done = min(n_rows, end - first - 1) & -LANES
            source = origin, row_stride, size, code
            _pack_row_major(source, n_done, column, width, shift, block, lookahead)
        else:
            n_done = n_rows & -LANES
            for i in range(0, n_done, LANES):
                for j in range(width):
                    address = origin + i * row_stride + j * column_stride
                    # Each column fetches one row's line, which divides the work among them.
                    simd.prefetch(address + (lookahead + j % LANES) * row_stride)
                    simd.prefetch(address + (lookahead + (j + LANES // 2) % LANES) * row_stride)
                    values = read_strided(address, row_stride, code)
                    simd.store(block, (column + j, i), values - _get_shift(shift, column + j))
        for j in range(width):
            for i in range(n_done, round_up(n_rows)):
                address = origin + i * row_stride + j * column_stride
                offset = _get_shift(shift, column + j)
                block[column + j, i] = read_element(address, code) - offset if i < n_rows else 0.0
        column += width


@jit.helper
def _pack_row_major(
    source: tuple[int, int, int, int],
    n_rows: int,
    column: int,
    width: int,
    shift: Floats,
    block: Floats,
    lookahead: int,
) -> None:
    """Pack rows whose elements are adjacent, a strip of columns at a time."""
    origin, stride, size, code = source
    next_address, step = origin + lookahead * stride, LANES * stride // width

    # Long rows are read in memory order.
    n_in_order = width & -STRIP_WIDTH if width > 3 * STRIP_WIDTH else 0
    for i in range(0, n_rows if n_in_order else 0, LANES):
        for j in range(n_in_order // STRIP_WIDTH):
            strip = read_transposed(origin + i * stride + j * STRIP_WIDTH * size, stride, code)
            for k in range(STRIP_WIDTH):
                c = np.uintp(column + j * STRIP_WIDTH + k)  # Unsigned: no wraparound check.
                simd.store(block, (c, i), strip[k] - _get_shift(shift, c))
                if lookahead:
                    simd.prefetch(next_address)
                    next_address += step

    # Strips of short rows keep their shifts in registers. If a strip exceeds `width`, its extra
    # columns are stored in the last real column, which is then overwritten with its own values.
    for c0 in range(column + n_in_order, column + width, STRIP_WIDTH):
        last = min(c0 + STRIP_WIDTH, column + width) - 1
        c1, c2, c3 = min(c0 + 1, last), min(c0 + 2, last), last
        s0, s1 = _get_shift(shift, c0), _get_shift(shift, c1)
        s2, s3 = _get_shift(shift, c2), _get_shift(shift, c3)
        for i in range(0, n_rows, LANES):
            address = origin + i * stride + (c0 - column) * size
            v0, v1, v2, v3 = read_transposed(address, stride, code)
            simd.store(block, (c3, i), v3 - s3)
            simd.store(block, (c2, i), v2 - s2)
            simd.store(block, (c1, i), v1 - s1)
            simd.store(block, (c0, i), v0 - s0)
            if lookahead:
                for k in range(STRIP_WIDTH):
                    simd.prefetch(next_address + k * step)
                next_address += (last + 1 - c0) * step


@jit.helper
def _get_shift(shift: Floats, column: Any) -> float:
    return shift[column] if len(shift) else 0.0


@jit.helper
def plan_prefetches(segments: Ints, first: int, streams: Ints) -> int:
    """Fill `streams` with one (address, bytes per row) per column, for the block at `first`.

    Returns their number. Each loop over a packed block prefetches some of them, so that memory
    access overlaps with computation.
    """
    count = 0
    for s in range(len(segments)):
        row_stride, column_step = segments[s, ROW_STRIDE], segments[s, COLUMN_STRIDE]
        width, step = segments[s, WIDTH], segments[s, ITEM_SIZE]
        if row_stride != step:
            # Row-major data: split its bytes evenly among the streams, unless most of them belong
            # to columns that are not read.
            if not 0 < row_stride <= 2 * width * step:
                continue
            step = (row_stride + width - 1) // width
            column_step = step * BLOCK_ROWS
        for j in range(width):
            streams[count, 0] = segments[s, ADDRESS] + first * row_stride + j * column_step
            streams[count, 1] = step
            count += 1
    return count


@intrinsic
def read_element(typing_context: Any, address: Any, code: Any) -> Definition:
    """Return the element at `address`, as float64."""
    return _define_reader(types.float64, DOUBLE)


@intrinsic
def read_vector(typing_context: Any, address: Any, code: Any) -> Definition:
    """Return the `LANES` adjacent elements that start at `address`."""
    return _define_reader(simd.vector, VECTOR)


@intrinsic
def read_vectors(typing_context: Any, addresses: Any, offset: Any, code: Any) -> Definition:
    """Do `read_vector` at `offset` bytes past each address, with one test of the dtype."""
    vectors = types.UniTuple(simd.vector, len(addresses))

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        starts = [builder.add(base, args[1]) for base in cgutils.unpack_tuple(builder, args[0])]

        def read_each(dtype: np.dtype) -> list[ir.Value]:
            return [_emit_read(builder, start, dtype, VECTOR) for start in starts]

        return context.make_tuple(builder, vectors, _emit_for_dtype(builder, args[2], read_each))

    return vectors(addresses, types.intp, types.intp), codegen


@intrinsic
def read_strided(typing_context: Any, address: Any, stride: Any, code: Any) -> Definition:
    """Return `LANES` elements that are `stride` bytes apart."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        address, stride, code = args
        starts = _emit_addresses(builder, address, stride)

        def read_lanes(dtype: np.dtype) -> list[ir.Value]:
            values = VECTOR(ir.Undefined)
            for lane, start in enumerate(starts):
                value = _emit_read(builder, start, dtype, DOUBLE)
                values = builder.insert_element(values, value, INT32(lane))
            return [values]

        return _emit_for_dtype(builder, code, read_lanes)[0]

    return simd.vector(types.intp, types.intp, types.intp), codegen


@intrinsic
def read_transposed(typing_context: Any, address: Any, stride: Any, code: Any) -> Definition:
    """Return the first `STRIP_WIDTH` columns of `LANES` rows that are `stride` bytes apart."""
    columns = types.UniTuple(simd.vector, STRIP_WIDTH)
    strip = ir.VectorType(DOUBLE, STRIP_WIDTH)

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        address, stride, code = args
        starts = _emit_addresses(builder, address, stride)

        def read_rows(dtype: np.dtype) -> list[ir.Value]:
            rows = [_emit_read(builder, start, dtype, strip) for start in starts]
            # An 8-lane vector takes two rows, which the processor joins as it loads them.
            return [
                simd.emit_shuffle(builder, a, b, range(LANES))
                for a, b in zip(rows[:STRIP_WIDTH], rows[-STRIP_WIDTH:], strict=True)
            ]

        rows = _emit_for_dtype(builder, code, read_rows)
        for i, k in (0, 1), (2, 3), (0, 2), (1, 3):
            rows[i], rows[k] = simd.emit_interleave(builder, rows[i], rows[k], k - i)
        return context.make_tuple(builder, columns, rows)

    return columns(types.intp, types.intp, types.intp), codegen


def _emit_read(builder: ir.IRBuilder, address: ir.Value, dtype: np.dtype, kind: Any) -> ir.Value:
    floats = {4: ir.FloatType(), 8: DOUBLE}
    scalar = floats[dtype.itemsize] if dtype.kind == "f" else ir.IntType(8 * dtype.itemsize)
    stored_type = scalar if kind == DOUBLE else ir.VectorType(scalar, kind.count)
    value = builder.load(builder.inttoptr(address, stored_type.as_pointer()), align=1)
    if dtype.kind == "b":  # As in NumPy, any non-zero byte is True.
        value = builder.icmp_unsigned("!=", value, stored_type(None))
    widen = {"f": builder.fpext, "i": builder.sitofp}.get(dtype.kind, builder.uitofp)
    return widen(value, kind)


def _emit_for_dtype(
    builder: ir.IRBuilder, code: ir.Value, emit: Callable[[np.dtype], list[ir.Value]]
) -> list[ir.Value]:
    """Branch on a dtype's code, and return the values that `emit` returns on that branch."""
    cases = [builder.append_basic_block(dtype.name) for dtype in DTYPES]
    done = builder.append_basic_block("read")
    others = builder.append_basic_block("others")
    is_float64 = builder.icmp_signed("==", code, code.type(0))
    builder.cbranch(is_float64, cases[0], others).set_weights([99, 1])
    builder.position_at_end(others)
    switch = builder.switch(code, cases[1])
    for case_code in range(2, len(cases)):
        switch.add_case(code.type(case_code), cases[case_code])
    outcomes = []
    for case, dtype in zip(cases, DTYPES, strict=True):
        builder.position_at_end(case)
        outcomes.append(emit(dtype))
        builder.branch(done)
    builder.position_at_end(done)
    results = [builder.phi(value.type) for value in outcomes[0]]
    for case, values in zip(cases, outcomes, strict=True):
        for result, value in zip(results, values, strict=True):
            result.add_incoming(value, case)
    return results


def _emit_addresses(builder: ir.IRBuilder, address: ir.Value, stride: ir.Value) -> list[ir.Value]:
    return [builder.add(address, builder.mul(stride, stride.type(i))) for i in range(LANES)]


def _define_reader(result: types.Type, kind: ir.Type) -> Definition:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        address, code = args
        return _emit_for_dtype(builder, code, lambda d: [_emit_read(builder, address, d, kind)])[0]

    return result(types.intp, types.intp), codegen
