"""A data set larger than memory. Requires Linux and 11 GB of disk, and fills the host's memory.

A child process with a 1 GiB memory limit saves 5 GiB of pixels and iterates over the mapped file.
The parent allocates enough memory that the file cannot stay in the page cache.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import ROOT, record_failure

FREE_BYTES = 2 << 30
CHILD_SCRIPT = """
import os, resource, sys, time
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
import numpy as np
import datapipe as dp
from benchmarks.internals import disable_read_ahead

path, sample_count = sys.argv[1], (5 << 30) // (64 * 64 * 3)
images = np.random.default_rng(0).integers(0, 256, (1000, 64, 64, 3), np.uint8)
start_time = time.perf_counter()
dp.DataSet(images, np.arange(1000)).subset(np.arange(sample_count) % 1000).save(path)
print(f"saved {os.path.getsize(path) / 2**30:.1f} GiB in {time.perf_counter() - start_time:.0f} s")

def format_throughput(byte_count, start_time):
    return f"{byte_count / 1e6 / (time.perf_counter() - start_time):,.0f} MB/s"

dataset = dp.load(path, dtype="uint8")
start_time = time.perf_counter()
with open(path, "rb", buffering=0) as file:
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    byte_count = sum(iter(lambda: len(file.read(8 << 20)), 0))
print("sequential read without datapipe:", format_throughput(byte_count, start_time))

def measure_epoch(timeout_seconds):
    start_time, row_count = time.perf_counter(), 0
    for x, y in dataset.batches(256):
        assert np.array_equal(x, images[y])
        row_count += len(y)
        if time.perf_counter() - start_time > timeout_seconds:
            break
    throughput = format_throughput(row_count * images[0].nbytes, start_time)
    return f"{row_count:,} of {sample_count:,} samples, every pixel checked, {throughput}"

print("shuffled:", measure_epoch(120))
print(dataset.stopwatch.report().verdict)
with disable_read_ahead():
    print("shuffled, without read-ahead:", measure_epoch(5))
"""


def run_suite() -> None:
    available_kib = int(re.search(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())[1])
    reserved_memory = np.ones(max(0, (available_kib << 10) - FREE_BYTES), np.uint8)
    reserved_gib = reserved_memory.nbytes >> 30
    print(f"\nLarger than memory: allocated {reserved_gib} GiB, {FREE_BYTES >> 30} GiB are free\n")
    # The system's temporary directory may be a tmpfs, so the file is in the checkout.
    with tempfile.TemporaryDirectory(dir=ROOT, prefix=".large-") as directory:
        command = [sys.executable, "-u", "-c", CHILD_SCRIPT, Path(directory, "large.arrow")]
        if subprocess.run(command, cwd=ROOT).returncode:
            record_failure("a data set larger than memory")
