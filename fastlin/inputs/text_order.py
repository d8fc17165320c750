"""Sorting text labels by the dates or numbers that they hold, so that "2" precedes "10"."""

import contextlib
import datetime
import decimal
import itertools
import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any

from fastlin.inputs.error_hints import DATE_TEXT, MISSING_MARKER, NUMBER_TEXT
from fastlin.inputs.levels import parses_as_number

_DATE_OR_PERIOD = re.compile(rf"{DATE_TEXT.pattern}|\d{{4}}-\d\d?-\d|[QWH]\d\d?[-/ ]\d{{4}}")
# These sort correctly as text. An unpadded hour or a 12-hour clock would not.
_PADDED_ISO_DATE = re.compile(r"\d{4}[-/.]\d\d[-/.]\d\d(?![T ]\d:|.*\d ?(?i:[ap]m)\b)")
_COMPACT_DATE = re.compile(r"^(\d\d)(\d\d)?(\d{4})$")  # With the year first, it sorts as a number.
_DATE_FORMATS = [
    *("%Y %m %d", "%y %m %d", "%m %d %Y", "%d %m %Y", "%m %d %y", "%d %m %y", "%m %Y"),
    *("%Y %b %d", "%b %d %Y", "%d %b %Y", "%d %b %y", "%b %Y", "%Y %b", "%b %y", "%b"),
]
_TIME_FORMATS = " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"
_YEARS = range(1800, 2200)  # Outside these, a label such as "1.2345" is a number.


def sort_text_labels(labels: Sequence[Any], subject: str) -> Sequence[Any]:
    """Reorder sorted labels by value if they are dates or numbers as text.

    Raise if the order is ambiguous.
    """
    if not all(isinstance(label, str) for label in labels):
        return labels
    texts = [label for label in labels if not MISSING_MARKER.fullmatch(label)]
    dates = [*filter(_DATE_OR_PERIOD.match, texts)]
    if len(texts) < 2 or (dates and all(map(_PADDED_ISO_DATE.match, dates))):
        return labels
    orders = _find_date_orders(texts) or _find_number_orders(texts)
    if orders is None and 2 * len(dates) <= len(texts):
        return labels
    if not orders or len(orders) > 1:
        raise ValueError(
            f"{subject} holds dates or numbers as text, such as {str(texts[0])!r}, whose order is "
            "ambiguous. Parse the column, or give it an ordered categorical dtype."
        )
    return [*dict.fromkeys([*orders.pop(), *labels])]


def _find_date_orders(texts: list[str]) -> set[tuple[str, ...]]:
    """Return the order under each date format that parses every label."""
    orders = set()
    time_formats = _TIME_FORMATS if ":" in texts[0] else [""]
    for date_format, time_format in itertools.product(_DATE_FORMATS, time_formats):
        with contextlib.suppress(ValueError):
            dates = {text: _parse_date(text, date_format + time_format) for text in texts}
            if all(date.year in _YEARS for date in dates.values()):
                orders.add(tuple(sorted(texts, key=dates.__getitem__)))
            if date_format == "%b" and _may_span_new_year(dates.values()):
                orders.add(tuple(sorted(texts, key=dates.__getitem__, reverse=True)))
    return orders


def _may_span_new_year(dates: Iterable[datetime.datetime]) -> bool:
    """Return whether months with no year are closer together across December, as Nov to Jan are."""
    months = sorted(date.month for date in dates)
    return max(map(operator.sub, months[1:], months)) > months[0] + 12 - months[-1]


def _parse_date(text: str, date_format: str) -> datetime.datetime:
    text = re.sub(r"[-/., ]+", " ", _COMPACT_DATE.sub(r"\1 \2 \3", text.strip()))
    try:
        return datetime.datetime.strptime(text, date_format)
    except ValueError:
        return datetime.datetime.strptime(text, date_format.replace("%b", "%B"))


def _find_number_orders(texts: list[str]) -> set[tuple[str, ...]] | None:
    """Return the numeric order, no order for numbers that do not parse, or None for other text."""
    numbers = [*filter(NUMBER_TEXT.fullmatch, texts)]
    is_numeric = 2 * len(numbers) > len(texts)
    if is_numeric and all(map(parses_as_number, numbers)):
        return {tuple(sorted(numbers, key=decimal.Decimal))}
    # Labels such as "week 2" and "2024-W2" share a template, and differ only in their integers.
    template, *other_templates = {re.sub(r"\d+", "0", text) for text in texts}
    is_year_first = all(re.match(r"\d{4}\D", text) for text in texts)
    if not other_templates and (template.count("0") == 1 or is_year_first):
        return {tuple(sorted(texts, key=lambda text: [*map(int, re.findall(r"\d+", text))]))}
    return set() if is_numeric else None
