"""What the names and the cells of a table's columns mean: ids, labels and splits.

A missing value or a typo must not become a class or a split.
"""

import collections
import contextlib
import difflib
import functools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datapipe.core.columns import Column
from datapipe.core.errors import DataError
from datapipe.sources.files import format_name_list
from datapipe.sources.source import ReadOptions, wrap_labels
from datapipe.sources.split_names import (
    assign_split_names,
    find_possible_classes,
    find_split_word,
    get_standard_split,
    split_words,
)

_NUMBER = r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?"
NUMBER = re.compile(_NUMBER, re.ASCII)
NUMBER_LIST = re.compile(rf"[\[(\s]*(?:{_NUMBER}[\[\](),;\s]+){{3}}", re.ASCII)
_LABEL_NAME = re.compile(r"labels?|class|classid|target|digit|category|finelabel|emotion")
_LABEL_WORD = "(labels?|class(es|ification)?|targets?|category|categories)"
# The label word is the head noun in "true_label" and "class_name", but not in "label_confidence".
_LABEL_PHRASE = re.compile(
    rf"(?!pred|(num|n|has|is){_LABEL_WORD}).*{_LABEL_WORD}"
    r"(ids?|idx|index|names?|code|num|number|str|text|value)?\d*"
)
_LABEL_PREFIX = re.compile(_LABEL_WORD + r"[\W_]", re.I)
_FILE_NAME = re.compile(r".*((?<!pro)file|path|url|(file|image|img)name)s?|fnames?")
_ID_NAME = re.compile(r"(image|img|row|sample|file|u)?id")
_INDEX_NAME = re.compile(r"|unnamed\d+|index(level\d+)?|idx")
_GEOMETRY_NAME = re.compile(
    r"(bbox|box|roi|center|centre|image|img)?"
    r"(c?[xy](\d|min|max|c|center|centre)?|(min|max)[xy]|[wh]|width|height|left|top|right|bottom)"
    r"|bbox|bbox\d|lat|latitude|lon|lng|longitude"
)
# One coordinate of a named point: "nose_x" and "x_pos", but not "true_y" or "y_train".
_POINT_NAME = re.compile(
    r"(?!(true|gt|label|target|class|data|train|val|valid|test) y$).+ [xy] ?(min|max)?"
    r"|(.+ )?[xy] ?(pos|position|coord|coordinate)s?"
)
# What spreadsheets, pandas, R and databases write for a missing value.
MISSING_PATTERN = r"|n/a|nan|null|<na>|\\n|#(n/a|na|n/a n/a|null!|value!|ref!|name\?|num!|div/0!)"
_MISSING = re.compile(MISSING_PATTERN, re.I)
# These may be classes too, which the user states by passing label_column=.
_POSSIBLY_MISSING = {"?", "-", "NA", "None"}
_SUMMARIES = {"total", "totals", "sum", "mean", "average"}
_CLASS_FLAGS = {
    "0": 0,
    "1": 1,
    "-1": 0,
    "0.0": 0,
    "1.0": 1,
    "false": 0,
    "true": 1,
    "0,0": 0,
    "1,0": 1,
}
_SPLIT_COLUMN_NAME = re.compile(
    r"(data|dataset|official|traintest|trainval(test)?|eval)?(splits?|partitions?)(name|id)?"
)
_POSSIBLE_SPLIT_COLUMN_NAME = re.compile(r"usage|set|subset|dataset|phase|stage|fold|.*split.*")
_FLAG_COLUMN_NAME = re.compile(
    r"(?P<prefix>is|in(?!valid$)|for|used?(for|in))?"
    r"(?P<split>train|val|valid|validation|eval|test|holdout)(ing)?"
    r"(set|split|image|img|sample|data|flag)?"
)
_SPLIT_FLAGS = {"1": 1, "1.0": 1, "true": 1, "yes": 1, "0": 0, "0.0": 0, "false": 0, "no": 0}
_MAX_SPLIT_COUNT = 32


class RoleError(DataError):
    """The columns of a table are not images and a label, or could be so in several ways."""


@functools.lru_cache(1 << 14)  # Each rule tests each column of a pixel table.
def normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def is_label_name(name: str) -> bool:
    return bool(_LABEL_NAME.fullmatch(normalize_name(name)))


def is_id_name(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(normalize_name(name)))


def is_index_name(name: str) -> bool:
    """Return whether the column holds ids, or the row numbers that pandas saves."""
    return is_id_name(name) or bool(_INDEX_NAME.fullmatch(normalize_name(name)))


def is_file_name(name: str) -> bool:
    """Return whether the column holds file names or paths."""
    return bool(_FILE_NAME.fullmatch(normalize_name(name)))


def is_geometry_name(name: str) -> bool:
    is_point = _POINT_NAME.fullmatch(split_words(name))
    return bool(is_point or _GEOMETRY_NAME.fullmatch(normalize_name(name)))


def has_label_word(name: str) -> bool:
    """Return whether any word of a file's name says "label", as in "labels_final"."""
    return bool(re.search(rf"\b{_LABEL_WORD}\b", split_words(name)) or find_named_labels([name]))


def find_named_labels(
    names: Sequence[str],
    candidates: Sequence[int] | None = None,
    numeric_columns: Iterable[int] = (),
) -> list[int]:
    """Return the candidates whose names most clearly say "label". The default is all columns."""
    candidates = range(len(names)) if candidates is None else candidates
    numeric_names = {normalize_name(names[index]) for index in numeric_columns}
    is_y_coordinate = "x" in numeric_names
    prefixed = [i for i in candidates if _LABEL_PREFIX.match(names[i])]  # "class_a", "class_b"
    return (
        [i for i in candidates if is_label_name(names[i])]
        or [i for i in candidates if normalize_name(names[i]) == "y" and not is_y_coordinate]
        or [i for i in candidates if _LABEL_PHRASE.fullmatch(normalize_name(names[i]))]
        or (prefixed if len(prefixed) > 1 else [])
    )


def find_column(source_name: object, names: Sequence[str], requested: str | int) -> int:
    """Return the index of a column, given its name in any letter case or its position."""
    if isinstance(requested, int) and -len(names) <= requested < len(names):
        return requested % len(names)
    for normalize in (str, normalize_name) if isinstance(requested, str) else ():
        if normalize(str(requested)) in (normalized := list(map(normalize, names))):
            return normalized.index(normalize(str(requested)))
    raise DataError(
        f"{source_name} has no column {requested!r}: "
        f"its {len(names):,} columns are {format_name_list(names)}"
    )


def find_columns(source_name: object, names: Sequence[str], requested: Any) -> list[int]:
    """Return the columns that the value of `label_column` selects, which may be none."""
    if requested is None or requested is False:
        return []
    items = requested if isinstance(requested, tuple) else [requested]
    return [find_column(source_name, names, item) for item in items]


def check_single_column(source_name: object, names: Sequence[str], role: str) -> None:
    if len(names) > 1:
        raise RoleError(
            f"{source_name} has several columns that could be the {role}: "
            f"pass {role}_column= one of {format_name_list(names)}"
        )


def select_label_column(
    source_name: object, names: Sequence[str], candidates: Sequence[int], named: Collection[int]
) -> list[int]:
    """Return the only candidate that is named as a label or is no coordinate, if there is any."""
    selected = [i for i in candidates if i in named or not is_geometry_name(names[i])]
    if candidates and not selected:
        raise RoleError(
            f"the only columns of {source_name} that could be the label are the coordinates "
            f"{format_name_list([names[i] for i in candidates])}: "
            "pass label_column= those to use, or False"
        )
    check_single_column(source_name, [names[index] for index in selected], "label")
    return selected


def find_requested_labels(names: Sequence[str], options: ReadOptions) -> list[int]:
    """Return the columns that `label_column` selects, or none if this table lacks one of them."""
    with contextlib.suppress(DataError):
        return find_columns("", names, options.label_column)
    return []


def format_row(source_name: object, row_index: int) -> str:
    return f"row {row_index + 1:,} of {source_name}"


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell.strip()))


def find_missing_values(values: Collection[str], options: ReadOptions) -> set[str]:
    """Return those of a label column's distinct values that stand for a missing label."""
    missing = set(filter(is_missing, values))
    doubtful = _POSSIBLY_MISSING.intersection(values)
    others = [value for value in values if value not in missing and value not in doubtful]
    # Among single characters, "?" and "-" are characters too.
    if others and all(len(value) == 1 and not value.isdigit() for value in others):
        doubtful -= {"?", "-"}
    if options.label_column is None or all(map(NUMBER.fullmatch, others)):
        missing |= doubtful
    return missing


def describe_missing_label(cell: str) -> str:
    is_doubtful = cell in _POSSIBLY_MISSING
    return f"{cell!r}: it is missing" + ". If it is a class, pass label_column=" * is_doubtful


def _are_all_missing(
    cells: Sequence[str], options: ReadOptions, locate_row: Callable[[int], str]
) -> bool:
    """Return whether no cell holds a label, and raise `DataError` if only some do."""
    missing = find_missing_values(distinct := set(cells), options)
    if missing and missing != distinct:
        row = next(row for row, cell in enumerate(cells) if cell in missing)
        raise DataError(f"the label in {locate_row(row)} is {describe_missing_label(cells[row])}")
    return missing == distinct


def check_label_values(
    source_name: object, values: NDArray[Any], options: ReadOptions
) -> Column | None:
    """Check an array of labels that has a dtype of its own. Return None if all are missing."""
    locate_row = functools.partial(format_row, source_name)
    is_unlabeled = values.dtype == object and _are_all_missing(values.tolist(), options, locate_row)
    return None if is_unlabeled else wrap_labels(values)


def _parse_labels(
    cells: Sequence[str], options: ReadOptions, locate_row: Callable[[int], str]
) -> Column | None:
    """Return numbers if all cells are numbers, else strings, or None if all are missing."""
    if _are_all_missing(cells, options, locate_row):
        return None
    counts = collections.Counter(cells)

    def create_error(cell: str, description: str) -> DataError:
        return DataError(f"the label in {locate_row(cells.index(cell))} is {description}")

    words = [cell for cell in counts if not NUMBER.fullmatch(cell)]
    if not words:
        values = {cell: float(cell.replace(",", ".")) for cell in counts}
        numbers = np.array([values[cell] for cell in cells])
        are_integers = all(value.is_integer() and abs(value) < 2**53 for value in values.values())
        return wrap_labels(numbers.astype(np.int64) if are_integers else numbers)
    word_count = sum(map(counts.__getitem__, words))
    if len(words) < len(counts) and word_count <= max(1, len(cells) // 100):
        raise create_error(words[0], f"{words[0]!r}: nearly all the others are numbers")
    if cells[-1].lower() in _SUMMARIES and counts[cells[-1]] == 1:
        raise create_error(cells[-1], f"{cells[-1]!r}: remove the row, if it is a summary")
    for cell in words if options.label_column is None else ():
        parts = [part.strip() for part in re.split("[|;]", cell)]
        if len(parts) > 1 and all(parts) and any(part in counts for part in parts):
            raise create_error(
                cell,
                f"{cell!r}, which lists several classes: use a column of 0 and 1 for each class, "
                "or pass label_column= to make each combination a class",
            )
    spellings: dict[str, str] = {}
    for cell, _ in counts.most_common() if options.label_column is None else ():
        key = unicodedata.normalize("NFKC", cell).rstrip(".\0")
        usual = spellings.setdefault(key.casefold() if len(key) > 1 else key or cell, cell)
        if unicodedata.normalize("NFC", usual) != unicodedata.normalize("NFC", cell):
            raise create_error(
                cell,
                f"{cell!r}: other rows have {usual!a}. If they are two classes, pass label_column=",
            )
    return wrap_labels(np.array(cells, object))


def are_flags(cells: Collection[str]) -> bool:
    """Return whether all cells are booleans, as in a column for one class."""
    return all(cell.lower() in _CLASS_FLAGS for cell in set(cells))


def parse_label_columns(
    source_name: object,
    names: Sequence[str],
    columns: Sequence[Sequence[str]],
    options: ReadOptions,
    locate_row: Callable[[int], str] | None = None,
) -> Column | None:
    """Parse one label column, a column for each class, or several columns of numbers."""
    locate_row = locate_row or functools.partial(format_row, source_name)
    if len(columns) == 1:
        return _parse_labels(columns[0], options, locate_row)
    if all(map(are_flags, columns)):
        matrix = np.empty((len(columns[0]), len(columns)), np.float32)
        for index, cells in enumerate(columns):
            flags = {cell: _CLASS_FLAGS[cell.lower()] for cell in set(cells)}
            matrix[:, index] = list(map(flags.__getitem__, cells))
        are_positions = all(name.isdecimal() for name in names)
        is_named = not are_positions or (options.header is not False and "0" in names)
        class_names = tuple(names) if is_named else None
        return wrap_labels(
            matrix, class_names=class_names, class_count=len(names), are_names_labels=True
        )
    parsed = [_parse_labels(cells, options, locate_row) for cells in columns]
    if not any(parsed):
        return None
    for name, labels in zip(names, parsed, strict=True):
        if labels is None or labels.values.dtype == object:
            raise DataError(
                f"several label columns must all hold numbers, but {name!r} of {source_name} "
                "does not"
            )
    return wrap_labels(np.column_stack([labels.values for labels in parsed if labels]))


def are_split_values(values: Collection[str]) -> bool:
    """Return whether a column's distinct values alone show that it is a split column."""
    if len(values) > _MAX_SPLIT_COUNT:
        return False
    names = [value for value in values if not is_missing(value)]
    standard_count = len({*map(get_standard_split, names)} - {None})
    word_count = len({*map(find_split_word, names)} - {None})
    classes = find_possible_classes(names)
    other_count = sum(not find_split_word(name) for name in classes)
    return standard_count > 0 and (
        not classes or (word_count > 1 and other_count <= 2 * (standard_count - 1))
    )


def is_flag_name(name: str) -> bool:
    return bool(_FLAG_COLUMN_NAME.fullmatch(normalize_name(name)))


def is_split_name(name: str) -> bool:
    """Return whether the name alone shows that a column or an array holds splits."""
    flag = _FLAG_COLUMN_NAME.fullmatch(name := normalize_name(name))
    return bool(_SPLIT_COLUMN_NAME.fullmatch(name) or (flag and flag["prefix"]))


def find_split_candidates(
    names: Sequence[str],
    columns: Iterable[int],
    get_cells: Callable[[int], Collection[str]],
    has_other_label: bool,
) -> list[int]:
    """Return those of `columns` to pass to `parse_split_columns`.

    Args:
        names: The name of every column of the table.
        columns: The indices to consider.
        get_cells: Returns all cells of a column, or a sample of them.
        has_other_label: Whether the label is known to be elsewhere. If not, a boolean column with
            a name such as "train" may be the column of one class.
    """

    def is_candidate(index: int) -> bool:
        name, cells = names[index], get_cells(index)
        is_flag = has_other_label and find_flag_split(name, cells, is_sample=True)
        is_named = _POSSIBLE_SPLIT_COLUMN_NAME.fullmatch(normalize_name(name))
        has_split_values = not is_label_name(name) and are_split_values(set(cells))
        return bool(is_flag or is_named or has_split_values or is_split_name(name))

    return list(filter(is_candidate, columns))


def find_flag_split(name: str, cells: Iterable[str], is_sample: bool = False) -> str | None:
    """Return the split whose rows a boolean column selects, or None for any other column."""
    if not (match := _FLAG_COLUMN_NAME.fullmatch(normalize_name(name))):
        return None
    flags = [_SPLIT_FLAGS.get(cell.lower()) for cell in cells if not is_missing(cell)]
    is_validity_flag = not is_sample and match[0] == "valid" and 2 * flags.count(1) > len(flags)
    if not match["prefix"] and (None in flags or not flags or is_validity_flag):
        return None
    return get_standard_split(match["split"]) or match["split"]


class ParsedSplits(NamedTuple):
    column_names: Collection[str] = ()
    row_splits: Sequence[str] = ()


def parse_split_columns(source_name: object, columns: Mapping[str, Sequence[str]]) -> ParsedSplits:
    """Return the splits that the columns agree on, or those of a column that is named "split"."""
    flags = {name: cells for name, cells in columns.items() if find_flag_split(name, cells)}
    results = []
    for name in sorted(columns, key=lambda name: normalize_name(name) != "split"):
        if name not in flags and (splits := _parse_split_names(source_name, name, columns[name])):
            results.append(ParsedSplits([name], splits))
            if normalize_name(name) == "split":
                return results[0]
    if flags:
        results.append(ParsedSplits(flags.keys(), _parse_flag_columns(source_name, flags)))
    if any(result.row_splits != results[0].row_splits for result in results):
        names = format_name_list([name for result in results for name in result.column_names])
        raise DataError(
            f"the columns {names} of {source_name} give different splits: rename the one to use "
            "to 'split', or pass annotations=False to ignore them"
        )
    return results[0] if results else ParsedSplits()


def _parse_flag_columns(source_name: object, columns: Mapping[str, Sequence[str]]) -> list[str]:
    """Return each row's split, given columns for which `find_flag_split` returns one."""
    splits = [find_flag_split(name, cells) or name for name, cells in columns.items()]
    default = [split for split in ("train", "test") if split not in splits][:1]
    row_splits = []
    for row, cells in enumerate(zip(*columns.values(), strict=True), 1):
        flags = [_SPLIT_FLAGS.get(cell.lower()) for cell in cells]
        selected = list({split for split, flag in zip(splits, flags, strict=True) if flag})
        if None in flags or len(selected or default) != 1:
            raise DataError(
                f"row {row:,} of {source_name} must select one split with 0 and 1, or booleans, "
                f"got {dict(zip(columns, cells, strict=True))}: correct it, or pass "
                "annotations=False to ignore split columns"
            )
        row_splits += selected or default
    return row_splits


def _parse_split_names(source_name: object, name: str, cells: Sequence[str]) -> list[str]:
    """Return each row's split, or nothing if the values show that it is not a split column."""
    cells = [unicodedata.normalize("NFKC", cell) for cell in cells]  # Full-width letters.
    values = dict.fromkeys(cells)
    is_named = _POSSIBLE_SPLIT_COLUMN_NAME.fullmatch(normalize_name(name))
    has_split_word = is_named and any(map(find_split_word, values))
    if not (is_split_name(name) or has_split_word or are_split_values(values)):
        return []
    standard_values = list(filter(get_standard_split, values))
    # "Train" and "training" are one split, but "dev" and "eval" are two.
    first_spellings: dict[object, str] = {}
    spellings = {}
    for value in values:
        if is_missing(value):
            raise DataError(
                f"the split in row {cells.index(value) + 1:,} of {source_name}, column {name!r}, "
                "is missing: fill it in, or pass annotations=False to ignore the column"
            )
        similar = difflib.get_close_matches(value, standard_values, 1, 0.75)
        if similar and len(value) <= len(similar[0]) + 1 and not find_split_word(value):
            raise DataError(
                f"the split in row {cells.index(value) + 1:,} of {source_name} is {value!r}, "
                f"but others say {similar[0]!r}: correct it, or give it a distinct name"
            )
        key = (standard, value[:3].lower()) if (standard := get_standard_split(value)) else value
        spellings[value] = first_spellings.setdefault(key, value)
    splits = assign_split_names(first_spellings.values())
    return [splits[spellings[cell]] for cell in cells]
