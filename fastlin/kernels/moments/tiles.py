"""Micro-kernels: the dot products of `TILE_SIZE` columns of a packed block with as many others.

Vectors run along the rows, and each dot product keeps its running sums in registers.
Every micro-kernel has this contract:

    add_tile(sums, tile_index, block, left, right, n_rows, streams, stream, max_abs, weights)

- It adds `block[left + i, :n_rows] @ block[right + j, :n_rows]` to the double-double
  `sums[:, tile_index, i * TILE_SIZE + j]`. A diagonal tile has `left == right` and skips `j < i`.
- `n_rows` is a multiple of `LANES`, up to `BLOCK_ROWS`.
- It prefetches from `streams[stream:]`: `TILE_SIZE` streams on the diagonal, otherwise one.
- Exact kernels need `max_abs`, a bound on each column's magnitude in the block.
  Weighted ones multiply each row's products by `weights`, which must be below 4.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastlin.kernels.runtime import double_double, simd
from fastlin.kernels.runtime.packing import BLOCK_ROWS
from fastlin.kernels.runtime.simd import LANES, VECTOR, Definition, emit_broadcast, emit_call

# Sized for 32 and for 16 vector registers. Exact sums take two registers each, so they
# sweep the rows several times, for `_SWEEP_COLUMNS` left columns at a time.
TILE_SIZE, _SWEEP_COLUMNS = (4, 2) if simd.HAS_AVX512 else (3, 1)
TILE_ELEMENTS = -(-TILE_SIZE * TILE_SIZE // LANES) * LANES

_ZERO = VECTOR(None)
_Index = tuple[int, int]  # The (i, j) of an element of a tile.


class _Emitter:
    """Emits the code of one micro-kernel."""

    def __init__(self, context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        self.context, self.builder = context, builder
        typed = list(zip(signature.args, args, strict=True))
        self.sums, _, self.block, _, _, _, self.streams, _, self.max_abs, self.weights = typed
        _, self.tile_index, _, self.left, self.right, self.n_rows, _, self.stream, _, _ = args

    def emit_fast(self, elements: Sequence[_Index], n_streams: int) -> None:
        """Sum products with one operation each."""
        builder = self.builder
        running = {ij: cgutils.alloca_once_value(builder, _ZERO) for ij in elements}

        def add_row(row: ir.Value) -> None:
            for (i, j), total in running.items():
                a, b = self._load_vector(self.left, i, row), self._load_vector(self.right, j, row)
                updated = emit_call(builder, "fmuladd", a, b, builder.load(total))
                builder.store(updated, total)

        self._sweep_rows(add_row, range(n_streams))
        self._accumulate({ij: builder.load(total) for ij, total in running.items()}, {})

    def emit_exact(self, elements: Sequence[_Index], n_streams: int, weighted: bool) -> None:
        """Sum products with their rounding errors."""
        highs: dict[_Index, ir.Value] = {}
        lows: dict[_Index, ir.Value] = {}
        for first in range(0, TILE_SIZE, _SWEEP_COLUMNS):
            swept = [ij for ij in elements if first <= ij[0] < first + _SWEEP_COLUMNS]
            streams = range(n_streams)[first : first + _SWEEP_COLUMNS]
            for ij, total in self._sweep_exactly(swept, streams, weighted).items():
                highs[ij], lows[ij] = total
        self._accumulate(highs, lows)

    def _sweep_exactly(
        self, elements: Sequence[_Index], streams: range, weighted: bool
    ) -> dict[_Index, double_double.DoubleDouble]:
        # Each sum starts from a *bias*, a constant far larger than its terms, so its exponent never
        # changes. The change that a step makes is then exact, and one more FMA yields the
        # rounding error.
        builder = self.builder
        biases = {ij: self._emit_bias(*ij, weighted) for ij in elements}
        highs = {ij: cgutils.alloca_once_value(builder, biases[ij]) for ij in elements}
        lows = {ij: cgutils.alloca_once_value(builder, _ZERO) for ij in elements}

        def add_row(row: ir.Value) -> None:
            for i, j in elements:
                a, b = self._load_vector(self.left, i, row), self._load_vector(self.right, j, row)
                before, low = builder.load(highs[i, j]), builder.load(lows[i, j])
                if weighted:
                    weight = builder.load(self._get_pointer(self.weights, row), align=8)
                    a, unweighted = builder.fmul(weight, a), a
                    error = emit_call(builder, "fma", weight, unweighted, builder.fneg(a))
                after = emit_call(builder, "fma", a, b, before)
                rounding_error = emit_call(builder, "fma", a, b, builder.fsub(before, after))
                if weighted:
                    rounding_error = emit_call(builder, "fma", error, b, rounding_error)
                builder.store(after, highs[i, j])
                builder.store(builder.fadd(low, rounding_error), lows[i, j])

        self._sweep_rows(add_row, streams)
        return {
            ij: (builder.fsub(builder.load(highs[ij]), bias), builder.load(lows[ij]))
            for ij, bias in biases.items()
        }

    def _emit_bias(self, i: int, j: int, weighted: bool) -> ir.Value:
        """Return the smallest bias at which the lanes' sums also add up exactly."""
        builder = self.builder
        left = self._load_item(self.max_abs, self._add_offset(self.left, i))
        right = self._load_item(self.max_abs, self._add_offset(self.right, j))
        max_product = builder.fmul(emit_broadcast(builder, left), emit_broadcast(builder, right))
        max_sum = 2.0 * BLOCK_ROWS * (4 if weighted else 1)
        power = simd.emit_floor_power_of_two(builder, max_product)
        return builder.fmul(power, VECTOR(0.75 * max_sum))

    def _sweep_rows(self, add_row: Callable[[ir.Value], None], streams: range) -> None:
        builder, index = self.builder, self.n_rows.type
        stream_ids = [self._add_offset(self.stream, k) for k in streams]
        fields = [[self._load_item(self.streams, k, index(f)) for f in (0, 1)] for k in stream_ids]
        with cgutils.for_range_slice(builder, index(0), self.n_rows, index(LANES)) as (row, _):
            for address, row_bytes in fields:
                simd.emit_prefetch(builder, builder.add(address, builder.mul(row_bytes, row)))
            add_row(row)

    def _accumulate(self, highs: dict[_Index, ir.Value], lows: dict[_Index, ir.Value]) -> None:
        builder, index = self.builder, self.n_rows.type
        dd_type = types.UniTuple(simd.vector, 2)
        for first in range(0, TILE_ELEMENTS, LANES):
            indices = [(index(part), self.tile_index, index(first)) for part in (0, 1)]
            pointers = [self._get_pointer(self.sums, *part_index) for part_index in indices]
            old = [builder.load(pointer, align=8) for pointer in pointers]
            new = [self._sum_lanes(part, first) for part in (highs, lows)]
            terms = [self.context.make_tuple(builder, dd_type, term) for term in (old, new)]
            add = double_double.add.py_func  # type: ignore[attr-defined]
            total = self.context.compile_internal(builder, add, dd_type(dd_type, dd_type), terms)
            for pointer, value in zip(pointers, cgutils.unpack_tuple(builder, total), strict=True):
                builder.store(value, pointer, align=8)

    def _sum_lanes(self, vectors: dict[_Index, ir.Value], first: int) -> ir.Value:
        """Return a vector with the horizontal sum of each tile element from index `first` on."""
        level = [vectors.get(divmod(first + k, TILE_SIZE), _ZERO) for k in range(LANES)]
        while len(level) > 1:
            run = LANES // len(level)
            level = [
                self.builder.fadd(*simd.emit_interleave(self.builder, a, b, run))
                for a, b in zip(level[::2], level[1::2], strict=True)
            ]
        return level[0]

    def _load_vector(self, first_column: ir.Value, offset: int, row: ir.Value) -> ir.Value:
        pointer = self._get_pointer(self.block, self._add_offset(first_column, offset), row)
        return self.builder.load(pointer, align=8)

    def _get_pointer(self, array: tuple[Any, ir.Value], *index: ir.Value) -> ir.Value:
        return simd.emit_pointer(self.context, self.builder, *array, index)

    def _load_item(self, array: tuple[Any, ir.Value], *index: ir.Value) -> ir.Value:
        kind, value = array
        view = self.context.make_array(kind)(self.context, self.builder, value)
        pointer = cgutils.get_item_pointer(self.context, self.builder, kind, view, index)
        return self.builder.load(pointer)

    def _add_offset(self, value: ir.Value, offset: int) -> ir.Value:
        return self.builder.add(value, value.type(offset))


def _define_tile(emit: Callable[[_Emitter, Sequence[_Index], int], None]) -> Any:
    square = [(i, j) for i in range(TILE_SIZE) for j in range(TILE_SIZE)]
    triangle = [(i, j) for i, j in square if i <= j]

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        emitter = _Emitter(context, builder, signature, args)
        is_diagonal = builder.icmp_signed("==", emitter.left, emitter.right)
        with builder.if_else(is_diagonal) as (on_diagonal, off_diagonal):
            with off_diagonal:
                emit(emitter, square, 1)
            with on_diagonal:
                emitter.right = emitter.left  # So that the compiler shares the loads.
                emit(emitter, triangle, TILE_SIZE)

    @intrinsic
    def add_tile(
        typing_context: Any,
        sums: Any,
        tile_index: Any,
        block: Any,
        left: Any,
        right: Any,
        n_rows: Any,
        streams: Any,
        stream: Any,
        max_abs: Any,
        weights: Any,
    ) -> Definition:
        index = types.intp
        parameters = sums, index, block, index, index, index, streams, index, max_abs, weights
        return types.void(*parameters), codegen

    return add_tile


add_fast_tile = _define_tile(_Emitter.emit_fast)
add_exact_tile = _define_tile(partial(_Emitter.emit_exact, weighted=False))
add_weighted_exact_tile = _define_tile(partial(_Emitter.emit_exact, weighted=True))
