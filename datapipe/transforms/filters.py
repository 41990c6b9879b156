"""Interpolation modes, and the filters that compute them along one axis."""

import contextlib
import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from datapipe.core.schema import F32, I32
from datapipe.kernels.kernel import PairedCoordinates
from datapipe.kernels.language.control import loop, when
from datapipe.kernels.language.memory import Variable
from datapipe.kernels.language.values import (
    Operand,
    Value,
    clamp,
    constant,
    get_target,
    maximum,
    minimum,
    where,
)
from datapipe.kernels.operations import absolute, floor
from datapipe.transforms.base import Transform
from datapipe.transforms.sizes import Size, as_int32
from datapipe.transforms.stage import LazyImage, StageContext

TapReader: TypeAlias = Callable[[Value], list[Value]]  # The channels at an index along the axis.
TapSum: TypeAlias = Callable[[TapReader, int], list[Value]]  # (reader, lanes) -> channels
AxisResampler: TypeAlias = Callable[[Value], TapSum]  # Its argument is the output's index.
_Tap: TypeAlias = tuple[Value, Value]  # An index and its weight.

_INTERPOLATIONS = "nearest", "nearest-exact", "bilinear", "bicubic"
_PILLOW_INTERPOLATIONS = {0: "nearest", 2: "bilinear", 3: "bicubic"}
_MIN_TAPS, _MAX_UNROLLED_TAPS = 2, 3


def validate_interpolation(transform: Transform, interpolation: Any) -> str:
    """Return the name of a mode, given as a string, an `InterpolationMode` or Pillow's constant."""
    mode = getattr(interpolation, "value", interpolation)
    if isinstance(mode, numbers.Integral) and not isinstance(mode, bool):
        mode = _PILLOW_INTERPOLATIONS.get(int(mode), interpolation)
    return transform.validate_choice("interpolation", mode, _INTERPOLATIONS)


def validate_flag(transform: Transform, name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{type(transform).__name__}'s {name} must be True or False, got {value!r}")
    return bool(value)


def floor_to_int32(value: Value) -> Value:
    truncated = value.cast(I32)
    return truncated - (truncated.cast(value.dtype) > value).cast(I32)


def compute_cubic_weight(distance: Value, slope: float) -> Value:
    """Return Keys' cubic kernel at a nonnegative distance. `slope` is its derivative at 1."""
    inner = (distance * (slope + 2) - (slope + 3)) * distance * distance + 1
    outer = (((distance - 5) * distance + 8) * distance - 4) * slope
    return where(distance < 1, inner, where(distance < 2, outer, 0))


def clip_image(image: LazyImage, max_value: float | None) -> LazyImage:
    """Return the image clipped from 0 to `max_value`, if that is given."""
    if max_value is None:
        return image
    return image.map_pixels(lambda pixel: [clamp(value, 0, max_value) for value in pixel])


class Filter:
    """Averages the pixels near a coordinate along one axis. Pixel `i` has its center at `i`.

    Args:
        context: The stage's context.
        reduction_factor: With antialiasing, the filter widens by this factor if it exceeds 1.
        interpolation: "bilinear" or "bicubic".
        antialias: It also selects the cubic kernel and its border, as in torchvision.
    """

    def __init__(
        self,
        context: StageContext,
        reduction_factor: Value | float,
        interpolation: str = "bilinear",
        antialias: bool = True,
    ) -> None:
        dtype, self._context = context.compute_dtype, context
        self._is_cubic, self._cubic_slope = interpolation == "bicubic", -0.5 if antialias else -0.75
        # Otherwise taps outside the image are omitted, and the others are normalized.
        self.repeats_border = self._is_cubic and not antialias
        self.is_tabulated = context.has_workspace and not self.repeats_border
        factor, support = reduction_factor if antialias else 1, 1 + self._is_cubic
        self._min_tap_count = _MIN_TAPS * support
        self.tap_count: Value | int
        if isinstance(factor, Value):
            scale = maximum(factor, 1).cast(dtype)
            self.tap_count = (-floor(scale * (-2 * support))).cast(I32)
        else:
            scale = constant(max(factor, 1), dtype)
            self.tap_count = math.ceil(2 * support * max(factor, 1))
        self._radius = scale * 2 if self._is_cubic else scale
        self._inverse_scale = constant(1, dtype) / scale

    def _find_first_index(self, center: Value, length: Value | None) -> Value:
        """Return the first integer above `center - radius`."""
        start = center - self._radius
        first = start.cast(I32) + (start.cast(I32).cast(center.dtype) <= start).cast(I32)
        return first if length is None or self.repeats_border else maximum(first, 0)

    def _compute_weight(self, center: Value, index: Value, length: Value | None) -> Value:
        distance = absolute(index.cast(center.dtype) - center) * self._inverse_scale
        if self._is_cubic:
            weight = compute_cubic_weight(distance, self._cubic_slope)
        else:
            weight = maximum(1 - distance, 0)
        return weight if length is None or self.repeats_border else where(index < length, weight, 0)

    def _create_sums(self, lanes: int) -> list[Variable]:
        zero = constant(0, self._context.compute_dtype).broadcast_lanes(lanes)
        return [Variable(zero) for _ in self._context.channel_indices]

    def interpolate(
        self, center: Value, read: TapReader, lanes: int, length: Value | None = None
    ) -> list[Value]:
        """Return the weighted mean around `center`, of indices below `length` if it is given."""
        first, sums = self._find_first_index(center, length), self._create_sums(lanes)
        weight_sum = Variable(constant(0, center.dtype).broadcast_lanes(center.lanes))

        def add_tap(index: Value, is_used: Value | None = None) -> None:
            weight = self._compute_weight(center, index, length)
            if length is not None:
                last = length - 1
                index = clamp(index, 0, last) if self.repeats_border else minimum(index, last)
            weight_sum.set(
                weight_sum.get() + (weight if is_used is None else where(is_used, weight, 0))
            )
            with contextlib.nullcontext() if is_used is None else when(is_used):
                _accumulate_pixel(sums, read(index), weight)

        def add_remaining_taps(start: int) -> Value:
            """Return the reciprocal of the sum of all weights."""
            with loop(tap_count, start=start, dtype=I32) as tap:
                add_tap(first + tap)
            return 1 / weight_sum.get()

        tap_count, peeled_count = self.tap_count, get_target().peeled_iteration_count
        if isinstance(tap_count, int) and tap_count <= _MAX_UNROLLED_TAPS:
            for offset in range(tap_count):
                add_tap(first + offset)
            reciprocal = 1 / weight_sum.get()
        elif isinstance(tap_count, Value) and peeled_count:
            # No branch precedes these weights, so each row and column computes them only once.
            for offset in range(peeled_count):
                add_tap(first + offset, None if offset < _MIN_TAPS else tap_count > offset)
            result = Variable(1 / weight_sum.get())
            with when(tap_count > peeled_count):
                result.set(add_remaining_taps(peeled_count))
            reciprocal = result.get()
        else:
            reciprocal = add_remaining_taps(0)
        return [total.get() * reciprocal for total in sums]

    def _compute_reciprocal(
        self, center: Value, first: Value, length: Value | None, weights: Sequence[Value] = ()
    ) -> Value:
        """Return the reciprocal of the sum of all weights, given the leading `weights`."""
        zero = constant(0, center.dtype).broadcast_lanes(center.lanes)
        total = Variable(sum(weights, zero))
        with loop(self.tap_count, start=len(weights), dtype=I32) as tap:
            total.set(total.get() + self._compute_weight(center, first + tap, length))
        return 1 / total.get()

    def _create_tap_sum(
        self, taps: Sequence[_Tap], get_tap: Callable[[Value], _Tap], reciprocal: Value
    ) -> TapSum:
        """Return the weighted mean of the leading `taps`, and of `get_tap` for the others."""
        tap_count = as_int32(self.tap_count)

        def sum_taps(read: TapReader, lanes: int) -> list[Value]:
            sums = self._create_sums(lanes)
            for offset, (index, weight) in enumerate(taps):
                is_certain = offset < self._min_tap_count
                with contextlib.nullcontext() if is_certain else when(tap_count > offset):
                    _accumulate_pixel(sums, read(index), weight)
            with loop(tap_count, start=len(taps), dtype=I32) as tap:
                index, weight = get_tap(tap)
                _accumulate_pixel(sums, read(index), weight)
            return [total.get() * reciprocal for total in sums]

        return sum_taps

    def prepare_row_taps(self, center: Value) -> TapSum:
        """Return `interpolate` at the x coordinate `center`, with weights that rows share."""
        first = PairedCoordinates(self._find_first_index(center, None))

        def get_tap(tap: Operand) -> _Tap:
            index = first + tap
            return index, self._compute_weight(center, index, None)

        count = get_target().peeled_iteration_count or _MAX_UNROLLED_TAPS
        taps = [get_tap(offset) for offset in range(count)]
        taps[:2] = (first, taps[0][1]), (PairedCoordinates(taps[1][0], first), taps[1][1])
        weights = [
            weight if offset < _MIN_TAPS else where(as_int32(self.tap_count) > offset, weight, 0)
            for offset, (_, weight) in enumerate(taps)
        ]
        reciprocal = self._compute_reciprocal(center, first, None, weights)
        return self._create_tap_sum(taps, get_tap, reciprocal)

    def create_resampler(
        self, get_center: Callable[[Value], Value], start: Size, count: Size, length: Value
    ) -> AxisResampler:
        """Return `interpolate` as a function of the `count` output indices from `start`.

        If `is_tabulated`, the weights are computed once and stored. A reader of several lanes
        then gets indices below `length + tap_count`, and must return finite values for all.
        """
        if not self.is_tabulated:
            return lambda i: functools.partial(self.interpolate, get_center(i), length=length)
        context, zero = self._context, constant(0, I32)
        cluster_coordinates = context.get_coordinate_clusterer()

        def create_table(row_count: Size, compute: Callable[[Value, Value, Value], Value]) -> Any:
            def read_entry(tap: Value, index: Value) -> list[Value]:
                center = get_center(index + start)
                return [compute(center, self._find_first_index(center, length), tap)]

            return context.materialize_image(LazyImage(row_count, count, read_entry)).read_pixel

        read_first = create_table(1, lambda center, first, _: first.view(F32))
        read_reciprocal = create_table(
            1, lambda center, first, _: self._compute_reciprocal(center, first, length)
        )
        read_weight = create_table(
            self.tap_count,
            lambda center, first, tap: self._compute_weight(center, first + tap, length),
        )

        min_first, max_first = (
            self._find_first_index(get_center(as_int32(index)), length)
            for index in (start, start + count - 1)
        )

        def load_taps(index: Value) -> TapSum:
            index += -start
            # Outside the table, the entry is undefined.
            limits = (limit.broadcast_lanes(index.lanes) for limit in (min_first, max_first))
            first = cluster_coordinates(clamp(read_first(zero, index)[0].view(I32), *limits))

            def load_tap(tap: Value) -> _Tap:
                source = first + tap if first.lanes > 1 else minimum(first + tap, length - 1)
                return source, read_weight(tap, index)[0]

            taps = [load_tap(constant(offset, I32)) for offset in range(self._min_tap_count)]
            return self._create_tap_sum(taps, load_tap, read_reciprocal(zero, index)[0])

        return load_taps


def _accumulate_pixel(sums: list[Variable], pixel: list[Value], weight: Value) -> None:
    for total, value in zip(sums, pixel, strict=True):
        total.set(total.get() + value * weight)
