"""Preconditioned conjugate gradients: minimise `½ xᵀAx - bᵀx`, and so solve `Ax = b`.

A is positive semi-definite, with a diagonal near one. For the residual r and preconditioner P,
each step is `x += (rᵀPr / dᵀAd) · d`, along the direction `d = Pr + (rᵀPr / previous rᵀPr) · d`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastlin.kernels.runtime.jit import Floats
from fastlin.parallel.progress import report_step

_MIN_CURVATURE = 1e-14  # A curvature below this is only rounding error in the products.


class Iterate(NamedTuple):
    """An approximate solution."""

    x: Floats
    residual_norm: float


def solve_cg(
    matvec: Callable[[Floats], Floats],
    rhs: Floats,
    preconditioner: Floats | Callable[[Floats], Floats],
    tolerance: float,
    max_steps: int,
    return_last: bool = False,
    preimage: Floats | None = None,
) -> Iterate:
    """Iterate from zero until the residual is within `tolerance`, and return the best iterate.

    That has the minimum residual or, with `return_last`, is the last, whose objective is lowest.
    The `preconditioner` P is a diagonal or a function. Iterates stay in the range of PA. So, of
    several solutions, they reach the one with the minimum `xᵀP⁻¹x`. A zeroed `preimage` gets P⁻¹x.
    """
    precondition = preconditioner if callable(preconditioner) else preconditioner.__mul__
    x, residual = np.zeros(len(rhs)), rhs.copy()
    best = Iterate(x, float(np.linalg.norm(residual)))
    direction, x_preimage, direction_preimage = precondition(residual), x, rhs
    squared_norm = residual @ direction
    for _ in range(max_steps):
        if best.residual_norm <= tolerance:
            break
        report_step()
        image = matvec(direction)
        curvature = direction @ image
        if not curvature > _MIN_CURVATURE * (direction @ direction):
            break
        x = x + squared_norm / curvature * direction
        residual -= squared_norm / curvature * image
        if preimage is not None:
            x_preimage = x_preimage + squared_norm / curvature * direction_preimage
        if (norm := float(np.linalg.norm(residual))) < best.residual_norm or return_last:
            best = Iterate(x, norm)
            if preimage is not None:
                preimage[:] = x_preimage
        preconditioned = precondition(residual)
        squared_norm, previous = residual @ preconditioned, squared_norm
        direction = preconditioned + squared_norm / previous * direction
        if preimage is not None:
            direction_preimage = residual + squared_norm / previous * direction_preimage
    return best
