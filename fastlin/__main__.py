"""`python -m fastlin`: time a large generated problem in fastlin, NumPy and scikit-learn."""

import argparse
import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core import event

import fastlin as fl
from fastlin.kernels.runtime.jit import TARGET, compile_all
from fastlin.kernels.runtime.simd import LANES
from fastlin.parallel import threads


class _CompileNotice(event.Listener):
    """Prints a notice the first time that a kernel has to be compiled."""

    has_printed = False

    def on_start(self, _: event.Event) -> None:
        if not self.has_printed:
            print("Compiling kernels. Later runs load them from a cache.\n", flush=True)
        self.has_printed = True

    def on_end(self, _: event.Event) -> None:
        pass


def main() -> None:
    """Run the demonstration, or fill the cache."""
    parser = argparse.ArgumentParser(prog="python -m fastlin", description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--columns", type=int, default=10)
    parser.add_argument("--compile", action="store_true", help="only compile and cache all kernels")
    options = parser.parse_args()
    if not options.rows > options.columns > 0:
        parser.error("--columns must be at least 1, and --rows must exceed --columns")

    print(f"fastlin {fl.__version__} on {TARGET[1]}", end=": ")
    print(f"{threads.count_threads()} threads, {64 * LANES}-bit vectors")
    with event.install_listener("numba:compile", _CompileNotice()):
        if options.compile:
            _fill_cache()
        else:
            _run_demo(options.rows, options.columns)


def _fill_cache() -> None:
    files = compile_all()
    if None in files:
        raise SystemExit("Cannot write the cache. Set NUMBA_CACHE_DIR to a writable directory.")
    directories = sorted({str(file.parent) for file in files if file})
    print(f"{len(files)} kernels are cached in {' and '.join(directories)}")


def _run_demo(n: int, p: int) -> None:
    import sklearn.linear_model

    print(f"y = 1 + 1*x0 + 2*x1 + ... + noise, on {n:,} rows and {p} columns\n", flush=True)
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, p))
    y = 1 + X @ np.arange(1.0, p + 1) + rng.standard_normal(n)

    model = fl.LinearRegression().fit(X, y)
    print(model.summary(), end="\n\n")

    fits: dict[str, Callable[[], Any]] = {
        "fastlin": lambda: fl.LinearRegression().fit(X, y),
        "fastlin gradient descent": lambda: fl.GradientDescentRegressor().fit(X, y),
        "NumPy normal equations": lambda: np.linalg.solve(X.T @ X, y @ X),  # Fits no intercept.
        "NumPy lstsq": lambda: np.linalg.lstsq(np.column_stack([X, np.ones(n)]), y),
        "scikit-learn": lambda: sklearn.linear_model.LinearRegression().fit(X, y),
    }
    seconds = {name: _measure_min_time(fit) for name, fit in fits.items()}
    print(f"{'Method':26}{'Time':>12}{'Against fastlin':>18}")
    for name, elapsed in seconds.items():
        print(f"{name:26}{1000 * elapsed:9.1f} ms{elapsed / seconds['fastlin']:17.1f}x")


def _measure_min_time(function: Callable[[], Any]) -> float:
    time.sleep(0.2)  # Let the previous library's threads stop spinning.
    return min(timeit.repeat(function, number=1, repeat=3))


if __name__ == "__main__":
    main()
