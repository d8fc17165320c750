"""The kernels for a hundred columns or more, and exact sums in only some of them."""

import numpy as np
import pandas as pd
import pytest

import fastlin as fl
from fastlin.inputs import Dataset, as_table
from fastlin.kernels.moments.products import Terms
from fastlin.linalg.basis import find_basis
from fastlin.moments import passes, strategy

LAYOUTS = {
    "rows": np.asarray,
    "columns": np.asfortranarray,
    "int16": lambda X: X.astype("i2"),
    "strided": lambda X: X.repeat(2, axis=1)[::-1, ::2][::-1],
    "converted": lambda X: X.astype(">f8"),
    "mixed": lambda X: pd.DataFrame(X).astype({3: "f4", 50: "i4"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("n", "p", "k"), [(1, 112, 1), (261, 119, 1), (1400, 133, 19), (2100, 520, 2)]
)
def test_sums_of_integers_are_exact(rng, n, p, k, layout):
    Z, shift = rng.integers(-99, 99, (n, p + k)).astype(float), rng.integers(-9, 9, p + k)
    Z[:, 5], weights = shift[5], rng.choice([0.0, 1, 4], n)
    X, shifted = LAYOUTS[layout](Z[:, :p].copy()), np.column_stack([Z - shift, np.ones(n)])
    for w in None, weights:
        terms = Terms(w is not None, False, np.append(shift, 0.0))
        raw = passes.sum_dense(Dataset.from_arguments(X, Z[:, p:], w), terms, 3)
        included = shifted if w is None else shifted[w > 0]
        expected = shifted.T @ (shifted if w is None else shifted * w[:, None])
        actual = raw.sums.sum(axis=0)
        np.testing.assert_array_equal(actual[:p, :-1], np.triu(expected)[:p, :-1])
        np.testing.assert_array_equal(actual[p], expected[-1])
        np.testing.assert_array_equal(actual[p + 1, p:-1], expected.diagonal()[p:-1])
        np.testing.assert_array_equal(raw.max_deviation != 0, included[:, :-1].any(axis=0))
        assert raw.n_samples == len(included)


def test_nan_raises_only_in_rows_with_positive_weight(rng):
    X, y, weights = rng.random((2000, 120)), rng.random(2000), np.ones(2000)
    X[1777, 9] = np.nan
    with pytest.raises(ValueError, match="row 1777, column 9"):
        fl.LinearRegression().fit(X, y, weights)
    weights[1777] = 0
    expected = fl.LinearRegression().fit(np.delete(X, 1777, 0), np.delete(y, 1777)).coef_
    np.testing.assert_allclose(fl.LinearRegression().fit(X, y, weights).coef_, expected, atol=1e-13)


def add_dependence(X, y, dependence, rng):
    """Return the data with a near dependence."""
    noise = rng.standard_normal(len(X))
    if dependence == "copy":
        X[:, 70], X[:, 8] = X[:, 3], 0.1
    elif dependence == "float32":
        X = X.astype("f4")
        X[:, 70] = 1.8 * X[:, 3] + 32
    elif dependence == "close":
        X[:, 70] = X[:, 3] - X[:, 9] + 1e-6 * noise
    elif dependence == "closer":
        X[:, 70] = X[:, 3] + 1e-11 * noise
    elif dependence == "times":
        X[:, 3] = 1.7e9 + 3e7 * X[:, 3]
        X[:, 70] = X[:, 3] + 0.01 * X[:, 9]
    elif dependence == "y follows the difference":
        X[:, 70], y = X[:, 3] + 1e-5 * noise, 1e5 * noise + y
    return X, y


@pytest.mark.parametrize(("n", "fit_intercept"), [(2000, True), (2000, False), (52_000, True)])
@pytest.mark.parametrize(
    ("dependence", "is_partly_exact"),
    [
        ("copy", True),
        ("float32", True),
        ("close", True),
        ("closer", False),
        ("times", False),
        ("y follows the difference", False),
    ],
)
def test_partly_exact_sums_match_exact_sums(
    rng, monkeypatch, dependence, is_partly_exact, n, fit_intercept
):
    X = rng.standard_normal((n, 130))
    X, y = add_dependence(X, X.sum(axis=1) + rng.standard_normal(n), dependence, rng)
    weights, results, original = rng.random(n), [], strategy.sum_with_collinear_columns

    def fit_with(replacement):
        monkeypatch.setattr(strategy, "sum_with_collinear_columns", replacement)
        return fl.LinearRegression(fit_intercept=fit_intercept).fit(X, y, weights)

    def record_result(*args, **kwargs):
        results.append(original(*args, **kwargs))
        return results[-1]

    actual = fit_with(record_result)
    expected = fit_with(lambda *args, **kwargs: None)
    assert [result is not None for result in results] == [is_partly_exact]
    assert list(actual.dependent_features_) == list(expected.dependent_features_)
    deviations = X.std(axis=0)
    error, size = (actual.coef_ - expected.coef_) * deviations, expected.coef_ * deviations
    assert abs(error).max() < 1e-11 * abs(size).max()


def test_larger_near_duplicate_is_retained_for_any_column_count(rng):
    for _ in range(8):
        X = rng.standard_normal((300, 80))
        X, y = add_dependence(X, X.sum(axis=1) + rng.standard_normal(300), "float32", rng)
        for columns in np.arange(80), [0, 3, 70]:
            dependent = find_basis(fl.Moments.from_data(X[:, columns], y).sums.system).dependent
            assert list(np.take(columns, dependent)) == [3]


def test_error_locates_infinity_in_a_collinear_column(rng):
    X = rng.standard_normal((52_000, 130))
    X[:, 70], X[1, 70] = X[:, 3], np.inf
    with pytest.raises(ValueError, match="row 1, column 70"):
        fl.LinearRegression().fit(X, X[:, 0] ** 2)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (2.0**-35, 0), (2.0**-400, 0), (1, 9999)])
def test_wide_data_in_any_layout_gives_the_minimum_norm_solution(rng, layout, unit, offset):
    Z, y = rng.integers(-99, 99, (120, 251)), rng.random(120)
    expected = np.linalg.pinv(Z - Z.mean(axis=0), 1e-9) @ y
    X = LAYOUTS[layout](Z + float(offset))
    coef = fl.LinearRegression().fit(X if unit == 1 else X.astype(float) * unit, y).coef_
    np.testing.assert_allclose(coef * unit, expected, rtol=0, atol=1e-14)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(("row", "column"), [(0, 0), (7, 99), (119, 250)])
def test_error_locates_a_nonfinite_element_in_wide_data(rng, row, column, value):
    X = rng.random((120, 251))
    X[row, column] = value
    with pytest.raises(ValueError, match=f"row {row}, column {column}"):
        fl.LinearRegression().fit(X, rng.random(120))


@pytest.mark.parametrize("n_rows", [5, 33, 2003])
def test_frame_of_separate_columns_reads_as_its_array(rng, n_rows):
    X = rng.integers(-99, 99, (n_rows, 41)).astype(float)
    table = as_table(pd.DataFrame(X).astype({3: "f4", 20: "i2"}), "X")
    for rows in slice(None), slice(1, -1), slice(None, None, 2), slice(9, 3):
        np.testing.assert_array_equal(table.read(rows), X[rows])
        doubled = table.concatenate_columns(table)
        np.testing.assert_array_equal(doubled.read(rows), np.tile(X[rows], 2))
