"""Typical values of columns, from a sample of rows."""

import math

import numpy as np

from fastlin.kernels.runtime import packing
from fastlin.kernels.runtime.jit import Floats, Ints2, Out2, as_int64, kernel
from fastlin.kernels.runtime.packing import Span


def find_typical_values(span: Span, n_columns: int, weighted: bool) -> tuple[Floats, Floats]:
    """Return each column's value nearest its weighted mean, and the largest distance from the mean.

    Any weights follow the columns, and rows of zero weight are ignored. Both results are zero
    for a column with no usable value, and end in a zero for the column of ones.
    """
    segments, start, stop = span
    out = np.zeros((2, n_columns + 1))
    workspace = packing.make_workspace(n_columns + 1, packing.pad_to_lanes(stop - start))
    _find_typical_values(segments, start, stop, weighted, workspace, out)
    return out[0], out[1]


@kernel
def _find_typical_values(
    segments: Ints2, start: int, stop: int, weighted: bool, workspace: Out2, out: Out2
) -> None:
    typical, max_deviation = out[0], out[1]
    block, n_rows = packing.align_block(workspace), stop - start
    packing.pack_rows(segments, start, n_rows, stop, None, block, as_int64(0))
    weights, total = block[len(block) - 1], 0.0
    for i in range(n_rows):
        weights[i] = weights[i] if weighted else 1.0
        total += weights[i]
    for j in range(len(block) - 1):
        mean, min_distance, max_distance = 0.0, math.inf, 0.0
        for i in range(n_rows):
            mean += weights[i] * block[j, i]
        mean /= total
        for i in range(n_rows):
            distance = abs(block[j, i] - mean)
            if weights[i] > 0:
                max_distance = max(max_distance, distance)
                if distance < min_distance:
                    min_distance, typical[j] = distance, block[j, i]
        max_deviation[j] = max_distance
