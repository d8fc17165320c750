"""Parameters that differ by target or by column name: against separate and positional fits."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import sklearn.linear_model
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.model_selection import KFold

import fastlin as fl
from fastlin.solvers.dispatch import Method

ALPHAS = [0.01, 3, 100, 1e4]


def make_targets(rng, n_rows=60):
    """Return targets whose noise, and so whose best alphas, differ."""
    X = rng.standard_normal((n_rows, 6)) + 2
    noise = rng.standard_normal((n_rows, 3)) * [0.01, 3, 300]
    return X, X @ rng.standard_normal((6, 3)) + noise


def assert_matches_separate_fits(model, separate, names=("alpha_", "best_score_", "intercept_")):
    for name in (*names, "coef_"):
        expected = [getattr(single, name) for single in separate]
        np.testing.assert_allclose(getattr(model, name), expected, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("scoring", [None, "neg_mean_squared_error", "neg_mean_absolute_error"])
def test_alpha_per_target_matches_scikit_learn_on_each_target(rng, scoring):
    X, Y = make_targets(rng)
    options = {"cv": KFold(3, shuffle=True, random_state=0), "scoring": scoring}
    model = fl.RidgeCV(ALPHAS, alpha_per_target=True, **options).fit(X, Y.tolist())
    separate = [sklearn.linear_model.RidgeCV(ALPHAS, **options).fit(X, y) for y in Y.T]
    assert len(set(model.alpha_)) > 1
    assert_matches_separate_fits(model, separate)


@settings(max_examples=10)
@given(st.integers(0, 999), st.booleans(), st.booleans(), st.sampled_from([None, 3]))
def test_alpha_per_target_matches_separate_fits(seed, fit_intercept, standardize, cv):
    rng = np.random.default_rng(seed)
    (X, Y), weights = make_targets(rng), rng.random(60)
    model = fl.RidgeCV(ALPHAS, cv=cv, fit_intercept=fit_intercept, standardize=standardize)
    separate = [clone(model).fit(X, y, weights) for y in Y.T]
    model.set_params(alpha_per_target=True).fit(X, Y, weights)
    assert_matches_separate_fits(model, separate, ("alpha_", "alpha_1se_", "coef_path_"))
    expected_curve = np.mean([single.cv_curve_.mean for single in separate], axis=0)
    np.testing.assert_allclose(model.cv_curve_.mean, expected_curve)


@pytest.mark.parametrize("source", ["batches", "moments", "dask", Method.DUAL, Method.ITERATIVE])
def test_alpha_per_target_is_independent_of_source_and_method(rng, force_method, source):
    X, Y = make_targets(rng)
    separate = [fl.RidgeCV(ALPHAS, cv=3).fit(X, y) for y in Y.T]
    model = fl.RidgeCV(ALPHAS, cv=3, alpha_per_target=True)
    batches = list(zip(np.split(X, 3), np.split(Y, 3), strict=True))
    if source == "batches":
        model.fit_batches(batches)
    elif source == "moments":
        model.fit_moments([fl.Moments.from_data(*batch) for batch in batches])
    elif source == "dask":
        model.fit(da.from_array(X, (25, 6)), da.from_array(Y, (25, 3)))
    else:
        force_method(source)
        model.fit(X, Y)
    assert_matches_separate_fits(model, separate)


@pytest.fixture
def table(rng):
    X = pd.DataFrame({"a": rng.random(60), "kind": pd.Categorical([*"uvw"] * 20)})
    X["b"] = rng.random(60)
    return X, X.a + X.b + X.kind.cat.codes + rng.random(60)


@pytest.mark.parametrize(
    "model",
    [fl.Ridge(9), fl.Lasso(0.02), fl.RidgeCV(), fl.RidgeCV(cv=3), fl.ElasticNetCV(alphas=3, cv=3)],
    ids=str,
)
def test_penalty_factor_by_name_matches_positions(table, model):
    def fit_all_sources(model):
        yield model.fit(*table).coef_
        yield model.fit_batches([table]).coef_
        moments = fl.Moments.from_data(*table)
        if not hasattr(model, "partial_fit"):
            yield model.fit_moments([moments] * 5).coef_
            return
        yield model.fit_moments(moments).coef_
        yield clone(model).partial_fit(*table).coef_
        yield fl.cross_val_score(model, *table, cv=2)

    named = clone(model).set_params(penalty_factor={"b": 0, "kind": 4})
    positional = clone(model).set_params(penalty_factor=[1, 4, 0])
    np.testing.assert_equal([*fit_all_sources(named)], [*fit_all_sources(positional)])


def test_penalty_factor_names_unnamed_and_integer_columns(rng):
    X, y = rng.random((20, 3)), rng.random(20)
    expected = fl.Ridge(penalty_factor=[1, 1, 5]).fit(X, y).coef_
    np.testing.assert_equal(fl.Ridge(penalty_factor={"x2": 5}).fit(X, y).coef_, expected)
    frame = pd.DataFrame(X, columns=[2, 1, 0])
    np.testing.assert_allclose(fl.Ridge(penalty_factor={0: 5}).fit(frame, y).coef_, expected)


@pytest.mark.parametrize("estimator", [fl.Ridge, fl.Lasso, fl.RidgeCV, fl.LassoCV])
@pytest.mark.parametrize(
    ("factors", "message"),
    [
        ({"kind_u": 2}, r"key 'kind_u', which is not a column of X.*\['a', 'kind', 'b'\]"),
        ({"a": -1}, r"penalty_factor\['a'\] must be a finite number of at least 0, not -1"),
        ({"a": [1, 2]}, r"penalty_factor\['a'\] must be"),
    ],
)
def test_invalid_penalty_factor_by_name_raises(table, estimator, factors, message):
    model = estimator(penalty_factor=factors)
    with pytest.raises(ValueError, match=message):
        getattr(model, "partial_fit", model.fit)(*table)
    assert not hasattr(model, "coef_")
