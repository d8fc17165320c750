"""The summary of a least-squares fit."""

import collections
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import special

from fastlin.inference.classical import Estimates
from fastlin.inference.contrasts import Contrasts, TermTests, format_combination
from fastlin.inference.covariance import Covariance
from fastlin.inference.etable import ETablePlugin
from fastlin.inference.tables import EstimatesTable, escape_name, format_rows
from fastlin.inference.wald import LinearCombinations, Uncertainty, WaldTest, read_restrictions
from fastlin.inference.whitening import Whitening
from fastlin.inputs import Schema
from fastlin.inputs.names import get_text_names
from fastlin.kernels.runtime.jit import Floats
from fastlin.linalg.scale import UNSCALED, invert_nonzero
from fastlin.serialization.pickling import Versioned, public
from fastlin.serialization.schema import SUMMARY, UNCERTAINTY
from fastlin.solvers.solution import Solution

_INTERCEPT = "intercept"
_WEIGHTS_NOTES = {
    "precision": 'Precision weights. If they count identical rows, pass weights_type="frequency"',
    "frequency": "Frequency weights: each row counts as many times as its weight",
}


@public
@dataclass(frozen=True, repr=False, eq=False)
class Summary(EstimatesTable, ETablePlugin, Versioned):
    """Estimates, their uncertainty and the quality of the fit, for one target.

    Arrays follow `terms`, which has any intercept first; `vif` follows the features. What the
    data cannot determine is NaN. Tests and intervals use Student's t, with `n_clusters - 1`
    degrees of freedom for clustered and Driscoll-Kraay errors, and `df_resid` for all others.
    """

    target: str
    terms: list[str]
    params: Floats
    stderr: Floats
    covariance: Floats
    cov_type: str
    vif: Floats
    dependent_features: list[str]
    zero_variance_terms: list[str]
    n_samples: int
    n_clusters: int | None
    df_model: int
    df_resid: int
    residual_std: float
    r2: float
    adjusted_r2: float
    f_value: float
    f_p_value: float
    log_likelihood: float
    aic: float
    bic: float
    factor_terms: dict[str, list[int]]
    """For each categorical column, the indices of its levels in `terms`."""
    _uncertainty: Uncertainty = field(compare=False)
    # The defaults also serve pickles that lack these fields.
    weights_type: str | None = field(default=None, kw_only=True)
    """Either "precision" or "frequency", or None if there were no weights."""
    _unrepaired_correlations: Floats | None = field(default=None, compare=False, kw_only=True)
    """An indefinite two-way covariance before its repair, in the units of `_uncertainty`."""
    _omitted_directions: Floats | None = field(default=None, compare=False, kw_only=True)
    """Each row is a change to the parameters whose variance the residuals cannot estimate."""

    _record = SUMMARY

    @property
    def is_covariance_repaired(self) -> bool:
        """Whether a two-way covariance had negative eigenvalues, which were set to zero."""
        return self._unrepaired_correlations is not None

    @property
    def short_terms(self) -> list[str]:
        """The names of `terms` in tables and plots. Those that would be ambiguous stay whole."""
        short = self.shorten_names(self.terms)
        counts = collections.Counter([*short, *{*self.terms} - {*short}])
        return [s if counts[s] == 1 else term for s, term in zip(short, self.terms, strict=True)]

    def shorten_names(self, names: list[str]) -> list[str]:
        """Return the names of terms or factors without the code for their contrasts."""
        return names

    def wald_test(self, restrictions: Any, values: Any = None) -> WaldTest:
        """Test linear restrictions jointly, with this summary's covariance.

        `restrictions` is text such as "a = b, 2*c - d = 1", in which a categorical column's name
        stands for all its terms being zero. Or it is a matrix with a column for each term, and
        the test is of `restrictions @ params = values`, which are zeros by default.
        """
        return self._combinations.test_restrictions(self._read_rows(restrictions, values))

    def estimate_contrast(self, contrasts: Any) -> Contrasts:
        """Estimate linear combinations of the parameters, with this summary's covariance.

        `contrasts` is text such as "a - 2*b", a list of texts, or a matrix with a column for each
        term. A dict of texts or rows gives each its name. "a = b" stands for "a - b".
        """
        is_named = isinstance(contrasts, Mapping)
        try:
            rows = self._read_rows([*contrasts.values()] if is_named else contrasts, None)
        except ValueError as error:
            raise ValueError(str(error).replace("restrictions", "contrasts")) from None
        matrix, combinations, short_terms = rows[:, :-1], self._combinations, self.short_terms
        if not (len(rows) and matrix.any(axis=1).all()):
            raise ValueError(f"Each of contrasts must use a term, but they are {contrasts!r}.")
        if is_named and len(rows) != len(contrasts):
            raise ValueError(
                f"contrasts has {len(contrasts)} names for {len(rows)} combinations. Give each "
                "name one combination."
            )
        combinations.require_estimable(matrix, "estimate these contrasts")
        names = contrasts if is_named else (format_combination(row, short_terms) for row in rows)
        params = (matrix * self._solution).sum(axis=1) - rows[:, -1]
        stderr, title = combinations.compute_stderr(matrix), self._format_title("Contrasts")
        return Contrasts([*map(str, names)], params, stderr, self._df, title)

    def test_terms(self) -> TermTests:
        """Return the ANOVA table: a Wald test that each term is zero, given all the others.

        All levels or columns of a term are tested together, as far as they are estimable.
        """
        # The first of a term's names in `factor_terms` is the one in the formula.
        factors = {
            j: name for name, indices in reversed(self.factor_terms.items()) for j in indices
        }
        indices_by_term, combinations = collections.defaultdict(list), self._combinations
        for j in range(self.has_intercept, len(self.terms)):
            indices_by_term[factors.get(j, self.terms[j])].append(j)
        tests = {term: combinations.test_zero(indices) for term, indices in indices_by_term.items()}
        printed_names = [*map(escape_name, self.shorten_names([*tests]))]
        return TermTests(tests, printed_names, self._format_title("Wald tests"))

    def _read_rows(self, restrictions: Any, values: Any) -> Floats:
        names = self.terms, self.short_terms, self.factor_terms
        return read_restrictions(restrictions, values, *names)

    @property
    def _combinations(self) -> LinearCombinations:
        limitations = self._omitted_directions, self._unrepaired_correlations
        return LinearCombinations(
            self._solution, self.terms, self._uncertainty, self._df, *limitations
        )

    def _serialize_state(self, state: dict[str, Any]) -> dict[str, Any]:
        return state | {"_uncertainty": UNCERTAINTY.to_tuple(self._uncertainty)}

    def _deserialize_state(self, state: dict[str, Any]) -> dict[str, Any]:
        fields = UNCERTAINTY.from_tuple(state["_uncertainty"])
        return state | {"_uncertainty": Uncertainty(**fields)}

    @property
    def _solution(self) -> Floats:
        """Parameters without NaN. Where terms are dependent, it is any one solution."""
        return self.params

    @property
    def _df(self) -> int:
        return _get_test_df(self.df_resid, self.n_clusters)

    @property
    def has_intercept(self) -> bool:
        """Whether the first of `terms` is an intercept."""
        return len(self.terms) > len(self.vif)

    @property
    def _error_kind(self) -> str:
        return "classical" if self.cov_type == "nonrobust" else self.cov_type

    def _format_terms(self) -> list[str]:
        """Return the terms as they are shown. A feature called "intercept" is quoted."""
        return [
            repr(term) if term == _INTERCEPT and j >= self.has_intercept else escape_name(term)
            for j, term in enumerate(self.short_terms)
        ]

    def _compute_columns(self, level: float) -> dict[str, Floats]:
        vif = np.append([math.nan] * self.has_intercept, self.vif)
        return super()._compute_columns(level) | {"vif": vif}

    def _format_rows(self) -> list[list[str]]:
        rows = format_rows(self._format_terms(), self._compute_columns(0.95))
        if self.has_intercept:
            rows[1][-1] = ""
        return rows

    def _format_title(self, subject: str) -> str:
        return (
            f"{subject} for {escape_name(self.target)} on {self.n_samples:,} rows, "
            f"with {self._error_kind} errors"
        )

    def _format_notes(self) -> list[str]:
        shown = dict(zip(self.terms, self._format_terms(), strict=True))
        notes = [
            self._format_title("Least squares"),
            f"R2 {self.r2:z.6f}, adjusted {self.adjusted_r2:z.6f}; "
            f"residual std. {self.residual_std:.6g} on {self.df_resid:,} degrees of freedom",
            f"F {self.f_value:.6g} (p {self.f_p_value:.3g})",
        ]
        if not math.isnan(likelihood := self.log_likelihood):
            notes[-1] += (
                f"; log-likelihood {likelihood:.7g}; AIC {self.aic:.7g}; BIC {self.bic:.7g}"
            )
        if self.n_clusters:
            unit = "periods" if self.cov_type == "DK" else "clusters"
            notes.append(f"{self.n_clusters:,} {unit}, so t has {self._df:,} degrees of freedom")
        if self.weights_type:
            notes.append(_WEIGHTS_NOTES[self.weights_type])
        for description, terms in (
            ("Linearly dependent, so not estimable", self.dependent_features),
            ("The residuals cannot estimate their variance, so NaN", self.zero_variance_terms),
        ):
            if terms:
                notes.append(f"{description}: {', '.join(shown[term] for term in terms)}")
        if self.is_covariance_repaired:
            notes.append(
                "The two-way covariance had negative eigenvalues, which were set to zero: a "
                "dimension has too few clusters."
            )
        return notes


def build_summaries(
    estimates: Estimates, schema: Schema, solution: Solution, covariance: Covariance
) -> list[Summary]:
    """Return a summary for each target."""
    sums, p, k = estimates.sums, estimates.sums.n_features, schema.n_targets
    features, coef = schema.coef_names, solution.coef
    if estimates.features is not None:
        features, coef = [features[j] for j in estimates.features], coef[:, estimates.features]
    terms = [_choose_intercept_name(features), *features]
    default_names = ["y"] if k == 1 else [f"y{t}" for t in range(k)]
    targets = get_text_names(schema.target_names) or default_names
    n, df_resid, first = estimates.n_samples, estimates.df_resid, int(not estimates.fit_intercept)
    df_model, n_parameters = estimates.rank - estimates.has_constant, n - df_resid
    df_total = n - estimates.has_constant
    totals, log_weights = estimates.total_squares, 0 if estimates.is_frequency else sums.log_weights
    indices, vif = np.append(0, estimates.independent + 1), estimates.compute_vif()
    df_tests = _get_test_df(df_resid, covariance.n_clusters)
    dependent = [features[j] for j in np.flatnonzero(~estimates.is_estimable[1:])]

    # If columns are dependent only to within rounding, the model's RSS differs from that of the
    # fit on the independent features alone.
    model_rss = estimates.rss
    if dependent:
        model_rss = np.maximum(estimates.equations.fit.compute_rss(), 0) * (model_rss > 0)

    null_units = sums.units.terms[estimates.basis.dependent + 1, None] / sums.units.terms
    null_space = null_units.to_user(estimates.null_space)[:, first:]
    factor_terms, results = _find_factor_terms(estimates, schema), []
    noise_bounds = estimates.compute_noise_bounds()
    size, basis = len(indices), None
    if estimates.is_ill_conditioned:
        basis = np.zeros((p + 1, size))
        basis[indices] = Whitening(estimates).unwhitener.T

    def expand(matrix: Floats) -> Floats:
        """Return the terms' covariance, with zeros for those that depend on others."""
        full, matrix = np.zeros((p + 1, p + 1)), matrix[:size, :size]
        full[np.ix_(indices, indices)] = (matrix + matrix.T) / 2
        return full

    for t, extended in enumerate(covariance.matrices):
        rss, unit = estimates.rss[t], sums.units.target_norms[t]
        matrix, full = extended[:size, :size], expand(extended)
        params, units = np.append(solution.intercept[t], coef[t]), unit / sums.units.terms
        is_zero, has_no_variance, is_noise = np.zeros((3, p + 1), bool)
        is_zero[indices] = covariance.is_zero[t]
        has_no_variance[indices] = covariance.has_no_variance[t]
        magnitudes = np.abs(units.to_scaled(params)[indices]), np.sqrt(np.abs(matrix.diagonal()))
        is_noise[indices] = np.maximum(*magnitudes) < noise_bounds[t]
        is_noise &= params != 0
        unrepaired, correlations = covariance.unrepaired.get(t), None
        V = (full if basis is None else extended[size:, size:])[first:, first:]
        if basis is None:
            uncertainty = Uncertainty.from_covariance(V, units[first:], null_space)
        else:
            uncertainty = Uncertainty.from_covariance(V, UNSCALED, null_space)
            uncertainty = uncertainty._replace(basis=units[:, None].to_user(basis)[first:, first:])
        if unrepaired is not None:
            original = expand(unrepaired) if basis is None else unrepaired[size:, size:]
            scale = invert_nonzero(np.sqrt(np.abs(V.diagonal())))
            correlations = original[first:, first:] * scale * scale[:, None]
        directions = np.zeros((len(covariance.directions), p + 1))
        directions[:, indices] = covariance.directions
        others = np.flatnonzero(is_noise | has_no_variance & ~directions.any(axis=0))
        directions = np.vstack([units.to_user(directions), others[:, None] == np.arange(p + 1)])
        has_no_variance |= is_noise
        is_nan = is_zero | is_noise | ~estimates.is_estimable
        full[is_nan] = full[:, is_nan] = np.nan
        variances = np.where(has_no_variance, np.nan, full.diagonal())
        nan_terms = [terms[j] for j in np.flatnonzero(has_no_variance & estimates.is_estimable)]
        with np.errstate(all="ignore"):
            unexplained, variance = model_rss[t] / totals[t], estimates.variances[t]
            f_value = (totals[t] - rss) / df_model / variance if df_model else math.nan
            if covariance.cov_type != "nonrobust" and rss > 0:
                f_value = _compute_f(estimates, t, matrix, df_model)
            if unrepaired is not None and math.isnan(
                _compute_f(estimates, t, unrepaired, df_model)
            ):
                f_value = math.nan
            if covariance.has_no_variance[t].any() or is_noise[indices[1:]].all():
                f_value = math.nan
            log_variance = np.log(rss / n) + 2 * unit.log()
            unweighted_deviance = n * (log_variance + math.log(2 * math.pi) + 1)
            log_likelihood = float(log_weights - unweighted_deviance) / 2
            summary = Summary(
                target=targets[t],
                terms=terms[first:],
                params=params[first:],
                stderr=units.to_user(np.sqrt(variances))[first:],
                covariance=(units[:, None] * units).to_user(full)[first:, first:],
                cov_type=covariance.cov_type,
                vif=vif,
                dependent_features=dependent,
                zero_variance_terms=nan_terms,
                n_samples=n,
                n_clusters=covariance.n_clusters,
                df_model=df_model,
                df_resid=df_resid,
                residual_std=float(unit.to_user(np.sqrt(variance))),
                r2=float(np.maximum(1 - unexplained, 0)),
                adjusted_r2=float(1 - unexplained * df_total / (df_resid or np.nan)),
                f_value=float(f_value),
                f_p_value=float(special.fdtrc(df_model, df_tests, f_value)),
                log_likelihood=log_likelihood,
                aic=2 * n_parameters - 2 * log_likelihood,
                bic=math.log(n) * n_parameters - 2 * log_likelihood,
                factor_terms=factor_terms,
                weights_type=estimates.weights_type,
                _uncertainty=uncertainty,
                _unrepaired_correlations=correlations,
                _omitted_directions=directions[:, first:] if len(directions) else None,
            )
        results.append(summary)
    return results


def _find_factor_terms(estimates: Estimates, schema: Schema) -> dict[str, list[int]]:
    if not (encoding := schema.encoding):
        return {}
    inputs, names = encoding.inputs, schema.input_names
    if estimates.features is not None:
        inputs = inputs[estimates.features]
    return {
        names[j]: (np.flatnonzero(inputs == j) + estimates.fit_intercept).tolist()
        for j in encoding.levels
    }


def _get_test_df(df_resid: int, n_clusters: int | None) -> int:
    return df_resid if n_clusters is None else n_clusters - 1


def _choose_intercept_name(features: list[str]) -> str:
    """Return "intercept", in as many brackets as make it differ from every feature."""
    name = _INTERCEPT
    while name in features:
        name = f"({name})"
    return name


def _compute_f(estimates: Estimates, target: int, matrix: Floats, df_model: int) -> float:
    """Return Wald's F for all slopes being zero, or NaN if the covariance's rank is too low."""
    centred, independent = estimates.equations.centred, estimates.independent
    slopes = np.flatnonzero((centred.norms > estimates.sums.rounding)[independent])
    if not df_model or len(slopes) != df_model:
        return math.nan
    slope_covariance = matrix[np.ix_(slopes + 1, slopes + 1)]
    uncertainty = Uncertainty.from_covariance(slope_covariance, UNSCALED, np.empty(0))
    coef = estimates.basis.coef[0, target, independent[slopes]]
    return uncertainty.compute_f_value(np.eye(df_model), coef)
