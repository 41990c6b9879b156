"""Batches as JAX arrays. They are uncommitted, so that they combine with sharded parameters."""

import collections
import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from datapipe.core.schema import DType
from datapipe.devices.cuda import CudaDevice
from datapipe.devices.device import Array, Device
from datapipe.devices.frameworks.framework import Framework

_GPU_ALIGNMENT = 16  # XLA's kernels assume this alignment of their arguments.
_MAX_PENDING_COPIES = 16

# (a result of the copy, its source) for each copy that JAX may still be executing.
_pending_copies: "collections.deque[tuple[Any, Array]]" = collections.deque()
_pending_copies_lock = threading.Lock()


def create_framework(device: Device) -> Framework:
    return JaxOnCuda(device) if isinstance(device, CudaDevice) else Jax(device)


def get_device_name(array: Any) -> str:
    """Return the device that computes on `array`: the CPU for accelerators other than CUDA."""
    device, *others = array.devices()
    if others:
        raise TypeError(f"expected a JAX array on one device, got one on {len(others) + 1}")
    return f"cuda:{device.local_hardware_id}" if device.platform == "gpu" else "cpu"


@functools.cache
def _get_put_function() -> Callable[[Sequence[Any], Any], Sequence[Any]]:
    """Return `put(arrays, device)`, which creates JAX arrays from arrays of one shape and dtype.

    The results share the memory of 64-byte aligned host arrays.
    """

    def put_with_private_api(arrays: Sequence[Any], device: Any) -> Sequence[Any]:
        shape = jax.core.ShapedArray(arrays[0].shape, arrays[0].dtype)
        sharding = jax.sharding.SingleDeviceSharding(device)
        return [put(shape, sharding, [array], [device], False) for array in arrays]

    def put_with_public_api(arrays: Sequence[Any], device: Any) -> Sequence[Any]:
        with jax.default_device(device):  # Passing the device would commit the results.
            return list(jax.device_put(arrays))

    # `device_put` takes longer to reach this function than a batch takes to compute, and cannot
    # uncommit an imported array. The function is private, so it is verified first.
    with contextlib.suppress(Exception):
        put = importlib.import_module("jax._src.lib").xla_client.batched_device_put
        [result] = put_with_private_api([np.arange(3, dtype=np.int32)], _get_cpu_device())
        if result.tolist() == [0, 1, 2] and not result.committed:
            return put_with_private_api
    return put_with_public_api


@functools.cache
def _get_cpu_device() -> Any:
    return jax.local_devices(backend="cpu")[0]


class Jax(Framework):
    """On the CPU, JAX keeps an array's memory alive until its asynchronous calls have read it."""

    name = "jax"

    def get_canonical_dtype(self, dtype: DType) -> DType:
        canonical_dtype: DType = jax.dtypes.canonicalize_dtype(dtype)
        return np.dtype(canonical_dtype)

    def export_array(self, array: Array) -> Any:
        return _get_put_function()([array], _get_cpu_device())[0]

    def export_batches(self, array: Array, batch_size: int) -> Sequence[Any]:
        return _get_put_function()(super().export_batches(array, batch_size), _get_cpu_device())

    def import_array(self, array: Any, is_output: bool = False) -> Array:
        if is_output:
            raise TypeError("out cannot be a JAX array, which is immutable")
        return self._view_array(array)

    def _view_array(self, array: Any) -> Array:
        return np.asarray(array)

    def export_result(self, result: Array, argument: Any) -> Any:
        if isinstance(result, np.ndarray):
            result = result.astype(self.get_canonical_dtype(result.dtype), copy=False)
        exported, [device] = self.export_array(result), argument.devices()
        if argument.committed or exported.devices() != {device}:
            return jax.device_put(exported, device)
        return exported


class JaxOnCuda(Jax):
    """Copies outputs into memory that JAX allocated.

    XLA calls an imported buffer's deleter when the last reference is dropped, although queued
    work may still read the buffer. CuPy's pool would then reuse it on another stream.
    """

    device: CudaDevice

    def export_array(self, array: Array) -> Any:
        return self._copy_parts(array, 1)[0]

    def export_batches(self, array: Array, batch_size: int) -> Sequence[Any]:
        return self._copy_parts(array, len(array) // batch_size)

    def _copy_parts(self, array: Array, part_count: int) -> Sequence[Any]:
        with self.device.select_device():
            if self.device.get_address(array) % _GPU_ALIGNMENT:
                array = array.copy()
            if array.dtype.kind == "V":  # bfloat16
                imported = jax.dlpack.from_dlpack(array.view(np.uint16)).view(array.dtype)
            else:
                imported = jax.dlpack.from_dlpack(array)
        [device] = imported.devices()
        with jax.default_device(device):
            [uncommitted] = _get_put_function()([imported], device)
            parts: Sequence[Any]
            parts, token = _split_into_copies(uncommitted, part_count)
        _retain_until_ready(token, array)
        return parts

    def _view_array(self, array: Any) -> Array:
        if array.dtype.kind == "V":
            return self.device.cupy.from_dlpack(array.view(np.uint16)).view(array.dtype)
        return self.device.cupy.from_dlpack(array)

    def export_result(self, result: Array, argument: Any) -> Any:
        # JAX may free the arguments as soon as the call returns.
        self.device.cupy.cuda.get_current_stream(self.device.index).synchronize()
        return super().export_result(result, argument)


@functools.partial(jax.jit, static_argnums=1)
def _split_into_copies(array: Any, part_count: int) -> Any:
    """Return the copies, and a token to poll: the caller may delete or donate the copies."""
    parts = jax.numpy.split(array, part_count) if part_count > 1 else [array]
    return [jax.numpy.copy(part) for part in parts], jax.numpy.copy(array.ravel()[:1])


def _retain_until_ready(token: Any, source: Array) -> None:
    with _pending_copies_lock:
        _pending_copies.append((token, source))
        while _pending_copies and (
            len(_pending_copies) > _MAX_PENDING_COPIES or _pending_copies[0][0].is_ready()
        ):
            _pending_copies[0][0].block_until_ready()
            _pending_copies.popleft()
