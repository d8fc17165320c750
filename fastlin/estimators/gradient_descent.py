"""Linear regression by gradient descent."""

import contextlib
import functools
import numbers
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self

import numpy as np
import scipy.sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_random_state

from fastlin.estimators.base import LinearModel, get_lock
from fastlin.estimators.predictor import Predictor
from fastlin.inputs import Dataset, Schema, Table, as_table, validation
from fastlin.inputs.conversion import NoRowsError
from fastlin.inputs.dask import collect_dask, is_dask
from fastlin.inputs.factor import extend_levels
from fastlin.inputs.imputation import align_features, refill_with_means
from fastlin.inputs.parameters import require_count, require_flags, require_number
from fastlin.inputs.table import ALL
from fastlin.inputs.validation import NoWeightError
from fastlin.kernels.runtime.jit import Floats
from fastlin.parallel import threads
from fastlin.parallel.progress import progress_bar
from fastlin.serialization.pickling import public
from fastlin.solvers.descent import fit as descent
from fastlin.solvers.descent.checkpoint import Checkpoint
from fastlin.solvers.descent.problem import ONES, Settings, Y
from fastlin.solvers.descent.runs import DivergenceError
from fastlin.streaming import Batch, BatchError, ColumnRoles, open_arrays, open_stream

FitInputs = tuple[Checkpoint, Schema, Dataset]
"""The state to start from, the model's columns, and the new rows encoded with those columns."""

_MAX_COPIED_ELEMENTS = 1 << 21  # Up to 16 MB, complete rows are gathered once, not per epoch.
# The overhead of gathering coefficients, in levels merged or features swept in the same time.
_CALL_LEVELS, _CALL_FEATURES = 100, 10_000


@public
class GradientDescentRegressor(LinearModel):
    """Descent on `(Σ weight · (y - X @ coef - intercept)² + alpha · |coef|²) / Σ weight`.

    That is the mean squared error, with the penalty of `Ridge`. In a stream the sums are over all
    rows so far. X may be sparse, and a step then takes time in proportion to its non-zeros.

    Parameters
    ----------
    learning_rate : "auto" or float, default="auto"
        A number gives fixed-rate descent: from zero, on the unscaled columns, each batch of m
        rows steps by `-learning_rate · (2/m) · Xᵀ(X @ coef + intercept - y)`. If it diverges,
        that is a `ValueError` whose `loss_curve_` has the losses so far.

        "auto" needs no tuning, and is not fixed-rate descent. It uses these methods:

        - An online pass, with a rate for each feature. Four models with different rates run
          concurrently, and the result is their weighted average that predicts best. `partial_fit`
          and `fit_batches` use this. So does the first epoch of `fit` with a `batch_size`, unless
          `fit` works from moments and X has fewer columns than `max_iter`, and that of a `fit`
          that stops early (see `tol`).
        - Conjugate gradients on standardised columns, for the other epochs of `fit`. They work from
          moments (sums of products) if X has at most about 2,000 columns, and no more than rows.
        - A direct solve from moments. It finishes a `fit` that has moments, if nearly dependent
          columns kept descent from the optimum. It also fits a stream of up to 1,024 columns, once
          there are four rows for each non-empty column or if `alpha` is positive. It weighs old and
          new rows alike.
        - `Ridge`'s iterative solver, to finish a `fit` that has no moments, unless `tol` is looser
          than the default.
    max_iter : int, default=1000
        The maximum number of epochs for `fit` to run.
    batch_size : int, default=None
        Rows for each step at a numeric rate. None is all the rows of the call, or of one of the
        `batches`. The last step may have fewer.
    tol : float or None, default=1e-6
        Stop when the standardised gradient's norm is below `tol · √loss` and an epoch changes the
        loss by less than `tol · loss`. Mini-batches also stop after ten epochs with no lower loss.
        With "auto", no `alpha` and sparse X that is too wide for moments, `fit` instead stops
        early, when held-out error no longer falls. None runs every epoch.
    momentum : float, default=0.0
        With a numeric rate, the fraction of each step that is added to the next.
    alpha : float, default=0.0
        The strength of the penalty.
    shuffle : bool, default=True
        With a `batch_size`, whether to visit the rows in a new order each epoch.
    random_state : int, RandomState or None, default=None
        The seed for shuffling.
    fit_intercept : bool, default=True
    warm_start : bool, default=False
        If True, `fit` and `fit_batches` start from the coefficients that the model has.
    verbose : bool, default=False
        Whether to show a progress bar.
    n_jobs : int, default=None
        The number of threads; None is all that the process may use. Results do not depend on it.
    categorical_features, handle_unknown, missing
        As for `LinearRegression`. Every level has a coefficient, and a stream may add levels.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
    intercept_ : float or ndarray of shape (n_targets,)
    n_iter_ : int
        The epochs run by `fit` or `fit_batches`, and one for each `partial_fit` since.
    loss_curve_ : list of float
        The loss after each of those epochs, averaged over the targets. An online pass gives
        the mean squared error of each row just before its step. In a stream, a numeric rate
        gives the loss on each batch after the steps on that batch.
    initial_loss_ : float
        The loss before the first step. In a stream, it is measured on the first batch.
    coef_names_, n_samples_, n_features_in_, feature_names_in_
        As for `LinearRegression`.
    """

    _losses: list[float]

    def __init__(
        self,
        learning_rate: float | Literal["auto"] = "auto",
        *,
        max_iter: int = 1000,
        batch_size: int | None = None,
        tol: float | None = 1e-6,
        momentum: float = 0.0,
        alpha: float = 0.0,
        shuffle: bool = True,
        random_state: Any = None,
        fit_intercept: bool = True,
        warm_start: bool = False,
        verbose: bool | int = False,
        n_jobs: int | None = None,
        categorical_features: Any = "from_dtype",
        handle_unknown: str = "error",
        missing: str = "raise",
    ) -> None:
        self.learning_rate = learning_rate
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.tol = tol
        self.momentum = momentum
        self.alpha = alpha
        self.shuffle = shuffle
        self.random_state = random_state
        self.fit_intercept = fit_intercept
        self.warm_start = warm_start
        self.verbose = verbose
        self.n_jobs = n_jobs
        self.categorical_features = categorical_features
        self.handle_unknown = handle_unknown
        self.missing = missing

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Descend until `tol` or `max_iter` is reached. An error leaves the model unchanged."""
        settings = self._build_settings()
        arguments = collect_dask(X=X, y=y, sample_weight=sample_weight)
        data = self._build_input_options().read_dataset(*arguments)
        observed_weights = refill_with_means(data.X, data.weights, self.n_jobs)[1]
        data = _drop_incomplete_rows(data) if self.batch_size else data
        checkpoint, schema, data = self._start_fit(data, drop_unused=not settings.rate)
        checkpoint.observed_weights = observed_weights
        total = settings.max_iter * data.y.n_columns
        with progress_bar(bool(self.verbose), total=total, unit="epoch") as advance:
            losses, converged = descent.fit_dataset(checkpoint, data, settings, advance)
        if not converged and self.tol is not None:
            message = f"Descent did not reach tol={self.tol} in max_iter={self.max_iter} epochs."
            if settings.rate:
                message += " Increase max_iter, or use learning_rate='auto'."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self._store_fit(checkpoint, schema, losses)

    def fit_batches(
        self,
        batches: Any,
        *,
        target: str | Sequence[str] | None = None,
        features: Sequence[str] | None = None,
        weights: str | None = None,
        progress: bool = False,
        epochs: int = 1,
    ) -> Self:
        """Descend through a stream, `epochs` times. An error leaves the model unchanged.

        `batches` yields `(X, y)` or `(X, y, weights)`. With `target`, it is instead a source of
        tables, such as a pyarrow dataset; `features` then defaults to all other columns. It may
        also be a function that returns either, and is called for each epoch.
        """
        settings, input_options = self._build_settings(), self._build_input_options()
        require_count("epochs", epochs)
        if epochs > 1 and isinstance(batches, Iterator):
            raise ValueError(
                f"epochs={epochs} needs batches that can be read again, but a "
                f"{type(batches).__name__} is exhausted after one. Pass a function that returns it."
            )
        current: tuple[Checkpoint, Schema] | None = None
        losses: list[float] = []

        def fit_batch(batch: Batch, n_jobs: int | None) -> Floats:
            nonlocal current
            data = _drop_incomplete_rows(batch.data)
            start = current or self._start_fit(data, is_stream=True)[:2]
            try:
                checkpoint, schema, loss = self._fit_batch(*start, data, settings, len(losses) + 1)
            except NoWeightError:
                return np.zeros(2)
            current, weight = (checkpoint, schema), data.read_weights().sum()
            return np.array([weight * (loss or 0), weight])

        roles = ColumnRoles.from_arguments(target, features, weights)
        for _ in range(epochs):
            source = batches() if callable(batches) else batches
            with _attach_losses_to_error(losses):
                stream = open_stream(input_options, source, roles, progress or bool(self.verbose))
                total, weight = stream.reduce_sequentially(fit_batch, self.n_jobs)
            if not current:
                raise NoWeightError("The weights are zero for every row of the batches.")
            if current[0].is_exact:
                loss = current[0].compute_loss_from_sums(settings.alpha)
                return self._store_fit(*current, [loss])
            losses.append(float(total / weight))
        assert current
        return self._store_fit(*current, losses)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Take one pass over more rows, continuing from the current fit.

        An error leaves the model unchanged. Calls from several threads are serialised by a lock.
        """
        self._require_not_compact("partial_fit")
        state = self.__dict__
        names = getattr(
            state.get("_deferred_schema"), "feature_names", state.get("feature_names_in_")
        )
        settings, input_options = self._build_settings(), self._build_input_options()
        input_options = input_options._replace(earlier_names=names)

        def fit_batch(batch: Batch, n_jobs: int | None) -> None:
            data = _drop_incomplete_rows(batch.data)
            with get_lock(self):
                is_fitted = "_checkpoint" in self.__dict__
                start = self._resume_fit() if is_fitted else _start_from_zero(data)[:2]
                losses = self.__dict__.get("_losses", [])
                with _attach_losses_to_error(losses):
                    checkpoint, schema, loss = self._fit_batch(*start, data, settings)
                loss = checkpoint.compute_loss_from_sums(settings.alpha) if loss is None else loss
                losses.append(loss)
                # Defer computing `coef_`, which can take much longer than a few sparse steps.
                state = {"_checkpoint": checkpoint, "_losses": losses, "n_iter_": len(losses)}
                self._replace_fit(state | {"_deferred_schema": schema, "_n_gathered": 0})

        with contextlib.suppress(NoRowsError, NoWeightError):
            arguments = collect_dask(X=X, y=y, sample_weight=sample_weight)
            open_arrays(input_options, *arguments).reduce(fit_batch, self.n_jobs)
        return self

    @functools.cached_property
    def loss_curve_(self) -> list[float]:
        """The loss after each epoch. Later calls do not modify this list."""
        if not hasattr(self, "_losses"):
            raise AttributeError("loss_curve_ is not available until the model is fitted.")
        return self._losses[: self.n_iter_]

    def __getattr__(self, name: str) -> Any:
        """Compute the fitted attributes when one is first read after `partial_fit`."""
        if not name.endswith("_") or name.startswith("_"):
            return object.__getattribute__(self, name)
        with get_lock(self):
            state = self.__dict__
            if schema := state.get("_deferred_schema"):
                set_by_user = {key: state[key] for key in state.keys() & {"coef_", "intercept_"}}
                self._store_fit(state["_checkpoint"], schema, state["_losses"])
                self.__dict__.update(set_by_user)
            return object.__getattribute__(self, name)

    def __sklearn_is_fitted__(self) -> bool:
        return "_deferred_schema" in self.__dict__ or super().__sklearn_is_fitted__()

    def _get_predictor(self, X: Any = None) -> Predictor:
        """After `partial_fit`, compute only the coefficients that X needs, if those are few."""
        if "_deferred_schema" in self.__dict__:
            with get_lock(self):
                # For invalid X, the complete predictor raises the error.
                with contextlib.suppress(ValueError):
                    if predictor := self._gather_predictor(X):
                        return predictor
                hasattr(self, "n_features_in_")  # This computes the deferred attributes.
        return super()._get_predictor()

    def _gather_predictor(self, X: Any) -> Predictor | None:
        state, options = self.__dict__, self._build_input_options()
        if X is None or is_dask(X) or state.keys() & {"coef_", "intercept_"}:
            return None
        checkpoint, schema = state["_checkpoint"], state["_deferred_schema"]
        if checkpoint.sums or schema.is_imputed or self.missing == "impute":
            return None
        if index := checkpoint.level_index:
            unfitted = options._replace(categorical_features=[*schema.encoding.levels])
            table = unfitted.read_features(X)
            if table.n_inputs != schema.n_inputs or index.find_features(table.encoding) is None:
                return None
            encoding, features = index.select_levels(table.encoding)
            schema, predictor_type = schema._replace(encoding=encoding), Predictor
        elif scipy.sparse.issparse(X) and X.shape[1:] == (checkpoint.n_features,):
            matrix = as_table(X, "X").sparse
            if not (matrix.nnz and np.isfinite(matrix.data).all()):
                return None
            features, predictor_type = matrix.indices[: matrix.nnz], SparsePredictor
        else:
            return None
        # Stop gathering once that has taken as long as computing all coefficients would.
        state["_n_gathered"] += 2 * len(features) + (_CALL_LEVELS if index else _CALL_FEATURES)
        if state["_n_gathered"] > checkpoint.n_features:
            return None
        models = checkpoint.gather_models(features)[0 if schema.y_is_vector else ALL]
        options = options._replace(schema=schema, model_name=type(self).__name__)
        return predictor_type(models[..., :Y], models[..., ONES], options)

    def _build_settings(self) -> Settings:
        require_flags(self, "shuffle", "fit_intercept", "warm_start")
        rate = self.learning_rate
        is_auto = isinstance(rate, str) and rate == "auto"
        if not is_auto and not (isinstance(rate, float | numbers.Real) and 0 < rate < np.inf):
            raise ValueError(f"learning_rate must be 'auto' or a positive number, not {rate!r}.")
        require_count("max_iter", self.max_iter)
        require_count("batch_size", 1 if self.batch_size is None else self.batch_size)
        require_number("tol", 0 if self.tol is None else self.tol)
        require_number("alpha", self.alpha)
        if not (isinstance(self.momentum, float | numbers.Real) and 0 <= self.momentum < 1):
            raise ValueError(f"momentum must be at least 0 and below 1, not {self.momentum!r}.")
        threads.check_n_jobs(self.n_jobs)
        seed = self.random_state if self.shuffle and self.batch_size else None
        if self.shuffle and self.batch_size and not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**31)
        return Settings(
            rate=None if is_auto else float(rate),
            max_iter=int(self.max_iter),
            batch_size=self.batch_size and int(self.batch_size),
            tol=self.tol,
            momentum=float(self.momentum),
            alpha=float(self.alpha),
            seed=None if seed is None else int(seed),
            fit_intercept=bool(self.fit_intercept),
            n_jobs=self.n_jobs,
        )

    def _start_fit(
        self, data: Dataset, drop_unused: bool = False, is_stream: bool = False
    ) -> FitInputs:
        """Return the start of a new fit: zeros or, with `warm_start`, the coefficients."""
        if not (self.warm_start and hasattr(self, "coef_")):
            return _start_from_zero(data, drop_unused)
        fitted = self._get_predictor()
        fitted.check_targets(data.y)
        checkpoint = Checkpoint.from_shape(data.y.n_columns, fitted.coef.shape[-1])
        checkpoint.set_coefficients(fitted.coef, fitted.intercept)
        schema = fitted.schema._replace(target_names=None)
        if is_stream:
            checkpoint, schema, data = self._align_columns(checkpoint, schema, data)
        schema = self._check_batch(schema, data)
        checkpoint, _, data = self._merge_levels(checkpoint, schema, data)
        checkpoint.observed_weights = 0.0  # The rows are counted when they are fitted.
        return checkpoint, data.schema, data

    def _resume_fit(self) -> tuple[Checkpoint, Schema]:
        """Return the current checkpoint, updated with any coefficients that the user has set."""
        if not self.__dict__.keys() & {"coef_", "intercept_"}:
            return self.__dict__["_checkpoint"], self.__dict__["_deferred_schema"]
        fitted, checkpoint = self._get_predictor(), self.__dict__["_checkpoint"]
        if checkpoint.dropped_features:
            checkpoint = checkpoint.add_features(*checkpoint.dropped_features)
        checkpoint.set_coefficients(fitted.coef, fitted.intercept)
        return checkpoint, fitted.schema

    def _fit_batch(
        self,
        checkpoint: Checkpoint,
        schema: Schema,
        data: Dataset,
        settings: Settings,
        n_passes: int = 1,
    ) -> tuple[Checkpoint, Schema, float | None]:
        """Run one pass over a batch. Return the state after it, and the loss."""
        checkpoint, schema, data = self._align_columns(checkpoint, schema, data)
        schema = self._check_batch(schema, data)
        if (encoding := schema.encoding) and not schema.is_imputed:
            result = descent.fit_indexed_batch(checkpoint, encoding, data, settings, n_passes)
            if result:
                return result[0], schema, result[1]
        checkpoint, schema, data = self._merge_levels(checkpoint, schema, data, n_passes == 1)
        return checkpoint, schema, descent.fit_batch(checkpoint, data, settings, n_passes)

    def _align_columns(self, checkpoint: Checkpoint, schema: Schema, data: Dataset) -> FitInputs:
        """If both are imputed, give the model and new rows the union of their named columns."""
        if not (schema.is_imputed and data.X.unimputed):
            return checkpoint, schema, data
        extended, inputs = schema.align_inputs([schema, data.schema])
        if inputs is not None and (previous := schema.encoding) and (encoding := extended.encoding):
            checkpoint = checkpoint.extend_encoding(previous, encoding, self.n_jobs, inputs)
        return checkpoint, extended, align_features(data, extended, self.n_jobs)

    def _check_batch(self, schema: Schema, data: Dataset) -> Schema:
        """Check new rows against the model, and return its schema with any new target names."""
        schema.check_features(data.X.n_inputs, data.X.names, type(self).__name__)
        if schema.is_imputed != data.schema.is_imputed:
            raise ValueError(
                f"missing={self.missing!r} differs from the fit so far, and descent cannot start "
                "or stop imputing. Restore missing, or start again with a clone of the model."
            )
        schema.check_targets(data.y.n_columns, data.y.names)
        schema.require_same_target_names(data.y.names)
        return schema._replace(target_names=schema.target_names or data.y.names)

    def _merge_levels(
        self, checkpoint: Checkpoint, schema: Schema, data: Dataset, is_new: bool = True
    ) -> FitInputs:
        """Extend the model and new rows to the union of their features, and the means so far."""
        checkpoint, schema = checkpoint.merge_levels(schema)
        previous, encoding = schema.encoding, schema.merge_levels(data.schema)
        X = extend_levels(data.X, encoding)
        if (
            previous
            and encoding
            and (encoding.levels, encoding.indicators) != (previous.levels, previous.indicators)
        ):
            checkpoint = checkpoint.extend_encoding(previous, encoding, self.n_jobs)
        if schema.is_imputed:
            # In a later epoch, the means already include these rows, and must not move.
            earlier_weights = checkpoint.observed_weights if is_new else np.inf
            X, total_weights = refill_with_means(X, data.weights, self.n_jobs, earlier_weights)
            if is_new and (encoding := X.encoding):
                checkpoint = checkpoint.with_fill_values(encoding, total_weights, self.n_jobs)
        return checkpoint, schema._replace(encoding=encoding), data._replace(X=X)

    def _store_fit(self, checkpoint: Checkpoint, schema: Schema, losses: list[float]) -> Self:
        checkpoint, schema = checkpoint.merge_levels(schema)
        attributes = {"_checkpoint": checkpoint, "_losses": losses, "n_iter_": len(losses)}
        attributes["initial_loss_"] = checkpoint.initial_loss
        result = checkpoint.to_solution(), attributes
        with get_lock(self):
            return self._set_solution(result, schema, n_samples_=checkpoint.n_samples)

    def __getstate__(self) -> dict[str, Any]:
        with get_lock(self):
            hasattr(self, "n_features_in_")  # This computes any deferred attributes.
            return super().__getstate__()

    def _serialize_state(self, state: dict[str, Any]) -> dict[str, Any]:
        if "_checkpoint" in state:  # These change in place, so even `copy.copy` must copy them.
            state["_checkpoint"] = state["_checkpoint"].serialize()
            state["_losses"] = [*state["_losses"]]
        return super()._serialize_state(state)

    def _deserialize_state(self, state: dict[str, Any]) -> dict[str, Any]:
        if "_checkpoint" in state:
            state["_checkpoint"] = Checkpoint.deserialize(state["_checkpoint"])
        return super()._deserialize_state(state)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.target_tags.multi_output = True
        return tags


class SparsePredictor(Predictor):
    """A predictor for one sparse matrix, with a coefficient for each of its stored values."""

    def predict(self, X: Table, n_jobs: int | None) -> Floats:
        """Renumber the columns, so that each stored value has its own."""
        matrix = X.sparse
        arrays = matrix.data, np.arange(matrix.nnz), matrix.indptr
        scattered = scipy.sparse.csr_array(arrays, (X.n_rows, matrix.nnz))
        return super().predict(Table.from_sparse("X", scattered), n_jobs)


def _start_from_zero(data: Dataset, drop_unused: bool = False) -> FitInputs:
    used, dropped = descent.drop_unused_features(data) if drop_unused else (data, None)
    checkpoint = Checkpoint.from_shape(data.y.n_columns, used.X.n_columns)
    checkpoint.dropped_features = dropped
    return checkpoint, data.schema, used


def _drop_incomplete_rows(data: Dataset) -> Dataset:
    """Remove the rows that are dropped for a missing value, so that batches keep their size."""
    if (rows := validation.find_complete_rows(data.weights)) is None:
        return data
    weights = data.weights if validation.has_user_weights(data.weights) else None
    X, y = validation.unwrap_zero_filled(data.X), validation.unwrap_zero_filled(data.y)
    complete = Dataset(X, y, weights).take(rows)
    complete.X.unimputed = X.unimputed and X.unimputed.take(rows)
    if X.is_in_place and len(rows) * X.n_columns <= _MAX_COPIED_ELEMENTS:
        return complete._replace(X=complete.X.materialise())
    return complete


@contextlib.contextmanager
def _attach_losses_to_error(losses: list[float]) -> Iterator[None]:
    """Prepend the losses of earlier epochs to a divergence error's `loss_curve_`."""
    try:
        yield
    except ValueError as error:
        cause = error.__context__ if isinstance(error, BatchError) else error
        if isinstance(cause, DivergenceError):
            vars(error).update(vars(cause), loss_curve_=losses + cause.loss_curve_)
        if isinstance(error, BatchError):
            error.total_before = None
        raise
