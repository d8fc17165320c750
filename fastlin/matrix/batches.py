"""`BatchMatrix`: a design matrix whose rows are read in passes, from memory, a stream or Dask."""

import functools
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastlin.inputs import Dataset, Table
from fastlin.inputs.table import draw_spaced_rows
from fastlin.kernels.matrix import scan as kernel
from fastlin.kernels.matrix.inliers import assemble_moments
from fastlin.kernels.matrix.scan import IMPORTANCE, KEY, MODEL, ROW, THRESHOLD
from fastlin.kernels.runtime import sparse
from fastlin.kernels.runtime.jit import Floats
from fastlin.linalg.scale import invert_nonzero
from fastlin.matrix.design_matrix import GramMatrix
from fastlin.moments import CentredSums
from fastlin.parallel import threads
from fastlin.streaming import Batch, BatchSource
from fastlin.streaming.source import BatchFunction

_PILOT_SAMPLE_ROWS = 24  # A pilot has this many sampled rows, which sets a threshold to about 20%.
_PILOT_MARGIN = 1.3  # The factor by which the threshold aims above the requested rows.
_CANDIDATES_PER_SAMPLED_ROW = 16
_MAX_SPARSE_BLOCK_ROWS = 1 << 16  # The rows that are converted to CSR at a time.
_MAX_UNSHIFTED_OFFSET = 100  # In standard deviations, for a column that is to stay sparse.


class ScanRequest(NamedTuple):
    """One model for a pass. See `fastlin.kernels.matrix.scan`."""

    planes: Floats
    settings: Sequence[float]
    """All but the threshold, which follows from `sample_size`."""
    sample_size: int


@dataclass(frozen=True)
class Scan:
    """One model's totals over some rows, and those of the rows that have the smallest keys."""

    totals: Floats
    inlier_moments: Floats
    """The change in `Σ w·z·zᵀ` over the inliers. It is empty unless they are tracked."""
    records: Floats
    rows: Any
    """The sampled rows of `[X y weight]`, as an array or a CSR matrix."""
    threshold: float
    """Every row with a smaller key is in the sample."""
    sample_size: int

    @property
    def probabilities(self) -> Floats:
        """The probability with which each of the sampled rows was sampled."""
        return np.minimum(self.records[:, IMPORTANCE] * self.threshold, 1)

    def truncate(self, size: int) -> "Scan":
        """Return the smaller sample that a request for `size` rows would have given."""
        is_retained, threshold = _find_smallest(self.records[:, KEY], self.threshold, size)
        sample = self.records[is_retained], self.rows[is_retained]
        return Scan(self.totals, self.inlier_moments, *sample, threshold, size)

    def __add__(self, other: "Scan") -> "Scan":
        records, rows = np.vstack([self.records, other.records]), [self.rows, other.rows]
        threshold, size = min(self.threshold, other.threshold), self.sample_size
        sums = self.totals + other.totals, self.inlier_moments + other.inlier_moments
        return Scan(*sums, records, stack_rows(rows), threshold, size).truncate(size)


class _Scans(NamedTuple):
    """The result of a pass over some batches."""

    scans: list[Scan]
    n_samples: int

    def __add__(self, other: Any) -> Any:
        return _Scans([*map(Scan.__add__, self.scans, other.scans)], self[1] + other.n_samples)


class BatchMatrix(GramMatrix):
    """The moments of one target's rows, and a source from which to read them again."""

    def __init__(self, sums: CentredSums, source: BatchSource, n_jobs: int | None) -> None:
        super().__init__(sums)
        self._source, self.n_jobs, self._n_passes = source, n_jobs, 0

    def reduce(self, function: BatchFunction) -> Any:
        """Return the sum of `function` over the batches."""
        return self._source.reduce(function, self.n_jobs)

    def find_large_offsets(self) -> np.ndarray:
        """Return a mask of the columns of `[X y]` that need a shift, even if they are sparse."""
        return np.abs(self.user_means) / _MAX_UNSHIFTED_OFFSET > self.deviations

    def draw_sample(self, size: int) -> Scan:
        """Sample rows by their weights and norms, so that rare levels are represented."""
        shift = self.user_means * self.find_large_offsets()
        request = ScanRequest(np.zeros((2, len(shift) + 1)), [0] * THRESHOLD, size)
        step = self.sums.n_samples // (_CANDIDATES_PER_SAMPLED_ROW * size)
        rms = np.hypot(self.deviations, self.user_means - shift)
        scan = functools.partial(_scan_batch, [request], shift, _invert_rms(rms), 0)
        (sample,) = self.reduce(functools.partial(_sample_batch, step, scan)).scans
        if step > 1 and isinstance(sample.rows, np.ndarray):
            # The rows that were skipped may hold a rare value that dominates its column.
            largest = np.abs(sample.rows[:, :-2] - shift[:-1]).max(axis=0)
            if (largest < rms[:-1] / 2).any():
                (sample,) = self.reduce(scan).scans
        return sample

    def scan(self, requests: list[ScanRequest], shift: Floats, rms: Floats) -> list[Scan]:
        """Make one pass. `shift` and `rms` have an entry for each column of `[X y]`.

        Planes and totals have one for each of those minus its shift, and one for a constant.
        """
        self._n_passes += 1
        arguments = requests, shift, _invert_rms(rms), self._n_passes
        scans, n_samples = self.reduce(functools.partial(_scan_batch, *arguments))
        if n_samples != self.sums.n_samples:
            raise ValueError(
                f"The data had {self.sums.n_samples:,} rows with positive weight in the first "
                f"pass, but {n_samples:,} in a later one. It must give the same rows each time."
            )
        return scans


def stack_rows(blocks: list[Any]) -> Any:
    """Concatenate the rows of arrays and sparse matrices. The result is CSR if any is sparse."""
    if all(isinstance(block, np.ndarray) for block in blocks):
        return np.vstack(blocks)
    from scipy.sparse import csr_array, vstack

    return vstack([*map(csr_array, blocks)], "csr")


def _invert_rms(rms: Floats) -> Floats:
    """Return factors that give a typical row the same norm as the constant term.

    Larger factors would leave a reference level, whose rows are zeros, out of the samples.
    """
    return invert_nonzero(rms) / math.sqrt(len(rms))


def _sample_batch(step: int, scan: BatchFunction, batch: Batch, n_jobs: int | None) -> Any:
    """Scan one row in `step`, unless that could miss rare levels or rows of large weight."""
    data = batch.data
    if 1 < step <= data.X.n_rows and not (data.X.has_sparse_columns or data.weights):
        batch = Batch(data.take(draw_spaced_rows(data.X.n_rows, step)))
    return scan(batch, n_jobs)


def _scan_batch(
    requests: list[ScanRequest],
    shift: Floats,
    inverse_rms: Floats,
    pass_index: int,
    batch: Batch,
    n_jobs: int | None,
) -> _Scans:
    data, n = batch.data, batch.data.X.n_rows
    planes = np.array([request.planes for request in requests])
    settings = np.array([[*request.settings, 0.0] for request in requests])
    # Each pass and each batch has its own random numbers.
    seed = zlib.crc32(data.y.read(slice(8)).tobytes() + str(pass_index).encode()) / 2**32
    scan_dataset = functools.partial(_scan_dataset, shift, inverse_rms, seed, n_jobs)

    # The keys of some evenly spaced rows give each threshold, so that few records are written.
    sizes = np.array([request.sample_size for request in requests])
    settings[sizes > 0, THRESHOLD] = math.inf
    step = int(sizes[sizes > 0].min(initial=n)) // _PILOT_SAMPLE_ROWS | 1
    if step > 1 and ((sizes > 0) & (4 * sizes < n)).any():
        pilot = scan_dataset(data.take(range(0, n, step)), planes, settings)[1]
        models, keys = pilot[:, MODEL].copy(), pilot[:, KEY].copy()
        for k in np.flatnonzero(sizes):
            size = int(_PILOT_MARGIN * sizes[k] / step)
            settings[k, THRESHOLD] = _find_smallest(keys[models == k], math.inf, size)[1]

    totals, all_records, moments = scan_dataset(data, planes, settings)
    weights = data.weights or Table("sample_weight", [np.broadcast_to(1.0, (n, 1))], n, 1)
    table, models = data.X.concatenate_columns(data.y, weights), all_records[:, MODEL].copy()

    def gather_rows(k: int) -> Scan:
        records, size = all_records.compress(models == k, axis=0), requests[k].sample_size
        is_retained, threshold = _find_smallest(records[:, KEY], settings[k, THRESHOLD], size)
        records = records.compress(is_retained, axis=0)
        indices = records[:, ROW].astype(np.int64)
        is_sparse = table.has_sparse_columns and len(indices)
        rows = table.take(indices).to_csr() if is_sparse else table.read(indices)
        return Scan(totals[k], moments, records, rows, threshold, size)

    scans = threads.run_tasks(gather_rows, range(len(requests)), n_jobs, uses_blas=False)
    return _Scans(scans, data.count_samples())


def _scan_dataset(
    shift: Floats,
    inverse_rms: Floats,
    seed: float,
    n_jobs: int | None,
    data: Dataset,
    planes: Floats,
    settings: Floats,
) -> tuple[Floats, Floats, Floats]:
    """Run `scan_rows` on threads."""
    table = data.X.concatenate_columns(data.y, data.weights)
    dense_shift = np.append(shift, 0)

    def scan_chunk(rows: range) -> tuple[Floats, Floats, Floats]:
        if kernel.tracks_inliers(planes, settings) or not table.has_sparse_columns:
            arguments = sparse.NO_MATRIX, dense_shift, inverse_rms, planes, settings, seed
            return kernel.scan_rows(table.iter_spans(rows), *arguments)
        chunk = table.take(rows)
        matrix, dense, order = chunk.split_by_storage()
        if dense_shift[order[: matrix.shape[1]]].any():
            matrix, dense, order = None, chunk, np.sort(order)
        order = np.append(order[: len(shift)], len(shift))
        totals, records, tile_sums = kernel.scan_rows(
            dense.iter_spans(range(len(rows))),
            sparse.NO_MATRIX if matrix is None else sparse.describe_csr(matrix),
            dense_shift[order[0 if matrix is None else matrix.shape[1] :]],
            inverse_rms[order[:-1]],
            planes.take(order, axis=2),
            settings,
            seed + rows.start * math.pi % 1,
        )
        totals[:, order], records[:, ROW] = totals[:, :-1].copy(), records[:, ROW] + rows.start
        return totals, records, tile_sums

    row_ns = (table.n_stored_columns + 4) * (1 + len(planes)) / 4
    chunks = threads.split_rows(table.n_rows, row_ns, chunk_ns=1e5)
    if table.has_sparse_columns:
        size = _MAX_SPARSE_BLOCK_ROWS
        chunks = [chunk[k : k + size] for chunk in chunks for k in range(0, len(chunk), size)]
    results = threads.run_tasks(scan_chunk, chunks, n_jobs, uses_blas=False)
    totals, records, tile_sums = zip(*results, strict=True)
    moments = assemble_moments(np.sum(tile_sums, axis=0), planes.shape[2])
    return np.sum(totals, axis=0), np.concatenate(records), moments


def _find_smallest(keys: Floats, threshold: float, size: int) -> tuple[np.ndarray, float]:
    """Lower `threshold` so that about `size` keys are below it. Return their mask, and it."""
    if len(keys) > size:
        threshold = min(threshold, float(np.partition(keys, size)[size]))
    return keys <= threshold, threshold
