"""The base class of all linear estimators: prediction, scoring and the fitted state."""

import copy
import functools
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from fastlin.estimators.descriptions import describe_predictor
from fastlin.estimators.predictor import Predictor
from fastlin.export.description import Description
from fastlin.export.exportable import Exportable
from fastlin.inputs import Dataset, InputOptions, Schema, as_table, require_same_order
from fastlin.inputs.dask import collect_dask, is_dask
from fastlin.inputs.factor import mark_unused_levels
from fastlin.inputs.levels import Encoding
from fastlin.inputs.names import get_column_label, get_text_names
from fastlin.inputs.options import find_requested_categories
from fastlin.kernels.runtime.jit import Floats
from fastlin.model_selection import metrics
from fastlin.moments import Moments
from fastlin.serialization.pickling import Versioned
from fastlin.serialization.schema import ESTIMATOR
from fastlin.solvers.solution import Solution
from fastlin.streaming import open_arrays
from fastlin.streaming.batches import map_batches
from fastlin.streaming.partitions import map_rows

SolveResult = tuple[Solution, dict[str, Any]]
"""A solution, and the other fitted attributes."""

# A new fit replaces the attributes listed in `_fitted_keys`. It also replaces these, which users
# may assign or which are computed on first use. It preserves any other attribute, since that
# belongs to the user or to a subclass.
_ALWAYS_REPLACED_KEYS = ("coef_", "intercept_", "feature_names_in_", "singular_", "loss_curve_")
_COMPACT_KEYS = {
    *("coef_", "intercept_", "n_samples_", "alpha_", "l1_ratio_"),
    *("n_features_in_", "feature_names_in_", "_feature_labels", "_target_names", "_encoding"),
}
# A lock for each model id. Locks cannot be pickled or copied, so models do not store them.
_locks: dict[int, AbstractContextManager[bool]] = {}


def require_moments(moments: Any) -> Moments:
    """Return the argument, or raise if it is not a `Moments`."""
    if not isinstance(moments, Moments):
        hint = " Merge several with sum()." * isinstance(moments, Iterable)
        raise TypeError(f"moments must be a fastlin.Moments, not {type(moments).__name__}.{hint}")
    return moments


class LinearModel(Exportable, Versioned, RegressorMixin, BaseEstimator):
    """A model that predicts `X @ coef_.T + intercept_`."""

    __slots__ = ("_description_cache",)  # It is outside `__dict__`, so pickles and copies omit it.
    _description_cache: tuple[Any, Description, Any]

    intercept_: Any
    n_features_in_: int
    n_samples_: int
    feature_names_in_: np.ndarray
    fit_intercept: bool
    n_jobs: int | None
    categorical_features: Any = "from_dtype"
    handle_unknown: str = "error"
    missing: str = "raise"

    _flattens_one_target = False
    _marks_unused_on_read = True  # Models that form moments find unused levels there, at no cost.
    _record = ESTIMATOR

    @property
    def coef_(self) -> Floats:
        """A coefficient for each numeric column, level and indicator, with a row per target."""
        state = self.__dict__
        if "coef_" not in state:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute 'coef_'")
        # scikit-learn's selectors take entry j of `coef_` for column j, and fall back on
        # `feature_importances_` only if there is no `coef_`. They offer no other hook.
        if state.get("_encoding") and _find_calling_selector():
            raise AttributeError(
                "coef_ has an entry for each level and indicator, so it cannot rank the columns "
                "of X. Name feature_importances_ in importance_getter."
            )
        return state["coef_"]

    @coef_.setter
    def coef_(self, value: Floats) -> None:
        self.__dict__["coef_"] = value

    @coef_.deleter
    def coef_(self) -> None:
        if self.__dict__.pop("coef_", None) is None:
            raise AttributeError("coef_")

    @property
    def feature_importances_(self) -> Floats:
        """For each column of X, its absolute coefficient or the range of its levels' coefficients.

        The range does not depend on the reference level. Several targets' values are added, and so
        is the absolute coefficient of the column's indicator of missing values.
        """
        predictor = self._get_predictor()
        coef = np.atleast_2d(np.asarray(predictor.coef, np.float64))
        if not (encoding := predictor.schema.encoding):
            return np.abs(coef).sum(axis=0)
        is_renumbered = _find_calling_selector() == "_rfe" and encoding.levels
        if is_renumbered and not callable(self.categorical_features):
            raise ValueError(
                f"RFE renumbers the columns at each step, so categorical_features="
                f"{self.categorical_features!r} would select other columns. Pass a function of X "
                "that returns a mask, such as lambda X: (X % 1 == 0).all(axis=0)."
            )
        importances = np.abs(coef[:, encoding.starts])
        for j in encoding.levels:
            features = encoding.get_features(j)
            importances[:, j] = np.ptp(coef[:, features[encoding.is_used[features]]], axis=1)
        importances[:, [*encoding.indicators]] += np.abs(coef[:, encoding.indicator_features])
        return importances.sum(axis=0)

    @property
    def coef_names_(self) -> np.ndarray:
        """A unique name for each coefficient, such as `x0`, `carat` or `cut_Good`."""
        return np.array(self._get_predictor().schema.coef_names, object)

    def predict(self, X: Any) -> Floats:
        """Return a prediction for each row: a vector, or a column for each target.

        For a Dask collection, the result is a lazy Dask array.
        """
        predictor = self._get_predictor(X)
        if type(X) is not np.ndarray and is_dask(X):
            predict = functools.partial(predictor.predict_partition, self.n_jobs or 1)
            return map_rows(X, predict, predictor.coef.shape[:-1])
        predictions = predictor.predict(predictor.input_options.read_features(X), self.n_jobs)
        return predictions[:, 0] if predictor.coef.ndim == 1 else predictions

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R², averaged over the targets."""
        predictor = self._get_predictor(X)
        if type(self).predict is not LinearModel.predict:  # A subclass overrides it.
            X, y, sample_weight = collect_dask(X=X, y=y, sample_weight=sample_weight)
            require_same_order(X=X, y=y, sample_weight=sample_weight)
            predictor.check_targets(as_table(y, "y"))
            return float(metrics.r2_score(y, self.predict(X), sample_weight=sample_weight))
        if is_dask(X, y, sample_weight):
            source = open_arrays(predictor.input_options, X, y, sample_weight)
            means = predictor.measure_batch_errors(source, self.n_jobs)
        else:
            features, y_true, weights = predictor.input_options.read_dataset(X, y, sample_weight)
            predictor.check_targets(y_true)
            predicted = as_table(predictor.predict(features, self.n_jobs), "the prediction")
            means = metrics.measure_errors(y_true, predicted, weights, self.n_jobs)
        return float(metrics.compute_r2(means, None, force_finite=True))

    def predict_batches(self, batches: Any) -> Iterator[Floats]:
        """Yield the predictions for each batch of a source that `fit_batches` would take.

        The fitted columns are selected from tables by name. Batches may also be arrays, or
        tuples that begin with X.
        """
        predictor = self._get_predictor()
        names = list(get_text_names(predictor.schema.feature_names) or ()) or None
        predict = functools.partial(predictor.predict_partition, self.n_jobs)
        return map_batches(batches, names, predict, predictor.schema.is_imputed)

    def score_moments(self, moments: Moments) -> float:
        """Return the `score` of the rows that `moments` summarises."""
        means = self._get_predictor().measure_moment_errors(require_moments(moments))
        return float(metrics.compute_r2(means, None, force_finite=True))

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model."""
        raise NotImplementedError

    def compact(self) -> Self:
        """Return a copy that keeps only what `predict` and `score` need, for a small pickle.

        It has no moments, so it cannot give a `summary` or continue with `partial_fit`.
        """
        with get_lock(self):
            check_is_fitted(self, "coef_")  # This runs a deferred solve.
            retained = {key: value for key, value in vars(self).items() if key in _COMPACT_KEYS}
            model = object.__new__(type(self))
            model.__dict__ = self._get_unfitted_state()
        arrays = {key: copy.copy(retained[key]) for key in ("coef_", "intercept_")}
        model._replace_fit(retained | arrays | {"_is_compact": True})
        return model

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def _serialize_state(self, state: dict[str, Any]) -> dict[str, Any]:
        if encoding := state.get("_encoding"):
            state["_encoding"] = encoding.serialize()
            if encoding.unused_mask:
                state["_is_feature_used"] = encoding.is_used
        if keys := state.get("_fitted_keys"):
            state["_fitted_keys"] = tuple(self._record.to_dict(dict.fromkeys(keys)))
        return state

    def _deserialize_state(self, state: dict[str, Any]) -> dict[str, Any]:
        if encoding := state.get("_encoding"):
            state["_encoding"] = Encoding.deserialize(encoding)
        if (is_used := state.pop("_is_feature_used", None)) is not None:
            state["_encoding"] = state["_encoding"].mark_unused(is_used)
        if keys := state.get("_fitted_keys"):
            state["_fitted_keys"] = tuple(self._record.from_dict(dict.fromkeys(keys)))
        return state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing != "raise"
        return tags

    def _get_predictor(self, X: Any = None) -> Predictor:
        """Return a consistent snapshot of the fit, even while other threads call `partial_fit`.

        If X is given, a subclass may return one that is valid only for those rows.
        """
        state = self.__dict__
        if "coef_" not in state or "intercept_" not in state:
            with get_lock(self):
                check_is_fitted(self, ["coef_", "intercept_"])  # This runs a deferred solve.
                state = self.__dict__
        coef, encoding = state["coef_"], state.get("_encoding")
        names = state.get("feature_names_in_")
        schema = Schema(
            n_inputs=encoding.n_inputs if encoding else coef.shape[-1],
            feature_names=state.get("_feature_labels") if names is None else tuple(names),
            encoding=encoding,
            n_targets=len(coef) if coef.ndim > 1 else 1,
            target_names=state.get("_target_names"),
            y_is_vector=coef.ndim == 1,
        )
        name = type(self).__name__
        # Only a fit that was imputed has fill values, and it may have come from saved moments.
        missing = "impute" if schema.is_imputed else "drop" if self.missing == "drop" else "raise"
        options = InputOptions(None, missing, self.handle_unknown, self.n_jobs, schema, name)
        return Predictor(coef, state["intercept_"], options)

    def _get_description(self) -> Description:
        """Return the description, which is rebuilt after a fit or a change to an attribute."""
        state = self.__dict__
        if "coef_" not in state or "intercept_" not in state:
            self._get_predictor()  # This runs a deferred solve, or raises.
            state = self.__dict__
        fit, names = state.get("_fitted_keys"), state.get("feature_names_in_")
        values = state["coef_"].tobytes(), np.asarray(state["intercept_"]).tobytes()
        key = id(fit), id(names), self.missing, self.handle_unknown, values
        cache = getattr(self, "_description_cache", None)
        if not cache or cache[0] != key:
            # The cache refers to both objects, so that no other object can reuse their ids.
            cache = key, describe_predictor(self._get_predictor()), (fit, names)
            self._description_cache = cache
        return cache[1]

    def _require_not_compact(self, operation: str) -> None:
        if "_is_compact" in self.__dict__:
            raise ValueError(
                f"This model came from compact(), and has only its coefficients. For {operation}, "
                "use the original model, or call fit again."
            )

    def _check_columns(self, schema: Schema) -> None:
        """Raise if a parameter, such as `penalty_factor`, does not match the columns of X and y."""

    def _build_input_options(self) -> InputOptions:
        """Return the options for reading training data, or raise if a parameter is invalid."""
        input_options = InputOptions(
            self.categorical_features,
            self.missing,
            self.handle_unknown,
            self.n_jobs,
            should_mark_unused=self._marks_unused_on_read,
        )
        input_options.validate_parameters()
        return input_options

    def _validate_moments(self, moments: Moments) -> Moments:
        """Return the moments to fit. Raise if any of `categorical_features` is numeric in them."""
        names = require_moments(moments).feature_names
        requested = self._build_input_options().categorical_features
        for j in sorted(find_requested_categories(requested, moments.n_inputs, names)):
            if moments.input_names[j] not in moments.levels:
                raise ValueError(
                    f"categorical_features lists {get_column_label(names, j)!r}, but the moments "
                    "hold that column as numbers. Compute them with categorical_features."
                )
        is_imputed = self.missing == "impute"
        return Moments(moments.sums.as_imputed(), moments.schema) if is_imputed else moments

    def _set_solution(
        self, fit: SolveResult, schema: Schema, data: Dataset | None = None, **extra_attributes: Any
    ) -> Self:
        """Replace the fitted state. Call this only once nothing more can fail.

        Unused levels are found from `moments_`, or else from `data`, or else are those of `schema`.
        """
        solution, attributes = fit
        coef, intercept, dependent = solution.coef, solution.intercept, solution.dependent
        names, y_is_vector = schema.feature_names, schema.y_is_vector
        is_flat = y_is_vector or (self._flattens_one_target and len(coef) == 1)
        fitted = {
            "coef_": coef[0] if is_flat else coef,
            "intercept_": intercept[0] if y_is_vector else intercept,
            "n_features_in_": schema.n_inputs,
            "_encoding": schema.encoding,
            "_target_names": schema.target_names,
            **attributes,
            **extra_attributes,
        }
        if moments := fitted.get("moments_"):
            fitted["_encoding"] = moments.sums.mark_unused_levels()
        elif data:
            fitted["_encoding"] = mark_unused_levels(data.X, data.weights, self.n_jobs).encoding
        if not self.fit_intercept:
            fitted["intercept_"] = 0.0
        if get_text_names(names):
            fitted["feature_names_in_"] = np.array(names, dtype=object)
        else:
            fitted["_feature_labels"] = names
        if solution.rank is not None and solution.is_rank_exact:
            fitted["rank_"] = solution.rank
        if dependent is not None:
            if len(dependent) and (schema.encoding or get_text_names(names)):
                dependent = np.array(schema.coef_names, object)[dependent]
            fitted["dependent_features_"] = dependent
        self._replace_fit(fitted)
        return self

    def _replace_fit(self, fitted: dict[str, Any]) -> None:
        """Replace `__dict__` atomically, so that no thread sees attributes of two fits."""
        state = self._get_unfitted_state()
        state |= fitted
        state["_fitted_keys"] = tuple(fitted)
        self.__dict__ = state

    def _get_unfitted_state(self) -> dict[str, Any]:
        """Return the parameters, and any attributes that fastlin did not set."""
        state = self.__dict__.copy()
        for key in state.pop("_fitted_keys", ()) + _ALWAYS_REPLACED_KEYS:
            state.pop(key, None)
        return state


def _find_calling_selector() -> str | None:
    """Return the module of the scikit-learn selector that is reading the calling property."""
    frame = sys._getframe(1).f_back
    while frame and frame.f_code.co_name == "__getattr__":
        frame = frame.f_back
    if frame and frame.f_back and frame.f_code.co_name == "_get_feature_importances":
        return frame.f_back.f_globals["__name__"].rpartition(".")[2]
    return None


def get_lock(model: object) -> AbstractContextManager[bool]:
    """Return the lock that a thread holds while it reads or extends the model's fit."""
    key = id(model)
    if key not in _locks:
        weakref.finalize(model, _locks.pop, key, None)
    return _locks.setdefault(key, threading.RLock())


if hasattr(os, "register_at_fork"):  # A thread that held a lock does not exist in the child.
    os.register_at_fork(after_in_child=_locks.clear)
