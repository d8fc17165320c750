"""Any split of the data into batches gives the result of one fit."""

import contextlib
import pickle
import sqlite3
import threading

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone

import fastlin as fl
from fastlin.solvers.gram.least_squares import LeastSquaresFit
from tests import exact
from tests.inference.test_summary import assert_summaries_close, make_cov_options

MODELS = [
    fl.LinearRegression(),
    fl.Ridge(3, standardize=True),
    fl.Lasso(0.1),
    fl.ElasticNet(0.1, fit_intercept=False),
]


def split_batches(size, *arrays):
    return [
        tuple(array[first : first + size] for array in arrays)
        for first in range(0, len(arrays[0]), size)
    ]


@given(
    seed=st.integers(0, 999), size=st.sampled_from([1, 2, 7, 100]), model=st.sampled_from(MODELS)
)
def test_any_split_equals_one_fit(seed, size, model):
    rng = np.random.default_rng(seed)
    X, y = rng.standard_normal((120, 3)), rng.standard_normal((120, 2))
    X[:, 2] = X[:, 1] + 1e-6 * X[:, 2]
    weights = rng.integers(3, size=120) * rng.random(120)
    expected, incremental = clone(model).fit(X, y, weights), clone(model)
    for batch in split_batches(size, X, y, weights):
        incremental = incremental.partial_fit(*batch)
    streamed = clone(model).fit_batches(iter(split_batches(size, X, y, weights)))
    for other in incremental, streamed, clone(model).fit_moments(expected.moments_):
        np.testing.assert_allclose(other.coef_, expected.coef_, rtol=1e-9)
        np.testing.assert_allclose(other.intercept_, expected.intercept_, rtol=1e-9)


@pytest.mark.parametrize("size", [100, 30_000])
def test_a_large_offset_in_batches(problem, size):
    X, y = problem
    model = fl.LinearRegression().fit_batches(split_batches(size, X + 1e8, y))
    exact.assert_fit(model, X + 1e8, y, digits=13)


def test_partial_fit_continues_after_fit_and_pickling(problem):
    first, second, third = split_batches(len(problem[1]) // 3 + 1, *problem)
    model = pickle.loads(pickle.dumps(fl.LinearRegression().fit(*first)))
    model = pickle.loads(pickle.dumps(model.partial_fit(*second))).partial_fit(*third)
    expected = fl.LinearRegression().fit(*problem)
    np.testing.assert_allclose(model.singular_, expected.singular_)
    assert_summaries_close(model.summary(), expected.summary())
    assert model.fit(*first).moments_.n_samples == len(first[1])


def test_deferred_solve_runs_once_with_the_original_parameters(monkeypatch, problem):
    calls, solve = [], LeastSquaresFit.from_sums
    monkeypatch.setattr(LeastSquaresFit, "from_sums", lambda sums: calls.append(1) or solve(sums))
    model = fl.LinearRegression()
    for batch in split_batches(10, *(array[:300] for array in problem)):
        model.partial_fit(*batch)
    model.set_params(fit_intercept=False)
    assert (model.intercept_, model.rank_, len(calls)) == (pytest.approx(1, abs=0.05), 2, 1)


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_partial_fit_after_a_wide_fit_raises(rng, model):
    X, y = rng.random((3, 9)), rng.random(3)
    with pytest.raises(ValueError, match="formed no moments"):
        clone(model).fit(X, y).partial_fit(X, y)


INVALID_BATCHES = [
    (
        lambda X: X.mask(X.index.to_numpy()[:, None] * [0, 1] == 14),
        "X contains NaN.* row 4, column 'b'",
    ),
    (lambda X: X.rename(columns={"b": "c"}), "unseen at fit time:\n- c"),
    (lambda X: X.to_numpy()[:, :1], "X has 1 features"),
    (lambda X: X[:0], "X has no rows"),
]


@pytest.mark.parametrize(("corrupt", "message"), INVALID_BATCHES)
def test_error_names_invalid_batch_and_preserves_state(rng, corrupt, message):
    valid, (X, y) = split_batches(
        10, pd.DataFrame(rng.random((20, 2)), columns=["a", "b"]), rng.random(20)
    )
    model = fl.LinearRegression().partial_fit(*valid)
    before = model.coef_
    with pytest.raises(ValueError, match=f"(?s)^Batch 1: .*{message}"):
        model.partial_fit(corrupt(X), y)
    with pytest.raises(ValueError, match=f"(?s)^Batch 1: .*{message}") as error:
        model.fit_batches([valid, (corrupt(X), y), valid])
    assert model.coef_ is before
    resumed = fl.LinearRegression().fit_moments(error.value.moments)
    np.testing.assert_array_equal(resumed.coef_, before)


def test_empty_batches_are_skipped_but_a_stream_needs_rows(problem):
    X, y = problem
    empty, expected = (X[:0], y[:0]), fl.LinearRegression().fit(X, y).coef_
    streamed = fl.LinearRegression().fit_batches([empty, problem, ([], [])])
    np.testing.assert_array_equal(streamed.coef_, expected)
    incremental = fl.LinearRegression().partial_fit(*empty).partial_fit(X, y)
    np.testing.assert_array_equal(incremental.coef_, expected)
    with pytest.raises(ValueError, match="no rows"):
        fl.LinearRegression().fit_batches([empty])
    with pytest.raises(ValueError, match="sample_weight is zero"):
        fl.LinearRegression().fit_batches([(X, y, 0)])


@pytest.mark.parametrize("as_table", [False, True])
@pytest.mark.parametrize("p", [3, 100])
def test_generator_may_reuse_its_buffers(rng, p, as_table):
    X, y = rng.standard_normal((20_000, p)), rng.standard_normal(20_000)

    def iter_reused_buffers():
        buffers = np.empty((5000, p), order="F"), np.empty(5000)
        for batch in split_batches(5000, X, y):
            buffers[0][:], buffers[1][:] = batch
            yield (
                pa.table({f"x{j}": x for j, x in enumerate(buffers[0].T)} | {"y": buffers[1]})
                if as_table
                else buffers
            )

    expected = fl.LinearRegression().fit(X, y).coef_
    model = fl.LinearRegression().fit_batches(
        iter_reused_buffers(), target="y" if as_table else None
    )
    np.testing.assert_allclose(model.coef_, expected, atol=1e-14)


def test_cursor_is_read_on_the_calling_thread():
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        cursor = database.execute("values (0, 1), (1, 3), (2, 5)")
        model = fl.LinearRegression().fit_batches(([[x]], [y]) for x, y in cursor)
    assert (model.coef_[0], model.intercept_) == (2, 1)


def test_reading_overlaps_with_computing(monkeypatch):
    second_is_read, original = threading.Event(), fl.Moments.from_dataset

    def iter_batches():
        yield pa.record_batch({"x": [1, 2], "y": [1, 2]})
        second_is_read.set()
        yield pa.record_batch({"x": [3], "y": [3]})

    monkeypatch.setattr(
        fl.Moments, "from_dataset", lambda *a: second_is_read.wait(30) and original(*a)
    )
    schema = pa.schema({"x": pa.int64(), "y": pa.int64()})
    reader = pa.RecordBatchReader.from_batches(schema, iter_batches())
    assert fl.LinearRegression().fit_batches(reader, target="y").moments_.n_samples == 3


@pytest.fixture
def table(rng):
    X = rng.standard_normal((1000, 2))
    columns = {
        "a": X[:, 0],
        "y": X @ [2, -3] + rng.random(1000),
        "b": X[:, 1] > 0,
        "w": rng.integers(1, 9, 1000),
        "firm": rng.choice(list("uvwxyz"), 1000),
        "year": rng.integers(20, size=1000),
    }
    return pa.table(columns)


def write_dataset(table, directory, kind):
    pyarrow.dataset.write_dataset(
        table, directory, format=kind, max_rows_per_file=300, max_rows_per_group=100
    )
    return pyarrow.dataset.dataset(directory, format=kind)


SOURCES = {
    "parquet": lambda table, path: write_dataset(table, path, "parquet"),
    "csv": lambda table, path: write_dataset(table, path, "csv"),
    "scanner": lambda table, path: write_dataset(table, path, "parquet").scanner(batch_size=77),
    "table": lambda table, _: table,
    "reader": lambda table, _: table.to_reader(99),
    "record batches": lambda table, _: table.to_batches(99),
    "duckdb": lambda table, _: duckdb.from_arrow(table),
    "pandas": lambda table, _: table.to_pandas(),
    "polars": lambda table, _: pl.DataFrame(table),
    "polars lazy": lambda table, _: pl.DataFrame(table).lazy(),
    "pandas chunks": lambda table, _: (batch.to_pandas() for batch in table.to_batches(99)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_sources_of_tables(table, tmp_path, source):
    frame = table.to_pandas()
    model = fl.LinearRegression().fit_batches(
        SOURCES[source](table, tmp_path), target="y", features=pd.Index(["b", "a"]), weights="w"
    )
    expected = fl.LinearRegression().fit(frame[["b", "a"]], frame["y"], frame["w"])
    assert_summaries_close(model.summary(), expected.summary())


PARQUET_READERS = {
    "dataset": pyarrow.dataset.dataset,
    "scanner": lambda directory: pyarrow.dataset.dataset(directory).scanner(),
    "table": lambda directory: pyarrow.dataset.dataset(directory).to_table(),
    "reader": lambda directory: pyarrow.dataset.dataset(directory).scanner().to_reader(),
    "record batches": lambda directory: pyarrow.dataset.dataset(directory).to_batches(),
    "pandas": pd.read_parquet,
    "polars": lambda directory: pl.read_parquet(directory / "*.parquet"),
    "polars lazy": lambda directory: pl.scan_parquet(directory / "*.parquet"),
    "duckdb": lambda directory: duckdb.read_parquet(f"{directory}/*.parquet"),
}


@pytest.mark.parametrize("writer", ["pandas", "dask"])
@pytest.mark.parametrize("index_name", [None, "id"])
def test_stored_index_is_not_a_feature(table, tmp_path, index_name, writer):
    frame = table.to_pandas()[["a", "y"]].sort_values("a").rename_axis(index_name)
    if writer == "dask":
        dd.from_pandas(frame, npartitions=2).to_parquet(tmp_path)
    else:
        frame.to_parquet(tmp_path / "a.parquet")
    for name, read in PARQUET_READERS.items():
        if not (index_name and name == "polars"):  # An eager frame does not know its files.
            model = fl.LinearRegression().fit_batches(read(tmp_path), target="y")
            assert list(model.feature_names_in_) == ["a"], name


def test_csv_index_is_not_a_feature(table, tmp_path):
    table.to_pandas()[["a", "y"]].to_csv(path := tmp_path / "a.csv")
    dataset = pyarrow.dataset.dataset(path, format="csv")
    for source in pd.read_csv(path), pl.scan_csv(path), dataset, duckdb.read_csv(str(path)):
        model = fl.LinearRegression().fit_batches(source, target="y")
        assert list(model.feature_names_in_) == ["a"]


@pytest.mark.parametrize("dtype", [pl.Categorical, pl.Enum(list("zyxwvu"))], ids=str)
def test_polars_categories_as_clusters(table, dtype):
    frame = pl.DataFrame(table).with_columns(pl.col("firm").cast(dtype))
    X, y, options = frame[["a", "b"]], frame["y"], {"cov_type": "cluster"}
    model = fl.LinearRegression().fit(X, y)
    expected = model.summary(X, y, groups=table["firm"].to_pylist(), **options)
    options |= {"target": "y", "features": ["a", "b"], "groups": "firm"}
    for source in frame, frame.lazy(), frame.iter_slices(300), pa.table(frame):
        assert_summaries_close(model.summary(batches=source, **options), expected)


def test_features_default_to_the_other_columns(table, capsys):
    model = fl.Ridge().fit_batches(
        table.drop(["firm"]), target=["y", "year"], weights="w", progress=True
    )
    assert (list(model.feature_names_in_), model.coef_.shape) == (["a", "b"], (2, 2))
    assert "1.00k rows" in capsys.readouterr().err
    for options, message in [
        ({"target": "y"}, "'firm' of X holds text"),
        ({"target": "z"}, "no column 'z'"),
        ({}, "target="),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit_batches(table, **options)


@pytest.mark.parametrize("size", [1, 7, 500])
@pytest.mark.parametrize(
    "model", [fl.LassoCV(alphas=10, cv=3), fl.RidgeCV(np.logspace(-1, 3, 9), cv=3)], ids=repr
)
def test_cv_folds_match_those_in_memory(rng, model, size):
    X, y = rng.standard_normal((100, 6)), rng.standard_normal(100)
    streamed = clone(model).fit_batches(split_batches(size, X, y))
    expected = clone(model).set_params(cv=3).fit(X, y)
    np.testing.assert_allclose(streamed.cv_curve_.mean, expected.cv_curve_.mean, rtol=1e-11)
    np.testing.assert_allclose(streamed.coef_, expected.coef_, atol=1e-12)


@pytest.mark.parametrize("kind", ["HC1", "HC3", "one-way", "two-way"])
def test_robust_errors_from_a_second_pass(rng, kind):
    X, y, weights = rng.random((200, 2)), rng.random(200), (np.arange(200) > 20) * rng.random(200)
    model, options = fl.LinearRegression().fit(X, y, weights), make_cov_options(200)[kind]
    batches = split_batches(13, X, y, weights, *[options["groups"]] if "groups" in options else [])
    assert_summaries_close(
        model.summary(batches=batches, cov_type=options["cov_type"]),
        model.summary(X, y, weights, **options),
    )
    with pytest.raises(ValueError, match="that the model was fitted on"):
        model.summary(batches=batches[:-1], cov_type=options["cov_type"])


def test_clustered_errors_from_named_columns(table):
    frame, columns = table.to_pandas(), {"target": "y", "features": ["a", "b"]}
    model = fl.LinearRegression().fit_batches(table, **columns)
    streamed = model.summary(
        batches=table.to_reader(99), cov_type="cluster", groups=["firm", "year"], **columns
    )
    X, y, groups = frame[["a", "b"]], frame["y"], frame[["firm", "year"]]
    assert_summaries_close(streamed, model.summary(X, y, cov_type="cluster", groups=groups))
