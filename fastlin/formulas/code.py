"""Runs the code in a formula, so that column names, dtypes and other rows cannot change a value."""

import ast
import itertools
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from fastlin.formulas.arithmetic import call_without_overflow, get_kind, shift_left
from fastlin.inputs.frame import Frame
from fastlin.inputs.names import warn_caller
from fastlin.serialization import schema


class CategoricalCall(NamedTuple):
    """The arguments of a call to `C()` in a formula."""

    data: Any
    contrasts: Any = None
    levels: Any = None


class Comparison(NamedTuple):
    """An operator or a method that compares columns and constants."""

    aliases: list[str]
    constants: list[Any]
    is_equality: bool


MODULES = "np", "contr"
# `Q` and `hashed` need formulaic's own handling of the table. `lag` would carry values from one
# unit of a panel to the next.
_FUNCTIONS = {k: v for k, v in TRANSFORMS.items() if k not in ("Q", "hashed", "lag")}
_FUNCTIONS |= {"C": CategoricalCall, "sqrt": np.sqrt}
NARROW_FLOATS = {"float16", "float32"}
_COMPARISON = re.compile(
    "eq|ne|[lg][te]|between|isin|digitize|(not_)?equal|(less|greater)(_equal)?"
)
_EQUALITY = re.compile("eq|ne|noteq|isin|(not_)?equal")
_STRING_OR_QUOTED_NAME = re.compile(r"""`([^`]*)`|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")
# Code receives only the rows with no missing value, so these would have no effect.
_MISSING_VALUE_METHODS = re.compile(
    "[fb]fill|fillna|interpolate|combine_first|nan_to_num|(is|not)(na|nan|nat|null)"
)
_INTEGER_DIVISION = re.compile("%|//|>>|mod|remainder|floor_?div")
_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "Div": operator.truediv,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "Pow": operator.pow,
    "LShift": shift_left,
    "BitAnd": operator.and_,
    "BitOr": operator.or_,
    "BitXor": operator.xor,
    "USub": operator.neg,
    "Invert": operator.invert,
}


class Code:
    """One variable's code, compiled.

    - Columns get aliases, so one may be called `C` or `log`, or have a dot in its name.
    - Arithmetic treats booleans as 0 and 1, and does not overflow.
    - If a call aggregates the rows, as in `x - x.mean()`, predictions reuse the fit's aggregate.
    """

    def __init__(self, text: str, columns: Frame | Mapping[str, Any]) -> None:
        self.text, rewriter = text, _Rewriter(columns)
        tree = ast.parse(replace_quoted_names(text, rewriter.get_alias), mode="eval")
        tree.body = rewriter.instrument(rewriter.visit(tree.body), is_root=True)
        self._compiled = compile(ast.fix_missing_locations(tree), "<formula>", "eval")
        self._callees, self.n_column_references = rewriter.callees, rewriter.n_column_references
        self.comparisons, self._row_keys = rewriter.comparisons, rewriter.row_keys
        self.aliases = rewriter.aliases
        """Keyed by column name."""

    @property
    def can_aggregate(self) -> bool:
        """Whether any call is not known to be elementwise."""
        names = {callee.removeprefix("np.") for callee in self._callees} - {"I", "C"}
        return not all(isinstance(vars(np).get(name), np.ufunc) for name in names)

    def has_aggregates(self, state: dict[str, Any]) -> bool:
        """Return whether `state` holds a value that was computed from the rows, such as a mean."""
        values = map(state.get, self._row_keys)
        return any(bool(v) if isinstance(v, dict) else v is not None for v in values)

    def reject_unsupported_calls(self) -> None:
        """Raise if a call would not do what its name says."""
        if re.search(r"""\((['"]).*?\1 (or|and) ['"]""", self.text):
            raise ValueError(f"formula has {self.text!r}. For several labels, use x.isin([...]).")
        for callee in self._callees:
            if _MISSING_VALUE_METHODS.fullmatch(name := callee.rpartition(".")[2]):
                raise ValueError(
                    f"formula has {self.text!r}, but {name}() depends on missing values, which a "
                    "formula does not pass. Compute it as a column of data first."
                )
            if callee == "exp10":  # formulaic computes x**10.
                raise ValueError(f"formula has {self.text!r}. For exp10(x), use I(10**x).")

    def run(
        self, inputs: dict[str, Any], state: dict[str, Any], is_label: bool, is_fitting: bool
    ) -> Any:
        """Evaluate on `inputs`, keyed by column name. Parameters that `state` lacks are added."""
        n_rows = min(map(len, inputs.values()), default=0)
        needs_exact = is_label or bool(_INTEGER_DIVISION.search(self.text))
        kinds = {self.aliases[name]: kind for name, kind in state.get(schema.KINDS_KEY, {}).items()}
        runtime = _Runtime(self.text, state, kinds, n_rows, needs_exact, is_fitting)
        columns = {self.aliases[name]: column for name, column in inputs.items()}
        with np.errstate(all="ignore"):  # NaN is a missing value, and infinity is an error.
            return eval(self._compiled, _FUNCTIONS | columns | {"_runtime": runtime})


class _Runtime(NamedTuple):
    """One run of some code, whose operators and calls go through these methods."""

    text: str
    state: dict[str, Any]
    kinds: dict[str, str]
    """By alias. Models from 0.2.0 have none, and compare values as they did in their fit."""
    n_rows: int
    needs_exact: bool
    is_fitting: bool

    def apply_operator(self, name: str, *operands: Any) -> Any:
        if self.is_fitting:
            _check_operands(name, operands)
        return call_without_overflow(_OPERATORS[name], operands, {}, self.n_rows, self.needs_exact)

    def call_function(self, key: str | None, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(function, "__is_stateful_transform__", False):
            parameters = self.state.setdefault(key, {}) if key else {}
            return _call_transform(function, parameters, *args, **kwargs)
        if self.is_fitting and isinstance(function, np.ufunc) and len(args) > function.nin:
            raise TypeError(f"{function.__name__}() would write its result to the last argument")
        name = getattr(function, "__name__", "")
        if self.kinds and name in ("map", "replace"):
            function = self._prepare_mapping(function, args)
        elif self.kinds and name == "isin":
            data = args[0] if function is np.isin else function.__self__
            args = tuple(_cast_constants(value, data) for value in args)
            kwargs = {key: _cast_constants(value, data) for key, value in kwargs.items()}
        return call_without_overflow(function, args, kwargs, self.n_rows, self.needs_exact)

    def reuse_aggregate(self, key: str, compute: Callable[[], Any]) -> Any:
        if self.state.get(key) is not None:
            return self.state[key]
        value = compute()
        if key not in self.state:
            self.state[key] = value if _is_aggregate(value, self.n_rows) else None
        elif schema.COLUMNS_KEY not in self.state and pd.api.types.is_scalar(unwrap_value(value)):
            warn_caller(
                f"fastlin 0.2.0 did not store the aggregate in {self.text!r}, so it is computed "
                "from the rows passed to predict. Fit the model again."
            )
        return value

    def prepare_comparand(
        self, aliases: tuple[str, ...], value: Any, is_computed: bool, is_against_text: bool
    ) -> Any:
        if not self.kinds or get_kind(value) == "-":
            return value
        if is_against_text and self.is_fitting and get_kind(value) in "biuf":
            raise TypeError("it compares numbers or booleans with text. Remove the quotes")
        if is_against_text and pd.api.types.infer_dtype(value) == "date":
            return pd.to_datetime(value)  # Unlike dates, these compare with text.
        if is_computed and pd.isna(np.asarray(value)).any():
            raise ValueError(
                "it compares a computed NaN, as from 0/0, log(-1) or a label that map() lacks, "
                "which would count as False. Drop those rows, or compute it as a column of data "
                "first"
            )
        # Code computes in float64, in which a float32 0.1 is greater than the constant 0.1.
        used = {self.kinds[alias] for alias in aliases if alias in self.kinds}
        is_narrow = used and used <= NARROW_FLOATS and get_kind(value) == "f"
        return value.astype(max(used)) if is_narrow else value

    def _prepare_mapping(self, method: Any, args: tuple[Any, ...]) -> Any:
        """Return the `map` or `replace` to call, or raise if a key would miss a float32 value."""
        data: Any = getattr(method, "__self__", None)
        if self.is_fitting and get_kind(data) == "f" and args:
            keys = args[0] if np.iterable(args[0]) else args[:1]
            floats = [key for key in keys if isinstance(key, float)]
            for key, dtype in itertools.product(floats, NARROW_FLOATS & {*self.kinds.values()}):
                if (rounded := float(np.array(key, dtype))) != key and (data == rounded).any():
                    hint = f"Use np.where(x == {key}, ...)"
                    raise ValueError(f"{key} is not exact in {dtype}. {hint}")
        if method.__name__ == "map" and getattr(data, "dtype", None) == "category":
            return data.astype(object).map  # Numbers must not become categories.
        return method


class _Rewriter(ast.NodeTransformer):
    """`visit` replaces columns by aliases, and `instrument` then adds the calls to `_Runtime`.

    Pickles are keyed by the aliased text of transforms, and by the post-order numbers of calls.
    """

    def __init__(self, columns: Frame | Mapping[str, Any]) -> None:
        self._columns, self._n_calls, self.n_column_references = columns, 0, 0
        self._local_names: frozenset[str] = frozenset()
        self.aliases: dict[str, str] = {}
        self.callees: list[str] = []
        self.comparisons: list[Comparison] = []
        self.row_keys: list[str] = []
        """The keys in the state of the calls that read a column."""
        self._callee_nodes: list[ast.expr] = []

    def get_alias(self, name: str) -> str:
        self.n_column_references += 1
        return self.aliases.setdefault(name, schema.COLUMN_ALIAS.format(len(self.aliases)))

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name | ast.Attribute):
            root, *attributes = (name := ast.unparse(node)).split(".")
            if root in self._local_names:
                return node
            is_alias = name in self.aliases.values()
            if name in self._columns and not is_alias and node not in self._callee_nodes:
                return ast.Name(self.get_alias(name), ast.Load())
            if root in MODULES and len(attributes) == 1 and hasattr(_FUNCTIONS[root], *attributes):
                return node
        elif isinstance(node, ast.Call):
            self._callee_nodes.append(node.func)
            self.callees.append(ast.unparse(node.func))
        outer_names = self._local_names
        self._local_names |= _list_bound_names(node)
        self.generic_visit(node)
        self._local_names = outer_names
        return node

    def instrument(
        self, node: Any, local_names: frozenset[str] = frozenset(), is_root: bool = False
    ) -> Any:
        """Route operators and calls through `_Runtime`."""
        key = None
        # A call on a lambda's argument has a different value each time, so it has no state.
        if isinstance(node, ast.Call) and local_names.isdisjoint(
            name.id for name in ast.walk(node) if isinstance(name, ast.Name)
        ):
            key = ast.unparse(node)
        local_names |= _list_bound_names(node)
        for field, child in ast.iter_fields(node):
            if isinstance(child, ast.AST):
                setattr(node, field, self.instrument(child, local_names))
            elif isinstance(child, list):
                child[:] = [c and self.instrument(c, local_names) for c in child]
        if isinstance(node, ast.BinOp | ast.UnaryOp) and type(node.op).__name__ in _OPERATORS:
            operands = [node.left, node.right] if isinstance(node, ast.BinOp) else [node.operand]
            return _make_call("apply_operator", type(node.op).__name__, operands)
        if isinstance(node, ast.Compare):
            operands, name = [node.left, *node.comparators], type(node.ops[0]).__name__
            node.left, *node.comparators = self._instrument_comparison(operands, name)
        if not isinstance(node, ast.Call):
            return node
        if isinstance(node.func, ast.Attribute) and _COMPARISON.fullmatch(node.func.attr):
            operands = [node.func.value, *node.args]
            node.func.value, *node.args = self._instrument_comparison(operands, node.func.attr)
        call = _make_call("call_function", key, [node.func, *node.args])
        call.keywords = node.keywords
        if key is None:
            return call
        self._n_calls += not is_root
        if any(alias in key for alias in self.aliases.values()):
            self.row_keys += [key] if is_root else [key, schema.CALL_KEY.format(self._n_calls)]
        if is_root:
            return call
        compute = ast.Lambda(ast.arguments([], [], None, [], [], None, []), call)
        return _make_call("reuse_aggregate", schema.CALL_KEY.format(self._n_calls), [compute])

    def _instrument_comparison(self, operands: list[ast.expr], name: str) -> list[ast.expr]:
        # Any fourth operand is an option of `between`. Lists hold the constants of `isin`.
        items = [item for operand in operands[:3] for item in getattr(operand, "elts", [operand])]
        aliases = [item.id for item in items if isinstance(item, ast.Name)]
        constants = [item.value for item in items if isinstance(item, ast.Constant)]
        is_equality = bool(_EQUALITY.fullmatch(name.lower()))
        self.comparisons.append(Comparison(aliases, constants, is_equality))
        is_against_text = {*map(type, constants)} == {str}
        return [_instrument_comparand(operand, is_against_text) for operand in operands]


def replace_quoted_names(text: str, replace: Callable[[str], str]) -> str:
    """Replace each name in backticks, except in string literals."""
    return _STRING_OR_QUOTED_NAME.sub(lambda m: m[0] if m[1] is None else replace(m[1]), text)


def unwrap_value(value: Any) -> Any:
    """Remove the proxy around a transform's result, which pandas takes for a number."""
    return getattr(value, "__wrapped__", value)


def _list_bound_names(node: ast.AST) -> set[str]:
    """Return the local variables of a lambda or a comprehension."""
    if isinstance(node, ast.Lambda):
        return {child.arg for child in ast.walk(node.args) if isinstance(child, ast.arg)}
    targets = (ast.walk(generator.target) for generator in getattr(node, "generators", ()))
    return {child.id for target in targets for child in target if isinstance(child, ast.Name)}


def _make_call(method: str, key: Any, arguments: list[ast.expr]) -> ast.Call:
    function = ast.Attribute(ast.Name("_runtime", ast.Load()), method, ast.Load())
    return ast.Call(function, [ast.Constant(key), *arguments], [])


def _instrument_comparand(node: ast.expr, is_against_text: bool) -> ast.expr:
    if isinstance(node, ast.Constant | ast.Starred):
        return node
    names = tuple(child.id for child in ast.walk(node) if isinstance(child, ast.Name))
    has_cast = ".astype" in ast.unparse(node)  # An explicit dtype overrides those of the columns.
    flags = map(ast.Constant, (not isinstance(node, ast.Name), is_against_text))
    return _make_call("prepare_comparand", () if has_cast else names, [node, *flags])


def _check_operands(name: str, operands: tuple[Any, ...]) -> None:
    """Raise if a logical operator would act on the bits of numbers by mistake."""
    kinds = {"b" if isinstance(value, bool) else get_kind(value) for value in operands}
    if name == "BitXor" and kinds != {"b"}:
        raise TypeError("^ is exclusive or, and takes booleans")
    if name == "Invert" and kinds != {"b"}:
        raise TypeError("~ takes booleans. For a column of 0 and 1, use 1 - x")
    if name in ("BitAnd", "BitOr"):  # As in `a == 1 & b`, or `(a == 1) & k > 2`.
        is_mixed = kinds == {"b", "i"} and not all(np.isin(v, [0, 1]).all() for v in operands)
        if is_mixed or type(operands[0]) is int:
            raise TypeError("& and | bind before comparisons. Write (a == 1) & (b > 2)")


def _cast_constants(values: Any, data: Any) -> Any:
    """Cast the constants of `data.isin(values)` as `==` does: text to times, floats to float32."""
    if not isinstance(values, list | tuple | set) or get_kind(data) == "-":
        return values
    data = data.dtype.categories if data.dtype == "category" else data
    if (content := pd.api.types.infer_dtype(data)) == "date":
        return pd.to_datetime([*values], format="mixed").date
    if data.dtype.name in NARROW_FLOATS:
        return np.array([*values], data.dtype).astype(float)  # pandas cannot hash float16.
    is_time = content == "period" or data.dtype.kind in "mM"
    return pd.array([*values], data.dtype) if is_time else values


def _call_transform(
    transform: Any, parameters: dict[str, Any], data: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Call a transform such as `center`. Its `parameters` are fitted on the finite values."""
    if get_kind(data) in "biu" and (args or kwargs):  # `raw=True` and `center=False` take powers.
        data = np.asarray(data, float)
    is_fitting = not parameters
    value = transform(data, *args, _state=parameters, **kwargs)
    if not (is_fitting and _has_nonfinite(parameters) and get_kind(data) == "f" and data.ndim == 1):
        return value
    if (is_finite := np.isfinite(np.asarray(data))).any():
        parameters.clear()
        transform(data[is_finite], *args, _state=parameters, **kwargs)
    return transform(data, *args, _state=parameters, **kwargs)


def _has_nonfinite(parameters: Any) -> bool:
    if isinstance(parameters, dict):
        return any(map(_has_nonfinite, parameters.values()))
    return get_kind(array := np.asarray(parameters)) == "f" and not np.isfinite(array).all()


def _is_aggregate(value: Any, n_rows: int) -> bool:
    """Return whether `value` is data, such as a mean or quantiles, without an axis of rows."""
    if isinstance(value, tuple | list | set | dict):
        items = value.values() if isinstance(value, dict) else value
        has_rows = isinstance(value, list) and len(value) == n_rows
        return not has_rows and all(_is_aggregate(item, n_rows) for item in items)
    is_scalar = pd.api.types.is_scalar(unwrap_value(value))
    return is_scalar or n_rows not in getattr(value, "shape", (n_rows,))
