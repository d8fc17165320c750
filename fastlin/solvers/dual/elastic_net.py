"""The elastic net from n×n products of the rows, for far more active features than rows.

The dual variable a is the weighted residual. With D and C as in `system`, and S for soft
thresholding at alpha·l1, `coef = S(Dᵀa) / (alpha·l2)` at the a that solves

    minimise ½ Σw · aᵀCa - aᵀvalues + ½ Σ S(Dᵀa)² / (alpha·l2)

With sums over the active columns d of D, a Newton step solves

    (Σw · C + Σ d dᵀ / (alpha·l2)) a = values + Σ d · sign · l1 / l2
"""

import numpy as np

from fastlin.kernels.runtime.jit import Floats
from fastlin.linalg.cholesky import solve_definite
from fastlin.linalg.scale import invert_nonzero
from fastlin.matrix import RowMatrix
from fastlin.moments import MAX_FEATURES
from fastlin.solvers.dual.space import Equations, RowDifferences
from fastlin.solvers.problem import Options, Penalties

_MAX_VARIANCE_TO_L2 = 1e5  # If a feature's variance / l2 is larger, float64 is too inaccurate.
_MAX_PRIMAL_FEATURES = 500  # Moments of this many cost less than the passes of a Newton step.
_MIN_STEP = 1e-18  # A smaller one does not change a float64.


def should_use_dual(rows: RowMatrix, n_features: int, standardised_l2: Floats) -> bool:
    """Return whether `DualSolver` is both faster for `n_features` and accurate enough."""
    n = rows.data.X.n_rows
    max_primal = max(min(2 * n, MAX_FEATURES), _MAX_PRIMAL_FEATURES)
    is_faster = n <= MAX_FEATURES and n_features > max_primal
    return is_faster and bool(standardised_l2.min(initial=1) * _MAX_VARIANCE_TO_L2 > 1)


class DualSolver:
    """Takes damped Newton steps on the dual, starting each alpha from the previous solution."""

    def __init__(self, rows: RowMatrix, penalties: Penalties, options: Options) -> None:
        self._rows, self._options, ((self._l1,), (l2,)) = rows, options, penalties
        self._inverse_l2 = invert_nonzero(l2) * (rows.compute_rms(options.fit_intercept)[:-1] > 0)
        space = self._space = RowDifferences(rows, options.fit_intercept)
        equations = Equations.from_all_rows(space)
        self._covariance = equations.compute_covariance(space, rows.total_weight)
        self._values = equations.values[0, 0]
        self._a, self._neg_gradient = np.zeros(len(self._values)), np.zeros(len(l2))
        self._reset_signs()

    def solve(self, alpha: float) -> Floats:
        """Return the optimal coefficients."""
        l1, inverse_l2, covariance = alpha * self._l1, self._inverse_l2 / alpha, self._covariance

        def soft_threshold(neg_gradient: Floats) -> Floats:
            excess = self._options.project_gradient(neg_gradient) - l1
            return np.copysign(np.maximum(excess, 0), neg_gradient)

        def evaluate_dual(a: Floats, neg_gradient: Floats) -> float:
            conjugate = soft_threshold(neg_gradient) ** 2 @ inverse_l2 / 2
            return float(a @ (covariance @ a / 2 - self._values) + conjugate)

        for n_steps in range(self._options.max_iter):
            a, neg_gradient = self._a, self._neg_gradient
            # At a new alpha, the last solution's signs are a better start than its gradient's.
            reuse_signs = not n_steps and self._signs.any()
            if not reuse_signs:
                self._update_signs(np.sign(soft_threshold(neg_gradient) * inverse_l2))
            rhs = (self._values + self._offsets)[None]
            self._a = newton_a = solve_definite(covariance + self._products / alpha, rhs)[0]
            self._neg_gradient = newton_neg_gradient = self._compute_neg_gradient(newton_a)
            coef = soft_threshold(newton_neg_gradient) * inverse_l2
            if (np.sign(coef) == self._signs).all():
                return coef + 0.0  # Adding zero turns -0.0 into 0.0.
            objective, step = np.inf if reuse_signs else evaluate_dual(a, neg_gradient), 1.0
            while evaluate_dual(self._a, self._neg_gradient) >= objective:
                # If no step helps, the signs differ only for coefficients that are nearly zero.
                if (step := step / 2) < _MIN_STEP:
                    return soft_threshold(neg_gradient) * inverse_l2 + 0.0
                self._a = a + step * (newton_a - a)
                self._neg_gradient = neg_gradient + step * (newton_neg_gradient - neg_gradient)
        self._options.warn_once(f"in max_iter={self._options.max_iter} iterations")
        return soft_threshold(self._neg_gradient) * inverse_l2 + 0.0

    def _compute_neg_gradient(self, a: Floats) -> Floats:
        space, residuals = self._space, np.zeros((1, self._space.n_rows))
        residuals[0, space.rows] = space.expand_factors(a)
        return self._rows.rmatvec(residuals, space.fit_intercept)[0]

    def _reset_signs(self) -> None:
        self._signs, self._offsets = np.zeros(len(self._l1)), np.zeros(len(self._values))
        self._products, self._n_removed = np.zeros(self._covariance.shape), 0

    def _update_signs(self, signs: Floats) -> None:
        """Update the sums over the active columns, or reset them before rounding accumulates."""
        self._n_removed += int(np.count_nonzero(self._signs[signs != self._signs]))
        if 4 * self._n_removed > np.count_nonzero(signs):
            self._reset_signs()
        changed = np.flatnonzero(signs != self._signs)
        new, old, inverse_l2 = signs[changed], self._signs[changed], self._inverse_l2[changed]
        outer = (np.abs(new) - np.abs(old)) * inverse_l2
        linear = (new - old) * self._l1[changed] * inverse_l2
        products, offsets = self._space.sum_columns(changed, outer, linear)
        self._products += products
        self._offsets += offsets
        self._signs = signs
