"""Fitted models with rows to predict, and the result of `predict` as the oracle."""

import datetime
import decimal
import functools
import uuid
import warnings
import zoneinfo

import numpy as np
import pandas as pd

import fastlin as fl
from fastlin.estimators.base import LinearModel

CLASSES = [value for name in fl.__all__ if isinstance(value := getattr(fl, name), type)]
ESTIMATORS = [cls for cls in CLASSES if issubclass(cls, LinearModel)]
N_ROWS = 30  # So few rows need no prediction kernel.
TEXT = [
    "it's",
    'say "hi"',
    "back\\slash\\",
    "naïve 😀",
    "a\nb",
    "'); DROP TABLE t; --",
    "${x} {0} %s",
]
PARIS = zoneinfo.ZoneInfo("Europe/Paris")
# The last label of each kind is not in the fit.
LABELS = {
    "text": [*TEXT, "unknown"],
    "integer": [-3, 0, 2**53, 2**53 + 1, 7],
    "boolean": [False, True, True],
    "float": [0.1, -2.5e-7, 1e15, float("inf"), 0.3],
    "decimal": [*map(decimal.Decimal, ["1.25", "-0.50", "3.00"])],
    "bytes": [b"\x00'", b"\xff", b"a"],
    "uuid": [uuid.UUID(int=k) for k in range(3)],
    "date": [datetime.date(2024, 2, day) for day in (1, 28, 29, 2)],
    "datetime": [datetime.datetime(2024, 1, 1, hour, 0, 0, 1000 * hour) for hour in (0, 5, 9)],
    "zoned": [datetime.datetime(2024, month, 1, 12, tzinfo=PARIS) for month in (1, 7, 9)],
    "time": [datetime.time(hour, 30) for hour in (1, 13, 20)],
    "duration": [datetime.timedelta(seconds=seconds) for seconds in (-0.5, 90_000, 60)],
}
MODES = [
    (missing, unknown) for missing in ("raise", "drop", "impute") for unknown in ("error", "ignore")
]
NUMBER_NAME, LABEL_NAME = 'unit "price" `x`', "order's {0}"


def make_frame(rows):
    """Return rows as a frame that preserves the Python type of each value."""
    return pd.DataFrame(rows, dtype=object)


def predict_each_row(model, rows):
    """Return the prediction of each row alone, or None where `predict` raises."""
    predictions = []
    for row in rows:
        try:
            with warnings.catch_warnings(action="ignore"):
                predictions.append(model.predict(make_frame([row]))[0])
        except ValueError:
            predictions.append(None)
    return predictions


@functools.cache
def make_case(kind, missing, handle_unknown):
    """Return a model, rows with each kind of special value, and their expected predictions."""
    rng, labels = np.random.default_rng(0), LABELS[kind]
    train = [
        {NUMBER_NAME: rng.normal(), LABEL_NAME: labels[k % (len(labels) - 1)], "n": k, "zero": 1.0}
        for k in range(N_ROWS)
    ]
    if missing != "raise":
        train[0][NUMBER_NAME] = train[1][LABEL_NAME] = None
    model = fl.Ridge(
        categorical_features=[LABEL_NAME], missing=missing, handle_unknown=handle_unknown
    ).fit(make_frame(train), rng.normal(size=N_ROWS))
    changes = [
        *({LABEL_NAME: label} for label in [*labels, None, *[np.nan] * (kind == "float")]),
        *({NUMBER_NAME: value} for value in (None, np.nan, np.inf, -np.inf)),
        {"n": None},
        {"zero": None},
        {NUMBER_NAME: None, LABEL_NAME: labels[-1]},
        {NUMBER_NAME: np.inf, LABEL_NAME: None},
    ]
    rows = [train[3] | change for change in changes]
    return model, rows, predict_each_row(model, rows)
