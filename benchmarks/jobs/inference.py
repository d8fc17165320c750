"""Standard errors, tests of restrictions, and the influence of each row."""

from typing import Any

import numpy as np
import pandas as pd
import polars as pl
from statsmodels.regression.linear_model import OLS

import fastlin as fl
from benchmarks import data
from benchmarks.job import Entry, Job, K, M, count_gram_work


def _make_problem(n_rows: int, n_columns: int) -> data.Data:
    """Return X, y and clusters, and X in each peer's format: with ones, and as a Polars frame."""
    X, y = data.make_regression(n_rows, n_columns)
    clusters = np.random.default_rng(1).integers(n_rows // 200, size=n_rows)
    return X, y, clusters, np.column_stack([np.ones(n_rows), X]), pl.DataFrame(X).with_columns(y=y)


def _make_two_way_problem(n_rows: int, n_columns: int) -> data.Data:
    """Return the same with two columns of clusters, whose intersections are mostly single rows."""
    X, y, clusters, *rest = _make_problem(n_rows, n_columns)
    second = np.random.default_rng(2).integers(max(50, n_rows // 2000), size=n_rows)
    return X, y, np.column_stack([clusters, second]), *rest


def _make_skewed(n_rows: int, n_columns: int) -> data.Data:
    """Return skewed, unscaled columns as a frame, and as y and X with ones."""
    rng = np.random.default_rng(0)
    X = rng.lognormal(size=(n_rows, n_columns)) * np.geomspace(0.01, 1000, n_columns)
    y = X.sum(axis=1) + 100 * rng.standard_t(5, n_rows)
    frame = pd.DataFrame(X, columns=[f"x{j + 1}" for j in range(n_columns)])  # As statsmodels does.
    return frame.assign(y=y), y, np.column_stack([np.ones(n_rows), X])


def _make_fits(n_rows: int, n_columns: int) -> data.Data:
    """Return both libraries' fits, and a restriction on each slope, as text."""
    frame, y, X_with_ones = _make_skewed(n_rows, n_columns)
    restrictions = ", ".join(f"{name} = 1" for name in frame.columns[:-1])
    return fl.ols("y ~ .", frame), OLS(y, X_with_ones, hasconst=True).fit(), restrictions


def _compute_influence(fit: Any) -> Any:
    influence = fit.get_influence()
    return influence.leverage, influence.standardized_residuals, influence.cooks_distance


def _compute_peer_influence(fit: Any) -> Any:
    """Omit statsmodels' externally studentised residuals, which would refit once for each row."""
    influence = fit.get_influence()
    distances, _ = influence.cooks_distance
    return influence.hat_matrix_diag, influence.resid_studentized_internal, distances


def _make_entries(cov_type: str) -> list[Entry]:
    """Return entries that give the standard errors of the slopes."""
    is_clustered = cov_type == "cluster"

    def run_fastlin(X: Any, y: Any, clusters: Any, *_: Any) -> Any:
        rows = () if cov_type == "nonrobust" else (X, y)
        groups = clusters if is_clustered else None
        model = fl.LinearRegression().fit(X, y)
        return model.summary(*rows, cov_type=cov_type, groups=groups).stderr[1:]

    def run_statsmodels(X: Any, y: Any, clusters: Any, X_with_ones: Any, _: Any) -> Any:
        options = {"groups": clusters} if is_clustered else None
        return OLS(y, X_with_ones, hasconst=True).fit(cov_type=cov_type, cov_kwds=options).bse[1:]

    def run_polars_ds(*arguments: Any) -> Any:
        import polars_ds

        frame, std_err = arguments[-1], "hc3" if cov_type == "HC3" else "se"
        report = polars_ds.lin_reg_report(
            *frame.columns[:-1], target="y", add_bias=True, std_err=std_err
        )
        return frame.select(report).to_series().struct.unnest()[:-1, 2].to_numpy()

    entries = [Entry("fastlin", run_fastlin), Entry("statsmodels", run_statsmodels, "statsmodels")]
    return entries if is_clustered else [*entries, Entry("polars-ds", run_polars_ds, "polars_ds")]


JOBS = [
    *(
        Job(
            f"errors_{cov_type}",
            f"Fit and summary, {title}",
            _make_problem,
            {(K, 20): None, (500 * K, 20): target},
            _make_entries(cov_type),
            target_entry="statsmodels" if cov_type == "nonrobust" else None,
            count_work=count_gram_work,
        )
        for cov_type, title, target in [
            ("nonrobust", "classical errors", 50),
            ("HC3", "HC3 errors", 5),
            ("cluster", "clusters of 200 rows", 25),
        ]
    ),
    Job(
        "errors_two_way",
        "Fit and summary, two-way clusters",
        _make_two_way_problem,
        {(10 * K, 5): None, (500 * K, 5): None},
        _make_entries("cluster"),
    ),
    Job(
        "influence",
        "`get_influence`, after the fit",
        _make_fits,
        {(K, 20): None, (M, 20): 10},
        [
            Entry("fastlin", lambda fit, peer_fit, _: _compute_influence(fit)),
            Entry("statsmodels", lambda fit, peer_fit, _: _compute_peer_influence(peer_fit)),
        ],
        extract=np.column_stack,
    ),
    Job(
        "wald_test",
        "`wald_test`, a restriction on each column, as text",
        _make_fits,
        {(2 * K, 50): None, (2 * K, 300): None},
        [
            Entry("fastlin", lambda fit, peer_fit, text: fit.wald_test(text).f_value),
            Entry(
                "statsmodels", lambda fit, peer_fit, text: peer_fit.f_test(text.split(", ")).fvalue
            ),
        ],
    ),
]
