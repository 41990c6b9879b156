"""The options of a data set, validated when they are set."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple, TypedDict

import numpy as np

from datapipe.core.images import validate_layout
from datapipe.core.labels import validate_class_names
from datapipe.core.schema import F32, DType, Field, FieldKind
from datapipe.core.validation import get_bfloat16, validate_boolean, validate_integer
from datapipe.devices import find_device
from datapipe.devices.device import Device
from datapipe.devices.frameworks import find_framework
from datapipe.devices.frameworks.framework import Framework
from datapipe.pipeline.sampling import validate_weights
from datapipe.transforms.base import Transform
from datapipe.transforms.translation import is_translated, translate_transforms
from datapipe.transforms.views import MultiView

_DTYPE_NAMES = ("float32", "float16", "bfloat16", "float64", "uint8")
_ANY_IMAGES = Field(FieldKind.IMAGE, F32, (None, None, 3))


class Options(TypedDict, total=False):
    """The keyword options that every way of creating a data set takes."""

    fields: Sequence[str] | None
    one_hot: bool
    num_classes: int | None
    class_names: Sequence[str] | None
    dtype: Any
    reshape: bool
    layout: str
    transforms: Any
    eval_transforms: Any
    seed: int | None
    weights: Any
    device: Any
    framework: str | None


class ResolvedOptions(NamedTuple):
    """Options that have been validated, with their defaults filled in."""

    fields: tuple[str, ...] | None
    one_hot: bool
    num_classes: int | None
    class_names: tuple[str, ...] | None
    dtype: DType
    reshape: bool
    layout: str
    transforms: tuple[Transform, ...]
    eval_transforms: tuple[Transform, ...] | None
    seed: int
    weights: Any
    device: Device
    framework: Framework
    is_seed_generated: bool
    is_evaluation: bool = False
    explicit_names: frozenset[str] = frozenset()  # Translated transforms do not change these.
    # The given value of each recipe that has torchvision's transforms, by the option's name.
    untranslated: Mapping[str, tuple[Any, ...]] = {}

    def to_dict(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in _OPTION_NAMES}
        return {
            **options,
            **self.untranslated,
            "device": self.device.name,
            "framework": self.framework.name,
        }

    def replace_options(self, options: Mapping[str, Any]) -> "ResolvedOptions":
        updated = resolve_options({**self.to_dict(), **options})
        has_new_recipe = "transforms" not in options and options.get("eval_transforms") is not None
        if self.is_evaluation and has_new_recipe:
            updated = updated._use_eval_transforms()
        is_random = updated.weights is not None or any(t.is_random for t in updated.transforms)
        return updated._replace(
            is_seed_generated=(updated if "seed" in options else self).is_seed_generated,
            is_evaluation=self.is_evaluation and not is_random,
            explicit_names=self.explicit_names.union(options),
        )

    def for_evaluation(self, derived_transforms: tuple[Transform, ...]) -> "ResolvedOptions":
        """Return the options of an evaluation set. Its recipe is `eval_transforms`, if given."""
        options = self._replace(weights=None, is_evaluation=True)
        if self.eval_transforms is not None and not self.is_evaluation:
            return options._use_eval_transforms()
        if "transforms" in self.untranslated and not any(t.is_random for t in self.transforms):
            return options
        untranslated = {k: v for k, v in self.untranslated.items() if k != "transforms"}
        return options._replace(transforms=derived_transforms, untranslated=untranslated)

    def _use_eval_transforms(self) -> "ResolvedOptions":
        recipe = self.untranslated.get("eval_transforms")
        untranslated = dict.fromkeys(_RECIPE_NAMES, recipe) if recipe else {}
        return self._replace(transforms=self.eval_transforms or (), untranslated=untranslated)

    def translate_recipes(self, field: Field) -> "ResolvedOptions":
        """Return the options with torchvision's transforms translated for these stored images."""
        if not self.untranslated:
            return self
        dtype, values = self.dtype if "dtype" in self.explicit_names else None, self.to_dict()
        for name in sorted(self.untranslated, key=_RECIPE_NAMES.index):
            values[name], implied = translate_transforms(self.untranslated[name], field, dtype)
            if name == "transforms":
                values |= {k: v for k, v in implied.items() if k not in self.explicit_names}
                dtype = dtype or (None if "dtype" in implied else self.dtype)
        flags = {
            name: getattr(self, name) for name in ResolvedOptions._fields[len(_OPTION_NAMES) :]
        }
        return resolve_options(values)._replace(**flags)


_OPTION_NAMES = tuple(Options.__annotations__)
_RECIPE_NAMES = "transforms", "eval_transforms"


def resolve_options(options: Mapping[str, Any]) -> ResolvedOptions:
    for name in options:
        if name not in _OPTION_NAMES:
            raise TypeError(f"unknown option {name!r}; the options are {', '.join(_OPTION_NAMES)}")
    num_classes = options.get("num_classes")
    names = validate_class_names("class_names", options.get("class_names"))
    if num_classes is not None:
        num_classes = validate_integer("num_classes", num_classes, 1)
        if names is not None and len(names) != num_classes:
            raise ValueError(
                f"num_classes is {num_classes}, but there are {len(names)} class_names"
            )
    seed, layout = options.get("seed"), validate_layout("layout", options.get("layout", "NHWC"))
    device = find_device(options.get("device", "cpu"))
    dtype = _validate_dtype(options.get("dtype", "float32"))
    framework = find_framework(options.get("framework"), device)
    if framework.get_canonical_dtype(dtype) != dtype:
        raise ValueError(f"JAX would narrow dtype='{dtype}': enable jax_enable_x64 first")
    recipes = {n: _list_transforms(options[n]) for n in _RECIPE_NAMES if options.get(n) is not None}
    untranslated = {n: copy.deepcopy(r) for n, r in recipes.items() if is_translated(r)}
    for name, recipe in untranslated.items():  # Until the images are known, this only validates.
        recipes[name] = translate_transforms(recipe, _ANY_IMAGES, F32)[0]
    return ResolvedOptions(
        fields=_validate_fields(options.get("fields")),
        one_hot=validate_boolean("one_hot", options.get("one_hot", False)),
        num_classes=num_classes,
        class_names=names,
        dtype=dtype,
        reshape=validate_boolean("reshape", options.get("reshape", False)),
        seed=generate_seed() if seed is None else validate_integer("seed", seed, 0, 2**64 - 1),
        is_seed_generated=seed is None,
        layout=layout,
        transforms=_validate_transforms(recipes.get("transforms", ())),
        eval_transforms=_validate_eval_transforms(recipes.get("eval_transforms")),
        weights=validate_weights(options.get("weights")),
        device=device,
        framework=framework,
        explicit_names=frozenset(options),
        untranslated=untranslated,
    )


def generate_seed() -> int:
    return int.from_bytes(os.urandom(8)) >> 1  # It fits int64, so other libraries take it too.


def _list_transforms(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, Set) else (value,)


def _validate_transforms(transforms: tuple[Any, ...]) -> tuple[Transform, ...]:
    for transform in transforms:
        for recipe in transform.recipes if isinstance(transform, MultiView) else ():
            _validate_transforms(recipe)
        if not isinstance(transform, Transform):
            raise TypeError(
                f"transforms must be a list of datapipe's or torchvision's transforms, "
                f"got {transform!r} in it. Apply(fn) runs any function on a batch"
            )
    return tuple(map(copy.copy, transforms))


def _validate_eval_transforms(value: Any) -> tuple[Transform, ...] | None:
    transforms = None if value is None else _validate_transforms(value)
    for transform in transforms or ():
        if transform.is_random:
            raise ValueError(f"eval_transforms must not be random, got {transform!r} in it")
    return transforms


def _validate_fields(value: Any) -> tuple[str, ...] | None:
    if value is None:
        return None
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str | Set) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"fields must be a tuple of one or more names, got {value!r}")
    if len(set(names)) < len(names):
        raise ValueError(f"fields must be distinct, got {value!r}")
    return tuple(map(str, names))


def _validate_dtype(value: Any) -> DType:
    """Accept NumPy's, TensorFlow's, torch's and JAX's names for a dtype."""
    name = np.dtype(value).name if isinstance(value, type) else getattr(value, "name", str(value))
    name = name.removeprefix("torch.")
    if name not in _DTYPE_NAMES:
        raise ValueError(f"dtype must be one of {', '.join(_DTYPE_NAMES)}, got {value!r}")
    return get_bfloat16() if name == "bfloat16" else np.dtype(name)
