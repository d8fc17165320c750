"""The validated input of grouped and rolling fits, and the moments of ranges of its rows."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastlin.grouped.features import find_estimated_features, materialise_table, read_features
from fastlin.grouped.fits import Fits
from fastlin.inputs import (
    Dataset,
    InputOptions,
    Schema,
    Table,
    as_table,
    as_weights,
    require_same_order,
)
from fastlin.inputs.arrays import fill_masked_with_nan
from fastlin.inputs.conversion import require_same_rows
from fastlin.inputs.factor import FactorSplit, drop_unused_levels, mark_unused_levels
from fastlin.inputs.frame import require_no_stored_index
from fastlin.inputs.labels import Labels
from fastlin.inputs.names import get_text_names
from fastlin.inputs.outputs import find_backend
from fastlin.inputs.parameters import require_flag, require_number
from fastlin.inputs.validation import require_finite, require_not_negative
from fastlin.kernels.grouped import fitting, lane_fits, lanes, ordering
from fastlin.kernels.grouped.fitting import Decay, KernelDesign
from fastlin.kernels.runtime import packing
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.kernels.runtime.simd import CACHE_LINE, LANES
from fastlin.parallel import threads

MAX_FEATURES = 1000  # The moments in one SIMD vector then take 128 MB.
# Targets are fitted in batches, to bound the workspace. Each batch sums and eliminates XᵀX again.
_MAX_DESIGN_COLUMNS, _MIN_DESIGN_TARGETS = 1000, 250
IN_ROW_ORDER = np.empty(0, np.int64)
NO_DECAY = Decay()
_SAMPLE_ROWS = 256
_SORT_ROW_NS, _SORT_GROUP_NS = 2, 20  # Counting sort's cost per row, and per group and chunk.
# Long ranges are split into subranges, so that even one range fills all lanes of a vector.
_MAX_SUBRANGE_ROWS = 1024
_MAX_BATCH_ELEMENTS = 1 << 21  # 16 MB of moments at a time, whatever the number of rows.
_MAX_GATHERED_ELEMENTS = 1 << 20  # Dummies are expanded for this many at a time.
_MAX_UNSORTED_MEAN_ROWS = 200  # Sorting subranges by address is faster if they are longer.


class GroupedInput:
    """The validated X, y, weights and options of `fit_groups` or `fit_rolling`.

    `row_arguments` are the other arguments that have a value for each row.
    """

    def __init__(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        fit_intercept: bool,
        alpha: float,
        categorical_features: Any,
        n_jobs: int | None,
        **row_arguments: Any,
    ) -> None:
        require_flag("fit_intercept", fit_intercept)
        require_number("alpha", alpha)
        threads.check_n_jobs(n_jobs)
        features = read_features(X, InputOptions(categorical_features, n_jobs=n_jobs))
        require_no_stored_index(X, features.names, "X")
        targets = as_table(fill_masked_with_nan(y), "y")
        require_same_rows(features, targets)
        require_same_order(X=X, y=y, sample_weight=sample_weight, **row_arguments)
        weights = as_weights(fill_masked_with_nan(sample_weight), features)
        features = drop_unused_levels(mark_unused_levels(features, weights, n_jobs))
        self.schema = Schema.from_tables(features, targets)
        self.feature_indices = find_estimated_features(self.schema, fit_intercept, alpha)
        if factor_split := FactorSplit.from_table(features):
            if not len(self.feature_indices):
                raise ValueError("X has no features: each column is a category with one level.")
            features = features.select(self.feature_indices)
            features.names = tuple(np.array(self.schema.coef_names, object)[self.feature_indices])
            weights = _exclude_missing_labels(factor_split, weights)
        self.data = Dataset(features, targets, weights)
        self.p, self.q = features.n_columns, features.n_columns + targets.n_columns
        if self.p > MAX_FEATURES:
            raise ValueError(f"X has {self.p:,} features, but the limit is {MAX_FEATURES:,}.")
        self.predictors: list[Floats] = []  # Rows of `append_predictors`, from any thread.
        self.fit_intercept, self.sources = bool(fit_intercept), (X, y, *row_arguments.values())

        table = features.concatenate_columns(targets, weights or as_weights(1, features))
        # Keeps alive the memory that designs point to. A factor is expanded only where it is read.
        self.table = table if factor_split else table.materialise()
        self.exponents = _estimate_exponents(table)
        # A penalty determines every coefficient, so epsilon is zero if alpha > 0.
        self.params = np.zeros((3, self.q + 1))
        self.params[lanes.SCALE] = np.ldexp(1.0, -self.exponents)
        self.params[lanes.EPSILON] = table.get_epsilons() * (not alpha)
        with np.errstate(over="ignore"):
            penalties = np.ldexp(float(alpha), -2 * self.exponents[: self.p] - self.exponents[-1])
        if not penalties.max() < 1e300:
            raise ValueError(f"alpha={alpha} over the squares of X overflows float64. Rescale X.")
        self.params[lanes.PENALTY, : self.p] = penalties

    def build_designs(self, order: Ints, decay: Decay = NO_DECAY) -> Iterator[KernelDesign]:
        """Yield a design for each batch of targets that are missing in the same rows."""
        batch_size = max(_MAX_DESIGN_COLUMNS - self.p, _MIN_DESIGN_TARGETS)
        layout = np.zeros((self.q + 1, 3), np.int64)  # A placeholder, until `sum_gathered`.
        if self.table.is_in_place:
            layout = packing.list_columns(self.table.to_arrays())
        for targets in _partition_targets(self.table, range(self.p, self.q), batch_size):
            selected = self._list_columns(targets)
            columns = layout.take(selected, axis=0), self.params.take(selected, axis=1)
            yield KernelDesign(*columns, order, targets, self.fit_intercept, decay)

    def sum_gathered(self, design: KernelDesign, ranges: Ints, moments: Floats) -> bool:
        """Call `fitting.sum_ranges` on copies of the rows, with their dummies."""
        columns, is_valid = self._list_columns(design.targets), True
        totals = np.cumsum(ranges[:, lanes.STOP] - ranges[:, lanes.START]) * len(columns)
        splits = np.flatnonzero(np.diff(totals // _MAX_GATHERED_ELEMENTS)) + 1
        for starts, stops, indices in (block.T for block in np.split(ranges, splits)):
            ends = np.cumsum(lengths := stops - starts)
            rows = design.order[np.arange(ends[-1]) + np.repeat(stops - ends, lengths)]
            table = materialise_table(self.table.select(columns).take(rows))
            local = design._replace(
                layout=packing.list_columns(table.to_arrays()), order=IN_ROW_ORDER
            )
            local_ranges = np.column_stack([ends - lengths, ends, indices])
            is_valid &= fitting.sum_ranges(local, local_ranges, moments)
        return is_valid

    def _list_columns(self, targets: Ints) -> Ints:
        return np.array([*range(self.p), *(self.p + targets), self.q])

    def allocate_results(self, n_fits: int) -> Floats:
        """Return an uninitialised array of results, indexed [fit, target, entry]."""
        return np.empty((n_fits, self.q - self.p, lane_fits.count_results(self.p)))

    def require_valid(self, is_valid: bool) -> None:
        """Unless `is_valid`, raise for the first infinite value or negative weight."""
        if not is_valid:
            require_finite(*self.data, allow_missing=True)
            require_not_negative(self.data.weights)

    def build_fits(self, out: Floats) -> Fits:
        """Wrap the kernels' results as `Fits`, converting them to user units in place."""
        p, X, y, schema = self.p, self.data.X, self.data.y, self.schema
        predictors = np.concatenate(self.predictors)
        self.predictors.clear()
        predictors = predictors[predictors[:, 0].argsort()]
        indices = predictors[:, 0].astype(np.int64)
        solutions, null_vectors = predictors[:, 1 : p + 2], predictors[:, p + 2 :]
        if self.exponents.any():
            y_units = self.exponents[p:-1, None]
            coef_units, unitless = y_units - self.exponents[:p], 0 * y_units
            std_units = y_units + self.exponents[-1] // 2
            exponents = [coef_units, coef_units, y_units, y_units, unitless, std_units, unitless]
            np.ldexp(out, np.hstack(exponents), out=out)
            x_units = np.append(self.exponents[:p], 0)
            np.ldexp(solutions, y_units[indices % y.n_columns] - x_units, out=solutions)
            with np.errstate(over="ignore"):  # An infinite entry makes predictions NaN.
                np.ldexp(null_vectors, -x_units, out=null_vectors)
        out = out[:, 0] if y.is_vector else out
        backend, index = find_backend(*self.sources)
        return Fits(
            coef=out[..., :p],
            intercept=out[..., lane_fits.INTERCEPT],
            stderr=out[..., p : 2 * p],
            intercept_stderr=out[..., lane_fits.INTERCEPT_STDERR],
            r2=out[..., lane_fits.R2],
            residual_std=out[..., lane_fits.RESIDUAL_STD],
            n_samples=out[..., lane_fits.N_SAMPLES].astype(np.int64),
            keys=None,
            feature_names=get_text_names(X.names) or tuple(f"x{j}" for j in range(p)),
            target_names=get_text_names(y.names) or tuple(f"y{t}" for t in range(y.n_columns)),
            feature_labels=schema.feature_names,
            encoding=schema.encoding.serialize() if schema.encoding else None,
            feature_indices=self.feature_indices,
            backend=backend,
            index=index,
            deficient_indices=indices,
            basic_solutions=solutions,
            null_vectors=null_vectors,
        )


def _exclude_missing_labels(X: FactorSplit, weights: Table | None) -> Table | None:
    """Return weights that are zero where a label is missing, as its dummies cannot be NaN."""
    if not (
        masks := [factor.is_missing(slice(None)) for factor in X.factors if factor.has_missing]
    ):
        return weights
    values = weights.read()[:, 0] if weights else np.int8(1)
    return as_table(np.where(np.logical_or.reduce(masks), 0, values), "sample_weight")


def _estimate_exponents(table: Table) -> Ints:
    """Return each column's mean binary exponent, rounded to even, or zero if within ±100."""
    sample = np.abs(table.read(slice(None, None, table.n_rows // _SAMPLE_ROWS | 1)))
    is_usable = (sample > 0) & (sample < np.inf)
    n_usable = np.maximum(is_usable.sum(axis=0), 1)
    exponents = (np.frexp(sample)[1] * is_usable).sum(axis=0) // n_usable
    return np.where(np.abs(exponents) > 100, exponents.clip(-1000, 1000) & -2, 0).astype(np.int64)


def _partition_targets(table: Table, columns: range, batch_size: int) -> Iterator[Ints]:
    """Partition each batch of target `columns` into subsets with the same missing rows."""
    if len(columns) == 1:
        yield np.zeros(1, np.int64)
        return
    for first in range(0, len(columns), batch_size):
        batch = table.select(np.array(columns[first : first + batch_size]))
        subsets = [list(range(batch.n_columns))]
        for rows in batch.iter_blocks():
            if (is_missing := np.isnan(batch.read(rows))).any():
                by_mask: dict[tuple[int, bytes], list[int]] = {}
                for k, targets in enumerate(subsets):
                    for target in targets:
                        by_mask.setdefault((k, is_missing[:, target].tobytes()), []).append(target)
                subsets = list(by_mask.values())
        yield from (first + np.array(targets, np.int64) for targets in subsets)


def sort_rows(groups: Labels, n_jobs: int | None) -> tuple[Ints, Ints]:
    """Return the labelled rows, stably sorted by group, and the boundaries of the groups."""
    if not len(groups.keys):
        raise ValueError("Every label in groups is missing.")
    codes, n_groups = np.ascontiguousarray(groups.codes), len(groups.keys)
    chunks = threads.split_rows(len(codes), _SORT_ROW_NS, _SORT_GROUP_NS * n_groups)
    counts = np.zeros((len(chunks), n_groups + CACHE_LINE), np.int64)  # Avoids false sharing.

    def count_chunk(k: int) -> None:
        ordering.count_codes(codes[chunks[k].start : chunks[k].stop], counts[k])

    threads.run_tasks(count_chunk, range(len(chunks)), n_jobs, uses_blas=False)
    edges = np.concatenate([[0], counts.sum(axis=0).cumsum()])
    cursors, order = edges[:-1] + counts.cumsum(axis=0) - counts, np.empty(edges[-1], np.int64)

    def scatter_chunk(k: int) -> None:
        rows = chunks[k]
        ordering.scatter_rows(codes[rows.start : rows.stop], rows.start, cursors[k], order)

    threads.run_tasks(scatter_chunk, range(len(chunks)), n_jobs, uses_blas=False)
    return order, edges[: n_groups + 1]


def sum_ranges(
    inputs: GroupedInput, design: KernelDesign, starts: Ints, stops: Ints, n_jobs: int | None
) -> Floats:
    """Return the moments of each range of sorted rows, of any length."""
    counts = -((starts - stops) // _MAX_SUBRANGE_ROWS)
    if counts.max() <= 1:
        return _sum_subranges(inputs, design, starts, stops, n_jobs)
    parents = np.repeat(np.arange(len(counts)), counts)
    offsets = np.arange(len(parents)) - (np.cumsum(counts) - counts)[parents]
    lefts = starts[parents] + offsets * _MAX_SUBRANGE_ROWS
    rights = np.minimum(lefts + _MAX_SUBRANGE_ROWS, stops[parents])
    moments, size = np.zeros((len(starts), *design.moments_shape)), _get_batch_size(design)
    for first in range(0, len(parents), size):
        batch = slice(first, first + size)
        parts = _sum_subranges(inputs, design, lefts[batch], rights[batch], n_jobs)
        fitting.merge_by_index(parts, parents[batch], design.decay.rate, moments)
    return moments


def _sum_subranges(
    inputs: GroupedInput, design: KernelDesign, starts: Ints, stops: Ints, n_jobs: int | None
) -> Floats:
    moments = np.zeros((len(starts), *design.moments_shape))
    ranges = np.column_stack([starts, stops, np.arange(len(starts))])
    mean_rows = (stops - starts).sum() / len(starts)
    if len(design.order) and mean_rows > _MAX_UNSORTED_MEAN_ROWS:
        # Sort the ranges by first row. If groups are interleaved in memory, consecutive ranges then
        # read the same cache lines.
        ranges = ranges[np.argsort(design.order[starts], kind="stable")]

    def sum_chunk(chunk: range) -> None:
        function = fitting.sum_ranges if inputs.table.is_in_place else inputs.sum_gathered
        inputs.require_valid(function(design, ranges[chunk.start : chunk.stop], moments))

    chunks = threads.split_rows(len(ranges), design.row_ns * mean_rows, multiple=LANES)
    threads.run_tasks(sum_chunk, chunks, n_jobs)
    return moments


def iter_sliding_moments(
    inputs: GroupedInput, design: KernelDesign, starts: Ints, stops: Ints, n_jobs: int | None
) -> Iterator[Floats]:
    """Yield the moments of ranges, a batch at a time. `starts` and `stops` must be non-decreasing.

    The overlap of all ranges in a batch is itself a range, which a recursive call sums. Each level
    of the recursion holds one batch, and reads each row at most twice.
    """

    def sum_batch(starts: Ints, stops: Ints, overlap: Floats | None) -> Floats:
        has_rows = starts < stops
        if not has_rows.any():
            return np.zeros((len(starts), *design.moments_shape))
        # The endpoints split the rows into disjoint parts, and each range is a sequence of parts.
        lows, highs = starts[has_rows], stops[has_rows]
        bounds = np.union1d(lows, highs)
        lefts, rights = bounds[:-1], bounds[1:]
        is_used = np.searchsorted(lows, lefts, "right") > np.searchsorted(highs, lefts, "right")
        lefts, rights = lefts[is_used], rights[is_used]
        if overlap is None or starts[-1] >= stops[0]:
            parts = sum_ranges(inputs, design, lefts, rights, n_jobs)
        else:
            is_overlap = lefts == starts[-1]
            rights = np.where(is_overlap, lefts, rights)
            parts = sum_ranges(inputs, design, lefts, rights, n_jobs)
            parts[is_overlap] = overlap
        first_parts, stop_parts = lefts.searchsorted(starts), lefts.searchsorted(stops)
        return fitting.merge_ranges(parts, first_parts, stop_parts, design.decay.rate)

    size = _get_batch_size(design)
    if len(starts) <= size:
        yield sum_batch(starts, stops, None)
        return
    firsts = np.arange(0, len(starts), size)
    lasts = np.minimum(firsts + size, len(starts)) - 1
    overlaps = iter_sliding_moments(inputs, design, starts[lasts], stops[firsts], n_jobs)
    for first, overlap in zip(firsts, itertools.chain.from_iterable(overlaps), strict=True):
        yield sum_batch(starts[first : first + size], stops[first : first + size], overlap)


def _get_batch_size(design: KernelDesign) -> int:
    """Return the number of ranges in a batch. It does not depend on the number of threads."""
    return max(1, _MAX_BATCH_ELEMENTS // (LANES * math.prod(design.moments_shape))) * LANES
