"""A robust objective at one model: its gradient, its sampled rows and its optimality conditions."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastlin.inputs.table import ALL, EPSILON
from fastlin.kernels.matrix.scan import RESIDUAL, SCORE
from fastlin.kernels.runtime.jit import Floats
from fastlin.matrix.batches import Scan, stack_rows
from fastlin.solvers.robust.coordinates import Coordinates
from fastlin.solvers.robust.ties import balance_scores

_RESIDUAL_ROUNDING = 8 * EPSILON  # A residual below this fraction of its terms is zero.
_TIE_TOLERANCE = 1e-11  # In the proof, so is one below this fraction of a typical residual.
_GRADIENT_ROUNDING = 3e-14
_LINEAR_TOLERANCE = 1e-12  # For the gradient in whitened coordinates, if the scale is zero.
_SMOOTH_TOLERANCE = 2e-9  # The same if it is not. The objective's error is its square.


class Loss(NamedTuple):
    """The bounds on a score, and whether the scale is a variable."""

    lower: float
    upper: float
    has_scale: bool

    @classmethod
    def from_quantile(cls, quantile: float) -> "Loss":
        """Return the pinball loss, scaled so that its scores have the variance of the median's.

        The few rows beyond an extreme quantile then have large scores, which samples favour.
        """
        width = 0.5 / math.sqrt(quantile * (1 - quantile))
        return cls(width * (quantile - 1), width * quantile, has_scale=False)

    @property
    def width(self) -> float:
        """The range of the scores. For a quantile, it is the factor on the objective."""
        return self.upper - self.lower

    @property
    def quantile(self) -> float:
        """The fraction of the rows below the optimum, or a half for Huber's loss."""
        return self.upper / self.width


class Rows(NamedTuple):
    """Sampled rows, followed by one for each coefficient that has an L1 penalty."""

    matrix: Any
    residuals: Floats
    scores: Floats
    lower: Floats
    upper: Floats
    weights: Floats
    inflated_weights: Floats
    """The weights divided by the probabilities of being sampled."""


class Objective:
    """One loss, with a model and a scale. Those and the residuals are in units of `y_scale`."""

    def __init__(self, coordinates: Coordinates, loss: Loss, l1: float) -> None:
        self.coordinates, self.loss = coordinates, loss
        self.model, self.scale = np.zeros(len(coordinates.model_basis)), 0.0
        self.typical_residual = 1.0
        coef_basis = coordinates.model_basis[:-1]
        self._ridge_rows = coordinates.ridge * coef_basis
        self.ridge_hessian = self._ridge_rows.T @ self._ridge_rows
        norms = np.abs(coef_basis).max(axis=1, initial=0)
        self.penalised = np.flatnonzero((norms > 0) & (l1 > 0))
        self._penalty_norms = norms = norms[self.penalised]
        self._penalty_rows = coef_basis[self.penalised] / norms[:, None]
        # No gradient exceeds its column's rms, so a larger penalty changes nothing.
        self._penalties = np.minimum(l1, 2 * coordinates.rms[self.penalised]) * norms * loss.width

    @property
    def rounding(self) -> float:
        """The rounding error in the residual of a typical row, divided by the row's norm."""
        c, coef = self.coordinates, np.abs(self.model[:-1])
        # A term that is huge in a few rows, as for an outlier's own level, affects only those.
        terms = np.minimum(coef * c.rms[:-1], 100 + 10 * coef * c.magnitudes[:-1])
        return _RESIDUAL_ROUNDING * (1 + float(np.linalg.norm(np.append(terms, self.model[-1]))))

    def move_to(self, start: Floats) -> None:
        """Set the scale, and the nearest model that the coordinates span, from user units."""
        c, coef, (intercept, scale) = self.coordinates, start[:-2], start[-2:]
        constant = (intercept - c.shift[-1] + coef @ c.shift[:-1]) * c.fit_intercept
        goal = c.standardiser @ np.append(coef, constant) / c.y_scale
        self.model = c.model_basis @ np.linalg.lstsq(c.standardiser @ c.model_basis, goal)[0]
        self.scale = scale / c.y_scale * (scale / c.y_scale > self.rounding)

    def round_penalised(self, step_error: float) -> None:
        """Set the coefficients with an L1 penalty that are only rounding error to zero."""
        errors = 10 * self.rounding / self.coordinates.rms[self.penalised]
        is_zero = np.abs(self.model[self.penalised]) <= errors + step_error * self._penalty_norms
        self.model[self.penalised[is_zero]] = 0

    def average_scores(self, scan: Scan) -> tuple[Floats, float]:
        """Return the weighted means of `score · row` and of `score²`."""
        means = scan.totals / self.coordinates.total_weight
        return np.delete(means[:-1], -2) @ self.coordinates.row_basis, float(means[-1])

    def compute_ridge_gradient(self) -> Floats:
        """Return the gradient of the L2 penalty."""
        return (self.coordinates.ridge * self.model[:-1]) @ self._ridge_rows

    def compute_neg_gradient(self, scan: Scan) -> Floats:
        """Return the negative gradient. Tied rows have their scores from the pass."""
        l1_gradient = (self._penalties * np.sign(self.model[self.penalised])) @ self._penalty_rows
        return self.average_scores(scan)[0] - self.compute_ridge_gradient() - l1_gradient

    def read_rows(self, scan: Scan, sampled: Any = ALL, penalised: Any = ALL) -> Rows:
        """Return some or all of the sampled rows, and of the rows for the L1 penalty."""
        matrix, weights = self.coordinates.transform_rows(scan.rows[sampled])
        coef = (self.model[self.penalised] / self._penalty_norms)[penalised]
        counts, penalties = (len(weights), len(coef)), self._penalties[penalised]
        return Rows(
            stack_rows([matrix, self._penalty_rows[penalised]]) if len(coef) else matrix,
            np.append(scan.records[sampled, RESIDUAL], -coef),
            np.append(scan.records[sampled, SCORE], -np.sign(coef)),
            np.repeat([self.loss.lower, -1], counts),
            np.repeat([self.loss.upper, 1], counts),
            np.append(weights, penalties),
            np.append(weights / scan.probabilities[sampled], penalties),
        )

    def prove_optimal(self, scan: Scan) -> bool:
        """Return whether the gradient is zero, for some valid scores of the sample's tied rows."""
        neg_gradient, squares = self.compute_neg_gradient(scan), self.average_scores(scan)[1]
        rounding = _GRADIENT_ROUNDING * self.coordinates.condition
        if self.scale:
            tolerance = _SMOOTH_TOLERANCE + self.rounding / self.scale
            is_stationary = (np.abs(neg_gradient) <= tolerance + rounding).all()
            return bool(is_stationary and abs(squares - 1) <= 2 * tolerance)
        limit = _TIE_TOLERANCE * min(self.typical_residual, 1) + 4 * self.rounding
        terms = abs(self.coordinates.shift_rows(scan.rows)) @ np.abs(self.model)
        is_tied = np.abs(scan.records[:, RESIDUAL]) <= limit + _RESIDUAL_ROUNDING * terms
        rows = self.read_rows(scan, is_tied, self.model[self.penalised] == 0)
        weighted = rows.weights * rows.scores
        goal = weighted @ rows.matrix - neg_gradient
        tolerances = (
            _LINEAR_TOLERANCE + rounding + _GRADIENT_ROUNDING * rows.weights @ abs(rows.matrix)
        )
        result = balance_scores(rows.matrix, rows.weights, rows.lower, rows.upper, goal, tolerances)
        if result is None or not self.loss.has_scale:
            return result is not None
        # A scale of zero is optimal if the objective does not fall as the scale grows.
        squares += float(rows.weights @ result[1] ** 2 - weighted @ rows.scores)
        return bool(squares <= 1 + _SMOOTH_TOLERANCE)
