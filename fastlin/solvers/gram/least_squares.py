"""Least squares from moments: the minimum-norm solution of `XᵀWX coef = XᵀWy`.

This minimises `RSS = Σ w·residual²`. Columns may be dependent only to float32 or float16 rounding,
as Celsius and Fahrenheit are, but real information can be as small, such as the minutes in a
float32 timestamp. So such directions are dropped only if this F statistic is insignificant:

    F = ((reduced_rss - full_rss) / dropped_rank) / (full_rss / df_resid)
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastlin.kernels.grouped.lane_fits import SIGNIFICANCE_LEVEL
from fastlin.kernels.runtime.jit import Floats
from fastlin.linalg.basis import (
    Basis,
    compute_minimum_norm,
    eliminate_largest_first,
    find_basis,
    label_dependent_groups,
)
from fastlin.moments import CentredSums
from fastlin.parallel.blas import serial_blas
from fastlin.solvers.solution import Solution

RSS_ROUNDING_FRACTION = 1e-24
"""The fraction of y's sum of squares that rounding coefficients to float64 can add to the error."""

RANK_STABILITY_FACTOR = 16
"""With no residual degrees of freedom for the F test, columns count as dependent only if the rank
stays the same when their rounding is multiplied by this."""
_MAX_RSS_INCREASE = 1e-12
"""The RSS increase, as a fraction of y's squares, that is always accepted for minimum norm."""
_MIN_IMPROVEMENT = 1e4  # Rounding noise seldom makes one RSS increase this many times smaller.
_BINARY_TOLERANCE = 1e-13  # A variance this near `mean · (1 - mean)` marks a 0/1 column.
_MAX_TRIALS = 16  # The most groups of dependent columns to test separately. Each costs a solve.


def is_rss_increase_insignificant(
    reduced_rss: Floats, full_rss: Floats, total_squares: Floats, dropped_rank: int, df_resid: int
) -> bool:
    """Return whether an F test finds the dropped directions insignificant for every target."""
    from scipy.special import fdtri

    quantile = fdtri(dropped_rank, df_resid, 1 - SIGNIFICANCE_LEVEL / len(reduced_rss))
    allowed = quantile * dropped_rank * np.maximum(full_rss, 0) / df_resid
    return bool((reduced_rss - full_rss <= allowed + RSS_ROUNDING_FRACTION * total_squares).all())


class LeastSquaresFit(NamedTuple):
    """A solution in the scaled units of `sums`. `sums.rounding` is what decided the rank."""

    sums: CentredSums
    basis: Basis
    coef: Floats

    @classmethod
    def from_sums(cls, sums: CentredSums) -> "LeastSquaresFit":
        """Minimise the RSS, and among the minimisers, the norm of the coefficients."""
        coarse = cls._solve_at_rounding(sums)
        if coarse.basis.relations is None:
            return coarse
        rounding, p = sums.float64_rounding, sums.n_features
        if (sums.rounding <= 2 * rounding)[:p].all():
            return coarse
        means, variances = sums.means[0], sums.squares[0] / sums.weight
        is_binary = np.abs(variances - means * (1 - means)) < _BINARY_TOLERANCE * variances
        if sums.exponents is None and (is_binary & (sums.rounding > 2 * rounding)).any():
            # Zeros and ones were not rounded, whatever their dtype.
            corrected = np.where(is_binary, rounding, sums.rounding)
            return cls.from_sums(sums._replace(rounding=corrected))
        exact = best = cls._solve_at_rounding(sums._replace(rounding=rounding))
        if coarse._is_loss_insignificant(exact):
            return coarse
        for is_involved in _iter_dependent_groups(coarse.basis, exact.basis):
            mixed = best.sums.rounding.copy()
            np.copyto(mixed[:p], sums.rounding[:p], where=is_involved)
            trial = cls._solve_at_rounding(sums._replace(rounding=mixed))
            best = trial if trial._is_loss_insignificant(best) else best
        return best

    @property
    def rank(self) -> int:
        """The number of independent features."""
        return self.sums.n_features - len(self.basis.dependent)

    def to_solution(self) -> Solution:
        """Return the coefficients in the user's units."""
        dependent = self.basis.find_involved_columns()
        return Solution.from_sums(self.sums, self.coef, rank=self.rank, dependent=dependent)

    def compute_rss(self) -> Floats:
        """Return each target's residual sum of squares."""
        return self.sums.compute_rss(self.coef[0])[0]

    @classmethod
    def _solve_at_rounding(cls, sums: CentredSums) -> "LeastSquaresFit":
        basis = find_basis(system := sums.system)
        if basis.relations is None:
            return cls(sums, basis, basis.coef)
        squares = sums.squares[0, system.size :]
        coef = compute_minimum_norm(system, basis)
        rss, min_rss = sums.compute_rss(np.array([coef[0], basis.coef[0]]))[0]
        if (rss - min_rss <= RSS_ROUNDING_FRACTION * squares).all():
            return cls(sums, basis, coef)
        # `relations` omits entries that look like rounding noise. Keep them if they fit far better.
        full_coef = compute_minimum_norm(system, basis._replace(relations=basis.full_relations))
        full_rss = sums.compute_rss(full_coef[0])[0]
        is_better = _MIN_IMPROVEMENT * np.abs(full_rss - min_rss) < rss - min_rss
        coef = np.where(is_better[:, None], full_coef, coef)
        rss = np.where(is_better, full_rss, rss)
        # A dependence holds only to rounding, and large coefficients can magnify that into real
        # error. So use the minimum-norm solution only if it adds at most one row's RSS.
        row_rss = min_rss / max(sums.n_samples - system.size + len(basis.dependent), 1)
        is_acceptable = rss - min_rss <= row_rss + _MAX_RSS_INCREASE * squares
        return cls(sums, basis, np.where(is_acceptable[:, None], coef, basis.coef))

    def _is_loss_insignificant(self, full: "LeastSquaresFit") -> bool:
        sums, dropped_rank = self.sums, full.rank - self.rank
        if dropped_rank <= 0:
            return False
        if (df_resid := sums.n_samples - full.rank - 1) < 1:
            stricter = sums._replace(rounding=RANK_STABILITY_FACTOR * sums.rounding)
            return len(find_basis(stricter.system).dependent) == len(self.basis.dependent)
        rss, squares = (self.compute_rss(), full.compute_rss()), sums.squares[0, sums.n_features :]
        return is_rss_increase_insignificant(*rss, squares, dropped_rank, df_resid)


def solve_from_sums(sums: CentredSums) -> Solution:
    """Return the solution of `LeastSquaresFit` in the user's units."""
    return LeastSquaresFit.from_sums(sums).to_solution()


def compute_singular_values(sums: CentredSums) -> Floats:
    """Return the singular values of the weighted features, largest first."""
    factor = sums.units.feature_norms.to_user(eliminate_largest_first(sums.system).compute_factor())
    with serial_blas:
        return np.asarray(np.linalg.svdvals(factor), np.float64)


def _iter_dependent_groups(coarse: Basis, exact: Basis) -> Iterator[np.ndarray]:
    """Yield a mask for each group of features that is dependent only at the coarse rounding.

    If there is just one group, yield nothing: the caller has already tested it.
    """
    assert coarse.relations is not None
    labels = label_dependent_groups(coarse.relations[0] != 0, coarse.dependent)
    counts = [np.bincount(labels[b.dependent], minlength=len(labels)) for b in (coarse, exact)]
    coarse_only = np.flatnonzero(counts[0] > counts[1])
    if len(coarse_only) > 1:
        yield from (labels == label for label in coarse_only[:_MAX_TRIALS])
