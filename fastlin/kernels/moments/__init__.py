"""Kernels for `fastlin.moments`: accumulating, centring and merging sums of products."""
