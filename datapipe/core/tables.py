"""Tables that are derived from others: with other fields, with some classes, or concatenated."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipe.core.columns import BaseColumn, Column, LazyColumn, SampleTable
from datapipe.core.errors import DataError
from datapipe.core.formatting import truncate_text
from datapipe.core.schema import Field, FieldKind, format_field
from datapipe.core.validation import validate_integer


def check_row_counts(columns: Mapping[str, BaseColumn]) -> None:
    if not columns:
        raise DataError("a data set requires at least one field, got an empty dict")
    (first_name, first), *others = columns.items()
    for name, column in others:
        if column.row_count != first.row_count:
            raise DataError(
                f"there are {first.row_count:,} images, but {column.row_count:,} labels"
                if (first_name, name) == ("image", "label")
                else f"field {name!r} has {column.row_count:,} samples, "
                f"but {first_name!r} has {first.row_count:,}"
            )


def add_columns(table: SampleTable, columns: Mapping[str, BaseColumn]) -> SampleTable:
    """Return the table with a column for each sample added, or put in place of its namesake."""
    for name, column in columns.items():
        if column.row_count != table.sample_count:
            raise DataError(
                f"field {name!r} has {column.row_count:,} samples, "
                f"but the data set has {table.sample_count:,}"
            )
    table = table.apply_selection()
    return table._replace(
        columns={**table.columns, **columns},
        optional_columns={n: c for n, c in table.optional_columns.items() if n not in columns},
    )


# Selecting classes.


def select_classes(
    table: SampleTable, name: str, classes: Any
) -> tuple[SampleTable, NDArray[np.bool_]]:
    """Return the table with the labels renumbered, and the mask of the classes' samples."""
    column = table.columns[name]
    assert isinstance(column, Column)
    field, values = column.field, column.read_rows()
    if field.element_count > 1:
        has_classes = len(field.shape) == 1 and ((values == 0) | (values == 1)).all()
    else:
        has_classes = field.class_count is not None
    if not has_classes:
        raise DataError(
            f"select_classes requires integer class indices or rows of 0 and 1, but field "
            f"{name!r} has other values, of shape {field.shape} and dtype {field.dtype}: "
            "use subset()"
        )
    indices = _find_class_indices(classes, field)
    if field.element_count > 1:  # One-hot and multi-label rows keep those classes' columns.
        values = values[:, indices]
        is_selected = np.count_nonzero(values, axis=1) > 0
        values = values if len(indices) > 1 else np.zeros(len(values), np.int64)
    else:
        order = np.argsort(indices)
        values = values.reshape(-1)
        ranks = np.searchsorted(indices, values, sorter=order).clip(max=len(indices) - 1)
        is_selected = indices[order[ranks]] == values
        values = order[ranks]
    names = field.class_names and tuple(field.class_names[index] for index in indices)
    column = column.replace_values(values).replace_field(
        class_names=names, class_count=len(indices)
    )
    mask = is_selected if table.selection is None else is_selected[table.row_indices]
    if not mask.any():
        raise DataError(f"no sample has one of the classes {classes!r:.200}")
    return table._replace(columns={**table.columns, name: column}), mask


def _find_class_indices(classes: Any, field: Field) -> NDArray[np.int64]:
    if isinstance(classes, str | bytes | Set | Mapping) or not isinstance(classes, Iterable):
        raise TypeError(f"classes must be a list of class names or indices, got {classes!r}")
    names, indices = field.class_names or (), []
    max_index = (field.element_count if field.element_count > 1 else field.class_count or 1) - 1
    for item in classes:
        if not isinstance(item, str):
            indices.append(validate_integer("a class index", item, 0, max_index))
        elif (count := names.count(item)) == 1:
            indices.append(names.index(item))
        else:
            known = truncate_text(", ".join(map(repr, names)), 400) or "unnamed"
            raise DataError(f"{count} classes are named {item!r}. The classes are {known}")
    if not indices or len(set(indices)) < len(indices):
        raise ValueError(f"classes must be one or more distinct classes, got {classes!r:.200}")
    return np.array(indices, np.int64)


# Concatenating.


def concatenate_tables(tables: Sequence[SampleTable]) -> SampleTable:
    """Return the samples of each table in turn, with the optional columns that all have."""
    first, *others = tables = [table.apply_selection() for table in tables]
    for index, table in enumerate(others, 1):
        for name in sorted(first.columns.keys() ^ table.columns.keys()):
            owner, other = (0, index) if name in first.columns else (index, 0)
            raise DataError(
                f"data set {owner} has the field {name!r}, but data set {other} lacks it"
            )
    columns = {n: _concatenate_columns(n, [t.columns[n] for t in tables]) for n in first.columns}
    optional_columns = {
        name: LazyColumn(
            functools.partial(
                _concatenate_lazily, name, [t.optional_columns[name] for t in tables]
            ),
            first.optional_columns[name].repeats_pixels,
        )
        for name in first.optional_columns
        if all(name in table.optional_columns for table in others)
    }
    return first._replace(columns=columns, optional_columns=optional_columns)


def _concatenate_lazily(name: str, parts: Sequence[LazyColumn]) -> BaseColumn:
    return _concatenate_columns(name, [part.column for part in parts])


def _concatenate_columns(name: str, columns: Sequence[BaseColumn]) -> BaseColumn:
    first, *others = columns
    is_label = first.field.kind is FieldKind.CLASS_LABEL
    for index, column in enumerate(others, 1):
        expected, actual = (_describe_field(c.field) for c in (first, column))
        if actual != expected:
            is_array = first.field.kind is column.field.kind is FieldKind.ARRAY
            needs_padding = is_array and first.field.shape[:1] != column.field.shape[:1]
            raise DataError(
                f"field {name!r} is {expected} in data set 0, but {actual} in data set {index}"
                + ": if its rows are sequences, wrap each in Array(values, max_length=...)"
                * needs_padding
            )
    if is_label and first.field.class_names:
        return _concatenate_named_classes(name, columns)
    if is_label and len({column.field.shape for column in columns}) > 1:
        shapes = [column.field.shape for column in columns]
        raise DataError(f"field {name!r} has rows of different shapes: {shapes}")
    fields = [column.field for column in columns]
    return first.concatenate(others).replace_field(
        class_count=max(field.class_count or 0 for field in fields) or None,
        has_known_layout=any(field.has_known_layout for field in fields),
    )


def _describe_field(field: Field) -> str:
    """Return all that must be equal among the parts of a field."""
    if field.kind is FieldKind.CLASS_LABEL:  # Their batches have one dtype for all integers.
        values = "integers" if field.dtype.kind in "biu" else f"{field.dtype} values"
        names = "with class names" if field.class_names else "without class names"
        return f"{'rows of ' * (field.element_count > 1)}{values} {names}"
    is_padded = field.is_ragged and field.kind is FieldKind.ARRAY
    pad_value = int(field.pad_value) if field.pad_value % 1 == 0 else field.pad_value
    return format_field(field) + f" padded with {pad_value}" * is_padded


def _concatenate_named_classes(name: str, columns: Sequence[BaseColumn]) -> BaseColumn:
    """Number the first part's classes as they are, and new classes in order of appearance."""
    part_names = [column.field.class_names or () for column in columns]
    if len(set(part_names)) == 1:
        return columns[0].concatenate(columns[1:])
    if any(len(set(names)) < len(names) for names in part_names):
        raise DataError(f"field {name!r} has two classes of one name, so they cannot be unified")
    all_names = dict.fromkeys(itertools.chain.from_iterable(part_names))
    class_indices = {class_name: index for index, class_name in enumerate(all_names)}
    parts = []
    for column, names in zip(columns, part_names, strict=True):
        values, mapping = column.read_rows(), np.array([class_indices[n] for n in names])
        if column.field.element_count > 1:
            parts.append(np.zeros((len(values), len(class_indices)), values.dtype))
            parts[-1][:, mapping] = values
        else:  # Negative labels mark samples to ignore.
            indices = values.astype(np.int64)
            if (indices != values).any():
                raise DataError(f"field {name!r} has class names, but labels that are fractional")
            parts.append(np.where(indices < 0, indices, mapping[indices.clip(0)]))
    return Column(
        np.concatenate(parts),
        FieldKind.CLASS_LABEL,
        class_names=tuple(class_indices),
        class_count=len(class_indices),
        are_names_labels=all(column.field.are_names_labels for column in columns),
    )
