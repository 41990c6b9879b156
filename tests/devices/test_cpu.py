import re

import llvmlite.binding as llvm
import numpy as np
import pytest

import datapipe as dp
from datapipe.devices.compiler import parse_module
from datapipe.devices.cpu import jit, schedule
from datapipe.devices.cpu.buffers import get_array_address
from tests import reference
from tests.devices.kernel_variants import KERNELS, create_map_reduce_kernels
from tests.helpers import assert_arrays_equal, make_random_array

BASELINE_X86 = jit.Processor("x86_64-unknown-linux-gnu", "x86-64", "")
HASWELL = jit.Processor("x86_64-unknown-linux-gnu", "haswell", "+avx2,+f16c")
GRAVITON = jit.Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")
BASELINE_ARM = jit.Processor("aarch64-unknown-linux-gnu", "generic", "+neon")
APPLE = jit.Processor("arm64-apple-darwin", "apple-m1", "")


def compile_assembly(kernel, processor):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = processor.create_target_machine()
    return machine.emit_assembly(parse_module(schedule.lower_kernel(kernel, processor).ir, machine))


@pytest.mark.parametrize(
    ("processor", "instructions"),
    [
        (BASELINE_X86, [r"\bmulps", "prefetch"]),
        (HASWELL, [r"vmulps.*ymm", "prefetch"]),
        (GRAVITON, [r"fmul\s+v\d+\.4s", "prfm"]),
        (APPLE, [r"fmul\.4s", "prfm"]),
    ],
)
def test_code_is_vectorized_and_prefetches(processor, instructions):
    code = compile_assembly(KERNELS["mnist"], processor)
    assert all(re.search(instruction, code) for instruction in instructions)
    assert ("ymm" in code) == (processor is HASWELL)


@pytest.mark.parametrize("processor", [BASELINE_X86, BASELINE_ARM], ids=["x86-64", "arm"])
def test_kernels_call_no_runtime_library(processor):
    for kernel in [*KERNELS.values(), *create_map_reduce_kernels(np.empty)]:
        code = compile_assembly(kernel, processor)
        symbols = set(re.findall(r"(?:\$|abs_g0_nc:|:got:|callq?[ \t]|\bbl[ \t])([a-z_]\w+)", code))
        assert symbols - set(re.findall(r"^(\w+):", code, re.M)) <= {"malloc", "free"}


def test_array_address_matches_numpy():
    for array in np.arange(9)[::-2], np.float32(1)[...], np.ma.zeros(3), np.frombuffer(b"ab", "u1"):
        assert get_array_address(array) == array.ctypes.data


def test_batches_are_correct_without_avx(baseline_processor):
    images, labels = make_random_array((3000, 28, 28)), make_random_array(3000) % 10
    x, y = dp.DataSet(images, labels, one_hot=True, seed=0).next_batch(3000)
    order = reference.compute_order(3000, 0, 0)
    assert_arrays_equal(x, reference.convert_pixels(images[order]))
    assert_arrays_equal(y, reference.encode_one_hot(labels[order], 10))


@pytest.mark.parametrize(
    "create_view", [lambda x: x, lambda x: x[1:, ::2].T, memoryview, np.from_dlpack]
)
def test_referenced_batch_is_never_overwritten(create_view):
    data = dp.DataSet(make_random_array((5000, 784)))
    views = [create_view(x) for index, x in enumerate(data.batches(100)) if index % 7 == 0]
    copies = [np.array(x) for x in views]
    for _ in range(3):
        for x in data.batches(100):
            x[:] = -1
    for x, copy in zip(views, copies, strict=True):
        assert_arrays_equal(x, copy)


def test_unreferenced_buffers_are_reused():
    data = dp.DataSet(make_random_array((20_000, 784)))
    assert len({x.ctypes.data for _ in range(3) for x in data.batches(2000)}) <= 3
