"""`Image`, `ClassLabel` and `Array`, which declare a field's kind, and creating columns."""

import abc
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipe.core.columns import BaseColumn, Column, IndirectColumn, check_samples
from datapipe.core.errors import DataError
from datapipe.core.images import create_image_column, validate_layout
from datapipe.core.labels import create_label_column, reorder_classes, validate_class_names
from datapipe.core.schema import FieldKind, is_float
from datapipe.core.validation import to_host_array, validate_integer

MAX_PADDED_LENGTH = 1 << 28


class FieldValues(abc.ABC):
    """The values of one field, and how to interpret them."""

    def __init__(self, values: Any) -> None:
        self.values = values

    @abc.abstractmethod
    def create_column(self, input_layout: str | None) -> BaseColumn: ...


class Image(FieldValues):
    """Images, which are scaled and transformed. This is the default for the name "image".

    Args:
        values: An array of shape `(N, H, W[, C])`, or a list of arrays of any sizes.
        input_layout: "NHWC" or "NCHW". The default is the data set's.
    """

    def __init__(self, values: Any, *, input_layout: str | None = None) -> None:
        super().__init__(values)
        self.input_layout = input_layout and validate_layout("input_layout", input_layout)

    def create_column(self, input_layout: str | None) -> BaseColumn:
        return create_image_column(self.values, self.input_layout or input_layout)


class ClassLabel(FieldValues):
    """Classes. This is the default for the name "label".

    Args:
        values: Class indices, strings, one-hot rows or multi-label rows.
        names: The name of each class index. For strings, this sets the order of the classes.
    """

    def __init__(self, values: Any, names: Sequence[str] | None = None) -> None:
        super().__init__(values)
        self.names = validate_class_names("names", names)

    def create_column(self, input_layout: str | None) -> BaseColumn:
        column = create_label_column(self.values)
        if self.names is None:
            return column
        if column.field.shape[-1:] not in ((), (1,), (len(self.names),)):
            raise DataError(f"rows of shape {column.field.shape} have {len(self.names)} names")
        if column.field.are_names_labels:
            column = reorder_classes(column, self.names, None)
        return column.replace_field(class_names=self.names, class_count=len(self.names))


class Array(FieldValues):
    """Numbers that batches hold as they are stored. This is the default for other names.

    Rows of different lengths are padded, and the field `<name>_length` holds their lengths.

    Args:
        values: An array with a sample in each row, or a list of arrays whose first axes differ.
        pad_value: The value after the end of a row.
        max_length: The length to pad and truncate rows to. The default is the longest row's.
    """

    def __init__(self, values: Any, pad_value: float = 0, max_length: int | None = None) -> None:
        super().__init__(values)
        if not isinstance(pad_value, int | float | np.integer | np.floating | np.bool_):
            raise TypeError(f"pad_value must be a number, got {pad_value!r}")
        self.pad_value: float = np.asarray(pad_value).item()
        self.max_length: int | None = None
        if max_length is not None:
            self.max_length = validate_integer("max_length", max_length, 1, MAX_PADDED_LENGTH)

    def create_column(self, input_layout: str | None) -> BaseColumn:
        column = _create_array_column(self.values, is_ragged=self.max_length is not None)
        if column.field.kind is FieldKind.TEXT:
            raise DataError("Array holds numbers, got strings: pass them without Array()")
        dtype, pad_value = column.field.dtype, self.pad_value
        if column.field.is_ragged and not is_float(dtype):
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            if not (low <= pad_value <= high and pad_value % 1 == 0):
                raise DataError(f"pad_value must fit the values' dtype {dtype}, got {pad_value}")
        return column.replace_field(
            pad_value=pad_value, max_length=self.max_length, ignores_geometry=True
        )


def create_columns(
    values: Mapping[str, Any], input_layout: str | None = None
) -> dict[str, BaseColumn]:
    """Return a column for each field. An error names the field."""
    columns = {}
    for name, value in values.items():
        if not isinstance(name, str) or not name:
            raise TypeError(f"a field's name must be a nonempty string, got {name!r}")
        if not isinstance(value, FieldValues) and name in ("image", "label"):
            value = Image(value) if name == "image" else ClassLabel(value)
        try:
            is_declared = isinstance(value, FieldValues)
            columns[name] = (
                value.create_column(input_layout) if is_declared else _create_array_column(value)
            )
        except DataError as error:
            raise DataError(f"field {name!r}: {error}") from None
    return columns


def create_text_column(strings: Sequence[str] | NDArray[Any]) -> Column:
    return Column(np.array(strings, object), FieldKind.TEXT)


def _create_array_column(values: Any, is_ragged: bool = False) -> BaseColumn:
    """Return a dense, ragged or text column."""
    if not isinstance(values, list | tuple):
        values = to_host_array("values", values)
        if values.ndim and values.dtype.kind in "OSTU":
            values = values.tolist()
    if isinstance(values, list | tuple) and values:
        if any(issubclass(t, str | bytes | os.PathLike) for t in set(map(type, values))):
            return _create_text_column(values)
        if any(map(_has_length, values[:1])) or any(value is None for value in values):
            return _concatenate_rows(values, is_ragged)
    array = _check_numbers(to_host_array("values", values))
    if isinstance(values, list | tuple):
        array = restore_integers(array, values)
    if not is_ragged:
        return Column(array)
    if array.ndim < 2:
        raise DataError(f"max_length requires rows with an axis, got shape {array.shape}")
    sizes = np.full(len(array), array.shape[1])
    return IndirectColumn.from_sizes(array.reshape(-1, *array.shape[2:]), sizes)


def _has_length(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def _create_text_column(values: Sequence[Any]) -> Column:
    for index, value in enumerate(values):
        if not isinstance(value, str | bytes | os.PathLike):
            raise DataError(f"values are strings, but value {index} is {value!r}")
    return create_text_column([str(os.fsdecode(value)) for value in values])


def _check_numbers(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype == object:
        for index, value in np.ndenumerate(array):
            if not isinstance(value, numbers.Number):
                location = f" in row {index[0]}" if index else ""
                raise DataError(f"values must be numbers, got {value!r}{location}")
    is_complex = array.dtype.kind == "c" and array.itemsize <= 16
    check_samples("values", array.real if is_complex else array)
    return array


def restore_integers(array: NDArray[Any], values: Sequence[Any]) -> NDArray[Any]:
    """Return `array`, or exact integers if NumPy promoted int64 and uint64 `values` to float64."""
    if array.dtype != np.float64 or max(array.max(), -array.min()) < 2**53:
        return array
    integers: list[int] = []
    for value in values:
        items = np.asarray(value, object).ravel().tolist()
        if not all(isinstance(item, numbers.Integral) for item in items):
            return array
        integers += map(int, items)
    low, high = min(integers), max(integers)
    if low < 0 and high >= 2**63:
        raise DataError(f"integers must fit int64 or uint64, got both {low} and {high}")
    return np.array(integers, np.int64 if high < 2**63 else np.uint64).reshape(array.shape)


def _concatenate_rows(values: Sequence[Any], is_ragged: bool) -> BaseColumn:
    for index, row in enumerate(values):
        if row is None or not (_has_length(row) or any(v is None for v in values)):
            raise DataError(f"row {index} is {row!r}, expected numbers like the other rows")
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    # An empty list has no dtype or further axes, and would make integers float64.
    rows = {i: to_host_array("values", values[i]) for i in np.flatnonzero(lengths).tolist()}
    if not rows:
        raise DataError("every row is empty")
    first = next(iter(rows.values()))
    for index, row in rows.items():
        if row.shape[1:] != first.shape[1:]:
            raise DataError(
                f"rows may differ only in their first axis, got shape {first.shape} "
                f"and, in row {index}, {row.shape}"
            )
        if row.dtype.kind in "OSTU":
            invalid = next((v for v in row.flat if not isinstance(v, numbers.Number)), row.flat[0])
            raise DataError(
                f"values must be numbers of at most 64 bits, got {invalid!r} in row {index}"
            )
    flat = restore_integers(_check_numbers(np.concatenate(list(rows.values()))), values)
    if not is_ragged and (lengths == lengths[0]).all():
        return Column(flat.reshape(len(values), *first.shape))
    check_samples("ragged values", flat)
    return IndirectColumn.from_sizes(flat, lengths)
