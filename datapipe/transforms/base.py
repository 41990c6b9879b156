"""The base class of transforms, and the validation of their arguments."""

import inspect
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from datapipe.core.schema import DType
from datapipe.core.validation import to_host_array, validate_integer
from datapipe.transforms.stage import Stage


class ImageSpec(NamedTuple):
    """What is known about the samples that enter a transform."""

    height: Any  # An int, or None if the size varies by sample.
    width: Any
    channel_count: int
    compute_dtype: DType
    output_dtype: DType
    max_value: float | None  # The pixels range from 0 to this, if that is known.
    is_range_verified: bool = False  # Otherwise `max_value` is an assumption about floats or a Map.

    @property
    def verified_max_value(self) -> float | None:
        return self.max_value if self.is_range_verified else None

    @property
    def has_fixed_size(self) -> bool:
        return self.height is not None

    def broadcast_to_channels(self, name: str, values: Sequence[float]) -> tuple[float, ...]:
        """Return one value for each channel. Raise `ValueError` unless there are 1 or as many."""
        if len(values) not in (1, self.channel_count):
            raise ValueError(
                f"{name} has {len(values)} values, for {self.channel_count} channel(s)"
            )
        return tuple(values) * (self.channel_count // len(values))

    def broadcast_fill(self, fill: Sequence[float]) -> tuple[float, ...]:
        """Return a fill value for each channel. Raise `ValueError` if the dtype cannot hold it."""
        if self.output_dtype == np.uint8 and not all(0 <= value <= 255 for value in fill):
            raise ValueError(f"for dtype='uint8', fill must be from 0 to 255, got {fill}")
        return self.broadcast_to_channels("fill", fill)


class Transform:
    """A step of a recipe. It stores each validated argument under the argument's name.

    The `validate_` methods take an argument's name and value, and return the value in a normal
    form. They raise `TypeError` or `ValueError`, naming the transform and the argument.
    """

    is_random = False  # Evaluation sets omit it.
    is_spatial = True  # It requires samples that are images.
    moves_pixels = False
    occludes_pixels = False
    mixes_samples = False
    produces_soft_labels = False
    requires_value_range = False  # Planning fails unless `ImageSpec.max_value` is known.
    preserves_value_range = True
    is_scale_invariant = False  # It does the same to an image that was decoded at a reduced size.
    children: Sequence["Transform"] = ()  # The transforms that a combinator holds.

    @property
    def required_resolution(self) -> tuple[int, int, int] | None:
        """For a transform that resizes, the input (height, width, area) that loses no detail."""
        return None

    @property
    def depends_on_layout(self) -> bool:
        """Whether the result would differ if the channels were another axis."""
        return self.is_spatial

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        """Return the stages for samples of `spec`, or raise `ValueError` with the reason."""
        raise NotImplementedError(f"{type(self).__name__} must define build_stages(spec)")

    def get_evaluation_transforms(self, spec: ImageSpec) -> Sequence["Transform"]:
        """Return deterministic transforms that give the same output size."""
        return [] if self.is_random else [self]

    def __repr__(self) -> str:
        arguments = [
            f"{name}={getattr(self, name)!r}"
            for name, parameter in inspect.signature(type(self)).parameters.items()
            if hasattr(self, name) and not _is_default(getattr(self, name), parameter.default)
        ]
        return f"{type(self).__name__}({', '.join(arguments)})"

    def validate_float(
        self, name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf
    ) -> float:
        """Return a finite number from `minimum` to `maximum`."""
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{self._qualify_name(name)} must be a number, got {value!r}")
        if not (math.isfinite(value) and minimum <= float(value) <= maximum):
            expected = "finite" + f" and from {minimum:g} to {maximum:g}" * (minimum > -math.inf)
            raise ValueError(f"{self._qualify_name(name)} must be {expected}, got {value!r}")
        return float(value)

    def validate_floats(
        self, name: str, value: Any, *limits: float, counts: Sequence[int] = ()
    ) -> tuple[float, ...]:
        """Return one or more numbers within `limits`: as many as one of `counts`, if given."""
        items = np.ravel(to_host_array(name, value)).tolist()
        self._check_count(name, value, len(items), counts)
        return tuple(self.validate_float(name, item, *limits) for item in items)

    def validate_range(self, name: str, value: Any, *limits: float) -> tuple[float, float]:
        """Return a (min, max) pair within `limits`."""
        low, high = self.validate_floats(name, value, *limits, counts=[2])
        if low > high:
            raise ValueError(f"{self._qualify_name(name)} must be (min, max), got {value!r}")
        return low, high

    def validate_sizes(
        self, name: str, value: Any, minimum: int = 1, counts: Sequence[int] = (1, 2)
    ) -> tuple[int, ...]:
        """Return as many integers as one of `counts`, repeated up to the last of `counts`."""
        items = list(value) if np.ndim(value) else [value]
        self._check_count(name, value, len(items), counts)
        sizes = tuple(validate_integer(self._qualify_name(name), item, minimum) for item in items)
        return sizes * (counts[-1] // len(items))

    def validate_choice(self, name: str, value: Any, choices: Sequence[str]) -> str:
        """Return one of `choices`."""
        if value not in choices:
            expected = f"one of {', '.join(choices)}"
            raise ValueError(f"{self._qualify_name(name)} must be {expected}, got {value!r}")
        return str(value)

    def _check_count(self, name: str, value: Any, count: int, counts: Sequence[int]) -> None:
        if not count or (counts and count not in counts):
            expected = " or ".join(map(str, counts)) or "1 or more"
            raise ValueError(f"{self._qualify_name(name)} takes {expected} values, got {value!r}")

    def _qualify_name(self, name: str) -> str:
        return f"{type(self).__name__}'s {name}"


def _is_default(value: Any, default: Any) -> bool:
    if isinstance(value, tuple) and not isinstance(default, tuple):  # Validation repeated it.
        return all(item == default for item in value)
    return bool(np.array_equal(value, default))
