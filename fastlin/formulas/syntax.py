"""Parses a formula with formulaic, and converts the result to built-in types."""

import functools
import itertools
import keyword
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

try:
    import formulaic
    from formulaic.parser import DefaultFormulaParser
    from formulaic.parser.types import ASTNode, Token
except ImportError as error:
    raise ImportError('ols needs formulaic: pip install ".[formula]" in a clone.') from error

from fastlin.formulas.code import MODULES, Code, replace_quoted_names
from fastlin.inputs.frame import Frame, list_index_columns
from fastlin.inputs.names import warn_caller

Variable = tuple[str, bool]
"""Its text, and whether that is code rather than the name of a column."""
Term = tuple[Variable, ...]
"""The variables that a term multiplies or combines, such as a and b in `a:b`."""

_MAX_CACHED_FORMULAS = 32  # Parsing can take as long as a fit, and loops repeat their formulas.
_VARYING_SLOPE = re.compile(r"([\w.]+)\[+([^\d\W].*?)\]+")  # fixest's `firm[x]`.
_UNEXPANDED_DOT = ("",)  # The columns of `.` until the outcomes are known.
_PLACEHOLDER = re.compile(r"_quoted(\d+)_")
_EXAMPLES = '"y ~ x1 + x2", or "y ~ x1 + x2 | firm + year" with absorbed effects'
_INSTRUMENTS_EXAMPLE = '"y ~ x | firm | price ~ cost + tax", where the effects are optional'
_CODE_HINT = "Arithmetic and other code go in I(), as in I(2 * x)."


class Formula(NamedTuple):
    """The parts of `outcomes ~ exogenous | absorbed | endogenous ~ instruments`."""

    outcomes: list[Variable]
    regressors: list[Term]
    """The exogenous terms, and then the endogenous ones."""
    absorbed: list[Term]
    has_intercept: bool
    nestings: list[tuple[Variable, Term]]
    """For each `a / b`, the variable `a` and the term `a:b`."""
    # Only fitting reads these, so pickles lack them.
    endogenous: list[Term] = []  # noqa: RUF012 - never mutated
    instruments: list[Term] = []  # noqa: RUF012

    @property
    def exogenous(self) -> list[Term]:
        """The regressors that need no instrument."""
        return self.regressors[: len(self.regressors) - len(self.endogenous)]

    @property
    def first_stage(self) -> "Formula":
        """The regression of the endogenous terms on the instruments and the exogenous terms."""
        outcomes = [term[0] for term in self.endogenous if len(term) == 1]
        regressors = self.exogenous + self.instruments
        return Formula(outcomes, regressors, self.absorbed, self.has_intercept, self.nestings)

    @property
    def variables(self) -> list[Variable]:
        """The distinct variables of all parts."""
        terms = [(*self.outcomes,), *self.regressors, *self.absorbed, *self.instruments]
        return list_variables(terms)

    @classmethod
    def parse(cls, text: str, frame: Frame, excluded: Sequence[str]) -> "Formula":
        """Parse `text`. A `.` omits `excluded`, and the columns that have another role."""
        if not isinstance(text, str):
            raise ValueError(f"formula must be text such as {_EXAMPLES}, not {text!r}.")
        try:
            formula, names, has_dot = cls._parse_cached(text, _UNEXPANDED_DOT)
            for name in names:
                if name not in frame:
                    raise frame.make_missing_column_error(name, "formula")
            if has_dot:
                used = {*excluded, *_list_stored_indexes(frame)}
                used.update(name for name, _ in list_variables(formula.absorbed))
                others = [(*formula.outcomes,), *formula.endogenous, *formula.instruments]
                for name, is_code in list_variables(others):
                    used.update(Code(name, frame).aliases if is_code else [name])
                columns = tuple(name for name in frame.names if name not in used)
                formula = cls._parse_cached(text, columns)[0]
        except ValueError as error:
            raise ValueError(f"{error}{suggest_backticks(text, frame)}") from None
        if not (formula.regressors or formula.absorbed or formula.has_intercept):
            raise ValueError(f"formula {text!r} has nothing to fit. For a mean, use 'y ~ 1'.")
        for name, is_code in (variables := formula.variables):
            if is_code and name in frame and (name, False) in variables:
                raise ValueError(
                    f"formula has {name!r} as code and as a column. Rename the column."
                )
        for term in formula.absorbed:
            _warn_of_absorbed_slope(term, frame)
        return formula

    @classmethod
    @functools.lru_cache(_MAX_CACHED_FORMULAS)
    def _parse_cached(cls, text: str, columns: Sequence[str]) -> tuple["Formula", list[str], bool]:
        """Expand `.` to `columns`. Also return the names outside code, and if there is a `.`."""
        parser = DefaultFormulaParser()
        context = {"__formulaic_variables_available__": [f"`{name}`" for name in columns]}
        try:
            tokens = _tokenize(text, parser, context)
            has_instruments = _split_instruments(tokens)
            _reject_ambiguous_tokens(tokens)
            tree = parser.get_ast_from_tokens(tokens, context=context)
            parsed = parser.get_terms_from_ast(tree, context=context)
        except (formulaic.errors.FormulaicError, SyntaxError) as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            raise ValueError(f"formula {text!r} cannot be read: {reason}. {_CODE_HINT}") from None
        left, right = getattr(parsed, "lhs", ()), getattr(parsed, "rhs", ())
        parts = right if isinstance(right, tuple) else (right,)
        endogenous, instruments = list[Term](), list[Term]()
        if has_instruments:
            if len(parts) < 3:
                raise ValueError(f"formula with instruments must be like {_INSTRUMENTS_EXAMPLE}.")
            parts, (endogenous, instruments) = parts[:-2], map(_read_terms, parts[-2:])
        if isinstance(left, tuple) or len(parts) > 2 or {*map(len, _read_terms(left))} != {1}:
            raise ValueError(f"formula must be like {_EXAMPLES}, not {text!r}. {_CODE_HINT}")
        regressors = _read_terms(parts[0])
        absorbed = _read_terms(parts[1]) if len(parts) == 2 else []
        for code, is_code in list_variables(absorbed):
            if is_code and (slope := _VARYING_SLOPE.fullmatch(code)):
                slopes = (f"C({slope[1]}):{x}" for x in re.split(r", (?![^(]*\))", slope[2]))
                raise ValueError(
                    f"formula has {code!r}, but slopes cannot be absorbed. Absorb {slope[1]}, and "
                    f"put {' + '.join(slopes)} before the |."
                )
        has_intercept = not absorbed and len(regressors) < len(parts[0])
        has_dot = any(token.token == "." for token in tokens)
        nestings = []
        for node in _iter_nodes(tree, "-", "/", "in"):
            *first, last = (_read_terms(arg.to_terms(context=context)) for arg in node.args)
            if node.operator.symbol != "-":
                parents = (*list_variables(first[0] if node.operator.symbol == "/" else last),)
                children = last if node.operator.symbol == "/" else first[0]
                nestings += [(v, parents + child) for v in parents for child in children]
            elif not has_dot or columns != _UNEXPANDED_DOT:
                _require_removable(last, first[0] if first else [], has_dot)
        outcomes = [term[0] for term in _read_terms(left)]
        names = [token.token[1:-1] for token in tokens if token.kind is Token.Kind.NAME]
        if has_instruments:
            instruments = _check_instruments(outcomes, regressors, endogenous, instruments)
        terms = regressors + endogenous, absorbed, has_intercept, nestings, endogenous, instruments
        return cls(outcomes, *terms), names, has_dot


def list_variables(terms: list[Term]) -> list[Variable]:
    """Return the distinct variables of `terms`, in order."""
    return [*dict.fromkeys(variable for term in terms for variable in term)]


def format_term(term: Term) -> str:
    """Return a term as it is written."""
    return ":".join(text for text, _ in term)


def suggest_backticks(text: str, frame: Frame) -> str:
    """Return an error hint if `text` has a column's name that needs backticks, and lacks them."""
    unquoted = replace_quoted_names(text, lambda name: "`")
    for name in sorted(frame.names, key=len, reverse=True):
        if name in unquoted and re.search(r"[^\d\W]", name) and _needs_backticks(name):
            return f" For the column {name!r}, use backticks: `{name}`."
    return ""


def _warn_of_absorbed_slope(term: Term, frame: Frame) -> None:
    """Warn of `| C(state):year`, which before the `|` would be a trend for each state."""
    if any(is_code and text.startswith("C(") for text, is_code in term):
        for name, is_code in term:
            if not is_code and np.asarray(frame[name][:1]).dtype.kind in "iuf":
                warn_caller(
                    f"formula absorbs {format_term(term)} as a level for each combination. If you "
                    f"mean that, write C({name}). For slopes in {name}, put it before the |."
                )


def _list_stored_indexes(frame: Frame) -> list[Any]:
    is_dict = isinstance(frame.native, Mapping)
    return list_index_columns(SimpleNamespace(columns=frame.names) if is_dict else frame.native)


def _needs_backticks(name: str) -> bool:
    """Return whether Python would not read `name` as itself."""
    is_normalised = unicodedata.is_normalized("NFKC", name)
    return not (name.isidentifier() and is_normalised) or keyword.iskeyword(name)


def _tokenize(text: str, parser: Any, context: dict[str, Any]) -> list[Any]:
    """Return formulaic's tokens, with every name outside code in backticks.

    formulaic sees placeholders for quoted names, since it misreads keywords, quotes and `1`.
    """
    names: list[str] = []

    def add_placeholder(name: str) -> str:
        names.append(name)
        return f"_quoted{len(names) - 1}_"

    def restore_in_code(match: re.Match[str]) -> str:
        name = names[int(match[1])]
        return f"`{name}`" if _needs_backticks(name) or name in MODULES else name

    masked = replace_quoted_names(text, add_placeholder)
    tokens = [*parser.get_tokens_from_formula(masked, context=context)]
    for token in tokens:
        if token.kind is Token.Kind.NAME:
            token.token = f"`{_PLACEHOLDER.sub(lambda match: names[int(match[1])], token.token)}`"
        elif token.kind is Token.Kind.PYTHON:
            token.token = _PLACEHOLDER.sub(restore_in_code, token.token)
    return tokens


def _split_instruments(tokens: list[Any]) -> bool:
    """Turn a second `~` into a `|`, which formulaic can parse. Return whether there was one."""
    tildes = [k for k, token in enumerate(tokens) if token.token == "~"]
    if len(tildes) < 2:
        return False
    rest = [token.token for token in tokens[tildes[1] :]]
    is_nested = rest.count(")") + rest.count("]") > rest.count("(") + rest.count("[")
    if tildes[2:] or "|" in rest or is_nested:
        raise ValueError(f"formula with instruments must be like {_INSTRUMENTS_EXAMPLE}.")
    tokens[tildes[1]].token = "|"
    return True


def _check_instruments(
    outcomes: list[Variable], exogenous: list[Term], endogenous: list[Term], instruments: list[Term]
) -> list[Term]:
    """Raise if an endogenous term is in another. Return the instruments that are not regressors."""
    outcome_terms = [(variable,) for variable in outcomes]
    for term, other in itertools.chain(
        itertools.product(endogenous, outcome_terms + exogenous + instruments),
        itertools.product(outcome_terms, instruments),
    ):
        if {*term} <= {*other}:
            raise ValueError(
                f"formula has {format_term(term)!r} as endogenous, so the term "
                f"{format_term(other)!r} cannot have another role. Write endogenous terms only "
                f"before the second ~, as in {_INSTRUMENTS_EXAMPLE}."
            )
    instruments = [term for term in instruments if {*term} not in map(set, exogenous)]
    if not (endogenous and instruments):
        raise ValueError(
            f"formula has too few {'instruments' if endogenous else 'endogenous regressors'}: it "
            f"needs one that is not an exogenous regressor, as in {_INSTRUMENTS_EXAMPLE}."
        )
    return instruments


def _reject_ambiguous_tokens(tokens: list[Any]) -> None:
    """Raise on syntax that formulaic accepts, but with a meaning that users do not intend."""
    operators = "".join(token.token for token in tokens if token.kind is Token.Kind.OPERATOR)
    if "~" in operators and "-" in operators.partition("~")[0]:
        raise ValueError("formula has a - among its outcomes. For a difference, use I(a - b).")
    # In a formula, `a^2` and `a*a` are just `a`.
    for left, operator, right in zip(tokens, tokens[1:], tokens[2:], strict=False):
        if left.kind not in (Token.Kind.NAME, Token.Kind.PYTHON):
            continue
        base, power = left.token.strip("`"), right.token.strip("`")
        if operator.token in ("*", ":") and left.token == right.token:
            raise ValueError(
                f"formula multiplies {base} by itself. For a square, use I({base}**2)."
            )
        if operator.token in ("^", "**"):
            hint = f"For a power, use I({base}**{power})"
            if right.kind is not Token.Kind.VALUE:
                hint = f"For their combinations, use {base}:{power}"
            raise ValueError(f"formula has {base}{operator.token}{power}. {hint}.")


def _require_removable(removed: list[Term], terms: list[Term], has_dot: bool) -> None:
    """Raise if a `-` has no effect. It may remove a column that `.` already omits."""
    present = {*map(frozenset, terms)}
    for term in removed:
        is_column = len(term) == 1 and not term[0][1]
        if frozenset(term) not in present and not (has_dot and is_column):
            raise ValueError(
                f"formula removes {format_term(term)!r}, which is not among the terms before the "
                "-. For a difference, use I(a - b)."
            )


def _iter_nodes(tree: Any, *symbols: str) -> Iterator[Any]:
    """Yield the nodes whose operator is one of `symbols`."""
    stack = [tree]
    while stack:
        if isinstance(node := stack.pop(), ASTNode):
            stack += node.args
            if node.operator.symbol in symbols:
                yield node


def _read_terms(part: Any) -> list[Term]:
    """Return the terms other than the intercept, in order of their degree."""
    terms = [term for term in part if term.factors[0].expr != "1" or len(term.factors) > 1]
    for term in terms:
        if any(factor.eval_method.value == "literal" for factor in term.factors):
            raise ValueError(f"formula has a number in {str(term)!r}. For a product, use I(2 * x).")
    return sorted((tuple(map(_read_variable, term.factors)) for term in terms), key=len)


def _read_variable(factor: Any) -> Variable:
    is_code = factor.eval_method.value == "python"
    return factor.expr if is_code else factor.expr[1:-1], is_code
