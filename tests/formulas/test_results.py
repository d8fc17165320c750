"""The methods of a formula's result: outcomes, labels in new rows, and pickles."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastlin as fl
from tests.panels import make_panel


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_evaluate_outcome_applies_the_fitted_transform(convert):
    frame = make_panel()
    logged, centred, raw = fl.ols("log(w) + center(y) + b ~ a | firm", frame)
    new = pd.DataFrame({"w": [2.0, np.nan, -1.0], "y": [1.0, 5.0, np.nan], "b": [1, 2, 3]})
    assert_allclose(logged.evaluate_outcome(convert(new[["w"]])), [np.log(2), np.nan, np.nan])
    assert_allclose(centred.evaluate_outcome(convert(new)), new["y"] - frame["y"].mean())
    assert_array_equal(raw.evaluate_outcome(convert(new)), [1.0, 2.0, 3.0], strict=True)
    assert not np.shares_memory(raw.evaluate_outcome(frame), frame["b"].to_numpy())


def test_evaluate_outcome_selects_a_column_of_a_transform():
    frame = make_panel()
    for power, fit in enumerate(fl.ols("poly(y, 2, raw=True) ~ a", frame), 1):
        assert_allclose(fit.evaluate_outcome(frame), frame["y"] ** power)


@pytest.mark.parametrize("terms", ["a | key", "a | year:key", "a + C(key)", "a:C(key)"])
@pytest.mark.parametrize(
    "labels", [[7, 8], [True, False], [datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)]]
)
def test_predict_rejects_labels_of_another_dtype(terms, labels):
    frame = make_panel().assign(key=labels * 150)
    as_text = frame.assign(key=[*map(str, labels)] * 150)
    for fitted, new in (frame, as_text), (as_text, frame):
        with pytest.raises(ValueError, match=r"key' has labels such as .* the fit had"):
            fl.ols(f"y ~ {terms}", fitted).predict(new)


@pytest.mark.parametrize("terms", ["a | firm", "a | year:firm", "a + C(firm)"])
def test_predict_accepts_equal_labels_and_gives_nan_for_new_ones(terms):
    frame = make_panel(n_years=2, n_workers=30).assign(firm=np.arange(60) % 2)
    fit = fl.ols(f"y ~ {terms}", frame)
    expected = [fit.predict(frame)[0], np.nan, np.nan]
    for firm in [0.0, 99.0, np.nan], pd.Categorical([0, "other", None], [0, "other", "1"]):
        assert_allclose(fit.predict(frame[:3].assign(firm=firm)), expected)


@pytest.mark.parametrize("value", [0.0, np.nan, np.inf])
@pytest.mark.parametrize("formula", ["y ~ a", "y ~ a | firm"])
def test_result_pickles_after_its_data_is_overwritten(formula, value):
    frame = make_panel()
    columns = {name: frame[name].to_numpy(copy=True) for name in frame}
    fit = fl.ols(formula, columns)
    columns["a"][0] = value
    loaded = pickle.loads(pickle.dumps(fit))
    assert_array_equal(loaded.predict(frame), fl.ols(formula, frame).predict(frame))
    with pytest.raises(ValueError, match="data has changed"):
        _ = loaded.residuals
