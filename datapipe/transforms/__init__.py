"""The transforms, each beside its kernel body, and the API for writing new ones.

A `Transform` validates its arguments and builds `Stage` objects. A stage's functions run while a
kernel is compiled, on symbolic `Value` objects, and the same code runs on every device.
"""

from datapipe.core.schema import F32, F64, I32, I64, FieldKind
from datapipe.kernels.language.values import Value, clamp, constant, maximum, minimum, where
from datapipe.kernels.math_functions import exp, log, sin_cos
from datapipe.kernels.operations import absolute, floor, sqrt
from datapipe.kernels.rng import RandomGenerator
from datapipe.transforms.base import ImageSpec, Transform
from datapipe.transforms.sizes import Region, max_size, min_size
from datapipe.transforms.stage import AccessPattern, LazyImage, Stage, StageContext

__all__ = [
    "F32",
    "F64",
    "I32",
    "I64",
    "AccessPattern",
    "FieldKind",
    "ImageSpec",
    "LazyImage",
    "RandomGenerator",
    "Region",
    "Stage",
    "StageContext",
    "Transform",
    "Value",
    "absolute",
    "clamp",
    "constant",
    "exp",
    "floor",
    "log",
    "max_size",
    "maximum",
    "min_size",
    "minimum",
    "sin_cos",
    "sqrt",
    "where",
]
