"""Rows of Dask collections stay aligned, or the error gives a workaround."""

from contextlib import contextmanager, nullcontext

import dask
import dask.array as da
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import fastlin as fl

FEATURES = ["x0", "x1", "x2", "x3", "x4"]
COEF = [2, 0, 0, 0, 0]
SHUFFLES = {
    "set_index": lambda lazy: lazy.set_index("g"),
    "merge": lambda lazy: lazy.merge(
        dd.from_pandas(pd.DataFrame({"g": range(20)}), npartitions=2), broadcast=False
    ),
}


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.standard_normal((400, 9))).add_prefix("x")
    return frame.assign(y=2 * frame["x0"], g=rng.integers(20, size=400))


@pytest.fixture(scope="module")
def directory(frame, tmp_path_factory):
    directory = tmp_path_factory.mktemp("parquet")
    dd.from_pandas(frame, npartitions=5).to_parquet(directory)
    return directory


@contextmanager
def start_cluster():
    with distributed.Client(
        processes=False,
        n_workers=1,
        threads_per_worker=2,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    ):
        yield


def get_plotted_slope(model, X, y):
    points = fl.plot.fit(model, X, y, ax=Figure().subplots()).lines[0].get_xydata()
    return 2 * np.polyfit(*points.T, 1)[0]


# Each returns 2 only if the rows are aligned.
CALLS = {
    "fit": lambda model, X, y: fl.LinearRegression().fit(X, y).coef_[0],
    "partial_fit": lambda model, X, y: fl.Ridge(0).partial_fit(X, y).coef_[0],
    "cv": lambda model, X, y: fl.RidgeCV([1e-9]).fit(X, y).coef_[0],
    "descent": lambda model, X, y: fl.GradientDescentRegressor().fit(X, y).coef_[0],
    "moments": lambda model, X, y: fl.Ridge(0).fit_moments(fl.Moments.from_data(X, y)).coef_[0],
    "score": lambda model, X, y: 2 * model.score(X, y),
    "summary": lambda model, X, y: 2 * model.summary(X, y, cov_type="HC0").r2,
    "r2": lambda model, X, y: 2 * fl.r2_score(y, model.predict(X)),
    "mae": lambda model, X, y: 2 + fl.mean_absolute_error(y, model.predict(X)),
    "line": lambda model, X, y: 2 * fl.simple_linear_regression(model.predict(X), y).slope,
    "plot": get_plotted_slope,
}


@pytest.mark.parametrize(
    ("shuffle", "scheduler"),
    [("set_index", nullcontext), ("merge", nullcontext), ("merge", start_cluster)],
)
def test_columns_of_a_shuffled_frame_stay_aligned(frame, directory, shuffle, scheduler):
    model = fl.LinearRegression().fit(frame[FEATURES], frame["y"])
    with scheduler():
        lazy = SHUFFLES[shuffle](dd.read_parquet(directory))
        results = {name: call(model, lazy[FEATURES], lazy["y"]) for name, call in CALLS.items()}
    assert results == pytest.approx(dict.fromkeys(CALLS, 2), abs=1e-5)


def test_separate_disk_shuffles_raise_and_the_workaround_succeeds(frame):
    model = fl.LinearRegression().fit(frame[FEATURES].to_numpy(), frame["y"])
    lazy = dd.from_pandas(frame, npartitions=3).set_index("g")
    X, y = lazy[FEATURES].values, lazy["y"].values
    for call in CALLS.values():
        with pytest.raises(ValueError, match=r"'dataframe\.shuffle\.method': 'tasks'"):
            call(model, X, y)
    with pytest.raises(ValueError, match=r"y_true and y_pred .* shuffle"):
        fl.r2_score(y.compute(), model.predict(X))
    with dask.config.set({"dataframe.shuffle.method": "tasks"}):
        lazy = dd.from_pandas(frame, npartitions=3).set_index("g")
        assert model.score(lazy[FEATURES].values, lazy["y"].values) == pytest.approx(1)


@pytest.mark.parametrize("scheduler", [nullcontext, start_cluster])
def test_shuffles_of_fused_reads_raise_and_the_workaround_succeeds(directory, scheduler):
    def fit():
        lazy = dd.read_parquet(directory).groupby("x5").mean(split_out=2)
        return fl.LinearRegression().fit(lazy[FEATURES].values, lazy["y"].values)

    method = "p2p" if scheduler is start_cluster else "tasks"
    with scheduler(), dask.config.set({"dataframe.shuffle.method": method}):
        with pytest.raises(ValueError, match=r"shuffle.*'optimization\.tune\.active': False"):
            fit()
        with dask.config.set({"optimization.tune.active": False}):
            np.testing.assert_allclose(fit().coef_, COEF, atol=1e-9)


def test_predictions_keep_the_partitions_of_a_parquet_read(frame, directory):
    lazy = dd.read_parquet(directory)
    X = lazy[["x0"]].fillna(0)
    predicted = fl.LinearRegression().fit(X, lazy["y"]).predict(X)
    assert predicted.npartitions == X.npartitions
    np.testing.assert_allclose(predicted.compute(), frame["y"])


def test_predict_reads_only_its_columns(frame):
    requested = []

    def load_partition(k, columns=None):
        requested.append(columns)
        return frame[columns or list(frame)]

    model = fl.LinearRegression().fit(frame[["x0"]], frame["y"])
    model.predict(dd.from_map(load_partition, range(2), meta=frame[:0])[["x0"]].fillna(0)).compute()
    assert requested == [["x0"], ["x0"]]


def test_lazy_scalar_as_sample_weight(frame):
    lazy = dd.from_pandas(frame, npartitions=2)
    model = fl.Ridge().fit(lazy[FEATURES], lazy["y"], lazy["g"].max())
    assert model.moments_.weight_sum == 19 * 400
    moments = fl.Moments.from_data(lazy[FEATURES].values, lazy["y"], lazy["g"].max())
    assert moments.weight_sum == 19 * 400


def test_score_checks_names_on_the_workers(frame):
    lazy = dd.from_pandas(frame, npartitions=2)
    model = fl.Ridge().fit(lazy[FEATURES], lazy[["y", "g"]])
    with pytest.raises(ValueError, match=r"\['g', 'y'\]"):
        model.score(lazy[FEATURES], lazy[["g", "y"]])
    with pytest.raises(ValueError, match="x4 stands where x0 stood"):
        model.score(lazy[FEATURES[::-1]], lazy[["y", "g"]])


@pytest.mark.parametrize("wrap", [np.asarray, lambda a: da.from_array(a, 150)], ids=["np", "dask"])
def test_xarray(frame, wrap):
    xarray = pytest.importorskip("xarray")
    X, y = (xarray.DataArray(wrap(frame[names].to_numpy())) for names in (FEATURES, "y"))
    model = fl.LinearRegression().fit(X, y)
    np.testing.assert_allclose(model.coef_, COEF, atol=1e-9)
    assert isinstance(model.predict(X), type(X.data))
    assert fl.r2_score(y, model.predict(X)) == pytest.approx(1)


def test_the_same_index_in_another_order_across_partitions(rng):
    X = pd.DataFrame({"a": rng.standard_normal(400)})
    y, lazy = 2 * X.a, dd.from_pandas(X, npartitions=4)
    shuffled = dd.from_pandas(y.sample(frac=1, random_state=0), npartitions=4, sort=False)
    with pytest.raises(ValueError, match="same index labels in different orders"):
        fl.LinearRegression().fit(lazy, shuffled)
    unrelated = dd.from_pandas(y, npartitions=4).reset_index(drop=True)
    assert fl.LinearRegression().fit(lazy, unrelated).coef_ == pytest.approx([2])


def persist_separately(lazy):
    return lazy[FEATURES].persist(), lazy["y"].persist()


SEPARATE_PERSISTS = {
    "frames": persist_separately,
    "together": lambda lazy: dask.persist(lazy[FEATURES], lazy["y"]),
    "reset_index": lambda lazy: persist_separately(lazy.reset_index()),
    "values first": lambda lazy: (lazy[FEATURES].values.persist(), lazy["y"].values.persist()),
    "cast": lambda lazy: [lazy[names].values.astype("f4").persist() for names in (FEATURES, "y")],
    "values last": lambda lazy: [part.values for part in persist_separately(lazy)],
}


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize("persist", SEPARATE_PERSISTS)
@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_separately_persisted_shuffles_raise(frame, shuffle, persist):
    model = fl.LinearRegression().fit(frame[FEATURES], frame["y"])
    X, y = SEPARATE_PERSISTS[persist](SHUFFLES[shuffle](dd.from_pandas(frame, npartitions=3)))
    for call in CALLS.values() if persist == "frames" else [CALLS["fit"]]:
        with pytest.raises(ValueError, match=r"persist\(\) once on the frame"):
            call(model, X, y)


@pytest.mark.parametrize("scheduler", [nullcontext, start_cluster])
def test_persisted_collections_with_a_provable_order_are_paired(frame, scheduler):
    model = fl.LinearRegression().fit(frame[FEATURES], frame["y"])
    with scheduler():
        lazy = dd.from_pandas(frame, npartitions=3)
        shuffled = lazy.set_index("g").persist()
        for X, y in [
            (shuffled[FEATURES], shuffled["y"]),
            persist_separately(lazy.set_index("x5")),
            persist_separately(lazy.dropna()),
        ]:
            for name in "fit", "r2":
                assert CALLS[name](model, X, y) == pytest.approx(2)
        with pytest.raises(ValueError, match="persist"):
            model.score(*persist_separately(lazy.set_index("g")))
