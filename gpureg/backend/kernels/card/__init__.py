"""The CUDA kernels: their source, their launches and their self-check."""
