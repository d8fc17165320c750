"""Write `pickles-0.1.0/`. Run this with release 0.1.0 (commit e244356) on `PYTHONPATH`.

Each case is a pickle `<case>.pkl`, and plain arrays `<case>/<name>` in `expected.npz`. `X`, `y`
and any `weights` and `columns` are further rows, which the object has not seen. The other arrays
are what 0.1.0 answers after loading the pickle.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import scipy.sparse

import fastlin as fl

FIXTURE_DIRECTORY = Path(__file__).with_name("pickles-0.1.0")
SUMMARY_FIELDS = "params stderr covariance vif t_values n_samples df_resid r2 f_value aic"
FITS_FIELDS = "coef intercept stderr intercept_stderr r2 residual_std n_samples"
MOMENTS_FIELDS = "n_samples weight_sum means cross_products sums_of_squares"
MODEL_FIELDS = "coef_ intercept_ rank_ singular_ dependent_features_ alpha_ coef_path_ loss_curve_"

rng = np.random.default_rng(0)
expected = {}


def draw_rows(kind, n_rows):
    """Return X, y and the weights."""
    p = {"wide": 12, "sparse": 600}.get(kind, 3)
    X = rng.standard_normal((n_rows, p)) + 1
    if kind == "sparse":
        X *= rng.random(X.shape) < 0.02
    if kind == "dependent":
        X[:, 2] = X[:, 0] + X[:, 1]
    y = 1 + X @ np.resize([2, -1, 0.5], p) + 0.3 * rng.standard_normal(n_rows)
    match kind:
        case "sparse":
            X = scipy.sparse.csr_array(X)
        case "float32":
            X, y = X.astype(np.float32), y.astype(np.float32)
        case "targets":
            y = np.column_stack([y, rng.standard_normal(n_rows) - y])
        case "named":
            X, y = pd.DataFrame(X, columns=["a", "b", "c"]), pd.Series(y, name="price")
        case "scales":
            X *= [1e-30, 1, 1e30]
        case "units":  # Squares leave float64's range, so moments carry exponents.
            X *= [1e-170, 1, 1e160]
    return X, y, rng.uniform(0.5, 2, n_rows) if kind == "weighted" else None


def draw_training_rows(kind="tall"):
    return draw_rows(kind, {"wide": 8, "sparse": 20}.get(kind, 40))


def write_case(case, value, fields=""):
    """Pickle a value, record its fields, and return the loaded copy."""
    (FIXTURE_DIRECTORY / f"{case}.pkl").write_bytes(content := pickle.dumps(value, protocol=4))
    loaded = pickle.loads(content)
    read_attributes(case, **{name: getattr(loaded, name, None) for name in fields.split()})
    return loaded


def read_attributes(case, **arrays):
    for name, values in arrays.items():
        if values is not None:
            array = np.array(values)
            expected[f"{case}/{name}"] = array.astype(str) if array.dtype == object else array


def draw_further_rows(case, kind):
    X, y, weights = draw_rows(kind, 6)
    read_attributes(case, X=X.toarray() if kind == "sparse" else X, y=y, weights=weights)
    read_attributes(case, columns=getattr(X, "columns", None))
    return X, y, weights


def write_model(case, model, kind="tall"):
    model = write_case(f"model-{case}", model, MODEL_FIELDS)
    case = f"model-{case}"
    X, y, weights = draw_further_rows(case, kind)
    if hasattr(model, "coef_"):
        read_attributes(case, predicted=model.predict(X))
    if getattr(model, "_inference", None):
        summaries = np.atleast_1d(model.summary())
        read_attributes(
            case, stderr=[one.stderr for one in summaries], interval=model.predict_interval(X)
        )
    is_descent = isinstance(model, fl.GradientDescentRegressor)
    if is_descent or hasattr(model, "moments_") or not hasattr(model, "coef_"):
        read_attributes(case, continued=model.partial_fit(X, y, weights).predict(X))


def write_estimators():
    kinds = "tall wide sparse float32 weighted targets named dependent units"
    makers = {
        "ols": (fl.LinearRegression, kinds),
        "ridge": (fl.Ridge, kinds.replace("units", "")),
        "lasso": (lambda **options: fl.Lasso(0.05, **options), kinds.replace("units", "")),
        "enet": (lambda **options: fl.ElasticNet(0.05, **options), "tall wide targets"),
        "ridgecv": (fl.RidgeCV, "tall wide targets named"),
        "lassocv": (lambda **options: fl.LassoCV(alphas=4, cv=3, **options), "tall wide"),
        "enetcv": (lambda **o: fl.ElasticNetCV(l1_ratio=[0.5, 1], alphas=4, cv=3, **o), "tall"),
    }
    for name, (make, its_kinds) in makers.items():
        for kind in its_kinds.split():
            write_model(f"{name}-{kind}", make().fit(*draw_training_rows(kind)), kind)
        write_model(f"{name}-origin", make(fit_intercept=False).fit(*draw_training_rows()))
        if name != "ridgecv":
            write_model(f"{name}-positive", make(positive=True).fit(*draw_training_rows()))
        if not name.endswith("cv"):
            write_model(
                f"{name}-unsolved", make().partial_fit(*draw_training_rows("named")), "named"
            )
            write_model(f"{name}-unfitted", make())
    for name in "ridge", "lasso":
        model = makers[name][0](standardize=True, penalty_factor=[1, 0, 2])
        write_model(f"{name}-standardised", model.fit(*draw_training_rows("scales")), "scales")
    write_model(
        "ols-wide-positive",
        fl.LinearRegression(positive=True).fit(*draw_training_rows("wide")),
        "wide",
    )
    write_model("ridgecv-folds", fl.RidgeCV(cv=3).fit(*draw_training_rows()))
    model = fl.RidgeCV(store_cv_results=True, alpha_per_target=True)
    write_model("ridgecv-each", model.fit(*draw_training_rows("targets")), "targets")
    model = fl.Ridge(5.0).fit(*draw_training_rows()).partial_fit(*draw_training_rows())
    write_model("ridge-unsolved-then-set", model.set_params(alpha=50.0))
    (model := fl.LinearRegression().partial_fit(*draw_training_rows())).predict(np.eye(3))
    write_model("ols-solved-on-demand", model)
    for kind in "tall", "dependent", "units", "wide":
        model = fl.LinearRegression().fit(*draw_training_rows(kind))
        assert model.singular_.size
        if kind != "wide":
            model.summary()
            model.predict_interval(draw_training_rows(kind)[0])
        write_model(f"ols-{kind}-read", model, kind)


def write_descent():
    fixed_rate = {"learning_rate": 0.02, "momentum": 0.5, "batch_size": 4, "shuffle": False}
    for name, options in ("auto", {}), ("numeric", fixed_rate):
        for kind in "tall", "targets", "named":
            model = fl.GradientDescentRegressor(max_iter=20, tol=None, **options)
            write_model(f"descent-{name}-{kind}", model.fit(*draw_training_rows(kind)), kind)
        model = fl.GradientDescentRegressor(**options).partial_fit(*draw_training_rows())
        write_model(f"descent-{name}-partial", model.partial_fit(*draw_training_rows()))


def write_values():
    for kind in "tall", "float32", "weighted", "targets", "named", "dependent", "units":
        case = f"moments-{kind}"
        fields = MOMENTS_FIELDS if kind != "units" else "n_samples weight_sum means"
        moments = write_case(case, fl.Moments.from_data(*draw_training_rows(kind)), fields)
        X, y, weights = draw_further_rows(case, kind)
        model = fl.LinearRegression().fit_moments(moments + fl.Moments.from_data(X, y, weights))
        read_attributes(case, continued=model.predict(X))
    X, y, _ = draw_training_rows("named")
    write_case("line", fl.simple_linear_regression(X.a, y), "slope intercept")


def write_summaries():
    X, y, _ = draw_training_rows("named")
    model = fl.LinearRegression().fit(X, y)
    clusters = np.arange(len(y)) % 8
    write_case("summary-classical", model.summary(), SUMMARY_FIELDS + " p_values")
    write_case("summary-hc1", model.summary(X, y, cov_type="HC1"), SUMMARY_FIELDS)
    write_case(
        "summary-cluster", model.summary(X, y, cov_type="cluster", groups=clusters), SUMMARY_FIELDS
    )


def write_fits():
    (X, y, _), (default, targets, _) = draw_training_rows("named"), draw_training_rows("targets")
    shop = pd.Series(np.resize(["north", "south"], len(y)), name="shop")
    polars = pl.DataFrame(X.to_dict("list")), y.to_numpy(), pl.Series("shop", shop.tolist())
    days = pd.date_range("2020-01-01", periods=len(y))
    for name, fits in {
        "groups-numpy": fl.fit_groups(default, targets[:, 0], np.arange(len(y)) % 2),
        "groups-pandas": fl.fit_groups(X, y, shop),
        "groups-two-keys": fl.fit_groups(X, y, shop.to_frame().assign(half=X.index // 20)),
        "groups-polars": fl.fit_groups(*polars),
        "groups-targets": fl.fit_groups(default, targets, np.arange(len(y)) % 2),
        "windows-numpy": fl.fit_rolling(default, targets[:, 0], 10),
        "windows-pandas": fl.fit_rolling(X.set_axis(days), y.set_axis(days), 10),
        "windows-targets": fl.fit_rolling(default, targets, 10),
    }.items():
        write_case(f"fits-{name}", fits, FITS_FIELDS + " keys")


if __name__ == "__main__":
    if fl.__version__ != "0.1.0":
        sys.exit("Put release 0.1.0 on PYTHONPATH.")
    FIXTURE_DIRECTORY.mkdir(exist_ok=True)
    for write in write_estimators, write_descent, write_values, write_summaries, write_fits:
        write()
    np.savez_compressed(FIXTURE_DIRECTORY / "expected.npz", **expected)
