"""`Moments`: the public, immutable summary of a dataset, and its reductions over batches."""

import contextlib
import dataclasses
import functools
import math
import numbers
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastlin.inputs import Dataset, InputOptions, Schema
from fastlin.inputs.dask import collect_dask
from fastlin.inputs.frame import Frame
from fastlin.inputs.imputation import UnsampledValueError, finalise_imputation
from fastlin.inputs.labels import encode_column, is_ordered
from fastlin.inputs.levels import Levels, get_label_key, make_dtype_conflict_error
from fastlin.inputs.names import Names, warn_of_missing_labels
from fastlin.inputs.text_order import sort_text_labels
from fastlin.inputs.validation import NoWeightError
from fastlin.kernels.runtime.jit import Floats
from fastlin.moments import storage
from fastlin.moments.by_group import compute_group_sums
from fastlin.moments.columns import align_columns, select_columns
from fastlin.moments.strategy import compute_sums, require_size
from fastlin.moments.sums import CentredSums
from fastlin.parallel import threads
from fastlin.serialization.pickling import Versioned, public
from fastlin.serialization.schema import MOMENTS
from fastlin.streaming import Batch, BatchError, BatchSource, ColumnRoles, open_batches
from fastlin.streaming.source import add_results


@public
@dataclass(frozen=True, eq=False, repr=False)
class Moments(Versioned):
    """The row count, weight sum, means and centred cross-products of `[X y]`.

    Make one with `from_data`. `a + b` summarises the rows of both, as accurately as one pass over
    them all, and `sum(parts)` works too. `c * a` multiplies the weights by a positive c.

    Named columns are matched by name. If either has `missing="impute"`, so has the sum, and a
    column that only one has is missing in the other's rows.
    """

    sums: CentredSums
    schema: Schema

    _record = MOMENTS

    @classmethod
    def from_data(
        cls,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        categorical_features: Any = "from_dtype",
        missing: str = "raise",
        n_jobs: int | None = None,
    ) -> "Moments":
        """Summarise rows, without copying them. Dask collections are computed into memory.

        `categorical_features` and `missing` are as for `LinearRegression`.
        """
        options = _build_input_options(categorical_features, missing, n_jobs)
        options = options._replace(allow_provisional=True)
        data = options.read_dataset(*collect_dask(X=X, y=y, sample_weight=sample_weight))
        return cls.from_dataset(data, n_jobs)

    @classmethod
    def from_batches(
        cls,
        batches: Any,
        *,
        target: str | Sequence[str] | None = None,
        features: Sequence[str] | None = None,
        weights: str | None = None,
        progress: bool = False,
        categorical_features: Any = "from_dtype",
        missing: str = "raise",
        n_jobs: int | None = None,
    ) -> "Moments":
        """Summarise a stream, or a Dask frame, in one pass. See `LinearRegression.fit_batches`."""
        options = _build_input_options(categorical_features, missing, n_jobs)
        roles = ColumnRoles.from_arguments(target, features, weights)
        return sum_moments(open_batches(options, batches, roles, progress), n_jobs)

    @classmethod
    def by_group(
        cls,
        batches: Any,
        by: str | Sequence[str],
        *,
        target: str | Sequence[str],
        features: Sequence[str] | None = None,
        weights: str | None = None,
        progress: bool = False,
        categorical_features: Any = "from_dtype",
        missing: str = "raise",
        n_jobs: int | None = None,
    ) -> dict[Any, "Moments"]:
        """Summarise the rows of each label in the column `by`, in one pass and in any order.

        The dict is sorted by label, or in the order of an ordered categorical dtype. Dates and
        numbers as text are sorted by value, and an ambiguous order is an error. If `by` names
        several columns, labels are tuples. A label has no entry if all its rows are dropped or have
        zero weight. The other arguments are as for `from_batches`. The `by` columns are not used as
        features unless `features` names them. Each group has only the levels that occur in its
        rows, and a sum of groups orders them as the dtype declares.
        """
        if target is None or not isinstance(by, str | list | tuple):
            raise ValueError("by and target must be the names of columns, or lists of names.")
        options = _build_input_options(categorical_features, missing, n_jobs)
        roles = ColumnRoles.from_arguments(target, features, weights, groups=by)
        function = functools.partial(_Groups.from_batch, missing != "raise")
        return open_batches(options, batches, roles, progress).reduce(function, n_jobs).to_dict()

    @classmethod
    def from_dataset(cls, data: Dataset, n_jobs: int | None) -> "Moments":
        """Summarise a `Dataset`, the form that users' input is converted to."""
        with contextlib.suppress(UnsampledValueError):
            return cls(compute_sums(data, n_jobs).refill_with_means(), data.schema)
        return cls.from_dataset(finalise_imputation(data, n_jobs), n_jobs)

    def __post_init__(self) -> None:
        self.sums.packed.setflags(write=False)
        self.sums.rounding.setflags(write=False)
        if self.sums.fill_values:  # They change with the sums, as in a merge.
            object.__setattr__(self, "schema", self.schema._replace(encoding=self.sums.encoding))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Moments":
        """Read what `save` wrote, bit for bit."""
        return cls(*storage.load(path))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an `.npz` archive to exactly this path. On failure, any old file is unchanged."""
        storage.save(path, self.sums, self.schema)

    def select_columns(
        self, columns: Sequence[str | int], target: str | int | Sequence[str | int] | None = None
    ) -> "Moments":
        """Return the moments of the same rows with `columns` as X, in that order.

        Columns are given by name or index, and the targets follow X's columns. `target` defaults to
        the current targets, and may be any numeric columns that have no imputed values.
        """
        return Moments(*select_columns(self.sums, self.schema, columns, target))

    def __add__(self, other: "Moments") -> "Moments":
        if not isinstance(other, Moments):
            return NotImplemented
        (first, second), schema = align_moments([self, other])
        return Moments(first.merge(second), schema)

    def __mul__(self, factor: float) -> "Moments":
        if not isinstance(factor, numbers.Real):
            return NotImplemented
        if not 0 < factor < math.inf:
            raise ValueError(f"The multiplier must be a positive, finite number, not {factor!r}.")
        return dataclasses.replace(self, sums=self.sums.scale_weights(float(factor)))

    __rmul__ = __mul__
    __array_ufunc__ = None  # So that `np.float64(2) * moments` calls `__rmul__`.

    def _serialize_state(self, state: dict[str, Any]) -> dict[str, Any]:
        return {
            "sums": self.sums.serialize(),
            "feature_names": self.feature_names,
            "target_names": self.target_names,
            "y_is_vector": self.y_is_vector,
        }

    def _deserialize_state(self, state: dict[str, Any]) -> dict[str, Any]:
        sums = CentredSums.deserialize(state.pop("sums"))
        return {"sums": sums, "schema": sums.build_schema(**state)}

    def __radd__(self, other: int) -> "Moments":
        return self if other == 0 else NotImplemented

    def __repr__(self) -> str:
        return (
            f"Moments(n_samples={self.n_samples}, n_features={self.n_features}, "
            f"n_targets={self.n_targets})"
        )

    @property
    def n_samples(self) -> int:
        """The number of rows with positive weight."""
        return self.sums.n_samples

    @property
    def n_features(self) -> int:
        """The number of columns of X, counting each level and each indicator of missing values."""
        return self.sums.n_features

    @property
    def feature_names(self) -> Names:
        """The names of X's columns, if it had any."""
        return self.schema.feature_names

    @property
    def target_names(self) -> Names:
        """The names of y's columns, if it had any."""
        return self.schema.target_names

    @property
    def y_is_vector(self) -> bool:
        """Whether y was 1-D."""
        return self.schema.y_is_vector

    @property
    def n_inputs(self) -> int:
        """The number of columns of X as it was given."""
        return self.schema.n_inputs

    @property
    def levels(self) -> dict[str, list[Any]]:
        """The labels of each categorical column's levels, by its name."""
        names, levels = self.input_names, self.sums.encoding.levels if self.sums.encoding else {}
        return {names[j]: list(factor.labels) for j, factor in levels.items()}

    @property
    def coef_names(self) -> list[str]:
        """A name for each feature, such as `cut_Good` for a level."""
        return self.schema.coef_names

    @property
    def input_names(self) -> list[str]:
        """A name for each column of X as it was given."""
        return self.schema.input_names

    @property
    def n_targets(self) -> int:
        """The number of columns of y."""
        return self.sums.n_targets

    @property
    def weight_sum(self) -> float:
        """The sum of the weights, which is `n_samples` if there were none."""
        return self.sums.total_weight

    @property
    def means(self) -> Floats:
        """The weighted mean of each feature, then of each target."""
        return self.sums.user_means.copy()

    @property
    def cross_products(self) -> Floats:
        """The centred, weighted products of each feature (rows) with each feature and target."""
        return np.array(self.sums.units.products.to_user(self.sums.products[0]))

    @property
    def sums_of_squares(self) -> Floats:
        """The centred, weighted sum of squares of each feature, then of each target."""
        return (self.sums.units.norms**2).to_user(np.maximum(self.sums.squares[0], 0))


def align_moments(parts: Sequence[Moments]) -> tuple[list[CentredSums], Schema]:
    """Return each part's sums with the columns of `sum(parts)`, and its schema, or else raise."""
    # Many parts usually have few distinct sets of columns.
    distinct = {
        (s.feature_names, s.is_imputed, *(s.encoding.levels if s.encoding else ())): s
        for s in (part.schema for part in parts)
    }
    aligned = [(part.sums, part.schema) for part in parts]
    if len(distinct) > 1:
        aligned = [align_columns(*part, [*distinct.values()]) for part in aligned]
    schema = functools.reduce(Schema.merge, (schema for _, schema in aligned))
    if schema.encoding:
        p = schema.n_features
        require_size(p, p + schema.n_targets, schema.encoding, schema.feature_names)
    return [sums for sums, _ in aligned], schema


def _build_input_options(
    categorical_features: Any, missing: str, n_jobs: int | None
) -> InputOptions:
    threads.check_n_jobs(n_jobs)
    (options := InputOptions(categorical_features, missing, n_jobs=n_jobs)).validate_parameters()
    return options


def compute_batch_moments(batch: Batch, n_jobs: int | None) -> Moments | None:
    """Summarise one batch, and return None if no row has positive weight."""
    try:
        return Moments.from_dataset(batch.data, n_jobs)
    except NoWeightError:
        return None


def sum_moments(source: BatchSource, n_jobs: int | None) -> Moments:
    """Summarise all rows, in one pass."""
    with attach_moments_to_error():
        return source.reduce(compute_batch_moments, n_jobs)


@contextlib.contextmanager
def attach_moments_to_error() -> Iterator[None]:
    """If a batch is invalid, attach the moments of the earlier batches to the error."""
    try:
        yield
    except BatchError as error:
        earlier = error.total_before
        error.moments = earlier if isinstance(earlier, Moments | None) else earlier.merge_all()
        raise


@dataclass(frozen=True)
class _Groups:
    """Moments by label, and the levels of each column that the labels come from."""

    by_key: dict[tuple[Any, ...], Moments]
    levels: list[Levels]
    has_tuples: bool

    @classmethod
    def from_batch(cls, drop_missing: bool, batch: Batch, n_jobs: int | None) -> "_Groups | None":
        data, groups = batch
        if not (by_label := compute_group_sums(data, groups, drop_missing, n_jobs)):
            return None
        frame = Frame.from_table(groups, "by")
        has_tuples = frame is not None
        labels = [label if has_tuples else (label,) for label in by_label]
        columns = frame.list_columns() if frame else [groups]
        levels = [*map(_build_levels, columns, zip(*labels, strict=True))]
        schema = data.schema
        by_key = {
            tuple(map(get_label_key, label)): Moments(sums, schema._replace(encoding=sums.encoding))
            for label, sums in zip(labels, by_label.values(), strict=True)
        }
        return cls(by_key, levels, has_tuples)

    def __add__(self, other: "_Groups") -> "_Groups":
        align_moments([next(iter(groups.by_key.values())) for groups in (self, other)])  # Or raise.
        merged = {key: add_results(self.by_key.get(key), new) for key, new in other.by_key.items()}
        levels = [*map(Levels.union, self.levels, other.levels)]
        return _Groups(self.by_key | merged, levels, self.has_tuples)

    def to_dict(self) -> dict[Any, Moments]:
        """Return the moments by label, in the order of the levels."""
        levels, keys, ordered = [*map(_order_groups, self.levels)], [*self.by_key], {}
        codes = [*map(Levels.find_indices, levels, zip(*keys, strict=True))]
        for k in np.lexsort(codes[::-1]):
            label = tuple(column.labels[i[k]] for column, i in zip(levels, codes, strict=True))
            ordered[label if self.has_tuples else label[0]] = self.by_key[keys[k]]
        return ordered


def _order_groups(levels: Levels) -> Levels:
    """Validate the labels of all batches, and sort text by value, since splitters use the order."""
    subject = "The column to group by"
    if levels.dtype_conflict:
        raise make_dtype_conflict_error(subject, *levels.dtype_conflict)
    if levels.is_declared:
        return levels
    warn_of_missing_labels(levels.labels, subject)
    return Levels(tuple(sort_text_labels(levels.labels, subject)))


def _build_levels(column: Any, labels: Iterable[Any]) -> Levels:
    """Sort labels, unless their dtype is ordered.

    An unordered categorical dtype often just lists its labels in order of appearance, such as
    that of a partitioned dataset's directories.
    """
    if not is_ordered(column):
        return Levels.from_unsorted({*labels})
    return Levels(tuple(encode_column(column, "by").decode()), is_declared=True)
