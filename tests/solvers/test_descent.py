import re
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning

import fastlin as fl
from fastlin import GradientDescentRegressor as Descent
from tests import exact
from tests.inputs.test_inputs import FORMS, make_integer_problem


def run_reference(
    X, y, weights, rate, n_epochs, size=None, momentum=0, alpha=0, fit_intercept=True
):
    """Return the coefficients with the intercept last, and the loss after each epoch."""
    Z, size = np.column_stack([X, np.full(len(y), fit_intercept)]), size or len(y)
    weights = np.ones(len(y)) if weights is None else weights
    decay = np.append(np.full(X.shape[1], alpha / weights.sum()), 0)
    weights, model, velocity, losses = weights / weights.mean(), 0 * decay, 0, []
    for _ in range(n_epochs):
        for rows in np.split(np.arange(len(y)), range(size, len(y), size)):
            gradient = 2 / len(rows) * Z[rows].T @ (weights[rows] * (Z[rows] @ model - y[rows]))
            velocity = momentum * velocity - rate * (gradient + 2 * decay * model)
            model = model + velocity
        losses.append(np.mean(weights * (Z @ model - y) ** 2) + decay @ model**2)
    return model, losses


def assert_near_optimum(model, X, y, weights=None):
    best = fl.LinearRegression(fit_intercept=model.fit_intercept).fit(X, y, weights)
    loss = fl.mean_squared_error(y, model.predict(X), sample_weight=weights)
    min_loss = fl.mean_squared_error(y, best.predict(X), sample_weight=weights)
    assert loss <= max(1.00001 * min_loss, 1e-8 * np.var(y))


def test_documented_example_coefficients():
    rng = np.random.RandomState(1)
    x = rng.rand(100, 1)
    y = 4 * x + 3 + rng.randn(100, 1)
    model = Descent(0.01, max_iter=1000, tol=None).fit(x, y)
    actual = model.coef_.item(), model.intercept_.item()
    assert actual == pytest.approx((3.29188515, 3.44211059), abs=1e-8)
    model = Descent().fit(x, y)
    actual = model.coef_.item(), model.intercept_.item()
    assert actual == pytest.approx((3.68492509, 3.23695725), abs=1e-8)


@given(
    shape=st.sampled_from([(1, 1), (37, 3), (300, 6), (2048, 7), (4500, 22), (200, 140), (20, 90)]),
    size=st.sampled_from([None, 1, 7, 32, 200, 3000]),
    n_epochs=st.sampled_from([1, 6]),
    momentum=st.sampled_from([0, 0.5]),
    alpha=st.sampled_from([0, 9.0]),
    fit_intercept=st.booleans(),
    is_weighted=st.booleans(),
)
def test_fixed_rate_matches_reference(
    shape, size, n_epochs, momentum, alpha, fit_intercept, is_weighted
):
    rng = np.random.default_rng(0)
    X = rng.standard_normal(shape) + 0.3
    y = X.sum(axis=1) + rng.standard_normal(len(X)) + 2
    weights = (np.arange(len(y)) + 1) % 3 * 7.0 if is_weighted else None
    options = {"momentum": momentum, "alpha": alpha, "fit_intercept": fit_intercept}
    model = Descent(1e-3, max_iter=n_epochs, batch_size=size, tol=None, shuffle=False, **options)
    model.fit(X, y, weights)
    expected, losses = run_reference(X, y, weights, 1e-3, n_epochs, size, **options)
    assert_allclose(np.append(model.coef_, model.intercept_), expected, rtol=0, atol=1e-11)
    assert_allclose(model.loss_curve_, losses, rtol=1e-10)
    assert model.n_iter_ == n_epochs


@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize("form", ["fortran", "read-only big-endian"])
def test_unshuffled_batches_match_reference_across_threads(form, momentum):
    X, y = make_integer_problem(60_001, 10)
    model = Descent(1e-8, max_iter=9, batch_size=100, tol=None, shuffle=False, momentum=momentum)
    expected = run_reference(X, y, None, 1e-8, 9, 100, momentum)[0]
    assert_allclose(model.fit(FORMS[form](X), y).coef_, expected[:-1], rtol=1e-10)


@pytest.mark.parametrize("n", [5, 61, 2048, 2051, 70_003])
def test_shuffling_visits_each_row_once(rng, n):
    # With so small a rate, an epoch adds up the gradients at zero, whatever their order.
    X, y = rng.standard_normal((n, 9)), rng.standard_normal(n)
    model = Descent(1e-18, max_iter=1, batch_size=1, tol=None, random_state=0).fit(X, y)
    assert_allclose(model.coef_, 2e-18 * y @ X, rtol=1e-9)


def test_shuffling_lets_a_fixed_rate_converge_on_sorted_rows(rng):
    x = np.sort(rng.standard_normal((100_000, 1)), axis=0)
    model = Descent(1e-3, batch_size=32, random_state=0).fit(x, x[:, 0] ** 3)
    assert model.coef_[0] == pytest.approx(3, rel=0.1)


def make_hard_problems():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((3000, 4))
    y = 1 + X @ [2, -3, 0.5, 1] + 0.1 * rng.standard_normal(3000)
    order, t = np.argsort(y), np.linspace(0, 1, 3000)
    return {
        "unscaled": (X[:300, :2] * [20, 1] + [100, 3], y[:300]),
        "units": (X * [1e9, 1e-9, 1, 1e3], y * 1e12),
        "timestamps": (np.column_stack([1.7e9 + 3000 * t, X]), y + 30 * t),
        "sorted": (X[order], y[order]),
        "perfect": (X, X @ [2, -3, 0.5, 1]),
        "polynomial": (t[:, None] ** np.arange(1, 7), np.sin(6 * t) + 1e-3 * X[:, 0]),
        "outliers": (rng.standard_cauchy((3000, 4)) ** 3, y),
        "dummies": (np.column_stack([np.eye(5)[order % 5], X, np.full(3000, 0.1)]), y),
        "wide": (rng.standard_normal((40, 300)) * rng.lognormal(0, 3, 300) + 5, y[:40]),
    }


@pytest.mark.parametrize("batch_size", [None, 1, 32, 1000])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("name", make_hard_problems())
def test_auto_rate_reaches_optimum(name, fit_intercept, batch_size):
    X, y = make_hard_problems()[name]
    model = Descent(
        batch_size=batch_size, fit_intercept=fit_intercept, shuffle=name != "sorted", random_state=0
    )
    assert_near_optimum(model.fit(X, y), X, y)
    assert (np.diff(model.loss_curve_) <= 0).all()
    mse = fl.mean_squared_error(y, model.predict(X))
    assert model.loss_curve_[-1] == pytest.approx(mse, abs=1e-8 * y.var())


@pytest.mark.parametrize("batch_size", [None, 1, 256])
@pytest.mark.parametrize(
    ("file", "target"),
    [
        ("diamonds", "price"),
        ("housing", "median_house_value"),
        ("hour", "cnt"),
        ("winequality-white", "quality"),
        ("PetersenCL", "y"),
    ],
)
def test_auto_rate_reaches_optimum_on_real_data(reference_data, file, target, batch_size):
    frame = pd.read_csv(reference_data / "real" / f"{file}.csv", sep=";" if "wine" in file else ",")
    X = pd.get_dummies(frame.drop(columns="dteday", errors="ignore").dropna())
    y = X.pop(target)
    assert_near_optimum(Descent(batch_size=batch_size, random_state=0).fit(X, y), X, y)


@pytest.mark.parametrize("batch_size", [None, 8])
def test_weights_and_alpha_give_the_ridge_solution(problem, rng, batch_size):
    X, y = problem
    weights = rng.lognormal(0, 2, len(y))
    model = Descent(alpha=500, batch_size=batch_size, tol=1e-10).fit(X + 3, y, weights)
    exact.assert_fit(model, X + 3, y, weights, digits=8, penalty=500)


@pytest.mark.parametrize("batch_size", [None, 16])
def test_epochs_after_convergence_stay_at_optimum(batch_size):
    X, y = make_hard_problems()["dummies"]
    model = Descent(tol=None, max_iter=300, batch_size=batch_size).fit(X, y)
    assert (model.n_iter_, np.abs(model.coef_).max() < 4) == (300, True)
    assert_near_optimum(model, X, y)


@pytest.mark.parametrize("batch_size", [None, 1])
def test_auto_rate_reaches_optimum_on_collinear_timestamps(events, batch_size):
    model = Descent(batch_size=batch_size, random_state=0).fit(*events)
    assert_near_optimum(model, *events)
    assert model.loss_curve_[-1] == pytest.approx(0.01, rel=0.3)


def test_stalling_above_baseline_loss_raises(rng):
    X = rng.standard_normal((200, 3))
    y = X @ [1, -2, 3] + rng.standard_normal(200) + 5
    with pytest.raises(ValueError, match="learning_rate"):
        Descent(0.12, batch_size=4, momentum=0.9, shuffle=False).fit(X, y)


def test_stream_accepts_outlier_but_raises_for_unstable_rate(rng):
    X = rng.standard_normal((200, 3))
    X[50, 0], model = 12, Descent(0.01)
    y = X @ [1, -2, 3] + 5
    for row in range(200):
        model.partial_fit(X[row : row + 1], y[row : row + 1])
    assert_allclose(model.coef_, run_reference(X, y, None, 0.01, 1, 1)[0][:3])
    with pytest.raises(ValueError, match="diverged"):
        [model.set_params(learning_rate=1.5).partial_fit(X, y) for _ in range(30)]


def test_constant_target_gives_zero_coefficient():
    model = Descent().fit([[1], [2], [4]], [0.1] * 3)
    assert (model.coef_[0], model.intercept_) == (0, 0.1)


def test_multiple_targets_match_least_squares(problem):
    X, y = problem
    Y = np.column_stack([y, X[:, 0]])
    expected = fl.LinearRegression().fit(X, Y).coef_
    assert_allclose(Descent(batch_size=9).fit(X, Y).coef_, expected, atol=1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"batch_size": 1}, {"batch_size": 16, "shuffle": False, "momentum": 0.9}]
)
def test_divergence_suggests_a_rate_that_is_stable(problem, options):
    X, y = problem
    model = Descent(0.01, max_iter=20, tol=None, random_state=0, **options)
    before = model.fit(X, y).coef_
    with pytest.raises(ValueError, match=r"diverged with learning_rate=0\.01") as error:
        model.fit(X * [20, 1] + [100, 3], y)
    assert model.coef_ is before
    model.learning_rate = float(re.search(r"such as (.*)\.$", str(error.value))[1])
    assert model.fit(X * [20, 1] + [100, 3], y).loss_curve_[-1] < np.mean(y**2)


def test_slow_divergence_raises():
    with pytest.raises(ValueError, match="learning_rate"):
        Descent(1.001, max_iter=50).fit([[-1], [1]], [0, 2])


def test_reaching_max_iter_warns(problem):
    with pytest.warns(ConvergenceWarning, match="max_iter=5"):
        Descent(1e-3, max_iter=5).fit(*problem)
    assert Descent(0.1, tol=1e-2).fit(*problem).n_iter_ < Descent(0.1).fit(*problem).n_iter_ < 1000


@pytest.mark.parametrize("rate", ["auto", 1e-6])
@pytest.mark.parametrize(
    "form", ["fortran", "f4 C", "read-only big-endian", "pandas mixed", "polars chunked"]
)
def test_result_depends_on_seed_but_not_input_form_or_n_jobs(form, rate):
    X, y = make_integer_problem(40_003, 19)

    def fit_bytes(X, seed, n_jobs):
        model = Descent(rate, batch_size=5, max_iter=1, tol=None, random_state=seed, n_jobs=n_jobs)
        return model.fit(X, y).coef_.tobytes()

    assert fit_bytes(X, 1, 1) == fit_bytes(FORMS[form](X), 1, 3) != fit_bytes(X, 2, 1)


@pytest.mark.parametrize("batch_size", [None, 10])
def test_partial_fit_and_warm_start_resume(problem, batch_size):
    options = {"batch_size": batch_size, "random_state": 0, "tol": None, "momentum": 0.5}
    fitted, stepped = Descent(1e-4, max_iter=4, **options).fit(*problem), Descent(1e-4, **options)
    for _ in range(4):
        stepped.partial_fit(*problem)
    assert_allclose(stepped.loss_curve_, fitted.loss_curve_, rtol=1e-10)
    warm = Descent(
        1e-4, max_iter=2, batch_size=batch_size, tol=None, shuffle=False, warm_start=True
    )
    expected = run_reference(*problem, None, 1e-4, 4, batch_size)[0]
    assert_allclose(warm.fit(*problem).fit(*problem).coef_, expected[:-1], rtol=1e-10)


@pytest.mark.parametrize(("batch_rows", "batch_size"), [(1, None), (100, None), (100, 4)])
def test_a_sorted_stream_ends_at_the_optimum(batch_rows, batch_size):
    X, y = make_hard_problems()["timestamps"]
    X, y, model = X[:1000], y[:1000], Descent(batch_size=batch_size, random_state=0)
    for first in range(0, 1000, batch_rows):
        model.partial_fit(X[first : first + batch_rows], y[first : first + batch_rows])
    assert model.score(X, y) > fl.LinearRegression().fit(X, y).score(X, y) - 1e-6


@pytest.mark.parametrize("options", [{}, {"batch_size": 16}])
def test_wide_data_needs_neither_a_copy_nor_moments(rng, options):
    X, y = rng.standard_normal((1500, 6000)), rng.standard_normal(1500)
    model = Descent(max_iter=2, tol=None, n_jobs=2, **options).fit(X[:50], y[:50])
    tracemalloc.start()
    model.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 3


@pytest.mark.parametrize("form", FORMS)
def test_wide_data_matches_reference_in_every_form(form):
    X, y = make_integer_problem(37, 1100)
    weights = np.arange(37) % 3.0
    model = Descent(1e-8, max_iter=3, tol=None).fit(FORMS[form](X), y, weights)
    assert_allclose(model.coef_, run_reference(X, y, weights, 1e-8, 3)[0][:-1], rtol=1e-9)


def test_verbose_shows_progress_bar(problem, capsys):
    Descent(0.1, max_iter=300, tol=None, verbose=True).fit(*problem)
    assert re.search(r"300/300.*loss=", capsys.readouterr().err)


def test_nan_error_gives_row_and_column(rng):
    for shape in (50, 4), (4, 50):
        X = rng.standard_normal(shape)
        X[2, 3] = np.nan
        with pytest.raises(ValueError, match=r"X contains NaN.* row 2, column 3"):
            Descent(batch_size=2).fit(X, np.ones(len(X)))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("learning_rate", 0),
        ("learning_rate", "fast"),
        ("max_iter", 0),
        ("batch_size", 0),
        ("batch_size", 2.5),
        ("tol", -1),
        ("momentum", 1),
        ("alpha", -1),
        ("shuffle", "no"),
    ],
)
def test_invalid_parameter_error_names_parameter(name, value):
    with pytest.raises(ValueError, match=name):
        Descent(**{name: value}).fit([[1], [2]], [1, 2])


@pytest.mark.parametrize("rate", ["auto", 0.01])
@pytest.mark.parametrize("call", ["fit", "partial_fit", "fit_batches"])
def test_the_initial_loss_is_that_of_the_starting_model(rng, rate, call):
    X, y, weights = rng.random((40, 2)), rng.random((40, 2)), rng.random(40)
    model = Descent(rate, alpha=3, max_iter=2, tol=None, warm_start=True)
    arguments = [[(X, y, weights)]] if call == "fit_batches" else [X, y, weights]
    getattr(model, call)(*arguments)
    from_zero = np.average(y**2, axis=0, weights=weights).mean()
    assert model.initial_loss_ == pytest.approx(from_zero)
    final_loss = model.loss_curve_[-1]
    getattr(model, call)(*arguments)
    assert model.initial_loss_ == pytest.approx(from_zero if call == "partial_fit" else final_loss)


@pytest.mark.parametrize("alpha", [0, 1])
def test_nearly_dependent_columns_do_not_stop_a_fit_without_moments(monkeypatch, events, alpha):
    monkeypatch.setattr("fastlin.solvers.descent.fit._MAX_MOMENT_FEATURES", 0)
    X, y = events
    model = fl.GradientDescentRegressor(alpha=alpha).fit(X, y)
    coef, intercept = exact.least_squares(X, y, None, True, np.full(5, alpha))
    min_loss = np.mean((y - X @ coef - intercept) ** 2) + alpha * coef @ coef / len(y)
    assert model.loss_curve_[-1] == pytest.approx(min_loss, rel=1e-3)
    assert_allclose(model.predict(X), X @ coef + intercept, atol=1e-3)
