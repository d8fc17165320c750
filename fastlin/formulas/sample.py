"""From a formula's variables to the moments of its estimation samples.

`build_samples` drops rows, builds X and y, subtracts any absorbed effects, and sums the moments. A
table in memory is a list of one batch, and each step's result is stored. For a stream, each pass
repeats the steps.
"""

import collections
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fastlin.fixed_effects.batches import FactorRows, PanelBatch, build_panel
from fastlin.fixed_effects.panel import Panel
from fastlin.fixed_effects.within import FittedEffects, absorb_effects, sum_batches
from fastlin.formulas.design import FormulaDesign, WeightedValues
from fastlin.formulas.evaluation import EvaluatedVariables
from fastlin.formulas.syntax import Formula, Term, format_term
from fastlin.formulas.variables import EvaluatedNumeric
from fastlin.inputs import Dataset, Table, as_table, validation
from fastlin.inputs.factor import Factor
from fastlin.inputs.labels import Labels
from fastlin.inputs.table import Blockwise, Index
from fastlin.kernels.fixed_effects.effects import Codes
from fastlin.kernels.inputs.missing import FINITE, MISSING
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.moments import CentredSums
from fastlin.solvers.unpenalised import NormalEquations
from fastlin.streaming.source import transform_batches

_PROBE_ROWS = 256  # The size of a subsample that detects missing values if they are common.


class Sample(NamedTuple):
    """The least-squares problem of outcomes that use the same rows, less any absorbed effects."""

    formula: Formula
    outcomes: list[int]
    """The indices among the call's outcomes."""
    target_names: list[str]
    batches: Iterable[PanelBatch]
    """Their groups are the cluster dimensions, and then any times."""
    sums: CentredSums
    design: FormulaDesign
    names_by_term: dict[str, list[str]]
    """The names of each term's features, including those that the design drops."""
    n_dropped: dict[str, int]
    n_missing: dict[str, int]
    panel: Panel | None
    within: FittedEffects | None
    factors: list[Labels]
    """Each absorbed factor's keys."""

    @property
    def feature_names(self) -> list[str]:
        """The names of X's columns."""
        names, dropped = itertools.chain(*self.names_by_term.values()), {*self.design.dropped}
        return [name for name in names if name not in dropped]

    def list_names(self, terms: list[Term]) -> list[str]:
        """Return the names of some terms' columns in X, in the order of `terms`."""
        names = itertools.chain(*(self.names_by_term[format_term(term)] for term in terms))
        dropped = {*self.design.dropped}
        return [name for name in names if name not in dropped]

    def find_columns(self, terms: list[Term]) -> Ints:
        """Return the indices of the same columns."""
        indices = {name: j for j, name in enumerate(self.feature_names)}
        return np.array([indices[name] for name in self.list_names(terms)], np.int64)

    def find_redundant_features(self, terms: list[Term]) -> set[str]:
        """Name the features of `terms` that earlier ones, with any effects, determine."""
        names, sums = self.list_names(terms), self.sums.select(self.find_columns(terms))
        equations = NormalEquations(sums, self.formula.has_intercept)
        return {names[j] for j in equations.find_redundant_features()}

    def drop_features(self, names: set[str]) -> "Sample":
        """Return the sample without some columns of X."""
        return self.select(self.formula, dropped=names) if names else self

    def select(
        self, formula: Formula, targets: list[Term] | None = None, dropped: Collection[str] = ()
    ) -> "Sample":
        """Return the sample of a formula with some of these terms. Others may be its `targets`."""
        terms, p = formula.instruments + formula.regressors, self.sums.n_features
        term_names = {*map(format_term, terms)}
        names_by_term = {k: v for k, v in self.names_by_term.items() if k in term_names}
        all_dropped = {*self.design.dropped, *dropped}
        omitted = filter(all_dropped.__contains__, itertools.chain(*names_by_term.values()))
        design = self.design.select_terms(terms, (*omitted,))
        sample = self._replace(formula=formula, design=design, names_by_term=names_by_term)
        features = np.flatnonzero(np.isin(self.feature_names, sample.feature_names))
        columns = self.find_columns(targets) if targets else p + np.arange(self.sums.n_targets)
        batches = transform_batches(
            lambda batch: batch.transform(lambda data: data.select(features, columns)), self.batches
        )
        return sample._replace(
            target_names=self.list_names(targets) if targets else self.target_names,
            batches=batches,
            sums=self.sums.select(features, columns - p),
            within=self.within and self.within.select(np.append(features, columns)),
        )


def build_samples(
    variables: EvaluatedVariables,
    batches: Iterable[EvaluatedVariables],
    n_jobs: int | None,
    advance: Callable[[int], None],
) -> list[Sample]:
    """Return a sample for each set of outcomes that are missing in the same rows.

    `variables` is any one of the batches.
    """

    def build_sample(outcomes: list[int], scan: bool) -> Sample:
        rows = _CompleteRows(batches, outcomes, scan, n_jobs)
        return _build_sample(variables, rows, n_jobs, advance)

    all_outcomes = [*range(len(variables.outcomes))]
    if isinstance(batches, list) and _should_skip_scan(variables, all_outcomes):
        try:
            return [build_sample(all_outcomes, scan=False)]
        except validation.NonFiniteError:
            pass  # A NaN propagates into the sums, so only a table that has one is scanned.
    patterns = [hashlib.sha256() for _ in all_outcomes]
    for batch in batches if len(all_outcomes) > 1 else ():
        for pattern, (table, _) in zip(patterns, batch.outcomes, strict=True):
            for block in table.iter_blocks():
                pattern.update(np.packbits(np.isnan(table.read(block))).tobytes())
    by_pattern: dict[bytes, list[int]] = {}
    for t, pattern in enumerate(patterns):
        by_pattern.setdefault(pattern.digest(), []).append(t)
    return [build_sample(outcomes, scan=True) for outcomes in by_pattern.values()]


def _should_skip_scan(variables: EvaluatedVariables, outcomes: list[int]) -> bool:
    """Return whether a subsample has no missing value, and the sums would reveal any other."""
    # `C(x, levels=...)` must not see the labels of rows that will be dropped.
    has_levels = any(getattr(value, "levels", None) for value in variables.regressors.values())
    has_zero_weights = variables.weights and validation.has_nonpositive(variables.weights.table)
    if variables.absorbed or has_levels or has_zero_weights:
        return False
    first, *others = variables.collect_nullable_tables(outcomes).values()
    table = first.concatenate_columns(*others)
    if any(isinstance(part, Factor) for part in table.parts):
        return False
    return bool(np.isfinite(table.read(slice(0, None, first.n_rows // _PROBE_ROWS | 1))).all())


class _MaskedBatch(NamedTuple):
    """A batch in which missing values are read as zero, and dropped rows have zero weight."""

    variables: EvaluatedVariables
    y: Table
    weights: Table | None
    codes: Codes = np.empty((0, 0), np.int32)

    @property
    def factor_rows(self) -> FactorRows:
        """The absorbed factors."""
        return FactorRows([factor.labels for factor in self.variables.absorbed], self.weights)

    @property
    def weighted_values(self) -> WeightedValues:
        """What the design depends on."""
        absorbed = dict(enumerate(self.variables.absorbed))
        return {**self.variables.regressors, **absorbed}, self.weights


@dataclasses.dataclass
class _CompleteRows:
    """Yields the batches that have a complete row of positive weight. Each pass counts the rows."""

    batches: Iterable[EvaluatedVariables]
    outcomes: list[int]
    scan: bool
    n_jobs: int | None

    def __iter__(self) -> Iterator[_MaskedBatch]:
        self.n_rows, self.n_incomplete, self.n_missing = 0, 0, collections.Counter[str]()
        is_empty = True
        for batch in filter(None, map(self._mask_missing, self.batches)):
            is_empty = False
            yield batch
        self.scan = self.n_incomplete > 0  # A stream checks that later passes read the same rows.
        if is_empty and not self.n_incomplete:
            raise ValueError("weights is zero for every row.")
        if is_empty:
            counts = {f"Column {name!r}": count for name, count in self.n_missing.items()}
            details = validation.format_missing_counts(counts)
            raise validation.NoWeightError(f"Every {self._subject} has a missing value. {details}")

    def _mask_missing(self, variables: EvaluatedVariables) -> _MaskedBatch | None:
        tables, values = variables.collect_nullable_tables(self.outcomes), {**variables.regressors}
        weights, n_rows = variables.weights and variables.weights.table, variables.n_rows
        self.n_rows += n_rows
        self._subject = "row with a positive weight" if weights else "row"
        if self.scan or any(isinstance(table.parts[0], Factor) for table in tables.values()):
            try:
                filled, weights = _mask_invalid_rows([*tables.values()], weights, self.n_jobs)
            except validation.NoWeightError:
                columns = Table.empty(n_rows).concatenate_columns(*tables.values(), weights)
                is_complete = validation.classify_rows(columns, range(n_rows)) == FINITE
                self._count_missing(tables, variables.weights, as_table(is_complete, "weights"))
                return None
            if mask := validation.get_row_mask(weights):
                self._count_missing(tables, variables.weights, mask.is_complete)
            tables = dict(zip(tables, filled, strict=True))
            for v, value in values.items():
                if isinstance(value, EvaluatedNumeric):
                    values[v] = value._replace(table=tables[v[0]])
        if weights and not validation.has_nonzero(weights):
            return None
        y_columns = (tables[variables.outcomes[t].names[0]] for t in self.outcomes)
        y = functools.reduce(Table.concatenate_columns, y_columns)
        return _MaskedBatch(variables._replace(regressors=values), y, weights)

    def _count_missing(
        self, tables: dict[str, Table], weights: EvaluatedNumeric | None, is_complete: Table
    ) -> None:
        """Count the rows in which each variable is missing, and in which any is."""
        if weights:
            tables = tables | {weights.names[0]: weights.table}
        for block in is_complete.iter_blocks():
            rows = block.start + np.flatnonzero(is_complete.read(block) == 0)
            self.n_incomplete += len(rows)
            for name, table in tables.items() if len(rows) else ():
                self.n_missing[name] += int(_find_missing_rows(table.take(rows)).sum())


def _build_sample(
    variables: EvaluatedVariables,
    rows: _CompleteRows,
    n_jobs: int | None,
    advance: Callable[[int], None],
) -> Sample:
    # 1. Give zero weight to the rows with a missing value.
    masked: Iterable[_MaskedBatch] = [*rows] if isinstance(rows.batches, list) else rows

    # 2. Give zero weight to the singletons of the absorbed factors.
    panel = None
    if variables.absorbed:
        factor_rows = transform_batches(lambda batch: batch.factor_rows, masked)
        if not (panel := build_panel(factor_rows, variables.is_frequency, n_jobs)).n_samples:
            raise ValueError(
                "No rows are left: each is a singleton, which the absorbed effects fit exactly. "
                "Absorb fewer factors, or coarser ones."
            )
        masked = transform_batches(functools.partial(_mask_singletons, panel), masked)

    # 3. Build X and y, subtract any absorbed effects, and sum the moments.
    values = transform_batches(lambda batch: batch.weighted_values, masked)
    formula, n_absorbed = variables.formula, sum(panel.sizes) if panel else 0
    design = FormulaDesign.from_terms(
        formula, variables.regressors, variables.absorbed_names, values
    )
    names_by_term, factors = dict[str, list[str]](), list[Labels]()

    def build_batch(batch: _MaskedBatch) -> PanelBatch:
        variables, y, weights, codes = batch
        X, names = design.build_features(variables.regressors, y.n_rows, y.n_columns, n_absorbed)
        names_by_term.update(names)
        factors[:] = batch.factor_rows.factors
        groups = [*variables.groups.values(), *([variables.time.labels] if variables.time else [])]
        # Rows with a missing label have zero weight by now, so they may join the first group.
        groups = [Labels(np.maximum(g.codes, 0), g.keys) if g.has_missing else g for g in groups]
        data = Dataset(X, y, weights)
        return PanelBatch(data, data, codes, groups, variables.row_hashes)

    batches, within = transform_batches(build_batch, masked), None
    if panel:
        batches, sums, within = absorb_effects(batches, panel, n_jobs, advance)
    else:
        sums = sum_batches(batches, n_jobs)
    n_singletons = panel.n_singletons if panel else 0
    n_zero_weight = rows.n_rows - rows.n_incomplete - n_singletons - sums.n_samples
    return Sample(
        formula,
        rows.outcomes,
        [variables.outcomes[t].names[0] for t in rows.outcomes],
        batches,
        sums,
        design,
        names_by_term,
        {"missing": rows.n_incomplete, "zero_weight": n_zero_weight, "singleton": n_singletons},
        dict(+rows.n_missing),
        panel,
        within,
        factors.copy(),
    )


def _find_missing_rows(table: Table) -> np.ndarray:
    return validation.classify_rows(table, range(table.n_rows)) == MISSING


def _mask_singletons(panel: Panel, batch: _MaskedBatch) -> _MaskedBatch | None:
    codes, weights = batch.factor_rows.mask_singletons(panel)
    is_empty = weights and not validation.has_nonzero(weights)
    return None if is_empty else batch._replace(weights=weights, codes=codes)


def _mask_invalid_rows(
    tables: list[Table], weights: Table | None, n_jobs: int | None
) -> tuple[list[Table], Table | None]:
    try:
        return validation.mask_invalid_rows(tables, weights, True, n_jobs)
    except validation.NonFiniteError:
        cleared = _clear_dropped_infinities(tables, weights)
        return validation.mask_invalid_rows(cleared, weights, True, n_jobs)


def _clear_dropped_infinities(tables: list[Table], weights: Table | None) -> list[Table]:
    """Replace infinity by zero in the rows in which another variable is missing."""
    masks = map(_find_missing_rows, filter(None, [*tables, weights]))
    is_dropped = functools.reduce(np.logical_or, masks)

    def clear_table(table: Table) -> Table:
        def read(rows: Index, columns: Index) -> Floats:
            block = table.read(rows, columns)
            return np.where(np.isinf(block) & is_dropped[rows, None], 0, block)

        part = Blockwise((table.n_rows, table.n_columns), read, table.parts[0].dtype)
        return dataclasses.replace(table, parts=[part])

    return [table if isinstance(table.parts[0], Factor) else clear_table(table) for table in tables]
