"""Seeded problems that several jobs share."""

import functools
import tempfile
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow.dataset
import pyarrow.parquet
import scipy.sparse

Data = tuple[Any, ...]


def make_regression(n_rows: int, n_columns: int, noise: float = 1.0, order: str = "C") -> Data:
    """Return standard normal features, and a noisy linear target."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal(n_rows * n_columns).reshape(n_rows, n_columns, order=order)
    return X, X @ rng.standard_normal(n_columns) + 1 + noise * rng.standard_normal(n_rows)


def make_correlated(n_rows: int, n_columns: int) -> Data:
    """Return columns correlated 0.3, up to 30 of them informative (20 if X is wide)."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, n_columns)) * 0.7**0.5
    X += rng.standard_normal((n_rows, 1)) * 0.3**0.5
    n_active = min(n_columns, 20 if n_columns > n_rows else 30)
    return X, X[:, :n_active] @ rng.standard_normal(n_active) + rng.standard_normal(n_rows)


def make_many_targets(n_targets: int, n_rows: int, n_columns: int) -> Data:
    """Return skewed columns whose scales span four decades, and targets of eight signals."""
    rng = np.random.default_rng(0)
    X = rng.random((n_rows, n_columns)) ** 3
    signals = X @ rng.standard_normal((n_columns, 8)) / n_columns**0.5
    Y = rng.standard_normal((n_rows, n_targets))
    Y += signals @ rng.standard_normal((8, n_targets))
    X *= np.logspace(-1, 3, n_columns)
    return X, Y


def sample_zipf(rng: np.random.Generator, n_levels: int, size: int) -> np.ndarray:
    """Return codes below `n_levels`, of which the kth has a frequency proportional to 1/k."""
    cdf = np.cumsum(1 / np.arange(1, n_levels + 1))
    return cdf.searchsorted(cdf[-1] * rng.random(size))


@functools.lru_cache(2)  # Consecutive jobs share both their shapes.
def make_hashed(n_rows: int, n_columns: int) -> Data:
    """Return rows of 30 words with Zipf frequencies, their target, and a test set."""
    rng, n_total = np.random.default_rng(0), n_rows + n_rows // 9
    words = rng.permutation(n_columns)[sample_zipf(rng, n_columns, 30 * n_total)]
    indptr = 30 * np.arange(n_total + 1, dtype=np.int32)
    X = scipy.sparse.csr_array(
        (np.ones(len(words)), words.astype("i4"), indptr), (n_total, n_columns)
    )
    X.sum_duplicates()
    X.data[:] = 1
    signal = X @ rng.standard_normal(n_columns)
    y = (signal - signal.mean()) / signal.std() + rng.normal(0, 0.5, n_total)
    return X[:n_rows], y[:n_rows], (X[n_rows:], y[n_rows:])


def write_parquet(tables: Iterable[Any], **options: Any) -> Data:
    """Return a dataset with a file for each table, and its directory, deleted when unreferenced."""
    directory = tempfile.TemporaryDirectory()
    for index, table in enumerate(tables):
        pyarrow.parquet.write_table(table, f"{directory.name}/{index}.parquet", **options)
    return pyarrow.dataset.dataset(directory.name), directory
