"""A data set with every kind of field, and a NumPy reference for its batches."""

import numpy as np

import datapipe as dp
from tests.helpers import assert_arrays_equal, make_random_array

SAMPLE_COUNT = 23


def make_values(sample_count=SAMPLE_COUNT, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "image": make_random_array((sample_count, 6, 5, 3), seed=seed),
        "label": np.arange(sample_count) % 4,
        "weight": rng.random(sample_count, np.float32),
        "codes": make_random_array((sample_count, 3), "u1", seed),
        "tokens": [rng.integers(1, 99, 11 * i % 12, np.int32) for i in range(sample_count)],
        "name": [f"näme {seed} {i}" for i in range(sample_count)],
    }


def pad_rows(rows, length, pad_value=0):
    padded = np.full((len(rows), length, *rows[0].shape[1:]), pad_value, rows[0].dtype)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row[:length]
    return padded


def compute_expected_batch(values, indices):
    tokens = [values["tokens"][i] for i in indices]
    return {
        "image": values["image"][indices] * np.float32(1 / 255),
        **{name: values[name][indices] for name in ("label", "weight", "codes")},
        "tokens": pad_rows(tokens, max(map(len, values["tokens"]))),
        "tokens_length": np.array(list(map(len, tokens))),
        "name": [values["name"][i] for i in indices],
    }


def make_dataset(**options):
    return dp.DataSet(make_values(), **{"seed": 5, **options})


def assert_batches_equal(actual, expected):
    assert list(actual) == list(expected)
    for name, values in expected.items():
        if isinstance(values, list):
            assert actual[name] == values
        else:
            assert_arrays_equal(actual[name], values)
