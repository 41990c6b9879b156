"""Transforms that add noise to pixels, or replace them with it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from datapipe.core.schema import I32, FieldKind
from datapipe.kernels.language.control import repeat, when
from datapipe.kernels.language.memory import Variable
from datapipe.kernels.language.values import Value, clamp, constant, where
from datapipe.kernels.math_functions import exp
from datapipe.kernels.operations import sqrt
from datapipe.kernels.rng import RandomGenerator, compute_normal_pair, derive_key
from datapipe.transforms.base import ImageSpec, Transform
from datapipe.transforms.filters import validate_flag
from datapipe.transforms.geometry import is_in_range, select_pixel
from datapipe.transforms.sizes import round_to_size, size_to_float
from datapipe.transforms.stage import AccessPattern, LazyImage, Stage, StageContext

_MAX_BOX_ATTEMPTS = 10
_NOISE_COST = 16


def _sample_noise_keys(rng: RandomGenerator, context: StageContext) -> list[list[Value]]:
    """Return two keys for each pair of the current channels."""
    key = rng.sample_bits()
    return [[derive_key(key, c * 2 + n) for n in (0, 1)] for c in context.channel_indices[::2]]


def _compute_noise(
    context: StageContext, keys: Sequence[Sequence[Value]], y: Value, x: Value
) -> list[Value]:
    """Return a standard normal variate for each channel, which every read of (y, x) repeats."""
    index = y * context.input_size[1] + x
    variates = [variate for pair in keys for variate in compute_normal_pair(index, pair)]
    return [v.cast(context.compute_dtype) for v in variates[: len(context.channel_indices)]]


class GaussianNoise(Transform):
    """Add independent normal noise to every value.

    Args:
        mean, sigma: The noise's mean and standard deviation. For dtype="uint8", 1 is 255 levels.
        clip: Whether to clip the result to the range of the pixels.
    """

    is_random = True

    def __init__(self, mean: float = 0.0, sigma: float = 0.1, clip: bool = True) -> None:
        self.mean = self.validate_float("mean", mean)
        self.sigma = self.validate_float("sigma", sigma, 0)
        self.clip = validate_flag(self, "clip", clip)
        self.requires_value_range = self.preserves_value_range = self.clip

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        unit = 255 if spec.output_dtype == np.uint8 else 1
        stage = Stage(
            AccessPattern.POINTWISE,
            {FieldKind.IMAGE: _add_noise},
            _sample_noise,
            (spec.max_value if self.clip else None,),
            (self.mean * unit, self.sigma * unit),
            cost=_NOISE_COST,
        )
        return [stage]


def _sample_noise(
    rng: RandomGenerator, context: StageContext, max_value: float | None
) -> Sequence[Any]:
    return _sample_noise_keys(rng, context), max_value


def _add_noise(
    context: StageContext, image: LazyImage, keys: list[list[Value]], max_value: float | None
) -> LazyImage:
    mean, sigma = (value.cast(context.compute_dtype) for value in context.load_parameters(2))

    def read_pixel(y: Value, x: Value) -> list[Value]:
        pairs = zip(image.read_pixel(y, x), _compute_noise(context, keys, y, x), strict=True)
        pixel = [value + (noise * sigma + mean) for value, noise in pairs]
        return pixel if max_value is None else [clamp(value, 0, max_value) for value in pixel]

    return replace(image, read_pixel=read_pixel)


class RandomErasing(Transform):
    """Fill a random box that lies within the image.

    Args:
        p: The probability for each sample.
        scale: The range of the box's fraction of the area.
        ratio: The range of the box's height divided by its width.
        value: One value, one for each channel, or "random" for standard normal noise.
        inplace: Accepted as in torchvision. Stored images never change.
    """

    is_random = occludes_pixels = True

    def __init__(
        self,
        p: float = 0.5,
        scale: Any = (0.02, 0.33),
        ratio: Any = (0.3, 3.3),
        value: Any = 0.0,
        inplace: bool = False,
    ) -> None:
        self.p = self.validate_float("p", p, 0, 1)
        self.scale = self.validate_range("scale", scale, 0, 1)
        self.ratio = self.validate_range("ratio", ratio, 1e-6, 1e6)
        self.value: str | tuple[float, ...]
        if isinstance(value, str):
            self.value = self.validate_choice("value", value, ["random"])
            self.preserves_value_range = False
        else:
            self.value = self.validate_floats("value", value)
        self.inplace = validate_flag(self, "inplace", inplace)

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        parameters = [self.p, *self.scale, *map(math.log, self.ratio)]
        if not isinstance(self.value, str):
            parameters += spec.broadcast_fill(spec.broadcast_to_channels("value", self.value))
        elif spec.output_dtype == np.uint8:
            raise ValueError("value='random' does not fit dtype='uint8': use a float dtype")
        emitters, arguments = {FieldKind.IMAGE: _erase_box}, (self.value == "random",)
        return [Stage(AccessPattern.POINTWISE, emitters, _sample_erasing, arguments, parameters)]


def _sample_erasing(rng: RandomGenerator, context: StageContext, is_noise: bool) -> Sequence[Any]:
    """Return the box's top, left, height and width, and the keys of its noise."""
    probability, *bounds = context.load_parameters(5)
    keys = _sample_noise_keys(rng, context) if is_noise else None
    (height, width), sides = context.input_size, [Variable(constant(0, I32)) for _ in range(2)]
    attempt_count = Variable(constant(0, I32))
    with when(rng.sample_unit_interval() < probability), repeat() as attempts:
        area = rng.sample_uniform(*bounds[:2]) * size_to_float(height * width)
        ratio = exp(rng.sample_uniform(*bounds[2:]))
        box_height, box_width = (round_to_size(sqrt(s)) for s in (area * ratio, area / ratio))
        is_valid = (box_height < height) & (box_width < width)
        for side, length in zip(sides, (box_height, box_width), strict=True):
            side.set(where(is_valid, length, 0))
        attempt_count.set(attempt_count.get() + 1)
        attempts.continue_while(~is_valid & (attempt_count.get() < _MAX_BOX_ATTEMPTS))
    box_height, box_width = (side.get() for side in sides)
    top, left = (
        rng.sample_integer(margin + 1) for margin in (height - box_height, width - box_width)
    )
    return top, left, box_height, box_width, keys


def _erase_box(
    context: StageContext,
    image: LazyImage,
    top: Value,
    left: Value,
    height: Value,
    width: Value,
    keys: list[list[Value]] | None,
) -> LazyImage:
    fill = [] if keys else context.load_channel_parameters(5)

    def read_pixel(y: Value, x: Value) -> list[Value]:
        is_inside = is_in_range(y - top, height) & is_in_range(x - left, width)
        pixel = image.read_pixel(y, x)
        if not keys:
            return select_pixel(is_inside, fill, pixel)
        results = [Variable(value.broadcast_lanes(is_inside.lanes)) for value in pixel]
        with when(is_inside.any()):
            erased = select_pixel(is_inside, _compute_noise(context, keys, y, x), pixel)
            for result, value in zip(results, erased, strict=True):
                result.set(value)
        return [result.get() for result in results]

    return replace(image, read_pixel=read_pixel)
