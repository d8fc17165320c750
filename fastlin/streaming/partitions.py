"""Dask collections. Each partition is reduced on its worker, and only the results are sent."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from fastlin.inputs import InputOptions, require_same_order
from fastlin.inputs import dask as dask_inputs
from fastlin.inputs.dask import Shuffles, is_dask, unwrap_xarray
from fastlin.inputs.indexes import IndexChecksums
from fastlin.streaming.files import require_natural_order
from fastlin.streaming.source import (
    BatchFunction,
    BatchSource,
    add_results,
    prefix_errors,
    read_batch,
)

_ARGUMENT_NAMES = "X", "y", "sample_weight", "groups"
_FAN_IN = 8  # The number of partial results that one task merges.


class DaskSource(BatchSource):
    """The partitions of `(X, y, sample_weight, groups)`, of which at least one is in Dask."""

    def __init__(self, options: InputOptions, *arguments: Any) -> None:
        self._options, self._arguments = options, arguments
        self._partitions = _split_arguments(arguments)

    @property
    def n_partitions(self) -> int:
        """The number of partitions, which may include empty ones."""
        return len(self._partitions)

    def get_known_lengths(self) -> list[int] | None:
        """Return each partition's length, if Dask knows it and no row may be dropped."""
        collection = next(filter(is_dask, map(unwrap_xarray, self._arguments)))
        lengths = getattr(collection, "chunks", [[math.nan]])[0]
        is_known = len(lengths) == self.n_partitions and not math.isnan(sum(lengths))
        return list(lengths) if is_known and self._options.missing == "raise" else None

    def require_natural_order(self) -> None:
        """Raise if X reads numbered CSV files in text order. Dask sorts Parquet files naturally."""
        require_natural_order(dask_inputs.list_csv_paths(self._arguments[0]))

    def reduce_ranges(
        self,
        ranges: Sequence[Iterable[int]],
        get_function: Callable[[int], BatchFunction],
        n_jobs: int | None,
        counts_unweighted_rows: bool = False,
    ) -> list[Any]:
        """Return, for each range of partition indices k, the sum of `get_function(k)` over it."""
        import dask

        # Tasks default to one thread, since Dask runs many at once.
        options = dask.delayed(self._options._replace(n_jobs=n_jobs or 1), traverse=False)
        totals = []
        for partitions in ranges:
            level = [
                dask.delayed(_reduce_partition)(
                    self._partitions[k],
                    f"Partition {k}",
                    options,
                    dask.delayed(get_function(int(k)), traverse=False),
                    counts_unweighted_rows,
                )
                for k in partitions
            ]
            while len(level) > 1:
                starts = range(0, len(level), _FAN_IN)
                level = [dask.delayed(_merge_results)(level[k : k + _FAN_IN]) for k in starts]
            totals += level
        results = dask.delayed(totals).compute() if totals else []
        sum((checksums for _, checksums in results), IndexChecksums({})).require_no_reordering()
        return [total for total, _ in results]

    def _reduce(self, function: BatchFunction, n_jobs: int | None) -> Any:
        return self.reduce_ranges([range(self.n_partitions)], lambda _: function, n_jobs)[0]


def map_rows(X: Any, function: Callable[[Any], np.ndarray], row_shape: tuple[int, ...]) -> Any:
    """Return a lazy Dask array of `function` applied to each partition, with all its columns."""
    empty = np.empty((0, *row_shape))
    apply = functools.partial(_apply_if_nonempty, function, empty)
    if X.ndim != 2:
        raise ValueError(f"X must be 2-D, but it has {X.ndim} dimensions. Reshape your data.")

    import dask
    import dask.array

    X = unwrap_xarray(X)
    dask_inputs.require_consistent_csv_files(X)
    if not hasattr(X, "chunks") and not Shuffles.from_collection(X).names:
        # Simplifying makes X read only the columns it needs. It is skipped after a shuffle, which X
        # must still share with y.
        X = X.simplify()
    lengths = _get_lengths(X)
    parts = _split_rows(X, "X", lengths)
    blocks = [
        dask.array.from_delayed(dask.delayed(apply)(block), (length, *row_shape), meta=empty)
        for block, length in zip(parts, lengths, strict=True)
    ]
    return dask.array.concatenate(blocks, allow_unknown_chunksizes=True)


def _get_lengths(collection: Any) -> tuple[float, ...]:
    if hasattr(collection, "chunks"):
        return collection.chunks[0]
    return (math.nan,) * collection.npartitions


def _split_arguments(arguments: Sequence[Any]) -> list[Any]:
    """Return, for each partition, the arguments or a delayed object that computes them."""
    named = dict(zip(_ARGUMENT_NAMES, map(unwrap_xarray, arguments), strict=False))
    require_same_order(**named)
    dask_inputs.require_consistent_csv_files(*arguments)
    shuffles = dask_inputs.require_same_shuffles(named)
    lengths = _get_lengths(next(filter(is_dask, named.values())))
    separate = [*zip(*(_split_rows(a, name, lengths) for name, a in named.items()), strict=True)]
    if not all(argument is None or hasattr(argument, "map_partitions") for argument in arguments):
        return separate
    # Data frames can be optimised as one expression, which then reads only their columns.
    options = {"meta": (None, object), "enforce_metadata": False, "align_dataframes": False}
    fused = arguments[0].map_partitions(_pack_arguments, *arguments[1:], **options).to_delayed()
    duplicates_shuffle = len(Shuffles.from_collection(fused[0]).names) > len(shuffles)
    return separate if duplicates_shuffle else fused


def _pack_arguments(*arguments: Any) -> tuple[Any, ...]:
    return arguments


def _apply_if_nonempty(
    function: Callable[[Any], np.ndarray], empty: np.ndarray, block: Any
) -> np.ndarray:
    return function(block) if block.shape[0] else empty


def _reduce_partition(
    arguments: Sequence[Any],
    prefix: str,
    options: InputOptions,
    function: BatchFunction,
    counts_unweighted_rows: bool,
) -> tuple[Any, IndexChecksums]:
    with prefix_errors(prefix):
        batch = read_batch(options, *arguments, counts_unweighted_rows=counts_unweighted_rows)
        result = batch and function(batch, options.n_jobs)
    named = dict(zip(_ARGUMENT_NAMES, arguments, strict=False))
    return result, IndexChecksums.from_arguments(named)


def _merge_results(results: list[tuple[Any, IndexChecksums]]) -> tuple[Any, IndexChecksums]:
    totals, checksums = zip(*results, strict=True)
    with prefix_errors("The partitions differ"):
        return functools.reduce(add_results, totals), functools.reduce(add_results, checksums)


def _split_rows(argument: Any, name: str, lengths: tuple[float, ...]) -> list[Any]:
    """Split an argument by rows into delayed blocks, to match partitions of these `lengths`."""
    import dask

    if not dask_inputs.has_rows(argument):
        scalar = None if argument is None else float(*dask_inputs.collect_dask(value=argument))
        return [scalar] * len(lengths)
    total = sum(lengths)
    is_known = not math.isnan(total)
    if not is_dask(argument):
        if not is_known:
            raise ValueError(
                f"{name} must be a Dask collection too, because the partition lengths are unknown."
            )
        n_rows = argument.shape[0] if hasattr(argument, "shape") else len(argument)
        if n_rows != total:
            raise ValueError(f"{name} has {n_rows} rows, but the Dask collection has {total}.")
        rows = getattr(argument, "iloc", argument)
        ends = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        return [dask.delayed(rows[start:stop], traverse=False) for start, stop in ends]
    if hasattr(argument, "chunks"):
        can_align = is_known and not math.isnan(argument.shape[0])
        if can_align and argument.shape[0] != total:
            raise ValueError(f"X has {total} rows, but {name} has {argument.shape[0]}.")
        column_chunks = dict.fromkeys(range(1, argument.ndim), -1)
        argument = argument.rechunk(column_chunks | ({0: lengths} if can_align else {}))
    # Optimising each argument separately would repeat the work that they share.
    blocks = argument.to_delayed(optimize_graph=False)
    blocks = list(blocks.flat if isinstance(blocks, np.ndarray) else blocks)
    if len(blocks) != len(lengths):
        raise ValueError(
            f"{name} has {len(blocks)} partitions where X has {len(lengths)}, and their lengths "
            "are not known. Pass columns of one Dask frame rather than their .values, or compute "
            "their chunk sizes. After a shuffle, take both from the frame after its persist()."
        )
    return blocks
