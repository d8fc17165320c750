"""Speed targets. Misses are printed in the terminal, and omitted from the report."""

from benchmarks.report.formats import format_factor, format_time
from benchmarks.report.results import Results


def list_missed_targets(results: Results) -> list[str]:
    """Return a line for each missed target."""
    lines = []
    for case in *results.select_cases("speed"), *results.select_cases("script"):
        name = f"{case.job} {getattr(case, 'size', '')}".strip()
        ratio = case.find_ratio(getattr(case, "target_entry", None))
        if ratio and ratio.value < (case.target or 0):
            actual, target = format_factor(ratio.value), format_factor(case.target)
            lines.append(f"{name}: {actual}× {ratio.entry}, for a target of {target}×")
        if (limit := getattr(case, "max_seconds", None)) and case.compute_seconds() > limit:
            actual, target = format_time(case.compute_seconds()), format_time(limit)
            lines.append(f"{name}: {actual}, for a target of {target}")
    return lines
