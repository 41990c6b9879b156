"""Copies of tables as Arrow streams, which take bounded memory and can be cached and pickled."""

from typing import Any

import numpy as np
import pyarrow as pa

from datapipe.core.columns import Column
from datapipe.sources.source import StoredTable
from datapipe.sources.store.spool import SpooledArrayWriter


class StreamWriter(SpooledArrayWriter):
    """Collects record batches with one schema."""

    _has_schema = False

    def append_batch(self, batch: Any) -> None:
        # A message with a dictionary would depend on earlier ones.
        columns = list(map(_decode_dictionaries, batch.columns))
        batch = pa.record_batch(columns, list(map(str, range(len(columns)))))
        for message in [batch] if self._has_schema else [batch.schema, batch]:
            self.append(np.frombuffer(message.serialize(), np.uint8))
        self._has_schema = True


def _decode_dictionaries(column: Any) -> Any:
    if pa.types.is_dictionary(column.type):
        is_view = pa.types.is_string_view(column.type.value_type)
        values = column.dictionary.cast(pa.large_string()) if is_view else column.dictionary
        return _decode_dictionaries(values.take(column.indices))
    if "dictionary<" in str(column.type):  # Within a list or a struct, which no field can hold.
        return create_placeholder(str(column.type), len(column))
    return column


def create_placeholder(type_name: str, row_count: int) -> Any:
    """Return a column that is rejected, by `type_name`, only if `fields=` names it."""
    return pa.StructArray.from_arrays([pa.nulls(row_count)], [type_name])


def serialize_table(table: StoredTable) -> Column:
    if isinstance(table.content, Column):
        return table.content
    with StreamWriter(table.source_name) as writer:
        columns = list(map(_convert_cells, table.content))
        writer.append_batch(pa.record_batch(columns, list(map(str, range(len(columns))))))
        return Column(writer.finish())


def _convert_cells(cells: Any) -> Any:
    try:
        return pa.array(cells, pa.large_string())
    except UnicodeError:  # JSON can escape a lone surrogate.
        return create_placeholder("invalid Unicode", len(cells))


def read_stored_column(table: StoredTable, index: int) -> Any:
    """Return every row of a column as a validated chunked array."""
    if not isinstance(table.content, Column):
        return pa.chunked_array([_convert_cells(table.content[index])])
    column = pa.ipc.open_stream(pa.py_buffer(table.content.read_rows())).read_all().column(index)
    column.validate(full=True)
    table.content.check_unchanged()
    return column
