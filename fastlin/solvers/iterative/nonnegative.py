"""Non-negative least squares and ridge, on thousands of sparse columns.

    minimise Σ w·residual² + Σ (sqrt_penalties · coef)²,  subject to coef ≥ 0

L-BFGS-B approximates the support, where coef > 0, and conjugate gradients solve on it. Features
with `neg_gradient > 0` are added to it until there are none.
"""

import numpy as np

from fastlin.inputs.table import EPSILON
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg.scale import invert_nonzero
from fastlin.matrix import RowMatrix
from fastlin.parallel.blas import serial_blas
from fastlin.solvers.gram.nonnegative import refine_support
from fastlin.solvers.iterative.least_squares import solve_iteratively
from fastlin.solvers.solution import Solution

_TOLERANCE = 1e-11  # For a standardised gradient: slightly above conjugate gradients' error.
_MAX_STEPS = 2000  # A search that needs more has stalled on nearly dependent features.
_MAX_SUPPORT_UPDATES = 10


def solve_nonnegative_iteratively(
    rows: RowMatrix, sqrt_penalties: Floats, fit_intercept: bool
) -> Floats | None:
    """Return one target's coefficients, or None if the search stalls."""
    from scipy.optimize import Bounds, minimize

    rms, sqrt_l2 = rows.compute_rms(fit_intercept), sqrt_penalties / np.sqrt(rows.total_weight)
    scale = invert_nonzero(np.hypot(rms[:-1], sqrt_l2) * (rms[:-1] > 0))
    unit, l2 = rms[-1] or 1.0, np.square(sqrt_l2 * scale)

    def evaluate_objective(x: Floats) -> tuple[float, Floats]:
        model = np.append(x * scale, -1 / unit)
        products = rows.covariance_matvec(model, fit_intercept)
        return (products @ model + l2 @ x**2) / 2, products[:-1] * scale + l2 * x

    def solve(support: Ints) -> Solution:
        if not len(support):
            return Solution(np.empty((1, 0)), np.zeros(1))
        subset, penalties = rows.select_columns(support), sqrt_penalties[support]
        return solve_iteratively(subset, penalties, EPSILON * (penalties == 0), fit_intercept)

    limits = {"maxfun": _MAX_STEPS, "ftol": EPSILON, "gtol": _TOLERANCE}
    with serial_blas:
        result = minimize(evaluate_objective, 0 * scale, jac=True, bounds=Bounds(0), options=limits)
        if result.nfev >= _MAX_STEPS:
            return None
        x, is_violator, units = result.x, np.zeros(len(scale), bool), scale * unit
        for _ in range(_MAX_SUPPORT_UPDATES):
            coef = refine_support(solve, x, units, np.flatnonzero((x > 0) | is_violator)).coef[0]
            # If the solve leaves every added feature at zero, their gradients were rounding error.
            if is_violator.any() and not coef[is_violator].any():
                return coef
            x = coef * invert_nonzero(units)
            is_violator = (evaluate_objective(x)[1] < -_TOLERANCE) & (x == 0)
            if not is_violator.any():
                return coef
    return None
