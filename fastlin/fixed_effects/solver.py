"""Least squares for the effects, from sums by level, without reading the rows.

For a column x, weights W and the indicator matrix D of all levels, the effects a minimise

    (x − Da)ᵀ W (x − Da),  so  DᵀWD a = DᵀWx = s

Partition D = [D₁ D₂], where D₁ is the pivot: the factor with the most levels. P = D₁ᵀWD₁ is
diagonal, so with the contingency table C = D₁ᵀWD₂ the pivot is eliminated exactly:

    S a₂ = s₂ − CᵀP⁻¹s₁,  where  S = D₂ᵀWD₂ − CᵀP⁻¹C  is the Schur complement
    a₁ = P⁻¹(s₁ − Ca₂)

Conjugate gradients solve for the unknowns a₂, with a preconditioner M ≈ S. For the residual r,
rᵀM⁻¹r estimates the squared error in Da, and decides when to stop. Columns are solved together, one
in each SIMD lane, so arrays are indexed [group of `LANES` columns, level, lane].
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fastlin.fixed_effects.panel import Panel
from fastlin.kernels.fixed_effects.cross_table import NO_SUMS, CrossTable
from fastlin.kernels.fixed_effects.effects import (
    add_multiple,
    dot_lanes,
    scale_levels,
    sum_weights,
)
from fastlin.kernels.fixed_effects.laplacian import ApproximateCholesky, Edges
from fastlin.kernels.runtime.jit import Floats
from fastlin.kernels.runtime.packing import make_aligned_zeros
from fastlin.kernels.runtime.simd import LANES
from fastlin.linalg.scale import invert_nonzero
from fastlin.parallel import threads

# A factor with at most this many levels adds few steps, which cost less than factoring its block.
_MAX_UNFACTORED_LEVELS = 64
# Eliminating one edge of a graph's densely connected core costs as much as this many rows.
_ROWS_PER_CORE_EDGE = 16
# These steps cost about as much as building the next preconditioner.
_MAX_DIAGONAL_STEPS, _MAX_BLOCK_STEPS = 25, 100
_MAX_STEPS = 20_000
# A sweep's cost for each table entry and factor, and for each chunk and unknown.
_ENTRY_NS, _UNKNOWN_NS = 2, 8
_MIN_STEPS_FOR_RATE = 3  # The convergence rate is estimated only after this many steps.
# Stop when a squared error exceeds its minimum by this factor. The iteration is then fitting
# rounding errors in the sums, which are outside the range of S, and would diverge.
_MAX_ERROR_GROWTH = 1e6


class NotConvergedError(ValueError):
    """The effects did not converge to the required tolerance."""

    def __str__(self) -> str:
        return (
            "The absorbed effects did not converge. Absorb fewer factors, or reduce the range "
            "of the weights."
        )


class EffectsSolver:
    """Solves for effects from sums by level. All levels are concatenated, the pivot's first."""

    def __init__(self, panel: Panel, advance: Callable[[int], None]) -> None:
        self.panel, self.weights, self._advance = panel, panel.weights, advance
        self._order = np.argsort(np.negative(panel.n_levels), kind="stable")
        sizes = np.take(panel.sizes, self._order)
        self.n_levels, self.n_pivots = int(sizes.sum()), int(sizes[0])
        self._edges = np.cumsum(sizes) - sizes[0]
        self.offsets = (np.cumsum(sizes) - sizes)[np.argsort(self._order)]
        """The index of each factor's first level."""

    def prepare(self) -> None:
        """Build the contingency table and the first preconditioner. Call this before `solve`."""
        panel, pivot = self.panel, self._order[0]
        if len(self._order) == 1:
            totals = panel.counts[0]
            if len(self.weights):
                totals = sum_weights(panel.codes[0], self.n_pivots, self.weights)
            self._inverse_weights = invert_nonzero(totals)
            return
        self._table = CrossTable(
            panel.codes, self.weights, self._order, self._edges, panel.counts[pivot]
        )
        self._preconditioners = iter_preconditioners(self._table, panel.n_jobs)
        self._preconditioner = next(self._preconditioners)
        level_ns = _ENTRY_NS * self._table.unknowns.size / self.n_pivots
        setup_ns = _UNKNOWN_NS * self._edges[-1]
        self._chunks = threads.split_rows(self.n_pivots, level_ns, setup_ns, 1)

    def solve(self, sums: Floats, max_errors: Floats) -> Floats:
        """Replace weighted sums by effects. Return the squared error in each column's fit.

        The error is an estimate. It is at most `max_errors`, unless rounding prevents that.
        """
        self._advance(1)
        if len(self._order) == 1:
            sums *= self._inverse_weights[:, None]
            return np.zeros(max_errors.shape)
        pivots, effects = sums[:, : self.n_pivots], sums[:, self.n_pivots :]
        residuals, *products = make_aligned_zeros(1 + len(self._chunks), *effects.shape)
        residuals[:], effects[:] = effects, 0
        residuals -= self._sweep_levels(pivots.copy(), effects, products)
        while (errors := self._run_cg(effects, residuals, products, max_errors)) is None:
            if self._preconditioner.is_strongest:
                raise NotConvergedError
            self._preconditioner = next(self._preconditioners)
        self._sweep_levels(pivots, effects, products)
        return errors

    def solve_columns(self, sums: Floats, max_errors: Floats) -> Floats:
        """Return the effects for `sums` indexed [level, column], less any zeros for the pivot."""
        n_columns, padding = len(max_errors), -len(max_errors) % LANES
        groups = make_aligned_zeros((n_columns + padding) // LANES, self.n_levels, LANES)
        for group, j in zip(groups, range(0, n_columns, LANES), strict=True):
            group[self.n_levels - len(sums) :, : n_columns - j] = sums[:, j : j + LANES]
        self.solve(groups, np.pad(max_errors, (0, padding)).reshape(-1, LANES))
        return np.hstack([*groups])[:, :n_columns]

    def _run_cg(
        self, effects: Floats, residuals: Floats, products: list[Floats], max_errors: Floats
    ) -> Floats | None:
        """Update `effects` by conjugate gradients. Return their errors, or None if too slow."""
        preconditioner = self._preconditioner
        direction, preconditioned = make_aligned_zeros(2, *effects.shape)
        errors, log_ratios = np.zeros(max_errors.shape), []
        min_errors, has_diverged = np.full(errors.shape, np.inf), np.zeros(errors.shape, bool)
        best = effects.copy() if preconditioner.is_strongest else effects
        for step in range(preconditioner.max_steps):
            self._precondition(residuals, preconditioned)
            previous, errors = errors, dot_lanes(residuals, preconditioned)
            if preconditioner.is_strongest:
                np.copyto(best, effects, where=(errors < min_errors)[:, None])
                min_errors = np.minimum(min_errors, errors)
                has_diverged |= errors > _MAX_ERROR_GROWTH * min_errors
            if not (is_active := ~((errors <= max_errors) | has_diverged)).any():
                if has_diverged.any():
                    effects[:] = best
                return np.abs(np.minimum(min_errors, errors))
            log_ratios.append(np.log(errors[is_active] / max_errors[is_active]).max())
            if not np.isfinite(log_ratios[-1]):
                return None
            if step >= _MIN_STEPS_FOR_RATE and not preconditioner.is_strongest:
                rate = (log_ratios[step // 2] - log_ratios[step]) / (step - step // 2)
                if log_ratios[step] > rate * preconditioner.max_steps:
                    return None
            beta = is_active * errors * invert_nonzero(previous)
            add_multiple(preconditioned, beta, direction, direction)
            product = self._sweep_levels(None, direction, products)
            alpha = is_active * errors * invert_nonzero(dot_lanes(direction, product))
            add_multiple(effects, alpha, direction, effects)
            add_multiple(residuals, -alpha, product, residuals)
            self._advance(1)
        return None

    def _precondition(self, residuals: Floats, out: Floats) -> None:
        def apply_group(group: int) -> None:
            self._preconditioner.apply(residuals[group], out[group])

        threads.run_tasks(apply_group, range(len(out)), self.panel.n_jobs, uses_blas=False)

    def _sweep_levels(self, sums: Floats | None, effects: Floats, products: list[Floats]) -> Floats:
        """Call `CrossTable.sweep_levels` on each chunk, with its array in `products`."""

        def sweep_chunk(task: tuple[int, int]) -> None:
            chunk, group = task
            out, pivot_sums = products[chunk][group], NO_SUMS if sums is None else sums[group]
            out.fill(0)
            self._table.sweep_levels(self._chunks[chunk], pivot_sums, effects[group], out)

        tasks = [*itertools.product(range(len(products)), range(len(effects)))]
        threads.run_tasks(sweep_chunk, tasks, self.panel.n_jobs, uses_blas=False)
        for other in products[1:]:
            products[0] += other
        return products[0]


class Preconditioner(NamedTuple):
    """A sum of approximate inverses, each for the levels of one factor or two."""

    max_steps: int
    inverse_diagonal: Floats
    blocks: dict[range, ApproximateCholesky]
    """Keyed by a factor's range of unknowns, for which it replaces the diagonal."""
    couplings: dict[tuple[range, range], ApproximateCholesky]

    @property
    def is_strongest(self) -> bool:
        """Whether this is the last preconditioner in the sequence."""
        return self.max_steps == _MAX_STEPS

    def apply(self, residuals: Floats, out: Floats) -> None:
        """Write the approximate inverse times `residuals` to `out`. Both are [unknown, lane]."""
        scale_levels(self.inverse_diagonal, residuals, out)
        for unknowns, cholesky in self.blocks.items():
            cholesky.solve(out[unknowns.start : unknowns.stop])
        # With one factor's effects negated, two factors' equations are also a graph Laplacian.
        for (first, second), cholesky in self.couplings.items():
            values, split = make_aligned_zeros(len(first) + len(second), LANES), len(first)
            values[:split] = residuals[first.start : first.stop]
            values[split:] = -residuals[second.start : second.stop]
            cholesky.solve(values)
            out[first.start : first.stop] += values[:split]
            out[second.start : second.stop] -= values[split:]


def iter_preconditioners(table: CrossTable, n_jobs: int | None) -> Iterator[Preconditioner]:
    """Yield preconditioners for the Schur complement, from the cheapest to the strongest.

    The first is the diagonal. The next factorise each factor's block, a graph Laplacian: first
    keeping only the diagonal of a large core, and then in full. The last adds the Laplacian of each
    pair of factors.
    """
    ranges = [*itertools.starmap(range, itertools.pairwise(table.offsets.tolist()))]
    factors = range(len(ranges))
    diagonals = threads.run_tasks(table.compute_diagonal, factors, n_jobs, uses_blas=False)
    inverse = invert_nonzero(np.concatenate(diagonals))
    yield Preconditioner(_MAX_DIAGONAL_STEPS, inverse, {}, {})

    def factorise_block(max_core: float, f: int) -> ApproximateCholesky:
        inverse[ranges[f].start : ranges[f].stop] = 1
        return ApproximateCholesky(table.build_graph(f), len(ranges[f]), max_core)

    def factorise_coupling(pair: tuple[int, int]) -> ApproximateCholesky:
        first, second = (ranges[f] for f in pair)
        shifts = np.array([first.start, second.start - len(first)], np.int32)
        edges = Edges(table.unknowns[:, pair] - shifts, table.weights)
        return ApproximateCholesky(edges, len(first) + len(second))

    blocks: dict[range, ApproximateCholesky] = {}
    unfinished = [f for f in factors if len(ranges[f]) > _MAX_UNFACTORED_LEVELS or len(ranges) == 1]
    for max_core in table.n_rows / _ROWS_PER_CORE_EDGE, np.inf:
        if unfinished:
            work = functools.partial(factorise_block, max_core)
            results = threads.run_tasks(work, unfinished, n_jobs, uses_blas=False)
            blocks |= {ranges[f]: block for f, block in zip(unfinished, results, strict=True)}
            unfinished = [f for f in unfinished if not blocks[ranges[f]].is_complete]
            if unfinished or len(ranges) > 1:
                yield Preconditioner(_MAX_BLOCK_STEPS, inverse, blocks, {})
    pairs = [*itertools.combinations(factors, 2)]
    results = threads.run_tasks(factorise_coupling, pairs, n_jobs, uses_blas=False)
    couplings = dict(zip(itertools.combinations(ranges, 2), results, strict=True))
    yield Preconditioner(_MAX_STEPS, inverse, blocks, couplings)
