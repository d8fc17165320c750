"""The absorbed effects' part of a row's leverage: `dᵀ(DᵀWD)⁺d`, for its indicators d.

With the notation of `solver.py`, the pivot factor is eliminated. For a row in its level l, that is

    1 / P[l] + (d₂ − m)ᵀ S⁺ (d₂ − m),  where  m = C[l] / P[l]  is the level's mean of d₂.

The Schur complement S is inverted as a dense matrix, which limits the levels of the other factors.
"""

import itertools

import numpy as np
from scipy.linalg import lapack
from scipy.sparse import csr_array, diags_array

from fastlin.fixed_effects.panel import Panel
from fastlin.inputs.table import MAX_BLOCK_ELEMENTS
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.parallel import threads
from fastlin.parallel.blas import serial_blas

MAX_DENSE_LEVELS = 6_000
# A level is redundant if the others leave less than this fraction of its weight unexplained.
_MIN_PIVOT = 1e-11


class EffectsLeverage:
    """Takes levels as indices, [factor, row], among the levels that the panel's rows have."""

    def __init__(self, panel: Panel) -> None:
        weights = (panel.codes[0] >= 0) * (panel.weights if len(panel.weights) else 1.0)
        self._pivot, self._n_jobs = int(np.argmax(panel.n_levels)), panel.n_jobs
        sizes = np.delete(panel.n_levels, self._pivot)
        if (n_others := int(sizes.sum())) > MAX_DENSE_LEVELS:
            raise ValueError(
                f"Leverages allow {MAX_DENSE_LEVELS:,} levels in all absorbed factors other than "
                f"the largest, but those have {n_others:,}. Absorb fewer factors, or fit a subset."
            )
        self._offsets, rows = (np.cumsum(sizes) - sizes)[:, None], np.flatnonzero(weights)
        indices = (np.cumsum(counts > 0) - 1 for counts in panel.counts)
        self.fitted_levels = np.array([*map(np.take, indices, panel.codes[:, rows])])
        """The levels of the rows with positive weight."""
        pivots, others = self._split_levels(self.fitted_levels)
        self._totals = np.bincount(pivots, weights[rows])
        if n_others:
            row_starts = len(others) * np.arange(len(rows) + 1)
            indicators = csr_array((np.ones(others.size), others.T.ravel(), row_starts))
            weighted = diags_array(weights[rows]) @ indicators
            table = csr_array((np.ones(len(rows)), (pivots, np.arange(len(rows))))) @ weighted
            self._means = diags_array(1 / self._totals) @ table
            gram = indicators.T @ weighted
            schur = (gram - table.T @ self._means).toarray()
            self._inverse = _invert_semidefinite(schur, gram.diagonal())

    def __call__(self, levels: Ints) -> Floats:
        """Return `dᵀ(DᵀWD)⁺d` for rows whose sum of effects the panel determines."""
        pivots, others = self._split_levels(levels)
        out = 1 / self._totals[pivots]
        if not len(others):
            return out
        for first, second in itertools.product(others, repeat=2):
            out += self._inverse[first, second]
        used, positions = np.unique(pivots, return_inverse=True)
        order, step = np.argsort(positions), MAX_BLOCK_ELEMENTS // len(self._inverse)
        sorted_positions = positions[order]

        def add_block(start: int) -> None:
            rows = order[slice(*sorted_positions.searchsorted([start, start + step]))]
            means, local = self._means[used[start : start + step]], positions[rows] - start
            products = means @ self._inverse
            squares = means.multiply(products).sum(axis=1)
            out[rows] += squares[local] - 2 * products[local, others[:, rows]].sum(axis=0)

        threads.run_tasks(add_block, range(0, len(used), step), self._n_jobs, uses_blas=False)
        return out

    def _split_levels(self, levels: Ints) -> tuple[Ints, Ints]:
        return levels[self._pivot], np.delete(levels, self._pivot, axis=0) + self._offsets


def _invert_semidefinite(matrix: Floats, level_weights: Floats) -> Floats:
    """Return a generalised inverse, which is zero for the redundant levels."""
    scale, inverse = level_weights**-0.5, np.zeros(matrix.shape)
    matrix *= scale * scale[:, None]
    if matrix.diagonal().max() > _MIN_PIVOT:  # LAPACK accepts any positive first pivot.
        with serial_blas:
            factor, order, rank, _ = lapack.dpstrf(matrix, tol=_MIN_PIVOT)
            upper = np.triu(lapack.dpotri(factor[:rank, :rank])[0])
        inverse[np.ix_(order[:rank] - 1, order[:rank] - 1)] = upper + np.triu(upper, 1).T
    return inverse * scale * scale[:, None]
