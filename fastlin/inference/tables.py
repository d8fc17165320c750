"""Results that print as a table, in text and in a notebook."""

import html
import math
from typing import Any

import numpy as np
from scipy import special

from fastlin.inputs.outputs import build_frame
from fastlin.kernels.runtime.jit import Floats

_HEADINGS_AND_FORMATS = {
    "estimate": ("estimate", ".6g"),
    "stderr": ("std. error", ".4g"),
    "t_value": ("t", ".4g"),
    "p_value": ("p", ".3g"),
    "lower": ("2.5%", ".6g"),
    "upper": ("97.5%", ".6g"),
    "vif": ("VIF", ".3g"),
    "f_value": ("F", ".6g"),
    "df_num": ("df", ","),
    "df_denom": ("denominator df", ","),
}


def compute_critical_value(level: float, df: float) -> float:
    """Return the t for which `P(-t < T < t) = level`, where T has Student's distribution."""
    if not (isinstance(level, float | np.floating) and 0 < level < 1):
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
    return float(-special.stdtrit(df, (1 - level) / 2)) if df > 0 else math.nan


def escape_name(name: str) -> str:
    """Quote and escape a name with control characters, or with leading or trailing spaces."""
    return name if name.isprintable() and name == name.strip() else repr(str(name))


def format_rows(names: list[str], columns: dict[str, Any]) -> list[list[str]]:
    """Return the headings, and then a row for each name. `columns` has the keys of `to_frame`."""
    headings, formats = zip(*map(_HEADINGS_AND_FORMATS.__getitem__, columns), strict=True)
    rows = zip(names, *columns.values(), strict=True)
    return [["", *headings], *([name, *map(format, values, formats)] for name, *values in rows)]


class PrintedTable:
    """Prints the rows and notes that a subclass formats."""

    def __repr__(self) -> str:
        rows = self._format_rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = [
            "  ".join([term.ljust(widths[0]), *map(str.rjust, values, widths[1:])]).rstrip()
            for term, *values in rows
        ]
        title, *notes = self._format_notes()
        return "\n".join([title, "", *table, "", *notes]).rstrip()

    def _repr_html_(self) -> str:
        def wrap(name: str, texts: list[str]) -> str:
            return "".join(f"<{name}>{html.escape(text)}</{name}>" for text in texts)

        (headings, *rows), (title, *notes) = self._format_rows(), self._format_notes()
        body = "".join(f"<tr>{wrap('th', row[:1])}{wrap('td', row[1:])}</tr>" for row in rows)
        head = f"{wrap('caption', [title])}<thead><tr>{wrap('th', headings)}</tr></thead>"
        # The classes stop notebooks from reading a name with dollar signs as mathematics.
        table = f"<table>{head}<tbody>{body}</tbody></table>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}{wrap("p", notes)}</div>'

    def _format_rows(self) -> list[list[str]]:
        raise NotImplementedError

    def _format_notes(self) -> list[str]:
        """Return the title, followed by the lines below the table."""
        raise NotImplementedError


class EstimatesTable(PrintedTable):
    """Named estimates with standard errors, from which t tests and intervals follow."""

    terms: list[str]
    params: Floats
    stderr: Floats

    @property
    def t_values(self) -> Floats:
        """Each estimate divided by its standard error."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.params / self.stderr

    @property
    def p_values(self) -> Floats:
        """Two-sided, for each parameter being zero."""
        return 2 * special.stdtr(self._df, -np.abs(self.t_values))

    def conf_int(self, level: float = 0.95) -> Floats:
        """Return each parameter's lower and upper bound, in two columns."""
        margins = compute_critical_value(level, self._df) * self.stderr
        return self.params[:, None] + np.outer(margins, [-1, 1])

    def to_frame(self, backend: Any = "pandas", level: float = 0.95) -> Any:
        """Return the table as a "pandas" frame indexed by term, or a "polars" or "pyarrow" one."""
        return build_frame({"term": self.terms, **self._compute_columns(level)}, backend, ["term"])

    @property
    def _df(self) -> int:
        raise NotImplementedError

    def _compute_columns(self, level: float) -> dict[str, Floats]:
        lower, upper = self.conf_int(level).T
        return {
            "estimate": self.params,
            "stderr": self.stderr,
            "t_value": self.t_values,
            "p_value": self.p_values,
            "lower": lower,
            "upper": upper,
        }
