"""`with_fields`, `select_classes` and `concat`."""

import pickle
import tracemalloc

import numpy as np
import pytest

import datapipe as dp
from datapipe.devices import cuda
from tests.fields.helpers import assert_batches_equal, make_dataset, make_values
from tests.helpers import assert_arrays_equal, make_random_array, to_numpy

IMAGES = make_random_array((6, 4, 4, 3))
ANIMALS = ["dog", "cat", "eel", "cat", "dog", "eel"]


def test_with_fields_gives_each_sample_of_a_subset_its_own_value(device):
    subset = dp.DataSet(IMAGES, ANIMALS, dtype="uint8", device=device).subset([4, 1, 4])
    x, y, weights = subset.with_fields(weight=[0.5, 1.5, 2.5])[:]
    assert_arrays_equal(x, IMAGES[[4, 1, 4]])
    assert (to_numpy(y).tolist(), to_numpy(weights).tolist()) == ([1, 0, 1], [0.5, 1.5, 2.5])


def test_with_fields_keeps_class_options_unless_the_label_is_replaced():
    data = dp.DataSet(IMAGES, ANIMALS, class_names=["eel", "dog", "cat", "emu"])
    extended = data.with_fields(weight=np.ones(6))
    assert (extended.class_names, extended.labels[0]) == (data.class_names, 1)
    assert data.with_fields(label=list("xyxyxy")).class_names == ("x", "y")
    with pytest.raises(dp.DataError, match="field 'weight' has 2 samples, but the data set has 6"):
        data.with_fields(weight=[1, 2])


def test_derived_data_sets_copy_no_pixels():
    data = dp.DataSet(np.zeros((100, 200, 200, 3), np.uint8), np.arange(100) % 4)
    tracemalloc.start()
    dp.concat([data.subset(slice(50)).with_fields(label=[0] * 50), data.select_classes([3, 1])])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 500_000


@pytest.mark.parametrize("classes", [["eel", "cat"], [2, 0], np.array([2, 0])])
def test_select_classes_renumbers_in_the_given_order(classes):
    data = dp.DataSet(IMAGES, ANIMALS, weights=np.arange(6.0), one_hot=True)
    selected = data.subset(slice(1, None)).select_classes(classes)
    assert (selected.class_names, selected.num_classes) == (("eel", "cat"), 2)
    assert selected.labels.tolist() == [[0, 1], [1, 0], [0, 1], [1, 0]]
    assert_arrays_equal(selected.raw_images, IMAGES[[1, 2, 3, 5]])


def test_select_classes_keeps_those_columns_of_multi_label_rows():
    data = dp.DataSet(IMAGES[:3], [[1, 1, 0], [0, 1, 0], [1, 0, 1]])
    assert data.select_classes([2, 0]).labels.tolist() == [[0, 1], [1, 1]]
    assert data.select_classes([1]).labels.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("classes", "message"),
    [(["emu"], "0 classes are named 'emu'"), ([3], "at most 2, got 3"), ([0, "cat"], "distinct")],
)
def test_select_classes_rejects_invalid_classes(classes, message):
    with pytest.raises(ValueError, match=message):
        dp.DataSet(IMAGES, ANIMALS).select_classes(classes)


@pytest.mark.parametrize("is_staged", [False, True])
@pytest.mark.parametrize("transforms", [[], [dp.RandomResizedCrop(4), dp.RandomAffine(9)]])
def test_concat_equals_a_data_set_of_the_joined_values(transforms, is_staged, device, monkeypatch):
    monkeypatch.setattr(cuda.CudaDevice, "has_free_memory", lambda self, size: not is_staged)
    first, second, rows = make_values(), make_values(9, seed=1), [8, 0, 3, 3]
    joined = {
        name: [*values, *(second[name][row] for row in rows)] for name, values in first.items()
    }
    options = {"seed": 3, "transforms": transforms}
    parts = dp.DataSet(first, **options), dp.DataSet(second, **options).subset(rows)
    data, expected = dp.concat(parts, device=device), dp.DataSet(joined, **options)
    assert data.state_dict() == expected.state_dict()
    np.testing.assert_allclose(data.stats(), expected.stats(), rtol=1e-12)
    for size in 10, 10, 10:
        assert_batches_equal(data.next_batch(size), expected.next_batch(size))
    assert_batches_equal(pickle.loads(pickle.dumps(data)).next_batch(4), expected.next_batch(4))


def test_concat_reads_mapped_files_ahead(tmp_path, monkeypatch):
    np.save(tmp_path / "images.npy", IMAGES)
    mapped = dp.DataSet(np.load(tmp_path / "images.npy", mmap_mode="r"), dtype="uint8")
    monkeypatch.setattr("datapipe.pipeline.executor.requires_disk_read", lambda *_: True)
    [batch] = dp.concat([mapped, mapped.subset([5])]).batches(7, shuffle=False)
    assert_arrays_equal(batch, IMAGES[[0, 1, 2, 3, 4, 5, 5]])


def test_concat_unifies_classes_by_name():
    second = dp.DataSet(IMAGES[:3], [1, 0, -1], class_names=["emu", "dog"])
    data = dp.concat([dp.DataSet(IMAGES, ANIMALS), second])
    assert data.class_names == ("cat", "dog", "eel", "emu")
    assert data.labels.tolist() == [1, 0, 2, 0, 1, 2, 1, 3, -1]


def test_concat_keeps_each_parts_truncation():
    parts = [dp.DataSet({"x": dp.Array([[1, 2, 3]], max_length=n)}) for n in (2, 4)]
    assert dp.concat(parts)[:]["x"].tolist() == [[1, 2, 0, 0], [1, 2, 3, 0]]


def test_concat_gives_evaluation_sets_the_training_recipe_and_joins_weights():
    train, validation = make_dataset(transforms=[dp.RandomCrop(4)]).split(0.5)
    assert "RandomCrop" in repr(dp.concat([validation, train]))
    parts = [dp.DataSet(IMAGES[:2], [n, n + 1], weights=[0, 1]) for n in (0, 2)]
    assert set(dp.concat(parts).next_batch(50)[1].tolist()) == {1, 3}


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (dp.DataSet(IMAGES), "data set 0 has the field 'label', but data set 1 lacks it"),
        (dp.DataSet(IMAGES[:, :3], ANIMALS), r"field 'image' is image \(4, 4, 3\) .* \(3, 4, 3\)"),
        (dp.DataSet(IMAGES / 255, ANIMALS), "field 'image' is .* uint8 .* float64 in data set 1"),
        (dp.DataSet(IMAGES, np.arange(6)), "field 'label' is .* with class names .* without"),
        (dp.DataSet(IMAGES, ANIMALS, transforms=[dp.RandomFlip()]), "pass transforms= to concat"),
        (dp.DataSet(IMAGES, ANIMALS, weights=np.ones(6)), "pass weights= to concat"),
        (dp.DataSet(IMAGES, ANIMALS, seed=0).shard(0, 2), "is a shard"),
    ],
)
def test_concat_rejects_data_sets_that_differ(other, message):
    with pytest.raises(ValueError, match=message):
        dp.concat([dp.DataSet(IMAGES, ANIMALS), other])


def test_concat_of_unsigned_and_signed_labels_gives_integers():
    parts = [dp.DataSet({"label": np.array([n], dtype)}) for n, dtype in [(1, "u8"), (-1, "i8")]]
    assert_arrays_equal(dp.concat(parts).labels, np.array([1, -1], np.int64))


@pytest.mark.parametrize(
    "labels",
    [np.ones((6, 4, 4), int), np.full((6, 3), 1 / 3), np.linspace(0, 2, 6)],
    ids=["masks", "soft labels", "regression targets"],
)
def test_select_classes_rejects_labels_that_are_not_classes(labels):
    with pytest.raises(dp.DataError, match="requires integer class indices or rows of 0 and 1"):
        dp.DataSet(IMAGES, labels).select_classes([0, 1])


def test_concat_compares_pad_values_exactly():
    parts = [dp.DataSet({"ids": dp.Array([[1], [2, 3]], n)}) for n in (10**6, 10**6 + 1)]
    with pytest.raises(dp.DataError, match=r"padded with 1000000 .* padded with 1000001"):
        dp.concat(parts)


def test_concat_of_ragged_and_dense_rows_suggests_max_length():
    with pytest.raises(dp.DataError, match=r"field 'ids'.*max_length="):
        dp.concat([dp.DataSet({"ids": [[1], [2, 3]]}), dp.DataSet({"ids": [[1, 2]]})])


@pytest.mark.parametrize("labels", [np.ones((6, 3), int), np.arange(6.0) % 3])
def test_with_fields_and_concat_keep_num_classes_of_rows_and_floats(labels):
    data = dp.DataSet(IMAGES, labels, num_classes=3)
    assert data.with_fields(weight=np.ones(6)).num_classes == 3
    assert dp.concat([data, data]).num_classes == 3
    assert data.with_fields(label=range(6)).num_classes == 6


def test_concat_of_small_subsets_allocates_nothing_for_their_other_rows():
    first, second = (dp.DataSet({"value": np.arange(10**6) * sign}) for sign in (1, -1))
    parts = [(first, second)[index % 2].subset([index, 999_999]) for index in range(20)]
    tracemalloc.start()
    joined = dp.concat(parts)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10**6
    expected = [row * (-1) ** index for index in range(20) for row in (index, 999_999)]
    assert joined[:]["value"].tolist() == joined._table.read_samples("value").tolist() == expected
    assert len(joined._table.columns["value"].segments) == 2
