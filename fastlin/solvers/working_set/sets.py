"""Working sets: the moments of a subset S of the features, on which `search` solves.

`solve` minimises the objective subject to coef = 0 outside S, and `compute_neg_gradients` returns
`XᵀW(y - X[:, S] @ coef[S]) / Σw` for all features.
"""

import numpy as np

from fastlin.kernels.lasso.path import PathSolver
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg.cholesky import MIN_EIGENVALUE
from fastlin.linalg.scale import invert_nonzero
from fastlin.matrix import RowMatrix
from fastlin.matrix.factors import FactorMatrix
from fastlin.moments import CentredSums
from fastlin.solvers.dispatch import MAX_SPARSE_GRAM_SIZE
from fastlin.solvers.gram.elastic_net import Correlations, defer_precise_sums, solve_lasso_path
from fastlin.solvers.gram.nonnegative import solve_nonnegative
from fastlin.solvers.problem import Options, Penalties
from fastlin.solvers.solution import Convergence, Solution


class WorkingSet:
    """A set whose moments take a pass over the rows whenever it changes. It holds no rows."""

    def __init__(self, rows: RowMatrix, options: Options) -> None:
        self.rows, self.options = rows, options
        self.features = np.empty(0, np.int64)
        self._solver = PathSolver(0, options.positive, options.max_iter)

    @property
    def is_ill_conditioned(self) -> bool:
        """Whether the last solution's features nearly depend on each other."""
        return self._solver.min_pivot < MIN_EIGENVALUE

    def include_features(self, features: Ints) -> None:
        """Make the set include these features, which must be sorted."""
        self.features, options = features, self.options
        self._solver = PathSolver(len(features), options.positive, options.max_iter)
        self._problem = _compute_correlations(self.rows, features, options.fit_intercept)

    def solve(
        self, penalties: Penalties, alphas: Floats, coef: Floats, refine_last: bool
    ) -> Solution:
        """Solve with all other features at zero. `penalties` and `coef` are for all features."""
        subset, options = penalties.select(0, self.features), self.options
        if options.positive and not (alphas.any() and (subset.l1.any() or subset.l2.any())):
            best = solve_nonnegative(self._problem.get_precise_sums(0)).coef
            coef = np.zeros(len(coef))
            coef[self.features] = best[0]
            neg_gradient, mse = self.rows.evaluate_residuals(coef, options.fit_intercept)
            path, n_iter = np.tile(best, (len(alphas), 1, 1)), np.ones((len(alphas), 1), np.int64)
            convergence = Convergence(n_iter, neg_gradient[None, self.features], np.array([mse]))
            return Solution(path, np.zeros(n_iter.shape), convergence=convergence)
        start = coef[None, self.features]
        return solve_lasso_path(
            self._problem, subset, alphas, start, options, self._solver, refine_last
        )

    def compute_correlations(self, features: Ints) -> Floats:
        """Return the correlations of sorted features. The set grows if it lacks any of them."""
        if not np.isin(features, self.features).all():
            self.include_features(features)
        order = np.argsort(self.features)
        slots = order[self.features.searchsorted(features, sorter=order)]
        return self._problem.gram[np.ix_(slots, slots)]

    def compute_neg_gradients(self, path: Floats) -> Floats:
        """Return all features' negative gradient, for each row of the set's coefficients."""
        neg_gradients = np.zeros((len(path), self.rows.n_features))
        for row, set_coef in zip(neg_gradients, path, strict=True):
            row[self.features] = set_coef
            row[:] = self.rows.evaluate_residuals(row, self.options.fit_intercept)[0]
        return neg_gradients


class CachedWorkingSet(WorkingSet):
    """A set for X with few rows. It stores its columns, and computes products only for new ones.

    A new feature reuses the slot of one that is no longer requested, or else is appended.
    """

    def __init__(self, rows: RowMatrix, options: Options) -> None:
        super().__init__(rows, options)
        self._converted = rows.convert_if_small()
        self._y, self._y_rms = self._converted.read_standardized(None, options.fit_intercept)
        self._columns, self._gram = np.empty((0, self._y.shape[1])), np.empty((0, 0))
        self._rms, self._with_y = np.empty(0), np.empty(0)

    def include_features(self, features: Ints) -> None:
        """Make the set include these features, which must be sorted."""
        is_requested = np.zeros(self.rows.n_features, bool)
        is_requested[features] = True
        is_retained = is_requested[self.features]
        is_retained[self._solver.factored_features] = True
        is_requested[self.features] = False
        new, n_old = features[is_requested[features]], len(self.features)
        free_slots = np.concatenate([np.flatnonzero(~is_retained), n_old + np.arange(len(new))])
        slots = free_slots[: len(new)]
        size = max(n_old, slots.max(initial=-1) + 1)
        if size > len(self._gram):
            self._reserve(size + size // 2)
        self.features = _grow_array(self.features, size)
        self.features[slots] = new
        if len(new):
            fit_intercept = self.options.fit_intercept
            columns, self._rms[slots] = self._converted.read_standardized(new, fit_intercept)
            self._columns[slots], self._with_y[slots] = columns, columns @ self._y[0]
            products = columns @ self._columns[:size].T
            self._gram[slots, :size], self._gram[:size, slots] = products, products.T
            self._gram[slots, slots] = 1
        with_y, rms = self._with_y[None, :size], self._rms[:size]
        self._problem = Correlations(self._gram, with_y, rms, self._y_rms, self._compute_sums)

    def compute_neg_gradients(self, path: Floats) -> Floats:
        """Return the same as the base class, in one pass over X."""
        X = self._converted.data.X
        is_float64 = X.is_one_array and X.parts[0].dtype == np.float64
        if len(path) == 1 and not is_float64:  # The kernel converts as it reads.
            return super().compute_neg_gradients(path)
        size = len(self.features)
        fitted = (path * self._rms[:size]) @ self._columns[:size]
        residuals = self._y * self._y_rms - fitted
        return self._converted.correlate_residuals(residuals, self.options.fit_intercept)

    def _compute_sums(self, target: int) -> CentredSums:
        ordered = np.sort(self.features)
        sums = self.rows.select_columns(ordered).compute_moments()
        sums = sums.select(np.searchsorted(ordered, self.features))
        return sums.uncentre_unless(self.options.fit_intercept)

    def _reserve(self, capacity: int) -> None:
        capacity = capacity // 16 * 16 + 24  # A power-of-two stride causes cache conflicts.
        self._solver.reserve(capacity)
        self._gram = _grow_array(self._gram, capacity, capacity)
        self._columns = _grow_array(self._columns, capacity, self._y.shape[1])
        self._rms = _grow_array(self._rms, capacity)
        self._with_y = _grow_array(self._with_y, capacity)


def make_working_set(rows: RowMatrix, options: Options) -> WorkingSet:
    """Return an empty set of the right type. Only short columns are cheap to store densely."""
    X = rows.data.X
    is_wide = X.n_rows < X.n_columns and not (X.is_sparse and X.n_rows > MAX_SPARSE_GRAM_SIZE)
    return (CachedWorkingSet if is_wide else WorkingSet)(rows, options)


def _compute_correlations(rows: RowMatrix, features: Ints, fit_intercept: bool) -> Correlations:
    """Take them from any contingency tables, or else make a pass over the rows."""
    columns, matrix = np.append(features, rows.n_features), None
    if isinstance(rows, FactorMatrix):
        matrix = rows.compute_covariances(columns, fit_intercept)
    if matrix is None:
        return Correlations.from_rows(rows, features, fit_intercept)
    rms = np.sqrt(matrix.diagonal())
    scale = invert_nonzero(rms)
    matrix *= scale
    matrix *= scale[:, None]
    np.fill_diagonal(matrix, 1)
    get_precise_sums = defer_precise_sums(rows, features, fit_intercept)
    gram, with_target = matrix[:-1, :-1].copy(), matrix[-1:, :-1].copy()
    return Correlations(gram, with_target, rms[:-1], rms[-1:], get_precise_sums)


def _grow_array(array: np.ndarray, *shape: int) -> np.ndarray:
    larger = np.empty(shape, array.dtype)
    larger[tuple(map(slice, array.shape))] = array
    return larger
