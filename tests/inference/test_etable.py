"""Summaries in `maketables.ETable`."""

import html

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import fastlin as fl

maketables = pytest.importorskip("maketables")


@pytest.fixture
def frame(rng):
    frame = pd.DataFrame(rng.normal(size=(90, 3)), columns=["x_1", "50% <b> $#", "y_{a}"])
    return frame.assign(co_type=["A", "R&D", r"a\\b^~"] * 30, firm_id=np.arange(90) // 9)


def test_fits_are_side_by_side(frame):
    absorbed = fl.ols("`y_{a}` ~ x_1 | firm_id", frame, cov_type="cluster", groups="firm_id")
    summary = fl.LinearRegression().fit(frame[["x_1"]], frame["y_{a}"]).summary()
    options = {"coef_fmt": "b:.4f se:.4f ci95l:.4f", "labels": {"x_1": "Size"}}
    stats = ["N", "n_clusters", "se_type", "r2_within"]
    table = maketables.ETable([absorbed, summary], model_stats=stats, **options).df
    assert [*table.loc["coef"].index] == ["Size", "Intercept"]
    assert table.iloc[0].tolist() == [
        f"{fit.params[-1]:.4f} {fit.stderr[-1]:.4f} {fit.conf_int()[-1, 0]:.4f}"
        for fit in (absorbed, summary)
    ]
    assert table.loc["fe"].to_numpy().tolist() == [["x", "-"]]
    expected = [["90", "90"], ["10", "-"], ["cluster", "classical"]]
    assert table.loc["stats"].to_numpy().tolist()[:3] == expected


def test_names_stay_text(frame):
    terms = "x_1:co_type + `50% <b> $#` + C(firm_id % 2)"
    fit = fl.ols(f"`y_{{a}}` ~ {terms} | C(firm_id // 4 + 1)", frame)
    table = maketables.ETable([fit])
    latex, page = table.make("tex"), table.make("gt").as_raw_html()
    for name, escaped in {
        "y_{a}": r"y\_\{a\}",
        "x_1": r"x\_1",
        "co_type=R&D": r"co\_type=R\&D",
        r"a\\b^~": r"a\textbackslash{}\textbackslash{}b\textasciicircum{}\textasciitilde{}",
        "50% <b> $#": r"50\% \textless{}b\textgreater{} \$\#",
        "firm_id % 2": r"firm\_id \% 2",
        "C(firm_id // 4 + 1)": r"C(firm\_id // 4 + 1) & x",
    }.items():
        assert escaped in latex
        assert html.escape(name) in page
    assert "\N{INVISIBLE SEPARATOR}" not in latex + page + table.make("typst")


def test_levels_share_their_rows_with_statsmodels(frame):
    frame, formula = frame.assign(arm=[*"ab"] * 45), "x_1 ~ C(firm_id) + arm"
    table = maketables.ETable([fl.ols(formula, frame), smf.ols(formula, frame).fit()]).df.loc[
        "coef"
    ]
    assert table.iloc[:, 0].tolist() == table.iloc[:, 1].tolist()
    listed = maketables.ETable([fl.ols("x_1 ~ C(arm, levels=['b', 'a'])", frame)]).df.loc["coef"]
    assert listed.index[0] == "arm=a"


def test_default_labels_and_keep_match_the_names(frame, monkeypatch):
    monkeypatch.setattr(maketables.MTable, "DEFAULT_LABELS", {"x_1": "Size"})
    fits = [fl.ols(f"`y_{{a}}` ~ {terms}", frame) for terms in ("1 | firm_id", "x_1 + co_type")]
    table = maketables.ETable(fits, keep=["x_1"])
    assert [*table.df.loc["coef"].index] == ["Size"]


def test_periods_are_not_listed_as_clusters(rng):
    data = {"y": rng.random(90), "t": [*range(30)] * 3}
    clustered = fl.ols("y ~ 1", data, cov_type="cluster", groups="t")
    by_period = fl.ols("y ~ 1", data, cov_type="DK", time="t", maxlags=1)
    assert [fit.__maketables_stat__("n_clusters") for fit in (clustered, by_period)] == [30, None]


def test_the_smallest_first_stage_f_is_shown(rng):
    data = dict(zip(["y", "a", "b", "z", "w"], rng.standard_normal((5, 90)), strict=True))
    data["a"] += data["z"]
    fits = [fl.ols(formula, data) for formula in ("y ~ a", "y ~ 1 | a + b ~ z + w")]
    expected = fl.ols("b ~ z + w", data).f_value
    row = maketables.ETable(fits).df.loc["stats"].loc["First-stage F"]
    assert [*row] == ["-", f"{expected:.3f}"]
    assert "First-stage F" not in maketables.ETable(fits[:1]).df.loc["stats"].index
