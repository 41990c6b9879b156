"""One table that names images: its file column, its split column and its labels."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from datapipe.core.errors import DataError
from datapipe.sources.files import format_name_list, has_image_suffix
from datapipe.sources.images.tree import ImageIndex, get_name_key
from datapipe.sources.source import NO_ROW, SEVERAL_ROWS, ReadOptions, StoredTable
from datapipe.sources.split_names import find_split_word, parse_name
from datapipe.sources.tables.columns import (
    NUMBER,
    are_flags,
    check_single_column,
    find_column,
    find_flag_split,
    find_named_labels,
    find_requested_labels,
    find_split_candidates,
    has_label_word,
    is_geometry_name,
    is_index_name,
    is_label_name,
    is_missing,
    is_split_name,
    normalize_name,
    parse_split_columns,
)
from datapipe.sources.tables.text import NESTED_CELL, RecordTable, store_records

_FILE_COLUMN_NAME = re.compile(r".*(file|image|img|photo|picture|path).*|id|name")
_COUNTER_NAME = re.compile(r"|unnamed\d+|epochs?|steps?|iter|iterations?|year|fold|run|trial|rank")
_PREDICTION_NAME = re.compile(r".*predict.*|(y|model)?preds?(label|class)?(id)?|yhat|top\d.*")
# Columns that describe a file, and not what it shows.
_METADATA_NAME = re.compile(
    r".*(licen[cs]e|copyright|attribution|url|checksum|hash|md5|sha\d+|bytes|timestamp).*"
    r"|(file|image|img)?(size|width|height|format|source|title)|author|photographer|credits?|owner"
    r"|date.*|camera|channels|caption|description|(note|comment|remark)s?"
    r"|confidence|prob(ability)?|loss|correct"
)
_CATEGORY_NAME = re.compile(r".*(species|breed|diagnosis|disease|kind|variety|grade|truth)|dx|type")
_SHARD_NAME = re.compile(r"(images?|imgs?|data)?(part|batch|shard|chunk|folder|dir|vol|images)\d+")
_GENERIC_TABLE_WORD = re.compile(
    r"[-_ .]?(annotations?|metadata|list|files|split|ids?|gt)(?![a-z])", re.I
)
_CELEBA_SPLITS = {"0": "train", "1": "validation", "2": "test"}


def get_table_stem(path: Path) -> str:
    """Return a table's name without its suffixes and generic words such as "list"."""
    stem = path.name.partition(".")[0] if path.suffix == ".gz" else path.stem
    stem = path.name if find_split_word(path.suffix) else stem
    return _GENERIC_TABLE_WORD.sub("", stem).strip("-_ .") or stem


def has_label_or_split_name(path: Path) -> bool:
    name = parse_name(get_table_stem(path))
    if "name" in name.dataset_name or "map" in name.dataset_name:  # label_names, label_map
        return False
    is_split_table = name.split and not name.dataset_name and name.role != "images"
    return bool(is_split_table or re.search("labels|ground.?truth", path.name.lower()))


def has_predictions(records: RecordTable) -> bool:
    return any(_PREDICTION_NAME.fullmatch(normalize_name(cells[0])) for cells in records.columns)


def is_distinctive_name(name: str) -> bool:
    """Return False for a short number, which may equal an image's name by coincidence."""
    return not name.isdecimal() or len(name) > 5 or (len(name) > 2 and name.startswith("0"))


def find_file_column(
    records: RecordTable, index: ImageIndex, class_names: Collection[str], options: ReadOptions
) -> int | None:
    """Return the column that names the images, or None if the table is unrelated."""
    if options.image_column is not None:
        with contextlib.suppress(DataError):
            return find_column(records.path, records.first_row, options.image_column)
        return None
    scores = {}
    for position, column in enumerate(records.columns):
        name, cells = normalize_name(column[0]), set(column)
        is_numeric = column[-1].isdecimal()
        if is_label_name(name) or (is_numeric and _COUNTER_NAME.fullmatch(name)):
            continue
        keys = {get_name_key(cell) for cell in cells if cell}
        matches = [index.by_name_key[key] for key in keys if key in index.by_name_key]
        if is_numeric and not _are_numbers_file_names(records, column, matches, index, class_names):
            continue
        has_suffix = has_image_suffix(column[-1])
        if matches and (has_suffix or 2 * len(matches) >= min(len(column) - 1, len(index.images))):
            is_named = bool(_FILE_COLUMN_NAME.fullmatch(name))
            scores[position] = has_suffix, not is_numeric, len(matches), is_named, "/" in column[-1]
    best = [position for position, score in scores.items() if score == max(scores.values())]
    keys_of_best = (tuple(map(get_name_key, records.columns[position][1:])) for position in best)
    if len(best) > 1 and len(set(keys_of_best)) > 1:
        names = format_name_list([records.first_row[index] for index in best])
        raise DataError(
            f"the columns {names} of {records.path} could each name the images: pass image_column="
        )
    return best[0] if best else None


def _are_numbers_file_names(
    records: RecordTable,
    column: Sequence[str],
    matches: Sequence[Sequence[str]],
    index: ImageIndex,
    class_names: Collection[str],
) -> bool:
    """Return whether a numeric column names images, and is not a counter or a measurement."""
    if class_names and 2 * sum(len(images) == 1 for images in matches) < len(matches):
        return False
    is_complete = len(matches) >= len(index.by_name_key) - column[0].isdecimal()
    is_unique = len(set(column)) == len(column)
    is_named = has_label_or_split_name(records.path) or _is_split_table(records.path)
    return bool(
        is_complete
        or has_label_word(records.path.stem)
        or find_named_labels(records.first_row)
        or _FILE_COLUMN_NAME.fullmatch(normalize_name(column[0]))
        or (is_unique and (is_named or all(map(is_distinctive_name, column))))
    )


def _is_split_table(path: Path) -> bool:
    """Return whether the file is named like a split column, as "splits.txt" is."""
    return is_split_name(path.name.partition(".")[0].lower().replace("list", ""))


class LabelColumns(NamedTuple):
    names: list[str]
    columns: list[Sequence[str]]
    is_named: bool  # The header or `label_column` identifies them as labels.


class LabelTable:
    """A table whose rows have been matched to images.

    Args:
        records: The table's cells.
        file_column: The index of the column that names the images.
        get_index: Returns the images to search for a row of a split.
        class_names: The names of the class directories.
        options: The options of `load`.

    Attributes:
        row_splits: Each row's split, if the table has a split column.
        images: Each row's image, or None if there is no such file or if there are several.
        match_error: The error for the first row that matches several images.
    """

    def __init__(
        self,
        records: RecordTable,
        file_column: int,
        get_index: Callable[[str | None], ImageIndex],
        class_names: Collection[str],
        options: ReadOptions,
    ) -> None:
        self.path, self._file_column, self._options = records.path, file_column, options
        self._records = records
        self._directory = os.path.dirname(self.path)
        self._vocabulary = set(map(_normalize_class, class_names))
        self._has_shard_directories = all(map(_SHARD_NAME.fullmatch, self._vocabulary))
        first_cell = records.columns[file_column][0]
        names_image = has_image_suffix(first_cell) or (
            get_name_key(first_cell) in get_index(None).by_name_key and bool(first_cell)
        )
        self._has_header = has_header = records.has_header or (
            not names_image if options.header is None else options.header
        )
        self._names, self._columns = records.split_header(has_header)
        self._line_numbers = records.line_numbers[has_header:]
        self.file_names = self._columns[file_column]
        self._requested = find_requested_labels(self._names, options)
        self._split_columns, self.row_splits = self._parse_splits()
        self.match_error: DataError | None = None
        self.images = [self._match_row(row, get_index) for row in range(len(self.file_names))]

    def store_columns(self, images: Sequence[str]) -> StoredTable:
        """Return the columns for `fields=`, with the row of each of `images`."""
        rows: dict[str | None, int] = {}
        for row, image in enumerate(self.images):
            first = rows.setdefault(image, row)
            if first not in (row, SEVERAL_ROWS) and any(c[first] != c[row] for c in self._columns):
                rows[image] = SEVERAL_ROWS
        row_indices = [rows.get(image, NO_ROW) for image in images]
        return store_records(self._records, self._has_header, row_indices)

    def locate_row(self, row: int) -> str:
        return f"line {self._line_numbers[row]:,} of {self.path}"

    @property
    def is_file_list(self) -> bool:
        return len(self._columns) == 1

    @property
    def has_named_labels(self) -> bool:
        return self._find_candidates()[1]

    @property
    def has_only_metadata(self) -> bool:
        """Whether all columns but the file names hold predictions, licenses and the like."""
        if self.row_splits or self.is_file_list or self._requested:
            return False
        names = [normalize_name(self._names[index]) for index in self._free_columns]
        return self._has_header and all(map(_METADATA_NAME.fullmatch, names))

    def _parse_splits(self) -> tuple[Sequence[int], Sequence[str]]:
        """Return the indices of the split columns, and each row's split."""
        requested = self._requested
        columns = {
            index: cells
            for index, cells in enumerate(self._columns)
            if cells and index != self._file_column and index not in requested
        }
        names = list(self._names)
        if len(columns) == 1 and _is_split_table(self.path):
            [(index, cells)] = columns.items()
            if self.path.stem == "list_eval_partition" and set(cells) <= _CELEBA_SPLITS.keys():
                return [index], list(map(_CELEBA_SPLITS.__getitem__, cells))
            if not self._has_header and cells[-1].isdecimal():
                names[index] = "split"
        flags = [index for index in columns if find_flag_split(names[index], columns[index])]
        others = [columns[i] for i in columns if i not in flags and not is_index_name(names[i])]
        has_other_label = bool(flags) and (
            self._vocabulary.isdisjoint(_normalize_class(names[index]) for index in flags)
            if self._vocabulary
            else len(requested) == 1
            or any(is_label_name(names[index]) for index in columns)
            or (bool(others) and not any(map(are_flags, others)))
        )
        found = find_split_candidates(names, columns, columns.__getitem__, has_other_label)
        used, row_splits = parse_split_columns(self.path, {names[i]: columns[i] for i in found})
        return [index for index in found if names[index] in used], row_splits

    def _match_row(self, row: int, get_index: Callable[[str | None], ImageIndex]) -> str | None:
        cell, directory = self.file_names[row], self._directory
        index = get_index(self.row_splits[row] if self.row_splits else None)
        matches = index.find_images(cell, directory)
        if not matches and self.row_splits:  # The image may be in another split's directory.
            matches = get_index(None).find_images(cell, directory)[:1]
        if len(matches) < 2:
            return matches[0] if matches else None
        for column in self._columns:  # Another cell of the row may name the directory.
            if len(narrowed := index.find_images(f"{column[row]}/{cell}", directory)) == 1:
                return narrowed[0]
        self.match_error = self.match_error or DataError(
            f"{cell!r}, on {self.locate_row(row)}, could be any of "
            f"{format_name_list(sorted(matches))}: add its directory, name the table for its "
            "split, or pass annotations=False to ignore the table"
        )
        return None

    def describe_columns(self) -> str:
        return f"{self.path} has the columns {format_name_list(self._names)}"

    @functools.cached_property
    def _free_columns(self) -> list[int]:
        """The columns that hold neither files, splits, ids nor predictions."""
        free = []
        for index, (name, cells) in enumerate(zip(self._names, self._columns, strict=True)):
            is_leading_id = index < self._file_column and len(set(cells)) == len(cells) > 2
            if not (
                index in (self._file_column, *self._split_columns)
                or (is_index_name(name) if self._has_header else is_leading_id)
                or _PREDICTION_NAME.fullmatch(normalize_name(name))
                or any(map(has_image_suffix, cells[-1:]))
            ):
                free.append(index)
        return free

    def _select_columns(self, indices: Sequence[int], is_named: bool) -> LabelColumns:
        for index in indices:
            if NESTED_CELL in self._columns[index]:
                raise DataError(
                    f"the column {self._names[index]!r} of {self.path} holds lists or objects, "
                    "such as boxes: pass another label_column=, or False"
                )
        names = [self._names[index] for index in indices]
        return LabelColumns(names, [self._columns[index] for index in indices], is_named)

    def _find_candidates(self) -> tuple[list[int], bool]:
        """Return the columns that could be the label, and whether their names indicate it."""
        free = self._free_columns
        numeric = [index for index in free if NUMBER.fullmatch(self._columns[index][-1])]
        if named := find_named_labels(self._names, free, numeric):
            return named, True
        if not self._has_header:
            return [index for index in free if index not in numeric] or free, len(free) == 1
        return [index for index in free if not is_geometry_name(self._names[index])], False

    def _find_class_columns(self) -> list[int]:
        """Return the boolean columns, if there is one for each class."""
        free, (candidates, is_named) = self._free_columns, self._find_candidates()
        for columns in free, candidates:
            if len(columns) > 1 and all(are_flags(self._columns[index]) for index in columns):
                rows = zip(*(self._columns[index] for index in columns), strict=True)
                is_one_hot = all(sum(cell[0] in "1tT" for cell in row) == 1 for row in rows)
                if is_one_hot or not is_named or columns == candidates:
                    return columns
        return []

    def find_labels(self) -> LabelColumns | None:
        """Return the label columns, or None if the table has none.

        Raises:
            DataError: The label column is ambiguous.
        """
        if self._options.label_column is not None and self._options.label_column is not False:
            return self._select_columns(self._requested, True) if self._requested else None
        if class_columns := self._find_class_columns():
            return self._select_columns(class_columns, True)
        (candidates, is_named), free = self._find_candidates(), self._free_columns
        check_single_column(self.path, [self._names[index] for index in candidates], "label")
        has_boxes = sum(is_geometry_name(self._names[index]) for index in free) >= 4
        matched = list(filter(None, self.images))
        if (free and not candidates) or (has_boxes and len(set(matched)) < len(matched)):
            raise DataError(
                f"{self.describe_columns()}, which hold coordinates or boxes and not one label for "
                "each image: pass label_column= the columns to use, or False"
            )
        return self._select_columns(candidates, is_named) if candidates else None

    def check_against_directories(self, classes: Mapping[str, str]) -> dict[str, str]:
        """Raise `DataError` if the labels contradict the class of each image's directory.

        Returns:
            The directory's name for each label that is spelled differently, such as an index.
        """
        rows = [row for row, image in enumerate(self.images) if image in classes]
        directories = [classes[self.images[row] or ""] for row in rows]
        aliases, conflicts, has_agreement = dict[str, str](), [], False
        for cells in self._list_comparable_labels(rows) if rows else ():
            pairs = {p for p in set(zip(cells, directories, strict=True)) if not is_missing(p[0])}
            if not self._vocabulary.isdisjoint(_normalize_class(cell) for cell, _ in pairs):
                mismatches = {p for p in pairs if _normalize_class(p[0]) != _normalize_class(p[1])}
                has_agreement |= not mismatches
                if mismatches and not any(cell.isdecimal() for cell, _ in mismatches):
                    raise self._create_conflict_error(min(mismatches))
                conflicts += sorted(mismatches)
            elif len(pairs) == len(dict(pairs)) == len({name for _, name in pairs}):
                has_agreement = True
                aliases.update(pairs)
            else:
                conflicts += sorted(pairs)
        if conflicts and not has_agreement:
            raise self._create_conflict_error(conflicts[0])
        return aliases

    def _list_comparable_labels(self, rows: Sequence[int]) -> list[list[str]]:
        """Return the cells of each column that states a class, as opposed to an attribute."""
        if class_columns := self._find_class_columns():
            flags = {self._names[index]: self._columns[index] for index in class_columns}
            if self._vocabulary.isdisjoint(map(_normalize_class, flags)):
                return []
            return [["+".join(n for n in flags if flags[n][row][0] in "1tT") for row in rows]]
        candidates, is_named = self._find_candidates()
        comparable = []
        for index in self._free_columns:
            cells = [self._columns[index][row] for row in rows]
            values, name = set(cells), normalize_name(self._names[index])
            words = [value for value in values if not NUMBER.fullmatch(value)]
            is_only_category = candidates == [index] and len(values) < len(cells) and words
            may_be_label = (
                self._has_shard_directories
                or _CATEGORY_NAME.fullmatch(name)
                or has_label_or_split_name(self.path)
            )
            class_name_count = sum(_normalize_class(word) in self._vocabulary for word in words)
            if (
                (is_named and index in candidates)
                or (is_only_category and may_be_label)
                or 2 * class_name_count > len(values)
            ):
                comparable.append(cells)
        return comparable

    def _create_conflict_error(self, pair: tuple[str, str]) -> DataError:
        return DataError(
            f"the class directories and {self.path} give different labels, such as {pair[0]!r} "
            f"for an image in {pair[1]!r}: pass label_column= the table's column, or 'folder'"
        )


def _normalize_class(name: str) -> str:
    return name.lstrip("0") if name.isdecimal() else normalize_name(get_name_key(name)) or name
