"""The peak memory of a fit."""

import sys
from typing import Any

import pytest

_MODULES = {"fastlin": "fastlin", "scikit-learn": "sklearn.linear_model"}
_SHAPES = {"all": (5_000_000, 10), "quick": (1_000_000, 10), "smallest": (20_000, 10)}

# The resident set's high-water mark sees native allocations, which tracemalloc does not.
_SCRIPT = """
import resource, sys, numpy as np
from {module} import LinearRegression
rng = np.random.default_rng(0)
LinearRegression().fit(rng.random((10_000, {p})), rng.random(10_000))
X, y = rng.random(({n}, {p})), rng.random({n})
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
LinearRegression().fit(X, y)
growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
print(growth * (1 if sys.platform == "darwin" else 1024))
"""
# A child inherits its parent's high-water mark, so the script runs in a grandchild.
_LAUNCHER = "import subprocess, sys; subprocess.check_call([sys.executable, '-c', {script!r}])"


@pytest.mark.skipif(sys.platform == "win32", reason="needs the resource module")
def test_memory(benchmark: Any, record: Any, run_python: Any, sizes: str) -> None:
    """Find how far one fit raises the peak memory of a new process, in each library."""
    n_rows, n_columns = _SHAPES[sizes]

    def measure_growth(module: str) -> float:
        script = _SCRIPT.format(module=module, n=n_rows, p=n_columns)
        return run_python(_LAUNCHER.format(script=script))

    growth = benchmark.pedantic(lambda: {k: measure_growth(v) for k, v in _MODULES.items()})
    record.update(kind="memory", shape=_SHAPES[sizes], bytes=growth)
    assert growth["fastlin"] < 32e6
