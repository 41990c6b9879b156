""".npy and .npz files: Keras's and MedMNIST's archives, and pairs. Nothing is unpickled."""

import contextlib
import functools
import math
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipe.core.columns import Column
from datapipe.core.errors import DataError
from datapipe.sources.classes import is_class_map_name
from datapipe.sources.files import NUMPY_NAME, format_name_list
from datapipe.sources.npy import ID_SUFFIX, StoredArray, list_keys
from datapipe.sources.pixels import (
    FEATURE_NAME,
    MAX_SAMPLE_VALUES,
    are_image_rows,
    classify_names,
    convert_to_unscaled,
    reshape_images,
)
from datapipe.sources.source import (
    ID_PREFIX,
    Listing,
    PixelSample,
    ReadOptions,
    Source,
    SourceFormat,
    SplitData,
    SplitHandle,
    wrap_images,
    wrap_text,
)
from datapipe.sources.split_names import STANDARD_SPLITS, ParsedName, group_by_split, parse_name
from datapipe.sources.tables.columns import (
    check_label_values,
    find_named_labels,
    is_split_name,
    parse_split_columns,
)

_AUXILIARY_NAME = re.compile(r"(.*-)?(weights?|lengths?|folds?|timestamps?|index|indices|mean|std)")
_MASK_NAME = re.compile(r"masks?|seg|segmentations?|annotations?")


def _find_sources(source_format: SourceFormat, listing: Listing) -> list[Source]:
    names: dict[StoredArray, ParsedName] = {}
    for path in listing.paths:
        if (listing.is_format_forced or NUMPY_NAME.fullmatch(path.name)) and path.is_file():
            with contextlib.suppress(DataError):  # Reading it reports the error.
                names |= _name_arrays(path)
                continue
            names[StoredArray(path)] = parse_name(path.name)
    groups = group_by_split(names)
    # Arrays without images, such as `y_train_coarse` or `train_idx`, are no split of their own.
    for key, arrays in list(groups.items()):
        (name, split), base_split = key, (key[1] or "").partition("_")[0]
        if split and not any(_is_image_array(array, split == base_split) for array in arrays):
            candidates = (name, base_split), (name, "all"), (name, None)
            owner = next((other for other in candidates if other != key and other in groups), None)
            if owner and (owner[1] == base_split or not any(array.role for array in arrays)):
                # Beside a stored test split, `train_idx` alone can leak no evaluation sample.
                test_arrays = groups.get((name, "test")) if split == "train" else None
                is_unused = test_arrays and not any(array.is_row_list for array in test_arrays)
                groups[owner] += [a for a in groups.pop(key) if not (is_unused and a.is_row_list)]
    sources: dict[str, Source] = {}
    for (name, split), arrays in groups.items():
        has_images = any(array.role == "images" for array in arrays)
        has_siblings = any(other[0] == name and other[1] != split for other in groups)
        if split == "all" and (name, "train") not in groups:
            split = "train"
        elif has_siblings and not has_images and split not in STANDARD_SPLITS:
            continue  # Class names or statistics beside the splits.
        source = sources.setdefault(
            name, Source(source_format, name, listing.directory, is_definite_match=False)
        )
        if (name, "train") in groups and split != "train":
            arrays = _remove_unmatched_arrays(arrays, groups[name, "train"])
        source.splits[split or "train"] = SplitHandle(
            functools.partial(_read, arrays),
            list(dict.fromkeys(array.path for array in arrays)),
            read_classes=functools.partial(_read_labels, arrays),
            sample_pixels=functools.partial(_sample_pixels, arrays),
        )
        source.is_definite_match |= has_images
    # `labels.npy` beside `digits.npy` is a sidecar, and not a second data set.
    named = {n for (n, _), arrays in groups.items() if any(a.role != "labels" for a in arrays)}
    return [source for name, source in sources.items() if name in named or not named]


def _remove_unmatched_arrays(
    arrays: list[StoredArray], train_arrays: list[StoredArray]
) -> list[StoredArray]:
    """Remove arrays such as `test_weights`, unless the train split has no named labels."""
    if not any(array.role == "labels" for array in train_arrays):
        return arrays
    if [array.role for array in arrays if array.role in ("images", "labels")] != ["images"]:
        return arrays
    return [
        array
        for array in arrays
        if array.role
        or _MASK_NAME.fullmatch(array.qualifier)
        or array.is_row_list
        or is_split_name(array.descriptive_name)
        or find_named_labels([array.qualifier])
    ]


def _is_image_array(array: StoredArray, may_be_unnamed: bool) -> bool:
    """Return whether the name says images or, if `may_be_unnamed`, says only the split."""
    if array.role or not may_be_unnamed:
        return array.role == "images"
    return parse_name(array.name).split is not None and not array.is_row_list


def _name_arrays(path: Path) -> dict[StoredArray, ParsedName]:
    """Return each array of a file, with the data set name of the file and the split of the key."""
    file_name = parse_name(path.name)
    if not zipfile.is_zipfile(path):
        array = StoredArray(path)
        if array.role == "ids":  # `test_ids` belongs to the split `test`.
            prefix, qualifier = (ID_SUFFIX.sub("", part) for part in file_name[2:])
            file_name = ParsedName(file_name.split, None, prefix, qualifier)
        return {array: file_name}
    keys = list_keys(path)
    key_names = {key: parse_name(key) for key in keys}
    key_names |= {
        k: key_names[k]._replace(role=None) for k in keys if StoredArray(path, k).role == "ids"
    }
    has_splits = any(name.split and name.role == "images" for name in key_names.values())
    # The prefix of `x_extra` names a split, but those of `fine_labels` and `weights` do not.
    image_names = {(n.split, n.dataset_name) for n in key_names.values() if n.role == "images"}
    train_names = {dataset_name for split, dataset_name in image_names if split == "train"}
    names = {}
    for key, name in key_names.items():
        if name.dataset_name in ("names", "name", "class-names", "classnames"):
            continue
        is_qualified = (name.split, name.dataset_name) in image_names and "" in train_names
        qualifier = name.dataset_name if is_qualified else ""
        if name.split:
            name = ParsedName(name.split, name.role, file_name.dataset_name, qualifier)
        elif has_splits and qualifier:
            name = ParsedName(None, name.role, f"{file_name.dataset_name}-{qualifier}", "")
        else:
            name = file_name
        names[StoredArray(path, key)] = name
    return names


def _select_array(
    arrays: Sequence[StoredArray], role: str, requested: object
) -> StoredArray | None:
    """Select by the user's option, else by name, else by shape."""
    option, names = f"{role[:-1]}_column", [array.name for array in arrays]
    if requested is not None:
        # `y_train_coarse` also selects `y_test_coarse`.
        words = parse_name(str(requested))[1:]
        matches = [array for array in arrays if array.name == requested]
        matches = matches or [array for array in arrays if parse_name(array.name)[1:] == words]
        if len(matches) == 1:
            return matches[0]
        raise DataError(
            f"{option}={requested!r} is none of the arrays of {arrays[0].path}: "
            f"{format_name_list(names)}"
        )
    found = [array for array in arrays if array.role == role]
    unnamed = [
        array
        for array in arrays
        if (array.role is None or (array.name.startswith("arr_") and array.role != "ids"))
        and not (array.is_row_list or is_split_name(array.descriptive_name))
        and not _AUXILIARY_NAME.fullmatch(array.qualifier)
    ]
    if len(found) != 1 and unnamed and set(found) <= set(unnamed):
        found = [
            array
            for array in unnamed
            if (shape := array.read_shape())
            and (math.prod(shape[1:]) > 1) == (role == "images")
            and (array.role in (None, role) or len(unnamed) > 1)
        ]
    if len(found) > 1:
        raise DataError(
            f"{found[0].path} has several arrays that could be the {role}: "
            f"pass {option}= one of {format_name_list([array.name for array in found])}"
        )
    return found[0] if found else None


def _select_images(arrays: Sequence[StoredArray], options: ReadOptions) -> StoredArray:
    if selected := _select_array(arrays, "images", options.image_column):
        return selected
    raise DataError(f"there are no images in {arrays[0].path.parent} to go with {arrays[0]}")


def _read_labels(arrays: Sequence[StoredArray], options: ReadOptions) -> Column | None:
    if options.label_column is False:
        return None
    selected = _select_array(arrays, "labels", options.label_column)
    if not (selected and (labels := check_label_values(selected, selected.read_values(), options))):
        return None
    # An archive's class names describe its default labels, not others such as `coarse_labels`.
    if selected.key and labels.values.dtype.kind in "iu" and options.label_column is None:
        for key in filter(is_class_map_name, list_keys(selected.path)):
            with contextlib.suppress(DataError):  # The names may be pickled.
                names = StoredArray(selected.path, key).read_values()
                if names.dtype == object and labels.values.max(initial=0) < len(names):
                    return labels.replace_field(class_names=tuple(names))
    return labels


def _sample_pixels(arrays: Sequence[StoredArray], options: ReadOptions) -> PixelSample:
    array = _select_images(arrays, options)
    values = array.read_first_values(MAX_SAMPLE_VALUES)
    if not values.size or values.dtype.kind not in "biuf":
        raise DataError(f"{array} holds no pixels")
    placeholder = np.broadcast_to(values[0], array.read_shape())
    return PixelSample(reshape_images(array, placeholder, options).shape, values)


def _read(arrays: Sequence[StoredArray], options: ReadOptions) -> SplitData:
    selected = _select_images(arrays, options)
    _check_unused_arrays(arrays, selected, options)
    images, labels = selected.read(), _read_labels(arrays, options)
    if images.dtype.kind not in "biuf":
        raise DataError(f"{selected} holds {images.dtype}, not numbers")
    if images.ndim != 2 or not images.size or options.image_shape or _are_images(selected, images):
        images = reshape_images(selected, images, options)
    else:
        images = convert_to_unscaled(images)
    if labels and labels.values.shape == (1, len(images)):  # MATLAB stores a row vector.
        labels = labels.replace_values(labels.values[0])
    if labels and labels.row_count != len(images):
        raise DataError(
            f"{selected} holds {len(images):,} images, but there are {labels.row_count:,} labels"
        )
    columns = {"label": labels}
    for array in arrays:
        name = array.descriptive_name
        if (is_split_name(name) or array.role == "ids") and array.read_shape() == (len(images),):
            cells = list(map(str, array.read_values().tolist()))
            if array.role == "ids":
                columns[ID_PREFIX + array.qualifier.removesuffix("s")] = wrap_text(cells)
            else:
                columns["split"] = wrap_text(parse_split_columns(array, {name: cells}).row_splits)
    return SplitData({"image": wrap_images(images)}).add_columns(columns)


def _are_images(array: StoredArray, rows: NDArray[Any]) -> bool:
    name = array.descriptive_name
    # A file's name may be that of the data set, which says nothing about the values.
    name_class = "pixels" if classify_names([name]) == "pixels" else "anonymous"
    return are_image_rows(rows, "other" if FEATURE_NAME.search(name) else name_class, rows.dtype)


def _check_unused_arrays(
    arrays: Sequence[StoredArray], images: StoredArray, options: ReadOptions
) -> None:
    for array in arrays if options.image_column is None else ():
        if array.is_row_list and not parse_name(images.name).split:
            raise DataError(
                f"{array} selects a split of {images.name!r}, and may count from 0 or from 1: "
                f"pass image_column={images.name!r} to load every row, and call subset()"
            )
        is_mask = options.masks is None and _MASK_NAME.fullmatch(
            parse_name(array.name).dataset_name
        )
        if is_mask and options.label_column != array.name and len(array.read_shape()) > 2:
            raise DataError(
                f"{array} holds segmentation masks, which are not supported yet: "
                "pass masks=False to load the images without them"
            )


_NUMPY = SourceFormat(
    "numpy",
    "NumPy",
    _find_sources,
    NUMPY_NAME,
    has_paired_files=True,
    uses_original_class_maps=True,
)
FORMATS = [_NUMPY]
