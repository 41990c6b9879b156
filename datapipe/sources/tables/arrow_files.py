"""Parquet and Arrow files and tables in memory, read one record batch at a time."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from datapipe.core.columns import Column
from datapipe.core.errors import DataError
from datapipe.core.mapped_files import check_unchanged, map_file
from datapipe.sources.files import check_expected_format, wrap_read_errors
from datapipe.sources.source import (
    ColumnType,
    ReadOptions,
    SplitData,
    StoredTable,
    wrap_labels,
)
from datapipe.sources.tables.arrow_types import (
    classify_type,
    find_dtype,
    find_list_lengths,
    get_storage_type,
    has_number_lists,
    is_encoded,
    list_column_types,
    parse_class_labels,
)
from datapipe.sources.tables.column_roles import (
    SCALAR_KINDS,
    ColumnRoles,
    TableDescription,
    find_column_roles,
    may_contain_images,
)
from datapipe.sources.tables.record_batches import (
    RowIterator,
    convert_to_matrix,
    read_pixels,
    read_table,
)

_BATCH_BYTES = 16 << 20
_ERRORS = (pa.ArrowException, UnicodeDecodeError)


class _ArrowTable(NamedTuple):
    source_name: object
    schema: Any
    row_count: int
    read_batches: Callable[[Sequence[int]], Iterable[Any]]  # Of these columns, in that order.
    mappings: Sequence[NDArray[np.uint8]] = ()  # The file that the latest batch may lie in.

    def describe_columns(self) -> TableDescription:
        name, schema = self.source_name, self.schema

        def read_numbers(columns: Sequence[int]) -> Iterator[NDArray[Any]]:
            return (convert_to_matrix(name, 0, b) for b in self.read_batches(columns) if len(b))

        def sample_text(column: int) -> list[str]:
            return next((_format_cells(b[0]) for b in self.read_batches([column]) if len(b)), [])

        kinds, classes = list(map(classify_type, schema.types)), parse_class_labels(schema)
        types = zip(schema.types, kinds, strict=True)
        encoded = [
            i for i, (t, k) in enumerate(types) if k == "image" and is_encoded(get_storage_type(t))
        ]
        return TableDescription(
            name, schema.names, kinds, read_numbers, sample_text, classes, encoded_columns=encoded
        )

    def read_split(
        self, directory: Path, options: ReadOptions, is_data_frame: bool = False
    ) -> SplitData:
        """Read every row. Relative paths in an image column are resolved against `directory`."""
        table = self.describe_columns()

        def read_images(roles: ColumnRoles) -> SplitData:
            create_rows = functools.partial(RowIterator, table, roles, self.read_batches)
            row_indices: Any = slice(None)
            if len(roles.pixels) == 1 and roles.pixels[0] in table.encoded_columns:
                from datapipe.sources.tables.image_columns import ImageColumnReader

                reader = ImageColumnReader(create_rows, self.row_count, directory, self.mappings)
                (data, row_indices), rows = reader.read_images(options), reader.rows
            else:
                rows = create_rows()
                data = read_pixels(rows, options, narrows_floats=len(roles.pixels) > 1)
            types = self.schema.types
            dtypes = {t: find_dtype(t) for t in {types[index] for index in roles.pixels}}
            names = [None if (d := dtypes[types[i]]) is None else d.name for i in roles.pixels]
            return rows.add_other_columns(data, _format_cells, options, row_indices, names)

        return read_table(
            table, options, read_images, self.read_batches, _format_cells, is_data_frame
        )


def read_files(paths: Sequence[Path], options: ReadOptions) -> SplitData:
    """Read the shards of one split, in order."""
    _, schemas, row_counts = zip(*(_open_table(path)[:3] for path in paths), strict=True)
    for path, schema in zip(paths, schemas, strict=True):
        if not schema.equals(schemas[0]):
            raise DataError(f"{path} has other columns than {paths[0]}")
    mappings: list[NDArray[np.uint8]] = []

    def read_batches(columns: Sequence[int]) -> Iterator[Any]:
        for path in paths:
            with wrap_read_errors(path, *_ERRORS):
                file = _open_table(path)
                mappings[:] = file.mappings
                yield from file.read_batches(columns)

    name = f"{paths[0]} and its {len(paths) - 1} other shard(s)" if paths[1:] else paths[0]
    table = _ArrowTable(name, schemas[0], sum(row_counts), read_batches, mappings)
    with wrap_read_errors(name, *_ERRORS):
        return table.read_split(paths[0].parent, options)


def _get_schema(table: Any) -> Any:
    return table.features.arrow_schema if hasattr(table, "with_format") else table.schema


def read_column_types(source: Any) -> dict[str, ColumnType]:
    """Return the column types of a table in memory, or of a list of shards without reading rows."""
    is_in_memory = not isinstance(source, list)
    table = _wrap_table("the table", source) if is_in_memory else _open_table(source[0])
    types = list_column_types(table.schema)
    for index, field in enumerate(table.schema):
        if not has_number_lists(field.type):
            continue
        read_lengths: Callable[[], set[int]]
        if is_in_memory:  # A deferred read would retain the table, and pickle it.
            lengths = find_list_lengths(batch[0] for batch in table.read_batches([index]))
            read_lengths = functools.partial(set, lengths)
        else:
            paths = [path.absolute() for path in source]
            read_lengths = functools.partial(_read_list_lengths, paths, field.name)
        types[field.name] = types[field.name]._replace(read_lengths=read_lengths)
    return types


def _read_list_lengths(paths: Sequence[Path], name: str) -> set[int]:
    lengths = set[int]()
    for path in paths:
        with wrap_read_errors(path, *_ERRORS):
            table = _open_table(path)
            for index in table.schema.get_all_field_indices(name):
                if has_number_lists(table.schema.field(index).type):
                    lengths |= find_list_lengths(batch[0] for batch in table.read_batches([index]))
    return lengths


def read_in_memory(
    source_name: str, table: Any, options: ReadOptions, is_data_frame: bool = False
) -> SplitData:
    """Read a pyarrow Table or RecordBatch, or a Hugging Face Dataset."""
    if hasattr(table, "with_format") and table.format["type"] == "custom":
        raise DataError(
            f"{source_name} has a transform from with_transform or set_transform, which load "
            "cannot apply: store its results with map(), or remove it with with_format(None)"
        )
    return _wrap_table(source_name, table).read_split(Path(), options, is_data_frame)


def _wrap_table(source_name: str, table: Any) -> _ArrowTable:
    is_dataset = hasattr(table, "with_format")

    def read_batches(columns: Sequence[int]) -> Iterator[Any]:
        # `iter` applies the indices of a shuffled or filtered Dataset.
        for chunk in table.with_format("arrow").iter(1000) if is_dataset else [pa.table(table)]:
            for batch in chunk.to_batches():
                yield from _slice_batch(batch.select(columns))

    return _ArrowTable(source_name, _get_schema(table), len(table), read_batches)


def describe_file(path: Path) -> TableDescription:
    return _open_table(path).describe_columns()


def read_declared_classes(path: Path, options: ReadOptions) -> Column | None:
    """Return no values, but the class names, if the label is one of Hugging Face's ClassLabels."""
    with wrap_read_errors(path, *_ERRORS):
        table = describe_file(path)
        labels = find_column_roles(table, options).labels if table.class_names else []
    names = table.class_names.get(table.names[labels[0]]) if len(labels) == 1 else None
    return wrap_labels(np.empty(0, np.int64), class_names=names) if names else None


def read_scalar_columns(path: Path) -> list[list[Any]]:
    """Return the name and then the values of each column, or no columns for a table of images."""
    with wrap_read_errors(path, *_ERRORS):
        table = (file := _open_table(path)).describe_columns()
        if may_contain_images(table) and ("image" in table.kinds or "text" not in table.kinds):
            return []
        indices = [index for index, kind in enumerate(table.kinds) if kind in SCALAR_KINDS]
        columns = [[table.names[index]] for index in indices]
        for batch in file.read_batches(indices) if indices else ():
            for values, column in zip(columns, batch.columns, strict=True):
                values += column.to_pylist()
    return columns


def store_file(path: Path) -> StoredTable:
    """Return a copy of every column of a file."""
    with wrap_read_errors(path, *_ERRORS):
        file = _open_table(path)
        collections.deque(
            rows := RowIterator(file.describe_columns(), ColumnRoles(()), file.read_batches), 0
        )
        return rows.stored_table._replace(is_sample_table=False)


def _open_table(path: Path) -> _ArrowTable:
    with wrap_read_errors(path, *_ERRORS):
        with path.open("rb") as file:
            check_expected_format(path, first_bytes := file.read(256), "a table")
        if first_bytes.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
            return _open_parquet(path)
        is_stream = not first_bytes.startswith(b"ARROW1")
        content = pa.py_buffer(mapped := map_file(path) if first_bytes else np.zeros(0, np.uint8))
        reader = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(content)

        def iterate_batches() -> Any:
            if is_stream:
                return pa.ipc.open_stream(content)
            return map(reader.get_batch, range(reader.num_record_batches))

        def read_batches(columns: Sequence[int]) -> Iterator[Any]:
            for batch in (batch.select(columns) for batch in iterate_batches()):
                batch.validate(full=True)  # pyarrow follows the file's offsets unchecked.
                yield from _slice_batch(batch)
            check_unchanged(mapped)

        row_count = sum(map(len, iterate_batches()))
        return _ArrowTable(path, reader.schema, row_count, read_batches, [mapped])


def _open_parquet(path: Path) -> _ArrowTable:
    from pyarrow import parquet

    file = parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
    schema, row_count = file.schema_arrow, file.metadata.num_rows
    byte_count = sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
    # Encoded columns expand to many times the size that the file declares.
    batch_size = max(1, min(2048, _BATCH_BYTES * row_count // max(1, 8 * byte_count)))

    def read_batches(columns: Sequence[int]) -> Iterator[Any]:
        names = [schema.field(index).name for index in columns]
        ranks = [
            sorted(schema.get_all_field_indices(n)).index(i)
            for i, n in zip(columns, names, strict=True)
        ]
        for batch in file.iter_batches(batch_size, columns=list(dict.fromkeys(names))):
            # Columns with equal names are returned together, in the order of the file.
            positions = collections.defaultdict(list)
            for position, name in enumerate(batch.schema.names):
                positions[name].append(position)
            yield batch.select(
                [positions[name][rank] for name, rank in zip(names, ranks, strict=True)]
            )

    return _ArrowTable(path, schema, row_count, read_batches)


def _slice_batch(batch: Any) -> Iterator[Any]:
    step = max(1, _BATCH_BYTES * len(batch) // max(1, batch.nbytes))
    return (batch.slice(start, step) for start in range(0, len(batch), step))


def _format_cells(column: Any) -> list[str]:
    return ["" if cell is None else str(cell).strip() for cell in column.to_pylist()]
