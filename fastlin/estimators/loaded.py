"""`from_json`, and the model that it returns."""

from typing import Any

from fastlin.export.description import Description
from fastlin.export.exportable import Exportable
from fastlin.export.json_format import read_json
from fastlin.serialization.pickling import public

_ESTIMATOR_ATTRIBUTES = (
    *("predict", "predict_batches", "score", "score_moments", "feature_importances_"),
    *("coef_", "coef_names_", "intercept_", "n_features_in_", "feature_names_in_"),
)


class LoadedModel(Exportable):
    """A read-only model. NumPy, Numba and scikit-learn load only when a call needs arrays."""

    __slots__ = "_description", "_estimator"

    def __init__(self, description: Description) -> None:
        self._description = description
        self._estimator: Any = None

    def __getattr__(self, name: str) -> Any:
        """Delegate `predict` and the other array methods and attributes to an estimator."""
        if name not in _ESTIMATOR_ATTRIBUTES:
            return object.__getattribute__(self, name)
        if self._estimator is None:
            from fastlin.estimators.base import LinearModel
            from fastlin.estimators.descriptions import build_state

            estimator = LinearModel()
            estimator.__dict__.update(build_state(self._description))
            self._estimator = estimator
        return getattr(self._estimator, name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_ESTIMATOR_ATTRIBUTES]

    def __reduce__(self) -> tuple[Any, ...]:
        return from_json, (self.to_json(),)

    def _get_description(self) -> Description:
        return self._description


@public
def from_json(text: str | bytes) -> LoadedModel:
    """Return a read-only model that predicts as the one whose `to_json()` gave `text`.

    It has `predict_row`, `predict`, `predict_batches`, `score`, `to_sql`, `coef_` and `intercept_`.
    Loading it and calling `predict_row` compiles nothing, and imports neither NumPy nor Numba.
    """
    return LoadedModel(read_json(text))
