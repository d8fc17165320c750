"""`Dataset`: the features, targets and weights of one fit."""

from typing import Any, NamedTuple

import numpy as np

from fastlin.inputs.conversion import as_features, as_table, as_weights, require_same_rows
from fastlin.inputs.frame import require_no_stored_index
from fastlin.inputs.indexes import require_same_order
from fastlin.inputs.schema import Schema
from fastlin.inputs.table import ALL, Index, Table
from fastlin.inputs.validation import require_finite, require_valid_weights
from fastlin.kernels.runtime.jit import Floats, Ints


class Dataset(NamedTuple):
    """Tables of equal length. Their elements have not been validated."""

    X: Table
    y: Table
    weights: Table | None = None

    @classmethod
    def from_arguments(cls, X: Any, y: Any, sample_weight: Any = None) -> "Dataset":
        """Wrap numeric arguments. For categories and missing values, use `InputOptions`."""
        return cls.from_features(as_features(X), X, y, sample_weight)

    @classmethod
    def from_features(cls, features: Table, X: Any, y: Any, sample_weight: Any) -> "Dataset":
        """Like `from_arguments`, where X has already been wrapped as `features`."""
        require_no_stored_index(X, features.names, "X")
        targets = as_table(y, "y")
        require_same_rows(features, targets)
        require_same_order(X=X, y=y, sample_weight=sample_weight)
        return cls(features, targets, as_weights(sample_weight, features))

    @property
    def schema(self) -> Schema:
        """The names, counts and levels of the columns."""
        return Schema.from_tables(self.X, self.y)

    def read_weights(self, rows: Index = ALL) -> Floats:
        """Return the weights of `rows`, or ones if unweighted. The result may be a view."""
        if self.weights:
            return self.weights.read(rows)[:, 0]
        return np.ones(len(range(self.X.n_rows)[rows] if isinstance(rows, slice) else rows))

    def count_samples(self) -> int:
        """Return the number of rows with positive weight."""
        if not self.weights:
            return self.X.n_rows
        blocks = map(self.read_weights, self.weights.iter_blocks())
        return sum(int(np.count_nonzero(block)) for block in blocks)

    def take(self, rows: range | Ints) -> "Dataset":
        """Return the given rows, without copying dense ones."""
        X, y, weights = self
        return Dataset(X.take(rows), y.take(rows), weights and weights.take(rows))

    def load_rows(self, rows: Index) -> "Dataset":
        """Return a block of rows, converted once for several reads."""
        X, y, weights = self
        return Dataset(X.load_rows(rows), y.load_rows(rows), weights and weights.load_rows(rows))

    def select(self, features: Ints, targets: Ints) -> "Dataset":
        """Return other features and targets, given their ascending indices in `[X y]`."""
        y = self.X.concatenate_columns(self.y).select(targets)
        return Dataset(self.X.select(features), y, self.weights)

    def with_target(self, target: int) -> "Dataset":
        """Return the problem for one column of y."""
        return self if self.y.n_columns == 1 else self._replace(y=self.y.select(np.array([target])))

    def copy_rows(self, rows: Index) -> "Dataset":
        """Return the given rows as float64 arrays."""
        blocks = [table and _copy_table_rows(table, rows) for table in self]
        return Dataset(*blocks)  # type: ignore[arg-type]

    def require_valid(self) -> None:
        """Raise for the first non-finite element, or for invalid weights."""
        require_finite(*self, suggest_drop=self.X.argument == "X")
        require_valid_weights(self.weights)


def _copy_table_rows(table: Table, rows: Index) -> Table:
    block = table.read(rows)
    return Table(table.argument, [block] if table.parts else [], *block.shape)
