"""Ridge regression with alpha selected by cross-validation."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import check_scoring
from sklearn.utils import Tags

from fastlin.estimators.base import SolveResult
from fastlin.estimators.cross_validation import FoldScorer, apply_scorer
from fastlin.estimators.cv_model import CrossValidatedModel
from fastlin.estimators.ridge import Ridge
from fastlin.inputs import Dataset, Schema
from fastlin.inputs.parameters import as_numbers, require_choice, require_flags
from fastlin.inputs.validation import has_user_weights
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.matrix import DesignMatrix
from fastlin.model_selection.curve import SQUARED_ERROR, Curve
from fastlin.model_selection.folds import Fold
from fastlin.serialization.pickling import public
from fastlin.solvers.dispatch import Task, build_matrix
from fastlin.solvers.leave_one_out import LeaveOneOutResult, solve_leave_one_out
from fastlin.solvers.ridge import solve_ridge_path
from fastlin.solvers.solution import Solution


class _IdentityRegressor(RegressorMixin, BaseEstimator):
    """Passes precomputed predictions to a scorer, which requires an estimator."""

    def predict(self, predicted: Floats) -> Floats:
        return predicted


@public
class RidgeCV(CrossValidatedModel):
    """`Ridge` with the alpha that has the best cross-validation score.

    Parameters
    ----------
    alphas : array of shape (n_alphas,), default=(0.1, 1.0, 10.0)
    cv : int, splitter, list of splits or None, default=None
        None is exact leave-one-out, for which `standardize` and imputation use all rows.
        For streams and Dask collections None is 5 folds.
    scoring : str, callable or None, default=None
        None is the squared error for leave-one-out, and R² for folds.
    store_cv_results : bool, default=False
        If True, keep each row's leave-one-out result.
    alpha_per_target : bool, default=False
        If True, choose an alpha for each target, as if it were fitted alone.
    fit_intercept, standardize, penalty_factor, n_jobs
        As for `Ridge`. Each training fold is standardised separately.
    gcv_mode
        Accepted as in scikit-learn. It does not change the answer.
    categorical_features, handle_unknown, missing
        As for `LinearRegression`. Every level has a coefficient, and is penalised.

    Attributes
    ----------
    coef_, coef_names_, intercept_, n_samples_,
    n_features_in_, feature_names_in_, moments_
        As for `Ridge`.
    alpha_, best_score_ : float, or one for each target
    alpha_1se_ : float, or one for each target
        The largest alpha whose error is within one standard error of the minimum.
    cv_curve_ : named tuple (alphas, mean, stderr, measure)
        Averaged over the targets.
    coef_path_ : ndarray of shape (n_features, n_alphas) or (n_targets, n_features, n_alphas)
        The coefficients on all rows, for each alpha.
    feature_std_ : ndarray of shape (n_features,)
        With `standardize`, the standard deviation of each feature.
    cv_results_ : ndarray of shape (n_samples, n_alphas) or (n_samples, n_targets, n_alphas)
        Weighted squared errors or, with `scoring`, predictions.
    """

    _task = Task.RIDGE

    def __init__(
        self,
        alphas: Any = (0.1, 1.0, 10.0),
        *,
        fit_intercept: bool = True,
        scoring: Any = None,
        cv: Any = None,
        gcv_mode: str | None = None,
        store_cv_results: bool = False,
        alpha_per_target: bool = False,
        standardize: bool = False,
        penalty_factor: Any = None,
        n_jobs: int | None = None,
        categorical_features: Any = "from_dtype",
        handle_unknown: str = "error",
        missing: str = "raise",
    ) -> None:
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.scoring = scoring
        self.cv = cv
        self.gcv_mode = gcv_mode
        self.store_cv_results = store_cv_results
        self.alpha_per_target = alpha_per_target
        self.standardize = standardize
        self.penalty_factor = penalty_factor
        self.n_jobs = n_jobs
        self.categorical_features = categorical_features
        self.handle_unknown = handle_unknown
        self.missing = missing

    def _check_parameters(self) -> None:
        self._check_shared_parameters()
        require_flags(self, "store_cv_results", "alpha_per_target")
        require_choice("gcv_mode", self.gcv_mode, [None, "auto", "svd", "eigen"])
        if not as_numbers("alphas", self.alphas).all() and self.cv is None:
            raise ValueError("alphas must be positive for leave-one-out (cv=None).")

    def _solve_folds(
        self, matrix: DesignMatrix, all_folds: Iterable[Fold], schema: Schema, *arguments: Any
    ) -> SolveResult:
        if self.store_cv_results:
            raise ValueError("store_cv_results=True needs cv=None and data in memory.")
        alphas, options = as_numbers("alphas", self.alphas), self._build_options(schema)
        names = "fit_intercept", "standardize", "penalty_factor", "missing", "n_jobs"
        parameters = {name: getattr(self, name) for name in names}
        models = [Ridge(alpha, handle_unknown="ignore", **parameters) for alpha in alphas]
        scorer = FoldScorer(self.scoring, models, *arguments)
        scores = scorer._replace(is_per_target=self.alpha_per_target).score_folds(
            all_folds, lambda train: solve_ridge_path(train, alphas, options)
        )

        def compute_curve(targets: Ints) -> tuple[Curve, float]:
            selected = scores[:, targets] if self.alpha_per_target else scores
            curve = Curve.from_folds(alphas, selected.mean(axis=1), self._score_name)
            return curve, curve.choose_alpha()[1]

        return self._select_alphas(solve_ridge_path(matrix, alphas, options), compute_curve)

    def _solve_data(self, data: Dataset, X: Any, y: Any, groups: Any) -> SolveResult:
        if self.cv is not None:
            return super()._solve_data(data, X, y, groups)
        if groups is not None:
            raise ValueError(
                "groups has no effect on leave-one-out. Pass a splitter such as GroupKFold as cv."
            )
        alphas, options = as_numbers("alphas", self.alphas), self._build_options(data.schema)
        keep_errors = self.store_cv_results or self.scoring is not None
        matrix = build_matrix(data, Task.LEAVE_ONE_OUT, self.n_jobs)
        loo = solve_leave_one_out(data, matrix, alphas, options, keep_errors)
        compute_curve = functools.partial(self._compute_curve, data, alphas, loo)
        solution, attributes = self._select_alphas(loo.path, compute_curve)
        if self.store_cv_results:
            results = self._compute_cv_results(data, loo).T
            attributes["cv_results_"] = results[:, 0] if data.y.is_vector else results
        return solution, attributes | self._describe_data(matrix, data.schema)

    def _select_alphas(
        self, path: Solution, compute_curve: Callable[[Ints], tuple[Curve, float]]
    ) -> SolveResult:
        """Select from `path`. `compute_curve` gives some targets' mean curve and `alpha_1se_`."""
        targets = np.arange(k := path.intercept.shape[1])
        is_per_target, overall = self.alpha_per_target and k > 1, compute_curve(targets)
        curves = map(compute_curve, targets[:, None]) if is_per_target else [overall]
        best_indices, rows = [], []
        for curve, alpha_1se in curves:
            best_indices.append(best := curve.choose_alpha()[0])
            sign = -1 if curve.measure == SQUARED_ERROR else 1
            rows.append((curve.alphas[best], alpha_1se, sign * curve.mean[best]))
        values = np.array(rows).T if is_per_target else map(float, rows[0])
        names = "alpha_", "alpha_1se_", "best_score_"
        attributes: dict[str, Any] = dict(zip(names, values, strict=True))
        coef_path = np.moveaxis(path.coef, 0, -1)
        attributes |= {"cv_curve_": overall[0], "coef_path_": coef_path if k > 1 else coef_path[0]}
        coef, intercept = (array[best_indices, targets] for array in path[:2])
        return Solution(coef, intercept), attributes

    def _compute_curve(
        self, data: Dataset, alphas: Floats, loo: LeaveOneOutResult, targets: Ints
    ) -> tuple[Curve, float]:
        """Return the leave-one-out curve averaged over some targets, and its `alpha_1se_`."""
        stderr = np.linalg.norm(loo.stderr[:, targets], axis=1) / len(targets)
        curve = Curve(alphas, loo.mean[:, targets].mean(axis=1), stderr, SQUARED_ERROR)
        alpha_1se = curve.choose_alpha()[1]
        if self.scoring is None or loo.errors is None:
            return curve, alpha_1se
        # A scorer gives one number for all rows, with no standard error. So `alpha_1se_` comes
        # from the squared errors.
        scorer, model = check_scoring(self, self.scoring), _IdentityRegressor()
        weights = data.read_weights() if has_user_weights(data.weights) else None
        columns = targets[0] if len(targets) == 1 else targets
        rows = ~np.isnan(loo.errors[0, 0])  # Dropped rows have NaN.
        y_true = data.y.select(targets).read()[rows]
        y_true = y_true[:, 0] if len(targets) == 1 else y_true
        weights = None if weights is None else weights[rows]
        scores = [
            apply_scorer(scorer, model, y_true - errors[columns].T[rows], y_true, weights)
            for errors in loo.errors
        ]
        curve = Curve(alphas, np.array(scores), np.full(len(alphas), np.nan), self._score_name)
        return curve, max(alpha_1se, curve.choose_alpha()[1])

    def _compute_cv_results(self, data: Dataset, loo: LeaveOneOutResult) -> Floats:
        assert loo.errors is not None
        if self.scoring is not None:
            return data.y.read().T - loo.errors
        return loo.errors**2 * (data.weights.read().T if data.weights else 1)

    @property
    def _score_name(self) -> str:
        name = self.scoring or "R²"
        return name if isinstance(name, str) else "score"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
