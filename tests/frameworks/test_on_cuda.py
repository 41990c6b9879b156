"""Exporting batches on the emulator, whose memory the frameworks treat as host memory."""

import collections
import math
import types

import numpy as np
import pytest

import datapipe as dp
from tests import reference
from tests.cuda_emulator import memory
from tests.frameworks.libraries import to_numpy
from tests.helpers import (
    assert_arrays_equal,
    import_optional_module,
    make_indexed_dataset,
    make_random_array,
)


@pytest.fixture
def torch_stream(emulator, monkeypatch):
    """Return an object whose `handle` is torch's stream, and allocate tensors in the emulator.

    As in torch, `record_stream` keeps only that allocator's blocks from being reused.
    """
    torch, stream = import_optional_module("torch"), types.SimpleNamespace(handle=0)
    allocate_on_host, addresses, recorded = torch.empty, set(), []

    def allocate(shape, *, dtype, device):
        assert str(device) == f"cuda:{emulator.state.device}"
        if not math.prod(shape):
            return allocate_on_host(shape, dtype=dtype)
        block = emulator.empty((math.prod(shape) * dtype.itemsize,), np.uint8)
        addresses.add(block.data.ptr)
        return torch.from_dlpack(block).view(dtype).view(shape)

    def record_stream(tensor, _):
        if tensor.untyped_storage().data_ptr() in addresses:
            recorded.append(tensor)

    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(torch.Tensor, "record_stream", record_stream)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: None)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda i: stream.handle, False)
    return stream


@pytest.fixture
def reusing_pool(emulator, monkeypatch):
    """Set chunks to two batches of four samples, and reuse freed blocks immediately."""
    emulator.state.pool = collections.defaultdict(list)
    monkeypatch.setattr("datapipe.pipeline.compiled_plan.CompiledPlan.chunk_row_count", 8)


def view_without_reference(address, count):
    """Return a view that, like a queued GPU operation, does not keep the array alive."""
    [block] = memory.find_allocations([address])
    return np.ndarray((count,), np.int64, block.bytes, address - block.ptr)


def test_pool_overwrites_memory_that_only_queued_work_reads(reusing_pool):
    batches = make_indexed_dataset(64, device="cuda").batches(4)
    queued_reads = [view_without_reference(y.data.ptr, 4) for _, y in batches]
    assert len(np.unique(queued_reads)) < 64


def test_side_stream_prefetcher_receives_every_sample(reusing_pool, torch_stream):
    torch_stream.handle, queued_reads = 7, []
    for _, y in make_indexed_dataset(64, framework="torch", device="cuda").batches(4):
        y.record_stream("the training stream")
        queued_reads.append(view_without_reference(y.data_ptr(), 4))
    assert_arrays_equal(np.sort(queued_reads, axis=None), np.arange(64))


def test_jax_batches_are_uncommitted_copies(reusing_pool):
    import_optional_module("jax")
    batches = list(make_indexed_dataset(64, framework="jax", device="cuda").batches(4))
    for array in (array for batch in batches for array in batch):
        assert not array.committed
        assert not memory.find_allocations([array.unsafe_buffer_pointer()])
    assert_arrays_equal(np.sort([y for _, y in batches], axis=None), np.arange(64, dtype=np.int32))


def test_jax_copy_source_is_retained_until_the_copy_ends(reusing_pool, monkeypatch):
    jax_adapter = import_optional_module("datapipe.devices.frameworks.jax_adapter")
    queued_copies = []

    def queue_copy(array, part_count):
        """Return immediately and keep no reference to `array`, as XLA does on a GPU."""
        address = array.unsafe_buffer_pointer()
        [block] = memory.find_allocations([address])
        source = np.ndarray(array.shape, array.dtype, block.bytes, address - block.ptr)
        result, pending = np.empty_like(source), [source]

        def finish_copy():
            while pending:
                result[...] = pending.pop()

        queued_copies.append(finish_copy)
        token = types.SimpleNamespace(is_ready=lambda: not pending, block_until_ready=finish_copy)
        return np.split(result, part_count), token

    monkeypatch.setattr(jax_adapter, "_split_into_copies", queue_copy)
    monkeypatch.setattr(jax_adapter, "_pending_copies", collections.deque())
    labels = [y for _, y in make_indexed_dataset(256, framework="jax", device="cuda").batches(4)]
    assert len(jax_adapter._pending_copies) == jax_adapter._MAX_PENDING_COPIES
    for finish_copy in queued_copies:
        finish_copy()
    assert_arrays_equal(np.sort(labels, axis=None), np.arange(256, dtype=np.int32))


def test_array_functions_keep_cuda_tensors_on_their_device(emulator, torch_stream, monkeypatch):
    torch, values = import_optional_module("torch"), make_random_array((6, 4), "f4")
    monkeypatch.setattr(
        "datapipe.devices.frameworks.torch_adapter.get_device_name", lambda _: "cuda:0"
    )
    torch_stream.handle = 7
    rows, indices = (torch.from_dlpack(emulator.asarray(a)) for a in (values, np.array([3, 1])))
    for result, expected in [
        (dp.take(rows, indices), values[[3, 1]]),
        (dp.one_hot(indices, 4), np.eye(4, dtype="f4")[[3, 1]]),
        (dp.fuse(lambda a: a * 2)(rows), values * 2),
    ]:
        assert_arrays_equal(result.numpy(), expected)
        assert memory.find_allocations([result.data_ptr()])
    assert {stream for _, stream, _ in emulator.launches} == {7}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_exported_values_match_reference(framework, dtype, emulator, request):
    import_optional_module(framework)
    if framework == "torch":
        request.getfixturevalue("torch_stream")
    data = make_indexed_dataset(11, 5, framework=framework, dtype=dtype, device="cuda")
    for x, y in *data.batches(3), data.next_batch(14), data[2], (data.images, data.labels):
        assert_arrays_equal(
            to_numpy(x), reference.convert_pixels(data.raw_images[to_numpy(y)], dtype)
        )


@pytest.mark.parametrize("free_bytes", [2**40, 0], ids=["resident", "staged"])
def test_launches_use_torch_stream_and_restore_current_stream(free_bytes, emulator, torch_stream):
    emulator.state.free = free_bytes
    data = make_indexed_dataset(12, seed=0, framework="torch", device="cuda:1")
    batches = iter(data.batches(2))
    accessors = [
        lambda: next(batches),
        lambda: data.next_batch(5),
        lambda: data[[1]],
        lambda: data.images,
    ]
    with emulator.cuda.Stream(99):
        for torch_stream.handle in 7, 0, 8:
            for read_batch in accessors:
                emulator.launches.clear()
                read_batch()
                assert {launch[1:] for launch in emulator.launches} == {(torch_stream.handle, 1)}
                assert (emulator.state.stream, emulator.state.device) == (99, 0)
    assert_arrays_equal(
        np.concatenate([to_numpy(y) for _, y in batches]), reference.compute_order(12, 0, 0)[6:]
    )


def test_tensors_of_one_launch_have_separate_version_counters(emulator, torch_stream):
    data = make_indexed_dataset(12, 4, framework="torch", device="cuda")
    (first, _), (second, _), _ = data.batches(4)
    assert len(emulator.launches) == 1
    assert second.data_ptr() == first.data_ptr() + first.nbytes
    second.zero_()
    assert first._version == 0


def test_cpu_build_of_torch_raises_runtime_error(emulator, monkeypatch):
    monkeypatch.setattr(import_optional_module("torch").cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="CUDA build of torch"):
        make_indexed_dataset(2, framework="torch", device="cuda")


def test_batches_from_inference_mode_support_autograd(emulator, torch_stream):
    torch = import_optional_module("torch")
    batches = iter(make_indexed_dataset(12, 4, framework="torch", device="cuda").batches(4))
    with torch.inference_mode():
        next(batches)
    (x, _), weights = next(batches), torch.ones(4, requires_grad=True)
    expected = x.sum(0)
    x.mul_(weights).sum().backward()
    torch.testing.assert_close(weights.grad, expected)
