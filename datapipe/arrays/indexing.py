"""`take` and `one_hot`: the batch kernel's two operations, for plain arrays."""

import functools
import math
from typing import Any, NoReturn

import numpy as np

from datapipe.arrays import layout
from datapipe.core.labels import MAX_ONE_HOT_CLASSES, create_label_column, resolve_labels
from datapipe.core.schema import F32, I64, U8, DType, Field
from datapipe.core.validation import (
    find_maximum,
    normalize_indices,
    to_host_array,
    validate_integer,
)
from datapipe.devices import find_array_device
from datapipe.devices.cpu import CPU
from datapipe.devices.device import Array, ArrayFactory, CompiledKernel, Device, TakeFunction
from datapipe.devices.frameworks import call_array_function, find_array_framework
from datapipe.kernels.gather import Convert, Encoding, GatherKernel, OneHot, StridedRow, TakeKernel
from datapipe.kernels.order import OrderArguments

_VECTOR_BYTES = 16
_STORED_ORDER = OrderArguments()


def take(a: Any, indices: Any, out: Any = None) -> Array:
    """Return the rows `a[indices]`.

    Args:
        a: A NumPy, CuPy, torch or JAX array.
        indices: Integers of any shape. Negative ones count from the end.
        out: An array like the result to write to. An invalid index leaves it unchanged.

    Returns:
        `out`, or else a new array with the type and device of `a`.

    Raises:
        IndexError: An index is out of range.
        TypeError, ValueError: An argument has the wrong dtype, shape or device.

    >>> take(np.array([[1, 2], [3, 4], [5, 6]]), [-1, 0]).tolist()
    [[5, 6], [1, 2]]
    """
    if type(a) is np.ndarray or not (framework := find_array_framework(a)):
        return _take_rows(None, a, indices, out)
    if out is None:
        return call_array_function(_take_rows, (a, indices))
    out_framework = find_array_framework(out)
    if not out_framework or out_framework.name != framework.name:
        raise TypeError(
            f"out must be a {framework.name} array, as `a` is, got {type(out).__name__}"
        )

    def take_into_output(_: object, rows: Array, row_indices: Any) -> None:
        _take_rows(None, rows, row_indices, out_framework.import_array(out, is_output=True))

    call_array_function(take_into_output, (a, indices))
    return out


def _take_rows(
    allocate_output: ArrayFactory | None, a: Any, indices: Any, out: Any = None
) -> Array:
    device = find_array_device(a) or CPU
    if device.is_host and type(a) is not np.ndarray:
        a = to_host_array("a", a)
    if a.dtype.hasobject or a.dtype.kind == "T" or not a.ndim:
        raise TypeError(f"a must have rows of a plain dtype, got shape {a.shape} of {a.dtype}")
    indices = _convert_indices(indices, device)
    shape = indices.shape + a.shape[1:]
    if out is not None:
        _check_output(out, shape, a.dtype, device)
    # On the host, the kernel finds an invalid index only after it has written other rows.
    if indices.size and ((out is not None and device.is_host) or not a.nbytes):
        minimum, maximum = _find_extremes(indices)
        if minimum < -len(a) or maximum >= len(a):
            _raise_index_error(indices, len(a))
    if out is not None and out.flags.c_contiguous and not _has_overlap(out, a, indices, device):
        return _gather_into(out, a, indices, device)
    result = _gather_into((allocate_output or device.empty)(shape, a.dtype), a, indices, device)
    if out is None:
        return result
    with device.select_device():
        out[...] = result
    return out


def _gather_into(result: Array, a: Array, indices: Array, device: Device) -> Array:
    if not result.nbytes:
        return result
    if indices.ndim != 1:
        with device.select_device():
            indices = indices.reshape(-1)
    address = device.get_address
    source, stride, target = address(a), a.strides[0], address(result)
    alignment = math.gcd(0 if device.is_host else source | stride | target, _VECTOR_BYTES)
    gather = _compile_take_function(
        device, a.shape[1:], a.strides[1:], a.itemsize, indices.dtype, alignment
    )
    index_arguments = len(a), address(indices), indices.strides[0]
    if not gather(len(indices), index_arguments, (source, stride, target), (a, indices, result)):
        _raise_index_error(indices, len(a))
    return result


def _find_extremes(integers: Array) -> tuple[int, int]:
    values = integers if type(integers) is np.ndarray else to_host_array("values", integers)
    return int(values.item(values.argmin())), find_maximum(values)


def _convert_indices(indices: Any, device: Device) -> Array:
    if device.is_host or find_array_device(indices) != device:
        if type(indices) is not np.ndarray:
            indices = to_host_array("indices", indices)
        if not (indices.size and indices.dtype.isnative):
            indices = indices.astype(indices.dtype.newbyteorder("=") if indices.size else I64)
        indices = indices if device.is_host else device.upload_array(indices)
    if indices.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, got {indices.dtype}")
    return indices


def _raise_index_error(indices: Array, row_count: int) -> NoReturn:
    normalize_indices(
        to_host_array("indices", indices).ravel(), row_count
    )  # It names the first invalid index.
    raise IndexError("the indices changed while they were being read")


def _check_output(out: Any, shape: tuple[int, ...], dtype: DType, device: Device) -> None:
    if find_array_device(out) != device:
        raise TypeError(f"out must be an array on {device.name}, as `a` is")
    if (out.shape, out.dtype) != (shape, dtype):
        raise ValueError(f"out must be {shape} {dtype}, got {out.shape} {out.dtype}")
    if not getattr(out.flags, "writeable", True):
        raise ValueError("out is read-only")


def _has_overlap(out: Array, a: Array, indices: Array, device: Device) -> bool:
    start = device.get_address(out)
    for array in a, indices:
        extents = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
        low = device.get_address(array) + sum(extent for extent in extents if extent < 0)
        if low < start + out.nbytes and start < low + sum(map(abs, extents)) + array.itemsize:
            return True
    return False


@functools.lru_cache(256)
def _compile_take_function(
    device: Device,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    itemsize: int,
    index_dtype: DType,
    alignment: int,
) -> TakeFunction:
    """Rows are copied as bytes, so dtypes of equal size share a kernel."""
    size = math.prod(shape) * itemsize
    axes = list(zip(shape, strides, strict=True))
    encoding: Encoding = Convert(U8, U8, size)
    if layout.merge_axes([*axes, (itemsize, 1)]) != layout.merge_axes([(size, 1)]):
        unit = math.gcd(itemsize, alignment, 8)
        axes.append((itemsize // unit, unit))
        encoding = StridedRow(np.dtype(f"u{unit}"), size // unit, layout.merge_axes(axes))
    return device.compile_take(TakeKernel(encoding, index_dtype, alignment))


def one_hot(labels: Any, num_classes: int | None = None) -> Array:
    """Encode labels as one-hot rows, by the rules of a data set.

    Args:
        labels: Class indices, strings or one-hot rows.
        num_classes: The length of a row. The default is one more than the largest index.

    Returns:
        A float32 array with the type and device of `labels`.

    Raises:
        DataError: A label is negative, fractional or too large.

    >>> one_hot([2, 0]).tolist()
    [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    if type(labels) is np.ndarray:
        return _encode_one_hot(None, labels, num_classes)
    return call_array_function(
        functools.partial(_encode_one_hot, num_classes=num_classes), [labels]
    )


def _encode_one_hot(
    allocate_output: ArrayFactory | None, labels: Any, num_classes: int | None
) -> Array:
    device = find_array_device(labels) or CPU
    allocate_output = allocate_output or device.empty
    if num_classes is not None:
        num_classes = validate_integer("num_classes", num_classes, 1)
    encoding = _find_index_encoding(labels, num_classes)
    if encoding is None:
        if num_classes and hasattr(labels, "__len__") and not len(labels):
            return allocate_output((0, num_classes), F32)
        column, field = resolve_labels(create_label_column(labels), None, True, num_classes)
        labels = device.upload_array(column.values)
        encoding = create_label_encoding(column.field, field, True)
    rows = allocate_output((len(labels), encoding.element_count), F32)
    addresses = device.get_address(labels), labels.strides[0], device.get_address(rows)
    _compile_gather_kernel(device, encoding).run(
        len(rows), *_STORED_ORDER, *addresses, keep_alive=(labels, rows)
    )
    return rows


def create_label_encoding(input_field: Field, output_field: Field, is_one_hot: bool) -> Encoding:
    if is_one_hot and input_field.element_count == 1:
        return OneHot(input_field.dtype, output_field.element_count)
    return Convert(input_field.dtype, output_field.dtype, output_field.element_count)


def _find_index_encoding(labels: Any, num_classes: int | None) -> Encoding | None:
    """Return the encoding of an array of valid class indices, which requires no copy, or None."""
    is_plain_array = find_array_device(labels) and not hasattr(labels, "mask")
    if not (is_plain_array and labels.ndim == 1 and labels.size and labels.dtype.kind in "iu"):
        return None
    minimum, maximum = _find_extremes(labels)
    class_count = num_classes or maximum + 1
    is_valid = (
        labels.dtype.isnative and 0 <= minimum <= maximum < class_count <= MAX_ONE_HOT_CLASSES
    )
    return _create_one_hot_encoding(labels.dtype, class_count) if is_valid else None


_create_one_hot_encoding = functools.lru_cache(256)(OneHot)


@functools.lru_cache(256)
def _compile_gather_kernel(device: Device, encoding: Encoding) -> CompiledKernel:
    return device.compile(GatherKernel((encoding,)))
