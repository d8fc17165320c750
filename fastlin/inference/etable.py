"""The plug-in attributes through which `maketables.ETable` reads a summary.

maketables escapes names in HTML but not in LaTeX, and does not tell a plug-in which it will write.
It does replace its registered symbols in each format. So each of LaTeX's special characters gets an
invisible prefix, and the pair is registered as a symbol. No other text contains such a pair.
"""

import re
import sys
from typing import Any

import numpy as np

from fastlin.inference.tables import escape_name

_PREFIX = "\N{INVISIBLE SEPARATOR}"
_PLUS = f"{_PREFIX}plus"  # maketables splits the absorbed factors at each "+".
_LATEX_NAMES = {"\\": "backslash", "^": "asciicircum", "~": "asciitilde"}
_LATEX_NAMES |= {"<": "less", ">": "greater", "|": "bar"}
_LATEX = {c: f"\\{c}" for c in "_%&$#{}"} | {c: f"\\text{n}{{}}" for c, n in _LATEX_NAMES.items()}
_LEVEL = re.compile(r"\[[^][]+](?=:|$)")
# maketables may not look up a label for a variable that matches this.
_UNLABELLED = re.compile(r"\[|C\(|::|\(.*:.*\)|\([^)]*$")
_STATISTICS = {
    "N": "n_samples",
    "r2": "r2",
    "adj_r2": "adjusted_r2",
    "r2_within": "within_r2",
    "rmse": "residual_std",
    "ll": "log_likelihood",
    "aic": "aic",
    "bic": "bic",
    "fvalue": "f_value",
    "f_pvalue": "f_p_value",
    "df_model": "df_model",
    "df_resid": "df_resid",
    "n_clusters": "n_clusters",
    "se_type": "_error_kind",
}


class ETablePlugin:
    """The attributes of a `Summary` that maketables looks for.

    Variables keep their names, so that `keep` and `labels` match them, and are escaped through
    default labels. Levels cannot have labels, so they are escaped in the table's index.
    """

    @property
    def __maketables_coef_table__(self: Any) -> Any:
        import pandas as pd

        names = [*map(_format_index_name, self.terms, self._format_terms())]
        if self.has_intercept and "Intercept" not in names:
            names[0] = "Intercept"
        columns = {"b": self.params, "se": self.stderr, "t": self.t_values, "p": self.p_values}
        for percent in 90, 95:
            columns[f"ci{percent}l"], columns[f"ci{percent}u"] = self.conf_int(percent / 100).T
        # maketables cannot format an empty column of floats, as of a fit with only effects.
        return pd.DataFrame(columns, names, dtype=float if names else object)

    @property
    def __maketables_depvar__(self: Any) -> str:
        return escape_name(self.target)

    @property
    def __maketables_fixef_string__(self) -> str:
        names = map(escape_name, getattr(self, "n_levels", ()))
        return "+".join(_escape_latex(n).replace("+", _PLUS) if "+" in n else n for n in names)

    @property
    def __maketables_var_labels__(self: Any) -> dict[str, str]:
        names = [self.__maketables_depvar__, *self.__maketables_fixef_string__.split("+")]
        names += [part for term in self._format_terms() for part in _LEVEL.sub("", term).split(":")]
        # A model's labels would override the user's defaults.
        defaults = sys.modules["maketables"].MTable.DEFAULT_LABELS
        labels = {n: _escape_latex(n) for n in names if n not in defaults and _PREFIX not in n}
        return {name: label for name, label in labels.items() if label != name}

    @property
    def __maketables_default_stat_keys__(self: Any) -> list[str]:
        defaults = sys.modules["maketables"].ETable.DEFAULT_MODEL_STATS
        return [*defaults, *["fstat_1st"] * bool(getattr(self, "first_stage", None))]

    def __maketables_stat__(self: Any, key: str) -> Any:
        if key == "fstat_1st" and (stages := getattr(self, "first_stage", None)):
            return np.min([self.diagnostics[f"first_stage_f[{name}]"].statistic for name in stages])
        if key == "n_clusters" and self.cov_type == "DK":  # It counts periods there.
            return None
        return getattr(self, _STATISTICS.get(key, ""), None)


def _format_index_name(term: str, shown: str) -> str:
    """Escape a term's levels. Keep it whole if maketables can parse it, as other libraries do."""
    if _UNLABELLED.search(_LEVEL.sub("", shown)):
        return _escape_latex(shown)
    is_parsed = term.count("[") == shown.count("[") > 0 and term.isprintable() and "`" not in term
    return _LEVEL.sub(lambda level: _escape_latex(level[0]), term if is_parsed else shown)


def _escape_latex(text: str) -> str:
    if not (module := sys.modules.get("maketables.symbols")):
        return text
    replacements = {_PREFIX + c: (c, latex) for c, latex in _LATEX.items()} | {_PLUS: ("+", "+")}
    for symbol, (character, latex) in replacements.items():
        module.SYMBOLS[symbol] = dict.fromkeys(["html", "docx", "typst", "plain"], character)
        module.SYMBOLS[symbol]["tex"] = latex
    return "".join(_PREFIX + c if c in _LATEX else c for c in text)
