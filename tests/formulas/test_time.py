"""The `time` argument of `ols`, which orders the rows for HAC and Driscoll-Kraay errors."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import fastlin as fl
from tests.panels import compute_sandwich, make_panel
from tests.paths import read_real_data

HAC = {"cov_type": "HAC", "maxlags": 3}
DAYS = pd.bdate_range("2020-01-01", periods=80)
NAMES = [f"day {i}" for i in range(80)]


@pytest.fixture
def series():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 80)).cumsum(axis=1)
    return pd.DataFrame({"y": x + noise, "x": x, "season": np.arange(80) % 4, "t": DAYS})


def compute_expected_stderr(frame, formula="y ~ x + C(season)", weights=1.0):
    fit = smf.wls(formula, frame, weights=weights).fit(cov_type="HAC", cov_kwds={"maxlags": 3})
    return fit.bse["x"]


@pytest.mark.parametrize("formula", ["y ~ x + C(season)", "y ~ . | season"])
@pytest.mark.parametrize(
    ("times", "convert"),
    [
        (DAYS, pd.DataFrame),
        (DAYS.date, pl.from_pandas),
        (DAYS.tz_localize("UTC"), pa.table),
        (DAYS.to_period("D"), pd.DataFrame),
        (np.arange(80) ** 2 - 50, pl.from_pandas),
        (np.arange(80) / 12, pd.DataFrame),
        (pd.Categorical(range(80), np.roll(range(80), 7)), pd.DataFrame),
        (pd.Categorical(NAMES, NAMES, ordered=True), pd.DataFrame),
        (NAMES, lambda frame: pl.from_pandas(frame).cast({"t": pl.Enum(NAMES)})),
    ],
)
def test_time_orders_shuffled_rows(series, formula, times, convert):
    shuffled = series.assign(t=times).sample(frac=1, random_state=0).reset_index(drop=True)
    fit = fl.ols(formula, convert(shuffled), time="t", **HAC)
    assert_allclose(fit.stderr[fit.terms.index("x")], compute_expected_stderr(series), rtol=1e-8)
    assert_allclose(fit.residuals, shuffled["y"] - fit.predict(shuffled), atol=1e-8)


@pytest.mark.parametrize("formula", ["y ~ x + C(season)", "y ~ x | season"])
@pytest.mark.parametrize("step", [1, -1])
def test_dropped_rows_are_not_time_steps(series, formula, step):
    series["w"] = 1.0 + np.arange(80) % 3
    series.loc[[5, 6], "t"], series.loc[20, "x"], series.loc[30, "w"] = pd.NaT, np.nan, 0
    series.loc[[20, 30], "t"] = DAYS[0]
    fit = fl.ols(formula, series[::step], weights="w", time="t", **HAC)
    used = series.drop([5, 6, 20, 30])
    expected = compute_expected_stderr(used, weights=used["w"])
    assert_allclose(fit.stderr[fit.terms.index("x")], expected, rtol=1e-8)
    assert fit.n_missing == {"t": 2, "x": 1}


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ a | worker", HAC, "with absorbed effects needs time"),
        ("y ~ a | worker", HAC | {"time": "year"}, "time='year' has several at 0"),
        ("y ~ a", HAC | {"time": "year"}, "one row for each time"),
        ("y ~ a", HAC | {"time": "text"}, "time='text' holds text"),
        ("y ~ a", HAC | {"time": "category"}, "time='category' holds text"),
        ("y ~ a", HAC | {"time": "absent"}, "time.*absent"),
        ("y ~ a", HAC | {"time": ["year", "firm"]}, "time must be the name of a column"),
        ("y ~ a", HAC | {"groups": "worker"}, "for a panel needs time"),
        ("y ~ a", HAC | {"cov_type": "DK"}, "for a panel needs time"),
        ("y ~ a", HAC | {"time": "year", "groups": "firm"}, "several at . in the unit"),
        ("y ~ a", HAC | {"time": "year", "groups": ["firm", "worker"]}, "one unit"),
        ("y ~ a", {"cov_type": "DK", "time": "year"}, "needs maxlags"),
        ("y ~ a", {"cov_type": "DK", "time": "year", "maxlags": 5}, "below the number of periods"),
        ("y ~ a", {"cov_type": "cluster", "groups": "firm:absent"}, "groups.*absent"),
        ("y ~ a", {"cov_type": "cluster", "groups": "firm^year"}, "use 'firm:year'"),
        ("y ~ a", {"time": "b"}, 'time needs cov_type="HAC"'),
    ],
)
def test_invalid_time_raises(formula, options, message):
    frame = make_panel().assign(text=[f"day {i}" for i in range(300)])
    with pytest.raises(ValueError, match=message):
        fl.ols(formula, frame.assign(category=frame["text"].astype("category")), **options)


PANEL_ERRORS = [{"cov_type": "HAC", "groups": "worker"}, {"cov_type": "DK"}]
PERIODS = np.array([0, 1, 3, 4, 8])  # No unit has the others.


@pytest.mark.parametrize("errors", PANEL_ERRORS)
@pytest.mark.parametrize(
    ("times", "periods"),
    [
        (1990 + 5 * PERIODS, PERIODS),
        (np.round(2000 + PERIODS / 12, 4), PERIODS),
        (pd.bdate_range("2020-01-01", periods=9, freq="BQE")[PERIODS], PERIODS),
        (pd.date_range("2020-03-01", periods=9, freq="W", tz="Europe/Paris")[PERIODS], PERIODS),
        (pd.date_range("2020-01-01", periods=9, freq="MS")[PERIODS].date, PERIODS),
        (pd.period_range("2020", periods=9, freq="M")[PERIODS], PERIODS),
        (np.array([20203, 20204, 20211, 20212, 20213]), np.arange(5)),
        (np.array([202011, 202012, 202101, 202102, 202103]), np.arange(5)),
        (np.array([20201230, 20201231, 20210104, 20210105, 20210106]), np.arange(5)),
        (DAYS[:5], np.arange(5)),
        (np.array([0, 2, 5, 9, 11]), np.arange(5)),
        (pd.Categorical([*"edcba"], [*"edcba"], ordered=True), np.arange(5)),
    ],
)
def test_panel_lags_follow_the_periods(errors, times, periods):
    frame = make_panel().query("a < 1.5").reset_index(drop=True)  # Units lack some periods too.
    frame["t"], frame["period"] = times[frame["year"].to_numpy()], periods[frame["year"]]
    frame.loc[:5, "w"] = 0
    fit = fl.ols("y ~ a + b", frame, weights="w", time="t", maxlags=2, **errors)
    X, options = (
        frame[6:].assign(one=1)[["one", "a", "b"]].to_numpy(),
        {"time": "period", "maxlags": 2},
    )
    weights = frame["w"].to_numpy()[6:]
    expected = compute_sandwich(frame[6:], X, fit.residuals[6:], weights, errors | options)
    assert_allclose(fit.covariance, expected, rtol=1e-9)


def test_a_long_panel_matches_statsmodels():
    frame = make_panel(n_workers=4000, n_years=12).sort_values(["worker", "year"])
    reference = smf.ols("y ~ a + b", frame)
    options = {"time": frame["year"].to_numpy(), "maxlags": 3, "use_correction": False}
    for errors, name in zip(PANEL_ERRORS, ["hac-panel", "hac-groupsum"], strict=True):
        fit = fl.ols("y ~ a + b", frame[::-1], time="year", maxlags=3, **errors)
        assert_allclose(fit.covariance, reference.fit(cov_type=name, cov_kwds=options).cov_params())


@pytest.mark.parametrize(
    ("errors", "expected"), [*zip(PANEL_ERRORS, [0.01871849864, 0.009772487309], strict=True)]
)
def test_wage_panel_matches_fixest(errors, expected):
    frame = read_real_data("wage_panel").rename(columns={"nr": "worker"})
    formula = "lwage ~ union + married + expersq + hours | worker + year"
    assert_allclose(fl.ols(formula, frame, time="year", maxlags=2, **errors).stderr[0], expected)


@pytest.mark.parametrize("effects", ["", "| worker"])
def test_a_term_that_needs_one_period_has_no_driscoll_kraay_error(effects):
    fit = fl.ols(
        f"y ~ a + I(year == 2) {effects}", make_panel(), cov_type="DK", time="year", maxlags=1
    )
    assert fit.zero_variance_terms == ["I(year == 2)"]
    assert "5 periods, so t has 4 degrees" in repr(fit)


@pytest.mark.parametrize(
    ("groups", "options"),
    [
        (["firm:year"], {"cov_type": "cluster"}),
        (["firm:year"], {"cov_type": "CR3"}),
        (["worker", "firm : year"], {"cov_type": "cluster"}),
        (["firm:worker"], HAC | {"time": "year"}),
    ],
)
def test_groups_may_be_a_combination(groups, options):
    frame = make_panel().assign(rare=lambda f: (f["firm"] == 3) & (f["year"] == 1))
    frame["firm"] = frame["firm"].astype("string").mask(frame.index < 4)
    formula = "y ~ a" + " + rare" * (options["cov_type"] == "cluster")
    actual = fl.ols(formula, frame, groups=groups, **options)
    columns = [name.strip() for name in groups[-1].split(":")]
    frame[groups[-1]] = frame.groupby(columns).ngroup()  # A column's own name takes precedence.
    expected = fl.ols(formula, frame.drop(columns="firm"), groups=groups, **options)
    assert_allclose(actual.to_frame(), expected.to_frame())
    assert actual.n_missing == {groups[-1]: 4}
