"""The minimum time in which this machine could do a job."""

from typing import NamedTuple

from benchmarks.report.results import Case, Results


class Limits(NamedTuple):
    """The best rates that were seen in any run."""

    bandwidths: dict[int, float]
    """Bytes per second, by the size of the array. Smaller ones stay in faster caches."""
    flops: float
    """Floating-point operations per second."""

    @classmethod
    def from_results(cls, results: Results) -> "Limits | None":
        """Take the probes' fastest samples, or a job's rate if it was higher still."""
        bandwidths = {c.bytes: _compute_best_rate(c) for c in results.select_cases("bandwidth")}
        if not (bandwidths and (probes := results.select_cases("fma"))):
            return None
        flops = max(map(_compute_best_rate, probes))
        for case in results.select_cases("speed"):
            (n_bytes, n_operations), seconds = case.work or (0, 0), case.compute_seconds()
            flops = max(flops, n_operations / seconds)
            for size in bandwidths:
                if size <= n_bytes:
                    bandwidths[size] = max(bandwidths[size], n_bytes / seconds)
        return cls(bandwidths, flops)

    def compute_min_seconds(self, case: Case) -> float | None:
        """Return None if the job's work is not known, or its data is smaller than any probe's."""
        n_bytes, n_operations = case.work or (0, 0)
        # No array is read faster than a smaller one, so the next smaller size gives a true bound.
        if not (size := max((size for size in self.bandwidths if size <= n_bytes), default=0)):
            return None
        return max(n_bytes / self.bandwidths[size], n_operations / self.flops)


def _compute_best_rate(probe: Case) -> float:
    return probe.amount / min(min(record["samples"]["probe"]) for record in probe.records)
