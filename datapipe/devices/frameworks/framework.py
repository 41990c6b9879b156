"""The interface to a consumer's array library. The base class returns NumPy and CuPy arrays."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from datapipe.core.schema import DType
from datapipe.devices.device import Allocator, Array, Device

_NULL_CONTEXT = contextlib.nullcontext()


class Framework:
    name: str | None = None

    def __init__(self, device: Device) -> None:
        self.device = device
        self.get_stream_id = device.get_stream_id

    def get_canonical_dtype(self, dtype: DType) -> DType:
        """Return the dtype that the framework converts `dtype` to."""
        return dtype

    def use_stream(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which the device uses the framework's current stream."""
        return _NULL_CONTEXT

    def allocate_output(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Return uninitialized memory that a kernel writes and `export_array` accepts."""
        return self.device.empty(shape, dtype)

    def create_allocator(self, row_shape: tuple[int, ...], dtype: DType) -> Allocator:
        """Return `allocate_output` for repeated calls that differ only in their row count."""
        return self.device.create_allocator(row_shape, dtype)

    def export_array(self, array: Array) -> Any:
        """Return an output as the framework's array."""
        return array

    def export_batches(self, array: Array, batch_size: int) -> Sequence[Any]:
        """Export a contiguous array as batches. `batch_size` must divide its length."""
        if type(array) is np.ndarray:  # Iteration creates views twice as fast as slicing.
            return list(array.reshape(-1, batch_size, *array.shape[1:]))
        return [array[start : start + batch_size] for start in range(0, len(array), batch_size)]

    def import_array(self, array: Any, is_output: bool = False) -> Array:
        """Return a NumPy or CuPy view of the framework's array, writable if `is_output`."""
        return array

    def export_result(self, result: Array, argument: Any) -> Any:
        """Return the result of an array function with the type and device of `argument`."""
        return result
