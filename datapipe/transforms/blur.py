"""Gaussian blur, as a horizontal and a vertical pass."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from datapipe.core.schema import I32, FieldKind
from datapipe.kernels.language.control import loop
from datapipe.kernels.language.memory import Variable
from datapipe.kernels.language.values import Value, constant, minimum
from datapipe.kernels.math_functions import exp
from datapipe.kernels.rng import RandomGenerator
from datapipe.transforms.base import ImageSpec, Transform
from datapipe.transforms.stage import AccessPattern, LazyImage, Stage, StageContext

# The taps beyond this many standard deviations have under 7e-4 of a pass's weight, and are omitted.
_RADIUS_IN_SIGMAS = 4
_MIN_SIGMA, _MAX_SIGMA = 1e-6, 1e6
_PASS_COST = 20


class GaussianBlur(Transform):
    """Blur with a random standard deviation. The image is reflected at its borders.

    Args:
        kernel_size: The kernel's odd (width, height), or one integer for a square.
        sigma: The standard deviation's (min, max) in pixels, or one number.
    """

    def __init__(self, kernel_size: Any, sigma: Any = (0.1, 2.0)) -> None:
        self.kernel_size = self.validate_sizes("kernel_size", kernel_size)
        if not all(size % 2 for size in self.kernel_size):
            raise ValueError(f"GaussianBlur's kernel_size must be odd, got {kernel_size!r}")
        bounds = self.validate_floats("sigma", sigma, _MIN_SIGMA, _MAX_SIGMA, counts=[1, 2])
        self.sigma = self.validate_range("sigma", (bounds[0], bounds[-1]))
        self.is_random = self.sigma[0] < self.sigma[1]

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        x_radius, y_radius = (size // 2 for size in self.kernel_size)
        if spec.has_fixed_size and (spec.height <= y_radius or spec.width <= x_radius):
            raise ValueError(
                f"kernel_size={self.kernel_size} requires a size of at least "
                f"{y_radius + 1, x_radius + 1} to reflect the image: use a smaller kernel"
            )
        # Two stages, so that a device without a workspace stores the image between the passes.
        horizontal, vertical = (
            Stage(
                AccessPattern.NEIGHBORHOOD,
                {FieldKind.IMAGE: emit},
                _sample_kernel,
                (min(radius, math.floor(self.sigma[1] * _RADIUS_IN_SIGMAS)),),
                self.sigma,
                cost=_PASS_COST,
                min_input_size=(y_radius + 1, x_radius + 1),
            )
            for emit, radius in [(_blur_rows, x_radius), (_blur_columns, y_radius)]
        )
        return [horizontal, replace(vertical, repeats_draws=True)]


class _GaussianKernel(NamedTuple):
    """The tap at distance `d` has the weight `center_weight * decay ** (d * d)`."""

    radius: Value
    center_weight: Value
    decay: Value

    def convolve(self, read: Callable[[Any], list[Value]], lanes: int) -> list[Value]:
        """Return the weighted sum of `read(offset)` for offsets from `-radius` to `radius`."""
        sums = [Variable((value * self.center_weight).broadcast_lanes(lanes)) for value in read(0)]
        # A recurrence gives each weight, so that the radius needs no table and no unrolling.
        weight, ratio = Variable(self.center_weight), Variable(self.decay)
        squared_decay = self.decay * self.decay
        with loop(self.radius + 1, start=1, dtype=I32) as distance:
            weight.set(weight.get() * ratio.get())
            ratio.set(ratio.get() * squared_decay)
            for total, before, after in zip(sums, read(-distance), read(distance), strict=True):
                total.set(total.get() + (before + after) * weight.get())
        return [total.get() for total in sums]


def _sample_kernel(rng: RandomGenerator, context: StageContext, max_radius: int) -> Sequence[Any]:
    sigma, dtype = rng.sample_uniform(*context.load_parameters(2)), context.compute_dtype
    radius = minimum((sigma * _RADIUS_IN_SIGMAS).cast(I32), max_radius)
    # Without taps the decay is unused, and the limit keeps its square from being subnormal.
    decay = exp(-minimum(0.5 / (sigma * sigma), _RADIUS_IN_SIGMAS**2)).cast(dtype)
    one = constant(1, dtype)
    [weight_sum] = _GaussianKernel(radius, one, decay).convolve(lambda offset: [one], 1)
    return _GaussianKernel(radius, 1 / weight_sum, decay), max_radius


def _blur_rows(
    context: StageContext, image: LazyImage, kernel: _GaussianKernel, padding: int
) -> LazyImage:
    def read_padded(y: Value, x: Value) -> list[Value]:
        return image.read_pixel(y, (x + -padding).reflect_index(image.width))

    # With the reflected borders stored, each tap reads consecutive pixels.
    padded = LazyImage(image.height, image.width + 2 * padding, read_padded)
    read = context.materialize_image(padded).read_pixel

    def read_pixel(y: Value, x: Value) -> list[Value]:
        return kernel.convolve(lambda offset: read(y, x + (offset + padding)), x.lanes)

    return replace(image, read_pixel=read_pixel)


def _blur_columns(
    context: StageContext, image: LazyImage, kernel: _GaussianKernel, _: int
) -> LazyImage:
    def read_pixel(y: Value, x: Value) -> list[Value]:
        return kernel.convolve(
            lambda offset: image.read_pixel((y + offset).reflect_index(image.height), x), x.lanes
        )

    return replace(image, read_pixel=read_pixel)


def blur_image(
    context: StageContext, image: LazyImage, sigmas: Sequence[Value], radius: int
) -> LazyImage:
    """Blur within one stage, by the float64 `sigmas` of x and y, with every tap of `radius`."""
    kernels, one = [], constant(1, context.compute_dtype)
    for sigma in sigmas:
        decay = exp(-0.5 / (sigma * sigma)).cast(context.compute_dtype)
        kernel = _GaussianKernel(constant(radius, I32), one, decay)
        [weight_sum] = kernel.convolve(lambda offset: [one], 1)
        kernels.append(kernel._replace(center_weight=1 / weight_sum))
    rows = context.materialize_image(_blur_rows(context, image, kernels[0], radius))
    return _blur_columns(context, rows, kernels[1], radius)
