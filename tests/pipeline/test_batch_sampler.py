"""`batches(batch_sampler=...)`."""

import itertools
import json

import numpy as np
import pytest

import datapipe as dp
from tests.frameworks.libraries import import_keras
from tests.helpers import ROOT, import_optional_module, make_indexed_dataset, to_numpy
from tests.pipeline.helpers import (
    AUGMENTATION_RECIPE,
    assert_same_batches,
    copy_state,
    make_image_dataset,
)

INDEX_LISTS = [[3, 3, 3], [22], [0, 5, 9, 1], [7, 8], [4, 4]]


def make_dataset(seed=1, **options):
    return make_image_dataset(transforms=AUGMENTATION_RECIPE, seed=seed, **options)


def collect_labels(batches):
    return [to_numpy(y).tolist() for _, y in batches]


def test_batches_hold_the_indices_and_are_augmented_anew(device):
    data = make_dataset(device=device)
    batches = data.batches(batch_sampler=INDEX_LISTS)
    first, second = list(batches), list(batches)
    assert (collect_labels(first), len(batches), data.epochs_completed) == (INDEX_LISTS, 5, 2)
    assert len({to_numpy(x).tobytes() for x in [*first[0][0], *second[0][0]]}) > 4
    assert_same_batches(first, make_dataset().batches(batch_sampler=INDEX_LISTS))


def test_indices_count_samples_of_a_subset():
    batches = make_dataset().subset([9, 4, 2]).batches(batch_sampler=[np.array([2, 0])])
    assert collect_labels(batches) == [[2, 9]]


@pytest.mark.parametrize("wrap_sampler", [list, iter])
@pytest.mark.parametrize("step_count", [1, 4, 5])
def test_state_resumes_within_a_pass(step_count, wrap_sampler):
    def iterate_passes(data):
        for _ in range(3):
            yield from data.batches(batch_sampler=wrap_sampler(INDEX_LISTS))

    data = make_dataset()
    list(itertools.islice(batches := iterate_passes(data), step_count))
    resumed = iterate_passes(copy_state(make_dataset(seed=2), data))
    assert_same_batches(itertools.islice(resumed, 7), itertools.islice(batches, 7))


def test_version_2_state_resumes_at_the_recorded_batch():
    data = make_dataset(seed=2)
    data.load_state_dict(json.loads((ROOT / "tests/fixtures/state-v2.json").read_text()))
    expected = list(make_dataset().batches(batch_sampler=INDEX_LISTS))[2:]
    assert_same_batches(data.batches(batch_sampler=INDEX_LISTS), expected)


def test_resuming_with_other_indices_raises_until_the_epoch_is_skipped():
    data = make_dataset()
    next(iter(data.batches(batch_sampler=INDEX_LISTS)))
    batches = copy_state(make_dataset(), data).batches(batch_sampler=INDEX_LISTS[::-1])
    for _ in range(2):
        with pytest.raises(dp.DataError, match=r"other indices.* set_epoch\(1\)"):
            list(batches)
    batches.set_epoch(1)
    assert collect_labels(batches) == INDEX_LISTS[::-1]


def test_ranks_take_alternate_batches_and_stay_in_step():
    expected = list(make_dataset().batches(batch_sampler=INDEX_LISTS))
    for rank in range(2):
        shard = make_dataset().shard(rank, 2)
        batches = shard.batches(batch_sampler=INDEX_LISTS)
        assert len(batches) == 2
        assert_same_batches(batches, expected[rank:4:2])
        evaluation = shard.for_evaluation().batches(batch_sampler=INDEX_LISTS)
        assert (collect_labels(evaluation), len(evaluation)) == (INDEX_LISTS[rank::2], 3 - rank)


def test_set_epoch_reaches_torchs_sampler():
    torch_data = import_optional_module("torch.utils.data")
    sampler = torch_data.DistributedSampler(range(23), 1, 0)
    batch_sampler = torch_data.BatchSampler(sampler, 5, drop_last=False)
    batches = make_dataset().batches(batch_sampler=batch_sampler)
    batches.sampler.set_epoch(3)
    assert (sampler.epoch, collect_labels(batches)) == (3, list(batch_sampler))


def test_keras_reads_a_samplers_batches():
    import_keras()
    batches = make_dataset().batches(batch_sampler=INDEX_LISTS).keras()
    assert collect_labels(batches[index] for index in range(len(batches))) == INDEX_LISTS


@pytest.mark.parametrize(
    ("batch_sampler", "error", "message"),
    [
        ([[0], [1, 23]], IndexError, "index 23 in batch 1 is out of range for 23 samples"),
        ([[-1]], IndexError, "index -1 in batch 0"),
        ([0, 1], TypeError, "lists of integers, got 0"),
        ([[]], TypeError, "nonempty"),
        ([[0.5]], TypeError, "0.5"),
        (iter(()), ValueError, "generator is exhausted"),
        (5, TypeError, "iterable"),
    ],
)
def test_invalid_sampler_raises(batch_sampler, error, message):
    with pytest.raises(error, match=message):
        list(make_dataset().batches(batch_sampler=batch_sampler))


def test_sampler_rejects_other_ways_to_select_samples():
    with pytest.raises(ValueError, match="excludes batch_size"):
        make_dataset().batches(4, batch_sampler=INDEX_LISTS)
    with pytest.raises(ValueError, match="weights must be None"):
        make_indexed_dataset(3, weights="balanced").batches(batch_sampler=[[0]])
