"""Where encoded images are: in files of their own, or in ranges of one array of bytes."""

import hashlib
import mmap
import os
import zlib
from collections.abc import Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from datapipe.core.columns import Column
from datapipe.core.errors import DataError
from datapipe.sources.path_list import PathList
from datapipe.sources.photos.buffers import allocate_from_arena

MAX_FILE_BYTES = 1 << 30
# Without O_NONBLOCK, opening a named pipe would wait for a writer.
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
_CHECKSUM_BYTES = 256


class FileStore:
    """Images in files of their own. A file must stay as it was when it was first read."""

    is_tiled = False

    def __init__(self, paths: PathList) -> None:
        self.paths, self.name = paths, paths.root
        # The size and mtime of each file. Listing does not record them, since `stat` is slow.
        self._versions = np.zeros((len(paths), 2), np.int64)

    def __len__(self) -> int:
        return len(self.paths)

    def get_name(self, index: int) -> str:
        return self.paths[index]

    def read_bytes(self, index: int, max_bytes: int = MAX_FILE_BYTES) -> memoryview:
        """Return a writable copy of the file's start, or raise `OSError` or `ValueError`."""
        descriptor = os.open(self.paths[index], _OPEN_FLAGS)
        try:
            status = os.fstat(descriptor)
            self._check_version(index, status.st_size, status.st_mtime_ns)
            content = allocate_from_arena(min(status.st_size, max_bytes))
            remainder = content
            while remainder:
                if not (byte_count := _read_into(descriptor, remainder)):
                    raise ValueError("it was truncated while it was read")
                remainder = remainder[byte_count:]
            return content
        finally:
            os.close(descriptor)

    def _check_version(self, index: int, size: int, modification_time: int) -> None:
        _check_byte_count(size)
        version = [size + 1, modification_time % 2**63]  # A size of zero marks an unread file.
        if (recorded := self._versions[index].tolist()) != version:
            if recorded[0]:
                raise ValueError("it was modified after it was first read: load the data set again")
            self._versions[index] = version

    def update_checksum(self, index: int, checksum: int) -> int:
        # Not the content: a saved state must stay valid after a faulty file is repaired.
        return zlib.crc32(os.fsencode(self.paths[index][len(self.name) :]), checksum)

    def compute_digest(self) -> bytes:
        """Return a hash of which image each index refers to."""
        return hashlib.sha256(ascii(self.paths.blocks).encode()).digest()

    def list_files(self) -> Sequence[str]:
        """Return the files whose versions determine the images."""
        return self.paths

    def prefetch(self, indices: NDArray[np.int32]) -> None:
        pass

    def check_unchanged(self) -> None:
        pass


class RangeStore:
    """Images in ranges of an array of bytes, which is usually mapped from a file.

    Args:
        name: The source, for messages.
        content: The uint8 array.
        starts, stops: The range of each image. An empty range is a missing image.
        is_tiled: Whether every image is a tiled JPEG.
        row_indices: The row of each image in the source, if that is not its index.
    """

    def __init__(
        self,
        name: str,
        content: NDArray[np.uint8],
        starts: NDArray[Any],
        stops: NDArray[Any],
        is_tiled: bool = False,
        row_indices: NDArray[np.int64] | None = None,
    ) -> None:
        self.name, self.content, self.is_tiled = name, Column(content), is_tiled
        self._row_indices = row_indices
        self.starts, self.stops = np.array(starts, np.int64), np.array(stops, np.int64)
        is_valid = (self.starts >= 0) & (self.starts <= self.stops) & (self.stops <= len(content))
        if not is_valid.all():
            raise DataError(f"{self.get_name(int(is_valid.argmin()))} lies outside its file")

    def __len__(self) -> int:
        return len(self.starts)

    def get_name(self, index: int) -> str:
        row_index = index if self._row_indices is None else self._row_indices[index]
        return f"row {row_index + 1:,} of {self.name}"

    def get_view(self, index: int) -> NDArray[np.uint8]:
        if (start := self.starts.item(index)) == (stop := self.stops.item(index)):
            raise ValueError("it is missing")
        _check_byte_count(stop - start)
        return self.content.values[start:stop]

    def read_bytes(self, index: int, max_bytes: int = MAX_FILE_BYTES) -> memoryview:
        view = self.get_view(index)[:max_bytes]
        content = allocate_from_arena(len(view))
        np.frombuffer(content, np.uint8)[:] = view
        return content

    def update_checksum(self, index: int, checksum: int) -> int:
        self.content.check_readable()
        view = self.content.values[self.starts[index] : self.stops[index]]
        middle = view[len(view) // 2 :][:_CHECKSUM_BYTES]
        return zlib.crc32(len(view).to_bytes(8) + middle.tobytes(), checksum)

    def compute_digest(self) -> bytes:
        reference = repr((self.content.map_reference, self.is_tiled)).encode()
        return hashlib.sha256(reference + self.starts.tobytes() + self.stops.tobytes()).digest()

    def list_files(self) -> Sequence[str]:
        reference = self.content.map_reference
        return [reference.path] if reference and reference.is_current() else []

    def prefetch(self, indices: NDArray[np.int32]) -> None:
        """Prepare to read these images. Page faults occur here, where NumPy releases the GIL."""
        self.content.check_readable()
        if self.is_tiled and len(indices) > 1:  # `read_bytes` copies without the GIL.
            starts, stops = self.starts[indices], self.stops[indices]
            counts = (stops - starts + 2 * mmap.PAGESIZE - 2) // mmap.PAGESIZE
            page_numbers = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
            offsets = np.repeat(starts, counts) + page_numbers * mmap.PAGESIZE
            if len(self.content.values):
                self.content.values.take(np.minimum(offsets, np.repeat(stops - 1, counts)))

    def check_unchanged(self) -> None:
        self.content.check_unchanged()


Store: TypeAlias = FileStore | RangeStore


class ImageError(DataError):
    """One image cannot be read or decoded."""

    name = cause = ""

    @classmethod
    def from_cause(cls, name: str, cause: str, remedy: str = "") -> Self:
        error = cls(f"{name} cannot be used: {cause}{remedy and '. '}{remedy}")
        error.name, error.cause = name, cause
        return error


def describe_error(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _check_byte_count(byte_count: int) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise ValueError(f"its {byte_count:,} bytes exceed the limit of {MAX_FILE_BYTES:,}")


def _read_into(descriptor: int, buffer: memoryview) -> int:
    if hasattr(os, "readv"):
        return os.readv(descriptor, [buffer])
    with open(descriptor, "rb", buffering=0, closefd=False) as file:
        return file.readinto(buffer) or 0
