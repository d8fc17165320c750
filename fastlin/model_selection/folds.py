"""Splitting data into training and test sets, and measuring errors on the test sets.

Training moments are merged from parts. Subtracting the test set's moments would lose digits.
If X is imputed, both sets of a fold are filled with the means of its training rows.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from fastlin.inputs import Dataset, as_table
from fastlin.inputs.imputation import refill_with_means
from fastlin.inputs.levels import Encoding
from fastlin.inputs.table import as_index, as_range
from fastlin.inputs.validation import NoWeightError, has_nonzero
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.matrix import DesignMatrix, GramMatrix, RowMatrix
from fastlin.matrix.factors import make_row_matrix
from fastlin.model_selection import metrics
from fastlin.moments import CentredSums, compute_sums
from fastlin.parallel.blas import serial_blas
from fastlin.solvers import dispatch
from fastlin.solvers.dispatch import Method, Task
from fastlin.solvers.solution import Solution

RowIndices = range | Ints
_MAX_MOMENTS_BYTES = 1 << 30  # The memory limit for storing the moments of all parts.
_MIN_BLAS_OPERATIONS = 1e7  # Fewer take under 10 ms in double-double.
_MAX_CANCELLATION = 1e5  # A float64 sum has 11 digits if its terms are at most this much larger.


class MergeTree:
    """A segment tree of moments, which merges any range of parts in O(log n) steps."""

    def __init__(self, parts: Sequence[CentredSums]) -> None:
        self.parts = parts
        encodings = [part.encoding for part in parts if part.encoding]
        self.encoding = functools.reduce(Encoding.union, encodings) if encodings else None
        self._cache: dict[range, CentredSums] = {}

    def merge_parts(self, indices: range | Ints) -> CentredSums:
        """Merge the parts at `indices`, with a column for every level that any part has."""
        indices = np.asarray(indices)
        runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
        root = range(len(self.parts))
        nodes = [n for run in runs for n in self._find_nodes(range(run[0], run[-1] + 1), root)]
        merged = functools.reduce(CentredSums.merge, map(self._merge_node, nodes))
        return merged.with_features(self.encoding)

    def _find_nodes(self, query: range, node: range) -> list[range]:
        if query.start <= node.start and node.stop <= query.stop:
            return [node]
        if query.stop <= node.start or node.stop <= query.start:
            return []
        return [n for child in _split_node(node) for n in self._find_nodes(query, child)]

    def _merge_node(self, node: range) -> CentredSums:
        if len(node) == 1:
            return self.parts[node.start]
        if node not in self._cache:
            self._cache[node] = CentredSums.merge(*map(self._merge_node, _split_node(node)))
        return self._cache[node]


def _split_node(node: range) -> tuple[range, range]:
    return node[: len(node) // 2], node[len(node) // 2 :]


class Split(NamedTuple):
    """Rows to train and to test on. A `train` of None is all rows not in `test`."""

    train: RowIndices | None
    test: RowIndices


class Fold(NamedTuple):
    """A split's data. `test_rows` is None if the fold was built from moments, without rows."""

    train: DesignMatrix
    test: DesignMatrix
    test_rows: RowIndices | None = None


def make_consecutive_splits(n_rows: int, n_folds: int, retained: Ints | None = None) -> list[Split]:
    """Return the splits of scikit-learn's `KFold`, of all rows or of the `retained` rows."""
    if retained is None:
        edges = compute_fold_edges(n_rows, n_folds)
    else:
        inner_edges = compute_fold_edges(len(retained), n_folds)[1:-1]
        edges = [0, *retained[inner_edges].tolist(), n_rows]
    return [Split(None, range(*ends)) for ends in itertools.pairwise(edges)]


def compute_fold_edges(n_rows: int, n_folds: int) -> list[int]:
    """Return the row at which each fold of `KFold` starts, and where the last ends."""
    if not 2 <= n_folds <= n_rows:
        raise ValueError(
            f"cv must be from 2 to the number of rows, but cv={n_folds} and n_samples={n_rows}."
        )
    size, n_longer = divmod(n_rows, n_folds)
    return [k * size + min(k, n_longer) for k in range(n_folds + 1)]


def read_splits(
    n_rows: int, raw_splits: Iterable[tuple[np.ndarray, np.ndarray]], retained: Ints | None = None
) -> list[Split]:
    """Validate (train, test) row indices or masks. They index `retained`, if it is given."""
    splits, indices = [], np.arange(n_rows) if retained is None else retained
    for k, split in enumerate(raw_splits):
        try:
            train, test = (indices[r] if len(r) else indices[:0] for r in map(np.asarray, split))
        except IndexError as error:
            raise ValueError(f"Fold {k} of cv has invalid row indices for X: {error}") from None
        if not (len(train) and len(test)):
            raise ValueError(f"Fold {k} of cv has an empty training or test set.")
        is_used = np.zeros(n_rows, bool)
        is_used[train] = is_used[test] = True
        is_complement = len(train) + len(test) == len(indices) == np.count_nonzero(is_used)
        splits.append(Split(None if is_complement else as_range(train), as_range(test)))
    if not splits:
        raise ValueError("cv yielded no splits. Is it an exhausted generator?")
    return splits


def make_folds(
    data: Dataset, splits: list[Split], task: Task, n_jobs: int | None
) -> tuple[DesignMatrix, Iterator[Fold]]:
    """Return all the data and each fold, as moments if that is the task's method.

    Splits that partition the rows, or that are all ranges of rows, take one pass over the data:
    each part is summarised once, and the folds are merged from the parts. With few rows, merging
    costs more than reading them again, so each fold gets its own pass.
    """
    if dispatch.select_method_for_dataset(data, task) is not Method.GRAM:
        data.require_valid()
        rows = dispatch.build_row_matrix(data, task, n_jobs)
        return rows, (_make_masked_fold(rows, k, split) for k, split in enumerate(splits))

    def sum_rows(k: int, rows: RowIndices) -> CentredSums:
        try:
            return compute_sums(data.take(rows), n_jobs)
        except ValueError as error:
            data.require_valid()  # Report an invalid element by its row in X, not in the fold.
            raise _make_weight_error(k) if isinstance(error, NoWeightError) else error from None

    n, p = data.X.n_rows, data.X.n_columns
    max_train_rows = max(n - len(s.test) if s.train is None else len(s.train) for s in splits)
    if dispatch.should_refit_folds(data, max_train_rows):
        matrix, rows = GramMatrix(compute_sums(data, n_jobs)), RowMatrix(data, n_jobs)
        return matrix, (_make_gathered_fold(rows, k, s, task) for k, s in enumerate(splits))
    if dispatch.should_iterate_on_folds(data):
        matrix, rows = GramMatrix(compute_sums(data, n_jobs)), make_row_matrix(data, n_jobs)
        return matrix, (_make_masked_fold(rows, k, split) for k, split in enumerate(splits))
    max_parts = _MAX_MOMENTS_BYTES // (32 * p * (p + data.y.n_columns))
    if _is_partition(splits, data) and 1 < len(splits) < max_parts:
        parts = [sum_rows(k, split.test) for k, split in enumerate(splits)]
        matrix, folds = merge_folds(parts, make_consecutive_splits(len(parts), len(parts)))
        return matrix, map(_set_test_rows, folds, splits)
    edges = _find_range_edges(splits, n) or []
    ranges = [*itertools.starmap(range, itertools.pairwise(edges))]
    weights = data.weights
    if 0 < len(edges) < max_parts and (
        not weights or all(has_nonzero(weights.take(r)) for r in ranges)
    ):
        parts = [sum_rows(0, rows) for rows in ranges]
        part_splits = [Split(*(_find_intervals(rows, edges) for rows in split)) for split in splits]
        matrix, folds = merge_folds(parts, part_splits)
        return matrix, map(_set_test_rows, folds, splits)

    def sum_fold(k: int, split: Split) -> Fold:
        train, test = sum_rows(k, _get_train_rows(split, n)), sum_rows(k, split.test)
        return _set_test_rows(_make_moments_fold(train, test), split)

    return GramMatrix(compute_sums(data, n_jobs)), itertools.starmap(sum_fold, enumerate(splits))


def merge_folds(
    parts: Sequence[CentredSums], splits: list[Split]
) -> tuple[GramMatrix, Iterator[Fold]]:
    """Return the merge of all parts, and each fold. Here `splits` index parts, not rows."""
    tree, n_parts = MergeTree(parts), len(parts)

    def merge_fold(split: Split) -> Fold:
        train, test = map(tree.merge_parts, (_get_train_rows(split, n_parts), split.test))
        return _make_moments_fold(train, test)

    return GramMatrix(tree.merge_parts(range(n_parts)).refill_with_means()), map(merge_fold, splits)


def compute_test_errors(test: DesignMatrix, path: Solution) -> metrics.ErrorMeans:
    """Return a path's squared errors by [alpha, target]. Absolute errors are not measured."""
    shape = path.intercept.shape
    test = test if path.features is None else test.select_columns(path.features)
    if isinstance(test, RowMatrix):
        # Measure all solutions in one call, by repeating y's columns for each alpha.
        predicted = test.matvec(path.coef.reshape(-1, test.n_features), path.intercept.ravel())
        y_true = as_table(np.tile(test.data.y.read(), len(path.coef)), "y")
        _, *fields, n_rows = metrics.measure_errors(
            y_true, as_table(predicted, "the prediction"), test.data.weights, test.n_jobs
        )
        squared, variance, unit = (np.reshape(field, shape) for field in fields)
        return metrics.ErrorMeans(None, squared, variance, unit, n_rows)
    sums = test.compute_moments()
    units = sums.units
    coef = units.coef.to_scaled(path.coef)
    intercepts = units.target_values.to_scaled(path.intercept)
    squared = np.maximum(_compute_path_rss(sums, coef, intercepts), 0) / sums.weight
    variance = np.broadcast_to(sums.norms[sums.n_features :] ** 2 / sums.weight, shape)
    unit = units.target_values.to_user(np.ones(shape))
    return metrics.ErrorMeans(None, squared, variance, unit, sums.n_samples)


def _compute_path_rss(sums: CentredSums, coef: Floats, intercepts: Floats) -> Floats:
    """Return the RSS by [alpha, target], with BLAS unless cancellation needs double-double."""
    p, products, means, norms = sums.n_features, sums.products[0], sums.means[0], sums.norms
    # Double-double takes 16 times as long for each product, but skips zero coefficients.
    if (np.count_nonzero(coef) - coef.size / 16) * p < _MIN_BLAS_OPERATIONS:
        return np.asarray(sums.compute_rss(coef, intercepts)[0])
    with serial_blas:
        factors = np.tensordot(coef, products[:, :p], axes=1) - 2 * products[:, p:].T
        bias, magnitudes = means[p:] - intercepts - coef @ means[:p], np.abs(coef)
        rss: Floats = sums.squares[0, p:] + np.vecdot(factors, coef) + sums.weight * bias**2
        bias_terms = np.abs(means[p:]) + magnitudes @ np.abs(means[:p])
        terms = (norms[p:] + magnitudes @ norms[:p]) ** 2 + sums.weight * np.abs(bias) * bias_terms
    if len(targets := np.flatnonzero(~(terms < _MAX_CANCELLATION * rss).all(axis=0))):
        selected = sums.select(np.arange(p), targets)
        rss[:, targets] = selected.compute_rss(coef[:, targets], intercepts[:, targets])[0]
    return rss


def _make_moments_fold(train: CentredSums, test: CentredSums) -> Fold:
    train = train.refill_with_means()
    return Fold(GramMatrix(train), GramMatrix(test.with_fill_values(train.fill_values)))


def _set_test_rows(fold: Fold, split: Split) -> Fold:
    return fold._replace(test_rows=split.test)


def _find_range_edges(splits: list[Split], n_rows: int) -> list[int] | None:
    """Return the sorted boundaries of all train and test sets, or None unless each is a range."""
    sets = [rows for split in splits for rows in split if rows is not None]
    if not all(isinstance(rows, range) for rows in sets):
        return None
    return sorted({0, n_rows, *(int(end) for rows in sets for end in (rows[0], rows[-1] + 1))})


def _find_intervals(rows: Any, edges: list[int]) -> Any:
    """Return which of the intervals between `edges` a range of rows covers. None stays None."""
    return rows and range(edges.index(rows.start), edges.index(rows.stop))


def _is_partition(splits: list[Split], data: Dataset) -> bool:
    """Return whether the test sets partition the rows with positive weight."""
    if any(split.train is not None for split in splits):
        return False
    is_tested = np.zeros(data.X.n_rows, bool)
    for split in splits:
        is_tested[as_index(split.test)] = True
    if sum(len(split.test) for split in splits) != np.count_nonzero(is_tested):
        return False
    return bool(is_tested.all() or not data.read_weights(np.flatnonzero(~is_tested)).any())


def _get_train_rows(split: Split, n_rows: int) -> RowIndices:
    if split.train is not None:
        return split.train
    return np.delete(np.arange(n_rows), as_index(split.test))


def _make_masked_fold(rows: RowMatrix, k: int, split: Split) -> Fold:
    """Return a fold that avoids copying X, by giving zero weight to all but its training rows."""
    data, n = rows.data, rows.data.X.n_rows
    weights = np.bincount(_get_train_rows(split, n), minlength=n) * data.read_weights()
    train_weights = as_table(weights, "sample_weight")
    data = data._replace(X=refill_with_means(data.X, train_weights, rows.n_jobs)[0])
    train, test = data._replace(weights=train_weights), data.take(split.test)
    if not weights.any() or (test.weights and not has_nonzero(test.weights)):
        raise _make_weight_error(k)
    return Fold(
        make_row_matrix(train, rows.n_jobs, like=rows), RowMatrix(test, rows.n_jobs), split.test
    )


def _make_gathered_fold(rows: RowMatrix, k: int, split: Split, task: Task) -> Fold:
    """Return a fold of only the training rows, for the method that their shape selects."""
    fold = _make_masked_fold(rows, k, split)
    data = rows.data._replace(X=cast(RowMatrix, fold.train).data.X)
    train = data.take(_get_train_rows(split, data.X.n_rows))
    return fold._replace(train=dispatch.build_matrix(train, task, rows.n_jobs))


def _make_weight_error(k: int) -> ValueError:
    return ValueError(
        f"Fold {k} of cv has a sample_weight of zero in all its training or all its test rows."
    )
