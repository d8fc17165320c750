"""Whitened coordinates, in which the weighted rows Z have `ZᵀZ = I`.

They do not depend on the columns' units or offsets, so one tolerance suits every direction. The
first coordinate is the intercept's, and is zero in a model that has none.
"""

import numpy as np

from fastlin.inference.classical import Estimates
from fastlin.inputs import Dataset, Table
from fastlin.inputs.table import EPSILON
from fastlin.kernels.runtime.jit import Floats
from fastlin.linalg import double_double
from fastlin.linalg.basis import compute_whitener
from fastlin.moments.residuals import ResidualModel
from fastlin.parallel.blas import serial_blas

_ROUNDING_FACTOR = 100  # The margin on the estimated rounding error in Z.


class Whitening:
    """The whitened coordinates of one fit. It is small enough to send to workers."""

    def __init__(self, estimates: Estimates) -> None:
        sums, independent = estimates.sums, estimates.independent
        with serial_blas:
            whitener = compute_whitener(sums.without_targets(independent).system)
        self.coef = np.zeros((len(whitener), sums.n_features))
        """Maps `x - means` in user units to whitened coordinates other than the intercept's."""
        self.coef[:, independent] = whitener
        # With y = 0, the residuals of this model are the whitened features.
        self._model = ResidualModel.from_sums(sums.without_targets(), -self.coef)
        self._intercept = estimates.fit_intercept / np.sqrt(sums.total_weight)
        self.size, self.first = len(whitener) + 1, int(not estimates.fit_intercept)

        W = sums.units.feature_norms[independent].to_user(whitener)
        self.whitener = np.zeros((self.size, self.size))
        """Maps `[1, x - means]` in scaled units to whitened coordinates."""
        self.whitener[0, 0] = estimates.fit_intercept / np.sqrt(sums.weight)
        self.whitener[1:, 1:] = W
        self.unwhitener = self.whitener.copy()
        """`change @ unwhitener` maps a whitened change to the parameters, in scaled units."""
        self.unwhitener[1:, 0] = -(W * sums.means[0, independent]).sum(axis=1)
        self.condition = float((np.abs(W) * sums.norms[independent]).sum(axis=1).max(initial=1))
        self.rounding = _ROUNDING_FACTOR * EPSILON * self.condition

    def whiten_rows(self, data: Dataset) -> Floats:
        """Return `Zᵀ`."""
        n = data.X.n_rows
        features = Dataset(data.X, Table.empty(n))
        whitened = self._model(features, range(n))[0] if data.X.n_columns else np.empty((0, n))
        return np.vstack([np.full(n, self._intercept), whitened]) * np.sqrt(data.read_weights())


def extend_bread(estimates: Estimates) -> Floats:
    """Return the bread, followed by rows for the whitened coordinates if it is ill-conditioned.

    A sandwich then has both covariances on its diagonal. The first is accurate for single terms,
    and the second for combinations in which the terms' errors cancel.
    """
    if not estimates.is_ill_conditioned:
        return estimates.bread
    whitener = double_double.from_floats(Whitening(estimates).whitener)
    return np.concatenate([estimates.bread, whitener], axis=1)
