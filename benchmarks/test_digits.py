"""Correct digits and speed, as the condition number rises."""

import functools
from typing import Any

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

from benchmarks.job import Entry
from benchmarks.jobs import least_squares
from benchmarks.timing import Timer
from tests import exact

N_DISTINCT_ROWS, N_COPIES, N_COLUMNS = 10_000, 20, 10
ENTRIES = [
    least_squares.FASTLIN,
    least_squares.NORMAL_EQUATIONS,
    least_squares.LSTSQ,
    least_squares.SCIKIT_LEARN,
    Entry("scikit-learn tol=0", lambda X, y: LinearRegression(tol=0).fit(X, y).coef_),
    least_squares.INTELEX,
]

pytestmark = pytest.mark.filterwarnings("ignore")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Make a benchmark at each selected condition number."""
    powers = {"all": [0, 4, 8, 10, 12], "quick": [0, 6, 12], "smallest": [0]}
    metafunc.parametrize("power", powers[metafunc.config.getoption("sizes")])


def _make_problem(power: int) -> tuple[Any, Any, Any]:
    """Return X with condition number `10**power`, y, and the exact coefficients."""
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.standard_normal((N_COLUMNS, N_COLUMNS)))[0]
    scales = np.logspace(0, -power, N_COLUMNS)
    X = rng.standard_normal((N_DISTINCT_ROWS, N_COLUMNS)) * scales @ rotation
    y = X @ rng.standard_normal(N_COLUMNS) + 1 + rng.standard_normal(N_DISTINCT_ROWS)
    return np.tile(X, (N_COPIES, 1)), np.tile(y, N_COPIES), exact.least_squares(X, y)[0]


def test_digits(run_timers: Any, record: Any, power: int) -> None:
    """Time each entry's fit, and count its digits against rational arithmetic."""
    X, y, expected = _make_problem(power)

    def count_digits(coef: Any) -> float:
        error = np.abs(coef - expected).max() / np.abs(expected).max()
        return float(abs(np.log10(np.clip(error, 1e-16, 1))))

    entries = [entry for entry in ENTRIES if entry.is_installed]
    timers = {e.name: Timer(functools.partial(e.run, X, y), count_digits) for e in entries}
    for timer in timers.values():
        timer.warm_up()
    digits = {name: timer.result for name, timer in timers.items()}
    record.update(kind="digits", shape=X.shape, power=power, digits=digits)
    run_timers(timers, 0.005)
    assert digits["fastlin"] >= 10 or power > 10
