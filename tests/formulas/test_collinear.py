"""`collinear="drop"` equals a fit without the later of the dependent columns."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastlin as fl
from tests.panels import make_instrumented_panel

YEARS = [f"I(year == {year})" for year in range(5)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cov_type": "HC1", "weights": "n", "weights_type": "frequency"},
        {"cov_type": "cluster", "groups": "region", "weights": "w"},
        {"cov_type": "HAC", "groups": "worker", "time": "year", "maxlags": 1},
    ],
)
@pytest.mark.parametrize(
    ("retained", "dropped", "rest"),
    [
        ("a + b", ["I(10 ** 9 * a - b + 3)"], ""),
        ("0 + a + I(a + 1)", ["I(0 * b + 1)", "I(0 * b)"], ""),
        (" + ".join(YEARS[:4]), YEARS[4:], "| worker"),
        ("a + C(firm)", ["I(worker % 2)", "I(a + worker)", "I(firm == 3)"], "| worker"),
        ("a", ["I(2 * a)"], "| worker | e1 ~ z1 + z2"),
        ("1", ["I(worker / 3)"], "| worker"),
    ],
)
def test_dropping_equals_omitting(retained, dropped, rest, options):
    frame = make_instrumented_panel()
    frame.loc[:9, "y2"] = np.nan
    formula = f"y + y2 ~ {' + '.join([retained, *dropped])} {rest}"
    fits = fl.ols(formula, frame, collinear="drop", **options)
    for fit, expected in zip(
        fits, fl.ols(f"y + y2 ~ {retained} {rest}", frame, **options), strict=True
    ):
        assert (fit.terms, fit.dropped_features) == (expected.terms, dropped)
        assert fit.factor_terms == expected.factor_terms
        assert_allclose(fit.to_frame(), expected.to_frame(), rtol=1e-6)
        assert_allclose([fit.r2, fit.f_value], [expected.r2, expected.f_value])
        assert_allclose(fit.residuals, expected.residuals, atol=1e-7)
        loaded = pickle.loads(pickle.dumps(fit))
        assert_allclose(loaded.predict(frame), expected.predict(frame), atol=1e-7)
        assert f"determine them: {', '.join(dropped)}" in repr(loaded)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 999))
def test_the_dropped_columns_are_those_that_add_no_rank(seed):
    rng = np.random.default_rng(seed)
    X = rng.integers(-9, 9, (30, 4)) @ (rng.integers(-1, 2, (4, 7)) * (rng.random((4, 7)) < 0.6))
    ranks = [0, *(np.linalg.matrix_rank(X[:, : j + 1]) for j in range(7))]
    data = {f"x{j}": (x + 100) * 10.0 ** rng.integers(-8, 8) for j, x in enumerate(X.T)}
    fit = fl.ols("y ~ .", data | {"y": rng.normal(size=30)}, collinear="drop")
    assert fit.dropped_features == [f"x{j}" for j in np.flatnonzero(np.diff(ranks) == 0)]
    assert np.isfinite(fit.stderr).all()


def test_a_level_is_dropped_from_its_term():
    frame = make_instrumented_panel()
    fit = fl.ols("y ~ I(year / 2) + C(year) + a", frame, collinear="drop")
    assert fit.dropped_features == ["C(year)[T.4]"]
    assert fit.wald_test("year").df_num == 3
    expected = fl.ols("y ~ C(year) + a", frame)
    assert_allclose(fit.predict_interval(frame), expected.predict_interval(frame))


def test_naming_a_dropped_term_says_that_it_was_dropped():
    frame = make_instrumented_panel().eval("twice = 2 * a")
    fit = fl.ols("y ~ a + twice + I(year / 2) + C(year)", frame, collinear="drop")
    with pytest.raises(ValueError, match=r"The fit dropped \['twice'\]"):
        fit.wald_test("a = twice")
    with pytest.raises(ValueError, match=r"The fit dropped \['year\[4\]'\]"):
        fit.estimate_contrast(["C(year)[T.4] - a"])
    with pytest.raises(ValueError, match=r"The fit dropped \['twice'"):
        fl.plot.coefficients(fit, terms="twice")
    with pytest.raises(ValueError, match=r"as it is 0\.$"):
        fit.wald_test("twice_more")


def test_the_default_names_the_option():
    frame = make_instrumented_panel()
    assert 'collinear="drop"' in repr(fl.ols("y ~ a + I(2 * a)", frame))
    with pytest.raises(ValueError, match="collinear must be one of"):
        fl.ols("y ~ a", frame, collinear=True)
