"""Device memory and arrays: poisoned on allocation, and surrounded by guard bytes."""

import math
import types
import weakref

import numpy as np

POISON_BYTE, GUARD_BYTE, GUARD_SIZE = 0xFF, 0xA5, 256
state = types.SimpleNamespace(device=0, stream=0, completed_event_count=0, pool=None)
_live_allocations = weakref.WeakSet()


class CUDARuntimeError(RuntimeError):
    pass


class Memory:
    def __init__(self, size):
        if size > state.capacity:
            raise CUDARuntimeError("cudaErrorMemoryAllocation: out of memory")
        self._guarded_bytes = np.full(size + 3 * GUARD_SIZE, GUARD_BYTE, np.uint8)
        self._offset = GUARD_SIZE + -self._guarded_bytes.ctypes.data % GUARD_SIZE
        self.bytes = self._guarded_bytes[self._offset : self._offset + size]
        self.bytes[:] = POISON_BYTE
        self.ptr = self._guarded_bytes.ctypes.data + self._offset
        self.size, self.device = size, state.device
        _live_allocations.add(self)

    def check_guards(self):
        assert (self._guarded_bytes[: self._offset] == GUARD_BYTE).all()
        assert (self._guarded_bytes[self._offset + self.size :] == GUARD_BYTE).all()


class PooledMemory:
    """As in CuPy's pool, a freed block is reused by the next allocation on its stream."""

    def __init__(self, size):
        free_blocks = state.pool[size, state.device, state.stream]
        self._block = free_blocks.pop() if free_blocks else Memory(size)
        self._block.bytes[:] = POISON_BYTE
        weakref.finalize(self, free_blocks.append, self._block)

    def __getattr__(self, name):
        return getattr(self._block, name)


def find_allocations(addresses):
    """Return the live allocations that these addresses point into."""
    return [m for m in list(_live_allocations) if any(0 <= a - m.ptr < m.size for a in addresses)]


def find_referenced_allocations(allocations):
    """Return the other live allocations that the int64 values in these ones point into."""
    tables = [m.bytes.view(np.int64) for m in allocations if m.size % 8 == 0 and m.size <= 1 << 16]
    words = np.sort(np.concatenate([np.zeros(1, np.int64), *tables]))
    return [
        m
        for m in list(_live_allocations)
        if m not in allocations and np.ptp(words.searchsorted([m.ptr, m.ptr + m.size]))
    ]


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


class _ExportedArray(np.ndarray):
    pass


def allocate_pinned(size):
    """Return host memory that kernels can access too."""
    block = Memory(size)
    pinned = block.bytes.view(_ExportedArray)
    pinned.memory = block
    return memoryview(pinned)


class ndarray:
    """Like CuPy's, it is not a NumPy array and rejects implicit conversion to one."""

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        memptr = memptr or MemoryPointer(
            Memory(size) if state.pool is None else PooledMemory(size), 0
        )
        self._memory = memptr.mem
        offset = memptr.ptr - memptr.mem.ptr
        self._host = np.ndarray(shape, dtype, memptr.mem.bytes, offset, strides)

    def _create_view(self, host):
        view = object.__new__(ndarray)
        view._memory, view._host = self._memory, host
        return view

    def __getattr__(self, name):
        if name in ("shape", "dtype", "ndim", "size", "strides", "itemsize", "nbytes", "flags"):
            return getattr(self._host, name)
        if name in ("reshape", "view", "transpose"):
            return lambda *arguments: self._create_view(getattr(self._host, name)(*arguments))
        raise AttributeError(name)

    @property
    def data(self):
        return MemoryPointer(self._memory, self._host.ctypes.data - self._memory.ptr)

    @property
    def device(self):
        return types.SimpleNamespace(id=self._memory.device)

    def __array__(self, *arguments, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __len__(self):
        return len(self._host)

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        return self._create_view(self._host[index if ... in index else (*index, ...)])

    def __setitem__(self, index, source):
        assert self._memory.device == state.device
        self._host[index] = getattr(source, "_host", source)

    def __int__(self):
        return int(self._host)

    def __dlpack__(self, **options):
        exported = self._host.view(_ExportedArray)
        exported.memory = self._memory  # The consumer's deleter releases the block.
        return exported.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._host.__dlpack_device__()

    def copy(self):
        return asarray(self._host)

    def item(self):
        return self._host.item()

    def fill(self, value):
        self[...] = value

    def get(self):
        return self._host.copy()

    def set(self, source, stream=None):
        assert (source.shape, source.dtype) == (self.shape, self.dtype)
        assert self._memory.device == state.device
        if stream:
            state.stream_operations.append(("copy", stream.ptr))
        self._host[...] = source


def empty(shape, dtype=float):
    return ndarray(shape, dtype)


def asarray(source):
    array = ndarray(source.shape, source.dtype)
    array.set(source)
    return array


def from_dlpack(source):
    """Return a view of a framework's array that is in the emulator's memory."""
    host = np.from_dlpack(source)
    [block] = find_allocations([host.ctypes.data])
    pointer = MemoryPointer(block, host.ctypes.data - block.ptr)
    return ndarray(host.shape, host.dtype, pointer, host.strides)
