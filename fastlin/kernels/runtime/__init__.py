"""What all kernels build on: compilation, caching, SIMD vectors and reading users' arrays."""
