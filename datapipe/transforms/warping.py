"""Reading an image at fractional coordinates, which every warp shares."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from datapipe.core.schema import F64, I32
from datapipe.kernels.kernel import PairedCoordinates
from datapipe.kernels.language.control import when
from datapipe.kernels.language.memory import Variable
from datapipe.kernels.language.values import Value, clamp, constant, where
from datapipe.kernels.operations import absolute
from datapipe.transforms.filters import Filter, clip_image, compute_cubic_weight, floor_to_int32
from datapipe.transforms.geometry import extend_with_fill, is_in_range, select_pixel
from datapipe.transforms.sizes import Size, size_to_float
from datapipe.transforms.stage import LazyImage, StageContext

# From an output pixel's int32 (y, x) to the input's float (x, y). Pixel `i` has its center at `i`.
CoordinateMap: TypeAlias = Callable[[Value, Value], Sequence[Value]]
_Taps: TypeAlias = list[tuple[Value, Value]]  # An index and a weight for each tap along an axis.

_MAX_COORDINATE = 2**30
_MAX_FILTERED_COORDINATE = 2**20


class AffineMap(NamedTuple):
    """Maps the output's point `p` to the input's `inverse @ (p - origin) + center`, as (x, y)."""

    inverse: Sequence[Sequence[Value]]
    center: Sequence[Any]
    origin: Sequence[Any]

    def map_coordinates(self, y: Value, x: Value) -> list[Value]:
        dtype = self.inverse[0][0].dtype
        u, v = x.cast(dtype) - self.origin[0], y.cast(dtype) - self.origin[1]
        pairs = zip(self.inverse, self.center, strict=True)
        return [u * row[0] + v * row[1] + offset for row, offset in pairs]


def warp_affine(
    context: StageContext,
    image: LazyImage,
    matrix: Sequence[Value],
    interpolation: str,
    fill: list[Value],
    max_value: float | None = None,
) -> LazyImage:
    """Warp by torchvision's inverse `matrix`, (a, b, c, d, e, f), of any float dtype.

    The output's (x, y) reads the input's (a x + b y + c, d x + e y + f), both relative to the
    image's center. The other arguments are those of `warp_image`.
    """
    dtype, matrix = context.compute_dtype, [entry.cast(F64) for entry in matrix]
    middle = [(size_to_float(length) - 1) / 2 for length in (image.width, image.height)]
    affine_map = AffineMap(
        [[entry.cast(dtype) for entry in row] for row in (matrix[:2], matrix[3:5])],
        [(shift + m).cast(dtype) for shift, m in zip(matrix[2::3], middle, strict=True)],
        [m.cast(dtype) if isinstance(m, Value) else m for m in middle],
    )
    return warp_image(context, image, affine_map.map_coordinates, interpolation, fill, max_value)


def warp_image(
    context: StageContext,
    image: LazyImage,
    map_coordinates: CoordinateMap,
    interpolation: str,
    fill: list[Value],
    max_value: float | None = None,
) -> LazyImage:
    """Return an image of the stage's output size, without antialiasing.

    Args:
        context: The stage's context.
        image: The input.
        map_coordinates: Where each output pixel reads the input.
        interpolation: The nearest modes and "bilinear" give the pixels of torchvision's tensors.
            "bicubic" gives those of Pillow, because torchvision has it only for Pillow images.
        fill: A value for each channel, for coordinates outside the input.
        max_value: If given, a bicubic result is clipped from 0 to this.
    """
    sample = {"bilinear": _sample_bilinear, "bicubic": _sample_bicubic}.get(interpolation)
    source = context.prepare_gathers(image) if sample else image
    # A GPU's lanes are few, and omitting a pixel that is not finite would change the result.
    if sample is _sample_bilinear and context.has_workspace and max_value is not None:
        sample = functools.partial(_sample_bilinear, skips_outside=True)

    def read_pixel(y: Value, x: Value) -> list[Value]:
        source_x, source_y = (
            clamp(coordinate, -_MAX_COORDINATE, _MAX_COORDINATE)
            for coordinate in map_coordinates(y, x)
        )
        return (sample or _sample_nearest)(source, source_y, source_x, fill)

    result = LazyImage(*context.output_size, read_pixel)
    return clip_image(result, max_value if interpolation == "bicubic" else None)


def warp_with_antialiasing(
    context: StageContext,
    image: LazyImage,
    map_coordinates: CoordinateMap,
    axis_filter: Filter,
    fill: list[Value],
) -> LazyImage:
    """Return the image, extended with `fill`, and filtered along both of its axes."""
    source = extend_with_fill(context.prepare_gathers(image), fill)

    def read_pixel(y: Value, x: Value) -> list[Value]:
        source_x, source_y = (
            clamp(coordinate, -_MAX_FILTERED_COORDINATE, _MAX_FILTERED_COORDINATE)
            for coordinate in map_coordinates(y, x)
        )

        sum_taps = axis_filter.prepare_row_taps(source_x)

        def filter_row(row: Value) -> list[Value]:
            return sum_taps(functools.partial(source.read_pixel, row), x.lanes)

        return axis_filter.interpolate(source_y, filter_row, x.lanes)

    return LazyImage(*context.output_size, read_pixel)


def _sample_nearest(image: LazyImage, y: Value, x: Value, fill: list[Value]) -> list[Value]:
    def round_to_even(coordinate: Value) -> Value:
        bias = 2.0 ** (52 if coordinate.dtype == F64 else 23)
        rounded = where(absolute(coordinate) < bias, (coordinate + bias) - bias, coordinate)
        return where(coordinate < -0.5, -1, rounded.cast(I32))

    return extend_with_fill(image, fill).read_pixel(round_to_even(y), round_to_even(x))


def _sample_bilinear(
    image: LazyImage, y: Value, x: Value, fill: list[Value], skips_outside: bool = False
) -> list[Value]:
    """Interpolate with zeros outside, then blend with `fill` by the weight that is outside.

    With `skips_outside`, no pixel is read if all lanes are outside.
    """

    def find_taps(coordinate: Value, length: Size) -> _Taps:
        first = floor_to_int32(coordinate)
        fraction = coordinate - first.cast(coordinate.dtype)
        return [
            (clamp(index, 0, length - 1), where(is_in_range(index, length), weight, 0))
            for index, weight in [(first, 1 - fraction), (first + 1, fraction)]
        ]

    rows, columns = find_taps(y, image.height), find_taps(x, image.width)
    coverage = (rows[0][1] + rows[1][1]) * (columns[0][1] + columns[1][1])
    sums = [Variable(constant(0, coverage.dtype).broadcast_lanes(coverage.lanes)) for _ in fill]
    with when((coverage != 0).any()) if skips_outside else contextlib.nullcontext():
        for total, value in zip(sums, _sum_taps(image, rows, columns), strict=True):
            total.set(value)
    pairs = zip(sums, fill, strict=True)
    return [total.get() * coverage + (1 - coverage) * background for total, background in pairs]


def _sample_bicubic(image: LazyImage, y: Value, x: Value, fill: list[Value]) -> list[Value]:
    """Interpolate with the border repeated, and give `fill` to coordinates outside the image."""

    def find_taps(coordinate: Value, length: Size) -> _Taps:
        indices = [floor_to_int32(coordinate) + offset for offset in range(-1, 3)]
        distances = [absolute(index.cast(coordinate.dtype) - coordinate) for index in indices]
        return [
            (clamp(index, 0, length - 1), compute_cubic_weight(distance, -1))
            for index, distance in zip(indices, distances, strict=True)
        ]

    pixel = _sum_taps(image, find_taps(y, image.height), find_taps(x, image.width))
    row, column = floor_to_int32(y + 0.5), floor_to_int32(x + 0.5)
    is_inside = is_in_range(row, image.height) & is_in_range(column, image.width)
    return select_pixel(is_inside, pixel, fill)


def _sum_taps(image: LazyImage, rows: _Taps, columns: _Taps) -> list[Value]:
    def sum_axis(taps: _Taps, read: Callable[[Value], list[Value]]) -> list[Value]:
        terms = [[value * weight for value in read(index)] for index, weight in taps]
        return [functools.reduce(operator.add, channel) for channel in zip(*terms, strict=True)]

    paired: _Taps = []
    for (first, first_weight), (second, weight) in zip(columns[::2], columns[1::2], strict=True):
        start = PairedCoordinates(first)
        paired += [(start, first_weight), (PairedCoordinates(second, start), weight)]
    return sum_axis(rows, lambda row: sum_axis(paired, functools.partial(image.read_pixel, row)))
