"""Transforms that resize an image or a box of it, one axis at a time."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from datapipe.core.schema import F32, F64, I32, FieldKind
from datapipe.kernels.kernel import ColumnReader
from datapipe.kernels.language.control import repeat
from datapipe.kernels.language.memory import Variable
from datapipe.kernels.language.values import Value, clamp, constant, minimum, where
from datapipe.kernels.math_functions import exp
from datapipe.kernels.operations import floor, sqrt
from datapipe.kernels.rng import RandomGenerator
from datapipe.transforms.base import ImageSpec, Transform
from datapipe.transforms.filters import (
    Filter,
    clip_image,
    validate_flag,
    validate_interpolation,
)
from datapipe.transforms.geometry import CenterCrop, find_center_offset
from datapipe.transforms.sizes import (
    Region,
    Size,
    as_int32,
    max_size,
    min_size,
    round_to_size,
    size_to_float,
    truncate_to_size,
)
from datapipe.transforms.stage import AccessPattern, LazyImage, Stage, StageContext

_MAX_CROP_ATTEMPTS = 10
_RESIZE_COST = 20


class _Method(NamedTuple):
    """The first static argument, and the first parameter, of every stage that resizes."""

    interpolation: str
    antialias: bool
    max_value: float | None  # A cubic filter overshoots, so its result is clipped to this.


class _ResizingTransform(Transform):
    moves_pixels = True

    def __init__(self, interpolation: Any, antialias: bool | None) -> None:
        self.interpolation = validate_interpolation(self, interpolation)
        self.antialias = antialias is not None and validate_flag(self, "antialias", antialias)

    @property
    def required_resolution(self) -> tuple[int, int, int] | None:
        # Decoding at a reduced size is itself antialiasing.
        is_antialiased = self.antialias and not self.interpolation.startswith("nearest")
        return self._compute_resolution() if is_antialiased else None

    def _compute_resolution(self) -> tuple[int, int, int]:
        raise NotImplementedError

    def _create_stage(
        self, spec: ImageSpec, output_size: Any, sample_box: Any, *arguments: Any, **options: Any
    ) -> Stage:
        """Return a stage whose parameters are a `_Method` and a box (top, left, height, width)."""
        max_value = spec.verified_max_value if self.interpolation == "bicubic" else None
        is_nearest = self.interpolation.startswith("nearest")
        return Stage(
            AccessPattern.NEIGHBORHOOD,
            {FieldKind.IMAGE: _resize_nearest if is_nearest else _resize_image},
            sample_box,
            (_Method(self.interpolation, self.antialias, max_value), *arguments),
            output_size=output_size,
            cost=_RESIZE_COST,
            find_input_region=_find_resized_region,
            **options,
        )


class Resize(_ResizingTransform):
    """Resize the image.

    Args:
        size: (height, width), or one integer for the shorter side, which keeps the aspect ratio.
            If None, the longer side becomes `max_size`.
        interpolation: "nearest", "nearest-exact", "bilinear" or "bicubic".
        max_size: The limit of the longer side. The image shrinks further to meet it.
        antialias: Whether a bilinear or bicubic filter widens as the image shrinks.
    """

    def __init__(
        self,
        size: Any,
        interpolation: Any = "bilinear",
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        super().__init__(interpolation, antialias)
        self.size = None if size is None else self.validate_sizes("size", size)[: np.size(size)]
        self.max_size = max_size
        if max_size is not None:
            [self.max_size] = self.validate_sizes("max_size", max_size, counts=[1])
        if not (self.size or self.max_size):
            raise ValueError("Resize's size and max_size are both None: pass at least one")
        if self.size and self.max_size and (len(self.size) == 2 or self.size[0] >= self.max_size):
            raise ValueError(
                f"Resize's max_size={max_size} requires a size that is None or one smaller "
                f"integer, got {size!r}"
            )

    def _compute_resolution(self) -> tuple[int, int, int]:
        size = self.size or (self.max_size or 0,)
        return size[0], size[-1], 0

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        size: Any = self.size
        limits = (size[0] if size else None), self.max_size
        if not size or len(size) == 1:
            if not spec.has_fixed_size:
                return [self._create_stage(spec, _scale_sides, _get_whole_box, *limits)]
            size = tuple(_scale_sides(spec.height, spec.width, None, *limits))
        return [] if size == spec[:2] else [self._create_stage(spec, size, _get_whole_box)]


def _scale_sides(
    height: Size, width: Size, _: Any, shorter_side: int | None, max_side: int | None
) -> list[Size]:
    def scale(sides: list[Size], new: Size, old: Size) -> list[Size]:
        factor, divisor = size_to_float(new), size_to_float(old)
        return [truncate_to_size(size_to_float(side) * factor / divisor) for side in sides]

    sides = [height, width]
    if shorter_side:
        sides = scale(sides, shorter_side, min_size(*sides))
    if max_side:
        longer_side = max_size(*sides)
        limit = min_size(longer_side, max_side) if shorter_side else max_side
        sides = [max_size(side, 1) for side in scale(sides, limit, longer_side)]
    return sides


def _get_whole_box(
    rng: RandomGenerator, context: StageContext, method: _Method, *_: Any
) -> Sequence[Any]:
    return method, 0, 0, *context.input_size


def _find_resized_region(
    context: StageContext, region: Region, method: _Method, *box: Size
) -> Region:
    bounds = list(region)
    for axis, (offset, length) in enumerate(zip(box[:2], box[2:], strict=True)):
        step = size_to_float(length) / size_to_float(context.output_size[axis])
        # The filter's radius, and a margin for its last tap and for the rounding of float32.
        radius = max_size(step, 1.0) * (2 if method.interpolation == "bicubic" else 1)
        margin = radius + 2 + size_to_float(length) * 2.0**-20
        start, stop = (size_to_float(bound) * step for bound in region[axis::2])
        start, stop = truncate_to_size(start - margin), truncate_to_size(stop + margin)
        bounds[axis::2] = max_size(start, 0) + offset, min_size(stop, length) + offset
    return Region(*bounds)


def _resize_nearest(
    context: StageContext, image: LazyImage, method: _Method, *box: Size
) -> LazyImage:
    def map_index(index: Value, axis: int) -> Value:
        # torch computes these indices in float32, whatever the image's dtype.
        length = as_int32(box[2 + axis])
        step = length.cast(F32) / as_int32(context.output_size[axis]).cast(F32)
        coordinate = index.cast(F32) + (0.5 if method.interpolation == "nearest-exact" else 0)
        offset = minimum(clamp(coordinate * step, 0, 2**30).cast(I32), length - 1)
        return offset + as_int32(box[axis])

    return LazyImage(
        *context.output_size, lambda y, x: image.read_pixel(map_index(y, 0), map_index(x, 1))
    )


def _resize_image(
    context: StageContext, image: LazyImage, method: _Method, *box: Size
) -> LazyImage:
    """Resize the box (top, left, height, width): first vertically, then horizontally."""
    (top, left, box_height, box_width), (height, width) = map(as_int32, box), context.output_size

    def create_filter(old: Size, new: Size) -> tuple[Filter, Any]:
        ratio, dtype = size_to_float(old) / size_to_float(new), context.compute_dtype
        step = ratio.cast(dtype) if isinstance(ratio, Value) else ratio
        axis_filter = Filter(context, ratio, method.interpolation, method.antialias)
        return axis_filter, lambda i: (i.cast(dtype) + 0.5) * step - 0.5

    y_filter, map_y = create_filter(box[2], height)
    x_filter, map_x = create_filter(box[3], width)
    # The output's part that is read, and the columns of the box that it needs.
    region, first_column, column_count = Region(0, 0, height, width), 0, box_width
    if isinstance(height, Value):  # A later stage crops it, and it can be far larger.
        region = context.get_output_region()
        _, first_column, _, stop = _find_resized_region(context, region, method, 0, 0, *box[2:])
        column_count = stop - first_column
    row_count = region.bottom - region.top
    filter_y = y_filter.create_resampler(map_y, region.top, row_count, box_height)
    filter_x = x_filter.create_resampler(map_x, region.left, region.right - region.left, box_width)
    # A table's taps may exceed the box, and then read zeros.
    padding = x_filter.tap_count if x_filter.is_tabulated else 0

    def filter_columns(y: Value) -> ColumnReader:
        resample = filter_y(y + region.top)

        def filter_column(x: Value) -> list[Value]:
            column = x + (left + first_column)
            pixel = resample(lambda i: image.read_pixel(i + top, column), x.lanes)
            return (
                [where(x < column_count, v, 0) for v in pixel] if x_filter.is_tabulated else pixel
            )

        return filter_column

    stored_width = column_count if isinstance(image.width, Value) else image.width
    get_filtered_row = context.materialize_rows(
        filter_columns, row_count, stored_width + padding, column_count + padding
    )

    def filter_row(y: Value, x: Value) -> list[Value]:
        read = get_filtered_row(y + -region.top)
        return filter_x(x)(lambda i: read(i + -first_column), x.lanes)

    return clip_image(LazyImage(height, width, filter_row), method.max_value)


class ResizedCenterCrop(_ResizingTransform):
    """Crop the largest central box of the output's ratio, and resize it.

    Args:
        size: The output's (height, width).
        interpolation, antialias: As for `Resize`.
    """

    occludes_pixels = True

    def __init__(self, size: Any, interpolation: Any = "bilinear", antialias: bool = True) -> None:
        super().__init__(interpolation, antialias)
        self.size = self.validate_sizes("size", size)

    def _compute_resolution(self) -> tuple[int, int, int]:
        return self.size[0], self.size[1], 0

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        return [self._create_stage(spec, self.size, _get_central_box)]


def _get_central_box(rng: RandomGenerator, context: StageContext, method: _Method) -> Sequence[Any]:
    ratio = context.output_size[1] / context.output_size[0]
    size = _find_largest_crop(*context.input_size, ratio, ratio)
    return method, *map(find_center_offset, context.input_size, size), *size


class RandomResizedCrop(_ResizingTransform):
    """Crop a random box, and resize it.

    Args:
        size: The output's (height, width), or one integer for a square.
        scale: The range of the box's fraction of the area.
        ratio: The range of the box's width divided by its height.
        interpolation, antialias: As for `Resize`.
    """

    is_random = occludes_pixels = True

    def __init__(
        self,
        size: Any,
        scale: Any = (0.08, 1.0),
        ratio: Any = (3 / 4, 4 / 3),
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        super().__init__(interpolation, antialias)
        self.size = self.validate_sizes("size", size)
        self.scale = self.validate_range("scale", scale, 0, 1e6)
        self.ratio = self.validate_range("ratio", ratio, 1e-6, 1e6)

    def _compute_resolution(self) -> tuple[int, int, int]:
        """Return that at which the smallest box that can be drawn has the output's size."""
        (height, width), (min_ratio, max_ratio) = self.size, self.ratio
        area = max(height**2 * max_ratio, width**2 / min_ratio) / max(self.scale[0], 1e-9)
        sides = max(height, width / max_ratio), max(width, height * min_ratio)
        return math.ceil(sides[0]), math.ceil(sides[1]), min(math.ceil(area), 1 << 60)

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        parameters = *self.scale, *map(math.log, self.ratio), *self.ratio
        return [self._create_stage(spec, self.size, _sample_box, runtime_parameters=parameters)]

    def get_evaluation_transforms(self, spec: ImageSpec) -> Sequence[Transform]:
        if not spec.has_fixed_size:
            return [ResizedCenterCrop(self.size, self.interpolation, self.antialias)]
        ratio = self.size[1] / self.size[0]  # Each of these is omitted if it changes nothing.
        resize = Resize(self.size, self.interpolation, antialias=self.antialias)
        return [CenterCrop(_find_largest_crop(*spec[:2], ratio, ratio)), resize]


def _find_largest_crop(height: Size, width: Size, min_ratio: Any, max_ratio: Any) -> list[Size]:
    limits = size_to_float(width) / min_ratio, size_to_float(height) * max_ratio
    pairs = zip((height, width), limits, strict=True)
    return [max_size(min_size(length, round_to_size(limit)), 1) for length, limit in pairs]


def _sample_box(rng: RandomGenerator, context: StageContext, method: _Method) -> Sequence[Any]:
    min_scale, max_scale, min_log_ratio, max_log_ratio, *ratios = context.load_parameters(6)
    height, width = map(size_to_float, context.input_size)
    sides = [Variable(side.cast(F64)) for side in _find_largest_crop(*context.input_size, *ratios)]
    attempt_count = Variable(constant(0, I32))
    with repeat() as attempts:
        area = rng.sample_uniform(min_scale, max_scale) * (height * width)
        ratio = exp(rng.sample_uniform(min_log_ratio, max_log_ratio))
        box_height, box_width = (floor(sqrt(s) + 0.5) for s in (area / ratio, area * ratio))
        is_valid = (
            (box_height > 0) & (box_height <= height) & (box_width > 0) & (box_width <= width)
        )
        for side, length in zip(sides, (box_height, box_width), strict=True):
            side.set(where(is_valid, length, side.get()))
        attempt_count.set(attempt_count.get() + 1)
        attempts.continue_while(~is_valid & (attempt_count.get() < _MAX_CROP_ATTEMPTS))
    box_height, box_width = (side.get().cast(I32) for side in sides)
    margins = context.input_size[0] - box_height, context.input_size[1] - box_width
    top, left = (where(is_valid, rng.sample_integer(margin + 1), margin >> 1) for margin in margins)
    return method, top, left, box_height, box_width
