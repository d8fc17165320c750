"""The fixtures that all benchmarks share, and what a run records and prints."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pytest
import threadpoolctl

from benchmarks import environment
from benchmarks.report.results import Results
from benchmarks.report.targets import list_missed_targets
from benchmarks.timing import Timer, reserve_heap, time_in_alternation
from fastlin.parallel import threads

_RECORDS_KEY = pytest.StashKey[dict[str, Any]]()
_HEAP_BYTES = {"all": 5 << 29, "quick": 1 << 28, "smallest": 0}


@pytest.fixture(scope="session", autouse=True)
def reserve_memory(pytestconfig: pytest.Config) -> None:
    """Fault in as much memory as the largest selected case needs."""
    reserve_heap(_HEAP_BYTES[pytestconfig.getoption("sizes")])


@pytest.fixture(autouse=True)
def reset_blas_threads(blas: threadpoolctl.ThreadpoolController) -> Iterator[None]:
    """Undo any limit that an entry leaves on BLAS, which would slow down later benchmarks."""
    with blas.limit(limits=threads.count_threads()):
        yield


@pytest.fixture(scope="session")
def blas() -> threadpoolctl.ThreadpoolController:
    """Find NumPy's and SciPy's BLAS once, since that takes longer than a small benchmark."""
    import scipy.linalg  # noqa: F401

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@pytest.fixture(scope="session")
def run_python() -> Callable[..., float]:
    """Return a function that runs code in a new process, and returns the number that it prints."""
    # Imports must find their bytecode, as they do after `pip install`.
    base_env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}

    def run(code: str, **variables: str) -> float:
        command = [sys.executable, "-c", code]
        return float(subprocess.check_output(command, env=base_env | variables))

    run("from fastlin import LinearRegression, Line, ols; print(0)")
    return run


@pytest.fixture
def sizes(pytestconfig: pytest.Config) -> str:
    """Return "all", "quick" or "smallest"."""
    return pytestconfig.getoption("sizes")


@pytest.fixture
def record(benchmark: Any, pytestconfig: pytest.Config) -> dict[str, Any]:
    """Return the dict that is saved for this benchmark, from which the report is written."""
    pytestconfig.stash.setdefault(_RECORDS_KEY, {})[benchmark.fullname] = benchmark.extra_info
    return benchmark.extra_info


@pytest.fixture
def run_timers(benchmark: Any, record: dict[str, Any]) -> Callable[..., None]:
    """Return a function that samples named timers, fastlin's first, and records the samples."""

    def run(timers: Mapping[str, Timer], sample_seconds: float) -> None:
        fastlin, *baselines = timers.values()
        if benchmark.disabled:
            benchmark(
                lambda: [timer.warm_up() for timer in timers.values() if timer.result is None]
            )
            return
        time_in_alternation(fastlin, baselines, sample_seconds)
        # pytest-benchmark cannot alternate calls, so it only saves and compares the samples.
        benchmark.pedantic(lambda: None)
        benchmark.stats.stats.data[:] = fastlin.samples
        record["samples"] = {name: timer.samples for name, timer in timers.items()}

    return run


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    """List the targets that were missed."""
    records = config.stash.get(_RECORDS_KEY, {})
    if timed := {name: [record] for name, record in records.items() if "samples" in record}:
        missed = list_missed_targets(Results(timed))
        terminalreporter.section(f"{len(missed)} targets missed")
        for line in missed:
            terminalreporter.line(line)


def pytest_benchmark_update_json(config: pytest.Config, output_json: dict[str, Any]) -> None:
    """Record the libraries, and the benchmarks that failed."""
    output_json["setup"] = environment.describe_setup()
    reports = config.pluginmanager.get_plugin("terminalreporter").stats
    output_json["failed"] = [r.nodeid for key in ("failed", "error") for r in reports.get(key, [])]
