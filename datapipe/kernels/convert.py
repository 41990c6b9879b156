"""Conversion between dtypes, rounded to nearest with ties to even.

LLVM turns the 16-bit float conversions that a processor lacks into calls to a run-time library,
which the JIT does not link. This module implements them in integer arithmetic.
"""

from datapipe.core.schema import F16, F32, F64, U16, U32, DType, is_float
from datapipe.kernels.language.values import Value, constant, get_target, where

_SIGN_BIT = 0x8000_0000
_INFINITY_BITS = 0x7F80_0000
_BIAS_DIFFERENCE = (127 - 15) << 23  # Between the exponent biases of float32 and float16.


def convert(value: Value, dtype: DType) -> Value:
    if value.dtype == dtype:
        return value
    if value.dtype == F16:
        value = value.cast(F32) if get_target().converts_half else _convert_from_float16(value)
    elif value.dtype.name == "bfloat16":
        value = (value.view(U16).cast(U32) << 16).view(F32)
    if not (is_float(dtype) and dtype.itemsize == 2):
        return value.cast(dtype)
    fits_float32 = value.dtype == F32 or value.dtype.itemsize <= 2
    single = value.cast(F32) if fits_float32 else _round_to_odd(value.cast(F64))
    if dtype == F16:
        return single.cast(F16) if get_target().converts_half else _convert_to_float16(single)
    return _convert_to_bfloat16(single).view(dtype)


def _round_to_odd(double: Value) -> Value:
    """Narrow to float32 with round-to-odd, so that a second rounding adds no error."""
    nearest = double.cast(F32)
    widened, bits = nearest.cast(F64), nearest.view(U32)
    is_rounded_up = where(double > 0, widened > double, widened < double)
    return ((bits - is_rounded_up.cast(U32)) | (widened != double).cast(U32)).view(F32)


def _shift_and_round(bits: Value, count: int) -> Value:
    """Shift right by `count` bits, rounding to nearest with ties to even."""
    return (bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)) >> count


def _convert_to_bfloat16(single: Value) -> Value:
    bits = single.view(U32)
    is_nan = (bits & (_SIGN_BIT - 1)) > _INFINITY_BITS
    return where(is_nan, (bits >> 16) | 0x40, _shift_and_round(bits, 16)).cast(U16)


def _convert_to_float16(single: Value) -> Value:
    bits = single.view(U32)
    magnitude = bits & (_SIGN_BIT - 1)
    # Above 0.5, float32 has the spacing of float16 subnormals, so the addition rounds correctly.
    subnormal = (magnitude.view(F32) + 0.5).view(U32) - constant(0.5, F32).view(U32)
    half = where(
        magnitude.view(F32) < 2.0**-14,
        subnormal,
        _shift_and_round(magnitude - _BIAS_DIFFERENCE, 13),
    )
    is_finite = magnitude.view(F32) < 2.0**16
    half = where(is_finite, half, where(magnitude > _INFINITY_BITS, constant(0x7E00, U32), 0x7C00))
    return (half | ((bits & _SIGN_BIT) >> 16)).cast(U16).view(F16)


def _convert_from_float16(half: Value) -> Value:
    bits = half.view(U16).cast(U32)
    magnitude = bits & 0x7FFF
    subnormal = (magnitude.cast(F32) * 2.0**-24).view(U32)
    single = where(magnitude < 0x0400, subnormal, (magnitude << 13) + _BIAS_DIFFERENCE)
    single = where(magnitude < 0x7C00, single, (magnitude << 13) | _INFINITY_BITS)
    return (single | ((bits & 0x8000) << 16)).view(F32)
