"""Least squares with no penalty, by any method.

    minimise Σ w (y - X @ coef - intercept)²,  and among the minimisers, |coef|²

One level of each factor is redundant, so it is dropped as the reference level, as in R.
"""

import functools
from dataclasses import dataclass
from typing import cast

import numpy as np

from fastlin.inputs.table import EPSILON
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg import double_double
from fastlin.linalg.basis import Basis
from fastlin.matrix import DesignMatrix, RowMatrix
from fastlin.moments import CentredSums
from fastlin.parallel.blas import serial_blas
from fastlin.solvers.dispatch import Method, Task, select_method
from fastlin.solvers.dual.system import DualSystem
from fastlin.solvers.gram import least_squares as gram
from fastlin.solvers.gram.levels import find_largest_factor, solve_by_levels
from fastlin.solvers.iterative.least_squares import solve_iteratively
from fastlin.solvers.problem import Options
from fastlin.solvers.solution import Solution

# A level with at most this fraction of the weight cannot be a reference, since the other levels
# would add up to a constant to within rounding.
_MAX_NEGLIGIBLE_FREQUENCY = 1e-10
_LEVEL_TOLERANCE = 1e-11  # For a step in such a level's coefficient, relative to the fit's terms.


@dataclass
class NormalEquations:
    """Least squares from moments. It is factored on first use, once for all targets."""

    centred: CentredSums
    fit_intercept: bool
    features: Ints | None = None
    """Which of the model's features `centred` holds, or None if it holds all."""
    levels: Ints | None = None
    """Which columns of `centred` are the levels of its largest factor, if that is known."""

    @classmethod
    def from_matrix(
        cls, matrix: DesignMatrix, fit_intercept: bool, coef: Floats | None = None
    ) -> "NormalEquations":
        """Return the equations of the features that `find_free_features` selects."""
        features = find_free_features(matrix, fit_intercept, coef)
        if features is None:
            return cls(matrix.compute_moments(), fit_intercept)
        levels = np.flatnonzero(np.isin(features, find_largest_factor(matrix.encoding)))
        return cls(
            matrix.select_columns(features).compute_moments(), fit_intercept, features, levels
        )

    @functools.cached_property
    def fit(self) -> gram.LeastSquaresFit:
        """The rank-revealing solution, in the scaled units of the moments."""
        sums = self.centred.uncentre_unless(self.fit_intercept)
        if self.levels is not None:
            coef = solve_by_levels(sums, self.levels, np.zeros(sums.n_features))
            if coef is not None:
                return gram.LeastSquaresFit(sums, Basis(coef), coef)
        return gram.LeastSquaresFit.from_sums(sums)

    @functools.cached_property
    def with_intercept(self) -> "NormalEquations":
        """The same problem with an intercept."""
        return NormalEquations(self.centred, True, self.features)

    def find_redundant_features(self) -> Ints:
        """Return each feature that is a linear combination of earlier ones and any intercept."""
        if len(involved := self.fit.basis.find_involved_columns()):
            system = self.fit.sums.without_targets(involved).system
            return involved[
                double_double.eliminate(system.products.copy(), system.rounding)[0] == 0
            ]
        return involved

    def solve(self) -> Solution:
        """Return the solution in the user's units."""
        return self.fit.to_solution()._replace(features=self.features, factorization=self)


def solve_least_squares(matrix: DesignMatrix, options: Options) -> Solution:
    """Return the minimum-norm solution, with a zero for each reference level."""
    method = select_method(matrix, Task.RIDGE)
    if method is Method.GRAM:
        solution = NormalEquations.from_matrix(matrix, options.fit_intercept).solve()
    else:
        features, rows = find_free_features(matrix, options.fit_intercept), cast(RowMatrix, matrix)
        rows = rows if features is None else rows.select_columns(features)
        solution = solve_on_rows(rows, method, options)._replace(features=features)
        solution = refit_negligible_levels(matrix, solution.expand(matrix.n_features), options)
    return solution.expand(matrix.n_features)


def refit_negligible_levels(
    matrix: DesignMatrix, solution: Solution, options: Options, alphas: Floats | float = 0.0
) -> Solution:
    """Fit each unpenalised level of negligible weight to its mean residual.

    A solver's tolerance is relative to the total weight, so it may leave any error in such a level.
    For a path, pass its `alphas`.
    """
    if not (encoding := matrix.encoding):
        return solution
    frequencies, p = matrix.user_means, matrix.n_features
    is_negligible = (frequencies > 0) & (frequencies <= _MAX_NEGLIGIBLE_FREQUENCY)
    factors = [f for f in map(encoding.get_features, encoding.levels) if is_negligible[f].any()]
    if not factors:
        return solution
    solution = solution.expand(p)
    coef, intercept = solution.coef.copy(), solution.intercept.copy()
    for index in np.ndindex(intercept.shape):
        is_penalised = np.asarray(alphas)[index[:-1]] * options.penalty_factors * np.ones(p) > 0
        unpenalised, model = [f for f in factors if not is_penalised[f].any()], coef[index]
        blocks = [levels[is_negligible[levels]] for levels in unpenalised]
        _descend_on_levels(matrix.with_target(index[-1]), model, blocks, options)
        for levels in (f[frequencies[f] > 0] for f in unpenalised if options.positive):
            # A shift of all levels changes no prediction, if the intercept compensates for it.
            shift = min(model[levels].min(), 0) * options.fit_intercept
            model[levels] = np.maximum(model[levels] - shift, 0)
            intercept[index] += shift
    return solution._replace(coef=coef, intercept=intercept)


def _descend_on_levels(
    matrix: DesignMatrix, coef: Floats, blocks: list[Ints], options: Options
) -> None:
    """Run block coordinate descent on `coef`, in place. Each block has levels of one factor."""
    fit_size = (np.abs(np.append(coef, 1)) * matrix.compute_rms(False)).sum()
    for _ in range(options.max_iter):
        previous = coef.copy()
        for levels in blocks:
            neg_gradient = matrix.compute_neg_gradient(coef, options.fit_intercept)
            coef[levels] += neg_gradient[levels] / matrix.user_means[levels]
        if np.allclose(coef, previous, _LEVEL_TOLERANCE, _LEVEL_TOLERANCE * fit_size):
            return
    options.warn_once("for the levels whose weight is negligible")


def find_free_features(
    matrix: DesignMatrix, fit_intercept: bool, coef: Floats | None = None
) -> Ints | None:
    """Return the features to fit, or None if that is all of them.

    Levels with no rows are dropped. So is each factor's reference: its first level with more than
    a negligible weight. With no intercept, the first factor spans the intercept, and so has no
    reference. Pass a stored fit's `coef` to retain its references, whatever their weights.
    """
    if not (encoding := matrix.encoding):
        return None
    is_free, frequencies = np.ones(matrix.n_features, bool), matrix.user_means
    is_eligible = frequencies[: matrix.n_features] > _MAX_NEGLIGIBLE_FREQUENCY
    if coef is not None:
        is_eligible |= ~np.atleast_2d(coef).any(axis=0)
    for k, index in enumerate(encoding.levels):
        levels = encoding.get_features(index)
        is_free[levels] = frequencies[levels] > 0
        if fit_intercept or k:
            is_free[levels[(is_free & is_eligible)[levels].argmax()]] = False
    return np.flatnonzero(is_free)


def solve_on_rows(rows: RowMatrix, method: Method, options: Options) -> Solution:
    """Solve by the dual or the iterative method, for all columns.

    A dependence that holds only to a coarse dtype's rounding is kept if it passes an F test.
    """
    p, weights = rows.n_features, rows.data.read_weights()

    def solve(epsilons: Floats) -> tuple[Solution, int]:
        """Return the solution and its rank, given each column's relative rounding."""
        if method is Method.ITERATIVE:
            solution = solve_iteratively(rows, np.zeros(p), epsilons, options.fit_intercept)
            return solution, solution.rank or 0
        assert method is Method.DUAL
        with serial_blas:  # Set the thread limit once, rather than in each step.
            system = DualSystem(rows, np.ones(p), np.zeros(1), epsilons, options)
            solution = system.solve_path(np.zeros(1)).select_alpha(0)
        rank, geometry = system.rank, system.get_geometry()
        return solution._replace(rank=rank, dependent=np.arange(p), factorization=geometry), rank

    def compute_relative_mse(solution: Solution) -> Floats:
        scale = rows.compute_rms(options.fit_intercept)[p:]
        residuals = rows.data.y.read() - rows.matvec(solution.coef, solution.intercept)
        return np.average((residuals / np.where(scale > 0, scale, 1)) ** 2, axis=0, weights=weights)

    coarse, coarse_rank = solve(dtype_epsilons := rows.data.X.get_epsilons())
    n_samples = int(np.count_nonzero(weights))
    full_rank = p if method is Method.ITERATIVE else n_samples - options.fit_intercept
    if dtype_epsilons.max() <= EPSILON or coarse_rank == full_rank:
        return coarse
    exact, exact_rank = solve(np.full(p, EPSILON))
    if (dropped_rank := exact_rank - coarse_rank) <= 0:
        return exact
    if (df_resid := n_samples - exact_rank - 1) < 1:
        is_rank_stable = solve(gram.RANK_STABILITY_FACTOR * dtype_epsilons)[1] == coarse_rank
        return coarse if is_rank_stable else exact
    mse = compute_relative_mse(coarse), compute_relative_mse(exact)
    if gram.is_rss_increase_insignificant(*mse, np.ones(rows.n_targets), dropped_rank, df_resid):
        return coarse
    return exact
