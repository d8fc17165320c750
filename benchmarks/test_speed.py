"""Time the entries of every job, and check that their results agree with fastlin's."""

import functools
import math
from typing import Any

import numpy as np
import pytest

from benchmarks.job import Job, Shape
from benchmarks.jobs import SECTIONS
from benchmarks.report.results import MAX_SMALL_ELEMENTS
from benchmarks.timing import Timer

_SMALL_SAMPLE_SECONDS, _LARGE_SAMPLE_SECONDS = 0.005, 0.04

pytestmark = pytest.mark.filterwarnings("ignore")
_warm_jobs: set[str] = set()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Make a benchmark of each job at each selected shape."""
    cases = {
        job.format_case_id(shape): (section, job, shape)
        for section, jobs in SECTIONS.items()
        for job in jobs
        for shape in job.select_shapes(metafunc.config.getoption("sizes"))
    }
    metafunc.parametrize(("section", "job", "shape"), cases.values(), ids=cases)


def test_speed(
    run_timers: Any, record: Any, pytestconfig: Any, section: str, job: Job, shape: Shape
) -> None:
    """Time one job at one shape."""
    entries = job.select_entries(*shape)[: 1 if pytestconfig.getoption("fastlin_only") else None]
    arguments = job.make_data(*shape)
    timers = {e.name: Timer(functools.partial(e.run, *arguments), job.extract) for e in entries}
    if job.name not in _warm_jobs:  # After one shape, peers have nothing to import or compile.
        for timer in timers.values():
            timer.warm_up()
    _warm_jobs.add(job.name)
    record.update(
        kind="speed",
        section=section,
        job=job.name,
        title=job.title,
        shape=shape,
        has_peers=job.has_peers,
        work=job.count_work and job.count_work(*shape),
        target=job.shapes[shape],
        target_entry=job.target_entry,
        max_seconds=job.max_seconds.get(shape),
    )
    is_small = math.prod(shape) <= MAX_SMALL_ELEMENTS
    run_timers(timers, _SMALL_SAMPLE_SECONDS if is_small else _LARGE_SAMPLE_SECONDS)
    expected = timers.pop("fastlin").result
    for name, timer in timers.items():
        _assert_agreement(job, name, timer.result, expected)


def _assert_agreement(job: Job, name: str, actual: Any, expected: Any) -> None:
    if job.tolerance is None:
        return
    if job.is_loss:
        assert expected <= actual * (1 + job.tolerance), f"{name} reached a lower loss"
    else:
        margin = job.tolerance * np.nanmax(np.abs(expected))
        np.testing.assert_allclose(np.ravel(actual), np.ravel(expected), 0, margin, err_msg=name)
