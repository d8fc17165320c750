"""Ridge from moments: `coef = (XᵀWX + alpha·P)⁻¹ XᵀWy`, where `P = diag(sqrt_penalties²)`.

This minimises `Σ w·residual² + alpha · coefᵀ P coef`. Each alpha is a least-squares solve on
penalised moments, unless one `Spectrum` can serve the whole path.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastlin.kernels.runtime.jit import Floats
from fastlin.linalg.basis import eliminate_largest_first
from fastlin.linalg.cholesky import MIN_EIGENVALUE, factor_cholesky, invert_cholesky_factor
from fastlin.linalg.tridiagonal import Tridiagonal
from fastlin.matrix import GramMatrix
from fastlin.moments import CentredSums
from fastlin.parallel import threads
from fastlin.parallel.blas import serial_blas
from fastlin.solvers.dispatch import solve_concurrently
from fastlin.solvers.gram.least_squares import solve_from_sums
from fastlin.solvers.gram.levels import find_largest_factor, solve_by_levels
from fastlin.solvers.gram.nonnegative import solve_nonnegative
from fastlin.solvers.problem import Options
from fastlin.solvers.solution import Solution

_MAX_SEPARATE_ALPHAS = 5  # A decomposition costs about as much as this many solves.
_MIN_TRIDIAGONAL_FEATURES = 48  # From here, a decomposition costs more than Python overhead.
_SHRINKAGE_TOLERANCE = 1e-12  # The error that compression may add to fitted values, relative to y.
_MIN_SQRT_PENALTY = 1e-70  # Dividing products by two smaller values could overflow.


class Spectrum(NamedTuple):
    """One decomposition that serves every alpha: `(XᵀX + alpha·P)⁻¹ = Bᵀ T(alpha)⁻¹ B`.

    T is diagonal or tridiagonal, and its eigenvectors do not depend on alpha.
    """

    basis: Floats
    """B."""
    inverse_forms: Callable[[Floats], Floats]
    """Takes columns `B x`, and gives `xᵀ (XᵀX + alpha·P)⁻¹ x` by [alpha, column]."""
    coef: Floats
    get_inverses: Callable[[], Floats]
    """Gives the eigenvalues of `T(alpha)⁻¹`, by [alpha, eigenvector]."""

    def compress_path(self) -> tuple[Floats, Floats]:
        """Return U and `Uᵀ coef`, where U has as few columns as `coef = U Uᵀ coef` allows.

        Each eigenvector's shrinkage is a smooth function of alpha, so a few combinations of the
        solutions often determine the fitted values of them all.
        """
        inverses = self.get_inverses()
        vectors, values, _ = np.linalg.svd(inverses / inverses.max(axis=0), full_matrices=False)
        vectors = vectors[:, values > _SHRINKAGE_TOLERANCE]
        return vectors, np.tensordot(vectors.T, self.coef, axes=1)

    @classmethod
    def from_sums(
        cls, sums: CentredSums, alphas: Floats, sqrt_penalties: Floats, n_forms: int = 0
    ) -> "Spectrum | None":
        """Return None unless float64 is accurate enough.

        The matrix cannot be equilibrated here, so columns in very different units rule it out.
        `n_forms` is the number of columns that `compute_inverse_forms` will get.
        """
        is_penalised = alphas.all() and (sqrt_penalties > _MIN_SQRT_PENALTY).all()
        if sums.exponents is not None or not is_penalised:
            return None
        p, min_alpha = sums.n_features, alphas.min()
        products = sums.products[0] / sqrt_penalties[:, None]
        matrix, rhs = products[:, :p] / sqrt_penalties, products[:, p:].T
        noise = 100 * np.square(sums.resolution[:p] / sqrt_penalties).sum()
        with serial_blas:
            if p >= _MIN_TRIDIAGONAL_FEATURES:
                # A factor costs little, and rules out most matrices that would fail below.
                margin = MIN_EIGENVALUE * matrix.diagonal().max() - min_alpha
                if factor_cholesky(matrix.copy(), margin) is None:
                    return None
                # A tridiagonal T is found faster, but each of its forms costs more.
                if n_forms * len(alphas) < p * p:
                    return cls._from_tridiagonal(matrix, rhs, alphas, sqrt_penalties, noise)
            values, vectors = np.linalg.eigh(matrix)
            if values[0] + min_alpha <= max(MIN_EIGENVALUE * (values[-1] + min_alpha), noise):
                return None
            inverses, basis = 1 / (values + alphas[:, None]), vectors.T / sqrt_penalties
            coef = (inverses[:, None] * (rhs @ vectors)) @ basis
            return cls._from_diagonal(basis, inverses, coef)

    @classmethod
    def from_whitened_sums(
        cls, sums: CentredSums, alphas: Floats, sqrt_penalties: Floats
    ) -> "Spectrum | None":
        """Do `from_sums` for columns in any units and any penalties, at a higher cost.

        With `W (XᵀX + shift·P) Wᵀ = I` and `W P Wᵀ = V M Vᵀ`, B is `VᵀW`, and T is
        `I + (alpha - shift)·M`. Since `M ≤ I / shift`, the shift bounds T's condition number.
        For nearly dependent columns, W is computed in double-double.
        """
        if sums.exponents is not None or sqrt_penalties.max() > 1 / _MIN_SQRT_PENALTY:
            return None
        p, penalties = sums.n_features, sqrt_penalties**2
        gram, shift = sums.products[0, :, :p], max(alphas.min(), MIN_EIGENVALUE * alphas.max())
        shifted = gram + np.diag(shift * penalties)
        margin = MIN_EIGENVALUE * shifted.diagonal() + 100 * p * sums.float64_rounding[:p] ** 2
        whitener = None
        if factor_cholesky(gram.copy(), margin - alphas.min() * penalties) is not None:
            whitener = invert_cholesky_factor(shifted)
        elif alphas.min() > MIN_EIGENVALUE * shift:
            system = sums.without_targets().add_penalty(shift**0.5 * sqrt_penalties).system
            whitener = eliminate_largest_first(system).compute_inverse_factor()
        if whitener is None or len(whitener) < p:
            return None
        scaled = whitener * sqrt_penalties
        # Coefficients from the eigenvectors would lose more digits than the forms do.
        solves = (functools.partial(solve_ridge, sums, a**0.5 * sqrt_penalties) for a in alphas)
        jobs: list[Callable[[], Any]] = [lambda: np.linalg.eigh(scaled @ scaled.T), *solves]
        n_jobs = threads.get_thread_limit()
        with serial_blas:
            (values, vectors), *solutions = solve_concurrently(jobs, GramMatrix(sums), n_jobs)
            coef = Solution.stack_alphas(solutions).coef
            inverses = 1 / (1 + np.outer(alphas - shift, values))
            return cls._from_diagonal(vectors.T @ whitener, inverses, coef)

    @classmethod
    def _from_diagonal(cls, basis: Floats, inverses: Floats, coef: Floats) -> "Spectrum":
        return cls(basis, lambda rotated: inverses @ np.square(rotated), coef, lambda: inverses)

    @classmethod
    def _from_tridiagonal(
        cls, matrix: Floats, rhs: Floats, alphas: Floats, sqrt_penalties: Floats, noise: float
    ) -> "Spectrum | None":
        if not (form := Tridiagonal.from_matrix(matrix.T, alphas.min(), noise)):
            return None
        forms = functools.partial(form.compute_inverse_forms, alphas)
        basis, coef = form.basis / sqrt_penalties, form.solve(alphas, rhs) / sqrt_penalties
        return cls(basis, forms, coef, lambda: 1 / (form.compute_eigenvalues() + alphas[:, None]))


def solve_ridge_path(
    centred: CentredSums, sqrt_penalties: Floats, alphas: Floats, options: Options
) -> Solution:
    """Solve for each alpha."""
    sums = centred.uncentre_unless(options.fit_intercept)
    should_decompose = len(alphas) > _MAX_SEPARATE_ALPHAS and not options.positive
    if should_decompose and (spectrum := Spectrum.from_sums(sums, alphas, sqrt_penalties)):
        return Solution.from_means(sums.user_means, spectrum.coef)
    penalties = (np.sqrt(alpha) * sqrt_penalties for alpha in alphas)
    return Solution.stack_alphas([solve_ridge(sums, s, options.positive) for s in penalties])


def solve_ridge(sums: CentredSums, sqrt_penalties: Floats, positive: bool = False) -> Solution:
    """Solve with the penalty `Σ (sqrt_penalties · coef)²`."""
    if positive:
        return solve_nonnegative(sums.add_penalty(sqrt_penalties))
    coef = solve_by_levels(sums, find_largest_factor(sums.encoding), sqrt_penalties)
    if coef is None:
        return solve_from_sums(sums.add_penalty(sqrt_penalties))
    return Solution.from_sums(sums, coef)
