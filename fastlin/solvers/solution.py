"""`Solution`: what every solver returns."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastlin.kernels.moments.sums import compute_intercepts
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.moments import CentredSums


class Convergence(NamedTuple):
    """What a solver with an L1 penalty reports, from which the duality gap follows."""

    n_iter: Ints
    """Indexed [alpha, target]."""
    neg_gradient: Floats
    """At the last alpha, `XᵀW(y - X @ coef) / Σw`, indexed [target, feature]."""
    mse: Floats
    """At the last alpha, each target's mean squared residual."""
    may_tie: np.ndarray | None = None
    """Indexed [alpha, target]: False where the optimum is known to be unique."""


class Solution(NamedTuple):
    """Coefficients indexed [target, feature]. A *path* has a first axis for the alphas too."""

    coef: Floats
    intercept: Floats
    features: Ints | None = None
    """The features that `coef` has columns for, or None for all. The others' are zero."""
    rank: int | None = None
    is_rank_exact: bool = True
    """If False, `rank` is an upper bound."""
    dependent: Ints | None = None
    """Every column of `coef` that takes part in a linear dependence."""
    factorization: Any = None
    """From least squares, what standard errors and singular values are computed from: the Gram
    method's `NormalEquations`, or the dual method's `get_geometry()`."""
    convergence: Convergence | None = None

    @classmethod
    def from_sums(cls, sums: CentredSums, scaled_coef: Floats, **fields: Any) -> "Solution":
        """Add intercepts to coefficients that are double-double, in the scaled units of `sums`."""
        coef, intercept = scaled_coef[0], np.empty(scaled_coef.shape[1])
        compute_intercepts(sums.packed, scaled_coef, intercept)
        if sums.exponents is not None:
            coef = sums.units.coef.to_user(coef)
            intercept = sums.units.target_values.to_user(intercept)
            require_representable(coef, intercept)
        return cls(coef, intercept, **fields)

    @classmethod
    def from_means(cls, means: Floats, coef: Floats) -> "Solution":
        """Add the intercepts `mean(y) - mean(X) @ coef` to float64 coefficients."""
        p = coef.shape[-1]
        return cls(coef, means[p:] - (coef * means[:p]).sum(axis=-1))

    @classmethod
    def stack_alphas(cls, solutions: Sequence["Solution"]) -> "Solution":
        """Return the path through solutions that have columns for all features."""
        coef, intercepts = zip(*(solution[:2] for solution in solutions), strict=True)
        return cls(np.array(coef), np.array(intercepts))

    @classmethod
    def stack_targets(cls, solutions: Sequence["Solution"]) -> "Solution":
        """Join the solutions or paths of single targets."""
        if len(solutions) == 1:
            return solutions[0]
        features, convergence = None, None
        if subsets := [s.features for s in solutions if s.features is not None]:
            features = np.unique(np.concatenate(subsets))
            solutions = [
                solution._replace(features=features.searchsorted(subset)).expand(len(features))
                for solution, subset in zip(solutions, subsets, strict=True)
            ]
        if reports := [s.convergence for s in solutions if s.convergence]:
            n_iter, neg_gradient, mse, _ = zip(*reports, strict=True)
            convergence = Convergence(np.hstack(n_iter), np.vstack(neg_gradient), np.hstack(mse))
        coef = np.concatenate([s.coef for s in solutions], axis=-2)
        intercept = np.concatenate([s.intercept for s in solutions], axis=-1)
        return cls(coef, intercept, features, convergence=convergence)

    def select_alpha(self, index: int) -> "Solution":
        """Return a copy of a path's solution for one alpha."""
        return Solution(self.coef[index].copy(), self.intercept[index].copy(), self.features)

    def select_target(self, index: int) -> "Solution":
        """Return a path for one of its targets."""
        return Solution(self.coef[:, [index]], self.intercept[:, [index]], self.features)

    def expand(self, n_features: int) -> "Solution":
        """Return the same solution with a column for each of `n_features` features."""
        if self.features is None:
            return self
        coef = np.zeros((*self.coef.shape[:-1], n_features))
        coef[..., self.features] = self.coef
        dependent = None if self.dependent is None else self.features[self.dependent]
        return self._replace(coef=coef, features=None, dependent=dependent)


def require_representable(coef: Floats, intercept: Floats) -> None:
    """Raise if a solution overflowed."""
    if not (np.isfinite(coef).all() and np.isfinite(intercept).all()):
        raise ValueError("The coefficients lie beyond the range of float64. Rescale X or y.")


def warn_unconverged(reason: str) -> None:
    """Warn, as scikit-learn would, that a solver stopped before the optimum."""
    from sklearn.exceptions import ConvergenceWarning

    warnings.warn(f"The solver did not converge {reason}.", ConvergenceWarning, 2)
