"""The keys and field orders of pickled state. Changing one needs a new `VERSION` and a migration.

In each `Record`, a keyword is an attribute in today's code, which may be renamed, and its value is
the stored key, which may not. Two arrays are stored in the layout that the kernels use:

- `SUMS["packed"]`, of shape (2, p + 2, p + k + 1) for p features and k targets. Axis 0 holds the
  high and low parts. The rows are `[XᵀX Xᵀy]`, then the means followed by the sum of the weights,
  then the sums of squares.
- An online learner's `records`, `by_model` and `tallies`, whose entries have the order of the index
  constants in the kernel for online descent.
"""

from collections.abc import Mapping, Sequence
from typing import Any

VERSION = 2
"""Version 1 is the raw `__dict__` of release 0.1.0. Version 2 has been written since 0.2.0."""

VERSION_KEY, RELEASE_KEY = "_fastlin_schema", "_fastlin_version"


class Record:
    """The mapping between a class's attributes and their stored keys or tuple positions."""

    def __init__(self, **stored_keys: str) -> None:
        self.stored_keys = stored_keys
        self._attributes = {key: attribute for attribute, key in stored_keys.items()}

    def to_dict(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Key attribute values by their stored keys. Names outside the record are unchanged."""
        return {self.stored_keys.get(name, name): value for name, value in values.items()}

    def from_dict(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Invert `to_dict`."""
        return {self._attributes.get(key, key): value for key, value in stored.items()}

    def to_tuple(self, instance: Any) -> tuple[Any, ...]:
        """Return an instance's attributes in the stored order."""
        return tuple(getattr(instance, attribute) for attribute in self.stored_keys)

    def from_tuple(self, stored: Sequence[Any]) -> dict[str, Any]:
        """Invert `to_tuple`, and return keyword arguments for the class.

        An older tuple lacks the last fields, which then need defaults.
        """
        return dict(zip([*self.stored_keys][: len(stored)], stored, strict=True))


# The state of public classes. Documented attributes and parameters are stored under their own
# names, so only the others, and one that was private in 0.2.0, are listed.
ESTIMATOR = Record(
    _fitted_keys="_fitted_keys",
    _encoding="_encoding",
    _is_feature_used="_is_feature_used",
    _feature_labels="_feature_labels",
    _target_names="_target_names",
    _is_compact="_is_compact",
    _n_batches="_n_batches",
    _deferred_parameters="_unsolved",
    _inference="_inference",
    _is_constrained="_is_constrained",
    _row_geometry="_row_geometry",
    feature_std_="_deviations",
    _checkpoint="_checkpoint",
    _losses="_losses",
    _checksum="_checksum",
    _loss_parameters="_loss_parameters",
)
MOMENTS = Record(
    sums="sums",
    feature_names="feature_names",
    target_names="target_names",
    y_is_vector="y_is_vector",
)
SUMMARY = Record(
    factor_terms="factor_terms",
    _uncertainty="_uncertainty",
    _omitted_directions="_omitted_directions",
    _unrepaired_correlations="_unrepaired_correlations",
    _model="_model",
    _effects="_effects",
    _residuals="_residuals",
    _is_weighted="_is_weighted",
)
FITS = Record(
    key_names="key_names",
    key_arrays="key_arrays",
    key_series="key_series",
    backend="backend",
    index="index",
    feature_labels="feature_labels",
    row_order="row_order",
    group_edges="group_edges",
    deficient_indices="deficient_indices",
    basic_solutions="basic_solutions",
    null_vectors="null_vectors",
    encoding="encoding",
    feature_indices="feature_indices",
)

# Private values that are stored as dicts.
SUMS = Record(
    packed="packed",
    rounding="rounding",
    resolution="resolution",
    n_samples="n_samples",
    exponents="exponents",
    log_weights="log_weights",
    encoding="encoding",
)
CHECKPOINT = Record(
    states="states",
    n_epochs="n_epochs",
    n_rows="n_rows",
    n_samples="n_samples",
    total_weight="weight",
    baseline_loss="baseline",
    sums="sums",
    learners="learners",
    deferred_settings="unsolved",
    initial_loss="initial_loss",
    dropped_features="left_out",
    is_always_exact="is_always_exact",
    observed_weights="observed_weights",
)
LEARNER = Record(
    seen_indices="seen",
    records="records",
    model_sums="by_model",
    counters="tallies",
    dense_indices="full",
    dense_means="means",
    parameters="terms",
)
ROW_GEOMETRY = Record(products="products", unit="unit", columns="columns", weights="weights")

# Private values that are stored as tuples, in these orders.
CURVE = Record(alphas="alphas", mean="mean", stderr="stderr", measure="measure")
LEARNER_TERMS = Record(
    fit_intercept="fit_intercept", prior_weight="settled", min_inverse_rate="least_slowness"
)
UNCERTAINTY = Record(
    stderr="spreads", correlations="correlations", null_space="nulls", basis="basis"
)
FORMULA_MODEL = Record(
    formula="formula",
    design="design",
    states="states",
    coef="coef",
    intercept="intercept",
    n_jobs="n_jobs",
)
FORMULA = Record(
    outcomes="outcomes",
    regressors="regressors",
    absorbed="absorbed",
    has_intercept="has_intercept",
    nestings="has_nesting",  # A bool in 0.2.0. Only fitting reads it.
)
DESIGN = Record(subterms="blocks", levels="levels", dropped="dropped")
EFFECTS = Record(labels="labels", values="values", links="links")

# The state of each variable with code. A transform's parameters are keyed by its call with aliases
# for the columns, such as `center(_column0)`. With other keys, a loaded model would refit them.
COLUMN_ALIAS = "_column{}"
CALL_KEY = "call {}"
"""The aggregate that a call returned, or None if it returned rows."""
COLUMNS_KEY = "columns"
"""The names of the columns, each with None or the dtype to cast it to. 0.2.0 did not store it."""
KINDS_KEY = "kinds"
"""Each column's kind of values, such as "integer" or "float32". 0.2.0 did not store it."""
SPANS_INTERCEPT_KEY = "spans intercept"
"""Whether the value is a basis that can omit its first column. 0.2.0 did not store it."""
