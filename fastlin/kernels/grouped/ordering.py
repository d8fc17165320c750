"""Counting sort of rows by group, and the bounds of windows and runs in the sorted order."""

import numpy as np

from fastlin.kernels.runtime.jit import Ints, Ints1, OutInts1, kernel


@kernel
def count_codes(codes: Ints1, counts: OutInts1) -> None:
    """Increment `counts[code]` for each non-negative code."""
    for code in codes:
        if code >= 0:
            counts[code] += 1


@kernel
def scatter_rows(codes: Ints1, first_row: int, cursors: OutInts1, order: OutInts1) -> None:
    """Write each row with a non-negative code to `order[cursors[code]]`, then increment it."""
    for k in range(len(codes)):
        code = codes[k]
        if code >= 0:
            index = cursors[code]
            order[index], cursors[code] = first_row + k, index + 1


def sort_by_code(rows: Ints, codes: Ints, n_codes: int) -> Ints:
    """Return `rows` in a stable order of their `codes`, none of which may be negative."""
    counts, order = np.zeros(n_codes, np.int64), np.empty(len(codes), np.int64)
    count_codes(codes, counts)
    scatter_rows(codes, 0, counts.cumsum() - counts, order)
    return rows.take(order)


def find_window_starts(ticks: Ints, cutoffs: Ints, group_starts: Ints) -> Ints:
    """Return, for each index i, the first index in its group whose tick exceeds `cutoffs[i]`."""
    starts = group_starts.copy()
    _advance_starts(np.ascontiguousarray(ticks), np.ascontiguousarray(cutoffs), starts)
    return starts


@kernel
def _advance_starts(times: Ints1, cutoffs: Ints1, window_starts: OutInts1) -> None:
    start = 0
    for index in range(len(times)):
        start = max(start, window_starts[index])
        while start < index and times[start] <= cutoffs[index]:
            start += 1
        window_starts[index] = start


def split_runs(window_starts: Ints, max_length: int) -> Ints:
    """Split the windows into runs that have a common overlap, and return the runs' boundaries.

    Within a run, the windows' ends differ by less than `max_length`, and so do their starts.
    """
    edges = np.empty(len(window_starts) + 1, np.int64)
    return edges[: _split_runs(window_starts, max_length, edges) + 1].copy()


@kernel
def _split_runs(window_starts: Ints1, max_length: int, edges: OutInts1) -> int:
    count = start = 0
    for index in range(len(window_starts)):
        length = max(index - start, window_starts[index] - window_starts[start])
        if window_starts[index] > start or length >= max_length:
            count, start = count + 1, index
            edges[count] = index
    edges[0], edges[count + 1] = 0, len(window_starts)
    return count + 1
