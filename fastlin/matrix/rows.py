"""`RowMatrix`: a design matrix that reads its rows in place, however the columns are stored.

It multiplies vectors by the covariance matrix without forming it. Each product reads the rows once.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from fastlin.inputs import Dataset, Table, as_table
from fastlin.inputs.table import ALL, EPSILON, MAX_BLOCK_ELEMENTS, Index, StorageSplit
from fastlin.inputs.validation import unwrap_zero_filled
from fastlin.kernels.matrix.gradient import sum_gradient, sum_squared_errors
from fastlin.kernels.runtime import sparse
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg.scale import invert_nonzero
from fastlin.matrix.design_matrix import DesignMatrix
from fastlin.matrix.prediction import predict
from fastlin.moments import CentredSums, compute_sums
from fastlin.moments.strategy import compute_approximate_sums
from fastlin.parallel import threads
from fastlin.parallel.blas import serial_blas

_BLOCK_ELEMENTS = 1 << 13  # A block of rows this large is still in the cache for a second read.
_COLUMN_MAJOR_ROWS = 2048  # The rows in such a block, if they are stored by column or sparsely.
# A column has a *large offset* if its mean is more standard deviations from zero than this. Such
# columns are centred before they are multiplied.
_MAX_UNCENTRED_OFFSET = 1e3
_MAX_COPIED_ELEMENTS = 1 << 20  # Up to these 8 MB, a frame is converted once, not in each pass.
_MIN_VALUES_PER_COLUMN = 2  # With fewer, many sparse columns are empty, as in hashed text.
# Sparse columns need no second pass if their variances neither cancel nor underflow.
_MIN_VARIANCE_FRACTION, _MIN_VARIANCE = 0.01, 1e-200
_MAX_CACHED_MODEL_SIZE = 1 << 16  # Lookups in a larger model miss the level-2 cache.
_MAX_CACHED_COLUMNS = 8  # Up to this many centred dense columns are cached rather than recomputed.


class ColumnStatistics(NamedTuple):
    """The weighted statistics of each column of `[X y]`."""

    means: Floats
    deviations: Floats
    """Zero for a column that is constant to within float64's rounding."""
    weight: float
    target_covariances: Floats | None = None
    """Each column's covariance with the only target, if the same pass computed it."""


class _Layout(NamedTuple):
    """`[X y]` as the kernel reads it: sparse, dense, then centred large-offset columns."""

    matrix: Any
    dense: Table
    """The dense columns, followed by any weights."""
    order: Ints | None
    """The column of `[X y]` at each index, or None if in order. Large-offset ones occur twice."""
    is_used: Floats
    means: Floats
    has_missing: bool
    """Whether rows of zero weight may hold NaN or infinity, which the kernel must then skip."""


class RowMatrix(DesignMatrix):
    """A dataset that is validated, and whose statistics are computed, on first use."""

    def __init__(self, data: Dataset, n_jobs: int | None) -> None:
        self.data, self.n_jobs = data, n_jobs
        self.encoding = data.X.encoding
        self.n_features, self.n_targets = data.X.n_columns, data.y.n_columns

    @property
    def user_means(self) -> Floats:
        return self.column_statistics.means

    @property
    def deviations(self) -> Floats:
        return self.column_statistics.deviations

    @property
    def total_weight(self) -> float:
        return self.column_statistics.weight

    @property
    def n_elements(self) -> int:
        return self.data.X.n_rows * self.n_features

    @property
    def elements_per_row(self) -> int:
        matrix, dense, _ = self._storage_split
        return dense.n_columns + (0 if matrix is None else int(matrix.nnz) // dense.n_rows)

    def compute_moments(self, is_approximate: bool = False) -> CentredSums:
        """Return the moments of all columns, with only float64's accuracy if `is_approximate`."""
        compute = compute_approximate_sums if is_approximate else compute_sums
        return compute(self.data, self.n_jobs)

    def compute_neg_gradient(self, coef: Floats, fit_intercept: bool) -> Floats:
        return self.evaluate_residuals(coef, fit_intercept)[0]

    def select_columns(self, features: Ints) -> Self:
        return type(self)(self.data._replace(X=self.data.X.select(features)), self.n_jobs)

    def append_columns(self, columns: Table) -> Self:
        """Return the problem with more features."""
        X = self.data.X.concatenate_columns(columns)
        return type(self)(self.data._replace(X=X), self.n_jobs)

    def select_targets(self, targets: Ints) -> Self:
        subset = type(self)(self.data._replace(y=self.data.y.select(targets)), self.n_jobs)
        means, deviations, weight, _ = self.column_statistics
        columns = np.append(np.arange(self.n_features), self.n_features + targets)
        subset.column_statistics = ColumnStatistics(means[columns], deviations[columns], weight)
        return subset

    def with_weights(self, weights: Floats) -> Self:
        """Return the same rows with other weights. A weight of zero excludes a row."""
        data = self.data._replace(weights=as_table(weights, "sample_weight"))
        return type(self)(data, self.n_jobs)

    def convert_if_small(self) -> Self:
        """Return the same problem with X as one float64 array, if that is small and saves time."""
        X = self.data.X
        if X.is_one_array or X.is_sparse or self.n_elements > _MAX_COPIED_ELEMENTS:
            return self
        copy = type(self)(self.data._replace(X=as_table(X.read(), "X")), self.n_jobs)
        copy.column_statistics = self.column_statistics
        return copy

    def matvec(self, coef: Floats, intercept: Floats) -> Floats:
        """Return `X @ coef.T + intercept`, with a column for each row of `coef`."""
        return predict(self.data.X, coef, intercept, self.n_jobs)

    def covariance_matvec(self, vector: Floats, fit_intercept: bool = True) -> Floats:
        """Return `ZᵀWZ @ vector / Σw` for `Z = [X y]`, centred if there is an intercept."""
        means, deviations, weight, target_covariances = self.column_statistics
        if target_covariances is not None and not vector[:-1].any():
            product = target_covariances * vector[-1]
        else:
            layout = self._layout
            model = (vector if layout.order is None else vector[layout.order]) * layout.is_used
            offset = float(np.einsum("i,i", model, layout.means))
            operands = self.data, layout.matrix, layout.dense, model, offset
            totals = _sum_over_rows(sum_gradient, *operands, self.n_jobs, layout.has_missing)
            product = (totals[:-1] - layout.means * totals[-1]) * layout.is_used
            if layout.order is not None:
                product = np.bincount(layout.order, product, len(deviations))
            product /= weight
        return product if fit_intercept else product + means * (means * vector).sum()

    def evaluate_residuals(self, coef: Floats, fit_intercept: bool) -> tuple[Floats, float]:
        """Return each feature's mean product with the residual, and the mean squared residual."""
        model = np.append(-coef, 1)
        products = self.covariance_matvec(model, fit_intercept)
        return products[:-1], max(float((products * model).sum()), 0)

    def rmatvec(self, vectors: Floats, fit_intercept: bool) -> Floats:
        """Return `vectors @ X`. With an intercept, each of the vectors must add up to zero."""
        X, p = self.data.X, self.n_features
        matrix, dense, order = self._feature_storage_split
        products = np.empty((len(vectors), p))
        n_sparse = p - dense.n_columns
        if n_sparse:
            products[:, :n_sparse] = vectors @ matrix

        def multiply_panel(columns: slice) -> None:
            np.matmul(vectors, dense.read(ALL, columns), out=products[:, n_sparse:][:, columns])

        with serial_blas:
            if dense.n_columns:
                threads.run_tasks(multiply_panel, _split_into_panels(dense), self.n_jobs)
            if 0 < n_sparse < p:
                products[:, order] = products.copy()
            large = np.flatnonzero(self._has_large_offset[:p]) if fit_intercept else order[:0]
            for columns in _split_into_panels(X.select(large)) if len(large) else ():
                centred = X.read(ALL, large[columns]) - self.user_means[large[columns]]
                products[:, large[columns]] = vectors @ centred
        return products

    def read_standardized(
        self, columns: Index | None, fit_intercept: bool
    ) -> tuple[Floats, Floats]:
        """Return some columns of X, or y if None, as rows of unit norm, and their original norms.

        They are centred if there is an intercept, and multiplied by `sqrt(w / Σw)`. Rows of zero
        weight are excluded. This copies the columns, so it suits X with few rows.
        """
        rows, fractions, sqrt_fractions = self._weighting
        values = self.data.y.read() if columns is None else self.data.X.read(ALL, columns)
        columns = slice(self.n_features, None) if columns is None else columns
        values = values[rows] - self.user_means[columns] * fit_intercept
        if fit_intercept:
            values -= fractions @ values  # Centre again, to remove a large mean's rounding error.
        values *= sqrt_fractions[:, None]
        is_varying = self.deviations[columns] > 0
        if not fit_intercept:
            is_varying |= self.user_means[columns] != 0
        norms = np.sqrt(np.einsum("ij,ij->j", values, values)) * is_varying
        values *= invert_nonzero(norms)
        return values.T, norms

    def correlate_residuals(self, residuals: Floats, fit_intercept: bool) -> Floats:
        """Return `XᵀWr / Σw` for rows of residuals r, weighted as in `read_standardized`."""
        rows, _, sqrt_fractions = self._weighting
        weighted = np.zeros((len(residuals), self.data.X.n_rows))
        weighted[:, rows] = residuals * sqrt_fractions
        return self.rmatvec(weighted, fit_intercept)

    def sum_squared_residuals(self, model: Floats) -> float:
        """Return `Σ w r²` for `r = [X y 1] @ model`. It needs no pass for the statistics."""
        return float(self._sum_uncentred(sum_squared_errors, model))

    def sum_residual_products(self, model: Floats) -> Floats:
        """Return `[X y 1]ᵀ W r` for `r = [X y 1] @ model`. It needs no pass for the statistics."""
        products: Floats = self._sum_uncentred(sum_gradient, model)
        if (order := self._uncentred_layout[2]) is not None:
            products[order] = products[:-1].copy()
        return products

    def _sum_uncentred(self, kernel: Callable[..., Any], model: Floats) -> Any:
        matrix, dense, order = self._uncentred_layout
        stored = model[:-1] if order is None else model[order]
        return _sum_over_rows(kernel, self.data, matrix, dense, stored, -model[-1], self.n_jobs)

    @functools.cached_property
    def _uncentred_layout(self) -> tuple[Any, Table, Ints | None]:
        """The sparse columns of `[X y weights]`, the dense ones, and any change to their order."""
        X, y, weights = self.data
        if X.sparse is not None:
            return X.sparse, y.concatenate_columns(weights), None
        if not X.has_sparse_columns:
            return None, X.concatenate_columns(y, weights), None
        matrix, dense, order = self._storage_split
        return matrix, dense.concatenate_columns(weights), order

    @functools.cached_property
    def _weighting(self) -> tuple[Index, Floats, Floats]:
        """The rows with positive weight, their fractions of the total, and the square roots."""
        weights = self.data.read_weights()
        rows = ALL if weights.all() else np.flatnonzero(weights)
        fractions = weights[rows] / self.total_weight
        return rows, fractions, np.sqrt(fractions)

    @functools.cached_property
    def column_statistics(self) -> ColumnStatistics:
        """The statistics, from one pass over the dense columns and one or two over sparse ones."""
        weights = self.data.weights
        matrix, dense, order = self._storage_split
        try:
            # Products among targets are never summed, so passing all columns but one as targets
            # keeps the cost linear in their number.
            others, last = map(dense.select, np.split(np.arange(dense.n_columns), [-1]))
            sums = compute_approximate_sums(Dataset(last, others, weights), self.n_jobs)
        except ValueError:
            self.data.require_valid()  # Its error gives the row and column in the user's input.
            raise
        means, deviations = np.roll(sums.user_means, -1), np.roll(sums.deviations, -1)
        if matrix is None:
            covariances = None
            if self.n_targets == 1 and sums.exponents is None:
                covariances = np.roll(sums.compute_statistics().covariances[0], -1)
            return ColumnStatistics(means, deviations, sums.total_weight, covariances)
        sparse_statistics = _compute_sparse_statistics(self.data, matrix, sums)
        if not np.isfinite(sparse_statistics).all():
            self.data.require_valid()
        statistics = np.hstack([sparse_statistics, [means, deviations]])
        means, deviations = statistics[:, np.argsort(order)]
        return ColumnStatistics(means, deviations, sums.total_weight)

    @functools.cached_property
    def _storage_split(self) -> StorageSplit:
        return self.data.X.concatenate_columns(self.data.y).split_by_storage()

    @functools.cached_property
    def _feature_storage_split(self) -> StorageSplit:
        return self.data.X.split_by_storage()

    @functools.cached_property
    def _has_large_offset(self) -> np.ndarray:
        deviations = self.deviations
        return (np.abs(self.user_means) / _MAX_UNCENTRED_OFFSET > deviations) & (deviations > 0)

    @functools.cached_property
    def _layout(self) -> _Layout:
        X, y, weights = self.data
        means, deviations, *_ = self.column_statistics
        matrix, dense, order = self._storage_split
        is_large = self._has_large_offset
        large, centred = np.flatnonzero(is_large), None
        if len(large):
            # A sparse column with a large offset has almost no zeros, so a dense copy is no larger.
            should_cache = matrix is not None or len(large) <= _MAX_CACHED_COLUMNS
            columns = X.concatenate_columns(y).select(large)
            centred = _centre_columns(columns, means[large], should_cache)
        raw = unwrap_zero_filled(dense)
        return _Layout(
            matrix,
            raw.concatenate_columns(centred, weights),
            np.append(order, large) if len(large) or (order[1:] < order[:-1]).any() else None,
            np.append(((deviations > 0) & ~is_large)[order], is_large[large]).astype(np.float64),
            np.append(means[order], np.zeros(len(large))),
            has_missing=raw is not dense,
        )


def _sum_over_rows(
    kernel: Callable[..., Any],
    data: Dataset,
    matrix: Any,
    dense: Table,
    model: Floats,
    offset: float,
    n_jobs: int | None,
    has_missing: bool = False,
) -> Any:
    """Run `sum_gradient` or `sum_squared_errors` on threads, over sparse and dense columns."""
    csr = sparse.NO_MATRIX if matrix is None else sparse.describe_csr(matrix)
    weighted = data.weights is not None
    X = unwrap_zero_filled(data.X) if has_missing and matrix is None else data.X
    is_row_major = matrix is None and X.is_row_major
    block_rows = max(1, _BLOCK_ELEMENTS // data.X.n_columns) if is_row_major else _COLUMN_MAJOR_ROWS
    n_results = len(model) if kernel is sum_gradient else 1

    def sum_chunk(rows: range) -> Any:
        spans = dense.iter_spans(rows, multiple=1)
        return kernel(spans, csr, weighted, model, offset, block_rows, has_missing)

    value_ns = 1 if len(model) <= _MAX_CACHED_MODEL_SIZE else 3
    sparse_ns = 0 if matrix is None else 2 + value_ns * matrix.nnz / dense.n_rows
    row_ns = dense.n_columns / 3 + sparse_ns
    chunks = threads.split_rows(dense.n_rows, row_ns, 3 * n_results, min(block_rows, 1024))
    if len(chunks) == 1:
        return sum_chunk(chunks[0])
    totals = threads.run_task_batches(sum_chunk, chunks, n_jobs, 8 * n_results, uses_blas=False)
    return functools.reduce(np.add, totals)


def drop_empty_columns(matrix: Any, n_required: int = 0) -> tuple[Any, Ints]:
    """Return a CSR matrix's first `n_required` and all non-empty columns, and their indices."""
    is_retained, columns = np.zeros(matrix.shape[1], bool), matrix.indices.astype(np.intp)
    is_retained[columns] = is_retained[:n_required] = True
    indices = np.flatnonzero(is_retained)
    new_indices = np.empty(len(is_retained), matrix.indices.dtype)
    new_indices[indices] = np.arange(len(indices))
    arrays = matrix.data, new_indices.take(columns), matrix.indptr
    return type(matrix)(arrays, (matrix.shape[0], len(indices))), indices


def _split_into_panels(table: Table) -> list[slice]:
    width = max(8, MAX_BLOCK_ELEMENTS // table.n_rows)
    return [slice(first, first + width) for first in range(0, table.n_columns, width)]


def _centre_columns(table: Table, means: Floats, should_cache: bool) -> Table:
    def read_centred(rows: Index) -> Floats:
        return table.read(rows) - means

    if should_cache:
        return Table("X", [np.asfortranarray(read_centred(ALL))], table.n_rows, len(means))
    return Table.from_function("X", (table.n_rows, len(means)), read_centred)


def _compute_sparse_statistics(data: Dataset, matrix: Any, sums: CentredSums) -> Floats:
    """Return each sparse column's mean and deviation. `sums` gives the row count and weight."""
    if matrix.nnz >= _MIN_VALUES_PER_COLUMN * matrix.shape[1]:
        return _compute_csr_statistics(data, matrix, sums)
    statistics, (nonempty, indices) = np.zeros((2, matrix.shape[1])), drop_empty_columns(matrix)
    statistics[:, indices] = _compute_csr_statistics(data, nonempty, sums)
    return statistics


def _compute_csr_statistics(data: Dataset, matrix: Any, sums: CentredSums) -> Floats:
    def sum_columns(centre: Floats, scale: Floats) -> Floats:
        def sum_block(rows: slice) -> Floats:
            fractions = data.read_weights(rows) / sums.total_weight
            return sparse.sum_columns(matrix, rows.start, fractions, centre, scale)

        return functools.reduce(np.add, map(sum_block, data.y.iter_blocks())).T

    with np.errstate(invalid="ignore", over="ignore"):
        about_zero = sum_columns(np.zeros(matrix.shape[1]), np.ones(matrix.shape[1]))
        means, squares = about_zero[sparse.TOTAL], about_zero[sparse.SQUARES]
        variances = squares - means**2
        is_accurate = variances > np.maximum(_MIN_VARIANCE_FRACTION * squares, _MIN_VARIANCE)
        if (is_accurate | (about_zero[sparse.ABSOLUTE] == 0)).all():
            return np.stack([means, np.sqrt(variances)])
        stored_weight = about_zero[sparse.WEIGHT]
        divisor = np.where(stored_weight > 0, stored_weight, np.inf)
        centre, sizes = about_zero[sparse.TOTAL] / divisor, about_zero[sparse.ABSOLUTE] / divisor
        scale = invert_nonzero(sizes)
        about_centre = sum_columns(centre, scale)
        correction = about_centre[sparse.TOTAL] / divisor
        centre += correction
        # The stored values and the zeros are two sets of rows, which merge as moments do.
        has_zeros = about_zero[sparse.COUNT] < sums.n_samples
        zero_weight = np.where(has_zeros, np.maximum(1 - stored_weight, 0), 0)
        squares = about_centre[sparse.SQUARES] - stored_weight * (correction * scale) ** 2
        squares += stored_weight * zero_weight * (centre * scale) ** 2
        deviations = np.sqrt(np.maximum(squares, 0)) * sizes
    means = np.where(zero_weight > 0, centre * stored_weight, centre)
    return np.stack([means, deviations * (deviations > 2 * EPSILON * np.abs(means))])
