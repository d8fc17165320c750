"""The JSON format of a model, which docs/shipping.md specifies. Released versions never change."""

import json
import math
from typing import Any

from fastlin.export.description import Coefficients, Column, Description
from fastlin.serialization import labels

FORMAT, VERSION = "fastlin.model", 1


def write_json(model: Description) -> str:
    """Return the model as ASCII text. Each number has the digits that restore its float64."""
    document = {
        "format": FORMAT,
        "version": VERSION,
        "missing": model.missing,
        "handle_unknown": model.handle_unknown,
        "output": "scalar" if model.is_scalar else "vector",
        "target_labels": model.target_labels and [*map(labels.to_json, model.target_labels)],
        "n_columns": model.n_columns,
        "column_labels": model.column_labels and [*map(labels.to_json, model.column_labels)],
        "intercept": model.intercept,
        "columns": [_write_column(column, model.missing) for column in model.columns],
    }
    return json.dumps(document, separators=(",", ":"))


def read_json(text: str | bytes) -> Description:
    """Invert `write_json`, or raise if the text is not a model of a known version."""
    try:
        document = json.loads(text)
    except (TypeError, ValueError) as error:
        raise ValueError(f"text must be the JSON that to_json() returned: {error}.") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'text is not a fastlin model: it lacks "format": "{FORMAT}".')
    if document.get("version") != VERSION:
        raise ValueError(
            f"text has format version {document.get('version')!r}, but this release reads only "
            f"version {VERSION}. Upgrade fastlin."
        )
    try:
        return _read_model(document)
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise ValueError(f"text is not a valid model: {error!r}. Export it again.") from None


def _write_column(column: Column, missing: str) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": column.name, "index": column.index}
    if column.coef:
        entry["coef"] = column.coef
        if missing == "impute":
            entry["fill"] = column.fill
    else:
        entry["levels"] = [{"label": labels.to_json(v), "coef": coef} for v, coef in column.levels]
    if column.missing_coef:
        entry["missing_coef"] = column.missing_coef
    return entry


def _read_model(document: dict[str, Any]) -> Description:
    def read_choice(key: str, *choices: str) -> str:
        if document[key] not in choices:
            raise ValueError(f"{key} is {document[key]!r}, not one of {choices}")
        return document[key]

    def read_labels(key: str, count: int) -> list[Any] | None:
        if document[key] is not None and len(document[key]) != count:
            raise ValueError(f"{key} must have {count} entries")
        return document[key] and [*map(labels.from_json, document[key])]

    missing = read_choice("missing", "raise", "drop", "impute")
    is_scalar = read_choice("output", "scalar", "vector") == "scalar"
    n_targets = 1 if is_scalar else len(document["intercept"])
    columns = [_read_column(entry, n_targets, missing) for entry in document["columns"]]
    n_columns, indices = document["n_columns"], [column.index for column in columns]
    if indices != sorted({index for index in indices if index in range(n_columns)}):
        raise ValueError(f"the columns' indices must ascend, and be below n_columns={n_columns}")
    return Description(
        intercept=_read_numbers(document["intercept"], n_targets),
        columns=columns,
        n_columns=n_columns,
        column_labels=read_labels("column_labels", n_columns),
        target_labels=read_labels("target_labels", n_targets),
        is_scalar=is_scalar,
        missing=missing,
        handle_unknown=read_choice("handle_unknown", "error", "ignore"),
    )


def _read_column(entry: dict[str, Any], n_targets: int, missing: str) -> Column:
    column = Column(entry["name"], entry["index"])
    if "levels" in entry:
        column.levels = [
            (labels.from_json(level["label"]), _read_numbers(level["coef"], n_targets))
            for level in entry["levels"]
        ]
    else:
        column.coef = _read_numbers(entry["coef"], n_targets)
        if missing == "impute":
            [column.fill] = _read_numbers([entry["fill"]], 1)
    if "missing_coef" in entry:
        column.missing_coef = _read_numbers(entry["missing_coef"], n_targets)
    return column


def _read_numbers(values: Any, count: int) -> Coefficients:
    if len(values) != count or not all(map(math.isfinite, values)):
        raise ValueError(f"expected {count} finite numbers, not {values}")
    return [*map(float, values)]
