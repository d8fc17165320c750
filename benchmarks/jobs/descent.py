"""Gradient descent in fastlin, in a NumPy loop and in scikit-learn."""

import functools
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.feature_extraction import FeatureHasher
from sklearn.linear_model import SGDRegressor

import fastlin as fl
from benchmarks import data
from benchmarks.job import Entry, Job, K, M, count_gram_work, count_read_work
from benchmarks.jobs.least_squares import make_fit_entry

_RATE = 0.001


def _make_fixed_rate_entries(batch_size: int | None, n_epochs: int) -> list[Entry]:
    """Return entries that take the same steps through rows in order."""

    def fit_numpy(X: Any, y: Any) -> Any:
        coef, intercept, size = np.zeros(X.shape[1]), 0.0, batch_size or len(y)
        for _ in range(n_epochs):
            for start in range(0, len(y), size):
                batch = X[start : start + size]
                residuals = batch @ coef + intercept - y[start : start + size]
                step = _RATE * 2 / len(batch)
                coef -= step * (residuals @ batch)
                intercept -= step * residuals.sum()
        return coef

    model = fl.GradientDescentRegressor(
        _RATE, max_iter=n_epochs, batch_size=batch_size, tol=None, shuffle=False
    )
    return [Entry("fastlin", lambda X, y: model.fit(X, y).coef_), Entry("NumPy", fit_numpy)]


def _make_with_test_set(n_rows: int, n_columns: int) -> data.Data:
    """Return a problem, and its own rows as the test set."""
    X, y = data.make_regression(n_rows, n_columns)
    return X, y, (X, y)


def _make_small_sample(n_rows: int, n_columns: int) -> data.Data:
    """Return hashed rows that are their own test set, since so few generalise poorly."""
    X, y, _ = data.make_hashed(n_rows, n_columns)
    return X, y, (X, y)


def _make_hashed_batches(batch_rows: int, n_rows: int, n_columns: int) -> data.Data:
    X, y, test_set = data.make_hashed(n_rows, n_columns)
    slices = [slice(start, start + batch_rows) for start in range(0, n_rows, batch_rows)]
    return [(X[rows], y[rows]) for rows in slices], test_set


def _make_growing_levels(n_rows: int, n_columns: int) -> data.Data:
    """Return batches of 1,000 rows of text IDs, of which each adds hundreds, and a test set."""
    rng, n_total = np.random.default_rng(0), n_rows + 1000
    codes = (np.arange(1, n_total + 1)[:, None] * rng.random((n_total, n_columns)) ** 8).astype(int)
    X = pd.DataFrame({f"id{j}": [f"{j}:{code}" for code in codes[:, j]] for j in range(n_columns)})
    y = np.sin(codes).sum(axis=1) + rng.normal(0, 0.5, n_total)
    *batches, test_set = [(X[i : i + 1000], y[i : i + 1000]) for i in range(0, n_total, 1000)]
    return batches, test_set


def _fit_rows(model: Any, X: Any, y: Any, test_set: data.Data) -> Any:
    return model.fit(X, y), test_set


def _fit_stream(model: Any, batches: Any, test_set: data.Data, predicts: bool = False) -> Any:
    estimator = clone(model)
    for index, (X, y) in enumerate(batches):
        if predicts and index:
            estimator.predict(X)
        estimator.partial_fit(X, y)
    return estimator, test_set, estimator.coef_  # fastlin computes `coef_` lazily.


def _make_entries(fit: Any, model: Any, peer_model: Any) -> list[Entry]:
    models = {"fastlin": model, "scikit-learn": peer_model}
    return [Entry(name, functools.partial(fit, model)) for name, model in models.items()]


def _compute_test_error(result: tuple[Any, ...]) -> Any:
    model, (X, y), *_ = result
    return np.mean((model.predict(X) - y) ** 2)


class _HashingSGD(SGDRegressor):
    """scikit-learn's encoders cannot add levels, so its streams hash them."""

    def partial_fit(self, X: Any, y: Any) -> Any:
        return super().partial_fit(FeatureHasher(input_type="string").transform(X.to_numpy()), y)

    def predict(self, X: Any) -> Any:
        return super().predict(FeatureHasher(input_type="string").transform(X.to_numpy()))


def _make_tuned_sgd(n_epochs: int) -> Any:
    """Return scikit-learn's model at the rate that is best for `make_hashed`."""
    return SGDRegressor(eta0=0.01, max_iter=n_epochs, **_CONSTANT_RATE)


_FIXED_EPOCHS = {"tol": None, "random_state": 0}
_CONSTANT_RATE = {"penalty": None, "learning_rate": "constant", **_FIXED_EPOCHS}
_SINGLE_ROWS = {"batch_size": 1, **_FIXED_EPOCHS}
_SCALING_SHAPES = dict.fromkeys([(K, 20), (10 * K, 20), *((100 * K, p) for p in (4, 20, 80, 300))])
_TEST_ERROR = {"extract": _compute_test_error, "is_loss": True}

JOBS = [
    Job(
        "full_batch",
        "Descent, full batch, 1,000 steps",
        data.make_regression,
        {(100, 20): None, (50 * K, 20): None},
        _make_fixed_rate_entries(None, 1000),
        count_work=count_gram_work,
    ),
    Job(
        "full_batch_wide",
        "Descent, full batch, 10 steps",
        data.make_regression,
        {(50, 500): None, (K, 50 * K): 1.7},
        _make_fixed_rate_entries(None, 10),
    ),
    Job(
        "mini_batch",
        "Descent, batches of 256, 5 epochs in order",
        data.make_regression,
        _SCALING_SHAPES | {(M, 20): 10},
        _make_fixed_rate_entries(256, 5),
        count_work=count_read_work,
    ),
    Job(
        "single_rows",
        "Descent, single rows, 5 shuffled epochs",
        data.make_regression,
        _SCALING_SHAPES | {(M, 20): 5},
        [
            make_fit_entry(
                "fastlin",
                "GradientDescentRegressor",
                learning_rate=_RATE,
                max_iter=5,
                **_SINGLE_ROWS,
            ),
            # scikit-learn's loss is half the squared error, so twice the rate takes the same steps.
            make_fit_entry(
                "scikit-learn", "SGDRegressor", eta0=2 * _RATE, max_iter=5, **_CONSTANT_RATE
            ),
        ],
        tolerance=0.15,  # The libraries shuffle differently.
    ),
    Job(
        "descent_defaults",
        "Descent, single rows, defaults",
        _make_with_test_set,
        {(K, 20): None, (500 * K, 20): 5},
        _make_entries(
            _fit_rows,
            fl.GradientDescentRegressor(batch_size=1, random_state=0),
            SGDRegressor(random_state=0),
        ),
        **_TEST_ERROR,
    ),
    Job(
        "hashed_defaults",
        "Descent, hashed words, defaults",
        data.make_hashed,
        {(9 * K, 2**14): None, (150 * K, 2**20): 5},
        _make_entries(_fit_rows, fl.GradientDescentRegressor(), SGDRegressor(random_state=0)),
        **_TEST_ERROR,
    ),
    Job(
        "hashed_epoch",
        "Descent, hashed words, one epoch of single rows",
        data.make_hashed,
        {(9 * K, 2**14): None, (150 * K, 2**20): 3},
        _make_entries(
            _fit_rows,
            fl.GradientDescentRegressor(0.005, max_iter=1, **_SINGLE_ROWS),
            _make_tuned_sgd(1),
        ),
        tolerance=0.05,  # The libraries shuffle differently.
        **_TEST_ERROR,
    ),
    Job(
        "hashed_batches",
        "Descent, hashed words, `partial_fit` on 1,000 rows at a time",
        functools.partial(_make_hashed_batches, 1000),
        {(9 * K, 2**14): None, (150 * K, 2**20): 3},
        _make_entries(_fit_stream, fl.GradientDescentRegressor(), _make_tuned_sgd(1)),
        **_TEST_ERROR,
    ),
    Job(
        "hashed_predict",
        "Descent, hashed words, `predict` and `partial_fit` on 80 rows at a time",
        functools.partial(_make_hashed_batches, 80),
        {(4 * K, 2**16): None, (16 * K, 2**23): 5},
        _make_entries(
            functools.partial(_fit_stream, predicts=True),
            fl.GradientDescentRegressor(),
            _make_tuned_sgd(1),
        ),
        **_TEST_ERROR,
    ),
    Job(
        "hashed_small_sample",
        "Descent, hashed words, three epochs on few rows",
        _make_small_sample,
        {(900, 2**18): None, (7 * K, 2**15): None},
        _make_entries(
            _fit_rows, fl.GradientDescentRegressor(max_iter=3, **_SINGLE_ROWS), _make_tuned_sgd(3)
        ),
        **_TEST_ERROR,
    ),
    Job(
        "growing_levels",
        "Descent, `partial_fit` on batches that each add levels",
        _make_growing_levels,
        {(10 * K, 3): None, (50 * K, 3): None},
        _make_entries(
            _fit_stream,
            fl.GradientDescentRegressor(categorical_features=[0, 1, 2], handle_unknown="ignore"),
            _HashingSGD(penalty=None, learning_rate="constant", eta0=0.1),
        ),
        **_TEST_ERROR,
    ),
]
