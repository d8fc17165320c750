import gc
import os

import numpy as np
import pytest
from hypothesis import Phase, settings

from fastlin.kernels.runtime import jit
from tests.paths import REFERENCE_DATA
from tests.problems import make_forced_selector

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    phases=[Phase.generate],
)
settings.load_profile("seeded")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Set the environment of the workers, and of the interpreters that their tests start."""
    # OpenBLAS threads spin while they wait for each other, on cores that other workers need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # For the tests that raise that limit.
    # Without bytecode files, each of dozens of interpreters would parse the package again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Exclude the imported modules and the collected tests from garbage collection."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Start with the longest test, so that no worker runs it alone at the end."""
    items.sort(key=lambda item: not item.name.startswith("test_other_processors"))


@pytest.fixture(scope="session", autouse=True)
def share_compiled_kernels(tmp_path_factory):
    """Lock each kernel while an xdist worker compiles it, so that the others load it from disk."""
    with pytest.MonkeyPatch.context() as patch:
        if os.name == "posix" and "PYTEST_XDIST_WORKER" in os.environ:
            import fcntl

            lock_directory, compile_kernel = tmp_path_factory.getbasetemp().parent, jit._compile

            def compile_with_lock(function, **options):
                lock_path = lock_directory / f"{function.__module__}.{function.__name__}.lock"
                with lock_path.open("w") as lock_file:
                    fcntl.flock(lock_file, fcntl.LOCK_EX)
                    return compile_kernel(function, **options)

            patch.setattr(jit, "_compile", compile_with_lock)
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def reference_data():
    if not REFERENCE_DATA.is_dir():
        pytest.skip("the public reference data sets are not in ../shared/data")
    return REFERENCE_DATA


@pytest.fixture(params=[300, 70_000], ids=["small", "large"])
def problem(request, rng):
    """Two features and a target, at sizes that reach the exact and the fast kernel."""
    X = rng.standard_normal((request.param, 2))
    return X, 1 + 2 * X[:, 0] - 3 * X[:, 1] + 0.1 * rng.standard_normal(len(X))


@pytest.fixture
def events(rng):
    """Start and end times over a year, of events that last seconds. y follows their length."""
    start, length = 1.7e9 + 3e7 * rng.random(400), 3 * rng.random(400)
    X = np.column_stack([start, start + length, rng.standard_normal((400, 3))])
    return X, length + 0.1 * rng.standard_normal(400)


@pytest.fixture
def force_method(monkeypatch):
    """A function that makes later fits use a solver method, if it supports their task."""
    return lambda method: monkeypatch.setattr(
        "fastlin.solvers.dispatch.select_method_by_shape", make_forced_selector(method)
    )
