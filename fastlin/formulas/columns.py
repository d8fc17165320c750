"""Reads the columns of `data`: by name, and as the pandas series that a formula's code sees."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from fastlin.formulas.code import NARROW_FLOATS
from fastlin.inputs import as_table
from fastlin.inputs.conversion import NoRowsError
from fastlin.inputs.error_hints import describe_numeric_text
from fastlin.inputs.frame import Frame, get_library
from fastlin.inputs.labels import (
    Labels,
    is_categorical,
)
from fastlin.serialization import schema

_KINDS = {"b": "boolean", "i": "integer", "u": "integer", "M": "datetime", "m": "timedelta"}
_NUMERIC_KINDS = {"boolean", "integer", "floating", "decimal", *NARROW_FLOATS}


def open_data(data: Any) -> Frame:
    """Wrap the `data` argument, or raise unless it is a table in memory that has rows."""
    open_frame = Frame.from_mapping if isinstance(data, Mapping) else Frame.from_table
    if (frame := open_frame(data, "data")) is None:
        hint = " Collect it first." * hasattr(data, "collect")
        if (
            isinstance(data, Iterator)
            or hasattr(data, "read_next_batch")
            or hasattr(data, "to_reader")
        ):
            hint = (
                " A fit can also read a pyarrow dataset, a Polars LazyFrame, a DuckDB relation or "
                "a Dask frame, several times. Write batches that can be read only once to Parquet."
            )
        raise ValueError(
            "data must be a pandas, Polars or Arrow table in memory, or a dict of arrays, not "
            f"a {type(data).__name__}.{hint}"
        )
    if not frame.n_rows:
        raise NoRowsError("data has no rows.")
    return frame


def get_column(frame: Frame, name: str, argument: str = "formula") -> Any:
    """Return the column that `argument` names, or raise."""
    if name not in frame:
        raise frame.make_missing_column_error(name, argument)
    column = frame[name]
    if get_library(column) == "pyarrow" and "values=extension<pandas.interval" in str(column.type):
        # Arrow cannot compare the intervals of `pd.cut`, nor convert their dictionary to pandas.
        chunks = (
            pd.Categorical.from_codes(
                chunk.indices.fill_null(-1), chunk.dictionary.to_pandas(), column.type.ordered
            )
            for chunk in column.chunks
        )
        return pd.concat(map(pd.Series, chunks), ignore_index=True).astype("category")
    return column


def reject_numeric_text(name: str, column: Any, labels: Labels) -> None:
    """Raise if text is nearly all numbers, as when a file marks missing values with "?"."""
    if description := describe_numeric_text(column, labels):
        raise ValueError(f"Column {name!r} {description}, or use C({name}) for categories.")


def read_code_input(
    text: str, name: str, column: Any, state: dict[str, Any], is_fitting: bool
) -> Any:
    """Return a column for the code `text`. A fit stores its type in `state`, for predictions."""
    dtypes, kinds = state.get(schema.COLUMNS_KEY, {}), state.get(schema.KINDS_KEY, {})
    series, dtype = to_series(column), dtypes.get(name)
    kind = _infer_kind(series)
    if pd.api.types.is_numeric_dtype(series) and series.dtype.kind not in "biu":
        series = pd.Series(as_table(series, "data").read()[:, 0], copy=False)
    elif kind == "decimal" and schema.KINDS_KEY in state:  # Decimal("0.1") is below 0.1.
        numbers = series.astype(float)
        series = series if numbers.abs().max() >= 2**53 else numbers
    if kinds.get(name, kind) != kind and not is_fitting:
        series = _cast_to_kind(text, name, series, kind, kinds[name])
    if is_fitting or kind in NARROW_FLOATS:
        kinds[name] = kind
    # Code can depend on a time's unit and zone, and on the order of categories.
    if is_fitting:
        has_order = series.dtype == "category" and (series.cat.ordered or ".codes" in text)
        dtypes[name] = series.dtype if has_order or series.dtype.kind in "mM" else None
    elif isinstance(dtype, pd.CategoricalDtype):
        codes = dtype.categories.get_indexer(series)
        series = pd.Series(pd.Categorical.from_codes(codes, dtype=dtype))
    elif dtype is not None and dtype.kind == series.dtype.kind:
        series = series.astype(dtype)
    elif name in dtypes and series.dtype == "category" and series.cat.ordered:
        series = to_series(series.astype(object))
    return series


def to_series(column: Any) -> Any:
    """Return a column as a pandas series, so that code uses the same API for every library."""
    # By default, pandas converts integers with a missing value to float64, which rounds long ones.
    if isinstance(column, pd.Series):
        series = column.reset_index(drop=True)
        is_arrow = isinstance(series.dtype, pd.ArrowDtype)
        if is_arrow and (series.dtype.kind in "mM" or is_categorical(series)):
            series = series.array.__arrow_array__().to_pandas(date_as_object=False)
    elif get_library(column) in ("polars", "pyarrow"):
        is_polars = get_library(column) == "polars"
        dtype = str(column.dtype if is_polars else column.type).lower()
        if re.fullmatch("u?int(8|16|32|64)", dtype):
            array = column.to_arrow() if is_polars else column
            series = array.to_pandas(types_mapper=pd.ArrowDtype if array.null_count else None)
        else:
            series = column.to_pandas(date_as_object=False)
    elif np.ma.isMaskedArray(column) and column.dtype.kind in "iu":
        series = pd.Series(pd.arrays.IntegerArray(column.data, np.ma.getmaskarray(column)))
    else:
        has_none = isinstance(column, list | tuple) and any(item is None for item in column)
        series = pd.Series(column, dtype=object if has_none else None, copy=False)
    if series.dtype == object:
        if (content := pd.api.types.infer_dtype(series)) == "integer":
            series = series.dropna().infer_objects().convert_dtypes().reindex(series.index)
        else:
            series = pd.to_datetime(series) if content == "date" else series.convert_dtypes()
    return series


def _infer_kind(series: Any) -> str:
    """Return the kind of a column's values, which is the same for every library's dtypes."""
    values = series.astype("category").cat.categories if is_categorical(series) else series
    if (name := getattr(values.dtype, "numpy_dtype", values.dtype).name) in NARROW_FLOATS:
        return str(name)
    kind = _KINDS.get(values.dtype.kind) or pd.api.types.infer_dtype(values)
    return "datetime" if kind == "date" else kind


def _cast_to_kind(text: str, name: str, series: Any, kind: str, fitted_kind: str) -> Any:
    """Convert a column to the kind that it had in the fit, or raise if that is ambiguous."""
    if series.isna().all() or fitted_kind.startswith("mixed"):
        return series
    if {kind, fitted_kind} <= _NUMERIC_KINDS:
        values = (numbers := series.astype(float)).dropna()
        if fitted_kind not in ("boolean", "integer"):
            return numbers
        if fitted_kind == "boolean" and values.isin([0, 1]).all():
            return numbers.astype("boolean")
        if fitted_kind == "integer" and (values.abs() < 2**53).all():
            if (values % 1 == 0).all():
                return numbers.astype("Int64")
            if not re.search(r"\b(str|string|format)\b", text):  # 2 and 2.0 differ only as text.
                return numbers
    raise ValueError(
        f"column {name!r} has {kind} values, but it had {fitted_kind} values in the fit. Convert "
        "it to the dtype that it had in the fit"
    )


def to_numpy_dtype(series: Any) -> Any:
    """Convert integers or booleans with no missing value to the widest non-nullable dtype."""
    dtype = {"b": bool, "i": np.int64, "u": np.int64}.get(series.dtype.kind)
    if series.dtype.kind == "u" and len(series) and int(series.max()) >= 2**63:
        dtype = np.uint64
    return series.astype(dtype) if dtype else series
