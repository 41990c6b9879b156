"""Converting one column of a split's stored tables to a field, when `fields=` names it."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from datapipe.core.columns import BaseColumn, Column, IndirectColumn
from datapipe.core.errors import DataError
from datapipe.core.fields import create_text_column
from datapipe.core.schema import FieldKind
from datapipe.sources.files import wrap_read_errors
from datapipe.sources.source import (
    NO_ROW,
    SEVERAL_ROWS,
    ColumnType,
    ReadOptions,
    SplitTables,
    StoredTable,
)
from datapipe.sources.split_names import sort_splits
from datapipe.sources.store.arrow_streams import read_stored_column
from datapipe.sources.tables.arrow_types import (
    classify_type,
    find_dtype,
    find_list_lengths,
    get_storage_type,
    has_number_lists,
    is_encoded,
    is_list,
)
from datapipe.sources.tables.cell_types import decode_cells, parse_cells

Locator = Callable[[int], str]  # Describes the cell of a sample, for messages.


class _TableColumn(NamedTuple):
    table: StoredTable
    values: Any  # Every row, with its type inferred if the table is text.
    cells: Any = None  # The strings that the values were parsed from.

    @property
    def column_dtype(self) -> np.dtype[Any] | None:
        return find_dtype(self.values.type)

    def read_lengths(self) -> set[int]:
        return find_list_lengths(self.values.chunks if has_number_lists(self.values.type) else ())


def _locate_cell(name: str, table: StoredTable, row: int) -> str:
    return f"the value of column {name!r} in row {row + 1:,} of {table.source_name}"


def _read_columns(name: str, tables: Sequence[StoredTable]) -> list[_TableColumn]:
    tables = [table for table in tables if name in table.names]
    columns = []
    for table in [table for table in tables if table.is_sample_table] or tables:
        if table.names.count(name) > 1:
            raise DataError(f"{table.source_name} has several columns called {name!r}: rename one")
        values, cells = read_stored_column(table, table.names.index(name)), None
        if not (table.has_declared_types or values.type.num_fields):
            cells = decode_cells(table.source_name, values)
            values = parse_cells(cells, functools.partial(_locate_cell, name, table))
        elif classify_type(values.type) == "text":
            values = values.cast(pa.large_string())
        columns.append(_TableColumn(table, values, cells))
    return columns


def _list_types(name: str, columns: Sequence[_TableColumn]) -> list[ColumnType]:
    return [
        ColumnType(c.column_dtype, c.table.class_names.get(name, ()), c.read_lengths)
        for c in columns
    ]


def convert_column(split_tables: SplitTables, name: str) -> BaseColumn:
    """Return a column with the dtype, classes and padded length that it has in every split."""
    with wrap_read_errors(f"the column {name!r}", pa.ArrowException):
        columns = _read_columns(name, split_tables.tables)
        types = {split_tables.split: _list_types(name, columns)}
        for split, other in split_tables.other_splits.items():
            if isinstance(other, Mapping):
                types[split] = [other[name]] if name in other else []
                continue
            with contextlib.suppress(DataError):  # It is raised for that split.
                types[split] = _list_types(name, _read_columns(name, other))
        all_types = [entry for split in sort_splits(types) for entry in types[split]]
        dtypes = [entry.dtype for entry in all_types if entry.dtype is not None]
        if any(dtype.kind == "O" for dtype in dtypes):  # Then no split's cells are numbers.
            columns = [_restore_text(column) for column in columns]
        values, locate = _gather_samples(name, columns, split_tables.selection)
        if own_names := next(
            (t.class_names for t in types[split_tables.split] if t.class_names), ()
        ):
            return _convert_classes(values, own_names, all_types, locate)
        numbers = [dtype for dtype in dtypes if dtype.kind != "O"]
        dtype = np.result_type(*numbers) if numbers else None
        lengths = set[int]()
        for entry in all_types if has_number_lists(values.type) else ():
            with contextlib.suppress(DataError):  # It is raised for that split.
                lengths.update(entry.read_lengths())
        max_length = max(lengths) if len(lengths) > 1 else None
        return _convert_values(values, dtype, max_length, split_tables.options, locate)


def _restore_text(column: _TableColumn) -> _TableColumn:
    if column.cells is None or pa.types.is_large_string(column.values.type):
        return column
    return column._replace(values=pc.if_else(pc.equal(column.cells, ""), None, column.cells))


def _gather_samples(
    name: str, columns: Sequence[_TableColumn], selection: NDArray[np.int64] | None
) -> tuple[Any, Locator]:
    """Return the value of each sample, from whichever table has its row."""
    rows = np.stack([column.table.row_indices for column in columns])
    if selection is not None:  # The cells of other splits need not be valid.
        samples = np.full(rows.shape[1], selection[0])
        samples[selection] = selection
        rows = rows[:, samples]
    for row_code, problem, find in (
        (SEVERAL_ROWS, "several rows", np.any),
        (NO_ROW, "no row", np.all),
    ):
        if (is_invalid := find(rows == row_code, axis=0)).any():
            sample = int((is_invalid if selection is None else is_invalid[selection]).argmax())
            table = columns[int(rows[:, is_invalid.argmax()].argmin())].table
            raise DataError(
                f"{table.source_name} has {problem} for sample {sample:,}, "
                f"so the column {name!r} has no single value for it"
            )
    owners = (rows >= 0).argmax(axis=0)

    def locate(sample: int) -> str:
        return _locate_cell(name, columns[owners[sample]].table, int(rows[owners[sample], sample]))

    used = [index for index in range(len(columns)) if (rows[index] >= 0).any()]
    if len(used) == 1:
        values, indices = columns[used[0]].values, rows[used[0]]
        is_whole = np.array_equal(indices, np.arange(len(values)))
        return (values if is_whole else values.take(indices)), locate
    tables = [pa.table({name: columns[index].values}) for index in used]
    merged = pa.concat_tables(tables, promote_options="permissive").column(0)
    starts = np.zeros(len(columns), np.int64)
    starts[used] = np.cumsum([0, *map(len, tables[:-1])])
    first_rows = (rows + starts[:, np.newaxis])[owners, np.arange(len(owners))]
    values = merged.take(first_rows)
    for index in used:
        repeated = np.flatnonzero((rows[index] >= 0) & (owners != index))
        others = merged.take(rows[index, repeated] + starts[index]).to_pylist()
        for sample, first, other in zip(
            repeated.tolist(), values.take(repeated).to_pylist(), others, strict=True
        ):
            if first != other:
                raise DataError(
                    f"{locate(sample)} is {first!r}, but {columns[index].table.source_name} "
                    f"has {other!r}: correct that, or pass annotations= the one table to use"
                )
    return values, locate


def _check_no_nulls(values: Any, locate: Locator) -> None:
    if values.null_count:
        row = pc.index(values.is_null(), True).as_py()
        raise DataError(
            f"{locate(row)} is missing (null): fill it in, or pass fields= without this column"
        )


def _convert_classes(
    values: Any, own_names: Sequence[str], types: Sequence[ColumnType], locate: Locator
) -> Column:
    _check_no_nulls(values, locate)
    indices, names = values.cast(pa.int64()).to_numpy(), tuple(own_names)
    if (is_invalid := indices >= len(names)).any():
        row = int(is_invalid.argmax())
        raise DataError(f"{locate(row)} is {indices[row]}, but it names {len(names)} classes")
    if any(tuple(entry.class_names) not in ((), names) for entry in types):
        names = tuple(dict.fromkeys(name for entry in types for name in entry.class_names))
        positions = {name: index for index, name in enumerate(names)}
        new_indices = np.array([positions[name] for name in own_names])
        # Negative labels mark samples for the loss to ignore.
        indices = np.where(indices < 0, indices, new_indices[indices.clip(0)])
    return Column(indices.copy(), FieldKind.CLASS_LABEL, class_names=names, class_count=len(names))


def _convert_values(
    values: Any,
    dtype: np.dtype[Any] | None,
    max_length: int | None,
    options: ReadOptions,
    locate: Locator,
) -> BaseColumn:
    _check_no_nulls(values, locate)
    if classify_type(values.type) == "text":
        return create_text_column(values.to_numpy())
    if is_encoded(get_storage_type(values.type)):
        return _decode_images(values, options, locate)
    own_dtype = find_dtype(values.type)
    if dtype is None or own_dtype is None or own_dtype.kind == "O":
        raise DataError(
            f"{locate(0)} has the type {values.type}, but a field holds numbers, lists of numbers, "
            "strings or images: convert the column, or pass fields= without it"
        )
    column = values.chunk(0) if values.num_chunks == 1 else pa.concat_arrays(values.chunks)
    return _convert_numbers(column, dtype, max_length, locate)


def _convert_numbers(
    column: Any, dtype: np.dtype[Any], max_length: int | None, locate: Locator
) -> BaseColumn:
    """Return numbers, tensors or nested lists, which are ragged if there is a `max_length`."""
    values, levels = getattr(column, "storage", column), list[NDArray[np.int64]]()

    def locate_element(index: int) -> str:
        for lengths in reversed(levels):
            index = int(lengths.cumsum().searchsorted(index, "right"))
        return locate(index)

    while is_list(values.type):
        lengths = pc.list_value_length(values).to_numpy().astype(np.int64)
        if not lengths.any():
            raise DataError(f"{locate(0)} is empty, as every other is")
        if levels and (is_different := lengths != lengths[0]).any():
            index = int(is_different.argmax())
            raise DataError(
                f"{locate_element(index)} has an inner list of length {lengths[index]:,}, "
                f"expected {lengths[0]:,}: rows may differ only in their first axis"
            )
        levels.append(lengths)
        values = getattr(values := values.flatten(), "storage", values)
        _check_no_nulls(values, locate_element)
    stored = values.to_numpy(zero_copy_only=False)
    numbers = stored.astype(dtype)  # A copy, so that it is independent of a mapped cache entry.
    if stored.dtype.kind in "iu" and dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            is_rounded = numbers.astype(stored.dtype) != stored
        if is_rounded.any():
            index = int(is_rounded.argmax())
            raise DataError(
                f"{locate_element(index)} is {stored[index]}, which the {dtype} of another split "
                "cannot hold: store one dtype in all splits"
            )
    shape = [int(lengths[0]) for lengths in levels]
    if isinstance(column.type, pa.FixedShapeTensorType):
        order = column.type.permutation or range(len(column.type.shape))
        tensors = numbers.reshape(-1, *column.type.shape)
        return Column(tensors.transpose(0, *(axis + 1 for axis in order)))
    if max_length:
        items = numbers.reshape(-1, *shape[1:])
        return IndirectColumn.from_sizes(items, levels[0], max_length=max_length)
    return Column(numbers.reshape(-1, *shape))


def _decode_images(values: Any, options: ReadOptions, locate: Locator) -> Column:
    from datapipe.sources.images.decoding import decode_images

    if values.type.num_fields:  # A file that a path names may have changed since the load.
        values = pc.struct_field(values, "bytes")
        _check_no_nulls(values, lambda row: f"the embedded file of {locate(row)}")
    files = (cell.as_py() for cell in values)
    data, _ = decode_images(
        "a further image column", files, len(values), locate, options._replace(on_error="raise"), {}
    )
    return data.columns["image"].replace_values(data.columns["image"].values)
