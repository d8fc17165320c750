"""Many dummies beside absorbed effects, against exact solutions and against dense columns."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pyarrow.dataset import dataset

import fastlin as fl
from fastlin.fixed_effects.sparse_columns import SparseProducts
from fastlin.formulas import design
from tests import exact
from tests.inference.test_unit_leverage import find_lost_terms
from tests.panels import build_dummies, drop_singletons

COV_OPTIONS = [
    {},
    {"cov_type": "HC1"},
    {"cov_type": "cluster", "groups": "g"},
    {"cov_type": "cluster", "groups": ["a", "g"]},
    {"cov_type": "HAC", "maxlags": 2, "time": "t"},
]


def make_frame(rng, n_rows=600, n_levels=20, n_absorbed=60):
    sizes = {"c": n_levels, "a": n_absorbed, "b": 5, "g": 50}
    frame = pd.DataFrame({name: rng.integers(size, size=n_rows) for name, size in sizes.items()})
    frame = frame.assign(x=rng.normal(50, 9, n_rows), t=rng.permutation(n_rows), r=frame.a // 3)
    y = frame.x + np.sin(frame.c) + np.cos(frame.a) + rng.standard_normal(n_rows)
    return frame.assign(y=y, w=rng.lognormal(size=n_rows))


def assert_matches_dense(formula, frame, monkeypatch, rtol=1e-8, **options):
    actual = fl.ols(formula, frame, **options)
    with monkeypatch.context() as patch:
        patch.setattr("fastlin.fixed_effects.sparse_columns.MIN_SPARSE_COLUMNS", 999)
        patch.setattr(design, "MIN_SPARSE_COLUMNS", 999)
        expected = fl.ols(formula, frame, **options)
    assert actual.df_resid == expected.df_resid
    for name in "params", "stderr", "vif", "r2", "within_r2", "aic", "f_value":
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol, err_msg=name)
    assert_allclose(actual.residuals, expected.residuals, atol=100 * rtol * actual.residual_std)
    predictions = pickle.loads(pickle.dumps(actual)).predict(frame)
    assert_allclose(predictions, expected.predict(frame), rtol)
    return actual


@pytest.mark.parametrize("options", COV_OPTIONS)
@pytest.mark.parametrize(
    ("formula", "weights"),
    [("y ~ C(c) + x | a", None), ("y ~ t + x:C(c) + C(r) | b + a", "w"), ("y ~ C(c) | a + b", "w")],
)
def test_covariances_match_dense_columns(rng, monkeypatch, formula, weights, options):
    frame = make_frame(rng)
    frame.loc[3, "y"], frame.loc[4, "w"], frame.loc[5, "a"] = np.nan, 0, 999
    fit = assert_matches_dense(formula, frame, monkeypatch, weights=weights, **options)
    assert len(fit.dependent_features) == 19 * ("C(r)" in formula)


@pytest.mark.parametrize("options", COV_OPTIONS[:3])
@pytest.mark.parametrize(
    "formula", ["y ~ near + C(c) + C(r) | a", "y ~ C(c) * x | a + b", "y ~ C(c) | a | x ~ t + w"]
)
def test_stream_matches_memory_without_dense_dummies(rng, monkeypatch, formula, options):
    frame = make_frame(rng).eval("near = sin(c) + cos(a) + 1e-5 * x").sort_values("c")
    frame.loc[3, "y"], frame.loc[4, "w"], frame.loc[5, "a"] = np.nan, 0, 999
    expected, sizes = fl.ols(formula, frame, weights="w", **options), []
    demean = SparseProducts.demean
    monkeypatch.setattr("fastlin.fixed_effects.sparse_columns._COLUMNS_PER_CELL", 1)
    monkeypatch.setattr(SparseProducts, "demean", lambda *a: sizes.append(len(a[2])) or demean(*a))
    stream = dataset([pa.table(frame[:400]), pa.table(frame[400:])])
    actual = fl.ols(formula, stream, weights="w", **options)
    assert sizes[0] >= 19
    for name in "params", "stderr", "r2", "aic":
        assert_allclose(getattr(actual, name), getattr(expected, name), 1e-7, err_msg=name)
    assert_allclose(actual.predict(frame), expected.predict(frame), 1e-7)


def test_near_perfect_fit_on_nearly_dependent_columns_matches_dense(rng, monkeypatch):
    frame = make_frame(rng).eval("x = x + 1000")
    frame["y"] = frame.x * np.sin(frame.c) + np.cos(frame.a) + 1e-3 * rng.standard_normal(600)
    assert_matches_dense("y ~ C(c) * x | a + b", frame, monkeypatch, 1e-7, weights="w")


@pytest.mark.parametrize("formula", ["y ~ C(c) * x | a + b", "y ~ C(c) * x + C(a) + C(b)"])
def test_nearly_collinear_terms_stay_out_of_an_exact_dependence(rng, monkeypatch, formula):
    frame = make_frame(rng, 300, n_absorbed=30)
    frame["x"] = np.sin(frame.c) + 10 * np.cos(frame.b) + 1e-8 * frame.x
    frame.loc[:1, "c"] = 20, 21  # A level with one row cannot have both an effect and a slope.
    for min_columns in 16, 999:
        monkeypatch.setattr("fastlin.fixed_effects.sparse_columns.MIN_SPARSE_COLUMNS", min_columns)
        fit = fl.ols(formula, frame, weights="w")
        assert fit.dependent_features == [f"C(c)[T.{c}]{x}" for x in ("", ":x") for c in (20, 21)]


def test_refit_without_clusters_converges_with_extreme_weights():
    rng = np.random.default_rng(3)
    frame = make_frame(rng, 1500, 10, 375).assign(b=rng.integers(300, size=1500))
    frame = frame.eval("x = sin(c) + 10 * cos(b) + 1e-7 * x").assign(w=frame.w**5)
    fit = fl.ols("y ~ C(c) + x | a + b", frame, weights="w", cov_type="cluster", groups="g")
    assert np.isfinite(fit.stderr).all()


def test_jackknife_matches_dense_columns(rng, monkeypatch):
    options = {"cov_type": "CR3", "groups": "r", "weights": "w"}
    assert_matches_dense("y ~ x + C(c) | a", make_frame(rng), monkeypatch, **options)


@pytest.mark.parametrize(("offset", "scale"), [(1.7e7, 1), (0, 1e90), (0, 1e-90)])
def test_robust_errors_survive_offsets_and_units(rng, monkeypatch, offset, scale):
    frame = make_frame(rng, n_levels=18).eval("x = @offset + @scale * x")
    assert_matches_dense("y ~ C(c) * x | a", frame, monkeypatch, 1e-6, cov_type="HC1")


@settings(max_examples=4)
@given(seed=st.integers(0, 999), factors=st.sampled_from([["a"], ["a", "b"]]))
def test_nearly_collinear_fit_matches_exact_solution(seed, factors):
    frame = drop_singletons(make_frame(np.random.default_rng(seed), 150, 19, 6), factors)
    frame["x"] = np.sin(frame.c) + 100 * np.cos(frame.a) + 1e-6 * frame.x
    frame["w"] = 2.0 ** np.round(4 * np.log(frame.w))
    X = np.column_stack([frame.x, build_dummies(frame, ["c", *factors])])
    products = exact.moments(X, frame.y, frame.w)[2]
    expected = float(exact.solve(products[:-1, :-1], products[:-1, -1])[0])
    fit = fl.ols(f"y ~ x + C(c) | {' + '.join(factors)}", frame, weights="w")
    assert fit.params[0] == pytest.approx(expected, rel=1e-7)


def test_event_study_dependence_is_found(rng):
    unit, year = np.divmod(np.arange(1200), 20)
    frame = {"unit": unit, "year": year, "lag": year - unit % 7, "y": rng.standard_normal(1200)}
    fit = fl.ols("y ~ C(lag) | unit + year", frame)
    assert (fit.df_model, len(fit.dependent_features)) == (24, 25)


@pytest.mark.parametrize("n_lone", [1, 6])
def test_levels_within_one_cluster_are_nan(rng, n_lone):
    frame = make_frame(rng, n_absorbed=8).eval("g = g % 15")
    frame.loc[frame.c >= 20 - n_lone, "g"] = frame.c - 10
    fit = fl.ols("y ~ C(c) | a", frame, cov_type="cluster", groups="g")
    X = np.column_stack([np.eye(20)[frame.c][:, 1:], np.eye(8)[frame.a]])
    assert_array_equal(np.isnan(fit.stderr), find_lost_terms(X, frame.g)[:19])
    assert len(fit.zero_variance_terms) == n_lone


def test_outcomes_and_threads_do_not_change_the_fit(rng):
    frame = make_frame(rng, 20_000, 150).eval("z = 2 * c + a")
    fits = fl.ols("y + z ~ C(c) + x | a + b", frame, cov_type="HC1", n_jobs=1)
    assert_array_equal(fl.ols(fits[0].formula, frame, cov_type="HC1")[0].stderr, fits[0].stderr)
    assert_allclose(fits[0].params, fl.ols("y ~ C(c) + x | a + b", frame).params, 1e-9)
    assert_allclose(fits[1].params, [*range(2, 300, 2), 0], atol=1e-9)


@pytest.mark.parametrize(
    ("formula", "term"),
    [("y ~ .", "id"), ("y ~ x + id | a", "id"), ("y ~ x + C(c):C(a)", r"C\(c\):C\(a\)")],
)
def test_too_many_features_are_refused_before_they_are_built(rng, formula, term):
    frame = make_frame(rng, 8000, 300, 300).assign(id=[f"user{i}" for i in range(8000)])
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"formula has '{term}'.*limit of 6,000"):
            fl.ols(formula, frame)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_effects_that_exceed_memory_are_refused(rng, monkeypatch):
    frame = make_frame(rng, 20_000, 100, 5000)
    monkeypatch.setattr(design, "get_memory_bytes", lambda: 5e6)
    fl.ols("y ~ x + C(c) | b", frame)
    with pytest.raises(ValueError, match=r"'C\(c\)', with 99 columns.*absorbed levels need"):
        fl.ols("y ~ x + C(c) | a", frame)


def test_progress_counts_the_solver_steps(rng, capsys):
    frame = make_frame(rng)
    expected = fl.ols("y ~ x | a + b", frame)
    assert not capsys.readouterr().err
    assert_array_equal(fl.ols("y ~ x | a + b", frame, progress=True).params, expected.params)
    assert int(capsys.readouterr().err.split("\r")[-1].split()[0]) > 2


@pytest.mark.parametrize("n_others", [0, 100])
def test_near_copy_of_a_dependent_column_is_estimable(rng, n_others):
    a, b, noise, y, *others = rng.standard_normal((4 + n_others, 400))
    X = np.column_stack([a, b, 0.1 * a + 0.3 * b, a + 1e-8 * noise, *others])
    assert list(fl.LinearRegression().fit(X, y).dependent_features_) == [0, 1, 2]


def test_float64_sandwich_of_many_terms_matches_double_double(rng, monkeypatch):
    frame = make_frame(rng, 1500, 120).eval("near = x + 1e-5 * w")
    actual = fl.ols("y ~ x + near + C(c)", frame, cov_type="HC3")
    monkeypatch.setattr("fastlin.inference.heteroskedastic._MAX_CANCELLATION", 0)
    expected = fl.ols("y ~ x + near + C(c)", frame, cov_type="HC3")
    assert_allclose(actual.stderr, expected.stderr, 1e-11)
