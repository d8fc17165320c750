"""Pickles and moments files from release 0.2.0 load, and give the results that it recorded.

`data/write_pickles_0_2_0.py` calls `make_rows` and `OPERATIONS` to record the results, so a
change to either invalidates them. Use only the public API here.
"""

import datetime
import decimal
import json
import pickle
import uuid
from operator import attrgetter

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from matplotlib.figure import Figure

import fastlin as fl
from tests.paths import FIXTURES

FIXTURE_DIRECTORY = FIXTURES / "pickles-0.2.0"
EXPECTED_PATH = FIXTURE_DIRECTORY / "expected.json"
EXPECTED = json.loads(EXPECTED_PATH.read_text())
MAX_RECORDED_VALUES = 60

SHAPES = {"wide": (8, 12), "sparse": (60, 2100), "hashed": (30, 9000), "iterative": (2100, 2060)}
LABEL_PAIRS = [
    ("a", "é"),
    (3, 10),
    (False, True),
    (0.5, np.inf),
    (b"a", b"\xff"),
    ((1, "a"), (2, "b")),
    (decimal.Decimal("1.10"), decimal.Decimal("2.5")),
    (uuid.UUID(int=1), uuid.UUID(int=2)),
    (datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)),
    (datetime.time(1), datetime.time(2, 30)),
]
PANDAS_LABEL_PAIRS = [
    pd.date_range("2020-01-01", periods=2),
    pd.date_range("2020-01-01", periods=2, tz="Europe/Paris"),
    pd.to_timedelta([1, 2], unit="h"),
    pd.period_range("2020-01", periods=2, freq="M"),
    pd.interval_range(0, 2),
]


def make_rows(dataset, is_new=False):
    """Return X, y and sample_weight. New rows have another mean and variance, and a new level."""
    rng = np.random.RandomState(int(is_new))  # NumPy guarantees that this stream never changes.
    row_count, column_count = SHAPES.get(dataset, (48, 3))
    row_count = 12 if is_new else row_count
    X = rng.normal(1 + 0.5 * is_new, 1 - 0.5 * is_new, (row_count, column_count))
    if column_count > 1000:
        X[:, 3:] *= rng.rand(row_count, column_count - 3) < 4 / column_count
    if dataset == "dependent":
        X[:, 2] = X[:, 0] + X[:, 1]
    y = 1 + X @ np.resize([2, -1, 0.5], column_count) + rng.normal(0, 0.3, row_count)
    weights, indices = rng.uniform(0.5, 2, row_count), np.arange(row_count)
    if column_count > 1000:
        return scipy.sparse.csr_array(X), y, None
    frame = pd.DataFrame(X[:, :3], columns=["x", "z", "unit price"])
    targets = pd.DataFrame({"y": y, "y2": rng.normal(size=row_count) - y})
    match dataset:
        case "float32":
            X, y = X.astype(np.float32), y.astype(np.float32)
        case "exponents":  # Squares overflow and underflow float64.
            X *= [1e-170, 1, 1e160]
        case "missing":
            X[1, 0] = y[4] = np.nan
        case "named":
            X, y = frame, targets.y
        case "targets":
            X, y = frame, targets
        case "integer_labels":
            X = frame.set_axis([30, 10, 20], axis=1)
        case "categories":
            levels = np.array(["b", "c", "d", "a"])[indices % (3 + is_new)]
            X, y = frame.assign(g=pd.Categorical(levels)), y + indices % 3
        case "labels" | "pandas_labels":
            pairs = LABEL_PAIRS if dataset == "labels" else PANDAS_LABEL_PAIRS
            for index, pair in enumerate(pairs):
                categories = pd.Index(list(pair), tupleize_cols=False)
                codes = rng.permutation(indices % 2)
                frame[f"c{index}"] = pd.Categorical.from_codes(codes, categories)
            X = frame
        case "table":
            X = frame.join(targets).assign(
                g=np.array(["b", "c", "a"])[indices % 3],
                firm=rng.permutation(indices % 4),
                year=2020 + rng.permutation(indices % 2),
                weight=weights,
                x_copy=frame.x + is_new * (indices % 2),  # Equal to x in all training rows.
                incomplete=np.where(indices == 2, np.nan, weights),
            )
    return X, y, weights if dataset == "weighted" else None


def make_groups(X):
    return np.array(["south", "north"])[np.arange(len(X)) % 2]


def make_group_pairs(X):
    return pd.DataFrame({"region": make_groups(X), "block": np.arange(len(X)) // 2 % 2})


def merge_moments(moments, X, y, weights):
    merged = moments + fl.Moments.from_data(X, y, weights, missing="drop")
    return [merged.n_samples, fl.Ridge(0.1, missing="drop").fit_moments(merged).predict(X)]


def continue_fit(model, X, y, weights):
    predictions = [model.partial_fit(X, y, weights).predict(X) for _ in range(2)]
    return [*predictions, model.coef_, model.n_samples_]


def refit_warm(model, X, y, weights):
    return model.set_params(warm_start=True).fit(X, y, weights).predict(X)


def refit_other_columns(model, *_):
    """Return whether attributes of the stored fit remain after a fit to unnamed columns."""
    X, y, _ = make_rows("plain")
    return [model.fit(X, y).predict(X), hasattr(model, "feature_names_in_")]


def get_path_lines(model, *_):
    axes = fl.plot.path(model, ax=Figure().subplots())
    return [line.get_ydata() for line in axes.lines[: model.n_features_in_]]


def summarize_model(model, *_):
    summaries = np.atleast_1d(model.summary())
    return [[summary.terms, summary.stderr, summary.aic] for summary in summaries]


def get_parameters(model, *_):
    return {name: repr(value) for name, value in model.get_params().items()}


OPERATIONS = {
    "get_params": get_parameters,
    "predict": lambda model, X, y, weights: model.predict(X),
    "predict_column": lambda line, X, y, weights: line.predict(X[:, 0]),
    "predict_groups": lambda fits, X, y, weights: fits.predict(X, groups=make_groups(X)),
    "predict_pairs": lambda fits, X, y, weights: fits.predict(X, groups=make_group_pairs(X)),
    "predict_lagged": lambda fits, *_: fits.predict(make_rows("named")[0], lag=1),
    "predict_interval": lambda model, X, y, weights: model.predict_interval(X, sample_weight=1),
    "score": lambda model, *rows: model.score(*rows),
    "summary": summarize_model,
    "partial_fit": continue_fit,
    "warm_start": refit_warm,
    "refit": refit_other_columns,
    "plot_path": get_path_lines,
    "add": merge_moments,
    "fit_moments": lambda moments, *_: summarize_model(fl.LinearRegression().fit_moments(moments)),
    "conf_int": lambda summary, *_: summary.conf_int(0.9),
    "wald_test": lambda summary, *_: summary.wald_test(np.eye(len(summary.terms))[-1:]),
    "to_frame": lambda value, *_: value.to_frame().to_numpy().T.tolist(),
}
"""Each takes a stored object and new rows. Any other name in `EXPECTED` is an attribute."""


def load_fixture(filename):
    path = FIXTURE_DIRECTORY / filename
    return fl.Moments.load(path) if path.suffix == ".npz" else pickle.loads(path.read_bytes())


def compute_result(value, name, rows):
    result = OPERATIONS[name](value, *rows) if name in OPERATIONS else attrgetter(name)(value)
    return convert_to_json(result)


def convert_to_json(value):
    """Convert to JSON types. A large array becomes its shape and a sample of its nonzero values."""
    if isinstance(value, np.ndarray) and value.size > MAX_RECORDED_VALUES:
        sample = value[value != 0]
        step = len(sample) // MAX_RECORDED_VALUES + 1
        return {"shape": list(value.shape), "sample": convert_to_json(sample[::step].tolist())}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_to_json(item) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)


def assert_matches(actual, expected, location):
    """Compare recursively. `actual` may have additional keys, such as new parameters."""
    if isinstance(expected, dict):
        for key, item in expected.items():
            assert_matches(actual[key], item, f"{location}[{key!r}]")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, item in enumerate(expected):
            assert_matches(actual[index], item, f"{location}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-7, abs=1e-10, nan_ok=True), location
    else:
        assert actual == expected, location


@pytest.mark.parametrize("round_trip", [False, True], ids=["loaded", "round_trip"])
@pytest.mark.parametrize("filename", EXPECTED)
def test_fixture_gives_recorded_results(filename, round_trip):
    rows = make_rows(EXPECTED[filename]["dataset"], is_new=True)
    for name, expected in EXPECTED[filename]["results"].items():
        value = load_fixture(filename)  # Operations mutate the object, and run deferred solves.
        if round_trip:
            value = pickle.loads(pickle.dumps(value))
        assert_matches(compute_result(value, name, rows), expected, name)


@pytest.mark.parametrize("filename", [name for name in EXPECTED if name.endswith(".npz")])
def test_moments_file_can_be_saved_again(filename, tmp_path):
    load_fixture(filename).save(path := tmp_path / filename)
    rows = make_rows(EXPECTED[filename]["dataset"], is_new=True)
    for name, expected in EXPECTED[filename]["results"].items():
        assert_matches(compute_result(fl.Moments.load(path), name, rows), expected, name)


@pytest.mark.parametrize("estimator", ["LinearRegression", "GradientDescentRegressor"])
def test_compact_model_rejects_partial_fit(estimator):
    with pytest.raises(ValueError, match="compact"):
        load_fixture(f"{estimator}-compact.pkl").partial_fit(*make_rows("categories"))


def test_stored_target_names_are_checked():
    X, y, _ = make_rows("targets")
    with pytest.raises(ValueError, match="y2"):
        load_fixture("Ridge-targets.pkl").score(X, y[["y2", "y"]])


def test_stored_integer_labels_are_checked():
    X, _, _ = make_rows("integer_labels")
    with pytest.raises(ValueError, match=r"order|names"):
        load_fixture("Ridge-integer_labels.pkl").predict(X[[10, 20, 30]])


def test_positive_fit_rejects_summary():
    with pytest.raises(ValueError, match="positive"):
        load_fixture("LinearRegression-positive.pkl").summary()


def test_every_fixture_has_recorded_results():
    assert {path.name for path in FIXTURE_DIRECTORY.iterdir()} == {*EXPECTED, EXPECTED_PATH.name}
