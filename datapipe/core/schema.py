"""Dtypes and fields: what one sample of a column is."""

import enum
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

DType: TypeAlias = "np.dtype[Any]"

BOOL = np.dtype(np.bool_)
U8, U16, U32, U64 = np.dtype("u1"), np.dtype("u2"), np.dtype("u4"), np.dtype("u8")
I32, I64 = np.dtype("i4"), np.dtype("i8")
F16, F32, F64 = np.dtype("f2"), np.dtype("f4"), np.dtype("f8")


class FieldKind(enum.StrEnum):
    """Selects the rules that convert a field, and the emitter that a transform applies to it."""

    IMAGE = "image"
    CLASS_LABEL = "class label"
    ARRAY = "array"
    TEXT = "text"  # Stored as an array of `str` objects.


class Field(NamedTuple):
    """The type of one sample of a column, or of one sample of a batch."""

    kind: FieldKind
    dtype: DType
    shape: tuple[Any, ...]  # Integers, after a None for each axis that varies by sample.
    class_names: tuple[str, ...] | None = None  # The name of each class index.
    class_count: int | None = None  # The values of one split may not show every class.
    # The names identify the classes, so a user's `class_names` reorders and never renames them.
    are_names_labels: bool = False
    has_known_layout: bool = False  # Otherwise, that the channels come last is an assumption.
    pad_value: float = 0  # Of a ragged array.
    max_length: int | None = None  # A ragged array's length in a batch, if not its longest row's.
    ignores_geometry: bool = False  # The user has declared that the array is not a mask.

    @property
    def is_ragged(self) -> bool:
        return None in self.shape

    @property
    def element_count(self) -> int:
        return math.prod(self.shape)

    @property
    def byte_count(self) -> int:
        return self.element_count * self.dtype.itemsize


Schema: TypeAlias = Mapping[str, Field]


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or (dtype.kind == "V" and dtype.name == "bfloat16")


def format_field(field: Field) -> str:
    shape = "" if field.kind is FieldKind.TEXT else f" {field.shape} {field.dtype}"
    return f"{field.kind}{shape}"
