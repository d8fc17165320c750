"""`Predictor`: the part of a fitted model that predicts and scores."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastlin.inputs import Dataset, InputOptions, Schema, Table, as_table
from fastlin.inputs.conversion import NoRowsError
from fastlin.kernels.runtime.jit import Floats
from fastlin.matrix import GramMatrix, prediction
from fastlin.model_selection import folds, metrics
from fastlin.moments import Moments
from fastlin.moments.columns import align_columns
from fastlin.moments.moments import compute_batch_moments
from fastlin.solvers.solution import Solution
from fastlin.streaming import Batch, BatchSource


@dataclass(slots=True)
class Predictor:
    """One fit's coefficients and names. It is small enough to send to Dask's workers."""

    coef: Floats
    intercept: Any
    input_options: InputOptions
    """The options for reading X, with the fitted schema that X must match."""

    @property
    def schema(self) -> Schema:
        """The fitted columns."""
        assert self.input_options.schema is not None
        return self.input_options.schema

    def check_targets(self, y: Table) -> None:
        """Raise unless y has the fitted targets."""
        self.schema.check_targets(y.n_columns, y.names)

    def predict(self, X: Table, n_jobs: int | None) -> Floats:
        """Return predictions, with a column for each target."""
        # Users may have assigned `coef_` and `intercept_`, with any dtype.
        coef = np.ascontiguousarray(self.coef, np.float64).reshape(-1, X.n_columns)
        intercept = np.empty(len(coef))
        intercept[:] = self.intercept
        return prediction.predict(X, coef, intercept, n_jobs, self.input_options.missing)

    def predict_partition(self, n_jobs: int | None, X: Any) -> Floats:
        """Predict for one batch or Dask partition, in the shape of `LinearModel.predict`."""
        options = self.input_options._replace(n_jobs=n_jobs)
        try:
            predictions = self.predict(options.read_features(X), n_jobs)
        except NoRowsError:
            return np.empty((0, *self.coef.shape[:-1]))
        return predictions[:, 0] if self.coef.ndim == 1 else predictions

    def measure_batch_errors(self, source: BatchSource, n_jobs: int | None) -> metrics.ErrorMeans:
        """Measure prediction errors on Dask partitions, by summing the errors' moments."""
        moments = source.reduce(self._compute_error_moments, n_jobs)
        variance, error_variance = moments.sums_of_squares.reshape(2, -1) / moments.weight_sum
        squared = error_variance + moments.means.reshape(2, -1)[1] ** 2
        return metrics.ErrorMeans(None, squared, variance, np.ones(len(squared)), moments.n_samples)

    def measure_moment_errors(self, moments: Moments) -> metrics.ErrorMeans:
        """Measure the prediction errors on the rows that `moments` summarises."""
        schema, model_name = self.schema, self.input_options.model_name
        sums, test_schema = align_columns(moments.sums, moments.schema, [schema, moments.schema])
        if len(sums.get_encoding().missing_features) and not schema.is_imputed:
            raise ValueError(
                'The moments have missing values. To score them, fit with missing="impute".'
            )
        schema.check_features(test_schema.n_inputs, test_schema.feature_names, model_name, False)
        schema.check_targets(test_schema.n_targets, test_schema.target_names)
        coef = np.atleast_2d(np.asarray(self.coef, np.float64))
        if (merged := schema.merge_levels(test_schema)) and schema.encoding:
            sums, indices = sums.with_features(merged), schema.encoding.find_indices_in(merged)
            sums = sums.with_fill_values(schema.encoding.fill_values or sums.fill_values)
            is_unknown = sums.means[0, : sums.n_features] > 0
            is_unknown[indices[schema.encoding.is_used]] = is_unknown[merged.missing_features] = (
                False
            )
            if is_unknown.any() and self.input_options.handle_unknown == "error":
                name = test_schema._replace(encoding=merged).coef_names[is_unknown.argmax()]
                raise ValueError(
                    f"The moments have rows of {name!r}, which was not a level in the fit. "
                    'handle_unknown="ignore" gives unknown levels a coefficient of 0.'
                )
            fitted_coef, coef = coef, np.zeros((len(coef), sums.n_features))
            coef[:, indices] = fitted_coef
        path = Solution(coef[None], np.full((1, len(coef)), self.intercept, np.float64))
        return folds.compute_test_errors(GramMatrix(sums), path).at(0)

    def _compute_error_moments(self, batch: Batch, n_jobs: int | None) -> Moments | None:
        """Return the moments of no features, with y and the prediction errors as targets."""
        X, y, weights = batch.data
        self.check_targets(y)
        errors = as_table(y.read() - self.predict(X, n_jobs), "y")
        data = Dataset(Table.empty(X.n_rows), y.concatenate_columns(errors), weights)
        return compute_batch_moments(Batch(data), n_jobs)
