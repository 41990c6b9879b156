"""Reusing the memory of batches, since the first write to a new page costs a page fault."""

import contextlib
import threading
import weakref

import numpy as np
from numpy.typing import NDArray

_ARENA_BYTES = 4 << 20
_PADDING_BYTES = 64  # A kernel's vector load may end after the last pixel.
_MAX_FREE_BYTES = 1 << 30

# By `id`, the oldest first. There is no lock, since the garbage collector may return a block at
# any point: `dict.pop` decides which thread gets it.
_free_blocks: dict[int, NDArray[np.uint8]] = {}
_thread_state = threading.local()


def allocate_pooled(byte_count: int) -> NDArray[np.uint8]:
    """Return uninitialized bytes, which are reused once no view of them remains."""
    capacity, block = byte_count + _PADDING_BYTES, None
    for key, candidate in sorted(_free_blocks.copy().items(), key=lambda item: len(item[1])):
        if capacity <= len(candidate) <= 2 * capacity:
            if (block := _free_blocks.pop(key, None)) is not None:
                break
        elif capacity // 2 < len(candidate) < capacity:  # The new block replaces it.
            _free_blocks.pop(key, None)
    if block is None:
        block = np.empty(capacity + capacity // 4, np.uint8)  # The next batch may be larger.
    # Through a memoryview, so that views refer to `array` and not to `block`.
    array = np.frombuffer(block.data[:byte_count], np.uint8)
    weakref.finalize(array, _return_block, block).atexit = False
    return array


def _return_block(block: NDArray[np.uint8]) -> None:
    _free_blocks[id(block)] = block
    blocks = _free_blocks.copy()
    excess_bytes = sum(map(len, blocks.values())) - max(_MAX_FREE_BYTES, len(block))
    for key, oldest in blocks.items():
        if excess_bytes <= 0:
            break
        excess_bytes -= len(oldest)
        _free_blocks.pop(key, None)


def release_free_blocks() -> None:
    _free_blocks.clear()


def allocate_from_arena(byte_count: int) -> memoryview:
    """Return uninitialized bytes for one file, from a pooled block of this thread."""
    if byte_count > _ARENA_BYTES // 2:
        return allocate_pooled(byte_count).data
    remainder: memoryview | None = getattr(_thread_state, "arena", None)
    if remainder is None or len(remainder) < byte_count:
        remainder = allocate_pooled(_ARENA_BYTES).data
    _thread_state.arena = remainder[byte_count:]
    return remainder[:byte_count]


def get_scratch_buffer(byte_count: int) -> NDArray[np.uint8]:
    """Return bytes that this thread's next call overwrites."""
    with contextlib.suppress(AttributeError):
        if len(scratch := _thread_state.scratch) >= byte_count:
            return scratch[:byte_count]  # type: ignore[no-any-return]
    _thread_state.scratch = np.empty(byte_count + byte_count // 4, np.uint8)
    return get_scratch_buffer(byte_count)
