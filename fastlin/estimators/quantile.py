"""Quantile regression."""

from typing import Any

import numpy as np

from fastlin.estimators.base import SolveResult
from fastlin.estimators.robust import RobustModel
from fastlin.inference.robust import Derivatives, estimate_bandwidth
from fastlin.inputs import Schema
from fastlin.inputs.parameters import as_numbers, require_choice
from fastlin.matrix.batches import BatchMatrix
from fastlin.moments import Moments
from fastlin.serialization.pickling import public
from fastlin.solvers.robust.objective import Loss
from fastlin.solvers.robust.passes import solve_robust
from fastlin.solvers.solution import Solution
from fastlin.streaming import BatchSource

_SOLVERS = ["highs", "highs-ds", "highs-ipm", "revised simplex"]


@public
class QuantileRegressor(RobustModel):
    """A conditional quantile of y. It minimises

        Σ weight · max(quantile · residual, (quantile - 1) · residual) / Σ weight + alpha · |coef|₁

    Parameters
    ----------
    quantile : float or list of float, default=0.5
        Between 0 and 1. A list is fitted in shared passes, and `predict` gives a column for each.
    alpha : float, default=1.0
        The strength of the L1 penalty. The default is scikit-learn's, and is strong: it sets the
        coefficient of every standardised feature to zero. With 0, `summary` is available.
    fit_intercept : bool, default=True
    solver : str, default="highs"
    solver_options : dict, default=None
        These two have no effect: the solver runs to the optimum, or warns that it could not.
    n_jobs, categorical_features, handle_unknown, missing
        As for `LinearRegression`. With a penalty, no level is a reference.

    Attributes
    ----------
    coef_, intercept_, coef_names_, feature_importances_, n_samples_, n_features_in_
        As for `LinearRegression`. A list of quantiles takes the place of several targets.
    n_iter_ : int or ndarray of shape (n_quantiles,)
        The number of steps, each of which reads the rows once.
    """

    def __init__(
        self,
        *,
        quantile: Any = 0.5,
        alpha: float = 1.0,
        fit_intercept: bool = True,
        solver: str = "highs",
        solver_options: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        categorical_features: Any = "from_dtype",
        handle_unknown: str = "error",
        missing: str = "raise",
    ) -> None:
        self.quantile = quantile
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.solver = solver
        self.solver_options = solver_options
        self.n_jobs = n_jobs
        self.categorical_features = categorical_features
        self.handle_unknown = handle_unknown
        self.missing = missing

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R², as scikit-learn does. A list of quantiles has no single R², and raises."""
        self._require_one_quantile("score")
        return super().score(X, y, sample_weight)

    def score_moments(self, moments: Moments) -> float:
        """Return the `score` of the rows that `moments` summarises."""
        self._require_one_quantile("score_moments")
        return super().score_moments(moments)

    def _require_one_quantile(self, method_name: str) -> None:
        if (count := self._get_predictor().schema.n_targets) > 1:
            raise ValueError(
                f"{method_name} needs one quantile, not a list of {count}. Apply "
                "sklearn.metrics.mean_pinball_loss to each column of predict(X)."
            )

    def _check_parameters(self) -> None:
        quantiles = as_numbers("quantile", self.quantile)
        if not 0 < quantiles.min() <= quantiles.max() < 1:
            raise ValueError(f"quantile must be above 0 and below 1, not {self.quantile!r}.")
        if self.solver == "interior-point":  # This is scikit-learn's error.
            raise ValueError("Solver interior-point is not anymore available in SciPy >= 1.11.0.")
        require_choice("solver", self.solver, _SOLVERS)
        if not isinstance(self.solver_options, dict | None):
            raise ValueError(f"solver_options must be a dict or None, not {self.solver_options!r}.")

    def _solve(self, matrix: BatchMatrix, schema: Schema) -> SolveResult:
        quantiles = as_numbers("quantile", self.quantile)
        losses = [Loss.from_quantile(q) for q in quantiles.tolist()]
        fit = solve_robust(matrix, losses, bool(self.fit_intercept), l1=float(self.alpha))
        n_iter = fit.n_iter if np.ndim(self.quantile) else int(fit.n_iter[0])
        return fit.solution, {"n_iter_": n_iter, "_loss_parameters": quantiles}

    def _build_derivatives(
        self, parameter: float, source: BatchSource, solution: Solution
    ) -> Derivatives:
        bandwidth = estimate_bandwidth(source, solution, parameter, self.n_samples_, self.n_jobs)
        return Derivatives(bandwidth, parameter)
