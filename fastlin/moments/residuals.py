"""A further pass over the rows, for the residuals and leverages that moments do not determine."""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fastlin.inputs import Dataset, Table
from fastlin.inputs.demeaned import DemeanedPart
from fastlin.inputs.factor import FactorSplit
from fastlin.inputs.table import Index, as_index
from fastlin.kernels.moments.levels import add_effects
from fastlin.kernels.moments.residuals import ResidualTerms, measure_rows
from fastlin.kernels.runtime.jit import Floats
from fastlin.kernels.runtime.packing import BLOCK_ROWS
from fastlin.linalg import double_double
from fastlin.moments.sums import CentredSums
from fastlin.parallel import threads
from fastlin.parallel.blas import serial_blas

_MAX_LEVERAGE = 1e3  # If one level's vector alone gives more, the table's entries cancel too much.


class LevelDistances(NamedTuple):
    """Whitened distances of rows with factors, at a cost independent of the number of levels.

    A whitened row is `W z + Σ v`: z is its centred numeric columns, and each of its levels has a
    vector v. With `W = QR`, the projection on Q has only as many entries as z. The rest depends on
    the levels alone, so its squared norm is a sum of entries of `products`, which are the products
    of the vectors' remainders. Slots are laid out as in `FactorSplit.slot_edges`.
    """

    shift: Floats
    triangle: Floats
    """Rᵀ."""
    projections: Floats
    """For each slot, `Qᵀv`."""
    products: Floats

    @classmethod
    def from_whitener(
        cls, X: FactorSplit, shift: Floats, whitener: Floats, mean_weight: float
    ) -> "LevelDistances | None":
        """Prepare for `|whitener @ (x - shift)|²`. Return None if that would lose digits."""
        edges = X.slot_edges
        vectors = np.zeros((len(whitener), edges[-1]))
        with serial_blas:
            for factor, start, first in zip(X.factors, X.starts, edges, strict=False):
                span, slots = slice(start, start + factor.shape[1]), vectors[:, first:]
                slots[:, : factor.shape[1]] = whitener[:, span]
                slots[:, : factor.shape[1] + 1] -= (whitener[:, span] @ shift[span])[:, None]
            basis, triangle = np.linalg.qr(whitener[:, X.numeric_columns])
            projections = vectors.T @ basis
            vectors -= basis @ projections.T
            products = vectors.T @ vectors
        if not products.diagonal().max() * mean_weight <= _MAX_LEVERAGE:
            return None
        return cls(shift[X.numeric_columns], triangle.T, projections, products)

    def __call__(self, X: FactorSplit, rows: Index) -> Floats:
        """Return the distance of each row."""
        slots = [
            np.arange(*ends)[factor.read_column_indices(rows)]
            for factor, ends in zip(X.factors, itertools.pairwise(X.slot_edges), strict=True)
        ]
        with serial_blas:
            projections = (X.numeric.read(rows) - self.shift) @ self.triangle
        distances = np.zeros(len(projections))
        for k, slot in enumerate(slots):
            projections += self.projections.take(slot, axis=0)
            distances += self.products.diagonal()[slot]
            for other in slots[:k]:
                distances += 2 * self.products.take(slot * len(self.products) + other)
        return np.maximum(distances, 0) + np.einsum("ij,ij->i", projections, projections)


@dataclass
class ResidualModel:
    """Linear models through the means of some sums. Call it to get the residuals of rows."""

    planes: ResidualTerms
    mean_weight: float
    _cached_distances: list[LevelDistances | None] = field(default_factory=list)
    _cached_coef: list[tuple[Floats, Floats]] = field(default_factory=list)

    @classmethod
    def from_sums(
        cls, sums: CentredSums, coef: Floats, whitener: Floats | None = None
    ) -> "ResidualModel":
        """Take a row of `coef` for each target, and any matrix that whitens the features.

        If the sums have no targets, `coef` may have any number of rows, and y is taken as zero.
        """
        shift, remainder = sums.units.values.to_user(sums.means)
        offsets = (coef * remainder[: sums.n_features]).sum(axis=1)
        if sums.n_targets:
            offsets -= remainder[sums.n_features :]
        whitener = np.empty((0, 0)) if whitener is None else np.ascontiguousarray(whitener)
        planes = ResidualTerms(
            np.ascontiguousarray(shift), np.ascontiguousarray(-coef), offsets, whitener
        )
        return cls(planes, sums.total_weight / sums.n_samples)

    def __call__(self, data: Dataset, rows: range) -> tuple[Floats, Floats]:
        """Return the residuals, indexed [model, row], and each row's `|whitener @ (x - mean)|²`."""
        if (part := DemeanedPart.from_table(data.X)) and not self.planes.whitener.size:
            return self._compute_demeaned_residuals(part, data.y, rows), np.zeros(len(rows))
        factor_split = FactorSplit.from_table(data.X)
        if factor_split and not self.planes.whitener.size:
            return self._compute_level_residuals(factor_split, data.y, rows), np.zeros(len(rows))
        if factor_split and (level_distances := self.get_level_distances(factor_split)):
            residuals = self._compute_level_residuals(factor_split, data.y, rows)
            return residuals, level_distances(factor_split, as_index(rows))
        return measure_rows(data.X.concatenate_columns(data.y).iter_spans(rows), rows, self.planes)

    def get_level_distances(self, X: FactorSplit) -> LevelDistances | None:
        """Return the tables for distances of rows like these. The first call builds them."""
        if not self._cached_distances:
            terms = self.planes.shift, self.planes.whitener, self.mean_weight
            self._cached_distances.append(LevelDistances.from_whitener(X, *terms))
        return self._cached_distances[0]

    def _compute_demeaned_residuals(self, X: DemeanedPart, y: Table, rows: range) -> Floats:
        """Return the residuals of a model with no intercept, from the stored entries of X."""
        X = X.take(rows)
        with serial_blas:
            if not self._cached_coef:
                self._cached_coef.append(X.split_coef(self.planes.factors))
            sparse_coef, dense_coef = self._cached_coef[0]
            residuals = X.matrix @ sparse_coef + X.dense @ dense_coef
        return (residuals + y.read(as_index(rows)) if y.n_columns else residuals).T

    def _compute_level_residuals(self, X: FactorSplit, y: Table, rows: range) -> Floats:
        """Return residuals by indexing the levels' effects. Their means move into the offsets."""
        (shift, neg_coef, offsets, _), numeric = self.planes, X.numeric_columns
        p = neg_coef.shape[1]
        level_means = shift[:p].copy()
        level_means[numeric] = 0
        planes = ResidualTerms(
            np.append(shift[numeric], shift[p:]),
            neg_coef.take(numeric, axis=1),
            offsets - (neg_coef * level_means).sum(axis=1),
            np.empty((0, 0)),
        )
        if (values := X.numeric.concatenate_columns(y)).n_columns:
            residuals = np.ascontiguousarray(measure_rows(values.iter_spans(rows), rows, planes)[0])
        else:
            residuals = planes.offsets[:, None].repeat(len(rows), axis=1)
        codes, effects = X.codes.take(rows), X.gather_effects(neg_coef, missing_effect=0)
        add_effects(codes.iter_spans(range(len(rows))), X.offsets, effects, residuals)
        return residuals


def correct_residual_squares(
    sums: CentredSums, data: Dataset, coef: Floats, n_jobs: int | None
) -> CentredSums:
    """Adjust each target's sum of squares to agree with residuals measured on the rows.

    The sums give the residual sum of squares as `yᵀy - βᵀXᵀy`. For a near-perfect fit, that
    difference is lost in float64's rounding.
    """
    p, units = sums.n_features, sums.units
    model = ResidualModel.from_sums(sums, units.coef.to_user(coef))

    def sum_chunk(chunk: range) -> Floats:
        total = np.zeros(len(coef))
        for rows in data.y.iter_blocks(chunk, max(1 << 15, BLOCK_ROWS * len(coef))):
            residuals = model(data, range(rows.start, rows.stop))[0]
            if data.weights:
                sqrt_weights, zeros = np.sqrt(data.weights.read(rows).T), np.zeros_like(residuals)
                residuals = np.multiply(residuals, sqrt_weights, out=zeros, where=sqrt_weights > 0)
            residuals = units.target_norms[:, None].to_scaled(residuals)
            total += np.vecdot(residuals, residuals)
        return total

    chunks = threads.split_rows(data.X.n_rows, len(model.planes.shift) / 3)
    with serial_blas:
        measured_rss = np.sum(threads.run_tasks(sum_chunk, chunks, n_jobs), axis=0)
    implied_rss = sums.compute_rss(coef)
    corrected = sums._replace(packed=sums.packed.copy())
    explained = double_double.add(sums.squares[:, None, p:], -implied_rss[:, None])
    squares = double_double.add(explained, double_double.from_floats(measured_rss[None]))
    corrected.squares[:, p:] = squares[:, 0]
    return corrected
