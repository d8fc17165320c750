"""Kernels for the solvers with an L1 penalty."""
