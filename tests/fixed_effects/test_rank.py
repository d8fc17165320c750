"""Degrees of freedom and predictions with collinear absorbed factors, against dummies."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastlin as fl
from fastlin.fixed_effects import rank
from fastlin.fixed_effects.panel import Panel
from fastlin.kernels.fixed_effects import effects
from tests.panels import build_dummies, drop_singletons, make_panel

BOUND_NOTE = "Degrees of freedom are a lower bound"
pytestmark = pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")


def make_cohort_panel(design="mixed", n_workers=30, n_years=6):
    frame = make_panel(design, n_workers, n_years)
    return frame.assign(age=frame["year"] + frame["worker"] % 5)


def make_trade_panel():
    source, target, year = np.indices((5, 5, 4)).reshape(3, -1)
    frame = pd.DataFrame({"route": 5 * source + target, "exports": 4 * source + year})
    frame[["a", "y"]] = np.random.default_rng(0).normal(size=(100, 2))
    return frame.assign(imports=4 * target + year, w=1.0)


@pytest.fixture
def no_rank_budget(monkeypatch):
    for name in "_MAX_SMALL_WORK", "_MIN_LARGE_WORK", "_MAX_WORK_PER_ROW":
        monkeypatch.setattr(rank, name, 0)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.integers(3, 5), st.integers(4, 150))
def test_parameter_count_is_the_rank_of_the_dummies(seed, n_factors, n_rows):
    rng = np.random.default_rng(seed)
    latent = rng.integers(rng.integers(2, 7, (3, 1)), size=(3, n_rows))
    codes = rng.choice([0, 0, 1, 1, 2, 6], (n_factors, 3)) @ latent
    codes[-1, : rng.integers(3)] = 0
    codes[:, 2:][:, rng.random(n_rows - 2) < 0.1] = -1
    panel = Panel(np.tile(codes, 2).astype(np.int32), codes.max(axis=1) + 2, 1)
    frame = pd.DataFrame(codes.T[codes[0] >= 0])
    for factors in range(n_factors), range(1, n_factors):
        expected = np.linalg.matrix_rank(build_dummies(frame, factors))
        assert panel.count_parameters(factors)[:2] == (expected, True)


@pytest.mark.parametrize("n_miscoded", [0, 1])
@pytest.mark.parametrize("factors", [["worker", "year", "age"], ["age", "firm", "year", "worker"]])
def test_one_row_outside_the_sample_removes_a_redundancy(factors, n_miscoded, monkeypatch):
    monkeypatch.setattr(effects, "_MAX_CALL_ROWS", 7000)
    frame = make_cohort_panel("mixed", 3000, 8)
    frame.loc[frame.index[frame["age"] == 5][::-1][:n_miscoded], "age"] = 6
    fit = fl.ols(f"y ~ a | {' + '.join(factors)}", frame)
    n_redundant = len(factors) - n_miscoded
    assert fit.df_resid == len(frame) - 1 - frame[factors].nunique().sum() + n_redundant
    assert fit.is_df_exact


@pytest.mark.parametrize(
    ("frame", "factors"),
    [
        (make_cohort_panel(), ["worker", "year", "age"]),
        (make_cohort_panel("local"), ["year", "age", "firm", "worker"]),
        (make_cohort_panel("ring"), ["firm", "worker", "year", "age"]),
        (make_trade_panel(), ["route", "exports", "imports"]),
    ],
)
def test_collinear_factors_match_dummy_regression(frame, factors):
    frame = drop_singletons(frame, factors)
    fit = fl.ols(f"y ~ a | {' + '.join(factors)}", frame, weights="w")
    X = np.column_stack([frame["a"], build_dummies(frame, factors)])
    expected = sm.WLS(frame["y"].to_numpy(), X, frame["w"], hasconst=True).fit()
    assert (fit.df_resid, fit.is_df_exact) == (expected.df_resid, True)
    assert_allclose([*fit.stderr, fit.aic], [expected.bse[0], expected.aic], rtol=1e-9)
    assert BOUND_NOTE not in repr(fit)


def test_cluster_correction_counts_collinear_factors_that_are_not_nested():
    frame = make_cohort_panel().assign(cohort=lambda f: f["worker"] % 5)
    frame["team"] = np.arange(len(frame)) % 12
    factors = ["cohort", "year", "age"]
    fit = fl.ols("y ~ a | team + cohort + year + age", frame, cov_type="cluster", groups="team")
    X = np.column_stack([frame["a"], build_dummies(frame, ["team", *factors])])
    options = {"groups": frame["team"], "use_correction": False}
    raw = sm.OLS(frame["y"].to_numpy(), X).fit(cov_type="cluster", cov_kwds=options)
    n_counted = 1 + np.linalg.matrix_rank(build_dummies(frame, factors))
    expected = raw.cov_params()[0, 0] * 12 / 11 * 179 / (180 - n_counted)
    assert_allclose(fit.covariance, expected, rtol=1e-8)


def test_summary_reports_a_bound(no_rank_budget):
    frame = make_cohort_panel()
    fit = pickle.loads(pickle.dumps(fl.ols("y ~ a | worker + year + age", frame)))
    assert fit.df_resid == fl.ols("y ~ a + C(age) | worker + year", frame).df_resid - 1
    assert not fit.is_df_exact
    assert BOUND_NOTE in repr(fit)
    assert fl.ols("y ~ a | worker + year + I(worker % 3)", frame).is_df_exact


@pytest.mark.parametrize("is_bound", [False, True])
@pytest.mark.parametrize("regressors", ["1", "a", "a + I(2 * a)"])
@pytest.mark.parametrize(
    ("frame", "factors"),
    [
        (make_cohort_panel("local"), ["worker", "firm", "year", "age"]),
        (make_trade_panel(), ["route", "exports", "imports"]),
    ],
)
def test_predict_is_nan_outside_the_row_space(frame, factors, regressors, is_bound, request):
    if is_bound:
        request.getfixturevalue("no_rank_budget")
    frame = frame.assign(y=frame["y"].mask(frame.index < 5))
    fit = fl.ols(f"y ~ {regressors} | {' + '.join(factors)}", frame)
    used = drop_singletons(frame.dropna(), factors)
    new = pd.concat([frame, *(used.assign(**{f: np.roll(used[f], 1)}) for f in factors)])
    both = pd.concat([used, new])
    X = np.column_stack([both["a"] * (regressors != "1"), build_dummies(both, factors)])
    fitted_rows, new_rows = np.split(X, [len(used)])
    projected = new_rows @ np.linalg.pinv(fitted_rows, 1e-10)
    is_estimable = np.isclose(projected @ fitted_rows, new_rows).all(axis=1)
    expected = np.where(is_estimable, projected @ used["y"].to_numpy(), np.nan)
    assert_allclose(fit.predict(new), expected, atol=1e-7)
    assert_array_equal(pickle.loads(pickle.dumps(fit)).predict(new), fit.predict(new))
