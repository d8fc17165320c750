"""Descent on data with too few rows for least squares to predict well."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning

import fastlin as fl
from fastlin import GradientDescentRegressor as Descent
from tests.solvers.test_descent_streams import compute_mse, make_hashed


def make_uniform(n_rows, n_columns, noise, row_nnz=20):
    """Return sparse rows whose columns are equally frequent, and a target."""
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((n_rows, n_columns), density=row_nnz / n_columns, rng=rng).tocsr()
    signal = X @ rng.standard_normal(n_columns)
    return X, signal / signal.std() + noise * rng.standard_normal(n_rows)


@pytest.mark.parametrize("n_columns", [2048, 1 << 16])
@pytest.mark.parametrize("noise", [0.1, 0.5, 2])
@pytest.mark.parametrize("batch_size", [None, 1])
def test_default_fit_predicts_no_worse_than_one_pass(n_columns, noise, batch_size):
    X, y = make_hashed(5000, n_columns, noise)
    train, test = (X[:2000], y[:2000]), (X[2000:], y[2000:])
    model = Descent(batch_size=batch_size, shuffle=False).fit(*train)
    assert model.score(*test) >= Descent().partial_fit(*train).score(*test) - 1e-12
    assert model.n_iter_ == len(model.loss_curve_) < 20
    assert model.n_samples_ == 2000


@pytest.mark.parametrize(("n_columns", "noise", "min_gain"), [(4000, 0.2, 0.05), (2100, 0, 0.15)])
def test_epochs_continue_while_held_out_error_falls(n_columns, noise, min_gain):
    X, y = make_uniform(6000, n_columns, noise)
    train, test = (X[:4000], y[:4000]), (X[4000:], y[4000:])
    model = Descent().fit(*train)
    assert model.score(*test) > Descent().partial_fit(*train).score(*test) + min_gain
    assert model.loss_curve_[-1] == pytest.approx(compute_mse(model, *train), abs=1e-12)
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        Descent(max_iter=2).fit(*train)


@pytest.mark.parametrize("options", [{"tol": None, "max_iter": 100}, {"alpha": 1e-3}], ids=str)
def test_alpha_or_no_tol_runs_to_the_optimum(options):
    X, y = make_uniform(300, 3000, noise=2)
    assert Descent(**options).fit(X, y).score(X, y) > 0.9999 > Descent().fit(X, y).score(X, y) + 0.1


def test_many_rows_for_each_level_reach_the_optimum_despite_a_plateau(rng):
    level, start, duration = np.arange(42_000) % 2100, rng.random(42_000), rng.random(42_000)
    X = pd.DataFrame({"level": pd.Categorical(level), "start": start})
    X["end"], y = start + 1e-7 * duration, np.sin(level) + duration + rng.normal(0, 0.1, 42_000)
    assert Descent().fit(X, y).score(X, y) > fl.LinearRegression().fit(X, y).score(X, y) - 1e-4


def test_early_stopping_is_deterministic_and_ignores_excluded_rows():
    X, y = make_uniform(4000, 4000, noise=0.2)
    is_complete, Y = np.arange(4000) % 7 > 0, np.column_stack([y, y[::-1]])
    expected = Descent(n_jobs=1).fit(X[is_complete], Y[is_complete])
    assert expected.n_iter_ > 1
    single = Descent(n_jobs=3, random_state=5).fit(X[is_complete], y[is_complete])
    assert_array_equal(single.coef_, expected.coef_[0])
    assert_allclose(Descent().fit(X, Y, 5.0 * is_complete).coef_, expected.coef_, atol=1e-8)
    Y[~is_complete] = np.nan
    assert_allclose(Descent(missing="drop").fit(X, Y).coef_, expected.coef_, atol=1e-8)


def test_wide_categories_stop_early_as_their_sparse_dummies_do(rng):
    table = pd.DataFrame({"x": rng.random(900), "a": rng.zipf(1.1, 900), "b": rng.zipf(1.1, 900)})
    y, table.loc[::9, "x"] = table.x + np.sin(table.a) + rng.standard_normal(900), np.nan
    model = Descent(categorical_features=["a", "b"], missing="drop").fit(table, y)
    rows = table.dropna()
    dummies = scipy.sparse.csr_array(pd.get_dummies(rows, columns=["a", "b"]).to_numpy(float))
    assert_allclose(model.predict(rows), Descent().fit(dummies, y[rows.index]).predict(dummies))
    assert model.score(rows, y[rows.index]) < 0.9


@pytest.mark.parametrize("options", [{}, {"alpha": 1e-6}, {"batch_size": 1}], ids=str)
@pytest.mark.parametrize("form", [scipy.sparse.csr_array, scipy.sparse.csr_array.toarray])
def test_partial_fit_recovers_from_an_interpolating_fit(form, options):
    X, y = make_uniform(1500, 200, noise=0.5)
    X = form(X)
    model = Descent(tol=None, max_iter=400, shuffle=False, **options).fit(X[:195], y[:195])
    assert model.score(X[500:], y[500:]) < -1
    one_pass = Descent().partial_fit(X[:400], y[:400]).score(X[500:], y[500:])
    assert model.partial_fit(X[195:400], y[195:400]).score(X[500:], y[500:]) > one_pass - 0.03


def test_partial_fit_keeps_an_interpolating_fit_that_predicts_well():
    X, y = make_uniform(1500, 200, noise=0)
    model = Descent().fit(X[:195].toarray(), y[:195]).partial_fit(X[195:200], y[195:200])
    assert model.score(X[500:], y[500:]) > 0.9


@pytest.mark.parametrize("seed", [3, 4, 6])
def test_epochs_after_convergence_do_not_drift_along_the_null_space(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(200, 300)) + 30 * rng.normal(size=(200, 1))
    y, scale = X @ rng.normal(size=300) / 17, X.std(axis=0)
    expected = np.linalg.pinv((X - X.mean(axis=0)) / scale, 1e-10) @ (y - y.mean()) / scale
    assert_allclose(Descent(tol=None, max_iter=300).fit(X, y).coef_, expected, atol=1e-7)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_a_penalty_proves_the_optimum_despite_an_unscaled_column(rng, monkeypatch, fit_intercept):
    X, y = make_hashed(400, 3000)
    X = scipy.sparse.hstack([X, 1e3 * rng.standard_normal((400, 1))], "csr")
    monkeypatch.delattr("fastlin.solvers.descent.tuned.solve_iteratively")
    expected = fl.Ridge(fit_intercept=fit_intercept).fit(X.toarray(), y)
    assert_allclose(
        Descent(alpha=1, fit_intercept=fit_intercept).fit(X, y).coef_, expected.coef_, atol=1e-5
    )
