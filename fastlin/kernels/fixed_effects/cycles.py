"""Finds the effects that change no fitted value, by exact arithmetic modulo `PRIME`.

The levels of two factors are the nodes of a graph, and the rows are its edges. Given effects for
the other factors, a spanning forest determines the nodes' effects that make each of its rows sum to
zero. Every other row closes a cycle, and is a linear constraint on the other factors' effects.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from numba import types

from fastlin.kernels.fixed_effects.effects import (
    PREFETCH_ROWS,
    Codes,
    Codes1,
    Codes2,
    OutCodes2,
    split_calls,
)
from fastlin.kernels.runtime import jit
from fastlin.kernels.runtime.jit import Floats, Ints, as_int64, helper, kernel
from fastlin.kernels.runtime.simd import prefetch

PRIME = 2**31 - 1  # A product of two residues fits in int64, and so does a sum along any path.
_MAX_THRESHOLD = 2**16 - 1
_Thresholds = Annotated[np.ndarray, types.uint16[::1]]


def sample_rows(codes: Codes, n_levels: int, levels: Ints, rates: Floats, seed: int) -> Ints:
    """Return the indices of a random sample of the rows of `levels`, at each level's rate."""
    stride = max(int(1 / rates.max(initial=1 / len(codes))), 1)
    thresholds, samples = np.zeros(n_levels + 1, np.uint16), []
    thresholds[levels + 1] = np.ceil(np.minimum(rates * stride, 1) * _MAX_THRESHOLD)
    for rows in split_calls(len(codes)):
        out = np.empty((rows.stop - rows.start) // stride + 1, np.int64)
        count = _sample_rows(codes[rows], thresholds, stride, seed, out)
        samples.append(rows.start + out[:count])
    return np.concatenate(samples)


@kernel
def _sample_rows(
    codes: Codes1, thresholds: _Thresholds, stride: int, state: int, out: jit.OutInts1
) -> int:
    """Consider one random row in each `stride` rows."""
    count = 0
    for start in range(0, len(codes), stride):
        row = start
        if stride > 1:
            state = _advance_state(state)
            row = min(start + (state >> 32) % stride, len(codes) - 1)
        threshold = thresholds[np.uintp(codes[np.uintp(row)] + 1)]
        if threshold:
            state = _advance_state(state)
            out[count] = row
            count += (state >> 32) % _MAX_THRESHOLD < threshold
    return count


@helper
def _advance_state(state: int) -> int:
    return state * 6364136223846793005 + 1442695040888963407  # Knuth's MMIX generator.


def constrain_basis(
    levels: Ints, n_nodes: int, basis: Ints, min_size: int, max_work: int
) -> tuple[Ints, int]:
    """Return a basis of the combinations of `basis` that satisfy some rows, and the work left.

    Each row of `levels` has two nodes, and then indices of rows of `basis`. The scan stops early
    when `min_size` columns are left, or when the work left, in elements read, is negative.
    """
    size = basis.shape[1]
    combinations = np.vstack([np.eye(size, dtype=np.int64), basis])
    nodes, workspace = _make_forest(n_nodes, size), np.empty((2, size), np.int64)
    work = _constrain_basis(levels, basis, min_size, max_work, nodes, workspace, combinations)
    return combinations[size:].compress(combinations.diagonal(), axis=1), work


@kernel
def _constrain_basis(
    levels: jit.Ints2,
    basis: jit.Ints2,
    min_size: int,
    work: int,
    nodes: jit.OutInts2,
    workspace: jit.OutInts2,
    combinations: jit.OutInts2,
) -> int:
    cycle, size = workspace[0], basis.shape[1]
    for row in levels:
        for j in range(len(cycle)):
            cycle[j] = 0
        for level in row[2:]:
            for j in range(len(cycle)):
                cycle[j] += basis[level, j]
        work -= len(cycle)
        if _add_edge(nodes, row[0], row[1], cycle):
            is_independent, cost = _eliminate(cycle, workspace[1], combinations)
            size, work = size - is_independent, work - cost
        if size == min_size or work < 0:
            break
    return work


def is_null_vector(
    codes: Codes, factors: Ints, sizes: Sequence[int], offsets: Ints, effects: Ints
) -> bool:
    """Return whether the first two `factors` can cancel the others' `effects` in every row.

    `offsets` has the index in `effects` of each other factor's first level.
    """
    partners, nodes = np.full((sizes[0], 2), -1, np.int32), _make_forest(sizes[1], 1)
    arguments = factors, offsets, effects, partners, nodes, np.empty(1, np.int64)
    calls = split_calls(codes.shape[1])
    return all(_is_null_vector(codes, rows.start, rows.stop, *arguments) for rows in calls)


@kernel
def _is_null_vector(
    codes: Codes2,
    start: int,
    stop: int,
    factors: jit.Ints1,
    offsets: jit.Ints1,
    effects: jit.Ints1,
    partners: OutCodes2,
    nodes: jit.OutInts2,
    cycle: jit.OutInts1,
) -> bool:
    """Only `minor` has nodes. `partners` has the node and sum of each major level's first row."""
    major, minor, third = codes[factors[0]], codes[factors[1]], codes[factors[2]]
    for row in range(np.uintp(start), np.uintp(stop)):
        ahead = np.uintp(min(as_int64(row) + PREFETCH_ROWS, stop - 1))
        prefetch(partners.ctypes.data + 8 * major[ahead])
        prefetch(nodes.ctypes.data + 16 * minor[ahead])
        if major[row] < 0:
            continue
        level, node = np.uintp(major[row]), np.uintp(minor[row])
        total = effects[np.uintp(third[row])]
        for f in range(1, len(offsets)):
            total += effects[np.uintp(offsets[f] + codes[np.uintp(factors[f + 2]), row])]
        if partners[level, 0] < 0:
            partners[level, 0], partners[level, 1] = node, total % PRIME
            continue
        partner, total = np.uintp(partners[level, 0]), total - partners[level, 1]
        if nodes[node, 0] == nodes[partner, 0]:  # The common case, with no path to follow.
            cycle[0] = total + nodes[node, 1] - nodes[partner, 1]
        else:
            cycle[0] = total
            if not _add_edge(nodes, node, partner, cycle):
                continue
        if cycle[0] % PRIME:
            return False
    return True


def _make_forest(n_nodes: int, size: int) -> Ints:
    """Return a row for each node: its parent, and then `size` effects minus those of its parent."""
    nodes = np.zeros((n_nodes, 1 + size), np.int64)
    nodes[:, 0] = np.arange(n_nodes)
    return nodes


@helper
def _add_edge(nodes: Ints, node: Any, other: Any, cycle: Ints) -> bool:
    """Require `cycle + node's effects - other's effects` to be zero, by joining their trees.

    If they are in one tree already, write that sum to `cycle`, and return True.
    """
    root, other_root = _add_path(nodes, node, 1, cycle), _add_path(nodes, other, -1, cycle)
    if root != other_root:
        nodes[root, 0] = other_root
        for j in range(len(cycle)):
            nodes[root, j + 1] = -cycle[j]
    return root == other_root


@helper
def _add_path(nodes: Ints, start: int, sign: int, cycle: Ints) -> Any:
    """Add a node's effects, minus its root's, to `cycle`. Halve its path, and return the root."""
    node = np.uintp(start)
    while np.uintp(nodes[node, 0]) != node:
        parent = np.uintp(nodes[node, 0])
        for j in range(len(cycle)):
            nodes[node, j + 1] += nodes[parent, j + 1]
            cycle[j] += sign * nodes[node, j + 1]
        nodes[node, 0] = nodes[parent, 0]
        node = np.uintp(nodes[node, 0])
    return node


@helper
def _eliminate(cycle: Ints, violations: Ints, combinations: Ints) -> tuple[bool, int]:
    """Zero one column that violates `cycle`, if any does, and make the others satisfy it."""
    size, work, pivot = len(cycle), 0, -1
    for j in range(size):
        violations[j] = 0
    for i in range(size):
        if cycle[i]:
            work += size
            _add_multiple(cycle[i] % PRIME, combinations[i], violations)
    for j in range(size):
        pivot = j if violations[j] else pivot
    if pivot < 0:
        return False, work
    inverse, power = 1, violations[pivot]
    for bit in range(31):  # By Fermat's little theorem.
        inverse = inverse * power % PRIME if (PRIME - 2) >> bit & 1 else inverse
        power = power * power % PRIME
    for i in range(len(combinations)):
        if combinations[i, pivot]:
            work += size
            _add_multiple(-combinations[i, pivot] * inverse % PRIME, violations, combinations[i])
    return True, work


@helper
def _add_multiple(factor: int, values: Ints, out: Ints) -> None:
    for j in range(len(out)):
        if values[j]:
            out[j] = (out[j] + factor * values[j]) % PRIME
