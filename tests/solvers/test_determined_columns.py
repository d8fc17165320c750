"""Past the limit for moments, a timestamp that its factors nearly determine keeps its slope."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import fastlin as fl
from fastlin.solvers.dispatch import Method

N_ROWS = 8000


def make_sessions(rng, n_levels, duration):
    """Return events within `duration` seconds of their session's start, y, and those delays."""
    session = rng.permutation(N_ROWS) % n_levels
    start = (1.7e9 + rng.uniform(0, 3e7, n_levels))[session]
    time = start + duration * rng.random(N_ROWS)
    y = 3 * (time - start) / duration + rng.standard_normal(n_levels)[session]
    X = pd.DataFrame({"time": time, "session": pd.Categorical(session)})
    return X, y + rng.standard_normal(N_ROWS), time - start


@pytest.mark.parametrize("duration", [60, 1, 1e-4])
@pytest.mark.parametrize("form", ["table", "weights", "no_intercept", "one_hot", "ridge"])
def test_the_slope_is_that_within_sessions(form, duration, rng):
    X, y, delay = make_sessions(rng, 2100, duration)
    weights = rng.integers(1, 4, N_ROWS) if form == "weights" else np.ones(N_ROWS)
    codes = X["session"].cat.codes.to_numpy()
    y_within, delay_within = (
        values - (np.bincount(codes, weights * values) / np.bincount(codes, weights))[codes]
        for values in (y, delay)
    )
    model, alpha = fl.LinearRegression(fit_intercept=form != "no_intercept"), 0
    if form == "ridge":
        model = fl.Ridge(alpha := 1e-6, penalty_factor={"session": 0})
    elif form == "one_hot":
        dummies = scipy.sparse.eye_array(2100, format="csr")[codes][:, 1:]
        X = scipy.sparse.hstack([X[["time"]].to_numpy(), dummies], "csr")
    expected = (weights * delay_within) @ y_within / (weights @ delay_within**2 + alpha)
    model.fit(X, y, weights)
    assert model.coef_[0] == pytest.approx(expected, rel=1e-8)
    expected_residuals = y_within - expected * delay_within
    np.testing.assert_allclose(
        y - model.predict(X), expected_residuals, atol=1e-5 / duration + 1e-8
    )
    assert form == "ridge" or not len(model.dependent_features_)


@pytest.mark.parametrize("extra", ["attribute", "float32", "copy", "start", "end", "split", "hour"])
def test_other_dependences_get_the_minimum_norm(extra, rng, force_method):
    X, y, delay = make_sessions(rng, 50, 1)
    attribute, noise = (
        rng.integers(9, size=50)[X["session"].cat.codes],
        rng.integers(9, size=N_ROWS),
    )
    X = X.assign(
        **{
            "attribute": {"size": attribute},
            "float32": {"size": np.float32(attribute / 7)},
            "start": {"start": X["time"] - delay},
            "copy": {"copy": X["time"]},
            "end": {"end": X["time"] + noise / 8},
            "split": {"a": noise, "b": attribute - noise},
            "hour": {"time": X["time"] + 3600 * noise, "hour": pd.Categorical(noise)},
        }[extra]
    )
    Y = np.column_stack([y, y + noise**2])
    expected = fl.LinearRegression().fit(X, Y)
    force_method(Method.ITERATIVE)
    actual = fl.LinearRegression().fit(X, Y)
    sizes = np.abs(expected.coef_).max(axis=1, keepdims=True)
    np.testing.assert_allclose(actual.coef_ / sizes, expected.coef_ / sizes, atol=1e-7)
    np.testing.assert_allclose(actual.predict(X), expected.predict(X), atol=1e-4)
    np.testing.assert_array_equal(actual.dependent_features_, expected.dependent_features_)


def test_a_penalised_column_that_unpenalised_levels_determine_is_zero(rng):
    X, y, _ = make_sessions(rng, 2100, 1)
    X["time"] = X.groupby("session", observed=True)["time"].transform("min")
    assert fl.Ridge(0.1, penalty_factor={"session": 0}).fit(X, y).coef_[0] == 0
