"""Robust variances that are zero by construction are NaN, and no others are."""

import dask.array as da
import numpy as np
import pytest
import statsmodels.api as sm

import fastlin as fl
from tests.inference.test_summary import make_cov_options

UNCLUSTERED_OPTIONS = [{"cov_type": "HC0"}, {"cov_type": "HC1"}, {"cov_type": "HAC", "maxlags": 2}]


def fit_summary(X, y, weights=None, fit_intercept=True, **options):
    model = fl.LinearRegression(fit_intercept=fit_intercept).fit(X, y, weights)
    return model.summary(X, y, weights, **options)


def assert_nan_only_at(summary, indices, is_two_way=False):
    is_nan = np.isin(np.arange(len(summary.terms)), indices)
    for values in summary.stderr, summary.p_values, *summary.conf_int().T:
        np.testing.assert_array_equal(np.isnan(values), is_nan)
    if not is_two_way:
        np.testing.assert_array_equal(np.isnan(summary.covariance), is_nan | is_nan[:, None])
    assert summary.zero_variance_terms == [summary.terms[j] for j in indices]
    assert np.isnan([summary.f_value, summary.f_p_value]).all()
    names = ", ".join(summary.short_terms[j] for j in indices)
    assert f"their variance, so NaN: {names}" in str(summary)


@pytest.mark.parametrize("n", [60, 60_000])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e-9, 0), (1e150, 0), (0.1, 1.7e9)])
def test_cluster_dummies_have_zero_variance(rng, n, weighted, unit, offset):
    groups, weights = np.arange(n) % 4, rng.lognormal(size=n) if weighted else None
    X, y = np.eye(4)[groups, 1:] * unit + offset, rng.standard_normal(n) + 100 * groups + offset
    assert_nan_only_at(fit_summary(X, y, weights, cov_type="cluster", groups=groups), range(4))


@pytest.mark.parametrize("source", ["memory", "batches", "dask"])
@pytest.mark.parametrize("two_way", [False, True])
def test_slope_determined_by_one_cluster_has_zero_variance(rng, source, two_way):
    firm, x, y = np.arange(600) % 30, rng.standard_normal(600), rng.standard_normal(600)
    X = np.column_stack([firm == 0, x * (firm == 0), x * (firm > 0)])
    groups = np.column_stack([np.arange(600) // 30, firm]) if two_way else firm
    model, batches = fl.LinearRegression().fit(X, y), np.split(np.arange(600), 3)
    lazy = [da.from_array(values, chunks=200) for values in (X, y, groups)]
    arguments = {
        "memory": {"X": X, "y": y, "groups": groups},
        "batches": {"batches": [(X[k], y[k], None, groups[k]) for k in batches]},
        "dask": dict(zip(["X", "y", "groups"], lazy, strict=True)),
    }
    summary = model.summary(**arguments[source], cov_type="cluster")
    assert_nan_only_at(summary, [1, 2], two_way)
    expected = sm.OLS(y, sm.add_constant(X)).fit(cov_type="cluster", cov_kwds={"groups": groups})
    np.testing.assert_allclose(summary.stderr[3] ** 2, expected.cov_params()[3, 3], rtol=1e-9)


@pytest.mark.parametrize("options", UNCLUSTERED_OPTIONS)
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_terms_that_depend_on_a_single_row_are_nan(rng, options, fit_intercept):
    X = np.eye(3)[np.append(0, 1 + np.arange(49) % 2), int(fit_intercept) :]
    y, weights = 7 + rng.standard_normal(50), rng.lognormal(size=50)
    assert_nan_only_at(
        fit_summary(X, y, weights, fit_intercept, **options), range(3 if fit_intercept else 1)
    )


@pytest.mark.parametrize(
    "options", [*UNCLUSTERED_OPTIONS, {"cov_type": "cluster", "groups": range(400)}]
)
def test_small_nonzero_variance_is_not_nan(rng, options):
    is_noisy = np.arange(400) % 2
    y = rng.standard_normal(400) * np.where(is_noisy, 1, 1e-10)
    summary = fit_summary(is_noisy[:, None], y, **options)
    assert summary.stderr[0] == pytest.approx(y[::2].std() / np.sqrt(200), rel=0.2, abs=0)


@pytest.mark.parametrize("kind", make_cov_options(9))
def test_perfect_and_near_perfect_fits(rng, kind):
    X = rng.standard_normal((3000, 2))
    y, noise = 0.1 + X @ [0.3, 0.7], rng.standard_normal(3000)
    Y = np.column_stack([y, y + 1e-13 * noise, noise])
    perfect, near, noisy = fit_summary(X, Y, **make_cov_options(3000)[kind])
    assert (perfect.stderr.max(), perfect.f_value, perfect.f_p_value) == (0, np.inf, 0)
    np.testing.assert_allclose(near.stderr, 1e-13 * noisy.stderr, rtol=0.01)
