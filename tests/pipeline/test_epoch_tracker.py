import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import reference
from tests.helpers import assert_arrays_equal, collect_epoch_labels, make_indexed_dataset, to_numpy
from tests.pipeline.helpers import AUGMENTATION_RECIPE, assert_same_batches, make_image_dataset


@given(
    sample_count=st.integers(1, 60),
    batch_sizes=st.lists(st.integers(1, 150), min_size=1, max_size=12),
)
def test_next_batch_continues_across_epochs(sample_count, batch_sizes, device):
    data = make_indexed_dataset(sample_count, seed=5, device=device)
    epochs = range(sum(batch_sizes) // sample_count + 1)
    expected = np.concatenate([reference.compute_order(sample_count, 5, epoch) for epoch in epochs])
    offset = 0
    for batch_size in batch_sizes:
        assert_arrays_equal(data.next_batch(batch_size)[1], expected[offset : offset + batch_size])
        offset += batch_size
        assert data.epochs_completed == offset // sample_count


@given(runs=st.lists(st.tuples(st.integers(1, 900), st.integers(1, 12)), min_size=1, max_size=8))
def test_batch_size_changes_across_chunks_preserve_the_order(runs):
    data = make_indexed_dataset(5000, 1024, seed=5)
    expected = np.concatenate([reference.compute_order(5000, 5, epoch) for epoch in range(18)])
    offset = 0
    for batch_size in (
        batch_size for batch_size, repeat_count in runs for _ in range(repeat_count)
    ):
        x, y = data.next_batch(batch_size)
        assert_arrays_equal(y, expected[offset : offset + batch_size])
        assert (x == reference.convert_pixels(data.raw_images[y])).all()
        offset += batch_size


@pytest.mark.parametrize(("drop_last", "batch_sizes"), [(False, [4, 4, 2]), (True, [4, 4])])
def test_each_pass_is_a_new_epoch(drop_last, batch_sizes, device):
    data = make_indexed_dataset(10, seed=1, device=device)
    batches = data.batches(4, drop_last=drop_last)
    assert len(batches) == len(batch_sizes)
    for epoch in range(3):
        labels = [to_numpy(y) for _, y in batches]
        assert list(map(len, labels)) == batch_sizes
        assert_arrays_equal(
            np.concatenate(labels), reference.compute_order(10, 1, epoch)[: sum(batch_sizes)]
        )
    assert data.epochs_completed == 3


def test_unshuffled_batches_are_in_stored_order(device):
    data = make_indexed_dataset(5, device=device)
    assert_arrays_equal(collect_epoch_labels(data, 2, shuffle=False), np.arange(5))
    assert_arrays_equal(data.next_batch(7, shuffle=False)[1], np.arange(7) % 5)


def test_disabling_shuffle_mid_epoch_returns_each_sample_once():
    data = make_indexed_dataset(10)
    labels = [*data.next_batch(4)[1], *data.next_batch(6, shuffle=False)[1]]
    assert sorted(labels) == list(range(10))


def test_pass_after_break_is_a_complete_new_epoch():
    data = make_indexed_dataset(10, seed=0)
    next(iter(data.batches(3)))
    assert_arrays_equal(collect_epoch_labels(data, 3), reference.compute_order(10, 0, 1))
    assert data.epochs_completed == 1


def test_concurrent_iterators_and_next_batch_use_separate_epochs(device):
    data = make_indexed_dataset(12, seed=0, device=device)
    batches = data.batches(3)
    steps = [(a, b, data.next_batch(3)) for a, b in zip(batches, batches, strict=True)]
    for epoch, epoch_batches in enumerate(zip(*steps, strict=True)):
        assert_arrays_equal(
            np.concatenate([to_numpy(y) for _, y in epoch_batches]),
            reference.compute_order(12, 0, epoch),
        )
    assert data.epochs_completed == 3


def test_validation_mid_epoch_does_not_change_training_batches():
    data, baseline = (make_image_dataset(seed=0, transforms=AUGMENTATION_RECIPE) for _ in range(2))
    for _ in range(2):
        batches = []
        for batch in data.batches(5):
            batches.append(batch)
            assert_arrays_equal(collect_epoch_labels(data, 4, shuffle=False), np.arange(23))
        assert_same_batches(batches, baseline.batches(5))


def test_unused_iterator_does_not_start_an_epoch(capsys):
    data = make_indexed_dataset(10, seed=0)
    iter(data.batches(3, progress=True))
    assert capsys.readouterr().err == ""
    assert_arrays_equal(
        collect_epoch_labels(data, 3, progress=True), reference.compute_order(10, 0, 0)
    )
    assert "4/4" in capsys.readouterr().err


def test_threads_receive_each_sample_of_an_epoch_once():
    data, label_batches = make_indexed_dataset(8000, 784), []

    def consume_batches():
        label_batches.extend([data.next_batch(10)[1].copy() for _ in range(200)])

    threads = [threading.Thread(target=consume_batches) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_arrays_equal(np.sort(np.concatenate(label_batches)), np.arange(8000))


def test_threads_receive_each_sample_once_per_epoch_when_batches_span_epochs():
    data, label_batches = make_indexed_dataset(101, seed=0), []

    def consume_batches(batch_size):
        label_batches.extend([data.next_batch(batch_size)[1] for _ in range(101)])

    threads = [
        threading.Thread(target=consume_batches, args=[batch_size]) for batch_size in (1, 2, 3, 7)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert np.bincount(np.concatenate(label_batches)).tolist() == [13] * 101
    assert data.epochs_completed == 13


@pytest.mark.parametrize(
    ("batch_size", "error"),
    [(0, ValueError), (-3, ValueError), (2.0, TypeError), (True, TypeError)],
)
@pytest.mark.parametrize("method", ["next_batch", "batches"])
def test_invalid_batch_size_raises(method, batch_size, error):
    with pytest.raises(error, match=f"batch_size.*{batch_size}"):
        getattr(make_indexed_dataset(5), method)(batch_size)


def test_drop_last_raises_if_no_batch_remains():
    with pytest.raises(ValueError, match="no batch of 6 from 5"):
        make_indexed_dataset(5).batches(6, drop_last=True)
