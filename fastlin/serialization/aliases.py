"""The module paths that pickles from releases 0.1.0 and 0.2.0 refer to.

An import hook supplies each path that no longer exists. It comes last in `sys.meta_path`, so it
never shadows a real module, and it imports nothing until a pickle asks for a name.
"""

import pkgutil
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PUBLIC_NAMES = {
    "fastlin.estimators.cross_validation": ["cross_val_score"],
    "fastlin.estimators.elastic_net": ["ElasticNet", "Lasso"],
    "fastlin.estimators.elastic_net_cv": ["ElasticNetCV", "LassoCV"],
    "fastlin.estimators.gradient_descent": ["GradientDescentRegressor"],
    "fastlin.estimators.linear_regression": ["LinearRegression"],
    "fastlin.estimators.ridge": ["Ridge"],
    "fastlin.estimators.ridge_cv": ["RidgeCV"],
    "fastlin.formulas.fitting": ["ols"],
    "fastlin.formulas.summary": ["FormulaSummary"],
    "fastlin.inference.summary": ["Summary"],
    "fastlin.inference.wald": ["WaldTest"],
    "fastlin.line": ["Line", "simple_linear_regression"],
    "fastlin.many.fits": ["Fits"],
    "fastlin.many.groups": ["fit_groups"],
    "fastlin.many.rolling": ["fit_rolling"],
    "fastlin.metrics": [
        "mean_absolute_error",
        "mean_squared_error",
        "r2_score",
        "root_mean_squared_error",
    ],
    "fastlin.moments.value": ["Moments"],
}
# Private classes and functions in version 1. The migration reads only their fields.
_PRIVATE_NAMES = {
    "fastlin.inference.estimates": "Estimates",
    "fastlin.many.fits": "Keys",
    "fastlin.moments.centred": "CentredSums",
    "fastlin.solvers.basis": "Basis",
    "fastlin.solvers.descent.run": "Checkpoint",
    "fastlin.solvers.least_squares": "singular_values",
    "fastlin.solvers.wide": "_singular_values",
}
CURVE_MODULE = "fastlin.estimators.tuned_model"
"""The stored module of the type of `cv_curve_`, which has no public name."""

ALIASES = {
    **{(path, name): f"fastlin:{name}" for path, names in _PUBLIC_NAMES.items() for name in names},
    **dict.fromkeys(_PRIVATE_NAMES.items(), "fastlin.serialization.migrations:Fields"),
    (CURVE_MODULE, "Curve"): "fastlin.model_selection.curve:Curve",
}
"""For each stored module and name, the current location."""


class _AliasImporter(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        is_stored = any(f"{module}.".startswith(f"{name}.") for module, _ in ALIASES)
        return ModuleSpec(name, self, is_package=True) if is_stored else None

    def exec_module(self, module: ModuleType) -> None:
        for (path, name), location in ALIASES.items():
            if path == module.__name__:
                setattr(module, name, pkgutil.resolve_name(location))


def install_aliases() -> None:
    """Make the stored module paths importable."""
    sys.meta_path.append(_AliasImporter())
