"""Regression metrics with scikit-learn's signatures, each in one pass over the rows."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastlin import inputs
from fastlin.inputs import Dataset, Table, as_table
from fastlin.inputs.dask import collect_dask
from fastlin.kernels.matrix.errors import sum_errors
from fastlin.kernels.runtime.jit import Floats
from fastlin.parallel import threads
from fastlin.serialization.pickling import public

_MAX_SUM = 1e250  # Sums and means within this factor of 1 have neither overflowed nor underflowed.
_MAX_CANCELLATION = 100  # A variance may lose two digits to the subtraction of its mean.
_SEARCH_BLOCK_ELEMENTS = 1 << 12  # Small, since the first row usually has positive weight.


class ErrorMeans(NamedTuple):
    """Weighted means for each target, of values that were divided by `unit`."""

    absolute_error: Floats | None
    """None if the errors were computed from moments, which hold only squares."""
    squared_error: Floats
    variance: Floats
    unit: Floats
    n_rows: int

    @property
    def root_mean_squared_error(self) -> Floats:
        """The square root of `sum_squared_errors`, in user units."""
        return np.sqrt(self.squared_error) * self.unit

    def at(self, index: int) -> "ErrorMeans":
        """Return the errors for one alpha, from those of a path."""
        fields = self.squared_error[index], self.variance[index], self.unit[index]
        return ErrorMeans(None, *fields, self.n_rows)


@public
def mean_squared_error(
    y_true: Any, y_pred: Any, *, sample_weight: Any = None, multioutput: Any = "uniform_average"
) -> float | Floats:
    """Return the weighted mean of `(y_true - y_pred)²`.

    `multioutput` combines several targets: "uniform_average", "raw_values" for an array,
    or a weight for each.
    """
    means = _measure_arguments(y_true, y_pred, sample_weight)
    return _combine_targets(means.squared_error * means.unit * means.unit, multioutput)


@public
def root_mean_squared_error(
    y_true: Any, y_pred: Any, *, sample_weight: Any = None, multioutput: Any = "uniform_average"
) -> float | Floats:
    """Return the root of `mean_squared_error`, taken before targets are combined."""
    means = _measure_arguments(y_true, y_pred, sample_weight)
    return _combine_targets(means.root_mean_squared_error, multioutput)


@public
def mean_absolute_error(
    y_true: Any, y_pred: Any, *, sample_weight: Any = None, multioutput: Any = "uniform_average"
) -> float | Floats:
    """Return the weighted mean of `abs(y_true - y_pred)`. See `mean_squared_error`."""
    means = _measure_arguments(y_true, y_pred, sample_weight)
    assert means.absolute_error is not None
    return _combine_targets(means.absolute_error * means.unit, multioutput)


@public
def r2_score(
    y_true: Any,
    y_pred: Any,
    *,
    sample_weight: Any = None,
    multioutput: Any = "uniform_average",
    force_finite: bool = True,
) -> float | Floats:
    """Return one minus the mean squared error over the variance of `y_true`.

    A constant `y_true` scores 1 for perfect predictions and otherwise 0, or NaN and minus
    infinity without `force_finite`. `multioutput` may also be "variance_weighted".
    """
    return compute_r2(_measure_arguments(y_true, y_pred, sample_weight), multioutput, force_finite)


def compute_r2(means: ErrorMeans, multioutput: Any, force_finite: bool) -> float | Floats:
    """Return `r2_score` for errors that have been measured."""
    if means.n_rows < 2:
        from sklearn.exceptions import UndefinedMetricWarning

        message = "R^2 score is not well-defined with less than two samples."
        warnings.warn(message, UndefinedMetricWarning, stacklevel=3)
        return math.nan
    with np.errstate(divide="ignore", invalid="ignore"):
        scores = 1 - means.squared_error / means.variance
    if force_finite:
        scores = np.where(means.variance > 0, scores, means.squared_error == 0)
    if isinstance(multioutput, str) and multioutput == "variance_weighted":
        weights = means.variance * np.square(means.unit / means.unit.max())
        multioutput = weights if weights.any() else None
    return _combine_targets(scores, multioutput)


def measure_errors(
    y_true: Table, y_pred: Table, weights: Table | None, n_jobs: int | None
) -> ErrorMeans:
    """Compare `y_pred` with `y_true`, or raise for the first invalid element."""
    inputs.require_same_rows(y_true, y_pred)
    if y_true.n_columns != y_pred.n_columns:
        raise ValueError(
            f"{y_true.argument} has {y_true.n_columns} columns, but {y_pred.argument} has "
            f"{y_pred.n_columns}."
        )
    table = y_true.concatenate_columns(y_pred, weights)
    if means := _try_measure_errors(table, y_true.n_columns, n_jobs, may_underflow=True):
        return means
    Dataset(y_true, y_pred, weights).require_valid()
    unweighted = y_true.concatenate_columns(y_pred)
    exponents = inputs.compute_column_exponents(unweighted, weights)
    unit_exponents = (exponents[:-1] - exponents[-1]).reshape(2, -1).max(axis=0)
    unit = np.ldexp(1.0, unit_exponents.clip(-1000, 1000))
    table = unweighted.concatenate_columns(weights)
    divisors = np.concatenate([unit, unit, np.ldexp(1.0, exponents[-1:] * 2)])[: table.n_columns]
    shape = table.n_rows, table.n_columns
    scaled = Table.from_function("y", shape, lambda rows: table.read(rows) / divisors)
    if means := _try_measure_errors(scaled, y_true.n_columns, n_jobs, may_underflow=False):
        return means._replace(unit=unit)
    raise ValueError("The squared errors lie beyond the range of float64, even when scaled.")


def _measure_arguments(y_true: Any, y_pred: Any, sample_weight: Any) -> ErrorMeans:
    y_true, y_pred, weights = collect_dask(
        y_true=y_true, y_pred=y_pred, sample_weight=sample_weight
    )
    inputs.require_same_order(y_true=y_true, y_pred=y_pred, sample_weight=weights)
    y_true, y_pred = as_table(y_true, "y_true"), as_table(y_pred, "y_pred")
    _require_matching_columns(y_true.names or (), y_pred.names or ())
    return measure_errors(y_true, y_pred, inputs.as_weights(weights, y_true), None)


def _require_matching_columns(true_names: Sequence[str], pred_names: Sequence[str]) -> None:
    """Raise if a name in both has different indices. Other names in `pred_names` are allowed."""
    common = {*true_names} & {*pred_names}
    if common and any(a != b and b in common for a, b in zip(true_names, pred_names, strict=False)):
        raise ValueError(
            f"y_true has the columns {list(true_names)}, but y_pred has {list(pred_names)}. Put "
            "them in the same order, or pass arrays to match them by position."
        )


def _try_measure_errors(
    table: Table, n_targets: int, n_jobs: int | None, may_underflow: bool
) -> ErrorMeans | None:
    """Return the error means, or None if the sums are out of range or NaN."""
    # The variance is `mean((y - origin)²) - mean(y - origin)²`. With a value of y as the origin,
    # that is exactly zero for a constant y, and rarely loses digits. If it does, move the origin to
    # the mean and sum again. Two such moves are enough.
    first = _find_first_weighted_row(table) if table.n_columns > 2 * n_targets else 0
    origin = np.array(table.read(slice(first, first + 1))[0, :n_targets])
    for _ in range(3):
        sums = _sum_errors(table, origin, n_jobs)
        weight, _, errors, _, squares = sums
        min_sum = min(weight[0], (errors + squares).min()) if may_underflow else weight[0]
        if not (min_sum > 1 / _MAX_SUM and sums.max() < _MAX_SUM * min(weight[0], 1)):
            return None
        _, absolute, squared, mean_offset, mean_square = sums / weight
        variance = mean_square - mean_offset * mean_offset
        if (mean_square <= _MAX_CANCELLATION * variance).all():
            break
        origin += mean_offset
    return ErrorMeans(absolute, squared, np.maximum(variance, 0), np.ones(n_targets), table.n_rows)


def _find_first_weighted_row(table: Table) -> int:
    for rows in table.iter_blocks(None, _SEARCH_BLOCK_ELEMENTS):
        if (has_weight := table.read(rows)[:, -1] > 0).any():
            return int(rows.start + has_weight.argmax())
    return 0


def _sum_errors(table: Table, origin: Floats, n_jobs: int | None) -> Floats:
    weighted = table.n_columns > 2 * len(origin)

    def sum_chunk(rows: range) -> Floats:
        return sum_errors(table.iter_spans(rows), weighted, origin)

    chunks = threads.split_rows(table.n_rows, table.n_columns / 3, chunk_ns=200 * len(origin))
    with np.errstate(over="ignore", invalid="ignore"):
        results = threads.run_tasks(sum_chunk, chunks, n_jobs, uses_blas=False)
        return np.asarray(sum(results)).sum(axis=2)


def _combine_targets(values: Floats, multioutput: Any) -> float | Floats:
    if multioutput is None or isinstance(multioutput, str):
        if multioutput == "raw_values":
            return values
        if multioutput in (None, "uniform_average"):
            return float(values.sum() / len(values))
        raise ValueError(
            "multioutput must be 'uniform_average', 'raw_values', a weight for each target or, "
            f"for r2_score, 'variance_weighted'; not {multioutput!r}."
        )
    weights = as_table(multioutput, "multioutput").read().ravel()
    if len(weights) != len(values) or not (np.isfinite(weights).all() and weights.sum()):
        raise ValueError(f"multioutput must hold {len(values)} finite weights with a non-zero sum.")
    return float(np.average(values, weights=weights))
