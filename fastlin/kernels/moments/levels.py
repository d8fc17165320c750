"""Categorical columns: sums by level, and each level's effect.

Rows come with a column of codes for each factor, in which NaN or -1 means missing. Code c of
factor f has the entry `offsets[f] + 1 + c` in any table, and a missing one `offsets[f]`.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fastlin.kernels.runtime import jit, packing
from fastlin.kernels.runtime.double_double import add
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.kernels.runtime.packing import BLOCK_ROWS, LOOKAHEAD_ROWS, STRIP_WIDTH, Span
from fastlin.kernels.runtime.simd import LANES, fma, load, store


@jit.helper
def _get_entry(offset: int, code: float) -> Any:
    return np.uintp(offset + (int(code) + 1 if code >= 0 else 0))


class Slots(NamedTuple):
    """The layout of the sums. Each level has a *slot*, numbered consecutively over all factors."""

    offsets: Ints
    entry_slots: Ints
    cross_offsets: Ints
    """`cross_offsets[a] + b` indexes the joint weight of slot a and a later factor's slot b."""
    n_cross_weights: int


class LevelSums:
    """Double-double sums over rows of `[values codes weights]`, of which any weights come last."""

    def __init__(self, slots: Slots, shift: Floats, weighted: bool) -> None:
        n_factors, width = len(slots.offsets), packing.pad_to_lanes(len(shift) + 1)
        self.slots, self.weighted, self.n_values = slots, weighted, len(shift)
        self.slot_sums = packing.make_aligned_zeros(len(slots.cross_offsets), 2, width)
        """For each slot, the high and low weighted sums of `[values - shift, 1]`."""
        self.cross_weights = np.zeros((slots.n_cross_weights, 1 + weighted))
        """The joint weight of each two slots: a count, or a double-double if there are weights."""
        self.n_samples = 0
        self._shift = np.append(shift, np.zeros(n_factors + 1))
        self._workspace = packing.make_workspace(width + n_factors)
        self._rows = packing.make_aligned_zeros(BLOCK_ROWS + STRIP_WIDTH, width)
        self._row_slots = np.zeros((BLOCK_ROWS, n_factors), np.int64)

    def add(self, spans: Iterable[Span]) -> None:
        """Add rows. Those of zero weight may hold any values."""
        offsets, entry_slots, cross_offsets, _ = self.slots
        for segments, start, stop in spans:
            self.n_samples += _add_level_sums(
                segments, start, stop, self.weighted, self.n_values, self._shift,
                offsets, entry_slots, cross_offsets,
                self._workspace, self._rows, self._row_slots, self.slot_sums, self.cross_weights,
            )  # fmt: skip


@jit.kernel
def _add_level_sums(
    segments: jit.Ints2,
    start: int,
    stop: int,
    weighted: bool,
    n_values: int,
    shift: jit.Floats1,
    offsets: jit.Ints1,
    entry_slots: jit.Ints1,
    cross_offsets: jit.Ints1,
    workspace: jit.Out2,
    rows: jit.Out2,
    row_slots: jit.OutInts2,
    slot_sums: jit.Out3,
    cross_weights: jit.Out2,
) -> int:
    block, n_factors, width = packing.align_block(workspace), len(offsets), rows.shape[1]
    stride, n_samples = block.strides[0], 0
    for first in range(start, stop, BLOCK_ROWS):
        n_rows = min(BLOCK_ROWS, stop - first)
        packing.pack_rows(segments, first, n_rows, stop, shift, block, LOOKAHEAD_ROWS)
        for f in range(n_factors):
            codes, offset = block[n_values + f], offsets[f]
            for i in range(n_rows):
                row_slots[i, f] = entry_slots[_get_entry(offset, codes[i])]
        # Ones overwrite the first factor's codes. Any later columns in the same vector are summed
        # too, but those sums are never used.
        for i in range(n_rows):
            block[n_values, i] = 1.0
        for i in range(0, n_rows, STRIP_WIDTH):
            for j in range(0, width, LANES):
                strip = packing.read_transposed(block.ctypes.data + j * stride + 8 * i, stride, 0)
                for k in range(STRIP_WIDTH):
                    store(rows, (i + k, j), strip[k])

        for i in range(n_rows):
            weight = block[n_values + n_factors, i] if weighted else 1.0
            if not weight > 0:
                continue
            n_samples += 1
            for j in range(0, width, LANES):
                value = load(rows, (i, j))
                term = value * weight
                term_dd = term, fma(value, weight, -term)
                for f in range(n_factors):
                    slot = row_slots[i, f]
                    old = load(slot_sums, (slot, 0, j)), load(slot_sums, (slot, 1, j))
                    high, low = add(old, term_dd)
                    store(slot_sums, (slot, 0, j), high)
                    store(slot_sums, (slot, 1, j), low)
            for f in range(n_factors - 1 if len(cross_weights) else 0):
                base = cross_offsets[np.uintp(row_slots[i, f])]
                for g in range(f + 1, n_factors):
                    index = np.uintp(base + row_slots[i, np.uintp(g)])
                    if weighted:
                        joint = cross_weights[index, 0], cross_weights[index, 1]
                        cross_weights[index, 0], cross_weights[index, 1] = add(joint, (weight, 0.0))
                    else:
                        cross_weights[index, 0] += 1.0
    return n_samples


def mark_present_codes(
    spans: Iterable[Span], offsets: Ints, weighted: bool, is_present: Floats
) -> None:
    """Set `is_present` to one for each code in a `[codes weights]` row of positive weight."""
    workspace = packing.make_workspace(len(offsets) + 1)
    for span in spans:
        _mark_present(*span, weighted, offsets, workspace, is_present)


@jit.kernel
def _mark_present(
    segments: jit.Ints2,
    start: int,
    stop: int,
    weighted: bool,
    offsets: jit.Ints1,
    workspace: jit.Out2,
    is_present: jit.Out1,
) -> None:
    block = packing.align_block(workspace)
    weights = block[len(offsets)]
    for first in range(start, stop, BLOCK_ROWS):
        n_rows = min(BLOCK_ROWS, stop - first)
        packing.pack_rows(segments, first, n_rows, stop, None, block, LOOKAHEAD_ROWS)
        for f in range(len(offsets)):
            codes, offset = block[f], offsets[f]
            for i in range(n_rows):
                entry = _get_entry(offset, codes[i])
                # Threads share the array, so writing only once keeps its lines in every cache.
                if not is_present[entry] and (not weighted or weights[i] > 0):
                    is_present[entry] = 1.0


def add_effects(spans: Iterable[Span], offsets: Ints, effects: Floats, out: Floats) -> None:
    """Add each factor's `effects[target, its entry]` to `out[target, row]`."""
    workspace = packing.make_workspace(len(offsets))
    for span in spans:
        _add_effects(*span, offsets, effects, workspace, out)


@jit.kernel
def _add_effects(
    segments: jit.Ints2,
    start: int,
    stop: int,
    offsets: jit.Ints1,
    effects: jit.Floats2,
    workspace: jit.Out2,
    out: jit.Out2,
) -> None:
    block = packing.align_block(workspace)
    for first in range(start, stop, BLOCK_ROWS):
        n_rows = min(BLOCK_ROWS, stop - first)
        packing.pack_rows(segments, first, n_rows, stop, None, block, LOOKAHEAD_ROWS)
        for target in range(len(out)):
            totals, table = out[target, first:], effects[target]
            for f in range(len(offsets)):
                codes, offset = block[f], offsets[f]
                for i in range(n_rows):
                    totals[i] += table[_get_entry(offset, codes[i])]
