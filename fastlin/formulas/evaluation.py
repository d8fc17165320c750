"""The variables that a call to `ols` names, and their values on a table or on a batch."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np

from fastlin.formulas.code import Code
from fastlin.formulas.columns import get_column
from fastlin.formulas.design import VariableValues
from fastlin.formulas.syntax import Formula, list_variables
from fastlin.formulas.variables import EvaluatedCategorical, EvaluatedNumeric, Evaluator
from fastlin.inputs import Table, as_table, validation
from fastlin.inputs.frame import Frame
from fastlin.inputs.frequency import require_counts
from fastlin.inputs.labels import Labels, is_categorical, is_ordered
from fastlin.kernels.runtime.jit import Ints
from fastlin.parallel import threads


class VariableNames(NamedTuple):
    """The formula of a call to `ols`, and the columns that its other arguments name."""

    formula: Formula
    weights: list[str]
    is_frequency: bool
    groups: dict[str, list[str]]
    """The columns that each cluster dimension combines."""
    time: list[str]

    @classmethod
    def from_arguments(
        cls,
        text: str,
        frame: Frame,
        index_columns: list[str],
        weights: Any,
        is_frequency: bool,
        groups: Any,
        time: Any,
    ) -> "VariableNames":
        """Parse the formula `text`. Only the names and dtypes of `frame` are read."""
        weights = _list_column_names(frame, "weights", weights, 1)
        time = _list_column_names(frame, "time", time, 1)
        groups = _list_column_names(frame, "groups", groups, 2)
        groups = {name: _split_combination(frame, name) for name in groups}
        excluded = [*itertools.chain(weights, *groups.values(), time, index_columns)]
        return cls(Formula.parse(text, frame, excluded), weights, is_frequency, groups, time)

    def list_columns(self, frame: Frame) -> list[str]:
        """Return the columns of `frame` that the fit reads."""
        variables = self.formula.variables
        names = (Code(text, frame).aliases if is_code else [text] for text, is_code in variables)
        used = {*itertools.chain(*names, self.weights, *self.groups.values(), self.time)}
        return [name for name in frame.names if name in used]


class EvaluatedVariables(NamedTuple):
    """Every variable that a call to `ols` names, evaluated on all rows or on a batch."""

    formula: Formula
    states: dict[str, Any]
    outcomes: list[EvaluatedNumeric]
    """One column each."""
    regressors: VariableValues
    """With those of any instruments."""
    absorbed: list[EvaluatedCategorical]
    absorbed_names: list[list[str]]
    """The columns that each absorbed factor combines."""
    groups: dict[str, Labels]
    time: EvaluatedCategorical | None
    """Its labels are declared only if they are ordered categories."""
    weights: EvaluatedNumeric | None
    is_frequency: bool
    row_hashes: Ints | None = None
    """See `PanelBatch`."""

    @classmethod
    def evaluate(
        cls, names: VariableNames, evaluator: Evaluator, n_jobs: int | None
    ) -> "EvaluatedVariables":
        """Evaluate the variables on the evaluator's table."""
        frame, (formula, weight_names, is_frequency, groups, time) = evaluator.frame, names
        label_columns = [*dict.fromkeys(itertools.chain(*groups.values(), time))]
        weights = None
        if weight_names:
            weights = evaluator.evaluate_numeric((weight_names[0], False), "weights")
            validation.require_not_negative(weights.table, "weights")
        if weights and is_frequency:
            require_counts(counts := np.nan_to_num(weights.table.read()[:, 0]))
            evaluator = evaluator._replace(counts=counts)
        has_code = any(is_code for _, is_code in formula.variables)
        if weights and has_code and validation.has_nonpositive(weights.table):
            evaluator = evaluator._replace(has_weight=weights.table.read()[:, 0] != 0)
        left_side = (evaluator.evaluate_numeric(v, "an outcome") for v in formula.outcomes)
        outcomes = [
            EvaluatedNumeric(table if len(names) == 1 else table.select(np.array([j])), [name])
            for table, names in left_side
            for j, name in enumerate(names)
        ]

        def encode_factor(key: Any) -> Any:
            if not isinstance(key, str):  # An absorbed variable, not the name of a column.
                return evaluator.evaluate_categorical(key)
            return evaluator.encode_groups(key, "time" if key in time else "groups")

        def read_time(name: str) -> EvaluatedCategorical:
            is_declared = is_categorical(frame[name]) and is_ordered(frame[name])
            labels = dataclasses.replace(factors[name], is_declared=is_declared)
            return EvaluatedCategorical(labels, name)

        keys = [*list_variables(formula.absorbed), *label_columns]
        n_jobs = threads.limit_jobs_for_columns(frame.n_rows, n_jobs)
        encoded = threads.run_tasks(encode_factor, keys, n_jobs, uses_blas=False)
        factors = dict(zip(keys, encoded, strict=True))
        for variable in list_variables(formula.absorbed) if evaluator.checks_labels else ():
            factors[variable].labels.warn_of_similar_keys(f"Column {factors[variable].source!r}")
        regressors = list_variables(formula.regressors + formula.instruments)
        return cls(
            formula,
            evaluator.states,
            outcomes,
            {v: evaluator.evaluate_regressor(v) for v in regressors},
            [evaluator.combine_factors([factors[v] for v in term]) for term in formula.absorbed],
            [[factors[v].source for v in term] for term in formula.absorbed],
            {k: evaluator.combine_labels(k, [factors[c] for c in v]) for k, v in groups.items()},
            read_time(*time) if time else None,
            weights,
            is_frequency,
        )

    @property
    def n_rows(self) -> int:
        """The number of rows."""
        return self.outcomes[0].table.n_rows

    def collect_nullable_tables(self, outcomes: list[int]) -> dict[str, Table]:
        """Return, by name, the variables that may have missing values, except the weights."""
        times = {self.time.source: self.time.labels} if self.time else {}
        tables = {
            name: as_table(np.where(labels.codes < 0, np.float32("nan"), 0), f"Column {name!r}")
            for name, labels in (self.groups | times).items()
            if labels.has_missing
        }
        for value in [*self.regressors.values(), *self.absorbed]:
            if isinstance(value, EvaluatedCategorical) and value.labels.has_missing:
                tables[value.source] = value.table
        for (text, _), value in self.regressors.items():
            if isinstance(value, EvaluatedNumeric):
                tables[text] = value.table
        return tables | {self.outcomes[t].names[0]: self.outcomes[t].table for t in outcomes}


def _list_column_names(frame: Frame, argument: str, value: Any, max_count: int) -> list[str]:
    """Validate an argument that is None, or names up to `max_count` columns."""
    names = [value] if isinstance(value, str) else [] if value is None else value
    is_list = isinstance(names, list | tuple) and len(names) <= max_count
    if not (is_list and all(isinstance(name, str) for name in names)):
        expected = "the name of a column of data" + ", or a list of two" * (max_count > 1)
        raise ValueError(f"{argument} must be {expected}.")
    for name in names:
        for column in _split_combination(frame, name) if argument == "groups" else [name]:
            get_column(frame, column, argument)
    return [*names]


def _split_combination(frame: Frame, name: str) -> list[str]:
    """Split a name such as "industry:year" into its columns, unless it is a column itself."""
    if name not in frame and "^" in name:
        raise ValueError(f"groups has {name!r}. For a combination, use {name.replace('^', ':')!r}.")
    return [name] if name in frame else [column.strip() for column in name.split(":")]
