"""Solving `LANES` small regressions at once, one in each lane of a SIMD vector.

Well-conditioned lanes are eliminated in float64, at a fifteenth of the operations of double-double.
One step of refinement then brings the coefficients to nearly double-double precision, which the
residual sum of squares (RSS) of a close fit needs. Other lanes are eliminated in double-double.

The float64 workspace `lu` has rows of `p` vectors: the eliminated matrix with the pivots on its
diagonal, the high and low parts of each target's coefficients, and a temporary row.
"""

import math
import sys

from fastlin.kernels.grouped import deficiency
from fastlin.kernels.grouped.deficiency import (
    DIAGONAL,
    EXACT_TOLERANCE,
    INVERSE,
    MIN_SQUARES,
    NAN_FLAGS,
    NULL_VECTOR,
    OFFSETS,
    PIVOTS,
    SCRATCH,
    TOLERANCE,
    WORK_ROWS,
)
from fastlin.kernels.grouped.lanes import EPSILON, PENALTY, copy_lanes, get_decay_sums
from fastlin.kernels.linalg.elimination import eliminate_feature
from fastlin.kernels.moments.sums import MEANS, SQUARES, compute_rounding, move_to_origin
from fastlin.kernels.runtime import simd
from fastlin.kernels.runtime.double_double import (
    add,
    get_element,
    multiply,
    negate,
    select,
    set_element,
)
from fastlin.kernels.runtime.jit import Floats, Ints, Ints1, Out2, Out3, helper, routine
from fastlin.kernels.runtime.simd import Vector, broadcast, is_zero, load, store, where_positive

INTERCEPT, INTERCEPT_STDERR, R2, RESIDUAL_STD, N_SAMPLES = range(-5, 0)
"""The last entries of a fit's results, after the coefficients and their standard errors."""
_RSS, _N_DEPENDENT, _PREDICTOR = range(3)
"""The entries after those, if a lane is rank-deficient. The predictor has several."""

SIGNIFICANCE_LEVEL = 1e-4
"""The level of the F test for features that are dependent only to a coarse dtype's rounding."""

# Variances lose about log10 of the sum of the variance inflation factors from their 16 digits.
_MAX_VIF_SUM = 1e5
_MIN_FLOAT64_FEATURES = 6  # With fewer, refining costs as much as exact elimination.
_FLOAT64_EPSILON = sys.float_info.epsilon


def count_results(n_features: int) -> int:
    """Return the number of result entries in one target's fit."""
    return 2 * n_features - INTERCEPT


def count_predictor_entries(n_features: int) -> int:
    """Return the length of a basic solution and a null vector, each with its intercept last."""
    return 2 * (n_features + 1)


def get_results_shape(n_features: int, n_targets: int) -> tuple[int, int, int]:
    """Return the shape of `results`, which has two candidate fits for each target."""
    n_entries = count_results(n_features) + _PREDICTOR + count_predictor_entries(n_features)
    return 2 * n_targets, n_entries, simd.LANES


def count_float64_rows(n_features: int, n_targets: int) -> int:
    """Return the number of rows in the float64 workspace."""
    return n_features + 2 * n_targets + 1


@helper
def _eliminate_float64(sums: Floats, lu: Floats) -> None:
    """Apply `eliminate_feature` to every feature, on the high parts of XᵀX."""
    p = sums.shape[1] - 2
    for i in range(p):
        for j in range(i, p):
            store(lu, (i, j, 0), get_element(sums, i, j)[0])
    for j in range(p):
        reciprocal = 1.0 / load(lu, (j, j, 0))
        for i in range(j + 1, p):
            entry = load(lu, (j, i, 0))
            store(lu, (i, j, 0), entry)
            store(lu, (j, i, 0), entry * reciprocal)
        for i in range(p):
            if i != j:
                factor = -load(lu, (i, j, 0))
                for k in range(max(i, j + 1), p):
                    term, old = load(lu, (j, k, 0)), load(lu, (i, k, 0))
                    store(lu, (i, k, 0), simd.muladd(factor, term, old))


@helper
def _is_well_conditioned(sums: Floats, tolerance: Floats, lu: Floats) -> Vector:
    """Return one where float64 is enough and no feature is close to dependent, and else zero."""
    vif_sum = broadcast(0.0)
    for j in range(sums.shape[1] - 2):
        bound, squares = load(tolerance, (j, 0)), get_element(sums, j, j)[0]
        for k in range(j):
            entry = load(lu, (k, j, 0))
            bound = simd.muladd(abs(entry), load(tolerance, (k, 0)), bound)
            squares = simd.muladd(entry, entry * get_element(sums, k, k)[0], squares)
        pivot = load(lu, (j, j, 0))
        vif_sum += where_positive(simd.sqrt(pivot) - 2.0 * bound, squares / pivot, math.inf)
    return where_positive(_MAX_VIF_SUM - vif_sum, 1.0, 0.0)


@helper
def _apply_inverse(lu: Floats, p: int, values: Floats) -> None:
    """Multiply `values` by the inverse of XᵀX, in place."""
    for j in range(p - 1, -1, -1):
        total = load(values, (j, 0))
        for k in range(j):
            total = simd.muladd(-load(lu, (k, j, 0)), load(values, (k, 0)), total)
        store(values, (j, 0), total / load(lu, (j, j, 0)))
    for k in range(p):
        total = load(values, (k, 0))
        for j in range(k + 1, p):
            total = simd.muladd(-load(lu, (k, j, 0)), load(values, (j, 0)), total)
        store(values, (k, 0), total)


@helper
def _solve_float64(sums: Floats, tolerance: Floats, lu: Floats) -> Vector:
    """Solve for every target into `lu`. Return one in lanes where that is accurate, else zero."""
    p, zero = sums.shape[1] - 2, broadcast(0.0)
    _eliminate_float64(sums, lu)
    for target in range(p, sums.shape[2] - 1):
        coef, delta, low_parts = lu[2 * target - p], lu[2 * target - p + 1], lu[-1]
        for j in range(p):
            high, low = get_element(sums, j, target)
            store(coef, (j, 0), high)
            store(delta, (j, 0), high)
            store(low_parts, (j, 0), low)
        _apply_inverse(lu, p, coef)
        for k in range(p):  # Xᵀy − XᵀX β, by columns so that no sum waits for the one before.
            factor = -load(coef, (k, 0)), zero
            for j in range(p):
                term = multiply(factor, get_element(sums, min(j, k), max(j, k)))
                high, low = add((load(delta, (j, 0)), load(low_parts, (j, 0))), term)
                store(delta, (j, 0), high)
                store(low_parts, (j, 0), low)
        _apply_inverse(lu, p, delta)
    return _is_well_conditioned(sums, tolerance, lu)


@helper
def _store_float64_fit(lu: Floats, is_float64: Vector, sums: Floats, pivots: Floats) -> None:
    """Where `is_float64`, store the float64 results in the layout of `eliminate_feature`."""
    p, zero = len(pivots), broadcast(0.0)
    for i in range(p):
        pivot = where_positive(is_float64, load(lu, (i, i, 0)), load(pivots, (i, 0)))
        store(pivots, (i, 0), pivot)
        for j in range(i + 1, sums.shape[2] - 1):
            if j < p:
                new = load(lu, (i, j, 0)), zero
            else:
                coef, delta = load(lu, (2 * j - p, i, 0)), load(lu, (2 * j - p + 1, i, 0))
                new = add((coef, zero), (delta, zero))
            set_element(sums, i, j, select(is_float64, new, get_element(sums, i, j)))


@helper
def _flag_out_of_range(squares: Vector, mean: Vector) -> Vector:
    """Return NaN where a column's squares have overflowed or underflowed, and else zero."""
    is_tiny = where_positive(MIN_SQUARES - (squares + mean * mean), squares + abs(mean), 0.0)
    return where_positive(is_tiny, math.nan, squares - squares)


@helper
def _eliminate_features(sums: Floats, tolerance: Floats, pivots: Floats) -> Vector:
    """Eliminate every feature, and count those that are dependent."""
    n_dependent = broadcast(0.0)
    for j in range(len(pivots)):
        eliminate_feature(sums, len(pivots), sums.shape[2] - 1, tolerance, pivots, j)
        n_dependent += where_positive(load(pivots, (j, 0)), 0.0, 1.0)
    return n_dependent


@helper
def _invert_diagonal(sums: Floats, work: Floats) -> None:
    """Write `INVERSE` for the independent features and the intercept, and `OFFSETS`.

    Each step of elimination left its feature's fit on those before it above the diagonal. The
    inverse is the sum of those fits' outer products, each over its pivot. Positive `PIVOTS` are
    overwritten with their reciprocals.
    """
    p = sums.shape[1] - 2
    pivots, highs, lows, inverse = work[PIVOTS], work[OFFSETS], work[SCRATCH], work[INVERSE]
    for j in range(p):
        pivot = load(pivots, (j, 0))
        store(pivots, (j, 0), where_positive(pivot, 1.0 / pivot, 0.0))
        high, low = get_element(sums, p + MEANS, j)
        store(highs, (j, 0), high)
        store(lows, (j, 0), low)
    origin_var = 1.0 / get_element(sums, p + MEANS, sums.shape[2] - 1)[0]
    for k in range(p):
        diagonal, mean = load(pivots, (k, 0)), negate(get_element(sums, p + MEANS, k))
        origin_var += load(highs, (k, 0)) * (load(highs, (k, 0)) * diagonal)
        for j in range(k + 1, p):
            entry = get_element(sums, k, j)
            diagonal += entry[0] * (entry[0] * load(pivots, (j, 0)))
            high, low = add((load(highs, (j, 0)), load(lows, (j, 0))), multiply(entry, mean))
            store(highs, (j, 0), high)
            store(lows, (j, 0), low)
        store(inverse, (k, 0), diagonal)
    store(inverse, (p, 0), origin_var)


@helper
def _compute_rss(sums: Floats, target: int, xty: Floats) -> Vector:
    """Return `yᵀy − βᵀXᵀy` after elimination. `xty` has Xᵀy's high, then its low parts."""
    p = sums.shape[1] - 2
    rss = get_element(sums, p + SQUARES, target)
    for j in range(p):
        product = load(xty, (j, 0)), load(xty, (p + j, 0))
        rss = add(rss, multiply(get_element(sums, j, target), negate(product)))
    return rss[0]


@helper
def estimate_p_value(rss_ratio: float, n_added: float, df: float) -> float:
    """Return the p-value of `n_added` features that reduce the RSS to `rss_ratio` of its value.

    That is the incomplete beta function `I(rss_ratio; df / 2, n_added / 2)`. Its power series is
    approximated by a geometric one. The result is within 7% when it is near `SIGNIFICANCE_LEVEL`,
    and is an overestimate when it is far above.
    """
    a, b = df / 2, n_added / 2
    ratio = rss_ratio * (a + b) / (a + 1)
    if not (df > 0 and rss_ratio < 1 and ratio < 1):
        return 1.0
    log_scale = math.lgamma(a + b) - math.lgamma(a + 1) - math.lgamma(b)
    log_first_term = a * math.log(rss_ratio) + b * math.log1p(-rss_ratio) + log_scale
    return math.exp(log_first_term) / (1 - ratio)


@routine
def _select_significant(results: Out2, exact: Out2, last: int, scratch: Out2) -> None:
    """Copy one target's `exact` fit to `results` where its extra features pass the F test.

    `scratch` holds the degrees of freedom of `exact`, and the rounding of y.
    """
    for lane in range(simd.LANES):
        n_added = results[last + _N_DEPENDENT, lane] - exact[last + _N_DEPENDENT, lane]
        rss, reduced = exact[last + _RSS, lane], results[last + _RSS, lane]
        df, rounding = scratch[0, lane], scratch[1, lane]
        # Ignore a decrease in the RSS that is within the rounding of y, even to zero.
        is_reduced = n_added > 0 and reduced - rss > rounding * rounding
        if is_reduced and estimate_p_value(rss / reduced, n_added, df) < SIGNIFICANCE_LEVEL:
            for entry in range(len(results)):
                results[entry, lane] = exact[entry, lane]


@helper
def _prepare_system(sums: Floats, params: Floats, fit_intercept: bool, work: Floats) -> Vector:
    """Turn moments into normal equations, and write the tolerances. Return NaN if out of range."""
    p, nan_flag = sums.shape[1] - 2, broadcast(0.0)
    weight = get_element(sums, p + MEANS, sums.shape[2] - 1)[0]
    for j in range(p):
        centred, mean = get_element(sums, j, j)[0], get_element(sums, p + MEANS, j)[0]
        norm = simd.sqrt(centred + weight * mean * mean)
        nan_flag += _flag_out_of_range(centred + params[PENALTY, j], mean) + (norm - norm)
        summed = centred if fit_intercept else norm * norm
        store(work, (TOLERANCE, j, 0), compute_rounding(params[EPSILON, j], norm, summed))
        store(work, (EXACT_TOLERANCE, j, 0), compute_rounding(_FLOAT64_EPSILON, norm, summed))
    if not fit_intercept:
        move_to_origin(sums)
    for j in range(p):
        diagonal = add(get_element(sums, j, j), (broadcast(params[PENALTY, j]), broadcast(0.0)))
        set_element(sums, j, j, diagonal)
        store(work, (DIAGONAL, j, 0), diagonal[0])
    return nan_flag


@routine
def _mask_undetermined(work: Out3, p: int, out: Out2) -> None:
    """Save one target's predictor, then set its undetermined coefficients and errors to NaN."""
    last = 2 * p - INTERCEPT
    for j in range(p + 1):
        coef, stderr = (j, p + j) if j < p else (last + INTERCEPT, last + INTERCEPT_STDERR)
        store(out, (last + _PREDICTOR + j, 0), load(out, (coef, 0)))
        store(out, (last + _PREDICTOR + p + 1 + j, 0), load(work, (NULL_VECTOR, j, 0)))
        store(out, (coef, 0), load(out, (coef, 0)) + load(work, (NAN_FLAGS, j, 0)))
        store(out, (stderr, 0), load(out, (stderr, 0)) + load(work, (NAN_FLAGS, j, 0)))


@helper
def solve_lanes(
    sums: Floats,
    params: Floats,
    fit_intercept: bool,
    min_rows: int,
    has_decay: bool,
    backup: Floats,
    work: Floats,
    results: Floats,
) -> bool:
    """Write each lane's fit to `results[target, entry, lane]`. Return if any is rank-deficient.

    Undetermined coefficients are NaN. If features are dependent only to within the rounding of a
    coarse dtype, such as float32, a second pass takes their values as exact. A target gets that
    fit if it reduces the RSS significantly.

    With decay, standard errors are those of a fit to `(Σd)² / Σd²` rows, Kish's effective number.

    `sums` is overwritten, and `backup` has its shape. `work` has `WORK_ROWS` rows of `p + 1`
    vectors, followed by the float64 workspace.
    """
    p, n_columns = sums.shape[1] - 2, sums.shape[2] - 1
    means, squares, last, n_targets = p + MEANS, p + SQUARES, 2 * p - INTERCEPT, n_columns - p
    weight, count = get_element(sums, means, n_columns)[0], get_element(sums, squares, n_columns)[0]
    max_rank, mean_decay = count - 1.0 * fit_intercept, broadcast(1.0)
    if has_decay:
        deficiency.clear_decayed_features(sums)
        decays, squared_decays = get_decay_sums(sums)
        mean_decay = squared_decays / decays
        max_rank = decays / mean_decay - 1.0 * fit_intercept
    nan_flag = where_positive(count - (max(min_rows, 1) - 0.5), 0.0, math.nan)
    nan_flag += _prepare_system(sums, params, fit_intercept, work)
    pivots, unit_stderr, lu, is_coarse = work[PIVOTS, :p], work[INVERSE], work[WORK_ROWS:], False
    for j in range(p):
        is_coarse |= params[EPSILON, j] > _FLOAT64_EPSILON
    is_float64 = (
        _solve_float64(sums, work[TOLERANCE], lu) if p >= _MIN_FLOAT64_FEATURES else broadcast(0.0)
    )
    needs_elimination = where_positive(nan_flag + 1.0, 1.0 - is_float64, 0.0)

    for pass_index in range(2):
        tolerance_row = EXACT_TOLERANCE if pass_index else TOLERANCE
        first = pass_index * n_targets - p
        for j in range(p):
            for target in range(p, n_columns):  # Until the end, `results` keeps Xᵀy.
                high, low = get_element(sums, j, target)
                store(results, (first + target, j, 0), high)
                store(results, (first + target, p + j, 0), low)
        n_dependent = broadcast(0.0)
        if not is_zero(needs_elimination):
            if is_coarse:
                copy_lanes(backup, sums)
            n_dependent = needs_elimination * _eliminate_features(sums, work[tolerance_row], pivots)
        if not is_zero(is_float64):
            _store_float64_fit(lu, is_float64, sums, pivots)
        _invert_diagonal(sums, work)
        is_deficient, df = not is_zero(n_dependent), max_rank - (float(p) - n_dependent)
        if is_deficient:
            nan_flag += deficiency.flag_ambiguous_rank(sums, work, max_rank)
            deficiency.analyse_null_space(sums, tolerance_row, work)
        for j in range(p + 1):
            store(unit_stderr, (j, 0), simd.sqrt(load(unit_stderr, (j, 0))))

        for target in range(p, n_columns):
            out, intercept = results[first + target], get_element(sums, means, target)
            total, mean = get_element(sums, squares, target)[0], intercept[0]
            penalty = broadcast(0.0)
            for j in range(p):
                coef = get_element(sums, j, target)
                intercept = add(intercept, multiply(coef, negate(get_element(sums, means, j))))
                penalty += params[PENALTY, j] * coef[0] * coef[0]
            invalid = _flag_out_of_range(total, mean) + nan_flag
            rss = simd.maximum(0.0, _compute_rss(sums, target, out) - penalty) + invalid
            std = simd.sqrt(rss / where_positive(df, df, math.nan))
            for j in range(p):
                store(out, (j, 0), get_element(sums, j, target)[0] + nan_flag)
                store(out, (p + j, 0), std * load(unit_stderr, (j, 0)))
            store(out, (last + INTERCEPT, 0), intercept[0] + nan_flag)
            intercept_stderr = std * load(unit_stderr, (p, 0)) * (1.0 * fit_intercept)
            store(out, (last + INTERCEPT_STDERR, 0), intercept_stderr)
            store(out, (last + R2, 0), 1.0 - where_positive(total, rss / total, invalid))
            store(out, (last + RESIDUAL_STD, 0), std / simd.sqrt(mean_decay) if has_decay else std)
            store(out, (last + N_SAMPLES, 0), count)
            if is_deficient or pass_index:
                store(out, (last + _RSS, 0), rss)
                store(out, (last + _N_DEPENDENT, 0), n_dependent + nan_flag)
            if is_deficient:
                _mask_undetermined(work, p, out)
            if pass_index:
                norm = simd.sqrt(total + weight * mean * mean)
                store(work, (SCRATCH, 0, 0), df)
                store(work, (SCRATCH, 1, 0), compute_rounding(_FLOAT64_EPSILON, norm, total))
                _select_significant(results[target - p], out, last, work[SCRATCH])
        if pass_index or not (is_coarse and is_deficient):
            return bool(pass_index) or is_deficient
        copy_lanes(sums, backup)
    return True


@helper
def copy_results(results: Floats, lane: int, targets: Ints, out: Floats) -> None:
    """Copy one lane's results to `out[targets]`."""
    for k in range(len(targets)):
        for entry in range(out.shape[1]):
            out[targets[k], entry] = results[k, entry, lane]


@routine
def append_predictors(
    results: Out3, lane: int, targets: Ints1, first_index: int, predictors: Out2
) -> int:
    """Write a row of `predictors` for each rank-deficient fit in a lane, and return their count.

    A row holds `first_index` plus the target's index, the basic solution and the null vector.
    """
    n_entries, count = predictors.shape[1] - 1, 0
    first = results.shape[1] - n_entries
    for k in range(len(targets)):
        if results[k, first - _PREDICTOR + _N_DEPENDENT, lane] > 0:
            predictors[count, 0] = first_index + targets[k]
            for entry in range(n_entries):
                predictors[count, 1 + entry] = results[k, first + entry, lane]
            count += 1
    return count
