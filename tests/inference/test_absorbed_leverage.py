"""With absorbed effects, the same terms are NaN as with dummies for them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow.dataset import dataset

import fastlin as fl
from tests.inference.test_unit_leverage import find_lost_terms, make_panel


@pytest.mark.parametrize("n_units", [3, 21])
@pytest.mark.parametrize(
    "treated",
    [
        "(unit == 1) & (period > 3)",
        "(unit != 1) & (period > 3)",
        "(unit < 2) & (period > 3)",
        "(unit == 1) * period",
    ],
)
@pytest.mark.parametrize("absorbed", [["unit"], ["unit", "period"]])
def test_nan_terms_match_leave_one_out_ranks(rng, n_units, treated, absorbed):
    panel = make_panel(rng, n_units).sample(frac=0.9, random_state=0)
    panel["treated"], panel["weight"] = 1e9 * panel.eval(treated), rng.lognormal(size=len(panel))
    formula = f"y ~ x + treated | {' + '.join(absorbed)}"
    summary = fl.ols(formula, panel, weights="weight", cov_type="cluster", groups="unit")
    dummies = [np.eye(21)[panel[name]] for name in absorbed]
    design = np.column_stack([panel.x, panel.treated / 1e9, *dummies])
    np.testing.assert_array_equal(np.isnan(summary.stderr), find_lost_terms(design, panel.unit)[:2])


@pytest.mark.parametrize("groups", ["unit", ["period", "unit"]])
@pytest.mark.parametrize("n_treated", [1, 3, 100])
def test_subsamples_do_not_hide_a_lone_treated_unit(rng, groups, n_treated):
    panel = make_panel(rng, 200, 150)
    panel["treated"] = 1.0 * (panel.unit < n_treated) * (panel.period > 100)
    panel["y"] += panel.treated * rng.standard_normal(200)[panel.unit]
    summary = fl.ols("y ~ x + treated | unit + period", panel, cov_type="cluster", groups=groups)
    assert summary.zero_variance_terms == ["treated"] * (n_treated == 1)


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("n_treated", [1, 2])
@pytest.mark.parametrize(("n_rows", "fraction"), [(2000, 0.9), (2000, 0.97), (40_000, 0.55)])
def test_lone_cluster_with_most_of_its_levels_is_nan(rng, is_stream, n_treated, n_rows, fraction):
    level, position = np.divmod(np.arange(n_rows), 100)
    treated = (level < n_rows // 500) & (position < 100 * fraction)
    cluster = np.where(treated, 40 + position % n_treated, rng.integers(40, size=n_rows))
    x, y = rng.standard_normal((2, n_rows))
    frame = pd.DataFrame({"y": y, "x": x, "treated": 1.0 * treated, "a": level, "g": cluster})
    frame = frame.sample(frac=1, random_state=0)
    data = dataset([pa.table(frame[:700]), pa.table(frame[700:])]) if is_stream else frame
    summary = fl.ols("y ~ x + treated | a", data, cov_type="cluster", groups="g")
    assert summary.zero_variance_terms == ["treated"] * (n_treated == 1)


@pytest.mark.parametrize("n_treated", [1, 2])
def test_lone_cluster_with_most_links_between_levels_is_nan(rng, n_treated):
    """It has about 10% of any level's rows, but demeaning moves 95% of its leverage to others."""
    block, is_link = np.arange(8000) % 2, np.arange(8000) < 800
    a, b = 4 * np.array([block, block * ~is_link]) + rng.integers(4, size=(2, 8000))
    treated = is_link & (block == 1) & (np.arange(8000) < 760)
    cluster = np.where(
        treated, 400 + rng.integers(n_treated, size=8000), rng.integers(400, size=8000)
    )
    x, y = rng.standard_normal((2, 8000))
    frame = {"y": y, "x": x, "treated": 1.0 * treated, "a": a, "b": b, "g": cluster}
    summary = fl.ols("y ~ x + treated | a + b", frame, cov_type="cluster", groups="g")
    assert summary.zero_variance_terms == ["treated"] * (n_treated == 1)


def test_long_cycles_through_many_clusters_are_not_nan(rng):
    """Omitting a quarter of the clusters breaks both cycles, but omitting one does not."""
    cycle, position = np.divmod(np.arange(120), 60)
    x, y = rng.standard_normal((2, 120))
    a, b = 30 * cycle + position // 2, 30 * cycle + (position + 1) // 2 % 30
    frame = {"y": y, "x": x, "a": a, "b": b, "g": a}
    assert np.isfinite(fl.ols("y ~ x | a + b", frame, cov_type="cluster", groups="g").stderr).all()


def test_every_unit_trend_is_nan(rng):
    panel = make_panel(rng, 20)
    trends = {f"trend{unit}": panel.period * (panel.unit == unit) for unit in range(1, 20)}
    formula = f"y ~ x + {' + '.join(trends)} | unit + period"
    summary = fl.ols(formula, panel.assign(**trends), cov_type="cluster", groups="unit")
    assert summary.zero_variance_terms == [*trends]


@pytest.mark.parametrize("n_treated", [1, 2])
@pytest.mark.parametrize(
    "options", [{"cov_type": "HC1"}, {"cov_type": "HAC", "maxlags": 2, "time": "time"}]
)
def test_single_treated_row_is_nan(rng, n_treated, options):
    panel = make_panel(rng).assign(treated=lambda frame: 1.0 * (frame.index < n_treated))
    summary = fl.ols("y ~ x + treated | unit + period", panel.assign(time=-panel.index), **options)
    assert summary.zero_variance_terms == ["treated"] * (n_treated == 1)
