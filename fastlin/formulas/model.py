"""A fitted formula and its absorbed effects: all that predictions for new rows need."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fastlin.fixed_effects.panel import FactorLink
from fastlin.formulas.columns import open_data
from fastlin.formulas.design import FormulaDesign, VariableValues
from fastlin.formulas.syntax import Formula, list_variables
from fastlin.formulas.variables import EvaluatedCategorical, Evaluator
from fastlin.inputs import Table
from fastlin.inputs.labels import Labels, combine_as_tuples
from fastlin.inputs.levels import Levels, find_dtype_conflict
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.matrix.prediction import predict
from fastlin.serialization import schema


class AbsorbedEffects(NamedTuple):
    """Each absorbed factor's effects, for the levels that occur in the fit. It is serializable."""

    labels: list[list[Any]]
    values: list[Floats]
    """With a row for each level, and a column for each row of `FormulaModel.coef`."""
    links: list[tuple[int, int, np.ndarray, np.ndarray]]
    """The fields of each `FactorLink`."""

    @classmethod
    def from_codes(
        cls,
        effects: list[Floats],
        factors: Sequence[Labels],
        codes: list[Ints],
        links: list[FactorLink],
    ) -> "AbsorbedEffects":
        """Select the effects of `codes`, and zero the first child level of each connected set."""
        values = [array[indices] for array, indices in zip(effects, codes, strict=True)]
        link_fields = [(p, c, p_sets[codes[p]], c_sets[codes[c]]) for p, c, p_sets, c_sets in links]
        for parent, child, parent_sets, child_sets in reversed(link_fields):
            offsets = values[child][np.unique(child_sets, return_index=True)[1]]
            values[child] -= offsets[child_sets]
            values[parent] += offsets[parent_sets]
        return cls([*map(Labels.decode, factors, codes)], values, link_fields)

    def sum_by_row(self, indices: Ints) -> Floats:
        """Return the sum of the effects at `indices[factor, row]`, or NaN if undetermined."""
        total = np.zeros((len(indices[0]), self.values[0].shape[1]))
        for values, level_indices in zip(self.values, indices, strict=True):
            total += np.pad(values, [(0, 1), (0, 0)], constant_values=np.nan)[level_indices]
        for parent, child, parent_sets, child_sets in self.links:
            if child_sets.any():
                total[parent_sets[indices[parent]] != child_sets[indices[child]]] = np.nan
        return total


class Prediction(NamedTuple):
    """Predictions for new rows, with the features and levels that gave them."""

    values: Floats
    X: Table
    levels: Ints
    """For each absorbed factor and row, the index of its effect, or -1."""


class FormulaModel(NamedTuple):
    """Everything that a prediction needs, except the absorbed effects."""

    formula: Formula
    design: FormulaDesign
    states: dict[str, Any]
    coef: Floats
    """Row 0 is one least-squares solution, with no NaN. If the solution is not unique, later rows
    detect new rows on which the solutions disagree: see `Estimates.build_dependence_probe` and
    `build_effects_probe`."""
    intercept: Floats
    n_jobs: int | None

    @classmethod
    def deserialize(cls, stored: tuple[Any, ...]) -> "FormulaModel":
        """Invert `serialize`."""
        fields = schema.FORMULA_MODEL.from_tuple(stored)
        formula = Formula(**schema.FORMULA.from_tuple(fields.pop("formula")))
        design = FormulaDesign(**schema.DESIGN.from_tuple(fields.pop("design")))
        return cls(formula, design, **fields)

    def serialize(self) -> tuple[Any, ...]:
        """Return nested tuples, for a pickle."""
        formula: Any = schema.FORMULA.to_tuple(self.formula)
        design: Any = schema.DESIGN.to_tuple(self.design)
        return schema.FORMULA_MODEL.to_tuple(self._replace(formula=formula, design=design))

    def evaluate_outcome(self, data: Any, target: str) -> Floats:
        """Implement `FormulaSummary.evaluate_outcome`, for the outcome named `target`."""
        # A variable with several columns names each as `text[column]`.
        matches = (v for v in self.formula.outcomes if f"{target}[".startswith(f"{v[0]}["))
        if not (variable := max(matches, key=lambda v: len(v[0]), default=None)):
            raise ValueError(f"{target!r} is an interaction. Multiply its variables instead.")
        evaluator = Evaluator(open_data(data), copy.deepcopy(self.states), checks_labels=False)
        table, names = evaluator.evaluate_numeric(variable, "an outcome")
        return table.read()[:, names.index(target)].copy()

    def predict(self, data: Any, effects: AbsorbedEffects | None) -> Prediction:
        """Implement `FormulaSummary.predict`."""
        frame = open_data(data)
        evaluator = Evaluator(frame, copy.deepcopy(self.states), checks_labels=False)
        values: VariableValues = {
            variable: evaluator.evaluate_categorical(variable)
            if variable in self.design.levels
            else evaluator.evaluate_numeric(variable, "a column that was numeric in the fit")
            for variable in list_variables(self.formula.regressors)
        }
        X, _ = self.design.build_features(values, frame.n_rows)
        out = np.tile(self.intercept, (frame.n_rows, 1))
        if X.n_columns:
            out += predict(X, self.coef, 0 * self.intercept, self.n_jobs, missing="drop")
        for variable, value in values.items():
            if isinstance(value, EvaluatedCategorical):
                out[_find_level_indices([value], self.design.levels[variable]) < 0] = np.nan
        levels = np.empty((0, frame.n_rows), np.int64)
        if effects:
            terms = ([*map(evaluator.evaluate_categorical, term)] for term in self.formula.absorbed)
            levels = np.array([*map(_find_level_indices, terms, effects.labels)])
            out += effects.sum_by_row(levels)
        is_undetermined = (np.abs(out[:, 1:]) > 1).any(axis=1)
        return Prediction(np.where(is_undetermined, np.nan, out[:, 0]), X, levels)


def _find_level_indices(term: list[EvaluatedCategorical], levels: Sequence[Any]) -> Ints:
    """Return each row's index in the fitted `levels`, or -1. Raise for labels of another dtype."""
    combined = combine_as_tuples([column.labels for column in term]) if term[1:] else term[0].labels
    codes, labels = combined.codes, combined.decode()
    index_by_code = np.append(Levels((*levels,)).find_indices(labels), -1)
    indices = index_by_code[codes]
    is_unknown = np.zeros(len(index_by_code), bool)
    is_unknown[codes[indices < 0]] = True
    if unknown := [*itertools.compress(labels, is_unknown)]:
        _reject_other_dtype(":".join(column.source for column in term), levels, unknown)
    return indices


def _reject_other_dtype(name: str, levels: Sequence[Any], unknown: Sequence[Any]) -> None:
    """Raise if the `unknown` labels may be fitted `levels` that were read with another dtype."""
    if all(type(label) is tuple for label in itertools.chain(levels, unknown)):
        columns = zip(zip(*levels, strict=False), zip(*unknown, strict=False), strict=False)
        for fitted, new in columns:
            _reject_other_dtype(name, fitted, [*{*new} - {*fitted}])
        return
    pair = [*levels[:1], *unknown[:1]]  # Arrow and Polars store periods as integers.
    has_one_period = len({isinstance(label, pd.Period) for label in pair}) > 1
    if conflict := pair if has_one_period else find_dtype_conflict([*levels, *unknown]):
        fitted, new = sorted(conflict, key=lambda label: label in unknown)
        if fitted in levels and new in unknown:
            raise ValueError(
                f"Column {name!r} has labels such as {new!r}, but the fit had labels such as "
                f"{fitted!r}. Convert the column to the dtype that it had in the fit."
            )
