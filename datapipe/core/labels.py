"""The rules for labels: class indices, class names, one-hot rows, and values that pass through."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipe.core.columns import Column, check_samples
from datapipe.core.errors import DataError
from datapipe.core.schema import Field, FieldKind, is_float
from datapipe.core.sorting import get_natural_sort_key
from datapipe.core.validation import to_host_array

MAX_ONE_HOT_CLASSES = 1 << 20


def create_label_column(labels: Any) -> Column:
    """Return a copy of `labels`, so that they stay valid. Strings become class indices."""
    values, names = to_host_array("labels", labels), None
    if values.dtype.kind in "OSTU" and values.size and values.ndim:
        values, names = _encode_strings(np.asarray(labels, dtype=object))
    check_samples("labels", values)
    if values.shape[1:] == (1,) and not is_float(values.dtype):
        values = values[:, 0]
    if values.dtype.kind == "u" and values.max() > np.iinfo(np.int64).max:
        raise DataError(f"label {values.max()} does not fit int64")
    return Column(
        values.copy(),
        FieldKind.CLASS_LABEL,
        class_names=names,
        class_count=count_classes(values),
        are_names_labels=names is not None,
    )


def validate_class_names(name: str, value: Any) -> tuple[str, ...] | None:
    if value is None:
        return None
    if isinstance(value, str | bytes | Set | Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list of names in label order, got {value!r}")
    names = tuple(map(str, value))
    if not names:
        raise ValueError(f"{name} must not be empty")
    return names


def count_classes(values: NDArray[Any]) -> int:
    """Return one more than the largest finite label."""
    if values.dtype.kind not in "biu":
        values = values[np.isfinite(values)]
    return int(values.max(initial=0)) + 1


def find_class_indices(values: NDArray[Any], accepts_floats: bool) -> NDArray[Any] | None:
    """Return the class of each sample, or None if the labels are not classes."""
    if values.size == len(values):
        return values.reshape(-1) if accepts_floats or not is_float(values.dtype) else None
    return values.argmax(axis=1) if _count_row_classes(values, False, None) else None


def _encode_strings(objects: NDArray[Any]) -> tuple[NDArray[Any], tuple[str, ...] | None]:
    items = [item.decode() if isinstance(item, bytes) else item for item in objects.flat]
    if not any(isinstance(item, str) for item in items):
        return to_host_array("labels", objects.tolist()), None
    for index, item in enumerate(items):
        if not isinstance(item, str):  # NumPy would turn a missing label into the class "nan".
            raise DataError(f"labels are strings, but label {index} is {item!r}")
    if objects.size != len(objects):
        raise DataError(f"string labels must be one for each sample, got shape {objects.shape}")
    names = tuple(sorted(map(str, set(items)), key=get_natural_sort_key))
    class_indices = {name: index for index, name in enumerate(names)}
    return np.array([class_indices[item] for item in items], np.int64), names


def resolve_labels(
    column: Column,
    row_indices: NDArray[np.int64] | None,
    one_hot: bool,
    num_classes: int | None = None,
    class_names: tuple[str, ...] | None = None,
) -> tuple[Column, Field]:
    """Apply a data set's options to its labels. Only those of `row_indices` have to be valid.

    Returns:
        The column, with its classes in the order of `class_names`, and its field in a batch.
    """
    if column.field.are_names_labels and class_names is not None:
        column = reorder_classes(column, class_names, row_indices)
    field, values = column.field, column.read_rows(row_indices)
    class_names = class_names or field.class_names
    declared_count = num_classes or (len(class_names) if class_names else None)
    if class_names and declared_count != len(class_names):
        raise DataError(
            f"num_classes is {declared_count}, but the labels name {len(class_names)} classes: "
            "list them all in class_names"
        )
    dtype = np.float32 if one_hot else field.dtype if is_float(field.dtype) else np.int64
    shape, class_count = field.shape, declared_count
    if field.element_count > 1:
        class_count = _count_row_classes(values, one_hot, declared_count)
    else:
        _check_class_indices(values.reshape(-1), declared_count, one_hot)
        if one_hot or not is_float(field.dtype):
            class_count = declared_count or field.class_count or count_classes(values)
        if one_hot and class_count:
            shape = (class_count,)
            if class_count > MAX_ONE_HOT_CLASSES:
                raise DataError(
                    f"one-hot rows allow {MAX_ONE_HOT_CLASSES:,} classes, got {class_count:,}"
                    + ("" if declared_count else f": the largest label is {class_count - 1}")
                )
    return column, Field(field.kind, np.dtype(dtype), shape, class_names, class_count)


def reorder_classes(
    column: Column, class_names: tuple[str, ...], row_indices: NDArray[np.int64] | None
) -> Column:
    class_indices = {name: index for index, name in enumerate(class_names)}
    for index, name in enumerate(class_names):
        if class_indices[name] != index:
            raise DataError(f"class_names must be distinct, got {name!r} twice")
    stored_names = column.field.class_names or ()
    values = np.array([class_indices.get(name, -1) for name in stored_names])[column.values]
    rows = slice(None) if row_indices is None else row_indices
    if (unknown := column.values[rows][values[rows] < 0]).size:
        raise DataError(f"label {stored_names[unknown[0]]!r} is not in class_names")
    return column.replace_values(values)


def _count_row_classes(
    values: NDArray[Any], requires_one_hot: bool, declared_count: int | None
) -> int | None:
    """Return the class count of labels that hold several values for each sample."""
    if values.ndim == 2:
        is_one_hot = ((values == 1).sum(axis=1) == 1) & ((values != 0).sum(axis=1) == 1)
        if is_one_hot.all():
            if declared_count not in (None, values.shape[1]):
                raise DataError(
                    f"labels are one-hot over {values.shape[1]} classes, expected {declared_count}"
                )
            return int(values.shape[1])
        if requires_one_hot:
            index = is_one_hot.argmin()
            raise DataError(
                f"label {index} is neither a class index nor a one-hot row: {values[index]}. "
                "Without one_hot, such labels are returned unchanged"
            )
    if requires_one_hot:
        raise DataError(f"labels of shape {values.shape} cannot be one-hot encoded")
    return declared_count


def _check_class_indices(values: NDArray[Any], class_count: int | None, one_hot: bool) -> None:
    def reject_values(is_invalid: NDArray[np.bool_], cause: str) -> None:
        if is_invalid.any():
            index = is_invalid.argmax()
            raise DataError(
                f"label {values[index]} of sample {index} is not a class index: {cause}"
            )

    if one_hot:  # Otherwise negative labels are kept: they mark samples for the loss to ignore.
        if is_float(values.dtype):
            reject_values(~np.isfinite(values), "it is not a finite number")
            reject_values(values != np.floor(values), "it is fractional")
        reject_values(values < 0, "it is negative")
    if class_count:
        widened = values.astype(np.float64 if is_float(values.dtype) else np.int64, copy=False)
        reject_values(widened >= class_count, f"it is too large for {class_count:,} classes")
