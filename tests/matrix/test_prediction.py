import numpy as np
import pytest

import fastlin as fl

LAYOUTS = {
    "rows": np.ascontiguousarray,
    "columns": np.asfortranarray,
    "strided": lambda X: X.repeat(2, axis=1)[:, ::2],
    "reversed": lambda X: X[::-1].copy()[::-1],
    "reversed_columns": lambda X: X[:, ::-1].copy()[:, ::-1],
    "strided_fortran": lambda X: np.asfortranarray(X.repeat(2, axis=0))[::2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["f8", "f4", "i1"])
@pytest.mark.parametrize(
    ("n", "p"), [(20, 70), (40_003, 1), (999, 5), (301, 8), (203, 13), (99, 130)]
)
def test_every_layout_predicts_exactly_and_reports_infinity(rng, n, p, dtype, layout):
    X, model = rng.integers(-99, 99, (n, p)), fl.LinearRegression()
    model.fit(rng.random((p + 2, p)), rng.random((p + 2, 3)))
    model.coef_, model.intercept_ = rng.integers(-9, 9, (3, p)), rng.integers(-9, 9, 3)
    stored = LAYOUTS[layout](X.astype(dtype))
    np.testing.assert_array_equal(model.predict(stored), X @ model.coef_.T + model.intercept_)
    if dtype != "i1":
        for row, column in (n - 1, p - 1), (3, 0):
            stored[row, column], model.coef_[:, column] = np.inf, 0
            with pytest.raises(ValueError, match=f"row {row}"):
                model.predict(stored)
            stored[row, column] = 0


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("p", [5, 13])
def test_equal_rows_get_equal_predictions(rng, p, layout):
    model = fl.LinearRegression().fit(rng.random((99, p)), rng.random((99, 4)))
    predicted = model.predict(LAYOUTS[layout](np.tile(rng.random(p), (1003, 1))))
    assert (predicted == predicted[0]).all()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("p", [3, 13])
def test_predictions_have_the_same_bits_for_any_n_jobs(rng, p, layout):
    model = fl.LinearRegression().fit(rng.random((99, p)), rng.random(99))
    X = LAYOUTS[layout](rng.random((400_003, p)))
    expected = model.set_params(n_jobs=1).predict(X)
    np.testing.assert_array_equal(model.set_params(n_jobs=3).predict(X), expected)
