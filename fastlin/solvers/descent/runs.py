"""Run descent on one target until it converges, diverges or reaches `max_iter`.

With `L = Σ w (xᵀβ + b − y)² / Σw + decay · ‖β‖²` and g its standardised half gradient, epoch t has
converged if `|L_t − L_(t−1)| ≤ tol · L_t` and `‖g‖² ≤ tol² · L_t`, or if the loss has stalled.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fastlin.kernels.runtime.jit import Floats
from fastlin.solvers.descent.fixed_rate import FixedRateDescent
from fastlin.solvers.descent.problem import Objective, Progress, Settings, Y
from fastlin.solvers.descent.tuned import iter_tuned_epochs, refine_on_moments, refine_on_rows

_N_ITER_NO_CHANGE = 10  # After this many epochs with no lower loss, batch noise dominates.
MAX_LOSS_RATIO = 1e3  # A loss this many times that of an all-zero model means divergence.
_MAX_FINAL_LOSS_RATIO = 1.5  # The same bound for a run that has stopped improving.
_MIN_LOSS_FRACTION = 1e-6  # For `tol`, the loss is at least this fraction of y's variance.
_DEFAULT_TOL = 1e-6  # A larger `tol` skips the final iterative solve.

Report = Callable[[int, float], None]
"""Takes the number of epochs since the last call, and the latest loss."""


class DivergenceError(ValueError):
    """The learning rate is too high."""

    loss_curve_: list[float]
    """The loss after each epoch, up to the one at which divergence was detected."""
    initial_loss_: float
    learning_rate: float | None
    alpha: float

    @classmethod
    def from_descent(
        cls, descent: FixedRateDescent, initial_loss: float, losses: list[float], epoch: int
    ) -> "DivergenceError":
        """Build the error. If a non-finite element caused the failure, raise for that instead."""
        descent.objective.rows.data.require_valid()
        error = cls(
            f"Descent diverged with learning_rate={descent.settings.rate:g}: the loss was "
            f"{losses[-1]:.3g} after epoch {epoch}. This error's loss_curve_ has the losses. Use "
            f"learning_rate='auto', or a stable value such as {descent.compute_stable_rate():.2g}."
        )
        error.initial_loss_, error.loss_curve_ = initial_loss, losses
        error.learning_rate, error.alpha = descent.settings.rate, descent.settings.alpha
        return error


class History(NamedTuple):
    """The loss after each epoch, and whether the run converged."""

    losses: list[float]
    converged: bool

    @classmethod
    def from_targets(cls, histories: list["History"]) -> "History":
        """Average the runs of several targets. A shorter run is padded with its last loss."""
        if len(histories) == 1:
            return histories[0]
        curves, converged = zip(*histories, strict=True)
        n_epochs = max(map(len, curves))
        padded = [losses + losses[-1:] * (n_epochs - len(losses)) for losses in curves]
        return cls(np.mean(padded, axis=0).tolist(), all(converged))


def run_tuned(
    objective: Objective,
    state: Floats,
    first_loss: float | None,
    settings: Settings,
    report: Report,
) -> History:
    """Take `[model velocity]` to the optimum. `first_loss` is that of any epoch already run."""
    epochs = iter_tuned_epochs(objective, state)
    if first_loss is not None:
        epochs = itertools.chain([Progress([state], [first_loss], lambda _: np.inf)], epochs)
    losses, converged = _run_epochs(epochs, objective, state, settings, report)
    # In exact arithmetic, conjugate gradients converge within one epoch for each feature.
    if objective.has_moments and (converged or len(losses) > objective.rows.n_features):
        state[0], decrease = refine_on_moments(objective, state[0], settings.alpha)
    elif converged and settings.tol is not None and settings.tol <= _DEFAULT_TOL:
        state[0], decrease = refine_on_rows(objective, state[0], settings.alpha, len(losses))
    else:
        decrease = 0.0
    losses[-1] = max(losses[-1] - decrease, 0.0)
    return History(losses, converged)


def run_epoch_count(
    epochs: Iterator[Progress], first_loss: float, n_epochs: int, report: Report
) -> list[float]:
    """Return the losses of `n_epochs` epochs, of which the first has already run."""
    losses = [first_loss]
    report(1, first_loss)
    for progress in itertools.islice(epochs, n_epochs - 1):
        losses += progress.losses
        report(1, losses[-1])
    return losses


def run_fixed_rate(
    objective: Objective, state: Floats, initial_loss: float, settings: Settings, report: Report
) -> History:
    """Descend from `[model velocity]` at a fixed rate, or raise if that is unstable."""
    rows = objective.rows
    descent = FixedRateDescent(objective, settings, rows.total_weight / rows.n_rows)
    baseline = max(rows.mean_square_of_y, initial_loss)
    max_loss, is_noisy = baseline * MAX_LOSS_RATIO, not descent.is_full_batch
    epochs = descent.iter_epochs(state)
    losses, converged = _run_epochs(epochs, objective, state, settings, report, max_loss, is_noisy)
    max_final_loss = _MAX_FINAL_LOSS_RATIO * baseline if converged else max_loss
    has_failed = not losses[-1] <= max_final_loss < np.inf
    has_risen = losses[-1] > (baseline if is_noisy else min(baseline, *losses)) * (1 + 1e-9)
    assert settings.rate
    if has_failed or (has_risen and settings.rate > descent.estimate_max_rate(settings.momentum)):
        raise DivergenceError.from_descent(descent, initial_loss, losses, len(losses))
    return History(losses, converged)


def _run_epochs(
    epochs: Iterator[Progress],
    objective: Objective,
    state: Floats,
    settings: Settings,
    report: Report,
    max_loss: float = np.inf,
    may_stall: bool = True,
) -> History:
    """Run epochs until a stopping rule holds, and copy that epoch's result into `state`."""
    curve: list[float] = []
    best_loss, n_stalled, tol = np.inf, 0, settings.tol
    checks_tol = tol is not None and settings.max_iter != 1
    min_scale = _MIN_LOSS_FRACTION * objective.mean_squares[Y] if checks_tol else 0
    while True:
        states, losses, squared_norm = next(epochs)
        for k, loss in enumerate(losses):
            converged = False
            if tol is not None:
                loss_scale = max(loss, min_scale, 1e-18 * (curve or [loss])[0])
                is_flat = bool(curve) and abs(curve[-1] - loss) <= tol * loss_scale
                best_loss, n_stalled = (loss, 0) if loss < best_loss else (best_loss, n_stalled + 1)
                has_stalled = may_stall and n_stalled >= _N_ITER_NO_CHANGE
                converged = has_stalled or (is_flat and squared_norm(k) <= tol * tol * loss_scale)
            curve.append(loss)
            if converged or len(curve) == settings.max_iter or not loss <= max_loss:
                report(k + 1, loss)
                state[:] = states[k]
                return History(curve, converged)
        report(len(losses), curve[-1])
