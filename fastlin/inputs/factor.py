"""`Factor`: a categorical column that acts as its dummy columns, without storing them."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastlin.inputs.labels import Labels
from fastlin.inputs.levels import Encoding, Levels
from fastlin.inputs.table import ALL, Index, SparsePart, Table, as_part
from fastlin.kernels.moments.levels import mark_present_codes
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.parallel import threads

NO_COLUMN = -1
_SAMPLE_ROWS = 1 << 12


@dataclass(frozen=True, kw_only=True)
class Factor(SparsePart):
    """Codes that stay in the user's memory, and the dummy column of each code."""

    codes: Table
    """One column, in which NaN or -1 means missing."""
    lookup: Ints
    """`lookup[code + 1]` is a code's column, or `NO_COLUMN` for none. Entry 0 is for missing."""
    has_missing: bool
    """Whether a missing code may occur in a row with positive weight."""

    @classmethod
    def from_codes(cls, codes: Table, lookup: Ints, n_columns: int, has_missing: bool) -> "Factor":
        """Build a factor whose blocks are one-hot encoded on demand."""

        def densify(rows: Index, columns: Index) -> Floats:
            indices, requested = factor.read_column_indices(rows), np.arange(n_columns)[columns]
            new_indices = np.full(n_columns + 1, len(requested))
            new_indices[requested] = np.arange(len(requested))
            block = np.zeros((len(indices), len(requested) + 1))
            block[np.arange(len(indices)), new_indices[indices]] = 1
            return block[:, :-1]

        shape = codes.n_rows, n_columns
        factor = cls(shape, densify, codes=codes, lookup=lookup, has_missing=has_missing)
        return factor

    @classmethod
    def from_labels(cls, labels: Labels, levels: Levels | None = None) -> "Factor":
        """Return a column for each of `levels`, or by default for each code."""
        codes = Table("codes", [as_part(labels.codes[:, None])], len(labels.codes), 1)
        if levels is None:
            lookup = np.arange(NO_COLUMN, labels.n_codes)
            return cls.from_codes(codes, lookup, labels.n_codes, labels.has_missing)
        lookup = np.append(NO_COLUMN, levels.find_indices(labels.decode()))
        return cls.from_codes(codes, lookup, len(levels), has_missing=False)

    def read_column_indices(self, rows: Index = ALL) -> Ints:
        """Return, for each row, the dummy column that holds its 1."""
        return self.lookup[(np.fmax(self.codes.read(rows)[:, 0], -1) + 1).astype(np.intp)]

    def count_unused_levels(self) -> int:
        """Return the number of levels that no row has."""
        return len(np.setdiff1d(np.arange(self.shape[1]), self.read_column_indices()))

    def is_missing(self, rows: Index) -> np.ndarray:
        """Return, for each row, whether its code is missing."""
        return ~(self.codes.read(rows)[:, 0] >= 0)

    def take(self, rows: range | Ints) -> "Factor":
        """Return the given rows."""
        codes = self.codes.take(rows)
        return Factor.from_codes(codes, self.lookup, self.shape[1], self.has_missing)

    def select(self, columns: Ints) -> "Factor":
        """Return the given dummy columns."""
        new_indices = np.full(self.shape[1] + 1, NO_COLUMN)
        new_indices[columns] = np.arange(len(columns))
        lookup = new_indices[self.lookup]
        return Factor.from_codes(self.codes, lookup, len(columns), self.has_missing)

    def to_csr(self) -> Any:
        """Return the dummy columns as a CSR matrix."""
        from scipy.sparse import csr_array

        index_dtype = np.int32 if max(self.shape) < 2**31 else np.int64
        blocks = map(self.read_column_indices, self.codes.iter_blocks())
        columns = np.concatenate([block.astype(index_dtype) for block in blocks])
        row_starts = np.zeros(len(columns) + 1, index_dtype)
        np.cumsum(is_stored := columns != NO_COLUMN, out=row_starts[1:])
        ones = np.ones(row_starts[-1], np.int8)
        return csr_array((ones, columns[is_stored], row_starts), self.shape)


class FactorSplit(NamedTuple):
    """A table's factors, and its other columns."""

    factors: list[Factor]
    starts: list[int]
    """The index in the table of each factor's first dummy column."""
    numeric: Table
    numeric_columns: Ints

    @classmethod
    def from_table(cls, table: Table) -> "FactorSplit | None":
        """Return None for a table with no factor."""
        if Factor not in map(type, table.parts):
            return None
        columns: list[int] = []
        factors, starts, parts, start = [], [], [], 0
        for part in table.parts:
            if isinstance(part, Factor):
                factors.append(part)
                starts.append(start)
            else:
                parts.append(part)
                columns += range(start, start + part.shape[1])
            start += part.shape[1]
        numeric = Table(table.argument, parts, table.n_rows, len(columns))
        return cls(factors, starts, numeric, np.array(columns, np.int64))

    @property
    def codes(self) -> Table:
        """A column of codes for each factor."""
        first, *rest = (factor.codes for factor in self.factors)
        return first.concatenate_columns(*rest)

    @property
    def offsets(self) -> Ints:
        """The start index of each factor in the concatenation of all `lookup` arrays."""
        return np.cumsum([0, *(len(factor.lookup) for factor in self.factors)])[:-1]

    @property
    def slot_edges(self) -> Ints:
        """The index of each factor's first slot, followed by the total number of slots.

        A factor has a *slot* for each of its columns, and a last one for rows that are in none.
        """
        return np.cumsum([0, *(factor.shape[1] + 1 for factor in self.factors)])

    def has_levels_among(self, is_selected: np.ndarray) -> np.ndarray:
        """Return, for each row, whether `is_selected` marks the columns of all its levels."""
        row_masks = []
        for factor, start in zip(self.factors, self.starts, strict=True):
            level_mask = np.append(is_selected[start : start + factor.shape[1]], False)
            row_masks.append(level_mask[factor.read_column_indices()])
        return np.logical_and.reduce(row_masks)

    def gather_effects(self, coef: Floats, missing_effect: float) -> Floats:
        """Return each code's coefficient, laid out as in `offsets`, for each row of `coef`."""
        tables = []
        for factor, start in zip(self.factors, self.starts, strict=True):
            padded = np.zeros((len(coef), factor.shape[1] + 1))
            padded[:, :-1] = coef[:, start : start + factor.shape[1]]
            tables.append(padded.take(factor.lookup, axis=1))
            if factor.lookup[0] == NO_COLUMN:
                tables[-1][:, 0] = missing_effect
        return np.hstack(tables)


def find_present_codes(X: Table, weights: Table | None, n_jobs: int | None) -> list[Ints]:
    """Return, for each factor in X, the codes in rows with positive weight, including -1."""
    factor_split = FactorSplit.from_table(X)
    assert factor_split is not None
    table, offsets = factor_split.codes.concatenate_columns(weights), factor_split.offsets
    is_present = np.zeros(sum(len(factor.lookup) for factor in factor_split.factors))
    threads.run_tasks(
        lambda rows: mark_present_codes(
            table.iter_spans(rows), offsets, weights is not None, is_present
        ),
        threads.split_rows(X.n_rows, len(offsets)),
        n_jobs,
        uses_blas=False,
    )
    return [np.flatnonzero(flags) - 1 for flags in np.split(is_present, offsets[1:])]


def mark_unused_levels(X: Table, weights: Table | None, n_jobs: int | None) -> Table:
    """Mark, in X's encoding, the levels that no row with positive weight has."""
    if not ((encoding := X.encoding) and encoding.levels):
        return X
    if (step := X.n_rows // _SAMPLE_ROWS | 1) > 8:  # A sample often has every level.
        rows = range(0, X.n_rows, step)
        sample = mark_unused_levels(X.take(rows), weights and weights.take(rows), n_jobs)
        if sample.encoding is encoding and not encoding.unused_mask:
            return X
    has_rows = np.zeros(X.n_columns, bool)
    present = find_present_codes(X, weights, n_jobs)
    for j, (_, factor), codes in zip(encoding.levels, _list_factors(X), present, strict=True):
        columns = factor.lookup[codes + 1]
        has_rows[encoding.starts[j] + columns[columns != NO_COLUMN]] = True
    return dataclasses.replace(X, encoding=encoding.mark_unused(has_rows))


def drop_unused_levels(X: Table) -> Table:
    """Remove the columns of the levels that X's encoding marks as unused."""
    if not ((encoding := X.encoding) and encoding.unused_mask):
        return X
    parts, is_used = list(X.parts), encoding.is_used
    for j, (k, factor) in zip(encoding.levels, _list_factors(X), strict=True):
        parts[k] = factor.select(np.flatnonzero(is_used[encoding.get_features(j)]))
    n_columns = int(is_used.sum())
    return dataclasses.replace(X, parts=parts, n_columns=n_columns, encoding=encoding.drop_unused())


def extend_levels(X: Table, encoding: Encoding | None) -> Table:
    """Give X a column for each level of `encoding`, which must include all of X's levels."""
    if not (X.encoding and encoding):
        return X
    parts, n_columns = list(X.parts), X.n_columns
    for (j, levels), (k, factor) in zip(encoding.levels.items(), _list_factors(X), strict=True):
        columns = np.append(levels.find_indices(X.encoding.levels[j].labels), NO_COLUMN)
        parts[k] = Factor.from_codes(
            factor.codes, columns[factor.lookup], len(levels), factor.has_missing
        )
        n_columns += len(levels) - factor.shape[1]
    return dataclasses.replace(X, parts=parts, n_columns=n_columns, encoding=encoding)


def _list_factors(X: Table) -> list[tuple[int, Factor]]:
    """Return each factor with its index among the parts, which imputation may have joined."""
    return [(k, part) for k, part in enumerate(X.parts) if isinstance(part, Factor)]
