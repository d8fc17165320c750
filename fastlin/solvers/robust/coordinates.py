"""Coordinates for the steps of a robust fit, in which the weighted rows are nearly orthonormal.

One tolerance then suits every direction, whatever the columns' units, offsets and correlations. A
*model* has a coefficient for each shifted column of X, and then a constant, in units of `y_scale`.
"""

from typing import Any

import numpy as np

from fastlin.inputs.arrays import to_dense
from fastlin.inputs.table import ALL, Index
from fastlin.kernels.runtime.jit import Floats
from fastlin.linalg import basis, double_double
from fastlin.linalg.scale import floor_to_power_of_two, invert_nonzero
from fastlin.matrix.batches import BatchMatrix
from fastlin.solvers.gram.least_squares import LeastSquaresFit
from fastlin.solvers.unpenalised import find_free_features

_MAX_SPARSE_CONDITION = 1e5  # Up to this, sparse rows are only scaled, so that they stay sparse.
_MAX_SPARSE_DENSITY = 0.1
_MAX_OUTLIER_RATIO = 100
_MAX_MOMENT_FEATURES = 300  # Each chunk of a pass holds several matrices of this order.
MAX_MOMENT_CONDITION = 1e4  # Moments square it, and must still give a Hessian to about 8 digits.


class Coordinates:
    """The shifts, scales and basis of one fit, from its moments and a sample of `[X y weight]`."""

    def __init__(
        self,
        matrix: BatchMatrix,
        sample: Any,
        quantiles: Floats,
        fit_intercept: bool,
        l1: float,
        l2: float,
    ) -> None:
        p, sums = matrix.n_features, matrix.sums
        self.fit_intercept, self.total_weight = fit_intercept, matrix.total_weight
        is_dense, has_offset = isinstance(sample, np.ndarray), matrix.find_large_offsets()

        # Medians, unlike means, are near most rows even if some are 1e12.
        shifted = np.flatnonzero(has_offset | is_dense | (np.arange(p + 1) == p))
        columns, middle = to_dense(sample[:, shifted]).T, (sample.shape[0] - 1) // 2
        self.shift = np.zeros(p + 1)
        self.shift[shifted] = np.partition(columns, middle)[:, middle] * fit_intercept
        tail = min(quantiles.min(), 1 - quantiles.max())
        self.shift[p], self.y_scale = _choose_y_units(columns[-1], self.shift[p], quantiles, tail)
        self.magnitudes = np.zeros(p + 1)
        """The median magnitude of each shifted column."""
        sizes = np.abs(columns - self.shift[shifted, None])
        self.magnitudes[shifted] = np.partition(sizes, middle)[:, middle]
        high, low = sums.units.values.to_user(sums.means)
        means, deviations = high - self.shift + low, matrix.compute_rms(fit_intercept)[:p]
        self.rms = np.hypot(matrix.deviations, means) * np.append(deviations > 0, False)
        self.ridge = np.sqrt(l2) * np.sqrt(self.y_scale)
        """The square root of the L2 penalty, in a model's units."""

        self.standardiser = np.diag(np.append(deviations, 1))
        """Maps a model to its standardised coefficients, and its prediction at the means."""
        self.standardiser[p, :p] = offsets = means[:p] * fit_intercept
        self.origin = np.zeros(p + 1)
        """Of several optima, the result is the one that is nearest to this, when standardised."""
        self.origin[p] = (high[p] * has_offset[p] - self.shift[p]) / self.y_scale * fit_intercept

        directions = _Directions(matrix, fit_intercept, is_penalised=bool(l1 or l2))
        # Along nearly collinear columns, a penalty is far steeper than the loss and sets the unit.
        ridges = np.hypot(self.ridge, np.minimum(l1 / tail, self.rms[:p]))
        null_basis = np.empty((p, 0))
        if l1 or l2:
            null_basis = np.linalg.qr((directions.compute_null_space() * deviations).T)[0]
        steps = directions.compute_whitener(ridges, null_basis)
        self.is_sparse = (
            not is_dense
            and sample.nnz < _MAX_SPARSE_DENSITY * np.prod(sample.shape)
            and (np.abs(steps) @ self.rms[:p]).max(initial=1) < _MAX_SPARSE_CONDITION
        )
        if self.is_sparse:
            steps = np.diag(invert_nonzero(np.hypot(self.rms[:p], self.ridge)))[steps.any(axis=0)]
        constants = -steps @ offsets * (not self.is_sparse)
        # Dependent columns allow changes that alter no prediction. With an L1 penalty those are
        # further coordinates. Otherwise each step includes the one that minimises its norm.
        if l1:  # They are orthogonal to all others, so that the penalty is well conditioned.
            null_space = null_basis.T * invert_nonzero(deviations)
            null_steps = -(steps * deviations) @ null_basis @ null_space
        else:
            null_space, null_steps = steps[:0], directions.minimise_norms(steps) - steps
        intercept = np.eye(int(fit_intercept), p + 1, p)
        null_steps = np.vstack([intercept[:, :p], null_steps, null_space])
        row_basis = np.vstack([intercept, np.column_stack([steps, constants])])
        self.row_basis = np.pad(row_basis, [(0, len(null_space)), (0, 0)]).T
        """Maps shifted rows, with a last column of ones, to these coordinates."""
        self.model_basis = self.row_basis + np.vstack([null_steps.T, -null_steps @ offsets])
        """Maps a step to the change in a model."""
        self.condition = np.append(self.rms[:p], 1) @ np.abs(self.row_basis)
        """How much each coordinate amplifies rounding errors."""
        self.moments: Floats | None = None
        """The mean of `z·zᵀ` for the shifted rows of `[X y 1]`, if it can give Huber's Hessian."""
        is_accurate = sums.exponents is None and (self.condition < MAX_MOMENT_CONDITION).all()
        if is_dense and is_accurate and p <= _MAX_MOMENT_FEATURES:
            upper = np.pad(np.triu(sums.products[0], 1), [(0, 2), (0, 1)])
            centred = upper + upper.T + np.diag(np.append(sums.squares[0], 0))
            self.moments = centred / sums.weight + np.outer(*[np.append(means, 1)] * 2)

    def shift_rows(self, sample: Any) -> Any:
        """Return the shifted features of sampled rows, with a last column of ones."""
        shift = np.append(self.shift[:-1], -1)
        if isinstance(sample, np.ndarray):
            rows = sample[:, :-1] - shift
            rows[:, -1] = 1
            return rows
        from scipy.sparse import csr_array, hstack

        ones = csr_array(np.ones((sample.shape[0], 1)))
        return hstack([sample[:, :-2], 0 * ones], "csr") - ones @ csr_array(shift[None])

    def transform_rows(self, sample: Any) -> tuple[Any, Floats]:
        """Return sampled rows in these coordinates, and their fractions of the total weight."""
        rows, weights = self.shift_rows(sample), to_dense(sample[:, [-1]])[:, 0] / self.total_weight
        if isinstance(rows, np.ndarray):
            return (self.row_basis.T @ rows.T).T, weights  # Its columns are contiguous.
        return rows @ (type(rows)(self.row_basis) if self.is_sparse else self.row_basis), weights


def _choose_y_units(
    y: Floats, centre: float, quantiles: Floats, tail: float
) -> tuple[float, float]:
    """Return y's shift and scale. `tail` is the least fraction of rows on one side of any fit.

    Those rows must keep their digits even if all others, and so the median, are huge outliers.
    """
    nearest = min(np.quantile(y, quantiles, method="nearest"), key=abs)
    shift = nearest if abs(nearest) < abs(centre) / _MAX_OUTLIER_RATIO else centre
    max_scale = _MAX_OUTLIER_RATIO * find_typical(y - shift, tail / 2) / tail
    return shift, float(floor_to_power_of_two(min(find_typical(y - shift), max_scale)))


def find_typical(values: Floats, quantile: float = 0.5) -> float:
    """Return a quantile of the magnitudes that are not zero, or 1 if all are zero."""
    sizes = np.abs(values[values != 0]) if values.any() else np.ones(1)
    return float(np.partition(sizes, index := int((len(sizes) - 1) * quantile))[index])


class _Directions:
    """Changes to the coefficients, as rows, given the linear dependences that moments show."""

    def __init__(self, matrix: BatchMatrix, fit_intercept: bool, is_penalised: bool) -> None:
        self.n_features = p = matrix.n_features
        free = None if is_penalised else find_free_features(matrix, fit_intercept)
        self.features = np.flatnonzero(matrix.compute_rms(fit_intercept)[:p])
        self.features = self.features if free is None else np.intersect1d(self.features, free)
        self.sums = matrix.sums.uncentre_unless(fit_intercept).select(self.features)
        if is_penalised:
            self.sums = self.sums._replace(rounding=self.sums.float64_rounding)
            self.basis = basis.find_basis(self.sums.system)
        else:
            self.sums, self.basis, _ = LeastSquaresFit.from_sums(self.sums)

    def compute_whitener(self, ridges: Floats, null_basis: Floats) -> Floats:
        """Return changes in independent columns that are orthonormal, with `diag(ridges)`.

        Any `null_basis` selects those columns, so that no change is nearly parallel to it.
        """
        dependent = self.basis.dependent
        if null_basis.size:
            from scipy.linalg import qr

            _, pivots = qr(null_basis[self.features].T, mode="r", pivoting=True)
            dependent = pivots[: len(dependent)]
        independent = np.delete(np.arange(len(self.features)), dependent)
        sqrt_weight = np.sqrt(self.sums.total_weight)
        sums = self.sums.without_targets(independent)
        sums = sums.add_penalty(ridges[self.features[independent]] * sqrt_weight)
        return self._expand(basis.compute_whitener(sums.system) * sqrt_weight, independent)

    def minimise_norms(self, steps: Floats) -> Floats:
        """Return the changes of minimum norm that have the same effect on the predictions."""
        units = self.sums.system.units**-1
        coef = double_double.from_floats(units.to_scaled(steps.take(self.features, axis=1)))
        result = basis.compute_minimum_norm(self.sums.system, self.basis._replace(coef=coef))
        return self._expand(units.to_user(result[0]))

    def compute_null_space(self) -> Floats:
        """Return a change for each dependent column, that alters predictions only by a constant."""
        (_, dependent, relations, _), units = self.basis, self.sums.system.units
        vectors = np.eye(len(self.features))[dependent]
        if relations is not None:
            vectors -= (units[dependent, None] / units).to_user(relations[0])
        return self._expand(vectors)

    def _expand(self, rows: Floats, indices: Index = ALL) -> Floats:
        result = np.zeros((len(rows), self.n_features))
        result[:, self.features[indices]] = rows
        return result
