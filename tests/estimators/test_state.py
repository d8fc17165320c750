"""The fitted state across invalid batches, refits, copies and threads."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import fastlin as fl

INCREMENTAL_MODELS = [
    fl.LinearRegression(),
    fl.Ridge(1e-9),
    fl.Lasso(1e-9),
    fl.ElasticNet(1e-9),
    fl.GradientDescentRegressor(),
]
ALL_MODELS = [*INCREMENTAL_MODELS, fl.RidgeCV(), fl.LassoCV(alphas=3), fl.ElasticNetCV(alphas=3)]
MULTI_TARGET_MODELS = [*INCREMENTAL_MODELS, fl.RidgeCV(), fl.RidgeCV(cv=3)]


@pytest.fixture
def frame(rng):
    frame = pd.DataFrame(rng.standard_normal((60, 3)), columns=["a", "b", "z"])
    return frame.assign(y=2 * frame["a"] - frame["b"] + 0.1 * rng.standard_normal(60))


@pytest.fixture
def short_switch_interval():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize(
    ("model", "units", "invalid_units"),
    [
        (fl.Lasso(0.1), (1, 1), (1e160, 1)),
        (fl.ElasticNet(0.1), (1, 1), (1, 1e160)),
        (fl.LinearRegression(), (1e-200, 1), (1e-200, 1e200)),
        (fl.GradientDescentRegressor(), (1, 1), (1e160, 1)),
    ],
    ids=repr,
)
def test_unsolvable_batch_raises_immediately(frame, model, units, invalid_units):
    X, y = frame[["a", "b"]], frame["y"]
    valid = X * units[0], y * units[1]
    model, expected = clone(model).partial_fit(*valid), clone(model).partial_fit(*valid)
    with pytest.raises(ValueError, match="float64"):
        model.partial_fit(X * invalid_units[0], y * invalid_units[1])
    expected_coef = expected.partial_fit(*valid).coef_
    np.testing.assert_array_equal(model.partial_fit(*valid).coef_, expected_coef)


@pytest.mark.parametrize("model", ALL_MODELS, ids=repr)
def test_refit_preserves_user_attributes(frame, model):
    X, y = frame[["a", "b"]], frame["y"]
    model = clone(model).fit(X, y)
    model.scaler_ = model._checked_by = "user value"
    if hasattr(model, "partial_fit"):
        model.partial_fit(X, y).predict(X)
    model.fit(X.to_numpy(), y)
    fresh = clone(model).fit(X.to_numpy(), y)
    assert vars(model).keys() - vars(fresh).keys() == {"scaler_", "_checked_by"}


def test_a_subclass_may_use_names_that_other_models_set(frame):
    class Subclass(fl.Ridge):
        def fit(self, X, y):
            self.alpha_ = self.rank_ = len(X)
            return super().fit(X, y)

        def predict(self, X):
            return super().predict(X) * 0

    model = Subclass().fit(frame[["a"]], frame["y"]).fit(frame[["a"]][:9], frame["y"][:9])
    assert (model.alpha_, model.rank_) == (9, 9)
    assert model.score(frame[["a"]], frame["y"] - frame["y"].mean()) == pytest.approx(0)


def test_refit_discards_stale_attributes(frame, rng):
    X, y = frame[["a", "b"]].to_numpy(), frame["y"]
    model = fl.LinearRegression().fit(X, y)
    initial = model.singular_
    np.testing.assert_allclose(model.partial_fit(X, y).singular_, initial * np.sqrt(2))
    assert not hasattr(model.fit(rng.random((3, 9)), y[:3]), "moments_")


def test_deferred_solve_preserves_assigned_attributes(frame):
    X, y = frame[["a"]].to_numpy(), frame["y"]
    model = fl.LinearRegression().partial_fit(X, y)
    model.intercept_ = 7.0
    assert model.predict([[0]]) == 7
    model.partial_fit(X, y).coef_ = np.zeros(1)
    assert model.predict([[5]]) == pytest.approx(np.polyfit(X[:, 0], y, 1)[1])


def test_later_batches_do_not_mutate_a_loss_curve(frame):
    X, y = frame[["a", "b"]], frame["y"]
    model = fl.GradientDescentRegressor(0.01).partial_fit(X, y)
    shallow, deep, curve = copy.copy(model), copy.deepcopy(model), model.loss_curve_
    model.partial_fit(X, 5 * y)
    assert (len(curve), len(shallow.loss_curve_), len(model.loss_curve_)) == (1, 1, 2)
    assert shallow.partial_fit(X, y).loss_curve_ == deep.partial_fit(X, y).loss_curve_


@pytest.mark.usefixtures("short_switch_interval")
@pytest.mark.parametrize("model", INCREMENTAL_MODELS, ids=repr)
def test_partial_fit_is_thread_safe(rng, model):
    # Every fit passes through (1000, 0). A slope and an intercept from different fits would not.
    x = np.array([[999.0], [1001.0]])
    batches = [(x, slope * np.array([-1, 1])) for slope in rng.random(200)]
    model = clone(model).partial_fit(*batches[0])

    def fit_and_predict(batch):
        model.partial_fit(*batch)
        if rng.random() < 0.2:
            return copy.deepcopy(pickle.loads(pickle.dumps(model))).predict([[1000]])
        return model.predict([[1000]])

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_allclose([*pool.map(fit_and_predict, batches[1:])], 0, atol=1e-6)
    assert model.coef_ == pytest.approx(np.mean([y[1] for _, y in batches]), rel=1e-6)


@pytest.mark.parametrize("n_rows", [60, 6], ids=["tall", "wide"])
@pytest.mark.parametrize("model", MULTI_TARGET_MODELS, ids=repr)
def test_score_checks_the_names_of_targets(frame, rng, model, n_rows):
    X, Y = rng.random((n_rows, 7)), frame[["y", "z"]][:n_rows]
    model = clone(model).fit(X, Y)
    with pytest.raises(ValueError, match=r"\['z', 'y'\], but the fitted rows had \['y', 'z'\]"):
        model.score(X, Y[["z", "y"]])
    assert model.score(X, Y.to_numpy()) == model.score(X, Y)


@pytest.mark.parametrize("model", INCREMENTAL_MODELS, ids=repr)
def test_single_target_name_is_checked_only_in_partial_fit(frame, model):
    X, y = frame[["a", "b"]], frame["y"]
    model = clone(model).partial_fit(X, y.to_numpy()).partial_fit(X, y).partial_fit(X, y.to_numpy())
    assert model.score(X, y.rename("test target")) == model.score(X, y)
    with pytest.raises(ValueError, match=r"\['z'\], but the fitted rows had \['y'\]"):
        model.partial_fit(X, frame["z"])


def test_moments_of_other_targets_do_not_add(frame):
    first, second = (fl.Moments.from_data(frame[["a"]], frame[name]) for name in "yz")
    with pytest.raises(ValueError, match="'z'"):
        first + second
    with pytest.raises(ValueError, match=r"Batch 1: .*'z'"):
        fl.RidgeCV().fit_batches([(frame[["a"]], frame[name]) for name in "yz"])


@pytest.mark.parametrize(
    ("model", "call"),
    [*((m, "fit") for m in ALL_MODELS), *((m, "partial_fit") for m in INCREMENTAL_MODELS)],
    ids=str,
)
def test_a_compact_copy_is_small_and_only_predicts(rng, model, call):
    X = pd.DataFrame({"k": pd.Categorical(np.arange(900) % 60), "x": rng.random(900)})
    y = X["x"] + rng.random(900)
    full = getattr(clone(model), call)(X, y)
    saved = pickle.dumps(full.compact())
    compact = pickle.loads(saved)
    assert len(saved) < 2000 < len(pickle.dumps(full))
    np.testing.assert_array_equal(compact.predict(X), full.predict(X))
    assert compact.score(X, y) == full.score(X, y)
    assert [*compact.coef_names_] == [*full.coef_names_]
    for method in {"partial_fit", "summary"} & {*dir(compact)}:
        with pytest.raises(ValueError, match=r"came from compact\(\)"):
            getattr(compact, method)(X, y)
        getattr(copy.copy(compact).fit(X, y), method)(X, y)
