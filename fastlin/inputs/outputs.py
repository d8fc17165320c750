"""Conversion of results to the caller's data-frame library."""

import sys
from typing import Any

import numpy as np

from fastlin.inputs.conversion import as_table
from fastlin.inputs.frame import as_series, get_library
from fastlin.kernels.runtime.jit import Floats, Ints


def build_frame(columns: dict[str, Any], backend: Any, index_columns: list[str]) -> Any:
    """Return a frame of the library `backend`. In pandas, `index_columns` become its index."""
    import narwhals.stable.v2 as nw

    frame = nw.from_dict(columns, backend=backend)
    return (nw.maybe_set_index(frame, index_columns) if index_columns else frame).to_native()


def find_backend(*arguments: Any) -> tuple[str, Any]:
    """Return the library of the first frame or series, and its index if it has one."""
    for argument in arguments:
        library = get_library(argument)
        if library in ("pandas", "polars", "pyarrow"):
            return library, getattr(argument, "index", None) if library == "pandas" else None
    return "pandas", None


def take_labels(labels: Any, rows: Ints) -> Any:
    """Return `rows` of a series in the same type, or None if only an array can hold them."""
    import narwhals.stable.v2 as nw

    if get_library(labels) == "pandas" and isinstance(labels, sys.modules["pandas"].Index):
        return labels[rows].to_series(index=range(len(rows)))
    series = as_series(labels)
    # Polars cannot pickle objects, and Arrow cannot take rows of its string views.
    if series is None or series.dtype == nw.Object:
        return None
    if series.dtype == nw.String and get_library(labels) == "pyarrow":
        return None
    return nw.maybe_reset_index(series[rows]).to_native()


def convert_labels(array: np.ndarray, series: Any, backend: str) -> Any:
    """Return labels, given as an array and as any series, in a form that `backend` accepts."""
    if get_library(series) == backend:
        return series
    if backend == "polars" and array.dtype == object:
        import polars

        types = {*map(type, array)}
        if len(types) > 1 or types == {int}:  # Polars would give all the first key's type and size.
            return polars.Series(array.tolist(), dtype=polars.Object)
    # Other libraries accept neither arrays of objects nor NumPy's coarser units of time.
    needs_list = array.dtype.kind in "OMm" and array.dtype not in ("M8[ns]", "m8[ns]")
    return array.tolist() if needs_list and backend != "pandas" else array


def wrap_column_like(X: Any, values: Floats) -> Any:
    """Return `values` as one column, in X's type of container and with X's column name."""
    import narwhals.stable.v2 as nw

    frame = nw.from_native(X, eager_only=True, allow_series=True, pass_through=True)
    if isinstance(frame, nw.Series):
        return nw.new_series(frame.name, values, backend=frame.implementation).to_native()
    if isinstance(frame, nw.DataFrame):
        return build_frame({frame.columns[0]: values}, frame.implementation, [])
    if as_table(X, "X").is_vector:
        return values
    if hasattr(type(X), "dims"):  # An xarray keeps its names in its coordinates.
        return X[[0] * len(values)].copy(data=values[:, None])
    fields = getattr(getattr(X, "dtype", None), "names", None)
    return values.view([(fields[0], float)]) if fields else values[:, None]
