"""The benchmarks' timer alternates, and the report follows from synthetic timings."""

import itertools
import json
import shutil
from types import SimpleNamespace

import pytest

from benchmarks import timing
from benchmarks.report import __main__ as command
from benchmarks.report import charts, headline
from benchmarks.report.limits import Limits
from benchmarks.report.results import Results
from benchmarks.report.targets import list_missed_targets
from tests.paths import ROOT


def make_case(job, n_rows, seconds, peer_seconds=None, **fields):
    """Return a benchmark that starts while the machine is faster."""
    times = {"fastlin": seconds}
    if peer_seconds:
        times |= {"slow peer": 9 * peer_seconds, "peer": peer_seconds}
    record = {"kind": "speed", "section": "Fits", "job": job, "title": job, "shape": [n_rows, 10]}
    record |= {"has_peers": True, "work": None, "target": None}
    record["samples"] = {entry: [time / 2, time, time] for entry, time in times.items()}
    record["samples"]["fastlin"] = [seconds / 4, seconds, seconds, seconds]
    return {
        "fullname": f"test_speed.py::test_speed[{job}-{n_rows}x10]",
        "extra_info": record | fields,
    }


def make_probe(kind, amount, n_bytes=None):
    record = {"kind": kind, "amount": amount, "bytes": n_bytes, "samples": {"probe": [2, 1]}}
    return {"fullname": f"{kind} {n_bytes}", "extra_info": record}


def save_runs(directory, *runs, failed=()):
    """Save a file for each list of benchmarks. Those in `failed` are marked as failed."""
    setup = {"threads": 2, "instruction_set": "AVX2", "blas": [], "versions": {}}
    paths = [directory / f"{index}.json" for index in range(len(runs))]
    for path, benchmarks in zip(paths, runs, strict=True):
        names = [benchmark["fullname"] for benchmark in benchmarks if benchmark in failed]
        run = {"setup": setup, "benchmarks": benchmarks, "failed": names}
        path.write_text(json.dumps(run | {"machine_info": {"cpu": {"brand_raw": "EPYC"}}}))
    return paths


@pytest.fixture
def write_report(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "ROOT", tmp_path)

    def write(*runs, failed=(), options=()):
        command.main([*options, *map(str, save_runs(tmp_path, *runs, failed=failed))])
        return (tmp_path / ".benchmarks" / "report.md").read_text("utf-8")

    return write


@pytest.mark.parametrize(
    ("peer_seconds", "expected_order"),
    [([0.1, 0.12], "fabfabfabfabf"), ([0.1, 1], "fabfafafaf"), ([5, 6], "fabffff")],
)
def test_timers_alternate_within_their_budgets(monkeypatch, peer_seconds, expected_order):
    order, durations = [], dict(zip("fab", [0.1, *peer_seconds], strict=True))
    clock = SimpleNamespace(perf_counter=lambda: sum(durations[name] for name in order))
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(timing, "_wait_until_idle", lambda: None)
    fastlin, *peers = [timing.Timer(lambda name=name: order.append(name)) for name in durations]
    timing.time_in_alternation(fastlin, peers, 0.05)
    assert "".join(order) == expected_order
    assert peers[0].samples == pytest.approx([peer_seconds[0]] * order.count("a"))


def test_report_gives_the_median_and_range_of_the_last_three_runs(write_report):
    text = write_report(
        *(
            [
                make_case("stable", 100, 30e-6, 10e-6),
                make_case("stable", 10**6, 0.1, 0.4 + peer_seconds / 10),
                make_case("noisy", 10**6, 1, peer_seconds),
                make_case("file", 10**6, 0.2, 0.1, has_peers=False),
            ]
            for peer_seconds in (7, 0.9, 0.5, 0.6)
        )
    )
    assert "median of 3 runs on 2 cores (EPYC, AVX2)" in text
    assert "faster in 1 of 2 large cases, and in 1 of 1 small ones" in text
    assert "In 1 of 2 large cases (50%), the highest ratio" in text
    assert "| noisy | 1M × 10 | 1 s | peer **0.60×** (0.50 to 0.90) | slow peer 5.4× |" in text
    assert "|  | 1M × 10 | 100 ms | peer 4.6× (4.5 to 4.9) |" in text
    assert "The worst large ones: noisy, at 1M × 10 (0.60×, peer)." in text
    peer_sections, reference_section = text.split("## Beside our own calls")
    assert "| file |" not in peer_sections
    assert "| file | 1M × 10 | 200 ms | peer | 100 ms | 2.0 |" in reference_section


def test_one_run_without_peers_gives_a_report(write_report):
    text = write_report([make_case("huber", 10**6, 0.1)])
    assert "One run does not show how well the ratios repeat." in text
    assert "| huber | 1M × 10 | 100 ms | None was run |" in text


def test_failed_run_of_a_case_is_omitted(tmp_path, write_report):
    failure, success = make_case("a", 100, 1, 9), make_case("a", 100, 1, 2)
    results = Results.load(save_runs(tmp_path, [failure], [success], failed=[failure]))
    assert (results.failed, results.select_cases("speed")[0].ratios[0].high) == ([], 2)
    with pytest.raises(SystemExit, match=r"which failed:\n.*\[a-100x10]"):
        write_report([success], [failure], failed=[failure])
    text = (tmp_path / ".benchmarks" / "report.md").read_text("utf-8")
    assert "disagreement with a peer:** `test_speed[a-100x10]`" in text
    assert "| a |" not in text


def test_partial_run_is_not_published(write_report):
    with pytest.raises(SystemExit, match="requires a complete run, but line-100x1 is in no file"):
        write_report([make_case("fit", 100, 1, 1)], options=["--publish"])


def test_missed_targets_are_listed(tmp_path):
    cases = [
        make_case("missed", 10**6, 0.1, 0.4, target=7.5),
        make_case("met", 10**6, 0.1, 0.4, target=30, target_entry="slow peer", max_seconds=0.2),
        make_case("slow", 10**6, 4, max_seconds=3),
    ]
    assert list_missed_targets(Results.load(save_runs(tmp_path, cases))) == [
        "missed 1M × 10: 4.0× peer, for a target of 7.5×",
        "slow 1M × 10: 4 s, for a target of 3 s",
    ]


def test_hardware_limit_never_exceeds_measured_time(tmp_path):
    benchmarks = [
        make_probe("bandwidth", 1000, n_bytes=10),
        make_probe("bandwidth", 100, n_bytes=100),
        make_probe("fma", 100),
        make_case("tiny", 1, 1, work=[5, 0]),
        make_case("cached", 1, 0.1, work=[50, 0]),
        make_case("faster_than_the_probe", 1, 1, work=[200, 0]),
        make_case("slower", 1, 4, work=[200, 0]),
        make_case("arithmetic", 1, 4, work=[200, 300]),
    ]
    results = Results.load(save_runs(tmp_path, benchmarks))
    limits = Limits.from_results(results)
    min_seconds = [limits.compute_min_seconds(case) for case in results.select_cases("speed")]
    assert min_seconds == [None, 0.05, 1, 1, 3]


def test_report_names_only_jobs_and_entries_that_exist():
    from benchmarks.jobs import JOBS

    jobs = {job.name: job for job in JOBS}
    assert len(jobs) == len(JOBS)
    assert [row for row in headline.ROWS if row[2] not in jobs[row[1]].shapes] == []
    plotted = itertools.chain(*(jobs[name].entries for name in charts.SCALING_JOBS))
    assert {entry.name for entry in plotted} <= set(charts.STYLES)
    assert len({style[0] for _, style in charts.STYLES.values()}) == len(charts.STYLES)


def test_readme_has_the_figures_of_the_report(tmp_path):
    readme = shutil.copy(ROOT / "README.md", tmp_path / "README.md")
    report = (ROOT / "docs" / "performance.md").read_text("utf-8")
    headline.replace_block(readme, headline.BLOCK_PATTERN.search(report)[0])
    assert readme.read_text("utf-8") == (ROOT / "README.md").read_text("utf-8")
