"""Images on CUDA: a group of threads for each image, and adjacent pixels for each thread."""

import enum
import functools
import math
import numbers
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, TypeVar

import numpy as np

from datapipe.core.schema import I32, I64, U8, U32, DType
from datapipe.devices.cuda.threads import (
    BLOCK_SIZE,
    allocate_block_memory,
    read_register,
    reduce_threads,
    synchronize_block,
)
from datapipe.kernels.convert import convert
from datapipe.kernels.kernel import (
    LEVEL_COUNT,
    LookupTable,
    PixelReader,
    RowReader,
    StoredPixels,
    TableBuilder,
    build_lookup_table,
    divide_unsigned,
)
from datapipe.kernels.language.control import InsertionPoint, loop, when
from datapipe.kernels.language.memory import Pointer, Variable
from datapipe.kernels.language.values import (
    Operand,
    Value,
    as_value,
    constant,
    create_lane_indices,
    create_vector,
    maximum,
    minimum,
)

_T = TypeVar("_T")
_MAX_LANES, _MAX_FILTER_LANES = 4, 2  # Each lane of a filter keeps its weights in registers.
# A thread's strip. Its rows share whatever depends only on x, such as a filter's weights.
THREAD_PIXELS = 16
_MAX_BLOCK_HISTOGRAMS = 8  # At a time. Each takes 1 KiB of the 48 KiB of shared memory.
_MAX_TABLE_BYTES = 32 << 10  # The remainder is for those, for sums and for parameters.
_STATIC_TYPES = type(None), numbers.Number, str, bytes, enum.Enum, np.generic, np.dtype, type


class _OpaqueObjectError(Exception):
    """An object may contain kernel values that cannot be enumerated."""


class SamplePrologue:
    """Code that one thread runs for each of a block's samples, before the block's pixels."""

    def __init__(self, group_size: int) -> None:
        self.group_size, self.is_emitting = group_size, False
        with when(read_register("tid") < BLOCK_SIZE // group_size):
            self._stores = InsertionPoint()
        synchronize_block()
        self._loads = InsertionPoint()

    def get_task_offset(self) -> Value:
        """Return the index, within the block, of the sample that this thread works on."""
        thread_index = read_register("tid")
        return (
            thread_index if self.is_emitting else divide_unsigned(thread_index, self.group_size)[0]
        )

    def compute_values(self, compute: Callable[[], _T]) -> _T:
        """Emit `compute()` into the prologue, and return its result for the sample's threads."""
        result: _T
        if self.is_emitting:
            result = self._share_values(compute())
            return result
        try:
            with self._stores.append_code(), self._set_emitting(True):
                result = self._share_values(compute())
        except _OpaqueObjectError:
            return compute()
        return result

    @contextmanager
    def _set_emitting(self, is_emitting: bool) -> Iterator[None]:
        previous, self.is_emitting = self.is_emitting, is_emitting
        try:
            yield
        finally:
            self.is_emitting = previous

    def _share_values(self, item: Any) -> Any:
        if isinstance(item, Value):
            is_shared = isinstance(item, _SharedValue) or item.is_constant
            return item if is_shared else _SharedValue(self, item, self._transfer_value(item))
        if type(item) in (tuple, list):
            return type(item)(map(self._share_values, item))
        if isinstance(item, tuple) and hasattr(item, "_make"):
            return item._make(map(self._share_values, item))
        if type(item) is dict:
            return {key: self._share_values(value) for key, value in item.items()}
        is_global_function = isinstance(item, FunctionType) and "<locals>" not in item.__qualname__
        if is_global_function or isinstance(item, _STATIC_TYPES):
            return item
        raise _OpaqueObjectError

    def _transfer_value(self, value: Value) -> Value:
        if value.lanes > 1:
            lanes = [self._transfer_value(value.shuffle_lanes([n])) for n in range(value.lanes)]
            with self._loads.append_code():
                return create_vector(lanes)
        memory = allocate_block_memory(
            value.dtype if value.dtype.kind != "b" else U8, BLOCK_SIZE // self.group_size
        ).view(value.dtype)
        (memory + self.get_task_offset()).store(value)
        with self._loads.append_code(), self._set_emitting(False):
            return (memory + self.get_task_offset()).load()

    def close(self) -> None:
        self._stores.close()
        self._loads.close()


class _SharedValue(Value):
    """A result of the prologue. Later parts of the prologue can use it too."""

    def __init__(self, prologue: SamplePrologue, computed: Value, loaded: Value) -> None:
        self._prologue, self._computed, self._loaded = prologue, computed, loaded
        self.dtype, self.lanes = computed.dtype, computed.lanes

    @property
    def ir(self) -> Any:
        return (self._computed if self._prologue.is_emitting else self._loaded).ir


class _AlignedCoordinates(Value):
    """Consecutive coordinates from `start`, which is a multiple of their count."""

    def __init__(self, start: Value, lanes: int) -> None:
        self.start = start
        super().__init__((create_lane_indices(lanes, I32) + start).ir, I32)


class CudaPixelSchedule:
    """`slice_count` groups of threads compute an image. Each group is within one block."""

    has_workspace = False

    def __init__(
        self, prologue: SamplePrologue, slice_index: Value, slice_count: Value, has_task: Value
    ) -> None:
        self._prologue, self._group_size = prologue, prologue.group_size
        self._group_offset = read_register("tid") & (self._group_size - 1)
        self._start = slice_index * self._group_size + self._group_offset
        self._step, self._has_task = slice_count * self._group_size, has_task
        self._max_lanes, self.has_sum = _MAX_LANES, False
        self._histograms: Pointer | None = None
        self._table_bytes = 0

    def compute_per_sample(self, compute: Callable[[], _T]) -> _T:
        return self._prologue.compute_values(compute)

    def for_each_pixel(self, height: int, width: int, body: Callable[[Value, Value], None]) -> None:
        with (
            when(self._has_task),
            _loop_over_pixels(height, width, self._max_lanes, self._start, self._step) as yx,
        ):
            body(*yx)

    def for_each_element(self, count: int, body: Callable[[Value, int], None]) -> None:
        with when(self._has_task), loop(count, start=self._start, step=self._step) as index:
            body(index, 1)

    def sum_pixels(
        self, value: Callable[[Value, Value], Value], height: Operand, width: Operand
    ) -> Value:
        """Sum the whole image in each of its groups, so that blocks need no synchronization."""
        self.has_sum, total = True, Variable(constant(0, I64))
        with _loop_over_pixels(
            height, width, self._max_lanes, self._group_offset, self._group_size
        ) as (y, x):
            values = value(y, x).broadcast_lanes(x.lanes).cast(I64)
            total.set(sum((values.shuffle_lanes([n]) for n in range(x.lanes)), total.get()))
        return reduce_threads([total.get()], 1, self._group_size, lambda a, b: [a[0] + b[0]])[0]

    def find_maxima(self, read_values: PixelReader, height: Operand, width: Operand) -> list[Value]:
        self.has_sum, before_loop = True, InsertionPoint()
        with _loop_over_pixels(
            height, width, self._max_lanes, self._group_offset, self._group_size
        ) as (y, x):
            values = read_values(y, x)
            with before_loop.append_code():
                maxima = [Variable(constant(-math.inf, value.dtype)) for value in values]
            for result, value in zip(maxima, values, strict=True):
                for lane in range(value.lanes):
                    result.set(maximum(value.shuffle_lanes([lane]), result.get()))
        before_loop.close()
        state = [result.get() for result in maxima]
        return list(reduce_threads(state, 1, self._group_size, lambda a, b: [*map(maximum, a, b)]))

    def tabulate_histograms(
        self,
        read_levels: PixelReader,
        height: Operand,
        width: Operand,
        count: int,
        build: TableBuilder,
    ) -> list[LookupTable]:
        """Count with integer atomics in shared memory, as many channels at a time as fit."""
        self.has_sum, group_count = True, BLOCK_SIZE // self._group_size
        group_index, step = self._prologue.get_task_offset(), _MAX_BLOCK_HISTOGRAMS // group_count
        self._table_bytes += group_count * count * LEVEL_COUNT
        if self._table_bytes > _MAX_TABLE_BYTES:
            raise ValueError(
                f"lookup tables may take {_MAX_TABLE_BYTES} bytes of shared memory, got "
                f"{self._table_bytes}: equalize fewer times, or use device='cpu'"
            )
        if self._histograms is None:
            self._histograms = allocate_block_memory(I32, _MAX_BLOCK_HISTOGRAMS * LEVEL_COUNT)
        counts = self._histograms + group_index * (step * LEVEL_COUNT)
        tables = allocate_block_memory(U8, group_count * count * LEVEL_COUNT)
        tables += group_index * (count * LEVEL_COUNT)
        thread, thread_count = self._group_offset, self._group_size
        for first in range(0, count, step):
            pass_count = min(step, count - first)
            with loop(pass_count * LEVEL_COUNT, start=thread, step=thread_count) as index:
                (counts + index).store(0)
            synchronize_block()
            with _loop_over_pixels(height, width, self._max_lanes, thread, thread_count) as (y, x):
                for channel, levels in enumerate(read_levels(y, x)[first : first + step]):
                    indices = (levels & (LEVEL_COUNT - 1)).broadcast_lanes(x.lanes).cast(I64)
                    for lane in range(x.lanes):
                        counter = counts + channel * LEVEL_COUNT + indices.shuffle_lanes([lane])
                        counter.atomic_add(1, "monotonic")
            synchronize_block()
            with when((thread < pass_count) & (as_value(height, I32) > 0)):
                offset = thread * LEVEL_COUNT
                build_lookup_table(build, counts + offset, tables + first * LEVEL_COUNT + offset)
            synchronize_block()
        return [functools.partial(_look_up_bytes, tables + n * LEVEL_COUNT) for n in range(count)]

    def cluster_coordinates(self, x: Value) -> Value:
        return x

    def materialize_pixels(
        self, read: PixelReader, height: Operand, width: Operand, columns: Value | None
    ) -> PixelReader:
        self._max_lanes = _MAX_FILTER_LANES
        return read  # The plan has a separate launch for each image that is costly to recompute.

    def materialize_rows(
        self,
        read_row: RowReader,
        height: Operand,
        width: Operand,
        columns: Value | None,
        channel_count: int,
        dtype: DType,
    ) -> RowReader:
        self._max_lanes = _MAX_FILTER_LANES
        return read_row

    def load_pixels(self, pixels: StoredPixels, y: Value, x: Value) -> list[Value]:
        if (
            isinstance(x, _AlignedCoordinates)
            and pixels.is_aligned
            and y.lanes == 1
            and pixels.width % x.lanes == 0
            and pixels.pixel_stride <= len(pixels.channel_offsets)
        ):
            return _load_vectors(pixels, _clamp_index(pixels, y, x.start, x.lanes), x.lanes)
        return pixels.gather(_clamp_index(pixels, y, x, 1))


@contextmanager
def _loop_over_pixels(
    height: Operand, width: Operand, max_lanes: int, start: Value, step: Operand
) -> Iterator[tuple[Value, Value]]:
    """Yield (y, x) in strips `start`, `start + step` and so on. A strip is one vector wide."""
    lanes = math.gcd(width, max_lanes) if isinstance(width, int) else 1
    height, width = (as_value(length, I32).view(U32) for length in (height, width))
    strip_height = THREAD_PIXELS // lanes
    column_count, row_step = width // lanes, (height + (strip_height - 1)) // strip_height
    # Counters are 32 bits wide, because registers limit how many threads run at once.
    start, step = start.cast(U32), as_value(step, I64).cast(U32)
    with loop(column_count * row_step, start=start, step=step, dtype=U32) as strip_index:
        first_row, column = divmod(strip_index, column_count)
        x = _AlignedCoordinates((column * lanes).view(I32), lanes)
        # The rows of strips are interleaved, so that adjacent threads write adjacent memory.
        with loop(height, start=first_row, step=row_step, dtype=U32) as y:
            yield y.view(I32), x


def _look_up_bytes(table: Pointer, levels: Value) -> Value:
    return table.gather(levels & (LEVEL_COUNT - 1)).cast(I32)


def _clamp_index(pixels: StoredPixels, y: Value, x: Value, lanes: int) -> Value:
    """Return the flat index of (y, x), limited so that `lanes` pixels from there are in bounds."""
    last_index = as_value(pixels.pixel_count - lanes, I32).view(U32)
    return minimum((y * pixels.width + x).view(U32), last_index)


def _load_vectors(pixels: StoredPixels, index: Value, lanes: int) -> list[Value]:
    stride = pixels.pixel_stride
    start = pixels.base + index.cast(I64) * stride
    if stride == 1:
        channels = [(start + offset).load(lanes) for offset in pixels.channel_offsets]
    else:
        vectors = [(start + n * lanes).load(lanes) for n in range(stride)]
        elements = [vector.shuffle_lanes([lane]) for vector in vectors for lane in range(lanes)]
        channels = [create_vector(elements[offset::stride]) for offset in pixels.channel_offsets]
    return [convert(channel, pixels.dtype) for channel in channels]
