import pickle
import subprocess
import sys

import matplotlib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from matplotlib import pyplot
from matplotlib.colors import to_hex
from scipy import sparse, stats
from sklearn.linear_model import PoissonRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, PolynomialFeatures

import fastlin as fl
from tests.paths import FIXTURES

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def headless_backend(monkeypatch):
    monkeypatch.delattr(pyplot, "show")
    yield
    pyplot.close("all")


def get_legend_texts(ax):
    return "\n".join(text.get_text() for text in ax.get_legend().get_texts())


def test_a_line_with_its_equation():
    x, y = [0, 1, 2, 3], [1, -1, -5, -7]
    given = pyplot.subplots()[1]
    ax = fl.plot.fit(fl.simple_linear_regression(x, y), x, y, ax=given)
    assert ax is given
    assert get_legend_texts(ax) == "y = −2.8 · x + 1.2\nR² = 0.9800"
    np.testing.assert_allclose(ax.lines[1].get_xydata()[[0, -1]], [[0, 1.2], [3, -7.2]])
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), np.column_stack([x, y]))


@pytest.mark.parametrize("draw", ["fit", "residuals"])
def test_names_stay_text(rng, draw):
    X, y = pd.DataFrame({r"$\bad{$": rng.random(9)}), pd.Series(rng.random(9), name="_$ per $^")
    ax = getattr(fl.plot, draw)(fl.LinearRegression().fit(X, y), X, y)
    ax.figure.canvas.draw()
    assert y.name in ax.get_ylabel()


def test_several_features_give_predicted_against_observed(rng):
    X, y = rng.random((30, 2)), rng.random(30)
    model = fl.LinearRegression().fit(X, y)
    np.testing.assert_array_equal(
        fl.plot.fit(model, X, y).lines[0].get_xydata().T, [y, model.predict(X)]
    )
    points = fl.plot.residuals(model, X, y).lines[0].get_xydata()
    np.testing.assert_array_equal(points[:, 1], y - model.predict(X))


def test_large_data_is_a_density_that_keeps_its_outliers(rng):
    x, y = rng.standard_normal((2, 200_000))
    x[5], y[5] = 1, 80
    ax = fl.plot.fit(fl.Line(1, 0), x, y)
    mesh, markers = ax.collections
    assert mesh.get_array().sum() == markers.get_array().sum() == 200_000
    assert np.abs(markers.get_offsets() - [1, 80]).sum(axis=1).min() < 1


def read_colours_at(ax, points):
    ax.figure.canvas.draw()
    pixels = np.asarray(ax.figure.canvas.buffer_rgba())[::-1, :, :3] / 255
    columns, rows = ax.transData.transform(points).astype(int).T
    return pixels[rows, columns]


def test_bins_thinner_than_a_pixel_show_in_the_shade_of_their_count():
    counts = [1, 30, 6000]
    x, y = np.repeat([1, 2, 3], counts), np.repeat([200, 500, 800], counts)
    x, y = np.append(x, [0, 4]), np.append(y, [0, 1000])
    ax = fl.plot.fit(fl.Line(1, 0), x, y)
    ax.set(xlim=(-20, 20), ylim=(-5000, 5000))
    mesh = ax.collections[0]
    seen = read_colours_at(ax, [[1, 200], [2, 500], [3, 800]])
    np.testing.assert_allclose(seen, mesh.colorbar.cmap(mesh.norm(counts))[:, :3], atol=0.02)


def test_two_densities_each_have_a_stripe_of_the_colour_bar(rng):
    x, y = rng.standard_normal((2, 6000))
    ax = fl.plot.residuals(fl.Line(0, 0), x, y, color="red")
    fl.plot.residuals(fl.Line(0, 0), x, 0 * y, color="blue", ax=ax)
    seen = read_colours_at(ax.figure.axes[1], [[0.25, 6000**0.5], [0.75, 6000**0.5]])
    np.testing.assert_allclose(seen, [[1, 0, 0], [0, 0, 1]], atol=0.03)


def test_a_perfect_fit_on_large_data_has_flat_residuals():
    x = np.arange(10_000.0)
    assert (
        fl.plot.residuals(fl.Line(0, 1e20), x, 0 * x + 1e20).collections[0].get_array().max()
        == 10_000
    )


def test_the_band_is_the_interval(rng):
    X, y = pd.DataFrame({"x": np.arange(20.0)}), rng.random(20)
    model = fl.LinearRegression().fit(X, y)
    outline = fl.plot.fit(model, X, y, band="prediction").collections[0].get_paths()[0].vertices
    np.testing.assert_allclose(
        np.unique(outline[outline[:, 0] == 0, 1]), model.predict_interval(X)[0]
    )


def test_loss(problem):
    model = fl.GradientDescentRegressor(0.1).fit(*problem)
    epochs, losses = fl.plot.loss(model).lines[0].get_data()
    assert [*epochs] == [*range(model.n_iter_ + 1)]
    np.testing.assert_allclose(losses, [np.mean(problem[1] ** 2), *model.loss_curve_])
    with pytest.raises(ValueError, match="needs a fitted GradientDescentRegressor"):
        fl.plot.loss(fl.LinearRegression())


@pytest.mark.parametrize(
    "model",
    [fl.LassoCV(alphas=9), fl.RidgeCV([10, 0, 1], cv=3), fl.RidgeCV(scoring="r2")],
    ids=repr,
)
def test_path_and_cv(rng, model):
    X = pd.DataFrame(rng.standard_normal((60, 12))).add_prefix(r"_$\bad{$")
    model.fit(X, X.iloc[:, 3] * 9 + rng.standard_normal(60))
    order = np.argsort(model.cv_curve_.alphas)
    path, curve = fl.plot.path(model), fl.plot.cv(model)
    path.figure.canvas.draw()
    assert get_legend_texts(path).startswith(X.columns[3])
    assert any(np.array_equal(line.get_ydata(), model.coef_path_[3, order]) for line in path.lines)
    np.testing.assert_array_equal(curve.lines[0].get_ydata(), model.cv_curve_.mean[order])
    assert f"alpha_ = {model.alpha_:.3g}" in get_legend_texts(curve)


@pytest.mark.parametrize("model", [fl.LassoCV(alphas=5, cv=2), fl.RidgeCV(), fl.RidgeCV(cv=2)])
@pytest.mark.parametrize("form", ["tall", "wide", "sparse", "batches"])
def test_a_standardised_path_does_not_depend_on_units(rng, model, form):
    X = rng.standard_normal((30, 40 if form == "wide" else 3))
    y = 9 * X[:, 1] + X[:, 2]
    X[:, 1] *= 1000
    model.set_params(standardize=True)
    if form == "batches":
        model.fit_batches([(X[:15], y[:15]), (X[15:], y[15:])] * 3)
    else:
        model.fit(sparse.csr_array(X) if form == "sparse" else X, y)
    ax = fl.plot.path(pickle.loads(pickle.dumps(model)))
    assert get_legend_texts(ax).startswith("x1\n")
    (line,) = (line for line in ax.lines if line.get_label() == "x1")
    order = np.argsort(model.cv_curve_.alphas)
    np.testing.assert_allclose(line.get_ydata(), model.coef_path_[1, order] * X[:, 1].std())
    assert fl.plot.path(model.set_params(standardize=False).fit(X, y)).get_ylabel() == "coefficient"


@pytest.mark.parametrize(
    ("draw", "model"),
    [
        (fl.plot.path, fl.LassoCV()),
        (fl.plot.cv, fl.RidgeCV()),
        (fl.plot.loss, fl.GradientDescentRegressor()),
    ],
)
def test_a_compact_copy_lacks_the_curves(problem, draw, model):
    with pytest.raises(ValueError, match=r"compact\(\).*the curves"):
        draw(model.fit(*problem).compact())
    with pytest.raises(ValueError, match="needs a fitted"):
        draw(fl.Ridge().fit(*problem).compact())


def test_legends_stay_inside_small_axes(rng):
    X, y = pd.DataFrame(rng.random((6000, 9))).add_prefix("a long name " * 5), rng.random(6000)
    model = fl.RidgeCV(cv=3).fit(X, y)
    figure, axes = pyplot.subplots(2, 2, layout="constrained")
    fl.plot.path(model, ax=axes[1, 0])
    fl.plot.cv(model, ax=axes[1, 1])
    for ax in axes[0]:
        fl.plot.residuals(model, X, y, ax=ax, label="a long label " * 5)
    figure.canvas.draw()
    for ax in axes.flat:
        assert all(ax.bbox.contains(*xy) for xy in ax.get_legend().get_window_extent().corners())


def test_several_targets_are_an_error(problem):
    X, _ = problem
    with pytest.raises(ValueError, match="one target"):
        fl.plot.fit(fl.LinearRegression().fit(X, X), X, X)


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"\[plot\]"):
        fl.plot.fit(fl.Line(1, 0), [1, 2], [1, 2])


def test_functions_load_neither_matplotlib_nor_scikit_learn():
    script = (
        "import sys, fastlin as fl; fl.plot, fl.Moments, fl.r2_score, fl.simple_linear_regression;"
        "print({'matplotlib', 'sklearn'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize("draw", [fl.plot.fit, fl.plot.residuals])
def test_rows_and_columns_out_of_order_are_refused(rng, draw):
    X = pd.DataFrame(rng.random((9, 2)), columns=["a", "b"])
    model = fl.LinearRegression().fit(X, X["a"])
    with pytest.raises(ValueError, match="same index"):
        draw(model, X, X["a"][::-1])
    with pytest.raises(ValueError, match="b stands where a stood"):
        draw(model, X[["b", "a"]], X["a"])


@pytest.mark.parametrize("in_batches", [False, True])
def test_learning_rates_share_axes_with_one_that_diverges(in_batches):
    X, y, ax = np.arange(10.0)[:, None], np.arange(10.0), None
    for rate in 0.001, 0.01, 1:
        model = fl.GradientDescentRegressor(rate, max_iter=20, tol=None, alpha=1)
        try:
            model.fit_batches([(X, y)], epochs=20) if in_batches else model.fit(X, y)
        except ValueError as error:
            model = error
        ax = fl.plot.loss(model, ax=ax)
    assert (
        get_legend_texts(ax) == "learning rate 0.001\nlearning rate 0.01\nlearning rate 1, diverged"
    )
    assert [line.get_ydata()[0] for line in ax.lines] == [28.5] * 3
    assert (ax.get_yscale(), ax.get_ylabel()) == ("log", "mean squared error with penalty")


@pytest.fixture
def drawings(rng):
    X, y = rng.random((6000, 2)), rng.random(6000)
    model, tuned = fl.LinearRegression().fit(X, y), fl.RidgeCV(cv=3).fit(X, y)
    return {
        "curve": (fl.plot.fit, fl.Line(1, 0), X[:9, 0], y[:9]),
        "fit": (fl.plot.fit, model, X[:9], y[:9]),
        "density": (fl.plot.residuals, model, X, y),
        "loss": (fl.plot.loss, fl.GradientDescentRegressor().fit(X, y)),
        "cv": (fl.plot.cv, tuned),
        "coefficients": (fl.plot.coefficients, model.summary()),
    }


@pytest.mark.parametrize("kind", ["curve", "fit", "density", "loss", "cv", "coefficients"])
def test_calls_follow_the_colour_cycle_and_add_to_the_legend(drawings, kind):
    (draw, *arguments), ax = drawings[kind], pyplot.subplots()[1]
    ax.set_prop_cycle(color=["#110000", "#220000", "#330000"])
    ax.plot([], [], label="$own$")
    draw(*arguments, ax=ax, label="_first")
    draw(*arguments, ax=ax, label="given", c="#004400", lw=7)
    draw(*arguments, ax=ax, label=r"$\bad{$")
    lines = {line.get_label(): line for line in ax.lines}
    labels = ["$own$", "_first", r"$\bad{$", "given"]
    colours = [to_hex(lines[label].get_color()) for label in labels]
    assert colours == ["#110000", "#220000", "#330000", "#004400"]
    assert lines["given"].get_linewidth() == 7
    assert {*labels} <= {*get_legend_texts(ax).split("\n")}
    assert [text.get_parse_math() for text in ax.get_legend().get_texts()[:2]] == [True, False]
    assert len(ax.figure.axes) == 1 + (kind == "density")


def test_scalex_and_scaley_keep_the_limits(drawings):
    for draw, *arguments in [*drawings.values(), (fl.plot.path, drawings["cv"][1])]:
        ax = pyplot.subplots()[1]
        ax.plot([70, 80], [70, 80])
        draw(*arguments, ax=ax, scalex=False, scaley=True)
        assert ax.get_xlim() == (69.5, 80.5)
        assert min(ax.get_ylim()) < 60
    ax = fl.plot.fit(fl.Line(1, 0), [5, 6], [5, 6], scaley=False)
    assert ax.get_ylim() == (0, 1)


def test_the_legend_lies_inside_the_axes_and_off_a_density():
    x, y = np.mgrid[:100, :100].reshape(2, -1)[:, (np.mgrid[:100, :100] > 50).any(axis=0).ravel()]
    ax = fl.plot.residuals(fl.Line(1, 0), x, x + y, label="all")
    corners = ax.transData.inverted().transform(ax.get_legend().get_window_extent())
    assert -5 < corners.min() < corners.max() < 50


ONE_COLUMN = {
    "array": lambda x: x[:, None],
    "list": lambda x: x[:, None].tolist(),
    "pandas": lambda x: pd.DataFrame({"t": x}),
    "numbered": pd.DataFrame,
    "polars": lambda x: pl.DataFrame({"t": x}),
    "arrow": lambda x: pa.table({"t": x}),
}


@pytest.mark.parametrize("form", ONE_COLUMN)
def test_a_polynomial_shows_its_swings_between_the_points(rng, form):
    x, y = np.arange(10), rng.standard_normal(10)
    X = ONE_COLUMN[form](x)
    model = make_pipeline(PolynomialFeatures(9), fl.LinearRegression()).fit(X, y)
    grid, heights = fl.plot.fit(model, X, y).lines[1].get_data()
    assert len(grid) > 100
    np.testing.assert_allclose(heights, np.polynomial.Polynomial.fit(x, y, 9)(grid), atol=1e-5)


def test_the_curve_of_an_xarray_keeps_its_name():
    X = xr.DataArray([[0], [1], [2]], dims=["row", "column"], coords={"column": ["t"]})
    ax = fl.plot.fit(fl.LinearRegression().fit(X, [1, 3, 5]), X, [1, 3, 5])
    assert get_legend_texts(ax).startswith("y = 2 · t + 1")


def test_a_wild_curve_leaves_the_picture():
    ax = fl.plot.fit(fl.Line(1e6, 0), [0, 1, 2], [0, 1, 2])
    assert 2 < ax.get_ylim()[1] < 5


def test_a_curved_model_with_one_coefficient_gets_no_equation():
    X, y = np.arange(5.0)[:, None], [1, 2, 4, 8, 16]
    assert get_legend_texts(fl.plot.fit(PoissonRegressor().fit(X, y), X, y)).startswith("R²")


@pytest.mark.parametrize("labels", [[1, 2, 2, 1], [*"abba"]])
def test_a_category_has_no_curve(labels):
    X, y = pd.DataFrame({"c": labels}), [1, 2, 3, 4]
    model = make_pipeline(OneHotEncoder(), fl.Ridge()).fit(X, y)
    assert fl.plot.fit(model, X, y).get_xlabel() == "observed y"


@pytest.mark.parametrize("draw", [fl.plot.fit, fl.plot.residuals])
@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize(("last", "weights"), [(np.nan, None), (np.inf, [1, 1, 1, 1, 0])])
def test_a_row_that_the_fit_skips_may_hold_any_label(draw, frame, last, weights):
    X, y = frame({"c": [*"aabbz"]}), [1, 2, 3, 4, last]
    model = fl.LinearRegression(categorical_features=["c"], missing="raise" if weights else "drop")
    model.fit(X, y, weights)
    for wrapped in model, make_pipeline(FunctionTransformer().fit(X), model):
        points = draw(wrapped, X, y, weights).lines[0].get_xydata()
        np.testing.assert_allclose(points[:, int(draw is fl.plot.fit)], [1.5, 1.5, 3.5, 3.5])
    with pytest.raises(ValueError, match="'z' at row 4"):
        draw(model, X, [1, 2, 3, 4, 5], [1, 0, 1, 1, 1])


def test_weights_enter_the_score(rng):
    X, y, weights = rng.random((9, 2)), rng.random(9), rng.random(9)
    model = fl.Ridge().fit(X, y, weights)
    assert (
        get_legend_texts(fl.plot.fit(model, X, y, weights))
        == f"R² = {model.score(X, y, weights):.4f}"
    )


def test_coefficients_of_two_summaries_line_up_by_name(rng):
    X = pd.DataFrame({r"$\bad{$": rng.random(30), "arm": pd.Categorical([*"abc"] * 10)})
    summary = fl.LinearRegression().fit(X, rng.random(30)).summary()
    ax = fl.plot.coefficients(summary, level=0.9)
    fl.plot.coefficients(summary, ["intercept", "arm"], ax=ax).figure.canvas.draw()
    assert get_tick_names(ax) == [r"$\bad{$", "arm_b", "arm_c", "intercept"]
    np.testing.assert_array_equal(
        [bar.get_xdata() for bar in ax.lines[1:4]], summary.conf_int(0.9)[1:]
    )
    estimates, rows = ax.lines[5].get_data()
    np.testing.assert_array_equal(estimates, summary.params[[0, 2, 3]])
    assert rows.round().tolist() == [3, 1, 2]
    with pytest.raises(ValueError, match=r"not \['leg'\]"):
        fl.plot.coefficients(summary, "leg")
    with pytest.raises(ValueError, match="needs one Summary"):
        fl.plot.coefficients([summary])


def get_tick_names(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


@pytest.mark.parametrize("n_terms", [2, 20])
def test_long_names_fit_the_axes_and_stay_distinct(rng, n_terms):
    names = [f"{'a long start ' * 9}{k}{' and a long end' * 9}" for k in range(n_terms)]
    X = pd.DataFrame(rng.random((50, n_terms)), columns=names)
    summary = fl.LinearRegression().fit(X, rng.random(50)).summary()
    ax = fl.plot.coefficients(summary)
    fl.plot.coefficients(summary, names[1], ax=ax).figure.canvas.draw()
    assert ax.get_position().width > 0.55
    assert len({*get_tick_names(ax)}) == len(get_tick_names(ax)) == n_terms
    assert ax.lines[-3].get_ydata().round().tolist() == [1]


def test_many_terms_get_a_taller_figure_or_fewer_names(rng):
    summary = fl.LinearRegression().fit(rng.random((200, 100)), rng.random(200)).summary()
    tall = fl.plot.coefficients(summary)
    assert get_tick_names(tall) == [f"x{j}" for j in range(100)]
    given = fl.plot.coefficients(summary, ax=pyplot.subplots()[1])
    assert get_tick_names(given) == [f"x{j}" for j in range(0, 100, 3)]
    assert given.get_ylabel() == "1 term in 3 is named"
    assert len(given.lines[0].get_xdata()) == 100
    for ax in tall, given:
        upper, lower = (label.get_window_extent() for label in ax.get_yticklabels()[:2])
        assert not upper.overlaps(lower)


@pytest.mark.parametrize(
    ("draw", "case"),
    [
        (fl.plot.loss, "model-descent-numeric-tall"),
        (fl.plot.loss, "model-descent-auto-partial"),
        (fl.plot.path, "model-lassocv-tall"),
        (fl.plot.cv, "model-ridgecv-tall"),
        (fl.plot.coefficients, "summary-cluster"),
        (lambda line: fl.plot.fit(line, [1, 2], [1, 3]), "line"),
        (lambda m: fl.plot.fit(m, np.eye(m.n_features_in_), m.coef_), "model-ols-tall"),
    ],
)
def test_what_the_first_release_pickled(draw, case):
    path = FIXTURES / "pickles-0.1.0" / f"{case}.pkl"
    assert np.isfinite(draw(pickle.loads(path.read_bytes())).dataLim.get_points()).all()


@pytest.fixture
def staff(rng):
    worker, year = np.divmod(np.arange(300), 6)
    staff = pd.DataFrame({"worker": worker, "t": year - 3, "x": rng.random(300)})
    staff["day"] = pd.to_datetime({"year": 2012 + year, "month": 1, "day": 1})
    staff["treated"] = worker % 2 == 0
    return staff.assign(y=staff.treated * staff.t.clip(0) + staff.x + rng.random(300))


@pytest.mark.parametrize(
    ("formula", "terms", "reference"),
    [
        ("y ~ C(t, contr.treatment(base=-1)):treated | worker + t", None, 2),
        ("y ~ x + treated:C(t, contr.treatment(base=-1)) | worker + t", "treated:t", 2),
        ("y ~ x + C(day) | worker", "day", 0),
    ],
)
def test_an_event_study_runs_along_time(staff, formula, terms, reference):
    study = fl.ols(formula, staff)
    ax = fl.plot.coefficients(study, terms)
    ax.figure.canvas.draw()
    times = ax.convert_xunits(staff[ax.get_xlabel()].unique().tolist())
    np.testing.assert_array_equal(
        ax.lines[0].get_data(), [np.delete(times, reference), study.params[-5:]]
    )
    assert ax.lines[6].get_xydata().tolist() == [[times[reference], 0]]
    np.testing.assert_array_equal([bar.get_ydata() for bar in ax.lines[1:6]], study.conf_int()[-5:])


def test_an_event_study_without_a_reference_period_is_an_error(staff):
    with pytest.raises(ValueError, match=r"every estimate is NaN.*base="):
        fl.plot.coefficients(fl.ols("y ~ C(t):treated | worker + t", staff))
    assert not pyplot.get_fignums()


def test_other_plots_of_a_formula(staff):
    ax = fl.plot.coefficients(fl.ols("y ~ x + C(t, contr.treatment(base=0)) | worker", staff))
    assert get_tick_names(ax)[:2] == ["x", "t[-3]"]
    staff.loc[0, "y"] = np.nan
    fit = fl.ols("y ~ I(x**2)", staff)
    grid, heights = fl.plot.fit(fit, staff[["x"]], staff.y).lines[1].get_data()
    np.testing.assert_allclose(heights, fit.params[0] + fit.params[1] * grid**2)
    residuals = fl.plot.residuals(fit, staff, staff.y).lines[0].get_ydata()
    np.testing.assert_allclose(residuals, fit.residuals[1:])


def test_a_formula_s_transformed_outcome_is_plotted(rng):
    data = pd.DataFrame({"x": rng.random(30), "price": 1 + rng.random(30)})
    fit = fl.ols("log(price) ~ x", data)
    expected = np.polyval(np.polyfit(data.x, np.log(data.price), 1), data.x)
    for y in data.price, np.log(data.price):
        points = fl.plot.residuals(fit, data, y).lines[0].get_xydata()
        np.testing.assert_allclose(points, np.c_[expected, np.log(data.price) - expected])
    assert fl.plot.fit(fit, data, data.price).get_xlabel() == "observed log(price)"
    with pytest.raises(ValueError, match=r"predicts log\(price\), so X must have"):
        fl.plot.fit(fit, data[["x"]], data.price)


def test_an_event_study_omits_the_code_for_never_treated(rng):
    period = np.tile([-1000, -2, -1, 0, 1], 8)
    data = {"y": rng.random(40), "period": period}
    fit = fl.ols("y ~ C(period, contr.treatment(base=[-1, -1000]))", data)
    ax = fl.plot.coefficients(fit)
    assert -3 < ax.get_xlim()[0] < -2
    assert [-1] in [[*line.get_xdata()] for line in ax.lines]


def test_a_formula_fit_is_drawn_on_its_own_rows(rng):
    frame = pd.DataFrame(rng.uniform(1, 2, (40, 3)), columns=[*"xyw"]).assign(f=np.arange(40) % 4)
    frame.loc[0, "x"] = np.nan
    fit = fl.ols("log(y) ~ x | f", frame, weights="w")
    points = [
        fl.plot.residuals(fit, *data).lines[0].get_xydata() for data in ([], [frame, frame.y])
    ]
    np.testing.assert_allclose(*points)
    x, y = fl.plot.qq(fit).lines[0].get_data()
    np.testing.assert_allclose(x, stats.norm.ppf((np.arange(39) + 0.5) / 39))
    weighted = fl.plot.qq(fit, frame, frame["y"], frame["w"]).lines[0].get_ydata()
    np.testing.assert_allclose(y * fit.residual_std, weighted)
    np.testing.assert_allclose(weighted, np.sort(fit.residuals * np.sqrt(frame["w"]))[:-1])
    for model, data in (fit, [frame]), (fl.LinearRegression(), []):
        with pytest.raises(ValueError, match="needs both X and y"):
            fl.plot.qq(model, *data)


def test_a_qq_plot_repeats_rows_by_their_frequency(rng):
    frame = pd.DataFrame({"y": rng.random(30), "count": rng.integers(4, size=30)})
    counted = fl.ols("y ~ 1", frame, weights="count", weights_type="frequency")
    repeated = fl.ols("y ~ 1", frame.loc[frame.index.repeat(frame["count"])])
    points = [fl.plot.qq(fit).lines[0].get_xydata() for fit in (counted, repeated)]
    np.testing.assert_allclose(*points)


def test_a_large_qq_plot_keeps_both_tails(rng):
    y = rng.standard_t(3, 50_000)
    drawn = fl.plot.qq(fl.Line(0, 0), y, y).lines[0].get_ydata()
    assert len(drawn) <= 5000
    tails = np.r_[:50, -50:0]
    np.testing.assert_array_equal(drawn[tails], np.sort(y)[tails])


@pytest.mark.parametrize("name", fl.plot.__all__)
def test_every_plot_takes_a_title_and_axis_labels(rng, name):
    X, y = rng.random((20, 1)), rng.random(20)
    model = (fl.GradientDescentRegressor() if name == "loss" else fl.RidgeCV()).fit(X, y)
    arguments = [model, X, y] if name in ("fit", "qq", "residuals") else [model]
    if name == "coefficients":
        arguments = [fl.LinearRegression().fit(X, y).summary()]
    ax = getattr(fl.plot, name)(*arguments, title="$ to $", xlabel="", ylabel="Y")
    assert (ax.get_title(), ax.get_xlabel(), ax.get_ylabel()) == ("$ to $", "", "Y")
    assert not ax.title.get_parse_math()
