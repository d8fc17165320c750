"""Models convert with skl2onnx, and onnxruntime gives `predict`'s results."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from skl2onnx import to_onnx
from sklearn import ensemble
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import fastlin as fl
from tests.export.cases import ESTIMATORS


def run_onnx(model, X):
    graph = to_onnx(model, X[:1]).SerializeToString()
    is_frame = isinstance(X, pd.DataFrame)
    inputs = {name: X[[name]].to_numpy() for name in X} if is_frame else {"X": X}
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    return session.run(None, inputs)[0]


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_every_estimator(estimator, rng):
    X = rng.normal(size=(30, 3))
    model = estimator().fit(X, X @ [9, 0, -7] + rng.normal(size=30))
    np.testing.assert_allclose(run_onnx(model, X), model.predict(X)[:, None], 1e-12, strict=True)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8"])
@pytest.mark.parametrize(
    "meta_estimator",
    [
        GridSearchCV(fl.Ridge(), {"alpha": [1, 9]}, cv=2),
        ensemble.VotingRegressor([("a", fl.Ridge()), ("b", fl.LinearRegression())]),
        ensemble.BaggingRegressor(fl.Ridge(), 2, max_features=2, random_state=0),
        MultiOutputRegressor(fl.Ridge()),
    ],
    ids=lambda meta_estimator: type(meta_estimator).__name__,
)
def test_meta_estimators(meta_estimator, dtype, rng):
    X, y = rng.integers(9, size=(30, 3)).astype(dtype), 9 + rng.random((30, 2))
    meta_estimator.fit(X, y if isinstance(meta_estimator, MultiOutputRegressor) else y[:, 0])
    expected = meta_estimator.predict(X).reshape(30, -1)
    np.testing.assert_allclose(run_onnx(meta_estimator, X), expected, rtol=1e-5)


def test_types_are_registered_before_and_after_skl2onnx_is_imported():
    script = """
import sys
from fastlin.export.exportable import Exportable
class Before(Exportable): ...
assert "skl2onnx" not in sys.modules
import skl2onnx
assert skl2onnx.get_model_alias(Before)
class After(Exportable): ...
assert skl2onnx.get_model_alias(After)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_large_offsets_cancel_in_float64(dtype, rng):
    X = (16_000_000 + rng.integers(100, size=(30, 2))).astype(dtype)
    y = 0.37 * (X - np.float64(16_000_000))
    actual = run_onnx(fl.Ridge(alpha=1e-9).fit(X, y), X)
    np.testing.assert_allclose(actual, y.astype("f4"), atol=1e-5, strict=True)


def test_a_pipeline_with_categories(rng):
    X = pd.DataFrame({"a": rng.random(30), "zone": np.array([*"pqr"] * 10, object)})
    columns = make_column_transformer((StandardScaler(), ["a"]), (OneHotEncoder(), ["zone"]))
    pipeline = make_pipeline(columns, fl.Ridge(fit_intercept=False)).fit(X, rng.random(30))
    np.testing.assert_allclose(run_onnx(pipeline, X)[:, 0], pipeline.predict(X), rtol=1e-6)


@pytest.mark.parametrize("missing", ["drop", "impute"])
def test_a_frame_of_mixed_dtypes_with_missing_values(missing, rng):
    X = pd.DataFrame({"a": rng.random(30, "f4"), "n": np.arange(30), "b": rng.random(30)})
    X.loc[:3, "a"] = np.nan
    model = fl.Ridge(missing=missing).fit(X, rng.random(30))
    X.loc[3:6, "b"] = np.nan
    np.testing.assert_allclose(run_onnx(model, X)[:, 0], model.predict(X), rtol=1e-12)


def test_inputs_must_be_the_fitted_columns(rng):
    X = pd.DataFrame(rng.random((9, 2)), columns=["a", "b"])
    model = fl.Ridge().fit(X, rng.random(9))
    with pytest.raises(ValueError, match="in that order"):
        to_onnx(model, X[["b", "a"]])
    with pytest.raises(ValueError, match="has 3 columns"):
        to_onnx(model, np.ones((1, 3)))


def test_categorical_columns_are_an_error():
    X = np.array([[0.0], [1.0]])
    with pytest.raises(ValueError, match=r"\['x0'\] are categorical.*OneHotEncoder"):
        to_onnx(fl.Ridge(categorical_features=[0]).fit(X, [1, 2]), X)
