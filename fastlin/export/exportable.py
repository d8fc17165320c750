"""`Exportable`: the methods that estimators and loaded models derive from their `Description`."""

from collections.abc import Mapping
from typing import Any

from fastlin.export.description import Description
from fastlin.export.json_format import write_json
from fastlin.export.registration import register_with_skl2onnx


class Exportable:
    """A model that predicts single rows, and converts to JSON, SQL and ONNX."""

    __slots__ = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register_with_skl2onnx(cls)  # It looks up the exact type, so each subclass needs an entry.

    def predict_row(self, row: Mapping[str, Any]) -> float | list[float]:
        """Return the prediction for one row, in microseconds: a float, or one for each target.

        `row` maps column names to values, with None or NaN for a missing value. Unnamed columns
        are `x0`, `x1` and so on. Other keys are ignored.
        """
        if type(row) is not dict:
            if not hasattr(row, "keys") or hasattr(type(row), "columns"):
                kind = type(row).__name__
                raise TypeError(f"row must map column names to values, but is a {kind}.")
            row = row if hasattr(row, "get") else dict(row)  # Such as a `sqlite3.Row`.
        return self._get_description().predict_row(row)

    def to_json(self) -> str:
        """Return what `predict` needs as versioned JSON, which `fastlin.from_json` reads."""
        return write_json(self._get_description())

    def to_sql(self, dialect: str = "duckdb", *, target: int | str | None = None) -> str:
        """Return the prediction as one SQL expression, which is NULL where `predict` would raise.

        `dialect` is "duckdb", "postgres", "sqlite", "bigquery" or "spark". If there are several
        targets, `target` is the name or index of one. This needs the `sql` extra.
        """
        try:
            from fastlin.export.sql import write_sql
        except ModuleNotFoundError as error:
            raise ImportError("to_sql needs sqlglot. Install fastlin's `sql` extra.") from error
        return write_sql(self._get_description(), dialect, target)

    def _get_description(self) -> Description:
        raise NotImplementedError
