"""Listing, opening and decoding files, with errors that name the file and the cause."""

import contextlib
import io
import math
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from isal import igzip, isal_zlib

from datapipe.core.errors import DataError

COMMON_IMAGE_SUFFIXES = ".png", ".jpg", ".jpeg", ".PNG", ".JPG", ".JPEG"
# Includes formats that cannot be decoded, so that their files are reported and not ignored.
IMAGE_SUFFIXES = frozenset(
    "avif bmp gif heic heif jfif jp2 jpe jpeg jpg pbm pgm png pnm ppm tga tif tiff webp".split()  # noqa: SIM905
)
CSV_NAME = re.compile(r".*\.[ct]sv(\.gz)?", re.I | re.S)
NUMPY_NAME = re.compile(r".+\.np[yz]", re.I | re.S)
ARROW_NAME = re.compile(r".+\.(arrow|feather)", re.I | re.S)
PARQUET_NAME = re.compile(r".+\.parquet", re.I | re.S)
_METADATA_DIRECTORIES = {"annotation", "annotations", "labels", "meta", "metadata", "splits"}
_SECOND_NS = 10**9
_IGNORED_FILENAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir"}
MAX_BYTES_IN_MEMORY = 16 << 30  # Of an array in a format that cannot be mapped.
MIN_MAPPED_BYTES = 1 << 30  # Smaller files are read, so that a later change cannot affect them.
_MAX_LISTED_NAMES = 8
GZIP_SIGNATURE = b"\x1f\x8b"
_GZIP_INPUT_BYTES = 2 << 20
_UNEXPECTED_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer: fetch the data with `git lfs pull`",
    b"PK\x03\x04": "a zip archive or a workbook: unpack it, or export it as CSV",
    GZIP_SIGNATURE: "gzipped twice: run gunzip on it once",
    b"\x89HDF": "an HDF5 file, which is not supported: read it with h5py, and use DataSet",
    b"MATLAB ": "a MATLAB file, which is not supported: read it with SciPy, and use DataSet",
    **dict.fromkeys(
        [b"<!", b"<?xml", b"<html", b"<error"],
        "an HTML or XML page, probably from a failed download: fetch it again",
    ),
}
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # In order of preference.
_MAX_CP1252_NOISE = 0.3  # Almost any bytes decode as cp1252, those of other code pages too.


def has_image_suffix(name: str) -> bool:
    _, dot, suffix = name.rpartition(".")
    return bool(dot) and suffix.lower() in IMAGE_SUFFIXES


def list_directory(directory: str | Path) -> list[os.DirEntry[str]]:
    """Return the entries, unsorted, without hidden ones and operating systems' own files."""
    with wrap_read_errors(directory), os.scandir(directory) as entries:
        return [
            entry
            for entry in entries
            if not entry.name.startswith((".", "~$"))
            and entry.name.lower() not in _IGNORED_FILENAMES
        ]


def list_metadata_files(directory: Path) -> list[Path]:
    """Return the files other than images in a directory, and in those such as `annotations/`."""
    paths = []
    for entry in list_directory(directory):
        if entry.name.lower() in _METADATA_DIRECTORIES and entry.is_dir():
            with contextlib.suppress(DataError):
                paths += [Path(inner) for inner in list_directory(entry.path) if inner.is_file()]
        elif not entry.name.endswith(COMMON_IMAGE_SUFFIXES) and entry.is_file():
            paths.append(Path(entry))
    return sorted(paths)


def describe_directory(directory: Path) -> str:
    if not directory.is_dir():
        return "The directory does not exist"
    names = sorted(entry.name for entry in list_directory(directory))
    return f"It contains {format_name_list(names) or 'nothing'}"


def get_file_version(path: str | Path) -> list[int]:
    """Return integers that differ after any change to the file, without reading it."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return [-1, 0, 0]
    # The ctime advances at every change, even where a tool restores the mtime.
    change_time = status.st_ctime_ns
    # With a resolution of one second, a second change to a file this new would go undetected.
    if change_time % _SECOND_NS == 0 and abs(time.time_ns() - change_time) < 2 * _SECOND_NS:
        change_time = time.time_ns()
    return [status.st_size, status.st_mtime_ns, change_time]


def check_expected_format(path: Path, first_bytes: bytes, expected: str) -> None:
    """Raise `DataError` for a file that is commonly mistaken for a data file."""
    first_bytes = first_bytes.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for signature, description in _UNEXPECTED_SIGNATURES.items():
        if first_bytes.startswith(signature.lower()):
            raise DataError(f"{path} is not {expected}, but {description}")


def check_fits_memory(source_name: object, byte_count: int) -> None:
    if byte_count > MAX_BYTES_IN_MEMORY:
        raise DataError(
            f"{source_name} would unpack to {byte_count:,} bytes, "
            f"above the limit of {MAX_BYTES_IN_MEMORY >> 30} GiB: "
            "a plain .npy or IDX file, which is mapped, has no limit"
        )


@contextlib.contextmanager
def wrap_read_errors(source_name: object, *error_types: Any) -> Iterator[None]:
    """Turn `OSError` and `error_types` into a `DataError` that names the source."""
    caught_types = OSError, *error_types
    try:
        yield
    except DataError:
        raise
    except caught_types as error:
        raise DataError(
            f"{source_name} cannot be read: {getattr(error, 'strerror', None) or error}"
        ) from error


def format_name_list(names: Sequence[str]) -> str:
    """Return a list for a message, truncated if it is long."""
    omitted_count = len(names) - _MAX_LISTED_NAMES
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(map(repr, names[:_MAX_LISTED_NAMES])) + suffix


class DecodedText(NamedTuple):
    text: str
    encoding: str


def decode_text(source_name: object, content: bytes) -> DecodedText:
    import charset_normalizer

    # No threshold: it measures how much the text resembles prose, which a table does not.
    matches = charset_normalizer.from_bytes(content, threshold=math.inf, cp_isolation=_ENCODINGS)
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if match is None or (match.encoding == "cp1252" and match.chaos > _MAX_CP1252_NOISE):
        is_binary = b"\0" in content
    elif not (is_binary := "\0" in str(match)[:1024]):
        return DecodedText(str(match), match.encoding)
    raise DataError(
        f"{source_name} is a binary file of no supported format"
        if is_binary
        else f"{source_name} is binary, or text in an unsupported encoding: save it as Unicode"
    )


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Open a file for reading, and decompress it if it is gzipped."""
    with wrap_read_errors(path), path.open("rb") as file:
        is_gzipped = file.peek(2)[:2] == GZIP_SIGNATURE
        try:
            # Unlike `igzip.open`, this inflates into the caller's buffer, and rarely takes the GIL.
            create_reader: Any = isal_zlib._GzipReader
            yield io.BufferedReader(create_reader(file, _GZIP_INPUT_BYTES)) if is_gzipped else file
        except EOFError:
            raise DataError(f"{path} is truncated: its gzip stream ends early") from None
        except (igzip.BadGzipFile, isal_zlib.error) as error:  # type: ignore[misc]
            raise DataError(f"{path} is corrupt: {error}") from None
