"""Finding which coefficients and predictions a rank-deficient fit determines.

Elimination gives each dependent feature a zero coefficient, which is the *basic solution*, and
leaves its fit on the features before it: `x_j = a + Σ b_k x_k`. Each such equation is a null vector
of the design. A coefficient is determined if no null vector involves it, and a prediction if its
row is orthogonal to all of them. To keep the storage linear in the features, rows are tested
against one pseudo-random combination of the null vectors.
"""

import math

from fastlin.kernels.moments.sums import MEANS
from fastlin.kernels.runtime.double_double import get_element, keep_where, set_element
from fastlin.kernels.runtime.jit import Floats, Out3, Out4, helper, routine
from fastlin.kernels.runtime.simd import (
    Vector,
    broadcast,
    is_zero,
    load,
    maximum,
    sqrt,
    store,
    where_positive,
)

WORK_ROWS = 9
TOLERANCE, EXACT_TOLERANCE, DIAGONAL, PIVOTS, INVERSE, OFFSETS, SCRATCH, NAN_FLAGS, NULL_VECTOR = (
    range(WORK_ROWS)
)
"""The rows of `work`, each with a vector for each feature and one for the intercept.

`DIAGONAL` is the diagonal of XᵀX, and `INVERSE` that of its inverse. `OFFSETS` holds each `a`.
"""

MIN_SQUARES = 1e-270
"""Below this, the low part of a double-double underflows."""
MAX_NULL_PRODUCT = 2.0
"""The largest product of a row with the null vector for which its prediction is determined."""

_MAX_DECAYED_MEAN = 1e-230  # A decayed mean shrinks like the squares, not like their root.
_MAX_ERROR_RATIO = 32.0  # The largest multiple of a typical rounding error that counts as one.
_MAX_RELATIVE_BIAS = 1e-3
_ZERO_FEATURE_TOLERANCE = 1e-60  # Far below the values of any scaled column.


@helper
def _minimum(a: Vector, b: Vector) -> Vector:
    return -maximum(-a, -b)


@helper
def clear_decayed_features(sums: Floats) -> None:
    """Zero the features that are non-zero only in rows whose weights have underflowed."""
    p = sums.shape[1] - 2
    for j in range(p):
        is_tiny = where_positive(MIN_SQUARES - get_element(sums, j, j)[0], 1.0, 0.0)
        mean = get_element(sums, p + MEANS, j)
        is_decayed = where_positive(_MAX_DECAYED_MEAN - abs(mean[0]), is_tiny, 0.0)
        if not is_zero(is_decayed):
            set_element(sums, p + MEANS, j, keep_where(1.0 - is_decayed, mean))
            for k in range(sums.shape[2] - 1):
                row, column = min(j, k), max(j, k)
                element = keep_where(1.0 - is_decayed, get_element(sums, row, column))
                set_element(sums, row, column, element)


@helper
def flag_ambiguous_rank(sums: Floats, work: Floats, max_rank: Vector) -> Vector:
    """Return NaN where omitting the dependent features could bias the others undetectably.

    In standardised units, that bias is up to their residual norm times the root of a variance
    inflation factor (VIF). With residual degrees of freedom, the standard errors account for it.
    """
    max_residual, max_vif = broadcast(0.0), broadcast(1.0)
    for j in range(sums.shape[1] - 2):
        squares = load(work, (DIAGONAL, j, 0))
        max_rank = max_rank - where_positive(squares, 1.0, 0.0)
        residual = where_positive(squares, get_element(sums, j, j)[0] / squares, 0.0)
        max_residual = maximum(
            where_positive(load(work, (PIVOTS, j, 0)), 0.0, residual), max_residual
        )
        max_vif = maximum(squares * load(work, (INVERSE, j, 0)), max_vif)
    nan_flag = where_positive(max_residual * max_vif - _MAX_RELATIVE_BIAS**2, math.nan, 0.0)
    return where_positive(max_rank, 0.0, nan_flag)


@routine
def analyse_null_space(sums: Out4, tolerance_row: int, work: Out3) -> None:
    """Write `NULL_VECTOR`, and `NAN_FLAGS`: NaN for undetermined coefficients, and else zero."""
    p, tolerance = sums.shape[1] - 2, work[tolerance_row]
    nan_flags, null_vector, max_gains = work[NAN_FLAGS], work[NULL_VECTOR], work[SCRATCH]
    weight = get_element(sums, p + MEANS, sums.shape[2] - 1)[0]
    for k in range(p + 1):
        # An error of norm e in x_j changes b_k by up to e · sqrt(inverse). The cap keeps nearly
        # collinear features from each attributing their b to rounding.
        cap = _MAX_ERROR_RATIO / sqrt(load(work, (DIAGONAL, k, 0)) if k < p else weight)
        store(max_gains, (k, 0), _minimum(sqrt(load(work, (INVERSE, k, 0))), cap))
        store(nan_flags, (k, 0), broadcast(0.0))
        store(null_vector, (k, 0), broadcast(0.0))
    for j in range(p):
        is_dependent = where_positive(load(work, (PIVOTS, j, 0)), 0.0, 1.0)
        if is_zero(is_dependent):
            continue
        threshold, exact_threshold = load(tolerance, (j, 0)), load(work, (EXACT_TOLERANCE, j, 0))
        for k in range(j):
            magnitude = abs(get_element(sums, k, j)[0])
            threshold += magnitude * load(tolerance, (k, 0))
            exact_threshold += magnitude * load(work, (EXACT_TOLERANCE, k, 0))
        # A dependence that is exact, as among dummies, is not subject to its dtype's rounding.
        residual = sqrt(maximum(get_element(sums, j, j)[0], 0.0))
        error = exact_threshold + _minimum(threshold, _MAX_ERROR_RATIO * residual)
        row_error = _MAX_ERROR_RATIO * (exact_threshold + residual) / sqrt(weight)
        # These sines are linearly independent over the rationals, so violations do not cancel.
        scale = (1.5 + 0.5 * math.sin((j + 1.0) ** 2)) / maximum(row_error, _ZERO_FEATURE_TOLERANCE)
        store(nan_flags, (j, 0), where_positive(is_dependent, math.nan, 0.0))
        store(null_vector, (j, 0), where_positive(is_dependent, scale, 0.0))
        for index in range(j + 1):
            k = index if index < j else p
            coef = get_element(sums, k, j)[0] if index < j else load(work, (OFFSETS, j, 0))
            excess = where_positive(is_dependent, abs(coef) - error * load(max_gains, (k, 0)), 0.0)
            store(nan_flags, (k, 0), where_positive(excess, math.nan, load(nan_flags, (k, 0))))
            term = where_positive(is_dependent, scale * coef, 0.0)
            store(null_vector, (k, 0), load(null_vector, (k, 0)) - term)
