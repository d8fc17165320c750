"""Validating the names of columns and of labels, against each other and against those of a fit."""

import collections
import re
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

# pandas and Dask store an unnamed index in a column whose name starts with one of these.
STORED_INDEX = "__index_level_", "__null_dask_index__"
MAX_COMPARED_LABELS = 50_000  # More are identifiers, which people do not type.
# Blank text, and what pandas' `read_csv` treats as missing, except the ordinary word "None".
MISSING_LABELS = frozenset(
    {"", " ", "NA", "N/A", "n/a", "#NA", "#N/A", "#N/A N/A", "<NA>", "NULL", "null"}
    | {sign + nan for sign in ("", "-") for nan in ("NaN", "nan", "1.#IND", "1.#QNAN")}
)

Names = tuple[Any, ...] | None


def read_names(labels: Iterable[Any], argument: str) -> tuple[Any, ...] | None:
    """Return a table's column labels, as strings if any of them is text.

    Other labels, such as 0, 1, 2, are kept only so that their order can be checked later.
    """
    labels = labels.tolist() if hasattr(labels, "tolist") else list(labels)  # The former is faster.
    if not any(isinstance(label, str) and label for label in labels):
        require_distinct(labels, argument)
        return tuple(labels) if len(labels) > 1 else None
    names = tuple(map(str, labels))
    require_distinct(names, argument)
    for name in names if "__" in "".join(names) else ():  # That test is far faster than the loop.
        if name.startswith(STORED_INDEX):
            raise ValueError(
                f"Column {name!r} of {argument} is a stored pandas index. "
                "Drop it, or rename it if it is data."
            )
    return names


def get_column_label(names: Names, index: int) -> Any:
    """Return a column's name for use in a message, or its index if it has no name."""
    return names[index] if names and get_text_names(names) else index


def get_text_names(labels: tuple[Any, ...] | None) -> tuple[str, ...] | None:
    """Return column labels if they are names. Others, such as 0, 1, 2, are never shown."""
    return labels if labels and isinstance(labels[0], str) else None


def require_same_names(fitted: tuple[str, ...], given: tuple[str, ...]) -> None:
    """Raise, with scikit-learn's wording and the differing columns, unless the names are equal."""
    if fitted == given:
        return
    if not (get_text_names(fitted) and get_text_names(given)):
        require_not_reordered(fitted, given, "X")
        return
    unseen, missing = sorted({*given} - {*fitted}), sorted({*fitted} - {*given})
    sections = {
        "Feature names unseen at fit time:": unseen,
        "Feature names seen at fit time, yet now missing:": missing,
    }
    if not unseen and not missing:
        sections["Feature names must be in the same order as they were in fit."] = [
            f"{new} stands where {old} stood"
            for old, new in zip(fitted, given, strict=False)
            if old != new
        ]
    lines = ["The feature names should match those that were passed during fit."]
    for heading, items in sections.items():
        if items:
            lines += [heading, *(f"- {item}" for item in items[:5]), *["- ..."] * (len(items) > 5)]
    raise ValueError("".join(f"{line if line.isprintable() else repr(line)}\n" for line in lines))


def require_not_reordered(fitted: tuple[Any, ...], given: tuple[Any, ...], argument: str) -> None:
    """Raise if `given` is a permutation of `fitted`. Unrelated labels are matched by position."""
    if fitted != given and {*fitted} == {*given}:
        old, new = next((a, b) for a, b in zip(fitted, given, strict=True) if a != b)
        raise ValueError(
            f"{argument} has the fitted columns in another order: {new!r} stands where {old!r} "
            f"stood. Restore the order, or pass {argument}.to_numpy() to pair them by position."
        )


def require_distinct(labels: Sequence[Any], argument: str) -> None:
    """Raise if two columns have the same label, since swapping them could not be detected."""
    if len({*labels}) < len(labels):
        [(label, count)] = collections.Counter(labels).most_common(1)
        raise ValueError(
            f"{argument} has {count} columns named {label!r}. Column names must be unique."
        )


def warn_of_missing_labels(labels: Iterable[Any], subject: str = "A categorical column") -> None:
    """Warn if a label is a missing-value marker, which only pandas' CSV reader makes null."""
    if markers := sorted(map(str, MISSING_LABELS.intersection(labels))):
        warn_caller(
            f"{subject} has the label {markers[0]!r}, which counts as a level, not as a missing "
            f"value. If it is missing, read the file with null_values={markers} in Polars, "
            f"na_values={markers} in DuckDB or pandas, or ConvertOptions(null_values={markers}, "
            "strings_can_be_null=True) in pyarrow. If it is a level, rename it."
        )


def warn_of_similar_labels(labels: Sequence[Any], subject: str = "A categorical column") -> None:
    """Warn if two distinct labels differ only by whitespace, case or padding zeros."""
    if len(labels) > MAX_COMPARED_LABELS:
        return
    texts = [label for label in labels if isinstance(label, str)]
    # Normalising all labels as one string is several times faster, and rules most columns out.
    if len({*normalise_text("\0".join(texts)).split("\0")}) >= len(texts):
        return
    text_by_key: dict[str, str] = {}
    for text in texts:
        if (first := text_by_key.setdefault(normalise_text(text), text)) != text:
            warn_caller(
                f"{subject} has the labels {str(first)!r} and {str(text)!r}, which differ only "
                "by spaces or case, or by padding zeros, and count as two. If they are one, clean "
                "the column, or read it as text from every file."
            )
            return


def normalise_text(text: str) -> str:
    """Remove whitespace and case from labels joined by NUL, and the zeros of "01" and "1.0".

    Those zeros change if a reader parses some files' labels as numbers, and casts them to text.
    """
    text = "".join(f"\0{text}\0".split()).casefold().replace(".0\0", "\0")
    return re.sub(r"\x0000*(?=\d)", "\0", text)[1:-1]


def warn_caller(message: str) -> None:
    """Issue a warning that points to the first frame outside the package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("fastlin."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
