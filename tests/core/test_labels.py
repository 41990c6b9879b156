import numpy as np
import pytest

import datapipe as dp
from tests import reference
from tests.helpers import assert_arrays_equal, make_random_array


def make_labeled_dataset(labels, **options):
    return dp.DataSet(make_random_array(len(labels)), labels, **options)


@pytest.mark.parametrize(
    "labels",
    [
        [2, 0, 1],
        np.uint8([[2], [0], [1]]),
        np.array([2, 0, 1], ">i4"),
        np.array([2, 0, 1], object),
        ["c", "a", "b"],
        [[b"img10"], [b"img1"], [b"img2"]],
    ],
)
def test_class_labels_become_int64_indices_or_one_hot_rows(labels, device):
    data = make_labeled_dataset(labels, device=device)
    assert data.num_classes == 3
    assert_arrays_equal(data.labels, np.int64([2, 0, 1]))
    assert_arrays_equal(
        data.with_options(one_hot=True).labels, reference.encode_one_hot([2, 0, 1], 3)
    )


@pytest.mark.parametrize(
    "labels", [np.float32([0.5, -1]), np.float64([[1.5], [2]]), make_random_array((2, 3), "f2")]
)
def test_float_labels_are_returned_unchanged(labels, device):
    data = make_labeled_dataset(labels, device=device)
    assert_arrays_equal(data.labels, labels)
    assert data.num_classes is None


def test_integer_valued_floats_can_be_one_hot_encoded():
    assert_arrays_equal(
        make_labeled_dataset([1.0, 0.0], one_hot=True).labels, reference.encode_one_hot([1, 0], 2)
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.float64, bool])
def test_one_hot_rows_are_not_encoded_again(dtype):
    data = make_labeled_dataset(np.eye(3, dtype=dtype)[[2, 2]], one_hot=True)
    assert data.num_classes == 3
    assert_arrays_equal(data.labels, reference.encode_one_hot([2, 2], 3))


def test_unlabeled_batch_contains_only_images():
    data = dp.DataSet(make_random_array((4, 2)))
    assert (data.next_batch(3).shape, data.labels, data.num_classes) == ((3, 2), None, None)


def test_class_names_determine_the_indices_of_string_labels():
    data = make_labeled_dataset(["dog", "cat"], class_names=["dog", "bird", "cat"], one_hot=True)
    assert_arrays_equal(data.labels, reference.encode_one_hot([0, 2], 3))
    assert make_labeled_dataset(["10", "2"]).class_names == ("2", "10")


def test_negative_labels_are_preserved_without_one_hot():
    assert_arrays_equal(make_labeled_dataset([-100, 1], num_classes=2).labels, np.int64([-100, 1]))


def test_subset_validates_only_its_selected_labels():
    data = make_labeled_dataset([-1, 1, 0]).subset([1, 2]).with_options(one_hot=True)
    assert_arrays_equal(data.labels, reference.encode_one_hot([1, 0], 2))


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([0, -1], {}, "-1 of sample 1.*negative"),
        ([0, 1.5], {}, "1.5 of sample 1.*fractional"),
        ([0, np.nan], {}, "nan of sample 1.*finite"),
        ([0, 3], {"num_classes": 3}, "3 of sample 1.*too large"),
        ([0, 3], {"num_classes": 3, "one_hot": False}, "too large"),
        ([0, 10**12], {}, "largest label is 1000000000000"),
        (np.uint64([2**63]), {}, "int64"),
        ([[1, 1], [0, 1]], {}, "label 0 is neither"),
        ([[1, 0]], {"num_classes": 3}, "over 2 classes"),
        (["a", None], {}, "label 1 is None"),
        (["a", np.nan], {}, "label 1 is nan"),
        (["a", "b"], {"class_names": ["a"]}, "'b' is not in class_names"),
    ],
)
def test_invalid_labels_raise(labels, options, message):
    with pytest.raises(dp.DataError, match=message):
        make_labeled_dataset(labels, **{"one_hot": True, **options})


def test_mismatched_image_and_label_counts_raise():
    with pytest.raises(dp.DataError, match="3 images, but 2 labels"):
        dp.DataSet(make_random_array(3), [0, 1])
