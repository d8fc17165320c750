"""The state of descent between calls. With moments of enough rows, the model is solved directly:

argmin Σ w (xᵀβ + b − y)² + α‖β‖²  is  β = (XᵀWX + αI)⁻¹ XᵀWy,  b = ȳ − x̄ᵀβ  (X, y centred)
"""

from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from fastlin.inputs import Schema
from fastlin.inputs.levels import Encoding
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.matrix import GramMatrix
from fastlin.moments import CentredSums
from fastlin.serialization import schema
from fastlin.solvers.descent.buffer import BatchBuffer
from fastlin.solvers.descent.levels import LevelIndex
from fastlin.solvers.descent.online import MIN_ROWS_PER_FEATURE, Learner
from fastlin.solvers.descent.problem import ONES, Settings, Y
from fastlin.solvers.problem import Options
from fastlin.solvers.ridge import solve_ridge
from fastlin.solvers.solution import Solution

MAX_DIRECT_FEATURES = 1024  # Up to this, the moments of a stream are cheap to keep.


@dataclass
class Checkpoint:
    """The state from which a fit resumes.

    Self-tuning descent keeps `sums` for a direct solve, or `learners` for online passes. A narrow
    stream may keep both, and `is_exact` then tells which gives the models.
    """

    states: Floats
    """For each target, `[model velocity]`. Read the models through `get_models`."""
    n_epochs: int = 0
    n_rows: int = 0
    n_samples: int = 0
    """The number of rows with positive weight."""
    total_weight: float = 0.0
    baseline_loss: float = 0.0
    """The largest loss that a model of zeros has had on any batch of a stream."""
    sums: CentredSums | None = None
    learners: list[Learner] = field(default_factory=list)
    deferred_settings: Settings | None = None
    """If `states` is out of date, the settings for computing it from the learners or the sums."""
    initial_loss: float = np.nan
    """The loss before the first step, on the first rows."""
    dropped_features: tuple[Ints, int] | None = None
    """If a fit dropped empty columns, the arguments of `add_features` that restore them."""
    is_always_exact: bool = False
    """Whether `sums` give the models however few the rows are, as with a penalty or after `fit`."""
    buffer: BatchBuffer = field(default_factory=BatchBuffer)
    """Rows that `sums` does not include yet. Read both through `get_sums`."""
    level_index: LevelIndex | None = None
    """If set, it gives the order of the features, and those past its count are spare capacity."""
    observed_weights: Floats | float = 0.0
    """If X is imputed, the weight of the rows that each fill value is the mean of."""

    @classmethod
    def from_shape(cls, n_targets: int, n_features: int) -> "Checkpoint":
        """Start at zero, before any rows."""
        states = np.zeros((n_targets, 2, n_features + 2))
        states[:, 0, Y] = -1
        return cls(states)

    @property
    def n_features(self) -> int:
        """The number of coefficients for each target."""
        return int(self.states.shape[-1]) - 2

    @property
    def is_exact(self) -> bool:
        """Whether the models are solved directly, so that another pass could add nothing."""
        if not self.sums or self.is_always_exact:
            return bool(self.sums)
        sums = self.get_sums(self.deferred_settings and self.deferred_settings.n_jobs)
        assert sums
        # Empty columns do not count, since a table has none for the levels that it has not seen.
        n_used = int(np.count_nonzero(sums.norms_about_zero[: sums.n_features]))
        return sums.n_samples >= MIN_ROWS_PER_FEATURE * n_used

    def get_sums(self, n_jobs: int | None) -> CentredSums | None:
        """Return the moments of all rows so far, if they are kept."""
        if self.sums and self.buffer.batches:
            self.set_sums(self.sums.merge(self.buffer.compute_moments(n_jobs)))
        return self.sums

    def set_sums(self, sums: CentredSums | None) -> None:
        """Replace the moments, and discard the buffered rows."""
        self.sums, self.buffer = sums, BatchBuffer()

    def get_models(self) -> Floats:
        """Return `[coef -1 intercept]` for each target, as a view."""
        models, settings = self.states[:, 0], self.deferred_settings
        if settings and (sums := self.get_sums(settings.n_jobs)) and self.is_exact:
            alphas, options = np.array([settings.alpha]), Options(settings.fit_intercept)
            models[:, :Y], models[:, ONES], *_ = solve_ridge(GramMatrix(sums), alphas, options)
        elif settings:
            for learner, model in zip(self.learners, models, strict=True):
                learner.write_model(model)
        self.deferred_settings = None
        return models

    def gather_models(self, features: Ints) -> Floats:
        """Return the models at `features` only. Without `sums`, no other feature is computed."""
        columns = np.append(features, [Y, ONES])
        if self.sums or not self.deferred_settings:
            return self.get_models()[:, columns]
        models = np.empty((len(self.states), len(columns)))
        for learner, model in zip(self.learners, models, strict=True):
            learner.write_model(model, features)
        return models

    def to_solution(self) -> Solution:
        """Return a copy of the models, with zeros for any dropped features."""
        models = self.get_models()
        indices, n_features = self.dropped_features or (slice(None), self.n_features)
        coef = np.zeros((len(models), n_features))
        coef[:, indices] = models[:, :Y]
        return Solution(coef, models[:, ONES].copy())

    def set_coefficients(self, coef: Floats, intercept: Any) -> None:
        """Set the coefficients and zero the velocity, unless the coefficients are unchanged."""
        models = self.get_models()
        if (models[:, :Y] != coef).any() or (models[:, ONES] != intercept).any():
            models[:, :Y], models[:, ONES], self.states[:, 1] = coef, intercept, 0
            for learner, model in zip(self.learners, models, strict=False):
                learner.set_model(model, self.total_weight)

    def compute_loss_from_sums(self, alpha: float) -> float:
        """Return the loss on all rows so far."""
        models, sums = self.get_models(), self.sums
        assert sums
        units = sums.units
        coef, intercept = models[:, :Y], units.target_values.to_scaled(models[:, ONES])
        rss = sums.compute_rss(units.coef.to_scaled(coef), intercept)
        losses = (units.target_values**2).to_user(rss[0] / sums.weight)
        return float(np.mean(losses + alpha / sums.total_weight * np.vecdot(coef, coef)))

    def add_features(self, indices: Ints, n_features: int) -> "Checkpoint":
        """Return a copy with `n_features` features, in which the present ones are at `indices`."""
        states = np.zeros((len(self.states), 2, n_features + 2))
        states[..., indices] = self.states[..., : len(indices)]
        states[..., Y:] = self.states[..., Y:]
        learners = [learner.add_features(indices, n_features) for learner in self.learners]
        return replace(self, states=states, learners=learners, dropped_features=None)

    def extend_encoding(
        self, previous: Encoding, encoding: Encoding, n_jobs: int | None, inputs: Ints | None = None
    ) -> "Checkpoint":
        """Return a copy with the features of `encoding`, a superset of `previous`.

        If it appends inputs, `inputs` is as for `CentredSums.with_features`.
        """
        n_features = encoding.n_features
        sums = self.get_sums(n_jobs) if n_features <= MAX_DIRECT_FEATURES else None
        checkpoint = self.add_features(previous.find_indices_in(encoding), n_features)
        checkpoint.set_sums(sums and sums.with_features(encoding, inputs))
        if inputs is not None:
            weights = np.broadcast_to(self.observed_weights, previous.n_inputs)
            checkpoint.observed_weights = np.append(weights, 0)[inputs]
        return checkpoint

    def with_fill_values(
        self, encoding: Encoding, observed_weights: Floats | float, n_jobs: int | None
    ) -> "Checkpoint":
        """Return a copy whose moments have the fill values of `encoding`. The models carry over."""
        checkpoint = replace(self, observed_weights=observed_weights)
        is_first_observed = np.equal(self.observed_weights, 0) & np.greater(observed_weights, 0)
        if len(inputs := np.flatnonzero(is_first_observed)):
            constants = encoding.starts[inputs], np.take(encoding.fill_values, inputs)
            checkpoint.learners = [
                item.with_constant_features(*constants) for item in self.learners
            ]
        if self.sums:
            # Buffered rows hold the old fill values, which matter only where a value was missing.
            sums = cast(CentredSums, self.get_sums(n_jobs) if encoding.indicators else self.sums)
            checkpoint.sums = sums.with_fill_values(encoding.fill_values)
            checkpoint.buffer = self.buffer
        return checkpoint

    def merge_levels(self, schema: Schema) -> tuple["Checkpoint", Schema]:
        """Return a checkpoint in the order of `coef_`, and `schema` with all its levels."""
        if not self.level_index:
            return self, schema
        encoding, features = self.level_index.merge_levels()
        checkpoint = self.add_features(np.argsort(features), len(features))
        return replace(checkpoint, level_index=None), schema._replace(encoding=encoding)

    def serialize(self) -> dict[str, Any]:
        """Return a copy in arrays, numbers and built-in containers."""
        self.get_models()
        fields = vars(self) | {
            "states": self.states.copy(),
            "sums": self.sums and self.sums.serialize(),
            "learners": [learner.serialize() for learner in self.learners],
        }
        del fields["buffer"], fields["level_index"]  # `get_models` and `merge_levels` empty them.
        return schema.CHECKPOINT.to_dict(fields)

    @classmethod
    def deserialize(cls, stored: dict[str, Any]) -> "Checkpoint":
        """Invert `serialize`."""
        fields = schema.CHECKPOINT.from_dict(stored)
        fields.setdefault("is_always_exact", not fields["learners"])  # Absent up to 0.2.0.
        checkpoint = cls(**fields)
        checkpoint.states = np.array(checkpoint.states)
        if fields["sums"]:
            checkpoint.sums = sums = CentredSums.deserialize(fields["sums"])
            if not checkpoint.n_rows:  # Release 0.1.0 stored these counts only in `sums`.
                checkpoint.n_rows = checkpoint.n_samples = sums.n_samples
                checkpoint.total_weight = sums.total_weight
        n_features = checkpoint.n_features
        checkpoint.learners = [Learner.deserialize(item, n_features) for item in fields["learners"]]
        return checkpoint
