"""Transforms that select among other transforms, for each sample.

A combinator is a stage with branches, whose first parameter is the index of the drawn branch.
"""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any

from datapipe.core.schema import I32, FieldKind
from datapipe.kernels.language.values import Value, constant, where
from datapipe.kernels.rng import RandomGenerator
from datapipe.transforms.base import ImageSpec, Transform
from datapipe.transforms.planner import TransformPlan, build_transform_plan
from datapipe.transforms.stage import AccessPattern, LabelReader, LazyImage, Stage, StageContext
from datapipe.transforms.user_functions import Apply

_MAX_CHOICES, _MAX_ORDERED = 64, 6  # Every step of an order compiles every transform.
_FLAGS = (
    "is_spatial",
    "moves_pixels",
    "occludes_pixels",
    "mixes_samples",
    "produces_soft_labels",
    "requires_value_range",
)


class _Combinator(Transform):
    is_random = True

    def _validate_branches(self, transforms: Any, max_count: int) -> None:
        """Store the elements, each a transform or a list of them, and derive the flags."""
        name = self._qualify_name("transforms")
        if not isinstance(transforms, Iterable) or isinstance(transforms, Set | str):
            raise TypeError(f"{name} must be a list, got {transforms!r}")
        self.transforms = [
            list(map(copy.copy, t)) if isinstance(t, list | tuple) else copy.copy(t)
            for t in transforms
        ]
        self._branches = [t if isinstance(t, list) else [t] for t in self.transforms]
        if len(self._branches) > max_count:
            raise ValueError(f"{name} may have {max_count} elements, got {len(self._branches)}")
        self.children = list(itertools.chain.from_iterable(self._branches))
        for child in self.children:
            if not isinstance(child, Transform) or isinstance(child, Apply):
                raise TypeError(
                    f"{name} must be datapipe's transforms, other than Apply, got {child!r}"
                )
        for flag in _FLAGS:
            setattr(self, flag, any(getattr(child, flag) for child in self.children))
        self.preserves_value_range = all(child.preserves_value_range for child in self.children)
        self.is_scale_invariant = all(child.is_scale_invariant for child in self.children)

    @property
    def depends_on_layout(self) -> bool:
        return any(child.depends_on_layout for child in self.children)

    def _create_stage(
        self,
        spec: ImageSpec,
        branches: Sequence[Sequence[Transform]],
        sample_index: Callable[..., Value],
        arguments: tuple[int, ...],
        parameters: Sequence[float],
    ) -> list[Stage]:
        plans = [_plan_branch(branch, spec) for branch in branches]
        output_shapes = list(dict.fromkeys(plan.output_spec[:3] for plan in plans))
        stages = [stage for plan in plans for stage in plan.stages]
        is_size_drawn = output_shapes[0][0] is None and any(s.compute_output_size for s in stages)
        if len(output_shapes) > 1 or is_size_drawn:
            raise ValueError(
                "every choice must give images of one shape, "
                f"got {' and '.join(map(str, output_shapes))}"
            )
        parameters, planned_branches = list(parameters), []
        for plan in plans:
            offset = len(parameters)
            planned_branches.append(
                tuple(s._replace(parameter_offset=s.parameter_offset + offset) for s in plan.stages)
            )
            parameters += plan.runtime_parameters
        patterns = {stage.access_pattern for stage in stages} - {AccessPattern.POINTWISE}
        pattern = AccessPattern.REDUCTION if patterns else AccessPattern.POINTWISE
        [(height, width, channel_count)] = output_shapes
        keeps_shape = output_shapes[0] == spec[:3]
        stage = Stage(
            AccessPattern.NEIGHBORHOOD if patterns - {pattern} else pattern,
            {kind: _EMITTERS[kind] for stage in stages for kind, _ in stage.emitters},
            _sample_branch,
            (sample_index, arguments, len(plans), keeps_shape),
            parameters,
            None if keeps_shape else (height, width),
            sum(stage.cost for stage in stages) // len(plans),
            output_channel_count=None if channel_count == spec.channel_count else channel_count,
            branches=tuple(planned_branches),
        )
        return [stage] if stages else []


def _plan_branch(transforms: Sequence[Transform], spec: ImageSpec) -> TransformPlan:
    return build_transform_plan(transforms, spec, spec[:3])


def _sample_branch(
    rng: RandomGenerator,
    context: StageContext,
    sample_index: Callable[..., Value],
    arguments: tuple[int, ...],
    branch_count: int,
    keeps_shape: bool,
) -> Sequence[Any]:
    return sample_index(rng, context, *arguments), branch_count, keeps_shape


def _select_image(
    context: StageContext, image: LazyImage, index: Value, branch_count: int, keeps_shape: bool
) -> LazyImage:
    def emit_branch(branch_index: int, branch_context: StageContext, source: LazyImage) -> Any:
        return branch_context.emit_branch(branch_index, source)

    cases = [(index == n, functools.partial(emit_branch, n)) for n in range(branch_count)]
    return context.select_image(image, cases, has_default=keeps_shape)


def _select_rows(
    context: StageContext, read: LabelReader, index: Value, branch_count: int, _: bool
) -> LabelReader:
    readers = [context.emit_branch(n, read) for n in range(branch_count)]

    def read_selected(first: Value, lanes: int) -> Value:
        result = read(first, lanes)
        for branch_index, reader in enumerate(readers):
            if reader is not read:
                result = where(index == branch_index, reader(first, lanes), result)
        return result

    return read_selected


_EMITTERS: dict[FieldKind, Callable[..., Any]] = {
    FieldKind.IMAGE: _select_image,
    FieldKind.CLASS_LABEL: _select_rows,
    FieldKind.ARRAY: _select_rows,
}


def _sample_choice(rng: RandomGenerator, context: StageContext, threshold_count: int) -> Value:
    """Return how many of the cumulative probabilities a uniform value reaches."""
    value = rng.sample_unit_interval()
    thresholds = context.load_parameters(threshold_count)
    return sum(((value >= threshold).cast(I32) for threshold in thresholds), constant(0, I32))


class RandomApply(_Combinator):
    """Apply a sequence of transforms, or none of them.

    Args:
        transforms: Together they must keep the image's shape.
        p: The probability for each sample. Unless it is 1, evaluation omits them.
    """

    def __init__(self, transforms: Any, p: float = 0.5) -> None:
        self._validate_branches(transforms, _MAX_CHOICES)
        self.p = self.validate_float("p", p, 0, 1)

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        branches = [self.children, []][: 1 + (self.p < 1)]
        return self._create_stage(spec, branches, _sample_choice, (1,), [self.p])

    def get_evaluation_transforms(self, spec: ImageSpec) -> Sequence[Transform]:
        return _plan_branch(self.children, spec).evaluation_transforms if self.p == 1 else []


class RandomChoice(_Combinator):
    """Apply one of several transforms.

    Args:
        transforms: Each is a transform or a list of them. All must give the same shape.
        p: A weight for each. The default is equal weights.
    """

    def __init__(self, transforms: Any, p: Any = None) -> None:
        self._validate_branches(transforms, _MAX_CHOICES)
        count = len(self._branches)
        self.p = None if p is None else self.validate_floats("p", p, 0, counts=[count])
        if not sum(self.p or [count]):
            raise ValueError(f"RandomChoice requires a transform with a positive weight, got p={p}")

    @property
    def required_resolution(self) -> tuple[int, int, int] | None:
        firsts = [next((t for t in b if not t.is_scale_invariant), None) for b in self._branches]
        resolutions = [first and first.required_resolution for first in firsts]
        if not all(resolutions):
            return None
        height, width, area = map(max, zip(*resolutions, strict=True))
        return height, width, area

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        *sums, total = itertools.accumulate(self.p or [1.0] * len(self._branches))
        thresholds = [value / total for value in sums]
        return self._create_stage(spec, self._branches, _sample_choice, (len(sums),), thresholds)

    def get_evaluation_transforms(self, spec: ImageSpec) -> Sequence[Transform]:
        """Return the most probable choice if omitting it would change the shape or the scale."""
        plan = _plan_branch(self._branches[self.p.index(max(self.p)) if self.p else 0], spec)
        is_required = plan.output_spec[:3] != spec[:3] or not self.preserves_value_range
        return plan.evaluation_transforms if is_required else []


class RandomOrder(_Combinator):
    """Apply every transform, in a random order. Evaluation keeps the given order.

    Args:
        transforms: Each is a transform or a list of them, and must keep the image's shape.
    """

    def __init__(self, transforms: Any) -> None:
        self._validate_branches(transforms, _MAX_ORDERED)
        if self.mixes_samples:
            raise ValueError("RandomOrder's transforms must not mix samples: put mixing after it")

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        count = len(self._branches)
        if not self.preserves_value_range:  # Any of them may come after the one that loses it.
            spec = spec._replace(max_value=None)
        stages = [
            dataclasses.replace(stage, repeats_draws=True)
            for step in range(count)
            for stage in self._create_stage(spec, self._branches, _sample_order, (count, step), [])
        ]
        if count > 1 and any(stage.output_size for stage in stages):
            raise ValueError("each of its transforms must keep the shape of the image")
        return stages

    def get_evaluation_transforms(self, spec: ImageSpec) -> Sequence[Transform]:
        return _plan_branch(self.children, spec).evaluation_transforms


def _sample_order(rng: RandomGenerator, context: StageContext, count: int, step: int) -> Value:
    """Return element `step` of a permutation, which inserts each element at a random position."""
    index, position = constant(0, I32), constant(step, I32)
    for element in range(count - 1, 0, -1):  # Undo the insertions, last first.
        inserted = rng.sample_integer(element + 1)
        index = where((index == 0) & (inserted == position), element, index)
        position = position - (inserted < position).cast(I32)
    return index
