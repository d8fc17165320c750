"""Absorbed effects and instruments, on panels of workers, firms and years."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

import fastlin as fl
from benchmarks import data, r_process
from benchmarks.job import Entry, Job, K, M, count_gram_work
from fastlin.parallel import threads

_FACTORS = "worker", "firm", "year"
_N_YEARS, _ROWS_PER_FIRM = 10, 23
_MAX_SLOW_PEER_ROWS = 50 * K  # On a weakly connected panel, fixest takes a minute on a million.
_N_PERIODS, _WORKERS_PER_FIRM, _MOVE_RATE, _N_FILES = 50, 10, 0.05, 10  # Of the Parquet panel.


def make_factors(design: str, n_rows: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return each row's worker, firm and year."""
    worker, year = np.divmod(np.arange(n_rows), _N_YEARS)
    n_firms, shape = n_rows // _ROWS_PER_FIRM, (n_rows // _N_YEARS, _N_YEARS)
    if design == "ring":  # Every worker moves to the next firm each year.
        return {"worker": worker, "firm": np.arange(n_rows) % (n_firms | 1), "year": year}
    if design == "mixed":  # Every worker moves at random, among fewer firms.
        firm = rng.integers(n_firms // 10, size=n_rows)
    else:  # 5% of workers move each year, by at most 20 firm indices.
        moves = rng.integers(-20, 21, shape) * (rng.random(shape) < 0.05)
        start = rng.random(len(moves))
        if design == "skewed":  # Firm sizes are skewed, and 0.5% of rows move to any firm.
            moves += rng.integers(n_firms, size=shape) * (rng.random(shape) < 0.005)
            start **= 3
        moves[:, 0] = n_firms * start
        firm = moves.cumsum(axis=1).ravel() % n_firms
    order = rng.permutation(n_rows)
    return {"worker": worker[order], "firm": firm[order], "year": year[order]}


def _make_frame(design: str, n_rows: int, n_columns: int) -> Any:
    """Return a pandas frame, whose features correlate with the worker and firm effects."""
    rng = np.random.default_rng(0)
    factors = make_factors(design, n_rows, rng)
    worker, firm, year = (rng.standard_normal(f.max() + 1)[f] for f in factors.values())
    X = rng.standard_normal((n_columns, n_rows)) + worker + firm
    y = np.linspace(1, 2, n_columns) @ X + worker - firm + year + rng.standard_normal(n_rows)
    return pd.DataFrame({"y": y, **{f"x{j}": x for j, x in enumerate(X)}, **factors})


def _copy_to_r(frame: Any) -> data.Data:
    """Give fixest the frame as `d`, and return it as a job's data."""
    if "fixest" in r_process.read_versions():
        r_process.load_data("fixest", **{name: frame[name].to_numpy() for name in frame})
        r_process.run_code(f"d <- data.frame({', '.join(frame)})")
        r_process.run_code(f"setFixest_nthreads({threads.count_threads()}); setFixest_notes(FALSE)")
    return (frame,)


def _make_panel(design: str, n_rows: int, n_columns: int) -> data.Data:
    return _copy_to_r(_make_frame(design, n_rows, n_columns))


def _make_instruments(n_rows: int, n_columns: int) -> data.Data:
    """Return a panel with an endogenous price and two instruments."""
    frame = _make_frame("mixed", n_rows, n_columns)
    cost, tax, shock = np.random.default_rng(1).standard_normal((3, n_rows))
    price = 40 + np.exp(cost) + tax + frame["x0"] + shock
    frame["y"] += shock - 2 * price
    return _copy_to_r(frame.assign(cost=1e3 * np.exp(cost), tax=tax, price=price))


def _make_dummy_panel(n_levels: int, n_rows: int, n_factors: int) -> data.Data:
    """Return a panel with further factors of Zipf frequencies."""
    frame, rng = _make_frame("mixed", n_rows, 1), np.random.default_rng(1)
    for j in range(n_factors):
        frame[f"c{j}"] = data.sample_zipf(rng, n_levels, n_rows)
    return _copy_to_r(frame)


def _make_without_effects(n_rows: int, n_columns: int) -> data.Data:
    """Return a pandas frame, and its features and outcome separately."""
    X, y = data.make_regression(n_rows, n_columns)
    features = pd.DataFrame(X).add_prefix("x")
    frame = features.assign(y=y)
    return frame, features, frame["y"]


def _iter_panel_tables(n_rows: int, n_columns: int) -> Iterator[Any]:
    """Yield a table per five periods, with shuffled rows, skewed firms and unscaled columns."""
    rng, n_workers = np.random.default_rng(0), n_rows // _N_PERIODS
    n_firms = n_workers // _WORKERS_PER_FIRM
    ability, premium = rng.standard_normal(n_workers), rng.standard_normal(n_firms)
    employer, scales = np.zeros(n_workers, int), np.geomspace(0.01, 1000, n_columns)
    for k in range(_N_FILES):
        periods = []
        for period in range(_N_PERIODS // _N_FILES):
            moves = rng.random(n_workers) < (_MOVE_RATE if k or period else 1)
            employer = np.where(moves, n_firms * rng.random(n_workers) ** 2, employer).astype(int)
            periods.append(employer)
        order = rng.permutation(n_workers * len(periods))
        worker, firm = order % n_workers, np.concatenate(periods)[order]
        X = rng.lognormal(size=(n_columns, len(order))) + ability[worker] + premium[firm]
        y = X.sum(axis=0) + ability[worker] - premium[firm] + rng.standard_t(5, len(order))
        features = {f"x{j}": x * scale for j, (x, scale) in enumerate(zip(X, scales, strict=True))}
        yield pa.table({"y": y, **features, "worker": worker, "firm": firm})


def _join_columns(frame: Any, prefix: str, template: str = "{}") -> str:
    return " + ".join(template.format(name) for name in frame if name.startswith(prefix))


def _make_absorb_job(design: str, n_factors: int, targets: dict[int, float | None]) -> Job:
    """Return a job whose entries give the slopes. `targets` has a key for each number of rows."""
    factors = _FACTORS[:n_factors]

    def build_formula(frame: Any) -> str:
        return f"y ~ {_join_columns(frame, 'x')} | {' + '.join(factors)}"

    def run_fixest(frame: Any) -> Any:
        fit = f"feols({build_formula(frame)}, d, vcov = 'iid', warn = FALSE)"
        return r_process.evaluate_expression(f"coef({fit})")

    def run_pyfixest(frame: Any) -> Any:
        import pyfixest as pf

        demeaner = pf.MapDemeaner() if design == "mixed" else pf.LsmrDemeaner()
        options = {"copy_data": False, "store_data": False, "lean": True, "demeaner": demeaner}
        return pf.feols(build_formula(frame), frame, "iid", **options).coef().to_numpy()

    def run_within(frame: Any) -> Any:
        import within

        codes = np.asfortranarray(frame[[*factors]].to_numpy(np.uint32))
        values = frame[[*(name for name in frame if name.startswith("x")), "y"]].to_numpy()
        demeaned = within.solve_batch(codes, values).demeaned
        gram = demeaned.T @ demeaned
        return np.linalg.solve(gram[:-1, :-1], gram[:-1, -1])

    return Job(
        f"absorb_{design}_{n_factors}",
        f"`ols`, absorbing {' + '.join(factors)}, {design} panel",
        functools.partial(_make_panel, design),
        {(n_rows, 5): target for n_rows, target in ({10 * K: None} | targets).items()},
        [
            Entry("fastlin", lambda frame: fl.ols(build_formula(frame), frame).params),
            Entry(
                "fixest", run_fixest, "R:fixest", M if design == "mixed" else _MAX_SLOW_PEER_ROWS
            ),
            Entry("pyfixest", run_pyfixest, "pyfixest", _MAX_SLOW_PEER_ROWS),
            Entry("within", run_within, "within"),
        ],
        tolerance=1e-3,  # On a weakly connected panel, fixest stops at four digits.
    )


def _make_two_stage_job(name: str, title: str, effects: str, target: float) -> Job:
    """Return a job whose entries give the ratio of the price's estimate to its clustered error."""

    def build_formula(frame: Any) -> str:
        return f"y ~ {_join_columns(frame, 'x')} {effects} | price ~ cost + tax"

    def run_fastlin(frame: Any) -> Any:
        return fl.ols(build_formula(frame), frame, cov_type="cluster", groups="firm").t_values[-1:]

    def run_fixest(frame: Any) -> Any:
        fit = f"feols({build_formula(frame)}, d, cluster = ~firm)"
        return r_process.evaluate_expression(f"tstat({fit})['fit_price']")

    entries = [Entry("fastlin", run_fastlin), Entry("fixest", run_fixest, "R:fixest")]
    return Job(name, title, _make_instruments, {(10 * K, 3): None, (1300 * K, 3): target}, entries)


def _fit_dummies(absorbed: str, frame: Any) -> Any:
    fit = fl.ols(f"y ~ x0 + {_join_columns(frame, 'c', 'C({})')} {absorbed}", frame)
    return fit.params[fit.terms.index("x0")]


def _absorb_dummies(frame: Any) -> Any:
    formula = f"y ~ x0 | worker + firm + {_join_columns(frame, 'c')}"
    return r_process.evaluate_expression(f"coef(feols({formula}, d, vcov = 'iid'))")


def _fit_clustered(source: Any) -> Any:
    fit = fl.ols("y ~ . | worker + firm", source, cov_type="cluster", groups="worker")
    return np.append(fit.params, fit.stderr)


JOBS = [
    Job(
        "formula",
        "`ols` without effects",
        _make_without_effects,
        {(10 * K, 10): None, (2 * M, 10): 1 / 1.5},
        [
            Entry("fastlin", lambda frame, X, y: fl.ols("y ~ .", frame).params[1:]),
            Entry("`LinearRegression.fit`", lambda _, X, y: fl.LinearRegression().fit(X, y).coef_),
        ],
        has_peers=False,
        count_work=count_gram_work,
    ),
    _make_absorb_job("mixed", 1, {M: None}),
    _make_absorb_job("mixed", 2, {M: 3}),
    _make_absorb_job("local", 2, {_MAX_SLOW_PEER_ROWS: None, M: 5}),
    _make_absorb_job("skewed", 3, {_MAX_SLOW_PEER_ROWS: None}),
    _make_absorb_job("ring", 2, {_MAX_SLOW_PEER_ROWS: None}),
    Job(
        "dummy_factors",
        "`ols`, absorbing worker + firm, with further factors of 10 levels",
        functools.partial(_make_dummy_panel, 10),
        {(2 * K, 3): None, (80 * K, 30): 3},
        [
            Entry("fastlin", functools.partial(_fit_dummies, "| worker + firm")),
            Entry("fixest", _absorb_dummies, "R:fixest"),
        ],
        tolerance=1e-4,
    ),
    Job(
        "dummy_levels",
        "`ols`, 1,000 dummies and an absorbed factor",
        functools.partial(_make_dummy_panel, K),
        {(2 * K, 1): None, (100 * K, 1): 1 / 2},
        [
            Entry("fastlin", functools.partial(_fit_dummies, "| firm")),
            Entry("The dummies alone", functools.partial(_fit_dummies, "")),
        ],
        has_peers=False,
        tolerance=None,
    ),
    _make_two_stage_job("two_stage", "Two-stage least squares, clustered", "", 10),
    _make_two_stage_job(
        "two_stage_absorb",
        "Two-stage least squares, clustered, absorbing worker + firm",
        "| worker + firm",
        5,
    ),
    Job(
        "ols_parquet",
        "`ols` on Parquet, absorbing worker + firm, clustered",
        lambda *shape: data.write_parquet(_iter_panel_tables(*shape)),
        {(10 * K, 3): None, (5 * M, 3): 1 / 2.5},
        [
            Entry("fastlin", lambda files, _: _fit_clustered(files)),
            Entry(
                "Reading it into memory, and then the fit",
                lambda files, _: _fit_clustered(files.to_table().combine_chunks()),
            ),
        ],
        has_peers=False,
    ),
]
