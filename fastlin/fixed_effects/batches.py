"""A panel whose rows come in batches. Rows in memory are a list of one batch.

The effects' equations depend on a stream's labels only through its *cells*: the combinations of
levels that occur, with their weights. So a stream's `Panel` has a row for each cell.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from fastlin.fixed_effects.panel import Panel
from fastlin.inputs import Dataset, Table, as_table, validation
from fastlin.inputs.label_index import CombinationIndex, reserve_codes
from fastlin.inputs.labels import Labels
from fastlin.inputs.table import Index
from fastlin.kernels.fixed_effects.effects import NO_WEIGHTS, Codes, is_nested
from fastlin.kernels.runtime.jit import Floats, Ints


class PanelBatch(NamedTuple):
    """Rows of a fit. A dropped row has a weight of zero."""

    data: Dataset
    """After `absorb_effects`, the demeaned rows, which are computed whenever they are read."""
    original: Dataset
    codes: Codes
    """Each row's level in each absorbed factor, or -1 if it is dropped."""
    groups: list[Labels]
    """The cluster dimensions."""
    row_hashes: Ints | None = None
    """For a stream, these identify the rows, whose order may differ between passes."""

    def transform(self, function: Callable[[Dataset], Dataset]) -> "PanelBatch":
        """Apply `function` to the demeaned and the original rows."""
        data = function(self.data)
        original = data if self.original is self.data else function(self.original)
        return self._replace(data=data, original=original)


class FactorRows(NamedTuple):
    """One batch's labels in each absorbed factor, and its weights."""

    factors: list[Labels]
    weights: Table | None

    def stack_codes(self) -> Codes:
        """Return a copy of the codes, with -1 for the rows of zero weight."""
        codes = np.array([labels.codes for labels in self.factors], np.int32)
        if self.weights:
            codes[:, np.flatnonzero(self.weights.read() == 0)] = -1
        return codes

    def mask_singletons(self, panel: Panel) -> tuple[Codes, Table | None]:
        """Return the codes and the weights, in which the panel's singletons are dropped."""
        codes = self.stack_codes() if panel.has_cells else panel.codes
        if panel.has_cells and panel.n_singletons:  # Each leaves one of its levels empty.
            counts = map(np.take, panel.counts, codes)
            codes[:, np.flatnonzero(np.any([count == 0 for count in counts], axis=0))] = -1
        is_used = codes[0] >= 0
        if len(weights := read_kernel_weights(self.weights)):
            return codes, as_table(weights * is_used, "weights")
        return codes, None if is_used.all() else mask_to_weights(is_used)


def build_panel(batches: Iterable[FactorRows], is_frequency: bool, n_jobs: int | None) -> Panel:
    """Return the panel of the rows that have positive weight, in one pass."""
    if isinstance(batches, list) and batches:
        (rows,) = batches
        weights, sizes = read_kernel_weights(rows.weights), [f.n_codes for f in rows.factors]
        frequencies = weights if is_frequency else NO_WEIGHTS
        return Panel(rows.stack_codes(), sizes, n_jobs, frequencies, weights)
    index, totals, sizes = CombinationIndex(), np.zeros((2, 0)), [0]
    for rows in batches:
        cells, sizes = index.encode([*rows.stack_codes()]), [f.n_codes for f in rows.factors]
        totals = reserve_codes(totals, index.size + 1)  # The last element takes the code -1.
        np.add.at(totals[0], cells, 1.0)
        if len(weights := read_kernel_weights(rows.weights)):
            np.add.at(totals[1], cells, weights)
        totals[:, -1] = 0
    counts, weights = totals[:, : index.size]
    codes, weights = np.array(index.decode(), np.int32), weights if weights.any() else counts
    codes[:, counts == 0] = -1
    return Panel(codes, sizes, n_jobs, weights if is_frequency else counts, weights, has_cells=True)


def find_nestings(batches: Iterable[PanelBatch], panel: Panel, is_known: np.ndarray) -> np.ndarray:
    """Return, for each cluster dimension and factor, whether each level lies in one cluster.

    `is_known` marks those that do by definition. The pass ends once all the others are ruled out.
    """
    clusters = {(d, f): np.full(panel.sizes[f], -1) for d, f in np.argwhere(~is_known)}
    result = np.ones_like(is_known)
    for batch in batches if clusters else ():
        for (d, f), seen in clusters.items():
            result[d, f] = result[d, f] and is_nested(batch.codes[f], batch.groups[d].codes, seen)
        if (result == is_known).all():
            break
    return result


def read_kernel_weights(weights: Table | None) -> Floats:
    """Return the weights as kernels read them, beside codes that mark the dropped rows."""
    if not (weights and validation.has_user_weights(weights)):
        return NO_WEIGHTS
    return np.require(weights.read()[:, 0], requirements=["C", "A"])


def mask_to_weights(mask: np.ndarray) -> Table:
    """Return weights that are one where `mask` is true, and zero elsewhere."""

    def read(rows: Index, columns: Index) -> Floats:
        return mask[rows, None]

    shape, is_complete = (len(mask), 1), as_table(mask, "weights")
    part = validation.MaskedWeights(shape, read, is_complete=is_complete, has_weights=False)
    return Table("weights", [part], *shape, is_vector=True)
