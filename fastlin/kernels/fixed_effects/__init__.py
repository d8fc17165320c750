"""Kernels for `fastlin.fixed_effects`: sums by level, cross-tables and preconditioners."""
