"""Giving each class one index in every split, and its name from the class maps beside the data."""

import csv
import json
import re
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipe.core.columns import Column
from datapipe.core.errors import DataError
from datapipe.core.labels import count_classes
from datapipe.core.sorting import get_natural_sort_key
from datapipe.sources.files import (
    decode_text,
    format_name_list,
    list_metadata_files,
    wrap_read_errors,
)
from datapipe.sources.source import Source, wrap_labels
from datapipe.sources.split_names import STANDARD_SPLITS, parse_name

_DECIMAL = re.compile(r"(-?)0*(\d+)(?:\.0*|(\.\d*[1-9])0*)?", re.ASCII)
_FASHION_CLASS_NAMES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
# Fashion-MNIST's files have MNIST's names, so it is known by the CRC-32 of its labels.
_NAMES_BY_CHECKSUM = dict.fromkeys([0x2ED6E46A, 0x242BC73F], _FASHION_CLASS_NAMES)
_CLASS_MAP_NAME = re.compile(
    r"classes|categories|synsets|synsetwords|(id|idx|index|cat)(2|to)(label|class|name)s?"
    r"|(class|label|category|target)(names?|map|mapping|dict|(2|to)(id|idx|index))"
    r"|class(list|ind|index|indices)"
)
_LABEL_LIST_NAME = re.compile(r"(class[-_]?)?labels\.\w+", re.I)  # A class map or a label table.
_CLASS_MAP_SUFFIXES = ".txt", ".names", ".csv", ".tsv", ".json", ".npy"
_NAME_COLUMN = re.compile(r"(class|label|category)?[-_ ]?(name)?|char", re.I)
_MAX_CLASS_COUNT, _MAX_CLASS_MAP_BYTES = 1 << 20, 16 << 20


def unify_labels(source: Source, labels: Column, splits: Mapping[str, Column]) -> Column:
    """Encode one split's labels, given labels that show the classes of every split that counts."""
    listed_names = _find_class_names(source, labels, list(splits.values()))
    matrices = [s.values for s in splits.values() if _is_class_matrix(s)]
    is_multi_label = any((matrix.sum(axis=1) != 1).any() for matrix in matrices)
    if not is_multi_label:
        labels = _collapse_class_columns(labels)
        splits = {split: _collapse_class_columns(entry) for split, entry in splits.items()}
    vocabulary = _Vocabulary(source, splits, listed_names)
    values, field, names = labels.values, labels.field, vocabulary.names
    if not names:
        class_count = max(s.field.class_count or count_classes(s.values) for s in splits.values())
        return wrap_labels(values, class_names=listed_names, class_count=class_count)
    if _is_class_matrix(labels) and field.class_names:
        values = np.zeros((len(values), len(names)), np.float32)
        values[:, vocabulary.find_indices(field.class_names)] = labels.values
    elif values.dtype == object or (vocabulary.are_numbers_names and values.size == len(values)):
        values = vocabulary.find_indices(values.reshape(-1).tolist())
    elif _are_class_indices(values):
        values = vocabulary.encode_integers(values, field.class_names)
    if is_multi_label and _are_class_indices(values):
        values = (values.reshape(-1, 1) == np.arange(len(names))).astype(np.float32)
    column = wrap_labels(values, class_names=names, class_count=len(names))
    are_names_labels = field.are_names_labels or not vocabulary.is_declared
    return column.replace_field(are_names_labels=are_names_labels and _are_class_indices(values))


def _is_class_matrix(labels: Column) -> bool:
    return labels.field.are_names_labels and labels.values.ndim == 2


def _collapse_class_columns(labels: Column) -> Column:
    if not _is_class_matrix(labels):
        return labels
    return labels.replace_values(labels.values.argmax(axis=1)).replace_field(are_names_labels=False)


def _are_class_indices(values: NDArray[Any]) -> bool:
    return values.dtype.kind in "iu" and values.size == len(values)


def _normalize_number(name: str) -> str:
    """Return a decimal number without zero padding, and any other name unchanged."""
    return "".join(match.groups("")) if (match := _DECIMAL.fullmatch(name)) else name


def _are_numbers_names(numbers: set[str], names: set[str], has_inferred_types: bool) -> bool:
    """Return whether numeric labels equal class names, as the label 7 and the directory "007"."""
    numeric_names = set(map(_normalize_number, filter(_DECIMAL.fullmatch, names)))
    if not (numbers and numeric_names):
        return False
    if has_inferred_types or numbers <= numeric_names:
        return True
    may_be_indices = numbers <= set(map(str, range(len(names)))) - numeric_names
    return all(map(_DECIMAL.fullmatch, names)) and not may_be_indices


class _Vocabulary:
    """The class names of all splits: declared ones in their order, and then the others sorted.

    Classes that only a nonstandard split has come last, so that they shift no index.
    """

    def __init__(
        self, source: Source, splits: Mapping[str, Column], listed_names: tuple[str, ...] | None
    ) -> None:
        self._source_name = source
        declared = {s: c.field.class_names for s, c in splits.items() if c.field.class_names}
        self.is_declared = bool(declared)
        self._listed_names = None if self.is_declared else listed_names
        classes = {
            split: set(map(str, set(labels.values.reshape(-1).tolist())))
            for split, labels in splits.items()
            if labels.values.dtype == object
        }
        spellings = set[str]().union(*classes.values())
        numbers = {
            split: {_normalize_number(str(value)) for value in np.unique(labels.values).tolist()}
            for split, labels in splits.items()
            if spellings and split not in classes and labels.values.size == len(labels.values)
        }
        self.are_numbers_names = not self.is_declared and _are_numbers_names(
            set[str]().union(*numbers.values()), spellings, source.format.has_inferred_types
        )
        classes = {split: set(map(self._normalize, names)) for split, names in classes.items()}
        if self.are_numbers_names:
            classes |= numbers
        elif self._listed_names and numbers:
            by_case = {name.casefold(): name for name in spellings}
            listed = [
                n if n in spellings else by_case.get(n.casefold(), n) for n in self._listed_names
            ]
            by_index = {str(index): self._normalize(name) for index, name in enumerate(listed)}
            if set(by_index.values()).isdisjoint(map(self._normalize, spellings)):
                raise DataError(
                    f"the class list of {source} has {format_name_list(listed)}, but a split "
                    f"has the classes {format_name_list(sorted(spellings))}: list those names, "
                    "or pass label_column=False"
                )
            self._listed_names = tuple(listed)
            classes |= {s: {by_index[n] for n in ns if n in by_index} for s, ns in numbers.items()}
        self._check_letter_case([*classes.values(), *map(set, declared.values())])

        names: list[str] = []
        for is_standard in True, False:
            group = [split for split in splits if (split in STANDARD_SPLITS) == is_standard]
            text_classes = set[str]().union(*(classes.get(split, ()) for split in group))
            for new_names in (
                *(declared.get(split, ()) for split in group),
                sorted(text_classes, key=get_natural_sort_key),
            ):
                known_names = set(map(self._normalize, names))
                names += [name for name in new_names if self._normalize(name) not in known_names]
        self.names = tuple(names)
        self._indices = {self._normalize(name): index for index, name in enumerate(names)}

    def _normalize(self, name: str) -> str:
        name = _normalize_number(name) if self.are_numbers_names else name
        return unicodedata.normalize("NFC", name)  # macOS decomposes accents in file names.

    def _check_letter_case(self, class_sets: Sequence[Collection[str]]) -> None:
        by_case: dict[str, set[str]] = defaultdict(set)
        for class_set in class_sets:
            for name in class_set:
                by_case[name.casefold()].add(name)
        for variants in by_case.values():
            if len(variants) > 1 and not any(variants.issubset(names) for names in class_sets):
                raise DataError(
                    f"the splits of {self._source_name} spell a class differently: "
                    f"{sorted(variants)}"
                )

    def find_indices(self, names: Sequence[str]) -> NDArray[np.int64]:
        indices = {name: self._indices[self._normalize(str(name))] for name in set(names)}
        if len(self._indices) < len(self.names):
            for name in indices:
                if self.names.count(name) > 1:
                    raise DataError(
                        f"{self._source_name} has several classes called {name!r}, so its splits "
                        "cannot be matched by name: store the same class list in each"
                    )
        return np.fromiter(map(indices.__getitem__, names), np.int64, len(names))

    def encode_integers(
        self, values: NDArray[Any], declared_names: tuple[str, ...] | None
    ) -> NDArray[Any]:
        names = declared_names or (self.names if self.is_declared else self._listed_names)
        if names == self.names[: len(names or ())]:
            return values
        if not names:
            # Tools number classes in sorted order, but not all of them sort "2" before "10".
            is_order_certain = list(self.names) == sorted(self.names) and all(
                int(name) == index for index, name in enumerate(self.names) if name.isdecimal()
            )
            if values.max() < len(self.names) and is_order_certain:
                return values
            raise DataError(
                f"one split of {self._source_name} has integer labels up to {values.max()}, and "
                f"another has the classes {format_name_list(self.names)}: list the name of each "
                "integer, from 0, in a classes.txt, or pass label_column=False"
            )
        if values.max() >= len(names):
            raise DataError(
                f"{self._source_name} has the label {values.max()}, but names {len(names)} classes"
            )
        used_values = np.unique(values[values >= 0])
        indices = np.zeros(len(names), np.int64)
        indices[used_values] = self.find_indices([names[value] for value in used_values])
        # Negative labels mark samples for the loss to ignore.
        return np.where(values < 0, values, indices[values.clip(0)])


def is_class_map_name(name: str) -> bool:
    """Return whether the name of a file or an array says that it lists the classes."""
    return bool(_CLASS_MAP_NAME.fullmatch(re.sub(r"[\W_]", "", name.partition(".")[0].lower())))


def _find_class_names(
    source: Source, labels: Column, all_splits: Sequence[Column]
) -> tuple[str, ...] | None:
    """Return the names of the source's integer labels, if it lists them or is a known data set."""
    integers = [
        s.values for s in all_splits if s.values.dtype.kind in "iu" and not s.field.class_names
    ]
    if source.path is None or labels.field.class_names or not integers:
        return None
    directory = source.path if source.path.is_dir() else source.path.parent
    paths = [p for p in list_metadata_files(directory) if p.suffix.lower() in _CLASS_MAP_SUFFIXES]
    dataset_name = source.name.rpartition("/")[2]
    for path in paths if source.format.uses_original_class_maps else ():
        name = parse_name(path.name).dataset_name
        if path.name == "batches.meta.txt" or (
            path.suffix in (".txt", ".csv")
            and name in (f"{dataset_name}-{kind}".lstrip("-") for kind in ("mapping", "classmap"))
        ):
            return read_class_names(path)
    known_names = {
        str(n) for s in all_splits if s.values.dtype == object for n in set(s.values.flat)
    }
    for path in sorted(paths, key=lambda path: not is_class_map_name(path.name)):
        is_class_map = is_class_map_name(path.name)
        if not (is_class_map or _LABEL_LIST_NAME.fullmatch(path.name)) or (
            path in source.label_tables
        ):
            continue
        try:
            names = _read_class_map(path, known_names)
        except DataError:
            if is_class_map and known_names:  # The labels of the splits depend on it.
                raise
            continue
        used = {value for values in integers for value in np.unique(values).tolist() if value >= 0}
        # Without a label 0, a list without numbers might count from 1.
        is_base_certain = 0 in used or 0 not in names or bool(known_names)
        is_match = used <= names.keys() and is_base_certain
        if not is_class_map:
            is_match &= len(set(names.values())) == len(names) < max(map(len, integers))
            is_match &= len(used) == len(names) and not any(map(str.isdigit, names.values()))
        if is_match:
            return _list_names(names)
        if is_class_map and not known_names.isdisjoint(names.values()):
            raise DataError(
                f"{path} has no class for the label {min(used - names.keys())}: add it, "
                "or pass label_column=False"
            )
    if labels.values.ndim != 1 or labels.values.dtype.kind not in "iu":
        return None
    return _NAMES_BY_CHECKSUM.get(zlib.crc32(labels.values.astype("u1").tobytes()))


def read_class_names(path: Path) -> tuple[str, ...]:
    return _list_names(_read_class_map(path, ()))


def _list_names(names: dict[int, str]) -> tuple[str, ...]:
    return tuple(names.get(label, "N/A") for label in range(max(names) + 1))


def _read_class_map(path: Path, known_names: Collection[str]) -> dict[int, str]:
    """Return the name of each integer label. `known_names` select among several name columns."""
    with wrap_read_errors(path, ValueError, LookupError, TypeError, OverflowError, csv.Error):
        if path.stat().st_size > _MAX_CLASS_MAP_BYTES:
            raise ValueError(f"it exceeds the limit of {_MAX_CLASS_MAP_BYTES >> 20} MiB")
        if path.suffix.lower() == ".npy":
            from datapipe.sources.npy import StoredArray

            rows = [[str(name)] for name in StoredArray(path).read_values().tolist()]
        else:
            rows = _parse_rows(path, decode_text(path, path.read_bytes()).text)
        names = _select_columns(rows, known_names, path.suffix.lower() in (".csv", ".tsv"))
    if not names or not 0 <= min(names) <= max(names) < _MAX_CLASS_COUNT:
        raise DataError(f"{path} does not name classes from 0 to at most {_MAX_CLASS_COUNT:,}")
    return names


def _parse_rows(path: Path, text: str) -> list[list[str]]:
    lines = [stripped for line in text.splitlines() if (stripped := line.strip())]
    if path.suffix.lower() == ".json":
        content = json.loads(text)
        items = content.items() if isinstance(content, dict) else enumerate(content)
        return [_flatten_item(key, item) for key, item in items]
    if path.suffix.lower() in (".csv", ".tsv"):
        separator = max(",;\t", key=lines[0].count)
        return [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator)]
    if "mapping" in path.name.lower() and re.fullmatch(r"[\d\s]+", text):  # EMNIST's code points.
        rows = map(str.split, lines)
        return [[label, "".join(chr(int(code)) for code in codes)] for label, *codes in rows]
    for pattern in r"(\d+)(?:\s*[,:;]\s*|\.?\s+)(.+)", r"(.+?)(?:\s*[,:;]\s*|\s+)(\d+)":
        matches = [match for line in lines if (match := re.fullmatch(pattern, line))]
        columns = [set(column) for column in zip(*(m.groups() for m in matches), strict=True)]
        # "20 km/h" and "Class 1" are names: in a numbered list, both parts are distinct.
        if (
            matches
            and all(len(c) == len(lines) for c in columns)
            and {"0", "1"} & set.union(*columns)
        ):
            return [list(match.groups()) for match in matches]
    return [[line] for line in lines]


def _flatten_item(key: object, item: object) -> list[str]:
    if isinstance(item, dict):
        return [str(item.get("id", key)), str(item["name"])]
    return list(map(str, [key, *item] if isinstance(item, list) else [key, item]))


def _select_columns(
    rows: list[list[str]], known_names: Collection[str], may_have_header: bool
) -> dict[int, str]:
    is_numbered = len(rows[0]) > 1 and any(map(str.isdecimal, rows[-1]))
    has_header = may_have_header and (
        not any(map(str.isdecimal, rows[0]))
        if is_numbered
        else any(map(_NAME_COLUMN.fullmatch, rows[0]))
    )
    columns = list(zip(*rows[has_header:], strict=True))
    numbers = [c for c in columns if is_numbered and all(map(str.isdecimal, c))]
    # With a saved row index and an id column, the id is the label.
    labels = numbers[has_header and not rows[0][0] and len(numbers) > 1] if numbers else None
    candidates = [index for index, column in enumerate(columns) if column is not labels]
    name_index = max(
        candidates,
        key=lambda index: (
            sum(name in known_names for name in columns[index]),
            columns[index] not in numbers,
            has_header and bool(_NAME_COLUMN.fullmatch(rows[0][index])),
        ),
    )
    names = dict(zip(map(int, labels or range(len(columns[0]))), columns[name_index], strict=True))
    if len(names) < len(columns[0]):
        raise ValueError("it lists a class index twice")
    return names
