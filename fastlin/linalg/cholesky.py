"""Cholesky factors, and the test of whether float64 is precise enough for a Gram matrix."""

import functools
import math

import numpy as np

from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.parallel import threads
from fastlin.parallel.blas import serial_blas, serial_blas_if_large

MIN_EIGENVALUE = 1e-5
"""With the diagonal scaled to one, an eigenvalue this small leaves 11 of float64's 16 digits."""

_TASK_RIGHT_SIDES = 512  # More are split into an even number of batches, which threads share.


def factor_cholesky(products: Floats, margin: Floats | float = 0) -> Floats | None:
    """Return the lower factor of `products - diag(margin)`, or None unless that is definite.

    The matrix must be C-contiguous, and is overwritten.
    """
    from scipy.linalg import lapack

    products.ravel()[:: len(products) + 1] -= margin
    with serial_blas_if_large(products.size):
        factor, status = lapack.dpotrf(products.T, lower=True, overwrite_a=True, clean=False)
    # OpenBLAS does not report a pivot that is NaN.
    return None if status or math.isnan(factor.trace()) else factor


def factor_pivoted_cholesky(matrix: Floats, min_pivot: float) -> tuple[Floats, Ints, Ints]:
    """Factor the columns with the largest pivots, down to `min_pivot`.

    Returns the lower factor, its columns in order, and the others in ascending order. A
    Fortran-contiguous matrix is overwritten.
    """
    from scipy.linalg import lapack

    with serial_blas:
        factor, order, rank, _ = lapack.dpstrf(matrix, min_pivot, lower=True, overwrite_a=True)
    order = order.astype(np.int64) - 1
    return np.asfortranarray(factor[:rank, :rank]), order[:rank], np.sort(order[rank:])


def invert_cholesky_factor(products: Floats) -> Floats | None:
    """Return the inverse of the lower factor, or None unless the matrix is definite."""
    from scipy.linalg import lapack

    if (factor := factor_cholesky(products.copy())) is None:
        return None
    with serial_blas_if_large(products.size):
        return np.tril(lapack.dtrtri(factor, lower=True, overwrite_c=True)[0])


def solve_factored(factor: Floats, right_sides: Floats) -> Floats:
    """Solve with the result of `factor_cholesky`. Right sides and solutions are rows."""
    from scipy.linalg import blas, lapack

    with serial_blas_if_large(max(factor.size, right_sides.size)):
        if len(right_sides) == 1:  # Two triangular solves take half of dpotrs's time.
            forward = blas.dtrsv(factor, right_sides[0], lower=True)
            return blas.dtrsv(factor, forward, lower=True, trans=True)[None]
        if len(right_sides) <= _TASK_RIGHT_SIDES:
            return lapack.dpotrs(factor, right_sides.T, lower=True)[0].T
        batches = np.array_split(right_sides, 2 * math.ceil(len(right_sides) / _TASK_RIGHT_SIDES))
        solve_batch = functools.partial(solve_factored, factor)
        return np.vstack(threads.run_tasks(solve_batch, batches, threads.get_thread_limit()))


def solve_definite(matrix: Floats, right_sides: Floats) -> Floats:
    """Factor and solve, for a matrix that is known to be well conditioned."""
    factor = factor_cholesky(matrix.copy())
    assert factor is not None
    return solve_factored(factor, right_sides)


def is_well_conditioned(products: Floats, squares: Floats) -> bool:
    """Return whether all eigenvalues exceed `MIN_EIGENVALUE`, with `squares` scaled to one."""
    return factor_cholesky(products.copy(), MIN_EIGENVALUE * squares) is not None
