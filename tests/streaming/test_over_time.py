"""Moments by day, weight decay, time-series splits and folds of streams, against `fit`."""

import datetime as dt

import dask.array
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.model_selection import GroupKFold, KFold, ShuffleSplit, TimeSeriesSplit

import fastlin as fl
from fastlin.moments import CentredSums
from tests import exact

FEATURES = ["t", "x", "zone"]
OPTIONS = {"categorical_features": ["zone"], "missing": "drop"}


def make_trips(rng, n, n_days=8):
    day = np.sort(rng.integers(n_days, size=n))
    data = pd.DataFrame({"day": day, "t": 1.7e9 + 86400 * (day + rng.random(n))})
    data["x"] = np.where(rng.random(n) < 0.03, np.nan, rng.standard_normal(n))
    data["zone"] = np.array([*"abcdefghijklmnop"])[rng.integers(2 + day % 14)]
    return data.assign(
        y=data.x * (1 + day / 4) + (data.zone == "b") + rng.standard_normal(n), w=rng.random(n)
    )


def assert_same_moments(actual, expected):
    assert (actual.n_samples, actual.coef_names) == (expected.n_samples, expected.coef_names)
    assert actual.weight_sum == pytest.approx(expected.weight_sum, rel=1e-13)
    assert actual.sums.log_weights == pytest.approx(expected.sums.log_weights)
    norms = np.sqrt(expected.sums_of_squares) + 1e-9
    np.testing.assert_allclose(actual.means, expected.means, rtol=1e-13, atol=1e-13)
    scale = np.outer(norms[: actual.n_features], norms)
    np.testing.assert_allclose(
        actual.cross_products / scale, expected.cross_products / scale, atol=1e-12
    )


def write_parquet(data, directory, **options):
    options |= {"format": "parquet", "max_rows_per_group": 70, "use_threads": False}
    pyarrow.dataset.write_dataset(pa.table(data), directory, **options)
    return pyarrow.dataset.dataset(directory, partitioning="hive")


def open_duckdb_relation(data, directory):
    write_parquet(data, directory)
    return duckdb.connect().sql(f"from read_parquet('{directory}/*.parquet')")


SOURCES = {
    "pandas": lambda data, _: data,
    "polars": lambda data, _: pl.from_pandas(data),
    "arrow": lambda data, _: pa.Table.from_batches(pa.table(data).to_batches(90)),
    "list": lambda data, _: [data[k : k + 70] for k in range(0, len(data), 70)],
    "parquet": write_parquet,
    "filtered": lambda data, path: write_parquet(data, path).filter(pyarrow.dataset.field("t") > 0),
    "lazy": lambda data, path: write_parquet(data, path) and pl.scan_parquet(path),
    "duckdb": open_duckdb_relation,
    "dask": lambda data, _: dd.from_pandas(data, npartitions=7),
}


@pytest.mark.parametrize("source", SOURCES)
def test_from_batches_and_by_group(rng, tmp_path, source):
    data = make_trips(rng, 600).sample(frac=1, random_state=0, ignore_index=True)
    batches, options = SOURCES[source](data, tmp_path), {"target": "y", "weights": "w", **OPTIONS}
    expected = fl.Moments.from_data(data[FEATURES], data.y, data.w, **OPTIONS)
    assert_same_moments(fl.Moments.from_batches(batches, features=FEATURES, **options), expected)
    days = fl.Moments.by_group(batches, "day", **options)
    assert list(days) == [*range(8)]
    for day, rows in data.groupby("day"):
        assert_same_moments(
            days[day], fl.Moments.from_data(rows[FEATURES], rows.y, rows.w, **OPTIONS)
        )


def test_a_hive_partition_as_the_label(rng, tmp_path):
    data = make_trips(rng, 300)
    source = write_parquet(data, tmp_path, partitioning=["day"], partitioning_flavor="hive")
    days = fl.Moments.by_group(source, "day", target="y", features=FEATURES, **OPTIONS)
    expected = data.dropna().day.value_counts().to_dict()
    assert {day: m.n_samples for day, m in days.items()} == expected


LABELS = {
    "integers": lambda day: day * 3 - 5,
    "sparse integers": lambda day: day * 10**15,
    "dates": lambda day: [dt.date(2024, 2, 25) + dt.timedelta(int(k)) for k in day],
    "text": lambda day: [f"day {k:02}" for k in day],
}


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("weights", [None, "w"])
def test_large_groups_of_numbers(rng, label, is_sorted, weights):
    data = make_trips(rng, 60_001).drop(columns="zone")
    data.loc[data.day == 2, "x"] = 0.5  # Constant within one group, and dependent within another.
    data.loc[data.day == 3, "x"] = data.t - 1.7e9
    data.loc[data.day == 4, "y"] = data.x
    data.loc[[11, 12], "day"] = 20  # Too small to be sampled.
    data = data if is_sorted else data.sample(frac=1, random_state=0)
    table = pl.from_pandas(data).with_columns(day=pl.Series(LABELS[label](data.day.to_numpy())))
    days = fl.Moments.by_group(
        table, "day", target="y", features=["t", "x"], weights=weights, missing="drop"
    )
    assert list(days) == list(LABELS[label](np.unique(data.day)))
    for actual, (_, rows) in zip(days.values(), data.dropna().groupby("day"), strict=True):
        arguments = rows[["t", "x"]], rows.y, weights and rows.w
        assert_same_moments(actual, fl.Moments.from_data(*arguments))
        fitted = fl.LinearRegression().fit_moments(actual)
        expected = fl.LinearRegression().fit(*arguments)
        assert fitted.rank_ == expected.rank_
        np.testing.assert_allclose(fitted.coef_, expected.coef_, atol=1e-10)


@pytest.mark.parametrize("n", [50, 40_000])
def test_groups_of_two_columns_and_invalid_elements(rng, n):
    data = make_trips(rng, n, 3).dropna(ignore_index=True).drop(columns="w")
    days = fl.Moments.by_group(data, ["day", "zone"], target="y")
    expected = data.groupby(["day", "zone"]).size().to_dict()
    assert {key: m.n_samples for key, m in days.items()} == expected
    incomplete = data.assign(zone=data.zone.where(data.index != 7))
    with pytest.raises(ValueError, match="missing at row 7"):
        fl.Moments.by_group(incomplete, "zone", target="y")
    zones = fl.Moments.by_group(incomplete, "zone", target="y", missing="drop")
    assert sum(zones.values()).n_samples == len(data) - 1
    with pytest.raises(ValueError, match="row 9, column 'x'"):
        fl.Moments.by_group(data.assign(x=data.x.where(data.index != 9)), "zone", target="y")
    weighted = data.assign(w=1 - 2 * (data.index == 5))
    with pytest.raises(ValueError, match="negative at row 5"):
        fl.Moments.by_group(weighted, "zone", target="y", weights="w")


@given(
    factor=st.sampled_from([0.95, 3, np.float64(0.5), 1e-30, 1e-200, 1e200]),
    seed=st.integers(0, 99),
)
def test_multiplying_moments_multiplies_the_weights(factor, seed):
    rng = np.random.default_rng(seed)
    X, y, weights = rng.standard_normal((12, 2)) + 1e6, rng.standard_normal(12), rng.random(12)
    old, new = (fl.Moments.from_data(X[s], y[s], weights[s]) for s in (slice(6), slice(6, 12)))
    weights[:6] *= factor
    exact.assert_fit(fl.LinearRegression().fit_moments(factor * old + new), X, y, weights)
    assert (old * factor).weight_sum == pytest.approx(weights[:6].sum())
    actual = fl.LinearRegression().fit_moments(factor * old).summary()
    expected = fl.LinearRegression().fit(X[:6], y[:6], weights[:6]).summary()
    assert actual.aic == pytest.approx(expected.aic)


@pytest.mark.parametrize("factor", [0, -1, np.nan, np.inf])
def test_a_factor_must_be_positive(problem, factor):
    with pytest.raises(ValueError, match="positive"):
        factor * fl.Moments.from_data(*problem)


@pytest.mark.parametrize("model", [fl.ElasticNetCV(alphas=5), fl.RidgeCV([0.1, 50])], ids=repr)
@pytest.mark.parametrize(
    "cv",
    [
        3,
        TimeSeriesSplit(4),
        TimeSeriesSplit(3, max_train_size=2, gap=1),
        ShuffleSplit(3, test_size=3, random_state=0),
        GroupKFold(2),
    ],
    ids=lambda cv: type(cv).__name__,
)
def test_splitting_a_list_of_moments_equals_splitting_their_rows(rng, model, cv):
    data, model = make_trips(rng, 600), clone(model).set_params(**OPTIONS)
    groups = np.arange(8) % 4 if isinstance(cv, GroupKFold) else None
    splits = (KFold(cv) if cv == 3 else cv).split(np.zeros(8), groups=groups)
    row_splits = [[np.flatnonzero(data.day.isin(days)) for days in split] for split in splits]
    expected = clone(model).set_params(cv=row_splits).fit(data[FEATURES], data.y)
    days = fl.Moments.by_group(data, "day", target="y", features=FEATURES, **OPTIONS)
    actual = model.set_params(cv=cv).fit_moments(list(days.values()), groups=groups)
    np.testing.assert_allclose(actual.cv_curve_[:3], expected.cv_curve_[:3], rtol=1e-6)
    np.testing.assert_allclose(actual.coef_, expected.coef_, atol=1e-9)
    assert_same_moments(actual.moments_, expected.moments_)


def test_folds_reuse_cached_merges(rng, monkeypatch):
    parts = [fl.Moments.from_data(rng.random((5, 2)), rng.random(5)) for _ in range(200)]
    calls, merge = [], CentredSums.merge
    monkeypatch.setattr(CentredSums, "merge", lambda a, b: calls.append(1) or merge(a, b))
    fl.RidgeCV(cv=TimeSeriesSplit(30)).fit_moments(parts)
    assert len(calls) < 500


@pytest.mark.parametrize("model", [fl.RidgeCV(), fl.RidgeCV(cv=3), fl.LassoCV(alphas=3)], ids=repr)
def test_cv_models_keep_their_moments(problem, model):
    assert_same_moments(model.fit(*problem).moments_, fl.Moments.from_data(*problem))
    with pytest.raises(TypeError, match="list of moments"):
        model.fit_moments(model.moments_)


def test_scoring_moments(rng):
    data = make_trips(rng, 600)
    early, late = data[data.day < 5], data[data.day >= 5]
    model = fl.Ridge(**OPTIONS).fit(early[FEATURES], early.y)
    test_moments = fl.Moments.from_data(late[FEATURES], late.y, late.w, **OPTIONS)
    with pytest.raises(ValueError, match=r"'zone_g'.*handle_unknown"):
        model.score_moments(test_moments)
    model.set_params(handle_unknown="ignore")
    expected = model.score(late[FEATURES], late.y, late.w)
    assert model.score_moments(test_moments) == pytest.approx(expected)
    with pytest.raises(ValueError, match="yet now missing"):
        model.score_moments(test_moments.select_columns(FEATURES[1:]))


@pytest.mark.parametrize("source", [*SOURCES][:-1])
def test_predict_batches_selects_columns_by_name(rng, tmp_path, source):
    data = make_trips(rng, 300)
    model = fl.Ridge(**OPTIONS).fit(data[FEATURES[::-1]], data[["y", "w"]])
    actual = np.concatenate([*model.predict_batches(SOURCES[source](data, tmp_path))])
    np.testing.assert_allclose(actual, model.predict(data[FEATURES[::-1]]))


def test_predict_batches_reads_one_batch_at_a_time(problem):
    X, y = problem
    model, batches = fl.Ridge().fit(X, y), iter([X[:5], X[:0], X[5:9] * np.nan, X])
    predictions = model.predict_batches(batches)
    np.testing.assert_array_equal(next(predictions), model.predict(X[:5]))
    assert next(predictions).shape == (0,)
    with pytest.raises(ValueError, match="Batch 2: X contains NaN"):
        next(predictions)
    assert next(batches) is X


@pytest.mark.parametrize("source", ["parquet", "lazy", "duckdb"])
@pytest.mark.parametrize("options", [{}, OPTIONS], ids=["numbers", "categories"])
def test_error_for_a_lazy_source_names_the_batch_method(rng, tmp_path, source, options):
    data = make_trips(rng, 50).dropna()
    batches, model = SOURCES[source](data, tmp_path), fl.Ridge(**options)
    with pytest.raises(ValueError, match="fit_batches"):
        model.fit(batches, "y")
    with pytest.raises(ValueError, match="predict_batches"):
        model.fit(data[FEATURES if options else ["x"]], data.y).predict(batches)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("missing", ["raise", "drop"])
def test_folds_of_a_source_with_a_length_are_those_of_kfold(rng, tmp_path, source, missing):
    data = make_trips(rng, 1500).dropna(ignore_index=True)
    model = fl.RidgeCV([0.1, 50], cv=4, categorical_features=["zone"], missing=missing)
    expected = clone(model).fit(data[FEATURES], data.y).cv_curve_.mean
    model.fit_batches(SOURCES[source](data, tmp_path), target="y", features=FEATURES)
    np.testing.assert_allclose(model.cv_curve_.mean, expected, rtol=1e-8)


@pytest.mark.parametrize("n_partitions", [1, 3, 50])
def test_folds_in_dask_are_exact_with_dropped_rows_too(rng, n_partitions):
    data, model = make_trips(rng, 500), fl.RidgeCV([0.1, 50], cv=3, missing="drop")
    expected = clone(model).fit(data[["t", "x"]], data.y).cv_curve_.mean
    lazy = dd.from_pandas(data, npartitions=n_partitions)
    actual = model.fit(lazy[["t", "x"]], lazy.y).cv_curve_.mean
    np.testing.assert_allclose(actual, expected, rtol=1e-8)
    X = dask.array.from_array(data[["t", "x"]].to_numpy(), chunks=(500 // n_partitions, 2))
    np.testing.assert_allclose(model.fit(X, data.y.to_numpy()).cv_curve_.mean, expected, rtol=1e-8)


@pytest.mark.parametrize("size", [7, 1000, 10_000])
def test_folds_of_unknown_length_approximate_kfold(size):
    """y is the row number, so a model of the mean shows where each fold lies."""
    n, model = 5003, fl.LassoCV(alphas=[1.0], cv=3)
    X, y = np.zeros((n, 1)), np.arange(n)
    expected = clone(model).fit(X, y).mse_path_
    model.fit_batches((X[k : k + size], y[k : k + size]) for k in range(0, n, size))
    np.testing.assert_allclose(model.mse_path_, expected, rtol=0.03)
    assert model.n_samples_ == n


def test_error_names_invalid_row_group_and_has_earlier_moments(rng, tmp_path):
    data = pd.DataFrame({"x": np.where(np.arange(300) == 150, np.nan, 1.0), "y": 1.0})
    with pytest.raises(ValueError, match=r"Batch 2: .* row 10") as caught:
        fl.Ridge().fit_batches(write_parquet(data, tmp_path), target="y")
    assert caught.value.moments.n_samples == 140


@pytest.mark.parametrize("infer_dictionary", [False, True])
def test_parquet_files_that_differ_are_read_as_arrow_scans_them(tmp_path, infer_dictionary):
    files = {
        "k=a": {"x": [1.0, 2, 3, 4], "z": [5.0, 3, 8, 1], "y": [2.0, 3, 5, 7]},
        "k=b": {"y": [1.0, 4, 9], "z": [2.0, 2, 7], "x": [0.0, 5, 6]},
        "k=c": {"x": [7, 8, 9], "z": [1.0, 0, 4], "y": [3.0, 3, 8]},
        "k=d": {"x": [7.0, 1], "z": [None, None], "y": [3.0, 5]},
        "k=__HIVE_DEFAULT_PARTITION__": {"x": [7.0], "z": [1.0], "y": [3.0]},
    }
    for name, columns in files.items():
        (tmp_path / name).mkdir()
        pyarrow.parquet.write_table(pa.table(columns), tmp_path / name / "0", row_group_size=2)
    hive = pyarrow.dataset.HivePartitioning.discover(infer_dictionary=infer_dictionary)
    source = pyarrow.dataset.dataset([str(tmp_path / k / "0") for k in files], partitioning=hive)
    table, options = source.to_table(), {"categorical_features": "k", "missing": "drop"}
    expected = fl.Ridge(**options).fit(table.drop_columns("y"), table["y"])
    model = fl.Ridge(**options).fit_batches(source, target="y")
    assert model.n_samples_ == 10
    np.testing.assert_allclose(model.coef_, expected.coef_)
    predictions = np.concatenate([*model.predict_batches(source)])
    np.testing.assert_allclose(predictions, expected.predict(table.drop_columns("y")))


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table, pl.from_pandas])
def test_groups_follow_an_ordered_dtype(rng, convert):
    months = pd.Categorical(["Mar", "Jan", "Feb"] * 4, ["Jan", "Feb", "Mar", "Apr"], ordered=True)
    data = pd.DataFrame({"m": months, "year": [2, 1] * 6, "x": rng.random(12), "y": rng.random(12)})
    batches = [convert(data[:1]), convert(data[1:])]
    if convert is pl.from_pandas:
        batches = [b.with_columns(pl.col("m").cast(pl.Enum([*months.categories]))) for b in batches]
    assert [*fl.Moments.by_group(batches, "m", target="y")] == ["Jan", "Feb", "Mar"]
    expected = [(year, month) for year in (1, 2) for month in ("Jan", "Feb", "Mar")]
    assert [*fl.Moments.by_group(batches, ["year", "m"], target="y")] == expected


def test_a_date_and_its_midnight_are_one_group(rng):
    data = pd.DataFrame({"day": pd.date_range("2024", periods=3), "x": 1.0, "y": rng.random(3)})
    days = fl.Moments.by_group([data.assign(day=data.day.dt.date), data], "day", target="y")
    assert {day: m.n_samples for day, m in days.items()} == dict.fromkeys(data.day.dt.date, 2)


def test_by_group_sorts_numbered_directories(rng, tmp_path):
    data = make_trips(rng, 200, n_days=12)[["day", "t", "w"]]
    source = write_parquet(data, tmp_path, partitioning=["day"], partitioning_flavor="hive")
    for batches in source, dd.read_parquet(tmp_path):
        assert [*fl.Moments.by_group(batches, "day", target="w")] == [*range(12)]
    with pytest.raises(ValueError, match='partitioning="hive"'):
        fl.Moments.by_group(pyarrow.dataset.dataset(tmp_path), "day", target="w")


def test_error_names_file_with_incompatible_schema(tmp_path):
    for name, x in {"a": [1, 2], "b": ["one", "two"]}.items():
        pyarrow.parquet.write_table(pa.table({"x": x, "y": [1.0, 2]}), tmp_path / name)
    with pytest.raises(ValueError, match=r"b could not be read.*schema="):
        fl.Ridge(missing="drop").fit_batches(pyarrow.dataset.dataset(tmp_path), target="y")


def test_predict_batches_takes_tuples_and_dask_frames(rng):
    data = make_trips(rng, 50)
    X, y = data[["t", "w"]], data.day
    model = fl.Ridge().fit(X, y)
    for source in [(X[:9], y[:9]), (X[9:], y[9:])], dd.from_pandas(data, npartitions=3):
        actual = np.concatenate([*model.predict_batches(source)])
        np.testing.assert_allclose(actual, model.predict(X))
