"""Tables as readers return them from saved files: stored indexes, and numbers or dates as text."""

import io

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastlin as fl
from fastlin.inputs.error_hints import describe_numeric_text
from fastlin.inputs.labels import encode_column

N_ROWS = 60
INDEX = np.arange(N_ROWS)
X, Y = np.cos(INDEX), np.cos(INDEX) + np.sin(7 * INDEX) / 5
READERS = {"pandas": pd.read_csv, "polars": pl.read_csv, "pyarrow": pyarrow.csv.read_csv}
FEATURE_CALLS = {
    "fit": lambda table: fl.LinearRegression().fit(table, Y),
    "partial_fit": lambda table: fl.Ridge().partial_fit(table, Y),
    "tuples": lambda table: fl.Lasso().fit_batches([(table, Y)]),
    "cv": lambda table: fl.RidgeCV().fit(table, Y),
    "cross_val_score": lambda table: fl.cross_val_score(fl.Ridge(), table, Y),
    "descent": lambda table: fl.GradientDescentRegressor().fit(table, Y),
    "moments": lambda table: fl.Moments.from_data(table, Y),
    "groups": lambda table: fl.fit_groups(table, Y, INDEX % 2),
    "rolling": lambda table: fl.fit_rolling(table, Y, 10),
}


def read_csv(library, frame, **options):
    return READERS[library](io.BytesIO(frame.to_csv(**options).encode()))


@pytest.mark.parametrize("call", FEATURE_CALLS)
@pytest.mark.parametrize("library", READERS)
def test_a_csv_index_is_not_a_feature(library, call):
    with pytest.raises(ValueError, match="stored pandas index"):
        FEATURE_CALLS[call](read_csv(library, pd.DataFrame({"x": X})))


@pytest.mark.parametrize("call", FEATURE_CALLS)
def test_a_named_arrow_index_is_not_a_feature(call):
    table = pa.table(pd.DataFrame({"x": X}, pd.Index(INDEX**2, name="id")))
    with pytest.raises(ValueError, match=r"'id' of X is a stored pandas index"):
        FEATURE_CALLS[call](table)


def test_a_named_index_is_data_if_features_lists_it():
    table = pa.table(pd.DataFrame({"x": X, "y": Y}, pd.Index(INDEX**2, name="id")))
    model = fl.Ridge().fit_batches(table, target="y", features=["id", "x"])
    np.testing.assert_allclose(model.coef_, fl.Ridge().fit(np.c_[INDEX**2, X], Y).coef_)


def test_duckdb_s_name_for_an_empty_header_is_an_index_unless_no_column_has_one(tmp_path):
    frame = pd.DataFrame({"x": X, "z": X**2})
    frame.to_csv(tmp_path / "index.csv")
    frame.to_csv(tmp_path / "headerless.csv", header=False, index=False)
    with pytest.raises(ValueError, match="'column0' of X is a stored pandas index"):
        fl.Ridge().fit(duckdb.read_csv(str(tmp_path / "index.csv")).df(), Y)
    table = duckdb.read_csv(str(tmp_path / "headerless.csv")).df()
    assert fl.Ridge().fit(table, Y).coef_names_.tolist() == ["column0", "column1"]


TEXT_COLUMNS = {
    "markers": (np.where(INDEX % 4, "-", INDEX.astype(str)), "'-' at row 1.*(na|null)_values"),
    "binary": (np.array(["0", "1", "?", "-"])[INDEX % 4], r"'\?' at row 2"),
    "thousands": ([f"{1000 * k + 7:,}" for k in INDEX], "'1,007' has a thousands separator"),
    "decimal commas": ([f"{k},5" for k in INDEX], "has a decimal comma: use .*decimal"),
    "european": ([f"{k + 1}.234,50" for k in INDEX], "has a decimal comma: use"),
    "currency": ([f"${k}.50" for k in INDEX], "numbers as text"),
    "dates": ([f"{1 + k % 28:02}/03/2024" for k in INDEX], "looks like dates"),
    "month names": ([f"{1 + k % 28}-Mar-24" for k in INDEX], "looks like dates"),
}


@pytest.mark.parametrize("case", TEXT_COLUMNS)
@pytest.mark.parametrize("library", READERS)
def test_numbers_and_dates_as_text_are_not_categories(library, case):
    values, message = TEXT_COLUMNS[case]
    features = read_csv(library, pd.DataFrame({"x": X, "text": values}), index=False)
    with pytest.raises(ValueError, match=f"'text' of X.*{message}"):
        fl.LinearRegression().fit(features, Y)
    table = read_csv(library, pd.DataFrame({"y": Y, "text": values}), index=False)
    with pytest.raises(ValueError, match=f"'text'.*{message}"):
        fl.ols("y ~ text", table)
    assert len(fl.ols("y ~ C(text)", table).terms) == len({*values})


@pytest.mark.parametrize(
    "labels",
    [["1_1", "1_2"], ["A1", "B2", "3"], ["-", "yes", "no"], ["0-9", "10-19"], ["e1", "E2"]],
)
def test_other_text_is_a_category(labels):
    assert describe_numeric_text(labels, encode_column(labels, "X")) is None


@given(
    st.floats(allow_nan=False), st.sampled_from(["{!r}", "{:,.2f}", "{:e}", " {:.0f} ", "{:.1%}"])
)
def test_formatted_numbers_are_recognised(value, template):
    labels = [template.format(value).replace("inf%", "inf")]
    assert "numbers as text" in describe_numeric_text(labels, encode_column(labels, "X"))


@pytest.mark.parametrize("variant", ["south", "South ", "Sou th"])
@pytest.mark.parametrize(
    "call",
    [
        lambda data: fl.Ridge(categorical_features=["town"]).fit(data[["x", "town"]], Y),
        lambda data: fl.Ridge(categorical_features=["town"]).fit_batches(
            [data[:30], data[30:]], target="y"
        ),
        lambda data: fl.ols("y ~ x + town", data),
        lambda data: fl.ols("y ~ x | town", data),
        lambda data: fl.ols("y ~ x", data, cov_type="cluster", groups="town"),
        lambda data: fl.fit_groups(data[["x"]], Y, data.town),
        lambda data: fl.Moments.by_group(data, "town", target="y"),
    ],
    ids=["fit", "batches", "ols", "absorbed", "clusters", "groups", "by_group"],
)
def test_labels_that_differ_by_spaces_or_case_warn(call, variant):
    town = np.where(INDEX % 2, "North", np.where(INDEX < 30, "South", variant))
    with pytest.warns(UserWarning, match="only by spaces or case") as caught:
        call(pd.DataFrame({"x": X, "y": Y, "town": town}))
    assert "'South'" in str(caught[0].message)
    assert repr(variant) in str(caught[0].message)


@pytest.mark.parametrize("n_chunks", [1, 2])
def test_nan_in_an_arrow_dictionary_is_missing(n_chunks):
    dose = np.where(INDEX % 10, INDEX % 3 / 2, np.nan)
    chunks = [pa.array(part).dictionary_encode() for part in np.split(dose, n_chunks)]
    table = pa.table({"x": X, "dose": pa.chunked_array(chunks)})
    with pytest.raises(ValueError, match=r"row 0, column 'dose'"):
        fl.Ridge().fit(table, Y)
    rows = INDEX % 10 > 0
    expected = fl.Ridge().fit(np.c_[X, np.eye(3)[INDEX % 3]][rows], Y[rows]).coef_
    np.testing.assert_allclose(fl.Ridge(missing="drop").fit(table, Y).coef_, expected)


def test_a_subclass_of_series_keeps_its_declared_order():
    class Column(pd.Series):
        pass

    column = Column(pd.Categorical.from_codes(INDEX % 2, ["low", "high"]))
    assert fl.ols("y ~ grade", {"y": Y, "grade": column}).terms == ["intercept", "grade[T.high]"]


@pytest.mark.parametrize(
    "wrap",
    [pd.Categorical, pd.array, pa.array, lambda v: pyarrow.compute.run_end_encode(pa.array(v))],
    ids=["categorical", "extension", "arrow", "run-end"],
)
def test_label_arrays_equal_lists(wrap):
    labels = np.repeat(["a", "b", "c"], N_ROWS // 3).tolist()
    for fit in (
        lambda column: fl.ols("y ~ x + g", {"y": Y, "x": X, "g": column}).params,
        lambda column: fl.fit_groups(X[:, None], Y, column).coef,
    ):
        np.testing.assert_array_equal(fit(wrap(labels)), fit(labels))


@pytest.mark.parametrize("categorical_features", [None, [0]])
@pytest.mark.parametrize("data", [{"x": X}, object(), {1, 2}], ids=["dict", "object", "set"])
def test_an_object_without_rows_is_named_by_its_type(data, categorical_features):
    with pytest.raises(ValueError, match=f"X is a {type(data).__name__}"):
        fl.Ridge(categorical_features=categorical_features).fit(data, Y)


@pytest.mark.parametrize(
    "expected",
    [
        ["11/01/2023", "12/01/2023", "01/01/2024"],
        ["12/31/2023", "1/2/2024", "2/1/2024"],
        ["31.12.2023", "2.1.2024", "1.2.2024"],
        ["1/13/2024 9:00 AM", "1/13/2024 10:00 AM", "1/13/2024 1:00 PM"],
        ["2024-2-1", "2024-2-10", "2024-10-1"],
        ["2024-02-01", "2024-02-01T10:00:00.25", "2024-02-01T10:00:00.5"],
        ["2024-02-01", "2024-02-02 Friday", "unknown"],
        ["2024-02-01 09:00 AM", "2024-02-01 01:00 PM"],
        ["2023-W52", "2024-W2", "2024-W10"],
        ["12.2023", "01.2024", "02.2024"],
        ["December 2023", "April 2024", "May 2024"],
        ["Jan", "Feb", "Mar"],
        ["31122023", "01012024", "13012024"],
        ["20231231", "20240101", "20241201"],
        ["-3", "0.25", "0.5", "2", "10", "other"],
        ["002", "010", "100"],
        ["week 2", "week 10", "week 11"],
        ["a10", "a2", "b1"],
    ],
    ids=str,
)
def test_by_group_sorts_text_by_value(expected):
    indices = INDEX[::-1] * len(expected) // N_ROWS
    table = pa.table({"x": X, "y": indices, "day": np.array(expected)[indices], "site": INDEX * 0})
    groups = fl.Moments.by_group(table.to_batches(20), "day", target="y", features=["x"])
    assert [*groups] == expected
    np.testing.assert_allclose([m.means[-1] for m in groups.values()], range(len(expected)))
    groups = fl.Moments.by_group(table, ["site", "day"], target="y")
    assert [day for _, day in groups] == expected


@pytest.mark.parametrize(
    "labels",
    [
        ["01/02/2024", "02/01/2024"],
        ["13/01/2024", "01/14/2024"],
        ["Q4 2023", "Q1 2024"],
        ["December", "January"],
        ["01022024", "02012024"],
        ["900", "1,000"],
    ],
    ids=str,
)
def test_by_group_rejects_an_ambiguous_order_unless_the_dtype_declares_it(labels):
    data = pd.DataFrame({"x": X, "y": Y, "day": np.array(labels)[INDEX % 2]})
    with pytest.raises(ValueError, match=r"order is ambiguous\. Parse the column"):
        fl.Moments.by_group(data, "day", target="y")
    data["day"] = pd.Categorical(data.day, labels, ordered=True)
    assert [*fl.Moments.by_group(data, "day", target="y")] == labels


TOWN_CALLS = {
    "fit": lambda data: fl.Ridge(categorical_features=["town"]).fit(data.select(["town"]), Y),
    "batches": lambda data: fl.Ridge(categorical_features=["town"], missing="drop").fit_batches(
        [data[:30], data[30:]], target="y"
    ),
    "ols": lambda data: fl.ols("y ~ x + town", data),
    "absorbed": lambda data: fl.ols("y ~ x | town", data),
    "clusters": lambda data: fl.ols("y ~ x", data, cov_type="cluster", groups="town"),
    "groups": lambda data: fl.fit_groups(X[:, None], Y, data["town"]),
    "by_group": lambda data: fl.Moments.by_group(data, "town", target="y"),
}


def make_towns(label):
    return pd.DataFrame({"x": X, "y": Y, "town": np.array([label, "north", "south"])[INDEX % 3]})


@pytest.mark.parametrize("call", TOWN_CALLS)
@pytest.mark.parametrize(
    ("library", "marker"), [("polars", "NA"), ("pyarrow", ""), ("pyarrow", "NULL")]
)
def test_a_missing_value_marker_as_a_label_warns(library, marker, call):
    with pytest.warns(UserWarning, match=f"label '{marker}'.*null_values"):
        TOWN_CALLS[call](read_csv(library, make_towns(marker), index=False))


@pytest.mark.parametrize("call", [*TOWN_CALLS][1:])
def test_a_label_read_with_two_dtypes_is_an_error(call):
    data = make_towns("7").astype({"town": object})
    data.loc[0, "town"] = 7
    with pytest.raises(ValueError, match="labels 7 and '7'"):
        TOWN_CALLS[call](data)


@pytest.mark.parametrize("call", ["batches", "absorbed", "clusters", "groups", "by_group"])
@pytest.mark.parametrize("first", [np.float64(2**53), np.float32(-(2**24))])
def test_float_labels_too_large_for_their_dtype_raise(call, first):
    towns = (first + INDEX % 3).astype(first.dtype)
    with pytest.raises(ValueError, match=f"{first.dtype} labels .* rounded together"):
        TOWN_CALLS[call](make_towns("").assign(town=towns))


@pytest.mark.parametrize(("label", "later"), [("02134", "02134"), ("1", None)])
def test_labels_that_dask_parses_as_numbers_in_one_file_warn(tmp_path, label, later):
    make_towns(label).to_csv(tmp_path / "0.csv", index=False)
    make_towns(label).assign(town=np.where(INDEX, label, later)).to_csv(
        tmp_path / "1.csv", index=False
    )
    model = fl.Ridge(categorical_features=["town"], missing="drop")
    with pytest.warns(UserWarning, match="read it as text from every file"):
        model.fit_batches(dd.read_csv(tmp_path / "*.csv"), target="y")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("call", ["batches", "ols", "absorbed"])
def test_words_declared_levels_and_unused_keys_are_not_markers(call):
    TOWN_CALLS[call](make_towns("None"))
    TOWN_CALLS[call](make_towns("NA").astype({"town": "category"}))
    town = pa.DictionaryArray.from_arrays(INDEX % 2, ["north", "south", "NA"])
    TOWN_CALLS[call](pa.table({"x": X, "y": Y, "town": town}))


@pytest.mark.filterwarnings("error")
def test_an_ignored_label_that_resembles_a_level_warns():
    model = fl.Ridge(categorical_features=["town"], handle_unknown="ignore")
    model.fit(make_towns("east")[["town"]], Y)
    expected = model.predict(pd.DataFrame({"town": ["west"]}))
    with pytest.warns(UserWarning, match="'town'.*'South '.*'south'"):
        assert model.predict(pd.DataFrame({"town": ["South "]})) == expected


def read_as_dictionary(values):
    text = pd.DataFrame({"y": Y, "text": values}).to_csv(index=False).encode()
    options = pyarrow.csv.ConvertOptions(auto_dict_encode=True, auto_dict_max_cardinality=N_ROWS)
    table = pyarrow.csv.read_csv(io.BytesIO(text), convert_options=options)
    assert pa.types.is_dictionary(table["text"].type)
    return table


@pytest.mark.parametrize("case", ["markers", "thousands", "decimal commas", "european"])
def test_numbers_that_the_reader_dictionary_encodes_are_not_categories(case):
    values, message = TEXT_COLUMNS[case]
    table = read_as_dictionary(values)
    with pytest.raises(ValueError, match=f"'text' of X.*{message}"):
        fl.Ridge().fit(table.select(["text"]), Y)
    with pytest.raises(ValueError, match=f"'text' of X.*{message}"):
        fl.Ridge().fit_batches(table, target="y")
    with pytest.raises(ValueError, match=f"'text'.*{message}"):
        fl.ols("y ~ text", table)
    assert len(fl.ols("y ~ C(text)", table).terms) == len({*values})
    model = fl.Ridge(categorical_features=["text"]).fit_batches(table, target="y")
    assert len(model.coef_) == len({*values})
    assert len(model.predict(table.select(["text"]))) == N_ROWS


@pytest.mark.parametrize(
    ("labels", "is_ordered"),
    [(["02134", "10001", "94110"], False), (["1", "a", "-"], False), (["1", "2", "-"], True)],
)
def test_other_dictionaries_are_categories(labels, is_ordered):
    column = pa.DictionaryArray.from_arrays(INDEX % 3, labels, ordered=is_ordered)
    assert len(fl.Ridge().fit(pa.table({"code": column}), Y).coef_) == 3
