"""NIST's Statistical Reference Datasets for linear least squares."""

import json
import math
from fractions import Fraction

import numpy as np

NAMES = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"]
NAMES += [f"Wampler{k}" for k in range(1, 6)]


def load(directory, name):
    """Return X, y and the certified values."""
    certified = json.loads((directory / "nist" / "certified.json").read_text())[name]
    columns = [np.array(values, float) for values in certified["x"].values()]
    if certified["model"]["kind"] == "polynomial":
        columns = [columns[0] ** k for k in range(1, certified["model"]["degree"] + 1)]
    return np.column_stack(columns), np.array(certified["y"], float), certified


def digits(values, certified):
    """Return how many digits the worst value has right, up to 15."""
    errors = [abs(Fraction(a) / Fraction(b) - 1) for a, b in zip(values, certified, strict=True)]
    return -math.log10(max(*errors, 1e-15))
