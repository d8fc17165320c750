"""The classical covariance `σ² (XᵀWX)⁻¹`, and the other statistics that moments determine.

Everything is in scaled units, and covers only the linearly independent features, with the intercept
first. A model with no intercept has zeros at that index.
"""

import functools
from dataclasses import dataclass

import numpy as np

from fastlin.inputs import Dataset, Table
from fastlin.inputs.table import MAX_BLOCK_ELEMENTS
from fastlin.kernels.moments.sums import SUM_PRECISION
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg import basis, double_double
from fastlin.moments import CentredSums
from fastlin.moments.residuals import ResidualModel
from fastlin.parallel import threads
from fastlin.solvers.unpenalised import NormalEquations

# A residual norm below this fraction of `residual_scales` is treated as rounding error. It can be
# below SUM_PRECISION, because that bound is conservative.
_MIN_RESIDUAL_FRACTION = SUM_PRECISION / 10
# Above this fraction, an estimate's rounding error is negligible beside its standard error.
_NEAR_PERFECT = 1e-8
# Collinearity amplifies rounding by at most this factor before the exact kernel takes over.
_MAX_AMPLIFICATION = 300
# Above this variance inflation, a linear combination's variance keeps under 9 digits in float64.
_MAX_INFLATION = 1e7
# A new row satisfies a linear dependence among the features if its violation is at most this many
# times the rounding error of a typical fitted row. The factor allows for larger values in new rows.
_INPUT_ROUNDING_FACTOR = 100
# The same for the rounding error of float64 arithmetic, which is so small that this can be larger.
_FLOAT64_ROUNDING_FACTOR = 1e6
# A column of zeros has no rounding error, so any other value must exceed its tolerance.
_ZERO_COLUMN_TOLERANCE = 1e-100


@dataclass
class Estimates:
    """A least-squares solution and its classical statistics, for all targets."""

    equations: NormalEquations
    n_absorbed: int = 0
    """The number of parameters in the fixed effects that were subtracted from the columns."""
    n_nested: int = 0
    """How many of those are nested in the clusters. The small-sample correction excludes them."""
    is_frequency: bool = False
    """Whether a weight counts identical rows. Otherwise it is a precision."""

    @property
    def fit_intercept(self) -> bool:
        """Whether the model has an intercept."""
        return self.equations.fit_intercept

    @property
    def features(self) -> Ints | None:
        """The model's features other than reference levels, or None if that is all of them."""
        return self.equations.features

    def select_features(self, X: Table) -> Table:
        """Return X without the columns of reference levels."""
        return X if self.features is None else X.select(self.features)

    @property
    def sums(self) -> CentredSums:
        """The sums that the model was solved from."""
        return self.equations.fit.sums

    @property
    def basis(self) -> basis.Basis:
        """The solution on the independent features."""
        return self.equations.fit.basis

    @functools.cached_property
    def independent(self) -> Ints:
        """The indices of the features in the basis."""
        return np.delete(np.arange(self.sums.n_features), self.basis.dependent)

    @property
    def rank(self) -> int:
        """The number of parameters that the data determines, with any intercept."""
        return len(self.independent) + self.fit_intercept

    @property
    def n_samples(self) -> int:
        """The number of observations."""
        return round(self.sums.total_weight) if self.is_frequency else self.sums.n_samples

    @property
    def df_resid(self) -> int:
        """The residual degrees of freedom."""
        return self.n_samples - self.rank - self.n_absorbed

    @functools.cached_property
    def has_constant(self) -> bool:
        """Whether there is an intercept, or columns that add up to a constant."""
        if self.n_absorbed:
            return False
        equations = self.equations
        return self.fit_intercept or equations.with_intercept.fit.rank < equations.fit.rank

    @property
    def is_weighted(self) -> bool:
        """Whether a row with positive weight has a weight other than one.

        The weights are all 1 exactly when both their arithmetic and geometric means are 1.
        """
        return self.sums.total_weight != self.sums.n_samples or self.sums.log_weights != 0

    @property
    def weights_type(self) -> str | None:
        """What the weights are, or None if there are none."""
        return "frequency" if self.is_frequency else "precision" if self.is_weighted else None

    @property
    def total_squares(self) -> Floats:
        """Each target's sum of squares, about its mean if the model has a constant."""
        sums = self.equations.centred if self.has_constant else self.sums
        return sums.norms[sums.n_features :] ** 2

    @functools.cached_property
    def residual_scales(self) -> Floats:
        """For each target, `|y| + Σ |coef| · |x|`: the magnitude that cancels in its residuals."""
        norms, p = self.sums.norms, self.sums.n_features
        return norms[p:] + (np.abs(self.basis.coef[0]) * norms[:p]).sum(axis=1)

    @functools.cached_property
    def rss(self) -> Floats:
        """Each target's residual sum of squares, or zero if the sums cannot resolve it."""
        rss = self.sums.compute_rss(self.basis.coef[0])[0]
        return np.where(rss > (_MIN_RESIDUAL_FRACTION * self.residual_scales) ** 2, rss, 0)

    @functools.cached_property
    def variances(self) -> Floats:
        """Each target's residual variance at a weight of one."""
        return self.rss / (self.df_resid if self.df_resid > 0 else np.nan)

    @functools.cached_property
    def bread(self) -> Floats:
        """The double-double matrix that maps a sum of scores to a change in the parameters."""
        r, sums = len(self.independent), self.sums.without_targets(self.independent)
        identity = double_double.from_floats(np.eye(r))
        right_sides = np.concatenate([-sums.means[:, None], identity], axis=1)
        bread = np.zeros((2, r + 1, r + 1))
        bread[:, :, 1:] = basis.solve_semidefinite(sums.products, right_sides)
        bread[0, 0, 0] = self.fit_intercept / sums.weight
        return bread

    @functools.cached_property
    def inverse(self) -> Floats:
        """`(XᵀX)⁻¹`, where X has its column of ones."""
        means = self.sums.means[:, self.independent, None]
        inverse = self.bread.copy()
        inverse[:, :, :1] = double_double.add_matmul(inverse[:, :, :1], inverse[:, :, 1:], -means)
        return inverse[0]

    @functools.cached_property
    def sensitivities(self) -> Floats:
        """For each term, `|a|`, where the estimate is `aᵀy`."""
        return np.sqrt(self.inverse.diagonal())

    @functools.cached_property
    def is_ill_conditioned(self) -> bool:
        """Whether terms are nearly collinear, as a timestamp is with the intercept."""
        sums = self.sums
        squares = np.append(sums.weight, sums.squares[0, self.independent])
        return bool((self.inverse.diagonal() * squares > _MAX_INFLATION).any())

    @functools.cached_property
    def influence_bounds(self) -> Floats:
        """The same without cancellation among the columns. It scales errors in sums of scores."""
        column_norms = np.append(np.sqrt(self.sums.weight), self.sums.norms[self.independent])
        return (np.abs(self.bread[0]) * column_norms).sum(axis=1)

    def compute_noise_bounds(self) -> Floats:
        """Return, for each target and term, the largest estimate that rounding alone can give.

        It is zero unless the fit is so near perfect that this can exceed a standard error.
        """
        sums, p = self.sums, self.sums.n_features
        rounding = sums.rounding[p:] + (np.abs(self.basis.coef[0]) * sums.rounding[:p]).sum(axis=1)
        is_near_perfect = np.sqrt(self.rss) <= rounding + _NEAR_PERFECT * self.residual_scales
        if not is_near_perfect.any():
            return np.zeros((sums.n_targets, 1))
        amplified = np.minimum(self.influence_bounds, _MAX_AMPLIFICATION * self.sensitivities)
        bounds = np.outer(rounding, self.sensitivities)
        bounds += np.outer(SUM_PRECISION * self.residual_scales, amplified)
        return bounds * is_near_perfect[:, None]

    @functools.cached_property
    def null_space(self) -> Floats:
        """For each dependent feature, a change to the parameters that leaves the fit unchanged."""
        sums, (_, dependent, relations, _) = self.sums, self.basis
        if relations is None:
            return np.empty((0, sums.n_features + 1))
        means = sums.means[:, : sums.n_features, None]
        offsets = double_double.add_matmul(means[:, dependent], -relations, means)[0, :, 0]
        bounds = basis.compute_rounding_bounds(sums.system, dependent, relations)
        is_nonzero = np.abs(offsets) * np.sqrt(sums.weight) > bounds
        null_vectors = -np.column_stack([offsets * is_nonzero, relations[0]])
        null_vectors[np.arange(len(dependent)), dependent + 1] = 1
        return null_vectors

    @functools.cached_property
    def is_estimable(self) -> np.ndarray:
        """For the intercept and each feature, whether all least-squares solutions agree on it."""
        return np.count_nonzero(self.null_space, axis=0) == 0

    def _get_user_null_space(self) -> Floats:
        """Return `null_space` without the intercept, in user units."""
        units = self.sums.units.values[: self.sums.n_features]
        return (units[self.basis.dependent, None] / units).to_user(self.null_space[:, 1:])

    def build_dependence_probe(self) -> Floats:
        """Return coefficients that detect rows which violate a dependence among the features.

        Their prediction is within ±1 for a row that satisfies every dependence. They are a random
        combination of the null vectors, each divided by the bound on its rounding error.
        """
        sums, p = self.sums, self.sums.n_features
        units = sums.units.values[:p]
        null_vectors = self._get_user_null_space()
        bounds = _INPUT_ROUNDING_FACTOR * sums.rounding + _FLOAT64_ROUNDING_FACTOR * sums.resolution
        tolerances = units.to_user(bounds[:p] * np.sqrt(sums.n_samples / sums.weight))
        limits = (np.abs(null_vectors) * tolerances).sum(axis=1)
        fractions = np.random.default_rng(0).uniform(0.5, 1, len(limits)) / len(limits)
        multipliers = fractions / np.where(limits, limits, _ZERO_COLUMN_TOLERANCE)
        return (null_vectors * multipliers[:, None]).sum(axis=0)

    def compute_vif(self) -> Floats:
        """Return each feature's variance inflation factor."""
        if self.has_constant and not self.fit_intercept:
            return Estimates(self.equations.with_intercept).compute_vif()
        factors = np.full(self.sums.n_features, np.inf)
        squares = self.sums.squares[0, self.independent]
        factors[self.independent] = self.inverse.diagonal()[1:] * squares
        return np.where(self.is_estimable[1:], factors, np.inf)

    def build_residual_model(self, with_leverage: bool) -> ResidualModel:
        """Return a model that gives residuals and, if `with_leverage`, distances for leverages."""
        sums = self.sums
        coef = sums.units.coef.to_user(self.basis.coef[0])
        whitener = basis.compute_whitener(sums.system) if with_leverage else None
        return ResidualModel.from_sums(sums, coef, whitener)

    def compute_leverages(self, X: Table, n_jobs: int | None) -> Floats:
        """Return `xᵀ(XᵀX)⁻¹x` for new rows, or NaN for one that violates a dependence."""
        sums, (_, dependent, relations, _) = self.sums, self.basis
        units, limits = sums.units.values[: sums.n_features], np.zeros((len(dependent), 1))
        null_vectors = self._get_user_null_space()
        if relations is not None:
            bounds = basis.compute_rounding_bounds(sums.system, dependent, relations)
            limits[:, 0] = _INPUT_ROUNDING_FACTOR * bounds * np.sqrt(sums.n_samples / sums.weight)
            limits = units[dependent, None].to_user(limits)
        whitener = basis.compute_whitener(sums.system)
        model = ResidualModel.from_sums(sums.without_targets(), null_vectors, whitener)
        data, out = Dataset(X, Table.empty(X.n_rows)), np.empty(X.n_rows)
        width = max(X.n_stored_columns, len(null_vectors), 1)

        def fill_chunk(chunk: range) -> None:
            for rows in X.iter_blocks(chunk, MAX_BLOCK_ELEMENTS * X.n_columns // width):
                violations, distances = model(data, range(rows.start, rows.stop))
                out[rows] = np.where((np.abs(violations) > limits).any(axis=0), np.nan, distances)

        chunks = threads.split_rows(X.n_rows, width * (1 + width / 30))
        threads.run_tasks(fill_chunk, chunks, n_jobs)
        return out + self.fit_intercept / sums.total_weight
