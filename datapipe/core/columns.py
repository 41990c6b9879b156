"""Columns: the stored values of a field, and tables of them."""

import abc
import copy
import functools
import mmap
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from datapipe.core.errors import DataError
from datapipe.core.mapped_files import (
    MemoryMapReference,
    check_unchanged,
    find_base_array,
    find_monitor,
)
from datapipe.core.schema import Field, FieldKind, Schema, is_float


class BaseColumn(abc.ABC):
    """The read-only values of one field, with a row for each sample."""

    field: Field

    @property
    @abc.abstractmethod
    def row_count(self) -> int: ...

    @property
    @abc.abstractmethod
    def segments(self) -> Sequence["Column"]:
        """The arrays that hold the values."""

    @abc.abstractmethod
    def read_rows(self, row_indices: Any = None) -> NDArray[Any]:
        """Return the rows that integers, a slice or a mask select, or all rows for None.

        The rows of a ragged field are returned as an array of arrays.
        """

    @abc.abstractmethod
    def select_rows(self, row_indices: NDArray[np.int64]) -> "BaseColumn":
        """Return a column of these rows, which shares the memory of images and arrays."""

    @abc.abstractmethod
    def concatenate(self, others: Sequence["BaseColumn"]) -> "BaseColumn":
        """Return these rows and then those of `others`, which have the same dtype and shape."""

    def replace_field(self, **attributes: Any) -> Self:
        """Return a column that shares the values, with some attributes of its field replaced."""
        column = copy.copy(self)
        column.field = self.field._replace(**attributes)
        return column

    def __copy__(self) -> Self:
        column = object.__new__(type(self))
        vars(column).update(vars(self))
        return column


class Column(BaseColumn):
    """A read-only array with one contiguous row for each sample, which kernels may read.

    Args:
        values: The samples, along the first axis. They are copied only if their rows are not
            contiguous or their byte order is not native.
        kind: The kind of the field.
        defers_copy: Whether to keep `values` as they are. No kernel may read such a column:
            `replace_values` returns one that it can read.
        **attributes: Further attributes of the `Field`.
    """

    def __init__(
        self,
        values: NDArray[Any],
        kind: FieldKind = FieldKind.ARRAY,
        defers_copy: bool = False,
        **attributes: Any,
    ) -> None:
        if not (defers_copy or (values.dtype.isnative and values[:1].flags.c_contiguous)):
            original, values = values, np.ascontiguousarray(values, values.dtype.newbyteorder("="))
            check_unchanged(original)
        # A new view, so that setting `shape` or `dtype` on the user's array does not affect it.
        self.values = values.view()
        self.values.flags.writeable = False
        self.field = Field(kind, values.dtype, values.shape[1:], **attributes)
        self.map_reference = MemoryMapReference.find(self.values)
        self.device_buffers: dict[Hashable, Any] = {}  # The copy on each device that has used it.
        self._monitor = find_monitor(self.values)
        self._pins = _pin_memory(values)

    @property
    def row_count(self) -> int:
        return len(self.values)

    @property
    def is_monitored(self) -> bool:
        """Whether `check_readable` and `check_unchanged` can raise."""
        return self._monitor is not None

    @property
    def segments(self) -> Sequence["Column"]:
        return (self,)

    @property
    def _is_copied_on_selection(self) -> bool:
        return self.field.kind in (FieldKind.CLASS_LABEL, FieldKind.TEXT)

    def read_rows(self, row_indices: Any = None) -> NDArray[Any]:
        self.check_readable()
        rows: NDArray[Any] = self.values if row_indices is None else self.values[row_indices]
        self.check_unchanged()
        return rows

    def select_rows(self, row_indices: NDArray[np.int64]) -> BaseColumn:
        if self._is_copied_on_selection:
            return self.replace_values(self.read_rows(row_indices))
        return IndirectColumn.from_rows(self, row_indices)

    def concatenate(self, others: Sequence[BaseColumn]) -> BaseColumn:
        if self._is_copied_on_selection:
            parts = [column.read_rows() for column in (self, *others)]
            # Every label fits int64, whereas NumPy promotes uint64 and int64 to float64.
            dtype = np.int64 if any(part.dtype == np.uint64 for part in parts) else None
            return self.replace_values(np.concatenate(parts, dtype=dtype))
        return IndirectColumn.from_column(self).concatenate(others)

    def replace_values(self, values: NDArray[Any]) -> "Column":
        """Return a column of other values, whose field differs only in dtype and shape."""
        return Column(values, self.field.kind, **_get_attributes(self.field))

    def check_unchanged(self) -> None:
        """Raise `DataError` if the values are mapped from a file that has been overwritten."""
        if self._monitor:
            self._monitor.check_unchanged()

    def check_readable(self) -> None:
        """Raise `DataError` if a read of a truncated file could end the process."""
        if self._monitor:
            self._monitor.check_readable()

    def __reduce__(self) -> tuple[Any, ...]:
        is_mapped = self.map_reference and self.map_reference.is_current()
        return _restore_column, (self.map_reference if is_mapped else self.read_rows(), self.field)


class IndirectColumn(BaseColumn):
    """Rows at any offsets in several arrays: ragged rows, or those of other columns, uncopied.

    Args:
        field: The field.
        segments: Each has the axes of `field.shape` that do not vary, after its first axis.
        locations: For each row, its segment's index and its first index in that segment.
        sizes: For each row, the length of each axis that varies. The row takes their product
            of indices, and must lie within its segment.
    """

    def __init__(
        self,
        field: Field,
        segments: Sequence[Column],
        locations: NDArray[np.int64],
        sizes: NDArray[np.int64],
    ) -> None:
        self.field, self._segments = field, tuple(segments)
        self.locations, self.sizes = locations, sizes
        self.device_buffers: dict[Hashable, Any] = {}  # The row addresses on each device.

    @classmethod
    def from_column(cls, column: BaseColumn) -> "IndirectColumn":
        if isinstance(column, IndirectColumn):
            return column
        if not isinstance(column, Column):
            raise DataError("encoded and decoded images cannot be combined: use one decode= mode")
        return cls.from_rows(column, np.arange(column.row_count))

    @classmethod
    def from_rows(cls, column: Column, row_indices: NDArray[np.int64]) -> "IndirectColumn":
        locations = np.zeros((len(row_indices), 2), np.int64)
        locations[:, 1] = row_indices
        # Kernels follow the locations unchecked.
        assert (locations[:, 1].view(np.uint64) < column.row_count).all()
        return cls(column.field, [column], locations, np.empty((len(locations), 0), np.int64))

    @classmethod
    def from_sizes(
        cls, values: NDArray[Any], sizes: Any, kind: FieldKind = FieldKind.ARRAY, **attributes: Any
    ) -> "IndirectColumn":
        """Return a ragged column of consecutive rows.

        Args:
            values: The rows, with their varying axes flattened, and concatenated. Not copied.
            sizes: The length of each row, or `(N, K)` lengths of K varying axes.
            kind, **attributes: As for `Column`.
        """
        sizes = np.array(sizes, np.int64).reshape(len(sizes), -1)
        # The sum is exact in float64 up to any real length, and cannot wrap around.
        total = sizes.prod(axis=1, dtype=np.float64).sum()
        if sizes.min() < 0 or total != len(values):
            raise DataError(
                f"the rows' sizes must be >= 0 and total {len(values):,}, got {total:,g}"
            )
        counts, locations = sizes.prod(axis=1), np.zeros((len(sizes), 2), np.int64)
        locations[:, 1] = np.cumsum(counts) - counts
        segment = Column(np.ascontiguousarray(values))
        shape = (None,) * sizes.shape[1] + segment.field.shape
        return cls(
            Field(kind, segment.field.dtype, shape, **attributes), [segment], locations, sizes
        )

    @property
    def row_count(self) -> int:
        return len(self.locations)

    @property
    def segments(self) -> Sequence[Column]:
        return self._segments

    def read_rows(self, row_indices: Any = None) -> NDArray[Any]:
        selected = slice(None) if row_indices is None else row_indices
        segment_indices, starts = self.locations[selected].T
        if not self.field.is_ragged:
            rows = np.empty((len(starts), *self.field.shape), self.field.dtype)
            order = np.argsort(segment_indices, kind="stable")
            used, first_positions = np.unique(segment_indices[order], return_index=True)
            for index, group in zip(used, np.split(order, first_positions)[1:], strict=True):
                rows[group] = self._segments[index].read_rows(starts[group])
            return rows
        arrays, sizes = [segment.read_rows() for segment in self._segments], self.sizes[selected]
        columns = segment_indices, starts, starts + sizes.prod(axis=1), sizes
        views = (
            arrays[index][start:stop].reshape(*size, *arrays[index].shape[1:])
            for index, start, stop, size in zip(*(c.tolist() for c in columns), strict=True)
        )
        return np.fromiter(views, object, len(starts))

    def select_rows(self, row_indices: NDArray[np.int64]) -> "IndirectColumn":
        locations, sizes = self.locations[row_indices], self.sizes[row_indices]
        return IndirectColumn(self._get_padded_field(), self._segments, locations, sizes)

    def _get_padded_field(self) -> Field:
        """Return the field with its length fixed, so that every subset pads to the same one."""
        if self.field.is_ragged and self.field.kind is FieldKind.ARRAY:
            return self.field._replace(max_length=self.padded_length)
        return self.field

    @property
    def padded_length(self) -> int:
        return self.field.max_length or max(1, int(self.sizes.max()))

    def concatenate(self, others: Sequence[BaseColumn]) -> "IndirectColumn":
        parts, locations = [self, *map(self.from_column, others)], []
        segments: dict[Column, int] = {}  # Subsets of one column share its segment.
        for part in parts:
            indices = np.array([segments.setdefault(s, len(segments)) for s in part.segments])
            locations.append(np.column_stack([indices[part.locations[:, 0]], part.locations[:, 1]]))
        sizes, field = np.concatenate([part.sizes for part in parts]), self.field
        if any(part.field.max_length for part in parts):
            # Each row keeps the length that its own part truncates it to.
            field = field._replace(max_length=max(part.padded_length for part in parts))
            sizes = np.concatenate([np.minimum(part.sizes, part.padded_length) for part in parts])
        return IndirectColumn(field, list(segments), np.concatenate(locations), sizes)

    def __reduce__(self) -> tuple[Any, ...]:
        return IndirectColumn, (self.field, self._segments, self.locations, self.sizes)


class LazyColumn:
    """A column that batches omit unless `fields=` names it. It is converted on first use.

    Args:
        create: Returns the column, or raises `DataError`. It must be picklable, and must give the
            values as they were when the other columns were read.
        repeats_pixels: Whether the values are part of an image column, which `load_columns` omits.
    """

    def __init__(self, create: Callable[[], BaseColumn], repeats_pixels: bool = False) -> None:
        self._create, self.repeats_pixels = create, repeats_pixels

    @classmethod
    def from_column(cls, column: BaseColumn) -> "LazyColumn":
        return cls(functools.partial(copy.copy, column))

    @functools.cached_property
    def column(self) -> BaseColumn:
        return self._create()

    def select_rows(self, row_indices: NDArray[np.int64]) -> "LazyColumn":
        return LazyColumn(
            functools.partial(_select_lazy_rows, self, row_indices), self.repeats_pixels
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyColumn, (self._create, self.repeats_pixels)


def _select_lazy_rows(lazy: LazyColumn, row_indices: NDArray[np.int64]) -> BaseColumn:
    return lazy.column.select_rows(row_indices)


def check_samples(name: str, values: NDArray[Any]) -> None:
    """Raise `DataError` unless `values` holds one or more samples of real numbers."""
    if values.ndim == 0:
        raise DataError(f"{name} must be an array whose first axis is the sample, got {values!r}")
    if values.size == 0:
        raise DataError(f"{name} are empty: their shape is {values.shape}")
    if not (values.dtype.kind in "biu" or is_float(values.dtype)) or values.itemsize > 8:
        raise DataError(f"{name} must be real numbers of at most 64 bits, got {values.dtype}")


def _get_attributes(field: Field) -> dict[str, Any]:
    return {name: getattr(field, name) for name in Field._field_defaults}


def _restore_column(source: "MemoryMapReference | NDArray[Any]", field: Field) -> Column:
    values = source.open() if isinstance(source, MemoryMapReference) else source
    return Column(values, field.kind, **_get_attributes(field))


def _pin_memory(array: NDArray[Any]) -> list[object]:
    """Return objects that stop the array's memory from being resized or unmapped."""
    array = find_base_array(array)
    # NumPy does not resize a weakly referenced array, even with refcheck=False.
    pins: list[object] = [weakref.ref(array)]
    if isinstance(array.base, mmap.mmap | bytearray | memoryview):
        pins.append(memoryview(array.base))
    return pins


class SampleTable(NamedTuple):
    """Named columns of equal length, or a selection of their rows."""

    columns: Mapping[str, BaseColumn]  # Those of a batch, by default.
    selection: Column | None = None  # The int64 row index of each sample of a subset.
    optional_columns: Mapping[str, LazyColumn] = {}  # Such as "path".
    has_dict_batches: bool = False

    @property
    def schema(self) -> Schema:
        return {name: column.field for name, column in self.columns.items()}

    @property
    def sample_count(self) -> int:
        return (self.selection or next(iter(self.columns.values()))).row_count

    @property
    def row_indices(self) -> NDArray[np.int64] | None:
        return self.selection.values if self.selection else None

    def find_name(self, kind: FieldKind) -> str | None:
        """Return the field that `images` or `labels` means: the usual name, or its kind's first."""
        if (usual_name := "image" if kind is FieldKind.IMAGE else "label") in self.columns:
            return usual_name
        return next((name for name, field in self.schema.items() if field.kind is kind), None)

    def get_column(self, name: str) -> BaseColumn:
        return self.columns.get(name) or self.optional_columns[name].column

    def load_columns(self, errors: dict[str, DataError] | None = None) -> dict[str, BaseColumn]:
        """Return the default columns, and then every optional one that can be converted.

        Args:
            errors: Receives the error of each other optional column.
        """
        columns = dict(self.columns)
        for name in (n for n, lazy in self.optional_columns.items() if not lazy.repeats_pixels):
            try:
                columns[name] = self.get_column(name)
            except DataError as error:  # It is raised when `fields=` names the column.
                if errors is not None:
                    errors[name] = error
        return columns

    def get_row_indices(self, sample_indices: Any) -> Any:
        """Return the rows of the columns that hold these samples."""
        return self.selection.values[sample_indices] if self.selection else sample_indices

    def read_samples(self, name: str, sample_indices: Any = slice(None)) -> NDArray[Any]:
        return self.get_column(name).read_rows(self.get_row_indices(sample_indices))

    def select_samples(self, sample_indices: NDArray[np.int64]) -> "SampleTable":
        return self._replace(selection=Column(self.get_row_indices(sample_indices)))

    def apply_selection(self) -> "SampleTable":
        """Return the same samples, with sample `i` in row `i` of each column."""
        if (rows := self.row_indices) is None:
            return self
        return self._replace(
            columns={name: column.select_rows(rows) for name, column in self.columns.items()},
            selection=None,
            optional_columns={n: c.select_rows(rows) for n, c in self.optional_columns.items()},
        )
