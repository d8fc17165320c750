"""Reducing over rows that come in batches: a stream, an Arrow dataset or Dask partitions."""

from typing import Any

from fastlin.inputs import InputOptions
from fastlin.inputs.dask import is_dask
from fastlin.streaming.batches import ColumnRoles, StreamSource, is_dask_frame, stream_dask_frame
from fastlin.streaming.files import require_no_omitted_columns
from fastlin.streaming.partitions import DaskSource
from fastlin.streaming.source import Batch, BatchError, BatchSource, MemorySource, read_batch

__all__ = [
    "Batch",
    "BatchError",
    "BatchSource",
    "ColumnRoles",
    "DaskSource",
    "StreamSource",
    "open_arrays",
    "open_batches",
    "open_stream",
]


def open_arrays(
    options: InputOptions, X: Any, y: Any, sample_weight: Any = None, groups: Any = None
) -> BatchSource:
    """Return the source for the arguments of `fit`, which are in memory or in Dask."""
    if is_dask(X, y, sample_weight, groups):
        return DaskSource(options, X, y, sample_weight, groups)
    return MemorySource(read_batch(options, X, y, sample_weight, groups))


def open_batches(
    options: InputOptions,
    batches: Any,
    roles: ColumnRoles,
    progress: bool = False,
    accepts_groups: bool = False,
) -> StreamSource | DaskSource:
    """Return the source for the arguments of `fit_batches`. With a target, it may be a Dask frame.

    With `accepts_groups`, a batch that is a tuple may have groups as its fourth item.
    """
    roles = roles.with_fitted_features(options)
    if is_dask_frame(batches) and roles.target is not None:
        _check_dask_frame(batches, roles)
        names = roles.resolve_names(batches)
        return DaskSource(options, *(None if name is None else batches[name] for name in names))
    return StreamSource(options, batches, roles, progress, accepts_groups)


def open_stream(
    options: InputOptions, batches: Any, roles: ColumnRoles, progress: bool
) -> StreamSource:
    """Like `open_batches`, but a Dask frame's partitions are computed one at a time."""
    if is_dask_frame(batches):
        _check_dask_frame(batches, roles)
    return StreamSource(options, stream_dask_frame(batches), roles, progress, accepts_groups=False)


def _check_dask_frame(frame: Any, roles: ColumnRoles) -> None:
    if not roles.features:
        require_no_omitted_columns(frame)
