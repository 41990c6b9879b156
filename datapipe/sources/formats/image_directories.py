"""Image directories: one for each class, with or without split directories, or one flat one."""

import contextlib
import functools
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from datapipe.core.columns import Column
from datapipe.core.errors import DataError
from datapipe.core.sorting import get_natural_sort_key
from datapipe.sources.files import format_name_list
from datapipe.sources.images.annotation_formats import reject_annotations
from datapipe.sources.images.listing import sort_naturally
from datapipe.sources.images.tree import DirectoryTree, is_container_name
from datapipe.sources.path_list import PathList, concatenate_paths
from datapipe.sources.source import (
    CachePolicy,
    Listing,
    ReadOptions,
    Source,
    SourceFormat,
    SplitData,
    SplitHandle,
    wrap_labels,
    wrap_paths,
)
from datapipe.sources.split_names import (
    STANDARD_SPLITS,
    assign_split_names,
    find_possible_classes,
    find_split_word,
    get_standard_split,
    parse_name,
)

if TYPE_CHECKING:
    from datapipe.sources.tables.table_assignments import TableAssignments

# Beside a single "train" directory, these show that it is a split and not a class of vehicles.
_AUXILIARY_NAME = re.compile(
    r"pred(iction)?s?|docs?|assets|figures|samples?|examples?|results?|outputs?", re.I
)


def _find_sources(source_format: SourceFormat, listing: Listing) -> list[Source]:
    """Return the one data set of all images under the directory, or none if it has no images."""
    root, options = DirectoryTree.scan(listing.directory, listing.lister), listing.query.options
    if not (root.images or root.children):
        return []
    source = Source(source_format, "images", root.path, is_definite_match=bool(root.children))
    try:
        detects_annotations = not listing.is_format_forced or options.masks is False
        mask_directories = reject_annotations(root, options) if detects_annotations else []
        catalog = _Catalog(root, mask_directories, options, listing.query.split)
    except DataError as error:
        source.error = error
        return [source]
    source.label_tables, source.aliases = catalog.table_paths, catalog.aliases
    source.is_definite_match |= bool(source.label_tables)
    source.splits = {split: catalog.create_handle(split) for split in catalog.split_images}
    return [source]


def _are_split_directories(
    tree: DirectoryTree, options: ReadOptions, requested_split: str | None
) -> bool:
    """Return whether the children of `tree` are splits, as opposed to classes.

    Raises:
        DataError: They could be either.
    """
    children = tree.children
    words = {name: word for name in children if (word := find_split_word(name))}
    if not words:
        return False
    classes = [n for n in find_possible_classes(children) if not _AUXILIARY_NAME.fullmatch(n)]
    if not classes or len(children) == 1:
        return True
    standard = [n for n, split in assign_split_names(children).items() if split in STANDARD_SPLITS]
    unrelated = [name for name in classes if name not in words]
    if requested_split in classes and (standard or not unrelated):
        return True
    is_nested = any(len(children[name].unwrap().children) > 1 for name in words)
    are_classes_requested = options.label_column == "folder"
    if len(standard) > 1 or sum(bool(get_standard_split(name)) for name in words) > 1:
        if is_nested or len(unrelated) <= len(words):
            return True
    elif not unrelated:
        if len(set(words.values())) == 1:  # "freight_train" and "passenger_train"
            return is_nested and not are_classes_requested
        return is_nested or len(classes) < len(children)
    elif not (standard and len(children[standard[0]].unwrap().children) > 1):
        return False
    if are_classes_requested:
        return False
    name = min(standard or words)
    raise DataError(
        f"{name!r} in {tree.path} could be a split, or a class beside "
        f"{format_name_list(sorted(unrelated))}: pass label_column='folder' if these are classes, "
        f"or else load {children[name].path}"
    )


def _name_splits(directory_names: Collection[str]) -> dict[str, str]:
    """Return each directory's split. Neither "color_train" nor "gray_train" is "train"."""
    splits = assign_split_names(directory_names)
    qualifiers = {
        name: parse_name(name).dataset_name for name in splits if find_split_word(name) == "train"
    }
    selected = next((qualifiers[name] for name in qualifiers if splits[name] == "train"), "")
    is_certain = "train" in directory_names or all(selected in q for q in qualifiers.values())
    return splits if is_certain else {name: name for name in splits}


def _transpose_splits(tree: DirectoryTree) -> dict[str, DirectoryTree]:
    """Return the splits of a `class/split/image` layout, as if it were `split/class/image`."""
    names = {name for child in tree.children.values() for name in child.children}
    if any(child.images for child in tree.children.values()) or len(names) < 2:
        return {}
    if not all(map(find_split_word, names)) or len(find_possible_classes(names)) == len(names):
        return {}
    return {
        name: DirectoryTree(
            tree.path / "*" / name,
            children={c: t.children[name] for c, t in tree.children.items() if name in t.children},
        )
        for name in names
    }


class _Samples(NamedTuple):
    paths: Sequence[str]
    labels: Column | None
    errors: dict[str, str]  # Unusable images and table rows, with the cause.


class _Catalog:
    """The images of each split, and their labels. No image is opened."""

    def __init__(
        self,
        root: DirectoryTree,
        mask_directories: Sequence[str],
        options: ReadOptions,
        requested_split: str | None,
    ) -> None:
        self._root, self._mask_directories, tree = root, mask_directories, root.unwrap()
        self._allows_nesting = options.label_column == "folder"
        has_splits = _are_split_directories(tree, options, requested_split)
        directories = tree.children if has_splits else _transpose_splits(tree)
        self.aliases = _name_splits(directories)
        self._directories = {self.aliases[name]: child for name, child in directories.items()}
        split_trees = {split: child.unwrap() for split, child in self._directories.items()}
        self._split_trees = split_trees or {"train": tree}
        self._class_trees = {s: t for s, t in self._split_trees.items() if self._has_classes(t)}
        self.split_images = {split: t.list_images() for split, t in self._split_trees.items()}
        self.table_paths: Sequence[Path] = ()
        self._assignments: TableAssignments | None = None
        if options.annotations or (options.annotations is None and root.other_files):
            from datapipe.sources.tables import table_assignments

            lists = {split: list(images) for split, images in self.split_images.items()}
            self._assignments = table_assignments.TableAssignments(
                root, self._directories, lists, self._find_classes(), options
            )
            self.table_paths = self._assignments.table_paths
            self.split_images = dict(self._assignments.split_images)

    def _has_classes(self, tree: DirectoryTree) -> bool:
        """Return whether the children are classes. A single one named "images" is not."""
        if len(tree.children) != 1:
            return bool(tree.children)
        [name] = tree.children
        is_class_elsewhere = any(
            name in other.children and len(other.children) > 1
            for other in self._split_trees.values()
        )
        return is_class_elsewhere or not is_container_name(name)

    def _find_classes(self) -> dict[str, str]:
        """Return the class of each image, where the directories are unambiguous."""
        classes: dict[str, str] = {}
        shared_names = {
            n for t in self._class_trees.values() if len(t.children) > 1 for n in t.children
        }
        for tree in self._class_trees.values():
            with contextlib.suppress(DataError):
                _check_class_directories(tree)
                for name in shared_names.intersection(tree.children):
                    classes |= dict.fromkeys(tree.children[name].list_images(), name)
        return classes

    def create_handle(self, split: str) -> SplitHandle:
        directory = self._directories.get(split)
        return SplitHandle(
            functools.partial(self._read_split, split),
            concatenate_paths(
                [self._root.images, self.split_images[split], [*map(str, self.table_paths)]]
            ),
            CachePolicy.ALWAYS,
            functools.partial(self._read_classes, split),
            directory=directory.path if directory else None,
            read_encoded=functools.partial(self._read_encoded, split),
        )

    def _read_classes(self, split: str, options: ReadOptions) -> Column | None:
        if not self.table_paths and split in self._class_trees and options.label_column is None:
            _check_class_directories(self._class_trees[split])
            return wrap_labels(np.array(list(self._class_trees[split].children), object))
        return self._list_samples(split, options).labels or wrap_labels(np.empty(0))

    def _read_split(self, split: str, options: ReadOptions) -> SplitData:
        from datapipe.sources.images.decoding import decode_images

        samples = self._list_samples(split, options)
        paths, source_name = samples.paths, self._split_trees.get(split, self._root).path
        data, row_indices = decode_images(
            source_name, paths, len(paths), paths.__getitem__, options, samples.errors
        )
        data = data._replace(optional_columns=wrap_paths(paths, row_indices))
        return self._add_annotations(split, samples, data, row_indices)

    def _read_encoded(
        self, split: str, options: ReadOptions, has_size_mismatch: bool
    ) -> SplitData | None:
        from datapipe.sources.images.decoding import check_errors
        from datapipe.sources.photos.selection import select_encoded_files

        samples = self._list_samples(split, options)
        if not (
            data := samples.paths
            and select_encoded_files(samples.paths, options, has_size_mismatch)
        ):
            return None
        check_errors(self._split_trees.get(split, self._root).path, samples.errors, options, True)
        data = data._replace(skipped=samples.errors)
        return self._add_annotations(split, samples, data, slice(None))

    def _add_annotations(
        self, split: str, samples: _Samples, data: SplitData, row_indices: Any
    ) -> SplitData:
        """Return the split with its labels, its tables, and the images that it leaves out."""
        paths, labels, errors = samples
        others = [images for name, images in self.split_images.items() if name != split]
        unused = self._root.list_images()
        if self._assignments or len(unused) != len(paths) + sum(map(len, others)):
            used = set(paths).union(errors, *others)
            unused = [image for image in unused if image not in used]
        else:  # Without tables, no image is in two splits.
            unused = []
        skipped = dict.fromkeys(unused, "it is in no class or split directory")
        skipped |= dict.fromkeys(self._mask_directories, "masks=False omits this mask directory")
        data = data.add_columns({"label": labels}, row_indices)
        if self._assignments:
            data = data.add_tables(self._assignments.store_tables(paths), row_indices)
        return data._replace(skipped={**skipped, **data.skipped})

    def _list_samples(self, split: str, options: ReadOptions) -> _Samples:
        images, assignments = self.split_images[split], self._assignments
        requested = options.label_column
        samples = None
        if requested is False:
            samples = _Samples(_sort_paths(images), None, {})
        elif requested in (None, "folder"):
            samples = self._label_by_directory(split, is_required=requested == "folder")
        has_class_directories = samples is not None
        if assignments and requested is None:
            assignments.class_aliases  # noqa: B018 (It raises on a contradiction.)
        if samples is None and assignments:
            samples = _Samples(*assignments.find_labels(split, _sort_paths(images)))
            if samples.labels is None and not samples.errors:
                samples = self._label_by_directory(split, is_required=True) or samples
        elif samples is None and requested not in (None, "folder"):
            raise DataError(f"label_column={requested!r} requires a table that names the images")
        samples = samples or _Samples(_sort_paths(images), None, {})
        if assignments:
            samples.errors.update(assignments.list_errors(split, has_class_directories))
        return samples

    def _label_by_directory(self, split: str, is_required: bool) -> _Samples | None:
        """Return None without class directories, or if they are ambiguous and tables exist."""
        # Only a table can move an image to another split than its directory's.
        image_set = set(self.split_images[split]) if self.table_paths else None
        trees = [
            tree
            for name, tree in self._class_trees.items()
            if (
                name == split if image_set is None else not image_set.isdisjoint(tree.list_images())
            )
        ]
        is_required |= not self._assignments
        if not trees:
            return None
        try:
            for tree in trees:
                _check_class_directories(tree, self._allows_nesting)
        except DataError:
            if is_required:
                raise
            return None
        children = [(name, child) for tree in trees for name, child in tree.children.items()]
        if len(children) == 1 and not is_required:
            return None
        children.sort(key=lambda entry: get_natural_sort_key(entry[0]))
        parts = [_sort_paths(child.list_images()) for _, child in children]
        if image_set is not None:
            parts = [[path for path in part if path in image_set] for part in parts]
        names = np.array([name for name, _ in children], object).repeat(list(map(len, parts)))
        return _Samples(concatenate_paths(parts), wrap_labels(names), {})


def _check_class_directories(tree: DirectoryTree, allows_nesting: bool = False) -> None:
    children, names = tree.children.values(), sorted(tree.children, key=get_natural_sort_key)
    if len(tree.images) >= sum(len(t.images) for child in children for t in child.walk()):
        raise DataError(
            f"{tree.path} has {len(tree.images):,} images directly beside the directories "
            f"{format_name_list(names)}: move them into class directories, or pass "
            "label_column=False"
        )
    inner_names = [set(child.children) for child in children if not child.images]
    is_nested = len(inner_names) == len(names) > 1 and len(set.intersection(*inner_names)) > 1
    if is_nested and not allows_nesting:
        raise DataError(
            f"the directories {format_name_list(names)} of {tree.path} all have the same "
            "subdirectories, so the class level is ambiguous: load one of them, or pass "
            "label_column='folder' for the outer ones"
        )


def _sort_paths(paths: Sequence[str]) -> Sequence[str]:
    if isinstance(paths, PathList) and len(paths.blocks) == 1:  # It is one directory's listing.
        return paths
    directory = os.path.dirname(os.path.commonprefix(list(paths)))  # noqa: RUF071
    return [directory + name for name in sort_naturally([p[len(directory) :] for p in paths])]


FORMATS = [
    SourceFormat(
        "images", "image folder", _find_sources, scans_tree=True, may_have_split_column=False
    )
]
