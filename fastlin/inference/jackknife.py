"""The cluster jackknife, CR3: `(G - 1) / G · Σ d_g d_gᵀ`, where omitting g changes the fit by d_g.

Nothing is refitted. With the weighted rows Z whitened so that `ZᵀZ = I`, and residuals e,

    d_g = -Z_gᵀ (I - Z_g Z_gᵀ)⁻¹ e_g

That depends only on `Z_gᵀZ_g` and `Z_gᵀe_g`. So a cluster with more rows than there are parameters
is first condensed to that many, by the QR factorisation of `[Z_g e_g]`.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastlin.inference import clustered
from fastlin.inference.classical import Estimates
from fastlin.inference.clustered import ClusteredCovariance, PartialSums, SortedRows
from fastlin.inference.scores import Checksum, RowScores
from fastlin.inference.whitening import Whitening
from fastlin.inputs import Dataset
from fastlin.inputs.labels import Labels
from fastlin.inputs.levels import to_python_label
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.parallel import threads
from fastlin.parallel.blas import serial_blas

_MAX_BLOCK_ELEMENTS = 1 << 17  # So that a block of whitened rows stays in the cache.
# If the other clusters have less than this fraction of the information on some combination of the
# parameters, `I - Z_g Z_gᵀ` is numerically singular.
_MIN_INFORMATION_FRACTION = 1e-10

_LeaveOutSums = tuple[Checksum, Floats, int, list[Any]]
"""The checksum, `Σ d_g d_gᵀ`, G, and the label of any cluster without which the fit is singular."""


@dataclass(frozen=True)
class CondensedRows:
    """Condensed rows `[Z e]`, sorted by cluster."""

    checksum: Checksum
    rows: Floats
    sizes: Ints
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    @classmethod
    def merge(cls, parts: Sequence["CondensedRows"]) -> "CondensedRows":
        """Concatenate the parts, and condense the rows of any cluster that occurs in several."""
        sizes = np.concatenate([part.sizes for part in parts])
        part_labels = clustered.concatenate_labels([part.labels for part in parts])
        (labels,) = clustered.read_cluster_dimensions(part_labels, len(sizes))
        order = SortedRows.from_labels([Labels(labels.codes.repeat(sizes), labels.keys)])
        rows = np.concatenate([part.rows for part in parts]).take(order.rows, axis=0)
        checksum = Checksum.sum(part.checksum for part in parts)
        return cls(checksum, *_condense_rows(rows, order.sizes, len(checksum.rss)), labels.keys)


class Jackknife:
    """Computes `cov_type="CR3"` for one fit. It is small enough to send to workers."""

    def __init__(self, estimates: Estimates) -> None:
        self.row_scores, self.whitening = RowScores(estimates), Whitening(estimates)
        self.n_targets, self.unwhitener = estimates.sums.n_targets, self.whitening.unwhitener
        if estimates.is_ill_conditioned:  # As in `extend_bread`.
            self.unwhitener = np.hstack([self.unwhitener, np.eye(self.whitening.size)])
        self.width = self.whitening.size + self.n_targets
        self.block_rows = max(_MAX_BLOCK_ELEMENTS // self.width, 4 * self.width)
        self.min_fraction = max(_MIN_INFORMATION_FRACTION, self.whitening.rounding)

    def compute_in_memory(
        self, estimates: Estimates, data: Dataset, groups: Any, n_jobs: int | None
    ) -> ClusteredCovariance:
        """Return the covariances, storing a bounded number of clusters at a time."""
        keys, chunks = self._split_by_cluster(data, groups)

        def process_chunk(chunk: SortedRows) -> _LeaveOutSums:
            return self._leave_clusters_out(self._condense_chunk(data, keys, chunk))

        n_bytes = self.n_targets * self.unwhitener.nbytes
        results = threads.run_task_batches(process_chunk, chunks, n_jobs, n_bytes)
        return _combine_results(estimates, results)

    def reduce_batch(self, data: Dataset, groups: Any, n_jobs: int | None) -> PartialSums:
        """Condense a batch or a partition."""
        keys, chunks = self._split_by_cluster(data, groups)
        condense_chunk = functools.partial(self._condense_chunk, data, keys)
        with serial_blas:
            return PartialSums(tuple(threads.run_tasks(condense_chunk, chunks, n_jobs)))

    def finish_stream(self, estimates: Estimates, total: PartialSums) -> ClusteredCovariance:
        """Return the covariances from the total of `reduce_batch` over all batches."""
        return _combine_results(estimates, [self._leave_clusters_out(total.merge_parts())])

    def _split_by_cluster(self, data: Dataset, groups: Any) -> tuple[np.ndarray, list[SortedRows]]:
        dimensions = clustered.read_cluster_dimensions(groups, data.X.n_rows, data.weights)
        if len(dimensions) > 1:
            raise ValueError(
                'cov_type="CR3" supports one cluster dimension, but groups has two columns. Pass '
                'one, or use cov_type="cluster".'
            )
        data.require_valid()
        order = SortedRows.from_labels(dimensions, data.weights)
        return dimensions[0].keys, order.split(self.block_rows)

    def _condense_chunk(self, data: Dataset, keys: np.ndarray, order: SortedRows) -> CondensedRows:
        """Whiten and condense complete clusters, a block of rows at a time."""
        rows, sizes = np.empty((0, self.width)), np.zeros(len(order.sizes), np.int64)
        checksums = []
        for first in range(0, len(order.rows), self.block_rows):
            stop = first + self.block_rows
            checksum, block = self._whiten_rows(data.take(order.rows[first:stop]))
            checksums.append(checksum)
            sizes = sizes + np.diff(order.edges.clip(first, stop))
            rows, sizes = _condense_rows(np.concatenate([rows, block]), sizes, self.n_targets)
        return CondensedRows(Checksum.sum(checksums), rows, sizes, keys[order.codes[0]])

    def _whiten_rows(self, data: Dataset) -> tuple[Checksum, Floats]:
        """Return `[Z e]`. Z's first column is the intercept's."""
        residuals, _, _, checksum = self.row_scores.compute_residuals(data, range(data.X.n_rows))
        return checksum, np.vstack([self.whitening.whiten_rows(data), residuals]).T

    def _leave_clusters_out(self, part: CondensedRows) -> _LeaveOutSums:
        n_terms = self.unwhitener.shape[1]
        products, singular = np.zeros((self.n_targets, n_terms, n_terms)), []
        for clusters, indices in _iter_by_size(part.sizes, self.block_rows):
            Z, residuals = np.split(part.rows.take(indices, axis=0), [-self.n_targets], axis=2)
            complements = np.eye(indices.shape[1]) - Z @ Z.mT
            try:
                inverses = np.linalg.inv(complements)
                is_invertible = np.abs(inverses).max(axis=(1, 2)) * self.min_fraction < 1
            except np.linalg.LinAlgError:
                is_invertible = np.linalg.slogdet(complements).sign != 0
            if not is_invertible.all():
                singular.append(to_python_label(part.labels[clusters[is_invertible.argmin()]]))
                break
            changes = ((inverses @ residuals).mT @ Z).swapaxes(0, 1) @ self.unwhitener
            products += changes.mT @ changes
        return part.checksum, products, len(part.sizes), singular


def _combine_results(estimates: Estimates, results: Iterable[_LeaveOutSums]) -> ClusteredCovariance:
    checksum, products, n_clusters, singular = functools.reduce(
        lambda a, b: (a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] or b[3]), results
    )
    checksum.require_match(estimates)
    clustered.require_two_clusters(n_clusters)
    if singular and estimates.df_resid > 0:
        raise ValueError(
            f"CR3 is undefined: the cluster {singular[0]!r} of groups alone determines a "
            "coefficient, as it does if it has its own dummy or is the only one treated, so there "
            "is no fit without it. No clustered test of that coefficient is valid. To test the "
            "others, absorb that column, or drop the column or the cluster."
        )
    matrices = products * ((n_clusters - 1) / n_clusters)
    return ClusteredCovariance(matrices, [matrices], n_clusters)


def _condense_rows(rows: Floats, sizes: Ints, n_targets: int) -> tuple[Floats, Ints]:
    """Return rows with the same products, at most one for each column of Z, and the new sizes."""
    max_size = rows.shape[1] - n_targets
    if sizes.max() <= max_size:
        return rows, sizes
    new_sizes = np.minimum(sizes, max_size)
    starts, condensed = new_sizes.cumsum() - new_sizes, np.empty((new_sizes.sum(), rows.shape[1]))
    for clusters, indices in _iter_by_size(sizes, _MAX_BLOCK_ELEMENTS // rows.shape[1]):
        stack = rows.take(indices, axis=0)
        if indices.shape[1] > max_size:
            stack = np.asarray(np.linalg.qr(stack, mode="r"))[:, :max_size]
        condensed[starts[clusters, None] + np.arange(stack.shape[1])] = stack
    return condensed, new_sizes


def _iter_by_size(sizes: Ints, n_rows: int) -> Iterator[tuple[Ints, Ints]]:
    """Yield clusters of equal size, about `n_rows` rows at a time, with their row indices."""
    starts = sizes.cumsum() - sizes
    for size in np.unique(sizes[sizes > 0]):
        same_size, step = np.flatnonzero(sizes == size), max(1, n_rows // size)
        for first in range(0, len(same_size), step):
            clusters = same_size[first : first + step]
            yield clusters, starts[clusters, None] + np.arange(size)
