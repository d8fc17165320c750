"""Two-stage least squares as two ordinary regressions, from the moments of `[Z W E y]`.

Z are the instruments, W the exogenous regressors and E the endogenous ones.

    first stage:   E = [Z W] Π + V
    second stage:  y - V β_E = [W  E - V] β + e

V is orthogonal to the second stage's features, so subtracting it from y leaves β unchanged. It
makes e the structural residual `y - [W E] β`, which every covariance and prediction needs.
"""

import contextlib
import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from fastlin.fixed_effects.batches import PanelBatch
from fastlin.formulas.sample import Sample
from fastlin.formulas.summary import Diagnostic, FormulaSummary
from fastlin.formulas.syntax import format_term
from fastlin.inference.classical import Estimates
from fastlin.inputs import Dataset, Table
from fastlin.inputs.demeaned import DemeanedPart
from fastlin.inputs.table import Index, cache_last_block
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg import double_double
from fastlin.moments import CentredSums
from fastlin.moments.residuals import ResidualModel
from fastlin.solvers.unpenalised import NormalEquations
from fastlin.streaming.source import transform_batches


class Projection(NamedTuple):
    """Turns rows of `[Z W E]` and y into those of the second stage, a block at a time."""

    first_stage: ResidualModel
    n_instruments: int
    coef: Floats
    """β_E, with a row for each outcome."""

    def __call__(self, data: Dataset) -> Dataset:
        """Return the second stage's rows."""
        n, edges = data.X.n_rows, [self.n_instruments, -self.coef.shape[1]]
        z, w, e = np.split(np.arange(data.X.n_columns), edges)
        first = Dataset(data.X.select(np.append(z, w)), data.X.select(e))

        @cache_last_block
        def compute_v(rows: Index) -> Floats:
            block = first.load_rows(rows)
            return self.first_stage(block, range(block.X.n_rows))[0].T

        def compute_y(rows: Index) -> Floats:
            return data.y.read(rows) - np.einsum("ij,tj->it", compute_v(rows), self.coef)

        W, shape = data.X.select(w), (n, len(e))
        fitted = Table.from_function("data", shape, lambda i: first.y.read(i) - compute_v(i))
        X = W.concatenate_columns(fitted)
        if part := DemeanedPart.from_table(W):  # Its fast paths need it to be the only part.
            X = dataclasses.replace(X, parts=[part.append_dense(fitted.read())])
        return Dataset(X, Table.from_function("y", (n, data.y.n_columns), compute_y), data.weights)


class TwoStages:
    """The samples of both stages, and the statistics that compare them with other regressions."""

    def __init__(self, sample: Sample) -> None:
        """Solve from the sample's moments. Raise unless the instruments identify the model."""
        formula = sample.formula
        self.fit_intercept = formula.has_intercept
        # A redundant instrument changes no estimate, but the tests must not count it.
        redundant = sample.find_redundant_features(formula.exogenous + formula.instruments)
        sample = sample.drop_features(redundant & {*sample.list_names(formula.instruments)})
        roles = formula.instruments, formula.exogenous, formula.endogenous
        z, w, e = map(sample.find_columns, roles)
        self.instruments = sample.list_names(formula.instruments)
        if not len(e):
            raise ValueError(
                'collinear="drop" dropped every endogenous regressor, as the other regressors and '
                "any effects determine them. Remove one of those from formula."
            )

        # Append the first stage's fitted values to the moments, and regress y on them.
        self.first = sample.select(formula.first_stage, formula.endogenous)
        first = self._solve(self.first.sums)
        sums = _append_fitted_values(sample.sums, np.append(z, w), e, first)
        fitted = sample.sums.n_features + np.arange(len(e))
        self.ordinary = self._solve(sums.select(np.r_[w, e]))
        self.augmented = self._solve(sums.select(np.r_[w, e, fitted]))
        second = self._solve(sums.select(np.r_[w, fitted]))
        if second.rank < self.ordinary.rank:
            raise _make_identification_error(sample, self.ordinary.rank - second.rank)

        # Replace y by e, which Sargan's test regresses, and then by the second stage's target.
        beta = second.basis.coef[0]
        residual_sums = _subtract_from_targets(sums, np.r_[w, e], beta)
        self.residual_fit = self._solve(residual_sums.select(np.r_[z, w]))
        shifted = _subtract_from_targets(residual_sums, np.r_[w, fitted], -beta)
        coef = second.sums.units.coef.to_user(beta)[:, len(w) :]
        project = Projection(first.build_residual_model(with_leverage=False), len(z), coef)

        def project_batch(batch: PanelBatch) -> PanelBatch:
            original = batch.original._replace(X=project(batch.original).X)
            return batch._replace(data=project(batch.data), original=original)

        self.second = sample.select(formula._replace(instruments=[]))._replace(
            batches=transform_batches(project_batch, sample.batches),
            sums=shifted.select(np.r_[w, fitted]),
        )

    def combine_summaries(
        self, first_stage: list[FormulaSummary], second_stage: list[FormulaSummary]
    ) -> list[FormulaSummary]:
        """Add the first stages and the diagnostics to each outcome's summary, and correct R²."""
        by_name = {summary.target: summary for summary in first_stage}
        f_tests = {f"first_stage_f[{k}]": self._test_relevance(v) for k, v in by_name.items()}
        results, residuals = [], self.residual_fit.sums
        for t, summary in enumerate(second_stage):
            # In a perfect fit, the residuals are only rounding.
            rss = residuals.norms[residuals.n_features + t] ** 2 * (summary.residual_std > 0)
            with np.errstate(all="ignore"):
                unexplained = float(rss / self.ordinary.total_squares[t])
                tests = self._test_exogeneity(summary, t, rss or math.nan)
            df_total, df_resid = summary.n_samples - self.ordinary.has_constant, summary.df_resid
            fields: dict[str, Any] = {"first_stage": by_name.copy(), "diagnostics": f_tests | tests}
            fields |= dict.fromkeys(["log_likelihood", "aic", "bic"], math.nan)
            fields["within_r2" if summary.n_levels else "r2"] = 1 - unexplained
            if not summary.n_levels:
                fields["adjusted_r2"] = 1 - unexplained * df_total / (df_resid or math.nan)
            results.append(dataclasses.replace(summary, **fields))
        return results

    def _solve(self, sums: CentredSums) -> Estimates:
        return Estimates(NormalEquations(sums, self.fit_intercept))

    def _test_relevance(self, first_stage: FormulaSummary) -> Diagnostic:
        """Test that the instruments' coefficients are zero, with the first stage's covariance."""
        indices = np.flatnonzero(np.isin(first_stage.terms, self.instruments))
        with contextlib.suppress(ValueError):  # A perfect fit, or too few clusters for the test.
            return Diagnostic(*first_stage.wald_test(np.eye(len(first_stage.terms))[indices]))
        is_perfect = first_stage.residual_std == 0 and first_stage.params[indices].any()
        statistic, p_value = (math.inf, 0.0) if is_perfect else (math.nan, math.nan)
        df_denom = first_stage.n_clusters - 1 if first_stage.n_clusters else first_stage.df_resid
        return Diagnostic(statistic, len(indices), df_denom, p_value)

    def _test_exogeneity(
        self, summary: FormulaSummary, t: int, rss: float
    ) -> dict[str, Diagnostic]:
        """Return Sargan's test of the instruments, and Wu and Hausman's of the regressors."""
        # Demeaning removes degrees of freedom from the residuals, so n must not count the effects.
        n = summary.df_resid + self.ordinary.rank + bool(summary.n_levels)
        df_sargan = self.residual_fit.rank - self.ordinary.rank
        chi2 = n * max(1 - self.residual_fit.rss[t] / rss, 0) if df_sargan else math.nan
        df_num = self.augmented.rank - self.ordinary.rank
        df_denom, full_rss = summary.df_resid - df_num, self.augmented.rss[t]
        f_value = max(self.ordinary.rss[t] / full_rss - 1, 0) * df_denom / (df_num or math.nan)
        p_values = special.chdtrc(df_sargan, chi2), special.fdtrc(df_num, df_denom, f_value)
        return {
            "sargan": Diagnostic(float(chi2), df_sargan, None, float(p_values[0])),
            "wu_hausman": Diagnostic(float(f_value), df_num, df_denom, float(p_values[1])),
        }


def _make_identification_error(sample: Sample, n_missing: int) -> ValueError:
    endogenous = sample.list_names(sample.formula.endogenous)
    return ValueError(
        f"formula has too few instruments for {endogenous}: it needs {n_missing} more than "
        f"{[*map(format_term, sample.formula.instruments)]}. Each endogenous column needs one "
        "that is correlated with it, and that the exogenous regressors, the other instruments and "
        "any absorbed effects do not determine."
    )


def _append_fitted_values(
    sums: CentredSums, features: Ints, targets: Ints, fit: Estimates
) -> CentredSums:
    """Add features: the predictions of `fit`, which regresses `targets` on `features`."""
    p, coef = sums.n_features, fit.basis.coef
    sums, new = sums.select(np.r_[:p, targets]), slice(p, p + len(targets))
    products = double_double.matmul(coef, sums.products[:, features])
    products[:, :, new] = double_double.matmul(products[:, :, features], coef.swapaxes(1, 2))
    sums.products[:, new] = products
    sums.products[:, :, new] = products[:, :, : new.stop].swapaxes(1, 2)
    sums.squares[:, new] = products[:, :, new].diagonal(0, 1, 2)
    if not fit.fit_intercept:
        sums.means[:, new] = double_double.matmul(coef, sums.means[:, features, None])[:, :, 0]
    for errors in sums.rounding, sums.resolution:
        errors[new] += (np.abs(coef[0]) * errors[features]).sum(axis=1)
    return sums


def _subtract_from_targets(sums: CentredSums, features: Ints, coef: Floats) -> CentredSums:
    """Return the sums in which y is replaced by `y - X[:, features] @ coef.T`."""
    p, result = sums.n_features, sums.select(np.arange(sums.n_features))
    result.squares[:, p:] = sums.select(features).compute_rss(coef)
    rows = result.packed[:, :-1, :-1]  # The products and the means.
    negated = double_double.from_floats(-coef.T)
    rows[:, :, p:] = double_double.add_matmul(rows[:, :, p:], rows[:, :, features], negated)
    for errors in result.rounding, result.resolution:
        errors[p:] += (np.abs(coef) * errors[features]).sum(axis=1)
    return result
