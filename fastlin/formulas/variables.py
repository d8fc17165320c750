"""Evaluates a formula's variables as numbers or as labels. Named columns are not copied."""

import functools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts

from fastlin.formulas.code import CategoricalCall, unwrap_value
from fastlin.formulas.code_variable import CodeVariable, find_categorical_column
from fastlin.formulas.columns import get_column, reject_numeric_text
from fastlin.formulas.syntax import Variable
from fastlin.inputs import Table, as_table
from fastlin.inputs.arrays import NotNumericError
from fastlin.inputs.error_hints import is_misread_dictionary
from fastlin.inputs.factor import Factor
from fastlin.inputs.frame import Frame
from fastlin.inputs.label_index import LabelIndexes
from fastlin.inputs.labels import (
    Labels,
    combine_as_tuples,
    encode_column,
    encode_columns,
    is_categorical,
)
from fastlin.serialization import schema

_DEFAULT_BASE = TreatmentContrasts().base


class EvaluatedNumeric(NamedTuple):
    """The value of a numeric variable: one or more columns, with NaN for a missing value."""

    table: Table
    names: list[str]


class InterceptBasis(EvaluatedNumeric):
    """Columns that sum to one, as a spline basis may. The first acts like a reference level."""


class EvaluatedCategorical(NamedTuple):
    """The value of a categorical variable: its labels, and any arguments of `C()`."""

    labels: Labels
    source: str
    """The column's name, or else the code that made it."""
    contrasts: Contrasts | None = None
    levels: list[Any] | None = None

    @property
    def has_explicit_base(self) -> bool:
        """Whether the formula names the reference level."""
        contrasts = self.contrasts
        return isinstance(contrasts, TreatmentContrasts) and contrasts.base is not _DEFAULT_BASE

    @property
    def is_restricted(self) -> bool:
        """Whether the coding may span fewer columns than the levels, even with an intercept."""
        base = getattr(self.contrasts, "base", None)
        has_base_list = isinstance(base, list) and len(base) > 1
        return has_base_list or isinstance(self.contrasts, CustomContrasts)

    @property
    def table(self) -> Table:
        """An indicator column for each code."""
        part = Factor.from_labels(self.labels)
        return Table(f"Column {self.source!r}", [part], *part.shape, is_vector=True)


Evaluated = EvaluatedNumeric | EvaluatedCategorical


class Evaluator(NamedTuple):
    """Evaluates variables on one table."""

    frame: Frame
    states: dict[str, Any]
    """The fitted parameters of transforms such as `poly`. Absent ones are fitted and added."""
    has_weight: np.ndarray | None = None
    """A mask that is false for rows of zero weight, which must not affect those parameters."""
    counts: np.ndarray | None = None
    """Frequency weights. The parameters are then those of the repeated rows."""
    checks_labels: bool = True
    """False for a stream's later passes, and for predictions, which match the fit's labels."""
    indexes: LabelIndexes | None = None
    """If the table is one batch of several, these give a label the same code in all."""

    def evaluate_regressor(self, variable: Variable) -> Evaluated:
        """Evaluate a variable. It is categorical if its dtype is, or if it is text or in `C()`."""
        value, text = self._evaluate(variable), variable[0]
        if isinstance(value, CategoricalCall) or is_categorical(value):
            categorical = self._as_categorical(variable, value)
            if is_categorical(value) and is_misread_dictionary(value, categorical.labels):
                reject_numeric_text(text, value, categorical.labels)
            return categorical
        try:
            table = as_table(value, f"Column {text!r}")
        except NotNumericError as error:
            if not error.is_text:
                hint = f"For categories, use C({text})."
                raise ValueError(f"Column {text!r} holds {error.content}. {hint}") from None
            categorical = self._as_categorical(variable, value)
            reject_numeric_text(text, value, categorical.labels)
            return categorical
        if not isinstance(value, pd.DataFrame):
            return EvaluatedNumeric(table, [text])
        is_basis = self.states.get(text, {}).get(schema.SPANS_INTERCEPT_KEY)
        names = [f"{text}[{name}]" for name in value.columns]
        return (InterceptBasis if is_basis else EvaluatedNumeric)(table, names)

    def evaluate_numeric(self, variable: Variable, role: str) -> EvaluatedNumeric:
        """Evaluate a variable that must be numeric. `role` names it in the error message."""
        if isinstance(value := self.evaluate_regressor(variable), EvaluatedCategorical):
            raise ValueError(
                f"Column {variable[0]!r} holds text or categories, but {role} must be numbers."
            )
        return value

    def evaluate_categorical(self, variable: Variable) -> EvaluatedCategorical:
        """Evaluate a variable of any dtype as labels."""
        return self._as_categorical(variable, self._evaluate(variable, is_label=True))

    def encode_groups(self, name: str, argument: str) -> Labels:
        """Encode the column of clusters or times that `argument` names."""
        column = self.frame[name]

        def encode() -> Labels:
            return encode_columns(column, argument, self.frame.n_rows, allow_missing=True)[0][0]

        return self.indexes.encode(name, argument, column, encode) if self.indexes else encode()

    def combine_labels(self, name: Any, columns: list[Labels]) -> Labels:
        """Label each combination that occurs by a tuple. `name` identifies it across batches."""
        if len(columns) == 1:
            return columns[0]
        return self.indexes.combine(name, columns) if self.indexes else combine_as_tuples(columns)

    def combine_factors(self, factors: list[EvaluatedCategorical]) -> EvaluatedCategorical:
        """Return a factor with a level for each combination that occurs."""
        source = ":".join(factor.source for factor in factors)
        labels = self.combine_labels((source,), [factor.labels for factor in factors])
        return EvaluatedCategorical(labels, source)

    def _as_categorical(self, variable: Variable, value: Any) -> EvaluatedCategorical:
        call = value if isinstance(value, CategoricalCall) else CategoricalCall(value)
        data, contrasts, levels = call
        if isinstance(contrasts, type):
            contrasts = contrasts()
        elif not isinstance(contrasts, Contrasts | None):
            contrasts = CustomContrasts(contrasts)
        (text, is_code), column = variable, unwrap_value(data)
        source = (is_code and find_categorical_column(text, self.frame)) or text
        encode = functools.partial(encode_column, column, f"Column {source!r}")
        labels = (
            self.indexes.encode(source, "formula", column, encode) if self.indexes else encode()
        )
        if self.checks_labels:
            labels.require_one_dtype(f"Column {source!r}")
        levels = None if levels is None else list(levels)
        return EvaluatedCategorical(labels, source, contrasts, levels)

    def _evaluate(self, variable: Variable, is_label: bool = False) -> Any:
        text, is_code = variable
        if not is_code:
            return get_column(self.frame, text)
        code_variable = CodeVariable(text, self.frame, self.states, is_label)
        return code_variable.evaluate(self.has_weight, self.counts, is_batch=bool(self.indexes))
