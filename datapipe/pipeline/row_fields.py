"""Plans for the fields that are converted row by row: class labels and arrays."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipe.arrays.indexing import create_label_encoding
from datapipe.core.columns import BaseColumn, Column, IndirectColumn
from datapipe.core.errors import DataError
from datapipe.core.labels import find_class_indices, resolve_labels
from datapipe.core.schema import F32, I64, DType, Field, FieldKind, format_field
from datapipe.kernels.gather import Convert, RowIndex
from datapipe.kernels.ragged import PaddedRow, RowLength
from datapipe.pipeline.batch_plan import FieldPlan
from datapipe.pipeline.options import ResolvedOptions


def plan_class_labels(
    column: BaseColumn, row_indices: NDArray[np.int64] | None, options: ResolvedOptions
) -> FieldPlan:
    """Return the plan for class labels, which are one-hot or soft if a transform requires it."""
    assert isinstance(column, Column)
    soft_transforms = [t for t in options.transforms if t.produces_soft_labels]
    one_hot, is_weight_row = options.one_hot, False
    if soft_transforms:
        values = column.read_rows(row_indices)
        is_weight_row = find_class_indices(values, one_hot) is None
        one_hot = not is_weight_row
        for transform in soft_transforms:
            if is_weight_row and not _are_class_weights(values, transform.mixes_samples):
                raise ValueError(
                    f"{transform!r} requires class labels, got values of shape {values.shape} "
                    f"and dtype {values.dtype}"
                    + ". Wrap regression targets in Array()"
                    * transform.mixes_samples
                )
    column, field = resolve_labels(
        column, row_indices, one_hot, options.num_classes, options.class_names
    )
    if is_weight_row:
        field = field._replace(dtype=F32, class_count=field.element_count)
    field = field._replace(dtype=_narrow_dtype(column, field.dtype, options))
    return FieldPlan(column, field, create_label_encoding(column.field, field, one_hot))


def _are_class_weights(values: NDArray[Any], accepts_multi_label: bool) -> bool:
    """Return whether each row is a distribution over classes, or else consists of 0 and 1."""
    if values.ndim != 2 or values.shape[1] == 1:
        return False
    if accepts_multi_label and ((values == 0) | (values == 1)).all():
        return True
    return bool(values.min() >= 0 and np.allclose(values.sum(axis=1, dtype=F32), 1, atol=1e-2))


def plan_array(column: BaseColumn, options: ResolvedOptions) -> FieldPlan:
    stored = column.field
    dtype = _narrow_dtype(column, stored.dtype, options)
    if not stored.is_ragged:
        part_count = 1 + (dtype.kind == "c")
        source, target = (_get_kernel_dtype(d) for d in (stored.dtype, dtype))
        encoding = Convert(source, target, stored.element_count * part_count)
        return FieldPlan(column, Field(FieldKind.ARRAY, dtype, stored.shape), encoding)
    assert isinstance(column, IndirectColumn)
    length, item_shape = column.padded_length, stored.shape[1:]
    try:
        with np.errstate(over="raise"):
            padding = np.array([stored.pad_value], dtype)
    except (OverflowError, FloatingPointError):
        raise DataError(f"pad_value must fit {dtype}, got {stored.pad_value}") from None
    bits = padding.view(f"u{dtype.itemsize}").item()
    source, target = (_get_kernel_dtype(d) for d in (stored.dtype, dtype))
    padded = PaddedRow(source, target, length, math.prod(item_shape), bits)
    return FieldPlan(column, Field(FieldKind.ARRAY, dtype, (length, *item_shape)), padded)


def plan_index(row_count: int, options: ResolvedOptions) -> FieldPlan:
    dtype = options.framework.get_canonical_dtype(I64)
    if row_count > np.iinfo(dtype).max:
        raise DataError(f"{row_count:,} indices do not fit JAX's {dtype}: enable x64")
    column = Column(np.broadcast_to(np.uint8(0), row_count))  # Kernels never read it.
    return FieldPlan(column, Field(FieldKind.ARRAY, dtype, ()), RowIndex(dtype))


def plan_length(column: BaseColumn, options: ResolvedOptions) -> FieldPlan:
    """Return the plan for `<name>_length`. An array need not be ragged to have lengths."""
    stored, dtype = column.field, options.framework.get_canonical_dtype(I64)
    if stored.kind is not FieldKind.ARRAY or not stored.shape:
        raise DataError(f"only arrays with an axis have lengths, got {format_field(stored)}")
    if isinstance(column, IndirectColumn) and stored.is_ragged:
        encoding = RowLength(dtype, column.padded_length)
        return FieldPlan(column, Field(FieldKind.ARRAY, dtype, ()), encoding)
    lengths = np.broadcast_to(np.array(stored.shape[0], dtype), column.row_count)
    return plan_array(Column(lengths), options)


def _get_kernel_dtype(dtype: DType) -> DType:
    """Return the dtype that kernels copy these values as."""
    if dtype.kind == "c":
        return np.dtype(f"f{dtype.itemsize // 2}")
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype


def _narrow_dtype(column: BaseColumn, dtype: DType, options: ResolvedOptions) -> DType:
    """JAX would narrow 64-bit values with a copy and without a check, so the kernel does it."""
    narrow_dtype = options.framework.get_canonical_dtype(dtype)
    if narrow_dtype != dtype and narrow_dtype.kind in "iu":
        arrays = [s.read_rows() for s in column.segments if s.values.size] or [np.zeros(1, int)]
        low, high = min(a.min() for a in arrays), max(a.max() for a in arrays)
        if low < np.iinfo(narrow_dtype).min or high > np.iinfo(narrow_dtype).max:
            noun = "labels" if column.field.kind is FieldKind.CLASS_LABEL else "values"
            raise DataError(
                f"{noun} from {low} to {high} do not fit JAX's {narrow_dtype}: enable x64"
            )
    return narrow_dtype
