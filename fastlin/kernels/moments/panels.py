"""The fast kernel for many columns: copy rows into a panel, and sum outer products as BLAS does.

Dot products along the rows load two vectors for every few multiplications, and end with a
horizontal sum. Here vectors run across the columns instead. A *panel* holds the same terms as a
block of `products`, in groups of `LANES` columns, and is indexed [group, row, lane]. A tile is
listed as its left group, its first right group, and the number of right groups.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastlin.kernels.moments.products import Terms, prepare_block, scatter_tile
from fastlin.kernels.runtime import jit, packing, simd
from fastlin.kernels.runtime.double_double import add
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.kernels.runtime.packing import ADDRESS, BLOCK_ROWS, ITEM_SIZE, STRIP_WIDTH, WIDTH, Span
from fastlin.kernels.runtime.simd import DOUBLE, LANES, VECTOR, Definition, load, store

_MAX_TILE_GROUPS = 3  # Their sums take 24 of 32 vector registers, or 12 of 16.
_TILE_WIDTH = _MAX_TILE_GROUPS * LANES
_MAX_RUN_ROWS = 64  # Rounding errors grow with the number of terms that a register adds up.
_RUN_STREAMS = 2
_STREAM_ROWS = _MAX_RUN_ROWS // _RUN_STREAMS
PANEL_ROWS = 2 * BLOCK_ROWS
"""The number of rows that a tile sums in float64, before it adds them to its double-double sums."""

_TILE_ELEMENTS = LANES * _TILE_WIDTH
_BAND_GROUPS = 96 // LANES  # These stay in the level-2 cache while the others are read.


def _list_tiles(n_features: int, n_columns: int) -> Ints:
    """Return the tiles that hold the required products, which exclude those of two targets."""
    n_groups, n_with_features = n_columns // LANES + 1, -(-n_features // LANES)
    tiles = []
    for band_end in range(n_groups, 0, -_BAND_GROUPS):
        ends = np.arange(band_end, max(band_end - _BAND_GROUPS, 0), -_MAX_TILE_GROUPS)
        left, end = np.meshgrid(np.arange(min(band_end, n_with_features)), ends, indexing="ij")
        right = np.maximum(end - _MAX_TILE_GROUPS, left)
        tiles.append(np.stack([left, right, end - right], axis=-1)[left < end])
    for group in range(n_with_features, n_groups):
        tiles.append(np.array([(group, other, 1) for other in sorted({group, n_groups - 1})]))
    return np.concatenate(tiles).astype(np.int64)


@jit.kernel
def _scatter_tiles(tiles: jit.Ints2, tile_sums: jit.Floats3, sums: jit.Out3) -> None:
    """Copy the tiles to the upper triangle, totals and squares of `sums`."""
    for t in range(len(tiles)):
        top, first, width = LANES * tiles[t, 0], LANES * tiles[t, 1], LANES * tiles[t, 2]
        scatter_tile(tile_sums, t, _TILE_WIDTH, (top, top + LANES), (first, first + width), sums)


class PanelSums:
    """Running sums for some tiles, with one thread's workspace."""

    list_tiles = staticmethod(_list_tiles)
    scatter_tiles = staticmethod(_scatter_tiles)
    tile_elements = _TILE_ELEMENTS

    def __init__(self, terms: Terms, tiles: Ints) -> None:
        n_columns = len(terms.shift) - 1
        width = (n_columns // LANES + 1) * LANES
        self.terms, self.tiles = terms, tiles
        self.sums = packing.make_aligned_zeros(2, len(tiles), _TILE_ELEMENTS)
        self.n_samples = 0
        """The number of rows with positive weight."""
        self.max_deviation = np.zeros(n_columns)
        """For each column, zero if it equals its shift in all rows with positive weight."""
        self._workspace, self._max_abs = packing.make_workspace(width + 1), np.zeros(width)
        # One row of padding keeps the groups out of each other's cache sets.
        self._panel = packing.make_aligned_zeros(width // LANES, PANEL_ROWS + 1, LANES)
        self._totals = packing.make_aligned_zeros(_TILE_ELEMENTS)
        n_streams = PANEL_ROWS // BLOCK_ROWS * (width + 1) + _RUN_STREAMS
        self._streams = np.zeros((n_streams, 2), np.int64)
        # Unused streams get a valid address, since prefetching an unmapped one is slow.
        self._streams[:, 0] = self._workspace.ctypes.data

    def add(self, spans: Iterable[Span]) -> None:
        """Add rows."""
        weighted, _, shift, scale = self.terms
        for segments, start, stop in spans:
            # In row-major data, the leading full groups of columns already have a panel's layout,
            # so they need no packing.
            to_pack, leading = segments.copy(), segments[0]
            if leading[packing.COLUMN_STRIDE] == leading[ITEM_SIZE] and not len(scale):
                n_direct = min(leading[WIDTH], len(self.max_deviation)) // LANES * LANES
                to_pack[0, ADDRESS] += n_direct * leading[ITEM_SIZE]
                to_pack[0, WIDTH] -= n_direct
            self.n_samples += _add_rows(
                segments, to_pack, start, stop, weighted, shift, scale, self.tiles,
                self._workspace, self._streams, self._max_abs, self._totals, self._panel,
                self.sums, self.max_deviation,
            )  # fmt: skip


@jit.kernel
def _add_rows(
    segments: jit.Ints2,
    to_pack: jit.Ints2,
    start: int,
    stop: int,
    weighted: bool,
    shift: jit.Floats1,
    scale: jit.Floats1,
    tiles: jit.Ints2,
    workspace: jit.Out2,
    streams: jit.OutInts2,
    max_abs: jit.Out1,
    totals: jit.Out1,
    panel: jit.Out3,
    sums: jit.Out3,
    max_deviation: jit.Out1,
) -> int:
    block, n_direct = packing.align_block(workspace), segments[0, WIDTH] - to_pack[0, WIDTH]
    direct_shift, packed_shift = shift[:n_direct], shift[n_direct:]
    n_samples = n_streams = 0
    for first in range(start, stop, BLOCK_ROWS):
        n_rows = min(BLOCK_ROWS, stop - first)
        row = (first - start) % PANEL_ROWS
        packing.pack_rows(to_pack, first, n_rows, stop, packed_shift, block, jit.as_int64(0))
        n_samples += prepare_block(
            block, n_rows, first == start, weighted, False, scale, max_abs, max_deviation[n_direct:]
        )
        _transpose_block(block, n_rows, n_direct // LANES, panel, row)
        factors = block[len(max_deviation) - n_direct]
        _copy_groups(segments[0], first, n_rows, direct_shift, factors, panel, row, max_deviation)
        n_streams += packing.plan_prefetches(segments, first + PANEL_ROWS, streams[n_streams:])
        if row + n_rows == PANEL_ROWS or first + n_rows == stop:
            n_padded = packing.round_up(row + n_rows)
            _multiply_panel(panel, n_padded, tiles, streams, n_streams, totals, sums)
            n_streams = 0
    return n_samples


@jit.helper
def _transpose_block(block: Floats, n_rows: int, first_group: int, panel: Floats, row: int) -> None:
    stride = block.strides[0]
    for group in range(first_group, len(panel)):
        origin = block.ctypes.data + (group - first_group) * LANES * stride
        for i in range(0, packing.round_up(n_rows), STRIP_WIDTH):
            strip = packing.read_transposed(origin + 8 * i, stride, 0)
            for k in range(STRIP_WIDTH):
                store(panel, (group, row + i + k, 0), strip[k])


@jit.helper
def _copy_groups(
    segment: Ints,
    first: int,
    n_rows: int,
    shift: Floats,
    factors: Floats,
    panel: Floats,
    row: int,
    max_deviation: Floats,
) -> None:
    """Copy the first `len(shift)` columns directly to the panel, times their rows' factors."""
    stride, code = segment[packing.ROW_STRIDE], segment[packing.DTYPE_CODE]
    size = segment[ITEM_SIZE]
    origin = segment[ADDRESS] + first * stride
    for top in range(0, n_rows, LANES):
        for j in range(0, len(shift), LANES):
            offset, largest = load(shift, j), load(max_deviation, j)
            for k in range(LANES):
                # Rows past the last have a factor of zero, and any zero-weight row may hold NaN.
                value, factor = simd.broadcast(0.0), factors[np.uintp(top + k)]
                if factor != 0:
                    address = origin + (top + k) * stride + j * size
                    value = packing.read_vector(address, code) - offset
                    largest = simd.maximum(abs(value), largest)
                store(panel, (j // LANES, row + top + k, 0), value * factor)
            store(max_deviation, j, largest)


@jit.helper
def _multiply_panel(
    panel: Floats,
    n_rows: int,
    tiles: Ints,
    streams: Ints,
    n_streams: int,
    totals: Floats,
    sums: Floats,
) -> None:
    stream, zero = 0, simd.broadcast(0.0)
    for t in range(len(tiles)):
        left, right, n_groups = tiles[t, 0], tiles[t, 1], tiles[t, 2]
        for row in range(0, n_rows, _MAX_RUN_ROWS):
            end = min(row + _MAX_RUN_ROWS, n_rows)
            _add_outer_tile(totals, panel, left, right, n_groups, row, end, streams, stream)
            stream = min(stream + _RUN_STREAMS, n_streams)
        for k in range(0, _TILE_ELEMENTS, LANES):
            old = load(sums, (0, t, k)), load(sums, (1, t, k))
            high, low = add(old, (load(totals, k), zero))
            store(sums, (0, t, k), high)
            store(sums, (1, t, k), low)
            store(totals, k, zero)
            next_address = sums.ctypes.data + 8 * ((t + 2) * _TILE_ELEMENTS + k)
            simd.prefetch(next_address)
            simd.prefetch(next_address + sums.strides[0])


@intrinsic
def _add_outer_tile(
    typing_context: Any,
    totals: Any,
    panel: Any,
    left: Any,
    right: Any,
    n_groups: Any,
    first: Any,
    stop: Any,
    streams: Any,
    stream: Any,
) -> Definition:
    """Add the products of group `left` and the `n_groups` groups from `right` on to `totals`.

    - `totals` has a row of `_TILE_WIDTH` elements for each column of the left group.
    - It sums over rows `first:stop`: a multiple of `LANES` rows, up to `_MAX_RUN_ROWS`.
    - `n_groups` is at most `_MAX_TILE_GROUPS`.
    - It prefetches `_RUN_STREAMS` streams from `streams[stream]` on.
    """

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        totals, panel, _, _, _, _, _, streams, _ = zip(signature.args, args, strict=True)
        _, _, left, right, n_groups, first, stop, _, stream = args
        index = first.type

        def add_offset(value: ir.Value, offset: int) -> ir.Value:
            return builder.add(value, index(offset))

        def get_pointer(kind: Any, array: tuple[Any, ir.Value], *indices: ir.Value) -> ir.Value:
            element = simd.emit_element_pointer(context, builder, *array, indices)
            return builder.bitcast(element, kind.as_pointer())

        def add_row(running: list[list[ir.Value]], row: ir.Value) -> None:
            groups = (add_offset(right, j) for j in range(count))
            pointers = [get_pointer(VECTOR, panel, group, row, index(0)) for group in groups]
            rights = [builder.load(pointer, align=8) for pointer in pointers]
            lefts = get_pointer(DOUBLE, panel, left, row, index(0))
            for i, row_totals in enumerate(running):
                a = simd.emit_broadcast(builder, builder.load(builder.gep(lefts, [index(i)])))
                for b, total in zip(rights, row_totals, strict=True):
                    updated = simd.emit_call(builder, "fmuladd", a, b, builder.load(total))
                    builder.store(updated, total)

        def add_rows(running: list[list[ir.Value]]) -> None:
            # One row per iteration: with more, the compiler reorders them and spills registers.
            with cgutils.for_range_slice(builder, first, stop, index(_STREAM_ROWS)) as (top, k):
                stream_index = builder.add(stream, k)
                fields = (get_pointer(index, streams, stream_index, index(f)) for f in (0, 1))
                address, row_bytes = map(builder.load, fields)
                step = builder.mul(row_bytes, index(BLOCK_ROWS // _STREAM_ROWS))
                end = add_offset(top, _STREAM_ROWS)
                end = builder.select(builder.icmp_signed("<", end, stop), end, stop)
                with cgutils.for_range_slice(builder, top, end, index(1)) as (row, n_done):
                    simd.emit_prefetch(builder, builder.add(address, builder.mul(step, n_done)))
                    add_row(running, row)

        for count in range(1, _MAX_TILE_GROUPS + 1):
            with builder.if_then(builder.icmp_signed("==", n_groups, index(count))):
                running = [
                    [cgutils.alloca_once_value(builder, VECTOR(None)) for _ in range(count)]
                    for _ in range(LANES)
                ]
                add_rows(running)
                for i, row_totals in enumerate(running):
                    for j, total in enumerate(row_totals):
                        indices = [index(i * _TILE_WIDTH + j * LANES)]
                        pointer = simd.emit_pointer(context, builder, *totals, indices)
                        updated = builder.fadd(builder.load(pointer, align=8), builder.load(total))
                        builder.store(updated, pointer, align=8)

    index = types.intp
    return types.void(totals, panel, index, index, index, index, index, streams, index), codegen
