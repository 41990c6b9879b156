"""One array of a .npy or .npz file, and what its name says about it. Nothing is unpickled."""

import contextlib
import math
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from datapipe.core.errors import DataError
from datapipe.core.mapped_files import map_file
from datapipe.sources.files import MIN_MAPPED_BYTES, check_fits_memory, wrap_read_errors
from datapipe.sources.split_names import parse_name

_INDEX_NAME = re.compile(r"(.*-)?(idxs?|index|indices|indexes|inds?|mask)")
ID_SUFFIX = re.compile(r"(?:^|-)(?:u?ids?|file-?names?|fnames?|files|(?:file-?)?paths?|keys?)$")
_CLASS_ID_NAME = re.compile(r"(class|category|species)-ids?")
_ARCHIVE_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError
_ERRORS = *_ARCHIVE_ERRORS, ValueError, SyntaxError, TypeError, tokenize.TokenError


class StoredArray(NamedTuple):
    path: Path
    key: str | None = None  # Within an archive.

    def __str__(self) -> str:
        return f"{self.path}[{self.key!r}]" if self.key else str(self.path)

    @property
    def name(self) -> str:
        return self.key or self.path.name

    @property
    def descriptive_name(self) -> str:
        """The key, unless it is absent or NumPy's default."""
        return self.key if self.key and not self.key.startswith("arr_") else self.path.stem

    @property
    def qualifier(self) -> str:
        """The words of the descriptive name that give neither the split nor the role."""
        return parse_name(self.descriptive_name).dataset_name

    @property
    def is_row_list(self) -> bool:
        """Whether the name says that it selects the rows of a split, as `train_idx` does."""
        name = parse_name(self.name)
        return bool(name.split and _INDEX_NAME.fullmatch(name.dataset_name))

    @property
    def role(self) -> str | None:
        """Return "images", "labels", "ids" or None, as the name says."""
        name = parse_name(self.descriptive_name)
        is_id = ID_SUFFIX.search(name.dataset_name) and name.role != "labels"
        if is_id and not _CLASS_ID_NAME.fullmatch(name.dataset_name):
            with contextlib.suppress(DataError):
                if len(self.read_shape()) == 1:  # Token ids have a second axis.
                    return "ids"
        return name.role

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[Any, tuple[int, ...], Any, np.dtype[Any]]]:
        """Yield the file after its header, and the shape, order and dtype from that header."""
        with wrap_read_errors(self, *_ERRORS), contextlib.ExitStack() as stack:
            file: Any = stack.enter_context(self.path.open("rb"))
            size = self.path.stat().st_size
            if self.key is not None:
                archive = stack.enter_context(zipfile.ZipFile(file))
                file = stack.enter_context(archive.open(f"{self.key}.npy"))
                size = archive.getinfo(file.name).file_size
            is_version_1 = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
            shape, is_fortran_order, dtype = read_header(file)
            if dtype.hasobject:
                raise DataError(
                    f"{self} holds pickled objects, which could run code: save plain arrays"
                )
            if (expected_size := math.prod(shape) * dtype.itemsize) != size - file.tell():
                raise DataError(
                    f"{self} is truncated or its header is wrong: expected {expected_size:,} "
                    f"bytes, got {size - file.tell():,}"
                )
            yield file, shape, "F" if is_fortran_order else "C", dtype

    def read_first_values(self, max_count: int) -> NDArray[Any]:
        with self._open() as (file, _, _, dtype):
            return np.frombuffer(file.read(max_count * dtype.itemsize), dtype)

    def read_shape(self) -> tuple[int, ...]:
        with self._open() as (_, shape, _, _):
            return shape

    def read(self) -> NDArray[Any]:
        with self._open() as (file, shape, order, dtype):
            size = file.tell() + math.prod(shape) * dtype.itemsize
            if self.key is None and size >= MIN_MAPPED_BYTES:
                return np.ndarray(shape, dtype, map_file(self.path), file.tell(), order=order)
            check_fits_memory(self, size)
            file.seek(0)
            return npy.read_array(file, allow_pickle=False)

    def read_values(self) -> NDArray[Any]:
        """Read labels, splits, ids or class names, with strings as objects."""
        values = np.atleast_1d(self.read())
        if values.dtype.kind not in "SU":
            return values
        with wrap_read_errors(self, UnicodeDecodeError):
            text = np.strings.decode(values, "utf-8") if values.dtype.kind == "S" else values
        return text.astype(object).reshape(-1)


def list_keys(path: Path) -> list[str]:
    with wrap_read_errors(path, *_ERRORS), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
