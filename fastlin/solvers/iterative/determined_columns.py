"""Numeric columns that sparse columns nearly determine, as a session does its events' timestamps.

In float64 products, such a column looks dependent, and whitening cannot include thousands of
levels. So it is replaced by its residual `x - F·g` from the unpenalised columns F. That changes no
prediction or penalty, if `g` times its coefficient is then subtracted from those of F.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastlin.inputs import Table, as_table
from fastlin.inputs.table import EPSILON
from fastlin.kernels.moments.sums import SUM_PRECISION
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.matrix import RowMatrix

_MAX_REFINEMENTS = 4
_MIN_REDUCTION = 100  # A residual that shrinks by less than this is not the solver's error.
_RESIDUAL_ERROR = 1e-10  # A bound on the solver's error in a residual, relative to its size.
_MIN_NULL_COMPONENT = 1e-7  # A smaller entry of a standardised unit null vector is rounding error.


class SolveResult(NamedTuple):
    """The result of conjugate gradients, with the evidence that it may be inaccurate."""

    coef: Floats
    rank: int
    dependent: Ints
    is_stalled: bool
    collinear: Ints
    """The numeric columns that may be nearly determined."""
    null_vector: Floats | None
    """If those only seemed dependent, random coefficients that changed no prediction."""


Solve = Callable[[RowMatrix, Floats, Floats, bool], SolveResult]


def solve_with_residuals(
    solve: Solve, rows: RowMatrix, sqrt_penalties: Floats, epsilons: Floats, fit_intercept: bool
) -> SolveResult:
    """Call `solve`, and then again with residuals for any columns that are nearly determined."""
    result, p = solve(rows, sqrt_penalties, epsilons, fit_intercept), rows.n_features
    rms, collinear = rows.compute_rms(fit_intercept)[:p], result.collinear
    others = np.setdiff1d(np.flatnonzero(rms), collinear)
    free = others[sqrt_penalties[others] == 0]
    if not (len(collinear) and len(free)):
        return result
    regressors, weights = rows.select_columns(free), rows.data.read_weights()
    sqrt_fractions = np.sqrt(weights / weights.sum())[:, None]

    def regress(values: Floats, rounding: Floats) -> tuple[Floats, Floats]:
        """Return `g` and the residuals, which are zero for a column that is exactly determined."""
        fit_coef, sizes = np.zeros((len(rounding), len(free))), np.full(len(rounding), np.inf)
        for _ in range(_MAX_REFINEMENTS):
            data = regressors.data._replace(y=as_table(values, "y"))
            problem = type(regressors)(data, rows.n_jobs)
            step = solve(problem, 0.0 * free, epsilons[free], fit_intercept).coef
            fit_coef, values = fit_coef + step, values - problem.matvec(step, 0 * rounding)
            values -= np.average(values, axis=0, weights=weights) * fit_intercept
            previous, sizes = sizes, np.linalg.norm(values * sqrt_fractions, axis=0)
            if ((sizes <= rounding) | (sizes * _MIN_REDUCTION > previous)).all():
                break
        return fit_coef, values * (sizes > rounding)

    magnitudes = rows.compute_rms(False)[collinear]
    resolution = 2 * EPSILON * magnitudes + SUM_PRECISION * rows.deviations[collinear]
    rounding = np.maximum(resolution, 2 * epsilons[collinear] * magnitudes)
    is_free = sqrt_penalties[collinear] == 0
    values = rows.data.X.select(collinear).read() - rows.user_means[collinear] * fit_intercept
    # Exact dependences are common, and one regression confirms them.
    if is_free.all() and result.null_vector is not None:
        vector = result.null_vector[collinear, None]
        if not regress(values @ vector, resolution @ np.abs(vector))[1].any():
            return result
    fit_coef, residuals = regress(values, rounding)

    order, sizes = np.append(others, collinear), np.linalg.norm(residuals * sqrt_fractions, axis=0)
    rounding += _RESIDUAL_ERROR * sizes
    replaced = rows.select_columns(others).append_columns(Table("X", [residuals], *residuals.shape))
    new_epsilons = np.append(epsilons[others], rounding / 2 / np.maximum(sizes, rounding))
    result = solve(replaced, sqrt_penalties[order], new_epsilons, fit_intercept)
    coef, is_dependent = np.zeros((rows.n_targets, p)), rms == 0
    coef[:, order], is_dependent[order[result.dependent]] = result.coef, True
    coef[:, free] -= coef[:, collinear] @ fit_coef

    # The replacement changed the norm, so minimise it again along the residuals' null vectors.
    null_space = _find_null_space((residuals * sqrt_fractions)[:, is_free], rounding[is_free])
    if len(null_space):
        vectors = np.zeros((len(null_space), p))
        vectors[:, collinear[is_free]] = null_space
        combinations = values[:, is_free] @ null_space.T
        vectors[:, free] = -regress(combinations, np.abs(null_space) @ resolution[is_free])[0]
        vectors /= np.linalg.norm(vectors * rms, axis=1, keepdims=True)
        coef -= np.linalg.lstsq(vectors.T, coef.T)[0].T @ vectors
        is_dependent |= (np.abs(vectors) * rms > _MIN_NULL_COMPONENT).any(axis=0)
    return result._replace(coef=coef, dependent=np.flatnonzero(is_dependent))


def _find_null_space(columns: Floats, rounding: Floats) -> Floats:
    """Return the combinations of `columns` whose norm is within their `rounding`, as rows."""
    _, singular_values, vectors = np.linalg.svd(columns / rounding, full_matrices=False)
    vectors, norms = vectors[singular_values <= 1] / rounding, np.linalg.norm(columns, axis=0)
    return vectors * ((np.abs(vectors) * norms > 1) | (norms == 0))
