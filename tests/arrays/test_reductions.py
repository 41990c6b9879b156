import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import datapipe as dp
from datapipe.devices.cpu import thread_pool
from tests.arrays.helpers import assert_matches_numpy, describe_kernels
from tests.helpers import assert_arrays_equal, make_random_array, to_device, to_numpy


def make_reduction_function(axis, keepdims=False):
    names = ["sum", "mean", "var", "std", "min", "max"]
    names += [] if isinstance(axis, tuple) else ["argmin", "argmax"]
    return lambda a: tuple(getattr(a, name)(axis, keepdims=keepdims) for name in names)


@settings(max_examples=30)
@given(
    data=st.data(),
    shape=st.lists(st.sampled_from([1, 2, 3, 5, 16, 37]), min_size=1, max_size=3),
    dtype=st.sampled_from(["?", "u1", "i2", "i4", "f4", "f8"]),
    keepdims=st.booleans(),
    transposed=st.booleans(),
)
def test_reductions_over_any_axes_match_numpy(data, shape, dtype, keepdims, transposed, device):
    axes = st.integers(0, len(shape) - 1)
    axis = data.draw(st.none() | axes | st.sets(axes).map(tuple))
    a = make_random_array(shape, dtype)
    assert_matches_numpy(
        make_reduction_function(axis, keepdims),
        a.T if transposed else a,
        device=device,
        tolerance=2000,
    )


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((300_001,), 0),
        ((100_003, 3), 0),
        ((3, 100_003), 1),
        ((3001, 100), 0),
        ((19, 4133), 0),
        ((2100, 3), 1),
        ((700, 2, 301), (0, 2)),
    ],
)
def test_partitioned_reductions_match_numpy(shape, axis, device):
    if device == "cuda":  # The emulator is slow, and CUDA partitions at smaller sizes.
        shape = [length // 8 if length == max(shape) else length for length in shape]
    a = make_random_array(shape) // 4
    assert_matches_numpy(make_reduction_function(axis), a, device=device, tolerance=1e4)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_nan_infinity_and_ties_match_numpy(axis, dtype, device):
    a = np.zeros((7, 300), dtype)
    a[1], a[2] = -np.inf, np.inf
    a[3, [250, 41, 70]] = np.nan
    a[4, [299, 33, 64]] = 1
    a[5, [0, 5]] = np.nan, np.inf
    a[6, [3, 200]] = np.inf, -np.inf
    assert_matches_numpy(
        make_reduction_function(axis), a if axis else a.T.copy(), device=device, tolerance=50
    )


def test_empty_input_matches_numpy(device):
    a = np.zeros((0, 3), np.float32)
    assert_matches_numpy(
        lambda a: (a.sum(0), a.mean(), a.var(0), a.max(1), a + 1, a.sum(1)), a, device=device
    )
    with pytest.raises(ValueError, match="argmax requires nonempty"):
        dp.fuse(lambda a: a.argmax(0))(to_device(device, a))


def test_ddof_and_dtype_match_numpy():
    def function(a):
        return (
            a.var(ddof=1),
            np.std(a, 0, ddof=9),
            a.sum(dtype="i1"),
            np.mean(a, dtype="f4"),
            np.max(a),
        )

    assert_matches_numpy(function, make_random_array((9, 4)), tolerance=10)


def test_mean_of_200_million_pixels_is_accurate():
    block = np.random.default_rng(0).random((200_000, 3), np.float32)
    mean = dp.fuse(lambda a: a.mean((0, 1)))(np.broadcast_to(block, (1000, *block.shape)))
    np.testing.assert_allclose(mean, block.mean(0, np.float64), rtol=1e-7)


def test_variance_is_accurate_with_large_mean(device):
    a = make_random_array(5000, "f8") + 1e9
    np.testing.assert_allclose(
        to_numpy(dp.fuse(np.var)(to_device(device, a))), (a - 1e9).var(), rtol=1e-6
    )


def test_results_are_independent_of_thread_count(monkeypatch):
    a, results = make_random_array((2000, 1000), "f8"), []
    function = dp.fuse(lambda a: (a.sum(), a.var(0)))
    for count in 1, 2, 5:
        monkeypatch.setattr(thread_pool, "get_thread_limit", lambda count=count: count)
        results.append(np.append(*function(a)))
    assert_arrays_equal(results[1], results[0])
    assert_arrays_equal(results[2], results[0])


@pytest.mark.parametrize(
    ("function", "kernel_count"),
    [
        (lambda a, b: (a.min(0), a.max(0), a * 2, (a * b).sum(0) + 1), 1),
        (lambda a, b: a - a.mean(1, keepdims=True), 2),
        (lambda a, b: a.sum(1) / a.sum(), 2),
        (lambda a, b: a.sum(1) + b.max(1), 2),
        (lambda a, b: a.max(1).sum(), 2),
        (lambda a, b: (a.sum(0)[:, None] * a.sum(1), a.sum(0)), 3),
        (lambda a, b: ((a - a.mean(0)) / a.std(0), a.mean(0)), 2),
    ],
)
def test_pass_count_is_minimal(function, kernel_count, device):
    a, b = make_random_array((6, 20), "f8"), make_random_array((6, 20), "f8", 1)
    assert_matches_numpy(function, a, b, device=device, tolerance=100)
    assert len(describe_kernels(function, a, b)) == kernel_count
