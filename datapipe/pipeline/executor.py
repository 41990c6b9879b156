"""Running a plan's steps ahead of the consumer, for one pass over a data set.

Each kind of step has its own lookahead. A `ReadStep` runs tens of megabytes ahead, the kernel and
copy steps one chunk of batches ahead, and slow `PythonStep`s one batch ahead.
"""

import atexit
import contextvars
import functools
import mmap
import pickle
import random
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from time import perf_counter, sleep

import numpy as np

from datapipe.core.columns import BaseColumn, IndirectColumn
from datapipe.core.mapped_files import requires_disk_read
from datapipe.devices.cpu import CPU, thread_pool
from datapipe.devices.device import Array, LaunchFuture
from datapipe.kernels.composite import CompositeKernel
from datapipe.kernels.madvise import MadviseKernel
from datapipe.kernels.order import ORDER_PARAMETERS
from datapipe.pipeline.batch_plan import ReadStep
from datapipe.pipeline.compiled_plan import Batch, CompiledPlan
from datapipe.pipeline.device_columns import get_device_buffer
from datapipe.pipeline.runs import EpochSlice, PendingRows, Rows
from datapipe.profiling.timer import Timer

_READ_WINDOW_BYTES = 16 << 20
_RESIDENCY_PROBE_COUNT = 24
_MAX_EXPORTED_BATCHES = 128
_SMALL_BATCH_SIZE = 32
_BUSY_CALLER_SECONDS = 1e-3  # A caller whose steps take this long will not join in a launch.
_MIN_PREFETCH_SECONDS = 5e-4  # Both of the Python steps and of the caller's step.
_START_DELAY_SECONDS = 5e-5  # Without the GIL, so that the caller can return to its step.
_JOIN_TIMEOUT_SECONDS = 2.0  # At a `break` or at exit, for a batch that will not be used.


class BatchExecutor:
    """Returns the consecutive batches of a pass of `length` samples, from sample `start` on."""

    def __init__(
        self, compiled: CompiledPlan, epoch_slice: EpochSlice, length: int, start: int, timer: Timer
    ) -> None:
        self._compiled = compiled
        self._epoch_slice = epoch_slice
        self._length = length
        self._timer = timer
        self._get_stream_id = compiled.framework.get_stream_id
        self._stream_id: Hashable = None
        self._read_steps = [s for s in compiled.program.plan.steps if isinstance(s, ReadStep)]
        row_bytes = sum(step.column.field.byte_count for step in self._read_steps)
        self._read_window = max(1, _READ_WINDOW_BYTES // max(row_bytes, mmap.PAGESIZE))
        self._read_stop = 0  # The samples before this one are requested, or are in memory.
        self._read_futures: list[LaunchFuture] = []
        program = compiled.program
        # The next chunk is copied to a GPU while the host gathers or decodes the one after that.
        is_copied = program.plan.is_staged or (program.decoders and not program.plan.device.is_host)
        self._prefetch_depth = 2 if is_copied else 1
        # On a GPU, a separate launch for a short last batch would take much of a small epoch.
        self._includes_last_batch = not (
            compiled.plan.device.is_host or compiled.mixes_samples or program.decoders
        )
        self._discard_chunks(start)
        self._chunk_return_time = self._batch_return_time = perf_counter()
        self._thread: _BatchThread | None = None
        self._python_seconds, self._python_batch_size = 0.0, 0
        self._uses_global_rng: bool | None = None  # Unknown until a slow call has been observed.

    def _discard_chunks(self, start: int) -> None:
        self._chunk: Sequence[Array] = ()
        self._chunk_start = self._chunk_stop = start
        self._pending_chunks: list[tuple[Rows, PendingRows]] = []
        self._exported_batches: list[Batch] = []  # The next one is last.
        self._batch_size, self._export_count = 0, _MAX_EXPORTED_BATCHES

    def select_batch_function(self) -> Callable[[int, int], Batch]:
        """Return `get_batch(start, size)`. After it raises, this executor must not be reused."""
        return self._get_processed_batch if self._compiled.python_steps else self._slice_batch

    def get_ready_batches(self) -> tuple[list[Batch], Hashable]:
        """Return the next batches of the latest size, last first, and the stream that has them.

        The caller may pop these in place of calling `get_batch`, while that stream is current.
        """
        return [] if self._compiled.python_steps else self._exported_batches, self._stream_id

    def close(self) -> None:
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(_JOIN_TIMEOUT_SECONDS)

    # Kernel and copy steps. One launch computes a chunk, and batches are views of it.

    def _slice_batch(self, start: int, size: int) -> Batch:
        # Another stream would neither wait for the chunk nor be waited for when it is freed.
        if self._get_stream_id and self._get_stream_id() != self._stream_id:
            self._stream_id = self._get_stream_id()
            self._discard_chunks(start)
        if size == self._batch_size and self._exported_batches:
            return self._exported_batches.pop()
        with self._compiled.framework.use_stream():
            return self._export_batches(start, size)

    def _export_batches(self, start: int, size: int) -> Batch:
        compiled, is_size_constant = self._compiled, self._batch_size in (0, size)
        self._exported_batches = []
        if start + size > self._chunk_stop or (compiled.mixes_samples and not is_size_constant):
            self._compute_chunk(start, size, is_size_constant)
        first, self._batch_size = start - self._chunk_start, size
        # A size may repeat by coincidence, so after a change the count grows gradually.
        self._export_count = (
            min(4 * self._export_count, _MAX_EXPORTED_BATCHES) if is_size_constant else 1
        )
        count = min((self._chunk_stop - start) // size, self._export_count)
        if count == 1:
            return compiled.export_batch([array[first : first + size] for array in self._chunk])
        arrays = [array[first : first + count * size] for array in self._chunk]
        self._exported_batches = compiled.export_batches(arrays, size)[::-1]
        return self._exported_batches.pop()

    def _compute_chunk(self, start: int, size: int, is_size_constant: bool) -> None:
        compiled, pending = self._compiled, self._pending_chunks
        self._chunk, self._chunk_stop = (), start  # Released first, so that its memory is reused.
        is_caller_busy = perf_counter() - self._chunk_return_time > _BUSY_CALLER_SECONDS
        # While the batch size keeps changing, most of a large chunk would be discarded.
        is_batched = is_size_constant or size < _SMALL_BATCH_SIZE
        stop = start + (self._count_chunk_rows(start, size) if is_batched else size)
        chunks = [Rows(self._epoch_slice, start, stop - start, size)]
        if not (is_size_constant and pending and pending[0][0] == chunks[0]):
            pending.clear()
        next_start = stop
        for _ in range(self._prefetch_depth * is_size_constant):
            count = self._count_chunk_rows(next_start, size)
            if count and compiled.supports_prefetch(count):
                chunks.append(Rows(self._epoch_slice, next_start, count, size))
            next_start += count
        if self._read_steps:
            self._request_rows(start, next_start)
        with self._timer.measure_production():
            for rows in chunks[len(pending) :]:
                is_busy = is_caller_busy and rows is not chunks[0]
                pending.append((rows, compiled.submit_rows(rows, is_busy, self._timer)))
            self._chunk = pending.pop(0)[1].wait()
            if pending and self._prefetch_depth > 1:
                pending[0][1].start_copies()
        self._chunk_start, self._chunk_stop, self._chunk_return_time = start, stop, perf_counter()

    def _count_chunk_rows(self, start: int, size: int) -> int:
        compiled, remaining_count = self._compiled, self._length - start
        if self._includes_last_batch and size <= remaining_count <= compiled.chunk_row_count:
            return remaining_count
        return min(compiled.chunk_row_count // size or 1, remaining_count // size) * size

    # Read steps.

    def _request_rows(self, start: int, stop: int) -> None:
        """Keep one to two windows of rows after `stop` in flight, while they are not in memory."""
        first, window = max(start, self._read_stop), self._read_window
        if first >= min(stop + window, self._length):
            return
        # Requesting a row that is in memory costs far more than copying it.
        columns = [step.column for step in self._read_steps if self._is_on_disk(step.column, first)]
        self._read_stop = min(stop + (2 if columns else 8) * window, self._length)
        for column in columns:
            self._timer.read_from_disk = True
            self._wait_for_reads()
            madvise = MadviseKernel(self._compiled.plan.is_weighted)
            indirect_parameters = (len(ORDER_PARAMETERS),) * isinstance(column, IndirectColumn)
            kernel = CPU.compile(CompositeKernel((madvise,), indirect_parameters))
            order = self._compiled.create_order_arguments(self._epoch_slice, first)
            rows = *get_device_buffer(column, CPU)[1:], column.field.byte_count
            future = kernel.start(self._read_stop - first, *order, *rows, keep_alive=self._compiled)
            self._read_futures.append(future)
            if first < stop or not CPU.supports_prefetch():
                self._wait_for_reads()

    def _wait_for_reads(self) -> None:
        while self._read_futures:
            self._read_futures.pop().wait()

    def _is_on_disk(self, column: BaseColumn, start: int) -> bool:
        table, first = self._compiled.plan.table, start + self._epoch_slice.epoch * self._length
        # Multiples of the golden ratio are spread evenly, and differ from call to call.
        fractions = (
            np.arange(first, first + _RESIDENCY_PROBE_COUNT, dtype=np.float64) * 0.6180339887 % 1
        )
        row_indices = table.get_row_indices((fractions * table.sample_count).astype(np.int64))
        segment = column.segments[0]
        if isinstance(column, IndirectColumn):  # One segment stands for all, and varies by call.
            segment_indices, row_indices = column.locations[row_indices].T
            segment = column.segments[segment_indices[0]]
            row_indices = row_indices[segment_indices == segment_indices[0]]
        segment.check_readable()
        return requires_disk_read(segment.values, row_indices.tolist())

    # Python steps. They receive the batches in order, one at a time.

    def _get_processed_batch(self, start: int, size: int) -> Batch:
        step_seconds, thread = perf_counter() - self._batch_return_time, self._thread
        if thread:
            thread.join()
            self._thread = None
            if thread.request == (start, size) and thread.error:
                raise thread.error
        if thread and thread.request == (start, size) and thread.batches:
            batch = thread.batches.pop()
        else:
            if thread:  # It has consumed another batch, or a fork interrupted it.
                self._discard_chunks(start)
            is_observed = not self._uses_global_rng and self._is_slow(step_seconds)
            rng_states = is_observed and _get_global_rng_states()
            batch = self._process_batch(start, size)
            if is_observed:
                self._uses_global_rng = _get_global_rng_states() != rng_states
        # Not a short last batch: `next_batch` would join it to the next epoch instead.
        is_size_constant = size == self._python_batch_size and start + 2 * size <= self._length
        if is_size_constant and self._is_slow(step_seconds) and self._is_thread_safe():
            self._thread = _BatchThread(self._process_batch, (start + size, size))
        self._python_batch_size, self._batch_return_time = size, perf_counter()
        return batch

    def _process_batch(self, start: int, size: int) -> Batch:
        batch, seconds_before = self._slice_batch(start, size), self._timer.apply_seconds
        batch = self._compiled.run_python_steps(batch, self._timer)
        self._python_seconds = self._timer.apply_seconds - seconds_before
        return batch

    def _is_slow(self, step_seconds: float) -> bool:
        return min(self._python_seconds, step_seconds) > _MIN_PREFETCH_SECONDS

    def _is_thread_safe(self) -> bool:
        """Return whether the Python steps give the same result on another thread."""
        # torch keeps `no_grad` and autocast for each thread, as a GPU does its current stream.
        torch = sys.modules.get("torch")
        if torch and (not torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")):
            return False
        return self._uses_global_rng is False and self._compiled.plan.device.supports_prefetch()


def _get_global_rng_states() -> list[object]:
    """Return the states that a function on another thread would race the caller's step for."""
    torch = sys.modules.get("torch")
    states = [random.getstate(), pickle.dumps(np.random.get_state(legacy=False))]
    return [*states, torch and torch.get_rng_state().numpy().tobytes()]


class _BatchThread(threading.Thread):
    def __init__(self, get_batch: Callable[[int, int], Batch], request: tuple[int, int]) -> None:
        super().__init__(name="datapipe-apply", daemon=True)
        self._get_batch = functools.partial(contextvars.copy_context().run, get_batch, *request)
        self.request = request
        self.batches: list[Batch] = []
        self.error: BaseException | None = None
        _threads.add(self)
        self.start()

    def run(self) -> None:
        thread_pool.set_batch_scheduling()
        sleep(_START_DELAY_SECONDS)
        try:
            self.batches.append(self._get_batch())
        except BaseException as error:
            self.error = error
        finally:
            del self._get_batch  # It refers to the executor, which refers to this thread.


_threads: "weakref.WeakSet[_BatchThread]" = weakref.WeakSet()


@atexit.register
def _join_threads() -> None:
    for thread in list(_threads):
        if thread.is_alive():
            thread.join(_JOIN_TIMEOUT_SECONDS)
