"""Arithmetic on image sizes, which gives the same results for each of their representations.

A size is an int if all samples share it. Otherwise it is an int32 `Value` in a kernel, and an
int64 array on the host.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from datapipe.core.schema import F64, I32
from datapipe.kernels.language.values import Value, as_value, maximum, minimum

Size: TypeAlias = Any
_MAX_SIZE = 1 << 30


class Region(NamedTuple):
    """The pixels of rows `range(top, bottom)` and columns `range(left, right)`."""

    top: Size
    left: Size
    bottom: Size
    right: Size

    def shift(self, y: Size, x: Size) -> "Region":
        return Region(self.top + y, self.left + x, self.bottom + y, self.right + x)

    def clip(self, height: Size, width: Size) -> "Region":
        """Return the part within an image, or else the nearest row or column of the image."""
        top, left = (
            min_size(max_size(start, 0), length - 1)
            for start, length in [(self.top, height), (self.left, width)]
        )
        bottom, right = min_size(self.bottom, height), min_size(self.right, width)
        return Region(top, left, max_size(bottom, top + 1), max_size(right, left + 1))


def min_size(first: Size, second: Size) -> Size:
    return _select_size(first, second, minimum, np.minimum)


def max_size(first: Size, second: Size) -> Size:
    return _select_size(first, second, maximum, np.maximum)


def _select_size(first: Size, second: Size, kernel_function: Any, host_function: Any) -> Size:
    for value, other in (first, second), (second, first):
        if isinstance(value, Value):
            return kernel_function(value, other)
    result = host_function(first, second)
    return result if result.ndim else result.item()


def size_to_float(size: Size) -> Any:
    return size.cast(F64) if isinstance(size, Value) else size * 1.0


def truncate_to_size(number: Any) -> Size:
    """Return a float64 rounded toward zero, and limited so that it fits int32."""
    number = min_size(number, _MAX_SIZE)
    if isinstance(number, Value):
        return number.cast(I32)
    return number.astype(np.int64) if isinstance(number, np.ndarray) else int(number)


def round_to_size(number: Any) -> Size:
    """Return a nonnegative float64 rounded to the nearest integer, with ties to even."""
    return truncate_to_size((number + 2.0**52) - 2.0**52)


def as_int32(size: Size) -> Value:
    return as_value(size, I32)
