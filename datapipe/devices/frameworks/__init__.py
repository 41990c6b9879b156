"""Exporting arrays to NumPy, CuPy, torch, JAX and Keras. Each is imported on first use."""

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from datapipe.devices import find_device
from datapipe.devices.device import Device
from datapipe.devices.frameworks.framework import Framework

_ARRAY_CLASS_NAMES = {"torch": "Tensor", "jax": "Array"}


def find_framework(name: object, device: Device) -> Framework:
    native_name = "numpy" if device.name == "cpu" else "cupy"
    if name is None or name == native_name:
        return Framework(device)
    if not isinstance(name, str) or name not in _ARRAY_CLASS_NAMES:
        raise ValueError(
            f"on {device.name}, framework must be {native_name!r}, 'torch' or 'jax', got {name!r}"
        )
    framework: Framework = _import_adapter(name).create_framework(device)
    return framework


def _import_adapter(name: str) -> Any:
    try:
        return importlib.import_module(f"datapipe.devices.frameworks.{name}_adapter")
    except ImportError as error:
        raise RuntimeError(
            f"framework={name!r} needs {name}, which cannot be imported ({error})"
        ) from error


def find_array_framework(array: object) -> Framework | None:
    """Return the framework of a torch or JAX array, on that array's device, or else None."""
    for name, class_name in _ARRAY_CLASS_NAMES.items():
        if isinstance(array, getattr(sys.modules.get(name), class_name, ())):
            adapter = _import_adapter(name)
            framework: Framework = adapter.create_framework(
                find_device(adapter.get_device_name(array))
            )
            return framework
    return None


def call_array_function(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Call a function of NumPy or CuPy arrays with arrays of any framework.

    Args:
        function: Called as `function(allocate_output, *views)`, where `allocate_output` is None
            if no argument is a torch or JAX array. It returns one value or a tuple.
        arguments: Any values.

    Returns:
        The function's result, with arrays of the first torch or JAX argument's type and device.
    """
    frameworks = [find_array_framework(argument) for argument in arguments]
    if not any(frameworks):
        return function(None, *arguments)
    pairs = list(zip(frameworks, arguments, strict=True))
    framework, first_argument = next((owner, array) for owner, array in pairs if owner)

    def export_value(value: Any) -> Any:
        if not hasattr(value, "shape"):
            return value
        array = np.asarray(value) if isinstance(value, np.generic) else value
        return framework.export_result(array, first_argument)

    with framework.use_stream():
        views = [owner.import_array(value) if owner else value for owner, value in pairs]
        result = function(framework.allocate_output, *views)
        return tuple(map(export_value, result)) if type(result) is tuple else export_value(result)
