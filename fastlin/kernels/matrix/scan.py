"""One pass for several robust losses at once: their gradients, and a weighted sample of the rows.

A row's *score* u is the derivative of its loss: `residual / scale`, clipped to two bounds. At a
scale of zero, that is undefined for a *tied* row, whose residual is zero to within rounding, so a
second linear function of the row gives its score.

A row is sampled if `random < threshold · importance`, where, with `norm² = 1 + Σ (x / rms)²`,

    importance = weight · (1 + u²) · norm² / (1 + distance / (norm · radius))²

and `distance` is how far the residual must move for the score to change.
"""

from collections.abc import Iterable

import numpy as np

from fastlin.kernels.matrix import inliers
from fastlin.kernels.runtime import jit, packing, simd, sparse
from fastlin.kernels.runtime.jit import Floats, Ints, helper, kernel
from fastlin.kernels.runtime.packing import BLOCK_ROWS, Span
from fastlin.kernels.runtime.simd import LANES, load, muladd, store, where_positive

LOWER, UPPER, INVERSE_SCALE, HALF_WIDTH, TIE_TOLERANCE, INVERSE_RADIUS, THRESHOLD = range(7)
"""The columns of `settings`, which has a row for each model."""
MODEL, ROW, RESIDUAL, SCORE, IMPORTANCE, KEY = range(6)
"""The fields of a sampled row. Its key is `random / importance`."""

_NORMS, _RANDOM, _RESIDUALS, _SCORES, _FACTORS, _IMPORTANCES = range(-6, 0)  # Columns of a block.
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Its multiples are evenly distributed modulo 1.
_UNIFORM = np.random.default_rng(0).random(BLOCK_ROWS)
_BUFFERED_BLOCKS = 8


def tracks_inliers(planes: Floats, settings: Floats) -> bool:
    """Return whether the pass sums the change in the inliers' moments, which needs dense rows.

    With a scale no row is tied, so a second plane is instead within ±1 for the previous inliers.
    """
    return bool(settings[0, HALF_WIDTH] > 0 and not np.isnan(planes[0, 1, -1]))


def scan_rows(
    spans: Iterable[Span],
    csr: Ints,
    shift: Floats,
    inverse_rms: Floats,
    planes: Floats,
    settings: Floats,
    seed: float,
) -> tuple[Floats, Floats, Floats]:
    """Return `Σ w·u·z` and `Σ w·u²` for each model, the sampled rows, and tile sums for `inliers`.

    z is the columns of `csr`, then the dense columns minus `shift`, then 1. The spans have the
    dense columns, ending with y, and any weights. `planes[model] @ z` is the residual, and the
    score if the row is tied. The tile sums are empty unless `tracks_inliers`.
    """
    n_models, _, width = planes.shape
    workspace = packing.make_workspace(width - csr[sparse.N_COLUMNS] - _NORMS)
    buffer = np.empty(((n_models + _BUFFERED_BLOCKS) * BLOCK_ROWS, KEY + 1))
    totals, records = np.zeros((n_models, width + 1)), []
    buffers = inliers.make_buffers(width * tracks_inliers(planes, settings))
    arguments = csr, shift, inverse_rms, planes, settings, _UNIFORM, seed, workspace, *buffers
    for segments, start, stop in spans:
        position = np.array([start])
        while position[0] < stop:
            count = _scan_until_full(segments, position, stop, *arguments, totals, buffer)
            records.append(buffer[:count].copy())
    return totals, np.concatenate(records), buffers[2]


@kernel
def _scan_until_full(
    segments: jit.Ints2,
    position: jit.OutInts1,
    stop: int,
    csr: jit.Ints1,
    shift: jit.Floats1,
    inverse_rms: jit.Floats1,
    planes: jit.Floats3,
    settings: jit.Floats2,
    uniform: jit.Floats1,
    seed: float,
    workspace: jit.Out2,
    changed_rows: jit.Out3,
    counts: jit.OutInts1,
    tile_sums: jit.Out4,
    streams: jit.Ints2,
    totals: jit.Out2,
    records: jit.Out2,
) -> int:
    """Advance `position[0]` while `records` has space for another block, and return their count."""
    block, n_sparse, count = packing.align_block(workspace), csr[sparse.N_COLUMNS], jit.as_int64(0)
    n_dense = planes.shape[2] - n_sparse - 1
    weights, factors = block[n_dense], block[_FACTORS]
    _fill(weights[:BLOCK_ROWS], 1.0)  # Packing overwrites these if the rows have weights.
    buffers, needs_norms = (changed_rows, counts, tile_sums, streams), False
    for k in range(len(settings)):
        needs_norms |= settings[k, THRESHOLD] + settings[k, TIE_TOLERANCE] > 0
    while position[0] < stop and count + len(planes) * BLOCK_ROWS <= len(records):
        first = position[0]
        n_rows = min(BLOCK_ROWS, stop - first)
        position[0] += n_rows
        packing.pack_rows(segments, first, n_rows, stop, shift, block, packing.LOOKAHEAD_ROWS)
        _fill(weights[n_rows:BLOCK_ROWS], 0.0)
        if needs_norms:
            _compute_norms(block, n_dense - 1, csr, first, n_rows, inverse_rms)
        offset = seed + first // BLOCK_ROWS * _GOLDEN_RATIO
        offset -= int(offset)
        for i in range(0, BLOCK_ROWS, LANES):
            random = load(uniform, i) + offset
            store(block[_RANDOM], i, where_positive(random - 1.0, random - 1.0, random))
        for k in range(len(planes)):
            _multiply_rows(block, csr, first, n_rows, planes[k, 0], block[_RESIDUALS])
            _multiply_rows(block, csr, first, n_rows, planes[k, 1], block[_SCORES])
            if changed_rows.size:
                previous, limit = block[_SCORES], settings[k, HALF_WIDTH]
                inliers.add_changes(buffers, block[:_NORMS], block[_RESIDUALS], previous, limit)
                _fill(previous[:BLOCK_ROWS], 0.0)
            count = _score_rows(block, weights, settings[k], k, first, totals[k], records, count)
            for j in range(n_dense - 1):
                totals[k, n_sparse + j] += _dot(block[j], factors)
            if n_sparse:
                sparse.add_transpose_matvec(csr, first, factors[:n_rows], totals[k])
    for side in range(2):
        inliers.flush_buffer(buffers, side)
    return count


@helper
def _compute_norms(
    block: Floats, n_dense: int, csr: Ints, first: int, n_rows: int, inverse_rms: Floats
) -> None:
    norms, n_sparse, matrix = block[_NORMS], csr[sparse.N_COLUMNS], sparse.load_csr(csr)
    _fill(norms[:BLOCK_ROWS], 1.0)
    for i in range(n_rows if n_sparse else 0):
        start, stop = sparse.get_row_range(matrix, first + i)
        for index in range(start, stop):
            column, value = sparse.read_entry(matrix, index)
            norms[i] += (value * inverse_rms[column]) ** 2
    for i in range(0, BLOCK_ROWS, 2 * LANES):
        a, b = load(norms, i), load(norms, i + LANES)
        for j in range(n_dense):
            scale = inverse_rms[np.uintp(n_sparse + j)]
            x, y = load(block, (j, i)) * scale, load(block, (j, i + LANES)) * scale
            a, b = muladd(x, x, a), muladd(y, y, b)
        store(norms, i, simd.sqrt(a))
        store(norms, i + LANES, simd.sqrt(b))


@helper
def _multiply_rows(
    block: Floats, csr: Ints, first: int, n_rows: int, plane: Floats, out: Floats
) -> None:
    """Write `plane @ z` for each row. A constant of NaN marks a plane that is all zeros."""
    if plane[-1] != plane[-1]:
        _fill(out[:BLOCK_ROWS], 0.0)
        return
    dense = plane[csr[sparse.N_COLUMNS] : -1]
    for i in range(0, BLOCK_ROWS, 4 * LANES):
        a = b = c = d = simd.broadcast(plane[-1])
        for j in range(len(dense)):
            a = muladd(load(block, (j, i)), dense[j], a)
            b = muladd(load(block, (j, i + LANES)), dense[j], b)
            c = muladd(load(block, (j, i + 2 * LANES)), dense[j], c)
            d = muladd(load(block, (j, i + 3 * LANES)), dense[j], d)
        store(out, i, a)
        store(out, i + LANES, b)
        store(out, i + 2 * LANES, c)
        store(out, i + 3 * LANES, d)
    if csr[sparse.N_COLUMNS]:
        sparse.add_matvec(csr, first, plane, out[:n_rows])


@helper
def _score_rows(
    block: Floats,
    weights: Floats,
    settings: Floats,
    model: int,
    first: int,
    totals: Floats,
    records: Floats,
    count: int,
) -> int:
    """Write each `w·u`, add `Σ w·u` and `Σ w·u²`, record the sampled rows, and return `count`."""
    norms, random, residuals = block[_NORMS], block[_RANDOM], block[_RESIDUALS]
    scores, factors, importances = block[_SCORES], block[_FACTORS], block[_IMPORTANCES]
    lower, upper, inverse_scale = settings[LOWER], settings[UPPER], settings[INVERSE_SCALE]
    half_width, tolerance = settings[HALF_WIDTH], settings[TIE_TOLERANCE]
    inverse_radius, threshold = settings[INVERSE_RADIUS], settings[THRESHOLD]
    total = squares = simd.broadcast(0.0)
    for i in range(0, BLOCK_ROWS, LANES):
        residual, norm, weight = load(residuals, i), load(norms, i), load(weights, i)
        excess = abs(residual) - norm * tolerance
        score = where_positive(excess, residual * inverse_scale, load(scores, i))
        score = -simd.maximum(-simd.maximum(score, lower), -upper)
        factor = weight * score
        store(factors, i, factor)
        total, squares = total + factor, muladd(factor, score, squares)
        distance = muladd(simd.maximum(excess - half_width, 0.0), inverse_radius, norm)
        numerator = muladd(factor, score, weight) * (norm * norm) * (norm * norm)
        denominator = distance * distance
        margin = simd.maximum(numerator * threshold - load(random, i) * denominator, 0.0)
        if simd.is_zero(margin):
            continue
        store(residuals, i, where_positive(excess, residual, 0.0))
        store(scores, i, score)
        store(importances, i, where_positive(margin, numerator / denominator, 0.0))
        for row in range(i, i + LANES):
            if importances[row] > 0:
                record = records[count]
                record[MODEL], record[ROW] = model, first + row
                record[RESIDUAL], record[SCORE] = residuals[row], scores[row]
                record[IMPORTANCE], record[KEY] = importances[row], random[row] / importances[row]
                count += 1
    totals[-2] += simd.lane_sum(total)
    totals[-1] += simd.lane_sum(squares)
    return count


@helper
def _dot(column: Floats, factors: Floats) -> float:
    a = b = c = d = simd.broadcast(0.0)
    for i in range(0, BLOCK_ROWS, 4 * LANES):
        a = muladd(load(column, i), load(factors, i), a)
        b = muladd(load(column, i + LANES), load(factors, i + LANES), b)
        c = muladd(load(column, i + 2 * LANES), load(factors, i + 2 * LANES), c)
        d = muladd(load(column, i + 3 * LANES), load(factors, i + 3 * LANES), d)
    return float(simd.lane_sum((a + b) + (c + d)))


@helper
def _fill(values: Floats, value: float) -> None:
    for i in range(len(values)):
        values[i] = value
