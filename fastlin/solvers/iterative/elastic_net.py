"""The elastic net by conjugate gradients, for sparse X with too many active features for moments.

With fixed signs on the free features F, `MSE / 2 + Σ l1·|coef| + ½ Σ l2·coef²` is quadratic. Each
iteration takes the signs from the coefficients, or the gradient for KKT violators, and solves

    (XᵀWX / Σw + diag(l2))[F, F] step = (neg_gradient - l2·coef - l1·signs)[F]

A line search follows, which sets to zero any coefficient that would change its sign. Those of
coupled factors move together, which that would disrupt, so they are soft-thresholded instead.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastlin.kernels.lasso.path import TOLERANCE
from fastlin.kernels.runtime.jit import Floats
from fastlin.linalg.scale import invert_nonzero
from fastlin.matrix import RowMatrix
from fastlin.matrix.factors import FactorMatrix
from fastlin.solvers.dispatch import estimate_moments_cost_in_passes
from fastlin.solvers.gram.elastic_net import MAX_L1_NORM
from fastlin.solvers.iterative.conjugate_gradients import solve_cg
from fastlin.solvers.iterative.null_sets import exclude_references, find_null_sets, shift_null_sets
from fastlin.solvers.iterative.preconditioner import (
    BlockInverse,
    FactorPreconditioner,
    get_couplings,
)
from fastlin.solvers.problem import Options

# The relative residual of each solve: while signs still change, and once they are stable.
_COARSE_TOLERANCE, _FINE_TOLERANCE = 0.15, 1e-5
_MAX_COARSE_STEPS = 10
_MAX_DAMPED_ITERATIONS = 8  # After these, coupled factors are worth a stronger preconditioner.
_MAX_PASSES = 20_000  # A search that needs more is too ill-conditioned to trust.
_MIN_STEP = 1e-3
_MIN_DAMPED_EIGENVALUE = 1e-2  # Of a factor's block. Longer steps would change too many signs.


class IterationResult(NamedTuple):
    """The last iterate."""

    coef: Floats
    n_iter: int
    is_optimal: bool


def iterate_elastic_net(
    rows: RowMatrix, l1: Floats, l2: Floats, start: Floats, options: Options, n_alphas: int
) -> IterationResult:
    """Iterate from `start`, for at most the time that moments would take per alpha."""
    rms = rows.compute_rms(options.fit_intercept)
    scale, unit = invert_nonzero(rms[:-1]), rms[-1] or 1.0
    l1, l2, n_passes = l1 * scale / unit, l2 * scale**2, 0

    def compute_neg_gradient(x: Floats, y_factor: float = 1) -> Floats:
        nonlocal n_passes
        n_passes += 1
        model = np.append(x * -scale, y_factor / unit)
        return rows.covariance_matvec(model, options.fit_intercept)[:-1] * scale - l2 * x

    x, jacobi = start * rms[:-1] / unit, 1 / (1 + l2)
    neg_gradient, signs = compute_neg_gradient(x), np.zeros(len(x))
    factors = rows if isinstance(rows, FactorMatrix) else None
    has_failed, is_coupled, null_sets = False, False, []
    if factors and not options.positive:
        null_sets = find_null_sets(factors, scale, options.fit_intercept)
        is_coupled = bool(get_couplings(factors))
    thresholds = 2 * l1 * jacobi if is_coupled else np.where((l1 > 0) | options.positive, np.inf, 0)
    for n_iter in range(1, _MAX_PASSES):
        shifted, reduced_sets = shift_null_sets(null_sets, x, scale, l1, l2)
        x, neg_gradient = shifted, neg_gradient - l2 * (shifted - x)
        violations = options.project_gradient(neg_gradient) - l1
        is_free = _select_free_features(x, violations, rows.data.X.n_rows)
        old_signs, signs = signs, np.sign(np.where(x != 0, x, neg_gradient))
        rhs, size = (neg_gradient - l1 * signs) * is_free, 1 + np.abs(x).sum()
        if np.abs(rhs).max() <= TOLERANCE * size:
            return IterationResult(x * scale * unit + 0.0, n_iter, size < MAX_L1_NORM)
        is_solved = exclude_references(reduced_sets, x, is_free)
        if not has_failed and np.abs(rhs * is_solved).max() > TOLERANCE * size:
            is_free = is_solved
        signs, rhs = signs * is_free, rhs * is_free
        moments_cost = estimate_moments_cost_in_passes(rows, int(is_free.sum()))
        max_steps = min(moments_cost // n_alphas, _MAX_PASSES) - n_passes
        relative_tolerance = _FINE_TOLERANCE
        if not np.array_equal(signs, old_signs):
            relative_tolerance, max_steps = _COARSE_TOLERANCE, min(max_steps, _MAX_COARSE_STEPS)
        tolerance = max(relative_tolerance * np.linalg.norm(rhs), TOLERANCE * size / 2)

        def matvec(direction: Floats, is_free: np.ndarray = is_free) -> Floats:
            return compute_neg_gradient(-direction, 0) * is_free

        preconditioner: Floats | Callable[[Floats], Floats] = jacobi
        free_scale, residual = scale * is_free, rhs
        if has_failed:  # Clipping a scaled gradient step always leaves a descent direction.
            max_steps = min(max_steps, 1)
        elif (
            factors
            and is_coupled
            and (max_steps > _MAX_COARSE_STEPS or n_iter > _MAX_DAMPED_ITERATIONS)
        ):
            sqrt_l2 = np.sqrt(l2) * rms[:-1]
            preconditioner = FactorPreconditioner(
                factors, free_scale, sqrt_l2, options.fit_intercept
            )
            residual = preconditioner.project_gradient(rhs)
        elif factors:
            preconditioner = BlockInverse.from_rows(factors, free_scale, l2, _MIN_DAMPED_EIGENVALUE)
        step, _ = solve_cg(matvec, residual, preconditioner, tolerance, max_steps, return_last=True)
        fraction = float(step.any())
        while fraction >= _MIN_STEP:
            trial = x + fraction * step
            # Past zero, the penalty's derivative is reversed, which undoes this much of the step.
            overshoots = np.maximum(-trial * signs - thresholds, 0)
            trial = np.where((thresholds > 0) & (trial * signs < 0), -overshoots * signs, trial)
            new_neg_gradient = compute_neg_gradient(trial)
            # On a quadratic, the mean of the gradients at both ends gives the exact decrease.
            if (rhs + new_neg_gradient - l1 * signs) @ (trial - x) > 4 * l1 @ overshoots:
                break
            fraction /= 3
        else:
            if has_failed or max_steps <= 0:
                break
            has_failed = True
            continue
        x, neg_gradient, has_failed = trial, new_neg_gradient, False
    return IterationResult(x * scale * unit, n_iter, False)


def _select_free_features(x: Floats, violations: Floats, n_rows: int) -> np.ndarray:
    """Return the active features and the worst KKT violators. The total must stay below n_rows."""
    is_active = x != 0
    violators, n_active = np.flatnonzero((violations > 0) & ~is_active), int(is_active.sum())
    if len(violators) > (n_new := max((n_rows - n_active) // 4, n_active // 16, 1)):
        violators = violators[np.argpartition(violations[violators], -n_new)[-n_new:]]
    is_active[violators] = True
    return is_active
