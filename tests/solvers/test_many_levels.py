"""Tables with thousands of levels: the iterative methods on sparse contingency tables."""

import re

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import fastlin as fl
from fastlin.inputs import Table
from fastlin.kernels.matrix import cross_tables
from fastlin.matrix import RowMatrix
from fastlin.matrix.factors import FactorMatrix, LevelTables
from fastlin.matrix.one_hot import decode_one_hot
from fastlin.moments import strategy
from fastlin.solvers import dispatch
from fastlin.solvers.dispatch import Method
from fastlin.solvers.iterative import least_squares
from fastlin.solvers.working_set import search
from tests.problems import make_forced_selector


def draw_zipf(rng, n_levels, n_rows):
    frequencies = 1 / np.arange(1, n_levels + 1)
    return rng.permutation(n_levels)[
        rng.choice(n_levels, n_rows, p=frequencies / frequencies.sum())
    ]


def make_table(seed, n_rows=400, n_levels=60):
    """Return factors that may be nested or weakly connected, awkward numbers, y and weights."""
    rng = np.random.default_rng(seed)
    first = draw_zipf(rng, n_levels, n_rows)
    factors = {
        "nested": first // 5,
        "copy": -first,
        "chain": first // 2 + rng.integers(2, size=n_rows),
        "skewed": draw_zipf(rng, n_levels, n_rows),
        "small": rng.integers(3, size=n_rows),
        "binary": rng.random(n_rows) < 0.9,
        "constant": np.zeros(n_rows),
    }
    start = 1.7e9 + rng.integers(10**6, size=n_rows)
    numbers = {
        "unscaled": 5000 * rng.standard_normal(n_rows),
        "by_level": 16.0 * (first % 7),
        "start": start,
        "end": start + rng.integers(100, size=n_rows),
    }
    columns = {name: pd.Categorical(codes) for name, codes in factors.items()} | numbers
    columns = {name: column for name, column in columns.items() if rng.random() < 0.4}
    X = pd.DataFrame(columns | {"first": pd.Categorical(first)})
    y = rng.standard_normal((n_rows, 2)) + rng.standard_normal((n_levels, 2))[first] + 10
    weights = [None, rng.lognormal(size=n_rows), 0.1 * (rng.random(n_rows) < 0.8)][seed % 3]
    return X, y, weights


def encode_one_hot(X, drop_first=False):
    def encode(column):
        if column.dtype != "category":
            return scipy.sparse.csr_array(column.to_numpy(float)[:, None])
        identity = scipy.sparse.eye_array(len(column.cat.categories), format="csr")
        return identity[column.cat.codes.to_numpy()][:, int(drop_first) :]

    return scipy.sparse.hstack([encode(X[name]) for name in X], format="csr")


def fit_by_method(model, method, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "select_method_by_shape", make_forced_selector(method))
        return clone(model).fit(*arguments)


def assert_same_fit(actual, expected, X):
    """Compare to six digits, in standardised units."""
    dense = X.toarray() if scipy.sparse.issparse(X) else encode_one_hot(X).toarray()
    scale = dense.std(axis=0) + (dense.std(axis=0) == 0)
    tolerance = 1e-6 * max(1, np.abs(expected.coef_ * scale).max())
    assert_allclose(actual.coef_ * scale, expected.coef_ * scale, rtol=0, atol=tolerance)


@settings(max_examples=20)
@example(seed=3717, alpha=1e-5, fit_intercept=False, standardize=True, form="one-hot")
@example(seed=9, alpha=None, fit_intercept=False, standardize=False, form="first dropped")
@example(seed=84, alpha=None, fit_intercept=False, standardize=False, form="frame")
@given(
    seed=st.integers(0, 10**6),
    alpha=st.sampled_from([None, 0, 1e-12, 1e-5, 1, 1e4]),
    fit_intercept=st.booleans(),
    standardize=st.booleans(),
    form=st.sampled_from(["frame", "one-hot", "first dropped"]),
)
def test_iterative_fit_matches_direct_fit(seed, alpha, fit_intercept, standardize, form):
    X, y, weights = make_table(seed)
    X = X if form == "frame" else encode_one_hot(X, form == "first dropped")
    model = fl.LinearRegression() if alpha is None else fl.Ridge(alpha, standardize=standardize)
    model.set_params(fit_intercept=fit_intercept)
    expected = fit_by_method(model, Method.GRAM, X, y, weights)
    actual = fit_by_method(model, Method.ITERATIVE, X, y, weights)
    assert_same_fit(actual, expected, X)
    if alpha is None:
        assert_array_equal(actual.dependent_features_, expected.dependent_features_)


@pytest.mark.parametrize("noise", [1e-5, 1e-6])
@pytest.mark.parametrize("has_factors", [False, True])
def test_nearly_dependent_features_are_not_listed(noise, has_factors):
    """One column nearly repeats a level, and two others exactly repeat each other."""
    rng, levels = np.random.default_rng(0), np.arange(400) % 40
    X = pd.DataFrame({"a": pd.Categorical(levels), "b": pd.Categorical(rng.integers(30, size=400))})
    X["near"] = (levels == 3) * (1 + noise * rng.standard_normal(400))
    X["x"] = X["copy"] = (levels > 30) * rng.standard_normal(400)
    matrix = encode_one_hot(X, drop_first=True) * (1 if has_factors else 2)
    y = np.sin(levels) + X["x"].to_numpy()
    model = fit_by_method(fl.LinearRegression(), Method.ITERATIVE, matrix, y)
    assert_array_equal(model.dependent_features_, matrix.shape[1] + np.array([-2, -1]))


@pytest.mark.parametrize("seed", range(6))
def test_unpenalised_factors_get_the_minimum_norm(seed):
    X, y, weights = make_table(seed)
    X = X.assign(copy=X["first"], other=pd.Categorical(np.arange(len(X)) % 7))
    model = fl.Ridge(penalty_factor={"first": 0, "copy": 0})
    fits = [fit_by_method(model, m, X, y, weights) for m in (Method.ITERATIVE, Method.GRAM)]
    assert_same_fit(*fits, X)


@pytest.mark.parametrize("max_call_pairs", [37, 1 << 25])
@pytest.mark.parametrize("seed", range(3))
def test_product_matches_dense_covariance(seed, max_call_pairs, monkeypatch):
    monkeypatch.setattr(cross_tables, "_MAX_CALL_PAIRS", max_call_pairs)
    monkeypatch.setattr(LevelTables, "is_small", True)
    X, y, weights = make_table(seed)
    X = X.drop(columns=["start", "end"], errors="ignore").assign(wide=pd.Categorical(X.index // 2))
    rows = FactorMatrix(fl.Ridge()._build_input_options().read_dataset(X, y, weights), None)
    columns = np.column_stack([encode_one_hot(X).toarray(), y[:, 1]])
    vector = np.random.default_rng(0).standard_normal(columns.shape[1]) / (1 + columns.std(axis=0))
    expected = np.cov(columns.T, aweights=weights, bias=True) @ vector
    assert_allclose(rows.with_target(1).covariance_matvec(vector), expected, rtol=1e-9, atol=1e-12)
    subset = np.append(np.arange(0, len(vector) - 1, 3), len(vector) - 1)
    products = np.average(columns[:, subset, None] * columns[:, None, subset], 0, weights)
    actual = rows.with_target(1).compute_covariances(subset, fit_intercept=False)
    assert_allclose(actual, products, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("drop_first", [False, True])
def test_one_hot_matrix_is_decoded_into_factors(drop_first):
    X = make_table(4)[0].assign(x=np.arange(400) % 3, last=pd.Categorical(np.arange(400) % 9))
    matrix = encode_one_hot(X, drop_first)
    table = decode_one_hot(Table.from_sparse("X", matrix))
    assert table.sparse is None
    assert len(table.parts) <= X.shape[1]
    assert_array_equal(table.read(), matrix.toarray())


def test_other_sparse_matrices_are_not_decoded():
    matrix = scipy.sparse.random_array((300, 200), density=0.02, format="csr", rng=0)
    for values in matrix, matrix.ceil():
        assert decode_one_hot(table := Table.from_sparse("X", values)) is table


@pytest.fixture(scope="module")
def large_table():
    rng, n = np.random.default_rng(0), 12_000
    sizes = {"postcode": 2600, "vehicle": 300, "day": 7}
    X = pd.DataFrame({name: pd.Categorical(draw_zipf(rng, k, n)) for name, k in sizes.items()})
    X["postcode"] = pd.Categorical(np.append(np.arange(2600), X["postcode"][2600:]))
    X["income"] = 5000 * rng.standard_normal(n)
    y = rng.standard_normal(n) + np.sin(X["postcode"].cat.codes.to_numpy(float)) + X["income"] / 1e4
    return X, y.to_numpy()


@pytest.fixture
def products(monkeypatch):
    """A list with an item for each product with a `FactorMatrix`."""
    calls, multiply = [], FactorMatrix.covariance_matvec
    monkeypatch.setattr(
        FactorMatrix, "covariance_matvec", lambda *a: calls.append(None) or multiply(*a)
    )
    return calls


@pytest.mark.parametrize("model", [fl.Ridge(), fl.Ridge(1e-9), fl.LinearRegression()], ids=str)
@pytest.mark.parametrize("design", ["skewed", "one-hot", "nested", "ring"])
def test_step_count_is_small(large_table, products, design, model):
    X, y = large_table
    if design == "nested":
        X = X.assign(region=pd.Categorical(X["postcode"].cat.codes // 20))
    elif design == "ring":
        rows = X.index.to_numpy()
        X = X.assign(postcode=pd.Categorical(rows // 4), vehicle=pd.Categorical(rows % 1501))
    matrix = encode_one_hot(X)
    model = clone(model).fit(matrix if design == "one-hot" else X, y)
    assert 0 < len(products) < 250
    residuals = y - matrix @ model.coef_ - model.intercept_
    gradient = matrix.T @ residuals - getattr(model, "alpha", 0) * model.coef_
    assert np.abs(gradient / np.sqrt((matrix**2).sum(axis=0))).max() < 1e-8


@pytest.mark.parametrize(("alpha", "l1_ratio"), [(1e-5, 1), (1e-7, 1), (1e-5, 0.5)])
def test_lasso_with_most_levels_active(large_table, products, alpha, l1_ratio):
    (X, y), weights = large_table, np.random.default_rng(0).uniform(0.5, 2, 12_000)
    model = fl.ElasticNet(alpha, l1_ratio=l1_ratio).fit(X, y, weights)
    assert 0 < len(products) < 300
    gradient = encode_one_hot(X).T @ (weights * (y - model.predict(X))) / weights.sum()
    gradient = (gradient / alpha - (1 - l1_ratio) * model.coef_)[:-1] / l1_ratio
    signs = np.sign(model.coef_[:-1])
    assert_allclose(gradient[signs != 0], signs[signs != 0], atol=1e-5)
    assert np.abs(gradient).max() < 1 + 1e-5


@pytest.mark.parametrize(("alpha", "fit_intercept"), [(1e-5, True), (1e-7, True), (1e-5, False)])
def test_lasso_on_nested_factors_takes_few_steps(large_table, products, alpha, fit_intercept):
    X, y = large_table[0], large_table[1] + 100
    codes = X["postcode"].cat.codes
    X = X.assign(county=pd.Categorical(codes // 20), state=pd.Categorical(codes // 200))
    model = fl.Lasso(alpha, fit_intercept=fit_intercept).fit(X, y)
    assert 0 < len(products) < (800 if fit_intercept else 2000)
    is_level = model.coef_names_ != "income"
    gradient = (encode_one_hot(X).T @ (y - model.predict(X)))[is_level] / len(y) / alpha
    signs = np.sign(model.coef_[is_level])
    assert_allclose(gradient[signs != 0], signs[signs != 0], atol=1e-3)
    assert np.abs(gradient).max() < 1 + 1e-3


def test_alphas_for_each_target_share_the_tables(large_table, monkeypatch):
    (X, y), alphas, calls, initialise = large_table, [1.0, 5.0, 1.0], [], LevelTables.__init__
    targets = np.column_stack([y, y[::-1], y**2])
    expected = [fl.Ridge(a).fit(X, t).coef_ for a, t in zip(alphas, targets.T, strict=True)]
    monkeypatch.setattr(LevelTables, "__init__", lambda *a: calls.append(None) or initialise(*a))
    assert_allclose(fl.Ridge(alphas).fit(X, targets).coef_, expected, atol=1e-8)
    assert len(calls) == 1


@pytest.mark.parametrize("n_columns", [250, 700])
def test_ridge_on_unscaled_hashed_columns_needs_no_null_space(n_columns, monkeypatch):
    rng, n_rows = np.random.default_rng(0), 300
    indices = np.arange(10 * n_rows) // 10, draw_zipf(rng, n_columns, 10 * n_rows)
    X = scipy.sparse.csr_array((np.ones(10 * n_rows), indices), (n_rows, n_columns))
    X, y = (X * 10 ** rng.uniform(-3, 3, n_columns)).tocsr(), rng.standard_normal(n_rows)
    expected = fl.Ridge().fit(X.toarray(), y)
    monkeypatch.delattr(least_squares._Solver, "_project_on_null_space")
    assert_same_fit(fit_by_method(fl.Ridge(), Method.ITERATIVE, X, y), expected, X)


@pytest.mark.parametrize("seed", range(4))
def test_single_entry_columns_are_eliminated(seed, monkeypatch):
    rng, n_rows, n_columns, calls = np.random.default_rng(seed), 200, 500, []
    indices = np.arange(6 * n_rows) // 6, draw_zipf(rng, n_columns, 6 * n_rows)
    X = scipy.sparse.csr_array((np.ones(6 * n_rows), indices), (n_rows, n_columns))
    X, y = (X * 10 ** rng.uniform(-3, 3, n_columns)).tocsr(), rng.normal(5, size=(n_rows, 2))
    weights = rng.integers(3, size=n_rows) if seed > 1 else None
    factors = 1.0 * (np.arange(n_columns) % 50 > 0) if seed == 3 else 1.0
    model = fl.Ridge(0.5, fit_intercept=seed % 2 > 0, penalty_factor=factors * np.ones(n_columns))
    expected, with_weights = clone(model).fit(X.toarray(), y, weights), RowMatrix.with_weights
    monkeypatch.setattr(RowMatrix, "with_weights", lambda *a: calls.append(0) or with_weights(*a))
    actual = fit_by_method(model, Method.ITERATIVE, X, y, weights)
    assert calls
    assert_same_fit(actual, expected, X)
    assert_allclose(actual.intercept_, expected.intercept_, atol=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_working_set_on_tables_matches_direct_fit(seed, monkeypatch):
    X, y, weights = make_table(seed)
    options = {"fit_intercept": seed % 4 < 3, "positive": seed == 5, "standardize": seed == 6}
    model = fl.ElasticNet(0.003, l1_ratio=[1, 0.5][seed % 2], **options)
    expected = fit_by_method(model, Method.GRAM, X, y, weights)
    monkeypatch.setattr(dispatch, "MAX_SPARSE_GRAM_SIZE", 0)
    if seed > 3:
        monkeypatch.setattr(search, "_MIN_PASSES", 0)
    assert_same_fit(fit_by_method(model, Method.WORKING_SET, X, y, weights), expected, X)


def test_folds_match_separate_fits(large_table, capsys):
    (X, y), half = large_table, np.arange(6000)
    model = fl.RidgeCV([3.0], cv=2, scoring="neg_mean_squared_error").fit(X, y, progress=True)
    assert "fold 2/2" in capsys.readouterr().err
    matrix, errors = encode_one_hot(X), []
    for train, test in (half, half + 6000), (half + 6000, half):
        ridge = fl.Ridge(3.0).fit(matrix[train], y[train])
        errors.append(np.mean((y[test] - ridge.predict(matrix[test])) ** 2))
    assert_allclose(model.best_score_, -np.mean(errors), rtol=1e-8)


@pytest.mark.parametrize("seed", range(3))
def test_iterated_folds_match_merged_folds(seed, products, monkeypatch):
    X, y, weights = make_table(seed, n_rows=1200)
    X, y = X.assign(x=np.where(X.index % 9, np.sin(X.index), np.nan)), y[:, 0]

    def cross_validate():
        model = fl.RidgeCV(cv=3, missing=["drop", "impute"][seed % 2]).fit(X, y, weights)
        assert hasattr(model, "moments_")
        scores = fl.cross_val_score(fl.LinearRegression(missing="drop"), X, y, cv=2)
        return np.hstack([model.cv_curve_.mean, model.coef_, scores])

    expected = cross_validate()
    assert not products
    monkeypatch.setattr(dispatch, "_MIN_ITERATED_FOLD_FEATURES", 0)
    assert_allclose(cross_validate(), expected, rtol=1e-6, atol=1e-12)
    assert products


def test_thread_count_does_not_change_bits(large_table):
    assert_array_equal(*(fl.Ridge(n_jobs=k).fit(*large_table).coef_ for k in (1, 3)))


@pytest.mark.parametrize("model", [fl.Ridge(), fl.LinearRegression(), fl.Lasso(1e-3)], ids=str)
def test_progress_counts_steps(large_table, capsys, model):
    clone(model).fit(*large_table)
    assert not capsys.readouterr().err
    clone(model).fit(*large_table, progress=True)
    assert re.search(r"[1-9]\d* steps", capsys.readouterr().err)


@pytest.mark.parametrize("is_one_hot", [False, True])
def test_invalid_element_is_located(large_table, is_one_hot):
    X, y = large_table
    X = X.assign(income=X["income"].mask(X.index == 77, np.inf))
    with pytest.raises(ValueError, match=r"77.*(income|29\d\d)"):
        fl.Ridge().fit(encode_one_hot(X) if is_one_hot else X, y)


def test_oversized_requests_name_the_column(large_table, monkeypatch):
    X, y = large_table
    with pytest.raises(ValueError, match=r"cv=5.*'user' has the most levels: 9,000"):
        fl.RidgeCV().fit(X.assign(user=pd.Categorical(X.index % 9000)), y)
    model = fl.LinearRegression().fit(X, y)
    monkeypatch.setattr(strategy, "get_memory_bytes", lambda: 1e8)
    requests = [
        model.summary,
        lambda: model.partial_fit(X, y),
        lambda: fl.Ridge().partial_fit(X, y),
        lambda: fl.Lasso().fit_batches([(X, y)]),
        lambda: fl.RidgeCV().fit(X, y),
    ]
    for request in requests:
        with pytest.raises(ValueError, match="'postcode' has the most levels: 2,600"):
            request()
