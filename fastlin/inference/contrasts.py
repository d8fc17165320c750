"""The results of `Summary.estimate_contrast` and `Summary.test_terms`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastlin.inference.tables import EstimatesTable, PrintedTable, escape_name, format_rows
from fastlin.inference.wald import WaldTest
from fastlin.inputs.outputs import build_frame
from fastlin.kernels.runtime.jit import Floats
from fastlin.serialization.pickling import public


@public
@dataclass(frozen=True, repr=False, eq=False)
class Contrasts(EstimatesTable):
    """Linear combinations of a summary's parameters, with its covariance and degrees of freedom."""

    terms: list[str]
    params: Floats
    stderr: Floats
    df: int
    title: str

    @property
    def _df(self) -> int:
        return self.df

    def _format_rows(self) -> list[list[str]]:
        return format_rows([*map(escape_name, self.terms)], self._compute_columns(0.95))

    def _format_notes(self) -> list[str]:
        return [self.title]


@public
class TermTests(PrintedTable, dict[str, WaldTest]):
    """A `WaldTest` for each term, by name."""

    def __init__(self, tests: dict[str, WaldTest], printed_names: list[str], title: str) -> None:
        super().__init__(tests)
        self.printed_names, self.title = dict(zip(tests, printed_names, strict=True)), title

    def to_frame(self, backend: Any = "pandas") -> Any:
        """Return the table as a "pandas" frame indexed by term, or a "polars" or "pyarrow" one."""
        return build_frame({"term": [*self], **self._compute_columns()}, backend, ["term"])

    def _compute_columns(self) -> dict[str, list[Any]]:
        return {name: [getattr(test, name) for test in self.values()] for name in WaldTest._fields}

    def _format_rows(self) -> list[list[str]]:
        return format_rows([self.printed_names.get(t, t) for t in self], self._compute_columns())

    def _format_notes(self) -> list[str]:
        return [self.title]


def format_combination(row: Floats, names: list[str]) -> str:
    """Return text such as "a - 2*b + 1" for a row `[R q]`, which stands for `R b - q`."""
    products = [(row[j], f"{abs(row[j]):.12g}*{names[j]}") for j in np.flatnonzero(row[:-1])]
    products += [(-row[-1], f"{abs(row[-1]):.12g}")] if row[-1] else []
    text = " ".join(f"{'-' if sign < 0 else '+'} {p.removeprefix('1*')}" for sign, p in products)
    return text[2:] if text[0] == "+" else f"-{text[2:]}"
