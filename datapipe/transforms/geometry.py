"""Transforms that move whole pixels. They only change the coordinates that are read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from datapipe.core.schema import U32, FieldKind
from datapipe.kernels.language.control import when
from datapipe.kernels.language.memory import Variable
from datapipe.kernels.language.values import (
    Operand,
    Value,
    clamp,
    constant,
    maximum,
    minimum,
    where,
)
from datapipe.kernels.operations import absolute
from datapipe.kernels.rng import RandomGenerator
from datapipe.transforms.base import ImageSpec, Transform
from datapipe.transforms.filters import validate_flag
from datapipe.transforms.sizes import Region, Size, as_int32, max_size
from datapipe.transforms.stage import AccessPattern, LazyImage, Stage, StageContext


def is_in_range(coordinate: Value, length: Operand) -> Value:
    """Return `0 <= coordinate < length`, with one unsigned comparison."""
    return coordinate.view(U32) < (length.view(U32) if isinstance(length, Value) else length)


def select_pixel(condition: Value, first: list[Value], second: list[Value]) -> list[Value]:
    return [where(condition, *pair) for pair in zip(first, second, strict=True)]


def select_image(
    context: StageContext, condition: Value, first: LazyImage, second: LazyImage
) -> LazyImage:
    """Return `first` if the sample's `condition` is true, else `second`. Only that one is read."""

    def read_pixel(y: Value, x: Value) -> list[Value]:
        zero = constant(0, context.compute_dtype).broadcast_lanes(max(y.lanes, x.lanes))
        results = [Variable(zero) for _ in context.channel_indices]
        for is_selected, image in (condition, first), (~condition, second):
            with when(is_selected):
                for result, value in zip(results, image.read_pixel(y, x), strict=True):
                    result.set(value.broadcast_lanes(zero.lanes))
        return [result.get() for result in results]

    return replace(first, read_pixel=read_pixel)


def extend_with_fill(image: LazyImage, fill: list[Value]) -> LazyImage:
    """Return the image with `fill` at all coordinates outside it."""

    def read_pixel(y: Value, x: Value) -> list[Value]:
        is_inside = is_in_range(y, image.height) & is_in_range(x, image.width)
        return select_pixel(is_inside, image.read_pixel(y, x), fill)

    return replace(image, read_pixel=read_pixel)


class Pad(Transform):
    """Add a border.

    Args:
        padding: All sides, (left and right, top and bottom) or (left, top, right, bottom).
        fill: One value, or one for each channel, in the units of the scaled pixels.
        padding_mode: "constant", "edge", "reflect", or "symmetric", which repeats the border.
    """

    moves_pixels = True

    def __init__(self, padding: Any, fill: Any = 0, padding_mode: str = "constant") -> None:
        self.padding = self.validate_sizes("padding", padding, 0, counts=[1, 2, 4])
        self.fill = self.validate_floats("fill", fill)
        modes = "constant", "edge", "reflect", "symmetric"
        self.padding_mode = self.validate_choice("padding_mode", padding_mode, modes)

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        return self._build_padding_stages(spec, None)

    def _build_padding_stages(self, spec: ImageSpec, size: Sequence[int] | None) -> list[Stage]:
        """Return the stages. Both ends of an axis also get whatever it then lacks of `size`."""
        mode, (left, top, right, bottom) = self.padding_mode, self.padding
        padding, min_size = _Padding((top, left), (bottom, right), size), [1, 1]
        if is_mirrored := mode in ("reflect", "symmetric"):
            for axis, ends in enumerate([(top, bottom), (left, right)]):
                length = max(ends) + (mode == "reflect")
                shortfall = size[axis] - sum(ends) if size else 0
                min_size[axis] = max(length, (length + shortfall + 1) // 2, 1)
            if spec.has_fixed_size and (spec.height < min_size[0] or spec.width < min_size[1]):
                raise ValueError(
                    f"reflected padding requires an image of at least {tuple(min_size)}: "
                    "use less padding or another padding_mode"
                )
        stage = Stage(
            AccessPattern.COORDINATE,
            {FieldKind.IMAGE: _pad_image},
            static_arguments=(mode, padding),
            runtime_parameters=spec.broadcast_fill(self.fill),
            output_size=_compute_padded_size,
            min_input_size=min_size,
            find_input_region=None if is_mirrored else _find_padded_region,
        )
        if spec.has_fixed_size:
            return [stage] if any(padding.get_offsets(spec[:2])) or any(self.padding) else []
        return [stage] if size or any(self.padding) else []


class _Padding(NamedTuple):
    before: tuple[int, int]  # (top, left)
    after: tuple[int, int]
    min_size: Sequence[int] | None

    def get_offsets(self, size: Sequence[Size]) -> Sequence[Size]:
        """Return the (top, left) of an image of `size` within the padded image."""
        if not self.min_size:
            return self.before
        axes = zip(size, self.before, self.after, self.min_size, strict=True)
        return [
            max_size(n - before - after - length, 0) + before for length, before, after, n in axes
        ]


def _compute_padded_size(height: Size, width: Size, mode: str, padding: _Padding) -> list[Size]:
    axes = zip((height, width), padding.get_offsets((height, width)), *padding[:2], strict=True)
    return [length + (offset * 2 + (after - before)) for length, offset, before, after in axes]


def _find_padded_region(
    context: StageContext, region: Region, mode: str, padding: _Padding
) -> Region:
    top, left = padding.get_offsets(context.input_size)
    return region.shift(-top, -left)


def _pad_image(context: StageContext, image: LazyImage, mode: str, padding: _Padding) -> LazyImage:
    def map_inside(coordinate: Value, length: Size) -> Value:
        if mode == "edge":
            return clamp(coordinate, 0, length - 1)
        if mode == "symmetric":
            distance = maximum(coordinate, ~coordinate)
            return minimum(distance, ~distance + length * 2)
        last: Operand = length - 1
        return -absolute(absolute(coordinate) - last) + last

    def read_pixel(y: Value, x: Value) -> list[Value]:
        return image.read_pixel(map_inside(y, image.height), map_inside(x, image.width))

    if mode == "constant":
        extended = extend_with_fill(image, context.load_channel_parameters())
    else:
        extended = replace(image, read_pixel=read_pixel)
    top, left = padding.get_offsets(context.input_size)
    return _crop_image(context, extended, -top, -left)


class PadIfNeeded(Pad):
    """Pad as `RandomCrop(pad_if_needed=True)` does, with the same arguments."""

    def __init__(
        self, size: Any, padding: Any = 0, fill: Any = 0, padding_mode: str = "constant"
    ) -> None:
        self.size = self.validate_sizes("size", size)
        super().__init__(padding, fill, padding_mode)

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        return self._build_padding_stages(spec, self.size)


class CenterCrop(Transform):
    """Crop the center.

    Args:
        size: (height, width), or one integer for a square. A smaller image is padded with 0.
    """

    moves_pixels = occludes_pixels = True

    def __init__(self, size: Any) -> None:
        self.size = self.validate_sizes("size", size)

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        is_padded = (
            not spec.has_fixed_size or self.size[0] > spec.height or self.size[1] > spec.width
        )
        stage = Stage(
            AccessPattern.COORDINATE,
            {FieldKind.IMAGE: _crop_center},
            static_arguments=(is_padded,),
            output_size=self.size,
            find_input_region=_find_center_region,
        )
        return [] if self.size == spec[:2] else [stage]


def find_center_offset(length: Size, crop_length: Size) -> Size:
    """Return half of the margin: rounded to even, or toward zero if it is negative."""
    margin = length - crop_length
    excess, deficit = max_size(margin, 0), max_size(-margin, 0)
    return (excess >> 1) + (excess & (excess >> 1) & 1) - (deficit >> 1)


def _find_center_region(context: StageContext, region: Region, *_: bool) -> Region:
    return region.shift(*map(find_center_offset, context.input_size, context.output_size))


def _crop_center(context: StageContext, image: LazyImage, is_padded: bool) -> LazyImage:
    zeros = [constant(0, context.compute_dtype)] * len(context.channel_indices)
    offsets = map(find_center_offset, context.input_size, context.output_size)
    return _crop_image(context, extend_with_fill(image, zeros) if is_padded else image, *offsets)


class RandomCrop(Pad):
    """Pad, then crop at a random offset.

    Args:
        size: (height, width), or one integer for a square. At most the padded image's size.
        padding, fill, padding_mode: As for `Pad`.
        pad_if_needed: Whether both ends of an axis get the padding that it still lacks of `size`.
    """

    is_random = occludes_pixels = True

    def __init__(
        self,
        size: Any,
        padding: Any = 0,
        fill: Any = 0,
        padding_mode: str = "constant",
        *,
        pad_if_needed: bool = False,
    ) -> None:
        self.pad_if_needed = validate_flag(self, "pad_if_needed", pad_if_needed)
        self.size = self.validate_sizes("size", size)
        super().__init__(0 if padding is None else padding, fill, padding_mode)

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        crop = Stage(
            AccessPattern.COORDINATE,
            {FieldKind.IMAGE: _crop_image},
            _sample_crop_offset,
            output_size=self.size,
            min_input_size=self.size,
            find_input_region=_find_cropped_region,
        )
        return [*self._build_padding_stages(spec, self.size if self.pad_if_needed else None), crop]

    def get_evaluation_transforms(self, spec: ImageSpec) -> Sequence[Transform]:
        if spec.has_fixed_size and self.size[0] <= spec.height and self.size[1] <= spec.width:
            return [CenterCrop(self.size)]
        arguments = self.padding, self.fill, self.padding_mode
        pad = PadIfNeeded(self.size, *arguments) if self.pad_if_needed else Pad(*arguments)
        return [pad, CenterCrop(self.size)]


def _sample_crop_offset(rng: RandomGenerator, context: StageContext) -> Sequence[Value]:
    pairs = zip(context.input_size, context.output_size, strict=True)
    return [rng.sample_integer(length - crop_length + 1) for length, crop_length in pairs]


def _find_cropped_region(context: StageContext, region: Region, top: Size, left: Size) -> Region:
    return region.shift(top, left)


def _crop_image(context: StageContext, image: LazyImage, top: Size, left: Size) -> LazyImage:
    return LazyImage(*context.output_size, lambda y, x: image.read_pixel(y + top, x + left))


class RandomFlip(Transform):
    """Mirror the image.

    Args:
        p: The probability for each sample.
        direction: "horizontal" or "vertical".
    """

    is_random = moves_pixels = is_scale_invariant = True

    def __init__(self, p: float = 0.5, direction: str = "horizontal") -> None:
        self.p = self.validate_float("p", p, 0, 1)
        self.direction = self.validate_choice("direction", direction, ["horizontal", "vertical"])

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        emitters, arguments = {FieldKind.IMAGE: _flip_image}, (self.direction == "horizontal",)
        stage = Stage(AccessPattern.COORDINATE, emitters, _sample_flip, arguments, [self.p])
        return [replace(stage, find_input_region=_find_flipped_region)]


def _sample_flip(rng: RandomGenerator, context: StageContext, is_horizontal: bool) -> Sequence[Any]:
    return rng.sample_unit_interval() < context.load_parameters(1)[0], is_horizontal


def _find_flipped_region(
    context: StageContext, region: Region, is_flipped: Value, is_horizontal: bool
) -> Region:
    bounds, axis = list(region), int(is_horizontal)
    start, stop = map(as_int32, region[axis::2])
    length = context.input_size[axis]
    bounds[axis::2] = (
        where(is_flipped, length - stop, start),
        where(is_flipped, length - start, stop),
    )
    return Region(*bounds)


def _flip_image(
    context: StageContext, image: LazyImage, is_flipped: Value, is_horizontal: bool
) -> LazyImage:
    def read_pixel(y: Value, x: Value) -> list[Value]:
        if is_horizontal:
            return image.read_pixel(y, x.reverse_index(image.width, is_flipped))
        return image.read_pixel(y.reverse_index(image.height, is_flipped), x)

    return replace(image, read_pixel=read_pixel)


class RandomRotate90(Transform):
    """Rotate a square image counterclockwise by 0, 1, 2 or 3 quarter turns, all equally likely.

    Args:
        p: The probability that a sample draws a rotation.
    """

    is_random = moves_pixels = True

    def __init__(self, p: float = 1.0) -> None:
        self.p = self.validate_float("p", p, 0, 1)

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        if not spec.has_fixed_size or spec.height != spec.width:
            raise ValueError("it requires square images of one size: crop or resize first")
        # It reads along columns, which is slow unless an interpolated input is materialized.
        pattern, emitters = AccessPattern.NEIGHBORHOOD, {FieldKind.IMAGE: _rotate_quarter_turns}
        return [Stage(pattern, emitters, _sample_turn_count, (), [self.p], cost=8)]


def _sample_turn_count(rng: RandomGenerator, context: StageContext) -> Sequence[Value]:
    is_applied = rng.sample_unit_interval() < context.load_parameters(1)[0]
    return [where(is_applied, rng.sample_integer(4), 0)]


def _rotate_quarter_turns(context: StageContext, image: LazyImage, turn_count: Value) -> LazyImage:
    side, is_half_turn = image.width, turn_count >= 2

    def read_transposed(y: Value, x: Value) -> list[Value]:
        column = y.reverse_index(side, ~is_half_turn).broadcast_lanes(max(y.lanes, x.lanes))
        return image.read_pixel(x.reverse_index(side, is_half_turn), column)

    def read_upright(y: Value, x: Value) -> list[Value]:
        return image.read_pixel(*(index.reverse_index(side, is_half_turn) for index in (y, x)))

    images = (replace(image, read_pixel=read) for read in (read_transposed, read_upright))
    return select_image(context, (turn_count & 1) != 0, *images)
