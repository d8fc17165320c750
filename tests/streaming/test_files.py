"""Files that differ in order, type or columns, and folds of streams, against fits in memory."""

import datetime as dt
import os
import uuid

import dask.array as da
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset as ds
import pyarrow.feather
import pyarrow.parquet as pq
import pyarrow.parquet.encryption as encryption
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import KFold

import fastlin as fl

WRITERS = {
    "parquet": pq.write_table,
    "ipc": pyarrow.feather.write_feather,
    "csv": pyarrow.csv.write_csv,
}


def write_files(directory, parts, kind="parquet"):
    paths = [str(directory / f"part-{index}.{kind}") for index in range(len(parts))]
    for path, columns in zip(paths, parts, strict=True):
        WRITERS[kind](pa.table(columns), path)
    return paths


@pytest.mark.parametrize("kind", ["parquet", "ipc"])
@pytest.mark.parametrize("dtype", ["float32", "int8", "bool", "null"])
def test_files_are_read_at_the_wider_type(tmp_path, dtype, kind):
    first = pa.nulls(2) if dtype == "null" else pa.array([0, 1]).cast(dtype)
    second = np.array([2.1, 1000.3, 5000.7] if dtype != "bool" else [2, 3, 9])
    write_files(tmp_path, [{"x": first, "y": [1.0, 3]}, {"x": second, "y": 2.0 * second + 1}], kind)
    dataset, model = ds.dataset(tmp_path, format=kind), fl.LinearRegression(missing="drop")
    for source in dataset, dataset.filter(ds.field("y") > 2), ds.dataset([dataset, dataset]):
        np.testing.assert_allclose(model.fit_batches(source, target="y").coef_, [2], rtol=1e-13)
        predictions = np.concatenate([*model.predict_batches(source)])
        np.testing.assert_allclose(predictions[-3:], 2 * second + 1, rtol=1e-13)


def test_a_declared_type_is_not_widened(tmp_path):
    times = [dt.datetime(2024, 1, 1, hour) for hour in (1, 2)]
    write_files(tmp_path, [{"day": times, "x": [1.0, 2], "y": [1.0, 3]}] * 2)
    schema = pa.schema({"day": pa.date32(), "x": pa.float64(), "y": pa.float64()})
    days = fl.Moments.by_group(ds.dataset(tmp_path, schema), "day", target="y")
    assert [*days] == [dt.date(2024, 1, 1)]


def test_duckdb_may_not_round_later_files(tmp_path):
    write_files(tmp_path, [{"x": [0, 1], "y": [0.0, 2]}, {"x": [2.4, 3.4], "y": [4.8, 6.8]}])
    pattern, model = f"{tmp_path}/*.parquet", fl.LinearRegression()
    for source in (
        duckdb.read_parquet(pattern),
        duckdb.sql(f"from '{pattern}'"),
        create_view(f"from '{pattern}'"),
    ):
        with pytest.raises(ValueError, match=r"'x' is int64 .* union_by_name"):
            model.fit_batches(source, target="y")
    model.fit_batches(duckdb.read_parquet(pattern, union_by_name=True), target="y")
    np.testing.assert_allclose(model.coef_, [2])


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_that_lacks_a_column_raises(tmp_path, kind):
    columns = {"x": [1.0, 2, 4], "y": [1.0, 5, 2]}
    write_files(tmp_path, [columns | {"z": [3.0, 1, 1]}, columns], kind)
    dataset, model = ds.dataset(tmp_path, format=kind), fl.Ridge(missing="drop")
    for source in dataset, dataset.filter(ds.field("x") > 1):
        with pytest.raises(ValueError, match=rf"part-1\.{kind} has no column 'z'"):
            model.fit_batches(source, target="y")
    assert model.fit_batches(dataset, target="y", features=["x"]).n_samples_ == 6


def test_a_column_that_the_first_file_or_a_filtered_file_lacks(tmp_path):
    columns, model = {"x": [1.0, 2, 4], "y": [1.0, 5, 2]}, fl.Ridge()
    paths = write_files(tmp_path, [columns, columns | {"z": [3.0, 1, 1]}])
    with pytest.raises(ValueError, match=r"part-0\.parquet has no column 'z'"):
        model.fit_batches(ds.dataset(paths), target="y")
    filtered = ds.dataset(paths[::-1]).filter(ds.field("z") > 0)
    with pytest.raises(ValueError, match=r"part-0\.parquet has no column 'z'"):
        model.fit_batches(filtered, target="y", features=["x"])


def test_empty_files_and_stored_indexes_may_differ(tmp_path):
    frame = pd.DataFrame({"x": [1.0, 2, 4], "y": [1.0, 5, 2]})
    paths = write_files(tmp_path, [frame, frame.set_axis([7, 3, 4]), frame[["y"]][:0]])
    for order in paths, [paths[1], paths[0], paths[2]]:
        model = fl.Ridge().fit_batches(ds.dataset(order), target="y")
        assert (model.n_samples_, [*model.coef_names_]) == (6, ["x"])


def test_a_dataset_keeps_its_checksum_verification(tmp_path):
    x, path = np.arange(100) / 7, tmp_path / "rows.parquet"
    options = {"write_page_checksum": True, "compression": "none", "use_dictionary": False}
    pq.write_table(pa.table({"x": x, "y": -x}), path, row_group_size=50, **options)
    path.write_bytes(path.read_bytes().replace(x[60:62].tobytes(), bytes(16)))
    dataset = ds.dataset(path, format=ds.ParquetFileFormat(page_checksum_verification=True))
    for source in dataset, dataset.filter(ds.field("y") < 1):
        for model in fl.Ridge(), fl.RidgeCV():
            with pytest.raises(OSError, match="checksum"):
                model.fit_batches(source, target="y")


class HexKeyClient(encryption.KmsClient):
    def wrap_key(self, key, master_key_id):
        return key.hex()

    def unwrap_key(self, wrapped_key, master_key_id):
        return bytes.fromhex(wrapped_key)


def test_a_dataset_keeps_its_decryption_keys(tmp_path):
    client = encryption.CryptoFactory(lambda _: HexKeyClient()), encryption.KmsConnectionConfig()
    keys = encryption.EncryptionConfiguration(footer_key="a", column_keys={"b": ["x"]})
    decryption = ds.ParquetDecryptionConfig(*client, encryption.DecryptionConfiguration())
    parquet = ds.ParquetFileFormat(decryption_config=decryption)
    options = parquet.make_write_options(
        encryption_config=ds.ParquetEncryptionConfig(*client, keys)
    )
    table = pa.table({"x": [1.0, 2, 4], "y": [2.0, 4, 8]})
    ds.write_dataset(table, tmp_path, format=parquet, file_options=options)
    dataset = ds.dataset(tmp_path, format=parquet)
    for source in dataset.filter(ds.field("y") > 2), dataset:
        np.testing.assert_allclose(fl.LinearRegression().fit_batches(source, target="y").coef_, [2])


@pytest.mark.parametrize("name", ["*", "^x$", "^.*$"])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_polars_column_names_are_not_patterns(rng, name, is_lazy):
    x, z = rng.random((2, 9))
    frame = pl.DataFrame({"z": z, "unused": x * z, name: x, "y": 2 * x + z})
    source = frame.lazy() if is_lazy else frame
    model = fl.LinearRegression().fit_batches(source, target="y", features=[name, "z"])
    np.testing.assert_allclose(model.coef_, [2, 1])
    np.testing.assert_allclose(np.concatenate([*model.predict_batches(source)]), 2 * x + z)


def test_a_named_index_of_a_query_is_a_feature_only_on_request(rng, tmp_path):
    frame = pd.DataFrame(rng.random((9, 3)), columns=["id", "x", "y"]).set_index("id")
    (path,) = write_files(tmp_path, [frame])
    lazy = pl.scan_parquet(path).filter(pl.col("x") > 0).with_columns(pl.col("x") * 2)
    for source in lazy, duckdb.sql(f"select * from '{path}' where x > 0"):
        assert [*fl.Ridge().fit_batches(source, target="y").coef_names_] == ["x"]
        assert [*fl.Ridge().fit_batches(source, target="y", features=["id"]).coef_names_] == ["id"]


def make_plane(row_count=40):
    """Return rows with y = 2a - b."""
    frame = pd.DataFrame(np.random.default_rng(0).random((row_count, 2)), columns=["a", "b"])
    return frame.assign(y=2 * frame.a - frame.b)


def assert_plane(source, **columns):
    model = fl.LinearRegression().fit_batches(source, target="y", **columns)
    assert dict(zip(model.coef_names_, model.coef_, strict=True)) == pytest.approx(
        {"a": 2, "b": -1}
    )


def create_view(query):
    connection = duckdb.connect()
    connection.sql(f"create view parts as {query}; create view nested as from parts")
    return connection.sql("from nested")


@pytest.mark.parametrize(
    ("kind", "open_source"),
    [
        ("csv", lambda paths: ds.dataset(paths, format="csv")),
        ("csv", lambda paths: duckdb.sql(f"from read_csv({paths})")),
        ("parquet", duckdb.read_parquet),
        ("parquet", lambda paths: create_view(f"from read_parquet({paths})")),
        ("csv", dd.read_csv),
        ("parquet", dd.read_parquet),
        (
            "parquet",
            lambda paths: dd.read_parquet(os.path.dirname(paths[0]), filesystem="arrow"),
        ),
    ],
)
def test_default_features_raise_if_the_first_file_lacks_a_column(tmp_path, kind, open_source):
    frame = make_plane()
    paths = write_files(tmp_path, [frame, frame.assign(z=1.5)], kind)
    # With filesystem="arrow", Dask may list the files in either order.
    with pytest.raises(ValueError, match=rf"part-0\.{kind}'? has no column 'z'|NaN.*'z'"):
        fl.Ridge().fit_batches(open_source(paths), target="y")
    assert_plane(open_source(paths), features=["a", "b"])
    assert_plane(open_source(write_files(tmp_path, [frame, frame], kind)))


def test_csv_columns_are_not_matched_by_position(tmp_path):
    frame = make_plane()
    paths = write_files(tmp_path, [frame, frame[["b", "a", "y"]]], "csv")
    blocks = dd.read_csv(paths, blocksize=500)
    for source in duckdb.read_csv(paths), duckdb.read_csv(f"{tmp_path}/*.csv"), blocks:
        with pytest.raises(ValueError, match=r"part-1\.csv' has the columns \['b', 'a', 'y'\]"):
            fl.Ridge().fit_batches(source, target="y")
    with pytest.raises(ValueError, match="blocksize=None"):
        fl.Moments.from_data(blocks[["a", "b"]], blocks.y)
    with pytest.raises(ValueError, match="blocksize=None"):
        fl.Ridge().fit(frame[["a", "b"]], frame.y).predict(blocks[["a", "b"]])
    assert_plane(duckdb.read_csv(paths, union_by_name=True))
    assert_plane(duckdb.sql(f"from '{tmp_path}/*.csv'"))
    assert_plane(dd.read_csv(paths, blocksize=None))


@pytest.mark.parametrize("suffix", ["csv", "csv.gz"])
def test_duckdb_may_not_round_csv_decimals(tmp_path, suffix):
    a, b = np.append(np.arange(21_000) % 7, 0.25), np.arange(21_001) % 5
    path = str(tmp_path / f"rows.{suffix}")
    frame = pd.DataFrame({"a": a, "b": b, "y": 2 * a - b})
    frame.to_csv(path, sep=";", index=False, float_format="%g")
    for source in duckdb.read_csv(path), create_view(f"from '{path}'"):
        with pytest.raises(ValueError, match=r"'a' has decimals in .*rows\.csv.*DOUBLE"):
            fl.Ridge().fit_batches(source, target="y")
    assert_plane(duckdb.read_csv(path, dtype={"a": "DOUBLE", "y": "DOUBLE"}))
    unused = duckdb.read_csv(path, dtype={"y": "DOUBLE"})
    assert fl.Ridge().fit_batches(unused, target="y", features=["b"]).n_samples_ == len(a)


def test_duckdb_may_widen_a_csv_type_for_a_later_file(tmp_path):
    frame = make_plane()
    integers = (9 * frame[["a", "b"]]).astype(int).eval("y = 2 * a - b")
    paths = write_files(tmp_path, [integers, frame], "csv")
    assert_plane(duckdb.sql(f"from read_csv({paths}, header=true)"))
    with pytest.raises(ValueError, match="'a' has decimals"):
        fl.Ridge().fit_batches(duckdb.read_csv(paths, dtype={"a": "BIGINT"}), target="y")


def test_dask_may_not_convert_later_csv_values_to_bool(tmp_path):
    frame = make_plane(2000)
    parts = [frame.assign(c=[True, False] * 1000), frame.assign(c=[False] * 1999 + [None])]
    paths, model = write_files(tmp_path, parts, "csv"), fl.Ridge(missing="drop")
    with pytest.raises(ValueError, match=r"'c' to bool, but .*part-1\.csv"):
        model.fit_batches(dd.read_csv(paths), target="y")
    nullable = dd.read_csv(paths, dtype={"c": "boolean"})
    assert model.fit_batches(nullable, target="y").n_samples_ == 3999
    assert_plane(dd.read_csv(paths), features=["a", "b"])


def test_a_named_feather_index_is_not_a_feature(tmp_path):
    frame = make_plane().set_axis(pd.Index(np.arange(40) ** 2, name="id"))
    paths = write_files(tmp_path, [frame] * 3, "ipc")
    for source in paths, paths[0], f"{tmp_path}/*":
        assert_plane(pl.scan_ipc(source))


def test_a_csv_multiindex_is_not_a_feature(tmp_path):
    frame, path = make_plane(), str(tmp_path / "rows.csv")
    frame.set_index([frame.index // 5, frame.index % 5, frame.index**2]).to_csv(path)
    for table in pd.read_csv(path), pl.read_csv(path), duckdb.read_csv(path).df():
        assert_plane(table)
        assert len(fl.ols("y ~ .", table).params) == 3
        with pytest.raises(ValueError, match="stored pandas index"):
            fl.Ridge().fit(table[table.columns[:-1]], frame.y)
    frame.to_csv(path, header=False, index=False)
    headerless = duckdb.read_csv(path).select("column0, column1, column2 as y")
    np.testing.assert_allclose(
        fl.LinearRegression().fit_batches(headerless, target="y").coef_, [2, -1]
    )


def make_rows(n_rows, missing=()):
    """y is the row number and x is constant, so the errors show where each fold lies."""
    x = np.where(np.isin(np.arange(n_rows), missing), np.nan, 0)
    return pd.DataFrame({"x": x, "y": np.arange(n_rows, dtype=float), "w": 1.0})


def assert_kfold_errors(source, rows, missing="drop"):
    rows = rows.dropna()
    y, weights = rows.y.to_numpy(), rows.w.to_numpy()
    expected = [
        np.average(
            (y[test] - np.average(y[train], weights=weights[train])) ** 2, weights=weights[test]
        )
        for train, test in KFold(3).split(y)
    ]
    model = fl.LassoCV(alphas=[1.0], cv=3, missing=missing)
    if isinstance(source, da.Array):
        model.fit(source[:, :1], source[:, 1], source[:, 2])
    else:
        model.fit_batches(source, target="y", weights="w")
    np.testing.assert_allclose(model.mse_path_.ravel(), expected, rtol=1e-10)


def split_rows(rows, size):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def test_folds_follow_the_numbers_in_file_names(tmp_path):
    rows = make_rows(120)
    paths = write_files(tmp_path, split_rows(rows, 10))
    dataset, pattern = ds.dataset(tmp_path), f"{tmp_path}/*.parquet"
    for source in [
        dataset,
        dataset.filter(ds.field("y") >= 0),
        pl.scan_parquet(paths),
        pl.scan_parquet(pattern).sort("y"),
        duckdb.read_parquet(paths),
        duckdb.read_parquet(pattern).order("y"),
    ]:
        assert_kfold_errors(source, rows)
    order = [3, 11, 0, 7]
    assert_kfold_errors(
        ds.dataset([paths[k] for k in order]), pd.concat([split_rows(rows, 10)[k] for k in order])
    )
    for source in [
        pl.scan_parquet(tmp_path),
        pl.concat(map(pl.scan_parquet, sorted(paths))),
        duckdb.read_parquet(pattern),
        duckdb.read_parquet(sorted(paths)),
        duckdb.sql(f"from '{pattern}' where y >= 0"),
    ]:
        with pytest.raises(
            ValueError, match=r"part-10\.parquet' is read before .*part-2\.parquet.* folds"
        ):
            fl.RidgeCV().fit_batches(source, target="y")


def test_folds_of_polars_arrow_files_need_numeric_order(tmp_path):
    rows = make_rows(22)
    paths = write_files(tmp_path, split_rows(rows, 2), "ipc")
    assert_kfold_errors(pl.scan_ipc(paths), rows)
    with pytest.raises(ValueError, match=r"part-10\.ipc' is read before"):
        fl.RidgeCV().fit_batches(pl.scan_ipc(tmp_path / "*"), target="y")


def test_folds_of_dask_csv_files_need_numeric_order(tmp_path):
    rows = make_rows(22)
    paths = write_files(tmp_path, split_rows(rows, 2), "csv")
    assert_kfold_errors(dd.read_csv(paths), rows)
    with pytest.raises(ValueError, match=r"part-10\.csv' is read before"):
        fl.RidgeCV().fit_batches(dd.read_csv(tmp_path / "*.csv"), target="y")


def test_digits_in_a_uuid_are_not_numbers(tmp_path):
    rows = make_rows(20)
    for prefix, part in zip(["10", "9a"], split_rows(rows, 10), strict=True):
        part.to_parquet(tmp_path / f"{uuid.UUID(prefix + 'f' * 30)}.parquet")
    assert_kfold_errors(pl.scan_parquet(tmp_path), rows)


class Reiterable:
    def __init__(self, get_batches):
        self.get_batches = get_batches

    def __iter__(self):
        return iter(self.get_batches())


@settings(max_examples=10)
@given(seed=st.integers(0, 999), size=st.sampled_from([37, 400, 2000]), is_list=st.booleans())
def test_folds_with_dropped_rows_are_those_of_kfold(seed, size, is_list):
    rng = np.random.default_rng(seed)
    rows = make_rows(1201, [*rng.integers(1201, size=99), *range(400, 480)])
    batches = split_rows(rows, size)
    assert_kfold_errors(batches if is_list else Reiterable(lambda: batches), rows)


def test_folds_of_files_with_dropped_rows_are_those_of_kfold(tmp_path):
    rows = make_rows(1201, range(5, 700, 9))
    parquet = write_files(tmp_path, split_rows(rows, 250))
    csv = write_files(tmp_path, split_rows(rows, 250), "csv")
    for source in [
        ds.dataset(parquet),
        ds.dataset(parquet).scanner(),
        ds.dataset(csv, format="csv"),
        pl.scan_parquet(parquet),
        pl.scan_csv(csv),
        duckdb.read_parquet(parquet),
    ]:
        assert_kfold_errors(source, rows)


@pytest.mark.parametrize("missing", ["raise", "drop"])
def test_folds_count_the_rows_of_a_batch_without_weight(missing):
    rows = make_rows(1200, [110, 120, 130])
    rows.loc[100:199, "w"] = 0
    array = da.from_array(rows.to_numpy(), (100, 3))
    for source in split_rows(rows, 100), dd.from_pandas(rows, npartitions=12), array:
        assert_kfold_errors(source, rows, missing)


def test_a_source_that_is_exhausted_after_one_read_warns():
    batches = pa.table(make_rows(1201)).to_batches(500)
    iterator = iter(batches)
    scanner = ds.Scanner.from_batches(iter(batches), schema=batches[0].schema)
    for source in Reiterable(lambda: iterator), scanner:
        with pytest.warns(UserWarning, match="only approximate those of KFold"):
            assert fl.RidgeCV(cv=3).fit_batches(source, target="y").n_samples_ == 1201
