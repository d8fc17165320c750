"""Conversion of a column of times to a NumPy vector, and of a window's length to a `Duration`."""

import datetime
import re
import sys
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from fastlin.inputs.conversion import as_table
from fastlin.inputs.frame import get_library
from fastlin.inputs.validation import require_finite


def read_times(times: Any, local: bool = False) -> np.ndarray:
    """Return int64, float64, datetime64 or timedelta64 values, none of them missing.

    Times with a zone are given in UTC, or with `local` as wall-clock times. A period is
    given as its start.
    """
    values = np.asarray(_remove_time_zone(times, local))
    first = values.flat[0] if values.size else None
    if isinstance(first, str):
        raise ValueError("times holds text. Parse it into dates first.")
    if values.size != len(np.atleast_1d(values)):
        raise ValueError(f"times must be one column, but its shape is {values.shape}.")
    values = values.ravel()
    if type(first).__name__ == "Period":
        values = sys.modules["pandas"].PeriodIndex(values).to_timestamp().to_numpy()
    elif isinstance(first, datetime.date):
        values = np.array([_to_naive_datetime(time, local) for time in values], "M8[us]")

    if values.dtype.kind in "Mm":
        if (is_missing := np.isnat(values) | np.ma.getmask(times)).any():
            raise ValueError(f"times has a missing value at row {is_missing.argmax()}.")
        if values.dtype.kind == "M" and np.datetime_data(values.dtype)[0] in ("Y", "M"):
            return values.astype("M8[D]")
        return values.astype(values.dtype.newbyteorder("="), copy=False)
    table = as_table(times, "times")
    require_finite(table)
    is_int64 = values.dtype.kind in "iu" and values.max() < 2**63
    return values.astype(np.int64, copy=False) if is_int64 else table.read()[:, 0]


def _remove_time_zone(times: Any, local: bool) -> Any:
    """Return a library's column of times with no zone, and any other value unchanged."""
    library = get_library(times)
    if library not in ("pandas", "polars", "pyarrow"):
        return times
    import narwhals.stable.v2 as nw

    module, column = sys.modules[library], nw.from_native(times, pass_through=True)
    if isinstance(column, nw.DataFrame):
        return times if column.shape[1] != 1 else _remove_time_zone(column[:, 0].to_native(), local)
    if library == "pandas":
        if isinstance(times.dtype, module.PeriodDtype):
            return module.PeriodIndex(times).to_timestamp()
        times = module.Series(times)
        if hasattr(times.dtype, "pyarrow_dtype"):  # pandas 2.2 would drop their zone wrongly.
            times = times.array.__arrow_array__()
    elif library == "pyarrow" and isinstance(times, module.Array):
        times = module.chunked_array([times])
    series = nw.from_native(times, series_only=True)
    if series.dtype != nw.Datetime:
        return times
    if series.dtype.time_zone and not local:
        series = series.dt.convert_time_zone("UTC")
    return series.dt.replace_time_zone(None).to_numpy()


def _to_naive_datetime(time: Any, local: bool) -> Any:
    if time != time:  # pandas' NaT
        return None
    if getattr(time, "tzinfo", None) is None:
        return time
    return (time if local else time.astimezone(datetime.UTC)).replace(tzinfo=None)


class Duration(NamedTuple):
    """Calendar months or a fixed duration. `as_duration` sets exactly one field to non-zero."""

    months: Fraction
    seconds: Fraction


# The first name of each unit is NumPy's. The others are those of pandas and Polars.
_MONTHS_PER_UNIT = {
    "M ME MS BM BME BMS mo month months": 1,
    "Q QE QS BQ BQE BQS q quarter quarters": 3,
    "Y YE YS BY BYE BYS A AS y year years": 12,
}
_SECONDS_PER_UNIT = {
    "W w week weeks": "604800",
    "D d day days": "86400",
    "h H hr hour hours": "3600",
    "m T min minute minutes": "60",
    "s S sec second seconds": "1",
    "ms L milli millis millisecond milliseconds": "1e-3",
    "us U µs micro micros microsecond microseconds": "1e-6",
    "ns N nano nanos nanosecond nanoseconds": "1e-9",
    "ps": "1e-12",
    "fs": "1e-15",
}
UNITS = {
    name: Duration(Fraction(months), Fraction(0))
    for names, months in _MONTHS_PER_UNIT.items()
    for name in names.split()
} | {
    name: Duration(Fraction(0), Fraction(seconds))
    for names, seconds in _SECONDS_PER_UNIT.items()
    for name in names.split()
}

_TERM = r"(\d+(?:\.\d*)?|\.\d+|^)\s*([^\W\d]+)[\s,]*"
_CLOCK = r"(\d+):(\d\d):(\d\d(?:\.\d+)?)$"
# pandas' anchors, such as the -DEC in "QE-DEC", do not change the length, so they are ignored.
_ANCHOR = r"-(JAN|FEB|MAR|APR|MAY|JUN|JUL|AUG|SEP|OCT|NOV|DEC|MON|TUE|WED|THU|FRI|SAT|SUN)$"


def as_duration(window: Any, argument: str) -> Duration:
    """Parse a string, a timedelta or a pandas offset, or raise."""
    terms = _parse_terms(window)
    if all(unit in UNITS for _, unit in terms):
        months = Fraction(sum(count * UNITS[unit].months for count, unit in terms))
        seconds = Fraction(sum(count * UNITS[unit].seconds for count, unit in terms))
        if (seconds > 0 and not months) or (months > 0 and months % 1 == 0 and not seconds):
            return Duration(months, seconds)
    or_months = " or a whole number of months ('60M', '2Q', '5Y', a DateOffset)"
    raise ValueError(
        f"times holds dates or durations, so {argument} must be a positive fixed duration ('30D', "
        f"'90min', a timedelta){or_months if argument == 'window' else ''}, not {window!r}. For a "
        "number of rows, leave times out: window and half_life are both in rows, or both in time."
    )


def _parse_terms(window: Any) -> list[tuple[Fraction, str]]:
    """Split a window such as "1h30min" into (count, unit) pairs. Return [] if parsing fails."""
    if hasattr(window, "to_timedelta64"):  # pandas' timedeltas may hold nanoseconds.
        window = window.to_timedelta64()
    if isinstance(window, datetime.timedelta):
        return [(Fraction(window // datetime.timedelta(microseconds=1)), "us")]
    if isinstance(window, np.timedelta64):
        unit, step = np.datetime_data(window.dtype)  # NaT is a negative count.
        return [(Fraction(int(window.astype(np.int64)) * step), unit)]
    if type(window).__name__ == "DateOffset":
        # A singular keyword, such as month=3, sets a part of the date. It is not a length.
        counts = window.kwds or {"days": 1}
        is_length = all(unit.endswith("s") for unit in counts)
        return [(Fraction(window.n * n), unit) for unit, n in counts.items()] if is_length else []
    text = getattr(window, "freqstr", window) if hasattr(window, "kwds") else window
    if not isinstance(text, str):
        return []
    text = re.sub(_CLOCK, r"\1h\2min\3s", re.sub(_ANCHOR, "", text.strip()))
    if re.sub(_TERM, "", text):
        return []
    # Case distinguishes short units: "MS" is a month and "ms" a millisecond.
    return [
        (Fraction(count or 1), unit if unit in UNITS or len(unit) <= 2 else unit.lower())
        for count, unit in re.findall(_TERM, text)
    ]
