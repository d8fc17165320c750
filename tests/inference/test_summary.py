import dataclasses

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import statsmodels.api as sm
from statsmodels.stats.outliers_influence import variance_inflation_factor

import fastlin as fl
from fastlin.inference import clustered
from tests import exact, nist

STATSMODELS_NAMES = {
    "params": "params",
    "stderr": "bse",
    "t_values": "tvalues",
    "p_values": "pvalues",
    "r2": "rsquared",
    "adjusted_r2": "rsquared_adj",
    "f_value": "fvalue",
    "f_p_value": "f_pvalue",
    "df_model": "df_model",
    "df_resid": "df_resid",
    "log_likelihood": "llf",
    "aic": "aic",
    "bic": "bic",
}


def make_cov_options(n):
    """Return the arguments for each kind of covariance."""
    rng = np.random.default_rng(1)
    return {
        **{name: {"cov_type": name} for name in ["nonrobust", "HC0", "HC1", "HC2", "HC3"]},
        "one-way": {"cov_type": "cluster", "groups": rng.integers(n // 6, size=n)},
        "two-way": {"cov_type": "cluster", "groups": rng.integers(n // 3, size=(n, 2))},
        "HAC": {"cov_type": "HAC", "maxlags": 4},
    }


def assert_summaries_close(first, second, rtol=1e-9):
    for field in (field for field in dataclasses.fields(first) if field.compare):
        a, b = getattr(first, field.name), getattr(second, field.name)
        if isinstance(a, float | np.ndarray):
            np.testing.assert_allclose(a, b, rtol=rtol, err_msg=field.name)
        else:
            assert a == b


def compute_exact_stderr(X, y, cov_type="nonrobust"):
    Z, y = exact.rational(np.column_stack([np.ones(len(y)), X])), exact.rational(y)
    inverse = exact.solve(Z.T @ Z, np.eye(Z.shape[1], dtype=int).astype(object))
    errors = y - Z @ (inverse @ (Z.T @ y))
    if cov_type == "nonrobust":
        variances = inverse.diagonal() * (errors @ errors) / (len(y) - Z.shape[1])
        return np.sqrt(variances.astype(float))
    return np.sqrt((((Z @ inverse) * errors[:, None]) ** 2).sum(axis=0).astype(float))


@pytest.mark.parametrize("name", nist.NAMES)
def test_matches_nist_certified_values(reference_data, name):
    X, y, certified = nist.load(reference_data, name)
    summary = fl.LinearRegression(fit_intercept=certified["model"]["intercept"]).fit(X, y).summary()
    assert summary.r2 == pytest.approx(float(certified["r_squared"]), rel=1e-9)
    if name in ("Wampler1", "Wampler2"):
        assert (summary.residual_std, summary.stderr.max()) == (0, 0)
    else:
        actual = [*summary.stderr, summary.residual_std]
        expected = [*certified["coefficient_sd"], certified["residual_sd"]]
        assert nist.digits(actual, expected) > (7 if name == "Filip" else 12)


def test_matches_petersen_published_errors(reference_data):
    frame = pd.read_csv(reference_data / "real" / "PetersenCL.csv")
    X, y = frame[["x"]], frame["y"]
    model = fl.LinearRegression().fit(X, y)
    summaries = [model.summary(), model.summary(X, y, cov_type="HC1")]
    summaries += [
        model.summary(X, y, cov_type="cluster", groups=frame[g])
        for g in ("firm", "year", ["firm", "year"])
    ]
    published = [
        [0.0284, 0.0286],
        [0.0284, 0.0284],
        [0.0670, 0.0506],
        [0.0234, 0.0334],
        [0.0651, 0.0536],
    ]
    np.testing.assert_allclose(summaries[3].p_values, [0.2362470348, 1.857324199e-10], rtol=1e-8)
    assert [summary.n_clusters for summary in summaries] == [None, None, 500, 10, 10]
    np.testing.assert_allclose(summaries[0].params, [0.0297, 1.0348], atol=5e-5)
    np.testing.assert_allclose([summary.stderr for summary in summaries], published, atol=5e-5)


@pytest.mark.parametrize("n", [120, 60_000])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("constant", ["intercept", "none", "column"])
@pytest.mark.parametrize("kind", make_cov_options(9))
def test_matches_statsmodels(rng, kind, constant, weighted, n):
    X = rng.standard_normal((n, 3)) + 1
    y = X @ [1, -1, 0] / np.sqrt(n) + rng.standard_normal(n) * (1 + abs(X[:, 0]))
    weights, options = rng.uniform(0.2, 3, n) if weighted else None, make_cov_options(n)[kind]
    design = X if constant == "none" else sm.add_constant(X)
    X = X if constant == "intercept" else design
    model = fl.LinearRegression(fit_intercept=constant == "intercept").fit(X, y, weights)
    actual = model.summary(X, y, weights, **options)
    expected = sm.WLS(y, design, weights if weighted else 1).fit(
        cov_type=options.pop("cov_type"), cov_kwds=options, use_t=True
    )
    for name, statsmodels_name in STATSMODELS_NAMES.items():
        expected_value = getattr(expected, statsmodels_name)
        np.testing.assert_allclose(getattr(actual, name), expected_value, rtol=1e-8, err_msg=name)
    np.testing.assert_allclose(actual.covariance, expected.cov_params(), rtol=1e-8)
    np.testing.assert_allclose(actual.conf_int(0.9), expected.conf_int(0.1), rtol=1e-8)
    assert actual.residual_std == pytest.approx(np.sqrt(expected.scale), rel=1e-10)


def test_two_way_df_uses_the_smaller_cluster_count(rng):
    X, y = rng.random((200, 1)), rng.random(200)
    groups = np.column_stack([np.arange(200) % 25, np.arange(200) // 50])
    summary = fl.LinearRegression().fit(X, y).summary(X, y, cov_type="cluster", groups=groups)
    margins = summary.conf_int()[:, 1] - summary.params
    np.testing.assert_allclose(margins, 3.182446305 * summary.stderr)  # From a table of t.
    assert "4 clusters, so t has 3 degrees of freedom" in str(summary)


@pytest.mark.parametrize(
    ("first", "second", "n_clusters"),
    [
        (np.array([2**62, 2**62 + 1]), np.array([2**62 + 1, 2**63 + 1], np.uint64), 3),
        (np.array([2**53 + 1, 7]), np.array([2.0**53 - 1, 7.0]), 3),
        (np.array([2**70, 5], object), np.array([5, 6], np.int8), 3),
        (np.array([1, 2]), np.array(["a", "b"]), 4),
        (np.array(["a", "b"]), np.array(["a", "bc"]), 3),
        (np.array(["2020-01-01", "3000-01-01"], "M8[D]"), np.array(["2020", "2021"], "M8[ns]"), 3),
        (np.array([0, 2**55], "M8[s]"), np.array([0, 1], "M8[ns]"), 3),
        (np.array([1, 2], "M8[ns]"), np.array([1, 2]), 4),
        (np.array([1, 2], "M8[D]").astype(object), np.array([24, 49], "M8[h]"), 3),
        (np.array([1, 2], "m8[s]"), np.array([10**9, 2], "m8[ns]"), 3),
    ],
)
def test_labels_keep_their_value_across_batches(rng, first, second, n_clusters):
    X, y = rng.random((4, 10, 1)), rng.random((4, 10))
    labels = [np.tile(batch_labels, 5) for batch_labels in (first, second, second, first)]
    model = fl.LinearRegression().fit_batches(zip(X, y, strict=True))
    batches = zip(X, y, [None] * 4, labels, strict=True)
    assert model.summary(batches=batches, cov_type="cluster").n_clusters == n_clusters


def test_cluster_dtype_conflict_across_batches_raises(rng):
    X, y = rng.random((2, 10, 1)), rng.random((2, 10))
    model = fl.LinearRegression().fit_batches(zip(X, y, strict=True))
    labels = np.tile([1, 2], 5), np.tile(["1", "X"], 5)
    with pytest.raises(ValueError, match="two dtypes"):
        model.summary(batches=zip(X, y, [None] * 2, labels, strict=True), cov_type="cluster")


def test_several_targets_must_keep_their_names(rng):
    X, Y = rng.random((20, 1)), pd.DataFrame(rng.random((20, 2)), columns=["a", "b"])
    model = fl.LinearRegression().fit(X, Y)
    for options in {"X": X, "y": Y[["b", "a"]]}, {"batches": [(X, Y.add_prefix("\x1b"))]}:
        with pytest.raises(ValueError, match=r"but the fitted rows had \['a', 'b'\]") as error:
            model.summary(**options, cov_type="HC1")
        assert str(error.value).isprintable()
    assert fl.LinearRegression().fit(X, Y["a"]).summary(X, Y["a"].rename("c")).target == "a"


def test_misaligned_groups_or_weights_raise(rng):
    frame = pd.DataFrame({"x": rng.random(20), "y": rng.random(20), "g": np.arange(20) % 3})
    X, y, reversed_groups = frame[["x"]], frame["y"], frame["g"][::-1]
    model = fl.LinearRegression().fit(X, y)
    with pytest.raises(ValueError, match="X and groups have the same index labels"):
        model.summary(X, y, cov_type="cluster", groups=reversed_groups)
    with pytest.raises(ValueError, match="X and sample_weight have the same index labels"):
        model.predict_interval(X, sample_weight=reversed_groups + 1)


def test_variance_inflation(rng):
    X = rng.standard_normal((50, 3)) @ rng.standard_normal((3, 3)) + 5
    expected = [variance_inflation_factor(sm.add_constant(X), j) for j in (1, 2, 3)]
    np.testing.assert_allclose(fl.LinearRegression().fit(X, rng.random(50)).summary().vif, expected)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_near_perfect_fit_has_exact_errors(problem, rng, weighted):
    X, _ = problem
    X = X + np.array([1000, 0])
    y = 1 + X @ [2, -3] + 1e-9 * rng.standard_normal(len(X))
    weights = rng.random(len(y)) if weighted else None
    _, _, products = exact.moments(X, y, weights)
    errors = products[2, 2] - products[2, :2] @ exact.solve(products[:2, :2], products[:2, 2])
    inverse = exact.solve(products[:2, :2], np.eye(2, dtype=int).astype(object))
    expected = np.sqrt((errors * inverse.diagonal() / (len(y) - 3)).astype(float))
    summary = fl.LinearRegression().fit(X, y, weights).summary(X, y, weights)
    np.testing.assert_allclose(summary.stderr[1:], expected, rtol=1e-8)


@pytest.mark.parametrize("noise", [0, 2.0**-16])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_large_near_perfect_fit_has_exact_residuals(rng, noise, weighted):
    # Rows come in pairs with opposite errors, and all values are exact, so the solution is known.
    X = np.repeat(rng.integers(-999, 999, (100_000, 20)) + 10**4, 2, axis=0)
    coef, errors = rng.integers(1, 9, (20, 2)), np.tile([noise, -noise], 100_000)[:, None]
    weights = np.repeat(rng.integers(3, size=100_000), 2) if weighted else None
    model = fl.LinearRegression().fit(X, X @ coef + 7 + errors, weights)
    summary, total = model.summary()[1], model.moments_.weight_sum
    np.testing.assert_allclose(summary.params, [7, *coef[:, 1]], rtol=1e-9)
    assert summary.residual_std == pytest.approx(
        noise * np.sqrt(total / summary.df_resid), rel=1e-8
    )


def test_outlier_outside_a_near_perfect_subsample_is_included(rng):
    X = rng.standard_normal((200_000, 20))
    y = X.sum(axis=1)
    y[1] = 1e6
    fit, expected = fl.LinearRegression().fit(X, y).summary(), sm.OLS(y, sm.add_constant(X)).fit()
    np.testing.assert_allclose(
        [fit.params, fit.stderr], [expected.params, expected.bse], rtol=1e-10
    )


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0"])
def test_timestamps_and_near_dependence(rng, cov_type):
    X, y = rng.standard_normal((40, 3)), rng.standard_normal(40)
    X = np.column_stack([1.7e9 + X[:, 0], X[:, 1], X[:, 1] + 1e-7 * X[:, 2]])
    summary = fl.LinearRegression().fit(X, y).summary(X, y, cov_type=cov_type)
    np.testing.assert_allclose(summary.stderr, compute_exact_stderr(X, y, cov_type), rtol=1e-8)


@pytest.mark.parametrize("kind", make_cov_options(9))
@pytest.mark.parametrize("units", [(1e9, 1e-9), (1e-200, 1e200)])
def test_t_values_do_not_depend_on_units(problem, kind, units):
    X, y = problem
    options = make_cov_options(len(y))[kind]
    unscaled, scaled = (
        fl.LinearRegression().fit(A, y).summary(A, y, **options) for A in (X, X * units)
    )
    np.testing.assert_allclose(scaled.t_values, unscaled.t_values, rtol=1e-11)


@pytest.mark.parametrize("kind", ["nonrobust", "HC3"])
def test_zero_df_resid_gives_nan_errors(kind):
    X, y = [[1], [2]], [3, 5]
    summary = fl.LinearRegression().fit(X, y).summary(X, y, cov_type=kind)
    assert list(summary.params) == [1, 2]
    assert np.isnan([summary.stderr, summary.p_values, *summary.conf_int().T]).all()


@pytest.mark.parametrize("kind", make_cov_options(9))
def test_rows_of_zero_weight_are_ignored(rng, kind):
    X, y, weights = rng.standard_normal((200, 2)), rng.standard_normal(200), np.zeros(200)
    retained, options = np.sort(rng.choice(200, 20, replace=False)), make_cov_options(200)[kind]
    weights[retained] = rng.uniform(1, 2, 20)
    full = fl.LinearRegression().fit(X, y, weights).summary(X, y, weights, **options)
    if "groups" in options:
        options["groups"] = options["groups"][retained]
    subset = X[retained], y[retained], weights[retained]
    assert_summaries_close(full, fl.LinearRegression().fit(*subset).summary(*subset, **options))


@pytest.mark.parametrize("kind", make_cov_options(9))
def test_only_dependent_columns_get_nan(rng, kind):
    X = pd.get_dummies(
        pd.DataFrame({"size": rng.random(90), "colour": rng.choice(list("rgb"), 90)})
    )
    y, options = rng.standard_normal(90), make_cov_options(90)[kind]
    dependent, reduced = (
        fl.LinearRegression().fit(A, y).summary(A, y, **options) for A in (X, X.iloc[:, :3])
    )
    assert dependent.dependent_features == list(X.columns[1:])
    assert list(np.isnan(dependent.stderr)) == [True, False, True, True, True]
    actual, expected = (
        [s.stderr[1], s.f_value, s.aic, s.df_resid, s.vif[0]] for s in (dependent, reduced)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-10)


def test_a_duplicate_column_leaves_the_intercept_estimable(problem):
    X, y = problem
    doubled = fl.LinearRegression().fit(X[:, [0, 1, 1]] + 3, y).summary()
    np.testing.assert_allclose(
        doubled.stderr[:2], fl.LinearRegression().fit(X + 3, y).summary().stderr[:2]
    )


@pytest.mark.parametrize("kind", make_cov_options(9))
def test_several_targets_and_sparse_input(rng, kind):
    X, Y, options = (
        rng.standard_normal((80, 2)),
        rng.standard_normal((80, 2)),
        make_cov_options(80)[kind],
    )
    sparse = scipy.sparse.csr_array(X)
    both = fl.LinearRegression().fit(sparse, Y).summary(sparse, Y, **options)
    single = fl.LinearRegression().fit(X, Y[:, 1]).summary(X, Y[:, 1], **options)
    assert_summaries_close(dataclasses.replace(both[1], target="y"), single)


@pytest.mark.parametrize(
    "relabel",
    [
        lambda g: g * 10**15 - 7,
        lambda g: g / 3,
        lambda g: g.astype(str),
        lambda g: [k if k % 2 else str(k) for k in g.tolist()],
        lambda g: g.astype("M8[D]"),
        lambda g: pd.Series(g.astype(str), dtype="category"),
        lambda g: pd.Series(g.astype(str)),
        lambda g: pl.Series(g.astype(str)),
        lambda g: pl.DataFrame({"g": g.astype(str)}).cast(pl.Categorical),
    ],
)
def test_cluster_labels_of_any_dtype(rng, relabel):
    X, y, groups = rng.random((60, 2)), rng.random(60), rng.integers(9, size=60)
    model = fl.LinearRegression().fit(X, y)
    assert_summaries_close(
        *(model.summary(X, y, cov_type="cluster", groups=g) for g in (groups, relabel(groups)))
    )


@pytest.mark.parametrize("kind", ["one-way", "two-way"])
def test_chunked_cluster_sums_match_unchunked(monkeypatch, rng, kind):
    X, y, options = rng.random((300, 2)), rng.random(300), make_cov_options(300)[kind]
    model = fl.LinearRegression().fit(X, y)
    expected = model.summary(X, y, **options)
    monkeypatch.setattr(clustered, "_MAX_SCORE_ELEMENTS", 50)
    assert_summaries_close(model.summary(X, y, **options), expected)


@pytest.mark.parametrize("kind", make_cov_options(9))
def test_data_other_than_the_fitted_data_raises(problem, kind):
    X, y = problem
    model, options = fl.LinearRegression().fit(X, y), make_cov_options(len(y))[kind]
    changed = y.copy()
    changed[3] += 1
    for arguments in (X, changed), (X[:, ::-1], y), (X, y, 2):
        with pytest.raises(ValueError, match="that the model was fitted on"):
            model.summary(*arguments, **options)
    changed[3] = np.nan
    with pytest.raises(ValueError, match=r"y contains NaN.* row 3"):
        model.summary(X, changed, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov_type": "HC4"}, "cov_type must be"),
        ({"cov_type": "cluster"}, "needs groups"),
        ({"groups": [1] * 6}, "groups needs"),
        ({"cov_type": "cluster", "groups": [1] * 6}, "single cluster"),
        ({"cov_type": "cluster", "groups": [1, 2]}, "groups has 2"),
        ({"cov_type": "cluster", "groups": [*"ab", None, *"aba"]}, "missing label at row 2"),
        ({"cov_type": "cluster", "groups": [1, 2, np.nan, 1, 2, 1]}, "missing label at row 2"),
        ({"cov_type": "cluster", "groups": pd.Series([*"ab", None, *"aba"])}, "label at row 2"),
        ({"cov_type": "cluster", "groups": pl.Series([1, 2, None, 1, 2, 1])}, "label at row 2"),
        ({"cov_type": "HAC"}, "needs maxlags"),
        ({"cov_type": "HAC", "maxlags": 10**9}, "maxlags must be below"),
        ({"cov_type": "HC3"}, "leverage is one"),
    ],
)
def test_errors_name_the_invalid_argument(rng, options, message):
    X, y = np.column_stack([rng.random(6), np.eye(6)[0]]), rng.random(6)
    with pytest.raises(ValueError, match=message):
        fl.LinearRegression().fit(X, y).summary(X, y, **options)


def test_summary_of_an_unsupported_fit_raises(rng):
    with pytest.raises(ValueError, match="formed none"):
        fl.LinearRegression().fit(rng.random((3, 9)), [1, 2, 3]).summary()
    with pytest.raises(ValueError, match="positive=True"):
        fl.LinearRegression(positive=True).fit(rng.random((3, 1)), [1, 2, 3]).summary()


def test_text_html_and_frames(rng):
    X = pd.DataFrame(rng.random((30, 2)), columns=["<b>&", "two\nlines"])
    summary = fl.LinearRegression().fit(X, pd.Series(rng.random(30), name="<i>")).summary()
    table = str(summary).split("\n\n")[1].splitlines()
    assert len(table[0]) == len(table[2]) == len(table[3])
    assert table[2].split()[:2] == ["<b>&", f"{summary.params[1]:.6g}"]
    page = summary._repr_html_()
    assert ("&lt;b&gt;&amp;" in page, "<b>" in page, "<i>" in page) == (True, False, False)
    assert (
        summary.to_frame().loc["<b>&", "stderr"]
        == summary.to_frame("polars")["stderr"][1]
        == summary.stderr[1]
    )


@pytest.mark.parametrize("name", ["a\x1b[31m", "a\nR2 1.0", "a\u202eb", "a\u2028b", "a\x9b"])
def test_control_characters_in_names_are_escaped(rng, name):
    x = rng.random(30)
    X, y = pd.DataFrame({name: x, "twin": x}), pd.Series(rng.random(30), name=name)
    summary = fl.LinearRegression().fit(X, y).summary()
    assert summary.target == summary.terms[1] == name
    assert str(summary).count(repr(name)) == 3  # The title, the table and the note.
    assert str(summary).replace("\n", "").isprintable()
    assert summary._repr_html_().isprintable()


@pytest.mark.parametrize(
    ("fit_intercept", "terms", "displayed"),
    [
        (True, ["(intercept)", "intercept"], ["(intercept)", "'intercept'"]),
        (False, ["intercept"], ["'intercept'"]),
    ],
)
def test_a_feature_called_intercept(rng, fit_intercept, terms, displayed):
    X = pd.DataFrame({"intercept": rng.random(30)})
    model = fl.LinearRegression(fit_intercept=fit_intercept).fit(X, rng.random(30))
    summary = model.summary()
    assert summary.terms == terms
    assert summary.to_frame().loc["intercept", "estimate"] == model.coef_[0]
    assert [row.split()[0] for row in str(summary).split("\n\n")[1].splitlines()[1:]] == displayed


@pytest.mark.parametrize(
    ("pattern", "is_weighted"),
    [([1], False), ([1, 0], False), ([3], True), ([0.5, 1.5], True), ([0.5, 2], True)],
)
def test_only_a_weighted_fit_needs_a_weight_for_intervals(problem, tmp_path, pattern, is_weighted):
    X, y = problem
    weights = np.resize(pattern, len(y))
    fl.Moments.from_data(X, y, weights).save(tmp_path / "moments.npz")
    for model in (
        fl.LinearRegression().fit(X, y, weights),
        fl.LinearRegression().fit(X * 1e200, y, weights),
        fl.LinearRegression().partial_fit(X, y, weights).partial_fit(X, y),
        fl.LinearRegression().fit_batches([(X, y), (X, y, weights)]),
        fl.LinearRegression().fit_moments(fl.Moments.load(tmp_path / "moments.npz")),
    ):
        unit_weight_bounds = model.predict_interval(X[:2], sample_weight=1)
        assert np.isfinite(model.predict_interval(X[:2], kind="mean")).all()
        if is_weighted:
            with pytest.raises(ValueError, match="Pass sample_weight"):
                model.predict_interval(X[:2])
        else:
            np.testing.assert_array_equal(model.predict_interval(X[:2]), unit_weight_bounds)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("kind", ["prediction", "mean"])
def test_intervals_match_statsmodels(problem, rng, kind, fit_intercept):
    X, y = problem
    weights, new = rng.uniform(1, 2, len(y)), 3 * rng.standard_normal((50, 2))
    design = sm.add_constant if fit_intercept else np.asarray
    expected = sm.WLS(y, design(X), weights).fit().get_prediction(design(new), weights=weights[:50])
    model = fl.LinearRegression(fit_intercept=fit_intercept).fit(X, y, weights)
    bounds = expected.conf_int(obs=kind == "prediction", alpha=0.2)
    actual = model.predict_interval(new, 0.8, kind, weights[:50])
    np.testing.assert_allclose(actual, bounds, rtol=1e-9)


def test_interval_is_nan_for_an_inestimable_row(rng):
    X, y = np.eye(3)[rng.integers(3, size=40)], rng.random((40, 2))
    bounds = fl.LinearRegression().fit(X, y).predict_interval([[0, 1, 0], [1, 1, 0]])
    np.testing.assert_allclose(
        bounds[0], fl.LinearRegression().fit(X[:, 1:], y).predict_interval([[1, 0]])[0]
    )
    assert np.isnan(bounds[1]).all()
