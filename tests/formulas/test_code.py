"""Code in a formula, against columns that are computed beforehand."""

import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastlin as fl
from fastlin.formulas.code import Code
from fastlin.serialization import schema

ROW_COUNT = 90


@pytest.fixture
def frame():
    rng, index = np.random.default_rng(0), np.arange(ROW_COUNT)
    return pd.DataFrame(
        {
            "y": rng.normal(size=ROW_COUNT) + index / 9,
            "x": rng.uniform(1, 9, ROW_COUNT),
            "t": index,
            "income": rng.integers(20_000, 150_000, ROW_COUNT),
            "id": 2**62 + index,
            "arm": np.array([*"pqr"])[index % 3],
            "dose": index % 3 * 1.5,
            "up": index % 2 == 0,
            "day": pd.date_range("2024-01-01", periods=ROW_COUNT),
        }
    )


def assert_matches_column(code, column, frame, table=None):
    table = frame if table is None else table
    fit = pickle.loads(pickle.dumps(fl.ols(f"y ~ {code}", table)))
    expected = fl.ols("y ~ v", frame.assign(v=column))
    assert_allclose(fit.params, expected.params, rtol=1e-9)
    assert_allclose(fit.predict(table[70:73]), (frame["y"] - expected.residuals)[70:73], rtol=1e-9)


@pytest.mark.parametrize(
    ("code", "compute_column"),
    [
        ("I((day - day.min()).dt.days)", lambda d: d.t),
        ("I((day - day.min()) / (day - day.min()).max())", lambda d: d.t / 89),
        ("I(arm == arm.max())", lambda d: d.arm == "r"),
        ("np.digitize(t, np.histogram(t, 2)[1][:2])", lambda d: 1 + (d.t > 44)),
        ("I(np.divmod(t, 7)[1])", lambda d: d.t % 7),
        ("I(center(x) * center(x))", lambda d: (d.x - d.x.mean()) ** 2),
        ("x.apply(lambda t: max(t, x.median()))", lambda d: d.x.clip(d.x.median())),
        ("np.array([abs(t - 5) for t in x])", lambda d: abs(d.x - 5)),
        ("I(poly(x, 1)[:, 0] > 0)", lambda d: d.x > d.x.mean()),
        (
            "scale(income**2, center=False)",
            lambda d: d.income**2 / np.sqrt((d.income**4.0).sum() / 89),
        ),
        ("income.pow(4)", lambda d: d.income**4.0),
        ("I(poly(income, 4, raw=True)[:, 3])", lambda d: d.income**4.0),
        ("np.prod([income] * 4, axis=0)", lambda d: d.income**4.0),
        ("np.polyval([1, 0, 0, 0, 0], income)", lambda d: d.income**4.0),
        ("day.dt.day_of_year.pow(6)", lambda d: (d.t + 1) ** 6.0),
        ("I(income / income.max()**4 * 10**20)", lambda d: d.income / d.income.max() ** 4.0 * 1e20),
        ("I(t * (id.sum() / id.max()))", lambda d: d.t * 90),
        ("I(income**-1)", lambda d: 1 / d.income),
        ("np.reciprocal(income)", lambda d: 1 / d.income),
        ("I(income << 50)", lambda d: d.income * 2.0**50),
        ("I(id - id.min())", lambda d: d.t),
        ("I((id * 10 + 1) % 7)", lambda d: [(10 * label + 1) % 7 for label in d.id.tolist()]),
        ("np.abs(day.dt.isocalendar().week - 6)", lambda d: abs(d.t // 7 - 5)),
        ("I(day.dt.isocalendar().week.values - 6)", lambda d: d.t // 7 - 5),
        ("I((day.dt.isocalendar() - 6).week)", lambda d: d.t // 7 - 5),
        ("I(t.astype('UInt8') * 9 - 50)", lambda d: d.t * 9 - 50),
        ("sqrt(t.astype('uint8[pyarrow]') * 9)", lambda d: 3 * d.t**0.5),
        ("I(t * up.any())", lambda d: d.t),
        ("day.isin(['2024-01-02', '2024-03-12'])", lambda d: d.t.isin([1, 71])),
        ("np.isin(day, ['2024-03-12'])", lambda d: d.t == 71),
        ("day.dt.date.isin(['2024-03-12'])", lambda d: d.t == 71),
        ("I(day.dt.tz_localize('Asia/Tokyo').isin(values=['2024-03-12']))", lambda d: d.t == 71),
        ("I(day.dt.to_period('M').isin(['2024-03']))", lambda d: d.t > 59),
        ("np.exp(up)", lambda d: np.exp(1.0 * d.up)),
        ("up.add(t > 9)", lambda d: 1.0 * d.up + (d.t > 9)),
        ("I(~up ^ (t > 9))", lambda d: d.up == (d.t > 9)),
    ],
)
def test_code_matches_a_column(code, compute_column, frame):
    assert_matches_column(code, compute_column(frame), frame)


@pytest.mark.parametrize(
    "code",
    [
        "I(x - x.iloc[0])",
        "I(x / x.size)",
        "I(t - t.mode()[0])",
        "t.cummax()",
        "I(t.diff() * 2)",
        "t.duplicated()",
        "I(t == t.to_numpy()[-1])",
        "I(dose.groupby(arm).transform('max'))",
        "I(arm.astype('category').cat.codes)",
        "np.add.accumulate(x)",
        "I(sum([center(v) for v in (x, t)]))",
        "C(arm, contr.treatment(base=arm.iloc[0]))",
        "x | C(t * 3 // t.size)",
    ],
)
def test_code_that_depends_on_other_rows_is_rejected(code, frame):
    with pytest.raises(ValueError, match="depends on the other rows"):
        fl.ols(f"y ~ {code}", frame)


def test_predict_reuses_a_computed_base_level(frame):
    fit = fl.ols("y ~ C(arm, contr.treatment(base=arm.max()))", frame)
    assert_allclose(fit.predict(frame[:2]), frame.groupby("arm")["y"].mean()[:2])


def test_predict_casts_to_the_dtypes_of_the_fit(frame):
    frame["arm"] = pd.Categorical(frame["arm"], [*"rpq"], ordered=True)
    frame["day"] = frame["day"].dt.tz_localize("UTC").dt.as_unit("s")
    fit = fl.ols("y ~ I(arm > 'r') + day.astype(int) + I(x * day.dt.day)", frame)
    day = frame["day"].dt.tz_convert("Etc/GMT+5").dt.as_unit("ns")
    other = frame.astype({"arm": str}).assign(day=day, int=0)
    assert_allclose(fit.predict(other), frame["y"] - fit.residuals)


@pytest.mark.parametrize("make_table", [pl.DataFrame, pa.table, dict])
def test_long_integers_with_a_missing_value_are_exact(make_table, frame):
    table = make_table({"y": frame["y"].to_numpy(), "id": [None, *frame["id"][1:].tolist()]})
    expected = fl.ols("y ~ C(v)", frame[1:].assign(v=frame["id"] % 10))
    assert_allclose(fl.ols("y ~ C(id % 10)", table).params, expected.params)


def test_labels_above_64_bits_stay_distinct(frame):
    fit = fl.ols("y ~ x | I(t % 3 * 2**32 * 2**32 + up)", frame)
    assert_allclose(fit.params, fl.ols("y ~ x | arm:up", frame).params)


@pytest.mark.parametrize("make_table", [pl.from_pandas, pa.table, pd.DataFrame])
def test_dates_have_the_dt_accessor(make_table, frame):
    table = make_table(frame.assign(day=frame["day"].dt.date))
    assert_matches_column("I(day.dt.month)", frame["day"].dt.month, frame, table)


def test_state_without_a_temporal_aggregate_warns(frame):
    fit = fl.ols("y ~ I((day - day.min()).dt.days)", frame)
    (state,) = fit._model.states.values()
    del state[schema.COLUMNS_KEY]
    state[schema.CALL_KEY.format(1)] = None  # As 0.2.0 stored it.
    with pytest.warns(UserWarning, match="Fit the model again"):
        assert_allclose(fit.predict(frame), frame["y"] - fit.residuals)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.data(),
    st.sampled_from(["a + b", "a - b", "a * b", "-a", "a**3 - b", "a * b % 1000", "a // 7 - b"]),
    st.tuples(*[st.sampled_from(["i1", "u1", "i4", "i8", "u8"])] * 2),
)
def test_integer_labels_match_python_integers(data, text, dtypes):
    columns = {
        name: data.draw(st.lists(st.integers(info.min, info.max), min_size=3, max_size=3))
        for name, info in zip("ab", map(np.iinfo, dtypes), strict=True)
    }
    code, dtype_by_name = Code(text, columns), dict(zip("ab", dtypes, strict=True))
    inputs = {name: pd.Series(columns[name], dtype=dtype_by_name[name]) for name in code.aliases}
    expected = [eval(text, {"a": a, "b": b}) for a, b in zip(*columns.values(), strict=True)]
    assert code.run(inputs, {}, is_label=True, is_fitting=True).tolist() == expected


@pytest.mark.parametrize("term", ["I(log(x) > 0.5)", "np.where(1 < np.sqrt(x), 1, 0)"])
def test_a_computed_nan_is_not_compared(term):
    data = pd.DataFrame({"x": [0.1, 0.2, 2.0, 3.0, -1.0], "y": [1.0, 2.0, 5.0, 6.0, 9.0]})
    fit = fl.ols(f"y ~ {term}", data[:4])
    np.testing.assert_allclose(fit.params, [1.5, 4.0])
    for call in (lambda: fl.ols(f"y ~ {term}", data), lambda: fit.predict(data)):
        with pytest.raises(ValueError, match="compares a computed NaN"):
            call()


@pytest.mark.parametrize("code", ["map({'p': 1, 'q': 2}) > 1", "map({'p': 'u', 'q': 'v'}).eq('u')"])
def test_an_unmapped_label_is_not_compared(code, frame):
    with pytest.raises(ValueError, match="compares a computed NaN"):
        fl.ols(f"y ~ I(arm.{code})", frame)


@pytest.mark.parametrize("dtype", ["float16", "float32", "Float32", "float32[pyarrow]"])
@pytest.mark.parametrize(
    "code",
    [
        "I(dose > 0.1)",
        "I(0.2 == abs(dose))",
        "I(dose * 2 > 0.2)",
        "dose.isin([0.2])",
        "dose.between(0.15, 0.2)",
        "np.greater(dose, 0.1)",
    ],
)
def test_narrow_floats_compare_in_their_own_precision(code, dtype, frame):
    frame["dose"] = frame["t"] % 3 / 10
    narrow = frame.astype({"dose": dtype})
    expected = frame.groupby(frame["t"] % 3 == 2)["y"].transform("mean")
    for fitted, new in [(narrow, narrow), (narrow, frame), (frame, narrow)]:
        assert_allclose(fl.ols(f"y ~ {code}", fitted).predict(new), expected)


def test_unsigned_arrow_columns(frame):
    assert_matches_column("I(t - 9)", frame["t"] - 9, frame, frame.astype({"t": "uint8[pyarrow]"}))


@pytest.mark.parametrize(
    ("code", "name"), [("I(~up)", "up"), ("I(t.astype(str) == '1')", "t"), ("I(t & 1)", "t")]
)
def test_predict_converts_numbers_to_the_fitted_kind(code, name, frame):
    fit = fl.ols(f"y ~ {code}", frame)
    expected = [*(frame["y"] - fit.residuals)[:2], np.nan]
    assert_allclose(fit.predict({name: [*frame[name][:2].astype(float), np.nan]}), expected)


def test_predict_accepts_fractions_for_an_integer_column(frame):
    fit = fl.ols("y ~ 0 + I(t**2)", frame)
    assert_allclose(fit.predict({"t": [2.5]}), 6.25 * fit.params)


@pytest.mark.parametrize(
    ("code", "data"),
    [
        ("I(~up)", {"up": [2]}),
        ("I(t == 2)", {"t": ["2"]}),
        ("I(arm == 'p')", {"arm": [1]}),
        ("I(day > '2024-02-01')", {"day": ["06/01/2024"]}),
        ("I(t.astype(str) == '2')", {"t": [2, 2.5]}),
        ("I(id % 2)", {"id": [2.0**62]}),
    ],
)
def test_predict_rejects_another_kind(code, data, frame):
    with pytest.raises(ValueError, match=f"column '{next(iter(data))}' has .* in the fit"):
        fl.ols(f"y ~ {code}", frame).predict(data)


@pytest.mark.parametrize("terms", ["C(id)", "x | id", "x | up:id"])
def test_predict_rejects_rounded_labels(terms, frame):
    frame["id"] = 2**60 + frame["t"] % 3
    with pytest.raises(ValueError, match="'id' has float64 labels"):
        fl.ols(f"y ~ {terms}", frame).predict(frame.astype({"id": float}))


def test_grouped_fits_reject_rounded_labels(frame):
    labels, X = 2**60 + frame["t"] % 3, frame[["x"]]
    with pytest.raises(ValueError, match="has float64 labels"):
        fl.fit_groups(X, frame["y"], labels).predict(X, groups=labels.astype(float))


@pytest.mark.parametrize(
    "terms", ["center(x)", "bs(x, df=4)", "center(log(x - 2))", "C(x > x.median())"]
)
def test_rows_of_zero_weight_do_not_affect_transforms(terms, frame):
    frame["w"] = frame["t"] % 3
    frame["x"] = frame["x"].mask(frame["w"] == 0, 999).mask(frame["t"] == 1, 1.5)
    frame.loc[2, "x"] = np.nan
    fit, expected = (fl.ols(f"y ~ {terms}", d, weights="w") for d in (frame, frame.query("w > 0")))
    assert_allclose(fit.params, expected.params)
    assert fit.n_dropped == expected.n_dropped | {"zero_weight": 30}


def test_aggregates_use_the_rows_that_are_complete_in_the_expression(frame):
    frame.loc[5, "x"] = np.nan
    assert_matches_column("I(x / t.sum())", frame["x"] / (frame["t"].sum() - 5), frame)


def test_periods_do_not_match_arrow_ordinals(frame):
    frame["month"] = frame["day"].dt.to_period("M")
    for fitted, new in [(frame, pa.table(frame)), (pa.table(frame), frame)]:
        with pytest.raises(ValueError, match="'month' has labels such as"):
            fl.ols("y ~ C(month)", fitted).predict(new)


def test_arrow_intervals_are_categories(frame):
    frame["bin"] = pd.cut(frame["x"], [2, 4, 6, 9])
    table = pa.concat_tables([pa.table(frame[:40]), pa.table(frame[40:])])
    fit = fl.ols("y ~ bin", table)
    assert fit.terms == fl.ols("y ~ bin", frame).terms
    assert_allclose(fit.predict(table), frame.groupby("bin", observed=True)["y"].transform("mean"))


def test_pandas_functions_are_rejected_with_a_remedy(frame):
    with pytest.raises(ValueError, match="Compute it as a column"):
        fl.ols("y ~ pd.cut(x, 3)", frame)


@pytest.mark.parametrize(
    "terms",
    [
        "{a} + {a}:x",
        "0 + {a}:x",
        "{a}:C(up)",
        "{a}:up + up",
        "{a}:x | unit",
        "{a}:exposure | unit + arm",
        "{a}:exposure + C(unit)",
    ],
)
def test_a_base_level_does_not_change_the_column_space(terms, frame):
    frame = frame.assign(unit=frame["t"] // 9, exposure=np.sqrt(frame["t"] // 9))
    frame.loc[4, "exposure"] = np.nan
    fit = fl.ols("y ~ " + terms.format(a="C(arm, Treatment('q'))"), frame)
    expected = fl.ols("y ~ " + terms.format(a="C(arm)"), frame)
    assert_allclose(fit.residuals, expected.residuals, atol=1e-7)
    assert np.isfinite(fit.params).all()


def test_an_indicator_without_a_main_effect_omits_the_base_with_a_warning(frame):
    with pytest.warns(UserWarning, match="add the term up") as caught:
        fit = fl.ols("y ~ C(arm, Treatment('q')):up", frame)
    assert caught[0].filename == __file__
    assert_allclose(fit.params, fl.ols("y ~ I(arm == 'p'):up + I(arm == 'r'):up", frame).params)


@pytest.mark.parametrize("dtype", ["timestamp[us][pyarrow]", "date32[pyarrow]"])
@pytest.mark.parametrize("term", ["I(day >= '2024-01-01')", "C(day.dt.to_period('M'))"])
def test_date_code_accepts_arrow_dtypes(rng, dtype, term):
    data = pd.DataFrame({"day": pd.date_range("2023-12-01", periods=70), "y": rng.random(70)})
    fit = fl.ols(f"y ~ {term}", data.astype({"day": dtype}))
    np.testing.assert_allclose(fit.predict(data), fl.ols(f"y ~ {term}", data).predict(data))


def assert_is_dummy(term, data, is_true):
    expected = data["y"][is_true].mean() - data["y"][~is_true].mean()
    assert fl.ols(f"y ~ {term}", data).params[1] == pytest.approx(expected)


def test_decimals_compare_as_floats(frame):
    frame["rate"] = [Decimal(text) for text in ("0.05", "0.10", "0.15")] * 30
    assert_is_dummy("I(rate >= 0.1)", frame, frame.t % 3 > 0)
    assert_is_dummy("I(log(rate) > -3 * rate - 2)", frame, frame.t % 3 == 2)
    frame["rate"] = frame["id"].map(Decimal)
    assert_is_dummy("C(rate % 2)", frame, frame.t % 2 > 0)


def test_text_is_compared_only_if_its_order_is_that_of_its_values(frame):
    day = pd.Series(pd.date_range("2023-12-01", periods=ROW_COUNT))
    frame = frame.assign(iso=day.astype(str), us=day.dt.strftime("%m/%d/%Y"), k=frame.t.astype(str))
    assert_is_dummy("I(iso >= '2024-01-15')", frame, day >= "2024-01-15")
    assert_is_dummy("I(k == '12')", frame, frame.t == 12)
    terms = "us >= '01/15/2024'", "us.ge('2024-01-15')", "iso > '2024-1-15'", "k > '9'", "k == 2"
    for term in *terms, "k.isin([1, 2])":
        with pytest.raises(ValueError, match="Parse"):
            fl.ols(f"y ~ I({term})", frame)


def test_comparing_text_with_a_missing_value_marker_warns(frame):
    with pytest.warns(UserWarning, match="'arm' has the label 'NA'"):
        fl.ols("y ~ I(arm == 'b')", frame.assign(arm=["a", "b", "NA"] * 30))


def test_the_order_of_categories_is_that_of_the_fit(frame):
    labels = ["low", "mid", "high"]
    text = frame[["y"]].assign(size=labels * 30)
    ordered = text.astype({"size": pd.CategoricalDtype(labels, ordered=True)})
    arrow = pa.table(ordered).to_pandas(types_mapper=pd.ArrowDtype)
    assert_is_dummy("I(size > 'low')", arrow, frame.t % 3 > 0)
    with pytest.warns(UserWarning, match="alphabetically"):
        fit = fl.ols("y ~ I(size > 'low')", text)
    assert_allclose(fit.predict(ordered), fit.predict(text))


def test_terms_that_read_as_squares_or_slopes_are_not_silent(frame):
    for term in "x:x", "log(x) * log(x)":
        with pytest.raises(ValueError, match="For a square"):
            fl.ols(f"y ~ {term}", frame)
    with pytest.warns(UserWarning, match="For slopes in b"):
        fl.ols("y ~ x | C(a):b", frame.assign(a=frame.t % 2, b=frame.t % 3))


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("I(t == 1 & (x > 6))", "bind before"),
        ("I(t == 1 | 2)", "bind before"),
        ("I((x > 6) & t > 3)", "bind before"),
        ("I(t == '1')", "Remove the quotes"),
        ("t.isin(['1', '2'])", "Remove the quotes"),
        ("I(x.astype(str) == ('b' or 'c'))", "several labels"),
        ("log(x, x)", "last argument"),
        ("C(np.digitize(log(x - 3), [0, 1]))", "computed NaN"),
    ],
)
def test_common_mistakes_in_code_are_errors(frame, term, message):
    with pytest.raises(ValueError, match=message):
        fl.ols(f"y ~ {term}", frame)


def test_bit_masks_dates_and_mapped_categories_keep_their_meaning(frame):
    assert_is_dummy("I((t & 4) > 0)", frame, frame.t % 8 > 3)
    assert_is_dummy("I(t % 2 & (x > 3))", frame, (frame.t % 2 > 0) & (frame.x > 3))
    frame["time"] = pd.date_range("2024", periods=ROW_COUNT, freq="h")
    assert_is_dummy("I(time.dt.date == '2024-01-02')", frame, frame.t // 24 == 1)
    frame["size"] = pd.Categorical(["s", "m", "l"] * 30)
    fit = fl.ols("y ~ I(size.map({'s': 0, 'm': 1, 'l': 2}))", frame)
    assert_allclose(fit.params, fl.ols("y ~ I(t % 3)", frame).params)


def test_replace_and_map_may_not_miss_a_float32_value(frame):
    frame["dose"] = np.float32([0, 0.1, 0.5] * 30)
    assert_is_dummy("I(dose.replace(0.5, 0) > 0)", frame, frame.t % 3 == 1)
    for term in "dose.replace(0.1, 0.5)", "dose.map({0: 0, 0.1: 1, 0.5: 1})":
        with pytest.raises(ValueError, match="not exact in float32"):
            fl.ols(f"y ~ I({term})", frame)
