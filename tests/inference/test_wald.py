import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import fastlin as fl
from tests.paths import FIXTURES


@pytest.fixture
def table(rng):
    return pd.DataFrame(rng.standard_normal((120, 3)) + 1, columns=[*"abc"]), rng.random(120)


def fit_summary(X, y):
    return fl.LinearRegression().fit(X, y).summary()


def assert_matches(actual, reference):
    expected = reference.fvalue, reference.df_num, reference.df_denom, reference.pvalue
    np.testing.assert_allclose(actual, expected, rtol=1e-9)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC3", "cluster"])
@pytest.mark.parametrize(
    "text", ["a = b, c = 0", "2*a - b = 1", "a", "a = b = c", "-a + b/4 + 1e-1 = c*2*3 - -.5"]
)
def test_matches_statsmodels(table, cov_type, text):
    X, y = table
    options = {"groups": np.arange(120) % 11} if cov_type == "cluster" else {}
    actual = fl.LinearRegression().fit(X, y).summary(X, y, cov_type=cov_type, **options)
    reference = sm.OLS(y, sm.add_constant(X)).fit(cov_type=cov_type, cov_kwds=options, use_t=True)
    assert_matches(actual.wald_test(text), reference.f_test(text))
    assert pickle.loads(pickle.dumps(actual)).wald_test(text) == actual.wald_test(text)


def test_matrices_and_redundant_restrictions(table):
    summary = fit_summary(*table)
    expected = pytest.approx(summary.wald_test("a = b + 1, c = 0"))
    assert summary.wald_test([[0, 1, -1, 0], [0, 0, 0, 1]], [1, 0]) == expected
    assert summary.wald_test(["a == b + 1", "c"]) == expected
    assert summary.wald_test("a = b + 1, c, a = a, 0.1*a + c = b/10 + 0.1, c") == expected
    assert summary.wald_test([0, 1, 0, 0]).p_value == pytest.approx(summary.p_values[1])


@pytest.mark.parametrize(
    "name", ["I(x**2)", "a, b = 3", "Very Good", "a:c", "-x", "C(y)[T.2]", "ab", " x", "`", "2a"]
)
def test_term_names_may_contain_operators(table, name):
    X, y = table
    renamed = fit_summary(X.rename(columns={"b": name}), y)
    expected = fit_summary(X, y).wald_test("2*b - a = 1, c = b")
    assert renamed.wald_test(f"2*`{name}` - a = 1, c = `{name}`") == expected
    if name == name.strip():
        assert renamed.wald_test(f"2*{name} - a = 1, c={name}") == expected


def test_ambiguous_text_raises(table):
    X, y = table
    for name in "a-b", "1":
        summary = fit_summary(X.rename(columns={"c": name}), y)
        with pytest.raises(ValueError, match="two ways"):
            summary.wald_test("a-b = 1")
        assert summary.wald_test("a - b = 1.0") == summary.wald_test([0, 1, -1, 0], 1)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_categorical_column_name_tests_all_levels(table, rng, fit_intercept):
    X, y = table
    X["cut"] = pd.Categorical(rng.choice([*"pqr"], 120), [*"opqr"])
    X["cut_x"] = rng.random(120)
    design = pd.get_dummies(X, dtype=float).drop(columns="cut_o")
    design = sm.add_constant(design.drop(columns="cut_p")) if fit_intercept else design
    reference = sm.OLS(y, design).fit().f_test("a, cut_q, cut_r" + ", cut_p" * (not fit_intercept))
    summary = fl.LinearRegression(fit_intercept=fit_intercept).fit(X, y).summary()
    assert_matches(summary.wald_test("cut, a"), reference)
    with pytest.raises(ValueError, match="must stand alone"):
        summary.wald_test("cut = a")


@pytest.mark.parametrize("unit", [1, 1e200])
def test_dependent_columns_allow_estimable_restrictions(rng, unit):
    X = pd.DataFrame(np.eye(3)[rng.integers(3, size=50)], columns=[*"abc"])
    y = rng.random(50)
    summary, reference = fit_summary(X * [unit, 1, 1], y), sm.OLS(y, X).fit()
    assert_matches(summary.wald_test(f"{unit}*a = b = c"), reference.f_test("a = b = c"))
    assert_matches(summary.wald_test("intercept + b = 1"), reference.f_test("b = 1"))
    with pytest.raises(ValueError, match="linearly dependent"):
        summary.wald_test("b = 0")


def test_more_restrictions_than_cluster_df_raises(table):
    X, y = table
    model = fl.LinearRegression().fit(X, y)
    summary = model.summary(X, y, cov_type="cluster", groups=np.arange(120) % 3)
    assert summary.wald_test("a, b")[1:3] == (2, 2)
    with pytest.raises(ValueError, match="than the clusters can support"):
        summary.wald_test("a, b, c")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a = 1, 2*a = 1"], "contradict"),
        (["a, 0 = 1"], "contradict"),
        (["a = a"], "at least one term"),
        (["a*b = 1"], "must be linear"),
        (["1/a = 1"], "must be linear"),
        (["a/0"], "finite"),
        (["a = intercep"], r"at 'intercep'. The nearest names are \['intercept'"),
        (["a ="], "its end"),
        ([""], "its end"),
        (["a > 0"], "at 'a > 0'"),
        (["a", 1], "values goes with a matrix"),
        ([[1, 0, 0]], "each of the 4 terms"),
        ([np.eye(4), [1, 2]], "one for each row"),
        ([pd.DataFrame(np.eye(4), columns=[*"abc", "intercept"])], "must follow the terms"),
    ],
)
def test_invalid_restrictions_raise(table, arguments, message):
    with pytest.raises(ValueError, match=message):
        fit_summary(*table).wald_test(*arguments)


def test_summary_pickled_by_0_1_0_supports_wald_test():
    path = FIXTURES / "pickles-0.1.0" / "summary-hc1.pkl"
    summary = pickle.loads(path.read_bytes())
    assert summary.wald_test(summary.terms[1:]).f_value == pytest.approx(summary.f_value)
