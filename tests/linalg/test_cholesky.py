"""Cholesky factors and their inverses."""

import numpy as np
import pytest

import fastlin as fl
from fastlin.linalg.cholesky import factor_cholesky, invert_cholesky_factor
from fastlin.parallel import threads

SIZES = [1, 3, 8, 23, 25, 67, 96, 97, 191, 203]


@pytest.mark.parametrize("size", SIZES)
def test_factor_of_an_integer_matrix_is_exact(rng, size):
    strictly_lower = np.tril(rng.integers(-9, 9, (size, size)), -1)
    lower = strictly_lower + np.diag(2.0 ** rng.integers(9, size=size))
    with threads.ThreadLimit(3):
        factor = factor_cholesky(lower @ lower.T + 5 * np.eye(size), margin=5)
    np.testing.assert_array_equal(np.tril(factor), lower)


@pytest.mark.parametrize("size", SIZES)
def test_inverse_matches_lapack_for_any_thread_count(rng, size):
    X = rng.standard_normal((2 * size + 5, size))
    expected, inverse = np.linalg.inv(np.linalg.cholesky(X.T @ X)), invert_cholesky_factor(X.T @ X)
    np.testing.assert_allclose(inverse, expected, rtol=0, atol=1e-13)
    assert not np.triu(inverse, 1).any()
    with threads.ThreadLimit(3):
        np.testing.assert_array_equal(invert_cholesky_factor(X.T @ X), inverse)


@pytest.mark.parametrize("pivot", [0, -1, np.nan])
@pytest.mark.parametrize("index", [0, 7, 95, 96, 202])
def test_a_matrix_that_is_not_definite_has_no_factor(index, pivot):
    matrix = np.eye(203)
    matrix[index, index] = pivot
    with threads.ThreadLimit(2):
        assert invert_cholesky_factor(matrix) is None
        assert factor_cholesky(matrix) is None


def test_a_solve_with_one_job_starts_no_thread_and_matches_two_jobs(rng, monkeypatch):
    X, y, started = rng.standard_normal((700, 590)), rng.standard_normal(700), []
    moments, start = fl.Moments.from_data(X, y), threads.start
    monkeypatch.setattr(threads, "start", lambda job: started.append(job) or start(job))
    serial = fl.LinearRegression(n_jobs=1).fit_moments(moments)
    assert not started
    parallel = fl.LinearRegression(n_jobs=2).fit_moments(moments)
    np.testing.assert_array_equal(serial.coef_, parallel.coef_)
    expected = np.linalg.lstsq(X - X.mean(axis=0), y - y.mean())[0]
    np.testing.assert_allclose(serial.coef_, expected, rtol=0, atol=1e-11)
