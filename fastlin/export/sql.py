"""A model as one SQL expression, in double precision."""

import datetime
import decimal
import math
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlglot import exp

from fastlin.export.description import Column, Description, has_nanoseconds, normalise_label


class _Dialect(NamedTuple):
    """What sqlglot does not translate. In each template, `{0}` is a double."""

    is_finite: str
    is_nan: str
    unsupported_types: tuple[type, ...] = ()


_DIALECTS = {
    "duckdb": _Dialect("ISFINITE({0})", "ISNAN({0})"),
    "postgres": _Dialect("ABS({0}) < 'Infinity'", "{0} = 'NaN'"),
    # SQLite stores NaN as NULL. Any column may hold text, which sorts above infinity.
    "sqlite": _Dialect(
        "{0} < CAST(9e999 AS REAL) AND {0} > CAST(-9e999 AS REAL)", "", (datetime.timedelta,)
    ),
    "bigquery": _Dialect(
        "ABS({0}) < CAST('Infinity' AS FLOAT64)", "IS_NAN({0})", (datetime.timedelta,)
    ),
    "spark": _Dialect("ABS({0}) < CAST('Infinity' AS DOUBLE)", "ISNAN({0})", (datetime.time,)),
}
_MAX_TERMS_PER_SUM = 32  # Databases limit an expression's depth, which grows with each `+`.
_NUMBER_TYPES = int, float, decimal.Decimal


def write_sql(model: Description, dialect: str, target: int | str | None) -> str:
    """Return one target's prediction, which is NULL where `predict` raises or gives NaN."""
    if (dialect := "postgres" if dialect == "postgresql" else dialect) not in _DIALECTS:
        raise ValueError(f"dialect must be one of {[*_DIALECTS]}, not {dialect!r}.")
    writer = _Writer(model, dialect, _find_target(model, target))
    zeros = [0.0] * len(model.intercept)
    columns = [*model.columns, *(Column(name, -1, zeros) for name in model.zero_column_names)]
    if dialect != "postgres":
        _require_distinct_ignoring_case([column.name for column in columns], dialect)
    intercept = writer.write_cast(_write_double(model.intercept[writer.target]), "double")
    terms = [intercept, *map(writer.write_term, columns)]
    while len(terms) > 1:
        starts = range(0, len(terms), _MAX_TERMS_PER_SUM)
        terms = ["(" + "\n + ".join(terms[k : k + _MAX_TERMS_PER_SUM]) + ")" for k in starts]
    return terms[0]


class _Writer:
    """Writes the terms of one target in one dialect."""

    def __init__(self, model: Description, dialect: str, target: int) -> None:
        self.model, self.dialect, self.target = model, dialect, target
        self.syntax = _DIALECTS[dialect]
        names = "double", "text", "date", "timestamp", "timestamptz", "time"
        self.types = {name: exp.DataType.build(name).sql(dialect) for name in names}

    def write_term(self, column: Column) -> str:
        """Return one column's contribution. A CASE in which no branch matches is NULL."""
        name = self._write_name(column.name)
        # SQLite's arithmetic is in doubles already, and its cast would turn text into 0.
        number = name if self.dialect == "sqlite" else self.write_cast(name, "double")
        branches = []
        if self.model.missing == "impute":
            effect = _write_double(self.model.missing_effects[column.name][self.target])
            branches.append(f"WHEN {self._write_is_missing(column, name, number)} THEN {effect}")
        elif not column.coef and self.model.handle_unknown == "ignore":
            branches.append(f"WHEN {self._write_is_missing(column, name, number)} THEN NULL")
        if column.coef:
            product = f"{_write_double(column.coef[self.target])} * {number}"
            branches.append(f"WHEN {self.syntax.is_finite.format(number)} THEN {product}")
        elif branches:
            branches.append(f"ELSE {self._write_lookup(column, name)}")
        else:
            return self._write_lookup(column, name)
        return f"CASE {' '.join(branches)} END"

    def write_cast(self, value: str, type_name: str) -> str:
        """Return a cast to a type of `self.types`."""
        return f"CAST({value} AS {self.types[type_name]})"

    def _write_is_missing(self, column: Column, name: str, number: str) -> str:
        may_be_nan = column.coef or any(type(label) in _NUMBER_TYPES for label, _ in column.levels)
        if may_be_nan and self.syntax.is_nan:
            return f"{name} IS NULL OR {self.syntax.is_nan.format(number)}"
        return f"{name} IS NULL"

    def _write_lookup(self, column: Column, name: str) -> str:
        """Return the coefficient of a row's level."""
        ignores_unknown = self.model.handle_unknown == "ignore"
        levels = [(label, coef[self.target]) for label, coef in column.levels]
        branches = [
            f"WHEN {self._write_label(column, label)} THEN {_write_double(coef)}"
            for label, coef in levels
            if coef or not ignores_unknown
        ]
        if not branches:
            return "0e0" if ignores_unknown else self.write_cast("NULL", "double")
        is_text = {isinstance(label, str) for label, _ in levels}
        if len(is_text) > 1:
            raise ValueError(
                f"Column {column.name!r} has labels of text and of other types, which one SQL "
                "column cannot hold. Convert it to text before the fit."
            )
        if isinstance(first_label := levels[0][0], str | uuid.UUID):
            name = self.write_cast(name, "text")  # An enum type may lack some of the labels.
        elif self.dialect == "sqlite" and isinstance(first_label, datetime.date | datetime.time):
            name = f"JULIANDAY({name})"
        return f"CASE {name} {' '.join(branches)}{' ELSE 0e0' * ignores_unknown} END"

    def _write_label(self, column: Column, label: Any) -> str:
        if isinstance(label, str | uuid.UUID):
            return self._write_text(str(label))
        if isinstance(label, bytes):
            return exp.HexString(this=label.hex()).sql(self.dialect)
        if isinstance(label, float):
            infinity = "9e999" if self.dialect == "sqlite" else "'Infinity'"
            magnitude = _write_double(abs(label)) if math.isfinite(label) else infinity
            return "-" * (label < 0) + self.write_cast(magnitude, "double")
        if isinstance(label, int | decimal.Decimal):
            return str(label).upper()  # This includes TRUE and FALSE.
        if literal := self._write_time(label):
            return literal
        raise ValueError(
            f"Column {column.name!r} has the label {label!r}, which dialect={self.dialect!r} "
            "cannot match exactly. Convert that column to text or integers before the fit."
        )

    def _write_time(self, label: Any) -> str | None:
        """Return a date, a time or a duration, or None if the dialect has no equal value."""
        if has_nanoseconds(label) or isinstance(label, self.syntax.unsupported_types):
            return None
        if isinstance(label, datetime.timedelta):
            seconds = f"{decimal.Decimal(label // datetime.timedelta.resolution).scaleb(-6):f}"
            return f"INTERVAL '{seconds} SECOND'"
        if isinstance(label, datetime.datetime):
            label, type_name = normalise_label(label), "timestamp" + "tz" * bool(label.tzinfo)
        elif isinstance(label, datetime.date | datetime.time):
            type_name = "date" if isinstance(label, datetime.date) else "time"
        else:
            return None
        if self.dialect == "sqlite":  # Times are text in any of several formats, to a millisecond.
            return None if getattr(label, "microsecond", 0) % 1000 else f"JULIANDAY('{label}')"
        return self.write_cast(f"'{label}'", type_name)

    def _write_text(self, text: str) -> str:
        if "\0" in text:
            raise ValueError(f"The label {text!r} has a NUL character, which SQL cannot hold.")
        literal = exp.Literal.string(text).sql(self.dialect)
        # Spark substitutes variables such as ${env:HOME}, even inside literals.
        return literal.replace("${", r"$\u007B") if self.dialect == "spark" else literal

    def _write_name(self, name: str) -> str:
        if not name or "\0" in name or (self.dialect == "spark" and "${" in name):
            raise ValueError(f"dialect={self.dialect!r} cannot name a column {name!r}. Rename it.")
        # SQLite reads an unknown name in double quotes as text, but not one in MySQL's backticks.
        quoting_dialect = "mysql" if self.dialect == "sqlite" else self.dialect
        return exp.to_identifier(name, quoted=True).sql(quoting_dialect)


def _write_double(value: float) -> str:
    """Return a literal with an exponent, without which most databases would read a decimal."""
    return text if "e" in (text := repr(value)) else f"{text}e0"


def _find_target(model: Description, target: int | str | None) -> int:
    n_targets, names = len(model.intercept), [*(model.target_labels or ())]
    if target is None and n_targets == 1:
        return 0
    if isinstance(target, str) and target in names:
        return names.index(target)
    if target is not None and target in range(n_targets):
        return int(target)
    raise ValueError(
        f"An expression predicts one target, so target must be an index from 0 to {n_targets - 1}"
        f"{f' or one of {names}' if names else ''}, not {target!r}."
    )


def _require_distinct_ignoring_case(names: Sequence[str], dialect: str) -> None:
    name_by_key: dict[str, str] = {}
    for name in names:
        if (first := name_by_key.setdefault(name.lower(), name)) != name:
            raise ValueError(
                f"The columns {first!r} and {name!r} differ only by case, which "
                f"dialect={dialect!r} ignores. Rename one before the fit."
            )
