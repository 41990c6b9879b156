"""Classifying Arrow types."""

import contextlib
import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from datapipe.sources.source import ColumnType


def get_storage_type(arrow_type: Any) -> Any:
    if pa.types.is_dictionary(arrow_type):
        return arrow_type.value_type
    return getattr(arrow_type, "storage_type", arrow_type)


def is_list(arrow_type: Any) -> bool:
    return isinstance(
        arrow_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType
    ) and not pa.types.is_map(arrow_type)


def is_encoded(arrow_type: Any) -> bool:
    return (
        "binary" in str(arrow_type)
        and not is_list(arrow_type)
        and (not arrow_type.num_fields or arrow_type.get_field_index("bytes") >= 0)
    )


def classify_type(arrow_type: Any) -> str:
    arrow_type = get_storage_type(arrow_type)
    if is_encoded(arrow_type) or is_list(arrow_type):
        return "image"
    if re.fullmatch(r"u?int\d+|(half)?float|double|bool", str(arrow_type)):
        return "number"
    return "text" if "string" in str(arrow_type) and not arrow_type.num_fields else "other"


def find_dtype(arrow_type: Any) -> np.dtype[Any] | None:
    """Return the dtype of the numbers, within any lists, or `object` for strings."""
    while is_list(arrow_type := get_storage_type(arrow_type)):
        arrow_type = arrow_type.value_type
    if (kind := classify_type(arrow_type)) == "number":
        name = str(arrow_type)
        return np.dtype({"halffloat": "float16", "float": "float32"}.get(name, name))
    return np.dtype(object) if kind == "text" else None


def has_number_lists(arrow_type: Any) -> bool:
    """Return whether the rows are lists of numbers, and not tensors stored as flat lists."""
    is_tensor = isinstance(arrow_type, pa.FixedShapeTensorType)
    dtype = find_dtype(arrow_type) if is_list(get_storage_type(arrow_type)) else None
    return not is_tensor and dtype is not None and dtype.kind != "O"


def find_list_lengths(chunks: Iterable[Any]) -> set[int]:
    """Return the distinct lengths of the outermost lists that are not null."""
    lengths = (getattr(chunk, "storage", chunk).value_lengths() for chunk in chunks)
    return {length for part in lengths for length in part.unique().drop_null().to_pylist()}


def parse_class_labels(schema: Any) -> dict[str, tuple[str, ...]]:
    """Return the class names of each Hugging Face ClassLabel column."""
    with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        declared = {name: f.get("names") for name, f in features.items() if isinstance(f, dict)}
        return {name: tuple(map(str, classes)) for name, classes in declared.items() if classes}
    return {}


def list_column_types(schema: Any) -> dict[str, ColumnType]:
    class_names = parse_class_labels(schema)
    return {f.name: ColumnType(find_dtype(f.type), class_names.get(f.name, ())) for f in schema}
