"""Transforms that read each pixel at fractional coordinates: affine, perspective and elastic."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from datapipe.core.schema import F64, I32, FieldKind
from datapipe.kernels.language.values import Value, constant
from datapipe.kernels.math_functions import sin_cos
from datapipe.kernels.operations import absolute, floor
from datapipe.kernels.rng import RandomGenerator, compute_uniform_pair
from datapipe.transforms.base import ImageSpec, Transform
from datapipe.transforms.blur import blur_image
from datapipe.transforms.filters import Filter, validate_flag, validate_interpolation
from datapipe.transforms.geometry import select_image
from datapipe.transforms.sizes import as_int32, size_to_float
from datapipe.transforms.stage import AccessPattern, LazyImage, Stage, StageContext
from datapipe.transforms.warping import (
    AffineMap,
    CoordinateMap,
    warp_image,
    warp_with_antialiasing,
)

_NEAREST_COST, _INTERPOLATION_COST = 20, 80
_MIN_SCALE, _MAX_SHEAR_DEGREES, _MAX_ELASTIC_SIGMA = 1 / 64, 89, 100


class _Method(NamedTuple):
    """The first static argument, and the first parameter, of every warp."""

    interpolation: str
    antialias: bool
    max_value: float | None
    fill_offset: int  # In the runtime parameters.

    def warp(self, context: StageContext, image: LazyImage, mapping: CoordinateMap) -> LazyImage:
        fill = context.load_channel_parameters(self.fill_offset)
        return warp_image(context, image, mapping, self.interpolation, fill, self.max_value)


class _Warp(Transform):
    is_random = moves_pixels = occludes_pixels = True
    antialias = False

    def __init__(self, interpolation: Any, fill: Any) -> None:
        self.interpolation = validate_interpolation(self, interpolation)
        self.fill = self.validate_floats("fill", fill)

    def _create_stage(
        self, spec: ImageSpec, emit: Any, sample: Any, parameters: Sequence[float], *arguments: Any
    ) -> Stage:
        antialias = self.antialias and self.interpolation == "bilinear"
        method = _Method(self.interpolation, antialias, spec.verified_max_value, len(parameters))
        return Stage(
            AccessPattern.NEIGHBORHOOD,
            {FieldKind.IMAGE: emit},
            sample,
            (method, *arguments),
            (*parameters, *spec.broadcast_fill(self.fill)),
            cost=_NEAREST_COST if self.interpolation.startswith("nearest") else _INTERPOLATION_COST,
        )


class _AffineWarp(_Warp):
    def __init__(self, degrees: Any, interpolation: Any, fill: Any, center: Any) -> None:
        super().__init__(interpolation, fill)
        self.degrees = self._validate_angles("degrees", degrees, 1e6, [1, 2])
        self.center = center
        if center is not None:
            self.center = self.validate_floats("center", center, -1e9, 1e9, counts=[2])

    def _validate_angles(self, name: str, value: Any, limit: float, counts: list[int]) -> Any:
        angles = self.validate_floats(name, value, -limit, limit, counts=counts)
        if len(angles) == 1:
            return -self.validate_float(name, angles[0], 0, limit), angles[0]
        for index in range(0, len(angles), 2):
            self.validate_range(name, angles[index : index + 2])
        return angles

    def _create_affine_stage(self, spec: ImageSpec, ranges: Sequence[float]) -> Stage:
        """Return a stage that draws the angle, x and y shift, scale, and x and y shear."""
        parameters, has_center = (*ranges, *(self.center or ())), bool(self.center)
        return self._create_stage(spec, _warp_affine, _sample_affine_map, parameters, has_center)


class RandomAffine(_AffineWarp):
    """About the center: shear along x, shear along y, rotate clockwise and scale, then shift.

    Args:
        degrees: The range of the rotation. One number `d` means (-d, d).
        translate: The largest shift, as fractions of (width, height).
        scale: The range of the scale factor.
        shear: As `degrees`, along x. Four numbers give the ranges along x and y.
        interpolation: "nearest", "bilinear" or "bicubic".
        fill: One value, or one for each channel, for pixels from outside the image.
        center: The (x, y) of the center, from the image's top left corner.
        antialias: Whether the bilinear filter widens as the image shrinks.
    """

    def __init__(
        self,
        degrees: Any = 0,
        translate: Any = None,
        scale: Any = None,
        shear: Any = None,
        interpolation: Any = "bilinear",
        fill: Any = 0,
        center: Any = None,
        *,
        antialias: bool = True,
    ) -> None:
        super().__init__(degrees, interpolation, fill, center)
        self.translate, self.scale, self.shear = translate, scale, shear
        if translate is not None:
            self.translate = self.validate_floats("translate", translate, 0, 1, counts=[2])
        if scale is not None:
            self.scale = self.validate_range("scale", scale, _MIN_SCALE, 1e6)
        if shear is not None:
            self.shear = self._validate_angles("shear", shear, _MAX_SHEAR_DEGREES, [1, 2, 4])
        self.antialias = validate_flag(self, "antialias", antialias)

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        max_x, max_y = self.translate or (0, 0)
        shear = (*(self.shear or ()), 0, 0, 0, 0)[:4]
        ranges = *self.degrees, -max_x, max_x, -max_y, max_y, *(self.scale or (1, 1)), *shear
        return [self._create_affine_stage(spec, ranges)]


class RandomRotation(_AffineWarp):
    """Rotate counterclockwise.

    Args:
        degrees, interpolation, center, fill: As for `RandomAffine`.
        expand: Whether to enlarge the output to hold the whole image. That requires one angle and
            images of one size. The transform is then not random, so evaluation keeps it.
    """

    def __init__(
        self,
        degrees: Any,
        interpolation: Any = "nearest",
        expand: bool = False,
        center: Any = None,
        fill: Any = 0,
    ) -> None:
        super().__init__(degrees, interpolation, fill, center)
        self.expand = validate_flag(self, "expand", expand)
        self.is_random = not self.expand
        if self.expand and self.degrees[0] != self.degrees[1]:
            raise ValueError(
                f"RandomRotation's expand=True requires degrees=(d, d), got {degrees!r}: each "
                "angle would give another size. Put a Pad first instead"
            )

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        ranges = -self.degrees[0], -self.degrees[1], 0, 0, 0, 0, 1, 1, 0, 0, 0, 0
        stage = self._create_affine_stage(spec, ranges)
        if self.expand and not spec.has_fixed_size:
            raise ValueError("expand=True requires images of one size: crop or resize first")
        return [replace(stage, output_size=self._expand_size(*spec[:2])) if self.expand else stage]

    def _expand_size(self, height: int, width: int) -> Sequence[int]:
        """Return the size of the rotated corners' bounds, rounded outward as in torchvision."""
        angle = self.degrees[0]
        if self.center is None and angle % 90 == 0:
            return (width, height) if angle % 180 else (height, width)
        sin, cos = math.sin(math.radians(angle)), math.cos(math.radians(angle))
        center_x, center_y = self.center or (width / 2, height / 2)
        corners = [(x - center_x, y - center_y) for x in (0, width) for y in (0, height)]
        rows = [round(x * sin + y * cos + center_y, 4) for x, y in corners]
        columns = [round(x * cos - y * sin + center_x, 4) for x, y in corners]
        return [math.ceil(max(bounds)) - math.floor(min(bounds)) for bounds in (rows, columns)]


def _sample_affine_map(
    rng: RandomGenerator, context: StageContext, method: _Method, has_center: bool
) -> Sequence[Any]:
    """Return the method, the map and its scale."""
    bounds, dtype = context.load_parameters(12), context.compute_dtype
    height, width = map(size_to_float, context.input_size)
    bounds[2:6] = bounds[2] * width, bounds[3] * width, bounds[4] * height, bounds[5] * height
    angle, *shift, scale, shear_x, shear_y = map(rng.sample_uniform, bounds[::2], bounds[1::2])
    (sin, cos), (sin_x, cos_x), (sin_y, cos_y) = map(sin_cos, (angle, shear_x, shear_y))
    tan_x, tan_y = sin_x / cos_x, sin_y / cos_y
    # The inverse undoes the same steps, last first.
    x_row, y_row = [cos / scale, sin / scale], [-sin / scale, cos / scale]
    y_row = [y + x * tan_y for y, x in zip(y_row, x_row, strict=True)]
    x_row = [x + y * tan_x for y, x in zip(y_row, x_row, strict=True)]
    center = [(width - 1) / 2, (height - 1) / 2]
    if has_center:
        center = [coordinate - 0.5 for coordinate in context.load_parameters(14)[12:]]
    origin = [floor(s + 0.5) + c for s, c in zip(shift, center, strict=True)]
    if isinstance(height, float) and context.output_size != context.input_size:
        output_height, output_width = context.output_size
        origin = [origin[0] + (output_width - width) / 2, origin[1] + (output_height - height) / 2]
    affine_map = AffineMap(
        [[entry.cast(dtype) for entry in row] for row in (x_row, y_row)],
        [c.cast(dtype) if isinstance(c, Value) else c for c in center],
        [coordinate.cast(dtype) for coordinate in origin],
    )
    return method, affine_map, scale


def _warp_affine(
    context: StageContext, image: LazyImage, method: _Method, affine_map: AffineMap, scale: Value
) -> LazyImage:
    if not method.antialias:
        return method.warp(context, image, affine_map.map_coordinates)
    axis_filter = Filter(context, constant(1, F64) / scale)
    fill = context.load_channel_parameters(method.fill_offset)
    return warp_with_antialiasing(context, image, affine_map.map_coordinates, axis_filter, fill)


class RandomPerspective(_Warp):
    """Move each corner inward by a random distance, and the image with them.

    Args:
        distortion_scale: The largest distance, as a fraction of half of the width or height.
        p: The probability for each sample.
        interpolation, fill: As for `RandomAffine`.
    """

    def __init__(
        self,
        distortion_scale: float = 0.5,
        p: float = 0.5,
        interpolation: Any = "bilinear",
        fill: Any = 0,
    ) -> None:
        super().__init__(interpolation, fill)
        self.distortion_scale = self.validate_float("distortion_scale", distortion_scale, 0, 1)
        self.p = self.validate_float("p", p, 0, 1)

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        parameters = self.p, self.distortion_scale
        return [self._create_stage(spec, _warp_perspective, _sample_homography, parameters)]


def _sample_homography(
    rng: RandomGenerator, context: StageContext, method: _Method
) -> Sequence[Any]:
    """Return the method, whether it applies, and the matrix from output to input (x, y, 1)."""
    probability, distortion_scale = context.load_parameters(2)
    is_applied = rng.sample_unit_interval() < probability
    height, width = map(as_int32, context.input_size)

    def sample_coordinate(length: Value, is_at_end: int) -> Value:
        count = (distortion_scale * (length >> 1).cast(F64)).cast(I32) + 1
        return (rng.sample_integer(count) + (length - count) * is_at_end).cast(F64)

    (x0, y0), (x1, y1), (x2, y2), (x3, y3) = (
        (sample_coordinate(width, right), sample_coordinate(height, bottom))
        for right, bottom in [(0, 0), (1, 0), (1, 1), (0, 1)]
    )
    # The columns of the matrix that maps the unit square to those corners.
    x_sum, y_sum = x0 - x1 + x2 - x3, y0 - y1 + y2 - y3
    g, h = x_sum * (y3 - y2) - y_sum * (x3 - x2), y_sum * (x1 - x2) - x_sum * (y1 - y2)
    k = (x1 - x2) * (y3 - y2) - (x3 - x2) * (y1 - y2)
    first = (x1 - x0) * k + g * x1, (y1 - y0) * k + g * y1, g
    second = (x3 - x0) * k + h * x3, (y3 - y0) * k + h * y3, h
    third = x0 * k, y0 * k, k
    # Its adjugate is a multiple of its inverse.
    rows = [
        [a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)]
        for a, b in [(second, third), (third, first), (first, second)]
    ]
    # With three corners on one line, no homography exists.
    is_applied &= (k != 0) & (k + g != 0) & (k + h != 0) & (k + g + h != 0)
    norm = absolute(rows[2][0]) + absolute(rows[2][1]) + absolute(rows[2][2])
    factors = (width - 1).cast(F64) / norm, (height - 1).cast(F64) / norm, 1 / norm
    matrix = [
        [(entry * factor).cast(context.compute_dtype) for entry in row]
        for row, factor in zip(rows, factors, strict=True)
    ]
    return method, is_applied, matrix


def _warp_perspective(
    context: StageContext, image: LazyImage, method: _Method, is_applied: Value, matrix: Any
) -> LazyImage:
    def map_coordinates(y: Value, x: Value) -> list[Value]:
        u, v = x.cast(context.compute_dtype) + 0.5, y.cast(context.compute_dtype) + 0.5
        *point, divisor = (u * row[0] + (v * row[1] + row[2]) for row in matrix)
        reciprocal = 1 / divisor
        return [coordinate * reciprocal - 0.5 for coordinate in point]

    return select_image(context, is_applied, method.warp(context, image, map_coordinates), image)


class ElasticTransform(_Warp):
    """Displace each pixel by uniform noise that a Gaussian has smoothed.

    Args:
        alpha: Twice the largest displacement in pixels: one number, or one for x and one for y.
        sigma: The Gaussian's standard deviation, in the same form. 0 omits the smoothing.
        interpolation, fill: As for `RandomAffine`.
    """

    def __init__(
        self, alpha: Any = 50.0, sigma: Any = 5.0, interpolation: Any = "bilinear", fill: Any = 0
    ) -> None:
        super().__init__(interpolation, fill)
        self.alpha = (self.validate_floats("alpha", alpha, -1e6, 1e6, counts=[1, 2]) * 2)[:2]
        sigmas = self.validate_floats("sigma", sigma, 0, _MAX_ELASTIC_SIGMA, counts=[1, 2])
        self.sigma = (sigmas * 2)[:2]
        if any(self.sigma) and not all(self.sigma):
            raise ValueError(
                f"ElasticTransform's sigma must be both positive or both 0, got {sigma!r}"
            )

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        radii = tuple(int(8 * sigma + 1) // 2 for sigma in self.sigma)
        min_side = max(radii) + 1
        if spec.has_fixed_size and min(spec[:2]) < min_side:
            raise ValueError(
                f"sigma={self.sigma} requires sides of at least {min_side} to reflect the noise: "
                "use a smaller sigma"
            )
        parameters = self.alpha[0] / 2, self.alpha[1] / 2, *self.sigma
        stage = self._create_stage(spec, _warp_elastic, _sample_noise_key, parameters, radii)
        cost = stage.cost + 4 * min_side
        return [replace(stage, min_input_size=(min_side, min_side), cost=cost)]


def _sample_noise_key(
    rng: RandomGenerator, context: StageContext, method: _Method, radii: Sequence[int]
) -> Sequence[Any]:
    return method, rng.sample_bits(), radii


def _create_displacement_map(
    context: StageContext, key: Value, radii: Sequence[int]
) -> CoordinateMap:
    """Return the map of an `ElasticTransform`. `radii` are those of x's and y's Gaussian kernel."""
    parameters, dtype = context.load_parameters(4), context.compute_dtype
    amplitudes, sigmas = [value.cast(dtype) for value in parameters[:2]], parameters[2:]

    def smooth_noise(axes: slice, radius: int) -> LazyImage:
        def read_noise(y: Value, x: Value) -> list[Value]:
            pair = compute_uniform_pair(y * context.input_size[1] + x, key)
            return [value.cast(dtype) for value in pair[axes]]

        noise = LazyImage(*context.input_size, read_noise)
        return blur_image(context, noise, sigmas, radius) if radius else noise

    if radii[0] == radii[1]:
        fields = [smooth_noise(slice(2), radii[0])]
    else:
        fields = [smooth_noise(slice(n, n + 1), radius) for n, radius in enumerate(radii)]

    def map_coordinates(y: Value, x: Value) -> list[Value]:
        offsets = [value for field in fields for value in field.read_pixel(y, x)]
        triples = zip((x, y), offsets, amplitudes, strict=True)
        return [index.cast(dtype) + offset * amplitude for index, offset, amplitude in triples]

    return map_coordinates


def _warp_elastic(
    context: StageContext, image: LazyImage, method: _Method, key: Value, radii: Sequence[int]
) -> LazyImage:
    return method.warp(context, image, _create_displacement_map(context, key, radii))
