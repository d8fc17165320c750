"""Least squares and ridge, by each library's fastest method."""

import functools
import importlib
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
from sklearn.preprocessing import OneHotEncoder

import fastlin as fl
from benchmarks import data
from benchmarks.job import Entry, Job, K, M, count_gram_work

_MODULES = {
    "scikit-learn": "sklearn.linear_model",
    "scikit-learn-intelex": "sklearnex.linear_model",
}


def import_estimator(library: str, name: str) -> Any:
    """Return the class `name` of a library that follows scikit-learn's API."""
    return getattr(importlib.import_module(_MODULES.get(library, library)), name)


def make_fit_entry(library: str, name: str, attribute: str = "coef_", **options: Any) -> Entry:
    """Return an entry that fits a library's estimator `name`, and returns its `attribute`."""

    def fit_estimator(*arguments: Any) -> Any:
        return getattr(import_estimator(library, name)(**options).fit(*arguments), attribute)

    return Entry(library, fit_estimator, _MODULES.get(library, library).partition(".")[0])


def _make_points(n_rows: int, n_columns: int) -> data.Data:
    X, y = data.make_regression(n_rows, n_columns)
    return X.ravel(), y


def _make_pandas_frame(n_rows: int, n_columns: int) -> data.Data:
    """Return a frame that is one column-major array, which peers too can read without a copy."""
    X, y = data.make_regression(n_rows, n_columns, order="F")
    return pd.DataFrame(X).add_prefix("x"), pd.Series(y)


def _make_polars_frame(n_rows: int, n_columns: int) -> data.Data:
    X, y = data.make_regression(n_rows, n_columns, order="F")
    return pl.DataFrame(X, orient="row"), pl.Series(y)


def _make_weighted(n_rows: int, n_columns: int) -> data.Data:
    weights = np.random.default_rng(1).uniform(0.5, 2, n_rows)
    return *data.make_regression(n_rows, n_columns), weights


def _make_dummy_trap(n_rows: int, n_columns: int) -> data.Data:
    """Return features whose last four are every level of a category, so they sum to one."""
    X, y = data.make_regression(n_rows, n_columns)
    X[:, -4:] = np.eye(4)[np.random.default_rng(1).integers(4, size=n_rows)]
    return X, y + X[:, -1]


def _make_collinear_float32(n_rows: int, n_columns: int) -> data.Data:
    """Return float32 features, of which the last four nearly repeat the first four."""
    X, y = data.make_regression(n_rows, n_columns)
    X[:, -4:] = X[:, :4] + X[:, -4:] / 1000
    return X.astype(np.float32), y.astype(np.float32)


def _make_one_hot(n_rows: int, n_columns: int) -> data.Data:
    """Return the sparse encoding of five categories, with some levels rarer than others."""
    rng, n_levels = np.random.default_rng(0), n_columns // 5
    levels = (n_levels * rng.random((n_rows, 5)) ** 2).astype(int)
    X = OneHotEncoder(categories=[np.arange(n_levels)] * 5).fit_transform(levels)
    return X, X @ rng.standard_normal(n_columns) + rng.standard_normal(n_rows)


def solve_normal_equations(X: Any, y: Any, weights: Any = None, alpha: float = 0) -> Any:
    """Solve the raw normal equations: no checks, no centring, and no copy without weights."""
    X, y = np.asarray(X), np.asarray(y)
    n, p = X.shape
    ones = np.ones(n)
    if weights is not None:
        ones = np.sqrt(weights)
        X, y = X * ones[:, None], (y.T * ones).T
    gram = np.empty((p + 1, p + 1))
    gram[:p, :p] = X.T @ X + alpha * np.eye(p) if alpha else X.T @ X
    gram[p, :p] = gram[:p, p] = ones @ X
    gram[p, p] = n if weights is None else weights.sum()
    return np.linalg.solve(gram, np.concatenate([(y.T @ X).T, [ones @ y]]))[:p].T


def _solve_lstsq(X: Any, y: Any) -> Any:
    X, y = np.asarray(X), np.asarray(y)
    return np.linalg.lstsq(X - X.mean(axis=0), y - y.mean())[0]


def _solve_dual(X: Any, y: Any) -> Any:
    gram = X @ X.T
    gram -= gram.mean(axis=0)
    gram -= gram.mean(axis=1, keepdims=True)
    return np.linalg.solve(gram + 1, y - y.mean()) @ X


def _fit_line(x: Any, y: Any) -> Any:
    n, total = len(x), x.sum()
    return (n * (x @ y) - total * y.sum()) / (n * (x @ x) - total * total)


FASTLIN = make_fit_entry("fastlin", "LinearRegression")
SCIKIT_LEARN = make_fit_entry("scikit-learn", "LinearRegression")
INTELEX = make_fit_entry("scikit-learn-intelex", "LinearRegression")
NORMAL_EQUATIONS = Entry("NumPy normal equations", solve_normal_equations)
LSTSQ = Entry("NumPy lstsq", _solve_lstsq)
_FITS = [FASTLIN, NORMAL_EQUATIONS, SCIKIT_LEARN, INTELEX]

JOBS = [
    Job(
        "line",
        "`simple_linear_regression`",
        _make_points,
        {(100, 1): None, (100 * K, 1): None, (20 * M, 1): 3},
        [
            Entry("fastlin", lambda x, y: fl.simple_linear_regression(x, y).slope),
            Entry(NORMAL_EQUATIONS.name, _fit_line),
            Entry(SCIKIT_LEARN.name, lambda x, y: SCIKIT_LEARN.run(x[:, None], y)),
            Entry(INTELEX.name, lambda x, y: INTELEX.run(x[:, None], y), INTELEX.requires),
        ],
        count_work=count_gram_work,
    ),
    Job(
        "fit",
        "`LinearRegression.fit`",
        data.make_regression,
        dict.fromkeys((n, 10) for n in (100, K, 10 * K))
        | dict.fromkeys((100 * K, p) for p in (1, 3, 10, 30, 100))
        | {(100 * K, 300): 1.5, (M, 10): 3, (5 * M, 10): 3, (20 * K, K): 1},
        _FITS,
        count_work=count_gram_work,
    ),
    Job(
        "few_rows",
        "Fit, few rows for each column",
        data.make_regression,
        {(2 * K, 117): None, (10 * K, 2 * K): 1.1},
        [FASTLIN, NORMAL_EQUATIONS],
        count_work=count_gram_work,
    ),
    *(
        Job(
            name, title, make_data, {(K, 10): None, (M, 30): 2}, entries, count_work=count_gram_work
        )
        for name, title, make_data, entries in [
            ("pandas", "Fit, pandas frame", _make_pandas_frame, _FITS),
            ("polars", "Fit, Polars frame", _make_polars_frame, _FITS),
            ("weights", "Fit with weights", _make_weighted, _FITS[:3]),
            (
                "dummy_trap",
                "Fit with a dummy trap",
                _make_dummy_trap,
                [FASTLIN, LSTSQ, SCIKIT_LEARN],
            ),
        ]
    ),
    Job(
        "collinear",
        "Fit, collinear float32",
        _make_collinear_float32,
        {(2 * K, 130): None, (20 * K, 400): 2},
        [FASTLIN, SCIKIT_LEARN],
        tolerance=0.01,  # scikit-learn solves in float32.
    ),
    Job(
        "ridge",
        "`Ridge.fit`",
        data.make_regression,
        {(442, 10): None, (2 * M, 10): 3},
        [
            make_fit_entry("fastlin", "Ridge"),
            Entry(NORMAL_EQUATIONS.name, functools.partial(solve_normal_equations, alpha=1)),
            make_fit_entry("scikit-learn", "Ridge"),
            make_fit_entry("scikit-learn-intelex", "Ridge"),
        ],
        count_work=count_gram_work,
    ),
    Job(
        "ridge_targets",
        "`Ridge.fit`, 1,000 targets",
        functools.partial(data.make_many_targets, K),
        {(K, 40): None, (40 * K, 768): 2},
        [make_fit_entry("fastlin", "Ridge"), make_fit_entry("scikit-learn", "Ridge")],
    ),
    Job(
        "threads",
        "`LinearRegression.fit`",
        data.make_regression,
        {(100 * K, 10): None, (5 * M, 10): None},
        [FASTLIN, Entry("One thread", make_fit_entry("fastlin", "LinearRegression", n_jobs=1).run)],
        has_peers=False,
    ),
]
WIDE_OR_SPARSE_JOBS = [
    Job(
        "wide",
        "Fit, more columns than rows",
        data.make_regression,
        {(20, 200): None, (100, 100 * K): None, (K, 10 * K): 1.1},
        [FASTLIN, Entry(NORMAL_EQUATIONS.name, _solve_dual), SCIKIT_LEARN],
        count_work=count_gram_work,
    ),
    Job(
        "one_hot",
        "Fit, sparse one-hot columns",
        _make_one_hot,
        {(K, 20): None, (100 * K, 500): 1, (M, K): 1, (200 * K, 20 * K): 1},
        # The loosest tolerance at which scikit-learn gets 6 digits. Its default gives 3.
        [FASTLIN, make_fit_entry("scikit-learn", "LinearRegression", tol=1e-9)],
    ),
]
