"""Lookup of new labels among the keys of fitted groups, across data-frame libraries."""

import datetime
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastlin.inputs.labels import Labels, combine_labels, encode_columns
from fastlin.inputs.names import require_not_reordered
from fastlin.kernels.runtime.jit import Ints


def match_labels(
    labels: Any, argument: str, n_rows: int, names: tuple[Any, ...], keys: Sequence[np.ndarray]
) -> Ints:
    """Return the group of each row, or -1. `keys` has each column's label for every group."""
    columns, sources = encode_columns(labels, argument, n_rows, allow_missing=True)
    if len(columns) != len(keys):
        raise ValueError(
            f"{argument} has {len(columns)} columns, but the fitted groups have {len(keys)}."
        )
    require_not_reordered(names, tuple(name for name, _ in sources), argument)
    n_groups = len(keys[0])
    appended = [_append_to_keys(old, new, argument) for old, new in zip(keys, columns, strict=True)]
    joint = combine_labels(appended)[0]
    groups = np.full(len(joint.keys) + 1, -1)  # The last is for missing labels.
    groups[joint.codes[:n_groups]] = np.arange(n_groups)
    return groups.take(joint.codes[n_groups:])


def _append_to_keys(fitted: np.ndarray, new: Labels, argument: str) -> Labels:
    """Return the labels of the fitted groups, followed by those of the new rows."""
    parts = [fitted, new.keys] if len(new.keys) else [fitted]
    if len({part.dtype for part in parts}) > 1 or fitted.dtype == object:
        parts = [*map(_normalise_keys, parts)]
        fitted_kinds, *new_kinds = ({*map(_classify_key, part)} for part in parts)
        if new_kinds and fitted_kinds.isdisjoint(new_kinds[0]):
            raise ValueError(
                f"{argument} has labels such as {new.keys[0]!r}, but the fitted groups have "
                f"labels such as {fitted[0]!r}. Convert them to the fitted type."
            )
    all_keys = np.concatenate(parts)
    [joint], _ = encode_columns(all_keys, argument, len(all_keys))
    rows = np.append(joint.codes[len(fitted) :], -1).take(new.codes)
    return Labels(np.concatenate([joint.codes[: len(fitted)], rows]), joint.keys)


def _normalise_keys(keys: np.ndarray) -> np.ndarray:
    """Return objects that are equal, with equal hashes, if they are the same label."""
    values = keys if keys.dtype.kind in "Mm" else keys.tolist()
    return np.fromiter(map(_normalise_time, values), object, len(keys))


def _normalise_time(key: Any) -> Any:
    """Convert a date, a naive datetime or a duration to a `_Time`."""
    if getattr(key, "tzinfo", None) is not None:
        return key
    if isinstance(key, datetime.date | datetime.timedelta):
        is_date = isinstance(key, datetime.date)
        # Only pandas' own conversion keeps its nanoseconds.
        key = getattr(key, "asm8", key)
        key = np.datetime64(key) if is_date else np.timedelta64(key)
    if not isinstance(key, np.datetime64 | np.timedelta64):
        return key
    micros = key.astype(f"{key.dtype.kind}8[us]")
    nanos = (key - micros).astype("m8[ns]")
    return _Time(key.dtype.kind, int(micros.astype(int)), int(nanos.astype(int)))


class _Time(NamedTuple):
    """A hashable time. Before NumPy 2.2, equal times in different units hash differently."""

    kind: str
    microseconds: int
    nanoseconds: int


def _classify_key(key: Any) -> Any:
    """Return a label's broad type. Labels of different broad types are never equal."""
    if isinstance(key, _Time):
        return key.kind
    kinds = numbers.Number | np.bool_, str, bytes, datetime.datetime
    return next((kind for kind in kinds if isinstance(key, kind)), object)
