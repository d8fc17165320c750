"""Gauss-Jordan elimination of normal equations in double-double, which reveals their rank."""

from fastlin.kernels.runtime import double_double as dd
from fastlin.kernels.runtime.jit import Floats, Floats1, Out1, Out3, helper, kernel
from fastlin.kernels.runtime.simd import is_zero, sqrt


@helper
def eliminate_feature(
    system: Floats, n_features: int, n_columns: int, tolerance: Floats, pivots: Floats, j: int
) -> None:
    """Eliminate feature `j` from the upper triangle of `[XᵀX Xᵀy]`, in place, for ascending j.

    Afterwards, the elements above each later column's diagonal are its least-squares
    coefficients on the features so far. The lower triangle and `pivots` become L and D of
    `XᵀX = LDLᵀ`. The arrays may have a last axis of lanes.

    A feature is dependent, and gets a zero pivot, if the norm of its residual is at most
    `tolerance[j] + Σ |b[k]| · tolerance[k]`, where b is its fit on the features before it.
    """
    threshold = dd.get_float64(tolerance, j)
    for k in range(j):
        threshold += abs(dd.get_element(system, k, j)[0]) * dd.get_float64(tolerance, k)
    pivot = dd.get_element(system, j, j)
    margin = sqrt(pivot[0]) - threshold
    dd.set_float64(pivots, j, dd.keep_where(margin, pivot)[0])
    for i in range(j + 1, n_columns):
        element = dd.get_element(system, j, i)
        dd.set_element(system, j, i, dd.keep_where(margin, dd.divide(element, pivot)))
        if i < n_features:
            dd.set_element(system, i, j, element)
    for i in range(n_features):
        if i != j:
            factor = dd.keep_where(margin, dd.negate(dd.get_element(system, i, j)))
            if not is_zero(factor[0]):
                dd.add_row_multiple(system, i, factor, system, j, max(i, j + 1), n_columns)
            if i > j:
                dd.set_element(system, i, j, dd.get_element(system, j, i))


@kernel
def eliminate_range(system: Out3, tolerance: Floats1, pivots: Out1, start: int, stop: int) -> int:
    """Eliminate features `start:stop`, and return how many of them are independent."""
    rank = 0
    for j in range(start, stop):
        eliminate_feature(system, len(pivots), system.shape[2], tolerance, pivots, j)
        rank += pivots[j] > 0
    return rank
