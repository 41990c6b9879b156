"""Translating torchvision's transforms, v1 and v2, without importing torchvision.

A transform becomes ours of the same name, with the values of its constructor's arguments. Pixel
values among them are converted to our units.
"""

import copy
import importlib
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from datapipe.core.images import get_pixel_scale
from datapipe.core.schema import F32, U8, DType, Field, is_float
from datapipe.transforms.base import Transform
from datapipe.transforms.views import MultiView

_TENSOR_CONVERSIONS = "ToTensor", "PILToTensor", "ToImage"
_DTYPE_CONVERSIONS = "ToDtype", "ConvertImageDtype"
_CONTAINERS = "Compose", "Sequential", "ModuleList"
_COMBINATORS = "RandomApply", "RandomChoice", "RandomOrder"
_FLIP_DIRECTIONS = {"RandomHorizontalFlip": "horizontal", "RandomVerticalFlip": "vertical"}
_PIXEL_ARGUMENTS = "fill", "threshold", "value"
_REMEDY = "Remove it, and do its work on the batch with Apply(fn)"


def _get_torchvision_name(value: Any) -> str | None:
    """Return the class name of one of torchvision's own transforms. A subclass may do anything."""
    module, name = type(value).__module__, type(value).__name__
    is_container = module.startswith("torch.nn.") and name in _CONTAINERS
    return name if is_container or module.startswith("torchvision.transforms") else None


def is_translated(value: Any) -> bool:
    """Return whether a transform, or a list of them, contains one of torchvision's."""
    if isinstance(value, MultiView):
        value = value.recipes
    return (
        any(map(is_translated, value))
        if isinstance(value, tuple)
        else bool(_get_torchvision_name(value))
    )


def _flatten_containers(transforms: Iterable[Any]) -> list[Any]:
    flattened = []
    for transform in transforms:
        is_container = _get_torchvision_name(transform) in _CONTAINERS
        children = getattr(transform, "transforms", transform)
        flattened += _flatten_containers(children) if is_container else [transform]
    return flattened


def _converts_to_tensor(transforms: Iterable[Any]) -> bool:
    return any(
        any(map(_converts_to_tensor, transform.recipes))
        if isinstance(transform, MultiView)
        else _get_torchvision_name(transform) in _TENSOR_CONVERSIONS
        for transform in _flatten_containers(transforms)
    )


def translate_transforms(
    transforms: Sequence[Any], field: Field, dtype: "DType | None"
) -> tuple[tuple[Transform, ...], dict[str, Any]]:
    """Return our transforms, and the options that give batches in torchvision's form.

    Args:
        transforms: Any mix of torchvision's and ours.
        field: The stored images.
        dtype: That of the batches, or None if the transforms decide it.
    """
    if dtype is None:  # Units depend on the dtype, which the last conversion decides.
        translated, options = translate_transforms(transforms, field, F32)
        return (
            translate_transforms(transforms, field, U8)
            if options.get("dtype") == "uint8"
            else (translated, options)
        )
    translator = _Translator(field, dtype)
    translated = tuple(translator.translate_recipe(transforms))
    return translated, translator.options


class _Translator:
    """Follows the dtype and the scale that pixels would have in torchvision."""

    def __init__(self, field: Field, dtype: DType) -> None:
        self._field, self._dtype, self.options = field, dtype, dict[str, Any]()
        # The largest value of torchvision's integer pixels, or None for floats.
        self._max_integer = None if is_float(field.dtype) else self._get_max_integer(field.dtype)
        # torchvision's value of a pixel, divided by ours.
        self._factor = 1.0 if dtype == U8 else 1 / get_pixel_scale(field.dtype)
        self._is_tensor = False  # Whether a conversion has made it one.
        self._is_pil = self._is_unscaled = self._is_normalized = False
        self._channel_count: int | None = (*field.shape[2:], 1)[0]

    @staticmethod
    def _get_max_integer(dtype: DType) -> int:
        return 1 if dtype.kind == "b" else int(np.iinfo(dtype).max)

    def translate_recipe(
        self, transforms: Iterable[Any], is_converted_later: bool = False
    ) -> list[Transform]:
        """Translate transforms whose result is a batch, or the input of a conversion to tensors."""
        transforms, translated = _flatten_containers(transforms), []
        for index, transform in enumerate(transforms):
            self._is_pil = is_converted_later or _converts_to_tensor(transforms[index + 1 :])
            translated += self._translate(transform)
        if self._max_integer is None and self._factor != 1 and self._dtype != U8:
            # Before any `Apply`, which has no stages.
            index = next((i for i, t in enumerate(translated) if callable(t)), len(translated))
            translated.insert(index, self._create("Normalize", mean=0, std=1 / self._factor))
            self._factor, self._is_unscaled = 1.0, False
        return translated

    @staticmethod
    def _create(name: str, **arguments: Any) -> Transform:
        transform: Transform = _find_class(name)(**arguments)
        return transform

    def _translate(self, transform: Any) -> list[Transform]:
        translated = self._create_equivalents(transform)
        for result in translated:
            self._track_result(result)
        return translated

    def _track_result(self, transform: Transform) -> None:
        self._is_normalized |= transform.rescales_pixels
        self._channel_count = getattr(transform, "num_output_channels", self._channel_count)
        for child in transform.children:
            self._track_result(child)

    def _create_equivalents(self, transform: Any) -> list[Transform]:
        name = _get_torchvision_name(transform)
        if isinstance(transform, MultiView):
            return [self._translate_views(transform)]
        if isinstance(transform, Transform):
            if transform.rescales_pixels:  # It is in our units, and defines the result's.
                self._factor, self._max_integer, self._is_unscaled = 1.0, None, False
            return [transform]
        if name in ("Identity", "ToPureTensor") or (name == "RGB" and self._channel_count == 3):
            return []
        if name == "RGB" and self._channel_count == 1:
            return [self._create("Grayscale", num_output_channels=3)]
        if name in (*_TENSOR_CONVERSIONS, *_DTYPE_CONVERSIONS, "ToPILImage"):
            self._convert_pixels(name or "", transform)
            return []
        if name in _COMBINATORS:
            return [self._translate_combinator(name or "", transform)]
        if name in _FLIP_DIRECTIONS:
            return [self._create("RandomFlip", p=transform.p, direction=_FLIP_DIRECTIONS[name])]
        if not name or not _find_class(name):
            remedy = "Pass channels=3 to load" if name == "RGB" else _REMEDY
            raise TypeError(f"{transform!r:.200} has no equivalent in datapipe. {remedy}")
        translated = self._create(name, **self._read_arguments(name, transform))
        if translated.requires_value_range and self._is_unscaled:
            raise ValueError(
                f"{name} would clip floats that were not scaled: pass scale=True to ToDtype"
            )
        return [translated]

    def _translate_views(self, transform: MultiView) -> MultiView:
        translators = [copy.copy(self) for _ in transform.recipes]
        recipes = []
        for translator, recipe in zip(translators, transform.recipes, strict=True):
            translator.options = dict(self.options)
            recipes.append(translator.translate_recipe(recipe, self._is_pil))
        dtypes = {translator.options.get("dtype") for translator in translators} - {None}
        if len(dtypes) > 1 or len({(t._factor, t._max_integer) for t in translators}) > 1:
            raise ValueError("the recipes of a MultiView must all convert their pixels alike")
        vars(self).update(vars(translators[0]))
        self.options = {key: value for t in translators for key, value in t.options.items()}
        self._is_normalized = any(translator._is_normalized for translator in translators)
        if len({translator._channel_count for translator in translators}) > 1:
            self._channel_count = None
        return MultiView(recipes)

    def _translate_combinator(self, name: str, transform: Any) -> Transform:
        before, branches = (self._factor, self._max_integer), []
        channel_count = self._channel_count
        for child in transform.transforms:
            if name == "RandomChoice":
                self._channel_count = channel_count
            branches.append([t for c in _flatten_containers([child]) for t in self._translate(c)])
            if (self._factor, self._max_integer) != before:
                raise ValueError(
                    f"{child!r} changes the scale of pixels, so it cannot be in {name}"
                )
        arguments = {"p": transform.p} if hasattr(transform, "p") else {}
        children: Any = (
            [t for branch in branches for t in branch] if name == "RandomApply" else branches
        )
        return self._create(name, transforms=children, **arguments)

    def _convert_pixels(self, name: str, transform: Any) -> None:
        """Follow a conversion, which needs no work: kernels compute in floats throughout."""
        dtype_name, is_scaled = None, True
        if name == "ToPILImage":
            if transform.mode is not None:
                raise ValueError(f"ToPILImage's mode must be None, got {transform.mode!r}")
            dtype_name = "uint8"
        elif name == "ToTensor" and self._max_integer == 255:
            if self._is_tensor:
                raise ValueError("ToTensor does not scale a tensor: use ToDtype with scale=True")
            dtype_name = "float32"
        elif name in _DTYPE_CONVERSIONS and (dtype := _select_image_value(transform.dtype)):
            dtype_name = str(dtype).removeprefix("torch.")
            is_scaled = getattr(transform, "scale", True)
        if dtype_name and "float" in dtype_name:
            if self._max_integer:
                self._factor /= self._max_integer if is_scaled else 1
                self._is_unscaled = not is_scaled
            self._max_integer = None
        elif dtype_name == "uint8":
            if self._is_normalized:
                raise ValueError(f"{name} would overflow uint8 after Normalize: put it before that")
            is_fraction = not (
                self._max_integer or self._is_unscaled or is_float(self._field.dtype)
            )
            if is_fraction and not is_scaled:
                raise ValueError(f"{name} would truncate pixels from 0 to 1: pass scale=True")
            self._factor *= 255 / (self._max_integer or 1) if is_scaled else 1
            self._max_integer, self._is_unscaled = 255, False
        elif dtype_name:
            raise ValueError(f"{name}'s dtype must be uint8 or a float, got {dtype_name}")
        self._is_tensor = name != "ToPILImage"
        if self._is_tensor:
            # Integers that are not stored as uint8 are returned as floats.
            is_byte = self._max_integer == 255 and self._field.dtype == U8
            float_name = dtype_name if dtype_name and self._max_integer is None else "float32"
            dtype_name = "uint8" if is_byte else float_name
            self.options |= {"layout": "NCHW", "framework": "torch", "dtype": dtype_name}

    def _read_arguments(self, name: str, transform: Any) -> dict[str, Any]:
        accepted, arguments = inspect.signature(_find_class(name)).parameters, {}
        for key, parameter in inspect.signature(type(transform)).parameters.items():
            value = getattr(transform, key, getattr(transform, f"_{key}", parameter.empty))
            if key in accepted and value is not parameter.empty:
                arguments[key] = value
            elif key == "num_classes":
                self.options |= {} if value is None else {key: value}
            elif key != "inplace" and not _is_default(key, value, parameter.default):
                raise ValueError(f"{name}'s {key}={value!r} is not supported. {_REMEDY}")
        self._convert_arguments(name, arguments, is_v2=".v2" in type(transform).__module__)
        if "antialias" in accepted:  # Warps never are, and Pillow's resizing always is.
            is_resize = "antialias" in arguments
            arguments["antialias"] = is_resize and bool(self._is_pil or arguments["antialias"])
            if is_resize and self._is_pil and _get_mode(arguments["interpolation"]) == "nearest":
                arguments["interpolation"] = "nearest-exact"
        return arguments

    def _convert_arguments(self, name: str, arguments: dict[str, Any], is_v2: bool) -> None:
        if name == "RandomCrop" and is_v2 and arguments["padding"]:
            left, right, top, bottom = arguments["padding"]
            arguments["padding"] = left, top, right, bottom
        if name == "RandomErasing" and (
            arguments["value"] is None or isinstance(arguments["value"], str)
        ):
            if self._factor != 1:
                raise ValueError(
                    "RandomErasing's value='random' must come after ToTensor or ToDtype"
                )
            arguments["value"] = "random"
        factors = dict.fromkeys(_PIXEL_ARGUMENTS, self._factor)
        if name == "Normalize":
            if self._max_integer:
                raise ValueError("Normalize requires floats: put ToTensor or ToDtype before it")
            factors = dict.fromkeys(["mean", "std"], self._factor)
            self._factor, self._is_unscaled = 1.0, False
        elif name == "GaussianNoise":  # These are fractions of white, also for integers.
            white = self._factor * (255 if self._dtype == U8 else 1)
            factors = dict.fromkeys(["mean", "sigma"], white / (self._max_integer or 1))
        for key in factors.keys() & arguments:
            if not isinstance(value := _select_image_value(arguments[key]), str):
                values = np.asarray(0 if value is None else value, np.float64)
                arguments[key] = (values / factors[key]).tolist()


def _find_class(name: str) -> Any:
    package = importlib.import_module("datapipe")  # The public names are the list of transforms.
    found = getattr(package, name, None)
    return found if isinstance(found, type) and issubclass(found, Transform) else None


def _get_mode(interpolation: Any) -> Any:
    return getattr(interpolation, "value", interpolation)


def _is_default(key: str, value: Any, default: Any) -> bool:
    if key == "labels_getter":  # The constructor replaces "default" by a function.
        return getattr(value, "__name__", "") == "_find_labels_default_heuristic"
    return bool(np.array_equal(value, default))


def _select_image_value(value: Any) -> Any:
    """Return the entry for images, if a value is a dict by the type of the input."""
    if not isinstance(value, Mapping):
        return value
    by_name = {getattr(key, "__name__", key): item for key, item in value.items()}
    for key in "Image", "Tensor", "others":
        if key in by_name:
            return by_name[key]
    raise ValueError(f"{value!r} has no entry for images")
