"""Images on the CPU: passes with lanes along a row, and the memory of materialized images."""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

from datapipe.core.schema import F32, I32, I64, U8, DType
from datapipe.devices.cpu.buffers import CACHE_LINE_BYTES
from datapipe.devices.cpu.pixel_loads import (
    ClusteredCoordinates,
    ContiguousCoordinates,
    create_coordinates,
    load_materialized_pixels,
    load_stored_pixels,
)
from datapipe.kernels.kernel import (
    LEVEL_COUNT,
    ColumnReader,
    LookupTable,
    PixelReader,
    RowReader,
    StoredPixels,
    TableBuilder,
    build_lookup_table,
)
from datapipe.kernels.language.control import InsertionPoint, loop, when
from datapipe.kernels.language.memory import Pointer, Variable, allocate_stack
from datapipe.kernels.language.values import (
    Operand,
    Value,
    as_value,
    call,
    constant,
    get_target,
    maximum,
    minimum,
    where,
)

_T = TypeVar("_T")
_MAX_PREFETCH_BYTES = 32 << 10  # Of the next image. The hardware prefetcher loads the remainder.
_MAX_GATHER_PREFETCH_BYTES = 256 << 10  # The hardware prefetcher does not follow gathers.
_MAX_SMALL_IMAGE_PIXELS, _PREFETCH_ROWS = 128 * 128, 8
_NO_ROW, _ALL_ROWS = 1 << 32, 1 << 33  # No int32 coordinate equals either.
_MAX_COLUMN_MAJOR_VECTORS = 4
_HISTOGRAM_CHUNK_PIXELS = 256  # Their levels are computed as vectors, and then counted one by one.
_MIN_ALLOCATION_BYTES = 2 << 20  # Enough for most photos, so that malloc returns the same pages.


class Workspace:
    """Heap memory for materialized images. Its size grows as code is emitted.

    Args:
        start: The memory for images of a fixed size.
        abort_unless: Emits code that fails the launch unless its condition is true.
    """

    def __init__(self, start: Pointer, abort_unless: Callable[[Value], None]) -> None:
        self._start, self._abort_unless, self.byte_count = start, abort_unless, 0
        self._entry = InsertionPoint()
        self._addresses: list[Variable] = []

    def allocate_bytes(self, byte_count: Value) -> Pointer:
        """Return memory of a run-time size. Each sample reuses it, and enlarges it if required."""
        with self._entry.append_code():
            address, capacity = Variable(constant(0, I64)), Variable(constant(0, I64))
        self._addresses.append(address)
        self.reserve_bytes(1)  # A kernel that has a workspace can report a failure.
        with when(byte_count > capacity.get()):
            call("free", None, address.get())
            capacity.set(maximum(byte_count, _MIN_ALLOCATION_BYTES))
            address.set(call("malloc", I64, capacity.get() + CACHE_LINE_BYTES))
            self._abort_unless(address.get() != 0)
        return Pointer.from_integer(
            (address.get() + (CACHE_LINE_BYTES - 1)) & -CACHE_LINE_BYTES, U8
        )

    def free_allocations(self) -> None:
        self._entry.close()
        for address in self._addresses:
            call("free", None, address.get())

    def get_end_pointer(self) -> Pointer:
        return self._start.add_bytes(self.byte_count)

    def reserve_bytes(self, byte_count: int) -> None:
        self.byte_count += -(-byte_count // CACHE_LINE_BYTES) * CACHE_LINE_BYTES


class _RowCoordinate(Value):
    """A `y` that derives from a pass's outer loop. If it is a scalar, it is constant in a row."""

    def __init__(self, y: Value) -> None:
        super().__init__(y.cast(I32).ir, I32)

    def __add__(self, other: Operand) -> Value:
        return _RowCoordinate(super().__add__(other))

    def reverse_index(self, length: Operand, condition: Value) -> Value:
        return _RowCoordinate(super().reverse_index(length, condition))


class _Planes(NamedTuple):
    """The memory of a materialized image. Its sizes are int64 values if they vary by sample."""

    base: Pointer
    area: Any
    width: Any
    channel_count: int
    lanes: int

    def store_pixels(self, y: Value, x: Value, values: list[Value]) -> None:
        for channel, value in enumerate(values):
            offset = y * self.width + x + self.area * channel
            (self.base + offset).store(value.broadcast_lanes(self.lanes))

    def create_reader(self) -> PixelReader:
        offsets = [self.area * channel for channel in range(self.channel_count)]
        area, width = (n.cast(I32) if isinstance(n, Value) else n for n in (self.area, self.width))
        pixels = StoredPixels(self.base, area, width, 1, offsets, self.base.dtype)
        return functools.partial(load_materialized_pixels, pixels)


class CpuPixelSchedule:
    has_workspace = True

    def __init__(
        self, lanes: int, workspace: Workspace, prefetch_row: Pointer, source_bytes: int
    ) -> None:
        self._lanes, self._workspace, self._prefetch_row = lanes, workspace, prefetch_row
        self._source_bytes, self._max_prefetch_bytes = source_bytes, _MAX_PREFETCH_BYTES

    def compute_per_sample(self, compute: Callable[[], _T]) -> _T:
        return compute()

    def for_each_pixel(self, height: int, width: int, body: Callable[[Value, Value], None]) -> None:
        lanes = min(self._lanes, 1 << width.bit_length() - 1)
        vector_count = -(-width // lanes)
        # In column-major order, everything that depends only on x is hoisted from the inner loop.
        is_column_major = vector_count <= _MAX_COLUMN_MAJOR_VECTORS
        counts = (vector_count, height) if is_column_major else (height, vector_count)
        with loop(counts[0]) as outer, loop(counts[1]) as inner:
            vector_index, y = (outer, inner) if is_column_major else (inner, outer)
            # The last vector overlaps the previous one, and writes the same values again.
            y, start = y.cast(I32), minimum(vector_index * lanes, width - lanes)
            body(y if is_column_major else _RowCoordinate(y), create_coordinates(start, lanes))
            prefetch_bytes = min(self._source_bytes, self._max_prefetch_bytes)
            prefetch_step = -(-prefetch_bytes // (height * vector_count))
            for offset in range(0, min(prefetch_step, 4 * CACHE_LINE_BYTES), CACHE_LINE_BYTES):
                iteration = outer * counts[1] + inner
                self._prefetch_row.add_bytes(iteration * prefetch_step + offset).prefetch()

    def for_each_element(self, count: int, body: Callable[[Value, int], None]) -> None:
        lanes = min(self._lanes, count)
        with loop(count, step=lanes) as start:
            body(minimum(start, count - lanes), lanes)

    def sum_pixels(
        self, value: Callable[[Value, Value], Value], height: Operand, width: Operand
    ) -> Value:
        sums = Variable(constant(0, I64).broadcast_lanes(self._lanes))
        with loop(_widen(height)) as y, loop(_widen(width), step=self._lanes) as start:
            x = create_coordinates(start, self._lanes)
            sums.set(sums.get() + where(x < width, value(y.cast(I32), x), 0).cast(I64))
        return sums.get().reduce_lanes("add")

    def find_maxima(self, read_values: PixelReader, height: Operand, width: Operand) -> list[Value]:
        lanes, before_loop = self._lanes, InsertionPoint()
        with loop(_widen(height)) as y, loop(_widen(width), step=lanes) as start:
            x = create_coordinates(start, lanes)
            values = read_values(y.cast(I32), x)
            with before_loop.append_code():
                maxima = [
                    Variable(constant(-math.inf, v.dtype).broadcast_lanes(lanes)) for v in values
                ]
            for result, value in zip(maxima, values, strict=True):
                result.set(where(x < width, maximum(value, result.get()), result.get()))
        before_loop.close()
        return [_find_max_lane(result.get()) for result in maxima]

    def tabulate_histograms(
        self,
        read_levels: PixelReader,
        height: Operand,
        width: Operand,
        count: int,
        build: TableBuilder,
    ) -> list[LookupTable]:
        lanes, size, chunk_size = self._lanes, count * LEVEL_COUNT, _HISTOGRAM_CHUNK_PIXELS
        counts, tables = allocate_stack(I32, size), allocate_stack(U8, size)
        buffer = allocate_stack(U8, count * chunk_size)
        with when(as_value(height, I32) > 0):
            with loop(size, step=lanes) as index:
                (counts + index).store(constant(0, I32).broadcast_lanes(lanes))
            with loop(_widen(height)) as y, loop(_widen(width), step=chunk_size) as start:
                pixel_count = minimum(-start + _widen(width), chunk_size)
                with loop(pixel_count, step=lanes) as index:
                    levels = read_levels(y.cast(I32), create_coordinates(start + index, lanes))
                    for channel, level in enumerate(levels):
                        (buffer + channel * chunk_size + index).store(
                            level.broadcast_lanes(lanes).cast(U8)
                        )
                with loop(pixel_count) as index:
                    levels = [(buffer + n * chunk_size + index).load() for n in range(count)]
                    for channel, level in enumerate(levels):
                        counter = counts + channel * LEVEL_COUNT + level.cast(I64)
                        counter.store(counter.load() + 1)
            with loop(size, step=LEVEL_COUNT) as offset:
                build_lookup_table(build, counts + offset, tables + offset)
        return [functools.partial(_look_up_bytes, tables + n) for n in range(0, size, LEVEL_COUNT)]

    def cluster_coordinates(self, x: Value) -> Value:
        if x.lanes == 1:
            return x
        start = x.reduce_lanes("smin")
        return ClusteredCoordinates(start, x - start)

    def materialize_pixels(
        self, read: PixelReader, height: Operand, width: Operand, columns: Value | None
    ) -> PixelReader:
        before_loop = InsertionPoint()
        with loop(_widen(height)) as y, self._loop_over_row(width, columns) as x:
            values = read(_RowCoordinate(y), create_coordinates(x, self._lanes))
            with before_loop.append_code():
                planes = self._allocate_planes(height, width, len(values), values[0].dtype)
            planes.store_pixels(y, x, values)
        before_loop.close()
        return planes.create_reader()

    def materialize_rows(
        self,
        read_row: RowReader,
        height: Operand,
        width: Operand,
        columns: Value | None,
        channel_count: int,
        dtype: DType,
    ) -> RowReader:
        planes = self._allocate_planes(height, width, channel_count, dtype)
        read_pixel, zero = planes.create_reader(), constant(0, I64)

        def store_row(y: Value, stored_y: Value) -> None:
            read = read_row(y)
            with self._loop_over_row(width, columns) as x:
                planes.store_pixels(stored_y, x, read(create_coordinates(x, self._lanes)))

        def store_all_rows() -> None:
            with loop(_widen(height)) as y:
                store_row(y.cast(I32), y)

        if isinstance(planes.area, int) and planes.area <= _MAX_SMALL_IMAGE_PIXELS:
            store_all_rows()
            return lambda y: functools.partial(read_pixel, y)
        stored_row = Variable(constant(_NO_ROW, I64))

        def get_row(y: Value) -> ColumnReader:
            # A loop over rows needs only one at a time, which then stays in the first-level cache.
            is_sequential = isinstance(y, _RowCoordinate) and y.lanes == 1
            row = y.cast(I64) if is_sequential else constant(_ALL_ROWS, I64)
            with when(stored_row.get() != row):
                if is_sequential:
                    store_row(y, zero)
                else:
                    store_all_rows()
                stored_row.set(row)
            return functools.partial(read_pixel, zero.cast(I32) if is_sequential else y)

        return get_row

    def _loop_over_row(
        self, width: Operand, columns: Value | None
    ) -> AbstractContextManager[Value]:
        return loop(_widen(width if columns is None else columns), step=self._lanes)

    def _allocate_planes(
        self, height: Operand, width: Operand, count: int, dtype: DType
    ) -> _Planes:
        lanes, workspace = self._lanes, self._workspace
        row_length = (_widen(width) + (lanes - 1)) & -lanes
        if isinstance(row_length, Value):
            row_length = maximum(row_length, lanes)
        area = (_widen(height) + 2) * row_length  # Padded for a window at the last pixel.
        # The margin is for a vector that ends at the first pixel.
        byte_count = (area * count + lanes) * dtype.itemsize
        if isinstance(byte_count, Value):
            memory = workspace.allocate_bytes(byte_count)
        else:
            memory = workspace.get_end_pointer()
            workspace.reserve_bytes(byte_count)
        return _Planes(memory.view(dtype) + lanes, area, row_length, count, lanes)

    def load_pixels(self, pixels: StoredPixels, y: Value, x: Value) -> list[Value]:
        is_large = (
            not isinstance(pixels.pixel_count, int) or pixels.pixel_count > _MAX_SMALL_IMAGE_PIXELS
        )
        if y.lanes > 1:
            self._max_prefetch_bytes = _MAX_GATHER_PREFETCH_BYTES
        if is_large and y.lanes == 1 and isinstance(x, ContiguousCoordinates):
            # The hardware prefetcher does not follow the short rows of a box, nor a filter's taps.
            index = ((y + _PREFETCH_ROWS) * pixels.width + x.start).cast(I64)
            (pixels.base + index * pixels.pixel_stride).prefetch()
        return load_stored_pixels(pixels, y, x, vector_count=1)


def _widen(length: Operand) -> Any:
    return length.cast(I64) if isinstance(length, Value) else length


def _find_max_lane(value: Value) -> Value:
    while (half := value.lanes // 2) > 0:
        value = maximum(*(value.shuffle_lanes(range(n, n + half)) for n in (0, half)))
    return value


def _look_up_bytes(table: Pointer, levels: Value) -> Value:
    """Permute the table's words where the processor can, which is faster than a gather."""
    lanes = levels.lanes
    if lanes not in get_target().permutes:
        return table.gather(levels & (LEVEL_COUNT - 1)).cast(I32)
    vector_bytes = lanes * F32.itemsize
    words = [
        (table + offset).view(F32).load(lanes).permute_lanes(levels >> 2)
        for offset in range(0, LEVEL_COUNT, vector_bytes)
    ]
    while len(words) > 1:
        is_odd = (levels & LEVEL_COUNT // len(words)) != 0
        words = [
            where(is_odd, odd, even) for even, odd in zip(words[::2], words[1::2], strict=True)
        ]
    return (words[0].view(I32) >> ((levels & 3) << 3)) & 255
