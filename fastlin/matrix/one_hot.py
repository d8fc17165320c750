"""Recognising factors in a sparse matrix, such as the output of `OneHotEncoder`."""

import itertools
from typing import Any

import numpy as np

from fastlin.inputs import Table
from fastlin.inputs.factor import NO_COLUMN, Factor
from fastlin.inputs.table import MAX_BLOCK_ELEMENTS, Part

_MAX_SIZE_RATIO = 3  # The most codes and dense elements for each of the matrix's stored values.


def decode_one_hot(X: Table) -> Table:
    """Return a sparse matrix as factors and dense columns, or unchanged if those would be larger.

    A factor is a range of columns that hold only ones, and at most one in each row.
    """
    if (matrix := X.sparse) is None or not matrix.nnz:
        return X
    n, p = matrix.shape
    max_groups = min(_MAX_SIZE_RATIO * matrix.nnz // n, (p - 1) // 2)
    block_rows = max(MAX_BLOCK_ELEMENTS // 8 * n // matrix.nnz, 1)
    blocks = [slice(start, start + block_rows) for start in range(0, n, block_rows)]
    # For each column, the first column with which it may be in one factor.
    min_starts, is_numeric = np.zeros(p, np.int32), np.zeros(p, bool)
    for rows in blocks:
        counts, columns, values = _get_entries(matrix, rows)
        after_previous = np.append(np.int32(0), columns.astype(np.int32) + 1)
        after_previous[counts.cumsum()] = 0
        np.maximum.at(min_starts, columns, after_previous[:-1])
        is_numeric[columns[values != 1]] = True
        if rows is blocks[0] or rows is blocks[-1]:  # The first rules out most other matrices.
            edges = _find_edges(min_starts, is_numeric, max_groups)
            if edges[-1] < p:
                return X

    widths = np.diff(edges)
    offsets = np.repeat(n * np.arange(len(widths)), widths)
    codes, numeric = np.full((len(widths), n), NO_COLUMN, np.int32), {}
    for rows in blocks:
        counts, columns, _ = _get_entries(matrix, rows)
        row_indices = np.repeat(rows.start + np.arange(len(counts)), counts)
        codes.ravel()[offsets[columns] + row_indices] = columns
    if len(singles := np.flatnonzero(widths == 1)):
        numeric = dict(zip(singles, matrix[:, np.take(edges, singles)].T.toarray(), strict=True))
    parts: list[Part] = []
    for g, (start, stop) in enumerate(itertools.pairwise(edges)):
        if g in numeric:
            parts.append(numeric[g][:, None])
        else:
            column = Table("codes", [(codes[g] - start)[:, None]], n, 1)
            lookup = np.arange(NO_COLUMN, stop - start)
            parts.append(Factor.from_codes(column, lookup, stop - start, has_missing=False))
    return Table(X.argument, parts, n, p, X.names)


def _get_entries(matrix: Any, rows: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the number of stored values in each of some rows, their columns, and the values."""
    starts = matrix.indptr[rows.start : rows.stop + 1]
    entries = slice(starts[0], starts[-1])
    return np.diff(starts), matrix.indices[entries], matrix.data[entries]


def _find_edges(min_starts: np.ndarray, is_numeric: np.ndarray, max_groups: int) -> list[int]:
    """Split the columns greedily into factors and single columns. Stop after `max_groups`."""
    is_first = is_numeric | np.roll(is_numeric, 1)
    limits = np.maximum.accumulate(np.where(is_first, np.arange(len(is_first)), min_starts))
    edges = [0]
    while edges[-1] < len(limits) and len(edges) <= max_groups:
        edges.append(int(limits.searchsorted(edges[-1], "right")))
    return edges
