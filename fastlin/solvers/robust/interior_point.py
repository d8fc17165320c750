"""Mehrotra's primal-dual interior-point method, for the rows of a sample.

    minimise  Σ max(u·r - scale · curvature · u² / 2)  +  xᵀ Q x / 2  -  g·x  +  budget · scale / 2

Here `r = targets - matrix @ x`, and each maximum is over a row's score u, between its two bounds.
With a scale of zero that is the pinball or absolute loss, and otherwise Huber's. The scale is
either fixed or a variable, whose dual constraint is `Σ curvature · u² ≤ budget`.
"""

from typing import Any, NamedTuple

import numpy as np

from fastlin.kernels.runtime.jit import Floats
from fastlin.linalg import cholesky
from fastlin.solvers.robust.coordinates import find_typical

_MAX_ITERATIONS = 150
_STEP_FRACTION = 0.9995  # Of the distance to the boundary.
_MIN_STEP_LENGTH = 0.05
_APPROXIMATE_GAP = 3e-3
_MAX_SPARSE_ROW_DENSITY = 0.15
_REGULARISATION = 1e-15, 1e-12, 1e-8  # Of the diagonal, tried in order.


class Problem(NamedTuple):
    """The terms of the objective. `matrix` is an array or a CSR matrix."""

    matrix: Any
    targets: Floats
    lower: Floats
    upper: Floats
    curvature: Floats
    hessian: Floats
    """Q."""
    neg_gradient: Floats
    """g."""
    scale: float = 0.0
    budget: float | None = None
    """If given, the scale is a variable."""


class Iterate(NamedTuple):
    """An approximate solution."""

    x: Floats
    scale: float
    scores: Floats
    slack: Floats
    """The distance from each score to its nearer bound, as a fraction of the two bounds'."""
    is_converged: bool
    is_approximate: bool
    """Whether it stopped early, as the caller allowed."""


class _Step(NamedTuple):
    point: tuple[Floats, Floats, Floats]
    """x, the slacks and the multipliers."""
    gap_ratio: float
    length: float
    second_order: Floats


def compute_gram(matrix: Any, weights: Floats, last_column: Floats | None = None) -> Floats:
    """Return `Aᵀ diag(weights) A`, where A is an array or a CSR matrix, and any last column."""
    if isinstance(matrix, np.ndarray):
        scaled = matrix * np.sqrt(weights)[:, None]
        gram = scaled.T @ scaled
    else:  # The rows of an L1 penalty can be dense, and BLAS multiplies those 50 times as fast.
        counts = np.diff(matrix.indptr)
        is_dense = counts > _MAX_SPARSE_ROW_DENSITY * matrix.shape[1]
        gram = compute_gram(matrix[is_dense].toarray(), weights[is_dense])
        scaled = matrix[~is_dense]
        scaled.data *= np.repeat(np.sqrt(weights[~is_dense]), counts[~is_dense])
        gram += (scaled.T @ scaled).toarray()
    if last_column is not None:
        gram, weighted = np.pad(gram, (0, 1)), weights * last_column
        gram[-1] = gram[:, -1] = np.append(weighted @ matrix, weighted @ last_column)
    return gram


@np.errstate(all="ignore")  # A run that diverges ends with a gap of NaN.
def solve_problem(
    problem: Problem, residual_scale: float, tolerance: float, is_approximate: bool = False
) -> Iterate:
    """Reduce the duality gap per unit of weight to `tolerance · residual_scale`.

    If `is_approximate`, stop once the gap is small beside a typical residual.
    """
    final_gap = tolerance * residual_scale
    result = _iterate(problem, 10 * residual_scale, final_gap, is_approximate)
    if result.is_converged or result.is_approximate:
        return result
    # The method stalls if its first gap is far smaller than the distance to the optimum.
    larger_gap = max(float(np.abs(problem.targets).max()), 1e3 * residual_scale, 1)
    return _iterate(problem, larger_gap, final_gap, is_approximate)


def _find_central_point(problem: Problem, gap: float) -> tuple[Floats, Floats]:
    """Return the multipliers at x = 0 and a weight for each, for lower and then upper bounds.

    On the central path, `multiplier · slack = gap · weight`. Within a row, the weights put the
    path's start near a score of zero, within limits: very unequal weights make the steps short.
    """
    targets, widths = problem.targets, problem.upper - problem.lower
    fractions = np.where(problem.lower < 0, -problem.lower / widths, 0.5).clip(0.1, 0.9)
    totals = np.sqrt(widths) * np.sqrt(widths.mean())
    # The two multipliers differ by the residual, and the slacks add up to the width.
    sizes, start = np.abs(targets), gap * totals / widths
    product = start * sizes * np.where(targets > 0, fractions, 1 - fractions)
    root = np.hypot((start - sizes) / 2, np.sqrt(product)) + np.abs(start - sizes) / 2
    smaller = np.where(start >= sizes, root, product / root)
    multipliers = np.append(smaller + sizes * (targets < 0), smaller + sizes * (targets > 0))
    return multipliers, np.append(fractions * totals, (1 - fractions) * totals)


def _iterate(problem: Problem, gap: float, final_gap: float, is_approximate: bool) -> Iterate:
    A, targets, lower, upper, curvature, hessian, neg_gradient, scale, budget = problem
    (m, k), widths, has_free_scale = A.shape, upper - lower, budget is not None
    is_linear = not (has_free_scale or scale or hessian.any())

    multipliers, pair_weights = _find_central_point(problem, gap)
    if budget is not None:  # The last pair is the scale and the slack of its dual constraint.
        multipliers, pair_weights = (
            np.append(multipliers, gap),
            np.append(pair_weights, budget / 10),
        )
    slacks, x = gap * pair_weights / multipliers, np.zeros(k)
    below, above, total_weight = slice(m), slice(m, 2 * m), pair_weights.sum()

    def take_step(factor: Floats, products: Floats, fraction: float) -> _Step:
        """Go towards these products of slacks and multipliers, up to a fraction of the boundary."""
        goals = products / slacks
        weighted = inverses * (residuals + goals[below] - goals[above])
        right_side = (weighted + scores) @ A + x_neg_gradient
        if budget is not None:
            slope = products[-1] / scale - excess
            right_side = np.append(right_side, weighted @ column + slope)
        step = cholesky.solve_factored(factor, right_side[None])[0]
        change = A @ step[:k] + step[-1] * column if has_free_scale else A @ step
        score_step = weighted - inverses * change
        last = (products[2 * m :] - slacks[2 * m :] * (scale + step[-1])) / multipliers[2 * m :]
        slack_step = np.concatenate([score_step, -score_step, last])
        multiplier_step = goals - multipliers - ratios * slack_step
        rates = -(slack_step / slacks).min(), -(multiplier_step / multipliers).min()
        dual, primal = (fraction / max(fraction, r if is_linear else max(rates)) for r in rates)
        point = (
            x + primal * step[:k],
            slacks + dual * slack_step,
            multipliers + primal * multiplier_step,
        )
        ratio = point[1] @ point[2] / total_weight / gap
        return _Step(point, ratio, min(dual, primal), slack_step * multiplier_step)

    for iteration in range(_MAX_ITERATIONS + 1):
        scores = np.where(
            slacks[below] < slacks[above], lower + slacks[below], upper - slacks[above]
        )
        scale = multipliers[-1] if has_free_scale else scale
        gap = slacks @ multipliers / total_weight
        if not gap > final_gap or iteration == _MAX_ITERATIONS or not k + has_free_scale:
            break
        ratios, residuals = multipliers / slacks, targets - A @ x
        if is_approximate and gap < _APPROXIMATE_GAP * find_typical(residuals):
            return Iterate(x, float(scale), scores, widths, False, True)
        inverses, x_neg_gradient = ratios[below] + ratios[above], neg_gradient - hessian @ x
        if scale:
            column = curvature * scores
            residuals -= scale * column
            inverses += scale * curvature
        inverses = 1 / inverses
        system = compute_gram(A, inverses, column if has_free_scale else None)
        system[:k, :k] += hessian
        if budget is not None:
            excess = (budget - column @ scores) / 2
            system[-1, -1] += slacks[-1] / scale
        if (factor := _factor_regularised(system)) is None:
            break
        affine = take_step(factor, np.zeros(len(slacks)), 1)
        products = gap * min(affine.gap_ratio, 1) ** 3 * pair_weights - affine.second_order
        step = take_step(factor, products, _STEP_FRACTION)
        if step.length < _MIN_STEP_LENGTH or step.gap_ratio > 1:  # Otherwise it can cycle.
            step = take_step(factor, gap / 2 * pair_weights, 0.9)
        x, slacks, multipliers = step.point
    slack = np.minimum(slacks[below], slacks[above]) / widths
    return Iterate(x, float(scale), scores, slack, bool(gap <= final_gap), False)


def _factor_regularised(system: Floats) -> Floats | None:
    """Factor a matrix that becomes singular near an optimum that is not unique."""
    diagonal = system.diagonal()
    diagonal = np.where(diagonal > 0, diagonal, 1)
    factors = (cholesky.factor_cholesky(system.copy(), -r * diagonal) for r in _REGULARISATION)
    return next((factor for factor in factors if factor is not None), None)
