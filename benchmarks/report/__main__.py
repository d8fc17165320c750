"""Write the performance report from saved runs of the benchmarks, or from a new run."""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.report import headline
from benchmarks.report.page import write_page
from benchmarks.report.results import Results

ROOT = Path(__file__).parents[2]


def main(arguments: list[str] | None = None) -> None:
    """Write the report. Exit with status 1 if a benchmark failed."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="files from pytest's --benchmark-json")
    parser.add_argument("--quick", action="store_true", help="a new run takes small sizes only")
    parser.add_argument(
        "--publish",
        action="store_true",
        help="write docs/performance.md and the README's figures, and not .benchmarks/report.md",
    )
    options = parser.parse_args(arguments)
    runs = options.runs or [_run_suite(options.quick)]
    try:
        results = Results.load(runs)
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"Cannot load runs={[*map(str, runs)]} as --benchmark-json output: {error!r}")

    if options.publish:
        if missing := next(_iter_missing_cases(results), None):
            sys.exit(
                f"--publish requires a complete run, but {missing} is in no file. Run "
                "pytest --benchmark-only -k JOB --benchmark-json=more.json, and add that file."
            )
        headline.replace_block(ROOT / "README.md", headline.render_block(results))
    page = ROOT / ("docs/performance.md" if options.publish else ".benchmarks/report.md")
    write_page(results, page)
    print(f"Wrote {page}")
    if results.failed:
        sys.exit("\n".join(["It omits these benchmarks, which failed:", *results.failed]))


def _run_suite(quick: bool) -> Path:
    path = ROOT / ".benchmarks" / "run.json"
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    options = ["--benchmark-only", "--benchmark-quiet", f"--benchmark-json={path}"]
    subprocess.call(
        [sys.executable, "-m", "pytest", *options, *["--sizes=quick"] * quick], cwd=ROOT
    )
    return path


def _iter_missing_cases(results: Results) -> Iterator[str]:
    from benchmarks.jobs import JOBS  # It imports every peer, which takes seconds.

    attempted = {name.partition("[")[2][:-1] for name in (*results.records, *results.failed)}
    case_ids = (job.format_case_id(shape) for job in JOBS for shape in job.shapes)
    return (case_id for case_id in case_ids if case_id not in attempted)


if __name__ == "__main__":
    main()
