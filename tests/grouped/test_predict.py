"""Predictions from grouped and rolling fits."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import fastlin as fl
from tests.integration.test_pickles_0_1_0 import cases, load

DAYS = np.array(["2026-01-01", "2026-01-02", "2026-01-03"], "M8[D]")
ZONED = pd.DatetimeIndex(DAYS, tz="UTC")


def predict_lstsq(X, y, new):
    coef = np.linalg.lstsq(np.column_stack([X, np.ones(len(X))]), y)[0]
    return new @ coef[:-1] + coef[-1]


@pytest.mark.parametrize("shape", [(), (1,), (3,)])
def test_each_row_uses_the_fit_of_its_group(rng, shape):
    X, y = rng.random((90, 2)), rng.random((90, *shape))
    groups = pd.DataFrame({"a": rng.choice(["u", "v"], 90), "b": rng.integers(2, size=90)})
    groups.loc[0] = "rare", 7
    new = pl.DataFrame({"a": ["v", "u", "u", "w", None, "rare", "u"], "b": [0, 1, 7, 0, 0, 7, 0]})
    new_X = rng.random((7, 2))
    new_X[6, 0] = np.nan
    expected = np.full((7, *shape), np.nan)
    for row in range(2):
        mask = (groups == [*new.row(row)]).all(axis=1)
        expected[row] = predict_lstsq(X[mask], y[mask], new_X[row])
    predicted = fl.fit_groups(X, y, groups).predict(new_X, groups=new)
    np.testing.assert_allclose(predicted, expected, strict=True)


@pytest.mark.parametrize(
    ("fitted", "new"),
    [
        (["a", "b", "c"], pd.Categorical(["c", "a"], ["c", "z", "a"])),
        (np.array(["a", "bb", "c"]), pa.array(["c", "a"])),
        (pl.Series([*"abc"], dtype=pl.Enum([*"cba"])), np.array(["c", "a"])),
        ([1, 2, 3], [3.0, 1.0]),
        (np.array([1, 2**60, 2**60 + 1]), np.array([2**60 + 1, 1], np.uint64)),
        ([1, "b", 2.5], [2.5, 1]),
        (DAYS, DAYS[::-2].astype("M8[ns]")),
        (pl.Series(DAYS), DAYS[::-2].tolist()),
        (DAYS.astype("M8[ns]") + 1, [*map(pd.Timestamp, DAYS[::-2].astype("M8[ns]") + 1)]),
        (DAYS - DAYS[0], [datetime.timedelta(2), datetime.timedelta(0)]),
        (ZONED, pl.Series(ZONED[::-2].tz_convert("Asia/Tokyo"))),
    ],
)
def test_labels_are_matched_by_value(fitted, new):
    fits = fl.fit_groups([1, 1, 1], [10, 20, 30], fitted, fit_intercept=False)
    assert fits.predict([1, 1], groups=new).tolist() == [30, 10]
    assert np.isnan(fits.predict([1, 1], groups=[None, None])).all()


@pytest.mark.parametrize("lag", [0, 1, 3, 10**30])
@pytest.mark.parametrize("is_grouped", [False, True])
def test_lag_selects_an_earlier_fit_of_the_group(rng, lag, is_grouped):
    X, y = rng.random((70, 2)), rng.random((70, 2))
    groups = rng.choice([0, 1, 2, np.nan], 70) if is_grouped else np.zeros(70)
    fits = fl.fit_rolling(X, y, 5, groups=groups if is_grouped else None)
    expected = np.full((70, 2), np.nan)
    for row in range(70):
        rows = np.flatnonzero(groups[: row + 1] == groups[row])
        if len(rows) - lag >= 5:
            rows = rows[: len(rows) - lag][-5:]
            expected[row] = predict_lstsq(X[rows], y[rows], X[row])
    np.testing.assert_allclose(pickle.loads(pickle.dumps(fits)).predict(X, lag=lag), expected)


def test_many_rows_are_predicted_in_blocks(rng):
    X, groups = rng.random((200_000, 1)), rng.integers(1, 9, 200_000)
    y = X[:, 0] * groups
    np.testing.assert_allclose(fl.fit_groups(X, y, groups).predict(X, groups=groups), y, atol=1e-12)


def test_invalid_arguments_raise(rng):
    X, y = pd.DataFrame(rng.random((20, 2)), columns=["a", "b"]), rng.random(20)
    keys = pd.DataFrame({"g": np.arange(20) % 2, "h": 0})
    grouped, rolled = fl.fit_groups(X, y, keys), fl.fit_rolling(X, y, 5)
    for fits, features, options, message in [
        (rolled, X[["b", "a"]], {}, "same order"),
        (rolled, X[:5], {}, "X has 5 rows, but there are 20"),
        (rolled, X[::-1], {}, "same index labels in different orders"),
        (rolled, X.replace(X.a[3], np.inf), {}, "row 3"),
        (rolled, X, {"lag": -1}, "lag must be"),
        (rolled, X, {"lag": 0.5}, "lag must be"),
        (rolled, X, {"groups": keys}, "Leave groups out"),
        (grouped, X, {}, "Pass groups="),
        (grouped, X, {"groups": keys, "lag": 1}, "lag is for rolling"),
        (grouped, X, {"groups": keys[::-1]}, "same index labels in different orders"),
        (grouped, X, {"groups": keys[:5]}, "groups has 5"),
        (grouped, X, {"groups": keys["g"]}, "fitted groups have 2"),
        (grouped, X, {"groups": keys[["h", "g"]]}, "another order"),
        (grouped, X, {"groups": keys.astype(str)}, "Convert them"),
    ]:
        with pytest.raises(ValueError, match=message):
            fits.predict(features, **options)
    with pytest.warns(UserWarning, match="valid feature names") as caught:
        rolled.predict(X.to_numpy())
    assert caught[0].filename == __file__


@cases("fits")
def test_fits_pickled_by_0_1_0_predict(case):
    fits = load(case)[0]
    X = np.ones((len(fits), len(fits.feature_names)))
    X = pd.DataFrame(X, fits.index, fits.feature_labels) if fits.feature_labels else X
    expected = fits.coef.sum(axis=-1) + fits.intercept
    np.testing.assert_allclose(fits.predict(X, groups=fits.keys), expected)
    if fits.keys is None:
        with pytest.raises(ValueError, match="Fit again"):
            fits.predict(X, lag=1)
