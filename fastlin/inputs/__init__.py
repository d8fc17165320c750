"""Validation of users' data, and its conversion to a `Table`. All data enters through here."""

from fastlin.inputs.conversion import as_features, as_table, as_weights, require_same_rows
from fastlin.inputs.dataset import Dataset
from fastlin.inputs.indexes import require_same_order
from fastlin.inputs.options import InputOptions
from fastlin.inputs.schema import Schema
from fastlin.inputs.table import Table
from fastlin.inputs.validation import compute_column_exponents, require_finite

__all__ = [
    "Dataset",
    "InputOptions",
    "Schema",
    "Table",
    "as_features",
    "as_table",
    "as_weights",
    "compute_column_exponents",
    "require_finite",
    "require_same_order",
    "require_same_rows",
]
