"""The inputs of solvers: a problem's options and its penalties."""

import threading
from typing import NamedTuple

import numpy as np

from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.matrix import DesignMatrix
from fastlin.solvers.solution import warn_unconverged


class Options(NamedTuple):
    """A problem's parameters, other than the strength of its penalty."""

    fit_intercept: bool
    positive: bool = False
    standardize: bool = False
    penalty_factors: Floats | float = 1.0
    max_iter: int = 1000
    n_jobs: int | None = None
    warning_lock: "threading.Lock | None" = None
    """Shared by a fit's steps, folds and targets. The first to warn acquires it permanently."""

    def warn_once(self, reason: str) -> None:
        """Warn that the fit did not converge, unless another step, fold or target already has."""
        if not self.warning_lock or self.warning_lock.acquire(blocking=False):
            warn_unconverged(reason)

    def compute_penalty_scales(self, matrix: DesignMatrix) -> Floats:
        """Return each coefficient's scale in the penalty: 1, or its feature's deviation."""
        if not self.standardize:
            return np.ones(matrix.n_features)
        deviations = matrix.deviations[: matrix.n_features]
        return np.where(deviations > 0, deviations, 1)

    def compute_sqrt_penalties(self, matrix: DesignMatrix) -> Floats:
        """Return the s for which the ridge penalty is `alpha · Σ (s · coef)²`."""
        return np.sqrt(self.penalty_factors) * self.compute_penalty_scales(matrix)

    def project_gradient(self, neg_gradient: Floats) -> Floats:
        """Return the rate at which the loss falls as each coefficient leaves zero feasibly."""
        return neg_gradient if self.positive else np.abs(neg_gradient)


class Penalties(NamedTuple):
    """The factors in `Σ l1·|coef| + ½ Σ l2·coef²`, with a row for each point of a path."""

    l1: Floats
    l2: Floats

    @classmethod
    def from_alphas(
        cls, alphas: Floats, l1_ratio: float, scales: Floats, options: Options
    ) -> "Penalties":
        """Convert scikit-learn's `alpha` and `l1_ratio`."""
        strengths = alphas[:, None] * (options.penalty_factors * scales)
        return cls(strengths * l1_ratio, strengths * ((1 - l1_ratio) * scales))

    def scale(self, alphas: Floats, features: Ints | slice) -> "Penalties":
        """Return some features' penalties along a path, from those at an alpha of one."""
        return Penalties(*(alphas[:, None] * factors[0, features] for factors in self))

    def select(self, point: int, features: Ints) -> "Penalties":
        """Return the penalties of some features at one point of the path."""
        return Penalties(self.l1[None, point, features], self.l2[None, point, features])
