"""Conversion of arguments to tables.

Some messages keep scikit-learn's wording, which its estimator checks match.
"""

import numbers
import sys
from typing import Any

import numpy as np

from fastlin.inputs.arrays import as_numeric_part
from fastlin.inputs.dask import require_in_memory
from fastlin.inputs.frame import make_not_array_error
from fastlin.inputs.names import read_names
from fastlin.inputs.table import MaskedPart, Table


class NoRowsError(ValueError):
    """An argument has no rows."""


def as_table(data: Any, argument: str) -> Table:
    """Convert a vector or a matrix of real numbers, with at least one row and one column."""
    table = _from_array(data, argument) if type(data) is np.ndarray else _convert(data, argument)
    if not table.n_columns:
        raise ValueError(
            f"{argument} has no columns: 0 feature(s) (shape=({table.n_rows}, 0)) "
            "while a minimum of 1 is required."
        )
    if not table.n_rows:
        raise NoRowsError(f"{argument} has no rows.")
    return table


def as_features(X: Any) -> Table:
    """Convert a matrix with a row for each sample."""
    has_to_frame = type(X) is not np.ndarray and hasattr(type(X), "to_frame")
    if has_to_frame and len(getattr(X, "shape", ())) == 1:
        raise ValueError(
            "X must be 2-D, but it is a Series. Reshape your data: X.to_frame() is one feature."
        )
    table = as_table(X, "X")
    if table.is_vector:
        raise ValueError(
            f"X must be 2-D, but it is a vector of {table.n_rows} values. Reshape your data: "
            "X.reshape(-1, 1) is one feature, and X.reshape(1, -1) is one sample."
        )
    return table


def as_weights(sample_weight: Any, features: Table) -> Table | None:
    """Convert None, a scalar weight, or a weight for each row of `features`."""
    if sample_weight is None:
        return None
    if isinstance(sample_weight, str):
        raise ValueError(
            f"sample_weight must be numbers, not {sample_weight!r}. Pass the column itself."
        )
    if isinstance(sample_weight, numbers.Real):
        sample_weight = np.broadcast_to(float(sample_weight), features.n_rows)
    table = as_table(sample_weight, "sample_weight")
    if table.n_columns != 1:
        raise ValueError(f"sample_weight must be 1-D, but it has {table.n_columns} columns.")
    require_same_rows(features, table)
    return table


def require_same_rows(first: Table, second: Table) -> None:
    """Raise unless the tables have the same number of rows."""
    if first.n_rows != second.n_rows:
        raise ValueError(
            f"{first.argument} has {first.n_rows} rows, but {second.argument} has {second.n_rows}."
        )


def _convert(data: Any, argument: str) -> Table:
    if data is None:
        raise ValueError(
            f"{argument} is missing. Expected array-like (array or non-string sequence), got None."
        )
    # A library that is not loaded cannot have created the data, and importing it is slow.
    if (sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(data):
        return _from_sparse(data, argument)
    if (xarray := sys.modules.get("xarray")) and isinstance(data, xarray.DataArray):
        return _from_xarray(data, argument)
    if not isinstance(data, list | tuple | np.ndarray):
        from fastlin.inputs.frame_conversion import from_frame

        require_in_memory(data, argument)
        if table := from_frame(data, argument):
            return table
    if isinstance(data, np.ndarray) and data.dtype.names:
        return _from_records(data, argument)
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{argument} is not rectangular: {error}") from None
    if not array.ndim and array.dtype == object:
        raise make_not_array_error(data, argument)
    if array.dtype.kind in "US" and isinstance(data, list | tuple):
        array = np.asarray(data, dtype=object)  # Locate the string that made the dtype text.
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        table = _from_array(data.filled(0) if data.dtype == object else array, argument)
        table.parts = [MaskedPart.from_masked(table.parts[0], data.mask.reshape(table.n_rows, -1))]
        return table
    return _from_array(array, argument)


def _from_array(array: np.ndarray, argument: str) -> Table:
    if array.ndim not in (1, 2):
        raise ValueError(f"{argument} must have 1 or 2 dimensions, but its shape is {array.shape}.")
    if array.dtype.names:
        return _from_records(array, argument)
    is_vector = array.ndim == 1
    matrix = array[:, None] if is_vector else array
    n_rows, n_columns = matrix.shape
    return Table(argument, [as_numeric_part(matrix, argument)], n_rows, n_columns, None, is_vector)


def _from_records(records: np.ndarray, argument: str) -> Table:
    """Convert the fields of a structured array to named columns."""
    names = read_names(records.dtype.names or (), argument) or ()
    if any(records[name].ndim != 1 for name in names):
        raise ValueError(f"{argument} has fields, so each must hold one number for each row.")
    parts = [_convert(records[name], f"Column {name!r} of {argument}").parts[0] for name in names]
    return Table(argument, parts, len(records), len(names), names)


def _from_xarray(data: Any, argument: str) -> Table:
    """Convert a DataArray. The coordinates of its second dimension name the columns."""
    table = _from_array(data.to_numpy(), argument)
    labels = [data.name] if table.is_vector else data.indexes.get(data.dims[1], ())
    table.names = read_names(labels, argument)
    return table


def _from_sparse(data: Any, argument: str) -> Table:
    if data.ndim != 2:
        return _from_array(data.toarray(), argument)
    as_numeric_part(np.empty((0, 1), data.dtype), argument)
    matrix = data.tocsr()
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return Table.from_sparse(argument, matrix)
