import collections
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import reference
from tests.helpers import (
    assert_arrays_equal,
    assert_uniform,
    collect_epoch_labels,
    make_indexed_dataset,
)


def generate_orders(size, epoch_count, seed=0):
    return (
        make_indexed_dataset(size, seed=seed)
        .next_batch(size * epoch_count)[1]
        .reshape(epoch_count, size)
    )


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 100, 65_537, 262_145])
def test_order_is_permutation_and_matches_reference(size, device):
    order = collect_epoch_labels(make_indexed_dataset(size, seed=7, device=device))
    assert_arrays_equal(np.sort(order), np.arange(size))
    assert_arrays_equal(order, reference.compute_order(size, 7, 0))


@given(size=st.integers(1, 3000), seed=st.integers(0, 2**64 - 1), batch_size=st.integers(1, 4000))
def test_order_depends_only_on_seed_and_epoch(size, seed, batch_size, device):
    data = make_indexed_dataset(size, seed=seed, device=device)
    for epoch in range(2):
        assert_arrays_equal(
            collect_epoch_labels(data, batch_size), reference.compute_order(size, seed, epoch)
        )


@pytest.mark.parametrize("size", [2, 3, 4, 5, 6])
def test_permutations_of_tiny_dataset_are_uniform(size):
    counts = collections.Counter(map(bytes, generate_orders(size, 20_000)))
    assert len(counts) == math.factorial(size)
    assert_uniform(list(counts.values()))


@pytest.mark.parametrize("size", [7, 9, 17, 33, 100])
def test_positions_and_adjacent_pairs_are_uniform(size):
    orders = generate_orders(size, 10_000)
    position_counts = np.bincount((orders * size + np.arange(size)).ravel())
    assert_uniform(position_counts, size * (size - 1))
    pair_counts = np.bincount(
        (orders[:, :-1] * size + orders[:, 1:]).ravel(), minlength=size * size
    )
    assert_uniform(pair_counts.reshape(size, size)[~np.eye(size, dtype=bool)])


@pytest.mark.parametrize("size", [10_000, 60_000, 65_537, 1_000_000])
def test_class_sorted_dataset_mixes_like_random_permutation(size):
    for order in generate_orders(size, 3):
        batches = (order * 10 // size)[: size - size % 100].reshape(-1, 100)
        counts = (batches[..., None] == np.arange(10)).sum(axis=1)
        assert_uniform(counts, 9 * (len(batches) - 1))
        for lag in 1, 2, 256, 1024:
            assert_uniform(np.bincount((order[lag:] - order[:-lag]) % size * 64 // size))


def test_adjacent_seeds_and_epochs_are_uncorrelated():
    orders = np.concatenate([generate_orders(2000, 4, seed) for seed in range(4)])
    correlation = np.corrcoef(orders)[~np.eye(16, dtype=bool)]
    assert abs(correlation).max() < 5 / math.sqrt(2000)
