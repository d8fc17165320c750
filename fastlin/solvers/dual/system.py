"""Least squares and ridge from the n×n products of the rows.

    minimise (values - D @ coef)ᵀ C⁻¹ (values - D @ coef) + alpha · coefᵀ V⁻¹ coef

D and `values` are X and y in the form that `space` describes. C is the covariance of `values` that
the weights imply, and V is diagonal, with the inverse of each coefficient's penalty. Then

    coef = V Dᵀa,  where  M a = values  and  M = D V Dᵀ + alpha · C

With no penalty, V is the identity and alpha is zero, which gives the minimum-norm solution.

A column far larger than the others would round away their terms in `D V Dᵀ`. For such large
columns Z, V is split into a capped part, which stays in M, and the remainder, U. The part of their
coefficients that is due to U is a separate unknown, b. By Woodbury's identity,

    (ZᵀM⁻¹Z + U⁻¹) b = ZᵀM⁻¹ values,  a = M⁻¹(values - Z b)

If X is nearly square, M is seldom well conditioned. Its float64 products then still serve for
iterative refinement, with residuals from the rows, which costs far less than exact products.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from fastlin.inputs.table import EPSILON
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg import basis, cholesky, double_double
from fastlin.linalg.basis import System, compute_minimum_norm, find_basis, solve_semidefinite
from fastlin.linalg.cholesky import MIN_EIGENVALUE, solve_definite, solve_factored
from fastlin.linalg.scale import Scale, floor_to_power_of_two
from fastlin.linalg.tridiagonal import Tridiagonal
from fastlin.matrix import RowMatrix
from fastlin.parallel.blas import serial_blas
from fastlin.solvers.dual.space import Equations, RowDifferences
from fastlin.solvers.problem import Options
from fastlin.solvers.solution import Solution, require_representable, warn_unconverged

_MAX_SIZE_RATIO = 2.0**8  # With columns up to this times the reference, float64 has 11 digits.
_EXACT_CAP_FACTOR = 2.0**8  # Double-double products can include columns this much larger again.
_COLUMNS_PER_UNKNOWN = 30  # Solving for a large column costs as much as this many exact products.
_MIN_PIVOT = 1e-20  # Relative to its row's squares. Above it, double-double gives 11 digits.
_MIN_FLOAT64_FRACTION = 0.01  # A smaller difference, relative to its terms, needs double-double.
_MAX_LARGE_COLUMNS = 2048  # More unknowns than this would take minutes in double-double.
_MAX_SEPARATE_ALPHAS = 8  # A tridiagonal form costs about as much as this many Cholesky factors.
_MAX_UNREDUCED_RANK = 2  # LAPACK's wrappers take no tridiagonal matrix this small.

# Limits for iterative refinement.
_MIN_REFINED_ROWS = 128  # With fewer, its Python overhead exceeds the cost of exact products.
_MAX_REFINED_ASPECT = 4  # With more columns per row, its passes over X can cost more too.
_MIN_REFINED_EIGENVALUE = 1e-12  # Above it, each step gains about two digits or more.
_MAX_REFINEMENTS, _REFINEMENT_TOLERANCE = 12, 1e-11
_MAX_FLOAT64_STEP = 1e-7  # Relative to a. The terms of `Dᵀ step` cancel by up to 12 digits.


class _ColumnScaling(NamedTuple):
    """How the columns enter M. There, V is `weights · (scale · unit)²`."""

    unit: float
    scale: Floats
    weights: Floats | None
    large: Ints
    capped_fraction: Floats
    """Of each large column's V, the fraction that is in M. It is zero with no penalty."""

    @classmethod
    def from_amplitudes(cls, amplitude: Floats, sqrt_penalties: Floats, reference: float) -> Self:
        """Cap the columns for which `amplitude / sqrt_penalties` is far above `reference`."""
        unit = float(floor_to_power_of_two(reference))
        is_large = amplitude / _MAX_SIZE_RATIO / unit > sqrt_penalties
        powers = floor_to_power_of_two(sqrt_penalties)
        with np.errstate(divide="ignore", over="ignore"):
            scale = np.where(is_large, 1 / floor_to_power_of_two(amplitude), 1 / powers / unit)
            weights = np.where(is_large | (amplitude == 0), 1, (powers / sqrt_penalties) ** 2)
        scale, large = np.where(amplitude > 0, scale, 0), np.flatnonzero(is_large)
        capped_fraction = (sqrt_penalties[large] * unit * scale[large]) ** 2
        return cls(unit, scale, None if (weights == 1).all() else weights, large, capped_fraction)


class DualSystem:
    """The products of the rows, shared by all of `alphas`."""

    def __init__(
        self,
        rows: RowMatrix,
        sqrt_penalties: Floats,
        alphas: Floats,
        epsilons: Floats,
        options: Options,
    ) -> None:
        """`epsilons` has each column's relative rounding, or zero to treat it as exact."""
        space = self.space = RowDifferences(rows, options.fit_intercept)
        self._sqrt_penalties, self._min_alpha = sqrt_penalties, alphas.min()
        self._rounding = 2 * epsilons * space.max_abs + space.resolution
        varies = space.amplitude > 2 * np.minimum(epsilons, EPSILON) * space.max_abs
        self._amplitude = space.amplitude * varies
        self.equations = Equations.from_all_rows(space)

        self._is_refined = False
        reference = next(self._iter_reference_sizes())
        if self._prepare_refinement(alphas, reference):
            return
        if self._should_raise_cap(reference):
            self._compute_products(_EXACT_CAP_FACTOR * reference, exact=True)
            self._use_float64 = False
            if self._is_resolved(self._estimate_noise()):
                return
        self._compute_products(reference, exact=False)
        self._use_float64 = self._is_well_conditioned(self._estimate_noise())
        if self._use_float64:
            return
        penalty = self.equations.compute_covariance(space, self._scale_alphas(self._min_alpha))
        if (penalty.diagonal() > _MIN_PIVOT * self._squares).all():
            self._compute_products(reference, exact=True)
            return
        self.equations = Equations.from_independent_rows(space, epsilons)
        for reference in self._iter_reference_sizes():
            self._compute_products(reference, exact=True)
            self._use_float64 = self._is_well_conditioned(0)
            if self._use_float64 or self._is_resolved(0):
                break

    @property
    def rank(self) -> int:
        """The number of independent rows of D."""
        return len(self.equations.retained)

    def solve_path(self, alphas: Floats) -> Solution:
        """Solve for every alpha, with one more pass over X, or a few to refine the solutions."""
        form = None
        if len(alphas) > _MAX_SEPARATE_ALPHAS:
            form = self._reduce_whitened(alphas) if self._is_refined else self._tridiagonal
        return self._build_path(*self._solve_alphas(alphas, form))

    def solve_leave_one_out(self, alphas: Floats) -> tuple[Solution, Floats]:
        """Return the path, and errors by [alpha, target, row]: NaN where they are unreliable."""
        form, expand = self._tridiagonal or self._reduce_whitened(alphas), self.space.expand_factors
        # Solutions from a whitened form lose more digits than its diagonals do, unless refined.
        a, b = self._solve_alphas(alphas, form if self._is_refined else self._tridiagonal)
        if not form:
            with np.errstate(divide="ignore", invalid="ignore"):
                errors = [*map(self._compute_row_errors, alphas, a.swapaxes(0, 1))]
            return self._build_path(a, b), np.array(errors)
        diagonals = form.compute_inverse_forms(self._compute_shifts(alphas), expand(form.basis))
        # The first row's factors are a sum of the others', which may have cancelled.
        diagonals[diagonals[:, 0] < MIN_EIGENVALUE * diagonals.max(axis=1), 0] = np.nan
        return self._build_path(a, b), expand(a[0]) / diagonals[:, None]

    def _solve_alphas(self, alphas: Floats, form: Tridiagonal | None) -> tuple[Floats, Any]:
        """Return a in double-double, indexed [part, alpha, target], and b with a row for each."""
        values = self.equations.values
        if not form:
            all_a, all_b = zip(*(self._solve(alpha, values) for alpha in alphas), strict=True)
            return np.stack(all_a, axis=1), np.concatenate(all_b)
        solve = functools.partial(form.solve, self._compute_shifts(alphas))
        if self._is_refined:
            return self._refine(alphas, solve), 0
        return double_double.from_floats(solve(values[0])), 0

    @np.errstate(over="ignore", invalid="ignore")
    def _refine(self, alphas: Floats, solve: Callable[[Floats], Floats]) -> Floats:
        """Return a as `_solve_alphas` does, given an approximate `solve` for all the alphas."""
        space, (_, scale, weights, *_) = self.space, self._scaling
        residuals = np.tile(self.equations.values[0], (len(alphas), 1, 1))
        penalties = self._scale_alphas(alphas)[:, None, None] / space.weights
        a, coef = np.zeros((2, residuals.size // self.rank, self.rank)), 0
        for _ in range(_MAX_REFINEMENTS):
            step = solve(residuals).reshape(residuals.shape)
            a = double_double.add(a, factors := double_double.from_floats(np.concatenate(step)))
            exact = not _is_negligible(factors[0], a[0], _MAX_FLOAT64_STEP)
            change = space.combine_rows(factors, scale, exact) * (1 if weights is None else weights)
            coef += (standardised := change * (scale * self._amplitude))
            if _is_negligible(standardised, coef, _REFINEMENT_TOLERANCE):
                break
            fitted = space.multiply_rows(change, scale).reshape(*step.shape[:2], -1)
            fitted += penalties * space.expand_factors(step)
            residuals -= fitted[..., 1:] - fitted[..., :1] if space.fit_intercept else fitted
        return a.reshape(2, *residuals.shape)

    def _build_path(self, a: Floats, b: Any) -> Solution:
        """Compute `coef = V Dᵀa`, given the result of `_solve_alphas`."""
        space, retained, scaling = self.space, self.equations.retained, self._scaling
        shape, fractions = a.shape[1:3], space.weights / space.weights.sum()
        # The last combination of the rows is their mean.
        factors = np.zeros((2, shape[0] * shape[1] + 1, len(self._squares)))
        factors[:, :-1, retained] = a.reshape(2, shape[0] * shape[1], self.rank)
        factors[0, -1] = fractions[int(space.fit_intercept) :]
        with np.errstate(over="ignore", invalid="ignore"):
            combined = space.combine_rows(factors, scaling.scale, exact=not self._use_float64)
            scaled = combined[:-1] if scaling.weights is None else combined[:-1] * scaling.weights
            scaled[:, scaling.large] = b / (1 - scaling.capped_fraction)
            coef = scaled * scaling.scale
            at_means = (coef * space.origin + scaled * combined[-1]).sum(axis=1)
        means = space.y[0] + np.einsum("i,ij", fractions, space.y - space.y[0])
        intercept = means - at_means.reshape(shape) if space.fit_intercept else np.zeros(shape)
        require_representable(coef, intercept)
        return Solution(coef.reshape(*shape, -1), intercept)

    def _reduce_whitened(self, alphas: Floats) -> Tridiagonal | None:
        """Return a form that inverts M at any condition number, if M has a whitener W.

        With `W M(origin) Wᵀ = I`, M⁻¹ is `Wᵀ (I + (alpha - origin) W C Wᵀ)⁻¹ W`.
        """
        origin = max(alphas.min(), MIN_EIGENVALUE * alphas.max())
        is_applicable = _is_in_range(alphas) and self.equations.precision is None
        if not is_applicable or self.rank <= _MAX_UNREDUCED_RANK:
            return None
        if self._is_refined:
            whitener: Floats | None = self._whiten_by_qr(origin)
        elif not self._use_float64:
            whitener = self._whiten_exactly(origin)
        elif len(self._scaling.large):
            return None
        else:
            whitener = cholesky.invert_cholesky_factor(self._build_matrix(origin))
        if whitener is None or len(whitener) < self.rank:
            return None
        weights = self.space.weights
        scaled = self.space.expand_factors(whitener) * np.sqrt(weights[0] / weights)
        return Tridiagonal.from_whitener(whitener, scaled @ scaled.T, self._compute_shifts(origin))

    def _whiten_by_qr(self, alpha: float) -> Floats:
        """Factor M from the columns of D, which loses half the digits that its products do."""
        from scipy.linalg import lapack

        _, scale, weights, *_ = self._scaling
        scale = scale if weights is None else scale * np.sqrt(weights)
        penalty = self.equations.compute_covariance(self.space, self._scale_alphas(alpha))
        factor = lapack.dpotrf(penalty.T, overwrite_a=True)[0]
        for columns in np.array_split(np.arange(len(scale)), len(scale) // self.rank + 1):
            block = self.space.read_columns(columns, scale)[0]
            factor = lapack.dtpqrt(0, min(32, self.rank), factor, block, overwrite_a=True)[0]
        return lapack.dtrtri(factor, overwrite_c=True)[0].T

    def _whiten_exactly(self, alpha: float) -> Floats | None:
        _, scale, _, large, capped_fraction = self._scaling
        if (capped_fraction <= _MIN_PIVOT).any():
            return None
        matrix = self._build_matrix_dd(alpha)
        if len(large):  # Undo their cap. The rank shows whether double-double still suffices.
            Z = self.space.read_columns(large, scale)
            U = double_double.from_floats(np.diag(1 / capped_fraction - 1))
            UZ = double_double.matmul(U, Z)
            matrix = double_double.add_matmul(matrix, double_double.transpose(Z), UZ)
        system = System.from_matrix(matrix, rounding=np.sqrt(_MIN_PIVOT * matrix[0].diagonal()))
        return basis.eliminate_largest_first(system).compute_inverse_factor()

    def _compute_row_errors(self, alpha: float, a: Floats) -> Floats:
        if self.equations.precision is not None:
            return np.full(self.space.y.T.shape, np.nan)
        selectors = self.space.subtract_first(double_double.from_floats(np.eye(len(self.space.y))))
        diagonal, numerators = np.zeros(selectors.shape[1]), np.zeros(self.space.y.T.shape)
        needs_dd = np.ones(len(diagonal), bool)
        if self._use_float64 and self.rank:
            # The many solutions for the diagonal need only float64, unless their terms cancel.
            approximate = solve_definite(self._build_matrix(alpha), selectors[0])
            inverse = self._solve(alpha, selectors, double_double.from_floats(approximate))[0][0]
            diagonal = np.vecdot(inverse, selectors[0])
            needs_dd = ~(diagonal > _MIN_FLOAT64_FRACTION * np.vecdot(approximate, selectors[0]))
            numerators = double_double.matmul(a, double_double.transpose(selectors))[0]
        if needs_dd.any():
            selectors = selectors[:, needs_dd]
            inverse = self._solve(alpha, selectors)[0]
            products = double_double.matmul(self.equations.values, double_double.transpose(inverse))
            numerators[:, needs_dd] = products[0]
            diagonal[needs_dd] = (inverse[0] * selectors[0]).sum(axis=1)
        is_resolved = diagonal * self._build_matrix_dd(alpha)[0].max(initial=0) > _MIN_PIVOT
        return numerators / np.where(is_resolved, diagonal, np.nan)

    def get_geometry(self) -> dict[str, Floats]:
        """Return the arguments of `compute_singular_values`."""
        unit, scale, _, large, capped_fraction = self._scaling
        uncapped, weights = np.empty((len(self._squares), 0)), np.zeros(self.space.n_rows)
        if len(large):
            Z = self.space.read_columns(large, scale)[0].T
            uncapped = Z * np.sqrt(1 - capped_fraction) / scale[large]
        weights[: len(self.space.weights)] = self.space.weights
        products, unit_array = self._products, np.array(unit)
        return {"products": products, "unit": unit_array, "columns": uncapped, "weights": weights}

    def _iter_reference_sizes(self) -> Iterator[float]:
        """Yield sizes to cap against: that of the `rank`-th largest column, then smaller ones.

        Smaller columns matter only if the larger ones turn out to be dependent.
        """
        is_sized = (self._sqrt_penalties > 0) & (self._amplitude > 0)
        sizes = self._amplitude[is_sized] / self._sqrt_penalties[is_sized]
        floor = np.sqrt(self._min_alpha / self.space.weights.max())
        index = max(len(sizes) - max(self.rank, 1), 0)
        reference = max(np.partition(sizes, index)[index] if len(sizes) else 0, floor) or 1.0
        yield reference
        while reference > floor and len(smaller := sizes[sizes < reference / _MAX_SIZE_RATIO]):
            yield (reference := max(smaller.max(), floor))

    def _prepare_refinement(self, alphas: Floats, reference: float) -> bool:
        """Return whether float64 products with no cap suffice, perhaps with refinement."""
        is_square = self.rank >= max(_MIN_REFINED_ROWS, len(self._amplitude) / _MAX_REFINED_ASPECT)
        if not (is_square and self._sqrt_penalties.all() and _is_in_range(alphas)):
            return False
        largest = max(reference, (self._amplitude / self._sqrt_penalties).max())
        if self.space.is_sparse or reference < _MIN_REFINED_EIGENVALUE**0.5 * largest:
            return False
        self._compute_products(largest, exact=False)
        self._use_float64 = self._is_well_conditioned(noise := self._estimate_noise())
        if not self._use_float64:
            self._is_refined = self._is_well_conditioned(noise, _MIN_REFINED_EIGENVALUE)
        return self._use_float64 or self._is_refined

    def _should_raise_cap(self, reference: float) -> bool:
        """Return whether it would spare so many large columns that exact products are faster."""
        before, after = (
            len(_ColumnScaling.from_amplitudes(self._amplitude, self._sqrt_penalties, size).large)
            for size in (reference, _EXACT_CAP_FACTOR * reference)
        )
        return _COLUMNS_PER_UNKNOWN * (before - after) > len(self._amplitude)

    def _estimate_noise(self) -> float:
        """Return a bound on the eigenvalues that rounding in X could add to the products."""
        squares = np.square(self._rounding * self._scaling.scale).sum()
        return float(100 * len(self._squares) * squares)

    def _compute_products(self, reference: float, exact: bool) -> None:
        scaling = _ColumnScaling.from_amplitudes(self._amplitude, self._sqrt_penalties, reference)
        self._scaling, scale, weights = scaling, scaling.scale, scaling.weights
        self._products, self._squares = self.space.compute_products(scale, exact, weights)

    def _scale_alphas(self, alphas: Any) -> Any:
        """Return alphas in the units of the products."""
        return alphas / self._scaling.unit / self._scaling.unit

    def _compute_shifts(self, alphas: Any) -> Any:
        """Return alphas as the tridiagonal form takes them."""
        return self._scale_alphas(alphas) / self.space.weights[0]

    @functools.cached_property
    def _covariance(self) -> Floats:
        return self.equations.compute_covariance_dd(self.space)

    @functools.cached_property
    def _tridiagonal(self) -> Tridiagonal | None:
        is_simple = self._use_float64 and self.equations.precision is None
        if not is_simple or len(self._scaling.large) or self.rank <= _MAX_UNREDUCED_RANK:
            return None
        min_shift = self._compute_shifts(self._min_alpha)
        return reduce_products(self.space, self._products[0], min_shift)

    def _build_matrix(self, alpha: float) -> Floats:
        """Return M in float64."""
        if not alpha or self.equations.precision is not None:
            return self._build_matrix_dd(alpha)[0]
        matrix = self.equations.compute_covariance(self.space, self._scale_alphas(alpha))
        matrix += self._products[0]
        return matrix

    def _build_matrix_dd(self, alpha: float) -> Floats:
        retained, products = self.equations.retained, self._products
        if len(retained) < len(self._squares):
            products = products.take(retained, axis=1).take(retained, axis=2)
        if not alpha:
            return products
        penalty = double_double.multiply(self._covariance, self._scale_alphas(alpha))
        return double_double.add(products, penalty)

    def _is_well_conditioned(self, noise: float, min_eigenvalue: float = MIN_EIGENVALUE) -> bool:
        matrix = self._build_matrix(self._min_alpha)
        squares = np.maximum(self._squares[self.equations.retained], matrix.diagonal())
        is_above_noise = (min_eigenvalue * squares > noise).all()
        if not (len(matrix) and is_above_noise):
            return not len(matrix)
        # If no row was dropped, the penalty alone makes every eigenvalue at least this large.
        min_penalty = self._scale_alphas(self._min_alpha) / self.space.weights.max()
        if self.equations.precision is None and min_penalty > min_eigenvalue * squares.max():
            return True
        return cholesky.factor_cholesky(matrix.copy(), min_eigenvalue * squares) is not None

    def _is_resolved(self, noise: float) -> bool:
        matrix = self._build_matrix_dd(self._min_alpha)
        rounding = np.sqrt(_MIN_PIVOT * self._squares[self.equations.retained] + noise)
        return find_basis(System.from_matrix(matrix, rounding=rounding)).relations is None

    def _solve(
        self, alpha: float, values: Floats, presolved: Floats | None = None
    ) -> tuple[Floats, Floats]:
        """Return a in double-double, and b. Each has a row for each row of values.

        `presolved` is `M⁻¹ values`, if a float64 one is available and accurate enough.
        """
        _, scale, _, large, capped_fraction = self._scaling
        if not (len(large) and self.rank):
            if presolved is not None:
                a = presolved
            elif self._is_refined:
                factor = cholesky.factor_cholesky(self._build_matrix(alpha))
                assert factor is not None
                a = self._refine(np.array([alpha]), lambda r: solve_factored(factor, r[0]))[:, 0]
            elif self._use_float64 and self.rank:
                a = double_double.from_floats(solve_definite(self._build_matrix(alpha), values[0]))
            else:
                a = solve_semidefinite(self._build_matrix_dd(alpha), values, in_double_double=True)
            return a, np.zeros((values.shape[1], len(large)))

        matrix = self._build_matrix_dd(alpha)
        Z = self.space.read_columns(large, scale).take(self.equations.retained, axis=2)
        if len(large) > max(_MAX_LARGE_COLUMNS, self.rank):
            warn_unconverged(f"as {len(large):,} columns of X have outlying scales. Rescale them")
            a = solve_semidefinite(matrix, values, in_double_double=True)
            return a, double_double.matmul(a, double_double.transpose(Z))[0] * (1 - capped_fraction)
        d, stacked = len(large), np.concatenate([Z, values], axis=1)
        rhs = stacked if presolved is None else Z
        solved = solve_semidefinite(matrix, rhs, in_double_double=True)
        products = double_double.matmul(stacked, double_double.transpose(solved[:, :d]))
        rounding = np.sqrt(products[0, :d].diagonal()) * (self._rounding * scale)[large]
        rounding *= capped_fraction == 0
        unpenalised = System.from_matrix(products[:, :d], products[:, d:], rounding)
        unpenalised = unpenalised._replace(units=Scale(-np.frexp(scale[large])[1]))
        inverse_u = np.diag(capped_fraction / (1 - capped_fraction))
        penalty = double_double.from_floats(np.pad(inverse_u, [(0, 0), (0, values.shape[1])]))
        system = unpenalised._replace(augmented=double_double.add(unpenalised.augmented, penalty))
        b = compute_minimum_norm(system, find_basis(system, in_double_double=True))
        if capped_fraction.min() < _MIN_PIVOT and np.ptp(self._sqrt_penalties[large]) == 0:
            # A penalty this small is lost to rounding in the sums. If it is the same for all large
            # columns, its only effect is to select the minimum-norm b, so do that directly.
            b_basis = find_basis(unpenalised, in_double_double=True)._replace(coef=b)
            b = compute_minimum_norm(unpenalised, b_basis)
        solved_values = solved[:, d:] if presolved is None else presolved
        return double_double.add_matmul(solved_values, -b, solved[:, :d]), b[0]


def _is_in_range(alphas: Floats) -> bool:
    """Return whether the alphas are positive, and near enough to share a whitener."""
    return bool(alphas.min() > MIN_EIGENVALUE**2 * alphas.max())


def _is_negligible(step: Floats, total: Any, tolerance: float) -> bool:
    return bool((np.abs(step).max(axis=1) <= tolerance * np.abs(total).max(axis=1)).all())


def compute_singular_values(
    products: Floats, unit: Floats, columns: Floats, weights: Floats
) -> Floats:
    """Return X's singular values, from a small matrix whose rows have the same inner products."""
    factor = basis.eliminate_largest_first(System.from_matrix(products)).compute_factor()
    points = np.hstack([factor.T * unit, columns])
    positive = weights[weights > 0]
    if len(points) < len(positive):
        points = np.pad(points, [(1, 0), (1, 0)])
        points -= np.average(points, axis=0, weights=positive)
    with serial_blas:
        values = np.linalg.svdvals(points * np.sqrt(positive)[:, None])
    return np.pad(values, (0, len(weights) - len(values)))


def reduce_products(
    space: RowDifferences, products: Floats, min_shift: float
) -> Tridiagonal | None:
    """Return a form that inverts `products + alpha · C` at a shift of `alpha / weights[0]`.

    Returns None unless float64 suffices. The matrix cannot be equilibrated here.
    """
    from scipy.linalg import blas

    # With the u and v below, `diag(u) (I - u vᵀ)` turns C into a multiple of I.
    u = np.sqrt(space.weights[int(space.fit_intercept) :] / space.weights[0])
    length = np.sqrt(1 + u @ u)
    v = u * (space.fit_intercept / (length * (length + 1)))
    scaled = products * u
    scaled *= u[:, None]
    scaled_u = scaled @ u
    update = scaled_u - u @ scaled_u / 2 * v
    whitened = blas.dsyr2(-1, update, v, lower=True, a=scaled.T, overwrite_a=True)
    if not (form := Tridiagonal.from_matrix(whitened, min_shift)):
        return None
    new_basis = blas.dger(-1, u, form.basis @ v, a=form.basis.T, overwrite_a=True).T
    new_basis *= u
    return form._replace(basis=new_basis)
