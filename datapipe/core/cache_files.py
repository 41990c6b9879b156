"""The cache directory, atomic writes, and removing what killed writers left behind."""

import contextlib
import glob
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, BinaryIO

from datapipe.core.errors import escape_message

_LOCK_DELAY_SECONDS = 60  # An empty file this new may have a writer that has yet to lock it.


def get_cache_directory() -> Path:
    if directory := os.environ.get("DATAPIPE_CACHE"):
        return Path(directory).expanduser()
    from platformdirs import user_cache_path

    return user_cache_path("datapipe")


def create_directory(directory: Path, mode: int = 0o755) -> None:
    """Create a directory and its missing parents, without write permission for other users."""
    if not directory.parent.exists() and directory.parent != directory:
        create_directory(directory.parent)
    directory.mkdir(mode, exist_ok=True)


@contextlib.contextmanager
def write_atomically(path: Path, is_durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` on success. On failure, `path` stays as it was.

    Without `is_durable`, a power failure may leave `path` corrupt, so it needs a checksum.
    """
    remove_abandoned_files(path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.tmp"))
    temporary_path = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with temporary_path.open("xb") as file:
            with contextlib.suppress(OSError):  # Without locks, no other process removes it.
                _lock_file(file)
            yield file
            file.flush()
            if is_durable:
                os.fsync(file.fileno())
            if sys.platform == "win32":  # It cannot rename an open file.
                file.close()
            temporary_path.replace(path)
    except OSError as error:
        message = escape_message(f"cannot write {path}: {error.strerror or error}")
        raise OSError(error.errno, message) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_abandoned_files(temporary_paths: Iterable[Path]) -> None:
    """Remove those temporary files of `write_atomically` that no live process has locked."""
    for path in temporary_paths:
        with contextlib.suppress(OSError):
            with path.open("r+b") as file:
                status = os.fstat(file.fileno())
                if not status.st_size and time.time() - status.st_mtime < _LOCK_DELAY_SECONDS:
                    continue
                _lock_file(file)
            path.unlink()


def _lock_file(file: IO[bytes]) -> None:
    """Lock until the file is closed or the process ends. Windows cannot remove an open file."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
