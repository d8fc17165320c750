"""Linear combinations, the ANOVA table and shortened names."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st

import fastlin as fl

COV_OPTIONS = [{"cov_type": kind} for kind in ("nonrobust", "HC0", "HC1", "HC2", "HC3")]
COV_OPTIONS += [{"cov_type": "cluster", "groups": "firm"}, {"cov_type": "HAC", "maxlags": 3}]


def make_frame(rng, n_rows=200):
    frame = pd.DataFrame(rng.normal(size=(n_rows, 3)), columns=["a", "b", "y"])
    frame["arm"], frame["firm"] = rng.choice([*"pqr"], n_rows), rng.integers(20, size=n_rows)
    return frame.assign(w=rng.uniform(0.5, 2, n_rows), year=rng.integers(-2, 2, size=n_rows))


def fit_statsmodels(formula, frame, cov_type="nonrobust", **options):
    if "groups" in options:
        options["groups"] = frame[options["groups"]]
    model = smf.wls(formula, frame, weights=frame["w"])
    return model.fit(cov_type=cov_type, cov_kwds=options or None, use_t=True)


@pytest.mark.parametrize("options", COV_OPTIONS, ids=str)
def test_contrasts_and_terms_match_statsmodels(rng, options):
    frame, formula = make_frame(rng), "y ~ arm + a + b + arm:b"
    frame.loc[:4, "a"] = np.nan
    fit = fl.ols(formula, frame, weights="w", **options)
    reference = fit_statsmodels(formula, frame.dropna(), **options)
    actual = fit.estimate_contrast("a - 2*b, arm[T.q] = arm[r]")
    expected = reference.t_test("a - 2*b, arm[T.q] - arm[T.r]")
    assert actual.terms == ["a - 2*b", "arm[q] - arm[r]"]
    columns = expected.effect, expected.sd, expected.tvalue, expected.pvalue, expected.conf_int(0.1)
    np.testing.assert_allclose(actual.to_frame(level=0.9), np.column_stack(columns))
    table = fit.test_terms().to_frame()
    assert [*table.index] == ["arm", "a", "b", "arm:b"]
    expected = reference.wald_test_terms(scalar=True).table.loc[table.index]
    columns = ["statistic", "df_constraint", "df_denom", "pvalue"]
    np.testing.assert_allclose(table, expected[columns].astype(float))


def test_absorbed_effects_give_the_results_of_dummies(rng):
    frame = make_frame(rng)
    absorbed, dummies = (fl.ols(f"y ~ a + arm {f}", frame) for f in ("| firm", "+ C(firm)"))
    frames = [fit.estimate_contrast("a + arm[q]").to_frame() for fit in (absorbed, dummies)]
    np.testing.assert_allclose(*frames)
    np.testing.assert_allclose(absorbed.test_terms()["arm"], dummies.test_terms()["arm"])


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.integers(-3, 3), min_size=3, max_size=3).filter(any), st.integers(-150, 150))
def test_a_contrast_agrees_with_its_wald_test_in_any_units(row, exponent):
    frame = make_frame(np.random.default_rng(0))
    X, y = frame[["a", "b"]], frame["y"] * 10.0**exponent
    summary = fl.LinearRegression().fit(X, y).summary(X, y, cov_type="CR3", groups=frame["firm"])
    contrast = summary.estimate_contrast(row)
    assert contrast.p_values[0] == pytest.approx(summary.wald_test(row).p_value)
    np.testing.assert_array_equal(summary.estimate_contrast(contrast.terms).params, contrast.params)


def test_collinear_terms_are_tested_as_far_as_they_are_estimable(rng):
    frame = make_frame(rng).eval("is_q = 1e9 * (arm == 'q')").eval("twice = 2 * a")
    fit, reduced = (fl.ols(f"y ~ a + is_q + {term}", frame) for term in ("twice + arm", "twice"))
    full, tests = smf.ols("y ~ a + arm", frame).fit(), fit.test_terms()
    rss = reduced.residual_std**2 * reduced.df_resid
    assert tests["arm"][:2] == pytest.approx(((rss - full.ssr) / full.scale, 1))
    assert tests["a"].df_num == tests["is_q"].df_num == 0
    assert np.isnan(tests["a"].p_value)
    contrast = fit.estimate_contrast("a + 2*twice")
    np.testing.assert_allclose([*contrast.params, *contrast.stderr], [full.params.a, full.bse.a])
    with pytest.raises(ValueError, match=r"\['a', 'twice'\] are linearly dependent"):
        fit.estimate_contrast("a - twice")


def test_a_term_without_an_estimable_level_is_tested_by_differences(rng):
    frame = make_frame(rng).eval("treated = firm % 2")
    full, based = (
        fl.ols(f"y ~ {factor}:treated | firm + year", frame).test_terms()
        for factor in ("C(year)", "C(year, contr.treatment(base=-1))")
    )
    np.testing.assert_allclose([*full.values()], [*based.values()])


def test_what_the_clusters_cannot_estimate_is_nan(rng):
    frame = make_frame(rng).eval("treated = firm == 0").eval("half = firm % 2")
    fit = fl.ols("y ~ a + treated", frame, cov_type="cluster", groups="firm")
    assert np.isnan(fit.estimate_contrast("a, a + treated").stderr).tolist() == [False, True]
    tests = fl.ols("y ~ a + arm", frame, cov_type="cluster", groups="half").test_terms()
    assert np.isnan([tests["a"].f_value, tests["arm"].f_value]).tolist() == [False, True]


def test_names_constants_and_errors(rng):
    fit = fl.ols("y ~ a + b + arm", make_frame(rng))
    named = pickle.loads(pickle.dumps(fit.estimate_contrast({"<up>": "a + 1", "down": "-b"})))
    np.testing.assert_allclose(named.params, [fit.params[1] + 1, -fit.params[2]])
    assert "&lt;up&gt;" in named._repr_html_()
    assert fit.estimate_contrast("1 - a/2, arm").terms == ["-0.5*a + 1", "arm[q]", "arm[r]"]
    assert repr(pickle.loads(pickle.dumps(fit.test_terms()))) == repr(fit.test_terms())
    invalid = ("a - a", "must use a term"), ({"x": "arm"}, "1 names for 2"), ("aa", "^contrasts")
    for contrasts, message in invalid:
        with pytest.raises(ValueError, match=message):
            fit.estimate_contrast(contrasts)


def test_printed_names_are_short_unless_ambiguous(rng):
    frame, factor = make_frame(rng), "C(year, contr.treatment(base=-1))"
    fit = fl.ols(f"y ~ {factor}:a + a", frame)
    assert fit.terms[2] == fit.to_frame().index[2] == f"{factor}[T.-2]:a"
    for text in repr(fit), fit._repr_html_(), repr(fit.test_terms()):
        assert "contr" not in text
    assert "\nyear[-2]:a " in repr(fit)
    assert fit.wald_test("year[-2]:a") == fit.wald_test(fit.terms[2])
    clashing = fl.ols("y ~ C(arm) + `arm[q]`", frame.rename(columns={"a": "arm[q]"}))
    assert clashing.short_terms[1:] == ["C(arm)[T.q]", "arm[r]", "arm[q]"]


OFFSET = 1_700_000_000
PANEL_OPTIONS = [
    {"cov_type": "cluster", "groups": ["firm", "year"]},
    {"cov_type": "CR3", "groups": "firm"},
    {"cov_type": "DK", "time": "firm", "maxlags": 2},
]


def make_timestamp_frames(rng):
    """Return two frames whose columns `a` differ by exactly `OFFSET`."""
    centred = make_frame(rng).assign(a=rng.integers(-20, 20, 200))
    return centred, centred.assign(a=centred["a"] + OFFSET)


@pytest.mark.parametrize("options", COV_OPTIONS + PANEL_OPTIONS, ids=str)
@pytest.mark.parametrize("formula", ["y ~ arm * a + b", "y ~ 0 + arm + arm:a + b + I(2 * b)"])
def test_combinations_do_not_depend_on_a_timestamps_offset(rng, formula, options):
    centred, shifted = make_timestamp_frames(rng)
    reference = fl.ols(formula, centred, weights="w", **options)
    fit = pickle.loads(pickle.dumps(fl.ols(formula, shifted, weights="w", **options)))
    text = f"arm[q] + {OFFSET}*arm[q]:a"
    actual, expected = fit.estimate_contrast(text), reference.estimate_contrast("arm[q]")
    np.testing.assert_allclose(actual.to_frame(), expected.to_frame(), rtol=1e-4)
    assert np.isfinite(actual.stderr).all()
    text = "arm[q], arm[q]:a"
    np.testing.assert_allclose(fit.wald_test(text), reference.wald_test(text), rtol=1e-4)
    expected = reference.predict_interval(centred, kind="mean")
    np.testing.assert_allclose(fit.predict_interval(shifted, kind="mean"), expected, atol=1e-5)


def test_a_timestamp_does_not_hide_a_direction_with_no_robust_error(rng):
    frames = make_timestamp_frames(rng)
    # The two rows of the level "s" alone determine its line.
    frames = [frame.assign(arm=["s", "s", *"pq" * 99]) for frame in frames]
    fits = [fl.ols("y ~ arm * a", frame, cov_type="HC1") for frame in frames]
    for fit, frame in zip(fits, frames, strict=True):
        assert np.isnan(fit.predict_interval(frame[:4], kind="mean")[:, 0]).tolist() == [1, 1, 0, 0]
    for fit, offset in zip(fits, [0, OFFSET], strict=True):
        contrast = fit.estimate_contrast(f"arm[s] + {offset}*arm[s]:a")
        assert np.isnan(contrast.stderr).all()


def test_table_attributes_do_not_need_maketables(rng):
    fit = fl.ols("y ~ a + b | firm + year", make_frame(rng))
    table = fit.__maketables_coef_table__
    assert [*table.index] == ["a", "b"]
    expected = np.column_stack([fit.params, fit.stderr, fit.p_values, fit.conf_int(0.9)])
    np.testing.assert_array_equal(table[["b", "se", "p", "ci90l", "ci90u"]], expected)
    assert (fit.__maketables_depvar__, fit.__maketables_fixef_string__) == ("y", "firm+year")
    statistics = [*map(fit.__maketables_stat__, ["N", "r2_within", "se_type", "unknown"])]
    assert statistics == [200, fit.within_r2, "classical", None]
