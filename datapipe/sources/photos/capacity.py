"""Deciding whether decoded images fit this machine."""

import contextlib
import os
import shutil
from pathlib import Path

from datapipe.sources.store.spool import find_writable_cache_directory

_CGROUP_LIMIT_FILES = "memory.max", "memory/memory.limit_in_bytes"  # Versions 2 and 1.
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_DEFAULT_MEMORY_BYTES = 8 << 30  # Windows has no `sysconf`.


def read_memory_limit() -> int:
    """Return the size of the physical memory, or the container's limit if that is lower."""
    limits = []
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for filename in _CGROUP_LIMIT_FILES:
        with contextlib.suppress(OSError, ValueError):  # Unlimited is "max".
            limits.append(int((_CGROUP_ROOT / filename).read_text()))
    return min(limits, default=_DEFAULT_MEMORY_BYTES)


def fits_memory(byte_count: int) -> bool:
    return 2 * byte_count <= read_memory_limit()


def fits_cache(byte_count: int) -> bool:
    """Return whether the cache's disk has room for an entry and its temporary copy."""
    directory = find_writable_cache_directory()
    return directory is None or 2 * byte_count <= shutil.disk_usage(directory).free
