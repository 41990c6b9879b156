"""`MultiView`: several recipes for one image. The pipeline plans a kernel for each view."""

import copy
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any, NamedTuple

from datapipe.transforms.base import ImageSpec, Transform
from datapipe.transforms.kernel_spec import VIEW_INDEX
from datapipe.transforms.planner import TransformPlan
from datapipe.transforms.stage import Stage
from datapipe.transforms.user_functions import Apply

MAX_VIEWS = 64


class MultiView(Transform):
    """Make the image a tuple of batches, one for each recipe. A photo is decoded once for all.

    Each view draws its own random parameters, also if recipes are equal. Transforms before and
    after this one apply to every view with the same parameters.

    Args:
        recipes: For each view, a list of transforms or a torchvision `Compose`.
    """

    is_spatial = False

    def __init__(self, recipes: Iterable[Any]) -> None:
        if not _is_list(recipes):
            raise TypeError(f"MultiView's recipes must be a list of recipes, got {recipes!r}")
        self.recipes = tuple(
            tuple(map(copy.copy, recipe if _is_list(recipe) else [recipe])) for recipe in recipes
        )
        if not 1 <= len(self.recipes) <= MAX_VIEWS:
            raise ValueError(f"MultiView takes 1 to {MAX_VIEWS} recipes, got {len(self.recipes)}")
        transforms = [t for recipe in self.recipes for t in recipe if isinstance(t, Transform)]
        for transform in transforms:
            if isinstance(transform, MultiView) or _is_shared_by_views(transform):
                raise ValueError(f"{transform!r} cannot be part of a view: put it after MultiView")
        self.is_random = any(transform.is_random for transform in transforms)

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        raise ValueError("it must be in the recipe itself, and only once")


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, Set | str)


def _is_shared_by_views(transform: Transform) -> bool:
    return isinstance(transform, Apply) or transform.produces_soft_labels or transform.mixes_samples


class View(NamedTuple):
    """The whole recipe of one view."""

    view_index: int | None  # None if the recipe has no `MultiView`.
    transforms: tuple[Transform, ...]
    own_indices: range = range(0)  # Of the transforms that come from the view's own recipe.

    def assign_rng_paths(self, plan: TransformPlan) -> TransformPlan:
        """Key each stage by its transform's path in the recipe, and not its index in the view."""
        if self.view_index is None:
            return plan
        start, stop, stages = self.own_indices.start, self.own_indices.stop, []
        for stage in plan.stages:
            index, *ordinals = stage.rng_path
            path = [index if index < start else index - stop + start + 1]
            if index in self.own_indices:
                path = [start, VIEW_INDEX, index - start]
            stages.append(stage._replace(rng_path=(*path, *ordinals)))
        return plan._replace(stages=tuple(stages))


def iterate_views(transforms: Sequence[Transform]) -> Iterator[View]:
    for start, transform in enumerate(transforms):
        if isinstance(transform, MultiView):
            for index, recipe in enumerate(transform.recipes):
                flattened = *transforms[:start], *recipe, *transforms[start + 1 :]
                yield View(index, flattened, range(start, start + len(recipe)))
            return
    yield View(None, tuple(transforms))


def join_evaluation_transforms(plans: Sequence[TransformPlan]) -> tuple[Transform, ...]:
    """Return the evaluation recipe of a `MultiView`, from the plans of its views."""
    recipes = [[t for t in p.evaluation_transforms if not _is_shared_by_views(t)] for p in plans]
    return MultiView(recipes), *filter(_is_shared_by_views, plans[0].evaluation_transforms)
