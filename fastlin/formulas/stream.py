"""`VariableStream`: a formula's variables on data that is read in batches, again in each pass."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastlin.formulas.evaluation import EvaluatedVariables, VariableNames
from fastlin.formulas.variables import EvaluatedCategorical, Evaluator
from fastlin.inputs.conversion import NoRowsError
from fastlin.inputs.frame import Frame
from fastlin.inputs.label_index import LabelIndexes
from fastlin.kernels.inputs.codes import update_hashes
from fastlin.kernels.runtime.jit import Ints
from fastlin.serialization import schema
from fastlin.streaming.tables import iter_frames, read_ahead

_CHANGED_MESSAGE = (
    "data gave other rows when it was read again, but ols needs several passes. Its files may "
    "have changed, or its query may be random or read a stream. Write the rows to Parquet, and "
    "pass a pyarrow dataset of that."
)


class VariableStream:
    """Yields each batch's variables. The first pass, which must be complete, numbers the labels."""

    def __init__(
        self, source: Any, names: VariableNames, columns: list[str], n_jobs: int | None
    ) -> None:
        self._names, self._source, self._columns, self._n_jobs = names, source, columns, n_jobs
        self._indexes, self._states = LabelIndexes(), dict[str, Any]()
        self._types: dict[tuple[str, str], Any] = {}
        self._checksum: tuple[int, int] | None = None
        self._first_row = self._n_labels = 0
        # The first pass evaluates on the caller's thread, to which its warnings belong.
        batches = map(self._evaluate, read_ahead(iter_frames(source, columns), n_jobs))
        if not (first := next(batches, None)):
            raise NoRowsError("data has no rows.")
        self._first_pass = itertools.chain([first], batches)
        self.latest = first
        """The last batch that was read. After one pass, its labels have all their keys."""

    def __iter__(self) -> Iterator[EvaluatedVariables]:
        """Read the rows, and raise if they are not those of the first pass, in any order."""
        batches: Iterator[EvaluatedVariables] = self._first_pass
        if self._checksum:
            frames = iter_frames(self._source, self._columns)
            batches = read_ahead(map(self._evaluate, frames), self._n_jobs)
        self._first_row = total = 0
        for self.latest in batches:
            yield self.latest
            self._first_row += self.latest.n_rows
            assert self.latest.row_hashes is not None
            total = (total + int(self.latest.row_hashes.sum())) % 2**64
        if self._checksum not in (None, checksum := (self._first_row, total)):
            raise ValueError(_CHANGED_MESSAGE)
        self._checksum, self._n_labels = checksum, self._indexes.count_labels()

    @contextlib.contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Let an error's row index count from the start of the data, not of the batch."""
        try:
            yield
        except ValueError as error:
            if message := re.fullmatch(r"(.*? at row )(\d+)(.*)", str(error), re.DOTALL):
                error.args = (f"{message[1]}{int(message[2]) + self._first_row}{message[3]}",)
            raise

    def _evaluate(self, frame: Frame) -> EvaluatedVariables:
        """In the first pass, check the formula's code on each batch as if it were a whole table."""
        self._indexes.batch_codes.clear()
        states, is_first = self._states if self._checksum else {}, not self._checksum
        evaluator = Evaluator(frame, states, checks_labels=is_first, indexes=self._indexes)
        variables = EvaluatedVariables.evaluate(self._names, evaluator, n_jobs=1)
        # Kernels must not see a new code, for which their arrays have no element.
        if self._checksum and self._indexes.count_labels() > self._n_labels:
            raise ValueError(_CHANGED_MESSAGE)
        if variables.time and variables.time.labels.is_declared:
            raise ValueError(
                f"time={variables.time.source!r} has ordered categories, but a batch of data may "
                "lack some. Convert it to dates or numbers."
            )
        for text, state in variables.states.items():
            self._require_same_type(text, state[schema.COLUMNS_KEY])
            if "empty" in self._states.setdefault(text, state)[schema.KINDS_KEY].values():
                self._states[text] = state
        for (text, _), value in variables.regressors.items():
            if isinstance(value, EvaluatedCategorical):
                is_computed = value.labels.is_declared and value.source not in frame
                self._require_same_type(text, is_computed and value.labels.n_codes, "levels")
            else:
                self._require_same_type(text, value.names, "levels")
        return variables._replace(states=self._states, row_hashes=_hash_rows(variables))

    def _require_same_type(self, text: str, value: Any, key: str = "columns") -> None:
        if self._types.setdefault((text, key), value) != value:
            raise ValueError(
                f"formula has {text!r}, whose dtypes or categories differ between the batches of "
                "data. Compute it in the query, or give the column one dtype in all files."
            )


def _hash_rows(variables: EvaluatedVariables) -> Ints:
    """Return a hash of each row's values, or zero if its weight is."""
    hashes = np.ones(variables.n_rows, np.int64)
    values = [*variables.outcomes, *variables.regressors.values(), *variables.absorbed]
    for value in filter(None, [*values, variables.weights, variables.time]):
        if isinstance(value, EvaluatedCategorical):
            update_hashes(value.labels.codes, hashes)
            continue
        for column in value.table.read().T:
            update_hashes(np.require(column, requirements=["C", "A"]).view(np.int64), hashes)
    for labels in variables.groups.values():
        update_hashes(labels.codes, hashes)
    if variables.weights:  # Code fills such a row from another row of its batch.
        hashes *= variables.weights.table.read()[:, 0] != 0
    return hashes
