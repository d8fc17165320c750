"""SQL expressions give `predict`'s results in DuckDB and SQLite, and parse in other dialects."""

import contextlib
import datetime
import decimal
import sqlite3
import sys
import uuid

import duckdb
import numpy as np
import pandas as pd
import pytest
import sqlglot
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlglot import exp

import fastlin as fl
from tests.export.cases import (
    LABEL_NAME,
    LABELS,
    MODES,
    NUMBER_NAME,
    TEXT,
    make_case,
    make_frame,
)

ENGINES = ["duckdb", "sqlite"]
DIALECTS = [*ENGINES, "postgres", "bigquery", "spark"]
DUCKDB = duckdb.connect(config={"threads": 1})
DUCKDB_TYPES = {
    **{"text": "TEXT", "integer": "BIGINT", "boolean": "BOOLEAN", "float": "DOUBLE"},
    **{"decimal": "DECIMAL(9, 2)", "bytes": "BLOB", "uuid": "UUID", "date": "DATE"},
    **{"datetime": "TIMESTAMP", "zoned": "TIMESTAMPTZ", "time": "TIME", "duration": "INTERVAL"},
}


def adapt_value(value):
    """Return a parameter that both engines convert to the type of its column."""
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | uuid.UUID) or value != value:
        return str(value)
    return value


def evaluate(expression, engine, rows, types):
    """Return the expression's value for each row, with NaN for NULL."""
    names = ['"' + name.replace('"', '""') + '"' for name in rows[0]]
    columns = ", ".join(map(" ".join, zip(names, types, strict=True)))
    values = [[*map(adapt_value, row.values())] for row in rows]
    if engine == "sqlite":
        values = [[None if value == "nan" else value for value in row] for row in values]
    connection = DUCKDB.cursor() if engine == "duckdb" else sqlite3.connect(":memory:")
    with contextlib.closing(connection):
        connection.execute(f"CREATE TEMP TABLE t ({columns})")
        tuples = ", ".join([f"({', '.join('?' * len(names))})"] * len(rows))
        connection.execute(f"INSERT INTO t VALUES {tuples}", [v for row in values for v in row])
        results = [
            value for (value,) in connection.execute(f"SELECT {expression} FROM t").fetchall()
        ]
    assert all(value is None or (type(value) is float and np.isfinite(value)) for value in results)
    return np.array(results, float)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("kind", "mode"),
    [*((kind, mode) for kind in ("text", "float") for mode in MODES)]
    + [(kind, MODES[-1]) for kind in LABELS if kind not in ("text", "float")],
    ids=str,
)
def test_results_equal_predict(engine, kind, mode):
    model, rows, expected = make_case(kind, *mode)
    if (engine, kind) == ("sqlite", "duration"):
        with pytest.raises(ValueError, match="cannot match exactly"):
            model.to_sql(engine)
        return
    types = ["DOUBLE", DUCKDB_TYPES[kind], "INTEGER", "DOUBLE"]
    actual = evaluate(model.to_sql(engine), engine, rows, types)
    np.testing.assert_allclose(actual, np.array(expected, float), rtol=1e-13)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_names_and_labels_stay_text(dialect):
    tree = sqlglot.parse_one(make_case("text", *MODES[0])[0].to_sql(dialect), dialect)
    assert {column.name for column in tree.find_all(exp.Column)} == {
        *(NUMBER_NAME, LABEL_NAME, "n", "zero")
    }
    texts = {literal.this for literal in tree.find_all(exp.Literal) if literal.is_string}
    assert {text.replace(r"\u007B", "{") for text in texts} - {"Infinity"} == {*TEXT}


def test_spark_cannot_substitute_variables():
    assert "${" not in make_case("text", *MODES[0])[0].to_sql("spark")


@pytest.mark.parametrize("dialect", ["postgres", "bigquery", "spark"])
def test_every_label_type_parses(dialect):
    for kind in LABELS.keys() - {{"bigquery": "duration", "spark": "time"}.get(dialect)}:
        expression = make_case(kind, *MODES[-1])[0].to_sql(dialect)
        assert isinstance(sqlglot.parse_one(expression, dialect), exp.Paren)


@settings(max_examples=10)
@given(st.lists(st.text(st.characters(codec="utf-8", min_codepoint=1), min_size=1), min_size=2))
@pytest.mark.filterwarnings("ignore:.*has the label")
def test_arbitrary_text(texts):
    rows = [{f"_{texts[0]}": label} for label in texts]
    model = fl.Ridge(categorical_features=[0]).fit(make_frame(rows), np.arange(len(rows)))
    for engine in ENGINES:
        actual = evaluate(model.to_sql(engine), engine, rows, ["TEXT"])
        np.testing.assert_allclose(actual, model.predict(make_frame(rows)), atol=1e-13)


@pytest.mark.parametrize("engine", ENGINES)
def test_timestamps_and_narrow_types_keep_their_digits(engine, rng):
    start = 1_700_000_000_000 + rng.integers(10**6, size=30)
    X = pd.DataFrame({"start": start, "end": start + rng.integers(1000, size=30)})
    X = X.assign(ratio=rng.random(30, np.float32), is_paid=rng.random(30) < 0.5)
    y = 0.37 * (X["end"] - X["start"]) + 1e3 * X["ratio"].astype(float) + X["is_paid"]
    model = fl.LinearRegression().fit(X, y)
    types = ["BIGINT", "BIGINT", "REAL", "BOOLEAN"]
    actual = evaluate(model.to_sql(engine), engine, X.to_dict("records"), types)
    np.testing.assert_allclose(actual, y, rtol=0, atol=4 * np.spacing(0.37 * start[0]))


@pytest.mark.parametrize("engine", ENGINES)
def test_thousands_of_columns_and_levels_are_within_depth_limits(engine, rng):
    wide = fl.Ridge()
    wide.coef_, wide.intercept_ = rng.normal(size=1100), 2.0
    row = {f"x{j}": 1.0 for j in range(1100)}
    actual = evaluate(wide.to_sql(engine), engine, [row], ["DOUBLE"] * 1100)
    np.testing.assert_allclose(actual, wide.coef_.sum() + 2)
    X = pd.DataFrame({"shop": np.arange(2100)})
    model = fl.Ridge(categorical_features=["shop"]).fit(X, rng.normal(size=2100))
    actual = evaluate(model.to_sql(engine), engine, [{"shop": 2099}], ["INTEGER"])
    np.testing.assert_allclose(actual, model.coef_[-1] + model.intercept_)


def test_sqlite_does_not_read_text_or_an_absent_column_as_a_value(rng):
    model = fl.Ridge().fit(pd.DataFrame({"a": rng.random(9)}), rng.random(9))
    actual = evaluate(model.to_sql("sqlite"), "sqlite", [{"a": ""}, {"a": "2"}], ["TEXT"])
    np.testing.assert_allclose(actual, [np.nan, model.predict_row({"a": 2})])
    with pytest.raises(sqlite3.OperationalError, match="no such column"):
        evaluate(model.to_sql("sqlite"), "sqlite", [{"b": 1}], ["REAL"])


def test_an_enum_column_may_lack_a_level():
    X = pd.DataFrame({"zone": pd.Categorical([*"abab"], categories=[*"abc"])})
    model = fl.LinearRegression().fit(X, [1, 3, 1, 3])
    actual = evaluate(model.to_sql(), "duckdb", [{"zone": z} for z in "bc"], ["ENUM('b', 'c')"])
    np.testing.assert_allclose(actual, [3, np.nan])


def test_target_selects_by_name_or_index(rng):
    X, y = rng.random((9, 1)), pd.DataFrame(rng.random((9, 2)), columns=["fare", "tip"])
    model = fl.Ridge().fit(X, y)
    assert model.to_sql(target="tip") == model.to_sql(target=1)
    actual = evaluate(model.to_sql(target=1), "duckdb", [{"x0": X[0, 0]}], ["DOUBLE"])
    np.testing.assert_allclose(actual, model.predict(X)[0, 1])
    for target in None, 2, "toll":
        with pytest.raises(ValueError, match=r"from 0 to 1 or one of \['fare', 'tip'\]"):
            model.to_sql(target=target)


@pytest.mark.parametrize(
    ("columns", "dialect", "message"),
    [
        ({"a": [1, 2]}, "oracle", "dialect must be one of"),
        ({"a": [1, 2], "A": [1, 3]}, "duckdb", "differ only by case"),
        ({"${a}": [1, 2]}, "spark", "cannot name a column"),
        ({"a": ["x\0", "y"]}, "duckdb", "NUL character"),
        ({"a": ["x", 2]}, "duckdb", "text and of other types"),
        ({"a": [datetime.time(1), datetime.time(2)]}, "spark", "cannot match exactly"),
        ({"a": pd.cut([1, 5], 2)}, "duckdb", "cannot match exactly"),
        ({"a": pd.to_datetime([1, 2])}, "postgres", "cannot match exactly"),
        ({"a": pd.to_datetime([1000, 2000])}, "sqlite", "cannot match exactly"),
    ],
)
def test_what_sql_cannot_express_is_an_error(columns, dialect, message):
    model = fl.Ridge(categorical_features=[0]).fit(pd.DataFrame(columns), [1, 2])
    with pytest.raises(ValueError, match=message):
        model.to_sql(dialect)


def test_the_error_without_sqlglot_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sqlglot", None)
    monkeypatch.delitem(sys.modules, "fastlin.export.sql", raising=False)
    with pytest.raises(ImportError, match="`sql` extra"):
        make_case("text", *MODES[0])[0].to_sql()
