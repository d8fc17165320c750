"""The iterative method, for X too large to solve directly: conjugate gradients on the rows."""
