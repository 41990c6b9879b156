"""A loader's worker process. It reads JSON requests from stdin and responds on stdout.

A loader's module defines `configure_plain(workload)` and `configure_augmented(workload)`, which
yield a name and an epoch function for each configuration. It also defines `view_as_numpy(tensor)`
if `np.asarray` would fail or copy.
"""

import contextlib
import gc
import importlib
import importlib.metadata
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.external_loaders.validation import validate_epochs
from benchmarks.external_loaders.workloads import WORKLOAD_TYPES, EpochFunction

MODES = "iterate", "read"
_PRUNING_RATIO = 2  # Tuning stops for a configuration this much slower than the fastest so far.
_SELECTION_RATIO = 1.3  # The second fastest configuration is also selected within this ratio.
_MAX_REPEATED_SECONDS = 0.25  # Shorter epochs are timed twice during tuning.
_POLL_SECONDS, _MAX_POLL_COUNT = 0.01, 200


class Worker:
    def __init__(self, module: str, package: str) -> None:
        self.version = importlib.metadata.version(package)
        self._module = importlib.import_module(f"benchmarks.external_loaders.{module}")
        self._view_as_numpy = getattr(self._module, "view_as_numpy", np.asarray)
        self._epochs: dict[str, EpochFunction] = {}
        self._idle_seconds = self._idle_cpu_seconds = 0.0

    @contextlib.contextmanager
    def measure_idle_time(self):
        start_time, start_cpu_seconds = time.perf_counter(), _read_cpu_seconds()
        yield
        self._idle_seconds += time.perf_counter() - start_time
        self._idle_cpu_seconds += max(0, _read_cpu_seconds() - start_cpu_seconds)

    def get_idle_load(self) -> float:
        """Return the fraction of one core that this process has used between requests."""
        return self._idle_cpu_seconds / self._idle_seconds

    def tune_configurations(self, workload_name: str, directory: str, core_count: int) -> dict:
        """Time every configuration, then select and validate the fastest of each mode."""
        paths = (Path(directory, f"{workload_name}-{field}.npy") for field in ("images", "labels"))
        workload = WORKLOAD_TYPES[workload_name](*map(np.load, paths), core_count, Path(directory))
        self._epochs, seconds_by_mode = {}, {mode: {} for mode in MODES}
        for name, epoch in getattr(self._module, f"configure_{workload_name}")(workload):
            self._epochs[name] = epoch
            self._time_epoch(name, "iterate")  # The warm-up compiles code and starts threads.
            for mode, seconds in seconds_by_mode.items():
                seconds[name] = self._time_epoch(name, mode)
                if seconds[name] > _PRUNING_RATIO * min(seconds.values()):
                    break
                if seconds[name] < _MAX_REPEATED_SECONDS:
                    seconds[name] = min(seconds[name], self._time_epoch(name, mode))
        selected = {mode: _select_fastest(seconds) for mode, seconds in seconds_by_mode.items()}
        self._epochs = {name: self._epochs[name] for names in selected.values() for name in names}
        gc.collect()  # Releases the threads and processes of the other configurations.
        for epoch in self._epochs.values():
            validate_epochs(workload, epoch, self._view_as_numpy)
        wait_until_idle()
        return {"seconds": seconds_by_mode, "selected": selected}

    def measure_epoch(self, name: str, mode: str) -> dict:
        """Return the seconds of one epoch, and the CPU seconds used after its end."""
        return {"seconds": self._time_epoch(name, mode), "trailing_cpu_seconds": wait_until_idle()}

    def _time_epoch(self, name: str, mode: str) -> float:
        epoch, view_as_numpy, should_read = self._epochs[name], self._view_as_numpy, mode == "read"
        start_time = time.perf_counter()
        for x, _ in epoch():
            if should_read:
                view_as_numpy(x).max()
        return time.perf_counter() - start_time


def _select_fastest(seconds: dict[str, float]) -> list[str]:
    names = sorted(seconds, key=seconds.__getitem__)[:2]
    return [name for name in names if seconds[name] <= _SELECTION_RATIO * seconds[names[0]]]


def _read_cpu_seconds() -> float:
    """Return the CPU time of this process and, on Linux, of its child processes."""
    seconds = time.process_time()
    for child in multiprocessing.active_children():
        with contextlib.suppress(OSError):
            fields = Path(f"/proc/{child.pid}/stat").read_text().rpartition(")")[2].split()
            seconds += (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return seconds


def wait_until_idle() -> float:
    """Wait until this process's threads are idle, and return the CPU seconds that they used."""
    start_cpu_seconds = _read_cpu_seconds()
    for _ in range(_MAX_POLL_COUNT):
        previous_cpu_seconds = _read_cpu_seconds()
        time.sleep(_POLL_SECONDS)
        if _read_cpu_seconds() - previous_cpu_seconds < _POLL_SECONDS / 10:
            return _read_cpu_seconds() - start_cpu_seconds
    timeout_seconds = _MAX_POLL_COUNT * _POLL_SECONDS
    raise RuntimeError(f"the loader's threads still use the CPU {timeout_seconds} s after an epoch")


def process_requests(worker_type: type, module: str, package: str) -> None:
    response_file = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Library output on stdout must not be parsed as a response.
    worker = worker_type(module, package)
    print(json.dumps(worker.version), file=response_file, flush=True)
    while True:
        with worker.measure_idle_time():
            line = sys.stdin.readline()
        if not line:
            return
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, method)(*arguments)), file=response_file, flush=True)


if __name__ == "__main__":
    process_requests(Worker, *sys.argv[1:])
