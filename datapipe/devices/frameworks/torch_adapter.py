"""Batches as torch tensors."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from datapipe.core.schema import DType
from datapipe.core.validation import get_bfloat16
from datapipe.devices.cuda import CudaDevice
from datapipe.devices.device import Allocator, Array, Device
from datapipe.devices.frameworks.framework import Framework


def create_framework(device: Device) -> Framework:
    return TorchOnCuda(device) if isinstance(device, CudaDevice) else Torch(device)


def get_device_name(tensor: Any) -> str:
    """Return the device that computes on `tensor`: the CPU for accelerators other than CUDA."""
    return str(tensor.device) if tensor.is_cuda else "cpu"


class Torch(Framework):
    name = "torch"

    def export_array(self, array: Array) -> Any:
        if array.dtype.kind == "V":  # bfloat16, which torch does not accept from NumPy.
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    def export_batches(self, array: Array, batch_size: int) -> Sequence[Any]:
        # Each is exported separately. Views of one tensor share a version counter, so writing to
        # one batch would invalidate another for autograd, and pickling one would save them all.
        export = self.export_array if array.dtype.kind == "V" else torch.from_numpy
        return list(map(export, super().export_batches(array, batch_size)))

    def import_array(self, array: Any, is_output: bool = False) -> Array:
        if array.requires_grad and torch.is_grad_enabled():
            raise TypeError(
                "datapipe computes no gradients, got a tensor with requires_grad=True: "
                "pass tensor.detach()"
            )
        if is_output:
            if not (array.is_cpu or array.is_cuda):
                raise TypeError(f"out must be on the CPU or on CUDA, got {array.device}")
            torch.autograd.graph.increment_version(array)  # Autograd cannot see a kernel's write.
        if array.dtype == torch.bfloat16:
            return self._view_tensor(array.detach().view(torch.int16)).view(get_bfloat16())
        return self._view_tensor(array.detach())

    def _view_tensor(self, tensor: Any) -> Array:
        return tensor.numpy(force=True)

    def export_result(self, result: Array, argument: Any) -> Any:
        tensor = self.export_array(result)
        return tensor if argument.is_cpu or argument.is_cuda else tensor.to(argument.device)


class TorchOnCuda(Torch):
    """Allocates outputs with torch, because `record_stream` ignores other allocators' memory."""

    device: CudaDevice

    def __init__(self, device: CudaDevice) -> None:
        if not torch.cuda.is_available():
            raise RuntimeError(
                f"device='cuda' needs a CUDA build of torch, got {torch.__version__}"
            )
        super().__init__(device)
        self._cuda, self._device_index = device.cupy.cuda, device.index
        self._torch_device = torch.device(device.name)
        torch.cuda.current_stream(device.index)  # This initializes CUDA in torch.
        # Triton calls this for each launch. `torch.cuda.current_stream` takes ten times as long.
        self._get_raw_stream = functools.partial(torch._C._cuda_getCurrentRawStream, device.index)
        self.get_stream_id = self._get_raw_stream

    def use_stream(self) -> contextlib.AbstractContextManager[Any]:
        handle, cuda = self._get_raw_stream(), self._cuda
        if (
            cuda.runtime.getDevice() == self._device_index
            and cuda.get_current_stream().ptr == handle
        ):
            return super().use_stream()
        return self._switch_stream(handle)

    @contextlib.contextmanager
    def _switch_stream(self, handle: int) -> Iterator[None]:
        with self._cuda.Device(self._device_index):
            stream = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
            with self._cuda.Stream.from_external(stream) if handle else self._cuda.Stream.null:
                yield

    def allocate_output(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return torch.empty(shape, dtype=_get_torch_dtype(dtype), device=self._torch_device)

    def create_allocator(self, row_shape: tuple[int, ...], dtype: DType) -> Allocator:
        options = {"dtype": _get_torch_dtype(dtype), "device": self._torch_device}

        def allocate_rows(row_count: int) -> tuple[Array, int]:
            # A chunk that is computed under inference mode also holds later training batches.
            if torch.is_inference_mode_enabled():
                with torch.inference_mode(False):
                    return allocate_rows(row_count)
            tensor = torch.empty((row_count, *row_shape), **options)
            return tensor, tensor.data_ptr()

        return allocate_rows

    def export_array(self, array: Array) -> Any:
        return array.data  # A view with its own version counter.

    def export_batches(self, array: Array, batch_size: int) -> Sequence[Any]:
        if torch.is_inference_mode_enabled():  # The parts would be views that forbid autograd.
            with torch.inference_mode(False):
                return self.export_batches(array, batch_size)
        # Each part has its own version counter. That is safe, because the parts do not overlap and
        # nothing modifies the chunk itself. With explicit sizes, a part costs a third less.
        sizes = [batch_size] * (array.shape[0] // batch_size)
        parts: Sequence[Any] = array.unsafe_split_with_sizes(sizes)
        return parts

    def _view_tensor(self, tensor: Any) -> Array:
        return self.device.cupy.from_dlpack(tensor.resolve_conj().resolve_neg())


@functools.cache
def _get_torch_dtype(dtype: DType) -> Any:
    return getattr(torch, dtype.name)
