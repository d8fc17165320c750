"""Labels preserve their value and type in every container."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import fastlin as fl
from fastlin.inputs.labels import encode_columns

PARIS = ZoneInfo("Europe/Paris")
LARGE = [5, 2**53, 2**53 + 1]
UNSIGNED = [5, 2**63 + 1, 2**63 + 2]
STRINGS = ["10", "2", "b"]
TIMES = [datetime(2020, month, 1, tzinfo=PARIS) for month in (1, 2, 7)]
INSTANTS = [pd.Timestamp(TIMES[0]) + pd.Timedelta(i) for i in range(3)]
DECIMALS = [Decimal(f"1.{'0' * 20}{i}") for i in range(3)]
LEVELS = ["low", "middle", "high"]


def to_two_dictionaries(values):
    return pa.chunked_array(
        [pa.array(part).dictionary_encode() for part in (values[:2], values[2:])]
    )


def to_masked(values):
    return np.ma.array([value or 0 for value in values], mask=[value is None for value in values])


def to_ordered(values):
    return pd.Categorical(values, ["unused", *LEVELS], ordered=True)


CASES = [
    *((list, keys) for keys in [LARGE, UNSIGNED, [-1, 2**63, 2**70], [0.5, 2, 2**53 + 1], TIMES]),
    (list, [False, True, 2]),
    (to_masked, LARGE),
    (lambda values: pd.array(values, "UInt64"), UNSIGNED),
    (lambda values: pd.Index(values, "Int64"), LARGE),
    (lambda values: pd.Series(pd.array(values, "int64[pyarrow]")), LARGE),
    (lambda values: pd.Categorical(pd.array(values, "Int64")), LARGE),
    (to_ordered, LEVELS),
    (pd.Series, INSTANTS),
    *((pl.Series, keys) for keys in [LARGE, STRINGS, TIMES, DECIMALS]),
    (lambda values: pl.Series(pd.Series(values)), INSTANTS),
    (lambda values: pl.Series(values, dtype=pl.Int128), [5, 2**100, 2**100 + 1]),
    (lambda values: pl.Series(values, dtype=pl.Categorical), STRINGS),
    (lambda values: pl.Series(values, dtype=pl.Enum(LEVELS)), LEVELS),
    *((pa.array, keys) for keys in [LARGE, STRINGS, TIMES, DECIMALS]),
    (lambda values: pa.array(pd.Series(values)), INSTANTS),
    (lambda values: pa.record_batch({"g": pa.array(values, pa.uint64())}), UNSIGNED),
    (lambda values: pa.array(values, pa.string_view()), STRINGS),
    (lambda values: pa.chunked_array(pl.Series(values, dtype=pl.Categorical)), STRINGS),
    (lambda values: pa.array(to_ordered(values)), LEVELS),
    *((to_two_dictionaries, keys) for keys in [[2, 10, 2**53 + 1], STRINGS]),
]


def encode_labels(labels):
    return encode_columns(labels, "groups", len(labels), allow_missing=True)[0]


@pytest.mark.parametrize(("wrap", "keys"), CASES)
def test_encoding_preserves_value_type_and_order(wrap, keys):
    codes = [2, 0, -1, 1, 2, 0]
    [labels] = encode_labels(wrap([keys[code] if code >= 0 else None for code in codes]))
    assert labels.codes.tolist() == codes
    expected = [(type(key), str(key)) for key in keys]
    assert [(type(key), str(key)) for key in labels.keys.tolist()] == expected


@pytest.mark.parametrize("wrap", [list, pd.Series, pl.Series, pa.array, to_masked])
def test_every_label_missing(wrap):
    assert encode_labels(wrap([None, None]))[0].codes.tolist() == [-1, -1]


def test_arrow_backed_nan_is_missing():
    labels = pd.arrays.ArrowExtensionArray(pa.array([1.5, np.nan, None]))
    assert encode_labels(labels)[0].codes.tolist() == [0, -1, -1]


@pytest.mark.parametrize(
    "wrap", [np.asarray, pd.Series, lambda a: pd.array(a, "boolean"), pl.Series, pa.array]
)
def test_any_nonzero_byte_is_true(wrap):
    [labels] = encode_labels(wrap(np.array([255, 0, 1, 2], np.uint8).view(bool)))
    assert labels.codes.tolist() == [1, 0, 1, 1]
    assert (labels.keys.dtype, labels.keys.tolist()) == (bool, [False, True])


@pytest.mark.parametrize("wrap", [list, pd.Series, pl.Series, pa.array])
def test_ambiguous_daylight_saving_times_are_distinct_labels(wrap):
    first = datetime(2020, 10, 25, 0, 30, tzinfo=UTC)
    times = [(first + timedelta(hours=hours)).astimezone(PARIS) for hours in (1, 0, 1)]
    [labels] = encode_labels(wrap(times))
    assert labels.codes.tolist() == [1, 0, 1]
    assert len({*labels.keys}) == 2


@pytest.mark.parametrize(
    "wrap",
    [
        list,
        lambda rows: np.array(rows, "i8, f8"),
        lambda rows: pa.record_batch([*zip(*rows, strict=True)], ["a", "b"]),
    ],
)
def test_each_column_preserves_its_type(wrap):
    rows = [(key, 0.5) for key in LARGE]
    fits = fl.fit_groups(np.ones((6, 1)), np.ones(6), wrap(rows * 2))
    assert repr([*map(tuple, fits.keys)]) == repr(rows)


@pytest.mark.parametrize(
    "labels", [pd.DataFrame([[1, 2]], columns=[1, "1"]), pa.table([[1], [2]], ["1", "1"])]
)
def test_duplicate_column_names_raise(labels):
    with pytest.raises(ValueError, match="groups has 2 columns named '1'"):
        encode_labels(labels)


@pytest.mark.parametrize("dtype", ["i8", ">i8", "f4", "M8[s]", "U11", "S11"])
def test_hash_table_grows_beyond_its_initial_size(rng, dtype):
    values = (rng.integers(-40_000, 40_000, 200_000) * 401).astype(dtype)[::2]
    [labels] = encode_labels(values)
    expected_keys, expected_codes = np.unique(values, return_inverse=True)
    np.testing.assert_array_equal(labels.keys, expected_keys)
    np.testing.assert_array_equal(labels.codes, expected_codes)


def test_strings_with_colliding_hashes_get_distinct_codes(monkeypatch):
    monkeypatch.setattr(pl.Series, "hash", lambda series: series.str.len_bytes())
    [labels] = encode_labels(pl.Series(["b", "a", "cc", "b"]))
    assert (labels.codes.tolist(), labels.keys.tolist()) == ([1, 0, 2, 1], ["a", "b", "cc"])
