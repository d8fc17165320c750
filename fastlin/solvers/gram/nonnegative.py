"""Non-negative least squares from moments: minimise `Σ w·residual²` subject to coef ≥ 0.

A search in float64 finds the support S, where coef > 0. Then `(XᵀWX)[S, S] coef[S] = (XᵀWy)[S]`
is solved precisely. The result is optimal if `neg_gradient ≤ 0` outside S.
"""

import functools
from collections.abc import Callable

import numpy as np

from fastlin.kernels.lasso.path import TOLERANCE, PathSolver
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg import double_double
from fastlin.linalg.basis import eliminate_largest_first
from fastlin.linalg.scale import invert_nonzero
from fastlin.moments import CentredSums
from fastlin.parallel.blas import serial_blas
from fastlin.solvers.gram.least_squares import LeastSquaresFit, solve_from_sums
from fastlin.solvers.solution import Solution

_MAX_NNLS_FEATURES = 100  # Up to here, SciPy's `nnls` takes about a millisecond.
_TERM_TOLERANCE = 1e-11  # For a gradient, relative to the terms of its sum.
_MAX_ITER = 100  # Descent that needs more has stalled on nearly dependent features.
_MIN_COEF = 1e-7  # The search cannot distinguish a smaller standardised coefficient from zero.


def solve_nonnegative(sums: CentredSums) -> Solution:
    """Search by coordinate descent, or by `nnls` for few features or if descent fails."""
    unconstrained = LeastSquaresFit.from_sums(sums)
    solution, sums, p = unconstrained.to_solution(), unconstrained.sums, sums.n_features
    if (solution.coef >= 0).all():
        return solution
    get_factor = functools.cache(lambda: eliminate_largest_first(sums.system).compute_factor())
    solutions = []
    for target, coef in enumerate(unconstrained.basis.coef[0]):
        single = sums.with_target(target)
        best = _solve_coordinate_descent(single) if p > _MAX_NNLS_FEATURES else None
        if best is None or not _is_optimal(single, best):
            best = _solve_nnls(single, get_factor(), coef)
        solutions.append(best)
    stacked = Solution.stack_targets(solutions)
    return solution._replace(coef=stacked.coef, intercept=stacked.intercept)


def _compute_scale(sums: CentredSums) -> Floats:
    """Return the factors that standardise each column, which are zero for a constant one."""
    return invert_nonzero(sums.norms * (sums.norms > sums.rounding))


def _solve_coordinate_descent(sums: CentredSums) -> Solution:
    """Find the support with the lasso's solver and no penalty."""
    p, scale, products = sums.n_features, _compute_scale(sums), sums.products[0]
    gram, with_target = products[:, :p] * scale[:p], products[:, p] * scale[:p] * scale[p]
    gram *= scale[:p, None]
    np.fill_diagonal(gram, 1)
    x, zeros = np.zeros((2, p))
    PathSolver(p, True, _MAX_ITER).solve(gram, with_target, zeros, zeros, np.zeros(1), x)
    return _refine_solution(sums, x)


def _solve_nnls(sums: CentredSums, factor: Floats, unconstrained_coef: Floats) -> Solution:
    """Find the support with `nnls`, on a `factor` R with `RᵀR = XᵀX`.

    R has the condition number of X, where XᵀX has its square.
    """
    from scipy.optimize import nnls

    p = sums.n_features
    norms, unit = np.where(factor.any(axis=0), sums.norms[:p], 1), sums.norms[p] or 1
    with serial_blas:
        x = nnls(factor / norms, factor @ unconstrained_coef / unit, maxiter=30 * p)[0]
    return _refine_solution(sums, x)


def _refine_solution(sums: CentredSums, approximate: Floats) -> Solution:
    p = sums.n_features
    units = sums.units.coef.to_user(_compute_scale(sums)[None, :p] * (sums.norms[p] or 1))[0]
    support = np.flatnonzero((approximate > 0) & (units > 0))
    return refine_support(lambda s: solve_from_sums(sums.select(s)), approximate, units, support)


def _is_optimal(sums: CentredSums, solution: Solution) -> bool:
    """Return whether `neg_gradient ≤ 0` at every zero coefficient, in double-double."""
    p, coef = sums.n_features, sums.units.coef.to_scaled(solution.coef)
    with_target = double_double.transpose(sums.products[:, :, p:])
    neg_coef = double_double.from_floats(-coef)
    neg_gradient = double_double.add_matmul(with_target, neg_coef, sums.packed)[0, 0]
    zeros, size = np.flatnonzero(coef[0] == 0), sums.norms[p] + (coef * sums.norms[:p]).sum()
    # A large penalty inflates a column's norm, and so the first limit below. The gradient must
    # therefore also be small relative to the terms that were summed to give it.
    terms = np.einsum("ij,j", np.abs(sums.products[0, zeros]), np.append(coef, 1))
    limits = np.minimum(TOLERANCE * size * sums.norms[zeros], _TERM_TOLERANCE * terms)
    return bool(((neg_gradient[zeros] <= limits) | (_compute_scale(sums)[zeros] == 0)).all())


def refine_support(
    solve: Callable[[Ints], Solution], approximate: Floats, units: Floats, support: Ints
) -> Solution:
    """Move towards the unconstrained fit on `support`, and drop each feature that reaches zero.

    `solve` gives that fit for one target. `approximate` holds standardised coefficients, and
    `units · approximate` is the same fit in the user's units.
    """
    x, coef = approximate[support], np.zeros((1, len(approximate)))
    while ((best := solve(support)).coef < 0).any():
        endpoint = best.coef[0] / units[support]
        fractions = np.divide(x, x - endpoint, out=np.full(len(x), np.inf), where=endpoint < 0)
        x = np.maximum(x + fractions.min() * (endpoint - x), 0)
        is_retained = (endpoint >= 0) | ((fractions > fractions.min()) & (x > _MIN_COEF))
        support, x = support[is_retained], x[is_retained]
    coef[:, support] = best.coef
    return Solution(coef, best.intercept)
