"""Every job, by its section of the report."""

from benchmarks.jobs import (
    categorical,
    descent,
    formulas,
    grouped,
    inference,
    least_squares,
    penalised,
    prediction,
    robust,
    streaming,
)

SECTIONS = {
    "Least squares and ridge": least_squares.JOBS,
    "Wide or sparse least squares": least_squares.WIDE_OR_SPARSE_JOBS,
    "Lasso and cross-validation": penalised.JOBS,
    "Categories and missing values": categorical.JOBS,
    "Huber and quantile regression": robust.JOBS,
    "Gradient descent": descent.JOBS,
    "Streams and saved moments": streaming.JOBS,
    "Standard errors and diagnostics": inference.JOBS,
    "Fixed effects and instruments": formulas.JOBS,
    "Groups and rolling windows": grouped.JOBS,
    "Predicting and scoring": prediction.JOBS,
}
JOBS = [job for jobs in SECTIONS.values() for job in jobs]
