"""Codes for labels that arrive in batches. A label has the same code in every batch."""

import collections
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastlin.inputs.frame import as_series, get_library, wrap_array
from fastlin.inputs.labels import Labels, TupleKeys, is_categorical
from fastlin.kernels.inputs.codes import IntegerIndex, hash_strings
from fastlin.kernels.runtime.jit import Ints


class CombinationIndex:
    """Numbers the combinations of several columns' codes, in order of first appearance."""

    def __init__(self) -> None:
        self._pairs = collections.defaultdict[int, IntegerIndex](IntegerIndex)
        self.size = 0

    def encode(self, columns: Sequence[np.ndarray]) -> Ints:
        """Return each row's code, or -1 if any column has -1. One column keeps its own codes."""
        if len(columns) > 1 and min(column.min(initial=0) for column in columns) < 0:
            is_present, codes = np.min(columns, axis=0) >= 0, np.full(len(columns[0]), -1)
            codes[is_present] = self.encode([column[is_present] for column in columns])
            return codes
        codes = columns[0].astype(np.int64, copy=False)
        for k, column in enumerate(columns[1:]):
            codes = self._pairs[k].encode(codes << 32 | column)
        self.size = max(self.size, int(codes.max(initial=-1)) + 1)
        return codes

    def decode(self) -> list[Ints]:
        """Return each column's code in each combination."""
        codes, columns = np.arange(self.size), list[Ints]()
        for index in reversed(self._pairs.values()):
            codes, column = np.divmod(index.keys[codes], 1 << 32)
            columns.insert(0, column)
        return [codes, *columns]


class TextIndex:
    """Numbers Arrow strings in order of first appearance, by their hashes."""

    def __init__(self) -> None:
        self._hashes, self._seed = IntegerIndex(), 0
        self.keys = importlib.import_module("pyarrow").array([], "large_string")

    def encode(self, text: Any) -> Ints:
        """Return the code of each string, adding those that are new. None may be null."""
        text = text.cast(self.keys.type)
        text = text.combine_chunks() if hasattr(text, "chunks") else text
        (_, offsets, data), hashes = text.buffers(), np.empty(len(text), np.int64)
        offsets = np.frombuffer(offsets, np.int64)[text.offset :]
        hash_strings(np.frombuffer(data, np.uint8), offsets, self._seed, hashes)
        codes, old = self._hashes.encode(hashes), self.keys
        if len(new_rows := np.flatnonzero(codes >= len(old))):
            first_rows = new_rows[np.unique(codes[new_rows], return_index=True)[1]]
            self.keys = _join_keys(old, text.take(first_rows))
        if self.keys.take(codes).equals(text):
            return codes
        # Two strings have one hash. With another seed, the old keys get the same codes again.
        self._hashes, self._seed, self.keys = IntegerIndex(), self._seed + 1, old
        return self.encode(_join_keys(old, text))[len(old) :]


def reserve_codes(totals: np.ndarray, n_codes: int) -> np.ndarray:
    """Return `totals`, padded along its second axis if that is shorter than `n_codes`."""
    if n_codes <= totals.shape[1]:
        return totals
    # Doubling keeps the cost linear, and the system allocates no memory for untouched zeros.
    padded = np.zeros((len(totals), 2 * n_codes, *totals.shape[2:]), totals.dtype)
    padded[:, : totals.shape[1]] = totals
    return padded


class LabelIndexes:
    """The labels of several variables, each numbered in order of first appearance."""

    def __init__(self) -> None:
        self._integers = collections.defaultdict[str, IntegerIndex](IntegerIndex)
        self._texts = collections.defaultdict[str, TextIndex](TextIndex)
        self._combinations = collections.defaultdict[Any, CombinationIndex](CombinationIndex)
        self._codes_by_label: dict[tuple[str, str], dict[Any, int]] = {}
        self._keys: dict[tuple[Any, str], Any] = {}
        self._is_integer: dict[str, bool] = {}
        self.batch_codes: dict[str, Ints] = {}
        """Those of the current batch's columns, one of which may be both absorbed and groups."""

    def count_labels(self) -> int:
        """Return the number of labels of all variables."""
        sizes = [len(i.keys) for kind in (self._integers, self._texts) for i in kind.values()]
        sizes += [index.size for index in self._combinations.values()]
        return sum(sizes) + sum(map(len, self._codes_by_label.values()))

    def encode(self, name: str, role: str, column: Any, encode: Callable[[], Labels]) -> Labels:
        """Encode one batch of a variable. `encode` gives the codes within that batch."""
        import narwhals.stable.v2 as nw

        series = as_series(wrap_array(column))
        is_integer = series is not None and series.dtype.is_integer()
        is_integer = is_integer and series.dtype not in (nw.Int128, nw.UInt128)
        if self._is_integer.setdefault(name, is_integer) != is_integer:
            raise ValueError(
                f"Column {name!r} has integers in only some batches of data. Cast it to one dtype."
            )
        is_text = series is not None and series.dtype == nw.String
        if not (is_integer or (is_text and get_library(column) != "pandas")):
            return self._translate((name, role), encode(), is_categorical(column))
        index: Any = self._integers[name] if is_integer else self._texts[name]
        if name not in self.batch_codes:
            present = series.drop_nulls() if series.null_count() else series
            self.batch_codes[name] = codes = index.encode(
                present.to_arrow() if is_text else np.ascontiguousarray(present.to_numpy(), "i8")
            )
            if series.null_count():
                self.batch_codes[name] = np.full(len(series), -1)
                self.batch_codes[name][~series.is_null().to_numpy()] = codes
        codes, keys = self.batch_codes[name], index.keys
        if is_integer:
            return Labels(codes, keys.view(np.uint64 if series.dtype == nw.UInt64 else np.int64))
        if role == "formula":
            return Labels(codes, keys)
        # As in `encode_columns`, the keys of groups are a NumPy array, and are checked.
        if len(known := self._keys.setdefault((name, role), np.empty(0, object))) < len(keys):
            self._keys[name, role] = np.append(known, keys[len(known) :].to_numpy(False))
            Labels(codes, self._keys[name, role]).warn_of_similar_keys(role)
        return Labels(codes, self._keys[name, role])

    def combine(self, name: Any, columns: list[Labels]) -> Labels:
        """Like `combine_as_tuples`, for columns that `encode` returned."""
        index, key = self._combinations[name], (name, "combination")
        codes = index.encode([column.codes for column in columns])
        if key not in self._keys or len(self._keys[key]) < index.size:
            self._keys[key] = TupleKeys(columns, index.decode())
        return Labels(codes, self._keys[key])

    def _translate(self, key: tuple[str, str], labels: Labels, has_dictionary: bool) -> Labels:
        """Replace a batch's own codes. A dictionary's unused keys count too, to keep its order."""
        is_used = np.full(labels.n_codes + 1, has_dictionary)
        is_used[labels.codes] = True
        used, known = np.flatnonzero(is_used[:-1]), self._codes_by_label.setdefault(key, {})
        new_codes, n_known = np.full(labels.n_codes + 1, -1), len(known)
        new_codes[used] = [known.setdefault(label, len(known)) for label in labels.decode(used)]
        if not n_known or len(known) > n_known:
            new_keys = _take_keys(labels.keys, used[new_codes[used] >= n_known])
            self._keys[key] = _join_keys(self._keys[key], new_keys) if n_known else new_keys
        return Labels(new_codes.take(labels.codes), self._keys[key], labels.is_declared)


def _take_keys(keys: Any, codes: Ints) -> Any:
    """Return some keys as a NumPy or an Arrow array."""
    if (library := get_library(keys)) == "polars":
        return keys.gather(codes).to_arrow()
    return keys.take(codes).to_numpy(object) if library == "pandas" else keys.take(codes)


def _join_keys(*parts: Any) -> Any:
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    return sys.modules["pyarrow"].concat_arrays(parts)
