import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import datapipe as dp
from tests import reference
from tests.helpers import assert_arrays_equal, make_random_array

INPUT_DTYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
INPUT_DTYPES += [reference.BFLOAT16]
FLOAT_DTYPES = ["float32", "float16", "bfloat16", "float64"]


@settings(max_examples=50)
@given(
    input_dtype=st.sampled_from(INPUT_DTYPES),
    output_dtype=st.sampled_from(FLOAT_DTYPES),
    shape=st.lists(st.integers(1, 13), max_size=3),
    sample_count=st.integers(1, 70),
    class_count=st.integers(1, 40),
    batch_size=st.integers(1, 80),
)
def test_batches_match_reference(
    input_dtype, output_dtype, shape, sample_count, class_count, batch_size, device
):
    images, labels = (
        make_random_array((sample_count, *shape), input_dtype),
        make_random_array(sample_count) % class_count,
    )
    options = {"one_hot": True, "num_classes": class_count, "dtype": output_dtype, "seed": 3}
    data = dp.DataSet(images, labels, device=device, **options)
    order = reference.compute_order(sample_count, 3, 0)
    for start, (x, y) in zip(
        range(0, sample_count, batch_size), data.batches(batch_size), strict=True
    ):
        row_indices = order[start : start + batch_size]
        assert_arrays_equal(x, reference.convert_pixels(images[row_indices], output_dtype))
        assert_arrays_equal(y, reference.encode_one_hot(labels[row_indices], class_count))


@pytest.mark.parametrize("width", [63, 64, 65, 1025, 4100, 70_001])
@pytest.mark.parametrize("output_dtype", ["float32", "uint8"])
def test_wide_rows_match_reference(width, output_dtype, device):
    images = make_random_array((5, width))
    batch = dp.DataSet(images, dtype=output_dtype, seed=1, device=device).next_batch(5)
    assert_arrays_equal(
        batch, reference.convert_pixels(images[reference.compute_order(5, 1, 0)], output_dtype)
    )


def test_pixels_are_multiplied_by_reciprocal_as_in_tensorflow(device):
    byte_values = np.arange(256, dtype=np.uint8)
    multiplied = byte_values.astype(np.float32) * np.float32(1 / 255)
    assert (multiplied != byte_values.astype(np.float32) / 255).sum() == 126
    assert_arrays_equal(dp.DataSet(byte_values, device=device).images, multiplied)


def test_one_hot_supports_many_classes(device):
    labels = np.array([0, 19_999, 255, 256])
    data = dp.DataSet(make_random_array(4), labels, one_hot=True, device=device)
    assert_arrays_equal(data.labels, reference.encode_one_hot(labels, 20_000))


def test_gather_supports_offsets_beyond_four_gibibytes(tmp_path):
    images = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=(4200, 1 << 20))
    images[-1, -3:] = 1, 2, 3
    assert_arrays_equal(dp.DataSet(images, dtype="uint8")[[4199]][0, -3:], np.uint8([1, 2, 3]))
