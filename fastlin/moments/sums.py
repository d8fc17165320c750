"""`CentredSums`: the numbers inside a `Moments`, in the form that solvers work on.

Where squares would leave float64's range, each column, and the column of ones, is divided by a
power of two. `Units` derives from those the conversion of every quantity to user units.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from fastlin.inputs import Schema
from fastlin.inputs.levels import Encoding
from fastlin.inputs.names import Names
from fastlin.inputs.table import EPSILON
from fastlin.kernels.moments import sums as layout
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg import double_double
from fastlin.linalg.basis import System
from fastlin.linalg.scale import MAX_EXPONENT, UNSCALED, Scale, invert_nonzero
from fastlin.serialization import schema

_MIN_MERGE_WEIGHT_RATIO = 1e-6  # Below it, a merge starts from the sums with more weight.
_MAX_UNSCALED_SQRT_PENALTY = 1e100  # The square of a larger one must be scaled into range.
_MAX_UNSCALED_EXPONENT = 250  # For norms within 2**±250, products of their squares are in range.
_MIN_OBSERVED_FRACTION = 1e-20  # With less of the weight, rounding would dominate a column's mean.
_MAX_USER_SQUARE = 1e280  # Squares up to this, in user units, can be summed without overflow.


class Units(NamedTuple):
    """The scale of each kind of quantity. Columns are the features, then the targets."""

    scale: Scale
    """The scale of each column's norm, and then of the norm of the column of ones."""
    n_features: int

    @property
    def norms(self) -> Scale:
        """The scale of each column's norm: the square root of its weighted sum of squares."""
        return self.scale[:-1]

    @property
    def feature_norms(self) -> Scale:
        """The scale of each feature's norm."""
        return self.scale[: self.n_features]

    @property
    def target_norms(self) -> Scale:
        """The scale of each target's norm, and of its weighted residuals."""
        return self.scale[self.n_features : -1]

    @property
    def values(self) -> Scale:
        """The scale of each column's mean and standard deviation."""
        return self.norms / self.scale[-1]

    @property
    def target_values(self) -> Scale:
        """The scale of each target's intercept and residuals."""
        return self.values[self.n_features :]

    @property
    def weight(self) -> Scale:
        """The scale of the sum of the weights."""
        return self.scale[-1] ** 2

    @property
    def products(self) -> Scale:
        """The scale of the product of each feature (rows) with each column."""
        return self.feature_norms[:, None] * self.norms

    @property
    def coef(self) -> Scale:
        """The scale of the coefficients, with a row for each target."""
        return self.target_norms[:, None] / self.feature_norms

    @property
    def terms(self) -> Scale:
        """The scale of the norms of the intercept's column and the features, as in `summary()`."""
        return self.scale[range(-1, self.n_features)]


class Statistics(NamedTuple):
    """Weighted averages in float64 and user units. Rounding noise is set to zero."""

    means: Floats
    variances: Floats
    covariances: Floats
    """The covariance of each feature (rows) with each feature and target (columns)."""
    weight: float


class CentredSums(NamedTuple):
    """Weighted means and centred products of features and targets, in double-double."""

    packed: Floats
    """Laid out as `fastlin.kernels.moments.sums` describes."""
    rounding: Floats
    """For each column, the norm of the largest change that rounding could explain.

    It covers rounding both to the column's dtype and in the sums.
    """
    resolution: Floats
    """Like `rounding`, but for rounding in the sums alone, as if the stored values were exact."""
    n_samples: int
    """The number of rows with positive weight."""
    exponents: Ints | None = None
    """Where squares would leave float64's range, each column is divided by a power of two.
    These are the exponents, with a last one for the column of ones."""
    log_weights: float = 0.0
    """The sum of the logarithms of the positive weights, which a likelihood needs."""
    encoding: Encoding | None = None
    """Which features are levels or indicators, and the fill values that the sums include."""

    @classmethod
    def deserialize(cls, stored: dict[str, Any]) -> "CentredSums":
        """Invert `serialize`. Sums from 0.1.0 lack `resolution`, and get an upper bound for it."""
        fields = schema.SUMS.from_dict(stored)
        sums = cls(**{"resolution": fields["rounding"], **fields})
        if encoding := fields.get("encoding"):
            sums = sums._replace(encoding=Encoding.deserialize(encoding))
        return sums if "resolution" in fields else sums.with_bounded_resolution()

    def serialize(self) -> dict[str, Any]:
        """Return the fields as arrays and built-in values, for a pickle."""
        encoding = self.encoding and self.encoding.serialize()
        return schema.SUMS.to_dict(self._asdict() | {"encoding": encoding})

    def build_schema(self, feature_names: Names, target_names: Names, y_is_vector: bool) -> Schema:
        """Return the schema of these columns, given the parts of it that are stored separately."""
        encoding = self.encoding
        n_inputs = encoding.n_inputs if encoding else self.n_features
        return Schema(n_inputs, feature_names, encoding, self.n_targets, target_names, y_is_vector)

    def with_bounded_resolution(self) -> "CentredSums":
        """Set `resolution` to an upper bound, for stored sums that lack it."""
        bound = layout.SUM_PRECISION * self.norms_about_zero
        return self._replace(resolution=np.minimum(self.rounding, bound))

    @property
    def n_features(self) -> int:
        """The number of columns of X."""
        return int(self.packed.shape[1]) - 2

    @property
    def n_targets(self) -> int:
        """The number of columns of y."""
        return len(self.rounding) - self.n_features

    @property
    def products(self) -> Floats:
        """`[XᵀX Xᵀy]`, in double-double."""
        return self.packed[:, :-2, :-1]

    @property
    def means(self) -> Floats:
        """The mean of each column, in double-double."""
        return self.packed[:, layout.MEANS - 2, :-1]

    @property
    def squares(self) -> Floats:
        """The sum of squares of each column, in double-double."""
        return self.packed[:, layout.SQUARES - 2, :-1]

    @property
    def weight(self) -> float:
        """The sum of the weights."""
        return float(self.packed[0, layout.MEANS - 2, -1])

    @property
    def weight_double_double(self) -> Floats:
        """The sum of the weights, in double-double."""
        return self.packed[:, layout.MEANS - 2, -1]

    @property
    def norms(self) -> Floats:
        """The square root of each column's sum of squares."""
        return np.sqrt(np.maximum(self.squares[0], 0))

    @property
    def norms_about_zero(self) -> Floats:
        """The square root of each column's sum of squares before centring."""
        return np.hypot(self.norms, self.weight**0.5 * self.means[0])

    @property
    def float64_rounding(self) -> Floats:
        """What `rounding` would be had the same values been stored as float64."""
        return np.minimum(self.rounding, self.resolution + 2 * EPSILON * self.norms_about_zero)

    @property
    def units(self) -> Units:
        """The scales that convert the stored quantities to user units."""
        scale = UNSCALED if self.exponents is None else Scale(self.exponents)
        return Units(scale, self.n_features)

    @property
    def system(self) -> System:
        """The normal equations."""
        p = self.n_features
        units = UNSCALED if self.exponents is None else self.units.feature_norms
        return System(self.packed, p, len(self.rounding) - p, self.rounding[:p], units)

    @property
    def total_weight(self) -> float:
        """The sum of the weights in user units."""
        return float(self.units.weight.to_user(self.weight))

    @property
    def user_means(self) -> Floats:
        """The means in user units."""
        return self.units.values.to_user(self.means[0])

    @property
    def deviations(self) -> Floats:
        """Each column's standard deviation in user units, or zero if it is only rounding."""
        norms = self.norms
        return self.units.values.to_user(norms * (norms > self.float64_rounding) / self.weight**0.5)

    def compute_rss(self, coef: Floats, intercepts: Floats | float = np.nan) -> Floats:
        """Return the double-double residual sums of squares of models indexed [..., target].

        An intercept of NaN selects the optimal one.
        """
        shape = coef.shape[:-1]
        flat_coef = np.ascontiguousarray(coef).reshape(math.prod(shape), self.n_features)
        rss = layout.compute_rss(self.packed, flat_coef, np.full(shape, intercepts).ravel())
        return rss.reshape(2, *shape)

    def add_penalty(self, sqrt_penalties: Floats) -> "CentredSums":
        """Return the sums with the squares of `sqrt_penalties` added to the diagonal of XᵀX.

        A penalised coefficient is unique even among collinear features, so its feature's dtype no
        longer contributes to `rounding`.
        """
        sums, p, n_penalised = self, self.n_features, np.count_nonzero(sqrt_penalties)
        if not n_penalised:
            return self
        if self.exponents is not None or sqrt_penalties.max() > _MAX_UNSCALED_SQRT_PENALTY:
            exponents = self.get_exponents().copy()
            required = np.where(sqrt_penalties > 0, np.frexp(sqrt_penalties)[1], -MAX_EXPONENT)
            exponents[:p] = np.maximum(exponents[:p], required)
            sums = self.rescale(exponents)
            sqrt_penalties = sums.units.feature_norms.to_scaled(sqrt_penalties)
        packed, rounding = sums.packed.copy(), sums.resolution
        layout.add_penalties(packed, sqrt_penalties)
        if n_penalised < p:
            rounding = sums.float64_rounding
            np.copyto(rounding[:p], sums.resolution[:p], where=sqrt_penalties > 0)
        return sums._replace(packed=packed, rounding=rounding)

    def compute_statistics(self) -> Statistics:
        """Return averages in user units, for methods that cannot work in scaled units."""
        deviations, means, p = self.deviations, self.user_means, self.n_features
        if self.exponents is not None:
            require_squares_in_range(means, deviations)
        is_varying = deviations > 0
        covariances = self.products[0] * (is_varying[:p, None] * (is_varying / self.weight))
        covariances = (self.units.products / self.units.weight).to_user(covariances)
        variances = (self.units.values**2).to_user(self.squares[0] * is_varying / self.weight)
        return Statistics(means, variances, covariances, self.total_weight)

    def uncentre(self) -> "CentredSums":
        """Return the sums for a model with no intercept: taken about zero, with zero means."""
        packed = self.packed.copy()
        layout.uncentre_sums(packed)
        return self._replace(packed=packed).floor_rounding()

    def uncentre_unless(self, fit_intercept: bool) -> "CentredSums":
        """Return the sums about the means if there is an intercept, and otherwise about zero."""
        return self if fit_intercept else self.uncentre()

    def merge(self, other: "CentredSums") -> "CentredSums":
        """Return the sums of the rows of both. Levels are matched by their labels.

        If their fill values differ, the result is filled with the means of all the rows.
        """
        first, second = self, other
        if self.encoding and other.encoding:
            encoding = self.encoding.union(other.encoding)
            first, second = self.with_features(encoding), other.with_features(encoding)
            if first.fill_values != second.fill_values:
                means = _compute_observed_means([first, second])
                first, second = first.with_fill_values(means), second.with_fill_values(means)
        if first.exponents is not None or second.exponents is not None:
            exponents = np.maximum(first._compute_magnitudes(), second._compute_magnitudes())
            first, second = first.rescale(exponents), second.rescale(exponents)
        if first.weight < _MIN_MERGE_WEIGHT_RATIO * second.weight:
            # The means move from the first's. Moving almost all the way would round a decayed
            # level's frequency to zero.
            first, second = second, first
        return CentredSums(
            layout.merge_sums(first.packed, second.packed),
            np.hypot(first.rounding, second.rounding),
            np.hypot(first.resolution, second.resolution),
            first.n_samples + second.n_samples,
            first.exponents,
            first.log_weights + second.log_weights,
            first.encoding or second.encoding,
        ).floor_rounding()

    def scale_weights(self, factor: float) -> "CentredSums":
        """Return the sums with every weight multiplied by a positive factor."""
        power = math.frexp(factor)[1] // 2
        mantissa = math.ldexp(factor, -2 * power)
        packed = double_double.multiply(self.packed, mantissa)
        packed[:, layout.MEANS - 2, :-1] = self.means
        sums = self._replace(
            packed=packed,
            rounding=self.rounding * mantissa**0.5,
            resolution=self.resolution * mantissa**0.5,
            exponents=self.get_exponents() + power,
            log_weights=self.log_weights + self.n_samples * math.log(factor),
        )
        magnitudes = sums._compute_magnitudes()
        is_used = np.append(sums.norms_about_zero > 0, True)
        if np.abs(magnitudes[is_used]).max() > _MAX_UNSCALED_EXPONENT:
            return sums
        return sums.rescale(0 * magnitudes)._replace(exponents=None)

    def mark_unused_levels(self) -> Encoding | None:
        """Return the encoding, with the levels that have no weight marked as unused."""
        return self.encoding and self.encoding.mark_unused(self.means[0, : self.n_features] > 0)

    def get_encoding(self) -> Encoding:
        """Return the encoding, or else one in which each input is a feature."""
        return self.encoding or Encoding(self.n_features, {})

    def with_features(self, encoding: Encoding | None, inputs: Ints | None = None) -> "CentredSums":
        """Return the sums with the features of `encoding`. New ones get zero columns.

        Without `inputs`, the fill values stay the same. With it, see `Encoding.find_indices_in`: an
        input of -1 is missing in every row, and `encoding` must fill it with zero.
        """
        if inputs is None and encoding and encoding.fill_values != self.fill_values:
            encoding = dataclasses.replace(encoding, fill_values=self.fill_values)
        if not encoding or (inputs is None and self.encoding in (None, encoding)):
            return self
        indices = encoding.find_indices_in(self.get_encoding(), inputs)
        sums, new = self.select(indices), np.flatnonzero(indices < 0)
        sums.packed[:, new] = sums.packed[:, :, new] = sums.rounding[new] = sums.resolution[new] = 0
        if inputs is not None:
            features = encoding.missing_features
            sums.means[0, features[inputs[encoding.inputs[features]] < 0]] = 1
        return sums._replace(encoding=encoding.or_none())

    @property
    def fill_values(self) -> tuple[float, ...]:
        """The value that the sums include for each input where it is missing, if imputed."""
        return self.encoding.fill_values if self.encoding else ()

    def with_fill_values(self, fill_values: Any) -> "CentredSums":
        """Return the sums of the same rows with other fill values, if they are imputed.

        A column with a new fill value is the old column plus a multiple of its indicator.
        """
        if not (self.encoding and self.fill_values) or self.fill_values == tuple(fill_values):
            return self
        encoding = self.encoding.with_fill_values(np.asarray(fill_values))
        inputs, indicators, units = [*encoding.indicators], encoding.indicator_features, self.units
        columns, values = (
            encoding.starts[inputs],
            np.take([self.fill_values, fill_values], inputs, 1),
        )
        values = (units.values[columns] / units.values[indicators]).to_scaled(values)
        packed, errors = self.packed.copy(), np.array([self.rounding, self.resolution])
        layout.replace_fill_values(packed, columns, indicators, values)
        added_errors = (values[1] - values[0]) * self.resolution[indicators]
        errors[:, columns] = np.hypot(errors[:, columns], added_errors)
        sums = self._replace(packed=packed, rounding=errors[0], resolution=errors[1])
        return sums._replace(encoding=encoding).floor_rounding()

    def refill_with_means(self) -> "CentredSums":
        """If the sums are imputed, fill each column with the mean of its observed values."""
        return self.with_fill_values(_compute_observed_means([self])) if self.fill_values else self

    def as_imputed(self) -> "CentredSums":
        """Return the sums as if `missing` had been "impute". Sums without it have no indicators."""
        if self.fill_values:
            return self
        encoding = self.get_encoding()
        zero_filled = encoding.with_fill_values(np.zeros(encoding.n_inputs))
        return self._replace(encoding=zero_filled).refill_with_means()

    def compute_observed_fractions(self) -> Floats:
        """Return, for each numeric input, the fraction of the weight where it is not missing."""
        encoding = self.get_encoding()
        high, low = self.units.values.to_user(self.means)[:, encoding.indicator_features]
        fractions = np.ones(encoding.n_inputs)
        fractions[[*encoding.indicators]], fractions[[*encoding.levels]] = (1 - high) - low, 0
        return fractions * (fractions > _MIN_OBSERVED_FRACTION)

    def select(self, features: Ints, targets: Ints | None = None) -> "CentredSums":
        """Return the sums of the given features, in that order, and of some or all targets.

        Indices may extend across the boundary: a target of -1 is the last feature, and the feature
        `n_features` is the first target, if no other target is selected.
        """
        p, q = self.n_features, len(self.rounding)
        target_columns = np.arange(p, q) if targets is None else p + targets
        columns = np.concatenate([features, target_columns, [q]])
        rows = np.concatenate([features, [p, p + 1]])
        # Taking the rows first is faster, unless that copies many targets that are then dropped.
        if len(rows) * q < 4 * len(columns) * p:
            packed = self.packed.take(rows, axis=1, mode="clip").take(columns, axis=2)
        else:
            packed = self.packed.take(columns, axis=2).take(rows, axis=1, mode="clip")
        for k in np.flatnonzero(rows[:-2] >= p):
            packed[:, k] = self.packed[:, np.where(columns < p, columns, -1), features[k]]
        return self._replace(
            packed=packed,
            rounding=self.rounding[columns[:-1]],
            resolution=self.resolution[columns[:-1]],
            exponents=None if self.exponents is None else self.exponents[columns],
            encoding=None,
        )

    def without_targets(self, features: Ints | None = None) -> "CentredSums":
        """Return the sums of some or all features alone."""
        features = np.arange(self.n_features) if features is None else features
        return self.select(features, np.empty(0, np.int64))

    def with_target(self, target: int) -> "CentredSums":
        """Return the problem for one column of y."""
        if self.n_targets == 1:
            return self
        single = self.select(np.arange(self.n_features), np.array([target]))
        return single._replace(encoding=self.encoding)

    def floor_rounding(self) -> "CentredSums":
        """Return the sums with `rounding` and `resolution` raised to double-double's precision."""
        floor = layout.SUM_PRECISION * self.norms
        return self._replace(
            rounding=np.maximum(self.rounding, floor), resolution=np.maximum(self.resolution, floor)
        )

    def get_exponents(self) -> Ints:
        """Return the exponents, which are zero if nothing was scaled."""
        if self.exponents is None:
            return np.zeros(self.packed.shape[2], np.int64)
        return self.exponents

    def rescale(self, exponents: Ints) -> "CentredSums":
        """Return the same sums with the columns scaled by other powers of two."""
        change = self.get_exponents() - exponents
        row_change = np.append(change[: self.n_features], [-change[-1], 0])
        powers = row_change[:, None] + change
        powers[layout.SQUARES - 2] = 2 * change
        powers[layout.MEANS - 2, -1] = 2 * change[-1]
        return self._replace(
            packed=np.ldexp(self.packed, powers),
            rounding=np.ldexp(self.rounding, change[:-1]),
            resolution=np.ldexp(self.resolution, change[:-1]),
            exponents=exponents,
        )

    def _compute_magnitudes(self) -> Ints:
        """Return the binary exponent of each norm about zero, with the column of ones last."""
        norms = np.append(self.norms_about_zero, self.weight**0.5)
        exponents = np.where(norms > 0, np.frexp(norms)[1] + self.get_exponents(), -MAX_EXPONENT)
        return exponents.clip(-MAX_EXPONENT, MAX_EXPONENT)


def _compute_observed_means(parts: list[CentredSums]) -> Floats:
    """Return each input's mean over the rows of all parts that have it, or zero if none has."""
    means, weights = np.empty((2, len(parts), len(parts[0].fill_values)))
    for k, sums in enumerate(parts):
        fractions, fill_values = sums.compute_observed_fractions(), np.array(sums.fill_values)
        high, low = sums.units.values.to_user(sums.means)[:, sums.get_encoding().starts]
        means[k] = fill_values + ((high - fill_values) + low) * invert_nonzero(fractions)
        means[k, fractions == 0], weights[k] = 0, fractions * sums.total_weight
    # Averaging the differences from one part's means keeps a constant column exact.
    reference = np.take_along_axis(means, weights.argmax(axis=0)[None], axis=0)[0]
    weights /= np.where(total_weights := weights.sum(axis=0), total_weights, 1)
    return reference + ((means - reference) * weights).sum(axis=0)


def require_squares_in_range(means: Floats, deviations: Floats) -> None:
    """Raise unless float64 can hold the squares of such columns in user units."""
    limit = _MAX_USER_SQUARE**0.5
    largest = np.hypot(np.abs(means).max(), deviations.max())
    if largest >= limit or (deviations[deviations > 0] <= 1 / limit).any():
        raise ValueError(
            "The squares of X or y are too near the limits of float64 for this model. Rescale the "
            f"columns to magnitudes between {1 / limit:.0e} and {limit:.0e}."
        )
