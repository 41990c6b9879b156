"""Color transforms that apply one operation, most of them with a probability."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from datapipe.core.schema import I32, FieldKind
from datapipe.core.validation import validate_integer
from datapipe.kernels.language.values import Value, constant, where
from datapipe.kernels.rng import RandomGenerator
from datapipe.transforms import color_operations
from datapipe.transforms.base import ImageSpec, Transform
from datapipe.transforms.kernel_spec import MAX_UNROLLED_CHANNELS
from datapipe.transforms.stage import AccessPattern, LazyImage, Stage, StageContext


class _RandomAdjustment(Transform):
    is_random = requires_value_range = True

    def __init__(self, p: float = 0.5) -> None:
        self.p = self.validate_float("p", p, 0, 1)

    def _create_stage(
        self,
        spec: ImageSpec,
        operation: Callable[..., LazyImage],
        *magnitudes: float,
        pattern: AccessPattern = AccessPattern.POINTWISE,
        cost: int = 2,
    ) -> Stage:
        """Return a stage that applies one of `color_operations` with probability `p`."""
        emitters = {FieldKind.IMAGE: _adjust_image}
        arguments, parameters = (operation, spec.max_value, len(magnitudes)), (self.p, *magnitudes)
        return Stage(pattern, emitters, _sample_adjustment, arguments, parameters, cost=cost)


def _sample_adjustment(
    rng: RandomGenerator,
    context: StageContext,
    operation: Callable[..., LazyImage],
    max_value: float,
    magnitude_count: int,
) -> Sequence[Any]:
    probability, *magnitudes = context.load_parameters(1 + magnitude_count)
    return rng.sample_unit_interval() < probability, operation, max_value, *magnitudes


def _adjust_image(
    context: StageContext,
    image: LazyImage,
    is_applied: Value,
    operation: Callable[..., LazyImage],
    *arguments: Any,
) -> LazyImage:
    return context.apply_if(is_applied, image, lambda *inputs: operation(*inputs, *arguments))


def _check_gray_or_rgb(spec: ImageSpec) -> None:
    if spec.channel_count not in (1, 3):
        raise ValueError(f"it requires 1 or 3 channels, got {spec.channel_count}")


class Grayscale(Transform):
    """Convert RGB to gray.

    Args:
        num_output_channels: 1, or 3 for equal channels. The input may have either count too.
    """

    is_scale_invariant = True

    def __init__(self, num_output_channels: int = 1) -> None:
        name = "Grayscale's num_output_channels"
        self.num_output_channels = validate_integer(name, num_output_channels, 1)
        if self.num_output_channels not in (1, 3):
            raise ValueError(f"{name} must be 1 or 3, got {num_output_channels!r}")

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        _check_gray_or_rgb(spec)
        count, emitters = self.num_output_channels, {FieldKind.IMAGE: _convert_to_grayscale}
        stage = Stage(AccessPattern.POINTWISE, emitters, None, (count,), output_channel_count=count)
        return [] if count == spec.channel_count == 1 else [stage]


def _convert_to_grayscale(context: StageContext, image: LazyImage, channel_count: int) -> LazyImage:
    return image.map_pixels(lambda pixel: [color_operations.convert_to_gray(pixel)] * channel_count)


class RandomGrayscale(_RandomAdjustment):
    """Convert RGB to three equal channels of gray.

    Args:
        p: The probability for each sample.
    """

    requires_value_range, is_scale_invariant = False, True

    def __init__(self, p: float = 0.1) -> None:
        super().__init__(p)

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        _check_gray_or_rgb(spec)
        return [self._create_stage(spec, _desaturate_image)] if spec.channel_count == 3 else []


def _desaturate_image(context: StageContext, image: LazyImage, _: float | None) -> LazyImage:
    return _convert_to_grayscale(context, image, 3)


class RandomInvert(_RandomAdjustment):
    """Subtract each value from white.

    Args:
        p: The probability for each sample.
    """

    is_scale_invariant = True

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        return [self._create_stage(spec, color_operations.invert_image)]


class RandomPosterize(_RandomAdjustment):
    """Round each value to 8 bits, and clear the lowest ones.

    Args:
        bits: The number of bits to keep, from 0 to 8.
        p: The probability for each sample.
    """

    def __init__(self, bits: int, p: float = 0.5) -> None:
        super().__init__(p)
        self.bits = validate_integer("RandomPosterize's bits", bits, 0)
        self.validate_float("bits", self.bits, 0, 8)

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        return [self._create_stage(spec, color_operations.posterize_image, self.bits)]


class RandomSolarize(_RandomAdjustment):
    """Invert the values from a threshold upward.

    Args:
        threshold: In the units of the scaled pixels.
        p: The probability for each sample.
    """

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        super().__init__(p)
        self.threshold = self.validate_float("threshold", threshold, 0)

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        if spec.max_value and self.threshold > spec.max_value:
            raise ValueError(
                f"threshold must be from 0 to {spec.max_value:g}, got {self.threshold:g}: "
                "give it in the units of the scaled pixels"
            )
        return [self._create_stage(spec, color_operations.solarize_image, self.threshold)]


class RandomAutocontrast(_RandomAdjustment):
    """Stretch each channel, so that its minimum is black and its maximum is white.

    Args:
        p: The probability for each sample.
    """

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        operation, pattern = color_operations.autocontrast_image, AccessPattern.REDUCTION
        return [self._create_stage(spec, operation, pattern=pattern, cost=4)]


class RandomEqualize(_RandomAdjustment):
    """Round each value to 8 bits, and flatten each channel's histogram.

    Args:
        p: The probability for each sample.
    """

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        operation, pattern = color_operations.equalize_image, AccessPattern.REDUCTION
        return [self._create_stage(spec, operation, pattern=pattern, cost=20)]


class RandomAdjustSharpness(_RandomAdjustment):
    """Blend the image with a smoothed copy.

    Args:
        sharpness_factor: 0 gives the smoothed copy, 1 the image, and more a sharper one.
        p: The probability for each sample.
    """

    def __init__(self, sharpness_factor: float, p: float = 0.5) -> None:
        super().__init__(p)
        self.sharpness_factor = self.validate_float("sharpness_factor", sharpness_factor, 0)

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        operation, factor = color_operations.adjust_sharpness, self.sharpness_factor
        pattern = AccessPattern.NEIGHBORHOOD
        return [self._create_stage(spec, operation, factor, pattern=pattern, cost=16)]


class RandomChannelPermutation(Transform):
    """Put the channels, at most four, in a random order."""

    is_random = is_scale_invariant = True

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        if spec.channel_count > MAX_UNROLLED_CHANNELS:
            raise ValueError(
                f"it requires at most {MAX_UNROLLED_CHANNELS} channels, got {spec.channel_count}"
            )
        emitters = {FieldKind.IMAGE: _permute_channels}
        stage = Stage(AccessPattern.POINTWISE, emitters, _sample_permutation)
        return [stage] if spec.channel_count > 1 else []


def _sample_permutation(rng: RandomGenerator, context: StageContext) -> Sequence[Value]:
    """Return each output channel's source: the rank of a random key."""
    keys = [rng.sample_unit_interval() for _ in context.channel_indices]
    ranks = [constant(0, I32)] * len(keys)
    for first, second in itertools.combinations(range(len(keys)), 2):
        is_greater = (keys[first] > keys[second]).cast(I32)
        ranks[first], ranks[second] = ranks[first] + is_greater, ranks[second] + (1 - is_greater)
    return ranks


def _permute_channels(context: StageContext, image: LazyImage, *sources: Value) -> LazyImage:
    def select_channel(pixel: list[Value], source: Value) -> Value:
        selected = pixel[0]
        for channel, value in enumerate(pixel[1:], 1):
            selected = where(source == channel, value, selected)
        return selected

    return image.map_pixels(lambda pixel: [select_channel(pixel, source) for source in sources])
