"""Approximate Cholesky factors of graph Laplacians (Kyng and Sachdeva, 2016).

Vertices are eliminated in minimum-degree order. Eliminating one replaces its star, with weights wᵢ,
by a clique on its neighbours, with weights wᵢwⱼ / Σw. Where that would add many edges, a random
tree with the same expected Laplacian replaces the clique. So the factor is exact for chains and
trees, and the fill-in is bounded on any graph.
"""

from typing import Any, NamedTuple

import numpy as np

from fastlin.kernels.fixed_effects.effects import Codes, Codes1, Codes2, OutCodes1, OutCodes2
from fastlin.kernels.runtime.jit import Floats, Floats1, Ints1, Out1, Out2, OutInts1, helper, kernel
from fastlin.kernels.runtime.simd import load, muladd, store

_NONE = -1
_MAX_CALL_ENTRIES = 1 << 20  # Factor entries per kernel call, which bounds the delay of Ctrl-C.
_MULTIPLIER, _INCREMENT = 6364136223846793005, 1442695040888963407  # Knuth's generator for MMIX.
_RANDOM_BITS = 31
_MAX_CLIQUE = 24  # Vertices in an exact clique. The cost grows as their square.
_MAX_FILL = 3  # Edges that a clique may add, for each edge that is eliminated.
_MAX_SEARCH_DEGREE = 64  # Vertices of higher degree are not searched for clique edges.
# The core is the subgraph left once every degree exceeds this. It is costly to eliminate,
# and usually so well connected that its diagonal is a good enough preconditioner.
_CORE_DEGREE = 24
# Capacity for added edges, relative to the graph's edge count. Once full, only trees are used.
_MAX_ADDED_EDGE_RATIO = 2

# The columns of `vertices`: its first half-edge, its degree, and its neighbours in the queue.
_HEAD, _DEGREE, _BEFORE, _AFTER = range(4)
# The columns of `halves`. Edge e is the halves 2e and 2e + 1, one in the list of each end.
_TARGET, _NEXT = range(2)


class Edges(NamedTuple):
    """A graph, in which a pair of vertices may have several edges."""

    ends: Codes
    """Indexed [edge, end]."""
    weights: Floats


class ApproximateCholesky:
    """`L ≈ F D Fᵀ`, with the last vertex of each connected set fixed at zero."""

    def __init__(self, edges: Edges, n_vertices: int, max_core: float = np.inf) -> None:
        """Factor the graph. If its core has over `max_core` edges, use only the core's diagonal."""
        n, n_edges = n_vertices, np.array([count := len(edges.weights)])
        weights = np.empty((1 + _MAX_ADDED_EDGE_RATIO) * count)
        halves = np.empty((2 * len(weights), 2), np.int32)
        weights[:count], halves[: 2 * count, _TARGET] = edges.weights, edges.ends.ravel()
        vertices, queues = np.full((n, 4), _NONE, np.int32), np.full(n + 1, _NONE, np.int32)
        _build_adjacency(halves[: 2 * count], vertices, queues)
        self._order, self._starts = np.empty(n, np.int32), np.zeros(n + 1, np.int64)
        self._inv_pivots = np.empty(n)
        codes, floats = np.full((3, n + 1), _NONE, np.int32), np.empty((2, n))
        clique = np.empty((_MAX_CLIQUE, _MAX_CLIQUE), np.int32)
        n_done, parts = 0, [(np.empty(0, np.int32), np.empty(0))]
        max_degree = _CORE_DEGREE
        while n_done < n:
            if max_degree < n and (queues[: max_degree + 1] == _NONE).all():
                degrees = vertices[:, _DEGREE]
                if degrees.sum() - degrees[self._order[:n_done]].sum() > 2 * max_core:
                    break
                max_degree = n
            rows = np.empty(n + _MAX_CALL_ENTRIES, np.int32)
            ratios = np.empty(len(rows))
            first = self._starts[n_done]
            n_done = _eliminate_vertices(
                halves, weights, n_edges, vertices, queues, codes, floats, clique,
                max_degree, n_done, self._order, self._starts, self._inv_pivots, rows, ratios,
            )  # fmt: skip
            size = self._starts[n_done] - first
            parts.append((rows[:size], ratios[:size]))
        self._rows, self._ratios = map(np.concatenate, zip(*parts, strict=True))
        self.is_complete = n_done == n
        if not self.is_complete:
            self._starts[n_done:] = self._starts[n_done]
            rest = self._order[n_done:], self._inv_pivots[n_done:]
            _invert_core_diagonal(halves, weights, vertices, queues, *rest)

    def solve(self, values: Floats) -> None:
        """Replace right-hand sides, a vector for each vertex, by the solutions."""
        _substitute(self._order, self._starts, self._inv_pivots, self._rows, self._ratios, values)


@helper
def sample_tree(size: int, items: Codes, weights: Floats, sums: Floats, partners: Codes) -> None:
    """Replace a star by a tree.

    The items are sorted by weight. Each but the last then gets an edge to a later one, drawn in
    proportion to weight: `partners` holds its index, and `sums` the edge's weight.
    """
    stride = 1
    while 9 * stride < size:
        stride = 3 * stride + 1
    while stride:  # Shell's sort.
        for i in range(stride, size):
            item, weight, j = items[i], weights[i], i
            while j >= stride and weights[j - stride] > weight:
                items[j], weights[j] = items[j - stride], weights[j - stride]
                j -= stride
            items[j], weights[j] = item, weight
        stride //= 3
    total = 0.0
    for i in range(size - 1, -1, -1):
        total += weights[i]
        sums[i] = total
    state = np.int64(partners[-1])  # The last entry of `partners` holds the random seed.
    for i in range(size - 1):
        state = state * _MULTIPLIER + _INCREMENT
        sample = ((state >> 32) & ((1 << _RANDOM_BITS) - 1)) * (sums[i + 1] / (1 << _RANDOM_BITS))
        index, n_left = i + 1, size - i - 1
        while n_left > 1:
            half = n_left >> 1
            index += half * (sums[np.uintp(index + half)] > sample)
            n_left -= half
        partners[i], sums[i] = index, weights[i] * (sums[i + 1] / total)
    partners[-1] += 1


@helper
def _push_vertex(vertices: Codes, queues: Codes, vertex: Any) -> int:
    """Put a vertex first in the queue for its degree, and return that queue."""
    queue = min(vertices[vertex, _DEGREE], len(queues) - 1)
    after = queues[queue]
    vertices[vertex, _BEFORE], vertices[vertex, _AFTER], queues[queue] = _NONE, after, vertex
    if after != _NONE:
        vertices[after, _BEFORE] = vertex
    return queue


@helper
def _remove_vertex(vertices: Codes, queues: Codes, vertex: int) -> None:
    before, after = vertices[vertex, _BEFORE], vertices[vertex, _AFTER]
    if before == _NONE:
        queues[min(vertices[vertex, _DEGREE], len(queues) - 1)] = after
    else:
        vertices[before, _AFTER] = after
    if after != _NONE:
        vertices[after, _BEFORE] = before


@helper
def _attach_half(halves: Codes, vertices: Codes, half: Any, owner: int) -> None:
    halves[half, _NEXT], vertices[owner, _HEAD] = vertices[owner, _HEAD], half
    vertices[owner, _DEGREE] += 1


@kernel
def _build_adjacency(halves: OutCodes2, vertices: OutCodes2, queues: OutCodes1) -> None:
    for vertex in range(len(vertices)):
        vertices[vertex, _DEGREE] = 0
    for half in range(len(halves)):
        _attach_half(halves, vertices, half, halves[half ^ 1, _TARGET])
    for vertex in range(len(vertices)):
        _push_vertex(vertices, queues, np.int32(vertex))


@helper
def _find_clique(halves: Codes, vertices: Codes, indices: Codes, star: Codes, clique: Codes) -> int:
    """Set `clique[i, j]`, j < i, to any edge between neighbours i and j. Count absent edges."""
    n_absent = 0
    for i in range(len(star)):
        for j in range(i):
            clique[i, j] = _NONE
        owner = np.uintp(halves[star[i], _TARGET])
        should_search = i > 0 and vertices[owner, _DEGREE] <= _MAX_SEARCH_DEGREE
        half = vertices[owner, _HEAD] if should_search else _NONE
        before, n_absent = _NONE, n_absent + i
        while half != _NONE:
            other, after = halves[np.uintp(half), _TARGET], halves[np.uintp(half), _NEXT]
            if other != _NONE:
                before, j = half, indices[np.uintp(other)]
                if 0 <= j < i:
                    n_absent -= clique[i, j] == _NONE
                    clique[i, j] = half >> 1
            elif before == _NONE:  # Unlink deleted edges, or searches would slow down.
                vertices[owner, _HEAD] = after
            else:
                halves[np.uintp(before), _NEXT] = after
            half = after
    return n_absent


@kernel
def _eliminate_vertices(
    halves: OutCodes2,
    weights: Out1,
    n_edges: OutInts1,
    vertices: OutCodes2,
    queues: OutCodes1,
    codes: OutCodes2,
    floats: Out2,
    clique: OutCodes2,
    max_degree: int,
    n_done: int,
    order: OutCodes1,
    starts: OutInts1,
    inverse_pivots: Out1,
    rows: OutCodes1,
    ratios: Out1,
) -> int:
    """Eliminate vertices until `rows` is full, and return the total eliminated.

    A deleted half-edge has the target `_NONE`. A tree's edges reuse the star's storage.
    """
    indices, star, partners = codes[0], codes[1], codes[2]
    star_weights, tree_weights = floats[0], floats[1]
    min_degree = n_entries = 0
    while n_done < len(order) and n_entries + len(order) <= len(rows):
        while queues[min_degree] == _NONE:
            min_degree += 1
        if min_degree > max_degree:
            break
        vertex, size, total = queues[min_degree], 0, 0.0
        _remove_vertex(vertices, queues, vertex)
        half = vertices[vertex, _HEAD]
        while half != _NONE:
            other = halves[half, _TARGET]
            if other != _NONE:
                if indices[other] == _NONE:
                    _remove_vertex(vertices, queues, other)
                    indices[other], star[size], star_weights[size] = size, half, weights[half >> 1]
                    size += 1
                else:
                    star_weights[indices[other]] += weights[half >> 1]
                    halves[half ^ 1, _TARGET] = _NONE
                vertices[other, _DEGREE] -= 1
                total += weights[half >> 1]
            half = halves[half, _NEXT]

        max_fill = min(_MAX_FILL * size, len(weights) - n_edges[0])
        is_small = 2 < size <= _MAX_CLIQUE
        if is_small and _find_clique(halves, vertices, indices, star[:size], clique) <= max_fill:
            for i in range(size):
                other, ratio = halves[star[i], _TARGET], star_weights[i] / total
                halves[star[i] ^ 1, _TARGET] = _NONE
                for j in range(i):
                    edge = np.int64(clique[i, j])
                    if edge == _NONE:
                        edge, partner = n_edges[0], halves[star[j], _TARGET]
                        n_edges[0], weights[edge] = edge + 1, 0
                        halves[2 * edge, _TARGET], halves[2 * edge + 1, _TARGET] = partner, other
                        _attach_half(halves, vertices, 2 * edge, other)
                        _attach_half(halves, vertices, 2 * edge + 1, partner)
                    weights[np.uintp(edge)] += ratio * star_weights[j]
        elif size:
            sample_tree(size, star, star_weights, tree_weights, partners)
            halves[star[size - 1] ^ 1, _TARGET] = _NONE
            for i in range(size - 1):
                reused, partner = np.int64(star[i]), halves[star[partners[i]], _TARGET]
                halves[reused ^ 1, _TARGET], weights[reused >> 1] = partner, tree_weights[i]
                _attach_half(halves, vertices, reused, partner)
                vertices[halves[reused, _TARGET], _DEGREE] += 1

        for i in range(size):
            other = halves[star[i], _TARGET]
            rows[n_entries + i], ratios[n_entries + i] = other, star_weights[i] / total
            indices[other] = _NONE
            min_degree = min(min_degree, _push_vertex(vertices, queues, other))
        order[n_done], inverse_pivots[n_done] = vertex, 1 / total if size else 0.0
        starts[n_done + 1] = starts[n_done] + size
        n_entries += size
        n_done += 1
    return n_done


@kernel
def _invert_core_diagonal(
    halves: Codes2,
    weights: Floats1,
    vertices: Codes2,
    queues: Codes1,
    order: OutCodes1,
    inverse_pivots: Out1,
) -> None:
    count = 0
    for vertex in queues:
        while vertex != _NONE:
            half, total = vertices[vertex, _HEAD], 0.0
            while half != _NONE:
                total += weights[half >> 1] if halves[half, _TARGET] != _NONE else 0.0
                half = halves[half, _NEXT]
            order[count], inverse_pivots[count] = vertex, 1 / total
            count, vertex = count + 1, vertices[vertex, _AFTER]


@kernel
def _substitute(
    order: Codes1,
    starts: Ints1,
    inverse_pivots: Floats1,
    rows: Codes1,
    ratios: Floats1,
    values: Out2,
) -> None:
    for k in range(len(order)):
        value = load(values, (order[k], 0))
        for entry in range(np.uintp(starts[k]), np.uintp(starts[k + 1])):
            index = rows[entry], 0
            store(values, index, muladd(ratios[entry], value, load(values, index)))
    for k in range(len(order) - 1, -1, -1):
        value = load(values, (order[k], 0)) * inverse_pivots[k]
        for entry in range(np.uintp(starts[k]), np.uintp(starts[k + 1])):
            value = muladd(ratios[entry], load(values, (rows[entry], 0)), value)
        store(values, (order[k], 0), value)
