"""Compiled loops on arrays. Their callers decide which to run, and on what.

- A *vector* is a SIMD register of `LANES` float64 values (`runtime.simd`).
- A *segment* describes adjacent columns of users' data, and a *span* is a range of its rows.
  *Packing* copies rows into a float64 *block* (`runtime.packing`).
- A *tile* is a small submatrix of the products, summed in registers (`moments.tiles`).
- A column's `shift` is subtracted from it, and `max_deviation` is its largest `|x - shift|`.
- A prefetch *stream* is an address and a number of bytes per row.
- `workspace` is scratch memory from the caller, since compiled code never allocates.
"""
