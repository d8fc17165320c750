"""Copies of small batches, whose moments are computed together.

Moments take O(p²) time for each batch, however few non-zeros it has. Buffering about p² non-zeros
amortises that, in no more memory than the moments need.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.sparse

from fastlin.inputs import Dataset, Table, as_table
from fastlin.kernels.runtime.jit import Floats
from fastlin.moments import CentredSums, compute_sums

_MIN_CAPACITY = 1 << 16  # Even for few features, a merge and a solve cost several small passes.
_BATCH_OVERHEAD_ELEMENTS = 256  # The memory of a batch's Python objects.
_MAX_UNBUFFERED_FEATURES = 256  # Up to this, a pass over dense rows costs as much as their moments.


def is_buffered(X: Table) -> bool:
    """Return whether the moments of this batch are worth deferring."""
    return X.has_sparse_columns or X.n_columns > max(_MAX_UNBUFFERED_FEATURES, 2 * X.n_rows)


@dataclass
class BatchBuffer:
    """Validated batches that all have the same columns."""

    batches: list[tuple[Any, Floats, Floats]] = field(default_factory=list)
    n_elements: int = 0
    epsilons: Floats | float = 0.0
    """For each column of `[X y]`, the machine epsilon of its dtype before it was copied."""

    def has_capacity_for(self, data: Dataset) -> bool:
        """Return whether the buffer would stay smaller than the moments, or than 1 MB."""
        return self.n_elements + count_elements(data) <= max(2 * data.X.n_columns**2, _MIN_CAPACITY)

    def append_batch(self, data: Dataset) -> None:
        """Copy the rows, since the caller may reuse its arrays."""
        X, y, _ = data
        values = X.to_csr() if X.has_sparse_columns else X.read()
        self.batches.append((values.copy(), y.read().copy(), data.read_weights().copy()))
        self.n_elements += count_elements(data)
        self.epsilons = np.maximum(self.epsilons, X.concatenate_columns(y).get_epsilons())

    def compute_moments(self, n_jobs: int | None) -> CentredSums:
        """Return the moments of all buffered rows."""
        matrices, targets, weights = zip(*self.batches, strict=True)
        if any(map(scipy.sparse.issparse, matrices)):
            matrix = scipy.sparse.vstack(matrices, "csr", np.float64)
        else:
            matrix = np.vstack(matrices)
        columns = as_table(np.vstack(targets), "y"), as_table(np.hstack(weights), "sample_weight")
        sums = compute_sums(Dataset(as_table(matrix, "X"), *columns), n_jobs)
        rounding = sums.resolution + 2 * self.epsilons * sums.norms_about_zero
        return sums._replace(rounding=np.maximum(sums.rounding, rounding))


def count_elements(data: Dataset) -> int:
    """Return about how many values a copy of the rows holds."""
    X, y, _ = data
    n_values = X.n_rows * X.n_stored_columns if X.sparse is None else int(X.sparse.nnz)
    return n_values + X.n_rows * (y.n_columns + 2) + _BATCH_OVERHEAD_ELEMENTS
