"""Categorical columns, against `OneHotEncoder` followed by the same estimator."""

import datetime as dt
import decimal
import pickle
import tracemalloc
import zoneinfo

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.model_selection import KFold, cross_val_score
from sklearn.preprocessing import OneHotEncoder

import fastlin as fl
from fastlin.solvers.dispatch import Method
from tests import exact

TEXT = ["shop", "day"]


def make_table(rng, n):
    X = pd.DataFrame(
        {
            "a": rng.standard_normal(n),
            "shop": rng.choice(["north", "east", "south"], n),
            "b": 100 + rng.random(n),
            "day": rng.choice(list("MTWRFSU"), n),
        }
    )
    effects = X.shop.map({"north": 1, "east": 2, "south": -1}) + (X.day == "S")
    return X, (2 * X.a - X.b + effects + 0.3 * rng.standard_normal(n)).rename("y")


@pytest.fixture(params=[200, 20_000], ids=["small", "large"])
def table(request, rng):
    return make_table(rng, request.param)


def to_one_hot(X, drop=None):
    columns = [
        X[[name]].to_numpy()
        if X[name].dtype.kind == "f"
        else OneHotEncoder(drop=drop, sparse_output=False).fit_transform(X[[name]])
        for name in X
    ]
    return np.hstack(columns)


def to_two_arrow_chunks(X):
    def encode(rows):
        table = pa.table(rows.reset_index(drop=True))
        return pa.table({n: table[n].dictionary_encode() if n in TEXT else table[n] for n in X})

    return pa.concat_tables([encode(X[:70]), encode(X[70:])])


CATEGORICAL_FORMS = {
    "pandas": lambda X: X.astype(dict.fromkeys(TEXT, "category")),
    "pandas on arrow": lambda X: to_two_arrow_chunks(X).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda X: pl.from_pandas(X).cast(dict.fromkeys(TEXT, pl.Categorical)),
    "polars in chunks": lambda X: pl.concat(
        [CATEGORICAL_FORMS["polars"](X[:9]), CATEGORICAL_FORMS["polars"](X[9:])], rechunk=False
    ),
    "enum": lambda X: pl.from_pandas(X).cast({n: pl.Enum(sorted({*X[n]})) for n in TEXT}),
    "arrow": to_two_arrow_chunks,
}
TEXT_FORMS = {
    "pandas text": lambda X: X,
    "pandas objects": lambda X: X.astype(object),
    "polars text": pl.from_pandas,
    "arrow text": lambda X: pa.table(X),
    "arrow views": lambda X: pa.table(pl.from_pandas(X)),
    "records": lambda X: X.to_records(index=False),
}
MODELS = [
    fl.Ridge(3),
    fl.Ridge(3, standardize=True, fit_intercept=False),
    fl.Ridge(3, positive=True),
    fl.ElasticNet(0.01),
    fl.ElasticNetCV(alphas=5, cv=3),
    fl.RidgeCV([0.1, 30]),
    fl.RidgeCV([0.1, 30], cv=3, scoring="neg_mean_absolute_error"),
]


def clone_categorical(model, **parameters):
    return clone(model).set_params(categorical_features=TEXT, **parameters)


@pytest.mark.parametrize("form", CATEGORICAL_FORMS | TEXT_FORMS)
def test_every_form_equals_one_hot_encoding(table, form):
    X, y = table
    model = fl.Ridge(3) if form in CATEGORICAL_FORMS else clone_categorical(fl.Ridge(3))
    converted = (CATEGORICAL_FORMS | TEXT_FORMS)[form](X)
    expected = fl.Ridge(3).fit(to_one_hot(X), y)
    np.testing.assert_allclose(model.fit(converted, y).coef_, expected.coef_, rtol=1e-9)
    expected_names = ["a", "shop_east", "shop_north", "shop_south", "b", "day_F"]
    assert model.coef_names_[:6].tolist() == expected_names
    assert (model.n_features_in_, model.n_samples_) == (4, len(X))
    for other in converted, X, CATEGORICAL_FORMS["polars"](X):
        np.testing.assert_allclose(
            model.predict(other), expected.predict(to_one_hot(X)), rtol=1e-10
        )


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, lambda X: X.astype(object)])
@pytest.mark.parametrize("requested", [[1], [False, True], np.array([1])], ids=str)
def test_integer_codes_in_an_array(rng, convert, requested):
    X, y = np.column_stack([rng.random(50), rng.choice([30, 4, 100], 50)]), rng.random(50)
    model = fl.Ridge(categorical_features=requested).fit(convert(X), y)
    expected = fl.Ridge().fit(np.column_stack([X[:, 0], X[:, 1:] == [4, 30, 100]]), y)
    np.testing.assert_allclose(model.coef_, expected.coef_, rtol=1e-12)
    assert model.predict([[0.5, 30]]) == pytest.approx(expected.predict([[0.5, 0, 1, 0]]))


@pytest.mark.parametrize("method", Method, ids=lambda method: method.name)
@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_every_model_with_every_method(rng, force_method, model, method):
    X, y = make_table(rng, 90)
    weights = rng.random(90)
    expected = clone(model).fit(to_one_hot(X), y, weights)
    force_method(method)
    actual = clone_categorical(model).fit(X, y, weights)
    np.testing.assert_allclose(actual.coef_, expected.coef_, atol=1e-7)
    assert actual.score(X, y, weights) == pytest.approx(expected.score(to_one_hot(X), y, weights))
    if hasattr(model, "cv"):
        np.testing.assert_allclose(actual.cv_curve_.mean, expected.cv_curve_.mean, rtol=1e-6)


@pytest.mark.parametrize("method", [Method.GRAM, Method.DUAL, Method.ITERATIVE], ids=str)
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_least_squares_takes_the_first_level_as_its_reference(
    rng, force_method, method, fit_intercept
):
    X, y = make_table(rng, 90)
    fitted = smf.ols("y ~ shop + day + a + b" + " - 1" * (not fit_intercept), X.assign(y=y)).fit()
    expected = {
        k.replace("[T.", "_").replace("[", "_").strip("]"): v for k, v in fitted.params.items()
    }
    force_method(method)
    model = clone_categorical(fl.LinearRegression(fit_intercept=fit_intercept)).fit(X, y)
    np.testing.assert_allclose(model.coef_, [expected.get(n, 0) for n in model.coef_names_], 1e-6)
    assert model.coef_[5] == 0
    assert not len(model.dependent_features_) or method is Method.DUAL


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0", "HC1", "HC2", "HC3", "cluster", "HAC"])
@pytest.mark.parametrize("weighted", [False, True])
def test_summaries_equal_those_of_dummies(table, rng, cov_type, weighted):
    X, y = table
    weights, dummies = rng.random(len(y)) if weighted else None, to_one_hot(X, drop="first")
    options_by_type = {"cluster": {"groups": np.arange(len(y)) % 37}, "HAC": {"maxlags": 3}}
    options = {"cov_type": cov_type, **options_by_type.get(cov_type, {})}
    model = clone_categorical(fl.LinearRegression()).fit(X, y, weights)
    reference = fl.LinearRegression().fit(dummies, y, weights)
    actual = model.summary(X, y, weights, **options)
    expected = reference.summary(dummies, y, weights, **options)
    assert actual.terms[:5] == ["intercept", "a", "shop_north", "shop_south", "b"]
    for name in "params", "stderr", "vif", "f_value", "df_resid":
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-8)
    expected_bounds = reference.predict_interval(dummies[:9], kind="mean")
    np.testing.assert_allclose(model.predict_interval(X[:9], kind="mean"), expected_bounds, 1e-9)


def test_declared_levels_keep_their_order_and_unused_levels_have_no_effect(table):
    X, y = table
    order = ["west", "south", "north", "nowhere", "east"]
    declared = X.assign(shop=pd.Categorical(X.shop, order))
    model = clone_categorical(fl.LinearRegression()).fit(declared, y)
    reference = clone_categorical(fl.LinearRegression()).fit(X, y)
    assert model.coef_names_[1:6].tolist() == [f"shop_{level}" for level in order]
    assert (model.coef_[1:6] == 0).tolist() == [True, True, False, True, False]
    assert model.summary().terms[2:5] == ["shop_north", "shop_east", "b"]
    assert model.summary().dependent_features == []
    np.testing.assert_allclose(model.predict(X), reference.predict(declared), rtol=1e-10)


def test_coefficient_names_are_unique():
    X = pd.DataFrame({"a": ["b_c", "d", "e"], "a_b": ["c", "c", "f"], "a_d": 1.0, "a[d]": 2.0})
    model = fl.LinearRegression(categorical_features=["a", "a_b"]).fit(X, [1, 2, 4])
    expected = ["a[b_c]", "a[d].1", "a_e", "a_b[c]", "a_b_f", "a_d", "a[d]"]
    assert model.coef_names_.tolist() == expected


def test_a_factor_with_one_level_is_only_an_intercept():
    model = fl.LinearRegression(categorical_features=[0]).fit([["a"]] * 3, [1, 2, 6])
    assert (model.coef_.tolist(), model.intercept_) == ([0], 3)
    assert model.summary().stderr == pytest.approx([np.std([1, 2, 6], ddof=1) / 3**0.5])


def test_penalty_factor_applies_to_all_levels_of_a_column(table):
    X, y = table
    model = clone_categorical(fl.Ridge(50, penalty_factor=[1, 0.1, 2, 7])).fit(X, y)
    factors = np.repeat([1, 0.1, 2, 7], [1, 3, 1, 7])
    expected = fl.Ridge(50, penalty_factor=factors).fit(to_one_hot(X), y)
    np.testing.assert_allclose(model.coef_, expected.coef_, rtol=1e-9)


def test_unknown_level_raises_or_is_ignored(table):
    X, y = table
    model, new = clone_categorical(fl.Ridge()).fit(X, y), X[:3].assign(shop=["east", "west", "up"])
    with pytest.raises(ValueError, match=r"'west' at row 1, column 'shop'.*handle_unknown"):
        model.predict(new)
    predicted = model.set_params(handle_unknown="ignore").predict(new)
    expected = model.predict(new.assign(shop="east"))[1:] - model.coef_[1]
    np.testing.assert_allclose(predicted[1:], expected)


@given(seed=st.integers(0, 999), n=st.sampled_from([30, 30_000]), unit=st.sampled_from([1, 1e160]))
def test_timestamp_collinear_with_levels_is_accurate(seed, n, unit):
    rng = np.random.default_rng(seed)
    day, weights = np.arange(30) % 3, rng.lognormal(size=30)
    t, y = (1.7e9 + 1e7 * day + rng.random(30)) * unit, rng.standard_normal(30)
    rows = np.arange(n) % 30
    model = fl.LinearRegression(categorical_features=[1])
    model.fit(np.c_[t, day][rows], y[rows], weights[rows])
    expected = exact.least_squares(np.c_[t, day == 1, day == 2], y, weights)[0]
    np.testing.assert_allclose(model.coef_[[0, 2, 3]], expected, rtol=1e-10)


@pytest.mark.parametrize(
    "model", [fl.LinearRegression(), fl.Ridge(), fl.ElasticNet(0.01)], ids=repr
)
@pytest.mark.parametrize("form", ["pandas", "polars", "arrow text"])
def test_new_levels_may_occur_in_any_batch(rng, model, form):
    X, y = make_table(rng, 300)
    X = X.sort_values(["shop", "day"], ascending=False)
    y, convert, model = y[X.index], (CATEGORICAL_FORMS | TEXT_FORMS)[form], clone_categorical(model)
    full_fit = clone(model).fit(X, y)
    batches = [
        (convert(X[k : k + 30].reset_index(drop=True)), y[k : k + 30].to_numpy())
        for k in range(0, 300, 30)
    ]
    incremental = clone(model)
    for batch in batches:
        incremental = pickle.loads(pickle.dumps(incremental.partial_fit(*batch)))
    moments = sum(fl.Moments.from_data(*b, categorical_features=TEXT) for b in batches[::-1])
    for actual in incremental, clone(model).fit_batches(batches), clone(model).fit_moments(moments):
        assert actual.coef_names_.tolist() == full_fit.coef_names_.tolist()
        np.testing.assert_allclose(actual.coef_, full_fit.coef_, atol=1e-10)
        np.testing.assert_allclose(actual.predict(X), full_fit.predict(X), rtol=1e-10)


def test_parquet_and_dask_match_in_memory_fit(rng, tmp_path):
    X, y = make_table(rng, 400)
    data = X.assign(y=y, g=np.arange(400) % 9).sort_values("day", ignore_index=True)
    X, y, lazy = data[[*X]], data.y, dd.from_pandas(data, npartitions=5)
    lazy.to_parquet(tmp_path, write_index=False)
    source, columns = pyarrow.dataset.dataset(tmp_path), {"target": "y", "features": [*X]}
    model = clone_categorical(fl.LinearRegression())
    full_fit = clone(model).fit(X, y)
    expected_stderr = full_fit.summary(X, y, cov_type="cluster", groups=data.g).stderr
    for actual in clone(model).fit(lazy[[*X]], lazy.y), clone(model).fit_batches(source, **columns):
        np.testing.assert_allclose(actual.coef_, full_fit.coef_, rtol=1e-9)
    np.testing.assert_allclose(full_fit.predict(lazy[[*X]]).compute(), full_fit.predict(X))
    assert full_fit.score(lazy[[*X]], lazy.y) == pytest.approx(full_fit.score(X, y))
    streamed = full_fit.summary(batches=source, cov_type="cluster", groups="g", **columns)
    np.testing.assert_allclose(streamed.stderr, expected_stderr)
    partitioned = full_fit.summary(lazy[[*X]], lazy.y, cov_type="cluster", groups=lazy.g)
    np.testing.assert_allclose(partitioned.stderr, expected_stderr)
    cv_model = clone_categorical(fl.RidgeCV([1.0], cv=3)).fit_batches(source, **columns)
    np.testing.assert_allclose(
        cv_model.coef_, clone_categorical(fl.Ridge()).fit(X, y).coef_, rtol=1e-8
    )


@pytest.mark.parametrize("scoring", ["r2", "neg_mean_absolute_error"])
def test_cross_val_score_matches_scikit_learn(rng, scoring):
    X, y = make_table(rng, 200)
    options = {"cv": KFold(3, shuffle=True, random_state=0), "scoring": scoring}
    model = clone_categorical(fl.LinearRegression())
    expected = cross_val_score(model, X, y, **options)
    np.testing.assert_allclose(fl.cross_val_score(model, X, y, **options), expected)


LABELS = [
    [3, 2**70],
    [-0.5, float("inf")],
    [False, True],
    ["", "naïve\n"],
    [b"\x00", b"a"],
    [dt.date(2020, 1, 1), dt.date(2020, 2, 1)],
    [dt.datetime(2020, k, 1, 12, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")) for k in (1, 7)],
    [dt.timedelta(1), dt.timedelta(1, 0, 5)],
    [decimal.Decimal("1.10"), decimal.Decimal("2")],
    [pd.Interval(0.0, 1.5), pd.Interval(1.5, np.inf)],
    [pd.Period("2020Q1"), pd.Period("2020Q2")],
    [pd.Timestamp(1, tz="Asia/Tokyo"), pd.Timestamp(2, tz="Asia/Tokyo")],
]


@pytest.mark.filterwarnings("ignore:A categorical column has the label ''")
@pytest.mark.parametrize("labels", LABELS, ids=lambda labels: type(labels[0]).__name__)
def test_saved_moments_keep_their_levels_and_types(tmp_path, labels):
    X = pd.DataFrame({"k": pd.Series(labels[::-1] * 2, dtype=object)})
    fl.Moments.from_data(X, [1, 2, 1, 2], categorical_features=["k"]).save(tmp_path / "m")
    loaded = fl.Moments.load(tmp_path / "m")
    assert [*map(repr, loaded.levels["k"])] == [*map(repr, labels)]
    np.testing.assert_allclose(fl.LinearRegression().fit_moments(loaded).predict(X), [1, 2, 1, 2])


def test_dates_match_across_libraries():
    days = [dt.date(2020, 1, k) for k in (3, 1, 2)]
    X = pd.DataFrame({"d": pd.to_datetime(days)})
    model = fl.LinearRegression(categorical_features=["d"]).fit(X, [5, 6, 7])
    assert model.coef_names_[0] == "d_2020-01-01"
    for other in pl.DataFrame({"d": days}), pa.table({"d": days}):
        np.testing.assert_allclose(model.predict(other), [5, 6, 7])


def test_fit_with_100_000_levels(rng):
    ids, x = np.arange(300_000) % 100_000, rng.standard_normal(300_000)
    y = 2 * x + rng.standard_normal(100_000)[ids]
    X = pd.DataFrame({"x": x, "user": pd.Categorical(ids)})
    model = fl.LinearRegression().fit(X, y)
    assert (model.coef_[:2].tolist(), len(model.coef_)) == ([pytest.approx(2), 0], 100_001)
    np.testing.assert_allclose(model.predict(X), y, atol=1e-6)
    assert fl.Lasso(0.01).fit(X, y).coef_[0] == pytest.approx(2, abs=0.03)
    with pytest.raises(ValueError, match="'user' has the most levels: 100,000"):
        fl.Ridge().partial_fit(X[:10], y[:10])


@pytest.mark.parametrize("form", ["pandas", "polars"])
def test_memory_does_not_grow_with_the_rows(rng, form):
    X, y = make_table(rng, 1000)
    X, rows = CATEGORICAL_FORMS[form](X), np.arange(10**6) % 1000
    X, y = X.iloc[rows] if form == "pandas" else X[rows], np.tile(y, 1000)
    fl.Ridge().fit(X, y)
    tracemalloc.start()
    fl.Ridge().fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6


@pytest.mark.parametrize(
    "convert", [lambda X: X, pl.from_pandas, pa.table], ids=["pandas", "polars", "arrow"]
)
def test_one_error_lists_every_invalid_column(rng, convert):
    X, y = make_table(rng, 50)
    X = X.assign(
        power=[*map(str, range(49)), "?"], when="2019-03-23 20:21", a=X.a.where(X.index > 1)
    )
    with pytest.raises(ValueError, match="of X") as caught:
        fl.Ridge().fit(convert(X), y)
    for part in (
        "categorical_features=['shop', 'day']",
        "'power' of X is nearly all numbers, but holds '?' at row 49",
        "'when' of X holds text that looks like dates",
        "2 in 'a'",
        'missing="drop"',
    ):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X, y: fl.Ridge().fit(X.a, y), r"X\.to_frame\(\)"),
        (lambda X, y: fl.Ridge(categorical_features=["shp"]).fit(X, y), "names 'shp'"),
        (lambda X, y: fl.Ridge(categorical_features=[4]).fit(X, y), "0 to 3"),
        (lambda X, y: fl.Ridge(categorical_features=[True]).fit(X, y), "mask of 1"),
        (lambda X, y: fl.Ridge(missing="skip").fit(X, y), "missing must be"),
        (lambda X, y: fl.Ridge(handle_unknown="zero").fit(X, y), "handle_unknown must be"),
        (lambda X, y: fl.Ridge().fit(X, y).predict(X.iloc[:, ::-1]), "same order"),
        (lambda X, y: fl.Ridge().fit(X, y).predict(X.assign(a="x")), "'a' of X holds text, but"),
        (lambda X, y: fl.Ridge().fit(X, y).partial_fit(X.assign(shop=1), y), "held categories"),
    ],
)
def test_invalid_arguments_raise(rng, call, message):
    X, y = make_table(rng, 50)
    with pytest.raises(ValueError, match=message):
        call(CATEGORICAL_FORMS["pandas"](X), y)


def test_diamonds_dataset_matches_reference(reference_data):
    X = pd.read_csv(reference_data / "real" / "diamonds.csv")
    y = X.pop("price")
    model = fl.LinearRegression(categorical_features=["cut", "color", "clarity"]).fit(X, y)
    assert (len(model.coef_), model.rank_) == (26, 23)
    assert (model.score(X, y), model.coef_[0]) == pytest.approx((0.919791, 11256.978), rel=1e-6)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([1, 2], ["1", "X"]),
        ([7, 8], ["009", "X"]),
        ([True, False], ["True", "?"]),
        ([dt.date(2024, 1, 1), dt.date(2024, 1, 2)], ["2024-01-01", "never"]),
        (np.array([0.1, 0.5]), np.array([0.1, 0.5], np.float32)),
    ],
)
def test_dtype_conflict_raises(first, second):
    a, b, y = pd.DataFrame({"c": first}), pd.DataFrame({"c": second}), np.array([1.0, 2])
    options = {"categorical_features": ["c"], "handle_unknown": "ignore"}
    moments = fl.Moments.from_data(b, y, categorical_features=["c"])
    for call in [
        lambda: fl.Ridge(**options).fit_batches([(a, y), (b, y)]),
        lambda: fl.Ridge(**options).fit(pd.concat([a, b]), [*y, *y]),
        lambda: fl.Ridge(**options).fit(b, y).predict(a),
        lambda: fl.Ridge(**options).fit(a, y).score_moments(moments),
        lambda: fl.LassoCV(cv=2, **options).fit_batches([(a, y), (b, y)]),
        lambda: fl.GradientDescentRegressor(**options).partial_fit(a, y).partial_fit(b, y),
    ]:
        with pytest.raises(ValueError, match=r"Column 'c' .* two dtypes"):
            call()
    with pytest.raises(ValueError, match=r"group by .* two dtypes"):
        fl.Moments.by_group([a.assign(x=y, y=y), b.assign(x=y, y=y)], "c", target="y")


@pytest.mark.parametrize("labels", [[1, 2, "X"], [2.0**24, 2.0**24 + 1, 0.1]])
def test_unambiguous_mixed_labels_are_accepted(labels):
    model = fl.Ridge(categorical_features=[0]).fit(pd.DataFrame({"c": labels}), [1, 2, 3])
    assert len(model.coef_) == 3


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_unused_levels_have_nan_intervals_and_do_not_change_the_summary(fit_intercept):
    X = pd.DataFrame({"c": pd.Categorical(list("aabb"), list("abwxyz"))})
    model = fl.LinearRegression(fit_intercept=fit_intercept, handle_unknown="ignore")
    model.fit(X, y := [101, 102, 203, 204])
    formula = "y ~ c" if fit_intercept else "y ~ 0 + c"
    expected = smf.ols(formula, pd.DataFrame({"y": y, "c": list("aabb")})).fit()
    np.testing.assert_allclose(model.summary().stderr, expected.bse)
    bounds = model.predict_interval(pd.DataFrame({"c": ["b", "z", "new"]}), kind="mean")
    expected_bounds = expected.get_prediction(pd.DataFrame({"c": ["b"]})).conf_int()
    np.testing.assert_allclose(bounds[0], expected_bounds[0])
    assert np.isnan(bounds[1:]).all()


def test_a_rare_label_is_scored_by_any_estimator_and_scorer(rng):
    X, y = make_table(rng, 60)
    X.loc[3, "shop"] = "west"
    expected = fl.cross_val_score(fl.Ridge(categorical_features=TEXT), X, y)
    cv_model = fl.RidgeCV([1.0], categorical_features=TEXT)
    np.testing.assert_allclose(fl.cross_val_score(cv_model, X, y), expected)


def test_moments_of_numbers_are_not_fitted_as_categories():
    moments = fl.Moments.from_data(pd.DataFrame({"c": [1, 2, 3]}), [1, 5, 2])
    with pytest.raises(ValueError, match="hold that column as numbers"):
        fl.Ridge(categorical_features=["c"]).fit_moments(moments)


@pytest.mark.parametrize(
    ("convert", "hint"),
    [(pd.DataFrame, "na_values='NA'"), (pl.DataFrame, "null_values='NA'"), (pa.table, "Convert")],
)
def test_first_error_reports_the_target_and_empty_strings(convert, hint):
    columns = {"c": ["a", ""] * 10, "null": [None] + [1.0] * 19, "text": ["NA"] + ["1"] * 19}
    X, table = convert({"c": columns["c"]}), convert(columns)
    with pytest.raises(ValueError, match=r"(?s)=\['c'\].*empty strings.*1 in y"):
        fl.Ridge().fit(X, table["null"])
    with pytest.raises(ValueError, match=rf"(?s)=\['c'\].*y is nearly all.*'NA' at row 0.*{hint}"):
        fl.Ridge().fit(X, table["text"])
    with pytest.raises(ValueError, match=r"^y is nearly all"):
        fl.Ridge(categorical_features=["c"]).fit(X, table["text"])
