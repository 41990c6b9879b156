"""Labels and splits in a separate file, beside an array or a table of pixels."""

import collections
import contextlib
import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from datapipe.core.columns import Column
from datapipe.core.errors import DataError
from datapipe.sources.classes import is_class_map_name
from datapipe.sources.files import CSV_NAME, NUMPY_NAME, list_metadata_files
from datapipe.sources.images.tree import get_name_key
from datapipe.sources.npy import StoredArray
from datapipe.sources.source import ID_PREFIX, ReadOptions, Source, SplitData, wrap_text
from datapipe.sources.split_names import find_split_word, parse_name
from datapipe.sources.tables.column_roles import may_contain_images
from datapipe.sources.tables.columns import (
    NUMBER,
    are_flags,
    check_label_values,
    find_named_labels,
    find_requested_labels,
    find_split_candidates,
    format_row,
    is_file_name,
    is_id_name,
    is_index_name,
    is_label_name,
    is_missing,
    is_split_name,
    normalize_name,
    parse_label_columns,
    parse_split_columns,
    select_label_column,
)
from datapipe.sources.tables.text import (
    RecordTable,
    is_table_name,
    is_template_name,
    read_records,
    store_records,
)

ReadSplit = Callable[[str, ReadOptions], SplitData]

_METADATA_NAME = re.compile(
    r"meta|metadata|(.*-)?splits?|folds|partitions?|annotations?|gt|ground-truth"
)
_OUTPUT_NAME = re.compile(r"output|result|infer|pred", re.I)  # Their labels are estimates.
_ROW_LIST_NAME = re.compile(r"|ids?|idx|index|indices|list|split")
_MAX_CANDIDATE_BYTES = 64 << 20  # Of a table whose name does not relate it to the data.
_REMEDY = "or pass annotations=False to ignore it"


class _SidecarFile(NamedTuple):
    path: Path
    has_label_name: bool
    has_split_name: bool  # Its name or its directory assigns it to the split that is read.
    is_related: bool  # By its name. Otherwise it is used only for a split that has no labels.


def read_with_sidecars(
    source: Source, read: ReadSplit, split: str, options: ReadOptions
) -> SplitData:
    """Read a split, and add the labels and the split column of the tables that belong to it."""
    files = _find_sidecars(source, split, options)
    tables = {file: _read_table(file) for file in files if file.is_related or options.label_column}
    has_labels = any(_find_requested_columns(t.first_row, options) for t in tables.values())
    data = read(split, options._replace(label_column=False) if has_labels else options)
    if "image" not in data.columns or data.has_dict_batches:  # Other files describe only images.
        return data
    needs_labels = "label" not in data.columns and options.label_column is not False
    # Each file with an unrelated name is checked against the others, so none is preferred.
    for is_related, group in itertools.groupby(files, lambda file: file.is_related):
        if is_related or (needs_labels and "label" not in data.columns):
            for file in group:
                if (table := tables.get(file) or _read_table(file)).columns:
                    data = _Sidecar(file, table, data, options).join(source, read, split)
    return data


def _find_sidecars(source: Source, split: str, options: ReadOptions) -> list[_SidecarFile]:
    """Return the files that may describe a split, those with the most specific names first."""
    handle = source.splits[split]
    if options.annotations is False or source.path is None or not handle.files:
        return []
    data_path = Path(handle.files[0])
    if isinstance(options.annotations, str):
        path = data_path.parent / options.annotations
        return [_SidecarFile(path, True, parse_name(path.name).split is not None, True)]
    data_name, split_word = parse_name(data_path.name), find_split_word(split)
    data_files = {Path(file) for other in source.splits.values() for file in other.files}
    directories = {data_path.parent, source.path if source.path.is_dir() else data_path.parent}
    paths = sorted({path for d in directories for path in list_metadata_files(d)} - data_files)
    other_data = set(filter(_may_be_data_file, paths))
    # `fashion_labels.csv` belongs to `fashion_images.npy`, and `extra_labels.csv` to that split.
    other_datasets = {parse_name(path.name).dataset_name for path in data_files} - {""}
    other_datasets |= {parse_name(path.name).dataset_name for path in other_data}
    sidecars = []
    for path in paths:
        name, is_array = parse_name(path.name), path.suffix.lower() == ".npy"
        if not (is_array or (is_table_name(path.name) and path not in other_data)):
            continue
        is_in_label_directory = path.parent.name == "labels" and path.parent not in directories
        has_label_name = name.role == "labels" or is_in_label_directory
        has_label_name |= is_class_map_name(path.name)  # `classes.npy` may have a row per image.
        is_metadata = bool(_METADATA_NAME.fullmatch(name.dataset_name))
        if is_array:
            is_metadata = is_split_name(path.stem) or name.dataset_name.endswith("split")
            name = name._replace(split=None) if is_metadata else name
            if not (is_metadata or has_label_name):
                continue
        if name.split and len(source.splits) == 1 and not (data_name.split or name.role):
            if source.path.is_dir() and _ROW_LIST_NAME.fullmatch(name.dataset_name):
                raise DataError(
                    f"{path} may list a split of the rows of {data_path}, which is not supported: "
                    f"add a split column, {_REMEDY}"
                )
            continue
        # Beside `train_extra.csv`, `extra_labels.csv` describes another split.
        is_same_name = name.dataset_name == data_name.dataset_name and (
            name.split == data_name.split
            or not data_name.qualifier
            or name.dataset_name == source.name
        )
        is_same_split = name.split == split_word and (
            is_metadata or split == split_word or name.qualifier == data_name.qualifier != ""
        )
        if (name.split and not is_same_split) or (
            not (is_metadata or is_same_name) and name.dataset_name in other_datasets
        ):
            continue
        is_related = is_metadata or (
            (is_same_name or not name.dataset_name)
            and bool(has_label_name or (name.split and not name.role))
        )
        is_small = path.stat().st_size < _MAX_CANDIDATE_BYTES
        is_template = split_word == "test" and is_template_name(path.name)
        if is_related or (is_small and not (is_template or _OUTPUT_NAME.search(path.name))):
            has_split_name = bool(name.split) or handle.directory in path.parents
            has_split_name |= is_same_name and name.dataset_name not in ("", source.name)
            sidecars.append(_SidecarFile(path, has_label_name, has_split_name, is_related))
    return sorted(sidecars, key=lambda file: (not file.is_related, not file.has_split_name))


def _read_table(file: _SidecarFile) -> RecordTable:
    """Return a file's cells, or no columns if it is unreadable and may be unrelated."""
    path = file.path
    with contextlib.suppress(*() if file.has_label_name and file.is_related else [DataError]):
        if path.suffix.lower() != ".npy":
            return read_records(path)
        values = StoredArray(path).read_values()
        split_name = path.stem if is_split_name(path.stem) else "split"
        name = "label" if file.has_label_name else split_name
        cells = map(str, values.tolist()) if values.ndim == 1 else [""] * len(values)
        return RecordTable(path, [[name, *cells]], (), True)
    return RecordTable(path, [], (), None)


def _may_be_data_file(path: Path) -> bool:
    name = parse_name(path.name)
    if name.role == "labels" or is_class_map_name(path.name):
        return False
    if CSV_NAME.fullmatch(path.name):
        from datapipe.sources.tables.csv_files import describe_file

        with contextlib.suppress(DataError):
            return may_contain_images(describe_file(path))
    return bool(NUMPY_NAME.fullmatch(path.name) and (name.role or name.dataset_name))


def _find_requested_columns(names: Sequence[str], options: ReadOptions) -> list[int]:
    """Return the columns that `label_column` selects. A single position refers to the data."""
    return [] if isinstance(options.label_column, int) else find_requested_labels(names, options)


def _normalize_id(cell: str) -> str:
    return str(int(cell.partition(".")[0])) if re.fullmatch(r"\d{1,30}(\.0*)?", cell) else cell


class _JoinKey(NamedTuple):
    column: int
    table_ids: list[str]
    image_ids: list[str]


class _Sidecar:
    """A table beside the images. `_rows` are those of its rows that may describe this split."""

    def __init__(
        self, file: _SidecarFile, table: RecordTable, data: SplitData, options: ReadOptions
    ) -> None:
        self._file, self._path, self._data, self._options = file, file.path, data, options
        self._labels = data.columns.get("label")
        has_header = table.has_header or self._detect_header(table.columns)
        self._table, self._has_header = table, has_header
        self._names, self._columns = table.split_header(has_header)
        self._rows: Sequence[int] = range(len(self._columns[0]))
        self._id_columns = [
            i for i, name in enumerate(self._names) if is_index_name(name) or is_file_name(name)
        ]
        if not has_header and len(self._columns) > 1:
            self._id_columns = [0] * (len(set(self._columns[0])) == len(self._rows) > 1)
        self._id_columns.sort(key=lambda index: not is_id_name(self._names[index]))

    def _detect_header(self, columns: Sequence[Sequence[str]]) -> bool:
        first_cells = [column[0] for column in columns]
        if self._options.header is False:
            return False
        has_id = len(columns) > 1 and any(is_index_name(c) or is_file_name(c) for c in first_cells)
        if has_id or find_named_labels(first_cells) or any(map(is_split_name, first_cells)):
            # "class_1" is a label, and not a header, if it occurs again.
            return not any(column[0] and column[0] in column[1:] for column in columns)
        words = (c for c in columns if not (is_missing(c[0]) or NUMBER.fullmatch(c[0])))
        if any(NUMBER.fullmatch(column[-1]) for column in words):
            return True
        # Only the row count can distinguish a header from a label now.
        counts, first = collections.Counter(columns[-1]), first_cells[-1]
        extra_rows = len(columns[0]) - self._data.sample_count
        if first_cells == list(map(str, range(len(columns)))) and extra_rows == 1:
            return True  # pandas names unnamed columns by their positions.
        if counts[first] > 1 or NUMBER.fullmatch(first):
            return False
        is_only_singleton = len(counts) > 2 and list(counts.values()).count(1) == 1
        if is_only_singleton and not extra_rows and self._file.is_related:
            raise DataError(
                f"the first row of {self._path}, {first!r}, could be a header or a class with one "
                "sample: pass header=False if it is a class, or add the missing label"
            )
        return extra_rows == 1 or (extra_rows != 0 and len(columns) > 1)

    def _get_cells(self, column: int) -> list[str]:
        return list(map(self._columns[column].__getitem__, self._rows))

    def join(self, source: Source, read: ReadSplit, split: str) -> SplitData:
        """Return the data with this table's labels and split column, if it describes `split`."""
        data, file, names = self._data, self._file, self._names
        requested = _find_requested_columns(names, self._options)
        uses_labels = self._options.label_column is None or bool(requested)
        is_labeled = len(requested) == 1 or any(map(is_label_name, names))
        is_labeled |= self._labels is not None and not file.has_label_name
        free = [index for index in range(len(names)) if index not in requested]
        found = find_split_candidates(names, free, self._columns.__getitem__, is_labeled)
        if not self._rows or not (found or uses_labels or (file.is_related and len(names) > 1)):
            return data
        candidates = {names[index]: self._columns[index] for index in found}
        split_names, splits = parse_split_columns(self._path, candidates)
        is_assigned = self._select_split_rows(source, split, splits)
        is_specific = file.has_split_name or is_assigned
        other_splits = [] if is_specific else sorted(source.splits.keys() - {split})
        key, is_main_split = self._find_join_key(), split == "train" or not other_splits
        if not self._rows or self._is_unrelated(key, is_main_split):
            return data
        # A table that is not required may list the classes, or describe another split.
        is_required = file.is_related and (
            is_assigned
            or (bool(found) and len(source.splits) == 1)
            or (file.has_split_name and (file.has_label_name or self._labels is None))
        )
        if file.has_label_name and self._labels is None and is_main_split:
            has_repeats = len(set(self._columns[-1])) < len(self._columns[-1])
            is_required |= file.is_related or (
                has_repeats and not is_class_map_name(file.path.name)
            )
        # A table that gives only optional columns is left out if it does not match.
        is_joined = False
        with contextlib.suppress(*() if found or uses_labels else [DataError]):
            is_joined = (
                self._join_on_key(key, is_required)
                if key
                else self._join_by_position(read, other_splits, is_required)
            )
        if not is_joined:
            return data
        if self._path.suffix.lower() != ".npy":
            data = data.add_tables([store_records(self._table, self._has_header, self._rows)])
        if splits:
            data = data.add_columns({"split": wrap_text(splits)}, self._rows)
        excluded = {key and key.column, *self._id_columns, *map(names.index, split_names)}
        if not (uses_labels and (selected := requested or self._find_label_columns(excluded))):
            return data
        stored, labels = self._labels, self._parse_labels(selected)
        # A data table's only scalar column was read as its label, but is the join key.
        is_key = key and stored and key.image_ids == list(map(str, stored.values.tolist()))
        if not stored or (key and is_key and key.column not in self._id_columns):
            return data.add_columns({"label": labels})
        if labels:
            self._check_agreement(stored, labels)
        return data

    def _is_unrelated(self, key: _JoinKey | None, is_main_split: bool) -> bool:
        """Return whether the table is a class map or a configuration, or has no label column."""
        file, names, cells = self._file, self._names, self._columns[-1]
        if is_class_map_name(file.path.name):
            is_numeric = len(names) == 1 and NUMBER.fullmatch(cells[-1])
            return len(set(cells)) == len(cells) and not is_numeric
        if file.has_label_name:
            return False
        if file.path.suffix.lower() == ".json" and names[:1] == ["file"] and not key:
            return True  # `read_records` gives these columns to any JSON object.
        label_columns = _find_requested_columns(names, self._options) or find_named_labels(names)
        return not (file.is_related or (label_columns and is_main_split))

    def _select_split_rows(self, source: Source, split: str, splits: Sequence[str]) -> bool:
        """Keep the rows of `split`, and return True, if the table lists several stored splits."""
        if not splits or self._file.has_split_name:
            return False
        others = source.splits.keys() - {split}
        if others.isdisjoint(splits) and (
            split == "train" or (not others and len(splits) == self._data.sample_count)
        ):
            return False
        # Splits without a file of their own are parts of the train split.
        kept = set(splits) - others if split == "train" else {split}
        self._rows = [row for row, name in enumerate(splits) if name in kept]
        return True

    def _find_join_key(self) -> _JoinKey | None:
        """Return the best pair of an id column of this table and one of the images."""
        candidates, stored = [], self._data.columns
        row_ids = {n.removeprefix(ID_PREFIX): stored[n] for n in stored if n.startswith(ID_PREFIX)}
        for column, name in enumerate(self._names):
            for image_name, image_column in row_ids.items():
                is_same_name = normalize_name(name) == normalize_name(image_name) != ""
                if not (is_same_name or column in self._id_columns):
                    continue
                cells = self._get_cells(column), image_column.values
                ids, image_ids = (list(map(_normalize_id, side)) for side in cells)
                if not set(ids).issuperset(image_ids):  # Directories and suffixes may differ.
                    stems = [list(map(get_name_key, side)) for side in cells]
                    if len(set(stems[0]) & set(stems[1])) > len(set(ids) & set(image_ids)):
                        ids, image_ids = stems
                is_complete = set(ids).issuperset(image_ids)
                is_saved_index = is_index_name(name) and not is_id_name(name)
                are_row_numbers = ids == list(map(str, range(len(ids))))
                is_same_kind = is_same_name or is_file_name(name) == is_file_name(image_name)
                is_key = is_same_name or is_index_name(image_name) or is_file_name(image_name)
                if (is_complete and (is_key or not is_saved_index)) or (
                    is_same_kind and is_key and not (is_saved_index and are_row_numbers)
                ):
                    rank = not is_saved_index, is_same_name, len(set(ids)) == len(ids), is_complete
                    candidates.append((rank, _JoinKey(column, ids, image_ids)))
        return max(candidates, key=lambda pair: pair[0])[1] if candidates else None

    def _join_on_key(self, key: _JoinKey, is_required: bool) -> bool:
        """Set `_rows` to the row of each image. Return False if the table has other samples."""
        if key.image_ids == key.table_ids:
            return True
        rows = dict(zip(key.table_ids, self._rows, strict=True))
        absent = [row_id for row_id in key.image_ids if row_id not in rows]
        if len(absent) == len(key.image_ids) and not is_required:
            return False
        if absent or len(rows) < len(self._rows):
            repeated = collections.Counter(key.table_ids).most_common(1)[0][0]
            problem = f"no row for the id {absent[0]!r}" if absent else f"{repeated!r} twice"
            raise DataError(f"{self._path} has {problem}: correct it, {_REMEDY}")
        self._rows = [rows[row_id] for row_id in key.image_ids]
        return True

    def _join_by_position(
        self, read: ReadSplit, other_splits: Sequence[str], is_required: bool
    ) -> bool:
        """Return whether the rows are the images, in order, and not those of `other_splits`."""
        row_count, image_count = len(self._rows), self._data.sample_count
        if row_count != image_count and not is_required:
            return False
        for other in other_splits:
            try:
                if read(other, self._options._replace(label_column=None)).sample_count != row_count:
                    continue
            except DataError:
                continue
            if row_count != image_count or self._labels is not None:
                return False
            if self._options.annotations is None:
                raise DataError(
                    f"{self._path} could describe either of two splits with {row_count:,} images: "
                    f"add the split to its name, pass annotations={self._path.name!r} to use it "
                    f"for the split that you load, {_REMEDY}"
                )
        if row_count != image_count:
            raise DataError(
                f"{self._path} has {row_count:,} rows, but must have one for each of the "
                f"{image_count:,} images, unless both files have an id column: "
                f"correct it, {_REMEDY}"
            )
        for column, start in itertools.product(self._id_columns[:1], (0, 1)):
            ids = list(map(_normalize_id, self._get_cells(column)))
            positions = list(map(str, range(start, start + row_count)))
            if ids != positions and set(ids) == set(positions):
                raise DataError(
                    f"the ids of {self._path} are shuffled row numbers, and the images have no "
                    "ids to match them: sort its rows into the order of the images, and remove "
                    "the id column"
                )
        return True

    def _find_label_columns(self, excluded: set[int | None]) -> list[int]:
        free = [index for index in range(len(self._names)) if index not in excluded]
        numeric = [index for index in free if NUMBER.fullmatch(self._columns[index][-1])]
        named = find_named_labels(self._names, free, numeric)
        if self._labels and not self._file.has_label_name:
            return named if len(named) == 1 else []
        candidates = named or free
        if len(candidates) > 1 and all(are_flags(self._columns[index]) for index in candidates):
            return candidates
        return select_label_column(self._path, self._names, candidates, named)

    def _parse_labels(self, columns: Sequence[int]) -> Column | None:
        path, rows = self._path, self._rows
        if path.suffix.lower() == ".npy":  # The array keeps its dtype and shape.
            return check_label_values(path, StoredArray(path).read_values(), self._options)
        names, cells = [self._names[i] for i in columns], list(map(self._get_cells, columns))
        return parse_label_columns(
            path, names, cells, self._options, lambda row: format_row(path, rows[row])
        )

    def _check_agreement(self, stored: Column, labels: Column) -> None:
        names, values = stored.field.class_names, stored.values
        if names and labels.values.dtype == object and values.dtype.kind in "iu":
            values = np.array(names, object)[values.clip(0, len(names) - 1)]
        if not np.array_equal(values.squeeze(), labels.values.squeeze()):
            raise DataError(
                f"{self._path} contradicts the other labels of the images: "
                f"pass label_column= its column, or annotations= the table to use, {_REMEDY}"
            )
