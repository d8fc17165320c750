"""The sums of products of dense columns: pack a block of rows, then run the tiles over it.

A block holds the data's columns, a column of ones, zero padding up to a multiple of the tile size,
and last a column for the exact kernel's weights.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from fastlin.kernels.moments import tiles as micro_kernels
from fastlin.kernels.moments.sums import SQUARES, TOTALS
from fastlin.kernels.moments.tiles import TILE_ELEMENTS, TILE_SIZE
from fastlin.kernels.runtime import jit, packing, simd
from fastlin.kernels.runtime.double_double import DoubleDouble, get_element, set_element
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.kernels.runtime.packing import BLOCK_ROWS, LOOKAHEAD_ROWS, Span
from fastlin.kernels.runtime.simd import LANES, load, store, where_positive

_PANEL_COLUMNS = 32 * TILE_SIZE  # These stay in the level-2 cache while the others are read.


def list_tiles(n_features: int, n_columns: int) -> Ints:
    """Return the (left, right) first columns of the tiles that hold the required products.

    Products of one target with another are not required, so targets cost linear time.
    """
    starts = np.arange(0, n_columns + 1, TILE_SIZE)
    feature_starts, last = starts[starts < n_features], starts[-1]
    panels = []
    for first in range(0, n_columns + 1, _PANEL_COLUMNS):
        rights = starts[first // TILE_SIZE : (first + _PANEL_COLUMNS) // TILE_SIZE]
        left, right = np.meshgrid(feature_starts, rights, indexing="ij")
        panels.append(np.column_stack([left[left <= right], right[left <= right]]))
    target_starts = starts[len(feature_starts) :]
    squares = [target_starts, target_starts]
    totals = [target_starts, np.full_like(target_starts, last)]
    panels.append(np.column_stack([*squares, *totals]).reshape(-1, 2)[:-1])
    return np.concatenate(panels).astype(np.int64)


@jit.kernel
def scatter_tiles(tiles: jit.Ints2, tile_sums: jit.Floats3, sums: jit.Out3) -> None:
    """Copy the tiles to the upper triangle, totals and squares of `sums`."""
    for t in range(len(tiles)):
        left, right = tiles[t, 0], tiles[t, 1]
        lefts, rights = (left, left + TILE_SIZE), (right, right + TILE_SIZE)
        scatter_tile(tile_sums, t, TILE_SIZE, lefts, rights, sums)


@jit.helper
def scatter_tile(
    tile_sums: Floats,
    t: int,
    tile_width: int,
    lefts: tuple[int, int],
    rights: tuple[int, int],
    sums: Floats,
) -> None:
    """Copy tile `t` to `sums`. It has `tile_width` elements for each left column."""
    n_features, ones_index = sums.shape[1] - 2, sums.shape[2] - 1
    for i in range(lefts[0], min(lefts[1], ones_index + 1)):
        for j in range(max(i, rights[0]), min(rights[1], ones_index + 1)):
            if j == ones_index:
                row, column = n_features + TOTALS, i
            elif i < n_features:
                row, column = i, j
            elif i == j:
                row, column = n_features + SQUARES, j
            else:
                continue
            index = (i - lefts[0]) * tile_width + j - rights[0]
            set_element(sums, row, column, get_element(tile_sums, t, index))


@jit.helper
def split_weight(weight: float) -> DoubleDouble:
    """Return a power of two and a remainder below 4, with `power**2 * remainder == weight`.

    The split is exact. A negative weight gives values that are not finite.
    """
    power = simd.floor_power_of_two(simd.sqrt(weight))
    return power, where_positive(power, weight / (power * power), weight)


class Terms(NamedTuple):
    """What is summed: the weighted products of `(column - shift) * scale`."""

    weighted: bool
    """If true, the rows' last column holds weights. In the block, ones replace them."""
    exact: bool
    shift: Floats
    scale: Floats = np.empty(0)
    """If empty, the columns are not scaled."""


class TileSums:
    """Running sums for some tiles, with one thread's workspace."""

    list_tiles = staticmethod(list_tiles)
    scatter_tiles = staticmethod(scatter_tiles)
    tile_elements = TILE_ELEMENTS

    def __init__(self, terms: Terms, tiles: Ints) -> None:
        n_columns = len(terms.shift) - 1
        width = (n_columns // TILE_SIZE + 1) * TILE_SIZE
        self.terms, self.tiles = terms, tiles
        self.sums = np.zeros((2, len(tiles), TILE_ELEMENTS))
        self.n_samples = 0
        """The number of rows with positive weight."""
        self.max_deviation = np.zeros(n_columns)
        """Each column's largest `|x - shift|`. From the fast kernel, only `== 0` is reliable."""
        # The kernel clears these. `np.zeros` would release the GIL, and then wait to reacquire it.
        self._workspace = np.empty((width + 1, BLOCK_ROWS + packing.PADDING_ROWS))
        self._streams = np.empty((n_columns + 1 + TILE_SIZE, 2), np.int64)
        self._max_abs = np.zeros(width)

    def add(self, spans: Iterable[Span]) -> None:
        """Add rows."""
        weighted, exact, shift, scale = self.terms
        add_products = _add_fast if not exact else _add_weighted_exact if weighted else _add_exact
        for segments, start, stop in spans:
            self.n_samples += add_products(
                segments, start, stop, weighted, exact, shift, scale, self.tiles,
                self._workspace, self._streams, self._max_abs, self.sums, self.max_deviation,
            )  # fmt: skip


def _make_kernel(name: str, add_tile: Any) -> Callable[..., int]:
    """Return a kernel for one kind of tile, so that a fit compiles only the kind it needs."""

    def add_products(
        segments: jit.Ints2,
        start: int,
        stop: int,
        weighted: bool,
        exact: bool,
        shift: jit.Floats1,
        scale: jit.Floats1,
        tiles: jit.Ints2,
        workspace: jit.Out2,
        streams: jit.OutInts2,
        max_abs: jit.Out1,
        sums: jit.Out3,
        max_deviation: jit.Out1,
    ) -> int:
        block = packing.align_block(workspace)
        weights = block[len(block) - 1]
        for j in range(len(block)):
            for i in range(0, BLOCK_ROWS, LANES):
                store(block, (j, i), simd.broadcast(0.0))
        # Unused streams get a valid address, since prefetching an unmapped one is slow.
        for k in range(len(streams)):
            streams[k, 0], streams[k, 1] = workspace.ctypes.data, 0
        # With narrow rows, packing takes longer than the tiles, so it does the prefetching.
        is_narrow = len(max_deviation) < 8
        lookahead = LOOKAHEAD_ROWS * is_narrow
        n_samples = 0
        for first in range(start, stop, BLOCK_ROWS):
            n_rows = min(BLOCK_ROWS, stop - first)
            packing.pack_rows(segments, first, n_rows, stop, shift, block, lookahead)
            n_samples += prepare_block(
                block, n_rows, first == start, weighted, exact, scale, max_abs, max_deviation
            )
            stream = n_streams = 0
            if not is_narrow:
                n_streams = packing.plan_prefetches(segments, first + LOOKAHEAD_ROWS, streams)
            n_rows = packing.round_up(n_rows)
            for t in range(len(tiles)):
                left, right = tiles[t, 0], tiles[t, 1]
                add_tile(sums, t, block, left, right, n_rows, streams, stream, max_abs, weights)
                stream = min(n_streams, stream + (TILE_SIZE if left == right else 1))
        return n_samples

    add_products.__name__ = add_products.__qualname__ = name
    return jit.kernel(add_products)


_add_fast = _make_kernel("add_fast", micro_kernels.add_fast_tile)
_add_exact = _make_kernel("add_exact", micro_kernels.add_exact_tile)
_add_weighted_exact = _make_kernel("add_weighted_exact", micro_kernels.add_weighted_exact_tile)


@jit.routine
def prepare_block(
    block: jit.Out2,
    n_rows: int,
    is_first: bool,
    weighted: bool,
    exact: bool,
    scale: jit.Floats1,
    max_abs: jit.Out1,
    max_deviation: jit.Out1,
) -> int:
    """Turn packed rows into the terms that tiles multiply. Count those with positive weight."""
    ones_index, n_padded, n_samples = len(max_deviation), packing.round_up(n_rows), n_rows
    factors = block[ones_index]
    if weighted:
        n_samples = _take_square_roots(factors, block[len(block) - 1], n_padded, exact)
    elif is_first or n_rows < BLOCK_ROWS or len(scale):
        for i in range(n_padded):
            factors[i] = i < n_rows

    for j in range(ones_index + 1):
        if j < ones_index and (exact or max_deviation[j] == 0):
            max_abs[j] = _compute_max_abs(block[j], factors, n_padded)
            max_deviation[j] = simd.maximum(max_abs[j], max_deviation[j])
        if weighted or len(scale) or (j == ones_index and exact):
            column_scale = scale[j] if len(scale) else 1.0
            max_abs[j] = _scale_column(block, j, ones_index, column_scale, n_padded)
    return n_samples


@jit.helper
def _take_square_roots(factors: Floats, remainders: Floats, n_rows: int, exact: bool) -> int:
    """Replace weights with the factors for their rows, and count the positive ones.

    The factor is the weight's square root. That would be rounded, so the exact kernel uses the
    power of two from `split_weight` instead, and stores the remainder in `remainders`.
    """
    count = simd.broadcast(0.0)
    for i in range(0, n_rows, LANES):
        weight = load(factors, i)
        count += where_positive(weight, 1.0, 0.0)
        if exact:
            power, remainder = split_weight(weight)
            store(factors, i, power)
            store(remainders, i, remainder)
        else:
            store(factors, i, simd.sqrt(weight))
    return int(simd.lane_sum(count))


@jit.helper
def _compute_max_abs(column: Floats, factors: Floats, n_rows: int) -> float:
    largest = simd.broadcast(0.0)
    for i in range(0, n_rows, LANES):
        magnitude = where_positive(load(factors, i), abs(load(column, i)), 0.0)
        largest = simd.maximum(magnitude, largest)
    return float(simd.lane_max(largest))


@jit.helper
def _scale_column(block: Floats, column: int, ones_index: int, scale: float, n_rows: int) -> float:
    """Multiply a column by its rows' factors and by `scale`, and return its new max |x|."""
    largest = simd.broadcast(0.0)
    for i in range(0, n_rows, LANES):
        value = load(block, (column, i))
        if column != ones_index:
            factor = load(block, (ones_index, i))
            value = where_positive(factor, value * factor, 0.0)  # Zero-weight rows may hold NaN.
        store(block, (column, i), value * scale)
        largest = simd.maximum(abs(value), largest)
    return float(simd.lane_max(largest)) * scale
