"""Tables with categories and with missing values."""

import functools
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import sklearn.linear_model
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from threadpoolctl import threadpool_limits

import fastlin as fl
from benchmarks import data
from benchmarks.job import Entry, Job, K, M, count_gram_work
from benchmarks.jobs.formulas import make_factors
from benchmarks.jobs.least_squares import import_estimator, make_fit_entry, solve_normal_equations

_N_LEVELS = {"weekday": 7, "hour": 24, "route": 60, "zone": 260}
_ROWS_PER_LEVEL = 40, 67, 167, 667, 2000  # Of a policy's large factors. The others have 10 levels.
_INCOME_DEVIATION = 5000
_LASSO_ALPHA = 1e-3
_N_CHECKED_ROWS, _N_FILES = 1000, 5


def _make_trips(n_rows: int, n_columns: int) -> data.Data:
    """Return a pandas frame of numbers and four categories, and y."""
    X, y = data.make_regression(n_rows, n_columns - len(_N_LEVELS))
    frame, rng = pd.DataFrame(X).add_prefix("x"), np.random.default_rng(1)
    for name, count in _N_LEVELS.items():
        codes = rng.integers(count, size=n_rows)
        frame[name] = pd.Categorical.from_codes(codes, [f"{name} {k:03}" for k in range(count)])
        y = y + rng.standard_normal(count)[codes]
    return frame, y


def _make_text_trips(n_rows: int, n_columns: int) -> data.Data:
    X, y = _make_trips(n_rows, n_columns)
    return pl.from_pandas(X).cast(dict.fromkeys(_N_LEVELS, pl.String)), y


def _make_fitted_trips(n_rows: int, n_columns: int) -> data.Data:
    """Return the frame, and each library's model of its first rows."""
    X, y = _make_trips(n_rows, n_columns)
    training = X[: 10 * K], y[: 10 * K]
    models = {"fastlin": fl.Ridge().fit(*training)}
    if _GLUM_PREDICT.is_installed:
        models["glum"] = _make_glum(1 / len(training[1]), 0).fit(*training)
    return X, models


def _make_policies(n_rows: int, n_columns: int) -> data.Data:
    """Return a pandas frame of factors with Zipf frequencies and an unscaled column, and y."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"income": _INCOME_DEVIATION * rng.standard_normal(n_rows)})
    y = frame["income"].to_numpy() / _INCOME_DEVIATION + rng.standard_normal(n_rows)
    sizes = [np.clip(n_rows, 100 * K, 200 * K) // count for count in _ROWS_PER_LEVEL]
    for k, size in enumerate(sizes + [10] * (n_columns - 1 - len(sizes))):
        codes = data.sample_zipf(rng, size, n_rows)
        frame[f"factor {k}"] = pd.Categorical(codes)
        y += rng.standard_normal(size)[codes] / 2
    return frame, y


def _make_workers(n_rows: int, n_columns: int) -> data.Data:
    """Return a frame with workers and firms as categories, which few moves connect, and y."""
    rng = np.random.default_rng(0)
    factors = make_factors("local", n_rows, rng)
    frame = pd.DataFrame(rng.standard_normal((n_rows, n_columns - 2))).add_prefix("x")
    y = frame.sum(axis=1).to_numpy() + rng.standard_normal(n_rows)
    for name in "worker", "firm":
        frame[name] = pd.Categorical(factors[name])
        y += rng.standard_normal(n_rows)[factors[name]]
    return frame, y


def _make_incomplete_rows(n_rows: int, n_columns: int) -> data.Data:
    """Return a regression in which 3% of the rows have a NaN."""
    X, y = data.make_regression(n_rows, n_columns)
    rng = np.random.default_rng(1)
    rows = rng.choice(n_rows, 3 * n_rows // 100, replace=False)
    X[rows, rng.integers(n_columns, size=len(rows))] = np.nan
    return X, y


def _make_incomplete_columns(n_rows: int, n_columns: int) -> data.Data:
    """Return skewed, unscaled columns. Every second one has 8% of its values missing."""
    rng = np.random.default_rng(0)
    X = rng.random((n_rows, n_columns)) ** 3
    y = X @ rng.standard_normal(n_columns) + 0.1 * rng.standard_normal(n_rows)
    X *= np.logspace(-1, 3, n_columns)
    for column in X.T[1::2]:
        column[rng.random(n_rows) < 0.08] = np.nan
    return X, y


def _make_incomplete_parquet(n_rows: int, n_columns: int) -> data.Data:
    X, y = _make_incomplete_columns(n_rows // _N_FILES, n_columns)
    columns = {f"x{j}": pa.array(column, from_pandas=True) for j, column in enumerate(X.T)}
    return data.write_parquet([pa.table(columns | {"y": y})] * _N_FILES, use_dictionary=False)


def _make_glum(alpha: float, l1_ratio: float) -> Any:
    return import_estimator("glum", "GeneralizedLinearRegressor")(alpha=alpha, l1_ratio=l1_ratio)


def _fit_glum_cv(X: Any, y: np.ndarray) -> Any:
    """Fit on one thread, which at this size is several times faster than on all."""
    options = {"l1_ratio": 1, "cv": 5, "n_alphas": 20, "min_alpha_ratio": 1e-3}
    model = import_estimator("glum", "GeneralizedLinearRegressorCV")(**options)
    with threadpool_limits(1):
        return model.fit(X, y).predict(X[:_N_CHECKED_ROWS])


def _add_encoder(model: Any, remainder: Any = "passthrough") -> Any:
    encoder = OneHotEncoder(), make_column_selector(dtype_include="category")
    return make_pipeline(make_column_transformer(encoder, remainder=remainder), model)


def _make_entry(name: str, make_model: Any, **options: Any) -> Entry:
    """Return an entry that gives fitted values, as a factor's lasso coefficients are not unique."""
    return Entry(
        name, lambda X, y: make_model(len(y)).fit(X, y).predict(X[:_N_CHECKED_ROWS]), **options
    )


def _cast_and_fit(X: Any, y: np.ndarray) -> Any:
    return fl.Ridge().fit(X.cast(dict.fromkeys(_N_LEVELS, pl.Categorical)), y).coef_


def _solve_complete_rows(X: np.ndarray, y: np.ndarray) -> Any:
    mask = ~np.isnan(X @ np.ones(X.shape[1]) + y)  # Several times faster than `isnan(X).any(1)`.
    return solve_normal_equations(X.compress(mask, axis=0), y[mask])


def _impute_and_fit(X: Any, y: Any) -> Any:
    ridge = sklearn.linear_model.Ridge(copy_X=False)
    return make_pipeline(SimpleImputer(add_indicator=True), ridge).fit(X, y)[-1].coef_


def _fit_files(missing: str, files: Any, _: Any) -> Any:
    model = fl.Ridge(missing=missing).fit_batches(files, target="y")
    return model.coef_[: model.n_features_in_]


_RIDGE = _make_entry("fastlin", lambda _: fl.Ridge())
_GLUM_PREDICT = Entry("glum", lambda X, models: models["glum"].predict(X), "glum")
_TRIPS, _POLICIES = "8 numbers and 4 categories", "thousands of levels and an unscaled column"
_DEFAULT_SOLVER_TOLERANCE = 0.02

JOBS = [
    Job(
        "categories_ridge",
        f"`Ridge.fit`, {_TRIPS}",
        _make_trips,
        {(10 * K, 12): None, (M, 12): 15},
        [
            _RIDGE,
            _make_entry("glum", lambda n_rows: _make_glum(1 / n_rows, 0), requires="glum"),
            _make_entry("scikit-learn", lambda _: _add_encoder(sklearn.linear_model.Ridge())),
        ],
        tolerance=_DEFAULT_SOLVER_TOLERANCE,
    ),
    Job(
        "categories_lasso",
        f"`Lasso.fit`, {_TRIPS}",
        _make_trips,
        {(10 * K, 12): None, (M, 12): 15},
        [
            _make_entry("fastlin", lambda _: fl.Lasso(_LASSO_ALPHA)),
            _make_entry("glum", lambda _: _make_glum(_LASSO_ALPHA, 1), requires="glum"),
        ],
        tolerance=_DEFAULT_SOLVER_TOLERANCE,
    ),
    Job(
        "categories_lasso_cv",
        f"`LassoCV`, 5 folds, 20 alphas, {_TRIPS}",
        _make_trips,
        {(10 * K, 12): None},
        [
            _make_entry("fastlin", lambda _: fl.LassoCV(alphas=20)),
            Entry("glum", _fit_glum_cv, "glum"),
        ],
        tolerance=_DEFAULT_SOLVER_TOLERANCE,
    ),
    Job(
        "categories_loo",
        f"`RidgeCV`, leave-one-out, {_TRIPS}",
        _make_trips,
        {(10 * K, 12): None, (100 * K, 12): None},
        [
            make_fit_entry("fastlin", "RidgeCV", "best_score_"),
            Entry(
                "scikit-learn",
                lambda X, y: _add_encoder(sklearn.linear_model.RidgeCV()).fit(X, y)[-1].best_score_,
            ),
        ],
    ),
    Job(
        "categories_predict",
        f"`predict`, {_TRIPS}",
        _make_fitted_trips,
        {(10 * K, 12): None, (2 * M, 12): 3},
        [Entry("fastlin", lambda X, models: models["fastlin"].predict(X)), _GLUM_PREDICT],
    ),
    Job(
        "categories_text",
        "`Ridge.fit`, categories as text",
        _make_text_trips,
        {(10 * K, 12): None, (M, 12): 1},
        [
            make_fit_entry("fastlin", "Ridge", categorical_features=[*_N_LEVELS]),
            Entry("A cast in Polars, and then the fit", _cast_and_fit),
        ],
        has_peers=False,
    ),
    Job(
        "levels_ridge",
        f"`Ridge.fit`, {_POLICIES}",
        _make_policies,
        {(5 * K, 7): None, (60 * K, 15): 10, (100 * K, 21): 25, (M, 41): None},
        [
            _RIDGE,
            _make_entry(
                "scikit-learn",  # Scaling speeds up its solver, and barely changes the penalty.
                lambda _: _add_encoder(sklearn.linear_model.Ridge(tol=1e-10), StandardScaler()),
                max_rows=100 * K,
            ),
        ],
        max_seconds={(M, 41): 3},
        tolerance=1e-3,
    ),
    Job(
        "levels_ridge_cv",
        f"`RidgeCV`, 5 folds, {_POLICIES}",
        _make_policies,
        {(5 * K, 7): None, (100 * K, 41): None},
        [make_fit_entry("fastlin", "RidgeCV", "best_score_", cv=5)],
        max_seconds={(100 * K, 41): 3},
    ),
    Job(
        "levels_lasso",
        f"`Lasso.fit`, {_POLICIES}",
        _make_policies,
        {(5 * K, 7): None, (200 * K, 21): None},
        [make_fit_entry("fastlin", "Lasso", alpha=1e-5)],
    ),
    Job(
        "levels_connected",
        "`LinearRegression.fit`, two weakly connected categories",
        _make_workers,
        {(30 * K, 3): None, (120 * K, 3): 1 / 3},
        [
            Entry("fastlin", lambda X, y: fl.LinearRegression().fit(X, y).coef_[:1]),
            Entry(
                "`ols`, absorbing both",
                lambda X, y: fl.ols("y ~ x0 | worker + firm", X.assign(y=y)).params,
            ),
        ],
        has_peers=False,
    ),
    Job(
        "missing_drop",
        "Fit, dropping 3% of the rows",
        _make_incomplete_rows,
        {(K, 20): None, (2 * M, 20): 4},
        [
            make_fit_entry("fastlin", "LinearRegression", missing="drop"),
            Entry("NumPy normal equations", _solve_complete_rows),
        ],
        count_work=count_gram_work,
    ),
    Job(
        "missing_impute",
        "`Ridge.fit`, imputing 8% of the values in 8 columns",
        _make_incomplete_columns,
        {(10 * K, 17): None, (1500 * K, 17): 20},
        [
            make_fit_entry("fastlin", "Ridge", missing="impute"),
            Entry("scikit-learn", _impute_and_fit),
        ],
        count_work=count_gram_work,
    ),
    Job(
        "missing_parquet",
        '`Ridge.fit_batches` on Parquet, `missing="impute"`',
        _make_incomplete_parquet,
        {(20 * K, 17): None, (1500 * K, 17): 1 / 1.5},
        [
            Entry("fastlin", functools.partial(_fit_files, "impute")),
            Entry('`missing="drop"`', functools.partial(_fit_files, "drop")),
        ],
        has_peers=False,
        tolerance=0.1,  # Both estimate the same slopes, from different rows.
    ),
]
