"""`FactorMatrix`: rows with thousands of levels, whose covariance matrix is formed sparsely.

The products of two factors' dummy columns are their contingency table, and those with a numeric
column are its sums by level. Once those are summed, a product with a vector reads no rows.
"""

import functools
from typing import Any, NamedTuple, Self

import numpy as np

from fastlin.inputs import Dataset, Table
from fastlin.inputs.factor import NO_COLUMN, FactorSplit
from fastlin.kernels.fixed_effects.effects import Codes
from fastlin.kernels.matrix.cross_tables import split_weights, tabulate_factor
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.matrix.rows import ColumnStatistics, RowMatrix
from fastlin.moments.passes import sum_slots
from fastlin.moments.strategy import compute_approximate_sums
from fastlin.parallel import threads

_MAX_ENTRIES_PER_CODE = 2  # Larger contingency tables are slower to read than the rows are.
_MAX_DENSE_COLUMNS = 512  # The products of more would cost more than iterating on the rows.
_MIN_THREADED_ENTRIES = 200_000
_BLOCK_ELEMENTS = 1 << 16


class FactorPair(NamedTuple):
    """Two factors, as a graph whose vertices are slots and whose edges are their table."""

    first: int
    signs: Floats
    """1 for the slots of the `first` factor, -1 for those of the second, and otherwise 0."""
    ends: Ints
    """Indexed [end, edge]."""
    frequencies: Floats

    def link_slots(self, nodes: Ints) -> tuple[Any, Ints]:
        """Merge each slot into its node. Return the COO graph, and each slot's connected set."""
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import connected_components

        graph = csr_array((self.frequencies, tuple(nodes[self.ends])), (len(nodes),) * 2)
        return graph.tocoo(), connected_components(graph, directed=False)[1]


class LevelTables:
    """The weighted contingency tables of some factors. Each is computed on first use."""

    def __init__(self, data: Dataset, n_jobs: int | None) -> None:
        split = FactorSplit.from_table(data.X)
        assert split is not None
        order = np.argsort([-factor.shape[1] for factor in split.factors], kind="stable")
        factors, starts = ([items[f] for f in order] for items in (split.factors, split.starts))
        self.split = split._replace(factors=factors, starts=starts)
        """With the largest factor first, so that the tables' rows are short."""
        self.data, self.n_jobs, self.edges = data, n_jobs, self.split.slot_edges
        self.factor_of_slot = np.repeat(np.arange(len(order)), np.diff(self.edges))
        self.columns = np.arange(self.edges[-1]) + (starts - self.edges[:-1])[self.factor_of_slot]
        """Each slot's column of X. The last slot of each factor has `NO_COLUMN`."""
        self.columns[self.edges[1:] - 1] = NO_COLUMN
        self.couplings: list[FactorPair] | None = None
        """The nested or weakly connected pairs of factors, once a solver finds them."""

    @property
    def is_small(self) -> bool:
        """Whether all the tables are sure to be faster to read than the rows."""
        n, sizes = self.data.X.n_rows, np.diff(self.edges)
        max_entries = np.triu(np.minimum(n, np.outer(sizes, sizes)), 1).sum()
        return bool(max_entries <= _MAX_ENTRIES_PER_CODE * n * len(sizes))

    @functools.cached_property
    def slots(self) -> Codes:
        """Each row's slot in each factor."""
        codes, offsets = self.split.codes, self.split.offsets
        sizes = zip(self.split.factors, self.edges, strict=False)
        entry_slots = np.concatenate([s + f.lookup % (f.shape[1] + 1) for f, s in sizes])
        slots = np.empty((codes.n_rows, codes.n_columns), np.int32)

        def convert_block(rows: slice) -> None:
            entries = np.fmax(codes.read(rows), -1).astype(np.intp)
            slots[rows] = entry_slots.take(entries + (offsets + 1))

        blocks = [*codes.iter_blocks(max_elements=_BLOCK_ELEMENTS)]
        threads.run_tasks(convert_block, blocks, self.n_jobs, uses_blas=False)
        return slots

    @functools.cached_property
    def upper(self) -> Any:
        """The joint frequency of each slot and the slots of later factors, as a CSR matrix."""
        from scipy.sparse import csr_array, vstack

        k, edges = len(self.split.factors), self.edges
        blocks = self.tabulate([(f, range(f + 1, k)) for f in range(k - 1)])
        return vstack([*blocks, csr_array((edges[-1] - edges[-2], edges[-1]))], "csr")

    @functools.cached_property
    def lower(self) -> Any:
        """The transpose of `upper`, which shares its arrays."""
        return self.upper.T

    @functools.cached_property
    def _weighting(self) -> tuple[Ints, Floats]:
        """The rows with positive weight, and `split_weights` unless their weights are equal."""
        weights = self.data.read_weights()
        rows = np.flatnonzero(weights)
        is_uniform = (weights[rows] == weights[rows[0]]).all()
        return rows, np.empty((0, 2)) if is_uniform else split_weights(weights / weights.sum())

    def to_slots(self, values: Floats) -> Floats:
        """Return the entry of `values` for each slot's column, or zero if it has no column."""
        return np.append(values, 0)[self.columns]

    def find_slots(self, n_columns: int) -> Ints:
        """Return each column's slot. A numeric column gets one that has no column."""
        slots = np.full(n_columns + 1, self.edges[1] - 1)
        slots[self.columns] = np.arange(len(self.columns))
        return slots[:-1]

    def tabulate(self, tasks: list[tuple[int, range]]) -> list[Any]:
        """Return a CSR table of joint frequencies for each factor and range of factors."""
        slots, (rows, weights) = self.slots, self._weighting

        def tabulate_task(task: tuple[int, range]) -> Any:
            table = tabulate_factor(slots, weights, rows, self.edges, *task)
            table.data /= 1 if len(weights) else len(rows)
            return table

        return threads.run_tasks(tabulate_task, tasks, self.n_jobs, uses_blas=False)

    def tabulate_pair(self, f: int, g: int) -> FactorPair:
        """Return the entries of `upper` for factor `f` and a later factor `g`."""
        factors, (start, stop) = self.factor_of_slot, self.edges[f : f + 2]
        is_tabulated = "upper" in vars(self)
        table = self.upper[start:stop] if is_tabulated else self.tabulate([(f, range(g, g + 1))])[0]
        table, signs = table.tocoo(), 1.0 * (factors == f) - (factors == g)
        ends, is_edge = np.array([start + table.row, table.col]), factors[table.col] == g
        return FactorPair(f, signs, ends[:, is_edge], table.data[is_edge])


class FactorMatrix(RowMatrix):
    """Rows with at least one factor, and no other sparse columns."""

    @functools.cached_property
    def tables(self) -> LevelTables:
        """The tables, which problems with the same factors and weights share."""
        return LevelTables(self.data, self.n_jobs)

    @property
    def frequencies(self) -> Floats:
        """Each slot's fraction of the total weight."""
        return self._slot_sums[:, -1]

    @property
    def elements_per_row(self) -> int:
        return self.data.X.n_stored_columns + self.n_targets

    def select_columns(self, features: Ints) -> Any:
        return make_row_matrix(self.data._replace(X=self.data.X.select(features)), self.n_jobs)

    def append_columns(self, columns: Table) -> Self:
        extended = super().append_columns(columns)
        extended.tables = self.tables
        return extended

    def select_targets(self, targets: Ints) -> Self:
        subset, n_numeric = super().select_targets(targets), self._dense_data.X.n_columns
        subset.tables = self.tables
        subset._slot_sums = self._slot_sums[:, [*range(n_numeric), *(n_numeric + targets), -1]]
        return subset

    def covariance_matvec(self, vector: Floats, fit_intercept: bool = True) -> Floats:
        if (dense_covariances := self._dense_covariances) is None:
            return super().covariance_matvec(vector, fit_intercept)
        means, is_varying = self.user_means, self.deviations > 0
        tables, columns, dense = self.tables, self.tables.columns, self._dense_columns
        model, frequencies = np.append(vector * is_varying, 0), self.frequencies
        effects, slopes, by_slot = model[columns], model[dense], self._slot_sums[:, :-1]
        n_jobs = self.n_jobs if tables.upper.nnz > _MIN_THREADED_ENTRIES else 1
        halves = [tables.upper, tables.lower]
        cross = np.add(*threads.run_tasks(lambda a: a @ effects, halves, n_jobs, uses_blas=False))
        centred = effects - np.einsum("i,i", frequencies, effects)
        product = np.empty(len(model))
        product[columns] = cross + frequencies * centred + np.einsum("ij,j", by_slot, slopes)
        product[dense] = np.einsum("ij,i", by_slot, effects) + (dense_covariances * slopes).sum(1)
        product = product[:-1] * is_varying
        return product if fit_intercept else product + means * (means * vector).sum()

    def compute_covariances(self, columns: Ints, fit_intercept: bool) -> Floats | None:
        """Return the matrix of `covariance_matvec` for some columns, if it is formed."""
        if (dense_covariances := self._dense_covariances) is None:
            return None
        slots = self.tables.find_slots(self.n_features + self.n_targets)[columns]
        dense = np.flatnonzero(np.isin(columns, self._dense_columns))
        means, deviations = self.user_means[columns], self.deviations[columns]
        joint = self.tables.upper[slots][:, slots].toarray()
        covariances = joint + joint.T - np.outer(*[self.frequencies[slots]] * 2)
        indices = self._dense_columns.searchsorted(columns[dense])
        with_dense = self._slot_sums[np.ix_(slots, indices)]
        with_dense[dense] = dense_covariances[np.ix_(indices, indices)]
        covariances[:, dense], covariances[dense] = with_dense, with_dense.T
        np.fill_diagonal(covariances, deviations**2)
        covariances[:, deviations == 0] = covariances[deviations == 0] = 0
        return covariances if fit_intercept else covariances + np.outer(means, means)

    @functools.cached_property
    def column_statistics(self) -> ColumnStatistics:
        """The statistics, from one pass over the dense columns and one over the codes."""
        edges, frequencies, dense = self.tables.edges, self.frequencies, self._dense_statistics
        # A frequency may round to one, so its complement is the sum of the factor's others.
        is_major = frequencies > 0.75
        minor_totals = np.add.reduceat(frequencies * ~is_major, edges[:-1])
        complements = np.where(is_major, minor_totals[self.tables.factor_of_slot], 1 - frequencies)
        statistics = np.empty((2, self.n_features + self.n_targets + 1))
        statistics[:, self.tables.columns] = frequencies, np.sqrt(frequencies * complements)
        statistics[:, self._dense_columns] = dense.means, dense.deviations
        return ColumnStatistics(statistics[0, :-1], statistics[1, :-1], dense.weight)

    @functools.cached_property
    def _dense_columns(self) -> Ints:
        """The columns of `[X y]` that are not levels."""
        return np.setdiff1d(np.arange(self.n_features + self.n_targets), self.tables.columns, True)

    @functools.cached_property
    def _dense_data(self) -> Dataset:
        return self.data._replace(X=self.data.X.select(self._dense_columns[: -self.n_targets]))

    @functools.cached_property
    def _dense_statistics(self) -> ColumnStatistics:
        try:
            return RowMatrix(self._dense_data, self.n_jobs).column_statistics
        except ValueError:
            self.data.require_valid()  # Its error gives the column in the user's input.
            raise

    @functools.cached_property
    def _slot_sums(self) -> Floats:
        """For each slot, its covariance with each dense column, and then its frequency."""
        split = self.tables.split._replace(numeric=self._dense_data.X)
        means = self._dense_statistics.means
        with np.errstate(over="ignore", invalid="ignore"):
            sums = sum_slots(self.data, split, means, self.n_jobs, has_tables=False)[0][0]
            sums /= sums[: self.tables.edges[1], -1].sum()
            mean_errors = sums[: self.tables.edges[1], :-1].sum(axis=0)
            sums[:, :-1] -= sums[:, -1:] * mean_errors
        return np.asfortranarray(sums)

    @functools.cached_property
    def _dense_covariances(self) -> Floats | None:
        """Those of the dense columns, or None if reading the rows is faster or more accurate."""
        X, y, weights = self._dense_data
        has_large_offset = np.delete(self._has_large_offset, self._dense_columns).any()
        if has_large_offset or X.n_columns > _MAX_DENSE_COLUMNS or not self.tables.is_small:
            return None
        data = Dataset(X.concatenate_columns(y), Table.empty(y.n_rows), weights)
        sums = compute_approximate_sums(data, self.n_jobs)
        return sums.compute_statistics().covariances if sums.exponents is None else None


def make_row_matrix(data: Dataset, n_jobs: int | None, like: RowMatrix | None = None) -> RowMatrix:
    """Return a `FactorMatrix` if all sparse columns are levels, and otherwise a `RowMatrix`.

    With `like`, which must have the same factors, return its type and share its codes.
    """
    if like:
        matrix = type(like)(data, n_jobs)
        if isinstance(like, FactorMatrix) and isinstance(matrix, FactorMatrix):
            matrix.tables.slots = like.tables.slots
        return matrix
    split = FactorSplit.from_table(data.X)
    has_factors = split and not split.numeric.has_sparse_columns
    return (FactorMatrix if has_factors else RowMatrix)(data, n_jobs)
