"""Counts the redundant effects that involve three factors or more, as in worker + year + age.

Candidates are effects of the smaller factors that the two largest may be able to cancel. A sample
of the rows eliminates most of them, and usually all. If some are left, one scan of all rows tests a
random combination. If that fails, a larger sample follows.
"""

from collections.abc import Sequence

import numpy as np

from fastlin.kernels.fixed_effects.cycles import PRIME, constrain_basis, is_null_vector, sample_rows
from fastlin.kernels.fixed_effects.effects import Codes
from fastlin.kernels.runtime.jit import Floats, Ints

# The limits on work, in elements read. A large table's keeps the count to a small fraction of the
# fit. A small table's takes up to about 0.1 s: there, each degree of freedom matters more.
_MAX_SMALL_ROWS, _MAX_SMALL_WORK = 100_000, 100_000_000
_MIN_LARGE_WORK, _MAX_WORK_PER_ROW = 4_000_000, 4
_WORK_PER_SAMPLED_ROW, _WORK_PER_STORED_ELEMENT = 40, 8  # The second also limits the memory.
_SAMPLE_GROWTH = 8
_MIN_SEEDS_PER_LEVEL, _LEVELS_PER_SEED, _ROWS_PER_SEED = 2, 256, 16


def count_null_vectors(
    codes: Codes,
    counts: Sequence[Floats],
    factors: Sequence[int],
    is_candidate: np.ndarray,
    min_count: int,
) -> int | None:
    """Return the dimension of the effects that the first two `factors` cancel, or None if costly.

    `is_candidate` marks which of the other factors' levels may have nonzero effects. The result is
    known to be at least `min_count`.
    """
    n_rows, size = codes.shape[1], int(is_candidate.sum())
    work = max(_MIN_LARGE_WORK, _MAX_WORK_PER_ROW * n_rows)
    work = max(work, _MAX_SMALL_WORK) if n_rows < _MAX_SMALL_ROWS else work
    if size == min_count:
        return size
    if _WORK_PER_STORED_ELEMENT * 3 * size * len(is_candidate) > work:  # Three such matrices.
        return None
    basis = np.equal.outer(np.arange(len(is_candidate)), np.flatnonzero(is_candidate)).astype(int)
    sizes = [len(counts[f]) for f in factors]
    offsets, rng = np.cumsum([0, *sizes[2:-1]]), np.random.default_rng(0)
    n_seeds = max(_MIN_SEEDS_PER_LEVEL, sizes[0] // (_LEVELS_PER_SEED * len(is_candidate)))
    while work >= 0:
        rows = _sample_linked_rows(codes, counts, factors, n_seeds)
        if (work := work - _WORK_PER_SAMPLED_ROW * len(rows)) < 0:
            break
        levels = codes[np.array(factors), rows[:, None]] + np.append([0, sizes[0]], offsets)
        nodes, indices = np.unique(levels[:, :2].ravel(), return_inverse=True)
        levels[:, :2] = indices.reshape(-1, 2)
        if _WORK_PER_STORED_ELEMENT * len(nodes) * size > work:
            break
        basis, work = constrain_basis(levels, len(nodes), basis, min_count, work)
        if (size := basis.shape[1]) == min_count:
            return size
        if work < 0:
            break
        combination = (basis * rng.integers(1, PRIME, size) % PRIME).sum(axis=1)
        if is_null_vector(codes, np.array(factors), sizes, offsets, combination):
            return size
        if size - 1 == min_count:  # The failure shows one more constraint.
            return min_count
        n_seeds, work = n_seeds * _SAMPLE_GROWTH, work - n_rows
    return None


def _sample_linked_rows(
    codes: Codes, counts: Sequence[Floats], factors: Sequence[int], n_seeds: int
) -> Ints:
    """Sample about `n_seeds` rows of each level of the smaller factors, however rare.

    Add rows that share their level of the largest factor, so that the sample has cycles.
    """

    def sample_levels(f: int, levels: Ints, sample_sizes: Ints | int) -> Ints:
        rates = sample_sizes / counts[f][levels]
        return sample_rows(codes[f], len(counts[f]), levels, rates, n_seeds + f)

    seeds = np.hstack([sample_levels(f, np.flatnonzero(counts[f]), n_seeds) for f in factors[2:]])
    levels, seed_counts = np.unique(codes[factors[0], seeds], return_counts=True)
    return np.append(seeds, sample_levels(factors[0], levels, _ROWS_PER_SEED * seed_counts))
