"""Scalars and vectors, and their arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from llvmlite import ir

from datapipe.core.schema import BOOL, F32, I32, I64, DType

Operand: TypeAlias = "Value | int | float"


@dataclass(frozen=True)
class Target:
    """The processor properties that affect the emitted code."""

    converts_half: bool
    permutes: tuple[int, ...] = ()  # The float32 lane counts that have an x86 permute.
    address_space: int = 0
    calling_convention: str = ""
    strict_alignment: bool = False  # A GPU requires vectors to be aligned to their size.
    # Of a short loop with a run-time count. A GPU then hoists their invariants; a CPU only
    # compiles for longer.
    peeled_iteration_count: int = 0


class IRWrapper(Protocol):
    """A Value or a Pointer."""

    ir: Any


emission_context: ContextVar[tuple[Any, Target]] = ContextVar("emission_context")

# The builder method of each operator for signed, unsigned and float operands.
_INSTRUCTIONS = {
    "+": ("add", "add", "fadd"),
    "-": ("sub", "sub", "fsub"),
    "*": ("mul", "mul", "fmul"),
    "/": ("", "", "fdiv"),
    "//": ("sdiv", "udiv", ""),
    "%": ("srem", "urem", ""),
    "&": ("and_", "and_", ""),
    "|": ("or_", "or_", ""),
    "^": ("xor", "xor", ""),
    "<<": ("shl", "shl", ""),
    ">>": ("ashr", "lshr", ""),
}


_PERMUTE_INTRINSICS = {8: "llvm.x86.avx2.permps", 16: "llvm.x86.avx512.permvar.sf.512"}


def get_builder() -> Any:
    return emission_context.get()[0]


def get_target() -> Target:
    return emission_context.get()[1]


@functools.cache
def get_ir_type(dtype: DType, lanes: int = 1) -> Any:
    if dtype.kind == "f":
        scalar = {2: ir.HalfType, 4: ir.FloatType, 8: ir.DoubleType}[dtype.itemsize]()
    else:
        scalar = ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return scalar if lanes == 1 else ir.VectorType(scalar, lanes)


class Value:
    """A scalar or a vector of one dtype. Operands must have the same dtype: nothing is promoted.

    A Python number takes the dtype of the other operand, and a scalar is broadcast to a vector.
    Integer `//` and `%` round down, and give 0 for a divisor of 0, as in NumPy.
    """

    def __init__(self, ir_value: Any, dtype: DType) -> None:
        self.ir = ir_value
        self.dtype = dtype
        self.lanes: int = getattr(ir_value.type, "count", 1)

    @property
    def is_constant(self) -> bool:
        return isinstance(self.ir, ir.Constant)

    def _emit_arithmetic(self, symbol: str, other: Operand) -> Value:
        is_identity = isinstance(other, int) and other == {"+": 0, "*": 1}.get(symbol)
        if is_identity and self.dtype.kind in "iu":  # Omitting the instruction saves compile time.
            return self
        left, right = _match_operands(self, other)
        instruction = _INSTRUCTIONS[symbol][{"i": 0, "f": 2}.get(left.dtype.kind, 1)]
        if not instruction:
            raise TypeError(f"{symbol} is not defined for {self.dtype} values: use cast(dtype)")
        return Value(getattr(get_builder(), instruction)(left.ir, right.ir), left.dtype)

    def _emit_comparison(self, symbol: str, other: Operand) -> Value:
        left, right = _match_operands(self, other)
        builder = get_builder()
        if self.dtype.kind == "f":  # With a NaN operand, only != is true.
            compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        else:
            compare = builder.icmp_signed if self.dtype.kind == "i" else builder.icmp_unsigned
        return Value(compare(symbol, left.ir, right.ir), BOOL)

    def __add__(self, other: Operand) -> Value:
        return self._emit_arithmetic("+", other)

    def __sub__(self, other: Operand) -> Value:
        return self._emit_arithmetic("-", other)

    def __mul__(self, other: Operand) -> Value:
        return self._emit_arithmetic("*", other)

    def __radd__(self, other: float) -> Value:
        return self + other

    def __rmul__(self, other: float) -> Value:
        return self * other

    def __rtruediv__(self, other: float) -> Value:
        return constant(other, self.dtype) / self

    def __rsub__(self, other: float) -> Value:
        return constant(other, self.dtype) - self

    def __neg__(self) -> Value:
        is_float = self.dtype.kind == "f"
        return Value(get_builder().fneg(self.ir), self.dtype) if is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype == BOOL else -1)

    def __truediv__(self, other: Operand) -> Value:
        return self._emit_arithmetic("/", other)

    def __divmod__(self, other: Operand) -> tuple[Value, Value]:
        divisor, is_signed = as_value(other, self.dtype), self.dtype.kind == "i"
        if not is_signed and isinstance(other, int) and other:
            return self._emit_arithmetic("//", other), self._emit_arithmetic("%", other)
        # Division by 0 traps, and so does division of the minimum integer by -1.
        would_trap = (divisor == 0) | (divisor == (-1 if is_signed else 0))
        safe_divisor = where(would_trap, 1, divisor)
        quotient = where(would_trap, self * divisor, self._emit_arithmetic("//", safe_divisor))
        remainder = self._emit_arithmetic("%", safe_divisor)
        signs_differ = (remainder != 0) & ((remainder < 0) != (divisor < 0))
        quotient -= signs_differ.cast(self.dtype)
        return quotient, where(signs_differ, remainder + divisor, remainder)

    def __floordiv__(self, other: Operand) -> Value:
        return divmod(self, other)[0]

    def __mod__(self, other: Operand) -> Value:
        return divmod(self, other)[1]

    def __and__(self, other: Operand) -> Value:
        return self._emit_arithmetic("&", other)

    def __or__(self, other: Operand) -> Value:
        return self._emit_arithmetic("|", other)

    def __xor__(self, other: Operand) -> Value:
        return self._emit_arithmetic("^", other)

    def __lshift__(self, other: Operand) -> Value:
        return self._emit_arithmetic("<<", other)

    def __rshift__(self, other: Operand) -> Value:
        return self._emit_arithmetic(">>", other)

    def __lt__(self, other: Operand) -> Value:
        return self._emit_comparison("<", other)

    def __le__(self, other: Operand) -> Value:
        return self._emit_comparison("<=", other)

    def __gt__(self, other: Operand) -> Value:
        return self._emit_comparison(">", other)

    def __ge__(self, other: Operand) -> Value:
        return self._emit_comparison(">=", other)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._emit_comparison("==", other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._emit_comparison("!=", other)

    def __bool__(self) -> bool:
        raise TypeError("a kernel value has no truth value at compile time: use `where`")

    def cast(self, dtype: DType) -> Value:
        """Convert as C does. `convert.convert` also supports the 16-bit floats."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self != 0
        is_wider = dtype.itemsize > self.dtype.itemsize or self.dtype == BOOL
        if self.dtype.kind == "f" and dtype.kind == "f":
            instruction = "fpext" if is_wider else "fptrunc"
        elif self.dtype.kind == "f":
            instruction = "fptosi" if dtype.kind == "i" else "fptoui"
        elif dtype.kind == "f":
            instruction = "sitofp" if self.dtype.kind == "i" else "uitofp"
        elif is_wider:
            instruction = "sext" if self.dtype.kind == "i" else "zext"
        elif dtype.itemsize < self.dtype.itemsize:
            instruction = "trunc"
        else:
            return self.view(dtype)
        result_type = get_ir_type(dtype, self.lanes)
        return Value(getattr(get_builder(), instruction)(self.ir, result_type), dtype)

    def view(self, dtype: DType) -> Value:
        """Reinterpret the bits as `dtype`."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return Value(get_builder().bitcast(self.ir, get_ir_type(dtype, lanes)), dtype)

    def reverse_index(self, length: Operand, condition: Value) -> Value:
        """Return `length - 1 - self` if the scalar `condition` is true, and otherwise `self`."""
        return where(condition, (length - 1) - self, self)

    def reflect_index(self, length: Operand) -> Value:
        """Mirror an index once at 0 and once at `length - 1`, without repeating either."""
        distance = maximum(self, -self)
        return minimum(distance, -distance + (length - 1) * 2)

    def broadcast_lanes(self, lanes: int) -> Value:
        """Broadcast a scalar to `lanes` lanes."""
        if lanes == self.lanes:
            return self
        if self.is_constant:
            splat = ir.FormattedConstant(self.ir.type, f"splat ({self.ir})")
            # Given a vector type, the constructor would list every lane.
            splat.type = get_ir_type(self.dtype, lanes)
            return Value(splat, self.dtype)
        builder = get_builder()
        undefined = ir.Constant(get_ir_type(self.dtype, lanes), ir.Undefined)
        first = builder.insert_element(undefined, self.ir, constant(0, I32).ir)
        zeros = ir.Constant(get_ir_type(I32, lanes), None)
        return Value(builder.shuffle_vector(first, undefined, zeros), self.dtype)

    def shuffle_lanes(self, lane_indices: Sequence[int], second: Value | None = None) -> Value:
        """Select lanes by constant index. Indices from `self.lanes` upward select from `second`."""
        sources = [self] if second is None else _match_operands(self, second)
        if self.lanes == 1:
            return create_vector([sources[lane] for lane in lane_indices])
        builder = get_builder()
        if len(lane_indices) == 1:
            source, lane = divmod(lane_indices[0], self.lanes)
            element = builder.extract_element(sources[source].ir, constant(lane, I32).ir)
            return Value(element, self.dtype)
        mask = create_constant_vector(lane_indices, I32)
        return Value(builder.shuffle_vector(self.ir, sources[-1].ir, mask.ir), self.dtype)

    def extract_lane(self, index: Value) -> Value:
        """Return the lane at a run-time index."""
        return Value(get_builder().extract_element(self.ir, index.ir), self.dtype)

    def permute_lanes(self, indices: Value) -> Value:
        """Select lanes by int32 `indices`, modulo the lane count, which is a power of two."""
        if self.dtype == F32 and self.lanes in get_target().permutes:
            return self._emit_call(_PERMUTE_INTRINSICS[self.lanes], indices)
        indices &= self.lanes - 1
        scalars = (indices.shuffle_lanes([lane]) for lane in range(self.lanes))
        return create_vector([self.extract_lane(index) for index in scalars])

    def reduce_lanes(self, operation: str) -> Value:
        """Reduce integer lanes with `operation`, which is "add" or "smin"."""
        name = f"llvm.vector.reduce.{operation}.v{self.lanes}i{8 * self.dtype.itemsize}"
        combined: Value = call(name, self.dtype, self)
        return combined

    def call_intrinsic(self, name: str, *others: Operand) -> Value:
        """Apply an LLVM floating-point intrinsic, such as "sqrt", to each lane."""
        type_suffix = ("" if self.lanes == 1 else f"v{self.lanes}") + f"f{8 * self.dtype.itemsize}"
        operands = (_match_operands(self, other)[1] for other in others)
        return self._emit_call(f"llvm.{name}.{type_suffix}", *operands)

    def _emit_call(self, name: str, *others: Value) -> Value:
        function = _declare_function(name, self.ir.type, [self, *others])
        return Value(get_builder().call(function, [v.ir for v in (self, *others)]), self.dtype)

    def any(self) -> Value:
        """Return whether any lane of a boolean is true."""
        if self.lanes == 1:
            return self
        bits = get_builder().bitcast(self.ir, ir.IntType(self.lanes))
        return Value(get_builder().icmp_unsigned("!=", bits, bits.type(0)), BOOL)


def constant(value: float, dtype: DType) -> Value:
    if dtype.kind != "f" and value % 1:
        raise TypeError(f"expected {dtype}, got {value}: use cast(dtype) on the other operand")
    return Value(get_ir_type(dtype)(float(value) if dtype.kind == "f" else int(value)), dtype)


def create_constant_vector(values: Sequence[float], dtype: DType) -> Value:
    """Return a constant with one lane for each of `values`."""
    scalars = [constant(value, dtype) for value in values]
    if len(scalars) == 1:
        return scalars[0]
    return Value(ir.Constant(get_ir_type(dtype, len(scalars)), [s.ir for s in scalars]), dtype)


def create_lane_indices(lanes: int, dtype: DType = I64) -> Value:
    """Return the vector 0, 1, ..., `lanes - 1`."""
    return create_constant_vector(range(lanes), dtype)


def create_vector(scalars: Sequence[Value]) -> Value:
    if len(scalars) == 1:
        return scalars[0]
    vector = ir.Constant(get_ir_type(scalars[0].dtype, len(scalars)), ir.Undefined)
    for lane, scalar in enumerate(scalars):
        vector = get_builder().insert_element(vector, scalar.ir, constant(lane, I32).ir)
    return Value(vector, scalars[0].dtype)


def as_value(operand: Operand, dtype: DType) -> Value:
    value = operand if isinstance(operand, Value) else constant(operand, dtype)
    if value.dtype != dtype:
        raise TypeError(f"expected {dtype}, got {value.dtype}")
    return value


def _match_operands(left: Value, other: Operand, lanes: int = 1) -> tuple[Value, Value]:
    right = as_value(other, left.dtype)
    lanes = max(lanes, left.lanes, right.lanes)
    return left.broadcast_lanes(lanes), right.broadcast_lanes(lanes)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    """Return a branch's value in each lane. One branch may be a Python number."""
    dtypes = [branch.dtype for branch in (if_true, if_false) if isinstance(branch, Value)]
    if not dtypes or condition.dtype != BOOL:
        raise TypeError("where requires a boolean condition, and a kernel value in one branch")
    left, right = _match_operands(as_value(if_true, dtypes[0]), if_false, condition.lanes)
    return Value(get_builder().select(condition.ir, left.ir, right.ir), left.dtype)


def minimum(left: Value, right: Operand) -> Value:
    return where(left < right, left, right)


def maximum(left: Value, right: Operand) -> Value:
    return where(left > right, left, right)


def clamp(value: Value, low: Operand, high: Operand) -> Value:
    """Clamp `value` to [`low`, `high`]. NaN becomes `low`."""
    return minimum(maximum(value, low), high)


def interleave(values: Sequence[Value]) -> Value:
    """Concatenate lane 0 of each value, then lane 1 of each, and so on."""
    lanes, concatenated = values[0].lanes, values[0]
    for value in values[1:]:
        widened = value.shuffle_lanes([lane % lanes for lane in range(concatenated.lanes)])
        concatenated = concatenated.shuffle_lanes(range(concatenated.lanes + lanes), second=widened)
    lane_indices = [n * lanes + lane for lane in range(lanes) for n in range(len(values))]
    return concatenated.shuffle_lanes(lane_indices)


def _declare_function(name: str, return_type: Any, arguments: Sequence[IRWrapper]) -> Any:
    signature = ir.FunctionType(return_type, [argument.ir.type for argument in arguments])
    module = get_builder().module
    return module.globals.get(name) or ir.Function(module, signature, name)


def call(callee: str | Value, result_dtype: DType | None, *arguments: IRWrapper) -> Any:
    """Call an intrinsic by name, or native code by address."""
    builder = get_builder()
    return_type = ir.VoidType() if result_dtype is None else get_ir_type(result_dtype)
    if isinstance(callee, str):
        function = _declare_function(callee, return_type, arguments)
    else:
        signature = ir.FunctionType(return_type, [argument.ir.type for argument in arguments])
        function = builder.inttoptr(callee.ir, signature.as_pointer())
    value = builder.call(function, [argument.ir for argument in arguments])
    return None if result_dtype is None else Value(value, result_dtype)
