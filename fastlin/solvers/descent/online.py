"""Self-tuning online descent, for rows that are seen once. Its state grows only with the features.

To minimise `Σ w (y − xᵀβ − b)² + α‖β‖²`, each centred row, with residual r, takes the step

    β_j ← β_j + w r η_j x_j / (1 + w Σ η x²),    η_j = 1 / (inverse_rate(t_j) · Σ w x_j² + α)

where t_j is the feature's update count. No one schedule suits both clean and noisy data, so four
models descend together, and each predicts every row before its step. The result is `Σ f_k β_k`,
where the fractions f ≥ 0, with Σf = 1, minimise the error of the recent predictions.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastlin.inputs.table import ALL, Index
from fastlin.kernels.descent import online
from fastlin.kernels.descent.online import ALPHA, MEAN_Y, N_DENSE, N_MODELS, N_UPDATES, WEIGHT
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg.scale import invert_nonzero
from fastlin.matrix import DesignMatrix
from fastlin.serialization import schema
from fastlin.solvers.descent.problem import ONES, Objective, RowSampler, Y

MIN_ROWS_PER_FEATURE = 4  # With fewer, least squares predicts worse than one online pass does.
_SCHEDULES = np.array([(0.05, 0.02, 0), (0.15, 0.2, 0), (1, 0.3, 0.3), (20, 0, 1)])
"""For each model, the `a`, `b` and `c` of `inverse_rate(t) = a / t + b / √t + c`. Separately, the
three terms give a constant rate, AdaGrad's rate and that of recursive least squares. The first
model nearly fits each row exactly, which suits data with no noise. The last moves slowly, as if it
had a strong prior, which suits data that is mostly noise."""
_N_UPDATES = 1.3 * online.UPDATE_COUNT_GRID  # Each rate applies until the next entry.
_INVERSE_RATES = _N_UPDATES[:, None] ** [-1, -0.5, 0] @ _SCHEDULES.T
_MAX_VARIANCE_RATIO = 1.2  # On sorted rows, exclude models with a larger var(ŷ) / var(y).


@dataclass
class Learner:
    """The models for one target, laid out as `fastlin.kernels.descent.online` describes."""

    state: online.State
    fit_intercept: bool
    prior_weight: float = 0.0
    """The total weight of the rows behind `set_model`. It slows later steps, to keep that fit."""
    min_inverse_rate: float = 0.0
    """`prior_weight` over the total weight so far, rounded up to a power of two."""

    @classmethod
    def from_shape(cls, n_features: int, fit_intercept: bool) -> "Learner":
        """Return a learner that has seen no rows."""
        state = online.State.from_shape(n_features)
        state.rate_table[:] = 1 / _INVERSE_RATES
        return cls(state, fit_intercept)

    @classmethod
    def from_matrix(cls, matrix: DesignMatrix, n_rows: int, fit_intercept: bool) -> "Learner":
        """Return a learner with the column statistics of `matrix`. Call `set_model` next."""
        learner, weight = cls.from_shape(matrix.n_features, fit_intercept), matrix.total_weight
        records, _, _, counters, dense_indices, dense_means = learner.state
        means, variances = matrix.user_means[:-1], matrix.deviations[:-1] ** 2
        is_dense = fit_intercept & (variances < online.MIN_SCALE_FRACTION * means**2)
        records[:, online.TOTAL] = weight * means * ~is_dense * fit_intercept
        records[:, online.SQUARES] = weight * (variances + means**2 * ~is_dense)
        scales = weight * (variances + means**2 * (not fit_intercept))
        records[:, online.INV_SCALE] = invert_nonzero(scales)
        records[:, N_UPDATES] = n_rows / matrix.elements_per_row * (scales > 0)
        counters[N_DENSE] = n_dense = np.count_nonzero(is_dense)
        dense_indices[:n_dense], dense_means[:n_dense] = np.flatnonzero(is_dense), means[is_dense]
        counters[online.N_ROWS], counters[WEIGHT] = n_rows, weight
        counters[MEAN_Y] = fit_intercept * matrix.user_means[-1]
        counters[online.SQUARES_Y] = weight * matrix.deviations[-1] ** 2
        return learner

    @classmethod
    def from_pass(
        cls, objective: Objective, model: Floats, alpha: float = 0.0
    ) -> tuple["Learner", float]:
        """Run one pass from `model`, and overwrite it. Return the learner and the pass's loss."""
        learner = cls.from_shape(objective.rows.n_features, objective.fit_intercept)
        if model[:Y].any():
            learner.set_model(model, 0.0)
        loss = learner.run_epoch(objective.rows, alpha, 0)
        learner.write_model(model)
        return learner, loss

    def compute_step_scales(self) -> Floats:
        """Return a factor for each entry of a model, which is small for rarely seen features."""
        n_updates = self.state.records[:, N_UPDATES]
        return np.append(np.where(n_updates > 0, n_updates / (n_updates + 1), 1), [0, 0])

    def set_fastest_model(self, model: Floats) -> None:
        """Set only the first model, so that `model` counts only while it predicts new rows well."""
        with self._explicit_coefficients():
            self.state.records[:, 0] = model[:Y]

    def set_model(self, model: Floats, weight: float) -> None:
        """Set all four models to `model`, taken as the optimum for rows of total `weight`."""
        self.prior_weight, self.state.model_sums[:] = weight, 0
        with self._explicit_coefficients():
            self.state.records[:, :N_MODELS] = model[:Y, None]

    def run_epoch(self, rows: RowSampler, alpha: float, epoch: int, n_passes: int = 1) -> float:
        """Step through the rows, and return the mean squared error before each step."""
        counters, error = self.state.counters, 0.0
        # Each pass adds the rows to the sums again, so the penalty must grow in proportion.
        alpha *= max(1, n_passes - 0.5)
        for block in rows.iter_sparse_blocks(epoch):
            fraction = self.prior_weight / (counters[WEIGHT] or rows.total_weight)
            bound = fraction and 2.0 ** math.ceil(math.log2(fraction))
            if (alpha, bound) != (counters[ALPHA], self.min_inverse_rate):
                with self._explicit_coefficients():
                    counters[ALPHA], self.min_inverse_rate = alpha, bound
            error += online.take_steps(block, self.state, n_passes == 1, self.fit_intercept)
        return error / rows.total_weight

    def write_model(self, model: Floats, features: Index = ALL) -> None:
        """Write the models' best weighted average at `features`, and its intercept, into `model`.

        If neighbouring rows are alike, as when they are sorted by y, a fast model gets small
        residuals just by copying the last row. That does not shrink the change in the residual from
        one row to the next, so the average minimises those changes as well as the residuals. For
        rows in random order, both criteria give the same average.
        """
        records, rate_table, model_sums, counters, _, means = self.state
        weight, variances = counters[WEIGHT], np.zeros(N_MODELS)
        gain_sum, products = model_sums[online.GAIN_SUM], model_sums[online.RESIDUAL_PRODUCTS :]
        residuals, changes = products[:N_MODELS], products[N_MODELS:]

        def write_average(indices: Index, coef: Floats) -> None:
            terms = counters[ALPHA], gain_sum, fractions, weight
            online.average_models(records[indices], rate_table, *terms, coef, variances)

        fractions = _solve_model_weights(criteria := residuals + changes)
        write_average(features, model[:Y])
        # Copying the last row can also inflate the coefficients of features that recent rows lack.
        if self.fit_intercept and changes[-1, -1] < residuals[-1, -1]:
            if features is not ALL:  # The variances depend on all features.
                write_average(ALL, np.empty(len(records)))
            max_squares = _MAX_VARIANCE_RATIO * counters[online.SQUARES_Y]
            if not (is_stable := np.append(variances[:-1] * weight <= max_squares, True)).all():
                fractions = np.zeros(N_MODELS)
                fractions[is_stable] = _solve_model_weights(criteria[is_stable][:, is_stable])
                write_average(features, model[:Y])
        write_average(self._dense_indices, dense_coef := np.empty(len(self._dense_indices)))
        totals = model_sums[online.BASE_SUM] - model_sums[online.RATE_SUM] * gain_sum
        dense_offset = (dense_coef * means[: len(dense_coef)]).sum()
        model[ONES] = counters[MEAN_Y] - (fractions * totals).sum() / weight - dense_offset

    def add_features(self, indices: Ints, n_features: int) -> "Learner":
        """Return a copy with `n_features` features, in which the present ones are at `indices`."""
        fields, dense_indices = self._copy_fields(), indices[self._dense_indices]
        order = np.argsort(dense_indices)
        fields["seen_indices"] = indices[fields["seen_indices"]]
        fields.update(dense_indices=dense_indices[order], dense_means=fields["dense_means"][order])
        return self._from_fields(fields, n_features)

    def with_constant_features(self, features: Ints, values: Floats) -> "Learner":
        """Return a copy in which `features`, if they were always zero, always had `values`.

        They are then centred on those values. Centred on zero, a large offset would hide a slope.
        """
        records, fields = self.state.records, self._copy_fields()
        is_new = self.fit_intercept & (values != 0) & ~records[features].any(axis=1)
        indices = np.append(fields["dense_indices"], features[is_new])
        fields["dense_indices"], order = np.unique(indices, return_index=True)
        fields["dense_means"] = np.append(fields["dense_means"], values[is_new])[order]
        fields["counters"][N_DENSE] = len(order)
        return self._from_fields(fields, len(records))

    def serialize(self) -> dict[str, Any]:
        """Return arrays and numbers, for a pickle."""
        return schema.LEARNER.to_dict(self._copy_fields())

    @classmethod
    def deserialize(cls, stored: dict[str, Any], n_features: int) -> "Learner":
        """Invert `serialize`."""
        return cls._from_fields(schema.LEARNER.from_dict(stored), n_features)

    def _copy_fields(self) -> dict[str, Any]:
        """Return arrays and numbers, with nothing for features that were always zero."""
        records, _, model_sums, counters, _, means = self.state
        seen_indices = np.flatnonzero(np.logical_or(records[:, N_UPDATES], records[:, 0]))
        return {
            "seen_indices": seen_indices,
            "records": records[seen_indices],
            "model_sums": model_sums.copy(),
            "counters": counters.copy(),
            "dense_indices": self._dense_indices.copy(),
            "dense_means": means[: len(self._dense_indices)].copy(),
            "parameters": schema.LEARNER_TERMS.to_tuple(self),
        }

    @classmethod
    def _from_fields(cls, fields: dict[str, Any], n_features: int) -> "Learner":
        parameters = schema.LEARNER_TERMS.from_tuple(fields["parameters"])
        learner = cls(online.State.from_shape(n_features), **parameters)
        n_dense = len(fields["dense_indices"])
        records, rate_table, model_sums, counters, dense_indices, means = learner.state
        records[fields["seen_indices"]] = fields["records"]
        rate_table[:] = 1 / np.maximum(_INVERSE_RATES, learner.min_inverse_rate)
        model_sums[:], counters[:] = fields["model_sums"], fields["counters"]
        dense_indices[:n_dense], means[:n_dense] = fields["dense_indices"], fields["dense_means"]
        return learner

    @property
    def _dense_indices(self) -> Ints:
        return self.state.dense_indices[: int(self.state.counters[N_DENSE])]

    @contextlib.contextmanager
    def _explicit_coefficients(self) -> Iterator[None]:
        """Apply the lazy updates, so that the caller may change coefficients and rates."""
        has_rows = self.state.counters[WEIGHT] > 0
        if self.state.model_sums[online.GAIN_SUM].any():
            online.convert_features(-1.0, *self.state)
        yield
        self.state.model_sums[[online.GAIN_SUM, online.BASE_SUM, online.RATE_SUM]] = 0
        self.state.rate_table[:] = 1 / np.maximum(_INVERSE_RATES, self.min_inverse_rate)
        if has_rows:
            online.convert_features(1.0, *self.state)


def _solve_model_weights(products: Floats) -> Floats:
    """Return the fractions f ≥ 0, with Σf = 1, that minimise `f @ products @ f`."""
    from scipy.optimize import nnls

    norms, n = np.sqrt(products.diagonal()), len(products)
    if not 0 < norms.min() <= norms.max() < np.inf:  # Take the slowest of the best.
        return np.eye(n)[n - 1 - np.argsort(norms[::-1], kind="stable")[0]]
    values, vectors = np.linalg.eigh(products / np.outer(norms, norms))
    factor = np.sqrt(np.maximum(values, 0))[:, None] * vectors.T
    # With their sum as one more equation, least squares gives a multiple of the answer.
    relative = norms.min() / norms
    fractions: Floats = nnls(np.vstack([factor, relative]), np.eye(n + 1)[-1])[0] * relative
    return fractions / fractions.sum()
