"""A data set that exceeds GPU memory is staged, and returns the same batches as a resident one."""

import gc
import weakref

import numpy as np
import pytest

import datapipe as dp
from datapipe.devices import cuda
from datapipe.pipeline.compiled_plan import CompiledPlan
from tests.helpers import assert_arrays_equal, make_random_array, to_numpy
from tests.pipeline.helpers import (
    AUGMENTATION_RECIPE,
    MIXING_RECIPE,
    assert_same_batches,
    copy_state,
    make_image_dataset,
)

WEIGHTS = np.arange(23) % 4
DATASET_FACTORIES = {
    "plain": make_image_dataset,
    "one-hot float16": lambda **options: make_image_dataset(
        one_hot=True, dtype="float16", layout="NCHW", **options
    ),
    "augmented": lambda **options: make_image_dataset(transforms=AUGMENTATION_RECIPE, **options),
    "mixed": lambda **options: make_image_dataset(transforms=MIXING_RECIPE, **options),
    "weighted": lambda **options: make_image_dataset(weights=WEIGHTS, **options),
    "combined": lambda **options: (
        make_image_dataset(
            transforms=[dp.CutMix(), dp.Apply(lambda x, y: (x[1:], y))], weights=WEIGHTS, **options
        )
        .subset(np.arange(22, 2, -1))
        .shard(1, 2)
    ),
    "strided floats": lambda **options: dp.DataSet(
        make_random_array((46, 3), "f8")[::-2], make_random_array((23, 2), "f4"), **options
    ),
}


def iterate_all_access_methods(data):
    yield from data.batches(5)
    yield from data.batches(4, shuffle=False)
    yield from map(data.next_batch, [3, 3, 7, 30, 2])
    yield from [data[[4, 1, 4]], data[2], data[:0], (data.images, data.labels)]


@pytest.fixture
def staged_copy_sizes(cupy, request, monkeypatch):
    """Simulate a GPU without free memory, and return the byte count of each copy to it."""
    copy_sizes, start_copy = [], cuda.CudaDevice.start_copy
    if request.config.getoption("--gpu"):
        monkeypatch.setattr(cuda.CudaDevice, "has_free_memory", lambda self, size: False)
    else:
        cupy.state.free = 0

    def record_copy(self, array):
        copy_sizes.append(array.nbytes)
        return start_copy(self, array)

    monkeypatch.setattr(cuda.CudaDevice, "start_copy", record_copy)
    return copy_sizes


@pytest.mark.parametrize("make_dataset", DATASET_FACTORIES.values(), ids=DATASET_FACTORIES)
def test_staged_batches_equal_resident_and_cpu_batches(make_dataset, cupy, request, monkeypatch):
    monkeypatch.setattr(CompiledPlan, "chunk_row_count", 10)
    resident = list(iterate_all_access_methods(make_dataset(seed=0, device="cuda")))
    copy_sizes = request.getfixturevalue("staged_copy_sizes")
    staged = list(iterate_all_access_methods(make_dataset(seed=0, device="cuda")))
    assert copy_sizes
    assert_same_batches(staged, resident)
    assert_same_batches(staged, iterate_all_access_methods(make_dataset(seed=0)))


def test_staging_copies_the_stored_bytes_exactly_once(staged_copy_sizes):
    images = make_random_array((50, 6, 6, 3))
    data = dp.DataSet(images, device="cuda", transforms=AUGMENTATION_RECIPE)
    assert sum(map(len, data.batches(8))) == 50
    assert sum(staged_copy_sizes) == images.nbytes


def test_cpu_state_resumes_on_a_staged_dataset(staged_copy_sizes):
    data = make_image_dataset(transforms=AUGMENTATION_RECIPE)
    data.next_batch(9)
    staged = copy_state(data.with_options(device="cuda"), data)
    assert_same_batches([staged.next_batch(9)], [data.next_batch(9)])


def test_dataset_is_resident_up_to_half_of_free_memory(emulator):
    images = make_random_array((10, 100))
    for emulator.state.free, is_staged in (2000, False), (1999, True):
        cuda._pending_copies.clear()
        data = dp.DataSet(images, device="cuda:1", dtype="uint8")
        assert_arrays_equal(to_numpy(data.next_batch(10, shuffle=False)), images)
        assert bool(cuda._pending_copies) == is_staged


def test_pinned_buffers_outlive_their_copies_and_are_bounded(emulator, monkeypatch):
    buffer_references, allocate_pinned = [], cuda.CudaDevice.allocate_pinned

    def record_allocation(self, shape):
        buffer_references.append(weakref.ref(array := allocate_pinned(self, shape)))
        return array

    monkeypatch.setattr(cuda.CudaDevice, "allocate_pinned", record_allocation)
    monkeypatch.setattr(CompiledPlan, "chunk_row_count", 1)
    cuda._pending_copies.clear()
    emulator.state.free = 0
    iterator = iter(dp.DataSet(make_random_array((40, 4)), device="cuda").batches(1))
    for _ in range(5):
        next(iterator)
    gc.collect()
    assert emulator.state.waits == 0
    assert all(reference() is not None for reference in buffer_references)
    list(iterator)
    assert (
        sum(reference() is not None for reference in buffer_references) == cuda._MAX_PENDING_COPIES
    )


def test_next_chunk_is_copied_on_another_stream_before_it_is_requested(emulator, monkeypatch):
    monkeypatch.setattr(CompiledPlan, "chunk_row_count", 1)
    monkeypatch.setattr(CompiledPlan, "supports_prefetch", lambda self, row_count=0: True)
    emulator.state.free, operations = 0, emulator.state.stream_operations
    iterator = iter(dp.DataSet(make_random_array((9, 4)), device="cuda").batches(1))
    next(iterator)
    copy_stream = operations[0][1]
    start, finish = [("wait", copy_stream, 0), ("copy", copy_stream)], [("wait", 0, copy_stream)]
    assert copy_stream != 0
    assert operations == start + finish + start
    next(iterator)
    assert operations == (start + finish) * 2 + start
