"""A data set's position in its endless sequence of epochs."""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any, NamedTuple

from datapipe.core.errors import DataError
from datapipe.core.validation import validate_boolean
from datapipe.pipeline.compiled_plan import Batch, CompiledPlan
from datapipe.pipeline.epoch import Epoch, EpochPosition, Shard, compute_batch
from datapipe.pipeline.sampler_epoch import SamplerPosition, iterate_sampler_rows
from datapipe.profiling.stopwatch import Stopwatch
from datapipe.profiling.timer import Timer


class IterationState(NamedTuple):
    """All that a tracker requires to resume."""

    completed_count: int = 0
    # Unshuffled and shuffled epochs are counted apart, so evaluating changes no training order.
    started_counts: tuple[int, int] = (0, 0)
    stream_position: EpochPosition | None = None  # Of the epoch that `next_batch` is in.
    # Of unfinished passes over `batches`: at most one shuffled and one unshuffled.
    loop_positions: tuple[EpochPosition, ...] = ()
    sampler_position: SamplerPosition | None = None  # Of an unfinished pass over a sampler.


class RandomAccessEpoch(NamedTuple):
    """An epoch whose batches are requested by index, in any order."""

    get_batch: Callable[[int], Batch]
    end_epoch: Callable[[bool], None]  # Takes whether it is complete. If not, it is repeated.


class EpochTracker:
    """Assigns epoch indices, so that no two passes share an order, and records their times."""

    def __init__(
        self, compiled: CompiledPlan, shard: Shard, stopwatch: Stopwatch, state: IterationState
    ) -> None:
        self.compiled, self.shard, self.stopwatch = compiled, shard, stopwatch
        self.epochs_completed = state.completed_count
        self._started_counts = list(state.started_counts)
        self._restored = state  # Each of its positions is used by the next matching call or loop.
        self._stream_epoch: Epoch | None = None
        self._loop_epochs: list[Epoch] = []
        self._break_position: EpochPosition | None = None  # Where the latest loop was left.
        self._sampler_position: SamplerPosition | None = None  # Of the latest pass, if unfinished.
        self._is_prepared = False
        self._lock = threading.RLock()
        _trackers.add(self)

    def get_state(self, includes_started_loops: bool = True) -> IterationState:
        with self._lock:
            positions = [*self._restored.loop_positions, self._break_position]
            positions += [epoch.position for epoch in self._loop_epochs]
            included = positions if includes_started_loops else self._restored.loop_positions
            latest = {position.shuffled: position for position in included if position}
            epoch, (unshuffled_count, shuffled_count) = self._stream_epoch, self._started_counts
            return IterationState(
                self.epochs_completed,
                (unshuffled_count, shuffled_count),
                epoch.position if epoch else self._restored.stream_position,
                tuple(latest.values()),
                self._restored.sampler_position
                or (self._sampler_position if includes_started_loops else None),
            )

    def skip_to_epoch(self, epoch_index: int, shuffle: bool) -> None:
        """Omit the remainder of the earlier epochs that have this value of `shuffle`."""
        with self._lock:
            positions = self._restored.loop_positions
            retained = tuple(
                p for p in positions if p.shuffled != shuffle or p.epoch >= epoch_index
            )
            self._restored = self._restored._replace(loop_positions=retained)
            if (position := self._restored.sampler_position) and position.epoch < epoch_index:
                self._restored = self._restored._replace(sampler_position=None)
            if epoch_index > self._started_counts[shuffle]:
                self._started_counts[shuffle] = epoch_index
                self.epochs_completed = max(self.epochs_completed, epoch_index)

    def get_next_batch(self, size: int, shuffle: bool) -> Batch:
        with self._lock:
            epoch = self._stream_epoch or self._start_stream_epoch(shuffle)
            if size > epoch.remaining_count:
                return self._get_spanning_batch(size, shuffle)
            batch = epoch.get_next_batch(size)
            if not epoch.remaining_count:
                self._complete_epoch(epoch)
            return batch

    def _get_spanning_batch(self, size: int, shuffle: bool) -> Batch:
        """Return one epoch's end and the next one's start, with any whole epochs between."""
        state = self.get_state()
        try:
            with self.compiled.framework.use_stream():
                return self._fill_spanning_batch(size, shuffle)
        except BaseException:  # No sample was returned, so the position is rolled back.
            if self._stream_epoch:
                self.stopwatch.close_timer(self._stream_epoch.timer)
            self._stream_epoch = None
            self._restored = self._restored._replace(stream_position=state.stream_position)
            self.epochs_completed = state.completed_count
            self._started_counts = list(state.started_counts)
            raise

    def _fill_spanning_batch(self, size: int, shuffle: bool) -> Batch:
        compiled, outputs, offset = self.compiled, self.compiled.allocate_outputs(size), 0
        while offset < size:
            epoch = self._stream_epoch or self._start_stream_epoch(shuffle)
            if count := min(size - offset, epoch.remaining_count):
                epoch.fill_rows(outputs, offset, count)
            offset += count
            if offset == size:
                start_time = perf_counter()
                batch = compiled.run_python_steps(
                    compiled.export_batch(outputs.arrays), epoch.timer
                )
                epoch.timer.add_wait(perf_counter() - start_time, is_batch=False)
            if not epoch.remaining_count:
                self._complete_epoch(epoch)
        return batch

    def iterate_epoch(self, size: int, shuffle: bool, drop_last: bool) -> Iterator[Batch]:
        epoch, is_open = self._start_loop_epoch(shuffle, size if drop_last else 1), True
        try:
            yield from epoch.iterate_leading_batches(size)
            last = [epoch.get_next_batch(epoch.remaining_count)] if epoch.remaining_count else []
            # Completed before the last batch: a loop that counts its batches never resumes this.
            is_open = False
            self._complete_epoch(epoch, is_extendable=True)
            yield from last
            epoch.timer.extend_lap()
        finally:
            self.stopwatch.close_timer(epoch.timer)
            if is_open:
                self._abandon_epoch(epoch)

    def iterate_sampler_epoch(
        self, batch_sampler: Iterable[Any], is_training: bool, batch_count: int | None
    ) -> Iterator[Batch]:
        """Yield a sampler's batches. `batch_count` is this rank's, if the sampler has a length."""
        with self._lock:
            timer, start = self._open_timer(), self._restored.sampler_position
            self._restored = self._restored._replace(sampler_position=None)
            start = start or SamplerPosition(self._assign_epoch_index(is_training), is_training)
            self._sampler_position = start
        sample_count, is_open = 0, True
        try:
            for rows, position in iterate_sampler_rows(
                batch_sampler, self.compiled, self.shard, start
            ):
                batch = compute_batch(self.compiled, rows, timer)
                sample_count += rows.row_count
                if is_open:
                    self._sampler_position = position
                    # Completed before the last batch, as in `iterate_epoch`.
                    if -(-position.batches // self.shard.world_size) == batch_count:
                        is_open, self._sampler_position = False, None
                        self._record_epoch(timer, sample_count, is_extendable=True)
                yield batch
            if is_open:
                is_open, self._sampler_position = False, None
                self._record_epoch(timer, sample_count)
            else:
                timer.extend_lap()
        except DataError:
            if not sample_count:  # The next loop must not silently skip the restored epoch.
                self._restored = self._restored._replace(sampler_position=start)
            raise
        finally:
            self.stopwatch.close_timer(timer)
            if is_open:
                self.stopwatch.record_lap(timer, self.epochs_completed, sample_count, partial=True)

    def open_random_access_epoch(
        self, size: int, shuffle: bool, drop_last: bool
    ) -> RandomAccessEpoch:
        with self._lock:
            epoch = self._start_epoch(None, shuffle, size if drop_last else 1)
        return RandomAccessEpoch(
            lambda index: epoch.get_batch_at(index * size, size),
            functools.partial(
                self._end_random_access, epoch.position.epoch, shuffle, epoch.timer, epoch.length
            ),
        )

    def open_random_access_sampler(
        self, batch_sampler: Iterable[Any], is_training: bool
    ) -> RandomAccessEpoch:
        with self._lock:
            start = SamplerPosition(self._assign_epoch_index(is_training), is_training)
            pairs = iterate_sampler_rows(batch_sampler, self.compiled, self.shard, start)
            batches, timer = [rows for rows, _ in pairs], self._open_timer()
        length = sum(rows.row_count for rows in batches)
        return RandomAccessEpoch(
            lambda index: compute_batch(self.compiled, batches[index], timer),
            functools.partial(self._end_random_access, start.epoch, is_training, timer, length),
        )

    def _end_random_access(
        self, epoch_index: int, shuffle: bool, timer: Timer, length: int, is_complete: bool
    ) -> None:
        with self._lock:
            if is_complete:
                return self._record_epoch(timer, length)
            self.stopwatch.close_timer(timer)
            if self._started_counts[shuffle] == epoch_index + 1:
                self._started_counts[shuffle] -= 1

    def _assign_epoch_index(self, shuffle: bool) -> int:
        self._started_counts[shuffle] += 1
        return self._started_counts[shuffle] - 1

    def _open_timer(self) -> Timer:
        compiled = self.compiled
        if not self._is_prepared:
            start_time = perf_counter()
            if compiled.loaded_plan is not compiled.plan:
                self.stopwatch.load_seconds += perf_counter() - start_time
            with self.stopwatch.measure_compilation():
                compiled.compile_kernels()
            self._is_prepared = True
        return self.stopwatch.open_timer(
            compiled.plan.device.create_timer(compiled.framework.use_stream)
        )

    def _start_epoch(
        self, position: EpochPosition | None, shuffle: bool, length_multiple: int = 1
    ) -> Epoch:
        timer = self._open_timer()
        position = position or EpochPosition(self._assign_epoch_index(shuffle), shuffle)
        return Epoch(self.compiled, position, self.shard, timer, length_multiple)

    def _start_stream_epoch(self, shuffle: bool) -> Epoch:
        shuffle, (rank, world_size) = validate_boolean("shuffle", shuffle), self.shard
        if not self.shard.count_samples(count := self.compiled.sample_count, shuffle):
            raise ValueError(f"{count} samples leave none for rank {rank} of {world_size}")
        self._stream_epoch = self._start_epoch(self._restored.stream_position, shuffle)
        self._restored = self._restored._replace(stream_position=None)
        return self._stream_epoch

    def _start_loop_epoch(self, shuffle: bool, length_multiple: int) -> Epoch:
        with self._lock:
            positions = {position.shuffled: position for position in self._restored.loop_positions}
            epoch = self._start_epoch(positions.pop(shuffle, None), shuffle, length_multiple)
            self._restored = self._restored._replace(loop_positions=tuple(positions.values()))
            if self._is_training_pass(shuffle):  # Validating after a `break` keeps its position.
                self._break_position = None
            self._loop_epochs.append(epoch)
            return epoch

    def _is_training_pass(self, shuffle: bool) -> bool:
        return shuffle or not self._started_counts[True]

    def _complete_epoch(self, epoch: Epoch, is_extendable: bool = False) -> None:
        with self._lock:
            if epoch is self._stream_epoch:
                self._stream_epoch = None
            elif epoch in self._loop_epochs:
                self._loop_epochs.remove(epoch)
            self._record_epoch(epoch.timer, epoch.length, is_extendable)

    def _record_epoch(self, timer: Timer, sample_count: int, is_extendable: bool = False) -> None:
        with self._lock:
            self.stopwatch.record_lap(
                timer, self.epochs_completed, sample_count, False, is_extendable
            )
            self.epochs_completed += 1

    def _abandon_epoch(self, epoch: Epoch) -> None:
        with self._lock:
            # A state saved after a `break` loses no sample of a training epoch. An evaluation
            # that was left early must not make a later one start in the middle.
            if self._loop_epochs == [epoch] and self._is_training_pass(epoch.position.shuffled):
                self._break_position = epoch.position
            self._loop_epochs.remove(epoch)
            sample_count = epoch.length - epoch.remaining_count
            self.stopwatch.record_lap(
                epoch.timer, self.epochs_completed, sample_count, partial=True
            )
        epoch.close()


_trackers: "weakref.WeakSet[EpochTracker]" = weakref.WeakSet()


def _reset_locks() -> None:
    """A thread that held a lock at the fork does not exist in the child to release it."""
    for tracker in _trackers:
        tracker._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks)
