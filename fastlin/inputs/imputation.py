"""Mean imputation of a table's numeric columns, with no copy of the dense ones.

An imputed table has the original columns, in which a missing value reads as its column's *fill
value*, and then an *indicator* for each column that has missing values.

Moments can be refilled exactly, so they need no scan for the means. For them, a *provisional* table
takes its fill values and indicators from a sample, and checks each block as it is read.
"""

import contextlib
import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from fastlin.inputs import validation
from fastlin.inputs.conversion import as_table
from fastlin.inputs.dataset import Dataset
from fastlin.inputs.factor import Factor, extend_levels
from fastlin.inputs.levels import Encoding
from fastlin.inputs.schema import Schema
from fastlin.inputs.table import (
    ALL,
    EPSILON,
    Blockwise,
    Index,
    Part,
    Sparse,
    SparsePart,
    Table,
    as_part,
    get_epsilon,
)
from fastlin.kernels.inputs import missing
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.parallel import threads

_SAMPLE_ROWS = 64  # Their means are the shifts, which keep the digits of columns with an offset.
_MAX_CONVERTED_ELEMENTS = 1 << 21  # Up to these 16 MB, as in a batch, X is converted only once.
_PROVISIONAL_SAMPLE_ROWS = 4096  # Enough to find a column in which 0.1% of the values are missing.
_MAX_PROVISIONAL_COLUMNS = 64  # With more, a scan costs little beside a pass that may be repeated.


class UnsampledValueError(Exception):
    """A provisional table has infinity, or a missing value in a column with no indicator."""


class _ProvisionalPart(Blockwise):
    """Filled columns of a provisional table. A read may raise `UnsampledValueError`."""


class _ColumnSummary(NamedTuple):
    """A value for each input. A categorical one counts as finite, with a mean of zero."""

    means: Floats
    """The weighted means of the observed values, or zero if there are none."""
    weights: Floats
    """The weights of the observed values."""
    has_missing: np.ndarray
    """Whether a row with positive weight has a missing value."""
    is_finite: np.ndarray
    """Whether all rows are finite, including those of zero weight."""

    def build_encoding(self, X: Table) -> Encoding:
        """Return X's encoding with these means as fill values, and the indicators."""
        encoding = (X.encoding or Encoding(X.n_inputs, {})).with_fill_values(self.means)
        indicators = tuple(np.flatnonzero(self.has_missing).tolist())
        return dataclasses.replace(encoding, indicators=indicators)


def impute(
    X: Table,
    weights: Table | None,
    n_jobs: int | None,
    fitted: Encoding | None = None,
    allow_provisional: bool = False,
) -> Table:
    """Fill X with its weighted means and append its indicators, or else use those of `fitted`.

    Raise if a row with positive weight has an infinite element.
    """
    if X.n_rows * X.n_stored_columns <= _MAX_CONVERTED_ELEMENTS:
        X = dataclasses.replace(X, parts=[*map(_convert_part, X.parts)])
    elif allow_provisional and X.n_stored_columns <= _MAX_PROVISIONAL_COLUMNS and X.sparse is None:
        rows = range(0, X.n_rows, X.n_rows // _PROVISIONAL_SAMPLE_ROWS | 1)
        with contextlib.suppress(ValueError):  # The scan raises it with the row's index in X.
            sample = _summarise_columns(X.take(rows), weights and weights.take(rows), 1)
            if sample.weights[sample.has_missing].all():
                return _build_imputed_table(X, sample.build_encoding(X), None)
    summary = _summarise_columns(X, weights, n_jobs)
    return _build_imputed_table(X, fitted or summary.build_encoding(X), summary.is_finite)


def finalise_imputation(data: Dataset, n_jobs: int | None) -> Dataset:
    """If X is provisional, scan all its rows for the means and the indicators."""
    if data.X.unimputed and _ProvisionalPart in map(type, data.X.parts):
        return data._replace(X=impute(data.X.unimputed, data.weights, n_jobs))
    return data


def refill_with_means(
    X: Table, weights: Table | None, n_jobs: int | None, earlier_weights: Floats | float = 0.0
) -> tuple[Table, Floats | float]:
    """If X is imputed, fill it with the means for `weights`. Also return the weight of each mean.

    The means include X's present fill values, as the means of earlier rows with `earlier_weights`.
    """
    if not (X.unimputed and X.encoding):
        return X, 0.0
    summary = _summarise_columns(X.unimputed, weights, n_jobs)
    total_weights = summary.weights + earlier_weights
    earlier = np.where(np.greater(earlier_weights, 0), X.encoding.fill_values, summary.means)
    fractions = summary.weights / np.where(total_weights, total_weights, 1)
    encoding = X.encoding.with_fill_values(earlier + (summary.means - earlier) * fractions)
    unimputed = extend_levels(X.unimputed, encoding)
    return _build_imputed_table(unimputed, encoding, summary.is_finite), total_weights


def align_features(data: Dataset, fitted: Schema, n_jobs: int | None) -> Dataset:
    """Give an imputed X the fitted inputs, matched by name, and then any that are new."""
    source, n_rows = data.X.unimputed, data.X.n_rows
    assert source
    schema, inputs = data.schema.align_inputs(
        [fitted, data.schema], lambda: _summarise_columns(source, data.weights, n_jobs).weights == 0
    )
    if inputs is None or not (encoding := schema.encoding):
        return data
    nulls = Table("X", [np.broadcast_to(np.nan, (n_rows, 1))], n_rows, 1)

    def select_part(index: int, source_index: int) -> Part:
        if source_index < 0:
            is_factor = index in encoding.levels
            return (
                Factor.from_codes(nulls, np.array([0]), 1, False) if is_factor else nulls.parts[0]
            )
        if len(source.parts) == source.n_inputs:
            return source.parts[source_index]
        return source.select(np.array([source_index])).parts[0]

    parts = [*itertools.starmap(select_part, enumerate(inputs.tolist()))]
    factors = Encoding(len(parts), encoding.levels)
    X = Table("X", parts, n_rows, factors.n_features, schema.feature_names, False, factors)
    return data._replace(X=_build_imputed_table(X, encoding, np.zeros(len(parts), bool)))


def _convert_part(part: Part) -> Part:
    if isinstance(part, np.ndarray | SparsePart):
        return part
    dtype = part.dtype if get_epsilon(part.dtype) > EPSILON else np.float64
    return as_part(Table("X", [part], *part.shape).read().astype(dtype, copy=False))


def _summarise_columns(X: Table, weights: Table | None, n_jobs: int | None) -> _ColumnSummary:
    is_numeric = np.ones(X.n_inputs, bool)
    is_numeric[[*X.encoding.levels] if X.encoding else []] = False
    sums, shift = np.zeros((missing.N_COLUMN_SUMS, X.n_inputs)), np.zeros(X.n_inputs)
    row_weights = weights or as_table(np.broadcast_to(1.0, X.n_rows), "sample_weight")
    with np.errstate(invalid="ignore", over="ignore"):
        if X.sparse is not None:
            sums = _sum_sparse_columns(X.sparse, row_weights.read()[:, 0])
        elif parts := [part for part in X.parts if not isinstance(part, Factor)]:
            numeric = Table("X", parts, X.n_rows, int(is_numeric.sum()))
            table = numeric.concatenate_columns(row_weights)
            sample = table.read(slice(None, None, X.n_rows // _SAMPLE_ROWS | 1))
            shift[is_numeric] = _compute_means(_sum_block(sample, 0.0))
            sums[:, is_numeric] = _sum_dense_columns(table, shift[is_numeric], n_jobs)
        means = shift + _compute_means(sums)
    if not np.isfinite(means).all():
        validation.require_finite(X, allow_missing=True, weights=weights)
        validation.require_valid_weights(weights)
        raise ValueError("The weighted sums of X overflow float64. Rescale X or sample_weight.")
    observed_weights, _, missing_weights, nan_flags = sums
    return _ColumnSummary(means, observed_weights, missing_weights > 0, nan_flags == 0)


def _count_inputs(part: Part) -> int:
    return 1 if isinstance(part, Factor) else part.shape[1]


def _compute_means(sums: Floats) -> Floats:
    return sums[missing.TOTAL] / np.where(weight := sums[missing.OBSERVED_WEIGHT], weight, 1)


def _sum_dense_columns(table: Table, shift: Floats, n_jobs: int | None) -> Floats:
    """Return `missing.sum_columns` of a table whose last column is the weights."""
    if not validation.should_pack(table.n_rows, table.n_columns):
        return np.sum([_sum_block(table.read(rows), shift) for rows in table.iter_blocks()], axis=0)

    def sum_chunk(rows: range) -> Floats:
        return missing.sum_columns(table.iter_spans(rows), shift)

    chunks = threads.split_rows(table.n_rows, table.n_columns / 2)
    return np.sum(threads.run_tasks(sum_chunk, chunks, n_jobs, uses_blas=False), axis=0)


def _compute_terms(values: Floats, weights: Floats) -> tuple[Floats, ...]:
    """Return the terms that `missing.sum_columns` adds up, for each element."""
    observed = weights * ~np.isnan(values)
    return observed, np.where(observed > 0, values * observed, 0), weights - observed, 0 * values


def _sum_block(block: Floats, shift: Floats | float) -> Floats:
    return np.array([t.sum(axis=0) for t in _compute_terms(block[:, :-1] - shift, block[:, -1:])])


def _sum_sparse_columns(matrix: Any, weights: Floats) -> Floats:
    terms = _compute_terms(matrix.data, weights.repeat(np.diff(matrix.indptr)))
    sums = np.array([np.bincount(matrix.indices, t, matrix.shape[1]) for t in terms], np.float64)
    sums[missing.OBSERVED_WEIGHT] = weights.sum() - sums[missing.MISSING_WEIGHT]  # With the zeros.
    return sums


def _build_imputed_table(X: Table, encoding: Encoding, is_finite: np.ndarray | None) -> Table:
    """If it is not known which inputs are finite, the table is provisional."""
    fill_values, indicators = np.array(encoding.fill_values), np.array(encoding.indicators, int)
    if X.sparse is None:
        parts = _impute_parts(X, fill_values, indicators, is_finite)
    elif len(indicators) or is_finite is None or not is_finite.all():
        parts = [Sparse.from_csr(_impute_csr(X.sparse, fill_values, indicators))]
    else:
        parts = [*X.parts]
    return Table("X", parts, X.n_rows, encoding.n_features, X.names, False, encoding, X)


def _impute_csr(matrix: Any, fill_values: Floats, indicators: Ints) -> Any:
    import scipy.sparse

    is_missing, structure = ~np.isfinite(matrix.data), (matrix.indices, matrix.indptr)
    values = np.where(is_missing, fill_values[matrix.indices], matrix.data)
    filled = scipy.sparse.csr_array((values, *structure), matrix.shape)
    flags = scipy.sparse.csr_array((is_missing, *structure), matrix.shape)[:, indicators]
    flags.eliminate_zeros()
    return scipy.sparse.hstack([filled, flags], "csr")


def _impute_parts(
    X: Table, fill_values: Floats, indicators: Ints, is_finite: np.ndarray | None
) -> list[Part]:
    """Wrap each run of numeric parts of equal precision, unless it has no missing value."""
    filled: list[Part] = []
    flags: list[Part] = []
    stop, part_type = 0, _ProvisionalPart if is_finite is None else Blockwise
    if is_finite is None:  # A missing value with no indicator then fails the check for infinity.
        is_finite = np.zeros(X.n_inputs, bool)
        fill_values = np.where(np.isin(np.arange(X.n_inputs), indicators), fill_values, np.inf)
    for epsilon, run in itertools.groupby(X.parts, _get_numeric_epsilon):
        start, parts = stop, [*run]
        stop += sum(map(_count_inputs, parts))
        missing_columns = indicators[(start <= indicators) & (indicators < stop)] - start
        if epsilon is None or (is_finite[start:stop].all() and not len(missing_columns)):
            filled += parts
            continue
        source, width = Table("X", parts, X.n_rows, stop - start), stop - start
        columns = np.append(np.arange(width), missing_columns)
        values = np.append(fill_values[start:stop], np.full(len(missing_columns), np.nan))
        make_part = functools.partial(_make_part, part_type, source)
        if stop == X.n_inputs and not flags:  # Its indicators follow it, so one read serves both.
            return [*filled, make_part(columns, values, parts[0].dtype)]
        filled.append(make_part(columns[:width], values[:width], parts[0].dtype))
        if len(missing_columns):
            flags.append(make_part(columns[width:], values[width:], np.dtype(bool)))
    return filled + flags


def _get_numeric_epsilon(part: Part) -> float | None:
    return None if isinstance(part, Factor) else get_epsilon(part.dtype)


def _make_part(
    part_type: type[Blockwise], source: Table, columns: Ints, fill_values: Floats, dtype: np.dtype
) -> Blockwise:
    """Return `columns` of `source`, filled. A fill value of NaN gives the column's indicator."""

    def fill(rows: Index, indices: Index) -> tuple[Floats, bool]:
        if indices is ALL and isinstance(rows, slice):
            row_range = range(source.n_rows)[rows]
            if row_range.step == 1 and validation.should_pack(len(row_range), source.n_columns):
                spans = source.iter_spans(row_range)
                return missing.fill_rows(spans, row_range, source.n_columns, columns, fill_values)
        distinct, order = np.unique(columns[indices], return_inverse=True)
        block = source.read(rows, ALL if len(distinct) == source.n_columns else distinct)
        block = block.take(order, axis=1)  # Gathered rows must be row-major, as other parts' are.
        is_observed, values = np.isfinite(block), fill_values[indices]
        filled = np.where(np.isnan(values), ~is_observed, np.where(is_observed, block, values))
        return filled, bool(np.isinf(block).any() or np.isinf(filled).any())

    def read(rows: Index, indices: Index) -> Floats:
        filled, has_infinity = fill(rows, indices)
        if has_infinity and part_type is _ProvisionalPart:
            raise UnsampledValueError
        return filled

    return part_type((source.n_rows, len(columns)), read, dtype)
