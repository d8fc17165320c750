"""Many regressions at once: one for each group, or for each rolling window.

Rows are sorted by group, so that each group or window is a range of indices in the sorted order.
The moments of short ranges are summed and solved together, one in each lane of a SIMD vector.
"""
