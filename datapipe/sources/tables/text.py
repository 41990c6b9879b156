"""Parsing text tables, and reading a small table of any format as text cells."""

import collections
import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from datapipe.core.errors import DataError
from datapipe.sources.files import (
    ARROW_NAME,
    IMAGE_SUFFIXES,
    PARQUET_NAME,
    check_expected_format,
    decode_text,
    has_image_suffix,
    open_bytes,
    wrap_read_errors,
)
from datapipe.sources.source import StoredTable
from datapipe.sources.split_names import find_split_word
from datapipe.sources.tables.columns import NUMBER, NUMBER_LIST, is_label_name

MAX_LINE_LENGTH = 32 << 20
_SEPARATORS = "\t;|, "  # In order of precedence: cells may contain the later ones.
_HEAD_LINE_COUNT, _MAX_HEAD_LINE_COUNT, _MAX_HEAD_LENGTH = 50, 1000, 4 << 20
_ENCODING_SAMPLE_BYTES = 64 << 10
_QUOTED_CELL = re.compile(r'(?<![^\s;|,])"[^"]*(?:""[^"]*)*"')

Row: TypeAlias = tuple[int, list[str]]  # (line number, cells)
_TABLE_NAME = re.compile(r".*\.(csv|tsv|tab|txt|lst|list|dat|jsonl?|ndjson)(\.gz)?", re.I | re.S)
_MAX_TABLE_BYTES = 1 << 30
NESTED_CELL = "\0"  # Replaces a list or an object, which cannot be a label.
_PREDICTIONS_NAME = re.compile(r"submission|predict", re.I)  # Model outputs, and not labels.
_TEMPLATE_NAME = re.compile(
    r"(sample|example|baseline|sub)[-_ ]?(sub\w*|solution|answer|output|test)?s?[-_ v\d]*\..+", re.I
)
_FILE_NAME_LINE = re.compile(rf"\s*(.*?\.(?:{'|'.join(IMAGE_SUFFIXES)}))(?: +(.*))?", re.I)


class TextTable:
    """The first rows of a text file, and its layout as they show it.

    Without `text`, the file is streamed, and its first bytes decide the encoding.
    """

    def __init__(self, path: Path, text: str | None = None) -> None:
        self.path, self._text = path, text
        with open_bytes(path) as file:
            sample = file.read(_ENCODING_SAMPLE_BYTES)
        check_expected_format(path, sample[:256], "a CSV file")
        self.encoding = "utf_8" if text else decode_text(path, _trim_to_lines(sample)).encoding
        with self._open_lines() as all_lines:
            lines = list(_take_head(all_lines))
            self.separator = _detect_separator(lines)
            self.max_line_length = max(map(len, lines), default=0)
            rows = list(self._parse_rows(itertools.chain(lines, all_lines), len(lines)))
        counts = collections.Counter(len(cells) for _, cells in rows[len(rows) // 2 :])
        totals = collections.Counter(len(cells) for _, cells in rows)
        self.width = max(counts, key=lambda n: (counts[n], totals[n], n), default=0)
        self.head = list(itertools.dropwhile(lambda row: self._is_title(row[1]), rows))
        # Separators at the end of every line, and a margin column, give columns that hold nothing.
        filled = {index for _, cells in self.head for index, cell in enumerate(cells) if cell}
        self.used_columns = [index for index in range(self.width) if index in filled]
        self._last_cells = self.head[-1][1] if self.head else []

    @property
    def may_contain_pixels(self) -> bool:
        """Return whether a row has enough numbers to be an image, unlike that of a label table."""
        number_count = sum(map(bool, map(NUMBER.fullmatch, self._last_cells)))
        return number_count >= 16 or any(map(NUMBER_LIST.match, self._last_cells))

    @property
    def is_numeric(self) -> bool:
        words = [cell for cell in self._last_cells if not NUMBER.fullmatch(cell)]
        return len(words) <= 1 and not any("." in word for word in words)  # No file name.

    def _is_title(self, cells: list[str]) -> bool:
        filled = [cell for cell in cells if cell]
        is_data = NUMBER.fullmatch(filled[0]) or any(map(NUMBER_LIST.match, filled))
        return not is_data and (len(filled) == 1 < self.width or 2 * len(filled) < self.width)

    @contextlib.contextmanager
    def _open_lines(self) -> Iterator[Iterator[str]]:
        if self._text is not None:
            yield io.StringIO(self._text, newline="")
            return
        encoding = "utf-8-sig" if self.encoding == "utf_8" else self.encoding
        with (
            open_bytes(self.path) as file,
            io.TextIOWrapper(file, encoding, errors="replace", newline="") as text,
        ):
            yield iter(lambda: text.readline(MAX_LINE_LENGTH), "")

    def _parse_rows(self, lines: Iterable[str], max_line: int | None = None) -> Iterator[Row]:
        """Yield the rows that are not blank, and that start no later than `max_line`."""
        line_number, is_exhausted = 1, False

        def check_lines() -> Iterator[str]:
            nonlocal is_exhausted
            for line in lines:
                if len(line) >= MAX_LINE_LENGTH:
                    raise DataError(
                        f"line {line_number:,} of {self.path} exceeds the limit of "
                        f"{MAX_LINE_LENGTH >> 20} MiB"
                    )
                yield line
            is_exhausted = True

        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
        # Repeated spaces must give the same columns here as in pyarrow's parser.
        reader = csv.reader(
            check_lines(), delimiter=self.separator, skipinitialspace=self.separator != " "
        )
        with wrap_read_errors(self.path, csv.Error):
            for cells in reader:
                if is_exhausted:  # Only an open quote makes the reader look past the last line.
                    raise DataError(
                        f"line {line_number:,} of {self.path} opens a quote that it does not close"
                    )
                if any(cells := list(map(str.strip, cells))):
                    yield line_number, cells
                line_number = reader.line_num + 1
                if max_line is not None and line_number > max_line:
                    return

    def iterate_rows(self) -> Iterator[Row]:
        """Yield the used cells of each row of the table, its header included."""
        if not self.head:
            return
        used, first_line = set(self.used_columns), self.head[0][0]
        min_width = max(used, default=0) + 1
        with self._open_lines() as lines:
            for line_number, cells in self._parse_rows(lines):
                if line_number < first_line:
                    continue
                if len(cells) == len(used) == min_width:
                    yield line_number, cells
                elif len(cells) < min_width or any(c for i, c in enumerate(cells) if i not in used):
                    raise DataError(
                        f"line {line_number:,} of {self.path} has {len(cells):,} cells, "
                        f"expected {self.width:,}"
                    )
                else:
                    yield line_number, [cells[index] for index in self.used_columns]


def _detect_separator(lines: list[str]) -> str:
    """Return the separator that follows file names, else the one with the most regular count."""
    unquoted = _QUOTED_CELL.sub("", "".join(lines)).splitlines()
    nonblank = [stripped for line in unquoted if (stripped := line.strip(" "))]
    body = nonblank[len(nonblank) // 2 :]  # Below any title.

    def compute_score(separator: str) -> tuple[bool, int]:
        counts = collections.Counter(filter(None, (line.count(separator) for line in nonblank)))
        pattern = rf"(?i)\.(png|jpe?g|bmp|gif|tiff?|webp) *{re.escape(separator)}"
        follows_filename = bool(re.search(pattern, body[-1]))
        return follows_filename, 0 if separator == " " else max(counts.values())

    candidates = [s for s in _SEPARATORS if 2 * sum(s in line for line in body) > len(body)]
    return max(candidates, key=compute_score, default=",")


def _trim_to_lines(sample: bytes) -> bytes:
    """Truncate a sample at a line break, so that it ends with a complete character."""
    end = max(sample.rfind(b"\n"), sample.rfind(b"\r"))
    if len(sample) < _ENCODING_SAMPLE_BYTES or end < 1:
        return sample
    return sample[: end - (end % 2 and not sample[end - 1])]  # UTF-16 BE has a zero before it.


def _take_head(lines: Iterator[str]) -> Iterator[str]:
    nonblank_count = length = 0
    for line_count, line in enumerate(lines, 1):
        yield line
        nonblank_count, length = nonblank_count + (not line.isspace()), length + len(line)
        is_long = line_count > _MAX_HEAD_LINE_COUNT or (
            length > _MAX_HEAD_LENGTH and line_count > 4
        )
        if is_long or nonblank_count >= _HEAD_LINE_COUNT:
            return


class RecordTable(NamedTuple):
    path: Path
    columns: Sequence[Sequence[str]]  # With the header, if there is one.
    line_numbers: Sequence[int]
    has_header: bool | None  # None if the format does not specify it.

    @property
    def first_row(self) -> list[str]:
        return [column[0] for column in self.columns]

    def split_header(self, has_header: bool) -> tuple[list[str], list[Sequence[str]]]:
        """Return the names of the columns, or else their positions, and their other cells."""
        names = self.first_row if has_header else list(map(str, range(len(self.columns))))
        return names, [column[has_header:] for column in self.columns]


def store_records(
    records: RecordTable, has_header: bool, row_indices: Sequence[int]
) -> StoredTable:
    """Return the columns for `fields=`. Those of a typed table keep their types."""
    rows, path = np.array(row_indices, np.int64), records.path
    if ARROW_NAME.fullmatch(path.name) or PARQUET_NAME.fullmatch(path.name):
        from datapipe.sources.tables.arrow_files import store_file

        return store_file(path)._replace(row_indices=rows)
    return StoredTable(str(path), *records.split_header(has_header), rows)


def is_table_name(name: str) -> bool:
    is_table = any(pattern.fullmatch(name) for pattern in (_TABLE_NAME, ARROW_NAME, PARQUET_NAME))
    return is_table and not _PREDICTIONS_NAME.search(name)


def is_template_name(name: str) -> bool:
    """Return whether a table is named like a competition's example of a submission."""
    return bool(_TEMPLATE_NAME.fullmatch(name))


def _read_text(path: Path) -> str:
    content = bytearray()
    with open_bytes(path) as file:
        while len(content) <= _MAX_TABLE_BYTES and (block := file.read(16 << 20)):
            content += block
    if len(content) > _MAX_TABLE_BYTES:
        raise DataError(f"{path} exceeds the label table limit of {_MAX_TABLE_BYTES >> 30} GiB")
    return decode_text(path, bytes(content)).text


def read_records(path: Path) -> RecordTable:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if ARROW_NAME.fullmatch(path.name) or PARQUET_NAME.fullmatch(path.name):
        from datapipe.sources.tables.arrow_files import read_scalar_columns

        columns = [list(map(_format_cell, cells)) for cells in read_scalar_columns(path)]
        return RecordTable(path, columns, range(len(columns[0]) if columns else 0), True)
    text = _read_text(path)
    if suffix in (".json", ".jsonl", ".ndjson"):
        with wrap_read_errors(path, ValueError, RecursionError):
            return _read_json(path, text, has_one_value=suffix == ".json")
    table = TextTable(path, text)
    is_file_list = table.separator == " " and '"' not in text
    rows = _split_file_list(text) if is_file_list else table.iterate_rows()
    return _create_table(path, list(rows), None)


def _create_table(path: Path, rows: Sequence[Row], has_header: bool | None) -> RecordTable:
    for line_number, cells in rows:
        if len(cells) != len(rows[-1][1]):
            raise DataError(
                f"line {line_number:,} of {path} has {len(cells):,} cells, "
                f"expected {len(rows[-1][1]):,} as on the last line"
            )
    columns = list(zip(*(cells for _, cells in rows), strict=True))
    return RecordTable(path, columns, [line_number for line_number, _ in rows], has_header)


def _split_file_list(text: str) -> Iterable[Row]:
    """Split lines of `name label`, where both the name and the label may contain spaces."""
    all_lines = enumerate(map(str.strip, re.split(r"\r\n?|\n", text)), 1)
    lines = {number: line for number, line in all_lines if line and not line.startswith("#")}
    rows = [line.split() for line in lines.values()]
    matches = [_FILE_NAME_LINE.fullmatch(line) for line in lines.values()]
    # CUB's lists have a row number before the name.
    if all(matches[1:]) and not all(row[0].isdecimal() and row[1:] for row in rows):
        tails = [(match[2] or "").split() for match in matches if match]
        is_one_label = (all(matches) or len(rows[0]) == 2) and (
            len(set(map(len, tails))) > 1
            or not any(NUMBER.fullmatch(w) or find_split_word(w) for t in tails[-1:] for w in t)
        )
        for row, match in zip(rows, matches, strict=True):
            if match:
                row[:] = match[1], *([match[2] or ""] if is_one_label else (match[2] or "").split())
    elif len(set(map(len, rows))) > 1 and _are_ids_with_names(rows):
        rows = [[row[0], " ".join(row[1:])] for row in rows]
    return zip(lines, rows, strict=True)


def _are_ids_with_names(rows: Sequence[Sequence[str]]) -> bool:
    """Return whether each row is a unique id and the words of a name, as "0034309 Boeing 717"."""
    ids = {row[0] for row in rows if row[1:] and re.search(r"\d", row[0])}
    words = (word for row in rows for word in row[1:])
    return len(ids) == len(rows) and not all(map(NUMBER.fullmatch, words))


def _format_cell(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list | dict | bytes):
        return NESTED_CELL
    return "" if value is None else str(value).strip()


def _read_json(path: Path, text: str, has_one_value: bool) -> RecordTable:
    if has_one_value and not re.search(r"\}\s*\n\s*\{", text):
        records = list(enumerate(_flatten_json(json.loads(text)), 1))
    else:
        lines = enumerate(text.split("\n"), 1)
        records = [(n, _create_record(json.loads(line))) for n, line in lines if line.strip()]
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    rows = [(n, [_format_cell(record.get(key)) for key in keys]) for n, record in records]
    return _create_table(path, [(0, keys), *rows], True)


def _create_record(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    cells = value if isinstance(value, list) else [value]
    names = ["file", "label", *map(str, range(2, len(cells)))]
    return dict(zip(names, cells, strict=False))


def _flatten_json(value: Any) -> list[dict[str, Any]]:
    """Convert a list, `{name: label}`, `{split or class: [records]}` or `{column: [cells]}`."""
    if not isinstance(value, dict):
        return list(map(_create_record, value)) if isinstance(value, list) else []
    lists = {key: items for key, items in value.items() if isinstance(items, list)}
    if not lists or any(map(has_image_suffix, lists)):
        return [
            {"file": key, **(item if isinstance(item, dict) else {"label": item})}
            for key, item in value.items()
        ]
    has_equal_lengths = len(set(map(len, lists.values()))) == 1
    if len(lists) > 1 and has_equal_lengths and any(map(is_label_name, lists)):
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    key_column = "split" if all(map(find_split_word, lists)) else "label" if len(lists) > 1 else ""
    return [
        {**({key_column: key} if key_column else {}), **_create_record(item)}
        for key, items in lists.items()
        for item in items
    ]
