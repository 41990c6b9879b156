"""Elementary functions of float64, accurate to about 1e-14, and faster ones of float32.

A GPU has no libm, and basic arithmetic gives identical bits on every device.
"""

import math
from collections.abc import Sequence

from datapipe.core.schema import F32, F64, I32, I64
from datapipe.kernels.language.control import outline_function
from datapipe.kernels.language.values import Value, as_value, clamp, constant, where
from datapipe.kernels.operations import floor

_TAYLOR_TERMS = [(-1) ** (n // 2) / math.factorial(n) for n in range(16)]  # Cosine, sine, ...


def _evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


@outline_function
def exp(x: Value) -> Value:
    """Return e ** x, with `x` clamped to [-700, 700]."""
    x = clamp(as_value(x, F64), -700, 700)
    exponent = floor(x * (1 / math.log(2)) + 0.5)
    coefficients = [1 / math.factorial(n) for n in range(12)]
    series = _evaluate_polynomial(x - exponent * math.log(2), coefficients)
    return series * ((exponent.cast(I64) + 1023) << 52).view(F64)


@outline_function
def log(x: Value) -> Value:
    """Return the natural logarithm of a positive, normal `x`."""
    x = as_value(x, F64)
    exponent = (x.view(I64) - constant(math.sqrt(0.5), F64).view(I64)) >> 52
    mantissa = (x.view(I64) - (exponent << 52)).view(F64)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = _evaluate_polynomial(ratio * ratio, [2 / n for n in range(1, 18, 2)])
    return exponent.cast(F64) * math.log(2) + ratio * series


def sin_cos(degrees: Value) -> tuple[Value, Value]:
    return _compute_sine(degrees), _compute_sine(degrees + 90)


@outline_function
def _compute_sine(degrees: Value) -> Value:
    """Return the sine. It is exact at multiples of 90, so such rotations do not blur pixels."""
    quadrant = floor(as_value(degrees, F64) / 90 + 0.5)
    x = (degrees - quadrant * 90) * (math.pi / 180)
    sine = _evaluate_polynomial(x * x, _TAYLOR_TERMS[1::2]) * x
    cosine = _evaluate_polynomial(x * x, _TAYLOR_TERMS[::2])
    is_odd, is_negated = ((quadrant.cast(I64) & bit) != 0 for bit in (1, 2))
    value = where(is_odd, cosine, sine)
    return where(is_negated, -value, value)


def log_float32(x: Value) -> Value:
    """Return the natural logarithm of a positive, normal `x`, to a relative 3e-7."""
    exponent = (x.view(I32) - constant(math.sqrt(0.5), F32).view(I32)) >> 23
    mantissa = (x.view(I32) - (exponent << 23)).view(F32)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = _evaluate_polynomial(ratio * ratio, [2 / n for n in range(1, 8, 2)])
    return exponent.cast(F32) * math.log(2) + ratio * series


def sin_cos_float32(radians: Value) -> tuple[Value, Value]:
    """Return the sine and the cosine of an angle from -pi / 2 to pi / 2, to 4e-6."""
    terms, square = _TAYLOR_TERMS[:11], radians * radians
    sine = _evaluate_polynomial(square, terms[1::2]) * radians
    return sine, _evaluate_polynomial(square, terms[::2])
