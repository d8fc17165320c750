"""Absorbed effects, against dummies and against fixest's figures."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.sparse.linalg
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

import fastlin as fl
from fastlin.fixed_effects import solver
from tests import exact
from tests.panels import build_dummies, drop_singletons, make_panel
from tests.paths import REFERENCE_DATA

FACTORS = ["worker", "firm", "year"]
DESIGNS = ["mixed", "local", "ring"]
WAGES = REFERENCE_DATA / "real" / "wage_panel.csv"
pytestmark = pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")


def make_formula(factors, regressors="a + b"):
    return f"y ~ {regressors} | {' + '.join(factors)}"


def build_wls(frame, factors, features=("a", "b"), weights=None):
    X = np.column_stack([frame[[*features]], build_dummies(frame, factors)])
    return sm.WLS(frame["y"].to_numpy(), X, frame[weights] if weights else 1, hasconst=True)


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("n_factors", [1, 2, 3])
@pytest.mark.parametrize("design", DESIGNS)
def test_fit_matches_dummy_regression(design, n_factors, weights):
    frame, factors = make_panel(design), FACTORS[:n_factors]
    retained = drop_singletons(frame, factors)
    model = build_wls(retained, factors, weights=weights)
    fit, expected = fl.ols(make_formula(factors), frame, weights=weights), model.fit()
    assert (fit.n_samples, fit.df_resid, fit.df_model) == (len(retained), expected.df_resid, 2)
    assert_allclose(fit.params, expected.params[:2], rtol=1e-10)
    assert_allclose(fit.stderr, expected.bse[:2], rtol=1e-10)
    assert_allclose(
        [fit.r2, fit.adjusted_r2, fit.log_likelihood, fit.aic, fit.bic, fit.f_value],
        [
            *(expected.rsquared, expected.rsquared_adj, expected.llf, expected.aic, expected.bic),
            expected.f_test(np.eye(2, len(expected.params))).fvalue,
        ],
        rtol=1e-10,
    )
    effects_alone = build_wls(retained, factors, (), weights).fit()
    assert fit.within_r2 == pytest.approx(1 - expected.ssr / effects_alone.ssr, rel=1e-10)
    residuals = pd.Series(np.asarray(expected.resid), retained.index).reindex(frame.index)
    assert_allclose(fit.residuals, residuals, atol=1e-7)
    assert_allclose(fit.predict(frame), frame["y"] - residuals, atol=1e-7)
    robust = fl.ols(make_formula(factors), frame, weights=weights, cov_type="HC1")
    assert_allclose(robust.stderr, expected.HC1_se[:2], rtol=1e-8)


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("case", ["offset", "huge effects", "nearly absorbed", "extreme weights"])
@pytest.mark.parametrize("design", DESIGNS)
def test_fit_matches_exact_solution_to_eight_digits(design, case, weights):
    frame = drop_singletons(make_panel(design, 12, 4), FACTORS)
    effect = np.sin(frame["worker"]) + np.cos(frame["firm"])
    if case == "offset":
        frame = frame.assign(a=frame["a"] + 1.7e12, y=frame["y"] - 1e11)
    elif case == "huge effects":
        frame = frame.assign(a=frame["a"] + 1e12 * effect, y=frame["y"] + 1e11 * effect)
    elif case == "nearly absorbed":
        frame = frame.assign(b=frame["a"] + 100 * effect + 1e-6 * frame["b"])
    else:
        frame = frame.assign(w=2.0 ** np.round(8 * frame["w"]))
    X = np.column_stack([frame[["a", "b"]], build_dummies(frame, FACTORS)])
    products = exact.moments(X, frame["y"], frame[weights] if weights else None)[2]
    expected = exact.solve(products[:-1, :-1], products[:-1, -1])[:2].astype(float)
    assert_allclose(
        fl.ols(make_formula(FACTORS), frame, weights=weights).params, expected, rtol=1e-8
    )


def solve_sparse(frame, factors):
    """Solve the normal equations directly. A tiny ridge penalty determines the redundant levels."""
    rows = np.arange(len(frame))
    D = scipy.sparse.hstack(
        [scipy.sparse.csc_array((rows**0.0, (rows, frame[f]))) for f in factors]
    )
    normal = (D.T @ D + 1e-11 * scipy.sparse.eye_array(D.shape[1])).tocsc()
    solve = scipy.sparse.linalg.splu(normal, "MMD_AT_PLUS_A", 0).solve
    residuals = frame[["a", "b", "y"]].to_numpy()
    for _ in range(3):
        residuals = residuals - D @ solve(D.T @ residuals)
    return np.linalg.lstsq(residuals[:, :2], residuals[:, 2])[0]


@pytest.fixture
def stages(monkeypatch):
    """Record the preconditioners that are built."""
    built, kind = [], solver.Preconditioner
    monkeypatch.setattr(
        solver, "Preconditioner", lambda *parts: built.append(parts) or kind(*parts)
    )
    return built


@pytest.mark.parametrize("n_factors", [2, 3])
@pytest.mark.parametrize(("design", "n_stages"), [("mixed", 1), ("local", 2), ("ring", 2)])
def test_preconditioner_stages_depend_on_design(design, n_stages, n_factors, stages):
    frame, factors = make_panel(design, 900, 8), FACTORS[:n_factors]
    fit = fl.ols(make_formula(factors), frame)
    assert len(stages) == n_stages
    assert_allclose(fit.params, solve_sparse(frame, factors), rtol=1e-10)


@pytest.mark.parametrize(("n_years", "width", "n_stages"), [(8, 1000, 2), (40, 12, 3)])
def test_a_dense_core_is_eliminated_only_if_its_diagonal_fails(n_years, width, n_stages, stages):
    frame, rng = make_panel("mixed", 16_000 // n_years, n_years), np.random.default_rng(1)
    core = (2 * frame["worker"] + rng.integers(3 * width, size=len(frame))) % 800
    tail = 799 + frame["worker"] + frame["year"] % 2
    frame["firm"] = np.where((frame["worker"] < 300) & (width > 100), tail, core)
    fit = fl.ols(make_formula(FACTORS[:2]), frame)
    assert len(stages) == n_stages
    assert_allclose(fit.params, solve_sparse(frame, FACTORS[:2]), rtol=1e-10)


def test_chain_of_non_pivot_factors_uses_coupled_preconditioner(stages):
    frame = make_panel("mixed", 1500, 8)
    position = np.random.default_rng(1).integers(2000, size=len(frame))
    frame = frame.assign(firm=position // 2, year=(position + 1) // 2, y=frame["y"] + position)
    frame["a"] += np.sqrt(position)
    fit = fl.ols(make_formula(FACTORS), frame)
    assert stages[-1][-1], "The last preconditioner couples factors."
    assert_allclose(fit.params, solve_sparse(frame, FACTORS), rtol=1e-9)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("factors", "power"), [(FACTORS[:2], 7), ([*FACTORS, "age", "job"], 5)])
def test_correlated_factors_absorb_a_regressor_with_extreme_weights(factors, power, seed):
    frame, rng = make_panel("local", 1500, 8), np.random.default_rng(seed)
    worker, firm = frame["worker"], frame["firm"]
    frame["age"] = frame["year"] + worker % 30
    frame["job"] = (firm + rng.integers(3, size=len(frame))) // 2
    frame["w"] = 10 ** rng.uniform(-power, power, 500)[firm]
    frame["fixed"] = np.sin(worker) + 1.1 * firm
    fit = fl.ols(make_formula(factors, "a + fixed"), frame, weights="w")
    expected = fl.ols(make_formula(factors, "a"), frame, weights="w")
    assert_allclose(fit.params, [*expected.params, np.nan], rtol=1e-8)


def test_failing_to_converge_is_an_error(monkeypatch):
    for name, steps in ("_MAX_DIAGONAL_STEPS", 1), ("_MAX_BLOCK_STEPS", 2), ("_MAX_STEPS", 3):
        monkeypatch.setattr(solver, name, steps)
    with pytest.raises(ValueError, match="did not converge"):
        fl.ols(make_formula(FACTORS), make_panel("mixed"))


def test_results_are_independent_of_n_jobs_and_data_is_not_copied():
    frame = make_panel("mixed", 4000, 50)
    frame = frame.assign(**{f"x{j}": np.sin((j + 2) * frame["a"]) for j in range(28)})
    formula = make_formula(FACTORS, "a + " + " + ".join(f"x{j}" for j in range(28)))
    other = fl.ols(formula, frame, n_jobs=3)
    tracemalloc.start()
    fit = fl.ols(formula, frame, n_jobs=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_array_equal(fit.covariance, other.covariance)
    assert_array_equal(fit.residuals, other.residuals)
    assert peak < frame.memory_usage().sum() / 2


def test_singletons_are_dropped_until_none_is_left():
    core, links = make_panel(), np.arange(500)
    chain = pd.DataFrame({"worker": 100 + links // 2, "firm": 100 + (links + 1) // 2})
    chain.loc[0, "firm"] = 0
    frame = pd.concat([core, chain.assign(y=1.0, a=links, b=2.0)])
    fit, expected = (fl.ols(make_formula(FACTORS[:2]), data) for data in (frame, core))
    assert fit.n_dropped == {"missing": 0, "zero_weight": 0, "singleton": 500}
    assert fit.n_levels == expected.n_levels == {"worker": 60, "firm": 20}
    assert_allclose(fit.stderr, expected.stderr, rtol=1e-10)
    assert np.isnan(fit.residuals[-500:]).all()
    assert "500 alone in a level" in repr(fit)
    with pytest.raises(ValueError, match="each is a singleton"):
        fl.ols(make_formula(FACTORS[:2]), frame[-500:])


def test_missing_values_and_zero_weights_can_create_singletons():
    frame = make_panel().sort_values("worker", ignore_index=True)
    frame.loc[:1, "a"], frame.loc[2:3, "w"], frame.loc[3, "b"] = np.nan, 0, np.inf
    frame["firm"] = frame["firm"].astype("Int64").mask(frame.index == 7)
    fit = fl.ols(make_formula(FACTORS), frame, weights="w", cov_type="cluster", groups="firm")
    rest = frame.drop([0, 1, 2, 3, 4, 7])
    expected = fl.ols(make_formula(FACTORS), rest, weights="w", cov_type="cluster", groups="firm")
    assert (fit.n_dropped["singleton"], sum(fit.n_dropped.values())) == (1, 6)
    assert_allclose(fit.covariance, expected.covariance, rtol=1e-8)


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("design", DESIGNS)
def test_an_absorbed_regressor_has_no_estimate(design, dtype):
    frame = make_panel(design)
    effect = np.sin(frame["worker"]) + np.sqrt(frame["firm"]) + 1000
    frame = frame.assign(fixed=effect.astype(dtype), one=1, twin=frame["b"] + frame["year"])
    fit = fl.ols(make_formula(FACTORS, "fixed + a + one + b + twin"), frame, cov_type="HC1")
    expected = fl.ols(make_formula(FACTORS), frame, cov_type="HC1")
    assert fit.dependent_features == ["fixed", "one", "b", "twin"]
    assert fit.df_resid == expected.df_resid
    for actual, expected_a in (fit.params, expected.params[0]), (fit.stderr, expected.stderr[0]):
        assert_allclose(actual, [np.nan, expected_a, np.nan, np.nan, np.nan], rtol=1e-8)
    assert_allclose(fit.predict(frame), expected.predict(frame), atol=1e-6)


def test_absorbed_categorical_term_is_reported_as_dependent():
    frame = make_panel()
    fit = fl.ols("y ~ C(year) * a | worker + year", frame, cov_type="cluster", groups="firm")
    expected = fl.ols("y ~ a + C(year):a | worker + year", frame, cov_type="cluster", groups="firm")
    assert fit.dependent_features == ["C(year)"] == fit.terms[:1]
    assert_allclose(
        [fit.params, fit.stderr], np.c_[[np.nan] * 2, [expected.params, expected.stderr]]
    )
    assert_allclose(fit.predict(frame), expected.predict(frame), atol=1e-7)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1"])
@pytest.mark.parametrize("design", DESIGNS)
def test_absorbed_outcome_has_zero_coefficients(design, cov_type):
    frame = make_panel(design).assign(u=lambda f: 1.1 * f["worker"] + np.sqrt(f["firm"]))
    fit, other = fl.ols("u + y ~ a | worker + firm", frame, cov_type=cov_type)
    assert_array_equal([*fit.params, *fit.stderr, fit.r2, fit.within_r2], [0, 0, 1, np.nan])
    assert np.nanmax(np.abs(fit.residuals)) < 1e-10
    assert_allclose(other.stderr, fl.ols("y ~ a | worker + firm", frame, cov_type=cov_type).stderr)


def test_effects_are_normalised_in_each_connected_set():
    first, second = make_panel(), make_panel(seed=1)
    frame = pd.concat([first, second.assign(worker=second.worker + 60, firm=second.firm + 20)])
    frame["worker"] = "w" + frame["worker"].astype(str)
    fit = pickle.loads(pickle.dumps(fl.ols(make_formula(FACTORS), frame)))
    assert fit.df_resid == build_wls(frame, FACTORS).df_resid
    assert fit.effects["firm"][0] == fit.effects["firm"][20] == fit.effects["year"][0] == 0
    fitted = frame[["a", "b"]] @ fit.params + sum(frame[f].map(fit.effects[f]) for f in FACTORS)
    assert_allclose(fitted, build_wls(frame, FACTORS).fit().fittedvalues, atol=1e-7)
    new = {"a": [1] * 5, "b": [0] * 5, "year": [0] * 5, "firm": [0, 20, 99, 0, 0]}
    predicted = fit.predict(new | {"worker": ["w1", "w1", "w1", "new", None]})
    assert_allclose(predicted, [fit.params[0] + fit.effects["worker"]["w1"], *[np.nan] * 4])


def test_combinations_labels_of_any_type_and_a_redundant_factor():
    frame = make_panel(n_workers=30, n_years=8)
    frame["combined"] = frame["firm"] % 3 * 10 + frame["year"]
    expected = build_wls(frame, ["worker", "combined"]).fit()
    frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(frame["year"], "D")
    frame["sector"] = pd.Categorical.from_codes(frame["firm"] % 3, ["x", "y", "z", "unused"])
    frame["worker"] = frame["worker"] / 7
    fit = fl.ols("y ~ a + b | worker + day + sector:day", frame)
    assert_allclose(fit.stderr, expected.bse[:2], rtol=1e-10)
    assert ("z", pd.Timestamp("2020-01-03")) in fit.effects["sector:day"]
    assert_allclose(fit.predict(frame[::-1]), expected.fittedvalues[::-1], atol=1e-7)


def test_wald_test_accepts_only_estimable_contrasts():
    frame = make_panel().assign(
        treated=lambda f: f["worker"] % 2 == 0, fixed=lambda f: f["worker"] ** 2
    )
    fit = fl.ols("y ~ fixed + a + C(year):treated | worker + year", frame)
    term = "C(year, contr.treatment(base=0))"
    rebased = fl.ols(f"y ~ a + {term}:treated | worker + year", frame)
    assert_allclose(fit.wald_test("a = 1"), rebased.wald_test("a = 1"))
    actual = fit.wald_test("C(year)[3]:treated = C(year)[0]:treated")
    assert_allclose(actual, rebased.wald_test(f"{term}[T.3]:treated"))
    with pytest.raises(ValueError, match="cannot test"):
        fit.wald_test("fixed")


@pytest.mark.parametrize(
    "options",
    [
        {"cov_type": "cluster", "groups": ["year", "worker"]},
        {"cov_type": "CR3", "groups": "firm"},
        {"cov_type": "HC1"},
        {"cov_type": "HAC", "maxlags": 2, "time": "a"},
    ],
)
def test_fit_without_regressors(options):
    frame = make_panel()
    fit = fl.ols("y ~ 1 | firm", frame, **options)
    assert fit.terms == []
    assert fit.effects["firm"] == pytest.approx(frame.groupby("firm")["y"].mean().to_dict())
    assert fit.r2 == pytest.approx(build_wls(frame, ["firm"], ()).fit().rsquared)
    assert "Absorbed: firm (20 levels)" in repr(fit)


def test_an_event_study_keeps_its_base_year():
    frame = make_panel(n_years=12).assign(treated=lambda f: f["worker"] % 2 == 0)
    term, years = "C(year, contr.treatment(base=2))", [0, 1, *range(3, 12)]
    fit = fl.ols(f"y ~ {term}:treated + a | worker + year", frame)
    assert fit.terms == ["a", *(f"{term}[T.{year}]:treated" for year in years)]
    events = {f"e{year}": 1.0 * frame["treated"] * (frame["year"] == year) for year in years}
    expected = build_wls(frame.assign(**events), ["worker", "year"], ["a", *events]).fit()
    assert_allclose(fit.params, expected.params[:12], rtol=1e-9)
    joint = expected.f_test(np.eye(11, len(expected.params), 1))
    assert fit.wald_test(f"{term}:treated").p_value == pytest.approx(joint.pvalue, rel=1e-8)


@pytest.mark.parametrize(
    ("groups", "n_counted"), [("worker", 2 + 20 + 4), ("team", 2 + 20 + 4), ("shift", 2 + 60 + 23)]
)
def test_effects_nested_in_clusters_are_not_counted(groups, n_counted):
    frame = make_panel().assign(team=lambda f: f["worker"] // 4, shift=np.arange(300) % 11)
    fit = fl.ols(make_formula(FACTORS), frame, weights="w", cov_type="cluster", groups=groups)
    options = {"groups": frame[groups], "use_correction": False}
    raw = build_wls(frame, FACTORS, weights="w").fit(cov_type="cluster", cov_kwds=options)
    G = frame[groups].nunique()
    expected = np.asarray(raw.cov_params())[:2, :2] * G / (G - 1) * 299 / (300 - n_counted)
    assert_allclose(fit.covariance, expected, rtol=1e-8)


def test_jackknife_matches_refits_and_requires_nested_effects():
    frame = make_panel().assign(team=lambda f: f["worker"] // 6)
    options = {"weights": "w", "cov_type": "CR3", "groups": "team"}
    fit = fl.ols("y ~ a + b | worker + team:year", frame, **options)
    frame["combined"] = frame["team"] * 10 + frame["year"]
    refits = [
        build_wls(frame[frame["team"] != team], ["worker", "combined"], weights="w")
        .fit()
        .params[:2]
        for team in range(10)
    ]
    deviations = np.array(refits) - fit.params
    assert_allclose(fit.covariance, 0.9 * deviations.T @ deviations, rtol=1e-8)
    with pytest.raises(ValueError, match=r"one cluster, but those of 'year' do not"):
        fl.ols("y ~ a + b | worker + year", frame, **options)
    with pytest.raises(ValueError, match="needs leverages"):
        fl.ols("y ~ a + b | worker", frame, cov_type="HC3")


@pytest.mark.parametrize("scale", [1e-170, 1e170])
def test_squares_out_of_range_raise(scale):
    with pytest.raises(ValueError, match="Rescale"):
        fl.ols("y ~ a | worker", make_panel().assign(a=lambda f: scale * f["a"]))


@pytest.mark.skipif(not WAGES.exists(), reason="The wage panel is not part of the project.")
@pytest.mark.parametrize(
    ("cov_type", "groups", "stderr", "p_value"),
    [
        ("nonrobust", None, 0.01906947006, 0.0001406069378),
        ("HC1", None, 0.0189331769, 0.0001258448514),
        ("cluster", "nr", 0.02230813155, 0.00119321751),
        ("cluster", "year", 0.01883156059, 0.006218537828),
    ],
)
def test_wage_panel_matches_fixest(cov_type, groups, stderr, p_value):
    formula = "lwage ~ union + married + expersq + hours + educ | nr + year"
    fit = fl.ols(formula, pd.read_csv(WAGES), cov_type=cov_type, groups=groups)
    assert fit.dependent_features == ["educ"]
    assert_allclose(
        [fit.params[0], fit.r2, fit.within_r2, fit.stderr[0], fit.p_values[0]],
        [0.07267333764, 0.6309348414, 0.04743668353, stderr, p_value],
        rtol=3e-9,
    )
