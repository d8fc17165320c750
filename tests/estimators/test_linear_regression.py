"""`LinearRegression` as a replacement for scikit-learn's estimator."""

import pickle

import numpy as np
import pytest
import scipy.optimize
import sklearn.linear_model
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastlin as fl
from tests import exact


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize("targets", [(), (1,), (7,)])
@pytest.mark.parametrize("shape", [(50, 4), (3000, 120)])
def test_matches_scikit_learn(rng, shape, targets, fit_intercept, positive):
    X, y = rng.standard_normal(shape) + 1, rng.standard_normal((shape[0], *targets))
    weights = rng.random(shape[0])
    options = {"fit_intercept": fit_intercept, "positive": positive}
    actual = fl.LinearRegression(**options).fit(X, y, weights)
    expected = sklearn.linear_model.LinearRegression(**options).fit(X, y, weights)
    for name in ["coef_", "intercept_"] + ["rank_", "singular_"] * (not positive):
        np.testing.assert_allclose(
            getattr(actual, name), getattr(expected, name), atol=1e-11, strict=True
        )
    np.testing.assert_allclose(actual.predict(X), expected.predict(X), atol=1e-11, strict=True)
    assert actual.score(X, y, weights) == pytest.approx(expected.score(X, y, weights), abs=1e-12)


@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize("shape", [(6, 20), (6, 6), (30, 4)])
def test_singular_values_after_pickling_and_refit(rng, shape, fit_intercept):
    model = fl.LinearRegression(fit_intercept=fit_intercept)
    for unit in 1, 1e5:
        X, weights = rng.standard_normal(shape), rng.random(shape[0])
        X[:, 0] *= unit
        model = pickle.loads(pickle.dumps(model.fit(X, X[:, 1], weights)))
        X = (X - fit_intercept * np.average(X, 0, weights)) * np.sqrt(weights)[:, None]
        np.testing.assert_allclose(model.singular_, np.linalg.svdvals(X), atol=1e-13 * unit)


def test_positive_is_exact_on_its_support_in_any_units(rng):
    X = rng.standard_normal((200, 4))
    y = X @ [1, -1, 2, -2] + rng.standard_normal(200)
    X = (X + np.array([1e9, 0, 0, 0])) * [1e-9, 1, 1e9, 1]
    model = fl.LinearRegression(positive=True).fit(X, y)
    assert list(model.coef_ > 0) == [True, False, True, False]
    np.testing.assert_allclose(model.coef_[::2], exact.least_squares(X[:, ::2], y)[0], rtol=1e-14)


@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize("shape", [(30, 40), (30, 3000), (60, 12)])
def test_positive_reaches_the_optimum_on_dependent_columns(rng, shape, fit_intercept):
    X, y = rng.standard_normal(shape), rng.standard_normal(shape[0])
    X[:, 1], X[1] = X[:, 0], X[0]
    model = fl.LinearRegression(positive=True, fit_intercept=fit_intercept).fit(X, y)
    expected = scipy.optimize.nnls(
        X - fit_intercept * X.mean(axis=0), y - fit_intercept * y.mean()
    )[1]
    assert model.coef_.min() == 0
    assert np.linalg.norm(model.predict(X) - y) == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("n_levels", [300, 20_000])
def test_positive_fit_of_levels_reproduces_their_means(rng, n_levels, monkeypatch):
    monkeypatch.delattr(scipy.optimize, "nnls")  # The slow fallback must not run.
    codes = np.append(np.arange(n_levels), rng.integers(n_levels, size=3 * n_levels))
    y = rng.standard_normal(len(codes))
    means = np.bincount(codes, y) / np.bincount(codes)
    model = fl.LinearRegression(positive=True, categorical_features=[0]).fit(codes[:, None], y)
    assert model.coef_.min() >= 0
    np.testing.assert_allclose(model.coef_ + model.intercept_, means, rtol=0, atol=1e-8)


@pytest.mark.parametrize("noise", [0, 1])
@pytest.mark.parametrize("alpha", [0, 3])
def test_positive_on_many_columns_does_not_call_nnls(rng, alpha, noise, monkeypatch):
    X = rng.standard_normal((300, 150)) * 10 ** rng.uniform(-1, 1, 150)
    y = X[:, :40].sum(axis=1) + noise * rng.standard_normal(300)
    expected = scipy.optimize.nnls(np.vstack([X, alpha**0.5 * np.eye(150)]), np.pad(y, (0, 150)))[0]
    monkeypatch.delattr(scipy.optimize, "nnls")
    model = fl.Ridge(alpha, positive=True, fit_intercept=False).fit(X, y)
    np.testing.assert_allclose(model.coef_, expected, rtol=0, atol=1e-10)


def test_positive_with_negative_correlation_gives_zero():
    model = fl.LinearRegression(positive=True).fit([[1], [2], [3]], [3, 2, 1])
    assert (model.coef_[0], model.intercept_) == (0, 2)


def test_in_a_pipeline_and_a_grid_search(problem):
    pipeline = make_pipeline(StandardScaler(), fl.LinearRegression())
    search = GridSearchCV(clone(pipeline), {"linearregression__positive": [True, False]}, cv=2)
    assert search.fit(*problem).best_params_ == {"linearregression__positive": False}
    assert search.best_score_ > 0.99


def test_predicts_from_assigned_attributes():
    model = fl.LinearRegression()
    with pytest.raises(NotFittedError):
        model.predict([[1, 2]])
    model.coef_, model.intercept_ = np.array([2, 3]), 1
    assert list(model.predict([[1, 2]])) == [9]


@pytest.mark.parametrize(
    ("name", "value"),
    [("fit_intercept", "no"), ("positive", 1), ("tol", -1), ("n_jobs", 0), ("n_jobs", 1.5)],
)
def test_error_names_invalid_parameter(name, value):
    with pytest.raises(ValueError, match=name):
        fl.LinearRegression(**{name: value}).fit([[1], [2]], [1, 2])
