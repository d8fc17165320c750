"""Numbers and tables as text."""

from collections.abc import Iterable, Sequence


def format_shape(shape: Iterable[int]) -> str:
    """Return a shape such as "5M × 4"."""

    def format_count(count: int) -> str:
        if count % 1_000_000 == 0:
            return f"{count // 1_000_000}M"
        return f"{count // 1000}k" if count % 1000 == 0 and count > 1000 else f"{count:,}"

    return " × ".join(map(format_count, shape))


def format_time(seconds: float) -> str:
    """Return a time with three digits and a unit."""
    factor, unit = (
        (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    )
    return f"{seconds * factor:.3g} {unit}"


def format_factor(value: float) -> str:
    """Return a ratio with two or three digits. A `value` below 1 is never rounded up to 1."""
    if value < 1.5:
        return f"{min(value, 0.99) if value < 1 else value:.2f}"
    return f"{value:,.0f}" if value >= 20 else f"{value:.1f}"


def format_ratio(value: float) -> str:
    """Return a ratio with a × sign, in bold if it is below 1."""
    return f"**{format_factor(value)}×**" if value < 1 else f"{format_factor(value)}×"


def format_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table."""
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(
        f"| {' | '.join(cell.replace('|', '&#124;') for cell in line)} |" for line in lines
    )
