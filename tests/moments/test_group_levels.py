"""`Moments.by_group` keeps only each group's levels, and their sum has the declared order."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastlin as fl


def make_table(rng, n_levels):
    order = [f"z{k}" for k in rng.permutation(n_levels)]
    zones = pd.Categorical.from_codes(rng.integers(n_levels, size=40), order)
    table = pd.DataFrame({"zone": zones, "x": rng.normal(size=40), "y": rng.normal(size=40)})
    return table.assign(day=np.arange(40) % 5, w=np.arange(40) % 5 * rng.integers(3, size=40))


def list_used_zones(table):
    return table.zone[table.w > 0].cat.remove_unused_categories().cat.categories.tolist()


@settings(max_examples=12)
@given(seed=st.integers(0, 999), n_levels=st.sampled_from([3, 30, 300]), is_text=st.booleans())
def test_groups_have_their_own_levels_and_add_in_any_order(seed, n_levels, is_text):
    rng = np.random.default_rng(seed)
    table = make_table(rng, n_levels)
    if is_text:
        table["zone"] = table.zone.astype(str).astype("category")
    source = table.astype({"zone": str}) if is_text else table
    days = fl.Moments.by_group(
        [source[:25], source[25:]], "day", target="y", weights="w", categorical_features=["zone"]
    )
    for day, moments in days.items():
        assert moments.levels["zone"] == list_used_zones(table[table.day == day])
    total = sum(days[day] for day in rng.permutation([*days]))
    assert total.levels["zone"] == list_used_zones(table)
    dummies = pd.get_dummies(table[["zone", "x"]], dtype=float)[total.coef_names]
    expected = fl.Moments.from_data(dummies, table.y, table.w)
    np.testing.assert_allclose(total.cross_products, expected.cross_products, atol=1e-12)


def test_stored_groups_keep_the_declared_order(rng, tmp_path):
    table = make_table(rng, 30).assign(w=1)
    days = fl.Moments.by_group(table, "day", target="y", features=["zone", "x"])
    for day, moments in days.items():
        moments.save(tmp_path / str(day))
    loaded = [fl.Moments.load(tmp_path / str(day)) for day in days]
    for parts in loaded, [pickle.loads(pickle.dumps(part)) for part in days.values()]:
        assert sum(parts).levels["zone"] == list_used_zones(table)
        assert fl.RidgeCV().fit_moments(parts).moments_.levels["zone"] == list_used_zones(table)
    full_dataset = fl.Moments.from_data(table[["zone", "x"]], table.y)
    assert (loaded[0] + full_dataset).levels == full_dataset.levels


def test_memory_does_not_grow_with_the_square_of_declared_levels(rng):
    table = make_table(rng, 20_000)  # More than moments can hold.
    fl.Moments.by_group(table, "day", target="y")
    tracemalloc.start()
    fl.Moments.by_group(table, "day", target="y")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e7


@pytest.mark.parametrize("column", ["w", "x"])
def test_invalid_value_is_reported_at_its_row_in_the_batch(rng, column):
    table = make_table(rng, 300).assign(w=1.0)
    table.loc[17, column] = np.inf
    with pytest.raises(ValueError, match="row 17"):
        fl.Moments.by_group(table, "day", target="y", weights="w")
