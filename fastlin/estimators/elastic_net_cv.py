"""The lasso and the elastic net, with penalties selected by cross-validation."""

import functools
import itertools
import numbers
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from sklearn.exceptions import DataConversionWarning

from fastlin.estimators.base import SolveResult
from fastlin.estimators.cv_model import CrossValidatedModel
from fastlin.inputs import Schema
from fastlin.inputs.parameters import as_numbers, require_count, require_number
from fastlin.kernels.runtime.jit import Floats
from fastlin.matrix import DesignMatrix
from fastlin.model_selection.curve import SQUARED_ERROR, Curve
from fastlin.model_selection.folds import Fold, compute_test_errors
from fastlin.serialization.pickling import public
from fastlin.solvers.dispatch import Task, solve_concurrently
from fastlin.solvers.elastic_net import ElasticNetProblem


@public
class ElasticNetCV(CrossValidatedModel):
    """`ElasticNet` with the penalties that minimise the squared error in cross-validation.

    Parameters
    ----------
    l1_ratio : float or list of float, default=0.5
    alphas : int or array, default=100
        The alphas to try, or their number. A number gives a log-spaced grid that decreases
        from the smallest alpha at which every penalised coefficient is zero.
    eps : float, default=1e-3
        The ratio of that grid's smallest alpha to its largest.
    cv : int, splitter or list of splits, default=None
        None is 5 folds.
    fit_intercept, max_iter, positive, standardize, penalty_factor, n_jobs
        As for `ElasticNet`. Each training fold is standardised separately.
    verbose : bool or int, default=0
        If true, `fit` shows its progress.
    precompute, tol, copy_X, random_state, selection
        Accepted as in scikit-learn. They do not change the answer.
    categorical_features, handle_unknown, missing
        As for `LinearRegression`. Every level has a coefficient, and is penalised.

    Attributes
    ----------
    coef_, coef_names_, intercept_, n_samples_,
    n_iter_, dual_gap_, n_features_in_, feature_names_in_, moments_
        As for `ElasticNet`.
    alpha_, l1_ratio_ : float
    alpha_1se_ : float
        The largest alpha whose error is within one standard error of the minimum, at `l1_ratio_`.
    alphas_ : ndarray of shape (n_alphas,) or (n_l1_ratios, n_alphas)
    mse_path_ : ndarray of shape (n_alphas, n_folds) or (n_l1_ratios, n_alphas, n_folds)
    cv_curve_ : named tuple (alphas, mean, stderr, measure), at `l1_ratio_`
    coef_path_ : ndarray of shape (n_features, n_alphas)
        The coefficients on all rows, for each alpha of `cv_curve_`.
    feature_std_ : ndarray of shape (n_features,)
        With `standardize`, the standard deviation of each feature.
    """

    _task = Task.LARGE_ACTIVE_SET

    def __init__(
        self,
        *,
        l1_ratio: Any = 0.5,
        eps: float = 1e-3,
        alphas: Any = 100,
        fit_intercept: bool = True,
        precompute: Any = "auto",
        max_iter: int = 1000,
        tol: float = 1e-4,
        cv: Any = None,
        copy_X: bool = True,
        verbose: int = 0,
        n_jobs: int | None = None,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
        standardize: bool = False,
        penalty_factor: Any = None,
        categorical_features: Any = "from_dtype",
        handle_unknown: str = "error",
        missing: str = "raise",
    ) -> None:
        self.l1_ratio = l1_ratio
        self.eps = eps
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.precompute = precompute
        self.max_iter = max_iter
        self.tol = tol
        self.cv = cv
        self.copy_X = copy_X
        self.verbose = verbose
        self.n_jobs = n_jobs
        self.positive = positive
        self.random_state = random_state
        self.selection = selection
        self.standardize = standardize
        self.penalty_factor = penalty_factor
        self.categorical_features = categorical_features
        self.handle_unknown = handle_unknown
        self.missing = missing

    def _check_parameters(self) -> None:
        self._check_shared_parameters()
        require_number("l1_ratio", float(as_numbers("l1_ratio", self.l1_ratio).max()), high=1)
        require_number("eps", self.eps, low=1e-300)
        if isinstance(self.alphas, numbers.Integral):
            require_count("alphas", self.alphas)
        else:
            as_numbers("alphas", self.alphas)

    def _check_targets(self, n_targets: int, y_is_vector: bool) -> bool:
        if n_targets > 1:
            raise ValueError(
                f"{type(self).__name__} takes one target, but y has {n_targets}. Fit one at a time."
            )
        if not y_is_vector:
            message = "A column-vector y was passed when a 1d array was expected."
            warnings.warn(message, DataConversionWarning, stacklevel=3)
        return True

    def _solve_folds(
        self, matrix: DesignMatrix, all_folds: Iterable[Fold], schema: Schema, *arguments: Any
    ) -> SolveResult:
        options, ratios = self._build_options(schema), as_numbers("l1_ratio", self.l1_ratio)
        problem = ElasticNetProblem(matrix, options)
        generates_grid = isinstance(self.alphas, numbers.Integral)
        if generates_grid:
            grids = np.array([problem.build_alpha_grid(r, self.eps, self.alphas) for r in ratios])
        else:
            grids = np.tile(np.sort(as_numbers("alphas", self.alphas))[::-1], (len(ratios), 1))

        def compute_fold_errors(fold: Fold) -> Floats:
            training = ElasticNetProblem(fold.train, options)
            paths = map(training.solve_path, grids, ratios)
            all_errors = (compute_test_errors(fold.test, path) for path in paths)
            return np.array([(e.squared_error * e.unit**2)[:, 0] for e in all_errors])

        # With only one l1_ratio, the path on all rows can be solved in parallel with the folds.
        solve_full_path = functools.cache(lambda k: problem.solve_path(grids[k], float(ratios[k])))
        full_tasks = [functools.partial(solve_full_path, 0)] * (len(ratios) == 1)
        fold_tasks = (functools.partial(compute_fold_errors, fold) for fold in all_folds)
        tasks: Iterable[Callable[[], Any]] = itertools.chain(full_tasks, fold_tasks)
        results = solve_concurrently(tasks, matrix, self.n_jobs)
        errors = np.stack(results[len(full_tasks) :], axis=-1)

        ratio_index = int(errors.mean(axis=2).min(axis=1).argmin())
        curve = Curve.from_folds(grids[ratio_index], errors[ratio_index], SQUARED_ERROR)
        ratio = float(ratios[ratio_index])
        best, alpha_1se = curve.choose_alpha()
        path = solve_full_path(ratio_index).expand(matrix.n_features).coef[:, 0]
        solution, n_iter, dual_gap = problem.solve(curve.alphas[best], ratio, path[best : best + 1])
        return solution, {
            "alpha_": float(curve.alphas[best]),
            "alpha_1se_": alpha_1se,
            "l1_ratio_": ratio,
            "alphas_": grids if generates_grid and len(grids) > 1 else grids[0],
            "mse_path_": errors.squeeze(),
            "cv_curve_": curve,
            "coef_path_": path.T,
            "n_iter_": int(n_iter[0]),
            "dual_gap_": dual_gap[0],
        }


@public
class LassoCV(ElasticNetCV):
    """`Lasso` with a cross-validated alpha: an `ElasticNetCV` with an `l1_ratio` of 1."""

    def __init__(
        self,
        *,
        eps: float = 1e-3,
        alphas: Any = 100,
        fit_intercept: bool = True,
        precompute: Any = "auto",
        max_iter: int = 1000,
        tol: float = 1e-4,
        copy_X: bool = True,
        cv: Any = None,
        verbose: int = False,
        n_jobs: int | None = None,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
        standardize: bool = False,
        penalty_factor: Any = None,
        categorical_features: Any = "from_dtype",
        handle_unknown: str = "error",
        missing: str = "raise",
    ) -> None:
        super().__init__(
            l1_ratio=1.0,
            eps=eps,
            alphas=alphas,
            fit_intercept=fit_intercept,
            precompute=precompute,
            max_iter=max_iter,
            tol=tol,
            cv=cv,
            copy_X=copy_X,
            verbose=verbose,
            n_jobs=n_jobs,
            positive=positive,
            random_state=random_state,
            selection=selection,
            standardize=standardize,
            penalty_factor=penalty_factor,
            categorical_features=categorical_features,
            handle_unknown=handle_unknown,
            missing=missing,
        )
