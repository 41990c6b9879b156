"""The splits and labels that the tables of an image directory assign to its images."""

import contextlib
import functools
import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from datapipe.core.columns import Column
from datapipe.core.errors import DataError
from datapipe.sources.files import CSV_NAME, has_image_suffix, open_bytes
from datapipe.sources.images.tree import DirectoryTree, ImageIndex, get_name_key, get_stem
from datapipe.sources.source import ReadOptions, StoredTable
from datapipe.sources.split_names import (
    STANDARD_SPLITS,
    assign_split_names,
    find_split_word,
    is_nonstandard_split_name,
    parse_name,
)
from datapipe.sources.tables.columns import (
    describe_missing_label,
    find_missing_values,
    is_label_name,
    parse_label_columns,
)
from datapipe.sources.tables.label_tables import (
    LabelColumns,
    LabelTable,
    find_file_column,
    get_table_stem,
    has_label_or_split_name,
    has_predictions,
    is_distinctive_name,
)
from datapipe.sources.tables.text import (
    RecordTable,
    TextTable,
    is_table_name,
    is_template_name,
    read_records,
)

_WORKBOOK_SUFFIXES = ".xlsx", ".xlsm", ".ods"
_BINARY_TABLE_SUFFIXES = *_WORKBOOK_SUFFIXES, ".xls", ".mat", ".npy", ".npz", ".pkl", ".h5"
_MARKUP_SUFFIXES = ".xml", ".yaml", ".yml", ".toml"
_DOCUMENT_SUFFIXES = ".md", ".rst", ".html", ".htm", ".tex", ".py", ".ipynb", ".sh", ".js", ".bak"
_SAMPLED_BYTES, _SNIFFED_BYTES = 1 << 20, 4 << 10
# Names of a model's outputs, and of files that describe the images.
_OUTPUT_NAME = re.compile(
    r"submission|predict|misclassified|(?<![a-z])(pred|result|output|inference|error|log|report)s?"
    r"(?![a-z])"
)
_DESCRIPTION_NAME = re.compile(
    r"readme|licen[cs]e|checksum|md5|sha\d|(?<![a-z])(credit|attribution|source|url|size|hashe"
    r"|duplicate|note|caption|example|favou?rite|thumbnail|preview|download|corrupt|failed)(s|ed)?"
    r"(?![a-z])"
)
_REMEDY = "pass annotations= the one table to use, or False for none"


class TableAssignments:
    """Reads every table under `root`, and keeps those that label or split its images.

    Args:
        root: The whole source.
        split_directories: Its split directories, if it has any.
        split_images: The images of each split directory, or else all images as "train".
        classes: The class of each image that is in a class directory.
        options: The options of `load`.

    Attributes:
        table_paths: The tables that name images, including unrelated ones.
        split_images: The images of each split, after the tables are applied.
    """

    def __init__(
        self,
        root: DirectoryTree,
        split_directories: Mapping[str, DirectoryTree],
        split_images: dict[str, list[str]],
        classes: Mapping[str, str],
        options: ReadOptions,
    ) -> None:
        self._root, self._split_directories = root, split_directories
        self.split_images, self._classes, self._options = split_images, classes, options
        self._class_names = set(classes.values())
        self._index = ImageIndex(root.path, [i for images in split_images.values() for i in images])
        self._split_indexes = {s: ImageIndex(root.path, split_images[s]) for s in split_directories}
        self._unassigned_images: list[str] = []
        self._deferred_errors: dict[Path, DataError] = {}  # Raised if a split has no labels.
        self._metadata_tables: list[LabelTable] = []  # These give only optional columns.
        matched = list(self._read_tables())
        self.table_paths = [records.path for records, _ in matched]
        self._table_splits = self._find_table_splits([records for records, _ in matched])
        self._tables = [table for match in matched if (table := self._create_table(*match))]
        if self._tables:
            self._assign_splits()

    @functools.cached_property
    def _label_tables(self) -> list[LabelTable]:
        """The tables without reports and submission templates, unless only those label "train"."""
        tables, options = self._tables, self._options
        outputs = [t for t in tables if self._is_report(t.path) or is_template_name(t.path.name)]
        if options.annotations or not outputs:
            return tables
        others = [table for table in tables if table not in outputs]
        has_labels = (self._classes and not options.label_column) or any(map(_has_labels, others))
        train_images = set(self.split_images.get("train", ()))
        is_unused = has_labels or all(train_images.isdisjoint(table.images) for table in outputs)
        return others if is_unused else tables

    def _list_table_files(self) -> list[Path]:
        if isinstance(self._options.annotations, str):
            return [self._root.path / self._options.annotations]
        stems = set(map(get_stem, self._index.images))
        return sorted(
            Path(file)
            for file in self._root.other_files
            # A file with an image's stem describes only that image.
            if get_stem(file) not in stems or any(parse_name(os.path.basename(file))[:2])
            if self._may_be_table(Path(file))
        )

    def _may_be_table(self, path: Path) -> bool:
        """Decide by the suffix if it is known, and else by whether most lines name an image."""
        name = path.name.lower()
        if is_table_name(name) or name.endswith(_BINARY_TABLE_SUFFIXES):
            return True
        if name.endswith(_MARKUP_SUFFIXES):
            return bool(re.search("label|split|annot", name)) or has_label_or_split_name(path)
        if name.endswith(_DOCUMENT_SUFFIXES) or self._is_report(path):
            return False
        lines = list(filter(str.strip, _sample_text(path, _SNIFFED_BYTES).splitlines()))
        return 2 * sum(self._count_image_names(line) > 0 for line in lines) > len(lines)

    def _count_image_names(self, text: str) -> int:
        words = filter(is_distinctive_name, re.findall(r"[\w.\-]+", text))
        return len(self._index.by_name_key.keys() & set(map(get_name_key, words)))

    def _is_report(self, path: Path) -> bool:
        """Return whether the name says that a table gives neither labels nor splits."""
        name = path.name.lower()
        if self._options.annotations or re.search("labels|split", name):
            return False
        is_description = _DESCRIPTION_NAME.search(name) and not find_split_word(path.name)
        return bool(is_description or _OUTPUT_NAME.search(name))

    def _read_tables(self) -> Iterator[tuple[RecordTable, int]]:
        """Yield each table that names images, with the index of that column."""
        for path in self._list_table_files():
            try:
                records = _read_table(path)
            except DataError as error:
                self._check_unreadable_table(path, error)
                continue
            if not (records and records.columns):
                if records and has_label_or_split_name(path):
                    self._check_unreadable_table(path, DataError(f"{path} has no rows"))
                continue
            try:
                column = find_file_column(records, self._index, self._class_names, self._options)
            except DataError:  # Pairs of images, such as duplicates, neither label nor split them.
                is_required = self._options.annotations or has_label_or_split_name(path)
                if is_required or not (self._classes or self._is_report(path)):
                    raise
                continue
            if _is_class_list(records, column, self._class_names):
                continue
            if column is None:
                self._check_unmatched_table(records)
            else:
                yield records, column

    def _find_table_splits(self, tables: Sequence[RecordTable]) -> dict[Path, str]:
        """Return the split that each table's name, or else one of its directories, gives."""
        image_directories = {tree.path for tree in self._root.walk()}
        # A directory with images is a class, or else one of `_split_directories`.
        directory_names = {
            records.path: parent.name
            for records in tables
            for parent in reversed(records.path.parents)
            if self._root.path in parent.parents and parent not in image_directories
            if _is_split_like(parent.name)
        }
        has_several_directories = len(set(directory_names.values())) > 1
        stored_names, splits = {}, {}
        for records in tables:
            path, is_list = records.path, len(records.columns) == 1
            for split, tree in self._split_directories.items():
                if tree.path in path.parents:
                    splits[path] = split
            is_named = has_label_or_split_name(path)
            if self._is_report(path) or (has_predictions(records) and not is_named):
                continue
            if _is_split_like(get_table_stem(path)) or (is_list and self._options.annotations):
                stored_names[path] = get_table_stem(path)
            elif path in directory_names and (is_list or is_named or has_several_directories):
                stored_names[path] = directory_names[path]
        assigned = assign_split_names(set(stored_names.values()))
        return splits | {path: assigned[name] for path, name in stored_names.items()}

    def _create_table(self, records: RecordTable, file_column: int) -> LabelTable | None:
        """Match the rows to images. Return None if the table is unrelated."""
        path, indexes = records.path, self._split_indexes
        default_index = indexes.get(self._table_splits.get(path, ""), self._index)

        def get_index(split: str | None) -> ImageIndex:
            return indexes.get(split or "", default_index)

        table = LabelTable(records, file_column, get_index, self._class_names, self._options)
        is_required = bool(self._options.annotations or self._options.label_column)
        is_report = self._is_report(path) and not (is_required or table.row_splits)
        if is_report and (self._classes or not table.has_named_labels):
            return None
        is_required |= has_label_or_split_name(path) or self._gives_splits(table)
        if table.has_only_metadata and not is_required:
            self._metadata_tables += [] if table.match_error else [table]
            return None
        if table.match_error and (is_required or table.has_named_labels or not self._classes):
            raise table.match_error
        return table

    def _gives_splits(self, table: LabelTable) -> bool:
        table_split = self._table_splits.get(table.path)
        return bool(table.row_splits) or table_split not in (None, *self._split_directories)

    def _check_unreadable_table(self, path: Path, error: DataError) -> None:
        """Raise `error` only if the table that cannot be parsed is about these images."""
        error = DataError(f"{error}. Correct it, or {_REMEDY}")
        is_text = path.suffix.lower() not in _BINARY_TABLE_SUFFIXES
        words = set(re.findall(r"[\w.\-]+", _sample_text(path, _SAMPLED_BYTES)))
        words = {word for word in words if has_image_suffix(word) or (is_text and len(word) > 3)}
        match_count = self._count_image_names(" ".join(words))
        is_prose = path.suffix.lower() == ".txt" and 2 * match_count < len(words) // 4
        if self._options.annotations or (match_count and not (is_prose or self._is_report(path))):
            raise error
        if has_label_or_split_name(path):
            self._deferred_errors[path] = error

    def _check_unmatched_table(self, records: RecordTable) -> None:
        """Check a table that names no image, since its rows may be in the images' order."""
        path = records.path
        error = DataError(
            f"{path} does not name the images, such as {self._index.images[0]}: correct it, pass "
            f"image_column= its column of file names, or {_REMEDY}"
        )
        counts = {len(self._index.images), *map(len, self.split_images.values())}
        is_same_length = not counts.isdisjoint(len(records.columns[0]) - n for n in (0, 1))
        has_label_column = records.has_header is None and any(map(is_label_name, records.first_row))
        names_files = any(has_image_suffix(column[-1]) for column in records.columns)
        if self._options.annotations or (is_same_length and "split" in path.name.lower()):
            raise error
        if has_label_or_split_name(path) or (has_label_column and (is_same_length or names_files)):
            self._deferred_errors[path] = error

    def _read_row_splits(
        self, origins: Mapping[str, str]
    ) -> tuple[dict[str, str], dict[str, dict[str, None]]]:
        """Return each listed image's split, and the images of the nonstandard split lists.

        The latter may overlap other splits, as "train_small" does.
        """
        assigned: dict[str, tuple[str, LabelTable]] = {}
        extra_splits: dict[str, dict[str, None]] = defaultdict(dict)
        # A split column overrides the name of its table, and of any other.
        for table in sorted(self._tables, key=lambda table: not table.row_splits):
            table_split = self._table_splits.get(table.path)
            for row, image in enumerate(table.images):
                split = table.row_splits[row] if table.row_splits else table_split
                if image is None or split is None:
                    continue
                if not table.row_splits and split not in (*STANDARD_SPLITS, *self.split_images):
                    extra_splits[split][image] = None
                    continue
                earlier, earlier_table = assigned.setdefault(image, (split, table))
                is_refined = earlier_table.row_splits and not table.row_splits and split == "train"
                if earlier != split and not is_refined:
                    raise DataError(
                        f"{image} is in the {earlier} split by {earlier_table.path}, but in the "
                        f"{split} split by {table.locate_row(row)}: correct that, or {_REMEDY}"
                    )
                origin = origins[image]
                if split != origin and (origin != "train" or split in self._split_directories):
                    raise DataError(
                        f"{image} is in the directory of the {origin} split, but "
                        f"{table.locate_row(row)} says {split!r}: correct that, or {_REMEDY}"
                    )
        return {image: split for image, (split, _) in assigned.items()}, extra_splits

    def _assign_splits(self) -> None:
        origins = {image: split for split, images in self.split_images.items() for image in images}
        assigned, extra_splits = self._read_row_splits(origins)
        # A list of all images, such as "extra.csv", describes them and is not a split.
        extra_splits = {
            split: images
            for split, images in extra_splits.items()
            if find_split_word(split) or len(images) < len(origins)
        }
        train_subsets = [split for split in extra_splits if find_split_word(split) == "train"]
        held_out = {
            i for s, images in extra_splits.items() if s not in train_subsets for i in images
        }
        in_train_subset = {image for split in train_subsets for image in extra_splits[split]}
        # If so, an image without a row is not in "train" by default.
        is_exhaustive = "train" in assigned.values() or any(t.row_splits for t in self._tables)
        listed = {image for table in self._tables for image in table.images}
        # A table of any name is a split if it shares no image with the splits: "rest.csv".
        named_splits = {
            image: get_table_stem(table.path)
            for table in self._tables
            if is_exhaustive and assigned.keys().isdisjoint(table.images)
            for image in table.images
        }
        split_images = defaultdict(list)
        for image, origin in origins.items():
            if image in assigned:
                split_images[assigned[image]].append(image)
            elif image in held_out and origin == "train":
                continue
            elif self._split_directories or not (assigned or extra_splits):
                split_images[origin].append(image)
            elif image in in_train_subset or (train_subsets and not is_exhaustive):
                continue
            elif image in named_splits:
                split_images[named_splits[image]].append(image)
            elif not is_exhaustive and (image in self._classes or image in listed):
                split_images["train"].append(image)
            else:
                self._unassigned_images.append(image)
        if not (is_exhaustive or self._split_directories):
            self._check_file_lists(set(split_images.get("train", ())))
        self.split_images = {s: list(images) for s, images in extra_splits.items()} | split_images

    def _check_file_lists(self, train_images: set[str]) -> None:
        """Raise `DataError` for a list of unknown purpose that divides the default split."""
        for table in self._tables:
            names = {table.path.stem, table.path.parent.name}
            is_class_listing = not self._class_names.isdisjoint(names)
            is_subset = 0 < len(train_images.intersection(table.images)) < len(train_images)
            has_names = table.is_file_list and any(map(is_distinctive_name, table.file_names))
            if has_names and is_subset and not is_class_listing:
                raise DataError(
                    f"{table.path} lists some of the images, and could be a split: pass "
                    f"annotations={os.path.relpath(table.path, self._root.path)!r} or rename it to "
                    "holdout.txt if it is one, or else pass annotations= another table, or False"
                )

    def store_tables(self, images: Sequence[str]) -> list[StoredTable]:
        """Return the tables of every split, so that a column has one type in all."""
        tables = *self._label_tables, *self._metadata_tables
        return [table.store_columns(images) for table in tables if not table.is_file_list]

    def list_errors(self, split: str, has_class_directories: bool) -> dict[str, str]:
        """Return the images that have no split, and the rows of this split that have no image."""
        errors = dict.fromkeys(self._unassigned_images, "it has no row in the split tables")
        images = set(self.split_images[split])
        for table in self._tables:
            is_redundant = has_class_directories and not self._gives_splits(table)
            if is_redundant or images.isdisjoint(table.images):
                continue
            for row, image in enumerate(table.images):
                if image is None and (not table.row_splits or table.row_splits[row] == split):
                    errors[table.locate_row(row)] = f"there is no image {table.file_names[row]!r}"
        return errors

    @functools.cached_property
    def class_aliases(self) -> dict[str, str]:
        """The class directory of each label. Raises `DataError` on a contradiction."""
        aliases: dict[str, str] = {}
        for table in self._label_tables if self._options.label_column is None else ():
            aliases |= table.check_against_directories(self._classes)
        return aliases

    def find_labels(
        self, split: str, images: Sequence[str]
    ) -> tuple[Sequence[str], Column | None, dict[str, str]]:
        """Return those of `images` that have a label, their labels, and an error for the others."""
        sources = self._find_label_columns(split, set(images))
        rows: dict[str, tuple[LabelTable, int, tuple[str, ...]]] = {}
        for table, labels in sources:
            names = sources[0][1].names if len(labels.names) > 1 else labels.names
            columns = [labels.columns[labels.names.index(name)] for name in names]
            for row, (image, *cells) in enumerate(zip(table.images, *columns, strict=True)):
                entry = table, row, tuple(cells)
                if image and (first := rows.setdefault(image, entry))[2] != entry[2]:
                    raise DataError(
                        f"{table.locate_row(row)} gives {table.file_names[row]!r} a second label, "
                        f"after {first[0].locate_row(first[1])}: correct that, or {_REMEDY}"
                    )
        values = {cell for image in images if image in rows for cell in rows[image][2]}
        missing = find_missing_values(values, self._options)
        if values == missing:
            return images, None, {}
        errors = {}
        for image in images:
            if image not in rows:
                errors[image] = f"it has no row in {sources[0][0].path.name}"
            elif missing_cells := missing.intersection(rows[image][2]):
                location = rows[image][0].locate_row(rows[image][1])
                errors[image] = (
                    f"its label on {location} is {describe_missing_label(min(missing_cells))}"
                )
        if not (images := [image for image in images if image not in errors]):
            return images, None, errors
        tables, row_indices, row_cells = zip(*(rows[image] for image in images), strict=True)
        columns = list(zip(*row_cells, strict=True))
        if len(columns) == 1 and self.class_aliases.keys() >= set(columns[0]):
            columns = [tuple(map(self.class_aliases.__getitem__, columns[0]))]
        path, names = sources[0][0].path, sources[0][1].names
        result = parse_label_columns(
            path, names, columns, self._options, lambda i: tables[i].locate_row(row_indices[i])
        )
        return images, result, errors

    def _find_label_columns(
        self, split: str, images: set[str]
    ) -> list[tuple[LabelTable, LabelColumns]]:
        """Return the tables that label `images`. Those with named label columns take precedence."""
        found, errors = [], []
        for table in (t for t in self._label_tables if not images.isdisjoint(t.images)):
            try:
                found += [(table, labels)] if (labels := table.find_labels()) else []
            except DataError as error:
                errors.append((table, error))
        labeled = {image for table, labels in found if labels.is_named for image in table.images}
        unlabeled = images - labeled
        for table, table_error in errors:
            if not unlabeled.isdisjoint(table.images):
                raise table_error
        found = [(t, c) for t, c in found if c.is_named or not unlabeled.isdisjoint(t.images)]
        found.sort(key=lambda pair: not pair[1].is_named)
        if len({len(labels.names) > 1 and frozenset(labels.names) for _, labels in found}) > 1:
            raise DataError(
                f"{found[0][0].path} and {found[-1][0].path} have different label columns: "
                f"pass label_column=, or {_REMEDY}"
            )
        if not found:
            self._check_unlabeled_split(split)
        return found

    def _check_unlabeled_split(self, split: str) -> None:
        requested = self._options.label_column
        if requested is not None and not any(table.find_labels() for table in self._tables):
            details = self._tables[0].describe_columns() if self._tables else "no table names them"
            raise DataError(
                f"label_column={requested!r} is not a column for the images of "
                f"{self._root.path}: {details}"
            )
        has_other_labels = bool(self._classes) or any(map(_has_labels, self._tables))
        for path, error in self._deferred_errors.items():
            table_split = parse_name(get_table_stem(path)).split
            if table_split == split or not (table_split or has_other_labels):
                raise error


def _has_labels(table: LabelTable) -> bool:
    with contextlib.suppress(DataError):
        return bool(table.find_labels())
    return True


def _is_split_like(name: str) -> bool:
    return bool(parse_name(name).split) or is_nonstandard_split_name(name)


def _read_table(path: Path) -> RecordTable | None:
    """Read a table. Return None for a large table of pixels, without parsing it."""
    if path.suffix.lower() in (*_BINARY_TABLE_SUFFIXES, *_MARKUP_SUFFIXES):
        raise DataError(f"{path} cannot be read as a table: it must be exported as CSV")
    if CSV_NAME.fullmatch(path.name) and path.is_file() and path.stat().st_size >= 64 << 20:
        table = TextTable(path)
        if table.may_contain_pixels and table.is_numeric and table.width > 128:
            return None
    return read_records(path)


def _is_class_list(
    records: RecordTable, file_column: int | None, class_names: Collection[str]
) -> bool:
    """Return whether the table lists the classes, whose indices may equal image names."""
    last_name = "0" if file_column is None else records.columns[file_column][-1]
    if not class_names or not (last_name.isdecimal() or last_name in class_names):
        return False
    return any(
        len(column) - len(class_names) in (0, 1) and set(column).issuperset(class_names)
        for column in records.columns
    )


def _sample_text(path: Path, byte_count: int) -> str:
    """Return the first bytes of a file, or of a workbook's strings, whatever their encoding."""
    content = b""
    with contextlib.suppress(DataError, OSError, zipfile.BadZipFile):
        if path.suffix.lower() in _WORKBOOK_SUFFIXES:
            with zipfile.ZipFile(path) as archive:
                for member in archive.namelist():
                    if re.search(r"sharedStrings|sheet1\.xml|content\.xml", member):
                        with archive.open(member) as file:
                            content += file.read(byte_count)
        else:
            with open_bytes(path) as file:
                content = file.read(byte_count).replace(b"\0", b"")
    return os.fsdecode(content)
