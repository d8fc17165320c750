"""Influence, fitted values and prediction intervals of formula fits."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st

import fastlin as fl
from fastlin.fixed_effects import leverage
from tests.inference.test_contrasts import COV_OPTIONS, fit_statsmodels, make_frame


def test_influence_matches_statsmodels(rng):
    frame = make_frame(rng, 60)
    frame.loc[:2, "a"], frame.loc[3:4, "w"] = np.nan, 0
    fit = fl.ols("b + y ~ a + I(2 * a) + arm", frame, weights="w", cov_type="HC1")[1]
    model = smf.wls("y ~ a + arm", frame[5:], weights=frame["w"][5:])
    reference = sm.OLS(model.wendog, model.wexog).fit().get_influence()
    expected = reference.hat_matrix_diag, reference.resid_studentized_internal
    expected += reference.resid_studentized_external, reference.cooks_distance[0]
    actual = fit.get_influence().to_frame()
    assert actual[:5].isna().all(axis=None)
    np.testing.assert_allclose(actual[5:], np.column_stack(expected))
    np.testing.assert_allclose(fit.pearson_residuals[5:], model.fit().resid_pearson)
    np.testing.assert_allclose(fit.fitted_values, [*[np.nan] * 5, *model.fit().fittedvalues])


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    st.integers(0, 99),
    st.sampled_from(["a + arm", "1"]),
    st.sampled_from(["firm", "year + firm", "firm + half", "firm + year + age", "firm + site"]),
)
def test_absorbed_effects_give_the_results_of_dummies(seed, regressors, factors):
    frame = make_frame(np.random.default_rng(seed))
    frame = frame.eval("half = firm % 2").eval("age = year + firm % 5").eval("site = year + 9*half")
    frame.loc[:2, "y"], frame.loc[3, "firm"] = np.nan, 99
    absorbed = fl.ols(f"y ~ {regressors} | {factors}", frame, weights="w")
    frame.loc[np.isnan(absorbed.residuals), "w"] = 0
    terms = " + ".join(f"C({name})" for name in factors.split(" + "))
    dummies = fl.ols(f"y ~ {regressors} + {terms}", frame, weights="w")
    np.testing.assert_allclose(absorbed.get_influence(), dummies.get_influence(), 1e-6, 1e-8)
    np.testing.assert_allclose(absorbed.fitted_values, dummies.fitted_values, atol=1e-7)
    new = frame.assign(a=1.0, firm=np.roll(frame["firm"], 1))
    intervals = [fit.predict_interval(new, kind="mean") for fit in (absorbed, dummies)]
    assert np.isfinite(intervals).any()
    np.testing.assert_allclose(*intervals, atol=1e-6)


def test_many_dummies_beside_absorbed_effects(rng):
    frame = make_frame(rng, 600).assign(day=np.arange(600) % 90)
    absorbed, dummies = (fl.ols(f"y ~ a + C(day) {f}", frame) for f in ("| firm", "+ C(firm)"))
    np.testing.assert_allclose(absorbed.get_influence(), dummies.get_influence(), 1e-6, 1e-8)
    np.testing.assert_allclose(absorbed.predict_interval(frame), dummies.predict_interval(frame))


def test_undefined_influence_is_nan(rng):
    frame = make_frame(rng, 20).assign(first=np.arange(20) == 0)
    influence = fl.ols("y ~ a + first", frame).get_influence()
    np.testing.assert_array_equal(np.array(influence)[:, 0], [1, np.nan, np.nan, np.nan])
    perfect = fl.ols("I(2 * a) ~ a", frame).get_influence()
    assert perfect.leverage.sum() == pytest.approx(2)
    assert np.isnan(perfect[1:]).all()
    assert np.isnan(fl.ols("y ~ a", frame[:3]).get_influence().studentized_residuals).all()
    np.testing.assert_allclose(fl.ols("y ~ 1", frame).get_influence().leverage, 1 / 20)


@pytest.mark.parametrize("options", COV_OPTIONS, ids=str)
@pytest.mark.parametrize("intercept", [0, 1])
def test_intervals_match_statsmodels(rng, options, intercept):
    frame, new, formula = make_frame(rng), make_frame(rng, 9), f"y ~ {intercept} + arm + a"
    fit = fl.ols(f"{formula} + I(2 * a)", frame, weights="w", **options)
    reference = fit_statsmodels(formula, frame, **options).get_prediction(new, weights=new["w"])
    if "groups" in options:  # statsmodels uses the clusters' degrees of freedom only in its tests.
        reference.dist_args = (19,)
    new.loc[0, "a"], new.loc[1, "arm"] = np.nan, "unknown"
    for result in fit, pickle.loads(pickle.dumps(fit)):
        for kind in "mean", "prediction":
            actual = result.predict_interval(new, 0.9, kind, weights="w")
            assert np.isnan(actual[:2]).all()
            np.testing.assert_allclose(actual[2:], reference.conf_int(kind != "mean", 0.1)[2:])


def test_instruments_give_the_same_intervals_with_effects_or_dummies(rng):
    frame = make_frame(rng).eval("price = a + w + y")
    absorbed, dummies = (fl.ols(f"y ~ b {f} | price ~ a", frame) for f in ("| firm", "+ C(firm)"))
    intervals = absorbed.predict_interval(frame, kind="mean")
    from_covariance = pickle.loads(pickle.dumps(dummies)).predict_interval(frame, kind="mean")
    np.testing.assert_allclose(intervals, from_covariance)
    np.testing.assert_allclose(absorbed.fitted_values, intervals.mean(axis=1))


def test_an_offset_changes_nothing(rng):
    frame = make_frame(rng).assign(a=np.arange(200.0))
    shifted = frame.assign(a=frame["a"] + 1e10)
    fit, expected = fl.ols("y ~ a", shifted), fl.ols("y ~ a", frame)
    np.testing.assert_allclose(fit.get_influence(), expected.get_influence(), 1e-9)
    widths = np.diff(fit.predict_interval(shifted, kind="mean"))
    np.testing.assert_allclose(widths, np.diff(expected.predict_interval(frame, kind="mean")))
    mean = fl.ols("y ~ 1", frame)
    np.testing.assert_allclose(mean.predict_interval(frame[:1], kind="mean"), mean.conf_int())


def test_results_that_cannot_be_computed_raise(rng, monkeypatch):
    frame = make_frame(rng)
    with pytest.raises(ValueError, match="depends on its weight"):
        fl.ols("y ~ a", frame, weights="w").predict_interval(frame)
    with pytest.raises(ValueError, match="weights is negative at row 0"):
        fl.ols("y ~ a", frame).predict_interval(frame, weights=-1)
    with pytest.raises(ValueError, match="no variance for absorbed effects"):
        fl.ols("y ~ a | firm", frame, cov_type="HC1").predict_interval(frame)
    fit = fl.ols("y ~ a | firm + year", frame)
    with pytest.raises(ValueError, match="needs the rows of the fit"):
        pickle.loads(pickle.dumps(fit)).get_influence()
    monkeypatch.setattr(leverage, "MAX_DENSE_LEVELS", 3)
    with pytest.raises(ValueError, match="those have 4"):
        fit.get_influence()


@pytest.mark.parametrize("formula", ["y ~ a", "y ~ a | firm", "y ~ C(day) | firm"])
def test_overwritten_data_is_detected(rng, formula):
    columns = {"y": rng.random(600), "a": rng.random(600), "day": np.arange(600) % 90}
    fit = fl.ols(formula, pd.DataFrame(columns | {"firm": np.arange(600) % 7}, copy=False))
    columns["y"] *= 2
    with pytest.raises(ValueError, match="data has changed"):
        _ = fit.fitted_values


@pytest.mark.parametrize("offset", [0, 1e7])
@pytest.mark.parametrize("n_last", [1, 9])
def test_robust_intervals_with_many_levels_equal_those_of_contrasts(rng, offset, n_last):
    level = np.append(np.arange(400 - n_last) % 60, [60] * n_last)
    frame = pd.DataFrame({"y": rng.random(400), "x": offset + rng.random(400), "level": level})
    fit = fl.ols("y ~ C(level) + x", frame, cov_type="HC1")
    rows = np.column_stack([np.ones(400), np.eye(61)[level, 1:], frame["x"]])
    actual = fit.predict_interval(frame, kind="mean")
    np.testing.assert_allclose(actual, fit.estimate_contrast(rows).conf_int(), atol=1e-7)
    assert np.isnan(actual).any(axis=1).tolist() == [False] * 399 + [n_last == 1]
