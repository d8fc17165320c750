"""The levels of categorical columns, and their mapping to features.

A CSV reader infers each chunk's dtype, so one level may arrive as 7 and then as "7". That is a
dtype conflict, which is detected here.
"""

import contextlib
import datetime
import functools
import numbers
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastlin.inputs.names import normalise_text, warn_caller, warn_of_similar_labels
from fastlin.kernels.runtime.jit import Floats, Ints

DATE = re.compile(r"\d{4}-\d\d-\d\d|\d{1,4}[/.]\d\d?[/.]\d{2,4}")


@dataclass(frozen=True)
class Levels:
    """One column's labels, as Python values, in the order of their coefficients."""

    labels: tuple[Any, ...]
    """If missing values are imputed, their level is the last, and its label is None."""
    is_declared: bool = False
    """Whether the order is the dtype's. If not, it is sorted."""
    declared_superset: "Levels | None" = None
    """All of the dtype's levels, if `labels` has only some. It orders the labels of a union."""

    @classmethod
    def from_unsorted(cls, labels: Iterable[Any]) -> "Levels":
        """Sort distinct labels, by type first if they cannot all be compared."""
        warn_of_similar_labels(labels := list(labels))
        with contextlib.suppress(TypeError):
            return cls(tuple(sorted(labels, key=get_label_key)))
        return cls(tuple(sorted(labels, key=lambda label: (type(label).__name__, str(label)))))

    @classmethod
    def deserialize(cls, labels: Iterable[Any], order: Any) -> "Levels":
        """Invert `serialize`."""
        superset = cls(tuple(order), True) if isinstance(order, Sequence) else None
        return cls(tuple(labels), bool(order), superset)

    def serialize(self) -> tuple[Sequence[Any], Sequence[Any] | bool]:
        """Return the labels, and those of `declared_superset` or else `is_declared`."""
        superset = self.declared_superset
        return self.labels, superset.labels if superset else self.is_declared

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def has_missing(self) -> bool:
        """Whether missing values have a level."""
        return bool(self.labels) and self.labels[-1] is None

    def with_missing(self, has_missing: bool = True) -> "Levels":
        """Return these levels with, or without, the level of missing values."""
        labels = self.labels[: len(self) - self.has_missing] + (None,) * has_missing
        return self if has_missing == self.has_missing else replace(self, labels=labels)

    def select(self, indices: Ints) -> "Levels":
        """Return the levels at `indices`, which must be ascending."""
        if len(indices) == len(self):
            return self
        superset = self.declared_superset or self.with_missing(False) if self.is_declared else None
        return Levels(tuple(self.labels[k] for k in indices.tolist()), self.is_declared, superset)

    def find_indices(self, labels: Sequence[Any]) -> Ints:
        """Return the index of each label, or -1 if it is not a level."""
        if isinstance(labels, tuple) and labels == self.labels:
            return np.arange(len(labels))
        index_by_key = self._index_by_key
        indices = (index_by_key.get(get_label_key(label), -1) for label in labels)
        return np.fromiter(indices, np.int64, len(labels))

    def union(self, other: "Levels") -> "Levels":
        """Return the levels of both, sorted unless one's declared order includes them all."""
        if self == other:
            return self
        if self.has_missing or other.has_missing:
            return self.with_missing(False).union(other.with_missing(False)).with_missing()
        if self.declared_superset or other.declared_superset:
            superset = (self.declared_superset or self).union(other.declared_superset or other)
            return superset.select(np.unique(superset.find_indices(self.labels + other.labels)))
        for superset, subset in (self, other), (other, self):
            indices = superset.find_indices(subset.labels)
            is_same_order = not subset.is_declared or (np.diff(indices) > 0).all()
            if superset.is_declared and is_same_order and (indices >= 0).all():
                return superset
        new = [other.labels[k] for k in np.flatnonzero(self.find_indices(other.labels) < 0)]
        return Levels.from_unsorted([*self.labels, *new])

    def warn_of_similar_unknown(self, unknown: Iterable[Any], subject: str) -> None:
        """Warn if an unknown label differs from a level only by whitespace or case."""
        for text in (label for label in unknown if isinstance(label, str)):
            if (level := self._label_by_normalised_text.get(normalise_text(text), text)) != text:
                warn_caller(
                    f"{subject} has the unknown label {str(text)!r}, which differs only by spaces "
                    f'or case from the level {str(level)!r}, and handle_unknown="ignore" gives it '
                    "no effect. If they are one, clean the column."
                )
                return

    @functools.cached_property
    def _label_by_normalised_text(self) -> dict[str, str]:
        return {normalise_text(label): label for label in self.labels if isinstance(label, str)}

    @functools.cached_property
    def dtype_conflict(self) -> tuple[Any, Any] | None:
        """Two labels that may be one level, read with different dtypes."""
        return find_dtype_conflict(self.labels)

    @functools.cached_property
    def _index_by_key(self) -> dict[Any, int]:
        return {get_label_key(label): index for index, label in enumerate(self.labels)}


@dataclass(frozen=True)
class Encoding:
    """The mapping from X's columns (the inputs) to features.

    Each numeric input and each level is a feature. The indicators of missing values follow them.
    """

    n_inputs: int
    levels: dict[int, Levels]
    """Keyed by input index, in ascending order."""
    unused_mask: bytes = b""
    """For each feature, whether it is a level with no training rows. Empty if none is marked."""
    fill_values: tuple[float, ...] = ()
    """If X is imputed, the value of each input where it is missing. Zero for a categorical one."""
    indicators: tuple[int, ...] = ()
    """The numeric inputs that have an indicator, in ascending order."""

    @classmethod
    def deserialize(cls, serialized: Any) -> "Encoding":
        """Invert `serialize`."""
        n_inputs, factors, *imputation = serialized
        levels = {j: Levels.deserialize(labels, order) for j, labels, order in factors}
        return cls(n_inputs, levels, b"", *imputation)

    def serialize(self) -> tuple[Any, ...]:
        """Return the encoding, except for `unused_mask`, as built-in containers."""
        factors = [(j, *levels.serialize()) for j, levels in self.levels.items()]
        imputation = (self.fill_values, self.indicators) if self.fill_values else ()
        return self.n_inputs, factors, *imputation

    def or_none(self) -> "Encoding | None":
        """Return None if the features are just the inputs."""
        return self if self.levels or self.fill_values else None

    @property
    def n_features(self) -> int:
        """The number of features."""
        return int(self.widths.sum()) + len(self.indicators)

    @property
    def inputs(self) -> Ints:
        """The input of each feature."""
        inputs = np.arange(self.n_inputs).repeat(self.widths)
        return np.append(inputs, np.array(self.indicators, np.int64))

    @property
    def indicator_features(self) -> Ints:
        """The feature of each of `indicators`."""
        return np.arange(self.widths.sum(), self.n_features)

    @property
    def missing_features(self) -> Ints:
        """The features that mark missing values: the indicators, and the levels for them."""
        levels = [self.get_features(j)[-1] for j in self.levels if self.levels[j].has_missing]
        return np.append(np.array(levels, np.int64), self.indicator_features)

    def with_fill_values(self, fill_values: Floats) -> "Encoding":
        """Return the same features, with other fill values."""
        return replace(self, fill_values=tuple(fill_values.tolist()))

    @functools.cached_property
    def widths(self) -> Ints:
        """The number of features for each input, without its indicator."""
        widths = np.ones(self.n_inputs, np.int64)
        widths[[*self.levels]] = [*map(len, self.levels.values())]
        return widths

    @functools.cached_property
    def starts(self) -> Ints:
        """Each input's first feature."""
        return np.cumsum(self.widths) - self.widths

    @functools.cached_property
    def is_used(self) -> np.ndarray:
        """For each feature, whether it is numeric or a level that `unused_mask` does not mark."""
        return ~np.frombuffer(self.unused_mask or bytes(self.n_features), bool)

    def mark_unused(self, has_rows: np.ndarray) -> "Encoding":
        """Mark the levels that have no rows, given a flag for each feature. Only levels count."""
        is_unused = np.zeros(len(has_rows), bool)
        for features in map(self.get_features, self.levels):
            is_unused[features] = ~has_rows[features]
        mask = is_unused.tobytes() if is_unused.any() else b""
        return self if mask == self.unused_mask else replace(self, unused_mask=mask)

    def drop_unused(self) -> "Encoding":
        """Return the encoding of the features that `is_used` marks."""
        levels = {
            j: levels.select(np.flatnonzero(self.is_used[self.get_features(j)]))
            for j, levels in self.levels.items()
        }
        return replace(self, levels=levels, unused_mask=b"")

    def select_inputs(self, inputs: list[int], absent_factors: Iterable[int] = ()) -> "Encoding":
        """Return the encoding of `inputs`, in which -1 is a column that is missing in every row.

        Such a column is numeric, unless `absent_factors` has its index in `inputs`.
        """
        levels = {k: self.levels[j] for k, j in enumerate(inputs) if j in self.levels}
        levels |= dict.fromkeys(absent_factors, Levels(()).with_missing())
        has_missing, fill_values = {*self.indicators, -1}, (*self.fill_values, 0.0)
        indicators = (k for k, j in enumerate(inputs) if j in has_missing and k not in levels)
        selected = Encoding(
            len(inputs),
            dict(sorted(levels.items())),
            fill_values=self.fill_values and tuple(fill_values[j] for j in inputs),
            indicators=tuple(indicators),
        )
        if not self.unused_mask:
            return selected
        indices = selected.find_indices_in(self, np.array(inputs))
        return selected.mark_unused(self.is_used[indices] | (indices < 0))

    def get_features(self, input_index: int) -> Ints:
        """Return the features of one input, without its indicator."""
        return self.starts[input_index] + np.arange(self.widths[input_index])

    def union(self, other: "Encoding") -> "Encoding":
        """Return the features of both, which must have the same categorical inputs."""
        levels = {j: levels.union(other.levels[j]) for j, levels in self.levels.items()}
        indicators, merged = tuple(sorted({*self.indicators, *other.indicators})), self
        if levels != self.levels or indicators != self.indicators:
            merged = Encoding(self.n_inputs, levels, b"", self.fill_values, indicators)
        if not (self.unused_mask or other.unused_mask):
            return merged
        has_rows = np.zeros(merged.n_features, bool)
        for encoding in self, other:
            has_rows[encoding.find_indices_in(merged)[encoding.is_used]] = True
        return merged.mark_unused(has_rows)

    def require_no_dtype_conflict(self, names: tuple[Any, ...] | None) -> None:
        """Raise if a column's labels were read with two dtypes."""
        for j, levels in self.levels.items():
            if levels.dtype_conflict:
                subject = f"Column {names[j] if names else j!r} of X"
                raise make_dtype_conflict_error(subject, *levels.dtype_conflict)

    def find_indices_in(self, other: "Encoding", inputs: Ints | None = None) -> Ints:
        """Return each feature's index in `other`, or -1 if it has none.

        `inputs` has each input's index in `other`, or -1. By default, the inputs are the same.
        """
        inputs = np.arange(self.n_inputs) if inputs is None else inputs
        indices = np.repeat(np.append(other.starts, -1)[inputs], self.widths)
        for j in (j for j in self.levels if inputs[j] >= 0):
            offsets = other.levels[inputs[j]].find_indices(self.levels[j].labels)
            indices[self.get_features(j)] = offsets + other.starts[inputs[j]] * (offsets >= 0)
        indicator_by_input = np.full(other.n_inputs + 1, -1)
        indicator_by_input[[*other.indicators]] = other.indicator_features
        return np.append(indices, indicator_by_input[inputs[[*self.indicators]]])


def to_python_labels(keys: np.ndarray) -> list[Any]:
    """Return labels as Python values. A time that Python cannot hold keeps its NumPy type."""
    if keys.dtype.kind not in "OMm":
        return keys.tolist()
    return [*map(to_python_label, keys)]


def to_python_label(label: Any) -> Any:
    """Like `to_python_labels`, for one label."""
    if isinstance(label, np.datetime64 | np.timedelta64):
        unit = np.datetime_data(label.dtype)[0]
        is_day = label.dtype.kind == "M" and unit in ("Y", "M", "W", "D")
        converted = label.astype("M8[D]" if is_day else f"{label.dtype.kind}8[us]")
        value = converted.item()  # An integer, for a time beyond Python's range.
        return value if converted == label and not isinstance(value, int) else label
    return label.item() if isinstance(label, np.generic) else label


def get_label_key(label: Any) -> Any:
    """Return a label's comparison key. A date equals its midnight, as pandas has no dates."""
    if type(label) is datetime.date:
        return datetime.datetime.combine(label, datetime.time())
    return label


def format_label(label: Any) -> str:
    """Return a label as it appears in the name of a coefficient."""
    text = "missing" if label is None else str(label)
    return text.removesuffix(" 00:00:00") if isinstance(label, datetime.datetime) else text


def parses_as_number(label: Any) -> bool:
    """Return whether a label is a number, or text that parses as one."""
    try:
        float(label)
    except (TypeError, ValueError):
        return False
    return True


_TYPE_PATTERNS: dict[type, Callable[[str], Any]] = {
    bool: lambda text: text.lower() in ("true", "false"),
    numbers.Number: parses_as_number,
    datetime.date: DATE.match,
}


def find_dtype_conflict(labels: Sequence[Any]) -> tuple[Any, Any] | None:
    """Return two labels which show that a column was read with two dtypes, if there are any."""
    types = {*map(type, labels)}
    if str in types and len(types) > 1:
        for kind, parses_as in _TYPE_PATTERNS.items():
            parsed = next((label for label in labels if isinstance(label, kind)), None)
            texts = (label for label in labels if isinstance(label, str) and parses_as(label))
            if parsed is not None and (text := next(texts, None)):
                return parsed, text
    if float in types:
        values = np.array([label for label in labels if type(label) is float])
        with np.errstate(over="ignore", invalid="ignore"):
            rounded = values.astype(np.float32).astype(np.float64)
            # Distinct integers, such as IDs, may be one float32 step apart.
            is_duplicate = (rounded != values) & (values % 1 > 0) & (rounded % 1 > 0)
        if (is_duplicate := is_duplicate & np.isin(rounded, values)).any():
            return float(values[is_duplicate][0]), float(rounded[is_duplicate][0])
    return None


def make_dtype_conflict_error(subject: str, first: Any, second: Any) -> ValueError:
    """Return the error for two labels from `find_dtype_conflict`."""
    return ValueError(
        f"{subject} has the labels {first!r} and {second!r}, so it was read with two "
        "dtypes, and one label could count as two. Give it the same dtype in all rows, batches and "
        "calls, for instance by stating it when you read the file."
    )
