"""Selects the estimator for a `cov_type`, and runs it on rows from memory, batches or Dask."""

import functools
import numbers
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastlin.inference.classical import Estimates
from fastlin.inference.clustered import (
    ClusteredCovariance,
    ClusterSandwich,
    DriscollKraay,
    RunningScoreSums,
    read_cluster_dimensions,
)
from fastlin.inference.heteroskedastic import (
    LEVERAGE_POWERS,
    ExactRowFinder,
    MeatMatrix,
    compute_newey_west,
)
from fastlin.inference.jackknife import Jackknife
from fastlin.inference.scores import RowScores
from fastlin.inference.unit_leverage import AbsorbedSample, HashMomentsReducer, LeaveOutSearch
from fastlin.inference.wald import MAX_OMITTED_FRACTION
from fastlin.inference.whitening import Whitening
from fastlin.inputs import Schema
from fastlin.inputs.parameters import require_choice
from fastlin.inputs.table import EPSILON
from fastlin.kernels.moments.sums import SUM_PRECISION
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg.scale import invert_nonzero
from fastlin.parallel.blas import serial_blas
from fastlin.streaming import Batch, BatchSource
from fastlin.streaming.batches import StreamSource
from fastlin.streaming.files import is_dataset
from fastlin.streaming.source import BatchFunction, IterableSource, MemorySource, Transform

CLUSTER_TYPES = ["cluster", "CR3"]
LAG_TYPES = ["HAC", "DK"]
COV_TYPES = ["nonrobust", *LEVERAGE_POWERS, *CLUSTER_TYPES, *LAG_TYPES]
# A robust standard error above this fraction of the classical one is never treated as zero. In a
# near-perfect fit, the rounding bound alone can exceed a real standard error.
_MAX_ZERO_STDERR_FRACTION = 0.01
# A covariance whose eigenvalues, in units of the classical variances, exceed this is regular.
_MIN_EIGENVALUE = 1e-8


class Covariance(NamedTuple):
    """Each target's covariance, with the units and terms of `Estimates`."""

    cov_type: str
    matrices: Floats
    """They have the rows of `extend_bread`."""
    has_no_variance: np.ndarray
    """For each target and term, whether the residuals cannot estimate its variance."""
    is_zero: np.ndarray
    """Those of the above whose entries in `matrices` are meaningless."""
    directions: Floats
    """Each row is a change to the parameters that one cluster or row alone determines."""
    unrepaired: dict[int, Floats]
    """By target, the original of each two-way covariance that had negative eigenvalues."""
    n_clusters: int | None = None


def check_cov_arguments(
    cov_type: str, maxlags: int | None, has_groups: bool, has_time: bool = False
) -> None:
    """Raise unless `maxlags`, `groups` and `time` are valid for `cov_type`."""
    if re.search("boot|wild", str(cov_type), re.IGNORECASE):
        raise ValueError(
            f"cov_type={cov_type!r} is unavailable, as fastlin has no bootstrap. For few clusters, "
            'use cov_type="CR3", the cluster jackknife. For few rows, use "HC3".'
        )
    require_choice("cov_type", cov_type, COV_TYPES)
    for name, is_given in ("maxlags", maxlags is not None), ("time", has_time):
        if is_given and cov_type not in LAG_TYPES:
            raise ValueError(f'{name} needs cov_type="HAC" or "DK", not {cov_type!r}.')
    if not has_time and (cov_type == "DK" or (cov_type == "HAC" and has_groups)):
        raise ValueError(
            f"cov_type={cov_type!r} for a panel needs time, the argument of ols that names the "
            'column of periods. Without it, groups needs cov_type="cluster" or "CR3".'
        )
    # Driscoll and Kraay's covariance does not depend on the units, but they may be named.
    if has_groups and cov_type not in CLUSTER_TYPES + LAG_TYPES:
        raise ValueError(f'groups needs cov_type="cluster" or "CR3", not {cov_type!r}.')
    if cov_type in LAG_TYPES and not (isinstance(maxlags, numbers.Integral) and int(maxlags) >= 0):
        raise ValueError(f'cov_type="{cov_type}" needs maxlags, an integer >= 0, not {maxlags!r}.')


def compute_covariance(
    estimates: Estimates,
    schema: Schema,
    source: BatchSource | None,
    cov_type: str,
    maxlags: int | None,
    n_jobs: int | None,
    absorbed: AbsorbedSample | None = None,
) -> Covariance:
    """Return the covariance. Raise if `source` has other rows than the model was fitted on.

    For "DK" and "HAC", the `groups` of a batch are its rows' periods.
    """
    prepare = functools.partial(_prepare_batch, schema, estimates.features)
    size = len(estimates.inverse)
    if cov_type == "nonrobust":
        if source:  # Only its checksum is needed.
            _sum_meat_matrix(estimates, prepare, source, None, None, n_jobs)
        inverse = np.eye(size * (1 + estimates.is_ill_conditioned))
        inverse[:size, :size] = estimates.inverse
        matrices = np.multiply.outer(estimates.variances, inverse)
        is_zero = np.zeros((len(matrices), size), bool)
        return Covariance(cov_type, matrices, is_zero, is_zero, np.empty((0, size)), {})
    if source is None:
        raise ValueError(f"cov_type={cov_type!r} needs the data again: pass X and y, or batches.")
    problem = _RobustProblem(estimates, prepare, source, absorbed, n_jobs)
    if cov_type in [*CLUSTER_TYPES, "DK"]:
        clustered, whitened = problem.compute_clustered(cov_type, maxlags)
        matrices, one_way_matrices, n_clusters = clustered
    else:
        matrices, whitened = problem.compute_unclustered(cov_type, maxlags)
        one_way_matrices, n_clusters = [matrices], None
    # In `V_a + V_b - V_ab`, if V_a is zero by construction, then V_b and V_ab estimate the same
    # quantity and their difference is only noise. So a zero in either dimension is enough.
    is_zero = np.any([_is_zero_variance(estimates, V) for V in one_way_matrices], axis=0)
    has_no_variance, directions, unrepaired = is_zero.copy(), whitened, {}
    if len(whitened):
        with serial_blas:
            directions = whitened @ problem.whitening.unwhitener
        limits = MAX_OMITTED_FRACTION * estimates.inverse.diagonal()
        directions *= (directions**2).sum(axis=0) > limits
        has_no_variance[estimates.variances > 0] |= directions.any(axis=0)
    if len(one_way_matrices) == 1:
        is_zero = has_no_variance
    else:
        for t in np.flatnonzero(estimates.variances > 0).tolist():
            # After the repair, a negative variance could be arbitrarily close to zero.
            has_no_variance[t] |= matrices[t].diagonal()[:size] < 0
            if len(whitened) or not _is_regular(estimates, matrices[t], estimates.variances[t]):
                change, is_indefinite = problem.compute_repair(matrices[t], t, whitened)
                if is_indefinite:
                    unrepaired[t] = matrices[t].copy()
                matrices[t] += change
    # Without residuals, robust errors are the classical ones: zero for a perfect fit, and NaN
    # if df_resid is zero.
    has_no_residuals = ~(estimates.variances > 0)
    matrices[has_no_residuals] = estimates.variances[has_no_residuals, None, None]
    return Covariance(
        cov_type, matrices, has_no_variance, is_zero, directions, unrepaired, n_clusters
    )


@dataclass
class _RobustProblem:
    """Computes covariances, with the whitened directions that they omit (see `unit_leverage`).

    Unless absorbed effects cross the clusters or rows, every score is zero in such a direction. So
    a regular covariance proves that there is none, at no cost.
    """

    estimates: Estimates
    prepare: Transform
    source: BatchSource
    absorbed: AbsorbedSample | None
    n_jobs: int | None

    @functools.cached_property
    def whitening(self) -> Whitening:
        """The fit's whitened coordinates."""
        return Whitening(self.estimates)

    @functools.cached_property
    def leave_out_search(self) -> LeaveOutSearch:
        """The search for directions that absorbed effects require."""
        assert self.absorbed
        return LeaveOutSearch(self.estimates, self.whitening, self.absorbed, self.n_jobs)

    def compute_unclustered(self, cov_type: str, maxlags: int | None) -> tuple[Floats, Floats]:
        """Return HC or HAC covariances, and the directions."""
        estimates, source, n_jobs = self.estimates, self.source, self.n_jobs
        power, meat, size = LEVERAGE_POWERS.get(cov_type), None, len(estimates.inverse)
        if maxlags is None:
            # Looking for the rows in the same pass costs a little, so it is done only if needed.
            is_deferred = power or (_can_read_again(source) and not self.absorbed)
            finder = None if is_deferred else ExactRowFinder(estimates, self.whitening)
            total = _sum_meat_matrix(estimates, self.prepare, source, power, finder, n_jobs)
            matrices, meat = total.compute_covariances(estimates), total if finder else None
        elif isinstance(source, MemorySource):
            data, periods = self.prepare(source.get_batch(), n_jobs)
            matrices = compute_newey_west(estimates, data, periods, int(maxlags), n_jobs)
        else:
            raise ValueError('cov_type="HAC" needs X and y in memory.')
        if cov_type == "HC1":
            matrices *= estimates.n_samples / max(estimates.df_resid, 1)
        if self.absorbed:
            if meat and not meat.directions:
                return matrices, np.empty((0, size))
            finder = ExactRowFinder(estimates, self.whitening)
            return matrices, self.leave_out_search.find_row_directions(finder)
        if meat is None:
            if power or self._has_no_directions(matrices):
                return matrices, np.empty((0, size))
            finder = ExactRowFinder(estimates, self.whitening)
            meat = _sum_meat_matrix(estimates, self.prepare, source, None, finder, n_jobs)
        return matrices, np.reshape(meat.directions, (-1, size))

    def compute_clustered(
        self, cov_type: str, maxlags: int | None
    ) -> tuple[ClusteredCovariance, Floats]:
        """Return clustered covariances, and the directions. CR3 raises if there is any."""
        estimates, source, n_jobs = self.estimates, self.source, self.n_jobs
        method: Any = Jackknife(estimates) if cov_type == "CR3" else ClusterSandwich(estimates)
        if maxlags is not None:
            method = DriscollKraay(estimates, int(maxlags))
        crossed = self.absorbed.crossed_dimensions if self.absorbed else []
        hash_moments = []
        if isinstance(source, MemorySource):
            data, groups = source.get_batch()
            groups = read_cluster_dimensions(groups, data.X.n_rows, data.weights)
            source = MemorySource(Batch(data, groups))  # A second pass reuses the codes.
            batch = self.prepare(source.get_batch(), n_jobs)
            with serial_blas:
                result = method.compute_in_memory(estimates, *batch, n_jobs)
        else:
            if cov_type != "CR3" and isinstance(source, IterableSource):
                method = RunningScoreSums(method, estimates)
            functions: list[BatchFunction] = [
                functools.partial(_apply_to_fields, method.reduce_batch)
            ]
            if cov_type != "CR3" and not _can_read_again(source):
                functions.append(HashMomentsReducer(estimates, self.whitening, set()))
            total, *hash_moments = self._reduce(source, functions)
            with serial_blas:
                result = method.finish_stream(estimates, total)
        directions = [estimates.inverse[:0]]
        if cov_type == "CR3" or not ((estimates.variances > 0).any() and estimates.rank):
            return result, directions[0]
        cleared = {d for d, V in enumerate(result.one_way_matrices) if self._has_no_directions(V)}
        for d in crossed:
            directions.append(self.leave_out_search.find_cluster_directions(d))
            cleared.add(d)
        if len(cleared) < len(result.one_way_matrices):
            (moments,) = hash_moments or self._reduce(
                source, [HashMomentsReducer(estimates, self.whitening, cleared)]
            )
            directions.append(moments.find_directions(estimates, self.whitening))
        return result, np.vstack(directions)

    def compute_repair(self, matrix: Floats, t: int, directions: Floats) -> tuple[Floats, bool]:
        """Return what makes target t's covariance positive semi-definite, and whether it was not.

        Negative eigenvalues become zero, in whitened coordinates. First the omitted `directions`
        get the classical variance, so that their noise is not spread over other terms.
        """
        from scipy.linalg import orth

        first, variance = self.whitening.first, self.estimates.variances[t]
        size, unwhitener = self.whitening.size, self.whitening.unwhitener[first:]
        V, whitener = matrix[-size:, -size:][first:, first:], np.eye(size)[first:]
        with serial_blas:
            if self.estimates.is_ill_conditioned:  # V is whitened already.
                unwhitener, whitener = np.hstack([unwhitener, whitener]), whitener[:, first:]
            else:
                whitener = np.asarray(np.linalg.inv(unwhitener[:, first:]), np.float64)
            original = projected = whitener.T @ V @ whitener
            if len(directions):
                basis = orth(directions[:, first:].T, rcond=np.sqrt(MAX_OMITTED_FRACTION))
                complement = np.eye(len(V)) - basis @ basis.T
                projected = complement @ original @ complement + variance * basis @ basis.T
            values, vectors = np.linalg.eigh(projected)
            magnitude = ((np.sqrt(np.abs(V.diagonal())) @ np.abs(whitener)) ** 2).sum()
            is_negative = values < -10 * EPSILON * self.whitening.condition * magnitude
            negative_part = (vectors * (values * is_negative)) @ vectors.T
            change = unwhitener.T @ (projected - original - negative_part) @ unwhitener
        return change, bool(is_negative.any())

    def _has_no_directions(self, matrices: Floats) -> bool:
        """Test the first target that has residuals, since the directions depend only on X."""
        variances = self.estimates.variances
        targets = np.flatnonzero(variances > 0)
        return all(_is_regular(self.estimates, matrices[t], variances[t]) for t in targets[:1])

    def _reduce(self, source: BatchSource, functions: list[BatchFunction]) -> "_Results":
        function = functools.partial(_apply_all, functions)
        return source.transform(self.prepare, self.n_jobs).reduce(function, self.n_jobs)


class _Results(tuple[Any, ...]):
    """The results of several batch functions, which are added elementwise."""

    def __add__(self, other: Any) -> Any:
        return _Results(map(operator.add, self, other))


def _can_read_again(source: BatchSource) -> bool:
    """Return whether a second pass is certain to read the same rows."""
    if not isinstance(source, StreamSource):
        return True
    return isinstance(source.batches, list | tuple) or is_dataset(source.batches)


def _is_regular(estimates: Estimates, matrix: Floats, variance: float) -> bool:
    """Return whether a covariance is positive definite by a margin that rounding cannot give."""
    first = int(not estimates.fit_intercept)
    scale = invert_nonzero(np.sqrt(variance * estimates.inverse.diagonal()[first:]))
    size = len(estimates.inverse)
    scaled = matrix[first:size, first:size] * scale * scale[:, None]
    margin = _MIN_EIGENVALUE * scaled.diagonal().max(initial=1)
    try:
        with serial_blas:
            np.linalg.cholesky(scaled - margin * np.eye(len(scaled)))
    except np.linalg.LinAlgError:
        return False
    return True


def _sum_meat_matrix(
    estimates: Estimates,
    prepare: Transform,
    source: BatchSource,
    power: int | None,
    finder: ExactRowFinder | None,
    n_jobs: int | None,
) -> MeatMatrix:
    row_scores = RowScores(estimates, bool(power))
    function = functools.partial(MeatMatrix.from_batch, row_scores, power, finder)
    meat = source.transform(prepare, n_jobs).reduce(function, n_jobs)
    meat.checksum.require_match(estimates)
    return meat


def _prepare_batch(schema: Schema, features: Ints | None, batch: Batch, _: int | None) -> Batch:
    """Check y's targets, and drop the reference levels from X, as `Estimates` does."""
    data = batch.data
    schema.check_targets(data.y.n_columns, data.y.names)
    if features is None:
        return batch
    return batch._replace(data=data._replace(X=data.X.select(features)))


def _apply_all(functions: list[BatchFunction], batch: Batch, n_jobs: int | None) -> Any:
    return _Results(f(batch, n_jobs) for f in functions) if batch.data.count_samples() else None


def _apply_to_fields(function: Callable[..., Any], batch: Batch, n_jobs: int | None) -> Any:
    return function(*batch, n_jobs)


def _is_zero_variance(estimates: Estimates, covariances: Floats) -> np.ndarray:
    """Return, for each target and term, whether a robust variance is within its rounding error.

    An estimate is `aᵀy` for some vector a, and its robust variance is `Σ (a_gᵀ e_g)²` over the
    clusters or rows g. If every a_g is a combination of X's columns, the residuals e are orthogonal
    to it, so the sum is zero for any y. The bound is invariant to the columns' units and offsets.
    """
    sensitivities, influence_bounds = estimates.sensitivities, estimates.influence_bounds
    from_residuals = np.outer(estimates.residual_scales, sensitivities)
    from_scores = np.outer(np.sqrt(estimates.rss), influence_bounds)
    limits = np.minimum(
        SUM_PRECISION * (from_residuals + from_scores),
        _MAX_ZERO_STDERR_FRACTION * np.outer(np.sqrt(estimates.variances), sensitivities),
    )
    # Strictly below: a perfect fit has limits of zero, as has an intercept that is not fitted.
    return np.sqrt(np.abs(covariances.diagonal(0, 1, 2)[:, : len(sensitivities)])) < limits
