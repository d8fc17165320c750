"""The settings of a descent, the order of its rows, and its objective for one target.

For a model `m = [β -1 b]` and rows `Z = [X y 1]`, the loss and its half gradient are

    L(m) = mᵀZᵀWZm / Σw + decay · ‖β‖²,    g(m) = ZᵀWZm / Σw + decay · [β 0 0]

Both are evaluated from the moments if those are available, and otherwise from the rows.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from fastlin.inputs import Dataset, Table
from fastlin.inputs.table import MAX_BLOCK_ELEMENTS, as_index
from fastlin.inputs.validation import require_valid_weights
from fastlin.kernels.descent.minibatch import RowOrder, shuffle_indices
from fastlin.kernels.descent.sparse_minibatch import SparseRows
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg.scale import invert_nonzero
from fastlin.matrix import DesignMatrix, GramMatrix, RowMatrix
from fastlin.moments import CentredSums
from fastlin.moments.sums import require_squares_in_range

_SHUFFLE_RUN_ROWS = 8  # Rows that are fetched together when shuffling: a cache line of each column.
_MAX_WINDOW_ROWS = 2048
_MAX_WINDOW_ELEMENTS = 1 << 17
_SAFE_MAGNITUDES = 1e-100, 1e100  # Values in this range need no further validation.
Y, ONES = -2, -1


class Settings(NamedTuple):
    """The parameters of a run. A `rate` of None is "auto". A `seed` of None means no shuffling."""

    rate: float | None
    max_iter: int
    batch_size: int | None
    tol: float | None
    momentum: float
    alpha: float
    seed: int | None
    fit_intercept: bool
    n_jobs: int | None

    @property
    def estimated_epochs(self) -> int:
        """The expected number of epochs, for selecting a method."""
        return self.max_iter if self.tol is None else min(self.max_iter, 100)


class Progress(NamedTuple):
    """The results of consecutive epochs. Requesting the next `Progress` overwrites it."""

    states: Sequence[Floats] | Floats
    """For each epoch, `[model velocity]`."""
    losses: Sequence[float]
    squared_gradient_norm: Callable[[int], float]
    """Maps an index in `losses` to `Objective.compute_squared_norm`. It may read all rows."""


def require_finite_squares(data: Dataset) -> None:
    """Raise for elements that are not finite, or whose squares are out of range."""
    for values in itertools.chain(_iter_stored_values(data.X), _iter_stored_values(data.y)):
        magnitude = max(-float(values.min(initial=0)), float(values.max(initial=0)))
        if not (_SAFE_MAGNITUDES[0] < magnitude < _SAFE_MAGNITUDES[1] or magnitude == 0):
            data.require_valid()
            require_squares_in_range(np.zeros(1), np.array([magnitude]))


class RowSampler:
    """A dataset with one target. A `seed` of None keeps its order."""

    def __init__(self, data: Dataset, seed: int | None, n_jobs: int | None) -> None:
        self.data, self.seed, self.n_jobs = data, seed, n_jobs
        self.matrix = RowMatrix(data, n_jobs)
        self.n_rows, self.n_features = data.X.n_rows, data.X.n_columns
        self.is_sparse = data.X.has_sparse_columns
        self.total_weight = float(self.n_rows)
        if weights := data.weights:
            require_valid_weights(weights)
            blocks = map(weights.read, weights.iter_blocks())
            self.total_weight = sum(float(block.sum()) for block in blocks)
        self.run_rows = 64 if seed is None else _SHUFFLE_RUN_ROWS
        max_rows = _MAX_WINDOW_ELEMENTS // (self.n_features + 2) & -64
        self.window_rows = min(_MAX_WINDOW_ROWS, max(64, max_rows))

    @classmethod
    def split_by_target(cls, data: Dataset, settings: Settings) -> list["RowSampler"]:
        """Return a sampler for each column of y."""
        targets = range(data.y.n_columns)
        return [cls(data.with_target(k), settings.seed, settings.n_jobs) for k in targets]

    def make_order(self, epoch: int) -> RowOrder:
        """Return an epoch's order. Shuffling permutes the runs, and then each window's rows."""
        starts = np.arange(0, self.n_rows, self.run_rows)
        slots, last_slots = np.arange(self.window_rows), np.arange(self.n_rows % self.window_rows)
        if self.seed is not None:
            # Only complete runs move, and only windows that will be filled need an order.
            shuffled = starts[: self.n_rows // self.run_rows], last_slots, slots
            for k, values in enumerate(shuffled[: 2 + (self.n_rows >= self.window_rows)]):
                shuffle_indices(values, hash((self.seed, epoch, k)))
        return RowOrder(self.run_rows, starts, slots, last_slots)

    def iter_sparse_blocks(self, epoch: int, multiple: int = 1) -> Iterator[SparseRows]:
        """Yield an epoch's rows as CSR, in blocks whose lengths `multiple` divides."""
        X, y, _ = self.data
        row_size = X.n_stored_columns if X.sparse is None else 1 + X.sparse.nnz // self.n_rows // 4
        size = math.ceil(MAX_BLOCK_ELEMENTS / row_size / multiple) * multiple
        order = range(self.n_rows) if self.seed is None else self._list_rows(epoch)
        for first in range(0, self.n_rows, size):
            rows = order[first : first + size]
            if X.sparse is None:
                matrix, indices = convert_to_csr(X.take(rows)), np.arange(len(rows))
            else:
                matrix = X.sparse
                indices = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
            columns = y.read(as_index(rows))[:, 0], self.data.read_weights(as_index(rows))
            yield SparseRows(matrix, indices, *map(np.ascontiguousarray, columns))

    @functools.cached_property
    def mean_square_of_y(self) -> float:
        """The loss of a model that is all zeros."""
        y, weights, total = self.data.y, self.data.weights, 0.0
        for rows in y.iter_blocks():
            values = y.read(rows)[:, 0]
            weighted = values * weights.read(rows)[:, 0] if weights else values
            total += np.einsum("i,i", values, weighted)
        return float(total) / self.total_weight

    def _list_rows(self, epoch: int) -> Ints:
        """Return the row indices of an epoch, in the order of its steps."""
        run_rows, starts, slots, last_slots = self.make_order(epoch)
        indices = (starts[:, None] + np.arange(run_rows)).ravel()[: self.n_rows]
        n_windowed = self.n_rows - len(last_slots)
        windows = indices[:n_windowed].reshape(-1, len(slots)).take(np.argsort(slots), axis=1)
        return np.concatenate([windows.ravel(), indices[n_windowed:][np.argsort(last_slots)]])


def convert_to_csr(X: Table) -> Any:
    """Return rows with their columns in order. Zeros in dense columns are stored."""
    matrix, dense, order = X.split_by_storage()
    if not dense.n_columns:
        return matrix
    n, p = (block := dense.read()).shape
    columns, starts = np.tile(np.arange(p, dtype=np.int32), n), np.arange(n + 1, dtype=np.int32) * p
    dense_csr = scipy.sparse.csr_array((block.ravel(), columns, starts), (n, p))
    if matrix is None:
        return dense_csr
    combined = scipy.sparse.hstack([matrix, dense_csr], "csr")
    combined.indices = order[combined.indices].astype(combined.indptr.dtype)
    combined.has_sorted_indices = False
    combined.sort_indices()
    return combined


def _iter_stored_values(table: Table) -> Iterator[np.ndarray]:
    if table.sparse is not None:
        yield table.sparse.data
        return
    if table.has_sparse_columns:
        matrix, table, _ = table.split_by_storage()
        yield matrix.data
    yield from map(table.read, table.iter_blocks() if table.n_columns else ())


@dataclass
class Objective:
    """The loss for one target. If `get_sums` is None, each evaluation reads the rows.

    Sums and statistics of the columns cost an extra pass, so they are computed lazily.
    """

    rows: RowSampler
    get_sums: Callable[[], CentredSums] | None
    decay: float
    fit_intercept: bool

    def __post_init__(self) -> None:
        self.has_moments = self.get_sums is not None

    @functools.cached_property
    def matrix(self) -> DesignMatrix:
        """The moments or else the rows, as a source of column statistics."""
        return GramMatrix(self.get_sums()) if self.get_sums else self.rows.matrix

    @functools.cached_property
    def means(self) -> Floats:
        """The mean of each column."""
        return np.concatenate([self.matrix.user_means, [1]])

    @functools.cached_property
    def mean_squares(self) -> Floats:
        """Each column's mean square: about its mean if there is an intercept, else about zero."""
        require_squares_in_range(self.means[:ONES], deviations := self.matrix.deviations)
        variances = np.append(deviations**2, 0)
        return variances if self.fit_intercept else variances + self.means**2

    @functools.cached_property
    def scale(self) -> Floats:
        """Factors that give each coefficient unit curvature, and zero for all else."""
        return np.append(invert_nonzero(np.sqrt(self.mean_squares[:Y] + self.decay)), [0, 0])

    @functools.cached_property
    def is_free(self) -> Floats:
        """One for each entry of the model that descent may change, and zero for the others."""
        return np.append(np.ones(self.rows.n_features), [0, self.fit_intercept])

    def compute_penalty(self, model: Floats) -> float:
        """Return the penalty's part of the loss."""
        return self.decay and self.decay * float(np.einsum("i,i", model[:Y], model[:Y]))

    def compute_loss(self, model: Floats) -> float:
        """Return the loss alone, which from rows is cheaper than its gradient."""
        if self.has_moments:
            return float(self.evaluate_model(model)[0])
        rss = self.rows.matrix.sum_squared_residuals(model)
        return rss / self.rows.total_weight + self.compute_penalty(model)

    def compute_initial_loss(self, model: Floats) -> float:
        """Return the loss, without reading X if the model is all zeros, as it usually is."""
        is_zero = not (model[ONES] or model[:Y].any())
        return self.rows.mean_square_of_y if is_zero else self.compute_loss(model)

    def evaluate_model(self, models: Floats) -> tuple[Floats, Floats]:
        """Return the loss and half its gradient, for one model or, with moments, for several."""
        if not self.has_moments:
            gradient = self.rows.matrix.sum_residual_products(models) / self.rows.total_weight
            gradient[:Y] += self.decay * models[:Y]
            return np.maximum(np.einsum("i,i", models, gradient), 0), gradient
        centred, mean_residual = self.hessian_matvec(models), models @ self.means
        losses = np.maximum(np.vecdot(models, centred), 0) + mean_residual**2
        return losses, centred + mean_residual[..., None] * self.means

    def hessian_matvec(self, models: Floats) -> Floats:
        """Return half the Hessian times `models`, with all columns centred."""
        if self.has_moments:
            products = models @ self._covariance
        else:
            products = np.append(self.rows.matrix.covariance_matvec(models[:ONES]), 0)
        if self.decay:
            products[..., :Y] += self.decay * models[..., :Y]
        return products

    def compute_squared_norm(self, gradient: Floats) -> float:
        """Return the squared norm of a half gradient, in standardised units."""
        mean_residual = gradient[ONES] * self.fit_intercept
        standardised = (gradient - mean_residual * self.means) * self.scale
        return float(standardised @ standardised + mean_residual**2)

    @functools.cached_property
    def _covariance(self) -> Floats:
        statistics, q = self.matrix.compute_moments().compute_statistics(), self.rows.n_features + 2
        covariance = np.zeros((q, q))
        covariance[:Y, :ONES] = statistics.covariances
        covariance[Y] = covariance[:, Y]
        covariance[Y, Y] = statistics.variances[-1]
        return covariance
