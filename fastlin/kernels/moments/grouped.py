"""The fast kernel's sums for each group, from rows in any order.

Each group has a staging buffer that collects its rows. A full buffer is packed, and its products
are summed. A block whose rows are all in one group bypasses the buffer.
"""

from collections.abc import Iterable

import numpy as np

from fastlin.kernels.moments.tiles import TILE_ELEMENTS, TILE_SIZE, add_fast_tile
from fastlin.kernels.runtime import jit, packing
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.kernels.runtime.packing import BLOCK_ROWS, LOOKAHEAD_ROWS, STRIP_WIDTH, Span
from fastlin.kernels.runtime.simd import LANES, broadcast, load, sqrt, store, where_positive

BUFFER_ROWS = 64
_N_BUFFERED, _N_SAMPLES = range(2)


class GroupSums:
    """Running tile sums over rows of `[values code weight]`. The weight may be absent."""

    def __init__(self, shifts: Floats, tiles: Ints, code_groups: Ints, weighted: bool) -> None:
        """`shifts` has a row for each group. Code c is in group `code_groups[1 + c]`, or -1."""
        n_groups, self.n_values = shifts.shape
        width = packing.pad_to_lanes(self.n_values + 1)
        self.tiles, self.code_groups, self.weighted = tiles, code_groups, weighted
        self.sums = np.zeros((n_groups, 2, len(tiles), TILE_ELEMENTS))
        self._shifts = np.pad(shifts, [(0, 0), (0, width - self.n_values)])
        self._counts = np.zeros((n_groups, 2), np.int64)
        # One row of padding keeps the buffers out of each other's cache sets.
        self._buffers = packing.make_aligned_zeros(n_groups, BUFFER_ROWS + 1, width)
        self._workspaces = np.stack([packing.make_workspace(width + TILE_SIZE + 2)] * 2)

    @property
    def n_samples(self) -> Ints:
        """Each group's number of rows with positive weight."""
        return self._counts[:, _N_SAMPLES]

    def add(self, spans: Iterable[Span], first_code: float) -> None:
        """Add rows, whose codes count from `first_code`."""
        for span in spans:
            self._add_span(span, first_code, is_last=False)
        self._add_span((np.empty((0, 0), np.int64), 0, 0), first_code, is_last=True)

    def _add_span(self, span: Span, first_code: float, is_last: bool) -> None:
        streams = np.tile([self._workspaces.ctypes.data, 0], (TILE_SIZE, 1))
        _add_by_group(
            *span, self.weighted, is_last, self.n_values, first_code, self.code_groups,
            self._shifts, self.tiles, streams,
            self._workspaces, self._buffers, self._counts, self.sums,
        )  # fmt: skip


@jit.helper
def _add_tiles(block: Floats, n_rows: int, tiles: Ints, streams: Ints, sums: Floats) -> None:
    n_padded = packing.round_up(n_rows)
    for t in range(len(tiles)):
        left, right = tiles[t, 0], tiles[t, 1]
        add_fast_tile(sums, t, block, left, right, n_padded, streams, 0, block[0], block[0])


@jit.helper
def _pack_buffer(buffer: Floats, n_rows: int, block: Floats) -> None:
    stride, width = buffer.strides[0], buffer.shape[1]
    for i in range(n_rows, packing.round_up(n_rows)):
        for j in range(0, width, LANES):
            store(buffer, (i, j), broadcast(0.0))
    for i in range(0, n_rows, LANES):
        for j in range(0, width, STRIP_WIDTH):
            strip = packing.read_transposed(buffer.ctypes.data + i * stride + 8 * j, stride, 0)
            for k in range(STRIP_WIDTH):
                store(block, (j + k, i), strip[k])


@jit.kernel
def _add_by_group(
    segments: jit.Ints2,
    start: int,
    stop: int,
    weighted: bool,
    is_last: bool,
    n_values: int,
    first_code: float,
    code_groups: jit.Ints1,
    shifts: jit.Floats2,
    tiles: jit.Ints2,
    streams: jit.Ints2,
    workspaces: jit.Out3,
    buffers: jit.Out3,
    counts: jit.OutInts2,
    sums: jit.Out4,
) -> None:
    block, buffer_block = packing.align_block(workspaces[0]), packing.align_block(workspaces[1])
    ones, sqrt_weights, groups = block[n_values], block[len(block) - 1], block[len(block) - 2]
    stride, width = block.strides[0], buffers.shape[2]
    for first in range(start, stop, BLOCK_ROWS):
        n_rows = min(BLOCK_ROWS, stop - first)
        n_padded = packing.round_up(n_rows)
        packing.pack_rows(segments, first, n_rows, stop, None, block, LOOKAHEAD_ROWS)
        # Ones overwrite the codes. A negative weight gives NaN, which propagates to the sums.
        n_changes = 0
        for i in range(n_rows):
            code = ones[i] - first_code
            groups[i] = code_groups[np.uintp(int(code) + 1 if code >= 0 else 0)]
            n_changes += groups[i] != groups[0]
        for i in range(0, n_padded, LANES):
            sqrt_weight = sqrt(load(block, (n_values + 1, i))) if weighted else broadcast(1.0)
            store(sqrt_weights, i, sqrt_weight)
            store(ones, i, broadcast(1.0))
        for i in range(n_rows, n_padded):
            sqrt_weights[i] = 0

        if not n_changes and groups[0] >= 0:
            group = int(groups[0])
            for j in range(n_values):
                for i in range(0, n_padded, LANES):
                    sqrt_weight = load(sqrt_weights, i)
                    value = (load(block, (j, i)) - shifts[group, j]) * sqrt_weight
                    store(block, (j, i), where_positive(sqrt_weight, value, 0.0))
            for i in range(n_padded):
                ones[i] = sqrt_weights[i]
                counts[group, _N_SAMPLES] += sqrt_weights[i] > 0
            _add_tiles(block, n_rows, tiles, streams, sums[group])
            continue

        for i in range(0, n_rows, STRIP_WIDTH):
            for k in range(STRIP_WIDTH):
                if i + k >= n_rows or groups[i + k] < 0:
                    sqrt_weights[i + k] = 0
            indices = (
                _reserve_row(groups, sqrt_weights, i, counts),
                _reserve_row(groups, sqrt_weights, i + 1, counts),
                _reserve_row(groups, sqrt_weights, i + 2, counts),
                _reserve_row(groups, sqrt_weights, i + 3, counts),
            )
            for j in range(0, width, LANES):
                strip = packing.read_transposed(block.ctypes.data + j * stride + 8 * i, stride, 0)
                for k in range(STRIP_WIDTH):
                    if indices[k] >= 0:
                        group = int(groups[i + k])
                        value = (strip[k] - load(shifts, (group, j))) * sqrt_weights[i + k]
                        store(buffers, (group, indices[k], j), value)
            for k in range(STRIP_WIDTH):
                group = int(groups[i + k])
                n_buffered = counts[group, _N_BUFFERED] if indices[k] >= 0 else 0
                if n_buffered > BUFFER_ROWS - STRIP_WIDTH:
                    _pack_buffer(buffers[group], n_buffered, buffer_block)
                    _add_tiles(buffer_block, n_buffered, tiles, streams, sums[group])
                    counts[group, _N_BUFFERED] = 0

    for group in range(len(counts) if is_last else 0):
        if counts[group, _N_BUFFERED]:
            _pack_buffer(buffers[group], counts[group, _N_BUFFERED], buffer_block)
            _add_tiles(buffer_block, counts[group, _N_BUFFERED], tiles, streams, sums[group])
            counts[group, _N_BUFFERED] = 0


@jit.helper
def _reserve_row(groups: Floats, sqrt_weights: Floats, i: int, counts: Ints) -> int:
    """Return the index reserved for row i in its group's buffer, or -1 if its weight is zero."""
    if sqrt_weights[i] == 0:
        return -1
    group = np.uintp(groups[i])
    counts[group, _N_BUFFERED] += 1
    counts[group, _N_SAMPLES] += 1
    return int(counts[group, _N_BUFFERED] - 1)
