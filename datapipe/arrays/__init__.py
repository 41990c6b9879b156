"""Kernels for arrays outside a data set: `take`, `one_hot`, `fuse` and channel statistics."""
