"""Output memory on the host, which is reused when it is no longer referenced.

New memory costs a page fault for every 4 KB, which takes longer than the kernel that fills it.
"""

import ctypes
import math
import sys
from collections import defaultdict, deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipe.core.schema import DType

CACHE_LINE_BYTES = 64
_MAX_BUFFERS_PER_SIZE = 3  # One being filled, one that the consumer references, and a spare.
_MAX_POOLED_BYTES = 256 << 20
_view_word = ctypes.c_size_t.from_address
_OBJECT_HEADER_BYTES = object.__basicsize__


def get_array_address(array: NDArray[Any]) -> int:
    """Return `array.ctypes.data`, 10x faster. NumPy's C ABI stores it after the object header."""
    return _view_word(id(array) + _OBJECT_HEADER_BYTES).value


class _Buffer:
    def __init__(self, shape: tuple[int, ...], dtype: DType) -> None:
        self._memory = np.empty(math.prod(shape) * dtype.itemsize + CACHE_LINE_BYTES, np.uint8)
        unaligned_address = get_array_address(self._memory)
        offset = -unaligned_address % CACHE_LINE_BYTES
        self.address = unaligned_address + offset
        self.array: NDArray[Any] = np.ndarray(shape, dtype, self._memory, offset)
        self.idle_reference_count = self.count_references()

    def count_references(self) -> int:
        # Every view, however it was derived, has the memory's owner as its base.
        return sys.getrefcount(self._memory)


class BufferPool:
    """Arrays of one row shape and dtype."""

    def __init__(self, row_shape: tuple[int, ...], dtype: DType) -> None:
        self._row_shape, self._dtype = row_shape, dtype
        self._max_pooled_rows = _MAX_POOLED_BYTES // max(1, math.prod(row_shape) * dtype.itemsize)
        self._buffers: dict[int, deque[_Buffer]] = defaultdict(
            lambda: deque(maxlen=_MAX_BUFFERS_PER_SIZE)
        )

    def allocate_rows(self, row_count: int) -> tuple[NDArray[Any], int]:
        """Return an array whose memory has no other reference, and its address."""
        capacity = 1 << (row_count - 1).bit_length()
        buffers = self._buffers[capacity]
        for buffer in tuple(buffers):
            # The view precedes the count, so two threads that race for a buffer both skip it.
            array = buffer.array[:row_count]
            if buffer.count_references() == buffer.idle_reference_count + 1:
                return array, buffer.address
        is_pooled = row_count <= self._max_pooled_rows
        buffer = _Buffer((capacity if is_pooled else row_count, *self._row_shape), self._dtype)
        array = buffer.array[:row_count]
        if is_pooled:
            buffers.append(buffer)
        return array, buffer.address
