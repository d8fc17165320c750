"""Matrix algebra in double-double. An array's first axis holds its high and its low parts."""

import numpy as np

from fastlin.kernels.linalg import elimination
from fastlin.kernels.runtime import double_double
from fastlin.kernels.runtime.jit import Floats
from fastlin.parallel import threads

_MAX_CALL_OPERATIONS = 1 << 27  # A kernel call this long delays Ctrl-C by under 0.2 s.
_TASK_OPERATIONS = 1 << 20  # A task this long is worth another thread.


def from_floats(values: Floats) -> Floats:
    """Return float64 values in double-double."""
    return np.stack([values, np.zeros_like(values)])


def transpose(matrix: Floats) -> Floats:
    """Return the transpose, contiguous."""
    return np.ascontiguousarray(matrix.swapaxes(1, 2))


def add(a: Floats, b: Floats) -> Floats:
    """Return `a + b`, where `b` is broadcast to the shape of `a`."""
    total = a.copy()
    double_double.add_in_place(total, np.ascontiguousarray(np.broadcast_to(b, a.shape)))
    return total


def multiply(a: Floats, factor: float) -> Floats:
    """Return `a * factor`."""
    flat = matmul(from_floats(np.full((1, 1), factor)), a.reshape(2, 1, -1))
    return flat.reshape(a.shape)


def matmul(left: Floats, right: Floats) -> Floats:
    """Return `left @ right`."""
    return add_matmul(np.zeros((2, left.shape[1], right.shape[2])), left, right)


def add_matmul(base: Floats, left: Floats, right: Floats) -> Floats:
    """Return `base + left @ right`. Extra rows and columns of `right` are ignored."""
    right = np.ascontiguousarray(right)
    row_operations, result = max(1, left.shape[2] * base.shape[2]), np.empty(base.shape)
    step = max(1, _TASK_OPERATIONS // row_operations)

    def multiply_rows(start: int) -> None:
        rows = np.s_[:, start : start + step]
        block = base[rows].copy()
        double_double.add_matrix_product(block, np.ascontiguousarray(left[rows]), right)
        result[rows] = block

    starts = range(0, max(base.shape[1], 1), step)
    threads.run_tasks(multiply_rows, starts, threads.get_thread_limit(), uses_blas=False)
    return result


def eliminate(system: Floats, tolerance: Floats) -> tuple[Floats, int]:
    """Run `elimination.eliminate` on all columns. Return the pivots and the rank."""
    size = system.shape[1]
    pivots, rank = np.zeros(size), 0
    step = max(1, _MAX_CALL_OPERATIONS // max(1, system.size))
    for start in range(0, size, step):
        rank += elimination.eliminate_range(
            system, tolerance, pivots, start, min(start + step, size)
        )
    return pivots, rank


def solve(matrix: Floats, right_sides: Floats) -> Floats:
    """Solve a positive definite system. Right sides and solutions are rows."""
    size = matrix.shape[1]
    system = np.ascontiguousarray(np.concatenate([matrix, transpose(right_sides)], axis=2))
    eliminate(system, np.zeros(size))
    return transpose(system[:, :, size:])
