"""Huber and quantile regression, on skewed, unscaled columns with heavy-tailed noise."""

import functools
from typing import Any

import numpy as np
import sklearn.linear_model
from scipy.optimize import minimize_scalar
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from statsmodels.regression.quantile_regression import QuantReg
from statsmodels.robust.robust_linear_model import RLM

import fastlin as fl
from benchmarks import data, r_process
from benchmarks.job import Entry, Job, K, M, Shape

_EPSILON, _DECILES = 1.35, np.arange(1, 10) / 10
_MAX_STATSMODELS_ROWS = 5 * K


def _make_problem(n_rows: int, n_columns: int) -> data.Data:
    """Return X, a heteroskedastic y, and X with a column of ones."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, n_columns))
    X[:, ::3] = np.exp(X[:, ::3])
    X[:, 1:] += X[:, :1] / 2
    noise = (1 + X[:, 0] / 2) * rng.standard_t(2.5, n_rows)
    y = X @ rng.standard_normal(n_columns) + noise
    X = X * 10 ** rng.uniform(-2, 3, n_columns) + rng.uniform(0, 100, n_columns)
    return X, y, np.column_stack([np.ones(n_rows), X])


def _make_problem_in_r(n_rows: int, n_columns: int) -> data.Data:
    X, y, X_with_ones = _make_problem(n_rows, n_columns)
    r_process.load_data("quantreg", X=X_with_ones, y=y)
    return X, y, X_with_ones


def _compute_huber_objective(result: tuple[Any, Any]) -> float:
    """Return the mean loss at the best scale, for y and a function that predicts it."""
    y, predict = result
    sizes = np.abs(y - predict())

    def compute_loss(scale: float) -> float:
        scores = np.minimum(sizes / scale, _EPSILON)
        return float(scale + np.mean(scores * (2 * sizes - scale * scores)))

    return float(minimize_scalar(compute_loss, bounds=(1e-3, sizes.max())).fun)


def _compute_pinball_loss(quantile: float, result: tuple[Any, Any]) -> float:
    y, predict = result
    residuals = y - predict()
    return float(np.maximum(quantile * residuals, (quantile - 1) * residuals).mean())


def _make_entry(name: str, model: Any) -> Entry:
    return Entry(name, lambda X, y, _: (y, functools.partial(model.fit(X, y).predict, X)))


def _make_quantile_job(name: str, quantile: float, shape: Shape, target: float) -> Job:
    def run_quantreg(method: str, X: Any, y: Any, X_with_ones: Any) -> Any:
        r_process.run_code(f"fit <- suppressWarnings(rq.fit.{method}(X, y, {quantile}))")
        return y, lambda: X_with_ones @ r_process.evaluate_expression("fit$coefficients")

    def run_statsmodels(X: Any, y: Any, X_with_ones: Any) -> Any:
        return y, QuantReg(y, X_with_ones).fit(quantile).predict

    return Job(
        name,
        f"`QuantileRegressor`, quantile {quantile}",
        _make_problem_in_r,
        {(5 * K, 7): None, shape: target},
        [
            _make_entry("fastlin", fl.QuantileRegressor(quantile=quantile, alpha=0)),
            Entry("quantreg pfn", functools.partial(run_quantreg, "pfn"), "R:quantreg"),
            # On fewer rows pfnb crashes R, and on more it takes ten times as long as pfn.
            Entry(
                "quantreg pfnb",
                functools.partial(run_quantreg, "pfnb"),
                "R:quantreg",
                M,
                min_rows=100 * K,
            ),
            Entry("statsmodels", run_statsmodels, max_rows=_MAX_STATSMODELS_ROWS),
        ],
        extract=functools.partial(_compute_pinball_loss, quantile),
        tolerance=1e-9,
        is_loss=True,
    )


JOBS = [
    Job(
        "huber",
        "`HuberRegressor`",
        _make_problem,
        {(5 * K, 20): None, (M, 20): 60, (150 * K, 80): 30},
        [
            _make_entry("fastlin", fl.HuberRegressor()),
            _make_entry(
                "scikit-learn",  # Without scaling, it stops at `max_iter`, far from the optimum.
                make_pipeline(StandardScaler(), sklearn.linear_model.HuberRegressor(max_iter=1000)),
            ),
            Entry(
                "statsmodels",
                lambda X, y, X_with_ones: (y, RLM(y, X_with_ones).fit().predict),
                max_rows=_MAX_STATSMODELS_ROWS,
            ),
        ],
        extract=_compute_huber_objective,
        tolerance=1e-9,
        is_loss=True,
    ),
    _make_quantile_job("median", 0.5, (1300 * K, 7), 20),
    _make_quantile_job("upper_quantile", 0.9, (400 * K, 40), 15),
    Job(
        "nine_quantiles",
        "`QuantileRegressor`, nine quantiles",
        _make_problem,
        {(5 * K, 7): None, (1300 * K, 7): 1 / 5},
        [
            _make_entry("fastlin", fl.QuantileRegressor(quantile=_DECILES, alpha=0)),
            _make_entry("The median alone", fl.QuantileRegressor(alpha=0)),
        ],
        has_peers=False,
        tolerance=None,
    ),
]
