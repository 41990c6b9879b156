import ctypes
import mmap
import os
import random
import threading
import time
from itertools import islice

import numpy as np
import pytest

import datapipe as dp
from datapipe.devices.cpu import CPU, CpuDevice, thread_pool
from datapipe.pipeline import executor
from datapipe.pipeline.compiled_plan import CompiledPlan
from tests import reference
from tests.helpers import (
    assert_arrays_equal,
    collect_epoch_labels,
    import_optional_module,
    make_indexed_dataset,
    make_random_array,
    run_python,
)
from tests.pipeline.helpers import (
    AUGMENTATION_RECIPE,
    assert_same_batches,
    get_apply_threads,
    make_image_dataset,
)


@pytest.fixture(autouse=True)
def _force_prefetching(monkeypatch):
    monkeypatch.setattr(executor, "_MIN_PREFETCH_SECONDS", -1.0)
    monkeypatch.setattr(thread_pool, "get_thread_limit", lambda: 2)


class Doubler:
    """Doubles images in place, so that processing a batch twice changes the result."""

    def __init__(self, failing_call=None, error=LookupError):
        self.thread_names, self._failing_call, self._error_type = [], failing_call, error

    def __call__(self, x, y):
        x *= 2
        self.thread_names.append(threading.current_thread().name)
        if len(self.thread_names) == self._failing_call:
            raise self._error_type("from Apply")
        return x, y


def double_images(batches):
    return [(2 * x, y) for x, y in batches]


def make_dataset_pair(function):
    """Return a data set with `Apply(function)`, and the same data set without it."""
    baseline = make_image_dataset(seed=0, transforms=AUGMENTATION_RECIPE)
    return baseline.with_options(transforms=[*AUGMENTATION_RECIPE, dp.Apply(function)]), baseline


def test_apply_runs_one_batch_ahead_with_the_same_results_and_states():
    data, baseline = make_dataset_pair(function := Doubler())
    for step, (batch, expected) in enumerate(
        zip(data.batches(3), baseline.batches(3), strict=True)
    ):
        for thread in get_apply_threads():
            thread.join()
        assert len(function.thread_names) == (step + 2 if 0 < step < 6 else step + 1)
        assert_same_batches([batch], double_images([expected]))
        assert data.state_dict() == baseline.state_dict()
    assert function.thread_names == ["MainThread"] * 2 + ["datapipe-apply"] * 5 + ["MainThread"]


def test_batch_size_change_discards_the_prefetched_batch():
    data, baseline = make_dataset_pair(Doubler())
    batch_sizes = [2, 2, 2, 3, 3, 3, 1, 4, 4, 4, 4, 30, 2, 2, 2]
    assert_same_batches(
        map(data.next_batch, batch_sizes), double_images(map(baseline.next_batch, batch_sizes))
    )


@pytest.mark.parametrize("error", [LookupError, KeyboardInterrupt])
@pytest.mark.parametrize("batch_size", [4, 23, 50])
@pytest.mark.parametrize("failing_call", range(1, 9))
def test_apply_error_propagates_and_preserves_the_position(failing_call, batch_size, error):
    data, baseline = make_dataset_pair(Doubler(failing_call, error))
    for step in range(1, 10):
        if step == failing_call:
            with pytest.raises(error, match="from Apply"):
                data.next_batch(batch_size)
            assert data.epochs_completed == baseline.epochs_completed
        assert_same_batches(
            [data.next_batch(batch_size)], double_images([baseline.next_batch(batch_size)])
        )
        assert data.state_dict() == baseline.state_dict()


def test_apply_error_ends_the_pass_at_the_failed_batch():
    data, _ = make_dataset_pair(Doubler(failing_call=5))
    with pytest.raises(LookupError):
        list(data.batches(3))
    assert data.state_dict()["batches"] == [{"epoch": 0, "shuffled": True, "position": 12}]
    assert not get_apply_threads()


def test_allocation_error_propagates_and_preserves_the_position(monkeypatch):
    create_allocator, is_out_of_memory = CpuDevice.create_allocator, False

    def create_failing_allocator(*arguments):
        allocate = create_allocator(*arguments)

        def allocate_rows(row_count):
            if is_out_of_memory:
                raise MemoryError
            return allocate(row_count)

        return allocate_rows

    # A data set creates its allocators when it is constructed.
    monkeypatch.setattr(CpuDevice, "create_allocator", create_failing_allocator)
    data, is_out_of_memory = make_indexed_dataset(10, seed=0), True
    for batch_size in 4, 14:
        with pytest.raises(MemoryError):
            data.next_batch(batch_size)
    is_out_of_memory = False
    assert_arrays_equal(data.next_batch(10)[1], reference.compute_order(10, 0, 0))


@pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="requires SCHED_BATCH")
def test_batch_scheduling_applies_only_to_the_prefetch_thread():
    original_policy, policies = os.sched_getscheduler(0), []
    list(make_dataset_pair(lambda b: policies.append(os.sched_getscheduler(0)) or b)[0].batches(3))
    assert policies[3] == (os.SCHED_BATCH if original_policy == os.SCHED_OTHER else original_policy)
    assert os.sched_getscheduler(0) == original_policy


def test_break_joins_the_prefetch_thread():
    data, _ = make_dataset_pair(lambda batch: time.sleep(0.02) or batch)
    for step, _ in enumerate(data.batches(2)):
        if step == 3:
            break
    assert not get_apply_threads()


@pytest.mark.skipif(os.name != "posix", reason="requires POSIX signals")
@pytest.mark.parametrize("termination", ["interrupt", "exit"])
def test_blocked_apply_function_does_not_hang_the_process(termination):
    script = """
        import os, signal, sys, threading, time
        import datapipe as dp
        from datapipe.devices.cpu import thread_pool
        from datapipe.pipeline import executor
        executor._MIN_PREFETCH_SECONDS, executor._JOIN_TIMEOUT_SECONDS = -1, 0.05
        thread_pool.get_thread_limit = lambda: 2

        def block_worker_thread(batch):
            if threading.current_thread() is not threading.main_thread():
                if sys.argv[1] == "interrupt":
                    time.sleep(0.05)
                    os.kill(os.getpid(), signal.SIGINT)
                threading.Event().wait()
            return batch

        signal.signal(signal.SIGINT, signal.default_int_handler)
        data = dp.DataSet(list(range(50)), transforms=[dp.Apply(block_worker_thread)])
        iterator = iter(data.batches(2))
        try:
            for _ in range(2 if sys.argv[1] == "exit" else 3):
                next(iterator)
            print("exit")
        except KeyboardInterrupt:
            print("interrupt")
    """
    assert run_python(script, termination) == termination


@pytest.mark.parametrize("library", ["random", "numpy", "torch"])
def test_apply_that_uses_a_global_rng_runs_on_the_main_thread(library):
    sample_random = {"random": random.random, "numpy": np.random.random}.get(library)
    sample_random = sample_random or (lambda: import_optional_module("torch").rand(1))
    function = Doubler()
    data, _ = make_dataset_pair(lambda x, y: (sample_random(), function(x, y))[1])
    list(data.batches(3))
    assert function.thread_names == ["MainThread"] * 8


def test_apply_runs_with_the_thread_local_modes_of_the_caller():
    torch, modes = import_optional_module("torch"), set()

    def record_modes(batch):
        modes.add((np.geterr()["over"], torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))
        return batch

    for context in np.errstate(over="raise"), torch.no_grad(), torch.autocast("cpu"):
        modes.clear()
        with context:
            list(make_dataset_pair(record_modes)[0].batches(3))
        assert len(modes) == 1


def test_apply_is_omitted_for_scalar_indices_and_the_images_property():
    baseline = make_image_dataset()
    data = baseline.with_options(transforms=[dp.Apply(Doubler())])
    assert_arrays_equal(data.images, baseline.images)
    assert_arrays_equal(data[3][0], baseline.images[3])
    assert_arrays_equal(data[[3]][0], 2 * baseline.images[[3]])


def test_kernels_are_submitted_one_chunk_ahead(monkeypatch):
    submitted_stops, submit_rows = [], CompiledPlan.submit_rows

    def record_rows(self, rows, *arguments):
        submitted_stops.append(rows.start + rows.row_count)
        return submit_rows(self, rows, *arguments)

    monkeypatch.setattr(CompiledPlan, "submit_rows", record_rows)
    data, chunk_row_count = make_indexed_dataset(4000, 1024), CPU.chunk_bytes // 4096
    for step, _ in enumerate(data.batches(100), 1):
        assert min(100 * step + 1, 4000) <= submitted_stops[-1] <= 100 * step + 2 * chunk_row_count


def get_resident_page_mask(array):
    status = bytes(-(-array.nbytes // mmap.PAGESIZE))
    address, length = ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)
    assert ctypes.CDLL(None).mincore(address, length, status) == 0
    return np.frombuffer(status, np.uint8) & 1 == 1


@pytest.mark.skipif(
    not hasattr(os, "posix_fadvise"), reason="requires posix_fadvise to evict pages"
)
@pytest.mark.parametrize("variant", ["plain", "weighted subset on a shard", "staged"])
def test_uncached_file_is_read_ahead(tmp_path, monkeypatch, variant, emulator):
    images, path = make_random_array((2000, mmap.PAGESIZE)), tmp_path / "images"
    with path.open("wb") as file:
        file.write(images)
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    mapped = np.memmap(path, np.uint8, "r", shape=images.shape)
    mapped.base.madvise(mmap.MADV_RANDOM)  # Disables the operating system's readahead.
    if get_resident_page_mask(mapped).any():
        pytest.skip("the file system does not evict pages")
    monkeypatch.setattr(executor, "_READ_WINDOW_BYTES", 200 * mmap.PAGESIZE)
    monkeypatch.setattr(CompiledPlan, "chunk_row_count", 10)
    emulator.state.free = 0

    def make_dataset(array):
        device = "cuda" if variant == "staged" and array is mapped else "cpu"
        data = dp.DataSet(array, np.arange(2000), seed=0, device=device)
        if "shard" in variant:
            return data.subset(slice(None, 0, -1)).with_options(weights=range(1999)).shard(1, 2)
        return data

    order = collect_epoch_labels(make_dataset(images))
    iterator = iter(make_dataset(mapped).batches(10))
    # `shard` reads rows for its fingerprint.
    initial_page_count = get_resident_page_mask(mapped).sum()
    first_batch, deadline = next(iterator), time.monotonic() + 20
    while not get_resident_page_mask(mapped)[order[:400]].all():
        assert time.monotonic() < deadline
        time.sleep(0.005)
    # The limit includes one page for the residency probe.
    assert get_resident_page_mask(mapped).sum() - initial_page_count <= 431
    assert_same_batches([first_batch, next(iterator)], islice(make_dataset(images).batches(10), 2))
