"""Centring and merging *packed sums*: one double-double array with the moments of some rows.

For `p` features and `q` columns in all (features, then targets), its shape is
`(2, p + 2, q + 1)`:

- `[:p, :q]` holds the products of each feature with each column;
- `[p + MEANS, :q]` the means, which are `TOTALS` until the array is centred;
- `[p + SQUARES, :q]` the products of each column with itself;
- `[p + MEANS, q]` the sum of the weights. Merges just add the rest of the last column.

The helpers also take arrays with a last axis of lanes, each of which holds separate sums.
They update the upper triangle and the targets' squares, and `_complete_sums` derives the rest.
"""

import math
from typing import NamedTuple

import numpy as np

from fastlin.kernels.runtime import double_double as dd
from fastlin.kernels.runtime import jit
from fastlin.kernels.runtime.double_double import DoubleDouble, get_element, set_element
from fastlin.kernels.runtime.jit import Floats, Floats1, Floats2, Floats3, Ints1, Out1, Out2, Out3
from fastlin.kernels.runtime.simd import Vector, maximum, sqrt

TOTALS = MEANS = 0
SQUARES = 1

SUM_PRECISION = 3e-14
"""Even double-double sums cannot detect a change below this fraction of a column's norm."""


@jit.helper
def _add_outer_product(sums: Floats, factor: DoubleDouble, source: Floats) -> None:
    """Add `factor` times the products of the means' row of `source` with itself."""
    n_features, n_columns = sums.shape[1] - 2, sums.shape[2] - 1
    means, squares = n_features + MEANS, n_features + SQUARES
    for j in range(n_columns):
        value = get_element(source, means, j)
        scaled = dd.multiply(factor, value)
        if j < n_features:
            dd.add_row_multiple(sums, j, scaled, source, means, j, n_columns)
        else:
            dd.add_to_element(sums, squares, j, dd.multiply(scaled, value))


@jit.helper
def _complete_sums(sums: Floats) -> None:
    n_features = sums.shape[1] - 2
    for i in range(n_features):
        set_element(sums, n_features + SQUARES, i, get_element(sums, i, i))
    _mirror_triangle(sums, n_features)


@jit.helper
def _mirror_triangle(sums: Floats, size: int) -> None:
    for i in range(size):
        for j in range(i):
            set_element(sums, i, j, get_element(sums, j, i))


@jit.kernel
def mirror_triangle(sums: Out3) -> None:
    """Copy the upper triangle of the features' products to the lower."""
    _mirror_triangle(sums, sums.shape[1] - 2)


@jit.helper
def add_weighted_row(sums: Floats, point: Floats, deltas: Floats) -> None:
    """Add one weighted row, the means of `point` (Chan, Golub and LeVeque's update).

    Either `sums` or `point` may have zero weight. Only the means' row of `point` is read. The
    means' row of `deltas` is scratch, and `deltas` may be `point`.
    """
    means, n_columns = sums.shape[1] - 2 + MEANS, sums.shape[2] - 1
    weight, added = get_element(sums, means, n_columns), get_element(point, means, n_columns)
    total = dd.add(weight, added)
    fraction = dd.keep_where(added[0], dd.divide(added, total))
    set_element(sums, means, n_columns, total)
    for j in range(n_columns):
        mean = get_element(sums, means, j)
        delta = dd.keep_where(added[0], dd.add(get_element(point, means, j), dd.negate(mean)))
        set_element(deltas, means, j, delta)
        set_element(sums, means, j, dd.add(mean, dd.multiply(fraction, delta)))
    _add_outer_product(sums, dd.multiply(fraction, weight), deltas)


@jit.helper
def merge_into(out: Floats, first: Floats, second: Floats, deltas: Floats) -> None:
    """Write the centred sums of the rows of both `first` and `second`. `out` may be `first`."""
    n_features, n_columns = out.shape[1] - 2, out.shape[2] - 1
    means, squares = n_features + MEANS, n_features + SQUARES
    for i in range(n_features):
        dd.add_rows(out, first, second, i, i, n_columns)
    for j in range(n_columns + 1):
        set_element(out, means, j, get_element(first, means, j))
        if j >= n_features:
            total = dd.add(get_element(first, squares, j), get_element(second, squares, j))
            set_element(out, squares, j, total)
    add_weighted_row(out, second, deltas)


@jit.helper
def move_to_origin(sums: Floats) -> None:
    """Take the products about zero, and set the means to zero."""
    means, n_columns = sums.shape[1] - 2 + MEANS, sums.shape[2] - 1
    weight = get_element(sums, means, n_columns)
    _add_outer_product(sums, weight, sums)
    for j in range(n_columns):
        set_element(sums, means, j, dd.keep_where(-1.0, weight))


@jit.helper
def compute_rounding(epsilon: float, norm: Vector, summed_squares: Vector) -> Vector:
    """Return the norm below which a change to a column is lost in its storage or in its sums."""
    return 2 * epsilon * norm + SUM_PRECISION * sqrt(summed_squares)


class Centring(NamedTuple):
    """The column statistics that `centre_sums` computes."""

    rounding: Floats
    resolution: Floats
    """The part of `rounding` that is due to the sums."""
    summed_squares: Floats
    """Each column's squares about its shift, which set the size of the rounding errors."""
    smallest_norm: float
    largest_norm: float
    """Both norms are over the column of ones and all columns that are not entirely zero."""
    cancellation: float
    """The largest ratio of a column's squares before and after centring."""


def centre_sums(sums: Floats, shift: Floats, max_deviation: Floats, epsilons: Floats) -> Centring:
    """Centre the upper triangle and totals of shifted columns, in place."""
    out = np.empty((3, len(max_deviation)))
    min_norm, max_norm, cancellation = _centre_sums(sums, shift, max_deviation, epsilons, out)
    return Centring(out[0], out[1], out[2], min_norm, max_norm, cancellation)


@jit.kernel
def _centre_sums(
    sums: Out3, shift: Floats1, max_deviation: Floats1, epsilons: Floats1, out: Out2
) -> tuple[float, float, float]:
    rounding, resolution, summed = out[0], out[1], out[2]
    n_features, n_columns = sums.shape[1] - 2, sums.shape[2] - 1
    means, squares = n_features + MEANS, n_features + SQUARES
    weight = get_element(sums, means, n_columns)
    for j in range(n_columns):
        summed[j] = sums[0, j if j < n_features else squares, j]
        set_element(sums, means, j, dd.divide(get_element(sums, means, j), weight))
    _add_outer_product(sums, dd.negate(weight), sums)
    _complete_sums(sums)

    min_norm = max_norm = math.sqrt(weight[0])
    cancellation = 1.0
    for j in range(n_columns):
        dd.add_to_element(sums, means, j, (shift[j], 0.0))
        shifted, centred = summed[j], abs(sums[0, squares, j])
        norm = math.sqrt(centred + weight[0] * sums[0, means, j] * sums[0, means, j])
        rounding[j] = compute_rounding(epsilons[j], norm, shifted)
        resolution[j] = compute_rounding(0.0, norm, shifted)
        max_norm = maximum(max_norm, norm) if norm == norm else math.inf
        cancellation = maximum(shifted / centred, cancellation)
        if norm < min_norm and (max_deviation[j] != 0 or shift[j] != 0):
            min_norm = norm
    return min_norm, max_norm, cancellation


@jit.kernel
def uncentre_sums(sums: Out3) -> None:
    """Do `move_to_origin` for complete packed sums."""
    move_to_origin(sums)
    _complete_sums(sums)


def merge_sums(first: Floats, second: Floats) -> Floats:
    """Do `merge_into` for complete packed sums, into a new array."""
    result = first.copy()
    _merge_sums(result, second, np.empty_like(second))  # Only one workspace row is touched.
    return result


@jit.kernel
def _merge_sums(out: Out3, other: Floats3, deltas: Out3) -> None:
    merge_into(out, out, other, deltas)
    _complete_sums(out)


@jit.kernel
def replace_fill_values(sums: Out3, columns: Ints1, indicators: Ints1, values: Floats2) -> None:
    """Add to each of `columns` its indicator, times its new fill value minus its old one.

    `values` has a row of old fill values and a row of new ones.
    """
    n_features, n_columns = sums.shape[1] - 2, sums.shape[2] - 1
    for k in range(len(columns)):
        j, indicator = columns[k], indicators[k]
        change = dd.add((values[1, k], 0.0), (-values[0, k], 0.0))
        dd.add_row_multiple(sums, j, change, sums, indicator, 0, n_columns)
        for i in range(n_features + MEANS + 1):
            dd.add_to_element(sums, i, j, dd.multiply(change, get_element(sums, i, indicator)))
    _complete_sums(sums)


@jit.kernel
def compute_intercepts(sums: Floats3, coef: Floats3, intercepts: Out1) -> None:
    """Write each target's intercept, `mean(y) - mean(X) @ coef`."""
    n_features = coef.shape[2]
    means = n_features + MEANS
    for target in range(len(intercepts)):
        total = get_element(sums, means, n_features + target)
        for j in range(n_features):
            neg_mean = dd.negate(get_element(sums, means, j))
            total = dd.add(total, dd.multiply(get_element(coef, target, j), neg_mean))
        intercepts[target] = total[0]


def compute_rss(sums: Floats, coef: Floats, intercepts: Floats) -> Floats:
    """Return each model's weighted residual sum of squares, in double-double.

    Model m is for target `m % n_targets`. An intercept of NaN stands for the optimal one.
    """
    out = np.zeros((2, len(coef), max(coef.shape[1], 1)))
    _compute_rss(sums, coef, intercepts, out)
    return out[:, :, 0]


@jit.kernel
def _compute_rss(sums: Floats3, coef: Floats2, intercepts: Floats1, out: Out3) -> None:
    n_features = coef.shape[1]
    means = n_features + MEANS
    weight = get_element(sums, means, sums.shape[2] - 1)
    for model in range(len(coef)):
        column = n_features + model % (sums.shape[2] - 1 - n_features)
        total = get_element(sums, n_features + SQUARES, column)
        bias = dd.add(get_element(sums, means, column), (-intercepts[model], 0.0))
        for j in range(n_features):
            if coef[model, j] != 0:
                dd.add_row_multiple(out, model, (coef[model, j], 0.0), sums, j, 0, n_features)
        for j in range(n_features):
            value, product = (coef[model, j], 0.0), dd.negate(get_element(sums, j, column))
            factor = dd.add(get_element(out, model, j), dd.add(product, product))
            total = dd.add(total, dd.multiply(value, factor))
            bias = dd.add(bias, dd.multiply(value, dd.negate(get_element(sums, means, j))))
        if not math.isnan(bias[0]):
            total = dd.add(total, dd.multiply(weight, dd.multiply(bias, bias)))
        set_element(out, model, 0, total)


@jit.kernel
def add_penalties(sums: Out3, sqrt_penalties: Floats1) -> None:
    """Add the squares of `sqrt_penalties` to the diagonal of the features' products."""
    for j in range(len(sqrt_penalties)):
        root = sqrt_penalties[j], 0.0
        total = dd.add(get_element(sums, j, j), dd.multiply(root, root))
        set_element(sums, j, j, total)
        set_element(sums, len(sqrt_penalties) + SQUARES, j, total)
