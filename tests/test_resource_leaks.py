"""Long runs leak no memory, threads or file descriptors."""

import sys

import pytest

from tests.helpers import run_python

SCRIPT = """
import gc, os, sys, threading, time
import numpy as np
import datapipe as dp
dp.Stopwatch().laps
sys.modules["datapipe.profiling.stopwatch"]._MAX_LAPS = 100

def measure_usage():
    gc.collect()
    for thread in threading.enumerate():  # Idle worker threads exit after a timeout.
        if thread.name.startswith("datapipe"):
            thread.join()
            # `join` can return before the native thread exits.
            while os.path.exists(f"/proc/self/task/{thread.native_id}"):
                time.sleep(0.001)
    with open("/proc/self/status") as status:
        kilobytes = next(int(line.split()[1]) for line in status if line.startswith("RssAnon"))
    counts = [len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd")]
    return np.array([kilobytes, *counts])

images = np.zeros((1200, 28, 28), np.uint8)
data = dp.DataSet(images, np.arange(1200) % 10, one_hot=True)
data.save(sys.argv[1])

def run_epochs(count):
    for _ in range(count):
        for _ in data.batches(100):
            pass

def load_datasets(count):
    for _ in range(count):
        for _ in dp.load(sys.argv[1], transforms=[dp.RandomFlip()]).batches(100):
            break

run_workload, count = globals()[sys.argv[2]], int(sys.argv[3])
run_workload(200)
initial_usage = measure_usage()
run_workload(count)
print(*measure_usage() - initial_usage)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="requires /proc")
@pytest.mark.parametrize(
    ("workload", "iteration_count"), [("run_epochs", 10_000), ("load_datasets", 1000)]
)
def test_resource_usage_does_not_grow(workload, iteration_count, tmp_path):
    output = run_python(SCRIPT, tmp_path / "ü", workload, iteration_count)
    kilobytes, thread_count, descriptor_count = map(int, output.split())
    assert kilobytes < 12_000  # Leaking 1% of the chunks would exceed this.
    assert (thread_count, descriptor_count) == (0, 0)
