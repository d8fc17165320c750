"""`cross_val_score`, and the use of scikit-learn's splitters and scorers on folds."""

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn import get_config, model_selection
from sklearn.base import clone
from sklearn.metrics import check_scoring
from sklearn.utils import _safe_indexing  # Public, despite its name.

from fastlin.estimators.base import LinearModel
from fastlin.estimators.elastic_net import ElasticNet, Lasso
from fastlin.estimators.linear_regression import LinearRegression
from fastlin.estimators.ridge import Ridge
from fastlin.inputs import Dataset, Schema, require_same_order
from fastlin.inputs.dask import collect_dask
from fastlin.inputs.imputation import impute
from fastlin.inputs.names import warn_caller
from fastlin.inputs.validation import get_row_mask, has_user_weights, remove_user_weights
from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.matrix import DesignMatrix, RowMatrix
from fastlin.model_selection import folds, metrics
from fastlin.parallel import threads
from fastlin.serialization.pickling import public
from fastlin.solvers.dispatch import Task
from fastlin.solvers.solution import Solution

_FAST_PATH_MODELS = LinearRegression, Ridge, Lasso, ElasticNet
_MOMENT_SCORERS: dict[str, Callable[[metrics.ErrorMeans], Any]] = {
    "r2": lambda means: metrics.compute_r2(means, "raw_values", force_finite=True),
    "neg_mean_squared_error": lambda means: -means.squared_error * means.unit**2,
    "neg_root_mean_squared_error": lambda means: -means.root_mean_squared_error,
}


def make_splits(
    cv: Any, n: int, X: Any, y: Any, groups: Any, retained: Ints | None = None
) -> list[folds.Split]:
    """Return the splits that `cv` specifies for the `n` rows of the user's X and y.

    If `retained` gives row indices, a splitter receives only those rows.
    """
    cv = 5 if cv is None else cv
    if type(cv) is model_selection.KFold and not cv.shuffle and groups is None:
        cv = cv.n_splits
    if isinstance(cv, numbers.Integral) and groups is None:
        return folds.make_consecutive_splits(n, int(cv), retained)
    has_explicit_indices = isinstance(cv, Iterable | model_selection.PredefinedSplit)
    if retained is None or has_explicit_indices:
        return folds.read_splits(n, model_selection.check_cv(cv).split(X, y, groups))
    # scikit-learn's splitters use only the length of X, so it need not be copied.
    is_builtin = isinstance(cv, numbers.Integral) or type(cv).__module__.startswith("sklearn")
    X = retained[:, None] if is_builtin else _safe_indexing(X, retained)
    y = None if y is None else _safe_indexing(y, retained)
    groups = None if groups is None else _safe_indexing(groups, retained)
    return folds.read_splits(n, model_selection.check_cv(cv).split(X, y, groups), retained)


class FoldScorer(NamedTuple):
    """Scores solutions on test rows: from their moments if possible, otherwise by predicting."""

    scoring: Any
    models: Sequence[LinearModel]
    """An unfitted estimator for each solution. A scikit-learn scorer needs one to predict with."""
    data: Dataset | None = None
    X: Any = None
    y: Any = None
    is_per_target: bool = False
    """If False, a scorer that predicts gets all targets at once, and returns one score for them."""

    def __call__(self, fold: folds.Fold, path: Solution) -> Floats:
        """Return scores by [solution, target]."""
        name = self.scoring or "r2"
        if isinstance(name, str) and name in _MOMENT_SCORERS:
            errors = folds.compute_test_errors(fold.test, path)
            return np.broadcast_to(_MOMENT_SCORERS[name](errors), path.intercept.shape)
        if self.data is None:
            raise ValueError(
                f"Streams, Dask collections and moments need scoring in {[*_MOMENT_SCORERS]}, "
                f"not {self.scoring!r}."
            )
        rows = np.asarray(fold.test_rows)
        if row_mask := get_row_mask(self.data.weights):
            rows = rows[row_mask.is_complete.read(rows)[:, 0] > 0]
        weights = self.data.read_weights(rows) if has_user_weights(self.data.weights) else None
        X = self.X.tocsr() if self.data.X.sparse is not None else self.X
        X, schema = _safe_indexing(X, rows), self.data.schema
        if schema.is_imputed:
            schema = schema._replace(encoding=fold.train.encoding)
        scorer = check_scoring(self.models[0], self.scoring)

        def score_path(path: Solution, y: Any, schema: Schema) -> list[float]:
            models = (
                model._set_solution((path.select_alpha(k), {}), schema)
                for k, model in enumerate(self.models)
            )
            return [apply_scorer(scorer, model, X, y, weights) for model in models]

        if not self.is_per_target:
            return np.c_[score_path(path, _safe_indexing(self.y, rows), schema)]
        schema = schema._replace(n_targets=1, target_names=None, y_is_vector=True)
        columns = enumerate(self.data.y.read(rows).T)
        return np.transpose([score_path(path.select_target(t), y, schema) for t, y in columns])

    def score_folds(
        self, all_folds: Iterable[folds.Fold], solve: Callable[[DesignMatrix], Solution]
    ) -> Floats:
        """Return scores by [solution, target, fold]. `solve` gives a path for training data."""
        return np.dstack([self(fold, solve(fold.train)) for fold in all_folds])


def apply_scorer(scorer: Any, model: Any, X: Any, y: Any, weights: Floats | None) -> float:
    """Score with weights if the scorer accepts them; otherwise warn, like `GridSearchCV`."""
    if weights is not None:
        try:
            return float(scorer(model, X, y, sample_weight=weights))
        except TypeError as error:
            if "sample_weight" not in str(error):
                raise
            warn_caller(f"{scorer} does not accept sample_weight, so scores are unweighted.")
    return float(scorer(model, X, y))


@public
def cross_val_score(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    groups: Any = None,
    scoring: Any = None,
    cv: Any = None,
    n_jobs: int | None = None,
    params: dict[str, Any] | None = None,
    **kwargs: Any,
) -> Floats:
    """Return a score for each fold, as scikit-learn's `cross_val_score` does.

    For `LinearRegression`, `Ridge`, `Lasso` and `ElasticNet`, folds that partition the rows
    usually take one pass over the data in total. Other estimators, callable scorers and further
    keywords such as `verbose` are delegated to scikit-learn.

    As in scikit-learn, a `sample_weight` in `params` weights the fits but not the scores. Rows of
    zero weight are not scored either. A level that is absent from a fold's training rows has a
    coefficient of 0 in that fold.
    """
    params = dict(params or {})
    X, y, groups, weights = collect_dask(
        X=X, y=y, groups=groups, sample_weight=params.get("sample_weight")
    )
    if weights is not None:
        params["sample_weight"] = weights
    require_same_order(X=X, y=y, groups=groups, sample_weight=weights)
    # A subclass may override fit or predict, and a callable scorer may read any attribute.
    has_fast_path = type(estimator) in _FAST_PATH_MODELS and isinstance(scoring, str | None)
    uses_routing = params and get_config()["enable_metadata_routing"]
    if not has_fast_path or uses_routing or kwargs or params.keys() - {"sample_weight"}:
        kwargs |= {"groups": groups, "scoring": scoring, "cv": cv, "n_jobs": n_jobs}
        if isinstance(estimator, LinearModel):
            estimator = clone(estimator).set_params(handle_unknown="ignore")
            kwargs.setdefault("error_score", "raise")
            if np.ndim(weights) and not (is_scored := np.ravel(weights) != 0).all():
                pairs = model_selection.check_cv(cv).split(X, y, groups)
                kwargs["cv"] = [(train, test[is_scored[test]]) for train, test in pairs]
        return model_selection.cross_val_score(estimator, X, y, params=params, **kwargs)
    model = clone(estimator).set_params(n_jobs=n_jobs or estimator.n_jobs)
    model._check_parameters()
    data = model._build_input_options().read_dataset(X, y, weights)
    model._check_columns(data.schema)
    splits = make_splits(cv, data.X.n_rows, X, y, groups)
    # Prefer moments for a lasso here: one pass serves all folds, but a working set serves one.
    task = Task.LARGE_ACTIVE_SET if model._get_task() is Task.LASSO else model._get_task()
    all_folds = folds.make_folds(data, splits, task, model.n_jobs)[1]
    unweighted = data._replace(weights=remove_user_weights(data.weights))

    def remove_test_weights(fold: folds.Fold) -> folds.Fold:
        assert fold.test_rows is not None
        test = unweighted.take(fold.test_rows)
        if unimputed := data.X.unimputed:
            rows = unimputed.take(fold.test_rows)
            test = test._replace(X=impute(rows, test.weights, model.n_jobs, fold.train.encoding))
        return fold._replace(test=RowMatrix(test, model.n_jobs))

    if has_user_weights(data.weights):
        all_folds = map(remove_test_weights, all_folds)

    def solve(train: DesignMatrix) -> Solution:
        with threads.ThreadLimit(model.n_jobs):
            return Solution.stack_alphas([model._solve(train, data.schema)[0]])

    fold_model = clone(estimator).set_params(handle_unknown="ignore")
    scores = FoldScorer(scoring, [fold_model], unweighted, X, y).score_folds(all_folds, solve)
    return scores[0].mean(axis=0)
