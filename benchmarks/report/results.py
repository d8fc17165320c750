"""Saved runs of the suite, combined for reading."""

import functools
import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.report.formats import format_shape

MAX_SMALL_ELEMENTS, MAX_SMALL_SECONDS = 200_000, 0.01
N_RUNS = 3
Record = dict[str, Any]


class Ratio(NamedTuple):
    """A baseline's time over fastlin's: the median of the runs, and their range."""

    value: float
    low: float
    high: float
    entry: str


@dataclass
class Case:
    """One benchmark's record from each run. Its attributes are the keys of the last record."""

    records: Sequence[Record]

    def __getattr__(self, key: str) -> Any:
        try:
            return self.records[-1][key]
        except KeyError:
            raise AttributeError(key) from None

    @property
    def size(self) -> str:
        """Rows by columns."""
        return format_shape(self.shape)

    @property
    def is_small(self) -> bool:
        """Whether the time is mostly the fixed cost of a call."""
        is_fast = self.compute_seconds() < MAX_SMALL_SECONDS
        return is_fast and math.prod(self.shape) <= MAX_SMALL_ELEMENTS

    @functools.cached_property
    def ratios(self) -> list[Ratio]:
        """The ratio of each baseline, the fastest first."""
        return sorted(self._compute_ratio(entry) for entry in self.samples if entry != "fastlin")

    def find_ratio(self, entry: str | None) -> Ratio | None:
        """Return the ratio of `entry` if it ran, or of the fastest baseline for None."""
        return next((ratio for ratio in self.ratios if entry in (None, ratio.entry)), None)

    def compute_seconds(self, entry: str = "fastlin") -> float:
        """Return the median over the runs of an entry's time."""
        return statistics.median(statistics.median(run[entry]) for run in self._select_runs(entry))

    def compute_median(self, key: str) -> float:
        """Return the median over the runs of a recorded number."""
        return statistics.median(record[key] for record in self.records)

    def _compute_ratio(self, entry: str) -> Ratio:
        runs = self._select_runs(entry)
        values = [_compare_rounds(run[entry], run["fastlin"]) for run in runs]
        return Ratio(statistics.median(values), min(values), max(values), entry)

    def _select_runs(self, entry: str) -> list[dict[str, list[float]]]:
        return [record["samples"] for record in self.records if entry in record["samples"]]


def _compare_rounds(baseline: Sequence[float], fastlin: Sequence[float]) -> float:
    """Return the median ratio of a baseline's sample to fastlin's before and after its round."""
    return statistics.median(
        seconds / math.sqrt(fastlin[k] * fastlin[k + 1]) for k, seconds in enumerate(baseline)
    )


@dataclass
class Results:
    """The records of each benchmark, and the setup of the last run."""

    records: dict[str, list[Record]]
    setup: dict[str, Any] = field(default_factory=dict)
    failed: list[str] = field(default_factory=list)
    """The benchmarks whose last run raised, or gave results that disagree. They have no records."""

    @classmethod
    def load(cls, paths: Sequence[Path]) -> "Results":
        """Read outputs of `--benchmark-json`, and keep the last `N_RUNS` records of each case."""
        records: dict[str, list[Record]] = {}
        failed: set[str] = set()
        for path in paths:
            run = json.loads(path.read_text("utf-8"))
            for benchmark in run["benchmarks"]:
                if (name := benchmark["fullname"]) not in run["failed"]:
                    records.setdefault(name, []).append(benchmark["extra_info"])
                    failed.discard(name)
            failed.update(run["failed"])
        setup = run["setup"] | {"processor": run["machine_info"]["cpu"]["brand_raw"]}
        valid = {name: runs[-N_RUNS:] for name, runs in records.items() if name not in failed}
        return cls(valid, setup, sorted(failed))

    @property
    def n_runs(self) -> int:
        """The largest number of runs of any case."""
        return max(map(len, self.records.values()), default=0)

    def select_cases(self, kind: str, **values: Any) -> list[Case]:
        """Return the cases of one kind of benchmark whose records have these `values`."""
        expected = values | {"kind": kind}
        return [
            Case(records)
            for records in self.records.values()
            if all(records[-1].get(key) == value for key, value in expected.items())
        ]

    def select_peer_cases(self, is_small: bool) -> list[Case]:
        """Return the small or the large cases in which a peer ran."""
        cases = self.select_cases("speed", has_peers=True)
        return [case for case in cases if case.ratios and case.is_small is is_small]


def group_by_section(cases: Sequence[Case]) -> dict[str, list[Case]]:
    """Group cases by their section of the report, in order of first appearance."""
    sections: dict[str, list[Case]] = {}
    for case in cases:
        sections.setdefault(case.section, []).append(case)
    return sections
