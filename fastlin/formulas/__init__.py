"""`ols`: least squares from a formula and a table."""
