"""Channels-first arrays, and labels that cover the image."""

import numpy as np
import pytest

import datapipe as dp
from tests.helpers import assert_arrays_equal, make_random_array

FLIP_RECIPE = [dp.RandomFlip(p=1)]


@pytest.mark.parametrize("shape", [(3, 8, 8), (1, 6, 9), (4, 8, 8), (13, 8, 8), (6, 9, 12)])
def test_channels_first_array_requires_input_layout(shape):
    images = make_random_array((2, *shape))
    data = dp.DataSet(images, dtype="uint8")
    assert_arrays_equal(data.images, images)
    for operation in (
        data.stats,
        data.preview,
        lambda: data.with_options(transforms=FLIP_RECIPE),
        lambda: data.with_options(layout="NCHW"),
    ):
        with pytest.raises(dp.DataError, match="input_layout="):
            operation()
    options = {"dtype": "uint8", "transforms": FLIP_RECIPE}
    channels_first = dp.DataSet(images, input_layout="NCHW", layout="NCHW", **options)
    assert_arrays_equal(channels_first.next_batch(2, shuffle=False), images[..., ::-1])
    channels_last = dp.DataSet(images, input_layout="NHWC", **options)
    assert_arrays_equal(channels_last.next_batch(2, shuffle=False), images[:, :, ::-1])


def test_input_layout_applies_to_loaded_arrays_and_persists_in_packed_files(tmp_path):
    np.save(path := tmp_path / "x.npy", images := make_random_array((2, 6, 9, 12)))
    with pytest.raises(dp.DataError, match="input_layout="):
        dp.load(path, size=4)
    assert_arrays_equal(dp.load(path, input_layout="NCHW").raw_images, images.transpose(0, 2, 3, 1))
    dp.load(path, input_layout="NHWC").save(packed_path := tmp_path / "packed.arrow")
    assert dp.load(packed_path, transforms=FLIP_RECIPE).next_batch(1).shape == (1, 6, 9, 12)
    with pytest.raises(ValueError, match="input_layout must be 'NHWC' or 'NCHW', got 'CHW'"):
        dp.DataSet(images, input_layout="CHW")


@pytest.mark.parametrize("label_shape", [(8, 12), (8, 12, 3), (2, 8, 12), (16, 24), (96,)])
@pytest.mark.parametrize(
    "transform", [*FLIP_RECIPE, dp.CenterCrop(4), dp.Resize(4), dp.RandomAffine(9)]
)
def test_geometric_transform_rejects_labels_that_cover_the_image(label_shape, transform):
    data = dp.DataSet(
        make_random_array((2, 8, 12, 3)),
        make_random_array((2, *label_shape)),
        transforms=[dp.Cutout(2)],
    )
    assert data.next_batch(2)[1].shape == (2, *label_shape)
    with pytest.raises(dp.DataError, match="but not those of their labels"):
        data.with_options(transforms=[transform])


def test_size_rejects_labels_that_cover_the_image(tmp_path):
    np.savez(tmp_path / "a.npz", x=make_random_array((2, 8, 8)), y=make_random_array((2, 8, 8)))
    with pytest.raises(dp.DataError, match="not their labels"):
        dp.load(tmp_path, size=4)
