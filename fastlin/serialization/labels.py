"""Labels of levels in JSON. Strings, numbers and booleans are plain, and others name their type."""

import datetime
import decimal
import math
import pkgutil
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any


def _interval(left: Any, right: Any, closed: Any) -> Any:
    return _import_lazily("pandas:Interval")(from_json(left), from_json(right), closed)


def _import_lazily(name: str) -> Callable[..., Any]:
    """Return a constructor that imports its library when called, as most labels need none."""
    return lambda *arguments: pkgutil.resolve_name(name)(*arguments)


def _datetime(text: str, zone: str | None) -> datetime.datetime:
    time = datetime.datetime.fromisoformat(text)
    return time.astimezone(zoneinfo.ZoneInfo(zone)) if zone else time


def _timestamp(text: str, zone: str | None) -> Any:
    time = _import_lazily("pandas:Timestamp")(text)
    return time.tz_convert(zone) if zone else time


def _with_zone(time: Any) -> list[Any]:
    # pandas 2 uses pytz, whose zones have their name in another attribute.
    name = getattr(time.tzinfo, "key", None) or getattr(time.tzinfo, "zone", None)
    return [time.isoformat(), name]


def _numpy_time(time: Any) -> list[Any]:
    return [int(time.astype("i8")), _import_lazily("numpy:datetime_data")(time.dtype)[0]]


# For each type's name: a function that turns a value into JSON arguments, and one that rebuilds it.
_TYPES: dict[str, tuple[Callable[[Any], list[Any]], Callable[..., Any]]] = {
    "float": (lambda value: [repr(value)], float),
    "bytes": (lambda value: [value.hex()], bytes.fromhex),
    "Decimal": (lambda value: [str(value)], decimal.Decimal),
    "UUID": (lambda value: [str(value)], uuid.UUID),
    "date": (lambda value: [value.isoformat()], datetime.date.fromisoformat),
    "time": (lambda value: [value.isoformat()], datetime.time.fromisoformat),
    "datetime": (_with_zone, _datetime),
    "timedelta": (
        lambda value: [value.days, value.seconds, value.microseconds],
        datetime.timedelta,
    ),
    "datetime64": (_numpy_time, _import_lazily("numpy:datetime64")),
    "timedelta64": (_numpy_time, _import_lazily("numpy:timedelta64")),
    "tuple": (lambda value: [*map(to_json, value)], lambda *items: tuple(map(from_json, items))),
    "Timestamp": (_with_zone, _timestamp),
    "Timedelta": (lambda value: [str(value)], _import_lazily("pandas:Timedelta")),
    "Period": (
        lambda value: [str(value.start_time), value.freqstr],
        _import_lazily("pandas:Period"),
    ),
    "Interval": (
        lambda value: [to_json(value.left), to_json(value.right), value.closed],
        _interval,
    ),
}


def to_json(label: Any) -> Any:
    """Return a label as a JSON value: itself, or a list of its type's name and its contents."""
    if type(label).__module__ == "numpy" and type(label).__name__ not in _TYPES:
        label = label.item()
    if (
        label is None
        or type(label) in (str, int, bool)
        or (type(label) is float and math.isfinite(label))
    ):
        return label
    if (name := type(label).__name__) not in _TYPES:
        raise ValueError(
            f"A level of type {name}, such as {label!r}, cannot be saved. Convert that column to "
            "text, or use pickle."
        )
    return [name, *_TYPES[name][0](label)]


def from_json(value: Any) -> Any:
    """Undo `to_json`."""
    return _TYPES[value[0]][1](*value[1:]) if isinstance(value, list) else value
