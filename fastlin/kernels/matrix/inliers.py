"""The change in the moments of Huber's inliers, from the rows that enter or leave that set.

Such rows are copied to one of two buffers, whose products are summed when it is full.
"""

import math

import numpy as np

from fastlin.kernels.moments.tiles import TILE_ELEMENTS, TILE_SIZE, add_fast_tile
from fastlin.kernels.runtime import packing, simd
from fastlin.kernels.runtime.jit import Floats, Ints, as_int64, helper
from fastlin.kernels.runtime.packing import BLOCK_ROWS
from fastlin.kernels.runtime.simd import LANES, load, where_positive

Buffers = tuple[Floats, Ints, Floats, Ints]
"""The rows, their count and their tile sums, each for entering and then leaving; and streams."""


def make_buffers(n_columns: int) -> Buffers:
    """Return empty buffers for rows of this width."""
    n_tiles = -(-n_columns // TILE_SIZE)
    rows = packing.make_aligned_zeros(2, n_tiles * TILE_SIZE, BLOCK_ROWS + packing.PADDING_ROWS)
    streams = np.array([[rows.ctypes.data, 0]] * TILE_SIZE)  # Tiles need an address to prefetch.
    return rows, np.zeros(2, np.int64), np.zeros((2, 2, n_tiles**2, TILE_ELEMENTS)), streams


def assemble_moments(sums: Floats, n_columns: int) -> Floats:
    """Return `Σ w·z·zᵀ` over the rows that entered, minus that over the rows that left."""
    n_tiles, (entered, left) = math.isqrt(sums.shape[2]), sums[:, 0, :, : TILE_SIZE**2]
    tiles = (entered - left).reshape(n_tiles, n_tiles, TILE_SIZE, TILE_SIZE)
    upper = tiles.swapaxes(1, 2).reshape(n_tiles * TILE_SIZE, n_tiles * TILE_SIZE)
    return (upper + np.triu(upper, 1).T)[:n_columns, :n_columns]


@helper
def add_changes(
    buffers: Buffers, block: Floats, residuals: Floats, previous: Floats, limit: float
) -> None:
    """Add the rows for which `|residual| ≤ limit` and `|previous| ≤ 1` differ.

    The last column of `block` has the weights. `previous` is overwritten.
    """
    (rows, counts, _, _), n_dense = buffers, len(block) - 1
    for i in range(0, BLOCK_ROWS, LANES):
        was_outlier = where_positive(abs(load(previous, i)) - 1.0, 1.0, 0.0)
        change = was_outlier - where_positive(abs(load(residuals, i)) - limit, 1.0, 0.0)
        if simd.is_zero(change):
            continue
        simd.store(previous, i, change * simd.sqrt(load(block, (n_dense, i))))
        for row in range(np.uintp(i), np.uintp(i + LANES)):
            if previous[row] != 0:
                side, factor = np.uintp(previous[row] < 0), abs(previous[row])
                index = np.uintp(counts[side])
                for j in range(np.uintp(n_dense)):
                    rows[side, j, index] = block[j, row] * factor
                rows[side, n_dense, index] = factor
                counts[side] += 1
                if counts[side] == BLOCK_ROWS:
                    flush_buffer(buffers, as_int64(previous[row] < 0))


@helper
def flush_buffer(buffers: Buffers, side: int) -> None:
    """Add the products of a buffer's rows to its sums, and empty it."""
    rows, counts, sums, streams = buffers
    block, n_tiles, n_rows = rows[side], rows.shape[1] // TILE_SIZE, packing.round_up(counts[side])
    for i in range(counts[side], n_rows):
        for j in range(len(block)):
            block[j, i] = 0
    for a in range(n_tiles if n_rows else 0):
        for b in range(a, n_tiles):
            t, left, right = a * n_tiles + b, a * TILE_SIZE, b * TILE_SIZE
            add_fast_tile(sums[side], t, block, left, right, n_rows, streams, 0, block[0], block[0])
    counts[side] = 0
