"""The validation curve: test error or score against alpha."""

from typing import NamedTuple

import numpy as np

from fastlin.kernels.runtime.jit import Floats
from fastlin.serialization.aliases import CURVE_MODULE

SQUARED_ERROR = "mean squared error"


class Curve(NamedTuple):
    """The mean test error or score of each alpha, and its standard error."""

    alphas: Floats
    mean: Floats
    stderr: Floats
    measure: str
    """What was measured: "mean squared error", or a score, for which higher is better."""

    @classmethod
    def from_folds(cls, alphas: Floats, values: Floats, measure: str) -> "Curve":
        """Summarise values indexed [alpha, fold]."""
        stderr = values.std(axis=1) / np.sqrt(max(values.shape[1] - 1, 1))
        return cls(alphas, values.mean(axis=1), stderr, measure)

    def choose_alpha(self) -> tuple[int, float]:
        """Return the best alpha's index, and the largest alpha within one standard error."""
        losses = self.mean if self.measure == SQUARED_ERROR else -self.mean
        if np.isnan(losses).all():
            raise ValueError(
                f"{self.measure} is undefined on these folds. Use larger folds or another scoring."
            )
        best = int(np.nanargmin(losses))
        is_within_1se = losses <= losses[best] + self.stderr[best]
        return best, float(self.alphas[is_within_1se].max(initial=self.alphas[best]))


Curve.__module__ = CURVE_MODULE  # Users may pickle `cv_curve_` separately.
