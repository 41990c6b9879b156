import numpy as np
import pytest

import datapipe as dp
from tests import reference
from tests.helpers import (
    assert_arrays_equal,
    collect_epoch_labels,
    make_indexed_dataset,
    make_random_array,
    to_numpy,
)


@pytest.mark.parametrize(
    "index",
    [[3, 0, 3], [-1], [], slice(None, None, -2), np.arange(10) % 3 == 0, np.uint8([9]), 4, -1],
)
def test_indexing_matches_numpy(index, device):
    data = make_indexed_dataset(10, 3, device=device)
    x, y = data[index]
    assert_arrays_equal(x, reference.convert_pixels(data.raw_images)[index])
    assert_arrays_equal(y, np.arange(10)[index])


@pytest.mark.parametrize("index", [10, [-11], np.uint64([2**64 - 1]), [True], [[1]]])
def test_invalid_indices_raise_index_error(index, device):
    with pytest.raises(IndexError):
        make_indexed_dataset(10, device=device)[index]


def test_nested_subsets_select_the_composed_indices(device):
    data = make_indexed_dataset(20, 3, seed=2, device=device)
    indices = np.arange(18, 0, -2)
    subset = data.subset(indices).subset(slice(1, None))
    row_indices = indices[1:].copy()
    indices[:] = 10**9
    assert len(subset) == subset.num_examples == 8
    assert_arrays_equal(subset.raw_images, data.raw_images[row_indices])
    assert_arrays_equal(subset[[0, -1]][1], row_indices[[0, -1]])
    assert_arrays_equal(
        collect_epoch_labels(subset, 3), row_indices[reference.compute_order(8, 2, 0)]
    )
    with pytest.raises(dp.DataError, match="empty"):
        data.subset([])


def test_with_options_shares_storage_and_does_not_modify_the_original():
    data = dp.DataSet(make_random_array((6, 2, 3)), np.arange(6))
    data.next_batch(6)
    derived = data.with_options(reshape=True, dtype=np.float16)
    assert np.shares_memory(derived.raw_images, data.raw_images)
    assert (derived.seed, derived.epochs_completed) == (data.seed, 0)
    assert_arrays_equal(
        derived.images, reference.convert_pixels(data.raw_images, "f2").reshape(6, 6)
    )
    assert data.images.shape == (6, 2, 3)


def test_generated_seed_reproduces_the_order():
    data = make_indexed_dataset(50)
    assert data.seed != make_indexed_dataset(50).seed
    assert_arrays_equal(
        collect_epoch_labels(data), collect_epoch_labels(make_indexed_dataset(50, seed=data.seed))
    )


def test_writing_to_a_batch_does_not_modify_the_dataset(device):
    data = make_indexed_dataset(8, 4, dtype="uint8", device=device)
    original_images = data.raw_images.copy()
    for array in (*data.next_batch(4, shuffle=False), *data[:]):
        array.fill(0)
    assert_arrays_equal(data.next_batch(4, shuffle=False)[0], original_images[4:])
    assert_arrays_equal(to_numpy(data.images), original_images)


@pytest.mark.parametrize("name", ["images", "labels", "raw_images", "raw_labels"])
def test_array_properties_are_read_only(name):
    with pytest.raises(ValueError, match="read-only"):
        getattr(make_indexed_dataset(3), name)[0] = 0


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"onehot": True}, TypeError),
        ({"one_hot": "False"}, TypeError),
        ({"reshape": (28, 28)}, TypeError),
        ({"class_names": "abc"}, TypeError),
        ({"seed": 1.5}, TypeError),
        ({"seed": -1}, ValueError),
        ({"dtype": "int32"}, ValueError),
        ({"device": "gpu"}, ValueError),
        ({"num_classes": 0}, ValueError),
        ({"num_classes": 3, "class_names": ["a"]}, ValueError),
    ],
)
def test_invalid_option_error_names_the_option(options, error):
    with pytest.raises(error, match=next(iter(options))):
        make_indexed_dataset(3, **options)
