"""Estimators whose solution is determined by the moments of the data."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, Self

from sklearn.utils import Tags

from fastlin.estimators.base import LinearModel, SolveResult, get_lock
from fastlin.inputs import Dataset, InputOptions, Schema
from fastlin.inputs.conversion import NoRowsError
from fastlin.inputs.dask import is_dask
from fastlin.inputs.imputation import finalise_imputation
from fastlin.inputs.names import Names
from fastlin.inputs.schema import require_appendable_names
from fastlin.matrix import DesignMatrix, GramMatrix
from fastlin.moments import Moments
from fastlin.moments.moments import compute_batch_moments, sum_moments
from fastlin.moments.strategy import describe_widest_column
from fastlin.parallel import threads
from fastlin.parallel.progress import track_steps
from fastlin.solvers.dispatch import (
    GRAM_METHOD_LIMITS,
    Method,
    Task,
    build_row_matrix,
    select_method_for_dataset,
)
from fastlin.streaming import Batch, ColumnRoles, open_arrays, open_batches
from fastlin.streaming.source import prefix_errors

# A deferred solve does not overwrite these. Users may have assigned the first two.
_PRESERVED_KEYS = "coef_", "intercept_", "_n_batches"


class MomentsModel(LinearModel):
    """A model that fits arrays, streams, Dask collections and saved moments."""

    moments_: Moments
    _marks_unused_on_read = False

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, progress: bool = False) -> Self:
        """Fit the model to data in memory or in Dask. An error leaves the model unchanged.

        For data in memory, `progress` shows a count of an iterative solver's steps.
        """
        self._check_parameters()
        options = self._build_training_options()
        if is_dask(X, y, sample_weight):
            source = open_arrays(options, X, y, sample_weight)
            return self._fit_moments(sum_moments(source, self.n_jobs))
        with track_steps(progress):
            return self._fit_data(options.read_dataset(X, y, sample_weight))

    def fit_moments(self, moments: Moments) -> Self:
        """Fit the model to the rows that `moments` summarises."""
        self._check_parameters()
        return self._fit_moments(self._validate_moments(moments))

    def fit_batches(
        self,
        batches: Any,
        *,
        target: str | Sequence[str] | None = None,
        features: Sequence[str] | None = None,
        weights: str | None = None,
        progress: bool = False,
    ) -> Self:
        """Fit the model to all the rows of a stream, in one pass and bounded memory.

        `batches` yields `(X, y)` or `(X, y, weights)`. With `target`, it is instead a source of
        tables, such as a pyarrow dataset; `features` then defaults to all other columns.
        """
        self._check_parameters()
        roles = ColumnRoles.from_arguments(target, features, weights)
        source = open_batches(self._build_training_options(), batches, roles, progress)
        return self._fit_moments(sum_moments(source, self.n_jobs))

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add rows to the fit. The solve is deferred until a fitted attribute is read.

        An error leaves the model unchanged. Threads may share the model.
        """
        self._check_parameters()
        previous, batch, options = self._get_moments(), None, self._build_training_options()
        options = options._replace(
            earlier_names=(names := previous.feature_names if previous else None)
        )
        sum_batch = functools.partial(_sum_batch, None if self.missing == "impute" else names)
        with prefix_errors(f"Batch {self.__dict__.get('_n_batches', 0)}"):
            with contextlib.suppress(NoRowsError):
                batch = open_arrays(options, X, y, sample_weight).reduce(sum_batch, self.n_jobs)
            with get_lock(self):
                self._add_batch(batch)
        return self

    def __getattr__(self, name: str) -> Any:
        """Solve when a fitted attribute is first read after `partial_fit`."""
        is_fitted_attribute = name.endswith("_") and not name.startswith("_")
        if not is_fitted_attribute:
            return object.__getattribute__(self, name)
        with get_lock(self):
            state = self.__dict__
            if parameters := state.get("_deferred_parameters"):
                solved = self._fit_new_model(parameters, state["moments_"])
                solved |= {key: state[key] for key in _PRESERVED_KEYS if key in state}
                # Pickles from 0.2.0 lack this key. They mark no level, and predict as they did.
                solved["_encoding"] = state.get("_encoding", state["moments_"].schema.encoding)
                if self.__dict__ is state:  # Otherwise another thread has refitted the model.
                    self._replace_fit(solved)
            return object.__getattribute__(self, name)

    def _build_training_options(self) -> InputOptions:
        return self._build_input_options()._replace(allow_provisional=True)

    def _get_moments(self) -> Moments | None:
        self._require_not_compact("partial_fit")
        state = self.__dict__
        if "coef_" in state and "moments_" not in state:
            schema = self._get_predictor().schema
            raise ValueError(
                f"partial_fit cannot continue: the last fit formed no moments. {GRAM_METHOD_LIMITS}"
                " Use partial_fit, fit_batches or fit_moments from the start."
                + describe_widest_column(schema.encoding, schema.feature_names)
            )
        return state.get("moments_")

    def _add_batch(self, batch: Moments | None) -> None:
        """Merge a batch, or None if no row has positive weight. The caller holds the lock."""
        state = self.__dict__
        n_batches = state.get("_n_batches", 0) + 1
        if batch is None:
            keys = dict.fromkeys((*state.get("_fitted_keys", ()), "_n_batches"))
            self.__dict__ = state | {"_n_batches": n_batches, "_fitted_keys": tuple(keys)}
            return
        previous = self._get_moments()
        moments = previous + batch if previous else batch
        self._check_columns(moments.schema)
        # The deferred solve must use the parameters as they are now, even if they change later.
        parameters = self._get_unfitted_state()
        # Only values near the limits of float64 can make a solve fail. Solve those immediately,
        # so that this call raises the error and the batch is discarded.
        if moments.sums.exponents is not None:
            fitted = self._fit_new_model(parameters, moments)
        else:
            fitted = {"moments_": moments, "_deferred_parameters": parameters}
            fitted["_encoding"] = moments.sums.mark_unused_levels()
        self._replace_fit(fitted | {"_n_batches": n_batches})

    def _fit_new_model(self, parameters: dict[str, Any], moments: Moments) -> dict[str, Any]:
        """Return the fitted attributes of a new model of this class with `parameters`."""
        model = object.__new__(type(self))
        model.__dict__.update(parameters)
        state = model._fit_moments(moments).__dict__
        return {key: state[key] for key in state["_fitted_keys"]}

    def _check_parameters(self) -> None:
        """Raise if a parameter is invalid."""
        raise NotImplementedError

    def _get_task(self) -> Task:
        """Return the kind of problem that the parameters describe, which selects the method."""
        raise NotImplementedError

    def _solve(self, matrix: DesignMatrix, schema: Schema) -> SolveResult:
        """Return the solution and the other fitted attributes."""
        raise NotImplementedError

    def _fit_data(self, data: Dataset) -> Self:
        self._check_columns(data.schema)
        if select_method_for_dataset(data, self._get_task()) is Method.GRAM:
            return self._fit_moments(Moments.from_dataset(data, self.n_jobs))
        schema = (data := finalise_imputation(data, self.n_jobs)).schema
        with threads.ThreadLimit(self.n_jobs):
            fit = self._solve(build_row_matrix(data, self._get_task(), self.n_jobs), schema)
        return self._set_solution(fit, schema, data, n_samples_=data.count_samples())

    def _fit_moments(self, moments: Moments) -> Self:
        self._check_columns(moments.schema)
        with threads.ThreadLimit(self.n_jobs):
            fit = self._solve(GramMatrix(moments.sums), moments.schema)
        n_samples = moments.n_samples
        return self._set_solution(fit, moments.schema, moments_=moments, n_samples_=n_samples)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.target_tags.multi_output = True
        return tags


def _sum_batch(feature_names: Names, batch: Batch, n_jobs: int | None) -> Moments | None:
    # Check names before values: an invalid value most likely means that the columns are wrong.
    if feature_names and batch.data.X.names:
        require_appendable_names(feature_names, batch.data.X.names, is_imputed=False)
    return compute_batch_moments(batch, n_jobs)
