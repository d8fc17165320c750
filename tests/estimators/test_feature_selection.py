"""`feature_importances_`, and scikit-learn's selectors on categorical columns."""

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_selection import RFE, RFECV, SelectFromModel

import fastlin as fl


@pytest.fixture
def table(rng):
    """Return codes without an effect, noise, codes with an effect, and a number with one."""
    X = pd.DataFrame(
        {
            "grade": np.arange(120) % 4,
            "noise": rng.normal(size=120),
            "shop": np.arange(120) % 3,
            "x": rng.normal(size=120),
        }
    )
    return X, np.array([10.0, 15, 11])[X.shop] - 2 * X.x


def find_integer_columns(X):
    return (X % 1 == 0).all(axis=0)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("order", [[0, 1, 2], [9, 2, 1, 0]])
def test_importances_do_not_depend_on_the_reference_or_unused_levels(table, order, fit_intercept):
    X, y = table
    X = X.drop(columns="grade").assign(shop=pd.Categorical(X.shop, order))
    model = fl.LinearRegression(fit_intercept=fit_intercept)
    np.testing.assert_allclose(model.fit(X, y).feature_importances_, [0, 5, 2], atol=1e-9)
    model.fit(X, np.c_[y, -2 * y])
    np.testing.assert_allclose(model.compact().feature_importances_, [0, 15, 6], atol=1e-9)


def test_importances_of_numeric_columns_are_absolute_coefficients(table):
    assert not hasattr(fl.Ridge(), "feature_importances_")
    model = fl.Ridge().partial_fit(*table)
    np.testing.assert_array_equal(model.feature_importances_, np.abs(model.coef_))


@pytest.mark.parametrize("getter", ["auto", "feature_importances_"])
@pytest.mark.parametrize(
    "model", [fl.Lasso(0.1), fl.LassoCV(alphas=[0.1]), fl.GradientDescentRegressor()], ids=repr
)
def test_select_from_model_selects_input_columns(table, model, getter):
    X, y = table[0].astype({"grade": "category", "shop": "category"}), table[1]
    selector = SelectFromModel(model, threshold=0.5, importance_getter=getter).fit(X, y)
    assert selector.get_support().tolist() == [False, False, True, True]
    assert len(selector.estimator_.coef_) == 9


def test_selectors_cannot_rank_columns_by_the_coefficients_of_levels(table):
    model = fl.Ridge(categorical_features=["shop"])
    with pytest.raises(AttributeError, match="feature_importances_"):
        SelectFromModel(model, importance_getter="coef_").fit(*table).get_support()
    selector = SelectFromModel(model, importance_getter=lambda fit: fit.coef_[[0, 1, 3, 5]])
    assert selector.fit(*table).get_support().tolist() == [False, False, True, True]


def test_rfe_needs_a_function_to_find_the_categorical_columns(table):
    model = fl.LinearRegression(categorical_features=find_integer_columns)
    selector = RFE(model, n_features_to_select=2).fit(*table)
    assert selector.get_feature_names_out().tolist() == ["shop", "x"]
    assert selector.score(*table) == pytest.approx(1)
    for selector_type in RFE, RFECV:
        with pytest.raises(ValueError, match=r"categorical_features=\[0, 2\].*function"):
            selector_type(fl.LinearRegression(categorical_features=[0, 2])).fit(*table)
