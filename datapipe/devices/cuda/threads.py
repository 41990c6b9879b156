"""The threads of a block: their indices, shared memory, barriers and reductions."""

from collections.abc import Callable

import numpy as np

from datapipe.core.schema import BOOL, I32, I64, U32, U64, DType
from datapipe.kernels.kernel import State
from datapipe.kernels.language.memory import Pointer, allocate_shared
from datapipe.kernels.language.values import Value, call, constant

BLOCK_SIZE = 256
WARP_SIZE = 32
_SHARED_ADDRESS_SPACE = 3


def round_up_to_power_of_two(value: int) -> int:
    return 1 << (max(value, 1) - 1).bit_length()


def read_register(name: str) -> Value:
    value: Value = call(f"llvm.nvvm.read.ptx.sreg.{name}.x", I32)
    return value.cast(I64)


def allocate_block_memory(dtype: DType, count: int) -> Pointer:
    return allocate_shared(dtype, count, _SHARED_ADDRESS_SPACE)


def synchronize_block() -> None:
    """Wait for the block's other threads. All of them must call it."""
    call("llvm.nvvm.barrier0", None)


def reduce_threads(
    state: State, stride: int, thread_count: int, combine: Callable[[State, State], State]
) -> State:
    """Combine the states of `thread_count` threads, `stride` apart. All threads must call it."""
    thread_index = read_register("tid")
    memory = allocate_block_memory(U64, BLOCK_SIZE)

    def exchange_in_block(value: Value, mask: int) -> Value:
        (memory + thread_index).view(value.dtype).store(value)
        synchronize_block()
        other = (memory + (thread_index ^ mask)).view(value.dtype).load()
        synchronize_block()
        return other

    for mask in (stride << bit for bit in range(thread_count.bit_length() - 1)):
        exchange = _exchange_in_warp if mask < WARP_SIZE else exchange_in_block
        state = combine(state, [exchange(value, mask) for value in state])
    return state


def _exchange_in_warp(value: Value, mask: int) -> Value:
    """Return the `value` of thread `tid ^ mask`. The whole warp must call it."""

    def shuffle_word(word: Value) -> Value:
        members, lane_mask, clamp = (constant(n, I32) for n in (-1, mask, WARP_SIZE - 1))
        other: Value = call("llvm.nvvm.shfl.sync.bfly.i32", U32, members, word, lane_mask, clamp)
        return other

    if value.dtype == BOOL:
        return shuffle_word(value.cast(U32)).cast(BOOL)
    bits = value.view(np.dtype(f"u{value.dtype.itemsize}"))
    result = shuffle_word(bits.cast(U32)).cast(bits.dtype)
    if bits.dtype == U64:
        result |= shuffle_word((bits >> 32).cast(U32)).cast(U64) << 32
    return result.view(value.dtype)
