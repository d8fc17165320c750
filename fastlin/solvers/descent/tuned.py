"""Self-tuning descent for rows that can be read repeatedly: preconditioned conjugate gradients.

The loss `L = Σ w (zᵀm)² / Σw + decay · ‖β‖²` is quadratic, with half gradient g and half Hessian H
for centred columns. Each epoch makes the scaled gradient conjugate to the earlier directions d_k,
for which d_kᵀHd_k = 1, and takes an exact line search, so the loss never rises:

    d = diag(H)⁻¹ g,    d ← d − Σ (d_kᵀHd) d_k,    m ← m − (gᵀd / dᵀHd) d
"""

from collections.abc import Iterator

import numpy as np

from fastlin.kernels.runtime.jit import Floats
from fastlin.linalg.cholesky import is_well_conditioned
from fastlin.linalg.scale import invert_nonzero
from fastlin.solvers.descent.problem import ONES, Objective, Progress, Y
from fastlin.solvers.gram.least_squares import solve_from_sums
from fastlin.solvers.iterative.least_squares import solve_iteratively

_MAX_DIRECTION_ELEMENTS = 1 << 19  # Enough to store all directions for up to 724 features.
_MIN_DIRECTIONS = 2
_MIN_CURVATURE = 1e-15  # Curvature below this, in standardised units, is rounding.
# A smaller relative gradient is rounding. Following it would move far along the null space of X.
_MIN_GRADIENT = 1e-13
_MOMENTS_RTOL = 1e-6  # The allowed relative excess over the minimum loss: the default `tol`.
_ROWS_RTOL = 1e-4  # The same without moments, where verifying the optimum costs many epochs.


class _ConjugateSearch:
    """A model, and the earlier search directions along which it already minimises the loss."""

    def __init__(self, objective: Objective, model: Floats) -> None:
        self.objective, self.model = objective, self._optimise_intercept(objective, model)
        self.loss, self.gradient, self.squared_norm = self._evaluate_model(self.model)
        capacity = min(len(model), max(_MIN_DIRECTIONS, _MAX_DIRECTION_ELEMENTS // len(model)))
        self.directions, self.images = np.empty((2, capacity, len(model)))
        self.n_directions = 0
        self.inverse_scale = invert_nonzero(objective.scale)

    @staticmethod
    def _optimise_intercept(objective: Objective, model: Floats) -> Floats:
        """Return the model with the best intercept for its coefficients."""
        intercept = -(model[:ONES] @ objective.means[:ONES]) if objective.fit_intercept else 0
        return np.append(model[:ONES], intercept)

    def _evaluate_model(self, model: Floats) -> tuple[float, Floats, float]:
        """Evaluate as if the intercept were exactly the best, which rounding prevents."""
        objective = self.objective
        gradient = objective.hessian_matvec(model)
        if not objective.fit_intercept:
            gradient += (model @ objective.means) * objective.means
        gradient[ONES] = 0
        squared_norm = np.square(gradient * objective.scale).sum()
        return max(float(model @ gradient), 0), gradient, squared_norm

    def take_step(self, direction: Floats) -> None:
        """Move to the best model in the span of this direction and the stored ones."""
        magnitude = np.abs(direction * self.inverse_scale).max()
        if not 0 < magnitude < np.inf:
            return
        direction = direction / magnitude
        directions, images = self.directions[: self.n_directions], self.images[: self.n_directions]
        for _ in range(2):  # The second pass removes the first's rounding error.
            direction -= (images @ direction) @ directions
        image = self._evaluate_model(direction)[1]  # The change in the gradient for a unit step.
        curvature = direction @ image
        squared_length = np.square(direction * self.inverse_scale).sum()
        if curvature <= _MIN_CURVATURE * max(squared_length, _MIN_CURVATURE):
            self.n_directions = 0
            return
        direction, image = direction / np.sqrt(curvature), image / np.sqrt(curvature)
        slot = self.n_directions % len(self.directions)
        self.directions[slot], self.images[slot] = direction, image
        self.n_directions += 1

        step_size = self.gradient @ direction
        self.model = self._optimise_intercept(self.objective, self.model - step_size * direction)
        self.gradient = self.gradient - step_size * image
        self.loss = max(self.loss - step_size * step_size, 0)
        self.squared_norm = np.square(self.gradient * self.objective.scale).sum()


def iter_tuned_epochs(
    objective: Objective, state: Floats, step_scales: Floats | float = 1.0
) -> Iterator[Progress]:
    """Yield epochs indefinitely, updating the model in `state`. The velocity is not used.

    `step_scales` multiplies the preconditioner, which changes the path but not the minimum.
    """
    search, scale = _ConjugateSearch(objective, state[0]), objective.scale * step_scales
    magnitude = max(search.loss, search.squared_norm, objective.mean_squares[Y])
    min_squared_norm = _MIN_GRADIENT**2 * magnitude
    while True:
        if search.squared_norm > min_squared_norm:
            search.take_step(search.gradient * objective.scale * scale)
        state[0] = search.model
        yield Progress([state], [search.loss], lambda _: search.squared_norm)


def refine_on_moments(objective: Objective, model: Floats, alpha: float) -> tuple[Floats, float]:
    """Solve directly if nearly dependent features kept descent from the optimum.

    Return the model to keep, and how much lower its loss is than that of `model`.
    """
    sums, p = objective.matrix.compute_moments(), objective.rows.n_features
    system = sums.uncentre_unless(objective.fit_intercept).add_penalty(np.full(p, np.sqrt(alpha)))
    if is_well_conditioned(system.products[0, :, :p], system.squares[0, :p]):
        return model, 0.0
    best, units = solve_from_sums(system), system.units
    coef = units.coef.to_scaled(np.array([model[None, :Y], best.coef]))
    rss, min_rss = system.compute_rss(coef)[0, :, 0]
    if rss - min_rss <= _MOMENTS_RTOL * max(min_rss, _MOMENTS_RTOL * system.squares[0, p]):
        return model, 0.0
    decrease = (units.target_values[0] ** 2).to_user((rss - min_rss) / system.weight)
    return np.hstack([best.coef[0], -1, best.intercept]), float(decrease)


def refine_on_rows(
    objective: Objective, model: Floats, alpha: float, n_epochs: int
) -> tuple[Floats, float]:
    """Like `refine_on_moments`, but by the iterative solver, which whitens such features.

    With a penalty, up to `n_epochs` more epochs usually prove the optimum at far less cost.
    """
    search, fit_intercept = _ConjugateSearch(objective, model), objective.fit_intercept
    if (loss := search.loss) <= _MOMENTS_RTOL * objective.mean_squares[Y]:
        return model, 0.0
    for _ in range(n_epochs if alpha else 0):
        # The loss exceeds its minimum by at most the squared gradient over the minimum curvature.
        if np.square(search.gradient[:Y]).sum() <= _ROWS_RTOL * loss * objective.decay:
            return search.model, loss - search.loss
        search.take_step(search.gradient * objective.scale**2)
    rows = objective.rows.matrix
    sqrt_penalties, epsilons = np.full(rows.n_features, np.sqrt(alpha)), rows.data.X.get_epsilons()
    best = solve_iteratively(rows, sqrt_penalties, epsilons * (alpha == 0), fit_intercept)
    solved = np.hstack([best.coef[0], -1, best.intercept])
    decrease = loss - objective.compute_loss(solved)
    return (solved, decrease) if decrease > _ROWS_RTOL * loss else (model, 0.0)
