"""Estimators that select alpha by cross-validation."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from sklearn.model_selection import KFold
from sklearn.utils import Tags

from fastlin.estimators import cross_validation
from fastlin.estimators.base import SolveResult
from fastlin.estimators.penalised import PenalisedModel
from fastlin.inputs import Dataset, Schema, require_same_order
from fastlin.inputs.dask import is_dask
from fastlin.inputs.validation import find_complete_rows
from fastlin.matrix import DesignMatrix
from fastlin.model_selection import folds
from fastlin.model_selection.curve import Curve
from fastlin.model_selection.stream_folds import sum_folds
from fastlin.moments import Moments
from fastlin.moments.moments import align_moments
from fastlin.parallel import threads
from fastlin.parallel.progress import report_items, track_steps
from fastlin.serialization.schema import CURVE
from fastlin.solvers.dispatch import Method, Task, select_method
from fastlin.streaming import ColumnRoles, DaskSource, StreamSource, open_batches


class CrossValidatedModel(PenalisedModel):
    """A model that cross-validates arrays, streams and Dask collections."""

    cv: Any
    _task: Task
    _marks_unused_on_read = False

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        progress: bool = False,
    ) -> Self:
        """Choose alpha, and fit all rows with it. `groups` is for splitters that need it.

        For data in memory, `progress` shows a count of the folds and of the solver's steps.
        """
        self._check_parameters()
        input_options = self._build_input_options()
        if is_dask(X, y, sample_weight, groups):
            if groups is not None:
                raise ValueError("groups cannot be used with Dask collections.")
            return self._fit_source(DaskSource(input_options, X, y, sample_weight))
        data = input_options.read_dataset(X, y, sample_weight)
        require_same_order(X=X, y=y, groups=groups)
        schema = self._check_schema(data.schema)
        progress = progress or bool(getattr(self, "verbose", False))
        with threads.ThreadLimit(self.n_jobs), track_steps(progress):
            fit = self._solve_data(data, X, y, groups)
        return self._set_solution(fit, schema, data, n_samples_=data.count_samples())

    def fit_batches(
        self,
        batches: Any,
        *,
        target: str | Sequence[str] | None = None,
        features: Sequence[str] | None = None,
        weights: str | None = None,
        progress: bool = False,
    ) -> Self:
        """Cross-validate and fit a stream; see `LinearRegression.fit_batches`.

        The folds are consecutive ranges of rows. They are exactly those of `KFold` if the source
        can be read again, which may take a second pass, and otherwise of nearly equal size.
        """
        self._check_parameters()
        roles = ColumnRoles.from_arguments(target, features, weights)
        return self._fit_source(open_batches(self._build_input_options(), batches, roles, progress))

    def fit_moments(self, moments: Iterable[Moments], *, groups: Any = None) -> Self:
        """Cross-validate on a list of moments, such as one for each day, and fit their sum.

        `cv` splits the list as it would split rows, and None is 5 folds. `groups` has a label for
        each item, for splitters that need it.
        """
        self._check_parameters()
        if isinstance(moments, Moments):
            raise TypeError(
                f"{type(self).__name__} needs a list of moments for cv to split, such as the "
                "values that Moments.by_group returns."
            )
        items = moments.values() if isinstance(moments, Mapping) else moments
        parts = [*map(self._validate_moments, items)]
        if isinstance(n_folds := self.cv or 5, numbers.Integral) and int(n_folds) > len(parts):
            raise ValueError(f"cv={n_folds} exceeds the number of moments, {len(parts)}.")
        indices = np.arange(len(parts))[:, None]
        splits = cross_validation.make_splits(self.cv, len(parts), indices, None, groups)
        return self._fit_parts(parts, splits)

    def _check_parameters(self) -> None:
        raise NotImplementedError

    def _check_targets(self, n_targets: int, y_is_vector: bool) -> bool:
        """Raise if the model does not support this y. Return whether to treat it as a vector."""
        return y_is_vector

    def _solve_folds(
        self, matrix: DesignMatrix, all_folds: Iterable[folds.Fold], schema: Schema, *arguments: Any
    ) -> SolveResult:
        """Select alpha and fit. `arguments` is the data and the user's X and y, if in memory."""
        raise NotImplementedError

    def _solve_data(self, data: Dataset, X: Any, y: Any, groups: Any) -> SolveResult:
        retained = find_complete_rows(data.weights)
        splits = cross_validation.make_splits(self.cv, data.X.n_rows, X, y, groups, retained)
        matrix, all_folds = folds.make_folds(data, splits, self._task, self.n_jobs)
        all_folds = report_items(all_folds, "fold", len(splits))
        solution, attributes = self._solve_folds(matrix, all_folds, data.schema, data, X, y)
        return solution, attributes | self._describe_data(matrix, data.schema)

    def _describe_data(self, matrix: DesignMatrix, schema: Schema) -> dict[str, Any]:
        """Return the fitted attributes that depend only on the data."""
        attributes: dict[str, Any] = {}
        if select_method(matrix, self._task) is Method.GRAM:
            attributes["moments_"] = Moments(matrix.compute_moments(), schema)
        if self.standardize:
            attributes["feature_std_"] = matrix.deviations[: matrix.n_features]
        return attributes

    def _count_folds(self) -> int:
        cv: Any = 5 if self.cv is None else self.cv
        cv = cv.n_splits if type(cv) is KFold and not cv.shuffle else cv
        if not (isinstance(cv, numbers.Integral) and int(cv) >= 2):
            raise ValueError(
                f"For streams and Dask collections, cv must be a number of folds, not {cv!r}. "
                "For any other splitter, pass what Moments.by_group returns to fit_moments."
            )
        return int(cv)

    def _fit_source(self, source: StreamSource | DaskSource) -> Self:
        parts = sum_folds(source, self._count_folds(), self.n_jobs)
        return self._fit_parts(parts, folds.make_consecutive_splits(len(parts), len(parts)))

    def _fit_parts(self, parts: list[Moments], splits: list[folds.Split]) -> Self:
        all_sums, schema = align_moments(parts)
        matrix, all_folds = folds.merge_folds(all_sums, splits)
        checked_schema = self._check_schema(schema)
        with threads.ThreadLimit(self.n_jobs):
            solution, attributes = self._solve_folds(matrix, all_folds, schema)
        fit = solution, attributes | self._describe_data(matrix, schema)
        return self._set_solution(fit, checked_schema, n_samples_=matrix.sums.n_samples)

    def _check_schema(self, schema: Schema) -> Schema:
        self._check_columns(schema)
        y_is_vector = self._check_targets(schema.n_targets, schema.y_is_vector)
        return schema._replace(y_is_vector=y_is_vector)

    def _serialize_state(self, state: dict[str, Any]) -> dict[str, Any]:
        if curve := state.get("cv_curve_"):
            state["cv_curve_"] = CURVE.to_tuple(curve)
        return super()._serialize_state(state)

    def _deserialize_state(self, state: dict[str, Any]) -> dict[str, Any]:
        if curve := state.get("cv_curve_"):
            state["cv_curve_"] = Curve(**CURVE.from_tuple(curve))
        return super()._deserialize_state(state)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
