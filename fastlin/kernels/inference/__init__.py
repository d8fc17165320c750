"""Kernels for `fastlin.inference`: sums of scores by cluster."""
