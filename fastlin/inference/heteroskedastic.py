"""White's covariances (HC0 to HC3), and Newey and West's for autocorrelated errors (HAC).

White's meat matrix is `Σ s sᵀ / (1 - leverage)^power` over the rows' scores s. That is a weighted
cross-product of X, so the code for moments computes it. With Bartlett's weights, HAC's is the
cross-product of moving sums of the scores, so its cost does not depend on `maxlags`.
"""

import bisect
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastlin.fixed_effects.sparse_columns import compute_reweighted_sums
from fastlin.inference.classical import Estimates
from fastlin.inference.scores import Checksum, RowScores, sum_results
from fastlin.inference.whitening import Whitening, extend_bread
from fastlin.inputs import Dataset, Table, as_table
from fastlin.inputs.demeaned import DemeanedPart
from fastlin.inputs.frequency import repeat_row_indices
from fastlin.inputs.table import as_index
from fastlin.kernels.moments.sums import SUM_PRECISION
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg import double_double
from fastlin.moments import CentredSums, compute_sums, passes
from fastlin.parallel import threads
from fastlin.parallel.blas import serial_blas
from fastlin.streaming.source import Batch, add_results

LEVERAGE_POWERS = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}
_HC_BLOCK_ELEMENTS = 1 << 20  # A block is still in the cache when it is read for the second time.
_HAC_CHUNK_ELEMENTS = 1 << 16  # A chunk's scores stay in the cache while its windows are summed.
_MAX_LEVERAGE = 1 - 1e-12  # Above this, 1 - leverage is mostly rounding error.
# A row of unit leverage has a residual of zero, so only rows whose residual is below this fraction
# of the residual standard deviation, plus rounding, have their leverage computed.
_MAX_ZERO_RESIDUAL = 1e-5
# Demeaning moves part of a row's leverage to the absorbed effects, but not nearly all of it.
_MIN_DEMEANED_LEVERAGE = 1e-3
# With many terms, float64 suffices for a variance unless its summands are this many times larger.
_MAX_DOUBLE_DOUBLE_TERMS, _MAX_CANCELLATION = 100, 3000


class ExactRowFinder:
    """Finds rows that have a residual of zero for every target because of their leverage."""

    def __init__(self, estimates: Estimates, whitening: Whitening) -> None:
        self.whitening = whitening
        rounding = SUM_PRECISION * whitening.condition * estimates.residual_scales
        limits = _MAX_ZERO_RESIDUAL * np.sqrt(estimates.variances) + rounding
        self.targets = np.flatnonzero(estimates.variances > 0)
        self.limits = limits[self.targets]
        self.min_leverage = _MAX_LEVERAGE - whitening.rounding * min(whitening.condition, 1e3)
        if estimates.n_absorbed:
            self.min_leverage = _MIN_DEMEANED_LEVERAGE
        self.row_scores = RowScores(estimates, with_leverage=True)

    def find_rows(self, data: Dataset, rows: range, residuals: Floats) -> tuple[Ints, Floats]:
        """Return the indices of those among `rows`, and their whitened values."""
        indices = np.empty(0, np.int64)
        if len(self.targets):
            indices = np.flatnonzero(np.abs(residuals[self.targets[0]]) <= self.limits[0])
            is_zero = np.abs(residuals[np.ix_(self.targets, indices)].T) <= self.limits
            indices = rows.start + indices[is_zero.all(axis=1)]
        if data.weights and len(indices):
            weights = data.read_weights(indices)  # A row with copies is not needed alone.
            indices = indices[weights == 1 if self.row_scores.is_frequency else weights > 0]
        if len(indices):
            subset = data.take(indices)
            leverages = self.row_scores.compute_residuals(subset, range(len(indices)))[2]
            indices = indices[leverages > self.min_leverage]
        if not len(indices):
            return indices, np.empty((0, self.whitening.size))
        return indices, self.whitening.whiten_rows(data.take(indices)).T


@dataclass(frozen=True)
class MeatMatrix:
    """For each target, the moments of X under the weights `(weight · residual)²`."""

    checksum: Checksum
    sums: tuple[CentredSums | None, ...]
    has_unit_leverage: bool
    """Whether HC2 or HC3 met a leverage of one, for which they are undefined."""
    exact_rows: Ints
    """The result of any `ExactRowFinder`: indices within the batches."""
    directions: tuple[Floats, ...]
    """The same rows, whitened."""

    @classmethod
    def from_batch(
        cls,
        row_scores: RowScores,
        power: int | None,
        finder: ExactRowFinder | None,
        batch: Batch,
        n_jobs: int | None,
    ) -> "MeatMatrix":
        """Sum over rows, dividing by `(1 - leverage)**power`. For None, sum no moments."""
        data = batch.data
        p = data.X.n_columns

        def sum_chunk(chunk: range) -> MeatMatrix:
            n_rows = max(_HC_BLOCK_ELEMENTS // max(data.X.n_stored_columns, 1), 16 * p)
            blocks = data.y.iter_blocks(chunk, n_rows * data.y.n_columns)
            return functools.reduce(cls.__add__, map(sum_block, blocks))

        def sum_block(block: slice, n_jobs: int | None = 1) -> MeatMatrix:
            rows = range(block.start, block.stop)
            residuals, weights, leverages, checksum = row_scores.compute_residuals(data, rows)
            if not (np.isfinite(checksum.rss).all() and np.isfinite(checksum.weight)):
                data.require_valid()
            exact_rows, directions = np.empty(0, np.int64), tuple[Floats, ...]()
            if finder:
                exact_rows, whitened = finder.find_rows(data, rows, residuals)
                directions = tuple(whitened)
            if power is None:
                return cls(checksum, (), False, exact_rows, directions)
            is_unit_leverage = leverages > _MAX_LEVERAGE
            weights = row_scores.get_precisions(weights)
            if power:
                weights = weights / np.where(is_unit_leverage, np.inf, 1 - leverages) ** power
            X = data.X.take(rows)
            sums = (compute_weighted_sums(X, w, n_jobs) for w in weights * residuals**2)
            has_unit_leverage = bool(power and is_unit_leverage.any())
            return cls(checksum, tuple(sums), has_unit_leverage, exact_rows, directions)

        if DemeanedPart.from_table(data.X):  # Each block would multiply all the effects again.
            return sum_block(slice(0, data.X.n_rows), n_jobs)
        row_ns = 2 * passes.estimate_row_ns(p, p)
        chunks = threads.split_rows(data.X.n_rows, row_ns, chunk_ns=2e5 + 20 * p * p)
        results = threads.run_task_batches(sum_chunk, chunks, n_jobs, 16 * (p + 1) ** 2)
        return functools.reduce(cls.__add__, results)

    def __add__(self, other: "MeatMatrix") -> "MeatMatrix":
        operands = zip(self.sums, other.sums, strict=True)
        sums = tuple(add_results(a, b, CentredSums.merge) for a, b in operands)
        has_unit_leverage = self.has_unit_leverage or other.has_unit_leverage
        rows = np.append(self.exact_rows, other.exact_rows), self.directions + other.directions
        return MeatMatrix(self.checksum + other.checksum, sums, has_unit_leverage, *rows)

    def compute_covariances(self, estimates: Estimates) -> Floats:
        """Return each target's `bread @ meat @ bread.T`."""
        if self.has_unit_leverage and estimates.df_resid > 0:
            raise ValueError(
                "HC2 and HC3 are undefined: some row alone determines a coefficient, as the only "
                "row of a category does, so its leverage is one. Drop that row, or use HC1, which "
                "gives NaN for the terms that depend on it."
            )
        bread = extend_bread(estimates)
        return np.array([multiply_sandwich(estimates, sums, bread) for sums in self.sums])


def compute_weighted_sums(X: Table, weights: Floats, n_jobs: int | None) -> CentredSums | None:
    """Return the moments of X, or None if all `weights` are zero."""
    if not weights.any():
        return None
    if part := DemeanedPart.from_table(X):
        return compute_reweighted_sums(part, weights, n_jobs)
    data = Dataset(X, Table.empty(X.n_rows), as_table(weights, "the squared errors"))
    return compute_sums(data, n_jobs)


def multiply_sandwich(
    estimates: Estimates, sums: CentredSums | None, bread: Floats, exact: bool = True
) -> Floats:
    """Return `bread @ meat @ bread.T`, for the moments `sums` taken about the fit's means.

    If `exact`, the rows whose variances lose digits in float64 are multiplied in double-double.
    """
    fit_sums = estimates.sums.without_targets(estimates.independent)
    if sums is None:
        return np.zeros((bread.shape[1], bread.shape[1]))
    sums = sums.select(estimates.independent).rescale(fit_sums.get_exponents())
    sums.means[:] = double_double.add(sums.means[:, None], -fit_sums.means[:, None])[:, 0]
    meat = np.zeros(estimates.bread.shape)
    # Keep the low part of the double-double weight too: in a small variance, the high part cancels.
    meat[:, 0, 0] = sums.weight_double_double
    meat[:, :1, 1:] = double_double.matmul(meat[:, :1, :1], sums.means[:, None])
    meat[:, 1:, 0] = meat[:, 0, 1:]
    meat[:, 1:, 1:] = sums.uncentre().products
    with serial_blas:
        result = bread[0] @ meat[0] @ bread[0].T
        magnitudes = bread[0] ** 2 @ meat[0].diagonal()
    max_cancellation = _MAX_CANCELLATION * (len(result) > _MAX_DOUBLE_DOUBLE_TERMS)
    if exact and (rows := ~(magnitudes < max_cancellation * result.diagonal())).any():
        left_product = double_double.matmul(bread[:, rows], meat)
        products = double_double.matmul(left_product, double_double.transpose(bread))[0]
        result[:, rows], result[rows] = products.T, products
    return result


def compute_newey_west(
    estimates: Estimates, data: Dataset, periods: Ints | None, maxlags: int, n_jobs: int | None
) -> Floats:
    """Return each target's HAC covariance. `periods` numbers the rows in ascending order, from 0.

    By default each observation is a period, so rows of zero weight are not time steps.
    """
    data.require_valid()
    if data.weights and estimates.is_frequency:
        rows = repeat_row_indices(data.read_weights(), "HAC", "Use another cov_type.")
        data = data._replace(weights=None).take(rows)
    elif data.weights and not (weights := data.weights.read()[:, 0]).all():
        data = data.take(np.flatnonzero(weights))
    times: Any = range(data.X.n_rows) if periods is None else periods
    n, row_scores, bread = int(times[-1]) + 1, RowScores(estimates), extend_bread(estimates)[0]
    if maxlags >= n:
        raise ValueError(f"maxlags must be below the number of rows, {n}, but it is {maxlags}.")
    step = max(_HAC_CHUNK_ELEMENTS // max(data.X.n_columns, 1), 2 * maxlags, data.X.n_columns)

    def sum_windows(first: int) -> tuple[Checksum, Floats]:
        """Sum the windows that end in one chunk. The last chunk adds those that overrun it."""
        last = min(first + step, n)
        edges = [bisect.bisect_left(times, time) for time in (first - maxlags, first, last)]
        n_windows = last - first + (maxlags if last == n else 0)
        scores = np.zeros((row_scores.n_targets, maxlags + 1 + n_windows, data.X.n_columns + 1))
        for rows in filter(None, map(range, edges, edges[1:])):
            indices = np.r_[as_index(times[rows.start : rows.stop])] + (maxlags + 1 - first)
            checksum = row_scores.add_scores(data, rows, indices, scores)
        return checksum, row_scores.compute_bartlett_sandwich(scores, maxlags, bread)

    with serial_blas:
        results = threads.run_task_batches(sum_windows, range(0, n, step), n_jobs, bread.nbytes)
        checksum, products = sum_results(results)
    checksum.require_match(estimates)
    return products
