"""Mini-batch descent on the squared error.

A row is `[x y 1]` and a model is `[coef -1 intercept]`, so their product is the residual.
Both are zero-padded to a multiple of `LANES`. Each batch `Z` of `m` rows takes the step

    velocity = momentum * velocity - rates * (Zᵀ(Z @ model) / m + decay * model)
    model += velocity
"""

import math
from typing import NamedTuple

import numpy as np

from fastlin.kernels.moments.products import list_tiles
from fastlin.kernels.moments.tiles import TILE_ELEMENTS, TILE_SIZE, add_fast_tile
from fastlin.kernels.runtime import jit, packing, simd
from fastlin.kernels.runtime.jit import Floats, Ints, helper, kernel
from fastlin.kernels.runtime.simd import LANES, broadcast, load, muladd, store

RATES, DECAY = range(2)
"""The rows of `StepParameters.to_vectors`."""
MODEL, VELOCITY, GRADIENT = range(3)
"""The rows of `state`."""

STEP_ROWS = 8
"""`_compose_steps` works on this many rows of its arrays at a time, to hide the FMA's latency."""
_PREFETCH_RUNS = 4


class StepParameters(NamedTuple):
    """The constants in the module docstring's equation."""

    rate: float
    decay: float
    momentum: float
    fit_intercept: bool

    def to_vectors(self, n_features: int, width: int) -> Floats:
        """Return the rate and the decay for each entry of a model, padded to `width`."""
        rows = np.zeros((2, width))
        rows[RATES, :n_features], rows[DECAY, :n_features] = self.rate, self.decay
        rows[RATES, n_features + 1] = self.rate * self.fit_intercept
        return rows


class Batching(NamedTuple):
    """The shape of an epoch's rows, the size of its batches, and the scale of its weights."""

    n_rows: int
    size: int
    ones_index: int
    """The index of the constant 1 in a row."""
    weight_scale: float
    """The factor for each weight, or zero if the rows are unweighted."""

    @property
    def width(self) -> int:
        """The length of a row, padded to a multiple of `LANES`."""
        return (self.ones_index // LANES + 1) * LANES

    @property
    def n_batches(self) -> int:
        """The number of steps in an epoch."""
        return math.ceil(self.n_rows / self.size)


class RowOrder(NamedTuple):
    """The order of an epoch's rows.

    Rows are read in runs of `run_rows` consecutive rows, which begin at `starts`. Several runs are
    shuffled together in a buffer, the *window*: its i-th row goes to position `slots[i]`. A last
    window that is not full uses `last_slots`.
    """

    run_rows: int
    starts: Ints
    slots: Ints
    last_slots: Ints


class DenseEpoch:
    """The workspace for an epoch over dense rows, with the given run and window lengths."""

    def __init__(
        self, batching: Batching, params: StepParameters, run_rows: int, window_rows: int
    ) -> None:
        width = batching.width
        self._batching, self._momentum = batching, params.momentum
        self._params = params.to_vectors(batching.ones_index - 1, width)
        self._workspace = packing.make_workspace(width, run_rows)
        self._window_workspace = packing.make_workspace(min(window_rows, batching.n_rows), width)
        self._state = packing.make_aligned_zeros(3, width)
        self.state = self._state[: VELOCITY + 1, : batching.ones_index + 1]
        """`[model velocity]`, to be set before an epoch and read after it."""

    def take_steps(
        self, segments: Ints, n_rows: int, starts: Ints, order: RowOrder, n_done: int
    ) -> None:
        """Step through the runs at `starts`, which fill complete windows or end the epoch."""
        _descend_runs(
            segments,
            n_rows,
            starts,
            order.slots,
            order.last_slots,
            self._params,
            self._batching.ones_index,
            self._batching.weight_scale,
            self._momentum,
            self._batching.size,
            n_done,
            self._batching.n_rows,
            self._workspace,
            self._window_workspace,
            self._state,
        )


class StepMap:
    """The effect of consecutive batches' steps, as one linear map of `[model velocity]`."""

    def __init__(self, batching: Batching, params: StepParameters) -> None:
        q, padded = batching.ones_index + 1, batching.width + STEP_ROWS
        self._batching, self._momentum = batching, params.momentum
        self._params = params.to_vectors(q - 2, padded)
        self._tiles = list_tiles(q, batching.ones_index)
        # Without momentum, the input velocity has no effect.
        self._n_inputs = n_inputs = 2 * q if params.momentum else q
        self._maps = packing.make_aligned_zeros(2, padded, math.ceil(n_inputs / LANES) * LANES)
        self._maps[:, :q, :n_inputs] = np.eye(2 * q, n_inputs).reshape(2, q, -1)
        self._workspace = packing.make_workspace(padded)
        self._streams = np.tile(
            [self._workspace.ctypes.data, 0], (TILE_SIZE, 1)
        )  # Nothing to prefetch.
        self._tile_sums = np.zeros((2, len(self._tiles), TILE_ELEMENTS))
        self._gram, self._gram_sum = np.zeros((2, padded, padded))

    def add_batches(self, segments: Ints, start: int, stop: int) -> None:
        """Compose the map with the steps of the batches in rows `start:stop`."""
        _compose_steps(
            segments,
            start,
            stop,
            self._params,
            self._batching.ones_index,
            self._batching.weight_scale,
            self._momentum,
            self._batching.size,
            self._tiles,
            self._workspace,
            self._streams,
            self._tile_sums,
            self._gram,
            self._gram_sum,
            self._maps[MODEL],
            self._maps[VELOCITY],
        )

    def to_matrices(self) -> tuple[Floats, Floats]:
        """Return the map as a square matrix, and the Gram matrix of the weighted rows."""
        q = self._batching.ones_index + 1
        matrix = np.zeros((2 * q, 2 * q))
        matrix[:, : self._n_inputs] = self._maps[:, :q, : self._n_inputs].reshape(2 * q, -1)
        return matrix, self._gram_sum[:q, :q]


@kernel
def shuffle_indices(values: jit.OutInts1, seed: int) -> None:
    """Shuffle in place, by SplitMix64. Seeding NumPy alone takes longer than a small epoch."""
    state = np.uint64(seed)
    for i in range(len(values) - 1, 0, -1):
        state += np.uint64(0x9E3779B97F4A7C15)
        bits = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        j = int(np.int64(bits >> np.uint64(12)) * 2.0**-52 * (i + 1))
        values[i], values[j] = values[j], values[i]


@helper
def _apply_weights(block: Floats, n_values: int, n_rows: int, scale: float) -> None:
    """Multiply each row `[x y 1]` by √(weight · scale). A `scale` of 0 means no weights."""
    for i in range(0, n_rows, LANES):
        factor = simd.sqrt(load(block, (n_values, i)) * scale) if scale else broadcast(1.0)
        for j in range(n_values if scale else 0):
            store(block, (j, i), simd.where_positive(factor, load(block, (j, i)) * factor, 0.0))
        store(block, (n_values, i), factor)


@kernel
def _descend_runs(
    segments: jit.Ints2,
    n_rows: int,
    starts: jit.Ints1,
    slots: jit.Ints1,
    last_slots: jit.Ints1,
    params: jit.Floats2,
    ones_index: int,
    weight_scale: float,
    momentum: float,
    batch_size: int,
    n_done: int,
    n_epoch_rows: int,
    workspace: jit.Out2,
    window_workspace: jit.Out2,
    state: jit.Out2,
) -> None:
    """Take the steps for the runs of rows that begin at `starts`, in segments of `n_rows`.

    Runs are as long as the block in `workspace`. `n_done` of the epoch's rows precede this call,
    and a batch may span calls.
    """
    block, window = packing.align_block(workspace), packing.align_block(window_workspace)
    run_rows, width = block.shape[1] - packing.PADDING_ROWS, params.shape[1]
    pitch, runs_in_window = block.strides[0], len(slots) // run_rows
    for first_run in range(0, len(starts), runs_in_window):
        n_filled = min(len(slots), n_epoch_rows - n_done)
        positions = slots if n_filled == len(slots) else last_slots
        for run in range(first_run, min(first_run + runs_in_window, len(starts))):
            start, offset = starts[run], (run - first_run) * run_rows
            length = min(run_rows, n_rows - start)
            lookahead = starts[min(run + _PREFETCH_RUNS, len(starts) - 1)] - start
            packing.pack_rows(segments, start, length, n_rows, None, block, lookahead)
            _apply_weights(block, ones_index, length, weight_scale)
            for i in range(0, length, packing.STRIP_WIDTH):
                for j in range(0, width, LANES):
                    rows = packing.read_transposed(block.ctypes.data + j * pitch + 8 * i, pitch, 0)
                    for k in range(packing.STRIP_WIDTH):
                        if i + k < length:
                            store(window, (positions[offset + i + k], j), rows[k])
        _take_steps(window, n_filled, params, momentum, batch_size, n_done, n_epoch_rows, state)
        n_done += n_filled


@helper
def _take_steps(
    window: Floats,
    n_rows: int,
    params: Floats,
    momentum: float,
    batch_size: int,
    n_done: int,
    n_epoch_rows: int,
    state: Floats,
) -> None:
    width = params.shape[1]
    in_batch = n_done % batch_size
    for row in range(n_rows):
        products = load(window, (row, 0)) * load(state, (MODEL, 0))
        for j in range(LANES, width, LANES):
            products = muladd(load(window, (row, j)), load(state, (MODEL, j)), products)
        residual = simd.lane_sum(products)
        in_batch += 1
        if in_batch < batch_size and n_done + row + 1 < n_epoch_rows:
            for j in range(0, width, LANES):
                total = muladd(load(window, (row, j)), residual, load(state, (GRADIENT, j)))
                store(state, (GRADIENT, j), total)
            continue
        inverse_size, in_batch = 1 / in_batch, 0
        for j in range(0, width, LANES):
            # Use the residual as late as possible, since its latency delays the next row.
            model, rates = load(state, (MODEL, j)), load(params, (RATES, j))
            penalty = load(params, (DECAY, j)) * model
            gradient = muladd(load(state, (GRADIENT, j)), inverse_size, penalty)
            velocity = muladd(-rates, gradient, momentum * load(state, (VELOCITY, j)))
            velocity = muladd(-rates * inverse_size * load(window, (row, j)), residual, velocity)
            model += velocity
            store(state, (MODEL, j), model)
            store(state, (VELOCITY, j), velocity)
            store(state, (GRADIENT, j), broadcast(0.0))


@kernel
def _compose_steps(
    segments: jit.Ints2,
    start: int,
    stop: int,
    params: jit.Floats2,
    ones_index: int,
    weight_scale: float,
    momentum: float,
    batch_size: int,
    tiles: jit.Ints2,
    workspace: jit.Out2,
    streams: jit.OutInts2,
    tile_sums: jit.Out3,
    gram: jit.Out2,
    gram_sum: jit.Out2,
    models: jit.Out2,
    velocities: jit.Out2,
) -> None:
    """Step many models at once, one in each column, through the batches in rows `start:stop`.

    Steps are linear, so models that start as the identity end as the map of all the steps.
    `gram_sum` accumulates the batches' Gram matrices.
    """
    block = packing.align_block(workspace)
    for batch in range(start, stop, batch_size):
        end = min(batch + batch_size, stop)
        for first in range(batch, end, packing.BLOCK_ROWS):
            n_rows = min(packing.BLOCK_ROWS, end - first)
            packing.pack_rows(segments, first, n_rows, stop, None, block, packing.LOOKAHEAD_ROWS)
            _apply_weights(block, ones_index, n_rows, weight_scale)
            length = packing.round_up(n_rows)
            for i in range(n_rows, length):
                block[ones_index, i] = 0
            for t in range(len(tiles)):
                left, right = tiles[t, 0], tiles[t, 1]
                add_fast_tile(
                    tile_sums, t, block, left, right, length, streams, 0, gram[0], gram[0]
                )
        _move_to_gram(tiles, tile_sums, gram)
        for i in range(ones_index + 1):
            for j in range(0, ones_index + 1, LANES):
                store(gram_sum, (i, j), load(gram_sum, (i, j)) + load(gram, (i, j)))
        _step_models(gram, 1 / (end - batch), params, ones_index, momentum, models, velocities)


@helper
def _move_to_gram(tiles: Ints, tile_sums: Floats, gram: Floats) -> None:
    for t in range(len(tiles)):
        left, right = np.uintp(tiles[t, 0]), np.uintp(tiles[t, 1])
        # Backwards, so that on the diagonal the upper elements overwrite the empty lower ones.
        for i in range(TILE_SIZE - 1, -1, -1):
            for j in range(TILE_SIZE):
                row, column = left + np.uintp(i), right + np.uintp(j)
                gram[row, column] = gram[column, row] = tile_sums[0, t, i * TILE_SIZE + j]
        for k in range(0, tile_sums.shape[2], LANES):
            store(tile_sums, (0, t, k), broadcast(0.0))
            store(tile_sums, (1, t, k), broadcast(0.0))


@helper
def _step_models(
    gram: Floats,
    inverse_size: float,
    params: Floats,
    ones_index: int,
    momentum: float,
    models: Floats,
    velocities: Floats,
) -> None:
    for k in range(0, models.shape[1], LANES):
        for i in range(0, ones_index + 1, STEP_ROWS):
            a = b = c = d = e = f = g = h = broadcast(0.0)
            for j in range(ones_index + 1):
                model, row = load(models, (j, k)), gram[j, i:]
                a, b = muladd(row[0], model, a), muladd(row[1], model, b)
                c, d = muladd(row[2], model, c), muladd(row[3], model, d)
                e, f = muladd(row[4], model, e), muladd(row[5], model, f)
                g, h = muladd(row[6], model, g), muladd(row[7], model, h)
            for offset, total in enumerate((a, b, c, d, e, f, g, h)):
                j = i + offset
                gradient = muladd(total, inverse_size, params[DECAY, j] * load(models, (j, k)))
                velocity = momentum * load(velocities, (j, k)) - params[RATES, j] * gradient
                store(velocities, (j, k), velocity)
        for j in range(ones_index + 1):
            store(models, (j, k), load(models, (j, k)) + load(velocities, (j, k)))
