"""`Table`: rows and columns of numbers that stay in the user's memory."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from fastlin.inputs.levels import Encoding
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.kernels.runtime.packing import BLOCK_ROWS, DTYPE_CODES, Span, copy_rows, describe_array

Index = slice | Ints
ALL = slice(None)

EPSILON = float(np.finfo(np.float64).eps)
MAX_BLOCK_ELEMENTS = 1 << 19  # The maximum that is converted at a time: 4 MB.
MAX_ROWS_WITHOUT_KERNELS = 32  # NumPy reads and predicts these, so that nothing is compiled.
_MIN_PARTS_FOR_KERNEL = 32  # A Python loop over this many costs more than a kernel call.
_PLACEHOLDER = np.empty((0, 1))  # Substitutes for a part that is not yet converted.


@dataclass(frozen=True)
class Blockwise:
    """Columns that kernels cannot read in place. `read(rows, columns)` converts a block."""

    shape: tuple[int, int]
    read: Callable[[Index, Index], np.ndarray]
    dtype: np.dtype = np.dtype(np.float64)  # noqa: RUF009 - a dtype is immutable
    """The dtype of the source, which determines the rounding error of its values."""

    def take(self, rows: range | Ints) -> "Blockwise":
        """Return the given rows."""

        def read(indices: Index, columns: Index) -> np.ndarray:
            if isinstance(rows, range) and not isinstance(indices, slice):
                return self.read(rows.start + rows.step * indices, columns)
            return self.read(as_index(rows[indices]), columns)  # type: ignore[arg-type]

        return Blockwise((len(rows), self.shape[1]), read, self.dtype)

    def select(self, columns: Ints) -> "Blockwise":
        """Return the given columns."""

        def read(rows: Index, indices: Index) -> np.ndarray:
            selected = columns[indices]  # As a slice, adjacent columns need no copy.
            return self.read(rows, as_index(as_range(selected)) if len(selected) else selected)

        return Blockwise((self.shape[0], len(columns)), read, self.dtype)


@dataclass(frozen=True)
class SparsePart(Blockwise):
    """Columns that are mostly zeros. Sparse-aware code skips the zeros; other code reads blocks."""

    def to_csr(self) -> Any:
        """Return a canonical CSR matrix whose arrays kernels can read."""
        raise NotImplementedError


@dataclass(frozen=True)
class Sparse(SparsePart):
    """A sparse matrix."""

    matrix: Any = None

    @classmethod
    def from_csr(cls, matrix: Any) -> "Sparse":
        """Wrap a canonical CSR matrix."""
        arrays = matrix.data, matrix.indices, matrix.indptr
        if matrix.dtype not in DTYPE_CODES or not all(a.flags.c_contiguous for a in arrays):
            matrix = matrix.astype(np.float64)

        def densify(rows: Index, columns: Index) -> Any:
            block = matrix if rows is ALL else matrix[rows]
            return (block if columns is ALL else block[:, columns]).toarray()

        return cls(matrix.shape, densify, matrix.dtype, matrix)

    def take(self, rows: range | Ints) -> "Sparse":
        """Return a copy of the given rows."""
        return Sparse.from_csr(self.matrix[as_index(rows)])

    def select(self, columns: Ints) -> "Sparse":
        """Return a copy of the given columns."""
        return Sparse.from_csr(self.matrix[:, columns])

    def to_csr(self) -> Any:
        """Return the matrix."""
        return self.matrix


Part = np.ndarray | Blockwise


class StorageSplit(NamedTuple):
    """A table's sparse columns as one CSR matrix, if it has any, and the others."""

    matrix: Any
    dense: "Table"
    order: Ints
    """The index in the table of each column of `matrix`, and then of each column of `dense`."""


@dataclass(frozen=True)
class MaskedPart(Blockwise):
    """A masked array, whose masked elements are read as NaN."""

    @classmethod
    def from_masked(cls, data: Part, mask: np.ndarray) -> "MaskedPart":
        """Wrap a masked array's data and mask."""

        def read(rows: Index, columns: Index) -> Floats:
            is_masked = _index_array(mask, rows, columns)
            return np.where(is_masked, np.nan, _read_part(data, rows, columns))

        return cls((data.shape[0], data.shape[1]), read, data.dtype)


def as_index(rows: range | Ints) -> Index:
    """Return rows in a form that indexes an array, as a view if possible."""
    return slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows


def as_range(rows: Ints) -> range | Ints:
    """Return row indices as a range if they are consecutive, so that they need no gathering."""
    return range(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows


def draw_spaced_rows(n_rows: int, step: int) -> Ints:
    """Return a random row from each range of `step` rows. A fixed one could follow a period."""
    if step <= 1:
        return np.arange(n_rows)
    rows = np.arange(0, n_rows, step)
    rows += np.random.default_rng(n_rows).integers(step, size=len(rows))
    return rows[rows < n_rows]


def cache_last_block(compute: Callable[[Index], Floats]) -> Callable[[Index], Floats]:
    """Memoise `compute` for each thread's last `rows` object. Several parts read it in turn."""
    cache = threading.local()

    def read(rows: Index) -> Floats:
        if getattr(cache, "rows", None) is not rows:
            cache.block, cache.rows = compute(rows), rows
        return cache.block

    return read


def as_part(array: np.ndarray) -> Part:
    """Wrap a 2-D array of real numbers, if kernels cannot read its dtype."""
    return array if array.dtype in DTYPE_CODES else _as_blockwise(array)


@dataclass(slots=True)
class Table:
    """Horizontally concatenated parts, with the names that identify an element in an error."""

    argument: str
    parts: Sequence[Part]
    n_rows: int
    n_columns: int
    names: tuple[str, ...] | None = None
    is_vector: bool = False
    encoding: Encoding | None = None
    """The mapping from the user's columns to these, if they are categorical or imputed. `names`
    then has an entry for each of the user's columns, as has `parts` unless they are imputed."""
    unimputed: "Table | None" = None
    """The table that `impute` made this one from. `take` does not keep it."""
    _segments: Ints | None = field(default=None, init=False)

    @classmethod
    def from_function(
        cls, argument: str, shape: tuple[int, int], compute: Callable[[Index], np.ndarray]
    ) -> "Table":
        """Return a table whose rows are computed on demand, as 2-D blocks."""
        part = Blockwise(shape, lambda rows, columns: compute(rows)[:, columns])
        return cls(argument, [part], *shape)

    @classmethod
    def empty(cls, n_rows: int) -> "Table":
        """Return rows with no columns, as a placeholder for absent targets."""
        return cls("y", [], n_rows, 0)

    @classmethod
    def from_sparse(cls, argument: str, matrix: Any) -> "Table":
        """Wrap a canonical CSR matrix."""
        return cls(argument, [Sparse.from_csr(matrix)], *matrix.shape)

    @property
    def sparse(self) -> Any:
        """The table as a CSR matrix, if it was passed as one, and otherwise None."""
        is_matrix = len(self.parts) == 1 and isinstance(self.parts[0], Sparse)
        return self.parts[0].matrix if is_matrix else None  # type: ignore[union-attr]

    @property
    def n_inputs(self) -> int:
        """The number of columns that the user gave."""
        return self.encoding.n_inputs if self.encoding else self.n_columns

    @property
    def n_stored_columns(self) -> int:
        """The number of dense columns, and one for each sparse part."""
        return sum(1 if isinstance(part, SparsePart) else part.shape[1] for part in self.parts)

    @property
    def is_sparse(self) -> bool:
        """Whether most columns are those of a sparse matrix, or levels."""
        if len(self.parts) == 1:
            return isinstance(self.parts[0], SparsePart)
        return 2 * self.n_stored_columns < self.n_columns

    @property
    def has_sparse_columns(self) -> bool:
        """Whether any column is one of a sparse matrix, or a level."""
        return any(isinstance(part, SparsePart) for part in self.parts)

    @property
    def is_in_place(self) -> bool:
        """Whether kernels can read every column in place."""
        return all(map(isinstance, self.parts, itertools.repeat(np.ndarray)))

    @property
    def is_one_array(self) -> bool:
        """Whether the table is a single array that kernels read in place."""
        return len(self.parts) == 1 and self.is_in_place

    @property
    def is_row_major(self) -> bool:
        """Whether the stride along a row is at most the stride along a column."""
        part = self.parts[0]
        if len(self.parts) > 1 or isinstance(part, Blockwise):
            return False
        return abs(part.strides[1]) <= abs(part.strides[0])

    def concatenate_columns(self, *others: "Table | None") -> "Table":
        """Return these columns followed by those of the others that are not None."""
        parts, n_columns = list(self.parts), self.n_columns
        for other in others:
            if other is not None:
                parts += other.parts
                n_columns += other.n_columns
        table = Table(self.argument, parts, self.n_rows, n_columns)
        if len(self.parts) >= _MIN_PARTS_FOR_KERNEL:  # Reuse the cached segments.
            added = map(_describe_part, parts[len(self.parts) :])
            table._segments = np.vstack([self._get_segments(), *added])
        return table

    def select(self, columns: Ints) -> "Table":
        """Return the given columns, which must be in ascending order. Adjacent ones are views."""
        parts: list[Part] = []
        is_adjacent = len(columns) and columns[-1] - columns[0] < len(columns)
        for _, group in itertools.groupby(self._locate_columns(columns), _get_storage_key):
            located = list(group)
            if is_adjacent or isinstance(located[0][0], SparsePart):
                parts += [_select_columns(part, indices) for part, indices in located]
            else:
                parts.append(_gather_columns(located))
        return Table(self.argument, parts, self.n_rows, len(columns))

    def take(self, rows: range | Ints) -> "Table":
        """Return the given rows. A range of them is a view."""
        parts = [_take_rows(part, rows) for part in self.parts]
        shape = len(rows), self.n_columns
        return Table(self.argument, parts, *shape, self.names, self.is_vector, self.encoding)

    def load_rows(self, rows: Index) -> "Table":
        """Like `take`, but convert the dense parts now, so that reading them again is free."""
        indices = range(self.n_rows)[rows] if isinstance(rows, slice) else rows
        parts = [
            part.take(indices) if isinstance(part, SparsePart) else _read_for_kernel(part, rows)
            for part in self.parts
        ]
        return replace(self, parts=parts, n_rows=len(indices), unimputed=None)

    def split_by_storage(self) -> StorageSplit:
        """Separate the sparse columns from the dense ones."""
        matrices = [part.to_csr() for part in self.parts if isinstance(part, SparsePart)]
        if not matrices:
            return StorageSplit(None, self, np.arange(self.n_columns))
        import scipy.sparse

        is_dense = [not isinstance(part, SparsePart) for part in self.parts]
        order = np.argsort(np.repeat(is_dense, [p.shape[1] for p in self.parts]), kind="stable")
        matrix = matrices[0] if len(matrices) == 1 else scipy.sparse.hstack(matrices, "csr")
        parts = list(itertools.compress(self.parts, is_dense))
        dense = Table(self.argument, parts, self.n_rows, self.n_columns - matrix.shape[1])
        return StorageSplit(matrix, dense, order)

    def to_csr(self) -> Any:
        """Return all columns as one CSR matrix."""
        import scipy.sparse

        matrix, dense, order = self.split_by_storage()
        if not dense.n_columns:
            return matrix
        stacked = scipy.sparse.hstack([matrix, scipy.sparse.csr_array(dense.read())], "csr")
        return stacked[:, np.argsort(order)]

    def to_arrays(self) -> list[np.ndarray]:
        """Return the parts, converting in full those that kernels cannot read in place."""
        return [_read_for_kernel(part, ALL) for part in self.parts]

    def materialise(self) -> "Table":
        """Return the same columns, with all parts in a form that kernels read in place."""
        return replace(self, parts=self.to_arrays())

    def get_epsilons(self) -> Floats:
        """Return the machine epsilon of each column's stored values."""
        epsilons, first = np.empty(self.n_columns), 0
        for part in self.parts:
            epsilons[first : (first := first + part.shape[1])] = get_epsilon(part.dtype)
        return epsilons

    def format_input_label(self, index: int) -> str:
        """Format the name or index of one of the user's columns for a message."""
        return repr(self.names[index] if self.names else int(index))

    def read(self, rows: Index = ALL, columns: Index = ALL) -> Floats:
        """Return a block as float64. It may be a view. Columns must be in ascending order."""
        if len(self.parts) == 1:
            return _read_part(self.parts[0], rows, columns)
        if not self.parts:
            return np.empty((self.n_rows, 0))[rows]
        if columns is ALL:
            has_many_parts = len(self.parts) >= _MIN_PARTS_FOR_KERNEL
            if has_many_parts and isinstance(rows, slice) and self.is_in_place:
                row_range = range(self.n_rows)[rows]
                if row_range.step == 1 and len(row_range) > MAX_ROWS_WITHOUT_KERNELS:
                    return copy_rows(self._get_segments(), row_range, self.n_columns)
            return np.hstack([_read_part(part, rows, ALL) for part in self.parts])
        if isinstance(columns, slice):
            columns = np.arange(*columns.indices(self.n_columns))
        located = self._locate_columns(columns)
        blocks = [_read_part(part, rows, indices) for part, indices in located]
        return np.hstack(blocks) if blocks else np.empty((self.n_rows, 0))[rows]

    def _locate_columns(self, columns: Ints) -> Iterator[tuple[Part, Ints]]:
        """Yield each part that holds some of the columns, with their indices in that part."""
        edges = list(itertools.accumulate((part.shape[1] for part in self.parts), initial=0))
        bounds = np.searchsorted(columns, edges)
        for k in np.flatnonzero(np.diff(bounds)).tolist():
            yield self.parts[k], columns[bounds[k] : bounds[k + 1]] - edges[k]

    def iter_blocks(
        self, rows: range | None = None, max_elements: int = MAX_BLOCK_ELEMENTS
    ) -> Iterator[slice]:
        """Split `rows` into blocks of bounded size, for conversion."""
        rows = range(self.n_rows) if rows is None else rows
        return _split_rows(rows, max_elements // (self.n_columns or 1), 1)

    def iter_spans(self, rows: range, multiple: int = BLOCK_ROWS) -> Iterable[Span]:
        """Return rows in the form that kernels read. A span is valid until the next is yielded."""
        if self.is_in_place:
            return [(self._get_segments(), rows.start, rows.stop)]
        return self._iter_converted_spans(self._get_segments(), rows, multiple)

    def _get_segments(self) -> Ints:
        if self._segments is None:
            self._segments = np.array([*map(_describe_part, self.parts)])
        return self._segments

    def _iter_converted_spans(self, in_place: Ints, rows: range, multiple: int) -> Iterator[Span]:
        converted = {k: part for k, part in enumerate(self.parts) if isinstance(part, Blockwise)}
        width = sum(part.shape[1] for part in converted.values())
        for block_rows in _split_rows(rows, MAX_BLOCK_ELEMENTS // width, multiple):
            arrays = [_read_for_kernel(part, block_rows) for part in converted.values()]
            segments = in_place.copy()
            segments[[*converted]] = [describe_array(array, block_rows.start) for array in arrays]
            yield segments, block_rows.start, block_rows.stop


def _describe_part(part: Part) -> tuple[int, ...]:
    return describe_array(_PLACEHOLDER if isinstance(part, Blockwise) else part)


def _split_rows(rows: range, max_rows: int, multiple: int) -> Iterator[slice]:
    size = max(1, max_rows // multiple) * multiple
    return (slice(start, min(start + size, rows.stop)) for start in rows[::size])


def _as_blockwise(part: Part) -> Blockwise:
    if isinstance(part, Blockwise):
        return part
    return Blockwise(
        part.shape, lambda rows, columns: _index_array(part, rows, columns), part.dtype
    )


def _take_rows(part: Part, rows: range | Ints) -> Part:
    if isinstance(part, np.ndarray) and isinstance(rows, range):
        return part[as_index(rows)]
    return _as_blockwise(part).take(rows)


def _select_columns(part: Part, columns: Ints) -> Part:
    """Return the given columns of a part. If the part is an array, they must be adjacent."""
    if len(columns) == part.shape[1]:
        return part
    if isinstance(part, np.ndarray):
        return part[:, columns[0] : columns[-1] + 1]
    return part.select(columns)


def _get_storage_key(located: tuple[Part, Ints]) -> tuple[bool, float]:
    part, _ = located
    return isinstance(part, SparsePart), get_epsilon(part.dtype)


def _gather_columns(located: list[tuple[Part, Ints]]) -> Blockwise:
    """Join columns from several parts into one part. They must have the same precision."""
    parts = [_as_blockwise(part).select(indices) for part, indices in located]
    table = Table("", parts, parts[0].shape[0], sum(part.shape[1] for part in parts))
    return Blockwise((table.n_rows, table.n_columns), table.read, parts[0].dtype)


def _index_array(array: np.ndarray, rows: Index, columns: Index) -> np.ndarray:
    if columns is ALL and not isinstance(rows, slice) and array.flags.c_contiguous:
        return array.take(rows, axis=0)  # Faster, but it would copy other layouts in full.
    if isinstance(rows, slice) or isinstance(columns, slice):
        return array[rows, columns]
    return array[np.ix_(rows, columns)]


def _read_part(part: Part, rows: Index, columns: Index) -> Floats:
    if isinstance(part, Blockwise):
        block = part.read(rows, columns)
    else:
        block = _index_array(part, rows, columns)
    if block.itemsize <= 8:
        return block.astype(np.float64, copy=False)
    with np.errstate(over="ignore"):  # A long double that overflows is reported as infinite.
        return block.astype(np.float64, copy=False)


def _read_for_kernel(part: Part, rows: Index) -> np.ndarray:
    block = part.read(rows, ALL) if isinstance(part, Blockwise) else part[rows]
    return block if block.dtype in DTYPE_CODES else _read_part(block, ALL, ALL)


def get_epsilon(dtype: np.dtype) -> float:
    """Return the relative rounding error of values of `dtype`, once they are read as float64."""
    return float(np.finfo(dtype).eps) if dtype.itemsize < 8 and dtype.kind == "f" else EPSILON
