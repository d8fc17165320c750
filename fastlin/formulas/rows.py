"""`FittedRows`: the rows of a formula's fit, and the results that read them again."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from fastlin.fixed_effects.batches import PanelBatch
from fastlin.fixed_effects.leverage import EffectsLeverage
from fastlin.formulas.sample import Sample
from fastlin.inference.classical import Estimates
from fastlin.inference.influence import Influence, compute_influence
from fastlin.inference.scores import Checksum, RowScores
from fastlin.inputs import Table
from fastlin.inputs.labels import Labels
from fastlin.inputs.table import Index
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.parallel import threads

_BlockFunction = Callable[[slice, Floats, Floats, Floats], Iterable[Floats]]
"""Takes a block of rows, their `√weight · residual` in scaled units, weights and leverages."""


class DataChangedError(ValueError):
    """The columns that a fit refers to were overwritten."""

    def __str__(self) -> str:
        return (
            "data has changed since the fit. Read residuals and other results for its rows before "
            "changing it, or fit again. A copy of a fit that read data in batches has none either."
        )


class StreamedRowsError(DataChangedError):
    """The fit read its rows in batches, and did not store them."""

    def __str__(self) -> str:
        return (
            "Results for each row are unavailable, because data was read in batches. For a table "
            "of its rows, use predict(table), and evaluate_outcome(table) minus that for residuals."
        )


@dataclass
class FittedRows:
    """One outcome of a sample. It refers to the user's columns, and is not pickled."""

    estimates: Estimates
    sample: Sample
    target: int
    n_jobs: int | None

    def read_weights(self) -> Floats:
        """Return a copy of the weights, which are zero for rows that were dropped."""
        return self._batch.data.read_weights().copy()

    def compute_residuals(self) -> Floats:
        """Return the unweighted residuals, or NaN for rows that were dropped."""
        unit = self.estimates.sums.units.target_norms[self.target]
        return self._map_rows(lambda _, e, w, __: [unit.to_user(e) / np.sqrt(w)], 1)[0]

    def compute_pearson_residuals(self) -> Floats:
        """Return `√weight · residual` over the residual standard deviation."""
        std = self._residual_std
        return self._map_rows(lambda _, residuals, *__: [residuals / std], 1)[0]

    def compute_fitted_values(self) -> Floats:
        """Return the outcome minus the residuals."""
        outcome = self._batch.original.y.read(columns=np.array([self.target]))[:, 0]
        residuals = self.compute_residuals()
        if within := self.sample.within:  # The residuals may have come from a demeaned copy.
            weights = self._batch.data.read_weights()
            values, weights = outcome[weights > 0], weights[weights > 0]
            values -= values[0]
            squares = weights @ (values - np.average(values, weights=weights)) ** 2
            expected = within.total_squares[self.sample.sums.n_features + self.target]
            if not np.isclose(squares, expected, 1e-6, 0):
                raise DataChangedError
        return outcome - residuals

    def compute_influence(self) -> Influence:
        """Implement `FormulaSummary.get_influence`."""
        df_resid, std = self.estimates.df_resid, self._residual_std
        n_parameters = self.estimates.n_samples - df_resid
        absorbed = np.zeros(self._batch.data.y.n_rows)
        if panel := self.sample.panel:
            effects = self._effects_leverage
            absorbed[panel.codes[0] >= 0] = effects(effects.fitted_levels)

        def compute(rows: slice, residuals: Floats, weights: Floats, leverage: Floats) -> Influence:
            leverage = leverage + weights * absorbed[rows] if panel else leverage
            return compute_influence(residuals / std, leverage, n_parameters, df_resid)

        return Influence(*self._map_rows(compute, len(Influence._fields), with_leverage=True))

    def compute_variance_ratios(self, X: Table, levels: Ints) -> Floats:
        """Return the classical variance of predictions, over that of an error of weight one.

        `levels` has the rows' indices in each absorbed factor's effects.
        """
        within, panel = self.sample.within, self.sample.panel
        if panel:  # A stream numbers its levels in another order than that of the effects.
            present = map(np.flatnonzero, panel.counts)
            orders = map(Labels.argsort_codes, self.sample.factors, present)
            levels = np.array([*map(np.take, orders, levels)])
        if not X.n_columns:
            intercept_ratio = self.estimates.fit_intercept / self.estimates.sums.total_weight
            return self._effects_leverage(levels) if panel else np.full(X.n_rows, intercept_ratio)
        if not (within and panel):
            return self.estimates.compute_leverages(X, self.n_jobs)
        ratios = self._effects_leverage(levels)
        unit_vectors = np.eye(X.n_columns, X.n_columns + self.sample.sums.n_targets)
        by_factor = zip(*map(within.combine_effects, unit_vectors), strict=True)
        effects = [np.column_stack(e)[n > 0] for e, n in zip(by_factor, panel.counts, strict=True)]

        def demean(rows: Index) -> Floats:
            return X.read(rows) - sum(e[k] for e, k in zip(effects, levels[:, rows], strict=True))

        demeaned = Table.from_function("data", (X.n_rows, X.n_columns), demean)
        return ratios + self.estimates.compute_leverages(demeaned, self.n_jobs)

    @property
    def _batch(self) -> PanelBatch:
        if not isinstance(self.sample.batches, list):
            raise StreamedRowsError
        return self.sample.batches[0]

    @functools.cached_property
    def _effects_leverage(self) -> EffectsLeverage:
        assert self.sample.panel
        return EffectsLeverage(self.sample.panel)

    @property
    def _residual_std(self) -> float:
        """In scaled units. It is NaN in a perfect fit, whose residuals are only rounding."""
        return float(np.sqrt(self.estimates.variances[self.target])) or np.nan

    def _map_rows(
        self, compute: _BlockFunction, n_outputs: int, with_leverage: bool = False
    ) -> Floats:
        """Return the results of `compute`, indexed [output, row], or NaN for dropped rows."""
        data, row_scores = self._batch.data, RowScores(self.estimates, with_leverage)
        out = np.empty((n_outputs, data.y.n_rows))

        def fill_block(block: slice) -> Checksum:
            rows = range(block.start, block.stop)
            residuals, weights, leverages, checksum = row_scores.compute_residuals(data, rows)
            with np.errstate(all="ignore"):
                if row_scores.is_frequency:  # The results are those of one of a row's copies.
                    residuals, weights = residuals / np.sqrt(weights), np.sign(weights)
                results = compute(block, residuals[self.target], weights, leverages)
                for k, values in enumerate(results):
                    out[k, block] = values
            if data.weights:
                out[:, block][:, weights == 0] = np.nan
            return checksum

        blocks = [*data.X.concatenate_columns(data.y).iter_blocks()]
        checksum = Checksum.sum(threads.run_tasks(fill_block, blocks, self.n_jobs))
        try:
            checksum.require_match(self.estimates)
        except ValueError:
            raise DataChangedError from None
        return out
