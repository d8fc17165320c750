"""Validation that an array holds real numbers, and conversion of other kinds of array."""

import datetime
from typing import Any

import numpy as np

from fastlin.inputs.table import Part, as_part
from fastlin.kernels.runtime.jit import Floats

TEXT = "text: an estimator takes a feature as categories if categorical_features lists it"
TIMES = "dates or durations: convert them to numbers in a unit of your choice"
COMPLEX = "complex numbers. Complex data not supported"
OTHER = "values that are not real numbers"

_DTYPE_KINDS = {"U": TEXT, "S": TEXT, "T": TEXT, "M": TIMES, "m": TIMES, "c": COMPLEX}
_ELEMENT_TYPES = {
    (str, bytes): TEXT,
    (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64): TIMES,
    (complex, np.complexfloating): COMPLEX,
}


class NotNumericError(ValueError):
    """An argument or a column holds non-numeric values."""

    content = OTHER

    @property
    def is_text(self) -> bool:
        """Whether the argument or column holds text."""
        return self.content == TEXT


def as_numeric_part(array: np.ndarray, argument: str, column: str | None = None) -> Part:
    """Return a 2-D array as a table's part. `column` names it if it comes from a frame."""
    if array.dtype.kind in "fiub":
        return as_part(array)
    if array.dtype.kind == "O":
        return _convert_objects(array, argument, column)
    raise make_not_numeric_error(argument, _DTYPE_KINDS.get(array.dtype.kind, OTHER), column)


def make_not_numeric_error(argument: str, content: str, column: str | None) -> ValueError:
    """Return the error for an argument or a column that holds `content`, such as `TEXT`."""
    subject = argument if column is None else f"Column {column} of {argument}"
    return _make_error(f"{subject} holds {content}.", content)


def _make_error(message: str, content: str) -> NotNumericError:
    error = NotNumericError(message)
    error.content = content
    return error


def _convert_objects(array: np.ndarray, argument: str, column: str | None) -> np.ndarray:
    def describe_element(index: int) -> str:
        row, j = divmod(index, array.shape[1])
        return f"{argument} holds {array[row, j]!r} at row {row}, column {column or j}"

    # NumPy would silently parse text such as a postcode, and convert dates to days since 1970.
    element_types = set(map(type, array.flat))
    for types, content in _ELEMENT_TYPES.items():
        if any(issubclass(cls, types) for cls in element_types):
            index = next(k for k, element in enumerate(array.flat) if isinstance(element, types))
            raise _make_error(f"{describe_element(index)}. That is {content}.", content)
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError, OverflowError):
        for index, element in enumerate(array.flat):
            try:
                float(np.nan if element is None else element)
            except (TypeError, ValueError, OverflowError) as error:
                raise type(error)(f"{describe_element(index)}: {error}") from None
        raise


def fill_masked_with_nan(values: Any) -> Any:
    """Return a masked array with NaN for its masked elements, and other values unchanged."""
    if not np.ma.is_masked(values) or values.dtype.kind not in "fiub":
        return values
    return np.ma.filled(values if values.dtype.kind == "f" else values.astype(float), np.nan)


def to_dense(matrix: Any) -> Floats:
    """Return a sparse or dense matrix as an array."""
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
