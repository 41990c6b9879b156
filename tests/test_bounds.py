"""CPU kernels run on buffers between guard pages, so an out-of-bounds access ends the process."""

import ctypes
import math
import mmap
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import datapipe as dp
from datapipe.core.columns import IndirectColumn, SampleTable
from datapipe.core.schema import FieldKind
from datapipe.devices.cpu import CpuDevice
from datapipe.pipeline.options import resolve_options
from tests.fields.helpers import pad_rows
from tests.helpers import assert_arrays_equal, make_random_array
from tests.transforms.recipes import generate_recipes
from tests.transforms.test_varying_sizes import RECIPES as VARYING_SIZE_RECIPES

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="requires mprotect")
DTYPES = st.sampled_from(["u1", "u2", "f2", "i4", "f4", "f8"])


def allocate_with_guard_pages(shape, dtype, is_end_aligned):
    """Return an array whose last byte, or else its first, is adjacent to a guard page."""
    byte_count, page_size = math.prod(shape) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    capacity = -(-byte_count // page_size) * page_size
    memory = np.frombuffer(mmap.mmap(-1, capacity + 2 * page_size), np.uint8)
    for guard_offset in 0, page_size + capacity:
        address = ctypes.c_size_t(memory.ctypes.data + guard_offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page_size), 0) == 0
    return np.ndarray(shape, dtype, memory, page_size + (capacity - byte_count) * is_end_aligned)


@pytest.fixture(params=[False, True], ids=["start", "end"])
def copy_with_guard_pages(request, monkeypatch):
    """Allocate every output between guard pages, and return a function that does so for inputs."""

    def allocate_array(shape, dtype):
        return allocate_with_guard_pages(shape, dtype, request.param)

    def create_allocator(self, row_shape, dtype):
        return lambda row_count: (
            a := allocate_array((row_count, *row_shape), dtype),
            a.ctypes.data,
        )

    def copy_array(array):
        result = allocate_array(array.shape, array.dtype)
        result[...] = array
        return result

    monkeypatch.setattr(CpuDevice, "create_allocator", create_allocator)
    monkeypatch.setattr(CpuDevice, "empty", staticmethod(allocate_array))
    return copy_array


@settings(max_examples=30)
@given(
    case=generate_recipes(),
    dtype=st.sampled_from(["u1", "u2"]),
    layout=st.sampled_from(["NHWC", "NCHW"]),
    sample_count=st.integers(1, 3),
)
def test_image_kernels_stay_within_bounds(case, dtype, layout, sample_count, copy_with_guard_pages):
    shape, transforms = case
    images = make_random_array((sample_count, *shape), dtype)
    options = {
        "labels": np.arange(sample_count),
        "transforms": transforms,
        "layout": layout,
        "seed": 0,
    }
    options["input_layout"] = "NHWC"
    actual, expected = (
        dp.DataSet(a, **options).next_batch(20) for a in (copy_with_guard_pages(images), images)
    )
    assert_arrays_equal(actual[0], expected[0])


@given(
    width=st.integers(1, 200),
    dtype=DTYPES,
    step=st.sampled_from([1, -1, 2]),
    class_count=st.integers(1, 40),
)
def test_gather_kernels_stay_within_bounds(width, dtype, step, class_count, copy_with_guard_pages):
    images = copy_with_guard_pages(make_random_array((5, width), dtype))[::step]
    data = dp.DataSet(images, np.zeros(len(images), int), one_hot=True, num_classes=class_count)
    assert_arrays_equal(data[:][0], data.next_batch(len(images), shuffle=False)[0])
    for view in images, images[:, ::step], images.T:
        assert_arrays_equal(dp.take(view, copy_with_guard_pages(np.int8([-1, 0]))), view[[-1, 0]])


@given(
    shape=st.lists(st.sampled_from([1, 2, 3, 7, 33, 70]), min_size=2, max_size=3),
    dtype=DTYPES,
    step=st.sampled_from([1, -1, 2, 3]),
    axis=st.sampled_from([0, -1]),
)
def test_map_reduce_kernels_stay_within_bounds(shape, dtype, step, axis, copy_with_guard_pages):
    def compute_reductions(array):
        return np.maximum(array, array.max(axis, keepdims=True)), array.argmin(axis)

    array = copy_with_guard_pages(make_random_array(shape, dtype))[..., ::step]
    for actual, expected in zip(
        dp.fuse(compute_reductions)(array), compute_reductions(array), strict=True
    ):
        assert_arrays_equal(actual, expected)


@given(
    lengths=st.lists(st.integers(0, 70), min_size=1, max_size=4).filter(any),
    dtype=DTYPES,
    max_length=st.sampled_from([3, 64, 67]),
)
def test_ragged_kernel_stays_within_bounds(lengths, dtype, max_length, copy_with_guard_pages):
    values = copy_with_guard_pages(make_random_array((sum(lengths),), dtype))
    column = IndirectColumn.from_sizes(values, lengths, max_length=max_length)
    data = dp.DataSet._from_table(SampleTable({"x": column}), resolve_options({}))
    assert_arrays_equal(data[:], pad_rows(np.split(values, np.cumsum(lengths)[:-1]), max_length))


@settings(max_examples=10)
@given(sizes=st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=1, max_size=2))
@pytest.mark.parametrize("name", ["resized crop", "evaluation", "padded crop", "affine"])
def test_kernels_for_varying_sizes_stay_within_bounds(name, sizes, copy_with_guard_pages):
    pixels = make_random_array((sum(map(math.prod, sizes)), 3))
    options = resolve_options({"transforms": VARYING_SIZE_RECIPES[name], "seed": 0})

    def compute_batch(values):
        column = IndirectColumn.from_sizes(values, sizes, FieldKind.IMAGE, has_known_layout=True)
        return dp.DataSet._from_table(SampleTable({"image": column}), options).next_batch(5)

    assert_arrays_equal(compute_batch(copy_with_guard_pages(pixels)), compute_batch(pixels))


def test_branches_and_policies_stay_within_bounds(copy_with_guard_pages):
    sizes = [(1, 1), (1, 37), (35, 2), (17, 19)]
    pixels = make_random_array((sum(map(math.prod, sizes)), 3))
    crops = [dp.RandomResizedCrop((3, 17)), [dp.RandomRotation(90), dp.CenterCrop((3, 17))]]
    transforms = [dp.TrivialAugmentWide(interpolation="bilinear"), dp.RandomChoice(crops)]
    options = resolve_options({"transforms": transforms, "seed": 0})

    def compute_batch(values):
        column = IndirectColumn.from_sizes(values, sizes, FieldKind.IMAGE, has_known_layout=True)
        return dp.DataSet._from_table(SampleTable({"image": column}), options).next_batch(400)

    assert_arrays_equal(compute_batch(copy_with_guard_pages(pixels)), compute_batch(pixels))
