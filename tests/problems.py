"""Small problems with the degeneracies of real data, and the input forms to fit them in."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import scipy.sparse

import fastlin as fl
from fastlin.solvers.dispatch import Method, Task, select_method_by_shape

METHODS = {
    Task.RIDGE: [Method.GRAM, Method.DUAL, Method.ITERATIVE],
    Task.LEAVE_ONE_OUT: [Method.GRAM, Method.DUAL],
    Task.LASSO: [Method.GRAM, Method.WORKING_SET],
    Task.LARGE_ACTIVE_SET: [Method.GRAM, Method.WORKING_SET],
}


def make_forced_selector(method):
    """Return a `select_method_by_shape` that selects `method` for the tasks that it supports."""
    return lambda *shape: method if method in METHODS[shape[-1]] else select_method_by_shape(*shape)


class Problem(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None


def _rescale_columns(X, rng):
    X *= 2.0 ** rng.integers(-7, 8, X.shape[1])


def _set_extreme_units(X, rng):
    X[:, :2] *= [2.0**40, 2.0**-40]


def _set_timestamp(X, rng):
    X[:, 2] = 1.7e9 + 128 * rng.integers(10, size=len(X))


def _set_start_and_end(X, rng):
    X[:, 3] = 2.0**23 + rng.integers(2**22, size=len(X))
    X[:, 4] = X[:, 3] + rng.integers(10, size=len(X))


def _set_dummy_trap(X, rng):
    X[:, -3:] = np.eye(3)[rng.integers(3, size=len(X))]


def _duplicate_column(X, rng):
    X[:, 5] = 2 * X[:, 1]


def _set_constant_column(X, rng):
    X[:, 6] = rng.choice([0, 0.75])


def _repeat_rows(X, rng):
    X[:2] = X[-1]


def _set_outlier_row(X, rng):
    X[2, :3] *= 2.0**12


MUTATIONS = [
    _rescale_columns,
    _set_extreme_units,
    _set_outlier_row,
    _set_timestamp,
    _set_start_and_end,
    _set_dummy_trap,
    _duplicate_column,
    _set_constant_column,
    _repeat_rows,
]


def make_problem(seed):
    """Return a problem whose values are exact in float32, so that every form has equal values."""
    rng = np.random.default_rng(seed)
    n, p = [(40, 10), (90, 12), (11, 10), (7, 12), (6, 20)][seed % 5]
    X = rng.standard_normal((n, p)) * (rng.random((n, p)) < rng.choice([0.3, 1]))
    for mutate in MUTATIONS:
        if rng.random() < 0.25:
            mutate(X, rng)
    X = X.astype("f4").astype(float)
    standardised = (X - X.mean(axis=0)) / np.where(X.std(axis=0) > 0, X.std(axis=0), 1)
    y = standardised @ rng.standard_normal(p) + rng.choice([0.01, 1]) * rng.standard_normal(n)
    if X[:, 3].min() >= 2**23:
        y += X[:, 4] - X[:, 3]
    weights = [None, rng.lognormal(size=n), rng.random(n) * (np.arange(n) != 3)][rng.integers(3)]
    return Problem(X, y + rng.choice([0, 100]), weights)


def _name_columns(X, **dtypes):
    columns = {f"x{j}": column for j, column in enumerate(X.T)}
    return columns | {name: pd.array(columns[name], dtype) for name, dtype in dtypes.items()}


FORMS = {
    "array": lambda X: X,
    "fortran": np.asfortranarray,
    "big-endian": lambda X: X.astype(">f8"),
    "csr": scipy.sparse.csr_array,
    "csc": scipy.sparse.csc_matrix,
    "pandas": lambda X: pd.DataFrame(_name_columns(X, x1="Float64")),
    "polars": lambda X: pl.DataFrame(_name_columns(X)),
    "arrow": lambda X: pa.concat_tables([pa.table(_name_columns(x)) for x in (X[:3], X[3:])]),
}
COARSE_FORMS = {
    "float32": lambda X: X.astype("f4"),
    "float32 csr": lambda X: scipy.sparse.csr_array(X.astype("f4")),
    "mixed": lambda X: pd.DataFrame(_name_columns(X, x0="f4", x5="f4")),
}


def _iter_batches(problem, form):
    for rows in np.array_split(np.arange(len(problem.y)), 2):
        X, y, weights = (values if values is None else values[rows] for values in problem)
        yield form(X), y, weights


def _fit_incrementally(model, problem, form):
    for batch in _iter_batches(problem, form):
        model.partial_fit(*batch)
    return model


def _fit_dask(model, problem, form):
    import dask.array

    X = dask.array.from_array(problem.X, chunks=(len(problem.y) // 2, -1))
    with dask.config.set(scheduler="synchronous"):
        return model.fit(X, *problem[1:])


STREAMS = {
    "partial_fit": _fit_incrementally,
    "fit_batches": lambda model, problem, form: model.fit_batches(_iter_batches(problem, form)),
    "fit_moments": lambda model, problem, form: model.fit_moments(
        sum(fl.Moments.from_data(*batch) for batch in _iter_batches(problem, form))
    ),
    "dask": _fit_dask,
}
