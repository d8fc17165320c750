"""`BatchSource`: one interface for reducing over rows, whether in memory, in Dask or streamed."""

import abc
import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from fastlin.inputs import Dataset, InputOptions, require_same_order
from fastlin.inputs.conversion import NoRowsError, as_table
from fastlin.inputs.dask import has_rows
from fastlin.inputs.validation import NoWeightError
from fastlin.streaming.readers import get_length

Item = TypeVar("Item")


class Batch(NamedTuple):
    """Validated rows, with their cluster or group labels as the user passed them."""

    data: Dataset
    groups: Any = None


BatchFunction = Callable[[Batch, int | None], Any]
"""Takes a batch and `n_jobs`, and returns None or a value that supports `+`."""
Transform = Callable[[Batch, int | None], Batch]


class BatchError(ValueError):
    """A batch or a partition is invalid. The message gives its index."""

    total_before: Any = None
    """The sum of the results for the batches before the invalid one."""
    moments: Any = None
    """From `fit_batches`: that sum as `Moments`, from which a fit can resume."""


class BatchSource(abc.ABC):
    """Rows that are visited one batch at a time."""

    def reduce(self, function: BatchFunction, n_jobs: int | None) -> Any:
        """Return the sum of `function` over the batches, added in their order.

        Empty batches are skipped, and `NoRowsError` is raised if all are. Calls may be concurrent.
        For Dask, `function` and its results must pickle.
        """
        return self.require_rows(self._reduce(function, n_jobs))

    def transform(self, function: Transform, n_jobs: int | None) -> "BatchSource":
        """Return a source whose batches are the results of `function`, which must pickle."""
        return _TransformedSource(self, function)

    def require_rows(self, total: Any) -> Any:
        """Return the sum over the batches, or raise if it is None because all were empty."""
        if total is None:
            raise NoRowsError(self._describe_empty())
        return total

    @abc.abstractmethod
    def _reduce(self, function: BatchFunction, n_jobs: int | None) -> Any:
        """Return the sum, or None if no batch has a row with positive weight."""

    def _describe_empty(self) -> str:
        return "X has no rows, or sample_weight is zero for every row that has no missing value."


class MemorySource(BatchSource):
    """Rows in memory: a single batch, which is None if it is empty."""

    def __init__(self, batch: Batch | None) -> None:
        self._batch = batch

    def get_batch(self) -> Batch:
        """Return the batch, or raise if it is empty."""
        return self.reduce(lambda batch, _: batch, n_jobs=1)

    def transform(self, function: Transform, n_jobs: int | None) -> BatchSource:
        """Apply `function` once, for all passes."""
        return MemorySource(function(self.get_batch(), n_jobs))

    def _reduce(self, function: BatchFunction, n_jobs: int | None) -> Any:
        return self._batch and function(self._batch, n_jobs)


@dataclass
class _TransformedSource(BatchSource):
    source: BatchSource
    function: Transform

    def _reduce(self, function: BatchFunction, n_jobs: int | None) -> Any:
        return self.source.reduce(functools.partial(_compose, self.function, function), n_jobs)


def _compose(first: Transform, second: BatchFunction, batch: Batch, n_jobs: int | None) -> Any:
    return second(first(batch, n_jobs), n_jobs)


class IterableSource(BatchSource):
    """Batches that can be iterated repeatedly. Their groups have the same codes in every batch."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        self.batches = batches

    def _reduce(self, function: BatchFunction, n_jobs: int | None) -> Any:
        results = (function(batch, n_jobs) for batch in self.batches)
        return functools.reduce(add_results, results, None)


@dataclass(frozen=True)
class _MappedBatches(Generic[Item]):
    function: Callable[[Any], Item | None]
    batches: Iterable[Any]

    def __iter__(self) -> Iterator[Item]:
        return (item for item in map(self.function, self.batches) if item is not None)


def transform_batches(
    function: Callable[[Any], Item | None], batches: Iterable[Any]
) -> Iterable[Item]:
    """Apply `function` to each batch, and omit any None.

    A list holds batches in memory, and gives a list. Other results are computed in each iteration.
    """
    mapped = _MappedBatches(function, batches)
    return [*mapped] if isinstance(batches, list) else mapped


def read_batch(
    options: InputOptions,
    X: Any,
    y: Any,
    sample_weight: Any = None,
    groups: Any = None,
    *,
    counts_unweighted_rows: bool = False,
) -> Batch | None:
    """Validate a user's arguments. Return None if there are no rows with positive weight.

    With `counts_unweighted_rows`, such a batch is instead a row of zeros, with zero weight, for
    each of its complete rows. `KFold` counts those rows.
    """
    if groups is not None:
        require_same_order(X=X, y=y, groups=groups)
    try:
        return Batch(options.read_dataset(X, y, sample_weight), groups)
    except NoWeightError:
        if not counts_unweighted_rows or sample_weight is None:
            return None
        ones = (
            as_table(sample_weight, "sample_weight").read() * 0 + 1
            if has_rows(sample_weight)
            else None
        )
        options = options._replace(missing="drop") if options.missing == "raise" else options
        if not (batch := read_batch(options, X, y, ones if ones is None else ones[:, 0])):
            return None
        zeros = np.zeros((batch.data.count_samples(), 1))
        return Batch(InputOptions().read_dataset(zeros, zeros, zeros[:, 0]))
    except NoRowsError as error:
        if any(get_length(values) for values in (X, y)):
            raise ValueError(str(error)) from None
        return None


@contextlib.contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Turn a `ValueError` into a `BatchError` whose message starts with `prefix`."""
    try:
        yield
    except BatchError:
        raise
    except ValueError as error:
        raise BatchError(f"{prefix}: {error}") from None


def add_results(first: Any, second: Any, merge: Callable[[Any, Any], Any] = operator.add) -> Any:
    """Add two results, either of which may be None for no rows."""
    return second if first is None else first if second is None else merge(first, second)
