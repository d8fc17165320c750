"""Ordinary least squares."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from fastlin.estimators.base import SolveResult, get_lock
from fastlin.estimators.moments_model import MomentsModel
from fastlin.inference.classical import Estimates
from fastlin.inference.clustered import split_cluster_arguments
from fastlin.inference.covariance import check_cov_arguments, compute_covariance
from fastlin.inference.summary import build_summaries
from fastlin.inference.tables import compute_critical_value
from fastlin.inputs import InputOptions, Schema, Table, as_weights, require_same_order
from fastlin.inputs.dask import collect_dask, is_dask
from fastlin.inputs.factor import FactorSplit
from fastlin.inputs.frequency import is_frequency_type, require_integer_total
from fastlin.inputs.parameters import require_choice, require_flags, require_number
from fastlin.inputs.validation import require_valid_weights
from fastlin.kernels.runtime.jit import Floats
from fastlin.matrix import DesignMatrix, GramMatrix
from fastlin.moments.strategy import describe_widest_column
from fastlin.parallel import threads
from fastlin.serialization.pickling import public
from fastlin.serialization.schema import ROW_GEOMETRY
from fastlin.solvers.dispatch import GRAM_METHOD_LIMITS, Method, Task, select_method
from fastlin.solvers.dual.system import compute_singular_values
from fastlin.solvers.gram import least_squares
from fastlin.solvers.gram.nonnegative import solve_nonnegative
from fastlin.solvers.problem import Options
from fastlin.solvers.ridge import get_ridge_task, solve_ridge_path
from fastlin.solvers.solution import Solution
from fastlin.solvers.unpenalised import (
    NormalEquations,
    refit_negligible_levels,
    solve_least_squares,
)
from fastlin.streaming import BatchSource, ColumnRoles, open_arrays, open_batches


@public
class LinearRegression(MomentsModel):
    """Least squares: minimise `Σ weight · (y - X @ coef - intercept)²`.

    If the minimiser is not unique, the result is the minimum-norm solution.

    Parameters
    ----------
    fit_intercept : bool, default=True
        If False, the intercept is zero.
    copy_X : bool, default=True
        Has no effect: X is neither copied nor changed.
    tol : float, default=1e-6
        Has no effect: every solver runs to the optimum, or warns that it could not.
    n_jobs : int, default=None
        The number of threads; None is all that the process may use. Results do not depend on it.
    positive : bool, default=False
        If True, no coefficient is negative.
    categorical_features : "from_dtype", list or callable, default="from_dtype"
        Columns to take as categories, besides those with a categorical dtype: names, positions, a
        mask, or a function of X that returns one of those. Each level gets a coefficient. In each
        column, the first level with over 1e-10 of the total weight is the reference, and its
        coefficient is 0. There is no reference with `positive=True`, nor in the first categorical
        column with `fit_intercept=False`.
    handle_unknown : {"error", "ignore"}, default="error"
        What to do with a level that no training row had, even if its dtype declares it: raise, or
        give it a coefficient of 0.
    missing : {"raise", "drop", "impute"}, default="raise"
        "drop" excludes rows with a NaN, null or masked element, and predicts NaN for them.
        "impute" fills a missing number with its column's weighted mean, and appends an indicator
        for each column that had one. A missing category is a level. Rows with no y or no weight
        are dropped.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
    coef_names_ : ndarray
        A unique name for each coefficient, such as `cut_Good`.
    feature_importances_ : ndarray of shape (n_features_in_,)
        Each column's absolute coefficient, or the range of its levels' coefficients.
    n_samples_ : int
        The number of rows that were used.
    intercept_ : float or ndarray of shape (n_targets,)
    rank_ : int
        The number of independent features, regardless of their units. Not set if X has so many
        rows and columns that the iterative method is used.
    dependent_features_ : ndarray
        The features whose coefficients are not identifiable: their names, or their
        positions if they have none. With more columns than rows, all are listed.
    singular_ : ndarray of shape (min(n_samples, n_features),)
        The singular values of the weighted X, centred if `fit_intercept`, computed on first use.
    moments_ : Moments
        The count, means and sums of products of all rows so far. `fit` keeps them if X has no
        more columns than rows, and at most 16,384 columns (2,048 if sparse).
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Set if X was a data frame with named columns.
    """

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        tol: float = 1e-6,
        n_jobs: int | None = None,
        positive: bool = False,
        categorical_features: Any = "from_dtype",
        handle_unknown: str = "error",
        missing: str = "raise",
    ) -> None:
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.tol = tol
        self.n_jobs = n_jobs
        self.positive = positive
        self.categorical_features = categorical_features
        self.handle_unknown = handle_unknown
        self.missing = missing

    @functools.cached_property
    def singular_(self) -> Floats:
        """The singular values of the weighted X, centred if `fit_intercept`, largest first."""
        if not hasattr(self, "rank_"):
            raise AttributeError("singular_ needs a fit by a direct method.")
        if hasattr(self, "moments_"):
            return least_squares.compute_singular_values(self._inference.sums)
        return compute_singular_values(**self._row_geometry)

    def summary(
        self,
        X: Any = None,
        y: Any = None,
        sample_weight: Any = None,
        *,
        cov_type: str = "nonrobust",
        groups: Any = None,
        maxlags: int | None = None,
        batches: Any = None,
        target: str | Sequence[str] | None = None,
        features: Sequence[str] | None = None,
        weights: str | None = None,
        weights_type: str = "precision",
    ) -> Any:
        """Return a `Summary` with standard errors, or a list of them for several targets.

        Classical errors need no data. The other values of `cov_type` need the fit's data again:

        - "HC0" to "HC3" are robust to heteroskedasticity.
        - "cluster" and its jackknife, "CR3", take `groups`. "cluster" also takes two, as `[a, b]`.
        - "HAC" takes `maxlags`.

        Except for "HAC", the data may be Dask collections, or `batches` as for `fit_batches`.
        With `batches`, the clusters are the columns that `groups` names, or the fourth item of
        each tuple.

        `weights_type` is "precision", or "frequency" if each weight counts identical rows.
        """
        with get_lock(self):  # Another thread's `partial_fit` must not run between these.
            estimates, moments = self._get_estimates(), self.moments_
            coef, intercept = np.atleast_2d(self.coef_), self.intercept_
            predictor = self._get_predictor()
        check_cov_arguments(cov_type, maxlags, has_groups=groups is not None)
        if is_frequency_type(weights_type):
            require_integer_total(estimates.sums.total_weight, estimates.sums.n_samples)
            estimates = dataclasses.replace(estimates, is_frequency=True)
        arrays, roles = (X, y, sample_weight), (target, features, weights)
        source = open_summary_source(predictor.input_options, arrays, groups, batches, roles)
        schema = moments.schema
        covariance = compute_covariance(estimates, schema, source, cov_type, maxlags, self.n_jobs)
        solution = Solution(coef, np.full(len(coef), intercept))
        results = build_summaries(estimates, schema, solution, covariance)
        return results[0] if len(results) == 1 else results

    def predict_interval(
        self, X: Any, level: float = 0.95, kind: str = "prediction", sample_weight: Any = None
    ) -> Floats:
        """Return intervals in the shape of `predict(X)`, plus a last axis of (lower, upper).

        They assume classical errors. They cover a new observation with the given weight or, if
        `kind` is "mean", the mean of y. After a weighted fit, a new observation needs its
        `sample_weight`.

        A row gets NaN if the fit does not determine its prediction: if it has an unknown level and
        `handle_unknown="ignore"`, or violates a linear dependence among the fitted columns.
        """
        X, sample_weight = collect_dask(X=X, sample_weight=sample_weight)
        require_same_order(X=X, sample_weight=sample_weight)
        with get_lock(self):
            features = self._get_predictor().input_options.read_features(X)
            weights = as_weights(sample_weight, features)
            bounds = self._compute_interval(features, level, kind, weights)
            return bounds[:, 0] if self.coef_.ndim == 1 else bounds

    def _compute_interval(self, X: Table, level: float, kind: str, weights: Table | None) -> Floats:
        require_choice("kind", kind, ["prediction", "mean"])
        require_valid_weights(weights)
        estimates = self._get_estimates()
        if kind == "prediction" and weights is None and estimates.is_weighted:
            raise ValueError(
                "The fit was weighted, so the variance of a new observation depends on its weight. "
                "Pass sample_weight, as one number or one for each row, on the scale of the fit's "
                f"weights (their mean is {self.moments_.weight_sum / self.moments_.n_samples:.6g})"
                ', or use kind="mean".'
            )
        predicted = self._get_predictor().predict(X, self.n_jobs)
        selected = estimates.select_features(X)
        variance_ratios = estimates.compute_leverages(selected, self.n_jobs)[:, None]
        if factor_split := FactorSplit.from_table(X):
            is_observed = self.moments_.sums.user_means > 0
            variance_ratios[~factor_split.has_levels_among(is_observed)] = np.nan
        if kind == "prediction":
            with np.errstate(divide="ignore"):
                variance_ratios += 1 / weights.read() if weights else 1
        residual_std = estimates.sums.units.target_norms.to_user(np.sqrt(estimates.variances))
        critical_value = compute_critical_value(level, estimates.df_resid)
        margins = np.sqrt(variance_ratios) * (critical_value * residual_std)
        return np.stack([predicted - margins, predicted + margins], axis=-1)

    def _get_estimates(self) -> Estimates:
        check_is_fitted(self)
        self._require_not_compact("standard errors")
        if not hasattr(self, "moments_"):
            schema = self._get_predictor().schema
            hint = " Remove unused categories first." * bool(schema.encoding)
            hint += describe_widest_column(schema.encoding, schema.feature_names)
            raise ValueError(
                f"Standard errors need moments, but this fit formed none. {GRAM_METHOD_LIMITS} "
                f"fit_moments(Moments.from_data(X, y)) forms them.{hint}"
            )
        if self._is_constrained:
            raise ValueError("Standard errors are not valid for a fit with positive=True.")
        return self._inference

    def _check_parameters(self) -> None:
        require_flags(self, "fit_intercept", "copy_X", "positive")
        require_number("tol", self.tol)
        threads.check_n_jobs(self.n_jobs)

    def _get_task(self) -> Task:
        return get_ridge_task(self.positive)

    def _solve(self, matrix: DesignMatrix, schema: Schema) -> SolveResult:
        options = Options(bool(self.fit_intercept), bool(self.positive), n_jobs=self.n_jobs)
        has_moments = select_method(matrix, self._get_task()) is Method.GRAM
        if not options.positive:
            solution = solve_least_squares(matrix, options)
            factorization = solution.factorization
        elif has_moments:
            sums = matrix.compute_moments()
            solution = solve_nonnegative(sums.uncentre_unless(options.fit_intercept))
            solution = refit_negligible_levels(matrix, solution, options)
            factorization = NormalEquations(sums, options.fit_intercept)
        else:
            return solve_ridge_path(matrix, np.zeros(1), options).select_alpha(0), {}
        if not has_moments:
            return solution, {"_row_geometry": factorization}
        estimates = Estimates(factorization)
        return solution, {"_inference": estimates, "_is_constrained": options.positive}

    def _serialize_state(self, state: dict[str, Any]) -> dict[str, Any]:
        if "_inference" in state:
            state["_inference"] = state["_inference"].fit_intercept
        if geometry := state.get("_row_geometry"):
            state["_row_geometry"] = ROW_GEOMETRY.to_dict(geometry)
        return super()._serialize_state(state)

    def _deserialize_state(self, state: dict[str, Any]) -> dict[str, Any]:
        if "_inference" in state:
            sums, fit_intercept = state["moments_"].sums, state["_inference"]
            if state["_is_constrained"]:
                equations = NormalEquations(sums, fit_intercept)
            else:
                matrix = GramMatrix(sums)
                equations = NormalEquations.from_matrix(matrix, fit_intercept, state["coef_"])
            state["_inference"] = Estimates(equations)
        if geometry := state.get("_row_geometry"):
            state["_row_geometry"] = ROW_GEOMETRY.from_dict(geometry)
        return super()._deserialize_state(state)


def open_summary_source(
    input_options: InputOptions,
    arrays: tuple[Any, Any, Any],
    groups: Any,
    batches: Any,
    roles: tuple[Any, Any, Any],
) -> BatchSource | None:
    """Return the source for the data passed to `summary`, or None if there is none.

    `arrays` is X, y and sample_weight. `roles` is target, features and weights.
    """
    input_options = input_options._replace(should_warn_on_names=False)
    if batches is not None:
        if any(argument is not None for argument in arrays):
            raise ValueError(
                "Pass X and y, or batches. With batches, groups and weights are column names."
            )
        column_roles = ColumnRoles.from_arguments(*roles, groups)
        return open_batches(input_options, batches, column_roles, accepts_groups=True)
    if any(role is not None for role in roles):
        raise ValueError(
            "target, features and weights need batches. For arrays, use sample_weight."
        )
    X, y, sample_weight = arrays
    if X is None:
        if y is not None or sample_weight is not None:
            raise ValueError("y or sample_weight was passed without X.")
        return None
    vectors = split_cluster_arguments(groups)
    if "groups" not in vectors:
        if is_dask(X, y, sample_weight, *vectors.values()):
            raise ValueError(
                'With Dask, groups cannot be a list. Pass a collection such as frame[["a", "b"]].'
            )
        require_same_order(X=X, y=y, **vectors)
    return open_arrays(input_options, X, y, sample_weight, groups)
