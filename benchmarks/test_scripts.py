"""Scripts in new processes, including imports and, on the first run, compilation."""

import time
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from benchmarks.timing import Timer


class Script(NamedTuple):
    """Code for fastlin and for a peer. Each assigns `result`, whose expected value is 10."""

    title: str
    fastlin_code: str
    peer_code: str
    peer: str = "scikit-learn"
    target: float | None = None
    """The target ratio of later runs."""


_DATA = "import numpy as np; X = np.random.default_rng(0).random((100_000, 10)); y = X.sum(axis=1)"
_FRAME = (
    "import pandas as pd; d = pd.DataFrame(X).add_prefix('x'); formula = 'y ~ ' + '+'.join(d); "
    "d = d.assign(y=y + np.cos(np.arange(len(y))) / 10, firm=np.arange(len(y)) % 500)"
)


def _make_estimator_code(name: str) -> list[str]:
    fit = f"result = {name}().fit(X, y).predict(X * 0 + 1)[0]"
    return [f"from {module} import {name}; {fit}" for module in ("fastlin", "sklearn.linear_model")]


SCRIPTS = {
    "line": Script(
        "`simple_linear_regression`",
        "import fastlin; result = fastlin.simple_linear_regression(y, y).predict(10)",
        "from sklearn.linear_model import LinearRegression; "
        "result = LinearRegression().fit(y[:, None], y).predict([[10]])[0]",
        target=1 / 0.6,
    ),
    "fit": Script("`LinearRegression`", *_make_estimator_code("LinearRegression"), target=1 / 1.3),
    "ols": Script(
        "`ols` with clustered errors",
        f"{_FRAME}; import fastlin; "
        "result = fastlin.ols(formula, d, cov_type='cluster', groups='firm').params.sum()",
        f"{_FRAME}; from statsmodels.regression.linear_model import OLS; result = OLS.from_formula("
        "formula, d).fit(cov_type='cluster', cov_kwds={'groups': d['firm']}).params.sum()",
        peer="statsmodels",
    ),
}


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Take only the first script in a small run, since each compiles from an empty cache."""
    is_full_run = metafunc.config.getoption("sizes") == "all"
    metafunc.parametrize("name", [*SCRIPTS][: None if is_full_run else 1])


def test_script(run_timers: Any, record: Any, run_python: Any, tmp_path: Path, name: str) -> None:
    """Time a script that imports, makes its data and fits, with an empty cache and then again."""
    script = SCRIPTS[name]

    def make_timer(code: str) -> Timer:
        source = f"{_DATA}; {code}; print(result)"
        return Timer(lambda: run_python(source, NUMBA_CACHE_DIR=str(tmp_path)))

    timers = {"fastlin": make_timer(script.fastlin_code), script.peer: make_timer(script.peer_code)}
    start = time.perf_counter()
    timers["fastlin"].warm_up()
    record.update(kind="script", job=f"script_{name}", title=script.title, target=script.target)
    record["first_seconds"] = time.perf_counter() - start
    run_timers(timers, 0)
    assert [timer.result for timer in timers.values()] == pytest.approx([10, 10], abs=0.1)
