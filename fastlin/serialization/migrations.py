"""Converting pickled state of earlier releases. Schema version 1 is the raw `__dict__` of 0.1.0.

All keys here are stored keys, as in `schema`, and never the names of today's attributes.
"""

import ast
from typing import Any

import numpy as np

_PRIVATE_FITTED_KEYS = {"_unsolved", "_n_batches", "_checkpoint", "_inference"}


class Fields(tuple):
    """A placeholder for a private class or function in version 1. It holds the fields in order."""

    def __new__(cls, *fields: Any) -> "Fields":
        """Accept the arguments with which pickle constructs a named tuple."""
        return super().__new__(cls, fields)


def migrate_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """Return the version 2 state of an estimator, a `Moments`, a `Summary` or a `Fits`."""
    if "y_is_vector" in state:
        return state | {"sums": _migrate_sums(state["sums"])}
    if "cov_type" in state:
        return _migrate_summary(state)
    return _migrate_fits(state) if "key_columns" in state else _migrate_model(state)


def migrate_code_state(state: dict[str, Any]) -> dict[str, Any]:
    """Remove the helper calls from 0.2.0's transform keys, such as `center(-_as_number(x))`."""

    class HelperRemover(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            self.generic_visit(node)
            return node.args[-1] if ast.unparse(node.func) in ("_as_number", "_kept") else node

    return {
        ast.unparse(HelperRemover().visit(ast.parse(key))) if "(" in key else key: value
        for key, value in state.items()
    }


def _migrate_sums(sums: Any) -> dict[str, Any]:
    """Key the fields of the moments' sums, which version 1 stored by position."""
    names = "packed", "rounding", "n_samples", "exponents", "log_weights"
    return dict(zip(names, sums, strict=False))


def _migrate_checkpoint(
    states: list[Any], n_epochs: int, is_tuned: bool, sums: Any, baseline: float
) -> dict[str, Any]:
    """Convert descent's state. Only `sums` counts the rows seen; without it, the count restarts."""
    return {
        "states": np.array([[model, velocity * (not is_tuned)] for model, velocity, *_ in states]),
        "n_epochs": n_epochs,
        "baseline": baseline,
        "sums": sums and _migrate_sums(sums),
        "learners": [],
    }


def _migrate_summary(state: dict[str, Any]) -> dict[str, Any]:
    stderr = state["stderr"]
    with np.errstate(all="ignore"):
        correlations = np.nan_to_num(state["covariance"] / stderr / stderr[:, None])
    return state | {
        "n_clusters": None,  # It was not stored, so tests use the residual degrees of freedom.
        "zero_variance_terms": [],
        "factor_terms": {},
        "_uncertainty": (stderr, correlations, np.empty((0, len(stderr)))),
    }


def _migrate_fits(state: dict[str, Any]) -> dict[str, Any]:
    keys = state.pop("key_columns")
    if state["r2"].ndim == 2:
        state["n_samples"] = np.repeat(state["n_samples"][:, None], state["r2"].shape[1], axis=1)
    names = state["feature_names"]
    are_default_names = names == tuple(f"x{j}" for j in range(len(names)))
    return state | {
        "feature_labels": None if are_default_names else names,
        "key_names": tuple(keys),
        "key_arrays": tuple(values for values, _ in keys.values()),
        "key_series": tuple(None if s is None else s.to_native() for _, s in keys.values()),
    }


def _migrate_model(state: dict[str, Any]) -> dict[str, Any]:
    singular = state.pop("_find_singular", None)
    fitted = [key for key in state if key.endswith("_") or key in _PRIVATE_FITTED_KEYS]
    added: dict[str, Any] = {}
    if "moments_" in state:
        added["_target_names"] = state["moments_"].target_names
        if "coef_" in state:
            added["n_samples_"] = state["moments_"].n_samples
    if "_inference" in state:
        # Sums about the origin, which a fit with no intercept solved, are a copy.
        has_intercept = singular.args[0][0] is state["moments_"].sums.packed
        added |= {"_is_constrained": state["_inference"] is None, "_inference": has_intercept}
    elif singular is not None:
        products, weights, unit, n_rows = singular.args
        added["_row_geometry"] = {
            "products": products,
            "unit": np.array(unit),
            "columns": np.empty((products.shape[1], 0)),
            "weights": np.pad(weights, (0, n_rows - len(weights))),
        }
    if "cv_curve_" in state:
        added["cv_curve_"] = tuple(state["cv_curve_"])
    if "_checkpoint" in state:
        added["_checkpoint"] = _migrate_checkpoint(*state["_checkpoint"])
        added["_losses"] = list(state["loss_curve_"])
    return state | added | {"_fitted_keys": tuple({*fitted, *added})}
