"""Conversion between an estimator's fitted state and the `Description` that exports use."""

import enum
from typing import Any

import numpy as np

from fastlin.estimators.predictor import Predictor
from fastlin.export.description import Column, Description, get_column_name, has_nanoseconds
from fastlin.inputs import Schema
from fastlin.inputs.levels import Encoding, Levels, to_python_label
from fastlin.kernels.runtime.jit import Floats


def describe_predictor(predictor: Predictor) -> Description:
    """Return the description of a fit, or raise if a coefficient is not finite."""
    schema, options = predictor.schema, predictor.input_options
    coef = np.atleast_2d(np.asarray(predictor.coef, np.float64)).T
    intercept = np.full(schema.n_targets, predictor.intercept, np.float64)
    if not (np.isfinite(coef).all() and np.isfinite(intercept).all()):
        raise ValueError("coef_ or intercept_ is not finite, so the model cannot be exported.")
    targets = schema.target_names or ()  # One target may have a row of `coef` for each quantile.
    return Description(
        intercept=intercept.tolist(),
        columns=_describe_columns(schema, coef),
        n_columns=schema.n_inputs,
        column_labels=schema.feature_names,
        target_labels=targets if len(targets) == len(intercept) else None,
        is_scalar=schema.y_is_vector,
        missing=options.missing,
        handle_unknown=options.handle_unknown,
    )


def build_state(model: Description) -> dict[str, Any]:
    """Invert `describe_predictor`: return the attributes with which an estimator predicts."""
    levels, indicators, fill_values = {}, [], np.zeros(model.n_columns)
    for column in model.columns:
        fill_values[column.index] = column.fill
        if not column.coef:
            labels = tuple(label for label, _ in column.levels)
            levels[column.index] = Levels(labels, True).with_missing(bool(column.missing_coef))
        elif column.missing_coef:
            indicators.append(column.index)
    encoding = Encoding(model.n_columns, levels, indicators=tuple(indicators))
    if model.missing == "impute":
        encoding = encoding.with_fill_values(fill_values)
    coef = np.zeros((len(model.intercept), encoding.n_features))
    indicator_features = iter(encoding.indicator_features)
    for column in model.columns:
        start = encoding.starts[column.index]
        for k, values in enumerate([column.coef] if column.coef else [v for _, v in column.levels]):
            coef[:, start + k] = values
        if column.missing_coef:
            feature = next(indicator_features) if column.coef else start + len(column.levels)
            coef[:, feature] = column.missing_coef
    intercept = np.array(model.intercept)
    coef.flags.writeable = intercept.flags.writeable = False  # The description would not follow.
    state = {
        "coef_": coef[0] if model.is_scalar else coef,
        "intercept_": intercept[0] if model.is_scalar else intercept,
        "n_features_in_": model.n_columns,
        "missing": model.missing,
        "handle_unknown": model.handle_unknown,
        "n_jobs": None,
        "_encoding": encoding.or_none(),
        "_feature_labels": model.column_labels and tuple(model.column_labels),
        "_target_names": model.target_labels and tuple(model.target_labels),
    }
    if model.column_labels and isinstance(model.column_labels[0], str):
        state["feature_names_in_"] = np.array(model.column_labels, object)
    return state


def _describe_columns(schema: Schema, coef: Floats) -> list[Column]:
    """Describe the inputs that have levels or a non-zero entry. `coef` has a row per feature."""
    encoding = schema.encoding or Encoding(schema.n_inputs, {})
    indices = np.union1d(encoding.inputs[np.any(coef, axis=1)], np.array([*encoding.levels], int))
    columns = {j: Column(get_column_name(schema.feature_names, j), j) for j in indices.tolist()}
    for j, column in columns.items():
        if j in encoding.levels:
            features = zip(encoding.get_features(j), encoding.levels[j].labels, strict=True)
            is_used = encoding.is_used
            used = {_simplify_label(label): coef[k].tolist() for k, label in features if is_used[k]}
            column.missing_coef = used.pop(None, ())
            column.levels = [*used.items()]
        else:
            column.coef = coef[encoding.starts[j]].tolist()
            column.fill = encoding.fill_values[j] if encoding.fill_values else 0.0
    for j, feature in zip(encoding.indicators, encoding.indicator_features, strict=True):
        if j in columns:
            columns[j].missing_coef = coef[feature].tolist()
    return [*columns.values()]


def _simplify_label(label: Any) -> Any:
    """Replace a label with an equal built-in one, if any, which loads without its library."""
    if isinstance(label, enum.Enum) and label == label.value:
        return label.value
    if hasattr(label, "asm8") and not (has_nanoseconds(label) or getattr(label, "tzinfo", None)):
        label = label.asm8
    return to_python_label(label)
