"""Least squares with an L1 penalty, alone or mixed with L2."""

from typing import Any, Self

import numpy as np
import scipy.sparse

from fastlin.estimators.base import SolveResult
from fastlin.estimators.moments_model import MomentsModel
from fastlin.estimators.penalised import PenalisedModel
from fastlin.inputs import Schema
from fastlin.inputs.parameters import require_number
from fastlin.matrix import DesignMatrix
from fastlin.serialization.pickling import public
from fastlin.solvers.dispatch import Task
from fastlin.solvers.elastic_net import ElasticNetProblem


@public
class ElasticNet(PenalisedModel, MomentsModel):
    """Minimise `½·MSE + alpha·l1_ratio·|coef|₁ + ½·alpha·(1 - l1_ratio)·|coef|²`.

    The optimum is reached to within rounding, also on highly correlated features.

    Parameters
    ----------
    alpha : float, default=1.0
    l1_ratio : float, default=0.5
        From 0 to 1.
    max_iter : int, default=1000
        The maximum number of rounds of coordinate descent and Newton steps on one feature set.
    warm_start : bool, default=False
        If True, start from the current `coef_`.
    fit_intercept, positive, standardize, penalty_factor, n_jobs
        As for `Ridge`.
    precompute, copy_X, tol, random_state, selection
        Accepted as in scikit-learn. They do not change the answer.
    categorical_features, handle_unknown, missing
        As for `LinearRegression`. Every level has a coefficient, and is penalised.

    Attributes
    ----------
    coef_, coef_names_, intercept_, n_samples_,
    n_features_in_, feature_names_in_, moments_
        As for `Ridge`, but `fit` keeps `moments_` only up to 499 columns for each target (999 if
        sparse).
    sparse_coef_ : sparse array of shape (n_targets, n_features)
    n_iter_ : int or list of int
    dual_gap_ : float or ndarray of shape (n_targets,)
        A bound on the objective's excess over its minimum, excluding rounding error. A large
        duality gap comes with a `ConvergenceWarning`.
    """

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        l1_ratio: float = 0.5,
        fit_intercept: bool = True,
        precompute: Any = False,
        max_iter: int = 1000,
        copy_X: bool = True,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
        standardize: bool = False,
        penalty_factor: Any = None,
        n_jobs: int | None = None,
        categorical_features: Any = "from_dtype",
        handle_unknown: str = "error",
        missing: str = "raise",
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.precompute = precompute
        self.max_iter = max_iter
        self.copy_X = copy_X
        self.tol = tol
        self.warm_start = warm_start
        self.positive = positive
        self.random_state = random_state
        self.selection = selection
        self.standardize = standardize
        self.penalty_factor = penalty_factor
        self.n_jobs = n_jobs
        self.categorical_features = categorical_features
        self.handle_unknown = handle_unknown
        self.missing = missing

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        check_input: bool = True,
        *,
        progress: bool = False,
    ) -> Self:
        """Fit the model. `check_input` is ignored, since validation adds no pass over the data."""
        return super().fit(X, y, sample_weight, progress=progress)

    @property
    def sparse_coef_(self) -> Any:
        """`coef_` as a sparse array."""
        return scipy.sparse.csr_array(np.atleast_2d(self.coef_))

    def _check_parameters(self) -> None:
        self._check_shared_parameters()
        require_number("alpha", self.alpha)
        require_number("l1_ratio", self.l1_ratio, high=1)

    def _get_task(self) -> Task:
        return Task.LASSO

    def _solve(self, matrix: DesignMatrix, schema: Schema) -> SolveResult:
        start = np.zeros((matrix.n_targets, matrix.n_features))
        if self.warm_start and np.atleast_2d(self.__dict__.get("coef_", 0)).shape == start.shape:
            start[:] = self.coef_
        problem = ElasticNetProblem(matrix, self._build_options(schema))
        solution, n_iter, dual_gap = problem.solve(float(self.alpha), self.l1_ratio, start)
        if len(start) == 1:
            return solution, {"n_iter_": int(n_iter[0]), "dual_gap_": dual_gap[0]}
        return solution, {"n_iter_": n_iter.tolist(), "dual_gap_": dual_gap}


@public
class Lasso(ElasticNet):
    """Minimise `½·MSE + alpha·|coef|₁`: an `ElasticNet` with an `l1_ratio` of 1."""

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        fit_intercept: bool = True,
        precompute: Any = False,
        copy_X: bool = True,
        max_iter: int = 1000,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
        standardize: bool = False,
        penalty_factor: Any = None,
        n_jobs: int | None = None,
        categorical_features: Any = "from_dtype",
        handle_unknown: str = "error",
        missing: str = "raise",
    ) -> None:
        super().__init__(
            alpha,
            l1_ratio=1.0,
            fit_intercept=fit_intercept,
            precompute=precompute,
            max_iter=max_iter,
            copy_X=copy_X,
            tol=tol,
            warm_start=warm_start,
            positive=positive,
            random_state=random_state,
            selection=selection,
            standardize=standardize,
            penalty_factor=penalty_factor,
            n_jobs=n_jobs,
            categorical_features=categorical_features,
            handle_unknown=handle_unknown,
            missing=missing,
        )
