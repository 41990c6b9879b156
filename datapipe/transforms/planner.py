"""Validating a recipe against the samples, and deciding where its images are materialized."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datapipe.core.schema import DType, FieldKind
from datapipe.core.validation import validate_integer
from datapipe.transforms.base import ImageSpec, Transform
from datapipe.transforms.kernel_spec import (
    MAX_UNROLLED_CHANNELS,
    ImageKernelSpec,
    ImageStorage,
    PlannedStage,
)
from datapipe.transforms.stage import AccessPattern, Stage
from datapipe.transforms.user_functions import Apply, Map

MAX_PIXELS = 1 << 26
_MAX_MIXING_TRANSFORMS = 2  # Each doubles the work of all the stages before it.


class TransformPlan(NamedTuple):
    transforms: tuple[Transform, ...]
    stages: tuple[PlannedStage, ...]
    runtime_parameters: tuple[float, ...]  # Those of all stages, concatenated.
    input_spec: ImageSpec
    output_spec: ImageSpec
    evaluation_transforms: tuple[Transform, ...]

    @property
    def required_resolution(self) -> tuple[int, int, int] | None:
        """The (height, width, area) to which a decoder may reduce an image, if any."""
        first = next((t for t in self.transforms if not t.is_scale_invariant), None)
        return first.required_resolution if first else None

    def find_invalid_size(self, sizes: NDArray[np.int64]) -> tuple[int, str] | None:
        """Return the index of a (height, width) that a stage cannot take, and the cause."""
        return _find_invalid_size(self.stages, *sizes.T)


def _find_invalid_size(
    stages: Sequence[PlannedStage], height: Any, width: Any
) -> tuple[int, str] | None:
    for stage in itertools.takewhile(lambda stage: stage.input_size[0] is None, stages):
        min_height, min_width = stage.min_input_size
        is_small = (height < min_height) | (width < min_width)
        if (is_invalid := is_small | (height * width > MAX_PIXELS)).any():
            index = int(is_invalid.argmax())
            limit = f"at least {stage.min_input_size}: put Resize first"
            limit = limit if is_small[index] else f"at most {MAX_PIXELS:,} pixels"
            size = int(height[index]), int(width[index])
            return index, f"{stage.transform_name} gets size {size}, but requires {limit}"
        for branch in stage.branches:
            if invalid := _find_invalid_size(branch, height, width):
                return invalid
        height, width = stage.get_output_size(height, width)
    return None


def build_transform_plan(
    transforms: Sequence[Transform], spec: ImageSpec, sample_shape: tuple[int, ...]
) -> TransformPlan:
    """Return the plan for stored samples of `sample_shape`, or raise, naming the transform."""
    stages, parameters, evaluation_transforms = (
        list[PlannedStage](),
        list[float](),
        list[Transform](),
    )
    first_spec, is_image, is_interpolated = spec, len(sample_shape) in (2, 3), False
    for transform_index, transform in enumerate(transforms):
        input_spec, random_stage_count = spec, 0
        try:
            _check_transform(transform, transforms[:transform_index], spec, is_image)
            for stage in transform.build_stages(spec):
                input_size, pattern = spec[:2], AccessPattern(stage.access_pattern)
                height, width = _compute_output_size(stage, *input_size)
                channel_count = _compute_channel_count(stage, spec.channel_count)
                spec = spec._replace(height=height, width=width, channel_count=channel_count)
                # Without this, each interpolated pixel would be computed once for each read.
                rereads_input = pattern in (AccessPattern.NEIGHBORHOOD, AccessPattern.REDUCTION)
                # Each branch that reads other pixels would emit the code of its input again.
                is_reemitted = (
                    bool(stage.branches and stages) and pattern is AccessPattern.NEIGHBORHOOD
                )
                random_stage_count -= bool(stage.repeats_draws and random_stage_count)
                stages.append(
                    PlannedStage(
                        type(transform).__name__,
                        (transform_index, random_stage_count)[: 1 + bool(random_stage_count)],
                        transform.mixes_samples,
                        pattern,
                        tuple((FieldKind(kind), emit) for kind, emit in stage.emitters.items()),
                        stage.sample_parameters,
                        tuple(stage.static_arguments),
                        len(parameters),
                        len(stage.runtime_parameters),
                        input_size,
                        spec[:2],
                        stage.output_size if callable(stage.output_size) else None,
                        tuple(stage.min_input_size),
                        stage.find_input_region,
                        stage.cost,
                        materializes_input=(is_interpolated and rereads_input) or is_reemitted,
                        output_channel_count=stage.output_channel_count,
                        branches=stage.branches,
                    )
                )
                parameters += map(float, stage.runtime_parameters)
                random_stage_count += bool(stage.sample_parameters)
                if rereads_input:
                    is_interpolated = pattern is AccessPattern.NEIGHBORHOOD
            replacements = transform.get_evaluation_transforms(input_spec)
            if transform.is_random and not replacements and spec[:3] != input_spec[:3]:
                raise ValueError("it changes the size, so it must define get_evaluation_transforms")
        except (ValueError, TypeError) as error:
            error_type = TypeError if isinstance(error, TypeError) else ValueError
            shape = input_spec[:3] if is_image else sample_shape
            message = f"{transform!r} cannot be applied to samples of shape {shape}: {error}"
            raise error_type(message) from error
        evaluation_transforms += replacements
        spec = spec if transform.preserves_value_range else spec._replace(max_value=None)
        spec = spec._replace(is_range_verified=False) if _contains_map(transform) else spec
    return TransformPlan(
        tuple(transforms),
        tuple(stages),
        tuple(parameters),
        first_spec,
        spec,
        tuple(evaluation_transforms),
    )


def _contains_map(transform: Transform) -> bool:
    return isinstance(transform, Map) or any(map(_contains_map, transform.children))


def _compute_output_size(stage: Stage, height: int | None, width: int | None) -> tuple[Any, Any]:
    size: Any = stage.output_size or (height, width)
    if callable(size):
        size = (None, None) if height is None else size(height, width, *stage.static_arguments)
    if tuple(size) != (None, None) or height:
        size = [validate_integer("output_size", length, 1) for length in size]
    is_resized = tuple(size) != (height, width) or (callable(stage.output_size) and not height)
    if is_resized and AccessPattern(stage.access_pattern) is AccessPattern.POINTWISE:
        raise ValueError(f"a POINTWISE stage cannot have output_size={tuple(size)}")
    if height and width and (height < stage.min_input_size[0] or width < stage.min_input_size[1]):
        raise ValueError(
            f"size={tuple(stage.min_input_size)} exceeds the image size {height, width}: "
            "pad or resize first"
        )
    if max((height or 0) * (width or 0), (size[0] or 0) * (size[1] or 0)) > MAX_PIXELS:
        raise ValueError(f"an image may have at most {MAX_PIXELS:,} pixels")
    return size[0], size[1]


def _compute_channel_count(stage: Stage, input_count: int) -> int:
    if stage.output_channel_count is None:
        return input_count
    count = validate_integer("output_channel_count", stage.output_channel_count, 1)
    if max(count, input_count) > MAX_UNROLLED_CHANNELS:
        raise ValueError(
            f"output_channel_count requires at most {MAX_UNROLLED_CHANNELS} input and output "
            f"channels, got {input_count} and {count}"
        )
    return count


def _check_transform(
    transform: Transform, earlier: Sequence[Transform], spec: ImageSpec, is_image: bool
) -> None:
    if transform.is_spatial and not is_image:
        raise ValueError("it requires images of shape (H, W) or (H, W, C)")
    if transform.mixes_samples and not spec.has_fixed_size:
        raise ValueError("it requires images of one size: put it after a crop or Resize((h, w))")
    if not isinstance(transform, Apply) and any(isinstance(t, Apply) for t in earlier):
        raise ValueError("Apply receives the finished batch, so it must come last")
    for name in (type(t).__name__ for t in earlier if t.mixes_samples and t.occludes_pixels):
        if transform.occludes_pixels:
            remedy = "use only one" if transform.mixes_samples else f"put it before {name}"
            raise ValueError(f"it would occlude pixels that {name}'s labels count: {remedy}")
    if transform.mixes_samples and sum(t.mixes_samples for t in earlier) >= _MAX_MIXING_TRANSFORMS:
        raise ValueError(f"a recipe may mix at most {_MAX_MIXING_TRANSFORMS} times")
    if transform.requires_value_range and spec.max_value is None:
        raise ValueError(
            "it requires pixels from 0 to 1: put it before Normalize, "
            "and scale floats before storing them"
        )


def create_kernel_spec(
    plan: TransformPlan,
    input_dtype: DType,
    scale: float,
    is_channels_first: bool,
    storage: ImageStorage,
) -> ImageKernelSpec | None:
    """Return the image kernel for a plan, or None if converting the rows is all that it takes."""
    spec, stages = plan.input_spec, plan.stages
    is_channels_first &= plan.output_spec.channel_count > 1
    is_dense = storage is ImageStorage.DENSE
    if is_dense and not (stages or is_channels_first):
        return None
    if (
        is_dense
        and not any(transform.is_spatial for transform in plan.transforms)
        and all(s.access_pattern is AccessPattern.POINTWISE and not s.branches for s in stages)
    ):  # One long row wastes no vector lanes.
        spec = spec._replace(height=1, width=spec.height * spec.width)
        stages = tuple(s._replace(input_size=spec[:2], output_size=spec[:2]) for s in stages)
    return ImageKernelSpec(
        input_dtype,
        spec[:3],
        scale,
        spec.compute_dtype,
        stages,
        spec.output_dtype,
        is_channels_first,
        storage=storage,
    )


def split_kernel_spec(spec: ImageKernelSpec, has_workspace: bool) -> list[ImageKernelSpec]:
    """Return one kernel for each image that a launch must materialize for the next one.

    The temporaries between them keep the compute dtype, so the result has the same bits. They are
    planar, so that adjacent threads access adjacent memory.
    """
    if has_workspace:  # It holds one sample, so mixing would compute the other one again.
        boundaries = _find_mixing_boundaries(spec.stages)
    else:
        spec = spec._replace(stages=_split_branches(spec.stages))
        boundaries = _find_boundaries(spec.stages)
    specs = []
    for start, stop in itertools.pairwise([0, *boundaries, len(spec.stages)]):
        stages = tuple(
            stage if has_workspace else stage._replace(materializes_input=False)
            for stage in spec.stages[start:stop]
        )
        part = spec._replace(stages=stages)
        if start:
            input_shape = *stages[0].input_size, spec.get_channel_count(start)
            part = part._replace(
                input_dtype=spec.compute_dtype,
                input_shape=input_shape,
                scale=1.0,
                storage=ImageStorage.DENSE,
                is_input_channels_first=True,
            )
        if stop < len(spec.stages):
            part = part._replace(output_dtype=spec.compute_dtype, is_channels_first=True)
        specs.append(part)
    return specs


def _split_branches(stages: Sequence[PlannedStage]) -> tuple[PlannedStage, ...]:
    """Return the stages, with each that has a boundary inside a branch repeated for each part.

    The repetitions have one RNG path, so they select the same branch.
    """
    result = list[PlannedStage]()
    for stage in stages:
        branches = list(map(_split_branches, stage.branches))
        keeps_shape = all(
            s.input_size == s.output_size and not (s.output_channel_count or s.compute_output_size)
            for branch in branches
            for s in branch
        )
        if not (any(branches) and keeps_shape) or stage.mixes_samples:
            result.append(stage)
            continue
        parts = [
            [branch[i:j] for i, j in itertools.pairwise([0, *_find_boundaries(branch), None])]
            for branch in branches
        ]
        for step in itertools.zip_longest(*parts, fillvalue=()):
            result.append(stage._replace(branches=step))
    return tuple(result)


def _find_mixing_boundaries(stages: Sequence[PlannedStage]) -> list[int]:
    """Return the indices of the mixing stages whose input is interpolated."""
    boundaries, is_interpolated = [], False
    for index, stage in enumerate(stages):
        if stage.mixes_samples and is_interpolated:
            boundaries.append(index)
            is_interpolated = False
        is_interpolated |= stage.access_pattern is AccessPattern.NEIGHBORHOOD
    return boundaries


def _find_boundaries(stages: Sequence[PlannedStage]) -> list[int]:
    """Return the indices of the stages that would otherwise repeat the work of earlier ones."""
    boundaries, patterns = [], set[AccessPattern]()  # Of the stages since the last boundary.
    for index, stage in enumerate(stages):
        if FieldKind.IMAGE not in dict(stage.emitters):
            continue
        if stage.access_pattern is AccessPattern.NEIGHBORHOOD:
            repeats_work = bool(patterns - {AccessPattern.COORDINATE})
        else:  # Reading the input twice is cheaper than a temporary, unless it is interpolated.
            reads_twice = stage.mixes_samples or stage.access_pattern is AccessPattern.REDUCTION
            repeats_work = reads_twice and AccessPattern.NEIGHBORHOOD in patterns
        if repeats_work and stage.input_size[0] is not None:  # A temporary has one size.
            boundaries.append(index)
            patterns.clear()
        patterns.add(stage.access_pattern)
    return boundaries
