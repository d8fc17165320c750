"""Fits by group and over rolling windows. Every library takes the same Polars frame."""

import functools
import importlib
from typing import Any

import numpy as np
import polars as pl

import fastlin as fl
from benchmarks import data
from benchmarks.job import Entry, Job, K, M, count_read_work


def _make_frame(n_rows: int, n_columns: int, group_rows: int = 100, key_type: Any = int) -> Any:
    """Return a frame with unsorted groups of `group_rows`, and the names of its features."""
    X, y = data.make_regression(n_rows, n_columns)
    keys = pl.Series(np.random.default_rng(1).permutation(n_rows) // group_rows)
    frame = pl.DataFrame(X).with_columns(y=y, key=keys.cast(key_type))
    return frame, frame.columns[:-2]


def _extract_coef(result: Any) -> Any:
    """Return the slopes of the groups in order, or of the windows after the first half."""
    if isinstance(result, fl.Fits):
        return result.coef[len(result) // 2 if result.keys is None else 0 :]
    column = result.sort("key")[:, 1] if "key" in result.columns else result[len(result) // 2 :, 0]
    if column.dtype == pl.Struct and column.struct.fields[0] == "coeffs":
        column = column.struct.field("coeffs")
    values = column.struct.unnest() if column.dtype == pl.Struct else column.explode()
    return values.to_numpy().reshape(len(column), -1)[:, :-1]


def _call_polars_ds(name: str, features: list[str], **options: Any) -> Any:
    function = getattr(importlib.import_module("polars_ds"), name)
    return function(*features, target="y", add_bias=True, **options)


def _call_polars_ols(name: str, features: list[str], **options: Any) -> Any:
    import polars_ols  # noqa: F401 - adds the namespace

    function = getattr(pl.col("y").least_squares, name)
    return function(*features, add_intercept=True, mode="coefficients", **options)


def _fit_rolling(frame: Any, features: list[str], **options: Any) -> Any:
    return fl.fit_rolling(frame[features], frame["y"], **options)


def _select_expression(
    call: Any, name: str, frame: Any, features: list[str], **options: Any
) -> Any:
    return frame.select(call(name, features, **options))


def _make_rolling_entries(window: int) -> list[Entry]:
    select = functools.partial(_select_expression, window_size=window)
    return [
        Entry("fastlin", functools.partial(_fit_rolling, window=window)),
        Entry(
            "polars-ds", functools.partial(select, _call_polars_ds, "rolling_lin_reg"), "polars_ds"
        ),
        Entry(
            "polars-ols", functools.partial(select, _call_polars_ols, "rolling_ols"), "polars_ols"
        ),
    ]


_GROUP_ENTRIES = [
    Entry("fastlin", lambda frame, names: fl.fit_groups(frame[names], frame["y"], frame["key"])),
    Entry(
        "polars-ds",
        lambda frame, names: frame.group_by("key").agg(_call_polars_ds("lin_reg", names)),
        "polars_ds",
    ),
    Entry(
        "polars-ols",
        lambda frame, names: frame.group_by("key").agg(_call_polars_ols("ols", names)),
        "polars_ols",
        max_rows=10 * K,  # On more, it is several times slower than polars-ds.
    ),
]

JOBS = [
    *(
        Job(
            f"groups_{name}",
            f"`fit_groups`, {title}",
            functools.partial(_make_frame, **options),
            {(10 * K, 3): None, **shapes},
            _GROUP_ENTRIES,
            count_work=count_read_work,
            extract=_extract_coef,
            tolerance=1e-4,
        )
        for name, title, options, shapes in [
            ("medium", "unsorted groups of 100 rows", {}, {(M, 3): 5, (M, 20): 1}),
            ("large", "groups of 100k rows", {"group_rows": 100 * K}, {(M, 3): 1}),
            ("text", "text keys", {"key_type": pl.String}, {(M, 3): 3}),
        ]
    ),
    Job(
        "rolling",
        "`fit_rolling`, window of 250",
        _make_frame,
        {(500, 3): None, (M, 3): 5, (200 * K, 20): 3},
        _make_rolling_entries(250),
        extract=_extract_coef,
    ),
    Job(
        "half_life",
        "`fit_rolling`, half-life of 60 rows",
        _make_frame,
        {(10 * K, 3): None, (M, 3): 5},
        [
            Entry("fastlin", functools.partial(_fit_rolling, window=None, half_life=60)),
            Entry(
                "polars-ols",
                functools.partial(_select_expression, _call_polars_ols, "rls", half_life=60),
                "polars_ols",
            ),
        ],
        extract=_extract_coef,
    ),
]
