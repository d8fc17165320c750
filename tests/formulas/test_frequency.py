"""Frequency weights give every statistic of the repeated rows."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastlin as fl
from tests.panels import make_instrumented_panel

COUNTS = {"weights": "n", "weights_type": "frequency"}
STATISTICS = ["params", "covariance", "p_values", "vif", "n_samples", "df_resid", "residual_std"]
STATISTICS += ["r2", "adjusted_r2", "f_value", "f_p_value", "log_likelihood", "aic", "bic"]
ERRORS = [
    {},
    {"cov_type": "HC1"},
    {"cov_type": "cluster", "groups": ["region", "worker"]},
    {"cov_type": "DK", "time": "year", "maxlags": 1},
]
WITH_LEVERAGE = [{"cov_type": "HC2"}, {"cov_type": "HC3"}, {"cov_type": "CR3", "groups": "region"}]
HAC = {"cov_type": "HAC", "maxlags": 4}


@pytest.fixture(scope="module")
def frames():
    frame = make_instrumented_panel()
    frame.loc[:9, "a"] = np.nan
    # Rows 10 and 11 are alone in a level, and are all that have their value of `rare`.
    frame.loc[10:11, "worker"], frame.loc[10:11, "n"] = [100, 101], [1, 2]
    frame["rare"] = frame.index == 11
    return frame, frame.loc[frame.index.repeat(frame["n"])]


def assert_same_summary(actual, expected):
    for name in STATISTICS:
        values = getattr(actual, name), getattr(expected, name)
        assert_allclose(*values, rtol=1e-6, atol=1e-12, err_msg=name)
    assert actual.zero_variance_terms == expected.zero_variance_terms
    assert (actual.weights_type, expected.weights_type) == ("frequency", None)


@pytest.mark.parametrize(
    ("formula", "errors"),
    [
        *(("y ~ scale(a) + I(b > b.median()) + C(year)", e) for e in [*WITH_LEVERAGE, HAC]),
        *(("y ~ a + b + rare", errors) for errors in [*ERRORS, WITH_LEVERAGE[0]]),
        *(("y ~ a + b | worker + firm", errors) for errors in ERRORS),
        *(("y ~ a | worker | e1 ~ z1 + z2", errors) for errors in ERRORS),
        ("y ~ a + rare | firm", ERRORS[1]),
        ("y ~ a | e1 ~ z1 + z2", HAC),
    ],
)
def test_formulas_equal_repeated_rows(frames, formula, errors):
    frame, repeated = frames
    actual, expected = (
        fl.ols(formula, frame, **COUNTS, **errors),
        fl.ols(formula, repeated, **errors),
    )
    assert_same_summary(actual, expected)
    assert actual.n_levels == expected.n_levels
    assert actual.n_dropped["singleton"] == expected.n_dropped["singleton"]
    assert_allclose(actual.residuals[repeated.index], expected.residuals, atol=1e-7)
    assert_allclose(*(pd.DataFrame(fit.diagnostics).astype(float) for fit in (actual, expected)))


@pytest.mark.parametrize("formula", ["y ~ a", "y ~ a | worker"])
def test_results_for_rows_are_those_of_one_copy(frames, formula):
    frame, repeated = frames
    actual, expected = fl.ols(formula, frame, **COUNTS), fl.ols(formula, repeated)
    influence = actual.get_influence().to_frame().loc[repeated.index]
    assert_allclose(influence, expected.get_influence().to_frame(), atol=1e-7)
    assert_allclose(actual.predict_interval(frame), expected.predict_interval(frame))


@pytest.mark.parametrize("errors", [{}, ERRORS[1], *WITH_LEVERAGE, HAC])
def test_estimators_equal_repeated_rows(frames, errors):
    summaries = []
    for frame, is_counted in zip(frames, [True, False], strict=True):
        data = frame[["b", "e1"]], frame["y"], frame["n"] if is_counted else None
        options = errors | ({"groups": frame["region"]} if "groups" in errors else {})
        options["weights_type"] = "frequency" if is_counted else "precision"
        model = fl.LinearRegression().fit(*data)
        summaries.append(model.summary(*data, **options))
        if is_counted and errors != HAC:
            batches = [frame[:100], frame[100:]]
            roles = {"target": "y", "features": ["b", "e1"], "weights": "n"}
            streamed = model.summary(batches=batches, **roles, **options | errors)
    assert_same_summary(*summaries)
    if errors != HAC:
        assert_same_summary(streamed, summaries[1])


def test_weighted_summaries_print_their_type(frames):
    frame = frames[0]
    model = fl.LinearRegression().fit(frame[["b"]], frame["y"], frame["n"])
    for fit in model.summary(), fl.ols("y ~ b", frame, weights="n"):
        assert "Precision weights" in repr(fit)
    for fit in model.summary(weights_type="frequency"), fl.ols("y ~ b", frame, **COUNTS):
        assert "Frequency weights" in repr(pickle.loads(pickle.dumps(fit)))
    assert "weights" not in repr(fl.ols("y ~ a", frame))


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ a", COUNTS | {"weights": "w"}, "needs integer weights"),
        ("y ~ a", {"weights_type": "frequency"}, "needs weights"),
        ("y ~ a", {"weights_type": "fweights"}, "weights_type must be one of"),
        ("y ~ a", COUNTS | HAC | {"time": "b"}, "one row for each time"),
        ("y ~ scale(a)", COUNTS | {"weights": "large"}, "must repeat the rows.*as a column"),
        ("y ~ a", COUNTS | HAC | {"weights": "large"}, "HAC must repeat the rows"),
    ],
)
def test_invalid_counts_raise(frames, formula, options, message):
    with pytest.raises(ValueError, match=message):
        fl.ols(formula, frames[0].assign(large=10**9), **options)


@pytest.mark.parametrize("weights", [[1, 1, 2, 2.5], [0.5, 0.5, 0.5, 0.5], [1.5, 1.5, 1, 2]])
def test_an_estimator_refuses_fractional_counts(weights):
    data = np.arange(4.0)[:, None], [1, 0, 3, 2], weights
    with pytest.raises(ValueError, match="needs integer weights"):
        fl.LinearRegression().fit(*data).summary(*data, weights_type="frequency")
