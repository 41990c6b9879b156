"""Columns of any kind as stored arrays and JSON entries, for packed files and the cache.

`pack` describes the format.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from datapipe.core.columns import BaseColumn, Column, IndirectColumn, LazyColumn
from datapipe.core.errors import DataError
from datapipe.core.fields import MAX_PADDED_LENGTH
from datapipe.core.schema import DType, Field, FieldKind
from datapipe.core.validation import get_bfloat16, validate_boolean, validate_integer
from datapipe.sources.files import wrap_read_errors
from datapipe.sources.store.arrow_arrays import PackedArray
from datapipe.sources.store.spool import SpooledArrayWriter

Entry = dict[str, Any]

_BLOCK_BYTES, _MAX_BLOCK_ROWS = 8 << 20, 1 << 16
# The dtypes that Arrow lacks, or packs into bits, and the dtypes that hold their bytes.
_STORAGE_DTYPES = {"bfloat16": "u2", "bool": "u1", "complex64": "f4", "complex128": "f8"}


class EncodedValues(NamedTuple):
    """The stored form of a column whose rows a codec decodes."""

    field: Field  # Of the decoded rows.
    codec: str
    options: Mapping[str, Any]  # JSON values.
    content: BaseColumn  # A ragged uint8 column, with each row's bytes.
    auxiliary: Mapping[str, BaseColumn] = {}  # Such as "sizes" and "tile_offsets".


@runtime_checkable
class SupportsEncodedValues(Protocol):
    """A column that is stored in its encoded form."""

    def get_encoded_values(self) -> EncodedValues: ...


# Creates the column of each codec. The rows of `content` and `auxiliary` lie within their arrays,
# but the codec must validate their values, and may raise `ValueError` or `DataError`.
CODECS: dict[str, Callable[[object, EncodedValues], BaseColumn]] = {}
PLAIN_CODEC, TILED_CODEC = "image file", "tiled JPEG"


class ColumnEncoder:
    """Collects the arrays of columns. Values that are not contiguous are copied to a spool.

    Args:
        path: The file that will be written. Spools are in its directory.
        row_indices: The rows to store, or None for all.
    """

    def __init__(self, path: Path, row_indices: NDArray[np.int64] | None = None) -> None:
        self._path, self._row_indices = path, row_indices
        self.arrays: list[PackedArray] = []

    def add_array(self, array: PackedArray) -> int:
        self.arrays.append(array)
        return len(self.arrays) - 1

    def add_column(self, name: str, column: BaseColumn) -> Entry:
        """Add the arrays of a column, and return the entry that `decode_column` takes."""
        if self._row_indices is not None:
            column = column.select_rows(self._row_indices)
        return self._add_selected(name, column)

    def _add_selected(self, name: str, column: BaseColumn) -> Entry:
        field, auxiliary = column.field, dict[str, BaseColumn]()
        entry = {"name": name, **field._asdict(), "dtype": field.dtype.name}
        if not math.isfinite(field.pad_value):  # JSON has no such numbers.
            entry["pad_value"] = str(field.pad_value)
        if isinstance(column, SupportsEncodedValues):
            encoded = column.get_encoded_values()
            entry["codec"] = {"name": encoded.codec, "options": dict(encoded.options)}
            array = self._encode_ragged(name, encoded.content)._replace(row_type="binary")
            auxiliary |= encoded.auxiliary
        elif field.kind is FieldKind.TEXT:
            array = _encode_text(name, column.read_rows())
        elif field.dtype == object:  # Labels repeat, so each is stored once.
            indices: dict[str, int] = {}
            values = [indices.setdefault(value, len(indices)) for value in column.read_rows()]
            array, entry["strings"] = PackedArray(name, np.array(values, np.int64)), list(indices)
        elif field.is_ragged:
            array = self._encode_ragged(name, column)
            if field.shape.count(None) > 1:
                auxiliary["sizes"] = Column(IndirectColumn.from_column(column).sizes)
        else:
            array = PackedArray(name, _convert_to_storage(self._read_dense(column)))
        entry["column"] = self.add_array(array)
        entry["auxiliary"] = {
            role: self._add_selected(f"{name}:{role}", inner) for role, inner in auxiliary.items()
        }
        return entry

    def _spool_blocks(self, blocks: Iterable[NDArray[Any]]) -> NDArray[Any]:
        with SpooledArrayWriter(self._path, directory=self._path.parent) as spool:
            for block in blocks:
                spool.append(block)
            return spool.finish()

    def _read_dense(self, column: BaseColumn) -> NDArray[Any]:
        if isinstance(column, Column) and _is_contiguous(column.values):
            return column.read_rows()
        step = max(1, _BLOCK_BYTES // column.field.byte_count)
        blocks = (column.read_rows(slice(i, i + step)) for i in range(0, column.row_count, step))
        return self._spool_blocks(b.astype(b.dtype.newbyteorder("="), copy=False) for b in blocks)

    def _encode_ragged(self, name: str, column: BaseColumn) -> PackedArray:
        rows = IndirectColumn.from_column(column)
        offsets = np.concatenate([np.zeros(1, np.int64), rows.sizes.prod(axis=1).cumsum()])
        first = rows.segments[0].read_rows()
        is_consecutive = np.array_equal(rows.locations[:, 1], offsets[:-1])
        if len(rows.segments) == 1 and is_consecutive and _is_contiguous(first):
            values = first[: offsets[-1]]
        else:
            values = self._spool_blocks(_iterate_ragged_blocks(rows, offsets))
            for segment in rows.segments:
                segment.check_unchanged()
        return PackedArray(name, _convert_to_storage(values, is_ragged=True), offsets)


def _is_contiguous(values: NDArray[Any]) -> bool:
    return values.flags.c_contiguous and values.dtype.isnative


def _iterate_ragged_blocks(
    column: IndirectColumn, offsets: NDArray[np.int64]
) -> Iterator[NDArray[Any]]:
    element = column.segments[0].field
    start, step = 0, max(1, _BLOCK_BYTES // element.byte_count)
    while start < column.row_count:
        stop = int(offsets.searchsorted(offsets[start] + step, "right")) - 1
        stop = min(max(stop, start + 1), start + _MAX_BLOCK_ROWS)
        rows = column.read_rows(slice(start, stop))
        yield np.concatenate([row.reshape(-1, *element.shape) for row in rows])
        start = stop


def _convert_to_storage(values: NDArray[Any], is_ragged: bool = False) -> NDArray[Any]:
    is_flag = values.dtype == np.bool_ and values.ndim == 1 and not is_ragged
    if is_flag or values.dtype.name not in _STORAGE_DTYPES:
        return values
    parts = values[..., np.newaxis] if values.dtype.kind == "c" else values
    return parts.view(_STORAGE_DTYPES[values.dtype.name])


def _convert_from_storage(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    if values.dtype == dtype:
        return values
    if values.dtype != np.dtype(_STORAGE_DTYPES.get(dtype.name, dtype)):
        raise ValueError(f"a column holds {values.dtype}, expected {dtype}")
    return values.view(dtype).squeeze(-1) if dtype.kind == "c" else values.view(dtype)


def _encode_text(name: str, strings: NDArray[Any]) -> PackedArray:
    try:
        array, row_type = pa.array(strings, pa.large_string()), "string"
    except UnicodeError:  # File names need not be UTF-8, which Arrow's strings must be.
        contents = [string.encode(errors="surrogatepass") for string in strings]
        array, row_type = pa.array(contents, pa.large_binary()), "binary"
    offsets = np.frombuffer(array.buffers()[1], np.int64, len(array) + 1)
    values = np.frombuffer(array.buffers()[2] or b"", np.uint8, offsets[-1])
    return PackedArray(name, values, offsets, row_type)


def _decode_text(source_name: str, values: Column, offsets: Column) -> Column:
    with wrap_read_errors(source_name, UnicodeError):
        content, bounds = values.read_rows().tobytes(), itertools.pairwise(offsets.values.tolist())
        strings = [content[start:stop].decode(errors="surrogatepass") for start, stop in bounds]
    values.check_unchanged()
    return Column(np.array(strings, object), FieldKind.TEXT)


def _parse_field(entry: Entry) -> Field:
    def parse_count(name: str, maximum: int | None = None) -> int | None:
        return None if entry[name] is None else validate_integer(name, entry[name], 1, maximum)

    names, pad_value = entry["class_names"], entry["pad_value"]
    flags = "are_names_labels", "has_known_layout", "ignores_geometry"
    attributes: dict[str, Any] = {name: validate_boolean(name, entry[name]) for name in flags}
    return Field(
        FieldKind(entry["kind"]),
        get_bfloat16() if entry["dtype"] == "bfloat16" else np.dtype(str(entry["dtype"])),
        tuple(n if n is None else validate_integer("shape", n, 1) for n in entry["shape"]),
        class_names=tuple(map(str, names)) if names else None,
        class_count=parse_count("class_count"),
        pad_value=pad_value if isinstance(pad_value, int) else float(pad_value),
        max_length=parse_count("max_length", MAX_PADDED_LENGTH),
        **attributes,
    )


def decode_lazily(source_name: object, arrays: Sequence[PackedArray], entry: Entry) -> LazyColumn:
    """Return a column as `decode_column` does, but create its strings only on first use."""
    array = arrays[entry["column"]]
    if entry["kind"] != FieldKind.TEXT:
        return LazyColumn.from_column(decode_column(source_name, arrays, entry))
    if array.offsets is None or array.row_type == "list":
        raise ValueError(f"its column {array.name!r} must hold strings")
    parts = Column(array.values), Column(array.offsets)
    return LazyColumn(functools.partial(_decode_text, str(source_name), *parts))


def decode_column(source_name: object, arrays: Sequence[PackedArray], entry: Entry) -> BaseColumn:
    """Return a column that shares the memory of `arrays`.

    Raises:
        ValueError, LookupError, TypeError: The entry is corrupt, or does not describe the arrays.
    """
    field, array = _parse_field(entry), arrays[entry["column"]]
    if field.kind is FieldKind.TEXT:
        return decode_lazily(source_name, arrays, entry).column
    auxiliary = {r: decode_column(source_name, arrays, e) for r, e in entry["auxiliary"].items()}
    if codec := entry.get("codec"):
        if codec["name"] not in CODECS:
            raise DataError(
                f"the field {entry['name']!r} of {source_name} has the codec {codec['name']!r}, "
                "which this datapipe cannot decode: upgrade it"
            )
        if array.offsets is None or array.row_type != "binary":
            raise ValueError(f"its column {array.name!r} must hold bytes")
        content = IndirectColumn.from_sizes(array.values, np.diff(array.offsets))
        encoded = EncodedValues(field, codec["name"], dict(codec["options"]), content, auxiliary)
        return CODECS[encoded.codec](source_name, encoded)
    if "strings" in entry:
        values = np.array(list(map(str, entry["strings"])), object)[array.values]
    else:
        values = _convert_from_storage(array.values, field.dtype)
    column: BaseColumn = Column(values, field.kind)
    if array.offsets is not None:
        column = _create_ragged_column(array, values, field, auxiliary.get("sizes"))
    is_valid_kind = field.kind is FieldKind.ARRAY or field.dtype.kind != "c"
    if column.field[:3] != field[:3] or not is_valid_kind:
        raise ValueError(
            f"its column {array.name!r} holds {column.field.shape} {column.field.dtype}, but is "
            f"declared as {field.kind} {field.shape} {field.dtype}"
        )
    return column.replace_field(**field._asdict())


def _create_ragged_column(
    array: PackedArray, values: NDArray[Any], field: Field, size_column: BaseColumn | None
) -> BaseColumn:
    lengths = np.diff(np.asarray(array.offsets))
    sizes = (size_column.read_rows() if size_column else lengths).reshape(len(lengths), -1)
    is_image = field.kind is FieldKind.IMAGE
    if field.kind is FieldKind.CLASS_LABEL or sizes.shape[1] != 1 + is_image:
        raise ValueError(f"its {field.kind} column {array.name!r} cannot have shape {field.shape}")
    # Rows of an image are not empty, so each size is bounded by the row's length.
    is_valid = (sizes.prod(axis=1, dtype=np.float64) == lengths) & (sizes >= is_image).all(axis=1)
    if sizes.dtype != np.int64 or not is_valid.all():
        row = is_valid.argmin()
        raise ValueError(
            f"row {row + 1:,} of its column {array.name!r} has {lengths[row]:,} elements, "
            f"but the size {sizes[row].tolist()}"
        )
    return IndirectColumn.from_sizes(values, sizes, field.kind)
