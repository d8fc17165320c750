"""Axes, styles, legends, and the abbreviation of long names."""

import collections
import os
import textwrap
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes as Axes
else:
    Axes = Any

Style = dict[str, Any]
"""Keywords of `Axes.plot`."""

GREY = "#777777"  # It shows on light and dark backgrounds.
MIN_FONT_SIZE = 6  # In points.
CHARACTER_WIDTH = 0.55  # Of typical text, as a fraction of the font's size.
_LEGEND_ROW_HEIGHT = 1.4  # With the spacing, as a multiple of the font's size.
_LEGEND_MARGIN = 3  # The width of the handle and padding, as a multiple of the font's size.
# The largest legend, as fractions of the axes. A colour bar or the layout may yet narrow those.
_LEGEND_WIDTH, _LEGEND_HEIGHT = 0.65, 0.5

_in_legend: weakref.WeakSet[Any] = weakref.WeakSet()


def prepare_axes(ax: Axes | None, x_label: str, y_label: str, style: Style) -> Axes:
    """Label the axes, which are new if none are given. Move the user's texts out of `style`."""
    if ax is None:
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError(
                "fastlin.plot needs matplotlib. Install fastlin with its plot extra: "
                'pip install ".[plot]" in a clone.'
            ) from error
        ax = pyplot.subplots(layout="constrained")[1]
    for keyword, default in ("title", None), ("xlabel", x_label), ("ylabel", y_label):
        text = style.pop(keyword, None)
        if text is not None or default is not None:
            getattr(ax, f"set_{keyword}")(default if text is None else text, parse_math=False)
    return ax


def get_size_in_points(ax: Axes) -> tuple[float, float]:
    """Return the width and height that the axes have now."""
    points_per_pixel = 72 / ax.figure.dpi
    return ax.bbox.width * points_per_pixel, ax.bbox.height * points_per_pixel


def choose_style(ax: Axes, user_style: Style, **defaults: Any) -> Style:
    """Return the user's keywords over the defaults, with the next colour if they name none."""
    from matplotlib.cbook import normalize_kwargs
    from matplotlib.lines import Line2D

    style = defaults | normalize_kwargs(user_style, Line2D)
    # Fix the limits, since bands and guides would rescale the axes even if the line did not.
    if not style.pop("scalex", True):
        ax.set_xlim(ax.get_xlim())
    if not style.pop("scaley", True):
        ax.set_ylim(ax.get_ylim())
    (probe,) = ax.plot([], [], scalex=False, scaley=False, **style)  # This advances the cycle.
    probe.remove()
    return style | {"color": probe.get_color()}


def get_guide_style(ax: Axes) -> Style:
    """Return the style of a reference line, which has the colour of the text."""
    return {"color": ax.xaxis.label.get_color(), "linewidth": 0.8, "linestyle": "--"}


def add_to_legend(ax: Axes, *artists: Any) -> None:
    """Show the artists' labels as plain text, beside those that the axes already have."""
    # matplotlib omits labels that start with "_", such as a column "_id", so track ours here.
    _in_legend.update(a for a in artists if not a.get_label().startswith(("_child", "_nolegend_")))
    labelled = {*_in_legend, *ax.get_legend_handles_labels()[0]}
    children: list[Any] = [*ax.get_children(), *ax.containers]
    handles = [artist for artist in children if artist in labelled and artist.get_label()]
    if handles:
        legend = _make_legend(ax, handles)
        legend.set_in_layout(False)  # A long label must not squeeze the axes.


def _make_legend(ax: Axes, handles: list[Any]) -> Any:
    """Return a legend whose font shrinks to fit the axes. Labels that are still too wide wrap."""
    from matplotlib.font_manager import FontProperties

    labels = [artist.get_label() for artist in handles]
    lines = "\n".join(labels).split("\n")
    width, height = get_size_in_points(ax)
    size = min(
        FontProperties(size="small").get_size(),
        _LEGEND_WIDTH * width / (CHARACTER_WIDTH * max(map(len, lines)) + _LEGEND_MARGIN),
        _LEGEND_HEIGHT * height / (_LEGEND_ROW_HEIGHT * len(lines)),
    )
    style: Style = {"handlelength": 1.4, "labelspacing": 0.3, "fontsize": max(size, MIN_FONT_SIZE)}
    legend = ax.legend(handles, labels, loc="best", **style)
    line_width = _LEGEND_WIDTH * width / MIN_FONT_SIZE - _LEGEND_MARGIN
    n_characters = max(int(line_width / CHARACTER_WIDTH), 12)
    for handle, text in zip(handles, legend.get_texts(), strict=True):
        text.set_parse_math(handle not in _in_legend)
        if handle in _in_legend:
            lines = text.get_text().split("\n")
            text.set_text("\n".join(textwrap.fill(line, n_characters) for line in lines))
    return legend


def shorten_names(names: Iterable[str], width: int, n_lines: int = 1) -> list[str]:
    """Wrap each name to `n_lines` of about `width` characters, eliding its middle if necessary."""
    flat = [name.replace("\n", " ") for name in names]
    short = _abbreviate(flat, width * n_lines)
    return [_wrap(short[name], width, n_lines) for name in flat]


def _abbreviate(names: Iterable[str], length: int) -> dict[str, str]:
    """Map each name to a short form. Names whose forms would collide lose their common prefix."""
    names_by_abbreviation, half = collections.defaultdict(set), (length - 1) // 2
    for name in names:
        names_by_abbreviation[name if len(name) <= length else f"{name[:half]}…{name[-half:]}"].add(
            name
        )
    short = {}
    for abbreviation, group in names_by_abbreviation.items():
        if len(group) == 1:
            short[group.pop()] = abbreviation
        else:
            start = len(os.path.commonprefix([*group]))  # noqa: RUF071 (These are not paths.)
            suffixes = _abbreviate((name[start:] for name in group), length)
            short |= {name: "…" + suffixes[name[start:]] for name in group}
    return short


def _wrap(name: str, width: int, n_lines: int) -> str:
    while len(lines := textwrap.wrap(name, width)) > n_lines:
        width += 1  # Breaking at spaces leaves lines short, so the name may need a little more.
    return "\n".join(lines)
