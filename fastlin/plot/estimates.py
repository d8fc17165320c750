"""Plots of coefficients with their confidence intervals, by term or by period."""

import datetime
import math
import numbers
import re
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastlin.kernels.runtime.jit import Floats
from fastlin.plot.canvas import (
    CHARACTER_WIDTH,
    MIN_FONT_SIZE,
    Axes,
    Style,
    add_to_legend,
    choose_style,
    get_guide_style,
    get_size_in_points,
    prepare_axes,
    shorten_names,
)

_SERIES_OFFSET = 0.15  # Between summaries on one plot, as a fraction of the terms' spacing.
_MARKER_SIZE = 4
_ESTIMATES_GID = "fastlin-estimates"
_LINE_HEIGHT = 1.25  # As a multiple of the font's size.
_ROWS_PER_INCH, _MAX_INCHES = 6, 40
_NAME_WIDTH = 0.45  # As a fraction of the axes' width.
_MIN_CHARACTERS, _MAX_LINES = 16, 3

# Tick labels may be shortened or left out, so the full names are kept here.
_names_by_axes: weakref.WeakKeyDictionary[Axes, list[str]] = weakref.WeakKeyDictionary()


class _Periods(NamedTuple):
    """The levels of one factor, if they are numbers or dates."""

    factor: str
    term_levels: list[Any]
    reference: list[Any]
    """The level that the others are measured from, if there is one."""


def coefficients(
    summary: Any,
    terms: str | Sequence[str] | None = None,
    *,
    level: float = 0.95,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Draw the estimates of a `Summary`, each with its confidence interval.

    `terms` picks terms by name. The name of a categorical column or of an interaction, such as
    "year:treated", picks all its levels. The default is all but the intercept.
    A new figure is made tall enough for its terms.

    If the terms are the periods of an event study from `ols`, time runs along the x axis and the
    reference period is an open circle at zero.
    """
    if not hasattr(summary, "factor_terms"):
        raise ValueError(
            "This plot needs one Summary, from ols or from LinearRegression's summary(), not a "
            f"{type(summary).__name__}."
        )
    indices = _select_terms(summary, terms)
    estimates, bounds = summary.params[indices], summary.conf_int(level)[indices].T
    names, measure = [summary.terms[j] for j in indices], f"estimate and {level * 100:g}% interval"
    if np.isnan(estimates).all():
        raise ValueError(
            f"There is nothing to draw: every estimate is NaN, starting with {names[0]!r}, because "
            "these terms depend on each other, on other terms or on absorbed effects. In an event "
            "study, name a reference period, as in C(year, contr.treatment(base=2015)):treated."
        )
    periods, is_new = _find_periods(summary, names), ax is None
    x_label, y_label = (periods.factor, measure) if periods else (measure, "")
    ax = prepare_axes(ax, x_label, y_label, style)
    style = choose_style(ax, style, marker="o", linestyle="none", gid=_ESTIMATES_GID)
    offset = _SERIES_OFFSET * sum(line.get_gid() == _ESTIMATES_GID for line in ax.lines)
    bars = {key: style[key] for key in style.keys() & {"color", "alpha", "linewidth", "zorder"}}
    bars |= {"marker": "", "linestyle": "-", "solid_capstyle": "butt"}
    if periods:
        style = {"markersize": _MARKER_SIZE} | style
        times = _convert_times(ax.xaxis, [*periods.term_levels, *periods.reference], offset)
        x, x_reference = np.split(times, [len(names)])
        (dots,) = ax.plot(x, estimates, **style)
        ax.plot([x, x], bounds, **bars)
        hollow: Style = {"markerfacecolor": ax.get_facecolor(), "label": None, "gid": None}
        ax.plot(x_reference, 0 * x_reference, **style | hollow)
        ax.axhline(0, zorder=1, **get_guide_style(ax))
    else:
        if is_new:
            _resize_figure(ax, len(names))
        short_terms = summary.short_terms
        rows, row_height = _label_rows(ax, [short_terms[j] for j in indices], offset > 0)
        # Thin the marks of crowded rows, unless the user has chosen their size.
        style = {"markersize": np.clip(0.8 * row_height, 1, _MARKER_SIZE)} | style
        (dots,) = ax.plot(estimates, y := rows + offset, **style)
        bars = {"linewidth": np.clip(0.4 * row_height, 0.4, dots.get_linewidth())} | bars
        ax.plot(bounds, [y, y], **bars)
        ax.axvline(0, zorder=1, **get_guide_style(ax))
    add_to_legend(ax, dots)
    return ax


def _select_terms(summary: Any, terms: str | Sequence[str] | None) -> list[int]:
    """Return the indices in `summary.terms` of the terms to draw."""
    if terms is None:
        return [*range(summary.has_intercept, len(summary.terms))] or [0]
    known = summary.factor_terms | {term: [j] for j, term in enumerate(summary.terms)}
    known = dict(zip(summary.shorten_names([*known]), known.values(), strict=True)) | known
    requested = [terms] if isinstance(terms, str) else [*terms]
    if not requested or not known.keys() >= {*requested}:
        unknown = [name for name in requested if name not in known]
        dropped = getattr(summary, "dropped_features", [])
        hint = f" The fit dropped {dropped[:20]} as collinear." * bool(dropped)
        raise ValueError(f"terms must be some of {[*known][:20]}, not {unknown}.{hint}")
    return [*dict.fromkeys(j for name in requested for j in known[name])]


def _find_periods(summary: Any, names: list[str]) -> _Periods | None:
    """Return the periods, if the terms differ only in the level of one numeric or date factor."""
    for text, labels in getattr(summary, "factor_levels", {}).items():
        if len(names) < 2 or not all(isinstance(k, numbers.Real | datetime.date) for k in labels):
            continue
        if not (match := re.match(rf"(.*{re.escape(text)}\[(?:T\.)?)[^]]*(].*)", names[0])):
            continue
        by_term = {f"{match[1]}{label}{match[2]}": label for label in labels}
        if by_term.keys() >= {*names}:
            periods = [by_term[name] for name in names]
            first, last = min(periods), max(periods)
            # A distant base level is a code for "never treated", not a period.
            reference = [
                label
                for term, label in by_term.items()
                if term not in summary.terms
                and max(first - label, label - last) <= 2 * (last - first)
            ]
            return _Periods(summary.shorten_names([text])[0], periods, reference)
    return None


def _convert_times(axis: Any, times: list[Any], offset: float) -> Floats:
    """Return numbers or dates as positions on the axis."""
    axis.update_units(times)
    if isinstance(times[0], numbers.Integral):
        axis.get_major_locator().set_params(integer=True)
    positions = np.array(axis.convert_units(times), np.float64)
    return positions + offset * np.diff(np.sort(positions)).min()


def _resize_figure(ax: Axes, n_rows: int) -> None:
    """Make the figure taller, if its rows would be crowded."""
    figure: Any = ax.figure
    if (inches := min(n_rows / _ROWS_PER_INCH, _MAX_INCHES)) > figure.get_figheight():
        figure.set_figheight(inches)
        ax.tick_params(top=True, labeltop=True)


def _label_rows(ax: Axes, names: list[str], reuses_rows: bool) -> tuple[np.ndarray, float]:
    """Return each name's row, counted from the top, and the height of a row in points.

    With `reuses_rows`, a name that is already on the axes keeps its row.
    """
    earlier = _names_by_axes.get(ax, []) if reuses_rows else []
    _names_by_axes[ax] = all_names = [*dict.fromkeys([*earlier, *names])]
    width, height = get_size_in_points(ax)
    row_height = height / len(all_names)
    default_size = ax.yaxis.label.get_fontproperties().get_size()
    size = min(default_size, max(row_height / _LINE_HEIGHT, MIN_FONT_SIZE))
    step = math.ceil(MIN_FONT_SIZE / row_height)
    labels = shorten_names(
        all_names[::step],
        max(int(_NAME_WIDTH * width / (CHARACTER_WIDTH * size)), _MIN_CHARACTERS),
        int(np.clip(row_height // (_LINE_HEIGHT * size), 1, _MAX_LINES)),
    )
    ax.set_yticks(range(0, len(all_names), step), labels, parse_math=False, fontsize=size)
    ax.set_ylim(len(all_names) - 0.3, -0.7)
    if step > 1:
        ax.set_ylabel(f"{ax.get_ylabel()}\n1 term in {step} is named".lstrip())
    rows = {name: row for row, name in enumerate(all_names)}
    return np.array([rows[name] for name in names]), row_height
