"""Minimising the elastic net's penalty along the known null vectors of factors.

A *null set* is a whole factor, or a connected set of two factors' levels, such as a county and its
postcodes. Adding a constant to its coefficients, with opposite signs for the two factors, changes
no residual, if an intercept or another factor absorbs it. So the best constant follows from the
penalty alone: for a lasso, it is the median. The level left at zero is the set's *reference*.
"""

from typing import Any

import numpy as np

from fastlin.kernels.runtime.jit import Floats
from fastlin.linalg.scale import invert_nonzero
from fastlin.matrix.factors import FactorMatrix
from fastlin.solvers.iterative.preconditioner import build_sets, get_couplings

_TIE_TOLERANCE = 1e-9  # Penalties that balance to within this fraction are equal.


def find_null_sets(rows: FactorMatrix, scale: Floats, fit_intercept: bool) -> list[Any]:
    """Return CSR matrices, each with a row of signs for each of some disjoint null sets."""
    tables, couplings = rows.tables, get_couplings(rows)
    factors, is_fixed = tables.factor_of_slot, tables.to_slots(scale) == 0
    partitions = [(pair.link_slots(np.arange(len(factors)))[1], pair.signs) for pair in couplings]
    # The first factor of a pair is a sum of the other and their sets.
    is_root = np.bincount(factors, rows.frequencies * is_fixed) == 0
    is_root[[pair.first for pair in couplings]] = False
    if fit_intercept:
        partitions.append((factors, 1.0 * is_root[factors]))
    else:  # The smallest factor takes the intercept's part.
        roots = np.flatnonzero(is_root)
        differences = (1.0 * (factors == f) - (factors == roots[-1]) for f in roots[:-1])
        partitions += [(1 * (signs != 0), signs) for signs in differences]
    slots, null_sets = tables.find_slots(len(scale)), []
    for labels, signs in partitions:
        is_complete = np.bincount(labels, rows.frequencies * is_fixed) == 0
        if (signs := signs * ~is_fixed * is_complete[labels]).any():
            null_sets.append(build_sets(labels[slots], signs[slots]))
    return null_sets


def shift_null_sets(
    null_sets: list[Any], x: Floats, scale: Floats, l1: Floats, l2: Floats
) -> tuple[Floats, list[Any]]:
    """Return the shifted `x = coef / scale`, and the sets, reduced to omit earlier references."""
    x, reduced_sets, pivots = x.copy(), [], list[Any]()
    for sets in null_sets:
        for references, earlier in pivots:  # Gaussian elimination, so that references stay zero.
            if not np.isin(references, sets.indices).any():
                continue
            reduced = sets - sets[:, references] @ earlier
            if np.diff(reduced.indptr).all() and np.bincount(reduced.indices).max() == 1:
                sets = reduced
        reduced_sets.append(sets)
        columns, labels, units = sets.indices, _label_entries(sets), sets.data / scale[sets.indices]
        coef = x[columns] / units
        shifts = _compute_shifts(coef, labels, l1[columns] * abs(units), l2[columns] * units**2)
        x[columns] = np.where(shifts[labels], (coef - shifts[labels]) * units, x[columns])
        if len(reduced_sets) < len(null_sets):
            is_zero = x[columns] == 0
            zeros = np.flatnonzero(is_zero & (np.bincount(labels, is_zero) == 1)[labels])
            pivots.append((columns[zeros], (sets[labels[zeros]] / sets.data[zeros, None]).tocsr()))
    return x, reduced_sets


def exclude_references(null_sets: list[Any], x: Floats, is_free: np.ndarray) -> np.ndarray:
    """Return `is_free` less a zero of each set that is all free, and so would be singular."""
    is_free = is_free.copy()
    for sets in null_sets:
        columns, labels = sets.indices, _label_entries(sets)
        is_eligible = (np.bincount(labels, ~is_free[columns]) == 0)[labels] & (x[columns] == 0)
        is_free[columns[is_eligible][np.unique(labels[is_eligible], return_index=True)[1]]] = False
    return is_free


def _label_entries(sets: Any) -> np.ndarray:
    return np.repeat(np.arange(sets.shape[0]), np.diff(sets.indptr))


def _compute_shifts(coef: Floats, labels: np.ndarray, l1: Floats, l2: Floats) -> Floats:
    """Return the t that minimises `Σ l1·|coef - t| + ½ l2·(coef - t)²` for each sorted label."""
    terms = l1, l2, l2 * coef, l1 * np.sign(coef), l1 * ((coef == 0) + _TIE_TOLERANCE)
    starts = np.flatnonzero(np.diff(labels, prepend=-1))
    totals, curvatures, l2_gradients, l1_gradients, limits = np.add.reduceat(terms, starts, axis=1)
    if (is_optimal := np.abs(l1_gradients + l2_gradients) <= limits).all():
        return np.zeros(len(totals))
    # Between two coefficients, the penalty's derivative is linear. Find where it crosses zero.
    order = np.lexsort((coef, labels))
    fractions = l1[order] * invert_nonzero(totals)[labels]
    below = fractions.cumsum() - fractions
    slopes = (2 * (below - below[starts][labels]) - 1) * totals[labels]
    with np.errstate(divide="ignore", invalid="ignore"):
        roots = np.fmin((l2_gradients[labels] - slopes) / curvatures[labels], coef[order])
        shifts = np.fmax(np.maximum.reduceat(roots, starts), (l2_gradients - totals) / curvatures)
    return np.where(is_optimal, 0, shifts)
