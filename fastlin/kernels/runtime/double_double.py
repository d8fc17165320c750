"""Double-double arithmetic: a number is the unevaluated sum of a high and a low float64.

That gives about 32 digits. The parts may be floats or vectors. A double-double array has a leading
axis of length two, so `array[0]` is its value rounded to float64.
"""

from typing import Any

from fastlin.kernels.runtime.jit import Floats, Floats3, Out3, as_int64, helper, kernel
from fastlin.kernels.runtime.simd import LANES, fma, load, store, where_positive

DoubleDouble = tuple[Any, Any]


@helper
def add(a: DoubleDouble, b: DoubleDouble) -> DoubleDouble:
    """Return `a + b`, with an error near 1e-32 of the larger term."""
    high = a[0] + b[0]
    b_virtual = high - a[0]
    low = (a[0] - (high - b_virtual)) + (b[0] - b_virtual) + (a[1] + b[1])
    total = high + low
    return total, low - (total - high)


@helper
def multiply(a: DoubleDouble, b: DoubleDouble) -> DoubleDouble:
    """Return `a * b`. Its high part may be off by one ulp until it passes through `add`."""
    high = a[0] * b[0]
    return high, fma(a[0], b[1], fma(a[1], b[0], fma(a[0], b[0], -high)))


@helper
def negate(a: DoubleDouble) -> DoubleDouble:
    """Return `-a`."""
    return -a[0], -a[1]


@helper
def divide(a: DoubleDouble, b: DoubleDouble) -> DoubleDouble:
    """Return `a / b`."""
    high = a[0] / b[0]
    low = (fma(-high, b[0], a[0]) + fma(-high, b[1], a[1])) / b[0]
    total = high + low
    return total, low - (total - high)


@helper
def keep_where(condition: Any, a: DoubleDouble) -> DoubleDouble:
    """Return `a` where `condition` is positive, and zero elsewhere."""
    return where_positive(condition, a[0], 0.0), where_positive(condition, a[1], 0.0)


@helper
def select(condition: Any, a: DoubleDouble, b: DoubleDouble) -> DoubleDouble:
    """Return `a` where `condition` is positive, and `b` elsewhere."""
    return where_positive(condition, a[0], b[0]), where_positive(condition, a[1], b[1])


@helper
def get_element(matrix: Floats, i: int, j: int) -> DoubleDouble:
    """Return `matrix[:, i, j]`, as vectors if `matrix` has a last axis of lanes."""
    if matrix.ndim == 4:
        return load(matrix, (0, i, j, 0)), load(matrix, (1, i, j, 0))
    return matrix[0, i, j], matrix[1, i, j]


@helper
def set_element(matrix: Floats, i: int, j: int, value: DoubleDouble) -> None:
    """Set `matrix[:, i, j]`, which may have a last axis of lanes."""
    if matrix.ndim == 4:
        store(matrix, (0, i, j, 0), value[0])
        store(matrix, (1, i, j, 0), value[1])
    else:
        matrix[0, i, j], matrix[1, i, j] = value


@helper
def add_to_element(matrix: Floats, i: int, j: int, term: DoubleDouble) -> None:
    """Do `matrix[:, i, j] += term`."""
    set_element(matrix, i, j, add(get_element(matrix, i, j), term))


@helper
def get_float64(values: Floats, j: int) -> Any:
    """Return `values[j]` of a float64 array, as a vector if it has a last axis of lanes."""
    if values.ndim == 2:
        return load(values, (j, 0))
    return values[j]


@helper
def set_float64(values: Floats, j: int, value: Any) -> None:
    """Set `values[j]`, which may have a last axis of lanes."""
    if values.ndim == 2:
        store(values, (j, 0), value)
    else:
        values[j] = value


@helper
def add_row_multiple(
    target: Floats,
    row: int,
    factor: DoubleDouble,
    source: Floats,
    source_row: int,
    start: int,
    stop: int,
) -> None:
    """Do `target[row, start:stop] += factor * source[source_row, start:stop]`."""
    start = max(start, 0)  # Lets the compiler drop its checks for negative indices.
    if target.ndim == 3:
        while start + LANES <= stop:
            old = load(target, (0, row, start)), load(target, (1, row, start))
            term = load(source, (0, source_row, start)), load(source, (1, source_row, start))
            high, low = add(old, multiply(factor, term))
            store(target, (0, row, start), high)
            store(target, (1, row, start), low)
            start += LANES
    for j in range(start, stop):
        add_to_element(target, row, j, multiply(factor, get_element(source, source_row, j)))


@helper
def add_rows(target: Floats, a: Floats, b: Floats, row: int, start: int, stop: int) -> None:
    """Do `target[row, start:stop] = a[row, start:stop] + b[row, start:stop]`."""
    start = max(start, 0)
    if target.ndim == 3:
        while start + LANES <= stop:
            first = load(a, (0, row, start)), load(a, (1, row, start))
            high, low = add(first, (load(b, (0, row, start)), load(b, (1, row, start))))
            store(target, (0, row, start), high)
            store(target, (1, row, start), low)
            start += LANES
    for j in range(start, stop):
        set_element(target, row, j, add(get_element(a, row, j), get_element(b, row, j)))


@kernel
def add_in_place(target: Out3, source: Floats3) -> None:
    """Do `target += source`."""
    for i in range(target.shape[1]):
        add_rows(target, target, source, i, as_int64(0), target.shape[2])


@kernel
def add_matrix_product(target: Out3, left: Floats3, right: Floats3) -> None:
    """Do `target += left @ right`. It is fastest when the rows of `target` are long."""
    for i in range(left.shape[1]):
        for k in range(left.shape[2]):
            if left[0, i, k] != 0:
                add_row_multiple(target, i, get_element(left, i, k), right, k, 0, target.shape[2])
