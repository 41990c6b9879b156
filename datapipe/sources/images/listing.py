"""Listing directories that hold only images, without a Python operation for each file.

Adding, removing or renaming a file changes its directory's timestamps, so a cached listing is valid
while they are unchanged. The listing says nothing about the files' contents.
"""

import bisect
import contextlib
import functools
import os
import re
import time
from pathlib import Path

from datapipe.core.sorting import get_natural_sort_key
from datapipe.sources.files import COMMON_IMAGE_SUFFIXES, list_directory, wrap_read_errors

_MIN_IMAGE_COUNT = 64  # Of a directory whose entries' types are not checked.
_MIN_CACHED_IMAGE_COUNT = 50_000
_MIN_CACHED_DIRECTORY_BYTES = 4096  # Reading the cache imports pyarrow.
_MIN_AGE_NS = 2 * 10**9  # A further change within a timestamp's resolution would go undetected.
_MOUNTS_FILE = Path("/proc/self/mountinfo")
# Those that maintain directories' timestamps. Mounted object stores, for example, do not.
_FILE_SYSTEMS = frozenset(
    "beegfs ceph ext2 ext3 ext4 f2fs gpfs lustre nfs nfs4 overlay tmpfs xfs zfs".split()  # noqa: SIM905
)
_MAX_DIGITS = 18  # Of a number in `get_natural_sort_key`.
_LEADING_ZERO = re.compile("0[0-9]")
_NUMBERED_NAME = re.compile(r"[0-9]+(.*)", re.S)


class ImageEntries(list[os.DirEntry[str]]):
    """The listing of a directory of images. The list is empty, since there are no other entries.

    Args:
        names: In natural order, separated by null characters.
    """

    def __init__(self, names: str) -> None:
        super().__init__()
        self.names = names


class DirectoryLister:
    """Lists each directory at most once, since several searches list each class directory.

    Args:
        root: The path that the user passed, which identifies the cache entry.
    """

    def __init__(self, root: Path) -> None:
        self._root, self._entries = root, dict[Path, list[os.DirEntry[str]]]()
        # For each directory of images, its version and its names.
        self._listings: dict[str, tuple[list[int], str]] = {}
        self._has_new_listing = False

    def __call__(self, directory: Path) -> list[os.DirEntry[str]]:
        if directory not in self._entries:
            with wrap_read_errors(directory):
                names = self._list_images(directory)
            self._entries[directory] = ImageEntries(names) if names else list_directory(directory)
        return self._entries[directory]

    @functools.cached_property
    def _cached_listings(self) -> dict[str, tuple[list[int], str]]:
        from datapipe.sources.store.cache import read_listings

        return read_listings(self._root)

    def _list_images(self, directory: Path) -> str:
        """Return the names for `ImageEntries`, or nothing if the directory has other entries."""
        status, key = os.stat(directory), str(directory)
        if status.st_nlink > 2:  # It has subdirectories.
            return ""
        version = [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        is_cacheable = (
            status.st_size > _MIN_CACHED_DIRECTORY_BYTES
            and time.time_ns() - status.st_ctime_ns > _MIN_AGE_NS
            and _find_file_system(status.st_dev) in _FILE_SYSTEMS
        )
        cached = self._cached_listings.get(key) if is_cacheable else None
        is_current = cached and cached[0] == version
        names = cached[1] if cached and is_current else _join_image_names(os.listdir(directory))
        if is_cacheable and names:
            self._listings[key] = version, names
            self._has_new_listing |= not is_current
        return names

    def save_listings(self) -> None:
        """Cache the listings, if they are many and one is new."""
        counts = (names.count("\0") + 1 for _, names in self._listings.values())
        if self._has_new_listing and sum(counts) >= _MIN_CACHED_IMAGE_COUNT:
            from datapipe.sources.store.cache import write_listings

            write_listings(self._root, self._listings)


@functools.cache
def _find_file_system(device: int) -> str | None:
    with contextlib.suppress(OSError, IndexError):
        for line in os.fsdecode(_MOUNTS_FILE.read_bytes()).splitlines():
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].split()[0]
    return None


def _join_image_names(names: list[str]) -> str:
    if len(names) < _MIN_IMAGE_COUNT or not names[0].endswith(COMMON_IMAGE_SUFFIXES):
        return ""
    if text := _join_numbered(names):  # One name then stands for all.
        return "" if names[0].startswith((".", "~")) else text
    if all(name.endswith(COMMON_IMAGE_SUFFIXES) and name[0] not in ".~" for name in names):
        return "\0".join(sorted(names, key=get_natural_sort_key))
    return ""  # `list_directory` omits hidden files.


def sort_naturally(names: list[str]) -> list[str]:
    text = _join_numbered(names)
    return text.split("\0") if text else sorted(names, key=get_natural_sort_key)


def _join_numbered(names: list[str]) -> str:
    """Return names that differ in one number in natural order, and nothing for other names.

    Computing `get_natural_sort_key` would take several times as long as listing them.
    """
    names = sorted(names)
    prefix = os.path.commonprefix(names[:1] + names[-1:]).rstrip("0123456789")  # noqa: RUF071
    if not (names and (match := _NUMBERED_NAME.match(names[0], len(prefix)))):
        return ""
    names.sort(key=len)  # A longer number is larger, unless it has a leading zero.
    lengths, affixes = range(len(names[0]), len(names[-1]) + 1), prefix + match[1]
    if not len(affixes) < lengths[0] <= lengths[-1] <= len(affixes) + _MAX_DIGITS:
        return ""
    # Among names of one length, such a number would be first.
    starts = (bisect.bisect_left(names, length, key=len) for length in lengths)
    if len(lengths) > 1 and any(_LEADING_ZERO.match(names[i], len(prefix)) for i in starts):
        return ""
    text = "\0".join([*names, ""])
    is_uniform = _remove_digits(text) == _remove_digits(f"{affixes}\0") * len(names)
    return text[:-1] if is_uniform and text.count(f"{match[1]}\0") == len(names) else ""


def _remove_digits(text: str) -> bytes:
    return text.encode(errors="surrogatepass").translate(None, b"0123456789")
