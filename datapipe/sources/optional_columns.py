"""The lazy columns that `fields=` can name. Creating them converts no value."""

import copy
import functools

import numpy as np

from datapipe.core.columns import BaseColumn, Column, LazyColumn
from datapipe.core.errors import DataError
from datapipe.sources.source import PixelColumns, SplitTables


def create_table_columns(split_tables: SplitTables) -> dict[str, LazyColumn]:
    names = (name for table in split_tables.tables for name in table.names if name)
    return {
        name: LazyColumn(functools.partial(_convert_column, split_tables, name)) for name in names
    }


def _convert_column(split_tables: SplitTables, name: str) -> BaseColumn:
    from datapipe.sources.tables.stored_columns import convert_column  # It imports pyarrow.

    return convert_column(split_tables, name)


def create_pixel_columns(images: Column, pixels: PixelColumns) -> dict[str, LazyColumn]:
    """Return the columns that were read into `images`, with the values that the table has."""
    if not isinstance(images, Column):  # They are encoded.
        return {
            name: LazyColumn(functools.partial(copy.copy, images), True) for name in pixels.names
        }
    return {
        name: LazyColumn(functools.partial(_extract_pixels, images, pixels, index), True)
        for index, name in enumerate(pixels.names)
    }


def _extract_pixels(images: Column, pixels: PixelColumns, index: int) -> Column:
    name, values = pixels.names[index], images.read_rows().transpose(pixels.axes)
    if list(pixels.names).count(name) > 1:
        raise DataError(f"the table has several columns called {name!r}: rename one")
    if len(pixels.names) > 1:
        values = np.moveaxis(values, 0, -1)[np.unravel_index(index, values.shape[1:])]
    dtype = np.dtype(pixels.dtypes[index] or (values.dtype if values.dtype.kind == "f" else "i8"))
    if dtype.kind in "iu" and values.dtype == np.float64 and abs(values).max() >= 2**53:
        raise DataError(
            f"the column {name!r} was read into 'image' as float64, which rounds integers from "
            "2**53: pass load a fields= that names it and omits 'image'"
        )
    # Floats that were rounded to float32 stay in that dtype, which shows their precision.
    is_rounded = values.dtype == np.float32 and dtype == np.float64
    column = Column(values.astype(values.dtype if is_rounded else dtype))
    images.check_unchanged()
    return column
