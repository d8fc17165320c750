"""Least squares with an L2 penalty."""

from typing import Any

import numpy as np

from fastlin.estimators.base import SolveResult
from fastlin.estimators.moments_model import MomentsModel
from fastlin.estimators.penalised import PenalisedModel
from fastlin.inputs import Schema
from fastlin.inputs.parameters import as_numbers, require_choice
from fastlin.matrix import DesignMatrix
from fastlin.serialization.pickling import public
from fastlin.solvers.dispatch import Method, Task, select_method
from fastlin.solvers.problem import Options
from fastlin.solvers.ridge import get_ridge_task, solve_ridge

_SOLVERS = ["auto", "svd", "cholesky", "lsqr", "sparse_cg", "sag", "saga", "lbfgs"]


@public
class Ridge(PenalisedModel, MomentsModel):
    """Minimise `Σ weight · (y - X @ coef - intercept)² + alpha · |coef|²`.

    Parameters
    ----------
    alpha : float or array of shape (n_targets,), default=1.0
    fit_intercept : bool, default=True
        The intercept is never penalised.
    positive : bool, default=False
        If True, no coefficient is negative.
    standardize : bool, default=False
        If True, penalise each coefficient as if its feature had unit variance. `coef_` stays
        in the user's units.
    penalty_factor : array of shape (n_features,) or dict, default=None
        A multiplier for each column's penalty. Zero leaves it unpenalised. A dict gives them by
        column name, and the other columns get 1. A categorical column has one multiplier, which
        applies to all its levels.
    n_jobs : int, default=None
        The number of threads; None is all that the process may use.
    copy_X, max_iter, tol, solver, random_state
        Accepted as in scikit-learn. They do not change the answer.
    categorical_features, handle_unknown, missing
        As for `LinearRegression`. Every level has a coefficient, and is penalised.

    Attributes
    ----------
    coef_, coef_names_, intercept_, n_samples_,
    n_features_in_, feature_names_in_, moments_
        As for `LinearRegression`, except that `coef_` is a vector for any single target.
    solver_ : str
        "cholesky", or "lsqr" if X has so many rows and columns that the iterative method is used.
    n_iter_ : ndarray of shape (n_targets,)
        Always ones.
    """

    def __init__(
        self,
        alpha: Any = 1.0,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        max_iter: int | None = None,
        tol: float = 1e-4,
        solver: str = "auto",
        positive: bool = False,
        random_state: Any = None,
        standardize: bool = False,
        penalty_factor: Any = None,
        n_jobs: int | None = None,
        categorical_features: Any = "from_dtype",
        handle_unknown: str = "error",
        missing: str = "raise",
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.max_iter = max_iter
        self.tol = tol
        self.solver = solver
        self.positive = positive
        self.random_state = random_state
        self.standardize = standardize
        self.penalty_factor = penalty_factor
        self.n_jobs = n_jobs
        self.categorical_features = categorical_features
        self.handle_unknown = handle_unknown
        self.missing = missing

    def _check_parameters(self) -> None:
        self._check_shared_parameters()
        require_choice("solver", self.solver, _SOLVERS)
        as_numbers("alpha", self.alpha)

    def _check_columns(self, schema: Schema) -> None:
        super()._check_columns(schema)
        if np.size(self.alpha) not in (1, schema.n_targets):
            raise ValueError(
                f"alpha has {np.size(self.alpha)} values, but y has {schema.n_targets} targets."
            )

    def _get_task(self) -> Task:
        return get_ridge_task(self.positive)

    def _solve(self, matrix: DesignMatrix, schema: Schema) -> SolveResult:
        options = self._build_options(schema)
        if self.max_iter is not None:  # Its value is tuned for scikit-learn's solvers: ignore it.
            options = options._replace(max_iter=Options(True).max_iter)
        solution = solve_ridge(matrix, as_numbers("alpha", self.alpha), options)
        method = select_method(matrix, self._get_task())
        solver = "lsqr" if method is Method.ITERATIVE else "cholesky"
        return solution, {"solver_": solver, "n_iter_": np.ones(len(solution.coef), int)}
