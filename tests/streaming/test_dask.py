"""Dask collections, on a real cluster of worker processes."""

import os

import dask
import dask.array as da
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import fastlin as fl
from tests.inference.test_summary import assert_summaries_close

UNEVEN_CHUNKS = (100, 0, 1, 7, *[32] * 6, 0, 100)


@pytest.fixture(scope="module", autouse=True)
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    options |= {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with distributed.LocalCluster(**options) as cluster, cluster.get_client() as client:
        yield client


@pytest.fixture
def frame(rng):
    frame = pd.DataFrame(rng.standard_normal((400, 3)), columns=["a", "b", "c"])
    y = frame["a"] * 2 - frame["b"] + rng.standard_normal(400)
    return frame.assign(
        a=frame["a"] + 1e8, y=y, w=rng.random(400), firm=rng.choice(list("uvwxyz"), 400)
    )


def to_arrays(frame):
    return frame[["a", "b", "c"]].to_numpy(), frame["y"].to_numpy(), frame["w"].to_numpy()


def to_uneven_chunks(frame):
    X, y, weights = to_arrays(frame)
    return da.from_array(X, (UNEVEN_CHUNKS, 2)), da.from_array(y, 150), weights


def to_unknown_chunks(frame):
    padded = pd.concat([frame, frame.assign(w=-1)])
    X, y, weights = (da.from_array(array, 50) for array in to_arrays(padded))
    return X[weights >= 0], y[weights >= 0], weights[weights >= 0]


def to_dask_frame(frame):
    lazy = dd.from_pandas(frame, npartitions=11)
    return lazy[["a", "b", "c"]], lazy["y"], lazy["w"]


@pytest.mark.parametrize("convert", [to_uneven_chunks, to_unknown_chunks, to_dask_frame])
def test_fit_predict_and_score(frame, convert):
    X, y, weights = convert(frame)
    model = fl.LinearRegression().fit(X, y, weights)
    in_memory = to_arrays(frame)
    expected = fl.LinearRegression().fit(*in_memory)
    np.testing.assert_allclose(model.summary().t_values, expected.summary().t_values, rtol=1e-12)
    predicted = model.predict(X)
    assert isinstance(predicted, da.Array)
    np.testing.assert_allclose(predicted.compute(), expected.predict(in_memory[0]), atol=1e-7)
    assert model.score(X, y, weights) == pytest.approx(expected.score(*in_memory), abs=1e-8)


def test_several_targets_and_partial_fit(frame):
    X = da.from_array(frame[["b", "c"]].to_numpy(), (99, 1))
    model = fl.Ridge(0).partial_fit(X, X * 2).partial_fit(X, X * 4)
    np.testing.assert_allclose(model.predict(X).compute(), 3 * X.compute(), atol=1e-12)
    assert model.score(X, 3 * X) == pytest.approx(1)


@pytest.mark.parametrize("model", [fl.LassoCV(alphas=5), fl.RidgeCV([1, 100], cv=5)], ids=repr)
def test_cv_folds_match_those_in_memory(frame, model):
    expected = clone(model).set_params(cv=5).fit(*to_arrays(frame))
    for convert in to_uneven_chunks, to_dask_frame:
        actual = clone(model).fit(*convert(frame))
        np.testing.assert_allclose(actual.cv_curve_.mean, expected.cv_curve_.mean, rtol=1e-7)


def test_robust_errors(frame):
    X, y, weights = to_dask_frame(frame)
    model = fl.LinearRegression().fit(X, y, weights)
    in_memory = (frame[["a", "b", "c"]], frame["y"], frame["w"])
    expected = model.summary(*in_memory, cov_type="HC3")
    assert_summaries_close(model.summary(X, y, weights, cov_type="HC3"), expected)
    firms = dd.from_pandas(frame["firm"], npartitions=11)
    expected = model.summary(*in_memory, cov_type="cluster", groups=frame["firm"])
    assert_summaries_close(model.summary(X, y, weights, cov_type="cluster", groups=firms), expected)


@pytest.mark.parametrize("kind", ["array", "frame"])
def test_x_and_y_are_computed_in_one_pass(frame, tmp_path, kind):
    def load_partition(k):
        (tmp_path / f"{k}-{os.urandom(4).hex()}").touch()
        return frame[["b", "c", "y"]][100 * k : 100 * k + 100]

    if kind == "frame":
        lazy = dd.from_map(load_partition, range(4), meta=frame[["b", "c", "y"]][:0])
        fl.LinearRegression().fit(lazy[["b", "c"]], lazy["y"])
    else:
        blocks = [
            da.from_delayed(dask.delayed(load_partition)(k).to_numpy(), (100, 3), float)
            for k in range(4)
        ]
        lazy = da.concatenate(blocks)
        fl.LinearRegression().fit(lazy[:, :2], lazy[:, 2])
    assert len(list(tmp_path.iterdir())) == 4


def test_only_the_columns_in_use_are_read(frame, tmp_path):
    def load_partition(k, columns=None):
        (tmp_path / "-".join(sorted(columns or frame))).touch()
        return frame[columns or list(frame)][100 * k : 100 * k + 100]

    lazy = dd.from_map(load_partition, range(4), meta=frame[:0])
    fl.LinearRegression().fit(lazy[["b", "c"]], lazy["y"])
    assert [path.name for path in tmp_path.iterdir()] == ["b-c-y"]


def test_arguments_in_memory_keep_their_names_and_masks(frame):
    X, y, _ = to_uneven_chunks(frame)
    model = fl.LinearRegression().fit(frame[["c", "b"]], y, np.array(2))
    assert list(model.feature_names_in_) == ["c", "b"]
    with pytest.raises(ValueError, match="Partition 0: y has a masked value at row 3"):
        fl.LinearRegression().fit(X, np.ma.masked_array(frame["y"], np.arange(400) == 3))


def test_error_names_invalid_input(frame):
    X, y, _ = to_dask_frame(frame)
    with pytest.raises(ValueError, match="y must be a Dask collection too"):
        fl.LinearRegression().fit(X, frame["y"])
    with pytest.raises(ValueError, match="y has 2 partitions where X has 11"):
        fl.LinearRegression().fit(X, y.repartition(npartitions=2))
    frame.loc[103, "b"] = np.nan
    with pytest.raises(ValueError, match=r"Partition 3: X contains NaN.* row 2, column 1"):
        fl.LinearRegression().fit(*to_uneven_chunks(frame))


def test_worker_exit_does_not_change_the_result(frame, tmp_path):
    def exit_once(block, block_id=None):
        if block_id[0] == 5 and not (tmp_path / "exited").exists():
            (tmp_path / "exited").touch()
            os._exit(1)
        return block

    X, y, _ = (da.from_array(array, 40) for array in to_arrays(frame))
    recovered = fl.LinearRegression().fit(X.map_blocks(exit_once, meta=X._meta), y)
    assert (tmp_path / "exited").exists()
    np.testing.assert_array_equal(recovered.coef_, fl.LinearRegression().fit(X, y).coef_)
