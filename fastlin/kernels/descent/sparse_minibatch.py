"""The steps of `minibatch.py` on sparse rows, in time proportional to their non-zeros.

The penalty and momentum update a coefficient even in a batch that lacks its feature, so those
updates are lazy. Without momentum, the penalty shrinks all coefficients by one common factor. With
momentum, a feature's missed steps are applied when it next appears: k missed steps are the k-th
power of one 2 × 2 matrix.
"""

from typing import Any, NamedTuple

import numpy as np

from fastlin.kernels.descent.minibatch import MODEL, VELOCITY, StepParameters
from fastlin.kernels.runtime import jit, sparse
from fastlin.kernels.runtime.jit import Floats, Ints, helper, kernel
from fastlin.kernels.runtime.simd import CACHE_LINE, prefetch
from fastlin.kernels.runtime.sparse import Csr, get_row_range, load_csr, read_entry

_RADIX = 256  # The power k is the product of two tabulated ones: `k % 256` and the rest.
_MIN_FACTOR = 1e-30  # Coefficients are stored divided by the factor, and must stay in range.
_PREFETCH_ROWS = 2  # Enough to hide the memory latency of a row's features.


class SparseRows(NamedTuple):
    """Some rows of a CSR matrix in the order of their steps, with a target and weight for each."""

    matrix: Any
    order: Ints
    y: Floats
    weights: Floats


class SparseEpoch:
    """One epoch of one model. `state` is `[model velocity]`, and is updated in place."""

    def __init__(
        self, params: StepParameters, batch_size: int, n_steps: int, state: Floats
    ) -> None:
        self._params, self._batch_size, self._state = params, batch_size, state
        self._n_done, self._factor = 0, 1.0
        self._last_steps = np.zeros(state.shape[1] - 2 if params.momentum else 0, np.int64)
        self._powers = np.empty((_RADIX + n_steps // _RADIX + 1, 4))
        if params.momentum:
            _tabulate_powers(params.momentum, params.rate * params.decay, self._powers)

    def take_steps(self, rows: SparseRows, weight_scale: float) -> None:
        """Take the steps for complete batches. Only the epoch's last batch may be short."""
        self._factor = _take_steps(
            sparse.describe_csr(rows.matrix),
            rows.order,
            rows.y,
            rows.weights,
            self._params.rate * weight_scale,
            self._params.rate * self._params.decay,
            self._params.momentum,
            self._params.fit_intercept,
            self._batch_size,
            self._n_done,
            self._factor,
            self._powers,
            np.empty(min(self._batch_size, len(rows.order))),
            self._last_steps,
            self._state,
        )
        self._n_done += -(-len(rows.order) // self._batch_size)

    def flush_updates(self) -> None:
        """Apply the pending lazy updates to every coefficient."""
        if self._params.momentum:
            _flush_updates(self._n_done, self._powers, self._last_steps, self._state)
        elif self._factor != 1:
            self._state[MODEL, :-2] *= self._factor


class ModelBackup:
    """A copy of the coefficients that a matrix's rows can change, with no penalty or momentum."""

    def __init__(self, matrix: Any, model: Floats) -> None:
        self._columns, self._model, self._intercept = matrix.indices[: matrix.nnz], model, model[-1]
        self._coef = np.empty(matrix.nnz)
        _gather_coefficients(sparse.describe_csr(matrix), model, self._coef)

    def restore_model(self) -> None:
        """Write the saved coefficients and intercept back to the model."""
        self._model[self._columns], self._model[-1] = self._coef, self._intercept


@kernel
def _gather_coefficients(csr: jit.Ints1, model: jit.Floats1, out: jit.Out1) -> None:
    matrix = load_csr(csr)
    for index in range(len(out)):
        out[index] = model[read_entry(matrix, index)[0]]


@helper
def prefetch_rows(matrix: Csr, order: Ints, i: int) -> None:
    """Prefetch the rows after `order[i]`. The processor cannot predict a shuffled order."""
    last = len(order) - 1
    prefetch(matrix[sparse.ROW_STARTS] + order[min(i + 16, last)] * matrix[sparse.START_SIZE])
    start, stop = get_row_range(matrix, order[min(i + 4 * _PREFETCH_ROWS, last)])
    for array, size in (
        (matrix[sparse.COLUMNS], matrix[sparse.COLUMN_SIZE]),
        (matrix[sparse.VALUES], matrix[sparse.VALUE_SIZE]),
    ):
        for address in range(array + start * size, array + stop * size + CACHE_LINE, CACHE_LINE):
            prefetch(address)


@kernel
def _take_steps(
    csr: jit.Ints1,
    order: jit.Ints1,
    y: jit.Floats1,
    weights: jit.Floats1,
    rate: float,
    shrinkage: float,
    momentum: float,
    fit_intercept: bool,
    batch_size: int,
    step: int,
    factor: float,
    powers: jit.Out2,
    gains: jit.Out1,
    last_steps: jit.OutInts1,
    state: jit.Out2,
) -> float:
    matrix, model, velocity = load_csr(csr), state[MODEL], state[VELOCITY]
    for first in range(0, len(order), batch_size):
        n_rows, total = min(batch_size, len(order) - first), 0.0
        for i in range(first, first + n_rows):
            prefetch_rows(matrix, order, i)
            start, stop = get_row_range(matrix, order[min(i + _PREFETCH_ROWS, len(order) - 1)])
            for index in range(start, stop):
                offset = 8 * np.intp(read_entry(matrix, index)[0])
                prefetch(model.ctypes.data + offset)
                if momentum:
                    prefetch(velocity.ctypes.data + offset)
                    prefetch(last_steps.ctypes.data + offset)
            start, stop = get_row_range(matrix, order[i])
            for index in range(start, stop if momentum else start):
                _apply_missed_steps(read_entry(matrix, index)[0], step, powers, last_steps, state)
            product = 0.0
            for index in range(start, stop):
                j, x = read_entry(matrix, index)
                product += x * model[j]
            residual = product * factor + model[-1] - y[i]
            gains[i - first] = -rate / n_rows * weights[i] * residual if weights[i] else 0.0
            total += gains[i - first]

        step += 1
        if not momentum:
            factor *= 1 - shrinkage
            if abs(factor) < _MIN_FACTOR:
                for k in range(len(model) - 2):
                    model[k] *= factor
                factor = 1.0
        for i in range(first, first + n_rows):
            gain = gains[i - first] / factor
            start, stop = get_row_range(matrix, order[i])
            for index in range(start, stop if momentum else start):
                j, x = read_entry(matrix, index)
                _apply_missed_steps(j, step, powers, last_steps, state)
                velocity[j] += gain * x
            for index in range(start, stop if gain else start):
                j, x = read_entry(matrix, index)
                model[j] += gain * x
        if momentum:
            velocity[-1] = total = momentum * velocity[-1] + total * fit_intercept
        model[-1] += total * fit_intercept
    return factor


@helper
def _apply_missed_steps(j: Any, step: int, powers: Floats, last_steps: Ints, state: Floats) -> None:
    high, low = divmod(np.uintp(step - last_steps[j]), np.uintp(_RADIX))
    partial = _matvec_2x2(powers[low], state[MODEL, j], state[VELOCITY, j])
    state[MODEL, j], state[VELOCITY, j] = _matvec_2x2(powers[np.uintp(_RADIX) + high], *partial)
    last_steps[j] = step


@kernel
def _flush_updates(step: int, powers: jit.Out2, last_steps: jit.OutInts1, state: jit.Out2) -> None:
    for j in range(len(last_steps)):
        _apply_missed_steps(np.uintp(j), step, powers, last_steps, state)


@kernel
def _tabulate_powers(momentum: float, shrinkage: float, powers: jit.Out2) -> None:
    """Tabulate the matrices for 0 to `_RADIX - 1` missed steps, then for multiples of `_RADIX`."""
    base = 1 - shrinkage, momentum, -shrinkage, momentum
    for first, end in (0, _RADIX), (_RADIX, len(powers)):
        a, b, c, d = 1.0, 0.0, 0.0, 1.0
        for k in range(first, end):
            powers[k, 0], powers[k, 1], powers[k, 2], powers[k, 3] = a, b, c, d
            (a, c), (b, d) = _matvec_2x2(base, a, c), _matvec_2x2(base, b, d)
        base = a, b, c, d


@helper
def _matvec_2x2(matrix: Any, upper: float, lower: float) -> tuple[float, float]:
    return matrix[0] * upper + matrix[1] * lower, matrix[2] * upper + matrix[3] * lower
