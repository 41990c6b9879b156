"""Finding the image files under a directory, and looking them up by the names in tables."""

import functools
import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from datapipe.core.errors import DataError
from datapipe.sources.files import (
    COMMON_IMAGE_SUFFIXES,
    IMAGE_SUFFIXES,
    wrap_read_errors,
)
from datapipe.sources.images.listing import ImageEntries
from datapipe.sources.path_list import PathList, concatenate_paths
from datapipe.sources.source import Lister
from datapipe.sources.split_names import get_standard_split, parse_name

_TEXT_SUFFIXES = {"csv", "json", "txt", "xml"}  # Not opened: there may be one for each image.
_SIGNATURES = b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"II*\0", b"MM\0*"
_CONTAINER_NAMES = {"", "all", "photos", "pictures", "unknown", "unlabeled", "unlabelled"}
_MAX_DEPTH = 32
_MAX_WRAPPER_IMAGES = 3  # A wrapper directory may contain a few figures.


def is_container_name(name: str) -> bool:
    """Return whether a directory's name is generic, as "images" is, and so names no class."""
    return parse_name(name).dataset_name in _CONTAINER_NAMES


def get_stem(path: str) -> str:
    name = path.replace("/", os.sep).rpartition(os.sep)[2]  # `os.path` takes five times as long.
    return name.rpartition(".")[0] or name


def _is_image(entry: os.DirEntry[str]) -> bool:
    suffix = entry.name.rpartition(".")[2].lower()
    if suffix in IMAGE_SUFFIXES:
        return entry.is_file() or entry.is_symlink()  # A broken link is a broken image.
    if suffix in _TEXT_SUFFIXES or not entry.is_file():
        return False
    with wrap_read_errors(entry.path), open(entry, "rb") as file:
        first_bytes = file.read(12)
    return first_bytes.startswith(_SIGNATURES) or first_bytes[8:] == b"WEBP"


@dataclass(eq=False)
class DirectoryTree:
    """The images of a directory, and its subdirectories that contain images."""

    path: Path
    images: Sequence[str] = ()  # A `PathList` is in natural order.
    children: dict[str, "DirectoryTree"] = field(default_factory=dict)
    other_files: list[str] = field(default_factory=list)  # At any depth.

    @classmethod
    def scan(
        cls, path: Path, lister: Lister, ancestors: frozenset[str] = frozenset()
    ) -> "DirectoryTree":
        if len(ancestors) > _MAX_DEPTH:
            raise DataError(f"{path} is more than {_MAX_DEPTH} directories deep")
        if isinstance(entries := lister(path), ImageEntries):
            names = entries.names
            return cls(path, PathList([(os.path.join(path, ""), names, names.count("\0") + 1)]))
        tree, real_path = cls(path), os.path.realpath(path)
        tree.images = images = list[str]()
        for entry in [] if real_path in ancestors else entries:  # Links may form a cycle.
            if entry.name.endswith(COMMON_IMAGE_SUFFIXES) and entry.is_file():
                images.append(entry.path)
            elif entry.is_dir():
                child = cls.scan(Path(entry), lister, ancestors | {real_path})
                tree.other_files += child.other_files
                if child.images or child.children:
                    tree.children[entry.name] = child
            elif _is_image(entry):
                images.append(entry.path)
            elif entry.is_file():
                tree.other_files.append(entry.path)
        return tree

    def walk(self) -> Iterator["DirectoryTree"]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def list_images(self) -> Sequence[str]:
        return concatenate_paths([tree.images for tree in self.walk()])

    def remove_images(self, images: Collection[str]) -> None:
        self.images = [image for image in self.images if image not in images]
        for child in self.children.values():
            child.remove_images(images)
        self.children = {n: c for n, c in self.children.items() if c.images or c.children}

    def unwrap(self) -> "DirectoryTree":
        """Return the tree without the wrapper directories that archives add."""
        if len(self.children) != 1 or len(self.images) > _MAX_WRAPPER_IMAGES:
            return self
        [(name, child)] = self.children.items()
        is_split = parse_name(name).split not in (None, get_standard_split(self.path.name))
        has_classes = any(len(tree.children) > 1 for tree in child.walk()) or (
            bool(child.children) and is_container_name(name)
        )
        is_wrapper = name == self.path.name or (has_classes and not is_split)
        return child.unwrap() if is_wrapper else self


def _normalize_path(path: str) -> str:
    path = path.lower().replace("\\", "/")
    return path if path.isascii() else unicodedata.normalize("NFC", path)


def _remove_suffix(path: str) -> str:
    """Remove an image suffix from a normalized path."""
    stem, dot, suffix = path.rpartition(".")
    return stem if dot and suffix in IMAGE_SUFFIXES else path


def get_name_key(path: str) -> str:
    """Return the file name in lowercase, without its directory, suffix and zero padding."""
    return _remove_suffix(_normalize_path(path).rpartition("/")[2]).lstrip("0")


class ImageIndex:
    """Matches a table cell to the images that share the longest path tail, in constant time."""

    def __init__(self, root: Path, images: Sequence[str]) -> None:
        self.images, self._image_set = images, set(images)
        self._root_length = len(str(root).rstrip(os.sep)) + 1
        self._tail_indexes: dict[tuple[int, bool], dict[str, list[str]]] = {}

    @functools.cached_property
    def _paths(self) -> list[str]:
        return [_normalize_path(image[self._root_length :]) for image in self.images]

    @functools.cached_property
    def _directory_names(self) -> set[str]:
        directories = {path.rpartition("/")[0] for path in self._paths}
        return {name for directory in directories for name in directory.split("/")}

    @functools.cached_property
    def _max_depth(self) -> int:
        return max(path.count("/") for path in self._paths) + 1

    @functools.cached_property
    def by_name_key(self) -> dict[str, list[str]]:
        images = defaultdict(list)
        for image, path in zip(self.images, self._paths, strict=True):
            images[_remove_suffix(path.rpartition("/")[2]).lstrip("0")].append(image)
        return dict(images)

    def _find_by_tail(self, components: Sequence[str], has_suffix: bool) -> Sequence[str]:
        depth, get_key = len(components), str if has_suffix else _remove_suffix
        if (index := self._tail_indexes.get((depth, has_suffix))) is None:
            index = self._tail_indexes[depth, has_suffix] = defaultdict(list)
            for image, path in zip(self.images, self._paths, strict=True):
                index[get_key("/".join(path.rsplit("/", depth)[-depth:]))].append(image)
        return index.get(get_key("/".join(components)), ())

    def find_images(self, cell: str, table_directory: str) -> Sequence[str]:
        """Return the images that a cell could name. Several images make it ambiguous."""
        if (path := f"{table_directory}{os.sep}{cell}") in self._image_set:
            return [path]
        if cell.startswith("..") and (path := os.path.normpath(path)) in self._image_set:
            return [path]
        if len(named := self._tail_indexes.get((1, True), {}).get(cell, ())) == 1:
            return named  # The usual case: a unique file name, already in normal form.
        components = [c for c in _normalize_path(cell).split("/") if c not in ("", ".", "..")]
        for depth in range(min(len(components), self._max_depth), 0, -1):
            tail = components[-depth:]
            if matches := self._find_by_tail(tail, True) or self._find_by_tail(tail, False):
                if len(matches) == 2:  # They may differ only in letter case.
                    name = cell.replace("\\", "/").rpartition("/")[2]
                    exact = [match for match in matches if os.path.basename(match) == name]
                    matches = exact or matches
                return matches
            if depth > 1 and tail[0] in self._directory_names:
                return ()  # The directory exists, so a file in another directory is no match.
        is_number = len(components) == 1 and _remove_suffix(components[0]).isdecimal()
        return self.by_name_key.get(get_name_key(cell), ()) if is_number else ()
