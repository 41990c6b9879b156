"""Collecting samples in an anonymous temporary file, with bounded memory use."""

import contextlib
import io
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from numpy.typing import NDArray

from datapipe.core.cache_files import get_cache_directory
from datapipe.core.errors import DataError
from datapipe.sources.files import MAX_BYTES_IN_MEMORY

MAX_BYTES = 4 << 40
_BUFFER_BYTES, _BLOCK_BYTES = 64 << 20, 8 << 20
_BYTE = np.dtype(np.uint8)


def find_writable_cache_directory() -> Path | None:
    with contextlib.suppress(OSError):
        (directory := get_cache_directory()).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
        return directory
    return None


def iterate_blocks(
    samples: NDArray[Any], row_indices: NDArray[Any] | None = None
) -> Iterator[NDArray[Any]]:
    step = max(1, _BLOCK_BYTES // max(1, samples[:1].nbytes))
    for first in range(0, len(samples if row_indices is None else row_indices), step):
        block = slice(first, first + step)
        yield samples[block if row_indices is None else row_indices[block]]


class SpooledArrayWriter:
    """Collects blocks of samples. A wider dtype, or color after gray, widens the earlier ones.

    If the disk is full, samples stay in memory, up to `MAX_BYTES_IN_MEMORY`.

    Args:
        source_name: For error messages.
        expected_bytes: The size of the result, if it is known.
        directory: Where to write. The default is the cache directory.
        rescales_bytes: Whether uint8 values that are widened to uint16 keep their brightness.
    """

    def __init__(
        self,
        source_name: object,
        expected_bytes: int = 0,
        directory: Path | None = None,
        rescales_bytes: bool = False,
    ) -> None:
        self._source_name, self._directory = source_name, directory
        self._rescales_bytes = rescales_bytes
        self._check_size(expected_bytes)
        if expected_bytes > MAX_BYTES_IN_MEMORY:
            directory = self._find_directory()
            if expected_bytes > (free_bytes := shutil.disk_usage(directory).free):
                limit = f"{directory} has {free_bytes:,} free"
                raise self._create_size_error(expected_bytes, limit)
        self._sample_type: tuple[tuple[int, ...], np.dtype[Any]] | None = None
        self._reset()

    def _reset(self) -> None:
        self._buffer, self._sample_count = io.BytesIO(), 0
        self._file: IO[bytes] | None = None
        self._file_size = 0  # The buffer holds the bytes that follow these.
        self._write_error: OSError | None = None

    def _find_directory(self) -> Path:
        # The system's temporary directory is often in memory.
        return self._directory or find_writable_cache_directory() or Path(tempfile.gettempdir())

    def _create_size_error(self, byte_count: int, limit: str) -> DataError:
        return DataError(
            f"{self._source_name} would unpack to {byte_count:,} bytes, and {limit}: "
            "pass a smaller size="
        )

    def _check_size(self, byte_count: int) -> None:
        if byte_count > MAX_BYTES:
            raise self._create_size_error(byte_count, f"the limit is {MAX_BYTES >> 40} TiB")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._file:
            self._file.close()

    def append(self, block: NDArray[Any]) -> None:
        shape, dtype = self._sample_type = self._sample_type or (block.shape[1:], block.dtype)
        if (block.shape[1:], block.dtype) != self._sample_type:
            shape, dtype = np.broadcast_shapes(shape, block.shape[1:]), np.result_type(dtype, block)
            if (shape, dtype) != self._sample_type:
                earlier_samples = self.finish()
                self.__exit__()
                self._reset()
                self._sample_type = shape, dtype
                for earlier_block in iterate_blocks(earlier_samples):
                    self.append(earlier_block)
            if self._rescales_bytes and block.dtype == np.uint8 and dtype == np.uint16:
                block = block * np.uint16(257)
            block = np.broadcast_to(block, (len(block), *shape)).astype(dtype)
        self._write(np.ascontiguousarray(block).reshape(-1).view(_BYTE).data, len(block))

    def append_bytes(self, pixels: bytes, shape: tuple[int, ...]) -> None:
        """Append one uint8 sample."""
        if self._sample_type == (shape, _BYTE):
            self._write(pixels, 1)
        else:
            self.append(np.ndarray((1, *shape), np.uint8, pixels))

    def _write(self, content: bytes | memoryview, sample_count: int) -> None:
        self._sample_count += sample_count
        self._buffer.write(content)
        if self._buffer.tell() > _BUFFER_BYTES:
            self._flush()

    def _flush(self) -> None:
        self._check_size(byte_count := self._file_size + self._buffer.tell())
        if not self._write_error:
            try:
                self._file = self._file or tempfile.TemporaryFile(  # noqa: SIM115
                    buffering=0, dir=self._find_directory()
                )
                with self._buffer.getbuffer() as content:
                    written = 0
                    while written < len(content):
                        written += self._file.write(content[written:])
                self._buffer, self._file_size = io.BytesIO(), byte_count
                return
            except OSError as error:
                self._write_error = error.with_traceback(None)
        if byte_count > MAX_BYTES_IN_MEMORY:
            raise self._create_size_error(
                byte_count, f"{self._find_directory()} cannot store them ({self._write_error})"
            )
        if self._file:
            self._move_to_memory(self._file)

    def _move_to_memory(self, file: IO[bytes]) -> None:
        buffer = io.BytesIO()
        with file:
            file.truncate(self._file_size)
            file.seek(0)
            shutil.copyfileobj(file, buffer)
        buffer.write(self._buffer.getvalue())
        self._buffer, self._file, self._file_size = buffer, None, 0

    def finish(self) -> NDArray[Any]:
        if self._sample_type is None:
            raise DataError(f"{self._source_name} has no samples")
        shape, dtype = (self._sample_count, *self._sample_type[0]), self._sample_type[1]
        if self._file:
            self._flush()
        if self._file:
            return np.asarray(np.memmap(self._file, dtype, "r", shape=shape))
        return np.ndarray(shape, dtype, self._buffer.getvalue())
