"""The working-set method: minimise `MSE / 2 + alpha · (Σ l1·|coef| + ½ Σ l2·coef²)` on a subset.

Features outside the set have coef = 0. The set grows until none of them is a KKT violator:

    |neg_gradient| > alpha · l1

A path is solved a batch of alphas at a time, on the features that are predicted to be active in
the batch. One pass over X then checks the whole batch, whose solutions are accepted up to the
first alpha that has a violator. `_Search._select_step` lists the alternatives to that step.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg.cholesky import is_well_conditioned
from fastlin.linalg.scale import invert_nonzero
from fastlin.matrix import RowMatrix
from fastlin.moments import MAX_FEATURES
from fastlin.parallel.blas import serial_blas
from fastlin.parallel.progress import report_step
from fastlin.solvers import ties
from fastlin.solvers.dispatch import estimate_moments_cost_in_passes, solve_concurrently
from fastlin.solvers.dual.elastic_net import DualSolver, should_use_dual
from fastlin.solvers.gram.elastic_net import Correlations, is_below_tolerance
from fastlin.solvers.iterative.elastic_net import iterate_elastic_net
from fastlin.solvers.problem import Options, Penalties
from fastlin.solvers.solution import Convergence, Solution
from fastlin.solvers.working_set.sets import CachedWorkingSet, make_working_set

_TOLERANCE = 1e-13  # For a standardised gradient. It is slightly above its rounding error.
_MAX_PRUNED_RETRIES = 20  # After this many at one alpha, retain all features, to prevent cycling.
_MAX_BATCH_SIZE = 16  # With this many alphas, a pass is bound by arithmetic and not by memory.
_MIN_ALPHA_RATIO = 0.65  # Of a batch's last alpha to its first. Predictions fail below it.
_MAX_GROWTH = 5  # The most KKT violators to add for each active feature.
_MAX_ELEMENTS_FOR_EARLY_GROWTH = 1 << 22  # Up to here, an oversized set costs less than a retry.
_MAX_ACTIVE_FRACTION = 0.9  # A set with a larger fraction of active features was too small.
_MIN_PASSES = 60  # Iterating takes about this many passes if the features are well conditioned.
_SATURATED_PASS_FACTOR = 6  # Multiplies that if the active features may near the rows in number.
_ITERATIVE_RETRY_GROWTH = 1.5  # With this many times the active features, iterating gets more time.
_MIN_CONTINUATION_RATIO = 8  # Of the current solution's alpha to the requested one.
_MAX_CONTINUATION_L2 = 0.01  # A larger standardised L2 penalty keeps any set well conditioned.
_MAX_UNRESOLVED_FEATURES = 1500  # More would take minutes in double-double.
_MAX_WEAK_FEATURES = 256  # The moments of more would cost as much as iterating saves.
_MAX_TIED_FEATURES = 8192  # More would need gigabytes for their moments.
_MAX_PROBE_STEPS = 5000
_NO_FEATURES = np.empty(0, np.int64)


class _Batch(NamedTuple):
    """The input of a step: the next unsolved alphas, and the features predicted to be active."""

    alphas: Floats
    candidates: Ints
    is_last: bool


_StepResult = tuple[Ints, Floats, Ints]
"""Features, their coefficients at a prefix of a batch's alphas, and `n_iter` at all of them."""
_Segment = tuple[Ints, np.ndarray]
"""Features, and a row of their values for each of some consecutive alphas."""


def solve_path_on_working_set(
    rows: RowMatrix, penalties: Penalties, alphas: Floats, starts: Floats, options: Options
) -> Solution:
    """Solve as `solve_lasso_path` does, forming moments only for the candidate features."""

    def solve_target(k: int) -> Solution:
        return _Search(rows.with_target(k), penalties, options, starts[k]).solve_path(alphas)

    with serial_blas:
        jobs = [functools.partial(solve_target, k) for k in range(len(starts))]
        return Solution.stack_targets(solve_concurrently(jobs, rows, options.n_jobs))


class _Search:
    """One target's rows, the penalties at an alpha of one, and the current solution."""

    def __init__(
        self, rows: RowMatrix, penalties: Penalties, options: Options, start: Floats
    ) -> None:
        self.rows, self.penalties, self.options = rows, penalties, options
        rms = rows.compute_rms(options.fit_intercept)
        self.rms, self.scale, self.target_rms = rms, invert_nonzero(rms[:-1]), rms[-1]
        self.rounding = np.where(rms[:-1] > 0, _TOLERANCE * rms[-1] * rms[:-1], np.inf)
        self.scaled_l2 = (penalties.l2[0] * self.scale**2)[self.scale > 0]
        self.excess = np.empty((0, 0))
        """By how much each of the last checked gradients exceeds its L1 penalty."""
        self.can_tie = penalties.l1.any() and not self.scaled_l2.all()
        self.working_set, self.coef = make_working_set(rows, options), start * (self.scale > 0)

    def solve_path(self, alphas: Floats) -> Solution:
        """Solve for each of the decreasing alphas."""
        self._set_solution(self.coef, alphas[0])
        # Along a path, a set that caches its columns reuses most of its products.
        reuses_products = len(alphas) > 1 and isinstance(self.working_set, CachedWorkingSet)
        can_iterate = self.rows.data.X.is_sparse and not reuses_products
        self.min_iterative_features = 0 if can_iterate else np.inf
        self.allow_continuation, self.has_iterated = True, False
        self.mask_segments: list[_Segment] = []
        """The sign masks of the solutions so far. They are zero where the optimum is unique."""
        segments, n_iter = self._run_steps(alphas, is_final=True)
        n_iter = n_iter.clip(max=self.options.max_iter)
        features, coef = _join_segments(segments)
        if self.can_tie and any(len(tied) for tied, _ in self.mask_segments):
            features, coef = self._break_ties(alphas, features, coef)
        convergence = Convergence(n_iter, self.neg_gradients[-1:].copy(), np.array([self.mse]))
        return Solution(coef[:, None], np.zeros(n_iter.shape), features, convergence=convergence)

    def _run_steps(self, alphas: Floats, is_final: bool) -> tuple[list[_Segment], Ints]:
        """Run the outer loop. Return each step's active features and path, and `n_iter`."""
        segments, n_iter = [], np.zeros((len(alphas), 1), np.int64)
        n_solved, size = 0, _MAX_BATCH_SIZE
        while n_solved < len(alphas):
            batch = self._build_batch(alphas[n_solved:], size, is_final)
            report_step()
            run_step = self._select_step(batch)
            if (result := run_step(batch)) is None:  # Continuation only moves the starting point.
                continue
            features, path, step_n_iter = result
            is_active = path.any(axis=0)
            segments.append((features[is_active], path[:, is_active]))
            n_iter[n_solved : n_solved + len(batch.alphas)] += step_n_iter
            n_solved += len(path)
            size = min(max(2 * len(path), size // 2, 1), _MAX_BATCH_SIZE)
        return segments, n_iter

    def _build_batch(self, unsolved: Floats, max_size: int, is_final: bool) -> _Batch:
        alphas = unsolved[:max_size]
        alphas = alphas[alphas >= _MIN_ALPHA_RATIO * alphas[0]]
        is_last = is_final and len(alphas) == len(unsolved)
        return _Batch(alphas, self._predict_candidates(alphas[-1]), is_last)

    def _select_step(self, batch: _Batch) -> Callable[[_Batch], _StepResult | None]:
        if should_use_dual(self.rows, len(batch.candidates), batch.alphas[-1] * self.scaled_l2):
            return self._solve_dual
        if len(self.retained) >= self.min_iterative_features and self._should_iterate(batch):
            return self._solve_iterative
        if self.allow_continuation and len(self._plan_continuation(batch.alphas[0])):
            return self._run_continuation
        return self._solve_on_set

    def _solve_dual(self, batch: _Batch) -> _StepResult:
        """Solve every alpha on the n×n products of the rows."""
        path = np.array([self._dual_solver.solve(alpha) for alpha in batch.alphas])
        self._set_solution(path[-1], batch.alphas[-1])
        return np.arange(path.shape[1]), path, np.ones((len(path), 1), np.int64)

    def _solve_iterative(self, batch: _Batch) -> _StepResult:
        """Solve by conjugate gradients, up to the first alpha that does not converge in time."""
        ((l1,), (l2,)), p, n_alphas = self.penalties, len(self.coef), len(batch.alphas)
        path, n_iter = np.empty((n_alphas, p)), np.zeros((n_alphas, 1), np.int64)
        for k, alpha in enumerate(batch.alphas):
            path[k], n_iter[k], is_optimal = iterate_elastic_net(
                self.rows, alpha * l1, alpha * l2, self.coef, self.options, n_alphas
            )
            if not is_optimal:  # It may have far too many non-zeros for a set to start from.
                n_active = max(int(np.count_nonzero(path[k])), len(self.retained), 1)
                self.min_iterative_features = _ITERATIVE_RETRY_GROWTH * n_active
                return np.arange(p), path[:k], n_iter
            self._set_solution(path[k], alpha)
            self.has_iterated = True
            self.excess = self.options.project_gradient(self.neg_gradients) - alpha * l1
            self._record_masks(np.array([alpha]), self.retained, path[None, k, self.retained], True)
        return np.arange(p), path, n_iter

    def _run_continuation(self, batch: _Batch) -> None:
        """Solve larger alphas, only to get a warm start. The batch itself stays unsolved."""
        alphas = self._plan_continuation(batch.alphas[0])
        self.allow_continuation, self.kkt_violators = False, _NO_FEATURES
        n_segments = len(self.mask_segments)
        self._run_steps(alphas, is_final=False)
        del self.mask_segments[n_segments:]

    def _solve_on_set(self, batch: _Batch) -> _StepResult:
        """Solve on the candidates' moments, up to the first alpha that has a KKT violator."""
        alphas, candidates, is_last = batch
        if len(candidates) > MAX_FEATURES:
            raise ValueError(
                f"The working set needs {len(candidates):,} features, but the limit is "
                f"{MAX_FEATURES:,}. Increase alpha or l1_ratio."
            )
        self.working_set.include_features(candidates)
        path, convergence, is_violator = self._solve_and_check(alphas, refine_last=False)
        # Refinement is slow, so it is deferred until the set has no violators.
        if is_last and self.working_set.is_ill_conditioned and not is_violator.any():
            path, convergence, is_violator = self._solve_and_check(alphas, refine_last=True)
        features, self.mse = self.working_set.features, convergence.mse[0]
        self.coef = np.zeros(len(self.coef))
        n_accepted = int(np.append(is_violator.any(axis=1), True).argmax())
        self.coef[features] = path[min(n_accepted, len(path) - 1)]
        self.n_retries: int = 0 if n_accepted else self.n_retries + 1
        should_prune = self.n_retries < _MAX_PRUNED_RETRIES
        self.retained = features[path.any(axis=0)] if should_prune else features
        self.was_too_small = np.mean(path[-1] != 0) > _MAX_ACTIVE_FRACTION
        self.kkt_violators = _NO_FEATURES
        if n_accepted < len(alphas):
            violators = np.flatnonzero(is_violator[n_accepted])
            excess = self._compute_violations(self.neg_gradients[n_accepted], alphas[n_accepted])
            self.kkt_violators = violators[np.argsort(excess[violators])]
        if n_accepted:
            may_tie = True if convergence.may_tie is None else convergence.may_tie[:n_accepted, 0]
            self._record_masks(alphas[:n_accepted], features, path[:n_accepted], may_tie)
        return features, path[:n_accepted], convergence.n_iter

    def _record_masks(
        self, alphas: Floats, features: Ints, path: Floats, may_tie: np.ndarray | bool
    ) -> None:
        """Append to `mask_segments`. `may_tie` covers only ties among the `features` of `path`."""
        if not self.can_tie:
            return
        neg_gradients, rms = self.neg_gradients[: len(path)], self.rms
        tolerance = ties.compute_tie_tolerances(path, rms[features], self.target_rms).max()
        is_candidate = self.excess[: len(path)] > -tolerance * rms[:-1]
        is_candidate[:, features] = False
        may_tie = may_tie | is_candidate.any(axis=1)
        if not may_tie.any():
            self.mask_segments.append((_NO_FEATURES, np.empty((len(path), 0))))
            return
        columns = np.append(features, np.flatnonzero(is_candidate.any(axis=0)))
        coef = np.pad(path, [(0, 0), (0, len(columns) - len(features))])
        penalties, rms = self.penalties.scale(alphas, columns), rms[np.append(columns, -1)]
        masks = ties.compute_sign_masks(
            coef, neg_gradients[:, columns], penalties, rms, self.options
        )
        masks[~may_tie] = 0
        self.mask_segments.append((columns[masks.any(axis=0)], masks[:, masks.any(axis=0)]))

    def _break_ties(self, alphas: Floats, features: Ints, coef: Floats) -> tuple[Ints, Floats]:
        """Return the features and the path of the optima that have the minimum norm."""
        tied, masks = _join_segments(self.mask_segments, np.int8)
        tied, masks = tied[masks.any(axis=0)], masks[:, masks.any(axis=0)]
        if self.has_iterated:  # There may be too many features for their correlations.
            is_dependent = self._probe_dependence(tied)
            tied, masks = tied[is_dependent], masks[:, is_dependent]
        union = np.union1d(features, tied)
        coef = Solution(coef, np.empty(0), union.searchsorted(features)).expand(len(union)).coef
        for block in ties.split_into_blocks(self.rows, tied):
            if len(block) > _MAX_TIED_FEATURES:
                self.options.warn_once(
                    f"to the optimum of minimum norm, as {len(block):,} related features may tie. "
                    "Increase alpha, or use l1_ratio < 1"
                )
                continue
            gram = self.working_set.compute_correlations(tied[block])
            columns = union.searchsorted(tied[block])
            penalties = self.penalties.scale(alphas, union) if len(block) == len(union) else None
            coef[:, columns] = ties.select_minimum_norm(
                self.rows,
                tied[block],
                gram,
                masks[:, block],
                coef[:, columns],
                penalties,
                self.options,
            )
        return union, coef

    def _probe_dependence(self, features: Ints) -> np.ndarray:
        """Return a mask that includes all of `features` that depend on each other."""
        model, scale = np.zeros(len(self.rms)), self.scale[features]

        def matvec(vector: Floats) -> Floats:
            model[features] = vector * scale
            return self.rows.covariance_matvec(model, self.options.fit_intercept)[features] * scale

        max_steps = estimate_moments_cost_in_passes(self.rows, len(features))
        return ties.probe_dependence(matvec, len(features), min(max_steps, _MAX_PROBE_STEPS))

    @functools.cached_property
    def _dual_solver(self) -> DualSolver:
        return DualSolver(self.rows, self.penalties, self.options)

    def _set_solution(self, coef: Floats, alpha: float) -> None:
        neg_gradient, self.mse = self.rows.evaluate_residuals(coef, self.options.fit_intercept)
        self.checked_alphas, self.neg_gradients = np.array([alpha]), neg_gradient[None]
        self.coef, self.retained, self.n_retries = coef, np.flatnonzero(coef), 0
        self.was_too_small = False
        """Whether nearly all of the last set became active. Then most violators will too."""
        self.kkt_violators = _NO_FEATURES
        """Those at the first unsolved alpha, in increasing order of violation."""

    def _should_iterate(self, batch: _Batch) -> bool:
        """Return whether iterating on the rows is likely to be faster, and is accurate enough."""
        n, p = self.rows.data.X.n_rows, len(self.scale)
        n_new = self.was_too_small * min(len(self.kkt_violators), n)
        size = max(len(batch.candidates), len(self.retained) + n_new)
        factor = _SATURATED_PASS_FACTOR if n < min(2 * size, p) else 1
        n_passes = _MIN_PASSES * len(batch.alphas) * factor
        if estimate_moments_cost_in_passes(self.rows, size) < n_passes:
            return False
        l1 = self._standardise_l1(batch.alphas[-1])
        if not is_below_tolerance(l1, 0 * l1).any():
            return bool(l1.any())
        # A penalty that is lost in rounding, as an unscaled column's is, matters only among
        # features that nearly depend on each other.
        weak = np.flatnonzero(is_below_tolerance(l1, 0 * l1) | ((l1 == 0) & (self.scale > 0)))
        if len(weak) > _MAX_WEAK_FEATURES:
            return False
        gram = Correlations.from_rows(self.rows, weak, self.options.fit_intercept).gram
        return is_well_conditioned(gram, np.ones(len(weak)))

    def _plan_continuation(self, alpha: float) -> Floats:
        """Return alphas to solve first, if `alpha` is small and the set nears the rows in size.

        A direct solve would activate far more features than rows, and drop them one by one.
        """
        n, l1 = self.rows.data.X.n_rows, self.penalties.l1[0, self.kkt_violators]
        if not (n / 3 < len(self.retained) and n < len(self.scale) and len(l1) and alpha):
            return np.empty(0)
        current = (np.abs(self.neg_gradients[0, self.kkt_violators]) * invert_nonzero(l1)).max()
        has_strong_penalty = alpha * self.scaled_l2.min() > _MAX_CONTINUATION_L2
        if current < _MIN_CONTINUATION_RATIO * alpha or has_strong_penalty:
            return np.empty(0)
        count = min(int(2 * np.log(current / alpha)), _MAX_BATCH_SIZE)
        return np.geomspace(current, alpha, count + 1)[1:-1]

    def _solve_and_check(
        self, alphas: Floats, refine_last: bool
    ) -> tuple[Floats, Convergence, np.ndarray]:
        """Return the set's coefficients, their convergence, and the KKT violators by alpha."""
        solution = self.working_set.solve(self.penalties, alphas, self.coef, refine_last)
        features, path = self.working_set.features, solution.coef[:, 0]
        assert solution.convergence
        neg_gradients = self.working_set.compute_neg_gradients(path)
        neg_gradients[-1, features] = solution.convergence.neg_gradient[0]
        self.checked_alphas, self.neg_gradients = alphas, neg_gradients
        limits = alphas[:, None] * self.penalties.l1
        limits += self.rounding
        self.excess = np.subtract(self.options.project_gradient(neg_gradients), limits, out=limits)
        is_violator = self.excess > 0
        is_violator[:, features] = False
        # If the solve left every previous violator at zero, their violations were rounding error:
        # moments are more precise than gradients computed from the rows.
        previous = self.kkt_violators
        if len(previous) and not np.isin(features[path[0] != 0], previous).any():
            is_violator[0] = False
        return path, solution.convergence, is_violator

    def _predict_candidates(self, alpha: float) -> Ints:
        """Return the features that may be active down to `alpha`, or all if most will be."""
        n, p, retained = self.rows.data.X.n_rows, len(self.scale), self.retained
        # Adding this many features costs about as much as a pass for the gradient does.
        n_new = min(max(int(1.2 * p**0.5), len(retained) // 2), p)
        if p <= min(n, MAX_FEATURES):
            # Correlated features often saturate the first set too, so large X waits for a second.
            if self.was_too_small and self.n_retries > (n * p > _MAX_ELEMENTS_FOR_EARLY_GROWTH):
                n_expected = len(self.kkt_violators) * 5 // 4
                n_new = max(n_new, min(n_expected, _MAX_GROWTH * len(retained), p))
            # A feature with no real effect still has a standardised gradient of about 1 / √n.
            scaled_l1 = self._standardise_l1(alpha)
            has_weak_penalty = scaled_l1.any() and np.mean(scaled_l1 > 0.1 / n**0.5) < 0.3
            if has_weak_penalty or 2 * (len(retained) + n_new) > p:
                return np.arange(p)
        violations = self._compute_violations(self._extrapolate_neg_gradient(alpha), alpha)
        violations = np.where(self.scale > 0, violations, -np.inf)
        violations[retained] = -np.inf
        is_candidate = np.zeros(p, bool)
        is_candidate[retained] = is_candidate[self.kkt_violators[-n_new:]] = True
        is_candidate[self._find_unresolved(alpha)] = True
        is_candidate[np.argpartition(violations, -n_new)[-n_new:]] = True
        return np.flatnonzero(is_candidate)

    def _extrapolate_neg_gradient(self, alpha: float) -> Floats:
        """Extrapolate from `checked_alphas`. It is linear in alpha while no sign changes."""
        alphas, last = self.checked_alphas, self.neg_gradients[-1]
        earlier = (len(alphas) - 1) // 2
        if not (interval := alphas[earlier] - alphas[-1]):
            return last
        return last + (last - self.neg_gradients[earlier]) * ((alphas[-1] - alpha) / interval)

    def _find_unresolved(self, alpha: float) -> Ints:
        """Return the features whose KKT violations could be below the gradient's rounding."""
        l1, l2 = self._standardise_l1(alpha), alpha * self.penalties.l2[0] * self.scale**2
        if not len(unresolved := np.flatnonzero(is_below_tolerance(l1, l2))):
            return unresolved
        if len(unresolved) <= _MAX_UNRESOLVED_FEATURES:
            return np.append(unresolved, np.flatnonzero((l1 == 0) & (self.scale > 0)))
        if l1[unresolved].min() < _TOLERANCE:
            self.can_tie = False  # Every feature would look tied, which is slow to resolve.
            self.options.warn_once(
                "verifiably, as the L1 penalty is lost in rounding. Increase alpha"
            )
        return _NO_FEATURES

    def _compute_violations(self, neg_gradient: Floats, alpha: float) -> Floats:
        """Return by how much each standardised gradient exceeds its L1 penalty."""
        excess = self.options.project_gradient(neg_gradient) - alpha * self.penalties.l1[0]
        return excess * self.scale

    def _standardise_l1(self, alpha: float) -> Floats:
        return alpha * self.penalties.l1[0] * self.scale / (self.target_rms or 1)


def _join_segments(segments: list[_Segment], dtype: type[np.generic] = np.float64) -> _Segment:
    """Return the union of the segments' features, and the concatenated path."""
    # Feature 0 is always listed, so that no caller has to handle a table without columns.
    features = np.unique(np.concatenate([[0], *(active for active, _ in segments)]))
    coef, point = np.zeros((sum(len(path) for _, path in segments), len(features)), dtype), 0
    for active, path in segments:
        coef[point : (point := point + len(path)), np.searchsorted(features, active)] = path
    return features, coef
