"""Schemas that change: columns in another order, new columns, and `select_columns`."""

import copy
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
from numpy.testing import assert_allclose

import fastlin as fl


@pytest.fixture
def table(rng):
    table = pd.DataFrame(rng.lognormal(size=(120, 4)), columns=["a", "b", "c", "y"])
    table["y"] += table.a - 2 * table.c
    return table.assign(zone=pd.Categorical(rng.choice(["east", "west"], 120)), b=table.b + 1e6)


def summarise(table, target="y", **options):
    return fl.Moments.from_data(table.drop(columns=target), table[target], **options)


def assert_same_moments(actual, expected):
    assert actual.coef_names == expected.coef_names
    assert (actual.target_names, actual.y_is_vector) == (
        expected.target_names,
        expected.y_is_vector,
    )
    for name in "means", "cross_products", "sums_of_squares":
        assert_allclose(getattr(actual, name), getattr(expected, name), 1e-9, 1e-7)


def test_columns_in_another_order_add_up(table):
    first, second = table[:50], table[50:][table.columns[::-1]]
    expected = summarise(table)
    assert_same_moments(summarise(first) + summarise(second), expected)
    assert_same_moments(fl.Moments.from_batches([first, second], target="y"), expected)
    pairs = [(part.drop(columns="y"), part.y) for part in (first, second)]
    model = fl.LinearRegression().fit_batches(pairs)
    assert_same_moments(model.moments_, expected)
    assert model.score_moments(summarise(second)) == pytest.approx(
        model.score(table[50:].drop(columns="y"), second.y)
    )
    stderr = model.summary(table.drop(columns="y"), table.y, cov_type="HC1").stderr
    assert_allclose(model.summary(batches=pairs, cov_type="HC1").stderr, stderr)
    extended = [first.assign(note="text"), second.assign(extra=1.0)]
    assert_allclose(model.summary(batches=extended, target="y", cov_type="HC1").stderr, stderr)


@pytest.mark.parametrize("absent", [["b"], ["zone"], ["b", "zone"]])
@pytest.mark.parametrize("is_history_imputed", [False, True])
def test_a_column_that_some_moments_lack_is_missing_there(table, absent, is_history_imputed):
    old, new = table[:50].drop(columns=absent), table[50:]
    history = summarise(old, missing="impute" if is_history_imputed else "raise")
    latest = summarise(new, missing="impute")
    assert_same_moments(history + latest, summarise(pd.concat([old, new]), missing="impute"))
    assert_same_moments(latest + history, summarise(pd.concat([new, old]), missing="impute"))
    model = fl.Ridge(missing="impute")
    for part in old, new:
        model.partial_fit(part.drop(columns="y"), part.y)
    assert_same_moments(model.moments_, history + latest)
    rows = pd.concat([old, new])[:50]
    expected = model.score(rows.drop(columns="y"), rows.y)
    assert model.score_moments(history) == pytest.approx(expected)


def test_without_imputation_the_error_names_the_remedy(table):
    old = table[:50].drop(columns="b")
    with pytest.raises(ValueError, match=r'(?s)- b.*missing="impute"'):
        summarise(old) + summarise(table)
    with pytest.raises(ValueError, match=r'(?s)- b.*missing="impute"'):
        fl.Ridge().partial_fit(old[["a"]], old.y).partial_fit(table[["a", "b"]], table.y)
    with pytest.raises(ValueError, match="names should match"):
        sum(summarise(table[[name, "y"]], missing="impute") for name in "ab")
    with pytest.raises(ValueError, match="no column 'typo'"):
        fl.Moments.from_batches([old, table], target="y", features=["a", "typo"], missing="impute")


def test_a_column_of_nulls_takes_the_type_of_the_other_batches(table):
    old = pl.from_pandas(table[:50]).with_columns(zone=None)
    expected = table.assign(zone=table.zone.where(table.index >= 50))
    actual = fl.Moments.from_batches([old, table[50:]], target="y", missing="impute")
    assert_same_moments(actual, summarise(expected, missing="impute"))


@pytest.mark.parametrize(
    ("source", "features"),
    [(source, None) for source in ("parquet", "csv", "pandas")]
    + [(source, ["b", "zone", "a"]) for source in ("feather", "csv", "polars", "arrow")],
)
def test_files_and_batches_may_lack_a_column(table, source, features, tmp_path):
    table = table.astype({"zone": str})
    parts = [table[:40].drop(columns=["b", "zone"]), table[40:80].drop(columns="a"), table[80:]]
    if convert := {"pandas": pd.DataFrame, "polars": pl.from_pandas, "arrow": pa.table}.get(source):
        batches = [convert(part.reset_index(drop=True)) for part in parts]
    else:
        for k, part in enumerate(parts):
            getattr(pl.from_pandas(part), f"write_{source}".replace("feather", "ipc"))(
                tmp_path / f"{k}"
            )
        batches = pyarrow.dataset.dataset(tmp_path, format=source)
        with pytest.raises(ValueError, match='missing="impute"'):
            fl.Moments.from_batches(batches, target="y", features=["a", "b"])
    X = pd.concat(parts).drop(columns="y")
    options = {"categorical_features": ["zone"], "missing": "impute"}
    model = fl.LinearRegression(**options).fit_batches(batches, target="y", features=features)
    assert {*model.feature_names_in_} == {*(features or X)}
    X = X[model.feature_names_in_]
    assert_same_moments(model.moments_, fl.Moments.from_data(X, table.y, **options))
    summary = model.summary(batches=batches, target="y", cov_type="HC0")
    assert_allclose(summary.stderr, model.summary(X, table.y, cov_type="HC0").stderr, 1e-6)
    search = fl.RidgeCV(cv=4, **options)
    expected = search.fit(X, table.y).cv_curve_.mean
    assert_allclose(
        search.fit_batches(batches, target="y", features=features).cv_curve_.mean, expected
    )
    if not convert:
        assert_allclose(np.concatenate([*model.predict_batches(batches)]), model.predict(X))


@pytest.mark.parametrize("missing", ["raise", "impute"])
@pytest.mark.parametrize(
    ("columns", "target"),
    [(["zone", "c"], None), (["c", "b"], "a"), (["y", "zone", "c"], "b"), (["c"], ["y", "a"])],
)
def test_select_columns_equals_a_new_pass(table, columns, target, missing):
    table.loc[: 9 if missing == "impute" else -1, ["c", "zone"]] = np.nan
    actual = summarise(table, missing=missing).select_columns(columns, target)
    expected = fl.Moments.from_data(table[columns], table[target or "y"], missing=missing)
    assert_same_moments(actual, expected)
    models = [fl.LinearRegression().fit_moments(moments) for moments in (actual, expected)]
    assert_allclose(*(model.predict(table[columns]) for model in models))
    assert_same_moments(actual + expected, 2 * expected)


def test_select_columns_by_index(table):
    X = table[["a", "b", "c"]].to_numpy()
    actual = fl.Moments.from_data(X, table.y.to_numpy()).select_columns([3, 0], target=2)
    expected = fl.Moments.from_data(np.c_[table.y, X[:, 0]], X[:, 2])
    assert_same_moments(actual, expected)


@pytest.mark.parametrize(
    ("columns", "target", "message"),
    [
        (["typo"], None, "columns has 'typo'"),
        ([], None, "at least one"),
        (["a"], "a", "2 columns named 'a'"),
        (["a"], "zone", "is categorical"),
        (["a"], "c", "has imputed values"),
        (["a", "b"], "y", "lack the products"),
    ],
)
def test_select_columns_rejects(table, columns, target, message):
    table.loc[0, "c"] = np.nan
    with pytest.raises(ValueError, match=message):
        summarise(table, ["y", "b"], missing="impute").select_columns(columns, target)


@pytest.mark.parametrize(("missing", "version"), [("drop", 2), ("impute", 3)])
def test_only_imputed_moments_need_format_3(table, missing, version, tmp_path):
    table.loc[:9, ["c", "zone"]] = np.nan
    (moments := summarise(table, missing=missing)).save(path := tmp_path / "moments.npz")
    assert_same_moments(fl.Moments.load(path) + moments, 2 * moments)
    with np.load(path) as archive:
        arrays = dict(archive)
    header = json.loads(str(arrays["header"]))
    assert header["version"] == version
    np.savez(path, **arrays | {"header": json.dumps(header | {"indicators": [7]})})
    with pytest.raises(ValueError, match="damaged"):
        fl.Moments.load(path)


def fit_changing_batches(model, batches, entry_point):
    pairs = [(batch.drop(columns="y"), batch.y) for batch in batches]
    if entry_point == "tables":
        return model.fit_batches(iter(batches), target="y")
    if entry_point == "tuples":
        return model.fit_batches(iter(pairs))
    model.fit(*pairs[0]) if entry_point == "fit" else model.partial_fit(*pairs[0])
    for pair in pairs[1:]:
        model = copy.deepcopy(model) if entry_point == "fit" else model
        model.partial_fit(*pair)
    return model


@pytest.mark.parametrize("entry_point", ["tables", "tuples", "partial_fit", "fit"])
@pytest.mark.parametrize("estimator", [fl.Ridge, fl.GradientDescentRegressor])
@pytest.mark.parametrize("is_listed", [False, True])
def test_columns_of_a_stream_come_and_go(table, is_listed, estimator, entry_point):
    table = table.astype({"zone": object}) if is_listed else table
    batches = [
        table[:30][["a", "y", *["zone"] * is_listed]],
        table[30:60][["y", "zone", "b", "a"]],
        table[60:90][["c", "a", "y"]],
        table[90:].assign(zone=np.nan),
    ]
    options = {"alpha": 2, "missing": "impute", "categorical_features": ["zone"] * is_listed}
    model = fit_changing_batches(estimator(**options), batches, entry_point)
    assert [*model.feature_names_in_] == ["a", "zone", "b", "c"]
    rows = pd.concat(batches).astype({"zone": object})
    X = rows[["a", "zone", "b", "c"]]
    expected = fl.Ridge(2, missing="impute", categorical_features=["zone"]).fit(X, rows.y)
    assert [*model.coef_names_] == [*expected.coef_names_]
    assert_allclose(model.predict(X), expected.predict(X), atol=1e-7)


@pytest.mark.parametrize("is_warm_start", [False, True])
def test_fixed_rate_descent_learns_a_new_column(is_warm_start, rng):
    X = pd.DataFrame(rng.normal(size=(400, 2)), columns=["a", "b"])
    model = fl.GradientDescentRegressor(0.05, batch_size=4, random_state=0, missing="impute")
    batches = [(X[["a"]], 2 * X.a), (X[["b", "a"]], 2 * X.a - 3 * X.b)]
    if is_warm_start:
        model.set_params(warm_start=True).fit(*batches.pop(0))
    model.fit_batches(batches)
    assert [*model.coef_names_] == ["a", "b", "b_missing"]
    assert_allclose(model.coef_, [2, -3, 0], atol=1e-3)


@pytest.mark.parametrize("is_absent", [False, True])
def test_an_online_pass_learns_a_late_column_with_an_offset(is_absent, rng):
    X = pd.DataFrame({"k": pd.Categorical(np.arange(3000) % 1100), "b": rng.normal(1e4, 1, 3000)})
    y, model = 3 * (X.b - 1e4), fl.GradientDescentRegressor(missing="impute")
    model.partial_fit((X[["k"]] if is_absent else X.assign(b=np.nan))[:1100], y[:1100])
    model.partial_fit(X[1100:], y[1100:])
    assert model.coef_[1100] == pytest.approx(3, abs=0.3)
    assert model.score(X, y) > 0.9


def test_a_listed_category_must_have_occurred(table):
    model = fl.Ridge(missing="impute", categorical_features=["zome"])
    with pytest.raises(ValueError, match="names 'zome'"):
        model.partial_fit(table[["a", "zone"]], table.y)
    with pytest.raises(ValueError, match="no column 'zome'"):
        model.fit_batches([(table[["a", "zone"]], table.y)])
