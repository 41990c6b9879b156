"""The gather kernels, which select rows by shuffled or explicit index and convert them."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Protocol

from datapipe.core.schema import F32, F64, I32, I64, U8, U64, DType
from datapipe.kernels.convert import convert
from datapipe.kernels.kernel import RowOperation, Schedule, divide_unsigned
from datapipe.kernels.language.control import Parameters, PointerTo, when
from datapipe.kernels.language.memory import Pointer
from datapipe.kernels.language.values import Value, create_lane_indices, create_vector, where
from datapipe.kernels.order import ORDER_PARAMETERS, IndexSampler


@dataclass(frozen=True)
class Convert:
    """A row that is converted and, for a float output, multiplied by `scale`."""

    input_dtype: DType
    output_dtype: DType
    element_count: int
    scale: float = 1.0

    @property
    def source_bytes(self) -> int:
        return self.element_count * self.input_dtype.itemsize

    def emit_elements(self, row: Pointer, element_index: Value, lanes: int) -> Value:
        value = (row + element_index).load(lanes)
        if self.scale != 1.0:
            value = convert(value, F64 if self.output_dtype == F64 else F32) * self.scale
        return convert(value, self.output_dtype)


@dataclass(frozen=True)
class OneHot:
    """A one-hot row of `element_count` classes, from one stored class index."""

    input_dtype: DType
    element_count: int
    output_dtype: DType = F32

    @property
    def source_bytes(self) -> int:
        return self.input_dtype.itemsize

    def emit_elements(self, row: Pointer, element_index: Value, lanes: int) -> Value:
        # The label is compared and never used as an index, so no label can write out of bounds.
        classes = create_lane_indices(lanes, I32) + element_index.cast(I32)
        return (classes == convert(row.load(), I32)).cast(self.output_dtype)


@dataclass(frozen=True)
class RowIndex:
    """The index of the source row. It has no bytes, so its address is its index."""

    output_dtype: DType
    input_dtype, element_count, source_bytes = U8, 1, 0

    def emit_elements(self, row: Pointer, element_index: Value, lanes: int) -> Value:
        return row.to_integer().cast(self.output_dtype)


class Encoding(Hashable, Protocol):
    """Computes an output row of `element_count` elements from a source row."""

    @property
    def input_dtype(self) -> DType: ...

    @property
    def output_dtype(self) -> DType: ...

    @property
    def element_count(self) -> int: ...

    @property
    def source_bytes(self) -> int: ...

    def emit_elements(self, row: Pointer, element_index: Value, lanes: int) -> Value: ...


@dataclass(frozen=True)
class GatherKernel:
    """Computes row `i` of each output from the sample at epoch position `start + i * step`."""

    encodings: tuple[Encoding, ...]
    is_weighted: bool = False

    @property
    def parameters(self) -> Parameters:
        return {**ORDER_PARAMETERS, **create_column_parameters(self.encodings)}

    @property
    def task_cost(self) -> int:
        return sum(
            e.source_bytes + e.element_count * e.output_dtype.itemsize for e in self.encodings
        )

    def emit(self, schedule: Schedule, arguments: Sequence[Any]) -> None:
        sampler = IndexSampler(arguments, self.is_weighted)
        sources, strides, outputs = (arguments[len(ORDER_PARAMETERS) + i :: 3] for i in range(3))
        operations = map(create_row_operation, self.encodings, sources, strides, outputs)
        schedule.for_each_row(sampler.compute_row_indices, list(operations))


def create_column_parameters(columns: Sequence[Any]) -> Parameters:
    parameters: dict[str, DType | PointerTo] = {}
    for index, column in enumerate(columns):
        parameters[f"source{index}"] = PointerTo(column.input_dtype)
        parameters[f"stride{index}"] = I64  # In bytes; it may be zero or negative.
        parameters[f"output{index}"] = PointerTo(column.output_dtype)
    return parameters


def create_row_operation(
    encoding: Encoding, source: Pointer, stride: Value, output: Pointer
) -> RowOperation:
    def get_output_row(output_index: Value) -> Pointer:
        return output + output_index * encoding.element_count

    def emit_body(row: Pointer, output_index: Value, element_index: Value, lanes: int) -> None:
        target = get_output_row(output_index) + element_index
        target.store(encoding.emit_elements(row, element_index, lanes))

    def get_source_row(row_index: Value) -> Pointer:
        if not encoding.source_bytes:
            return Pointer.from_integer(row_index, encoding.input_dtype)
        return source.add_bytes(row_index * stride)

    is_copy = encoding == Convert(
        encoding.output_dtype, encoding.output_dtype, encoding.element_count
    )
    return RowOperation(
        element_count=encoding.element_count,
        itemsize=max(encoding.input_dtype.itemsize, encoding.output_dtype.itemsize),
        source_bytes=encoding.source_bytes,
        get_source_row=get_source_row,
        emit_body=emit_body,
        get_copy_target=get_output_row if is_copy else None,
    )


@dataclass(frozen=True)
class StridedRow:
    """A noncontiguous row. Each axis is (length, stride in bytes)."""

    input_dtype: DType
    element_count: int
    axes: tuple[tuple[int, int], ...]

    @property
    def output_dtype(self) -> DType:
        return self.input_dtype

    @property
    def source_bytes(self) -> int:
        return 1  # Only the first cache line can be prefetched.

    def emit_elements(self, row: Pointer, element_index: Value, lanes: int) -> Value:
        return create_vector([self._load_element(row, element_index + i) for i in range(lanes)])

    def _load_element(self, row: Pointer, flat_index: Value) -> Value:
        for length, stride in reversed(self.axes[1:]):
            flat_index, index = divide_unsigned(flat_index, length)
            row = row.add_bytes(index * stride)
        return row.add_bytes(flat_index * self.axes[0][1]).load()


_INDEX_PARAMETERS = "row_count", "indices", "index_stride"


def _create_index_parameters(index_dtype: DType) -> Parameters:
    return dict(zip(_INDEX_PARAMETERS, (I64, PointerTo(index_dtype), I64), strict=True))


def _load_row_indices(
    arguments: Sequence[Any], output_indices: Value, report_error: Callable[[], None]
) -> Value:
    """Return each lane's index, made nonnegative. An out-of-range one is reported, and gives 0."""
    row_count, indices, index_stride = arguments[: len(_INDEX_PARAMETERS)]
    lanes = range(output_indices.lanes)
    offsets = [output_indices.shuffle_lanes([lane]) * index_stride for lane in lanes]
    index = create_vector([indices.add_bytes(o).load() for o in offsets]).cast(I64)
    if indices.dtype.kind == "i":
        index = where(index < 0, index + row_count, index)
    is_in_range = index.view(U64) < row_count.view(U64)
    with when((~is_in_range).any()):
        report_error()
    return where(is_in_range, index, 0)


@dataclass(frozen=True)
class TakeKernel:
    """Gathers rows from a nonempty source. An out-of-range index sets `status` to `error_code`.

    With `is_prechecked`, it does nothing if an `IndexCheckKernel` has set `status` already.
    """

    encoding: Encoding
    index_dtype: DType
    alignment: int
    is_prechecked: bool = False

    @property
    def parameters(self) -> Parameters:
        return {
            **_create_index_parameters(self.index_dtype),
            "error_code": I64,
            "status": PointerTo(I64),
            **create_column_parameters([self.encoding]),
        }

    @property
    def task_cost(self) -> int:
        # Even a short row costs a cache miss.
        return 2 * max(128, self.encoding.element_count * self.encoding.output_dtype.itemsize)

    def emit(self, schedule: Schedule, arguments: Sequence[Any]) -> None:
        error_code, status, *columns = arguments[len(_INDEX_PARAMETERS) :]

        def report_error() -> None:
            if not self.is_prechecked:  # All threads must agree on whether `status` is set.
                status.store(error_code)

        operation = replace(create_row_operation(self.encoding, *columns), alignment=self.alignment)
        with when(status.load() != error_code) if self.is_prechecked else nullcontext():
            schedule.for_each_row(
                lambda outputs: _load_row_indices(arguments, outputs, report_error), [operation]
            )


@dataclass(frozen=True)
class IndexCheckKernel:
    """Sets `status` and `host_status` to `error_code` if an index is out of range."""

    index_dtype: DType

    @property
    def parameters(self) -> Parameters:
        statuses = dict.fromkeys(("status", "host_status"), PointerTo(I64))
        return {**_create_index_parameters(self.index_dtype), "error_code": I64, **statuses}

    @property
    def task_cost(self) -> int:
        return self.index_dtype.itemsize

    def emit(self, schedule: Schedule, arguments: Sequence[Any]) -> None:
        error_code, *statuses = arguments[len(_INDEX_PARAMETERS) :]

        def report_error() -> None:
            for status in statuses:
                status.store(error_code)

        schedule.for_each_row(
            lambda outputs: _load_row_indices(arguments, outputs, report_error), []
        )
