"""A level with no training rows is unknown, whether or not its dtype declares it."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone

import fastlin as fl
from fastlin.solvers.dispatch import Method

ORDER = ["west", "south", "north", "east"]
MODELS = [
    fl.LinearRegression(),
    fl.Lasso(0.01),
    fl.RidgeCV([1.0]),
    fl.LassoCV(alphas=3, cv=2),
    fl.GradientDescentRegressor(),
    fl.GradientDescentRegressor(0.01, max_iter=3, tol=None),
]
UNKNOWN_ERROR = r"south.*not a level.*handle_unknown"


@pytest.fixture
def rows(rng):
    """Return X, y and a training mask that excludes "south". "west" occurs only in late rows."""
    codes = np.append(np.arange(45) % 3 + 1, np.arange(15) % 4)
    X = pd.DataFrame({"x": rng.normal(size=60), "town": pd.Categorical.from_codes(codes, ORDER)})
    return X, X.x + codes + rng.normal(size=60), codes != 1


def assert_only_south_is_unknown(model, X, is_train):
    assert model.coef_names_.tolist() == ["x", *(f"town_{label}" for label in ORDER)]
    with pytest.raises(ValueError, match=UNKNOWN_ERROR):
        model.predict(X)
    expected = pd.get_dummies(X, dtype=float).assign(town_south=0) @ model.coef_ + model.intercept_
    np.testing.assert_allclose(model.predict(X[is_train]), expected[is_train])
    np.testing.assert_allclose(model.set_params(handle_unknown="ignore").predict(X), expected)


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_every_way_to_fit_marks_the_level(rows, model):
    X, y, is_train = rows
    X_train, y_train = X[is_train], y[is_train]
    batches = [(X_train[k : k + 15], y_train[k : k + 15]) for k in range(0, len(X_train), 15)]
    enum = pl.from_pandas(X_train.astype({"town": str})).cast({"town": pl.Enum(ORDER)})
    fits = [
        clone(model).fit(X_train, y_train),
        clone(model).fit(enum, y_train.to_numpy()),
        clone(model).fit(X, y, is_train * 1.0),
        clone(model).set_params(missing="drop").fit(X, y.where(is_train)),
        clone(model).fit_batches(batches),
    ]
    if hasattr(model, "partial_fit"):
        incremental = clone(model)
        for batch in batches[::-1]:
            incremental = pickle.loads(pickle.dumps(incremental.partial_fit(*batch)))
        fits.append(incremental)
    for fit in [*fits, fits[0].compact(), pickle.loads(pickle.dumps(fits[0].compact()))]:
        assert_only_south_is_unknown(fit, X, is_train)


@pytest.mark.parametrize("model", [fl.Ridge(), fl.RidgeCV([1.0], cv=2)], ids=repr)
def test_a_fit_without_moments_marks_the_level(rows, force_method, model):
    X, y, is_train = rows
    force_method(Method.DUAL)
    model = clone(model).fit(X, y, is_train * 1.0)
    assert not hasattr(model, "moments_")
    assert_only_south_is_unknown(model, X, is_train)


@pytest.mark.parametrize("n_levels", [2, 3])
def test_a_level_that_a_sample_misses_is_known(n_levels):
    codes = np.arange(50_000) == 1
    X = pd.DataFrame({"c": pd.Categorical.from_codes(codes * 1, range(n_levels))})
    model = fl.GradientDescentRegressor().fit(X, codes * 1.0)
    np.testing.assert_allclose(model.predict(X[:2]), [0, 1], atol=1e-4)
    with pytest.raises(ValueError, match="not a level"):
        model.predict(pd.DataFrame({"c": [2]}))


def test_every_entry_point_rejects_the_level(rows):
    X, y, is_train = rows
    model = fl.LinearRegression().fit_moments(fl.Moments.from_data(X[is_train], y[is_train]))
    lazy = dd.from_pandas(X.assign(y=y), npartitions=2)
    for call in [
        lambda: model.predict(X.astype({"town": str})),
        lambda: model.score(X, y),
        lambda: model.score_moments(fl.Moments.from_data(X, y)),
        lambda: model.predict_interval(X),
        lambda: list(model.predict_batches([X])),
        lambda: model.predict(lazy[[*X]]).compute(),
        lambda: model.score(lazy[[*X]], lazy.y),
    ]:
        with pytest.raises(ValueError, match=UNKNOWN_ERROR):
            call()
    expected = model.score(X, y, is_train * 1.0)
    assert model.score_moments(model.moments_) == pytest.approx(expected)


@pytest.mark.parametrize("model", [fl.Ridge(), fl.GradientDescentRegressor()], ids=repr)
def test_later_rows_make_the_level_known(rows, model):
    X, y, is_train = rows
    model = clone(model).partial_fit(X[is_train], y[is_train])
    with pytest.raises(ValueError, match=UNKNOWN_ERROR):
        model.predict(X)
    assert np.isfinite(model.partial_fit(X[~is_train], y[~is_train]).predict(X)).all()


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_state_without_marks_predicts_as_in_0_2_0(rows, method):
    X, y, is_train = rows
    model = getattr(fl.LinearRegression(), method)(X[is_train], y[is_train])
    state = model.__getstate__()
    del state["_is_feature_used"]
    if method == "partial_fit":
        del state["_encoding"]
    (loaded := fl.LinearRegression()).__setstate__(state)
    expected = model.set_params(handle_unknown="ignore").predict(X)
    np.testing.assert_array_equal(loaded.predict(X), expected)
    assert np.isnan(loaded.predict_interval(X[~is_train])).all()
