"""Runtime support: atomic writes, concurrency, multi-host jobs, progress bars and Numba kernels."""
