"""Quadratic forms in the inverse of a definite tridiagonal matrix."""

import numpy as np

from fastlin.kernels.runtime.jit import Floats, Floats1, Floats2, Out1, kernel


def compute_inverse_forms(pivots: Floats, multipliers: Floats, vectors: Floats) -> Floats:
    """Return `vᵀ (L D Lᵀ)⁻¹ v` for each column v, given D's diagonal and L's subdiagonal."""
    forms, solved = np.zeros((2, vectors.shape[1]))
    _add_forms(pivots, multipliers, vectors, solved, forms)
    return forms


@kernel
def _add_forms(
    pivots: Floats1, multipliers: Floats1, vectors: Floats2, solved: Out1, forms: Out1
) -> None:
    for k in range(len(pivots)):
        multiplier, weight = multipliers[k - 1] if k else 0.0, 1 / pivots[k]
        for j in range(len(forms)):
            value = vectors[k, j] - multiplier * solved[j]
            solved[j] = value
            forms[j] += weight * value * value
