"""The devices that run kernels: their schedules, memory, compilation and launches."""

import functools
import re
import sys

import numpy as np

from datapipe.devices.cpu import CPU
from datapipe.devices.device import Device


def find_device(name: object) -> Device:
    """Return the device named "cpu", "cuda" or "cuda:N". A `torch.device` is also accepted."""
    if str(name) == "cpu":
        return CPU
    if match := re.fullmatch(r"cuda(?::([0-9]+))?", str(name)):
        from datapipe.devices.cuda import CudaDevice

        return CudaDevice.open(None if match[1] is None else int(match[1]))
    raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {name!r}")


def find_array_device(array: object) -> Device | None:
    """Return the device of a NumPy or CuPy array, or None for any other value."""
    if isinstance(array, np.ndarray):
        return CPU
    if (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
        return _get_cuda_device(cupy, array.device.id)
    return None


@functools.cache  # An import statement takes a microsecond.
def _get_cuda_device(cupy: object, index: int) -> Device:
    from datapipe.devices.cuda import get_cuda_device

    return get_cuda_device(cupy, index)
