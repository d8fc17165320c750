"""The cluster jackknife against refits, and two-way clustering against statsmodels."""

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import statsmodels.api as sm

import fastlin as fl
from fastlin.inference import clustered, jackknife
from tests import exact


def refit_jackknife(design, y, groups, weights=1):
    sqrt_weights = np.sqrt(weights * np.ones(len(y)))
    design, y = design * sqrt_weights[:, None], y * sqrt_weights

    def fit(rows):
        return np.linalg.lstsq(design[rows], y[rows])[0]

    changes = np.array(
        [fit(groups != g) - fit(slice(None)) for g in np.unique(groups[sqrt_weights > 0])]
    )
    return changes.T @ changes * (len(changes) - 1) / len(changes)


def fit_summary(source, X, y, weights, groups, fit_intercept=True, cov_type="CR3"):
    model = fl.LinearRegression(fit_intercept=fit_intercept).fit(X, y, weights)
    arrays = X, y, weights, groups
    if source == "batches":
        batches = zip(*(np.array_split(array, 5) for array in arrays), strict=True)
        return model.summary(batches=batches, cov_type=cov_type)
    if source == "dask":
        arrays = [da.from_array(array, 70) for array in arrays]
    return model.summary(*arrays[:3], cov_type=cov_type, groups=arrays[3])


def test_jackknife_matches_petersen_reference(reference_data):
    frame = pd.read_csv(reference_data / "real" / "PetersenCL.csv")
    X, y = frame[["x"]], frame["y"]
    summary = fl.LinearRegression().fit(X, y).summary(X, y, cov_type="CR3", groups=frame["year"])
    np.testing.assert_allclose(summary.stderr, [0.02340177333, 0.03340712787], rtol=1e-9)
    assert "10 clusters, so t has 9 degrees" in str(summary)


@pytest.mark.parametrize("source", ["memory", "small blocks", "batches", "dask"])
@pytest.mark.parametrize("n_clusters", [3, 60])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_jackknife_matches_refits(monkeypatch, rng, source, n_clusters, fit_intercept):
    if source == "small blocks":
        monkeypatch.setattr(jackknife, "_MAX_BLOCK_ELEMENTS", 1)
    X, Y = rng.standard_normal((300, 3)) + 2, rng.standard_normal((300, 2))
    groups, weights = (n_clusters * rng.random(300) ** 2).astype(int), rng.integers(4, size=300) / 2
    weights[:140] = weights[groups == 7] = 0  # Entire batches, and an entire cluster.
    design = sm.add_constant(X) if fit_intercept else X
    summaries = fit_summary(source, X, Y, weights, groups, fit_intercept)
    for summary, y in zip(summaries, Y.T, strict=True):
        np.testing.assert_allclose(summary.covariance, refit_jackknife(design, y, groups, weights))
        assert summary.n_clusters == len({*groups[weights > 0]})


@pytest.mark.parametrize("in_batches", [False, True])
def test_jackknife_with_categories_and_dropped_rows(rng, in_batches):
    frame = pd.DataFrame({"x": rng.random(200), "y": rng.random(200)})
    frame["c"] = pd.Categorical(rng.choice([*"abc"], 200))
    frame["g"] = rng.choice([*"stuvwxyz"], 200)
    frame.loc[3, "x"] = frame.loc[5, "c"] = frame.loc[9, "y"] = frame.loc[9, "g"] = np.nan
    X, retained = frame[["c", "x"]], frame.dropna()
    model = fl.LinearRegression(missing="drop").fit(X, frame["y"])
    rows = {"X": X, "y": frame["y"], "groups": frame["g"]}
    if in_batches:
        rows = {"batches": [frame[:70], frame[70:]], "target": "y", "features": [*X], "groups": "g"}
    design = np.column_stack(
        [np.ones(len(retained)), retained["c"] == "b", retained["c"] == "c", retained["x"]]
    )
    expected = refit_jackknife(design, retained["y"].to_numpy(), retained["g"].to_numpy())
    np.testing.assert_allclose(model.summary(**rows, cov_type="CR3").covariance, expected)


def test_jackknife_is_accurate_on_ill_conditioned_data(rng):
    X, y, groups = rng.standard_normal((40, 3)), rng.standard_normal(40), np.arange(40) % 5
    X = np.column_stack([1.7e9 + X[:, 0], X[:, 1], X[:, 1] + 1e-6 * X[:, 2]])
    Z, v = exact.rational(sm.add_constant(X)), exact.rational(y)
    fits = np.array(
        [exact.solve((A := Z[groups != g]).T @ A, A.T @ v[groups != g]) for g in range(6)]
    )
    expected = np.sqrt(((fits[:5] - fits[5]) ** 2).sum(axis=0).astype(float) * 4 / 5)
    np.testing.assert_allclose(
        fit_summary("memory", X, y, None, groups).stderr, expected, rtol=1e-8
    )


def test_jackknife_is_invariant_to_units_storage_and_dependent_columns(rng):
    X, y, groups = rng.random((60, 2)), rng.random(60), np.arange(60) % 7
    expected = fit_summary("memory", X, y, None, groups).t_values
    for variant in X * [1e-200, 1e200], scipy.sparse.csr_array(X):
        np.testing.assert_allclose(
            fit_summary("memory", variant, y, None, groups).t_values, expected
        )
    doubled = fit_summary("memory", X[:, [0, 1, 1]], y, None, groups)
    np.testing.assert_allclose(doubled.t_values, [*expected[:2], np.nan, np.nan])


@pytest.mark.parametrize("source", ["memory", "batches", "dask"])
def test_jackknife_errors_name_the_cause(rng, source):
    X, y, ones, groups = rng.random((60, 2)), rng.random(60), np.ones(60), np.arange(60) % 6
    treated = np.column_stack([X, groups == 4])
    for arguments, message in [
        ((treated, y, ones, groups), "the cluster 4 of groups alone determines"),
        ((np.eye(60, 1), y, ones, np.arange(60), False), "the cluster 0 of groups alone"),
        ((X, y, ones, ones), "single cluster"),
        ((X, y, ones, np.column_stack([groups, groups])), "one cluster dimension"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit_summary(source, *arguments)


@pytest.mark.parametrize("cov_type", ["cluster", "CR3"])
def test_rows_other_than_the_fitted_rows_raise(monkeypatch, rng, cov_type):
    monkeypatch.setattr(clustered, "_MAX_SCORE_ELEMENTS", 5)
    X, y, groups = rng.random((60, 2)), rng.random(60), np.arange(60) % 6
    model = fl.LinearRegression().fit(X, y)
    for rows, message in [
        ((X, y[::-1], None), "was fitted on"),
        ((X, np.where(np.arange(60) == 7, np.nan, y), None), "NaN.* row 7"),
        ((X, y, np.zeros(60)), "weight"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.summary(*rows, cov_type=cov_type, groups=groups)


@pytest.mark.parametrize("source", ["memory", "batches"])
@pytest.mark.parametrize("max_elements", [60, 10**6])
def test_two_way_clustering_matches_statsmodels(monkeypatch, rng, source, max_elements):
    monkeypatch.setattr(clustered, "_MAX_SCORE_ELEMENTS", max_elements)
    X, Y = rng.standard_normal((300, 2)), rng.standard_normal((300, 3))
    groups, weights = rng.integers([9, 40], size=(300, 2)), rng.uniform(1, 2, 300)
    weights[:130] = 0
    summaries = fit_summary(source, X, Y, weights, groups, cov_type="cluster")
    for summary, y in zip(summaries, Y.T, strict=True):
        expected = sm.WLS(y[130:], sm.add_constant(X[130:]), weights[130:])
        expected = expected.fit(cov_type="cluster", cov_kwds={"groups": groups[130:]})
        np.testing.assert_allclose(summary.covariance, expected.cov_params())


def test_groups_as_a_list_of_two_vectors(rng):
    X, y, (a, b) = pd.DataFrame(rng.random((90, 1))), rng.random(90), rng.integers(9, size=(2, 90))
    model = fl.LinearRegression().fit(X, y)

    def compute_covariance(groups):
        return model.summary(X, y, cov_type="cluster", groups=groups).covariance

    expected = compute_covariance(np.column_stack([a, b]))
    row_labels = [*zip(a, b, strict=True)]
    for groups in [a, b], (pd.Series(a), pl.Series(b.astype(str))), [[*a], [*b]], row_labels:
        np.testing.assert_allclose(compute_covariance(groups), expected)
    for groups, message in [
        ([a, b[1:]], r"groups\[1\] has 89"),
        ([a, b, a], "one or two columns"),
        ([a, pd.Series(b)[::-1]], r"X and groups\[1\] have the same index labels"),
        ([da.from_array(a), da.from_array(b)], "cannot be a list"),
    ]:
        with pytest.raises(ValueError, match=message):
            compute_covariance(groups)


@pytest.mark.parametrize(("n_features", "n_labels"), [(2, (40, 9)), (10, (9, 40))])
def test_two_way_sorted_rows_match_unsorted_rows(monkeypatch, rng, n_features, n_labels):
    X, Y = rng.standard_normal((3000, n_features)) + 1e6, rng.standard_normal((3000, 4))
    X = np.column_stack([1e-150 * X, X[:, 0]])
    groups, weights = rng.integers(n_labels, size=(3000, 2)), rng.integers(4, size=3000) / 2
    weights[groups[:, 0] == 3] = 0
    model, options = fl.LinearRegression().fit(X, Y, weights), {"cov_type": "cluster"}
    expected = model.summary(X, Y, weights, groups=groups, **options)
    monkeypatch.setattr(clustered, "_MAX_SCORE_ELEMENTS", 500)
    monkeypatch.setattr(clustered, "_sum_unsorted", None)
    summaries = model.summary(X, Y, weights, groups=groups, **options)
    for actual, reference in zip(summaries, expected, strict=True):
        np.testing.assert_allclose(actual.stderr, reference.stderr, rtol=1e-8)
        assert actual.n_clusters == reference.n_clusters
    Y[np.flatnonzero(weights)[0]] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        model.summary(X, Y, weights, groups=groups, **options)
