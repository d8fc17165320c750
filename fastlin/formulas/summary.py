"""`FormulaSummary`: what `ols` returns."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from fastlin.formulas.columns import get_column, open_data
from fastlin.formulas.model import AbsorbedEffects, FormulaModel
from fastlin.formulas.rows import DataChangedError, FittedRows
from fastlin.formulas.syntax import format_term
from fastlin.inference.influence import Influence
from fastlin.inference.summary import Summary
from fastlin.inference.tables import compute_critical_value, escape_name
from fastlin.inputs import Table, as_table, as_weights, require_same_order
from fastlin.inputs.parameters import require_choice
from fastlin.inputs.table import as_range
from fastlin.inputs.validation import require_not_negative
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.parallel import threads
from fastlin.serialization import schema
from fastlin.serialization.pickling import public

Value = TypeVar("Value")
_MIN_COLUMNS_PER_NONZERO = 8  # Above this, sparse rows give standard errors faster.
_CATEGORICAL_CALL = re.compile(r"C\((?:(\w+)|`([^`]+)`)[,)]")


class Deferred(Generic[Value]):
    """A value that is computed when first needed. Its inputs are then released."""

    def __init__(self, compute: Callable[[], Value]) -> None:
        self._compute = compute

    def __call__(self) -> Value:
        """Return the value."""
        if (value := self._compute()) is not None:  # None is a failure that may not recur.
            self._compute = lambda: value
        return value


@public
class Diagnostic(NamedTuple):
    """A test's statistic: F, or chi-squared if `df_denom` is None."""

    statistic: float
    df_num: int
    df_denom: int | None
    p_value: float


@public
@dataclass(frozen=True, repr=False, eq=False)
class FormulaSummary(Summary):
    """A `Summary` that also has effects, residuals and predictions.

    With absorbed effects there is no intercept. `r2`, the likelihood and `df_resid` count the
    effects, while `df_model`, `f_value` and `vif` cover only the regressors.
    """

    formula: str
    within_r2: float
    """R² after the absorbed effects are subtracted from every column, or NaN if there are none."""
    n_levels: dict[str, int]
    """The number of levels of each absorbed factor, in the rows that the fit uses."""
    n_dropped: dict[str, int]
    """The number of dropped rows, by reason: "missing", "zero_weight" and "singleton"."""
    n_missing: dict[str, int]
    """For each variable with missing values, the number of rows in which it is missing."""
    is_df_exact: bool
    """False if counting every redundant effect would be slow, so `df_resid` is a lower bound."""
    _model: FormulaModel = field(compare=False)
    _effects: Deferred[AbsorbedEffects | None] = field(compare=False)
    _residuals: Deferred[Floats | None] = field(compare=False)
    """None if `data` was overwritten before pickling."""
    # The defaults serve pickles. An old one may have been weighted.
    _rows: FittedRows | None = field(default=None, compare=False, kw_only=True)
    _is_weighted: bool = field(default=True, compare=False, kw_only=True)
    first_stage: dict[str, "FormulaSummary"] = field(default_factory=dict, kw_only=True)
    """With instruments, the regression of each endogenous column on them and the other terms."""
    diagnostics: dict[str, Diagnostic] = field(default_factory=dict, kw_only=True)
    """With instruments: "first_stage_f[name]" for each such column, "sargan" and "wu_hausman"."""

    @property
    def dropped_features(self) -> list[str]:
        """The features that `terms` lacks, because earlier ones determine them."""
        return [*self._model.design.dropped]

    @functools.cached_property
    def effects(self) -> dict[str, dict[Any, float]]:
        """Each absorbed factor's effects by label. The labels of `a:b` are tuples.

        The first factor's effects include the intercept. In each later factor, the first level of
        each connected set (levels that a chain of rows links) is zero.
        """
        if not (effects := self._effects()):
            return {}
        names = map(format_term, self._model.formula.absorbed)
        return {
            name: dict(zip(labels, values[:, 0].tolist(), strict=True))
            for name, labels, values in zip(names, effects.labels, effects.values, strict=True)
        }

    @property
    def factor_levels(self) -> dict[str, tuple[Any, ...]]:
        """The levels of each categorical regressor, by its text in the formula."""
        return {text: labels for (text, _), labels in self._model.design.levels.items()}

    @property
    def residuals(self) -> Floats:
        """The outcome minus its fitted value, for each row of `data`, or NaN if it was dropped.

        They are computed on first use, from the columns of `data`, which are not copied.
        """
        if (residuals := self._residuals()) is None:
            raise DataChangedError
        return residuals

    @functools.cached_property
    def fitted_values(self) -> Floats:
        """The prediction for each row of `data`, with its effects, or NaN if it was dropped."""
        return self._get_rows("fitted_values").compute_fitted_values()

    @property
    def pearson_residuals(self) -> Floats:
        """Each row's `√weight · residual / residual_std`, or NaN if it was dropped."""
        return self._get_rows("pearson_residuals").compute_pearson_residuals()

    @property
    def weights(self) -> Floats:
        """The weight of each row of `data`, or 0 if it was dropped."""
        return self._get_rows("weights").read_weights()

    def get_influence(self) -> Influence:
        """Return the leverage, scaled residuals and Cook's distance of each row of `data`."""
        if self.first_stage:
            raise ValueError(
                "get_influence needs leverages, which are undefined with instruments. Call it on "
                "a first_stage, or on the regression of the outcome on the instruments."
            )
        return self._get_rows("get_influence").compute_influence()

    def predict(self, data: Any) -> Floats:
        """Return the fitted value for each row of a table, with its effects.

        It is NaN if a regressor or a label is missing, if a label had no row in the fit, or if
        the fit does not determine it, as for a combination of levels that had no row.
        """
        return self._model.predict(data, self._effects()).values

    def predict_interval(
        self, data: Any, level: float = 0.95, kind: str = "prediction", weights: Any = None
    ) -> Floats:
        """Return each row's lower and upper bound, in two columns, or NaN where `predict` is.

        They cover a new observation or, if `kind` is "mean", the outcome's mean, whose variance
        comes from this summary's covariance. After a weighted fit, a new observation needs
        `weights`: the name of a column of `data`, one number, or one for each row.
        """
        require_choice("kind", kind, ["prediction", "mean"])
        critical_value = compute_critical_value(level, self._df)
        if kind == "prediction" and weights is None and self._is_weighted:
            raise ValueError(
                "The variance of a new observation depends on its weight. Pass weights, as a "
                'column of data or a number (1 if the fit had none), or use kind="mean".'
            )
        predicted, X, levels = self._model.predict(data, self._effects())
        if isinstance(weights, str):
            weights = get_column(open_data(data), weights, "weights")
        require_same_order(data=data, weights=weights)
        require_not_negative(weights := as_weights(weights, X), "weights")
        stderr, rows = np.full(len(predicted), np.nan), np.flatnonzero(~np.isnan(predicted))
        if len(rows):
            stderr[rows] = self._compute_mean_stderr(X.take(as_range(rows)), levels[:, rows])
        if kind == "prediction":
            with np.errstate(divide="ignore"):
                sqrt_weights = np.sqrt(weights.read()[:, 0]) if weights else 1
                stderr = np.hypot(stderr, self.residual_std / sqrt_weights)
        return predicted[:, None] + np.outer(critical_value * stderr, [-1, 1])

    def evaluate_outcome(self, data: Any) -> Floats:
        """Return each row's outcome as the formula defines it, such as `log(price)`.

        It is on the scale of `predict`, and NaN where it is missing.
        """
        return self._model.evaluate_outcome(data, self.target)

    def shorten_names(self, names: list[str]) -> list[str]:
        """Turn each name like "C(year, contr.treatment(base=2015))[T.2012]" into "year[2012]"."""
        for text in self.factor_levels:
            column = match[1] or match[2] if (match := _CATEGORICAL_CALL.match(text)) else text
            names = [n.replace(f"{text}[T.", f"{text}[").replace(text, column) for n in names]
        return names

    def _get_rows(self, subject: str) -> FittedRows:
        if not self._rows:
            raise ValueError(
                f"{subject} needs the rows of the fit, which a pickle or a copy does not hold. Use "
                "the original result, or fit again."
            )
        return self._rows

    def _compute_mean_stderr(self, X: Table, levels: Ints) -> Floats:
        """Return the standard errors of predictions that the fit determines."""
        if self.n_levels and self.cov_type != "nonrobust":
            raise ValueError(
                f"cov_type={self.cov_type!r} gives no variance for absorbed effects, which "
                'predict_interval needs. Use cov_type="nonrobust", or move the factors before '
                "the | as C(name)."
            )
        # Centred moments keep digits that the covariance loses if a column has a large offset.
        if self.cov_type == "nonrobust" and (self._rows or self.n_levels):
            rows = self._get_rows("predict_interval with absorbed effects")
            return self.residual_std * np.sqrt(rows.compute_variance_ratios(X, levels))
        if self.has_intercept:
            X = as_table(np.broadcast_to(1.0, X.n_rows), "intercept").concatenate_columns(X)
        is_sparse = X.n_columns > _MIN_COLUMNS_PER_NONZERO * X.n_stored_columns

        def compute_block(rows: slice) -> Floats:
            block = X.take(range(rows.start, rows.stop))
            return self._combinations.compute_stderr(block.to_csr() if is_sparse else block.read())

        blocks = [*X.iter_blocks()]
        return np.concatenate(threads.run_tasks(compute_block, blocks, self._model.n_jobs))

    def _read_rows(self, restrictions: Any, values: Any) -> Floats:
        try:
            return super()._read_rows(restrictions, values)
        except ValueError as error:
            words = {*re.findall(r"\w+", str(restrictions))}
            names = self.shorten_names(self.dropped_features)
            if named := [n for n in names if {*re.findall(r"\w+", n.partition("[")[0])} <= words]:
                raise ValueError(
                    f"{error} The fit dropped {named}, as earlier terms or the effects determine "
                    "them. To keep one, move it before those terms in formula."
                ) from None
            raise

    @property
    def _solution(self) -> Floats:
        return np.append(self._model.intercept[: self.has_intercept], self._model.coef[0])

    def _format_notes(self) -> list[str]:
        notes = super()._format_notes()
        if self.first_stage:
            notes[0] = self._format_title("Two-stage least squares")
            notes += self._format_diagnostics()
        if self.dependent_features:
            notes.append('To drop the later of dependent columns instead, pass collinear="drop"')
        if dropped := ", ".join(map(escape_name, self.shorten_names(self.dropped_features))):
            notes.append(f"Dropped, as earlier terms or the effects determine them: {dropped}")
        if self.n_levels:
            factors = (f"{escape_name(name)} ({n:,} levels)" for name, n in self.n_levels.items())
            notes.append(f"Absorbed: {', '.join(factors)}; within R2 {self.within_r2:.6f}")
        if not self.is_df_exact:
            notes.append(
                "Degrees of freedom are a lower bound: more absorbed levels may be redundant"
            )
        missing = (f"{n:,} in {escape_name(name)}" for name, n in self.n_missing.items())
        reasons = {
            "missing": f"with a missing value ({', '.join(missing)})",
            "zero_weight": "of zero weight",
            "singleton": "alone in a level of an absorbed factor",
        }
        if counts := [f"{n:,} {reasons[reason]}" for reason, n in self.n_dropped.items() if n]:
            notes.append(f"Rows dropped: {'; '.join(counts)}")
        return notes

    def _format_diagnostics(self) -> list[str]:
        def format_test(key: str) -> str:
            statistic, df_num, df_denom, p_value = self.diagnostics[key]
            name = f"chi2({df_num:,})" if df_denom is None else f"F({df_num:,}, {df_denom:,})"
            return f"{name} {statistic:.6g} (p {p_value:.3g})"

        shown = map(escape_name, self.shorten_names([*self.first_stage]))
        notes = [
            f"First stage for {short}: {format_test(f'first_stage_f[{name}]')}"
            for name, short in zip(self.first_stage, shown, strict=True)
        ]
        if self.cov_type == "nonrobust":  # The other tests assume classical errors.
            sargan = f"; Sargan {format_test('sargan')}" * bool(self.diagnostics["sargan"].df_num)
            notes.append(f"Wu-Hausman {format_test('wu_hausman')}{sargan}")
        return notes

    def _serialize_state(self, state: dict[str, Any]) -> dict[str, Any]:
        for name in "effects", "fitted_values", "_rows":
            state.pop(name, None)
        try:
            residuals = self._residuals()
        except DataChangedError:
            residuals = None
        return super()._serialize_state(state) | {
            "_model": self._model.serialize(),
            "_effects": (effects := self._effects()) and schema.EFFECTS.to_tuple(effects),
            "_residuals": residuals,
        }

    def _deserialize_state(self, state: dict[str, Any]) -> dict[str, Any]:
        stored, residuals = state["_effects"], state["_residuals"]
        effects = stored and AbsorbedEffects(**schema.EFFECTS.from_tuple(stored))
        state = {"first_stage": {}, "diagnostics": {}} | state
        return super()._deserialize_state(state) | {
            # Release 0.2.0 gave a bound for three factors or more.
            "is_df_exact": state.get("is_df_exact", len(state["n_levels"]) < 3),
            "_model": FormulaModel.deserialize(state["_model"]),
            "_effects": Deferred(lambda: effects),
            "_residuals": Deferred(lambda: residuals),
        }
