"""Splitting batches or Dask partitions into consecutive folds, as `KFold` splits rows in memory.

Rows are indexed consecutively across all batches, excluding those dropped for a missing value. If
the folds' edges are not known in advance, the rows are summed in short segments, which are then
merged into folds. A segment that contains an edge is read again and split, if the source allows.
"""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from fastlin.inputs.names import warn_caller
from fastlin.inputs.validation import NoWeightError, find_complete_rows
from fastlin.model_selection.folds import compute_fold_edges
from fastlin.moments import Moments
from fastlin.moments.moments import align_moments, attach_moments_to_error, compute_batch_moments
from fastlin.streaming import Batch, DaskSource, StreamSource
from fastlin.streaming.files import sort_files
from fastlin.streaming.readers import count_rows, has_fixed_parts
from fastlin.streaming.source import BatchFunction, add_results

# The minimum and the maximum. At the maximum, a fold's edges are within 2% of its length.
_SEGMENTS_PER_FOLD = 4, 64
# The memory for the moments of all segments, unless the minimum number of segments needs more.
_MAX_SEGMENT_BYTES = 1 << 26
# Dask partitions are summed in ranges. A range that contains a fold's edge is read a second time.
_PARTITION_RANGES_PER_FOLD = 8


class Segment(NamedTuple):
    """Consecutive rows. `moments` is None if no row has positive weight."""

    start: int
    stop: int
    moments: Moments | None


@dataclass(frozen=True)
class SegmentList:
    """Ordered segments. Adjacent ones merge, except at a multiple of `step` or at `edges`."""

    segments: tuple[Segment, ...]
    edges: tuple[int, ...]
    step: int

    @classmethod
    def from_batch(
        cls,
        start: int,
        edges: tuple[int, ...],
        step: int,
        batch: Batch,
        n_jobs: int | None,
        is_needed: Callable[[int], bool] = lambda _: True,
    ) -> "SegmentList":
        """Sum the segments of a batch whose first row has the index `start`.

        A segment has no moments unless `is_needed` is true of its first row's index.
        """
        data = batch.data
        retained, n_rows = find_complete_rows(data.weights), data.X.n_rows
        stop = start + (n_rows if retained is None else len(retained))
        cuts = sorted({*range(start - start % step, stop, step), *edges} - {start})
        cuts = [cut for cut in cuts if start < cut < stop]
        rows = [cut - start if retained is None else int(retained[cut - start]) for cut in cuts]
        try:
            moments = [
                compute_batch_moments(Batch(data.take(range(*ends))) if cuts else batch, n_jobs)
                if is_needed(first)
                else None
                for first, ends in zip(
                    [start, *cuts], itertools.pairwise([0, *rows, n_rows]), strict=True
                )
            ]
        except ValueError:
            data.require_valid()  # Raise again, with the row's index in the batch, not the segment.
            raise
        return cls(tuple(map(Segment, [start, *cuts], [*cuts, stop], moments)), edges, step)

    def __add__(self, other: "SegmentList") -> "SegmentList":
        left = next((s.moments for s in self.segments if s.moments), None)
        right = next((s.moments for s in other.segments if s.moments), None)
        if left and right:
            align_moments([left, right])  # Raise now, for this batch, if their columns differ.
        step, merged = max(self.step, other.step), [self.segments[0]]
        for segment in self.segments[1:] + other.segments:
            is_adjacent = segment.start == merged[-1].stop
            if is_adjacent and segment.start % step and segment.start not in self.edges:
                moments = add_results(merged[-1].moments, segment.moments)
                merged[-1] = Segment(merged[-1].start, segment.stop, moments)
            else:
                merged.append(segment)
        return SegmentList(tuple(merged), self.edges, step)

    def merge_all(self) -> Moments | None:
        """Return the moments of all rows."""
        return reduce(add_results, (segment.moments for segment in self.segments))


def sum_folds(source: StreamSource | DaskSource, n_folds: int, n_jobs: int | None) -> list[Moments]:
    """Return the moments of each fold."""
    with attach_moments_to_error():
        if isinstance(source, DaskSource):
            source.require_natural_order()
            segments = _sum_partitions(source, n_folds, n_jobs, source.get_known_lengths())
        else:
            segments = _sum_stream(source, n_folds, n_jobs)
    n_rows = segments[-1].stop
    starts = np.array([segment.start for segment in segments] + [n_rows])
    cuts = [int(np.abs(starts - edge).argmin()) for edge in compute_fold_edges(n_rows, n_folds)]
    folds = [
        reduce(add_results, (segment.moments for segment in segments[first:last]), None)
        for first, last in itertools.pairwise(cuts)
    ]
    if not any(folds):
        raise NoWeightError("sample_weight is zero for every row.")
    if not all(folds):
        n_empty = folds.count(None)
        raise ValueError(f"{n_empty} of the cv={n_folds} folds have no rows with positive weight.")
    return [*filter(None, folds)]


def _sum_stream(source: StreamSource, n_folds: int, n_jobs: int | None) -> Sequence[Segment]:
    """Sum batches in segments, which end at the folds' edges if the number of rows is known.

    If it is not known, or rows may be dropped, segments also end every `step` rows, so that one
    ends near each true edge.
    """
    batches = sort_files(source.batches)
    source = dataclasses.replace(source, batches=batches, counts_unweighted_rows=True)
    n_rows, position, step = count_rows(batches), 0, 1
    edges = tuple(compute_fold_edges(n_rows, n_folds)) if n_rows and n_rows >= n_folds else ()
    part_rows: dict[int, range] | None = {} if has_fixed_parts(batches) else None

    def split_batch(part: int, batch: Batch, n_jobs: int | None) -> SegmentList:
        nonlocal position, step, edges
        data = batch.data
        p = data.X.n_columns
        max_per_fold = _MAX_SEGMENT_BYTES // (16 * (p + 2) * (p + data.y.n_columns) * n_folds)
        max_segments = n_folds * int(np.clip(max_per_fold, *_SEGMENTS_PER_FOLD))
        if is_only_batch := data.X.n_rows == n_rows:
            retained = find_complete_rows(data.weights)
            n_retained = data.X.n_rows if retained is None else len(retained)
            edges = tuple(compute_fold_edges(n_retained, n_folds))
        if edges and (is_only_batch or source.options.missing == "raise"):
            step = edges[-1]
        while step * max_segments < max(position + data.X.n_rows, n_rows or 0):
            step *= 2
        result = SegmentList.from_batch(position, edges, step, batch, n_jobs)
        start, position = position, result.segments[-1].stop
        if part_rows is not None:
            part_rows[part] = range(part_rows[part].start if part in part_rows else start, position)
        return result

    total = source.reduce_parts(lambda part: partial(split_batch, part), n_jobs)
    segments = source.require_rows(total).segments
    if isinstance(batches, Iterator):
        return segments
    source = dataclasses.replace(source, progress=False)
    return _split_at_edges(source, segments, part_rows, n_folds, n_jobs)


def _split_at_edges(
    source: StreamSource,
    segments: Sequence[Segment],
    part_rows: dict[int, range] | None,
    n_folds: int,
    n_jobs: int | None,
) -> Sequence[Segment]:
    """Read the segments that contain a fold's edge again, and return them split among the others.

    `part_rows` has each part's row indices. It is None if the second read may differ from the
    first, as a query's row order may. Then every segment is replaced.
    """
    n_rows, position, current_part = segments[-1].stop, 0, -1
    edges = compute_fold_edges(n_rows, n_folds)
    to_split = [s for s in segments if edges[bisect.bisect_right(edges, s.start)] < s.stop]
    if not to_split:
        return segments
    ranges = [range(n_rows)] if part_rows is None else [range(s.start, s.stop) for s in to_split]
    cuts = (*edges, *(end for rows in ranges for end in (rows.start, rows.stop)))

    def is_replaced(row: int) -> bool:
        return any(int(row) in rows for rows in ranges)

    def split_batch(part: int, batch: Batch, n_jobs: int | None) -> SegmentList:
        nonlocal position, current_part
        if part_rows and part != current_part:
            position, current_part = part_rows[part].start, part
        result = SegmentList.from_batch(position, cuts, n_rows, batch, n_jobs, is_replaced)
        position = result.segments[-1].stop
        return result

    def get_function(part: int) -> BatchFunction | None:
        rows = range(n_rows) if part_rows is None else part_rows.get(part, range(0))
        is_needed = any(rows.start < other.stop and other.start < rows.stop for other in ranges)
        return partial(split_batch, part) if is_needed else None

    cause = "had another number of rows"
    try:
        total = source.reduce_parts(get_function, n_jobs)
    except Exception as error:  # Each library has its own error for an exhausted reader.
        total, cause = None, f"raised {error!r}"
    split = [s for s in total.segments if is_replaced(s.start)] if total else []
    if _count_segment_rows(split) == sum(map(len, ranges)) and position <= n_rows:
        unchanged = [s for s in segments if not is_replaced(s.start)]
        return sorted(split + unchanged, key=lambda segment: segment.start)
    warn_caller(
        f"The folds of cv={n_folds} only approximate those of KFold: a second read of batches "
        f"{cause}. For exact folds, pass a list of batches or Parquet files."
    )
    return segments


def _count_segment_rows(segments: Sequence[Segment]) -> int:
    return sum(segment.stop - segment.start for segment in segments)


@dataclass(frozen=True)
class _RangeSum:
    """The moments of a range of partitions, and each partition's number of rows."""

    lengths: dict[int, int]
    moments: Moments | None

    @classmethod
    def from_batch(cls, partition: int, batch: Batch, n_jobs: int | None) -> "_RangeSum":
        retained = find_complete_rows(batch.data.weights)
        length = batch.data.X.n_rows if retained is None else len(retained)
        return cls({partition: length}, compute_batch_moments(batch, n_jobs))

    def __add__(self, other: "_RangeSum") -> "_RangeSum":
        return _RangeSum(self.lengths | other.lengths, add_results(self.moments, other.moments))


def _sum_partitions(
    source: DaskSource, n_folds: int, n_jobs: int | None, lengths: list[int] | None
) -> Sequence[Segment]:
    """Count rows while summing ranges of partitions, then split the ranges that contain an edge."""
    n_ranges = min(source.n_partitions, _PARTITION_RANGES_PER_FOLD * n_folds)
    ranges = np.array_split(np.arange(source.n_partitions), n_ranges)
    reduce_ranges = partial(source.reduce_ranges, n_jobs=n_jobs, counts_unweighted_rows=True)
    is_counted = lengths is None
    totals: list[_RangeSum | None] = [None] * n_ranges
    if lengths is None:
        totals = reduce_ranges(ranges, lambda k: partial(_RangeSum.from_batch, k))
        counts = {k: n for total in filter(None, totals) for k, n in total.lengths.items()}
        lengths = [counts.get(k, 0) for k in range(source.n_partitions)]
    starts = [*itertools.accumulate(lengths, initial=0)]
    edges = tuple(compute_fold_edges(starts[-1], n_folds))

    segments, to_split = [], []
    for partitions, total in zip(ranges, totals, strict=True):
        start, stop = starts[partitions[0]], starts[partitions[-1] + 1]
        if total and edges[bisect.bisect_right(edges, start)] >= stop:
            segments.append(Segment(start, stop, total.moments))
        elif start < stop:
            to_split.append(partitions)
    results = reduce_ranges(
        to_split, lambda k: partial(SegmentList.from_batch, starts[k], edges, edges[-1])
    )
    segments += [segment for result in filter(None, results) for segment in result.segments]
    if not is_counted and _count_segment_rows(segments) != starts[-1]:
        # A row with zero weight and a missing value is dropped, whatever `missing` is.
        return _sum_partitions(source, n_folds, n_jobs, None)
    return sorted(segments, key=lambda segment: segment.start)
