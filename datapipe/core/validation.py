"""Argument validation, with errors that name the parameter."""

import operator
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipe.core.errors import DataError


def validate_integer(name: str, value: Any, minimum: int, maximum: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    integer = operator.index(value)
    if integer < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {integer}")
    if maximum is not None and integer > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, got {integer:,}")
    return integer


def validate_boolean(name: str, value: Any) -> bool:
    # bool(value) would accept reshape=(28, 28) and one_hot="False" as True.
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def get_bfloat16() -> np.dtype[Any]:
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def to_host_array(name: str, value: Any) -> NDArray[Any]:
    """Convert an array-like to a NumPy array. NumPy arrays are shared, and tensors are copied."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(value, torch.Tensor):
        # Copy, because `share_memory_` frees the storage that a view would refer to.
        tensor = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        is_bfloat16 = tensor.dtype == torch.bfloat16
        value = (
            tensor.view(torch.int16).numpy().view(get_bfloat16()) if is_bfloat16 else tensor.numpy()
        )
    elif cupy and isinstance(value, cupy.ndarray):
        value = value.get()
    elif hasattr(value, "mask") and np.ma.is_masked(value):
        count = np.count_nonzero(value.mask)
        raise DataError(f"{name} must have no masked values, got {count:,}: fill them first")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise DataError(f"{name} must all have one shape: {error}") from None
    if array.dtype.kind in "fO" and not isinstance(value, np.ndarray | list | tuple | float):
        _check_no_nulls(name, value)
    return array


def _check_no_nulls(name: str, column: Any) -> None:
    """Raise `DataError` for a null in an Arrow, Polars or pandas column, which NumPy makes NaN."""
    pandas = sys.modules.get("pandas")
    if pandas and getattr(getattr(column, "dtype", None), "na_value", None) is pandas.NA:
        is_null = column.isna()
    elif hasattr(column, "null_count") and hasattr(column, "is_null"):
        is_null = column.is_null()
    else:
        return
    if (rows := np.flatnonzero(is_null)).size:
        raise DataError(f"{name} must not be null, got a null in row {rows[0]:,}: fill it in")
    if arrow := sys.modules.get("pyarrow"):
        values = column.combine_chunks() if isinstance(column, arrow.ChunkedArray) else column
        while isinstance(values, arrow.ListArray | arrow.LargeListArray | arrow.FixedSizeListArray):
            if (values := values.flatten()).null_count:
                raise DataError(f"{name} must not be null, got a null within a list: fill it in")


def find_maximum(integers: NDArray[Any]) -> int:
    """Return the maximum. For small arrays, this is five times as fast as `ndarray.max`."""
    return int(integers.item(integers.argmax()))


def normalize_indices(indices: Any, row_count: int) -> NDArray[np.int64]:
    """Return a new array of the in-range row indices that a slice, a mask or integers select."""
    if isinstance(indices, slice):
        return np.arange(*indices.indices(row_count), dtype=np.int64)
    array = to_host_array("indices", indices)
    if array.ndim != 1:
        raise IndexError(f"indices must be one-dimensional, got shape {array.shape}")
    if array.dtype == np.bool_:
        if len(array) != row_count:
            raise IndexError(f"a boolean mask must have length {row_count:,}, got {len(array):,}")
        return np.flatnonzero(array).astype(np.int64, copy=False)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers or a boolean mask, got {array.dtype}")
    row_indices = array.astype(np.int64)
    # As uint64, negative indices are out of range too, so the common case needs one pass.
    if row_indices.size and find_maximum(row_indices.view(np.uint64)) >= row_count:
        is_invalid = (row_indices >= row_count) | (
            row_indices < (-row_count if array.dtype.kind == "i" else 0)
        )
        if is_invalid.any():
            index = array[is_invalid][0]
            raise IndexError(f"index {index} is out of range for {row_count:,} samples")
        row_indices[row_indices < 0] += row_count
    return row_indices
