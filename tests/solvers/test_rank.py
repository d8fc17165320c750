"""Dependent columns are detected in any units, reported, and given the minimum-norm solution."""

import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

import fastlin as fl
from fastlin.solvers.dispatch import Task
from tests import exact
from tests.problems import METHODS


@pytest.mark.parametrize("seed", range(40))
def test_one_hot_levels_with_intercept(seed):
    rng = np.random.default_rng(seed)
    levels = rng.integers(4, size=300)
    X, y = np.eye(4)[levels], levels + rng.standard_normal(300)
    model = fl.LinearRegression().fit(X, y)
    means = np.array([y[levels == k].mean() for k in range(4)])
    assert model.rank_ == 3
    np.testing.assert_allclose(model.predict(np.eye(4)), means, rtol=0, atol=1e-14)
    np.testing.assert_allclose(model.coef_, means - means.mean(), rtol=0, atol=1e-14)


@pytest.mark.parametrize("constant", [1234.567, 0, 1e-300, 1e300])
@pytest.mark.parametrize("weighted", [False, True])
def test_constant_column_does_not_change_the_fit(problem, rng, constant, weighted):
    X, y = problem
    weights = rng.random(len(y)) if weighted else None
    baseline = fl.LinearRegression().fit(X, y, weights)
    model = fl.LinearRegression().fit(np.insert(X, 1, constant, axis=1), y, weights)
    np.testing.assert_allclose(model.coef_, np.insert(baseline.coef_, 1, 0), rtol=1e-14)
    assert model.intercept_ == pytest.approx(baseline.intercept_, rel=1e-14)
    assert (model.rank_, list(model.dependent_features_)) == (2, [1])


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("order", list(itertools.permutations(["celsius", "kelvin", "tiny"])))
def test_kelvin_depends_on_celsius(problem, dtype, order):
    X, y = problem
    columns = {"celsius": X[:, 0], "kelvin": X[:, 0] + 273.15, "tiny": X[:, 1] * 1e-12}
    model = fl.LinearRegression().fit(pd.DataFrame(columns, dtype=dtype)[list(order)], y)
    coef = dict(zip(order, model.coef_, strict=True))
    baseline = fl.LinearRegression().fit(X, y).coef_
    assert (model.rank_, sorted(model.dependent_features_)) == (2, ["celsius", "kelvin"])
    np.testing.assert_allclose(
        [coef["celsius"], coef["kelvin"], coef["tiny"]],
        [baseline[0] / 2, baseline[0] / 2, baseline[1] * 1e12],
        rtol=1e5 * np.finfo(dtype).eps / 100,
    )


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_start_end_and_duration(rng, order):
    start, duration = 1.7e9 + 1e6 * rng.random(500), 100 * rng.random(500)
    X = np.column_stack([start, start + duration, duration])[:, order]
    model = fl.LinearRegression().fit(X, 3 * duration + 0.01 * rng.standard_normal(500))
    assert model.rank_ == 2
    np.testing.assert_allclose(model.coef_, np.array([-1, 1, 2])[list(order)], atol=1e-3)


@given(
    seed=st.integers(0, 999),
    n=st.sampled_from([10, 200, 20_000]),
    rank=st.integers(1, 4),
    n_dependent=st.integers(1, 3),
    max_exponent=st.sampled_from([0, 60]),
    fit_intercept=st.booleans(),
)
def test_minimum_norm_is_exact(seed, n, rank, n_dependent, max_exponent, fit_intercept):
    rng = np.random.default_rng(seed)
    base = (1000 * rng.standard_cauchy((n, rank))).round()
    X = np.hstack([base, base @ rng.integers(-2, 3, (rank, n_dependent))])
    exponents = rng.integers(-max_exponent, max_exponent + 1, rank + n_dependent)
    X = rng.permutation(X * 2.0**exponents, axis=1)
    y, weights = rng.standard_normal(n), rng.lognormal(size=n)
    model = fl.LinearRegression(fit_intercept=fit_intercept).fit(X, y, weights)
    assert model.rank_ == rank
    exact.assert_fit(model, X, y, weights)


@pytest.mark.parametrize("unit", [1, 2.0**40])
def test_dummy_traps_among_many_features(rng, unit):
    dummies = [np.eye(30)[rng.integers(30, size=3000)] for _ in range(3)]
    X = np.hstack([*dummies, rng.standard_normal((3000, 5)), np.zeros((3000, 1))])
    y = rng.standard_normal((3000, 2))
    expected = np.linalg.pinv(X - X.mean(axis=0), rcond=1e-10) @ y
    X[:, 90] *= unit
    expected[90] /= unit
    model = fl.LinearRegression().fit(X, y)
    assert (model.rank_, list(model.dependent_features_)) == (92, [*range(90), 95])
    np.testing.assert_allclose(model.coef_ * X.std(axis=0), expected.T * X.std(axis=0), atol=1e-13)


def test_duplicates_in_very_different_units_among_many_features(rng):
    X, y = rng.standard_normal((500, 60)), rng.standard_normal(500)
    baseline = fl.LinearRegression().fit(X, y)
    model = fl.LinearRegression().fit(np.hstack([X, X[:, :1] * [2.0**70, 2.0**71]]), y)
    np.testing.assert_allclose(model.coef_[1:60], baseline.coef_[1:], atol=1e-13)
    expected = baseline.coef_[0] * np.array([0.2, 0.4])
    np.testing.assert_allclose(model.coef_[60:] * 2.0**70, expected)


@pytest.mark.parametrize("separation", [1e-4, 1e-9])
def test_near_and_exact_dependence_among_many_features(rng, separation):
    # X is block diagonal, so the first four coefficients depend only on the first block.
    block, y = (1000 * rng.standard_normal((100, 4))).round(), rng.standard_normal(400)
    block[:, 1] = block[:, 0] + block[:, 1] * 2.0 ** round(np.log2(separation))
    block[:, 3] = block[:, 1] + block[:, 2]
    X = scipy.linalg.block_diag(block, rng.standard_normal((300, 60)))
    model = fl.LinearRegression(fit_intercept=False).fit(X, y)
    assert (model.rank_, list(model.dependent_features_)) == (63, [1, 2, 3])
    expected = exact.least_squares(block, y[:100], fit_intercept=False)[0]
    np.testing.assert_allclose(model.coef_[:4], expected, rtol=1e-10)


def test_small_difference_above_rounding_keeps_full_rank(problem):
    X, y = problem
    X[:, 1] = X[:, 0] + 1e-9 * X[:, 1]
    model = fl.LinearRegression().fit(X, y)
    assert model.rank_ == 2
    exact.assert_fit(model, X, y)


def test_one_row():
    model = fl.LinearRegression().fit([[3.0]], [7.0])
    assert (model.coef_[0], model.intercept_, model.rank_) == (0, 7, 0)


@pytest.fixture(params=METHODS[Task.RIDGE], ids=lambda method: method.name)
def any_method(request, force_method):
    force_method(request.param)


def test_float32_timestamp_is_retained_if_significant(rng, any_method):
    t = np.linspace(1.7e9, 1.7e9 + 1200, 300).astype("f4")[:, None]
    X = np.hstack([t, rng.standard_normal((300, 1), "f4")])
    y = (t[:, 0].astype(float) - 1.7e9) / 100 + rng.standard_normal(300)
    exact.assert_fit(fl.LinearRegression().fit(X, y), X, y, digits=6)


def test_float32_with_outlier_row(rng, any_method):
    X = rng.standard_normal((200, 3), "f4")
    X[0] = 1e8
    y = X @ np.array([2, -1, 0.5]) + 0.1 * rng.standard_normal(200)
    exact.assert_fit(fl.LinearRegression().fit(X, y), X, y, digits=6)


def test_float32_fahrenheit_depends_on_celsius(rng, any_method):
    celsius = 20 + 5 * rng.standard_normal(300)
    X = np.column_stack([celsius, 1.8 * celsius + 32]).astype("f4")
    model = fl.LinearRegression().fit(X, celsius + 0.1 * rng.standard_normal(300))
    assert list(model.dependent_features_) == [0, 1]
    np.testing.assert_allclose(model.coef_, np.array([1, 1.8]) / (1 + 1.8**2), atol=0.01)


def test_each_coarse_dependence_is_tested_separately(rng):
    celsius, t = 20 + 5 * rng.standard_normal(2000), 1.7e9 + 1200 * rng.random(2000)
    X = np.column_stack([celsius, 1.8 * celsius + 32, t]).astype("f4")
    y = celsius + (t - 1.7e9) / 100 + 0.1 * rng.standard_normal(2000)
    model = fl.LinearRegression().fit(X, y)
    assert (model.rank_, list(model.dependent_features_)) == (2, [0, 1])
    assert model.coef_[2] == pytest.approx(0.01, rel=0.05)


@pytest.mark.parametrize(("dtype", "degree"), [("f4", 14), ("f8", 28)])
def test_minimum_norm_solution_preserves_r2(rng, dtype, degree):
    x = rng.uniform(1, 3, 2000)
    X = (x[:, None] ** np.arange(1, degree)).astype(dtype)
    y = np.sin(6 * x) + rng.normal(0, 0.1, 2000)
    model = fl.LinearRegression().fit(X, y)
    assert model.score(X, y) > 0.975
    assert model.score(X, y) == pytest.approx(model.summary().r2, abs=1e-4)


def test_float32_binary_column_is_treated_as_exact(rng):
    is_known = rng.random(500) < 0.7
    X = pd.DataFrame({"time": (1.7e9 + 600 * rng.random(500)) * is_known, "flag": is_known * 1.0})
    y = rng.standard_normal(500)
    exact.assert_fit(fl.LinearRegression().fit(X.astype({"flag": "f4"}), y), X, y)
