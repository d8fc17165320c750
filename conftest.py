"""`pytest` runs the tests, and `pytest --benchmark-only` the benchmarks."""

from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add the options of the benchmarks and of the docs."""
    parser.addoption(
        "--save-pictures", action="store_true", help="save the figures of the examples in docs/"
    )
    parser.addoption(
        "--sizes",
        choices=["all", "quick", "smallest"],
        default="all",
        help="which sizes of each benchmark to run",
    )
    parser.addoption("--fastlin-only", action="store_true", help="run no benchmark's baselines")


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """Ignore the directory that was not requested, unless it is named on the command line."""
    ignored = "tests" if config.getoption("benchmark_only") else "benchmarks"
    return collection_path == config.rootpath / ignored or None


@pytest.hookimpl(tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    """Parallelise only the full test suite. Benchmarks need an otherwise idle machine."""
    is_partial = config.getoption("file_or_dir") or config.getoption("keyword")
    return 0 if is_partial or config.getoption("benchmark_only") else None
