"""Kernels for `fastlin.grouped`: many small fits, one in each SIMD lane."""
