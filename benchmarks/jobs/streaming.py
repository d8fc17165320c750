"""Fits to batches, Parquet files, Dask arrays and saved moments."""

from typing import Any

import dask
import dask.array as da
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset
from sklearn.linear_model import ElasticNetCV
from sklearn.model_selection import TimeSeriesSplit

import fastlin as fl
from benchmarks import data
from benchmarks.job import Entry, Job, K, M, count_gram_work
from benchmarks.jobs.least_squares import make_fit_entry

_BATCH_ROWS, _N_FILES, _N_CHUNKS = 20 * K, 5, 12
_N_DAYS, _N_FORWARD_FOLDS = 365, 30


def _fit_batches(model: Any, X: Any, y: Any) -> Any:
    for start in range(0, len(y), _BATCH_ROWS):
        model.partial_fit(X[start : start + _BATCH_ROWS], y[start : start + _BATCH_ROWS])
    return model.coef_


def _fit_intelex(X: Any, y: Any) -> Any:
    from sklearnex.linear_model import IncrementalLinearRegression

    return _fit_batches(IncrementalLinearRegression(), X, y)


def _fit_numpy(X: Any, y: Any) -> Any:
    gram = 0
    for start in range(0, len(y), _BATCH_ROWS):
        rows = slice(start, start + _BATCH_ROWS)
        batch = np.column_stack([X[rows], np.ones_like(y[rows]), y[rows]])
        gram += batch.T @ batch
    return np.linalg.solve(gram[:-1, :-1], gram[:-1, -1])[:-1]


def _make_parquet(n_rows: int, n_columns: int) -> data.Data:
    X, y = data.make_regression(n_rows // _N_FILES, n_columns, order="F")
    table = pa.table({f"x{j}": column for j, column in enumerate(X.T)} | {"y": y})
    return data.write_parquet([table] * _N_FILES, use_dictionary=False)


def _fit_files(files: Any, _: Any) -> int:
    return fl.LinearRegression().fit_batches(files, target="y").moments_.n_samples


def _read_files(files: Any, _: Any) -> int:
    """Read in small buffers, which is faster than pyarrow's default."""
    options = pyarrow.dataset.ParquetFragmentScanOptions(
        pre_buffer=False, use_buffered_stream=True, buffer_size=1 << 16
    )
    return sum(map(len, files.to_batches(fragment_scan_options=options)))


def _make_dask_arrays(n_rows: int, n_columns: int) -> data.Data:
    """Return chunked arrays, held in memory for Dask's threads. The last feature is ones."""
    X, y = data.make_regression(n_rows, n_columns)
    X[:, -1] = 1
    chunk_rows = -(-n_rows // _N_CHUNKS)
    return dask.persist(
        da.from_array(X, (chunk_rows, -1), name=False), da.from_array(y, chunk_rows, name=False)
    )


def _make_daily_frame(n_rows: int, n_columns: int) -> data.Data:
    """Return a Polars frame of features, y and one of 365 days, in random order."""
    rng = np.random.default_rng(0)
    columns = {f"x{j}": rng.random(n_rows) for j in range(n_columns)}
    y, day = columns["x0"] + rng.random(n_rows), rng.integers(_N_DAYS, size=n_rows)
    return (pl.DataFrame(columns | {"y": y, "day": day}),)


def _sum_daily_moments(frame: Any) -> Any:
    return sum(fl.Moments.by_group(frame, "day", target="y").values()).means


def _fit_all_days(frame: Any) -> Any:
    return fl.LinearRegression().fit(frame.drop("y", "day"), frame["y"]).moments_.means


def _make_daily_moments(n_rows: int, n_columns: int) -> data.Data:
    """Return rows, the moments of each day, and forward folds of complete days as row indices."""
    X, y = data.make_regression(n_rows, n_columns)
    rows = np.array_split(np.arange(n_rows), _N_DAYS)
    moments = [fl.Moments.from_data(X[day], y[day]) for day in rows]
    folds = [
        tuple(np.arange(rows[days[0]][0], rows[days[-1]][-1] + 1) for days in split)
        for split in TimeSeriesSplit(_N_FORWARD_FOLDS).split(rows)
    ]
    return X, y, moments, folds


def _fit_daily_moments(X: Any, y: Any, moments: Any, folds: Any) -> Any:
    return fl.ElasticNetCV(cv=TimeSeriesSplit(_N_FORWARD_FOLDS)).fit_moments(moments).coef_


def _fit_daily_rows(X: Any, y: Any, moments: Any, folds: Any) -> Any:
    return ElasticNetCV(cv=folds, n_jobs=-1).fit(X, y).coef_


JOBS = [
    Job(
        "partial_fit",
        "`partial_fit`, batches of 20k rows",
        data.make_regression,
        {(40 * K, 20): None, (M, 20): 3},
        [
            Entry("fastlin", lambda X, y: _fit_batches(fl.LinearRegression(), X, y)),
            Entry("NumPy normal equations", _fit_numpy),
            Entry("scikit-learn-intelex", _fit_intelex, "sklearnex"),
        ],
        target_entry="scikit-learn-intelex",
        count_work=count_gram_work,
    ),
    Job(
        "parquet",
        "`fit_batches` on Parquet",
        _make_parquet,
        {(10 * K, 20): None, (2 * M, 20): 1 / 1.3},
        [Entry("fastlin", _fit_files), Entry("Only reading it with pyarrow", _read_files)],
        has_peers=False,
    ),
    Job(
        "by_group",
        "`Moments.by_group`, 365 days in random order",
        _make_daily_frame,
        {(10 * K, 20): None, (2 * M, 20): None},
        [Entry("fastlin", _sum_daily_moments), Entry("One fit of all rows", _fit_all_days)],
        has_peers=False,
    ),
    Job(
        "forward_folds",
        "`ElasticNetCV.fit_moments`, 365 days, 30 forward folds",
        _make_daily_moments,
        {(4 * K, 5): None, (50 * K, 30): None},
        [Entry("fastlin", _fit_daily_moments), Entry("scikit-learn", _fit_daily_rows)],
        tolerance=1e-3,
    ),
    Job(
        "dask",
        "Fit, Dask array",
        _make_dask_arrays,
        {(10 * K, 20): None, (M, 20): 10},
        [
            make_fit_entry("fastlin", "LinearRegression", fit_intercept=False),
            Entry("Dask lstsq", lambda X, y: da.linalg.lstsq(X, y)[0].compute(), "dask"),
        ],
        count_work=count_gram_work,
    ),
]
