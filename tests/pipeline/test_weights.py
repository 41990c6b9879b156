import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import datapipe as dp
from tests import reference
from tests.helpers import (
    assert_arrays_equal,
    assert_uniform,
    collect_epoch_labels,
    make_indexed_dataset,
)


def compute_weighted_order(weights, seed, epoch):
    key, cumulative_weights = (
        reference.derive_key(seed, epoch),
        np.cumsum(weights) / np.sum(weights),
    )
    hashes = [
        reference.hash64(key + position * reference.GOLDEN_GAMMA)
        for position in range(len(weights))
    ]
    return np.searchsorted(
        cumulative_weights, [(bits >> 11) / 2**53 for bits in hashes], side="right"
    )


@given(weights=st.lists(st.integers(0, 5), min_size=1, max_size=70).filter(any))
def test_weighted_order_matches_the_reference(weights, device):
    data = make_indexed_dataset(len(weights), weights=weights, seed=3, device=device)
    for epoch in range(2):
        assert_arrays_equal(
            collect_epoch_labels(data, 9), compute_weighted_order(weights, 3, epoch)
        )


@pytest.mark.parametrize("scale", [1, 1e-320, 1e307])
def test_frequencies_are_proportional_to_weights(scale):
    weights = np.tile([0, 1, 3, 6, 0], 2000)
    labels = collect_epoch_labels(make_indexed_dataset(10_000, weights=weights * scale, seed=0))
    counts = np.bincount(labels % 5, minlength=5)
    assert counts[[0, 4]].tolist() == [0, 0]
    assert abs(counts[1:4] - [1000, 3000, 6000]).max() < 200


@pytest.mark.parametrize(
    "encode_labels", [np.asarray, lambda y: y.astype(str), lambda y: np.eye(3)[y]]
)
def test_balanced_weights_sample_classes_uniformly(encode_labels):
    class_indices = np.repeat([0, 1, 2], [5000, 990, 10])
    data = dp.DataSet(class_indices, encode_labels(class_indices), weights="balanced", seed=0)
    for part in data, data.subset(slice(4000, None)):
        assert_uniform(np.bincount(part.next_batch(6000)[0].astype(int).ravel()))


def test_unshuffled_passes_and_indexing_ignore_weights():
    data = make_indexed_dataset(6, weights=[0, 0, 0, 0, 0, 1])
    assert_arrays_equal(collect_epoch_labels(data, shuffle=False), np.arange(6))
    assert_arrays_equal(data[[1, 0]][1], [1, 0])
    assert sorted(collect_epoch_labels(data.for_evaluation())) == list(range(6))


def test_ranks_partition_one_weighted_order():
    weights = np.arange(31) % 3
    for rank in range(3):
        shard = make_indexed_dataset(31, weights=weights, seed=3).shard(rank, 3)
        assert_arrays_equal(
            collect_epoch_labels(shard, 4), compute_weighted_order(weights, 3, 0)[rank:30:3]
        )


def test_weights_are_copied():
    weights = np.array([1.0, 0.0])
    data = make_indexed_dataset(2, weights=weights)
    weights[:] = 0, 1
    assert not data.with_options(reshape=True).next_batch(9)[1].any()


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1, 1], "weight 1 is -1"),
        ([1, 1, np.nan], "weight 2 is nan"),
        ([np.inf, 1, 1], "weight 0 is inf"),
        ([0, 0, 0], "all zero"),
        ([1, 1], "3 samples, but 2 weights"),
        ([], "3 samples, but 0 weights"),
        ([[1, 1, 1]], "a number for each sample"),
        ("even", "'balanced'"),
    ],
)
def test_invalid_weights_raise(weights, message):
    with pytest.raises(ValueError, match=message):
        make_indexed_dataset(3, weights=weights)


def test_balanced_weights_require_class_labels():
    with pytest.raises(dp.DataError, match="class labels"):
        dp.DataSet(np.arange(3), weights="balanced")
