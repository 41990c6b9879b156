"""Inferring the type of a column of text cells: booleans, integers, floats, lists or text."""

import contextlib
import json
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from datapipe.core.errors import DataError
from datapipe.sources.files import decode_text
from datapipe.sources.tables.columns import MISSING_PATTERN, NUMBER
from datapipe.sources.tables.text import NESTED_CELL

_INTEGER = r"[-+]?\d+"
_FLOAT = rf"{NUMBER.pattern}|[-+]?inf(inity)?"
_ZERO_PADDED = r"0\d+"  # An id or a postal code, whose zeros a number would lose.
_THOUSANDS = r"[-+]?[1-9]\d{0,2},\d{3}"
# Numbers as spreadsheets display them: grouped, in brackets, with other minus signs or digits.
_FORMATTED_NUMBER = r"[-+\x{2212}(]?(\p{Nd}+|\d{1,3}([.,'\pZ]\d{3})+)([.,\x{FF0E}]\p{Nd}+)?[-)]?"
_MISSING_NUMBER = rf"{MISSING_PATTERN}|na|none|\?|-"


def decode_cells(source_name: str, column: Any) -> Any:
    """Return a column of bytes or strings as strings without surrounding whitespace."""
    try:
        strings = column.cast(pa.large_string())
    except pa.ArrowInvalid:
        values = column.unique()
        cells = decode_text(source_name, b"\x1f".join(values.to_pylist())).text.split("\x1f")
        if len(cells) != len(values):
            raise DataError(f"a cell of {source_name} holds a control character") from None
        strings = pa.array(cells, pa.large_string()).take(pc.index_in(column, values))
    return pc.utf8_trim_whitespace(strings)


def _match_cells(cells: Any, pattern: str) -> Any:
    return pc.match_substring_regex(cells, f"^({pattern})$", ignore_case=True)


def _count_matches(cells: Any, pattern: str) -> int:
    return int(pc.sum(_match_cells(cells, pattern)).as_py() or 0)


def _parse_plain_numbers(cells: Any) -> Any:
    """Return a complete column of ordinary numbers without matching patterns, or else None."""
    with contextlib.suppress(pa.ArrowInvalid):
        cells.slice(0, 64).cast(pa.float64())  # A cast that fails visits every cell.
        floats = cells.cast(pa.float64())
        if pc.any(pc.is_nan(floats)).as_py():
            return None
        if pc.any(pc.not_equal(pc.floor(floats), floats)).as_py():
            return floats
        if not _count_matches(cells.filter(pc.starts_with(cells, "0")).unique(), _ZERO_PADDED):
            return cells.cast(pa.int64())
    return None


def parse_cells(cells: Any, locate_row: Callable[[int], str]) -> Any:
    """Return the values of strings, in the narrowest type that holds all. Missing ones are null."""

    def reject_first(is_invalid: Any, cause: str) -> DataError:
        row = pc.index(is_invalid, True).as_py()
        return DataError(f"{locate_row(row)} is {cells[row].as_py()!r}, {cause}")

    if (numbers := _parse_plain_numbers(cells)) is not None:
        return numbers
    if pc.any(is_nested := pc.equal(cells, NESTED_CELL)).as_py():
        row = pc.index(is_nested, True).as_py()
        raise DataError(f"{locate_row(row)} is a list or an object: store the table as Parquet")
    text = pc.if_else(pc.equal(cells, ""), None, cells)
    values = pc.if_else(_match_cells(cells, _MISSING_NUMBER), None, cells)
    if not (count := len(values) - values.null_count):
        return pa.chunked_array([pa.nulls(len(cells))])
    if _count_matches(values, _INTEGER) == count:
        if not _count_matches(values, _ZERO_PADDED):
            with contextlib.suppress(pa.ArrowInvalid):  # A float would round a longer id.
                return pc.utf8_ltrim(values, "+").cast(pa.int64())
        return text
    if (number_count := _count_matches(values, _FLOAT)) == count:
        if comma_count := _count_matches(values, ".*,.*"):
            if _count_matches(values, _THOUSANDS) == comma_count or _count_matches(
                values, r".*\..*"
            ):
                raise reject_first(
                    _match_cells(values, ".*,.*"),
                    "whose comma could separate decimals or thousands: write it without one",
                )
            values = pc.replace_substring(values, ",", ".")
        return pc.utf8_ltrim(values, "+").cast(pa.float64())
    if _count_matches(values, "true|false") == count:
        return _match_cells(values, "true")
    if _count_matches(values, r"\[[-+\d.e,\s\[\]]*\]") == count:
        with contextlib.suppress(ValueError, OverflowError, RecursionError, pa.ArrowException):
            return pa.chunked_array([pa.array([v and json.loads(v) for v in values.to_pylist()])])
    is_word = pc.invert(_match_cells(values, _FLOAT))
    if _count_matches(values, f"{_FLOAT}|{_FORMATTED_NUMBER}") == count:
        raise reject_first(is_word, "a formatted number: write it as in -1234.5")
    if count - number_count <= min(max(1, count // 100), number_count // 3):
        raise reject_first(is_word, "but nearly all the others are numbers")
    return text
