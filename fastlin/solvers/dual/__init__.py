"""The dual method, for more columns than rows: n×n algebra on the products of the rows."""
