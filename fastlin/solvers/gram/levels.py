"""Least squares and ridge from moments, with the largest factor's levels eliminated first.

A row has only one level, so the levels' block of the centred products is `D - u uᵀ`, where D is
diagonal and `u = √Σw · means`. An extra unknown `t = -uᵀa` removes the second term:

    [D   u  B] [a]
    [uᵀ  1  0] [t] = right sides,  where a is for the levels, and b for the other features
    [Bᵀ  0  C] [b]

So only the Schur complement of D is factored. Refinement in double-double removes its rounding.
"""

import numpy as np

from fastlin.inputs.levels import Encoding
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg import basis, double_double
from fastlin.linalg.cholesky import factor_cholesky, solve_factored
from fastlin.moments import CentredSums
from fastlin.parallel.blas import serial_blas

_MIN_LEVELS_PER_TARGET = 250  # With fewer, refinement costs more than factoring all the products.
_MIN_LEVEL_FRACTION = 0.25  # Of the features. With less, the Schur complement is nearly as costly.
_MAX_SQRT_PENALTY = 1e70  # A larger one needs scaled sums.


def find_largest_factor(encoding: Encoding | None) -> Ints:
    """Return the features of the input with the most levels, or none if there is no factor."""
    if not (encoding and encoding.levels):
        return np.empty(0, np.int64)
    return encoding.get_features(int(encoding.widths.argmax()))


def solve_by_levels(sums: CentredSums, levels: Ints, sqrt_penalties: Floats) -> Floats | None:
    """Return double-double coefficients, given the consecutive features of one factor.

    Returns None if a dense solve is as fast, or if the features are nearly dependent.
    """
    p = sums.n_features
    if len(levels) < max(_MIN_LEVELS_PER_TARGET * sums.n_targets, _MIN_LEVEL_FRACTION * p):
        return None
    if sums.exponents is not None or sqrt_penalties.max() > _MAX_SQRT_PENALTY:
        return None
    span, others = slice(levels[0], levels[-1] + 1), np.delete(np.arange(p), levels)
    penalties, u = sqrt_penalties**2, sums.weight**0.5 * sums.means[0, span]
    squares = sums.squares[0, :p] + penalties
    squares[span] += u**2
    rounding = np.where(penalties > 0, sums.resolution[:p], sums.rounding[:p])
    # If the matrix is definite without this margin, it has full rank by the test in `basis`.
    diagonal = squares * (1 - basis.MIN_REFINABLE_EIGENVALUE) - 100 * p * rounding**2
    if not (diagonal > 0).all():
        return None
    other_rows, scale = sums.products[0, others], diagonal[span] ** -0.5
    border = np.vstack([u, other_rows[:, span]]) * scale
    with serial_blas:
        complement = -(border @ border.T)
        other_rows[np.arange(len(others)), others] = diagonal[others]
        complement[1:, 1:] += other_rows.take(others, axis=1)
        complement[0, 0] += 1
        if (factor := factor_cholesky(complement)) is None:
            return None

        def solve_in_float64(right_sides: Floats) -> Floats:
            scaled, solutions = right_sides[:, span] * scale, np.empty(right_sides.shape)
            reduced = np.insert(right_sides[:, others], 0, 0, axis=1) - scaled @ border.T
            solved = solve_factored(factor, reduced)
            solutions[:, span] = (scaled - solved @ border) * scale
            solutions[:, others] = solved[:, 1:]
            return double_double.from_floats(solutions)

        residuals = double_double.transpose(sums.products[:, :, p:])
        coef = solve_in_float64(residuals[0])
        system, norms = sums.system, np.sqrt(squares)
        has_converged = basis.refine(system, solve_in_float64, coef, residuals, norms, penalties)
    return coef if has_converged else None
