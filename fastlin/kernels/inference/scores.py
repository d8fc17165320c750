"""Sums the scores of rows by cluster."""

from collections.abc import Iterable

import numpy as np

from fastlin.kernels.runtime import jit, packing
from fastlin.kernels.runtime.simd import prefetch

_PREFETCH_ROWS = 32


def add_by_cluster(
    spans: Iterable[tuple[jit.Ints, int, int]],
    first_row: int,
    shift: jit.Floats,
    factors: jit.Floats,
    codes: jit.Ints,
    totals: jit.Floats,
) -> None:
    """Compute `totals[t, codes[i]] += factors[t, i] * [1, row - shift]`, i from `first_row`."""
    workspace = packing.make_workspace(len(shift))
    for segments, start, stop in spans:
        _add_span(segments, start, stop, first_row, shift, factors, codes, workspace, totals)


@jit.kernel
def _add_span(
    segments: jit.Ints2,
    start: int,
    stop: int,
    first_row: int,
    shift: jit.Floats1,
    factors: jit.Floats2,
    codes: jit.Ints1,
    workspace: jit.Out2,
    totals: jit.Out3,
) -> None:
    block = packing.align_block(workspace)
    for first in range(start, stop, packing.BLOCK_ROWS):
        n_rows = min(packing.BLOCK_ROWS, stop - first)
        packing.pack_rows(segments, first, n_rows, stop, shift, block, packing.LOOKAHEAD_ROWS)
        offset = first - first_row
        for target in range(len(factors)):
            for i in range(n_rows):
                upcoming = codes[np.uintp(min(offset + i + _PREFETCH_ROWS, len(codes) - 1))]
                prefetch(totals[target].ctypes.data + totals.strides[1] * upcoming)
                # Unsigned indices need no wraparound check.
                factor = factors[target, np.uintp(offset + i)]
                total = totals[target, np.uintp(codes[np.uintp(offset + i)])]
                if factor != 0:
                    total[0] += factor
                    for j in range(len(shift)):
                        total[j + 1] += factor * block[j, i]


@jit.kernel
def add_rows(rows: jit.Floats2, codes: jit.Ints1, totals: jit.Out2) -> None:
    """Compute `totals[codes[i]] += rows[i]`."""
    for i in range(len(rows)):
        code = np.uintp(codes[i])
        for j in range(rows.shape[1]):
            totals[code, j] += rows[i, j]
