"""`ols`: builds the estimation samples (see `sample.py`), then solves and summarises each."""

import contextlib
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Never

import numpy as np

from fastlin.fixed_effects.batches import PanelBatch, find_nestings
from fastlin.fixed_effects.panel import Panel
from fastlin.fixed_effects.within import build_effects_probe
from fastlin.formulas import times
from fastlin.formulas.columns import open_data
from fastlin.formulas.evaluation import EvaluatedVariables, VariableNames
from fastlin.formulas.instruments import TwoStages
from fastlin.formulas.model import AbsorbedEffects, FormulaModel
from fastlin.formulas.rows import FittedRows
from fastlin.formulas.sample import Sample, build_samples
from fastlin.formulas.stream import VariableStream
from fastlin.formulas.summary import Deferred, FormulaSummary
from fastlin.formulas.syntax import Formula, format_term
from fastlin.formulas.variables import Evaluator
from fastlin.inference.classical import Estimates
from fastlin.inference.covariance import CLUSTER_TYPES, check_cov_arguments, compute_covariance
from fastlin.inference.heteroskedastic import LEVERAGE_POWERS
from fastlin.inference.summary import Summary, build_summaries
from fastlin.inference.unit_leverage import AbsorbedSample
from fastlin.inputs.frequency import is_frequency_type
from fastlin.inputs.labels import Labels
from fastlin.inputs.parameters import require_choice
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.parallel import threads
from fastlin.parallel.progress import progress_bar
from fastlin.serialization.pickling import public
from fastlin.solvers.unpenalised import NormalEquations
from fastlin.streaming.files import find_stored_indexes
from fastlin.streaming.source import (
    Batch,
    BatchSource,
    IterableSource,
    MemorySource,
    transform_batches,
)
from fastlin.streaming.tables import read_empty_frame

_ARGUMENT_HINTS = {
    "family": " fastlin has no generalised linear models. For a linear probability model, omit it "
    'and pass cov_type="HC1". Otherwise use glum, statsmodels or, with absorbed effects, pyfixest.',
    **dict.fromkeys(["vcov", "cluster"], ' Use cov_type, as in cov_type="cluster", groups="firm".'),
}


class _Errors(NamedTuple):
    """The choice of standard errors, with the labels that it needs for one sample's rows."""

    cov_type: str
    maxlags: int | None
    nestings: np.ndarray
    """For each cluster dimension and absorbed factor, whether each level lies in one cluster."""
    cleared: set[int]
    """The cluster dimensions that a `LeaveOutSearch` found to have no direction. Two stages share
    it, since the first's features span the second's."""
    periods: Ints | None = None
    """For "HAC" in a panel, those of the rows in `order`."""
    order: Ints | None = None
    """The rows to read, if they are not all rows in their stored order."""


@public
def ols(
    formula: str,
    data: Any,
    *,
    weights: str | None = None,
    weights_type: str = "precision",
    collinear: str = "nan",
    cov_type: str = "nonrobust",
    groups: str | Sequence[str] | None = None,
    maxlags: int | None = None,
    time: str | None = None,
    n_jobs: int | None = None,
    progress: bool = False,
    **kwargs: Never,
) -> Any:
    """Fit least squares. Return a `FormulaSummary`, or a list of them for several outcomes.

    Parameters
    ----------
    formula : str
        Such as `"y ~ log(x) + C(arm) | firm + year"`. The factors after `|` are absorbed. A
        last part such as `| price ~ cost + tax` instruments a regressor, by two-stage least
        squares. A formula is Python code, so never take one from someone you do not trust.
    data : pandas, Polars or Arrow table, dict of arrays, or a source of batches
        Rows with a missing value are dropped, separately for each outcome. A pyarrow dataset, a
        Polars LazyFrame, a DuckDB relation or a Dask frame is read in batches, a few times.
    weights : str, default=None
        The name of a column.
    weights_type : {"precision", "frequency"}, default="precision"
        Whether a weight is the reciprocal of a row's error variance, or counts identical rows.
    collinear : {"nan", "drop"}, default="nan"
        Whether linearly dependent regressors all get NaN, or the later ones are dropped.
    cov_type : {"nonrobust", "HC0", "HC1", "HC2", "HC3", "cluster", "CR3", "HAC", "DK"}
        As for `LinearRegression.summary`, and "DK" is Driscoll and Kraay's. HC2 and HC3 take no
        absorbed effects, and CR3 only those that are nested in the clusters. None of those three
        takes instruments.
    groups : str or list of two, default=None
        The columns to cluster by, or combinations such as "industry:year". For "HAC", the unit of
        a panel.
    maxlags : int, default=None
        For "HAC" and "DK", the longest lag at which errors may be correlated.
    time : str, default=None
        For "HAC" and "DK", the column that orders the rows. Without it, "HAC" takes the rows as
        one series in their order, and takes no absorbed effects.
    n_jobs : int, default=None
        The number of threads; None is all that the process may use. Results do not depend on it.
    progress : bool, default=False
        Whether to show a progress bar, which counts the steps of the solver for absorbed effects.
    """
    for name in kwargs:
        raise TypeError(f"ols has no argument {name!r}.{_ARGUMENT_HINTS.get(name, '')}")
    threads.check_n_jobs(n_jobs)
    require_choice("collinear", collinear, ["nan", "drop"])
    if (is_frequency := is_frequency_type(weights_type)) and weights is None:
        raise ValueError('weights_type="frequency" needs weights, the name of a column of counts.')
    check_cov_arguments(cov_type, maxlags, groups is not None, time is not None)
    empty = read_empty_frame(data)
    frame, index_columns = (empty, find_stored_indexes(data)) if empty else (open_data(data), [])
    arguments = weights, is_frequency, groups, time
    names = VariableNames.from_arguments(formula, frame, index_columns, *arguments)
    _require_supported_errors(names, cov_type, is_stream=bool(empty))
    stream = empty and VariableStream(data, names, names.list_columns(frame), n_jobs)
    evaluator = Evaluator(frame, {})
    variables = stream.latest if stream else EvaluatedVariables.evaluate(names, evaluator, n_jobs)

    # The first passes over the rows give the sums by level and the moments.
    with (
        progress_bar(progress and bool(variables.absorbed), unit=" steps") as advance,
        stream.locate_errors() if stream else contextlib.nullcontext(),
    ):
        samples = build_samples(variables, stream or [variables], n_jobs, advance)
    variables = stream.latest if stream else variables

    # Everything else follows from the moments, except for the scores of robust errors.
    results: dict[int, FormulaSummary] = {}
    for sample in samples:
        if collinear == "drop":
            sample = sample.drop_features(sample.find_redundant_features(sample.formula.regressors))
        sample, errors = _label_rows(names, variables, sample, cov_type, maxlags)
        fit = functools.partial(_fit_sample, formula, variables, errors, n_jobs)
        if sample.formula.instruments:
            stages = TwoStages(sample)
            summaries = stages.combine_summaries(fit(stages.first), fit(stages.second))
        else:
            summaries = fit(sample)
        results.update(zip(sample.outcomes, summaries, strict=True))
    return results[0] if len(results) == 1 else [results[t] for t in range(len(results))]


def _require_supported_errors(names: VariableNames, cov_type: str, is_stream: bool) -> None:
    """Raise unless `cov_type` suits the formula, and has the labels that it needs."""
    if is_stream and cov_type == "HAC":
        raise ValueError(
            'cov_type="HAC" needs the rows in time order, but data is read in batches. Collect it '
            'in memory, or use cov_type="cluster" or "DK".'
        )
    if names.formula.absorbed and cov_type == "HAC" and not names.time:
        raise ValueError(
            'cov_type="HAC" with absorbed effects needs time, the name of the column that orders '
            f"the rows. {times.PANEL_HINT}"
        )
    if cov_type == "HAC" and len(names.groups) > 1:
        raise ValueError('cov_type="HAC" takes one unit as groups. To combine two, write "a:b".')
    if cov_type in CLUSTER_TYPES and not names.groups:
        raise ValueError(f"cov_type={cov_type!r} needs groups, the name of a column.")
    if names.formula.instruments and (LEVERAGE_POWERS.get(cov_type) or cov_type == "CR3"):
        raise ValueError(
            f"cov_type={cov_type!r} needs leverages, which are undefined with instruments. Use "
            f"{'cluster' if cov_type == 'CR3' else 'HC1'!r}."
        )
    if names.formula.absorbed and LEVERAGE_POWERS.get(cov_type):
        raise ValueError(
            f"cov_type={cov_type!r} needs leverages, which are unavailable with absorbed effects. "
            "Use HC1, or move the factors before the | as C(name)."
        )


def _label_rows(
    names: VariableNames, variables: EvaluatedVariables, sample: Sample, cov_type: str, maxlags: Any
) -> tuple[Sample, _Errors]:
    """Give the batches the groups that `cov_type` sums scores by, or find the rows' order."""
    dimensions, periods, order = [*names.groups.values()], None, None
    if variables.time and cov_type == "DK":
        dimensions, keys = [names.time], times.encode_periods(variables.time, maxlags).keys
        batches = transform_batches(
            lambda batch: batch._replace(groups=[Labels(batch.groups[-1].codes, keys)]),
            sample.batches,
        )
        sample = sample._replace(batches=batches)
    elif variables.time:
        (batch,), dimensions = sample.batches, []
        weights, units = batch.data.read_weights(), batch.groups[0] if names.groups else None
        counts = weights if variables.is_frequency else weights > 0
        order, periods = times.sort_by_time(variables.time, units, counts, maxlags)
        order = None if np.array_equal(order, np.arange(len(weights))) else order
    absorbed = variables.absorbed_names
    is_subset = [{*columns} <= {*factor} for columns in dimensions for factor in absorbed]
    nestings = np.array(is_subset, bool).reshape(len(dimensions), len(absorbed))
    if sample.panel:
        nestings = find_nestings(sample.batches, sample.panel, nestings)
    return sample, _Errors(cov_type, maxlags, nestings, set(), periods, order)


def _open_source(batches: Iterable[PanelBatch], errors: _Errors) -> BatchSource:
    """Return the rows as the covariance reads them."""
    if not isinstance(batches, list):
        return IterableSource(transform_batches(lambda b: Batch(b.data, b.groups), batches))
    ((data, _, _, groups, _),) = batches
    data = data if errors.order is None else data.take(errors.order)
    return MemorySource(Batch(data, errors.periods if errors.cov_type == "HAC" else groups))


def _fit_sample(
    text: str, variables: EvaluatedVariables, errors: _Errors, n_jobs: int | None, sample: Sample
) -> list[FormulaSummary]:
    """Return a summary for each target of the sample."""
    formula, panel, (cov_type, maxlags, nestings, *_) = sample.formula, sample.panel, errors
    n_absorbed, n_nested, is_df_exact = _count_absorbed(panel, formula, nestings, cov_type)

    # 1. Solve the normal equations.
    equations = NormalEquations(sample.sums, formula.has_intercept)
    solution = equations.solve()
    estimates = Estimates(equations, n_absorbed, n_nested, variables.is_frequency)

    # 2. Compute the covariance. Robust types read the rows again.
    names = (*sample.feature_names,), (*sample.target_names,)
    schema = sample.sums.build_schema(*names, y_is_vector=False)
    batches, absorbed = sample.batches, None
    if panel:
        absorbed = AbsorbedSample(batches, panel, nestings, sample.sums, errors.cleared)
        batches = transform_batches(absorbed.observe_batch, batches)
    source = None if cov_type == "nonrobust" else _open_source(batches, errors)
    covariance = compute_covariance(estimates, schema, source, cov_type, maxlags, n_jobs, absorbed)

    # 3. Extend each `Summary` with a model for predictions, the effects and the residuals.
    probes = [estimates.build_dependence_probe()] if len(estimates.null_space) else []
    effects_probe = None
    if panel and not panel.count_parameters(panel.factors).is_determined_by_links:
        effects_probe = Deferred(functools.partial(build_effects_probe, panel, n_jobs))
        probes.append(np.zeros(sample.sums.n_features))
    means = sample.sums.user_means[: sample.sums.n_features] * formula.has_intercept
    probe_intercepts = [-(probe * means).sum() for probe in probes]
    results = []
    for t, summary in enumerate(build_summaries(estimates, schema, solution, covariance)):
        coef = np.vstack([solution.coef[t], *probes])
        intercept = np.append(solution.intercept[t], probe_intercepts)
        model = FormulaModel(formula, sample.design, variables.states, coef, intercept, n_jobs)
        rows = FittedRows(estimates, sample, t, n_jobs)
        fields = vars(summary) | _compute_absorbed_fields(formula, sample, estimates, summary, t)
        fields["params"][~estimates.is_estimable[not formula.has_intercept :]] = np.nan
        fields["factor_terms"] = _find_factor_terms(variables, sample)
        result = FormulaSummary(
            **fields,
            formula=text,
            n_dropped=sample.n_dropped.copy(),
            n_missing=sample.n_missing.copy(),
            is_df_exact=is_df_exact,
            _model=model,
            _effects=_defer_effects(sample, coef, t, effects_probe),
            _residuals=Deferred(rows.compute_residuals),
            _rows=rows,
            _is_weighted=estimates.weights_type == "precision",
        )
        results.append(result)
    return results


def _count_absorbed(
    panel: Panel | None, formula: Formula, nestings: np.ndarray, cov_type: str
) -> tuple[int, int, bool]:
    """Return the counts of all and of nested absorbed parameters, and whether both are exact."""
    if not panel:
        return 0, 0, True
    not_nested = np.flatnonzero(~nestings.any(axis=0) | (cov_type not in CLUSTER_TYPES)).tolist()
    if cov_type == "CR3" and not_nested:
        raise ValueError(
            'cov_type="CR3" needs each absorbed level to lie in one cluster, but those of '
            f"{format_term(formula.absorbed[not_nested[0]])!r} do not. Move that factor "
            "before the | as C(name)."
        )
    total, counted = map(panel.count_parameters, (panel.factors, not_nested))
    return total.value, total.value - counted.value, total.is_exact and counted.is_exact


def _compute_absorbed_fields(
    formula: Formula, sample: Sample, estimates: Estimates, summary: Summary, target: int
) -> dict[str, Any]:
    """Return the fields that depend on absorbed effects. With those, `summary.r2` is within R²."""
    if not (sample.within and sample.panel):
        return {"within_r2": math.nan, "n_levels": {}}
    norm = estimates.sums.units.target_norms[target].to_user(np.sqrt(estimates.rss[target]))
    with np.errstate(all="ignore"):
        unexplained = float(norm**2 / sample.within.total_squares[sample.sums.n_features + target])
    factor_names = map(format_term, formula.absorbed)
    return {
        "within_r2": summary.r2,
        "r2": 1 - unexplained,
        "adjusted_r2": 1 - unexplained * (summary.n_samples - 1) / (summary.df_resid or math.nan),
        "n_levels": dict(zip(factor_names, sample.panel.n_levels, strict=True)),
    }


def _find_factor_terms(variables: EvaluatedVariables, sample: Sample) -> dict[str, list[int]]:
    """Map each categorical or multi-column term to its parameter indices. `a` also names `C(a)`."""
    indices, first, dropped = {}, int(sample.formula.has_intercept), {*sample.design.dropped}
    for term, all_names in sample.names_by_term.items():
        names = [name for name in all_names if name not in dropped]
        if names and names != [term]:
            indices[term] = [*range(first, first + len(names))]
        first += len(names)
    for (text, _), value in variables.regressors.items():
        source = getattr(value, "source", text)
        if text in indices and source not in sample.names_by_term:
            indices.setdefault(source, indices[text])
    return indices


def _defer_effects(
    sample: Sample, coef: Floats, target: int, probe: Deferred[list[Floats]] | None
) -> Deferred[AbsorbedEffects | None]:
    """Return the effects of `y - X @ coef.T` lazily, without a reference to the sample.

    A `probe` gives the effects for the last row of `coef`, which is then zero.
    """
    if not (sample.within and sample.panel):
        return Deferred(lambda: None)
    combine_effects, counts = sample.within.combine_effects, sample.panel.counts
    links = sample.panel.find_links(sample.panel.factors)
    factors = sample.factors
    outcome_coef = np.zeros((len(coef), sample.sums.n_targets))
    outcome_coef[0, target] = 1

    def compute_effects() -> AbsorbedEffects:
        by_coef_row = [*map(combine_effects, np.hstack([-coef, outcome_coef]))]
        if probe:
            by_coef_row[-1] = probe()
        effects = [*map(np.column_stack, zip(*by_coef_row, strict=True))]
        present = zip(factors, map(np.flatnonzero, counts), strict=True)
        codes = [codes[labels.argsort_codes(codes)] for labels, codes in present]
        return AbsorbedEffects.from_codes(effects, factors, codes, links)

    return Deferred(compute_effects)
