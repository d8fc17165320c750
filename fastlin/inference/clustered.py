"""Cluster-robust covariances, in one or two cluster dimensions (columns of `groups`).

    V = G / (G - 1) · (n - 1) / df · Σ_g (bread @ s_g)(bread @ s_g)ᵀ,  s_g = Σ scores in cluster g

Two dimensions a and b give `V_a + V_b - V_ab` (Cameron, Gelbach and Miller), where V_ab clusters
by intersection: the rows that have the same label in every dimension. So scores are first summed
by intersection. In one dimension, the intersections are the clusters.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastlin.inference.classical import Estimates
from fastlin.inference.scores import Checksum, RowScores, sum_results
from fastlin.inference.whitening import extend_bread
from fastlin.inputs import Dataset, Table, levels
from fastlin.inputs.dask import has_rows, is_dask
from fastlin.inputs.label_index import CombinationIndex, reserve_codes
from fastlin.inputs.labels import Labels, encode_columns
from fastlin.inputs.table import MAX_BLOCK_ELEMENTS
from fastlin.inputs.validation import require_valid_weights
from fastlin.kernels.grouped.ordering import sort_by_code
from fastlin.kernels.inference.scores import add_rows
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.parallel import threads
from fastlin.parallel.blas import serial_blas

_MAX_SCORE_ELEMENTS = 1 << 21  # The size of one thread's array of summed scores.
_MAX_GATHERED_ROWS = 1 << 15  # Per task, so that the rows stay in the cache while they are scored.


def split_cluster_arguments(groups: Any) -> dict[str, Any]:
    """Split `groups=[a, b]` into a and b, but no other form. The keys are for error messages."""
    if isinstance(groups, list | tuple) and groups:
        first = groups[0]
        is_vector = isinstance(first, list | tuple | range) or hasattr(first, "__array__")
        # A list may also contain two labels for each row. It is then longer than its items.
        if is_dask(first) or (is_vector and has_rows(first) and len(first) > len(groups)):
            return {f"groups[{k}]": vector for k, vector in enumerate(groups)}
    return {"groups": groups}


def read_cluster_dimensions(groups: Any, n_rows: int, weights: Table | None = None) -> list[Labels]:
    """Encode each cluster dimension. Only a row of zero weight may have a missing label."""
    if groups is None:
        raise ValueError("This cov_type needs groups, with a label for each row.")
    if isinstance(groups, list) and groups and isinstance(groups[0], Labels):
        return groups
    dimensions = []
    for name, labels in split_cluster_arguments(groups).items():
        for column in encode_columns(labels, name, n_rows, weights is not None)[0]:
            codes = column.codes
            if weights and len(unlabelled := np.flatnonzero(codes < 0)):
                if len(invalid_rows := unlabelled[weights.read(unlabelled)[:, 0] > 0]):
                    raise ValueError(f"{name} has a missing label at row {invalid_rows[0]}.")
                codes = np.maximum(codes, 0)  # Unlabelled rows join cluster 0, with zero weight.
            dimensions.append(Labels(codes, column.keys))
    if len(dimensions) > 2:
        raise ValueError(f"groups must have one or two columns, not {len(dimensions)}.")
    return dimensions


def require_two_clusters(n_clusters: int) -> None:
    """Raise if there are fewer than two clusters."""
    if n_clusters < 2:
        raise ValueError("groups has a single cluster, but clustered errors need at least two.")


def concatenate_labels(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate labels, so that two are equal afterwards only if their values are.

    NumPy's common dtype would round large integers, convert numbers to text, and overflow on
    distant dates. Python objects compare exactly.
    """
    dtypes = {column.dtype for column in columns}
    if len(dtypes) == 1 and columns[0].dtype.kind != "O":
        return np.concatenate(columns)
    labels = map(levels.to_python_label, itertools.chain(*columns))
    keys = np.fromiter(map(levels.get_label_key, labels), object)
    if len(dtypes) > 1 and (dtype_conflict := levels.find_dtype_conflict(keys.tolist())):
        raise levels.make_dtype_conflict_error("groups", *dtype_conflict)
    return keys


class SortedRows(NamedTuple):
    """Row indices, sorted by cluster intersection."""

    rows: Ints
    edges: Ints
    """The start of each intersection in `rows`, and the end of the last."""
    codes: list[Ints]
    """Each intersection's code in each dimension."""

    @classmethod
    def from_labels(cls, dimensions: list[Labels], weights: Table | None = None) -> "SortedRows":
        """Sort the rows with positive weight."""
        require_valid_weights(weights)
        n_rows = len(dimensions[0].codes)
        rows = np.flatnonzero(weights.read()[:, 0]) if weights else np.arange(n_rows)
        # The dimension with most clusters is the primary key, so its totals are visited in order.
        for labels in sorted(dimensions, key=lambda labels: len(labels.keys)):
            rows = sort_by_code(rows, _take_codes(labels, rows).astype(np.int64), len(labels.keys))
        row_codes = [_take_codes(labels, rows) for labels in dimensions]
        is_edge = np.zeros(len(rows) + 1, bool)
        is_edge[[0, -1]] = True
        for codes in row_codes:
            is_edge[1:-1] |= codes[1:] != codes[:-1]
        edges = np.flatnonzero(is_edge)
        return cls(rows, edges, [codes.take(edges[:-1]).astype(np.int64) for codes in row_codes])

    @property
    def sizes(self) -> Ints:
        """The number of rows in each intersection."""
        return np.diff(self.edges)

    def split(self, n_rows: int, max_intersections: int | None = None) -> list["SortedRows"]:
        """Split into chunks of about `n_rows` rows, without dividing any intersection."""
        bounds = self.edges.searchsorted([*range(0, len(self.rows), n_rows), len(self.rows)])
        if max_intersections:
            bounds = np.r_[bounds, 0 : bounds[-1] : max_intersections]
        return [
            SortedRows(
                self.rows[self.edges[first] : self.edges[stop]],
                self.edges[first : stop + 1] - self.edges[first],
                [codes[first:stop] for codes in self.codes],
            )
            for first, stop in itertools.pairwise(np.unique(bounds))
        ]


def _take_codes(labels: Labels, rows: Ints) -> np.ndarray:
    """Return the codes of `rows`, in the narrowest dtype so that more of them fit in the cache."""
    return labels.codes.astype(np.min_scalar_type(len(labels.keys))).take(rows)


@dataclass(frozen=True)
class PartialSums:
    """Results from batches or partitions. One cluster may occur in several parts.

    A part has a length, and its class has `merge(parts)`.
    """

    parts: tuple[Any, ...]

    def __add__(self, other: "PartialSums") -> "PartialSums":
        # Merging only when the total size has doubled keeps the total cost linear.
        combined = PartialSums(self.parts + other.parts)
        sizes = [*map(len, combined.parts)]
        return combined if sum(sizes) <= 2 * sizes[0] else PartialSums((combined.merge_parts(),))

    def merge_parts(self) -> Any:
        """Return all the parts merged into one."""
        return self.parts[0].merge(self.parts)


class ClusteredCovariance(NamedTuple):
    """A covariance matrix for each target, with the rows of `extend_bread`."""

    matrices: Floats
    one_way_matrices: list[Floats]
    """The same for each cluster dimension separately."""
    n_clusters: int
    """The minimum over the cluster dimensions."""


@dataclass(frozen=True)
class ScoreSums:
    """Scores summed by cluster intersection, indexed [target, intersection, term]."""

    checksum: Checksum
    scores: Floats
    labels: list[np.ndarray]
    """Each intersection's code or label in each dimension."""

    def __len__(self) -> int:
        return self.scores.shape[1]

    @classmethod
    def merge(cls, parts: Sequence["ScoreSums"]) -> "ScoreSums":
        """Concatenate the parts, adding the scores of any intersection that occurs in several."""
        scores = np.concatenate([part.scores for part in parts], axis=1)
        columns = map(concatenate_labels, zip(*(part.labels for part in parts), strict=True))
        dimensions = [read_cluster_dimensions(column, scores.shape[1])[0] for column in columns]
        order = SortedRows.from_labels(dimensions)
        totals = np.add.reduceat(scores.take(order.rows, axis=1), order.edges[:-1], axis=1)
        checksum = Checksum.sum(part.checksum for part in parts)
        return cls(checksum, totals, order.codes).decode_labels(dimensions)

    def decode_labels(self, dimensions: list[Labels]) -> "ScoreSums":
        """Replace codes with the user's labels, which are comparable across batches."""
        keys = [labels.keys[codes] for labels, codes in zip(dimensions, self.labels, strict=True)]
        return ScoreSums(self.checksum, self.scores, keys)


class ClusterSandwich:
    """Computes `cov_type="cluster"` for one fit. It is small enough to send to workers."""

    def __init__(self, estimates: Estimates) -> None:
        self.row_scores = RowScores(estimates)

    def compute_in_memory(
        self, estimates: Estimates, data: Dataset, groups: Any, n_jobs: int | None
    ) -> ClusteredCovariance:
        """Return the covariances, storing a bounded number of intersections at a time."""
        dimensions = read_cluster_dimensions(groups, data.X.n_rows, data.weights)
        parts = self._iter_score_sums(data, dimensions, _sort_if_needed(data, dimensions), n_jobs)
        return self._combine_parts(estimates, parts, dimensions, n_jobs)

    def reduce_batch(self, data: Dataset, groups: Any, n_jobs: int | None) -> PartialSums:
        """Sum the scores of a batch or a partition."""
        dimensions = read_cluster_dimensions(groups, data.X.n_rows, data.weights)
        parts = self._iter_score_sums(data, dimensions, _sort_if_needed(data, dimensions), n_jobs)
        return PartialSums(tuple(part.decode_labels(dimensions) for part in parts))

    def finish_stream(self, estimates: Estimates, total: PartialSums) -> ClusteredCovariance:
        """Return the covariances from the total of `reduce_batch` over all batches."""
        merged = total.merge_parts()
        dimensions = [read_cluster_dimensions(labels, len(merged))[0] for labels in merged.labels]
        encoded = ScoreSums(merged.checksum, merged.scores, [labels.codes for labels in dimensions])
        return self._combine_parts(estimates, [encoded], dimensions, n_jobs=1)

    def _iter_score_sums(
        self, data: Dataset, dimensions: list[Labels], order: SortedRows | None, n_jobs: int | None
    ) -> Iterator[ScoreSums]:
        """Yield the sums for the intersections with positive weight, a bounded number at a time."""

        def sum_chunk(chunk: SortedRows) -> ScoreSums:
            n_codes = len(chunk.sizes)
            codes = np.arange(n_codes).repeat(chunk.sizes)
            subset = data.take(chunk.rows)
            if not data.X.is_sparse and len(chunk.rows) * data.X.n_columns <= MAX_BLOCK_ELEMENTS:
                subset = data.copy_rows(chunk.rows)  # Each row is read twice, but gathered once.
            return ScoreSums(*_sum_by_code(self.row_scores, subset, codes, n_codes, 1), chunk.codes)

        parts: Iterable[ScoreSums]
        if order is None:
            parts = [_sum_unsorted(self.row_scores, data, dimensions, n_jobs)]
        else:
            row_size = (data.X.n_stored_columns + 1) * data.y.n_columns
            n_rows = min(_MAX_SCORE_ELEMENTS // row_size + 1, _MAX_GATHERED_ROWS)
            chunks = order.split(n_rows, _get_max_intersections(data))
            parts = threads.run_task_batches(sum_chunk, chunks, n_jobs, 8 * _MAX_SCORE_ELEMENTS)
        for part in parts:
            if not np.isfinite(part.checksum.rss).all():
                data.require_valid()
            yield part

    def _combine_parts(
        self,
        estimates: Estimates,
        parts: Iterable[ScoreSums],
        dimensions: list[Labels],
        n_jobs: int | None,
    ) -> ClusteredCovariance:
        """Return the covariances from parts that are disjoint and labelled by codes."""
        n_targets, n_terms = estimates.sums.n_targets, estimates.sums.n_features + 1
        bread, n_codes = extend_bread(estimates)[0], [len(labels.keys) for labels in dimensions]
        # In one dimension the parts are already summed by cluster, so this list is empty.
        cluster_scores = [np.zeros((n_targets, n, n_terms)) for n in n_codes if len(n_codes) == 2]
        presence_masks = [np.zeros(n, bool) for n in n_codes]
        checksums, products, n_intersections = [], np.zeros((n_targets, len(bread), len(bread))), 0

        def add_targets(part: ScoreSums, targets: range) -> None:
            for t in targets:
                products[t] += self.row_scores.compute_sandwich(part.scores[t : t + 1], bread)[0]
                for codes, totals in zip(part.labels, cluster_scores, strict=False):
                    add_rows(part.scores[t], codes, totals[t])

        with serial_blas:
            for part in parts:
                checksums.append(part.checksum)
                n_intersections += len(part)
                for codes, is_present in zip(part.labels, presence_masks, strict=True):
                    is_present[codes] = True
                chunks = threads.split_rows(n_targets, 2 * len(part) * n_terms, multiple=1)
                threads.run_tasks(functools.partial(add_targets, part), chunks, n_jobs)
            one_way = [self.row_scores.compute_sandwich(scores, bread) for scores in cluster_scores]
        Checksum.sum(checksums).require_match(estimates)
        n_clusters = [int(is_present.sum()) for is_present in presence_masks if one_way]
        return _apply_correction(estimates, [products, *one_way], [n_intersections, *n_clusters])


class DriscollKraay(ClusterSandwich):
    """Computes `cov_type="DK"`: Newey and West's covariance of the scores' sums by period.

    The periods are the clusters. Their labels are integers from 0, whose differences are lags.
    """

    def __init__(self, estimates: Estimates, maxlags: int) -> None:
        super().__init__(estimates)
        self.maxlags = maxlags

    def _combine_parts(
        self,
        estimates: Estimates,
        parts: Iterable[ScoreSums],
        dimensions: list[Labels],
        n_jobs: int | None,
    ) -> ClusteredCovariance:
        indices = dimensions[0].keys + self.maxlags + 1  # The first and last windows are partial.
        sums, checksums, n_periods = estimates.sums, [], 0
        scores = np.zeros((sums.n_targets, indices.max() + self.maxlags + 1, sums.n_features + 1))
        for part in parts:
            scores[:, indices[part.labels[0]]] = part.scores
            checksums.append(part.checksum)
            n_periods += len(part)
        Checksum.sum(checksums).require_match(estimates)
        if n_periods < 2:
            raise ValueError('time has a single period, but cov_type="DK" needs many.')
        with serial_blas:
            bread = extend_bread(estimates)[0]
            V = self.row_scores.compute_bartlett_sandwich(scores, self.maxlags, bread)
        return ClusteredCovariance(V, [V], n_periods)


class RunningScoreSums:
    """Feeds a sandwich from batches that share their codes, so that no sums need merging."""

    def __init__(self, sandwich: ClusterSandwich, estimates: Estimates) -> None:
        self._sandwich, self._intersections = sandwich, CombinationIndex()
        self._scores = np.zeros((estimates.sums.n_targets, 0, estimates.sums.n_features + 1))
        self._is_present = np.zeros((1, 0), bool)

    def reduce_batch(self, data: Dataset, groups: list[Labels], n_jobs: int | None) -> Checksum:
        """Add the scores of a batch. Calls must not be concurrent."""
        codes = self._intersections.encode([labels.codes for labels in groups])
        self._dimensions, size = groups, self._intersections.size
        self._scores = reserve_codes(self._scores, size)
        self._is_present = reserve_codes(self._is_present, size)
        self._is_present[0][codes[data.read_weights() > 0] if data.weights else codes] = True
        add_scores = self._sandwich.row_scores.add_scores
        return Checksum.sum(
            add_scores(data.load_rows(rows), range(len(codes[rows])), codes[rows], self._scores)
            for rows in data.X.concatenate_columns(data.y).iter_blocks()
        )

    def finish_stream(self, estimates: Estimates, checksum: Checksum) -> ClusteredCovariance:
        """Return the covariances."""
        present, columns = np.flatnonzero(self._is_present), self._intersections.decode()
        # In chunks, since a copy of all the scores could be most of the fit's memory.
        size = _MAX_SCORE_ELEMENTS * self._scores.shape[1] // self._scores.size + 1
        chunks = np.split(present, range(size, len(present), size))
        checksums = [checksum] + [Checksum(0, 0.0, 0 * checksum.rss)] * (len(chunks) - 1)
        parts = (
            ScoreSums(total, self._scores.take(chunk, axis=1), [c[chunk] for c in columns])
            for total, chunk in zip(checksums, chunks, strict=True)
        )
        return self._sandwich._combine_parts(estimates, parts, self._dimensions, n_jobs=1)


def _apply_correction(
    estimates: Estimates, products: list[Floats], counts: list[int]
) -> ClusteredCovariance:
    """Apply the small-sample correction, and combine two dimensions as `V_a + V_b - V_ab`.

    Both lists have an entry for the intersections, then one for each dimension if there are two.
    """
    require_two_clusters(min(counts))
    factor = (estimates.n_samples - 1) / max(estimates.df_resid + estimates.n_nested, 1)
    V_ab, *one_way = (V * (G / (G - 1) * factor) for V, G in zip(products, counts, strict=True))
    if not one_way:
        return ClusteredCovariance(V_ab, [V_ab], counts[0])
    return ClusteredCovariance(one_way[0] + one_way[1] - V_ab, one_way, min(counts))


def _get_max_intersections(data: Dataset) -> int:
    return max(1, _MAX_SCORE_ELEMENTS // (data.X.n_columns + 1) // data.y.n_columns)


def _sort_if_needed(data: Dataset, dimensions: list[Labels]) -> SortedRows | None:
    """Sort the rows, unless a total for every combination of labels fits in the size limit."""
    if math.prod(len(labels.keys) for labels in dimensions) <= _get_max_intersections(data):
        return None
    return SortedRows.from_labels(dimensions, data.weights)


def _sum_unsorted(
    row_scores: RowScores, data: Dataset, dimensions: list[Labels], n_jobs: int | None
) -> ScoreSums:
    """Allocate a total for every combination of labels, so that the rows need no sorting."""
    shape, codes = [len(labels.keys) for labels in dimensions], dimensions[0].codes
    if len(dimensions) == 2:
        codes = codes * shape[1] + dimensions[1].codes
    checksum, scores = _sum_by_code(row_scores, data, codes, math.prod(shape), n_jobs)
    if len(dimensions) == 1 and not data.weights:
        return ScoreSums(checksum, scores, [np.arange(shape[0])])
    present = np.flatnonzero(np.bincount(codes, data.read_weights() > 0 if data.weights else None))
    present_codes = [*map(np.ascontiguousarray, np.unravel_index(present, shape))]
    return ScoreSums(checksum, scores.take(present, axis=1), present_codes)


def _sum_by_code(
    row_scores: RowScores, data: Dataset, codes: Ints, n_codes: int, n_jobs: int | None
) -> tuple[Checksum, Floats]:
    shape = row_scores.n_targets, n_codes, data.X.n_columns + 1

    def sum_chunk(chunk: range) -> tuple[Checksum, Floats]:
        totals = np.zeros(shape)
        blocks = data.y.iter_blocks(chunk, MAX_BLOCK_ELEMENTS // max(data.X.n_stored_columns, 1))
        checksum = Checksum.sum(
            row_scores.add_scores(data, range(b.start, b.stop), codes[b], totals) for b in blocks
        )
        return checksum, totals

    size = math.prod(shape)
    chunks = threads.split_rows(data.X.n_rows, shape[0] * shape[2], chunk_ns=5 * size)
    return sum_results(threads.run_task_batches(sum_chunk, chunks, n_jobs, 8 * size))
