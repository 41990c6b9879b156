import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import datapipe as dp
from datapipe.devices import cuda
from datapipe.devices.cuda import schedule
from datapipe.kernels.order import OrderArguments
from tests import reference
from tests.devices.kernel_variants import KERNELS, create_map_reduce_kernels
from tests.helpers import assert_arrays_equal, make_indexed_dataset, make_random_array, run_python

PTXAS = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "bin", "ptxas")


def compile_to_ptx(kernel):
    return cuda.compile_ptx(schedule.lower_kernel(kernel).ir)


@pytest.mark.skipif(sys.platform != "linux", reason="the dev extra has ptxas on Linux only")
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_100"])
def test_ptxas_accepts_every_kernel(architecture, emulator, tmp_path):
    for kernel in [*KERNELS.values(), *create_map_reduce_kernels(emulator.empty)]:
        ptx = compile_to_ptx(kernel)
        assert ".extern" not in ptx  # The driver has no library to link with.
        assert not re.search(r"\bfma\.|\.approx|\.ftz|div\.full", ptx)  # These round differently.
        command = [PTXAS, "-arch", architecture, "--warning-as-error", "-o", tmp_path / "cubin"]
        (path := tmp_path / "kernel.ptx").write_text(ptx)
        subprocess.run([*command, path], check=True)


def test_reduction_with_three_outputs_fills_gpu_and_uses_shuffles(emulator):
    kernel = create_map_reduce_kernels(emulator.empty)[0]
    ptx = compile_to_ptx(kernel)
    assert kernel.space.task_count > 132  # An H100's multiprocessors.
    assert "shfl.sync" in ptx
    assert "ld.shared" in ptx


def test_rows_are_stored_as_vectors():
    assert "st.global.v4" in compile_to_ptx(KERNELS["mnist"])
    assert re.search(r"st\.global\.v(4\..32|2\..64)", compile_to_ptx(KERNELS["take"]))


def test_one_launch_computes_many_batches(emulator):
    batches = list(make_indexed_dataset(1000, 16, device="cuda").batches(10))
    assert (len(batches), len(emulator.launches)) == (100, 1)


def test_small_grid_and_chunked_upload_give_correct_images(emulator, monkeypatch):
    monkeypatch.setattr(cuda, "_MAX_GRID_BLOCKS", 3)
    monkeypatch.setattr(cuda, "_UPLOAD_BYTES", 1000)
    images = make_random_array((999, 100))[::-3]
    assert_arrays_equal(dp.DataSet(images, device="cuda").images, reference.convert_pixels(images))
    assert [block_count for block_count, *_ in emulator.launches] == [3, 3]


def test_batches_are_computed_on_current_stream(emulator):
    data = make_indexed_dataset(100, seed=0, device="cuda")
    _, first = data.next_batch(10)
    with emulator.cuda.Stream() as stream:
        _, second = data.next_batch(10)
    assert [launch[1] for launch in emulator.launches] == [0, stream.ptr]
    assert_arrays_equal(
        np.append(first.get(), second.get()), reference.compute_order(100, 0, 0)[:20]
    )


def test_named_gpu_is_used_and_current_gpu_is_unchanged(emulator):
    x, _ = make_indexed_dataset(10, device="cuda:1").next_batch(3)
    assert (x.device.id, emulator.launches[0][2], emulator.cuda.runtime.getDevice()) == (1, 1, 0)


def test_missing_gpu_raises_value_error(emulator):
    with pytest.raises(ValueError, match=r"cuda:2.*2 GPU"):
        make_indexed_dataset(10, device="cuda:2")


def test_oversized_dataset_raises_memory_error(emulator):
    emulator.state.capacity = 500
    with pytest.raises(MemoryError, match="1,000 bytes"):
        make_indexed_dataset(10, 100, device="cuda").next_batch(1)


def test_missing_cupy_raises_runtime_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RuntimeError, match="needs CuPy"):
        make_indexed_dataset(10, device="cuda")


def test_missing_driver_raises_runtime_error(emulator, monkeypatch):
    def raise_driver_error():
        raise emulator.cuda.runtime.CUDARuntimeError("cudaErrorInsufficientDriver")

    monkeypatch.setattr(emulator.cuda.runtime, "getDeviceCount", raise_driver_error)
    with pytest.raises(RuntimeError, match=r"driver.*cudaErrorInsufficientDriver"):
        make_indexed_dataset(10, device="cuda")


def test_cpu_path_imports_no_optional_module():
    script = """
    import sys, datapipe
    datapipe.DataSet([[1]], [0]).next_batch(1)
    print({"cupy", "torch", "jax", "pyarrow", "PIL", "tabulate", "ml_dtypes"} & set(sys.modules))
    """
    assert run_python(script) == "set()"


def test_emulator_detects_out_of_bounds_access(emulator):
    device = cuda.CudaDevice.open(0)
    source = device.copy_to_device(make_random_array((4, 784)))
    arrays = [emulator.empty((3, width), np.float32) for width in (784, 10)]
    arguments = [n for array in arrays for n in (source.address, source.stride, array.data.ptr)]
    launch = device.compile(KERNELS["mnist"])
    launch.run(3, *OrderArguments(start=1), *arguments, keep_alive=None)
    with pytest.raises(AssertionError, match="out-of-bounds"):
        launch.run(3, *OrderArguments(start=2), *arguments, keep_alive=None)


@pytest.mark.parametrize(
    ("free_bytes", "chunk_bytes"), [(80 << 30, 512 << 20), (8 << 30, 64 << 20), (0, 8 << 20)]
)
def test_chunk_size_follows_free_memory(emulator, free_bytes, chunk_bytes):
    emulator.state.free = free_bytes
    assert cuda.CudaDevice.open(0).chunk_bytes == chunk_bytes


def test_short_last_batch_takes_no_launch(emulator):
    labels = [y.get() for _, y in make_indexed_dataset(23, seed=0, device="cuda").batches(5)]
    assert_arrays_equal(np.concatenate(labels), reference.compute_order(23, 0, 0))
    assert len(emulator.launches) == 1


def test_state_counts_the_batches_that_a_loop_has_received(emulator):
    data, resumed = (make_indexed_dataset(23, seed=0, device="cuda") for _ in range(2))
    batches = iter(data.batches(2))
    for _ in range(4):
        next(batches)
    resumed.load_state_dict(data.state_dict())
    labels = np.concatenate([y.get() for _, y in resumed.batches(2)])
    assert_arrays_equal(labels, reference.compute_order(23, 0, 0)[8:])
