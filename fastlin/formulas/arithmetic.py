"""Operators and calls in a formula's code, made safe for NumPy's fixed-width integers."""

import itertools
import re
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

# These treat booleans as 0 and 1. The names are those of operators, ufuncs and pandas methods.
_ARITHMETIC = re.compile(r"r?(add|sub|subtract|mul|multiply|pow|power|neg|square|shift_left)")
_DIVISION = re.compile(r"r?(mod|floordiv|truediv)|remainder|floor_divide")
_ARRAY_TYPES = pd.Series, pd.api.extensions.ExtensionArray, np.ndarray, np.generic
_OVERFLOW_THRESHOLD = 2.0**62  # Half of the int64 limit, as a margin for rounding.


def call_without_overflow(
    function: Any, arguments: Any, keywords: dict[str, Any], n_rows: int, needs_exact: bool
) -> Any:
    """Call `function`. An integer result is exact if it fits in 64 bits.

    A larger one is computed with Python's integers if `needs_exact`, and otherwise in float64.
    """
    name = getattr(function, "__name__", "")
    if isinstance(owner := getattr(function, "__self__", None), pd.Series | np.ndarray):
        function = getattr(function, "__func__", None) or getattr(type(owner), name)
        arguments = owner, *arguments
    is_ufunc, is_division = isinstance(function, np.ufunc), _DIVISION.fullmatch(name)
    is_arithmetic = is_division or _ARITHMETIC.fullmatch(name)
    # With no loop for booleans, a ufunc such as `exp` would compute in float16.
    casts_booleans = is_arithmetic or (is_ufunc and "?" not in function.types[0])
    integers: list[Any] = []

    def widen(value: Any) -> Any:
        if (kind := get_kind(value)) in "iu" or (casts_booleans and kind == "b"):
            dtype = np.uint64 if kind == "u" and value.dtype.itemsize == 8 else np.int64
            if value.dtype != dtype:
                value = value.astype(float if np.any(pd.isna(value)) else dtype)
        if _is_integer(value):
            integers.append(value)
        return value

    arguments, keywords = _map_arrays(widen, (arguments, keywords))

    def call_as(dtype: type) -> Any:
        converted = _map_arrays(
            lambda value: value.astype(dtype) if _is_integer(value) else value,
            (arguments, keywords),
        )
        return _narrow_objects(function(*converted[0], **converted[1]))

    if not integers:
        return function(*arguments, **keywords)
    if name == "reciprocal":
        return call_as(float)
    kinds = {*map(get_kind, integers)}
    try:
        # NumPy combines uint64 with int64 in float64.
        if is_arithmetic and ("O" in kinds or kinds == {"i", "u"}):
            return call_as(object)
        result = function(*arguments, **keywords)
    except (OverflowError, TypeError, ValueError) as error:  # As from `x ** -1` or `x * 10**20`.
        if not (is_arithmetic or is_ufunc):
            raise
        return call_as(object if isinstance(error, OverflowError) and needs_exact else float)
    if get_kind(result) not in "iu" or is_division or any(result is value for value in integers):
        return result
    try:
        bound = _compute_bound(function, arguments, keywords, n_rows)
        rows_per_value = n_rows / max(result.size, 1)  # A sum can reach this times the bound.
        if get_kind(result) == "i" and bound * max(rows_per_value, 1) < _OVERFLOW_THRESHOLD:
            return result
        approximate = call_as(float)
        if not (np.abs(np.asarray(approximate - result)) > _OVERFLOW_THRESHOLD).any():
            return result
    except (TypeError, ValueError, LookupError, ArithmeticError):  # It takes only integers.
        return result
    return call_as(object) if needs_exact and np.isfinite(approximate).all() else approximate


def shift_left(value: Any, bit_count: Any) -> Any:
    """Return `value << bit_count`, in a form that also accepts floats."""
    return value * 2**bit_count


def get_kind(value: Any) -> str:
    """Return the kind of a value's dtype, or "-" if it has none."""
    return "-" if value is np else getattr(getattr(value, "dtype", None), "kind", "-")


def _is_integer(value: Any) -> bool:
    kind = get_kind(value)
    return kind in "iu" or (value.dtype == object and pd.api.types.infer_dtype(value) == "integer")


def _map_arrays(convert: Callable[[Any], Any], value: Any) -> Any:
    """Convert each series, array and NumPy scalar in nested lists, tuples and dicts."""
    if type(value) in (list, tuple):
        return type(value)(_map_arrays(convert, item) for item in value)
    if type(value) is dict:
        return {key: _map_arrays(convert, item) for key, item in value.items()}
    if isinstance(value, pd.DataFrame):
        return value.apply(convert)
    return convert(value) if isinstance(value, _ARRAY_TYPES) else value


def _narrow_objects(value: Any) -> Any:
    """Give a vector of Python numbers a NumPy dtype, if one holds them exactly."""
    if get_kind(value) != "O" or value.ndim != 1:
        return value
    narrowed = pd.Series(value, copy=False).infer_objects()
    return narrowed if isinstance(value, pd.Series) else narrowed.to_numpy()


def _compute_bound(function: Any, arguments: Any, keywords: Any, n_rows: int) -> float:
    """Return the largest absolute result at the corners of the integer arguments' ranges."""
    needs_series = not isinstance(function, np.ufunc | types.BuiltinFunctionType)
    corners = itertools.cycle([[0, 0, 1, 1], [0, 1, 0, 1]])

    def take_corners(value: Any) -> Any:
        if value.shape != (n_rows,):
            return value.astype(float) if _is_integer(value) else value
        if _is_integer(value):
            # One pass bounds integers that are not negative.
            bits = np.bitwise_or.reduce(array := np.asarray(value))
            limits = (0, bits) if bits >= 0 else (array.min(), array.max())
            rows = np.array(limits, float)[next(corners)]
        else:
            rows = np.asarray(value.take([0, 0, -1, -1]))
        return pd.Series(rows) if isinstance(value, pd.Series) and needs_series else rows

    arguments, keywords = _map_arrays(take_corners, (arguments, keywords))
    return np.fmax.reduce(
        np.abs(np.asarray(function(*arguments, **keywords), float)), None, initial=0
    )
