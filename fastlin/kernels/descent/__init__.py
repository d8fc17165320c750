"""Kernels for `fastlin.solvers.descent`: mini-batch and online steps."""
