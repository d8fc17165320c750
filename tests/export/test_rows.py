"""`predict_row`, and `predict` on a dict of columns, agree with `predict` on a frame."""

import contextlib
import datetime
import decimal
import enum
import pickle
import sqlite3

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import fastlin as fl
from tests.export.cases import LABEL_NAME, LABELS, MODES, PARIS, make_case


@pytest.fixture
def frame(rng):
    return pd.DataFrame({"a": rng.random(12), "zone": pd.Categorical([*"pqr"] * 4)})


@pytest.fixture
def model(frame, rng):
    return fl.Ridge(missing="drop").fit(frame, rng.random(12))


@pytest.mark.parametrize(
    ("kind", "mode"),
    [*(("text", mode) for mode in MODES[:-1]), *((kind, MODES[-1]) for kind in LABELS)],
    ids=str,
)
def test_rows_equal_predict(kind, mode):
    model, rows, predictions = make_case(kind, *mode)
    for row, expected in zip(rows, predictions, strict=True):
        if expected is None:
            with pytest.raises(ValueError, match=r"^row\["):
                model.predict_row(row)
        else:
            assert model.predict_row(row) == pytest.approx(expected, rel=1e-13, nan_ok=True)


@pytest.mark.parametrize(
    "value", [1, True, np.float32(1), np.float16(1), np.int8(1), np.True_, decimal.Decimal(1)]
)
def test_every_number_type_is_read_as_float64(model, value):
    actual = model.predict_row({"a": value, "zone": np.str_("q"), "extra": "ignored"})
    assert type(actual) is float
    assert actual == model.predict_row({"a": 1.0, "zone": "q"})


@pytest.mark.parametrize("value", [None, np.nan, np.float32("nan"), pd.NA, pd.NaT])
def test_every_missing_marker(model, value):
    assert np.isnan(model.predict_row({"a": value, "zone": "q"}))
    assert np.isnan(model.predict_row({"a": 1, "zone": value}))


@pytest.mark.parametrize("value", ["1.5", np.str_("1"), np.datetime64(1, "ns"), 1j, [1.0]])
def test_other_values_are_not_numbers(model, value):
    with pytest.raises(ValueError, match=r"row\['a'\] is .*but the fit had numbers"):
        model.predict_row({"a": value, "zone": "q"})


def test_a_row_must_map_every_used_column(model, frame):
    assert model.predict_row(frame.iloc[4]) == pytest.approx(model.predict(frame)[4])
    with pytest.raises(ValueError, match="no key 'zone'"):
        model.predict_row({"a": 1.0})
    with pytest.raises(TypeError, match="is a list"):
        model.predict_row([1.0, "q"])


def test_timestamps_keep_their_digits(rng):
    start = 1_700_000_000_000 + rng.integers(10**6, size=30)
    X = pd.DataFrame({"start": start, "end": start + rng.integers(1000, size=30)})
    y = 0.37 * (X["end"] - X["start"])
    loaded = fl.from_json(fl.LinearRegression().fit(X, y).to_json())
    actual = [*map(loaded.predict_row, X.to_dict("records"))]
    np.testing.assert_allclose(actual, y, rtol=0, atol=4 * np.spacing(0.37 * start[0]))


def test_a_fit_without_missing_values_imputes_them(frame, rng):
    model = fl.Ridge(missing="impute").fit(frame, rng.random(12))
    expected = model.intercept_ + model.coef_[0] * frame["a"].mean()
    assert model.predict_row({"a": None, "zone": None}) == pytest.approx(expected)


def test_labels_match_across_types():
    model, rows, expected = make_case("date", *MODES[-1])
    day = rows[1][LABEL_NAME]
    for label in pd.Timestamp(day), np.datetime64(day), np.datetime64(day, "ns"):
        assert model.predict_row(rows[1] | {LABEL_NAME: label}) == pytest.approx(expected[1])


@pytest.mark.parametrize("dtype", [None, "category"])
@pytest.mark.parametrize(
    "labels",
    [pd.to_datetime([1, 2]), pd.to_timedelta([1, 2]), pd.cut([1, 5], 2), pd.to_timedelta([0, 1e3])],
)
def test_labels_of_pandas_types(labels, dtype):
    X = pd.DataFrame({"a": labels}, dtype=dtype)
    model = fl.LinearRegression(categorical_features=["a"]).fit(X, [1, 2])
    loaded = fl.from_json(model.to_json())
    assert [*map(loaded.predict_row, X.to_dict("records"))] == pytest.approx([1, 2])
    assert loaded.predict(X) == pytest.approx([1, 2])


def test_enum_members_are_exported_as_their_values():
    zones = enum.Enum("Zone", {"DOCKS": "docks", "HILLS": "hills"}, type=str)
    X = pd.DataFrame({"zone": [*zones]}, dtype=object)
    model = fl.LinearRegression(categorical_features=["zone"]).fit(X, [1, 2])
    assert "'hills'" in model.to_sql()
    assert fl.from_json(model.to_json()).predict_row({"zone": zones.HILLS}) == pytest.approx(2)


def test_the_repeated_hour_has_two_levels():
    times = [datetime.datetime(2024, 10, 27, 2, 30, tzinfo=PARIS, fold=fold) for fold in (0, 1)]
    X = pd.DataFrame({"time": times}, dtype=object)
    model = fl.LinearRegression(categorical_features=["time"]).fit(X, [1, 2])
    for predictor in model, fl.from_json(model.to_json()):
        assert [predictor.predict_row({"time": time}) for time in times] == pytest.approx([1, 2])


@pytest.mark.parametrize(("kind", "label"), [("integer", "0"), ("float", np.float32(0.1))])
def test_a_level_in_another_dtype_is_not_ignored(kind, label):
    model, rows, _ = make_case(kind, *MODES[-1])
    with pytest.raises(ValueError, match="two dtypes"):
        model.predict_row(rows[0] | {LABEL_NAME: label})


def test_rows_follow_every_change_to_the_model(model, frame):
    def assert_current():
        expected = model.predict(frame[:1])[0]
        assert model.predict_row(frame.iloc[0]) == pytest.approx(expected, rel=1e-13)

    pickled = pickle.dumps(model)
    assert_current()
    assert pickle.dumps(model) == pickled
    model.coef_[0] += 1
    assert_current()
    model.intercept_ = 5
    assert_current()
    model.partial_fit(frame, np.arange(12))
    assert model.predict_row(frame.iloc[0]) == pytest.approx(model.predict(frame)[0])
    model.set_params(handle_unknown="ignore")
    assert model.predict_row({"a": 0, "zone": "new"}) == model.intercept_


@pytest.mark.parametrize("container", [list, np.array, pd.Series, pl.Series, pa.array])
@pytest.mark.parametrize("names", [["a"], ["a", "zone"]])
def test_a_dict_of_columns_is_selected_by_name(container, names, frame, rng):
    model = fl.Ridge().fit(frame[names], y := rng.random(12))
    columns = {name: container(frame[name].tolist()) for name in ("zone", "a")} | {"extra": None}
    np.testing.assert_allclose(model.predict(columns), model.predict(frame[names]), rtol=1e-14)
    assert model.score(columns, y) == pytest.approx(model.score(frame[names], y))


def test_a_dict_may_hold_missing_values_and_default_names(rng):
    model = fl.Ridge(missing="drop").fit(X := rng.random((9, 2)), rng.random(9))
    expected = [model.predict(X)[0], np.nan]
    np.testing.assert_allclose(model.predict({"x1": X[:2, 1], "x0": [X[0, 0], None]}), expected)
    np.testing.assert_allclose(model.predict(sparse.dok_matrix(X)), model.predict(X))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": [1.0]}, "X has no key 'zone'"),
        ({"a": 1.0, "zone": "p"}, "must be a vector"),
        ({"a": [1.0], "zone": ["p", "q"]}, "has 2 rows"),
        ({"a": ["1.0"], "zone": ["p"]}, "the fit had numbers"),
        ({"a": pd.Series([1, 2]), "zone": pd.Series([*"pq"], [1, 0])}, "different orders"),
    ],
)
def test_an_invalid_dict_is_an_error(model, columns, message):
    with pytest.raises(ValueError, match=message):
        model.predict(columns)


def test_a_dict_s_index_must_be_aligned_with_y(model, frame):
    with pytest.raises(ValueError, match="different orders"):
        model.score(dict(frame), frame["a"][::-1])


def test_a_row_may_be_a_database_row_or_a_series_but_not_a_frame(rng):
    X = pd.DataFrame(rng.random((9, 2)), columns=["columns", "b"])
    model = fl.Ridge(missing="impute").fit(X, rng.random(9))
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.row_factory = sqlite3.Row
        row = connection.execute("SELECT NULL AS b, 2 AS columns").fetchone()
    expected = model.predict({"columns": [2], "b": [None]})[0]
    assert model.predict_row(row) == pytest.approx(expected)
    assert model.predict_row(pd.Series({"columns": 2, "b": None})) == pytest.approx(expected)
    with pytest.raises(TypeError, match="but is a DataFrame"):
        model.predict_row(X[:1])
