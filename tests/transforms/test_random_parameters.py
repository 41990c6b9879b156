"""The distributions of the transforms' random parameters, inferred from the output pixels."""

import math

import numpy as np
import pytest

import datapipe as dp
from tests.helpers import assert_uniform

SAMPLE_COUNT = 20_000


def transform_copies(image, *transforms):
    images = np.broadcast_to(np.float32(image), (SAMPLE_COUNT, *np.shape(image)))
    return dp.DataSet(images, transforms=transforms, seed=0).next_batch(SAMPLE_COUNT)


def assert_uniform_over_range(values, low, high):
    """Assert that `values` are uniformly distributed, and reach both `low` and `high`."""
    fractions = (values.astype(float) - low) / (high - low)
    assert -1e-3 < fractions.min() < 2e-3
    assert -1e-3 < 1 - fractions.max() < 2e-3
    assert_uniform(np.bincount(np.clip(fractions * 20, 0, 19).astype(int)))


def test_crop_offsets_and_flips_are_uniform_and_independent():
    x = transform_copies(np.arange(42).reshape(6, 7), dp.RandomCrop((1, 2)), dp.RandomFlip())[:, 0]
    _, counts = np.unique(x, axis=0, return_counts=True)
    assert len(counts) == 6 * 6 * 2
    assert_uniform(counts)


@pytest.mark.parametrize("p", [0, 0.2, 1])
def test_flip_and_cutout_are_applied_with_probability_p(p):
    flipped, filled = (
        transform_copies([[0, 1]], dp.RandomFlip(p))[:, 0, 0],
        transform_copies([[0]], dp.Cutout(1, 1, p)),
    )
    for frequency in flipped.mean(), filled.mean():
        assert abs(frequency - p) <= 5 * math.sqrt(p * (1 - p) / SAMPLE_COUNT)


def test_cutout_center_is_uniform():
    counts = transform_copies(np.zeros((3, 4)), dp.Cutout(1, 1)).sum(axis=0)
    assert counts.sum() == SAMPLE_COUNT
    assert_uniform(counts)


def test_brightness_factor_is_uniform():
    assert_uniform_over_range(transform_copies([[0.5]], dp.ColorJitter(0.4)).ravel(), 0.3, 0.7)


def test_affine_angles_scales_and_shifts_are_uniform():
    ramp = np.broadcast_to(np.arange(-7, 8), (15, 15))
    x = transform_copies(ramp, dp.RandomAffine((-20, 50), scale=(1, 2)))
    x_gradient, y_gradient = x[:, 7, 8], x[:, 8, 7]
    assert_uniform_over_range(np.degrees(np.arctan2(y_gradient, x_gradient)), -20, 50)
    assert_uniform_over_range(1 / np.hypot(x_gradient, y_gradient), 1, 2)
    shift_counts = np.bincount(
        transform_copies(ramp, dp.RandomAffine(translate=(0.2, 0)))[:, 7, 7].astype(int) + 3
    )
    assert len(shift_counts) == 7
    # Shifts are rounded, as in torchvision, so each extreme is half as likely.
    assert_uniform([shift_counts[0] + shift_counts[-1], *shift_counts[1:-1]])


def test_resized_crops_cover_the_scale_range_ratio_range_and_borders():
    grid = np.stack(np.mgrid[:40, :40], axis=-1)
    x = transform_copies(grid, dp.RandomResizedCrop(40, (0.25, 0.5), (0.5, 2)))
    heights, widths = (x[:, -1, -1] - x[:, 0, 0] + 1).T
    np.testing.assert_allclose(
        np.quantile(heights * widths / 1600, [0, 0.5, 1]), [0.25, 0.375, 0.5], atol=0.02
    )
    np.testing.assert_allclose(
        np.quantile(np.log2(widths / heights), [0, 0.5, 1]), [-1, 0, 1], atol=0.07
    )
    np.testing.assert_allclose([x.min((0, 1, 2)), x.max((0, 1, 2))], [[0, 0], [39, 39]], atol=1e-4)


@pytest.mark.parametrize("alpha", [0.05, 0.2, 1, 8])
def test_mixup_weights_follow_the_beta_distribution(alpha):
    class_indices = np.arange(SAMPLE_COUNT) % 2
    data = dp.DataSet(class_indices, class_indices, transforms=[dp.MixUp(alpha)], seed=0)
    weights = data.next_batch(SAMPLE_COUNT, shuffle=False)[1][
        np.arange(SAMPLE_COUNT), class_indices
    ]
    beta_samples = np.random.default_rng(0).beta(alpha, alpha, 10 * SAMPLE_COUNT)
    edges = np.linspace(1e-4, 0.9999, 50)
    actual_cdf, expected_cdf = (
        (values[:, None] < edges).mean(0) for values in (weights, beta_samples)
    )
    assert abs(actual_cdf - expected_cdf).max() < 0.015


@pytest.mark.parametrize("transforms", [[dp.MixUp()], [dp.CutMix()], [dp.MixUp(), dp.CutMix()]])
def test_soft_labels_equal_the_pixel_fractions(transforms):
    images = np.broadcast_to(np.eye(4, dtype=np.float32)[:, None, None], (4, 9, 14, 4))
    data = dp.DataSet(images, np.arange(4), transforms=transforms)
    x, y = data.next_batch(400)
    np.testing.assert_allclose(x.mean(axis=(1, 2)), y, atol=1e-5)
    assert (y.max(axis=1) < 0.9).any()
