"""What release 0.1.0 pickled still loads, and answers as 0.1.0 did."""

import collections
import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest

import fastlin as fl
from tests.paths import FIXTURES

FIXTURE_DIRECTORY = FIXTURES / "pickles-0.1.0"  # From data/write_pickles_0_1_0.py.

RECORDS = collections.defaultdict(dict)
with np.load(FIXTURE_DIRECTORY / "expected.npz") as archive:
    for key, values in archive.items():
        case, name = key.split("/")
        RECORDS[case][name] = values


def cases(kind):
    paths = sorted(FIXTURE_DIRECTORY.glob(f"{kind}*.pkl"))
    assert paths
    return pytest.mark.parametrize("case", [path.stem for path in paths])


def load(case):
    """Return the object, what was recorded of it, and the further rows among that."""
    record = dict(RECORDS[case])
    X, y, weights, columns = (record.pop(name, None) for name in ("X", "y", "weights", "columns"))
    if columns is not None:
        X, y = pd.DataFrame(X, columns=columns.tolist()), pd.Series(y, name="price")
    return pickle.loads((FIXTURE_DIRECTORY / f"{case}.pkl").read_bytes()), record, (X, y, weights)


def assert_same(actual, expected, name):
    if expected.dtype.kind == "f":
        # The last singular value of dependent columns is rounding noise.
        noise = 1e-12 * expected.max() if name == "singular_" else 0
        np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=noise, err_msg=name)
    else:
        np.testing.assert_array_equal(
            np.asarray(actual).astype(expected.dtype), expected, err_msg=name
        )
    assert np.shape(actual) == expected.shape, name


def assert_attributes(value, record):
    for name, expected in record.items():
        assert_same(getattr(value, name), expected, name)


@cases("model")
@pytest.mark.parametrize("pickled_again", [False, True])
def test_models_predict_and_continue(case, pickled_again):
    model, record, (X, y, weights) = load(case)
    if pickled_again:
        model = pickle.loads(pickle.dumps(model))
    calls = {
        "predicted": lambda: model.predict(X),
        "stderr": lambda: [summary.stderr for summary in np.atleast_1d(model.summary())],
        "interval": lambda: model.predict_interval(X, sample_weight=np.ones(len(X))),
        "continued": lambda: model.partial_fit(X, y, weights).predict(X),
    }
    answers = {name: record.pop(name) for name in calls if name in record}
    assert answers
    assert_attributes(model, record)
    if "descent-auto" in case:  # It now reaches the optimum, where 0.1.0 took a step towards it.
        np.testing.assert_allclose(calls["predicted"](), answers["predicted"])
        np.testing.assert_allclose(calls["continued"](), answers["continued"], atol=0.03)
        return
    for name, expected in answers.items():
        assert_same(calls[name](), expected, name)


@cases("moments")
def test_moments_merge(case):
    moments, record, rows = load(case)
    model = fl.LinearRegression().fit_moments(moments + fl.Moments.from_data(*rows))
    assert_same(model.predict(rows[0]), record.pop("continued"), "continued")
    assert_attributes(moments, record)


def test_a_line():
    line, record, _ = load("line")
    assert_attributes(line, record)
    assert line.predict(2) == pytest.approx(2 * record["slope"] + record["intercept"])


@cases("summary")
def test_summaries(case):
    summary, record, _ = load(case)
    assert_attributes(summary, record)
    assert "price" in repr(summary)
    assert_same(summary.to_frame()["stderr"], record["stderr"], "the frame")
    assert np.isfinite([summary.p_values, *summary.conf_int().T]).all()


@cases("fits")
def test_fits(case):
    fits, record, _ = load(case)
    frame, counts = fits.to_frame(), record.pop("n_samples")
    assert_attributes(fits, record)
    # 0.1.0 had one count for all the targets.
    assert (counts == fits.n_samples.T).all()
    assert isinstance(frame, pl.DataFrame if "polars" in case else pd.DataFrame)
    assert len(frame) == len(fits) == len(counts)


@cases("")
def test_todays_pickles_hold_a_version_and_only_public_classes(case):
    content = pickle.dumps(load(case)[0])

    class Inspector(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith(("fastlin", "narwhals", "functools")) or name in fl.__all__
            return super().find_class(module, name)

    Inspector(io.BytesIO(content)).load()
    assert fl.__version__.encode() in content


def test_a_pickle_from_a_later_release_warns(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fl, "__version__", "7.0.0")
        content = pickle.dumps(fl.Ridge())
    with pytest.warns(UserWarning, match="pickled by fastlin 7.0.0"):
        pickle.loads(content)
