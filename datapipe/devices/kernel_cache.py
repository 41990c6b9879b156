"""The kernel cache: object code and PTX on disk, under a hash of everything that determines them.

Entries are executed, so they are read only if no other user can have written them, and only if
their checksum matches. An entry is the checksum, the launch size and the code.
"""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import os
import re
import stat
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from datapipe.core import IMPORT_TIME_NS
from datapipe.core.cache_files import (
    create_directory,
    get_cache_directory,
    remove_abandoned_files,
    write_atomically,
)

DATAPIPE_VERSION = "0.1.0"  # A constant, because importing `importlib.metadata` is slow.
MAX_CACHE_BYTES = 64_000_000

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_HASHED_PACKAGES = "arrays", "core", "devices", "kernels", "transforms"  # These can affect code.
_HASHED_MODULE_PREFIXES = tuple(f"datapipe.{name}." for name in _HASHED_PACKAGES)
_TIMESTAMP_RESOLUTION_NS = 2 * 10**9  # Of the coarsest file systems.

_ENTRY_SUFFIX = ".kernel"
_ENTRY_FILENAME = rf"[0-9a-f]{{64}}\{_ENTRY_SUFFIX}"
_CHECKSUM_BYTES = 32
_LAUNCH_SIZE = struct.Struct("<Q")
_WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH
_CACHE_ERRORS = OSError, RuntimeError  # `expanduser` raises RuntimeError without a home directory.


class Entry(NamedTuple):
    code: bytes
    launch_size: int


class _UserDefinedValueError(Exception):
    """A kernel contains a value whose effect on the code the package source does not determine."""


def compute_key(target: str, source_hash: str | None, definition: object) -> str:
    """Return the key of the code for `definition`, which is a description or a lowered kernel."""
    versions = DATAPIPE_VERSION, llvmlite.__version__, llvm.llvm_version_info, np.__version__
    content = ascii((versions, sys.version, target, source_hash, definition))
    return hashlib.sha256(content.encode()).hexdigest()


def describe_kernel(kernel: object) -> str | None:
    """Return a type-exact description of a built-in kernel, or None if it contains user code."""
    try:
        return _describe_value(kernel)
    except _UserDefinedValueError:
        return None


def _describe_value(value: Any) -> str:
    value_type = type(value)
    if value is None or value_type in (bool, int, str, bytes):
        return ascii(value)
    if value_type is float:  # The bits, because repr() is the same for every NaN.
        return f"float({struct.pack('>d', value).hex()})"
    if isinstance(value, np.dtype):
        return repr(value)
    if isinstance(value, np.number | np.bool_) and value_type is value.dtype.type:
        return f"{value.dtype!r}({value.tobytes().hex()})"
    if value_type is FunctionType or isinstance(value, type):
        return _get_builtin_name(value)
    name = "" if value_type is tuple else _get_builtin_name(value_type)
    if isinstance(value, enum.Enum):
        return f"{name}.{value.name}"
    if isinstance(value, tuple):
        members = list(value)
    elif dataclasses.is_dataclass(value) and value_type.__dataclass_params__.frozen:
        # The other fields are run-time values.
        members = [getattr(value, f.name) for f in dataclasses.fields(value) if f.compare]
    else:
        raise _UserDefinedValueError
    return f"{name}({','.join(map(_describe_value, members))})"


def _get_builtin_name(definition: Any) -> str:
    """Return the qualified name of a module-level class or function of the hashed packages."""
    module_name, name = definition.__module__, definition.__qualname__
    namespace = getattr(sys.modules.get(module_name), "__dict__", {})
    if (
        not f"{module_name}.".startswith(_HASHED_MODULE_PREFIXES)
        or namespace.get(name) is not definition
        # `functools.wraps` copies the names to a user's wrapper, but not the globals.
        or getattr(definition, "__globals__", namespace) is not namespace
    ):
        raise _UserDefinedValueError
    return f"{module_name}.{name}"


def hash_package_source() -> str | None:
    """Return a hash of the source that can affect code, or None if it may not be what is running.

    Every call checks the timestamps, because modules are imported on first use.
    """
    try:
        paths = tuple(sorted(_iterate_source_paths()))
        source_hash = _hash_files(paths)
        # An installer may preserve the modification time, but it cannot set the change time.
        modified_ns = max(max(s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, paths))
    except (OSError, ValueError):  # The package is in an archive, or has only bytecode.
        return None
    return source_hash if modified_ns < IMPORT_TIME_NS - _TIMESTAMP_RESOLUTION_NS else None


def _iterate_source_paths() -> Iterator[str]:
    directories = [os.path.join(_PACKAGE_DIRECTORY, name) for name in _HASHED_PACKAGES]
    while directories:
        with os.scandir(directories.pop()) as files:
            for file in files:
                if file.name.endswith(".py") and file.is_file():
                    yield file.path
                elif file.name != "__pycache__" and file.is_dir():
                    directories.append(file.path)


@functools.lru_cache(1)
def _hash_files(paths: tuple[str, ...]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            content = file.read()
        name = os.fsencode(path.removeprefix(_PACKAGE_DIRECTORY))
        digest.update(b"%b\0%d\0%b" % (name, len(content), content))
    return digest.hexdigest()


def get_kernel_directory() -> Path:
    return get_cache_directory() / "kernels"


def find_directory_problem(directory: Path) -> str | None:
    """Return why the kernel directory must not be used, or None. It need not exist."""
    if sys.platform == "win32":  # Modes do not describe ACLs, and the default directory is private.
        is_default = not os.environ.get("DATAPIPE_CACHE")
        return None if is_default else "the permissions of DATAPIPE_CACHE cannot be verified"
    for path in directory.parent, directory:
        try:
            status = path.stat()
        except FileNotFoundError:
            return None
        except OSError as error:
            return f"cannot access {path}: {error.strerror}"
        if not stat.S_ISDIR(status.st_mode):
            return f"{path} is not a directory"
        if status.st_mode & _WRITABLE_BY_OTHERS:
            mode = stat.S_IMODE(status.st_mode)
            return f"{path} is writable by other users (mode {mode:o}): run chmod go-w on it"
    if status.st_uid != os.geteuid():
        return f"{directory} must be owned by user {os.geteuid()}, got user {status.st_uid}"
    return None


def read_entry(key: str) -> Entry | None:
    """Return the entry, or None if it is missing, corrupt or untrusted."""
    with contextlib.suppress(*_CACHE_ERRORS):
        directory = get_kernel_directory()
        if find_directory_problem(directory):
            return None
        path = directory / f"{key}{_ENTRY_SUFFIX}"
        with open(path, "rb", buffering=0, opener=_open_without_following) as file:
            # The open file is checked, because the directory may have been replaced since.
            if not _is_trusted_file(os.fstat(file.fileno())):
                return None
            content = file.read()
        checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum == _compute_checksum(key, payload):
            with contextlib.suppress(OSError):  # A read-only cache is still usable.
                os.utime(path)  # Eviction is in order of modification time.
            return Entry(payload[_LAUNCH_SIZE.size :], *_LAUNCH_SIZE.unpack_from(payload))
    return None


def _open_without_following(path: str, flags: int) -> int:
    """Open a file without following a symbolic link or blocking on a FIFO."""
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0))


def _is_trusted_file(status: os.stat_result) -> bool:
    is_private = sys.platform == "win32" or (
        status.st_uid == os.geteuid() and not status.st_mode & _WRITABLE_BY_OTHERS
    )
    return is_private and stat.S_ISREG(status.st_mode) and status.st_size <= MAX_CACHE_BYTES


def _compute_checksum(key: str, payload: bytes) -> bytes:
    """Return a checksum that covers the key, so that an entry is invalid under any other name."""
    return hashlib.sha256(key.encode() + payload).digest()


def write_entry(key: str, entry: Entry) -> None:
    """Store the entry if that is possible, and evict the least recently used ones."""
    payload = _LAUNCH_SIZE.pack(entry.launch_size) + entry.code
    with contextlib.suppress(*_CACHE_ERRORS):
        directory = get_kernel_directory()
        if find_directory_problem(directory):
            return
        create_directory(directory, 0o700)
        if find_directory_problem(directory):  # Another user may have created it first.
            return
        with write_atomically(directory / f"{key}{_ENTRY_SUFFIX}", is_durable=False) as file:
            os.chmod(file.name, 0o600)  # With a umask of 002, `read_entry` would reject it.
            file.write(_compute_checksum(key, payload) + payload)
        evict_entries(directory, MAX_CACHE_BYTES)


def list_entries(directory: Path) -> dict[str, int]:
    """Return the size of each entry by filename, the most recently used first."""
    statuses, is_entry = {}, re.compile(_ENTRY_FILENAME).fullmatch
    with contextlib.suppress(OSError), os.scandir(directory) as files:
        for file in files:
            if is_entry(file.name) and not file.is_dir(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):  # Another process has evicted it.
                    statuses[file.name] = file.stat(follow_symlinks=False)
    filenames = sorted(statuses, key=lambda name: statuses[name].st_mtime_ns, reverse=True)
    return {filename: statuses[filename].st_size for filename in filenames}


def evict_entries(directory: Path, max_bytes: int = 0) -> dict[str, int]:
    """Remove the entries that exceed `max_bytes`, by default all, and return their sizes."""
    removed, total_bytes = {}, 0
    for filename, byte_count in list_entries(directory).items():
        total_bytes += byte_count
        if total_bytes > max_bytes or not max_bytes:
            (directory / filename).unlink(missing_ok=True)
            removed[filename] = byte_count
    remove_abandoned_files(directory.glob(f".*{_ENTRY_SUFFIX}.*.tmp"))
    return removed
