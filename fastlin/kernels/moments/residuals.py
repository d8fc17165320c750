"""Each row's residuals and leverage."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fastlin.kernels.runtime import packing
from fastlin.kernels.runtime.jit import (
    Floats,
    Floats1,
    Floats2,
    Ints,
    Ints1,
    Ints2,
    Out2,
    helper,
    kernel,
)
from fastlin.kernels.runtime.packing import BLOCK_ROWS, LOOKAHEAD_ROWS, Span
from fastlin.kernels.runtime.simd import LANES, Vector, broadcast, load, muladd, store

_GROUP_ROWS = 4 * LANES

_Group = tuple[Vector, Vector, Vector, Vector]


@helper
def _load_group(block: Floats, j: int, i: int) -> _Group:
    a, b = load(block, (j, i)), load(block, (j, i + LANES))
    return a, b, load(block, (j, i + 2 * LANES)), load(block, (j, i + 3 * LANES))


@helper
def _add_multiple(totals: _Group, factor: float, group: _Group) -> _Group:
    a, b = muladd(group[0], factor, totals[0]), muladd(group[1], factor, totals[1])
    return a, b, muladd(group[2], factor, totals[2]), muladd(group[3], factor, totals[3])


@helper
def _combine_group(block: Floats, i: int, factors: Floats, start: float) -> _Group:
    """Return `start + factors @ block` for the `_GROUP_ROWS` rows from `i` on."""
    totals = broadcast(start), broadcast(start), broadcast(start), broadcast(start)
    for j in range(len(factors)):
        if factors[j] != 0:
            totals = _add_multiple(totals, factors[j], _load_group(block, j, i))
    return totals


@helper
def _add_squares(totals: _Group, group: _Group) -> _Group:
    a, b = muladd(group[0], group[0], totals[0]), muladd(group[1], group[1], totals[1])
    return a, b, muladd(group[2], group[2], totals[2]), muladd(group[3], group[3], totals[3])


@helper
def _sum_distances(block: Floats, i: int, whitener: Floats, widths: Ints) -> _Group:
    """Return `|whitener @ block|²`. Two rows reuse each load: three would spill on AVX2."""
    zero = broadcast(0.0)
    totals = zero, zero, zero, zero
    for first in range(0, len(whitener), 2):
        a = b = zero, zero, zero, zero
        second = min(first + 1, len(whitener) - 1)
        for j in range(np.uintp(max(widths[first], widths[second]))):
            group = _load_group(block, j, i)
            a = _add_multiple(a, whitener[np.uintp(first), j], group)
            b = _add_multiple(b, whitener[np.uintp(second), j], group)
        totals = _add_squares(totals, a)
        if second > first:
            totals = _add_squares(totals, b)
    return totals


class ResidualTerms(NamedTuple):
    """The linear models that rows are measured against. With `z` for a row minus `shift`:

    - residual t is `z[p + t] + factors[t] @ z[:p] + offsets[t]`, whose first term is absent if
      the row has no targets;
    - the distance is `|whitener @ z[:p]|²`.
    """

    shift: Floats
    factors: Floats
    offsets: Floats
    whitener: Floats


def measure_rows(spans: Iterable[Span], rows: range, terms: ResidualTerms) -> tuple[Floats, Floats]:
    """Return the residuals of `rows`, with a row for each model, and their distances."""
    shift, _, offsets, whitener = terms
    out = np.empty((len(offsets) + 1, len(rows) + _GROUP_ROWS))
    workspace = packing.make_workspace(len(shift))
    # The whitener is usually triangular, and the kernel skips each row's trailing zeros.
    widths = np.max((whitener != 0) * np.arange(1, whitener.shape[1] + 1), axis=1, initial=0)
    for span in spans:
        _measure_rows(*span, rows.start, *terms, widths, workspace, out)
    return out[:-1, : len(rows)], out[-1, : len(rows)]


@kernel
def _measure_rows(
    segments: Ints2,
    start: int,
    stop: int,
    first_row: int,
    shift: Floats1,
    factors: Floats2,
    offsets: Floats1,
    whitener: Floats2,
    widths: Ints1,
    workspace: Out2,
    out: Out2,
) -> None:
    n_features = factors.shape[1]
    block, last = packing.align_block(workspace), len(out) - 1
    for first in range(start, stop, BLOCK_ROWS):
        n_rows = min(BLOCK_ROWS, stop - first)
        packing.pack_rows(segments, first, n_rows, stop, shift, block, LOOKAHEAD_ROWS)
        for i in range(0, n_rows, _GROUP_ROWS):
            index = first - first_row + i
            for target in range(len(factors)):
                group = _combine_group(block, i, factors[target], offsets[target])
                for k, values in enumerate(group):
                    if len(shift) > n_features:
                        values += load(block, (n_features + target, i + k * LANES))
                    store(out, (target, index + k * LANES), values)
            for k, squares in enumerate(_sum_distances(block, i, whitener, widths)):
                store(out, (last, index + k * LANES), squares)
