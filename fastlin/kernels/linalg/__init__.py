"""Kernels for `fastlin.linalg`: factorisations of symmetric matrices."""
