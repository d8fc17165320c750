import dataclasses
import math
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastlin as fl
from fastlin.inputs import Dataset
from fastlin.kernels.moments.products import Terms
from fastlin.moments import passes
from fastlin.solvers.gram.least_squares import solve_from_sums
from tests import exact


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("is_exact", "tolerance"), [(False, 1e-15), (True, 4e-28)])
@pytest.mark.parametrize(
    ("n", "p", "k"), [(1, 1, 1), (7, 2, 1), (129, 3, 1), (300, 5, 9), (140, 18, 2)]
)
def test_kernels_match_rational_arithmetic(rng, n, p, k, is_exact, tolerance, weighted):
    X, y = rng.standard_t(2, (n, p)), rng.standard_normal((n, k))
    weights = rng.lognormal(0, 9, n) if weighted else None
    terms = Terms(weighted, is_exact, np.zeros(p + k + 1))
    raw = passes.sum_dense(Dataset.from_arguments(X, y, weights), terms, 1)
    expected = exact.moments(X, np.column_stack([y, np.ones(n)]), weights, centre=False)[2]
    norms = np.sqrt(expected.diagonal().astype(float))
    actual = exact.rational(raw.sums).sum(axis=0)
    for i in range(p):
        errors = abs(actual[i, i:-1] - expected[i, i:-1])
        assert (errors <= tolerance * norms[i] * norms[i:-1]).all()
    assert (abs(actual[p] - expected[-1]) <= tolerance * norms * norms[-1]).all()
    assert (abs(actual[p + 1] - expected.diagonal()) <= tolerance * norms**2)[p:-1].all()


@pytest.mark.parametrize("shape", [(20_000, 6, 30), (700, 150, 1), (1200, 800, 2), (300, 2, 1300)])
def test_values_match_numpy(rng, shape):
    n, p, k = shape
    Z, weights = rng.standard_normal((n, p + k)) + 3, rng.random(n)
    moments = fl.Moments.from_data(Z[:, :p], Z[:, p:], weights)
    products = np.cov(Z.T, aweights=weights, ddof=0) * weights.sum()
    assert (moments.n_samples, moments.n_features, moments.n_targets) == shape
    assert moments.weight_sum == pytest.approx(weights.sum(), rel=1e-14)
    np.testing.assert_allclose(moments.means, np.average(Z, 0, weights), rtol=1e-13)
    np.testing.assert_allclose(moments.cross_products, products[:p], rtol=0, atol=1e-14 * n)
    np.testing.assert_allclose(moments.sums_of_squares, products.diagonal(), rtol=1e-13)


@given(
    seed=st.integers(0, 999),
    n=st.sampled_from([8, 200, 60_000]),
    n_parts=st.integers(2, 8),
    unit=st.sampled_from([1, 1e-150, 1e140]),
    separation=st.sampled_from([1, 1e-7]),
)
def test_merged_moments_equal_those_of_the_full_dataset(seed, n, n_parts, unit, separation):
    rng = np.random.default_rng(seed)
    X, y, weights = rng.standard_normal((n, 3)), rng.standard_normal(n), rng.lognormal(size=n)
    X = np.column_stack([1.7e9 + np.sort(X[:, 0]), X[:, 1] * unit, X[:, 1] + separation * X[:, 2]])
    X[: n // 2, 1:] = 0
    splits = np.sort(rng.choice(np.arange(1, n), n_parts - 1, replace=False))
    merged = sum(map(fl.Moments.from_data, *(np.split(a, splits) for a in (X, y, weights))))
    full = fl.Moments.from_data(X, y, weights)
    norms = np.sqrt(full.sums_of_squares)
    assert merged.n_samples == n
    assert merged.weight_sum == pytest.approx(full.weight_sum, rel=1e-14)
    errors = abs(merged.cross_products - full.cross_products)
    assert (errors / norms / norms[:3, None] < 1e-14).all()
    coef, expected = (solve_from_sums(m.sums).coef * norms[:3] for m in (merged, full))
    tolerance = 1e-10 * max(abs(expected).max(), norms[3])
    np.testing.assert_allclose(coef, expected, rtol=0, atol=tolerance)


def test_merge_retains_the_coarser_rounding(problem):
    X, y = problem
    X[:, 1] = X[:, 0] + 273.15
    merged = fl.Moments.from_data(X, y) + fl.Moments.from_data(X.astype("f4"), y)
    assert solve_from_sums(merged.sums).rank == 1


def test_rows_of_zero_weight_are_not_counted():
    assert fl.Moments.from_data([[1], [2], [3]], [1, 2, 4], [1, 0, 2]).n_samples == 2


def test_is_immutable_and_pickles(problem):
    moments = fl.Moments.from_data(*problem)
    before = moments.means
    moments.means[:] = 0
    _ = moments + moments
    with pytest.raises(dataclasses.FrozenInstanceError):
        moments.feature_names = ("a", "b")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(moments)).means, before)


def test_merging_different_columns_raises(problem):
    X, y = problem
    frame = pd.DataFrame(X, columns=["a", "b"])
    with pytest.raises(ValueError, match="unseen at fit time:\n- c"):
        fl.Moments.from_data(frame, y) + fl.Moments.from_data(frame.set_axis([*"ac"], axis=1), y)
    with pytest.raises(ValueError, match="X has 1 features"):
        fl.Moments.from_data(X, y) + fl.Moments.from_data(X[:, :1], X)


@pytest.mark.parametrize("n", [5, 1001, 700_000])
def test_log_weights_is_the_sum_over_positive_weights(rng, n):
    weights = rng.lognormal(0, 30, n)
    weights[:3] = 0, 5e-324, 3e-310
    expected = math.fsum(np.log(weights[1:]))
    X = rng.random((n, 1))
    assert fl.Moments.from_data(X, X, weights).sums.log_weights == pytest.approx(expected, 1e-13)
    assert fl.Moments.from_data(X, X, weights > 1).sums.log_weights == 0
