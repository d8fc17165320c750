"""The steps for one loss, each from the result of one pass. `passes` gives the method."""

import math

import numpy as np

from fastlin.inputs.arrays import to_dense
from fastlin.kernels.matrix.scan import RESIDUAL
from fastlin.kernels.runtime.jit import Floats
from fastlin.linalg import cholesky
from fastlin.matrix.batches import Scan, ScanRequest, stack_rows
from fastlin.solvers.robust import ties
from fastlin.solvers.robust.coordinates import MAX_MOMENT_CONDITION, Coordinates, find_typical
from fastlin.solvers.robust.interior_point import Problem, compute_gram, solve_problem
from fastlin.solvers.robust.objective import Loss, Objective, Rows

MIN_ROWS_PER_COLUMN = 25
_MAX_SAMPLED_FRACTION = 1 / 3  # A larger sample would save too little, so all rows are taken.
_MAX_FULL_SOLVES = 6  # One solve on all rows suffices, except to remove rounding error.
# Ratios of a step to the one before.
_MAX_SURROGATE_RATIO, _MAX_NEWTON_RATIO, _STALLED_RATIO = 0.3, 0.6, 0.9
_MAX_SAMPLE_FACTOR = 5  # For Newton steps, which cost one Gram matrix, and for extreme quantiles.
_MAX_DENSITY_WIDTH = 4  # Beyond quantiles of about 0.015 and 0.985, too few rows give a density.
_MAX_CROSSED_FRACTION = 0.1  # If fewer of a sample's rows change sign, the surrogate is exact.
_MAX_HUBER_RESIDUAL = 1e100  # A larger one has the same score, and its square could overflow.
_GAP_TOLERANCE = 1e-15
_HESSIAN_ERRORS = 1e-13, 1e-7  # From a sample and from moments, in whitened coordinates.
_MAX_FINAL_ERROR = 1e-10  # For the estimated error after an exact Newton step, in scales.


def choose_sample_size(loss: Loss, n_samples: int, n_features: int) -> int:
    """Return the number of rows in the first surrogate. Each costs `n_features²` in a step."""
    size = (n_features + 1) * np.clip(400 / math.sqrt(n_features), MIN_ROWS_PER_COLUMN, 150)
    factor = 1 if loss.has_scale else min(loss.width / 2, _MAX_SAMPLE_FACTOR)
    return _limit_sample_size(max(size, min(factor * size, n_samples / 16)), n_samples)


def _limit_sample_size(size: float, n_samples: int) -> int:
    """Return `size`, or `n_samples` if sampling would save too little."""
    return int(size) if size < _MAX_SAMPLED_FRACTION * n_samples else n_samples


class Search(Objective):
    """An objective, with the state of the steps towards its optimum."""

    def __init__(
        self, coordinates: Coordinates, loss: Loss, l1: float, n_samples: int, max_iter: int
    ) -> None:
        super().__init__(coordinates, loss, l1)
        size = choose_sample_size(loss, n_samples, len(self.model) - 1)
        self.n_samples, self.sample_size, self.initial_size = n_samples, size, size
        self.is_optimal, self.n_iter, self.max_iter, self.n_full_solves = False, 0, max_iter, 0
        self.uses_newton = not l1 and (loss.has_scale or loss.width < _MAX_DENSITY_WIDTH)
        self.step_size, self.trust_radius = 1.0, 1.0
        self.radius = 1.0
        """The expected size of the next step, which decides the rows to sample."""
        self.tie_direction: Floats | None = None
        """The linear function that gives the scores of tied rows, or None if they are zero."""
        self.last_newton: tuple[Floats, Floats, Floats] | None = None
        """The Hessian, negative gradient and step of a Newton step, if the next is to reuse it."""
        self.inliers: tuple[Floats, Floats] | None = None
        """A plane that is within ±1 for the last pass's inliers, and their moments, if tracked."""

    def build_request(self) -> ScanRequest:
        """Return the arguments for a pass at the current model."""
        c, (lower, upper, _), size = self.coordinates, self.loss, self.sample_size
        planes = np.full((2, len(self.model) + 1), np.nan)
        planes[0] = self._build_plane()
        if self.tie_direction is not None:
            planes[1] = np.insert(c.row_basis @ self.tie_direction, -1, 0)
        inverse_scale, tolerance = (1 / self.scale, 0) if self.scale else (math.inf, self.rounding)
        norm = math.sqrt(len(self.model))  # A pass measures each row's norm in this unit.
        limits = upper * self.scale, tolerance * norm, 1 / (self.radius * norm)
        if self.inliers:
            planes[1], size = self.inliers[0], 0
        elif self.last_newton:
            size = 0
        elif self.uses_newton:
            size = max(size, min(_MAX_SAMPLE_FACTOR * size, self.n_samples // 16))
        return ScanRequest(planes, (lower, upper, inverse_scale, *limits), size)

    def _build_plane(self) -> Floats:
        return np.insert(-self.model, -1, 1 / self.coordinates.y_scale)

    def fit_sample(self, sample: Scan) -> None:
        """Take the first step, to the optimum for a sample that was drawn with no model."""
        c, sample = self.coordinates, sample.truncate(self.sample_size)
        y = (to_dense(sample.rows[:, [-2]])[:, 0] - c.shift[-1]) / c.y_scale
        self.model, self.scale = 0 * self.model, 0.0
        rows, m = self.read_rows(sample), len(y)
        weights, quantile = rows.inflated_weights[:m], self.loss.quantile
        weights /= weights.sum()
        # The best constant is a start of the right magnitude, even among outliers of 1e12.
        constant = float(np.quantile(y, quantile, weights=weights, method="inverted_cdf"))
        self.model[-1], self.radius = constant * c.fit_intercept, max(abs(constant), 1)
        rows.residuals[:m] = y - self.model[-1]
        is_approximate = self.uses_newton and m < self.n_samples
        residuals = self._minimise_surrogate(rows, np.zeros(len(c.condition)), 1, is_approximate)
        self.typical_residual = find_typical(residuals * (np.abs(residuals) > 10 * self.rounding))
        relative_error = min(2 * self.loss.width / math.sqrt(m), 1)
        self.step_size, self.trust_radius = math.inf, 4 * relative_error * self.typical_residual
        self.radius = relative_error * min(self.typical_residual, 1)
        if is_approximate and c.moments is not None:
            terms = np.abs(plane := self._build_plane()) @ np.sqrt(c.moments.diagonal())
            if terms < MAX_MOMENT_CONDITION * self.scale:
                self.inliers = 0 * plane, c.moments  # All rows are inliers of a plane of zeros.

    def advance(self, scan: Scan) -> bool:
        """Take a step unless the model is optimal. Return whether it needs another pass."""
        self.is_optimal = self.prove_optimal(scan)
        if (
            self.is_optimal
            or self.n_iter >= self.max_iter
            or self.n_full_solves >= _MAX_FULL_SOLVES
        ):
            return False
        if self.uses_newton:
            take_step = self._take_smooth_step if self.scale else self._take_density_step
            self.uses_newton = take_step(scan)
            if self.uses_newton:
                return not self.is_optimal
            self.last_newton = self.inliers = None
        if len(scan.records):
            self._take_surrogate_step(scan.truncate(self.sample_size))
        return True

    def _take_smooth_step(self, scan: Scan) -> bool:
        """Take a Newton step in the model and the scale, or return False if that fails."""
        excess = (self.average_scores(scan)[1] - 1) / 2
        neg_gradient = np.append(self.compute_neg_gradient(scan), excess)
        if self.inliers:
            c, plane = self.coordinates, self._build_plane() / self.scale
            moments = self.inliers[1] + scan.inlier_moments / c.total_weight
            self.inliers = plane / self.loss.upper, moments
            basis = np.column_stack([np.insert(c.row_basis, -1, 0, axis=0), plane])
            hessian = basis.T @ moments @ basis / self.scale
            hessian[:-1, :-1] += self.ridge_hessian
        elif self.last_newton:  # The BFGS update.
            hessian, previous, step = self.last_newton
            if (curvature := (change := previous - neg_gradient) @ step) > 0:
                hessian = hessian + np.outer(change, change / curvature)
                hessian -= np.outer(previous, previous / (previous @ step))
        else:
            rows = self.read_rows(scan)
            weights = rows.inflated_weights * (np.abs(rows.scores) < self.loss.upper) / self.scale
            hessian = compute_gram(rows.matrix, weights, rows.scores)
            hessian[:-1, :-1] += self.ridge_hessian
        # If the optimum is not unique, rounding error must not make the Hessian positive definite.
        hessian = hessian - _HESSIAN_ERRORS[bool(self.inliers)] / self.scale * np.eye(len(hessian))
        if (new_step := self._solve_newton(hessian, neg_gradient, self.scale / 2)) is None:
            return False
        # The Hessian changes with the model, so it is reused only once the steps are small.
        is_small = np.linalg.norm(new_step) < self.scale / 10 and len(scan.records) < self.n_samples
        self.last_newton = (hessian, neg_gradient, new_step) if is_small else None
        previous_size = min(self.step_size, self.scale)
        self._apply_step(new_step[:-1], self.scale + new_step[-1])
        # With the exact Hessian, each step shrinks by a larger factor than the one before.
        error = self.step_size**2 / previous_size
        self.is_optimal = bool(self.inliers) and error < _MAX_FINAL_ERROR * self.scale
        return True

    def _take_density_step(self, scan: Scan) -> bool:
        """Take a Newton step whose curvature is the density of the residuals near zero.

        Return False instead if that fails, or if the surrogate is likely to be exact.
        """
        residuals = scan.records[:, RESIDUAL]
        if len(residuals) == self.n_samples or (residuals == 0).sum() > len(self.model):
            return False
        rows, bandwidth = self.read_rows(scan), 2 * find_typical(residuals)
        weights = rows.inflated_weights * (np.abs(residuals) < bandwidth)
        weights *= self.loss.width / (2 * bandwidth)
        hessian = compute_gram(rows.matrix, weights) + self.ridge_hessian
        step = self._solve_newton(hessian, self.compute_neg_gradient(scan), self.typical_residual)
        if step is None:
            return False
        is_crossed = (residuals - rows.matrix @ step) * residuals < 0
        if (1 / scan.probabilities[is_crossed]).sum() < _MAX_CROSSED_FRACTION * self.sample_size:
            return False
        self._apply_step(step, 0)
        return True

    def _solve_newton(self, hessian: Floats, neg_gradient: Floats, limit: float) -> Floats | None:
        """Return the step, or None unless it is within `limit` and much smaller than the last."""
        if not len(hessian) or (factor := cholesky.factor_cholesky(hessian.copy())) is None:
            return None
        step = cholesky.solve_factored(factor, neg_gradient[None])[0]
        is_smaller = self._measure_step(step) < _MAX_NEWTON_RATIO * self.step_size
        return step if is_smaller and np.abs(step).max() < limit else None

    def _take_surrogate_step(self, scan: Scan) -> None:
        rows, m, previous = self.read_rows(scan), len(scan.records), self.step_size
        weighted, is_complete = (rows.inflated_weights * rows.scores)[:m], m == self.n_samples
        products, squares = self.average_scores(scan)
        sampled_squares = float(weighted @ rows.scores[:m])
        correction = (products - weighted @ rows.matrix[:m]) * (not is_complete)
        budget = max(1 - squares + sampled_squares, sampled_squares / 4)
        self._minimise_surrogate(rows, correction, budget)
        self.uses_newton = is_complete and self.scale > 0  # Its Hessian is then exact.
        ratio = (self.step_size + self.rounding) / (previous + self.rounding)
        if ratio > _MAX_NEWTON_RATIO:  # The sample may have missed the rows that oppose the step.
            self.radius = max(self.radius, self.step_size * math.sqrt(len(products)))
        is_large = self.sample_size > 3 * self.initial_size  # More passes are then cheaper.
        if ratio > (_STALLED_RATIO if is_large else _MAX_SURROGATE_RATIO) and self.n_iter > 3:
            self.sample_size = _limit_sample_size(2 * self.sample_size, self.n_samples)
        if self.uses_newton:
            self.step_size = math.inf

    def _minimise_surrogate(
        self, rows: Rows, correction: Floats, budget: float, is_approximate: bool = False
    ) -> Floats:
        """Step to the optimum for `rows` and a linear term. Return the sample's residuals."""
        c, weights = self.coordinates, rows.inflated_weights
        m = len(weights) - len(self.penalised)
        self.n_full_solves += m == self.n_samples
        # A linear term can make the problem unbounded, so more rows then confine the step to a box.
        box = np.eye(len(correction))[: len(correction) * correction.any()]
        matrix, ones = stack_rows([rows.matrix, box, -box]), np.ones(2 * len(box))
        lower, upper = weights * rows.lower, weights * rows.upper
        max_correction = np.abs(correction).max(initial=0)
        if c.fit_intercept:
            # The scores then cancel, so none can exceed the total of the opposite bounds. At an
            # extreme quantile, a far wider bound would make the solver's tolerances too loose.
            limit = 2 * min(-lower[:m].sum(), upper[:m].sum()) + 6 * max_correction
            lower[:m], upper[:m] = np.maximum(lower[:m], -limit), np.minimum(upper[:m], limit)
        max_residual = _MAX_HUBER_RESIDUAL if self.loss.has_scale else math.inf
        problem = Problem(
            np.asfortranarray(matrix) if isinstance(matrix, np.ndarray) else matrix,
            np.append(rows.residuals.clip(-max_residual, max_residual), -self.trust_radius * ones),
            np.append(lower, 0 * ones),
            np.append(upper, 2 * max_correction * ones),
            np.pad(1 / weights[:m], (0, matrix.shape[0] - m)),
            self.ridge_hessian,
            correction - self.compute_ridge_gradient(),
            budget=budget if self.loss.has_scale else None,
        )
        residual_scale = max(min(find_typical(rows.residuals[:m]), 1), self.radius)
        tolerance = _GAP_TOLERANCE / (self.loss.upper if self.loss.has_scale else 1)
        iterate = solve_problem(problem, residual_scale, tolerance, is_approximate)
        step, scale = iterate.x, iterate.scale
        if not iterate.is_approximate:
            scale *= scale > 1e-11 * residual_scale + self.rounding
            norm = c.standardiser @ c.model_basis, c.standardiser @ self.model - c.origin
            step = ties.round_to_optimum(
                problem, iterate._replace(scale=scale), residual_scale, *norm
            )
        self._apply_step(step, scale)
        residuals = rows.residuals - rows.matrix @ step
        step_error = 1e-13 * np.abs(step).max(initial=0)
        self.round_penalised(step_error)
        is_tied = np.abs(residuals) <= 10 * self.rounding + step_error
        is_tied[m:] = False
        if not scale and (is_tied & (weights > rows.weights)).sum() > len(step):
            # Many rows are tied, and those outside the sample need scores too.
            tied = rows.matrix[is_tied], weights[is_tied], rows.lower[is_tied], rows.upper[is_tied]
            goal = iterate.scores[: len(weights)][is_tied] @ tied[0]
            result = ties.balance_scores(*tied, goal, np.full(len(step), 1e-9))
            self.tie_direction = result and result[0]
        return residuals[:m]

    def _apply_step(self, step: Floats, scale: float) -> None:
        self.model = self.model + self.coordinates.model_basis @ step
        self.step_size = self._measure_step(np.append(step, scale - self.scale))
        self.trust_radius = max(2 * np.abs(step).max(initial=0), self.trust_radius / 4)
        expected_ratio = min(1.5 * math.sqrt(len(self.model) / self.initial_size), 0.3)
        self.radius = max(expected_ratio * self.step_size, self.radius / 100, 1e-14)
        self.scale, self.tie_direction, self.n_iter = scale, None, self.n_iter + 1

    def _measure_step(self, step: Floats) -> float:
        return float(np.linalg.norm(step)) / math.sqrt(len(self.ridge_hessian) + 1)
