"""Online descent with several learning rates at once, in time proportional to the non-zeros.

With x and y centred on their running means, a row updates each coefficient by

    rate = 1 / (inverse_rate(n_updates) · scale + alpha)
    coef += gain · rate · x,  where  gain = weight · residual / (1 + weight · Σ rate · x²)

A feature's `scale` is its sum of squares, so its units do not matter. A row with K non-zeros adds
1 / K to the `n_updates` of each. Each model has a different schedule `inverse_rate`. If that is
one, this is recursive least squares with a diagonal matrix. The row's *leverage*, `Σ rate · x²`,
keeps a step from overshooting its target.

Centring makes a row dense. But a feature that the row lacks has `x = -total / Σ weight`, where
`total` is the feature's weighted sum. Its rate and total are constant until it next appears. So one
running sum, `gain_sum = Σ (gain / Σ weight)`, updates all absent features lazily, and each feature
stores only `base`:

    coef = base - rate · total · gain_sum

That cancels too many digits for a column such as a timestamp. So a *dense* feature, which has been
non-zero in every row, has its mean subtracted directly, and keeps a total of zero.
"""

import math
from typing import NamedTuple

import numpy as np

from fastlin.kernels.descent.sparse_minibatch import SparseRows, prefetch_rows
from fastlin.kernels.runtime import jit, simd, sparse
from fastlin.kernels.runtime.jit import Floats, Ints, helper, kernel
from fastlin.kernels.runtime.packing import make_aligned_zeros
from fastlin.kernels.runtime.simd import Vector, load_four, maximum, muladd, store, where_positive
from fastlin.kernels.runtime.sparse import Csr, get_row_range, load_csr, read_entry

N_MODELS = 4  # One vector holds them all, on any processor.
N_UPDATES, TOTAL, SQUARES, INV_SCALE, RECORD_LENGTH = range(N_MODELS, N_MODELS + 5)
"""A feature's record is one cache line: `base` for each model, and then these.
The last is `1 / scale` as of the last refresh of the rate."""

N_ROWS, WEIGHT, MEAN_Y, SQUARES_Y, ALPHA, N_DENSE = range(6)
N_SEEN, LOG_TOTAL, LOG_SQUARES, N_COUNTERS = range(6, 10)
"""The entries of `counters`. The logarithms are of the first value of each feature seen."""

GAIN_SUM, BASE_SUM, RATE_SUM, RESIDUAL, ZEROS, SCRATCH, RESIDUAL_PRODUCTS = range(7)
CHANGE_PRODUCTS, N_SUMS = RESIDUAL_PRODUCTS + N_MODELS, RESIDUAL_PRODUCTS + 2 * N_MODELS
"""The rows of `model_sums`: `gain_sum`, `Σ total · base`, `Σ rate · total²` and the last residual.
It ends with the products between the models' recent residuals, and between their changes."""

_MIN_VALUES_FOR_SCALE = 7.5  # Fewer values may all be small, and underestimate the scale.
MIN_SCALE_FRACTION = 1e-3  # Relative to the uncentred sum of squares. It limits cancellation.
_MAX_SCALE_GROWTH = 0.25  # A value that adds a larger fraction to a scale refreshes its rate.
_MAX_OUTLIER_RATIO = 1e4  # A scale is raised until no value has a larger x² / scale.
_MAX_SQUARED_Z_SCORE = 9  # A target beyond 3σ has less weight in model selection.
_RECENCY_POWER = 3  # Squared residuals are weighted by (row number)³, to favour recent rows.
_MIN_ABS = 1e-140  # Smaller values count as zero, since their squares could underflow.
_MAX_SAMPLED_FEATURES = 4096  # Enough to estimate the typical magnitude of a feature.
_BLOCK_ELEMENTS = 8192  # Rows are unpacked until they have this many non-zeros.
_PREFETCH_ELEMENTS = 160  # Enough to hide the memory latency of a record.

UPDATE_COUNT_GRID = np.outer(2.0 ** np.arange(-32, 64), [1, 1.5]).ravel()
"""A feature's rate is refreshed when its `n_updates` passes one of these."""
_FIRST_BITS = int(UPDATE_COUNT_GRID.view(np.int64)[0] >> 51)


class State(NamedTuple):
    """The arrays that the steps read and update."""

    records: Floats
    rate_table: Floats
    """A row for each entry of `UPDATE_COUNT_GRID`, with each model's `1 / inverse_rate`."""
    model_sums: Floats
    counters: Floats
    dense_indices: Ints
    """The first `counters[N_DENSE]` entries are the dense features, in ascending order."""
    dense_means: Floats
    """The means of the features in `dense_indices`."""

    @classmethod
    def from_shape(cls, n_features: int) -> "State":
        """Return a state of zeros."""
        rate_table = make_aligned_zeros(len(UPDATE_COUNT_GRID), N_MODELS)
        records = make_aligned_zeros(n_features, RECORD_LENGTH)
        model_sums = make_aligned_zeros(N_SUMS, N_MODELS)
        dense = np.zeros(n_features, np.int64), np.zeros(n_features)
        return cls(records, rate_table, model_sums, np.zeros(N_COUNTERS), *dense)


def take_steps(rows: SparseRows, state: State, are_rows_new: bool, fit_intercept: bool) -> float:
    """Step through the rows. Return the squared error of the best model so far at each row."""
    max_nnz = _find_max_row_nnz(csr := sparse.describe_csr(rows.matrix), rows.order)
    return _take_steps(
        csr,
        rows.order,
        rows.y,
        rows.weights,
        are_rows_new,
        fit_intercept,
        np.empty(max_nnz + _BLOCK_ELEMENTS + _PREFETCH_ELEMENTS, np.int64),
        np.empty(max_nnz + _BLOCK_ELEMENTS),
        np.empty(_BLOCK_ELEMENTS, np.int64),
        np.empty(max_nnz + 1, np.int64),
        np.empty((max_nnz, N_MODELS)),
        *state,
    )


@kernel
def _find_max_row_nnz(csr: jit.Ints1, order: jit.Ints1) -> int:
    matrix, max_nnz = load_csr(csr), 0
    for row in order:
        start, stop = get_row_range(matrix, row)
        max_nnz = max(max_nnz, stop - start)
    return max_nnz


@kernel
def _take_steps(
    csr: jit.Ints1,
    order: jit.Ints1,
    y: jit.Floats1,
    weights: jit.Floats1,
    are_rows_new: bool,
    fit_intercept: bool,
    columns: jit.OutInts1,
    values: jit.Out1,
    ends: jit.OutInts1,
    stale: jit.OutInts1,
    rates: jit.Out2,
    records: jit.Out2,
    rate_table: jit.Out2,
    model_sums: jit.Out2,
    counters: jit.Out1,
    dense_indices: jit.OutInts1,
    dense_means: jit.Out1,
) -> float:
    state = State(records, rate_table, model_sums, counters, dense_indices, dense_means)
    matrix, typical_square, error = load_csr(csr), _estimate_square(counters), 0.0
    first = n_unpacked = 0
    for i in range(len(order)):
        if i == first + n_unpacked:
            first, n_unpacked = i, _unpack_rows(matrix, order, i, records, columns, values, ends)
        weight = weights[i]
        if not weight:
            continue
        start, stop = ends[i - first - 1] if i > first else 0, ends[i - first]
        upcoming, increment = columns[start + _PREFETCH_ELEMENTS :], 1 / max(stop - start, 1)
        row = _Row(columns[start:stop], values[start:stop], rates, upcoming, weight, increment)
        n_rows, old_weight = counters[N_ROWS], counters[WEIGHT]
        if fit_intercept and not n_rows:
            counters[MEAN_Y], counters[N_DENSE] = y[i], stop - start
            for k in range(stop - start):
                dense_indices[k], dense_means[k] = row.columns[k], row.values[k]
        if counters[N_DENSE]:
            _centre_dense_features(row, y[i] - counters[MEAN_Y], state)
        if counters[N_SEEN] < _MAX_SAMPLED_FEATURES:
            typical_square = _sample_new_features(row, records, counters, typical_square)
        min_scale = max(typical_square * (old_weight + weight) / (n_rows + 1), _MIN_ABS**2)
        # As in Welford's update, the shift of the means reduces the weight of the row.
        fraction, target = fit_intercept * weight / (old_weight + weight), y[i] - counters[MEAN_Y]
        net_weight = weight * (1 - fraction)
        n_centred = int(counters[N_DENSE]) if fit_intercept else stop - start
        parts = _split_row(row, n_centred)

        for is_retry in False, True:
            residual, leverage, sums = _compute_residual(parts, target, min_scale, state)
            store(model_sums, (SCRATCH, 0), leverage)
            slow_leverage = model_sums[SCRATCH, N_MODELS - 1]
            if is_retry or slow_leverage * weight <= 1:
                break
            # The row dominates all earlier ones, even in the slowest model.
            _limit_outliers(row, target, min_scale, state)
        damping = net_weight / muladd(leverage, net_weight, 1.0)
        importance = net_weight / (slow_leverage * net_weight + 1)
        if counters[ALPHA]:
            _apply_penalty(row, n_centred, damping, are_rows_new, state)
        _apply_step(parts, residual * damping, sums, min_scale, stale, state)

        # An outlier says little about which model is best.
        counters[SQUARES_Y] += net_weight * target * target
        max_square = _MAX_SQUARED_Z_SCORE * counters[SQUARES_Y] / (old_weight + weight)
        importance *= max_square / target**2 if target**2 > max_square else 1.0
        importance *= (n_rows + 1) ** _RECENCY_POWER
        error += weight * _score_models(residual, importance, model_sums)
        counters[N_ROWS], counters[WEIGHT] = n_rows + 1, old_weight + weight
        counters[MEAN_Y] += fraction * target
    return error


class _Row(NamedTuple):
    """Non-zeros of a row, with a workspace for their rates."""

    columns: Ints
    values: Floats
    rates: Floats
    upcoming: Ints
    """Columns of later rows, to prefetch."""
    weight: float
    increment: float
    """One over the number of non-zeros in both parts of the row."""


_Parts = tuple[_Row, _Row]
"""The features of a row that need no more centring, and those that keep a total."""
_Sums = tuple[Vector, Vector, Vector]
"""Over some features, `Σ base · x`, `Σ rate · x²` and `Σ rate · x · total`."""


@helper
def _split_row(row: _Row, k: int) -> _Parts:
    columns, values, rates, upcoming, weight, increment = row
    return (
        _Row(columns[:k], values[:k], rates[:k], upcoming, weight, increment),
        _Row(columns[k:], values[k:], rates[k:], upcoming[k:], weight, increment),
    )


@helper
def _find_grid_index(n_updates: float) -> int:
    """Return the index in `UPDATE_COUNT_GRID`, from the exponent and the first mantissa bit."""
    return int(np.float64(n_updates).view(np.int64) >> 51) - _FIRST_BITS


@helper
def _compute_rates(index: int, inv_scale: float, rate_table: Floats, alpha: float) -> Vector:
    rates = load_four(rate_table, (index, 0)) * inv_scale
    return rates / muladd(rates, alpha, 1.0) if alpha else rates


@helper
def _sum_row(row: _Row, min_scale: float, state: State) -> _Sums:
    """Return the sums and write `row.rates`. A new feature's scale is `min_scale`."""
    records, alpha = state.records, state.counters[ALPHA]
    default_index, default_inv = _find_grid_index(row.increment), 1 / min_scale
    base = squares = cross = load_four(state.model_sums, (ZEROS, 0))
    for k in range(len(row.columns)):
        j, x = np.uintp(row.columns[k]), row.values[k]
        index, inv_scale = _find_grid_index(records[j, N_UPDATES]), records[j, INV_SCALE]
        index = index if index >= 0 else default_index
        inv_scale = where_positive(inv_scale, inv_scale, default_inv)
        rate = _compute_rates(index, inv_scale, state.rate_table, alpha)
        store(row.rates, (k, 0), rate)
        base = muladd(load_four(records, (j, 0)), x, base)
        squares = muladd(rate * x, x, squares)
        cross = muladd(rate * x, records[j, TOTAL], cross)
    return base, squares, cross


@helper
def _compute_residual(
    parts: _Parts, target: float, min_scale: float, state: State
) -> tuple[Vector, Vector, _Sums]:
    """Return a row's residual, its leverage, and the sums of its second part."""
    centred, leverage, _ = _sum_row(parts[0], min_scale, state)
    base, squares, cross = sums = _sum_row(parts[1], min_scale, state)
    model_sums, inv_weight = state.model_sums, 1 / max(state.counters[WEIGHT], _MIN_ABS**2)
    mean_term = load_four(model_sums, (RATE_SUM, 0)) * inv_weight
    base = base - load_four(model_sums, (BASE_SUM, 0)) * inv_weight
    predicted = centred + base - (cross - mean_term) * load_four(model_sums, (GAIN_SUM, 0))
    leverage += maximum(squares + (mean_term - 2.0 * cross) * inv_weight, 0.0)
    return target - predicted, leverage, sums


@helper
def _apply_step(
    parts: _Parts, gain: Vector, sums: _Sums, min_scale: float, stale: Ints, state: State
) -> None:
    """Add `gain · rate · x` to each coefficient, with x centred, and add the row to the totals."""
    (base, squares, cross), model_sums, weight = sums, state.model_sums, parts[0].weight
    if state.counters[WEIGHT]:
        _add_to_row(model_sums, GAIN_SUM, gain * (1 / state.counters[WEIGHT]))
    # The `gain_sum` term compensates for this row's increase in the totals.
    base_gain = muladd(load_four(model_sums, (GAIN_SUM, 0)), weight, gain)
    _add_to_row(model_sums, BASE_SUM, base * weight + base_gain * muladd(squares, weight, cross))
    _add_to_row(model_sums, RATE_SUM, muladd(squares, weight, 2.0 * cross) * weight)
    for row, factor, total_factor in (parts[0], gain, 0.0), (parts[1], base_gain, weight):
        if len(row.columns):
            n_stale = _update_records(row, factor, total_factor, stale, state.records)
            _refresh_rates(row, stale[:n_stale], min_scale, state)


@helper
def _update_records(
    row: _Row, factor: Vector, total_factor: float, stale: Ints, records: Floats
) -> int:
    """Update the records. List the non-zeros with outdated rates in `stale`, and count them."""
    n_stale = np.uintp(0)
    for k in range(len(row.columns)):
        j, x = np.uintp(row.columns[k]), row.values[k]
        simd.prefetch(records.ctypes.data + row.upcoming[k] * simd.CACHE_LINE)
        direction, n_updates = load_four(row.rates, (k, 0)) * x, records[j, N_UPDATES]
        store(records, (j, 0), muladd(direction, factor, load_four(records, (j, 0))))
        square = row.weight * x * x
        records[j, N_UPDATES] = n_updates + row.increment
        records[j, TOTAL] = muladd(total_factor, x, records[j, TOTAL])
        records[j, SQUARES] += square
        stale[n_stale], is_large = k, square * records[j, INV_SCALE] > _MAX_SCALE_GROWTH
        is_new_index = _find_grid_index(n_updates + row.increment) != _find_grid_index(n_updates)
        n_stale += np.uintp(is_new_index | is_large)
    return int(n_stale)


@helper
def _refresh_rates(row: _Row, stale: Ints, min_scale: float, state: State) -> None:
    """Recompute the scales and rates of the `stale` non-zeros, preserving the coefficients."""
    records, model_sums, alpha = state.records, state.model_sums, state.counters[ALPHA]
    gain_sum = load_four(model_sums, (GAIN_SUM, 0))
    inv_weight = 1 / (state.counters[WEIGHT] + row.weight)
    min_updates, scale_per_update = _MIN_VALUES_FOR_SCALE * row.increment, min_scale / row.increment
    rate_sum = load_four(model_sums, (ZEROS, 0))
    for k in stale:
        j = np.uintp(row.columns[np.uintp(k)])
        n_updates, total, squares = records[j, N_UPDATES], records[j, TOTAL], records[j, SQUARES]
        bound = where_positive(min_updates - n_updates, scale_per_update * n_updates, _MIN_ABS**2)
        bound = maximum(MIN_SCALE_FRACTION * squares, bound)
        scale = maximum(squares - total * inv_weight * total, bound)
        rate = _compute_rates(_find_grid_index(n_updates), 1 / scale, state.rate_table, alpha)
        change = (rate - load_four(row.rates, (np.uintp(k), 0))) * total
        store(records, (j, 0), muladd(change, gain_sum, load_four(records, (j, 0))))
        records[j, INV_SCALE], rate_sum = 1 / scale, muladd(change, total, rate_sum)
    _add_to_row(model_sums, BASE_SUM, rate_sum * gain_sum)
    _add_to_row(model_sums, RATE_SUM, rate_sum)


@helper
def _apply_penalty(
    row: _Row, n_centred: int, damping: Vector, are_rows_new: bool, state: State
) -> None:
    """Apply each feature's penalty in proportion to the row's fraction of its sum of squares.

    For a row that has not been seen before, recursive least squares needs no shrinking, since alpha
    is already in its rate. So for such rows, the penalty applies only to the part of the step that
    exceeds that method's step.
    """
    records, model_sums, alpha = state.records, state.model_sums, state.counters[ALPHA]
    gain_sum, base_sum = load_four(model_sums, (GAIN_SUM, 0)), load_four(model_sums, (BASE_SUM, 0))
    for k in range(len(row.columns)):
        j, x, rate = np.uintp(row.columns[k]), row.values[k], load_four(row.rates, (k, 0))
        base, total = load_four(records, (j, 0)), records[j, TOTAL]
        squares = maximum(records[j, SQUARES] + row.weight * x * x, _MIN_ABS**2)
        excess = rate * x * x * damping - are_rows_new * row.weight * x * x / (squares + alpha)
        change = (rate * total * gain_sum - base) * (maximum(excess, 0.0) * (alpha / squares))
        store(records, (j, 0), base + change)
        base_sum = muladd(change, total + (k >= n_centred) * row.weight * x, base_sum)
    store(model_sums, (BASE_SUM, 0), base_sum)


@helper
def _score_models(residual: Vector, importance: float, model_sums: Floats) -> float:
    """Add to the products of the models' residuals. Return the best model's squared residual."""
    products, best = model_sums[RESIDUAL_PRODUCTS:], N_MODELS - 1
    for model in range(N_MODELS - 1):
        best = model if products[model, model] < products[best, best] else best
    scaled = residual * math.sqrt(importance)
    change = scaled - load_four(model_sums, (RESIDUAL, 0))
    store(model_sums, (RESIDUAL, 0), scaled)
    store(model_sums, (SCRATCH, 0), change)
    for model in range(N_MODELS):
        _add_to_row(products, model, scaled * model_sums[RESIDUAL, model])
        _add_to_row(model_sums, CHANGE_PRODUCTS + model, change * model_sums[SCRATCH, model])
    store(model_sums, (SCRATCH, 0), residual)
    return float(model_sums[SCRATCH, best] ** 2)


@helper
def _limit_outliers(row: _Row, target: float, min_scale: float, state: State) -> None:
    """Shrink coefficients that were learnt from far smaller values, if they now overshoot.

    The features' rates are capped too, or the row's terms would dominate the running sums.
    """
    records = state.records
    for k in range(len(row.columns)):
        j, x = row.columns[k], row.values[k]
        square, inv_scale = row.weight * x * x, records[j, INV_SCALE]
        ratio = records[j, SQUARES] / square
        inv_scale = where_positive(inv_scale, inv_scale, 1 / min_scale)
        is_outlier = square * inv_scale > _MAX_OUTLIER_RATIO
        if not (is_outlier or 0 < ratio < 1):
            continue
        _convert_feature(j, -1.0, state)
        records[j, N_UPDATES] = max(records[j, N_UPDATES] * min(ratio, 1.0), row.increment)
        if is_outlier:
            records[j, INV_SCALE] = _MAX_OUTLIER_RATIO / square
        _shrink_coefficients(j, x, ratio, target, records)
        _convert_feature(j, 1.0, state)


@helper
def _shrink_coefficients(j: int, x: float, ratio: float, target: float, records: Floats) -> None:
    """Shrink by `ratio`, the feature's earlier squares over that of `x`, if `x` overshoots."""
    for model in range(N_MODELS if 0 < ratio < 1 else 0):
        if abs(records[j, model] * (1 - ratio) * x) > 2 * abs(target):
            records[j, model] *= ratio


@helper
def _centre_dense_features(row: _Row, target: float, state: State) -> None:
    """Centre the dense features that the row has, and move them to its front.

    Those that it lacks are no longer dense, and start to keep a total.
    """
    records, _, _, counters, dense_indices, dense_means = state
    columns, values, old_weight = row.columns, row.values, counters[WEIGHT]
    k = n_dense = 0
    fraction = row.weight / (old_weight + row.weight)
    for index in range(int(counters[N_DENSE])):
        j, mean = dense_indices[index], dense_means[index]
        while k < len(columns) and columns[k] < j:
            k += 1
        if k < len(columns) and columns[k] == j:
            change = values[k] - mean
            columns[k], values[k] = columns[n_dense], values[n_dense]
            columns[n_dense], values[n_dense] = j, change
            dense_indices[n_dense], dense_means[n_dense] = j, mean + change * fraction
            if not records[j, SQUARES]:  # Until it varies, it is new.
                records[j, N_UPDATES] = records[j, INV_SCALE] = 0
            k, n_dense = k + 1, n_dense + 1
        else:
            # Set the scale now: a feature that was constant may be the indicator of a group that
            # never appears again, and would then never have its rate refreshed.
            squares = old_weight * mean * mean
            # Among large values, such as timestamps, the zero is an outlier.
            _shrink_coefficients(
                j, mean, records[j, SQUARES] / (fraction * squares), target, records
            )
            scale = records[j, SQUARES] + fraction * squares if records[j, SQUARES] else squares
            records[j, N_UPDATES] = (counters[N_ROWS] + 1) * row.increment
            records[j, TOTAL] = old_weight * mean
            records[j, SQUARES] += squares
            records[j, INV_SCALE] = 1 / max(scale, _MIN_ABS**2)
            _convert_feature(j, 1.0, state)
    counters[N_DENSE] = n_dense


@helper
def _unpack_rows(
    matrix: Csr, order: Ints, first: int, records: Floats, columns: Ints, values: Floats, ends: Ints
) -> int:
    """List the non-zeros of rows from `first` on, and count the rows."""
    n_rows, length = 0, np.uintp(0)
    while length < _BLOCK_ELEMENTS and n_rows < min(len(ends), len(order) - first):
        prefetch_rows(matrix, order, first + n_rows)
        start, stop = get_row_range(matrix, order[first + n_rows])
        begin, has_zeros = length, False
        for index in range(start, stop):
            columns[length], values[length] = _, x = read_entry(matrix, index)
            has_zeros |= not abs(x) > _MIN_ABS
            length += np.uintp(1)
        if has_zeros:
            length, end = begin, length
            for source in range(begin, end):
                columns[length], values[length] = columns[source], values[source]
                length += np.uintp(abs(values[length]) > _MIN_ABS)
        ends[n_rows] = length
        n_rows += 1
    for k in range(_PREFETCH_ELEMENTS):
        simd.prefetch(records.ctypes.data + columns[k] * simd.CACHE_LINE)
    return n_rows


@helper
def _sample_new_features(row: _Row, records: Floats, counters: Floats, square: float) -> float:
    """Record the first values of new features, and return the updated typical `square`."""
    n_seen = counters[N_SEEN]
    for k in range(len(row.columns)):
        if not records[np.uintp(row.columns[k]), N_UPDATES] and row.values[k]:
            log_value = math.log(abs(row.values[k]))
            counters[N_SEEN] += 1
            counters[LOG_TOTAL] += log_value
            counters[LOG_SQUARES] += log_value * log_value
    return _estimate_square(counters) if counters[N_SEEN] > n_seen else square


@helper
def _estimate_square(counters: Floats) -> float:
    """Return the square to expect of a new feature. It is high if features' units differ."""
    count = max(counters[N_SEEN], 1.0)
    mean = counters[LOG_TOTAL] / count
    return math.exp(2 * mean + counters[LOG_SQUARES] / count - mean * mean)


@helper
def _add_to_row(rows: Floats, row: int, values: Vector) -> None:
    store(rows, (row, 0), load_four(rows, (row, 0)) + values)


@helper
def _compute_rate_total(j: int, records: Floats, rate_table: Floats, alpha: float) -> Vector:
    """Return a feature's `rate · total`."""
    index = max(_find_grid_index(records[j, N_UPDATES]), 0)
    return _compute_rates(index, records[j, INV_SCALE], rate_table, alpha) * records[j, TOTAL]


@helper
def _convert_feature(j: int, sign: float, state: State) -> None:
    """Convert a feature's `coef` to `base` and add it to the sums. `sign=-1` inverts that."""
    records, model_sums, total = state.records, state.model_sums, state.records[j, TOTAL]
    rate_total = _compute_rate_total(j, records, state.rate_table, state.counters[ALPHA])
    old = load_four(records, (j, 0))
    new = muladd(rate_total * sign, load_four(model_sums, (GAIN_SUM, 0)), old)
    store(records, (j, 0), new)
    base = new if sign > 0 else old
    _add_to_row(model_sums, BASE_SUM, base * total * sign)
    _add_to_row(model_sums, RATE_SUM, rate_total * total * sign)


@kernel
def convert_features(
    sign: float,
    records: jit.Out2,
    rate_table: jit.Out2,
    model_sums: jit.Out2,
    counters: jit.Out1,
    dense_indices: jit.OutInts1,
    dense_means: jit.Out1,
) -> None:
    """Apply `_convert_feature` to all features. Rates may change only after `sign=-1`."""
    state = State(records, rate_table, model_sums, counters, dense_indices, dense_means)
    for j in range(len(records)):
        if records[j, TOTAL]:
            _convert_feature(j, sign, state)


@kernel
def average_models(
    records: jit.Floats2,
    rate_table: jit.Floats2,
    alpha: float,
    gain_sum: jit.Floats1,
    fractions: jit.Floats1,
    weight: float,
    coef: jit.Out1,
    variances: jit.Out1,
) -> None:
    """Write the models' weighted average into `coef`.

    `variances` gets the variance of each model's predictions, as if the features were independent.
    """
    squares_by_model = load_four(variances, 0) * 0.0
    for j in range(len(records)):
        rate_total = _compute_rate_total(j, records, rate_table, alpha)
        model_coef = load_four(records, (j, 0)) - rate_total * load_four(gain_sum, 0)
        total, coef[j] = records[j, TOTAL], simd.lane_sum(model_coef * load_four(fractions, 0))
        squares_by_model += model_coef * (records[j, SQUARES] - total / weight * total) * model_coef
    store(variances, 0, squares_by_model / weight)
