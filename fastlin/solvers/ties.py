"""The lasso optimum of minimum norm, where linearly dependent features make several optima tie.

All optima have the same fitted values, and so the same gradient. A coefficient can be non-zero only
if its gradient equals its L1 penalty, and then it has the gradient's sign. So, from any optimum b:

    minimise Σ (s · coef)²  subject to  X @ coef = X @ b,  Σ l1·|coef| = Σ l1·|b|,  and those signs

Here s is the penalty scale. Each group of dependent features is a separate problem.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from fastlin.kernels.lasso.path import MIN_INDEPENDENT_PIVOT, TIE_TOLERANCE
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg import cholesky
from fastlin.linalg.basis import find_basis, label_dependent_groups
from fastlin.linalg.scale import invert_nonzero
from fastlin.matrix import DesignMatrix, RowMatrix
from fastlin.moments import CentredSums
from fastlin.solvers.gram.elastic_net import refine_in_double_double
from fastlin.solvers.iterative.conjugate_gradients import solve_cg
from fastlin.solvers.problem import Options, Penalties

# The bits of a *sign mask*, which lists the signs that a coefficient may have in an optimum.
_POSITIVE, _NEGATIVE, _UNPENALISED = 1, 2, 4
_UNKNOWN = _POSITIVE | _NEGATIVE  # The penalty is below float64's rounding of the gradient.
_FREE = _POSITIVE | _NEGATIVE | _UNPENALISED
_MIN_PROBED_FEATURES = 200  # From here, a probe costs less than a factorisation.
_BLOCK_FEATURES = 1024  # The moments of this many cost about as much as a pass over sparse rows.
_PROBE_TOLERANCES = 1e-4, 1e-9  # For the residual: to rule out a dependence, then to locate it.
_MIN_RELATION_COEF = 1e-9  # A smaller standardised coefficient is float64's rounding error.
_MAX_INTERIOR_GRADIENT = 0.999  # Relative to the penalty, for a gradient in double-double.
_COST_TOLERANCE = 1e-11  # A smaller relative change in the L1 penalty is rounding error.
_SIGN_TOLERANCE = 1e-13  # Relative to a group's norm. It keeps degenerate constraints feasible.
_MIN_STEP = 1e-8  # A smaller relative step may be only that tolerance, magnified.
_MAX_FIT_CHANGE = 1e-11  # Relative to a group's terms. A larger change is a numerical failure.


def compute_sign_masks(
    coef: Floats, neg_gradient: Floats, penalties: Penalties, rms: Floats, options: Options
) -> Ints:
    """Return the sign masks of a path. `rms` has a value for each feature, and then for y."""
    (l1, l2), feature_rms = penalties, rms[:-1]
    limits = l1 - feature_rms * compute_tie_tolerances(coef, feature_rms, rms[-1])
    is_free = (l1 == 0) & (not options.positive)
    is_positive = np.where(coef, coef > 0, neg_gradient >= limits)
    is_negative = np.where(coef, coef < 0, neg_gradient <= -limits) & (not options.positive)
    masks = is_positive * _POSITIVE + is_negative * _NEGATIVE
    masks = np.where(is_free, _FREE, masks + _UNPENALISED * ((l1 == 0) & is_positive))
    return (masks * ((l2 == 0) & (feature_rms > 0))).astype(np.int8)


def compute_tie_tolerances(coef: Floats, feature_rms: Floats, target_rms: float) -> Floats:
    """Return a column with each solution's tolerance for `neg_gradient / feature_rms`."""
    return TIE_TOLERANCE * (target_rms + (np.abs(coef) * feature_rms).sum(axis=1, keepdims=True))


def probe_dependence(matvec: Callable[[Floats], Floats], size: int, max_steps: int) -> np.ndarray:
    """Return a mask that includes every dependent feature of a correlation matrix.

    Those are the non-zeros of a random vector's projection on the null space.
    """
    probe, ones = np.random.default_rng(0).standard_normal(size), np.ones(size)
    for tolerance in _PROBE_TOLERANCES:
        step, residual_norm = solve_cg(matvec, matvec(probe), ones, tolerance, max_steps)
        probe -= step
        if np.linalg.norm(probe) < 10 * _PROBE_TOLERANCES[0]:
            return np.zeros(size, bool)
        if residual_norm > tolerance:
            return np.ones(size, bool)
    return np.abs(probe) > 1000 * tolerance


def split_into_blocks(rows: RowMatrix, features: Ints) -> list[Ints]:
    """Split the indices of `features` into ascending blocks, such that no dependence spans two.

    Sparse columns that share no rows are independent, unless together they can form a constant.
    """
    from scipy.sparse import block_array
    from scipy.sparse.csgraph import connected_components

    single_block = [np.arange(len(features))] * bool(len(features))
    if len(features) <= _BLOCK_FEATURES:
        return single_block
    matrix, dense, order = rows.data.X.select(features).split_by_storage()
    if dense.n_columns or np.diff(matrix.indptr)[rows.data.read_weights() > 0].all():
        return single_block
    graph = block_array([[None, (matrix != 0).T], [matrix != 0, None]])
    labels = connected_components(graph, directed=False)[1][: len(features)]
    blocks = (np.bincount(labels).cumsum() // _BLOCK_FEATURES)[labels]
    return [np.sort(order[blocks == block]) for block in np.unique(blocks)]


def select_minimum_norm(
    matrix: DesignMatrix,
    features: Ints,
    gram: Floats,
    masks: Ints,
    coef: Floats,
    penalties: Penalties | None,
    options: Options,
) -> Floats:
    """Return one target's optima of minimum norm on a path. `features` must be ascending.

    `gram` holds their correlations, and `masks`, `coef` and `penalties` have a column for each of
    them. `penalties` is None if other features are active too.
    """
    scales = options.compute_penalty_scales(matrix)[features]
    factors = np.broadcast_to(options.penalty_factors, matrix.n_features)[features]
    get_sums = functools.cache(lambda: matrix.select_columns(features).compute_moments())
    for k in np.flatnonzero((masks == _UNKNOWN).any(axis=1)):
        l1 = factors * scales * invert_nonzero(matrix.compute_rms(options.fit_intercept)[features])
        masks[k, _find_interior_features(gram, l1, coef[k])] = 0
        if penalties and np.count_nonzero(masks[k] == _UNKNOWN) > _MIN_PROBED_FEATURES:
            sums = get_sums().uncentre_unless(options.fit_intercept)
            l1, l2 = penalties.l1[k], penalties.l2[k]
            _, neg_gradient, is_optimal = refine_in_double_double(sums, coef[k], l1, l2, False, 10)
            is_interior = is_optimal & (np.abs(neg_gradient) < _MAX_INTERIOR_GRADIENT * l1)
            masks[k, is_interior & (coef[k] == 0)] = 0
    groups = [*_iter_groups(gram, masks, np.arange(len(masks)), np.arange(len(features)))]
    if not groups:
        return coef
    coef, used = coef.copy(), np.unique(np.concatenate([columns for _, columns in groups]))
    sums = matrix.select_columns(features[used]).compute_moments().without_targets()
    sums = sums.uncentre_unless(options.fit_intercept)
    sums = sums._replace(rounding=sums.float64_rounding)
    for points, columns in groups:
        mask = masks[points[0], columns]
        # If rounding hides a gradient's sign, the coefficient is split into two variables.
        is_negative = (mask & _NEGATIVE > 0) & (mask != _FREE)
        variables = np.append(np.flatnonzero(mask & _POSITIVE), np.flatnonzero(is_negative))
        signs = np.where(np.arange(len(variables)) < np.count_nonzero(mask & _POSITIVE), 1, -1)
        mask, selected = mask[variables], columns[variables]
        units, is_signed = signs * scales[selected], mask != _FREE
        values = coef[np.ix_(points, selected)] * units
        values[:, is_signed] = np.maximum(values[:, is_signed], 0)
        costs = factors[selected] * (mask & _UNPENALISED == 0)
        group_sums = sums.select(used.searchsorted(selected))
        sizes = group_sums.units.feature_norms.to_user(group_sums.norms) / scales[selected]
        for j, directions in _iter_null_spaces(group_sums, units):
            values[:, j] = _minimise_norm(
                values[:, j], directions, costs[j], is_signed[j], sizes[j]
            )
        coef[np.ix_(points, columns)] = 0
        np.add.at(coef, np.ix_(points, selected), values / units)
    return coef


def _find_interior_features(gram: Floats, l1: Floats, coef: Floats) -> np.ndarray:
    """Return a mask of features whose gradient is provably below their standardised penalty `l1`.

    For a feature in the span of the active ones, the gradient follows from those features'
    penalties, even if they are so small that rounding hides a computed gradient.
    """
    active = np.flatnonzero(coef)
    active_gram, products = gram[np.ix_(active, active)], gram[:, active]
    if not (len(active) and cholesky.is_well_conditioned(active_gram, np.ones(len(active)))):
        return np.zeros(len(coef), bool)
    relations = cholesky.solve_definite(active_gram, products)
    is_in_span = 1 - (relations * products).sum(axis=1) < MIN_INDEPENDENT_PIVOT
    bounds = (
        np.abs(relations @ (l1 * np.sign(coef))[active]) + _MIN_RELATION_COEF * l1[active].sum()
    )
    return np.asarray(is_in_span & (bounds < l1))


def _iter_groups(
    gram: Floats, masks: Ints, points: Ints, columns: Ints
) -> Iterator[tuple[Ints, Ints]]:
    """Yield points with equal masks on a group of columns that float64 finds dependent."""
    columns = columns[masks[np.ix_(points, columns)].any(axis=0)]
    for indices in _find_dependent_groups(gram.take(columns, axis=0).take(columns, axis=1)):
        group, points_by_mask = columns[indices], dict[bytes, list[int]]()
        for point, mask in zip(points, masks[np.ix_(points, group)], strict=True):
            points_by_mask.setdefault(mask.tobytes(), []).append(point)
        for subset in map(np.array, points_by_mask.values()):
            if masks[subset[0], group].all():
                yield subset, group
            else:
                yield from _iter_groups(gram, masks, subset, group)


def _find_dependent_groups(gram: Floats) -> list[Ints]:
    """Return the indices in each group of dependent, or nearly dependent, features."""
    if (size := len(gram)) < 2:
        return []
    if size >= _MIN_PROBED_FEATURES and not probe_dependence(gram.dot, size, size // 10).any():
        return []
    if cholesky.factor_cholesky(gram.copy(), MIN_INDEPENDENT_PIVOT) is not None:
        return []
    factor, basis, dependent = cholesky.factor_pivoted_cholesky(
        gram.copy().T, MIN_INDEPENDENT_PIVOT
    )
    if not len(dependent):
        return []
    relations = np.zeros((len(dependent), size))
    relations[:, basis] = cholesky.solve_factored(factor, gram[np.ix_(dependent, basis)])
    labels = label_dependent_groups(np.abs(relations) > _MIN_RELATION_COEF, dependent)
    return [np.flatnonzero(labels == label) for label in np.unique(labels[dependent])]


def _iter_null_spaces(sums: CentredSums, units: Floats) -> Iterator[tuple[Ints, Floats]]:
    """Yield each group of dependent features, and its orthonormal null space for `coef · units`."""
    _, dependent, relations, _ = find_basis(sums.system)
    if relations is None:
        return
    labels, null_vectors = label_dependent_groups(relations[0] != 0, dependent), -relations[0]
    null_vectors[np.arange(len(dependent)), dependent] = 1
    null_vectors = sums.units.feature_norms.to_scaled(null_vectors) * units
    for label in np.unique(labels[dependent]):
        group = np.flatnonzero(labels == label)
        yield group, np.linalg.qr(null_vectors[labels[dependent] == label][:, group].T)[0]


def _minimise_norm(
    values: Floats, directions: Floats, costs: Floats, is_signed: np.ndarray, sizes: Floats
) -> Floats:
    """Minimise the norm of each row of `values` along `directions`, at an equal `costs @ row`.

    The variables that `is_signed` marks must stay non-negative. `sizes` has their columns' norms.
    """
    from scipy.linalg import null_space
    from scipy.optimize import nnls

    slopes = costs @ directions
    if np.linalg.norm(slopes) > _COST_TOLERANCE * np.linalg.norm(costs @ np.abs(directions)):
        if len(slopes) == 1:
            return values
        directions = directions @ null_space(slopes[None])

    result = values - values @ directions @ directions.T
    norms = np.linalg.norm(values, axis=1, keepdims=True)
    slack = _SIGN_TOLERANCE * norms
    for k in np.flatnonzero((result < -slack)[:, is_signed].any(axis=1)):
        # Lawson and Hanson's least-distance problem: the shortest step that restores all signs.
        bounds = -(result[k, is_signed] + slack[k]) / norms[k]
        system = np.vstack([directions[is_signed].T, bounds])
        rhs = np.append(np.zeros(len(system) - 1), 1)
        residual = system @ nnls(system, rhs, maxiter=30 * len(bounds))[0] - rhs
        result[k] -= directions @ residual[:-1] * (norms[k] / residual[-1])
        if np.linalg.norm(result[k] - values[k]) < _MIN_STEP * norms[k, 0]:
            result[k] = values[k]
    tolerances = _MAX_FIT_CHANGE * (np.abs(values) @ sizes)[:, None] / sizes
    is_zero = is_signed & (result < np.minimum(10 * slack, tolerances))
    is_accurate = (result > -tolerances)[:, is_signed].all(axis=1, keepdims=True)
    return np.where(is_accurate, np.where(is_zero, 0, result), values)
