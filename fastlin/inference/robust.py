"""Sandwich errors for Huber and quantile regression.

    V = H⁻¹ (Σ s sᵀ) H⁻¹,  H = Σ weight · curvature · z zᵀ,  s = weight · score · z,  z = [1, x]

The score and the curvature are the loss's first and second derivatives in the residual. A
least-squares fit of `score / curvature`, weighted by `weight · curvature`, has the same H and s, so
the code for its robust errors does the work.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from fastlin.inference.classical import Estimates
from fastlin.inference.covariance import compute_covariance
from fastlin.inference.heteroskedastic import multiply_sandwich
from fastlin.inference.summary import Summary, build_summaries
from fastlin.inference.whitening import extend_bread
from fastlin.inputs import Dataset, Schema, as_table
from fastlin.kernels.runtime.jit import Floats
from fastlin.matrix import GramMatrix
from fastlin.matrix.prediction import predict
from fastlin.moments import CentredSums
from fastlin.moments.moments import compute_batch_moments, sum_moments
from fastlin.serialization.pickling import public
from fastlin.solvers.solution import Solution
from fastlin.solvers.unpenalised import NormalEquations
from fastlin.streaming import Batch, BatchSource

_MIN_CURVATURE = 1e-10  # It replaces zero, which would give an infinite `score / curvature`.
_MAX_BANDWIDTH_ROWS = 200_000  # About this many residuals, at most, determine a bandwidth.
_LEAST_SQUARES_FIELDS = "residual_std r2 adjusted_r2 f_value f_p_value log_likelihood aic bic"


@public
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class RobustSummary(Summary):
    """The `Summary` of a Huber or quantile fit. Statistics of the squared error are NaN."""

    method: str

    def _format_notes(self) -> list[str]:
        return [self._format_title(self.method), *super()._format_notes()[3:]]


class Derivatives(NamedTuple):
    """The derivatives of Huber's loss, or of a quantile's if `quantile` is given."""

    bandwidth: float
    """The largest residual of Huber's inliers, or the standard deviation of a Gaussian kernel."""
    quantile: float | None = None

    def evaluate(self, residuals: Floats) -> tuple[Floats, Floats]:
        """Return the scores and the curvatures, in units that make the largest curvature 1."""
        h, q = self
        if q is None:
            return residuals.clip(-h, h), (np.abs(residuals) <= h).astype(np.float64)
        # A row on the plane has a score of zero, whichever sign rounding gives its residual.
        scores = (q - (residuals < 0)) * (np.abs(residuals) > 1e-7 * h)
        kernel = np.exp(-(np.minimum(np.abs(residuals) / h, 10) ** 2) / 2)
        return scores * h * math.sqrt(2 * math.pi), kernel


def estimate_bandwidth(
    source: BatchSource, solution: Solution, quantile: float, n_samples: int, n_jobs: int | None
) -> float:
    """Return Hall and Sheather's bandwidth, in units of y, for Powell's kernel estimate of H."""
    z = special.ndtri(quantile)
    density = math.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    width = (special.ndtri(0.975) ** 2 * 1.5 * density**2 / (2 * z * z + 1) / n_samples) ** (1 / 3)
    while not width < quantile < 1 - width:
        width /= 2
    step = n_samples // _MAX_BANDWIDTH_ROWS | 1
    residuals = np.concatenate(
        source.reduce(functools.partial(_sample_residuals, solution, step), n_jobs)
    )
    scale = min(np.ptp(np.quantile(residuals, [0.25, 0.75])) / 1.34, residuals.std(ddof=1))
    return float(scale * (special.ndtri(quantile + width) - special.ndtri(quantile - width)))


def build_robust_summary(
    source: BatchSource,
    schema: Schema,
    solution: Solution,
    derivatives: Derivatives,
    fit_intercept: bool,
    cov_type: str,
    n_jobs: int | None,
) -> RobustSummary:
    """Return the summary of one fit, with a `cov_type` of "robust" or "cluster"."""
    linearised = source.transform(functools.partial(_linearise, solution, derivatives), n_jobs)
    matrix = GramMatrix(_restore_fill_values(sum_moments(linearised, n_jobs).sums, schema))
    estimates = Estimates(NormalEquations.from_matrix(matrix, fit_intercept, solution.coef))
    kind = "HC1" if cov_type == "robust" else cov_type
    covariance = compute_covariance(estimates, schema, linearised, kind, None, n_jobs)
    h, q = derivatives
    if q is not None and cov_type == "robust":
        # The scores of a quantile have a known variance, which is more stable than their squares.
        sums = _restore_fill_values(source.reduce(_sum_with_squared_weights, n_jobs).sums, schema)
        sums = sums.without_targets(estimates.features)
        score_scale = estimates.sums.units.target_norms.to_scaled(np.array([h]))[0]
        variance = q * (1 - q) * 2 * math.pi * score_scale**2
        matrices = variance * multiply_sandwich(estimates, sums, extend_bread(estimates))[None]
        covariance = covariance._replace(matrices=matrices)
    (summary,) = build_summaries(estimates, schema, solution, covariance)
    fields = {field.name: getattr(summary, field.name) for field in dataclasses.fields(summary)}
    fields |= dict.fromkeys(_LEAST_SQUARES_FIELDS.split(), math.nan)
    fields |= {"cov_type": cov_type, "weights_type": None}
    return RobustSummary(**fields, method="Huber regression" if q is None else f"Quantile {q:g}")


def _restore_fill_values(sums: CentredSums, schema: Schema) -> CentredSums:
    """Imputed moments take the means for their own weights, but the fit's columns must be kept."""
    fill_values = schema.encoding and schema.encoding.fill_values
    return sums.with_fill_values(np.array(fill_values)) if fill_values else sums


def _compute_residuals(solution: Solution, data: Dataset, n_jobs: int | None) -> Floats:
    return (data.y.read() - predict(data.X, solution.coef, solution.intercept, n_jobs))[:, 0]


def _sample_residuals(solution: Solution, step: int, batch: Batch, n_jobs: int | None) -> Any:
    data = batch.data.take(range(0, batch.data.X.n_rows, step))
    return [_compute_residuals(solution, data, n_jobs)[data.read_weights() > 0]]


def _linearise(
    solution: Solution, derivatives: Derivatives, batch: Batch, n_jobs: int | None
) -> Batch:
    data = batch.data
    scores, curvatures = derivatives.evaluate(_compute_residuals(solution, data, n_jobs))
    curvatures = np.maximum(curvatures, _MIN_CURVATURE)
    weights = as_table(curvatures * data.read_weights(), "sample_weight")
    return batch._replace(data=Dataset(data.X, as_table(scores / curvatures, "y"), weights))


def _sum_with_squared_weights(batch: Batch, n_jobs: int | None) -> Any:
    weights = batch.data.weights and as_table(batch.data.read_weights() ** 2, "sample_weight")
    return compute_batch_moments(Batch(batch.data._replace(weights=weights)), n_jobs)
