"""Descent with a fixed learning rate on the unscaled columns.

To minimise `L = Σ w (zᵀm)² / Σw + decay · ‖β‖²`, each batch B of rows `z = [x y 1]` takes the step

    v ← momentum · v − 2 · rate · (Σ_B (w / w̄) z zᵀm / |B| + decay · [β 0 0]),    m ← m + v

The step is linear in `[m v]`, so an epoch in a fixed row order is one matrix, the *epoch map*.
"""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from fastlin.inputs import Table
from fastlin.kernels.descent.minibatch import Batching, DenseEpoch, StepMap, StepParameters
from fastlin.kernels.descent.sparse_minibatch import SparseEpoch
from fastlin.kernels.matrix.gradient import sweep_columns
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.parallel import threads
from fastlin.solvers.descent.problem import ONES, Objective, Progress, RowSampler, Settings, Y

_MAX_CALL_ELEMENTS = 1 << 19
_MAX_MAP_WIDTH = 128  # Up to this, a full-batch step is fastest as one matrix product.
_MAX_GROUPED_EPOCHS = 128
_MAX_GROUPED_ELEMENTS = 1 << 17
_POWER_ITERATIONS = 20
_MIN_LOSS_FRACTION = 1e-4  # A loss that cancels to this fraction of its terms has about 11 digits.


class Batches:
    """Rows split into batches, with each row's weight divided by `mean_weight`."""

    def __init__(
        self, rows: RowSampler, size: int, params: StepParameters, mean_weight: float
    ) -> None:
        X, y, weights = rows.data
        self.rows, self.size, self.params = rows, min(size, rows.n_rows), params
        self._table, self._weight_scale = X.concatenate_columns(y, weights), 1 / mean_weight
        weight_scale = self._weight_scale if weights else 0.0
        self._batching = Batching(rows.n_rows, self.size, rows.n_features + 1, weight_scale)
        n_windows = max(1, _MAX_CALL_ELEMENTS // self._batching.width // rows.window_rows)
        self._runs_per_call = n_windows * rows.window_rows // rows.run_rows
        if not weights:  # Earlier rows of a stream may have had weights.
            rate, decay = params.rate / mean_weight, params.decay * mean_weight
            self.params, self._weight_scale = params._replace(rate=rate, decay=decay), 1.0

    def run_epoch(self, state: Floats, epoch: int) -> None:
        """Take `[model velocity]` through an epoch, in place."""
        rows = self.rows
        if rows.is_sparse:
            sparse_epoch = SparseEpoch(self.params, self.size, self._batching.n_batches, state)
            for block in rows.iter_sparse_blocks(epoch, self.size):
                sparse_epoch.take_steps(block, self._weight_scale)
            sparse_epoch.flush_updates()
            return
        order, steps = rows.make_order(epoch), self._dense_epoch
        steps.state[:] = state
        for first in range(0, len(order.starts), self._runs_per_call):
            table, starts = self._fetch_runs(order.starts[first : first + self._runs_per_call])
            ((segments, _, n_rows),) = table.iter_spans(range(table.n_rows))
            steps.take_steps(segments, n_rows, starts, order, first * rows.run_rows)
        state[:] = steps.state

    def is_map_faster(self, n_epochs: int) -> bool:
        """Return whether `build_epoch_map` would take less time than running the epochs."""
        is_ordered_dense = self.rows.seed is None and not self.rows.is_sparse
        stepping_ns = n_epochs * (self._batching.width / 2 + 10 / self.size)
        return is_ordered_dense and self._estimate_map_ns() < stepping_ns

    def build_epoch_map(self) -> tuple[Floats, Floats]:
        """Return the matrix that takes `[model velocity]` through an epoch in row order.

        Unlike the steps themselves, maps for different rows can be built in parallel. The mean
        products of the columns of `[X y 1]` come with it at no cost.
        """

        def compose_steps(batches: range) -> tuple[Floats, Floats]:
            steps = StepMap(self._batching, self.params)
            rows = range(self.rows.n_rows)[batches.start * self.size : batches.stop * self.size]
            for segments, start, stop in self._table.iter_spans(rows, multiple=self.size):
                steps.add_batches(segments, start, stop)
            return steps.to_matrices()

        batch_ns = self.size * self._estimate_map_ns()
        chunks = threads.split_rows(self._batching.n_batches, batch_ns, multiple=1)
        map_bytes = 8 * (2 * (self.rows.n_features + 2)) ** 2
        maps = threads.run_task_batches(compose_steps, chunks, self.rows.n_jobs, map_bytes)
        matrix, gram = functools.reduce(lambda old, new: (new[0] @ old[0], old[1] + new[1]), maps)
        return matrix, gram / self.rows.n_rows

    def compute_max_squared_norm(self) -> float:
        """Return the largest weighted squared norm of a row, which bounds any batch's curvature."""
        maximum = 0.0
        for matrix, order, _, weights in self.rows.iter_sparse_blocks(0):
            squares = matrix[order].astype(float).power(2).sum(axis=1) + self.params.fit_intercept
            maximum = max(maximum, np.nanmax(np.ravel(squares) * weights))
        return maximum * self.rows.n_rows / self.rows.total_weight

    @functools.cached_property
    def _dense_epoch(self) -> DenseEpoch:
        return DenseEpoch(self._batching, self.params, self.rows.run_rows, self.rows.window_rows)

    def _estimate_map_ns(self) -> float:
        width = self._batching.width
        per_batch = width**2 * (0.5 + width * (2 if self.params.momentum else 1) / 50)
        return width / 3 + width**2 / 100 + per_batch / self.size

    def _fetch_runs(self, starts: Ints) -> tuple[Table, Ints]:
        """Return a table that kernels can read in place, and where the runs start in it."""
        if self._table.is_in_place:
            return self._table, starts
        rows = (starts[:, None] + np.arange(self.rows.run_rows)).ravel()
        block = self._table.take(rows[rows < self.rows.n_rows]).materialise()
        return block, np.arange(len(starts)) * self.rows.run_rows


class FixedRateDescent:
    """The steps for one target. Each row's weight is divided by `mean_weight`."""

    def __init__(self, objective: Objective, settings: Settings, mean_weight: float) -> None:
        assert settings.rate
        self.objective, self.settings, rows = objective, settings, objective.rows
        self.params = StepParameters(
            2 * settings.rate, objective.decay, settings.momentum, settings.fit_intercept
        )
        self.batches = Batches(rows, settings.batch_size or rows.n_rows, self.params, mean_weight)
        self.is_full_batch = self.batches.size == rows.n_rows

    def iter_epochs(self, state: Floats) -> Iterator[Progress]:
        """Yield epochs indefinitely, starting from `state`, which they may overwrite."""
        objective, X = self.objective, self.objective.rows.data.X
        if not self.is_full_batch:
            if objective.has_moments and self.batches.is_map_faster(self.settings.estimated_epochs):
                return self._iter_by_map(state, *self.batches.build_epoch_map())
            return self._iter_by_batches(state)
        if objective.has_moments and (q := state.shape[1]) <= _MAX_MAP_WIDTH:
            identity = np.eye(2 * q).reshape(2 * q, 2, q)
            self._take_step(identity, objective.evaluate_model(identity[:, 0])[1])
            return self._iter_by_map(state, identity.reshape(2 * q, -1).T, None)
        if not objective.has_moments and X.is_in_place and not X.is_row_major:
            return self._iter_by_columns(state)
        return self._iter_by_gradients(state)

    def estimate_max_rate(self, momentum: float) -> float:
        """Return the rate above which even the full batch diverges, or slightly more."""
        free, curvature = self.objective.is_free, 0.0
        vector = free * np.random.default_rng(0).uniform(-1, 2, len(free))
        for _ in range(_POWER_ITERATIONS):
            vector = free * self.objective.evaluate_model(vector / np.linalg.norm(vector))[1]
            if not (curvature := float(np.linalg.norm(vector))):
                return np.inf
        return (1 + momentum) / curvature

    def compute_stable_rate(self) -> float:
        """Return a rate that is safe for every batch."""
        if self.is_full_batch:
            return self.estimate_max_rate(0) / 2
        max_curvature = self.batches.compute_max_squared_norm() + self.params.decay
        return (1 - self.params.momentum) / 2 / max_curvature

    def _take_step(self, states: Floats, gradients: Floats) -> None:
        states[..., 1, :] *= self.params.momentum
        states[..., 1, :] -= self.params.rate * self.objective.is_free * gradients
        states[..., 0, :] += states[..., 1, :]

    def _iter_by_gradients(self, state: Floats) -> Iterator[Progress]:
        objective, compute_norm = self.objective, self.objective.compute_squared_norm
        gradient = objective.evaluate_model(state[0])[1]
        while True:
            self._take_step(state, gradient)
            loss, gradient = objective.evaluate_model(state[0])
            yield Progress([state], [float(loss)], lambda _, g=gradient: compute_norm(g))  # type: ignore[misc]

    def _iter_by_batches(self, state: Floats) -> Iterator[Progress]:
        objective, rows, epochs = self.objective, self.objective.rows, itertools.count()
        # Evaluating the loss costs more than a small epoch, so evaluate several epochs at once.
        max_epochs = _MAX_GROUPED_ELEMENTS // (rows.n_rows * rows.n_features)
        n_epochs = min(self.settings.max_iter, _MAX_GROUPED_EPOCHS, max_epochs)
        while n_epochs < 2 or not objective.has_moments:
            self.batches.run_epoch(state, next(epochs))
            loss = objective.compute_loss(state[0])
            yield Progress([state], [loss], lambda _: self._measure_gradient(state))
        states = np.empty((n_epochs, *state.shape))
        while True:
            for saved in states:
                self.batches.run_epoch(state, next(epochs))
                saved[:] = state
            losses = objective.evaluate_model(states[:, 0])[0].tolist()
            yield Progress(states, losses, lambda k: self._measure_gradient(states[k]))

    def _iter_by_map(
        self, state: Floats, matrix: Floats, gram: Floats | None
    ) -> Iterator[Progress]:
        current, multiply = state.ravel(), np.ascontiguousarray(matrix).dot
        n = min(_MAX_GROUPED_EPOCHS, self.settings.max_iter)
        states = np.empty((n, *state.shape))
        while True:
            states.reshape(n, -1)[:] = [current := multiply(current) for _ in range(n)]
            losses = self._compute_losses(states[:, 0], gram).tolist()
            yield Progress(states, losses, lambda k: self._measure_gradient(states[k]))

    def _compute_losses(self, models: Floats, gram: Floats | None) -> Floats:
        """Return the losses, from `gram` if it is given, unless too many digits cancel."""
        if gram is not None:
            errors, coef = np.vecdot(models @ gram, models), models[:, :Y]
            if (errors > _MIN_LOSS_FRACTION * (models**2 @ gram.diagonal())).all():
                return errors + self.params.decay * np.vecdot(coef, coef)
        return self.objective.evaluate_model(models)[0]

    def _iter_by_columns(self, state: Floats) -> Iterator[Progress]:
        """Keep the residuals up to date, so that a step reads each column only once."""
        objective, rows = self.objective, self.objective.rows
        rate, decay, momentum, _ = self.params
        X, y, _ = rows.data
        ((segments, _, _),) = X.iter_spans(range(X.n_rows))
        chunks = threads.split_rows(X.n_columns, X.n_rows / 3, X.n_rows, multiple=1)
        fractions, gradient = rows.data.read_weights() / rows.total_weight, np.zeros(state.shape[1])

        def sweep_all(row_values: Floats, factor: float, steps: Floats) -> Floats:
            factors = np.full(X.n_columns, factor)

            def sweep_chunk(columns: range) -> Floats:
                return sweep_columns(segments, columns, row_values, factors, steps, gradient)

            changes = threads.run_task_batches(
                sweep_chunk, chunks, rows.n_jobs, fractions.nbytes, uses_blas=False
            )
            return functools.reduce(np.add, changes, steps[ONES])

        @functools.lru_cache(1)
        def compute_step(epoch: int) -> tuple[Floats, Floats]:
            weighted_residuals = fractions * residuals
            velocity = momentum * state[1]
            velocity[:Y] -= rate * decay * state[0, :Y]
            gradient[ONES] = weighted_residuals.sum()
            velocity[ONES] -= rate * gradient[ONES] * objective.fit_intercept
            change = sweep_all(weighted_residuals, -rate, velocity)
            gradient[:Y] += decay * state[0, :Y]
            return velocity, change

        def compute_squared_norm(epoch: int, _: int) -> float:
            compute_step(epoch + 1)  # It computes the gradient at the current model.
            return objective.compute_squared_norm(gradient)

        residuals = state[0, ONES] - y.read()[:, 0]
        if state[0, :Y].any():
            residuals = sweep_all(fractions, 0.0, state[0].copy()) - y.read()[:, 0]
        for epoch in itertools.count():
            state[1], change = compute_step(epoch)
            state[0] += state[1]
            residuals += change
            loss = float((fractions * residuals**2).sum()) + objective.compute_penalty(state[0])
            yield Progress([state], [loss], functools.partial(compute_squared_norm, epoch))

    def _measure_gradient(self, state: Floats) -> float:
        return self.objective.compute_squared_norm(self.objective.evaluate_model(state[0])[1])
