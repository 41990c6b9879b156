"""A `BatchPlan` with its kernels compiled and its columns uploaded, which computes any rows."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from datapipe.core.columns import Column
from datapipe.core.cpu_count import count_usable_cores
from datapipe.core.schema import FieldKind
from datapipe.devices.cpu import CPU
from datapipe.devices.device import Allocator, Array
from datapipe.devices.frameworks.framework import Framework
from datapipe.kernels.order import OrderArguments
from datapipe.pipeline.batch_plan import BatchPlan
from datapipe.pipeline.device_columns import fits_device, get_address
from datapipe.pipeline.program import Program, compile_program
from datapipe.pipeline.runs import (
    INDEXING,
    DecodingRun,
    EpochSlice,
    Outputs,
    PendingRows,
    Rows,
    Run,
)
from datapipe.pipeline.sampling import compute_row_indices
from datapipe.profiling.timer import Timer

# The array of each output field, in a dict or a tuple or alone, or a `PythonStep`'s result.
Batch: TypeAlias = Any

_MAX_PREFETCH_BYTES = 256 << 20
_MAX_STAGED_CHUNK_BYTES = 32 << 20  # Gathering, copying and training overlap only across chunks.
_MIN_DECODED_ROWS, _DECODED_ROWS_PER_CORE = 16, 8
_SUBSTITUTE_EPOCH = -2  # No pass has this index, or a lower one.


class CompiledPlan:
    """It keeps no position. Callers enter `framework.use_stream()` first."""

    def __init__(self, plan: BatchPlan, seed: int, framework: Framework) -> None:
        self.plan, self.seed, self.framework = plan, seed, framework
        self.sample_count = plan.table.sample_count
        self.python_steps = plan.python_steps
        self.mixes_samples = any(transform.mixes_samples for transform in plan.transforms)
        fields = [plan.fields[name] for name in plan.output_names]
        self._assemble_batch = _create_assembler(plan)
        self.text_columns = {
            index: f.column for index, f in enumerate(fields) if f.field.kind is FieldKind.TEXT
        }

    @functools.cached_property
    def sample_bytes(self) -> int:
        return sum(output.row_bytes for output in self.plan.outputs)

    @functools.cached_property
    def _allocators(self) -> list[Allocator]:
        self.plan.check_sizes()
        return [
            _allocate_text
            if index in self.text_columns
            else self.framework.create_allocator(output.row_shape, output.dtype)
            for index, output in enumerate(self.plan.outputs)
        ]

    # Compiling.

    @functools.cached_property
    def loaded_plan(self) -> BatchPlan:
        """The plan, after decoding the images that are decoded once."""
        self.plan.check_sizes()
        if not self.plan.decode_steps:
            return self.plan
        from datapipe.pipeline.decoding import decode_once

        return decode_once(self.plan)

    @functools.cached_property
    def mapped_columns(self) -> list[Column]:
        segments = (s for column in self.loaded_plan.kernel_columns for s in column.segments)
        return [segment for segment in segments if segment.is_monitored]

    @functools.cached_property
    def program(self) -> Program:
        """Compiling and uploading wait for the first batch: many data sets never return one."""
        plan = self.loaded_plan
        if not fits_device(plan.kernel_columns, plan.device):
            plan = dataclasses.replace(plan, is_staged=True)
        return compile_program(plan, self.framework, self._allocators)

    @functools.cached_property
    def chunk_row_count(self) -> int:
        """How many samples one run of the steps should compute."""
        if self.program.decoders:  # Enough to occupy the threads, and few enough to start soon.
            return max(_MIN_DECODED_ROWS, _DECODED_ROWS_PER_CORE * count_usable_cores())
        row_bytes = [self.sample_bytes, *(t.row_bytes for t in self.program.plan.temporaries)]
        byte_count = self.plan.device.chunk_bytes
        if self.program.plan.is_staged:
            byte_count = min(byte_count, _MAX_STAGED_CHUNK_BYTES)
        return byte_count // max(row_bytes)

    def supports_prefetch(self, row_count: int = 0) -> bool:
        """Return whether a chunk of that many rows should start before it is requested."""
        return bool(self.program.decoders) or (
            row_count * self.sample_bytes <= _MAX_PREFETCH_BYTES
            and self.program.input_device.supports_prefetch()
        )

    def compile_kernels(self) -> None:
        """Compile all that an epoch requires, so that the first one's time excludes it."""
        if self.sample_count > self.chunk_row_count:
            self.supports_prefetch()

    # Computing rows.

    def allocate_outputs(self, row_count: int) -> Outputs:
        arrays, addresses = zip(
            *(allocate(row_count) for allocate in self._allocators), strict=True
        )
        return Outputs(arrays, addresses)

    def create_order_arguments(self, epoch_slice: EpochSlice, start: int) -> OrderArguments:
        """Return the arguments that select the slice's samples from `start` on."""
        epoch, is_shuffled, first, step = epoch_slice
        shuffle_size, addresses = self.sample_count * is_shuffled, self.program.order_addresses
        return OrderArguments(
            first + start * step, step, epoch, shuffle_size, self.seed, *addresses
        )

    def find_row_indices(self, rows: Rows) -> NDArray[np.int64]:
        """Return the rows of the columns that hold these samples, on the host."""
        if rows.row_indices is not None:
            return rows.row_indices
        return self._compute_row_indices(rows.epoch_slice, rows.start, rows.row_count)

    def _compute_row_indices(
        self, epoch_slice: EpochSlice, start: int, count: int
    ) -> NDArray[np.int64]:
        order = self.create_order_arguments(epoch_slice, start)._replace(
            row_indices=get_address(self.plan.table.selection, CPU),
            cumulative_weights=get_address(self.plan.cumulative_weights, CPU),
        )
        return compute_row_indices(order, count, keep_alive=self)

    def find_substitute(self, epoch: int, row_index: int, attempt: int) -> int:
        """Return the row of a random sample of this data set, for one that cannot be decoded."""
        epoch_slice = EpochSlice(_SUBSTITUTE_EPOCH - epoch, is_shuffled=True)
        position = (row_index + attempt) % self.sample_count
        return int(self._compute_row_indices(epoch_slice, position, 1)[0])

    def submit_rows(self, rows: Rows, is_caller_busy: bool, timer: Timer) -> PendingRows:
        """Start the first step."""
        if self.program.decoders:
            return DecodingRun(self, rows, None, timer)
        run = Run(self, rows, None)
        run.start_first_step(is_caller_busy)
        return run

    def compute_rows(
        self, rows: Rows, outputs: Outputs | None = None, timer: Timer | None = None
    ) -> Sequence[Array]:
        """Compute each output's array, or fill those of `outputs`."""
        if not rows.row_count:
            return self.allocate_outputs(0).arrays
        if self.program.decoders:
            return DecodingRun(self, rows, outputs, timer).wait()
        return Run(self, rows, outputs).complete_steps(self.program.steps)

    def gather_rows(self, row_indices: NDArray[np.int64]) -> Sequence[Array]:
        """Compute the samples in these rows of the columns, which must be within range."""
        count = len(row_indices)
        return self.compute_rows(Rows(INDEXING, 0, count, count, row_indices))

    # Exporting.

    def export_batch(self, arrays: Sequence[Array]) -> Batch:
        export, texts = self.framework.export_array, self.text_columns
        if texts:
            exported = tuple(a.tolist() if i in texts else export(a) for i, a in enumerate(arrays))
        else:
            exported = tuple(map(export, arrays))
        return self._assemble_batch(exported) if self._assemble_batch else exported

    def export_batches(self, arrays: Sequence[Array], batch_size: int) -> list[Batch]:
        """Export contiguous arrays as batches. `batch_size` must divide their length."""
        fields = [
            array.reshape(-1, batch_size).tolist()
            if index in self.text_columns
            else self.framework.export_batches(array, batch_size)
            for index, array in enumerate(arrays)
        ]
        batches = zip(*fields, strict=True)
        return list(map(self._assemble_batch, batches) if self._assemble_batch else batches)

    def run_python_steps(self, batch: Batch, timer: Timer | None = None) -> Batch:
        if self.python_steps:
            timer, start_time = timer or Timer(), perf_counter()
            with timer.measure_production():
                for step in self.python_steps:
                    batch = step.function(batch)
            timer.apply_seconds += perf_counter() - start_time
        return batch


def _create_assembler(plan: BatchPlan) -> Callable[[tuple[Any, ...]], Batch] | None:
    """Return a function from the tuple of outputs to the batch, or None if they are the same."""
    names, items, keys = plan.output_names, plan.batch_items, list[int | slice]()
    for item in items.values():
        start = names.index(item if isinstance(item, str) else item[0])
        keys.append(start if isinstance(item, str) else slice(start, start + len(item)))
    if plan.batch_type is None:
        return operator.itemgetter(keys[0])
    if all(isinstance(key, int) for key in keys):
        return None if plan.batch_type is tuple else lambda row: dict(zip(names, row, strict=False))
    if plan.batch_type is tuple:
        return lambda row: tuple(row[key] for key in keys)
    return lambda row: {name: row[key] for name, key in zip(items, keys, strict=True)}


def _allocate_text(row_count: int) -> tuple[Array, int]:
    return np.full(row_count, "", object), 0
