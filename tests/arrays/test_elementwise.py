import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import datapipe as dp
from tests.arrays.helpers import assert_matches_numpy
from tests.helpers import assert_arrays_equal, make_random_array, to_device, to_numpy

DTYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
OPERATOR_NAMES = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
]
BINARY_OPERATIONS = [*(getattr(operator, name) for name in OPERATOR_NAMES), np.minimum, np.maximum]


def make_edge_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        magnitudes = [
            0,
            0.1,
            1,
            2.5,
            7,
            1000,
            limits.max,
            limits.smallest_subnormal,
            np.inf,
            np.nan,
        ]
        return np.array([*magnitudes, *(-magnitude for magnitude in magnitudes)], dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    limits = np.iinfo(dtype)
    return np.array(
        [max(n, limits.min) for n in (limits.min, -7, -1, 0, 1, 2, 7, limits.max)], dtype
    )


def apply_binary_operations(a, b):
    both_bool = a.dtype.kind == b.dtype.kind == "b"
    return tuple(f(a, b) for f in BINARY_OPERATIONS if not (both_bool and f is operator.sub))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        *zip(DTYPES, DTYPES, strict=True),
        ("u1", "i1"),
        ("u8", "i8"),
        ("i4", "u8"),
        ("i4", "f4"),
        ("u1", "f2"),
        ("?", "f4"),
    ],
)
def test_binary_operations_match_numpy_on_edge_values(left, right, device):
    assert_matches_numpy(
        apply_binary_operations,
        make_edge_values(left)[:, None],
        make_edge_values(right),
        device=device,
    )


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_float_divmod_matches_numpy_including_signed_zeros(dtype, device):
    a, b = (make_random_array(500, f"u{dtype[1]}", seed).view(dtype) for seed in range(2))
    a, b = (
        np.append(a, make_random_array(500, dtype) * 50),
        np.append(b, make_random_array(500, dtype, 1)),
    )
    fused = dp.fuse(lambda a, b: (a // b, a % b))(to_device(device, a), to_device(device, b))
    with np.errstate(all="ignore"):
        for actual, expected in zip(fused, divmod(a, b), strict=True):
            assert_arrays_equal(actual, expected)
            assert_arrays_equal(
                np.signbit(to_numpy(actual))[expected == 0], np.signbit(expected)[expected == 0]
            )


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_unary_operations_match_numpy(dtype, device):
    def function(a):
        return -a, abs(a), a**2, np.sqrt(a), np.clip(a, 1, 7), a.clip(None, 2), np.where(a, a, 3)

    assert_matches_numpy(function, make_edge_values(dtype), device=device)


@pytest.mark.parametrize("dtype", DTYPES)
def test_astype_matches_numpy(dtype, device):
    values = np.array([0, 1, 2.75, 100.5, 127]).astype(dtype)
    assert_matches_numpy(
        lambda a: tuple(a.astype(other) for other in DTYPES), values, device=device
    )


@pytest.mark.parametrize("dtype", ["u1", "i4", "f2", "f4"])
@pytest.mark.parametrize("scalar", [3, 0.1, np.float32(0.1), np.int64(3), True], ids=repr)
def test_scalars_promote_as_in_numpy(dtype, scalar):
    assert_matches_numpy(
        lambda a, s: (a * s, s - a, a < s, a + (4 - s) * 2, a + scalar),
        make_edge_values(dtype),
        scalar,
    )


def test_out_of_range_python_ints_follow_numpy():
    a = np.uint8([0, 255])
    assert_matches_numpy(lambda a, s: (a > -1, a == 300, a < s, s >= a), a, 256)
    assert_arrays_equal(dp.fuse(lambda a: np.clip(a, -5, 300))(a), a)
    assert_arrays_equal(dp.fuse(np.clip)(a, -5, 300), a)
    add = dp.fuse(lambda a, s: a + s)
    add(a, 1)
    with pytest.raises(OverflowError, match="300"):
        add(a, 300)


@settings(max_examples=40)
@given(
    shapes=arrays.mutually_broadcastable_shapes(num_shapes=3, max_dims=4, min_side=0, max_side=7),
    step=st.sampled_from([1, 2, -1]),
    order=st.sampled_from("CF"),
)
def test_broadcast_and_strided_inputs_match_numpy(shapes, step, order, device):
    first, second, third = shapes.input_shapes
    a = np.array(make_random_array([abs(step) * n for n in first], "i2"), order=order)
    a = a[..., *[slice(None, None, step)] * a.ndim]
    b, c = np.array(make_random_array(second, "i1", 1)), np.array(make_random_array(third, "f4", 2))
    assert_matches_numpy(
        lambda a, b, c: ((a + b) * c, np.where(a > 0, b, c)), a, b, c, device=device
    )


@pytest.mark.parametrize("size", [31, 32, 33, 2047, 2048, 2081, 300_001])
def test_lengths_near_tile_boundaries_match_numpy(size):
    assert_matches_numpy(
        lambda a, m: (a - m) * 2, make_random_array((size, 3)), np.float32([1, 2, 3])
    )


@given(data=st.data())
def test_reshapes_between_broadcasts_match_numpy(data, device):
    shapes = st.sampled_from([(36,), (6, 6), (4, 9), (9, 4), (2, 18), (3, 4, 3), (2, 3, 2, 3)])
    steps = data.draw(st.lists(st.tuples(shapes, st.integers(0, 15)), min_size=2, max_size=4))
    operand_shapes = [
        [n if mask >> axis & 1 else 1 for axis, n in enumerate(shape)] for shape, mask in steps
    ]

    def function(a, *operands):
        for (shape, _), other in zip(steps, operands, strict=True):
            a = a.reshape(shape) * 3 + other
        return a, a.sum(0), a[..., None] - a.max(-1)[..., None, None]

    assert_matches_numpy(
        function,
        make_random_array(36, "i4"),
        *(make_random_array(shape, "i4") for shape in operand_shapes),
        device=device,
    )
