"""Transforms match the NumPy reference, which samples the same random parameters."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import datapipe as dp
from tests import reference as base_reference
from tests.helpers import assert_arrays_equal, make_random_array, to_numpy
from tests.transforms import reference
from tests.transforms.recipes import COMBINED_RECIPE, generate_recipes

LAYOUTS = st.sampled_from(["NHWC", "NCHW"])


def assert_matches_reference(
    images, transforms, tolerance, layout="NHWC", dtype="float32", **options
):
    labels = np.arange(len(images)) % 3
    data = dp.DataSet(
        images,
        labels,
        transforms=transforms,
        one_hot=True,
        seed=9,
        input_layout="NHWC",
        layout=layout,
        dtype=dtype,
        **options,
    )
    scaled = base_reference.convert_pixels(
        images, dtype if dtype in ("uint8", "float64") else "float32"
    )
    for epoch in range(2):
        order = base_reference.compute_order(len(images), 9, epoch)
        for start, (x, y) in zip(range(0, len(images), 4), data.batches(4), strict=True):
            row_indices = order[start : start + 4]
            positions = range(start, start + len(row_indices))
            one_hot = base_reference.encode_one_hot(labels[row_indices], 3)
            expected_x, expected_y = reference.transform_batch(
                transforms, scaled[row_indices], one_hot, 9, epoch, positions
            )
            expected_x = expected_x.transpose(0, 3, 1, 2) if layout == "NCHW" else expected_x
            np.testing.assert_allclose(to_numpy(y), expected_y, atol=1e-6)
            if tolerance:
                assert x.shape == expected_x.shape
                np.testing.assert_allclose(to_numpy(x), expected_x, atol=tolerance, rtol=0)
            else:
                expected_x = np.rint(expected_x) if dtype == "uint8" else expected_x
                assert_arrays_equal(x, base_reference.round_to_dtype(expected_x, x.dtype))


@settings(max_examples=40)
@given(
    case=generate_recipes(is_exact=True),
    layout=LAYOUTS,
    dtypes=st.sampled_from(
        [
            ("u1", "float32"),
            ("u1", "uint8"),
            ("u1", "float16"),
            ("u2", "bfloat16"),
            ("f4", "float32"),
            ("f2", "float64"),
        ]
    ),
)
def test_coordinate_transforms_match_the_reference_exactly(case, layout, dtypes, device):
    (shape, transforms), (input_dtype, output_dtype) = case, dtypes
    images = make_random_array((7, *shape), input_dtype)
    assert_matches_reference(images, transforms, 0, layout, output_dtype, device=device)


@settings(max_examples=50)
@given(
    case=generate_recipes(),
    layout=LAYOUTS,
    dtype=st.sampled_from(["float32", "float32", "float64"]),
)
def test_random_recipes_match_the_reference(case, layout, dtype):
    shape, transforms = case
    tolerance = 1e-4 if dtype == "float32" else 2e-6
    assert_matches_reference(make_random_array((7, *shape)), transforms, tolerance, layout, dtype)


@settings(max_examples=15)
@given(case=generate_recipes(), layout=LAYOUTS)
def test_cuda_and_cpu_results_are_bit_identical(case, layout, cupy):
    shape, transforms = case
    images = make_random_array((3, *shape))
    data = dp.DataSet(images, [0, 1, 2], transforms=transforms, layout=layout, input_layout="NHWC")
    for actual, expected in zip(
        data.with_options(device="cuda").next_batch(3), data.next_batch(3), strict=True
    ):
        assert_arrays_equal(actual, expected)


def test_combined_recipe_matches_the_reference(device):
    assert_matches_reference(
        make_random_array((3, 30, 27, 3)), COMBINED_RECIPE, 2e-4, "NCHW", device=device
    )


def test_baseline_and_host_processor_results_are_bit_identical(request):
    data = dp.DataSet(make_random_array((5, 30, 27, 3)), np.arange(5), transforms=COMBINED_RECIPE)
    expected = data.next_batch(5)[0]
    request.getfixturevalue("baseline_processor")
    assert_arrays_equal(data.with_options().next_batch(5)[0], expected)


def test_large_images_match_the_reference(device):
    transforms = [dp.RandomResizedCrop(70, (0.5, 1)), dp.ColorJitter(contrast=0.5)]
    assert_matches_reference(make_random_array((3, 300, 260, 1)), transforms, 1e-4, device=device)


def test_uint8_output_is_rounded_and_clipped():
    images = np.uint8([[[0, 1, 2, 3, 200, 255]]])
    data = dp.DataSet(images, dtype="uint8", transforms=[dp.Map(lambda x: x * 1.5 - 1)])
    assert data.images.tolist() == [[[0, 0, 2, 4, 255, 255]]]
    assert_matches_reference(
        make_random_array((4, 9, 9, 3)), [dp.Resize(14)], 0.5001, dtype="uint8"
    )


def test_float64_is_rounded_to_16_bits_once():
    images = np.full((1, 1, 1, 3), 1 + 2.0**-11 + 2.0**-40)
    assert (dp.DataSet(images, dtype="float16", layout="NCHW").images == 1 + 2.0**-10).all()


def test_rotation_by_90_degrees_is_exact():
    images = make_random_array((2, 7, 7))
    data = dp.DataSet(images, transforms=[dp.RandomAffine((90, 90))])
    assert_arrays_equal(
        data.next_batch(2, shuffle=False),
        np.rot90(base_reference.convert_pixels(images), -1, (1, 2)),
    )


@pytest.mark.parametrize("transform", [dp.Resize(16), dp.RandomAffine(scale=(0.25, 0.25))])
def test_downscaling_is_antialiased(transform):
    stripes = np.broadcast_to(np.arange(64) % 3 == 0, (1, 64, 64))
    [x] = dp.DataSet(stripes, transforms=[transform]).next_batch(1)
    center_pixels = x[len(x) // 2, len(x) // 2 - 5 :][:10]
    assert abs(center_pixels - 1 / 3).max() < 0.05


def test_results_do_not_depend_on_batch_size_or_thread_count(monkeypatch):
    data = dp.DataSet(make_random_array((700, 30, 27, 3)), transforms=COMBINED_RECIPE[:7])
    expected = data.with_options().next_batch(700)
    monkeypatch.setenv("DATAPIPE_NUM_THREADS", "1")
    assert_arrays_equal(np.concatenate(list(data.batches(33))), expected)


def test_mixup_pairs_samples_within_each_batch_when_batch_size_changes():
    data = dp.DataSet(make_random_array((40, 2)), np.arange(40), transforms=[dp.MixUp(50)], seed=0)
    order, start = base_reference.compute_order(40, 0, 0), 0
    for batch_size in 4, 4, 3, 5, 5, 2:
        mixed_classes = data.next_batch(batch_size)[1].sum(axis=0).nonzero()[0]
        assert_arrays_equal(mixed_classes, np.sort(order[start : start + batch_size]))
        start += batch_size
