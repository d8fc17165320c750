"""Applying a linear model to rows."""

import numpy as np

from fastlin.inputs import Table, require_finite
from fastlin.inputs.factor import FactorSplit
from fastlin.inputs.table import MAX_BLOCK_ELEMENTS, MAX_ROWS_WITHOUT_KERNELS
from fastlin.inputs.validation import classify_rows
from fastlin.kernels.inputs.missing import INFINITE
from fastlin.kernels.matrix.prediction import combine_columns
from fastlin.kernels.moments.levels import add_effects
from fastlin.kernels.runtime.jit import Floats
from fastlin.parallel import threads
from fastlin.parallel.blas import serial_blas

_MAX_ELEMENTS_WITHOUT_KERNEL = 1024  # Up to this, NumPy finishes before a kernel could be set up.
_CACHED_ROWS = 1 << 15  # This many predictions stay in the cache until level effects are added.
_MAX_KERNEL_TARGETS = 4  # With more, the work is compute-bound, and BLAS is faster.

_Result = tuple[Floats, bool]  # The predictions, and whether they are known to be finite.


def predict(
    X: Table, coef: Floats, intercept: Floats, n_jobs: int | None, missing: str | None = None
) -> Floats:
    """Return `X @ coef.T + intercept`, or raise if X has an element that is not finite.

    `missing` is the estimator's parameter of that name, or None if it has none. With "drop", a row
    with a missing value is predicted as NaN.
    """
    if X.sparse is not None:
        out: Floats = X.sparse @ coef.T
        out += intercept
        is_finite = bool(np.isfinite(out[:, 0]).all())
    elif factor_split := FactorSplit.from_table(X):
        out, is_finite = _predict_levels(factor_split, coef, intercept, n_jobs)
    elif X.n_rows * X.n_columns <= _MAX_ELEMENTS_WITHOUT_KERNEL and _is_finite(array := X.read()):
        return array.dot(coef.T) + intercept
    elif X.n_rows <= MAX_ROWS_WITHOUT_KERNELS or len(coef) > _MAX_KERNEL_TARGETS:
        out, is_finite = _predict_by_blas(X, coef, intercept, n_jobs)
    else:
        out, is_finite = _predict_by_kernel(X, coef, intercept, n_jobs)
    if not is_finite:
        _validate_features(X, out, missing)
    return out


def _validate_features(X: Table, out: Floats, missing: str | None) -> None:
    if missing == "drop":
        nonfinite = np.flatnonzero(~np.isfinite(out[:, 0]))
        if not (classify_rows(X.take(nonfinite), range(len(nonfinite))) == INFINITE).any():
            return
    require_finite(X, allow_missing=missing == "drop", suggest_drop=missing is not None)


def _predict_levels(X: FactorSplit, coef: Floats, intercept: Floats, n_jobs: int | None) -> _Result:
    numeric, codes, offsets = X.numeric, X.codes, X.offsets
    has_missing = any(factor.has_missing for factor in X.factors)
    effects = X.gather_effects(coef, missing_effect=np.nan if has_missing else 0)
    slopes, out = coef.take(X.numeric_columns, axis=1), np.empty((len(coef), codes.n_rows))
    if codes.n_rows <= MAX_ROWS_WITHOUT_KERNELS:
        indices = offsets + np.fmax(codes.read() + 1, 0).astype(np.intp)
        numeric_part, is_finite = _predict_by_blas(numeric, slopes, intercept, n_jobs)
        return numeric_part + effects[:, indices].sum(axis=2).T, is_finite and not has_missing

    def predict_chunk(chunk: range) -> bool:
        is_finite = not has_missing
        for rows in (chunk[k : k + _CACHED_ROWS] for k in range(0, len(chunk), _CACHED_ROWS)):
            if numeric.n_columns:
                is_finite &= combine_columns(numeric.iter_spans(rows), slopes, intercept, out)
            else:
                out[:, rows.start : rows.stop] = intercept[:, None]
            add_effects(codes.iter_spans(rows), offsets, effects, out)
        return is_finite

    chunks = threads.split_rows(codes.n_rows, len(coef) * (numeric.n_columns / 3 + len(offsets)))
    return out.T, all(threads.run_tasks(predict_chunk, chunks, n_jobs, uses_blas=False))


def _is_finite(array: Floats) -> bool:
    return np.count_nonzero(np.isfinite(array)) == array.size


def _is_blas_array(X: Table) -> bool:
    """Return whether X is a single array that BLAS reads in place."""
    array = X.parts[0] if len(X.parts) == 1 else None
    return isinstance(array, np.ndarray) and array.dtype == np.float64 and array.flags.forc


def _predict_by_kernel(X: Table, coef: Floats, intercept: Floats, n_jobs: int | None) -> _Result:
    out, row_ns = np.empty((len(coef), X.n_rows)), (X.n_columns + 2) / 3
    # Long chunks are read fastest, and no prediction depends on its chunk.
    chunks = threads.split_among_threads(X.n_rows, row_ns, n_jobs)

    def predict_chunk(rows: range) -> bool:
        return combine_columns(X.iter_spans(rows), coef, intercept, out)

    return out.T, all(threads.run_tasks(predict_chunk, chunks, n_jobs, uses_blas=False))


def _predict_by_blas(X: Table, coef: Floats, intercept: Floats, n_jobs: int | None) -> _Result:
    out = np.empty((X.n_rows, len(coef)))
    blocked = Table("y", [out], *out.shape).concatenate_columns(None if _is_blas_array(X) else X)

    # BLAS copies `coef` for each block, so blocks and chunks must grow with it.
    def predict_chunk(chunk: range) -> bool:
        is_finite = True
        for rows in blocked.iter_blocks(chunk, max(MAX_BLOCK_ELEMENTS, coef.size)):
            with np.errstate(invalid="ignore", over="ignore"):
                block = np.matmul(X.read(rows), coef.T, out=out[rows])
                block += intercept
            is_finite &= bool(np.isfinite(block[:, 0]).all())
        return is_finite

    row_ns = (X.n_columns + 20) * (len(coef) + 15) / 50
    chunks = threads.split_rows(X.n_rows, row_ns, chunk_ns=2e5 + 2 * coef.size)
    with serial_blas:
        return out, all(threads.run_tasks(predict_chunk, chunks, n_jobs))
