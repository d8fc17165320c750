"""The sums behind the regression metrics."""

import math
from collections.abc import Iterable

import numpy as np

from fastlin.kernels.runtime import packing
from fastlin.kernels.runtime.jit import Floats, Floats1, Ints2, Out2, Out3, kernel
from fastlin.kernels.runtime.packing import BLOCK_ROWS, Span
from fastlin.kernels.runtime.simd import LANES, broadcast, load, muladd, store, where_positive

_N_SUMS = 5


def sum_errors(spans: Iterable[Span], is_weighted: bool, origin: Floats) -> Floats:
    """Return weighted sums over the rows of some spans, indexed [sum, target, lane].

    The columns are the true values, as many predictions, and any weights. The five sums are of 1,
    |error|, error², d and d², where `d = y_true - origin`. A negative weight makes the first NaN.
    """
    workspace, lanes = (
        packing.make_workspace(2 * len(origin) + 1),
        np.zeros((_N_SUMS, len(origin), LANES)),
    )
    for segments, start, stop in spans:
        _add_errors(segments, start, stop, is_weighted, origin, workspace, lanes)
    return lanes


@kernel
def _add_errors(
    segments: Ints2,
    start: int,
    stop: int,
    is_weighted: bool,
    origin: Floats1,
    workspace: Out2,
    sums: Out3,
) -> None:
    """Add the sums over rows `start:stop` to the lanes of `sums[:, target]`."""
    block = packing.align_block(workspace)
    n_targets = len(origin)
    weights = block[2 * n_targets]
    for first in range(start, stop, BLOCK_ROWS):
        n_rows = min(BLOCK_ROWS, stop - first)
        packing.pack_rows(segments, first, n_rows, stop, None, block, packing.LOOKAHEAD_ROWS)
        if not is_weighted and (first == start or n_rows < BLOCK_ROWS):
            for i in range(BLOCK_ROWS):
                weights[i] = i < n_rows
        for t in range(n_targets):
            total = absolute = squared = deviations = squares = broadcast(0.0)
            for i in range(0, packing.round_up(n_rows), LANES):
                weight, y_true = load(weights, i), load(block, (t, i))
                error, deviation = abs(y_true - load(block, (n_targets + t, i))), y_true - origin[t]
                total += where_positive(-weight, math.nan, weight)
                absolute += weight * error
                squared = muladd(weight * error, error, squared)
                deviations += weight * deviation
                squares = muladd(weight * deviation, deviation, squares)
            for k, lanes in enumerate((total, absolute, squared, deviations, squares)):
                store(sums, (k, t, 0), load(sums, (k, t, 0)) + lanes)
