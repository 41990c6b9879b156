"""The batch kernel for images: position -> row -> each stage -> layout and dtype."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from datapipe.core.schema import F64, I32, I64, U8, DType, FieldKind
from datapipe.kernels.convert import convert
from datapipe.kernels.gather import Encoding, create_column_parameters
from datapipe.kernels.kernel import PixelSchedule, Schedule, StoredPixels
from datapipe.kernels.language.control import Parameters, PointerTo, loop
from datapipe.kernels.language.memory import Pointer
from datapipe.kernels.language.values import (
    Operand,
    Value,
    as_value,
    clamp,
    constant,
    interleave,
    where,
)
from datapipe.kernels.order import ORDER_PARAMETERS, IndexSampler
from datapipe.transforms.kernel_spec import (
    MAX_UNROLLED_CHANNELS,
    ImageKernelSpec,
    ImageStorage,
    PlannedStage,
)
from datapipe.transforms.sample_parameters import SampleParameters, cache_per_sample
from datapipe.transforms.sizes import Size
from datapipe.transforms.stage import LazyImage, StageContext


@dataclass(frozen=True)
class ImageKernel:
    """Computes an image, and then a row for each of `row_fields`."""

    spec: ImageKernelSpec
    row_fields: tuple[tuple[FieldKind, Encoding], ...]
    is_weighted: bool = False

    @property
    def parameters(self) -> Parameters:
        columns = create_column_parameters([self.spec, *(field[1] for field in self.row_fields)])
        return {**ORDER_PARAMETERS, "batch_size": I64, "parameters": PointerTo(F64), **columns}

    @property
    def task_cost(self) -> int:
        spec = self.spec
        value_cost = spec.output_dtype.itemsize + 2 + sum(stage.cost for stage in spec.stages)
        # An image of any size is assumed to be as large as its result.
        input_count = math.prod(length or 1 for length in spec.input_shape)
        return value_cost * max(input_count, math.prod(spec.output_shape))

    def emit(self, schedule: Schedule, arguments: Sequence[Any]) -> None:
        _Emitter(self, arguments).emit(schedule)


class _Emitter:
    """Field 0 is the image. `distance` counts samples backward from the one being computed."""

    def __init__(self, kernel: ImageKernel, arguments: Sequence[Any]) -> None:
        self._spec, self._row_fields = kernel.spec, kernel.row_fields
        self._kinds = [FieldKind.IMAGE, *(kind for kind, _ in kernel.row_fields)]
        self._sampler = IndexSampler(arguments, kernel.is_weighted)
        self._batch_size, self._parameters, *columns = arguments[len(ORDER_PARAMETERS) :]
        self._sources, self._strides, self._outputs = columns[::3], columns[1::3], columns[2::3]
        channel_count = self._spec.input_shape[2]
        self._channel_step = channel_count if channel_count <= MAX_UNROLLED_CHANNELS else 1

    def _get_row_pointer(self, field_index: int, row_index: Value) -> Pointer:
        row: Pointer = self._sources[field_index].add_bytes(row_index * self._strides[field_index])
        return row

    def emit(self, schedule: Schedule) -> None:
        spec = self._spec
        is_dense = spec.storage is ImageStorage.DENSE
        schedule.for_each_image(
            self._sampler.compute_row_indices,
            functools.partial(self._get_row_pointer, 0),
            math.prod(spec.input_shape) * spec.input_dtype.itemsize if is_dense else 1,
            spec.output_shape[:2],
            self._emit_sample,
        )

    def _emit_sample(self, schedule: PixelSchedule, output_index: Value, row_index: Value) -> None:
        with loop(self._spec.input_shape[2], step=self._channel_step) as channel:
            image, *row_readers = self._apply_stages(schedule, output_index, row_index, channel)
            for index, (_, encoding) in enumerate(self._row_fields):
                row = self._outputs[index + 1] + output_index * encoding.element_count
                write = functools.partial(_write_elements, row, row_readers[index])
                schedule.for_each_element(encoding.element_count, write)
            write_pixel = functools.partial(self._write_pixel, image, output_index, channel)
            schedule.for_each_pixel(image.height, image.width, write_pixel)

    def _apply_stages(
        self, schedule: PixelSchedule, output_index: Value, row_index: Value, channel: Value
    ) -> list[Any]:
        """Return each field after the last stage. Each sample's code is emitted only once."""
        spec, channels = self._spec, [channel]
        channels += [constant(index, I64) for index in range(1, self._channel_step)]

        cache_values = functools.partial(cache_per_sample, schedule.compute_per_sample)

        @cache_values
        def get_output_index(distance: int) -> Value:
            """Return output_index - distance, wrapped within its batch."""
            if not distance:
                return output_index
            index = get_output_index(distance - 1)
            return where(index % self._batch_size == 0, index + self._batch_size, index) - 1

        @cache_values
        def get_row_index(distance: int) -> Value:
            index = get_output_index(distance)
            return self._sampler.compute_row_indices(index) if distance else row_index

        @cache_values
        def get_descriptor(distance: int) -> Sequence[Value]:
            has_regions = spec.storage is ImageStorage.REGIONS
            index = (get_output_index if has_regions else get_row_index)(distance)
            row = self._get_row_pointer(0, index).view(I64)
            return [
                row.load(),
                *((row + n).load().cast(I32) for n in range(1, 7 if has_regions else 3)),
            ]

        @functools.cache
        def get_sample(distance: int) -> SampleParameters:
            return SampleParameters(
                spec,
                self._parameters,
                channels,
                lambda: self._sampler.derive_sample_key(get_output_index(distance)),
                lambda: tuple(get_descriptor(distance)[1:3]),
                schedule.compute_per_sample,
            )

        def read_field(field_index: int, distance: int) -> Any:
            if not field_index and spec.storage is not ImageStorage.DENSE:
                size = get_sample(distance).get_size(0)
                return self._read_described_image(schedule, get_descriptor(distance), size, channel)
            row = self._get_row_pointer(field_index, get_row_index(distance))
            if field_index:
                return functools.partial(self._row_fields[field_index - 1][1].emit_elements, row)
            return self._read_image(schedule, row, spec.input_shape[:2], channel)

        def emit_field(field_index: int) -> Any:
            read = functools.cache(functools.partial(read_field, field_index))
            return self._emit_stages(schedule, field_index, get_sample, read, 0, None)

        return list(map(emit_field, range(len(self._kinds))))

    def _emit_stages(
        self,
        schedule: PixelSchedule,
        field_index: int,
        get_sample: Callable[[int], SampleParameters],
        get_input: Callable[[int], Any],
        first_distance: int,
        outer: StageContext | None,
    ) -> Any:
        """Return a field after a recipe, or after a branch of the `outer` stage."""

        def emit_branch(
            stage_index: int, distance: int, branch_index: int, context: StageContext, value: Any
        ) -> Any:
            return self._emit_stages(
                schedule,
                field_index,
                lambda other: get_sample(other).get_branch(stage_index, branch_index),
                lambda other: value if other == distance else get_field(stage_index, other),
                distance,
                context,
            )

        @functools.cache
        def get_field(stage_count: int, distance: int) -> Any:
            if not stage_count:
                return get_input(distance)
            stage_index, sample = stage_count - 1, get_sample(distance)
            stage, value = sample.stages[stage_index], get_field(stage_index, distance)
            with _name_transform_in_errors(stage):
                if emit := dict(stage.emitters).get(self._kinds[field_index]):
                    context = sample.create_context(stage_index)
                    context._schedule = schedule
                    context._emit_branch = functools.partial(emit_branch, stage_index, distance)
                    if outer:
                        context._condition = outer._condition
                        context._materialized_input = outer._materialized_input
                    if stage.mixes_samples:
                        context._get_paired_input = lambda: get_field(stage_index, distance + 1)
                    if field_index:
                        context.row_length = self._row_fields[field_index - 1][1].element_count
                    elif stage.materializes_input:
                        value = context._materialized_input = context.materialize_image(value)
                    elif not (stage_index or outer) and self._spec.storage is ImageStorage.DENSE:
                        context._stored_bytes = value if self._spec.input_dtype == U8 else None
                    value = emit(context, value, *sample.get_parameters(stage_index))
                    context._schedule = None
                if field_index:
                    return value
                value_count = len(sample.get_channel_indices(stage_count))
                return self._check_image(value, stage, sample.get_size(stage_count), value_count)

        return get_field(len(get_sample(first_distance).stages), first_distance)

    def _check_image(
        self, image: Any, stage: PlannedStage, size: tuple[Size, Size], value_count: int
    ) -> LazyImage:
        """Return a stage's result with its types checked. Other sizes would overrun the output."""
        actual = image
        if isinstance(image, LazyImage):
            actual = tuple(None if isinstance(n, Value) else n for n in (image.height, image.width))
        if actual != stage.output_size:
            raise ValueError(
                f"expected a LazyImage of output_size={stage.output_size}, got {actual}"
            )

        def read_pixel(y: Operand, x: Operand) -> list[Value]:
            coordinates = as_value(y, I32), as_value(x, I32)
            with _name_transform_in_errors(stage):
                values = [
                    as_value(v, self._spec.compute_dtype) for v in image.read_pixel(*coordinates)
                ]
                if len(values) != value_count:
                    raise ValueError(f"a pixel has {value_count} values, got {len(values)}")
            return values

        return LazyImage(*size, read_pixel)

    def _read_described_image(
        self,
        schedule: PixelSchedule,
        descriptor: Sequence[Value],
        size: tuple[Size, Size],
        channel: Value,
    ) -> LazyImage:
        address, height, width, *region = descriptor
        top, left, *stored_size = region or (0, 0, height, width)
        start = Pointer.from_integer(address, self._spec.input_dtype)
        read = self._read_image(schedule, start, stored_size, channel).read_pixel
        return LazyImage(*size, lambda y, x: read(y + -top, x + -left))

    def _read_image(
        self, schedule: PixelSchedule, row: Pointer, size: Sequence[Size], channel: Value
    ) -> LazyImage:
        spec, (height, width), channel_count = self._spec, size, self._spec.input_shape[2]
        area = height * width
        channel_stride, pixel_stride = (
            (area, 1) if spec.is_input_channels_first else (1, channel_count)
        )
        offsets = [index * channel_stride for index in range(self._channel_step)]
        base = row + channel * channel_stride
        is_aligned = spec.storage is ImageStorage.DENSE
        pixels = StoredPixels(
            base, area, width, pixel_stride, offsets, spec.compute_dtype, is_aligned
        )

        def read_pixel(y: Operand, x: Operand) -> list[Value]:
            values = schedule.load_pixels(pixels, as_value(y, I32), as_value(x, I32))
            return values if spec.scale == 1 else [value * spec.scale for value in values]

        return LazyImage(height, width, read_pixel)

    def _write_pixel(
        self, image: LazyImage, output_index: Value, channel: Value, y: Value, x: Value
    ) -> None:
        dtype, channel_count = self._spec.output_dtype, self._spec.output_shape[2]
        values = [
            _round_to_dtype(v.broadcast_lanes(x.lanes), dtype) for v in image.read_pixel(y, x)
        ]
        area = image.height * image.width
        offset = (y * image.width + x.shuffle_lanes([0])).cast(I64)
        output = self._outputs[0] + output_index * (area * channel_count)
        if self._spec.is_channels_first:
            for index, value in enumerate(values):
                (output + ((channel + index) * area + offset)).store(value)
            return
        pairs = itertools.product(range(x.lanes), range(len(values)))
        byte_offsets = [(lane * channel_count + index) * dtype.itemsize for lane, index in pairs]
        output += offset * channel_count + channel
        output.store_at(byte_offsets, interleave(values), aligned_lanes=x.lanes)


@contextlib.contextmanager
def _name_transform_in_errors(stage: PlannedStage) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not hasattr(error, "__notes__"):  # The innermost stage is the cause.
            error.add_note(f"This was raised while compiling a stage of {stage.transform_name}.")
        raise


def _write_elements(row: Pointer, read: Callable[..., Value], first: Value, lanes: int) -> None:
    (row + first).store(read(first, lanes).broadcast_lanes(lanes))


def _round_to_dtype(value: Value, dtype: DType) -> Value:
    if dtype != U8:
        return convert(value, dtype)
    # Floats this large are integers, so adding and subtracting it rounds, with ties to even.
    bias = 2.0 ** (52 if value.dtype == F64 else 23)
    return ((clamp(value, 0, 255) + bias) - bias).cast(I32).cast(U8)
