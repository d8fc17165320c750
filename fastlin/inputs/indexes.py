"""Detection of arguments whose index labels show that their rows are misaligned."""

import hashlib
import itertools
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

# Compare this many labels first. That nearly always distinguishes two different indexes.
_N_PROBES = 32
_MODULUS = 2**64


def require_same_order(**arguments: Any) -> None:
    """Raise if two pandas or xarray arguments hold the same index labels in different orders.

    Each keyword is the argument's name in error messages. Other values are ignored.
    """
    # A library that is not loaded cannot have created the data, and importing it is slow.
    if not (pandas := sys.modules.get("pandas")):
        return
    frame_types, xarray = (pandas.DataFrame, pandas.Series), sys.modules.get("xarray")
    indexes = []
    for name, data in arguments.items():
        if type(data) is dict:  # Its columns are compared with each other when it is read.
            data = next((column for column in data.values() if type(column) in frame_types), None)
        if isinstance(data, frame_types):
            indexes.append((name, data.index))
        elif xarray and isinstance(data, xarray.DataArray):
            indexes += [(name, data.indexes[dim]) for dim in data.dims[:1] if dim in data.indexes]
    for (first, a), (second, b) in itertools.combinations(indexes, 2):
        if (row := _find_first_reordered_row(a, b)) is not None:
            raise ValueError(
                f"{first} and {second} have the same index labels in different orders, from row "
                f"{row} on. To pair rows by label, align them: select {second} with .loc and "
                f"the index of {first}. To pair rows by position, pass {second}.to_numpy()."
            )


def _find_first_reordered_row(a: Any, b: Any) -> int | None:
    """Return the first row at which two indexes differ, if they hold each label equally often."""
    if a.is_(b) or len(a) != len(b) or not len(a) or a.nlevels != b.nlevels:
        return None
    if a[:_N_PROBES].equals(b[:_N_PROBES]) and a.equals(b):  # A full comparison can be slow.
        return None
    if a.names != b.names and {*a.names} == {*b.names} and len({*a.names}) == a.nlevels:
        b = b.reorder_levels(a.names)  # pandas pairs levels by name.
    if _is_provably_unrelated(a, b):
        return None
    # Factorising both together matches labels across dtypes and time zones, and NaN with NaN.
    codes_a, codes_b = a.append(b).factorize(use_na_sentinel=False)[0].reshape(2, -1)
    differs = codes_a != codes_b
    if differs.any() and np.array_equal(np.bincount(codes_a), np.bincount(codes_b)):
        return int(differs.argmax())
    return None


def _is_provably_unrelated(a: Any, b: Any) -> bool:
    """Return whether a cheap test shows that one index is not a reordering of the other."""
    pandas = sys.modules["pandas"]
    if isinstance(a, pandas.RangeIndex):  # As b, its `in` test below needs no search.
        a, b = b, a
    is_integer = all(index.dtype.kind in "iu" and not index.hasnans for index in (a, b))
    if is_integer and (a.min(), a.max()) != (b.min(), b.max()):
        return True
    if a.dtype != b.dtype:
        return not (a[:1].isna()[0] or a[0] in b)
    if a.dtype != "category" and a.is_monotonic_increasing and b.is_monotonic_increasing:
        return True
    probes = a[np.linspace(0, len(a) - 1, _N_PROBES, dtype=int)]
    return bool(a.isin(probes).sum() != b.isin(probes).sum())


@dataclass(frozen=True)
class IndexChecksums:
    """For each argument whose index has differed from X's: its sum of hashes minus that of X.

    Within one Dask partition, reordered indexes appear unrelated. But a sum of hashes does not
    depend on the order, so over all partitions the sums are equal.
    """

    differences: dict[str, int]

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any]) -> "IndexChecksums":
        """Compare the arguments of one partition."""
        pandas = sys.modules.get("pandas")
        frame_types = (pandas.DataFrame, pandas.Series) if pandas else ()
        indexes = {name: a.index for name, a in arguments.items() if isinstance(a, frame_types)}
        if (x_index := indexes.get("X")) is None:
            return cls({})
        differing = {name: index for name, index in indexes.items() if not index.equals(x_index)}
        return cls({k: _sum_hashes(index) - _sum_hashes(x_index) for k, index in differing.items()})

    def __add__(self, other: "IndexChecksums") -> "IndexChecksums":
        sums = {k: self.differences.get(k, 0) + value for k, value in other.differences.items()}
        return IndexChecksums(self.differences | sums)

    def require_no_reordering(self) -> None:
        """Raise if some partitions' labels differed, but the labels of all partitions are equal."""
        for name in (name for name, value in self.differences.items() if value % _MODULUS == 0):
            raise ValueError(
                f"X and {name} have the same index labels in different orders, so their rows would "
                "be paired wrongly. Join them into one frame, or pass .values to pair them by "
                "position."
            )


@dataclass(frozen=True)
class IndexOrder:
    """What the index labels of one partition show about the order of its rows."""

    digest: bytes | None
    """A hash of the labels in order, `b""` if they increase, or None if they identify no rows."""
    bounds: tuple[Any, ...] = ()
    """The first and last label, if the labels are increasing integers."""

    @classmethod
    def from_partition(cls, partition: Any) -> "IndexOrder":
        """Inspect a frame, a series or an array. None stands for a frame that lost its index."""
        if (index := getattr(partition, "index", None)) is None:
            return cls(None if partition is None else b"")
        if not index.is_unique:
            return cls(None)
        if index.is_monotonic_increasing:
            return cls(b"", (index[0], index[-1]) if len(index) and index.dtype.kind == "i" else ())
        return cls(hashlib.sha256(_hash_labels(index)).digest())

    @staticmethod
    def are_equal(first: list["IndexOrder"], second: list["IndexOrder"]) -> bool:
        """Return whether the partitions of two collections provably order their rows alike."""
        for orders in first, second:
            # Labels that restart in each partition, as after a merge, are only positions.
            bounds = sorted(order.bounds for order in orders if order.bounds)
            overlap = any(a[1] >= b[0] for a, b in itertools.pairwise(bounds))
            if overlap or any(order.digest is None for order in orders):
                return False
        return [o.digest for o in first if o.digest] == [o.digest for o in second if o.digest]


def _sum_hashes(index: Any) -> int:
    return int(_hash_labels(index).sum())


def _hash_labels(index: Any) -> Any:
    from pandas.util import hash_pandas_object

    return hash_pandas_object(index).to_numpy()
