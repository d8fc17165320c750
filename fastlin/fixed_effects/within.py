"""The within transformation: each column minus its fitted effects, and the moments of the result.

With the indicator matrix D and weights W, a column x becomes its residual x − D(DᵀWD)⁺DᵀWx. An
iteration reads the rows twice: for the sums DᵀWx, and for the moments. An error in the effects
enters the moments only squared. If the effects explain nearly all of a column, even that can
matter, so the iteration is repeated on the residual (iterative refinement). Many sparse
columns are demeaned afterwards, by `sparse_columns.py`.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastlin.fixed_effects.batches import PanelBatch, mask_to_weights, read_kernel_weights
from fastlin.fixed_effects.panel import Panel
from fastlin.fixed_effects.solver import EffectsSolver, NotConvergedError
from fastlin.fixed_effects.sparse_columns import (
    SparseProducts,
    SparseRows,
    append_indicators,
    find_sparse_columns,
)
from fastlin.inputs import Dataset, Table, as_table
from fastlin.inputs.demeaned import DemeanedPart, SparseEffects
from fastlin.inputs.table import EPSILON, Index, cache_last_block
from fastlin.kernels.fixed_effects.effects import (
    NO_WEIGHTS,
    Codes,
    add_by_level,
    split_calls,
    subtract_effects,
)
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.kernels.runtime.packing import make_aligned_zeros
from fastlin.kernels.runtime.simd import LANES
from fastlin.moments import CentredSums, compute_sums
from fastlin.parallel import threads
from fastlin.parallel.blas import serial_blas
from fastlin.streaming.source import transform_batches

_TOLERANCE = 1e-9  # The target error in a column's fitted effects, relative to the column's norm.
_SUMS_ERROR = 1e-14  # The relative error that comes from rounding in the sums by level.
# The error limit, relative to the part of a residual that other columns do not explain.
_MAX_RELATIVE_ERROR = 1e-7
# A smaller error, relative to the residual, is always accepted: refinement could gain little.
# With extreme weights, rounding stalls the solver above that, so it doubles after some iterations.
_MIN_TOLERANCE, _N_STRICT_ITERATIONS = 1e-12, 4
# The error estimate omits rounding in the solve, which grows with what is subtracted. So if an
# iteration leaves less than this fraction of a column, another one checks it. Later iterations
# subtract less smooth effects, and have a stricter limit.
_MIN_FIRST_FRACTION, _MIN_LATER_FRACTION = 1e-3, 0.5
_MAX_ITERATIONS = 12
# The error is only an estimate. With this margin, a residual that consists only of error is not
# mistaken for an independent column.
_ERROR_MARGIN = 10
_SAMPLE_ROWS = 33
_MAX_SQUARES = 1e200  # Keeps products, and the squares of errors, within the range of float64.

# The size of a probe's random effects. A row's sum has a rounding error of about 1e-15 times this.
_PROBE_SCALE = 1 << 30


class FittedEffects(NamedTuple):
    """What was subtracted from the columns of `[X y]`."""

    total_squares: Floats
    """Each column's sum of squares about its mean, before the effects are subtracted."""
    combine_effects: Callable[[Floats], list[Floats]]
    """Returns each factor's effects for a linear combination of the columns."""

    def select(self, columns: Ints) -> "FittedEffects":
        """Return those of some columns."""
        combine_effects, n_columns = self.combine_effects, len(self.total_squares)
        return FittedEffects(
            self.total_squares[columns],
            lambda coef: combine_effects(np.bincount(columns, coef, n_columns).astype(float)),
        )


class _EffectsFit(NamedTuple):
    """Each column's fit, `shift + Σ effects`, indexed [group, (level,) lane]."""

    shift: Floats
    effects: Floats
    # These have an entry for each column.
    errors: Floats
    squares: Floats
    """The sum of squares about the mean."""
    norms: Floats
    """The norm about zero."""


def absorb_effects(
    batches: Iterable[PanelBatch],
    panel: Panel,
    n_jobs: int | None,
    advance: Callable[[int], None] = lambda _: None,
) -> tuple[Iterable[PanelBatch], CentredSums, FittedEffects]:
    """Subtract the panel's effects. Return the demeaned batches, their moments and the effects.

    `advance` counts the solver's steps.
    """
    first = next(unread := iter(batches))
    data, solver, fits = first.data, EffectsSolver(panel, advance), list[_EffectsFit]()
    p, sparse = data.X.n_columns, find_sparse_columns(data.X, panel)
    # The sums have any sparse features first, then the dense ones, and then the targets.
    dense, n_sparse = np.setdiff1d(np.arange(p), sparse), len(sparse)
    order = np.r_[sparse, dense, p : p + data.y.n_columns]

    def join_columns(batch: PanelBatch) -> PanelBatch:
        """Pass X and y together as features, so that each block is computed only once."""
        X, y, weights = batch.data
        table = (X.select(dense) if n_sparse else X).concatenate_columns(y)
        return batch._replace(data=Dataset(table, Table.empty(table.n_rows), weights))

    joined = transform_batches(join_columns, batches)
    first_pass = map(join_columns, itertools.chain([first], unread))
    tolerance = _TOLERANCE
    for _ in range(_MAX_ITERATIONS):
        last = _fit_effects(joined if fits else first_pass, solver, tolerance, is_first=not fits)
        fits.append(last)
        joined = transform_batches(functools.partial(_subtract_fit, last, solver.offsets), joined)
        sums = sum_batches(joined, n_jobs)
        max_error = _MIN_TOLERANCE * 2 ** max(len(fits) - _N_STRICT_ITERATIONS, 0)
        norms = sums.units.norms.to_user(sums.norms)
        is_nonzero = norms > 2 * EPSILON * fits[0].norms
        if (last.errors > max_error * norms)[is_nonzero].any():
            max_error = max(max_error, _compute_max_error(sums, np.flatnonzero(is_nonzero)))
        min_fraction = _MIN_LATER_FRACTION if fits[1:] else _MIN_FIRST_FRACTION
        is_accurate = last.errors <= max_error * norms
        if (is_accurate & (norms >= min_fraction * np.sqrt(last.squares)))[is_nonzero].all():
            break
        tolerance = min(max_error / _ERROR_MARGIN, _TOLERANCE)
    else:
        raise NotConvergedError

    errors, total_squares, stored = last.errors, fits[0].squares, fits[0].norms
    effects: SparseEffects | Floats = np.empty((solver.n_levels, 0))

    def read_sparse_rows(batch: PanelBatch) -> SparseRows:
        table = append_indicators(batch.original.X.select(sparse), batch.codes, solver)
        return SparseRows(table, batch.data.X.read().copy(), batch.data.read_weights(), batch)

    if n_sparse:
        with serial_blas:
            products = SparseProducts(transform_batches(read_sparse_rows, joined), n_sparse, n_jobs)
            squares = products.squares[:n_sparse]
            _require_squares_in_range(squares, squares != 0)
            errors = _SUMS_ERROR * np.sqrt(np.append(squares, total_squares))
            effects, sums = products.demean(solver, _TOLERANCE * np.sqrt(squares), errors)
        totals = products.by_level[: solver.n_pivots].sum(axis=0)
        total_squares = np.append(squares - totals**2 / sums.total_weight, total_squares)
        stored = np.append(np.sqrt(squares), stored)

    # A residual may be small, but it still carries the rounding of the column's stored values.
    stored, margin = 2 * stored, _ERROR_MARGIN * errors
    epsilons = data.X.concatenate_columns(data.y).get_epsilons()[order]
    sums = sums._replace(
        rounding=sums.rounding + sums.units.norms.to_scaled(epsilons * stored + margin),
        resolution=sums.resolution + sums.units.norms.to_scaled(EPSILON * stored + margin),
    )
    features, targets = np.split(np.argsort(order), [p])
    # If the effects explain a target completely, its residual is only rounding, so set it to zero.
    explained = targets[(sums.norms <= sums.resolution)[p:]]
    sums.packed[:, :, explained] = 0

    def split_columns(batch: PanelBatch) -> PanelBatch:
        X, y = batch.data.X.select(features), batch.data.X.select(targets)
        return batch._replace(data=Dataset(X, y, batch.data.weights))

    def split_sparse_rows(rows: SparseRows) -> PanelBatch:
        assert isinstance(effects, SparseEffects)
        dense_X, dense_y = map(np.ascontiguousarray, np.hsplit(rows.dense, [len(dense)]))
        part = DemeanedPart.from_arrays(rows.sparse, effects, dense_X, order[:p])
        X, y = Table("data", [part], *part.shape), Table("y", [dense_y], *dense_y.shape)
        return PanelBatch(Dataset(X, y, rows.batch.data.weights), *rows.batch[1:])

    combine = functools.partial(_combine_effects, effects, fits, order, solver.offsets, panel.sizes)
    fitted = FittedEffects(total_squares[np.argsort(order)], combine)
    sums = sums.select(features, targets - len(order))
    if n_sparse:
        return transform_batches(split_sparse_rows, products.batches), sums, fitted
    return transform_batches(split_columns, joined), sums, fitted


def sum_batches(batches: Iterable[PanelBatch], n_jobs: int | None) -> CentredSums:
    """Return the moments of all rows."""
    return functools.reduce(CentredSums.merge, (compute_sums(b.data, n_jobs) for b in batches))


def build_effects_probe(panel: Panel, n_jobs: int | None) -> list[Floats]:
    """Return effects whose sum is within ±1 only for a row whose effects the panel determines.

    They are random effects minus the solver's fit to their sums: a random null vector of D.
    """
    rng = np.random.default_rng(0)
    effects = [rng.integers(-_PROBE_SCALE, _PROBE_SCALE, size) for size in panel.sizes]
    y = as_table(sum(map(np.take, effects, panel.codes)), "y")
    data = Dataset(Table.empty(y.n_rows), y, mask_to_weights(panel.codes[0] >= 0))
    (unweighted := copy.copy(panel)).weights = NO_WEIGHTS
    fitted = absorb_effects([PanelBatch(data, data, panel.codes, [])], unweighted, n_jobs)[2]
    return [*map(np.subtract, effects, fitted.combine_effects(np.ones(1)))]


def _split_lane_groups(table: Table) -> list[Table]:
    columns = np.arange(table.n_columns)
    return [table.select(columns[first : first + LANES]) for first in columns[::LANES]]


def _fit_effects(
    batches: Iterable[PanelBatch], solver: EffectsSolver, tolerance: float, is_first: bool
) -> _EffectsFit:
    """Sum the columns of X by level, in one pass, and solve for their effects."""
    first, panel = next(unread := iter(batches)), solver.panel
    groups, sample = _split_lane_groups(first.data.X), _sample_rows(first.codes)
    sums = make_aligned_zeros(len(groups), solver.n_levels, LANES)
    shift, squares = np.zeros((2, len(groups), LANES))
    for group_shift, group in zip(shift, groups, strict=True):
        group_shift[: group.n_columns] = np.median(group.read(sample), axis=0)
    level_sums = [sums[:, k : k + n] for k, n in zip(solver.offsets, panel.sizes, strict=True)]

    def sum_rows(group: Table, codes: Codes, weights: Floats, g: int, f: int) -> None:
        for rows in split_calls(group.n_rows):
            spans = group.iter_spans(range(rows.start, rows.stop))
            totals = add_by_level(spans, codes[f], weights, shift[g], level_sums[f][g])
            if f == 0:
                squares[g] += totals

    tasks: list[Callable[[], Any]] = [solver.prepare] if is_first else []
    tasks.append(functools.partial(panel.count_parameters, panel.factors))
    for batch in itertools.chain([first], unread):
        weights = read_kernel_weights(batch.data.weights)
        for g, group in enumerate(_split_lane_groups(batch.data.X)):
            sum_factor = functools.partial(sum_rows, group, batch.codes, weights, g)
            tasks += [functools.partial(sum_factor, f) for f in panel.factors]
        threads.run_tasks(lambda task: task(), tasks, panel.n_jobs, uses_blas=False)
        tasks = []
    weights = panel.weights
    total_weight = weights.sum(where=panel.codes[0] >= 0) if len(weights) else panel.n_samples
    means = np.einsum("gij->gj", level_sums[np.argmin(panel.sizes)]) / total_weight
    if is_first:
        _require_squares_in_range(squares, (means != 0) | (squares != 0))

    errors = np.sqrt(solver.solve(sums, tolerance**2 * squares) + _SUMS_ERROR**2 * squares)
    squares = np.maximum(squares - total_weight * means**2, 0)
    norms = np.hypot(np.sqrt(squares), np.sqrt(total_weight) * (shift + means))
    n_columns = sum(group.n_columns for group in groups)
    return _EffectsFit(shift, sums, *(a.ravel()[:n_columns] for a in (errors, squares, norms)))


def _require_squares_in_range(squares: Floats, is_nonzero: np.ndarray) -> None:
    if not ((squares < _MAX_SQUARES) & ~(is_nonzero & (squares < 1 / _MAX_SQUARES))).all():
        raise ValueError(
            f"To absorb effects, each column's weighted squares must be from {1 / _MAX_SQUARES:g} "
            f"to {_MAX_SQUARES:g}. Rescale the columns or the weights."
        )


def _sample_rows(codes: Codes) -> Ints:
    """Return evenly spaced rows that are not dropped."""
    rows = np.arange(n_rows := codes.shape[1], step=n_rows // _SAMPLE_ROWS | 1)
    is_used = codes[0, rows] >= 0
    return rows[is_used] if is_used.any() else codes[0].argmax(keepdims=True)


def _subtract_fit(fit: _EffectsFit, offsets: Ints, batch: PanelBatch) -> PanelBatch:
    X = batch.data.X
    groups = (
        _defer_residuals(group, batch.codes, offsets, shift, effects)
        for group, shift, effects in zip(_split_lane_groups(X), fit.shift, fit.effects, strict=True)
    )
    return batch._replace(
        data=batch.data._replace(X=Table.empty(X.n_rows).concatenate_columns(*groups))
    )


def _defer_residuals(
    group: Table, codes: Codes, offsets: Ints, shift: Floats, effects: Floats
) -> Table:
    @cache_last_block  # X and y may be in one group.
    def compute_block(rows: Index) -> Floats:
        source, row_codes = group, codes
        indices = range(group.n_rows)[rows] if isinstance(rows, slice) else rows
        if not (isinstance(indices, range) and indices.step == 1):
            source, row_codes = group.take(indices), codes.take(indices, axis=1)
            indices = range(len(indices))
        spans = source.iter_spans(indices)
        block = subtract_effects(spans, indices, row_codes, offsets, shift, effects)
        return block[:, : group.n_columns]

    return Table.from_function(group.argument, (group.n_rows, group.n_columns), compute_block)


def _compute_max_error(sums: CentredSums, nonzero: Ints) -> float:
    """Return a relative error in the `nonzero` columns too small to change the rank or a fit."""
    norms = sums.norms[nonzero]
    correlations = sums.products[0][np.ix_(nonzero, nonzero)] / np.outer(norms, norms)
    with serial_blas:
        min_eigenvalue = np.linalg.eigvalsh(correlations).min(initial=1)
    return _MAX_RELATIVE_ERROR * float(np.sqrt(max(min_eigenvalue, 0)))


def _combine_effects(
    sparse_effects: SparseEffects | Floats,
    fits: list[_EffectsFit],
    order: Ints,
    offsets: Ints,
    sizes: Sequence[int],
    coef: Floats,
) -> list[Floats]:
    sparse_coef, coef = np.split(coef[order], [len(order) - len(fits[0].norms)])
    coef = np.append(coef, np.zeros(-len(coef) % LANES)).reshape(-1, LANES)
    with serial_blas:
        combined = sparse_effects @ sparse_coef
    combined += sum(np.einsum("gil,gl->i", fit.effects, coef) for fit in fits)
    effects = [combined[offset:][:size] for offset, size in zip(offsets, sizes, strict=True)]
    effects[0] += sum((fit.shift * coef).sum() for fit in fits)
    return effects
