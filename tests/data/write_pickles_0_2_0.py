"""Write `pickles-0.2.0/`. Run this with release 0.2.0 (commit d69b9ca) on `PYTHONPATH`.

`expected.json` maps each filename to its dataset, and to the results that 0.2.0 gives after loading
the file. With release 0.1.0 (commit e244356) on `PYTHONPATH`, this writes only the moments files of
format version 1, which must exist before the run with 0.2.0.
"""

import json
import pickle
import sys
from functools import partial
from pathlib import Path

import numpy as np

import fastlin as fl

sys.path.append(str(Path(__file__).parents[2]))  # Last, so that the release is imported.
from tests.integration import test_pickles_0_2_0 as stored
from tests.integration.test_pickles_0_2_0 import FIXTURE_DIRECTORY, make_rows

VERSION_1_DATASETS = "weighted", "exponents", "targets"
MODEL_ATTRIBUTES = """coef_ intercept_ coef_names_ feature_names_in_ n_features_in_ n_samples_ rank_
    singular_ dependent_features_ alpha_ alphas_ l1_ratio_ best_score_ mse_path_ coef_path_
    cv_results_ cv_curve_ loss_curve_ initial_loss_ moments_.means"""
MOMENTS_RESULTS = """n_samples n_features n_inputs n_targets weight_sum means feature_names
    target_names input_names coef_names levels add fit_moments"""
SUMMARY_RESULTS = """target terms params stderr covariance cov_type vif dependent_features
    zero_variance_terms n_samples n_clusters df_model df_resid residual_std r2 adjusted_r2 f_value
    f_p_value log_likelihood aic bic factor_terms t_values p_values conf_int wald_test"""
FORMULA_RESULTS = "formula within_r2 n_levels n_dropped n_missing effects residuals predict"
FITS_RESULTS = """coef intercept stderr intercept_stderr r2 residual_std n_samples keys
    feature_names target_names to_frame"""
FORMULAS = {
    "center-scale": "y ~ center(x) + scale(z) + standardize(weight)",
    "poly": "y ~ poly(x, 3) + poly(z, degree=2, raw=True)",
    "splines": "y ~ bs(x, df=5) + cr(z, df=3, constraints='center')",
    "aggregates": "y ~ I(x - x.mean()) + I((z - np.median(z)) / z.std()) + I(x > x.quantile(0.3))",
    "nested": "y ~ np.exp(scale(x)) + I(center(z) ** 2) + poly(center(np.log(weight)), 2)",
    "arithmetic": "y ~ center(x * 2 + z) + scale(-x * z) + I(center(x) * center(np.square(z)))",
    "backticks": "y ~ center(`unit price`) + scale(x * `unit price`) + `unit price`:z",
    "contrasts": "y ~ x + C(g, contr.sum) + C(firm, contr.poly) + C(year, contr.treatment(2021))",
    "levels": "y ~ C(g, levels=['c', 'a', 'b']) + C(firm, contr.helmert) + C(x > x.median())",
    "custom-contrasts": "y ~ x + C(g, [[1, 0], [0, 2], [-1, -1]])",
    "interactions": "y ~ center(x) * g + scale(z):C(firm) + g:C(year)",
    "no-intercept": "np.log(weight) ~ 0 + g + center(x)",
    "absorbed": "y ~ center(x) + poly(z, 2) | firm + g",
    "absorbed-interaction": "y ~ scale(x) | g:year + firm",
    "dependent": "y ~ x + z + I(x + z) + center(weight)",
    "dependent-undetermined": "y ~ x + x_copy + center(z)",
    "missing": "y ~ center(incomplete) + x",
}

Descent = fl.GradientDescentRegressor
ESTIMATORS = {
    "LinearRegression": fl.LinearRegression,
    "Ridge": partial(fl.Ridge, 2.0),
    "Lasso": partial(fl.Lasso, 0.05),
    "ElasticNet": partial(fl.ElasticNet, 0.05, l1_ratio=0.3),
    "RidgeCV": partial(fl.RidgeCV, store_cv_results=True),
    "LassoCV": partial(fl.LassoCV, alphas=4, cv=3),
    "ElasticNetCV": partial(fl.ElasticNetCV, l1_ratio=[0.5, 1], alphas=4, cv=3),
    "GradientDescentRegressor": partial(Descent, random_state=0, tol=1e-12),
}
records = {}


def record_results(filename, dataset, names):
    rows = make_rows(dataset, is_new=True)
    results = {
        name: stored.compute_result(stored.load_fixture(filename), name, rows) for name in names
    }
    records[filename] = {"dataset": dataset, "results": results}


def write_pickle(case, value, dataset, names):
    (FIXTURE_DIRECTORY / f"{case}.pkl").write_bytes(pickle.dumps(value, protocol=4))
    record_results(f"{case}.pkl", dataset, names.split())


def write_model(case, model, dataset, operations=""):
    """Record the attributes and operations that the model supports, and also `operations`."""
    loaded = pickle.loads(pickle.dumps(model))  # Reading `model` would run its deferred solve.
    names = [name for name in MODEL_ATTRIBUTES.split() if hasattr(loaded, name.split(".")[0])]
    names += ["get_params", "predict", "score"]
    has_moments = hasattr(loaded, "moments_")
    if hasattr(loaded, "partial_fit") and (has_moments or hasattr(loaded, "loss_curve_")):
        names.append("partial_fit")
    if isinstance(loaded, fl.LinearRegression) and has_moments and not loaded.positive:
        names += ["summary", "predict_interval"]
    write_pickle(case, model, dataset, f"{' '.join(names)} {operations}")


def write_moments():
    for dataset in VERSION_1_DATASETS:
        record_results(f"moments-v1-{dataset}.npz", dataset, MOMENTS_RESULTS.split())
    datasets = "plain float32 weighted exponents named integer_labels targets categories labels"
    for dataset in *datasets.split(), "pandas_labels":
        moments = fl.Moments.from_data(*make_rows(dataset))
        names = MOMENTS_RESULTS + " cross_products sums_of_squares" * (dataset != "exponents")
        moments.save(FIXTURE_DIRECTORY / f"moments-v2-{dataset}.npz")
        record_results(f"moments-v2-{dataset}.npz", dataset, names.split())
        if dataset != "pandas_labels":  # That pickle would depend on the pandas version.
            write_pickle(f"Moments-{dataset}", moments, dataset, names)


def write_estimators():
    for name, make_model in ESTIMATORS.items():
        write_pickle(f"{name}-unfitted", make_model(), "plain", "get_params refit")
        write_model(f"{name}-named", make_model().fit(*make_rows("named")), "named", "refit")
        model = make_model(handle_unknown="ignore").fit(*make_rows("categories"))
        write_model(f"{name}-categories", model, "categories", "refit")
        write_model(f"{name}-compact", model.compact(), "categories", "refit")
        model = make_model(missing="drop", fit_intercept=False)
        write_model(f"{name}-missing", model.fit(*make_rows("missing")), "missing")
    for name, datasets in {
        "LinearRegression": "weighted targets integer_labels dependent exponents wide iterative",
        "Ridge": "targets integer_labels labels wide iterative",
        "Lasso": "targets wide sparse",
        "RidgeCV": "targets wide",
        "LassoCV": "wide",
        "GradientDescentRegressor": "targets integer_labels sparse hashed",
    }.items():
        for dataset in datasets.split():
            write_model(f"{name}-{dataset}", ESTIMATORS[name]().fit(*make_rows(dataset)), dataset)
    model = fl.LinearRegression().fit(*make_rows("wide"))
    assert model.singular_.size
    write_model("LinearRegression-cached-singular", model, "wide", "refit")
    rows = make_rows("plain")
    for name in "LinearRegression", "Ridge", "Lasso":
        write_model(f"{name}-positive", ESTIMATORS[name](positive=True).fit(*rows), "plain")
    for name in "RidgeCV", "LassoCV", "ElasticNetCV":
        model = ESTIMATORS[name](standardize=True, penalty_factor=[1, 0.5, 2]).fit(*rows)
        write_model(f"{name}-standardize", model, "plain", "plot_path")
    write_pickle("cv_curve", model.cv_curve_, "plain", "alphas mean stderr measure")
    write_model("Lasso-warm", fl.Lasso(0.05, warm_start=True).fit(*rows), "plain", "warm_start")


def write_deferred_solves():
    for name, parameters in {
        "LinearRegression": {"fit_intercept": False},
        "Ridge": {"alpha": 50.0},
        "Lasso": {"alpha": 1.0},
        "ElasticNet": {"l1_ratio": 0.9},
        "GradientDescentRegressor": {"alpha": 50.0},
    }.items():
        for dataset in "named", "categories":
            model = ESTIMATORS[name](handle_unknown="ignore").partial_fit(*make_rows(dataset))
            write_model(f"{name}-deferred-{dataset}", model.set_params(**parameters), dataset)
    X, y, _ = make_rows("plain")
    model = fl.Ridge().partial_fit(X, y, np.zeros(len(y)))
    write_pickle("Ridge-zero-weight-batch", model, "plain", "partial_fit")
    model = fl.Ridge().partial_fit(X, y)
    model.intercept_ = 7.0
    write_model("Ridge-deferred-assigned-intercept", model, "plain")


def write_online_learners():
    for dataset in "sparse", "wide", "targets", "categories":
        model = Descent(alpha=0.1, random_state=0, handle_unknown="ignore")
        write_model(f"online-{dataset}", model.partial_fit(*make_rows(dataset)), dataset)
    X, y, _ = make_rows("plain")
    write_model("online-two-rows", Descent().partial_fit(X[:2], y[:2]), "plain")
    write_model("online-few-rows", Descent().partial_fit(*make_rows("wide")), "wide")
    model = Descent().fit(*make_rows("sparse")).partial_fit(*make_rows("sparse"))
    write_model("online-after-fit", model, "sparse")
    X, y, _ = make_rows("categories")
    X["g"] = X.g.cat.add_categories([f"unused{index}" for index in range(1100)])
    model = Descent(handle_unknown="ignore").partial_fit(X, y)
    write_model("online-many-categories", model, "categories")
    options = {"momentum": 0.5, "batch_size": 4, "max_iter": 5, "tol": None, "random_state": 0}
    for dataset in "plain", "targets", "sparse":
        model = Descent(0.01, **options).fit(*make_rows(dataset))
        write_model(f"momentum-{dataset}", model, dataset, "warm_start")
    model = Descent(0.01, handle_unknown="ignore", **options).partial_fit(*make_rows("categories"))
    write_model("momentum-categories", model, "categories")


def write_summaries():
    X, y, _ = make_rows("categories")
    model, clusters = fl.LinearRegression().fit(X, y), np.arange(len(y)) % 8
    for cov_type, options in {
        "nonrobust": {},
        "HC3": {},
        "HAC": {"maxlags": 2},
        "cluster": {"groups": clusters},
        "CR3": {"groups": clusters},
    }.items():
        summary = model.summary(X, y, cov_type=cov_type, **options)
        write_pickle(f"Summary-{cov_type}", summary, "plain", f"{SUMMARY_RESULTS} to_frame")
    wald_test = summary.wald_test(np.eye(len(summary.terms))[1:3])
    write_pickle("WaldTest", wald_test, "plain", "f_value df_num df_denom p_value")
    line = fl.simple_linear_regression(X.x, y)
    write_pickle("Line", line, "plain", "slope intercept predict_column")


def write_formulas():
    table, names = make_rows("table")[0], f"{SUMMARY_RESULTS} {FORMULA_RESULTS}"
    for case, formula in FORMULAS.items():
        write_pickle(f"formula-{case}", fl.ols(formula, table), "table", names)
    options = {"weights": "weight", "cov_type": "cluster", "groups": "firm"}
    write_pickle("formula-cluster", fl.ols("y ~ scale(x) | g", table, **options), "table", names)


def write_fits():
    (X, y, _), targets = make_rows("named"), make_rows("targets")[1]
    groups = stored.make_groups(X)
    pairs = stored.make_group_pairs(X)
    for case, fits, operation in [
        ("groups", fl.fit_groups(X, y, groups), "predict_groups"),
        ("groups-targets", fl.fit_groups(X, targets, groups, alpha=0.5), "predict_groups"),
        ("groups-two-keys", fl.fit_groups(X, y, pairs.astype({"region": object})), "predict_pairs"),
        ("rolling", fl.fit_rolling(X, y, 10), "predict_lagged"),
        ("rolling-groups", fl.fit_rolling(X, y, 10, groups=groups, half_life=5), "predict_lagged"),
    ]:
        write_pickle(f"Fits-{case}", fits, "named", f"{FITS_RESULTS} {operation}")


if __name__ == "__main__":
    if fl.__version__ == "0.1.0":
        for dataset in VERSION_1_DATASETS:
            path = FIXTURE_DIRECTORY / f"moments-v1-{dataset}.npz"
            fl.Moments.from_data(*make_rows(dataset)).save(path)
    elif fl.__version__ == "0.2.0":
        write_moments()
        write_estimators()
        write_deferred_solves()
        write_online_learners()
        write_summaries()
        write_formulas()
        write_fits()
        lines = [f"{json.dumps(name)}: {json.dumps(record)}" for name, record in records.items()]
        stored.EXPECTED_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    else:
        sys.exit(f"PYTHONPATH has fastlin {fl.__version__}, but this script needs 0.1.0 or 0.2.0.")
