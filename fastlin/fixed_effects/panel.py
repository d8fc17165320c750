"""`Panel`: the level codes of the absorbed factors, and the connected sets of their levels."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastlin.fixed_effects.rank import count_null_vectors
from fastlin.kernels.fixed_effects import effects
from fastlin.kernels.fixed_effects.effects import Codes
from fastlin.kernels.runtime.jit import Floats
from fastlin.parallel import threads


class FactorLink(NamedTuple):
    """The connected sets of two factors' levels.

    Two levels are in one set if a chain of rows links them. Adding a constant to one factor's
    effects in a set, and subtracting it from the other's, changes no fitted value. So each set
    makes one level redundant.
    """

    parent: int
    child: int
    parent_sets: Codes
    child_sets: Codes

    @property
    def n_sets(self) -> int:
        """The number of sets."""
        return int(self.child_sets.max()) + 1


class ParameterCount(NamedTuple):
    """The rank of some factors' indicator matrix."""

    value: int
    is_exact: bool
    """If not, `value` is an upper bound."""
    is_determined_by_links: bool
    """Whether the connected sets of `Panel.find_links` are known to show every redundancy."""


class Panel:
    """Level codes indexed [factor, row]. A dropped row has -1 in every factor."""

    def __init__(
        self,
        codes: Codes,
        sizes: Sequence[int],
        n_jobs: int | None,
        frequencies: Floats = effects.NO_WEIGHTS,
        weights: Floats = effects.NO_WEIGHTS,
        has_cells: bool = False,
    ) -> None:
        """Drop singletons (rows alone in a level) by overwriting their `codes` with -1.

        A row whose frequency weight is above one is never a singleton. With `has_cells`, each row
        stands for all rows of a stream that have its levels (see `batches.py`).
        """
        self.codes, self.sizes, self.weights, self.has_cells = codes, sizes, weights, has_cells
        self.n_jobs = threads.limit_jobs_for_columns(codes.shape[1], n_jobs)

        def sum_by_level(weights: Floats) -> list[Floats]:
            def sum_factor(f: int) -> Floats:
                return effects.sum_weights(codes[f], sizes[f], weights)

            return threads.run_tasks(sum_factor, self.factors, self.n_jobs, uses_blas=False)

        self.counts = sum_by_level(np.minimum(frequencies, 2))
        n_initial = self.n_samples
        if any((counts == 1).any() for counts in self.counts):
            effects.drop_singletons(codes, self.counts)
        self.n_singletons = n_initial - self.n_samples
        if len(frequencies):
            self.counts = sum_by_level(effects.NO_WEIGHTS)
        self.n_levels = [int(np.count_nonzero(counts)) for counts in self.counts]
        self._parameter_counts = {tuple[int, ...](): ParameterCount(1, True, True)}

    @property
    def factors(self) -> range:
        """The factors' indices."""
        return range(len(self.codes))

    @property
    def n_samples(self) -> int:
        """The number of rows that are not dropped."""
        return int(self.counts[0].sum())

    def find_links(self, factors: Sequence[int], n_roots: int = 1) -> list[FactorLink]:
        """Return the spanning forest of `factors` that maximises the number of connected sets.

        Its roots are the first `n_roots` factors.
        """
        links, visited = [], {*factors[:n_roots]}
        while unvisited := [f for f in factors if f not in visited]:  # Prim's algorithm.
            pairs = itertools.product(sorted(visited), unvisited)
            links.append(max((self._links[pair] for pair in pairs), key=lambda link: link.n_sets))
            visited.add(links[-1].child)
        return links

    def count_parameters(self, factors: Sequence[int]) -> ParameterCount:
        """Count the free parameters in some factors' effects. With none, count the constant."""
        if (key := tuple(factors)) not in self._parameter_counts:
            n_redundant = sum(link.n_sets for link in self.find_links(key))
            n_unlinked = self._count_unlinked_redundancies(key, n_redundant) if key[2:] else 0
            count = sum(self.n_levels[f] for f in key) - n_redundant - (n_unlinked or 0)
            is_exact = n_unlinked is not None
            self._parameter_counts[key] = ParameterCount(count, is_exact, n_unlinked == 0)
        return self._parameter_counts[key]

    def _count_unlinked_redundancies(self, factors: Sequence[int], n_linked: int) -> int | None:
        """Count the redundant levels beyond the `n_linked` of `find_links`, or None if costly."""
        factors = sorted(factors, key=lambda f: -self.n_levels[f])
        is_candidate = {f: self.counts[f] > 0 for f in factors[2:]}
        min_count = n_linked - self._links[factors[0], factors[1]].n_sets
        for link in self.find_links(factors, n_roots=2):  # Fix one level of each set at zero.
            levels = np.flatnonzero(is_candidate[link.child])
            representatives = np.empty(link.n_sets, np.int64)
            representatives[link.child_sets[levels]] = levels
            is_candidate[link.child][representatives] = False
            min_count -= link.n_sets
        mask = np.concatenate([*is_candidate.values()])
        count = count_null_vectors(self.codes, self.counts, factors, mask, min_count)
        return None if count is None else count - min_count

    @functools.cached_property
    def _links(self) -> dict[tuple[int, int], FactorLink]:
        links = {}
        by_size = sorted(self.factors, key=lambda f: -self.n_levels[f])
        for major, minor in itertools.combinations(by_size, 2):
            is_present = self.counts[minor] > 0
            codes = self.codes[major], self.codes[minor]
            sets = effects.find_connected_sets(*codes, self.sizes[major], is_present)
            links[major, minor] = FactorLink(major, minor, *sets)
            links[minor, major] = FactorLink(minor, major, *sets[::-1])
        return links
