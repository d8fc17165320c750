"""Select the number of epochs by held-out error, where the unpenalised optimum would overfit.

A trial run omits some rows, and takes an online pass and then conjugate gradients. With `e_t` the
weighted squared errors of the omitted rows after epoch t, the fit to all rows runs

    argmin_t Σ e_t  epochs,  over t = 1 and all t with  mean(e_1 − e_t) > 2 · stderr(e_1 − e_t)
"""

from dataclasses import replace

import numpy as np

from fastlin.inputs import Dataset, as_table
from fastlin.kernels.runtime.jit import Floats
from fastlin.matrix import RowMatrix
from fastlin.solvers.descent.online import MIN_ROWS_PER_FEATURE, Learner
from fastlin.solvers.descent.problem import ONES, Objective, RowSampler, Settings, Y
from fastlin.solvers.descent.runs import Report
from fastlin.solvers.descent.tuned import iter_tuned_epochs
from fastlin.solvers.dispatch import MAX_SPARSE_GRAM_SIZE

_MAX_SMALL_FEATURES = 100  # Up to this, wide data has too few rows for a held-out error.
_HELD_OUT_FRACTION, _MAX_HELD_OUT_ROWS = 0.2, 20_000
_MIN_Z_SCORE = 2  # A smaller gain over the online pass may be sampling noise.
_MIN_RELATIVE_GAIN = 1e-3  # An epoch must lower the held-out error by this fraction to count.
_N_ITER_NO_CHANGE = 5  # The trial ends after this many epochs with no such gain.
_MIN_ERROR_FRACTION = 1e-12  # Relative to y's variance. A smaller error is a perfect fit.
_MAX_PLATEAU_RATIO = 1.01  # A held-out error within this factor of its minimum has not risen.


def should_stop_early(data: Dataset, settings: Settings) -> bool:
    """Return whether a fit to `data` stops on held-out error, and not at the optimum."""
    max_features = min(max(data.X.n_rows, _MAX_SMALL_FEATURES), MAX_SPARSE_GRAM_SIZE)
    is_too_wide = data.X.is_sparse and data.X.n_columns > max_features
    return is_too_wide and not (settings.rate or settings.alpha or settings.tol is None)


@np.errstate(over="ignore", invalid="ignore")
def select_epoch_count(
    objective: Objective, state: Floats, settings: Settings, report: Report
) -> int | None:
    """Return the number of epochs to run on all rows, counting the online pass.

    The trial overwrites `state`. If the rows are many and it does not overfit, return None: descent
    should continue from there to the optimum.
    """
    rows, weights = objective.rows, objective.rows.data.read_weights().copy()
    candidates = np.flatnonzero(weights)
    n_held_out = min(int(_HELD_OUT_FRACTION * len(candidates)), _MAX_HELD_OUT_ROWS)
    if n_held_out < 2 or settings.max_iter == 1:
        return 1
    # The seed is constant, so that the result does not depend on `random_state`.
    indices = np.sort(np.random.default_rng(0).choice(candidates, n_held_out, replace=False))
    held_out = RowMatrix(rows.data.take(indices), rows.n_jobs)
    y, fractions = held_out.data.y.read()[:, 0], weights[indices] / weights[indices].sum()
    weights[indices] = 0
    training = rows.data._replace(weights=as_table(weights, "sample_weight"))
    trial = replace(objective, rows=RowSampler(training, rows.seed, rows.n_jobs))
    learner, loss = Learner.from_pass(trial, model := state[0])
    report(1, loss)

    def compute_errors() -> Floats:
        return fractions * (held_out.matvec(model[None, :Y], model[ONES:])[:, 0] - y) ** 2

    first_errors = errors = compute_errors()
    min_error, best_epoch, n_epochs = first_errors.sum(), 1, 1
    error_floor = _MIN_ERROR_FRACTION * trial.mean_squares[Y]
    epochs = iter_tuned_epochs(trial, state, learner.compute_step_scales())
    for epoch, progress in zip(range(2, settings.max_iter + 1), epochs, strict=False):
        report(1, progress.losses[0])
        errors = compute_errors()
        if errors.sum() < (1 - _MIN_RELATIVE_GAIN) * min_error - error_floor:
            min_error, best_epoch, gains = errors.sum(), epoch, first_errors - errors
            if gains.mean() > _MIN_Z_SCORE * gains.std(ddof=1) / np.sqrt(n_held_out):
                n_epochs = epoch
        if epoch >= best_epoch + _N_ITER_NO_CHANGE:
            break
    # A plateau can hide a further gain from nearly dependent columns, which the optimum includes.
    has_enough_rows = len(candidates) >= MIN_ROWS_PER_FEATURE * np.count_nonzero(trial.scale)
    if has_enough_rows and errors.sum() <= _MAX_PLATEAU_RATIO * min_error + error_floor:
        return None
    return n_epochs
