"""Ridge on sparse X, with the columns that have a single entry eliminated exactly.

Such a column fits only its own row, so a weak penalty on it would slow conjugate gradients. With r
as the row's residual from the other columns, its optimum is `coef = x · w' r / s²`. That leaves
`w' r²` of the objective, where `w' = w / (1 + Σ w x² / s²)`: the same problem with other weights.
"""

import numpy as np

from fastlin.kernels.runtime.jit import Floats
from fastlin.matrix import RowMatrix
from fastlin.solvers.iterative.least_squares import solve_iteratively
from fastlin.solvers.solution import Solution

# The range of `√w |x| / s`. Below it no steps are saved, and above it r would lose its digits.
_MIN_RATIO, _MAX_RATIO = 3, 1e4


def solve_sparse_ridge(
    rows: RowMatrix, sqrt_penalties: Floats, epsilons: Floats, fit_intercept: bool
) -> Solution:
    """Solve as `solve_iteratively` does."""
    if (matrix := rows.data.X.sparse) is None:
        return solve_iteratively(rows, sqrt_penalties, epsilons, fit_intercept)
    with np.errstate(all="ignore"):
        ratios = (
            rows.compute_rms(False)[: rows.n_features] * rows.total_weight**0.5 / sqrt_penalties
        )
    is_single = np.bincount(matrix.indices, minlength=len(ratios)) == 1
    singles = np.flatnonzero(is_single & (ratios > _MIN_RATIO) & (ratios < _MAX_RATIO))
    if not len(singles):
        return solve_iteratively(rows, sqrt_penalties, epsilons, fit_intercept)
    entries = matrix[:, singles].tocsc()
    gains = np.bincount(entries.indices, ratios[singles] ** 2, matrix.shape[0])
    reduced = rows.with_weights(weights := rows.data.read_weights() / (1 + gains))
    # A column with no mean or deviation is fixed at zero, so X need not be copied without them.
    reduced.user_means[singles] = reduced.deviations[singles] = 0
    solution = solve_iteratively(reduced, sqrt_penalties, epsilons, fit_intercept)
    residuals = rows.data.y.read() - rows.matvec(solution.coef, solution.intercept)
    slopes = entries.data / sqrt_penalties[singles] * weights[entries.indices]
    solution.coef[:, singles] = residuals[entries.indices].T * (slopes / sqrt_penalties[singles])
    return solution
