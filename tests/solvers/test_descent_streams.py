"""Descent on sparse rows, on categories, and on streams of batches."""

import copy
import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow.dataset
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.linear_model import SGDRegressor

import fastlin as fl
from fastlin import GradientDescentRegressor as Descent
from fastlin.solvers.descent import online
from tests.solvers.test_descent import run_reference


@pytest.fixture
def disable_direct_solve(monkeypatch):
    """Make narrow streams use the online pass, as wide ones do."""
    monkeypatch.setattr("fastlin.solvers.descent.fit.MAX_DIRECT_FEATURES", 0)


def make_hashed(n, p, noise=0.5, k=10):
    """Return ones in columns whose frequencies follow Zipf's law, and a target of variance one."""
    rng = np.random.default_rng(0)
    columns = (p ** rng.random(n * k)).astype(np.int32) - 1
    rows = np.arange(n * k, dtype="i4") // k
    X = scipy.sparse.csr_array((np.ones(n * k), (rows, columns)), (n, p))
    signal = X @ rng.standard_normal(p)
    return X, (signal - signal.mean()) / signal.std() + noise * rng.standard_normal(n)


def split_batches(size, *arrays):
    return [tuple(a[i : i + size] for a in arrays) for i in range(0, len(arrays[1]), size)]


def fit_stream(model, size, *arrays):
    for batch in split_batches(size, *arrays):
        model.partial_fit(*batch)
    return model


def compute_mse(model, X, y):
    return np.mean((model.predict(X) - y) ** 2)


def compute_ridge_loss(model, X, y, alpha):
    return compute_mse(model, X, y) + alpha / len(y) * model.coef_ @ model.coef_


@given(
    shape=st.sampled_from([(5, 3), (700, 400), (2100, 30)]),
    size=st.sampled_from([None, 1, 7, 300]),
    momentum=st.sampled_from([0, 0.8]),
    alpha=st.sampled_from([0, 9.0, 3e4]),
    fit_intercept=st.booleans(),
    is_weighted=st.booleans(),
    dtype=st.sampled_from(["f8", "f4", "i2"]),
)
def test_sparse_fixed_rate_matches_reference(
    shape, size, momentum, alpha, fit_intercept, is_weighted, dtype
):
    X, y = make_hashed(*shape, k=3)
    alpha = alpha * len(y) / 700
    weights = (np.arange(len(y)) + 1) % 3 * 7.0 if is_weighted else None
    options = {"momentum": momentum, "alpha": alpha, "fit_intercept": fit_intercept}
    model = Descent(2e-3, max_iter=2, batch_size=size, tol=None, shuffle=False, **options)
    expected, losses = run_reference(X.toarray(), y, weights, 2e-3, 2, size, **options)
    model.fit(X.astype(dtype), y, weights)
    assert_allclose(np.append(model.coef_, model.intercept_), expected, rtol=0, atol=1e-12)
    assert_allclose(model.loss_curve_, losses, rtol=1e-10)


@pytest.mark.parametrize("rate", ["auto", 1e-3])
@pytest.mark.parametrize("shape", [(61, 70), (4500, 9), (333, 3000)])
def test_sparse_and_dense_rows_are_shuffled_alike(shape, rate):
    X, y = make_hashed(*shape)
    model = Descent(rate, batch_size=5, max_iter=1, tol=None, momentum=0.5, random_state=3)
    assert_allclose(clone(model).fit(X, y).coef_, model.fit(X.toarray(), y).coef_, atol=1e-12)


def test_wide_stream_fits_with_bounded_pickle_size_per_column():
    X, y = make_hashed(3000, 1 << 18)
    for model in Descent(alpha=1), Descent(0.01, batch_size=1, momentum=0.5, alpha=1):
        assert len(pickle.dumps(fit_stream(model, 1000, X, y))) < 32 * X.shape[1]
        assert model.score(X, y) > 0.2


def make_streams():
    rng = np.random.default_rng(0)
    X, y = make_hashed(10_000, 1 << 14)
    ones = 1.0 * (rng.random((6000, 1025)) < 0.02)
    normal = rng.standard_normal((5000, 1100))
    target = normal[:, :5].sum(axis=1) + normal[:, 5:].sum(axis=1) / 30 + rng.standard_normal(5000)
    drift = np.linspace(0.3, 3, 10_000)[:, None]
    real = scipy.sparse.csr_array((rng.standard_normal(X.nnz), X.indices, X.indptr), X.shape)
    uniform = scipy.sparse.csr_array(normal[:, :500] * (rng.random((5000, 500)) < 0.03))
    offset = scipy.sparse.csr_array((10 + normal[:, :30]) * (rng.random((5000, 30)) < 0.6))
    return {
        "sorted real values": (uniform, uniform @ normal[0, :500] + normal[:, -1]),
        "offsets with many zeros": (offset, 50 + offset @ normal[0, :30] + normal[:, -1]),
        "hashed": (X, y),
        "noisy": make_hashed(10_000, 1 << 14, noise=2),
        "real values": (real, real @ rng.standard_normal(1 << 14) + y),
        "drifting": (X.multiply(drift).tocsr(), y * drift[:, 0]),
        "no noise": (ones, ones @ rng.standard_normal(1025)),
        "sorted": (normal, target),
        "as many rows as columns": (normal[:250, :200], target[:250]),
    }


@pytest.mark.parametrize(("name", "problem"), make_streams().items(), ids=make_streams())
@pytest.mark.usefixtures("disable_direct_solve")
def test_one_pass_predicts_as_well_as_the_best_rate_of_a_grid(name, problem):
    (X, y), n = problem, len(problem[1]) * 4 // 5
    order = np.argsort(y[:n]) if "sorted" in name else np.arange(n)
    train, test, mean_square = (X[order], y[order]), (X[n:], y[n:]), (X**2).sum() / len(y)
    baselines = [
        SGDRegressor(penalty=None, learning_rate=schedule, eta0=rate / mean_square, shuffle=False)
        for schedule, rates in [("constant", [0.01, 0.03, 0.1, 0.3, 1]), ("invscaling", [0.3, 1])]
        for rate in rates
    ]
    best = min(compute_mse(baseline.partial_fit(*train), *test) for baseline in baselines)
    assert compute_mse(fit_stream(Descent(), 500, *train), *test) <= best


@pytest.mark.parametrize("key", ["y", "-y", "group"])
def test_sorted_rows_score_nearly_as_well_as_shuffled_rows(rng, key):
    (X, y), group = make_hashed(10_000, 2000), rng.integers(20, size=10_000)
    X, y = scipy.sparse.hstack([np.eye(20)[group], X], "csr"), 100 + y + np.sin(group)
    order = np.argsort({"y": y, "-y": -y, "group": group}[key][:8000], kind="stable")
    shuffled = Descent().partial_fit(X[:8000], y[:8000]).score(X[8000:], y[8000:])
    model = fit_stream(Descent(), 1000, X[order], y[order])
    assert model.score(X[8000:], y[8000:]) > shuffled - 0.12 > 0.5


@pytest.mark.usefixtures("disable_direct_solve")
def test_sorted_rows_do_not_inflate_features_that_the_last_rows_lack(rng):
    hour = rng.integers(24, size=6000)
    X = scipy.sparse.csr_array(np.column_stack([np.eye(24)[hour], rng.random((6000, 3))]))
    y = np.where(hour < 6, 0.1, 1) * rng.exponential(size=6000)
    model = Descent().partial_fit(X[np.argsort(y)], np.sort(y))
    assert model.score(X, y) > 0


@pytest.mark.parametrize("alpha", [0, 3])
@pytest.mark.usefixtures("disable_direct_solve")
def test_each_step_starts_from_the_residual_of_the_written_coefficients(rng, monkeypatch, alpha):
    """The steps centre the features lazily, and must agree with an explicit product."""
    X, y = make_hashed(120, 60)
    timestamps = 1e9 + np.arange(120)[:, None] % 2
    X = scipy.sparse.hstack([X.sign(), timestamps, np.c_[9.0 * (y < 2)]], "csr")
    model = Descent(alpha=alpha).partial_fit(X[:20], y[:20])
    for i in range(20, 120):
        squares = []
        for k in range(4):
            monkeypatch.setattr(online, "_solve_model_weights", lambda _, k=k: np.eye(4)[k])
            model._checkpoint.learners[0].write_model(written := np.zeros(64))
            squares.append((X[[i]] @ written[:62] + written[-1] - y[i])[0] ** 2)
        model.set_params(alpha=alpha * (1 + i // 50))
        loss = model.partial_fit(X[[i]], y[[i]], [1 + i % 3]).loss_curve_[-1]
        assert np.isclose(squares, loss, atol=1e-5).any()


@pytest.mark.parametrize("is_online", [False, True])
def test_increasing_weights_track_concept_drift(rng, request, is_online):
    if is_online:
        request.getfixturevalue("disable_direct_solve")
    X, time = rng.standard_normal((4000, 5)), np.arange(4000)
    y = X.sum(axis=1) * np.where(time < 2000, -1, 1) + 9 * (time >= 2000) + rng.normal(0, 0.1, 4000)
    model = fit_stream(Descent(), 100, X, y, 2 ** (time / 200))
    assert_allclose(np.append(model.coef_, model.intercept_), [1] * 5 + [9], atol=0.05)


def test_batch_size_adds_no_epoch_when_moments_are_used(rng):
    X, y = rng.standard_normal((200, 5)), rng.standard_normal(200)
    assert Descent(batch_size=1).fit(X, y).loss_curve_ == Descent().fit(X, y).loss_curve_


def test_score_is_robust_to_units_and_offsets(rng):
    X, y = make_hashed(8000, 3000)
    time = rng.random((8000, 1))
    X, y = scipy.sparse.hstack([X, 1 + time, 0 * time + 0.1], "csr"), y + 3 * time[:, 0]
    scaled = X.multiply(10 ** rng.uniform(-6, 6, 3002)).tocsr()
    scaled = scipy.sparse.hstack([scaled[:, :3000], 1.7e9 + 3600 * time, scaled[:, 3001:]], "csr")
    train, test = np.arange(8000) % 5 > 0, np.arange(8000) % 5 == 0
    unscaled_score = Descent().partial_fit(X[train], y[train]).score(X[test], y[test])
    model = Descent().partial_fit(scaled[train], 1e9 * y[train] + 1e14)
    assert model.score(scaled[test], 1e9 * y[test] + 1e14) > unscaled_score - 0.06 > 0.6
    assert model.coef_[-1] == 0


@pytest.mark.parametrize("alpha", [0, 20])
def test_result_is_independent_of_batch_boundaries(rng, alpha):
    (X, y), weights = make_hashed(300, 2000), rng.integers(0, 4, 300)
    single_call = Descent(alpha=alpha).partial_fit(X, y, weights)
    by_row = Descent(alpha=alpha)
    for k, row in enumerate(split_batches(1, X, y, weights)):
        by_row.partial_fit(*row)
        if k % 100 == 50:
            by_row = pickle.loads(pickle.dumps(by_row))
    assert_allclose(by_row.predict(X), single_call.predict(X), atol=1e-12)
    batched = Descent(alpha=alpha).fit_batches(split_batches(7, X.toarray(), y, weights))
    assert_allclose(batched.coef_, single_call.coef_, atol=1e-12)
    assert by_row.n_samples_ == batched.n_samples_ == np.count_nonzero(weights)


@pytest.mark.usefixtures("disable_direct_solve")
def test_weights_act_as_row_frequencies(rng):
    X = scipy.sparse.csr_array(rng.standard_normal((4000, 2)))
    is_heavy = np.arange(4000) % 2
    y, weights = X @ [1, 1] * is_heavy, 1e-9 * (1 + 8 * is_heavy)
    assert_allclose(Descent().partial_fit(X, y, weights).coef_, 0.9, atol=0.04)
    model = fit_stream(Descent(2e-3), 1, X[:1500].toarray(), y[:1500], weights)
    assert_allclose(model.coef_, 0.9, atol=0.06)


@pytest.mark.parametrize("rate", ["auto", 0.02])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("size", [10, 100])
@pytest.mark.usefixtures("disable_direct_solve")
def test_alpha_is_that_of_ridge_on_all_rows(rng, size, form, rate):
    X = rng.standard_normal((2000, 2))
    y = X @ [2, -1] + 0.1 * rng.standard_normal(2000)
    model = fit_stream(Descent(rate, batch_size=10, alpha=500, shuffle=False), size, form(X), y)
    assert_allclose(model.coef_, fl.Ridge(500).fit(X, y).coef_, atol=0.1)


@pytest.mark.parametrize("batch_size", [None, 1])
@pytest.mark.parametrize("shape", [(3000, 5000), (3000, 1500), (3000, 200)])
def test_a_sparse_fit_ends_at_the_optimum(shape, batch_size):
    X, y = make_hashed(*shape)
    model = Descent(alpha=2, batch_size=batch_size, random_state=0).fit(X, y)
    assert compute_ridge_loss(model, X, y, 2) == pytest.approx(model.loss_curve_[-1])
    assert model.loss_curve_[-1] < 1.00001 * compute_ridge_loss(fl.Ridge(2).fit(X, y), X, y, 2)


@pytest.mark.parametrize("form", ["sparse", "narrow", "wide"])
def test_partial_fit_after_fit_stays_near_optimum_of_all_rows(form):
    X, y = make_hashed(3020, {"sparse": 3000, "narrow": 50, "wide": 1100}[form])
    X, y[3000:] = X if form == "sparse" else X.toarray(), -y[3000:]
    model = fit_stream(Descent(alpha=5).fit(X[:3000], y[:3000]), 1, X[3000:], y[3000:])
    min_loss = compute_ridge_loss(fl.Ridge(5).fit(X, y), X, y, 5)
    assert compute_ridge_loss(model, X, y, 5) < 1.02 * min_loss
    assert model.n_samples_ == 3020


def test_small_auto_rate_batch_preserves_fixed_rate_fit():
    X, y = make_hashed(1005, 40, noise=0.1)
    model = Descent(0.02, batch_size=10, max_iter=30, tol=None, random_state=0).fit(X, y)
    before = model.score(X, y)
    model.set_params(learning_rate="auto").partial_fit(X[:5], y[:5])
    assert model.score(X, y) > before - 0.01


@pytest.mark.parametrize(("rate", "alpha"), [("auto", 5), ("auto", 500), (0.02, 100)])
@pytest.mark.usefixtures("disable_direct_solve")
def test_epochs_lead_to_the_ridge_solution(rate, alpha):
    X, y = make_hashed(2000, 1000)
    batches = split_batches(100, X, y)
    model = Descent(rate, alpha=alpha).fit_batches(lambda: iter(batches), epochs=30)
    min_loss = compute_ridge_loss(fl.Ridge(alpha).fit(X, y), X, y, alpha)
    assert compute_ridge_loss(model, X, y, alpha) < 1.02 * min_loss
    assert (model.n_iter_, len(model.loss_curve_), model.n_samples_) == (30, 30, 2000)


def test_fit_batches_epochs_match_reference():
    X, y = make_hashed(600, 50)
    model = Descent(0.01, momentum=0.5).fit_batches(split_batches(100, X, y), epochs=3)
    assert_allclose(model.coef_, run_reference(X.toarray(), y, None, 0.01, 3, 100, 0.5)[0][:-1])
    with pytest.raises(ValueError, match="read again"):
        model.fit_batches(iter(split_batches(100, X, y)), epochs=2)


@pytest.mark.parametrize("rate", ["auto", 0.01])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e200])
def test_invalid_batch_leaves_model_unchanged(rate, value):
    X, y = make_hashed(200, 5000)
    model = Descent(rate, batch_size=1, shuffle=False).partial_fit(X, y)
    expected, invalid = copy.copy(model), X.copy()
    invalid.data[-1] = value
    with pytest.raises(ValueError, match=r"row 199|float64|diverged"):
        model.partial_fit(invalid, y)
    with pytest.raises(ValueError, match=r"row 199|float64|diverged"):
        model.fit(invalid, y)
    model.partial_fit(X[:0], y[:0]).partial_fit(X, y, np.zeros(200))
    assert_array_equal(model.partial_fit(X, y).coef_, expected.partial_fit(X, y).coef_)


def test_coef_is_a_snapshot_and_can_be_assigned():
    X, y = make_hashed(400, 2000)
    model = Descent().partial_fit(X, y)
    first, snapshot = model.coef_, model.coef_.copy()
    assert (model.partial_fit(X, y).coef_ != snapshot).any()
    assert_array_equal(first, snapshot)
    model.partial_fit(X, y).coef_ = np.full(2000, 7.0)
    assert model.partial_fit(X[:1], y[:1]).coef_[-1] == pytest.approx(7)


def test_divergence_error_has_loss_curve(rng):
    X, y = rng.standard_normal((50, 2)), rng.standard_normal(50)
    expected = run_reference(X, y, None, 2, 30)[1]
    for fit_model in (
        lambda model: model.fit(X, y),
        lambda model: model.fit_batches([(X, y)], epochs=30),
        lambda model: fit_stream(model, 50, np.tile(X, (30, 1)), np.tile(y, 30)),
    ):
        with pytest.raises(ValueError, match="diverged") as raised:
            fit_model(Descent(2))
        losses = pickle.loads(pickle.dumps(raised.value)).loss_curve_
        assert len(losses) > 2
        assert_allclose(losses, expected[: len(losses)])


@pytest.fixture
def table(rng):
    """Return rows whose levels appear late and out of order, their encoding, and a target."""
    shop = [f"s{k}" for k in 30 - rng.integers(1 + np.arange(600) // 20)]
    X = pd.DataFrame({"shop": shop, "price": rng.random(600), "day": rng.integers(3, size=600)})
    encoded = np.hstack([pd.get_dummies(X["shop"]), X[["price"]], pd.get_dummies(X["day"])])
    encoded = scipy.sparse.csr_array(encoded.astype(float))
    return X, encoded, encoded @ rng.standard_normal(encoded.shape[1]) + rng.random(600)


@pytest.mark.parametrize(
    "options",
    [
        {"alpha": 1},
        {"batch_size": 1},
        {"learning_rate": 0.05, "alpha": 3},
        {"learning_rate": 0.02, "batch_size": 7, "momentum": 0.5, "alpha": 3},
    ],
    ids=str,
)
@pytest.mark.parametrize("entry", ["fit", "partial_fit", "fit_batches", "warm_start"])
def test_categories_match_one_hot_encoding(table, entry, options):
    X, encoded, y = table
    model = Descent(max_iter=3, tol=None, random_state=0, warm_start=True, **options)

    def fit_model(model, X):
        if entry == "warm_start":
            model.fit(X[:100], y[:100])
        if entry == "fit_batches":
            return model.fit_batches(split_batches(100, X, y), epochs=2)
        return fit_stream(model, 100, X, y) if entry == "partial_fit" else model.fit(X, y)

    expected = fit_model(clone(model), encoded)
    model.set_params(categorical_features=["shop", "day"])
    model = pickle.loads(pickle.dumps(fit_model(model, X)))
    assert_allclose(model.coef_, expected.coef_, atol=1e-9)
    assert_allclose(model.predict(X), expected.predict(encoded), atol=1e-9)
    assert model.coef_names_[-4:].tolist() == ["price", "day_0", "day_1", "day_2"]
    assert (model.n_features_in_, model.n_samples_) == (3, 600)


def test_unknown_levels_and_changed_dtypes_raise(table):
    X, _, y = table
    X = X.astype({"shop": "category", "day": "category"})
    model, new = Descent().fit_batches(X.assign(y=y), target="y"), X[:1].assign(shop="new")
    with pytest.raises(ValueError, match="'new'"):
        model.predict(new)
    assert np.isfinite(model.set_params(handle_unknown="ignore").predict(new)).all()
    with pytest.raises(ValueError, match="'day' of X holds numbers, but held"):
        model.partial_fit(X.astype({"day": int}), y)


@pytest.mark.parametrize("rate", ["auto", 0.05])
@pytest.mark.parametrize("batch_size", [None, 7])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("columns", [["price", "day"], ["shop", "price"]], ids=str)
def test_missing_drop_matches_fit_on_complete_rows(table, columns, method, batch_size, rate):
    X, y = table[0].astype({"shop": "category"})[columns], table[2]
    X.loc[::9, "price"], y[::11] = np.nan, np.nan
    is_complete = (X["price"] + y).notna()
    model = Descent(rate, batch_size=batch_size, max_iter=3, tol=None, random_state=0)
    expected = getattr(clone(model), method)(X[is_complete], y[is_complete])
    getattr(model.set_params(missing="drop"), method)(X, y)
    assert_allclose(model.coef_, expected.coef_, atol=1e-9)
    assert model.n_samples_ == is_complete.sum()


@pytest.mark.parametrize("kind", ["values jump", "heavy tails", "offsets with a few zeros"])
@pytest.mark.usefixtures("disable_direct_solve")
def test_coefficients_recover_from_outlying_values(rng, kind):
    X = rng.standard_cauchy((4000, 30)) if kind == "heavy tails" else rng.normal(size=(4000, 30))
    if kind == "values jump":
        X[:2000] *= 1e-5
    if kind == "offsets with a few zeros":
        X = (X + 100) * (rng.random(X.shape) > 0.002)
    coef = rng.standard_normal(30)
    model = Descent().partial_fit(scipy.sparse.csr_array(X), X @ coef + rng.standard_normal(4000))
    assert_allclose(model.coef_, coef, atol=0.15)


@pytest.mark.parametrize("offset", [1e4, 1.7e9])
def test_a_late_zero_in_a_large_offset_column_does_not_ruin_the_fit(rng, offset):
    X, y = make_hashed(6000, 2000, noise=0.1)
    timestamps = (offset + rng.standard_normal((6000, 1))) * (np.arange(6000)[:, None] != 3000)
    expected = Descent().partial_fit(X, y).score(X, y)
    X = scipy.sparse.hstack([X, timestamps], "csr")
    assert Descent().partial_fit(X, y).score(X, y) > expected - 0.01 > 0.9


@pytest.mark.parametrize("kind", ["values", "new feature", "weights"])
@pytest.mark.usefixtures("disable_direct_solve")
def test_running_sums_stay_accurate_after_extreme_scale_changes(kind):
    X, y = make_hashed(6000, 500, noise=0.1)
    is_late, weights = np.arange(6000)[:, None] >= 1000, None
    if kind == "values":
        X = X.multiply(np.where(is_late, 1, 1e-20)).tocsr()
    elif kind == "new feature":
        X = scipy.sparse.hstack([X, 1e30 * is_late * (y[:, None] > 1)], "csr")
    else:
        weights = 2 ** (np.minimum(np.arange(6000), 1500) / 5)
    assert Descent().partial_fit(X, y, weights).score(X[1000:], y[1000:]) > 0.8


def test_multiple_targets_are_fitted_independently():
    X, y = make_hashed(500, 2000)
    for model in Descent(alpha=1), Descent(0.01, batch_size=1, shuffle=False):
        both = fit_stream(clone(model), 100, X, np.column_stack([y, y[::-1]]))
        assert_array_equal(both.coef_[1], fit_stream(model, 100, X, y[::-1]).coef_)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_a_stream_may_turn_sparse_or_change_its_rate(fit_intercept):
    X, y = make_hashed(3000, 40)
    model = Descent(fit_intercept=fit_intercept).partial_fit(X[:2000].toarray(), y[:2000])
    best = fl.LinearRegression(fit_intercept=fit_intercept).fit(X, y).score(X, y)
    assert model.loss_curve_ == [pytest.approx(compute_mse(model, X[:2000], y[:2000]))]
    batches = split_batches(334, X[2000:], y[2000:])
    for rate, batch in zip(["auto", 0.01, "auto"], batches, strict=True):
        assert model.set_params(learning_rate=rate).partial_fit(*batch).score(X, y) > best - 0.03


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(("batch_size", "alpha"), [(None, 0), (1, 0), (1, 3)])
def test_dropping_empty_columns_preserves_results(
    rng, monkeypatch, batch_size, alpha, fit_intercept
):
    X = scipy.sparse.random_array((300, 30_000), density=2e-4, format="csr", rng=rng)
    y, weights = rng.standard_normal((300, 2)), rng.integers(3, size=300)
    options = {"batch_size": batch_size, "alpha": alpha, "fit_intercept": fit_intercept}

    def iter_results():
        model = Descent(max_iter=3, tol=None, random_state=0, **options)
        model.fit(X[:200], y[:200], weights[:200])
        yield model._checkpoint.n_features
        yield from (model.coef_, model.intercept_, model.loss_curve_)
        for resumed in pickle.loads(pickle.dumps(model)), model:
            yield resumed.partial_fit(X[200:], y[200:]).coef_

    n_retained, *narrow = iter_results()
    monkeypatch.setattr("fastlin.solvers.descent.fit._MAX_COLUMN_NNZ", 0)
    n_all, *wide = iter_results()
    assert n_retained < 4000 < n_all
    for actual, expected in zip(narrow, wide, strict=True):
        assert_allclose(actual, expected, rtol=1e-8, atol=1e-11)


def test_nan_error_gives_original_index_among_empty_columns():
    X = scipy.sparse.csr_array(([1, np.nan], ([0, 1], [7, 29_000])), (3, 30_000))
    with pytest.raises(ValueError, match=r"column 29,?000"):
        Descent().fit(X, [1, 2, 3])


@pytest.mark.parametrize("library", ["pyarrow", "dask"])
@pytest.mark.parametrize("learning_rate", ["auto", 0.01])
def test_parquet_files_are_visited_one_at_a_time_in_order(library, learning_rate, tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(9000, 3)), columns=["a", "b", "y"])
    parts = [frame[start : start + 1000] for start in range(0, len(frame), 1000)]
    for index, part in enumerate(parts):
        part.to_parquet(tmp_path / f"part-{index}.parquet", index=False)
    model = Descent(learning_rate=learning_rate, shuffle=False, n_jobs=4)
    expected = clone(model).fit_batches(parts, target="y")
    open_files = pyarrow.dataset.dataset if library == "pyarrow" else dd.read_parquet
    for _ in range(3):
        model.fit_batches(open_files(str(tmp_path)), target="y")
        assert model.n_samples_ == len(frame)
        assert_allclose(model.coef_, expected.coef_, rtol=1e-10)


def test_a_column_that_the_first_dask_file_lacks_is_an_error(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 3)), columns=["a", "b", "y"])
    frame[["a", "y"]].to_parquet(tmp_path / "part-0.parquet", index=False)
    frame.to_parquet(tmp_path / "part-1.parquet", index=False)
    with pytest.raises(ValueError, match="'b'"):
        Descent().fit_batches(dd.read_parquet(str(tmp_path)), target="y")
