"""Timing an epoch on a GPU, with events that are read only after they have completed."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, NamedTuple

from datapipe.profiling.timer import Timer, accumulate_durations

_MAX_PENDING_SPANS = 1024  # A host this far ahead of its GPU waits for the oldest span.


class _Span(NamedTuple):
    start: Any
    end: Any
    owner: str | int  # A section's name, or the index of the batch that waits for a launch.


class CudaTimer(Timer):
    """A batch's wait is the duration of the launches that it caused, so most waits are zero."""

    def __init__(self, device: Any, use_stream: Callable[[], Any]) -> None:
        super().__init__()
        self._cuda, self._device_index = device.cupy.cuda, device.index
        self._use_stream = use_stream
        self._launch_timer = Timer()  # Records the GPU's waits. `waits` records the host's.
        self._pending_spans: deque[_Span] = deque()
        self._late_spans: deque[_Span] = deque(maxlen=_MAX_PENDING_SPANS)
        self._batch_index, self._wait_seconds = 0, 0.0  # The batch being accumulated.
        self._start_event = self._end_event = self._record_event()
        self._is_resolved = False

    def _record_event(self) -> Any:
        with self._cuda.Device(self._device_index), self._use_stream():
            event = self._cuda.Event()
            event.record()
        return event

    def _get_elapsed_seconds(self, start: Any, end: Any) -> float:
        start.synchronize()
        end.synchronize()
        return max(0.0, float(self._cuda.get_elapsed_time(start, end)) / 1000)

    @contextlib.contextmanager
    def _measure_span(self, owner: str | int) -> Iterator[None]:
        start, start_time = self._record_event(), perf_counter()
        try:
            yield
        finally:
            span = _Span(start, self._record_event(), owner)
            if not self._is_stopped:
                self._pending_spans.append(span)
            elif isinstance(owner, str):  # Outside an epoch, the host's clock is used.
                self._late_spans.append(span)
                accumulate_durations(self._external_sections, {owner: perf_counter() - start_time})
            while self._pending_spans and (
                len(self._pending_spans) > _MAX_PENDING_SPANS or self._pending_spans[0].end.done
            ):
                self._resolve_oldest_span()

    def measure_production(self) -> contextlib.AbstractContextManager[None]:
        return self._measure_span(self.batch_count)

    def section(self, name: str) -> Any:
        return self._measure_span(name)

    def _resolve_oldest_span(self) -> None:
        start, end, owner = self._pending_spans.popleft()
        seconds = self._get_elapsed_seconds(start, end)
        if isinstance(owner, str):
            accumulate_durations(self.lap.sections, {owner: seconds})
        else:
            self._advance_to_batch(owner)
            self._wait_seconds += seconds

    def _advance_to_batch(self, batch_index: int) -> None:
        if self._batch_index < batch_index:
            self._launch_timer.add_wait(self._wait_seconds, is_batch=True)
            self._launch_timer.add_zero_waits(batch_index - self._batch_index - 1)
            self._batch_index, self._wait_seconds = batch_index, 0.0

    def extend_lap(self) -> None:
        self._pending_spans += self._late_spans
        self._late_spans.clear()
        self.late_sections.clear()
        self._end_event = self._record_event()

    def release_sections(self, between: dict[str, float]) -> None:
        super().release_sections(between)
        self._late_spans.clear()

    def resolve_events(self, wait: bool) -> bool:
        if not (wait or self._end_event.done):
            return False
        lap, launch_timer = self.lap, self._launch_timer
        lap.seconds = self._get_elapsed_seconds(self._start_event, self._end_event)
        while self._pending_spans:
            self._resolve_oldest_span()
        if not self._is_resolved:
            self._advance_to_batch(lap.batches)
            launch_timer.add_wait(self._wait_seconds, is_batch=False)  # For the previous epoch.
            launch_timer.stop()
            for name in "data_seconds", "median_wait", "p99_wait", "worst_wait":
                setattr(lap, name, getattr(launch_timer.lap, name))
        self._is_resolved = True
        return True
