"""The cache: a packed file for each split of a slow source, and each set of options."""

import contextlib
import hashlib
import itertools
import json
import os
import pickle
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from isal import isal_zlib

from datapipe.core.cache_files import get_cache_directory, remove_abandoned_files
from datapipe.core.columns import Column, SampleTable
from datapipe.core.errors import DataError
from datapipe.core.schema import FieldKind
from datapipe.sources.files import get_file_version, wrap_read_errors
from datapipe.sources.source import PixelColumns, PixelOrigin, ReadOptions, SplitData, StoredTable
from datapipe.sources.store.arrow_arrays import READ_ERRORS, PackedArray, read_arrays, write_arrays
from datapipe.sources.store.arrow_streams import serialize_table
from datapipe.sources.store.column_codec import ColumnEncoder
from datapipe.sources.store.pack import decode_fields, encode_fields
from datapipe.sources.store.spool import find_writable_cache_directory

_MAX_CHECKED_BYTES = 64 << 20
_READERS_VERSION = 5  # Increase it when a reader gives other samples for the same files.
_CACHE_FILENAME = re.compile(r"\.?[0-9a-f]{32}\.arrow(\.[0-9a-f]{8}\.tmp)?")
_LISTING_SPLIT = "(listing)"
_KEY_LENGTH = 16  # A filename is the key of its split, followed by the key of its options.


class CacheEntry(NamedTuple):
    path: Path
    source: str
    split: str
    size: int


def _compute_key(*values: object) -> str:
    return hashlib.blake2b(ascii(values).encode(), digest_size=_KEY_LENGTH // 2).hexdigest()


def _compute_fingerprint(files: Sequence[str | Path]) -> str:
    paths = sorted(map(str, files))
    versions = list(itertools.chain.from_iterable(map(get_file_version, paths)))
    content = os.fsencode("\0".join(paths)) + pickle.dumps([_READERS_VERSION, versions], 4)
    return hashlib.sha256(content).hexdigest()


def _get_entry_path(source: Path, split: str, options: object) -> Path:
    filename = f"{_compute_key(str(source), split)}{_compute_key(options)}.arrow"
    return get_cache_directory() / filename


def has_entry(source: Path, split: str, options: ReadOptions) -> bool:
    """Return whether there is an entry, which may be stale."""
    return os.path.exists(_get_entry_path(source, split, options))


def read_listings(source: Path) -> dict[str, tuple[list[int], str]]:
    """Return the version and the names of each directory, as `write_listings` stored them."""
    with contextlib.suppress(DataError, *READ_ERRORS):
        arrays, metadata = read_arrays(_get_entry_path(source, _LISTING_SPLIT, None))
        entry, [(_, content, offsets, _)] = metadata["entry"], arrays
        if offsets is not None and metadata["checksum"] == _compute_checksum(arrays, entry):
            names = (os.fsdecode(part.tobytes()) for part in np.split(content, offsets[1:-1]))
            pairs = zip(entry["directories"].items(), names, strict=True)
            return {directory: (version, text) for (directory, version), text in pairs}
    return {}


def write_listings(source: Path, listings: Mapping[str, tuple[list[int], str]]) -> None:
    contents = [os.fsencode(names) for _, names in listings.values()]
    offsets = np.cumsum([0, *map(len, contents)])
    arrays = [PackedArray("names", np.frombuffer(b"".join(contents), np.uint8), offsets, "binary")]
    entry: dict[str, Any] = {"source": str(source), "split": _LISTING_SPLIT}
    entry |= {"directories": {directory: version for directory, (version, _) in listings.items()}}
    entry |= {"columns": [], "stored_tables": []}
    metadata = {"entry": entry, "checksum": _compute_checksum(arrays, entry)}
    with contextlib.suppress(OSError):
        if find_writable_cache_directory():
            write_arrays(_get_entry_path(source, _LISTING_SPLIT, None), arrays, metadata, False)


def read_cached(
    source: Path,
    split: str,
    files: Sequence[str | Path],
    options: ReadOptions,
    read: Callable[[], SplitData],
) -> SplitData:
    """Return the result of `read`, mapped from the cache if that can be written."""
    path, fingerprint = _get_entry_path(source, split, options), _compute_fingerprint(files)
    remove_abandoned_files(_list_files(suffix=".tmp"))
    if data := _read_entry(path, fingerprint):
        return data
    if not find_writable_cache_directory():
        return read()
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):  # The lock only saves work.
            stack.enter_context(_lock_entry(path))
        if data := _read_entry(path, fingerprint):  # Another process has written it meanwhile.
            return data
        _remove_stale_entries(path, fingerprint)
        if not (data := read()).is_cacheable:
            return data
        with contextlib.suppress(OSError):
            _write_entry(path, data, {"source": str(source), "split": split, "files": fingerprint})
        return _read_entry(path, fingerprint) or data


def _lock_entry(path: Path) -> contextlib.AbstractContextManager[object]:
    from filelock import FileLock

    return FileLock(path.with_suffix(".lock"))


def _write_entry(path: Path, data: SplitData, identity: dict[str, str]) -> None:
    encoder = ColumnEncoder(path)
    fields = encode_fields(encoder, SampleTable(data.columns, None, data.optional_columns))
    tables = [_encode_table(encoder, table, data.sample_count) for table in data.stored_tables]
    entry = {**identity, **data._asdict(), "columns": fields, "stored_tables": tables}
    del entry["optional_columns"]
    checksum = _compute_checksum(encoder.arrays, entry)
    write_arrays(path, encoder.arrays, {"entry": entry, "checksum": checksum})


def _encode_table(encoder: ColumnEncoder, table: StoredTable, sample_count: int) -> dict[str, Any]:
    """Add a table's Arrow stream as the first cell of a column, and its row indices."""
    stream = serialize_table(table).values
    offsets = np.full(sample_count + 1, len(stream), np.int64)
    offsets[0] = 0
    return {
        **table._asdict(),
        "content": encoder.add_array(PackedArray("table", stream, offsets, "binary")),
        "row_indices": encoder.add_array(PackedArray("rows", table.row_indices)),
    }


def _read_entry(path: Path, fingerprint: str) -> SplitData | None:
    try:
        arrays, metadata = read_arrays(path)
        entry, checksum = metadata["entry"], metadata["checksum"]
        if entry["files"] != fingerprint or checksum != _compute_checksum(arrays, entry):
            return None
        table = decode_fields(path, arrays, entry["columns"])
    except (DataError, *READ_ERRORS):
        return None
    if any(get_file_version(file) != version for file, version in entry["dependencies"].items()):
        return None
    stored_tables = [
        stored._replace(
            content=Column(arrays[fields["content"]].values),
            row_indices=arrays[fields["row_indices"]].values,
        )
        for fields in entry["stored_tables"]
        for stored in [StoredTable(**fields)]
    ]
    return SplitData(
        cast(Mapping[str, Column], table.columns),
        entry["skipped"],
        PixelOrigin(entry["pixel_origin"]),
        optional_columns=table.optional_columns,
        stored_tables=stored_tables,
        pixel_columns=entry["pixel_columns"] and PixelColumns(*entry["pixel_columns"]),
        default_names=entry["default_names"],
        has_dict_batches=entry["has_dict_batches"],
    )


def _compute_checksum(arrays: Sequence[PackedArray], entry: dict[str, Any]) -> int:
    """Return a checksum without pixels and large tables, which would be slow to check."""
    checksum = isal_zlib.crc32(json.dumps(entry).encode())
    unchecked = {field["column"] for field in entry["columns"] if field["kind"] == FieldKind.IMAGE}
    tables = (table["content"] for table in entry["stored_tables"])
    unchecked |= {index for index in tables if arrays[index].values.nbytes > _MAX_CHECKED_BYTES}
    for index, (_, values, offsets, _) in enumerate(arrays):
        checksum = isal_zlib.crc32(f"{values.shape} {values.dtype.name}".encode(), checksum)
        for part in () if index in unchecked else (values, offsets):
            if part is not None:
                checksum = isal_zlib.crc32(part.reshape(-1).view(np.uint8).data, checksum)
    return checksum


def _read_identity(path: Path) -> dict[str, Any]:
    with contextlib.suppress(DataError, TypeError, ValueError):
        metadata = read_arrays(path)[1]
        return dict(metadata.get("entry", metadata))
    return {}


def _remove_stale_entries(path: Path, fingerprint: str) -> None:
    """Remove the split's entries for older files. A process that has one mapped keeps it."""
    for other in _list_files(path.name[:_KEY_LENGTH], ".arrow"):
        if other == path or _read_identity(other).get("files") != fingerprint:
            with contextlib.suppress(OSError):
                other.unlink()


def _list_files(prefix: str = "", suffix: str = "") -> list[Path]:
    directory, names = get_cache_directory(), list[str]()
    with contextlib.suppress(OSError):
        names = os.listdir(directory)
    matches = filter(_CACHE_FILENAME.fullmatch, sorted(names))
    return [directory / n for n in matches if n.startswith(prefix) and n.endswith(suffix)]


def list_entries() -> list[CacheEntry]:
    if (directory := get_cache_directory()).is_dir():
        with wrap_read_errors(directory):
            os.listdir(directory)
    entries = []
    for path in _list_files():
        identity = _read_identity(path)
        with contextlib.suppress(FileNotFoundError):
            source, split = identity.get("source", "(unfinished)"), identity.get("split", "")
            entries.append(CacheEntry(path, str(source), str(split), path.stat().st_size))
    return entries


def clear_entries() -> list[CacheEntry]:
    """Remove the entries, and nothing else in the cache directory."""
    entries = list_entries()
    for entry in entries:
        key = entry.path.name.lstrip(".").partition(".")[0]
        with _lock_entry(entry.path.with_name(key)):
            entry.path.unlink(missing_ok=True)
    return entries
