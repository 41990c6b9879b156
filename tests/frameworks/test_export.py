"""Exporting batches and the results of array functions to torch and JAX on the CPU."""

import pickle
import sys

import numpy as np
import pytest

import datapipe as dp
from datapipe.pipeline.runs import Run
from tests import reference
from tests.frameworks.libraries import to_numpy
from tests.helpers import (
    assert_arrays_equal,
    import_optional_module,
    make_indexed_dataset,
    make_random_array,
    run_python,
)


@pytest.fixture(params=["torch", "jax"])
def framework(request):
    import_optional_module(request.param)
    return request.param


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "uint8"])
def test_every_access_method_returns_framework_arrays(framework, dtype):
    data = make_indexed_dataset(11, 5, framework=framework, dtype=dtype)
    batches = [*data.batches(4), data.next_batch(30), data[[2, 1]], data[3], data[:0]]
    for x, y in *batches, (data.images, data.labels):
        assert to_numpy(y).dtype == (np.int64 if framework == "torch" else np.int32)
        assert_arrays_equal(
            to_numpy(x), reference.convert_pixels(data.raw_images[to_numpy(y)], dtype)
        )
    assert (to_numpy(data.next_batch(2, fake_data=True)[0]) == 1).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_batches_share_memory_with_kernel_outputs(framework, dtype, monkeypatch):
    chunks, complete_steps = [], Run.complete_steps
    monkeypatch.setattr(
        Run, "complete_steps", lambda *a: chunks.append(complete_steps(*a)) or chunks[-1]
    )
    data = make_indexed_dataset(80, 784, framework=framework, dtype=dtype)
    for batch in *data.batches(32), data.next_batch(96):
        for column, array in enumerate(batch):
            assert any(np.shares_memory(to_numpy(array), c[column]) for c in chunks)


def test_referenced_views_are_never_overwritten(framework):
    data = make_indexed_dataset(3000, 784, framework=framework)
    views = [
        (to_numpy(x)[1:] if step % 2 else to_numpy(x[1:]), to_numpy(y)[1:].copy())
        for _ in range(3)
        for step, (x, y) in enumerate(data.batches(64))
        if step % 13 == 0
    ]
    for x, y in views:
        assert_arrays_equal(x, reference.convert_pixels(data.raw_images[y]))


def test_gradients_are_correct_when_other_batches_are_modified():
    torch = import_optional_module("torch")
    data = make_indexed_dataset(3000, 784, framework="torch")
    weight, loss, expected = torch.ones(784, requires_grad=True), 0, 0
    for step, (x, _) in enumerate(data.batches(64)):
        if step % 9:
            x.zero_()
        else:
            loss, expected = loss + (x @ weight).sum(), expected + x.sum(0)
    loss.backward()
    torch.testing.assert_close(weight.grad, expected)


def test_tensor_shares_no_storage_with_chunk_or_dataset():
    import_optional_module("torch")
    data = make_indexed_dataset(500, 100, framework="torch")
    assert len(pickle.dumps(data.next_batch(2)[0])) < 2000
    data.images.zero_()
    data[:][0].zero_()
    assert_arrays_equal(data.images.numpy(), reference.convert_pixels(data.raw_images))


def test_asynchronous_and_donating_jax_calls_read_correct_values():
    jax = import_optional_module("jax")
    data = make_indexed_dataset(4096, 784, framework="jax")

    def read_after_delay(delay, x):
        delay = jax.lax.fori_loop(0, 3, lambda _, a: jax.numpy.tanh(a @ a), delay)
        return delay, x + 0 * delay[0, 0]

    read_after_delay, delay, results = (
        jax.jit(read_after_delay, donate_argnums=1),
        jax.numpy.eye(200),
        [],
    )
    for x, y in data.batches(128):
        delay, result = read_after_delay(delay, x)
        results.append((result, y))
    for result, y in results:
        assert_arrays_equal(result, reference.convert_pixels(data.raw_images[np.asarray(y)]))


@pytest.mark.parametrize("has_private_api", [True, False])
def test_private_and_public_jax_apis_give_equal_arrays(has_private_api, monkeypatch, request):
    jax = import_optional_module("jax")
    jax_adapter = import_optional_module("datapipe.devices.frameworks.jax_adapter")
    request.addfinalizer(jax_adapter._get_put_function.cache_clear)
    jax_adapter._get_put_function.cache_clear()
    with monkeypatch.context() as patch:
        if not has_private_api:
            patch.setitem(sys.modules, "jax._src.lib", None)
        assert (
            jax_adapter._get_put_function().__name__ == "put_with_private_api"
        ) == has_private_api
    data = make_indexed_dataset(8, 3, framework="jax")
    x = data.next_batch(4, shuffle=False)[0]
    expected = jax.device_put(data.with_options(framework=None)[:4][0])
    assert (jax.typeof(x), x.sharding) == (jax.typeof(expected), expected.sharding)
    assert x.committed == expected.committed
    assert_arrays_equal(x, expected)


def test_jax_never_narrows_silently():
    jax = import_optional_module("jax")
    with pytest.raises(dp.DataError, match="x64"):
        dp.DataSet(make_random_array((2, 1)), [0, 2**31], framework="jax")
    with pytest.raises(ValueError, match="x64"):
        make_indexed_dataset(2, dtype="float64", framework="jax")
    assert_arrays_equal(dp.DataSet([1], [0.5], framework="jax").labels, np.float32([0.5]))
    with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64():
        x, y = dp.DataSet([0.1], [2**31], dtype="float64", framework="jax").next_batch(1)
        assert (x.item(), y.item()) == (0.1, 2**31)


def test_frameworks_are_not_imported_by_default():
    script = """
        import sys, datapipe as dp
        dp.DataSet([1, 2], seed=0).shard(0, 2).next_batch(1)
        print({"torch", "jax", "keras", "cupy"} & set(sys.modules))
    """
    assert run_python(script) == "set()"


def test_unknown_and_missing_frameworks_raise_errors(monkeypatch):
    with pytest.raises(ValueError, match="got 'tensorflow'"):
        make_indexed_dataset(2, framework="tensorflow")
    monkeypatch.delitem(sys.modules, "datapipe.devices.frameworks.torch_adapter", raising=False)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(RuntimeError, match="needs torch"):
        make_indexed_dataset(2, framework="torch")


def convert_to_framework(framework, array):
    module = sys.modules[framework]
    return module.from_numpy(array) if framework == "torch" else module.numpy.asarray(array)


def test_array_functions_return_the_type_of_their_arguments(framework):
    values, indices = make_random_array((6, 4), "f4"), np.int32([3, 1])
    rows, labels = (convert_to_framework(framework, array) for array in (values, indices))
    scale_and_sum = dp.fuse(lambda a, scale: (a * scale, a.max()))
    for _ in "traced", "cached":
        results = dp.take(rows, labels), dp.one_hot(labels, 4), *scale_and_sum(rows, scale=2)
        expected = values[indices], np.eye(4, dtype="f4")[indices], values * 2, values.max()
        for result, expected_result in zip(results, expected, strict=True):
            assert type(result) is type(rows)
            assert_arrays_equal(to_numpy(result), expected_result)
    assert type(dp.take(values, labels)) is np.ndarray
    assert scale_and_sum.explain(rows, 2) == scale_and_sum.explain(values, 2)


def test_take_writes_to_tensor_and_rejects_gradients():
    torch = import_optional_module("torch")
    rows, out = torch.arange(8.0).reshape(4, 2).bfloat16(), torch.zeros(2, 2).bfloat16()
    assert dp.take(rows, [3, 0], out=out) is out
    assert (out.tolist(), out._version) == ([[6, 7], [0, 1]], 1)
    with pytest.raises(TypeError, match="out must be a torch array"):
        dp.take(rows, [3, 0], out=np.zeros((2, 2)))
    with pytest.raises(TypeError, match="requires_grad"):
        dp.take(rows.requires_grad_(), [0])


def test_jax_batches_combine_with_sharded_parameters():
    import_optional_module("jax")
    script = """
        import jax, numpy as np, datapipe as dp
        devices = jax.devices()
        sharding = jax.sharding.NamedSharding(
            jax.sharding.Mesh(np.array(devices), "model"), jax.sharding.PartitionSpec(None, "model")
        )
        weights = jax.device_put(np.ones((3, 4), "f4"), sharding)
        x = dp.DataSet(np.ones((8, 3)), framework="jax").next_batch(2)
        on_second_device = dp.take(jax.device_put(np.arange(3), devices[1]), [2])
        total = jax.jit(lambda x, w: x @ w)(x, weights).sum()
        print(total, on_second_device.devices() == {devices[1]})
    """
    flags = "--xla_force_host_platform_device_count=2"
    assert run_python(script, XLA_FLAGS=flags, JAX_PLATFORMS="cpu") == "24.0 True"


@pytest.mark.parametrize(
    "options",
    [{"transforms": [dp.RandomFlip()]}, {"weights": np.ones(8)}, {"transforms": [dp.Apply(tuple)]}],
)
def test_torch_data_loader_rejects_options_that_indexing_ignores(options):
    import_optional_module("torch")
    from torch.utils.data import ConcatDataset, DataLoader, Subset

    plain_data = dp.DataSet(make_random_array((8, 4, 4)), np.arange(8), framework="torch")
    data = plain_data.with_options(**options)
    for wrapped in data, Subset(data, [0, 1]), ConcatDataset([data, data]):
        with pytest.raises(TypeError, match=r"batches\(batch_size\)"):
            next(iter(DataLoader(wrapped, 2)))
    assert data[1][1] == 1
    assert next(iter(DataLoader(plain_data, 3)))[1].tolist() == [0, 1, 2]
