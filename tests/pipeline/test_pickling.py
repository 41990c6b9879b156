import copy
import multiprocessing
import operator
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import datapipe as dp
from tests.helpers import (
    MNIST,
    assert_arrays_equal,
    collect_epoch_labels,
    import_optional_module,
    make_indexed_dataset,
    make_random_array,
)
from tests.pipeline.helpers import (
    AUGMENTATION_RECIPE,
    MIXING_RECIPE,
    assert_same_batches,
    make_image_dataset,
)


def copy_with_pickle(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture
def mapped_images(tmp_path):
    np.save(tmp_path / "images.npy", make_random_array((200, 6, 6, 30)))
    return np.load(tmp_path / "images.npy", mmap_mode="r")


@pytest.mark.parametrize("copy_dataset", [copy_with_pickle, copy.copy, copy.deepcopy])
def test_copy_resumes_at_the_same_position(copy_dataset, device):
    full_dataset = make_image_dataset(
        seed=1, transforms=MIXING_RECIPE, weights="balanced", device=device
    )
    data = full_dataset.subset(slice(3, None)).shard(1, 2)
    data.next_batch(4)
    copied = copy_dataset(data)
    assert repr(copied) == repr(data)
    assert_same_batches([copied.next_batch(15)], [data.next_batch(15)])


def test_abandoned_pass_does_not_shorten_the_epoch_of_a_copy():
    data = make_indexed_dataset(10)
    next(iter(data.batches(3)))
    assert_arrays_equal(collect_epoch_labels(copy_with_pickle(data)), collect_epoch_labels(data))


def test_copy_preserves_class_names_dtype_and_generated_seed_flag():
    data = dp.DataSet(make_random_array((3, 2)), ["b", "a", "b"], dtype="bfloat16")
    copied = copy_with_pickle(data.batches(2)).dataset
    assert (copied.class_names, copied.labels.tolist()) == (("a", "b"), [1, 0, 1])
    assert copied.images.dtype.name == "bfloat16"
    with pytest.raises(ValueError, match="seed"):
        copied.shard(0, 2)


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_copy_preserves_subclass_and_framework(framework):
    import_optional_module(framework)
    data = dp.MnistDataSet(MNIST, "test", framework=framework)
    copied = copy_with_pickle(data)
    assert (type(copied), type(copied[0][0])) == (dp.MnistDataSet, type(data[0][0]))


@pytest.mark.parametrize("row_slice", [slice(None), slice(50, 150), slice(None, 20, -3)])
def test_memory_mapped_dataset_is_pickled_by_path(mapped_images, row_slice):
    copied = copy_with_pickle(dp.DataSet(mapped_images[row_slice]))
    assert len(pickle.dumps(copied)) < 2000
    assert_arrays_equal(copied.raw_images, mapped_images[row_slice])


def test_spawned_process_returns_the_same_batches(mapped_images):
    data = dp.DataSet(mapped_images, np.arange(200), transforms=AUGMENTATION_RECIPE)
    data.next_batch(7)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        child_batch = pool.submit(operator.methodcaller("next_batch", 9), data).result(100)
    assert_same_batches([child_batch], [data.next_batch(9)])


def test_replaced_file_invalidates_only_earlier_pickles(mapped_images, tmp_path):
    data = dp.DataSet(mapped_images)
    earlier_pickle = pickle.dumps(data)
    np.save(tmp_path / "other.npy", np.zeros(3))
    (tmp_path / "other.npy").replace(mapped_images.filename)
    with pytest.raises(dp.DataError, match=r"images\.npy was modified"):
        pickle.loads(earlier_pickle)
    assert_arrays_equal(copy_with_pickle(data).raw_images, mapped_images)


def test_copy_on_write_mapping_is_pickled_by_value(mapped_images):
    private_mapping = np.load(mapped_images.filename, mmap_mode="c")
    private_mapping[0] = 7
    assert_arrays_equal(copy_with_pickle(dp.DataSet(private_mapping)).raw_images, private_mapping)
