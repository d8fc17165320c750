"""`Labels`: categories, groups and clusters of any type, encoded as integer codes."""

import collections
import contextlib
import datetime
import functools
import itertools
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastlin.inputs.frame import Frame, as_series, get_library, wrap_array
from fastlin.inputs.levels import (
    Levels,
    find_dtype_conflict,
    make_dtype_conflict_error,
    parses_as_number,
    to_python_labels,
)
from fastlin.inputs.names import (
    MAX_COMPARED_LABELS,
    MISSING_LABELS,
    warn_of_missing_labels,
    warn_of_similar_labels,
)
from fastlin.kernels.inputs.codes import factorise_bytes, factorise_range
from fastlin.kernels.runtime.jit import Ints

# Integers whose range is under this many times the number of rows are encoded with a lookup table
# of that range, which is faster than sorting and still small.
_MAX_SPAN_PER_ROW = 4
_MAX_OFFSET_CODES = 1 << 14  # The maximum number of codes, used or not, for an integer range.
_SAMPLE_ROWS = 2048  # Enough to contain a duplicate unless about a million labels are distinct.
_NUMPY_SCALARS = bool | float | np.bool_ | np.number | np.datetime64


@dataclass(frozen=True, eq=False)
class Labels:
    """Row i has the label `keys[codes[i]]`, or a missing label if its code is -1."""

    codes: np.ndarray
    """Signed integers. They may be a view of a categorical column's own codes."""
    keys: Any
    """The distinct labels: an array, or the dictionary of a categorical dtype."""
    is_declared: bool = False
    """Whether the dtype declares the keys and their order."""

    @property
    def n_codes(self) -> int:
        """The number of keys, some of which may not occur."""
        return len(self.keys)

    @functools.cached_property
    def has_missing(self) -> bool:
        """Whether any row has a missing label."""
        return bool(self.codes.min() < 0)

    def decode(self, codes: Ints | None = None) -> list[Any]:
        """Return the labels of `codes`, by default of all keys, as Python values."""
        codes = np.arange(self.n_codes) if codes is None else codes
        if get_library(self.keys) == "pyarrow":
            return self.keys.take(codes).to_pylist()
        keys = self.keys[codes]
        return to_python_labels(keys) if isinstance(keys, np.ndarray) else keys.to_list()

    def argsort_codes(self, codes: Ints) -> Ints:
        """Return the indices that put `codes` in the order that a column in memory gives them."""
        keys = self.keys
        if isinstance(keys, TupleKeys):
            ranks = [np.argsort(c.argsort_codes(np.arange(c.n_codes))) for c in keys.columns]
            by_column = zip(ranks, keys.column_codes, strict=True)
            return np.lexsort([rank[indices[codes]] for rank, indices in by_column][::-1])
        if isinstance(keys, np.ndarray) and not self.is_declared:
            with contextlib.suppress(TypeError):
                return np.argsort(keys[codes], kind="stable")
        return np.arange(len(codes))

    def to_levels(self, codes: Ints) -> Levels:
        """Return the labels of `codes`, in their declared order or else sorted."""
        labels = self.decode(codes)
        if not self.is_declared:
            warn_of_missing_labels(labels)
            return Levels.from_unsorted(labels)
        warn_of_similar_labels(labels)
        return Levels(tuple(labels), True)

    def require_one_dtype(self, subject: str) -> None:
        """Raise for keys such as 7 and "7", which only an array of objects can hold."""
        keys = self.keys.tolist() if str(getattr(self.keys, "dtype", None)) == "object" else []
        if conflict := find_dtype_conflict(keys):
            parsed = {float(key) for key in keys if isinstance(key, str) and parses_as_number(key)}
            # Numbers and text that have no value in common are distinct labels either way.
            if not (parsed and parsed.isdisjoint(keys)):
                raise make_dtype_conflict_error(subject, *conflict)

    def warn_of_similar_keys(self, subject: str) -> None:
        """Warn if two text keys differ only by whitespace or case, or one marks missing values."""
        first_key = self.decode(np.arange(min(self.n_codes, 1)))
        if self.n_codes <= MAX_COMPARED_LABELS and any(isinstance(k, str) for k in first_key):
            warn_of_similar_labels(keys := self.decode(), subject)
            markers = () if self.is_declared else MISSING_LABELS.intersection(keys)
            # A dictionary may have keys that no row has.
            warn_of_missing_labels((m for m in markers if keys.index(m) in self.codes), subject)


@dataclass(frozen=True)
class TupleKeys:
    """The keys of combined columns. Building tuples is slow, so it is done only on indexing."""

    columns: list[Labels]
    column_codes: list[Ints]

    def __len__(self) -> int:
        return len(self.column_codes[0])

    def __getitem__(self, codes: Ints) -> np.ndarray:
        values = map(Labels.decode, self.columns, (indices[codes] for indices in self.column_codes))
        return np.fromiter(zip(*values, strict=True), object, len(codes))


def is_categorical(column: Any) -> bool:
    """Return whether a column has a categorical dtype."""
    dtype = getattr(column, "dtype", None) or getattr(column, "type", None)
    return str(dtype).startswith(("category", "Categorical", "Enum", "dictionary"))


def is_ordered(column: Any) -> bool:
    """Return whether a series has an ordered categorical dtype."""
    import narwhals.stable.v2 as nw

    return nw.is_ordered_categorical(nw.from_native(column, series_only=True))


def encode_column(column: Any, argument: str) -> Labels:
    """Encode a series or a vector at minimum cost, reusing any codes that its dtype has.

    The keys may be unsorted and unused. `encode_columns` gives sorted keys that all occur.
    """
    library = get_library(column := wrap_array(column))
    if library == "pandas" and column.dtype == "category":
        return Labels(column.array.codes, column.array.categories, is_declared=True)
    if library == "pandas" and is_categorical(column):
        return _reuse_arrow_codes(column.array.__arrow_array__())
    if library == "polars" and (is_categorical(column) or str(column.dtype) == "String"):
        return _reuse_polars_codes(column)
    if library == "pyarrow" and (is_categorical(column) or "string" in str(column.type)):
        return _reuse_arrow_codes(column)
    if library and (labels := _encode_as_offsets(column)):
        return labels
    (labels,) = map(_encode_sorted, _split_columns(column, argument)[1])
    _reject_rounded_keys(labels.keys, argument)
    return Labels(labels.codes.astype(_choose_code_dtype(labels.n_codes)), labels.keys)


def encode_columns(
    labels: Any, argument: str, n_rows: int, allow_missing: bool = False
) -> tuple[list[Labels], list[tuple[Any, Any]]]:
    """Encode each column of a vector, a matrix or a frame. Also return the columns by name.

    The codes are int64. The keys are an array of the labels that occur, sorted if they can be.
    """
    names, columns = _split_columns(labels, argument)
    n_labels = len(columns[0]) if columns else 0
    if not columns or n_labels != n_rows:
        raise ValueError(f"X has {n_rows} rows, but {argument} has {n_labels}.")
    encoded = [_encode_sorted(column) for column in columns]
    for column in encoded:
        if not allow_missing and column.has_missing:
            raise ValueError(f"{argument} has a missing label at row {column.codes.argmin()}.")
        _reject_rounded_keys(column.keys, argument)
        column.require_one_dtype(argument)
        column.warn_of_similar_keys(argument)
    return encoded, [*zip(names, columns, strict=True)]


def combine_labels(columns: list[Labels]) -> tuple[Labels, list[Ints]]:
    """Encode the combinations that occur. Also return each column's code in each combination."""
    labels, column_codes = columns[0], [np.arange(columns[0].n_codes)]
    for column in columns[1:]:
        is_present = (labels.codes >= 0) & (column.codes >= 0)
        if not is_present.any():
            return Labels(is_present - 1, np.empty(0)), [np.empty(0, np.int64)] * len(columns)
        codes = labels.codes[is_present].astype(np.int64, copy=False) * column.n_codes
        combinations = _encode_array(codes + column.codes[is_present])
        previous_codes, last_codes = np.divmod(combinations.keys, column.n_codes)
        labels = _insert_missing(combinations, is_present)
        column_codes = [*(codes[previous_codes] for codes in column_codes), last_codes]
    return labels, column_codes


def combine_as_tuples(columns: list[Labels]) -> Labels:
    """Encode the combinations that occur, with a tuple as the label of each."""
    labels, column_codes = combine_labels(columns)
    return Labels(labels.codes, TupleKeys(columns, column_codes))


def _reject_rounded_keys(keys: np.ndarray, argument: str) -> None:
    """Raise for float keys so large that their dtype cannot hold consecutive integers."""
    if keys.dtype.kind == "f":
        max_key = np.abs(keys[np.isfinite(keys)]).max(initial=0)
        if max_key >= 2 ** (np.finfo(keys.dtype).nmant + 1):
            raise ValueError(
                f"{argument} has {keys.dtype} labels as large as {max_key:.3g}, so distinct ones "
                'may have been rounded together. Read or compute them as integers ("Int64" allows '
                "missing values) or as text."
            )


def _choose_code_dtype(n_codes: int) -> np.dtype:
    return np.min_scalar_type(-max(n_codes, 1))


def _reuse_polars_codes(column: Any) -> Labels:
    import polars

    if column.dtype == polars.String:
        # Use private categories, so that these strings are not added to Polars' global ones.
        column = column.cast(polars.Categorical(polars.Categories.random()))
    codes, keys = column.to_physical(), column.dtype.categories
    if not (is_declared := column.dtype == polars.Enum):  # Polars 2 replaced the second method.
        keys = keys.to_series() if hasattr(keys, "to_series") else column.cat.get_categories()
    if codes.has_nulls():
        codes = codes.cast(polars.Int32).fill_null(-1)
    return Labels(_view_as_signed(codes.to_numpy(), len(keys)), keys, is_declared)


def _reuse_arrow_codes(column: Any) -> Labels:
    import pyarrow

    column = unify_dictionaries(column)
    keys = column.chunk(0).dictionary
    codes = pyarrow.chunked_array([chunk.indices for chunk in column.chunks])
    if codes.null_count:
        codes = codes.cast(pyarrow.int32()).fill_null(-1)
    return Labels(_view_as_signed(codes.to_numpy(), len(keys)), keys, column.type.ordered)


def _encode_as_offsets(column: Any) -> Labels | None:
    """Encode integers or dates in a narrow range as offsets from the minimum, or return None."""
    import narwhals.stable.v2 as nw

    if (series := as_series(column)) is None or series.null_count():
        return None
    is_date = series.dtype == nw.Date
    if not (is_date or series.dtype.is_integer()) or series.dtype in (nw.Int128, nw.UInt128):
        return None
    values = (series.cast(nw.Int32) if is_date else series).to_numpy()
    n_codes = int(values.max()) - int(minimum := values.min()) + 1
    if n_codes > min(len(values), _MAX_OFFSET_CODES) or values.dtype.kind not in "iu":
        return None
    dtype = _choose_code_dtype(n_codes)
    codes = np.subtract(values, minimum, dtype=dtype, casting="unsafe")  # Wrapping cancels out.
    keys = np.arange(n_codes).astype(values.dtype) + minimum
    return Labels(codes, keys.astype("M8[D]") if is_date else keys)


def _view_as_signed(codes: np.ndarray, n_codes: int) -> np.ndarray:
    """Return signed codes, which kernels read in place. They are copied only if they overflow."""
    signed = np.dtype(f"i{codes.itemsize}")
    fits = codes.dtype == signed or n_codes <= np.iinfo(signed).max
    return codes.view(signed) if fits else codes.astype(_choose_code_dtype(n_codes))


def _split_columns(labels: Any, argument: str) -> tuple[list[Any], list[Any]]:
    """Return the names and the columns, each in a form that holds its labels unchanged."""
    import narwhals.stable.v2 as nw

    if (pandas := sys.modules.get("pandas")) and isinstance(labels, pandas.Index):
        return [None], [labels]
    labels = wrap_array(labels)
    if frame := Frame.from_table(labels, argument):
        return frame.labels or [], [*map(wrap_array, frame.list_columns())]
    native = nw.from_native(labels, pass_through=True, allow_series=True)
    if isinstance(native, nw.LazyFrame):
        raise ValueError(f"{argument} is a lazy frame. Collect it first.")
    if isinstance(native, nw.Series):
        return [native.name], [labels]

    # NumPy would give a list's elements one type, so 1 may become "1", and 2**53 + 1 be rounded.
    is_list = isinstance(labels, list | tuple)
    dtype = object if is_list else None
    array = labels if np.ma.isMaskedArray(labels) else np.asarray(labels, dtype)
    if array.ndim not in (1, 2):
        raise ValueError(
            f"{argument} must have a label for each row, but its shape is {array.shape}."
        )
    if (fields := array.dtype.names) and array.ndim == 1:
        return [*fields], [array[field] for field in fields]
    columns = [array] if array.ndim == 1 else [*array.T]
    return [None] * len(columns), [column.tolist() for column in columns] if is_list else columns


def _insert_missing(labels: Labels, is_present: np.ndarray) -> Labels:
    codes = np.full(len(is_present), -1)
    codes[is_present] = labels.codes
    return Labels(codes, labels.keys)


def _encode_sorted(column: Any) -> Labels:
    """Encode one column for `encode_columns`. Missing labels get the code -1."""
    if isinstance(column, list):
        labels = _encode_objects(column)
        return Labels(labels.codes, _narrow_dtype(labels.keys))
    if isinstance(column, np.ma.MaskedArray):
        return _insert_missing(_encode_array(column.compressed()), ~np.ma.getmaskarray(column))
    if isinstance(getattr(column, "dtype", None), np.dtype):
        return _encode_array(np.asarray(column))
    if hasattr(column, "factorize"):
        codes, keys = column.factorize(sort=True)
        if column.dtype.kind in "fb":  # pandas may keep NaN as a key, and True as several.
            return _expand_entries(codes, _encode_array(np.asarray(keys)))
        return Labels(codes.astype(np.int64, copy=False), np.asarray(keys))
    if hasattr(column, "dictionary_encode"):
        return _encode_arrow(column)
    return _encode_series(column)


def _expand_entries(indices: Ints, entries: Labels) -> Labels:
    """Give row i the label of entry `indices[i]`. An index of -1 gives a missing label."""
    return Labels(np.append(entries.codes, -1).take(indices), entries.keys)


def unify_dictionaries(column: Any) -> Any:
    """Encode Arrow text or categories so that all chunks share one dictionary of unique keys."""
    import pyarrow.compute

    # Few of Arrow's functions accept string views, in which Polars exports text and categories.
    dtype, is_coded = column.type, pyarrow.types.is_dictionary(column.type)
    if pyarrow.types.is_string_view(dtype.value_type if is_coded else dtype):
        text = pyarrow.large_string()
        cast_type = pyarrow.dictionary(dtype.index_type, text, dtype.ordered) if is_coded else text
        column = column.cast(cast_type)
    if not is_coded:
        return column.dictionary_encode()
    if pyarrow.types.is_floating(dtype.value_type) and _has_nan_key(column):
        values = column.cast(dtype.value_type)
        return pyarrow.compute.if_else(
            pyarrow.compute.is_nan(values), None, values
        ).dictionary_encode()
    if not any(chunk.dictionary.null_count for chunk in column.chunks):
        column = column.unify_dictionaries()
        if len((keys := column.chunk(0).dictionary).unique()) == len(keys):
            return column
    return column.cast(column.type.value_type).dictionary_encode()


def _has_nan_key(column: Any) -> bool:
    return any(chunk.dictionary.is_nan().true_count for chunk in column.chunks)


def _encode_arrow(column: Any) -> Labels:
    import pyarrow

    if not str(column.type).startswith(("dictionary", "string", "large_string")):
        return _encode_series(column)
    column = unify_dictionaries(column).combine_chunks()
    indices = _encode_series(pyarrow.chunked_array([column.indices]))
    used = column.dictionary.take(indices.keys.astype(np.int64))
    entries = _encode_series(pyarrow.chunked_array([used]))
    if column.type.ordered and entries.n_codes == len(used):
        return Labels(indices.codes, entries.keys[entries.codes])
    return _expand_entries(indices.codes, entries)


def _encode_series(column: Any) -> Labels:
    import narwhals.stable.v2 as nw

    series = nw.from_native(column, series_only=True)
    if series.null_count() == len(series):
        return Labels(np.full(len(series), -1), np.empty(0))
    if series.null_count():
        is_present = ~series.is_null().to_numpy()
        return _insert_missing(_encode_series(series.drop_nulls().to_native()), is_present)
    dtype = series.dtype
    if dtype in (nw.String, nw.Categorical, nw.Enum) and series.implementation.is_polars():
        return _encode_polars_text(column, is_ordered=dtype == nw.Enum)
    is_number = dtype.is_integer() or dtype.is_float() or dtype == nw.Boolean
    if not (is_number or dtype.is_temporal()) or dtype in (nw.Int128, nw.UInt128):
        return _encode_objects(series.to_list())
    labels = _encode_array(series.to_numpy())
    if getattr(dtype, "time_zone", None):  # NumPy's times have no zone.
        times = series.unique().sort()
        has_nanoseconds = (labels.keys != labels.keys.astype("M8[us]")).any()
        if has_nanoseconds and times.implementation.is_polars():  # `to_list` would drop them.
            return Labels(labels.codes, times.to_pandas().to_numpy(object))
        return Labels(labels.codes, np.array([*map(_disambiguate_time, times.to_list())], object))
    return labels


def _encode_polars_text(column: Any, is_ordered: bool) -> Labels:
    """Factorise the strings by their hashes, which is twice as fast as Polars' own dictionaries."""
    indices, first_rows = factorise_bytes(column.hash().to_numpy())
    strings = column.gather(first_rows)
    if not column.equals(strings.gather(indices)):  # A hash collision.
        strings = column.unique()
        indices = column.replace_strict(strings, range(len(strings))).to_numpy()
    strings = strings if is_ordered else strings.cast(str)
    order = strings.arg_sort()
    ranks = order.arg_sort().to_numpy().astype(np.int64)
    return Labels(ranks.take(indices), np.array(strings.gather(order).to_list(), object))


def _encode_array(values: np.ndarray) -> Labels:
    if values.dtype.kind == "b":  # Any byte but zero is True, and the cast makes that 1.
        labels = _encode_array(values.astype(np.uint8))
        return Labels(labels.codes, labels.keys.astype(bool))
    is_integer = values.dtype.kind in "iu" and len(values) > 0
    max_span = _MAX_SPAN_PER_ROW * len(values)
    if is_integer and (span := int(values.max()) - int(minimum := values.min())) < max_span:
        codes, offsets = factorise_range(values, minimum, span)
        return Labels(codes, offsets.astype(values.dtype) + minimum)
    if values.dtype.kind in "OT":
        labels = _encode_objects(values.tolist())
        return Labels(labels.codes, labels.keys.astype(values.dtype))
    sample = values[:: len(values) // _SAMPLE_ROWS + 1]
    if len(np.unique(sample)) == len(sample):  # With no duplicates, hashing saves no sorting.
        return _encode_by_sorting(values)
    indices, first_rows = factorise_bytes(values)
    return _expand_entries(indices, _encode_by_sorting(values[first_rows]))


def _encode_by_sorting(values: np.ndarray) -> Labels:
    keys, codes = np.unique(values, return_inverse=True)
    return Labels(np.where(values != values, -1, codes), keys[keys == keys])


def _encode_objects(values: list[Any]) -> Labels:
    indices, distinct = _factorise_objects(values)
    if datetime.datetime in map(type, distinct):
        indices, distinct = _factorise_objects([*map(_disambiguate_time, values)])
    valid = [index for index, key in enumerate(distinct) if not _is_missing(key)]
    with contextlib.suppress(TypeError):
        valid = sorted(valid, key=distinct.__getitem__)
    codes = np.full(len(distinct), -1)
    codes[valid] = np.arange(len(valid))
    keys = np.fromiter(map(distinct.__getitem__, valid), object, len(valid))
    return Labels(codes.take(indices), keys)


def _factorise_objects(values: list[Any]) -> tuple[Ints, list[Any]]:
    """Return codes in order of first appearance, and the distinct values."""
    code_by_value: dict[Any, int] = collections.defaultdict(itertools.count().__next__)
    codes = np.fromiter(map(code_by_value.__getitem__, values), np.int64, len(values))
    return codes, [*code_by_value]


def _disambiguate_time(key: Any) -> Any:
    """Give a fixed UTC offset to a time in the hour that repeats when clocks go back.

    Otherwise Python compares it as equal to the same clock time an hour earlier.
    """
    if type(key) is datetime.datetime and key.fold and (offset := key.utcoffset()) is not None:
        return key.replace(tzinfo=datetime.timezone(offset))
    return key


def _narrow_dtype(keys: np.ndarray) -> np.ndarray:
    """Return objects that are all of one type in its NumPy dtype, if that is lossless."""
    types = {*map(type, keys)}
    if types == {int}:
        for dtype in np.int64, np.uint64:
            with contextlib.suppress(OverflowError):
                return keys.astype(dtype)
    elif len(types) == 1 and isinstance(keys[0], _NUMPY_SCALARS):
        return np.array(keys.tolist())
    return keys


def _is_missing(key: Any) -> bool:
    equals_itself = key == key  # False for NaN and NaT, and NA for pandas' NA.
    return key is None or not (isinstance(equals_itself, bool | np.bool_) and equals_itself)
