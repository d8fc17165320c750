"""The results of many regressions."""

import numbers
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastlin.grouped.features import read_features
from fastlin.inputs import InputOptions, Schema, Table, require_finite, require_same_order
from fastlin.inputs.dask import collect_dask
from fastlin.inputs.factor import FactorSplit
from fastlin.inputs.levels import Encoding
from fastlin.inputs.matching import match_labels
from fastlin.inputs.outputs import build_frame, convert_labels
from fastlin.kernels.grouped.deficiency import MAX_NULL_PRODUCT
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.parallel import threads
from fastlin.serialization.pickling import Versioned, public
from fastlin.serialization.schema import FITS

_MAX_GATHERED_ELEMENTS = 1 << 16  # Coefficients per block, so that they stay in the cache.
_PRODUCT_PRECISION = 1e-14  # The error of a dot product, relative to the magnitudes of its terms.
_FEATURE_FIELDS = "coef", "stderr"
_FIELDS = "coef", "intercept", "stderr", "intercept_stderr", "r2", "residual_std", "n_samples"


@public
@dataclass(frozen=True, eq=False, repr=False)
class Fits(Versioned):
    """A fit for each group or row. A coefficient that its rows do not determine is NaN.

    `coef` and `stderr` have a column for each feature. If y is 2-D, every result has an axis
    for its targets after the first.
    """

    coef: Floats
    intercept: Floats
    stderr: Floats
    intercept_stderr: Floats
    r2: Floats
    residual_std: Floats
    n_samples: Ints
    """The number of rows in each fit: those with positive weight and no missing value."""
    keys: np.ndarray | None
    """Each group's label, or a row of labels if there were several columns."""
    feature_names: tuple[str, ...]
    target_names: tuple[str, ...]
    key_names: tuple[Any, ...] = ()
    key_arrays: tuple[np.ndarray, ...] = ()
    key_series: tuple[Any, ...] = ()
    """Each column of keys in its own library's type, or None if it has only its array."""
    backend: str = "pandas"
    index: Any = None
    feature_labels: tuple[Any, ...] | None = None
    """The labels that the columns of X had, if any."""
    row_order: Ints | None = None
    """For rolling fits, the row indices sorted by group. It is empty if there were no groups."""
    group_edges: Ints | None = None
    """The boundaries of the groups in `row_order`."""
    deficient_indices: Ints | None = None
    """The sorted flat indices into `r2` of the rank-deficient fits."""
    basic_solutions: Floats | None = None
    """For each of those, one least-squares solution, with the intercept last."""
    null_vectors: Floats | None = None
    """For each of those, a vector that is orthogonal to the rows `[x 1]` that it can predict."""
    encoding: tuple[Any, ...] | None = None
    """If X had categories, their serialized `Encoding`."""
    feature_indices: Ints | None = None
    """The index of each coefficient among the encoding's features, which include references."""

    _record = FITS

    def __len__(self) -> int:
        return len(self.n_samples)

    def __repr__(self) -> str:
        kind = "windows" if self.keys is None else "groups"
        return f"Fits({len(self):,} {kind}, {len(self.feature_names)} features)"

    def predict(
        self, X: Any, *, groups: Any = None, lag: int = 0, n_jobs: int | None = None
    ) -> Floats:
        """Return a prediction for each row, with a column for each target if y was 2-D.

        Fits by group take any rows, with their `groups`. Rolling fits take one row for each
        row that they were fitted on, and predict it from its own fit, or from the fit `lag` rows
        earlier in its group. So `lag=1` forecasts each row from a fit that has not seen it. A row
        is NaN if it has no fit or a missing or unknown value, or if its fit does not determine it.
        """
        threads.check_n_jobs(n_jobs)
        if not isinstance(lag, numbers.Integral) or int(lag) < 0:
            raise ValueError(f"lag must be a non-negative integer number of rows, not {lag!r}.")
        X, groups = collect_dask(X=X, groups=groups)
        encoding = Encoding.deserialize(self.encoding) if self.encoding else None
        n_inputs = encoding.n_inputs if encoding else len(self.feature_names)
        schema = Schema(n_inputs, self.feature_labels, encoding)
        options = InputOptions(
            handle_unknown="ignore", n_jobs=n_jobs, schema=schema, model_name="Fits"
        )
        table = read_features(X, options)
        if self.keys is None:
            self._require_fitted_rows(X, table.n_rows, groups)
            return self._predict_rows(table, self._find_lagged_rows(int(lag)), n_jobs)
        if lag:
            raise ValueError(f"lag is for rolling fits; fits by group require lag=0, not {lag}.")
        if groups is None:
            raise ValueError("These are fits by group. Pass groups=, with a label for each row.")
        require_same_order(X=X, groups=groups)
        fit_indices = match_labels(groups, "groups", table.n_rows, self.key_names, self.key_arrays)
        return self._predict_rows(table, fit_indices, n_jobs)

    def _require_fitted_rows(self, X: Any, n_rows: int, groups: Any) -> None:
        if groups is not None:
            raise ValueError("Rolling fits store the group of each row. Leave groups out.")
        if n_rows != len(self):
            raise ValueError(
                f"X has {n_rows} rows, but there are {len(self)} rolling fits, one for each row. "
                "To forecast k new rows, append them with NaN as y, fit again, and use lag=k."
            )
        if self.index is not None:
            require_same_order(**{"the fitted data": self.index.to_series(), "X": X})

    def _find_lagged_rows(self, lag: int) -> Ints:
        """Return the row `lag` rows before each row in its group, or a negative index if none."""
        order, edges, lag = self.row_order, self.group_edges, min(lag, len(self))
        if lag and (order is None or edges is None):
            raise ValueError("lag needs row_order, which fastlin 0.1.0 did not store. Fit again.")
        if not lag or order is None or edges is None or not len(order):
            return np.arange(-lag, len(self) - lag)
        indices = np.arange(len(order)) - lag
        is_in_group = indices >= np.repeat(edges[:-1], np.diff(edges))
        lagged = np.full(len(self), -1)
        lagged[order[is_in_group]] = order[indices[is_in_group]]
        return lagged

    def _predict_rows(self, X: Table, fit_indices: Ints, n_jobs: int | None) -> Floats:
        """Predict row i from the fit `fit_indices[i]`, or as NaN if that index is negative."""
        if (factor_split := FactorSplit.from_table(X)) and self.feature_indices is not None:
            is_known = factor_split.has_levels_among(np.ones(X.n_columns, bool))
            X, fit_indices = X.select(self.feature_indices), np.where(is_known, fit_indices, -1)
        out = np.empty((X.n_rows, *self.intercept.shape[1:]))

        def predict_chunk(chunk: range) -> None:
            for rows in X.iter_blocks(chunk, _MAX_GATHERED_ELEMENTS // len(self.target_names)):
                block, selected = X.read(rows), np.maximum(fit_indices[rows], 0)
                if np.isinf(block).any():
                    require_finite(X, allow_missing=True)
                products = np.einsum("ij,i...j->i...", block, self.coef[selected])
                out[rows] = products + self.intercept[selected]
                self._predict_deficient(block, selected, out[rows].reshape(len(block), -1))
                out[rows][fit_indices[rows] < 0] = np.nan

        chunks = threads.split_rows(X.n_rows, 10 + self.coef[0].size)
        threads.run_tasks(predict_chunk, chunks, n_jobs, uses_blas=False)
        return out

    def _predict_deficient(self, block: Floats, fit_indices: Ints, out: Floats) -> None:
        """Fill in the `out[row, target]` that rank-deficient fits determine."""
        indices, solutions, vectors = (
            self.deficient_indices,
            self.basic_solutions,
            self.null_vectors,
        )
        if indices is None or solutions is None or vectors is None or not len(indices):
            return
        rows, targets = np.divmod(np.flatnonzero(np.isnan(out)), out.shape[1])
        requested = fit_indices[rows] * out.shape[1] + targets
        positions = np.minimum(indices.searchsorted(requested), len(indices) - 1)
        design = np.column_stack([block[rows], np.ones(len(rows))])
        with np.errstate(over="ignore", invalid="ignore"):
            terms = design * vectors[positions]
            tolerance = MAX_NULL_PRODUCT + _PRODUCT_PRECISION * np.abs(terms).sum(axis=1)
            is_determined = (np.abs(terms.sum(axis=1)) < tolerance) & (
                indices[positions] == requested
            )
        predictions = np.einsum("ij,ij->i", design, solutions[positions])
        out[rows, targets] = np.where(is_determined, predictions, np.nan)

    def to_frame(self) -> Any:
        """Return a data frame of the input's library, or a pandas one for arrays.

        A pandas frame is indexed by the groups' keys, or like the input for windows. Other
        frames have the keys as their first columns.
        """
        key_parts = zip(self.key_names, self.key_arrays, self.key_series, strict=True)
        keys = [
            (str(name), convert_labels(array, series, self.backend))
            for name, array, series in key_parts
        ]
        columns = [*keys]
        for t, target in enumerate(self.target_names):
            prefix = f"{target}_" if len(self.target_names) > 1 else ""
            for name in _FIELDS:
                values = getattr(self, name).reshape(len(self), len(self.target_names), -1)[:, t]
                suffixes = (
                    [f"_{f}" for f in self.feature_names] if name in _FEATURE_FIELDS else [""]
                )
                columns += zip([prefix + name + s for s in suffixes], values.T, strict=True)
        [(name, count)] = Counter(name for name, _ in columns).most_common(1)
        if count > 1:
            raise ValueError(
                f"Two columns of the frame would be named {name!r}. Rename the features, the "
                "targets or the groups."
            )
        frame = build_frame(dict(columns), self.backend, [*dict(keys)])
        return frame if self.index is None else frame.set_axis(self.index)
