"""Splitting rows into chunks, and running the chunks on the thread pool.

Numba's own threading layers do not survive forks or concurrent calls. Kernels here
release the GIL and run on ordinary threads instead.
"""

import collections
import contextlib
import contextvars
import functools
import math
import numbers
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from fastlin.kernels.runtime.packing import BLOCK_ROWS
from fastlin.kernels.runtime.simd import LANES
from fastlin.parallel.blas import serial_blas
from fastlin.parallel.pool import MAX_THREADS, start

Task = TypeVar("Task")
Result = TypeVar("Result")

MAX_KERNEL_CALL_NS = 2e8  # Ctrl-C has to wait for a running kernel.
_THREAD_WAKEUP_NS = 40_000  # The approximate latency of waking a worker.
_CHUNK_OVERHEAD_NS = 15_000  # The approximate time for which any chunk holds the GIL.
_MAX_SERIAL_COLUMN_ROWS = 20_000  # Above this, a pass over one column outweighs waking a thread.
_TASK_BATCH_BYTES = 4 << 20  # The size of the results that `run_task_batches` buffers per thread.

# The threads that are running tasks. Each adds and removes only itself, and none iterates,
# so this needs no lock even without the GIL.
_busy_threads: set[int] = set()
_thread_limit = contextvars.ContextVar[int | None]("n_jobs", default=1)


def check_n_jobs(n_jobs: object) -> None:
    """Raise unless `n_jobs` is None or a non-zero integer."""
    if n_jobs is not None and (not isinstance(n_jobs, numbers.Integral) or n_jobs == 0):
        raise ValueError(f"n_jobs must be None or a non-zero integer, not {n_jobs!r}.")


def limit_jobs_for_columns(n_rows: int, n_jobs: int | None) -> int | None:
    """Return `n_jobs` for a task on each column, or 1 if the columns are too short for threads."""
    return n_jobs if n_rows > _MAX_SERIAL_COLUMN_ROWS else 1


def count_threads(n_jobs: int | None = None) -> int:
    """Return the number of threads that `n_jobs` specifies: -1 is all, -2 all but one."""
    if n_jobs is not None and n_jobs > 0:
        return min(n_jobs, MAX_THREADS)
    # OpenMP's variable may list a limit for each level of nesting.
    settings = (os.environ.get(f"{name}_NUM_THREADS", "") for name in ("NUMBA", "OMP"))
    limits = [int(first) for text in settings if (first := text.split(",")[0].strip()).isdigit()]
    available = min(_count_cores(), MAX_THREADS, *filter(None, limits))
    return max(1, available + 1 + (n_jobs or -1))


class ThreadLimit:
    """A context that sets `n_jobs` for the matrix algebra in it, which has no such argument."""

    def __init__(self, n_jobs: int | None) -> None:
        self._n_jobs = n_jobs

    def __enter__(self) -> None:
        self._token = _thread_limit.set(self._n_jobs)

    def __exit__(self, *exception: object) -> None:
        _thread_limit.reset(self._token)


def get_thread_limit() -> int | None:
    """Return the `n_jobs` of this thread's innermost `ThreadLimit`. Within a task, it is 1."""
    return 1 if threading.get_ident() in _busy_threads else _thread_limit.get()


def split_rows(
    n_rows: int, row_ns: float, chunk_ns: float = 0, multiple: int = BLOCK_ROWS
) -> list[range]:
    """Split rows into chunks, given estimated costs in nanoseconds per row and per chunk.

    The chunks do not depend on the thread count, so neither does rounding. Given enough cores, k
    chunks take `work / k + k * overhead`, which is minimal at `k = sqrt(work / overhead)`.
    """
    work_ns = n_rows * row_ns
    if work_ns < 4 * (_THREAD_WAKEUP_NS + chunk_ns):
        return [range(n_rows)]
    n_chunks = 2 ** round(math.log2(work_ns / (_CHUNK_OVERHEAD_NS + chunk_ns)) / 2)
    return _split_evenly(n_rows, max(n_chunks, work_ns / MAX_KERNEL_CALL_NS), multiple)


def split_among_threads(n_rows: int, row_ns: float, n_jobs: int | None) -> list[range]:
    """Split rows into as few chunks as occupy the threads. Results must not depend on the split."""
    chunks = split_rows(n_rows, row_ns)
    if len(chunks) == 1 or len(chunks) <= (n_threads := count_threads(n_jobs)):
        return chunks
    n_rounds = math.ceil(n_rows * row_ns / MAX_KERNEL_CALL_NS / n_threads)
    return _split_evenly(n_rows, n_rounds * n_threads, LANES)


def _split_evenly(n_rows: int, n_chunks: float, multiple: int) -> list[range]:
    size = math.ceil(n_rows / n_chunks / multiple) * multiple
    return [range(first, min(first + size, n_rows)) for first in range(0, n_rows, size)]


def run_tasks(
    function: Callable[[Task], Result],
    tasks: Sequence[Task],
    n_jobs: int | None,
    *,
    uses_blas: bool = True,
) -> list[Result]:
    """Return `function(task)` for each task. The calling thread runs tasks too.

    If there are several tasks, BLAS is limited to one thread (`serial_blas`). The calling thread
    sets that limit first, since a worker may not change a process-wide one. If `function` calls no
    BLAS, pass `uses_blas=False`, which saves 10 µs.
    """
    if len(tasks) == 1:
        return [function(tasks[0])]
    blas_limit = serial_blas if uses_blas else contextlib.nullcontext()
    results: list[Any] = [None] * len(tasks)
    pending = collections.deque(range(len(tasks)))  # Unlike an iterator, safe without the GIL.

    def pop_task_index() -> int | None:
        try:
            return pending.popleft()
        except IndexError:
            return None

    def run_pending_tasks() -> None:
        thread_id = threading.get_ident()
        is_nested = thread_id in _busy_threads
        try:
            _busy_threads.add(thread_id)
            with blas_limit:
                for index in iter(pop_task_index, None):
                    results[index] = function(tasks[index])
        finally:
            pending.clear()  # After an error or Ctrl-C, stop other threads from starting tasks.
            if not is_nested:
                _busy_threads.discard(thread_id)

    errors: list[BaseException] = []

    def run_worker(running_lock: threading.Lock) -> None:
        with running_lock:
            try:
                if pending:  # Otherwise the caller may have returned, and released its BLAS limit.
                    run_pending_tasks()
            except BaseException as error:
                errors.append(error)

    # With `n_jobs=None`, use only the cores that other calls are not using.
    n_busy = 0 if n_jobs else len(_busy_threads) - (threading.get_ident() in _busy_threads)
    n_workers = min(count_threads(n_jobs) - n_busy, len(tasks)) - 1
    locks = [threading.Lock() for _ in range(n_workers)]  # Far cheaper than futures.
    with blas_limit:
        try:
            for lock in locks:
                start(functools.partial(run_worker, lock))
            run_pending_tasks()
        finally:
            pending.clear()
            for lock in locks:
                with lock:
                    pass
    if errors:
        raise errors[0]
    return results


def run_task_batches(
    function: Callable[[Task], Result],
    tasks: Sequence[Task],
    n_jobs: int | None,
    result_bytes: int,
    *,
    uses_blas: bool = True,
) -> Iterator[Result]:
    """Yield what `run_tasks` would return, running them in batches to bound memory."""
    batch_size = max(1, _TASK_BATCH_BYTES // result_bytes) * count_threads(n_jobs)
    for offset in range(0, len(tasks), batch_size):
        batch = tasks[offset : offset + batch_size]
        yield from run_tasks(function, batch, n_jobs, uses_blas=uses_blas)


@functools.cache
def _count_cores() -> int:
    import joblib  # Slow to import, but it knows about affinity and container quotas.

    return int(joblib.cpu_count())


if hasattr(os, "register_at_fork"):
    for reset in _busy_threads.clear, _count_cores.cache_clear:
        os.register_at_fork(after_in_child=reset)
