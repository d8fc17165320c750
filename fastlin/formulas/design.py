"""Expands terms into features. Dummies stay as codes, or are computed one block at a time."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from formulaic.transforms.contrasts import CustomContrasts, TreatmentContrasts
from scipy.sparse import csr_array

from fastlin.fixed_effects.sparse_columns import MIN_SPARSE_COLUMNS
from fastlin.formulas.syntax import Formula, Term, Variable, format_term, list_variables
from fastlin.formulas.variables import (
    Evaluated,
    EvaluatedCategorical,
    EvaluatedNumeric,
    InterceptBasis,
)
from fastlin.inputs import Table, as_table
from fastlin.inputs.factor import NO_COLUMN, Factor, find_present_codes
from fastlin.inputs.levels import Levels, format_label, to_python_label
from fastlin.inputs.names import warn_caller
from fastlin.inputs.table import Blockwise, Index, Part, Sparse
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.moments.strategy import get_memory_bytes

MAX_FEATURES = 6_000  # Inference keeps many matrices of all pairs, which then take 8 GB.
_BYTES_PER_PAIR, _BYTES_PER_OUTCOME_AND_PAIR, _BYTES_PER_EFFECT = 190, 30, 16

VariableValues = Mapping[Variable, Evaluated]
Subterm = tuple[tuple[Variable, bool], ...]
"""Variables whose product gives some features, and whether each omits its reference level."""
WeightedValues = tuple[Mapping[Any, Any], Table | None]
"""A batch's regressors by variable and absorbed factors by index, and its weights."""


class FormulaDesign(NamedTuple):
    """How variables become features. It is serializable."""

    subterms: list[tuple[str, Subterm]]
    """Each subterm with its term's name. A term that earlier ones span has one empty subterm."""
    levels: dict[Variable, tuple[Any, ...]]
    dropped: tuple[str, ...] = ()
    """The names of features that are omitted, because earlier ones determine them."""

    @classmethod
    def from_terms(
        cls,
        formula: Formula,
        values: VariableValues,
        absorbed: list[list[str]],
        batches: Iterable[WeightedValues],
    ) -> "FormulaDesign":
        """Use the levels of the rows with positive weight. `values` are those of any batch.

        `absorbed` names the columns of each absorbed factor.
        """
        levels = _find_levels(values, batches, has_all_keys=bool(absorbed))
        subterms = [*_iter_subterms(formula, values, absorbed, batches)]
        if formula.instruments:  # They come first, so that each stage has adjacent columns.
            names = {*map(format_term, formula.instruments)}
            first_stage = _iter_subterms(formula.first_stage, values, absorbed, batches)
            subterms[:0] = [(name, subterm) for name, subterm in first_stage if name in names]
        return cls(subterms, levels)

    def select_terms(self, terms: list[Term], dropped: tuple[str, ...]) -> "FormulaDesign":
        """Return the design of some terms, without the features `dropped`."""
        names, variables = {*map(format_term, terms)}, list_variables(terms)
        subterms = [(name, subterm) for name, subterm in self.subterms if name in names]
        levels = {v: labels for v, labels in self.levels.items() if v in variables}
        return FormulaDesign(subterms, levels, dropped)

    def build_features(
        self, values: VariableValues, n_rows: int, n_outcomes: int = 0, n_absorbed: int = 0
    ) -> tuple[Table, dict[str, list[str]]]:
        """Return X, and the names of each term's features, including any that X omits.

        A fit passes its numbers of outcomes and of absorbed levels, and is refused if too large.
        """
        encoded, widths = [], collections.Counter[str]()
        for term, subterm in self.subterms:
            operands = [self._encode(v, values[v], is_reduced) for v, is_reduced in subterm]
            size = math.prod(len(operand.names) for operand in operands) if subterm else 0
            encoded.append((term, operands, size))
            widths[term] += size
        if n_outcomes:
            _require_size(widths, n_outcomes, n_absorbed)
        parts: list[Part] = []
        names_by_term: dict[str, list[str]] = {}
        for term, operands, size in encoded:
            names = names_by_term.setdefault(term, [])
            if not size and [name for name, _ in self.subterms].count(term) == 1:
                names.append(term)  # As a column of zeros, which is reported as dependent.
                parts.append(np.broadcast_to(0.0, (n_rows, 1)))
                continue
            names += map(":".join, itertools.product(*(operand.names for operand in operands)))
            tables = [operand.table for operand in operands]
            parts += _build_interaction(tables, n_absorbed > 0) if size else []
        names = [*itertools.chain(*names_by_term.values())]
        X = Table("data", _join_adjacent_columns(parts), n_rows, len(names), tuple(names))
        if self.dropped:
            X = X.select(np.flatnonzero(np.isin(names, self.dropped, invert=True)))
        return X, names_by_term

    def _encode(self, variable: Variable, value: Evaluated, is_reduced: bool) -> EvaluatedNumeric:
        """Return a variable's columns: its numeric values, indicators or contrasts."""
        if isinstance(value, EvaluatedNumeric):
            if not (is_reduced and isinstance(value, InterceptBasis)):
                return value
            table = value.table.select(np.arange(1, len(value.names)))
            return EvaluatedNumeric(table, value.names[1:])
        text, labels = variable[0], [*self.levels[variable]]
        contrasts = value.contrasts or TreatmentContrasts()
        indicators = Factor.from_labels(value.labels, Levels(self.levels[variable]))
        part: Part = indicators
        if is_reduced and isinstance(contrasts, TreatmentContrasts):
            if value.has_explicit_base:
                bases = _find_bases(text, contrasts.base, labels)
            else:
                bases = [contrasts.get_drop_field(range(len(labels)), reduced_rank=False)]
            retained = np.delete(np.arange(len(labels)), bases)
            part, labels = indicators.select(retained), [labels[k] for k in retained]
        elif is_reduced:
            matrix = np.asarray(contrasts.get_coding_matrix(labels), float)

            def read(rows: Index, columns: Index) -> Floats:
                return matrix[:, columns][indicators.read_column_indices(rows)]

            part = Blockwise((indicators.shape[0], matrix.shape[1]), read)
            labels = [*contrasts.get_coding_column_names(labels)]
        template = contrasts.get_factor_format(labels, is_reduced)
        names = [template.format(name=text, field=label) for label in labels]
        return EvaluatedNumeric(Table(text, [part], *part.shape), names)


def _require_size(widths: collections.Counter[str], n_outcomes: int, n_absorbed: int) -> None:
    """Raise if terms with these numbers of columns are too large to fit. Name the widest."""
    p, pair_bytes = widths.total(), _BYTES_PER_PAIR + _BYTES_PER_OUTCOME_AND_PAIR * n_outcomes
    if p > MAX_FEATURES:
        problem = f"{p:,} features exceed the limit of {MAX_FEATURES:,}"
    elif (n_bytes := p * (p * pair_bytes + _BYTES_PER_EFFECT * n_absorbed)) > get_memory_bytes():
        problem = (
            f"{p:,} features with {n_outcomes:,} outcome(s) and {n_absorbed:,} absorbed levels "
            f"need {n_bytes / 1e9:,.0f} GB, which is more memory than this machine has"
        )
    else:
        return
    ((term, width),) = widths.most_common(1)
    raise ValueError(
        f"formula has {term!r}, with {width:,} columns, and {problem}. Omit that term, as in "
        "`y ~ . - name`. To absorb a factor, put it after a |."
    )


def _find_bases(text: str, base: Any, labels: list[Any]) -> list[int]:
    """Return the index of each base level. A level such as a date may be given as its text."""
    bases = [*map(to_python_label, base if isinstance(base, list) else [base])]
    levels, texts = Levels((*labels,)), Levels((*map(format_label, labels),))
    indices = np.where(
        (matches := levels.find_indices(bases)) < 0, texts.find_indices(bases), matches
    )
    if indices.min(initial=0) < 0:
        raise ValueError(
            f"formula has {text!r}, but no row with positive weight has the level "
            f"{bases[indices.argmin()]!r}. The first levels are {', '.join(texts.labels[:5])}."
        )
    return indices.tolist()


def _find_levels(
    values: VariableValues, batches: Iterable[WeightedValues], has_all_keys: bool
) -> dict[Variable, tuple[Any, ...]]:
    """Return each categorical variable's levels. With `has_all_keys`, the pass may end early."""
    factors = {v: value for v, value in values.items() if isinstance(value, EvaluatedCategorical)}
    present = dict.fromkeys(factors, np.empty(0, np.int64))
    for batch, weights in batches if factors else ():
        for v in factors:
            factors[v] = batch[v]
            present[v] = np.union1d(present[v], *find_present_codes(batch[v].table, weights, 1))
        if has_all_keys and all(len(present[v]) == batch[v].labels.n_codes for v in factors):
            break
    return {v: _order_levels(v[0], value, present[v]) for v, value in factors.items()}


def _order_levels(text: str, value: EvaluatedCategorical, codes: Ints) -> tuple[Any, ...]:
    labels = value.labels.to_levels(codes).labels
    if value.has_explicit_base:  # Validate it even if no term omits it.
        _find_bases(text, value.contrasts.base, [*labels])  # type: ignore[union-attr]
    if value.levels is None:
        return labels
    if (indices := Levels((*value.levels,)).find_indices([*labels])).min() < 0:
        raise ValueError(f"formula has {text!r}, whose levels lack {labels[indices.argmin()]!r}.")
    return tuple(labels[k] for k in np.argsort(indices))


def _iter_subterms(
    formula: Formula,
    values: VariableValues,
    absorbed: list[list[str]],
    batches: Iterable[WeightedValues],
) -> Iterator[tuple[str, Subterm]]:
    """Give each term the fewest features that, with the earlier terms, span it, as in patsy.

    A factor's dummies span a constant and the contrasts with its reference level. So `a:b` spans
    four subspaces, one for each subset of its factors: the constant, the contrasts of a, those of
    b, and their products. A term gets features only for the subspaces that nothing earlier spans.
    """

    def has_custom_contrasts(variable: Variable) -> bool:
        return isinstance(getattr(values[variable], "contrasts", None), CustomContrasts)

    def get_subspace(variables: Term) -> frozenset[Any]:
        """Codings of one column span the same subspace, but custom contrasts may span less."""
        return frozenset(
            v if has_custom_contrasts(v) else getattr(values[v], "source", v) for v in variables
        )

    def can_keep_all_levels(variable: Variable, term: Term) -> bool:
        """Return False if the term must omit an explicit base that `spanned` would let it keep."""
        if isinstance(value := values[variable], EvaluatedNumeric):
            return isinstance(value, InterceptBasis)
        is_parent = any(v == variable and {*nested} <= {*term} for v, nested in formula.nestings)
        if len(term) == 1 or is_parent or not value.has_explicit_base:
            return True
        others = tuple(v for v in term if v != variable)
        if value.is_restricted or any(_is_constant_within(f, others, batches) for f in factors):
            return False
        if get_subspace(others) in spanned or not _are_indicators(others, batches):
            return True
        warn_caller(  # It may be an event study, or a slope for each level.
            f"formula has {format_term(term)!r}, which fixes the effect of {format_term(others)} "
            f"at 0 in the base level. To estimate it, add the term {format_term(others)}."
        )
        return False

    # These span any variable that is constant within their levels, as units span `treated`.
    factors: list[Any] = [*range(len(absorbed))]
    main_effects = {term[0]: values[term[0]] for term in formula.regressors if len(term) == 1}
    factors += [
        variable
        for variable, value in main_effects.items()
        if isinstance(value, EvaluatedCategorical) and not value.is_restricted
    ]
    spanned = {frozenset(subset) for sources in absorbed for subset in _iter_subsets(sources)}
    spanned |= {frozenset()} if formula.has_intercept else set()
    for term in formula.regressors:
        optional = [v for v in term if can_keep_all_levels(v, term)]
        subterms: list[dict[Variable, bool]] = []
        for subset in _iter_subsets(optional):
            variables = tuple(v for v in term if v in subset or v not in optional)
            if get_subspace(variables) not in spanned:
                spanned.add(get_subspace(variables))
                subterms.append(dict.fromkeys(variables, True))
        while _merge_subterms(subterms):
            pass
        for subterm in subterms:  # Custom contrasts have no form with a column for each level.
            subterm.update({v: True for v in subterm if has_custom_contrasts(v)})
        yield from ((format_term(term), (*subterm.items(),)) for subterm in subterms or [{}])


def _iter_weighted_rows(table: Table, weights: Table | None) -> Iterator[Index]:
    for rows in table.iter_blocks():
        yield rows.start + np.flatnonzero(weights.read(rows)) if weights else rows


def _is_constant_within(factor: Any, variables: Term, batches: Iterable[WeightedValues]) -> bool:
    """Return whether each variable has one value in each level, in the rows of positive weight."""
    by_level: dict[tuple[Variable, int], Floats] = {}
    for (values, weights), v in ((batch, v) for batch in batches for v in variables):
        labels, is_numeric = values[factor].labels, isinstance(values[v], EvaluatedNumeric)
        table = values[v].table if is_numeric else as_table(values[v].labels.codes, "codes")
        for j in range(table.n_columns):
            if (v, j) not in by_level:
                by_level[v, j] = np.full(labels.n_codes, np.nan)
            for rows in _iter_weighted_rows(table, weights):
                codes, column = labels.codes[rows], table.read(rows, slice(j, j + 1))[:, 0]
                is_new = np.isnan(by_level[v, j].take(codes))
                by_level[v, j][codes[is_new]] = column[is_new]
                if (by_level[v, j].take(codes) != column).any():
                    return False
    return True


def _are_indicators(variables: Term, batches: Iterable[WeightedValues]) -> bool:
    return all(
        isinstance(values[v], EvaluatedNumeric)
        and np.isin(values[v].table.read(rows), (0, 1)).all()
        for values, weights in batches
        for v in variables
        for rows in _iter_weighted_rows(values[v].table, weights)
    )


def _iter_subsets(items: list[Any]) -> Iterator[tuple[Any, ...]]:
    for size in range(len(items) + 1):
        yield from itertools.combinations(items, size)


def _merge_subterms(subterms: list[dict[Variable, bool]]) -> bool:
    """Merge one `a` and `a:(contrasts of b)` into `a:(all levels of b)`. Return False if none."""
    for shorter, longer in itertools.permutations(subterms, 2):
        if len(extra := [*(longer.items() - shorter.items())]) == 1 == len(longer) - len(shorter):
            variable, is_reduced = extra[0]
            if is_reduced:
                longer[variable] = False
                subterms.remove(shorter)
                return True
    return False


def _build_interaction(tables: list[Table], is_absorbing: bool) -> list[Part]:
    """Return the interaction: a product for each combination of one column from every table."""
    if len(tables) == 1:
        return [*tables[0].parts]
    n_rows, widths = tables[0].n_rows, [table.n_columns for table in tables]
    factors = [part for table in tables for part in table.parts if isinstance(part, Factor)]
    if len(factors) == len(tables):
        return [functools.reduce(_cross_factors, factors)]
    dtype = max((part.dtype for table in tables for part in table.parts), key=_get_epsilon)
    if is_absorbing and math.prod(factor.shape[1] for factor in factors) > MIN_SPARSE_COLUMNS:
        matrix = functools.reduce(_multiply_rows, map(_read_csr, tables))
        return [dataclasses.replace(Sparse.from_csr(matrix), dtype=dtype)]
    combinations = np.indices(widths).reshape(len(widths), -1)

    def read(rows: Index, columns: Index) -> Floats:
        requested = zip(tables, combinations[:, columns], strict=True)
        operands = (_read_transposed(table, rows, indices) for table, indices in requested)
        with np.errstate(all="ignore"):  # Non-finite elements propagate into the sums.
            return functools.reduce(np.multiply, operands).T

    return [Blockwise((n_rows, combinations.shape[1]), read, dtype)]


def _read_csr(table: Table) -> Any:
    return table.to_csr() if table.has_sparse_columns else csr_array(table.read())


def _multiply_rows(first: Any, second: Any) -> Any:
    """Return the Kronecker product of each row of two CSR matrices."""
    first = first.tocoo()
    pairs = second[first.row].tocoo()  # For each entry of `first`, those in its row of `second`.
    rows, columns = first.row[pairs.row], first.col[pairs.row] * second.shape[1] + pairs.col
    with np.errstate(all="ignore"):  # Non-finite elements propagate into the sums.
        values = np.multiply(first.data[pairs.row], pairs.data, dtype=float)
    return csr_array((values, (rows, columns)), (first.shape[0], first.shape[1] * second.shape[1]))


def _read_transposed(table: Table, rows: Index, columns: Ints) -> np.ndarray:
    """Return some columns transposed, so that NumPy's inner loops are long.

    A table of one column gives one row, even if `columns` repeats it. That row broadcasts.
    """
    if isinstance(part := table.parts[0], Factor):
        return np.equal(part.read_column_indices(rows), columns[:, None])
    distinct, indices = np.unique(columns, return_inverse=True)
    block = table.read(rows, distinct).T
    return block if table.n_columns == 1 else block[indices]


def _get_epsilon(dtype: np.dtype) -> float:
    return float(np.finfo(dtype).eps) if dtype.kind == "f" else 0.0


def _cross_factors(first: Factor, second: Factor) -> Factor:
    size = first.shape[1] * second.shape[1]
    codes = np.empty(first.shape[0], np.min_scalar_type(-size - 1))
    for rows in first.codes.iter_blocks():
        a, b = first.read_column_indices(rows), second.read_column_indices(rows)
        codes[rows] = np.where((a == NO_COLUMN) | (b == NO_COLUMN), -1, a * second.shape[1] + b)
    columns = np.arange(NO_COLUMN, size)
    return Factor.from_codes(as_table(codes, "codes"), columns, size, has_missing=False)


def _join_adjacent_columns(parts: list[Part]) -> list[Part]:
    """Join parts that are adjacent columns of one row-major array. Kernels read that far faster."""
    joined = parts[:1]
    for part in parts[1:]:
        if isinstance(last := joined[-1], np.ndarray) and isinstance(part, np.ndarray):
            size, width = last.itemsize, last.shape[1]
            is_adjacent = part.ctypes.data == last.ctypes.data + width * size
            is_strided = part.strides[0] == last.strides[0] > width * size
            is_contiguous = all(a.shape[1] == 1 or a.strides[1] == size for a in (last, part))
            if is_adjacent and is_strided and is_contiguous and part.dtype == last.dtype:
                shape, strides = (len(last), width + part.shape[1]), (last.strides[0], size)
                joined[-1] = np.lib.stride_tricks.as_strided(last, shape, strides, writeable=False)
                continue
        joined.append(part)
    return joined
