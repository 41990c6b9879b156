"""The stopwatch, which every data set has and which can time any other loader."""

import contextlib
import math
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from time import perf_counter
from typing import Any, Self

from datapipe.profiling.report import Report, create_report
from datapipe.profiling.timer import MAX_BUFFERED_WAITS, EpochTiming, Timer, accumulate_durations

_MAX_LAPS = 10_000  # A tiny data set can complete an epoch in every step.
_MAX_UNRESOLVED_LAPS = 64  # With more unresolved laps than this, the host waits for the oldest.


class Stopwatch:
    """Accumulates the time between `start` and `stop`, and records a lap for each epoch.

    As a context manager, it starts on entry and stops on exit.

    Attributes:
        load_seconds: The time spent loading the data set. No lap includes it.
        compile_seconds: The time spent compiling kernels. No lap includes it.

    Example:
        >>> with Stopwatch() as stopwatch:
        ...     total = sum(range(1000))
        >>> stopwatch.elapsed_ms > 0
        True
    """

    def __init__(self) -> None:
        self.load_seconds = self.compile_seconds = 0.0
        self.estimated_bottleneck: str | None = None  # Set by the data set, for the verdict.
        self.decoding_advice = ""  # Likewise.
        self._open_timers: list[Timer] = []
        self._start_time: float | None = None
        self.reset()

    def start(self) -> Self:
        """Start or resume timing. This has no effect on a running stopwatch.

        Returns:
            This stopwatch.
        """
        if self._start_time is None:
            self._start_time = perf_counter()
        return self

    def stop(self) -> Self:
        """Pause timing. This has no effect on a stopped stopwatch.

        Returns:
            This stopwatch.
        """
        if self._start_time is not None:
            self._stop_time = perf_counter()
            self._seconds += self._stop_time - self._start_time
            self._start_time = None
        return self

    def reset(self) -> Self:
        """Stop, and discard the elapsed time and the laps.

        Returns:
            This stopwatch.
        """
        self._laps: deque[EpochTiming] = deque(maxlen=_MAX_LAPS)
        self._unresolved: dict[Timer, bool] = {}  # True if the lap adds to the elapsed time.
        self._external_timer = Timer()  # Accumulates the sections outside any epoch.
        self._seconds, self._start_time, self._stop_time = 0.0, None, -math.inf
        return self

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def elapsed_ms(self) -> float:
        """The running time plus the laps recorded while stopped, in milliseconds."""
        self._resolve_laps(wait=True)
        lap_seconds = sum(t.lap.seconds for t, is_added in self._unresolved.items() if is_added)
        running_seconds = 0.0 if self._start_time is None else perf_counter() - self._start_time
        return 1000 * (self._seconds + lap_seconds + running_seconds)

    @property
    def laps(self) -> list[EpochTiming]:
        """The latest 10,000 laps. On CUDA, this blocks until the GPU has completed them."""
        self._resolve_laps(wait=True)
        return list(self._laps)

    def section(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Time a part of the training step.

        Args:
            name: The section's name. Times with the same name are summed.

        Returns:
            A context manager that adds its duration to the running lap. A section that is not
            within a lap is reported as "between epochs".
        """
        return (self._open_timers[-1] if self._open_timers else self._external_timer).section(
            str(name)
        )

    def watch(self, iterable: Iterable[Any]) -> "TimedIterable":
        """Wrap a loader, so that each pass over it records a lap.

        Args:
            iterable: Any iterable of batches.

        Returns:
            An iterable with the same items, length and public attributes.

        Raises:
            TypeError: `iterable` does not support iteration.
        """
        return TimedIterable(self, iterable)

    def report(self) -> Report:
        """Summarize the laps.

        Returns:
            A string with a row for each lap, the section totals and a verdict, which is also its
            `verdict` attribute. A notebook displays it as tables.
        """
        setup_seconds = {"loading": self.load_seconds, "compiling": self.compile_seconds}
        external_sections = dict(self._external_timer.lap.sections)
        for timer in list(self._open_timers):
            accumulate_durations(external_sections, timer.late_sections)
        return create_report(
            self.laps,
            setup_seconds,
            external_sections,
            self.estimated_bottleneck,
            self.decoding_advice,
            self.elapsed_ms,
        )

    def to_arrow(self) -> Any:
        """Export the laps as a table.

        Returns:
            A `pyarrow.Table` with a row for each lap and a column for each lap field.
        """
        from datapipe.profiling.export import export_arrow

        return export_arrow(self.laps)

    def to_json(self) -> str:
        """Export the laps as JSON.

        Returns:
            JSON text with the keys `load_seconds`, `compile_seconds`, `laps` and `verdict`.
        """
        from datapipe.profiling.export import export_json

        verdict = self.report().verdict
        return export_json(self.laps, self.load_seconds, self.compile_seconds, verdict)

    def to_trace(self) -> str:
        """Export the laps in the Chrome trace format.

        Returns:
            JSON text for Perfetto and chrome://tracing. Waits and sections are per-epoch totals.
        """
        from datapipe.profiling.export import export_trace

        return export_trace(self.laps)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Plot the wait, section and compute times of each lap as stacked bars.

        Args:
            path: The file to save the figure to. If None, the figure is not saved.

        Returns:
            A `matplotlib.figure.Figure`.

        Raises:
            RuntimeError: matplotlib is not installed.
            ValueError: No lap has been recorded, or `path` has an unsupported extension.
            OSError: `path` cannot be written.
        """
        from datapipe.profiling.export import plot_laps

        return plot_laps(self.laps, path)

    def __repr__(self) -> str:
        count = len(self._laps)
        return f"<Stopwatch: {count:,} lap{'s' * (count != 1)}, {self.elapsed_ms:,.1f} ms>"

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()

    # The remaining methods are internal: the pipeline records laps with them.

    @contextlib.contextmanager
    def measure_compilation(self) -> Iterator[None]:
        start_time = perf_counter()
        yield
        self.compile_seconds += perf_counter() - start_time

    def close_open_timers(self) -> Self:
        for timer in list(self._open_timers):
            self.close_timer(timer)
        return self

    @property
    def next_epoch(self) -> int:
        """The epoch index for callers that do not count epochs. A partial lap does not use one."""
        return self._laps[-1].epoch + (not self._laps[-1].partial) if self._laps else 0

    def open_timer(self, timer: Timer) -> Timer:
        self._open_timers.append(timer)
        return timer

    def record_lap(
        self, timer: Timer, epoch: int, samples: int, partial: bool = False, keep_open: bool = False
    ) -> None:
        """Stop `timer` and record its lap. With `keep_open`, it stays open for extension."""
        timer.stop()
        timer.lap.epoch, timer.lap.samples, timer.lap.partial = epoch, samples, partial
        self._laps.append(timer.lap)
        self._unresolved[timer] = self._start_time is None and self._stop_time <= timer.lap.started
        if not keep_open:
            self.close_timer(timer)

    def close_timer(self, timer: Timer) -> None:
        if timer in self._open_timers:
            self._open_timers.remove(timer)
            timer.release_sections(self._external_timer.lap.sections)
        self._resolve_laps(wait=False)

    def _resolve_laps(self, wait: bool) -> None:
        for timer in list(self._unresolved):
            if not timer.resolve_events(wait or len(self._unresolved) > _MAX_UNRESOLVED_LAPS):
                break  # The GPU completes laps in order.
            if timer not in self._open_timers:
                self._seconds += timer.lap.seconds * self._unresolved.pop(timer, False)


class TimedIterable:
    """An iterable that records a lap for each pass, and forwards attributes to its loader."""

    def __init__(self, stopwatch: Stopwatch, loader: Iterable[Any]) -> None:
        if not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
            raise TypeError(f"iterable must support iteration, got {loader!r}")
        self._stopwatch, self._loader = stopwatch, loader

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._loader)

    def __repr__(self) -> str:
        return f"<watched {self._loader!r}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        stopwatch = self._stopwatch
        timer, sample_count, is_partial = stopwatch.open_timer(Timer()), 0, True
        waits, request_time = timer.waits, timer.lap.started
        try:
            for batch in self._loader:
                waits.append(perf_counter() - request_time)
                if len(waits) > MAX_BUFFERED_WAITS:
                    timer.update_histogram()
                # Without an array, a list holds samples and any other object is one sample.
                sample_count += _count_array_rows(batch) or (
                    len(batch) if type(batch) is list else 1
                )
                yield batch
                request_time = perf_counter()
            timer.add_wait(perf_counter() - request_time, is_batch=False)  # Worker shutdown.
            is_partial = False
        finally:
            # A loop that counts its batches does not exhaust the iterator.
            is_partial = is_partial and timer.batch_count != self._get_length()
            if timer.batch_count:
                stopwatch.record_lap(timer, stopwatch.next_epoch, sample_count, is_partial)
            else:
                stopwatch.close_timer(timer)

    def _get_length(self) -> int | None:
        try:
            return len(self)
        except (TypeError, NotImplementedError):
            return None


def _count_array_rows(batch: Any) -> int:
    """Return the length of the first array in `batch`, or 0 if it has none."""
    batch_type = type(batch)
    if batch_type is not tuple and batch_type is not list:
        if batch_type is int or batch_type is str:
            return 0
        shape = getattr(batch, "shape", None)
        if shape is not None:
            try:
                return int(shape[0])
            except (TypeError, LookupError, ValueError):  # A scalar, or not an array.
                return 0
        if isinstance(batch, Mapping):
            batch = batch.values()
        elif not isinstance(batch, tuple | list):
            return 0
    for item in batch:
        if row_count := _count_array_rows(item):
            return row_count
    return 0
