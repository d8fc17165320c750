"""Errors for columns that are not numeric. Each lists every fix, so that one retry is enough."""

import itertools
import re
from typing import Any

import numpy as np

from fastlin.inputs.arrays import TIMES, NotNumericError
from fastlin.inputs.conversion import as_table
from fastlin.inputs.frame import Frame, as_series, get_library
from fastlin.inputs.labels import Labels, encode_column, is_categorical
from fastlin.inputs.levels import DATE
from fastlin.inputs.names import Names, get_column_label, read_names
from fastlin.inputs.validation import DROP_HINT, format_missing_counts

_MIN_NUMERIC_ROWS = 0.9  # A fraction. Above it, the other rows probably hold markers.
MISSING_MARKER = re.compile(r"(?i)\s*(#?n/?a|nan|null|none|missing|\\N|[-\u2013\u2014?.*]*)\s*")
# For Arrow's regex engine, which has no \u escapes.
_MARKER_OR_SEPARATOR = (
    re.sub(r"\\u(\w{4})", r"\\x{\1}", f"^(?:{MISSING_MARKER.pattern})$")
    + "|\\d[,' \u00a0\u202f]\\d|\\.\\d+\\."
)
_SAMPLE_LABELS = 32
NUMBER_TEXT = re.compile(
    r"\s*[-+−(]?[$€£]?\s*[-+−]?(\d{1,3}([,.' \u00a0\u202f]\d{2,3})*[,.' \u00a0\u202f]\d{3}|\d*)"
    r"([.,]\d*)?(?<=[\d.])([eE][-+]?\d+)?\s*[%$€£)]?\s*|[-+]?(?i:inf(inity)?)"
)
_THOUSANDS = re.compile(r"\D*[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?\D*")
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE_TEXT = re.compile(
    rf"{DATE.pattern}|\d\d?-\d\d?-\d{{4}}|\d\d?[- ]{_MONTH}[- ]\d\d|{_MONTH} \d\d?, \d{{4}}"
)
# For each library, the way to read missing-value markers, thousands separators and decimal commas.
_READER_OPTIONS = {
    "pandas": (
        "read_csv(..., na_values={0!r})",
        'read_csv(..., thousands=",")',
        'read_csv(..., decimal=",")',
    ),
    "polars": (
        "read_csv(..., null_values={0!r})",
        '.str.replace_all(",", "").cast(float)',
        "read_csv(..., decimal_comma=True)",
    ),
    "pyarrow": (
        "ConvertOptions(null_values={1!r}, strings_can_be_null=True)",
        'compute.replace_substring(column, ",", "").cast("float64")',
        'ConvertOptions(decimal_point=",")',
    ),
}


def explain_non_numeric_columns(
    columns: list[Any], names: Names, errors: dict[int, NotNumericError], categorical: list[int]
) -> str:
    """Explain how to fix each column in `errors`. `categorical` lists those already categorical."""
    text_columns, sentences, blank_hints = [], [], []
    for j, error in errors.items():
        subject = f"Column {get_column_label(names, j)!r} of X"
        if not (error.is_text or is_categorical(columns[j])):
            hint = ", or list it in categorical_features" * (error.content == TIMES)
            sentences.append(f"{subject} holds {error.content}{hint}.")
        elif description := _describe_text(columns[j]):
            sentences.append(f"{subject} {description}. For categories, use categorical_features.")
        else:
            text_columns.append(j)
            if "" in encode_column(columns[j], "X").decode():
                blank_hints.append(
                    f"{subject} has empty strings, which would be a level. If they are missing "
                    f"values, read it with {_get_null_option(columns[j], '')}, and pass "
                    'missing="drop".'
                )
    if text_columns:
        listed = ", ".join(repr(get_column_label(names, j)) for j in text_columns)
        is_single = len(text_columns) == 1
        subject = f"Column {listed} of X holds" if is_single else f"Columns {listed} of X hold"
        value = [get_column_label(names, j) for j in sorted({*categorical, *text_columns})]
        sentences.insert(0, f"{subject} text. For categories, pass categorical_features={value}.")
    return "\n".join(sentences + blank_hints)


def describe_numeric_text(column: Any, labels: Labels) -> str | None:
    """Describe a text column that is mostly dates or numbers, and return None for any other.

    "Mostly" counts distinct labels other than missing-value markers, since a marker may fill most
    of the rows.
    """
    values = [*map(str, labels.decode())]
    is_marker = np.array([bool(MISSING_MARKER.fullmatch(value)) for value in values], bool)
    is_date = np.array([bool(DATE_TEXT.match(value)) for value in values], bool)
    is_number = np.array([bool(NUMBER_TEXT.fullmatch(value)) for value in values], bool)
    is_number &= ~is_marker & ~is_date
    n_labels = np.count_nonzero(~is_marker)
    if 2 * np.count_nonzero(is_date) > n_labels:
        example = values[is_date.argmax()]
        return f"holds text that looks like dates, such as {example!r}. Parse them into numbers"
    if not is_number.any():
        return None
    is_text_row = np.append(~is_number, False)[labels.codes]
    n_present = np.count_nonzero(labels.codes >= 0)
    has_few_text_rows = np.count_nonzero(is_text_row) <= (1 - _MIN_NUMERIC_ROWS) * n_present
    if 2 * np.count_nonzero(is_number) <= n_labels and not has_few_text_rows:
        return None
    sentences = ["is nearly all numbers" if is_text_row.any() else "holds numbers as text"]
    if is_text_row.any():
        marker = values[labels.codes[row := is_text_row.argmax()]]
        sentences[0] += f", but holds {marker!r} at row {row}"
        option = _get_null_option(column, marker)
        sentences.append(f"Read such values as missing, for instance with {option}")
    if hint := _describe_commas(column, [*itertools.compress(values, is_number)]):
        sentences.append(hint)
    return ". ".join(sentences if len(sentences) > 1 else [*sentences, "Convert it"])


def is_misread_dictionary(column: Any, labels: Labels) -> bool:
    """Return whether a categorical column is numbers that Arrow's CSV reader dictionary-encoded.

    The dtype is normally the user's choice, so a missing-value marker or a separator must occur.
    """
    keys = labels.keys
    if labels.is_declared or get_library(keys) != "pyarrow" or "string" not in str(keys.type):
        return False
    sample = labels.decode(np.arange(0, len(keys), len(keys) // _SAMPLE_LABELS + 1))
    if not any(map(NUMBER_TEXT.fullmatch, sample)):
        return False
    import pyarrow.compute

    # The first test is much faster, and rules out plain codes such as postcodes.
    if not pyarrow.compute.ascii_is_decimal(keys).false_count:
        return False
    if not pyarrow.compute.match_substring_regex(keys, _MARKER_OR_SEPARATOR).true_count:
        return False
    values = [value for value in labels.decode() if not MISSING_MARKER.fullmatch(value)]
    is_numeric = 2 * sum(bool(NUMBER_TEXT.fullmatch(value)) for value in values) > len(values)
    return is_numeric and describe_numeric_text(column, labels) is not None


def add_retry_hints(error: NotNumericError, X: Any, y: Any, drop_missing: bool) -> ValueError:
    """Add what else would make a retry fail: a y that is not numeric, and missing values."""
    sentences = [str(error)]
    try:
        as_table(y, "y")
    except NotNumericError as y_error:
        description = y_error.is_text and as_series(y) is not None and _describe_text(y)
        sentences = [
            *sentences * (str(y_error) != str(error)),
            f"y {description}." if description else str(y_error),
        ]
    except ValueError:
        return error
    if not drop_missing and (frame := Frame.from_table(X, "X")):
        names, columns = read_names(frame.labels or (), "X"), frame.list_columns()
        named = {repr(get_column_label(names, j)): column for j, column in enumerate(columns)}
        all_series = {name: as_series(column) for name, column in (named | {"y": y}).items()}
        counts = {name: s.null_count() for name, s in all_series.items() if s is not None}
        if missing := format_missing_counts(counts):
            sentences.append(f"{missing} {DROP_HINT}")
    return ValueError("\n".join(sentences))


def _describe_text(column: Any) -> str | None:
    """Return `describe_numeric_text` for an estimator, which must also be told to drop rows."""
    description = describe_numeric_text(column, encode_column(column, "X"))
    has_markers = description is not None and description.startswith("is nearly all")
    return f'{description}, and pass missing="drop"' if has_markers else description


def _describe_commas(column: Any, numbers: list[str]) -> str | None:
    """Return how to read numbers that have commas. "1,234" may be either of two forms."""
    if not (with_commas := [number for number in numbers if "," in number]):
        return None
    _, thousands_option, decimal_option = _get_reader_options(column)
    for number in with_commas:
        if not _THOUSANDS.fullmatch(number):
            return f"{number!r} has a decimal comma: use {decimal_option}"
    return (
        f"If {with_commas[0]!r} has a thousands separator, use {thousands_option}, and if it has a "
        f"decimal comma, {decimal_option}"
    )


def _get_reader_options(column: Any) -> tuple[str, str, str]:
    return _READER_OPTIONS[get_library(column) or "pandas"]


def _get_null_option(column: Any, marker: str) -> str:
    return _get_reader_options(column)[0].format(marker, sorted({marker, "", "NA"}))
