"""A term is NaN exactly if some cluster or row is needed to estimate it. Others keep their size."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st

import fastlin as fl
from fastlin.inference.unit_leverage import AbsorbedSample
from tests.inference.test_summary import make_cov_options
from tests.inference.test_zero_variance import UNCLUSTERED_OPTIONS, assert_nan_only_at, fit_summary


def find_lost_terms(design, groups):
    """Return which terms leave the row space of `design` when one of the groups is omitted."""
    is_lost = np.zeros(design.shape[1], bool)
    for label in np.unique(groups):
        retained = design[groups != label]
        is_lost |= (np.linalg.pinv(retained, rcond=1e-10) @ retained).diagonal() < 1 - 1e-9
    return is_lost


def make_panel(rng, n_units=12, n_periods=8):
    unit, period = np.divmod(np.arange(n_units * n_periods), n_periods)
    x, y = rng.standard_normal((2, len(unit)))
    return pd.DataFrame({"y": y, "x": x, "unit": unit, "period": period})


@settings(max_examples=25)
@given(seed=st.integers(0, 999), n_clusters=st.integers(3, 12), fit_intercept=st.booleans())
def test_nan_terms_match_leave_one_out_ranks(seed, n_clusters, fit_intercept):
    rng = np.random.default_rng(seed)
    groups, weights = np.arange(120) % n_clusters, rng.lognormal(size=120)
    supports = rng.random((n_clusters, 5)) < rng.uniform(0.1, 0.8, 5)
    X = supports[groups] * np.where(rng.random(5) < 0.5, 1, rng.standard_normal((120, 5)))
    options = {"cov_type": "cluster", "groups": groups}
    summary = fit_summary(X, rng.standard_normal(120), weights, fit_intercept, **options)
    design = np.column_stack([np.ones(120), X]) if fit_intercept else X
    np.testing.assert_array_equal(np.isnan(summary.stderr), find_lost_terms(design, groups))


@pytest.mark.parametrize("source", ["memory", "list", "generator", "dask"])
@pytest.mark.parametrize("two_way", [False, True])
@pytest.mark.parametrize("n_treated", [1, 2])
def test_lone_treated_cluster_is_nan(rng, source, two_way, n_treated):
    firm, x, y = np.arange(6000) % 30, *rng.standard_normal((2, 6000))
    X = np.column_stack([1.7e9 + 1e4 * x, 1e-9 * (firm < n_treated)])
    y += rng.standard_normal(30)[firm]
    groups = np.column_stack([np.arange(6000) // 300, firm]) if two_way else firm
    # A label is the same cluster in any dtype.
    batches = [(X[:2000], y[:2000], None, groups[:2000])]
    batches += [(X[2000:], y[2000:], None, groups[2000:].astype(float))]
    lazy = [da.from_array(values, chunks=3000) for values in (X, y, groups)]
    arguments = {
        "memory": {"X": X, "y": y, "groups": groups},
        "list": {"batches": batches},
        "generator": {"batches": iter(batches)},
        "dask": dict(zip(["X", "y", "groups"], lazy, strict=True)),
    }
    summary = fl.LinearRegression().fit(X, y).summary(**arguments[source], cov_type="cluster")
    np.testing.assert_array_equal(np.isnan(summary.stderr), [False, False, n_treated == 1])
    design = sm.add_constant(np.column_stack([x, firm < n_treated]))
    expected = sm.OLS(y, design).fit(cov_type="cluster", cov_kwds={"groups": groups})
    assert summary.t_values[1] == pytest.approx(expected.tvalues[1], rel=1e-7)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("n_nested", [0, 1])
def test_level_within_one_cluster_is_nan_among_many(rng, fit_intercept, n_nested):
    level, groups = rng.integers([[40], [6]], size=(2, 60_000))
    groups[level >= 40 - n_nested] = 3
    X, y = pd.DataFrame({"level": pd.Categorical(level)}), rng.random(60_000)
    summary = fit_summary(X, y, None, fit_intercept, cov_type="cluster", groups=groups)
    assert summary.zero_variance_terms == ["level_39"] * n_nested


def test_cluster_dummies_beside_a_slope_are_nan(rng):
    panel = make_panel(rng)
    summary = fl.ols("y ~ x + C(unit)", panel, cov_type="cluster", groups="unit")
    assert_nan_only_at(summary, [0, *range(2, 13)])
    for loaded in summary, pickle.loads(pickle.dumps(summary)):
        assert np.isnan(loaded.wald_test("unit").p_value)
        assert np.isnan(loaded.wald_test("x + intercept = 0").f_value)
        assert loaded.wald_test("x = 0").p_value == pytest.approx(summary.p_values[1])


@pytest.mark.parametrize("options", UNCLUSTERED_OPTIONS)
def test_difference_that_omits_a_single_row_level_is_testable(rng, options):
    level = np.append(0, 1 + np.arange(59) % 2)
    X, y = np.column_stack([rng.standard_normal(60), level == 1, level == 2]), rng.random(60)
    summary = fit_summary(X * [1e-100, 1e100, 1e100], y, **options)
    assert_nan_only_at(summary, [0, 2, 3])
    lags = {"maxlags": options["maxlags"]} if "maxlags" in options else None
    expected = sm.OLS(y, sm.add_constant(X)).fit(cov_type=options["cov_type"], cov_kwds=lags)
    actual = summary.wald_test([0, 0, 1, -1]).f_value
    assert actual == pytest.approx(expected.f_test([0, 0, 1, -1]).fvalue)


@pytest.mark.parametrize("container", [list, iter])
def test_single_row_level_in_a_stream_is_nan(rng, container):
    level = pd.Categorical(np.append(np.arange(59) % 2, 2))
    X, y = pd.DataFrame({"x": rng.random(60), "level": level}), rng.random(60)
    batches = container([(X[:30], y[:30]), (X[30:], y[30:])])
    summary = fl.LinearRegression().fit(X, y).summary(batches=batches, cov_type="HC1")
    assert_nan_only_at(summary, [3])


@pytest.mark.parametrize("options", [*UNCLUSTERED_OPTIONS, make_cov_options(90)["one-way"]])
def test_level_with_constant_outcome_keeps_its_error(rng, options):
    is_constant = np.arange(90) % 2
    summary = fit_summary(is_constant[:, None], rng.random(90) * (1 - is_constant), **options)
    assert summary.stderr[1] == pytest.approx(summary.stderr[0])


@pytest.mark.parametrize("kind", ["HC0", "HC1", "HC2", "HC3", "HAC", "one-way", "two-way", "CR3"])
@pytest.mark.parametrize("design", ["treated cluster", "cluster dummies", "treated row"])
def test_size_under_the_null(rng, kind, design):
    """Each of 200 targets is one replication. A NaN p-value does not reject."""
    unit, period = np.divmod(np.arange(600), 20)
    dummies = {
        "treated cluster": unit == 0,
        "cluster dummies": np.eye(30)[unit, 1:],
        "treated row": np.arange(600) == 7,
    }[design]
    X, Y = np.column_stack([rng.standard_normal(600), dummies]), rng.standard_normal((600, 200))
    options = make_cov_options(600).get(kind, {"cov_type": kind})
    if kind in ("one-way", "two-way", "CR3"):
        options["groups"] = np.column_stack([unit, period]) if kind == "two-way" else unit
    if kind == "CR3" or (kind in ("HC2", "HC3") and design == "treated row"):
        with pytest.raises(ValueError, match=r"alone determines|leverage"):
            fit_summary(X, Y, **options)
        return
    p_values = np.array([summary.p_values for summary in fit_summary(X, Y, **options)])
    assert 0.01 < (p_values[:, 1] < 0.05).mean() < 0.11
    assert (p_values[:, 2:] < 0.05).mean() < 0.16


def test_the_jackknife_keeps_its_size_with_few_treated_clusters(rng):
    unit = np.arange(600) // 20
    Y = rng.standard_normal((600, 400)) + rng.standard_normal((30, 400))[unit]
    rates = {}
    for cov_type in "cluster", "CR3":
        summaries = fit_summary(unit[:, None] < 4, Y, cov_type=cov_type, groups=unit)
        rates[cov_type] = np.mean([summary.p_values[1] < 0.05 for summary in summaries])
    assert rates["CR3"] < min(0.13, rates["cluster"])


@pytest.mark.parametrize(
    "options", [*make_cov_options(900).values(), {"cov_type": "CR3", "groups": np.arange(900) % 9}]
)
@pytest.mark.parametrize("noise", [0, 1e-11])
def test_perfect_fit_calls_no_rounding_significant(rng, options, noise):
    X = np.column_stack([rng.integers(1000, size=(900, 2)), rng.standard_normal((900, 6))])
    y = X[:, 0] / 3 + X[:, 1] + noise * rng.standard_normal(900)
    summary = fit_summary(X, y, **options)
    assert not (summary.p_values[[0, *range(3, 9)]] < 0.5).any()
    assert summary.p_values[1:3].max() < 1e-50
    assert summary.f_p_value < 1e-30 or noise


def test_r2_of_an_intercept_is_never_negative():
    for seed in range(20):
        y = np.random.default_rng(seed).normal(3, 2, 100)
        assert "R2 0.000000, adjusted 0.000000" in str(fl.ols("y ~ 1", {"y": y}))


def test_two_way_repair_clips_eigenvalues_in_any_units(rng):
    groups, y = rng.integers(6, size=(200, 2)), rng.standard_normal(200)
    Z = np.linalg.qr(sm.add_constant(rng.standard_normal((200, 7))))[0]
    raw = sm.OLS(y, Z).fit(cov_type="cluster", cov_kwds={"groups": groups}).cov_params()
    values, vectors = np.linalg.eigh(raw)
    expected = ((vectors * np.maximum(values, 0)) @ vectors.T)[1:, 1:]
    units = 10.0 ** np.arange(-30, 40, 10)
    summary = fit_summary((Z[:, 1:] + 50) * units, y, cov_type="cluster", groups=groups)
    np.testing.assert_allclose(summary.covariance[1:, 1:] * np.outer(units, units), expected, 1e-7)
    np.testing.assert_array_equal(np.isnan(summary.stderr[1:]), raw.diagonal()[1:] < 0)
    assert summary.is_covariance_repaired
    assert np.isnan([summary.f_value, summary.wald_test(np.eye(8)[1:]).f_value]).all()
    term = np.nanargmax(summary.p_values)
    assert summary.wald_test(np.eye(8)[term]).p_value == pytest.approx(summary.p_values[term])
    assert "negative eigenvalues" in str(summary)


def test_jackknife_error_recommends_no_other_cov_type(rng):
    panel = make_panel(rng).eval("treated = unit == 0")
    with pytest.raises(ValueError, match="CR3 is undefined") as error:
        fl.ols("y ~ x + treated", panel, cov_type="CR3", groups="unit")
    assert "cov_type" not in str(error.value)


@pytest.mark.parametrize(("n_treated", "n_searches"), [(1, 2), (12, 1)])
def test_second_stage_is_searched_only_if_the_first_has_a_direction(
    rng, monkeypatch, n_treated, n_searches
):
    panel = make_panel(rng).assign(z=rng.standard_normal(96))
    panel = panel.assign(price=panel.z + rng.standard_normal(96))
    panel["treated"] = (panel.unit < n_treated) * rng.standard_normal(96)
    calls, iterate = [], AbsorbedSample.iter_subsamples
    monkeypatch.setattr(AbsorbedSample, "iter_subsamples", lambda s: calls.append(s) or iterate(s))
    fit = fl.ols("y ~ x + treated | period | price ~ z", panel, cov_type="cluster", groups="unit")
    assert len(calls) == n_searches
    for stage in fit, fit.first_stage["price"]:
        is_lost = np.equal(stage.terms, "treated") & (n_treated == 1)
        np.testing.assert_array_equal(np.isnan(stage.stderr), is_lost)
