"""The interleaved comparison of all loaders, and its report."""

import contextlib
import functools
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

import datapipe as dp
from benchmarks.cifar import CLASS_COUNT, IMAGE_SIZE, SAMPLE_COUNT
from benchmarks.external_loaders.validation import write_markers
from benchmarks.external_loaders.worker_client import (
    ENVIRONMENTS_VARIABLE,
    WorkerClient,
    WorkerExitError,
    find_interpreter,
)
from benchmarks.harness import (
    MNIST,
    ComparisonTable,
    measure_interleaved,
    print_table,
    record_failure,
)
from benchmarks.internals import get_thread_limit

EXTERNAL_LOADERS = {  # module: (title, distribution name)
    "dataloader": ("DataLoader", "torch"),
    "tf_data": ("tf.data", "tensorflow-cpu"),
    "grain": ("Grain", "grain"),
    "mlx_data": ("mlx-data", "mlx-data"),
    "hugging_face": ("Hugging Face datasets", "datasets"),
    "ffcv": ("FFCV", "ffcv"),
    "dali": ("DALI", "nvidia-dali-cuda130"),
}
WORKLOADS = {  # name: (description, minimum speedup)
    "plain": ("MNIST: float32, one-hot", 2),
    "augmented": ("50,000 x 32x32x3: crop, flip, normalize", 4),
}
MODES = {
    "iterate": "iterating over an epoch",
    "read": "iterating over an epoch and reading every pixel",
}
_SLOW_EPOCH_SECONDS = 0.2  # Slower loaders are measured in a separate group, with fewer trials.
_TRIAL_COUNT, _SLOW_TRIAL_COUNT = 7, 3
_MAX_IDLE_LOAD = 0.01  # A fraction of one core.


def compare_loaders(modules: Iterable[str] = EXTERNAL_LOADERS) -> None:
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        _save_workloads(Path(directory))
        datapipe_client, *clients = _start_workers(modules, Path(directory), stack)
        for workload in WORKLOADS if clients else ():
            request = "tune_configurations", workload, directory, get_thread_limit()
            tunings = {datapipe_client: datapipe_client.call_method(*request)}
            for client in list(clients):
                try:
                    tunings[client] = client.call_method(*request)
                except WorkerExitError as error:
                    print(f"\n{client.title} FAILED the {workload} workload; skipping it. {error}")
                    record_failure(f"{workload} epoch, {client.title}")
                    clients.remove(client)
            _print_tunings(workload, tunings)
            for mode in MODES if clients else ():
                _compare_epochs(workload, mode, datapipe_client, clients, tunings)
        if clients:
            _check_idle_load([datapipe_client, *clients])


def _save_workloads(directory: Path) -> None:
    mnist, rng = dp.MnistDataSet(MNIST), np.random.default_rng(0)
    images = rng.integers(0, 256, (SAMPLE_COUNT, IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
    write_markers(images)
    np.save(directory / "plain-images", mnist.raw_images.reshape(len(mnist), -1))
    np.save(directory / "plain-labels", mnist.raw_labels.astype(np.int64))
    np.save(directory / "augmented-images", images)
    np.save(directory / "augmented-labels", rng.integers(0, CLASS_COUNT, len(images)))


def _start_workers(
    modules: Iterable[str], directory: Path, stack: contextlib.ExitStack
) -> list[WorkerClient]:
    """Return the client of datapipe, followed by those of the loaders that can be imported."""
    print()
    # datapipe runs from the checkout, so its interpreter is identified by a dependency.
    loaders = {"datapipe_loader": ("datapipe", "llvmlite")}
    loaders |= {module: EXTERNAL_LOADERS[module] for module in modules}
    clients = []
    for module, (title, package) in loaders.items():
        if interpreter := find_interpreter(package):
            clients.append(WorkerClient(title, interpreter, module, package, directory))
            stack.callback(clients[-1].close)
        else:
            print(
                f"Skipping {title}: {package} is not installed here or in {ENVIRONMENTS_VARIABLE}"
            )
    clients[0].read_response()
    for client in clients[1:]:
        try:
            print(client.title, client.read_response(), flush=True)
        except WorkerExitError as error:
            print(f"Skipping {client.title}: its import failed. {error}")
            clients.remove(client)
    return clients


def _print_tunings(workload: str, tunings: dict[WorkerClient, dict]) -> None:
    rows = []
    for client, tuning in tunings.items():
        for name in tuning["seconds"]["iterate"]:
            row = [client.title, name]
            for mode in MODES:
                seconds = tuning["seconds"][mode].get(name)
                marker = " *" if name in tuning["selected"][mode] else ""
                row.append("" if seconds is None else f"{1000 * seconds:,.0f}{marker}")
            rows.append(row)
    title = f"{WORKLOADS[workload][0]}; tuning runs (* selected, validated and measured)"
    print_table(title, ("loader", "configuration", *(f"{mode} ms" for mode in MODES)), rows)


def _compare_epochs(
    workload: str,
    mode: str,
    datapipe_client: WorkerClient,
    clients: list[WorkerClient],
    tunings: dict[WorkerClient, dict],
) -> None:
    description, target = WORKLOADS[workload]
    table, trailing_cpu_ms = ComparisonTable(f"{description}; {MODES[mode]}"), defaultdict(list)
    selected = {client: tuning["selected"][mode] for client, tuning in tunings.items()}

    def measure_epoch(client: WorkerClient, name: str) -> float:
        response = client.call_method("measure_epoch", name, mode)
        trailing_cpu_ms[client.title].append(1000 * response["trailing_cpu_seconds"])
        return response["seconds"]

    groups = defaultdict(list)
    for client in clients:
        is_slow = min(tunings[client]["seconds"][mode].values()) > _SLOW_EPOCH_SECONDS
        groups[_SLOW_TRIAL_COUNT if is_slow else _TRIAL_COUNT].append(client)
    for trial_count, group in sorted(groups.items(), reverse=True):
        implementations = {
            (client, name): functools.partial(measure_epoch, client, name)
            for client in (datapipe_client, *group)
            for name in selected[client]
        }
        timings = measure_interleaved(implementations, trial_count, lambda measure: measure())
        datapipe_ms = timings[datapipe_client, selected[datapipe_client][0]]
        for client in group:
            baseline_timings = {name: timings[client, name] for name in selected[client]}
            summary_name = f"{workload} epoch, iterated and read, against {client.title}"
            table.add_row(client.title, datapipe_ms, baseline_timings, target, summary_name)
    table.print_rows()
    medians = (f"{title} {statistics.median(ms):.1f}" for title, ms in trailing_cpu_ms.items())
    print(f"\nCPU ms used after the end of an epoch: {', '.join(medians)}")


def _check_idle_load(clients: list[WorkerClient]) -> None:
    load, title = max((client.call_method("get_idle_load"), client.title) for client in clients)
    print(f"\nHighest idle load: {load:.2%} of a core, {title}")
    if load > _MAX_IDLE_LOAD:
        print(f"The timings above are INVALID: the idle load must be at most {_MAX_IDLE_LOAD:.0%}")
        record_failure(f"idle load of {title}")
