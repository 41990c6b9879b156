import math
from fractions import Fraction

import numpy as np
import pytest

import datapipe as dp
from datapipe.arrays import statistics
from tests.helpers import MNIST, make_random_array


def test_mnist_statistics_match_known_values():
    np.testing.assert_allclose(
        dp.MnistDataSet(MNIST).stats(), [[0.1306605], [0.3081078]], atol=5e-8
    )


def test_uint8_statistics_are_exact_for_tiny_variance():
    images = np.full((1000, 1000), 255, np.uint8)
    images[0, 0] = 254
    mean, std = dp.DataSet(images).stats()
    assert mean[0] == pytest.approx(float(1 - Fraction(1, 255 * 10**6)), rel=1e-15)
    assert std[0] == pytest.approx(math.sqrt(Fraction(10**6 - 1, 10**12)) / 255, rel=1e-15, abs=0)


@pytest.mark.parametrize(("dtype", "scale"), [("u1", 255), ("u2", 65535), ("i4", 1), ("f4", 1)])
@pytest.mark.parametrize("selection", [slice(None), slice(None, None, -3)])
def test_channel_statistics_match_numpy_for_dataset_and_subset(
    dtype, scale, selection, monkeypatch
):
    monkeypatch.setattr(statistics, "_BLOCK_BYTES", 1000)
    images = make_random_array((50, 5, 7, 3), dtype)
    pixels = images[selection].astype(np.float64).reshape(-1, 3) / scale
    for data in dp.DataSet(images[selection]), dp.DataSet(images, reshape=True).subset(selection):
        np.testing.assert_allclose(data.stats(), [pixels.mean(0), pixels.std(0)], rtol=1e-11)
