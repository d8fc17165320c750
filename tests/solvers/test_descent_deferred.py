"""A wide stream predicts and adds levels without visiting all of its features."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from fastlin import GradientDescentRegressor as Descent
from fastlin.inputs.levels import Levels
from tests.solvers.test_descent_streams import make_hashed, split_batches


def is_deferred(model):
    return "coef_" not in vars(model)


@settings(max_examples=12)
@given(
    rate=st.sampled_from(["auto", 0.01]),
    alpha=st.sampled_from([0, 3.0]),
    fit_intercept=st.booleans(),
    is_sorted=st.booleans(),
    n_targets=st.sampled_from([0, 1, 2]),
    form=st.sampled_from([scipy.sparse.csr_array, scipy.sparse.coo_matrix]),
)
def test_gathered_predictions_equal_the_product_with_coef(
    rate, alpha, fit_intercept, is_sorted, n_targets, form
):
    X, y = make_hashed(400, 1 << 16)
    X = scipy.sparse.hstack([X, 1 + np.arange(400)[:, None] % 3], "csr")
    order = np.argsort(y) if is_sorted else np.arange(400)
    X, y = X[order], np.column_stack([y, y**2])[order, slice(n_targets) if n_targets else 0]
    model = Descent(rate, alpha=alpha, fit_intercept=fit_intercept)
    for batch in split_batches(100, X[:300], y[:300]):
        model.partial_fit(*batch)
    actual, score = make_pipeline(model).predict(form(X[300:])), model.score(X[300:], y[300:])
    assert is_deferred(model)
    assert_array_equal(actual, X[300:] @ model.coef_.T + model.intercept_)
    assert score == model.score(X[300:], y[300:])
    if rate == "auto" and fit_intercept:  # The running sums that give the intercept are accurate.
        assert_allclose(model.predict(X[:300]).mean(axis=0), y[:300].mean(axis=0), atol=1e-12)


def test_gathered_predictions_validate_X_and_use_assigned_coefficients():
    X, y = make_hashed(50, 1 << 16)
    model, invalid = Descent(), scipy.sparse.csr_array(([np.nan], ([1], [60_000])), (2, 1 << 16))
    with pytest.raises(ValueError, match=r"row 1, column 60,?000"):
        model.partial_fit(X, y).predict(invalid)
    with pytest.raises(ValueError, match="expecting 65536 features"):
        model.partial_fit(X, y).predict(X[:, 1:])
    assert_array_equal(model.partial_fit(X, y).predict(X * 0), np.full(50, model.intercept_))
    incomplete = np.where(y > 0, y, np.nan)
    score = model.set_params(missing="drop").partial_fit(X, y).score(X, incomplete)
    assert score == pytest.approx(model.score(X[y > 0], y[y > 0]))
    model.partial_fit(X, y).intercept_ = 1e6
    assert_allclose(model.predict(X), 1e6, rtol=1e-4)
    model.partial_fit(X, y)
    assert [model.predict(X).size and is_deferred(model) for _ in range(9)][::8] == [True, False]


def make_growing_levels(n_rows=2400):
    """Return rows with ever more users, a timestamp, and declared sizes of which one is unused."""
    rng, row = np.random.default_rng(0), np.arange(n_rows)
    user = np.where(row % 8, row, row // 8) * 7919 % 10_007
    size = pd.Categorical.from_codes(row % 2 * 2, ["small", "medium", "large"])
    X = pd.DataFrame({"user": [f"u{k}" for k in user], "time": 1e3 + rng.random(n_rows)})
    X["size"], X["shop"] = size, rng.integers(1 + row // 10)
    return X, np.sin(user) + np.cos(X["shop"].to_numpy()) + rng.standard_normal(n_rows)


def make_level_model(**options):
    return Descent(categorical_features=["user", "shop"], **options)


@pytest.mark.parametrize("entry", ["partial_fit", "fit_batches", "pickle"])
@pytest.mark.parametrize(
    "options", [{}, {"alpha": 2}, {"learning_rate": 1e-7, "momentum": 0.5, "alpha": 2}], ids=str
)
def test_growing_levels_match_their_sparse_dummies(entry, options):
    X, y = make_growing_levels()
    blocks = [X[["time"]] if name == "time" else pd.get_dummies(X[name]) for name in X]
    dummies = scipy.sparse.hstack([scipy.sparse.csr_array(1.0 * b.to_numpy()) for b in blocks])
    model, weights = make_level_model(**options), 1 + np.arange(len(y)) % 3
    batches, epochs = split_batches(200, X, y, weights), 2 if entry == "fit_batches" else 1
    if entry == "fit_batches":
        model.fit_batches(batches, epochs=epochs)
    for k, batch in enumerate(batches if epochs == 1 else ()):
        model.partial_fit(*batch)
        model = pickle.loads(pickle.dumps(model)) if entry == "pickle" and k == 8 else model
    expected = Descent(**options)
    expected.fit_batches(split_batches(200, dummies.tocsr(), y, weights), epochs=epochs)
    assert_allclose(model.coef_, expected.coef_, rtol=1e-7, atol=1e-12)
    names = [f"{name}_{label}" for name, block in zip(X, blocks, strict=True) for label in block]
    assert model.coef_names_.tolist() == [name.replace("time_time", "time") for name in names]
    with pytest.raises(ValueError, match="'medium'"):
        model.predict(X[:1].assign(size="medium"))


@pytest.fixture
def streamed():
    """Return a model whose levels are not merged yet, and the rows that it has not seen."""
    X, y = make_growing_levels()
    model = make_level_model(handle_unknown="ignore")
    return (
        model.partial_fit(X[:2000], y[:2000]).partial_fit(X[2000:2100], y[2000:2100]),
        X[2100:],
        y[2100:],
    )


def test_predicting_and_adding_levels_never_sorts_all_levels(streamed, monkeypatch):
    model, X, y = streamed
    merged, counts, sort_labels = copy.copy(model), [], Levels.from_unsorted
    expected = []
    for batch in (batches := split_batches(100, X, y)):
        assert len(merged.coef_) > 2000
        expected.append(merged.predict(batch[0]))
        merged.partial_fit(*batch)
    model.partial_fit(*batches[0])
    monkeypatch.setattr(Levels, "from_unsorted", lambda x: counts.append(len(x)) or sort_labels(x))
    for batch, predictions in zip(batches[1:], expected[1:], strict=True):
        assert_allclose(model.predict(batch[0]), predictions, atol=1e-9)
        model.partial_fit(*batch)
    assert max(counts) <= 100


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"time": np.nan}, "column 'time'"),
        ({"time": 1e200}, "float64"),
        ({"shop": "7"}, "two dtypes"),
        ({"size": 1}, "holds numbers"),
    ],
)
def test_invalid_batch_adds_no_level(streamed, columns, message):
    model, X, y = streamed
    with pytest.raises(ValueError, match=message):
        model.partial_fit(X.assign(**columns), y)
    rows, targets = make_growing_levels()
    expected = clone(model).partial_fit(rows[:2100], targets[:2100])
    assert_array_equal(model.coef_names_, expected.coef_names_)
    assert_allclose(model.coef_, expected.coef_, atol=1e-9)


def test_gathered_predictions_check_unknown_levels(streamed):
    model, X, y = streamed
    model.partial_fit(X[:9].assign(user="ann"), y[:9])
    with pytest.warns(UserWarning, match="'Ann'.*'ann'"):
        model.predict(X[:9].assign(user="Ann"))
    with pytest.raises(ValueError, match="'medium' at row 0"):
        model.set_params(handle_unknown="error").predict(X[:1].assign(user="ann", size="medium"))
    assert is_deferred(model)
    with pytest.raises(ValueError, match="two dtypes"):
        model.predict(X[:9].assign(user="ann", shop="7"))


def test_a_later_batch_may_declare_more_levels(streamed):
    model, X, y = streamed
    sizes = ["small", "medium", "large", "huge"]
    model.partial_fit(X.assign(size=pd.Categorical(["huge"] * len(X), sizes)), y)
    assert [name[5:] for name in model.coef_names_ if name.startswith("size")] == sizes


def test_verbose_shows_the_trial_epochs_and_the_rows_of_a_stream(capsys):
    X, y = make_hashed(500, 3000)
    Descent(verbose=True).fit_batches([(X, y)])
    assert "500 rows" in capsys.readouterr().err
    n_epochs = Descent(verbose=True).fit(X, y).n_iter_
    assert int(capsys.readouterr().err.rpartition("| ")[2].partition("/")[0]) >= n_epochs + 6
