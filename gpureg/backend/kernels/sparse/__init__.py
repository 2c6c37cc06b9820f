"""The kernel interface for a sparse matrix."""
