"""The thread pool, splitting work into chunks, the limit on BLAS threads, and progress bars."""
