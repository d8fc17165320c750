"""`Moments`: the row count, weight sum, means and centred cross-products of X and y.

They are the sufficient statistics of least squares. A *pass* reads every row once. It subtracts a
*shift*, a value near the mean, from each column, and sums the products of the columns and of the
intercept's column of ones. The *fast kernel* multiplies in float64. The *exact kernel* also keeps
the rounding errors, in double-double.
"""

from fastlin.moments.moments import Moments
from fastlin.moments.strategy import MAX_FEATURES, compute_sums
from fastlin.moments.sums import CentredSums

__all__ = ["MAX_FEATURES", "CentredSums", "Moments", "compute_sums"]
