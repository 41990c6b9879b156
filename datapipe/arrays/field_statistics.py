"""Channel statistics of an image field, however its samples are stored."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipe.arrays.statistics import compute_channel_statistics
from datapipe.core.columns import Column, SampleTable

_BLOCK_BYTES = 32 << 20
_RAGGED_BLOCK_ROWS = 32


def compute_field_statistics(
    table: SampleTable, name: str
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return each channel's mean and standard deviation, over all stored pixels."""
    column = table.columns[name]
    if isinstance(column, Column):
        statistics = compute_channel_statistics(column.read_rows(), table.row_indices)
        column.check_unchanged()
        return statistics
    blocks = [
        (block.size, *compute_channel_statistics(block, None))
        for block in _read_blocks(table, name)
    ]
    sizes, means, stds = map(np.array, zip(*blocks, strict=True))
    mean = np.average(means, 0, sizes)
    return mean, np.sqrt(np.average(stds**2 + (means - mean) ** 2, 0, sizes))


def _read_blocks(table: SampleTable, name: str) -> Iterator[NDArray[Any]]:
    field = table.columns[name].field
    step = _RAGGED_BLOCK_ROWS if field.is_ragged else max(1, _BLOCK_BYTES // field.byte_count)
    for start in range(0, table.sample_count, step):
        block = table.read_samples(name, slice(start, start + step))
        if field.is_ragged:
            block = np.concatenate([image.reshape(-1, *field.shape[2:]) for image in block])
            yield from _split_pixels(block.reshape(len(block), 1, 1, -1))
        else:
            yield block


def _split_pixels(pixels: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Yield parts whose lengths are powers of four, because `fuse` compiles for each shape."""
    while len(pixels):
        length = 1 << (len(pixels).bit_length() - 1 & ~1)
        yield pixels[:length]
        pixels = pixels[length:]
