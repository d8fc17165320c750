import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.linear_model
from sklearn import model_selection as selection
from sklearn.metrics import get_scorer
from sklearn.model_selection import GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastlin as fl
from fastlin.model_selection import folds
from tests import exact
from tests.estimators.test_penalised import make_correlated

TIGHT_CONVERGENCE = {"tol": 1e-12, "max_iter": 10**6}
SPLITTERS = [
    3,
    selection.KFold(4, shuffle=True, random_state=0),
    selection.TimeSeriesSplit(2),
    selection.ShuffleSplit(2, test_size=0.3, random_state=0),
    selection.RepeatedKFold(n_splits=2, n_repeats=2, random_state=0),
    [(np.array([0, 0, 1, 2, 5, 7, 9, 11, 13]), np.array([3, 4, 6]))],
]


def assert_same_attributes(model, reference, names, atol=1e-7):
    for name in names.split():
        actual, expected = getattr(model, name), getattr(reference, name)
        np.testing.assert_allclose(actual, expected, atol=atol, err_msg=name)
        assert np.shape(actual) == np.shape(expected)


@pytest.mark.parametrize("cv", SPLITTERS, ids=lambda cv: type(cv).__name__)
@pytest.mark.parametrize("shape", [(61, 6), (24, 40)])
@pytest.mark.parametrize("name", ["LinearRegression", "Ridge", "Lasso", "ElasticNet"])
def test_cross_val_score_matches_scikit_learn(rng, name, shape, cv):
    X, y = make_correlated(rng, *shape)
    params = {"sample_weight": rng.random(len(y))} if name == "Ridge" else None
    options = {"alpha": 0.2, **TIGHT_CONVERGENCE} if name in ("Lasso", "ElasticNet") else {}
    actual = fl.cross_val_score(getattr(fl, name)(**options), X, y, cv=cv, params=params)
    reference = getattr(sklearn.linear_model, name)(**options)
    expected = selection.cross_val_score(reference, X, y, cv=cv, params=params)
    np.testing.assert_allclose(actual, expected, rtol=1e-7, strict=True)


@pytest.mark.parametrize(
    "scoring",
    [
        "r2",
        "neg_mean_squared_error",
        "neg_root_mean_squared_error",
        "neg_mean_absolute_error",
        lambda m, X, y: m.coef_.sum() + X["x0"].sum(),
    ],
)
def test_scorers_groups_and_frames(rng, scoring):
    X = pd.DataFrame(rng.standard_normal((90, 3))).add_prefix("x")
    y = X.to_numpy()[:, :2] + rng.standard_normal((90, 2))
    options = {"cv": GroupKFold(3), "groups": rng.integers(9, size=90), "scoring": scoring}
    actual = fl.cross_val_score(fl.Ridge(), X, y, **options)
    expected = selection.cross_val_score(sklearn.linear_model.Ridge(), X, y, **options)
    np.testing.assert_allclose(actual, expected, rtol=1e-11)


def test_overridden_fit_is_called(problem):
    class Doubled(fl.Ridge):
        def fit(self, X, y):
            return super().fit(X, 2 * y)

    assert fl.cross_val_score(Doubled(), *problem).max() < 0.5


def test_scorer_receives_each_alpha_and_need_not_accept_weights(problem):
    model = fl.RidgeCV(cv=2, scoring=lambda model, X, y: model.alpha)
    with pytest.warns(UserWarning, match="unweighted"):
        assert model.fit(*problem, sample_weight=2).alpha_ == 10


@pytest.mark.parametrize("value", [1e5, 1.7e9])
def test_leave_one_out_for_a_row_with_leverage_near_one(rng, value):
    X, y = make_correlated(rng, 30, 3)
    X[:, 1] = value * (np.arange(30) == 4)
    model = fl.RidgeCV(store_cv_results=True).fit(X, y)
    for alpha, actual in zip(model.alphas, model.cv_results_[4], strict=True):
        coef, intercept = exact.least_squares(X, y, np.arange(30) != 4, penalty=alpha)
        assert actual == pytest.approx((y[4] - X[4] @ coef - intercept) ** 2, rel=1e-10)
    np.testing.assert_allclose(model.cv_curve_.mean, model.cv_results_.mean(axis=0))


def test_other_estimators_are_delegated_to_scikit_learn(problem):
    pipeline = make_pipeline(StandardScaler(), fl.Ridge(50))
    direct = fl.cross_val_score(fl.Ridge(50, standardize=True), *problem)
    np.testing.assert_allclose(fl.cross_val_score(pipeline, *problem), direct, rtol=1e-12)


@pytest.mark.parametrize("cv", SPLITTERS[:2], ids=["consecutive", "shuffled"])
def test_folds_that_partition_the_rows_cost_one_pass(monkeypatch, problem, cv):
    counts, original = [], folds.compute_sums
    monkeypatch.setattr(
        folds, "compute_sums", lambda data, n: counts.append(data.X.n_rows) or original(data, n)
    )
    fl.LassoCV(cv=cv).fit(*problem)
    assert sum(counts) == len(problem[1])


def test_fold_errors_of_a_near_perfect_fit(problem, rng):
    X, _ = problem
    y = X @ [2, -3] + 1e-8 * rng.standard_normal(len(X))
    actual, expected = (
        score(fl.LinearRegression(), X, y, cv=2, scoring="neg_mean_squared_error")
        for score in (fl.cross_val_score, selection.cross_val_score)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-7)


@pytest.mark.parametrize("shape", [(70, 8), (21, 30)])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LassoCV", {"alphas": 15, "eps": 0.01}),
        ("LassoCV", {"alphas": [0.1, 1, 0.01], "fit_intercept": False, "cv": SPLITTERS[2]}),
        (
            "ElasticNetCV",
            {"alphas": 9, "l1_ratio": [0.2, 0.9], "positive": True, "cv": SPLITTERS[1]},
        ),
    ],
)
def test_elastic_net_cv_matches_scikit_learn(rng, name, options, shape):
    arguments = *make_correlated(rng, *shape), rng.random(shape[0])
    actual = getattr(fl, name)(**options).fit(*arguments)
    expected = getattr(sklearn.linear_model, name)(**options, **TIGHT_CONVERGENCE).fit(*arguments)
    names = "alpha_ alphas_ mse_path_ coef_ intercept_" + " l1_ratio_" * (name != "LassoCV")
    assert_same_attributes(actual, expected, names)
    best = list(actual.cv_curve_.alphas).index(actual.alpha_)
    np.testing.assert_allclose(actual.coef_path_[:, best], actual.coef_, atol=1e-10)


def test_alpha_1se(rng):
    model = fl.LassoCV().fit(*make_correlated(rng, 100, 20))
    mean, stderr = model.mse_path_.mean(axis=1), model.mse_path_.std(axis=1, ddof=1) / np.sqrt(5)
    is_within_1se = mean <= (mean + stderr)[mean.argmin()]
    assert model.alpha_ < model.alpha_1se_ == model.alphas_[is_within_1se].max()


@pytest.mark.parametrize("shape", [(60, 5), (20, 30)])
def test_standardize_is_done_within_each_fold(rng, shape):
    X, y = make_correlated(rng, *shape)
    X[:5, 0] *= 50
    model = fl.LassoCV(alphas=[0.3, 0.1], standardize=True, cv=3).fit(X, y)
    pipeline = make_pipeline(StandardScaler(), sklearn.linear_model.Lasso(0.3, **TIGHT_CONVERGENCE))
    scores = selection.cross_val_score(pipeline, X, y, cv=3, scoring="neg_mean_squared_error")
    np.testing.assert_allclose(model.mse_path_[0], -scores, rtol=1e-8)


@pytest.mark.parametrize("shape", [(60, 5), (20, 30)])
def test_the_grid_starts_where_penalised_features_enter(rng, shape):
    model = fl.LassoCV(penalty_factor=np.arange(shape[1])).fit(*make_correlated(rng, *shape))
    first, second = model.coef_path_[:, :2].T
    assert abs(first[1:]).max() < 1e-12 < min(abs(first[0]), abs(second[1:]).max())


@pytest.mark.parametrize("targets", [(), (1,), (3,)])
@pytest.mark.parametrize("shape", [(50, 6), (12, 12), (12, 30)])
@pytest.mark.parametrize(
    "options",
    [
        {"store_cv_results": True},
        {"store_cv_results": True, "fit_intercept": False, "alpha_per_target": True},
        {"store_cv_results": True, "scoring": "neg_mean_absolute_error"},
        {"cv": 3},
        {"cv": SPLITTERS[1], "scoring": "neg_mean_absolute_error"},
    ],
    ids=str,
)
def test_ridge_cv_matches_scikit_learn(rng, options, shape, targets):
    X, _ = make_correlated(rng, *shape)
    y = X[:, :2] @ rng.standard_normal((2, *targets)) + rng.standard_normal((len(X), *targets))
    arguments, alphas = (X, y, rng.uniform(0.5, 2, len(X))), np.logspace(2, -2, 7)
    actual = fl.RidgeCV(alphas, **options).fit(*arguments)
    expected = sklearn.linear_model.RidgeCV(alphas, **options).fit(*arguments)
    names = "alpha_ coef_ intercept_" + " cv_results_" * ("cv" not in options)
    assert_same_attributes(actual, expected, names, 1e-9)
    np.testing.assert_allclose(actual.best_score_, expected.best_score_, rtol=1e-9)
    assert np.all(actual.alpha_1se_ >= actual.alpha_)


@pytest.mark.parametrize("shape", [(14, 4), (6, 9)])
def test_leave_one_out_is_exact_in_any_units(rng, shape):
    X, y = make_correlated(rng, *shape)
    X[:, 0] = 1.7e18 + 1e15 * X[:, 0]
    factors, weights = np.arange(shape[1])[::-1], np.arange(shape[0]) % 5.0
    model = fl.RidgeCV([0.5], store_cv_results=True, penalty_factor=factors, scoring="r2")
    for row, predicted in enumerate(model.fit(X, y, weights).cv_results_[:, 0]):
        train_weights = weights * (np.arange(len(y)) != row)
        coef, intercept = exact.least_squares(X, y, train_weights, penalty=0.5 * factors)
        assert predicted == pytest.approx(X[row] @ coef + intercept, abs=1e-9)


@pytest.mark.parametrize(
    "model", [fl.RidgeCV(), fl.RidgeCV(cv=3), fl.LassoCV(alphas=5, eps=0.1)], ids=repr
)
@pytest.mark.parametrize("p", [20, 700])
def test_sparse_equals_dense(rng, model, p):
    X = scipy.sparse.random_array((150, p), density=0.1, rng=rng)
    y = X @ (np.arange(p) < 5) + 0.1 * rng.standard_normal(150)
    np.testing.assert_allclose(model.fit(X, y).coef_, model.fit(X.toarray(), y).coef_, atol=1e-4)


@pytest.mark.parametrize("shape", [(30, 2), (30, 40)])
def test_error_names_invalid_row_or_fold(rng, shape):
    X, y = make_correlated(rng, *shape)
    with pytest.raises(ValueError, match="Fold 1 of cv has a sample_weight of zero"):
        fl.LassoCV(cv=3).fit(X, y, np.repeat([1, 0, 1], 10))
    X[25, 1] = np.nan
    with pytest.raises(ValueError, match="row 25, column 1"):
        fl.cross_val_score(fl.Ridge(), X, y, cv=SPLITTERS[1])


def test_labelled_groups_and_penalty_factors_must_be_in_order(rng):
    X = pd.DataFrame(rng.random((30, 2)), columns=["a", "b"])
    groups = pd.Series(np.arange(30) % 3).sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match="index"):
        fl.LassoCV(cv=GroupKFold(3)).fit(X, X.a, groups=groups)
    for cls in fl.Lasso, fl.RidgeCV:
        with pytest.raises(ValueError, match="penalty_factor has the fitted columns in another"):
            cls(penalty_factor=pd.Series({"b": 1, "a": 0})).fit(X, X.a)


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("n_rows", [140, 240])
def test_nearly_square_folds_match_scikit_learn(rng, n_rows, convert):
    X, weights = rng.standard_normal((n_rows, 130)), rng.uniform(0.5, 2, n_rows)
    y, options = X[:, :5].sum(axis=1) + rng.standard_normal(n_rows), {"cv": 3}
    reference = sklearn.linear_model.LassoCV(alphas=[0.3, 0.1], tol=1e-13, **options)
    model = fl.LassoCV(alphas=[0.3, 0.1], **options).fit(convert(X), y, weights)
    np.testing.assert_allclose(model.mse_path_, reference.fit(X, y, weights).mse_path_, rtol=1e-9)
    assert model.moments_.n_samples == n_rows
    for name in "LinearRegression", "Ridge":
        expected = selection.cross_val_score(getattr(sklearn.linear_model, name)(), X, y, **options)
        actual = fl.cross_val_score(getattr(fl, name)(), convert(X), y, **options)
        np.testing.assert_allclose(actual, expected, rtol=1e-8)


@pytest.mark.parametrize("scoring", ["r2", "neg_mean_absolute_error", "callable"])
def test_rows_of_zero_weight_are_not_scored(rng, scoring):
    X = rng.standard_normal((60, 2))
    y, weights = X @ [1, 2] + rng.standard_normal(60), np.arange(60.0) % 4
    y[weights == 0] = 999
    scorer = (lambda model, X, y: model.score(X, y)) if scoring == "callable" else scoring
    expected = []
    for test in np.split(np.arange(60), 3):
        train, test = np.delete(np.arange(60), test), test[weights[test] > 0]
        model = sklearn.linear_model.Ridge().fit(X[train], y[train], weights[train])
        expected.append(get_scorer(scorer)(model, X[test], y[test]))
    options = {"cv": 3, "scoring": scorer, "params": {"sample_weight": weights}}
    np.testing.assert_allclose(fl.cross_val_score(fl.Ridge(), X, y, **options), expected)
