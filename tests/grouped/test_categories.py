"""Categorical features in grouped and rolling fits."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf

import fastlin as fl
from fastlin.grouped import grouped_input

FIELDS = "coef", "intercept", "stderr", "intercept_stderr", "r2", "residual_std", "n_samples"


def make_panel(rng, n_rows=600, n_levels=4):
    levels = [f"i{k:02}" for k in range(n_levels)]
    frame = pd.DataFrame({"size": 1e6 + rng.random(n_rows), "day": rng.integers(3, size=n_rows)})
    frame["industry"] = pd.Categorical(rng.choice(levels, n_rows), ["unused", *levels])
    frame["listed"] = pd.Categorical(rng.choice(["no", "yes"], n_rows))
    frame["ret"] = frame["size"] + frame["industry"].cat.codes + rng.normal(size=n_rows)
    return frame.assign(w=rng.uniform(0.5, 2, n_rows))


def assert_same_fits(actual, expected):
    for name in FIELDS:
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-9)


@pytest.mark.parametrize("intercept", [1, 0])
def test_groups_match_statsmodels(rng, monkeypatch, intercept):
    monkeypatch.setattr(grouped_input, "_MAX_GATHERED_ELEMENTS", 2000)
    frame = make_panel(rng).eval("size = size - 1e6").eval("ret = ret - 1e6")
    frame.loc[:9, "industry"], frame.loc[5:14, "ret"] = np.nan, np.nan
    X = frame[["industry", "listed", "size"]]
    fits = fl.fit_groups(X, frame["ret"], frame["day"], frame["w"], fit_intercept=bool(intercept))
    levels = [f"industry_i0{k}" for k in range(intercept, 4)]
    assert fits.feature_names == (*levels, "listed_yes", "size")
    predictions = pickle.loads(pickle.dumps(fits)).predict(X, groups=frame["day"])
    assert np.isnan(predictions[:10]).all()
    for day, rows in frame.dropna().astype({"industry": str}).groupby("day"):
        expected = smf.wls(
            f"ret ~ {intercept} + industry + listed + size", rows, weights=rows["w"]
        ).fit()
        np.testing.assert_allclose(fits.coef[day], expected.params[intercept:])
        np.testing.assert_allclose(fits.stderr[day], expected.bse[intercept:])
        np.testing.assert_allclose(predictions[rows.index], expected.fittedvalues)
        assert fits.n_samples[day] == len(rows)


@pytest.mark.parametrize(("n_rows", "n_levels"), [(30, 4), (600, 4), (6000, 80)])
@pytest.mark.parametrize("alpha", [0, 2.0])
def test_categories_equal_their_dummies(rng, n_rows, n_levels, alpha):
    frame = make_panel(rng, n_rows, n_levels)
    X, y = frame[["size", "industry"]], frame[["ret", "w"]]
    dummies = pd.get_dummies(X.astype({"industry": str}), drop_first=not alpha, dtype=float)
    actual, expected = (fl.fit_groups(x, y, frame["day"], alpha=alpha) for x in (X, dummies))
    assert actual.feature_names == expected.feature_names
    assert_same_fits(actual, expected)
    if n_levels < 10:
        actual, expected = (fl.fit_rolling(x, y, 20, alpha=alpha) for x in (X, dummies))
        assert_same_fits(actual, expected)
        np.testing.assert_allclose(actual.predict(X, lag=1), expected.predict(dummies, lag=1))


def test_every_input_form_gives_the_same_fits(rng):
    frame = make_panel(rng)
    X, y, day = frame[["size", "industry"]], frame["ret"].to_numpy(), frame["day"].to_numpy()
    expected, text = fl.fit_groups(X, y, day), X.astype({"industry": str})
    codes = np.column_stack([X["size"], X["industry"].cat.codes])
    for form, listed in (text, ["industry"]), (pl.from_pandas(text), ["industry"]), (codes, [1]):
        fits = fl.fit_groups(form, y, day, categorical_features=listed)
        assert_same_fits(fits, expected)
        np.testing.assert_allclose(fits.predict(form, groups=day), expected.predict(X, groups=day))
    assert_same_fits(*(fl.fit_groups(x, y, day) for x in (X["industry"], X[["industry"]])))
    with pytest.raises(ValueError, match="categorical_features"):
        fl.fit_groups(text, y, day)


def test_a_level_that_a_group_lacks_is_nan():
    X = pd.DataFrame({"c": pd.Categorical([*"aabbbbcc"]), "x": [0, 1] * 4})
    fits = fl.fit_groups(X, [0, 1, 5, 6, 2, 4, 7, 9], [0] * 4 + [1] * 4)
    np.testing.assert_allclose(fits.coef, [[5, np.nan, 1], [np.nan, np.nan, 2]])
    new = pd.DataFrame({"c": [*"acaczb"], "x": 0})
    expected = [0, np.nan, np.nan, 7, np.nan, 2]
    np.testing.assert_allclose(fits.predict(new, groups=[0, 0, 1, 1, 1, 1]), expected, atol=1e-12)


def test_invalid_input_is_refused(rng):
    frame = make_panel(rng)
    frame.loc[7, "size"] = np.inf
    with pytest.raises(ValueError, match="row 7, column 'size'"):
        fl.fit_groups(frame[["industry", "size"]], frame["ret"], frame["day"])
    for labels, message in (np.zeros(2000), "one level"), (np.arange(2000), "limit is 1,000"):
        with pytest.raises(ValueError, match=message):
            fl.fit_groups(labels[:, None], labels, labels, categorical_features=[0])
    with pytest.raises(ValueError, match=r"missing|no features"):
        fl.fit_groups(np.full((9, 1), np.nan), np.ones(9), np.ones(9), categorical_features=[0])
