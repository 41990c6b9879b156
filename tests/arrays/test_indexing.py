import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import datapipe as dp
from tests import reference
from tests.helpers import assert_arrays_equal, make_random_array, to_device

VIEWS = [
    lambda a: a,
    lambda a: a[::-2],
    lambda a: a[:, 1:],
    lambda a: a[:, ::2],
    lambda a: a[1:, :, ::-1],
    lambda a: a.T,
    lambda a: a[:, 0, 0],
]


@settings(max_examples=50)
@given(
    shape=st.tuples(st.integers(2, 30), st.integers(1, 9), st.sampled_from([1, 3, 4, 16, 300])),
    dtype=st.sampled_from(["u1", "f2", "f4", "i8", "c16"]),
    index_dtype=st.sampled_from(["i1", "u1", "i4", "i8", "u8"]),
    index_shape=st.sampled_from([(), (0,), (1,), (40,), (3, 2)]),
    view=st.sampled_from(VIEWS),
)
def test_take_matches_numpy(shape, dtype, index_dtype, index_shape, view, device):
    a = view(make_random_array(shape, dtype))
    row_count = min(len(a), 100)
    indices = np.random.default_rng(0).integers(
        -row_count * (index_dtype[0] == "i"), row_count, index_shape
    )
    indices = np.asarray(indices, index_dtype)
    assert_arrays_equal(dp.take(to_device(device, a), to_device(device, indices)), a[indices, ...])


@pytest.mark.parametrize("dtype", ["S3", "M8[s]", ">i4", [("x", "u1"), ("y", "f8")]])
def test_take_supports_any_plain_dtype(dtype):
    a = np.arange(12).astype(dtype).reshape(4, 3)
    assert_arrays_equal(dp.take(a[:, ::2], [3, -4]), a[[3, -4], ::2])


def test_take_supports_wide_rows_and_strided_indices(device):
    a, indices = make_random_array((6, 70_001)), np.arange(6)[::-2]
    assert_arrays_equal(dp.take(to_device(device, a), to_device(device, indices)), a[indices])


def test_take_supports_offsets_beyond_four_gibibytes(tmp_path):
    a = np.memmap(tmp_path / "sparse", np.int64, "w+", shape=(2**27 + 5, 4))
    a[-1] = 7
    assert dp.take(a, np.int32([2**27 + 4])).tolist() == [[7] * 4]


@pytest.mark.parametrize(
    "invalid_value", [np.int64(5), np.int64(-6), np.int64(-(2**63)), np.uint64(2**64 - 1)]
)
@pytest.mark.parametrize("width", [0, 3])
def test_out_of_range_index_raises_and_leaves_out_unchanged(invalid_value, width, device):
    a = to_device(device, make_random_array((5, width)))
    indices = to_device(device, np.array([1, invalid_value], invalid_value.dtype))
    out = to_device(device, np.zeros((2, width), np.uint8))
    for target in None, out:
        with pytest.raises(IndexError, match=f"index {invalid_value} "):
            dp.take(a, indices, target)
    assert_arrays_equal(out, np.zeros((2, width), np.uint8))


def test_take_writes_to_strided_or_overlapping_out(device):
    a, indices = make_random_array((50, 4)), np.arange(50)[::-1]
    source = to_device(device, a.copy())
    for out in (
        to_device(device, a * 0),
        to_device(device, np.zeros((50, 8), np.uint8))[:, ::2],
        source,
    ):
        assert dp.take(source, indices, out) is out
        assert_arrays_equal(out, a[indices])


def test_new_length_does_not_recompile(monkeypatch):
    for length in 2, 3:
        assert_arrays_equal(
            dp.take(np.ones(5), np.arange(length), np.empty(length)), np.ones(length)
        )
        assert dp.one_hot(np.arange(length), 5).shape == (length, 5)
        monkeypatch.setattr("datapipe.devices.cpu.jit.NativeCode", None)


def test_take_runs_on_gpu_of_its_input(emulator):
    with emulator.cuda.Device(1):
        a = emulator.asarray(np.arange(3))
    assert_arrays_equal(dp.take(a, [2, 1, 0], a), np.arange(3)[::-1])
    assert_arrays_equal(dp.DataSet([2], device="cuda:1").next_batch(1, True), np.float32([1]))


def test_out_may_alias_indices():
    indices = np.arange(2000)[::-1].copy()
    assert_arrays_equal(
        dp.take(np.arange(2000) * 10**6, indices, indices), np.arange(2000)[::-1] * 10**6
    )


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((np.ones(3), [0.0]), TypeError),
        ((np.ones(3), [True]), TypeError),
        ((np.array([None]), [0]), TypeError),
        ((np.ones(0), [0]), IndexError),
        ((np.ones(3), [0], np.ones(2)), ValueError),
        ((np.ones(3), [0], np.ones(1, "f4")), ValueError),
        ((np.ones(3), [0], np.broadcast_to(1.0, 1)), ValueError),
    ],
)
def test_invalid_take_arguments_raise(arguments, error):
    with pytest.raises(error):
        dp.take(*arguments)


@pytest.mark.parametrize(
    "labels",
    [np.uint8([2, 0]), np.int64([2, 9, 0])[::2], np.float32([[2], [0]]), np.eye(3)[[2, 0]]],
)
def test_one_hot_matches_reference(labels, device):
    rows = dp.one_hot(to_device(device, labels))
    assert hasattr(rows, "get") == (device == "cuda")
    assert_arrays_equal(rows, reference.encode_one_hot([2, 0], 3))


def test_one_hot_follows_label_rules(device):
    assert_arrays_equal(dp.one_hot(["b", "a"]), reference.encode_one_hot([1, 0], 2))
    assert dp.one_hot([], 4).shape == (0, 4)
    for invalid_value in -1, 3, 0.5:
        with pytest.raises(dp.DataError, match=f"label {invalid_value} "):
            dp.one_hot(to_device(device, np.array([0, invalid_value])), 3)
