"""Plots of loss against epoch, and of coefficients and held-out error against alpha."""

from typing import Any

import numpy as np

from fastlin.kernels.runtime.jit import Floats
from fastlin.plot.canvas import (
    GREY,
    Axes,
    Style,
    add_to_legend,
    choose_style,
    get_size_in_points,
    prepare_axes,
    shorten_names,
)

_CV_MODELS = "RidgeCV", "LassoCV", "ElasticNetCV"
_MAX_NAMED = 7  # The most coefficients in the legend.
_HEIGHT_PER_NAME = 28  # In points. Lower axes name fewer coefficients.
_MAX_NAME_LENGTH = 24
_MAX_MARKERS = 30  # A longer curve has no markers.
_MAX_LINEAR_RATIO = 30  # Losses that differ by more than this factor need a log scale.


def loss(model: Any, *, ax: Axes | None = None, **style: Any) -> Axes:
    """Draw a fitted `GradientDescentRegressor`'s loss at the start and after each epoch.

    `model` may also be the error that descent raises for a learning rate that diverges.
    """
    curve = _get_fitted_attribute(model, "loss_curve_", ("GradientDescentRegressor",))
    losses = np.array([getattr(model, "initial_loss_", np.nan), *curve])
    losses[~(losses < 1e300)] = np.nan  # matplotlib's margins would overflow.
    measure = "mean squared error" + (" with penalty" if model.alpha else "")
    ax = prepare_axes(ax, "epoch", measure, style)
    rate = model.learning_rate
    label = f"learning rate {rate if isinstance(rate, str) else format(rate, 'g')}"
    label += ", diverged" if isinstance(model, Exception) else ""
    style = choose_style(ax, style, label=label, **_choose_markers(losses))
    add_to_legend(ax, *ax.plot(losses, **style))
    ax.locator_params(axis="x", integer=True)
    lowest, highest = ax.dataLim.intervaly  # This includes curves already on the axes.
    if 0 < lowest < highest / _MAX_LINEAR_RATIO:
        ax.set_yscale("log")
    return ax


def path(model: Any, *, ax: Axes | None = None, **style: Any) -> Axes:
    """Draw each coefficient of a fitted CV model against alpha, and name the largest.

    With `standardize=True`, each is multiplied by its feature's standard deviation, as it is in
    the penalty. Each named coefficient takes the next colour. A `label` is a prefix for the names.
    """
    coef, alphas = _get_fitted_attribute(model, "coef_path_", _CV_MODELS), model.cv_curve_.alphas
    if coef.ndim > 2:
        raise ValueError("A plot shows one target, but the model has several.")
    if is_standardised := hasattr(model, "feature_std_"):
        coef = coef * model.feature_std_[:, None]
    ax = prepare_axes(ax, "alpha", "standardised " * is_standardised + "coefficient", style)
    order, by_size = np.argsort(alphas), np.argsort(-np.abs(coef).max(axis=1), kind="stable")
    n_named = int(np.clip(get_size_in_points(ax)[1] // _HEIGHT_PER_NAME, 1, _MAX_NAMED))
    named, others = np.split(by_size[coef[by_size].any(axis=1)], [n_named])
    prefix = f"{label}: " if (label := style.pop("label", None)) else ""
    names = shorten_names(model.coef_names_[named], _MAX_NAME_LENGTH)
    styles = [choose_style(ax, style, label=prefix + name) for name in names]
    ax.plot(alphas[order], coef[others][:, order].T, color=GREY, alpha=0.4, linewidth=0.7)
    lines = [
        ax.plot(alphas[order], coef[j, order], **line_style)[0]
        for j, line_style in zip(named, styles, strict=True)
    ]
    add_to_legend(ax, *lines, *_mark_chosen_alphas(ax, model, GREY))
    _extend_axis_for_legend(ax, alphas[0], coef.min(), coef.max())
    return ax


def cv(model: Any, *, ax: Axes | None = None, **style: Any) -> Axes:
    """Draw a fitted CV model's held-out error against alpha, with its standard error."""
    curve = _get_fitted_attribute(model, "cv_curve_", _CV_MODELS)
    alphas, mean, stderr = (values[np.argsort(curve.alphas)] for values in curve[:3])
    ax = prepare_axes(ax, "alpha", f"held-out {curve.measure}", style)
    style = choose_style(ax, style, label="mean ± standard error", **_choose_markers(alphas))
    (line,) = ax.plot(alphas, mean, **style)
    ax.fill_between(alphas, mean - stderr, mean + stderr, facecolor=style["color"], alpha=0.2)
    add_to_legend(ax, line, *_mark_chosen_alphas(ax, model, style["color"]))
    return ax


def _extend_axis_for_legend(ax: Axes, x: float, low: float, high: float) -> None:
    """Extend the y axis, so that the legend fits above curves that run from `low` to `high`."""
    legend: Any = ax.get_legend()
    fraction = min(legend.get_window_extent().height / ax.bbox.height, 0.5)
    ax.update_datalim([(x, low + (high - low) / (1 - fraction))])
    ax.autoscale_view()


def _choose_markers(values: Floats) -> Style:
    return {"marker": "o", "markersize": 3} if len(values) <= _MAX_MARKERS else {}


def _mark_chosen_alphas(ax: Axes, model: Any, colour: Any) -> list[Any]:
    """Scale the axis of alphas, and return lines at the chosen ones."""
    alphas = model.cv_curve_.alphas
    if alphas.all():
        ax.set_xscale("log")
    elif alphas.any():
        ax.set_xscale("symlog", linthresh=alphas[alphas > 0].min())
    return [
        ax.axvline(
            alpha, linestyle=dashes, label=f"{name} = {alpha:.3g}", color=colour, linewidth=1
        )
        for name, dashes in [("alpha_", "--"), ("alpha_1se_", ":")]
        for alpha in np.unique(getattr(model, name))
    ]


def _get_fitted_attribute(model: Any, attribute: str, class_names: tuple[str, ...]) -> Any:
    if hasattr(model, attribute):
        return getattr(model, attribute)
    if hasattr(model, "coef_") and any(
        base.__name__ in class_names for base in type(model).__mro__
    ):
        raise ValueError(
            f"This model has coefficients but no {attribute}, as after compact(). For the curves, "
            "use the model that it was made from, or fit again."
        )
    raise ValueError(
        f"This plot needs a fitted {' or '.join(class_names)}, but {model!r} has no {attribute}."
    )
