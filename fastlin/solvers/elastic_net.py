"""The elastic net with scikit-learn's parameters, by the Gram or the working-set method.

    minimise MSE / 2 + Σ l1·|coef| + ½ Σ l2·coef²,  where for penalty factors f and scales s,
    l1 = alpha · l1_ratio · f · s  and  l2 = alpha · (1 - l1_ratio) · f · s²

Both methods stop at the optimality (KKT) conditions: `neg_gradient - l2·coef` equals
`l1·sign(coef)` where coef ≠ 0, and is at most l1 in magnitude elsewhere. If several optima tie,
`ties` then selects the one of minimum norm.
"""

from typing import cast

import numpy as np

from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg.basis import find_basis
from fastlin.linalg.scale import invert_nonzero
from fastlin.matrix import DesignMatrix, RowMatrix
from fastlin.moments.sums import require_squares_in_range
from fastlin.parallel.blas import serial_blas
from fastlin.solvers import ties
from fastlin.solvers.dispatch import Method, Task, has_cheap_moments, select_method
from fastlin.solvers.gram.elastic_net import Correlations, solve_lasso_path
from fastlin.solvers.problem import Options, Penalties
from fastlin.solvers.ridge import solve_ridge_path
from fastlin.solvers.solution import Convergence, Solution
from fastlin.solvers.unpenalised import refit_negligible_levels
from fastlin.solvers.working_set.search import solve_path_on_working_set

_MIN_ALPHA = float(np.finfo(np.float64).resolution)
_MAX_ALPHA = 1e100  # It leaves only the unpenalised features in the fit.
_GRADIENT_TOLERANCE = 1e-13  # A standardised gradient's rounding, relative to the fit's terms.
_MAX_DUALITY_GAP = 1e-6  # Relative to y's mean square. A larger gap causes a warning.


class ElasticNetProblem:
    """Data and options, prepared once so that they can be solved for any alphas."""

    def __init__(self, matrix: DesignMatrix, options: Options) -> None:
        self.matrix, self.options = matrix, options
        self.penalty_scales = options.compute_penalty_scales(matrix)
        self.has_moments = select_method(matrix, Task.LASSO) is Method.GRAM
        self.means = matrix.user_means * options.fit_intercept
        self.rms = matrix.compute_rms(options.fit_intercept)

    def solve(self, alpha: float, l1_ratio: float, starts: Floats) -> tuple[Solution, Ints, Floats]:
        """Solve from `starts`. Also return each target's iteration count and duality gap."""
        p, path = self.matrix.n_features, self.solve_path(np.array([alpha]), l1_ratio, starts)
        solution = path.select_alpha(0).expand(p)
        if not path.convergence:
            return solution, np.ones(len(starts), int), np.zeros(len(starts))
        gaps = self._compute_duality_gaps(solution.coef, path.convergence, alpha, l1_ratio)
        if (gaps > _MAX_DUALITY_GAP * self.rms[p:] ** 2).any():
            self.options.warn_once(f"to within rounding: the duality gap is {gaps.max():.3g}")
        return solution, path.convergence.n_iter[0], gaps

    def solve_path(self, alphas: Floats, l1_ratio: float, starts: Floats | None = None) -> Solution:
        """Solve for decreasing alphas. A direct solve from moments has no `convergence`."""
        p, penalties = self.matrix.n_features, self._build_penalties(1.0, l1_ratio)
        if not (alphas.any() and penalties.l1.any()):
            return self._solve_without_l1(alphas * self.matrix.total_weight * (1 - l1_ratio))
        if not alphas.all():  # Least squares has its own, faster, minimum-norm solvers.
            parts = np.split(alphas, [np.count_nonzero(alphas)])
            paths = [self.solve_path(part, l1_ratio).expand(p)[:2] for part in parts]
            coef, intercept = map(np.concatenate, zip(*paths, strict=True))
            return Solution(coef, intercept)
        starts = np.zeros((self.matrix.n_targets, p)) if starts is None else starts
        path = self._solve_with_l1(penalties, alphas, starts)
        features = slice(p) if path.features is None else path.features
        means = np.concatenate([self.means[features], self.means[p:]])
        path = path._replace(intercept=Solution.from_means(means, path.coef).intercept)
        return refit_negligible_levels(self.matrix, path, self.options, alphas)

    def build_alpha_grid(self, l1_ratio: float, eps: float, count: int) -> Floats:
        """Return decreasing alphas, from the smallest that zeroes every penalised coefficient."""
        if not l1_ratio:
            raise ValueError(
                "An alpha grid requires l1_ratio > 0. With l1_ratio=0, pass a list as alphas."
            )
        matrix, factors = self.matrix, self.options.penalty_factors * self.penalty_scales
        require_squares_in_range(matrix.user_means, matrix.deviations)
        coef = np.zeros(len(factors))
        if not factors.all():
            coef = self.solve_path(np.array([_MAX_ALPHA]), 1.0).expand(len(factors)).coef[0, 0]
        if self.options.fit_intercept or not coef.any():
            neg_gradient = matrix.compute_neg_gradient(coef, self.options.fit_intercept)
        else:
            # Large means would magnify any error in the mean residual, so solve for it precisely.
            support = np.flatnonzero(coef)
            sums = matrix.select_columns(support).compute_moments()
            basis = find_basis(sums.uncentre().system, in_double_double=True)
            (coef[support],), (mean_residual,) = Solution.from_sums(sums, basis.coef)[:2]
            neg_gradient = matrix.compute_neg_gradient(coef, True)
            neg_gradient += matrix.user_means[:-1] * mean_residual
        thresholds = self.options.project_gradient(neg_gradient) * invert_nonzero(factors)
        max_alpha = max(thresholds.max(), 0) / l1_ratio
        if not max_alpha:  # scikit-learn also does this if it is tiny, which depends on units.
            return np.full(count, _MIN_ALPHA)
        return np.geomspace(max_alpha, max_alpha * eps, count)

    def _build_penalties(self, alpha: float, l1_ratio: float) -> Penalties:
        return Penalties.from_alphas(np.array([alpha]), l1_ratio, self.penalty_scales, self.options)

    def _solve_without_l1(self, ridge_alphas: Floats) -> Solution:
        path = solve_ridge_path(self.matrix, ridge_alphas, self.options)
        if self.has_moments:
            return path
        rows, fit_intercept = cast(RowMatrix, self.matrix), self.options.fit_intercept
        results = (
            rows.with_target(k).evaluate_residuals(coef, fit_intercept)
            for k, coef in enumerate(path.coef[-1])
        )
        neg_gradient, mse = map(np.array, zip(*results, strict=True))
        n_iter = np.ones(path.intercept.shape, int)
        return path._replace(convergence=Convergence(n_iter, neg_gradient, mse))

    def _solve_with_l1(self, penalties: Penalties, alphas: Floats, starts: Floats) -> Solution:
        options = self.options
        if self.has_moments:
            sums = self.matrix.compute_moments().uncentre_unless(options.fit_intercept)
            problem = Correlations.from_sums(sums, sums.with_target)
        else:
            rows = cast(RowMatrix, self.matrix)
            require_squares_in_range(rows.user_means, rows.deviations)
            if not has_cheap_moments(rows.data, len(alphas)):
                return solve_path_on_working_set(rows, penalties, alphas, starts, options)
            problem = Correlations.from_columns(rows, options.fit_intercept)
        path = solve_lasso_path(problem, penalties, alphas, starts, options)
        assert path.convergence
        assert path.convergence.may_tie is not None
        for k in np.flatnonzero(path.convergence.may_tie.any(axis=0)).tolist():
            points = np.flatnonzero(path.convergence.may_tie[:, k])
            point_penalties = penalties.scale(alphas[points], slice(None))
            path.coef[points, k] = self._break_ties(
                problem, k, point_penalties, path.coef[points, k]
            )
        return path

    def _break_ties(
        self, problem: Correlations, target: int, penalties: Penalties, coef: Floats
    ) -> Floats:
        """Return the optima of minimum norm, from any optima on a path."""
        gram, with_targets, rms, target_rms, _ = problem
        with serial_blas:
            neg_gradient = (with_targets[target] * target_rms[target] - (coef * rms) @ gram) * rms
            all_rms, features = np.append(rms, target_rms[target]), np.arange(len(rms))
            masks = ties.compute_sign_masks(coef, neg_gradient, penalties, all_rms, self.options)
            return ties.select_minimum_norm(
                self.matrix.with_target(target),
                features,
                gram,
                masks,
                coef,
                penalties,
                self.options,
            )

    def _compute_duality_gaps(
        self, coef: Floats, convergence: Convergence, alpha: float, l1_ratio: float
    ) -> Floats:
        """Bound how far each objective is above its minimum, ignoring the gradient's rounding."""
        ((l1,), (l2,)), p = self._build_penalties(alpha, l1_ratio), self.matrix.n_features
        rms, neg_gradient = self.rms[:p], convergence.neg_gradient - l2 * coef
        feasible = neg_gradient if self.options.positive else np.maximum(neg_gradient, -l1)
        optimal = np.where(coef == 0, np.minimum(feasible, l1), np.copysign(l1, coef))
        fit_scales = self.rms[p:] + (np.abs(coef) * rms).sum(axis=1)
        excess = neg_gradient - optimal
        excess *= np.abs(excess) > rms * (_GRADIENT_TOLERANCE * fit_scales[:, None])
        if not excess.any():
            return np.zeros(len(coef))
        # A gradient that is `excess` from its optimal value can lower the objective by at most
        # excess² / (2 · l2). Where l2 is zero, the feature's mean square gives an estimate instead.
        curvature_bounds = excess**2 * invert_nonzero(np.where(l2 > 0, l2, rms**2)) / 2
        # With an L1 penalty, the dual point is the residual, shrunk until no gradient exceeds l1.
        has_l1, neg_gradient = l1 > 0, optimal + excess
        ratios = self.options.project_gradient(neg_gradient) * invert_nonzero(l1)
        shrinkage = 1 / ratios.max(axis=1, initial=1)
        gaps = (1 - shrinkage) ** 2 * (convergence.mse + (l2 * coef**2).sum(axis=1)) / 2
        l1_terms = l1 * np.abs(coef) - shrinkage[:, None] * neg_gradient * coef
        gaps += np.where(has_l1, l1_terms, curvature_bounds).sum(axis=1)
        if l2[has_l1].all():
            gaps = np.minimum(gaps, curvature_bounds.sum(axis=1))
        return np.where(excess.any(axis=1), np.maximum(gaps, 0), 0)
