"""Running a pass over the rows, and checking the accuracy of its sums."""

import math
from typing import NamedTuple

import numpy as np

from fastlin.inputs import Dataset, compute_column_exponents
from fastlin.inputs.factor import FactorSplit
from fastlin.kernels.moments.products import Terms
from fastlin.kernels.moments.sums import centre_sums
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg.cholesky import MIN_EIGENVALUE, factor_cholesky, solve_definite, solve_factored
from fastlin.moments import passes
from fastlin.moments.sums import CentredSums
from fastlin.parallel.blas import serial_blas_if_large

_MAX_UNSHIFTED_OFFSET = 16  # A mean more standard deviations from zero needs an exact shift.
MIN_RSS_FRACTION = 1e-7  # An RSS that is a smaller fraction of yᵀy has under 9 correct digits.
MAX_CANCELLATION = 1e3  # The limit on `AccumulationResult.cancellation` for the fast kernel.
_MAX_NORM = 2.0**250  # Keeps products of sums, and their low parts, within float64's range.


class AccumulationResult(NamedTuple):
    """The result of one pass, with the quantities that determine its accuracy."""

    sums: CentredSums
    shift: Floats
    max_deviation: Floats
    summed_squares: Floats
    """Each column's squares about its shift, which set the size of the rounding errors."""
    cancellation: float
    is_level: np.ndarray | None = None
    """Which columns are indicators of levels, or None. Their sums are exact with no shift."""

    def find_large_offsets(self) -> Floats:
        """Return the means of the columns with large offsets, and zero for the others."""
        deviations = self.sums.norms / math.sqrt(self.sums.weight)
        is_large = np.abs(self.sums.means[0]) > _MAX_UNSHIFTED_OFFSET * deviations
        if self.is_level is not None:
            is_large &= ~self.is_level
        return np.append(np.where(is_large, self.sums.user_means, 0), 0)

    def is_shift_exact(self) -> Floats:
        """Return for each column whether subtracting its shift was exact.

        It was if the shift is zero, or if every `|x - shift| < |shift| / 2` (Sterbenz's lemma).
        """
        return (np.append(self.max_deviation, 0) < np.abs(self.shift) / 2) | (self.shift == 0)

    def check_accuracy(self) -> tuple[bool, Floats | None]:
        """Return whether the fast kernel's sums determine the coefficients accurately.

        If they do, but a target fits so well that its residual sum of squares is lost to
        cancellation, also return the coefficients for every target.

        Conditioning is measured against the squares about the shift, since centred squares would
        hide a poor shift. Columns that always equal their shift have exact sums, and are skipped.
        """
        sums, p = self.sums, self.sums.n_features
        if self.cancellation > MAX_CANCELLATION:
            return False, None
        deviation = self.max_deviation[:p]
        varying = slice(p) if np.count_nonzero(deviation) == p else np.flatnonzero(deviation)
        products, squares = sums.products[0, varying], sums.squares[0, p:]
        right_sides = products[:, p:].T
        if not len(products):
            return True, None
        with serial_blas_if_large(products.size):
            margin = MIN_EIGENVALUE * self.summed_squares[varying]
            factor = factor_cholesky(products[:, varying].copy(), margin)
            if factor is None or not len(squares):
                return factor is not None, None

            def is_cancelled(coef: Floats) -> bool:
                return bool((np.vecdot(coef, right_sides) > (1 - MIN_RSS_FRACTION) * squares).any())

            # The margin makes this factor overstate the explained squares. If the RSS is still
            # above its threshold, as is typical, no second factorisation is needed.
            if not is_cancelled(solve_factored(factor, right_sides)):
                return True, None
            coef = np.zeros((len(squares), p))
            coef[:, varying] = solve_definite(products[:, varying], right_sides)
            return True, coef if is_cancelled(coef[:, varying]) else None


class Accumulator:
    """Runs passes over one dataset, and scales its columns if their squares are out of range."""

    def __init__(self, data: Dataset, n_jobs: int | None, is_short: bool = False) -> None:
        self.data, self.n_jobs = data, n_jobs
        self.epsilons = (table := data.X.concatenate_columns(data.y)).get_epsilons()
        self.exponents: Ints | None = None
        if is_short and table.is_in_place:
            self.is_sparse, self.factor_split, self._run_pass = False, None, passes.sum_short
        else:
            self.is_sparse = passes.is_sparse_kernel_faster(data)
            self.factor_split = FactorSplit.from_table(data.X)
            self._run_pass = passes.sum_sparse if self.is_sparse else passes.sum_dense
        self._original_data = data  # Error messages refer to the rows and columns of this dataset.

    def select_cross_products(self, features: Ints) -> "Accumulator":
        """Return an accumulator for some features, with all features and targets as its targets."""
        X, y, weights = self.data
        data = Dataset(X.select(features), X.concatenate_columns(y), weights)
        accumulator = Accumulator(data, self.n_jobs)
        accumulator._original_data = self.data
        return accumulator

    def accumulate_exactly(self, shift: Floats) -> AccumulationResult:
        """Run the exact kernel, and repeat it with better shifts if necessary.

        Columns with large offsets need a shift, but only one that can be subtracted exactly.
        """
        result = self.accumulate(shift, exact=True)
        if result.cancellation > (4 * _MAX_UNSHIFTED_OFFSET) ** 2:
            result = self.accumulate(result.find_large_offsets(), exact=True)
        if np.count_nonzero(result.shift) and not (is_exact := result.is_shift_exact()).all():
            result = self.accumulate(result.shift * is_exact, exact=True)
        return result

    def accumulate(self, shift: Floats, exact: bool) -> AccumulationResult:
        """Run a pass. If its sums overflow or underflow, scale the columns and repeat it."""
        result = self.accumulate_once(shift, exact)
        if result is None and self.exponents is None:
            self._original_data.require_valid()
            X, y, weights = self.data
            self.exponents = compute_column_exponents(X.concatenate_columns(y), weights)
            result = self.accumulate_once(shift, exact) or self.accumulate_once(0 * shift, exact)
        if result is None:
            raise ValueError(
                "The weighted squares of X or y lie beyond the range of float64, even when "
                "scaled. Rescale X, y or sample_weight."
            )
        return result

    def accumulate_once(self, shift: Floats, exact: bool) -> AccumulationResult | None:
        """Run a pass, and return None if its sums are out of range or NaN."""
        exponents = self.exponents
        terms = Terms(self.data.weights is not None, exact, shift)
        if exponents is not None:
            terms = terms._replace(scale=np.ldexp(1.0, -exponents))
        if self.factor_split and exponents is None:
            raw = passes.sum_with_levels(self.data, self.factor_split, terms, self.n_jobs)
        else:
            raw = self._run_pass(self.data, terms, self.n_jobs)
        return self.centre(raw, shift)

    def centre(self, raw: passes.RawSums, shift: Floats) -> AccumulationResult | None:
        """Centre the sums of a pass. Return None if they are out of range or NaN."""
        exponents = self.exponents
        scaled_shift = shift if exponents is None else np.ldexp(shift, exponents[-1] - exponents)
        centred = centre_sums(raw.sums, scaled_shift, raw.max_deviation, self.epsilons)
        if not (centred.smallest_norm > 1 / _MAX_NORM and centred.largest_norm < _MAX_NORM):
            return None
        sums = CentredSums(raw.sums, centred.rounding, centred.resolution, raw.n_samples, exponents)
        result = AccumulationResult(
            sums, shift, raw.max_deviation, centred.summed_squares, centred.cancellation
        )
        if not self.factor_split:
            return result
        is_level = np.arange(len(raw.max_deviation)) < sums.n_features
        is_level[self.factor_split.numeric_columns] = False
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = (centred.summed_squares / np.abs(sums.squares[0]))[~is_level]
        return result._replace(cancellation=np.fmax.reduce(ratios, initial=1), is_level=is_level)
