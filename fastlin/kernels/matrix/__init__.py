"""Kernels that multiply rows by coefficients: gradients, predictions and their errors."""
