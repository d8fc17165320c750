"""`Frame`: one interface to the columns of any library's table, or of an array or a dict."""

import difflib
import itertools
import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastlin.inputs.indexes import require_same_order
from fastlin.inputs.names import STORED_INDEX, Names, get_text_names, require_distinct

_LIBRARIES = "pandas", "polars", "pyarrow"
# An unnamed pandas index has an empty header in a CSV file. Polars and Arrow keep that name, and
# pandas replaces it, with a suffix if the file was saved with an index twice.
_INDEX_IN_CSV = re.compile(r"(Unnamed: 0(\.\d+)*)?")
_INDEX_LEVEL_IN_CSV = re.compile(r"(Unnamed: [\d.]+|_duplicated_\d+)?")  # Of a MultiIndex.
_INDEX_PREFIXES = "column0", "Unnamed: ", "_duplicated_"
_DUCKDB_DEFAULT_NAME = re.compile(r"column(\d+)")  # For an empty header, or for a file with none.


class Frame:
    """Columns that are not copied. Each is a series of its own library, or a vector."""

    def __init__(self, native: Any, labels: list[Any] | None, n_rows: int, argument: str) -> None:
        """`native[label]` must be a column. If `labels` is None, `native` lists the columns."""
        self.native, self.labels, self.n_rows, self.argument = native, labels, n_rows, argument
        self.names = [*map(str, labels or ())]
        """The labels as text."""
        require_distinct(self.names, argument)
        self._labels_by_name = dict(zip(self.names, labels or (), strict=True))

    @classmethod
    def from_table(cls, data: Any, argument: str) -> "Frame | None":
        """Wrap a data frame in memory, and return None for anything else."""
        if isinstance(data, np.ndarray | list | tuple):
            return None
        if is_arrow_table(data):
            table = sys.modules["pyarrow"].table(data)
            return cls(table, table.column_names, len(table), argument)
        import narwhals.stable.v2 as nw

        if nw.dependencies.is_into_dataframe(data):
            native = nw.to_native(data, pass_through=True)
            return cls(native, [*native.columns], len(native), argument)
        return None

    @classmethod
    def from_array(cls, data: Any, argument: str) -> "Frame":
        """Wrap a structured array, a matrix or a list of rows."""
        is_list = isinstance(data, list | tuple)
        array = np.asarray(data, dtype=object) if is_list else np.asanyarray(data)
        if array.dtype.names:
            return cls(array, [*array.dtype.names], len(array), argument)
        if not array.ndim:
            raise make_not_array_error(data, argument)
        if array.ndim != 2:
            raise ValueError(
                f"{argument} must be 2-D, but its shape is {array.shape}. For one column, use "
                f"{argument}.to_frame() or {argument}.reshape(-1, 1)."
            )
        return cls([*array.T], None, len(array), argument)

    @classmethod
    def from_mapping(cls, columns: Mapping[Any, Any], argument: str) -> "Frame":
        """Wrap a dict of vectors, or raise unless they have equal lengths and aligned indexes."""
        n_rows = None
        for name, column in columns.items():
            shape, subject = getattr(column, "shape", None), f"Column {name!r} of {argument}"
            if np.isscalar(column) or not hasattr(column, "__len__") or len(shape or "1") != 1:
                raise ValueError(f"{subject} must be a vector, with a value for each row.")
            if n_rows not in (None, len(column)):
                raise ValueError(
                    f"{subject} has {len(column)} rows, but those before have {n_rows}."
                )
            n_rows = len(column)
        require_same_order(**{f"{argument}[{name!r}]": column for name, column in columns.items()})
        columns = {name: wrap_array(column) for name, column in columns.items()}
        return cls(columns, [*columns], n_rows or 0, argument)

    @classmethod
    def from_fitted_columns(cls, X: Mapping[Any, Any], keys: list[str], labels: Names) -> "Frame":
        """Select `keys` from a dict of vectors. They are named if the fit's `labels` are text."""
        for key in (key for key in keys if key not in X):
            raise ValueError(f"X has no key {key!r}. A dict must hold every fitted column.")
        frame = cls.from_mapping({key: X[key] for key in keys}, "X")
        if get_text_names(labels):
            return frame
        return cls(frame.list_columns(), None, frame.n_rows, "X")

    def __contains__(self, name: str) -> bool:
        return name in self._labels_by_name

    def __getitem__(self, name: str) -> Any:
        return self.native[self._labels_by_name[name]]

    def list_columns(self) -> list[Any]:
        """Return all columns in order."""
        if self.labels is None:
            return self.native
        if hasattr(type(self.native), "items"):  # For pandas, this is faster than indexing.
            return [column for _, column in self.native.items()]
        return [self.native[label] for label in self.labels]

    def select(self, labels: str | list[Any]) -> Any:
        """Return one column of a data frame, or several as a frame of the same library."""
        if isinstance(labels, list) and is_arrow_table(self.native):
            # Without its metadata, an index column that the user has named counts as data.
            return self.native.select(labels).replace_schema_metadata()
        return self.native[labels]

    def with_null_columns(self, labels: list[Any]) -> "Frame":
        """Return a data frame that also has a column of nulls for each label that this lacks."""
        if not (absent := [label for label in labels if str(label) not in self]):
            return self
        import narwhals.stable.v2 as nw

        nulls = [nw.lit(None, nw.Float64).alias(label) for label in absent]
        native = nw.from_native(self.native).with_columns(nulls).to_native()
        return Frame(native, [*(self.labels or ()), *absent], self.n_rows, self.argument)

    def make_missing_column_error(self, name: str, argument: str) -> ValueError:
        """Return the error for a name in `argument` that is not a column."""
        similar = difflib.get_close_matches(name, self.names, 1)
        hint = f" Did you mean {similar[0]!r}?" if similar else ""
        if name in getattr(getattr(self.native, "index", None), "names", ()):
            hint = f" It is in the index: pass {self.argument}.reset_index()."
        elif argument == "groups" and "+" in name:
            hint = " For two-way clustering, pass a list of names."
        return ValueError(
            f"{argument} names {name!r}, which is not a column of {self.argument}.{hint}"
        )


def make_not_array_error(data: Any, argument: str) -> ValueError:
    """Return the error for an object that NumPy takes for a scalar."""
    return ValueError(
        f"{argument} is a {type(data).__name__}, which has no rows. Make an array or a data frame "
        "of it first."
    )


def get_library(value: object) -> str:
    """Return "pandas", "polars" or "pyarrow" for their types and subclasses, and otherwise ""."""
    for base in type(value).__mro__:
        if (package := base.__module__.partition(".")[0]) in _LIBRARIES:
            return package
    return ""


def wrap_array(column: Any) -> Any:
    """Return a pandas extension array as a series, and an Arrow array as a decoded chunked one."""
    library = get_library(column)
    if library == "pandas" and isinstance(
        column, sys.modules["pandas"].api.extensions.ExtensionArray
    ):
        return sys.modules["pandas"].Series(column, copy=False)
    if library != "pyarrow" or not hasattr(column, "null_count"):
        return column
    import pyarrow.compute

    if pyarrow.types.is_run_end_encoded(column.type):
        column = pyarrow.compute.run_end_decode(column)
    return pyarrow.chunked_array([column]) if isinstance(column, pyarrow.Array) else column


def is_column_mapping(data: Any) -> bool:
    """Return whether `data` is a dict of columns. SciPy's DOK matrices are dicts too."""
    return not hasattr(data, "shape") and isinstance(data, Mapping)


def is_arrow_table(data: Any) -> bool:
    """Return whether `data` is an Arrow table or record batch."""
    # A library that is not loaded cannot have created the data, and importing it is slow.
    arrow = sys.modules.get("pyarrow")
    return arrow is not None and isinstance(data, arrow.Table | arrow.RecordBatch)


def list_column_labels(table: Any) -> list[Any]:
    """Return the column labels of a data frame, which may be in Dask."""
    return table.column_names if is_arrow_table(table) else [*table.columns]


def list_index_columns(table: Any) -> list[Any]:
    """Return the columns in which pandas or Dask stored an index. They are not features."""
    metadata = table.schema.pandas_metadata if is_arrow_table(table) else None
    declared = (metadata or {}).get("index_columns", [])
    names = [label for label in list_column_labels(table) if isinstance(label, str)]
    levels = [*itertools.takewhile(_INDEX_LEVEL_IN_CSV.fullmatch, names)]
    if len(levels) == len(names):  # The header is blank.
        levels = []
    defaults = [*itertools.takewhile(_DUCKDB_DEFAULT_NAME.fullmatch, names)]
    if 0 < len(defaults) < len(names) and not int(defaults[0].removeprefix("column")):
        # A query may add named columns to those of a file with no header.
        is_data = len(defaults) > 1 and (
            any(map(_DUCKDB_DEFAULT_NAME.fullmatch, names[len(defaults) :]))
            or any(_is_float_column(table, name) for name in defaults)
        )
        levels += [] if is_data else defaults
    known = [*declared, *levels]
    return [
        name
        for name in names
        if name in known or name.startswith(STORED_INDEX) or _INDEX_IN_CSV.fullmatch(name)
    ]


def _is_float_column(table: Any, name: str) -> bool:
    column = table[name] if hasattr(table, "__getitem__") else None
    dtype = getattr(column, "dtype", getattr(column, "type", None))
    return str(dtype).lower().startswith(("float", "double"))


def require_no_stored_index(table: Any, names: Names, argument: str) -> None:
    """Raise if a table of features, whose column names are `names`, includes a stored index."""
    if not (names := get_text_names(names)) or len(names) < 2 or not get_library(table):
        return
    # Scanning every name would slow small fits on wide frames, so rule most tables out first.
    is_possible = "" in names or "Unnamed: 0" in names or names[0].startswith(_INDEX_PREFIXES)
    for name in list_index_columns(table) if is_possible or is_arrow_table(table) else ():
        raise ValueError(
            f"Column {name!r} of {argument} is a stored pandas index. Drop it, or rename it if it "
            "is data."
        )


def as_series(column: Any) -> Any:
    """Return any library's series in narwhals' wrapper, and None for anything else."""
    import narwhals.stable.v2 as nw

    series = nw.from_native(column, pass_through=True, series_only=True)
    return series if isinstance(series, nw.Series) else None
