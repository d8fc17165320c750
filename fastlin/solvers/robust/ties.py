"""Exact results from an interior-point iterate, and the scores of rows whose residual is zero."""

from typing import Any

import numpy as np

from fastlin.kernels.runtime.jit import Floats
from fastlin.solvers.robust.interior_point import (
    Iterate,
    Problem,
    compute_gram,
    solve_problem,
)

_MIN_EIGENVALUE = 1e-13  # Relative to the largest, for rows of unit norm.
_TIE_RATIO = 1e-4  # A row is tied if its relative residual is below this multiple of its slack.
_MIN_SLOPE = 1e-10  # Along a unit direction, a row that changes less than this is constant.
_MAX_FLAT_SLOPE = 5e-13
_MAX_ROUNDING = 1e-4  # No larger error in a score is from an ill-conditioned solve.
_INFEASIBLE_RIDGE = 1e-18  # It bounds a problem in which no scores balance the gradient.


class RowSpace:
    """The span of some rows, for least squares on them."""

    def __init__(self, rows: Any, weights: Floats | None = None) -> None:
        self.rows = rows
        self.weights = 1 / ((rows * rows).sum(axis=1) + 1e-300) if weights is None else weights
        values, vectors = np.linalg.eigh(compute_gram(rows, self.weights))
        is_spanned = values > _MIN_EIGENVALUE * values.max(initial=0)
        self.null_space = vectors[:, ~is_spanned]
        self._inverse = (vectors[:, is_spanned] / values[is_spanned]) @ vectors[:, is_spanned].T

    def solve(self, right_side: Floats) -> Floats:
        """Return the minimum-norm solution of the normal equations, with one refinement."""
        x = self._inverse @ right_side
        return x + self._inverse @ (right_side - (self.weights * (self.rows @ x)) @ self.rows)


def round_to_optimum(
    problem: Problem, iterate: Iterate, residual_scale: float, metric: Floats, offset: Floats
) -> Floats:
    """Return an exact optimum near `iterate`: of several, that of least `|metric @ x + offset|`.

    The tied rows, or Huber's inliers, fix some directions. In the others the loss is linear as
    long as no row changes its score, so any quadratic penalty decides, or else the norm.
    """
    A, (x, scale, scores, slack, *_) = problem.matrix, iterate
    residuals = problem.targets - A @ x
    bounds = np.where(scores - problem.lower < problem.upper - scores, problem.lower, problem.upper)
    half_widths = scale * problem.curvature * np.abs(bounds)
    is_tied = np.abs(residuals) - half_widths <= _TIE_RATIO * residual_scale * slack
    tied = RowSpace(A[is_tied])
    for _ in range(0 if scale else 2):
        x = x + tied.solve((tied.weights * residuals[is_tied]) @ tied.rows)
        residuals = problem.targets - A @ x
    if not (N := tied.null_space).size:
        return x
    hessian, neg_gradient = metric.T @ metric, -(metric @ x + offset) @ metric
    slope = problem.neg_gradient - problem.hessian @ x + (bounds * ~is_tied) @ A
    if (curvature := np.abs(problem.hessian @ N).max()) > 1e-12 * np.abs(problem.hessian).max():
        # A trace of the norm remains, since an intercept has no penalty.
        hessian = problem.hessian + hessian * (1e-12 * curvature / np.abs(hessian).max())
        neg_gradient = slope
    elif (steepness := np.abs(slope @ N).max()) > _MAX_FLAT_SLOPE:
        # The iterate stopped short of a vertex, on a slope too small for its tolerance.
        hessian, neg_gradient = np.eye(len(x)), slope * (residual_scale / steepness)
    slopes = np.sign(residuals)[:, None] * (A @ N)
    is_moved = ~is_tied & (np.abs(slopes).max(axis=1) > _MIN_SLOPE)
    limits = np.maximum(np.abs(residuals) - half_widths, 0)[is_moved]
    return x + N @ _minimise_quadratic(
        N.T @ hessian @ N, neg_gradient @ N, slopes[is_moved], limits
    )


def _minimise_quadratic(
    hessian: Floats, neg_gradient: Floats, rows: Floats, limits: Floats
) -> Floats:
    """Minimise `tᵀ H t / 2 - g·t` subject to `rows @ t ≤ limits`, which are not negative."""
    values, vectors = np.linalg.eigh(hessian)
    whitener = vectors / np.sqrt(np.maximum(values, 1e-16 * values[-1]))
    point = goal = neg_gradient @ whitener
    whitened, is_included = rows @ whitener, np.zeros(len(rows), bool)
    # Few constraints are active, so each round includes only the next that the step would cross.
    while True:
        changes = whitened @ point
        crossed = np.flatnonzero(changes > limits + 1e-13 * np.abs(changes))
        fractions = limits[crossed] / changes[crossed]
        if is_included[crossed].all():
            return whitener @ point * fractions.min(initial=1)
        nearest = crossed[fractions.argsort()]
        count = max(4 * len(goal), is_included.sum())
        is_included[nearest[~is_included[nearest]][:count]] = True
        point = _project(goal, whitened[is_included], limits[is_included])


def _project(goal: Floats, rows: Floats, limits: Floats) -> Floats:
    """Return the nearest point to `goal` with `rows @ point ≤ limits`, as Lawson and Hanson do."""
    from scipy.optimize import nnls

    system = np.vstack([-rows.T, (rows @ goal - limits) / np.linalg.norm(goal)])
    system /= np.linalg.norm(system, axis=0)
    is_active = nnls(system, np.eye(len(system))[-1], maxiter=100 * len(system))[0] > 0
    # Solving for the active rows again removes the rounding error of a distant goal.
    for _ in range(2):
        goal = goal + np.linalg.lstsq(rows[is_active], (limits - rows @ goal)[is_active])[0]
    return goal


def balance_scores(
    rows: Any, weights: Floats, lower: Floats, upper: Floats, goal: Floats, tolerance: Floats
) -> tuple[Floats, Floats] | None:
    """Return v and the scores `u = clip(rows @ v)` with `Σ w·u·row = goal`, if there are any.

    Of all scores within the bounds that have this sum, those have the least `Σ w·u²`.
    """
    space = RowSpace(rows, weights)
    direction = space.solve(goal)
    scores = (rows @ direction).clip(lower, upper)
    if (np.abs((weights * scores) @ rows - goal) <= tolerance).all():
        return direction, scores
    # Independent rows have no other scores with that sum.
    is_unique = len(weights) + space.null_space.shape[1] == len(goal)
    excess = np.append(goal @ space.null_space, rows @ direction - scores)
    if not len(weights) or (is_unique and np.abs(excess).max() > _MAX_ROUNDING):
        return None
    ridge = _INFEASIBLE_RIDGE * min(weights.sum(), 1) * np.eye(len(goal))
    bounds = weights * lower, weights * upper
    problem = Problem(rows, 0 * weights, *bounds, 1 / weights, ridge, -goal, scale=1.0)
    x, _, scores, *_ = solve_problem(problem, 1.0, 1e-14)
    return (-x, scores / weights) if (np.abs(scores @ rows - goal) <= tolerance).all() else None
