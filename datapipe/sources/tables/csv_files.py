"""CSV and TSV files of pixels or features, parsed by pyarrow."""

import contextlib
import functools
import itertools
import mmap
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from datapipe.core.errors import DataError
from datapipe.sources.files import decode_text, open_bytes
from datapipe.sources.source import ReadOptions, SplitData
from datapipe.sources.tables.column_roles import ColumnRoles, TableDescription, is_feature_table
from datapipe.sources.tables.columns import NUMBER, NUMBER_LIST, is_label_name
from datapipe.sources.tables.record_batches import (
    InvalidCellError,
    RowIterator,
    convert_to_matrix,
    read_pixels,
    read_table,
)
from datapipe.sources.tables.text import MAX_LINE_LENGTH, TextTable

_MAX_FILE_BYTES = 256 << 30
_CHUNK_BYTES = 24 << 20
_LINE_END = re.compile(rb"\r\n?|\n")


def describe_file(path: Path) -> TableDescription:
    return _Parser(TextTable(path), ReadOptions()).table


def read_files(paths: Sequence[Path], options: ReadOptions) -> SplitData:
    [path] = paths
    parser = _Parser(TextTable(path), options)

    def read_images(roles: ColumnRoles) -> SplitData:
        with contextlib.suppress(pa.ArrowInvalid):  # uint8 parses fastest, so it is tried first.
            return parser.read(roles, options, pa.uint8())
        try:
            return parser.read(roles, options, pa.float64())
        except pa.ArrowInvalid as error:
            raise InvalidCellError(str(error)) from None

    try:
        return read_table(
            parser.table, options, read_images, parser.read_cells, parser.decode_cells
        )
    except (pa.ArrowInvalid, UnicodeError, InvalidCellError) as error:
        parser.check_lines()
        raise DataError(f"{path} cannot be read: {error}") from None


def _classify_cells(cells: Sequence[str]) -> str:
    for kind, pattern in ("number", NUMBER.fullmatch), ("image", NUMBER_LIST.match):
        if 2 * sum(map(bool, map(pattern, cells))) >= max(1, sum(map(bool, cells))):
            return kind
    return "text" if any(cells) else "number"


def _has_header(path: Path, rows: Sequence[Sequence[str]]) -> bool:
    first_row = rows[0]
    if any(map(NUMBER_LIST.match, first_row)):
        return False
    numbers = [cell for cell in first_row if NUMBER.fullmatch(cell)]
    if 2 * len(numbers) <= len(first_row):
        return True
    # pandas names unnamed columns by their positions.
    are_positions = any(numbers == list(map(str, range(n, n + len(numbers)))) for n in (0, 1))
    pairs = zip(first_row, rows[-1], strict=True)
    has_names = any(NUMBER.fullmatch(last) and not NUMBER.fullmatch(first) for first, last in pairs)
    if are_positions and not has_names and len(numbers) <= 256:
        raise DataError(
            f"the first row of {path} could be pixels or column numbers: pass header=True or False"
        )
    return are_positions


def _align_header(path: Path, header: list[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a name for each column, also if the header has fewer cells than the rows.

    An unnamed column keeps the empty name of a saved index only if its values are distinct.
    """
    has_index = len({cells[0] for cells in rows}) == len(rows)
    last_index = max((index for index, name in enumerate(header) if name), default=0)
    missing_count = len(header) - 1 - last_index
    if missing_count and header[0] and any(cells[-1] for cells in rows):
        # R leaves out the name of the first column. Otherwise the label's name marks its end.
        is_r_style = has_index and missing_count == 1 and rows[0][0].strip('"') in ("0", "1")
        if is_r_style or is_label_name(header[last_index]):
            header = [""] * missing_count + header[: last_index + 1]
        elif not is_label_name(header[0]):
            raise DataError(
                f"the header of {path} has {last_index + 1:,} names for {len(header):,} columns: "
                "add the missing ones"
            )
    return [
        name if name or (has_index and not index) else f"column {index}"
        for index, name in enumerate(header)
    ]


class _Parser:
    def __init__(self, text: TextTable, options: ReadOptions) -> None:
        if not text.head:
            raise DataError(f"{text.path} has no rows")
        rows = [[c[i] if i < len(c) else "" for i in text.used_columns] for _, c in text.head]
        has_header = _has_header(text.path, rows) if options.header is None else options.header
        if len(rows) == has_header:
            raise DataError(f"{text.path} has a header, and no rows")
        positions = list(map(str, range(len(text.used_columns))))
        names = _align_header(text.path, rows[0], rows[1:]) if has_header else positions
        kinds = [_classify_cells(column) for column in zip(*rows[has_header:][:9], strict=True)]
        self._text, self._has_header = text, has_header
        self.table = TableDescription(
            text.path,
            names,
            kinds,
            self._read_numbers,
            lambda column: {cells[column] for cells in rows[has_header:]},
            has_declared_types=False,
        )
        numbers = (cell for _, cells in text.head for cell in cells if "," in cell)
        self._has_decimal_commas = text.separator != "," and any(map(NUMBER.fullmatch, numbers))
        self._pixels: Sequence[int] = [i for i, kind in enumerate(kinds) if kind == "number"]

    def _iterate_chunks(self) -> Iterator[tuple[memoryview, bool]]:
        """Yield chunks of complete rows, and whether each contains a quote.

        pyarrow's streaming reader uses one core. The buffer is reused, to avoid page faults.
        """
        buffer = mmap.mmap(-1, MAX_LINE_LENGTH + _CHUNK_BYTES, access=mmap.ACCESS_COPY)
        view, total_bytes, buffered_bytes = memoryview(buffer), 0, 0
        with open_bytes(self._text.path) as file:
            if self._text.encoding == "utf_16":  # The other encodings agree with ASCII.
                file = pa.transcoding_input_stream(pa.PythonFile(file, "r"), "utf-16", "utf-8")
            while count := file.readinto(view[buffered_bytes : buffered_bytes + _CHUNK_BYTES]):
                buffered_bytes, total_bytes = buffered_bytes + count, total_bytes + count
                end = _find_last_row_end(buffer, buffered_bytes)
                if total_bytes > _MAX_FILE_BYTES or buffered_bytes - end > MAX_LINE_LENGTH:
                    raise DataError(
                        f"{self._text.path} exceeds the limit of {_MAX_FILE_BYTES >> 30} GiB, "
                        f"or of {MAX_LINE_LENGTH >> 20} MiB a line"
                    )
                if end and count == _CHUNK_BYTES:
                    yield view[:end], buffer.find(b'"', 0, end) >= 0
                    view[: buffered_bytes - end] = view[end:buffered_bytes]
                    buffered_bytes -= end
        if re.search(rb"\S", view[:buffered_bytes]):
            yield view[:buffered_bytes], buffer.find(b'"', 0, buffered_bytes) >= 0

    def _iterate_batches(self, columns: Sequence[int], types: Sequence[Any]) -> Iterator[Any]:
        text, names = self._text, [str(self._text.used_columns[index]) for index in columns]
        blank_rows = re.compile(
            rb'(?<![^\r\n])(?:[%b \t]|"")+(?![^\r\n])' % text.separator.encode()
        )
        convert_options = csv.ConvertOptions(
            column_types=dict(zip(names, types, strict=True)),
            include_columns=names,
            null_values=[""],
            decimal_point="," if self._has_decimal_commas else ".",
        )
        skip_count = text.head[self._has_header][0] - 1
        read_options = csv.ReadOptions(
            column_names=list(map(str, range(text.width))),
            # Few blocks, because each has a cost for every column.
            block_size=max(_CHUNK_BYTES // min(8, 2 * pa.cpu_count()), 8 * text.max_line_length),
        )
        parse_options = csv.ParseOptions(delimiter=text.separator)
        csv_options = read_options, parse_options, convert_options
        for chunk, has_quotes in self._iterate_chunks():
            line_ends = list(itertools.islice(_LINE_END.finditer(chunk), skip_count))
            skip_count -= len(line_ends)
            if not (body := chunk[line_ends[-1].end() if line_ends else 0 :]):
                continue
            parse_options.quote_char = has_quotes and '"'
            parse_options.newlines_in_values = has_quotes
            try:
                table = csv.read_csv(pa.BufferReader(body), *csv_options)
            except pa.ArrowInvalid as error:
                if "parse error" not in str(error) or not blank_rows.search(body):
                    raise
                # An empty row may have any number of separators.
                table = csv.read_csv(pa.BufferReader(blank_rows.sub(b"", body)), *csv_options)
            for batch in table.to_batches():
                may_be_blank = batch.column(0).null_count or types[0] in (pa.string(), pa.binary())
                yield _remove_blank_rows(batch) if may_be_blank else batch

    def _read_numbers(self, columns: Sequence[int]) -> Iterator[NDArray[Any]]:
        for batch in filter(len, self._iterate_batches(columns, [pa.float64()] * len(columns))):
            yield convert_to_matrix(self._text.path, 0, batch)

    def read_cells(self, columns: Sequence[int]) -> Iterator[Any]:
        self._pixels = ()
        return self._iterate_batches(columns, [pa.binary()] * len(columns))

    def read(self, roles: ColumnRoles, options: ReadOptions, number_type: Any) -> SplitData:
        self._pixels, is_wide = roles.pixels, len(roles.pixels) > 1

        def read_batches(columns: Sequence[int]) -> Iterator[Any]:
            types = [number_type if is_wide else pa.string()] * len(roles.pixels)
            # Text is decoded from all of its cells: the first rows may be ASCII by coincidence.
            types += [pa.binary()] * (len(columns) - len(types))
            batches = self._iterate_batches(columns, types)
            return batches if is_wide else (_split_cells(batch, number_type) for batch in batches)

        rows = RowIterator(self.table, roles, read_batches)
        data = read_pixels(rows, options, narrows_floats=True)
        return rows.add_other_columns(data, self.decode_cells, options)

    def decode_cells(self, column: Any) -> list[str]:
        values = column.unique()
        content = b"\x1f".join(values.to_pylist())
        cells = decode_text(self._text.path, content).text.split("\x1f")
        if len(cells) != len(values):
            raise InvalidCellError(f"a cell of {self._text.path} holds a control character")
        stripped = np.array([cell.strip() for cell in cells], object)
        return list(stripped[pc.index_in(column, values).to_numpy()])

    def check_lines(self) -> None:
        """Raise `DataError` for the first invalid line, which pyarrow's errors do not locate."""
        names, kinds = self.table.names, self.table.kinds
        for line, cells in itertools.islice(self._text.iterate_rows(), self._has_header, None):
            pixels = [cells[index] for index in self._pixels]
            if "".join(pixels).isdecimal() and all(pixels):
                continue
            for index, cell in zip(self._pixels, pixels, strict=True):
                values = _split_numbers(cell) if kinds[index] == "image" else [cell]
                for value in itertools.filterfalse(NUMBER.fullmatch, values or [""]):
                    cause = f"{value!r} is not a number" if value else "a pixel is empty"
                    if is_feature_table(self.table):
                        cause = f"{value!r} is not a number" if value else "the cell is empty"
                        cause += ". Correct it, or pass fields= the other columns"
                    raise DataError(
                        f"line {line:,} of {self._text.path}, column {names[index]!r}: {cause}"
                    )


def _find_last_row_end(buffer: mmap.mmap, length: int) -> int:
    """Return the offset after the last line break that is outside quotes, or 0."""

    def find_line_end(stop: int) -> int:
        return (buffer.rfind(b"\n", 0, stop) + 1) or buffer.rfind(b"\r", 0, max(0, stop - 1)) + 1

    end = find_line_end(length)
    if buffer.find(b'"', 0, end) < 0:
        return end
    quote_count = buffer[:end].count(b'"')
    while end and quote_count % 2:
        end, later_end = find_line_end(end - 1), end
        quote_count -= buffer[end:later_end].count(b'"')
    return end


def _split_numbers(cell: str) -> list[str]:
    return cell.translate(str.maketrans("[](),;", "      ")).split()


def _remove_blank_rows(batch: Any) -> Any:
    """Remove rows that consist of separators, as spreadsheets save empty rows."""
    is_filled = [
        pc.greater(pc.binary_length(c), 0) if c.type in (pa.string(), pa.binary()) else c.is_valid()
        for c in batch.columns
    ]
    return batch.filter(functools.reduce(pc.or_, is_filled))


def _split_cells(batch: Any, number_type: Any) -> Any:
    """Parse the first column, whose cells are lists of numbers as text, into a list column."""
    cells = batch.column(0)
    for character in "[](),;":
        cells = pc.replace_substring(cells, character, " ")
    lists = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(cells))
    return batch.set_column(0, batch.schema.names[0], lists.cast(pa.list_(number_type)))
