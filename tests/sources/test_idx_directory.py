import numpy as np
import pytest

import datapipe as dp
from tests.helpers import assert_arrays_equal, make_random_array, write_idx

IMAGES = {"train": make_random_array((9, 5, 3)), "test": make_random_array((4, 5, 3), seed=1)}
LABELS = {"train": np.arange(9, dtype=np.uint8) + 40, "test": np.arange(4, dtype=np.uint8)}
DEFAULT_PATTERN = "{split}-{kind}-idx{axes}-ubyte"


def write_dataset(directory, pattern=DEFAULT_PATTERN, test_prefix="t10k", convert_case=str):
    for split, prefix in ("train", "train"), ("test", test_prefix):
        for kind, array in ("images", IMAGES[split]), ("labels", LABELS[split]):
            write_idx(
                directory / convert_case(pattern.format(split=prefix, kind=kind, axes=array.ndim)),
                array,
            )


@pytest.mark.parametrize(
    "patterns",
    [
        [DEFAULT_PATTERN + ".gz"],
        ["{split}-{kind}.idx{axes}-ubyte"],
        [DEFAULT_PATTERN, DEFAULT_PATTERN + ".gz"],
        ["MNIST/raw/" + DEFAULT_PATTERN],
        ["raw/" + DEFAULT_PATTERN + ".gz"],
        [DEFAULT_PATTERN + "/" + DEFAULT_PATTERN],
        [DEFAULT_PATTERN + "/" + DEFAULT_PATTERN, "{split}-{kind}.idx{axes}-ubyte"],
    ],
)
@pytest.mark.parametrize("test_prefix", ["t10k", "test"])
def test_common_filenames_load(patterns, test_prefix, tmp_path):
    for pattern in patterns:
        write_dataset(tmp_path, pattern, test_prefix)
    for split in IMAGES:
        data = dp.MnistDataSet(tmp_path, split)
        assert_arrays_equal(data.raw_images, IMAGES[split][..., None])
        assert_arrays_equal(data.raw_labels, LABELS[split])
        assert data.num_classes == 49


def test_uppercase_filenames_load(tmp_path):
    write_dataset(tmp_path, DEFAULT_PATTERN + ".gz", convert_case=str.upper)
    assert len(dp.MnistDataSet(tmp_path)) == 9


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("train-images-idx3-ubyte", LABELS["train"], "train-images.*swapped"),
        ("train-labels-idx1-ubyte", IMAGES["train"], "train-labels.*swapped"),
        ("train-labels-idx1-ubyte", LABELS["test"], "9 images.*train-labels.*4 labels"),
        ("train-images-idx3-ubyte.gz", IMAGES["train"][::-1], "contents differ"),
    ],
)
def test_inconsistent_files_are_rejected(name, array, message, tmp_path):
    write_dataset(tmp_path)
    write_idx(tmp_path / name, array)
    with pytest.raises(dp.DataError, match=message):
        dp.MnistDataSet(tmp_path)


def test_missing_file_error_lists_expected_names(tmp_path):
    write_dataset(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte").unlink()
    with pytest.raises(dp.DataError, match=r"no test labels.*t10k-labels-idx1-ubyte.*It contains"):
        dp.MnistDataSet(tmp_path, "test")
    with pytest.raises(dp.DataError, match="does not exist"):
        dp.MnistDataSet(tmp_path / "nowhere")


def test_several_data_sets_are_listed(tmp_path):
    write_dataset(tmp_path / "MNIST" / "raw")
    write_dataset(tmp_path / "FashionMNIST" / "raw")
    with pytest.raises(dp.DataError, match=r"several.*FashionMNIST.*MNIST"):
        dp.MnistDataSet(tmp_path)
