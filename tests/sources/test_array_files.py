"""The IDX family, NumPy's files and CIFAR."""

import os
import pickle

import numpy as np
import pytest

import datapipe as dp
from datapipe.sources import files
from datapipe.sources.formats import idx
from tests.helpers import assert_arrays_equal, make_random_array, write_idx
from tests.sources.files import IMAGES, LABELS, assert_holds, write

GRAY, BYTE_LABELS = IMAGES[..., 0], LABELS.astype(np.uint8)


def test_emnist_is_selected_by_name_and_transposed(tmp_path):
    for name, shift in ("letters", 1), ("digits", 0):
        write_idx(tmp_path / f"emnist-{name}-train-images-idx3-ubyte.gz", GRAY.transpose(0, 2, 1))
        write_idx(tmp_path / f"emnist-{name}-train-labels-idx1-ubyte.gz", BYTE_LABELS + shift)
    write(tmp_path / "emnist-letters-mapping.txt", "1 65 97\n2 66 98\n3 67 99\n")
    with pytest.raises(
        dp.DataError, match="several data sets: pass name= one of 'emnist-digits', 'emnist-letters'"
    ):
        dp.load(tmp_path)
    for data in (
        dp.load(tmp_path, name="letters"),
        dp.load(tmp_path / "emnist-letters-train-images-idx3-ubyte.gz"),
    ):
        assert_holds(data, labels=LABELS + 1)
        assert [data.class_names[label] for label in data.labels[:3]] == ["Aa", "Bb", "Cc"]


@pytest.mark.parametrize(
    ("images", "labels", "values"),
    [
        ("X_kannada_MNIST_test-idx3-ubyte.gz", "y_kannada_MNIST_test-idx1-ubyte.gz", BYTE_LABELS),
        (
            "qmnist-test-images-idx3-ubyte",
            "qmnist-test-labels-idx2-int.gz",
            np.int32(LABELS[:, None] + np.arange(8)),
        ),
    ],
)
def test_kannada_and_qmnist_files_load(images, labels, values, tmp_path):
    write_idx(tmp_path / images, GRAY)
    write_idx(tmp_path / labels, values)
    write(tmp_path / "batches.meta.txt", "a\nb\nc\nd\n\n")
    assert_holds(data := dp.load(tmp_path, "test"))
    assert data.class_names == ("a", "b", "c", "d")


def test_large_files_are_mapped_and_compressed_ones_have_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(idx, "MIN_MAPPED_BYTES", 100)
    monkeypatch.setattr(files, "MAX_BYTES_IN_MEMORY", 100)
    assert isinstance(idx.read_idx(write_idx(tmp_path / "plain", GRAY)).base, np.memmap)
    with pytest.raises(dp.DataError, match="300 bytes, above the limit"):
        idx.read_idx(write_idx(tmp_path / "zipped.gz", GRAY))


@pytest.mark.parametrize(
    "files",
    [
        {"mnist.npz": {"x_train": GRAY, "y_train": LABELS, "x_test": GRAY[:1], "y_test": [0]}},
        {"pathmnist.npz": {"train_images": GRAY, "train_labels": LABELS[:, None], "classes": [1]}},
        {"k-train-imgs.npz": {"arr_0": GRAY}, "k-train-labels.npz": {"arr_0": LABELS}},
        {"a.npz": {"x": GRAY, "y": LABELS, "x_test": GRAY[:1], "y_test": [0], "train_idx": [0]}},
        {"a.npz": {"Xtrain": IMAGES.transpose(1, 2, 3, 0), "ytrain": [LABELS], "label_names": [1]}},
        {"a.npz": {"images": GRAY, "labels": np.array([b"a", b"b", "é".encode()])[LABELS]}},
        {"data.npz": {"arr_0": GRAY, "arr_1": LABELS}},
        {"X.npy": GRAY.reshape(12, 25), "Y.npy": LABELS},
        {"train/images.npy": GRAY[:, None], "train/labels.npy": LABELS, "test/images.npy": GRAY},
    ],
)
def test_numpy_layouts_load(files, tmp_path):
    for name, content in files.items():
        write(tmp_path / name, b"")
        if name.endswith(".npz"):
            np.savez_compressed(tmp_path / name, **content)
        else:
            np.save(tmp_path / name, content)
    assert_holds(dp.load(tmp_path))
    assert_holds(dp.load(tmp_path / next(iter(files))))


def test_arrays_are_resized_like_files(tmp_path):
    np.save(tmp_path / "x.npy", GRAY.repeat(2, axis=2)[:, :, :9])
    assert_arrays_equal(
        dp.load(tmp_path, size=(5, 5)).raw_images, IMAGES.repeat(2, axis=2)[:, :, 2:7]
    )


class PickleSideEffect:
    def __init__(self, path):
        self._path = str(path)

    def __reduce__(self):
        return os.mkdir, (self._path,)


def test_pickles_do_not_run_code(tmp_path):
    side_effect = PickleSideEffect(tmp_path / "ran")
    np.save(tmp_path / "x.npy", np.array([[side_effect] * 4]))
    with pytest.raises(dp.DataError, match="pickled objects"):
        dp.load(tmp_path / "x.npy")
    with pytest.raises(dp.DataError, match=r"data_batch_1.*mkdir, which is not allowed"):
        dp.load(write(tmp_path / "data_batch_1", pickle.dumps({"data": side_effect})))
    assert not (tmp_path / "ran").exists()


PLANES = make_random_array((12, 3072))
CIFAR = PLANES.reshape(12, 3, 32, 32).transpose(0, 2, 3, 1)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_cifar_10_python_version_loads(protocol, tmp_path):
    for batch_number, rows in enumerate([slice(5), slice(5, 12)], 1):
        batch = {b"data": PLANES[rows], b"labels": list(LABELS[rows]), b"batch_label": b"x"}
        write(
            tmp_path / f"cifar-10-batches-py/data_batch_{batch_number}",
            pickle.dumps(batch, protocol),
        )
    write(
        tmp_path / "cifar-10-batches-py/batches.meta",
        pickle.dumps({b"label_names": [b"a", b"b", b"c"]}),
    )
    assert_holds(data := dp.load(tmp_path), CIFAR)
    assert data.class_names == ("a", "b", "c")


def test_cifar_100_loads_in_both_versions(tmp_path):
    write(
        tmp_path / "bin/train.bin",
        np.column_stack([BYTE_LABELS, BYTE_LABELS + 50, PLANES]).tobytes(),
    )
    write(tmp_path / "bin/coarse_label_names.txt", "a\nb\nc\n")
    batch = {
        "data": PLANES,
        "coarse_labels": LABELS.tolist(),
        "fine_labels": (LABELS + 50).tolist(),
    }
    write(tmp_path / "py/train", pickle.dumps(batch))
    write(tmp_path / "py/meta", pickle.dumps({"coarse_label_names": list("abc")}))
    for version in "bin", "py":
        assert_holds(dp.load(tmp_path / version), CIFAR, LABELS + 50)
        assert_holds(coarse := dp.load(tmp_path / version, label_column="coarse"), CIFAR)
        assert coarse.class_names == ("a", "b", "c")


def test_truncated_or_missing_cifar_batch_is_rejected(tmp_path):
    records = np.column_stack([BYTE_LABELS, PLANES]).tobytes()
    assert_holds(dp.load(write(tmp_path / "data_batch_1.bin", records).parent), CIFAR)
    with pytest.raises(dp.DataError, match=r"data_batch_3\.bin is truncated"):
        dp.load(write(tmp_path / "data_batch_3.bin", records[:-1]))
    with pytest.raises(dp.DataError, match="lacks batch 2"):
        dp.load(tmp_path)
