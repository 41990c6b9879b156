"""Reading the record batches of any table as images and labels, or as a field for each column."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from datapipe.core.columns import Column
from datapipe.core.errors import DataError
from datapipe.sources.pixels import (
    are_image_rows,
    classify_names,
    convert_to_unscaled,
    reshape_images,
)
from datapipe.sources.source import (
    ID_PREFIX,
    PixelColumns,
    PixelOrigin,
    ReadOptions,
    SplitData,
    StoredTable,
    wrap_images,
    wrap_labels,
    wrap_text,
)
from datapipe.sources.store.arrow_streams import StreamWriter, read_stored_column
from datapipe.sources.store.spool import SpooledArrayWriter
from datapipe.sources.tables.arrow_types import (
    classify_type,
    get_storage_type,
    is_encoded,
    is_list,
)
from datapipe.sources.tables.column_roles import (
    ColumnRoles,
    TableDescription,
    find_column_roles,
    find_feature_roles,
    has_image_columns,
    is_feature_table,
    may_contain_images,
)
from datapipe.sources.tables.columns import (
    RoleError,
    check_label_values,
    is_file_name,
    is_id_name,
    is_index_name,
    parse_label_columns,
    parse_split_columns,
)


class InvalidCellError(DataError):
    """A cell is missing or is no finite number. A text format can add its line number."""


def read_table(
    table: TableDescription,
    options: ReadOptions,
    read_images: Callable[[ColumnRoles], SplitData],
    read_batches: Callable[[Sequence[int]], Iterable[Any]],
    get_cells: Callable[[Any], list[str]],
    is_data_frame: bool = False,
) -> SplitData:
    """Read a table as images and labels, or else as a field for each column."""
    expects_images = options.image_column is not None or options.image_shape is not None
    prefers_features = (options.omits_images or is_data_frame) and not expects_images
    if not prefers_features or has_image_columns(table) or not is_feature_table(table):
        try:
            data = read_images(find_column_roles(table, options))
            has_images = len(data.columns["image"].field.shape) == 3 or has_image_columns(table)
            if has_images or not prefers_features:
                return _store_narrow_pixels(data, table, read_batches)
        except DataError as error:
            is_unambiguous = isinstance(error, RoleError) and not (expects_images or options.size)
            if not (
                (prefers_features and (options.omits_images or not has_image_columns(table)))
                or (is_unambiguous and is_feature_table(table))
            ):
                raise
    roles = find_feature_roles(table, options)
    rows = RowIterator(table, roles, read_batches)
    collections.deque(rows, 0)
    data = rows.add_other_columns(SplitData({}), get_cells, options)
    has_labels = "label" in data.columns
    # An unnamed column is a saved index.
    names = ["label" if has_labels and i in roles.labels else n for i, n in enumerate(table.names)]
    default_names = list(dict.fromkeys(filter(None, names)))
    return data._replace(default_names=default_names, has_dict_batches=True)


def _store_narrow_pixels(
    data: SplitData, table: TableDescription, read_batches: Callable[[Sequence[int]], Iterable[Any]]
) -> SplitData:
    """Store the few features that became "image" exactly, since that may have rounded them."""
    if not data.pixel_columns or len(data.pixel_columns.names) == 1 or may_contain_images(table):
        return data
    rows = RowIterator(table, ColumnRoles(()), read_batches)
    collections.deque(rows, 0)
    if len(rows.stored_table.row_indices) != data.sample_count:
        return data
    return data._replace(stored_tables=[rows.stored_table], pixel_columns=None)


class RowIterator:
    """Yields each batch's first row index and its pixel columns, and stores its other columns."""

    stored_table: StoredTable  # Set once all rows have been iterated.

    def __init__(
        self,
        table: TableDescription,
        roles: ColumnRoles,
        read_batches: Callable[[Sequence[int]], Iterable[Any]],
    ) -> None:
        self.table, self.roles, pixels = table, roles, set(roles.pixels)
        self._others = [i for i in range(len(table.names)) if i not in pixels]
        self._others += pixels.intersection(roles.other_columns)
        self._batches = read_batches([*roles.pixels, *self._others])

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        table, first_row, pixel_count = self.table, 0, len(self.roles.pixels)
        with StreamWriter(table.source_name) as writer:
            for batch in filter(len, self._batches):
                writer.append_batch(batch.select(range(pixel_count, batch.num_columns)))
                yield first_row, batch.select(range(pixel_count))
                first_row += len(batch)
            if not first_row:
                raise DataError(f"{table.source_name} has no rows")
            self.stored_table = StoredTable(
                str(table.source_name),
                [table.names[index] for index in self._others],
                Column(writer.finish()),
                np.arange(first_row, dtype=np.int64),
                table.has_declared_types,
                table.class_names,
                is_sample_table=True,
            )

    def add_other_columns(
        self,
        data: SplitData,
        get_cells: Callable[[Any], list[str]],
        options: ReadOptions,
        row_indices: Any = slice(None),
        pixel_dtypes: Sequence[str | None] = (),
    ) -> SplitData:
        """Return the images with the table's other columns, once all rows have been iterated."""
        names = [self.table.names[index] for index in self.roles.pixels]
        if names and not isinstance(data.columns["image"], Column):
            data = data._replace(pixel_columns=PixelColumns(names, [None], ()))
        elif names:
            # Reshaping gave a view, whose strides show the order of the values in a row.
            strides = data.columns["image"].values.strides
            axes = [0, *sorted(range(1, len(strides)), key=lambda axis: -strides[axis])]
            dtypes = pixel_dtypes or [None] * len(names)
            data = data._replace(pixel_columns=PixelColumns(names, dtypes, axes))
        data = data.add_columns(self._parse_roles(get_cells, options), row_indices)
        return data.add_tables([self.stored_table], row_indices)

    def _parse_roles(
        self, get_cells: Callable[[Any], list[str]], options: ReadOptions
    ) -> dict[str, Column | None]:
        """Return the labels, the splits and the ids."""
        table, roles, names = self.table, self.roles, self.table.names
        stored = {
            i: read_stored_column(self.stored_table, self._others.index(i))
            for i in roles.other_columns
        }
        columns: dict[str, Column | None] = {}
        if len(roles.labels) == 1 and table.has_declared_types:
            labels = _read_labels(table.source_name, stored[roles.labels[0]], options)
            class_names = table.class_names.get(names[roles.labels[0]])
            columns["label"] = labels and labels.replace_field(class_names=class_names)
        elif roles.labels:
            label_names = [names[index] for index in roles.labels]
            cells = [get_cells(stored[index]) for index in roles.labels]
            columns["label"] = parse_label_columns(table.source_name, label_names, cells, options)
        if roles.splits and options.annotations is not False:
            candidates = {names[index]: get_cells(stored[index]) for index in roles.splits}
            if row_splits := parse_split_columns(table.source_name, candidates).row_splits:
                columns["split"] = wrap_text(row_splits)
            elif roles.pixels and not roles.labels and options.label_column is None:
                raise DataError(
                    f"the column {names[roles.splits[0]]!r} of {table.source_name} names no "
                    "splits, and could be the label: pass label_column= its name, or False"
                )
        for index in roles.ids:
            name, ids = names[index], get_cells(stored[index])
            # Neither a saved index that only counts the rows nor an attribute identifies a sample.
            is_counter = is_index_name(name) and ids == list(map(str, range(len(ids))))
            is_unique = len(set(ids)) == len(ids) and not is_counter
            if is_unique or is_id_name(name) or is_file_name(name):
                columns[ID_PREFIX + name] = wrap_text(ids)
        return columns


def read_pixels(rows: RowIterator, options: ReadOptions, narrows_floats: bool) -> SplitData:
    """Read the pixel columns. Integer values from 0 to 255 are stored as uint8."""
    source_name = rows.table.source_name
    with SpooledArrayWriter(source_name) as spool:
        shape = list_dtype = None
        origin = (
            PixelOrigin.TYPED_TABLE if rows.table.has_declared_types else PixelOrigin.TABLE_VALUES
        )
        for first_row, batch in rows:
            if batch.num_columns > 1:
                block = convert_to_matrix(source_name, first_row, batch)
            else:
                block = _convert_list_column(source_name, first_row, batch.column(0))
                list_dtype = block.dtype if rows.table.has_declared_types else None
            if (shape := shape or block.shape[1:]) != block.shape[1:]:
                raise RoleError(
                    f"row {first_row + 1:,} of {source_name} has the shape {block.shape[1:]}, "
                    f"expected {shape}"
                )
            if block.dtype not in (np.uint8, np.uint16, np.bool_) and (
                narrows_floats or block.dtype.kind != "f"
            ):
                block, origin = _narrow_values(block), PixelOrigin.TABLE_VALUES
            spool.append(block)
        samples = spool.finish()
    name_class = classify_names([rows.table.names[index] for index in rows.roles.pixels])
    if samples.ndim > 2 or options.image_shape or are_image_rows(samples, name_class, list_dtype):
        images = wrap_images(reshape_images(source_name, samples, options))
        return SplitData({"image": images}, pixel_origin=origin)
    if rows.roles.assumes_images:
        raise RoleError(
            f"the rows of {source_name} do not look like images, so the role of each column is "
            "unclear: pass image_shape= if they are images, or else label_column="
        )
    return SplitData({"image": wrap_images(convert_to_unscaled(samples))})


def _narrow_values(block: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(invalid="ignore", over="ignore"):
        if np.array_equal(narrowed := block.astype(np.uint8), block):
            return narrowed
        return block.astype(np.float32 if abs(block).max() <= 2**24 else np.float64)


def _check_no_nulls(
    source_name: object, first_row: int, values: Any, values_per_row: int, subject: str
) -> None:
    if values.null_count:
        row = first_row + pc.index(values.is_null(), True).as_py() // values_per_row
        raise InvalidCellError(f"{subject} in row {row + 1:,} of {source_name} is missing")


def convert_to_matrix(source_name: object, first_row: int, batch: Any) -> NDArray[Any]:
    """Return a batch of numeric columns as a matrix with a row for each sample."""
    columns = batch.columns
    if len({column.type for column in columns}) > 1:
        columns = [column.cast(pa.float64()) for column in columns]
    values = pa.concat_arrays(columns)
    for name, column in zip(batch.schema.names, columns, strict=True) if values.null_count else ():
        _check_no_nulls(source_name, first_row, column, 1, f"the pixel {name!r}")
    block: NDArray[Any] = values.to_numpy(zero_copy_only=False).reshape(len(columns), -1).T
    if block.dtype.kind == "f" and not (is_finite := np.isfinite(block).all(axis=1)).all():
        row = first_row + is_finite.argmin() + 1
        raise InvalidCellError(f"a pixel in row {row:,} of {source_name} is not a finite number")
    return block


def _convert_list_column(source_name: object, first_row: int, column: Any) -> NDArray[Any]:
    """Return a column of lists, nested lists or tensors as an array."""
    arrow_type, values, shape = column.type, getattr(column, "storage", column), list[int]()
    while is_list(values.type):
        _check_no_nulls(source_name, first_row, values, math.prod(shape), "the image")
        lengths = pc.list_value_length(values).to_numpy()
        expected_length = int(np.median(lengths)) if len(lengths) > 2 else int(lengths[0])
        for index in (lengths != expected_length).nonzero()[0][:1] if expected_length else [0]:
            row = first_row + index // math.prod(shape) + 1
            raise RoleError(
                f"row {row:,} of {source_name} has {lengths[index]:,} values, "
                f"expected {expected_length:,}"
            )
        values = values.flatten()
        shape.append(expected_length)
    if not shape or classify_type(values.type) != "number":
        raise RoleError(f"the image column of {source_name} holds {arrow_type}, not images")
    _check_no_nulls(source_name, first_row, values, math.prod(shape), "a pixel")
    block: NDArray[Any] = values.to_numpy(zero_copy_only=False).reshape(-1, *shape)
    if isinstance(arrow_type, pa.FixedShapeTensorType):
        order = arrow_type.permutation or range(len(arrow_type.shape))
        return block.reshape(-1, *arrow_type.shape).transpose(0, *(axis + 1 for axis in order))
    return block


def _read_labels(source_name: object, column: Any, options: ReadOptions) -> Column | None:
    """Return the labels, or None if all are null or -1, as in Hugging Face's unlabeled splits."""
    if pa.types.is_floating(column.type):  # pandas writes a missing number as NaN.
        column = pc.if_else(pc.is_nan(column), None, column)
    if column.null_count == len(column):
        return None
    _check_no_nulls(source_name, 0, column, 1, "the label")
    if classify_type(column.type) == "other" or is_encoded(get_storage_type(column.type)):
        raise DataError(
            f"the labels of {source_name} are {column.type}: pass another label_column=, or False"
        )
    if is_list(get_storage_type(column.type)):
        return wrap_labels(_convert_list_column(source_name, 0, column.combine_chunks()))
    values: NDArray[Any] = column.to_numpy()
    if values.dtype.kind == "i" and (values == -1).all():
        return None
    return check_label_values(source_name, values, options)
