"""`DesignMatrix`, through which solvers read the data, and prediction."""

from fastlin.matrix.design_matrix import DesignMatrix, GramMatrix
from fastlin.matrix.rows import RowMatrix

__all__ = ["DesignMatrix", "GramMatrix", "RowMatrix"]
