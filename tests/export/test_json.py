"""JSON round trips, the frozen format, and what loading imports."""

import copy
import datetime
import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.exceptions import NotFittedError

import fastlin as fl
from tests.export.cases import ESTIMATORS, LABELS, MODES, make_case, predict_each_row
from tests.paths import ROOT

VERSION_1 = ROOT / "tests" / "data" / "model-v1.json"


@pytest.mark.parametrize(
    ("kind", "mode"),
    [*(("text", mode) for mode in MODES[:-1]), *((kind, MODES[-1]) for kind in LABELS)],
    ids=str,
)
def test_a_loaded_model_predicts_the_same_bits(kind, mode):
    model, rows, expected = make_case(kind, *mode)
    loaded = fl.from_json(model.to_json())
    np.testing.assert_equal(predict_each_row(loaded, rows), expected)
    assert loaded.to_json() == model.to_json()
    assert loaded.to_sql() == model.to_sql()
    assert loaded.coef_names_.tolist() == model.coef_names_.tolist()


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_every_estimator(estimator, fit_intercept, rng):
    X = rng.normal(size=(30, 3))
    y = X @ [9, 0, -7] + rng.normal(size=30)
    model = estimator(fit_intercept=fit_intercept).fit(X, y)
    loaded = fl.from_json(model.to_json())
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X), strict=True)
    assert loaded.score(X, y) == model.score(X, y)
    assert model.compact().to_json() == model.to_json()
    row = {f"x{j}": value for j, value in enumerate(X[0])}
    assert model.predict_row(row) == pytest.approx(model.predict(X)[0], rel=1e-13)


@pytest.mark.parametrize("estimator", [fl.LinearRegression, fl.Ridge])
@pytest.mark.parametrize("shape", [(9,), (9, 1), (9, 3)])
def test_the_shape_of_predictions_is_preserved(estimator, shape, rng):
    X = rng.random((9, 2))
    model = estimator().fit(X, rng.random(shape))
    loaded, expected = fl.from_json(model.to_json()), model.predict(X)
    np.testing.assert_array_equal(loaded.predict(X), expected, strict=True)
    actual = loaded.predict_row({"x0": X[0, 0], "x1": X[0, 1]})
    np.testing.assert_allclose(actual, expected[0], strict=True)


@pytest.mark.parametrize("labels", [["a", "b"], [1, 0]])
def test_a_loaded_model_checks_the_order_of_columns_and_targets(labels, rng):
    X = pd.DataFrame(rng.random((9, 2)), columns=labels)
    loaded = fl.from_json(fl.Ridge().fit(X, X).to_json())
    with pytest.raises(ValueError, match="stands where"):
        loaded.predict(X[labels[::-1]])
    with pytest.raises(ValueError, match="y has"):
        loaded.score(X, X[labels[::-1]])


def test_a_sparse_model_with_millions_of_columns_is_small():
    model = fl.Lasso()
    model.coef_, model.intercept_ = np.zeros(2_000_000), 1.0
    model.coef_[[5, 1_999_999]] = 2.0, -3.0
    assert max(len(model.to_json()), len(model.to_sql())) < 400
    loaded = fl.from_json(model.to_json())
    X = sparse.csr_array(([1.0, 7.0, 2.0], ([0, 0, 0], [5, 6, 1_999_999])))
    assert loaded.predict(X)[0] == loaded.predict_row({"x5": 1, "x1999999": 2}) == -3


def test_an_imputed_lasso_needs_only_the_columns_that_it_selected(rng):
    X = pd.DataFrame(rng.normal(size=(30, 3)), columns=["value", "noise", "presence"])
    X = X.mask(rng.random((30, 3)) < 0.3).assign(empty=pd.Categorical([None] * 30, ["a"]))
    y = 9 * X["value"].fillna(0) + 9 * X["presence"].isna()
    model = fl.Lasso(missing="impute").fit(X, y)
    names = [column["name"] for column in json.loads(model.to_json())["columns"]]
    assert names == ["value", "presence", "empty"]
    assert "noise" not in model.to_sql()
    loaded, expected = fl.from_json(model.to_json()), model.predict(X)
    np.testing.assert_allclose(loaded.predict(X), expected)
    np.testing.assert_allclose([*map(loaded.predict_row, X[names].to_dict("records"))], expected)


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=2))
def test_every_float_round_trips(values):
    model = fl.Ridge()
    model.coef_, model.intercept_ = np.array(values[1:]), values[0]
    loaded = fl.from_json(model.to_json())
    assert [loaded.intercept_, *loaded.coef_] == values


def test_version_1_opens_and_is_written_unchanged():
    loaded = fl.from_json(VERSION_1.read_bytes())
    rows = [
        {"miles": 2.0, "zone": "café", "day": datetime.date(2024, 2, 29)},
        {"miles": None, "zone": None, "day": None},
        {"miles": 1.0, "zone": "unknown", "day": datetime.date(2024, 3, 1)},
    ]
    expected = [[8.75, 1.5], [14.0, 2.25], [5.5, 1.0]]
    assert [loaded.predict_row(row) for row in rows] == expected
    columns = {name: [row[name] for row in rows] for name in rows[0]} | {"unused": [0, None, 1]}
    assert loaded.predict(columns).tolist() == expected
    assert json.loads(loaded.to_json()) == json.loads(VERSION_1.read_bytes())


def test_loading_and_predicting_a_row_import_no_numerical_library(rng):
    X = pd.DataFrame({"a": rng.random(4), "day": pd.to_datetime(["2024-01-01", "2024-01-02"] * 2)})
    model = fl.Ridge(categorical_features=["day"], handle_unknown="ignore").fit(X, rng.random(4))
    script = """if True:
        import datetime, sys, fastlin
        model = fastlin.from_json(sys.argv[1])
        print(*(model.predict_row({"a": 1, "day": datetime.date(2024, 1, d)}) for d in (2, 3)))
        assert not {"numpy", "numba", "pandas", "scipy", "sklearn"} & {*sys.modules}
    """
    output = subprocess.check_output([sys.executable, "-c", script, model.to_json()])
    expected = model.intercept_ + model.coef_[0] + np.array([model.coef_[2], 0])
    np.testing.assert_allclose([*map(float, output.split())], expected)


def test_a_loaded_model_is_read_only_and_can_be_pickled():
    loaded = fl.from_json(make_case("text", *MODES[0])[0].to_json())
    assert b"estimators" not in pickle.dumps(loaded)
    assert pickle.loads(pickle.dumps(loaded)).to_json() == copy.deepcopy(loaded).to_json()
    with pytest.raises(AttributeError):
        loaded.handle_unknown = "ignore"
    with pytest.raises(ValueError, match="read-only"):
        loaded.coef_[0] = 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{", "", "must be the JSON"),
        ("fastlin.model", "other", "not a fastlin model"),
        ('"version": 1', '"version": 2', "version 2.*Upgrade"),
        ('"impute"', '"zero"', "missing is 'zero'"),
        ('"fill"', '"mean"', "KeyError.*fill"),
        ("[2.5, 0.5]", "[2.5]", "expected 2 finite"),
        ("[2.5, 0.5]", "[2.5, NaN]", "expected 2 finite"),
        ('"index": 3', '"index": 4', "indices must ascend"),
        ('"index": 3', '"index": 0', "indices must ascend"),
        ('"n_columns": 4', '"n_columns": 5', "column_labels must have 5"),
    ],
)
def test_invalid_text_is_an_error(old, new, message):
    with pytest.raises(ValueError, match=message):
        fl.from_json(VERSION_1.read_text().replace(old, new, 1))


def test_only_a_finite_fitted_model_can_be_exported():
    with pytest.raises(NotFittedError):
        (model := fl.Ridge()).to_json()
    model.coef_, model.intercept_ = np.array([np.nan]), 0.0
    with pytest.raises(ValueError, match="not finite"):
        model.to_json()
