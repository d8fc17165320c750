"""The lasso, the elastic net, and cross-validation."""

import functools
from typing import Any

import numpy as np
import scipy.sparse
import sklearn.linear_model
from sklearn.model_selection import cross_val_score

import fastlin as fl
from benchmarks import data, r_process
from benchmarks.job import Entry, Job, K, count_gram_work, count_read_work
from benchmarks.jobs.least_squares import import_estimator, make_fit_entry

_N_ALPHAS, _EPS, _N_FOLDS = 100, 0.01, 5
_DEFAULT_SOLVER_TOLERANCE = 0.02


def _compute_max_alpha(X: Any, y: Any) -> float:
    return np.abs((y - y.mean()) @ X).max() / len(y)


def _make_lasso_problem(n_rows: int, n_columns: int) -> data.Data:
    """Add a Fortran copy of X for the peers that prefer one, and alpha at 1/50 of its maximum."""
    X, y = data.make_correlated(n_rows, n_columns)
    return X, np.asfortranarray(X), y, _compute_max_alpha(X, y) / 50


def _make_hashed_problem(n_rows: int, n_columns: int) -> data.Data:
    X, y, _ = data.make_hashed(n_rows, n_columns)
    return X, X, y, 1e-4


def _make_path_problem(n_rows: int, n_columns: int) -> data.Data:
    """Return X, y and the grid of alphas that `LassoCV` gives them. R gets the same."""
    X, y = data.make_correlated(n_rows, n_columns)
    alphas = _compute_max_alpha(X, y) * np.geomspace(1, _EPS, _N_ALPHAS)
    folds = np.arange(n_rows) * _N_FOLDS // n_rows + 1
    r_process.load_data("glmnet", X=X, y=y, alphas=alphas, folds=folds)
    return X, y, alphas


def _make_sparse(n_rows: int, n_columns: int) -> data.Data:
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((n_rows, n_columns), density=0.036, format="csr", rng=rng)
    return X, X[:, :30] @ rng.standard_normal(30) + 0.3 * rng.standard_normal(n_rows)


def _make_fifty_targets(n_rows: int, n_columns: int) -> data.Data:
    rng, (X, _) = np.random.default_rng(1), data.make_regression(n_rows, n_columns)
    coef = rng.standard_normal((min(n_columns, 30), 50))
    return X, X[:, :30] @ coef + rng.standard_normal((n_rows, 50))


def _fit_lasso(
    library: str, X: Any, X_fortran: Any, y: Any, alpha: float, **options: Any
) -> tuple[Any, ...]:
    model = import_estimator(library, "Lasso")(alpha=alpha, **options)
    return model.fit(X if library == "fastlin" or options else X_fortran, y), X, y


def _compute_lasso_objective(result: tuple[Any, ...]) -> float:
    model, X, y = result
    errors = y - X @ model.coef_ - model.intercept_
    return errors @ errors / len(y) / 2 + model.alpha * np.abs(model.coef_).sum()


def _fit_path(X: Any, y: Any, alphas: Any) -> tuple[Any, ...]:
    model = fl.LassoCV(alphas=_N_ALPHAS, eps=_EPS).fit(X, y)
    return X, y, alphas, lambda: model.coef_path_.T


def _fit_glmnet_path(X: Any, y: Any, alphas: Any) -> tuple[Any, ...]:
    r_process.run_code(
        "cv <- cv.glmnet(X, y, lambda = alphas, foldid = folds, standardize = FALSE)"
    )
    return X, y, alphas, lambda: r_process.evaluate_expression("cv$glmnet.fit$beta")


def _compute_path_objective(result: tuple[Any, ...]) -> float:
    """Return the objective on all rows, averaged over the alphas."""
    X, y, alphas, get_path = result
    path = get_path().reshape(_N_ALPHAS, -1)
    return np.mean((y - path @ X.T).var(axis=1) / 2 + alphas * np.abs(path).sum(axis=1))


def _make_entries(name: str, attribute: str = "coef_", **options: Any) -> list[Entry]:
    return [make_fit_entry(key, name, attribute, **options) for key in ("fastlin", "scikit-learn")]


_LASSO_ENTRIES = [
    Entry("fastlin", functools.partial(_fit_lasso, "fastlin")),
    Entry("scikit-learn", functools.partial(_fit_lasso, "scikit-learn"), max_columns=10 * K),
    Entry(
        "scikit-learn precompute",
        functools.partial(_fit_lasso, "scikit-learn", precompute=True),
        max_columns=K,
    ),
    Entry("skglm", functools.partial(_fit_lasso, "skglm"), "skglm"),
    Entry("celer", functools.partial(_fit_lasso, "celer"), "celer"),
]
_OBJECTIVE = {"is_loss": True, "tolerance": 1e-12}

JOBS = [
    Job(
        "lasso",
        "`Lasso.fit`",
        _make_lasso_problem,
        {(442, 10): 1, (500 * K, 50): 6, (20 * K, K): 3, (500, 20 * K): 2},
        _LASSO_ENTRIES,
        count_work=count_read_work,
        extract=_compute_lasso_objective,
        **_OBJECTIVE,
    ),
    Job(
        "lasso_hashed",
        "`Lasso.fit`, hashed words, thousands of them active",
        _make_hashed_problem,
        {(5 * K, 5 * K): None},
        _LASSO_ENTRIES[:2],
        extract=_compute_lasso_objective,
        **_OBJECTIVE,
    ),
    Job(
        "lasso_targets",
        "`Lasso.fit`, 50 targets",
        _make_fifty_targets,
        {(300, 16): 1, (200, 730): 1},
        _make_entries("Lasso", alpha=0.05),
        tolerance=_DEFAULT_SOLVER_TOLERANCE,
    ),
    Job(
        "lasso_cv",
        "`LassoCV`, 5 folds, 100 alphas",
        data.make_correlated,
        {(442, 10): 1, (250 * K, 50): 50},
        _make_entries("LassoCV"),
        count_work=count_gram_work,
        tolerance=0.01,
    ),
    Job(
        "lasso_cv_wide",
        "`LassoCV` on wide data, 5 folds, 100 alphas",
        _make_path_problem,
        {(100, 5 * K): 1.5, (500, 2 * K): 1.5},
        [Entry("fastlin", _fit_path), Entry("glmnet", _fit_glmnet_path, "R:glmnet")],
        extract=_compute_path_objective,
        **_OBJECTIVE,
    ),
    *(
        Job(
            name,
            f"`{estimator}` on {title} data, 5 folds, 20 alphas",
            make_data,
            {shape: 1},
            _make_entries(estimator, "mse_path_", alphas=20, eps=_EPS),
            tolerance=_DEFAULT_SOLVER_TOLERANCE,
        )
        for name, estimator, title, make_data, shape in [
            ("lasso_cv_sparse", "LassoCV", "sparse", _make_sparse, (2 * K, K)),
            ("elastic_net_cv", "ElasticNetCV", "wide", data.make_regression, (140, 356)),
        ]
    ),
    Job(
        "ridge_cv",
        "`RidgeCV`, 5 folds, 10 alphas",
        data.make_correlated,
        {(442, 10): 1, (100 * K, 50): 100},
        _make_entries("RidgeCV", alphas=np.logspace(-2, 4, 10), cv=5),
        count_work=count_gram_work,
    ),
    Job(
        "ridge_loo",
        "`RidgeCV`, leave-one-out, 50 alphas",
        data.make_correlated,
        {(442, 10): 1, (100 * K, 50): 20},
        _make_entries("RidgeCV", alphas=np.logspace(-2, 4, 50)),
    ),
    Job(
        "ridge_loo_wide",
        "`RidgeCV` on wide data, leave-one-out",
        data.make_regression,
        {(100, 500): 1, (300, 2 * K): 1},
        _make_entries("RidgeCV", "best_score_"),
    ),
    Job(
        "ridge_loo_targets",
        "`RidgeCV`, leave-one-out, 10 alphas, 100 targets",
        functools.partial(data.make_many_targets, 100),
        {(K, 40): None, (10 * K, 768): 6},
        _make_entries("RidgeCV", alphas=np.logspace(-2, 4, 10)),
    ),
    Job(
        "cross_val_score",
        "`cross_val_score` of `Ridge`, sparse",
        _make_sparse,
        {(381, 499): 1},
        [
            Entry("fastlin", lambda X, y: fl.cross_val_score(fl.Ridge(), X, y)),
            Entry("scikit-learn", lambda X, y: cross_val_score(sklearn.linear_model.Ridge(), X, y)),
        ],
        tolerance=_DEFAULT_SOLVER_TOLERANCE,
    ),
]
