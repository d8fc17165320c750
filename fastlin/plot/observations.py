"""The rows that a plot shows, with a model's predictions for them."""

from typing import Any, NamedTuple

import numpy as np

from fastlin.inputs import (
    Table,
    as_table,
    as_weights,
    require_same_order,
    require_same_rows,
    validation,
)
from fastlin.inputs.dask import collect_dask
from fastlin.inputs.names import get_text_names
from fastlin.inputs.outputs import wrap_column_like
from fastlin.kernels.runtime.jit import Floats

_CURVE_POINTS = 400


class FittedCurve(NamedTuple):
    """A model of one feature."""

    feature: str
    x: Floats
    """The feature's value in each plotted row."""
    grid: Floats
    predictions: Floats
    """The predictions on the grid."""


class Observations(NamedTuple):
    """The rows that a fit would use: not those of zero weight, nor those that it would drop."""

    X: Any
    rows: slice | np.ndarray
    """Which rows of X are plotted. The arrays below hold only those rows."""
    target: str
    observed: Floats
    predicted: Floats
    weights: Floats | None

    @classmethod
    def from_arguments(cls, model: Any, X: Any, y: Any, sample_weight: Any) -> "Observations":
        """Check a user's arguments, and predict."""
        X, y, sample_weight = collect_dask(X=X, y=y, sample_weight=sample_weight)
        require_same_order(X=X, y=y, sample_weight=sample_weight)
        targets, drop_missing = _read_targets(model, X, y), _drops_rows(model)
        (targets,), masked_weights = validation.mask_invalid_rows(
            [targets], as_weights(sample_weight, targets), drop_missing, 1
        )
        weights = masked_weights.read()[:, 0] if masked_weights else None
        is_plotted = np.ones(targets.n_rows, bool) if weights is None else weights > 0
        predictions = as_table(
            np.asarray(model.predict(_replace_excluded_rows(X, is_plotted))), "X"
        )
        require_same_rows(predictions, targets)
        if targets.n_columns != 1 or predictions.n_columns != 1:
            raise ValueError("A plot shows one target, but y or the model has several.")
        observed, predicted = targets.read()[:, 0], predictions.read()[:, 0]
        if drop_missing:
            is_plotted &= ~np.isnan(predicted)
        if not is_plotted.any():
            raise ValueError("No row is left to plot: each has a missing value or zero weight.")
        rows = slice(None) if is_plotted.all() else is_plotted
        weights = None if weights is None else weights[rows]
        target = (get_text_names(targets.names) or ["y"])[0]
        return cls(X, rows, target, observed[rows], predicted[rows], weights)

    def predict_curve(self, model: Any) -> FittedCurve | None:
        """Predict across the range of X, unless it has several columns or holds categories."""
        if np.shape(self.X)[1:] not in [(), (1,)] or _has_levels(model):
            return None
        try:
            features = as_table(self.X, "X")
            x = features.read()[self.rows, 0]
            grid = np.linspace(np.nanmin(x), np.nanmax(x), _CURVE_POINTS)
            if len(x) <= _CURVE_POINTS:  # Add x itself, so that an exact fit is drawn exactly.
                grid = np.union1d(grid, x[~np.isnan(x)])
            predictions = np.ravel(model.predict(wrap_column_like(self.X, grid)))
        except ValueError:  # X holds labels, or the model takes its numbers as labels.
            return None
        if np.isnan(predictions).mean() > 0.5:  # Some models predict NaN for unknown labels.
            return None
        return FittedCurve((get_text_names(features.names) or ["x"])[0], x, grid, predictions)


def _read_targets(model: Any, X: Any, y: Any) -> Table:
    """Return y or, if a formula transforms its outcome, that outcome as evaluated on X."""
    targets = as_table(y, "y")
    # A computed outcome is a call, such as `log(price)`. A column may have such a name too.
    is_call = hasattr(model, "evaluate_outcome") and "(" in model.target
    if not is_call or targets.names == (model.target,):
        return targets
    try:
        outcome = as_table(model.evaluate_outcome(X), "y")
    except ValueError as error:
        raise ValueError(
            f"The fit predicts {model.target}, so X must have the columns that it uses. {error}"
        ) from None
    require_same_rows(outcome, targets)
    outcome.names = (model.target,)
    return outcome


def _has_levels(model: Any) -> bool:
    """Return whether a model of one column has coefficients for levels, not for the column."""
    names = [*getattr(model, "feature_names_in_", ["x0"])]
    return [*getattr(model, "coef_names_", names)] != names


def get_final_estimator(model: Any) -> Any:
    """Return the estimator inside any pipelines and searches."""
    while hasattr(model, "steps") or hasattr(model, "best_estimator_"):
        model = model.steps[-1][1] if hasattr(model, "steps") else model.best_estimator_
    return model


def _drops_rows(model: Any) -> bool:
    model = get_final_estimator(model)
    return getattr(model, "missing", None) in ("drop", "impute") or hasattr(model, "n_dropped")


def _replace_excluded_rows(X: Any, is_plotted: np.ndarray) -> Any:
    """Replace each excluded row, which may hold invalid values, with a copy of a plotted row.

    Deleting them instead would change the row numbers in error messages.
    """
    if is_plotted.all() or (X.shape[0] if hasattr(X, "shape") else len(X)) != len(is_plotted):
        return X
    from sklearn.utils import _safe_indexing

    rows = np.where(is_plotted, np.arange(len(is_plotted)), is_plotted.argmax())
    return _safe_indexing(X.tocsr() if hasattr(X, "tocsr") else X, rows)
