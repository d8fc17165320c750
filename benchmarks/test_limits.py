"""The hardware's memory bandwidth and multiply-add rate, on all threads."""

import timeit
from typing import Any

import numba
import numpy as np
import pytest

from benchmarks.timing import Timer
from fastlin.kernels.runtime.simd import LANES, broadcast, lane_sum, load, muladd, prefetch
from fastlin.parallel import threads

_STREAM_COUNTS = 1, 2, 4, 8
_BYTES_PER_CALL = 1 << 28  # Smaller arrays are reread, to amortise the cost of starting threads.


@numba.njit(nogil=True)
def _sum_streams(values: np.ndarray, n_streams: int, n_passes: int) -> float:
    """Sum `n_streams` interleaved ranges of `values`, prefetching each."""
    length = len(values) // n_streams
    a, b, c, d = broadcast(0.0), broadcast(0.0), broadcast(0.0), broadcast(0.0)
    for _ in range(n_passes):
        for i in range(0, length, 4 * LANES):
            for j in range(i, len(values), length):
                for line in range(0, 4 * LANES, 8):
                    prefetch(values.ctypes.data + 8 * (j + line) + 2048)
                a, b = a + load(values, j), b + load(values, j + LANES)
                c, d = c + load(values, j + 2 * LANES), d + load(values, j + 3 * LANES)
    return lane_sum(a + b + c + d)


@numba.njit(nogil=True)
def _multiply_add(count: int, x: float) -> float:
    a, b, c, d, e = (
        broadcast(x),
        broadcast(x + 1),
        broadcast(x + 2),
        broadcast(x + 3),
        broadcast(x + 4),
    )
    f, g, h, i, j = a + 5.0, b + 5.0, c + 5.0, d + 5.0, e + 5.0
    for _ in range(count):
        a, b, c, d = muladd(a, x, x), muladd(b, x, x), muladd(c, x, x), muladd(d, x, x)
        e, f, g, h = muladd(e, x, x), muladd(f, x, x), muladd(g, x, x), muladd(h, x, x)
        i, j = muladd(i, x, x), muladd(j, x, x)
    return lane_sum(a + b + c + d + e + f + g + h + i + j)


@pytest.mark.parametrize("megabytes", [2, 8, 32, 128, 512])
def test_bandwidth(run_timers: Any, record: Any, sizes: str, megabytes: int) -> None:
    """Read an array in whichever number of streams is fastest. The caches hold small ones."""
    if sizes != "all" and megabytes > 8:
        pytest.skip("only a run of all sizes has jobs this large")
    n_threads = threads.count_threads()
    chunks = np.ones((n_threads, (megabytes << 17) // n_threads // 256 * 256))
    n_passes = max(1, _BYTES_PER_CALL // chunks.nbytes)

    def read(n_streams: int) -> list[float]:
        return threads.run_tasks(
            lambda chunk: _sum_streams(chunk, n_streams, n_passes), [*chunks], None
        )

    best = min(_STREAM_COUNTS, key=lambda count: min(timeit.repeat(lambda: read(count), number=1)))
    record.update(kind="bandwidth", bytes=chunks.nbytes, amount=n_passes * chunks.nbytes)
    run_timers({"probe": (timer := Timer(lambda: read(best)))}, 0.02)
    assert sum(timer.result) == n_passes * chunks.size


def test_fma_rate(run_timers: Any, record: Any) -> None:
    """Run ten independent chains of vector multiply-adds on each thread."""
    counts = [2_000_000] * (4 * threads.count_threads())
    timer = Timer(lambda: threads.run_tasks(lambda count: _multiply_add(count, 0.5), counts, None))
    timer.warm_up()
    record.update(kind="fma", amount=sum(counts) * 10 * 2 * LANES)
    run_timers({"probe": timer}, 0.02)
    assert set(timer.result) == {10 * LANES}  # Each chain tends to one.
