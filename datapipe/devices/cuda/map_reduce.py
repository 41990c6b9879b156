"""Map-reduce on CUDA: warp shuffles and shared memory, within partitions of the reduced axes."""

from dataclasses import replace
from functools import partial

from datapipe.devices.cuda.threads import (
    BLOCK_SIZE,
    WARP_SIZE,
    read_register,
    reduce_threads,
    round_up_to_power_of_two,
)
from datapipe.kernels.kernel import (
    IterationSpace,
    MapReduceOperation,
    State,
    TileIndex,
    divide_unsigned,
)
from datapipe.kernels.language.control import loop, when
from datapipe.kernels.language.memory import Variable
from datapipe.kernels.language.values import Value, minimum

_TARGET_BLOCK_COUNT = 2048  # Enough to fill the largest GPU about twice.
_MIN_THREAD_ELEMENTS = 8  # With fewer, combining costs more than mapping.
_UNROLL_COUNT = 8  # The loads that a thread has in flight, for each input.
_MIN_PARTITION_COUNT = 17  # With fewer, the second launch takes longer than it saves.


class Tiling:
    """A task is one block, which reduces one partition for a group of outputs."""

    def __init__(self, space: IterationSpace) -> None:
        self._space = space
        self._output_count = space.count_elements(reduced=False)
        self._length = space.count_elements(reduced=True)
        lanes = round_up_to_power_of_two(self._length // _MIN_THREAD_ELEMENTS)
        # Adjacent threads read adjacent elements, so that their loads coalesce.
        if space.reduced[-1]:
            min_lanes = min(WARP_SIZE, round_up_to_power_of_two(self._length))
            self._reduction_lanes = min(BLOCK_SIZE, max(lanes, min_lanes))
        else:
            min_lanes = min(WARP_SIZE, round_up_to_power_of_two(self._output_count))
            self._reduction_lanes = min(lanes, BLOCK_SIZE // min_lanes)
        self._output_lanes = BLOCK_SIZE // self._reduction_lanes
        self._group_count = -(-self._output_count // self._output_lanes)

    def partition_space(self, single_partition: bool) -> IterationSpace:
        limit = self._length // (self._reduction_lanes * _MIN_THREAD_ELEMENTS)
        count = max(1, min(_TARGET_BLOCK_COUNT // self._group_count, limit))
        count = 1 if single_partition or limit < _MIN_PARTITION_COUNT else count
        return replace(self._space, partition_count=count, task_count=count * self._group_count)

    def emit_task(self, task_index: Value, operation: MapReduceOperation) -> None:
        space, lanes, thread_index = self._space, self._reduction_lanes, read_register("tid")
        if space.reduced[-1]:
            stride, (column, row) = 1, divide_unsigned(thread_index, lanes)
        else:
            stride = self._output_lanes
            row, column = divide_unsigned(thread_index, stride)
        partition, group_index = divide_unsigned(task_index, self._group_count)
        output_index = group_index * self._output_lanes + column
        indices = space.unravel_index(output_index, space.get_axes(reduced=False))
        indices[len(space.sizes)] = partition
        partition_length = -(-self._length // (space.partition_count * lanes)) * lanes
        stop = minimum((partition + 1) * partition_length, self._length)

        accumulators = [Variable(value) for value in operation.get_identity()]

        def accumulate_elements(start: Value, count: int) -> None:
            state: State = [accumulator.get() for accumulator in accumulators]
            for index in (start + offset * lanes for offset in range(count)):
                reduced_indices = space.unravel_index(index, space.get_axes(reduced=True))
                mapped = operation.map_elements(TileIndex({**indices, **reduced_indices}))
                state = operation.combine_states(state, mapped, in_order=True)
            for accumulator, value in zip(accumulators, state, strict=True):
                accumulator.set(value)

        position = Variable(partition * partition_length + row)
        with when(output_index < self._output_count):
            for count in (_UNROLL_COUNT, 1) if partition_length >= _UNROLL_COUNT * lanes else (1,):
                with loop(
                    stop - (count - 1) * lanes, start=position.get(), step=count * lanes
                ) as index:
                    accumulate_elements(index, count)
                    position.set(index + count * lanes)
        combine = partial(operation.combine_states, in_order=False)
        state = reduce_threads([a.get() for a in accumulators], stride, lanes, combine)
        with when((output_index < self._output_count) & (row == 0)):
            operation.finalize_state(TileIndex(indices), state)
