"""Interleaved timing, child processes, and result tables."""

import argparse
import compileall
import importlib.metadata
import math
import os
import platform
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm
from tabulate import tabulate

ROOT = Path(__file__).resolve().parent.parent
MNIST = ROOT / "datasets" / "mnist"
# The default is the directory of Debian's dataset-fashion-mnist package.
FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
TRIAL_COUNT = 15
_MAX_OVERHEAD_MICROSECONDS = 5

Implementations = Mapping[str, Callable[[], object]]


def parse_names(
    module: str, description: str, defaults: Iterable[str], optional: Sequence[str] = ()
) -> list[str]:
    """Return the names on the command line of `python -m module`, or `defaults` if it has none."""
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    choices = ", ".join(defaults) + (f"; only if named: {', '.join(optional)}" if optional else "")
    parser.add_argument("names", nargs="*", metavar="NAME", help=choices)
    names = parser.parse_args().names or list(defaults)
    if unknown := set(names) - {*defaults, *optional}:
        parser.error(f"NAME must be one of {[*defaults, *optional]}, got {unknown.pop()!r}")
    return names


def find_dataset_directories() -> dict[str, Path]:
    if FASHION_MNIST.is_dir():
        return {"MNIST": MNIST, "Fashion": FASHION_MNIST}
    print(f"Skipping Fashion-MNIST: {FASHION_MNIST} does not exist (set FASHION_MNIST)")
    return {"MNIST": MNIST}


def consume_batches(batches: Iterable[object]) -> None:
    for _ in batches:
        pass


def measure_wall_seconds(function: Callable[[], object]) -> float:
    time.sleep(0.02)  # The previous implementation's thread pool stops spinning in this time.
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_interleaved(
    implementations: Implementations, trial_count: int = TRIAL_COUNT, timer=measure_wall_seconds
) -> dict[str, float]:
    """Return the median milliseconds of each implementation, after one warm-up trial.

    Every trial runs all implementations in a shuffled order, so that none always inherits the CPU
    cache state of the same predecessor. `timer(implementation)` returns the seconds of one run.
    """
    durations: dict[str, list[float]] = {name: [] for name in implementations}
    rng = random.Random(0)
    for _ in range(trial_count + 1):
        for name in rng.sample(list(implementations), len(implementations)):
            durations[name].append(timer(implementations[name]))
    return {name: 1000 * statistics.median(seconds[1:]) for name, seconds in durations.items()}


def measure_per_call(
    implementations: Implementations,
    call_count: int,
    timer=measure_wall_seconds,
    trial_count: int = TRIAL_COUNT,
) -> dict[str, float]:
    """Return the median milliseconds of one call, from trials of `call_count` calls."""

    def measure_calls(function):
        def repeat_call():
            for _ in range(call_count):
                function()

        return timer(repeat_call) / call_count

    return measure_interleaved(implementations, trial_count, measure_calls)


class ProcessResult(NamedTuple):
    seconds: float
    output: str


def compile_bytecode() -> None:
    """Compile the checkout's bytecode, as pip does for installed packages such as NumPy."""
    compileall.compile_dir(ROOT / "datapipe", quiet=1)


def run_python(script: str, *arguments, cache_directory: str | None = None) -> ProcessResult:
    """Run `script` in a new process, with `cache_directory` as its DATAPIPE_CACHE.

    The default is a new, empty directory, whose creation and removal are not timed.
    """
    if cache_directory is None:
        with tempfile.TemporaryDirectory() as empty_directory:
            return run_python(script, *arguments, cache_directory=empty_directory)
    command = [sys.executable, "-c", script, *map(str, arguments)]
    environment = {**os.environ, "DATAPIPE_CACHE": cache_directory}
    start_time = time.perf_counter()
    output = subprocess.check_output(command, text=True, cwd=ROOT, env=environment)
    return ProcessResult(time.perf_counter() - start_time, output)


class Result(NamedTuple):
    """One measured case. Results with equal `name` and `target` share a row of the summary."""

    name: str
    value: float
    value_format: str
    target: str
    is_target_met: bool


results: list[Result] = []  # All results of this process.


def record_result(
    name: str, value: float, value_format: str, target: str = "", is_target_met: bool = True
) -> str:
    """Append a result to `results`, and return `target`, followed by "MISSED" if it is not met."""
    results.append(Result(name, value, value_format, target, bool(is_target_met)))
    return target if is_target_met else f"{target} MISSED"


def record_failure(name: str) -> None:
    record_result(name, math.nan, "failed", is_target_met=False)


def get_exit_status(results: Iterable[Result]) -> int:
    return 0 if all(result.is_target_met for result in results) else 1


class ComparisonTable:
    """Rows that compare datapipe's time with that of the fastest baseline.

    A row's name in the summary is its `summary_name`, else the table's, else the row's `name`.
    """

    def __init__(self, title: str, summary_name: str = "") -> None:
        self._title, self._summary_name = title, summary_name
        self._rows: list[list[str]] = []

    def add_row(
        self,
        name: str,
        datapipe_ms: float,
        baseline_timings: Mapping[str, float],
        target: float | None = None,
        summary_name: str = "",
        call_count: int = 0,
    ) -> None:
        """Record a comparison. `target` is the minimum of the baseline's time over datapipe's.

        If `call_count` is nonzero, the target is a maximum overhead per call instead.
        """
        baseline = min(baseline_timings, key=baseline_timings.__getitem__)
        baseline_ms = baseline_timings[baseline]
        ratio = baseline_ms / datapipe_ms
        target_text, is_target_met = (f"{target:g}x", ratio >= target) if target else ("", True)
        if call_count:
            target_text = f"within {_MAX_OVERHEAD_MICROSECONDS} µs per call"
            overhead_microseconds = 1000 * (datapipe_ms - baseline_ms) / call_count
            is_target_met = overhead_microseconds <= _MAX_OVERHEAD_MICROSECONDS
        summary_name = summary_name or self._summary_name or name
        status = record_result(summary_name, ratio, "{:.2f}x", target_text, is_target_met)
        cells = _format_milliseconds(datapipe_ms), baseline, _format_milliseconds(baseline_ms)
        self._rows.append([name, *cells, f"{ratio:.2f}x", status])

    def compare_timings(
        self, name: str, timings: Mapping[str, float], target: float | None = None, **options
    ) -> None:
        """Add a row for `timings["datapipe"]`, with all other `timings` as baselines."""
        baseline_timings = dict(timings)
        self.add_row(name, baseline_timings.pop("datapipe"), baseline_timings, target, **options)

    def print_rows(self) -> None:
        headers = "benchmark", "datapipe ms", "fastest baseline", "baseline ms", "ratio", "target"
        print_table(self._title, headers, self._rows)


def _format_milliseconds(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _format_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return tabulate(rows, headers, "github", disable_numparse=True)


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n\n{_format_table(headers, rows)}", flush=True)


def format_summary(results: Iterable[Result]) -> str:
    groups = defaultdict(list)
    for result in results:
        groups[result.name, result.target].append(result)
    rows = []
    for (name, target), cases in groups.items():
        values = [case.value for case in cases]
        extremes = dict.fromkeys(map(cases[0].value_format.format, (min(values), max(values))))
        missed_count = sum(not case.is_target_met for case in cases)
        rows.append([name, len(cases), " to ".join(extremes), target, missed_count or ""])
    return _format_table(("benchmark", "cases", "result", "target", "missed"), rows)


def print_environment(*packages: str) -> None:
    versions = [f"{name} {importlib.metadata.version(name)}" for name in packages]
    print(f"{llvm.get_host_cpu_name()}, {os.cpu_count()} cores, {platform.system()}")
    print(", ".join([f"Python {platform.python_version()}", *versions]))
