"""`HuberRegressor` and `QuantileRegressor` with each form of input and each entry point."""

import pickle

import dask.dataframe
import matplotlib
import numpy as np
import pandas as pd
import pyarrow
import pyarrow.dataset
import pytest
import scipy.sparse
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastlin as fl

KINDS = pytest.mark.parametrize("kind", [fl.HuberRegressor, fl.QuantileRegressor])
FEATURES = ["a", "b", "c"]


@pytest.fixture
def table(rng):
    """Rows that are sorted by level, so that each batch lacks some."""
    n = 6000
    a, b, codes = rng.lognormal(size=n), rng.random(n), np.sort(rng.geometric(0.5, n).clip(0, 6))
    y = a - 2 * b + codes + (1 + b) * rng.standard_t(2, n)
    weights = rng.integers(0, 4, n) * rng.uniform(1, 2, n)
    return pd.DataFrame({"a": a, "b": b, "c": [f"l{k}" for k in codes], "y": y, "w": weights})


def assert_same_fit(actual, expected):
    np.testing.assert_allclose(actual.coef_, expected.coef_, atol=1e-7)
    np.testing.assert_allclose(actual.intercept_, expected.intercept_, atol=1e-7)


@KINDS
@pytest.mark.parametrize(("alpha", "missing"), [(0, "impute"), (1e-3, "drop")])
def test_memory_streams_and_dask_agree(kind, table, alpha, missing):
    table.loc[5000::7, "a"] = table.loc[::11, "y"] = np.nan
    options = {"alpha": alpha, "missing": missing, "categorical_features": ["c"]}
    expected = kind(**options).fit(table[FEATURES], table["y"], table["w"])
    parts = [table[k : k + 2500] for k in range(0, len(table), 2500)]
    frame = dask.dataframe.from_pandas(table, npartitions=2)
    for batches in lambda: iter(parts), pyarrow.dataset.dataset(pyarrow.table(table)), frame:
        actual = kind(**options).fit_batches(batches, target="y", weights="w")
        assert_same_fit(actual, expected)
        assert actual.n_samples_ == expected.n_samples_
        np.testing.assert_array_equal(*(vars(m).get("outliers_") for m in (actual, expected)))


@KINDS
@pytest.mark.parametrize("alpha", [0, 1e-3])
def test_categories_and_sparse_matrices_equal_dense_dummies(kind, rng, alpha):
    codes, x = rng.integers(40, size=9001), rng.random(9001)
    y, dummies = x + codes % 3 + rng.standard_t(2, 9001), np.eye(40)[codes, alpha == 0 :]
    X, frame = np.column_stack([x, dummies]), pd.DataFrame({"x": x, "c": pd.Categorical(codes)})
    expected = kind(alpha=alpha).fit(X, y).predict(X)
    for form in frame, scipy.sparse.csr_array(X):
        np.testing.assert_allclose(kind(alpha=alpha).fit(form, y).predict(form), expected, 0, 1e-7)


@KINDS
def test_missing_values_equal_a_cleaned_table(kind, table):
    X, y = table[["a", "b"]].mask(table[["w", "y"]].to_numpy() > 5), table["y"]
    is_complete = X.notna().all(axis=1)
    expected = kind(alpha=0).fit(X[is_complete], y[is_complete])
    assert_same_fit(kind(alpha=0, missing="drop").fit(X, y), expected)
    expected = kind(alpha=0).fit(np.hstack([X.fillna(X.mean()), X.isna()]), y)
    assert_same_fit(kind(alpha=0, missing="impute").fit(X, y), expected)


@pytest.mark.parametrize("name", ["HuberRegressor", "QuantileRegressor"])
def test_scikit_learn_agrees(name, table):
    data = table[["a", "b"]].to_numpy()[:200], table["y"][:200], table["w"][:200]
    actual, expected = (getattr(m, name)(alpha=0.02).fit(*data) for m in (fl, linear_model))
    for key in [key for key in vars(expected) if key.endswith("_") and key != "n_iter_"]:
        assert getattr(actual, key) == pytest.approx(getattr(expected, key), rel=1e-3)


@pytest.mark.parametrize("quantiles", [[0.9, 0.1, 0.5], (0.3,)])
def test_a_list_of_quantiles_equals_separate_fits(table, quantiles):
    X, y = table[["a", "b"]], table["y"]
    predictions = fl.QuantileRegressor(quantile=quantiles, alpha=0).fit(X, y).predict(X)
    expected = [fl.QuantileRegressor(quantile=q, alpha=0).fit(X, y).predict(X) for q in quantiles]
    np.testing.assert_allclose(predictions, np.transpose(expected), atol=1e-10)


def test_a_list_of_quantiles_has_no_score(table):
    X, y = table[["a", "b"]], table["y"]
    model = fl.QuantileRegressor(quantile=[0.1, 0.9]).fit(X, y)
    with pytest.raises(ValueError, match="score_moments needs one quantile, not a list of 2"):
        model.score_moments(fl.Moments.from_data(X, y))


@pytest.mark.parametrize(
    "model", [fl.HuberRegressor(), fl.QuantileRegressor(quantile=[0.1, 0.9], alpha=0)], ids=repr
)
def test_copies_and_exports_predict_the_same(model, table):
    import duckdb

    X = table[FEATURES][::20].astype({"c": "category"}).assign(a=table["a"].mask(table["w"] > 5))
    expected = model.set_params(missing="impute").fit(X, table["y"][::20]).predict(X)
    for copy in model.compact(), pickle.loads(pickle.dumps(model)), fl.from_json(model.to_json()):
        np.testing.assert_allclose(copy.predict(X), expected, 1e-12)
    assert not hasattr(model.compact(), "outliers_")
    np.testing.assert_allclose([*map(model.predict_row, X.to_dict("records"))], expected, 1e-12)
    sql = model.to_sql(target=1 if expected.ndim > 1 else None)
    actual = duckdb.from_df(X).select(sql).df().to_numpy()[:, 0]
    np.testing.assert_allclose(actual, expected.reshape(len(X), -1)[:, -1], 1e-12)


def test_onnx_has_a_column_for_each_quantile(table):
    skl2onnx, reference = map(pytest.importorskip, ("skl2onnx", "onnx.reference"))
    X, y = table[["a", "b"]].to_numpy()[:99], table["y"][:99]
    model = fl.QuantileRegressor(quantile=[0.1, 0.9], alpha=0).fit(X, y)
    (actual,) = reference.ReferenceEvaluator(skl2onnx.to_onnx(model, X)).run(None, {"X": X})
    np.testing.assert_allclose(actual, model.predict(X), 1e-12)


def test_warm_start_and_max_iter(table):
    X, y = table[["a", "b"]], table["y"]
    model = fl.HuberRegressor(warm_start=True).fit(X, y)
    assert model.fit(X, y).n_iter_ == 0
    assert_same_fit(model.fit(X, -y), fl.HuberRegressor().fit(X, -y))
    with pytest.warns(ConvergenceWarning, match="at most 1 steps"):
        assert fl.HuberRegressor(max_iter=1).fit(X, y).n_iter_ == 1


@KINDS
def test_invalid_data_leaves_the_model_unchanged(kind, rng):
    X, y = rng.random((50, 2)), rng.random(50)
    coef, parts = (model := kind().fit(X, y)).coef_, [(X, y)] * 9
    for fit, message in [
        (lambda: model.fit_batches(part for part in parts), "generator is exhausted after one"),
        (lambda: model.fit_batches(lambda: parts.pop() and parts[:]), "same rows each time"),
        (lambda: model.fit(np.zeros((2, 2049)), y[:2]), "2,049 columns.*limit.*2,048"),
        (lambda: model.fit(X, X), "has 2 columns"),
        (lambda: model.fit(X, np.append(y[1:], np.nan)), "y contains NaN.* at row 49"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit()
    assert model.coef_ is coef


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [(fl.QuantileRegressor, "quantile", q) for q in (0, 1, [], [0.5, 2], "0.5", np.nan)]
    + [(fl.QuantileRegressor, "solver", "lbfgs"), (fl.HuberRegressor, "epsilon", 0.9)],
)
def test_invalid_parameters(kind, name, value):
    with pytest.raises(ValueError, match=name):
        kind(**{name: value}).fit([[0], [1]], [0, 1])


@pytest.mark.parametrize("steps", [[], [StandardScaler()]], ids=["alone", "pipeline"])
def test_plot_draws_a_line_for_each_quantile(table, steps):
    matplotlib.use("Agg")
    X, y, model = (
        table[["b"]][:99],
        table["y"][:99],
        fl.QuantileRegressor(quantile=[0.1, 0.9], alpha=0),
    )
    model = (make_pipeline(*steps, model) if steps else model).fit(X, y)
    _, *lines = fl.plot.fit(model, X, y).lines
    _, *labelled = fl.plot.fit(model, X, y, label="a").lines
    assert [line.get_label() for line in labelled] == ["a, quantile 0.1", "a, quantile 0.9"]
    matplotlib.pyplot.close("all")
    assert [line.get_label()[-12:] for line in lines] == ["quantile 0.1", "quantile 0.9"]
    expected = model.predict(pd.DataFrame({"b": lines[0].get_xdata()}))
    np.testing.assert_allclose([line.get_ydata() for line in lines], expected.T)
