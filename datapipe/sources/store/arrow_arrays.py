"""NumPy arrays as the columns of one Arrow record batch, in a file that is mapped, not read."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from datapipe.core.cache_files import write_atomically
from datapipe.core.errors import DataError
from datapipe.core.mapped_files import check_unchanged, map_file
from datapipe.sources.files import wrap_read_errors

VERSION = 2
READ_ERRORS = pa.ArrowException, ValueError, LookupError, TypeError, AttributeError, RecursionError
_METADATA_KEY = b"datapipe"
_BYTE_TYPES = {"binary": pa.large_binary(), "string": pa.large_string()}


class PackedArray(NamedTuple):
    """One Arrow column. With offsets, row `i` is `values[offsets[i] : offsets[i + 1]]`."""

    name: str
    values: NDArray[Any]  # Contiguous, in a dtype that Arrow has.
    offsets: NDArray[np.int64] | None = None
    row_type: str = "list"  # Or, for uint8 values, "binary" or "string".


def write_arrays(
    path: Path, arrays: Sequence[PackedArray], metadata: Mapping[str, Any], is_durable: bool = True
) -> None:
    """Write columns of equal length. `path` gets a complete file, or stays as it was."""
    names = [array.name.encode(errors="backslashreplace").decode() for array in arrays]
    batch = pa.record_batch(list(map(_convert_to_arrow, arrays)), names)
    content = json.dumps({"version": VERSION, **metadata})
    schema = batch.schema.with_metadata({_METADATA_KEY: content})
    with write_atomically(path, is_durable) as file:
        options = pa.ipc.IpcWriteOptions(allow_64bit=True)
        with pa.ipc.new_file(file, schema, options=options) as writer:
            writer.write_batch(batch)
        for array in arrays:
            check_unchanged(array.values)


def _convert_to_arrow(array: PackedArray) -> Any:
    values, offsets = array.values, array.offsets
    if offsets is not None and array.row_type in _BYTE_TYPES:
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(values)]
        return pa.Array.from_buffers(_BYTE_TYPES[array.row_type], len(offsets) - 1, buffers)
    column = pa.array(values.reshape(-1))
    if values.ndim > 1:
        lists = pa.FixedSizeListArray.from_arrays(column, math.prod(values.shape[1:]))
        tensor_type = pa.fixed_shape_tensor(column.type, values.shape[1:])
        column = pa.ExtensionArray.from_storage(tensor_type, lists)
    return column if offsets is None else pa.LargeListArray.from_arrays(offsets, column)


def is_packed_file(path: Path) -> bool:
    try:
        reader = pa.ipc.open_file(pa.memory_map(str(path)))
        return _METADATA_KEY in (reader.schema.metadata or {})
    except (OSError, pa.ArrowException):
        return False


def read_arrays(path: Path) -> tuple[list[PackedArray], dict[str, Any]]:
    """Return the mapped columns, whose offsets have been validated, and the metadata."""
    with wrap_read_errors(path, *READ_ERRORS):
        mapped = map_file(path)
        reader = pa.ipc.open_file(pa.py_buffer(mapped))
        metadata = json.loads(reader.schema.metadata[_METADATA_KEY])
        if metadata["version"] not in range(1, VERSION + 1):
            raise DataError(
                f"{path} has format version {metadata['version']}, "
                f"but this datapipe reads 1 to {VERSION}: upgrade it"
            )
        table = reader.read_all()
        table.validate(full=True)
        if not len(table):
            raise ValueError("it has no rows")
        pairs = zip(table.column_names, table.columns, strict=True)
        return [_convert_from_arrow(name, column, mapped) for name, column in pairs], dict(metadata)


def _convert_from_arrow(name: str, chunks: Any, mapped: NDArray[Any]) -> PackedArray:
    column = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    row_type = next((key for key, entry in _BYTE_TYPES.items() if entry == column.type), "list")
    if row_type == "list" and not pa.types.is_large_list(column.type):
        return PackedArray(name, _convert_values(name, column, mapped))
    _check_no_nulls(name, column)
    offsets = np.frombuffer(column.buffers()[1], np.int64, len(column) + 1, 8 * column.offset)
    if row_type == "list":
        values = _convert_values(name, column.values, mapped)
    else:
        values = _trace_to_file(np.frombuffer(column.buffers()[2] or b"", np.uint8), mapped)
    values = values[offsets[0] : offsets[-1]]
    offsets = offsets - offsets[0] if offsets[0] else _trace_to_file(offsets, mapped)
    return PackedArray(name, values, offsets, row_type)


def _check_no_nulls(name: str, column: Any) -> None:
    if column.null_count:
        raise ValueError(f"its column {name!r} has missing values")


def _convert_values(name: str, column: Any, mapped: NDArray[Any]) -> NDArray[Any]:
    shape = len(column), *getattr(column.type, "shape", ())
    _check_no_nulls(name, column)
    values = column.storage.flatten() if len(shape) > 1 else column
    _check_no_nulls(name, values)
    array: NDArray[Any] = values.to_numpy(zero_copy_only=False)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"its column {name!r} has the unsupported type {column.type}")
    return _trace_to_file(array.reshape(shape), mapped)


def _trace_to_file(array: NDArray[Any], mapped: NDArray[Any]) -> NDArray[Any]:
    """Return a view of `mapped`, which can be traced to its file for pickling and readahead."""
    if not array.flags.aligned:
        return array.copy()
    offset = array.ctypes.data - mapped.ctypes.data
    is_mapped = array.size and 0 <= offset < len(mapped)
    return np.ndarray(array.shape, array.dtype, mapped, offset) if is_mapped else array
