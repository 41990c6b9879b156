"""The CUDA schedule: rows, images and reductions on blocks of threads.

A block computes several short tasks, or a slice of a long one. First, one thread for each task
computes its source row and its parameters, and passes them to the others in shared memory.

A block does not loop over the grid: whatever is invariant in such a loop would occupy registers.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from datapipe.core.schema import I64, U32
from datapipe.devices.compiler import LoweredKernel
from datapipe.devices.cuda.map_reduce import Tiling
from datapipe.devices.cuda.pixels import THREAD_PIXELS, CudaPixelSchedule, SamplePrologue
from datapipe.devices.cuda.threads import (
    BLOCK_SIZE,
    WARP_SIZE,
    allocate_block_memory,
    read_register,
    round_up_to_power_of_two,
    synchronize_block,
)
from datapipe.kernels.kernel import (
    IterationSpace,
    Kernel,
    MapReduceOperation,
    PixelSchedule,
    RowOperation,
    divide_unsigned,
)
from datapipe.kernels.language.control import InsertionPoint, Module, loop, when
from datapipe.kernels.language.memory import Pointer, Variable
from datapipe.kernels.language.values import (
    Operand,
    Target,
    Value,
    clamp,
    constant,
    minimum,
)

ENTRY_NAME = "kernel"
_GLOBAL_ADDRESS_SPACE = 1
_TARGET = Target(
    converts_half=True,
    address_space=_GLOBAL_ADDRESS_SPACE,
    calling_convention="ptx_kernel",
    strict_alignment=True,
    peeled_iteration_count=2,
)
_BLOCK_VECTORS = 8 * BLOCK_SIZE  # Of the widest field's rows.
_MAX_IMAGE_BLOCKS = 256
_MIN_BUSY_BLOCKS = 256  # With fewer, some multiprocessors of a large GPU are idle.


def lower_kernel(kernel: Kernel) -> LoweredKernel:
    """Return the IR of `kernel(task_count, first_block, *arguments)`, and its threads per task."""
    module = Module(_TARGET)
    parameters = {"task_count": I64, "first_block": I64, **kernel.parameters}
    with module.function(ENTRY_NAME, parameters) as (task_count, first_block, *arguments):
        schedule = CudaSchedule(task_count, first_block + read_register("ctaid"))
        kernel.emit(schedule, arguments)
    return LoweredKernel(str(module), schedule.threads_per_task)


class CudaSchedule:
    def __init__(self, task_count: Value, block_index: Value) -> None:
        self._task_count, self._block_index = task_count, block_index
        self.threads_per_task = 1  # The maximum over the kernel's parts. Each skips excess blocks.

    def _request_threads(self, thread_count: int) -> None:
        self.threads_per_task = max(self.threads_per_task, thread_count)

    @contextmanager
    def _select_tasks(
        self, block_tasks: int, slice_count: Operand
    ) -> Iterator[tuple[Value, Value]]:
        """Yield the first of a block's `block_tasks` tasks, and the index of its slice of them."""
        group_index, slice_index = divide_unsigned(self._block_index, slice_count)
        with when((first := group_index * block_tasks) < self._task_count):
            yield first, slice_index

    def synchronize_threads(self) -> None:
        synchronize_block()

    def map_reduce(self, space: IterationSpace, operation: MapReduceOperation) -> None:
        self._request_threads(BLOCK_SIZE)
        with self._select_tasks(1, 1) as (task_index, _):
            Tiling(space).emit_task(task_index, operation)

    def for_each_image(
        self,
        compute_row_indices: Callable[[Value], Value],
        source: Callable[[Value], Pointer],
        source_bytes: int,
        size: tuple[int, int],
        emit_image: Callable[[PixelSchedule, Value, Value], None],
    ) -> None:
        thread_count = -(-math.prod(size) // THREAD_PIXELS)
        group_size = min(max(round_up_to_power_of_two(thread_count), WARP_SIZE), BLOCK_SIZE)
        max_slices = min(-(-thread_count // BLOCK_SIZE), _MAX_IMAGE_BLOCKS)
        self._request_threads(group_size * max_slices)
        slice_variable = Variable(constant(max_slices, I64))
        before_loop = InsertionPoint()
        slice_count = slice_variable.get()
        with self._select_tasks(BLOCK_SIZE // group_size, slice_count) as (first, slice_index):
            prologue = SamplePrologue(group_size)
            # Threads without a task repeat the last one's sums, so that they reach every barrier.
            output_index = prologue.compute_values(
                lambda: minimum(first + prologue.get_task_offset(), self._task_count - 1)
            )
            row_index = prologue.compute_values(lambda: compute_row_indices(output_index))
            has_task = first + prologue.get_task_offset() < self._task_count
            pixels = CudaPixelSchedule(prologue, slice_index, slice_count, has_task)
            emit_image(pixels, output_index, row_index)
            prologue.close()
        with before_loop.append_code():
            if pixels.has_sum:  # Each slice repeats the sum, which is free only on an idle GPU.
                idle_blocks, _ = divide_unsigned(constant(_MIN_BUSY_BLOCKS, I64), self._task_count)
                slice_variable.set(clamp(idle_blocks, 1, max_slices))
        before_loop.close()

    def for_each_row(
        self, compute_row_indices: Callable[[Value], Value], operations: Sequence[RowOperation]
    ) -> None:
        # A vector must be aligned to its size in every row, so its lanes must divide the width.
        lane_counts = [math.gcd(o.element_count, o.alignment // o.itemsize) for o in operations]
        widths = [o.element_count // n for o, n in zip(operations, lane_counts, strict=True)]
        max_width = max([1, *widths])
        block_rows = min(max(_BLOCK_VECTORS // round_up_to_power_of_two(max_width), 1), BLOCK_SIZE)
        slice_count = -(-max_width // _BLOCK_VECTORS)
        self._request_threads(BLOCK_SIZE // block_rows * slice_count)
        row_indices, thread_index = allocate_block_memory(I64, block_rows), read_register("tid")
        with self._select_tasks(block_rows, slice_count) as (first, slice_index):
            row_count = minimum(self._task_count - first, block_rows)
            with when(thread_index < row_count):
                (row_indices + thread_index).store(compute_row_indices(first + thread_index))
            synchronize_block()
            start = slice_index * _BLOCK_VECTORS
            for operation, lanes, width in zip(operations, lane_counts, widths, strict=True):
                stop = minimum(start + _BLOCK_VECTORS, row_count * width)
                with loop(stop, start=start + thread_index, step=BLOCK_SIZE) as index:
                    offset, vector_index = constant(0, I64), index
                    if block_rows > 1:  # The index is small, and 32-bit division is cheaper.
                        offset, vector_index = (n.cast(I64) for n in divmod(index.cast(U32), width))
                    row = operation.get_source_row((row_indices + offset).load())
                    operation.emit_body(row, first + offset, vector_index * lanes, lanes)
