"""Transforms that produce soft labels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from datapipe.core.schema import F32, F64, I32, FieldKind
from datapipe.kernels.convert import convert
from datapipe.kernels.language.values import Value, clamp, maximum, minimum
from datapipe.kernels.operations import sqrt
from datapipe.kernels.rng import RandomGenerator
from datapipe.transforms.base import ImageSpec, Transform
from datapipe.transforms.geometry import is_in_range, select_pixel
from datapipe.transforms.stage import AccessPattern, LabelReader, LazyImage, Stage, StageContext


class _MixingTransform(Transform):
    is_random = mixes_samples = produces_soft_labels = True

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = self.validate_float("alpha", alpha, 1e-6, 1e6)

    def _create_stage(self, sample_parameters: Any, mix_images: Any) -> Stage:
        emitters = {
            FieldKind.IMAGE: mix_images,
            FieldKind.CLASS_LABEL: _blend_rows,
            FieldKind.ARRAY: _blend_rows,
        }
        return Stage(AccessPattern.POINTWISE, emitters, sample_parameters, (), [self.alpha], cost=6)


def _blend_values(value: Value, paired_value: Value, weight: Value) -> Value:
    return value * weight.cast(value.dtype) + paired_value * (1 - weight).cast(value.dtype)


def _blend_rows(context: StageContext, read: LabelReader, weight: Value, *_: Any) -> LabelReader:
    read_paired = context.get_paired_input()

    def read_blended(first: Value, lanes: int) -> Value:
        values = read(first, lanes), read_paired(first, lanes)
        dtype = values[0].dtype
        value, paired_value = (convert(v, F64 if dtype == F64 else F32) for v in values)
        return convert(_blend_values(value, paired_value, weight), dtype)

    return read_blended


class MixUp(_MixingTransform):
    """Blend each sample with the previous one in the batch.

    Args:
        alpha: Each sample's weight is drawn from Beta(alpha, alpha).
    """

    is_spatial = False

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        return [self._create_stage(_sample_weight, _blend_images)]


def _sample_weight(rng: RandomGenerator, context: StageContext) -> Sequence[Value]:
    return [clamp(rng.sample_symmetric_beta(*context.load_parameters(1)), 0, 1)]


def _blend_images(context: StageContext, image: LazyImage, weight: Value) -> LazyImage:
    paired = context.get_paired_input()

    def read_pixel(y: Value, x: Value) -> list[Value]:
        pairs = zip(image.read_pixel(y, x), paired.read_pixel(y, x), strict=True)
        return [_blend_values(value, paired_value, weight) for value, paired_value in pairs]

    return replace(image, read_pixel=read_pixel)


class CutMix(_MixingTransform):
    """Paste a box from the previous sample in the batch. The label follows the pasted area.

    Args:
        alpha: The fraction of the area that is kept is drawn from Beta(alpha, alpha).
    """

    occludes_pixels = True

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        return [self._create_stage(_sample_pasted_box, _paste_box)]


def _sample_pasted_box(rng: RandomGenerator, context: StageContext) -> Sequence[Value]:
    [target_weight], (height, width) = _sample_weight(rng, context), context.input_size

    def sample_interval(length: int) -> tuple[Value, Value]:
        center = rng.sample_integer(length)
        radius = (sqrt(1 - target_weight) * (length / 2)).cast(I32)
        start = maximum(center - radius, 0)
        return start, minimum(center + radius, length) - start

    (top, box_height), (left, box_width) = sample_interval(height), sample_interval(width)
    # The borders clip the box, so the weight follows its actual area.
    return (
        1 - (box_height * box_width).cast(F64) / (height * width),
        top,
        left,
        box_height,
        box_width,
    )


def _paste_box(context: StageContext, image: LazyImage, weight: Value, *box: Value) -> LazyImage:
    paired, (top, left, height, width) = context.get_paired_input(), box

    def read_pixel(y: Value, x: Value) -> list[Value]:
        is_pasted = is_in_range(y - top, height) & is_in_range(x - left, width)
        return select_pixel(is_pasted, paired.read_pixel(y, x), image.read_pixel(y, x))

    return replace(image, read_pixel=read_pixel)


class LabelSmoothing(Transform):
    """Smooth labels as torch's cross entropy does.

    Args:
        eps: The fraction of each label that is distributed evenly over all classes.
    """

    produces_soft_labels = True
    is_spatial = False
    is_scale_invariant = True

    def __init__(self, eps: float = 0.1) -> None:
        self.eps = self.validate_float("eps", eps, 0, 1)

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        parameters = 1 - self.eps, self.eps
        emitters = {FieldKind.CLASS_LABEL: _smooth_labels}
        return [Stage(AccessPattern.POINTWISE, emitters, runtime_parameters=parameters, cost=0)]


def _smooth_labels(context: StageContext, read: LabelReader) -> LabelReader:
    scale, eps = context.load_parameters(2)
    scale, offset = scale.cast(F32), (eps / (context.row_length or 1)).cast(F32)
    return lambda first, lanes: read(first, lanes) * scale + offset
