"""Choosing shifts and a kernel so that the sums are accurate even for nearly collinear features.

The fast kernel's sums are accepted if they are well conditioned. Otherwise the exact kernel runs,
on only the collinear columns if that suffices. It also runs wherever it costs less than the check.

In a near-perfect fit, only the residual sum of squares is inaccurate, and it is measured from the
rows' residuals in a second pass.
"""

import functools
import os
from typing import Any

import numpy as np

from fastlin.inputs import Dataset, Table
from fastlin.inputs.levels import Encoding
from fastlin.inputs.table import Index, as_index
from fastlin.inputs.validation import has_user_weights
from fastlin.kernels.moments.logarithms import sum_logarithms
from fastlin.kernels.moments.sampling import find_typical_values
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg import cholesky, double_double
from fastlin.linalg.scale import invert_nonzero
from fastlin.moments import passes
from fastlin.moments.accumulator import (
    MAX_CANCELLATION,
    MIN_RSS_FRACTION,
    AccumulationResult,
    Accumulator,
)
from fastlin.moments.residuals import correct_residual_squares
from fastlin.moments.sums import CentredSums
from fastlin.parallel import threads

MAX_FEATURES = 16_384  # Their moments take 4 GB, and a solve needs two more copies.
_BYTES_PER_PAIR = 48  # For those three copies.
_MAX_SUMS = 2 * MAX_FEATURES**2
_MAX_SHORT_PASS_NS = (
    60_000  # A shorter exact pass costs less than checking the fast kernel's result.
)
_ACCURACY_CHECK_NS = 4  # For each product of two features.
_SHIFT_SAMPLE_ROWS = 32  # Enough to find a value within one standard deviation of the mean.
_MIN_ROWS_PER_FEATURE = 7 / 8  # With fewer, most features depend on others.
_MAX_WEIGHT_RATIO = 1024  # Rows whose weights are within this factor can use the same shift.
# The cancellation at which even exact sums lose too many digits. It takes millions of rows or very
# uneven weights.
_MAX_EXACT_CANCELLATION = 1e6

# Limits for `sum_with_collinear_columns`.
_MIN_FEATURES = 56  # With fewer, a second pass over the rows costs what it would save.
MAX_COLLINEAR_FRACTION = 0.3  # Of the further features. If more are collinear, nothing is saved.
_MIN_PIVOT = 1e-3  # A column is collinear if others leave less of its squares unexplained.
_MIN_RELATIVE_RESIDUAL = 3e-8  # Float64 sums cannot resolve a smaller fraction of a column's norm.
# If an error in another coefficient is amplified more than this in a collinear column's (both
# standardised), the test of conditioning is tightened.
_MAX_AMPLIFICATION = 40


def require_size(
    n_features: int, n_columns: int, encoding: Encoding | None, names: tuple[Any, ...] | None
) -> None:
    """Raise if the moments would be too large, or too large to solve from in memory."""
    n_bytes, problem = _BYTES_PER_PAIR * n_features**2, None
    if n_features > MAX_FEATURES:
        problem = f"the limit for moments is {MAX_FEATURES:,}"
    elif n_bytes > get_memory_bytes():
        problem = f"their moments need {n_bytes / 1e9:.1f} GB, which this machine does not have"
    if problem:
        raise ValueError(
            f"X has {n_features:,} columns, but {problem}. fit on a table in memory has no such "
            f"limit (for RidgeCV, set cv, as in cv=5).{describe_widest_column(encoding, names)}"
        )
    if n_features * n_columns > _MAX_SUMS:
        raise ValueError(
            f"X and y have {n_features * n_columns:,} pairs of columns, but the limit is "
            f"{_MAX_SUMS:,}. Fit fewer targets at a time."
        )


def describe_widest_column(encoding: Encoding | None, names: tuple[Any, ...] | None) -> str:
    """Return sentences to append to an error about X's size, or none if it has no categories."""
    if not (encoding and encoding.levels):
        return ""
    j = int(encoding.widths.argmax())
    return (
        f" Column {names[j] if names else j!r} has the most levels: {encoding.widths[j]:,}. "
        "You could drop it, or merge its rare levels."
    )


@functools.cache
def get_memory_bytes() -> float:
    """Return the size of physical memory, or infinity on a system that does not report it."""
    if not hasattr(os, "sysconf"):
        return np.inf
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def compute_sums(data: Dataset, n_jobs: int | None = None) -> CentredSums:
    """Return the centred sums of a dataset, or raise for the first invalid element."""
    with threads.ThreadLimit(n_jobs):
        sums = _sum_products(data, n_jobs, is_approximate=False)
    if data.X.encoding:
        sums = sums._replace(encoding=data.X.encoding)
    if not (data.weights and has_user_weights(data.weights)):
        return sums
    return sums._replace(log_weights=_sum_log_weights(data.weights, n_jobs))


def compute_approximate_sums(data: Dataset, n_jobs: int | None) -> CentredSums:
    """Return sums that each have float64's accuracy: insufficient for collinear features."""
    return _sum_products(data, n_jobs, is_approximate=True)


def _sum_products(data: Dataset, n_jobs: int | None, is_approximate: bool) -> CentredSums:
    n, p = data.X.n_rows, data.X.n_columns
    q = p + data.y.n_columns
    require_size(p, q, data.X.encoding, data.X.names)
    if n * passes.estimate_row_ns(p, q) < _MAX_SHORT_PASS_NS:
        return _sum_exactly(Accumulator(data, n_jobs, is_short=True), np.zeros(q + 1))
    accumulator = Accumulator(data, n_jobs)
    if factor_split := accumulator.factor_split:
        shift, max_deviation = np.zeros((2, q + 1))
        if len(columns := np.append(factor_split.numeric_columns, np.arange(p, q + 1))) > 1:
            numeric = data._replace(X=factor_split.numeric)
            shift[columns], max_deviation[columns] = _sample_shifts(numeric)
    else:
        shift, max_deviation = _sample_shifts(data)
    pilot = None if accumulator.is_sparse or factor_split else _accumulate_sample(data, shift)
    may_be_accurate = pilot.check_accuracy()[0] if pilot else not accumulator.is_sparse
    if factor_split:
        # Only numeric columns have a choice of kernel, and the levels make the check costly.
        d = factor_split.numeric.n_columns
        should_skip_fast = n * passes.estimate_row_ns(d, d + q - p) < _ACCURACY_CHECK_NS * p * p
    else:
        should_skip_fast = n < _MIN_ROWS_PER_FEATURE * p
    if (should_skip_fast and not is_approximate) or not may_be_accurate:
        sums = pilot and sum_with_collinear_columns(accumulator, pilot, is_sample=True)
        return sums or _sum_exactly(accumulator, shift * (np.abs(shift) / 4 > max_deviation))
    result = accumulator.accumulate(shift, exact=False)
    if is_approximate and result.cancellation < MAX_CANCELLATION:
        return result.sums
    is_accurate, coef = result.check_accuracy()
    if not is_accurate or (factor_split and coef is not None):
        sums = sum_with_collinear_columns(accumulator, result, is_sample=False)
        return sums or _sum_exactly(accumulator, result.find_large_offsets())
    if coef is None:
        return result.sums
    return correct_residual_squares(result.sums, data, coef, n_jobs)


def _sum_exactly(accumulator: Accumulator, shift: Floats) -> CentredSums:
    """Run the exact kernel. Rows with dominant weights are summed separately."""
    result, data = accumulator.accumulate_exactly(shift), accumulator.data
    if not data.weights or result.cancellation < _MAX_EXACT_CANCELLATION:
        return result.sums
    weights = data.weights
    threshold = max(weights.read(rows).max() for rows in weights.iter_blocks()) / _MAX_WEIGHT_RATIO

    def mask_weights(is_large: bool) -> Table:
        def read_masked(rows: Index) -> Floats:
            return (block := weights.read(rows)) * ((block >= threshold) == is_large)

        return Table.from_function(weights.argument, (weights.n_rows, 1), read_masked)

    large, small = mask_weights(is_large=True), mask_weights(is_large=False)
    if not any(small.read(rows).any() for rows in small.iter_blocks()):
        return result.sums
    n_jobs = accumulator.n_jobs
    first, second = (Accumulator(data._replace(weights=w), n_jobs) for w in (large, small))
    return first.accumulate_exactly(0 * shift).sums.merge(_sum_exactly(second, 0 * shift))


def _sum_log_weights(weights: Table, n_jobs: int | None) -> float:
    def sum_chunk(rows: range) -> float:
        return sum_logarithms(weights.iter_spans(rows))

    chunks = threads.split_rows(weights.n_rows, 0.3)
    return sum(threads.run_tasks(sum_chunk, chunks, n_jobs, uses_blas=False))


def _sample_rows(data: Dataset, n_rows: int) -> range:
    # The step is odd, since an even one is more likely to match a cycle in the data.
    return range(0, data.X.n_rows, data.X.n_rows // n_rows | 1)


def _sample_shifts(data: Dataset) -> tuple[Floats, Floats]:
    """Return a value near each column's mean, and a sample's largest distance from that mean.

    Subtracting one of a column's own values turns a constant column into exact zeros, and keeps
    integers exact.
    """
    q = data.X.n_columns + data.y.n_columns
    rows = _sample_rows(data, _SHIFT_SAMPLE_ROWS if q < 1000 else _SHIFT_SAMPLE_ROWS // 4)
    sample = data.X.concatenate_columns(data.y, data.weights).take(rows)
    spans = iter(sample.iter_spans(range(len(rows)), multiple=len(rows)))
    return find_typical_values(next(spans), q, data.weights is not None)


def _accumulate_sample(data: Dataset, shift: Floats) -> AccumulationResult | None:
    """Run the fast kernel on a sample, where that is far cheaper than a wasted pass."""
    n, p = data.X.n_rows, data.X.n_columns
    n_rows = max(1024, 8 * p)
    if n < 50 * n_rows or n * passes.estimate_row_ns(p, p + data.y.n_columns) < 1.5e6:
        return None
    sample = data.copy_rows(as_index(_sample_rows(data, n_rows)))
    return Accumulator(sample, n_jobs=1).accumulate_once(shift, exact=False)


def sum_with_collinear_columns(
    accumulator: Accumulator, fast: AccumulationResult, is_sample: bool
) -> CentredSums | None:
    """Return accurate sums, given the fast kernel's for all rows or for a sample.

    Only the means, and the products that involve a nearly collinear column, are summed exactly.
    The other columns' rounding errors are negligible if those columns are well conditioned once the
    collinear ones are eliminated. Returns None if all columns need the exact kernel.
    """
    p, q = fast.sums.n_features, len(fast.max_deviation)
    max_collinear = MAX_COLLINEAR_FRACTION * (p - _MIN_FEATURES)
    if max_collinear < 2 or q > 2 * p or accumulator.factor_split or accumulator.data.X.is_sparse:
        return None
    if not _is_patchable(fast):
        return None
    if not 0 < len(collinear := _find_collinear_columns(fast)) <= max_collinear:
        return None
    offsets = fast.find_large_offsets()
    shift = np.append(offsets[collinear], offsets)
    exact = accumulator.select_cross_products(collinear).accumulate_exactly(shift)
    if not _is_patchable(exact):
        return None

    # Regress every column on the collinear ones. Where those coefficients are large, errors in the
    # other features' coefficients are amplified in the collinear columns'.
    n_collinear, norms = len(collinear), exact.sums.norms
    eliminated = np.ascontiguousarray(exact.sums.products)
    cross_products = eliminated[:, :, n_collinear:].copy()
    pivots, _ = double_double.eliminate(eliminated, exact.sums.resolution[:n_collinear])
    coef = eliminated[:, :, n_collinear:] * (pivots > 0)[:, None]
    inverse_norms = invert_nonzero(norms[n_collinear:][:p])
    amplification = np.abs(coef[0, :, :p]) * norms[:n_collinear, None] * inverse_norms
    largest = amplification[:, _list_other_features(fast, collinear)].max(initial=0)
    strictness = max(1, largest / _MAX_AMPLIFICATION)

    if is_sample:
        if not _is_rest_conditioned(fast, collinear, fast.sums.products[0], strictness):
            return None
        fast = accumulator.accumulate(fast.shift, exact=False)
    explained = double_double.matmul(double_double.transpose(coef), cross_products)
    unexplained = fast.sums.products[0] - explained[0, :p]
    if not (_is_patchable(fast) and _is_rest_conditioned(fast, collinear, unexplained, strictness)):
        return None
    others, squares = _list_other_features(fast, collinear), fast.sums.squares[0, p:]
    sides = unexplained[others, p:].T
    rss = squares - explained[0].diagonal()[p:]
    rss -= (cholesky.solve_definite(unexplained[np.ix_(others, others)], sides) * sides).sum(axis=1)
    if (rss < MIN_RSS_FRACTION * squares).any():
        return None
    return _patch_sums(fast.sums, exact.sums, collinear)


def _is_patchable(result: AccumulationResult) -> bool:
    return result.sums.exponents is None and result.cancellation <= MAX_CANCELLATION


def _find_collinear_columns(fast: AccumulationResult) -> Ints:
    """Return the nearly collinear columns, or none if the features fit a target almost exactly."""
    p, products = fast.sums.n_features, fast.sums.products[0]
    scale = invert_nonzero(np.sqrt(fast.summed_squares))
    scaled = products * scale * scale[:p, None]
    factor, basis, unfactored = cholesky.factor_pivoted_cholesky(scaled[:, :p], _MIN_PIVOT)
    unfactored = unfactored[fast.max_deviation[unfactored] != 0]
    if not (len(basis) and len(unfactored)):
        return np.empty(0, np.int64)
    columns = np.append(unfactored, np.arange(p, len(scale)))
    sides, squares = scaled[np.ix_(basis, columns)].T, (fast.sums.squares[0] * scale**2)[columns]
    coef = cholesky.solve_factored(factor, sides)
    rss, n_unfactored = squares - (coef * sides).sum(axis=1), len(unfactored)
    if (rss < MIN_RSS_FRACTION * squares)[n_unfactored:].any():
        return np.empty(0, np.int64)
    residuals = np.sqrt(np.maximum(rss[:n_unfactored], _MIN_RELATIVE_RESIDUAL**2))
    is_involved = (np.abs(coef[:n_unfactored]) > residuals[:, None]).any(axis=0)
    return np.union1d(unfactored, basis[is_involved])


def _list_other_features(fast: AccumulationResult, collinear: Ints) -> Ints:
    """Return the other features, except those that always equal their shift: they are exact."""
    return np.setdiff1d(np.flatnonzero(fast.max_deviation[: fast.sums.n_features]), collinear)


def _is_rest_conditioned(
    fast: AccumulationResult, collinear: Ints, products: Floats, strictness: float
) -> bool:
    others = _list_other_features(fast, collinear)
    squares = strictness * fast.summed_squares[others]
    submatrix = products[np.ix_(others, others)]
    return len(others) > 0 and cholesky.is_well_conditioned(submatrix, squares)


def _patch_sums(sums: CentredSums, exact: CentredSums, collinear: Ints) -> CentredSums:
    """Overwrite the fast kernel's sums with the exact ones in the collinear columns."""
    p, n_collinear = sums.n_features, len(collinear)
    cross_products = exact.products[:, :, n_collinear:]
    sums.products[:, :, collinear] = cross_products[:, :, :p].swapaxes(1, 2)
    sums.products[:, collinear] = cross_products
    sums.squares[:, collinear] = cross_products[:, np.arange(n_collinear), collinear]
    sums.means[:] = exact.means[:, n_collinear:]
    sums.weight_double_double[:] = exact.weight_double_double
    sums.rounding[collinear] = exact.rounding[:n_collinear]
    sums.resolution[collinear] = exact.resolution[:n_collinear]
    return sums
