"""Columns as kernels on a device read them. Each is uploaded once, and shared by its data sets."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from datapipe.core.columns import BaseColumn, Column, IndirectColumn
from datapipe.devices.device import Device, DeviceBuffer


def get_device_buffer(column: BaseColumn, device: Device) -> DeviceBuffer:
    """Return a dense column's rows, or for an indirect one, each row's address and sizes."""
    assert isinstance(column, Column | IndirectColumn)
    buffers: dict[Any, DeviceBuffer] = column.device_buffers
    if device not in buffers:
        rows = column.values if isinstance(column, Column) else _build_descriptors(column, device)
        buffer = device.copy_to_device(rows) if rows.size else DeviceBuffer(None, 0, 0)
        buffers.setdefault(device, buffer)
    return buffers[device]


def _build_descriptors(column: IndirectColumn, device: Device) -> Any:
    segments = np.array([get_device_buffer(s, device)[1:] for s in column.segments], np.int64)
    (addresses, strides), (segment_indices, starts) = segments.T, column.locations.T
    row_addresses = addresses[segment_indices] + starts * strides[segment_indices]
    return np.column_stack([row_addresses, column.sizes])


def get_address(column: Column | None, device: Device) -> int:
    return get_device_buffer(column, device).address if column else 0


def fits_device(columns: Iterable[BaseColumn], device: Device) -> bool:
    """Return whether the values that are not on the device yet should be uploaded."""
    # Columns that differ only in their field share one `device_buffers`.
    segments = {id(s.device_buffers): s for column in columns for s in column.segments}.values()
    byte_count = sum(s.values.nbytes for s in segments if device not in s.device_buffers)
    return not byte_count or device.has_free_memory(byte_count)
