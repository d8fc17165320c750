"""One pass over the rows, on all threads, that sums the products of shifted columns.

There is a pass for each type of storage: dense, sparse, and with factors (categorical columns).
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastlin.inputs import Dataset, Table
from fastlin.inputs.factor import NO_COLUMN, FactorSplit
from fastlin.inputs.validation import unwrap_zero_filled
from fastlin.kernels.moments import line
from fastlin.kernels.moments.levels import LevelSums, Slots
from fastlin.kernels.moments.panels import PANEL_ROWS, PanelSums
from fastlin.kernels.moments.products import Terms, TileSums, scatter_tiles
from fastlin.kernels.moments.sparse_products import SparseSums
from fastlin.kernels.moments.sums import SQUARES, TOTALS, mirror_triangle
from fastlin.kernels.runtime.double_double import add_in_place
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg import double_double
from fastlin.parallel import threads

_SPARSE_BLOCK_ROWS = 8192  # Rows whose targets and weights are converted at a time.
_SUMS_PER_BAND = 1 << 17  # A band of this many sparse sums, half of them used, stays in the cache.
_MIN_BAND_VALUES = 6  # With fewer of a row's values per band, rereading rows costs too much.
_PANEL_TARGETS = 512  # A block of this many columns still fits in the level-2 cache.
_MIN_PARTITIONED_SUMS = 1 << 19  # From this many sums, a copy per chunk costs more than it saves.
# The minimum rows per part for a split in two, each part with its own copy of the sums. Twice the
# parts need four times the rows in total.
_MIN_PART_ROWS = 2048
_MAX_COPIED_SUMS = 1 << 25  # The copies stay within 128 MB.
_MAX_EXACT_LINE_ROWS = 1024  # Exact sums of this many rows cost less than a call's overhead.
_MIN_PANEL_FEATURES = 112  # From this many features, outer products are faster than dot products.

_Tiled = TileSums | PanelSums


class RawSums(NamedTuple):
    """The uncentred result of a pass."""

    sums: Floats
    """The upper triangle and totals, as `fastlin.kernels.moments.sums.centre` takes them."""
    max_deviation: Floats
    """Each column's largest `|x - shift|`. From the fast kernel, only zero or not is meaningful."""
    n_samples: int

    @classmethod
    def from_accumulator(cls, accumulator: _Tiled | SparseSums) -> "RawSums":
        """Return the totals so far, with the sums still in the layout of `accumulator`."""
        return cls(accumulator.sums, accumulator.max_deviation, accumulator.n_samples)

    def add_in_place(self, other: "RawSums") -> "RawSums":
        """Add the sums of further rows, in place."""
        add_in_place(self.sums, other.sums)
        max_deviation = np.maximum(self.max_deviation, other.max_deviation)
        return RawSums(self.sums, max_deviation, self.n_samples + other.n_samples)


def estimate_row_ns(n_features: int, n_columns: int) -> float:
    """Estimate the nanoseconds for one dense row in the fast kernel."""
    return n_columns / 3 + n_features * (n_columns - n_features / 2) / 50


def estimate_sparse_row_ns(data: Dataset) -> float:
    """Estimate the nanoseconds for one row in the sparse kernel."""
    starts = data.X.sparse.indptr
    step = len(starts) // _SPARSE_BLOCK_ROWS | 1  # A sample of the rows is enough.
    counts = starts[1::step] - starts[:-1:step] + (data.y.n_columns + 1.0)
    return 1.5 * float(np.square(counts).mean())


def is_sparse_kernel_faster(data: Dataset) -> bool:
    """Return whether X is sparse, and the sparse kernel is faster than densifying each block."""
    if data.X.sparse is None:
        return False
    p = data.X.n_columns
    return estimate_sparse_row_ns(data) < 2 * estimate_row_ns(p, p + data.y.n_columns) + 4 * p


def sum_dense(data: Dataset, terms: Terms, n_jobs: int | None) -> RawSums:
    """Sum products with the fast or the exact kernel. The last shift, the intercept's, is zero."""
    n, p, q = data.X.n_rows, data.X.n_columns, len(terms.shift) - 1
    if q - p > _PANEL_TARGETS > 8 * p:
        return _sum_by_target_panels(data, terms, n_jobs)
    table = unwrap_zero_filled(data.X.concatenate_columns(data.y, data.weights))
    if (p, q) == (1, 2) and not (terms.exact or len(terms.scale)) and line.is_readable(table.parts):
        return sum_line(table, terms.shift, n_jobs)
    row_ns = estimate_row_ns(p, q) * (2.5 if terms.exact else 1)
    sums = np.zeros((2, p + 2, q + 1))
    kind = PanelSums if p >= _MIN_PANEL_FEATURES and not terms.exact else TileSums
    if sums.size >= _MIN_PARTITIONED_SUMS:
        return _sum_by_partitions(kind, table, terms, row_ns, sums, n_jobs)
    tiles = _list_cached_tiles(kind, p, q)

    def sum_chunk(rows: range) -> RawSums:
        accumulator = kind(terms, tiles)
        accumulator.add(table.iter_spans(rows))
        return RawSums.from_accumulator(accumulator)

    tiled = sum_chunks(sum_chunk, n, row_ns, len(tiles) * kind.tile_elements, n_jobs)
    kind.scatter_tiles(tiles, tiled.sums, sums)
    return RawSums(sums, tiled.max_deviation, tiled.n_samples)


def sum_short(data: Dataset, terms: Terms, n_jobs: int | None) -> RawSums:
    """Compute `sum_dense` without chunking, whose overhead would dominate on short input."""
    X, y, weights = data
    p, q = X.n_columns, len(terms.shift) - 1
    accumulator = TileSums(terms, _list_cached_tiles(TileSums, p, q))
    sums = np.zeros((2, p + 2, q + 1))
    accumulator.add(X.concatenate_columns(y, weights).iter_spans(range(X.n_rows)))
    scatter_tiles(accumulator.tiles, accumulator.sums, sums)
    return RawSums(sums, accumulator.max_deviation, accumulator.n_samples)


def sum_line(table: Table, shift: Floats, n_jobs: int | None) -> RawSums:
    """Sum x, y and any weights, in columns that `fastlin.kernels.moments.line` can read."""
    ((segments, _, n),) = table.iter_spans(range(table.n_rows))
    exact = n <= _MAX_EXACT_LINE_ROWS

    def sum_chunk(rows: range) -> RawSums:
        return RawSums(*line.sum_line((segments, rows.start, rows.stop), shift, exact))

    chunks = threads.split_rows(n, table.n_columns / 6)
    parts = threads.run_tasks(sum_chunk, chunks, n_jobs, uses_blas=False)
    return functools.reduce(RawSums.add_in_place, parts)


@functools.lru_cache(64)
def _list_cached_tiles(kind: type[_Tiled], n_features: int, n_columns: int) -> Ints:
    return kind.list_tiles(n_features, n_columns)


def _sum_by_partitions(
    kind: type[_Tiled], table: Table, terms: Terms, row_ns: float, sums: Floats, n_jobs: int | None
) -> RawSums:
    """Fill large `sums` by splitting the rows into parts, and the tiles into partitions.

    A task sums one partition of the tiles over one part of the rows. The parts depend only on the
    data's shape, and the partitions do not affect rounding, so the result is the same for any
    number of threads.
    """
    n, n_threads = table.n_rows, threads.count_threads(n_jobs)
    max_parts = min(math.sqrt(2 * n / _MIN_PART_ROWS), _MAX_COPIED_SUMS / sums.size)
    n_parts = 2 ** int(math.log2(max(max_parts, 1)))
    tiles = kind.list_tiles(sums.shape[1] - 2, sums.shape[2] - 1)
    n_partitions = n_threads // math.gcd(n_threads, n_parts)

    def create_accumulators(tile_subset: Ints) -> list[_Tiled]:
        return [kind(terms, tile_subset) for _ in range(n_parts)]

    def add_rows(rows: range, task: tuple[int, _Tiled]) -> None:
        part, accumulator = task
        size = math.ceil(len(rows) / n_parts / PANEL_ROWS) * PANEL_ROWS
        accumulator.add(table.iter_spans(rows[part * size : (part + 1) * size], PANEL_ROWS))

    def merge_parts(parts: list[_Tiled]) -> RawSums:
        total = functools.reduce(RawSums.add_in_place, map(RawSums.from_accumulator, parts))
        kind.scatter_tiles(parts[0].tiles, total.sums, sums)
        return total._replace(sums=sums)

    tile_subsets = np.array_split(tiles, n_partitions)
    partitions = threads.run_tasks(create_accumulators, tile_subsets, n_jobs, uses_blas=False)
    tasks = [task for parts in partitions for task in enumerate(parts)]
    step = n_parts * math.ceil(threads.MAX_KERNEL_CALL_NS / row_ns / PANEL_ROWS) * PANEL_ROWS
    for start in range(0, n, step):
        rows = range(n)[start : start + step]
        threads.run_tasks(functools.partial(add_rows, rows), tasks, n_jobs)
    return threads.run_tasks(merge_parts, partitions, n_jobs, uses_blas=False)[0]


def _sum_by_target_panels(data: Dataset, terms: Terms, n_jobs: int | None) -> RawSums:
    """Sum `_PANEL_TARGETS` targets at a time, since a block of all would not fit in the cache."""
    p, q = data.X.n_columns, len(terms.shift) - 1
    sums, max_deviation = np.zeros((2, p + 2, q + 1)), np.zeros(q)

    def sum_panel(first: int) -> int:
        targets = np.arange(first, min(first + _PANEL_TARGETS, q - p))
        columns = np.concatenate([np.arange(p), p + targets, [q]])
        raw = sum_dense(data._replace(y=data.y.select(targets)), select_terms(terms, columns), 1)
        sums[:, :, p + targets] = raw.sums[:, :, p:-1]
        max_deviation[p + targets] = raw.max_deviation[p:]
        if not first:
            sums[:, :, :p] = raw.sums[:, :, :p]
            sums[:, :, q] = raw.sums[:, :, -1]
            max_deviation[:p] = raw.max_deviation[:p]
        return raw.n_samples

    n_samples = threads.run_tasks(sum_panel, range(0, q - p, _PANEL_TARGETS), n_jobs)[0]
    return RawSums(sums, max_deviation, n_samples)


def select_terms(terms: Terms, columns: Ints) -> Terms:
    """Return the terms for some of the columns."""
    scale = terms.scale[columns] if len(terms.scale) else terms.scale
    return terms._replace(shift=terms.shift[columns], scale=scale)


def compute_gram(
    table: Table, exact: bool, n_jobs: int | None, weights: Table | None = None
) -> Floats:
    """Return `tableᵀ W table` in double-double. The squares must be within range."""
    size = table.n_columns
    data = Dataset(table, Table.empty(table.n_rows), weights)
    run_pass = sum_sparse if is_sparse_kernel_faster(data) else sum_dense
    terms = Terms(weights is not None, exact, np.zeros(size + 1))
    mirror_triangle(sums := run_pass(data, terms, n_jobs).sums)
    return np.ascontiguousarray(sums[:, :size, :size])


def sum_sparse(data: Dataset, terms: Terms, n_jobs: int | None) -> RawSums:
    """Sum products exactly, visiting only the stored values of X."""
    matrix, dense, q = data.X.sparse, data.y.concatenate_columns(data.weights), len(terms.shift) - 1
    n, p = matrix.shape
    n_sums = (p + 2) * (q + 1)
    n_bands = 2 * int(min(n_sums / _SUMS_PER_BAND, matrix.nnz / n / _MIN_BAND_VALUES) / 2) or 1
    # Bands of equal area in the triangle of products. They do not affect rounding.
    edges = [int(p - p * math.sqrt(1 - k / n_bands)) for k in range(n_bands)]
    bands = [*itertools.starmap(range, itertools.pairwise([*edges, q]))]

    def sum_chunk(rows: range) -> RawSums:
        accumulator, band_jobs = SparseSums(matrix, terms), n_jobs if len(rows) == n else 1
        for block in dense.iter_blocks(
            rows, max_elements=_SPARSE_BLOCK_ROWS * (dense.n_columns or 1)
        ):
            add_band = functools.partial(accumulator.add, block.start, dense.read(block))
            threads.run_tasks(add_band, bands, band_jobs, uses_blas=False)
        return RawSums.from_accumulator(accumulator)

    return sum_chunks(sum_chunk, n, estimate_sparse_row_ns(data), n_sums, n_jobs)


def sum_chunks(
    sum_chunk: Callable[[range], RawSums],
    n_rows: int,
    row_ns: float,
    n_sums: int,
    n_jobs: int | None,
) -> RawSums:
    """Add up `sum_chunk` over all rows, given the cost of a row and the size of a result."""
    chunks = threads.split_rows(n_rows, row_ns, chunk_ns=3 * n_sums)
    if len(chunks) == 1:
        return sum_chunk(chunks[0])
    results = threads.run_task_batches(sum_chunk, chunks, n_jobs, 16 * n_sums, uses_blas=False)
    return functools.reduce(RawSums.add_in_place, results)


def _estimate_level_row_ns(X: FactorSplit, n_targets: int) -> float:
    """Estimate the nanoseconds for one row, excluding products among numeric columns."""
    k, width = len(X.factors), X.numeric.n_columns + n_targets + 1
    return k * (1 + width / 4 + k / 4)


def sum_with_levels(data: Dataset, X: FactorSplit, terms: Terms, n_jobs: int | None) -> RawSums:
    """Compute `sum_dense` for rows with factors. `terms` must not shift a level or scale a column.

    A level's column is an indicator, so its product with a numeric column is that column's sum over
    the level's rows. Its products with another factor's levels form a weighted contingency table.
    All are summed in double-double.
    """
    p, q = data.X.n_columns, len(terms.shift) - 1
    numeric, edges = X.numeric_columns, X.slot_edges
    values = np.append(numeric, np.arange(p, q))
    by_slot, contingency, n_samples = sum_slots(data, X, terms.shift[values], n_jobs)

    sums, max_deviation = np.zeros((2, p + 2, q + 1)), np.zeros(q)
    if len(values):
        numeric_terms = select_terms(terms, np.append(values, q))
        dense = sum_dense(data._replace(X=X.numeric), numeric_terms, n_jobs)
        rows = np.append(numeric, [p + TOTALS, p + SQUARES])
        sums[:, rows[:, None], np.append(values, q)] = dense.sums
        max_deviation[values] = dense.max_deviation
    # The levels of a factor must add up to these totals exactly, so both come from one sum.
    ones = double_double.from_floats(np.ones((1, edges[1])))
    totals = double_double.matmul(ones, by_slot[:, : edges[1]])[:, 0]
    if np.isfinite(sums[0, p + TOTALS]).all():
        sums[:, p + TOTALS, np.append(values, q)] = totals

    spans = [slice(s, s + f.shape[1]) for f, s in zip(X.factors, X.starts, strict=True)]
    table_start = 0
    for f, span in enumerate(spans):
        levels, slots = np.arange(span.start, span.stop), by_slot[:, edges[f] : edges[f + 1]]
        weights = slots[:, :-1, -1]
        sums[:, span, values] = slots[:, :-1, :-1]
        sums[:, numeric, span] = slots[:, :-1, : len(numeric)].swapaxes(1, 2)
        sums[:, levels, levels] = sums[:, p + TOTALS, span] = weights
        max_deviation[span] = weights[0] > 0
        if len(levels) and not slots[0, -1, -1]:
            # These indicators add up to the column of ones, so they are collinear. Marking the
            # largest as constant makes `AccumulationResult.check_accuracy` skip it.
            max_deviation[span.start + weights[0].argmax()] = 0

        shape = 2, len(levels) + 1, edges[-1] - edges[f + 1]
        table = contingency[:, table_start : table_start + shape[1] * shape[2]].reshape(shape)
        table_start += shape[1] * shape[2]
        for other, start in zip(spans[f + 1 :], edges[f + 1 :] - edges[f + 1], strict=False):
            sums[:, span, other] = table[:, :-1, start : start + other.stop - other.start]
    return RawSums(sums, max_deviation, n_samples)


def sum_slots(
    data: Dataset, X: FactorSplit, shift: Floats, n_jobs: int | None, has_tables: bool = True
) -> tuple[Floats, Floats, int]:
    """Return the sums of `[values 1]` by slot, any contingency tables, and the row count."""
    edges = X.slot_edges
    entry_slots = [
        np.where(factor.lookup == NO_COLUMN, stop - 1, start + factor.lookup)
        for factor, (start, stop) in zip(X.factors, itertools.pairwise(edges), strict=True)
    ]
    first_later = np.repeat(edges[1:], np.diff(edges))
    n_later = (edges[-1] - first_later) * has_tables
    table_offsets = np.cumsum(n_later) - n_later - first_later
    slots = Slots(X.offsets, np.concatenate(entry_slots), table_offsets, int(n_later.sum()))
    table = unwrap_zero_filled(X.numeric.concatenate_columns(data.y, X.codes, data.weights))
    n_sums = int(edges[-1]) * (len(shift) + 1)
    size = n_sums + slots.n_cross_weights

    def sum_chunk(rows: range) -> RawSums:
        accumulator = LevelSums(slots, shift, data.weights is not None)
        accumulator.add(table.iter_spans(rows))
        flat, by_slot = np.zeros((2, 1, size)), accumulator.slot_sums[:, :, : len(shift) + 1]
        flat[:, 0, :n_sums] = by_slot.swapaxes(0, 1).reshape(2, -1)
        flat[: accumulator.cross_weights.shape[1], 0, n_sums:] = accumulator.cross_weights.T
        return RawSums(flat, np.empty(0), accumulator.n_samples)

    row_ns = _estimate_level_row_ns(X, data.y.n_columns)
    flat, _, n_samples = sum_chunks(sum_chunk, table.n_rows, row_ns, size, n_jobs)
    return flat[:, 0, :n_sums].reshape(2, edges[-1], -1), flat[:, 0, n_sums:], n_samples
