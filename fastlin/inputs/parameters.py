"""Validation of parameters."""

import math
import numbers
from typing import Any

import numpy as np

from fastlin.kernels.runtime.jit import Floats

_BOOL_TYPES = bool | np.bool_


def require_flag(name: str, value: object) -> None:
    """Raise unless the value is True or False."""
    if not isinstance(value, _BOOL_TYPES):
        raise ValueError(f"{name} must be True or False, not {value!r}.")


def require_flags(model: object, *names: str) -> None:
    """Apply `require_flag` to the named parameters of `model`."""
    for name in names:
        require_flag(name, getattr(model, name))


def require_number(name: str, value: object, low: float = 0, high: float = math.inf) -> None:
    """Raise unless the value is a finite number in `[low, high]`."""
    if not (isinstance(value, float | numbers.Real) and low <= value <= high and value != math.inf):  # type: ignore[operator]
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be a finite number {bounds}, not {value!r}.")


def require_count(name: str, value: object) -> None:
    """Raise unless the value is a positive integer."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")


def require_choice(name: str, value: object, choices: list[Any]) -> None:
    """Raise unless the value is among the choices."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}.")


def as_numbers(name: str, value: object) -> Floats:
    """Return one number or several as a vector, or raise unless all are finite and not negative."""
    values = np.array(value, ndmin=1)
    is_numeric = values.dtype.kind in "fiub" and values.ndim == 1 and len(values)
    if not is_numeric:
        raise ValueError(f"{name} must be a number or a 1-D list of numbers, not {value!r}.")
    if not (values.min() >= 0 and values.max() < math.inf):
        raise ValueError(f"{name} must be finite and at least 0, not {value!r}.")
    return values.astype(np.float64, copy=False)
