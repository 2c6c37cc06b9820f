"""The Numba kernels. Importing them takes a third of a second, so `jit` decides when."""
