"""Detecting that a memory-mapped file was overwritten in place.

A mapping shows the file's new bytes, and reading past its new end raises SIGBUS. So readers call
`check_readable` before each read and `check_unchanged` after it. For the mappings of `map_file`, a
signal handler lets a read that faulted finish. A rename is safe: the mapping keeps the old inode.
"""

import ctypes
import functools
import mmap
import os
import platform
import signal
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datapipe.core.errors import DataError

_SIGBUS, _SA_SIGINFO, _MAP_FIXED = 7, 0x4, 0x10
_FAULT_ADDRESS_OFFSET = 16  # Of `si_addr` in `siginfo_t`.
_SUPPORTED_MACHINES = "x86_64", "aarch64"  # These share the constants above and `_SignalAction`.


class FileMonitor:
    """Monitors the file of one mapping, for its length or, given a descriptor, for any write."""

    def __init__(self, mapped: "np.memmap[Any, Any]", descriptor: int | None = None) -> None:
        self.path = os.fspath(mapped.filename or "")
        self.detects_writes = descriptor is not None
        self.start = mapped.ctypes.data & -mmap.PAGESIZE
        self.stop = mapped.ctypes.data + mapped.nbytes
        self.has_faulted = False
        self._mmap: Any = mapped.base
        self._descriptor, self._min_size = descriptor, mapped.offset + mapped.nbytes
        if descriptor is not None:
            self._version = _get_version(descriptor)
            weakref.finalize(self, os.close, descriptor)
            _monitors.add(self)
        self._install_handler = None if descriptor is None else _create_handler_installer()
        if self._install_handler:
            self._install_handler()

    def check_readable(self) -> None:
        """Make the next read safe from truncation, or else raise `DataError` if it is not."""
        if self._install_handler:
            self._install_handler()
        else:
            self.check_unchanged()

    def check_unchanged(self) -> None:
        """Raise `DataError` if the values read from the mapping so far may be wrong."""
        if self._descriptor is None:
            is_changed = self._mmap.size() < self._min_size
        else:
            is_changed = _get_version(self._descriptor) != self._version
        if is_changed or self.has_faulted:
            raise DataError(
                f"{self.path} was modified or became unreadable while a data set had it mapped: "
                "load it again. To replace a file that is in use, write a new one and rename it"
            )


def _get_version(file: int | str) -> tuple[int, int]:
    # Not the ctime, which a rename or an unlink changes too.
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns


def map_file(path: str | os.PathLike[str]) -> NDArray[np.uint8]:
    """Map a file's bytes read-only, and monitor it for writes."""
    with open(path, "rb") as file:
        mapped = np.memmap(file, mode="r")
        vars(mapped)["monitor"] = FileMonitor(mapped, os.dup(file.fileno()))
    return mapped


def find_base_array(array: NDArray[Any]) -> NDArray[Any]:
    """Return the array that `array` is a view of, or itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def find_monitor(array: NDArray[Any]) -> FileMonitor | None:
    """Return the monitor of a mapped array. A user's own mapping may be written to on purpose."""
    base = find_base_array(array)
    if not (isinstance(base, np.memmap) and isinstance(base.base, mmap.mmap) and base.filename):
        return None
    monitor: FileMonitor = vars(base).get("monitor") or FileMonitor(base)
    vars(base)["monitor"] = monitor
    return monitor


def check_unchanged(array: NDArray[Any]) -> None:
    """Raise `DataError` if `array` is mapped from a file that has been overwritten."""
    if monitor := find_monitor(array):
        monitor.check_unchanged()


def requires_disk_read(array: NDArray[Any], row_indices: list[int]) -> bool:
    """Return whether reading any of these rows of a mapped array causes a major page fault.

    `mincore` would not block, but on Linux it reports every page as resident unless the process
    owns the file or may write to it, which is not so for a shared data set.
    """
    import resource  # Windows lacks it.

    scope = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
    fault_count = resource.getrusage(scope).ru_majflt
    for row_index in row_indices:
        array.item((row_index,) + (0,) * (array.ndim - 1))
        if resource.getrusage(scope).ru_majflt != fault_count:
            return True
    return False


_monitors: "weakref.WeakSet[FileMonitor]" = weakref.WeakSet()


class _SignalAction(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_ubyte * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


@functools.cache
def _create_handler_installer() -> Callable[[], None] | None:
    """Return a function that installs the SIGBUS handler, which other libraries may replace.

    `signal.signal` cannot do this: its handlers run only after the faulting instruction completes.
    """
    if sys.platform != "linux" or platform.machine() not in _SUPPORTED_MACHINES:
        return None
    libc, previous_action = ctypes.CDLL(None), _SignalAction()
    libc.mmap.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_int64]

    def handle_bus_error(signal_number: int, signal_info: int, _: int) -> None:
        address = ctypes.c_size_t.from_address(signal_info + _FAULT_ADDRESS_OFFSET).value
        for monitor in list(_monitors):
            if monitor.start <= address < monitor.stop:
                monitor.has_faulted = True
                flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
                libc.mmap(monitor.start, monitor.stop - monitor.start, mmap.PROT_READ, flags, -1, 0)
                return  # The read is retried, on zero pages.
        libc.sigaction(signal_number, ctypes.byref(previous_action), None)
        previous_action.handler = None  # If that handler calls this one, the default follows.
        signal.raise_signal(signal_number)

    handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t)(
        handle_bus_error
    )
    action = _SignalAction(handler=ctypes.cast(handler, ctypes.c_void_p), flags=_SA_SIGINFO)

    def install_handler(keep_alive: object = handler) -> None:
        libc.sigaction(_SIGBUS, ctypes.byref(action), ctypes.byref(replaced := _SignalAction()))
        if replaced.handler != action.handler:
            ctypes.pointer(previous_action)[0] = replaced

    return install_handler


def _find_path_version(path: str) -> tuple[int, int] | None:
    try:
        return _get_version(path)
    except OSError:
        return None


class MemoryMapReference(NamedTuple):
    """Identifies a mapped array, so that another process can map it instead of copying it."""

    path: str
    version: tuple[int, int]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    detects_writes: bool

    @classmethod
    def find(cls, array: NDArray[Any]) -> "MemoryMapReference | None":
        base = find_base_array(array)
        # A copy-on-write mapping may differ from its file.
        if not isinstance(base, np.memmap) or not base.filename or base.mode == "c":
            return None
        path, monitor = os.fspath(base.filename), find_monitor(array)
        offset = base.offset + array.ctypes.data - base.ctypes.data
        version, detects_writes = _find_path_version(path), bool(monitor and monitor.detects_writes)
        return version and cls(
            path, version, offset, array.shape, array.strides, array.dtype, detects_writes
        )

    def is_current(self) -> bool:
        return _find_path_version(self.path) == self.version

    def open(self) -> NDArray[Any]:
        if not self.is_current():
            raise DataError(f"{self.path} was modified or removed after its data set was pickled")
        mapped = map_file(self.path) if self.detects_writes else np.memmap(self.path, mode="r")
        return np.ndarray(self.shape, self.dtype, mapped, self.offset, self.strides)
