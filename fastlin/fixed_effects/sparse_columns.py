"""Demeaning sparse columns Z, such as dummies, at a cost that follows their cross-tables.

Subtracting their means within the pivot's levels (see `solver.py`) turns Z into Y, and the other
factors' indicators into V. The products of Y and V follow from the cross-tables of `[Z D]`. With
the other factors' effects A, the demeaned columns are Z̃ = Y − VA, so

    Z̃ᵀWZ̃ = YᵀWY − RᵀA − Aᵀ(R − SA),  where  R = VᵀWY  and  S = VᵀWV  is the Schur complement

These differences are in float64. A column that the effects and the other columns nearly explain
would lose its digits to them, so its products are computed again from its residuals in the rows.
"""

import copy
import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastlin.fixed_effects.panel import Panel
from fastlin.fixed_effects.solver import EffectsSolver
from fastlin.inputs import Dataset, Table, as_table
from fastlin.inputs.arrays import to_dense
from fastlin.inputs.demeaned import DemeanedPart, SparseEffects
from fastlin.inputs.factor import Factor, FactorSplit
from fastlin.inputs.table import Part, SparsePart
from fastlin.kernels.fixed_effects.effects import Codes
from fastlin.kernels.moments.products import Terms
from fastlin.kernels.moments.sums import mirror_triangle
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.kernels.runtime.simd import LANES
from fastlin.linalg import cholesky, double_double
from fastlin.linalg.scale import invert_nonzero
from fastlin.matrix.factors import LevelTables
from fastlin.moments import CentredSums, passes
from fastlin.parallel import threads
from fastlin.parallel.blas import serial_blas
from fastlin.streaming.source import transform_batches

MIN_SPARSE_COLUMNS = 16
"""Fewer are demeaned as dense columns."""
# Each batch of a stream multiplies the effects of all cells. A cell costs as much as this many
# dense elements, and with this many cells for each row, dense columns are always faster.
_COLUMNS_PER_CELL, _MAX_CELLS_PER_ROW = 64, 4
_BATCH_COLUMNS = 8 * LANES  # These are solved or multiplied together.
_MAX_DENSITY = 0.1  # The products of a fuller cross-table are faster in BLAS.
# The costs of a sparse and a dense operation, and of iterating on one table entry and column.
_SPARSE_NS, _DENSE_NS, _ITERATION_NS = 3, 0.02, 8
# The smallest unexplained fractions of a column's squares, and of a level's weight, for float64.
_MIN_COLUMN_PIVOT, _MIN_LEVEL_PIVOT = 1e-3, 1e-8
_MIN_RESIDUAL_SQUARES = 1e-24  # A smaller fraction is too near rounding to explain other columns.
_MAX_UNSCALED_EXPONENT = 120  # A robust covariance multiplies the squares of two columns.


_Refine = Callable[[Floats, Ints], Floats]


def find_sparse_columns(X: Table, panel: Panel) -> Ints:
    """Return the indices of a batch's sparse columns, or none if dense ones would be faster."""
    is_sparse = [isinstance(part, SparsePart) for part in X.parts]
    is_faster = (n_sparse := X.n_columns - X.n_stored_columns) >= MIN_SPARSE_COLUMNS
    if panel.has_cells:
        max_cells = X.n_rows * min(n_sparse / _COLUMNS_PER_CELL, _MAX_CELLS_PER_ROW)
        is_faster &= panel.codes.shape[1] <= max_cells
    return np.flatnonzero(np.repeat(is_sparse, [p.shape[1] for p in X.parts]) if is_faster else [])


def append_indicators(Z: Table, codes: Codes, solver: EffectsSolver) -> Table:
    """Return `[Z D]`, with the levels in the solver's order."""
    sizes = solver.panel.sizes
    factors: list[Part] = [
        Factor.from_codes(as_table(codes[f], "codes"), np.arange(-1, sizes[f]), sizes[f], False)
        for f in np.argsort(solver.offsets)
    ]
    return Z.concatenate_columns(Table("data", factors, Z.n_rows, solver.n_levels))


@dataclass
class SparseRows:
    """A batch's `[Z D]`, and its demeaned dense columns X."""

    sparse: Table
    dense: Floats
    weights: Floats
    batch: Any = None

    @functools.cached_property
    def matrix(self) -> Any:
        """`[Z D]` as a CSR matrix."""
        return self.sparse.to_csr().astype(float, copy=False)

    def compute_products(self, p: int, n_jobs: int | None) -> tuple[Any, ...]:
        """Return `[Z X]ᵀW[Z X]`, DᵀWZ, DᵀWD, DᵀWX and totals of W, if Z has `p` columns."""
        sparse, dense, weights = self.sparse, self.dense, self.weights
        Z, D = map(sparse.select, np.split(np.arange(sparse.n_columns), [p]))
        X, positive = Table("data", [dense], *dense.shape), weights[weights > 0]
        weight_table = None if (weights == 1).all() else as_table(weights, "weights")
        data = Dataset(Z.concatenate_columns(X), Table.empty(X.n_rows), weight_table)
        if (split := FactorSplit.from_table(data.X)) and len(split.factors) == len(Z.parts):
            terms = Terms(bool(weight_table), False, np.zeros(data.X.n_columns + 1))
            tasks: list[Callable[[], Any]] = [
                lambda: _tabulate_levels(data._replace(X=sparse), p, n_jobs),
                lambda: passes.sum_with_levels(data, split, terms, n_jobs).sums[0, :-2, :-1],
            ]
            by_level, gram = threads.run_tasks(operator.call, tasks, n_jobs)
        else:
            weighted = self.matrix.T.multiply(weights).tocsr()
            products, gram = weighted @ self.matrix, np.zeros((data.X.n_columns,) * 2)
            gram[:p] = np.hstack([products[:p, :p].toarray(), weighted[:p] @ dense])
            gram[p:, p:] = passes.compute_gram(X, False, n_jobs, weight_table)[0]
            by_level = products[p:, :p], products[p:, p:]
        totals = np.array([len(positive), positive.sum(), np.log(positive).sum()])
        return gram, *by_level, D.to_csr().T @ (weights[:, None] * dense), totals


class SparseProducts:
    """The weighted products of `[Z D X]` over all batches, and then those of `[Z̃ X]`."""

    def __init__(self, batches: Iterable[SparseRows], p: int, n_jobs: int | None) -> None:
        """Z has `p` columns."""
        self.batches, self.n_jobs = batches, n_jobs
        products = _add_tuples(rows.compute_products(p, n_jobs) for rows in batches)
        self.gram, self.by_level, self.levels, self._dense_by_level, self._totals = products
        self.squares, self._is_solved = self.gram.diagonal().copy(), False
        self._column_ranges = _split_columns(p, _BATCH_COLUMNS)

    def demean(
        self, solver: EffectsSolver, max_errors: Floats, min_errors: Floats
    ) -> tuple[SparseEffects, CentredSums]:
        """Return the effects of Z, and the sums. Nearly dependent columns get the `min_errors`."""
        effects, p = self._fit_effects(solver, max_errors**2), len(max_errors)

        def refine(sums: Floats, columns: Ints) -> Floats:
            """Return the effects of the residuals of `columns`, and subtract them from those."""
            change, is_sparse = solver.solve_columns(sums, min_errors[columns] ** 2), columns < p
            effects.coef[:, columns[is_sparse]] += change[solver.n_pivots :, is_sparse]
            change = np.pad(change, [(p, 0), (0, 0)])

            def subtract_change(rows: SparseRows) -> SparseRows:
                rows = copy.copy(rows)
                rows.dense = rows.dense.copy()
                rows.dense[:, columns[~is_sparse] - p] -= rows.matrix @ change[:, ~is_sparse]
                return rows

            if not is_sparse.all():
                self.batches = transform_batches(subtract_change, self.batches)
            return change

        return effects, self.compute_sums(effects, refine)._replace(log_weights=self._totals[2])

    def _fit_effects(self, solver: EffectsSolver, max_errors: Floats) -> SparseEffects:
        """Solve for the effects of Z, to within the squared `max_errors`."""
        from scipy.sparse import diags_array, eye_array

        panel, n_pivots, weights = solver.panel, solver.n_pivots, self.levels.diagonal()
        is_pivot = np.arange(len(weights)) < n_pivots
        inverse = diags_array(invert_nonzero(weights) * is_pivot, format="csr")
        basis = (eye_array(len(weights), format="csr") - inverse @ self.levels)[:, n_pivots:]
        if self.by_level.nnz > _MAX_DENSITY * np.prod(self.by_level.shape):
            self.by_level = self.by_level.toarray()
        means = inverse @ self.by_level
        self.eliminate_pivot(means, basis, n_pivots)
        (size, p), R = self._right_sides.shape, self._right_sides
        effects = SparseEffects(means, basis, np.zeros(R.shape))
        sparse_ns = _SPARSE_NS * np.square(np.diff(basis.indptr[: n_pivots + 1]), dtype=float).sum()
        if sparse_ns + _DENSE_NS * size**2 * (size + 2 * p) <= _ITERATION_NS * basis.nnz * p:
            schur = (self.levels[n_pivots:] @ basis).toarray()
            independent, solve = _factorise(schur, weights[n_pivots:], _MIN_LEVEL_PIVOT)
            # A lower rank than the panel's means that a weak link was lost to rounding.
            if (
                max(panel.n_levels) + len(independent)
                == panel.count_parameters(panel.factors).value
            ):
                effects.coef[independent], self._is_solved = solve(R), True
                return effects
        for batch in self._column_ranges:
            effects.coef[:, batch] = solver.solve_columns(R[:, batch], max_errors[batch])[n_pivots:]
        return effects

    def eliminate_pivot(self, means: Any, basis: Any, first: int = 0) -> None:
        """Compute YᵀWY and R. In the levels before `first`, Y must have weighted sums of zero."""
        is_dense, p = isinstance(means, np.ndarray), means.shape[1]
        gram = self.gram[:p, :p]
        sums = to_dense(self.by_level) if is_dense else self.by_level

        def multiply_residuals() -> tuple[Any, Any]:
            layout = "csc" if is_dense else "csr"  # CSC reads the rows of `means` once, in order.
            residuals = sums[first:] - self.levels[first:].asformat(layout) @ means
            return means[first:].T @ residuals, basis[first:].T @ residuals

        def subtract_batch(batch: slice) -> None:
            gram[: batch.stop, batch] -= to_dense(sums[:, : batch.stop].T @ means[:, batch])

        batches = self._column_ranges[::-1] if is_dense else [slice(len(gram))]
        tasks: list[Callable[[], Any]] = [multiply_residuals]
        tasks += [functools.partial(subtract_batch, batch) for batch in batches]
        products, right_sides = threads.run_tasks(operator.call, tasks, self.n_jobs)[0]
        gram -= to_dense(products)
        self._right_sides = to_dense(right_sides)

    def compute_sums(self, effects: SparseEffects, refine: _Refine | None = None) -> CentredSums:
        """Return the sums of `[Z̃ X]` about zero, after `eliminate_pivot`."""
        basis, coef, R = effects.basis, effects.coef, self._right_sides
        (n_others, p), q, gram = coef.shape, len(self.gram), self.gram

        def subtract_batch(batch: slice) -> None:
            A, rows = coef[:, batch], slice(batch.stop)
            gram[rows, batch] -= R[:, rows].T @ A
            if not self._is_solved:
                residuals = R[:, batch] - basis.T @ (self.levels @ (basis @ A))
                gram[rows, batch] -= coef[:, rows].T @ residuals

        threads.run_tasks(subtract_batch, self._column_ranges, self.n_jobs)
        gram[:p, p:] -= effects.rmatmul(self._dense_by_level)
        n_samples = int(self._totals[0])
        sums = CentredSums(np.zeros((2, q + 2, q + 1)), np.zeros(q), np.zeros(q), n_samples)
        sums.products[0], sums.weight_double_double[0] = gram, self._totals[1]
        mirror_triangle(sums.packed)
        squares = self.squares.copy()  # Those of the terms that cancelled.
        squares[:p] += self.levels.diagonal()[basis.shape[0] - n_others :] @ coef**2
        self._correct_dependent_columns(sums, squares, effects, refine)
        sums.squares[:] = sums.products.diagonal(0, 1, 2)
        exponents = np.frexp(np.sqrt(np.append(squares, sums.weight)))[1].astype(np.int64)
        is_scaled = np.abs(exponents).max() > _MAX_UNSCALED_EXPONENT
        return (sums.rescale(exponents) if is_scaled else sums).floor_rounding()

    def _correct_dependent_columns(
        self, sums: CentredSums, squares: Floats, effects: SparseEffects, refine: _Refine | None
    ) -> None:
        """Write each as a combination of independent columns plus a residual, in double-double.

        The residuals may depend on each other in turn, and then the step is repeated.
        """
        columns, products = np.arange(len(squares)), sums.products
        gram, scales = products[0], squares
        independent, dependent, coef = columns[:0], columns, np.empty((0, len(columns)))
        while True:
            pivots, solve = _factorise(gram, scales, _MIN_COLUMN_PIVOT)
            if not len(others := np.setdiff1d(np.flatnonzero(scales), pivots)):
                return
            step = solve(gram[:, others])
            coef = np.vstack([coef[:, others] - coef[:, pivots] @ step, step])
            independent, dependent = np.append(independent, dependent[pivots]), dependent[others]
            combinations = np.equal.outer(dependent, columns).astype(float)
            combinations[:, independent] = -coef.T
            size = LANES if isinstance(self.batches, list) else _BATCH_COLUMNS  # Passes are slow.
            multiply = functools.partial(self._multiply_residuals, effects, refine)
            groups = _split_columns(len(dependent), size)
            by_residual = np.hstack([multiply(combinations[g], dependent[g]) for g in groups])
            for rows in np.setdiff1d(columns, dependent)[:, None], dependent[:, None]:
                base, right = map(double_double.from_floats, (by_residual[rows[:, 0]], coef))
                left = np.ascontiguousarray(products[:, rows, independent])
                block = double_double.add_matmul(base, left, right)
                products[:, rows, dependent] = products[:, dependent, rows] = block
            mirror_triangle(sums.packed)  # The next step must build on symmetric values.
            gram = combinations @ by_residual
            scales = gram.diagonal() * (
                gram.diagonal() > _MIN_RESIDUAL_SQUARES * squares[dependent]
            )

    def _multiply_residuals(
        self, effects: SparseEffects, refine: _Refine | None, combinations: Floats, columns: Ints
    ) -> Floats:
        """Return the products of `[Z̃ X]` with its `combinations`, the residuals of `columns`."""
        p = effects.coef.shape[1]
        sparse_coef, dense_coef = np.split(combinations.T, [p])
        sparse_coef = np.vstack([sparse_coef, -(effects @ sparse_coef)])

        def compute_residuals(rows: SparseRows) -> tuple[SparseRows, Floats]:
            return rows, rows.matrix @ sparse_coef + rows.dense @ dense_coef

        def multiply_batch(change: Any, rows: SparseRows, values: Floats) -> tuple[Floats, Floats]:
            values = values if change is None else values - rows.matrix @ change
            weighted = rows.weights[:, None] * values
            return rows.matrix.T @ weighted, rows.dense.T @ weighted

        residuals = transform_batches(compute_residuals, self.batches)
        by_sparse, by_dense = _add_tuples(multiply_batch(None, *each) for each in residuals)
        if refine:
            change = refine(by_sparse[p:], columns)
            by_sparse, by_dense = _add_tuples(multiply_batch(change, *each) for each in residuals)
        return np.vstack([by_sparse[:p] - effects.rmatmul(by_sparse[p:]), by_dense])


def compute_reweighted_sums(part: DemeanedPart, weights: Floats, n_jobs: int | None) -> CentredSums:
    """Return the part's sums under other weights than those that its effects were fitted with."""
    rows = SparseRows(part.sparse, part.dense, weights)
    with serial_blas:
        products = SparseProducts([rows], part.n_sparse, n_jobs)
        products.eliminate_pivot(part.effects.pivot_means, part.effects.basis)
        sums = products.compute_sums(part.effects)
    return sums.select(np.argsort(part.order))


def _add_tuples(tuples: Iterable[tuple[Any, ...]]) -> tuple[Any, ...]:
    return functools.reduce(lambda a, b: (*map(operator.add, a, b),), tuples)


def _split_columns(n_columns: int, size: int) -> list[slice]:
    return [slice(j, min(j + size, n_columns)) for j in range(0, n_columns, size)]


def _tabulate_levels(data: Dataset, p: int, n_jobs: int | None) -> tuple[Any, Any]:
    """Return DᵀWZ and DᵀWD as CSR matrices, if `data.X` is `[Z D]` and has only factors."""
    from scipy.sparse import vstack

    tables, factors = LevelTables(data, n_jobs), range(len(data.X.parts))
    absorbed = [f for f in np.argsort(tables.split.starts) if tables.split.starts[f] >= p]
    blocks = tables.tabulate([(f, factors) for f in absorbed])
    for block in blocks:
        block.resize(block.shape[0] - 1, block.shape[1])  # The last slot is no level.
    table, slots = vstack(blocks, "csr"), np.argsort(tables.columns)[len(factors) :]
    table.data *= data.read_weights().sum()
    return table[:, slots[:p]], table[:, slots[p:]]


def _factorise(gram: Floats, squares: Floats, min_pivot: float) -> tuple[Ints, Callable[..., Any]]:
    """Return independent columns, and a function that regresses on them, given all products."""
    scale = invert_nonzero(np.sqrt(squares)) * (gram.diagonal() > min_pivot * squares)
    if not scale.any():
        return np.empty(0, np.int64), lambda products: products[:0]
    factor, indices, _ = cholesky.factor_pivoted_cholesky(
        (scale * gram * scale[:, None]).T, min_pivot
    )
    scale = scale[indices]
    return (
        indices,
        lambda products: (cholesky.solve_factored(factor, products[indices].T * scale) * scale).T,
    )
