"""Select and run a method of descent, on a dataset in memory or on one batch of a stream.

    minimise  (Σ w (xᵀβ + b − y)² + α‖β‖²) / Σw,  summed over all rows so far

A numeric rate takes the steps `m ← m − rate · ∇L` of `fixed_rate.py`. Otherwise a dataset uses
conjugate gradients (`tuned.py`), perhaps cut short by `early_stopping.py`, and a stream uses
`online.py` or solves `(XᵀWX + αI) β = XᵀWy`.
"""

import contextlib
import math
import operator
from collections.abc import Callable
from functools import cache, partial
from statistics import fmean
from typing import Any

import numpy as np

from fastlin.inputs import Dataset, Table
from fastlin.inputs.levels import Encoding
from fastlin.kernels.descent.sparse_minibatch import ModelBackup
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.matrix import GramMatrix
from fastlin.matrix.rows import drop_empty_columns
from fastlin.moments import compute_sums
from fastlin.moments.sums import require_squares_in_range
from fastlin.parallel import threads
from fastlin.parallel.blas import serial_blas
from fastlin.solvers.descent import early_stopping, problem, runs
from fastlin.solvers.descent.buffer import count_elements, is_buffered
from fastlin.solvers.descent.checkpoint import MAX_DIRECT_FEATURES, Checkpoint
from fastlin.solvers.descent.fixed_rate import FixedRateDescent
from fastlin.solvers.descent.levels import LevelIndex
from fastlin.solvers.descent.online import MIN_ROWS_PER_FEATURE, Learner
from fastlin.solvers.descent.problem import ONES, Objective, RowSampler, Settings, Y
from fastlin.solvers.descent.runs import DivergenceError, History, Report
from fastlin.solvers.descent.tuned import iter_tuned_epochs
from fastlin.solvers.dispatch import MAX_SPARSE_GRAM_SIZE

_MAX_MOMENT_FEATURES = 4096
_ELEMENTS_PER_PAIR = 100  # Moments of a pair of features cost as much as reading this many values.
_MAX_SERIAL_ROWS = 2000  # Up to this, two threads would mostly wait for the GIL.
_MAX_COLUMN_NNZ = 10  # Above this, too few sparse columns are empty to justify a search.
_ELEMENTS_PER_MERGED_LEVEL = 256  # Merging a level takes as long as steps on this many values.
_MAX_OVERFIT_ROWS_PER_FEATURE = 2  # With fewer, the optimum's excess error exceeds the noise.
_MAX_WEAK_PENALTY = 0.01  # Relative to a feature's squares. A smaller alpha barely shrinks it.
# Fewer epochs than these do not reach the directions that amplify noise. Rare features come first.
_MIN_OVERFIT_EPOCHS, _MIN_SPARSE_OVERFIT_EPOCHS = 50, 5


def drop_unused_features(data: Dataset) -> tuple[Dataset, tuple[Ints, int] | None]:
    """Drop empty sparse columns, whose coefficients stay zero. Also return how to restore them."""
    matrix, width = data.X.sparse, data.X.n_columns
    if matrix is None or width <= MAX_SPARSE_GRAM_SIZE or matrix.nnz > _MAX_COLUMN_NNZ * width:
        return data, None
    if not np.isfinite(matrix.data).all():  # The error must give the original column index.
        return data, None
    # The method and the row order depend on the width, but only up to `MAX_SPARSE_GRAM_SIZE`.
    matrix, indices = drop_empty_columns(matrix, n_required=MAX_SPARSE_GRAM_SIZE + 1)
    return data._replace(X=Table.from_sparse("X", matrix)), (indices, width)


def fit_dataset(
    checkpoint: Checkpoint, data: Dataset, settings: Settings, report: Report
) -> History:
    """Run all epochs for each target in turn, update `checkpoint`, and average the losses."""
    max_features = _MAX_MOMENT_FEATURES
    if data.X.is_sparse:
        n_pairs = settings.estimated_epochs * count_elements(data) // _ELEMENTS_PER_PAIR
        max_features = min(max(math.isqrt(n_pairs), MAX_DIRECT_FEATURES), MAX_SPARSE_GRAM_SIZE)
    # Moments cost about as much as an epoch for every 20 features.
    max_features = min(data.X.n_rows, max_features, 64 + 20 * settings.estimated_epochs)
    has_moments = checkpoint.n_features <= max_features
    get_all_sums = cache(partial(compute_sums, data, settings.n_jobs))
    samplers = RowSampler.split_by_target(data, settings)
    checkpoint.n_rows, checkpoint.n_samples = data.X.n_rows, data.count_samples()
    checkpoint.total_weight = weight = samplers[0].total_weight
    keeps_sums = has_moments and not settings.rate and is_solved_from_moments(data)
    checkpoint.sums = get_all_sums() if keeps_sums else None
    checkpoint.is_always_exact = keeps_sums
    checkpoint.states[:, :, ONES] *= settings.fit_intercept
    histories, initial_losses = [], []
    for target, (rows, state) in enumerate(zip(samplers, checkpoint.states, strict=True)):
        get_sums = partial(lambda k: get_all_sums().with_target(k), target) if has_moments else None
        objective = Objective(rows, get_sums, settings.alpha / weight, settings.fit_intercept)
        with serial_blas, np.errstate(over="ignore", invalid="ignore"):
            initial_losses.append(initial_loss := objective.compute_initial_loss(state[0]))
            if settings.rate:
                history = runs.run_fixed_rate(objective, state, initial_loss, settings, report)
                checkpoint.baseline_loss = max(checkpoint.baseline_loss, history.losses[0])
            else:
                history = _fit_tuned(checkpoint, objective, state, settings, report)
        histories.append(history)
    history = History.from_targets(histories)
    checkpoint.n_epochs, checkpoint.initial_loss = len(history.losses), fmean(initial_losses)
    return history


def _fit_tuned(
    checkpoint: Checkpoint, objective: Objective, state: Floats, settings: Settings, report: Report
) -> History:
    """Descend. Also store a `Learner`, if `partial_fit` may need one."""
    n_epochs = learner = first_loss = None
    stops_early = early_stopping.should_stop_early(objective.rows.data, settings)
    # With moments and an epoch for each feature, conjugate gradients need no warm start.
    will_converge = objective.has_moments and settings.max_iter > checkpoint.n_features
    if stops_early or (settings.batch_size and not will_converge and not state[0, :Y].any()):
        trial_state = state.copy()
        # These run in parallel. If the data is invalid, the learner is discarded.
        tasks: list[Callable[[], Any]] = [
            partial(Learner.from_pass, objective, state[0], settings.alpha),
            partial(_prepare_objective, objective, settings.max_iter > 1),
        ]
        if stops_early:
            problem.require_finite_squares(objective.rows.data)
            trial = objective, trial_state, settings, report
            tasks.insert(0, partial(early_stopping.select_epoch_count, *trial))
        n_jobs = settings.n_jobs if objective.rows.n_rows > _MAX_SERIAL_ROWS else 1
        *counts, (learner, first_loss), _ = threads.run_tasks(
            operator.call, tasks, n_jobs, uses_blas=stops_early
        )
        if stops_early and not (n_epochs := counts[0]):
            state[:], learner, first_loss = trial_state, None, None
    if n_epochs and learner and first_loss is not None:
        epochs = iter_tuned_epochs(objective, state, learner.compute_step_scales())
        losses = runs.run_epoch_count(epochs, first_loss, n_epochs, report)
        history = History(losses, converged=n_epochs < settings.max_iter)
    else:
        history = runs.run_tuned(objective, state, first_loss, settings, report)
    if checkpoint.sums and not objective.rows.is_sparse:
        return history
    if not n_epochs and _may_overfit(objective, checkpoint.n_samples, len(history.losses)):
        zeros = np.zeros_like(state[0])
        learner = learner or Learner.from_pass(objective, zeros, settings.alpha)[0]
        learner.set_fastest_model(state[0])
    elif not learner or len(history.losses) > 1:
        n_rows, fit_intercept = checkpoint.n_samples, settings.fit_intercept
        learner = learner or Learner.from_matrix(objective.matrix, n_rows, fit_intercept)
        learner.set_model(state[0], checkpoint.total_weight)
    checkpoint.learners.append(learner)
    return history


def _may_overfit(objective: Objective, n_samples: int, n_epochs: int) -> bool:
    """Return whether a fit may have interpolated the noise, so that a stream must not trust it."""
    min_epochs = _MIN_SPARSE_OVERFIT_EPOCHS if objective.rows.is_sparse else _MIN_OVERFIT_EPOCHS
    if n_epochs < min_epochs:
        return False
    is_unpenalised = _MAX_WEAK_PENALTY * objective.mean_squares[:Y] > objective.decay
    return n_samples < _MAX_OVERFIT_ROWS_PER_FEATURE * int(np.count_nonzero(is_unpenalised))


def _prepare_objective(objective: Objective, needs_scale: bool) -> None:
    """Validate the data, and compute the statistics that conjugate gradients will need."""
    problem.require_finite_squares(objective.rows.data)
    if needs_scale and not objective.has_moments:  # Moments need BLAS, and all the threads.
        with np.errstate(over="ignore", invalid="ignore"):
            _ = objective.scale


def is_solved_from_moments(data: Dataset) -> bool:
    """Return whether a stream of such rows is solved directly."""
    return data.X.n_columns <= MAX_DIRECT_FEATURES


def fit_batch(
    checkpoint: Checkpoint, data: Dataset, settings: Settings, n_passes: int = 1
) -> float | None:
    """Run one pass over a batch, and return its loss, or None if a direct solve is deferred.

    `n_passes` counts the passes over the stream: after the first, no row is new. An error leaves
    the checkpoint's models unchanged.
    """
    samplers = RowSampler.split_by_target(data, settings)
    is_new = n_passes == 1
    n_rows = checkpoint.n_rows + is_new * data.X.n_rows
    weight = checkpoint.total_weight + is_new * samplers[0].total_weight
    decay = settings.alpha / weight
    objectives = [Objective(rows, None, decay, settings.fit_intercept) for rows in samplers]
    loss = None
    with np.errstate(over="ignore", invalid="ignore"):
        if not checkpoint.n_epochs:
            losses = map(Objective.compute_initial_loss, objectives, checkpoint.states[:, 0])
            checkpoint.initial_loss = fmean(losses)
        if settings.rate:
            descents = [FixedRateDescent(item, settings, weight / n_rows) for item in objectives]
            loss = _run_fixed_rate_epoch(checkpoint, descents)
        else:
            _prepare_tuned(checkpoint, data, settings, is_new)
            if checkpoint.learners:
                loss = fmean(
                    learner.run_epoch(rows, settings.alpha, checkpoint.n_epochs, n_passes)
                    for learner, rows in zip(checkpoint.learners, samplers, strict=True)
                )
            if not is_buffered(data.X) and checkpoint.is_exact:
                loss = None
    checkpoint.n_epochs += 1
    checkpoint.n_rows, checkpoint.total_weight = n_rows, weight
    checkpoint.n_samples += is_new * data.count_samples()
    return loss


def fit_indexed_batch(
    checkpoint: Checkpoint, encoding: Encoding, data: Dataset, settings: Settings, n_passes: int
) -> tuple[Checkpoint, float | None] | None:
    """Like `fit_batch`, for rows with their own levels, in time independent of the model's levels.

    Return None if the levels must be merged instead, or if that takes no longer than the batch.
    """
    X, index = data.X, checkpoint.level_index
    batch_cost = 2 * X.n_columns + X.n_rows * X.n_stored_columns / _ELEMENTS_PER_MERGED_LEVEL
    if not X.encoding or checkpoint.n_features <= max(MAX_DIRECT_FEATURES, batch_cost):
        return None
    index = index or LevelIndex(encoding)
    if (features := index.find_features(X.encoding)) is None:
        return None
    if not np.isfinite((matrix := problem.convert_to_csr(X)).data).all():
        data.require_valid()  # The error must name the user's column.
    if features.max() >= checkpoint.n_features:
        checkpoint = checkpoint.add_features(np.arange(index.n_features), 2 * features.max())
    arrays = matrix.data, features[matrix.indices], matrix.indptr
    matrix = type(matrix)(arrays, (X.n_rows, checkpoint.n_features)).sorted_indices()
    loss = fit_batch(
        checkpoint, data._replace(X=Table.from_sparse("X", matrix)), settings, n_passes
    )
    index.add_levels(X.encoding, features)
    checkpoint.level_index = index
    return checkpoint, loss


def _prepare_tuned(checkpoint: Checkpoint, data: Dataset, settings: Settings, is_new: bool) -> None:
    """Validate the batch, and prepare `checkpoint` for a direct solve or an online pass."""
    has_all_rows = is_new and (checkpoint.sums or not checkpoint.n_epochs)
    keeps_sums = has_all_rows and is_solved_from_moments(data)
    # Passes take over from a direct solve if new levels make X too wide for moments. They also give
    # the loss of a buffered batch, for which a solve would cost far more.
    needs_learners = not keeps_sums or is_buffered(data.X)
    if needs_learners:
        problem.require_finite_squares(data)
    can_defer = keeps_sums and checkpoint.sums and is_buffered(data.X)
    is_deferred = can_defer and checkpoint.buffer.has_capacity_for(data)
    sums, is_always_exact = None, checkpoint.is_always_exact or settings.alpha > 0
    if keeps_sums and not is_deferred:
        sums, previous = compute_sums(data, settings.n_jobs), checkpoint.get_sums(settings.n_jobs)
        sums = previous.merge(sums) if previous else sums
        require_squares_in_range(sums.user_means, sums.deviations)
        # Columns that are empty so far may be used later, so this counts them too.
        has_enough_rows = sums.n_samples >= MIN_ROWS_PER_FEATURE * sums.n_features
        is_always_exact |= has_enough_rows and not needs_learners
    if is_always_exact and not needs_learners:
        checkpoint.learners = []
    elif not checkpoint.learners or checkpoint.learners[0].fit_intercept != settings.fit_intercept:
        targets = range(len(checkpoint.states))
        checkpoint.learners = [_make_learner(checkpoint, k, settings) for k in targets]
    if is_deferred:
        checkpoint.buffer.append_batch(data)
    else:
        checkpoint.set_sums(sums)
    checkpoint.is_always_exact, checkpoint.deferred_settings = is_always_exact, settings


def _make_learner(checkpoint: Checkpoint, target: int, settings: Settings) -> Learner:
    if sums := checkpoint.get_sums(settings.n_jobs):
        matrix = GramMatrix(sums.with_target(target))
        learner = Learner.from_matrix(matrix, sums.n_samples, settings.fit_intercept)
    else:
        learner = Learner.from_shape(checkpoint.n_features, settings.fit_intercept)
    if checkpoint.n_epochs or checkpoint.states[target, 0, :Y].any():
        learner.set_model(checkpoint.get_models()[target], checkpoint.total_weight)
    return learner


def _run_fixed_rate_epoch(checkpoint: Checkpoint, descents: list[FixedRateDescent]) -> float:
    baseline_loss, losses = checkpoint.baseline_loss, []
    with contextlib.ExitStack() as rollback:
        for restore in _back_up_models(checkpoint, descents[0]):
            rollback.callback(restore)
        for descent, state in zip(descents, checkpoint.states, strict=True):
            state[:, ONES] *= descent.settings.fit_intercept
            descent.batches.run_epoch(state, checkpoint.n_epochs)
            losses.append(descent.objective.compute_loss(state[0]))
            baseline_loss = max(baseline_loss, descent.objective.rows.mean_square_of_y)
            # One batch may be an outlier, so the threshold is squared.
            if not losses[-1] <= baseline_loss * runs.MAX_LOSS_RATIO**2 < np.inf:
                initial_loss, epoch = checkpoint.initial_loss, checkpoint.n_epochs + 1
                raise DivergenceError.from_descent(descent, initial_loss, losses[-1:], epoch)
        rollback.pop_all()
    checkpoint.baseline_loss, checkpoint.learners = baseline_loss, []
    checkpoint.set_sums(None)
    return fmean(losses)


def _back_up_models(checkpoint: Checkpoint, descent: FixedRateDescent) -> list[Callable[[], None]]:
    """Return functions that undo the steps. Only the values that the steps can change are saved."""
    models, matrix = checkpoint.get_models(), descent.objective.rows.data.X.sparse
    updates_all = descent.settings.alpha or descent.settings.momentum
    if matrix is not None and not updates_all and matrix.nnz < matrix.shape[1]:
        return [ModelBackup(matrix, model).restore_model for model in models]
    return [partial(np.copyto, checkpoint.states, checkpoint.states.copy())]
