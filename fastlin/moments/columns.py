"""Matching the columns of moments by name: to add them up, and to select some."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastlin.inputs import Schema
from fastlin.inputs.levels import Encoding
from fastlin.inputs.names import get_text_names, require_distinct
from fastlin.moments.sums import CentredSums


def align_columns(
    sums: CentredSums, schema: Schema, others: Sequence[Schema]
) -> tuple[CentredSums, Schema]:
    """Give the sums the columns of `Schema.align_inputs`. If any schema is imputed, so are they."""
    sums = sums.as_imputed() if any(other.is_imputed for other in others) else sums
    schema = schema._replace(encoding=sums.encoding)
    schema, inputs = schema.align_inputs(others, lambda: sums.compute_observed_fractions() == 0)
    if inputs is None:
        return sums, schema
    return sums.with_features(schema.encoding or Encoding(len(inputs), {}), inputs), schema


def select_columns(
    sums: CentredSums, schema: Schema, columns: Any, target: Any
) -> tuple[CentredSums, Schema]:
    """Implement `Moments.select_columns`."""
    n_inputs, own, p = schema.n_inputs, sums.get_encoding(), sums.n_features
    default_names = ["y"] if schema.n_targets == 1 else [f"y{t}" for t in range(schema.n_targets)]
    names = [*schema.input_names, *(get_text_names(schema.target_names) or default_names)]
    inputs = _find_columns(columns, names, "columns")
    targets = [*range(n_inputs, len(names))]
    targets = targets if target is None else _find_columns(target, names, "target")
    require_distinct([names[j] for j in inputs + targets], "The selection, with its target,")
    for j in targets:
        if j in own.levels or j in own.indicators:
            problem = "is categorical" if j in own.levels else "has imputed values"
            raise ValueError(
                f"target={names[j]!r} {problem}. A target must be a number in every row. To drop "
                "the rows that lack it, compute the moments again with it as the target."
            )
    former_targets = [names[j] for j in inputs + targets if j >= n_inputs]
    if len(former_targets) > 1 and max(inputs) >= n_inputs:
        raise ValueError(
            f"The moments lack the products of the targets {former_targets} with each other, so "
            "none can be a feature beside another. Compute the moments with them as features."
        )
    # Treat the targets as further numeric inputs, whose columns follow all the features.
    first_columns = np.append(own.starts, np.arange(p, p + schema.n_targets))
    fill_values = own.fill_values and (*own.fill_values, *sums.user_means[p:].tolist())
    extended = Encoding(len(names), own.levels, b"", fill_values, own.indicators)
    encoding = extended.select_inputs(inputs)
    features = encoding.find_indices_in(own, np.where(np.less(inputs, n_inputs), inputs, -1))
    features[features < 0] = first_columns[max(inputs)]
    sums = sums.select(features, first_columns[targets] - p)._replace(encoding=encoding.or_none())
    feature_names, target_names = (
        tuple(names[j] for j in indices) if get_text_names(schema.feature_names) else None
        for indices in (inputs, targets)
    )
    if target is None:
        return sums, sums.build_schema(feature_names, schema.target_names, schema.y_is_vector)
    y_is_vector = isinstance(target, str | numbers.Integral)
    return sums, sums.build_schema(feature_names, target_names, y_is_vector)


def _find_columns(requested: Any, names: list[str], argument: str) -> list[int]:
    """Return the indices of one or more names or indices."""
    items = [requested] if isinstance(requested, str | numbers.Integral) else [*requested]
    if not items:
        raise ValueError(f"{argument} must name at least one column.")
    for item in items:
        if isinstance(item, bool | np.bool_) or not (item in names or item in range(len(names))):
            raise ValueError(f"{argument} has {item!r}, which is not among the columns {names}.")
    return [names.index(item) if isinstance(item, str) else int(item) for item in items]
