"""MNIST and its relatives: pairs of IDX files, plain or gzipped, under their common names.

The format: two zero bytes, a type code, the number of axes, each axis's length as a big-endian
uint32, and then the elements in C order, big-endian too.
"""

import math
import os
import re
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from datapipe.core.columns import Column
from datapipe.core.errors import DataError
from datapipe.core.mapped_files import map_file
from datapipe.sources.files import (
    GZIP_SIGNATURE,
    MIN_MAPPED_BYTES,
    check_expected_format,
    check_fits_memory,
    describe_directory,
    open_bytes,
    wrap_read_errors,
)
from datapipe.sources.pixels import MAX_SAMPLE_VALUES, reshape_images, transpose_emnist
from datapipe.sources.source import (
    Listing,
    PixelSample,
    Query,
    ReadOptions,
    Source,
    SourceFormat,
    SplitData,
    SplitHandle,
    find_file_source,
    search_directory,
    select_source,
    wrap_images,
    wrap_labels,
)
from datapipe.sources.split_names import group_by_split, parse_name

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAX_AXES = 32
_BLOCK_BYTES = 1 << 20
_READ_BYTES = 64 << 20  # Ctrl-C takes effect between reads.
_MAX_DEFLATE_RATIO = 1032
IDX_NAME = re.compile(r".*idx(\d)([-_.][a-z]+\d*)?(\.gz)?", re.I)
_QMNIST_COLUMNS = 8  # The class comes first, and then metadata about the writer.


def read_idx(path: Path) -> NDArray[Any]:
    """Return the file's array, in native byte order."""
    with open_bytes(path) as file:
        dtype, shape = _read_header(path, file)
        header_bytes, byte_count = file.tell(), math.prod(shape) * dtype.itemsize
        length, trailer = path.stat().st_size, _read_gzip_trailer(path)
        if trailer:  # The header is checked against the content's length before any allocation.
            if is_possible := byte_count <= _MAX_DEFLATE_RATIO * length:
                check_fits_memory(path, byte_count)
            length = trailer[1]  # It is wrong for a file of several members or over 4 GiB.
            if not is_possible or length != header_bytes + byte_count:
                length = _compute_checksum(path, max_bytes=header_bytes + byte_count)[1]
        _check_length(path, dtype, shape, length - header_bytes)
        if not trailer and byte_count >= MIN_MAPPED_BYTES and dtype.isnative:
            return np.ndarray(shape, dtype, map_file(path), header_bytes)
        array = np.empty(shape, dtype)
        payload, offset = array.reshape(-1).view(np.uint8).data, 0
        while count := file.readinto(payload[offset : offset + _READ_BYTES]):
            offset += count
        # Reading to the end also verifies the gzip checksum.
        _check_length(path, dtype, shape, offset + len(file.read(1)))
    return array if dtype.isnative else array.byteswap(inplace=True).view(dtype.newbyteorder("="))


def _read_header(path: Path, file: Any) -> tuple[np.dtype[Any], tuple[int, ...]]:
    magic = file.read(4)
    truncation_error = DataError(f"{path} is truncated: it ends inside its header")
    if len(magic) < 4:
        raise truncation_error if magic else DataError(f"{path} is empty")
    if magic[:2] != b"\0\0" or magic[2] not in _DTYPES or not 1 <= magic[3] <= _MAX_AXES:
        check_expected_format(path, magic + file.read(252), "an IDX file")
        raise DataError(f"{path} is not an IDX file: it starts with the bytes {magic.hex(' ')}")
    lengths = file.read(4 * magic[3])
    if len(lengths) < 4 * magic[3]:
        raise truncation_error
    shape = struct.unpack(f">{magic[3]}I", lengths)
    if 0 in shape:
        raise DataError(f"{path} is empty: its header gives the shape {shape}")
    return np.dtype(_DTYPES[magic[2]]), shape


def _check_length(path: Path, dtype: np.dtype[Any], shape: tuple[int, ...], length: int) -> None:
    byte_count = math.prod(shape) * dtype.itemsize
    expected = f"{shape} {dtype.name} values, or {byte_count:,} bytes"
    if length > byte_count:
        raise DataError(f"{path} is longer than its header declares: expected {expected}")
    if length < byte_count:
        raise DataError(
            f"{path} is truncated or its header is wrong: expected {expected}, got {length:,}"
        )


def _read_gzip_trailer(path: Path) -> tuple[int, int] | None:
    """Return the CRC-32 and the length in a gzip file's last 8 bytes, or None if it is plain."""
    with wrap_read_errors(path), path.open("rb") as file:
        if file.read(2) != GZIP_SIGNATURE or path.stat().st_size < 8:
            return None
        file.seek(-8, os.SEEK_END)
        return struct.unpack("<II", file.read(8))


def _compute_checksum(path: Path, max_bytes: float = math.inf) -> tuple[int, int]:
    """Return the CRC-32 and the length of the content, reading about `max_bytes` at most."""
    checksum = length = 0
    with open_bytes(path) as file:
        while length <= max_bytes and (block := file.read(_BLOCK_BYTES)):
            checksum, length = isal_zlib.crc32(block, checksum), length + len(block)
    return checksum, length


def _find_sources(source_format: SourceFormat, listing: Listing) -> list[Source]:
    roles = {}
    for path in filter(lambda path: IDX_NAME.fullmatch(path.name), listing.paths):
        # Kaggle wraps each file in a directory of its name.
        for file in map(Path, listing.lister(path)) if path.is_dir() else [path]:
            if (match := IDX_NAME.fullmatch(file.name)) and not file.is_dir():
                default_role = "labels" if match[1] == "1" else "images"
                roles[file] = parse_name(file.name).role or default_role
    sources: dict[str, Source] = {}
    for (name, split), files in group_by_split({f: parse_name(f.name) for f in roles}).items():
        files.sort(key=lambda path: (path.suffix.lower() == ".gz", path))
        images, labels = ([f for f in files if roles[f] == role] for role in ("images", "labels"))
        pair = _FilePair(listing.directory, split or "train", images, labels)
        source = sources.setdefault(
            name, Source(source_format, name, pair.directory, is_definite_match=False)
        )
        source.splits[pair.split] = pair.create_handle()
        source.is_definite_match |= bool(images)
    return list(sources.values())


def _open_file(source_format: SourceFormat, path: Path) -> Source:
    handle = _FilePair(path.parent, "train", [path], []).create_handle()
    return find_file_source(path, source_format) or Source(
        source_format, "", path, {"train": handle}
    )


def find_idx_source(location: Any, name: str | None) -> Source:
    """Return the IDX data set of a directory, without looking for other formats."""
    path = Path(location).expanduser().absolute()
    if path.is_file():
        raise DataError(f"{path} is a file: pass the directory of the IDX files")
    listing = Listing(path, Query(name))
    if not (path.is_dir() and (sources := search_directory(listing, FORMATS))):
        raise create_missing_file_error(path, "train", "images")
    return select_source(path, sources, name)


def create_missing_file_error(directory: Path, split: str, role: str) -> DataError:
    axes = "idx3" if role == "images" else "idx1"
    prefixes = ["t10k", "test"] if split == "test" else [split]
    names = [f"{prefix}-{role}{separator}{axes}-ubyte" for prefix in prefixes for separator in "-."]
    return DataError(
        f"no {split} {role} in {directory}: looked for names like {' or '.join(names)}, with or "
        f"without .gz, there and in raw/ and */raw/. {describe_directory(directory)}"
    )


class _FilePair(NamedTuple):
    """The files of one split. Duplicate files are allowed if their contents are equal."""

    directory: Path
    split: str
    images: list[Path]
    labels: list[Path]

    def create_handle(self) -> SplitHandle:
        return SplitHandle(
            self.read,
            self.images + self.labels,
            read_classes=self.read_labels,
            sample_pixels=self.sample_pixels if self.images else None,
        )

    def sample_pixels(self, options: ReadOptions) -> PixelSample:
        with open_bytes(path := self.images[0]) as file:
            dtype, shape = _read_header(path, file)
            count = min(MAX_SAMPLE_VALUES, math.prod(shape))
            _check_length(path, dtype, (count,), len(content := file.read(count * dtype.itemsize)))
        values = np.frombuffer(content, dtype)
        return PixelSample(self._reshape(np.broadcast_to(values[0], shape), options).shape, values)

    def _reshape(self, images: NDArray[Any], options: ReadOptions) -> NDArray[Any]:
        is_flat = images.ndim == 2 and options.image_shape is None
        return images if is_flat else reshape_images(self.images[0], images, options)

    def read(self, options: ReadOptions) -> SplitData:
        if not self.images:
            raise create_missing_file_error(self.directory, self.split, "images")
        _check_copies(self.images, _have_same_bytes)
        images = read_idx(path := self.images[0])
        if images.ndim == 1:
            raise DataError(
                f"{path} holds {len(images):,} labels, not images: are the files swapped?"
            )
        labels = self.read_labels(options)
        if labels and len(images) != labels.row_count:
            raise DataError(
                f"{path} holds {len(images):,} images, "
                f"but {self.labels[0]} holds {labels.row_count:,} labels"
            )
        data = SplitData({"image": wrap_images(self._reshape(images, options))})
        return data.add_columns({"label": labels})

    def read_labels(self, options: ReadOptions) -> Column | None:
        if options.label_column is False:
            return None
        if not self.labels:
            raise create_missing_file_error(self.directory, self.split, "labels")
        _check_copies(self.labels, lambda a, b: np.array_equal(_read_labels(a), _read_labels(b)))
        return wrap_labels(_read_labels(self.labels[0]))


def _check_copies(paths: Sequence[Path], are_equal: Callable[[Path, Path], bool]) -> None:
    for copy in paths[1:]:
        if not are_equal(paths[0], copy):
            raise DataError(
                f"{paths[0]} and {copy} have the same role, but their contents differ: "
                "remove the wrong one"
            )


def _have_same_bytes(first: Path, second: Path) -> bool:
    checksums = [_read_gzip_trailer(path) or _compute_checksum(path) for path in (first, second)]
    return checksums[0] == checksums[1] or _compute_checksum(first) == _compute_checksum(second)


def _read_labels(path: Path) -> NDArray[Any]:
    labels = read_idx(path)
    if labels.ndim > 2:
        raise DataError(
            f"{path} holds images of shape {labels.shape}, not labels: are the files swapped?"
        )
    is_qmnist = labels.shape[1:] == (_QMNIST_COLUMNS,) and labels.dtype == np.int32
    return labels[:, 0] if is_qmnist else labels


_IDX = SourceFormat(
    "idx",
    "IDX",
    _find_sources,
    IDX_NAME,
    open_file=_open_file,
    is_self_contained=True,
    has_paired_files=True,
    may_have_split_column=False,
    uses_original_class_maps=True,
    convert_split=transpose_emnist,
)
FORMATS = [_IDX]
