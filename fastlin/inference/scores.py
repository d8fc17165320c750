"""Each row's score, `weight · residual · [1, x - means]`. Robust covariances sum them."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from fastlin.inference.classical import Estimates
from fastlin.inputs import Dataset, Table
from fastlin.inputs.demeaned import DemeanedPart
from fastlin.inputs.factor import NO_COLUMN, FactorSplit
from fastlin.inputs.frequency import require_counts
from fastlin.inputs.table import as_index
from fastlin.kernels.inference.scores import add_by_cluster
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.moments import passes

# Rows are accepted as those of a fit if their residual norm and total weight are within these
# relative differences of the fit's. Summing in another order changes less than that: the moments
# determine a residual norm to about 9 digits, and a weight to 13.
_RESIDUAL_RTOL = 1e-8
_WEIGHT_RTOL = 1e-9


@dataclass(frozen=True)
class Checksum:
    """Totals over rows, which verify that they are the rows that a model was fitted on."""

    n_samples: int
    weight: float
    rss: Floats

    @classmethod
    def sum(cls, checksums: Iterable["Checksum"]) -> "Checksum":
        """Add one or more checksums."""
        return functools.reduce(cls.__add__, checksums)

    def __add__(self, other: "Checksum") -> "Checksum":
        n_samples = self.n_samples + other.n_samples
        return Checksum(n_samples, self.weight + other.weight, self.rss + other.rss)

    def require_match(self, estimates: Estimates) -> None:
        """Raise unless `n_samples`, `weight` and `rss` match the fit's moments."""
        sums = estimates.sums
        hint = "Pass the X, y and sample_weight that the model was fitted on."
        if self.n_samples != estimates.n_samples:
            raise ValueError(
                f"The data has {self.n_samples} rows with positive weight, but the fit had "
                f"{estimates.n_samples}. {hint}"
            )
        p = sums.n_features
        actual = np.sqrt(self.rss)
        expected = np.sqrt(estimates.rss)
        feature_rounding = (np.abs(estimates.basis.coef[0]) * sums.rounding[:p]).sum(axis=1)
        rounding = sums.rounding[p:] + feature_rounding
        is_same_rss = (np.abs(actual - expected) <= _RESIDUAL_RTOL * expected + rounding).all()
        if not (is_same_rss and abs(self.weight / sums.total_weight - 1) < _WEIGHT_RTOL):
            raise ValueError(f"The data's weights or residuals are not those of the fit. {hint}")


def sum_results(results: Iterable[tuple[Checksum, Floats]]) -> tuple[Checksum, Floats]:
    """Add the checksums and the arrays of several chunks, in order."""
    return functools.reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]), results)


class RowScores:
    """Computes rows' residuals and scores for one fit. It is small enough to send to workers."""

    def __init__(self, estimates: Estimates, with_leverage: bool = False) -> None:
        sums = estimates.sums
        self.residual_model = estimates.build_residual_model(with_leverage)
        self.base_leverage = estimates.fit_intercept / sums.total_weight
        self.units, self.independent = sums.units, estimates.independent
        self.n_targets, self.is_frequency = sums.n_targets, estimates.is_frequency

    def get_precisions(self, weights: Floats) -> Floats:
        """Return the weight of one observation in each row."""
        return np.sign(weights) if self.is_frequency else weights

    def compute_residuals(
        self, data: Dataset, rows: range
    ) -> tuple[Floats, Floats, Floats, Checksum]:
        """Return `√weight · residual` in scaled units, the weights, leverages and a checksum."""
        residuals, distances = self.residual_model(data, rows)
        weights = data.read_weights(as_index(rows))
        with np.errstate(invalid="ignore", over="ignore"):
            if data.weights:
                residuals *= np.sqrt(weights)
                distances[weights == 0] = 0
            residuals = self.units.target_norms[:, None].to_scaled(residuals)
            n_samples = int(np.count_nonzero(weights)) if data.weights else len(rows)
            if self.is_frequency and np.isfinite(weights.sum()):
                require_counts(weights)
                n_samples = round(weights.sum())
            rss = np.einsum("ij,ij->i", residuals, residuals)
            checksum = Checksum(n_samples, weights.sum(), rss)
            leverages = self.get_precisions(weights) * (self.base_leverage + distances)
            return residuals, weights, leverages, checksum

    def add_scores(self, data: Dataset, rows: range, codes: Ints, totals: Floats) -> Checksum:
        """Add each row's scores to `totals[:, its code]`, indexed [target, cluster, term]."""
        if not data.X.is_in_place:  # X is read twice.
            data, rows = data.load_rows(as_index(rows)), range(len(rows))
        residuals, weights, _, checksum = self.compute_residuals(data, rows)
        factors = np.ascontiguousarray(residuals * np.sqrt(weights) if data.weights else residuals)
        shift = self.residual_model.planes.shift[: data.X.n_columns]
        factor_split = FactorSplit.from_table(data.X)
        if not data.X.n_columns:
            for target_factors, target_totals in zip(factors, totals, strict=True):
                np.add.at(target_totals[:, 0], codes, target_factors)
        elif part := DemeanedPart.from_table(data.X):  # Its model has no intercept.
            (clusters, local_codes), part = np.unique(codes, return_inverse=True), part.take(rows)
            for target_factors, target_totals in zip(factors, totals, strict=True):
                multipliers = csr_array((target_factors, (local_codes, np.arange(len(rows)))))
                target_totals[clusters, 1:] += part.combine_rows(multipliers)
        elif factor_split:
            for target_factors, target_totals in zip(factors, totals, strict=True):
                _add_with_levels(factor_split, rows, shift, target_factors, codes, target_totals)
        else:
            add_by_cluster(data.X.iter_spans(rows), rows.start, shift, factors, codes, totals)
        return checksum

    def compute_sandwich(self, scores: Floats, bread: Floats) -> Floats:
        """Return, for each target, the sum of the outer products of `bread @ score`.

        Applying the bread before the products keeps the rounding error proportional to the
        condition number, not to its square.
        """
        terms = np.append(0, self.independent + 1)
        units = self.units.terms[terms]
        products = []
        for target_scores in scores:
            selected = target_scores if len(terms) == scores.shape[2] else target_scores[:, terms]
            influences = (bread @ units.to_scaled(selected).T).T  # Columns are faster to read.
            table = Table("influences", [influences], *influences.shape)
            products.append(passes.compute_gram(table, exact=False, n_jobs=1)[0])
        return np.array(products)

    def compute_bartlett_sandwich(self, scores: Floats, maxlags: int, bread: Floats) -> Floats:
        """Like `compute_sandwich`, for moving sums of `scores`, which it overwrites.

        They are the sums of `maxlags + 1` periods that end after the first `maxlags + 1`.
        """
        width = maxlags + 1
        np.cumsum(scores, axis=1, out=scores)
        return self.compute_sandwich(scores[:, width:] - scores[:, :-width], bread) / width


def _add_with_levels(
    X: FactorSplit, rows: range, shift: Floats, factors: Floats, codes: Ints, totals: Floats
) -> None:
    """Implement `add_by_cluster` for categorical columns, without forming their indicators."""
    first, last = int(codes.min()), int(codes.max())
    clusters, local_codes = np.arange(first, last + 1), codes - first
    if len(clusters) > len(codes):
        clusters, local_codes = np.unique(codes, return_inverse=True)
    numeric_sums = np.zeros((len(clusters), X.numeric.n_columns + 1))
    if X.numeric.n_columns:
        spans, shifts = X.numeric.iter_spans(rows), shift[X.numeric_columns]
        add_by_cluster(spans, rows.start, shifts, factors[None], local_codes, numeric_sums[None])
    else:
        numeric_sums[:, 0] = np.bincount(local_codes, factors, len(numeric_sums))
    increments = np.outer(numeric_sums[:, 0], np.append(0, -shift))
    increments[:, np.append(0, X.numeric_columns + 1)] = numeric_sums
    for factor, start in zip(X.factors, X.starts, strict=True):
        columns = factor.read_column_indices(as_index(rows))
        indices = local_codes * increments.shape[1] + (1 + start + columns)
        np.add.at(increments.ravel(), indices, factors * (columns != NO_COLUMN))
    totals[clusters] += increments
