"""Fit each estimator and use each extra once, and compare with independent answers.

`.ci/run` runs this file with the oldest release of each dependency that pyproject.toml allows.
"""

import io
import pickle
import sqlite3
from contextlib import closing

import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.dataset
import pytest
import scipy.sparse
import skl2onnx
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from onnx.reference import ReferenceEvaluator
from sklearn import linear_model
from sklearn.preprocessing import OneHotEncoder

import fastlin as fl

rng = np.random.default_rng(0)
X, firm = rng.standard_normal((301, 3)), rng.integers(6, size=301)
y = 1 + X @ [2, -3, 0] + firm / 4 + rng.standard_normal(301)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"]).assign(firm=[f"f{i}" for i in firm], y=y)
FEATURES = FRAME.drop(columns="y")

# Least squares with an intercept for each firm.
DESIGN = np.column_stack([X, np.eye(6)[firm]])
COEF = np.linalg.lstsq(DESIGN, y)[0]
PREDICTIONS = DESIGN @ COEF

ESTIMATORS = [name for name in fl.__all__ if hasattr(getattr(fl, name), "fit_batches")]
PARAMETERS = {"alpha": 0.05, "alphas": [1, 0.03, 0.001], "tol": 1e-10, "quantile": 0.3}


@pytest.fixture
def model():
    return fl.LinearRegression(categorical_features=["firm"])


@pytest.fixture
def parquet_path(tmp_path):
    FRAME.to_parquet(path := tmp_path / "rows.parquet", row_group_size=100)
    return path


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimator_matches_scikit_learn(name, convert):
    reference = getattr(linear_model, name, linear_model.LinearRegression)()
    parameters = {key: PARAMETERS[key] for key in reference.get_params().keys() & PARAMETERS}
    expected = reference.set_params(**parameters).fit(X, y).predict(X)
    model = getattr(fl, name)(**parameters).fit(convert(X), y)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(convert(X)), expected, atol=1e-4)


def test_groups_and_rolling_windows():
    design = np.column_stack([X, np.ones(len(y))])
    for actual, rows in [
        (fl.fit_groups(X, y, firm).coef[2], firm == 2),
        (fl.fit_rolling(X, y, 50).coef[-1], slice(-50, None)),
    ]:
        assert_allclose(actual, np.linalg.lstsq(design[rows], y[rows])[0][:3])


def test_factors_with_thousands_of_levels():
    codes = np.column_stack([np.arange(6000) % 2500, np.arange(6000) % 7])
    target = np.sin(np.arange(6000))
    expected = linear_model.Ridge(tol=1e-12).fit(OneHotEncoder().fit_transform(codes), target)
    actual = fl.Ridge(categorical_features=[0, 1]).fit(codes, target)
    assert_allclose(actual.coef_, expected.coef_, atol=1e-6)


@pytest.mark.parametrize("is_stream", [False, True])
def test_ols_with_absorbed_effects_and_clusters(parquet_path, is_stream):
    data = pyarrow.dataset.dataset(parquet_path) if is_stream else FRAME
    fit = fl.ols("y ~ a + b + I(2 * c) | firm", data, cov_type="cluster", groups="firm")
    influences = np.linalg.pinv(DESIGN)[:3] * (y - PREDICTIONS) @ np.eye(6)[firm]
    variances = (influences**2).sum(axis=1) * 6 / 5 * (len(y) - 1) / (len(y) - 4)
    assert_allclose(fit.params * [1, 1, 2], COEF[:3])
    assert_allclose(fit.stderr * [1, 1, 2], np.sqrt(variances))


@pytest.mark.parametrize("read", [pyarrow.dataset.dataset, pl.scan_parquet, dd.read_parquet])
def test_stream(model, parquet_path, read):
    model.fit_batches(read(parquet_path), target="y")
    assert_allclose(np.concatenate([*model.predict_batches(read(parquet_path))]), PREDICTIONS)


def test_polars(model):
    frame = pl.from_pandas(FEATURES)
    assert_allclose(model.fit(frame, pl.Series(y)).predict(frame), PREDICTIONS)


def test_dask_cluster(model, parquet_path):
    options = {"host": "127.0.0.1", "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with distributed.Client(processes=False, protocol="tcp://", dashboard_address=None, **options):
        frame = dd.read_parquet(parquet_path).repartition(npartitions=3)
        features = frame.drop(columns="y")
        assert_allclose(model.fit(features, frame["y"]).predict(features).compute(), PREDICTIONS)


def test_plot(model):
    ax = fl.plot.residuals(model.fit(FEATURES, y), FEATURES, y, ax=Figure().subplots())
    ax.figure.savefig(io.BytesIO())
    assert_allclose(ax.lines[0].get_data(), [PREDICTIONS, y - PREDICTIONS])


def test_json(model):
    loaded = fl.from_json(model.fit(FEATURES, y).to_json())
    assert_allclose([loaded.predict_row(row) for row in FEATURES.to_dict("records")], PREDICTIONS)


def test_sql(model):
    with closing(sqlite3.connect(":memory:")) as connection:
        FEATURES.to_sql("features", connection)
        query = f"SELECT {model.fit(FEATURES, y).to_sql('sqlite')} FROM features"
        assert_allclose(np.ravel(connection.execute(query).fetchall()), PREDICTIONS)


def test_onnx():
    graph = skl2onnx.to_onnx(fl.LinearRegression().fit(DESIGN, y), DESIGN)
    assert_allclose(ReferenceEvaluator(graph).run(None, {"X": DESIGN})[0][:, 0], PREDICTIONS)
