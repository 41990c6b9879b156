"""Transforms with fixed parameters match torchvision v2."""

import itertools

import numpy as np
import pytest

import datapipe as dp
from tests import reference
from tests.helpers import assert_arrays_equal, import_optional_module, make_random_array

torch = import_optional_module("torch")
F = import_optional_module("torchvision.transforms.v2.functional")
IMAGES = make_random_array((6, 23, 30, 3))
TENSOR = torch.from_numpy(reference.convert_pixels(IMAGES)).permute(0, 3, 1, 2)


def apply_transforms(*transforms):
    return dp.DataSet(IMAGES, transforms=transforms, layout="NCHW").next_batch(6, shuffle=False)


@pytest.mark.parametrize(
    ("transform", "torchvision_function"),
    [
        (dp.CenterCrop((10, 25)), lambda x: F.center_crop(x, [10, 25])),
        (dp.Pad((1, 2, 3, 4), 0.5), lambda x: F.pad(x, [1, 2, 3, 4], 0.5)),
        (dp.Pad((5, 2), padding_mode="reflect"), lambda x: F.pad(x, [5, 2], None, "reflect")),
        (dp.Pad(3, padding_mode="edge"), lambda x: F.pad(x, [3], None, "edge")),
        (dp.RandomCrop((27, 32), (1, 2)), lambda x: F.pad(x, [1, 2])),
        (dp.RandomFlip(1), F.horizontal_flip),
        (dp.RandomFlip(1, "vertical"), F.vertical_flip),
        (
            dp.Normalize([0.1, 0.2, 0.3], [0.3] * 3),
            lambda x: F.normalize(x, [0.1, 0.2, 0.3], [0.3] * 3),
        ),
    ],
)
def test_transform_matches_torchvision_exactly(transform, torchvision_function):
    assert_arrays_equal(apply_transforms(transform), torchvision_function(TENSOR).numpy())


@pytest.mark.parametrize(
    ("transform", "torchvision_function"),
    [
        (dp.Resize(9), lambda x: F.resize(x, [9])),
        (dp.Resize((50, 7)), lambda x: F.resize(x, [50, 7])),
        (
            dp.RandomResizedCrop(12, (9, 9), (1, 1)),
            lambda x: F.resized_crop(x, 0, 3, 23, 23, [12, 12]),
        ),
        (
            dp.RandomAffine((25, 25), None, (1.2, 1.2), (10, 10, -15, -15)),
            lambda x: F.affine(
                x, 25, [0, 0], 1.2, [10, -15], F._geometry.InterpolationMode.BILINEAR
            ),
        ),
        (dp.ColorJitter(brightness=(1.4, 1.4)), lambda x: F.adjust_brightness(x, 1.4)),
        (dp.ColorJitter(contrast=(1.4, 1.4)), lambda x: F.adjust_contrast(x, 1.4)),
        (dp.ColorJitter(saturation=(0.3, 0.3)), lambda x: F.adjust_saturation(x, 0.3)),
    ],
)
def test_transform_matches_torchvision_within_tolerance(transform, torchvision_function):
    np.testing.assert_allclose(
        apply_transforms(transform), torchvision_function(TENSOR).numpy(), atol=1e-5
    )


def test_color_jitter_matches_one_permutation_of_its_adjustments():
    adjustments = [(F.adjust_brightness, 1.5), (F.adjust_contrast, 1.6), (F.adjust_saturation, 1.7)]
    jittered, errors = (
        apply_transforms(dp.ColorJitter(*[(factor, factor) for _, factor in adjustments])),
        [],
    )
    for permutation in itertools.permutations(adjustments):
        x = TENSOR
        for adjust, factor in permutation:
            x = adjust(x, factor)
        errors.append(abs(jittered - x.numpy()).max(axis=(1, 2, 3)))
    assert np.min(errors, axis=0).max() < 1e-5
