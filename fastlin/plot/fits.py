"""Plots of a model against its data: the fitted curve, predictions and residuals."""

import copy
from typing import Any

import numpy as np
from scipy import special

from fastlin.estimators.line import Line
from fastlin.inputs.outputs import wrap_column_like
from fastlin.inputs.parameters import require_choice
from fastlin.kernels.runtime.jit import Floats
from fastlin.model_selection.metrics import r2_score
from fastlin.plot.canvas import (
    GREY,
    Axes,
    Style,
    add_to_legend,
    choose_style,
    get_guide_style,
    prepare_axes,
)
from fastlin.plot.observations import FittedCurve, Observations, get_final_estimator
from fastlin.plot.points import MAX_POINTS, draw_points

_QUARTILES = special.ndtri([0.25, 0.75])


def fit(
    model: Any,
    X: Any,
    y: Any,
    sample_weight: Any = None,
    *,
    band: str | None = "mean",
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Draw the points and the fitted curve or, for several features, predicted against observed.

    `model` is anything with `predict`, such as an estimator, a pipeline or a `Line`. A
    `LinearRegression` on one feature also gets a 95% `band`, for the "mean" or for a "prediction"
    of average weight. A list of quantiles gets a line for each. `sample_weight` weights R², and
    rows of zero weight are not drawn.
    """
    require_choice("band", band or "mean", ["mean", "prediction"])
    models, label = _split_quantiles(model), style.get("label")
    for k, single in enumerate(models):
        if label and len(models) > 1:
            style["label"] = f"{label}, quantile {get_final_estimator(single).quantile:g}"
        data = Observations.from_arguments(single, X, y, sample_weight)
        ax = _draw_fit(single, data, band, ax, style, has_points=k == 0)
    assert ax is not None
    return ax


def _split_quantiles(model: Any) -> list[Any]:
    """Return a model for each quantile, if its final estimator has a list, or else `[model]`."""
    final = get_final_estimator(model)
    if not (np.ndim(getattr(final, "quantile", 0)) and hasattr(final, "compact")):
        return [model]
    intercepts, models = np.broadcast_to(final.intercept_, len(final.coef_)), []
    for parameters in zip(final.quantile, final.coef_, intercepts, strict=True):
        single = final.compact()
        single.quantile, single.coef_, single.intercept_ = parameters
        models.append(copy.deepcopy(model, {id(final): single}))  # The memo substitutes it.
    return models


def _draw_fit(
    model: Any,
    data: Observations,
    band: str | None,
    ax: Axes | None,
    style: Style,
    has_points: bool = True,
) -> Axes:
    target, observed = data.target, data.observed
    score = f"R² = {r2_score(observed, data.predicted, sample_weight=data.weights):.4f}"
    quantile = getattr(get_final_estimator(model), "quantile", None)
    if isinstance(quantile, float):  # R² does not measure the fit of a quantile.
        score = f"quantile {quantile:g}"
    if not (curve := data.predict_curve(model)):
        ax = prepare_axes(ax, f"observed {target}", f"predicted {target}", style)
        points = draw_points(ax, observed, data.predicted, choose_style(ax, style, label=score))
        ends = [observed.min(), observed.max()]
        ax.plot(ends, ends, **get_guide_style(ax))
        add_to_legend(ax, points)
        return ax

    ax = prepare_axes(ax, curve.feature, target, style)
    equation = _format_equation(model, curve)
    line_style = choose_style(
        ax, style, label=f"{target} = {equation}\n{score}" if equation else score
    )
    if has_points:
        draw_points(ax, curve.x, observed, {"color": GREY, "zorder": 1})
    artists = [_draw_curve(ax, curve, observed, line_style)]
    if band and _has_intervals(model):
        label = None if "label" in style else f"95% {band} interval"
        bounds = _predict_interval(model, wrap_column_like(data.X, curve.grid), band)
        shade = {"facecolor": line_style["color"], "alpha": 0.2, "label": label}
        artists.append(ax.fill_between(curve.grid, *bounds, **shade))
    add_to_legend(ax, *artists)
    return ax


def residuals(
    model: Any,
    X: Any = None,
    y: Any = None,
    sample_weight: Any = None,
    *,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Draw the residuals against the predictions. Rows of zero weight are not drawn.

    A result of `ols` needs no X or y: by default, it is drawn on the rows that it used.
    """
    if _uses_fitted_rows(model, X, y, sample_weight):
        is_used = ~np.isnan(model.residuals)
        target, predicted = model.target, model.fitted_values[is_used]
        errors = model.residuals[is_used]
    else:
        data = Observations.from_arguments(model, X, y, sample_weight)
        target, predicted, errors = data.target, data.predicted, data.observed - data.predicted
    ax = prepare_axes(ax, f"predicted {target}", f"observed − predicted {target}", style)
    points = draw_points(ax, predicted, errors, choose_style(ax, style))
    ax.axhline(0, **get_guide_style(ax))
    add_to_legend(ax, points)
    return ax


def qq(
    model: Any,
    X: Any = None,
    y: Any = None,
    sample_weight: Any = None,
    *,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Draw the sorted residuals against normal quantiles, with a line through their quartiles.

    A result of `ols` needs no X or y, and then shows its `pearson_residuals`. Otherwise, each
    residual is multiplied by the square root of its weight.
    """
    counts = None
    if _uses_fitted_rows(model, X, y, sample_weight):
        errors, label = model.pearson_residuals, "Pearson residual"
        if not len(errors := errors[is_used := ~np.isnan(errors)]):
            raise ValueError("The fit is perfect, so it has no residuals to plot.")
        if model.weights_type == "frequency":
            counts = model.weights[is_used]
    else:
        data = Observations.from_arguments(model, X, y, sample_weight)
        errors, label = data.observed - data.predicted, "residual"
        if sample_weight is not None and data.weights is not None:
            errors, label = errors * np.sqrt(data.weights), "√weight · residual"
    order = np.argsort(errors)
    totals = np.arange(1, len(errors) + 1) if counts is None else np.cumsum(counts[order])
    ranks = np.arange(min(n := totals[-1], MAX_POINTS))
    if n > MAX_POINTS:  # Evenly spaced quantiles keep every row in the tails.
        extreme = special.ndtri(0.5 / n)
        ranks = np.unique(special.ndtr(np.linspace(extreme, -extreme, MAX_POINTS)) * n // 1)
    x, values = special.ndtri((ranks + 0.5) / n), errors[order[totals.searchsorted(ranks + 1)]]
    ax = prepare_axes(ax, "normal quantile", label, style)
    points = draw_points(ax, x, values, choose_style(ax, style))
    ends = np.column_stack([_QUARTILES, np.interp(_QUARTILES, x, values)])
    ax.axline(*ends, **get_guide_style(ax))
    add_to_legend(ax, points)
    return ax


def _uses_fitted_rows(model: Any, X: Any, y: Any, sample_weight: Any) -> bool:
    """Return whether to plot a result of `ols` on its own rows. Raise if X or y is missing."""
    if X is not None and y is not None:
        return False
    if not (hasattr(model, "evaluate_outcome") and X is y is sample_weight is None):
        raise ValueError(
            f"This plot of a {type(model).__name__} needs both X and y. Only a result of ols may "
            "be passed alone."
        )
    return True


def _draw_curve(ax: Axes, curve: FittedCurve, observed: Floats, style: Style) -> Any:
    """Draw the curve, but limit how far it can stretch the y axis beyond the points."""
    before, margin = ax.dataLim.frozen(), np.ptp(observed) or np.inf
    (line,) = ax.plot(curve.grid, curve.predictions, **style)
    in_view = np.clip(curve.predictions, observed.min() - margin, observed.max() + margin)
    ax.dataLim.set(before)
    ax.update_datalim(np.column_stack([curve.grid, in_view]))
    return line


def _has_intervals(model: Any) -> bool:
    return hasattr(model, "predict_interval") and hasattr(model, "moments_") and not model.positive


def _predict_interval(model: Any, X: Any, kind: str) -> Floats:
    mean_weight = model.moments_.weight_sum / model.moments_.n_samples
    return model.predict_interval(X, kind=kind, sample_weight=mean_weight).reshape(-1, 2).T


def _format_equation(model: Any, curve: FittedCurve) -> str | None:
    """Return the line's equation, or None unless the model predicts `slope · x + intercept`."""
    if isinstance(model, Line):
        slope, intercept = model
    elif np.size(getattr(model, "coef_", ())) == np.size(getattr(model, "intercept_", ())) == 1:
        slope, intercept = np.ravel(model.coef_).item(), np.ravel(model.intercept_).item()
    else:
        return None
    grid = curve.grid
    if not np.allclose(slope * grid + intercept, curve.predictions, atol=1e-5 * abs(intercept)):
        return None
    # If x is far from zero, slope · x and the intercept nearly cancel, so both need more digits.
    digits = 4 + int(np.log10(np.clip(abs(grid[0]) / (np.ptp(grid) or 1), 1, 1e12)))
    sign, factor = "−" if intercept < 0 else "+", f"{slope:.{digits}g}".replace("-", "−")
    return f"{factor} · {curve.feature} {sign} {abs(intercept):.{digits}g}"
