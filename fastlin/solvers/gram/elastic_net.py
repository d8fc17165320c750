"""The elastic net from moments: minimise `MSE / 2 + alpha · (Σ l1·|coef| + ½ Σ l2·coef²)`.

`kernels.lasso.path` solves the standardised problem in float64. If features are so nearly dependent
that float64 stalls, an active-set method continues in double-double. On the active set A, it solves

    (XᵀWX / Σw + alpha · diag(l2))[A, A] coef[A] = (XᵀWy / Σw - alpha · l1 · sign(coef))[A]
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from fastlin.kernels.lasso.path import PathSolver
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg import double_double
from fastlin.linalg.basis import System, find_basis
from fastlin.linalg.cholesky import MIN_EIGENVALUE, is_well_conditioned
from fastlin.linalg.scale import invert_nonzero
from fastlin.matrix import RowMatrix
from fastlin.moments import CentredSums
from fastlin.parallel import threads
from fastlin.parallel.blas import serial_blas
from fastlin.solvers.problem import Options, Penalties
from fastlin.solvers.solution import Convergence, Solution

# If Σ |standardised coef| exceeds this, terms cancel so much that float64 keeps too few digits.
MAX_L1_NORM = 1e3
_MIN_RESOLVED_L1 = 1e-10  # Standardised: a few thousand times a float64 gradient's tolerance.
_CONSTANT_FEATURE_L1 = 1e100
_TARGETS_PER_TASK = 4  # Within a task, each target reuses the previous one's Cholesky factor.
# The numbers of features for which targets are solved in parallel. With fewer, threads would mostly
# wait for the GIL. With more, a task would delay Ctrl-C for too long.
_CONCURRENT_FEATURES = range(128, 2048)
_DAMPING = 1e-14  # A tiny ridge, relative to each column's norm, so that no system is singular.
_TOLERANCE = 1e-24  # For gradients, relative to the fit's terms. Just above the sums' rounding.
_TIE_TOLERANCE = 1e-14  # Penalties are rounded, so a gradient within this fraction ties with one.


class Correlations(NamedTuple):
    """Moments in float64, scaled to a unit diagonal, and centred if there is an intercept."""

    gram: Floats
    """The features' correlations. There may be unused rows and columns at the end."""
    with_targets: Floats
    """The features' correlations with y, with a row for each target."""
    feature_rms: Floats
    target_rms: Floats
    get_precise_sums: Callable[[int], CentredSums]
    """Takes a target and gives its double-double sums, for when float64 is not accurate enough."""

    @classmethod
    def from_sums(cls, sums: CentredSums, get_precise_sums: Callable[[int], CentredSums]) -> Self:
        """Standardise sums, which must already be about the origin if there is no intercept."""
        statistics, p = sums.compute_statistics(), sums.n_features
        rms = np.sqrt(statistics.variances)
        scale = invert_nonzero(rms)
        gram = statistics.covariances[:, :p] * scale[:p]
        gram *= scale[:p, None]
        np.fill_diagonal(gram, 1)
        with_targets = np.ascontiguousarray(statistics.covariances[:, p:].T) * scale[:p]
        return cls(gram, with_targets * scale[p:, None], rms[:p], rms[p:], get_precise_sums)

    @classmethod
    def from_rows(cls, rows: RowMatrix, features: Ints, fit_intercept: bool) -> Self:
        """Compute the correlations of `features`, which must be sorted."""
        approximate = rows.select_columns(features).compute_moments(is_approximate=True)
        sums = approximate.uncentre_unless(fit_intercept)
        return cls.from_sums(sums, defer_precise_sums(rows, features, fit_intercept))

    @classmethod
    def from_columns(cls, rows: RowMatrix, fit_intercept: bool) -> Self:
        """Compute the correlations of all features with BLAS, for X with few rows."""
        p, converted = rows.n_features, rows.convert_if_small()
        with serial_blas:
            X, rms = converted.read_standardized(slice(p), fit_intercept)
            y, target_rms = converted.read_standardized(None, fit_intercept)
            gram, with_targets = X @ X.T, y @ X.T
        np.fill_diagonal(gram, 1)
        get_precise_sums = defer_precise_sums(rows, np.arange(p), fit_intercept)
        return cls(gram, with_targets, rms, target_rms, get_precise_sums)


def defer_precise_sums(
    rows: RowMatrix, features: Ints, fit_intercept: bool
) -> Callable[[int], CentredSums]:
    """Return a `Correlations.get_precise_sums` that reads the rows on its first call."""
    sums = functools.cache(
        lambda: rows.select_columns(features).compute_moments().uncentre_unless(fit_intercept)
    )
    return lambda target: sums().with_target(target)


def is_below_tolerance(l1: Floats, l2: Floats) -> np.ndarray:
    """Return which standardised penalties are too small for float64 to confirm an optimum.

    That matters if features nearly depend on each other, as when they and y share a timestamp.
    """
    return (l1 > 0) & (l1 < _MIN_RESOLVED_L1) & (l2 < MIN_EIGENVALUE)


def solve_lasso_path(
    problem: Correlations,
    penalties: Penalties,
    alphas: Floats,
    starts: Floats,
    options: Options,
    solver: PathSolver | None = None,
    refine_last: bool = True,
) -> Solution:
    """Solve for each alpha in turn, beginning at each target's coefficients in `starts`.

    `penalties` are those at an alpha of one. With one target, pass an earlier `solver` to reuse
    its Cholesky factor. A solution whose terms cancel heavily is refined in double-double. With
    `refine_last`, so is the last solution if it is ill-conditioned. The intercepts are those of
    the centred problem, so they are zero.
    """
    gram, with_targets, rms, target_rms, get_precise_sums = problem
    (l1,), (l2,) = penalties
    scale, units = invert_nonzero(rms), (target_rms + (target_rms == 0))[:, None]
    scaled_l1, scaled_l2, alphas = l1 * (scale / units), l2 * scale**2, np.ascontiguousarray(alphas)
    x = (np.maximum(starts, 0) if options.positive else starts) * rms / units
    path, neg_gradient = np.empty((len(alphas), *x.shape)), np.empty(x.shape)
    (n_iter, may_tie), pivots = np.empty((2, *path.shape[:2]), np.int64), np.empty(len(x))
    # With no penalty, a constant feature's zero gradient would look like a tie.
    solver_l1 = np.where(rms > 0, scaled_l1, _CONSTANT_FEATURE_L1)

    def solve_targets(targets: range) -> None:
        path_solver = solver or PathSolver(len(rms), options.positive, options.max_iter)
        for k in targets:
            result = path_solver.solve(gram, with_targets[k], solver_l1[k], scaled_l2, alphas, x[k])
            path[:, k], n_iter[:, k], may_tie[:, k], neg_gradient[k] = result
            pivots[k] = path_solver.min_pivot

    step = _TARGETS_PER_TASK if len(rms) in _CONCURRENT_FEATURES else len(x)
    groups = [range(len(x))[first : first + step] for first in range(0, len(x), step)]
    threads.run_tasks(solve_targets, groups, options.n_jobs, uses_blas=False)
    coef, is_solved = path * (units * scale), n_iter <= options.max_iter
    mse = target_rms**2 * (1 - (x * (with_targets + neg_gradient)).sum(axis=1))
    neg_gradient *= units * rms

    needs_refinement = np.abs(path).sum(axis=2) > MAX_L1_NORM
    if (is_unresolved := is_below_tolerance(alphas[-1] * scaled_l1, alphas[-1] * scaled_l2)).any():
        used = np.flatnonzero((is_unresolved | path.any(axis=0)).any(axis=0))
        if not is_well_conditioned(gram[np.ix_(used, used)], np.ones(len(used))):
            path_l1, path_l2 = alphas[:, None, None] * scaled_l1, alphas[:, None, None] * scaled_l2
            needs_refinement |= is_below_tolerance(path_l1, path_l2).any(axis=2)
    if refine_last:
        needs_refinement[-1] |= is_solved[-1] & (pivots < MIN_EIGENVALUE)
    for k in needs_refinement.any(axis=0).nonzero()[0].tolist():
        sums, max_steps = get_precise_sums(k), options.max_iter + 4 * len(rms)
        for point in np.flatnonzero(needs_refinement[:, k]):
            start = coef[point - 1 if point and needs_refinement[point - 1, k] else point, k]
            coef[point, k], refined_neg_gradient, is_solved[point, k] = refine_in_double_double(
                sums, start, alphas[point] * l1, alphas[point] * l2, options.positive, max_steps
            )
        if needs_refinement[-1, k]:
            scaled_mse = sums.compute_rss(sums.units.coef.to_scaled(coef[-1:, k]))[0] / sums.weight
            neg_gradient[k] = refined_neg_gradient
            mse[k] = (sums.units.target_values**2).to_user(scaled_mse)[0]
    if not is_solved.all():
        options.warn_once(f"in max_iter={options.max_iter} iterations")
    n_iter = np.minimum(n_iter, options.max_iter)
    may_tie = is_solved & (needs_refinement | (may_tie > 0))  # Only optima can tie.
    convergence = Convergence(n_iter, neg_gradient, np.maximum(mse, 0), may_tie)
    return Solution(coef, np.zeros(n_iter.shape), convergence=convergence)


def refine_in_double_double(
    sums: CentredSums, coef: Floats, l1: Floats, l2: Floats, positive: bool, max_steps: int
) -> tuple[Floats, Floats, bool]:
    """Return the optimum, its `neg_gradient`, and whether it was reached.

    Each step solves with the coefficients' signs fixed. If a coefficient would cross zero, the step
    stops there and drops it. Otherwise it adds the feature with the largest KKT violation.
    The start may hold hundreds of tied features, so the first steps drop all that would cross.
    """
    p, weight = sums.n_features, sums.total_weight
    damping = _DAMPING * sums.units.feature_norms.to_user(sums.norms[:p])
    system = sums.add_penalty(np.hypot(np.sqrt(l2 * weight), damping))
    coef_units, gradient_units = system.units.coef[0], system.units.products[:, p]
    norms = np.where(sums.deviations > 0, system.norms, np.inf)[:p]
    thresholds = gradient_units.to_scaled(l1 * weight)
    x, signs, neg_gradient = np.array(coef_units.to_scaled(coef)), np.sign(coef), np.zeros(p)
    # Damping towards the start, not zero, keeps tied coefficients from crossing zero.
    damping_terms = double_double.from_floats(gradient_units.to_scaled(damping**2 * coef)[None])
    with_target = double_double.add(system.products[:, None, :, p], damping_terms)

    is_initial, is_optimal = True, False
    for _ in range(max_steps):
        active = np.flatnonzero(signs)
        l1_terms = double_double.from_floats(-(thresholds * signs)[None, active])
        rhs = double_double.add(with_target[:, :, active], l1_terms)
        gram = system.products.take(active, axis=1).take(active, axis=2)
        # The damping must not be discarded as rounding error.
        equations = System.from_matrix(gram, rhs)._replace(rounding=np.zeros(len(active)))
        endpoint = np.zeros((2, 1, p))
        endpoint[:, :, active] = find_basis(equations, in_double_double=True).coef
        crossing = np.flatnonzero((endpoint[0, 0] * signs < 0) & ((l1 > 0) | positive))
        if is_initial := is_initial and len(crossing) > 0:
            x[crossing] = signs[crossing] = 0
            continue
        if len(crossing):
            fractions = x[crossing] / (x - endpoint[0, 0])[crossing]
            x += fractions.min() * (endpoint[0, 0] - x)
            x[crossing[fractions.argmin()]] = signs[crossing[fractions.argmin()]] = 0
            continue
        x = endpoint[0, 0]
        neg_gradient = double_double.add_matmul(with_target, -endpoint, system.packed)[0, 0]
        projected = neg_gradient if positive else np.abs(neg_gradient)
        excess = projected - thresholds * (1 + _TIE_TOLERANCE)
        violations = excess / norms * (signs == 0)
        if is_optimal := violations.max() <= _TOLERANCE * (np.abs(x) * system.norms[:p]).sum():
            break
        signs[violations.argmax()] = np.sign(neg_gradient[violations.argmax()])

    coef = coef_units.to_user(x)
    return coef, gradient_units.to_user(neg_gradient) / weight + l2 * coef, bool(is_optimal)
