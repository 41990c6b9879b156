"""Data sets and comparisons for the tests of the pipeline."""

import json
import threading

import numpy as np

import datapipe as dp
from tests.helpers import assert_arrays_equal, make_random_array, to_numpy

AUGMENTATION_RECIPE = [dp.RandomCrop(6, padding=2), dp.RandomFlip(), dp.Normalize(0.5, 0.25)]
MIXING_RECIPE = [dp.RandomFlip(), dp.MixUp()]


def make_image_dataset(sample_count=23, **options):
    """Return a data set of 6x6 RGB images whose labels are the sample indices."""
    return dp.DataSet(
        make_random_array((sample_count, 6, 6, 3)), np.arange(sample_count), **options
    )


def copy_state(target, source):
    """Load the state of `source` into `target` through JSON text, and return `target`."""
    target.load_state_dict(json.loads(json.dumps(source.state_dict())))
    return target


def assert_same_batches(actual, expected):
    for batch, expected_batch in zip(actual, expected, strict=True):
        for array, expected_array in zip(batch, expected_batch, strict=True):
            assert_arrays_equal(array, to_numpy(expected_array))


def get_apply_threads():
    return [thread for thread in threading.enumerate() if thread.name == "datapipe-apply"]
