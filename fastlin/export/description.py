"""`Description`: a fitted model in built-in values, from which every export follows."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from math import isfinite, isinf, nan
from operator import itemgetter, mul
from typing import Any

Coefficients = Sequence[float]
"""A value for each target."""

# With more columns of zero coefficients than this, a check of each for missing values would
# defeat the purpose of a sparse model.
_MAX_CHECKED_ZERO_COLUMNS = 1000


@dataclass(slots=True)
class Column:
    """One column of X: numeric with a `coef`, or categorical with `levels`."""

    name: str
    index: int
    coef: Coefficients = ()
    levels: Sequence[tuple[Any, Coefficients]] = ()
    """The label and coefficients of each level that had training rows."""
    fill: float = 0.0
    """With missing="impute", the number that replaces a missing value."""
    missing_coef: Coefficients = ()
    """The coefficients of the missing indicator or the missing level, if there is one."""


@dataclass(frozen=True)
class Description:
    """What a prediction depends on. Numeric columns whose coefficients are all zero are omitted."""

    intercept: Coefficients
    columns: Sequence[Column]
    n_columns: int
    column_labels: Sequence[Any] | None
    target_labels: Sequence[Any] | None
    is_scalar: bool
    """Whether a row's prediction is a number, not a vector with an entry for each target."""
    missing: str
    handle_unknown: str

    @cached_property
    def zero_column_names(self) -> list[str]:
        """The omitted columns in which a missing value still prevents a prediction."""
        is_sparse = self.n_columns - len(self.columns) > _MAX_CHECKED_ZERO_COLUMNS
        if is_sparse or self.missing == "impute":
            return []
        omitted = {*range(self.n_columns)} - {column.index for column in self.columns}
        return [get_column_name(self.column_labels, index) for index in sorted(omitted)]

    @cached_property
    def missing_effects(self) -> dict[str, Coefficients]:
        """For each column's name, what a missing value adds to the prediction if it is imputed."""
        zeros = [0.0] * len(self.intercept)
        effects: dict[str, Coefficients] = {}
        for column in self.columns:
            coefs = zip(column.coef or zeros, column.missing_coef or zeros, strict=True)
            effects[column.name] = [column.fill * coef + shift for coef, shift in coefs]
        return effects

    def predict_row(self, row: Mapping[str, Any]) -> float | list[float]:
        """Return the prediction for a mapping from column names to values."""
        numeric, slopes, categorical = self._terms
        try:
            values = [nan if (value := row[name]) is None else value for name in numeric]
            labels = [(name, levels, row[name]) for name, levels in categorical.items()]
        except KeyError as error:
            raise ValueError(
                f"row has no key {error}. Pass a value for each column that the model uses, and "
                "None for a missing value."
            ) from None
        if self.zero_column_names:
            values += [row.get(name, 0.0) for name in self.zero_column_names]
        if not all(map(_is_real, {*map(type, values)})):
            values = [*map(_require_number, self._number_names, values)]
        numbers, effects = [*map(float, values)], [self.intercept]
        if not isfinite(sum(numbers)):
            for k in [k for k, number in enumerate(numbers) if not isfinite(number)]:
                effects.append(self._handle_nonfinite(self._number_names[k], numbers[k]))
                numbers[k] = 0.0
        for name, coef_by_key, label in labels:
            effects.append(coef_by_key.get(label) or self._handle_unmatched(name, coef_by_key, row))
        predictions = [
            sum(map(mul, numbers, coefs), sum(map(get_target, effects)))
            for get_target, coefs in slopes
        ]
        return predictions[0] if self.is_scalar else predictions

    @cached_property
    def _terms(self) -> tuple[list[str], list[tuple[itemgetter, list[float]]], dict[str, dict]]:
        """The numeric columns' names, each target's slopes, and the other columns' levels."""
        numeric = {column.name: column.coef for column in self.columns if column.coef}
        getters = map(itemgetter, range(len(self.intercept)))
        slopes = [(get_target, [*map(get_target, numeric.values())]) for get_target in getters]
        categorical = {
            column.name: {normalise_label(label): coef for label, coef in column.levels}
            for column in self.columns
            if not column.coef
        }
        return [*numeric], slopes, categorical

    @cached_property
    def _number_names(self) -> list[str]:
        return self._terms[0] + self.zero_column_names

    def _handle_nonfinite(self, name: str, value: float) -> Coefficients:
        """Return the effect of NaN, or raise for it or for infinity."""
        if isinf(value):
            raise ValueError(f"row[{name!r}] is {value}, but must be finite.")
        if self.missing == "raise":
            raise ValueError(
                f'row[{name!r}] is missing. Fit with missing="impute" to predict such rows, '
                'or with missing="drop" to get NaN.'
            )
        if self.missing == "drop":
            return [nan] * len(self.intercept)
        return self.missing_effects[name]

    def _handle_unmatched(
        self, name: str, coef_by_key: dict[Any, Coefficients], row: Mapping[str, Any]
    ) -> Coefficients:
        """Return the effect of a label that is missing, unknown, or a level in another type."""
        if _is_missing(label := row[name]):
            return self._handle_nonfinite(name, nan)
        if coef := coef_by_key.get(key := normalise_label(label)):
            return coef
        if type(key) is float or type(key) is not type(next(iter(coef_by_key), key)):
            from fastlin.inputs import levels

            if conflict := levels.find_dtype_conflict([*coef_by_key, key]):
                raise levels.make_dtype_conflict_error(f"row[{name!r}]", *conflict)
        if self.handle_unknown == "error":
            names = [*self._number_names, *self._terms[2]]
            # A row that is predicted as NaN may hold any label.
            if self.missing != "drop" or not any(_is_missing(row.get(key, 0)) for key in names):
                raise ValueError(
                    f"row[{name!r}] is {label!r}, which was not a level in the fit. "
                    'handle_unknown="ignore" gives such rows no effect from that column.'
                )
        return [0.0] * len(self.intercept)


def get_column_name(labels: Sequence[Any] | None, index: int) -> str:
    """Return a column's label if that is text, and otherwise `x0`, `x1` and so on."""
    return labels[index] if labels and isinstance(labels[0], str) else f"x{index}"


def normalise_label(label: Any) -> Any:
    """Return a dict key that is the same for equal labels: a time is in UTC, a date midnight."""
    if has_nanoseconds(label) and not getattr(label, "tzinfo", None):
        return label.asm8  # pandas' and NumPy's times have different hashes.
    if type(label).__name__ in ("datetime64", "timedelta64"):
        from fastlin.inputs.levels import to_python_label

        label = to_python_label(label)
    elif type(label).__module__ == "numpy":
        label = label.item()
    if type(label) is datetime.date:
        return datetime.datetime.combine(label, datetime.time())
    is_aware = isinstance(label, datetime.datetime) and label.tzinfo
    return label.astimezone(datetime.UTC) if is_aware else label


def has_nanoseconds(label: Any) -> bool:
    """Return whether a label is a pandas time or duration that Python's types cannot hold."""
    return bool(getattr(label, "nanosecond", 0) or getattr(label, "nanoseconds", 0))


@cache
def _is_real(value_type: type) -> bool:
    """Return whether `float` converts a type without parsing text or dropping a unit."""
    is_numpy_non_real = value_type.__name__.startswith(("datetime64", "timedelta64", "complex"))
    is_text = issubclass(value_type, str | bytes)
    return hasattr(value_type, "__float__") and not (is_text or is_numpy_non_real)


def _require_number(name: str, value: Any) -> Any:
    """Return a number as it is and a missing value as NaN, and raise for any other value."""
    value_type: type = type(value)
    if _is_real(value_type):
        return value
    if not _is_missing(value):
        raise ValueError(f"row[{name!r}] is {value!r}, but the fit had numbers there.")
    return nan


def _is_missing(value: Any) -> bool:
    return value is None or type(value).__name__ == "NAType" or bool(value != value)
