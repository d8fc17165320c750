import pickle

import numpy as np
import pandas as pd
import pytest

import fastlin as fl
from tests import exact


def test_matches_worked_example():
    x, y = range(1, 11), [2.1, 3.9, 6.2, 8.1, 10.2, 11.8, 14.1, 15.9, 18.2, 20.1]
    line = fl.simple_linear_regression(x, y)
    assert tuple(line) == pytest.approx((2.0012, 0.0533), abs=5e-5)
    assert fl.mean_squared_error(y, line.predict(x)) == pytest.approx(0.0184, abs=5e-5)
    assert fl.r2_score(y, line.predict(x)) == pytest.approx(0.9994, abs=5e-5)


def test_agrees_with_rational_arithmetic(problem, rng):
    X, y = problem
    x, weights = X[:, :1] + 1.7e9, rng.random(len(y))
    coef, intercept = exact.least_squares(x, y, weights)
    line = fl.simple_linear_regression(pd.DataFrame(x), pd.Series(y), weights)
    assert tuple(line) == pytest.approx((coef[0], intercept), rel=1e-14)


def test_predicts_for_a_number_or_a_column():
    line = fl.Line(2, 1)
    assert line.predict(3) == line.predict(np.array(3)) == 7
    assert list(line.predict([[1], [2]])) == [3, 5]


@pytest.mark.parametrize("x", [[0.1] * 3, [0.3, 0.1 + 0.2, 0.3], [5], np.full(200_000, 0.1)])
def test_a_constant_x_is_an_error(x):
    with pytest.raises(ValueError, match="x is constant"):
        fl.simple_linear_regression(x, np.arange(len(x)))


def test_several_columns_are_an_error():
    with pytest.raises(ValueError, match="x must be one column"):
        fl.simple_linear_regression(np.eye(3), [1, 2, 3])


def test_series_in_different_orders_raise():
    x = pd.Series([1.0, 2, 4])
    with pytest.raises(ValueError, match="x and y have the same index"):
        fl.simple_linear_regression(x, x[::-1])


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("dtype", "step"), [("f8", 1), ("f4", 1), ("i2", 1), ("f8", 3), ("i2", -1)]
)
@pytest.mark.parametrize(("n", "digits"), [(3, 16), (900, 16), (3003, 14)])
def test_line_kernel_agrees_with_rational_arithmetic(rng, n, digits, dtype, step, weighted):
    x = (9000 + 300 * rng.standard_normal(n)).astype(dtype)
    y, weights = 0.1 * x + rng.standard_normal(n), rng.random(n) if weighted else None
    (slope,), intercept = exact.least_squares(x[:, None].astype(float), y, weights)
    strided = (a if a is None else a.repeat(abs(step))[::step] for a in (x, y, weights))
    line = fl.simple_linear_regression(*strided)
    assert line.slope == pytest.approx(slope, rel=2 * 0.1**digits, abs=0)
    assert line.intercept == pytest.approx(intercept, abs=0.1**digits * (1 if n < 999 else 900))


@pytest.mark.parametrize("n", [9, 300_001])
@pytest.mark.parametrize("row", [4, -1])
@pytest.mark.parametrize(
    "fit",
    [fl.simple_linear_regression, lambda x, *rest: fl.LinearRegression().fit(x[:, None], *rest)],
)
def test_invalid_elements_and_weights_raise(rng, fit, n, row):
    x, weights = rng.random(n), np.ones(n)
    y = 2 * x + 1
    weights[row] = -1e-9
    with pytest.raises(ValueError, match="sample_weight"):
        fit(x, y, weights)
    x[row], weights[row] = np.nan, 1
    with pytest.raises(ValueError, match=f"row {row % n}"):
        fit(x, y, weights)
    weights[row] = 0
    assert fit(x, y, weights).predict([[3.0]]) == pytest.approx(7, rel=1e-14)


@pytest.mark.parametrize("unit", [1e-300, 1e-160, 1e160])
def test_extreme_units_and_one_large_weight(unit):
    x, y, weights = np.array([1.0, 2, 3, 7]), np.array([1.0, 3, 2, 5]), np.array([1, 1, 1, 1e20])
    for w in None, weights:
        (slope,), _ = exact.least_squares(x[:, None], y, w)
        assert fl.simple_linear_regression(x, y * unit, w).slope / unit == pytest.approx(slope)
        assert fl.simple_linear_regression(x * unit, y, w).slope * unit == pytest.approx(slope)


@pytest.mark.parametrize("x_shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize("y_shape", [(-1,), (-1, 1)])
def test_predictions_have_the_shape_of_y(x_shape, y_shape):
    x = np.arange(5.0).reshape(x_shape)
    y = (2 * x + 1).reshape(y_shape)
    line = pickle.loads(pickle.dumps(fl.simple_linear_regression(x, y)))
    np.testing.assert_allclose(line.predict(x), y, strict=True)
    assert line == (2, 1)
    assert (repr(line), line.predict(3)) == ("Line(slope=2.0, intercept=1.0)", 7)
