"""Validation of the elements of tables, and masking of rows that have non-finite elements.

NaN and infinity propagate into the kernels' sums, so `require_finite` usually runs only after a
failure. Masking copies no dense data: a masked row gets a weight of zero, and its non-finite
elements are read as zeros.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fastlin.inputs.factor import Factor
from fastlin.inputs.table import (
    MAX_BLOCK_ELEMENTS,
    Blockwise,
    Index,
    MaskedPart,
    Part,
    Sparse,
    SparsePart,
    Table,
)
from fastlin.kernels.inputs import missing
from fastlin.kernels.inputs.missing import FINITE, INFINITE, MISSING
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.parallel import threads

DROP_HINT = (
    'To leave such rows out, pass missing="drop". To fill in missing features, fit with '
    'missing="impute".'
)
_MAX_ELEMENTS_WITHOUT_KERNEL = 1 << 14  # NumPy is as fast up to this, and needs no compilation.
_MAX_PACKED_COLUMNS = 2048  # A block of more columns than this would not fit in the cache.
_MAX_LISTED_COLUMNS = 30  # The columns whose missing values one message counts.
# Rows checked at a time, so that the results stay in the cache. It is a multiple of 8, since
# each row's result is stored as one bit.
_MASK_BLOCK_ROWS = 1 << 15


class NoWeightError(ValueError):
    """Every row has a weight of zero."""


class NonFiniteError(ValueError):
    """A value is missing or infinite."""


@dataclass(frozen=True, kw_only=True)
class ZeroFilledPart(Blockwise):
    """Columns whose non-finite elements are read as zero."""

    raw: Table
    """The original columns, for kernels that skip rows of zero weight."""

    @classmethod
    def from_table(cls, raw: Table, dtype: np.dtype) -> "ZeroFilledPart":
        """Wrap a table of one part."""

        def read(rows: Index, columns: Index) -> Floats:
            return np.where(np.isfinite(block := raw.read(rows, columns)), block, 0)

        return cls((raw.n_rows, raw.n_columns), read, dtype, raw=raw)

    def take(self, rows: range | Ints) -> "ZeroFilledPart":
        """Return the given rows."""
        return ZeroFilledPart.from_table(self.raw.take(rows), self.dtype)

    def select(self, columns: Ints) -> "ZeroFilledPart":
        """Return the given columns."""
        return ZeroFilledPart.from_table(self.raw.select(columns), self.dtype)


@dataclass(frozen=True, kw_only=True)
class MaskedWeights(Blockwise):
    """The user's weights, or ones, with zeros for the rows that have a non-finite element."""

    is_complete: Table
    """1 for each row whose elements are all finite, and 0 for the others."""
    has_weights: bool


def should_pack(n_rows: int, n_columns: int) -> bool:
    """Return whether a kernel that packs rows is faster than NumPy on this shape."""
    return n_columns <= _MAX_PACKED_COLUMNS and n_rows * n_columns > _MAX_ELEMENTS_WITHOUT_KERNEL


def classify_rows(table: Table, rows: range) -> Floats:
    """Return the maximum status of each row's elements: `FINITE` < `MISSING` < `INFINITE`."""
    dense = [part for part in table.parts if not isinstance(part, SparsePart)]
    status, row_slice = np.zeros(len(rows)), slice(rows.start, rows.stop)
    if (width := sum(part.shape[1] for part in dense)) and rows:
        numeric = Table(table.argument, dense, table.n_rows, width)
        if should_pack(len(rows), width):
            status = missing.classify_rows(numeric.iter_spans(rows), rows, width)
        else:
            blocks = map(numeric.read, numeric.iter_blocks(rows))
            status = np.concatenate([*map(_classify_block, blocks)])
    for part in table.parts:
        if isinstance(part, Factor) and part.has_missing:
            np.maximum(status, MISSING * part.is_missing(row_slice), out=status)
        elif isinstance(part, Sparse):
            starts = part.matrix.indptr[rows.start : rows.stop + 1]
            values = part.matrix.data[starts[0] : starts[-1]]
            nonfinite = np.flatnonzero(~np.isfinite(values))
            row_indices = np.searchsorted(starts, nonfinite + starts[0], "right") - 1
            np.maximum.at(status, row_indices, _classify_block(values[nonfinite, None]))
    return status


def require_finite(
    *tables: Table | None,
    allow_missing: bool = False,
    weights: Table | None = None,
    suggest_drop: bool = False,
) -> None:
    """Raise for the first element that is infinite or, unless `allow_missing`, NaN.

    Rows in which `weights` is zero are exempt. `suggest_drop` adds `DROP_HINT` to the error.
    """
    for table in filter(None, tables):
        for first in range(0, table.n_rows, MAX_BLOCK_ELEMENTS):
            rows = range(table.n_rows)[first : first + MAX_BLOCK_ELEMENTS]
            is_invalid = classify_rows(table, rows) > (MISSING if allow_missing else FINITE)
            if weights:
                is_invalid &= weights.read(slice(first, rows.stop))[:, 0] != 0
            if is_invalid.any():
                row = first + int(is_invalid.argmax())
                message, is_missing = _describe_invalid_element(table, row, allow_missing)
                if is_missing and suggest_drop:
                    message += f" {describe_missing(*tables)} {DROP_HINT}"
                raise NonFiniteError(message)


def describe_missing(*tables: Table | None) -> str:
    """Return a sentence with the number of missing values in each column that has some."""
    counts = {}
    for table in filter(None, tables):
        for j, (first, part) in enumerate(_iter_parts_with_offsets(table)):
            for k in np.flatnonzero(part_counts := _count_missing(part)).tolist():
                name = table.format_input_label(j if table.encoding else first + k)
                name = name if table.argument == "X" else f"{table.argument}'s {name}"
                counts[table.argument if table.is_vector else name] = part_counts[k]
    return format_missing_counts(counts)


def format_missing_counts(counts: dict[str, int]) -> str:
    """Return a sentence that lists counts of missing values, or "" if all are zero."""
    items = [f"{count:,} in {name}" for name, count in counts.items() if count]
    if len(items) > _MAX_LISTED_COLUMNS:
        n_omitted = len(items) - _MAX_LISTED_COLUMNS
        items[_MAX_LISTED_COLUMNS:] = [f"and some in {n_omitted:,} more columns"]
    return f"Missing values: {', '.join(items)}." if items else ""


def require_not_negative(weights: Table | None, argument: str = "sample_weight") -> None:
    """Raise for the first weight below zero."""
    for rows in weights.iter_blocks() if weights else ():
        if weights and (is_negative := (block := weights.read(rows)[:, 0]) < 0).any():
            row = int(is_negative.argmax())
            raise ValueError(f"{argument} is negative at row {rows.start + row}: {block[row]}.")


def has_nonzero(weights: Table) -> bool:
    """Return whether any weight is not zero."""
    return any(weights.read(rows).any() for rows in weights.iter_blocks())


def require_valid_weights(weights: Table | None) -> None:
    """Raise unless the weights are finite, not negative, and not all zero."""
    require_finite(weights)
    require_not_negative(weights)
    if weights and not has_nonzero(weights):
        raise NoWeightError("sample_weight is zero for every row.")


def compute_column_exponents(table: Table, weights: Table | None) -> Ints:
    """Return the binary exponent of the largest `sqrt(weight) * abs(value)` in each column.

    One more entry, the last, is for a column of ones. A column of zeros gets that exponent too.
    """
    maxima = np.full(table.n_columns + 1, -np.inf)
    for rows in table.iter_blocks():
        with np.errstate(divide="ignore"):
            log_sqrt_weights = np.log2(weights.read(rows)) / 2 if weights else np.zeros((1, 1))
            log_magnitudes = np.log2(np.abs(table.read(rows))) + log_sqrt_weights
        maxima = np.maximum(maxima, np.append(log_magnitudes.max(axis=0), log_sqrt_weights.max()))
    return np.where(np.isinf(maxima), maxima[-1], maxima).clip(-1000, 1000).astype(np.int64)


def mask_invalid_rows(
    tables: list[Table], weights: Table | None, drop_missing: bool, n_jobs: int | None
) -> tuple[list[Table], Table | None]:
    """Set the weight of rows with NaN to zero if `drop_missing`; otherwise raise.

    Infinity raises in either case. Rows that already have zero weight may hold any value.
    """
    all_columns = tables[0].concatenate_columns(*tables[1:], weights)
    n_rows = all_columns.n_rows
    bits = np.empty(-(-n_rows // 8), np.uint8)

    def classify_chunk(chunk: range) -> tuple[int, bool, bool]:
        n_complete, has_usable_row, is_valid = 0, False, True
        for start in chunk[::_MASK_BLOCK_ROWS]:
            rows = slice(start, min(start + _MASK_BLOCK_ROWS, chunk.stop))
            status = classify_rows(all_columns, range(n_rows)[rows])
            is_complete = status == FINITE
            bits[start // 8 : -(-rows.stop // 8)] = np.packbits(is_complete)
            n_complete += int(np.count_nonzero(is_complete))
            if weights:
                status = status[weights.read(rows)[:, 0] != 0]
            has_usable_row = has_usable_row or bool((status == FINITE).any())
            is_valid &= bool(status.max(initial=FINITE) <= (MISSING if drop_missing else FINITE))
        return n_complete, has_usable_row, is_valid

    chunks = threads.split_rows(n_rows, 2 + all_columns.n_stored_columns / 3)
    results = threads.run_tasks(classify_chunk, chunks, n_jobs, uses_blas=False)
    n_complete, has_usable_row, is_valid = zip(*results, strict=True)
    if not all(is_valid):
        require_finite(
            *tables, weights, allow_missing=drop_missing, weights=weights, suggest_drop=True
        )
    if sum(n_complete) == n_rows:
        return tables, weights
    if drop_missing and not any(has_usable_row):
        counts = describe_missing(*tables, weights)
        rows = "row with a positive weight" if weights else "row"
        raise NoWeightError(f"Every {rows} has a missing value. {counts}")
    return [*map(_zero_fill_table, tables)], _build_masked_weights(bits, n_rows, weights)


def unwrap_zero_filled(table: Table) -> Table:
    """Return the table with its original non-finite elements."""
    if ZeroFilledPart not in map(type, table.parts):
        return table
    parts = [p.raw.parts[0] if isinstance(p, ZeroFilledPart) else p for p in table.parts]
    return dataclasses.replace(table, parts=parts)


def get_row_mask(weights: Table | None) -> MaskedWeights | None:
    """Return the row mask if `mask_invalid_rows` built these weights, and otherwise None."""
    return weights.parts[0] if weights and isinstance(weights.parts[0], MaskedWeights) else None


def has_user_weights(weights: Table | None) -> bool:
    """Return whether the user gave weights."""
    return mask.has_weights if (mask := get_row_mask(weights)) else weights is not None


def remove_user_weights(weights: Table | None) -> Table | None:
    """Return weights of 1, with 0 for the rows of zero weight. Return None if there are none."""
    if not (weights and has_nonpositive(weights)):
        return None
    shape = weights.n_rows, 1
    flags = Table.from_function("sample_weight", shape, lambda rows: weights.read(rows) > 0)
    part = MaskedWeights(shape, flags.read, is_complete=flags, has_weights=False)
    return Table("sample_weight", [part], *shape)


def find_complete_rows(weights: Table | None) -> Ints | None:
    """Return the indices of the unmasked rows, or None if no row is masked."""
    if not (mask := get_row_mask(weights)):
        return None
    flags = mask.is_complete
    return np.concatenate(
        [rows.start + np.flatnonzero(flags.read(rows)) for rows in flags.iter_blocks()]
    )


def has_nonpositive(weights: Table) -> bool:
    """Return whether any weight is zero, negative or NaN."""
    return not all(weights.read(rows).min() > 0 for rows in weights.iter_blocks())


def _classify_block(block: Floats) -> Floats:
    if np.isfinite(block).all():
        return np.zeros(len(block))
    return np.where(np.isinf(block).any(axis=1), INFINITE, MISSING * np.isnan(block).any(axis=1))


def _iter_parts_with_offsets(table: Table) -> Iterator[tuple[int, Part]]:
    widths = (part.shape[1] for part in table.parts)
    return zip(itertools.accumulate(widths, initial=0), table.parts, strict=False)


def _describe_invalid_element(table: Table, row: int, allow_missing: bool) -> tuple[str, bool]:
    """Describe the first invalid element of `row`. Also return whether it is NaN."""
    rows = slice(row, row + 1)
    for j, (first, part) in enumerate(_iter_parts_with_offsets(table)):
        if isinstance(part, Factor):
            values = np.where(part.is_missing(rows) & part.has_missing, np.nan, 0)
        else:
            values = Table(table.argument, [part], *part.shape).read(rows)[0]
        if (is_invalid := np.isinf(values) if allow_missing else ~np.isfinite(values)).any():
            k = int(is_invalid.argmax())
            label = table.format_input_label(j if table.encoding else first + k)
            is_nan = bool(np.isnan(values[k]))
            problem = "contains NaN (a missing value)" if is_nan else "contains infinity"
            if is_nan and isinstance(part, MaskedPart):
                problem = "has a masked value"
            where = f"row {row}" if table.is_vector else f"row {row}, column {label}"
            return f"{table.argument} {problem} at {where}.", is_nan
    raise AssertionError(f"Row {row} of {table.argument} has no invalid element.")


def _count_missing(part: Part) -> Ints:
    if isinstance(part, Factor):
        return np.array([sum(part.is_missing(rows).sum() for rows in part.codes.iter_blocks())])
    if isinstance(part, Sparse):
        return np.bincount(part.matrix.indices[np.isnan(part.matrix.data)])
    table = Table("", [part], *part.shape)
    return np.sum([np.isnan(table.read(rows)).sum(axis=0) for rows in table.iter_blocks()], axis=0)


def _zero_fill_table(table: Table) -> Table:
    def zero_fill(part: Part) -> Part:
        if isinstance(part, Factor):
            return Factor.from_codes(part.codes, part.lookup, part.shape[1], has_missing=False)
        if isinstance(part, Sparse):
            matrix = part.matrix.copy()
            matrix.data[~np.isfinite(matrix.data)] = 0
            return Sparse.from_csr(matrix)
        if isinstance(part, np.ndarray) and part.dtype.kind != "f":
            return part
        return ZeroFilledPart.from_table(Table(table.argument, [part], *part.shape), part.dtype)

    return dataclasses.replace(table, parts=[*map(zero_fill, table.parts)])


def _build_masked_weights(bits: np.ndarray, n_rows: int, weights: Table | None) -> Table:
    def read_bits(rows: Index) -> np.ndarray:
        if not isinstance(rows, slice):
            return (bits[rows >> 3] >> (7 - (rows & 7)) & 1)[:, None]
        start, stop, step = rows.indices(n_rows)
        if step != 1:
            return read_bits(np.arange(start, stop, step))
        return np.unpackbits(bits[start // 8 : -(-stop // 8)])[start % 8 :][: stop - start, None]

    def read(rows: Index, columns: Index) -> np.ndarray:
        return np.where(read_bits(rows), weights.read(rows), 0) if weights else read_bits(rows)

    is_complete = Table.from_function("sample_weight", (n_rows, 1), read_bits)
    has_weights = weights is not None
    part = MaskedWeights((n_rows, 1), read, is_complete=is_complete, has_weights=has_weights)
    return Table("sample_weight", [part], n_rows, 1, is_vector=True)
