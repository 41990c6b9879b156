"""One pass over a data set, or over one rank's part of it."""

from collections.abc import Iterator
from time import perf_counter
from typing import NamedTuple

from datapipe.pipeline.compiled_plan import Batch, CompiledPlan
from datapipe.pipeline.executor import BatchExecutor
from datapipe.pipeline.runs import EpochSlice, Outputs, Rows
from datapipe.profiling.timer import MAX_BUFFERED_WAITS, Timer


class Shard(NamedTuple):
    rank: int = 0
    world_size: int = 1

    def count_samples(self, total_count: int, is_shuffled: bool) -> int:
        """Shuffled, every rank gets the same count. Unshuffled, no sample is dropped."""
        if is_shuffled:
            return total_count // self.world_size
        return len(range(self.rank, total_count, self.world_size))


class EpochPosition(NamedTuple):
    """An epoch's progress, counted over all ranks. The names are keys of the saved state."""

    epoch: int
    shuffled: bool
    position: int = 0


class Epoch:
    """Returns a multiple of `length_multiple` samples from `start` on, and drops the others."""

    def __init__(
        self,
        compiled: CompiledPlan,
        start: EpochPosition,
        shard: Shard,
        timer: Timer,
        length_multiple: int = 1,
    ) -> None:
        self._compiled, self._start, self.timer = compiled, start, timer
        self._slice = EpochSlice(
            start.epoch, start.shuffled, start.position + shard.rank, shard.world_size
        )
        length = shard.count_samples(max(0, compiled.sample_count - start.position), start.shuffled)
        self.length = self.remaining_count = length - length % length_multiple
        self._waits = timer.waits
        self._create_executor()

    def _create_executor(self) -> None:
        start = self.length - self.remaining_count
        executor = BatchExecutor(self._compiled, self._slice, self.length, start, self.timer)
        self._get_batch, self.close = executor.select_batch_function(), executor.close
        self._get_ready_batches = executor.get_ready_batches

    @property
    def position(self) -> EpochPosition:
        returned_count = (self.length - self.remaining_count) * self._slice.step
        return self._start._replace(position=self._start.position + returned_count)

    def get_next_batch(self, size: int) -> Batch:
        """Return the next `size` samples, which must remain."""
        start_time = perf_counter()
        try:
            batch = self._get_batch(self.length - self.remaining_count, size)
            self.remaining_count -= size
        except BaseException:  # An interrupt may have come between the two lines.
            self.close()
            self._create_executor()
            raise
        self._waits.append(perf_counter() - start_time)
        if len(self._waits) > MAX_BUFFERED_WAITS:
            self.timer.update_histogram()
        return batch

    def iterate_leading_batches(self, size: int) -> Iterator[Batch]:
        """Yield the remaining batches of `size`, except for the epoch's last batch."""
        get_stream_id, waits = self._compiled.framework.get_stream_id, self._waits
        while self.remaining_count > size:
            yield self.get_next_batch(size)
            if not get_stream_id:
                continue
            # A device with streams times its launches, so a ready batch needs no clock. Reading
            # one would take longer than creating the batch's views.
            batches, stream_id = self._get_ready_batches()
            while batches and self.remaining_count > size and get_stream_id() == stream_id:
                self.remaining_count -= size
                waits.append(0.0)
                yield batches.pop()

    def fill_rows(self, outputs: Outputs, offset: int, count: int) -> None:
        """Write the next samples into a batch that spans epochs, from row `offset` on."""
        start_time, start = perf_counter(), self.length - self.remaining_count
        self.close()
        with self.timer.measure_production():
            rows = Rows(self._slice, start, count, count)
            self._compiled.compute_rows(rows, outputs._replace(offset=offset), self.timer)
        self.remaining_count -= count
        if self.remaining_count:
            self._create_executor()
        # A batch counts in the epoch where it starts.
        self.timer.add_wait(perf_counter() - start_time, is_batch=offset == 0)

    def get_batch_at(self, start: int, size: int) -> Batch:
        """Return any batch of the epoch, for a caller that chooses their order."""
        size = min(size, self.length - start)
        return compute_batch(self._compiled, Rows(self._slice, start, size, size), self.timer)


def compute_batch(compiled: CompiledPlan, rows: Rows, timer: Timer) -> Batch:
    """Return one batch, with nothing computed ahead."""
    start_time = perf_counter()
    with compiled.framework.use_stream():
        with timer.measure_production():
            arrays = compiled.compute_rows(rows, None, timer)
        batch = compiled.run_python_steps(compiled.export_batch(arrays), timer)
    timer.add_wait(perf_counter() - start_time, is_batch=True)
    return batch
