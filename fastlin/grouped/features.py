"""The features of grouped and rolling fits: X's numbers, and dummies for its categories."""

import contextlib
import dataclasses
from typing import Any

import numpy as np

from fastlin.inputs import InputOptions, Schema, Table, as_table
from fastlin.inputs.arrays import NotNumericError, fill_masked_with_nan
from fastlin.inputs.factor import Factor
from fastlin.inputs.options import has_requested_categories
from fastlin.kernels.runtime.jit import Ints


def read_features(X: Any, options: InputOptions) -> Table:
    """Wrap X, with a column for each level. Unlike an estimator's X, it may be a vector."""
    X, schema = fill_masked_with_nan(X), options.schema
    if not (schema.encoding if schema else has_requested_categories(options.categorical_features)):
        with contextlib.suppress(NotNumericError):
            table = as_table(X, "X")
            if schema:
                schema.check_features(table.n_inputs, table.names, options.model_name)
            return table
    return options.read_features(X.to_frame() if hasattr(X, "to_frame") else X)


def find_estimated_features(schema: Schema, fit_intercept: bool, alpha: float) -> Ints:
    """Return the features other than reference levels, which are those of `LinearRegression`."""
    references = []
    if (encoding := schema.encoding) and not alpha:
        references = [encoding.get_features(j)[:1] for j in encoding.levels][not fit_intercept :]
    return np.setdiff1d(np.arange(schema.n_features), np.concatenate([[], *references]))


def materialise_table(table: Table) -> Table:
    """Return columns that kernels read in place. A dummy takes one byte for each row."""

    def expand_factor(factor: Factor) -> np.ndarray:
        dummies = np.zeros((factor.shape[1] + 1, table.n_rows), np.int8)
        dummies[factor.read_column_indices(), np.arange(table.n_rows)] = 1
        return dummies[:-1].T

    parts = [expand_factor(part) if isinstance(part, Factor) else part for part in table.parts]
    return dataclasses.replace(table, parts=parts).materialise()
