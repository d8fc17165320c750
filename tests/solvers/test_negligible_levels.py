"""A level keeps its least-squares estimate, however small its fraction of the weight."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastlin as fl
from fastlin.solvers import unpenalised
from fastlin.solvers.dispatch import Task
from tests import exact
from tests.problems import METHODS


def make_sales(rng):
    rows = np.arange(60)
    X = pd.DataFrame({"x": rng.normal(size=60), "day": rows % 2, "shop": rows % 3})
    y = 2 * X.x + X.day + np.array([10.0, 0, 3])[X.shop] + rng.normal(size=60)
    return X.astype({"day": "category", "shop": "category"}), y


def predict_exactly(X, y, weights):
    dummies = pd.get_dummies(X, drop_first=True).to_numpy(float)
    coef, intercept = exact.least_squares(dummies, y, weights)
    return dummies @ coef + intercept


@pytest.mark.parametrize("shop", [0, 1])
@pytest.mark.parametrize("exponent", [40, 120, 1000])
def test_tiny_sample_weights(rng, force_method, shop, exponent):
    X, y = make_sales(rng)
    weights = np.where(X.shop == shop, 0.5**exponent, 1)
    expected = predict_exactly(X, y, weights)
    for method in METHODS[Task.RIDGE]:
        force_method(method)
        for fit_intercept in True, False:
            model = fl.LinearRegression(fit_intercept=fit_intercept).fit(X, y, weights)
            assert_allclose(model.predict(X), expected, atol=1e-8, err_msg=method.name)


@pytest.mark.parametrize("shop", [0, 1])
@pytest.mark.parametrize(
    "model",
    [fl.Ridge(0), fl.Ridge(0, positive=True), fl.Lasso(1e-9, penalty_factor=[1, 1, 0])],
    ids=["ridge", "positive", "lasso"],
)
def test_unpenalised_levels_of_penalised_models(rng, model, shop):
    X, y = make_sales(rng)
    weights = np.where(X.shop == shop, 0.5**120, 1)
    assert_allclose(model.fit(X, y, weights).predict(X), predict_exactly(X, y, weights), atol=1e-7)


def test_summary_skips_a_negligible_reference(rng):
    X, y = make_sales(rng)
    weights = np.where(X.shop == 0, 0.5**120, 1)
    summary = fl.LinearRegression().fit(X, y, weights).summary()
    dummies = pd.get_dummies(X, dtype=float).drop(columns=["day_0", "shop_1"])
    expected = fl.LinearRegression().fit(dummies, y, weights).summary()
    assert summary.terms == expected.terms
    assert_allclose(summary.params, expected.params)
    assert_allclose(summary.stderr, expected.stderr)


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("shop", [0, 1])
@pytest.mark.parametrize("exponent", [120, 900])
def test_decayed_moments(rng, force_method, positive, shop, exponent):
    X, y = make_sales(rng)
    is_open, factor = X.shop != shop, 0.5**exponent
    old, new = fl.Moments.from_data(X, y), fl.Moments.from_data(X[is_open], y[is_open])
    expected = predict_exactly(X, y, is_open + factor)
    model = fl.LinearRegression(positive=positive)
    for moments in factor * old + new, new + factor * old:
        assert_allclose(model.fit_moments(moments).predict(X), expected, atol=1e-8)
    force_method(METHODS[Task.LARGE_ACTIVE_SET][-1])
    assert_allclose(model.fit(X, y, is_open + factor).predict(X), expected, atol=1e-8)
    assert not positive or model.coef_.min() >= 0


def test_pickle_retains_its_reference_level(rng, monkeypatch):
    X, y = make_sales(rng)
    with monkeypatch.context() as patch:  # Version 0.2.0 took any level with rows.
        patch.setattr(unpenalised, "_MAX_NEGLIGIBLE_FREQUENCY", 0)
        model = fl.LinearRegression().fit(X, y, np.where(X.shop == 0, 1e-12, 1))
    assert pickle.loads(pickle.dumps(model)).summary().terms == model.summary().terms
