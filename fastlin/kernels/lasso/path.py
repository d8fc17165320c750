"""The lasso path: minimise `½ xᵀ(G + diag(l2))x - cᵀx + Σ l1·|x|`, where G has a unit diagonal.

With `neg_gradient = c - Gx`, coordinate descent finds the active set A. It converges slowly on
correlated features, so Newton steps on A then reach the optimum:

    coordinate:  x_j = soft_threshold(neg_gradient_j + x_j, l1_j) / (1 + l2_j)
    Newton:      (G + diag(l2))[A, A] step = (neg_gradient - l2·x - l1·sign(x))[A]
"""

import math

import numpy as np

from fastlin.kernels.runtime import jit
from fastlin.kernels.runtime.jit import Floats, Floats1, Floats2, Ints, Out1, Out2, OutInts1
from fastlin.kernels.runtime.simd import LANES, broadcast, lane_sum, load, muladd, store

# Added to the factor's diagonal. Among dependent features the Newton step is undefined. This makes
# it a very long step instead, which stops where the first coefficient reaches zero.
_DAMPING = 1e-13
# The error allowed in a gradient, per unit of `1 + Σ|x|`. It is slightly above the rounding error.
TOLERANCE = 3e-14
# In the same units, a gradient this near its penalty may equal it, so its feature may be tied.
TIE_TOLERANCE = 1e-12
MIN_INDEPENDENT_PIVOT = 1e-9  # A feature with less unexplained variance may be dependent.
_MAX_OPERATIONS_PER_CALL = 3e8  # The kernel then returns, so that Ctrl-C is handled.
_MAX_OPTIONAL_OPERATIONS = 1e5
_SWEEP_COST = 12  # Factoring n features takes as long as n³ / 12 of a sweep's products.
_N_SOLVED, _N_FACTORED = 0, 1  # Indices into a cursor.


@jit.helper
def _compute_dot(a: Floats, b: Floats, count: int) -> float:
    lanes, n_done = broadcast(0.0), count & -LANES
    for k in range(0, n_done, LANES):
        lanes = muladd(load(a, k), load(b, k), lanes)
    total: float = lane_sum(lanes)
    for k in range(n_done, count):
        total += a[k] * b[k]
    return total


@jit.helper
def _subtract_multiple(target: Floats, factor: float, source: Floats, count: int) -> None:
    n_done = count & -LANES
    for k in range(0, n_done, LANES):
        store(target, k, muladd(load(source, k), -factor, load(target, k)))
    for k in range(n_done, count):
        target[k] -= factor * source[k]


@jit.helper
def _compute_neg_gradient(gram: Floats, c: Floats, x: Floats, out: Floats, used: Ints) -> None:
    """Recompute `c - Gx` in `out`. Four rows at a time saves most of the stores."""
    p, count = len(x), 0
    for j in range(p):
        out[j], used[count] = c[j], j
        count += x[j] != 0
    n_grouped, n_done = count & -4, p & -LANES
    for k in range(0, n_grouped, 4):
        j0, j1, j2, j3 = used[k], used[k + 1], used[k + 2], used[k + 3]
        x0, x1, x2, x3 = x[j0], x[j1], x[j2], x[j3]
        for j in range(0, n_done, LANES):
            total = muladd(load(gram, (j1, j)), x1, load(gram, (j0, j)) * x0)
            total = muladd(load(gram, (j3, j)), x3, muladd(load(gram, (j2, j)), x2, total))
            store(out, j, load(out, j) - total)
        for j in range(n_done, p):
            out[j] -= gram[j0, j] * x0 + gram[j1, j] * x1 + gram[j2, j] * x2 + gram[j3, j] * x3
    for k in range(n_grouped, count):
        _subtract_multiple(out, x[used[k]], gram[used[k]], p)


@jit.helper
def _sweep_coordinates(
    gram: Floats,
    l1: Floats,
    l2: Floats,
    positive: bool,
    x: Floats,
    neg_gradient: Floats,
    only_zeros: bool,
) -> int:
    """Minimise along each coordinate in turn. Return the number that are then active."""
    n_active = 0
    for j in range(len(x)):
        if not (only_zeros and x[j] != 0):
            correlation = neg_gradient[j] + x[j]
            size = max((correlation if positive else abs(correlation)) - l1[j], 0.0)
            best = math.copysign(size, correlation) / (1 + l2[j]) if size else 0.0
            if best != x[j]:
                _subtract_multiple(neg_gradient, best - x[j], gram[j], len(x))
                x[j] = best
        n_active += x[j] != 0
    return n_active


@jit.helper
def _is_optimal(l1: Floats, l2: Floats, positive: bool, x: Floats, neg_gradient: Floats) -> bool:
    max_violation, size = 0.0, 1.0
    for j in range(len(x)):
        if x[j] == 0:
            violation = (neg_gradient[j] if positive else abs(neg_gradient[j])) - l1[j]
        else:
            violation = abs(neg_gradient[j] - l2[j] * x[j] - math.copysign(l1[j], x[j]))
        max_violation = max(max_violation, violation)
        size += abs(x[j])
    return max_violation <= TOLERANCE * size


@jit.helper
def _may_tie(
    l1: Floats,
    l2: Floats,
    positive: bool,
    x: Floats,
    neg_gradient: Floats,
    factor: Floats,
    active: Ints,
    factored_l2: Floats,
) -> bool:
    """Return False if the factor shows that the features which could be non-zero are independent.

    The optimum is then unique. Features with an L2 penalty never tie.
    """
    size, n_unverified = 1.0, 0
    for j in range(len(x)):
        size += abs(x[j])
    if size == 1:
        return False
    for j in range(len(x)):
        excess = (neg_gradient[j] if positive else abs(neg_gradient[j])) - l1[j]
        n_unverified += (l2[j] == 0) & ((x[j] != 0) | (excess >= -TIE_TOLERANCE * size))
    for k in range(len(active)):
        j = active[k]
        is_independent = factor[k, k] ** 2 > MIN_INDEPENDENT_PIVOT and factored_l2[j] == 0
        n_unverified -= is_independent and l2[j] == 0 and x[j] != 0
    return n_unverified > 0


@jit.helper
def _append_features(
    gram: Floats, l2: Floats, factor: Floats, active: Ints, count: int, panel: Floats
) -> None:
    """Extend the lower Cholesky factor from `count` rows to all of `active`.

    At most `LANES` rows are new. Each is computed in one lane of `panel`.
    """
    for lane in range(LANES):
        source = gram[active[min(count + lane, len(active) - 1)]]
        for k in range(len(active)):
            panel[k, lane] = source[active[k]]
    for k in range(len(active)):
        row, lane, n_done = factor[k], k - count, k & -4
        if lane >= 0:
            for m in range(k):
                row[m] = panel[m, lane]
        a = b = c = d = broadcast(0.0)
        for m in range(0, n_done, 4):
            a = muladd(load(panel, (m, 0)), row[m], a)
            b = muladd(load(panel, (m + 1, 0)), row[m + 1], b)
            c = muladd(load(panel, (m + 2, 0)), row[m + 2], c)
            d = muladd(load(panel, (m + 3, 0)), row[m + 3], d)
        remainder = load(panel, (k, 0)) - ((a + b) + (c + d))
        for m in range(n_done, k):
            remainder = muladd(load(panel, (m, 0)), -row[m], remainder)
        if lane >= 0:
            store(panel, (k, 0), remainder)
            row[k] = math.sqrt(max(panel[k, lane] + l2[active[k]], 0.0) + _DAMPING)
        store(panel, (k, 0), remainder * (1 / row[k]))


@jit.helper
def _remove_feature(
    factor: Floats, active: Ints, count: int, index: int, cosines: Floats, sines: Floats
) -> None:
    """Remove the feature at `index`, and restore the triangular factor by Givens rotations."""
    for i in range(index, count - 1):
        active[i] = active[i + 1]
        for k in range(index):
            factor[i, k] = factor[i + 1, k]
        carry = factor[i + 1, index]
        for k in range(index, i):
            entry = factor[i + 1, k + 1]
            factor[i, k] = cosines[k] * carry + sines[k] * entry
            carry = cosines[k] * entry - sines[k] * carry
        entry = factor[i + 1, i + 1]
        factor[i, i] = length = math.sqrt(carry * carry + entry * entry)
        cosines[i], sines[i] = carry / length, entry / length


@jit.helper
def _take_newton_step(
    l1: Floats, positive: bool, x: Floats, rhs: Floats, factor: Floats, active: Ints, step: Floats
) -> bool:
    """Take a Newton step on the active features. Return whether it stopped at a zero crossing.

    `rhs` is the negative gradient of the objective, with its penalties.
    """
    count = len(active)
    for k in range(count):
        step[k] = (rhs[active[k]] - _compute_dot(factor[k], step, k)) * (1 / factor[k, k])
    fraction, blocking_index = 1.0, -1
    for k in range(count - 1, -1, -1):
        step[k] *= 1 / factor[k, k]
        _subtract_multiple(step, step[k], factor[k], k)
        j = active[k]
        if (positive or l1[j] > 0) and x[j] * (x[j] + fraction * step[k]) < 0:
            fraction, blocking_index = -x[j] / step[k], k
    for k in range(count):
        j = active[k]
        x[j] = 0.0 if k == blocking_index else x[j] + fraction * step[k]
        rhs[j] += fraction * (_DAMPING * step[k] - rhs[j])
    return blocking_index >= 0


class PathSolver:
    """Solves paths of up to `capacity` features, and keeps its Cholesky factor between them.

    Between calls, the products among the `factored_features` must therefore not change. Other
    features may be added or removed.
    """

    def __init__(self, capacity: int, positive: bool, max_iter: int) -> None:
        self._positive, self._max_iter = positive, max_iter
        self._cursor, self._factor = np.zeros(2, np.int64), np.empty((0, 0))
        self._active, self._factored_l2 = np.empty(0, np.int64), np.empty(0)
        self.reserve(capacity)

    @property
    def factored_features(self) -> Ints:
        """The features in the factor."""
        return self._active[: self._cursor[_N_FACTORED]]

    @property
    def min_pivot(self) -> float:
        """The minimum fraction of a factored feature's variance unexplained by earlier ones."""
        return float(self._factor.diagonal()[: self._cursor[_N_FACTORED]].min(initial=1)) ** 2

    def reserve(self, capacity: int) -> None:
        """Grow the factor and the workspace to `capacity` features."""
        count, factor = self._cursor[_N_FACTORED], np.empty((capacity, capacity))
        active, l2 = np.empty(capacity, np.int64), np.empty(capacity)
        factor[:count, :count], active[:count] = self._factor[:count, :count], self._active[:count]
        l2[: len(self._factored_l2)] = self._factored_l2
        self._factor, self._active, self._factored_l2 = factor, active, l2
        self._workspace, self._panel = np.empty((6, capacity)), np.empty((capacity, LANES))
        self._flags = np.empty(capacity, np.int64)

    def solve(
        self, gram: Floats, correlations: Floats, l1: Floats, l2: Floats, alphas: Floats, x: Floats
    ) -> tuple[Floats, Ints, Ints, Floats]:
        """Solve with the penalties times each alpha in turn, beginning at `x`, which is changed.

        Return the path, each alpha's iterations (over `max_iter` if it did not converge), whether
        its optimum may be tied, and the last `neg_gradient`. `gram` may have unused rows and
        columns at its end.
        """
        path, n_iter = np.empty((len(alphas), len(x))), np.zeros(len(alphas), np.int64)
        may_tie = np.empty(len(alphas), np.int64)
        neg_gradient, self._cursor[_N_SOLVED] = np.empty(len(x)), 0
        while self._cursor[_N_SOLVED] < len(path):
            _continue_path(
                gram, correlations, l1, l2, alphas, self._positive, self._max_iter, x, neg_gradient,
                self._factor, self._active, self._factored_l2, self._workspace, self._panel,
                self._flags, path, n_iter, may_tie, self._cursor,
            )  # fmt: skip
        return path, n_iter, may_tie, neg_gradient


@jit.kernel
def _continue_path(
    gram: Floats2,
    correlations: Floats1,
    unit_l1: Floats1,
    unit_l2: Floats1,
    alphas: Floats1,
    positive: bool,
    max_iter: int,
    x: Out1,
    neg_gradient: Out1,
    factor: Out2,
    active: OutInts1,
    factored_l2: Out1,
    workspace: Out2,
    panel: Out2,
    flags: OutInts1,
    path: Out2,
    n_iter: OutInts1,
    may_tie: OutInts1,
    cursor: OutInts1,
) -> None:
    """Continue along the path from `cursor`, for about `_MAX_OPERATIONS_PER_CALL` operations."""
    p, count, budget = len(x), cursor[_N_FACTORED], _MAX_OPERATIONS_PER_CALL
    l1, l2, rhs, step = workspace[0], workspace[1], workspace[2], workspace[3]
    cosines, sines = workspace[4], workspace[5]
    _compute_neg_gradient(gram, correlations, x, neg_gradient, flags)
    while cursor[_N_SOLVED] < len(path) and budget > 0:
        point, n_active = cursor[_N_SOLVED], 0
        for j in range(p):
            l1[j], l2[j] = alphas[point] * unit_l1[j], alphas[point] * unit_l2[j]
            n_active += x[j] != 0
        is_done = _is_optimal(l1, l2, positive, x, neg_gradient)
        n_iter[point] += not (is_done and n_iter[point])
        if is_done or n_iter[point] > max_iter:
            for j in range(p):
                path[point, j] = x[j]
            may_tie[point] = _may_tie(
                l1, l2, positive, x, neg_gradient, factor, active[:count], factored_l2
            )
            cursor[_N_SOLVED] += 1
            continue
        for index in range(count):
            if l2[active[index]] != factored_l2[active[index]]:
                count = index
                break

        # The first iteration updates only the active features. The gradient at their optimum shows
        # which others are needed, and later iterations add those.
        only_zeros, n_sweeps = n_iter[point] > 1 or not n_active, 0
        # Keep sweeping while that costs less than the factorisation, which it may avoid.
        while not is_done and (
            only_zeros or (n_sweeps + 1) * p * n_active * _SWEEP_COST < n_active**3 - count**3
        ):
            n_active = _sweep_coordinates(gram, l1, l2, positive, x, neg_gradient, only_zeros)
            is_done = _is_optimal(l1, l2, positive, x, neg_gradient)
            only_zeros, n_sweeps = False, n_sweeps + (not only_zeros)
        budget -= (n_sweeps + 2) * p * (n_active + 1)
        # Extending the factor rules out ties. If that is cheap, it saves the caller a slower test.
        is_done = is_done and n_active**3 - count**3 > _MAX_OPTIONAL_OPERATIONS

        for j in range(p):
            rhs[j] = neg_gradient[j] - l2[j] * x[j] - math.copysign(l1[j], x[j])
        while not is_done:
            for j in range(p):
                flags[j] = x[j] != 0
            for index in range(count - 1, -1, -1):
                flags[active[index]] = 0
                if x[active[index]] == 0:
                    _remove_feature(factor, active, count, index, cosines, sines)
                    count -= 1
            n_active = count
            for j in range(p):
                if flags[j]:
                    active[n_active], factored_l2[j] = j, l2[j]
                    n_active += 1
            for first in range(count, n_active, LANES):
                stop = min(first + LANES, n_active)
                _append_features(gram, l2, factor, active[:stop], first, panel)
            budget -= (n_active - count + 8) * n_active**2 / 2
            count = n_active
            is_done = not _take_newton_step(l1, positive, x, rhs, factor, active[:count], step)
        _compute_neg_gradient(gram, correlations, x, neg_gradient, flags)
    cursor[_N_FACTORED] = count
