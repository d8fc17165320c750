"""The types that declare a benchmark."""

import importlib.util
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from benchmarks import r_process

K, M = 1_000, 1_000_000
Shape = tuple[int, int]
_MAX_QUICK_ELEMENTS = 2 * M


@dataclass(frozen=True)
class Entry:
    """One implementation of a job. A peer's `name` starts with that of its library."""

    name: str
    run: Callable[..., Any]
    """Takes the job's data, and returns the result that is compared with fastlin's."""
    requires: str = "numpy"
    """The Python module, or "R:" and the R package, without which the entry is skipped."""
    max_rows: float = math.inf
    max_columns: float = math.inf
    min_rows: int = 0

    @property
    def is_installed(self) -> bool:
        """Whether the entry can run."""
        if self.requires.startswith("R:"):
            return self.requires.removeprefix("R:") in r_process.read_versions()
        return bool(importlib.util.find_spec(self.requires))


def count_read_work(n_rows: int, n_columns: int) -> tuple[float, float]:
    """Return the bytes and operations of a job that only has to read X and one vector."""
    return 8 * n_rows * (n_columns + 1), 2 * n_rows * n_columns


def count_gram_work(n_rows: int, n_columns: int) -> tuple[float, float]:
    """Return the bytes and operations of a job that forms the products on X's shorter side."""
    min_dim, max_dim = sorted((n_rows, n_columns))
    return 8 * n_rows * (n_columns + 1), max_dim * (min_dim + 1) * (min_dim + 2)


@dataclass(frozen=True)
class Job:
    """A task, its shapes, and the entries to compare, of which fastlin's is first."""

    name: str
    title: str
    make_data: Callable[[int, int], tuple[Any, ...]]
    shapes: Mapping[Shape, float | None]
    """Each shape's target ratio, if any. The first is small, and warms up the entries."""
    entries: Sequence[Entry]
    has_peers: bool = True
    """If False, the other entries are our own calls or a part of the job, and not competitors."""
    target_entry: str | None = None
    """The entry that the target ratios refer to. The default is the fastest."""
    max_seconds: Mapping[Shape, float] = field(default_factory=dict)
    """Targets for fastlin's own time."""
    count_work: Callable[[int, int], tuple[float, float]] | None = None
    """Returns the minimum bytes to read and operations to execute, for the hardware limit."""
    extract: Callable[[Any], Any] = lambda result: result
    """Converts a result to numbers, outside the timing."""
    tolerance: float | None = 1e-6
    """The maximum difference between results, relative to the largest. None if they differ."""
    is_loss: bool = False
    """Whether the result is a loss, so that fastlin's may be lower than another by any amount."""

    def format_case_id(self, shape: Shape) -> str:
        """Return the name by which pytest's `-k` selects this job at `shape`."""
        return f"{self.name}-{shape[0]}x{shape[1]}"

    def select_shapes(self, sizes: str) -> list[Shape]:
        """Return the shapes for a run of "all", "quick" or "smallest" sizes."""
        first, *rest = self.shapes
        max_elements = {"all": math.inf, "quick": _MAX_QUICK_ELEMENTS, "smallest": 0}[sizes]
        return [first, *(shape for shape in rest if math.prod(shape) <= max_elements)]

    def select_entries(self, n_rows: int, n_columns: int) -> list[Entry]:
        """Return the installed entries that run at this shape."""
        return [
            entry
            for entry in self.entries
            if entry.min_rows <= n_rows <= entry.max_rows and n_columns <= entry.max_columns
            if entry.is_installed
        ]
