"""Times one epoch, in memory that is independent of its batch count."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

MAX_BUFFERED_WAITS = 4096
_BINS_PER_OCTAVE, _MIN_WAIT_SECONDS, _BIN_COUNT = 32, 1e-9, 32 * 48


@dataclass(slots=True)
class EpochTiming:
    """The timing of one epoch, in seconds. `data_seconds` is the time spent waiting for batches."""

    epoch: int
    seconds: float = 0.0
    data_seconds: float = 0.0
    batches: int = 0
    samples: int = 0
    median_wait: float = 0.0
    p99_wait: float = 0.0
    worst_wait: float = 0.0
    apply_seconds: float = 0.0  # In `Apply` functions, which may overlap the training step.
    from_disk: bool = False  # Whether rows of a mapped file were not in memory.
    partial: bool = False  # Whether the loop exited early, as with `break`.
    started: float = 0.0  # A `time.perf_counter` value.
    sections: dict[str, float] = field(default_factory=dict)
    # Of images that are decoded for each batch, summed over threads, which overlap the step.
    read_seconds: float = 0.0
    decode_seconds: float = 0.0
    transform_seconds: float = 0.0


def accumulate_durations(totals: dict[str, float], durations: Mapping[str, float]) -> None:
    for name, seconds in durations.items():
        totals[name] = totals.get(name, 0.0) + seconds


def sum_sections(laps: Iterable[EpochTiming]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for lap in laps:
        accumulate_durations(totals, lap.sections)
    return totals


class Timer:
    """Records one lap with the host's clock.

    Hot loops append to `waits` directly, and call `update_histogram` once its length exceeds
    MAX_BUFFERED_WAITS.
    """

    def __init__(self) -> None:
        self.waits: list[float] = []
        self.apply_seconds, self.read_from_disk = 0.0, False
        self.lap = EpochTiming(0, started=perf_counter())
        # Sections that end after the lap stops. They count toward it only if it is extended.
        self.late_sections: dict[str, float] = {}
        self._external_sections = self.late_sections
        self._is_stopped = False
        self._histogram: Any = None

    @property
    def batch_count(self) -> int:
        return self.lap.batches + len(self.waits)

    def add_wait(self, seconds: float, is_batch: bool) -> None:
        if not is_batch:
            self.lap.data_seconds += seconds
            return
        self.waits.append(seconds)
        if len(self.waits) > MAX_BUFFERED_WAITS:
            self.update_histogram()

    def add_zero_waits(self, batch_count: int) -> None:
        for start in range(0, batch_count, MAX_BUFFERED_WAITS):
            self.waits += [0.0] * min(batch_count - start, MAX_BUFFERED_WAITS)
            if len(self.waits) > MAX_BUFFERED_WAITS:
                self.update_histogram()

    def update_histogram(self) -> None:
        """Move the buffered waits into a histogram whose bins are 2% wide."""
        waits = np.array(self.waits)
        self._add_totals(len(waits), float(waits.sum()), float(waits.max(initial=0)))
        bins = np.log2(np.maximum(waits / _MIN_WAIT_SECONDS, 1)) * _BINS_PER_OCTAVE
        counts = np.bincount(np.minimum(bins.astype(np.intp), _BIN_COUNT - 1), minlength=_BIN_COUNT)
        self._histogram = counts if self._histogram is None else self._histogram + counts
        self.waits.clear()

    def _add_totals(self, batch_count: int, seconds: float, max_seconds: float) -> None:
        self.lap.batches += batch_count
        self.lap.data_seconds += seconds
        self.lap.worst_wait = max(self.lap.worst_wait, max_seconds)

    def measure_production(self) -> contextlib.AbstractContextManager[Any]:
        """Time a chunk's launches. On the host, the waits already include that time."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def section(self, name: str) -> Iterator[None]:
        start_time = perf_counter()
        try:
            yield
        finally:
            sections = self._external_sections if self._is_stopped else self.lap.sections
            sections[name] = sections.get(name, 0.0) + (perf_counter() - start_time)

    def stop(self) -> None:
        self.extend_lap()
        self._compute_percentiles()
        self.lap.apply_seconds, self.lap.from_disk = self.apply_seconds, self.read_from_disk
        self._is_stopped = True

    def extend_lap(self) -> None:
        """Extend the lap to the current time, and add the late sections to it."""
        self.lap.seconds = perf_counter() - self.lap.started
        accumulate_durations(self.lap.sections, self.late_sections)
        self.late_sections.clear()

    def release_sections(self, external_sections: dict[str, float]) -> None:
        """Redirect late sections, including those still running, to `external_sections`."""
        accumulate_durations(external_sections, self.late_sections)
        self.late_sections.clear()
        self._external_sections = external_sections

    def _compute_percentiles(self) -> None:
        lap = self.lap
        if self._histogram is not None:
            self.update_histogram()
            ranks = [0.5 * lap.batches, 0.99 * lap.batches]
            bins = np.searchsorted(self._histogram.cumsum(), ranks)
            bin_centers = _MIN_WAIT_SECONDS * 2 ** ((bins + 0.5) / _BINS_PER_OCTAVE)
            lap.median_wait, lap.p99_wait = np.minimum(bin_centers, lap.worst_wait).tolist()
        elif waits := sorted(self.waits):
            self._add_totals(len(waits), sum(waits), waits[-1])
            lap.median_wait = waits[(len(waits) - 1) // 2]
            lap.p99_wait = waits[-(len(waits) // 100) - 1]
            self.waits.clear()

    def resolve_events(self, wait: bool) -> bool:
        """Return whether the lap's times are final. With `wait`, block until they are."""
        return True
