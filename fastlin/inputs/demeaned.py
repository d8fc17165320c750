"""`DemeanedPart`: sparse columns minus their fitted effects, which are dense but never formed."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastlin.inputs.arrays import to_dense
from fastlin.inputs.table import Blockwise, Index, Sparse, SparsePart, Table, as_index
from fastlin.kernels.runtime.jit import Floats, Ints


@dataclass(frozen=True)
class SparseEffects:
    """The effects `pivot_means + basis @ coef`, indexed [level, column].

    The pivot is the factor with the most levels. Only the other factors need dense effects, `coef`.
    """

    pivot_means: Any
    """Each column's mean in each level of the pivot. It is a sparse matrix if most are zero."""
    basis: Any
    """A sparse column for each level of the other factors: its indicator, less its pivot means."""
    coef: Floats

    def __matmul__(self, vectors: Floats) -> Floats:
        return self.pivot_means @ vectors + self.basis @ (self.coef @ vectors)

    def rmatmul(self, sums: Floats) -> Floats:
        """Return `effects.T @ sums`."""
        return self.pivot_means.T @ sums + self.coef.T @ (self.basis.T @ sums)

    @functools.cached_property
    def matrix(self) -> Any:
        """The effects as one matrix, which is dense if there are several factors."""
        return self.basis @ self.coef + self.pivot_means if len(self.coef) else self.pivot_means


@dataclass(frozen=True, kw_only=True)
class DemeanedPart(SparsePart):
    """The columns `[Z - D @ effects, dense]`, for sparse Z and the levels' indicators D."""

    sparse: Table
    """`[Z D]`."""
    effects: SparseEffects
    dense: Floats
    order: Ints
    """The index in the part of each column of Z, and then of each column of `dense`."""

    @classmethod
    def from_arrays(
        cls, sparse: Table, effects: SparseEffects, dense: Floats, order: Ints
    ) -> "DemeanedPart":
        """Build a part whose blocks are computed on demand."""

        def densify(rows: Index, columns: Index) -> Floats:
            return part._subtract_effects(part.matrix[rows], dense[rows])[:, columns]

        shape = len(dense), len(order)
        part = cls(shape, densify, sparse=sparse, effects=effects, dense=dense, order=order)
        return part

    @classmethod
    def from_table(cls, table: Table) -> "DemeanedPart | None":
        """Return the table's part, or None if it has other parts."""
        return table.parts[0] if [*map(type, table.parts)] == [cls] else None  # type: ignore[return-value]

    @property
    def n_sparse(self) -> int:
        """The number of columns of Z."""
        return int(self.effects.coef.shape[1])

    @functools.cached_property
    def matrix(self) -> Any:
        """`[Z D]` as a CSR matrix, which a fit with classical errors seldom needs."""
        return self.sparse.to_csr().astype(float, copy=False)

    def take(self, rows: range | Ints) -> "DemeanedPart":
        """Return the given rows."""
        if isinstance(rows, range) and rows == range(len(self.dense)):
            return self
        matrix = Sparse.from_csr(self.matrix[index := as_index(rows)])
        sparse = Table("data", [matrix], *matrix.shape)
        return self.from_arrays(sparse, self.effects, self.dense[index], self.order)

    def select(self, columns: Ints) -> Blockwise:
        """Return the given columns, which must be in ascending order."""
        is_selected, effects = np.isin(self.order, columns), self.effects
        indices = np.flatnonzero(is_selected[: self.n_sparse])
        order = np.searchsorted(columns, self.order[is_selected])
        dense = self.dense.compress(is_selected[self.n_sparse :], axis=1)
        if not len(indices):
            return Blockwise(dense.shape, lambda rows, indices: dense[rows][:, indices])
        if len(indices) < self.n_sparse:
            means, coef = effects.pivot_means[:, indices], effects.coef.take(indices, axis=1)
            effects = replace(effects, pivot_means=means, coef=coef)
        sparse = self.sparse.select(np.r_[indices, self.n_sparse : self.sparse.n_columns])
        return self.from_arrays(sparse, effects, dense, order)

    def append_dense(self, columns: Floats) -> "DemeanedPart":
        """Return these columns followed by others, which are demeaned already."""
        order = np.append(self.order, len(self.order) + np.arange(columns.shape[1]))
        return self.from_arrays(self.sparse, self.effects, np.hstack([self.dense, columns]), order)

    def combine_rows(self, multipliers: Any) -> Floats:
        """Return `multipliers @ columns`, for a sparse matrix of multipliers."""
        return self._subtract_effects(multipliers @ self.matrix, multipliers @ self.dense)

    def split_coef(self, coef: Floats) -> tuple[Floats, Floats]:
        """Return the a and b for which `matrix @ a + dense @ b` is `columns @ coef.T`."""
        sparse, dense = np.split(coef.T[self.order], [self.n_sparse])
        return np.vstack([sparse, -(self.effects @ sparse)]), dense

    def _subtract_effects(self, matrix: Any, dense: Floats) -> Floats:
        fitted = to_dense(matrix[:, self.n_sparse :] @ self.effects.matrix)
        block = matrix[:, : self.n_sparse].toarray() - fitted
        return np.hstack([block, dense]).take(np.argsort(self.order), axis=1)
