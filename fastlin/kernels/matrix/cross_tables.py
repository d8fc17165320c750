"""Sparse contingency tables: the joint weights of one factor's levels and those of other factors.

Levels are numbered consecutively over all factors, as *slots* (see `FactorSplit.slot_edges`).
"""

from typing import Any

import numpy as np

from fastlin.kernels.fixed_effects.effects import Codes, Codes2, OutCodes1
from fastlin.kernels.grouped.ordering import sort_by_code
from fastlin.kernels.runtime import jit
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.kernels.runtime.simd import prefetch

_PREFETCH_ROWS = 12
_MAX_CALL_PAIRS = 1 << 25  # Bounds the delay of Ctrl-C.


def split_weights(fractions: Floats) -> Floats:
    """Return a high and a low part for each of some weights that add up to at most one.

    Any sum of the high parts is exact, so a table's margins match the levels' weights.
    """
    high = np.floor(fractions * 2.0**52) / 2.0**52
    return np.column_stack([high, fractions - high])


def tabulate_factor(
    slots: Codes, weights: Floats, rows: Ints, edges: Ints, factor: int, others: range
) -> Any:
    """Return a CSR matrix with a row for each slot of `factor`, and a column for every slot.

    `slots` is indexed [row, factor], and `rows` lists those with positive weight. `weights` come
    from `split_weights`. If there are none, the rows are counted.
    """
    from scipy.sparse import csr_array, get_index_dtype

    sizes, codes = np.diff(edges), (slots[:, factor] - edges[factor]).take(rows)
    order = sort_by_code(rows, codes, sizes[factor])
    bounds = np.append(0, np.bincount(codes, minlength=sizes[factor]).cumsum())
    capacity = np.minimum(len(rows), sizes[factor] * sizes[others]).sum() + 1
    columns, values = np.empty(capacity, np.int32), np.empty(capacity)
    starts, totals = np.zeros(len(bounds), np.int64), np.zeros((edges[-1], 2))
    step = _MAX_CALL_PAIRS // len(others)
    for first in range(0, len(rows), step):
        _tabulate_rows(
            slots, weights, order, bounds, first, first + step, others.start, others.stop,
            edges, totals, starts, columns, values,
        )  # fmt: skip
    size, shape = starts[-1], (sizes[factor], edges[-1])
    return csr_array(
        (values[:size], columns[:size], starts.astype(get_index_dtype(maxval=size))), shape
    )


@jit.helper
def _move_total(totals: Floats, slot: Any, size: int, columns: Codes, values: Floats) -> int:
    """Append a slot's total to the table unless it is zero, reset it, and return the new size."""
    total = totals[slot, 0] + totals[slot, 1]
    columns[np.uintp(size)], values[np.uintp(size)] = slot, total
    totals[slot, 0] = totals[slot, 1] = 0
    return size + (total > 0)


@jit.kernel
def _tabulate_rows(
    slots: Codes2,
    weights: jit.Floats2,
    order: jit.Ints1,
    bounds: jit.Ints1,
    first: int,
    stop: int,
    first_factor: int,
    stop_factor: int,
    edges: jit.Ints1,
    totals: jit.Out2,
    starts: jit.OutInts1,
    columns: OutCodes1,
    values: jit.Out1,
) -> None:
    """Add the rows `order[first:stop]`, and write out each level that ends among them."""
    factors = range(np.uintp(first_factor), np.uintp(stop_factor))
    for level in range(len(bounds) - 1):
        begin, end = bounds[level], bounds[level + 1]
        for i in range(max(begin, first), min(end, stop)):
            ahead = order[min(i + _PREFETCH_ROWS, len(order) - 1)]
            address = slots.ctypes.data + slots.strides[0] * ahead
            for offset in range(4 * first_factor, 4 * stop_factor + 60, 64):
                prefetch(address + offset)
            row = slots[order[i]]
            if len(weights):
                prefetch(weights.ctypes.data + 16 * ahead)
                high, low = weights[order[i], 0], weights[order[i], 1]
                for f in factors:
                    slot = np.uintp(row[f])
                    totals[slot, 0], totals[slot, 1] = totals[slot, 0] + high, totals[slot, 1] + low
            else:
                for f in factors:
                    totals[np.uintp(row[f]), 0] += 1
        if not first < end <= stop:
            continue
        size = starts[level]
        if edges[stop_factor] - edges[first_factor] < (end - begin) * len(factors):
            for other in range(np.uintp(edges[first_factor]), np.uintp(edges[stop_factor])):
                size = _move_total(totals, other, size, columns, values)
        else:
            for i in range(begin, end):
                for f in factors:
                    size = _move_total(totals, np.uintp(slots[order[i], f]), size, columns, values)
        starts[level + 1] = size
