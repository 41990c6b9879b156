"""Color operations as functions of (context, image, max_value, magnitude), without sampling.

Pixels range from 0 to `max_value`. A magnitude is a scalar kernel value of any numeric dtype.
Posterization, solarization and equalization act on the nearest of 256 levels, as torchvision
does for uint8 images. The others do not round, where torchvision truncates to a level.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from datapipe.core.schema import F64, I32
from datapipe.kernels.kernel import LEVEL_COUNT
from datapipe.kernels.language.control import loop
from datapipe.kernels.language.memory import Variable
from datapipe.kernels.language.values import (
    Operand,
    Value,
    as_value,
    clamp,
    constant,
    maximum,
    minimum,
    where,
)
from datapipe.kernels.operations import absolute, floor
from datapipe.transforms.geometry import is_in_range, select_pixel
from datapipe.transforms.sizes import as_int32, max_size, size_to_float
from datapipe.transforms.stage import LazyImage, StageContext

_MAX_LEVEL = LEVEL_COUNT - 1
_FIXED_POINT_SCALE = 1 << 22
# Half a level of uint16. A smaller range is the rounding error of an interpolated constant image.
_MIN_CONTRAST_RANGE = 2.0**-17
_THRESHOLD_TOLERANCE = 1e-3  # In levels, so that a threshold of k / 255 includes level k.


def convert_to_gray(pixel: Sequence[Value]) -> Value:
    return pixel[0] * 0.2989 + pixel[1] * 0.587 + pixel[2] * 0.114 if len(pixel) == 3 else pixel[0]


def blend_pixel(
    pixel: Sequence[Value], factor: Value, target: Value | None, max_value: float
) -> list[Value]:
    """Return `pixel * factor + target * (1 - factor)`, clipped. A `target` of None is black."""
    if target is None:
        return [clamp(value * factor, 0, max_value) for value in pixel]
    offset = target * (1 - factor)
    return [clamp(value * factor + offset, 0, max_value) for value in pixel]


def compute_mean_gray(context: StageContext, image: LazyImage, max_value: float) -> Value:
    def read_gray(y: Value, x: Value) -> Value:
        # In fixed point, whose sum is the same in every order and so on every device.
        gray = clamp(convert_to_gray(image.read_pixel(y, x)), 0, max_value)
        return (gray * (_FIXED_POINT_SCALE / max_value) + 0.5).cast(I32)

    unit = max_value / _FIXED_POINT_SCALE / size_to_float(image.height) / size_to_float(image.width)
    mean: Value = context.sum_pixels(read_gray).cast(F64) * unit
    return mean.cast(context.compute_dtype)


def rotate_hue(pixel: Sequence[Value], sextants: Value) -> list[Value]:
    """Return an RGB pixel with its hue advanced by 1 to 7 sixths of the circle.

    The hue stays multiplied by the chroma, which avoids the divisions of a conversion to HSV.
    """
    red, green, blue = pixel
    high, low = maximum(maximum(red, green), blue), minimum(minimum(red, green), blue)
    chroma = high - low
    two, three, four, six = (chroma * multiple for multiple in (2, 3, 4, 6))
    hue = where(high == green, (blue - red) + two, (red - green) + four)
    hue = where(high == red, green - blue, hue) + chroma * sextants
    hue = where(hue >= six, hue - six, hue)
    peak = high + chroma
    channels = (
        absolute(hue - three) + (low - chroma),
        peak - absolute(hue - two),
        peak - absolute(hue - four),
    )
    return [clamp(value, low, high) for value in channels]


def adjust_brightness(
    context: StageContext, image: LazyImage, max_value: float, factor: Value
) -> LazyImage:
    factor = factor.cast(context.compute_dtype)
    return image.map_pixels(lambda pixel: blend_pixel(pixel, factor, None, max_value))


def adjust_saturation(
    context: StageContext, image: LazyImage, max_value: float, factor: Value
) -> LazyImage:
    """Blend each pixel with its gray. The image must have 1 or 3 channels."""
    if len(context.channel_indices) == 1:
        return image
    factor = factor.cast(context.compute_dtype)
    return image.map_pixels(
        lambda pixel: blend_pixel(pixel, factor, convert_to_gray(pixel), max_value)
    )


def adjust_contrast(
    context: StageContext, image: LazyImage, max_value: float, factor: Value
) -> LazyImage:
    """Blend each pixel with the image's mean gray. The image must have 1 or 3 channels."""
    factor, mean = factor.cast(context.compute_dtype), compute_mean_gray(context, image, max_value)
    return image.map_pixels(lambda pixel: blend_pixel(pixel, factor, mean, max_value))


def adjust_sharpness(
    context: StageContext, image: LazyImage, max_value: float, factor: Value
) -> LazyImage:
    """Blend each pixel with a 3 x 3 mean in which it counts five times. The border is kept."""
    source, factor = context.materialize_image(image), factor.cast(context.compute_dtype)
    box_weight = (1 - factor) * (1 / 13)
    center_weight = factor + box_weight * 4
    inner_height, inner_width = (max_size(n - 2, 0) for n in (image.height, image.width))

    # Such an input is not stored, so each unrolled tap would emit all earlier stages again.
    is_unrolled = context.has_workspace or not isinstance(image.height, Value)

    def read_pixel(y: Value, x: Value) -> list[Value]:
        # Adding to -0.0 changes no bit, so the compiler omits that addition.
        zero = constant(-0.0, context.compute_dtype).broadcast_lanes(max(y.lanes, x.lanes))
        sums, centers = ([Variable(zero) for _ in context.channel_indices] for _ in range(2))

        def add_tap(tap: Operand) -> None:
            pixel = source.read_pixel(y + (tap // 3 - 1), x + (tap % 3 - 1))
            for total, center, value in zip(sums, centers, pixel, strict=True):
                total.set(total.get() + value)
                center.set(where(as_value(tap, I32) == 4, value, center.get()))

        if is_unrolled:
            for index in range(9):
                add_tap(index)
        else:
            with loop(9, dtype=I32) as tap:
                add_tap(tap)
        pixel = [center.get() for center in centers]
        pairs = zip(sums, pixel, strict=True)
        blended = [total.get() * box_weight + value * center_weight for total, value in pairs]
        is_inner = is_in_range(y - 1, inner_height) & is_in_range(x - 1, inner_width)
        return [clamp(value, 0, max_value) for value in select_pixel(is_inner, blended, pixel)]

    return replace(image, read_pixel=read_pixel)


def invert_image(context: StageContext, image: LazyImage, max_value: float) -> LazyImage:
    return image.map_pixels(lambda pixel: [max_value - value for value in pixel])


def _round_to_level(value: Value, max_value: float) -> Value:
    return clamp(value * (_MAX_LEVEL / max_value) + 0.5, 0, _MAX_LEVEL).cast(I32)


def _map_levels(
    image: LazyImage, max_value: float, functions: Sequence[Callable[[Value], Value]]
) -> LazyImage:
    """Return the image with each channel's function applied to its int32 levels."""
    return image.map_pixels(
        lambda pixel: [
            function(_round_to_level(value, max_value)).cast(value.dtype) * (max_value / _MAX_LEVEL)
            for function, value in zip(functions, pixel, strict=True)
        ]
    )


def posterize_image(
    context: StageContext, image: LazyImage, max_value: float, bits: Value
) -> LazyImage:
    """Keep the highest `bits` of each level's 8 bits."""
    mask = constant(-LEVEL_COUNT, I32) >> clamp(bits.cast(I32), 0, 8)
    return _map_levels(image, max_value, [mask.__and__] * len(context.channel_indices))


def solarize_image(
    context: StageContext, image: LazyImage, max_value: float, threshold: Value
) -> LazyImage:
    """Invert the values whose level is at least `threshold`, which is in the pixels' units."""
    first_level = -floor(_THRESHOLD_TOLERANCE - threshold.cast(F64) * (_MAX_LEVEL / max_value))
    limit = ((first_level - 0.5) * (max_value / _MAX_LEVEL)).cast(context.compute_dtype)
    return image.map_pixels(lambda pixel: [where(v >= limit, max_value - v, v) for v in pixel])


def autocontrast_image(context: StageContext, image: LazyImage, max_value: float) -> LazyImage:
    """Stretch each channel to the whole range, unless it is constant."""
    signed = image.map_pixels(lambda pixel: [*pixel, *(-value for value in pixel)])
    extrema, count = context.find_maxima(signed.read_pixel), len(context.channel_indices)
    mappings = []
    for high, negated_low in zip(extrema[:count], extrema[count:], strict=True):
        is_stretched = (extent := high + negated_low) > max_value * _MIN_CONTRAST_RANGE
        offset = where(is_stretched, negated_low, 0)
        mappings.append((offset, where(is_stretched, max_value / extent, 1)))
    return image.map_pixels(
        lambda pixel: [
            clamp((value + offset) * scale, 0, max_value)
            for value, (offset, scale) in zip(pixel, mappings, strict=True)
        ]
    )


def equalize_image(context: StageContext, image: LazyImage, max_value: float) -> LazyImage:
    """Flatten each channel's histogram, as Pillow does."""

    def build_table(
        load_count: Callable[[Value], Value], store_entry: Callable[[Value, Value], None]
    ) -> None:
        top_count, lower_count = Variable(constant(0, I32)), Variable(constant(0, I32))
        with loop(LEVEL_COUNT, dtype=I32) as level:
            count = load_count(level)
            top_count.set(where(count > 0, count, top_count.get()))
        step = (as_int32(image.height * image.width) - top_count.get()) // _MAX_LEVEL
        # Half a count keeps the product away from integers, so it truncates to the exact quotient.
        offset, reciprocal = (step >> 1).cast(F64) + 0.5, 1 / maximum(step, 1).cast(F64)
        with loop(LEVEL_COUNT, dtype=I32) as level:
            entry = ((lower_count.get().cast(F64) + offset) * reciprocal).cast(I32)
            store_entry(level, where(step > 0, minimum(entry, _MAX_LEVEL), level))
            lower_count.set(lower_count.get() + load_count(level))

    levels = image.map_pixels(lambda pixel: [_round_to_level(v, max_value) for v in pixel])
    return _map_levels(
        image, max_value, context.tabulate_histograms(levels.read_pixel, build_table)
    )
