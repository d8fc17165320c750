"""Sandwich errors for Huber and quantile regression."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.impute import SimpleImputer

import fastlin as fl

KINDS = pytest.mark.parametrize("kind", [fl.HuberRegressor, fl.QuantileRegressor])


def make_clustered_data(rng, n=600):
    """Return heteroskedastic, heavy-tailed rows whose true slopes are 2 and 0."""
    groups = np.arange(n) // 6
    X = rng.standard_normal((n, 2)) + rng.standard_normal((n, 2))[groups]
    noise = rng.standard_t(3, n) + 2 * rng.standard_normal(n)[groups]
    return X, 1 + 2 * X[:, 0] + (1 + np.abs(X[:, 1]) / 2) * noise, groups


def compute_derivatives(model, residuals):
    if isinstance(model, fl.HuberRegressor):
        limit = 1.35 * model.scale_
        return residuals.clip(-limit, limit), np.abs(residuals) <= limit
    width = len(residuals) ** (-1 / 3) * 1.959964 ** (2 / 3) * (1.5 / (2 * np.pi)) ** (1 / 3)
    scale = (
        2 * stats.norm.ppf(0.5 + width) * min(residuals.std(ddof=1), stats.iqr(residuals) / 1.34)
    )
    return np.sign(residuals.round(9)) / 2, stats.norm.pdf(residuals, scale=scale)


@KINDS
def test_errors_equal_the_textbook_sandwich(kind, rng):
    (X, y, groups), weights = make_clustered_data(rng), rng.uniform(1, 3, 600)
    model, Z = kind(alpha=0).fit(X, y, weights), np.column_stack([np.ones(600), X])
    scores, curvatures = compute_derivatives(model, y - model.predict(X))
    influences = (weights[:, None] * Z) @ np.linalg.inv((Z.T * weights * curvatures) @ Z)
    by_row = influences * (
        scores[:, None] * (600 / 597) ** 0.5 if kind is fl.HuberRegressor else 0.5
    )
    summary = model.summary(X, y, weights)
    np.testing.assert_allclose(summary.covariance, by_row.T @ by_row, 1e-6)
    np.testing.assert_array_equal(summary.params, [model.intercept_, *model.coef_])
    by_cluster = (influences * scores[:, None]).reshape(100, 6, 3).sum(axis=1)
    expected = np.sqrt((by_cluster**2).sum(axis=0) * 100 / 99 * 599 / 597)
    summary = model.summary(X, y, weights, cov_type="cluster", groups=groups)
    # A quantile's scores sum to zero only with those of the tied rows, so they are centred.
    np.testing.assert_allclose(
        summary.stderr, expected, 1e-6 if kind is fl.HuberRegressor else 5e-3
    )
    assert repr(pickle.loads(pickle.dumps(summary))) == repr(summary)


def test_quantreg_agrees_on_engel(reference_data):
    data = pd.read_csv(next(reference_data.rglob("engel.csv")))
    X, y = data[["income"]], data["foodexp"]
    summaries = fl.QuantileRegressor(quantile=[0.1, 0.5, 0.9], alpha=0).fit(X, y).summary(X, y)
    expected = [
        [110.1415742049, 0.4017657593, 29.2965433966, 0.0398968802],
        [81.4822474169, 0.5601805512, 30.2153158528, 0.0373170355],
        [67.3508720801, 0.6862994804, 22.5691951036, 0.0279602328],
    ]
    np.testing.assert_allclose([[*s.params, *s.stderr] for s in summaries], expected, 1e-7)


@KINDS
def test_clustered_intervals_cover_the_slopes(kind, rng):
    n_covered = 0
    for _ in range(40):
        X, y, groups = make_clustered_data(rng)
        summary = kind(alpha=0).fit(X, y).summary(X, y, cov_type="cluster", groups=groups)
        lower, upper = summary.conf_int(0.8)[1:].T
        n_covered += ((lower < [2, 0]) & (upper > [2, 0])).sum()
    assert 55 <= n_covered <= 73


@KINDS
@pytest.mark.parametrize("groups", [None, "g", ["g", "h"]])
def test_batches_give_the_same_errors(kind, rng, groups):
    X, y, g = make_clustered_data(rng)
    table = pd.DataFrame({"x": 1e9 + X[:, 0], "c": pd.Categorical(g % 3), "y": y, "g": g})
    table["h"], options = np.arange(600) % 50, {"cov_type": "cluster" if groups else "robust"}
    model = kind(alpha=0).fit(X := table[["x", "c"]], table["y"])
    expected = model.summary(X, table["y"], groups=groups and table[groups], **options)
    actual = model.summary(batches=[table[:200], table[200:]], target="y", groups=groups, **options)
    assert actual.terms == ["intercept", "x", "c_1", "c_2"]
    np.testing.assert_allclose(actual.stderr, expected.stderr, 1e-5, equal_nan=False)


@KINDS
@pytest.mark.parametrize("cov_type", ["robust", "cluster"])
def test_imputed_errors_are_those_of_the_filled_columns(kind, cov_type, rng):
    X, y, groups = make_clustered_data(rng)
    X[::9, 1], weights = np.nan, rng.uniform(1, 3, 600)
    mean = np.ma.average(np.ma.masked_invalid(X[:, 1]), weights=weights)
    filled = SimpleImputer(strategy="constant", fill_value=mean, add_indicator=True).fit_transform(
        X
    )
    options = {"cov_type": cov_type, "groups": groups if cov_type == "cluster" else None}
    expected = kind(alpha=0).fit(filled, y, weights).summary(filled, y, weights, **options)
    model = kind(alpha=0, missing="impute").fit(X, y, weights)
    np.testing.assert_allclose(
        model.summary(X, y, weights, **options).stderr, expected.stderr, 1e-6
    )


@KINDS
def test_a_level_with_one_row_has_no_error(kind, rng):
    X, y, _ = make_clustered_data(rng)
    X[:, 1] = np.arange(600) == 0
    assert np.isnan(kind(alpha=0).fit(X, y).summary(X, y).stderr).tolist() == [False, False, True]


@KINDS
def test_invalid_requests(kind, rng):
    X, y, groups = make_clustered_data(rng)
    model, exact = kind(alpha=0).fit(X, y), X @ [0.1, 0.3]
    for summarise, message in [
        (lambda: kind().fit(X, y).set_params(alpha=0).summary(X, y), "penalised"),
        (lambda: model.summary(X, y[::-1]), "not that of the fit"),
        (lambda: model.summary(X, y, np.full(600, 2)), "not that of the fit"),
        (lambda: model.summary(X, y, groups=groups), 'cov_type="cluster"'),
        (lambda: model.compact().summary(X, y), "compact"),
        (lambda: kind(alpha=0).fit(X, exact).summary(X, exact), "exactly"),
        (model.summary, "data again"),
    ]:
        with pytest.raises(ValueError, match=message):
            summarise()
