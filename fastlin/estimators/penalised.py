"""The parameters that all penalised estimators share."""

import reprlib
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastlin.estimators.base import LinearModel
from fastlin.inputs import Schema, parameters
from fastlin.inputs.names import get_text_names, require_not_reordered
from fastlin.kernels.runtime.jit import Floats
from fastlin.parallel import threads
from fastlin.solvers.problem import Options


class PenalisedModel(LinearModel):
    """A model with `standardize` and `penalty_factor`."""

    standardize: bool
    penalty_factor: Any
    _flattens_one_target = True

    def _check_shared_parameters(self) -> None:
        """Check the parameters that penalised models share, skipping any that this one lacks."""
        state = self.__dict__
        flags = "fit_intercept", "standardize", "positive", "copy_X", "warm_start"
        parameters.require_flags(self, *(name for name in flags if name in state))
        parameters.require_number("tol", state.get("tol", 0))
        if state.get("max_iter") is not None:
            parameters.require_count("max_iter", state["max_iter"])
        selection = state.get("selection", "cyclic")
        parameters.require_choice("selection", selection, ["cyclic", "random"])
        threads.check_n_jobs(self.n_jobs)

    def _read_penalty_factors(self, schema: Schema) -> Any:
        """Return a factor for each of X's columns, or one for all."""
        factors, names = self.penalty_factor, schema.feature_names
        if factors is None:
            return 1.0
        if isinstance(factors, Mapping):
            return _read_named_factors(factors, names or schema.input_names)
        values = parameters.as_numbers("penalty_factor", factors)
        if np.shape(factors) != (schema.n_inputs,):
            raise ValueError(
                f"penalty_factor has {len(values)} values, but X has {schema.n_inputs} features."
            )
        if names and hasattr(index := getattr(factors, "index", None), "tolist"):
            labels = tuple(map(str, index) if get_text_names(names) else index)  # type: ignore[arg-type]
            require_not_reordered(names, labels, "penalty_factor")
        return values

    def _check_columns(self, schema: Schema) -> None:
        self._read_penalty_factors(schema)

    def _build_options(self, schema: Schema) -> Options:
        factors, encoding = self._read_penalty_factors(schema), schema.encoding
        if encoding and self.penalty_factor is not None:
            factors = factors[encoding.inputs]
        state = self.__dict__
        return Options(
            fit_intercept=bool(self.fit_intercept),
            positive=bool(state.get("positive")),
            standardize=bool(self.standardize),
            penalty_factors=factors,
            max_iter=int(state.get("max_iter") or 1000),
            n_jobs=self.n_jobs,
            warning_lock=threading.Lock(),
        )


def _read_named_factors(factors: Mapping[Any, Any], names: Sequence[Any]) -> Floats:
    """Return a factor for each of `names`, which is 1 unless `factors` has that name."""
    by_name = dict.fromkeys(map(str, names), 1.0)
    for name, factor in factors.items():
        if str(name) not in by_name:
            raise ValueError(
                f"penalty_factor has the key {name!r}, which is not a column of X. Use names from "
                f"{reprlib.repr([*names])}. A categorical column's name covers all its levels."
            )
        parameters.require_number(f"penalty_factor[{name!r}]", factor)
        by_name[str(name)] = factor
    return np.array([*by_name.values()], np.float64)
