"""Levels numbered in order of arrival, so that adding one moves no other feature.

An `Encoding` keeps each column's levels adjacent and sorted, so extending it takes time in
proportion to all levels so far. A wide stream defers that until its coefficients are read.
"""

import itertools
from typing import Any

import numpy as np

from fastlin.inputs.levels import Encoding, Levels
from fastlin.inputs.names import normalise_text
from fastlin.kernels.runtime.jit import Ints


class LevelIndex:
    """The feature of each label. The first features are those of `initial`, in its order."""

    def __init__(self, initial: Encoding) -> None:
        self._initial, self._levels, self.n_features = initial, dict(initial.levels), 0
        self._features: dict[int, dict[Any, int]] = {j: {} for j in initial.levels}
        self._types = {j: {*map(type, levels.labels)} for j, levels in initial.levels.items()}
        self._texts: dict[int, dict[str, str]] = {j: {} for j in initial.levels}
        self._unused: set[int] = set()
        self.add_levels(initial, np.arange(initial.widths.sum()))

    def find_features(self, batch: Encoding) -> Ints | None:
        """Return the feature of each column of `batch`. New levels count up from `n_features`.

        Return None if the labels need the checks of `Schema.merge_levels`.
        """
        if batch.levels.keys() != self._levels.keys():
            return None
        features = np.repeat(self._initial.starts, batch.widths)
        for j, levels in batch.levels.items():
            types, labels = self._types[j].union(map(type, levels.labels)), levels.labels
            if len(types) > 1 or (float in types and any(label % 1 for label in labels)):
                return None  # These may have a dtype conflict.
            features[batch.get_features(j)] = [self._features[j].get(label, -1) for label in labels]
        is_new = features < 0
        features[is_new] = self.n_features + np.arange(np.count_nonzero(is_new))
        return features

    def add_levels(self, batch: Encoding, features: Ints) -> None:
        """Record a batch that has been fitted, given its result from `find_features`."""
        is_new = features >= self.n_features
        for j, levels in batch.levels.items():
            columns = batch.get_features(j)
            labels = [*itertools.compress(levels.labels, is_new[columns])]
            new_features = features[columns[is_new[columns]]].tolist()
            self._features[j].update(zip(labels, new_features, strict=True))
            self._texts[j].update({normalise_text(x): x for x in labels if isinstance(x, str)})
            if levels.is_declared and len(levels) == len(self._features[j]):
                self._levels[j] = self._levels[j].union(levels)
        self._unused.update(features[is_new].tolist())
        self._unused.difference_update(features[batch.is_used].tolist())
        self.n_features += int(np.count_nonzero(is_new))

    def select_levels(self, batch: Encoding) -> tuple[Encoding, Ints]:
        """Return the levels that a prediction for `batch` needs, and their features."""
        selected = {}
        for j, levels in batch.levels.items():
            texts = (normalise_text(label) for label in levels.labels if isinstance(label, str))
            # Similar levels give their warning, and the first keeps the column from being empty.
            labels = *self._levels[j].labels[:1], *levels.labels, *map(self._texts[j].get, texts)
            selected[j] = Levels(tuple(x for x in dict.fromkeys(labels) if x in self._features[j]))
        return self._build_encoding(selected)

    def merge_levels(self) -> tuple[Encoding, Ints]:
        """Return all levels in the order of `coef_`, and their features."""
        return self._build_encoding(
            {j: levels.union(Levels((*self._features[j],))) for j, levels in self._levels.items()}
        )

    def _build_encoding(self, levels: dict[int, Levels]) -> tuple[Encoding, Ints]:
        encoding = Encoding(self._initial.n_inputs, levels)
        features = np.repeat(self._initial.starts, encoding.widths)
        for j, feature_by_label in self._features.items():
            features[encoding.get_features(j)] = [feature_by_label[x] for x in levels[j].labels]
        is_used = np.array([feature not in self._unused for feature in features.tolist()])
        return encoding.mark_unused(is_used), features
