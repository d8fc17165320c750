"""Powers of two, which move numbers into float64's range and back without rounding them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastlin.kernels.runtime.jit import Floats

MAX_EXPONENT = 1000
"""A power of two up to this size has a reciprocal that is not subnormal."""


@dataclass(frozen=True, slots=True)
class Scale:
    """The scaled units of an array: its values in user units are `scaled · 2**exponents`.

    Scales combine as their quantities do: the scale of `a * b` is the scale of `a` times that of
    `b`, and likewise for division, powers and indexing.
    """

    exponents: Any = None
    """None in the common case that scaled units equal user units."""

    def to_user(self, scaled: Any) -> Any:
        """Convert to user units. Values that overflow become infinite."""
        if self.exponents is None:
            return scaled
        with np.errstate(over="ignore"):
            return np.ldexp(scaled, self.exponents)

    def to_scaled(self, values: Any) -> Any:
        """Convert from user units to scaled units."""
        return values if self.exponents is None else Scale(-self.exponents).to_user(values)

    def log(self) -> Any:
        """Return the natural logarithm of the factors, which is never out of range."""
        return 0.0 if self.exponents is None else self.exponents * np.log(2)

    def __getitem__(self, index: Any) -> "Scale":
        return self if self.exponents is None else Scale(self.exponents[index])

    def __mul__(self, other: "Scale") -> "Scale":
        return self if self.exponents is None else Scale(self.exponents + other.exponents)

    def __truediv__(self, other: "Scale") -> "Scale":
        return self if self.exponents is None else Scale(self.exponents - other.exponents)

    def __pow__(self, power: int) -> "Scale":
        return self if self.exponents is None else Scale(self.exponents * power)


UNSCALED = Scale()


def floor_to_power_of_two(values: Floats | float) -> Floats:
    """Round down to powers of two."""
    return np.ldexp(1.0, np.frexp(values)[1].clip(-MAX_EXPONENT, MAX_EXPONENT) - 1)


def invert_nonzero(values: Floats) -> Floats:
    """Return `1 / values`, and zero where they are zero."""
    return np.divide(1, values, out=np.zeros(values.shape), where=values != 0)
