"""File formats. Readers return NumPy arrays and know nothing of kernels."""
