"""Elementwise operations that match NumPy's ufuncs, and expressions that are built from them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from datapipe.core.schema import BOOL, F32, F64, I32, I64, U64, DType, is_float
from datapipe.kernels.convert import convert
from datapipe.kernels.language.control import repeat
from datapipe.kernels.language.memory import Variable
from datapipe.kernels.language.values import Value, constant, maximum, minimum, where


def get_compute_dtype(dtype: DType) -> DType:
    """Return float32 for 16-bit floats, as NumPy does, and otherwise `dtype`."""
    return F32 if is_float(dtype) and dtype.itemsize == 2 else dtype


def emit_operation(name: str, operands: Sequence[Value], dtype: DType) -> Value:
    lanes = max(operand.lanes for operand in operands)
    converted = [convert(v, get_compute_dtype(v.dtype)).broadcast_lanes(lanes) for v in operands]
    return _cast_result(OPERATIONS[name](*converted), dtype)


def _cast_result(value: Value, dtype: DType) -> Value:
    if value.dtype.kind != "f" or dtype.kind not in "iu":
        return convert(value, dtype)
    # An out-of-range conversion is undefined in C. This matches NumPy on x86-64.
    intermediate_dtype = I32 if np.can_cast(dtype, I32) else I64
    limit = 2.0 ** (8 * intermediate_dtype.itemsize - 1)
    rounded = where(absolute(value) < limit, value.cast(intermediate_dtype), -limit).cast(dtype)
    if dtype == U64:
        return where((value >= limit) & (value < 2 * limit), value.cast(U64), rounded)
    return rounded


def absolute(value: Value) -> Value:
    if value.dtype.kind == "f":
        return value.call_intrinsic("fabs")
    return where(value < 0, -value, value) if value.dtype.kind == "i" else value


def sqrt(value: Value) -> Value:
    return value.call_intrinsic("sqrt")


def floor(value: Value) -> Value:
    """Round down without the SSE4.1 instruction, which baseline x86-64 lacks."""
    truncated = value.cast(I64).cast(value.dtype)
    fits_int64 = absolute(value) < 2.0**62
    return where(fits_int64, truncated - (truncated > value).cast(value.dtype), value)


def compute_minimum(left: Value, right: Value) -> Value:
    """Return the minimum, or NaN if either operand is NaN."""
    return where((left < right) | (left != left), left, right)


def compute_maximum(left: Value, right: Value) -> Value:
    return where((left > right) | (left != left), left, right)


def _emit_divmod(dividend: Value, divisor: Value) -> tuple[Value, Value]:
    is_float = dividend.dtype.kind == "f"
    return _emit_float_divmod(dividend, divisor) if is_float else divmod(dividend, divisor)


def _emit_float_divmod(dividend: Value, divisor: Value) -> tuple[Value, Value]:
    magnitude = _emit_fmod(absolute(dividend).cast(F64), absolute(divisor).cast(F64))
    remainder = magnitude.cast(dividend.dtype).call_intrinsic("copysign", dividend)
    signs_differ = (remainder != 0) & ((remainder < 0) != (divisor < 0))
    estimate = (dividend - remainder) / divisor - signs_differ.cast(remainder.dtype)
    rounded = floor(estimate)
    rounded += (estimate - rounded > 0.5).cast(rounded.dtype)
    ratio = dividend / divisor
    quotient = where(
        divisor == 0,
        ratio,
        where(estimate == 0, rounded.call_intrinsic("copysign", ratio), rounded),
    )
    adjusted = remainder + divisor
    return quotient, where(signs_differ, adjusted, remainder.call_intrinsic("copysign", divisor))


def _emit_fmod(dividend: Value, divisor: Value) -> Value:
    """Return `fmod` of two magnitudes, by long division of their mantissas. A GPU has no libm."""

    def decompose_float(magnitude: Value) -> tuple[Value, Value]:
        exponent = maximum(magnitude.view(U64) >> 52, 1)
        return magnitude.view(U64) - ((exponent - 1) << 52), exponent

    mantissa, dividend_exponent = decompose_float(dividend)
    modulus, divisor_exponent = decompose_float(divisor)
    is_defined = (dividend < np.inf) & (divisor > 0)
    needs_division = is_defined & (dividend >= divisor)
    remainder = Variable(mantissa)
    remaining_shift = Variable(where(needs_division, dividend_exponent - divisor_exponent, 0))
    with repeat() as division:
        shift = minimum(remaining_shift.get(), 11)  # A 53-bit mantissa leaves 11 bits free.
        remainder.set((remainder.get() << shift) % maximum(modulus, 1))
        remaining_shift.set(remaining_shift.get() - shift)
        division.continue_while((remaining_shift.get() != 0).any())
    scaled = remainder.get().cast(F64) * ((divisor_exponent << 52).view(F64) * 2.0**-52)
    return where(needs_division, scaled, where(is_defined, dividend, np.nan))


def _create_comparison(compare: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    def emit_comparison(left: Value, right: Value) -> Value:
        if left.dtype == right.dtype:
            return compare(left, right)
        # int64 and uint64 have no common type: compare the signs first, and then the bits.
        is_negative = (left if left.dtype == I64 else right) < 0
        signs = (constant(side.dtype == U64, I64) for side in (left, right))
        return where(is_negative, compare(*signs), compare(left.view(U64), right.view(U64)))

    return emit_comparison


COMPARISONS = {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
}

OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": lambda a, b: a | b if a.dtype == BOOL else a + b,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": lambda a, b: _emit_divmod(a, b)[0],
    "remainder": lambda a, b: _emit_divmod(a, b)[1],
    "square": lambda a: a * a,
    "sqrt": sqrt,
    "negative": operator.neg,
    "positive": lambda a: a,
    "absolute": absolute,
    "minimum": compute_minimum,
    "maximum": compute_maximum,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "logical_and": lambda a, b: (a != 0) & (b != 0),
    "logical_or": lambda a, b: (a != 0) | (b != 0),
    "logical_not": lambda a: a == 0,
    "isnan": lambda a: a != a,
    "where": where,
    "astype": lambda a: a,
    **{name: _create_comparison(compare) for name, compare in COMPARISONS.items()},
}


class Instruction(NamedTuple):
    """An operation on earlier instructions, a constant, or a leaf that the kernel emits."""

    name: str
    dtype: DType
    operands: tuple[int, ...]
    detail: Any  # A constant's value. Floats are hexadecimal, so that -0.0 differs from 0.0.


Expression: TypeAlias = tuple[Instruction, ...]


def emit_expression(
    expression: Expression, emit_leaf: Callable[[Instruction, Sequence[Value]], Value]
) -> list[Value]:
    """Emit the instructions and return the value of each."""
    values: list[Value] = []
    for instruction in expression:
        name, dtype, operand_indices, detail = instruction
        operands = [values[index] for index in operand_indices]
        if name in OPERATIONS:
            values.append(emit_operation(name, operands, dtype))
        elif name == "constant":
            literal = float.fromhex(detail) if isinstance(detail, str) else detail
            values.append(convert(constant(literal, get_compute_dtype(dtype)), dtype))
        else:
            values.append(emit_leaf(instruction, operands))
    return values
