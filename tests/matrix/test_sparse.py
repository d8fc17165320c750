import numpy as np
import pytest
import scipy.sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import OneHotEncoder, normalize

import fastlin as fl
from fastlin.inputs import Dataset
from fastlin.kernels.moments.products import Terms
from fastlin.moments import passes
from fastlin.solvers.dispatch import Method
from tests import exact


def make_one_hot(rng, n_rows, n_levels):
    return OneHotEncoder().fit_transform(rng.integers(n_levels, size=(n_rows, 2)))


@pytest.mark.parametrize("kind", ["csr_matrix", "csr_array", "csc_array", "coo_array", "lil_array"])
@pytest.mark.parametrize("density", [0.02, 0.9])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_sparse_fit_equals_dense_fit(rng, kind, density, fit_intercept):
    X = rng.standard_normal((9000, 60)) * (rng.random((9000, 60)) < density)
    y, weights = rng.standard_normal((9000, 2)), rng.integers(3, size=9000) * rng.random(9000)
    sparse = getattr(scipy.sparse, kind)(X)
    model = fl.LinearRegression(fit_intercept=fit_intercept).fit(sparse, y, weights)
    dense = fl.LinearRegression(fit_intercept=fit_intercept).fit(X, y, weights)
    np.testing.assert_allclose(model.coef_, dense.coef_, rtol=0, atol=1e-14)
    np.testing.assert_allclose(model.predict(sparse), dense.predict(X), rtol=0, atol=1e-13)


@pytest.mark.parametrize("has_zero", [False, True])
@pytest.mark.parametrize("unit", [1, 2.0**600])
def test_one_hot_with_timestamps_is_exact(rng, has_zero, unit):
    times = (1.7e15 + 1000 * rng.random((200, 1))) * unit
    times[17] *= not has_zero
    X = scipy.sparse.hstack([make_one_hot(rng, 200, 4), times, scipy.sparse.csr_array((200, 40))])
    y = rng.standard_normal(200)
    model = fl.LinearRegression().fit(X, y)
    assert model.rank_ == 7
    model.coef_ = model.coef_[:9]
    exact.assert_fit(model, X.toarray()[:, :9], y, digits=13)


def test_repeated_and_unsorted_entries_are_summed_in_a_copy():
    X = scipy.sparse.csr_array(([1.0, 2, 3, 4, 5], [1, 0, 1, 0, 1], [0, 3, 4, 5]), shape=(3, 2))
    model = fl.LinearRegression().fit(X, [1, 5, 2])
    assert list(X.indices) == [1, 0, 1, 0, 1]
    exact.assert_fit(model, [[2, 4], [4, 0], [0, 5]], [1, 5, 2])


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("weighted", [True, False])
def test_iterative_finds_the_minimum_norm_solution(rng, force_method, fit_intercept, weighted):
    levels = (300 * rng.random((4000, 3)) ** [1, 3, 9]).astype(int)
    X, y = OneHotEncoder().fit_transform(levels), rng.standard_normal((4000, 2))
    weights = rng.uniform(1, 3, 4000) if weighted else None
    direct = fl.LinearRegression(fit_intercept=fit_intercept).fit(X, y, weights)
    force_method(Method.ITERATIVE)
    model = fl.LinearRegression(fit_intercept=fit_intercept, tol=0.1).fit(X, y, weights)
    assert not hasattr(model, "rank_")
    np.testing.assert_array_equal(model.dependent_features_, direct.dependent_features_)
    np.testing.assert_allclose(model.coef_, direct.coef_, rtol=0, atol=1e-7)
    np.testing.assert_allclose(model.intercept_, direct.intercept_, rtol=0, atol=1e-7)


@pytest.mark.parametrize("unit", [1e-200, 1e-9, 1, 1e9, 1e200])
def test_iterative_matches_gram_with_a_rescaled_column(rng, force_method, unit):
    times = 1.7e9 + 1e7 * rng.random((4000, 1))
    X = scipy.sparse.hstack([make_one_hot(rng, 4000, 300), times * unit, np.full((4000, 1), 0.3)])
    y = rng.standard_normal(4000) + 1e-7 * times[:, 0]
    direct = fl.LinearRegression().fit(X, y)
    force_method(Method.ITERATIVE)
    np.testing.assert_allclose(fl.LinearRegression().fit(X, y).coef_, direct.coef_, rtol=1e-6)


@pytest.mark.parametrize("model", [fl.LinearRegression(), fl.Ridge()], ids=repr)
def test_iterative_matches_gram_with_start_and_end_times(rng, force_method, events, model):
    X, y = np.tile(events[0], (10, 1)), np.tile(events[1], 10)
    X = scipy.sparse.hstack([make_one_hot(rng, 4000, 300), X])
    direct = model.fit(X, y).coef_
    force_method(Method.ITERATIVE)
    np.testing.assert_allclose(model.fit(X, y).coef_, direct, rtol=0, atol=1e-7)


def test_iterative_converges_on_a_weakly_connected_panel(rng):
    """Each worker links two neighbouring firms, so information crosses one firm in a step."""
    worker = np.arange(1500).repeat(4)
    X = OneHotEncoder().fit_transform(np.c_[worker, worker + np.arange(6000) % 2])
    y = rng.standard_normal(6000)
    group_means = y.reshape(-1, 2, 2).mean(axis=1, keepdims=True).repeat(2, axis=1).ravel()
    np.testing.assert_allclose(fl.LinearRegression().fit(X, y).predict(X), group_means, atol=1e-7)


@pytest.mark.parametrize("model", [fl.LinearRegression(), fl.Ridge()], ids=repr)
@pytest.mark.parametrize("unit", [1, 1000, 1e-9])
def test_iterative_matches_gram_with_sparse_timestamps(rng, force_method, model, unit):
    has_event, length = rng.random((4000, 1)) < 0.2, rng.uniform(1, 60, (4000, 1))
    start = 1.7e9 + 3e7 * rng.random((4000, 1))
    times = np.hstack([start, start + length]) * unit
    X = scipy.sparse.hstack([make_one_hot(rng, 4000, 300), times * has_event, has_event * 1.0])
    y = 0.05 * (length * has_event)[:, 0] + rng.standard_normal(4000)
    weights = rng.lognormal(size=4000)
    direct = model.fit(X, y, weights).predict(X)
    force_method(Method.ITERATIVE)
    np.testing.assert_allclose(model.fit(X, y, weights).predict(X), direct, rtol=0, atol=1e-6)


def test_iterative_warns_if_it_does_not_converge(rng, force_method):
    """The near dependence involves more columns than can be whitened."""
    X = make_one_hot(rng, 3000, 400)
    X.data += 1e-8 * rng.random(X.nnz)
    force_method(Method.ITERATIVE)
    with pytest.warns(ConvergenceWarning, match="nearly dependent"):
        fl.LinearRegression().fit(X, rng.standard_normal(3000))


def test_iterative_matches_gram_on_float32_fractions_that_sum_to_one(rng, force_method):
    X = make_one_hot(rng, 3000, 40).multiply(rng.random((3000, 80)))
    X, y = normalize(X, "l1").astype("f4"), rng.standard_normal(3000)
    direct = fl.LinearRegression().fit(X, y)
    force_method(Method.ITERATIVE)
    assert direct.rank_ == 79
    np.testing.assert_allclose(fl.LinearRegression().fit(X, y).coef_, direct.coef_, atol=1e-6)


def test_a_million_columns_cost_only_their_non_zeros(rng):
    columns = rng.choice(10**6, 5000, replace=False)
    X = scipy.sparse.csr_array((np.ones(5000), columns, np.arange(5001)), shape=(5000, 10**6))
    y = rng.standard_normal(5000)
    np.testing.assert_allclose(fl.LinearRegression().fit(X, y).predict(X), y, atol=1e-6)


@pytest.mark.parametrize("n_targets", [1, 6])
@pytest.mark.parametrize("weighted", [False, True])
def test_bands_of_columns_give_the_exact_sums(rng, monkeypatch, n_targets, weighted):
    X = rng.integers(-99, 99, (9000, 61)) * (rng.random((9000, 61)) < 0.3)
    X[:, 40], X[5] = 7, 0
    y, weights = rng.integers(-99, 99, (9000, n_targets)), rng.integers(4, size=9000)
    data = Dataset.from_arguments(scipy.sparse.csr_array(X), y, weights if weighted else None)
    terms = Terms(weighted, True, np.zeros(62 + n_targets))
    monkeypatch.setattr(passes, "_SUMS_PER_BAND", 1)
    monkeypatch.setattr(passes, "_MIN_BAND_VALUES", 2)
    raw, Z = passes.sum_sparse(data, terms, 3), np.column_stack([X, y, np.ones(9000)])
    weights = weights if weighted else np.ones(9000)
    expected, actual = Z.T @ (Z * weights[:, None]), raw.sums.sum(axis=0)
    np.testing.assert_array_equal(actual[:61, :-1], np.triu(expected)[:61, :-1])
    np.testing.assert_array_equal(actual[61], expected[-1])
    np.testing.assert_array_equal(actual[62, 61:-1], expected.diagonal()[61:-1])
    np.testing.assert_array_equal(raw.max_deviation, np.abs(Z[weights > 0, :-1]).max(axis=0))
    assert raw.n_samples == np.count_nonzero(weights)
