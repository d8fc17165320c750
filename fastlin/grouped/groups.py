"""A regression for each group of rows."""

import dataclasses
import math
from typing import Any

import numpy as np

from fastlin.grouped.fits import Fits
from fastlin.grouped.grouped_input import GroupedInput, sort_rows, sum_ranges
from fastlin.inputs import Dataset
from fastlin.inputs.dask import collect_dask
from fastlin.inputs.labels import combine_labels, encode_columns
from fastlin.inputs.outputs import take_labels
from fastlin.kernels.grouped.fitting import KernelDesign, solve_moments
from fastlin.kernels.moments.sums import SQUARES
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.kernels.runtime.simd import LANES
from fastlin.moments import compute_sums
from fastlin.parallel import threads
from fastlin.serialization.pickling import public

_MAX_BATCH_ELEMENTS = 1 << 18  # The moments of a batch of groups must stay in the cache.
# A group that would take longer in a SIMD lane uses the tiled kernel of `Moments` instead.
_MAX_LANE_NS = 300_000
_MIN_TILED_FEATURES = 72  # With fewer, gathering the rows costs more than tiles save.
# Fewer batches cannot be balanced across threads, so they run in sequence, each on all threads.
_MIN_PARALLEL_BATCHES = 8


@public
def fit_groups(
    X: Any,
    y: Any,
    groups: Any,
    sample_weight: Any = None,
    *,
    fit_intercept: bool = True,
    alpha: float = 0.0,
    categorical_features: Any = "from_dtype",
    n_jobs: int | None = None,
) -> Fits:
    """Fit least squares, or ridge with `alpha`, to the rows of each group, in order of the keys.

    `groups` has a label of any type for each row, or several columns of them. Each target
    excludes the rows where it, a feature or a label is missing. A coefficient that a group's rows
    do not determine is NaN.

    A column with a categorical dtype, or that `categorical_features` lists, gets a coefficient for
    each level except the reference, which is the same in all groups.
    """
    X, y, groups, sample_weight = collect_dask(X=X, y=y, groups=groups, sample_weight=sample_weight)
    options = fit_intercept, alpha, categorical_features, n_jobs
    inputs = GroupedInput(X, y, sample_weight, *options, groups=groups)
    columns, sources = encode_columns(groups, "groups", inputs.data.X.n_rows, allow_missing=True)
    labels, column_codes = combine_labels(columns)
    key_columns = [column.keys[codes] for column, codes in zip(columns, column_codes, strict=True)]
    order, edges = sort_rows(labels, n_jobs)
    out = inputs.allocate_results(len(labels.keys))
    for design in inputs.build_designs(order):
        _fit_design(inputs, design, edges, out, n_jobs)

    keys = key_columns[0]
    if len(sources) > 1:
        keys = np.column_stack(
            [np.fromiter(c if c.dtype.kind in "Mm" else c.tolist(), object) for c in key_columns]
        )
    names = [
        ("group" if len(sources) == 1 else f"group{k}") if name in (None, "") else name
        for k, (name, _) in enumerate(sources)
    ]
    return dataclasses.replace(
        inputs.build_fits(out),
        keys=keys,
        key_names=tuple(names),
        key_arrays=tuple(key_columns),
        key_series=tuple(take_labels(source, order[edges[:-1]]) for _, source in sources),
        index=None,
    )


def _fit_design(
    inputs: GroupedInput, design: KernelDesign, edges: Ints, out: Floats, n_jobs: int | None
) -> None:
    batch_size = max(LANES, _MAX_BATCH_ELEMENTS // math.prod(design.moments_shape))
    firsts = range(0, len(out), batch_size)
    is_sequential = len(firsts) < _MIN_PARALLEL_BATCHES

    def fit_batch(first: int) -> None:
        bounds = edges[first : first + batch_size + 1]
        uses_all_threads = is_sequential or bounds[-1] - bounds[0] > edges[-1] / 4
        moments = _sum_groups(inputs, design, bounds, n_jobs if uses_all_threads else 1)
        inputs.predictors.append(solve_moments(design, moments, first, out))

    threads.run_tasks(fit_batch, firsts, 1 if is_sequential else n_jobs)


def _sum_groups(
    inputs: GroupedInput, design: KernelDesign, edges: Ints, n_jobs: int | None
) -> Floats:
    """Return each group's moments. Large groups use the tiled kernel, and others a lane each."""
    starts, stops, tiled = edges[:-1], edges[1:].copy(), {}
    if inputs.p >= _MIN_TILED_FEATURES and not inputs.exponents.any():
        for group in np.flatnonzero((stops - starts) * design.row_ns > _MAX_LANE_NS):
            rows = design.order[starts[group] : stops[group]]
            if (packed := _sum_tiled(inputs.data, design.targets, rows, n_jobs)) is not None:
                tiled[group], stops[group] = packed, starts[group]
    moments = sum_ranges(inputs, design, starts, stops, n_jobs)
    for group, packed in tiled.items():
        moments[group] = packed
    return moments


def _sum_tiled(data: Dataset, targets: Ints, rows: Ints, n_jobs: int | None) -> Floats | None:
    """Return a group's moments from `compute_sums`, or None if values are invalid or extreme."""
    if len(targets) < data.y.n_columns:
        data = data._replace(y=data.y.select(targets))
    try:
        sums = compute_sums(data.take(rows), n_jobs)
    except ValueError:
        return None
    sums.packed[0, data.X.n_columns + SQUARES, -1] = sums.n_samples
    return sums.packed if sums.exponents is None else None
