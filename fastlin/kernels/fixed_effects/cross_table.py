"""`CrossTable`: the sparse contingency table of the pivot factor against the other factors.

The levels of the other factors, numbered consecutively, are the unknowns of the Schur complement
(see `fixed_effects.solver`). An entry is the total weight of rows with the same level in every
factor. A pivot level's star is the set of one factor's unknowns that occur in its entries.
"""

from typing import Any

import numpy as np

from fastlin.kernels.fixed_effects.effects import (
    PREFETCH_ROWS,
    Codes,
    Codes2,
    OutCodes1,
    OutCodes2,
    split_calls,
)
from fastlin.kernels.fixed_effects.laplacian import Edges, sample_tree
from fastlin.kernels.runtime import jit
from fastlin.kernels.runtime.jit import Floats, Ints, helper, kernel
from fastlin.kernels.runtime.simd import LANES, broadcast, load, muladd, prefetch, store

NO_SUMS = np.empty((0, LANES))
# The largest star that is replaced by an exact clique. If the first limit gives more edges than
# there are entries, the second is used, which never does.
_MAX_CLIQUE_SIZES = 16, 3


class CrossTable:
    """The entries, sorted by the pivot's level."""

    def __init__(
        self, codes: Codes, weights: Floats, factors: Ints, offsets: Ints, counts: Floats
    ) -> None:
        """Take the factors (pivot first), the others' offsets, and the pivot's row counts."""
        self.offsets, self.starts = offsets, np.zeros(len(counts) + 1, np.int64)
        np.cumsum(counts[:-1], out=self.starts[2:], dtype=np.int64)
        self.n_rows = n_rows = int(self.starts[-1] + counts[-1])
        unknowns, totals = np.empty((n_rows, len(factors) - 1), np.int32), np.empty(n_rows)
        for rows in split_calls(codes.shape[1]):
            _sort_by_pivot(
                codes, weights, rows.start, rows.stop, factors, offsets,
                self.starts[1:], unknowns, totals,
            )  # fmt: skip
        latest = np.full(offsets[1], -1)
        n_entries = _merge_duplicates(self.starts, unknowns, totals, len(weights) > 0, latest)
        self.unknowns, self.weights = unknowns[:n_entries], totals[:n_entries]

    def sweep_levels(self, levels: range, sums: Floats, effects: Floats, out: Floats) -> None:
        """Solve for the pivot's `levels`, given the other effects. Sum fitted values by unknown.

        Each level's weighted `sums` are replaced by its effect. With `NO_SUMS` they are zeros, and
        the Schur complement times `effects` is added to `out`.
        """
        start, stop = levels.start, levels.stop
        _sweep_levels(self.starts, self.unknowns, self.weights, start, stop, sums, effects, out)

    def compute_diagonal(self, factor: int) -> Floats:
        """Return the Schur complement's diagonal, for the levels of one of the other factors."""
        first, stop = self.offsets[factor : factor + 2]
        (totals, diagonal), star = np.zeros((2, stop)), np.empty(stop + 1, np.int32)
        _sum_diagonal(self.starts, self.unknowns, self.weights, factor, totals, star, diagonal)
        return diagonal[first:]

    def build_graph(self, factor: int) -> Edges:
        """Return the graph whose Laplacian is one factor's block of the Schur complement.

        Each pivot level adds a clique on its star. Where that would give more edges than there are
        entries, random trees give the same Laplacian in expectation.
        """
        from scipy.sparse import csr_array

        first, stop = self.offsets[factor : factor + 2]
        codes, floats = np.zeros((2, stop + 1), np.int32), np.zeros((3, stop + 1))
        ends, weights = np.empty((len(self.weights), 2), np.int32), np.empty(len(self.weights))
        for max_size in _MAX_CLIQUE_SIZES:
            starts, members = np.zeros(len(ends) + 1, np.int64), np.empty(ends.size, np.int64)
            scales = np.empty(ends.size)
            n_stars = _list_stars(
                self.starts, self.unknowns, self.weights, factor, max_size,
                codes, floats, starts, members, scales,
            )  # fmt: skip
            size, starts = starts[n_stars], starts[: n_stars + 1]
            csc = csr_array((scales[:size], members[:size], starts), (n_stars, stop)).tocsc()
            count = _join_stars(
                starts, members, scales, csc.indptr.astype(np.int64),
                csc.indices.astype(np.int64, copy=False), csc.data,
                np.zeros(stop), codes[0], ends, weights,
            )  # fmt: skip
            if count >= 0:
                break
        ends[:count] -= first
        return Edges(ends[:count], weights[:count])


@kernel
def _sort_by_pivot(
    codes: Codes2,
    weights: jit.Floats1,
    start: int,
    stop: int,
    factors: jit.Ints1,
    offsets: jit.Ints1,
    cursors: jit.OutInts1,
    unknowns: OutCodes2,
    totals: jit.Out1,
) -> None:
    pivot = codes[factors[0]]
    for row in range(start, stop):
        prefetch(cursors.ctypes.data + 8 * pivot[min(row + 2 * PREFETCH_ROWS, stop - 1)])
        upcoming = cursors[max(pivot[min(row + PREFETCH_ROWS, stop - 1)], 0)]
        prefetch(unknowns.ctypes.data + unknowns.strides[0] * upcoming)
        if pivot[row] >= 0:
            index = np.uintp(cursors[pivot[row]])
            cursors[pivot[row]] += 1
            for f in range(unknowns.shape[1]):
                unknowns[index, f] = offsets[f] + codes[np.uintp(factors[f + 1]), np.uintp(row)]
            if len(weights):
                prefetch(totals.ctypes.data + 8 * upcoming)
                totals[index] = weights[row]


@helper
def _peek_unknown(unknowns: Codes, entry: int, factor: int) -> int:
    """Return the unknown of a later entry, so that its memory can be prefetched."""
    index: Any = np.int64(entry) + PREFETCH_ROWS
    return unknowns[np.uintp(min(index, len(unknowns) - 1))][np.uintp(factor)]


@kernel
def _merge_duplicates(
    starts: jit.OutInts1,
    unknowns: OutCodes2,
    weights: jit.Out1,
    is_weighted: bool,
    latest: jit.OutInts1,
) -> int:
    """Merge each row into the latest entry with its first unknown, if their others are equal."""
    n_entries = start = 0
    for level in range(len(starts) - 1):
        first, stop = n_entries, starts[level + 1]
        for row in range(np.uintp(start), np.uintp(stop)):
            prefetch(latest.ctypes.data + 8 * _peek_unknown(unknowns, row, 0))
            unknown, weight = np.uintp(unknowns[row, 0]), weights[row] if is_weighted else 1.0
            entry = latest[unknown]
            is_same = entry >= first
            for f in range(1, unknowns.shape[1]):
                is_same &= unknowns[np.uintp(max(entry, first)), f] == unknowns[row, f]
            if is_same:
                weights[np.uintp(entry)] += weight
                continue
            for f in range(unknowns.shape[1]):
                unknowns[np.uintp(n_entries), f] = unknowns[row, f]
            weights[np.uintp(n_entries)], latest[unknown] = weight, n_entries
            n_entries += 1
        start, starts[level + 1] = stop, n_entries
    return n_entries


@helper
def _sum_effects(unknowns: Codes, entry: int, effects: Floats) -> Floats:
    total = load(effects, (unknowns[entry, 0], 0))
    for f in range(1, unknowns.shape[1]):
        total += load(effects, (unknowns[entry, f], 0))
    return total


@kernel
def _sweep_levels(
    starts: jit.Ints1,
    unknowns: Codes2,
    weights: jit.Floats1,
    start: int,
    stop: int,
    sums: jit.Out2,
    effects: jit.Floats2,
    out: jit.Out2,
) -> None:
    for level in range(start, stop):
        first, end = np.uintp(starts[level]), np.uintp(starts[level + 1])
        if end - first < (1 if len(sums) else 2):  # A single entry adds zero to the product.
            continue
        total, weight = load(sums, (level, 0)) if len(sums) else broadcast(0.0), 0.0
        for entry in range(first, end):
            upcoming = 8 * LANES * _peek_unknown(unknowns, entry, 0)
            prefetch(effects.ctypes.data + upcoming)
            prefetch(out.ctypes.data + upcoming)
            total = muladd(-weights[entry], _sum_effects(unknowns, entry, effects), total)
            weight += weights[entry]
        effect = total * (1 / weight)
        if len(sums):
            store(sums, (level, 0), effect)
        for entry in range(first, end):
            fitted = (effect + _sum_effects(unknowns, entry, effects)) * weights[entry]
            for f in range(unknowns.shape[1]):
                index = unknowns[entry, f], 0
                store(out, index, load(out, index) + fitted)


@helper
def _gather_star(
    starts: Ints, unknowns: Codes, weights: Floats, level: int, f: int, totals: Floats, star: Codes
) -> tuple[int, float]:
    """List a level's star in factor f, and sum its weights. Return its size and total weight."""
    size, total = 0, 0.0
    for entry in range(np.uintp(starts[level]), np.uintp(starts[level + 1])):
        prefetch(totals.ctypes.data + 8 * _peek_unknown(unknowns, entry, f))
        unknown = np.uintp(unknowns[entry, np.uintp(f)])
        star[np.uintp(size)] = unknown
        size += totals[unknown] == 0
        totals[unknown] += weights[entry]
        total += weights[entry]
    return size, total


@kernel
def _sum_diagonal(
    starts: jit.Ints1,
    unknowns: Codes2,
    weights: jit.Floats1,
    factor: int,
    totals: jit.Out1,
    star: OutCodes1,
    diagonal: jit.Out1,
) -> None:
    for level in range(len(starts) - 1):
        size, total = _gather_star(starts, unknowns, weights, level, factor, totals, star)
        inverse = 1 / total
        for i in range(size):
            unknown = np.uintp(star[i])
            diagonal[unknown] += totals[unknown] * ((total - totals[unknown]) * inverse)
            totals[unknown] = 0


@kernel
def _list_stars(
    starts: jit.Ints1,
    unknowns: Codes2,
    weights: jit.Floats1,
    factor: int,
    max_size: int,
    codes: OutCodes2,
    floats: jit.Out2,
    star_starts: jit.OutInts1,
    members: jit.OutInts1,
    scales: jit.Out1,
) -> int:
    """List the stars and return their count. An edge's weight is the product of two `scales`."""
    star, partners = codes[0], codes[1]
    totals, star_weights, tree_weights = floats[0], floats[1], floats[2]
    count = end = 0
    for level in range(len(starts) - 1):
        size, total = _gather_star(starts, unknowns, weights, level, factor, totals, star)
        for i in range(size):
            star_weights[i], totals[star[i]] = totals[star[i]], 0
        if size > max_size:
            sample_tree(size, star, star_weights, tree_weights, partners)
            for i in range(size - 1):
                members[end], members[end + 1] = star[i], star[partners[i]]
                scales[end] = scales[end + 1] = np.sqrt(tree_weights[i])
                count, end = count + 1, end + 2
                star_starts[count] = end
        elif size > 1:
            scale = 1 / np.sqrt(total)
            for i in range(size):
                members[end + i], scales[end + i] = star[i], star_weights[i] * scale
            count, end = count + 1, end + size
            star_starts[count] = end
    return count


@kernel
def _join_stars(
    star_starts: jit.Ints1,
    members: jit.Ints1,
    scales: jit.Floats1,
    csc_starts: jit.Ints1,
    stars: jit.Ints1,
    csc_scales: jit.Floats1,
    totals: jit.Out1,
    neighbours: OutCodes1,
    ends: OutCodes2,
    weights: jit.Out1,
) -> int:
    """Write the edges of each star's clique. Return their count, or -1 if `ends` is full."""
    count = 0
    for unknown in range(len(totals)):
        size = 0
        for k in range(np.uintp(csc_starts[unknown]), np.uintp(csc_starts[unknown + 1])):
            star, scale = stars[k], csc_scales[k]
            for member in range(np.uintp(star_starts[star]), np.uintp(star_starts[star + 1])):
                other, weight = np.uintp(members[member]), scale * scales[member]
                neighbours[np.uintp(size)] = other
                size += totals[other] == 0 and weight > 0
                totals[other] += weight
        for other in neighbours[:size]:
            if other > unknown:
                if count == len(weights):
                    return -1
                ends[count, 0], ends[count, 1], weights[count] = unknown, other, totals[other]
                count += 1
            totals[other] = 0
    return count
