"""One reduction of a symmetric matrix, after which each shift of its diagonal costs n², not n³."""

from typing import Any, NamedTuple

import numpy as np

from fastlin.kernels.linalg.tridiagonal import compute_inverse_forms
from fastlin.kernels.runtime.jit import Floats
from fastlin.linalg.cholesky import MIN_EIGENVALUE

_BLOCK_COLUMNS = 64  # LAPACK works on blocks of columns only if it gets workspace for them.


class Tridiagonal(NamedTuple):
    """`(A + shift · I)⁻¹ = Wᵀ (T + shift · I)⁻¹ W`, for a matrix A with at least three rows.

    A tridiagonal T replaces an eigendecomposition, at a third of the cost.
    """

    diagonal: Floats
    subdiagonal: Floats
    basis: Floats
    """W."""
    slopes: tuple[Any, Any] = (1, 0)
    """The diagonal and subdiagonal that a unit shift adds to T, if not those of the identity."""

    @classmethod
    def from_matrix(
        cls, matrix: Floats, min_shift: float, noise: float = 0
    ) -> "Tridiagonal | None":
        """Reduce the lower triangle, overwriting it. Return None unless float64 suffices.

        It does if at `min_shift` all eigenvalues exceed `noise` and `MIN_EIGENVALUE` × the largest.
        """
        from scipy.linalg import lapack

        n = len(matrix)
        reflections, diagonal, subdiagonal, factors, _ = lapack.dsytrd(
            matrix, lower=True, lwork=_BLOCK_COLUMNS * n, overwrite_a=True
        )
        shifted = diagonal + min_shift
        largest = shifted.max() + 2 * np.abs(subdiagonal).max()
        if lapack.dpttrf(shifted - max(MIN_EIGENVALUE * largest, noise), subdiagonal)[-1]:
            return None
        basis = np.eye(n)
        basis[1:, 1:] = lapack.dorgqr(reflections[1:, :-1], factors, lwork=_BLOCK_COLUMNS * n)[0].T
        return cls(diagonal, subdiagonal, basis)

    @classmethod
    def from_whitener(cls, whitener: Floats, penalty: Floats, origin: float) -> "Tridiagonal":
        """Invert `A + shift · P`, given its whitener W at a shift of `origin`, and `W P Wᵀ`."""
        form = cls.from_matrix(penalty.T, 1 / origin)
        assert form  # The eigenvalues of `penalty` are at most `1 / origin`.
        diagonal, subdiagonal = slopes = form[:2]
        return cls(1 - origin * diagonal, -origin * subdiagonal, form.basis @ whitener, slopes)

    def solve(self, shifts: Floats, values: Floats) -> Floats:
        """Return the solutions by [shift, row of values]. `values` may have that first axis too."""
        from scipy.linalg import lapack

        shape = len(shifts), *values.shape[-2:]
        rotated = (values.reshape(-1, shape[2]) @ self.basis.T).reshape(values.shape)
        pairs = zip(shifts, np.broadcast_to(rotated, shape), strict=True)
        solved = np.vstack([lapack.dpttrs(*self._factor_ldl(s), rows.T)[0].T for s, rows in pairs])
        return (solved @ self.basis).reshape(shape)

    def compute_inverse_forms(self, shifts: Floats, rotated: Floats) -> Floats:
        """Return `vᵀ (A + shift · I)⁻¹ v` by [shift, v], given each `W v` as a column."""
        rotated = np.ascontiguousarray(rotated)
        return np.array(
            [compute_inverse_forms(*self._factor_ldl(shift), rotated) for shift in shifts]
        )

    def compute_eigenvalues(self) -> Floats:
        """Return the eigenvalues of A."""
        from scipy.linalg import eigvalsh_tridiagonal

        return eigvalsh_tridiagonal(self.diagonal, self.subdiagonal, lapack_driver="sterf")

    def _factor_ldl(self, shift: float) -> tuple[Floats, Floats]:
        from scipy.linalg import lapack

        pivots, multipliers, _ = lapack.dpttrf(
            self.diagonal + shift * self.slopes[0], self.subdiagonal + shift * self.slopes[1]
        )
        return pivots, multipliers
