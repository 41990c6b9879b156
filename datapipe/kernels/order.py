"""The mapping from output indices to source rows. Saved states depend on it.

The shuffle is a keyed bijection of `range(size)`, computed one position at a time.

A position is split into low bits and a high part, and a Feistel network alternately adds a keyed
hash of each to the other. The high part uses the smallest modulus that covers `size`, so few
results are out of range. Those pass through the network again (cycle walking), which preserves
the bijection.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from datapipe.core.schema import BOOL, F64, I64, U32, U64
from datapipe.kernels.language.control import Parameters, PointerTo, loop, repeat, when
from datapipe.kernels.language.memory import Variable
from datapipe.kernels.language.values import Value, call, constant, minimum, where
from datapipe.kernels.rng import GOLDEN_GAMMA, convert_to_unit_interval, derive_key, hash64


class OrderArguments(NamedTuple):
    """The leading arguments of a batch kernel. The defaults select source rows in order."""

    start: int = 0  # The epoch position of output 0.
    step: int = 1  # The position increment between consecutive outputs.
    epoch: int = 0
    shuffle_size: int = 0  # The sample count, or 0 for stored order.
    seed: int = 0
    row_indices: int = 0  # The address of a subset's source row indices, or 0.
    cumulative_weights: int = 0  # The address of the cumulative weights, which end at 1.
    is_pregathered: int = 0  # 1 if the source holds this launch's rows, in output order.


ORDER_PARAMETERS: Parameters = {
    **dict.fromkeys(OrderArguments._fields, I64),
    **{"seed": U64, "row_indices": PointerTo(I64), "cumulative_weights": PointerTo(F64)},
}


class IndexSampler:
    def __init__(self, arguments: Sequence[Any], is_weighted: bool) -> None:
        self._arguments = SimpleNamespace(**dict(zip(ORDER_PARAMETERS, arguments, strict=False)))
        self._key = derive_key(self._arguments.seed, self._arguments.epoch)
        self._select_samples = self._sample_weighted if is_weighted else shuffle

    def _get_positions(self, output_indices: Value) -> Value:
        position: Value = output_indices * self._arguments.step + self._arguments.start
        return position

    def derive_sample_key(self, output_index: Value) -> Value:
        """Return the RNG key for the transforms of the sample at `output_index`."""
        return derive_key(self._key, self._get_positions(output_index))

    def compute_row_indices(self, output_indices: Value) -> Value:
        arguments = self._arguments
        is_pregathered = arguments.is_pregathered != 0
        index = Variable(where(is_pregathered, output_indices, self._get_positions(output_indices)))
        with when(arguments.shuffle_size != 0):
            index.set(self._select_samples(index.get(), arguments.shuffle_size, self._key))
        with when(arguments.row_indices.is_nonnull()):
            index.set(arguments.row_indices.gather(index.get()))
        return index.get()

    def _sample_weighted(self, positions: Value, sample_count: Value, key: Value) -> Value:
        """Find the first sample whose cumulative weight exceeds a uniform value, by bisection."""
        uniform = convert_to_unit_interval(hash64(positions.view(U64) * GOLDEN_GAMMA + key))
        lower_bound = Variable(constant(0, I64).broadcast_lanes(positions.lanes))
        count = Variable(sample_count)
        with repeat() as bisection:
            bisection.continue_while(count.get() > 1)
            half = count.get() >> 1
            pivot = self._arguments.cumulative_weights.gather(lower_bound.get() + (half - 1))
            lower_bound.set(where(pivot <= uniform, lower_bound.get() + half, lower_bound.get()))
            count.set(count.get() - half)
        return lower_bound.get()


def _hash32(x: Value) -> Value:
    """Hash with two of MurmurHash3's multiplications. Only the high bits are well mixed."""
    x = x * 0x85EBCA6B
    return (x ^ (x >> 15)) * 0xC2B2AE35


def shuffle(position: Value, size: Value, key: Value) -> Value:
    """Return the shuffled index of each lane's `position`, which must be less than `size`."""
    size_bits = constant(64, I64) - call("llvm.ctlz.i64", I64, (size - 1) | 3, constant(0, BOOL))
    low_bits = size_bits >> 1
    low_mask = ((constant(1, I64) << low_bits) - 1).cast(U32)
    high_count = (((size - 1) >> low_bits) + 1).cast(U32)
    # A pair of rounds divides the bias by about `size`, so small sets need more of them.
    round_pairs = (constant(40, U32) // size_bits.cast(U32)).cast(I64) + 2

    result = Variable(position)
    pending = Variable(constant(1, BOOL).broadcast_lanes(position.lanes))
    with repeat() as cycle_walk:
        low = Variable(result.get().cast(U32) & low_mask)
        high = Variable((result.get() >> low_bits).cast(U32))
        with loop(round_pairs) as pair:
            round_keys = hash64(key + pair.cast(U64) * GOLDEN_GAMMA)
            hashed = _hash32(high.get() ^ round_keys.cast(U32))
            # Addition, because xor would generate only even permutations.
            low.set((low.get() + (hashed >> (constant(32, I64) - low_bits).cast(U32))) & low_mask)
            hashed = _hash32(low.get() ^ (round_keys >> 32).cast(U32))
            high_sum = high.get() + ((hashed.cast(U64) * high_count.cast(U64)) >> 32).cast(U32)
            high.set(minimum(high_sum, high_sum - high_count))  # Modulo, by unsigned wrap-around.
        candidate = (high.get().cast(I64) << low_bits) | low.get().cast(I64)
        result.set(where(pending.get(), candidate, result.get()))
        pending.set(result.get() >= size)
        cycle_walk.continue_while(pending.get().any())
    return result.get()
