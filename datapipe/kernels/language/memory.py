"""Pointers, stack and shared memory, and mutable variables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from datapipe.core.schema import BOOL, I32, I64, U8, DType
from datapipe.kernels.language.values import (
    Operand,
    Value,
    as_value,
    call,
    constant,
    create_vector,
    get_builder,
    get_ir_type,
    get_target,
)


class Pointer:
    """The address of elements of one dtype. Indices count elements."""

    def __init__(self, ir_value: Any, dtype: DType) -> None:
        self.ir = ir_value
        self.dtype = dtype

    def __add__(self, index: Operand) -> Pointer:
        return self.add_bytes(index * self.dtype.itemsize)

    def add_bytes(self, byte_count: Operand) -> Pointer:
        if isinstance(byte_count, int) and not byte_count:
            return self
        index = [as_value(byte_count, I64).ir]
        return Pointer(get_builder().gep(self.ir, index, source_etype=get_ir_type(U8)), self.dtype)

    def view(self, dtype: DType) -> Pointer:
        return Pointer(self.ir, dtype)

    @staticmethod
    def from_integer(address: Value, dtype: DType) -> Pointer:
        pointer_type = ir.PointerType(addrspace=get_target().address_space)
        return Pointer(get_builder().inttoptr(address.ir, pointer_type), dtype)

    def is_nonnull(self) -> Value:
        return self.to_integer() != 0

    def to_integer(self) -> Value:
        return Value(get_builder().ptrtoint(self.ir, get_ir_type(I64)), I64)

    def _get_alignment(self, lanes: int) -> int:
        return self.dtype.itemsize * lanes if get_target().strict_alignment else 1

    def load(self, lanes: int = 1) -> Value:
        if self.dtype == BOOL:
            return self.view(U8).load(lanes) != 0
        ir_type = get_ir_type(self.dtype, lanes)
        loaded = get_builder().load(self.ir, typ=ir_type, align=self._get_alignment(lanes))
        return Value(loaded, self.dtype)

    def store(self, operand: Operand) -> None:
        value = as_value(operand, self.dtype)
        stored = value.cast(U8) if self.dtype == BOOL else value
        get_builder().store(stored.ir, self.ir, align=self._get_alignment(value.lanes))

    def gather(self, indices: Value) -> Value:
        """Load the element at each lane's index."""
        scalars = (indices.shuffle_lanes([lane]) for lane in range(indices.lanes))
        return create_vector([(self + index.cast(I64)).load() for index in scalars])

    def load_at(self, offsets: Sequence[int]) -> Value:
        """Load one lane from each byte offset. The bytes between the offsets may be read too."""
        itemsize, min_offset = self.dtype.itemsize, min(offsets)
        span = (max(offsets) - min_offset) // itemsize + 1
        if span > 4 * len(offsets) or any((offset - min_offset) % itemsize for offset in offsets):
            return create_vector([self.add_bytes(offset).load() for offset in offsets])
        lanes = [(offset - min_offset) // itemsize for offset in offsets]
        loaded = self.add_bytes(min_offset).load(span)
        return loaded.broadcast_lanes(len(lanes)) if span == 1 else loaded.shuffle_lanes(lanes)

    def store_at(self, offsets: Sequence[int], value: Value, aligned_lanes: int = 1) -> None:
        """Store each lane of `value` at its byte offset.

        If the offsets are contiguous, the address must be aligned to `aligned_lanes` elements.
        """
        value, itemsize = value.broadcast_lanes(len(offsets)), self.dtype.itemsize
        is_contiguous = list(offsets) == list(range(0, len(offsets) * itemsize, itemsize))
        if is_contiguous and not get_target().strict_alignment:
            self.store(value)
            return
        step = aligned_lanes if is_contiguous else 1
        for lane in range(0, len(offsets), step):
            self.add_bytes(offsets[lane]).store(value.shuffle_lanes(range(lane, lane + step)))

    def copy_from(self, source: Pointer, byte_count: int) -> None:
        """Copy `byte_count` bytes with `memcpy`. Only the CPU supports this."""
        length, is_volatile = constant(byte_count, I64), constant(0, BOOL)
        call("llvm.memcpy.p0.p0.i64", None, self, source, length, is_volatile)

    def prefetch(self) -> None:
        """Prefetch the cache line at this address. An invalid address does not fault."""
        read_access, max_locality, data_cache = (constant(flag, I32) for flag in (0, 3, 1))
        call("llvm.prefetch.p0", None, self, read_access, max_locality, data_cache)

    def atomic_add(self, amount: Operand, ordering: str = "seq_cst") -> Value:
        """Add `amount` atomically, with an LLVM `ordering`, and return the previous value."""
        increment = as_value(amount, self.dtype)
        return Value(get_builder().atomic_rmw("add", self.ir, increment.ir, ordering), self.dtype)

    def atomic_swap(self, operand: Operand) -> Value:
        """Store `operand` atomically and return the previous value."""
        value = as_value(operand, self.dtype)
        return Value(get_builder().atomic_rmw("xchg", self.ir, value.ir, "seq_cst"), self.dtype)

    def atomic_load(self) -> Value:
        ir_type, itemsize = get_ir_type(self.dtype), self.dtype.itemsize
        loaded = get_builder().load_atomic(self.ir, "seq_cst", itemsize, typ=ir_type)
        return Value(loaded, self.dtype)

    def load_pointer(self, dtype: DType) -> Pointer:
        """Load the pointer that is stored at this address."""
        return Pointer(get_builder().load(self.ir, typ=ir.PointerType(), align=1), dtype)


def _emit_alloca(ir_type: Any) -> Any:
    builder = get_builder()
    block = builder.block
    builder.position_at_start(builder.function.entry_basic_block)
    allocation = builder.alloca(ir_type)
    builder.position_at_end(block)
    return allocation


def allocate_stack(dtype: DType, count: int) -> Pointer:
    """Allocate `count` thread-private elements for the duration of the function."""
    allocation = _emit_alloca(ir.ArrayType(get_ir_type(dtype), count))
    allocation.align, allocation.type = 64, ir.PointerType()
    return Pointer(allocation, dtype)


def allocate_shared(dtype: DType, count: int, address_space: int) -> Pointer:
    """Allocate `count` elements that the threads of a GPU block share."""
    module, ir_type = get_builder().module, ir.ArrayType(get_ir_type(dtype), count)
    memory = ir.GlobalVariable(module, ir_type, module.get_unique_name("shared"), address_space)
    memory.linkage, memory.align, memory.initializer = "internal", 8, ir_type(ir.Undefined)
    memory.type = ir.PointerType(addrspace=address_space)
    return Pointer(memory, dtype)


class Variable:
    """A mutable value, which loops and branches can assign."""

    def __init__(self, initial: Value) -> None:
        self._allocation = _emit_alloca(initial.ir.type)
        self._dtype = initial.dtype
        self.set(initial)

    def get(self) -> Value:
        return Value(get_builder().load(self._allocation), self._dtype)

    def set(self, value: Value) -> None:
        get_builder().store(as_value(value, self._dtype).ir, self._allocation)
