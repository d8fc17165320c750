"""`missing="impute"`, against `SimpleImputer` and against explicit imputation in NumPy."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import linear_model, model_selection
from sklearn.base import clone
from sklearn.feature_selection import RFE
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

import fastlin as fl
from fastlin.inputs import imputation
from fastlin.solvers.dispatch import Method
from tests import exact
from tests.problems import COARSE_FORMS, FORMS, STREAMS, Problem

ALL_FORMS = FORMS | COARSE_FORMS
ALL_FORMS["masked"] = lambda X: np.ma.masked_array(np.nan_to_num(X, nan=9), np.isnan(X))
ALL_FORMS["polars nulls"] = lambda X: FORMS["polars"](X).fill_nan(None)


def make_problem(n_rows=60, is_weighted=True, seed=0):
    """Return rows whose mean drifts, so that each batch and fold has other means."""
    rng = np.random.default_rng(seed)
    X = rng.lognormal(size=(n_rows, 6)) + np.linspace(0, 3, n_rows)[:, None]
    X = (X * (rng.random(X.shape) < 0.8)).astype("f4").astype(float)
    y = X @ rng.standard_normal(6) + rng.standard_normal(n_rows)
    X[rng.random(n_rows) < 0.2, 1] = X[rng.random(n_rows) < 0.3, 4] = np.nan
    X[-3:, 5] = np.nan  # Only the last batch or fold has these.
    return Problem(X, y, rng.lognormal(size=n_rows) if is_weighted else None)


def impute_explicitly(train, weights, test=None):
    is_missing, test = np.isnan(train), train if test is None else test
    means = np.ma.average(np.ma.masked_array(train, is_missing), 0, weights).filled(0)
    indicators = np.isnan(test)[:, is_missing.any(axis=0)]
    return np.hstack([np.where(np.isnan(test), means, test), indicators])


def assert_same_fit(model, problem, form=np.asarray, atol=1e-8):
    X, y, weights = problem
    expected = (
        clone(model).set_params(missing="raise").fit(impute_explicitly(X, weights), y, weights)
    )
    assert_allclose(model.coef_, expected.coef_, atol=atol)
    test = np.where(np.eye(*X.shape, dtype=bool), np.nan, X)  # Every column has a missing value.
    predictions = expected.predict(impute_explicitly(X, weights, test))
    assert_allclose(model.predict(form(test)), predictions, atol=10 * atol)


@pytest.mark.parametrize("n_rows", [60, 5003])
@pytest.mark.parametrize("form", ALL_FORMS)
def test_every_form_matches_simple_imputer(form, n_rows):
    X, y, _ = make_problem(n_rows)
    expected = make_pipeline(SimpleImputer(add_indicator=True), linear_model.Ridge()).fit(X, y)
    model = fl.Ridge(missing="impute").fit(table := ALL_FORMS[form](X), y)
    assert_allclose(model.coef_, expected[-1].coef_, atol=1e-9)
    assert_allclose(model.predict(table), expected.predict(X), atol=1e-9)
    assert model.score(table, y) == pytest.approx(expected.score(X, y))
    assert [*model.coef_names_[6:]] == ["x1_missing", "x4_missing", "x5_missing"]
    assert (model.n_features_in_, model.n_samples_) == (6, n_rows)


@pytest.mark.parametrize("form", ["array", "csr", "pandas"])
@pytest.mark.parametrize("method", Method)
def test_every_solver_method(method, form, force_method):
    problem, form = make_problem(), FORMS[form]
    force_method(method)
    models = fl.LinearRegression(), fl.Ridge(fit_intercept=False), fl.Lasso(0.02, standardize=True)
    for model in models:
        model.set_params(missing="impute").fit(form(problem.X), *problem[1:])
        assert_same_fit(model, problem, form, atol=1e-6)


@pytest.mark.parametrize("form", ["array", "csr", "arrow"])
@pytest.mark.parametrize("stream", ["partial_fit", "fit_batches", "dask"])
def test_streams_use_the_means_of_all_rows(stream, form):
    problem, form = make_problem(), FORMS[form if stream != "dask" else "array"]
    assert_same_fit(STREAMS[stream](fl.Ridge(missing="impute"), problem, form), problem, form)


@given(st.integers(0, 999), st.sampled_from([1, 2.0**-400, 2.0**400]), st.sampled_from([0, 1.7e9]))
def test_merged_batches_match_rational_arithmetic(seed, unit, offset):
    X, y, weights = make_problem(40, seed % 2, seed)
    rng = np.random.default_rng(seed)
    X = (X[:, [0, 1, 5]] + [0, offset, 0]) * [1, unit, 1]
    X[:4, 1] = np.nan  # The first batches may have no value in this column.
    batches = np.split(np.arange(40), np.sort(rng.choice(np.arange(1, 40), 5, replace=False)))
    model = fl.LinearRegression(missing="impute")
    for rows in batches:
        model.partial_fit(X[rows], y[rows], None if weights is None else weights[rows])
    fill_values = model.moments_.means[:3]
    assert_allclose(fill_values, np.average(impute_explicitly(X, weights), 0, weights)[:3], 1e-14)
    filled = np.hstack([np.where(np.isnan(X), fill_values, X), np.isnan(X[:, 1:])])
    exact.assert_fit(model, filled, y, weights, digits=6 if offset else 10)


@pytest.mark.parametrize("n_rows", [60, 5003])
def test_rows_without_y_or_weight_are_dropped_before_the_means(n_rows):
    X, y, weights = make_problem(n_rows)
    X[:3, 0], X[:3, 2], X[:3, 3] = np.nan, 1e9, np.inf
    y[0], weights[1], weights[2] = np.nan, np.nan, 0
    for form in FORMS["array"], FORMS["csr"]:
        model = fl.Ridge(missing="impute").fit(form(X), y, weights)
        assert_same_fit(model, Problem(X[3:], y[3:], weights[3:]))
        assert model.n_samples_ == n_rows - 3
    with pytest.raises(ValueError, match="X contains infinity at row 0, column 3"):
        model.predict(X)
    with pytest.raises(ValueError, match="X contains infinity at row 1, column 3"):
        model.fit(X, y)


@pytest.mark.parametrize("method", [Method.GRAM, Method.DUAL])
def test_constant_and_empty_columns_get_no_coefficient(method, force_method):
    X, y, weights = make_problem()
    X[:, 0], X[:, 1] = np.nan, 0 * X[:, 1] + 0.1
    force_method(method)
    model = fl.LinearRegression(missing="impute").fit(X, y, weights)
    assert_allclose(model.coef_[[0, 1, 6]], 0, atol=1e-12)


SPLITTERS = {
    "consecutive": model_selection.KFold(3),
    "forward": model_selection.TimeSeriesSplit(2),
    "overlapping": model_selection.ShuffleSplit(2, test_size=0.3, random_state=0),
}


def score_explicitly(model, problem, cv, scoring, weights_test_rows):
    X, y, weights = problem
    scorer, scores = model_selection._validation.check_scoring(model, scoring), []
    for train, test in cv.split(X):
        model.fit(impute_explicitly(X[train], weights[train]), y[train], weights[train])
        X_test = impute_explicitly(X[train], weights[train], X[test])
        test_weights = weights[test] if weights_test_rows else None
        scores.append(scorer(model, X_test, y[test], sample_weight=test_weights))
    return np.array(scores)


@pytest.mark.parametrize("scoring", ["r2", "neg_mean_absolute_error"])
@pytest.mark.parametrize("method", [Method.GRAM, Method.ITERATIVE])
@pytest.mark.parametrize(("cv", "n_rows"), [*((cv, 600) for cv in SPLITTERS), ("consecutive", 21)])
def test_each_fold_uses_its_training_means(cv, n_rows, method, scoring, force_method):
    X, y, weights = problem = make_problem(n_rows)
    cv, options = SPLITTERS[cv], {"cv": SPLITTERS[cv], "scoring": scoring}
    weighted, unweighted = (score_explicitly(fl.Ridge(), problem, cv, scoring, w) for w in (1, 0))
    force_method(method)
    model = fl.RidgeCV([1.0], missing="impute", **options).fit(X, y, weights)
    assert model.best_score_ == pytest.approx(weighted.mean(), abs=1e-7)
    assert_allclose(model.predict(X), fl.Ridge(missing="impute").fit(*problem).predict(X), 1e-6)
    params = {"sample_weight": weights}
    actual = fl.cross_val_score(fl.Ridge(missing="impute"), X, y, params=params, **options)
    assert_allclose(actual, unweighted, atol=1e-7)


@pytest.mark.parametrize("source", ["memory", "working set", "batches", "dask", "groups"])
def test_lasso_cv_from_every_source(source, force_method):
    X, y, weights = problem = make_problem(300)
    scoring, model = "neg_mean_squared_error", fl.LassoCV(alphas=[0.05], cv=3, missing="impute")
    expected = -score_explicitly(fl.Lasso(0.05), problem, SPLITTERS["consecutive"], scoring, True)
    if source == "groups":
        table = pd.DataFrame(X).add_prefix("x").assign(y=y, w=weights, day=np.arange(300) // 50)
        days = fl.Moments.by_group(table, "day", target="y", weights="w", missing="impute")
        assert [day.n_features for day in days.values()] == [8] * 5 + [9]
        model.fit_moments(days)
    elif source == "batches":
        model.fit_batches([(X[r], y[r], weights[r]) for r in np.split(np.arange(300), [70, 140])])
    elif source == "dask":
        STREAMS["dask"](model, problem, None)
    else:
        force_method(Method.GRAM if source == "memory" else Method.WORKING_SET)
        model.fit(*problem)
    assert_allclose(model.mse_path_, expected, 1e-7)
    lasso = fl.Lasso(0.05).fit(impute_explicitly(X, weights), y, weights)
    assert_allclose(model.coef_, lasso.coef_, atol=1e-7)


def test_leave_one_out_uses_the_means_of_all_rows():
    problem = make_problem()
    assert_same_fit(fl.RidgeCV([0.1, 3, 90], missing="impute").fit(*problem), problem)


@pytest.mark.parametrize("form", ["array", "csr", "pandas"])
@pytest.mark.parametrize("entry_point", ["fit", "partial_fit", "fit_batches", "resumed"])
def test_descent_reaches_the_ridge_fit(entry_point, form):
    (X, y, weights), form = make_problem(), FORMS[form]
    y[7] = np.nan
    model = fl.GradientDescentRegressor(alpha=1, tol=1e-12, missing="impute")
    if entry_point == "fit":
        model.fit(form(X), y, weights)
    elif entry_point == "resumed":
        model = pickle.loads(pickle.dumps(model.fit(form(X[:20]), y[:20], weights[:20])))
        for rows in np.split(np.arange(20, 60), 4):
            model.partial_fit(form(X[rows]), y[rows], weights[rows])
    else:
        STREAMS[entry_point](model, Problem(X, y, weights), form)
    expected = fl.Ridge(missing="impute").fit(X, y, weights)
    assert_allclose(model.coef_, expected.coef_, atol=1e-6)
    assert_allclose(model.predict(form(X * np.nan)), expected.predict(X * np.nan), atol=1e-6)
    with pytest.raises(ValueError, match="cannot start or stop imputing"):
        model.set_params(missing="drop").partial_fit(form(X), y)


def test_online_descent_uses_the_means_so_far():
    X, y, weights = make_problem()
    X[0, 5] = np.nan
    options = {"learning_rate": 1e-3, "batch_size": 5, "shuffle": False}
    model, expected = (
        fl.GradientDescentRegressor(**options, missing=m) for m in ("impute", "raise")
    )
    batches = np.split(np.arange(60), 3)
    epochs = [  # The second epoch has the means of all rows.
        [
            (impute_explicitly(X[:stop], weights[:stop], X[rows]), y[rows], weights[rows])
            for rows, stop in zip(batches, stops, strict=True)
        ]
        for stops in ([20, 40, 60], [60] * 3)
    ]
    expected.fit_batches(iter(epochs).__next__, epochs=2)
    model.fit_batches([(X[rows], y[rows], weights[rows]) for rows in batches], epochs=2)
    assert_allclose(model.predict(X), expected.predict(impute_explicitly(X, weights)))


def test_online_descent_on_many_levels(rng):
    X = pd.DataFrame({"id": rng.integers(1500, size=6000), "a": rng.normal(50, 1, 6000)})
    y = 2 * X.a + 3 * (is_missing := rng.random(6000) < 0.2 * (X.index > 999))
    X.loc[is_missing, "a"] = np.nan
    model = fl.GradientDescentRegressor(categorical_features=["id"], missing="impute")
    for start in range(0, 6000, 1000):
        rows = slice(start, start + 1000)
        score = model.partial_fit(X[rows], y[rows]).score(X[rows], y[rows])
    assert score > 0.75  # The missing values of a account for 0.15.
    assert model.coef_names_[-1] == "a_missing"
    assert model.coef_[-1] == pytest.approx(3, abs=0.3)


def make_table(n_rows=90):
    X, y, _ = make_problem(n_rows)
    zone = np.array(["north", "east", None, "south"], object)[np.arange(n_rows) % 4]
    zone[: n_rows // 2][2::4] = "east"  # Only the second half has a missing zone.
    return pd.DataFrame({"a": X[:, 1], "zone": zone, "b": X[:, 0]}), y + pd.isna(zone)


CATEGORICAL_FORMS = {
    "text": lambda X: X,
    "declared": lambda X: X.astype({"zone": pd.CategoricalDtype(["east", "north", "south"])}),
    "polars": pl.from_pandas,
    "arrow": lambda X: pa.Table.from_pandas(X.astype({"zone": "category"}), preserve_index=False),
}


@pytest.mark.parametrize("form", CATEGORICAL_FORMS)
def test_a_missing_category_is_the_last_level(form, force_method):
    (X, y), form = make_table(), CATEGORICAL_FORMS[form]
    dummies = pd.get_dummies(X.zone, dummy_na=True, dtype=float)
    explicit = impute_explicitly(np.column_stack([X.a, dummies, X.b]), None)
    expected = fl.Ridge(penalty_factor=[2, 3, 3, 3, 3, 4, 2]).fit(explicit, y)
    model = fl.Ridge(penalty_factor=[2, 3, 4], categorical_features=["zone"], missing="impute")
    halves = [(form(X[:45]), y[:45]), (form(X[45:]), y[45:])]
    streamed = clone(model).fit_batches(halves)
    descent = fl.GradientDescentRegressor(alpha=1, categorical_features=["zone"], missing="impute")
    assert_allclose(descent.fit_batches(halves).coef_, fl.Ridge().fit(explicit, y).coef_)
    force_method(Method.ITERATIVE)
    for fit in (
        streamed,
        clone(model).fit(form(X), y),
        pickle.loads(pickle.dumps(streamed.compact())),
    ):
        assert_allclose(fit.coef_, expected.coef_, atol=1e-7)
        assert_allclose(fit.predict(form(X)), expected.predict(explicit), atol=1e-7)
        assert_allclose(fit.predict(form(X[46:47])), expected.predict(explicit[46:47]), atol=1e-7)
        assert [*fit.coef_names_[-3:]] == ["zone_missing", "b", "a_missing"]

    # With no missing zone in training, a missing one has no effect, and is not an unknown label.
    coef = model.fit(*halves[0]).coef_
    row = pd.DataFrame({"a": [1.0], "zone": [None], "b": [None]})
    assert model.predict(row)[0] == pytest.approx(
        model.intercept_ + coef[0] + coef[4] * X.b[:45].mean()
    )


def test_inference_treats_the_imputed_columns_as_data():
    X, y, weights = make_problem(200)
    explicit, groups = impute_explicitly(X, weights), np.arange(200) % 20
    expected = fl.LinearRegression().fit(explicit, y, weights)
    batches = [(X[r], y[r], weights[r], groups[r]) for r in np.split(np.arange(200), [90])]
    model = fl.LinearRegression(missing="impute").fit_batches(batch[:3] for batch in batches)
    model = pickle.loads(pickle.dumps(model))
    assert_allclose(model.summary().stderr, expected.summary().stderr)
    for cov_type in "HC1", "HC3", "cluster", "CR3":
        options = {"cov_type": cov_type, "groups": None if "HC" in cov_type else groups}
        stderr = expected.summary(explicit, y, weights, **options).stderr
        assert_allclose(model.summary(X, y, weights, **options).stderr, stderr)
        source = [batch[: 4 - ("HC" in cov_type)] for batch in batches]
        assert_allclose(model.summary(batches=source, cov_type=cov_type).stderr, stderr)
    intervals = expected.predict_interval(explicit, kind="mean")
    assert_allclose(model.predict_interval(X, kind="mean"), intervals)


def test_large_groups_have_their_own_means_and_indicators():
    X, y, weights = make_problem(18_000)
    table = pd.DataFrame(X).add_prefix("x").assign(y=y, w=weights, g=np.arange(len(y)) % 5)
    groups = fl.Moments.by_group(table, "g", target="y", weights="w", missing="impute")
    for k, moments in groups.items():
        expected = fl.Moments.from_data(
            impute_explicitly(X[k::5], weights[k::5]), y[k::5], weights[k::5]
        )
        assert_allclose(moments.means, expected.means)
        assert_allclose(moments.cross_products, expected.cross_products, atol=1e-8)


def test_descent_on_a_generator_that_reuses_its_arrays(rng):
    X, y = rng.random((3000, 64)), rng.random(3000)

    def iter_batches():
        buffer = np.empty((500, 64))
        for start in range(0, 3000, 500):
            buffer[:] = X[start : start + 500]
            yield buffer, y[start : start + 500]

    model = fl.GradientDescentRegressor(missing="impute").fit_batches(iter_batches())
    assert_allclose(model.coef_, fl.LinearRegression().fit(X, y).coef_)


def test_decay_and_score_moments(tmp_path):
    X, y = make_table()
    options = {"categorical_features": ["zone"], "missing": "impute"}
    old, new = (fl.Moments.from_data(X[r], y[r], **options) for r in (slice(45), slice(45, None)))
    (0.25 * old + new).save(tmp_path / "moments.npz")
    model = fl.Ridge().fit_moments(fl.Moments.load(tmp_path / "moments.npz"))
    expected = fl.Ridge(**options).fit(X, y, np.repeat([0.25, 1], 45))
    assert_allclose(model.predict(X), expected.predict(X))
    model.fit_moments(old)
    assert model.score_moments(new) == pytest.approx(model.score(X[45:], y[45:]))
    model = fl.Ridge(categorical_features=["zone"], missing="drop").fit(X, y)
    with pytest.raises(ValueError, match="The moments have missing values"):
        model.score_moments(new)


def test_moments_without_missing_values_can_be_imputed():
    X, y, _ = make_problem()
    model = fl.Ridge(missing="impute").fit_moments(fl.Moments.from_data(X[:, [0, 2]], y))
    assert model.predict([[np.nan, np.nan]])[0] == pytest.approx(y.mean())


def test_scikit_learn_tools_and_plots():
    X, y, _ = make_problem()
    model = fl.Ridge(missing="impute")
    search = model_selection.GridSearchCV(model, {"alpha": [1, 2]}, scoring="r2", cv=2).fit(X, y)
    assert np.isfinite(search.cv_results_["mean_test_score"]).all()
    coef = np.abs(model.fit(X, y).coef_)
    assert_allclose(model.feature_importances_, coef[:6] + np.bincount([1, 4, 5], coef[6:]))
    assert RFE(model, n_features_to_select=5).fit(X, y).support_.sum() == 5
    y[0] = np.nan
    assert len(fl.plot.fits.Observations.from_arguments(model, X, y, None).observed) == 59


def test_names_stay_unique():
    X = pd.DataFrame({"a": [1, np.nan, 3], "a_missing": [0, 1, 1], "z": ["missing", None, "b"]})
    model = fl.Ridge(categorical_features=["z"], missing="impute").fit(X, [1, 2, 3])
    expected = ["a", "a_missing", "z_b", "z[missing]", "z[missing].1", "a[missing]"]
    assert [*model.coef_names_] == expected


def test_the_error_for_a_missing_value_names_both_options():
    with pytest.raises(ValueError, match=r'missing="drop".*missing="impute"'):
        fl.Ridge().fit(*make_problem())


def test_memory_does_not_grow_with_the_rows_and_threads_do_not_change_bits():
    X, y, _ = make_problem(1000)
    X, y = np.tile(X, (1000, 1)), np.tile(y, 1000)
    expected = fl.Ridge(missing="impute", n_jobs=2).fit(X, y).coef_
    tracemalloc.start()
    actual = fl.Ridge(missing="impute", n_jobs=1).fit(X, y).coef_
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 4
    assert (actual == expected).all()


@pytest.fixture
def scanned_row_counts(monkeypatch):
    """Make a few thousand rows provisional, and record the rows of each scan for means."""
    monkeypatch.setattr(imputation, "_MAX_CONVERTED_ELEMENTS", 0)
    monkeypatch.setattr(imputation, "_PROVISIONAL_SAMPLE_ROWS", 100)
    row_counts, summarise = [], imputation._summarise_columns

    def record_scan(X, *arguments):
        row_counts.append(X.n_rows)
        return summarise(X, *arguments)

    monkeypatch.setattr(imputation, "_summarise_columns", record_scan)
    return row_counts


@pytest.mark.parametrize("n_rows", [1000, 5003])
@pytest.mark.parametrize("form", ["array", "pandas", "polars nulls"])
@pytest.mark.parametrize("has_unsampled_nan", [False, True])
def test_rows_are_scanned_only_if_the_sample_misses_a_column(
    has_unsampled_nan, form, n_rows, scanned_row_counts
):
    X, y, weights = problem = make_problem(n_rows)
    X[:, 5] = np.nan_to_num(X[:, 5])
    X[7, 5] = np.nan if has_unsampled_nan else 1
    model = fl.Ridge(missing="impute").fit(ALL_FORMS[form](X), y, weights)
    assert (n_rows in scanned_row_counts) == has_unsampled_nan
    assert_same_fit(model, problem, ALL_FORMS[form])


@pytest.mark.parametrize("stream", ["partial_fit", "fit_batches", "dask"])
def test_provisional_batches_merge(stream, scanned_row_counts):
    problem = make_problem(1000)
    assert_same_fit(STREAMS[stream](fl.Ridge(missing="impute"), problem, np.asarray), problem)


@pytest.mark.parametrize("method", Method)
def test_every_solver_method_gets_the_means_of_all_rows(method, force_method, scanned_row_counts):
    force_method(method)
    problem = make_problem(400)
    assert_same_fit(fl.Ridge(missing="impute").fit(*problem), problem, atol=1e-5)


@pytest.mark.parametrize("row", [7, 51])
@pytest.mark.parametrize("column", [0, 1])
def test_infinity_inside_or_outside_the_sample(row, column, scanned_row_counts):
    X, y, weights = make_problem(5003)
    X[:, 5], X[row, column] = np.nan_to_num(X[:, 5]), -np.inf
    with pytest.raises(ValueError, match=f"infinity at row {row}, column {column}"):
        fl.Moments.from_data(X, y, weights, missing="impute")
    weights[row] = 0
    model, is_used = fl.Ridge(missing="impute").fit(X, y, weights), weights > 0
    assert_same_fit(model, Problem(X[is_used], y[is_used], weights[is_used]))
