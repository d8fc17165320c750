"""Evaluates a formula's code on the complete rows of a table, and checks the result in a fit."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from fastlin.formulas.code import CategoricalCall, Code, unwrap_value
from fastlin.formulas.columns import (
    get_column,
    read_code_input,
    reject_numeric_text,
    to_numpy_dtype,
    to_series,
)
from fastlin.formulas.syntax import suggest_backticks
from fastlin.inputs.frame import Frame
from fastlin.inputs.frequency import repeat_row_indices
from fastlin.inputs.labels import (
    encode_column,
)
from fastlin.inputs.names import warn_caller
from fastlin.inputs.text_order import sort_text_labels
from fastlin.serialization import migrations, schema

_CODE_ERRORS = TypeError, ValueError, AttributeError, LookupError, ArithmeticError
_CHECK_SAMPLE_ROWS = 1 << 12  # The number of rows that are searched for a rare value.
_CHECK_SUBSET_ROWS = 32
_CHECK_TOLERANCE = 1e-9  # BLAS and SIMD loops may round differently for other numbers of rows.
_R_FUNCTION_HINTS = {
    "factor": "For categories, use C(x).",
    "c": "For several outcomes, use y1 + y2 ~ x.",
    "i": "Use C(x). For an event study, use C(year, contr.treatment(base=2015)):treated.",
    **dict.fromkeys(["l", "f", "d"], "Compute lags, leads and differences as columns of data."),
    **dict.fromkeys(
        ["sw", "sw0", "csw", "csw0", "mvsw"],
        'Call ols for each model, as in [ols(f"y ~ {x}", data) for x in ["a", "a + b"]].',
    ),
    "offset": "Subtract it from the outcome, as in I(y - z) ~ x.",
}
_UNKNOWN_FUNCTION_HINT = (
    "Formulas can use C, I, np and transforms such as log and poly. Put a column's name in "
    "`backticks` if it is not a Python name."
)


class CodeVariable:
    """One variable's code, with its columns in one table, and its fitted parameters."""

    def __init__(self, text: str, frame: Frame, states: dict[str, Any], is_label: bool) -> None:
        """If `states` lacks `text`, this is a fit, which adds the parameters there."""
        self.text, self.frame, self.is_label = text, frame, is_label or text.startswith("C(")
        self.is_fitting, state = text not in states, states.setdefault(text, {})
        self.code = code = Code(text, state.get(schema.COLUMNS_KEY, frame))
        if self.is_fitting:
            code.reject_unsupported_calls()
            state[schema.COLUMNS_KEY], state[schema.KINDS_KEY] = dict.fromkeys(code.aliases), {}
        self.state = state if schema.COLUMNS_KEY in state else migrations.migrate_code_state(state)
        self.columns = {name: get_column(frame, name) for name in code.aliases}

    def evaluate(
        self, has_weight: np.ndarray | None, counts: np.ndarray | None, is_batch: bool
    ) -> Any:
        """Return a series, a frame or a `CategoricalCall`. See `Evaluator` for the arguments."""
        source = find_categorical_column(self.text, self.frame)
        try:
            if source is not None and self.code.n_column_references == 1:
                return self._run({source: ()})._replace(data=self.columns[source])
            inputs, is_complete, is_used = self._read_inputs(has_weight)
            value = self._run(inputs)
            if self.is_fitting and counts is not None and self._refit(inputs, counts[is_used]):
                value = self._run(inputs)
        except NameError as error:
            raise ValueError(self._describe_unknown_name(str(error.name))) from None
        except _CODE_ERRORS as error:
            for name, column in self.columns.items():  # The likeliest cause is numbers as text.
                if self.is_fitting and pd.api.types.is_string_dtype(to_series(column)):
                    reject_numeric_text(name, column, encode_column(column, name))
            hint = ". For a power, use **." * ("^" in self.text)
            raise ValueError(f"formula has {self.text!r}, which failed: {error}{hint}") from error
        if is_batch and self.code.has_aggregates(self.state):
            raise ValueError(
                f"formula has {self.text!r}, which needs a whole column, but data is read in "
                "batches. Compute it in the query, write its constants out, as in I(x - 3.5), or "
                "collect data in memory."
            )
        rows = _to_pandas(self.text, value, int(np.count_nonzero(is_used)))
        if self.is_fitting and len(rows):
            for name, kind in self.state[schema.KINDS_KEY].items():
                if kind == "string" and self.state[schema.COLUMNS_KEY][name] is None:
                    _check_text_comparisons(self.code, name, self.columns[name])
            _require_row_independence(self.text, self._run, inputs, value, rows)
            if _get_metadata(value, "spans_intercept"):
                self.state[schema.SPANS_INTERCEPT_KEY] = True
        if source is not None:
            return value._replace(data=self.columns[source])
        rows = _scatter_rows(rows, is_used, is_complete)
        return value._replace(data=rows) if isinstance(value, CategoricalCall) else rows

    def _run(self, inputs: dict[str, Any]) -> Any:
        return self.code.run(inputs, self.state, self.is_label, self.is_fitting)

    def _read_inputs(self, has_weight: np.ndarray | None) -> tuple[dict[str, Any], Any, Any]:
        """Return the series that the code sees, and masks of the complete rows and of theirs.

        Code must not see a missing value: `x > 0` would turn NaN into False.
        """
        inputs, is_complete = {}, np.ones(self.frame.n_rows, bool)
        for name, column in self.columns.items():
            inputs[name] = read_code_input(self.text, name, column, self.state, self.is_fitting)
            is_complete &= inputs[name].notna().to_numpy()
        is_used = is_complete
        if has_weight is not None and self.code.can_aggregate and has_weight[is_complete].any():
            is_used = is_complete & has_weight
        rows = slice(None) if is_used.all() else is_used
        return {k: to_numpy_dtype(v[rows]) for k, v in inputs.items()}, is_complete, is_used

    def _refit(self, inputs: dict[str, Any], counts: np.ndarray) -> bool:
        """Fit the parameters again on rows repeated `counts` times. Return False if it has none."""
        column_keys = schema.COLUMNS_KEY, schema.KINDS_KEY
        keys = [k for k, v in self.state.items() if v is not None and k not in column_keys]
        if not (keys and counts.any()):
            return False
        indices = repeat_row_indices(counts, "it", "Compute it as a column of data first")
        for key in keys:
            del self.state[key]
        self._run({name: v.take(indices).reset_index(drop=True) for name, v in inputs.items()})
        return True

    def _describe_unknown_name(self, name: str) -> str:
        if name == "pd" and "pd." in self.text:
            return (
                f"formula has {self.text!r}, but formulas cannot call pandas functions. Compute it "
                "as a column of data first."
            )
        if re.search(rf"\b{name}\(", self.text):
            hint = _R_FUNCTION_HINTS.get(name, _UNKNOWN_FUNCTION_HINT)
            return f"formula calls {name}(), an unknown name. {hint}"
        message = self.frame.make_missing_column_error(name, "formula")
        return f"{message}{suggest_backticks(self.text, self.frame)}"


def find_categorical_column(text: str, frame: Frame) -> str | None:
    """Return the column's name if the code `text` is that column in `C()`."""
    match = re.fullmatch(r"C\((?:`([^`]*)`|([\w.]+))(?:,.*)?\)", text)
    return name if match and (name := match[2] or match[1]) in frame else None


def _get_metadata(value: Any, name: str) -> Any:
    return getattr(getattr(value, "__formulaic_metadata__", None), name, None)


def _to_pandas(text: str, value: Any, n_rows: int) -> Any:
    """Return the result of code, or the labels in `C()`, as a series or a frame."""
    value = value.data if isinstance(value, CategoricalCall) else value
    names, value = _get_metadata(value, "column_names"), unwrap_value(value)
    if isinstance(value, dict):
        value = pd.DataFrame({k: unwrap_value(column) for k, column in value.items()}, copy=False)
    if np.ndim(value) not in (1, 2) or len(value) != n_rows:
        raise ValueError(f"formula has {text!r}, which does not give a value for each row.")
    if np.ndim(value) == 1:
        return pd.Series(value, copy=False)
    is_frame = isinstance(value, pd.DataFrame)
    return value if is_frame else pd.DataFrame(value, columns=names, copy=False)


def _require_row_independence(
    text: str, run_code: Callable[[dict[str, Any]], Any], inputs: Any, value: Any, expected: Any
) -> None:
    """Raise unless small, reordered subsets of `inputs` give the rows that they have in `expected`.

    `value` is the result of the code on all rows, and `expected` its series or frame.
    """
    n_rows, rng = len(expected), np.random.default_rng(0)
    sample = np.arange(n_rows - 1, -1, -(n_rows // _CHECK_SAMPLE_ROWS + 1))
    first_column = expected if expected.ndim == 1 else expected.iloc[:, 0]
    codes = first_column.array[sample].factorize()[0] + 1
    rarest = sample[np.bincount(codes)[codes].argmin()]
    shuffled = np.insert(rng.integers(n_rows, size=_CHECK_SUBSET_ROWS), 1, [rarest, rarest])
    tail = np.arange(n_rows - min(n_rows // 2 + 1, _CHECK_SUBSET_ROWS), n_rows)
    # The last subset appends new combinations of the columns' values. It detects a dependence that
    # the data hides, such as the group mean of a column that is constant within groups.
    subsets = [(np.array([rarest]), False), (tail, False), (shuffled, False)]
    for rows, adds_rows in subsets + [(shuffled, True)] * (len(inputs) > 1):
        subset = {}
        for name, series in inputs.items():
            indices = np.append(rows, rng.permutation(rows)) if adds_rows else rows
            subset[name] = pd.Series(series.array[indices], name=series.name, copy=False)
        try:
            actual = _to_pandas(text, result := run_code(subset), len(rows) * (1 + adds_rows))
            is_same = _are_close(actual.to_numpy()[: len(rows)], expected.take(rows).to_numpy())
            if isinstance(value, CategoricalCall):
                is_same = is_same and repr(result[1:]) == repr(value[1:])
        except _CODE_ERRORS:
            is_same = adds_rows  # A new combination may be outside a function's domain.
        if not is_same:
            raise ValueError(
                f"formula has {text!r}, whose value in a row depends on the other rows, so "
                "predictions would too. Compute it as a column of data first."
            )


def _are_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Compare floats to within rounding, and other values exactly."""
    is_missing = pd.isna(expected)
    if not np.array_equal(pd.isna(actual), is_missing):
        return False
    actual, expected = actual[~is_missing], expected[~is_missing]
    if (is_equal := np.array_equal(actual, expected)) or expected.dtype.kind != "f":
        return is_equal
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(actual.astype(float), expected, rtol=0, atol=_CHECK_TOLERANCE * scale)


def _scatter_rows(value: Any, is_used: np.ndarray, is_complete: np.ndarray) -> Any:
    """Expand a series or a frame of the used rows to all rows. Incomplete ones are missing."""
    if is_used.all():
        return value
    indices = np.where(is_used, is_used.cumsum() - 1, -1)
    if (has_zero_weight := is_complete & ~is_used).any():  # These must not count as missing.
        is_valid = value.notna().to_numpy().reshape(len(value), -1).all(axis=1)
        indices[has_zero_weight] = is_valid.argmax()
    if value.ndim == 1 and value.dtype.kind in "iub":
        value = value.convert_dtypes()  # Nullable dtypes.
    return value.reset_index(drop=True).reindex(indices)


def _check_text_comparisons(code: Code, name: str, column: Any) -> None:
    """Raise if code compares a text column as if it held the numbers or dates that it spells."""
    comparisons = [each for each in code.comparisons if code.aliases[name] in each.aliases]
    if not comparisons:
        return
    labels, subject = encode_column(column, name), f"Column {name!r}"
    labels.warn_of_similar_keys(subject)
    for _, constants, is_equality in comparisons:
        texts = {constant for constant in constants if isinstance(constant, str)}
        ordered = [] if is_equality else sorted({*labels.decode(), *texts})
        if len(texts) < len({*constants}) or [*sort_text_labels(ordered, subject)] != ordered:
            raise ValueError(
                f"formula has {code.text!r}, but column {name!r} is text, which compares "
                "alphabetically and equals no number. Parse it into numbers or dates."
            )
        # CSV files and DuckDB lose the order of categories such as low, mid and high.
        if ordered and any(text[:2].isalpha() and len(text) > 1 for text in texts):
            warn_caller(
                f"formula has {code.text!r}, which compares the text in {name!r} alphabetically. "
                "To state the order, use an ordered categorical dtype, or isin([...])."
            )
