"""The stopwatch's overhead per batch, and its error on known delays."""

import time
from collections.abc import Iterable, Iterator

import numpy as np

import datapipe as dp
from benchmarks.harness import consume_batches, measure_interleaved, print_table, record_result
from benchmarks.internals import run_stub_epoch

BATCH_COUNT, STEP_COUNT = 100_000, 100
MAX_OVERHEAD_MICROSECONDS, MAX_RELATIVE_ERROR = 1.0, 0.05


def spin_wait(seconds: float) -> None:
    """Busy-wait for `seconds`, which is more precise than `time.sleep`."""
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        pass


def measure_overheads() -> dict[str, float]:
    """Return the microseconds per batch in excess of an untimed loop."""
    batch = np.zeros((8, 4)), np.zeros(8)
    batches = [batch] * BATCH_COUNT
    timings = measure_interleaved(
        {
            "untimed": lambda: consume_batches(batches),
            "epoch timing": lambda: run_stub_epoch(batch, BATCH_COUNT),
            "watch()": lambda: consume_batches(dp.Stopwatch().watch(batches)),
        }
    )
    untimed_ms = timings.pop("untimed")
    return {name: 1000 * (ms - untimed_ms) / BATCH_COUNT for name, ms in timings.items()}


def measure_training(stopwatch: dp.Stopwatch, batches: Iterable[object], step_seconds: float):
    """Return the timing of the fastest of five epochs, which has the least preemption."""
    for _ in range(5):
        for _ in batches:
            spin_wait(step_seconds / 2)
            with stopwatch.section("backward"):
                spin_wait(step_seconds / 2)
    return min(stopwatch.laps, key=lambda timing: timing.seconds)


class DelayedLoader:
    def __init__(self, wait_seconds: float) -> None:
        self._wait_seconds = wait_seconds

    def __iter__(self) -> Iterator[int]:
        for index in range(STEP_COUNT):
            spin_wait(self._wait_seconds)
            yield index


def measure_delays() -> Iterator[tuple[str, float, float]]:
    """Yield the name, expected seconds and measured seconds of each quantity."""
    stopwatch = dp.Stopwatch()
    delay = dp.Apply(lambda batch: spin_wait(5e-3) or batch)
    dataset = dp.DataSet(np.zeros((STEP_COUNT, 4), np.uint8), transforms=[delay])
    for name, loop_stopwatch, batches, wait_seconds, step_seconds in [
        ("watch()", stopwatch, stopwatch.watch(DelayedLoader(1e-3)), 1e-3, 3e-3),
        # A longer step would overlap with Apply, so that the expected wait would be unknown.
        ("batches()", dataset.stopwatch, dataset.batches(1), 5e-3, 4e-4),
    ]:
        timing = measure_training(loop_stopwatch, batches, step_seconds)
        yield f"{name}: epoch", STEP_COUNT * (wait_seconds + step_seconds), timing.seconds
        yield f"{name}: data", STEP_COUNT * wait_seconds, timing.data_seconds
        yield f"{name}: steps", STEP_COUNT * step_seconds, timing.seconds - timing.data_seconds
        yield f"{name}: section", STEP_COUNT * step_seconds / 2, timing.sections["backward"]
        yield f"{name}: median wait", wait_seconds, timing.median_wait


def run_suite() -> None:
    rows = []
    for name, microseconds in measure_overheads().items():
        status = record_result(
            "stopwatch overhead per batch",
            microseconds,
            "{:.2f} µs",
            f"under {MAX_OVERHEAD_MICROSECONDS:g} µs",
            microseconds < MAX_OVERHEAD_MICROSECONDS,
        )
        rows.append([f"overhead of {name}", f"{microseconds:.2f} µs", status])
    for name, expected_seconds, measured_seconds in measure_delays():
        error = measured_seconds / expected_seconds - 1
        status = record_result(
            "stopwatch error on known delays",
            error,
            "{:+.1%}",
            f"within {MAX_RELATIVE_ERROR:.0%}",
            abs(error) < MAX_RELATIVE_ERROR,
        )
        measurement = f"{1000 * measured_seconds:.2f} ms ({error:+.1%})"
        rows.append([name, measurement, f"{1000 * expected_seconds:g} ms, {status}"])
    print_table("The stopwatch", ("benchmark", "measured", "target"), rows)
