"""The figures that the README quotes, as a block of text that it shares with the report."""

import re
from collections.abc import Iterator
from pathlib import Path

from benchmarks.job import K, M
from benchmarks.report.formats import format_factor, format_ratio, format_table, format_time
from benchmarks.report.results import Case, Results

START, END = "<!-- figures:start -->", "<!-- figures:end -->"
BLOCK_PATTERN = re.compile(f"{START}.*{END}", re.DOTALL)
ROWS = [
    ("Least squares", "fit", (K, 10)),
    ("", "fit", (5 * M, 10)),
    ("", "fit", (100 * K, 100)),
    ("", "fit", (20 * K, K)),
    ("Gradient descent, single rows", "single_rows", (M, 20)),
    ("Ridge, with 4 categorical columns", "categories_ridge", (M, 12)),
    ("Cross-validated lasso", "lasso_cv", (250 * K, 50)),
    ("Huber regression", "huber", (M, 20)),
    ("`ols`, with worker and firm effects", "absorb_mixed_2", (M, 5)),
]
_DIGITS_POWER, _MAX_LISTED_LOSSES = 10, 3


def render_block(results: Results) -> str:
    """Return the block with its markers. It has no links, as it appears in two directories."""
    rows = [
        _format_row(label, case)
        for label, job, shape in ROWS
        for case in results.select_cases("speed", job=job, shape=[*shape])
    ]
    paragraphs = [
        f"A ratio is a peer's time over fastlin's, {describe_runs(results)}. "
        "**Bold** marks a loss.",
        format_table(["Job", "Rows × columns", "fastlin", "scikit-learn", "Fastest peer"], rows),
        "\n".join(f"- {fact}" for fact in _iter_facts(results)),
    ]
    return "\n\n".join([START, *paragraphs, END])


def replace_block(readme: Path, block: str) -> None:
    """Write `block` between the markers in `readme`."""
    text, count = BLOCK_PATTERN.subn(lambda _: block, readme.read_text("utf-8"))
    if not count:
        raise ValueError(f"readme={str(readme)!r} has no lines {START} and {END}. Add them.")
    readme.write_text(text, "utf-8")


def describe_runs(results: Results) -> str:
    """Return a phrase that names the number of runs and the hardware."""
    setup = results.setup
    runs = f"as the median of {results.n_runs} runs" if results.n_runs > 1 else "from one run"
    return f"{runs} on {setup['threads']} cores ({setup['processor']}, {setup['instruction_set']})"


def find_losses(results: Results, is_small: bool) -> list[Case]:
    """Return the small or the large cases in which a peer is faster, the worst first."""
    losses = [case for case in results.select_peer_cases(is_small) if case.ratios[0].value < 1]
    return sorted(losses, key=lambda case: case.ratios[0].value)


def describe_losses(results: Results) -> str:
    """Return a sentence that counts the losses."""
    large, small = (
        f"{len(find_losses(results, is_small))} of {len(results.select_peer_cases(is_small))}"
        for is_small in (False, True)
    )
    return f"A peer is faster in {large} large cases, and in {small} small ones."


def _format_row(label: str, case: Case) -> list[str]:
    scikit_learn, fastest = case.find_ratio("scikit-learn"), case.find_ratio(None)
    return [
        label,
        case.size,
        format_time(case.compute_seconds()),
        format_ratio(scikit_learn.value) if scikit_learn else "",
        f"{format_ratio(fastest.value)} ({fastest.entry})" if fastest else "",
    ]


def _iter_facts(results: Results) -> Iterator[str]:
    worst = "; ".join(
        f"{case.title}, at {case.size} ({format_factor(ratio.value)}×, {ratio.entry})"
        for case in find_losses(results, is_small=False)[:_MAX_LISTED_LOSSES]
        for ratio in case.ratios[:1]
    )
    yield describe_losses(results) + (worst and f" The worst large ones: {worst}.")
    for job in "script_fit", "script_ols":
        for case in results.select_cases("script", job=job):
            (peer,) = case.ratios
            yield (
                f"A script that calls {case.title} takes "
                f"{format_time(case.compute_median('first_seconds'))} on its first run, which "
                f"compiles, and then {format_time(case.compute_seconds())}. With {peer.entry} it "
                f"takes {format_time(case.compute_seconds(peer.entry))}."
            )
    for case in results.select_cases("digits", power=_DIGITS_POWER):
        yield (
            f"At a condition number of 1e{_DIGITS_POWER}, fastlin gets "
            f"{case.digits['fastlin']:.1f} digits right, NumPy's `lstsq` "
            f"{case.digits['NumPy lstsq']:.1f}, and scikit-learn's defaults "
            f"{case.digits['scikit-learn']:.1f}."
        )
    for case in results.select_cases("memory"):
        yield (
            f"A fit of {8e-6 * case.shape[0] * case.shape[1]:,.0f} MB raises the peak memory by "
            f"{case.bytes['fastlin'] / 1e6:,.1f} MB, and scikit-learn's by "
            f"{case.bytes['scikit-learn'] / 1e6:,.0f} MB."
        )
