"""`DesignMatrix`, the solvers' interface to `[X y]`, and its implementation from moments."""

import abc
from typing import Self

import numpy as np

from fastlin.inputs.levels import Encoding
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.moments import CentredSums


class DesignMatrix(abc.ABC):
    """The weighted features X and targets y of one problem.

    `GramMatrix` holds only their moments. `RowMatrix` reads the rows, and so can also multiply by
    X itself. `fastlin.solvers.dispatch` decides which a solver gets.
    """

    n_features: int
    n_targets: int
    encoding: Encoding | None

    @property
    @abc.abstractmethod
    def user_means(self) -> Floats:
        """The weighted mean of each feature, then of each target."""

    @property
    @abc.abstractmethod
    def deviations(self) -> Floats:
        """Each column's standard deviation, or zero if it is only rounding error."""

    @property
    @abc.abstractmethod
    def total_weight(self) -> float:
        """The sum of the weights."""

    @property
    @abc.abstractmethod
    def n_elements(self) -> int:
        """The size of the problem, in elements of a dense X that would take as long to solve."""

    @property
    @abc.abstractmethod
    def elements_per_row(self) -> int:
        """The mean number of stored elements in a row."""

    @abc.abstractmethod
    def compute_moments(self) -> CentredSums:
        """Return the moments of all columns."""

    @abc.abstractmethod
    def compute_neg_gradient(self, coef: Floats, fit_intercept: bool) -> Floats:
        """Return `XᵀW(y - X @ coef) / Σw` for one target, centred if there is an intercept."""

    @abc.abstractmethod
    def select_columns(self, features: Ints) -> Self:
        """Return the problem for some features, which must be in ascending order."""

    @abc.abstractmethod
    def select_targets(self, targets: Ints) -> Self:
        """Return the problem for some columns of y, which must be in ascending order."""

    def with_target(self, target: int) -> Self:
        """Return the problem for one column of y."""
        return self if self.n_targets == 1 else self.select_targets(np.array([target]))

    def compute_rms(self, fit_intercept: bool) -> Floats:
        """Return each column's root mean square: about its mean with an intercept, else about 0."""
        return self.deviations if fit_intercept else np.hypot(self.deviations, self.user_means)


class GramMatrix(DesignMatrix):
    """A design matrix of which only the moments are known."""

    def __init__(self, sums: CentredSums) -> None:
        self.sums, self.encoding = sums, sums.encoding
        self.n_features, self.n_targets = sums.n_features, sums.n_targets

    @property
    def user_means(self) -> Floats:
        return self.sums.user_means

    @property
    def deviations(self) -> Floats:
        return self.sums.deviations

    @property
    def total_weight(self) -> float:
        return self.sums.total_weight

    @property
    def n_elements(self) -> int:
        return 4 * self.n_features**2

    @property
    def elements_per_row(self) -> int:
        return self.n_features

    def compute_moments(self) -> CentredSums:
        return self.sums

    def compute_neg_gradient(self, coef: Floats, fit_intercept: bool) -> Floats:
        sums, p = self.sums.uncentre_unless(fit_intercept), self.n_features
        units, is_varying = sums.units, sums.deviations > 0
        model = np.append(-units.coef[0].to_scaled(coef), 1) * is_varying
        products = np.einsum("ij,j", sums.products[0], model) * is_varying[:p]
        return np.asarray((units.products[:, p] / units.weight).to_user(products / sums.weight))

    def select_columns(self, features: Ints) -> Self:
        return type(self)(self.sums.select(features))

    def select_targets(self, targets: Ints) -> Self:
        sums = self.sums.select(np.arange(self.n_features), targets)
        return type(self)(sums._replace(encoding=self.encoding))
