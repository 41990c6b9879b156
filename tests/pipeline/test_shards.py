import os
import socket
import sys
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import datapipe as dp
from datapipe.devices.cpu import thread_pool
from datapipe.pipeline import distributed
from tests import reference
from tests.helpers import (
    assert_arrays_equal,
    collect_epoch_labels,
    import_optional_module,
    make_indexed_dataset,
)
from tests.pipeline.helpers import (
    AUGMENTATION_RECIPE,
    assert_same_batches,
    copy_state,
    make_image_dataset,
)


@pytest.fixture(autouse=True)
def _clear_launcher_environment(monkeypatch):
    for name in "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "DATAPIPE_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(thread_pool, "_local_rank_count", 1)


def create_shards(data, world_size):
    return [data.shard(rank, world_size) for rank in range(world_size)]


@given(sample_count=st.integers(5, 60), world_size=st.integers(2, 5), batch_size=st.integers(1, 9))
def test_ranks_partition_one_order(sample_count, world_size, batch_size, device):
    data = make_indexed_dataset(sample_count, seed=4, device=device)
    for rank, shard in enumerate(create_shards(data, world_size)):
        assert len(shard) == sample_count // world_size
        assert len(shard.batches(batch_size)) == -(-len(shard) // batch_size)
        for epoch in range(2):
            order = reference.compute_order(sample_count, 4, epoch)
            assert_arrays_equal(
                collect_epoch_labels(shard, batch_size),
                order[rank::world_size][: sample_count // world_size],
            )
        assert_arrays_equal(
            collect_epoch_labels(shard, batch_size, shuffle=False),
            np.arange(rank, sample_count, world_size),
        )


def test_dropped_sample_differs_between_epochs():
    shards = create_shards(make_indexed_dataset(21, seed=0), 2)
    dropped_labels = {
        210 - sum(collect_epoch_labels(shard).sum() for shard in shards) for _ in range(20)
    }
    assert len(dropped_labels) > 8


def test_unshuffled_shards_neither_drop_nor_repeat_samples():
    iterables = [
        shard.batches(10, shuffle=False)
        for shard in create_shards(make_indexed_dataset(21, seed=0), 2)
    ]
    assert [[len(y) for _, y in batches] for batches in iterables] == [[10, 1], [10]]
    assert list(map(len, iterables)) == [2, 1]


def test_augmentation_does_not_depend_on_the_rank():
    data = make_image_dataset(seed=0, transforms=AUGMENTATION_RECIPE)
    x, y = data.next_batch(21)
    for rank, shard in enumerate(create_shards(data, 3)):
        assert_same_batches([shard.next_batch(7)], [(x[rank::3], y[rank::3])])


@pytest.mark.parametrize("weights", [None, np.arange(47) % 3])
@pytest.mark.parametrize("step_count", range(1, 8))
@pytest.mark.parametrize("method", ["batches", "next_batch"])
def test_state_from_2_ranks_resumes_on_3_ranks(method, step_count, weights):
    data = make_indexed_dataset(47, seed=1, weights=weights)
    first_epoch, second_epoch = (collect_epoch_labels(data) for _ in range(2))
    saved_shards = create_shards(data, 2)
    for shard in saved_shards:
        iterator = iter(shard.batches(3))
        for _ in range(step_count):
            next(iterator) if method == "batches" else shard.next_batch(3)
        del iterator
    assert saved_shards[0].state_dict() == saved_shards[1].state_dict()
    remainder = first_epoch[6 * step_count :]
    for rank, shard in enumerate(
        create_shards(make_indexed_dataset(47, seed=9, weights=weights), 3)
    ):
        copy_state(shard, saved_shards[0])
        expected = np.concatenate(
            [remainder[rank::3][: len(remainder) // 3], second_epoch[rank:45:3]]
        )
        if method == "batches":
            assert_arrays_equal(
                np.concatenate([collect_epoch_labels(shard, 4) for _ in range(2)]), expected
            )
        else:
            assert_arrays_equal(shard.next_batch(len(expected))[1], expected)


def test_state_resumes_with_fewer_remaining_samples_than_ranks():
    data = make_indexed_dataset(10, seed=0)
    data.next_batch(8)
    next(iter(data.batches(8)))
    shard = copy_state(data.shard(1, 3), data)
    assert list(shard.batches(2)) == []
    assert_arrays_equal(shard.next_batch(3)[1], reference.compute_order(10, 0, 2)[1::3])


def test_shard_indexes_its_samples_but_stats_cover_all_samples():
    data = make_indexed_dataset(7, 4, seed=0)
    shard = data.shard(1, 2).with_options(seed=5)
    assert shard.labels.tolist() == shard.raw_labels.tolist() == shard[:][1].tolist() == [1, 3, 5]
    assert_arrays_equal(np.array(shard.stats()), data.stats())
    assert np.shares_memory(shard.raw_images, data.raw_images)
    for operation in shard.shard, lambda: shard.subset([0]), lambda: shard.split(0.5):
        with pytest.raises(ValueError, match="a shard already"):
            operation()


def test_rank_without_samples_raises_unless_the_pass_is_unshuffled():
    shard = make_indexed_dataset(2, seed=0).shard(2, 3)
    assert list(shard.batches(4, shuffle=False)) == []
    with pytest.raises(ValueError, match="fewer samples than ranks"):
        shard.batches(4)
    with pytest.raises(ValueError, match="none for rank 2"):
        shard.next_batch(4)


@pytest.mark.parametrize("arguments", [(2, 2), (-1, 2), (0, 0), (0, None), (None, 2), (0.0, 2)])
def test_invalid_rank_or_world_size_raises(arguments):
    with pytest.raises((ValueError, TypeError), match=r"rank|world_size"):
        make_indexed_dataset(5, seed=0).shard(*arguments)


def test_rank_defaults_to_the_environment_variables(monkeypatch):
    assert len(make_indexed_dataset(9).shard()) == 9
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(ValueError, match="RANK and WORLD_SIZE"):
        make_indexed_dataset(9, seed=0).shard()
    monkeypatch.setenv("RANK", "2")
    assert make_indexed_dataset(9, seed=0).shard().labels.tolist() == [2, 5, 8]
    assert make_indexed_dataset(9, seed=0).shard(0, 4).labels.tolist() == [0, 4, 8]


def test_shard_requires_a_seed_without_a_process_group():
    for unseeded in (
        make_indexed_dataset(9),
        make_indexed_dataset(9).with_options(reshape=True).subset([0, 1]),
    ):
        with pytest.raises(ValueError, match="seed"):
            unseeded.shard(0, 2)
    with pytest.raises(ValueError, match="seed"):
        make_indexed_dataset(9, seed=0).shard(0, 2).with_options(seed=None)


@pytest.fixture(params=["torch", "jax"])
def rank_0_overrides(request, monkeypatch):
    """Mock a group in which this process is rank 1 of 2.

    Return a dict of rank 0's gathered values, by index, that differ from this rank's.
    """
    overrides = {}

    def gather_values(local_values):
        return [
            [overrides.get(index, value) for index, value in enumerate(local_values)],
            list(local_values),
        ]

    def all_gather_object(output, local_values, group):
        output[:] = gather_values(local_values)

    if request.param == "torch":
        group = types.SimpleNamespace(
            is_available=lambda: True,
            is_initialized=lambda: True,
            get_rank=lambda: 1,
            get_world_size=lambda: 2,
            get_backend=lambda: "gloo",
            all_gather_object=all_gather_object,
        )
        monkeypatch.setitem(sys.modules, "torch.distributed", group)
        return overrides

    def gather_words(words):
        gathered = np.array(gather_values(words.view(np.uint64).tolist()), np.uint64)
        return jax.numpy.asarray(gathered.view(words.dtype))

    jax = import_optional_module("jax")
    multihost_utils = import_optional_module("jax.experimental.multihost_utils")
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(multihost_utils, "process_allgather", gather_words)
    return overrides


SEED_INDEX, FINGERPRINT_INDEX, HOST_INDEX = 0, 2, 3  # In the values of `synchronize_seed`.


def test_process_group_uses_the_seed_of_rank_0(rank_0_overrides):
    rank_0_overrides[SEED_INDEX] = 2**62 + 1
    assert_arrays_equal(
        collect_epoch_labels(make_indexed_dataset(10).shard()),
        reference.compute_order(10, 2**62 + 1, 0)[1::2],
    )
    with pytest.raises(ValueError, match="one seed"):
        make_indexed_dataset(10, seed=1).shard()


def test_process_group_rejects_different_datasets(rank_0_overrides):
    rank_0_overrides[FINGERPRINT_INDEX] = 1
    with pytest.raises(dp.DataError, match="different data sets"):
        make_indexed_dataset(10, seed=1).shard()


def test_ranks_on_one_host_divide_its_cores(rank_0_overrides, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(8), raising=False)
    make_indexed_dataset(10).shard()
    assert thread_pool.get_thread_limit() == 4
    rank_0_overrides[HOST_INDEX] = distributed._hash_value(f"not {socket.gethostname()}")
    make_indexed_dataset(10).shard()
    assert thread_pool.get_thread_limit() == 8
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "16")
    assert thread_pool.get_thread_limit() == 1
