"""The optimum of a robust loss, in a few passes over the rows.

    minimise  Σ w · (max(u·r - scale·u²/2) + scale/2) / Σ w  +  l1·|coef|₁  +  l2·|coef|²/2

Each maximum is over a score u between two bounds. For a quantile q they are proportional to q - 1
and q, and the scale is zero. For Huber's loss they are ±epsilon, and the scale is a variable.

Each pass gives the exact gradient at the current model, and an importance sample of the rows. The
next model minimises a *surrogate*: the sample's loss, plus a linear term that makes its gradient
the exact one. As the steps shrink, the sample concentrates on the rows whose scores can still
change, until it has all of them and the step is exact. If the steps stop shrinking, the sample is
doubled, so in the worst case it becomes the data. Newton steps, with the sample's Hessian, are
cheaper, and are taken for as long as they converge. On dense rows Huber's Hessian is exact instead:
a pass updates the inliers' moments from the rows that enter or leave that set.

A search ends when a pass proves the optimality conditions for all rows, or when a step with the
exact Hessian leaves a negligible error.
"""

import math
from typing import NamedTuple

import numpy as np

from fastlin.inputs.table import EPSILON
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg.scale import floor_to_power_of_two, invert_nonzero
from fastlin.matrix.batches import BatchMatrix, Scan
from fastlin.parallel import threads
from fastlin.parallel.blas import serial_blas
from fastlin.solvers.robust.coordinates import Coordinates
from fastlin.solvers.robust.objective import Loss
from fastlin.solvers.robust.search import MIN_ROWS_PER_COLUMN, Search, choose_sample_size
from fastlin.solvers.solution import Solution, require_representable, warn_unconverged

_MIN_PARALLEL_ELEMENTS = 50_000  # On a smaller sample, a step holds the GIL for most of its time.


class RobustFit(NamedTuple):
    """The results for each loss."""

    solution: Solution
    scales: Floats
    n_iter: Ints
    rounding: Floats
    """A residual up to this size is rounding error."""


def solve_robust(
    matrix: BatchMatrix,
    losses: list[Loss],
    fit_intercept: bool,
    l1: float = 0,
    l2: float = 0,
    max_iter: int = 100,
    start: Floats | None = None,
) -> RobustFit:
    """Minimise each loss, in shared passes. `start` has coefficients, an intercept and a scale."""
    p, n = matrix.n_features, matrix.sums.n_samples
    size = max(choose_sample_size(loss, n, p) for loss in losses)
    if losses[0].has_scale and size < n:  # Newton's method needs only a rough start.
        size = max(size // 2, MIN_ROWS_PER_COLUMN * (p + 1))
    sample = matrix.draw_sample(size)
    quantiles = np.array([loss.quantile for loss in losses])
    n_jobs = matrix.n_jobs if size * p > _MIN_PARALLEL_ELEMENTS else 1

    def scan_rows(searches: list[Search]) -> list[Scan]:
        return matrix.scan([search.build_request() for search in searches], c.shift, c.rms)

    with serial_blas:
        c = Coordinates(matrix, sample.rows, quantiles, fit_intercept, l1, l2)
        searches = [Search(c, loss, l1, n, max_iter) for loss in losses]
        if start is not None:
            searches[0].move_to(start)
            searches[0].is_optimal = searches[0].prove_optimal(*scan_rows(searches))
        active = [search for search in searches if not search.is_optimal]
        threads.run_tasks(lambda search: search.fit_sample(sample), active, n_jobs)
        while active:
            tasks = [*zip(active, scan_rows(active), strict=True)]
            is_active = threads.run_tasks(lambda task: Search.advance(*task), tasks, n_jobs)
            active = [search for search, flag in zip(active, is_active, strict=True) if flag]
        scales, rounding = np.array([(s.scale, s.rounding) for s in searches]).T * c.y_scale
        with np.errstate(over="ignore", invalid="ignore"):
            models = np.array([search.model for search in searches]) * c.y_scale
            coef = _remove_rounding(models[:, :p], np.outer(rounding, invert_nonzero(c.rms[:p])))
            intercept = models[:, p] + (c.shift[p] - coef @ c.shift[:p])
            intercept = _remove_rounding(intercept, rounding)
    require_representable(coef, intercept)
    if stalled := [search.n_iter for search in searches if not search.is_optimal]:
        warn_unconverged(f"in {stalled[0]} of at most {max_iter} steps, so the fit is not optimal")
    offsets = np.abs(np.append(coef, np.ones((len(coef), 1)), axis=1) * c.shift).sum(axis=1)
    rounding = 4 * (math.sqrt(p + 1) * rounding + EPSILON * offsets)
    n_iter = np.array([search.n_iter for search in searches])
    return RobustFit(Solution(coef, intercept), scales, n_iter, rounding)


def _remove_rounding(values: Floats, errors: Floats) -> Floats:
    """Round each value that is within its error of a much shorter number, such as 0 or 1.

    Integer data then has exact predictions, so tied rows are neither above nor below them.
    """
    unit = floor_to_power_of_two(errors * 2**24)
    rounded = np.rint(values / unit) * unit + 0.0
    return np.where(np.abs(rounded - values) <= errors, rounded, values)
