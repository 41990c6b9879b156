"""Races between streams, which only a real GPU can detect."""

import numpy as np
import pytest

import datapipe as dp
from datapipe.devices.cuda import CudaDevice
from tests import reference
from tests.helpers import assert_arrays_equal, import_optional_module, make_random_array

pytestmark = pytest.mark.skipif("not config.getoption('--gpu')", reason="needs --gpu")

SPIN_SOURCE = """extern "C" __global__ void spin() {
    for (long long start = clock64(); clock64() - start < 2000000;) {}
}"""


@pytest.fixture(params=["resident", "staged"])
def images(request, monkeypatch):
    if request.param == "staged":
        monkeypatch.setattr(CudaDevice, "has_free_memory", lambda self, byte_count: False)
    return make_random_array((30_000, 784))


def test_batches_stay_valid_for_delayed_cupy_streams(images, cupy):
    data = dp.DataSet(images, np.arange(len(images)), device="cuda")
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
    spin, retained = cupy.RawKernel(SPIN_SOURCE, "spin"), []
    for step in range(400):
        with streams[step // 7 % 3]:
            x, y = data.next_batch(512)
            spin(
                (1,), (1,), ()
            )  # The host runs far ahead, and frees memory that is still to be read.
            retained.append((x, y) if step % 50 == 0 else (x.copy(), y.copy()))
    cupy.cuda.runtime.deviceSynchronize()
    for x, y in retained:
        assert_arrays_equal(x, reference.convert_pixels(images[y.get()]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_batches_stay_valid_for_delayed_torch_streams(images, cupy, dtype):
    torch = import_optional_module("torch")
    data = dp.DataSet(images, np.arange(len(images)), device="cuda", framework="torch", dtype=dtype)
    streams, retained = [torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()], []
    for step in range(400):
        with torch.cuda.stream(streams[step // 7 % 3]):
            x, y = data.next_batch(512)
            torch.cuda._sleep(2_000_000)
            retained.append((x, y) if step % 50 == 0 else (x.clone(), y.clone()))
    torch.cuda.synchronize()
    for x, y in retained:
        assert x.is_cuda
        expected = reference.convert_pixels(images[y.cpu().numpy()], dtype)
        assert_arrays_equal(x.float().cpu().numpy(), expected.astype(np.float32))


@pytest.mark.parametrize("batch_size", [512, 511])  # With 511, the labels are misaligned.
def test_batches_stay_valid_for_asynchronous_jax_calls(images, cupy, batch_size):
    jax = import_optional_module("jax")
    data = dp.DataSet(images, np.arange(len(images)), device="cuda", framework="jax")

    @jax.jit
    def read_after_delay(delay, x, y):
        delay = jax.lax.fori_loop(0, 8, lambda _, a: jax.numpy.tanh(a @ a), delay)
        return delay, x + 0 * delay[0, 0], y + 0

    delay, retained = jax.numpy.eye(2048), []
    for _ in range(400):
        delay, *batch = read_after_delay(delay, *data.next_batch(batch_size))
        retained.append(batch)
    for x, y in retained:
        assert x.device.platform == "gpu"
        assert_arrays_equal(x, reference.convert_pixels(images[np.asarray(y)]))


def test_side_stream_prefetcher_receives_every_sample(images, cupy):
    torch = import_optional_module("torch")
    data = dp.DataSet(images, np.arange(len(images)), device="cuda", framework="torch")
    side_stream, batches, received = torch.cuda.Stream(), iter(data.batches(500)), []
    for _ in range(len(images) // 500):
        with torch.cuda.stream(side_stream):
            x, y = next(batches)
        torch.cuda.current_stream().wait_stream(side_stream)
        for tensor in x, y:
            tensor.record_stream(torch.cuda.current_stream())
        torch.cuda._sleep(5_000_000)
        received.append((x.clone(), y.clone()))
    x, y = (torch.cat(column).cpu().numpy() for column in zip(*received, strict=True))
    assert_arrays_equal(np.sort(y), np.arange(len(images)))
    assert_arrays_equal(x, reference.convert_pixels(images[y]))


@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_array_functions_return_framework_gpu_arrays(framework, dtype, cupy):
    module, values = import_optional_module(framework), np.arange(24, dtype="f4").reshape(6, 4)
    library = module if framework == "torch" else module.numpy
    device = "cuda" if framework == "torch" else module.devices()[0]
    floats, labels = (library.asarray(a, device=device) for a in (values, np.int32([3, 1])))
    rows = library.asarray(floats, dtype=getattr(library, dtype))
    for result, expected in [
        (dp.take(rows, labels), values[[3, 1]]),
        (dp.one_hot(labels, 4), np.eye(4)[[3, 1]]),
        (dp.fuse(lambda a: (a * 2).sum(axis=0))(floats), 2 * values.sum(axis=0)),
        (dp.fuse(lambda a: a.argmax())(floats), np.int64(23)),
    ]:
        assert (type(result), result.device) == (type(rows), rows.device)
        assert result.tolist() == expected.tolist()


@pytest.mark.parametrize("device_name", ["cpu", "cuda"])
def test_jax_batches_are_uncommitted_and_can_be_donated(device_name, cupy):
    jax, images = import_optional_module("jax"), make_random_array((64, 16))
    weights = jax.device_put(np.ones(16, "f4"), jax.devices()[0])
    multiply = jax.jit(lambda x, weights: x * weights, donate_argnums=0)
    for x, y in dp.DataSet(images, np.arange(64), device=device_name, framework="jax").batches(16):
        assert not x.committed
        assert_arrays_equal(multiply(x, weights), reference.convert_pixels(images[np.asarray(y)]))


def test_invalid_take_does_not_cancel_a_take_on_another_stream(cupy):
    rows, spin = cupy.arange(4000).reshape(1000, 4), cupy.RawKernel(SPIN_SOURCE, "spin")
    valid, invalid = cupy.arange(1000)[::-1].copy(), cupy.full(1000, 1000)
    expected, streams = rows.get()[::-1], [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    for _ in range(20):
        with streams[0]:
            spin((1,), (1,), ())
            result = dp.take(rows, valid)
        with streams[1]:
            output = cupy.zeros_like(rows)
            with pytest.raises(IndexError, match="out of range"):
                dp.take(rows, invalid, output)
        cupy.cuda.runtime.deviceSynchronize()
        assert_arrays_equal(result, expected)
        assert not output.get().any()
