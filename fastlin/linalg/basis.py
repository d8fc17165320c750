"""Solving normal equations whose columns may be collinear.

The *basis* is a largest set of independent columns. Each other column is *dependent*, and its
*relation* is its coefficients when it is regressed on the basis.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastlin.kernels.moments.sums import SUM_PRECISION
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg import cholesky, double_double
from fastlin.linalg.cholesky import MIN_EIGENVALUE, is_well_conditioned
from fastlin.linalg.scale import UNSCALED, Scale, invert_nonzero
from fastlin.parallel.blas import serial_blas

_MAX_ELIMINATION_OPERATIONS = 500_000  # Up to this (78 columns), elimination outruns LAPACK.
MIN_REFINABLE_EIGENVALUE = 1e-10  # Below this, iterative refinement converges slowly.
_MAX_REFINEMENTS = 8
_FLOAT64_TOLERANCE = 1e-14  # Refinement stops at a step this small, relative to the solution.
_DD_TOLERANCE = 1e-29  # The same in double-double, for a perfectly conditioned system.
_MAX_RELATION_COEF = 1e6  # Larger coefficients would make the minimum-norm step inaccurate.
_MAX_NOISE = 1e-3  # A relation's entry that fits a larger fraction of its column is not noise.
_PIVOT_BIAS = 1e-3  # Pivoting favours the largest column over the smallest by this fraction.
_MIN_INVERSE_PIVOT = 1e-3  # Columns with larger pivots are seldom ill-conditioned together.
_NO_COLUMNS = np.empty(0, np.int64)


class System(NamedTuple):
    """The equations `XᵀX b = Xᵀy`, in double-double. X's columns may be dependent."""

    augmented: Floats
    """`[XᵀX Xᵀy]`, contiguous. Any further rows and columns are ignored."""
    size: int
    n_right_sides: int
    rounding: Floats
    """For each column of X, the norm below which a change to it is only rounding."""
    units: Scale = UNSCALED
    """The units of X's columns. They decide which solution has the minimum norm."""

    @classmethod
    def from_matrix(
        cls, matrix: Floats, right_sides: Floats | None = None, rounding: Floats | float = 0
    ) -> "System":
        """Build a system from right sides in rows. `rounding` adds to double-double's own."""
        sides = matrix[:, :0] if right_sides is None else right_sides
        augmented = np.ascontiguousarray(np.concatenate([matrix, sides.swapaxes(1, 2)], axis=2))
        norms = np.sqrt(np.maximum(matrix[0].diagonal(), 0))
        return cls(augmented, len(norms), sides.shape[1], rounding + SUM_PRECISION * norms)

    @property
    def products(self) -> Floats:
        """`[XᵀX Xᵀy]`."""
        return self.augmented[:, : self.size, : self.size + self.n_right_sides]

    @property
    def norms(self) -> Floats:
        """The norm of each column of X."""
        return np.sqrt(np.maximum(self.augmented[0].diagonal()[: self.size], 0))

    def select(self, columns: Ints, targets: Ints) -> "System":
        """Return the equations that fit X's columns `targets` on its `columns`, without units."""
        augmented = self.augmented.take(columns, axis=1).take(np.append(columns, targets), axis=2)
        return System(augmented, len(columns), len(targets), self.rounding[columns])


class Elimination(NamedTuple):
    """A system after elimination, with the columns in the given order."""

    order: Ints
    augmented: Floats
    pivots: Floats

    def compute_factor(self) -> Floats:
        """Return a matrix R with `RᵀR = XᵀX`, which replaces X in float64 methods."""
        size = len(self.order)
        factor = np.empty((size, size))
        upper = np.tril(self.augmented[0, :, :size], -1).T + np.eye(size)
        factor[:, self.order] = np.sqrt(self.pivots)[:, None] * upper
        return factor

    def compute_inverse_factor(self) -> Floats:
        """Return a row for each independent column: its fit's residual, scaled to unit norm."""
        indices = np.flatnonzero(self.pivots)
        rows = -self.augmented[0, :, indices] * (np.arange(len(self.order)) < indices[:, None])
        rows[np.arange(len(indices)), indices] = 1
        return (rows / np.sqrt(self.pivots[indices, None])).take(np.argsort(self.order), axis=1)


def eliminate_largest_first(system: System) -> Elimination:
    """Eliminate columns in descending order of norm.

    The result then does not depend on the order of the columns, and a dependent column is
    explained by larger ones, so its coefficients stay moderate whatever the units.
    """
    with np.errstate(divide="ignore"):
        order = np.argsort(-(np.log(system.norms) + system.units.log()), kind="stable")
    columns = np.append(order, system.size + np.arange(system.n_right_sides))
    augmented = system.augmented.take(order, axis=1).take(columns, axis=2)
    pivots, _ = double_double.eliminate(augmented, system.rounding[order])
    return Elimination(order, augmented, pivots)


def compute_whitener(system: System) -> Floats:
    """Return a triangular W, in user units, with `|Wx|² = xᵀ(XᵀX)⁻¹x` for each row x of X."""
    p = system.size
    products, squares = system.products[0, :, :p], system.norms**2
    exceeds_rounding = p and (squares * MIN_EIGENVALUE > p * system.rounding**2).all()
    rows = cholesky.invert_cholesky_factor(products) if exceeds_rounding else None
    if rows is not None:
        # The reciprocal of the smallest eigenvalue lies between the largest and the sum of these.
        inflation = np.einsum("ij,ij->j", rows, rows) * squares * MIN_EIGENVALUE
        if inflation.sum() < 1 or (inflation.max() < 1 and is_well_conditioned(products, squares)):
            return (system.units**-1).to_user(rows)
    return (system.units**-1).to_user(eliminate_largest_first(system).compute_inverse_factor())


class Basis(NamedTuple):
    """Least-squares fits on a largest set of independent columns.

    Coefficients are in double-double, with a row for each fit and zeros at the dependent columns.
    """

    coef: Floats
    """The solution for each right side."""
    dependent: Ints = _NO_COLUMNS
    relations: Floats | None = None
    """The fit of each dependent column, without entries that are only rounding noise."""
    full_relations: Floats | None = None
    """`relations` including the noise."""

    def find_involved_columns(self) -> Ints:
        """Return every column that takes part in a dependence."""
        if self.relations is None:
            return self.dependent
        return np.union1d(self.dependent, np.flatnonzero(self.relations[0].any(axis=0)))


def solve_semidefinite(
    matrix: Floats, right_sides: Floats, in_double_double: bool = False
) -> Floats:
    """Solve a consistent, positive semi-definite system. Right sides and solutions are rows."""
    return find_basis(System.from_matrix(matrix, right_sides), in_double_double).coef


def find_basis(system: System, in_double_double: bool = False) -> Basis:
    """Solve in float64 when the conditioning allows, and else in double-double.

    With `in_double_double`, the solutions are always as accurate as double-double allows.
    """
    p = system.size
    if p <= 16 or p * p * (p + 3 * system.n_right_sides) <= _MAX_ELIMINATION_OPERATIONS:
        augmented = system.products.copy()
        if double_double.eliminate(augmented, system.rounding)[1] == p:
            return Basis(double_double.transpose(augmented[:, :, p:]))
    elif basis := _solve_by_cholesky(system, in_double_double):
        return basis
    return _solve_by_elimination(system)


def compute_minimum_norm(system: System, basis: Basis) -> Floats:
    """Return the least-squares solutions that have the minimum norm in user units.

    The dependent columns get the coefficients `z` that minimise `|coef - z·relations|² + |z|²`.
    """
    coef, dependent, relations, _ = basis
    if relations is None:
        return coef
    # Solutions from another solver may use dependent columns. Express them in the basis first.
    if coef[0][:, dependent].any():
        coef = double_double.add_matmul(coef, coef[:, :, dependent], relations)
        coef[:, :, dependent] = 0
    d, coef_units = len(dependent), system.units**-1
    coef, relations = coef_units.to_user(coef), _unscale_relations(system, dependent, relations)
    rows = np.concatenate([relations, coef], axis=1)
    identity = double_double.from_floats(np.eye(rows.shape[1], d))
    equations = double_double.add_matmul(identity, rows, double_double.transpose(relations))
    dependent_coef = double_double.solve(equations[:, :d], equations[:, d:])
    result = double_double.add_matmul(coef, -dependent_coef, relations)
    result[:, :, dependent] = dependent_coef
    return coef_units.to_scaled(result)


def label_dependent_groups(is_related: np.ndarray, dependent: Ints) -> Ints:
    """Label the columns, so that those which relations connect have equal labels.

    `is_related` has a row for each dependent column, which marks the non-zeros of its relation.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components

    (rows, columns), size = is_related.nonzero(), is_related.shape[1]
    if len(dependent) == 1:  # The common case, in which SciPy's overhead would dominate.
        return np.where(is_related[0], dependent[0], np.arange(size))
    graph = csr_array((np.ones(len(rows)), (dependent[rows], columns)), (size, size))
    return np.asarray(connected_components(graph, directed=False)[1])


def compute_rounding_bounds(system: System, dependent: Ints, relations: Floats) -> Floats:
    """Return the residual norm that rounding can account for in each relation."""
    propagated = np.einsum("ij,j", np.abs(relations[0]), system.rounding)
    return np.asarray(system.rounding[dependent] + propagated)


def refine(
    system: System,
    solve: Callable[[Floats], Floats],
    coef: Floats,
    residuals: Floats,
    norms: Floats,
    penalties: Floats | None,
    tolerance: float = _FLOAT64_TOLERANCE,
) -> bool:
    """Refine `coef` in place with an approximate `solve`, and return whether it converged.

    `residuals` holds the right sides, and is overwritten. `penalties` adds to the diagonal.
    """
    step = coef
    for _ in range(_MAX_REFINEMENTS):
        residuals[:] = double_double.add_matmul(residuals, -step, system.augmented)
        if penalties is not None:
            residuals[:] = double_double.add(residuals, -step * penalties)
        step = solve(residuals[0])
        coef[:] = double_double.add(coef, step)
        step_sizes, sizes = (np.abs(x[0] * norms).max(axis=1) for x in (step, coef))
        if (step_sizes <= tolerance * sizes).all():
            return True
    return False


def _unscale_relations(system: System, dependent: Ints, relations: Floats) -> Floats:
    return (system.units[dependent, None] / system.units).to_user(relations)


def _solve_by_elimination(system: System) -> Basis:
    order, augmented, pivots = eliminate_largest_first(system)
    p, indices = len(order), np.flatnonzero(pivots == 0)
    columns = np.append(indices, np.arange(p, augmented.shape[2]))
    coef = double_double.transpose(augmented[:, :, columns])
    coef[:, :, indices] = 0
    coef[:, : len(indices)] *= np.arange(p) < indices[:, None]  # The rest is the L factor.
    return _build_basis(system, order[indices], coef.take(np.argsort(order), axis=2))


def _solve_by_cholesky(system: System, in_double_double: bool) -> Basis | None:
    """Factor the well-conditioned columns in float64, and refine in double-double."""
    p, norms, rounding = system.size, system.norms, system.rounding
    # On a unit diagonal all pivots tie, so rounding would decide which of two near copies is kept.
    # Break the tie in favour of the larger column.
    pivot_bias = 1 + _PIVOT_BIAS / p * norms.argsort(kind="stable").argsort()
    scale = pivot_bias * invert_nonzero(norms * (norms > rounding))
    min_eigenvalue = max(MIN_REFINABLE_EIGENVALUE, 100 * np.square(rounding * scale).sum())
    with serial_blas:
        factor_scaled = functools.partial(_factor_scaled, system.products[0, :, :p], scale)
        # Refining a whole inverse is slow. If a few columns cause the ill conditioning, float64
        # suffices for the others, and only the fits of those few on the others need refinement.
        is_inverse = system.n_right_sides >= p and not in_double_double
        minimum = max(min_eigenvalue, MIN_EIGENVALUE)
        separated = factor_scaled(minimum, _MIN_INVERSE_PIVOT) if is_inverse else None
        if not (factorisation := separated or factor_scaled(min_eigenvalue, MIN_EIGENVALUE / 10)):
            return None
        factor, independent, unfactored, eigenvalue = factorisation

        def solve_in_float64(right_sides: Floats) -> Floats:
            scaled = cholesky.solve_factored(factor, (right_sides * scale)[:, independent])
            solutions = np.zeros(right_sides.shape)
            solutions[:, independent] = scaled * scale[independent]
            return double_double.from_floats(solutions)

        columns = np.append(unfactored, p + np.arange(system.n_right_sides))
        residuals = double_double.transpose(system.products[:, :, columns])
        coef = solve_in_float64(residuals[0])
        if not len(unfactored) and eigenvalue > MIN_EIGENVALUE and not in_double_double:
            return Basis(coef)
        needs_dd = in_double_double or separated
        tolerance = _DD_TOLERANCE / eigenvalue if needs_dd else _FLOAT64_TOLERANCE
        rows = np.s_[:, : len(unfactored) if separated else None]
        if not refine(
            system, solve_in_float64, coef[rows], residuals[rows], norms, None, tolerance
        ):
            return None

    if not len(unfactored):
        return Basis(coef)
    basis = _eliminate_rest(system, unfactored, coef, residuals)
    if basis.relations is None:
        return basis
    largest = np.abs(_unscale_relations(system, basis.dependent, basis.relations[0])).max()
    return basis if largest <= _MAX_RELATION_COEF else None


def _factor_scaled(
    products: Floats, scale: Floats, minimum: float, min_pivot: float
) -> tuple[Floats, Ints, Ints, float] | None:
    """Return the scaled products' factor, its columns, the others, and its smallest eigenvalue.

    Pivoting is slow, so all columns are first tried in order. Returns None if the eigenvalue is
    below `minimum` with pivoting too.
    """
    from scipy.linalg import lapack

    def scale_products() -> Floats:
        matrix = products * scale
        matrix *= scale[:, None]
        return matrix

    factor = cholesky.factor_cholesky(scale_products())
    if factor is not None and (eigenvalue := lapack.dpocon(factor, 1.0, uplo="L")[0]) >= minimum:
        return factor, np.arange(len(scale)), _NO_COLUMNS, eigenvalue
    factor, factored, unfactored = cholesky.factor_pivoted_cholesky(scale_products().T, min_pivot)
    if not len(factored) or (eigenvalue := lapack.dpocon(factor, 1.0, uplo="L")[0]) < minimum:
        return None
    return factor, factored, unfactored, eigenvalue


def _eliminate_rest(system: System, unfactored: Ints, coef: Floats, residuals: Floats) -> Basis:
    """Eliminate the columns that Cholesky did not factor, from their residuals, in double-double.

    `coef` and `residuals` have a row for each unfactored column, then for each right side.
    """
    d = len(unfactored)
    transposed = double_double.transpose(coef[:, :d])
    products = double_double.add_matmul(residuals[:, :, unfactored], -residuals, transposed)
    rounding = compute_rounding_bounds(system, unfactored, coef[:, :d])
    reduced = System.from_matrix(products[:, :d], products[:, d:], rounding)
    if (reduced.norms <= reduced.rounding).all():
        return _build_basis(system, unfactored, coef)

    inner = _solve_by_elimination(reduced)
    inner_coef = inner.coef
    if inner.relations is not None:
        inner_coef = np.concatenate([inner.relations, inner_coef], axis=1)
    rows = np.append(inner.dependent, np.arange(d, coef.shape[1]))
    completed = double_double.add_matmul(coef[:, rows], -inner_coef, coef[:, :d])
    completed[:, :, unfactored] = inner_coef
    return _build_basis(system, unfactored[inner.dependent], completed)


def _build_basis(system: System, dependent: Ints, coef: Floats) -> Basis:
    """Split `coef` into the relations and the solutions, and zero the relations' rounding noise.

    A column in tiny units would amplify that noise in the minimum-norm solution.
    """
    if not len(dependent):
        return Basis(coef)
    relations, solutions = coef[:, : len(dependent)], coef[:, len(dependent) :]
    bounds = compute_rounding_bounds(system, dependent, relations)[:, None]
    refitted = _remove_amplified_noise(system, dependent, relations, bounds)
    is_significant = np.abs(refitted[0]) * system.norms > bounds
    return Basis(np.ascontiguousarray(solutions), dependent, refitted * is_significant, relations)


def _remove_amplified_noise(
    system: System, dependent: Ints, relations: Floats, bounds: Floats
) -> Floats:
    """Refit the relations without the columns that they use only to fit their rounding errors.

    Nearly collinear columns amplify those errors, into entries that cancel each other. So what
    must exceed the `bounds` is the part of a column that the rest of the basis does not explain.
    """
    sizes, norms = np.abs(relations[0]), system.norms
    is_used = sizes * norms > bounds
    is_needed = (is_used & (sizes * norms > _MAX_NOISE * norms[dependent, None])).any(axis=0)
    if (is_needed == is_used.any(axis=0)).all():
        return relations
    independent, unexplained = np.delete(np.arange(system.size), dependent), np.zeros(system.size)
    with serial_blas:
        whitener = compute_whitener(system.select(independent, _NO_COLUMNS))
    unexplained[independent] = invert_nonzero(np.linalg.norm(whitener, axis=0))
    is_needed |= (sizes * unexplained > bounds).any(axis=0)
    if (is_needed == is_used.any(axis=0)).all() or not is_needed.any():
        return relations
    refitted, needed = np.zeros(relations.shape), np.flatnonzero(is_needed)
    refitted[:, :, needed] = find_basis(system.select(needed, dependent), True).coef
    products = system.products[:, dependent]
    fitted = double_double.transpose(products[:, :, needed])
    residuals = double_double.add_matmul(products[:, :, dependent], -refitted[:, :, needed], fitted)
    return np.where(residuals[0].diagonal()[:, None] <= bounds**2, refitted, relations)
