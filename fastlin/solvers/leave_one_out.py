"""Exact leave-one-out errors for the objective in `ridge`. For row i, the Gram method uses

    error_i = residual_i / (1 - h_i),  h_i = w_i · (1 / Σw + x_iᵀ (XᵀWX + alpha · P)⁻¹ x_i)

where x_i is centred, P is the penalty matrix, and 1 / Σw is the intercept's term. The dual method
uses `error_i = a_i / (M⁻¹)_ii` (see `dual.system`). Rows whose leverage h_i is near 1 are refitted.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from fastlin.inputs import Dataset
from fastlin.inputs.factor import NO_COLUMN, FactorSplit
from fastlin.inputs.table import EPSILON, Index, as_index
from fastlin.inputs.validation import get_row_mask
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.kernels.runtime.packing import BLOCK_ROWS
from fastlin.linalg.basis import compute_whitener
from fastlin.matrix import DesignMatrix, GramMatrix, RowMatrix
from fastlin.moments import CentredSums, compute_sums
from fastlin.moments.residuals import ResidualModel
from fastlin.parallel import threads
from fastlin.parallel.blas import serial_blas
from fastlin.parallel.progress import report_step
from fastlin.solvers.dispatch import Method, Task, select_method, solve_concurrently
from fastlin.solvers.dual.system import DualSystem
from fastlin.solvers.gram.least_squares import solve_from_sums
from fastlin.solvers.gram.ridge import Spectrum
from fastlin.solvers.problem import Options
from fastlin.solvers.ridge import solve_ridge_path
from fastlin.solvers.solution import Solution

_MAX_BLOCK_ELEMENTS = 1 << 16  # The temporaries of a block this size stay in the cache.
_MAX_PRODUCT_ELEMENTS = 1 << 21  # The limit on a block that is enlarged to speed up BLAS.
_MIN_COMPRESSED_OPERATIONS = 1e9  # With fewer for the fitted values, compression saves little.
_MIN_WHITENED_FEATURES = 32  # With fewer, a whitener for each alpha is as fast as a spectrum.
_MAX_ROUNDED_OFFSET = 1e3  # Rounding a mean of this many standard deviations leaves 13 digits.
_MIN_THREADED_FEATURES = 200  # With fewer, each alpha's fit is mostly Python.
_MIN_LOOKUP_RATIO = 4  # Lookups need this many levels per column and rows per level, per alpha.

_MIN_COMPLEMENT = 1e-6  # A smaller 1 - leverage has too few digits to divide by.
_MAX_ACCURATE_CONDITION = 300  # Up to here, leverages have the 11 digits that the limit assumes.
_MAX_REFITTED_COMPLEMENT = 0.01  # Caps the limit. Leverages sum to the rank, so few rows are below.

ErrorFunction = Callable[[range, Floats], Floats]
"""Takes rows and their weights, and gives their errors, indexed [alpha, target, row].

An error that is numerically unreliable is NaN.
"""


class LeaveOneOutResult(NamedTuple):
    """The fits to all rows, and the weighted squared left-out errors, by [alpha, target]."""

    path: Solution
    mean: Floats
    stderr: Floats
    errors: Floats | None
    """The errors themselves, with a last axis for rows, if `keep_errors` is set."""


def solve_leave_one_out(
    data: Dataset, matrix: DesignMatrix, alphas: Floats, options: Options, keep_errors: bool
) -> LeaveOneOutResult:
    """Fit and score every alpha, all of which must be positive. `matrix` is that of `data`."""
    n, method = data.X.n_rows, select_method(matrix, Task.LEAVE_ONE_OUT)
    # Leave-one-out measures the variances on all rows, also where it has to refit.
    penalty_factors = options.compute_sqrt_penalties(matrix) ** 2
    options = options._replace(standardize=False, penalty_factors=penalty_factors)
    with serial_blas:  # Set the thread limit once, rather than in each step.
        if method is Method.GRAM:
            path, compute_errors, width = _solve_gram(data, matrix, alphas, options)
        else:
            path, compute_errors, width = *_solve_dual(cast(RowMatrix, matrix), alphas, options), 1
    row_errors = np.empty((*path.intercept.shape, n)) if keep_errors else None
    n_errors = path.intercept.size
    # BLAS copies its left operand for each block, which takes as long as multiplying 20 rows.
    min_rows = max(BLOCK_ROWS, min(width, 4 * BLOCK_ROWS, _MAX_PRODUCT_ELEMENTS // n_errors))
    block_rows = max(min_rows, _MAX_BLOCK_ELEMENTS // max(width, n_errors))

    unreliable: list[int] = []

    def accumulate_errors(rows: Index, errors: Floats, weights: Floats) -> Floats:
        if row_errors is not None:
            row_errors[:, :, rows] = errors
        squares = np.square(errors * np.sqrt(weights) if data.weights else errors)
        return np.array([squares.sum(axis=2), np.vecdot(squares, squares)])

    def sum_chunk(chunk: range) -> Floats:
        totals = np.zeros((2, *path.intercept.shape))
        for start in chunk[::block_rows]:
            rows = slice(start, min(start + block_rows, chunk.stop))
            weights = data.read_weights(rows)
            with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
                errors = compute_errors(range(start, rows.stop), weights)
                if np.isnan(sums := accumulate_errors(rows, errors, weights)).any():
                    is_unreliable = np.isnan(errors).any(axis=(0, 1))
                    unreliable.extend(start + np.flatnonzero(is_unreliable))
                    sums = accumulate_errors(rows, np.where(is_unreliable, 0, errors), weights)
            totals += sums
        return totals

    row_ns = width * (width + 2 * n_errors) / 30 + 2 * n_errors
    chunks = threads.split_rows(n, row_ns, multiple=min_rows)
    with serial_blas:
        totals = functools.reduce(
            np.add, threads.run_task_batches(sum_chunk, chunks, options.n_jobs, 16 * n_errors)
        )
    if unreliable:
        rows = np.sort(unreliable)
        errors = _refit_rows(data, rows, method, alphas, options)
        totals += accumulate_errors(rows, errors, data.read_weights(rows))
    if mask := get_row_mask(data.weights):  # A row that was dropped has no error.
        is_complete = mask.is_complete.read()[:, 0] > 0
        n = int(np.count_nonzero(is_complete))
        if row_errors is not None:
            row_errors[:, :, ~is_complete] = np.nan
    mean, mean_square = totals / n
    stderr = np.sqrt(np.maximum(mean_square - mean**2, 0) / (n - 1 or 1))
    return LeaveOneOutResult(path, mean, stderr, row_errors)


def _refit_rows(
    data: Dataset, rows: Ints, method: Method, alphas: Floats, options: Options
) -> Floats:
    """Refit without each of `rows`, whose leverages are too near 1, and return their errors."""
    if np.count_nonzero(data.read_weights()) < 2:
        raise ValueError("Leave-one-out needs 2 or more rows with weight > 0, got 1 sample.")
    matrix = RowMatrix(data, options.n_jobs)
    if method is Method.GRAM:
        sources: Iterator[DesignMatrix] = map(GramMatrix, _iter_leave_one_out_sums(matrix, rows))
    else:
        sources = (_drop_rows(matrix, row) for row in rows)
    errors = []
    for row, source in zip(rows, sources, strict=True):
        (x,), (y,) = data.X.read(slice(row, row + 1)), data.y.read(slice(row, row + 1))
        coef = solve_ridge_path(source, alphas, options).coef
        means = source.user_means * options.fit_intercept
        errors.append(y - means[len(x) :] - (coef * (x - means[: len(x)])).sum(axis=2))
    return np.stack(errors, axis=-1)


def _iter_leave_one_out_sums(matrix: RowMatrix, rows: Ints) -> Iterator[CentredSums]:
    """Yield the sums without each row in turn. Recursive halving keeps few sums in memory."""

    def add_rows(sums: CentredSums | None, added: Ints) -> CentredSums:
        added_sums = compute_sums(matrix.data.take(added), matrix.n_jobs)
        return added_sums if sums is None else sums.merge(added_sums)

    def bisect_rows(others: CentredSums | None, rows: Ints) -> Iterator[CentredSums]:
        if len(rows) == 1:
            assert others is not None
            yield others
            return
        first, second = np.array_split(rows, 2)
        yield from bisect_rows(add_rows(others, second), first)
        yield from bisect_rows(add_rows(others, first), second)

    remaining = _drop_rows(matrix, rows)
    has_weight = remaining.data.read_weights().any()
    return bisect_rows(remaining.compute_moments() if has_weight else None, rows)


def _drop_rows(matrix: RowMatrix, rows: Ints) -> RowMatrix:
    weights = matrix.data.read_weights().copy()
    weights[rows] = 0
    return matrix.with_weights(weights)


def _compute_min_complement(sums: CentredSums, whitener: Floats) -> float:
    """Return the smallest reliable 1 - leverage. An ill-conditioned whitener loses digits."""
    norms = sums.units.feature_norms.to_user(sums.norms[: sums.n_features])
    digit_loss = max(np.abs(whitener * norms).max(initial=1) / _MAX_ACCURATE_CONDITION, 1)
    return float(min(_MIN_COMPLEMENT * digit_loss, _MAX_REFITTED_COMPLEMENT))


def _mask_unreliable(complement: Floats, min_complement: float) -> Floats:
    complement[complement < min_complement] = np.nan
    return complement


def _solve_gram(
    data: Dataset, matrix: DesignMatrix, alphas: Floats, options: Options
) -> tuple[Solution, ErrorFunction, int]:
    """Return the path, its error function, and the temporary elements that each row needs."""
    sqrt_penalties = options.compute_sqrt_penalties(matrix)
    sums = matrix.compute_moments().uncentre_unless(options.fit_intercept)
    base_leverage = options.fit_intercept / matrix.total_weight
    n, p, factor_split = data.X.n_rows, sums.n_features, FactorSplit.from_table(data.X)
    # With a whitener for each alpha, a row's levels are looked up rather than multiplied.
    min_ratio = _MIN_LOOKUP_RATIO * len(alphas)
    has_levels = factor_split and min(p / data.X.n_stored_columns, n / p) > min_ratio

    spectrum = None if has_levels else Spectrum.from_sums(sums, alphas, sqrt_penalties, n)
    # A whitener costs about n·p·(p + k) + p³ for each alpha, and a spectrum 2·n·p² + 10·p³ for all.
    min_complement = _MIN_COMPLEMENT
    is_cheaper = len(alphas) * (n * (p + sums.n_targets) + p * p) > (2 * n + 10 * p) * p
    if not (has_levels or spectrum) and is_cheaper and p >= _MIN_WHITENED_FEATURES:
        spectrum = Spectrum.from_whitened_sums(sums, alphas, sqrt_penalties)
        if spectrum:
            whitener = np.sqrt(spectrum.get_inverses().max(axis=0))[:, None] * spectrum.basis
            min_complement = _compute_min_complement(sums, whitener)
    if spectrum:
        compute_errors = _build_spectral_errors(data, sums, spectrum, base_leverage, min_complement)
        return Solution.from_means(sums.user_means, spectrum.coef), compute_errors, p

    def fit_alpha(alpha: float) -> tuple[Solution, ResidualModel]:
        penalised = sums.add_penalty(np.sqrt(alpha) * sqrt_penalties)
        solution = solve_from_sums(penalised)
        model = ResidualModel.from_sums(sums, solution.coef, compute_whitener(penalised.system))
        if factor_split:
            model.get_level_distances(factor_split)
        report_step()
        return solution, model

    jobs = [functools.partial(fit_alpha, alpha) for alpha in alphas]
    n_jobs = options.n_jobs if p >= _MIN_THREADED_FEATURES else 1
    solutions, models = zip(*solve_concurrently(jobs, matrix, n_jobs), strict=True)

    min_complement = max(_compute_min_complement(sums, m.planes.whitener) for m in models)

    def compute_whitened_errors(rows: range, weights: Floats) -> Floats:
        errors = []
        for residuals, distances in (model(data, rows) for model in models):
            complement = 1 - weights * (base_leverage + distances)
            errors.append(residuals / _mask_unreliable(complement, min_complement))
        return np.array(errors)

    return Solution.stack_alphas(solutions), compute_whitened_errors, data.X.n_stored_columns


def _build_spectral_errors(
    data: Dataset,
    sums: CentredSums,
    spectrum: Spectrum,
    base_leverage: float,
    min_complement: float,
) -> ErrorFunction:
    n_alphas, n_targets, p = spectrum.coef.shape
    combinations, coef = None, spectrum.coef
    if data.X.n_rows * coef.size > _MIN_COMPRESSED_OPERATIONS:
        vectors, compressed = spectrum.compress_path()
        if len(compressed) * (p + n_alphas) < n_alphas * p:
            combinations, coef = vectors, compressed
    means, remainders = sums.means
    has_large_offset = (np.abs(means) > _MAX_ROUNDED_OFFSET * sums.deviations).any()
    # Nearly dependent columns magnify the rounding of any mean.
    needs_remainders = has_large_offset or min_complement > _MIN_COMPLEMENT
    factors = np.vstack([spectrum.basis, coef.reshape(-1, p)])
    factor_split, numeric, columns = FactorSplit.from_table(data.X), data.X, np.arange(p)
    if factor_split:  # The indicators are not centred, so that they stay sparse.
        numeric, columns = factor_split.numeric, factor_split.numeric_columns
        effects = np.ascontiguousarray(factors.T)
        offsets = np.delete(factors, columns, axis=1) @ np.delete(means[:p], columns)
        factors = factors[:, columns]

    def compute_errors(rows: range, weights: Floats) -> Floats:
        X = numeric.read(as_index(rows)) - means[columns]
        y = data.y.read(as_index(rows)) - means[p:]
        if needs_remainders:
            X -= remainders[columns]
            y -= remainders[p:]
        if factor_split:
            products = X @ factors.T - offsets
            products += _read_indicators(factor_split, rows, p) @ effects
        rotated, fitted = np.split(products.T if factor_split else factors @ X.T, [p])
        complement = spectrum.inverse_forms(rotated)
        complement *= -weights
        complement += 1 - weights * base_leverage
        if combinations is not None:
            fitted = combinations @ fitted.reshape(len(coef), -1)
        fitted = fitted.reshape(n_alphas, n_targets, -1)
        residuals = np.subtract(np.ascontiguousarray(y.T), fitted, out=fitted)
        residuals *= 1 / _mask_unreliable(complement, min_complement)[:, None]
        return residuals

    return compute_errors


def _read_indicators(X: FactorSplit, rows: range, n_columns: int) -> Any:
    """Return some rows as a sparse matrix, with zeros in the numeric columns."""
    from scipy.sparse import csr_array

    levels = np.column_stack([factor.read_column_indices(as_index(rows)) for factor in X.factors])
    values, indices = (levels != NO_COLUMN) * 1.0, np.maximum(levels + X.starts, 0)
    row_edges = levels.shape[1] * np.arange(len(rows) + 1)
    return csr_array((values.ravel(), indices.ravel(), row_edges), (len(rows), n_columns))


def _solve_dual(
    matrix: RowMatrix, alphas: Floats, options: Options
) -> tuple[Solution, ErrorFunction]:
    data, sqrt_penalties = matrix.data, np.sqrt(options.penalty_factors)
    epsilons = EPSILON * (sqrt_penalties == 0)
    solver = DualSystem(matrix, sqrt_penalties, alphas, epsilons, options)
    path, dual_errors = solver.solve_leave_one_out(alphas)
    errors = np.zeros((*path.intercept.shape, data.X.n_rows))
    if len(solver.space.weights) < data.X.n_rows:  # Rows of zero weight are not in the fit.
        flat = matrix.matvec(path.coef.reshape(-1, matrix.n_features), path.intercept.ravel())
        errors = data.y.read().T - flat.T.reshape(errors.shape)
    errors[:, :, solver.space.rows] = dual_errors
    return path, lambda rows, _: errors[:, :, rows.start : rows.stop]
