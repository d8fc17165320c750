"""Rows are matched by position, unless their index labels show that they are misaligned."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

import fastlin as fl
from fastlin.inputs import require_same_order

N = 120
ROWS = np.arange(N)
DAYS = pd.date_range("2020", periods=N, tz="UTC")
PANEL = pd.MultiIndex.from_product([list("abc"), range(N // 3)], names=["firm", "year"])
STRINGS = pd.Index([f"row {i:03}" for i in ROWS])
INDEXES = {
    "range": pd.RangeIndex(N),
    "integers": pd.Index(3 * ROWS),
    "text": STRINGS,
    "dates": DAYS,
    "periods": pd.period_range("2020", periods=N, freq="M"),
    "intervals": pd.interval_range(0, N),
    "repeated": pd.Index(ROWS // 7),
    "NaN": pd.Index(np.where(ROWS % 9, ROWS, np.nan)),
    "NA": pd.Index([None, *range(1, N)], dtype="Int64"),
    "unsortable": pd.Index([None, "a", (1, 2), *range(3, N)]),
    "categories": pd.CategoricalIndex(ROWS % 5),
    "levels": PANEL,
    "levels with NaN": pd.MultiIndex.from_arrays([np.where(ROWS % 9, 1, np.nan), ROWS // 2]),
}
SAME_LABELS = {
    **{name: (index, index.copy(deep=True)[ROWS]) for name, index in INDEXES.items()},
    **{
        f"range and {dtype}": (pd.RangeIndex(N), pd.Index(ROWS, dtype=dtype))
        for dtype in ["f8", "u1", "Int64", "int64[pyarrow]", "object", "category"]
    },
    "time zones": (DAYS, DAYS.tz_convert("Asia/Tokyo").as_unit("s")),
    "text and categories": (STRINGS, pd.CategoricalIndex(STRINGS, STRINGS[::-1])),
    "swapped levels": (PANEL, PANEL.swaplevel()),
}


def make_series(index):
    return pd.Series(0.0, index)


@pytest.mark.parametrize("kind", SAME_LABELS)
def test_only_reordered_labels_raise(kind):
    a, b = map(make_series, SAME_LABELS[kind])
    require_same_order(X=a, y=b)
    require_same_order(X=b, y=a)
    one_swap = np.r_[:50, 101, 51:101, 50, 102:N]
    for X, y in (a, b.iloc[one_swap]), (b.iloc[one_swap], a):
        with pytest.raises(ValueError, match=r"X and y .* from row 50 on.* align .*\.to_numpy"):
            require_same_order(X=X, y=y)
    with pytest.raises(ValueError, match="different orders"):
        require_same_order(X=a, y=b.iloc[::-1])


@pytest.mark.parametrize("kind", INDEXES)
def test_unrelated_labels_are_matched_by_position(rng, kind):
    series = make_series(INDEXES[kind])
    shuffled = series.iloc[rng.permutation(N)]
    for other in INDEXES.keys() - {kind}:
        require_same_order(X=shuffled, y=make_series(INDEXES[other]))
        require_same_order(X=make_series(INDEXES[other]), y=shuffled)
    require_same_order(X=series.iloc[:-1], y=series.iloc[1:])
    require_same_order(X=series, y=series.iloc[np.r_[:50, 101, 51:N][::-1]])


def test_fit_compares_the_indexes_of_all_arguments(rng):
    X = pd.DataFrame(rng.random((N, 2)))
    y, weights, model = X @ [2, -1], X[0] + 1, fl.LinearRegression()
    with pytest.raises(ValueError, match="y and sample_weight"):
        model.fit(X.to_numpy(), y, weights.sort_values())
    # A reset index and a full permutation of it are indistinguishable from misaligned rows.
    with pytest.raises(ValueError, match="X and y"):
        model.fit(X.iloc[::-1], y.iloc[::-1].reset_index(drop=True))
    subset = rng.permutation(N)[:80]
    model.fit(X.iloc[subset], y.iloc[subset].reset_index(drop=True))
    np.testing.assert_allclose(model.coef_, [2, -1])
    assert model.score(X, y.sort_values().loc[X.index]) == pytest.approx(1)


def test_equal_and_unrelated_indexes_are_not_hashed(rng):
    n = 200_000
    labels = rng.permutation(n + 1)[1:]
    X = make_series(labels)
    for y in make_series(labels.copy()), make_series(range(n)), make_series(labels + n // 2):
        tracemalloc.start()
        require_same_order(X=X, y=y)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < labels.nbytes
