"""The sum of the logarithms of some weights, which is the logarithm of their product."""

import math
from collections.abc import Iterable

import numpy as np

from fastlin.kernels.runtime import packing, simd
from fastlin.kernels.runtime.jit import Ints2, Out2, kernel
from fastlin.kernels.runtime.packing import BLOCK_ROWS, Span
from fastlin.kernels.runtime.simd import LANES

_MIN_NORMAL = float(np.finfo(np.float64).smallest_normal)
_SCALE_EXPONENT = 64  # Scaling by this power of two makes any subnormal number normal.


def sum_logarithms(spans: Iterable[Span]) -> float:
    """Return the sum over the positive elements of one column."""
    workspace = packing.make_workspace(1)
    return sum(_sum_logarithms(*span, workspace) for span in spans)


@kernel
def _sum_logarithms(segments: Ints2, start: int, stop: int, workspace: Out2) -> float:
    block = packing.align_block(workspace)
    product, exponents = simd.broadcast(1.0), simd.broadcast(0.0)
    for first in range(start, stop, BLOCK_ROWS):
        n_rows = min(BLOCK_ROWS, stop - first)
        packing.pack_rows(segments, first, n_rows, stop, None, block, 4 * BLOCK_ROWS)
        for i in range(0, n_rows, LANES):
            weight = simd.load(block, (0, i))
            weight = simd.where_positive(weight, weight, 1.0)
            subnormal_margin = _MIN_NORMAL - weight
            scale = simd.where_positive(subnormal_margin, 2.0**_SCALE_EXPONENT, 1.0)
            mantissa, exponent = simd.split_exponent(weight * scale)
            product = product * mantissa
            exponents += exponent - simd.where_positive(subnormal_margin, _SCALE_EXPONENT, 0.0)
        product, exponent = simd.split_exponent(product)
        exponents += exponent
    simd.store(block, (0, 0), product)
    total = simd.lane_sum(exponents) * math.log(2.0)
    for lane in range(LANES):
        total += math.log(block[0, lane])
    return float(total)
