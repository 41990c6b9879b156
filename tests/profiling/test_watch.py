"""Timing other loaders with `Stopwatch.watch`."""

import collections
import types

import numpy as np
import pytest

import datapipe as dp
from tests.helpers import import_optional_module

ROWS = np.zeros((5, 2))


def test_wait_time_excludes_step_time(clock):
    stopwatch = dp.Stopwatch()
    for _ in range(2):
        for batch in stopwatch.watch(clock.create_loader([1, 4, 2], ROWS)):
            assert batch is ROWS
            clock.advance(8)
        clock.advance(100)
    for epoch, lap in enumerate(stopwatch.laps):
        assert (lap.epoch, lap.seconds, lap.data_seconds, lap.samples) == (epoch, 31, 7, 15)
        assert (lap.median_wait, lap.worst_wait, lap.partial) == (2, 4, False)


@pytest.mark.parametrize(
    ("batch", "samples"),
    [
        ((ROWS, 1), 5),
        ([["a", "b"], ROWS], 5),
        ({"id": "a", "image": ROWS}, 5),
        (collections.namedtuple("Batch", "x")(ROWS), 5),
        (["a", "b", "c"], 3),
        ([], 0),
        ("text", 1),
        (np.float32(1), 1),
        (None, 1),
        (types.SimpleNamespace(shape="round"), 1),
        (types.SimpleNamespace(shape=(None, 2)), 1),
    ],
)
def test_sample_count_is_inferred_from_batch(batch, samples):
    stopwatch = dp.Stopwatch()
    list(stopwatch.watch([batch]))
    assert stopwatch.laps[0].samples == samples


def test_lap_is_partial_only_if_batches_remain():
    stopwatch = dp.Stopwatch()
    for batch_count in 2, 3, 0:
        list(zip(range(batch_count), stopwatch.watch("abc"), strict=False))
    list(stopwatch.watch([]))
    assert [(lap.epoch, lap.batches, lap.partial) for lap in stopwatch.laps] == [
        (0, 2, True),
        (0, 3, False),
    ]


def test_loader_exception_propagates():
    stopwatch = dp.Stopwatch()
    with pytest.raises(ZeroDivisionError):
        list(stopwatch.watch(1 // n for n in (1, 0)))
    assert [(lap.batches, lap.partial) for lap in stopwatch.laps] == [(1, True)]


def test_non_iterable_raises_type_error():
    with pytest.raises(TypeError, match="iteration, got 5"):
        dp.Stopwatch().watch(5)


def test_torch_data_loader_is_timed_and_attributes_are_forwarded(clock):
    torch, stopwatch = import_optional_module("torch"), dp.Stopwatch()

    class SlowDataset(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            clock.advance(1)
            return super().__getitem__(index)

    loader = stopwatch.watch(
        torch.utils.data.DataLoader(SlowDataset(torch.ones(10, 3), torch.arange(10)), 4)
    )
    assert (len(loader), loader.batch_size, len(loader.dataset)) == (3, 4, 10)
    assert "DataLoader" in repr(loader)
    for _ in range(2):
        assert torch.cat([y for _, y in loader]).tolist() == list(range(10))
    assert [(lap.batches, lap.samples, lap.data_seconds) for lap in stopwatch.laps] == [
        (3, 10, 10)
    ] * 2
