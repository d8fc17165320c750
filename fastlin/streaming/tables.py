"""Reading some columns of a dataset or a query, as often as needed, in tables of bounded size."""

import re
from collections.abc import Iterable, Iterator
from concurrent.futures import wait
from typing import Any

import numpy as np

from fastlin.inputs.frame import Frame, is_arrow_table
from fastlin.parallel import threads
from fastlin.parallel.pool import submit
from fastlin.streaming.batches import is_dask_frame, stream_dask_frame
from fastlin.streaming.files import is_dataset
from fastlin.streaming.readers import open_readers
from fastlin.streaming.source import Item

MIN_TABLE_ELEMENTS = 1 << 19  # Smaller batches are concatenated, which amortises their fixed cost.
_SQL_NUMBER = re.compile("INT(?!ERVAL)|FLOAT|DOUBLE")


def read_empty_frame(source: Any) -> Frame | None:
    """Return the columns of a source without reading a row, or None if it cannot be read again."""
    if is_dataset(source):
        return Frame.from_table(source.schema.empty_table(), "data")
    if hasattr(type(source), "collect_batches"):
        return Frame.from_table(source.collect_schema().to_frame(), "data")
    if hasattr(type(source), "sql_query"):
        dtypes = (float if _SQL_NUMBER.search(str(dtype)) else object for dtype in source.types)
        columns = {name: np.empty(0, t) for name, t in zip(source.columns, dtypes, strict=True)}
        return Frame(columns, source.columns, 0, "data")
    return Frame.from_table(source._meta, "data") if is_dask_frame(source) else None


def iter_frames(source: Any, names: list[str]) -> Iterator[Frame]:
    """Yield the columns `names` of all rows."""
    if is_dask_frame(source):
        source = stream_dask_frame(source[[c for c in source.columns if str(c) in names]])
    readers, _ = open_readers(source, names, None)
    return _concatenate_batches(batch for read in readers for batch in read())


def read_ahead(items: Iterator[Item], n_jobs: int | None) -> Iterator[Item]:
    """Yield the items, computing the next on another thread while one is processed."""
    if threads.count_threads(n_jobs) == 1:
        yield from items
        return
    pending = submit(lambda: next(items, None))
    try:
        while (item := pending.result()) is not None:
            pending = submit(lambda: next(items, None))
            yield item
    finally:
        wait([pending])


def _concatenate_batches(batches: Iterable[Any]) -> Iterator[Frame]:
    frames, n_elements = [], 0
    for batch in filter(len, batches):
        frames.append(frame := Frame.from_table(batch, "data"))
        assert frame
        n_elements += frame.n_rows * len(frame.names)
        # pandas would turn categories that differ into objects.
        if n_elements >= MIN_TABLE_ELEMENTS or hasattr(type(batch), "iloc"):
            yield _concatenate_frames(frames)
            frames, n_elements = [], 0
    if frames:
        yield _concatenate_frames(frames)


def _concatenate_frames(frames: list[Any]) -> Any:
    import narwhals.stable.v2 as nw

    if len(frames) == 1:
        return frames[0]
    table = nw.concat([nw.from_native(frame.native) for frame in frames]).to_native()
    return Frame.from_table(table.combine_chunks() if is_arrow_table(table) else table, "data")
