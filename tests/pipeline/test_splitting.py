import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import datapipe as dp
from tests import reference
from tests.helpers import (
    assert_arrays_equal,
    collect_epoch_labels,
    make_indexed_dataset,
    make_random_array,
)


def get_sample_ids(data):
    return data.raw_images.ravel().tolist()


def make_class_sorted_dataset(class_sizes, **options):
    return dp.DataSet(
        np.arange(sum(class_sizes)), np.repeat(range(len(class_sizes)), class_sizes), **options
    )


@given(
    class_sizes=st.lists(st.integers(5, 40), min_size=2, max_size=6),
    fraction=st.floats(0.1, 0.9),
    stratify=st.booleans(),
)
def test_split_is_a_partition_with_the_requested_fraction(class_sizes, fraction, stratify):
    first, second = make_class_sorted_dataset(class_sizes).split(
        fraction, seed=1, stratify=stratify
    )
    assert len(first) == round(fraction * sum(class_sizes))
    assert sorted(get_sample_ids(first) + get_sample_ids(second)) == list(range(sum(class_sizes)))
    if stratify:
        expected_sizes = np.array(class_sizes) * len(first) / sum(class_sizes)
        assert (
            abs(np.bincount(first.labels, minlength=len(class_sizes)) - expected_sizes) < 1
        ).all()


def test_split_of_sorted_classes_is_approximately_balanced():
    _, second = make_class_sorted_dataset([1000] * 4).split(0.8, seed=0)
    assert (abs(np.bincount(second.labels, minlength=4) - 200) < 50).all()


def test_split_depends_only_on_its_seed_argument():
    data, other_data = (make_class_sorted_dataset([50, 50], seed=seed) for seed in (1, 2))
    other_data.next_batch(7)
    assert get_sample_ids(data.split(0.5, seed=3)[0]) == get_sample_ids(
        other_data.split(0.5, seed=3)[0]
    )
    assert get_sample_ids(data.split(0.5, seed=3)[0]) != get_sample_ids(data.split(0.5, seed=4)[0])


def test_nested_split_preserves_classes_and_weights():
    data = make_class_sorted_dataset([40, 40, 1], one_hot=True, weights=np.arange(81) % 2)
    part, _ = data.split(0.5, seed=0, stratify=True)
    first, second = part.split(0.5, seed=0, stratify=True)
    assert sorted(get_sample_ids(first) + get_sample_ids(second)) == get_sample_ids(part)
    x, y = first.next_batch(50)
    assert y.shape == second.next_batch(50)[1].shape == (50, 3)
    assert (x % 2 == 1).all()


def test_second_part_is_an_evaluation_set():
    options = {"transforms": [dp.RandomFlip(p=1)], "weights": np.arange(40) % 2, "seed": 0}
    first, second = dp.DataSet(make_random_array((40, 3, 3)), np.arange(40), **options).split(0.5)
    [(x, y)] = second.batches(20)
    assert_arrays_equal(x, second.images)
    assert_arrays_equal(y, second.labels)
    assert_arrays_equal(first.next_batch(20, shuffle=False)[0], first.images[:, :, ::-1])


def test_evaluation_set_is_unshuffled_until_a_random_option_is_set():
    data = dp.DataSet(make_random_array((40, 3, 3)), np.arange(40), seed=0).for_evaluation()
    derived = data.with_options(dtype="uint8"), data.subset(slice(9)), data.shard(1, 2)
    for dataset in data, pickle.loads(pickle.dumps(data)), *derived:
        assert_arrays_equal(collect_epoch_labels(dataset), dataset.labels)
    shuffled = collect_epoch_labels(data, shuffle=True)
    assert_arrays_equal(shuffled, reference.compute_order(40, 0, 0))
    assert_arrays_equal(
        collect_epoch_labels(data.with_options(transforms=[dp.RandomFlip()])), shuffled
    )
    assert set(collect_epoch_labels(data.with_options(weights=np.arange(40) == 3))) == {3}


def test_epoch_of_a_part_contains_exactly_its_samples(device):
    part, _ = make_indexed_dataset(30, device=device).split(0.4, seed=0)
    assert_arrays_equal(np.sort(collect_epoch_labels(part, 5)), part.raw_labels)


@pytest.mark.parametrize("fraction", [0, 1, -0.5, 80, float("nan"), 0.01, 0.99])
def test_invalid_fraction_raises(fraction):
    with pytest.raises(ValueError, match="fraction"):
        make_indexed_dataset(10).split(fraction, seed=0)


@pytest.mark.parametrize("labels", [None, np.linspace(0, 1, 10)])
def test_stratify_requires_class_labels(labels):
    with pytest.raises(dp.DataError, match="class labels"):
        dp.DataSet(np.arange(10), labels).split(0.5, seed=0, stratify=True)
