"""`ols` on data that is read in batches gives the fit of the same rows in memory."""

import pickle
import tracemalloc

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastlin as fl
from fastlin.formulas import stream
from fastlin.inputs import as_table, label_index
from fastlin.kernels.inputs.codes import IntegerIndex
from fastlin.streaming import tables

CLUSTER = {"cov_type": "cluster"}


@pytest.fixture(autouse=True)
def _keep_small_batches(monkeypatch):
    monkeypatch.setattr(tables, "MIN_TABLE_ELEMENTS", 1)


def make_panel(n_rows=600, seed=0):
    rng = np.random.default_rng(seed)
    worker, year = rng.integers(n_rows // 4, size=n_rows), rng.integers(2001, 2009, n_rows)
    firm = (worker // 9 + rng.integers(3, size=n_rows)) * 10**12 - 5
    x, z, noise = rng.standard_normal((3, n_rows))
    df = pd.DataFrame({"worker": worker, "firm": firm, "year": year, "x": x + 1e6, "z": z})
    df = df.assign(price=z + x + noise, state=worker // 10, treated=(worker % 3 == 0) * 1.0)
    df = df.assign(y=df.price + worker / 9 + noise + rng.standard_normal(n_rows))
    df["arm"] = rng.choice(["c", "a", "b"], n_rows)
    df["name"], df["day"] = "w" + df.worker.astype(str), pd.to_datetime(df.year.astype(str))
    df["w"], df["n"] = rng.random(n_rows) * (rng.random(n_rows) > 0.1), rng.integers(3, size=n_rows)
    df["y2"] = (df.y**2).mask(rng.random(n_rows) < 0.1)
    df["plant"] = df.firm.astype("Int64").mask(rng.random(n_rows) < 0.1)
    df["note"] = np.where(df.index < 200, None, df.arm.map({"a": "é", "b": "b", "c": "b\0b"}))
    df["policy"] = (df.state == 3) * (df.year > 2004) * 1.0
    df["outlier"] = (df.index == df.index[df.worker == df.worker.mode()[0]][-1]) * 1.0
    return df


DATA = make_panel()


def split_rows(df, batch_size=200):
    return ds.dataset(pa.Table.from_pandas(df, preserve_index=False).to_batches(batch_size))


def assert_same_fit(actual, expected, table):
    for name in (
        "terms",
        "n_samples",
        "df_resid",
        "n_dropped",
        "n_missing",
        "n_levels",
        "n_clusters",
    ):
        assert getattr(actual, name) == getattr(expected, name), name
    for name in "params", "stderr", "r2", "within_r2", "f_value", "log_likelihood":
        assert_allclose(getattr(actual, name), getattr(expected, name), 1e-7, err_msg=name)
    assert_allclose(actual.predict(table), expected.predict(table), atol=1e-6)
    assert actual.effects.keys() == expected.effects.keys()
    for name, effects in expected.effects.items():
        assert [*actual.effects[name]] == [*effects]
        assert_allclose([*actual.effects[name].values()], [*effects.values()], 1e-7, 1e-6)
    for name, first_stage in expected.first_stage.items():
        assert_allclose(actual.first_stage[name].stderr, first_stage.stderr, 1e-7)
    for name, test in expected.diagnostics.items():
        assert_allclose(actual.diagnostics[name].statistic, test.statistic, 1e-7)


def compare_with_memory(formula, df=DATA, batch_size=200, **options):
    dataset = split_rows(df, batch_size)
    table = dataset.to_table()
    fits = [fl.ols(formula, data, **options) for data in (dataset, table)]
    for actual, expected in zip(*(f if isinstance(f, list) else [f] for f in fits), strict=True):
        assert_same_fit(actual, expected, table)
    return fits


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x * arm + C(year) + I(np.log(x) / np.log(2) > z)", {"cov_type": "HC3"}),
        ("y + y2 ~ x + arm", {"weights": "w", "groups": ["plant", "arm"], **CLUSTER}),
        ("y ~ z + arm | worker", {"groups": "state", "cov_type": "CR3"}),
        ("y2 ~ z + C(year) | worker + plant", {"weights": "w", "cov_type": "HC1"}),
        ("y ~ x | name + firm + day", {"groups": ["state", "day"], **CLUSTER}),
        ("y ~ x | worker + arm:year", {"groups": "plant:year", **CLUSTER}),
        ("y ~ z + note | name", {"groups": ["name", "note"], **CLUSTER}),
        ("y ~ z | name", {"groups": "name", "cov_type": "CR3"}),
        ("y ~ 1 | worker + firm", {}),
        ("y ~ z | worker + firm", {"weights": "n", "weights_type": "frequency", "cov_type": "HC1"}),
        ("y2 ~ x | worker + firm | price ~ z + arm", {"weights": "w", "groups": "firm", **CLUSTER}),
        ("y ~ x | price ~ z", {"cov_type": "HC1"}),
        ("y ~ z + I(2 * z) + state | worker", {"collinear": "drop"}),
        ("y ~ z | worker", {"cov_type": "DK", "time": "day", "maxlags": 2}),
        ("y ~ C(year, contr.treatment(base=2004)):treated | worker + year", {}),
        ("y ~ C(firm) + z | year", {"weights": "w"}),
    ],
)
def test_stream_equals_memory(formula, options):
    compare_with_memory(formula, **options)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ policy + z | worker + year", {"groups": "state", **CLUSTER}),
        ("y ~ policy + z | state", {"groups": "state", **CLUSTER}),
        ("y ~ outlier + z | worker + year", {"cov_type": "HC1"}),
        ("y ~ outlier + z", {"cov_type": "HC1"}),
    ],
)
def test_term_that_one_cluster_or_row_determines_has_no_error(formula, options):
    fit, _ = compare_with_memory(formula, **options)
    assert np.isnan(fit.stderr[-2])
    assert fit.stderr[-1] > 0


@pytest.mark.parametrize(
    "options",
    [{"groups": ["state", "day"], **CLUSTER}, {"cov_type": "DK", "time": "day", "maxlags": 2}],
)
def test_scores_are_combined_in_chunks(options, monkeypatch):
    expected = fl.ols("y ~ z | worker", DATA, **options)
    monkeypatch.setattr("fastlin.inference.clustered._MAX_SCORE_ELEMENTS", 7)
    assert_allclose(fl.ols("y ~ z | worker", split_rows(DATA), **options).stderr, expected.stderr)


def test_two_equal_rows_leave_their_term_an_error():
    df = pd.concat([DATA, DATA[DATA.outlier > 0]])
    fit, _ = compare_with_memory("y ~ outlier + z | worker + year", df, cov_type="HC1")
    assert (fit.stderr > 0).all()


@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.integers(15, 99), st.sampled_from(["worker", "year", "arm", "y2"]))
def test_order_and_batch_size_do_not_matter(seed, batch_size, key):
    df = make_panel(120, seed).sort_values(key)
    options = {"weights": "w", "groups": "firm", **CLUSTER}
    compare_with_memory("y2 ~ I(z**2) + arm | worker + year", df, batch_size, **options)


@pytest.mark.parametrize("column", ["arm", "z", "plant", "day", "flag", "w"])
@pytest.mark.parametrize("value", ["first", "last"])
def test_batch_in_which_a_column_is_missing(column, value):
    df = DATA.assign(flag=(DATA.z > 0).astype("boolean"))
    df[column] = df[column].mask(df.index < 200 if value == "first" else df.index >= 400)
    formula = "y ~ z + arm + I(flag * 2) + I(arm == 'a'):z | plant + day"
    compare_with_memory(formula, df, weights="w", groups="day", **CLUSTER)


def test_level_that_only_singletons_have_is_no_feature():
    is_single = ~DATA.worker.duplicated(keep=False)
    fit, _ = compare_with_memory("y ~ arm | worker", DATA.assign(arm=DATA.arm.mask(is_single, "A")))
    assert fit.terms == ["arm[T.b]", "arm[T.c]"]


def test_declared_categories_keep_their_order():
    df = DATA.astype({"arm": pd.CategoricalDtype(["c", "unused", "b", "a"], ordered=True)})
    df["name"] = df.name.astype("category")
    fit, _ = compare_with_memory("y ~ arm + I(arm > 'c'):z | name", df.sort_values("arm")[::-1])
    assert fit.terms[:2] == ["arm[T.b]", "arm[T.a]"]


@pytest.mark.parametrize("library", ["pyarrow", "polars", "duckdb", "dask"])
def test_each_library_reads_only_the_columns_in_use(library, tmp_path, monkeypatch):
    table = pa.Table.from_pandas(DATA.rename(columns={"z": 'a "b".c'}))
    pq.write_table(table, path := str(tmp_path / "panel.parquet"), row_group_size=150)
    source = {
        "pyarrow": ds.dataset,
        "polars": pl.scan_parquet,
        "duckdb": duckdb.connect().read_parquet,
        "dask": lambda path: dd.read_parquet(path, split_row_groups=True),
    }[library](path)
    columns, iter_frames = set(), stream.iter_frames

    def record_columns(*arguments):
        return (columns.update(frame.names) or frame for frame in iter_frames(*arguments))

    monkeypatch.setattr(stream, "iter_frames", record_columns)
    monkeypatch.setattr(tables, "MIN_TABLE_ELEMENTS", 1500)
    formula, options = (
        'y2 ~ log(x) + `a "b".c` + arm | worker + plant',
        {"groups": "name", **CLUSTER},
    )
    fit = fl.ols(formula, source, **options)
    assert_same_fit(fit, fl.ols(formula, table, **options), table)
    assert columns == {"y2", "x", 'a "b".c', "arm", "worker", "plant", "name"}
    assert np.array_equal(fl.ols(formula, source, n_jobs=1, **options).stderr, fit.stderr)


def test_dot_omits_a_stored_index(tmp_path):
    DATA[["y", "z", "arm"]].set_axis(DATA.x.rename("key")).to_parquet(
        path := tmp_path / "a.parquet"
    )
    for source in ds.dataset(path), pl.scan_parquet(path), duckdb.connect().read_parquet(str(path)):
        assert fl.ols("y ~ .", source).terms[1:] == ["z", "arm[T.b]", "arm[T.c]"]


def test_files_with_other_columns_or_types(tmp_path):
    DATA[:300].astype({"z": int}).to_parquet(tmp_path / "a.parquet")
    DATA[300:].drop(columns="x").to_parquet(tmp_path / "b.parquet")
    expected = fl.ols("y ~ z | firm", pd.concat([DATA[:300].astype({"z": int}), DATA[300:]]))
    assert_allclose(fl.ols("y ~ z | firm", ds.dataset(tmp_path)).params, expected.params)
    with pytest.raises(ValueError, match=r"b\.parquet has no column 'x'"):
        fl.ols("y ~ x | firm", ds.dataset(tmp_path))


def replace_later_passes(monkeypatch, df):
    datasets = iter([split_rows(DATA)])
    monkeypatch.setattr(
        stream, "iter_frames", lambda _, *a: tables.iter_frames(next(datasets, split_rows(df)), *a)
    )


@pytest.mark.parametrize(
    "df",
    [
        DATA[1:],
        DATA.assign(worker=DATA.worker + 1),
        DATA.assign(z=DATA.z.to_numpy()[::-1]),
        DATA.assign(y=np.nextafter(DATA.y, 0).where(DATA.index == 7, DATA.y)),
        DATA.assign(state=DATA.state.to_numpy()[::-1]),
    ],
)
def test_source_that_changes_is_an_error(df, monkeypatch):
    replace_later_passes(monkeypatch, df)
    with pytest.raises(ValueError, match="gave other rows when it was read again"):
        fl.ols("y ~ z | worker + firm", split_rows(DATA), groups="state", **CLUSTER)


def test_order_may_change_between_passes(monkeypatch):
    replace_later_passes(monkeypatch, DATA.sample(frac=1, random_state=0))
    formula, options = "y ~ outlier + log(x) | worker + firm", {"weights": "w", "cov_type": "HC1"}
    assert_same_fit(*(fl.ols(formula, data, **options) for data in (split_rows(DATA), DATA)), DATA)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ center(x)", {}, "needs a whole column"),
        ("y ~ poly(x, 2)", {}, "needs a whole column"),
        ("y ~ I(year - year.min())", {}, "needs a whole column"),
        ("y ~ I(x.cumsum())", {}, "depends on the other rows"),
        ("y ~ I(year.astype('category'))", {}, "categories differ between the batches"),
        ("y ~ x", {"cov_type": "HAC", "maxlags": 1}, "Collect it in memory"),
        ("y ~ xx", {}, "Did you mean 'x'"),
        ("y ~ bad", {}, "infinity at row 450"),
        ("y ~ x", {"weights": "bad"}, "negative at row 450"),
        ("y ~ empty", {}, "Every row has a missing value. Missing values: 600 in Column 'empty'"),
        ("y ~ z | x", {}, "each is a singleton"),
    ],
)
def test_invalid_input(formula, options, message):
    df = DATA.sort_values("year").assign(bad=np.where(DATA.index == 450, -np.inf, 1), empty=np.nan)
    with pytest.raises(ValueError, match=message):
        fl.ols(formula, split_rows(df), **options)


def test_source_that_is_empty_or_can_be_read_only_once():
    table = pa.Table.from_pandas(DATA)
    for source in table.to_reader(), iter([table]):
        with pytest.raises(ValueError, match="read only once to Parquet"):
            fl.ols("y ~ x", source)
    with pytest.raises(ValueError, match="data has no rows"):
        fl.ols("y ~ x", ds.dataset(table[:0]))


def test_result_predicts_and_pickles_without_the_rows():
    fit, expected = compare_with_memory("y ~ z | worker + firm")
    assert_allclose(fit.predict_interval(DATA), expected.predict_interval(DATA), 1e-7)
    assert_same_fit(copy := pickle.loads(pickle.dumps(fit)), expected, DATA)
    for read in (lambda: fit.residuals), fit.get_influence, (lambda: copy.residuals):
        with pytest.raises(ValueError, match="in batches"):
            read()


def test_memory_does_not_follow_the_rows():
    batch = pa.RecordBatch.from_pandas(pd.concat([DATA[["y", "z", "worker", "firm"]]] * 20))

    def measure_peak(n_batches):
        tracemalloc.start()
        data = ds.dataset([batch] * n_batches)
        # With threads, the peak depends on whether their buffers happen to coexist.
        fl.ols("y ~ z | worker + firm", data, groups="firm", n_jobs=1, **CLUSTER)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    measure_peak(1)
    assert measure_peak(24) - measure_peak(4) < 20 * len(batch)  # Under a byte for each added row.


@pytest.mark.parametrize("shift", [0, 40])
def test_integer_index_keeps_its_codes_as_it_grows(shift):
    values = np.random.default_rng(0).integers(-(10**5), 10**5, 200_000) << shift
    values[170_000] = -(2**63)
    index = IntegerIndex()
    codes = np.concatenate([*map(index.encode, np.split(values, [3, 70, 150_000]))])
    assert np.array_equal(codes, pd.factorize(values)[0])
    assert np.array_equal(index.keys[codes], values)


def test_many_gathers_from_a_chunked_table_read_the_right_rows():
    table = as_table(split_rows(DATA[["x", "z"]]).to_table(), "X")
    for rows in np.random.default_rng(0).integers(len(DATA), size=(80, 5)):
        assert np.array_equal(table.read(rows), DATA[["x", "z"]].to_numpy()[rows])


def test_text_with_colliding_hashes_gets_distinct_codes(monkeypatch):
    hash_strings = label_index.hash_strings

    def hash_weakly(data, offsets, seed, hashes):
        hash_strings(data, offsets, seed, hashes)
        if seed < 2:
            hashes[:] = 0 if seed else np.diff(offsets[: len(hashes) + 1])

    monkeypatch.setattr(label_index, "hash_strings", hash_weakly)
    index, text = label_index.TextIndex(), pa.array(["x", "a", "", "a", "cc", "b", "", "cc"])
    codes = [index.encode(part).tolist() for part in (text[1:4], text[:0], text[4:])]
    assert codes == [[0, 1, 0], [], [2, 3, 1, 2]]
    assert index.keys.to_pylist() == ["a", "", "cc", "b"]
