"""Stages, which transforms compile to, and the objects that their functions receive."""

import enum
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from datapipe.core.schema import I32, DType, FieldKind
from datapipe.kernels.kernel import LookupTable, PixelReader, PixelSchedule, RowReader, TableBuilder
from datapipe.kernels.language.control import when
from datapipe.kernels.language.memory import Pointer, Variable
from datapipe.kernels.language.values import Value, as_value, where
from datapipe.transforms.sizes import Region, Size, as_int32

LabelReader: TypeAlias = Callable[[Value, int], Value]  # (first class, lanes) -> float32 weights


class AccessPattern(enum.Enum):
    """Which input pixels a stage reads for one output pixel. POINTWISE must be accurate."""

    POINTWISE = enum.auto()  # The pixel at the same coordinates.
    COORDINATE = enum.auto()  # One pixel at other coordinates.
    NEIGHBORHOOD = enum.auto()  # Several pixels.
    REDUCTION = enum.auto()  # Also a sum over the whole image.


@dataclass(frozen=True)
class Stage:
    """One step of a kernel.

    Attributes:
        access_pattern: How the image's emitter reads its input.
        emitters: For each kind of field that the stage changes, `emit(context, input,
            *parameters)`, which returns the changed field.
        sample_parameters: `sample(rng, context, *static_arguments)`, which returns one sample's
            parameters as a tuple, and reads no pixels. If None, they are the static arguments.
        static_arguments: Hashable values that are compiled into the kernel.
        runtime_parameters: Numbers that the kernel loads, so that new values compile nothing.
        output_size: The (height, width) of the result, if it differs from the input's. If it
            depends on the input's, `compute(height, width, *static_arguments)`: see `sizes`.
        cost: The work for each output value, as bytes of memory traffic that take as long.
        min_input_size: A sample that is smaller than this (height, width) raises an error.
        find_input_region: `find(context, output_region, *parameters)`, which returns a `Region`
            with every input pixel that those output pixels read. Others need not be decoded.
        output_channel_count: That of the result, if it differs. Both counts must be at most 4.
        repeats_draws: Its `rng` gives the same numbers as the transform's previous random stage's.
        branches: Planned sequences of stages that the emitters select among: see `combinators`.
    """

    access_pattern: AccessPattern
    emitters: Mapping[FieldKind, Callable[..., Any]]
    sample_parameters: Callable[..., Sequence[Any]] | None = None
    static_arguments: tuple[Hashable, ...] = ()
    runtime_parameters: Sequence[float] = ()
    output_size: Sequence[int] | Callable[..., Sequence[Size]] | None = None
    cost: int = 2
    min_input_size: Sequence[int] = (1, 1)
    find_input_region: Callable[..., Region] | None = None
    output_channel_count: int | None = None
    repeats_draws: bool = False
    branches: tuple[tuple[Any, ...], ...] = ()


@dataclass(frozen=True)
class LazyImage:
    """An image as a function, so that stages compose and only the last result is written.

    `read_pixel(y, x)` takes int32 coordinates, in any number of lanes, and returns a float for
    each channel. Outside the image the values are undefined, but the memory access is safe.
    """

    height: Size
    width: Size
    read_pixel: PixelReader

    def map_pixels(self, function: Callable[[list[Value]], list[Value]]) -> "LazyImage":
        """Return the image with `function` applied to each pixel's list of channels."""
        return replace(self, read_pixel=lambda y, x: function(self.read_pixel(y, x)))


@dataclass(eq=False)
class StageContext:
    """One stage's view of the sample that is being computed."""

    compute_dtype: DType
    input_size: tuple[Size, Size]
    output_size: tuple[Size, Size]
    row_length: int | None  # The element count of the emitter's field, if that is not an image.
    channel_indices: list[Value]  # Of the values of `read_pixel`: every channel, or one of many.
    _channel_count: int
    _parameters: Pointer
    _parameter_count: int
    _schedule: PixelSchedule | None  # Only while the emitter itself runs.
    _get_paired_input: Callable[[], Any] | None
    _get_output_region: Callable[[], Region]
    _materialized_input: LazyImage | None = None
    _stored_bytes: LazyImage | None = None  # The input, if it is a dense set's uint8 image.
    _condition: Value | None = None  # Where it is false, passes over the image are skipped.
    _emit_branch: Callable[[int, "StageContext", Any], Any] | None = None

    def _get_schedule(self) -> PixelSchedule:
        if self._schedule is None:
            raise ValueError("this context method must be called by an emitter, and not per pixel")
        return self._schedule

    def _limit_length(self, length: Size) -> Size:
        """Return a loop's length, or 0 to skip it. A branch would skip a GPU's barriers too."""
        return length if self._condition is None else where(self._condition, as_int32(length), 0)

    def _get_reduced_size(self) -> tuple[Size, Size]:
        return self._limit_length(self.input_size[0]), self.input_size[1]

    def apply_if(
        self,
        condition: Value,
        image: LazyImage,
        emit: Callable[["StageContext", LazyImage], LazyImage],
    ) -> LazyImage:
        """Return `emit(context, image)` if the scalar `condition` is true, and otherwise `image`.

        `emit` must keep the size and the channels. Other samples skip its arithmetic and passes.
        """
        return self.select_image(image, [(condition, emit)])

    def select_image(
        self,
        image: LazyImage,
        cases: Sequence[tuple[Value, Callable[["StageContext", LazyImage], LazyImage]]],
        has_default: bool = True,
    ) -> LazyImage:
        """Return `emit(context, image)` of the case whose scalar condition is true.

        A sample skips the arithmetic and the passes of the other cases. With `has_default`, a
        sample without a case keeps `image`, so each `emit` must keep the size and the channels.
        """
        loaded: list[tuple[Value, Value, list[Value]]] = []

        def read_input(y: Value, x: Value) -> list[Value]:
            # The cases share one read, or each such stage would multiply the code before it.
            if loaded and y is loaded[0][0] and x is loaded[0][1]:
                return list(loaded[0][2])
            return image.read_pixel(y, x)

        source, results = replace(image, read_pixel=read_input), []
        for condition, emit in cases:
            context = replace(
                self,
                _condition=condition if self._condition is None else condition & self._condition,
                _materialized_input=source if image is self._materialized_input else None,
            )
            results.append((condition, emit(context, source)))

        def read_pixel(y: Value, x: Value) -> list[Value]:
            lanes, variables = max(y.lanes, x.lanes), list[Variable]()
            if has_default:
                loaded.append((y, x, pixel := image.read_pixel(y, x)))
                variables = [Variable(value.broadcast_lanes(lanes)) for value in pixel]
            for condition, result in results:
                with when(condition):
                    pixel = [value.broadcast_lanes(lanes) for value in result.read_pixel(y, x)]
                    variables = variables or list(map(Variable, pixel))
                    for variable, value in zip(variables, pixel, strict=True):
                        variable.set(value)
            loaded.clear()
            return [variable.get() for variable in variables]

        return replace(image if has_default else results[0][1], read_pixel=read_pixel)

    def emit_branch(self, branch_index: int, value: Any) -> Any:
        """Return the field `value` after the stages of one of the stage's `branches`."""
        assert self._emit_branch is not None
        return self._emit_branch(branch_index, self, value)

    def get_paired_input(self) -> Any:
        """Return the same field of the batch's previous sample, as it enters this stage."""
        if not (self._get_schedule() and self._get_paired_input):
            raise ValueError("get_paired_input requires mixes_samples = True on the transform")
        return self._get_paired_input()

    def get_output_region(self) -> Region:
        """Return the part of this stage's image that later stages read."""
        self._get_schedule()
        return self._get_output_region()

    def load_parameters(self, count: int) -> list[Value]:
        """Return the first `count` of the stage's `runtime_parameters`, as float64."""
        self._check_parameter_count(count)
        return [(self._parameters + index).load() for index in range(count)]

    def load_channel_parameters(self, offset: int = 0) -> list[Value]:
        """Return `runtime_parameters[offset + c]` for each current channel c, as pixel values."""
        self._check_parameter_count(offset + self._channel_count if offset >= 0 else offset)
        pointers = [self._parameters + (channel + offset) for channel in self.channel_indices]
        return [pointer.load().cast(self.compute_dtype) for pointer in pointers]

    def _check_parameter_count(self, count: int) -> None:
        if not 0 <= count <= self._parameter_count:
            raise ValueError(
                f"a stage loads {count} runtime_parameters, but has {self._parameter_count}"
            )

    def sum_pixels(self, read_value: Callable[[Value, Value], Value]) -> Value:
        """Return the int64 sum of the int32 `read_value(y, x)` over the input's coordinates."""
        return self._get_schedule().sum_pixels(
            lambda y, x: as_value(read_value(y, x), I32), *self._get_reduced_size()
        )

    def find_maxima(self, read_values: PixelReader) -> list[Value]:
        """Return the maximum of each of the floats `read_values(y, x)` over the input."""
        return self._get_schedule().find_maxima(read_values, *self._get_reduced_size())

    def tabulate_histograms(
        self, read_levels: PixelReader, build: TableBuilder
    ) -> list[LookupTable]:
        """Return a lookup table of 256 bytes for each channel, computed from its histogram.

        Args:
            read_levels: Returns an int32 from 0 to 255 for each channel at (y, x) of the input.
            build: `build(load_count, store_entry)` reads `load_count(level)`, and calls
                `store_entry(level, entry)` for every level.
        """
        height, width = self._get_reduced_size()
        count = len(self.channel_indices)
        return self._get_schedule().tabulate_histograms(read_levels, height, width, count, build)

    @property
    def has_workspace(self) -> bool:
        """Whether `materialize_image` stores images on this device."""
        return self._get_schedule().has_workspace

    def get_coordinate_clusterer(self) -> Callable[[Value], Value]:
        """Return the identity function of x coordinates that prepares them for many reads.

        It pays where the lanes are near each other. Every lane must be in the image that is read.
        """
        return self._get_schedule().cluster_coordinates

    def prepare_gathers(self, image: LazyImage) -> LazyImage:
        """Return `image` in the form that is fastest to read at scattered coordinates."""
        is_packed = image is self._stored_bytes and self.has_workspace
        return image if is_packed else self.materialize_image(image)

    def materialize_rows(
        self, read_row: RowReader, height: Size, width: Size, column_count: Size
    ) -> RowReader:
        """Do as `materialize_image`, for an image that is read one row at a time."""
        columns, count = as_int32(self._limit_length(column_count)), len(self.channel_indices)
        schedule = self._get_schedule()
        return schedule.materialize_rows(
            read_row, height, width, columns, count, self.compute_dtype
        )

    def materialize_image(self, image: LazyImage, column_count: Value | None = None) -> LazyImage:
        """Return `image`, stored first if that makes repeated reads faster on this device.

        With a `column_count`, only that many leading columns are defined.
        """
        if image is self._materialized_input:
            return image
        if self._condition is not None:
            column_count = self._limit_length(image.width if column_count is None else column_count)
        read_pixel = self._get_schedule().materialize_pixels(
            image.read_pixel, image.height, image.width, column_count
        )
        return replace(image, read_pixel=read_pixel)
