"""The matrix D of the dual method, and the equations `D @ coef = values` that it solves.

With an intercept, only the differences between rows matter, so `D[i] = X[i + 1] - X[0]`. They are
taken in double-double, after subtracting the first value from each column where that is exact in
float64. With no intercept, `D = X`. Rows that depend on others are dropped from the equations.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastlin.inputs import Dataset, Table
from fastlin.inputs.table import ALL, Index
from fastlin.inputs.validation import require_finite, require_valid_weights
from fastlin.kernels.moments.sums import SUM_PRECISION
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg import double_double
from fastlin.linalg.basis import System, find_basis, solve_semidefinite
from fastlin.linalg.scale import floor_to_power_of_two
from fastlin.matrix import RowMatrix
from fastlin.moments import MAX_FEATURES, compute_sums, passes
from fastlin.parallel import threads
from fastlin.parallel.blas import serial_blas
from fastlin.solvers.gram.least_squares import LeastSquaresFit

Result = TypeVar("Result")
_MAX_PANEL_ELEMENTS = 1 << 17  # A panel this size stays in the level-2 cache.
_MAX_DEFERRED_SCALE = 2.0**40  # Up to here, scaling after the products keeps them in range.


class _DenseReader:
    """Reads `(X - shift) · scale`, a panel of columns at a time."""

    def __init__(self, X: Table, rows: Index, n_rows: int, n_jobs: int | None) -> None:
        self.X, self.rows, self.n_rows, self.n_jobs = X, rows, n_rows, n_jobs
        self.shift = np.zeros(X.n_columns)

    def compute_ranges(self) -> Floats:
        """Return each column's first, minimum and maximum value."""

        def scan_panel(columns: slice) -> Floats:
            block = self.X.read(self.rows, columns)
            return np.stack([block[0], block.min(axis=0), block.max(axis=0)])

        return np.hstack(self.map_panels(scan_panel))

    def read_block(self, columns: Index, scale: Floats) -> Floats:
        """Return some columns."""
        block = self.X.read(self.rows, columns)
        if not self.shift[columns].any():
            return block * scale[columns]
        block = block - self.shift[columns]
        block *= scale[columns]
        return block

    def transpose_scaled(self, scale: Floats) -> tuple[Table, float]:
        """Return the transpose as a table, and a factor by which it must still be multiplied."""
        X, shape = self.X, (self.X.n_columns, self.n_rows)
        is_one_array = self.rows is ALL and X.is_one_array
        if is_one_array and self._can_defer_scale(scale) and np.ptp(scale) == 0:
            return Table("X", [X.to_arrays()[0].T], *shape), scale[0]
        return Table.from_function("X", shape, lambda rows: self.read_block(rows, scale).T), 1

    def sum_columns(self, columns: Ints, outer: Floats, linear: Floats) -> tuple[Floats, Floats]:
        """Return `Σ outer · x xᵀ` and `Σ linear · x` over some columns x."""
        products, sums = np.zeros((self.n_rows, self.n_rows)), np.zeros(self.n_rows)
        for panel in self._split_panels(len(columns)):
            block = self.X.read(self.rows, columns[panel]) - self.shift[columns[panel]]
            products += block * outer[panel] @ block.T
            sums += block @ linear[panel]
        return products, sums

    def combine_rows(self, factors: Floats, scale: Floats) -> Floats:
        """Return combinations of the rows."""
        if self._can_defer_scale(scale):
            panels = self.map_panels(lambda columns: factors @ self.X.read(self.rows, columns))
            return np.hstack(panels) * scale
        return np.hstack(self.map_panels(lambda panel: factors @ self.read_block(panel, scale)))

    def map_panels(self, function: Callable[[slice], Result]) -> list[Result]:
        """Return `function(columns)` for each panel."""
        with serial_blas:
            return threads.run_tasks(function, self._split_panels(self.X.n_columns), self.n_jobs)

    def _can_defer_scale(self, scale: Floats) -> bool:
        """Return whether results can be scaled instead of the elements, which avoids a copy."""
        limit = _MAX_DEFERRED_SCALE
        return not self.shift.any() and 1 / limit < scale.min() <= scale.max() < limit

    def _split_panels(self, n_columns: int) -> list[slice]:
        width = max(8, _MAX_PANEL_ELEMENTS // self.n_rows)
        return [slice(first, first + width) for first in range(0, n_columns, width)]


class _SparseReader(_DenseReader):
    """Its cost is proportional to the non-zeros. Only a column with no zero is shifted."""

    def __init__(self, X: Table, rows: Index, n_rows: int, n_jobs: int | None) -> None:
        super().__init__(X, rows, n_rows, n_jobs)
        self.transposed = X.to_csr()[rows].T.tocsr().astype(np.float64, copy=False)

    def compute_ranges(self) -> Floats:
        matrix, (first, low, high) = self.transposed, np.zeros((3, self.X.n_columns))
        counts = np.diff(matrix.indptr)
        starts, has_zero = matrix.indptr[:-1][counts > 0], counts < self.n_rows
        first[counts > 0] = np.where(matrix.indices[starts] == 0, matrix.data[starts], 0)
        for values, extreme in (low, np.minimum), (high, np.maximum):
            values[counts > 0] = extreme.reduceat(matrix.data, starts)
            values[has_zero] = extreme(values[has_zero], 0)
        return np.stack([first, low, high])

    def read_block(self, columns: Index, scale: Floats) -> Floats:
        return (self.transposed[columns].toarray().T - self.shift[columns]) * scale[columns]

    def transpose_scaled(self, scale: Floats) -> tuple[Table, float]:
        return Table.from_sparse("X", self._shift_and_scale(scale)), 1

    def sum_columns(self, columns: Ints, outer: Floats, linear: Floats) -> tuple[Floats, Floats]:
        matrix = self._shift_and_scale(np.ones(self.X.n_columns))[columns]
        return (matrix.T @ matrix.multiply(outer[:, None])).toarray(), matrix.T @ linear

    def combine_rows(self, factors: Floats, scale: Floats) -> Floats:
        return (self._shift_and_scale(scale) @ factors.T).T

    def _shift_and_scale(self, scale: Floats) -> Any:
        matrix, counts = self.transposed.copy(), np.diff(self.transposed.indptr)
        matrix.data -= self.shift.repeat(counts)
        matrix.data *= scale.repeat(counts)
        return matrix


class RowDifferences:
    """The rows with positive weight, and products with D."""

    def __init__(self, matrix: RowMatrix, fit_intercept: bool) -> None:
        data, X, n_jobs = matrix.data, matrix.data.X, matrix.n_jobs
        if X.n_rows > MAX_FEATURES:
            raise ValueError(
                f"X has {X.n_rows:,} rows and {X.n_columns:,} columns, but this fit's limit on the "
                f"smaller of the two is {MAX_FEATURES:,}."
            )
        require_finite(data.y, data.weights, suggest_drop=True)  # The ranges below check X.
        require_valid_weights(data.weights)
        self.fit_intercept, self.n_jobs, self.n_rows = fit_intercept, n_jobs, X.n_rows
        weights = data.read_weights()
        # The first row is the origin of the others, so it should have the largest weight.
        by_weight = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
        self.rows: Index = by_weight if data.weights else ALL
        self.weights, self.y = weights[self.rows], data.y.read(self.rows)
        self.is_sparse = X.is_sparse
        reader_type = _SparseReader if X.is_sparse else _DenseReader
        self._reader = reader_type(X, self.rows, len(self.y), n_jobs)

        first, low, high = self._reader.compute_ranges()
        self.max_abs = np.maximum(high, -low)
        if not np.isfinite(self.max_abs).all():
            data.require_valid()
        self.origin = first if fit_intercept else np.zeros(X.n_columns)
        """The point that rows are measured from."""
        half_deviation = np.maximum(high / 2 - self.origin / 2, self.origin / 2 - low / 2)
        is_shifted = half_deviation < np.abs(self.origin) / 4
        self._reader.shift = self.origin * is_shifted
        self.resolution = SUM_PRECISION * np.where(is_shifted, 2 * half_deviation, self.max_abs)
        """The smallest change to an element of each column that the products resolve."""
        self.amplitude = high / 2 - low / 2 if fit_intercept else self.max_abs
        """The size of each column's variation."""

    def subtract_first(self, values: Floats) -> Floats:
        """With an intercept, subtract the first entry along the last axis from the others."""
        if not self.fit_intercept:
            return values
        return double_double.add(values[:, :, 1:], -values[:, :, :1])

    def read_columns(self, columns: Ints, scale: Floats) -> Floats:
        """Return some columns of `D * scale` as rows, in double-double."""
        block = self._reader.read_block(columns, scale)
        return self.subtract_first(double_double.from_floats(block.T))

    def expand_factors(self, factors: Floats) -> Floats:
        """Turn factors for D's rows, along the last axis, into those for the rows themselves."""
        if not self.fit_intercept:
            return factors
        return np.concatenate([-factors.sum(axis=-1, keepdims=True), factors], axis=-1)

    def sum_columns(self, columns: Ints, outer: Floats, linear: Floats) -> tuple[Floats, Floats]:
        """Return `Σ outer · d dᵀ` and `Σ linear · d` over some columns d of D, in float64."""
        products, sums = self._reader.sum_columns(columns, outer, linear)
        if not self.fit_intercept:
            return products, sums
        return _difference_products(products)[0], sums[1:] - sums[0]

    def compute_products(
        self, scale: Floats, exact: bool, column_weights: Floats | None = None
    ) -> tuple[Floats, Floats]:
        """Return `D diag(column_weights · scale²) Dᵀ` in double-double.

        Also return each row's sum of squares, which bounds its rounding error. Only scaling by
        powers of two is exact.
        """
        table, factor = self._reader.transpose_scaled(scale)
        weights = None
        if column_weights is not None:
            weights = Table("weights", [column_weights[:, None]], len(column_weights), 1)
        products = passes.compute_gram(table, exact, self.n_jobs, weights)
        products *= factor**2
        squares = products[0].diagonal()
        if not self.fit_intercept:
            return products, squares
        if not exact:
            return _difference_products(products[0]), squares[1:] + squares[0]
        row_differences = double_double.add(products[:, 1:], -products[:, :1])
        return self.subtract_first(row_differences), squares[1:] + squares[0]

    def multiply_rows(self, coef: Floats, scale: Floats) -> Floats:
        """Return `coef @ (X * scale)ᵀ`, plus a constant in each row if there is an intercept."""
        reader = self._reader
        panels = reader.map_panels(lambda panel: coef[:, panel] @ reader.read_block(panel, scale).T)
        return np.sum(panels, axis=0)

    def combine_rows(self, factors: Floats, scale: Floats, exact: bool) -> Floats:
        """Return `factors @ D * scale`, given double-double factors."""
        if not exact:
            return self._reader.combine_rows(self.expand_factors(factors[0]), scale)
        if self.fit_intercept:
            minus_ones = double_double.from_floats(np.full((factors.shape[2], 1), -1.0))
            factors = np.concatenate([double_double.matmul(factors, minus_ones), factors], axis=2)

        def combine_panel(columns: slice) -> Floats:
            block = double_double.from_floats(self._reader.read_block(columns, scale))
            return double_double.matmul(factors, block)[0]

        return np.hstack(self._reader.map_panels(combine_panel))


def _difference_products(products: Floats) -> Floats:
    """Turn the products of rows into those of D's, as double-doubles with zero low parts."""
    result = np.zeros((2, len(products) - 1, len(products) - 1))
    np.subtract(products[1:, 1:], products[0, 1:], out=result[0])
    result[0] -= products[1:, :1] - products[0, 0]
    return result


class Equations(NamedTuple):
    """Rows of D, and the values that the best unpenalised fit gives them."""

    retained: Ints
    values: Floats
    """Double-double, with a row for each target."""
    precision: Floats | None = None
    """If rows were dropped, H in double-double: an error e in `values` adds `eᵀHe` to the loss."""

    @classmethod
    def from_all_rows(cls, space: RowDifferences) -> "Equations":
        """Assume that the rows are independent, so that the fit passes through each."""
        values = space.subtract_first(double_double.from_floats(space.y.T))
        return cls(np.arange(values.shape[2]), values)

    @classmethod
    def from_independent_rows(cls, space: RowDifferences, epsilons: Floats) -> "Equations":
        """Drop the rows that others explain to within rounding, given each column's epsilon."""
        # Each column is measured in its own rounding, so that units cannot affect the rank.
        stored = 2 * epsilons * space.max_abs
        rounding = stored + space.resolution
        scale = (space.amplitude > stored) / floor_to_power_of_two(rounding)
        noise = float(np.linalg.norm(rounding * scale))
        products = space.compute_products(scale, exact=True)[0]
        basis = find_basis(System.from_matrix(products, rounding=noise))
        if basis.relations is None:
            return cls.from_all_rows(space)

        # Each row is a combination of the retained rows. Regress y on its factors.
        design = np.eye(basis.relations.shape[2])
        design[basis.dependent] = basis.relations[0]
        retained = np.delete(np.arange(len(design)), basis.dependent)
        design = np.pad(design, [(space.fit_intercept, 0), (0, 0)])
        data = Dataset.from_arguments(design, space.y, space.weights)
        sums = (
            compute_sums(data, space.n_jobs).select(retained).uncentre_unless(space.fit_intercept)
        )
        precision = sums.units.products.to_user(sums.products)[:, :, : len(retained)]
        values = sums.units.coef.to_user(LeastSquaresFit.from_sums(sums).coef)
        return cls(retained, values, precision)

    def compute_covariance(self, space: RowDifferences, factor: float) -> Floats:
        """Return `factor · H⁻¹` in float64, if no rows were dropped."""
        first, variances = int(space.fit_intercept), factor / space.weights
        covariance = np.full((len(self.retained),) * 2, first * variances[0])
        covariance.ravel()[:: len(covariance) + 1] += variances[first:]
        return covariance

    def compute_covariance_dd(self, space: RowDifferences) -> Floats:
        """Return H⁻¹ in double-double."""
        if self.precision is not None:
            identity = double_double.from_floats(np.eye(len(self.retained)))
            return solve_semidefinite(self.precision, identity, in_double_double=True)
        first, variances = int(space.fit_intercept), 1 / space.weights
        origin_variance = double_double.from_floats(np.full((1, 1), first * variances[0]))
        diagonal = double_double.from_floats(np.diag(variances[first:]))
        return double_double.add(diagonal, origin_variance)
