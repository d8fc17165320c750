"""A preconditioner for the normal equations of factors, in the coordinates `x = coef / scale`.

Three properties of dummy columns would each slow conjugate gradients a hundredfold:

1. A factor's levels nearly add up to a constant. Its block of the covariance matrix is a diagonal
   minus a rank-one term, so the Sherman-Morrison formula inverts it.
2. Two factors may be nested or weakly connected. With one's signs reversed, their block is a graph
   Laplacian, which gets an approximate Cholesky factor, as absorbed effects do.
3. Some null vectors N are known in advance: a whole factor, or a connected set of two factors'
   levels. Only the penalty Λ acts on them, so the optimum has `NᵀΛ coef = 0`. Every step is
   projected onto that subspace. With no penalty, Λ = I gives the minimum norm.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastlin.inputs.factor import NO_COLUMN
from fastlin.kernels.fixed_effects.laplacian import ApproximateCholesky, Edges
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.kernels.runtime.packing import make_aligned_zeros
from fastlin.kernels.runtime.simd import LANES
from fastlin.linalg.scale import invert_nonzero
from fastlin.matrix.factors import FactorMatrix, FactorPair
from fastlin.solvers.iterative.conjugate_gradients import solve_cg

# A smaller eigenvalue, relative to the diagonal, is not inverted: that would amplify rounding.
_MIN_EIGENVALUE = 1e-8
_COUPLED_DIAGONAL = 1e-3  # Beside a Laplacian, the diagonal only keeps the sum definite.
_SMOOTHING_STEPS, _SAMPLE_ROWS = 6, 4096
_MIN_COUPLING = 1.0  # Each slow direction that two factors share adds about a half.


@dataclass
class BlockInverse:
    """The inverse of each factor's block: a diagonal, plus a vector's product with itself."""

    diagonal: Floats
    vector: Floats
    factors: Ints
    """Each feature's factor. Any will do for a numeric feature, whose `vector` entry is zero."""

    @classmethod
    def from_rows(
        cls, rows: FactorMatrix, scale: Floats, penalties: Floats, min_eigenvalue: float
    ) -> "BlockInverse":
        """Leave out features whose `scale` is zero. `penalties` are added to the diagonal in x."""
        tables, frequencies = rows.tables, rows.frequencies
        is_free = tables.to_slots(scale) > 0
        columns, free_factors = tables.columns[is_free], tables.factor_of_slot[is_free]
        diagonal, vector = (scale > 0) / (1 + penalties), np.zeros(len(scale))
        means, factors = frequencies[is_free] * scale[columns], np.zeros(len(scale), np.intp)
        diagonal[columns] = inverse = invert_nonzero(means * scale[columns] + penalties[columns])
        # Each factor's smallest eigenvalue, as a sum that does not cancel.
        terms = frequencies.copy()
        terms[is_free] *= penalties[columns] * inverse
        eigenvalues = np.maximum(np.bincount(tables.factor_of_slot, terms), min_eigenvalue)
        vector[columns] = means * inverse / np.sqrt(eigenvalues)[free_factors]
        factors[columns] = free_factors
        return cls(diagonal, vector, factors)

    def __call__(self, residual: Floats) -> Floats:
        """Return the product with `residual`."""
        totals = np.bincount(self.factors, self.vector * residual)
        return self.diagonal * residual + self.vector * totals[self.factors]


class FactorPreconditioner:
    """Approximates the inverse of the penalised covariance matrix. It is called with a residual."""

    def __init__(
        self, rows: FactorMatrix, scale: Floats, sqrt_penalties: Floats, fit_intercept: bool
    ) -> None:
        """Take an entry for each feature. `scale` is zero for those that are fixed at zero."""
        from scipy.sparse import csr_array, vstack

        tables, p = rows.tables, len(scale)
        factors, frequencies = tables.factor_of_slot, rows.frequencies
        slot_scale, slot_penalties = tables.to_slots(scale), tables.to_slots(sqrt_penalties)
        is_free, n_slots = slot_scale > 0, len(factors)
        is_complete = np.bincount(factors, frequencies * ~is_free) == 0
        # A fixed slot is merged with its factor's last slot, which acts as the reference.
        references = tables.edges[factors + 1] - 1
        nodes = np.where(is_free, np.arange(n_slots), references)
        # Raising a reference is lowering its factor's other levels. This maps slots to `x`.
        free, lowered = np.flatnonzero(is_free), np.flatnonzero(is_free & ~is_complete[factors])
        indices = np.append(free, references[lowered]), tables.columns[np.append(free, lowered)]
        units = np.append(1 / slot_scale[free], -1 / slot_scale[lowered])
        contrasts = csr_array((units, indices), (n_slots, p))

        # These are relative to each level's curvature, which keeps them in range.
        counts, penalties = frequencies * slot_scale**2, np.square(slot_penalties * slot_scale)
        level_penalties = np.zeros(p)  # Those of the other features are already in their `scale`.
        level_penalties[tables.columns[free]] = penalties[free]
        self._blocks = BlockInverse.from_rows(rows, scale, level_penalties, _MIN_EIGENVALUE)
        self._blocks.vector[is_complete[self._blocks.factors]] = 0

        null_vectors = [build_sets(factors, 1.0 * (is_free & is_complete[factors]))]
        if not fit_intercept:  # Then the first complete factor takes the intercept's part.
            null_vectors[0] = null_vectors[0][1:] - null_vectors[0][:-1]
        # A penalty is an edge between a level and the reference, whose coefficient is zero.
        is_tied = (penalties > _MIN_EIGENVALUE) & (counts > _MIN_EIGENVALUE)
        ends, weights, vertex_slots, vertex_signs = [], [], np.empty(0, np.intp), np.empty(0)
        for pair in get_couplings(rows):
            signs, (graph, labels) = pair.signs, pair.link_slots(nodes)
            slots, tied = np.flatnonzero(signs), np.flatnonzero(signs * is_tied)
            is_null = _mark_null_sets(labels, np.unique(references[slots]), fit_intercept)
            null_vectors.append(build_sets(labels, signs * is_null[labels]))
            self._blocks.diagonal[tables.columns[slots[is_free[slots]]]] *= _COUPLED_DIAGONAL
            vertices = len(vertex_slots) + np.cumsum(signs != 0) - 1
            ends.append(vertices[np.hstack([graph.coords, [tied, references[tied]]]).T])
            weights += [graph.data, slot_penalties[tied] ** 2]
            vertex_slots = np.append(vertex_slots, slots)
            vertex_signs = np.append(vertex_signs, signs[slots])
        self._cholesky = None
        if n := len(vertex_slots):
            self._cholesky = ApproximateCholesky(Edges(np.vstack(ends), np.hstack(weights)), n)
            selection = csr_array((vertex_signs, vertex_slots, np.arange(n + 1)), (n, n_slots))
            self._restriction, self._workspace = selection @ contrasts, make_aligned_zeros(n, LANES)
            self._prolongation = self._restriction.T
        self._set_null_space(vstack(null_vectors, "csr") @ contrasts, sqrt_penalties, scale)

    def __call__(self, residual: Floats) -> Floats:
        """Return the approximate solution for `residual`."""
        residual = self.project_gradient(residual)
        result = self._blocks(residual)
        if self._cholesky:
            self._workspace[:, 0] = self._restriction @ residual
            self._cholesky.solve(self._workspace)
            result += self._prolongation @ self._workspace[:, 0]
        return self.project_point(result)

    def project_point(self, x: Floats) -> Floats:
        """Return the point of minimum norm that differs from `x` by known null vectors."""
        return x - self._null_columns @ self._solve(self._constraints @ x) if self.nullity else x

    def project_gradient(self, gradient: Floats) -> Floats:
        """Apply the transpose of `project_point`, which removes rounding along the null vectors."""
        if not self.nullity:
            return gradient
        return gradient - self._constraint_columns @ self._solve(self._null_rows @ gradient)

    def _set_null_space(self, vectors: Any, sqrt_penalties: Floats, scale: Floats) -> None:
        from scipy.sparse.linalg import splu

        # A vector that is only partly penalised has no single norm, and is left to the solver.
        is_penalised, sizes = sqrt_penalties > 0, abs(vectors)
        vectors = vectors[np.flatnonzero((sizes @ is_penalised > 0) != (sizes @ ~is_penalised > 0))]
        self.nullity = vectors.shape[0]
        self.is_dependent = np.bincount(vectors.indices, minlength=len(scale)) > 0
        if self.nullity:
            weights = np.where(is_penalised, sqrt_penalties, 1) * scale * self.is_dependent
            weights[is_penalised] /= weights[is_penalised].max(initial=0) or 1
            constraints = vectors.copy()
            constraints.data *= weights[vectors.indices] ** 2
            self._null_rows, self._null_columns = vectors, vectors.T
            self._constraints, self._constraint_columns = constraints, constraints.T
            self._solve = splu((vectors @ constraints.T).T).solve


def _mark_null_sets(labels: Ints, references: Ints, fit_intercept: bool) -> np.ndarray:
    """Return which connected sets of two factors' slots give null vectors.

    All sets add up to the two factors, so one is omitted. A set with only one of the factors'
    `references` shifts every prediction, which needs an intercept.
    """
    is_null, reference_sets = np.bincount(labels) > 1, labels[references]
    omitted = reference_sets[is_null[reference_sets]][: 1 if fit_intercept else 2]
    is_null[omitted if len(omitted) else is_null.argmax()] = False
    return is_null


def build_sets(labels: Ints, signs: Floats) -> Any:
    """Return a CSR matrix with a row of `signs` for each label at which they are not all zero."""
    from scipy.sparse import csr_array

    members = np.flatnonzero(signs)
    is_used = np.bincount(labels[members]) > 0
    indices = (np.cumsum(is_used) - 1)[labels[members]], members
    return csr_array((signs[members], indices), (is_used.sum(), len(signs)))


def get_couplings(rows: FactorMatrix) -> list[FactorPair]:
    """Return the pairs of factors that slow conjugate gradients."""
    if (tables := rows.tables).couplings is None:
        tables.couplings = [tables.tabulate_pair(f, g) for f, g in _find_coupled_pairs(rows)]
    return tables.couplings


def _find_coupled_pairs(rows: FactorMatrix) -> list[tuple[int, int]]:
    """Pair each factor with at most one later factor, so that the pairs form a forest.

    A few steps from random effects towards zero leave the directions that converge slowly. In
    those, the effects of two coupled factors cancel in every row.
    """
    tables, rng = rows.tables, np.random.default_rng(0)
    if len(tables.split.factors) == 1:
        return []
    model, columns = np.zeros(rows.n_features + 2), tables.columns
    scale = invert_nonzero(np.sqrt(rows.frequencies)) * (columns != NO_COLUMN)

    def matvec(x: Floats) -> Floats:
        model[columns] = x * scale
        return rows.covariance_matvec(model[:-1])[columns] * scale

    x = rng.standard_normal(len(scale))
    x -= solve_cg(matvec, matvec(x), np.ones(len(x)), 0, _SMOOTHING_STEPS, return_last=True).x
    weights = rows.data.read_weights()
    sample = rng.choice(len(weights), _SAMPLE_ROWS, p=weights / weights.sum())
    couplings = np.triu(-np.cov((x * scale)[tables.slots[sample]].T), 1)
    return [(f, int(row.argmax())) for f, row in enumerate(couplings) if row.max() > _MIN_COUPLING]
