"""Huber regression."""

import functools
from typing import Any

import numpy as np

from fastlin.estimators.base import SolveResult
from fastlin.estimators.robust import RobustModel
from fastlin.inference.robust import Derivatives
from fastlin.inputs import Schema
from fastlin.inputs.parameters import require_count, require_flags, require_number
from fastlin.inputs.validation import get_row_mask
from fastlin.matrix.batches import BatchMatrix
from fastlin.matrix.prediction import predict
from fastlin.parallel import threads
from fastlin.serialization.pickling import public
from fastlin.solvers.robust.objective import Loss
from fastlin.solvers.robust.passes import solve_robust
from fastlin.solvers.solution import Solution
from fastlin.streaming import Batch, BatchSource

_BLOCK_ROWS = 1 << 16


@public
class HuberRegressor(RobustModel):
    """Least squares for most rows, and the absolute error for outliers. It minimises

        Σ weight · scale · (1 + H(residual / scale)) + alpha · |coef|²

    over the coefficients and the scale, where `H(z)` is `z²` up to `|z| = epsilon`, and then grows
    linearly.

    Parameters
    ----------
    epsilon : float, default=1.35
        A row is an outlier if its residual exceeds this many scales. It must be at least 1.
    max_iter : int, default=100
        The limit on steps, each of which reads the rows once.
    alpha : float, default=0.0001
        The strength of the L2 penalty. With 0, `summary` is available.
    warm_start : bool, default=False
        If True, first test whether the last fit is still optimal.
    fit_intercept : bool, default=True
    tol : float, default=1e-5
        Has no effect: the solver runs to the optimum, or warns that it could not.
    n_jobs, categorical_features, handle_unknown, missing
        As for `LinearRegression`. With a penalty, no level is a reference.

    Attributes
    ----------
    coef_, intercept_, coef_names_, feature_importances_, n_samples_, n_features_in_
        As for `LinearRegression`, with one target.
    scale_ : float
        It is 0 if enough rows are fitted exactly: about half, at the default `epsilon`.
    outliers_ : ndarray of bool
        For each row, whether its residual exceeds `epsilon * scale_`. A dropped row has False.
    n_iter_ : int
    """

    def __init__(
        self,
        *,
        epsilon: float = 1.35,
        max_iter: int = 100,
        alpha: float = 0.0001,
        warm_start: bool = False,
        fit_intercept: bool = True,
        tol: float = 1e-5,
        n_jobs: int | None = None,
        categorical_features: Any = "from_dtype",
        handle_unknown: str = "error",
        missing: str = "raise",
    ) -> None:
        self.epsilon = epsilon
        self.max_iter = max_iter
        self.alpha = alpha
        self.warm_start = warm_start
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.n_jobs = n_jobs
        self.categorical_features = categorical_features
        self.handle_unknown = handle_unknown
        self.missing = missing

    def _check_parameters(self) -> None:
        require_number("epsilon", self.epsilon, 1)
        require_count("max_iter", self.max_iter)
        require_number("tol", self.tol)
        require_flags(self, "warm_start")

    def _solve(self, matrix: BatchMatrix, schema: Schema) -> SolveResult:
        state, start, epsilon = vars(self), None, float(self.epsilon)
        if self.warm_start and "scale_" in state and len(self.coef_) == schema.n_features:
            start = np.append(self.coef_, [self.intercept_, state["scale_"]])
        solution, (scale,), (n_iter,), (rounding,) = solve_robust(
            matrix,
            [Loss(-epsilon, epsilon, has_scale=True)],
            bool(self.fit_intercept),
            l2=self.alpha / matrix.total_weight,
            max_iter=self.max_iter,
            start=start,
        )
        limit = epsilon * scale + rounding
        masks = matrix.reduce(functools.partial(_find_outliers, solution, limit))
        return solution, {
            "scale_": float(scale),
            "outliers_": np.concatenate(masks),
            "n_iter_": int(n_iter),
            "_loss_parameters": np.array([epsilon * scale]),
        }

    def _build_derivatives(
        self, parameter: float, source: BatchSource, solution: Solution
    ) -> Derivatives:
        return Derivatives(parameter)


def _find_outliers(solution: Solution, limit: float, batch: Batch, n_jobs: int | None) -> Any:
    X, y, weights = batch.data
    dropped = get_row_mask(weights)

    def test_block(first: int) -> np.ndarray:
        rows = slice(first, first + _BLOCK_ROWS)
        residuals = predict(X.take(range(X.n_rows)[rows]), solution.coef, solution.intercept, 1)
        residuals -= y.read(rows)
        is_outlier = np.abs(residuals, out=residuals) > limit
        return (is_outlier & (dropped.is_complete.read(rows) > 0) if dropped else is_outlier)[:, 0]

    return threads.run_tasks(test_block, range(0, X.n_rows, _BLOCK_ROWS), n_jobs)
