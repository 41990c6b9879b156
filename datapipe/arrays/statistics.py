"""The per-channel mean and standard deviation of stored images."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipe.arrays.fuse import fuse
from datapipe.arrays.indexing import take

_BLOCK_BYTES = 8 << 20


@fuse
def _compute_moments(images: Any) -> Any:
    channels = images.reshape(-1, images.shape[3] if images.ndim == 4 else 1)
    return channels.mean(0, dtype=np.float64), channels.var(0, dtype=np.float64)


def compute_channel_statistics(
    images: NDArray[Any], row_indices: NDArray[np.int64] | None
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the mean and standard deviation of `images[row_indices]`, or of all images."""
    if row_indices is None:
        mean, variance = _compute_moments(images)
        return mean, np.sqrt(variance)
    # Gather a subset in blocks that fit in the CPU cache.
    block_size = max(1, _BLOCK_BYTES // images[:1].nbytes)
    blocks = [
        row_indices[start : start + block_size] for start in range(0, len(row_indices), block_size)
    ]
    means, variances = np.stack([_compute_moments(take(images, block)) for block in blocks], axis=1)
    weights = list(map(len, blocks))
    mean = np.average(means, 0, weights)
    return mean, np.sqrt(np.average(variances + (means - mean) ** 2, 0, weights))
