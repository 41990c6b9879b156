"""Transforms that change the values of pixels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from datapipe.core.schema import I32, FieldKind
from datapipe.kernels.language.control import loop, when
from datapipe.kernels.language.memory import Variable
from datapipe.kernels.language.values import Value, clamp, constant, create_constant_vector, where
from datapipe.kernels.rng import RandomGenerator
from datapipe.transforms.base import ImageSpec, Transform
from datapipe.transforms.color_operations import (
    blend_pixel,
    compute_mean_gray,
    convert_to_gray,
    rotate_hue,
)
from datapipe.transforms.geometry import is_in_range, select_pixel
from datapipe.transforms.stage import AccessPattern, LazyImage, Stage, StageContext

_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = range(4)
# For each order of the first three adjustments, the position of each.
_PERMUTATIONS = [(0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)]


class Normalize(Transform):
    """Compute `(x - mean) / std`.

    Args:
        mean, std: One number, or one for each channel, in the units of the scaled pixels.
    """

    is_spatial = preserves_value_range = False
    is_scale_invariant = True

    def __init__(self, mean: Any, std: Any) -> None:
        self.mean, self.std = self.validate_floats("mean", mean), self.validate_floats("std", std)

    @property
    def depends_on_layout(self) -> bool:
        return len(self.mean) > 1 or len(self.std) > 1

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        if spec.output_dtype == np.uint8:
            raise ValueError("its results do not fit dtype='uint8'")
        if not all(abs(std) >= np.finfo(spec.compute_dtype).tiny for std in self.std):
            raise ValueError(f"std must be nonzero, got {self.std}")
        means = spec.broadcast_to_channels("mean", self.mean)
        parameters = means + spec.broadcast_to_channels("std", self.std)
        emitters = {FieldKind.IMAGE: _normalize_image}
        return [Stage(AccessPattern.POINTWISE, emitters, None, (len(means),), parameters)]


def _normalize_image(context: StageContext, image: LazyImage, std_offset: int) -> LazyImage:
    means, stds = context.load_channel_parameters(), context.load_channel_parameters(std_offset)
    return image.map_pixels(
        lambda pixel: [(v - mean) / std for v, mean, std in zip(pixel, means, stds, strict=True)]
    )


class ColorJitter(Transform):
    """Change brightness, contrast, saturation and hue by random amounts, in a random order.

    Args:
        brightness, contrast, saturation: The factor's (min, max), or `v` for (1 - v, 1 + v).
        hue: The shift's (min, max) in turns, from -0.5 to 0.5, or `v` for (-v, v).
    """

    is_random = requires_value_range = is_scale_invariant = True

    def __init__(
        self, brightness: Any = None, contrast: Any = None, saturation: Any = None, hue: Any = None
    ) -> None:
        self.brightness = self._validate_factors("brightness", brightness)
        self.contrast = self._validate_factors("contrast", contrast)
        self.saturation = self._validate_factors("saturation", saturation)
        if hue is not None and not np.ndim(hue):
            hue = -self.validate_float("hue", hue, 0, 0.5), hue
        shifts = None if hue is None else self.validate_range("hue", hue, -0.5, 0.5)
        self.hue = None if shifts == (0, 0) else shifts

    def _validate_factors(self, name: str, value: Any) -> tuple[float, float] | None:
        if value is not None and not np.ndim(value):
            value = max(0, 1 - self.validate_float(name, value, 0)), 1 + value
        factors = None if value is None else self.validate_range(name, value, 0)
        return None if factors == (1, 1) else factors

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        if spec.channel_count not in (1, 3) and (self.contrast or self.saturation or self.hue):
            raise ValueError(f"contrast, saturation and hue require 1 or 3 channels, got {spec[2]}")
        color_ranges = (self.saturation, self.hue) if spec.channel_count == 3 else (None, None)
        ranges = self.brightness, self.contrast, *color_ranges
        parameters = [bound for factors in ranges for bound in factors or (1, 1)]
        arguments = tuple(index for index in range(4) if ranges[index]), spec.max_value
        pattern = AccessPattern.REDUCTION if self.contrast else AccessPattern.POINTWISE
        emitters, cost = {FieldKind.IMAGE: _jitter_image}, 16 if ranges[_HUE] else 8
        stage = Stage(pattern, emitters, _sample_jitter, arguments, parameters, cost=cost)
        return [stage] if any(ranges) else []


def _sample_jitter(
    rng: RandomGenerator, context: StageContext, adjustments: Sequence[int], max_value: float
) -> Sequence[Any]:
    """Return the amount of each enabled adjustment, and its position among the enabled ones."""
    bounds, order = context.load_parameters(8), rng.sample_integer(len(_PERMUTATIONS))
    amounts = list(map(rng.sample_uniform, bounds[:6:2], bounds[1:6:2]))
    columns = zip(*_PERMUTATIONS, strict=True)
    ranks = [create_constant_vector(column, I32).extract_lane(order) * 2 + 1 for column in columns]
    if _HUE in adjustments:  # Its even rank inserts it before, between or after the others.
        ranks.append(rng.sample_integer(4) * 2)
        sextants = rng.sample_uniform(*bounds[6:]) * 6
        amounts.append(where(sextants < 1, sextants + 6, sextants))
    positions = {
        index: sum(((ranks[i] < ranks[index]).cast(I32) for i in adjustments), constant(0, I32))
        for index in adjustments
    }
    return {i: amounts[i].cast(context.compute_dtype) for i in adjustments}, positions, max_value


def _jitter_image(
    context: StageContext,
    image: LazyImage,
    amounts: dict[int, Value],
    positions: dict[int, Value],
    max_value: float,
) -> LazyImage:
    def adjust_pixel(pixel: list[Value], index: int, mean: Value | None) -> list[Value]:
        if index == _HUE:
            return rotate_hue(pixel, amounts[index])
        target = convert_to_gray(pixel) if index == _SATURATION else None
        return blend_pixel(pixel, amounts[index], mean if index == _CONTRAST else target, max_value)

    def apply_steps(pixel: list[Value], mean: Value | None) -> list[Value]:
        """Apply every adjustment, or without a `mean` only those that precede the contrast."""
        indices = [index for index in amounts if index != _CONTRAST or mean is not None]
        if len(amounts) == 1:
            return adjust_pixel(pixel, indices[0], mean) if indices else pixel
        lanes = max(value.lanes for value in pixel)
        values = [Variable(value.broadcast_lanes(lanes)) for value in pixel]
        step_count = len(amounts) if len(indices) == len(amounts) else positions[_CONTRAST]
        with loop(step_count, dtype=I32) as step:
            for index in indices:
                with when(positions[index] == step):
                    results = adjust_pixel([value.get() for value in values], index, mean)
                    for value, result in zip(values, results, strict=True):
                        value.set(result)
        pixel = [value.get() for value in values]
        # A fill can lie outside the range, and must not shift the mean.
        return pixel if len(indices) == len(amounts) else [clamp(v, 0, max_value) for v in pixel]

    mean = None
    if _CONTRAST in amounts:
        before_contrast = image.map_pixels(lambda pixel: apply_steps(pixel, None))
        mean = compute_mean_gray(context, before_contrast, max_value)
    return image.map_pixels(lambda pixel: apply_steps(pixel, mean))


class Cutout(Transform):
    """Fill a box around a random pixel. The image's borders may clip the box.

    Args:
        size: The box's (height, width), or one integer for a square.
        fill: One value, or one for each channel.
        p: The probability for each sample.
    """

    is_random = occludes_pixels = True

    def __init__(self, size: Any, fill: Any = 0, p: float = 1.0) -> None:
        self.size, self.fill = self.validate_sizes("size", size), self.validate_floats("fill", fill)
        self.p = self.validate_float("p", p, 0, 1)

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        if spec.has_fixed_size and (self.size[0] > spec.height or self.size[1] > spec.width):
            raise ValueError(f"size={self.size} exceeds the image size {spec[:2]}")
        parameters = (self.p, *spec.broadcast_fill(self.fill))
        emitters = {FieldKind.IMAGE: _fill_box}
        return [Stage(AccessPattern.POINTWISE, emitters, _sample_cutout_box, self.size, parameters)]


def _sample_cutout_box(
    rng: RandomGenerator, context: StageContext, height: int, width: int
) -> Sequence[Any]:
    top = rng.sample_integer(context.input_size[0]) - height // 2
    left = rng.sample_integer(context.input_size[1]) - width // 2
    is_applied = rng.sample_unit_interval() < context.load_parameters(1)[0]
    return top, left, where(is_applied, constant(height, I32), 0), width


def _fill_box(
    context: StageContext, image: LazyImage, top: Value, left: Value, height: Value, width: int
) -> LazyImage:
    fill = context.load_channel_parameters(1)

    def read_pixel(y: Value, x: Value) -> list[Value]:
        is_inside = is_in_range(y - top, height) & is_in_range(x - left, width)
        return select_pixel(is_inside, fill, image.read_pixel(y, x))

    return replace(image, read_pixel=read_pixel)
