"""Kernels for `fastlin.inputs`: encoding labels and finding missing values."""
