"""Data frames as tables: columns are read in place where their memory allows."""

import itertools
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from fastlin.inputs import arrays
from fastlin.inputs.names import read_names
from fastlin.inputs.table import ALL, Blockwise, Index, Part, Table, as_part

_CATEGORIES = (
    "categories: only the features of an estimator or of Moments can be those. Here, encode them "
    "as numbers, for instance with OneHotEncoder"
)
_MAX_CONVERTED_ELEMENTS = 1 << 21  # A short frame of up to 16 MB is converted in one call.
_MAX_CHUNKED_GATHERS = 64
# The keys are the dtypes' names in narwhals and Arrow.
_LOW_PRECISION_DTYPES = {"Float32": "f4", "Float16": "f2", "float": "f4", "halffloat": "f2"}


def from_frame(data: Any, argument: str) -> Table | None:
    """Return a data frame or a series as a table, and None for anything else."""
    if nw.dependencies.is_pandas_dataframe(data):
        names, parts = read_names(data.columns, argument), _convert_pandas_frame(data, argument)
        return Table(argument, parts, len(data), data.shape[1], names)
    if nw.dependencies.is_pandas_series(data):
        part = _convert_pandas_column(data, argument, repr(data.name or 0))
        return Table(argument, [part], len(data), 1, read_names([data.name], argument), True)
    if table := _from_polars(data, argument) or _from_arrow(data, argument):
        return table
    frame = nw.from_native(data, pass_through=True, allow_series=True)
    if isinstance(frame, nw.LazyFrame):
        raise ValueError(f"{argument} is a lazy frame. Collect it first.")
    if not isinstance(frame, nw.DataFrame | nw.Series):
        return None
    is_vector = isinstance(frame, nw.Series)
    frame = frame.to_frame() if isinstance(frame, nw.Series) else frame
    names, parts = read_names(frame.columns, argument), _convert_narwhals_frame(frame, argument)
    return Table(argument, parts, *frame.shape, names, is_vector)


def _from_polars(data: Any, argument: str) -> Table | None:
    """Convert Polars data that needs no cast, without narwhals' overhead."""
    if nw.dependencies.is_polars_series(data):
        views, labels, is_vector = [_view_polars_column(data)], [data.name], True
    elif nw.dependencies.is_polars_dataframe(data):
        dtypes = data.dtypes if _is_short_and_wide(data) else []
        if len({*map(type, dtypes)}) == 1 and _is_numpy_numeric(dtypes[0]):
            part = _as_one_part(data.shape, lambda rows, columns: data[:, columns][rows].to_numpy())
            if part is not None:
                return Table(argument, [part], *data.shape, read_names(data.columns, argument))
        views, labels, is_vector = [*map(_view_polars_column, data)], data.columns, False
    else:
        return None
    if any(view is None for view in views):
        return None
    return Table(argument, views, len(data), len(views), read_names(labels, argument), is_vector)


def _from_arrow(data: Any, argument: str) -> Table | None:
    """Convert Arrow data directly: narwhals lacks some decimals, and does not round integers."""
    if not (arrow := sys.modules.get("pyarrow")):
        return None
    if is_vector := isinstance(data, arrow.ChunkedArray):
        data = arrow.table([data], [""])
    elif isinstance(data, arrow.RecordBatch):
        data = arrow.Table.from_batches([data])
    elif not isinstance(data, arrow.Table):
        return None
    names, columns = read_names(data.column_names, argument), data.columns
    views = [*map(_view_arrow_column, columns)]
    for j, column in enumerate(columns):
        if views[j] is None and not _is_arrow_numeric(column.type, arrow.types):
            content = _describe_dtype(nw.from_native(column, series_only=True).dtype)
            label = repr(names[j]) if names else None
            raise arrays.make_not_numeric_error(argument, content, label)

    gather_counter, combine_chunks = itertools.count(), cache(data.combine_chunks)

    def convert(run: list[int], rows: Index, indices: Index) -> np.ndarray:
        # Arrow concatenates a column's chunks for each `take`, so many of those share one copy.
        is_repeated = not isinstance(rows, slice) and next(gather_counter) >= _MAX_CHUNKED_GATHERS
        block = (combine_chunks() if is_repeated else data).select(np.array(run)[indices].tolist())
        if isinstance(rows, slice) and rows.step not in (None, 1):
            rows = np.arange(*rows.indices(len(block)))
        block = block[rows] if isinstance(rows, slice) else block.take(rows)
        values = [column.cast("float64", safe=False).to_numpy() for column in block.columns]
        return np.reshape(values, block.shape[::-1]).T

    parts = _assemble_parts(len(data), views, data.schema.types, convert)
    return Table(argument, parts, len(data), len(columns), names, is_vector)


def _is_arrow_numeric(dtype: Any, types: Any) -> bool:
    tests = types.is_floating, types.is_integer, types.is_boolean, types.is_decimal, types.is_null
    return any(test(dtype) for test in tests)


def _is_short_and_wide(frame: Any) -> bool:
    """Return whether per-column overhead would cost more than converting the elements."""
    return bool(0 < len(frame) < 2000 and frame.shape[1] > 8)


def _as_one_part(shape: tuple[int, int], read: Callable[[Index, Index], np.ndarray]) -> Part | None:
    """Return a frame of one dtype as one part: an array if it is small, else `Blockwise`."""
    is_small = shape[0] * shape[1] <= _MAX_CONVERTED_ELEMENTS
    values = read(ALL, ALL if is_small else slice(1))
    if values.dtype.kind not in "fiub":
        return None
    return as_part(values) if is_small else Blockwise(shape, read, values.dtype)


def _convert_pandas_frame(frame: Any, argument: str) -> list[Part]:
    if frame.shape[1] != 1 and (part := _convert_uniform_pandas(frame)) is not None:
        return [part]
    return [_convert_pandas_column(column, argument, repr(name)) for name, column in frame.items()]


def _convert_uniform_pandas(frame: Any) -> Part | None:
    """Return the frame as one part, or None if that needs a loop over its columns."""
    # Two conversions share memory only if neither made a copy. Then the frame is one array.
    head = frame.iloc[:1]
    first_row = head.to_numpy()
    is_numeric = first_row.dtype.kind in "fiub"
    is_one_array = is_numeric and np.may_share_memory(first_row, head.to_numpy())
    if is_one_array and isinstance(head.iloc[:, 0].dtype, np.dtype):
        return as_part(frame.to_numpy())
    if _is_short_and_wide(frame) and set(frame.dtypes) == {first_row.dtype}:
        return _as_one_part(frame.shape, lambda rows, columns: frame.iloc[rows, columns].to_numpy())
    return None


def _convert_pandas_column(column: Any, argument: str, label: str) -> Part:
    dtype = column.dtype
    if isinstance(dtype, np.dtype):
        holds_objects = dtype.kind == "O"
        values = column.to_numpy(na_value=np.nan) if holds_objects else column.to_numpy()
        return arrays.as_numeric_part(values[:, None], argument, label)
    if dtype.kind not in "fiub" and not dtype.name.startswith("decimal"):
        content = {"M": arrays.TIMES, "m": arrays.TIMES}.get(dtype.kind, arrays.TEXT)
        if str(dtype).startswith(("category", "dictionary")):
            content = _CATEGORIES
        raise arrays.make_not_numeric_error(argument, content, label)
    values = column.array

    def convert(rows: Index, columns: Index) -> Any:
        return values[rows].to_numpy(np.float64, na_value=np.nan)[:, None]

    source_dtype = getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", np.float64))
    return Blockwise((len(column), 1), convert, np.dtype(source_dtype))


def _convert_narwhals_frame(frame: nw.DataFrame[Any], argument: str) -> list[Part]:
    dtypes = frame.schema.dtypes()
    for name, dtype in zip(frame.columns, dtypes, strict=True):
        is_numeric = dtype.is_numeric() or dtype == nw.Boolean
        if not (is_numeric or frame[name].null_count() == len(frame)):
            raise arrays.make_not_numeric_error(argument, _describe_dtype(dtype), repr(name))
    needs_cast = np.array([not dtype.is_float() for dtype in dtypes])

    def convert(run: list[int], rows: Index, indices: Index) -> np.ndarray:
        columns = np.array(run)[indices]
        block = frame[rows, columns]
        if needs_cast[columns].any():
            block = block.select(nw.all().cast(nw.Float64))
        return block.to_numpy()

    native = frame.to_native()
    is_polars = nw.dependencies.is_polars_dataframe(native)
    views = [*map(_view_polars_column, native)] if is_polars else [None] * len(dtypes)
    return _assemble_parts(len(frame), views, dtypes, convert)


def _assemble_parts(
    n_rows: int,
    views: list[Any],
    dtypes: Sequence[Any],
    convert: Callable[[list[int], Index, Index], np.ndarray],
) -> list[Part]:
    """Return the views, and one part for each run of other columns of equal precision.

    `convert(run, rows, indices)` returns a block of the columns `run[indices]`.
    """
    source_dtypes = [
        _LOW_PRECISION_DTYPES.get(str(dtype), "f8") if view is None else None
        for view, dtype in zip(views, dtypes, strict=True)
    ]
    parts: list[Part] = []
    for dtype, columns in itertools.groupby(range(len(views)), source_dtypes.__getitem__):
        run = list(columns)
        if dtype is None:
            parts += [views[j] for j in run]
        else:
            parts.append(Blockwise((n_rows, len(run)), partial(convert, run), np.dtype(dtype)))
    return parts


def _is_numpy_numeric(polars_dtype: Any) -> bool:
    """Return whether a Polars dtype is a numeric dtype that NumPy has."""
    return polars_dtype.is_float() or (polars_dtype.is_integer() and "128" not in str(polars_dtype))


def _view_polars_column(column: Any) -> Any:
    """Return a view of a numeric column, or None if it has nulls, booleans or several chunks."""
    if not _is_numpy_numeric(column.dtype):
        return None
    try:
        return as_part(column.to_numpy(allow_copy=False)[:, None])
    except RuntimeError:
        return None


def _view_arrow_column(column: Any) -> Any:
    """Like `_view_polars_column`, for an Arrow column."""
    from pyarrow import types

    is_number = types.is_floating(column.type) or types.is_integer(column.type)
    if not is_number or column.num_chunks != 1 or column.null_count:
        return None
    return as_part(column.chunk(0).to_numpy()[:, None])


def _describe_dtype(dtype: nw.dtypes.DType) -> str:
    if dtype.is_temporal():
        return arrays.TIMES
    if dtype == nw.Categorical or dtype == nw.Enum:
        return _CATEGORIES
    return arrays.TEXT if dtype == nw.String else arrays.OTHER
