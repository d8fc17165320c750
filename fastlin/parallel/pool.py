"""The shared thread pool.

Python's own executors refuse work once the main thread has ended, though other threads and
`atexit` handlers may still fit. Workers here are daemons, so nothing has to shut them down.
"""

import functools
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")

MAX_THREADS = 256


class _Pool:
    """A pool that adds a worker whenever none is idle, so that no job waits for another."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._idle: list[None] = []  # One item per idle worker. A semaphore is far slower.
        self._thread_slots = threading.Semaphore(MAX_THREADS)

    def start(self, job: Callable[[], None]) -> bool:
        """Give `job` to a worker. Return False if none is idle and none can be started."""
        try:
            self._idle.pop()
        except IndexError:
            if not self._start_worker():
                return False
        self._jobs.put(job)
        return True

    def _start_worker(self) -> bool:
        if not self._thread_slots.acquire(blocking=False):
            return False
        try:
            threading.Thread(target=self._run_worker, name="fastlin", daemon=True).start()
        except RuntimeError:  # The system has no more threads, or Python 3.12 is exiting.
            self._thread_slots.release()
            return False
        return True

    def _run_worker(self) -> None:
        while True:
            self._jobs.get()()  # Not stored in a variable: a job references the user's data.
            self._idle.append(None)


def _resolve_future(future: Future[Result], function: Callable[[], Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


_pool = _Pool()


def start(job: Callable[[], None]) -> bool:
    """Start `job`, which must not raise, on another thread. Return False if there is none."""
    return _pool.start(job)


def submit(function: Callable[[], Result]) -> Future[Result]:
    """Start `function` on another thread, or run it now if there is none.

    The caller must wait for the future or cancel it.
    """
    future: Future[Result] = Future()
    if not start(functools.partial(_resolve_future, future, function)):
        _resolve_future(future, function)
    return future


def _reset_pool() -> None:
    global _pool
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_pool)
