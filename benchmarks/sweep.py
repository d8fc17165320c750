"""Find speed cliffs: grow each axis of an ordinary large table, and cross each solver threshold."""

import argparse
import functools
import itertools
import math
import multiprocessing
import operator
import re
import signal
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
import sklearn.linear_model
import statsmodels.api as sm
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import fastlin as fl
from fastlin.grouped import groups
from fastlin.kernels.runtime.jit import compile_all
from fastlin.moments import passes, strategy
from fastlin.solvers import dispatch
from fastlin.solvers.descent.checkpoint import MAX_DIRECT_FEATURES
from fastlin.solvers.dual import system as dual
from fastlin.solvers.gram import ridge

MIN_SECONDS = 0.1  # Shorter calls are neither flagged nor compared with a peer.
MAX_JUMP = 3  # The limit on the ratio of the times on the two sides of a threshold.
MAX_EXCESS_GROWTH = 2  # A margin on the job's growth, since larger data leaves the caches.
_QUADRATIC_AXES = "columns", "factors"  # The job is their pairwise products.
_NOISE_FACTOR = 1.2  # Times within this factor count as equal.
_WORDS_PER_ROW = 20
_PEER_TRAINING_ROWS = 20_000  # The time of a prediction does not depend on the training rows.
_MAX_REPEATED_SECONDS = 2  # Noise does not explain a flag on a longer call.


class Problem(NamedTuple):
    """A size on each axis. The defaults are an ordinary large table."""

    rows: int = 100_000
    columns: int = 10
    collinear: int = 0
    """How many of the numeric columns nearly repeat another."""
    factors: int = 3
    levels: int = 30
    words: int = 0
    """If positive, X is instead a sparse matrix of counts with this many columns."""
    targets: int = 1
    groups: int = 100
    batches: int = 10
    folds: int = 5
    alphas: int = 10
    window: int = 200
    alpha: float = 1e-3


def make_data(size: Problem) -> tuple[Any, Any, Any]:
    """Return X, y and group labels. Columns are unscaled, and all frequencies follow Zipf's law."""
    rng, n = np.random.default_rng(0), size.rows

    def draw_codes(n_levels: int, count: int = n) -> Any:
        frequencies = 1 / np.arange(1, n_levels + 1)
        return rng.choice(n_levels, count, p=frequencies / frequencies.sum())

    y, labels = rng.standard_normal((n, size.targets)), draw_codes(size.groups)
    if size.words:
        count = n * _WORDS_PER_ROW
        indices = rng.integers(n, size=count), draw_codes(size.words, count)
        X = scipy.sparse.csr_matrix((np.ones(count), indices), (n, size.words))
        return X, (y + X @ rng.standard_normal((size.words, size.targets))).squeeze(), labels
    X = rng.standard_normal((n, size.columns))
    X[:, ::3] = np.exp(X[:, ::3])
    X[:, : size.collinear] = X[:, : size.collinear] / 1e4 + X[:, ::-1][:, : size.collinear]
    y += X @ (rng.standard_normal((size.columns, size.targets)) / size.columns**0.5)
    X *= 10 ** rng.uniform(-1, 3, size.columns)
    X = pd.DataFrame(X).add_prefix("x")
    for j in range(size.factors):
        X[f"c{j}"] = pd.Categorical(codes := draw_codes(size.levels))
        y += rng.standard_normal((size.levels, size.targets))[codes]
    return X, y.squeeze(), labels


Runner = Callable[[], Any]
Call = Callable[[Problem, Any, Any, Any], Sequence[Runner]]
"""Takes a problem and its data, and returns the calls to time: fastlin's, and any peer's."""


def _add_encoder(model: Any, X: Any) -> Any:
    if scipy.sparse.issparse(X) or X.select_dtypes("category").empty:
        return model
    encoder = OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_include="category")
    return make_pipeline(make_column_transformer(encoder, remainder="passthrough"), model)


def _compare_fit(name: str, get_options: Callable[[Problem], dict], peer_name: str = "") -> Call:
    def make_runners(size: Problem, X: Any, y: Any, _: Any) -> Sequence[Runner]:
        model = getattr(fl, name)(**get_options(size))
        peer = getattr(sklearn.linear_model, peer_name or name)(**get_options(size))
        if name in ("LinearRegression", "Ridge"):
            peer.set_params(tol=1e-10)  # By default, its sparse solvers give about 3 digits.
        return lambda: model.fit(X, y), lambda: _add_encoder(peer, X).fit(X, y)

    return make_runners


def _compare_method(name: str) -> Call:
    def make_runners(_: Problem, X: Any, y: Any, __: Any) -> Sequence[Runner]:
        peer = _add_encoder(sklearn.linear_model.Ridge(solver="lsqr", max_iter=1), X)
        peer.fit(X[:_PEER_TRAINING_ROWS], y[:_PEER_TRAINING_ROWS])
        models, arguments = (fl.Ridge().fit(X, y), peer), (X, y) if name == "score" else (X,)
        return [functools.partial(getattr(model, name), *arguments) for model in models]

    return make_runners


def _compare_summary(cov_type: str) -> Call:
    def make_runners(_: Problem, X: Any, y: Any, labels: Any) -> Sequence[Runner]:
        options = {"cluster": {"groups": labels}, "HAC": {"maxlags": 5}}.get(cov_type, {})
        rows = () if cov_type == "nonrobust" else (X, y)

        def run_peer() -> Any:
            design = sm.add_constant(pd.get_dummies(X, drop_first=True).to_numpy(float))
            return sm.OLS(y, design).fit(cov_type=cov_type, cov_kwds=options).bse

        model = fl.LinearRegression()
        return lambda: model.fit(X, y).summary(*rows, cov_type=cov_type, **options), run_peer

    return make_runners


def _split_rows(size: Problem, X: Any, y: Any) -> list[tuple[Any, Any]]:
    step = size.rows // size.batches
    return [(X[k : k + step], y[k : k + step]) for k in range(0, size.rows, step)]


def _call_fit_batches(size: Problem, X: Any, y: Any, _: Any) -> Sequence[Runner]:
    return [functools.partial(fl.Ridge().fit_batches, _split_rows(size, X, y))]


def _call_partial_fit(estimator: type) -> Call:
    def make_runners(size: Problem, X: Any, y: Any, _: Any) -> Sequence[Runner]:
        batches = _split_rows(size, X, y)
        return [
            lambda: functools.reduce(lambda m, b: m.partial_fit(*b), batches, estimator()).coef_
        ]

    return make_runners


def _call_ols(is_absorbed: bool) -> Call:
    def make_runners(_: Problem, X: Any, y: Any, labels: Any) -> Sequence[Runner]:
        numeric, factors = (" + ".join(X.filter(regex=pattern)) for pattern in ("^x", "^c"))
        formula = f"y ~ {numeric} {'|' if is_absorbed else '+'} {factors}"
        frame = X.assign(y=y, key=labels)
        return [lambda: fl.ols(formula, frame, cov_type="cluster", groups="key")]

    return make_runners


def _call_by_group(_: Problem, X: Any, y: Any, labels: Any) -> Sequence[Runner]:
    return [functools.partial(fl.Moments.by_group, X.assign(y=y, key=labels), "key", target="y")]


def _list_alphas(size: Problem) -> Any:
    return np.geomspace(0.01, 1e4, size.alphas)


CALLS: dict[str, Call] = {
    "LinearRegression": _compare_fit("LinearRegression", lambda _: {}),
    "Ridge": _compare_fit("Ridge", lambda _: {}),
    "Lasso": _compare_fit("Lasso", lambda size: {"alpha": size.alpha}),
    "descent": _compare_fit("GradientDescentRegressor", lambda _: {}, "SGDRegressor"),
    "leave-one-out": _compare_fit("RidgeCV", lambda size: {"alphas": _list_alphas(size)}),
    "RidgeCV": _compare_fit("RidgeCV", lambda s: {"alphas": _list_alphas(s), "cv": s.folds}),
    "LassoCV": _compare_fit("LassoCV", lambda s: {"alphas": s.alphas, "cv": s.folds, "eps": 1e-6}),
    **{name: _compare_method(name) for name in ("predict", "score")},
    **{
        f"summary {name}": _compare_summary(name) for name in ("nonrobust", "HC3", "cluster", "HAC")
    },
    "fit_batches": _call_fit_batches,
    "partial_fit": _call_partial_fit(fl.Ridge),
    "descent stream": _call_partial_fit(fl.GradientDescentRegressor),
    "ols dummies": _call_ols(is_absorbed=False),
    "ols absorbed": _call_ols(is_absorbed=True),
    "by_group": _call_by_group,
    "fit_groups": lambda _, X, y, labels: [lambda: fl.fit_groups(X, y, labels)],
    "fit_rolling": lambda size, X, y, _: [lambda: fl.fit_rolling(X, y, size.window)],
}
# These take no categories. Each window is a fit of its own, so fewer rows are as much work.
_NUMERIC_STARTS = {"fit_groups": Problem(factors=0), "fit_rolling": Problem(10_000, factors=0)}
_EXTRA_AXES = {
    "targets": ["Ridge", "Lasso", "leave-one-out", "RidgeCV", "predict", "fit_groups"],
    "groups": ["summary cluster", "ols absorbed", "by_group", "fit_groups"],
    "batches": ["fit_batches", "partial_fit", "descent stream"],
    "folds": ["RidgeCV", "LassoCV"],
    "alphas": ["leave-one-out", "RidgeCV", "LassoCV"],
    "window": ["fit_rolling"],
}


Case = tuple[str, Problem]
"""A key of `CALLS`, and the problem to call it on."""


class Timing(NamedTuple):
    """Seconds for a case: inf on a timeout, and NaN on an error."""

    seconds: float
    peer_seconds: float = math.inf
    """The peer is stopped at `seconds`, so this is finite only if it was faster."""


class Step(NamedTuple):
    """A call on a problem, and on the same problem with one axis changed to `value`."""

    call: str
    start: Problem
    axis: str
    value: float

    @property
    def cases(self) -> list[Case]:
        """The two measurements to compare."""
        end = self.start._replace(**{self.axis: self.value})
        return [(self.call, self.start), (self.call, end)]

    @property
    def name(self) -> str:
        """The call, the change, and the other sizes that differ from the defaults."""
        sizes = zip(Problem._fields, self.start, Problem(), strict=True)
        others = [f"{k}={v}" for k, v, default in sizes if v != default and k != self.axis]
        change = f"{self.axis} {getattr(self.start, self.axis)} -> {self.value}"
        return " ".join([f"{self.call}:", change, *others])

    @property
    def max_ratio(self) -> float:
        """The largest acceptable ratio of the two times."""
        if self.value != 10 * getattr(self.start, self.axis):
            return MAX_JUMP
        return MAX_EXCESS_GROWTH * 10 ** (1 + (self.axis in _QUADRATIC_AXES))

    def list_flags(self, timings: dict[Case, Timing]) -> list[str]:
        """Return what is wrong with the two times, if anything."""
        seconds, peer_seconds = np.array([timings[case] for case in self.cases]).T
        if not np.isfinite(seconds).all():
            return ["FAILS"]
        is_cliff = seconds.max() > max(MIN_SECONDS, self.max_ratio * seconds.min())
        speed = np.fmin.reduce(peer_seconds / seconds)
        return ["CLIFF"] * bool(is_cliff) + [f"LOSES {speed:.2f}x"] * bool(speed < 1)


def iter_steps() -> Iterator[Step]:
    """Yield the tenfold steps from the ordinary table, and then the steps across thresholds."""
    for call in CALLS:
        start = _NUMERIC_STARTS.get(call, Problem())
        axes = ["rows", "columns", *["levels", "factors"] * bool(start.factors)]
        for axis in axes + [axis for axis, calls in _EXTRA_AXES.items() if call in calls]:
            yield Step(call, start, axis, 10 * getattr(start, axis))

    def cross(calls: str, start: Problem, axis: str, last: int) -> list[Step]:
        return [Step(c, start._replace(**{axis: last}), axis, last + 1) for c in calls.split(",")]

    dense, sparse = Problem(10_000, 400, factors=0), Problem(20_000, words=1)
    short, one_factor = dense._replace(rows=1000), Problem(factors=1)
    linear, cv = "LinearRegression,Ridge", "RidgeCV,LassoCV"
    yield from cross(f"{linear},Lasso,{cv}", short, "columns", short.rows)
    yield from cross("leave-one-out", short, "columns", short.rows - 2)
    yield from cross(f"{linear},{cv}", sparse, "words", dispatch.MAX_SPARSE_GRAM_SIZE)
    n_levels = dispatch.MAX_SPARSE_GRAM_SIZE - one_factor.columns
    yield from cross(f"{linear},{cv}", one_factor, "levels", n_levels)
    n_levels = dispatch._MIN_ITERATED_FOLD_FEATURES - one_factor.columns - 1
    yield from cross("RidgeCV", one_factor, "levels", n_levels)
    yield from cross("Lasso,LassoCV", dense, "columns", dispatch.MAX_LASSO_FEATURES)
    yield from cross("Lasso,LassoCV", sparse, "words", dispatch.MAX_SPARSE_LASSO_FEATURES)
    n_levels = dispatch.MAX_SPARSE_LASSO_FEATURES - one_factor.columns
    yield from cross("Lasso,LassoCV", one_factor, "levels", n_levels)
    yield from cross(cv, dense, "rows", dispatch._MAX_REFITTED_ROWS - 1)
    yield from cross("RidgeCV", dense, "alphas", ridge._MAX_SEPARATE_ALPHAS)
    yield from cross("Ridge,leave-one-out", short, "columns", dual._MAX_REFINED_ASPECT * 999)
    yield from cross("descent", sparse, "words", dispatch.MAX_SPARSE_GRAM_SIZE)
    yield from cross("descent stream", sparse, "words", MAX_DIRECT_FEATURES)
    yield from cross("descent stream", dense, "columns", MAX_DIRECT_FEATURES)
    tall = Problem(factors=0)
    yield from cross("Ridge", tall, "columns", passes._MIN_PANEL_FEATURES - 1)
    n_columns = strategy._MIN_FEATURES + int(4 / strategy.MAX_COLLINEAR_FRACTION)
    yield from cross("Ridge", tall._replace(collinear=2), "columns", n_columns)
    yield from cross("fit_groups", tall, "columns", groups._MIN_TILED_FEATURES - 1)
    n_pairs = int(strategy.MAX_COLLINEAR_FRACTION * (dense.columns - strategy._MIN_FEATURES) / 2)
    yield from cross("Ridge", dense, "collinear", n_pairs)
    # The conditioning selects between float64 and double-double.
    summaries = "summary nonrobust,summary HC3,summary cluster"
    yield from cross(f"{linear},Lasso,leave-one-out,{cv},{summaries}", dense, "collinear", 0)
    # Here the smaller alpha makes nearly as many coefficients non-zero as there are rows.
    yield Step("Lasso", short._replace(columns=3000, alpha=0.01), "alpha", 0.1)


def measure_seconds(run: Runner, timeout: float, uses_cpu_time: bool) -> float:
    """Time a call in a forked process. Return inf on a timeout, and NaN on an error."""
    clock = time.process_time if uses_cpu_time else time.perf_counter
    context = multiprocessing.get_context("fork")
    seconds = context.RawValue("d", math.inf)

    def time_call() -> None:
        signal.setitimer(signal.ITIMER_PROF if uses_cpu_time else signal.ITIMER_REAL, timeout)
        start = clock()
        run()
        seconds.value = clock() - start

    process = context.Process(target=time_call)
    process.start()
    process.join()
    return math.nan if process.exitcode == 1 else float(seconds.value)


def get_peer_bound(case: Case, timings: dict[Case, Timing]) -> float:
    """Return about how long the peer takes at least, from its timeouts on smaller problems."""
    timeouts = [
        seconds
        for (call, size), (seconds, peer_seconds) in timings.items()
        if call == case[0] and all(map(operator.le, size, case[1]))
        if MIN_SECONDS < seconds < peer_seconds == math.inf
    ]
    return _NOISE_FACTOR * max(timeouts, default=0)


def measure_cases(
    cases: Iterable[Case], timings: dict[Case, Timing], timeout: float, uses_cpu_time: bool
) -> None:
    """Time each case, or lower its time in `timings`. Each problem is generated once."""
    ordered = sorted(set(cases), key=lambda case: case[::-1])
    for size, group in itertools.groupby(ordered, key=lambda case: case[1]):
        data = make_data(size)
        for case in group:
            run, *peers = CALLS[case[0]](size, *data)
            seconds, peer_seconds = measure_seconds(run, timeout, uses_cpu_time), math.inf
            if case in timings:
                seconds, peer_seconds = min(seconds, timings[case][0]), timings[case][1]
            elif peers and max(MIN_SECONDS, get_peer_bound(case, timings)) < seconds < math.inf:
                peer_seconds = measure_seconds(peers[0], seconds, uses_cpu_time)
            timings[case] = Timing(seconds, peer_seconds if seconds > MIN_SECONDS else math.inf)


def warm_up(calls: Iterable[str]) -> None:
    """Compile every kernel and run lazy imports, so that the forked processes inherit them."""
    compile_all()
    for call in calls:
        size = _NUMERIC_STARTS.get(call, Problem())._replace(rows=1000, groups=10)
        for run in CALLS[call](size, *make_data(size)):
            run()


def main() -> None:
    """Print a line for each flagged step, and exit with status 1 if there is any."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regex that selects steps by name")
    parser.add_argument("--all", action="store_true", help="also print the steps with no flag")
    parser.add_argument("--timeout", type=float, default=5, help="seconds for each measurement")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    steps = [step for step in iter_steps() if re.search(options.pattern, step.name)]
    warm_up({step.call for step in steps})

    start, timings = time.perf_counter(), dict[Case, Timing]()
    cases = [case for step in steps for case in step.cases]
    measure_cases(cases, timings, options.timeout, options.cpu_time)
    # A single measurement is noisy, so a flag must survive a second one.
    cases = [case for step in steps if step.list_flags(timings) for case in step.cases]
    cases = [case for case in cases if timings[case].seconds < _MAX_REPEATED_SECONDS]
    measure_cases(cases, timings, options.timeout, options.cpu_time)

    print(f"{'ms before':>9} {'ms after':>9} {'ratio':>6}")
    for step in steps:
        if (flags := step.list_flags(timings)) or options.all:
            before, after = (1000 * timings[case].seconds for case in step.cases)
            print(f"{before:9.0f} {after:9.0f} {after / before:6.1f} ", step.name, *flags)
    n_flagged = sum(bool(step.list_flags(timings)) for step in steps)
    print(f"{n_flagged} of {len(steps)} steps are flagged ({time.perf_counter() - start:.0f} s).")
    raise SystemExit(bool(n_flagged))


if __name__ == "__main__":
    main()
