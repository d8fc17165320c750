"""Passes over level codes: counts, singletons, connected sets, nesting, and sums by level.

A factor is a row of codes from zero up. A dropped row has -1 in every factor. Values have at most
`LANES` columns, so that a row is one SIMD vector, and so is a level's sum or effect.
"""

from collections.abc import Iterable, Iterator
from typing import Annotated

import numpy as np
from numba import types
from numpy.typing import NDArray

from fastlin.kernels.runtime import jit, packing
from fastlin.kernels.runtime.jit import Floats, Ints, helper, kernel
from fastlin.kernels.runtime.packing import (
    BLOCK_ROWS,
    STRIP_WIDTH,
    Span,
    align_block,
    make_aligned_zeros,
)
from fastlin.kernels.runtime.simd import LANES, broadcast, load, muladd, prefetch, store

Codes = NDArray[np.int32]
Codes1 = Annotated[Codes, types.Array(types.int32, 1, "C", readonly=True)]
Codes2 = Annotated[Codes, types.Array(types.int32, 2, "C", readonly=True)]
OutCodes1 = Annotated[Codes, types.int32[::1]]
OutCodes2 = Annotated[Codes, types.int32[:, ::1]]

NO_WEIGHTS = np.empty(0)
"""Denotes a weight of one in every row."""
PREFETCH_ROWS = 64  # The prefetch distance, which covers the memory latency.
_MAX_CALL_ROWS = 1 << 21  # Bounds the delay of Ctrl-C, even if each row misses the cache.


def split_calls(n_rows: int) -> Iterator[slice]:
    """Split the rows into slices that are each short enough for one kernel call."""
    return (slice(i, min(i + _MAX_CALL_ROWS, n_rows)) for i in range(0, n_rows, _MAX_CALL_ROWS))


def sum_weights(codes: Codes, n_levels: int, weights: Floats = NO_WEIGHTS) -> Floats:
    """Return each level's sum of weights."""
    totals = np.zeros(n_levels)
    for rows in split_calls(len(codes)):
        _sum_weights(codes[rows], weights[rows], totals)
    return totals


@kernel
def _sum_weights(codes: Codes1, weights: jit.Floats1, totals: jit.Out1) -> None:
    for i in range(len(codes)):
        if codes[i] >= 0:
            totals[codes[i]] += weights[i] if len(weights) else 1.0


def drop_singletons(codes: Codes, counts: list[Floats]) -> None:
    """Drop each row that is alone in a level, until none is left. Update the levels' counts.

    Each level keeps the XOR of its row indices. Once it has one row left, that is the row's index.
    So a long chain of singletons needs no further passes over the rows.
    """
    offsets, all_counts = np.cumsum([0, *map(len, counts)]), np.concatenate(counts)
    xors, stack = np.zeros((2, len(all_counts)), np.int64)
    for factor, offset in zip(codes, offsets, strict=False):
        for rows in split_calls(len(factor)):
            _xor_rows(factor[rows], rows.start, xors[offset:])
    _drop_singletons(codes, offsets, all_counts, xors, stack)
    counts[:] = np.split(all_counts, offsets[1:-1])


@kernel
def _xor_rows(codes: Codes1, first: int, xors: jit.OutInts1) -> None:
    for i in range(len(codes)):
        if codes[i] >= 0:
            xors[codes[i]] ^= first + i


@kernel
def _drop_singletons(
    codes: OutCodes2, offsets: jit.Ints1, counts: jit.Out1, xors: jit.OutInts1, stack: jit.OutInts1
) -> None:
    top = 0
    for level in range(len(counts)):
        if counts[level] == 1:
            stack[top] = level
            top += 1
    while top:
        top -= 1
        if counts[stack[top]] != 1:
            continue
        row = xors[stack[top]]
        for f in range(len(codes)):
            level = offsets[f] + codes[f, row]
            codes[f, row] = -1
            counts[level] -= 1
            xors[level] ^= row
            if counts[level] == 1:
                stack[top] = level
                top += 1


def find_connected_sets(
    major: Codes, minor: Codes, n_major: int, is_present: np.ndarray
) -> list[Codes]:
    """Number the sets of two factors' levels that rows connect, and return each level's set.

    `is_present` marks the levels of `minor` that have rows. The set of any other is undefined.
    """
    partners, parents = np.full(n_major, -1, np.int32), np.arange(len(is_present), dtype=np.int32)
    n_sets = int(np.count_nonzero(is_present))
    for rows in split_calls(len(major)):
        n_sets = _union_levels(major[rows], minor[rows], n_sets, partners, parents)
    if n_sets == 1:
        return [np.zeros(n_major, np.int32), np.zeros(len(parents), np.int32)]
    while not np.array_equal(ancestors := parents[parents], parents):
        parents = ancestors
    is_root = (ancestors == np.arange(len(ancestors))) & is_present
    sets = np.maximum(np.cumsum(is_root, dtype=np.int32) - 1, 0)[ancestors]
    return [sets[partners], sets]


@helper
def _find_root(parents: Codes, level: int) -> int:
    while parents[level] != level:
        parents[level] = parents[parents[level]]
        level = parents[level]
    return level


@kernel
def _union_levels(
    major: Codes1, minor: Codes1, n_sets: int, partners: OutCodes1, parents: OutCodes1
) -> int:
    """Union each row's `minor` level with the first one seen with its `major` level."""
    for i in range(len(major)):
        if n_sets == 1:
            break
        ahead = np.uintp(min(i + PREFETCH_ROWS, len(major) - 1))
        prefetch(partners.ctypes.data + 4 * major[ahead])
        prefetch(parents.ctypes.data + 4 * minor[ahead])
        if major[i] < 0:
            continue
        partner = partners[major[i]]
        if partner < 0:
            partners[major[i]] = minor[i]
        elif partner != minor[i]:
            a, b = _find_root(parents, partner), _find_root(parents, minor[i])
            parents[max(a, b)] = min(a, b)
            n_sets -= a != b
    return n_sets


def is_nested(codes: Codes, clusters: Ints, seen: Ints) -> bool:
    """Return whether each level lies in one cluster. `seen` has that cluster, or -1 at first."""
    return all(_is_nested(codes[rows], clusters[rows], seen) for rows in split_calls(len(codes)))


@kernel
def _is_nested(codes: Codes1, clusters: jit.Ints1, seen: jit.OutInts1) -> bool:
    for i in range(len(codes)):
        if codes[i] >= 0:
            if seen[codes[i]] >= 0 and seen[codes[i]] != clusters[i]:
                return False
            seen[codes[i]] = clusters[i]
    return True


@helper
def _read_rows(segments: Ints, first: int, stop: int, block: Floats, rows: Floats) -> int:
    """Copy a block of rows to `rows`, a vector each, and return their number."""
    n_rows, pitch = min(BLOCK_ROWS, stop - first), block.strides[0]
    packing.pack_rows(segments, first, n_rows, stop, None, block, packing.LOOKAHEAD_ROWS)
    for i in range(0, n_rows, STRIP_WIDTH):
        strip = packing.read_transposed(block.ctypes.data + 8 * i, pitch, 0)
        for k in range(STRIP_WIDTH):
            store(rows, (i + k, 0), strip[k])
    return n_rows


def add_by_level(
    spans: Iterable[Span], codes: Codes, weights: Floats, shift: Floats, sums: Floats
) -> Floats:
    """Add each row's `weight · (values - shift)` to `sums[its code]`.

    Returns the weighted sum of the squares of `values - shift`.
    """
    workspace, rows = packing.make_workspace(LANES), make_aligned_zeros(BLOCK_ROWS, LANES)
    squares = np.zeros((1, LANES))
    for segments, start, stop in spans:
        _add_by_level(segments, start, stop, codes, weights, shift, workspace, rows, sums, squares)
    return squares[0]


@kernel
def _add_by_level(
    segments: jit.Ints2,
    start: int,
    stop: int,
    codes: Codes1,
    weights: jit.Floats1,
    shift: jit.Floats1,
    workspace: jit.Out2,
    rows: jit.Out2,
    sums: jit.Out2,
    squares: jit.Out2,
) -> None:
    block, centre, last = align_block(workspace), load(shift, 0), len(codes) - 1
    for first in range(start, stop, BLOCK_ROWS):
        total = broadcast(0.0)
        for i in range(_read_rows(segments, first, stop, block, rows)):
            row, ahead = np.uintp(first + i), np.uintp(min(first + i + PREFETCH_ROWS, last))
            prefetch(sums.ctypes.data + 8 * LANES * codes[ahead])
            if codes[row] >= 0:
                value, index = load(rows, (i, 0)) - centre, (codes[row], 0)
                term = value * weights[row] if len(weights) else value
                store(sums, index, load(sums, index) + term)
                total = muladd(term, value, total)
        store(squares, (0, 0), load(squares, (0, 0)) + total)


def subtract_effects(
    spans: Iterable[Span], rows: range, codes: Codes, offsets: Ints, shift: Floats, effects: Floats
) -> Floats:
    """Return `values - shift - Σ effects[offsets[f] + codes[f]]`, or zeros for a dropped row.

    The sum is compensated, so the result is accurate even if it is tiny relative to the effects.
    """
    workspace, out = packing.make_workspace(LANES), np.empty((len(rows) + STRIP_WIDTH, LANES))
    for segments, start, stop in spans:
        part = out[start - rows.start :]
        _subtract_effects(segments, start, stop, codes, offsets, shift, effects, workspace, part)
    return out[: len(rows)]


@helper
def _subtract_dd(high: Floats, low: Floats, term: Floats) -> tuple[Floats, Floats]:
    difference = high - term
    rounded = high - difference
    return difference, low + ((high - (difference + rounded)) + (rounded - term))


@kernel
def _subtract_effects(
    segments: jit.Ints2,
    start: int,
    stop: int,
    codes: Codes2,
    offsets: jit.Ints1,
    shift: jit.Floats1,
    effects: jit.Floats2,
    workspace: jit.Out2,
    out: jit.Out2,
) -> None:
    block, centre, last = align_block(workspace), load(shift, 0), codes.shape[1] - 1
    for first in range(start, stop, BLOCK_ROWS):
        rows = out[first - start :]
        for i in range(_read_rows(segments, first, stop, block, rows)):
            row, ahead = np.uintp(first + i), np.uintp(min(first + i + PREFETCH_ROWS, last))
            if codes[0, row] < 0:
                store(rows, (i, 0), broadcast(0.0))
                continue
            high, low = _subtract_dd(load(rows, (i, 0)), broadcast(0.0), centre)
            for f in range(len(codes)):
                prefetch(effects.ctypes.data + 8 * LANES * (offsets[f] + codes[f, ahead]))
                high, low = _subtract_dd(high, low, load(effects, (offsets[f] + codes[f, row], 0)))
            store(rows, (i, 0), high + low)


def dot_lanes(a: Floats, b: Floats) -> Floats:
    """Return the sum over levels of `a · b`, both indexed [group, level, lane]."""
    out = np.empty((len(a), LANES))
    for group in range(len(a)):
        _dot_lanes(a[group], b[group], group, out)
    return out


@kernel
def _dot_lanes(a: jit.Floats2, b: jit.Floats2, group: int, out: jit.Out2) -> None:
    total = broadcast(0.0)
    for level in range(len(a)):
        total = muladd(load(a, (level, 0)), load(b, (level, 0)), total)
    store(out, (group, 0), total)


def add_multiple(a: Floats, factors: Floats, b: Floats, out: Floats) -> None:
    """Set `out` to `a + factors · b`, with a factor for each group and lane."""
    for group in range(len(a)):
        _add_multiple(a[group], factors[group], b[group], out[group])


@kernel
def _add_multiple(a: jit.Floats2, factors: jit.Floats1, b: jit.Floats2, out: jit.Out2) -> None:
    factor = load(factors, 0)
    for level in range(len(a)):
        store(out, (level, 0), muladd(factor, load(b, (level, 0)), load(a, (level, 0))))


@kernel
def scale_levels(factors: jit.Floats1, a: jit.Floats2, out: jit.Out2) -> None:
    """Set each level's vector in `out` to that in `a` times its factor."""
    for level in range(len(a)):
        store(out, (level, 0), load(a, (level, 0)) * factors[level])
