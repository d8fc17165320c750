"""Other processors, processes and caches, interruptions and memory limits."""

import functools
import os
import pickle
import runpy
import shutil
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fastlin as fl
from fastlin.kernels.runtime.jit import TARGET
from fastlin.kernels.runtime.simd import HAS_AVX512
from fastlin.parallel import threads
from tests.paths import ROOT

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals or rlimits")


def run_script(script, cwd=None, **environment):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    env = os.environ | environment
    process = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def test_other_processors_and_bounds_checks_give_the_same_results():
    # A build takes a minute. Indices depend on the vector width, so there is one for each width.
    builds = [{"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}] + [{}] * HAS_AVX512
    script = """
        from fastlin.kernels.runtime.jit import TARGET
        from tests.kernels.every_kernel import results
        print(TARGET[1], *results)
    """
    checked = {"cwd": ROOT, "NUMBA_BOUNDSCHECK": "1", "NUMBA_OPT": "0"}
    with ThreadPoolExecutor(len(builds)) as pool:
        outputs = pool.map(lambda build: run_script(script, **checked, **build), builds)
        # The native build runs in this process, which shares its kernels with the other tests.
        expected = runpy.run_module("tests.kernels.every_kernel")["results"]
    for build, output in zip(builds, outputs, strict=True):
        target, *results = output.split()
        assert target == build.get("NUMBA_CPU_NAME", TARGET[1])
        np.testing.assert_allclose([*map(float, results)], expected, rtol=1e-8, atol=1e-11)


@pytest.fixture
def kernels_path(tmp_path):
    """The kernels' directory in a copy of the package, which scripts run in `tmp_path` import.

    It has one more kernel, which compiles quickly and calls a routine in another directory.
    """
    ignore = shutil.ignore_patterns("*.nbc*")
    shutil.copytree(Path(fl.__file__).parent, tmp_path / "fastlin", ignore=ignore)
    path = tmp_path / "fastlin" / "kernels"
    shutil.rmtree(path / "__pycache__", ignore_errors=True)
    (path / "linalg" / "factor.py").write_text(ROUTINE_SOURCE)
    (path / "moments" / "new.py").write_text(KERNEL_SOURCE)
    return path


ROUTINE_SOURCE = """
from fastlin.kernels.runtime.jit import routine
@routine
def multiply(x: float) -> float: return 3 * x
"""
KERNEL_SOURCE = """
from fastlin.kernels.linalg.factor import multiply
from fastlin.kernels.runtime.jit import kernel
@kernel
def scale(x: float) -> float: return multiply(x)
"""
ONE_KERNEL = "from fastlin.kernels.moments.new import scale; print(scale(1.0))"


def test_concurrent_processes_populate_one_cache(tmp_path, kernels_path):
    run_kernel = functools.partial(run_script, ONE_KERNEL, tmp_path, NUMBA_CACHE_DIR="cache")
    with ThreadPoolExecutor(3) as pool:
        assert {*pool.map(lambda _: run_kernel(), range(3))} == {"3.0"}
    log = run_kernel(NUMBA_DEBUG_CACHE="1")
    assert ("data loaded" in log, "data saved" in log, log[-3:]) == (True, False, "3.0")


# `is_cached` redefines a kernel, as a later process would, and returns whether the cache had it.
CACHE_PREAMBLE = """
    import contextlib, io, os, pathlib
    from fastlin.kernels.runtime import jit
    from tripling import triple

    def is_cached():
        with contextlib.redirect_stdout(io.StringIO()) as log:
            assert jit.kernel(triple)(14) == 42
        return "data loaded" in log.getvalue()

    directory = pathlib.Path(os.environ["NUMBA_CACHE_DIR"])
    list_files = lambda: [path for path in directory.rglob("*") if path.is_file()]
"""


def run_cache_script(script, tmp_path):
    (tmp_path / "tripling.py").write_text("def triple(x: int) -> int:\n    return 3 * x\n")
    set_path = f"import sys; sys.path.append({str(tmp_path)!r})"
    script = set_path + textwrap.dedent(CACHE_PREAMBLE) + textwrap.dedent(script)
    return run_script(script, NUMBA_CACHE_DIR=str(tmp_path / "cache"), NUMBA_DEBUG_CACHE="1")


def test_concurrent_first_calls_compile_once(tmp_path):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        assert [*ThreadPoolExecutor(4).map(jit.kernel(triple), range(4))] == [0, 3, 6, 9]
    """
    log = run_cache_script(script, tmp_path)
    assert (log.count("data saved"), log.count("data loaded")) == (1, 0)


def test_a_corrupt_cache_file_is_recompiled_once(tmp_path):
    script = """
        assert (is_cached(), is_cached()) == (False, True)
        (path,) = list_files()
        content = path.read_bytes()
        flip_bit = lambda i: content[:i] + bytes([content[i] ^ 1]) + content[i + 1 :]
        flipped = map(flip_bit, range(0, len(content), len(content) // 10))
        for corrupt in b"", content[:9], content[:-1], bytes(len(content)), *flipped:
            path.write_bytes(corrupt)
            assert (is_cached(), is_cached()) == (False, True)
        path.unlink()
        path.mkdir()  # Not even root can read or replace this.
        assert (is_cached(), is_cached(), list_files()) == (False, False, [])
    """
    run_cache_script(script, tmp_path)


@posix_only
def test_a_failed_cache_write_causes_recompilation(tmp_path):
    script = """
        import resource
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        assert (is_cached(), is_cached(), list_files()) == (False, False, [])
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (is_cached(), is_cached()) == (False, True)
    """
    run_cache_script(script, tmp_path)


def test_kernels_run_without_a_writable_cache_directory(tmp_path, kernels_path):
    (blocked := kernels_path / "__pycache__").touch()  # Even root cannot mkdir inside a file.
    home = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(blocked))
    log = run_script(ONE_KERNEL, tmp_path, NUMBA_DEBUG_CACHE="1", NUMBA_CACHE_DIR="", **home)
    assert log == "3.0"


def test_a_read_only_cache_is_loaded(tmp_path, kernels_path):
    home = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(tmp_path / "home"))
    assert run_script(ONE_KERNEL, tmp_path, NUMBA_CACHE_DIR="", **home) == "3.0"
    # File permissions do not apply to root, so an audit hook rejects the writes.
    audit_hook = """if True:
        import os, sys
        def reject_write(event, args):
            if event == "os.mkdir" or event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
                raise PermissionError
        sys.addaudithook(reject_write)\n"""
    script = audit_hook + ONE_KERNEL
    log = run_script(script, tmp_path, NUMBA_CACHE_DIR="", NUMBA_DEBUG_CACHE="1", **home)
    assert ("data loaded" in log, log[-3:]) == (True, "3.0")


def test_the_compile_command_finds_a_new_kernel(tmp_path, kernels_path):
    script = """
        import importlib, pkgutil, runpy, sys
        from fastlin.kernels import __path__ as directories
        from fastlin.kernels.runtime import jit
        for module in pkgutil.walk_packages(directories, "fastlin.kernels."):
            if not module.name.endswith(".new"):
                importlib.import_module(module.name)
        jit._kernels.clear()  # All of them would take too long.
        sys.argv[1:] = ["--compile"]
        runpy.run_module("fastlin", run_name="__main__")
    """
    cache = tmp_path / "c"
    first, second = (run_script(script, tmp_path, NUMBA_CACHE_DIR=str(cache)) for _ in range(2))
    assert ("Compiling" in first, "Compiling" in second) == (True, False)
    assert second.endswith(f"1 kernels are cached in {cache / 'fastlin'}")


def test_a_loaded_model_predicts_small_inputs_without_a_kernel(tmp_path, rng):
    X, y = rng.integers(0, 2, (300, 60)), rng.random(300)
    frame = pd.DataFrame({"a": y**2, "b": X[:, 0], "c": X[:, 1] > 0})
    cases = [(fl.Ridge().fit(X, y), X.astype(dtype)) for dtype in ("f8", "f4", "f2", "i2", "?")]
    cases += [(fl.LinearRegression().fit(frame, y), frame)]
    cases += [(fl.LinearRegression().partial_fit(X, y), X)]
    cases = [(model, X[:n], model.predict(X)[:n]) for model, X in cases for n in (1, 32)]
    (path := tmp_path / "cases").write_bytes(pickle.dumps(cases))
    script = f"""
        import pathlib, pickle, numpy as np
        for model, X, expected in pickle.loads(pathlib.Path({str(path)!r}).read_bytes()):
            np.testing.assert_allclose(model.predict(X), expected, rtol=0, atol=1e-14)
    """
    assert run_script(script, NUMBA_DEBUG_CACHE="1") == ""


def test_editing_any_kernel_file_invalidates_the_cache(tmp_path, kernels_path):
    run_kernel = functools.partial(run_script, ONE_KERNEL, tmp_path, NUMBA_CACHE_DIR="cache")
    helper_source = ROUTINE_SOURCE.replace("routine", "helper")  # It is cached with its caller.
    (kernels_path / "linalg" / "factor.py").write_text(helper_source)
    assert run_kernel() == "3.0"
    (kernels_path / "linalg" / "factor.py").write_text(helper_source.replace("3", "30"))
    assert run_kernel() == "30.0"


def test_fits_are_identical_after_a_fork_and_during_interpreter_shutdown():
    script = """
        import atexit, os, threading, numpy as np, fastlin as fl
        X = np.random.default_rng(0).random((50_000, 60))
        fit = lambda: fl.LinearRegression(n_jobs=2).fit(X, X[:, 0] ** 2).coef_.tobytes()
        before = fit()
        if hasattr(os, "fork"):
            if not (child := os.fork()):
                os._exit(fit() != before)
            assert (os.waitpid(child, 0)[1], fit()) == (0, before)
        compare = lambda: print(fit() == before)
        atexit.register(compare)
        threading.Thread(target=lambda: (threading.main_thread().join(), compare())).start()
    """
    assert run_script(script).split() == ["True", "True"]


def test_joblib_workers_divide_the_cores():
    script = """
        from joblib import Parallel, delayed
        from fastlin.parallel.threads import count_threads
        print(*Parallel(n_jobs=2)([delayed(count_threads)()]))
    """
    assert float(run_script(script)) == max(1, threads.count_threads() // 2)


def test_nested_calls_do_not_oversubscribe_the_cores():
    n_cores = threads.count_threads()
    barrier = threading.Barrier(n_cores)

    def get_thread_id(_):
        threading.Event().wait(0.001)
        return threading.get_ident()

    def count_workers(_):
        barrier.wait(30)
        workers = set(threads.run_tasks(get_thread_id, range(20), None))
        barrier.wait(30)
        return len(workers)

    assert threads.run_tasks(count_workers, range(n_cores), n_cores) == [1] * n_cores


@posix_only
def test_sigint_interrupts_long_fits():
    script = """
        import os, signal, threading, numpy as np, fastlin as fl
        signal.signal(signal.SIGINT, signal.default_int_handler)
        rng = np.random.default_rng(0)
        X, y = rng.random((9000, 40)), rng.random(9000)
        series = rng.random(20_000_000)
        huge = np.lib.stride_tricks.sliding_window_view(series, 1500)[:-1], series[1500:]
        descent = fl.GradientDescentRegressor(1e-3, batch_size=1, max_iter=1, tol=None)
        cases = (fl.LinearRegression(), huge, {}), (descent, (X, y), {"max_iter": 10**9})
        descent.random_state = 0
        for model, data, slow_params in cases:
            before, defaults = model.fit(X, y).coef_, model.get_params()
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                model.set_params(**slow_params).fit(*data)
            except KeyboardInterrupt:
                print(model.coef_ is before)
                print((model.set_params(**defaults).fit(X, y).coef_ == before).all())
    """
    assert run_script(script).split() == ["True"] * 4


@pytest.mark.skipif(sys.platform != "linux", reason="needs an address-space limit")
def test_oversized_input_is_rejected_before_allocation():
    script = """
        import resource, numpy as np, fastlin as fl
        ones = lambda *shape: np.broadcast_to(1.0, shape)
        tall, wide = (ones(10**6, 20_000), ones(10**6)), (ones(20_000, 10**6), ones(20_000))
        calls = [
            (fl.Moments.from_data, wide),
            (fl.LinearRegression().fit, (ones(10**4, 10**4), ones(10**4, 10**5))),
            (fl.LinearRegression().partial_fit, tall),
            (fl.RidgeCV().fit, wide),
            (fl.RidgeCV().fit, tall),
            (fl.fit_groups, (*tall, ones(10**6))),
            (fl.fit_rolling, (*tall, 10**5)),
        ]
        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**29, in_use + 2**29))
        for call, arguments in calls:
            try:
                call(*arguments)
            except ValueError as error:
                print("limit" in str(error))
    """
    assert run_script(script).split() == ["True"] * 7
