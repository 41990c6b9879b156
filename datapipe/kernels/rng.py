"""Counter-based random numbers: each is a function of a key and a counter."""

import math
from collections.abc import Sequence

from datapipe.core.schema import F32, F64, I32, I64, U32, U64
from datapipe.kernels.language.control import outline_function
from datapipe.kernels.language.memory import Variable
from datapipe.kernels.language.values import Operand, Value
from datapipe.kernels.math_functions import exp, log, log_float32, sin_cos, sin_cos_float32
from datapipe.kernels.operations import sqrt

GOLDEN_GAMMA = 0x9E3779B97F4A7C15  # 2**64 divided by the golden ratio.


def hash64(x: Value) -> Value:
    """Apply the finalizer of SplitMix64."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@outline_function
def derive_key(key: Value, index: Value) -> Value:
    """Derive an independent key for each (key, index) pair: (1, 0) is unrelated to (0, 1)."""
    return hash64(hash64(key + GOLDEN_GAMMA) + index.cast(U64) * GOLDEN_GAMMA)


_outlined_hash64 = outline_function(hash64)


def convert_to_unit_interval(bits: Value) -> Value:
    return (bits >> 11).view(I64).cast(F64) * 2.0**-53


class RandomGenerator:
    """The SplitMix64 sequence that starts at a uint64 key."""

    def __init__(self, key: Value) -> None:
        self._counter = Variable(key)

    def sample_bits(self) -> Value:
        """Return a uniform uint64."""
        self._counter.set(self._counter.get() + GOLDEN_GAMMA)
        return _outlined_hash64(self._counter.get())

    def sample_unit_interval(self) -> Value:
        """Return a uniform float64 in [0, 1)."""
        return convert_to_unit_interval(self.sample_bits())

    def sample_uniform(self, low: Value, high: Value) -> Value:
        return self.sample_unit_interval() * (high - low) + low

    def sample_integer(self, count: Operand) -> Value:
        """Return a uniform int32 in [0, `count`)."""
        unit = self.sample_unit_interval()
        return (unit * (count.cast(F64) if isinstance(count, Value) else count)).cast(I32)

    def sample_symmetric_beta(self, alpha: Value) -> Value:
        """Sample Beta(alpha, alpha) without rejection, by Bailey's polar method for Student's t."""
        power = exp(log(1 - self.sample_unit_interval()) / alpha)
        _, cosine = sin_cos(self.sample_unit_interval() * 360)
        complement = 1 - power
        radius = sqrt(complement / (power + complement * cosine * cosine))
        return (cosine * radius + 1) * 0.5


def _hash32(counter: Value, key: Value) -> Value:
    """Hash a uint32 with a uint64 key, by the multipliers and shifts of lowbias32."""
    x = counter + key.cast(U32)
    x = ((x ^ (x >> 16)) * 0x7FEB352D) ^ (key >> 32).cast(U32)
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


def compute_normal_pair(counter: Value, keys: Sequence[Value]) -> tuple[Value, Value]:
    """Return two independent float32 normal variates for each int32 counter, by Box-Muller.

    `keys` are two uint64. All arithmetic is 32 bits wide, so that it fills the vector lanes.
    """
    radius_bits, angle_bits = (_hash32(counter.view(U32), key) for key in keys)
    unit = ((radius_bits >> 1) | 1).view(I32).cast(F32) * 2.0**-31
    radius = sqrt(log_float32(unit) * -2)
    sine, cosine = sin_cos_float32(angle_bits.view(I32).cast(F32) * (math.pi * 2.0**-32))
    # The angle covers half of the circle, and its lowest bit selects the half.
    return radius * sine, ((radius * cosine).view(U32) ^ (angle_bits << 31)).view(F32)


def compute_uniform_pair(counter: Value, key: Value) -> list[Value]:
    """Return two float32 variates in (-1, 1), of 16 bits each, for each int32 counter."""
    bits = _hash32(counter.view(U32), key).view(I32)
    return [((half >> 16).cast(F32) + 0.5) * 2.0**-15 for half in (bits, bits << 16)]
