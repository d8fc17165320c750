"""`Schema`: the columns of a fit, against which later rows and moments are validated."""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fastlin.inputs.levels import Encoding, format_label
from fastlin.inputs.names import (
    Names,
    get_text_names,
    require_not_reordered,
    require_same_names,
    warn_caller,
)
from fastlin.inputs.table import Table
from fastlin.kernels.runtime.jit import Ints


class Schema(NamedTuple):
    """The names and counts of X's columns (the inputs), their levels, and the targets."""

    n_inputs: int
    feature_names: Names
    encoding: Encoding | None = None
    n_targets: int = 1
    target_names: Names = None
    y_is_vector: bool = True

    @classmethod
    def from_tables(cls, X: Table, y: Table) -> "Schema":
        """Describe the features and targets of a dataset."""
        return cls(X.n_inputs, X.names, X.encoding, y.n_columns, y.names, y.is_vector)

    @property
    def n_features(self) -> int:
        """The number of coefficients for each target: see `Encoding`."""
        return self.encoding.n_features if self.encoding else self.n_inputs

    @property
    def is_imputed(self) -> bool:
        """Whether missing values in X are imputed."""
        return bool(self.encoding and self.encoding.fill_values)

    @property
    def categorical_names(self) -> set[str]:
        """The names of the categorical inputs."""
        return (
            {*map(self.input_names.__getitem__, self.encoding.levels)} if self.encoding else set()
        )

    @property
    def input_names(self) -> list[str]:
        """A name for each input, which defaults to `x0`, `x1` and so on."""
        return [*(get_text_names(self.feature_names) or (f"x{j}" for j in range(self.n_inputs)))]

    @property
    def coef_names(self) -> list[str]:
        """A unique name for each feature, such as `x0`, `cut_Good` or the indicator `x0_missing`.

        A level or indicator whose name is another feature's too is named like `cut[Good]` instead.
        """
        if not (encoding := self.encoding):
            return self.input_names
        input_names, suffixes = self.input_names, dict[int, object]()
        for j, levels in encoding.levels.items():
            suffixes |= dict(zip(encoding.get_features(j).tolist(), levels.labels, strict=True))
        suffixes |= dict.fromkeys(encoding.indicator_features.tolist())
        stems = [input_names[j] for j in encoding.inputs.tolist()]
        names = stems.copy()
        for k, label in suffixes.items():
            names[k] += f"_{format_label(label)}"
        if len({*names}) == len(names):
            return names
        counts = collections.Counter(names)
        for k, label in suffixes.items():
            if counts[names[k]] > 1:
                stem = f"{stems[k]}[{format_label(label)}]"
                candidates = (f"{stem}.{n}" if n else stem for n in itertools.count())
                names[k] = next(name for name in candidates if name not in counts)
                counts[names[k]] = 1
        return names

    def check_features(
        self, n_inputs: int, names: Names, model_name: str, should_warn: bool = True
    ) -> None:
        """Raise unless X has the fitted columns in order. Warn if only one side has names."""
        if self.feature_names is not None and names is not None:
            require_same_names(self.feature_names, names)
        if n_inputs != self.n_inputs:
            raise ValueError(
                f"X has {n_inputs} features, but {model_name} is expecting {self.n_inputs} "
                "features as input."
            )
        if self.feature_names is names or not should_warn:
            return
        had_names, has_names = get_text_names(self.feature_names), get_text_names(names)
        # This is scikit-learn's wording, so that users' warning filters still match.
        if has_names and not had_names:
            warn_caller(f"X has feature names, but {model_name} was fitted without feature names")
        if had_names and not has_names:
            warn_caller(
                f"X does not have valid feature names, but {model_name} was fitted with feature "
                "names"
            )

    def check_targets(self, n_targets: int, names: Names) -> None:
        """Raise unless y has the fitted targets in order.

        A single target cannot be out of order, and is often renamed, so its name is not compared.
        """
        if n_targets != self.n_targets:
            raise ValueError(
                f"y has {n_targets} columns, but the model has {self.n_targets} targets."
            )
        if n_targets > 1:
            self.require_same_target_names(names)

    def require_same_target_names(self, names: Names) -> None:
        """Raise if both sides have target names, and those differ."""
        fitted = self.target_names
        if not (fitted and names):
            return
        if not (get_text_names(fitted) and get_text_names(names)):
            require_not_reordered(fitted, names, "y")
        elif fitted != names:
            raise ValueError(
                f"y has the columns {list(names)}, but the fitted rows had {list(fitted)}. Pass "
                "those columns in that order, or rename these if they are the same targets."
            )

    def _require_same_columns(self, later: "Schema") -> None:
        if self.feature_names and later.feature_names:
            require_appendable_names(self.feature_names, later.feature_names, self.is_imputed)
        if self.n_inputs != later.n_inputs:
            raise ValueError(
                f"X has {later.n_inputs} features, but fastlin is expecting {self.n_inputs} "
                "features as input, as in the previous rows."
            )
        self._require_same_factors(later)
        if self.n_targets != later.n_targets:
            raise ValueError(
                f"y has {later.n_targets} columns, but the previous rows had {self.n_targets}."
            )
        self.require_same_target_names(later.target_names)

    def align_inputs(
        self, others: Sequence["Schema"], find_empty: Callable[[], np.ndarray] | None = None
    ) -> tuple["Schema", Ints | None]:
        """Order the inputs by name, as they first occur in `others`, which includes this schema.

        Also return the former index of each, or None if nothing changes. If X is imputed, -1 is an
        input that it lacks, and `find_empty` flags the numeric inputs that have no observed value.
        Inputs that cannot be matched are left as they are, for `merge` to reject.
        """
        if not (own_names := get_text_names(self.feature_names)):
            return self, None
        all_names = [names for other in others if (names := get_text_names(other.feature_names))]
        names = tuple(dict.fromkeys(itertools.chain(*all_names)))
        # Schemas with no column in common are more likely a mistake than a change.
        is_related = not any(map({*own_names}.isdisjoint, all_names))
        if len(names) != len(own_names) and not (self.is_imputed and is_related):
            return self, None
        index_by_name = {name: j for j, name in enumerate(own_names)}
        categorical = {name for other in others for name in other.categorical_names}
        conflicts = categorical & {*own_names} - self.categorical_names
        if conflicts and self.is_imputed and find_empty:
            is_empty = find_empty()  # A reader gives a column of nulls any dtype.
            index_by_name |= {name: -1 for name in conflicts if is_empty[index_by_name[name]]}
        inputs = [index_by_name.get(name, -1) for name in names]
        if inputs == [*range(self.n_inputs)]:
            return self, None
        absent_factors = [k for k, j in enumerate(inputs) if j < 0 and names[k] in categorical]
        encoding = self.encoding and self.encoding.select_inputs(inputs, absent_factors)
        aligned = self._replace(n_inputs=len(names), feature_names=names, encoding=encoding)
        return aligned, np.array(inputs)

    def merge_levels(self, later: "Schema") -> Encoding | None:
        """Return the union of both schemas' levels: `self.encoding` itself if none is new."""
        self._require_same_factors(later)
        if not (self.encoding and later.encoding):
            return None
        encoding = self.encoding.union(later.encoding)
        encoding.require_no_dtype_conflict(self.feature_names or later.feature_names)
        return encoding

    def merge(self, later: "Schema") -> "Schema":
        """Return the schema of the rows of both, or raise if their columns differ."""
        self._require_same_columns(later)
        return self._replace(
            feature_names=_prefer_text(self.feature_names, later.feature_names),
            target_names=_prefer_text(self.target_names, later.target_names),
            encoding=self.merge_levels(later),
        )

    def _require_same_factors(self, later: "Schema") -> None:
        old_factors, new_factors = (
            {*s.encoding.levels} if s.encoding else set() for s in (self, later)
        )
        for j in sorted(old_factors ^ new_factors):
            old, new = ("categories", "numbers") if j in old_factors else ("numbers", "categories")
            name = (later if get_text_names(later.feature_names) else self).input_names[j]
            raise ValueError(
                f"Column {name!r} of X holds {new}, but held {old} in the previous rows. List "
                "it in categorical_features, or convert it."
            )


def require_appendable_names(
    earlier: tuple[str, ...], later: tuple[str, ...], is_imputed: bool
) -> None:
    """Raise unless the names are equal. If only some differ, the error suggests imputation."""
    try:
        require_same_names(earlier, later)
    except ValueError as error:
        if is_imputed or {*earlier} == {*later} or not get_text_names(earlier):
            raise
        hint = 'To count a column as missing in the rows that lack it, pass missing="impute".'
        raise ValueError(f"{error}{hint}") from None


def _prefer_text(first: Names, second: Names) -> Names:
    return get_text_names(first) or get_text_names(second) or first or second
