import dataclasses
import tracemalloc

import numpy as np
import pytest

import datapipe as dp
from datapipe.arrays.program import Program
from datapipe.devices.cpu import jit
from tests.arrays.helpers import assert_matches_numpy, describe_kernels
from tests.helpers import assert_arrays_equal, make_random_array


def test_chains_fuse_and_unrelated_results_use_separate_kernels(device):
    a, b = make_random_array((5, 5), "i4"), make_random_array((5, 5), "i4", 1)
    for function in lambda a: abs(a + 10), lambda a: abs(a) + 10, lambda a: (a + 1).sum():
        assert_matches_numpy(function, a, device=device)
        assert len(describe_kernels(function, a)) == 1
    assert dp.fuse(lambda a: (a + 1).sum())(np.zeros((5, 5))) == 25
    assert describe_kernels(lambda a, b: (abs(a), (b + 1).sum()), a, b) == [
        "kernel 1: 25 elements; reads a; absolute; writes result",
        "kernel 2: 25 elements; reads b; add, astype, [sum of 25]; writes result",
    ]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_axis_sum_with_epilogue_is_one_kernel(axis, dtype, device):
    def function(m, v, alpha, beta):
        return alpha * m.sum(axis=axis) + beta * v

    arguments = make_random_array((70, 70), dtype), make_random_array(70, dtype), 0.5, -2.0
    assert_matches_numpy(function, *arguments, device=device, tolerance=50)
    [kernel] = describe_kernels(function, *arguments)
    assert "temporary" not in kernel


def find_peaks(a):
    height, width, channels = a.shape
    a = a - a.min(axis=(0, 1))
    a = a / (a.sum(axis=(0, 1)) + 1e-8)
    peak_index = (0.38 * a + 0.62).reshape(-1, channels).argmax(axis=0)
    return peak_index // width - height // 2, peak_index % width - width // 2


def test_heat_map_peaks_read_input_three_times(device):
    a = make_random_array((176, 176, 100) if device == "cpu" else (30, 20, 100), "f8")
    assert_matches_numpy(find_peaks, a, device=device)
    assert sum("reads a" in kernel for kernel in describe_kernels(find_peaks, a)) == 3


def test_fusion_allocates_no_full_size_temporary():
    a, function = make_random_array((176, 176, 100), "f4"), dp.fuse(find_peaks)
    function(a)
    tracemalloc.start()
    function(a)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < a.nbytes / 100


def test_changed_scalar_does_not_recompile(monkeypatch):
    a = make_random_array(9, "f4")
    function = dp.fuse(lambda a, scale, shift: a * (1 - scale) + shift**2)
    function(a, 0.5, shift=1)
    monkeypatch.setattr(jit, "NativeCode", None)
    assert_arrays_equal(function(a, 0.25, shift=-3), a * 0.75 + 9)


def test_changed_captured_values_cause_retrace():
    scale, weights, settings = 2, np.ones(3), {"shift": 0}

    def apply_scale(a):
        return a * scale

    function, a = dp.fuse(lambda a: apply_scale(a) + weights * 2 + settings["shift"]), np.ones(3)
    assert function(a).tolist() == [4, 4, 4]
    scale = 3
    assert function(a).tolist() == [5, 5, 5]
    weights[0] = 0
    assert function(a).tolist() == [3, 5, 5]
    settings["shift"] = 1
    assert function(a).tolist() == [4, 6, 6]


def test_late_bound_and_nested_captured_values_cause_retrace():
    factor = np.ones(1)

    class Scaler:
        shift = 0

        @dp.fuse
        def apply(self, a, flip=False, factors=(factor,)):
            return (-a if flip else a) * factors[0] + self.shift + late_offset

    scaler, a = Scaler(), np.ones(1)
    for late_offset in 0, 1:
        assert scaler.apply(a) == 1 + late_offset
    scaler.shift = 10
    assert scaler.apply(a, True) == 10
    factor[0] = 5
    assert scaler.apply(a, True) == 6


def test_many_reductions_fit_in_shared_memory(cupy):
    assert_matches_numpy(
        lambda y: tuple((y == k).sum() for k in range(26)), np.arange(2048) % 26, device="cuda"
    )


def test_results_do_not_share_memory():
    a = np.arange(4)
    first, second, third = dp.fuse(lambda a: (a, a, a.reshape(2, 2)))(a)
    first[:] = 9
    assert [a.tolist(), second.tolist(), third.ravel().tolist()] == [[0, 1, 2, 3]] * 3


def test_fused_functions_nest_and_accept_static_arguments():
    inner = dp.fuse(lambda a, axis: a.sum(axis))
    assert len(describe_kernels(lambda a: inner(a * 2, (0,)) + 1, make_random_array((3, 4)))) == 1
    assert_arrays_equal(inner(np.ones((2, 3), ">f4"), (1,)), np.float32([3, 3]))
    assert_arrays_equal(inner(np.ones((2, 3), ">f4"), None), np.float32(6))


def test_long_chain_matches_numpy():
    def function(a):
        for _ in range(1200):
            a = a * a + 1
        return a

    assert_matches_numpy(function, np.uint32(3)[...])


@pytest.mark.parametrize(
    ("function", "construct"),
    [
        (lambda a, s: a if a.sum() > 0 else -a, "branching"),
        (lambda a, s: a if s else -a, "branching"),
        (lambda a, s: np.exp(a), "np.exp"),
        (lambda a, s: a @ a, "np.matmul"),
        (lambda a, s: np.sort(a), "np.sort"),
        (lambda a, s: a.cumsum(), "cumsum"),
        (lambda a, s: a**3, "power 3"),
        (lambda a, s: a[1:], "indexing"),
        (lambda a, s: a.sum(s), "axis"),
        (lambda a, s: np.add(a, 1, out=a), "out="),
        (lambda a, s: np.asarray(a), "NumPy array"),
        (lambda a, s: a * 1j, "complex"),
    ],
)
def test_trace_error_names_unsupported_construct(function, construct):
    with pytest.raises(TypeError, match=f"cannot trace.*{construct}"):
        dp.fuse(function)(np.ones(3), 0)


def test_invalid_arguments_raise(cupy):
    add = dp.fuse(lambda a, b: a + b)
    with pytest.raises(TypeError, match="b must be"):
        add(np.ones(2), [1, 2])
    with pytest.raises(TypeError, match="a on cpu, b on cuda"):
        add(np.ones(2), cupy.asarray(np.ones(2)))
    with pytest.raises(ValueError, match="broadcast"):
        add(np.ones(2), np.ones(3))


def assert_plain_data(value):
    if dataclasses.is_dataclass(value):
        assert value.__dataclass_params__.frozen
        value = tuple(vars(value).values())
    if isinstance(value, tuple):
        for item in value:
            assert_plain_data(item)
    else:
        assert isinstance(value, int | float | str | np.dtype | None)


@pytest.mark.parametrize("shape", [(5, 3), (1_000_000, 3)], ids=["unpartitioned", "partitioned"])
def test_kernels_consist_of_immutable_data(shape):
    """The kernel cache describes kernels structurally, so they must not contain closures."""

    def function(a, scale):
        return (a * (1 - scale) + np.float32([1, 2, 3])).var(0), a.argmax(0), a * 0.5

    program = Program(function, ["a", "scale"], [np.empty(shape, np.float32), 0.5])
    assert program._kernels
    for lowered in program._kernels:
        assert_plain_data(lowered.kernel)
