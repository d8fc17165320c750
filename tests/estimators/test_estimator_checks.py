import pytest
from sklearn.utils import estimator_checks

import fastlin as fl

ESTIMATORS = [
    fl.LinearRegression(),
    fl.LinearRegression(positive=True),
    fl.GradientDescentRegressor(),
    fl.Ridge(),
    fl.Lasso(),
    fl.ElasticNet(),
    fl.RidgeCV(),
    fl.RidgeCV(cv=3),
    fl.LassoCV(),
    fl.ElasticNetCV(),
    fl.HuberRegressor(),
    fl.QuantileRegressor(),
]


@estimator_checks.parametrize_with_checks(ESTIMATORS)
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_scikit_learn_conventions_for_names(estimator):
    estimator_checks.check_dataframe_column_names_consistency(type(estimator).__name__, estimator)
