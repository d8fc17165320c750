"""How much each row affects a least-squares fit."""

from typing import Any, NamedTuple

import numpy as np

from fastlin.inputs.outputs import build_frame
from fastlin.kernels.runtime.jit import Floats
from fastlin.serialization.pickling import public

_MIN_REMAINDER = 1e-10  # Below this, `1 - leverage` is mostly rounding error.


@public
class Influence(NamedTuple):
    """Diagnostics for each row of the data, which are NaN for a row that was dropped.

    They use the classical variance, whatever the `cov_type`. A row with a leverage of one has no
    residual, so the others are NaN for it.
    """

    leverage: Floats
    """The diagonal of the hat matrix, including any absorbed effects."""
    standardized_residuals: Floats
    """Each residual divided by its standard error, as R's `rstandard`."""
    studentized_residuals: Floats
    """The same, with the variance of the fit without that row, as R's `rstudent`."""
    cooks_distance: Floats

    def to_frame(self, backend: Any = "pandas") -> Any:
        """Return a "pandas", "polars" or "pyarrow" frame, with a row for each row of the data."""
        return build_frame(self._asdict(), backend, [])


def compute_influence(
    residuals: Floats, leverage: Floats, n_parameters: int, df_resid: int
) -> Influence:
    """Take `√weight · residual` divided by the residual standard deviation."""
    remainder = 1 - leverage
    is_exact = remainder < _MIN_REMAINDER
    remainder[is_exact], leverage[is_exact] = np.nan, 1
    standardized = residuals / np.sqrt(remainder)
    squares = standardized**2
    # Omitting a row reduces the RSS, which is `df_resid` in these units, by its square.
    variances = np.maximum(df_resid - squares, 0) / (df_resid - 1 or np.nan)
    cooks_distance = squares * leverage / (remainder * n_parameters)
    return Influence(leverage, standardized, standardized / np.sqrt(variances), cooks_distance)
