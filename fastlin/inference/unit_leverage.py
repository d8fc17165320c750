"""Finds the directions in parameter space that one cluster alone determines.

Along such a direction the cluster has a leverage of one: the fit absorbs its noise, which leaves no
trace in the residuals. A sandwich then omits that noise from the variance of every term that the
direction moves. Directions are rows of unit length in whitened coordinates.
"""

import functools
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastlin.fixed_effects.batches import FactorRows, PanelBatch, build_panel
from fastlin.fixed_effects.panel import Panel
from fastlin.fixed_effects.within import absorb_effects
from fastlin.inference.classical import Estimates
from fastlin.inference.clustered import read_cluster_dimensions
from fastlin.inference.heteroskedastic import (
    ExactRowFinder,
    MeatMatrix,
    compute_weighted_sums,
    multiply_sandwich,
)
from fastlin.inference.scores import RowScores
from fastlin.inference.whitening import Whitening
from fastlin.inputs import Dataset, Table, as_table, levels
from fastlin.inputs.labels import Labels
from fastlin.inputs.table import MAX_BLOCK_ELEMENTS, draw_spaced_rows
from fastlin.kernels.fixed_effects.cycles import sample_rows
from fastlin.kernels.fixed_effects.effects import Codes, sum_weights
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg import double_double
from fastlin.linalg.cholesky import factor_cholesky
from fastlin.moments import CentredSums
from fastlin.moments.residuals import ResidualModel
from fastlin.parallel import threads
from fastlin.parallel.blas import serial_blas
from fastlin.streaming.source import Batch, transform_batches

_MIN_INFORMATION = 1e-12  # A smaller fraction of the information in a direction is rounding.
_MAX_FAST_CONDITION = 300  # Beyond this, sums come from the exact kernel, so errors grow slower.
_MAX_FLOAT64_CONDITION = 3000  # Up to this, whitening in float64 is within the tolerance.
_MIN_ANGLE = 1e-5  # Directions at a smaller angle are equal.
_BASE = 4  # Clusters are partitioned by the digits of their indices in this base.
_MIN_LEVERAGE = 0.2  # Clusters with a larger leverage are searched first.
_SAMPLE_GROWTH, _MIN_ROWS_PER_LEVEL, _MAX_STORED_ELEMENTS = 8, 16, 1 << 21
_MAX_DENSE_LEVELS, _LEVEL_SAMPLE_STEP = 30, 32

_GetCodes = Callable[[PanelBatch], Ints]


@dataclass(frozen=True)
class HashMoments:
    """The moments of X with each cluster's weights multiplied by a hash r, and by r².

    Whitened, they are `Zᵀ r Z` and `Zᵀ r² Z`. If `Z v` is zero outside one cluster, then v is an
    eigenvector of both, and r has no variance under the weights `(Z v)²`. The converse holds too.
    """

    sums: list[tuple[CentredSums, CentredSums] | None]
    """For each cluster dimension, or None once some rows prove that it has no such direction."""

    def __add__(self, other: "HashMoments") -> "HashMoments":
        operands = zip(self.sums, other.sums, strict=True)
        return HashMoments([a and b and (a[0].merge(b[0]), a[1].merge(b[1])) for a, b in operands])

    def find_directions(self, estimates: Estimates, whitening: Whitening) -> Floats:
        """Return the directions of all dimensions."""
        directions = [np.empty((0, whitening.size))]
        for sums in filter(None, self.sums):
            first, second = (_whiten_sums(estimates, whitening, each) for each in sums)
            with serial_blas:
                means, vectors = np.linalg.eigh(first)
                variances = ((second @ vectors) * vectors).sum(axis=0) - means**2
            # Hashes are at least 1, so a mean of 0 belongs to an intercept that is not fitted.
            directions.append(vectors.T[(variances < _get_tolerance(whitening)) & (means > 0.5)])
        return np.vstack(directions)


class HashMomentsReducer:
    """Computes the `HashMoments` of batches, and skips the work once it is proved unnecessary."""

    def __init__(self, estimates: Estimates, whitening: Whitening, cleared: set[int]) -> None:
        """`cleared` has the cluster dimensions that are known to have no direction."""
        self.whitening, self.cleared, self.independent = whitening, cleared, estimates.independent
        self.exponents = estimates.sums.without_targets(self.independent).get_exponents()

    def __call__(self, batch: Batch, n_jobs: int | None) -> HashMoments:
        """Return the moments of one batch."""
        data = batch.data
        dimensions = read_cluster_dimensions(batch.groups, data.X.n_rows, data.weights)
        return HashMoments([self._sum(data, *item, n_jobs) for item in enumerate(dimensions)])

    def _sum(
        self, data: Dataset, dimension: int, labels: Labels, n_jobs: int | None
    ) -> tuple[CentredSums, CentredSums] | None:
        if dimension not in self.cleared and self._is_full_rank_twice(data, labels.codes):
            self.cleared.add(dimension)
        if dimension in self.cleared:
            return None
        used, hashes = np.flatnonzero(np.bincount(labels.codes)), np.zeros(labels.n_codes)
        hashes[used] = _hash_labels(labels.decode(used))
        hashes = hashes[labels.codes]
        weights = data.read_weights() * hashes
        first, second = (
            compute_weighted_sums(data.X, w, n_jobs) for w in (weights, weights * hashes)
        )
        assert first
        assert second
        return first, second

    def _is_full_rank_twice(self, data: Dataset, codes: Ints) -> bool:
        """Return whether a subsample has two disjoint sets of clusters that each have full rank."""
        whitening, n_rows = self.whitening, data.X.n_rows
        n_sampled = 256 + 8 * whitening.size
        if whitening.size > _MAX_DENSE_LEVELS + data.X.n_stored_columns:
            n_sampled = n_rows // _LEVEL_SAMPLE_STEP + 1  # Rare levels need more rows.
        rows, W = draw_spaced_rows(n_rows, n_rows // n_sampled), whitening.whitener[1:, 1:]
        for half in range(2):
            if len(selected := rows[codes[rows] % 2 == half]) < 2 * whitening.size:
                return False
            subset = data.take(selected)
            if not (sums := compute_weighted_sums(subset.X, subset.read_weights(), 1)):
                return False
            sums = sums.select(self.independent).rescale(self.exponents)
            products = (sums.uncentre() if whitening.first else sums).products[0]
            with serial_blas:
                if (
                    np.linalg.eigvalsh(W @ products @ W.T).min(initial=np.inf)
                    <= whitening.rounding * whitening.condition + _MIN_INFORMATION
                ):
                    return False
        return True


def _hash_labels(keys: list[Any]) -> Floats:
    """Return a number from 1 to 2 for each label, the same in every batch and process."""
    seeds = (
        hash(key) if isinstance(key, int | float) else zlib.crc32(ascii(str(key)).encode())
        for key in map(levels.get_label_key, keys)
    )
    bits = np.fromiter(seeds, np.int64, len(keys)).view(np.uint64)
    for _ in range(3):
        bits = (bits ^ (bits >> 31)) * np.uint64(0x9E3779B97F4A7C15)
    return 1 + bits / 2.0**64


class AbsorbedSample:
    """Demeaned rows, and the levels that were absorbed."""

    def __init__(
        self,
        batches: Iterable[PanelBatch],
        panel: Panel,
        nestings: np.ndarray,
        sums: CentredSums,
        cleared: set[int],
    ) -> None:
        """`nestings[d, f]` is whether the factor f is nested in the cluster dimension d."""
        self.batches, self.panel, self._sums, self.cleared = batches, panel, sums, cleared
        self.crossed_dimensions: list[int] = np.flatnonzero(~nestings.all(axis=1)).tolist()
        """The cluster dimensions in which some absorbed factor is not nested."""
        self.n_clusters, self._stored = list[int](), list[PanelBatch]()
        self._min_rows = 1024 + 128 * sums.n_features
        # With under a few rows for each level of the smaller factors, most rows are singletons.
        self._min_linked_rows = 5 * (sum(panel.n_levels) - max(panel.n_levels))

    def observe_batch(self, batch: PanelBatch) -> PanelBatch:
        """Return `batch`, and store a subsample of a stream, which so needs no pass of its own."""
        self.n_clusters = [labels.n_codes for labels in batch.groups]
        if self.panel.has_cells and not self.cleared.issuperset(self.crossed_dimensions):
            subsample = _take_rows(batch, self._sample_stream(batch.codes))
            self._stored.append(subsample.transform(lambda data: data.copy_rows(slice(None))))
        return batch

    def iter_subsamples(self) -> Iterator[Iterable[PanelBatch]]:
        """Yield growing subsamples, and then all rows."""
        n_sampled = self._min_rows
        if self.panel.has_cells:
            yield [_concatenate_batches(self._stored)]
        while not self.panel.has_cells and 4 * n_sampled < self._sums.n_samples:
            sample = self._make_sampler(n_sampled)
            yield [_take_rows(batch, sample(batch.codes)) for batch in self.batches]
            n_sampled = max(_SAMPLE_GROWTH * n_sampled, self._min_linked_rows)
        yield self.batches

    @functools.cached_property
    def _sample_stream(self) -> Callable[[Codes], Ints]:
        n_sampled = max(2 * _SAMPLE_GROWTH * self._min_rows, self._min_linked_rows)
        return self._make_sampler(
            min(n_sampled, _MAX_STORED_ELEMENTS // (self._sums.n_features + 8))
        )

    def _make_sampler(self, n_sampled: int) -> Callable[[Codes], Ints]:
        """Sample all rows at one rate, but in groups from the levels of the largest factor."""
        panel, n_rows = self.panel, self._sums.n_samples
        counts, rate = panel.counts[pivot := int(np.argmax(panel.n_levels))], n_sampled / n_rows
        if panel.has_cells:  # Only the weights of a stream's levels are known.
            counts = sum_weights(panel.codes[pivot], len(counts), panel.weights)
            counts *= n_rows / counts.sum()
        rates = np.maximum(rate, _MIN_ROWS_PER_LEVEL / np.maximum(counts, _MIN_ROWS_PER_LEVEL))
        levels = np.flatnonzero(np.random.default_rng(0).random(len(rates)) * rates <= rate)
        return lambda codes: sample_rows(codes[pivot], len(rates), levels, rates[levels], 1)


class LeaveOutSearch:
    """Finds directions by absorbing the effects again without some clusters.

    Demeaning spreads a cluster's column over other clusters, unless the effects are nested in the
    clusters, so the demeaned rows alone do not show that it has a leverage of one.
    """

    def __init__(
        self,
        estimates: Estimates,
        whitening: Whitening,
        sample: AbsorbedSample,
        n_jobs: int | None,
    ) -> None:
        self.estimates, self.whitening, self.n_jobs = estimates, whitening, n_jobs
        self.absorbed, self.batches, self.panel = sample, sample.batches, sample.panel
        self.identity = np.eye(whitening.size)[1:]

    def find_cluster_directions(self, dimension: int) -> Floats:
        """Return the directions of the clusters.

        A cluster's directions are undetermined in any rows that exclude it. So there are none if
        two disjoint sets of clusters each have full rank, which a subsample usually shows.
        """

        def get_codes(batch: PanelBatch) -> Ints:
            return batch.groups[dimension].codes

        if dimension in self.absorbed.cleared:
            return self.identity[:0]
        clusters = np.random.default_rng(0).permutation(self.absorbed.n_clusters[dimension])
        halves = np.array_split(clusters, 2)
        for batches in self.absorbed.iter_subsamples():
            refit = functools.partial(self._compute_gram, batches, get_codes)
            is_small = batches is not self.batches  # Then one refit cannot use all threads.
            grams = (
                threads.run_tasks(refit, halves, self.n_jobs) if is_small else map(refit, halves)
            )
            undetermined = np.vstack([self._find_null_space(g, self.identity) for g in grams])
            if not len(undetermined):
                self.absorbed.cleared.add(dimension)
                return undetermined
        # Clusters of large leverage usually account for all of those, and are far fewer.
        leverages = np.zeros(len(clusters))
        for batch in self.batches:
            np.add.at(
                leverages, get_codes(batch), self._compute_leverages(batch.data, undetermined)
            )
        directions = self._find_directions(get_codes, np.flatnonzero(leverages > _MIN_LEVERAGE))
        if _compute_rank(np.vstack([directions, undetermined])) == _compute_rank(directions):
            return directions
        others = clusters[leverages[clusters] <= _MIN_LEVERAGE]
        return np.vstack([directions, self._find_directions(get_codes, others)])

    def find_row_directions(self, finder: ExactRowFinder) -> Floats:
        """Return the directions of single rows. Only those that `finder` selects are refitted."""

        def identify_rows(batch: PanelBatch) -> Ints:
            return np.arange(batch.data.X.n_rows) if batch.row_hashes is None else batch.row_hashes

        candidates = []
        for batch in self.batches:
            meat = MeatMatrix.from_batch(
                RowScores(self.estimates), None, finder, Batch(batch.data), self.n_jobs
            )
            candidates.append(identify_rows(batch)[meat.exact_rows])
        rows, counts = np.unique(np.concatenate(candidates), return_counts=True)
        return self._find_directions(identify_rows, rows[counts == 1])  # A copy makes up for a row.

    def _find_directions(self, get_codes: _GetCodes, clusters: Ints) -> Floats:
        """Return the directions of `clusters`. `get_codes` gives each row's cluster."""
        search, base = functools.partial(self._search_clusters, get_codes), _BASE
        # Omitting many clusters at once can also disconnect the levels that identify a direction.
        # So omit fewer at once, until it is one, or a few of many results are confirmed alone.
        while (bases := search(clusters, base)) and len(clusters) > base:
            clusters, base = np.array([*bases]), base * _BASE
            if len(clusters) > base and len(search(clusters[[0, len(bases) // 2, -1]], 3)) == 3:
                break
        return np.vstack([self.identity[:0], *bases.values()])

    def _compute_leverages(self, data: Dataset, directions: Floats) -> Floats:
        """Return each row's sum of squares along `directions`."""
        X = data.X
        with serial_blas:
            coef = directions[:, 1:] @ self.whitening.coef
        model = ResidualModel.from_sums(self.estimates.sums.without_targets(), coef)

        def sum_block(rows: slice) -> Floats:
            values = model(Dataset(X, Table.empty(X.n_rows)), range(X.n_rows)[rows])[0]
            return np.einsum("ij,ij->j", values, values) * data.read_weights(rows)

        width = X.n_stored_columns + len(directions)
        blocks = [*X.iter_blocks(max_elements=MAX_BLOCK_ELEMENTS * X.n_columns // width)]
        return np.concatenate(threads.run_tasks(sum_block, blocks, self.n_jobs))

    def _search_clusters(
        self, get_codes: _GetCodes, clusters: Ints, base: int
    ) -> dict[int, Floats]:
        """Return the directions of each of `clusters` that has any.

        A refit omits every cluster with some digit at some position of its index. A cluster's
        directions are undetermined in all refits that omit it, so O(log G) refits find them all.
        """
        indices = np.arange(len(clusters))

        @functools.cache
        def omit_digit(divisor: int, digit: int) -> Floats:
            omitted = clusters[indices // divisor % base == digit]
            return self._compute_gram(self.batches, get_codes, omitted)

        def search(basis: Floats, members: Ints, divisor: int) -> Iterator[tuple[int, Floats]]:
            digits = members // divisor % base
            for digit in np.unique(digits).tolist():
                null_space = self._find_null_space(omit_digit(divisor, digit), basis)
                subset = members[digits == digit]
                if len(null_space) and len(subset) == 1:
                    yield clusters[subset[0]], null_space
                elif len(null_space):
                    yield from search(null_space, subset, divisor * base)

        return dict(search(self.identity, indices, 1))

    def _find_null_space(self, gram: Floats, basis: Floats) -> Floats:
        """Return the subspace of `basis` in which `gram` is only rounding."""
        from scipy.linalg import eigh

        limit = _get_tolerance(self.whitening)
        with serial_blas:
            projected = gram[1:, 1:] if basis is self.identity else basis @ gram @ basis.T
            if factor_cholesky(projected.copy(), limit) is not None:
                return basis[:0]
            return eigh(projected, subset_by_value=(-np.inf, limit))[1].T @ basis

    def _compute_gram(
        self, batches: Iterable[PanelBatch], get_codes: _GetCodes, omitted: Ints
    ) -> Floats:
        """Absorb the effects without some clusters. Return X's whitened products."""

        def select_rows(batch: PanelBatch) -> tuple[Table, FactorRows] | None:
            is_used = np.isin(get_codes(batch), omitted, invert=True) & (batch.codes[0] >= 0)
            if not is_used.any():
                return None
            factors = [*map(Labels, batch.codes, map(range, self.panel.sizes))]
            if batches is not self.batches:  # The solver's cost should follow the subsample's size.
                factors = [Labels(*np.unique(c, return_inverse=True)[::-1]) for c in batch.codes]
            weights = as_table(batch.original.read_weights() * is_used, "weights")
            return batch.original.X, FactorRows(factors, weights)

        def drop_singletons(selected: tuple[Table, FactorRows]) -> PanelBatch | None:
            X, (codes, weights) = selected[0], selected[1].mask_singletons(panel)
            data = Dataset(X, Table.empty(X.n_rows), weights)
            return PanelBatch(data, data, codes, []) if codes[0].max() >= 0 else None

        selected, sums = transform_batches(select_rows, batches), None
        factor_rows = transform_batches(operator.itemgetter(1), selected)
        if (panel := build_panel(factor_rows, False, self.n_jobs)).n_samples:
            remaining = transform_batches(drop_singletons, selected)
            sums = absorb_effects(remaining, panel, self.n_jobs)[1]
        return _whiten_sums(self.estimates, self.whitening, sums)


def _take_rows(batch: PanelBatch, rows: Ints) -> PanelBatch:
    """Return some rows, without their demeaned values."""
    data = batch.original.take(rows)
    groups = [Labels(labels.codes[rows], labels.keys) for labels in batch.groups]
    return PanelBatch(data, data, batch.codes.take(rows, axis=1), groups)


def _concatenate_batches(batches: list[PanelBatch]) -> PanelBatch:
    X = as_table(np.vstack([batch.data.X.read() for batch in batches]), "data")
    weights = as_table(np.hstack([batch.data.read_weights() for batch in batches]), "weights")
    dimensions = zip(*(batch.groups for batch in batches), strict=True)
    groups = [Labels(np.hstack([g.codes for g in parts]), parts[-1].keys) for parts in dimensions]
    data = Dataset(X, Table.empty(X.n_rows), weights)
    return PanelBatch(data, data, np.hstack([batch.codes for batch in batches]), groups)


def _compute_rank(directions: Floats) -> int:
    with serial_blas:
        return int((np.linalg.svdvals(directions) > _MIN_ANGLE).sum())


def _get_tolerance(whitening: Whitening) -> float:
    """Return a bound on the rounding error of whitened moments."""
    return max(_MIN_INFORMATION, whitening.rounding * min(whitening.condition, _MAX_FAST_CONDITION))


def _whiten_sums(estimates: Estimates, whitening: Whitening, sums: CentredSums | None) -> Floats:
    bread = double_double.from_floats(whitening.whitener)
    return multiply_sandwich(estimates, sums, bread, whitening.condition > _MAX_FLOAT64_CONDITION)
