"""Times calls in alternation, so that a change in the machine's speed affects them all."""

import ctypes
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

_N_ROUNDS = 4
_CONTENDER_SECONDS, _OTHER_SECONDS = 1.2, 0.1  # The total time for which one call is repeated.
_MAX_CONTENDER_RATIO = 1.5  # Over the fastest baseline's time.
_POLL_SECONDS, _IDLE_TIMEOUT_SECONDS = 0.01, 0.3
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From malloc.h.


@dataclass
class Timer:
    """A call, with its result and its time in each round."""

    call: Callable[[], Any]
    extract: Callable[[Any], Any] = lambda result: result
    """Converts the first result to `self.result`, outside the timing."""
    result: Any = None
    samples: list[float] = field(default_factory=list)
    total_seconds: float = 0

    def warm_up(self) -> None:
        """Make one call that is not timed."""
        self.result = self.extract(self.call())

    def add_sample(self, min_seconds: float) -> None:
        """Repeat the call for `min_seconds`, and record its median time."""
        _wait_until_idle()
        times, deadline = [], time.perf_counter() + min_seconds
        while not times or time.perf_counter() < deadline:
            start = time.perf_counter()
            result = self.call()
            times.append(time.perf_counter() - start)
            if self.result is None:
                self.result = self.extract(result)
            del result  # So that the next call can reuse its memory.
        self.samples.append(statistics.median(times))
        self.total_seconds += sum(times)

    def needs_sample(self, is_contender: bool) -> bool:
        """Return whether another sample fits the budget."""
        budget = _CONTENDER_SECONDS if is_contender else _OTHER_SECONDS
        return self.total_seconds + min(self.samples) < budget


def time_in_alternation(fastlin: Timer, baselines: Sequence[Timer], sample_seconds: float) -> None:
    """Sample the timers in rounds. fastlin is sampled before and after each round."""
    due = baselines
    fastlin.add_sample(sample_seconds)
    for _ in range(_N_ROUNDS):
        for timer in *due, fastlin:
            timer.add_sample(sample_seconds)
        limit = _MAX_CONTENDER_RATIO * min((min(timer.samples) for timer in baselines), default=0)
        due = [timer for timer in baselines if timer.needs_sample(min(timer.samples) <= limit)]
        if not (due or fastlin.needs_sample(is_contender=True)):
            return


def reserve_heap(n_bytes: int) -> None:
    """Make glibc keep freed memory for reuse, and fault in `n_bytes` of it.

    A virtual machine may return free pages to its host within a second. Touching them again then
    takes 20 times as long, which would be added at random to any call that allocates.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        np.ones(n_bytes, np.uint8)


def _wait_until_idle() -> None:
    """Let the threads of BLAS and OpenMP stop spinning, since they would slow the next call."""
    for _ in range(round(_IDLE_TIMEOUT_SECONDS / _POLL_SECONDS)):
        before = time.process_time()
        time.sleep(_POLL_SECONDS)
        if time.process_time() - before < _POLL_SECONDS / 10:
            return
