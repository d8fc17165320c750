"""A narrow stream gives the same answer as categories, dummies or a sparse matrix."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastlin as fl
from fastlin import GradientDescentRegressor as Descent
from fastlin.solvers.descent import buffer
from tests.solvers.test_descent_streams import fit_stream, split_batches


def make_forms(codes, dtype=np.float64):
    """Return the same rows in three forms, and a target."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal(len(codes)).astype(dtype)
    table = pd.DataFrame({"x": x, "fahrenheit": 1.8 * x + 32, "level": codes})
    dummies = pd.get_dummies(table, columns=["level"]).to_numpy(dtype)
    y = x + np.sin(codes) + rng.standard_normal(len(codes))
    return {"categories": table, "dummies": dummies, "sparse": scipy.sparse.csr_array(dummies)}, y


def make_model(form, **options):
    return Descent(categorical_features=["level"] if form == "categories" else None, **options)


def solve_ridge(X, y, weights, alpha, fit_intercept):
    """Return the minimum-norm coefficients, by the SVD."""
    X, y = (a - fit_intercept * np.average(a, axis=0, weights=weights) for a in (X, y))
    design = np.vstack([X * np.sqrt(weights)[:, None], np.sqrt(alpha) * np.eye(X.shape[1])])
    target = np.append(y * np.sqrt(weights), np.zeros(X.shape[1]))
    return np.linalg.lstsq(design, target, rcond=1e-10)[0]


@settings(max_examples=10)
@given(
    n_levels=st.sampled_from([3, 70]),
    n_rows=st.sampled_from([150, 900]),
    batch_rows=st.sampled_from([130, 400, 900]),
    alpha=st.sampled_from([0, 2.0]),
    fit_intercept=st.booleans(),
    is_sorted=st.booleans(),
    entry=st.sampled_from(["partial_fit", "fit_batches", "pickle"]),
)
def test_forms_agree_when_levels_arrive_over_time(
    n_levels, n_rows, batch_rows, alpha, fit_intercept, is_sorted, entry
):
    codes = np.random.default_rng(0).permutation(n_rows) % n_levels
    forms, y = make_forms(np.sort(codes)[::-1] if is_sorted else codes)
    weights, options = 1.0 + np.arange(n_rows) % 3, {"alpha": alpha, "fit_intercept": fit_intercept}
    expected = solve_ridge(forms["dummies"], y, weights, **options)
    if not alpha and n_rows < 4 * len(expected):  # The online pass gives the result.
        expected = Descent(**options).partial_fit(forms["dummies"], y, weights).coef_
    for form, X in forms.items():
        model, batches = make_model(form, **options), split_batches(batch_rows, X, y, weights)
        if entry == "fit_batches":
            model.fit_batches(batches)
        else:
            for batch in batches:
                model.partial_fit(*batch)
                model = pickle.loads(pickle.dumps(model)) if entry == "pickle" else model
        assert_allclose(model.coef_, expected, atol=1e-8, err_msg=form)


@pytest.mark.parametrize("form", ["categories", "dummies", "sparse"])
@pytest.mark.parametrize("n_levels", [10, 70])
def test_partial_fit_after_fit_is_least_squares_on_all_rows(form, n_levels):
    forms, y = make_forms(np.arange(200) % n_levels)
    X = forms[form]
    model = fit_stream(make_model(form).fit(X[:100], y[:100]), 20, X[100:], y[100:])
    assert_allclose(model.coef_, solve_ridge(forms["dummies"], y, np.ones(200), 0, True), atol=1e-8)


def test_levels_beyond_the_limit_of_moments_continue_as_a_wide_stream():
    forms, y = make_forms(np.append(np.arange(300) % 5, np.arange(1100)))
    model = fit_stream(make_model("categories"), 700, forms["categories"], y)
    assert_allclose(model.coef_, Descent().partial_fit(forms["sparse"], y).coef_, atol=1e-9)


@pytest.mark.parametrize("form", ["categories", "sparse"])
def test_buffered_float32_columns_are_dependent_to_their_precision(form):
    forms, y = make_forms(np.arange(600) % 70, np.float32)
    expected = Descent().partial_fit(forms["dummies"], y).coef_
    assert np.abs(expected).max() < 5
    model = make_model(form).partial_fit(forms[form][:70], y[:70])
    assert_allclose(fit_stream(model, 265, forms[form][70:], y[70:]).coef_, expected, atol=1e-5)


@pytest.mark.parametrize("alpha", [0, 2.0])
def test_short_dense_batches_mix_with_sparse_and_long_ones(rng, alpha):
    X, weights = rng.standard_normal((1500, 260)) + 100, 1.0 + np.arange(1500) % 3
    y, model = X[:, :9].sum(axis=1) + rng.standard_normal(1500), Descent(alpha=alpha)
    for k, rows in enumerate(np.split(np.arange(1500), [*range(100, 1000, 100), 1400])):
        batch = X[rows]
        model.partial_fit(
            scipy.sparse.csr_array(batch) if k == 8 else batch, y[rows], weights[rows]
        )
        batch[:] = np.nan
    assert_allclose(model.coef_, solve_ridge(X, y, weights, alpha, True), atol=1e-9)


def test_small_batches_are_copied_and_summed_together(monkeypatch):
    forms, y = make_forms(np.arange(600) % 100)
    model, row_counts = Descent(alpha=1), []

    def record_rows(data, n_jobs, compute_sums=buffer.compute_sums):
        row_counts.append(data.X.n_rows)
        return compute_sums(data, n_jobs)

    monkeypatch.setattr(buffer, "compute_sums", record_rows)
    for X_batch, y_batch in split_batches(10, forms["sparse"], y.copy()):
        model.partial_fit(X_batch, y_batch)
        X_batch.data[:] = y_batch[:] = np.nan
        with pytest.raises(ValueError, match="NaN"):
            model.partial_fit(X_batch, y_batch)
    assert_allclose(model.coef_, fl.Ridge(1).fit(forms["dummies"], y).coef_, atol=1e-9)
    assert len(row_counts) == 1
