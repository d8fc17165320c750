"""Streams of batches. The next batch is read while the current one is being processed."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

from fastlin.inputs import Dataset, InputOptions, Table
from fastlin.inputs.dask import is_dask
from fastlin.inputs.frame import Frame, list_column_labels, list_index_columns
from fastlin.inputs.names import get_text_names
from fastlin.parallel import threads
from fastlin.parallel.pool import submit
from fastlin.parallel.progress import progress_bar
from fastlin.streaming.files import find_stored_indexes, is_dataset
from fastlin.streaming.readers import (
    Reader,
    open_readers,
    open_row_groups,
    require_columns,
    require_dataset_columns,
    wrap_batches,
)
from fastlin.streaming.source import (
    Batch,
    BatchError,
    BatchFunction,
    BatchSource,
    add_results,
    prefix_errors,
    read_batch,
)

# The number of row groups that are queued for each thread, which bounds the results in memory.
_MAX_TASKS_PER_THREAD = 8
# With fewer row groups than this for each thread, each gets a thread. Otherwise cores would be idle
# while the last ones finish.
_MIN_TASKS_PER_THREAD = 3
_MIN_FEATURES_TO_COPY = 64  # With fewer, summing a batch takes no longer than copying it.

ColumnNames = str | list[str] | None


class ColumnRoles(NamedTuple):
    """The columns to take from batches that are tables. Without a `target`, batches are tuples."""

    target: ColumnNames = None
    features: ColumnNames = None
    weights: ColumnNames = None
    groups: ColumnNames = None

    @classmethod
    def from_arguments(
        cls, target: Any, features: Any, weights: Any, groups: Any = None
    ) -> "ColumnRoles":
        """Accept a name, or any collection of names, for each role."""
        roles = dict(zip(cls._fields, (target, features, weights, groups), strict=True))
        for role, names in roles.items():
            if names is not None and not isinstance(names, str):
                roles[role] = names = list(names) if isinstance(names, Iterable) else []
                if not (names and all(isinstance(name, str) for name in names)):
                    raise ValueError(f"With batches, {role} must be one or more column names.")
        if target is None and any(roles.values()):
            raise ValueError("Column names were passed without target=.")
        return cls(**roles)

    def with_fitted_features(self, options: InputOptions) -> "ColumnRoles":
        """If the rows must match a fit with named columns, let those be the default features."""
        names = options.schema and get_text_names(options.schema.feature_names)
        return self._replace(features=self.features or [*names]) if names and self.target else self

    def list_non_features(self) -> list[str]:
        """Return the names of the columns that are not features."""
        return [
            name for role in (self.target, self.weights, self.groups) for name in _as_list(role)
        ]

    def resolve_names(self, table: Any, index_columns: Iterable[str] = ()) -> list[ColumnNames]:
        """Return the names for X, y, the weights and the groups among a table's columns."""
        present = list_column_labels(table)
        excluded = [*self.list_non_features(), *list_index_columns(table), *index_columns]
        features = _as_list(self.features) or [name for name in present if name not in excluded]
        require_columns(present, [*features, *self.list_non_features()])
        return [features, self.target, self.weights, self.groups]


class _RowGroupResult(NamedTuple):
    """The sum over a row group's batches, up to any that is invalid."""

    total: Any
    n_batches: int
    error: ValueError | None = None


@dataclasses.dataclass
class StreamSource(BatchSource):
    """An iterable of tuples or tables, or a dataset, lazy frame or relation that yields tables."""

    options: InputOptions
    batches: Any
    roles: ColumnRoles
    progress: bool
    accepts_groups: bool
    counts_unweighted_rows: bool = False
    """See `read_batch`."""

    def __post_init__(self) -> None:
        source, roles = self.batches, self.roles
        if is_dataset(source):
            require_dataset_columns(source, roles.list_non_features())
        used_columns = _as_list(roles.features) + roles.list_non_features()
        self._names = [*dict.fromkeys(used_columns)] if roles.features else None
        self._index_columns = [] if roles.features else find_stored_indexes(source)
        schema, is_imputed = self.options.schema, self.options.missing == "impute"
        self._feature_order = [*(get_text_names(schema and schema.feature_names) or ())]
        self._required = roles.list_non_features() if is_imputed else None
        named = _as_list(roles.features) or self.options.list_categorical_names()
        # With imputation, a feature that the user names need not be in every batch.
        self._optional_features = named if is_imputed else []
        self._seen_columns: set[str] = set()

    def reduce_parts(
        self, get_function: Callable[[int], BatchFunction | None], n_jobs: int | None
    ) -> Any:
        """Return the sum, in order, of `get_function(k)` over the batches of each part k.

        Parts are those of `open_readers`. One whose function is None is skipped.
        """
        source = self.batches
        readers: Iterable[Reader]
        if self.roles.target is None and not is_dask(source):
            readers, is_immutable = wrap_batches(source), isinstance(source, list | tuple)
        else:
            readers, is_immutable = open_readers(source, self._names, self._required)
        tasks = (
            (function, item)
            for part, read in enumerate(readers)
            if (function := get_function(part))
            for item in read()
        )
        with progress_bar(self.progress, unit=" rows", unit_scale=True) as add_progress:
            return self._reduce_in_order(tasks, is_immutable, n_jobs, add_progress)

    def reduce_sequentially(self, function: BatchFunction, n_jobs: int | None) -> Any:
        """Like `reduce`, for a function with state: each call ends before the next one starts."""
        return self.require_rows(self.reduce_parts(lambda _: function, n_jobs))

    def _reduce(self, function: BatchFunction, n_jobs: int | None) -> Any:
        roles = self.roles
        columns = self._names, self._required
        readers = roles.target and open_row_groups(self.batches, *columns, bool(roles.groups))
        if not readers:
            return self.reduce_parts(lambda _: function, n_jobs)
        with progress_bar(self.progress, unit=" rows", unit_scale=True) as add_progress:
            return self._reduce_row_groups(readers, function, n_jobs, add_progress)

    def require_rows(self, total: Any) -> Any:
        """Also raise for a feature that no batch has, which is a mistake even with imputation."""
        if self._seen_columns:
            require_columns(sorted(self._seen_columns), self._optional_features)
        return super().require_rows(total)

    def _describe_empty(self) -> str:
        hint = " Is batches an exhausted generator?" * isinstance(self.batches, Iterator)
        return (
            "The batches hold no rows, or sample_weight is zero for every row that has no missing "
            f"value.{hint}"
        )

    def _read_item(self, item: Any, options: InputOptions) -> Batch | None:
        """Validate one item of the stream."""
        if self.roles.target is None:
            if not (isinstance(item, tuple | list) and 2 <= len(item) <= 3 + self.accepts_groups):
                raise ValueError(
                    f"expected (X, y) or (X, y, weights), not {type(item).__name__}. "
                    "For tables, name the target column with target=."
                )
            X, frame = item[0], Frame.from_table(item[0], "X")
            if frame and frame.labels == frame.names:
                names = self._order_features(self._add_optional_features(frame).names)
                X = X if names == frame.names else frame.with_null_columns(names).select(names)
            return self._read_arguments(options, X, *item[1:])
        if (frame := Frame.from_table(item, "the table")) is None:
            raise ValueError(f"with target=, expected a table, not {type(item).__name__}.")
        frame = self._add_optional_features(frame)
        roles = self.roles.resolve_names(frame.native, self._index_columns)
        roles[0] = features = self._order_features(_as_list(roles[0]))
        frame = frame.with_null_columns(features)
        arguments = (None if names is None else frame.select(names) for names in roles)
        batch = self._read_arguments(options, *arguments)
        if batch and isinstance(self.roles.target, str):
            batch.data.y.names = (self.roles.target,)  # An Arrow column has no name.
        return batch

    def _add_optional_features(self, frame: Frame) -> Frame:
        """Record the frame's columns, and add nulls for the optional features that it lacks."""
        if self._optional_features:
            self._seen_columns.update(frame.names)
        return frame.with_null_columns(self._optional_features)

    def _read_arguments(self, options: InputOptions, *arguments: Any) -> Batch | None:
        return read_batch(options, *arguments, counts_unweighted_rows=self.counts_unweighted_rows)

    def _order_features(self, names: list[str]) -> list[str]:
        """Return the fit's names, or else the first batch's, if `names` can stand for them."""
        expected = self._feature_order = self._feature_order or names
        may_lack_columns = self.options.missing == "impute"
        is_match = {*names} <= {*expected} and (may_lack_columns or len(names) == len(expected))
        return expected if is_match else names

    def _reduce_row_groups(
        self,
        readers: Iterator[Callable[[], Any]],
        function: BatchFunction,
        n_jobs: int | None,
        add_progress: Callable[[int], None],
    ) -> Any:
        """Let each thread decode a row group, and process each batch while it is in the cache."""
        options = self.options._replace(n_jobs=1)

        def reduce_row_group(read: Callable[[], Any]) -> _RowGroupResult:
            total, n_batches = None, 0
            for item in read():
                try:
                    batch = self._read_item(item, options)
                    total = add_results(total, batch and function(batch, 1))
                except ValueError as error:  # Only the caller knows the batch's overall index.
                    return _RowGroupResult(total, n_batches, error)
                n_batches += 1
                add_progress(len(item))
            return _RowGroupResult(total, n_batches)

        total, index, n_threads = None, 0, threads.count_threads(n_jobs)
        try:
            while tasks := list(itertools.islice(readers, _MAX_TASKS_PER_THREAD * n_threads)):
                is_small = 1 < n_threads < len(tasks) < _MIN_TASKS_PER_THREAD * n_threads
                n_workers = len(tasks) if n_jobs is None and is_small else n_jobs
                for result in threads.run_tasks(reduce_row_group, tasks, n_workers):
                    with prefix_errors(f"Batch {index}"):
                        total = add_results(total, result.total)
                    index += result.n_batches
                    if result.error:
                        raise BatchError(f"Batch {index}: {result.error}")
        except BatchError as error:
            error.total_before = total
            raise
        return total

    def _reduce_in_order(
        self,
        tasks: Iterable[tuple[BatchFunction, Any]],
        is_immutable: bool,
        n_jobs: int | None,
        add_progress: Callable[[int], None],
    ) -> Any:
        total, pending = None, _make_done_future(None)

        def add_batch(function: BatchFunction, total: Any, prefix: str, batch: Batch) -> Any:
            with prefix_errors(prefix):
                return add_results(total, function(batch, n_jobs))

        try:
            # The caller's thread reads, since a database cursor may be bound to it.
            for index, (function, item) in enumerate(tasks):
                total, prefix = pending.result(), f"Batch {index}"
                with prefix_errors(prefix):
                    batch = self._read_item(item, self.options)
                if batch is None:
                    continue
                if snapshot := batch if is_immutable else _copy_if_faster(batch):
                    pending = submit(
                        functools.partial(add_batch, function, total, prefix, snapshot)
                    )
                else:
                    pending = _make_done_future(add_batch(function, total, prefix, batch))
                add_progress(batch.data.X.n_rows)
            return pending.result()
        except BatchError as error:
            error.total_before = total
            raise
        finally:
            wait([pending])


def map_batches(
    source: Any, names: list[str] | None, function: Callable[[Any], Any], is_imputed: bool
) -> Iterator[Any]:
    """Yield `function(X)` for each batch. From a table, X is the columns in `names`, if any."""
    is_matrix = len(getattr(source, "shape", ())) == 2 and not hasattr(source, "columns")
    source = stream_dask_frame(source)
    source = [source] if is_matrix and not is_dask(source) else source
    readers, _ = open_readers(source, names, [] if is_imputed else None)

    def iter_results() -> Iterator[Any]:
        for index, batch in enumerate(batch for read in readers for batch in read()):
            with prefix_errors(f"Batch {index}"):
                if isinstance(batch, tuple) and batch and len(getattr(batch[0], "shape", ())) == 2:
                    batch = batch[0]
                elif names and (frame := Frame.from_table(batch, "the table")):
                    require_columns(list_column_labels(frame.native), names)
                    batch = frame.select(names)
                result = function(batch)
            yield result

    return iter_results()


def is_dask_frame(source: Any) -> bool:
    """Return whether `source` is a Dask collection with named columns."""
    return is_dask(source) and hasattr(source, "columns")


def stream_dask_frame(source: Any) -> Any:
    """Return a generator of a Dask frame's partitions, or any other source unchanged."""
    if is_dask_frame(source):
        return (partition.compute() for partition in source.to_delayed())
    return source


def _make_done_future(result: Any) -> Future[Any]:
    future = Future[Any]()
    future.set_result(result)
    return future


def _copy_if_faster(batch: Batch) -> Batch | None:
    """Return a copy to process while the next batch is read, if that saves time."""
    data, groups = batch
    is_in_place = all(table.is_in_place for table in data if table)
    if data.X.n_columns < _MIN_FEATURES_TO_COPY or groups is not None or not is_in_place:
        return None
    weights = data.weights and _copy_table(data.weights)
    return Batch(Dataset(_copy_table(data.X), _copy_table(data.y), weights))


def _copy_table(table: Table) -> Table:
    parts = [copy.copy(part) for part in table.parts]
    unimputed = table.unimputed and dataclasses.replace(table.unimputed, parts=parts)
    return dataclasses.replace(table, parts=parts, unimputed=unimputed)


def _as_list(names: ColumnNames) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)
