"""Ridge regression, by any method. With `positive`, it is subject to coef ≥ 0.

    minimise Σ w (y - X @ coef - intercept)² + alpha · Σ (s · coef)²,  s = sqrt_penalties

For centred X and y and no constraint, each method solves (XᵀWX + alpha · diag(s²)) coef = XᵀWy.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fastlin.inputs.table import EPSILON
from fastlin.kernels.runtime.jit import Floats
from fastlin.matrix import DesignMatrix, RowMatrix
from fastlin.parallel.blas import serial_blas
from fastlin.solvers.dispatch import Method, Task, select_method, should_iterate_for_positive
from fastlin.solvers.dual.system import DualSystem
from fastlin.solvers.gram import ridge as gram
from fastlin.solvers.iterative.nonnegative import solve_nonnegative_iteratively
from fastlin.solvers.iterative.single_entries import solve_sparse_ridge
from fastlin.solvers.problem import Options, Penalties
from fastlin.solvers.solution import Solution
from fastlin.solvers.unpenalised import refit_negligible_levels, solve_on_rows
from fastlin.solvers.working_set.search import solve_path_on_working_set


def get_ridge_task(is_positive: bool) -> Task:
    """Return the task of least squares or ridge, which may be constrained to be non-negative."""
    return Task.LARGE_ACTIVE_SET if is_positive else Task.RIDGE


def solve_ridge_path(matrix: DesignMatrix, alphas: Floats, options: Options) -> Solution:
    """Solve for each alpha."""
    method = select_method(matrix, get_ridge_task(options.positive))
    path = _SOLVERS[method](matrix, alphas, options)
    return refit_negligible_levels(matrix, path, options, alphas)


def solve_ridge(matrix: DesignMatrix, alphas: Floats, options: Options) -> Solution:
    """Solve with one alpha for all targets, or one for each. Equal alphas share a solve."""
    if len(distinct := {*alphas.tolist()}) == 1:
        return solve_ridge_path(matrix, alphas[:1], options).select_alpha(0)
    coef, intercept = np.empty((len(alphas), matrix.n_features)), np.empty(len(alphas))
    for alpha in distinct:
        targets = np.flatnonzero(alphas == alpha)
        solution = solve_ridge(matrix.select_targets(targets), alphas[targets], options)
        coef[targets], intercept[targets] = solution.expand(matrix.n_features)[:2]
    return Solution(coef, intercept)


def _solve_gram(matrix: DesignMatrix, alphas: Floats, options: Options) -> Solution:
    sums, sqrt_penalties = matrix.compute_moments(), options.compute_sqrt_penalties(matrix)
    return gram.solve_ridge_path(sums, sqrt_penalties, alphas, options)


def _solve_from_rows(method: Method, rows: RowMatrix, alphas: Floats, options: Options) -> Solution:
    """Solve by the dual or the iterative method, as least squares where nothing is penalised."""
    sqrt_penalties, solutions = options.compute_sqrt_penalties(rows), {}
    positive = alphas[(alphas > 0) & sqrt_penalties.any()]
    epsilons = EPSILON * (sqrt_penalties == 0)  # Penalised columns are treated as exact.
    if method is Method.ITERATIVE:
        for alpha in positive:
            scaled = np.sqrt(alpha) * sqrt_penalties
            solutions[alpha] = solve_sparse_ridge(rows, scaled, epsilons, options.fit_intercept)
    elif len(positive):
        with serial_blas:  # Set the thread limit once, rather than in each step.
            system = DualSystem(rows, sqrt_penalties, positive, epsilons, options)
            path = system.solve_path(positive)
        solutions = {alpha: path.select_alpha(k) for k, alpha in enumerate(positive)}
    if len(positive) < len(alphas):
        solutions[0] = solve_on_rows(rows, method, options)
    return Solution.stack_alphas([solutions[a if a in solutions else 0] for a in alphas])


def _solve_working_set(rows: RowMatrix, alphas: Floats, options: Options) -> Solution:
    targets = map(rows.with_target, range(rows.n_targets))
    return Solution.stack_targets([_solve_positive_path(t, alphas, options) for t in targets])


def _solve_positive_path(rows: RowMatrix, alphas: Floats, options: Options) -> Solution:
    def solve(alpha: float, start: Floats) -> Floats:
        if should_iterate_for_positive(rows.data):
            sqrt_penalties = np.sqrt(alpha) * options.compute_sqrt_penalties(rows)
            coef = solve_nonnegative_iteratively(rows, sqrt_penalties, options.fit_intercept)
            if coef is not None:
                return coef
        scales = options.compute_penalty_scales(rows)
        penalties = Penalties.from_alphas(np.array([alpha / rows.total_weight]), 0, scales, options)
        solution = solve_path_on_working_set(rows, penalties, np.ones(1), start[None], options)
        return solution.expand(len(start)).coef[0, 0]

    coef = np.zeros((len(alphas), rows.n_features))
    for k, alpha in enumerate(alphas):
        coef[k] = solve(alpha, start=coef[max(k - 1, 0)])
    return Solution.from_means(rows.user_means * options.fit_intercept, coef[:, None])


_SOLVERS: dict[Method, Callable[[Any, Floats, Options], Solution]] = {
    Method.GRAM: _solve_gram,
    Method.DUAL: functools.partial(_solve_from_rows, Method.DUAL),
    Method.ITERATIVE: functools.partial(_solve_from_rows, Method.ITERATIVE),
    Method.WORKING_SET: _solve_working_set,
}
