"""The exact sums of products of sparse rows, in time proportional to their pairs of non-zeros."""

from typing import Any

import numpy as np

from fastlin.kernels.moments.products import Terms, split_weight
from fastlin.kernels.moments.sums import SQUARES, TOTALS
from fastlin.kernels.runtime import jit, simd, sparse
from fastlin.kernels.runtime.double_double import DoubleDouble, add, add_to_element, multiply
from fastlin.kernels.runtime.jit import Floats, Ints


class SparseSums:
    """Running packed sums, not yet centred, for a CSR matrix with sorted column indices."""

    def __init__(self, matrix: Any, terms: Terms) -> None:
        p, q = matrix.shape[1], len(terms.shift) - 1
        self.matrix, self.shift = matrix, terms.shift
        self.scale = terms.scale if len(terms.scale) else np.ones(q + 1)
        self.sums, self.max_deviation = np.zeros((2, p + 2, q + 1)), np.zeros(q)
        self.n_samples = 0

    def add(self, first: int, dense: Floats, band: range) -> None:
        """Add the rows from `first` on. `dense` holds their targets, and then any weights.

        Only a band of columns gets its totals and its products with later columns. Threads may add
        different bands at once.
        """
        q, in_band = len(self.max_deviation), slice(band.start, band.stop)
        columns, values, n_stored = np.empty(q + 4, np.int64), np.empty(q + 4), np.zeros(q)
        csr = sparse.describe_csr(self.matrix)
        n_samples = _add_sparse_products(
            csr, first, np.ascontiguousarray(dense), band.start, band.stop,
            self.shift, self.scale, columns, values, self.sums, self.max_deviation, n_stored,
        )  # fmt: skip
        # Only stored values are shifted, so a shift is wrong for a column with implicit zeros.
        # `max_deviation >= |shift|` tells the caller to repeat the pass without it.
        max_deviation, has_zeros = self.max_deviation[in_band], n_stored[in_band] < n_samples
        np.maximum(max_deviation, np.abs(self.shift[in_band]), out=max_deviation, where=has_zeros)
        if band.stop == q:
            self.n_samples += n_samples


@jit.helper
def _add_product(sums: Floats, i: int, j: int, a: DoubleDouble, b: float) -> None:
    add_to_element(sums, i, j, multiply(a, (b, 0.0)))


@jit.helper
def _get_column(columns: Ints, k: int) -> Any:
    """Return `columns[k]` unsigned, which avoids the checks for negative indices."""
    return np.uintp(columns[np.uintp(k)])


@jit.helper
def _add_products(
    sums: Floats, i: int, factor: DoubleDouble, columns: Ints, values: Floats, start: int, stop: int
) -> None:
    """Add `factor * values` to `sums[:, i, columns]`. It may read three elements past `stop`."""
    highs, lows = sums[0, i], sums[1, i]
    for k in range(start, stop, 4):
        a, b = _get_column(columns, k), _get_column(columns, k + 1)
        indices = a, b, _get_column(columns, k + 2), _get_column(columns, k + 3)
        old = simd.gather_four(highs, indices), simd.gather_four(lows, indices)
        high, low = add(old, multiply(factor, (simd.load_four(values, k), 0.0)))
        simd.scatter_four(highs, indices, high)
        simd.scatter_four(lows, indices, low)


@jit.kernel
def _add_sparse_products(
    csr: jit.Ints1,
    first: int,
    dense: jit.Floats2,
    band_start: int,
    band_stop: int,
    shift: jit.Floats1,
    scale: jit.Floats1,
    columns: jit.OutInts1,
    values: jit.Out1,
    sums: jit.Out3,
    max_deviation: jit.Out1,
    n_stored: jit.Out1,
) -> int:
    n_features, ones_index = sums.shape[1] - 2, sums.shape[2] - 1
    matrix, n_targets = sparse.load_csr(csr), ones_index - n_features
    totals, squares = n_features + TOTALS, n_features + SQUARES
    n_samples = 0
    for row in range(len(dense)):
        power, remainder = 1.0, 1.0
        if dense.shape[1] > n_targets:
            power, remainder = split_weight(dense[row, n_targets])
        n_samples += power > 0

        one = power * scale[ones_index]
        weighted_one = multiply((remainder, 0.0), (one, 0.0))
        if band_stop == ones_index:
            _add_product(sums, totals, ones_index, weighted_one, one)

        # The row's stored features and its targets from the band on, each with its column.
        start, stop = sparse.get_row_range(matrix, first + row)
        while start < stop and int(sparse.read_entry(matrix, start)[0]) < band_start:
            start += 1
        n_nonzeros, n_in_band = stop - start, 0
        last = n_nonzeros + n_targets
        for k in range(last):
            if k < n_nonzeros:
                j, value = sparse.read_entry(matrix, start + k)
            else:
                j, value = np.uintp(n_features + k - n_nonzeros), dense[row, k - n_nonzeros]
            deviation = value - shift[j]
            columns[k], values[k] = j, deviation * power * scale[j]
            if int(j) < band_stop:
                _add_product(sums, totals, j, weighted_one, values[k])
                n_in_band += k < n_nonzeros
                if k >= n_nonzeros:
                    weighted = multiply((remainder, 0.0), (values[k], 0.0))
                    _add_product(sums, squares, j, weighted, values[k])
                if power > 0:
                    max_deviation[j] = simd.maximum(abs(deviation), max_deviation[j])
                    n_stored[j] += 1
        for k in range(3):  # Padding past the row's end adds zero to an unused column.
            columns[last + k], values[last + k] = ones_index, 0.0

        for k in range(n_in_band):
            weighted = multiply((remainder, 0.0), (values[k], 0.0))
            _add_products(sums, _get_column(columns, k), weighted, columns, values, k, last)
    return n_samples
