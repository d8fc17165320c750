"""Selection of the solver method. It affects time and the attributes kept, not the optimum."""

import enum
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import TypeVar

from fastlin.inputs import Dataset
from fastlin.inputs.factor import FactorSplit
from fastlin.matrix import DesignMatrix, GramMatrix, RowMatrix
from fastlin.matrix.factors import FactorMatrix, make_row_matrix
from fastlin.matrix.one_hot import decode_one_hot
from fastlin.moments import MAX_FEATURES, compute_sums
from fastlin.moments.strategy import describe_widest_column
from fastlin.parallel import threads

Result = TypeVar("Result")

MAX_SPARSE_GRAM_SIZE = 2048
"""The largest Gram matrix to form from sparse X. It is solved in under a second. A larger one
would cost far more than iterating on X."""

MAX_LASSO_FEATURES, MAX_SPARSE_LASSO_FEATURES = 499, 999
"""The most features per target for a lasso from moments. Above it, a working set is far faster."""

_MAX_SPARSE_LOO_SIZE = 8192  # Its dense inverses take minutes and 7 GB. Folds take seconds.
_MIN_WORKING_SET_NS = 1.3e6  # The overhead of a working set, for one target and one alpha.
_MIN_PASS_NS = 4e4  # The overhead of a pass over the rows.
_LEVEL_SOLVE_COST = 4  # Levels nearly add up to a constant, which slows a dense lasso this much.
_MAX_PATH_COST = 4  # The cost of a path on a working set, relative to a single alpha.
_MAX_CHEAP_FEATURES = 1500  # With more, solving on all of them is slow even if moments are free.
_MAX_REFITTED_ROWS = 1000  # A pass over this many costs about as much as merging a fold's moments.
_MIN_ITERATED_FOLD_FEATURES = 1400  # With fewer, a fold's dense solves are about as fast.
_PAIRS_PER_MOMENT = 50  # Tabulating this many pairs of codes costs as much as a fold's moment.
_MIN_REFITTED_FEATURES = 128  # With fewer, the cost of merges is negligible.
# The sizes of problems that are solved concurrently. Smaller ones are mostly Python, so threads
# would only wait for the GIL. Larger ones use threads themselves, and would delay Ctrl-C.
_CONCURRENT_ELEMENTS = range(10_001, 5_000_000)
_JOBS_PER_THREAD = 4  # Enough to balance the load. More would hold more folds' moments in memory.

GRAM_METHOD_LIMITS = (
    "fit forms them only if X has no more columns than rows, and at most "
    f"{MAX_FEATURES:,} columns ({MAX_SPARSE_GRAM_SIZE:,} if most are sparse or one-hot). In a "
    f"Lasso or ElasticNet, the limit on columns is {MAX_LASSO_FEATURES} for each target "
    f"({MAX_SPARSE_LASSO_FEATURES} if sparse)."
)


class Method(enum.Enum):
    """An algorithm that computes coefficients. Each has a subpackage."""

    GRAM = enum.auto()
    DUAL = enum.auto()
    ITERATIVE = enum.auto()
    WORKING_SET = enum.auto()


class Task(enum.Enum):
    """The type of problem, which determines the applicable methods."""

    RIDGE = enum.auto()
    """Least squares, with a squared penalty or none."""
    LEAVE_ONE_OUT = enum.auto()
    """Ridge with each row left out in turn, which needs a direct method."""
    LASSO = enum.auto()
    """One fit with an L1 penalty."""
    LARGE_ACTIVE_SET = enum.auto()
    """Fits that may use most features: one with `positive`, or a series with an L1 penalty."""


def build_matrix(data: Dataset, task: Task, n_jobs: int | None) -> DesignMatrix:
    """Return the data's moments if the task is solved from them, and otherwise its rows."""
    X, size = data.X, min(data.X.n_rows, data.X.n_columns)
    if task is Task.LEAVE_ONE_OUT and X.is_sparse and size > _MAX_SPARSE_LOO_SIZE:
        raise ValueError(
            f"X has {X.n_rows:,} rows and {X.n_columns:,} mostly sparse columns, but leave-one-out "
            f"(cv=None) needs one of the two to be at most {_MAX_SPARSE_LOO_SIZE:,}. Set cv, as in "
            f"cv=5, which has no such limit.{describe_widest_column(X.encoding, X.names)}"
        )
    if select_method_for_dataset(data, task) is Method.GRAM:
        return GramMatrix(compute_sums(data, n_jobs))
    return build_row_matrix(data, task, n_jobs)


def build_row_matrix(data: Dataset, task: Task, n_jobs: int | None) -> RowMatrix:
    """Return the rows. If they are many, any factors' contingency tables stand in for them."""
    has_many_rows = data.X.is_sparse and data.X.n_rows > MAX_SPARSE_GRAM_SIZE
    method = select_method_for_dataset(data, task)
    if method is Method.ITERATIVE or (method is Method.WORKING_SET and has_many_rows):
        return make_row_matrix(data._replace(X=decode_one_hot(data.X)), n_jobs)
    return RowMatrix(data, n_jobs)


def select_method(matrix: DesignMatrix, task: Task) -> Method:
    """Return the method for a matrix. Only a `RowMatrix` gets any other than the Gram method."""
    if isinstance(matrix, FactorMatrix):
        return Method.ITERATIVE if task is Task.RIDGE else Method.WORKING_SET
    return (
        select_method_for_dataset(matrix.data, task)
        if isinstance(matrix, RowMatrix)
        else Method.GRAM
    )


def select_method_for_dataset(data: Dataset, task: Task) -> Method:
    """Return the method for the data's shape and storage, and the levels that occur."""
    X, n_features = data.X, data.X.n_columns
    # A small slice of a table still lists all the table's levels. Count only those that occur.
    if X.n_rows < n_features <= MAX_SPARSE_GRAM_SIZE and (
        factor_split := FactorSplit.from_table(X)
    ):
        n_features -= sum(factor.count_unused_levels() for factor in factor_split.factors)
    return select_method_by_shape(X.n_rows, n_features, data.y.n_columns, X.is_sparse, task)


def select_method_by_shape(
    n_rows: int, n_features: int, n_targets: int, is_sparse: bool, task: Task
) -> Method:
    """Solve directly with XᵀX or XXᵀ, whichever is smaller, or else make repeated passes."""
    limit = MAX_SPARSE_GRAM_SIZE if is_sparse else MAX_FEATURES
    if task is Task.LASSO:
        per_target = MAX_SPARSE_LASSO_FEATURES if is_sparse else MAX_LASSO_FEATURES
        limit = min(limit, per_target * n_targets)
    is_affordable = min(n_rows, n_features) <= limit or task is Task.LEAVE_ONE_OUT
    # With about as many features as rows, leverages are near 1, and only the dual method
    # computes 1 - leverage accurately.
    n_extra_rows = 2 if task is Task.LEAVE_ONE_OUT else 0
    if is_affordable and n_features + n_extra_rows <= n_rows:
        return Method.GRAM
    if task in (Task.LASSO, Task.LARGE_ACTIVE_SET):
        return Method.WORKING_SET
    return Method.DUAL if is_affordable else Method.ITERATIVE


def has_cheap_moments(data: Dataset, n_alphas: int) -> bool:
    """Return whether wide data is small enough to solve a lasso on all of its features."""
    n, p = data.X.n_rows, data.X.n_columns
    search_ns = _MIN_WORKING_SET_NS * data.y.n_columns * min(n_alphas, _MAX_PATH_COST)
    return n < p <= _MAX_CHEAP_FEATURES and p**2 * (n / 120 + 8) < search_ns


def estimate_moments_cost_in_passes(rows: RowMatrix, n_features: int) -> int:
    """Return how many passes over sparse X take as long as a lasso from some features' moments."""
    n, p, row_size = rows.data.X.n_rows, rows.n_features, rows.elements_per_row + 1
    # As the features come near the rows in number, the search for the active ones slows down.
    cube_ns = 0.01 + 0.15 * min(n_features / n, 1) * (n < p)
    pass_ns = n * (row_size * n_features / p) ** 2
    solve_ns = n_features**2 * (25 + cube_ns * n_features)
    if isinstance(rows, FactorMatrix):  # Its moments are looked up, or else read every code.
        pass_ns = n * row_size**2 * (not rows.tables.is_small)
        solve_ns *= _LEVEL_SOLVE_COST
    moments_ns = pass_ns + solve_ns
    return int(moments_ns / (n * row_size / 2 + 10 * p + _MIN_PASS_NS))


def should_iterate_for_positive(data: Dataset) -> bool:
    """Return whether a `positive` fit should iterate. Most columns may be active."""
    X = data.X
    return X.is_sparse and MAX_SPARSE_GRAM_SIZE < X.n_columns <= X.n_rows


def should_iterate_on_folds(data: Dataset) -> bool:
    """Return whether X has so many levels that iterating on folds is faster than their moments."""
    X, p = data.X, data.X.n_columns
    is_large = X.is_sparse and _MIN_ITERATED_FOLD_FEATURES <= p < X.n_rows / 2
    has_cheap_tables = X.n_rows * X.n_stored_columns**2 < _PAIRS_PER_MOMENT * p**2
    return bool(X.encoding) and is_large and has_cheap_tables and data.y.n_columns == 1


def should_refit_folds(data: Dataset, n_training_rows: int) -> bool:
    """Return whether X has so few rows for its columns that each fold should be refitted.

    Merging would use the moments of a fold's test rows. Those, and perhaps those of its training
    rows, would be singular, and singular moments are slow to compute.
    """
    n, p = data.X.n_rows, data.X.n_columns
    is_short = n < min(_MAX_REFITTED_ROWS, 5 * p) or n_training_rows < p
    return p >= _MIN_REFITTED_FEATURES and is_short


def solve_concurrently(
    jobs: Iterable[Callable[[], Result]], matrix: DesignMatrix, n_jobs: int | None
) -> list[Result]:
    """Run jobs for folds or targets, concurrently if that is faster for `matrix`'s size."""
    if matrix.n_elements not in _CONCURRENT_ELEMENTS:
        return [job() for job in jobs]
    pending, results = iter(jobs), list[Result]()
    while tasks := [*itertools.islice(pending, _JOBS_PER_THREAD * threads.count_threads(n_jobs))]:
        results += threads.run_tasks(operator.call, tasks, n_jobs)
    return results
