"""Two-stage least squares, against a dense reference and fixest's published figures."""

import pickle
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastlin as fl
from tests.panels import build_dummies, compute_sandwich, drop_singletons, make_instrumented_panel
from tests.paths import read_real_data

ERRORS = [
    {},
    {"cov_type": "HC0"},
    {"cov_type": "HC1"},
    {"cov_type": "cluster", "groups": "region"},
    {"cov_type": "HAC", "time": "year", "groups": "worker", "maxlags": 2},
    {"cov_type": "DK", "time": "year", "maxlags": 1},
]


def fit_reference(frame, outcome, W, endogenous, instruments, options):
    """Return the estimates, their covariance and the residuals. W must have full rank."""
    weights = frame[options["weights"]].to_numpy() if "weights" in options else np.ones(len(frame))
    X, Z = (np.hstack([W, frame[names]]) for names in (endogenous, instruments))
    y, sqrt_weights = frame[outcome].to_numpy(), np.sqrt(weights)[:, None]
    fitted = Z @ np.linalg.lstsq(Z * sqrt_weights, X * sqrt_weights)[0]
    params = np.linalg.solve(fitted.T * weights @ X, fitted.T * weights @ y)
    residuals = y - X @ params
    return params, compute_sandwich(frame, fitted, residuals, weights, options), residuals


def build_exogenous(frame, factors):
    """Return a basis of the constant and the factors' dummies, followed by the column a."""
    from scipy.linalg import orth

    basis = orth(build_dummies(frame, factors)) if factors else np.ones((len(frame), 1))
    return np.column_stack([basis, frame["a"]])


@pytest.mark.parametrize("errors", ERRORS, ids=lambda errors: errors.get("cov_type"))
@pytest.mark.parametrize(
    ("factors", "weights"),
    [([], {}), (["worker", "firm"], {"weights": "w"})],
)
def test_both_stages_match_the_reference(errors, factors, weights):
    frame, options = make_instrumented_panel(), errors | weights
    frame.loc[:5, "z1"] = frame.loc[6:9, "e2"] = frame.loc[10:20, "y2"] = np.nan
    effects = f"| {' + '.join(factors)}" * bool(factors)
    fits = fl.ols(f"y + y2 ~ a {effects} | e1 + e2 ~ z1 + z2 + z3", frame, **options)
    for fit in fits:
        used = frame.dropna(subset=[fit.target, "z1", "e2"])
        used = drop_singletons(used, factors) if factors else used
        W, instruments = build_exogenous(used, factors), ["z1", "z2", "z3"]
        params, V, residuals = fit_reference(
            used, fit.target, W, ["e1", "e2"], instruments, options
        )
        assert fit.terms[-3:] == ["a", "e1", "e2"]
        assert_allclose(fit.params[-3:], params[-3:], rtol=1e-8)
        assert_allclose(fit.covariance[-3:, -3:], V[-3:, -3:], rtol=1e-7)
        assert_allclose(fit.residuals[used.index], residuals, atol=1e-7)
        predicted = fit.predict(used.drop(columns=instruments))
        assert_allclose(predicted, used[fit.target] - residuals, atol=1e-7)
        w = used["w"] if weights else np.ones(len(used))
        total = np.cov(used[fit.target], aweights=w, ddof=0)
        assert_allclose(fit.r2, 1 - np.average(residuals**2, weights=w) / total)

        params, V, residuals = fit_reference(used, "e2", W, instruments, instruments, options)
        first, f_value = (
            fit.first_stage["e2"],
            params[-3:] @ np.linalg.solve(V[-3:, -3:], params[-3:]) / 3,
        )
        assert_allclose(fit.diagnostics["first_stage_f[e2]"].statistic, f_value, rtol=1e-6)
        assert_allclose(first.predict(used), used["e2"] - residuals, atol=1e-7)
        assert_allclose(first.fitted_values[used.index], used["e2"] - residuals, atol=1e-7)
        total = np.cov(used["e2"], aweights=w, ddof=0)
        assert_allclose(first.r2, 1 - np.average(residuals**2, weights=w) / total)


@pytest.mark.parametrize("formula", ["y ~ a", "y ~ 0 + a", "y ~ a | worker"])
def test_diagnostics_match_auxiliary_regressions(formula):
    frame = make_instrumented_panel()
    fit = fl.ols(f"{formula} | e1 + e2 ~ z1 + z2 + z3", frame, weights="w")
    W = build_exogenous(frame, ["worker"] * ("|" in formula))[:, "0" in formula :]
    X, Z = np.hstack([W, frame[["e1", "e2"]]]), np.hstack([W, frame[["z1", "z2", "z3"]]])

    def regress(y, features):
        return sm.WLS(y, features, frame["w"]).fit()

    V = np.column_stack([regress(frame[name], Z).resid for name in ("e1", "e2")])
    augmented = regress(frame["y"], np.hstack([X, V]))
    f_value, p_value, df_num = augmented.compare_f_test(regress(frame["y"], X))
    assert_allclose(fit.diagnostics["wu_hausman"], [f_value, df_num, augmented.df_resid, p_value])
    n = len(frame) - (frame["worker"].nunique() - 1) * ("|" in formula)
    explained = 1 - regress(fit.residuals, Z).ssr / (frame["w"] @ fit.residuals**2)
    assert fit.diagnostics["sargan"][:3] == (pytest.approx(n * explained), 1, None)


def test_mroz_matches_fixest():
    formula, frame = "lwage ~ exper + expersq | educ ~ motheduc + fatheduc", read_real_data("mroz")
    fit, robust = fl.ols(formula, frame), fl.ols(formula, frame, cov_type="HC1")
    actual = fit.params[-1], fit.stderr[-1], robust.stderr[-1]
    assert_allclose(actual, [0.0613966276912, 0.0314366963799, 0.0333385883608], rtol=1e-10)
    statistics = [test.statistic for test in fit.diagnostics.values()]
    assert_allclose(statistics, [55.4003004278, 0.378071063718, 2.79259312877], rtol=1e-9)
    assert "First stage for educ: F(2, 423) 55.4003" in repr(fit)


@settings(max_examples=8, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.integers(-140, 140), st.sampled_from([0, 1e4, 1e9]))
def test_a_weak_instrument_is_exact_in_any_units(seed, exponent, offset):
    """With one instrument, the slope is a ratio of covariances."""
    z, u, noise = np.random.default_rng(seed).normal(size=(3, 50))
    u -= np.polyval(np.polyfit(z, u, 1), z)
    x = 1e-4 * z + u
    data = {"z": z + offset, "x": (x + offset) * 10.0**exponent, "y": x + u + noise}
    z, x, y = (np.array([*map(Fraction, column)]) for column in data.values())
    z -= z.sum() / len(z)
    fit = fl.ols("y ~ 1 | x ~ z", data, cov_type="HC0")
    assert_allclose(fit.params[1], float(slope := z @ y / (z @ x)), rtol=1e-10)
    residuals = y - slope * x - (y - slope * x).sum() / len(y)
    expected = float(z**2 @ residuals**2) ** 0.5 / abs(float(z @ x))
    assert_allclose(fit.stderr[1], expected, rtol=1e-8 + offset * 1e-11)


@pytest.mark.parametrize("effects", ["", "| year"])
@pytest.mark.parametrize("errors", [ERRORS[2], ERRORS[3], ERRORS[4]])
def test_categories_equal_their_dummies(effects, errors):
    frame = make_instrumented_panel()
    frame["level"] = pd.qcut(frame["e1"], 3, labels=False)
    frame["judge"] = pd.qcut(frame["z1"], 18, labels=False)
    dummies = pd.get_dummies(frame, columns=["firm", "level", "judge"], drop_first=True)
    firm, level, judge = (
        " + ".join(dummies.filter(like=f"{n}_")) for n in ("firm", "level", "judge")
    )
    expected = fl.ols(f"y ~ a + {firm} {effects} | {level} ~ {judge}", dummies, **errors)
    formula = f"y ~ a + C(firm) {effects} | C(level) ~ C(judge)"
    actual = fl.ols(formula, pl.from_pandas(frame), **errors)
    assert_allclose(actual.to_frame(), expected.to_frame(), rtol=1e-6)
    assert_allclose(actual.predict(frame), expected.predict(dummies), atol=1e-8)
    assert_allclose(
        *(pd.DataFrame(fit.diagnostics).iloc[0].astype(float) for fit in (actual, expected))
    )
    assert_allclose(*([s.r2 for s in fit.first_stage.values()] for fit in (actual, expected)))


def test_redundant_instruments_change_nothing():
    frame = make_instrumented_panel()[["y", "a", "e1", "z1", "z2", "worker"]]
    expected = fl.ols("y ~ . | worker | e1 ~ z1 + z2", frame)
    actual = fl.ols("y ~ a | worker | e1 ~ a + z1 + I(z1 - a) + I(worker % 2) + z2", frame)
    assert actual.terms == expected.terms == ["a", "e1"]
    assert_allclose(actual.to_frame(), expected.to_frame())
    assert_allclose(*(pd.DataFrame(fit.diagnostics).astype(float) for fit in (actual, expected)))
    assert actual.first_stage["e1"].dropped_features == ["I(z1 - a)", "I(worker % 2)"]


def test_perfect_compliance_gives_least_squares():
    frame = make_instrumented_panel()
    fit = fl.ols("y ~ a | e1 ~ I(2 * e1)", frame, cov_type="HC1")
    assert_allclose(fit.to_frame(), fl.ols("y ~ a + e1", frame, cov_type="HC1").to_frame())
    assert fit.diagnostics["first_stage_f[e1]"].statistic == np.inf
    assert np.isnan([fit.diagnostics[name].p_value for name in ("sargan", "wu_hausman")]).all()


def test_a_perfect_fit_has_no_tests_of_exogeneity():
    fit = fl.ols("I(a + 2 * e1) ~ a | e1 ~ z1 + z2", make_instrumented_panel())
    assert (fit.r2, fit.stderr[-1]) == (1, 0)
    assert np.isnan([fit.diagnostics[name].p_value for name in ("sargan", "wu_hausman")]).all()


@pytest.mark.parametrize("effects", ["", "| worker + year"])
def test_an_instrument_in_one_cluster_has_no_clustered_error(effects):
    frame = make_instrumented_panel().eval("z = (worker == 0) & (year > 2)")
    fit = fl.ols(f"y ~ 1 {effects} | e1 ~ z", frame, cov_type="cluster", groups="worker")
    assert "e1" in fit.zero_variance_terms
    assert np.isnan(fit.diagnostics["first_stage_f[e1]"].statistic)


def test_a_pickle_keeps_both_stages():
    frame = make_instrumented_panel()
    fit = fl.ols("y ~ a | worker | e1 + e1:a ~ z1 + z1:a + z2", frame)
    loaded = pickle.loads(pickle.dumps(fit))
    assert (repr(loaded), loaded.diagnostics) == (repr(fit), fit.diagnostics)
    for a, b in (loaded, fit), (loaded.first_stage["e1:a"], fit.first_stage["e1:a"]):
        assert_allclose(a.predict(frame), b.predict(frame))
        assert_allclose(a.residuals, b.residuals)
    effects = frame["worker"].map(loaded.effects["worker"])
    X = np.column_stack([frame["a"], frame["e1"], frame["e1"] * frame["a"]])
    assert_allclose(effects + X @ fit.params + fit.residuals, frame["y"], atol=1e-8)
    with pytest.raises(ValueError, match="undefined with instruments"):
        fit.get_influence()


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ a | e1 + e2 ~ z1", {}, r"too few instruments for \['e1', 'e2'\]: it needs 1 more"),
        ("y ~ a | e1 + e2 ~ z1 + I(z1 + a)", {}, "too few instruments"),
        ("y ~ a | worker | e1 ~ I(worker % 3)", {}, "too few instruments"),
        ("y ~ a | e1 ~ a", {}, "too few instruments"),
        ("y ~ a | 1 ~ z1", {}, "too few endogenous"),
        ("y ~ a + e1 | e1 ~ z1", {}, "'e1' cannot have another role"),
        ("y ~ a + a:e1 | e1 ~ z1", {}, "'e1' as endogenous, so the term 'a:e1'"),
        ("y ~ a | e1 ~ y", {}, "'y' cannot have another role"),
        ("y ~ a | e1 ~ e1 + z1", {}, "'e1' cannot have another role"),
        ("y ~ a | e1 ~ z1 | worker", {}, "with instruments must be like"),
        ("y ~ a + [e1 ~ z1]", {}, "with instruments must be like"),
        ("y ~ e1 ~ z1", {}, "with instruments must be like"),
        ("y ~ a | e1 ~ z1", {"cov_type": "HC3"}, "undefined with instruments. Use 'HC1'"),
        ("y ~ a | e1 ~ z1", {"cov_type": "CR3", "groups": "firm"}, "Use 'cluster'"),
        ("y ~ a | I(2 * a) ~ z1", {"collinear": "drop"}, "dropped every endogenous"),
    ],
)
def test_invalid_models_raise(formula, options, message):
    with pytest.raises(ValueError, match=message):
        fl.ols(formula, make_instrumented_panel(), **options)


def test_diagnostics_keep_their_size_in_a_short_panel(rng):
    """Each outcome is one replication under the null, with two rows for each absorbed level."""
    z1, z2, v, *noise = rng.standard_normal((303, 400))
    data = {"unit": np.arange(400) // 2, "z1": z1, "z2": z2, "price": z1 + z2 + v}
    outcomes = {f"y{t}": data["price"] + data["unit"] + e for t, e in enumerate(noise)}
    fits = fl.ols(f"{' + '.join(outcomes)} ~ 1 | unit | price ~ z1 + z2", data | outcomes)
    for name in "sargan", "wu_hausman":
        assert 0.02 < np.mean([fit.diagnostics[name].p_value < 0.05 for fit in fits]) < 0.09
