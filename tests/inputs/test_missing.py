"""Dropped and zero-weight rows, compared with the same call on a table without them."""

import tracemalloc

import dask.dataframe as dd
import matplotlib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from sklearn.base import clone
from sklearn.model_selection import GroupKFold, TimeSeriesSplit, cross_val_score

import fastlin as fl
from fastlin.solvers.dispatch import Method


def make_incomplete_data(rng, n):
    """Return X, y and weights with missing values, and a mask of the complete rows."""
    X, weights = rng.standard_normal((n, 3)) + np.array([0, 1.7e9, 0]), rng.random(n)
    y = X @ [1, 2, -1] - 3.4e9 + rng.standard_normal(n)
    for values in X, y, weights:
        values[rng.random(values.shape) < 0.03] = np.nan
    return X, y, weights, ~np.isnan(X.sum(axis=1) + y + weights)


def to_masked(X):
    return np.ma.masked_array(np.nan_to_num(X), np.isnan(X))


FORMS = {
    "array": lambda X: X,
    "fortran": np.asfortranarray,
    "masked": to_masked,
    "list": lambda X: to_masked(X).tolist(),
    "sparse": scipy.sparse.csr_array,
    "pandas": lambda X: pd.DataFrame(X).astype("Float64"),
    "polars": lambda X: pl.DataFrame(X).fill_nan(None),
    "arrow": lambda X: pa.table(pl.DataFrame(X).fill_nan(None)),
}
MODELS = [
    fl.LinearRegression(),
    fl.LinearRegression(positive=True),
    fl.Ridge(standardize=True),
    fl.Lasso(0.1),
    fl.LassoCV(alphas=4, cv=3),
    fl.LassoCV(alphas=4, cv=TimeSeriesSplit(3)),
    fl.RidgeCV(),
    fl.RidgeCV(scoring="neg_mean_absolute_error"),
    fl.RidgeCV(cv=3, scoring="neg_mean_absolute_error"),
]


def clone_with_drop(model):
    return clone(model).set_params(missing="drop")


@pytest.mark.parametrize("n", [100, 70_001])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_matches_a_fit_on_complete_rows(rng, form, n):
    X, y, weights, complete = make_incomplete_data(rng, n)
    converted, complete_data = FORMS[form](X), (X[complete], y[complete], weights[complete])
    expected = fl.LinearRegression().fit(*complete_data)
    model = fl.LinearRegression(missing="drop").fit(converted, y, weights)
    np.testing.assert_allclose(model.coef_, expected.coef_, rtol=1e-11)
    assert model.n_samples_ == complete.sum()
    np.testing.assert_allclose(
        model.predict(converted), X @ model.coef_ + model.intercept_, atol=1e-5
    )
    assert model.score(converted, y, weights) == pytest.approx(expected.score(*complete_data))
    assert model.summary().aic == pytest.approx(expected.summary().aic)


@pytest.mark.parametrize("method", Method, ids=lambda method: method.name)
@pytest.mark.parametrize("model", MODELS, ids=repr)
@pytest.mark.parametrize("weighted", [False, True])
def test_every_model_with_every_method(rng, force_method, model, method, weighted):
    X, y, weights, complete = make_incomplete_data(rng, 80)
    y[~complete] = np.nan
    expected = clone(model).fit(X[complete], y[complete], weights[complete] if weighted else None)
    force_method(method)
    actual = clone_with_drop(model).fit(X, y, weights if weighted else None)
    np.testing.assert_allclose(actual.coef_, expected.coef_, atol=1e-7)
    assert actual.n_samples_ == complete.sum()
    if hasattr(model, "cv"):
        np.testing.assert_allclose(actual.cv_curve_[1:3], expected.cv_curve_[1:3], rtol=1e-4)


@pytest.mark.parametrize("cov_type", ["HC1", "HC3", "cluster", "HAC"])
def test_summaries_skip_the_same_rows(rng, cov_type):
    X, y, weights, complete = make_incomplete_data(rng, 300)
    groups = np.where(complete, np.arange(300) % 11, np.nan)

    def summarise(model, rows):
        options = {"cluster": {"groups": groups[rows]}, "HAC": {"maxlags": 2}}.get(cov_type, {})
        data = X[rows], y[rows], weights[rows]
        return model.fit(*data).summary(*data, cov_type=cov_type, **options)

    actual = summarise(fl.LinearRegression(missing="drop"), slice(None))
    expected = summarise(fl.LinearRegression(), complete)
    np.testing.assert_allclose(actual.stderr, expected.stderr, rtol=1e-9)


def test_streams_dask_and_moments_drop_the_same_rows(rng):
    X, y, _, _ = make_incomplete_data(rng, 300)
    y[100:200] = np.nan
    data = pd.DataFrame(X).add_prefix("x").assign(y=y)
    complete, lazy = data.dropna(), dd.from_pandas(data, npartitions=3)
    model = fl.Ridge(missing="drop")
    expected, incremental = fl.Ridge().fit(complete.iloc[:, :3], complete.y), clone(model)
    batches = [
        pl.DataFrame(pl.from_pandas(data[k : k + 100]).to_dict(as_series=False))
        for k in (0, 100, 200)
    ]
    for batch in batches:
        incremental.partial_fit(batch.drop("y"), batch["y"])
    for actual in (
        incremental,
        clone(model).fit_batches(batches, target="y"),
        clone(model).fit_batches(map(pa.table, batches), target="y"),
        clone(model).fit(lazy.iloc[:, :3], lazy.y),
        clone(model).fit_moments(fl.Moments.from_data(data.iloc[:, :3], y, missing="drop")),
    ):
        np.testing.assert_allclose(actual.coef_, expected.coef_, rtol=1e-11)
        assert actual.n_samples_ == len(complete)
    expected_score = expected.score(complete.iloc[:, :3], complete.y)
    assert actual.score(lazy.iloc[:, :3], lazy.y) == pytest.approx(expected_score)


@pytest.mark.parametrize("scoring", ["r2", "neg_mean_absolute_error"])
def test_cross_val_score_splits_all_rows_and_scores_complete_rows(rng, scoring):
    X, y, _, complete = make_incomplete_data(rng, 120)
    y[~complete] = np.nan
    folds = np.repeat([0, 1, 2], 40)[complete]
    splits = [(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in range(3)]
    expected = cross_val_score(fl.Ridge(), X[complete], y[complete], cv=splits, scoring=scoring)
    actual = fl.cross_val_score(fl.Ridge(missing="drop"), X, y, cv=3, scoring=scoring)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_group_label_may_be_missing_in_a_dropped_row(rng):
    X, y, weights, complete = make_incomplete_data(rng, 120)
    groups, model = np.where(complete, np.arange(120) % 6, np.nan), fl.RidgeCV(cv=GroupKFold(3))
    complete_data = X[complete], y[complete], weights[complete]
    expected = clone(model).fit(*complete_data, groups=groups[complete])
    actual = clone_with_drop(model).fit(X, y, weights, groups=groups)
    assert actual.best_score_ == pytest.approx(expected.best_score_)


@pytest.mark.parametrize(
    "convert",
    [
        lambda X: X,
        pl.from_pandas,
        lambda X: pl.from_pandas(X).cast({"k": pl.Categorical}),
        pa.table,
    ],
)
def test_label_only_in_dropped_rows_is_not_a_level(convert):
    X = pd.DataFrame({"k": ["b", None, "a", "c", "b", "c"], "x": [1, 2, None, 4, 5, 3.0]})
    y, model = np.array([1, 2, 3, 7, 5, 6]), fl.LinearRegression(categorical_features=["k"])
    with pytest.raises(ValueError, match=r"row 1, column 'k'\. Missing values: 1 in 'k', 1 in 'x'"):
        model.fit(convert(X), y)
    model = clone_with_drop(model).fit(convert(X), y)
    assert model.coef_names_.tolist() == ["k_b", "k_c", "x"]
    np.testing.assert_allclose(model.predict(convert(X)), [1, np.nan, np.nan, 7, 5, 6])
    assert np.isnan(model.predict_interval(convert(X))).all(axis=1).tolist() == [0, 1, 1, 0, 0, 0]
    with pytest.raises(ValueError, match="row 1, column 'k'"):
        model.set_params(missing="raise").predict(convert(X[:2]))


@pytest.mark.parametrize("method", Method, ids=lambda method: method.name)
@pytest.mark.parametrize("model", [fl.Ridge(), fl.Lasso(0.1)], ids=repr)
@pytest.mark.parametrize("form", ["array", "sparse"])
def test_zero_weight_rows_may_be_non_finite(problem, force_method, model, method, form):
    X, y = (values[:300] for values in problem)
    expected, weights = clone(model).fit(X[3:], y[3:]), np.arange(300) > 2
    X[0, 0], X[1, 1], y[2] = np.nan, np.inf, np.nan
    force_method(method)
    model.fit(FORMS[form](X), y, weights)
    np.testing.assert_allclose(model.coef_, expected.coef_, rtol=1e-8)
    assert model.score(X, y, weights) == pytest.approx(expected.score(X[3:], y[3:]))


@pytest.mark.parametrize("n", [10, 70_000])
def test_infinity_raises_with_missing_drop(rng, n):
    X, y = rng.random((n, 2)), rng.random(n)
    model = fl.Ridge(missing="drop").fit(X, y)
    X[1, 0], X[7] = np.nan, (np.nan, -np.inf)
    for call in (lambda: model.fit(X, y)), (lambda: model.predict(X)):
        with pytest.raises(ValueError, match="infinity at row 7, column 1"):
            call()


def test_errors_count_missing_values():
    X, y = pd.DataFrame({"a": [1, None, None], "b": 1.0, "c": [None, 2, 3]}), [1, None, 2]
    with pytest.raises(ValueError, match=r"2 in 'a', 1 in 'c', 1 in y\. .*missing=.drop"):
        fl.Ridge().fit(X, y)
    with pytest.raises(ValueError, match=r"Every row .* 2 in 'a'"):
        fl.Ridge(missing="drop").fit(X, y)


def test_the_table_is_not_copied(rng):
    X, y = rng.standard_normal((10**6, 10)), rng.standard_normal(10**6)
    X[::30, 3] = np.nan
    model = fl.Ridge(missing="drop").fit(X, y)
    tracemalloc.start()
    model.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 8


def test_plots_omit_dropped_rows(rng):
    matplotlib.use("Agg")
    from matplotlib.figure import Figure

    X = pd.DataFrame({"x": rng.random(30), "k": pd.Categorical(["$a$", "b", None] * 10)})
    y = X.x.where(X.index > 0) + rng.random(30)
    for columns, count in (["x", "k"], 19), (["x"], 29):
        model = fl.LinearRegression(missing="drop").fit(X[columns], y)
        for draw in fl.plot.fit, fl.plot.residuals:
            ax = draw(model, X[columns], y, ax=Figure().subplots())
            assert len(ax.lines[0].get_xdata()) == count
    legend = fl.plot.path(fl.RidgeCV(missing="drop").fit(X, y), ax=Figure().subplots()).get_legend()
    assert "k_$a$" in [text.get_text() for text in legend.get_texts()]


def test_housing_dataset_matches_reference(reference_data):
    X = pd.read_csv(reference_data / "real" / "housing.csv")
    y = X.pop("median_house_value")
    model = fl.LinearRegression(missing="drop").fit(X.iloc[:, :8], y)
    assert model.score(X.iloc[:, :8], y) == pytest.approx(0.636912, abs=1e-6)
