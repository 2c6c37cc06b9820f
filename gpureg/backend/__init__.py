"""All that differs between array libraries: devices, linear algebra, and the block kernels."""
