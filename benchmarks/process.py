"""Time and peak memory of a whole process that imports, loads gzipped files and runs epochs.

datapipe runs with a cold (empty) and with a warm kernel cache. The time targets apply to the warm
cache, and the memory target to the cold cache, where the process compiles its kernels.
"""

import functools
import sys
import tempfile

from benchmarks.harness import (
    ComparisonTable,
    compile_bytecode,
    find_dataset_directories,
    measure_interleaved,
    print_table,
    record_result,
    run_python,
)

TARGETS = {1: 1.3, 25: 1.8}  # The minimum speedup, by epoch count.
STORED_BYTES = 70_000 * (784 + 1)
MAX_MEMORY_RATIO = 1.5

DATAPIPE_TEMPLATE = """
import sys
from datapipe import read_data_sets
{after_imports}
train = read_data_sets(sys.argv[1], one_hot=True, validation_size=0).train
for _ in range(int(sys.argv[2])):
    for x, y in train.batches(128):
        pass
"""
DATAPIPE_SCRIPT = DATAPIPE_TEMPLATE.format(after_imports="")

NUMPY_TEMPLATE = """
import gzip, sys
import numpy as np

def read_idx(name, offset):
    with gzip.open(f"{{sys.argv[1]}}/{{name}}-ubyte.gz") as file:
        return np.frombuffer(file.read(), np.uint8, offset=offset)

images = read_idx("train-images-idx3", 16).reshape(-1, 784)
labels = read_idx("train-labels-idx1", 8)
test = read_idx("t10k-images-idx3", 16), read_idx("t10k-labels-idx1", 8)
labels = np.eye(10, dtype=np.float32)[labels]
{setup}
for _ in range(int(sys.argv[2])):
    order = np.random.permutation(len(images))
    for start in range(0, len(images), 128):
        indices = order[start : start + 128]
        x, y = images.take(indices, axis=0), labels.take(indices, axis=0)
        {per_batch}
"""
BASELINE_SCRIPTS = {
    "numpy uint8": NUMPY_TEMPLATE.format(
        setup="", per_batch="x = x.astype(np.float32); x *= 1 / 255"
    ),
    "numpy preconverted": NUMPY_TEMPLATE.format(
        setup="images = images * np.float32(1 / 255)", per_batch=""
    ),
}

# The peak that getrusage reports is inherited from the parent process, so this reads /proc.
MEMORY_SETUP = """
from datapipe import DataSet  # Otherwise LLVM is imported during the load.
def read_memory_bytes(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(field))
import_bytes, library_bytes = read_memory_bytes("VmRSS"), read_memory_bytes("RssFile")
"""
MEMORY_SCRIPT = (
    DATAPIPE_TEMPLATE.format(after_imports=MEMORY_SETUP)
    + "print(read_memory_bytes('VmHWM') - import_bytes, "
    "read_memory_bytes('RssFile') - library_bytes)"
)


def measure_processes(directory, epoch_count) -> dict[str, float]:
    def bind_script(script, **options):
        return functools.partial(run_python, script, directory, epoch_count, **options)

    # The warm-up trial fills `warm_directory`.
    with tempfile.TemporaryDirectory() as warm_directory:
        implementations = {
            "warm cache": bind_script(DATAPIPE_SCRIPT, cache_directory=warm_directory),
            "cold cache": bind_script(DATAPIPE_SCRIPT),
            **{name: bind_script(script) for name, script in BASELINE_SCRIPTS.items()},
        }
        return measure_interleaved(implementations, timer=lambda run_script: run_script().seconds)


def compare_process_times(directories) -> None:
    table = ComparisonTable("A whole process; the targets apply to a warm kernel cache")
    for name, directory in directories.items():
        for epoch_count, warm_target in TARGETS.items():
            timings = measure_processes(directory, epoch_count)
            baseline_timings = {baseline: timings[baseline] for baseline in BASELINE_SCRIPTS}
            for cache_state, target in ("warm cache", warm_target), ("cold cache", None):
                case = f"{epoch_count} epoch{'s' * (epoch_count > 1)}, {cache_state}"
                summary_name = f"a whole process, {case}, against gzip and NumPy"
                table.add_row(
                    f"{name}, {case}", timings[cache_state], baseline_timings, target, summary_name
                )
    table.print_rows()


def measure_peak_memory(directories) -> None:
    rows = []
    for name, directory in directories.items():
        output = run_python(MEMORY_SCRIPT, directory, 25).output
        peak_bytes, library_bytes = map(int, output.split())
        ratio = peak_bytes / STORED_BYTES
        status = record_result(
            "peak memory above the imports, relative to the stored bytes",
            ratio,
            "{:.2f}x",
            f"at most {MAX_MEMORY_RATIO}x",
            ratio <= MAX_MEMORY_RATIO,
        )
        megabytes = (f"{byte_count / 1e6:.1f}" for byte_count in (peak_bytes, library_bytes))
        rows.append([name, *megabytes, f"{ratio:.2f}x", status])
    headers = "data set", "MB", "of which shared LLVM pages", "relative to stored bytes", "target"
    print_table("Peak memory above the imports, with a cold kernel cache", headers, rows)


def run_suite() -> None:
    compile_bytecode()
    directories = find_dataset_directories()
    compare_process_times(directories)
    if sys.platform == "linux":
        measure_peak_memory(directories)
