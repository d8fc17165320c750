"""Scatter plots, which become densities if there are many points."""

from typing import Any

import numpy as np

from fastlin.kernels.runtime.jit import Floats
from fastlin.plot.canvas import (
    Axes,
    Style,
)

_MAX_OPAQUE_POINTS = 300
MAX_POINTS = 5000  # More are drawn as a density.
_GRID_SHAPE = 160, 120
_BLOCK_ROWS = 1 << 16
_DENSITY_GID = "fastlin-density"


def draw_points(ax: Axes, x: Floats, y: Floats, style: Style) -> Any:
    """Draw each point or, if there are many, their density. Return the artist for the legend."""
    marker_style: Style = {
        "linestyle": "none",
        "marker": "o",
        "markeredgewidth": 0,
        "markersize": 3,
    }
    if len(x) > MAX_POINTS:
        marker_style |= {"marker": "s", "markersize": 2.5}
        _draw_density(ax, x, y, marker_style | style)
        x = y = x[:0]
    else:
        marker_style |= {"markersize": 5} if len(x) <= _MAX_OPAQUE_POINTS else {"alpha": 0.5}
    return ax.plot(x, y, **marker_style | style)[0]


def _draw_density(ax: Axes, x: Floats, y: Floats, style: Style) -> None:
    """Shade the bins of a grid by how many points they hold."""
    from matplotlib.colors import LinearSegmentedColormap, LogNorm, to_rgb

    x_edges, y_edges, counts = _compute_histogram(x, y)
    colour = np.array(to_rgb(style["color"]))
    colour_scale = LinearSegmentedColormap.from_list(
        "", [0.5 + 0.5 * colour, colour, 0.25 * colour]
    )
    # Densities on the same axes share one scale, and one colour bar.
    earlier = [mesh for mesh in ax.collections if mesh.get_gid() == _DENSITY_GID]
    norm: Any = earlier[0].norm if earlier else LogNorm(1, 10)
    norm.vmax = max(norm.vmax, counts.max())
    shading: Style = {"cmap": colour_scale, "norm": norm, "rasterized": True}
    shading |= {"alpha": style.get("alpha"), "zorder": style.get("zorder", 1)}
    mesh = ax.pcolormesh(
        x_edges, y_edges, np.ma.masked_equal(counts, 0), gid=_DENSITY_GID, **shading
    )
    ax.use_sticky_edges = False

    # A bin can be thinner than a pixel, so each also gets a marker, with the fullest on top.
    bins = np.argsort(counts, axis=None)[counts.size - np.count_nonzero(counts) :]
    rows, columns = np.unravel_index(bins, counts.shape)
    ax.scatter(
        (x_edges[columns] + x_edges[columns + 1]) / 2,
        (y_edges[rows] + y_edges[rows + 1]) / 2,
        c=counts[rows, columns],
        s=style["markersize"] ** 2,
        marker=style["marker"],
        linewidths=0,
        **shading,
    )
    if not earlier:
        ax.figure.colorbar(mesh, ax=ax, label="rows in a cell", pad=0.02, aspect=30, format="%d")
    elif bar := earlier[0].colorbar:
        _draw_stripes(bar, [each.cmap for each in [*earlier, mesh]])


def _draw_stripes(bar: Any, colour_maps: list[Any]) -> None:
    """Paint a colour bar with a stripe for each colour map."""
    edges = np.geomspace(bar.norm.vmin, bar.norm.vmax, 257)
    colour_scale = np.stack([colours(np.linspace(0, 1, 256)) for colours in colour_maps], axis=1)
    bar.ax.pcolormesh(np.linspace(0, 1, len(colour_maps) + 1), edges, colour_scale, rasterized=True)


def _compute_histogram(x: Floats, y: Floats) -> tuple[Floats, Floats, np.ndarray]:
    """Return a 2-D histogram, faster than `np.histogram2d`. Rows of counts follow y."""
    x_edges, y_edges = _compute_bin_edges(x, _GRID_SHAPE[0]), _compute_bin_edges(y, _GRID_SHAPE[1])
    counts = np.zeros(_GRID_SHAPE[0] * _GRID_SHAPE[1], np.int64)
    for first in range(0, len(x), _BLOCK_ROWS):
        block = slice(first, first + _BLOCK_ROWS)
        bins = _find_bins(y[block], y_edges) * _GRID_SHAPE[0] + _find_bins(x[block], x_edges)
        counts += np.bincount(bins, minlength=len(counts))
    return x_edges, y_edges, counts.reshape(_GRID_SHAPE[::-1])


def _compute_bin_edges(values: Floats, n_bins: int) -> Floats:
    """Return bin edges that span the values, with a margin if those are all nearly equal."""
    low, high = values.min(), values.max()
    margin = 0 if high - low > 1e-12 * abs(high) else abs(high) * 1e-9 or 0.5
    return np.linspace(low - margin, high + margin, n_bins + 1)


def _find_bins(values: Floats, edges: Floats) -> np.ndarray:
    n_bins = len(edges) - 1
    positions = (values - edges[0]) * (n_bins / (edges[-1] - edges[0]))
    return np.minimum(positions.astype(np.intp), n_bins - 1)
