"""The contract between a kernel, which defines a computation, and a device's schedule."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from datapipe.core.schema import I64, U64, DType
from datapipe.kernels.convert import convert
from datapipe.kernels.language.control import Parameters
from datapipe.kernels.language.memory import Pointer
from datapipe.kernels.language.values import Operand, Value, clamp

_T = TypeVar("_T")


@dataclass(frozen=True)
class RowOperation:
    """The computation of one output row from one source row."""

    element_count: int  # Elements in a row of the output.
    itemsize: int  # Bytes of the widest element that is read or written.
    source_bytes: int  # Bytes in a row of the source.
    get_source_row: Callable[[Value], Pointer]  # The address of a source row.
    emit_body: Callable[
        [Pointer, Value, Value, int], None
    ]  # (row, output index, element index, lanes)
    alignment: int = 16  # In bytes, of the array addresses and the source stride.
    get_copy_target: Callable[[Value], Pointer] | None = (
        None  # The output row, if the body is a copy.
    )


@dataclass(frozen=True)
class IterationSpace:
    """The axes of a map-reduce kernel, outermost first, and their partitioning into tasks."""

    sizes: tuple[int, ...]
    reduced: tuple[bool, ...]
    partition_count: int = 1  # Contiguous ranges of the reduced axes, each with separate results.
    task_count: int = 1

    def get_axes(self, reduced: bool) -> list[int]:
        return [axis for axis, is_reduced in enumerate(self.reduced) if is_reduced == reduced]

    def count_elements(self, reduced: bool) -> int:
        return math.prod(self.sizes[axis] for axis in self.get_axes(reduced))

    def unravel_index(self, flat_index: Value, axes: Sequence[int]) -> dict[int, Value]:
        """Convert a flat index into an index for each of `axes`."""
        indices = {}
        for axis in reversed(axes[1:]):
            flat_index, indices[axis] = divide_unsigned(flat_index, self.sizes[axis])
        return {axes[0]: flat_index, **indices} if axes else {}


def divide_unsigned(dividend: Value, divisor: Operand) -> tuple[Value, Value]:
    """Return the quotient and remainder of a nonnegative int64. Unsigned division is cheaper."""
    unsigned_divisor = divisor.view(U64) if isinstance(divisor, Value) else divisor
    quotient = (dividend.view(U64) // unsigned_divisor).view(I64)
    return quotient, dividend - quotient * divisor


class TileIndex(NamedTuple):
    """A tile's elements: the first lane's index on each axis, and each lane's offsets from it."""

    indices: Mapping[int, Value]  # The partition index follows the last axis.
    lane_offsets: Sequence[Mapping[int, int]] = ({},)


State: TypeAlias = Sequence[Value]


class MapReduceOperation(Protocol):
    """Maps each element to a state, combines states along the reduced axes, and finalizes them."""

    def get_identity(self) -> State: ...

    def map_elements(self, tile: TileIndex) -> State: ...

    def combine_states(self, left: State, right: State, in_order: bool) -> State:
        """Combine two states. With `in_order`, all elements of `left` precede those of `right`."""

    def finalize_state(self, tile: TileIndex, state: State) -> None: ...


PixelReader: TypeAlias = Callable[[Value, Value], list[Value]]  # (y, x) -> a value for each channel
ColumnReader: TypeAlias = Callable[[Value], list[Value]]  # x -> a value for each channel
RowReader: TypeAlias = Callable[[Value], ColumnReader]  # A `PixelReader` that takes y first.

LEVEL_COUNT = 256  # Of a histogram, and of a lookup table.
# (load_count(level), store_entry(level, entry)), all int32. It stores a byte for every level.
TableBuilder: TypeAlias = Callable[[Callable[[Value], Value], Callable[[Value, Value], None]], None]
LookupTable: TypeAlias = Callable[[Value], Value]  # int32 levels -> int32 entries


def build_lookup_table(build: TableBuilder, counts: Pointer, table: Pointer) -> None:
    """Run `build` on a histogram and a table in memory."""
    build(
        lambda level: (counts + level.cast(I64)).load(),
        lambda level, entry: (table + level.cast(I64)).store(entry.cast(table.dtype)),
    )


class StoredPixels(NamedTuple):
    """An image in memory. Its stride and offsets count elements."""

    base: Pointer
    pixel_count: Any  # These two are int32 values if they vary by sample.
    width: Any
    pixel_stride: int
    channel_offsets: Sequence[Any]
    dtype: DType  # The dtype that loaded values are converted to.
    is_aligned: bool = False  # The image is a row of a contiguous array with an aligned address.

    def compute_offsets(self, y: Value, x: Value) -> Value:
        """Return flat pixel indices, clamped to the image so that any coordinates are safe."""
        return clamp(y * self.width + x, 0, self.pixel_count - 1)

    def gather(self, pixel_indices: Value) -> list[Value]:
        offsets = (
            pixel_indices if self.pixel_stride == 1 else pixel_indices.cast(I64) * self.pixel_stride
        )
        return [convert((self.base + c).gather(offsets), self.dtype) for c in self.channel_offsets]


class PairedCoordinates(Value):
    """The x coordinates of one of two horizontally adjacent pixels, which may share their loads.

    Args:
        x: The coordinates.
        first: Given for the second pixel, whose `x` exceeds it by 0 or 1 in each lane. Each row is
            read at `first` before it is read here, with the same `y`, and not only in a branch.
    """

    def __init__(self, x: Value, first: "PairedCoordinates | None" = None) -> None:
        super().__init__(x.ir, x.dtype)
        self.shared_loads: dict[Hashable, Any] = {} if first is None else first.shared_loads


class PixelSchedule(Protocol):
    """Distributes the pixels of one image. `y` is a scalar, and `x` has consecutive lanes."""

    has_workspace: bool  # Whether `materialize_pixels` stores the pixels.

    def cluster_coordinates(self, x: Value) -> Value:
        """Return `x`, prepared for reads of a materialized image at `x` plus scalar offsets."""

    def compute_per_sample(self, compute: Callable[[], _T]) -> _T:
        """Return `compute()`, which one thread may evaluate for all the threads of a sample.

        `compute` may use only kernel arguments, the sample's output and row index, and earlier
        results of this method. It returns values in any nesting of tuples, lists and dicts.
        """

    def for_each_pixel(self, height: int, width: int, body: Callable[[Value, Value], None]) -> None:
        """Run `body(y, x)` for every pixel, at least once."""

    def for_each_element(self, count: int, body: Callable[[Value, int], None]) -> None:
        """Run `body(element_index, lanes)` for every element, at least once."""

    def sum_pixels(
        self, value: Callable[[Value, Value], Value], height: Operand, width: Operand
    ) -> Value:
        """Return the int64 sum of the int32 `value(y, x)` over all pixels."""

    def find_maxima(self, read_values: PixelReader, height: Operand, width: Operand) -> list[Value]:
        """Return the maximum over all pixels of each of the floats `read_values(y, x)`."""

    def tabulate_histograms(
        self,
        read_levels: PixelReader,
        height: Operand,
        width: Operand,
        count: int,
        build: TableBuilder,
    ) -> list[LookupTable]:
        """Return a table for the histogram of each of the `count` int32 `read_levels(y, x)`.

        Levels are taken modulo `LEVEL_COUNT`. If `height` is 0, the entries are undefined.
        """

    def materialize_pixels(
        self, read_pixel: PixelReader, height: Operand, width: Operand, columns: Value | None
    ) -> PixelReader:
        """Return a reader of the same pixels, stored in memory if that is faster on this device."""

    def materialize_rows(
        self,
        read_row: RowReader,
        height: Operand,
        width: Operand,
        columns: Value | None,
        channel_count: int,
        dtype: DType,
    ) -> RowReader:
        """Do as `materialize_pixels`, but possibly compute each row only when it is requested.

        A row's reader is valid until the next row is requested.
        """

    def load_pixels(self, pixels: StoredPixels, y: Value, x: Value) -> list[Value]: ...


class Schedule(Protocol):
    def for_each_row(
        self, compute_row_indices: Callable[[Value], Value], operations: Sequence[RowOperation]
    ) -> None:
        """Run each operation's body for every element of every output row of the launch.

        `compute_row_indices` maps each lane's output index to a source row. It receives no
        index outside the launch.
        """

    def for_each_image(
        self,
        compute_row_indices: Callable[[Value], Value],
        get_source_row: Callable[[Value], Pointer],
        source_bytes: int,
        output_size: tuple[int, int],
        emit_image: Callable[[PixelSchedule, Value, Value], None],
    ) -> None:
        """Run `emit_image(pixel_schedule, output_index, row_index)` for every output image."""

    def synchronize_threads(self) -> None:
        """End an iteration of a loop around the other methods, which reuse shared memory."""

    def map_reduce(self, space: IterationSpace, operation: MapReduceOperation) -> None:
        """Map every element once, and finalize every output of every partition once."""


class Kernel(Hashable, Protocol):
    """Equal kernels share their compiled code."""

    @property
    def parameters(self) -> Parameters:
        """Return the types of the run-time arguments, in launch order."""

    @property
    def task_cost(self) -> int:
        """Return the cost of one task, in bytes of equivalent memory traffic."""

    def emit(self, schedule: Schedule, arguments: Sequence[Any]) -> None:
        """Emit the code, given a Value or Pointer for each parameter."""
