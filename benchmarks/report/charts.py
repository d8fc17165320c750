"""The report's charts."""

import statistics
import textwrap
from collections.abc import Callable, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullFormatter

from benchmarks.report.formats import format_factor, format_time
from benchmarks.report.results import Case, Results, group_by_section

# Okabe and Ito's palette. Each entry also has a marker of its own.
_BLUE, _ORANGE, _GREEN, _PINK, _RED = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00"
STYLES = {
    "fastlin": (_BLUE, "o-"),
    "NumPy normal equations": (_ORANGE, "s-"),
    "NumPy": (_RED, "X-"),
    "NumPy lstsq": (_ORANGE, "P--"),
    "scikit-learn": (_GREEN, "^-"),
    "scikit-learn tol=0": (_GREEN, "v--"),
    "scikit-learn-intelex": (_PINK, "D-"),
}
SCALING_JOBS = "fit", "mini_batch", "single_rows"


def plot_overview(results: Results) -> Figure:
    """Draw each section's ratios to the fastest peer in a row, for large and for small input."""
    sections = [*group_by_section(results.select_cases("speed", has_peers=True))]
    figure = Figure((10, 1.6 + 0.36 * len(sections)), layout="constrained")
    axes = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    for ax, is_small in zip(axes, (False, True), strict=True):
        groups = group_by_section(results.select_peer_cases(is_small))
        for section, cases in groups.items():
            _draw_range(ax, sections.index(section), [case.ratios[0].value for case in cases])
        ax.axvline(1, color="black", linewidth=0.8)
        ax.set(xscale="log", title="Small input" if is_small else "Large input", axisbelow=True)
        ax.xaxis.set_major_locator(LogLocator(numticks=10))
        ax.xaxis.set_major_formatter("{x:,.10g}×")
        ax.xaxis.set_minor_formatter(NullFormatter())
        ax.tick_params(left=False)
        ax.grid(alpha=0.25)
        ax.spines[["left", "right", "top"]].set_visible(False)
    axes[0].set_yticks(range(len(sections)), sections)
    axes[0].set_ylim(len(sections) - 0.5, -0.6)
    figure.supxlabel(
        "the fastest peer's time ÷ fastlin's time, with a marker for each case", size=10
    )
    axes[0].plot([], "o", color=_BLUE, label="fastlin is faster")
    axes[0].plot([], "X", color=_RED, label="a peer is faster")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def _draw_range(ax: Axes, row: int, values: Sequence[float]) -> None:
    low, high = min(values), max(values)
    ax.plot([low, high], [row, row], color="#CCCCCC", linewidth=8, solid_capstyle="round")
    for value in values:
        ax.plot(value, row, "X" if value < 1 else "o", color=_RED if value < 1 else _BLUE, ms=6)
    label = " to ".join(dict.fromkeys(f"{format_factor(value)}×" for value in (low, high)))
    ax.text(1.01, row, label, transform=ax.get_yaxis_transform(), va="center", size=9)


def plot_scaling(results: Results, axis: int) -> Figure:
    """Draw time against rows (`axis` 0) or columns (1), with the other at its commonest size."""
    figure = Figure((10, 4), layout="constrained")
    names = "rows", "columns"
    for ax, job in zip(figure.subplots(1, len(SCALING_JOBS)), SCALING_JOBS, strict=True):
        if not (cases := results.select_cases("speed", job=job)):
            ax.set_visible(False)
            continue
        fixed_size = statistics.mode(case.shape[1 - axis] for case in cases)
        series = {case.shape[axis]: case for case in cases if case.shape[1 - axis] == fixed_size}
        _draw_entries(ax, series, Case.compute_seconds)
        title = textwrap.fill(cases[0].title.replace("`", ""), 34)
        ax.set_title(f"{title}\n{names[1 - axis]}: {fixed_size:,}", size=9.5)
        ax.set(xscale="log", xlabel=names[axis])
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
        ax.xaxis.set_minor_formatter(NullFormatter())
        _format_time_axis(ax)
    return _add_legend(figure)


def plot_digits(cases: Sequence[Case]) -> Figure:
    """Draw correct digits and time against the condition number."""
    figure = Figure((10, 4.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    series = {10.0**case.power: case for case in cases}
    _draw_entries(left, series, lambda case, entry: case.digits[entry])
    _draw_entries(right, series, Case.compute_seconds)
    for ax in left, right:
        ax.set(xscale="log", xlabel="condition number of X")
    left.set(ylabel="correct digits", ylim=(-0.5, 16.5))
    _format_time_axis(right)
    return _add_legend(figure)


def _draw_entries(
    ax: Axes, series: dict[float, Case], get_value: Callable[[Case, str], float]
) -> None:
    for entry, (colour, style) in STYLES.items():
        if xs := sorted(x for x, case in series.items() if entry in case.samples):
            values = [get_value(series[x], entry) for x in xs]
            ax.plot(xs, values, style, color=colour, markersize=5, label=entry)
    ax.grid(alpha=0.25)


def _format_time_axis(ax: Axes) -> None:
    ax.set(yscale="log", ylabel="time")
    ax.yaxis.set_major_locator(LogLocator(numticks=12))
    ax.yaxis.set_major_formatter(FuncFormatter(lambda seconds, _: format_time(seconds)))
    ax.yaxis.set_minor_formatter(NullFormatter())


def _add_legend(figure: Figure) -> Figure:
    lines = {line.get_label(): line for ax in figure.axes for line in ax.lines}
    figure.legend(
        lines.values(), lines, loc="outside lower center", ncols=6, frameon=False, fontsize=9
    )
    return figure
