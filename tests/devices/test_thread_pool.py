import os
import sys

import pytest

import datapipe as dp
from datapipe.devices.cpu import thread_pool
from tests import reference
from tests.helpers import assert_arrays_equal, make_random_array, run_python

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and CPU affinity")

PREAMBLE = """
import os, sys, threading, time
import numpy as np
import datapipe as dp
images = np.random.default_rng(0).integers(0, 256, (20_000, 784), np.uint8)
data = dp.DataSet(images, np.arange(20_000), seed=0)
dp.devices.cpu.thread_pool._IDLE_TIMEOUT_MICROSECONDS = 1_500_000
def check_batch(batch):
    assert (batch[0] == images[batch[1]] * np.float32(1 / 255)).all()
def count_workers():
    return sum(thread.name == "datapipe" for thread in threading.enumerate())
"""
FOUR_CORES = "os.sched_getaffinity = lambda _: range(4)\n"


@pytest.mark.parametrize("thread_count", [1, 2, 7])
@pytest.mark.parametrize("batch_size", [100, 5000])
def test_results_do_not_depend_on_thread_count(thread_count, batch_size, monkeypatch):
    monkeypatch.setattr(thread_pool, "get_thread_limit", lambda: thread_count)
    images = make_random_array((10_000, 784))
    expected = reference.convert_pixels(images[reference.compute_order(10_000, 0, 0)])
    for index, x in enumerate(dp.DataSet(images, seed=0).batches(batch_size)):
        assert_arrays_equal(x, expected[index * batch_size :][:batch_size])


def test_batches_are_correct_when_job_queue_is_full():
    images = make_random_array((3000, 784))
    data = dp.DataSet(images, seed=0)
    iterators = [iter(data.batches(500)) for _ in range(40)]
    for start in range(0, 3000, 500):
        for epoch, batches in enumerate(iterators):
            row_indices = reference.compute_order(3000, 0, epoch)[start : start + 500]
            assert (next(batches) == reference.convert_pixels(images[row_indices])).all()


@linux_only
@pytest.mark.parametrize(("setting", "expected"), [("1", 1), ("3", 3), ("", 4), ("99", 4)])
def test_thread_count_is_limited_by_setting_and_cores(setting, expected):
    script = "check_batch(data.next_batch(20_000)); print(count_workers() + 1)"
    assert run_python(PREAMBLE + FOUR_CORES + script, DATAPIPE_NUM_THREADS=setting) == str(expected)


@linux_only
def test_thread_count_is_limited_by_affinity():
    set_affinity = f"os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])\n"
    script = "check_batch(data.next_batch(20_000)); print(count_workers())"
    assert run_python(PREAMBLE + set_affinity + script) == "0"


@pytest.mark.parametrize("setting", ["0", "-1", "two", "1.5"])
def test_invalid_thread_setting_raises_value_error(setting, monkeypatch):
    monkeypatch.setenv("DATAPIPE_NUM_THREADS", setting)
    with pytest.raises(ValueError, match=f"DATAPIPE_NUM_THREADS.*{setting}"):
        dp.DataSet(make_random_array((5000, 784))).next_batch(5000)


@linux_only
def test_idle_workers_sleep_and_then_exit():
    script = """
data.next_batch(5000)
time.sleep(0.5)
thread_ids = [t.native_id for t in threading.enumerate() if t.name == "datapipe"]
for thread_id in thread_ids:
    with open(f"/proc/self/task/{thread_id}/stat") as stat:
        print(stat.read().rpartition(")")[2].split()[0])
while count_workers():
    time.sleep(0.05)
check_batch(data.next_batch(5000))
"""
    assert run_python(PREAMBLE + FOUR_CORES + script).split() == ["S"] * 3


@linux_only
def test_parent_and_child_continue_epoch_after_fork():
    script = """
data.next_batch(500)
child_pid = os.fork()
batches = (data.next_batch(500) for _ in range(60))
labels = [batch[1] for batch in batches if not check_batch(batch)]
os.write(1, b"%d " % (np.concatenate(labels) * np.arange(30_000)).sum())
if child_pid:
    assert os.waitpid(child_pid, 0)[1] == 0
"""
    parent_sum, child_sum = run_python(
        PREAMBLE + FOUR_CORES + script, OPENBLAS_NUM_THREADS="1"
    ).split()
    assert parent_sum == child_sum


def test_deletion_and_exit_are_safe_with_pending_jobs():
    script = """
for _ in range(50):
    check_batch(dp.DataSet(images[:4000].copy(), np.arange(4000)).next_batch(1000))
data.next_batch(10_000)
print("done")
"""
    assert run_python(PREAMBLE + script) == "done"


@linux_only
def test_batches_are_correct_after_interrupts():
    script = """
import signal
is_armed = False
def raise_interrupt(*_):
    global is_armed
    if is_armed:
        is_armed = False
        raise KeyboardInterrupt
signal.signal(signal.SIGALRM, raise_interrupt)
sys.unraisablehook = lambda _: None  # Python reports an interrupt inside a finalizer.
data.next_batch(3000)
for index in range(300):
    try:
        is_armed = True
        signal.setitimer(signal.ITIMER_REAL, 1e-5 + index * 3e-6)
        while is_armed:
            data.next_batch(3000)
    except KeyboardInterrupt:
        pass
    check_batch(data.next_batch(300))
print("done")
"""
    assert run_python(PREAMBLE + script) == "done"


@linux_only
def test_workers_stop_writing_if_job_finalizer_is_interrupted():
    script = """
from datapipe.devices.cpu import CPU, thread_pool
from datapipe.kernels.gather import Convert, GatherKernel
from datapipe.kernels.order import OrderArguments
thread_pool.Job.__del__ = lambda job: None  # The effect of an interrupt at its first instruction.
output = np.zeros(images.shape, np.float64)
kernel = CPU.compile(GatherKernel((Convert(images.dtype, output.dtype, 784),)))
arguments = *OrderArguments(), images.ctypes.data, 784, output.ctypes.data
kernel.start(len(images), *arguments, keep_alive=output)
first_column = output[:, 0].copy()
time.sleep(0.5)
print((output[:, 0] == first_column).all())
"""
    assert run_python(PREAMBLE + FOUR_CORES + script) == "True"
