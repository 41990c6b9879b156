"""The CPU schedule: vector lanes along a row, with later rows prefetched."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from datapipe.core.schema import BOOL, I64, U8
from datapipe.devices.compiler import LoweredKernel
from datapipe.devices.cpu.buffers import CACHE_LINE_BYTES
from datapipe.devices.cpu.jit import Processor
from datapipe.devices.cpu.map_reduce import Tiling
from datapipe.devices.cpu.pixels import CpuPixelSchedule, Workspace
from datapipe.kernels.kernel import (
    IterationSpace,
    Kernel,
    MapReduceOperation,
    PixelSchedule,
    RowOperation,
)
from datapipe.kernels.language.control import Module, Parameters, PointerTo, loop, repeat, when
from datapipe.kernels.language.memory import Pointer, allocate_stack
from datapipe.kernels.language.values import Value, call, constant, create_lane_indices, minimum

ENTRY_NAME = "kernel"
_BODY_NAME = "run_tasks"
_TILE_SIZE = 512  # Tasks whose row indices are computed together.
_INDEX_LANES = 16  # More than one register, so that the shuffle's multiplications overlap.
_PREFETCH_LINES = 96  # About as many cache lines as a core can have in flight.
_MAX_PREFETCH_ROWS = 32
_MIN_MEMCPY_BYTES = 16 << 10  # From about this size, memcpy measured faster than the loop.


def lower_kernel(kernel: Kernel, processor: Processor) -> LoweredKernel:
    """Return the IR of `kernel(packed, begin, end)` over a range of tasks, and its workspace size.

    `packed` holds 8 bytes for each argument. If the kernel has a workspace, the address of an int64
    follows them, which is set to 1 if the workspace cannot be allocated.
    """
    module = Module(processor.target)
    parameters: Parameters = {"packed": PointerTo(I64), "begin": I64, "end": I64}
    with module.function(_BODY_NAME, {**parameters, "memory": I64}) as (packed, begin, end, memory):
        arguments = [
            (packed + index).load_pointer(parameter_type.dtype)
            if isinstance(parameter_type, PointerTo)
            else (packed + index).view(parameter_type).load()
            for index, parameter_type in enumerate(kernel.parameters.values())
        ]
        aligned_address = (memory + (CACHE_LINE_BYTES - 1)) & -CACHE_LINE_BYTES

        def report_failure() -> None:
            (packed + len(arguments)).load_pointer(I64).atomic_swap(1)

        def abort_unless(condition: Value) -> None:
            with when(~condition):
                report_failure()
            body.continue_while(condition)

        workspace = Workspace(Pointer.from_integer(aligned_address, U8), abort_unless)
        with repeat() as body:  # It runs once, and can be left early.
            kernel.emit(CpuSchedule(begin, end, processor, workspace), arguments)
            body.continue_while(constant(0, BOOL))
        workspace.free_allocations()
    with module.function(ENTRY_NAME, parameters) as (packed, begin, end):
        if workspace.byte_count:
            memory = call("malloc", I64, constant(workspace.byte_count + CACHE_LINE_BYTES, I64))
            with when(memory == 0):
                report_failure()
            with when(memory != 0):
                call(_BODY_NAME, None, packed, begin, end, memory)
                call("free", None, memory)
        else:
            call(_BODY_NAME, None, packed, begin, end, constant(0, I64))
    return LoweredKernel(str(module), workspace.byte_count)


@dataclass(frozen=True, eq=False)
class CpuSchedule:
    begin: Value
    end: Value
    processor: Processor
    workspace: Workspace

    def synchronize_threads(self) -> None:
        """Do nothing: threads share no memory."""

    def map_reduce(self, space: IterationSpace, operation: MapReduceOperation) -> None:
        with loop(self.end, start=self.begin) as task_index:
            Tiling(space).emit_task(task_index, operation)

    def for_each_image(
        self,
        compute_row_indices: Callable[[Value], Value],
        source: Callable[[Value], Pointer],
        source_bytes: int,
        size: tuple[int, int],
        emit_image: Callable[[PixelSchedule, Value, Value], None],
    ) -> None:
        lanes, sources = self.processor.pixel_lanes, [(source, source_bytes)]
        with self._loop_over_rows(compute_row_indices, sources) as (output_index, row, later_row):
            pixels = CpuPixelSchedule(lanes, self.workspace, source(later_row), source_bytes)
            emit_image(pixels, output_index, row)

    def for_each_row(
        self, compute_row_indices: Callable[[Value], Value], operations: Sequence[RowOperation]
    ) -> None:
        sources = [(operation.get_source_row, operation.source_bytes) for operation in operations]
        with self._loop_over_rows(compute_row_indices, sources) as (output_index, *row_indices):
            for operation in operations:
                self._emit_row(operation, output_index, *map(operation.get_source_row, row_indices))

    @contextmanager
    def _loop_over_rows(
        self,
        compute_row_indices: Callable[[Value], Value],
        sources: Sequence[tuple[Callable[[Value], Pointer], int]],
    ) -> Iterator[tuple[Value, Value, Value]]:
        """Yield each output index, its source row index, and the index of the row to prefetch."""
        line_count = sum(-(-byte_count // CACHE_LINE_BYTES) for _, byte_count in sources)
        distance = min(-(-_PREFETCH_LINES // max(line_count, 1)), _MAX_PREFETCH_ROWS)
        row_indices = allocate_stack(I64, _TILE_SIZE + distance + _INDEX_LANES)
        with loop(self.end, start=self.begin, step=_TILE_SIZE) as tile_start:
            row_count = minimum(self.end - tile_start, _TILE_SIZE)
            with loop(row_count + distance, step=_INDEX_LANES) as index:
                outputs = create_lane_indices(_INDEX_LANES) + (tile_start + index)
                (row_indices + index).store(compute_row_indices(minimum(outputs, self.end - 1)))
            # No earlier iteration has prefetched the first rows.
            with when(tile_start == self.begin), loop(minimum(row_count, distance)) as index:
                for source, byte_count in sources:
                    start = source((row_indices + index).load())
                    prefetch_bytes = min(byte_count, _PREFETCH_LINES * CACHE_LINE_BYTES)
                    with loop(prefetch_bytes, step=CACHE_LINE_BYTES) as offset:
                        start.add_bytes(offset).prefetch()
            with loop(row_count) as index:
                output_index, row_index = tile_start + index, (row_indices + index).load()
                yield output_index, row_index, (row_indices + (index + distance)).load()

    def _emit_row(
        self, operation: RowOperation, output_index: Value, row: Pointer, prefetch_row: Pointer
    ) -> None:
        """Emit the operation, which prefetches one cache line for each one that it reads."""
        width, source_bytes = operation.element_count, operation.source_bytes
        if operation.get_copy_target and source_bytes >= _MIN_MEMCPY_BYTES:
            operation.get_copy_target(output_index).copy_from(row, source_bytes)
            return
        lanes = self.processor.vector_bytes // operation.itemsize
        element_bytes = source_bytes // width  # 0 if the row is expanded, as by one-hot encoding.
        step = CACHE_LINE_BYTES // element_bytes if element_bytes else lanes
        tail_start = width - width % step
        with loop(tail_start, step=step) as start:
            if element_bytes:
                prefetch_row.add_bytes(start * element_bytes).prefetch()
            for offset in range(0, step, lanes):
                operation.emit_body(row, output_index, start + offset, lanes)
        for offset in {min(tail_start * element_bytes, source_bytes - 1), source_bytes - 1}:
            if source_bytes and not (offset and width == 1):  # One element is within one line.
                prefetch_row.add_bytes(offset).prefetch()
        for offset in range(tail_start, width, lanes):
            operation.emit_body(
                row, output_index, constant(offset, I64), min(lanes, width - offset)
            )
