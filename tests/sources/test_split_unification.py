"""Split names, and the classes, channels and scale that all splits share."""

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import datapipe as dp
from tests.helpers import assert_arrays_equal, import_optional_module, make_random_array, write_idx
from tests.sources.files import (
    IMAGES,
    format_labels,
    format_pixel_csv,
    hugging_face_table,
    png,
    write,
    write_images,
    write_source,
)


def write_directory(root, split, images, labels):
    names = [f"{split}/{label}/{index}.png" for index, label in enumerate(labels)]
    return write_images(root, names, images) / split


def write_csv(root, split, images, labels):
    return write(root / f"{split}.csv", format_pixel_csv(images, label=labels))


def write_csv_with_sidecar(root, split, images, labels):
    write(root / f"{split}_labels.csv", "\n".join(["label", *labels]))
    return write(root / f"{split}_images.csv", format_pixel_csv(images))


def write_parquet(root, split, images, labels):
    table = pa.table({"image": list(map(png, images)), "label": labels})
    parquet.write_table(table, path := root / f"{split}-00000-of-00001.parquet")
    return path


def write_arrays(root, split, images, labels):
    np.save(root / f"y_{split}.npy", labels)
    np.save(path := root / f"x_{split}.npy", images)
    return path


def write_array_directory(root, split, images, labels):
    (root / split).mkdir()
    np.savez(root / split / "data.npz", images=images, labels=labels)
    return root / split


def write_pack(root, split, images, labels):
    dp.DataSet(images, labels).save(path := root / f"{split}.arrow")
    return path


WRITERS = pytest.mark.parametrize(
    "write_split",
    [
        write_directory,
        write_csv,
        write_csv_with_sidecar,
        write_parquet,
        write_arrays,
        write_array_directory,
        write_pack,
    ],
)


@WRITERS
def test_splits_share_classes_and_channels_by_name_and_by_path(write_split, tmp_path):
    write_split(tmp_path, "train", make_random_array((3, 5, 5, 3)), ["ant", "bee", "cat"])
    path = write_split(tmp_path, "test", IMAGES[:2], ["bee", "cat"])
    for data in dp.load(tmp_path, "test"), dp.load_splits(tmp_path).test, dp.load(path):
        assert (data.class_names, data.labels.tolist()) == (("ant", "bee", "cat"), [1, 2])
        assert_arrays_equal(data.raw_images, IMAGES[:2].repeat(3, axis=3))
        assert_arrays_equal(next(iter(data.batches(2)))[1], data.labels)


@WRITERS
def test_any_split_name_loads_and_shifts_no_class(write_split, tmp_path):
    splits = {"train": "b c", "test": "c", "test_ood": "a c", "train_extra": "b", "extra": "b c c"}
    for split, labels in splits.items():
        write_split(tmp_path, split, IMAGES[: len(labels.split())], labels.split())
    assert {split: format_labels(dp.load(tmp_path, split)) for split in splits} == splits
    assert dp.load(tmp_path, "test_ood").class_names == ("b", "c", "a")
    train, _, test = dp.load_splits(tmp_path)
    assert (train.class_names, format_labels(test)) == (("b", "c"), "c")
    assert sum("'test_ood'" in cause for cause in train.skipped.values()) == 1


@WRITERS
def test_qualified_split_is_not_the_test_split(write_split, tmp_path):
    for split in "train", "test_ood":
        write_split(tmp_path, split, IMAGES[:2], ["a", "b"])
    assert dp.load_splits(tmp_path).test is None
    with pytest.raises(dp.DataError, match="no test split, only train and test_ood"):
        dp.load(tmp_path, "test")


@WRITERS
def test_nonstandard_split_loaded_by_path_shares_classes(write_split, tmp_path):
    write_split(tmp_path, "train", IMAGES[:3], list("abc"))
    assert dp.load(write_split(tmp_path, "extra", IMAGES[:2], list("bc"))).labels.tolist() == [1, 2]
    assert dp.load(write_split(tmp_path, "other", IMAGES[:2], list("yz"))).labels.tolist() == [0, 1]


@pytest.mark.parametrize("pattern", ["seg_{0}/seg_{0}", "{0}/images"])
@pytest.mark.parametrize("split", ["test", "extra"])
def test_nested_split_directory_shares_classes(pattern, split, tmp_path):
    write_directory(tmp_path, pattern.format("train"), IMAGES, list("abc"))
    path = write_directory(tmp_path, pattern.format(split), IMAGES, list("bc"))
    assert dp.load(path).labels.tolist() == [1, 2]
    assert dp.load(path / "b").labels is None


@pytest.mark.parametrize(
    ("write_split", "train", "test"),
    [
        (write_csv, "2 3 4 J K Q", "2 3"),
        (write_csv, "2 3 4 J K Q", "4 5"),
        (write_csv, "2 3 4", "2 J Q"),
        (write_csv, "-1 0.5 2 x y", "0.5 2"),
        (write_csv_with_sidecar, "10 20 x y", "20"),
    ],
)
def test_numeric_labels_match_numeric_class_names(write_split, train, test, tmp_path):
    for split, labels in ("train", train.split()), ("test", test.split()):
        write_split(tmp_path, split, IMAGES[: len(labels)], labels)
    splits = dp.load_splits(tmp_path)
    assert (format_labels(splits.train), format_labels(splits.test)) == (train, test)
    assert splits.train.class_names == splits.test.class_names


@pytest.mark.parametrize("names", ["2 3 J", "10 20 30"])
def test_integers_that_could_be_names_or_indices_are_rejected(names, tmp_path):
    write_arrays(tmp_path, "train", IMAGES[:3], names.split())
    write_arrays(tmp_path, "test", IMAGES[:3], [0, 1, 2])
    with pytest.raises(dp.DataError, match=r"classes\.txt"):
        dp.load(tmp_path, "test")


@pytest.mark.parametrize("write_split", [write_directory, write_parquet])
def test_split_with_mixed_sizes_gives_classes_and_channels(write_split, tmp_path):
    images = [make_random_array((5, 5, 3)), make_random_array((6, 7, 3))]
    write_split(tmp_path, "train", images, ["a", "b"])
    write_split(tmp_path, "test", IMAGES[:1], ["b"])
    data = dp.load(tmp_path, "test")
    assert (data.raw_images.shape, data.labels.tolist()) == ((1, 5, 5, 3), [1])


def test_split_names_of_archives_columns_and_mappings(tmp_path):
    counts = {"train": 4, "test": 3, "test_ood": 2, "extra": 1}
    np.savez(tmp_path / "a.npz", **{f"x_{split}": IMAGES[:n] for split, n in counts.items()})
    row_splits = np.repeat(list(counts), list(counts.values()))
    np.savez(tmp_path / "b.npz", images=IMAGES[:10], split=row_splits)
    write(tmp_path / "c.csv", format_pixel_csv(IMAGES[:10], split=row_splits))
    tables = {split: pa.table({"image": list(map(png, IMAGES[:n]))}) for split, n in counts.items()}
    for source in tmp_path / "a.npz", tmp_path / "b.npz", tmp_path / "c.csv", tables:
        assert {split: len(dp.load(source, split)) for split in counts} == counts


@pytest.mark.filterwarnings("ignore")
def test_saved_dataset_split_loaded_by_path(tmp_path):
    datasets = import_optional_module("datasets")
    columns = {"train": ["a", "b"], "ood": ["b"]}
    datasets.DatasetDict(
        {
            split: datasets.Dataset.from_dict({"image": [png(IMAGES[0])] * len(y), "label": y})
            for split, y in columns.items()
        }
    ).save_to_disk(tmp_path)
    assert dp.load(tmp_path / "ood").labels.tolist() == [1]


def test_two_spellings_of_one_split_need_a_name(tmp_path):
    write_source(tmp_path, "train/a/1 val/a/1 dev/a/1 dev/a/2", {})
    with pytest.raises(dp.DataError, match="split= one of 'dev', 'val'"):
        dp.load_splits(tmp_path)
    assert len(dp.load(tmp_path, "dev")) == 2


def test_split_column_of_the_train_file_adds_a_validation_split(tmp_path):
    splits = ["train", "val", "train"]
    write(tmp_path / "train.csv", format_pixel_csv(IMAGES[:3], label=list("abc"), fold=splits))
    write(tmp_path / "test.csv", format_pixel_csv(IMAGES[:1], label=["c"]))
    assert list(map(format_labels, dp.load_splits(tmp_path))) == ["a c", "b", "c"]
    assert len(dp.load(tmp_path, annotations=False)) == 3


def test_class_label_beside_strings(tmp_path):
    parquet.write_table(hugging_face_table(), tmp_path / "test.parquet")
    write_parquet(tmp_path, "train", IMAGES[:2], ["c", "b"])
    assert dp.load(tmp_path).labels.tolist() == [2, 1]


def test_directory_named_train_among_classes(tmp_path):
    write_source(tmp_path, "bus/p/1 bus/q/1 train/p/1 train/q/1", {})
    for split in None, "train":
        with pytest.raises(dp.DataError, match="could be a split, or a class"):
            dp.load(tmp_path, split)
    assert format_labels(dp.load(tmp_path, label_column="folder")) == "bus bus train train"
    assert format_labels(dp.load(tmp_path / "train")) == "p q"


def test_skipped_class_keeps_its_index(tmp_path):
    write_source(tmp_path, "train/b/1 test/b/1", {"train/a/1.png": ""})
    train, _, test = dp.load_splits(tmp_path, on_error="skip")
    assert train.labels.tolist() == test.labels.tolist() == [1]


def test_cifar_10_and_100_are_two_data_sets(tmp_path):
    write(tmp_path / "data_batch_1.bin", bytes([1]) + bytes(3072))
    write(tmp_path / "batches.meta.txt", "a\nb")
    write(tmp_path / "train.bin", bytes([0, 2]) + bytes(3072))
    write(tmp_path / "fine_label_names.txt", "x\ny\nz")
    with pytest.raises(dp.DataError, match="several data sets"):
        dp.load(tmp_path)
    assert format_labels(dp.load(tmp_path, name="cifar10")) == "b"
    assert format_labels(dp.load(tmp_path, name="cifar-100")) == "z"


@pytest.mark.parametrize(
    "test_images", [IMAGES.astype("i8"), IMAGES.astype("f4"), IMAGES.astype("u2"), IMAGES / 255]
)
def test_splits_share_the_pixel_scale(test_images, tmp_path):
    np.savez(tmp_path / "a.npz", x_train=IMAGES, x_test=test_images)
    train, _, test = dp.load_splits(tmp_path)
    np.testing.assert_allclose(test.images, train.images, rtol=1e-6)


def test_idx_splits_share_the_pixel_scale(tmp_path):
    for split, dtype in ("train", "u1"), ("t10k", "i4"):
        write_idx(tmp_path / f"{split}-images-idx3-ubyte.gz", IMAGES[..., 0].astype(dtype))
    assert_arrays_equal(dp.load(tmp_path, "test", label_column=False).raw_images, IMAGES)


def test_byte_table_beside_unit_floats_is_scaled(tmp_path):
    write(tmp_path / "train.csv", format_pixel_csv(IMAGES / 255))
    write(tmp_path / "test.csv", format_pixel_csv(IMAGES))
    train, _, test = dp.load_splits(tmp_path)
    np.testing.assert_allclose(test.images, train.images, rtol=1e-6)


@pytest.mark.parametrize(
    ("test_images", "message"),
    [(IMAGES - 0.5, "differ in pixel scale"), (make_random_array((2, 5, 5, 4)), "channel counts")],
)
def test_incompatible_splits_are_rejected(test_images, message, tmp_path):
    np.savez(tmp_path / "a.npz", x_train=IMAGES, x_test=test_images)
    with pytest.raises(dp.DataError, match=message):
        dp.load_splits(tmp_path)


def test_binary_table_has_a_white_of_one_unless_another_split_is_brighter(tmp_path):
    write(tmp_path / "test.csv", format_pixel_csv(IMAGES % 2))
    assert_arrays_equal(dp.load(tmp_path).images, np.float32(IMAGES % 2))
    write(tmp_path / "train.csv", format_pixel_csv(IMAGES))
    assert_arrays_equal(dp.load(tmp_path, "test").raw_images, IMAGES % 2)
