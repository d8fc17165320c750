import numpy as np
import pandas as pd
import pytest
import sklearn.metrics
from sklearn.exceptions import UndefinedMetricWarning

import fastlin as fl
from tests import exact

METRIC_NAMES = ["mean_squared_error", "root_mean_squared_error", "mean_absolute_error", "r2_score"]


@pytest.mark.parametrize("name", METRIC_NAMES)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("shape", "multioutput"),
    [
        ((2,), "raw_values"),
        ((300_001,), "uniform_average"),
        ((131, 3), "raw_values"),
        ((131, 3), [1, 2, 4]),
    ],
)
def test_matches_scikit_learn(rng, name, weighted, shape, multioutput):
    y_true, y_pred = rng.standard_normal((2, *shape))
    weights = rng.random(shape[0]) if weighted else None
    options = {"sample_weight": weights, "multioutput": multioutput}
    actual = getattr(fl, name)(y_true, y_pred, **options)
    expected = getattr(sklearn.metrics, name)(y_true, y_pred, **options)
    np.testing.assert_allclose(actual, expected, rtol=1e-13, strict=True)


def test_variance_weighted(rng):
    arrays = rng.standard_normal((2, 50, 3)) * [1, 5, 20]
    expected = sklearn.metrics.r2_score(*arrays, multioutput="variance_weighted")
    assert fl.r2_score(*arrays, multioutput="variance_weighted") == pytest.approx(expected)


@pytest.mark.parametrize("constant", [0.1, 0, 1234.567, 1e-200, 1e200])
@pytest.mark.parametrize("n", [3, 1000, 300_000])
def test_r2_of_a_constant(rng, constant, n):
    y_true, weights = np.full(n, constant, float), rng.random(n)
    y_pred = y_true * 1.1 + (constant == 0)
    assert (fl.r2_score(y_true, y_pred), fl.r2_score(y_true, y_true)) == (0, 1)
    assert fl.r2_score(y_true, y_pred, force_finite=False) == -np.inf
    y_true[0], weights[0] = 3 * constant + 0.7 * (constant == 0), 0
    assert fl.r2_score(y_true, y_pred, sample_weight=weights) == 0


def test_r2_with_an_offset_and_a_low_weight_outlier_first(rng):
    y_true, weights = 1e12 + rng.standard_normal(500), np.ones(500)
    y_pred = y_true + rng.standard_normal(500)
    y_true[0], y_pred[0], weights[0] = 0, 0, 1e-30
    variance = exact.moments(y_true, y_true, weights)[2][0, 0]
    expected = 1 - (weights * (y_true - y_pred) ** 2).sum() / float(variance)
    actual = fl.r2_score(y_true, y_pred, sample_weight=weights)
    assert actual == pytest.approx(expected, abs=1e-13)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_squares_out_of_range_are_scaled(rng, unit):
    arrays = rng.standard_normal((2, 50))
    assert fl.r2_score(*arrays * unit) == pytest.approx(fl.r2_score(*arrays))
    for metric in fl.root_mean_squared_error, fl.mean_absolute_error:
        scaled = metric(*arrays * unit, sample_weight=np.full(50, unit))
        assert scaled / unit == pytest.approx(metric(*arrays))


def test_zero_weight_row_does_not_overflow():
    assert fl.mean_absolute_error([1e300, 1, 2], [0, 1, 3], sample_weight=[0, 1, 1]) == 0.5


def test_small_integers_do_not_wrap():
    assert fl.mean_squared_error(np.uint8([0, 0]), np.uint8([200, 200])) == 40_000


def test_a_column_is_compared_with_a_vector():
    assert fl.mean_absolute_error([1, 2, 3], [[1], [2], [6]]) == 1


def test_r2_of_one_row_is_undefined():
    with pytest.warns(UndefinedMetricWarning):
        assert np.isnan(fl.r2_score([1], [1]))


@pytest.mark.parametrize("name", METRIC_NAMES)
@pytest.mark.parametrize(
    ("y_pred", "options", "message"),
    [
        ([1, np.nan, 3], {}, "y_pred contains NaN.* row 1"),
        ([1, 2, np.inf], {"sample_weight": [1, 1, 0]}, "y_pred contains infinity at row 2"),
        ([1, 2], {}, "y_true has 3 rows, but y_pred has 2"),
        (np.ones((3, 2)), {}, "y_true has 1 columns, but y_pred has 2"),
        ([1, 2, 4], {"sample_weight": [1, -1, 5]}, "sample_weight is negative at row 1"),
        ([1, 2, 4], {"sample_weight": [0, 0, 0]}, "sample_weight is zero"),
        ([1, 2, 4], {"multioutput": "median"}, "multioutput must be"),
        ([1, 2, 4], {"multioutput": [1, 2]}, "multioutput must hold 1"),
    ],
)
def test_error_names_invalid_input(name, y_pred, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(fl, name)([1, 2, 3], y_pred, **options)


@pytest.mark.parametrize("name", METRIC_NAMES)
def test_frames_must_agree_in_the_order_of_rows_and_columns(rng, name):
    metric, y_true = getattr(fl, name), pd.DataFrame(rng.random((9, 2)), columns=["a", "b"])
    with pytest.raises(ValueError, match=r"y_pred has \['b', 'a'\]"):
        metric(y_true, y_true[["b", "a"]])
    with pytest.raises(ValueError, match="y_true and y_pred have the same index"):
        metric(y_true, y_true[::-1])
    with pytest.raises(ValueError, match="y_true and sample_weight have the same index"):
        metric(y_true, y_true, sample_weight=y_true["a"][::-1])
    assert metric(y_true, y_true.add_suffix("_hat")) == metric(y_true, y_true.to_numpy())
