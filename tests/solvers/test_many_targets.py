"""The methods that serve many targets or alphas at once, against rational arithmetic."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastlin as fl
from fastlin.model_selection import folds
from fastlin.solvers import leave_one_out, ridge
from fastlin.solvers.dispatch import Method
from fastlin.solvers.gram.ridge import Spectrum
from tests import exact


def record_results(monkeypatch, owner, name):
    """Return a list that receives the result of each call of a method."""
    results, method = [], getattr(owner, name)

    def record(*arguments):
        results.append(method(*arguments))
        return results[-1]

    monkeypatch.setattr(owner, name, record)
    return results


def fit_left_out_errors(X, Y, weights, alphas, **options):
    """Return the model, and its leave-one-out errors by [row, target, alpha]."""
    model = fl.RidgeCV(alphas, scoring="r2", store_cv_results=True, **options).fit(X, Y, weights)
    return model, Y[:, :, None] - model.cv_results_


@settings(max_examples=12)
@given(st.integers(0, 999), st.booleans(), st.sampled_from([0, 1, 1e-6]))
def test_whitened_spectrum_is_exact_in_any_units(seed, fit_intercept, first_factor):
    rng = np.random.default_rng(seed)
    Z, weights = rng.standard_normal((30, 4)) + rng.standard_normal((30, 1)), rng.random(30)
    Y = Z @ rng.standard_normal((4, 2)) + rng.standard_normal((30, 2))
    X = Z * [1, 1e-3, 1e4, 1e9] + [1e10 * fit_intercept, 0, 0, 0]
    alphas, factors = np.logspace(-4, 4, 5), np.array([first_factor, 1, 2, 1])
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(leave_one_out, "_MIN_WHITENED_FEATURES", 1)
        spectra = record_results(monkeypatch, Spectrum, "from_whitened_sums")
        options = {"fit_intercept": fit_intercept, "penalty_factor": factors}
        model, errors = fit_left_out_errors(X, Y, weights, alphas, **options)
    assert spectra[0]
    row, target = rng.integers(30), rng.integers(2)
    y = Y[:, target]
    for k, penalty in enumerate(np.outer(alphas, factors)):
        expected = exact.left_out_error(X, y, weights, row, fit_intercept, penalty)
        assert errors[row, target, k] == pytest.approx(expected, abs=1e-10)
        coef, _ = exact.least_squares(X, y, weights, fit_intercept, penalty)
        assert np.abs((model.coef_path_[target, :, k] - coef) * X.std(axis=0)).max() < 1e-10


@pytest.mark.parametrize("case", ["collinear", "alpha_range"])
def test_whitened_spectrum_is_accurate_or_refused(rng, monkeypatch, case):
    X, Y = rng.standard_normal((30, 3)) * [1e6, 1e6, 1], rng.standard_normal((30, 2))
    alphas = np.logspace(-4, 18 if case == "alpha_range" else 4, 4)
    if case == "collinear":
        X[:, 1] = X[:, 0] + rng.standard_normal(30)
    monkeypatch.setattr(leave_one_out, "_MIN_WHITENED_FEATURES", 1)
    spectra = record_results(monkeypatch, Spectrum, "from_whitened_sums")
    errors = fit_left_out_errors(X, Y, None, alphas)[1]
    assert [bool(spectrum) for spectrum in spectra] == [case == "collinear"]
    expected = [exact.left_out_error(X, Y[:, 1], np.ones(30), 0, True, a) for a in alphas]
    np.testing.assert_allclose(errors[0, 1], expected, atol=1e-9)


@pytest.mark.parametrize(
    ("n_rows", "max_scale"),
    [(70, 1), (300, 1), (300, 1e5)],
    ids=["tridiagonal", "eigen", "whitened"],
)
def test_compressed_path_gives_the_errors_of_the_full_path(rng, monkeypatch, n_rows, max_scale):
    X = rng.standard_normal((n_rows, 50)) * np.geomspace(1, max_scale, 50)
    Y, alphas = rng.standard_normal((n_rows, 3)), np.logspace(-4, 2, 30)
    expected = fit_left_out_errors(X, Y, None, alphas)[1]
    monkeypatch.setattr(leave_one_out, "_MIN_COMPRESSED_OPERATIONS", 0)
    compressions = record_results(monkeypatch, Spectrum, "compress_path")
    errors = fit_left_out_errors(X, Y, None, alphas)[1]
    assert len(compressions[0][1]) < 18
    np.testing.assert_allclose(errors, expected, atol=1e-11, rtol=0)


@pytest.mark.parametrize("method", [Method.GRAM, Method.DUAL, Method.ITERATIVE, Method.WORKING_SET])
def test_targets_with_equal_alphas_share_a_solve(rng, monkeypatch, force_method, method):
    X, Y = rng.standard_normal((12, 4)), rng.standard_normal((12, 5))
    alphas, positive = [3, 0.5, 3, 0, 0.5], method is Method.WORKING_SET
    separate = [fl.Ridge(a, positive=positive).fit(X, y) for a, y in zip(alphas, Y.T, strict=True)]
    force_method(method)
    paths = record_results(monkeypatch, ridge, "solve_ridge_path")
    model = fl.Ridge(alphas, positive=positive).fit(X, Y)
    assert len(paths) == 3
    np.testing.assert_allclose(model.coef_, [single.coef_ for single in separate], atol=1e-7)
    np.testing.assert_allclose(model.intercept_, [s.intercept_ for s in separate], atol=1e-7)


@pytest.mark.parametrize("offset", [3, 1e12])
@pytest.mark.parametrize("fit_intercept", [False, True])
def test_fold_errors_by_blas_match_double_double(rng, monkeypatch, offset, fit_intercept):
    X = rng.standard_normal((60, 4)) * [1, 1e-3, 1e4, 1]
    Y = X[:, :1] + rng.standard_normal((60, 3)) * [1, 1e-7, 0.1]
    X[:, 3] += offset
    model = fl.RidgeCV([1e-12, 1], cv=3, scoring="neg_mean_squared_error", alpha_per_target=True)
    arguments = X, Y, rng.random(60)
    expected = model.set_params(fit_intercept=fit_intercept).fit(*arguments).best_score_
    monkeypatch.setattr(folds, "_MIN_BLAS_OPERATIONS", 0)
    np.testing.assert_allclose(model.fit(*arguments).best_score_, expected, rtol=1e-11)


def test_many_targets_match_numpy_on_any_number_of_threads(rng):
    X, Y = rng.standard_normal((100, 30)), rng.standard_normal((100, 1100))
    serial, parallel = (fl.LinearRegression(n_jobs=n_jobs).fit(X, Y) for n_jobs in (1, 3))
    expected = np.linalg.lstsq(X - X.mean(axis=0), Y)[0].T
    np.testing.assert_allclose(serial.coef_, expected, atol=1e-12)
    np.testing.assert_array_equal(parallel.coef_, serial.coef_)
    np.testing.assert_array_equal(parallel.predict(X), serial.predict(X))


def test_selecting_a_target_does_not_copy_the_others(rng):
    sums = fl.Moments.from_data(rng.random((20, 10)), rng.random((20, 2000))).sums
    tracemalloc.start()
    single = sums.with_target(7)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(single.products[:, :, -1], sums.products[:, :, 17])
    assert peak_bytes < sums.packed.nbytes / 10
