"""Least squares and ridge by conjugate gradients, to the same solution as a direct solve.

    minimise Σ w·residual² + Σ (s · coef)²  by solving  Tᵀ(XᵀWX + diag(s²))T x = TᵀXᵀWy

Here s is `sqrt_penalties` and `coef = T x`. T scales each feature to unit curvature, and whitens
nearly dependent columns, such as a start and an end time, which iterating could not separate.

Among dependent features, that scaling leads away from the minimum-norm solution. So those are found
first, and get one scale if their sizes allow. Otherwise the norm is minimised afterwards.
Factors get a `FactorPreconditioner`, which knows most of their dependences in advance.
"""

from collections.abc import Callable

import numpy as np

from fastlin.inputs import Table, as_table
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg import double_double
from fastlin.linalg.basis import compute_minimum_norm, compute_whitener, find_basis
from fastlin.linalg.scale import invert_nonzero
from fastlin.matrix import RowMatrix
from fastlin.matrix.factors import FactorMatrix
from fastlin.parallel.blas import serial_blas
from fastlin.solvers.iterative.conjugate_gradients import Iterate, solve_cg
from fastlin.solvers.iterative.determined_columns import SolveResult, solve_with_residuals
from fastlin.solvers.iterative.preconditioner import FactorPreconditioner
from fastlin.solvers.solution import Solution, require_representable, warn_unconverged

Preconditioner = Callable[[Floats], Floats]

_SAMPLE_ROWS = 256  # Enough to detect which columns are mostly non-zero.
MAX_COLLINEAR_CANDIDATES = 512  # The moments of more columns would cost more than iterating does.
_MAX_SIZE_RATIO = 1e4  # Columns further than this from the median size cannot share its scale.
_MAX_VIF = 100  # Above this variance inflation factor, whitening saves many steps.
_MIN_WHITENING_LIMIT = 32  # A dense copy of this many columns is affordable, however sparse X is.
_TOLERANCE = 1e-12  # For the standardised gradient. It is slightly above its rounding error.
_MIN_STRONG_PENALTY = 1e-5  # Relative to each curvature. From here, _TOLERANCE gives 7 digits.
_NULL_TOLERANCE = 1e-6  # A larger entry in a random null-space vector marks a dependent feature.
_NULL_REFINEMENT_TOLERANCES = 1e-16, 1e-21  # For the gradient at that vector.
_MAX_NULL_ERROR = 1e-9  # The error in an entry of that vector is smaller.
# A random point of the size of the permitted error must be recovered to 1%. A larger point would
# reveal its weakly penalised directions to the search, which the solution's need not do.
_PROBE_SIZE, _MAX_PROBE_ERROR = 1e-6, 1e-8
_WEAK_PENALTY_TOLERANCE_FACTOR = 0.01  # A few more steps resolve penalties this much weaker.
_MAX_SHARED_RATIO = 32.0  # Features up to this many times the median size can share one scale.
_MIN_NORM_STEP = 1e-9  # Stop minimising the norm once a standardised step is this small.
_MAX_UNIFORM_RATIO = 8.0  # Sharing a scale across a larger ratio slows convergence several-fold.
_MIN_SHARED_NULLITY = 16  # Below it, with non-uniform sizes, minimising the norm later is faster.
_MAX_COEF = 1e4  # Larger standardised coefficients leave too few digits in the gradient.
_MIN_STALLED_COMPONENT = 1e-3  # A column with more of a stalled direction may be nearly dependent.
_MAX_OFFSET = 100  # A column whose mean is more standard deviations from zero is nearly constant.
_MAX_TERM_RATIO = 100  # A term that is more times y's size must nearly cancel with others.
_MAX_TRIES = 3
_MAX_RESTARTS = 3
_MAX_NORM_STEPS = 1000


class Coordinates:
    """The map T. A point `x` has an entry for each feature, then for each whitened column."""

    def __init__(
        self,
        rows: RowMatrix,
        sqrt_penalties: Floats,
        epsilons: Floats,
        fit_intercept: bool,
        candidates: Ints,
    ) -> None:
        self.fit_intercept, self.n_features = fit_intercept, rows.n_features
        self.sqrt_penalties = sqrt_penalties / np.sqrt(rows.total_weight)
        """Rescaled for an objective with the mean squared error, not the sum."""
        rms = rows.compute_rms(fit_intercept)[: rows.n_features]
        self.is_constant = rms == 0
        self.scale = invert_nonzero(np.hypot(rms, self.sqrt_penalties) * (rms > 0))
        self.replaced, self.whitener, self.dependent = _whiten_columns(
            rows, sqrt_penalties, epsilons, fit_intercept, candidates
        )
        self.scale[self.replaced] = 0
        self.max_rank = rows.n_features - len(self.replaced) + len(self.whitener)
        self.rows = rows
        """The rows, with the whitened columns appended to the features."""
        if len(self.replaced):
            X, origin = rows.data.X, rows.user_means[self.replaced] * fit_intercept
            whitened = (X.select(self.replaced).read() - origin) @ self.whitener.T
            self.rows = rows.append_columns(Table("X", [whitened], *whitened.shape))
        self._factors = np.append(self.scale, np.ones(len(self.whitener)))
        self.is_free = self._factors > 0

    def build_factor_preconditioner(self) -> FactorPreconditioner | None:
        """Return a preconditioner that is stronger than the scaling, if X has factors."""
        if not isinstance(rows := self.rows.with_target(0), FactorMatrix):
            return None
        sqrt_penalties = np.pad(self.sqrt_penalties, (0, len(self.whitener)))
        return FactorPreconditioner(rows, self._factors, sqrt_penalties, self.fit_intercept)

    def to_coef(self, x: Floats) -> Floats:
        """Return the coefficients at a point."""
        coef = x[: self.n_features] * self.scale
        coef[self.replaced] = x[self.n_features :] @ self.whitener
        return coef

    def mark_features(self, is_selected: np.ndarray) -> np.ndarray:
        """Return a mask of the features that some selected entries of a point may affect."""
        is_marked = is_selected[: self.n_features].copy()
        is_marked[self.replaced] = is_selected[self.n_features :].any()
        return is_marked

    def transform_gradient(self, coef_gradient: Floats) -> Floats:
        """Turn a gradient in the coefficients into one in `x`."""
        return np.append(coef_gradient * self.scale, self.whitener @ coef_gradient[self.replaced])

    def evaluate_mse(self, rows: RowMatrix, x: Floats, y_factor: float) -> tuple[Floats, float]:
        """Return half the gradient of the mean of `(Xx - y_factor·y)²`, and that mean."""
        model = np.append(x * self._factors, -y_factor)
        products = rows.covariance_matvec(model, self.fit_intercept)
        return products[:-1] * self._factors, max(float(products @ model), 0)

    def compute_penalty_gradient(self, x: Floats, sqrt_penalties: Floats) -> Floats:
        """Return half the gradient of `Σ (sqrt_penalties · coef)²`."""
        return self.transform_gradient(sqrt_penalties * (sqrt_penalties * self.to_coef(x)))


def _find_collinear_candidates(rows: RowMatrix, fit_intercept: bool) -> Ints:
    """Return the columns to test for near dependence: mostly non-zero, or of an outlying size."""
    X, rms = rows.data.X, rows.compute_rms(fit_intercept)[: rows.n_features]
    matrix, _, order = X.take(range(0, X.n_rows, X.n_rows // _SAMPLE_ROWS | 1)).split_by_storage()
    is_candidate = rms > 0
    if matrix is not None and is_candidate.any():
        median = np.median(rms[is_candidate])
        is_extreme = (rms / _MAX_SIZE_RATIO > median) | (rms < median / _MAX_SIZE_RATIO)
        is_outlier = is_candidate & is_extreme
        counts = np.bincount(matrix.indices, minlength=matrix.shape[1])
        is_candidate[order[: len(counts)]] &= 2 * counts > matrix.shape[0]
        is_candidate |= is_outlier
    candidates = np.flatnonzero(is_candidate)
    return candidates[np.argsort(-rms[candidates], kind="stable")[:MAX_COLLINEAR_CANDIDATES]]


def _whiten_columns(
    rows: RowMatrix, sqrt_penalties: Floats, epsilons: Floats, fit_intercept: bool, candidates: Ints
) -> tuple[Ints, Floats, Ints]:
    """Return the columns to replace, the rows that whiten them, and those that are dependent."""
    columns, count = np.sort(candidates), len(candidates)
    if count < 2:
        return columns[:0], np.empty((0, 0)), columns[:0]
    moments = rows.select_columns(columns).compute_moments()
    sums = moments.uncentre_unless(fit_intercept).without_targets()
    rounding = sums.resolution + 2 * epsilons[columns] * sums.norms_about_zero
    sums = sums._replace(rounding=rounding).add_penalty(sqrt_penalties[columns])
    system = sums.system
    vif = np.square(compute_whitener(system) * system.units.to_user(system.norms)).sum(axis=0)
    vif[find_basis(system).find_involved_columns()] = np.inf
    max_columns = max(_MIN_WHITENING_LIMIT, 2 * rows.elements_per_row)
    selected = np.argsort(-vif, kind="stable")[: min(max_columns, (vif > _MAX_VIF).sum())]
    if not len(selected):
        return columns[:0], np.empty((0, 0)), columns[:0]

    # Largest first, so that a small column enters only the last few whitened columns. Few of them
    # then carry the large coefficient that a small column needs.
    selected = selected[np.argsort(-rows.deviations[columns[selected]], kind="stable")]
    system, columns = sums.select(selected).system, columns[selected]
    units = system.units**-1
    scaled_whitener = double_double.from_floats(units.to_scaled(compute_whitener(system)))
    basis = find_basis(system)._replace(coef=scaled_whitener)
    whitener = units.to_user(compute_minimum_norm(system, basis)[0]) * np.sqrt(sums.total_weight)
    dependent = columns[basis.find_involved_columns()]
    return np.sort(columns), whitener[:, np.argsort(columns)], dependent


def solve_iteratively(
    rows: RowMatrix, sqrt_penalties: Floats, epsilons: Floats, fit_intercept: bool
) -> Solution:
    """Solve with `sqrt_penalties`. `epsilons` has each column's relative rounding.

    The solution's rank is only an upper bound.
    """
    with serial_blas:
        coef, rank, dependent, is_stalled, *_ = solve_with_residuals(
            _solve_with_retries, rows, sqrt_penalties, epsilons, fit_intercept
        )
    if is_stalled:
        warn_unconverged("by conjugate gradients, as some columns of X are nearly dependent")
    if sqrt_penalties.any() and len(free := dependent[sqrt_penalties[dependent] == 0]):
        # The penalty does not select among these, so refit their own predictions without it.
        subset = rows.select_columns(free)
        fitted = as_table(subset.matvec(coef[:, free], np.zeros(len(coef))), "y")
        subset = type(subset)(subset.data._replace(y=fitted), rows.n_jobs)
        coef[:, free] = solve_iteratively(subset, 0.0 * free, epsilons[free], fit_intercept).coef
    with np.errstate(over="ignore", invalid="ignore"):
        solution = Solution.from_means(rows.user_means * fit_intercept, coef[None]).select_alpha(0)
    require_representable(solution.coef, solution.intercept)
    return solution._replace(rank=rank, is_rank_exact=False, dependent=dependent)


def _solve_with_retries(
    rows: RowMatrix, sqrt_penalties: Floats, epsilons: Floats, fit_intercept: bool
) -> SolveResult:
    """If the search stalls, whiten the columns of the direction in which it does, and retry."""
    candidates, n_replaced = _find_collinear_candidates(rows, fit_intercept), -1
    means, deviations = rows.user_means[candidates], rows.deviations[candidates]
    is_binary = np.isclose(np.hypot(deviations, means), np.sqrt(np.abs(means)), atol=0)
    numeric = candidates[~is_binary & (rows.n_features <= rows.data.X.n_rows)]
    for _ in range(_MAX_TRIES):
        coordinates = Coordinates(rows, sqrt_penalties, epsilons, fit_intercept, candidates)
        if len(coordinates.replaced) <= n_replaced:
            break
        solver, n_replaced = _Solver(coordinates), len(coordinates.replaced)
        coef = np.array([*map(solver.solve, range(rows.n_targets))])
        if not solver.stalled.any():
            break
        largest = np.argsort(-solver.stalled[: rows.n_features])[:MAX_COLLINEAR_CANDIDATES]
        is_stalled = solver.stalled[largest] > _MIN_STALLED_COMPONENT
        candidates = np.union1d(candidates, largest[is_stalled])
        if len(dependent := solver.find_dependent_features()) <= MAX_COLLINEAR_CANDIDATES:
            candidates = np.union1d(candidates, dependent)
    coordinates, rms = solver.coordinates, rows.compute_rms(fit_intercept)
    terms, limits = np.abs(coef) * rms[: rows.n_features], rms[rows.n_features :, None]
    is_weak = (terms > _MAX_TERM_RATIO * limits).any(axis=0)
    is_weak |= coordinates.mark_features(solver.stalled > _MIN_STALLED_COMPONENT)
    is_collinear = is_weak | coordinates.mark_features(solver.is_undetermined)
    return SolveResult(
        coef,
        coordinates.max_rank,
        solver.find_dependent_features(),
        bool(solver.stalled.any()),
        np.sort(numeric[is_collinear[numeric]]),
        None if is_weak[numeric].any() else coordinates.to_coef(solver.null_vector),
    )


class _Solver:
    """Finds the dependent features once, and then solves for each target."""

    def __init__(self, coordinates: Coordinates) -> None:
        self.coordinates, self.rows = coordinates, coordinates.rows.with_target(0)
        self.stalled = np.zeros(len(coordinates.is_free))
        """Each coordinate's largest relative component in any direction that stalled."""
        X, p = self.rows.data.X, coordinates.n_features
        self.max_steps = 1000 + 20 * min(X.n_rows, p)
        self.epsilon = X.get_epsilons().max()
        sqrt_penalties, scale = coordinates.sqrt_penalties, coordinates.scale
        self.norm_weights = sqrt_penalties if sqrt_penalties.any() else np.ones(p)
        """The norm to minimise is that of `norm_weights * coef`."""
        self.factors, is_free = coordinates.build_factor_preconditioner(), coordinates.is_free
        self.fast_preconditioner: Preconditioner = self.factors or is_free.__mul__
        self.needs_minimum_norm, self.tolerance_factor = False, 1.0
        self.preconditioner: Preconditioner = self.fast_preconditioner
        """It may give dependent features one scale, to keep the norm minimal."""
        self.is_undetermined = np.zeros(len(is_free), bool)
        self.null_vector = np.zeros(len(is_free))
        """A random point that changes no prediction, if one was computed."""

        norms = (sqrt_penalties * scale)[scale > 0]
        has_strong_penalty = sqrt_penalties.any() and (norms**2 >= _MIN_STRONG_PENALTY).all()
        if has_strong_penalty and not len(coordinates.replaced):
            return
        probe = np.random.default_rng(0).standard_normal(len(is_free)) * is_free
        if self.factors:
            probe = self.factors.project_point(probe)
        # Wide X needs no probe if one scale suits all features, and so keeps the norm minimal.
        is_uniform = norms.any() and norms.min() > np.median(norms) / _MAX_SHARED_RATIO
        needs_probe = self.factors or p <= X.n_rows or not is_uniform
        if sqrt_penalties.any() and needs_probe:
            self.tolerance_factor = 1.0 if self.factors else _WEAK_PENALTY_TOLERANCE_FACTOR
            if self._can_recover(probe):
                return
            self.tolerance_factor = 1.0
        if p > X.n_rows:
            self._equalise_scales(is_free, nullity=np.inf)
            return
        # Projected on the null space, a random point has a squared norm of about its dimension.
        probe = self._project_on_null_space(probe, _TOLERANCE)
        # Its error is the gradient over the smallest eigenvalue, so a near dependence looks exact
        # until it is refined. The rows give that gradient with less rounding than their tables do.
        rows = RowMatrix(self.rows.data, self.rows.n_jobs) if self.factors else self.rows
        for tolerance in _NULL_REFINEMENT_TOLERANCES:
            if np.abs(probe).max() > _NULL_TOLERANCE:
                probe = self._project_on_null_space(probe, tolerance, rows=rows)
        self.null_vector = probe
        self.is_undetermined = np.abs(probe) > _NULL_TOLERANCE
        nullity = np.square(probe).sum()
        if self.factors and self.is_undetermined.any():
            self.is_undetermined |= self.factors.is_dependent
            self.needs_minimum_norm, nullity = True, nullity + self.factors.nullity
            # A nearly constant column blurs the null space, so a shared scale is more accurate.
            offsets = np.abs(self.rows.user_means) > _MAX_OFFSET * self.rows.deviations
            if coordinates.fit_intercept or not (offsets & (self.rows.deviations > 0))[:-1].any():
                return
        self._equalise_scales(self.is_undetermined, nullity)

    def _can_recover(self, x: Floats) -> bool:
        """Return whether a point is found again from its gradient: if the penalty is enough."""
        x = x * _PROBE_SIZE
        gradient, _ = self._evaluate_loss(self.rows, x, 0.0)
        error = x + self._solve_step(gradient, x, self.preconditioner).x
        return bool(np.linalg.norm(error) < _MAX_PROBE_ERROR)

    def _equalise_scales(self, is_undetermined: np.ndarray, nullity: float) -> None:
        coordinates, self.is_undetermined = self.coordinates, is_undetermined
        if not is_undetermined.any():
            return
        self.factors = None
        self.preconditioner = self.fast_preconditioner = coordinates.is_free.__mul__
        whitened = coordinates.whitener * self.norm_weights[coordinates.replaced]
        norms = np.append(self.norm_weights * coordinates.scale, np.linalg.norm(whitened, axis=1))
        norms = norms[is_undetermined]
        median = np.median(norms[norms > 0]) if norms.any() else 1.0
        self.norm_weights, norms = self.norm_weights / median, norms / median
        low, high = norms.min(), norms.max()
        is_non_uniform = low < high / _MAX_UNIFORM_RATIO and high < low * _MAX_SHARED_RATIO**2
        if nullity < _MIN_SHARED_NULLITY and is_non_uniform:
            self.needs_minimum_norm = True
            return
        diagonal = coordinates.is_free.astype(np.float64)
        diagonal[is_undetermined] = np.maximum(norms, 1 / _MAX_SHARED_RATIO) ** -2
        self.preconditioner = diagonal.__mul__
        has_whitened = is_undetermined[coordinates.n_features :].any()
        self.needs_minimum_norm = bool(has_whitened or low < 1 / _MAX_SHARED_RATIO)

    def solve(self, target: int) -> Floats:
        """Return one target's coefficients."""
        rows = self.rows if target == 0 else self.coordinates.rows.with_target(target)
        unit = rows.compute_rms(self.coordinates.fit_intercept)[-1] or 1.0
        x = np.zeros(len(self.stalled))
        if self.is_undetermined.any():
            gradient, _ = self._evaluate_loss(rows, x, 1 / unit)
            x = self._solve_step(gradient, x, self.preconditioner).x
        start = x
        x, stalled = self._iterate_to_optimum(rows, x, unit)
        has_drifted = self.is_undetermined.any() and np.abs(x - start).max() > _MIN_NORM_STEP
        for _ in range(_MAX_RESTARTS if self.needs_minimum_norm or has_drifted else 0):
            if stalled is None:
                start = self._minimise_norm(x)
                x, stalled = self._iterate_to_optimum(rows, start, unit)
                # Returning to the optimum may raise the norm again, by as much as it moves.
                if not self.factors or np.abs(x - start).max() <= _MIN_NORM_STEP * np.abs(x).max():
                    break
        if stalled is not None:
            self.stalled = np.maximum(self.stalled, np.abs(stalled) / np.abs(stalled).max())
        with np.errstate(over="ignore"):
            return self.coordinates.to_coef(x) * unit

    def find_dependent_features(self) -> np.ndarray:
        """Return every feature that takes part in a dependence."""
        coordinates, p = self.coordinates, self.coordinates.n_features
        is_dependent = self.is_undetermined[:p] | coordinates.is_constant
        is_dependent[coordinates.dependent] = True
        if self.factors:
            is_dependent |= self.factors.is_dependent[:p]
        # A whitened column mixes features, whose entries may cancel in every null vector.
        whitener = coordinates.whitener * self.is_undetermined[p:, None]
        entries = self.null_vector[p:] @ whitener if self.null_vector.any() else np.inf
        sizes = np.abs(whitener).sum(axis=0)
        is_dependent[coordinates.replaced] |= (sizes > 0) & (abs(entries) > _MAX_NULL_ERROR * sizes)
        return np.flatnonzero(is_dependent)

    def _iterate_to_optimum(
        self, rows: RowMatrix, x: Floats, unit: float
    ) -> tuple[Floats, Floats | None]:
        """Continue to the optimum. Also return the direction in which it stalled, or None."""
        # The recursively updated gradient drifts from the true one, so each restart recomputes it.
        gradient, mse = self._evaluate_loss(rows, x, 1 / unit)
        for _ in range(_MAX_RESTARTS):
            if np.linalg.norm(gradient) <= 2 * _compute_tolerance(x):
                break
            step, norm = self._solve_step(gradient, x, self.fast_preconditioner)
            x = x + step
            gradient, mse = self._evaluate_loss(rows, x, 1 / unit)
            if norm > _compute_tolerance(x):
                break
        if np.abs(x).max() > _MAX_COEF:
            return x, x
        # Columns that differ only by rounding still correlate with the residual by chance.
        noise = 4 * self.epsilon * np.sqrt(mse * len(x) / rows.data.X.n_rows)
        return x, gradient if np.linalg.norm(gradient) > 2 * _compute_tolerance(x) + noise else None

    def _evaluate_loss(self, rows: RowMatrix, x: Floats, y_factor: float) -> tuple[Floats, float]:
        coordinates = self.coordinates
        gradient, mse = coordinates.evaluate_mse(rows, x, y_factor)
        if coordinates.sqrt_penalties.any():
            gradient += coordinates.compute_penalty_gradient(x, coordinates.sqrt_penalties)
        return self._project_gradient(gradient), mse

    def _solve_step(self, gradient: Floats, x: Floats, preconditioner: Preconditioner) -> Iterate:
        def matvec(direction: Floats) -> Floats:
            return self._evaluate_loss(self.rows, direction, 0.0)[0]

        tolerance = self.tolerance_factor * _compute_tolerance(x)
        return solve_cg(matvec, -gradient, preconditioner, tolerance, self.max_steps)

    def _project_on_null_space(
        self,
        x: Floats,
        tolerance: float,
        preimage: Floats | None = None,
        rows: RowMatrix | None = None,
    ) -> Floats:
        """Return the part of `x` that changes no prediction. `preimage` is as for `solve_cg`.

        `rows`, if given, compute the initial gradient.
        """

        def matvec(direction: Floats, rows: RowMatrix = self.rows) -> Floats:
            return self._project_gradient(self.coordinates.evaluate_mse(rows, direction, 0)[0])

        gradient, limits = matvec(x, rows or self.rows), (tolerance, self.max_steps)
        return x - solve_cg(matvec, gradient, self.preconditioner, *limits, preimage=preimage).x

    def _project_gradient(self, gradient: Floats) -> Floats:
        return self.factors.project_gradient(gradient) if self.factors else gradient

    def _minimise_norm(self, x: Floats) -> Floats:
        """Minimise the norm within the null space, by projected conjugate gradients."""

        def compute_norm_gradient(point: Floats) -> Floats:
            gradient = self.coordinates.compute_penalty_gradient(point, self.norm_weights)
            return gradient * self.is_undetermined

        gradient, direction, previous = compute_norm_gradient(x), 0 * x, np.inf
        min_gradient = _TOLERANCE * np.abs(self.preconditioner(gradient)).max()
        for _ in range(_MAX_NORM_STEPS):
            preconditioned, removed = self.preconditioner(gradient), np.zeros(len(x))
            tolerance = max(_TOLERANCE * np.abs(preconditioned).max(), min_gradient / 100)
            projected = self._project_on_null_space(preconditioned, tolerance, removed)
            # Keep only the projected gradient, so that its rounding error shrinks as it does.
            projected, gradient = np.array([projected, gradient - removed]) * self.is_undetermined
            squared_norm = float(gradient @ projected)
            if np.abs(projected).max() <= min_gradient or not squared_norm > 0:
                break
            direction, previous = squared_norm / previous * direction - projected, squared_norm
            change = compute_norm_gradient(direction)
            step = squared_norm / (direction @ change)
            x, gradient = x + step * direction, gradient + step * change
            # A huge step is along a direction with no penalty, and is reported as a stall.
            if not _MIN_NORM_STEP * np.abs(x).max() < np.abs(step * direction).max() < _MAX_COEF**2:
                break
        return x


def _compute_tolerance(x: Floats) -> float:
    return _TOLERANCE * max(1.0, float(np.abs(x).max()) / 100)
