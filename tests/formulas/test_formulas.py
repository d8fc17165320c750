"""`ols` without effects, against formulaic's own dense matrices in statsmodels."""

import io
import pickle
import subprocess
import sys
import tracemalloc

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

import fastlin as fl
from tests.panels import make_panel

LIBRARIES = {
    "pandas": lambda frame: frame,
    "nullable": lambda frame: frame.convert_dtypes(),
    "polars": pl.from_pandas,
    "arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
    "dict": lambda frame: {name: column.to_numpy() for name, column in frame.items()},
}


@pytest.fixture
def frame():
    frame = make_panel()
    return frame.assign(
        arm=np.array(["red", "blue", "green"])[frame["firm"] % 3],
        size=pd.Categorical.from_codes(frame["worker"] % 2, ["small", "large"]),
        **{"the dose": frame["w"] ** 2},
    )


def build_reference(formula, frame, weights=None):
    y, X = formulaic.model_matrix(formula, frame)
    X = pd.DataFrame(X).rename(columns={"Intercept": "intercept"})
    return sm.WLS(pd.DataFrame(y).iloc[:, 0], X, frame[weights][X.index] if weights else 1)


def assert_matches(fit, expected):
    assert sorted(fit.terms) == sorted(expected.params.index)
    assert_allclose(fit.params, expected.params[fit.terms], rtol=1e-8, atol=1e-11)
    assert_allclose(fit.stderr, expected.bse[fit.terms], rtol=1e-8)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ 1",
        "y ~ a + b - 1",
        "log(w) ~ I(a**2) + poly(b, 3) + {a + b} + np.sin(`the dose`)",
        "y ~ bs(a, df=4) + center(b) + scale(`the dose`)",
        "y ~ arm + size + C(year)",
        "y ~ 0 + arm + size",
        "y ~ arm * size * a",
        "y ~ arm:size",
        "y ~ 0 + arm:size",
        "y ~ (a + b + arm)**2",
        "y ~ arm / a + a:b",
        "y ~ C(arm, contr.treatment(base='red')) / a",
        "y ~ poly(a, 2):arm",
        "y ~ C(arm, contr.treatment(base='red')) * a + C(year // 2)",
        "y ~ C(arm, contr.sum) * a + C(year, contr.poly)",
        "y ~ C(arm, levels=['red', 'green', 'blue'])",
        "y ~ C(arm, contr.SAS) * a",
        "y ~ C(arm, contr.SAS):a",
        "y ~ C(arm, {'linear': [1, 2, 4]}):a",
        "y ~ 0 + C(arm, {'linear': [1, 2, 4]}) + size",
        "y ~ C(arm, [[1, 0], [0, 2], [-1, -1]]):size",
        "y ~ bs(a, df=5, include_intercept=True) * size",
        "y ~ 0 + bs(a, df=5, include_intercept=True) + arm",
        "y ~ a * b * size - a:b:size - b",
    ],
)
def test_formulas_match_formulaic(formula, frame):
    fit, expected = fl.ols(formula, frame, weights="w"), build_reference(formula, frame, "w").fit()
    assert_matches(fit, expected)
    assert fit.r2 == pytest.approx(expected.rsquared, abs=1e-12)
    assert_allclose(fit.residuals, expected.resid, atol=1e-10)
    restored = pickle.loads(pickle.dumps(fit))
    assert_allclose(restored.predict(frame[5:9]), expected.fittedvalues[5:9], atol=1e-10)
    assert_array_equal(restored.residuals, fit.residuals)


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_library_drops_the_same_rows(library, frame):
    frame.loc[:2, "a"], frame.loc[2:3, "arm"], frame.loc[4, "size"] = np.nan, None, np.nan
    frame.loc[5, "w"], frame.loc[6, "w"], frame.loc[7, "the dose"] = np.nan, 0, -1
    formula = "y ~ center(a) * arm + C(size, levels=['small', 'large']) + log(`the dose`) + year"
    table = LIBRARIES[library](frame)
    fit = fl.ols(formula, table, weights="w", cov_type="HC3")
    assert fit.n_dropped == {"missing": 7, "zero_weight": 1, "singleton": 0}
    assert fit.n_missing == {"arm": 2, "size": 1, "center(a)": 3, "log(`the dose`)": 1, "w": 1}
    assert "Rows dropped: 7 with a missing value (2 in arm, " in repr(fit)
    retained = frame[8:].assign(a=frame["a"] - frame["a"].drop(6).mean())
    expected = build_reference(formula.replace("center", "I"), retained, "w").fit(cov_type="HC3")
    assert_allclose(np.sort(fit.stderr), np.sort(expected.bse), rtol=1e-9)
    assert_allclose(fit.residuals, expected.resid.reindex(frame.index), atol=1e-10)
    assert np.flatnonzero(np.isnan(fit.predict(table))).tolist() == [0, 1, 2, 3, 4, 7]


def test_one_missing_value_is_dropped_even_inside_code():
    frame = make_panel(n_workers=400)
    frame.loc[1001, "a"] = np.nan
    for formula in "y ~ a", "y ~ I(a > 0)", "y ~ C(a > 0)":
        assert_allclose(fl.ols(formula, frame).params, fl.ols(formula, frame.dropna()).params)


def test_code_accepts_column_names_with_dots_or_of_functions(frame):
    renamed = frame.rename(columns={"year": "C", "w": "log", "a": "Sepal.Length", "arm": "the.arm"})
    fit = fl.ols("y ~ C(C) + log(log) + poly(Sepal.Length.abs(), 2) + C(the.arm)", renamed)
    expected = fl.ols("y ~ C(year) + log(w) + poly(np.abs(a), 2) + arm", frame)
    assert_allclose(fit.params, expected.params)
    assert_allclose(fit.predict(renamed[:5]), expected.predict(frame[:5]))


def test_small_integers_do_not_overflow(frame):
    frame["age"] = (60 + frame["firm"]).astype(np.int8)
    expected = build_reference("y ~ I(age ** 2)", frame.astype({"age": float})).fit()
    assert_matches(fl.ols("y ~ I(age**2)", frame), expected)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("I(up + (b > 0))", lambda d: 1.0 * d.up + (d.b > 0)),
        ("I(-up)", lambda d: -1.0 * d.up),
        ("I(year.astype(str) == '3')", lambda d: 1.0 * (d.year == 3)),
        ("I(id % 2)", lambda d: 1.0 * (d.year % 2)),
        ("I(up & (year % 2))", lambda d: 1.0 * d.up * (d.year % 2)),
        ("np.square(id - 2**60 + 2**40 * year)", lambda d: (2.0**40 * d.year) ** 2),
        (
            "np.digitize(a, np.quantile(a, [0.3, 0.6]))",
            lambda d: pd.qcut(d.a, [0, 0.3, 0.6, 1], False),
        ),
        ("I(firm.map(firm.value_counts()))", lambda d: d.groupby("firm").a.transform("size")),
        ("I(a - a.mean())", lambda d: d.a - d.a.mean()),
        ("I(a > np.median(a))", lambda d: 1.0 * (d.a > d.a.median())),
    ],
)
def test_code_matches_a_precomputed_column_in_fit_and_predict(code, expected, frame):
    frame = frame.assign(up=frame["a"] > 0, id=2**60 + frame["year"])
    fit, reference = fl.ols(f"y ~ {code}", frame), fl.ols("y ~ v", frame.assign(v=expected(frame)))
    assert_allclose(fit.params, reference.params)
    assert_allclose(fit.predict(frame[:2]), (frame["y"] - reference.residuals)[:2])


@pytest.mark.parametrize("formula", ["arm * size", "arm:size", "0 + arm:size", "arm:size | year"])
def test_unseen_level_combination_predicts_nan(formula, frame):
    is_empty = (frame["arm"] == "blue") & (frame["size"] == "large")
    fit = pickle.loads(pickle.dumps(fl.ols(f"y ~ {formula}", frame[~is_empty])))
    assert_array_equal(np.isnan(fit.predict(frame)), is_empty)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    "formula", ["y ~ a + twin", "y ~ a + twin | firm", "y ~ a + fixed | worker"]
)
def test_row_that_violates_a_dependence_predicts_nan(formula, dtype, frame):
    frame = frame.assign(twin=1.8 * frame["a"] + 32, fixed=np.sin(frame["worker"]))
    frame = frame.astype(dict.fromkeys(["a", "twin", "fixed"], dtype))
    fit = fl.ols(formula, frame, weights="w")
    assert_allclose(fit.predict(frame), frame["y"] - fit.residuals, atol=1e-4)
    assert np.isnan(fit.predict(frame.assign(twin=0, fixed=9))).all()


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_bases_may_be_dates_and_lists(library, frame):
    frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(frame["year"], "D")
    bases = "['2020-01-02', np.datetime64('2020-01-04')]"
    fit = fl.ols(f"y ~ C(day, contr.treatment(base={bases})):a", LIBRARIES[library](frame))
    X = np.column_stack([frame["a"] * (frame["year"] == year) for year in (0, 2, 4)])
    assert_allclose(fit.params, sm.OLS(frame["y"], sm.add_constant(X)).fit().params)


@pytest.mark.parametrize(
    "term", ["arm", "C(arm)", "C(arm, levels=['red', 'Red', 'blue', 'green'])"]
)
def test_similar_labels_warn(term, frame):
    frame.loc[:2, "arm"] = "Red"
    with pytest.warns(UserWarning, match="'Red'"):
        fl.ols(f"y ~ {term}", frame)


def test_factor_of_one_level_is_reported_as_dependent(frame):
    assert fl.ols("y ~ a + arm", frame.assign(arm="red")).dependent_features == ["arm"]


def test_wald_test_ignores_spaces_and_quotes_in_code(frame):
    fit = fl.ols('y ~ I(a**2) + poly(b,3) + C(arm,contr.treatment(base="red"))', frame)
    assert fit.wald_test('I(a**2) = 1, poly(b,3), C(arm,contr.treatment(base="red"))').df_num == 6


def test_rows_and_levels_are_selected_per_outcome(frame):
    frame = frame.assign(u=frame["y"].mask(frame["arm"] == "blue"), v=frame["b"])
    fits = fl.ols("y + u + v ~ a + arm", frame, cov_type="cluster", groups="firm")
    assert [fit.target for fit in fits] == ["y", "u", "v"]
    for fit in fits:
        rows = frame.dropna(subset=fit.target)
        model = build_reference(f"{fit.target} ~ a + arm", rows)
        assert_matches(fit, model.fit(cov_type="cluster", cov_kwds={"groups": rows["firm"]}))
        assert_allclose(fit.residuals, frame[fit.target] - fit.predict(frame), atol=1e-10)
    assert np.isnan(fits[1].predict(frame)[frame["arm"] == "blue"]).all()


def test_dot_expands_to_the_unused_columns(frame):
    frame = frame[["y", "a", "b", "w", "firm", "year"]]
    fit = fl.ols("y ~ . | firm", frame, weights="w", cov_type="cluster", groups="year")
    assert fit.terms == ["a", "b"]
    assert fl.ols("y ~ . - w", frame, weights="w").terms == ["intercept", "a", "b", "firm", "year"]
    numbered = fl.ols("y ~ .", frame.rename(columns={"a": 1, "b": 0}))
    assert_allclose(numbered.params, fl.ols("y ~ .", frame).params)


@pytest.mark.parametrize("name", ["Sale.Price", "C", "log", "`the price`", "`yield`"])
def test_dot_omits_every_column_of_the_outcome(name, frame):
    frame = frame[["w", "the dose", "a"]].rename(columns={"w": name.strip("`")})
    assert fl.ols(f"log({name} / `the dose`) ~ .", frame).terms == ["intercept", "a"]


def test_dot_omits_a_stored_index(frame):
    frame = frame[["y", "a"]].sort_values("y")
    csv = frame.to_csv().encode()
    tables = [pa.table(frame), pa.table(frame.rename_axis("row")), pl.read_csv(csv)]
    for table in *tables, pd.read_csv(io.BytesIO(csv)), dict(pd.read_csv(io.BytesIO(csv))):
        assert fl.ols("y ~ .", table).terms == ["intercept", "a"]


@pytest.mark.parametrize(
    "name", ["yield", "\u00b5g", "it's", 'a "b', "a\\", "1", ".", "", "np", "a~b|c", "f(x", "None"]
)
def test_backticks_quote_any_name(name, frame):
    template = "y ~ {0} + np.log({0}):C(arm, contr.treatment('red')) + center({0}**2)"
    renamed = frame.rename(columns={"w": name})
    fit, expected = (
        fl.ols(template.format(f"`{name}`"), renamed),
        fl.ols(template.format("w"), frame),
    )
    assert_allclose(fit.predict(renamed[:3]), expected.predict(frame[:3]))


def test_nesting_restores_only_its_own_base_level(frame):
    period = "C(year, contr.treatment(base=1))"
    fit = fl.ols(f"y ~ a / b + {period} + {period}:w", frame)
    assert fit.terms == fl.ols(f"y ~ a + a:b + {period} + {period}:w", frame).terms


@pytest.mark.parametrize("term", ["log(w)", "center(log(w))", "poly(log(w), 3)"])
@pytest.mark.parametrize("missing", ["y", "arm"])
def test_infinity_in_a_dropped_row_is_ignored(term, missing, frame):
    frame.loc[:4, "w"], frame.loc[:4, missing], frame.loc[5, "w"] = 0, np.nan, -1
    fit, expected = (fl.ols(f"y ~ {term} + arm", rows) for rows in (frame, frame[6:]))
    assert_allclose(fit.params, expected.params)
    assert fit.n_dropped["missing"] == 6
    frame.loc[9, "w"] = 0
    with pytest.raises(ValueError, match="infinity at row 9"):
        fl.ols(f"y ~ {term} + arm", frame)


@pytest.mark.parametrize("regressors", ["a + b + w", "a + w", "w + b + a"])
def test_columns_may_be_views_of_one_matrix(regressors, frame):
    names = ["a", "b", "w", "y"]
    views = dict(zip(names, np.ascontiguousarray(frame[names]).T, strict=True))
    assert_matches(
        fl.ols(f"y ~ {regressors}", views), build_reference(f"y ~ {regressors}", frame).fit()
    )


@pytest.mark.parametrize("formula", ["y ~ 1", "y ~ a + arm"])
def test_robust_errors(formula, frame):
    model = build_reference(formula, frame)
    for cov_type in "HC0", "HC2":
        assert_matches(fl.ols(formula, frame, cov_type=cov_type), model.fit(cov_type=cov_type))
    expected = model.fit(cov_type="HAC", cov_kwds={"maxlags": 4})
    assert_matches(fl.ols(formula, frame, cov_type="HAC", maxlags=4), expected)
    expected = model.fit(cov_type="cluster", cov_kwds={"groups": frame[["firm", "worker"]]})
    assert_matches(fl.ols(formula, frame, cov_type="cluster", groups=["firm", "worker"]), expected)
    refits = [
        build_reference(formula, frame[frame["year"] != year]).fit().params for year in range(5)
    ]
    fit = fl.ols(formula, frame, cov_type="CR3", groups="year")
    changes = np.array(refits) - fit.params
    assert_allclose(fit.covariance, 0.8 * changes.T @ changes, rtol=1e-8)


def test_wald_test_accepts_a_term_or_its_column(frame):
    fit = fl.ols("y ~ a + C(year) + arm", frame)
    full, reduced = (
        build_reference(f"y ~ a + arm{suffix}", frame).fit() for suffix in (" + C(year)", "")
    )
    for name in "year", "C(year)":
        test = fit.wald_test(name)
        assert_allclose([test.f_value, test.p_value, test.df_num], full.compare_f_test(reduced))
    assert fit.wald_test("arm, a = 1").df_num == 3


def test_dummies_are_never_stored():
    frame = make_panel(n_workers=300, n_years=400)
    for formula in "y ~ a + C(worker)", "y ~ a:C(firm)", "y ~ C(firm):C(year % 2)":
        fl.ols(formula, frame[:9000])
        tracemalloc.start()
        fit = fl.ols(formula, frame, n_jobs=1)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 8 * len(frame) * len(fit.terms) / 4


def test_residuals_raise_if_the_data_changed(frame):
    table = {name: frame[name].to_numpy(copy=True) for name in "ay"}
    read, unread = fl.ols("y ~ a", table), fl.ols("y ~ a", table)
    before = read.residuals.copy()
    table["a"][0] += 1
    assert_array_equal(read.residuals, before)
    with pytest.raises(ValueError, match="data has changed"):
        _ = unread.residuals


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ ram", {}, "names 'ram', which is not a column of data. Did you mean 'arm'"),
        ("y ~ log(dose)", {}, "names 'dose'"),
        ("y ~ a +* (b", {}, "cannot be read"),
        ("a + b", {}, "must be like"),
        ("y ~ a | firm | year", {}, "must be like"),
        ("y ~ 0", {}, "nothing to fit"),
        ("y ~ 2:a", {}, r"use I\(2 \* x\)"),
        ("y ~ a + a^2", {}, r"use I\(a\*\*2\)"),
        ("y ~ a | firm^year", {}, "use firm:year"),
        ("y ~ a | firm[year]", {}, r"slopes cannot be absorbed.*C\(firm\):year"),
        ("y - a ~ b", {}, r"use I\(a - b\)"),
        ("y ~ 1 | firm[a, poly(b, 2)]", {}, r"put C\(firm\):a \+ C\(firm\):poly\(b, 2\) before"),
        ("c(y, a) ~ b", {}, r"use y1 \+ y2 ~ x"),
        ("y ~ l(a, 1)", {}, "Compute lags"),
        ("y ~ csw(a, b)", {}, "Call ols for each model"),
        ("y ~ a | sw0(firm, year)", {}, "Call ols for each model"),
        ("y ~ i(year, a, ref=2)", {}, "For an event study"),
        ("y ~ a", {"cov_type": "wild_bootstrap"}, "no bootstrap.*CR3"),
        ("y ~ a + `1`", {}, "names '1', which is not a column"),
        ("y ~ . - ram", {}, "names 'ram', which is not a column"),
        ("y ~ . - log(w)", {}, r"removes 'log\(w\)', which is not among"),
        ("y ~ a - b", {}, r"removes 'b'.*I\(a - b\)"),
        ("y ~ the dose", {}, "use backticks: `the dose`"),
        ("y ~ log(the dose)", {}, "use backticks: `the dose`"),
        ("y ~ a + offset(b)", {}, "Subtract it from the outcome"),
        ("y ~ exp10(a)", {}, r"use I\(10\*\*x\)"),
        ("y ~ I(year^2)", {}, r"use \*\*"),
        ("y ~ I(~zero)", {}, "~ takes booleans"),
        ("y ~ C((year + 2**60) / 1)", {}, "rounded together"),
        ("y ~ I(a^2)", {}, r"use \*\*"),
        ("y ~ a + (b > 3)", {}, r"go in I\(\)"),
        ("y ~ a.shift(1)", {}, "Compute it as a column"),
        ("y ~ I(a.groupby(firm).diff())", {}, "Compute it as a column"),
        ("y ~ C(a.fillna(-1))", {}, "Compute it as a column"),
        ("y ~ log(power)", {}, r"holds '\?' at row 7"),
        ("y ~ money", {}, "holds numbers as text"),
        ("y ~ i(year)", {}, r"calls i\(\), an unknown name"),
        ("y ~ log(arm)", {}, r"'log\(arm\)', which failed"),
        ("y ~ np.mean(a)", {}, "a value for each row"),
        ("y ~ log(year)", {}, r"'log\(year\)' contains infinity at row"),
        ("arm ~ a", {}, "an outcome must be numbers"),
        ("y ~ power", {}, r"holds '\?' at row 7.*C\(power\)"),
        ("y ~ sold", {}, r"looks like dates.*C\(sold\)"),
        ("y ~ code", {}, "holds numbers as text"),
        ("y ~ day", {}, r"dates or durations.*C\(day\)"),
        ("y ~ empty", {}, "Every row has a missing value.*'empty'"),
        ("y ~ C(year, contr.treatment(base=9)):a", {}, "positive weight has the level 9"),
        ("y ~ C(arm, levels=['red', 'blue'])", {}, "levels lack 'green'"),
        ("y ~ 0 + C(a):C(b)", {}, r"put it after a \|"),
        ("y ~ a", {"weights": np.ones(300)}, "weights must be the name of a column"),
        ("y ~ a", {"weights": "b"}, "weights is negative at row"),
        ("y ~ a | firm", {"weights": "zero"}, "weights is zero for every row"),
        ("y ~ a", {"groups": "firm"}, "groups needs cov_type"),
        ("y ~ a", {"cov_type": "cluster"}, "needs groups"),
        ("y ~ a", {"cov_type": "cluster", "groups": np.arange(300)}, "groups must be the name"),
        ("y ~ a", {"cov_type": "cluster", "groups": "frim"}, "groups names 'frim'"),
        ("y ~ a", {"cov_type": "HAC"}, "needs maxlags"),
    ],
)
def test_errors_name_the_cause(formula, options, message, frame):
    code = frame["firm"].astype(str)
    frame = frame.assign(code=code, power=code.mask(frame.index == 7, "?"), empty=np.nan, zero=0)
    frame = frame.assign(day=pd.Timestamp("2020-01-01"), money=code + ",000", sold="2020-01-01")
    with pytest.raises(ValueError, match=message):
        fl.ols(formula, frame, **options)


def test_invalid_data_raises(frame):
    shuffled = {"y": frame["y"], "a": frame["a"][::-1]}
    for data, message in [
        (frame.to_numpy(), "must be a pandas, Polars or Arrow table"),
        (frame[:0], "no rows"),
        (frame.set_index("a"), "reset_index"),
        ({"y": [1, 2, 3], "a": [1, 2]}, "'a' of data has 2 rows"),
        (shuffled, "different orders"),
    ]:
        with pytest.raises(ValueError, match=message):
            fl.ols("y ~ a", data)


def test_scikit_learn_is_not_imported():
    script = """
import sys, fastlin as fl
data = {"y": [1, 2, 4, 3, 7, 5], "x": [1, 2, 3, 5, 8, 13], "f": [*"aabbcc"]}
fit = fl.ols("y ~ log(x) | f", data, cov_type="cluster", groups="f")
fit.predict(data), fit.residuals, repr(fit)
assert "sklearn" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_generalised_linear_models_name_an_alternative():
    with pytest.raises(AttributeError, match="linear probability model"):
        fl.fepois  # noqa: B018
    with pytest.raises(TypeError, match=r"no argument 'family'.*linear probability model"):
        fl.ols("y ~ 1", {"y": [0, 1]}, family="binomial")
    with pytest.raises(TypeError, match=r"no argument 'weight'\.$"):
        fl.ols("y ~ 1", {"y": [0, 1]}, weight="y")
