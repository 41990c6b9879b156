"""Policies: each step is one stage, which selects its operation and magnitude for each sample."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from datapipe.core.schema import F64, I32, FieldKind
from datapipe.core.validation import validate_integer
from datapipe.kernels.language.values import Value, constant, where
from datapipe.kernels.math_functions import sin_cos
from datapipe.kernels.rng import RandomGenerator
from datapipe.transforms import color_operations
from datapipe.transforms.base import ImageSpec, Transform
from datapipe.transforms.filters import validate_interpolation
from datapipe.transforms.policy_tables import POLICIES
from datapipe.transforms.sizes import round_to_size, size_to_float
from datapipe.transforms.stage import AccessPattern, LazyImage, Stage, StageContext
from datapipe.transforms.warping import warp_affine

_MAX_STEPS, _MAX_BINS = 16, 1 << 16
_STEP_COST = 16


class _Operation(enum.IntEnum):
    """`RandAugment` and `TrivialAugmentWide` draw among those before `INVERT`."""

    SHEAR_X, SHEAR_Y, TRANSLATE_X, TRANSLATE_Y, ROTATE = range(5)
    BRIGHTNESS, SATURATION, CONTRAST, SHARPNESS, POSTERIZE, SOLARIZE = range(5, 11)
    AUTOCONTRAST, EQUALIZE, IDENTITY, INVERT = range(11, 15)


class _Limits(NamedTuple):
    """The magnitudes at the highest level."""

    shear: float
    shift_fraction: float  # Of the image's side.
    shift_pixels: float
    degrees: float
    blend: float  # The largest difference of a color factor from 1.
    dropped_bits: int


_STANDARD_LIMITS, _WIDE_LIMITS = (
    _Limits(0.3, 150 / 331, 0, 30, 0.9, 4),
    _Limits(0.99, 0, 32, 135, 0.99, 6),
)


class _Draw(NamedTuple):
    operation: Value
    level: Value  # A float64 from 0 to 1.
    is_negated: Value


class _Policy(Transform):
    is_random = moves_pixels = occludes_pixels = requires_value_range = True
    _limits = _STANDARD_LIMITS

    def __init__(self, interpolation: Any, fill: Any) -> None:
        self.interpolation = validate_interpolation(self, interpolation)
        self.fill = self.validate_floats("fill", 0 if fill is None else fill)

    def _create_stage(
        self, spec: ImageSpec, draw: Callable[..., _Draw], arguments: Any, *parameters: float
    ) -> Stage:
        if spec.channel_count not in (1, 3):
            raise ValueError(f"it requires 1 or 3 channels, got {spec.channel_count}")
        return Stage(
            AccessPattern.NEIGHBORHOOD,
            {FieldKind.IMAGE: _apply_step},
            _sample_step,
            (draw, arguments, self._limits, self.interpolation, spec.max_value, len(parameters)),
            (*parameters, *spec.broadcast_fill(self.fill)),
            cost=_STEP_COST,
        )


class _Step(NamedTuple):
    """One sample's operation, with the magnitude for each kind of operation."""

    operation: Value
    matrix: Sequence[Value]  # For `warp_affine`. It is the identity for a color operation.
    factor: Value
    bits: Value
    threshold: Value


def _sample_step(
    rng: RandomGenerator,
    context: StageContext,
    draw: Callable[..., _Draw],
    arguments: Sequence[Any],
    limits: _Limits,
    interpolation: str,
    max_value: float,
    fill_offset: int,
) -> Sequence[Any]:
    operation, level, is_negated = draw(rng, context, *arguments)
    signed_level = where(is_negated, -level, level)
    height, width = map(size_to_float, context.input_size)

    def get_magnitude(selected: _Operation, limit: Any) -> Value:
        return where(operation == int(selected), signed_level * limit, 0)

    def get_shift(selected: _Operation, length: Any) -> Value:
        # Slightly more, so that a product that should be an integer is not truncated below it.
        limit = (length * limits.shift_fraction + limits.shift_pixels) * (1 + 1e-9)
        return get_magnitude(selected, limit).cast(I32).cast(F64)

    shear_x, shear_y = (
        get_magnitude(s, limits.shear) for s in (_Operation.SHEAR_X, _Operation.SHEAR_Y)
    )
    sin, cos = sin_cos(get_magnitude(_Operation.ROTATE, limits.degrees))
    # A shear keeps the top left corner in place.
    matrix = [
        *(cos, shear_x - sin, shear_x * (height / 2) - get_shift(_Operation.TRANSLATE_X, width)),
        *(shear_y + sin, cos, shear_y * (width / 2) - get_shift(_Operation.TRANSLATE_Y, height)),
    ]
    factor, bits = 1 + signed_level * limits.blend, round_to_size(8 - level * limits.dropped_bits)
    step = _Step(operation, matrix, factor, bits, (1 - level) * max_value)
    return step, interpolation, max_value, fill_offset


def _apply_step(
    context: StageContext,
    image: LazyImage,
    step: _Step,
    interpolation: str,
    max_value: float,
    fill_offset: int,
) -> LazyImage:
    def warp(context: StageContext, image: LazyImage) -> LazyImage:
        fill = context.load_channel_parameters(fill_offset)
        return warp_affine(context, image, step.matrix, interpolation, fill, max_value)

    def adjust(
        function: Callable[..., LazyImage], magnitudes: Sequence[Value], *inputs: Any
    ) -> Any:
        return function(*inputs, max_value, *magnitudes)

    adjustments: dict[_Operation, tuple[Callable[..., LazyImage], list[Value]]] = {
        _Operation.BRIGHTNESS: (color_operations.adjust_brightness, [step.factor]),
        _Operation.SATURATION: (color_operations.adjust_saturation, [step.factor]),
        _Operation.CONTRAST: (color_operations.adjust_contrast, [step.factor]),
        _Operation.SHARPNESS: (color_operations.adjust_sharpness, [step.factor]),
        _Operation.POSTERIZE: (color_operations.posterize_image, [step.bits]),
        _Operation.SOLARIZE: (color_operations.solarize_image, [step.threshold]),
        _Operation.AUTOCONTRAST: (color_operations.autocontrast_image, []),
        _Operation.EQUALIZE: (color_operations.equalize_image, []),
        _Operation.INVERT: (color_operations.invert_image, []),
    }
    cases = [
        (step.operation == int(operation), functools.partial(adjust, *adjustment))
        for operation, adjustment in adjustments.items()
    ]
    # Many operations read the input, and each would emit its code again.
    image = context._materialized_input = context.materialize_image(image)
    return context.select_image(image, [(step.operation <= int(_Operation.ROTATE), warp), *cases])


def _draw_sign(rng: RandomGenerator) -> Value:
    return rng.sample_unit_interval() < 0.5


class RandAugment(_Policy):
    """Apply random operations of one magnitude.

    Args:
        num_ops: How many, each drawn from 14 with replacement.
        magnitude: The level of every operation, below `num_magnitude_bins`.
        num_magnitude_bins: The number of levels from no change to the strongest.
        interpolation, fill: Of the geometric operations.
    """

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Any = "nearest",
        fill: Any = 0,
    ) -> None:
        self.num_ops = validate_integer("RandAugment's num_ops", num_ops, 0, _MAX_STEPS)
        self.num_magnitude_bins = _validate_bin_count(self, num_magnitude_bins)
        self.magnitude = validate_integer(
            "RandAugment's magnitude", magnitude, 0, num_magnitude_bins - 1
        )
        super().__init__(interpolation, fill)

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        level = self.magnitude / (self.num_magnitude_bins - 1)
        return [self._create_stage(spec, _draw_at_level, (), level)] * self.num_ops


def _validate_bin_count(transform: Transform, count: Any) -> int:
    return validate_integer(transform._qualify_name("num_magnitude_bins"), count, 2, _MAX_BINS)


def _draw_at_level(rng: RandomGenerator, context: StageContext) -> _Draw:
    [level] = context.load_parameters(1)
    return _Draw(rng.sample_integer(int(_Operation.INVERT)), level, _draw_sign(rng))


class TrivialAugmentWide(_Policy):
    """Apply one of 14 operations, at a random magnitude.

    Args:
        num_magnitude_bins: The number of levels from no change to the strongest.
        interpolation, fill: Of the geometric operations.
    """

    _limits = _WIDE_LIMITS

    def __init__(
        self, num_magnitude_bins: int = 31, interpolation: Any = "nearest", fill: Any = 0
    ) -> None:
        self.num_magnitude_bins = _validate_bin_count(self, num_magnitude_bins)
        super().__init__(interpolation, fill)

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        return [self._create_stage(spec, _draw_any_level, (), self.num_magnitude_bins)]


def _draw_any_level(rng: RandomGenerator, context: StageContext) -> _Draw:
    [bin_count], operation = context.load_parameters(1), rng.sample_integer(int(_Operation.INVERT))
    level = rng.sample_integer(bin_count).cast(F64) / (bin_count - 1)
    return _Draw(operation, level, _draw_sign(rng))


class AutoAugment(_Policy):
    """Apply one of a learned policy's 25 pairs of operations.

    Args:
        policy: "imagenet", "cifar10", "svhn", or torchvision's `AutoAugmentPolicy`.
        interpolation, fill: Of the geometric operations.
    """

    def __init__(
        self, policy: Any = "imagenet", interpolation: Any = "nearest", fill: Any = 0
    ) -> None:
        self.policy = self.validate_choice("policy", getattr(policy, "value", policy), [*POLICIES])
        super().__init__(interpolation, fill)

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        steps = [
            (int(_Operation[name.upper()]), int(tenths), int(level))
            for name, tenths, level in (step.split(":") for step in POLICIES[self.policy].split())
        ]
        stages = (
            self._create_stage(spec, _draw_from_table, (tuple(steps[n::2]), n)) for n in (0, 1)
        )
        return [dataclasses.replace(stage, repeats_draws=True) for stage in stages]


def _draw_from_table(
    rng: RandomGenerator, context: StageContext, steps: Sequence[Sequence[int]], position: int
) -> _Draw:
    """Both positions draw the same subpolicy, and then each its own probability and sign."""
    subpolicy, values = rng.sample_integer(len(steps)), [constant(0, I32)] * 3
    for index, step in enumerate(steps):
        values = [where(subpolicy == index, *pair) for pair in zip(step, values, strict=True)]
    operation, tenths, level = values
    draws = [(rng.sample_integer(10) < tenths, _draw_sign(rng)) for _ in range(position + 1)]
    is_applied, is_negated = draws[position]
    return _Draw(
        where(is_applied, operation, int(_Operation.IDENTITY)), level.cast(F64) / 9, is_negated
    )
