"""Encodings of ragged rows. A source row is a descriptor: the values' address and length."""

from dataclasses import dataclass

import numpy as np

from datapipe.core.schema import I64, DType
from datapipe.kernels.convert import convert
from datapipe.kernels.language.control import when
from datapipe.kernels.language.memory import Pointer, Variable
from datapipe.kernels.language.values import (
    Value,
    constant,
    create_lane_indices,
    get_target,
    minimum,
    where,
)


@dataclass(frozen=True)
class PaddedRow:
    """A row that is padded or truncated to `length` items of `item_size` elements."""

    value_dtype: DType
    output_dtype: DType
    length: int
    item_size: int
    pad_bits: int  # Of the padding in `output_dtype`. As a float, NaN would not equal itself.
    input_dtype = I64
    source_bytes = 2 * I64.itemsize

    @property
    def element_count(self) -> int:
        return self.length * self.item_size

    def emit_elements(self, row: Pointer, element_index: Value, lanes: int) -> Value:
        values = Pointer.from_integer(row.load(), self.value_dtype) + element_index
        remaining_count = (row + 1).load() * self.item_size - element_index
        bits = constant(self.pad_bits, np.dtype(f"u{self.output_dtype.itemsize}"))
        padding = bits.view(self.output_dtype).broadcast_lanes(lanes)
        result, is_gathered = Variable(padding), remaining_count > 0
        if not get_target().strict_alignment:  # A row may start at any element.
            with when(remaining_count >= lanes):
                result.set(convert(values.load(lanes), self.output_dtype))
            is_gathered &= remaining_count < lanes
        with when(is_gathered):
            offsets = create_lane_indices(lanes)
            gathered = values.gather(minimum(offsets, remaining_count - 1))
            is_value = offsets < remaining_count
            result.set(where(is_value, convert(gathered, self.output_dtype), padding))
        return result.get()


@dataclass(frozen=True)
class RowLength:
    """The number of items that a `PaddedRow` of `max_length` takes from its row."""

    output_dtype: DType
    max_length: int
    input_dtype = I64
    source_bytes = 2 * I64.itemsize
    element_count = 1

    def emit_elements(self, row: Pointer, element_index: Value, lanes: int) -> Value:
        return minimum((row + 1).load(), self.max_length).cast(self.output_dtype)
