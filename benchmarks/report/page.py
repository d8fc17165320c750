"""The report's text and tables. Every statement is computed from the results, or holds for any."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.report import charts, headline
from benchmarks.report.formats import format_factor, format_ratio, format_table, format_time
from benchmarks.report.limits import Limits
from benchmarks.report.results import (
    MAX_SMALL_ELEMENTS,
    MAX_SMALL_SECONDS,
    Case,
    Ratio,
    Results,
    group_by_section,
)

_REPEAT_TOLERANCE = 0.2
SaveChart = Callable[[str, str, Figure], str]


def write_page(results: Results, page: Path) -> None:
    """Write the page, and its charts into a directory of the same name."""
    directory = page.with_suffix("")
    directory.mkdir(parents=True, exist_ok=True)

    def save_chart(name: str, description: str, figure: Figure) -> str:
        figure.savefig(directory / f"{name}.png", dpi=100)
        return f"![{description}](<{directory.name}/{name}.png>)"

    limits = Limits.from_results(results)
    blocks = [
        "# Performance",
        *_render_overview(results, save_chart),
        *_render_scaling(results, save_chart),
        *_render_peer_cases(results, limits),
        *_render_reference_cases(results),
        *_render_scripts(results),
        *_render_digits(results, save_chart),
        "## Headline figures",
        headline.render_block(results),
        Path(__file__).with_name("glossary.md").read_text("utf-8").strip(),
        "## Setup",
        _render_setup(results, limits),
    ]
    page.write_text("\n\n".join(blocks) + "\n", encoding="utf-8")


def _render_overview(results: Results, save_chart: SaveChart) -> Iterator[str]:
    if results.select_cases("speed", has_peers=True):
        yield save_chart("overview", "Ratios for each kind of job", charts.plot_overview(results))
    yield (
        f"A ratio is a [peer](#peers)'s time over fastlin's, {headline.describe_runs(results)}. "
        f"{headline.describe_losses(results)} A case is a job at one size, in rows × columns. It "
        f"is small if it has at most {MAX_SMALL_ELEMENTS:,} elements and fastlin takes under "
        f"{format_time(MAX_SMALL_SECONDS)}, which is mostly the fixed cost of a call."
    )
    yield (
        f"{_describe_repeatability(results)} Nothing here predicts the gain from more cores: "
        "matrix factorisations, the lasso's coordinate descent for one target, online descent's "
        "updates, and the Python around each call run on one thread. "
        "[Benchmarks](benchmarks.md) describes the method, and how to measure your own machine."
    )
    if results.failed:
        names = ", ".join(f"`{name.partition('::')[2]}`" for name in results.failed)
        yield f"**Omitted after an error or a disagreement with a peer:** {names}."
    if losses := headline.find_losses(results, is_small=False):
        yield "These are the large cases in which a peer is faster."
        rows = [[*_format_case(case), _format_baseline(case.ratios[0])] for case in losses]
        yield format_table(["Job", "Size", "fastlin", "Fastest peer"], rows)


def _describe_repeatability(results: Results) -> str:
    cases = results.select_peer_cases(is_small=False)
    if not (ratios := [case.ratios[0] for case in cases if len(case.records) > 1]):
        return "One run does not show how well the ratios repeat."
    count = sum(ratio.high <= (1 + _REPEAT_TOLERANCE) * ratio.low for ratio in ratios)
    return (
        f"In {count} of {len(ratios)} large cases ({count / len(ratios):.0%}), the highest ratio "
        f"of any run was within {_REPEAT_TOLERANCE:.0%} of the lowest."
    )


def _render_scaling(results: Results, save_chart: SaveChart) -> Iterator[str]:
    if any(results.select_cases("speed", job=job) for job in charts.SCALING_JOBS):
        yield "## Time against size"
        yield (
            "The panels show the closed form, mini-batch descent beside a NumPy loop that takes "
            "the same steps, and stochastic descent beside `SGDRegressor`. Lower is faster."
        )
        for axis, name in enumerate(["rows", "columns"]):
            yield save_chart(name, f"Time against {name}", charts.plot_scaling(results, axis))


def _render_peer_cases(results: Results, limits: Limits | None) -> Iterator[str]:
    yield "## All figures"
    yield (
        "**Bold** marks a loss, and brackets give the range over the runs. "
        "[Data](#data) defines the terms in the jobs' names."
    )
    yield (
        '"Fraction of limit" says how near fastlin is to the most that this machine could do: at '
        "50%, no program could be more than twice as fast by the same method. The limit is the "
        "time to read the data once, or to compute its cross-products if that is longer, at the "
        "[best rates](#setup) measured. It is blank for data of under 2 MB, and for jobs whose "
        "minimum work is not known."
    )

    def format_comparison(case: Case) -> list[str]:
        min_seconds = limits and limits.compute_min_seconds(case)
        return [
            _format_baseline(case.ratios[0]) if case.ratios else "None was run",
            "; ".join(f"{ratio.entry} {format_ratio(ratio.value)}" for ratio in case.ratios[1:]),
            f"{min_seconds / case.compute_seconds():.0%}" if min_seconds else "",
        ]

    headings = "Job", "Size", "fastlin", "Fastest peer", "Other peers", "Fraction of limit"
    for section, cases in group_by_section(results.select_cases("speed", has_peers=True)).items():
        yield f"### {section}"
        yield format_table(headings, _format_rows(cases, format_comparison))


def _render_reference_cases(results: Results) -> Iterator[str]:
    cases = results.select_cases("speed", has_peers=False)
    if not (cases := [case for case in cases if case.ratios and not case.is_small]):
        return
    yield "## Beside our own calls"
    yield (
        "These are not speed-ups, and count in no figure above. Each compares a job with a simpler "
        "call, another way to do it in fastlin, or only reading its file."
    )

    def format_comparison(case: Case) -> list[str]:
        value, low, high, entry = case.ratios[0]
        relative_time = f"{format_factor(1 / value)}{_format_range(1 / high, 1 / low)}"
        return [entry, format_time(case.compute_seconds(entry)), relative_time]

    headings = "Job", "Size", "Time", "Reference", "Its time", "Time ÷ its time"
    yield format_table(headings, _format_rows(cases, format_comparison))


def _render_scripts(results: Results) -> Iterator[str]:
    if not (cases := results.select_cases("script")):
        return
    yield "## Whole scripts"
    yield (
        "All other times here are of calls in a warm process. These are of a new one that imports "
        "its libraries, and fits 100k rows. The first run after installing also compiles, unless "
        "you [fill the cache](reference.md#compiling-and-the-cache) beforehand."
    )
    rows = [
        [
            case.title,
            format_time(case.compute_median("first_seconds")),
            format_time(case.compute_seconds()),
            format_time(case.compute_seconds(case.ratios[0].entry)),
            _format_baseline(case.ratios[0]),
        ]
        for case in cases
    ]
    yield format_table(["Script", "First run", "Later runs", "Peer", "Ratio of later runs"], rows)


def _render_digits(results: Results, save_chart: SaveChart) -> Iterator[str]:
    if not (cases := results.select_cases("digits")):
        return
    yield "## Correct digits"
    yield (
        f"Generated problems of {cases[0].size}, against their exact solution in rational "
        "arithmetic. Digits are −log10 of the largest error, relative to the largest coefficient."
    )
    yield save_chart("digits", "Digits and time", charts.plot_digits(cases))
    rows = [[entry, *(f"{case.digits[entry]:.1f}" for case in cases)] for entry in cases[0].digits]
    yield format_table(["Condition number", *(f"1e{case.power}" for case in cases)], rows)


def _render_setup(results: Results, limits: Limits | None) -> str:
    setup = results.setup
    rows = {
        "Instruction set": setup["instruction_set"],
        "Threads": str(setup["threads"]),
        "BLAS": "; ".join(setup["blas"]),
        "Versions": ", ".join(f"{name} {version}" for name, version in setup["versions"].items()),
    }
    if limits:
        rows["Best rate of reading"] = ", ".join(
            f"{rate / 1e9:.0f} GB/s for {size >> 20} MB" for size, rate in limits.bandwidths.items()
        )
        rows["Best rate of arithmetic"] = f"{limits.flops / 1e9:.0f} GFLOP/s"
    return format_table(["Processor", setup["processor"]], rows.items())


def _format_rows(
    cases: Sequence[Case], format_comparison: Callable[[Case], list[str]]
) -> Iterator[list[str]]:
    """Yield a row for each case, with a job's title on its first row only."""
    for previous, case in zip([None, *cases], cases, strict=False):
        title, *cells = _format_case(case)
        is_repeat = previous and previous.job == case.job
        yield ["" if is_repeat else title, *cells, *format_comparison(case)]


def _format_case(case: Case) -> list[str]:
    return [case.title, case.size, format_time(case.compute_seconds())]


def _format_baseline(ratio: Ratio) -> str:
    return f"{ratio.entry} {format_ratio(ratio.value)}{_format_range(ratio.low, ratio.high)}"


def _format_range(low: float, high: float) -> str:
    return f" ({format_factor(low)} to {format_factor(high)})" if low < high else ""
