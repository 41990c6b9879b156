"""Which columns of a table hold the pixels, the label, the split and the id."""

import collections
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datapipe.core.errors import DataError
from datapipe.sources.files import format_name_list, has_image_suffix
from datapipe.sources.pixels import FEATURE_NAME, classify_names, find_square_shape
from datapipe.sources.source import ReadOptions
from datapipe.sources.tables.columns import (
    RoleError,
    are_split_values,
    check_single_column,
    find_column,
    find_columns,
    find_named_labels,
    find_split_candidates,
    is_file_name,
    is_flag_name,
    is_index_name,
    is_label_name,
    is_split_name,
    normalize_name,
    select_label_column,
)

SCALAR_KINDS = "number", "text"
_IMAGE_NAMES = {"image", "img", "images", "pixels", "x"}
_ANNOTATION_NAME = re.compile(r".*(mask|annotation|segmentation).*|objects|b?boxes|bbox")
_IMAGE_ID_NAME = re.compile(r"(image|img)(id|name)?")
_NEIGHBOR_COUNT = 8
_MIN_SAMPLE_ROWS = 256
_MAX_CLASS_COLUMNS = 100
_MAX_ID_COLUMNS = 8


class TableDescription(NamedTuple):
    source_name: object
    names: Sequence[str]  # Without a header, the columns' positions.
    kinds: Sequence[str]  # "number", "text", "image" (all pixels in one cell) or "other".
    read_numbers: Callable[[Sequence[int]], Iterable[NDArray[Any]]]  # Blocks of these columns.
    sample_text: Callable[[int], Collection[str]]  # Distinct values from a column's first rows.
    class_names: Mapping[str, tuple[str, ...]] = {}  # Of each column that declares them.
    has_declared_types: bool = True  # False for text, whose types are inferred.
    encoded_columns: Sequence[int] = ()  # Those with the bytes of files.


class ColumnRoles(NamedTuple):
    pixels: Sequence[int]  # One column for each pixel, or one that holds whole images.
    labels: Sequence[int] = ()
    splits: Sequence[int] = ()
    ids: Sequence[int] = ()  # Columns that a sidecar table may be joined on.
    assumes_images: bool = False  # These roles are a guess if the rows are other data.

    @property
    def other_columns(self) -> list[int]:
        return list(dict.fromkeys([*self.labels, *self.splits, *self.ids]))


def find_column_roles(table: TableDescription, options: ReadOptions) -> ColumnRoles:
    names, kinds = table.names, table.kinds
    is_label_set = options.label_column is not None
    labels = find_columns(table.source_name, names, options.label_column)
    splits = _find_split_columns(table, labels)
    indices = [i for i, name in enumerate(names) if is_index_name(name) and i not in labels]
    assigned = {*splits, *indices, *labels}
    free = [index for index in range(len(names)) if index not in assigned]
    numeric = [index for index in free if kinds[index] == "number"]
    named_labels = [] if is_label_set else find_named_labels(names, free, numeric)

    pixels: Sequence[int]
    if options.image_column is not None:
        pixels = [find_column(table.source_name, names, options.image_column)]
    elif images := [index for index in free if kinds[index] == "image"]:
        pixels = [i for i in images if normalize_name(names[i]) in _IMAGE_NAMES] or images
        check_single_column(table.source_name, [names[index] for index in pixels], "image")
    else:
        pixels = _find_pixel_columns(table, [i for i in numeric if i not in named_labels], options)
    pixel_set = set(pixels)
    remaining = [index for index in free if index not in pixel_set]
    if not is_label_set:
        ignores_annotations = options.masks is False or options.annotations is False
        if normalize_name(names[pixels[0]]) in _IMAGE_NAMES and not ignores_annotations:
            _check_no_annotations(table, remaining)
        labels = _find_label_columns(table, remaining, named_labels)
    has_unused_numbers = any(kinds[i] == "number" and i not in labels for i in remaining)
    is_wide = len(pixels) > 1
    is_guessed = not (is_label_set or named_labels) and any(kinds[i] == "number" for i in labels)
    # A label column that was selected for lack of any other may be a join key instead.
    is_labeled = bool(labels) and (is_label_set or bool(named_labels) or len(labels) > 1)
    keys = [
        i for i in remaining if is_file_name(names[i]) or not (is_labeled or names[i].isdigit())
    ]
    ids = [i for i in indices + keys if kinds[i] in SCALAR_KINDS][:_MAX_ID_COLUMNS]
    roles = ColumnRoles(pixels, labels, splits, ids, is_wide and (has_unused_numbers or is_guessed))
    if is_wide and not (is_label_set or labels):
        if classify_names([names[index] for index in pixels]) != "other" or options.image_shape:
            pixels, labels = _find_roles_by_position(table, pixels, options)
        return roles._replace(pixels=pixels, labels=labels, assumes_images=True)
    return roles


def may_contain_images(table: TableDescription) -> bool:
    """Return whether the names and types of the columns allow for images."""
    columns = list(zip(table.names, table.kinds, strict=True))
    numeric_names = [name for name, kind in columns if kind == "number"]
    pixel_count = sum(classify_names([name]) != "other" for name in numeric_names)
    has_images = any(kind == "image" and not FEATURE_NAME.search(name) for name, kind in columns)
    return has_images or pixel_count >= 16 or len(numeric_names) >= 64


def has_image_columns(table: TableDescription) -> bool:
    """Return whether a column holds files, or the names of the columns say that they are pixels."""
    named = [
        k for n, k in zip(table.names, table.kinds, strict=True) if classify_names([n]) == "pixels"
    ]
    return bool(table.encoded_columns) or "image" in named or named.count("number") >= 3


def is_feature_table(table: TableDescription) -> bool:
    """Return whether the columns have names, and neither hold images nor refer to any."""
    names, kinds = table.names, table.kinds
    numeric = [name for name, kind in zip(names, kinds, strict=True) if kind == "number"]
    anonymous_count = sum(classify_names([name]) == "anonymous" for name in numeric)
    if has_image_columns(table) or anonymous_count >= max(16, len(numeric) - 1):
        return False
    texts = (table.sample_text(index) for index, kind in enumerate(kinds) if kind == "text")
    return not (
        all(name.isdecimal() for name in names)
        or ("x", "image") in zip(map(normalize_name, names), kinds, strict=True)
        or any(_IMAGE_ID_NAME.fullmatch(normalize_name(name)) for name in names)
        or any(has_image_suffix(cell) for cells in texts for cell in cells)
    )


def find_feature_roles(table: TableDescription, options: ReadOptions) -> ColumnRoles:
    """Return the roles in a table without images. Only "label" is a label by default."""
    labels = find_columns(table.source_name, table.names, options.label_column)
    if options.label_column is None:
        columns = enumerate(zip(table.names, table.kinds, strict=True))
        labels = [i for i, (name, kind) in columns if name == "label" and kind in SCALAR_KINDS]
    return ColumnRoles((), labels, _find_split_columns(table, labels))


def _find_split_columns(table: TableDescription, labels: Collection[int]) -> list[int]:
    names = table.names
    columns = [
        index
        for index, (name, kind) in enumerate(zip(names, table.kinds, strict=True))
        if index not in labels
        and (kind == "text" or (kind == "number" and (is_split_name(name) or is_flag_name(name))))
    ]
    has_other_label = len(labels) == 1 or any(map(is_label_name, names))
    found = find_split_candidates(names, columns, table.sample_text, has_other_label)
    # A column such as "dataset" may be the label, unless its values are split names.
    certain = [
        i
        for i in found
        if is_split_name(names[i])
        or is_flag_name(names[i])
        or are_split_values(set(table.sample_text(i)))
    ]
    return certain or found[:1]


def _check_no_annotations(table: TableDescription, columns: Sequence[int]) -> None:
    for name, kind in ((table.names[index], table.kinds[index]) for index in columns):
        if kind in ("image", "other") and _ANNOTATION_NAME.fullmatch(normalize_name(name)):
            raise DataError(
                f"the column {name!r} of {table.source_name} holds masks or boxes, which are "
                "not supported yet: pass annotations=False to load the images without them"
            )


def _find_label_columns(
    table: TableDescription, remaining: Sequence[int], named_labels: Collection[int]
) -> list[int]:
    names, kinds = table.names, table.kinds
    scalars = [i for i in remaining if kinds[i] in SCALAR_KINDS and not is_file_name(names[i])]
    candidates = (
        [index for index in remaining if index in named_labels and is_label_name(names[index])]
        or [index for index in remaining if names[index] in table.class_names]
        or [index for index in remaining if index in named_labels]
        or scalars
    )
    are_numbers = len(candidates) > 1 and all(kinds[index] == "number" for index in candidates)
    if are_numbers and np.isin(_read_first_rows(table, candidates), (0, 1)).all():
        return candidates
    return select_label_column(table.source_name, names, candidates, named_labels)


def _fits_image(value_count: int, options: ReadOptions) -> bool:
    if options.image_shape:
        return value_count == math.prod(options.image_shape)
    return find_square_shape(value_count) is not None


def _find_pixel_columns(
    table: TableDescription, numeric: Sequence[int], options: ReadOptions
) -> Sequence[int]:
    """Return those whose names differ only in their numbers, in that order, or else all."""
    names = table.names
    patterns = {index: re.sub(r"\d+", "#", normalize_name(names[index])) for index in numeric}
    counts = collections.Counter(patterns.values())
    repeated = [index for index in numeric if counts[patterns[index]] > 1]
    if named_pixels := [i for i in repeated if classify_names([names[i]]) == "pixels"]:
        repeated = named_pixels
    is_image = _fits_image(len(repeated), options) or (
        classify_names([names[index] for index in repeated]) != "other"
    )
    if options.label_column is not None and not _fits_image(len(repeated), options):
        is_image = bool(named_pixels)
    pixels = repeated if is_image and 2 * len(repeated) > len(numeric) else numeric
    if len(pixels) < 3:
        raise RoleError(
            f"{table.source_name} has no pixels: its columns are {format_name_list(names)}"
        )
    numbers = [re.findall(r"\d{1,18}", names[index]) for index in pixels]
    if len({patterns[index] for index in pixels}) == 1 and all(len(n) == 1 for n in numbers):
        return [i for _, i in sorted(zip((int(n[0]) for n in numbers), pixels, strict=True))]
    return pixels


def _find_roles_by_position(
    table: TableDescription, columns: Sequence[int], options: ReadOptions
) -> tuple[Sequence[int], list[int]]:
    """Return the pixels and the labels among columns whose names do not distinguish them."""
    count = len(columns)

    def create_error(cause: str) -> DataError:
        return RoleError(
            f"{table.source_name} has {count:,} columns of numbers, and {cause}: pass "
            "label_column=0, -1 or False (for none), and image_shape= if the images are not square"
        )

    is_headerless = all(name.isdecimal() for name in table.names)
    has_label_column = _fits_image(count - 1, options)
    may_have_index = is_headerless and _fits_image(count - 2, options) and not has_label_column
    if may_have_index and _are_row_numbers(_read_first_rows(table, columns[:1])[:, 0]):
        return _find_roles_by_position(table, columns[1:], options)
    if _fits_image(count, options) and not (is_headerless and has_label_column):
        return columns, []
    if not has_label_column:
        if roles := _find_one_hot_columns(table, columns, options):
            return roles
        raise create_error("they are no square image, with or without a label")
    edge_width = min(_NEIGHBOR_COUNT, count // 2 - 1) + 1
    blocks, side = list[NDArray[Any]](), None
    for block in _read_blocks(table, [*columns[:edge_width], *columns[::-1][:edge_width]]):
        blocks.append(block)  # A file that is sorted by class needs more than its first rows.
        if len(blocks).bit_count() == 1 and (side := _find_label_side(blocks)) is not None:
            break
    else:
        side = _find_label_side(blocks) if blocks else None
    if side is None or (side == 0 and len(blocks[0]) > 100 and _are_row_numbers(blocks[0][:, 0])):
        raise create_error("their values do not show which is the label")
    return (columns[1:], [columns[0]]) if side == 0 else (columns[:-1], [columns[-1]])


def _find_one_hot_columns(
    table: TableDescription, columns: Sequence[int], options: ReadOptions
) -> tuple[Sequence[int], list[int]] | None:
    """Return the pixels and the labels, if the columns at exactly one end are one-hot."""
    rows, count = _read_first_rows(table, columns), len(columns)
    matches = [
        (columns[pixels], list(columns[labels]))
        for n in range(2, min(count // 2, _MAX_CLASS_COLUMNS + 1))
        if _fits_image(count - n, options)
        for pixels, labels in [np.s_[:-n, -n:], np.s_[n:, :n]]
        if np.isin(rows[:, labels], (0, 1)).all() and (rows[:, labels].sum(axis=1) == 1).all()
    ]
    return matches[0] if len(matches) == 1 else None


def _read_blocks(table: TableDescription, columns: Sequence[int]) -> Iterator[NDArray[Any]]:
    """Yield blocks of at least `_MIN_SAMPLE_ROWS` rows, whatever the file's batch size."""
    pending, row_count = [], 0
    for block in table.read_numbers(columns):
        pending.append(block)
        if (row_count := row_count + len(block)) >= _MIN_SAMPLE_ROWS:
            yield np.concatenate(pending)
            pending, row_count = [], 0
    if pending:
        yield np.concatenate(pending)


def _read_first_rows(table: TableDescription, columns: Sequence[int]) -> NDArray[Any]:
    return next(_read_blocks(table, columns), np.empty((0, len(columns))))


def _are_row_numbers(values: NDArray[Any]) -> bool:
    return bool(len(values) > 1 and values[0] in (0, 1) and (np.diff(values) == 1).all())


def _find_label_side(blocks: Sequence[NDArray[Any]]) -> int | None:
    """Return 0 or 1 if the first or the last column is distributed unlike its neighbors."""
    distances = []
    for side in np.split(np.concatenate(blocks), 2, axis=1):
        edge, neighbors = np.sort(side[:, 0]), np.sort(side[:, 1:], axis=None)
        points = np.concatenate([edge, neighbors])
        first, second = (
            v.searchsorted(points, "right") / max(1, v.size) for v in (edge, neighbors)
        )
        distances.append(abs(first - second).max(initial=0))
    return int(np.argmax(distances)) if max(distances) > max(0.3, 2 * min(distances)) else None
