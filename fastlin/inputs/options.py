"""`InputOptions`: how an estimator reads tables with categories and missing values."""

import dataclasses
import itertools
import numbers
import sys
from typing import Any, NamedTuple

import numpy as np

from fastlin.inputs import error_hints, validation
from fastlin.inputs.arrays import NotNumericError
from fastlin.inputs.conversion import NoRowsError, as_features, as_table
from fastlin.inputs.dask import require_in_memory
from fastlin.inputs.dataset import Dataset
from fastlin.inputs.factor import NO_COLUMN, Factor, find_present_codes, mark_unused_levels
from fastlin.inputs.frame import Frame, is_column_mapping
from fastlin.inputs.imputation import impute
from fastlin.inputs.labels import Labels, encode_column, is_categorical
from fastlin.inputs.levels import Encoding, find_dtype_conflict, make_dtype_conflict_error
from fastlin.inputs.names import Names, get_column_label, get_text_names, read_names
from fastlin.inputs.parameters import require_choice
from fastlin.inputs.schema import Schema
from fastlin.inputs.table import Part, Table
from fastlin.kernels.runtime.jit import Ints
from fastlin.parallel import threads


class InputOptions(NamedTuple):
    """The parameters, common to all estimators, that control categories and missing values."""

    categorical_features: Any = "from_dtype"
    missing: str = "raise"
    handle_unknown: str = "error"
    n_jobs: int | None = None
    schema: Schema | None = None
    """If given, X must have these columns, and its labels are matched with these levels."""
    model_name: str = "fastlin"
    should_warn_on_names: bool = True
    """Whether to warn, as scikit-learn does, if only one of X and `schema` has names."""
    should_mark_unused: bool = False
    """Whether `read_dataset` scans the rows for declared levels that do not occur."""
    allow_provisional: bool = False
    """Whether an imputed X may be provisional, which only `Moments.from_dataset` accepts."""
    earlier_names: Any = None
    """The columns of earlier batches. With imputation, X may lack categorical ones among them."""

    def validate_parameters(self) -> None:
        """Raise if a parameter is invalid."""
        has_requested_categories(self.categorical_features)
        require_choice("missing", self.missing, ["raise", "drop", "impute"])
        require_choice("handle_unknown", self.handle_unknown, ["error", "ignore"])

    def list_categorical_names(self) -> list[str]:
        """Return the items of `categorical_features` that are column names."""
        listed = self.categorical_features
        if callable(listed) or not has_requested_categories(listed):
            return []
        return [item for item in np.ravel(np.array(listed, object)) if isinstance(item, str)]

    def read_dataset(self, X: Any, y: Any, sample_weight: Any = None) -> Dataset:
        """Wrap a user's arguments as tables. Rows that are dropped get a weight of zero."""
        drop_missing = self.missing != "raise"
        try:
            features, coded = self._read_columns(X)
            data = Dataset.from_features(features, X, y, sample_weight)
        except NotNumericError as error:
            raise error_hints.add_retry_hints(error, X, y, drop_missing) from None
        has_missing = bool(coded) and any(column.has_missing for column in coded.values())
        weights = data.weights
        if self.missing == "impute":
            y = data.y
            if weights or not all(np.isfinite(y.read(rows)).all() for rows in y.iter_blocks()):
                (y,), weights = validation.mask_invalid_rows([y], weights, True, self.n_jobs)
                data = Dataset(features, y, weights)
        elif drop_missing or has_missing or (weights and validation.has_nonpositive(weights)):
            (features, y), weights = validation.mask_invalid_rows(
                [features, data.y], weights, drop_missing, self.n_jobs
            )
            data = Dataset(features, y, weights)
        if coded:
            features = self._assign_levels(features, coded, weights)
        features = self._impute(features, weights)
        if self.should_mark_unused and any(column.is_declared for column in coded.values()):
            features = mark_unused_levels(features, weights, self.n_jobs)
        return data if features is data.X else data._replace(X=features)

    def read_features(self, X: Any) -> Table:
        """Wrap X alone, for a prediction. Rows with missing values are not dropped."""
        features, coded = self._read_columns(X)
        if not coded:
            return self._impute(features, None)
        try:
            return self._impute(self._assign_levels(features, coded, None), None)
        except _UnknownLevelError:
            if self.missing != "drop":
                raise
        # A row with a missing value gets no prediction, so it may hold any label.
        is_complete = validation.classify_rows(features, range(features.n_rows)) == 0
        return self._assign_levels(features, coded, as_table(is_complete, "sample_weight"))

    def _impute(self, X: Table, weights: Table | None) -> Table:
        if self.missing != "impute":
            return X
        fitted = self.schema and self.schema.encoding
        return impute(X, weights, self.n_jobs, fitted, self.allow_provisional)

    def _read_columns(self, X: Any) -> tuple[Table, dict[int, Labels]]:
        """Return X with a dummy column for each code, and the categorical columns by index."""
        schema = self.schema
        fitted_levels = schema and schema.encoding and schema.encoding.levels
        if schema and is_column_mapping(X):
            X = Frame.from_fitted_columns(X, schema.input_names, schema.feature_names)
        elif not (fitted_levels if schema else has_requested_categories(self.categorical_features)):
            try:
                features = as_features(X)
            except NotNumericError:
                if not hasattr(X, "columns"):  # In an array, the error names the element.
                    raise
            else:
                self._check_features(features.n_inputs, features.names)
                return features, {}
        frame = _as_frame(X)
        columns, names = frame.list_columns(), read_names(frame.labels or (), "X")
        if not (columns and frame.n_rows):
            raise NoRowsError("X has no rows.")
        self._check_features(len(columns), names)
        if schema:
            categorical = [*(fitted_levels or ())]
            requested = {*categorical}
        else:
            listed = self.categorical_features
            listed = listed(X) if callable(listed) else listed
            if self.missing == "impute" and self.earlier_names is not None and names:
                absent = {*self.earlier_names} - {*names}
                if absent.intersection(self.list_categorical_names()):
                    listed = [item for item in np.array(listed, object).flat if item not in absent]
            requested = find_requested_categories(listed, len(columns), names)
            categorical = [j for j, c in enumerate(columns) if j in requested or is_categorical(c)]

        def encode(j: int) -> tuple[Labels, Factor]:
            labels = encode_column(columns[j], f"Column {get_column_label(names, j)!r} of X")
            return labels, Factor.from_labels(labels)

        n_jobs = threads.limit_jobs_for_columns(frame.n_rows, self.n_jobs)
        encoded = threads.run_tasks(encode, categorical, n_jobs, uses_blas=False)
        coded = {j: labels for j, (labels, _) in zip(categorical, encoded, strict=True)}
        factors = {j: factor for j, (_, factor) in zip(categorical, encoded, strict=True)}
        for j in coded.keys() - requested:
            if error_hints.is_misread_dictionary(columns[j], coded[j]):
                del factors[j]  # Converting it to numbers then raises, with the other columns.
        parts = self._convert_columns(columns, names, factors)
        encoding = Encoding(len(parts), {}) if coded else None  # The levels are assigned later.
        n_columns = sum(part.shape[1] for part in parts)
        return Table("X", parts, frame.n_rows, n_columns, names, encoding=encoding), coded

    def _check_features(self, n_inputs: int, names: Names) -> None:
        if self.schema:
            self.schema.check_features(n_inputs, names, self.model_name, self.should_warn_on_names)

    def _convert_columns(
        self, columns: list[Any], names: Names, factors: dict[int, Factor]
    ) -> list[Part]:
        """Return a part for each input, or raise for all that are not numbers or categories."""
        parts: list[Part] = []
        errors: dict[int, NotNumericError] = {}
        for j, column in enumerate(columns):
            subject = f"Column {get_column_label(names, j)!r} of X"
            try:
                parts.append(factors.get(j) or as_table(column, subject).parts[0])
            except NotNumericError as error:
                if self.schema:
                    content = error.content.partition(":")[0]
                    message = f"{subject} holds {content}, but the fit had numbers there."
                    raise ValueError(message) from None
                errors[j] = error
        if errors:
            message = error_hints.explain_non_numeric_columns(columns, names, errors, [*factors])
            raise NotNumericError(message)
        return parts

    def _assign_levels(self, X: Table, coded: dict[int, Labels], weights: Table | None) -> Table:
        """Give each factor a column for each level: the fitted levels, or else those in X."""
        fitted = self.schema and self.schema.encoding
        is_imputed = self.missing == "impute"
        needs_scan = fitted or not all(
            labels.is_declared and not (is_imputed and labels.has_missing)
            for labels in coded.values()
        )
        present = find_present_codes(X, weights, self.n_jobs) if needs_scan else None
        parts, levels = list(X.parts), {}
        for k, (j, labels) in enumerate(coded.items()):
            uses_all_codes = labels.is_declared and not fitted
            codes = np.arange(labels.n_codes) if present is None or uses_all_codes else present[k]
            codes = codes[codes >= 0]
            levels[j] = fitted.levels[j] if fitted else labels.to_levels(codes)
            values = levels[j].labels if uses_all_codes else labels.decode(codes)
            lookup = np.full(labels.n_codes + 1, NO_COLUMN)
            columns = levels[j].find_indices(values)
            if fitted and fitted.unused_mask:
                columns[~fitted.is_used[fitted.starts[j] + columns]] = NO_COLUMN
            lookup[codes + 1] = columns
            if (is_unknown := columns < 0).any():
                unknown = [*itertools.compress(values, is_unknown)]
                subject = f"Column {X.format_input_label(j)} of X"
                if conflict := find_dtype_conflict([*levels[j].labels, *unknown]):
                    raise make_dtype_conflict_error(subject, *conflict)
                if self.handle_unknown == "error":
                    raise _make_unknown_level_error(X, j, labels, codes[is_unknown], weights)
                levels[j].warn_of_similar_unknown(unknown, subject)
            if is_imputed and not fitted and present and -1 in present[k]:
                levels[j] = levels[j].with_missing()
            if is_imputed and levels[j].has_missing:
                lookup[0] = len(levels[j]) - 1
            factor = parts[j]
            assert isinstance(factor, Factor)
            has_missing = factor.has_missing and not is_imputed
            parts[j] = Factor.from_codes(factor.codes, lookup, len(levels[j]), has_missing)
        if not all(levels.values()):
            validation.require_valid_weights(weights)
        encoding = fitted or Encoding(len(parts), levels)
        encoding.require_no_dtype_conflict(X.names)
        n_columns = int(encoding.widths.sum())
        return dataclasses.replace(X, parts=parts, n_columns=n_columns, encoding=encoding)


class _UnknownLevelError(ValueError):
    """X holds a label that is not a fitted level."""


def has_requested_categories(categorical_features: Any) -> bool:
    """Return whether `categorical_features` lists any column, or raise if it is invalid."""
    if isinstance(categorical_features, str):
        return categorical_features != "from_dtype"
    if categorical_features is None or isinstance(categorical_features, numbers.Integral):
        return categorical_features is not None
    if callable(categorical_features):
        return True
    if not hasattr(categorical_features, "__len__"):
        raise ValueError(
            "categorical_features must be 'from_dtype', a list of names or indices, or a function "
            f"of X that returns one, not {categorical_features!r}."
        )
    return len(categorical_features) > 0


def find_requested_categories(requested: Any, n_inputs: int, labels: Names) -> set[int]:
    """Return the column indices that `categorical_features` lists. A function lists none."""
    if callable(requested) or not has_requested_categories(requested):
        return set()
    items = [requested] if isinstance(requested, str | numbers.Integral) else list(requested)
    names = get_text_names(labels) or ()
    if all(isinstance(item, bool | np.bool_) for item in items):
        if len(items) != n_inputs:
            raise ValueError(
                f"categorical_features is a mask of {len(items)} values, but X has "
                f"{n_inputs} columns."
            )
        return {j for j, is_requested in enumerate(items) if is_requested}
    for item in items:
        if isinstance(item, str) and item not in names:
            known = f"Its columns are {list(names)}" if names else "It has no column names"
            raise ValueError(f"categorical_features names {item!r}, which is not in X. {known}.")
        if not isinstance(item, str) and item not in range(n_inputs):
            raise ValueError(
                f"categorical_features holds {item!r}, but X's columns are 0 to {n_inputs - 1}."
            )
    return {names.index(item) if isinstance(item, str) else int(item) for item in items}


def _as_frame(X: Any) -> Frame:
    if isinstance(X, Frame):
        return X
    require_in_memory(X, "X")
    if (sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(X):
        raise ValueError("X is sparse, so it cannot hold categories. Pass a frame or an array.")
    return Frame.from_table(X, "X") or Frame.from_array(X, "X")


def _make_unknown_level_error(
    X: Table, j: int, labels: Labels, codes: Ints, weights: Table | None
) -> ValueError:
    is_unknown = np.isin(labels.codes, codes)
    row = int((is_unknown & (weights.read()[:, 0] > 0 if weights else True)).argmax())
    (label,), n_others = labels.decode(labels.codes[[row]]), len(codes) - 1
    others = f" (nor were {n_others:,} more labels in that column)" if n_others else ""
    return _UnknownLevelError(
        f"X holds {label!r} at row {row}, column {X.format_input_label(j)}, which was not a level "
        f"in the fit{others}: no training row had it. "
        'handle_unknown="ignore" gives such rows no effect from that column.'
    )
