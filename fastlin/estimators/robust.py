"""The base class of the estimators whose loss is not the squared error."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import Tags

from fastlin.estimators.base import LinearModel, SolveResult
from fastlin.estimators.linear_regression import open_summary_source
from fastlin.inference.robust import Derivatives, build_robust_summary
from fastlin.inputs import InputOptions, Schema
from fastlin.inputs.parameters import require_choice, require_flags, require_number
from fastlin.kernels.runtime.jit import Floats
from fastlin.linalg.scale import invert_nonzero
from fastlin.matrix.batches import BatchMatrix
from fastlin.moments import CentredSums, Moments
from fastlin.moments.moments import compute_batch_moments, sum_moments
from fastlin.parallel import threads
from fastlin.solvers.solution import Solution
from fastlin.streaming import Batch, BatchSource, ColumnRoles, open_arrays, open_batches
from fastlin.streaming.source import BatchFunction, MemorySource

_MAX_FEATURES = 2048


class RobustModel(LinearModel):
    """A model that is fitted in a few passes over rows in memory, in a stream or in Dask."""

    alpha: float
    _checksum: Floats | None
    """Identifies the training data. It is None after a penalised fit, which has no summary."""
    _loss_parameters: Floats
    """The fitted quantiles, or the largest residual of an inlier."""
    _marks_unused_on_read = False

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model to data in memory or in Dask. An error leaves the model unchanged."""
        return self._fit_source(lambda options: open_arrays(options, X, y, sample_weight))

    def fit_batches(
        self,
        batches: Any,
        *,
        target: str | Sequence[str] | None = None,
        features: Sequence[str] | None = None,
        weights: str | None = None,
        progress: bool = False,
    ) -> Self:
        """Fit the model to all the rows of a stream, in several passes and bounded memory.

        The arguments are those of `LinearRegression.fit_batches`, but `batches` must give the same
        rows each time that it is read. It may also be a function that returns the batches.
        """
        roles = ColumnRoles.from_arguments(target, features, weights)
        return self._fit_source(
            lambda options: _open_repeatedly(
                batches, lambda b: open_batches(options, b, roles, progress)
            )
        )

    def summary(
        self,
        X: Any = None,
        y: Any = None,
        sample_weight: Any = None,
        *,
        cov_type: str = "robust",
        groups: Any = None,
        batches: Any = None,
        target: str | Sequence[str] | None = None,
        features: Sequence[str] | None = None,
        weights: str | None = None,
    ) -> Any:
        """Return a `RobustSummary` with sandwich errors, or a list for a list of quantiles.

        It needs `alpha=0` and the fit's data, which is passed as for `LinearRegression.summary`.
        `cov_type` is "robust", which allows for heteroskedasticity, or "cluster" with `groups`.
        """
        predictor, n_jobs = self._get_predictor(), self.n_jobs
        self._require_not_compact("standard errors")
        if self._checksum is None:
            raise ValueError("Standard errors are not valid for a penalised fit. Fit with alpha=0.")
        require_choice("cov_type", cov_type, ["robust", "cluster"])
        if groups is not None and cov_type != "cluster":
            raise ValueError(f'groups needs cov_type="cluster", not {cov_type!r}.')
        if X is None and batches is None:
            raise ValueError("summary needs the fit's data again: pass X and y, or batches.")
        schema = predictor.schema._replace(n_targets=1, y_is_vector=True)
        options = predictor.input_options._replace(schema=schema)
        arrays, roles = (X, y, sample_weight), (target, features, weights)
        source = _open_repeatedly(
            batches, lambda b: open_summary_source(options, arrays, groups, b, roles)
        )
        moments = sum_moments(source, n_jobs)
        checksum = _compute_checksum(moments.sums)
        schema = schema._replace(target_names=schema.target_names or moments.target_names)
        if checksum.shape != self._checksum.shape or not np.allclose(
            checksum, self._checksum, 0, 1e-9
        ):
            raise ValueError(
                "The data is not that of the fit. Pass the X, y and sample_weight that the model "
                "was fitted on."
            )
        coef = np.atleast_2d(predictor.coef)
        intercepts, results = np.full(len(coef), predictor.intercept), []
        for k, parameter in enumerate(self._loss_parameters.tolist()):
            solution = Solution(coef[[k]], intercepts[[k]])
            derivatives = self._build_derivatives(parameter, source, solution)
            rounding = 1e-12 * np.abs(intercepts[k])
            if not derivatives.bandwidth > rounding:
                raise ValueError(
                    "The residuals have no scale from which to estimate standard errors: either "
                    "the model fits about half of the rows or more exactly, or epsilon is 1."
                )
            arguments = derivatives, bool(self.fit_intercept), cov_type, n_jobs
            results.append(build_robust_summary(source, schema, solution, *arguments))
        return results if predictor.coef.ndim > 1 else results[0]

    def _fit_source(self, open_source: Callable[[InputOptions], BatchSource]) -> Self:
        require_flags(self, "fit_intercept")
        require_number("alpha", self.alpha)
        threads.check_n_jobs(self.n_jobs)
        self._check_parameters()
        source = open_source(options := self._build_input_options())
        moments = source.reduce(functools.partial(_sum_batch, type(self).__name__), self.n_jobs)
        _check_shape(type(self).__name__, schema := moments.schema)
        if not schema.y_is_vector:
            message = "A column-vector y was passed when a 1d array was expected."
            warnings.warn(message, DataConversionWarning, stacklevel=3)
        if not isinstance(source, MemorySource):  # Give each batch the columns of all batches.
            source = open_source(options._replace(schema=schema, should_warn_on_names=False))
        with threads.ThreadLimit(self.n_jobs):
            fit = self._solve(BatchMatrix(moments.sums, source, self.n_jobs), schema)
        schema = schema._replace(
            encoding=moments.sums.mark_unused_levels(), y_is_vector=np.ndim(fit[1]["n_iter_"]) == 0
        )
        if not schema.y_is_vector:  # The outputs are quantiles, not named targets.
            schema = schema._replace(target_names=None)
        checksum = None if self.alpha else _compute_checksum(moments.sums)
        return self._set_solution(fit, schema, n_samples_=moments.n_samples, _checksum=checksum)

    def _check_parameters(self) -> None:
        """Raise if a parameter is invalid."""
        raise NotImplementedError

    def _solve(self, matrix: BatchMatrix, schema: Schema) -> SolveResult:
        """Return the solution and the other fitted attributes."""
        raise NotImplementedError

    def _build_derivatives(
        self, parameter: float, source: BatchSource, solution: Solution
    ) -> Derivatives:
        """Return the loss's derivatives, for one of `_loss_parameters`."""
        raise NotImplementedError

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


@dataclasses.dataclass
class _ReopenedSource(BatchSource):
    """Batches that a function returns anew for each pass."""

    open_source: Callable[[], BatchSource]

    def _reduce(self, function: BatchFunction, n_jobs: int | None) -> Any:
        return self.open_source().reduce(function, n_jobs)


def _open_repeatedly(batches: Any, open_source: Callable[[Any], Any]) -> BatchSource:
    if isinstance(batches, Iterator):
        raise ValueError(
            f"This model reads the batches several times, but a {type(batches).__name__} is "
            "exhausted after one pass. Pass a function that returns it, a list or a dataset."
        )
    if callable(batches):
        return _ReopenedSource(lambda: open_source(batches()))
    return open_source(batches)


def _sum_batch(model_name: str, batch: Batch, n_jobs: int | None) -> Moments | None:
    _check_shape(model_name, batch.data.schema)
    return compute_batch_moments(batch, n_jobs)


def _check_shape(model_name: str, schema: Schema) -> None:
    if schema.n_targets != 1:
        raise ValueError(
            f"y should be a 1d array for {model_name}, but it has {schema.n_targets} columns. "
            "Fit a model for each, as sklearn.multioutput.MultiOutputRegressor does."
        )
    if schema.n_features > _MAX_FEATURES:
        raise ValueError(
            f"X has {schema.n_features:,} columns, counting each level, but the limit for "
            f"{model_name} is {_MAX_FEATURES:,}. Drop columns, or merge rare levels."
        )


def _compute_checksum(sums: CentredSums) -> Floats:
    """Return the row count, and numbers of order 1 that change with the weights, X or y."""
    inverse_norms = invert_nonzero(sums.norms * (sums.deviations > 0))
    correlations = sums.products[0, :, -1] * inverse_norms[:-1] * inverse_norms[-1]
    sizes = np.append(np.hypot(sums.deviations, sums.user_means), sums.total_weight)
    return np.concatenate([[sums.n_samples], correlations, np.log(sizes + (sizes == 0))])
