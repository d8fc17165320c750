"""Frequency weights: a row of weight w stands for w identical rows."""

import math

import numpy as np

from fastlin.inputs.parameters import require_choice
from fastlin.kernels.runtime.jit import Floats, Ints

_MAX_REPEATED_ROWS = 50_000_000


def is_frequency_type(weights_type: str) -> bool:
    """Validate the `weights_type` argument, and return whether it is "frequency"."""
    require_choice("weights_type", weights_type, ["precision", "frequency"])
    return weights_type == "frequency"


def require_counts(weights: Floats) -> None:
    """Raise if a weight has a fractional part."""
    if (is_fractional := weights > np.floor(weights)).any():
        raise ValueError(
            'weights_type="frequency" needs integer weights, which count identical rows, but one '
            f'is {weights[is_fractional.argmax()]}. For other weights, use "precision".'
        )


def require_integer_total(total: float, n_rows: int) -> None:
    """Raise unless `n_rows` positive integers can add up to `total`. Moments show no more."""
    if round(total) < n_rows or not math.isclose(total, round(total), rel_tol=1e-12):
        raise ValueError(
            f'weights_type="frequency" needs integer weights, but those of the {n_rows:,} rows add '
            f'up to {total}. For other weights, use "precision".'
        )


def repeat_row_indices(counts: Floats, subject: str, error_hint: str) -> Ints:
    """Return each row's index `counts` times, for a `subject` that weights cannot replace."""
    if (total := counts.sum()) > _MAX_REPEATED_ROWS:
        raise ValueError(
            f'With weights_type="frequency", {subject} must repeat the rows, but the weights add '
            f"up to {total:,.0f}, and the limit is {_MAX_REPEATED_ROWS:,}. {error_hint}"
        )
    return np.arange(len(counts)).repeat(counts.astype(np.int64))
