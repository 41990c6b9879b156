"""Detecting the data set at a path, and its format."""

import contextlib
import importlib
import os
from pathlib import Path
from typing import Any

from datapipe.core.errors import DataError
from datapipe.sources.files import (
    GZIP_SIGNATURE,
    check_expected_format,
    describe_directory,
    has_image_suffix,
    wrap_read_errors,
)
from datapipe.sources.formats.objects import open_object
from datapipe.sources.images.listing import DirectoryLister
from datapipe.sources.source import (
    Lister,
    Listing,
    Query,
    Source,
    SourceFormat,
    SplitHandle,
    find_file_source,
    search_directory,
    select_source,
)
from datapipe.sources.split_names import (
    STANDARD_SPLITS,
    assign_split_names,
    find_split_word,
    parse_name,
)
from datapipe.sources.split_reader import SplitReader

# The registry: modules of `formats`, in order of detection. Each has a list called `FORMATS`.
_FORMAT_MODULES = "image_directories", "idx", "cifar", "numpy_files", "table_files"
FORMATS: dict[str, SourceFormat] = {
    source_format.name: source_format
    for module in _FORMAT_MODULES
    for source_format in importlib.import_module(f"datapipe.sources.formats.{module}").FORMATS
}
_UNSUPPORTED_FORMATS = "coco", "voc", "yolo"
_BINARY_SIGNATURES = b"\x89PNG", b"\xff\xd8", b"\x80", b"\0\0", b"\x93NUMPY"


def find_source(location: Any, query: Query) -> Source:
    """Return the data set at a path, or that of an object in memory."""
    if query.format_name in _UNSUPPORTED_FORMATS:
        raise DataError(f"format={query.format_name!r} is not supported yet")
    if query.format_name not in (None, *FORMATS):
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, got {query.format_name!r}")
    if not isinstance(location, str | os.PathLike):
        return open_object(location)
    path = Path(os.fsdecode(location)).expanduser().absolute()
    lister = DirectoryLister(path)
    with wrap_read_errors(path):
        if not path.exists():
            raise DataError(f"{path} does not exist")
        source = _find_with_sibling_splits(path, query, lister) or (
            _find_in_directory(path, query, lister) if path.is_dir() else _open_file(path, query)
        )
    lister.save_listings()
    if source.error:
        raise source.error
    return source


def _find_in_directory(directory: Path, query: Query, lister: Lister) -> Source:
    if sources := _list_sources(directory, query, lister):
        return select_source(directory, sources, query.name)
    formats = query.format_name or ", ".join(entry.title for entry in FORMATS.values())
    contents = describe_directory(directory)
    raise DataError(f"there is no data set ({formats}) in {directory}. {contents}")


def _list_sources(directory: Path, query: Query, lister: Lister) -> list[Source]:
    listing, formats = Listing(directory, query, lister), FORMATS.values()
    forced_listing = listing._replace(is_format_forced=True)
    if forced := FORMATS.get(query.format_name or ""):
        if forced.scans_tree:
            return forced.find_sources(forced, forced_listing)
        return search_directory(listing, [forced]) or search_directory(forced_listing, [forced])
    sources = search_directory(listing, [entry for entry in formats if not entry.scans_tree])
    if any(source.is_definite_match and source.format.is_self_contained for source in sources):
        return sources
    trees = [s for entry in formats if entry.scans_tree for s in entry.find_sources(entry, listing)]
    if not trees:
        return sources or search_directory(forced_listing, [f for f in formats if f.is_fallback])
    label_tables = {path for tree in trees for path in tree.label_tables}
    competing = [
        source
        for source in sources
        if (source.is_definite_match or source.format.is_fallback)
        and all(label_tables.isdisjoint(handle.files) for handle in source.splits.values())
        and source.may_contain_images()
    ]
    return competing + [tree for tree in trees if tree.is_definite_match or not competing]


def _find_with_sibling_splits(path: Path, query: Query, lister: Lister) -> Source | None:
    """Return the data set that `path` is one split of, so that it gets the same class indices."""
    for split_path in [path, *path.parents[: 2 + path.is_file()]]:
        with contextlib.suppress(DataError, OSError):  # The path is then loaded on its own.
            if source := _find_parent_source(path, split_path, query, lister):
                return source
        # In `test/data/images` and `seg_test/seg_test`, the inner directories are not classes.
        name, parent = parse_name(split_path.name), parse_name(split_path.parent.name)
        is_inner = name.dataset_name in ("", parent.dataset_name)
        if split_path.is_dir() and not (is_inner and name.split in (None, parent.split)):
            break
    return None


def _find_parent_source(
    path: Path, split_path: Path, query: Query, lister: Lister
) -> Source | None:
    """Return the data set in the parent of `split_path`, if `path` is exactly one of its splits."""
    if not (siblings := _list_related_entries(path, split_path, lister)):
        return None

    def list_related(directory: Path) -> list[os.DirEntry[str]]:
        return siblings if directory == split_path.parent else lister(directory)

    def is_match(source: Source, handle: SplitHandle) -> bool:
        if path.is_file():  # A file of arrays stands for its pair of files, a shard for itself.
            is_whole_split = source.format.has_paired_files or len(handle.files) == 1
            return is_whole_split and path in handle.files
        if handle.directory != split_path or split_path == path:
            return handle.directory == path
        data_files = set(map(str, handle.files)) - set(map(str, source.label_tables))
        inner_files = (file for file in data_files if file.startswith(f"{split_path}{os.sep}"))
        return all(file.startswith(f"{path}{os.sep}") for file in inner_files)

    sibling_query = query._replace(name=None, split=split_path.name)
    for source in _list_sources(split_path.parent, sibling_query, list_related):
        matches = [split for split, handle in source.splits.items() if is_match(source, handle)]
        if len(matches) != 1 or not (len(source.splits) > 1 or source.label_tables):
            continue
        is_paired = source.format.has_paired_files
        # The classes of such files show only on reading them.
        is_unnamed = (is_paired or source.format.uses_sidecars) and not find_split_word(
            split_path.name
        )
        if is_unnamed and not SplitReader(source, query.options).is_related_to_train(*matches):
            return None
        source.default_split = matches[0]
        source.is_single_split = path.is_dir() or is_unnamed or not is_paired
        return source
    return None


def _list_related_entries(path: Path, split_path: Path, lister: Lister) -> list[os.DirEntry[str]]:
    """Return the siblings of `split_path` that may belong to its data set, by their names.

    The parent may be a home directory, so its other subdirectories are not scanned.
    """
    entries = lister(split_path.parent)
    if any(entry.name == "dataset_dict.json" for entry in entries):
        return entries if (split_path / "state.json").exists() else []
    split_word = find_split_word(split_path.name)
    if split_path.is_file():
        files = [e for e in entries if e.is_file() and not has_image_suffix(e.name)]
        others = [Path(e) for e in files if e.name != path.name and find_split_word(e.name)]
        is_related = any(split_word or other.suffix == path.suffix for other in others)
        return files if is_related else []
    splits = assign_split_names([entry.name for entry in entries if entry.is_dir()])
    standard = {split: name for name, split in splits.items() if split in STANDARD_SPLITS}
    has_table = any(
        entry.is_file() and parse_name(entry.name).split == splits.get(split_path.name)
        for entry in entries
    )
    if not (standard.keys() - {split_word} or (has_table and split_word)):
        return []
    if not split_word:  # Only classes or data files in common with "train" show that it is a split.
        if "train" not in standard:
            return []
        train = split_path.parent / standard["train"]
        directory = path if path.is_dir() else path.parent
        candidates = {train, train / train.name, train / directory.name}
        names = {entry.name for other in candidates if other.is_dir() for entry in lister(other)}
        if not any(e.name in names and not has_image_suffix(e.name) for e in lister(directory)):
            return []
    return [
        entry
        for entry in entries
        if entry.name == split_path.name
        or (find_split_word(entry.name) if entry.is_dir() else not has_image_suffix(entry.name))
    ]


def _open_file(path: Path, query: Query) -> Source:
    source_format = FORMATS.get(query.format_name or "") or _detect_file_format(path)
    if source_format.open_file:
        return source_format.open_file(source_format, path)
    if not (source_format.filename_pattern or source_format.signatures):
        raise DataError(f"format={source_format.name!r} needs a directory, but {path} is a file")
    if source := find_file_source(path, source_format):
        return source
    raise DataError(f"{path} holds no array of images")


def _detect_file_format(path: Path) -> SourceFormat:
    with path.open("rb") as file:
        first_bytes = file.read(256)
    for entry in FORMATS.values():
        is_name_match = entry.filename_pattern and entry.filename_pattern.fullmatch(path.name)
        if is_name_match or first_bytes.startswith(entry.signatures):
            return entry
    check_expected_format(path, first_bytes.removeprefix(GZIP_SIGNATURE), "a data set")
    if first_bytes.startswith(_BINARY_SIGNATURES):
        raise DataError(
            f"{path} is not a data set by itself, or its name does not tell its format: "
            "pass its directory, or format="
        )
    return next(entry for entry in FORMATS.values() if entry.is_fallback)
