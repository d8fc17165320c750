"""Predictions and scores."""

from typing import Any

import numpy as np
import sklearn.linear_model
import sklearn.metrics

import fastlin as fl
from benchmarks import data
from benchmarks.job import Entry, Job, K, M, count_read_work


def _make_fitted_models(n_rows: int, n_columns: int) -> data.Data:
    """Return rows to predict for, and the same fit in fastlin and in scikit-learn."""
    training = data.make_regression(2 * n_columns, n_columns)
    models = fl.Ridge().fit(*training), sklearn.linear_model.Ridge().fit(*training)
    return data.make_regression(n_rows, n_columns)[0], *models


def _make_row_dict(n_rows: int, n_columns: int) -> data.Data:
    """Return one row as a dict, with fastlin's model as a service would load it."""
    X, model, peer = _make_fitted_models(n_rows, n_columns)
    row = {f"x{j}": value for j, value in enumerate(X[0].tolist())}
    return row, fl.from_json(model.to_json()), peer


def _make_predictions(n_rows: int, n_columns: int) -> data.Data:
    X, y = data.make_regression(n_rows, n_columns)
    return y, y + X[:, 0] / 2


def _compute_r2(y_true: Any, y_pred: Any) -> Any:
    errors = y_true - y_pred
    return 1 - errors @ errors / (y_true @ y_true - y_true.sum() ** 2 / len(y_true))


JOBS = [
    Job(
        "predict",
        "`predict`",
        _make_fitted_models,
        {(1, 10): None, (K, 10): None, (5 * M, 4): 1, (M, 30): 1, (20 * K, K): 1},
        [
            Entry("fastlin", lambda X, model, peer: model.predict(X)),
            Entry("NumPy", lambda X, model, peer: X @ peer.coef_ + peer.intercept_),
            Entry("scikit-learn", lambda X, model, peer: peer.predict(X)),
        ],
        count_work=count_read_work,
    ),
    Job(
        "predict_row",
        "`predict_row`, from a dict",
        _make_row_dict,
        {(1, 24): None},
        [
            Entry("fastlin", lambda row, model, peer: model.predict_row(row)),
            Entry(
                "scikit-learn", lambda row, model, peer: peer.predict(np.array([[*row.values()]]))
            ),
        ],
        max_seconds={(1, 24): 10e-6},
    ),
    Job(
        "r2_score",
        "`r2_score`",
        _make_predictions,
        {(100, 1): None, (100 * K, 1): None, (20 * M, 1): 3},
        [
            Entry("fastlin", fl.r2_score),
            Entry("NumPy", _compute_r2),
            Entry("scikit-learn", sklearn.metrics.r2_score),
        ],
        count_work=count_read_work,
    ),
]
