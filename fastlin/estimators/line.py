"""Simple linear regression: least squares with one feature."""

import operator
from typing import Any, NamedTuple

import numpy as np

import fastlin
from fastlin import inputs
from fastlin.inputs import Dataset, Table
from fastlin.inputs.dask import collect_dask
from fastlin.kernels.moments import line
from fastlin.kernels.runtime.jit import Floats
from fastlin.matrix import prediction
from fastlin.moments import compute_sums
from fastlin.moments.passes import sum_line
from fastlin.serialization.pickling import public
from fastlin.solvers.gram.least_squares import solve_from_sums

_SAMPLE_ROWS = 32  # Their median is almost surely within one standard deviation of the mean.
_MAX_CANCELLATION = 16  # The largest ratio of squares about the shift to those about the mean.
# x is not constant if its standard deviation is this many times its rounding error.
_MIN_STD_TO_ROUNDING = 1000
_MAX_UNSCALED_SUM = 1e100  # Sums between its inverse and this have not overflowed or underflowed.


class _Coefficients(NamedTuple):
    slope: float
    intercept: float


@public
class Line(_Coefficients):
    """The line `y = slope * x + intercept`."""

    _y_is_vector = True

    def predict(self, x: Any) -> float | Floats:
        """Return a float for one number. For several, return a vector, or a column if y was one."""
        is_scalar = np.isscalar(x) or getattr(x, "ndim", None) == 0
        table = _as_column([x] if is_scalar else x, "x")
        coef, intercept = np.array([[self.slope]], float), np.array([self.intercept], float)
        predictions = prediction.predict(table, coef, intercept, None)
        if is_scalar:
            return float(predictions[0, 0])
        return predictions[:, 0] if self._y_is_vector else predictions

    def __getstate__(self) -> tuple[str, bool]:
        return fastlin.__version__, self._y_is_vector

    def __setstate__(self, state: str | tuple[str, bool]) -> None:
        self._y_is_vector = isinstance(state, str) or state[1]  # 0.2.0 stored only its version.


@public
def simple_linear_regression(x: Any, y: Any, sample_weight: Any = None) -> Line:
    """Return the line that minimises the weighted sum of `(y - slope * x - intercept)²`."""
    x, y, sample_weight = collect_dask(x=x, y=y, sample_weight=sample_weight)
    inputs.require_same_order(x=x, y=y, sample_weight=sample_weight)
    feature, target = _as_column(x, "x"), _as_column(y, "y")
    inputs.require_same_rows(feature, target)
    data = Dataset(feature, target, inputs.as_weights(sample_weight, feature))
    result = _try_line_kernel(data) or _solve_line(data)
    result._y_is_vector = target.is_vector
    return result


def _solve_line(data: Dataset) -> Line:
    solution = solve_from_sums(compute_sums(data))
    if not solution.rank:
        raise ValueError(
            "x is constant, to within the rounding of its values, so the slope is undefined."
        )
    return Line(float(solution.coef[0, 0]), float(solution.intercept[0]))


def _try_line_kernel(data: Dataset) -> Line | None:
    """Return the line from the line kernel, or None if the data needs the general solver."""
    table = data.X.concatenate_columns(data.y, data.weights)
    if not line.is_readable(table.parts):
        return None
    step = table.n_rows // _SAMPLE_ROWS | 1
    samples = [sorted(column[::step, 0].tolist()) for column in table.to_arrays()[:2]]
    shift = np.array([sample[len(sample) // 2] for sample in samples], float)
    high, low = sum_line(table, shift, None).sums.tolist()
    positive_sums = line.WEIGHT, line.XX, line.YY
    if not all(1 / _MAX_UNSCALED_SUM < high[i][j] < _MAX_UNSCALED_SUM for i, j in positive_sums):
        return None

    # The rest is exact integer arithmetic. Each centred sum is multiplied by the total weight.
    indices = line.WEIGHT, line.X, line.Y, line.XX, line.XY, line.YY
    denominator, (x_shift, y_shift, *parts) = _to_common_denominator(
        [*shift.tolist(), *(part[i][j] for part in (high, low) for i, j in indices)]
    )
    weight, x, y, xx, xy, yy = map(operator.add, parts[:6], parts[6:])
    sxx, syy, sxy = weight * xx - x * x, weight * yy - y * y, weight * xy - x * y
    if weight * xx > _MAX_CANCELLATION * sxx or weight * yy > _MAX_CANCELLATION * syy:
        return None
    if (sxx / weight**2) ** 0.5 <= _MIN_STD_TO_ROUNDING * data.X.get_epsilons()[0] * abs(shift[0]):
        return None
    x, y = denominator * x + weight * x_shift, denominator * y + weight * y_shift
    return Line(sxy / sxx, (y * sxx - x * sxy) / (denominator * weight * sxx))


def _to_common_denominator(values: list[float]) -> tuple[int, list[int]]:
    """Return a common denominator of the values, and their numerators over it."""
    ratios = [value.as_integer_ratio() for value in values]
    common = max(denominator for _, denominator in ratios)
    return common, [numerator * (common // denominator) for numerator, denominator in ratios]


def _as_column(data: Any, argument: str) -> Table:
    table = inputs.as_table(data, argument)
    if table.n_columns != 1:
        raise ValueError(
            f"{argument} must be one column, but it has {table.n_columns}. "
            "For several, use LinearRegression."
        )
    return table
