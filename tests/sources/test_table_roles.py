"""The roles of a pixel table's columns, and rows that are not images."""

import numpy as np
import pyarrow as pa
import pytest

import datapipe as dp
from tests.helpers import MNIST, assert_arrays_equal, make_random_array
from tests.sources.files import (
    IMAGES,
    LABELS,
    assert_holds,
    format_csv,
    format_labels,
    format_pixel_csv,
    write,
    write_source,
)

TOKENS = make_random_array((40, 64), "u2")


def test_class_list_does_not_block_stored_labels(tmp_path):
    np.savez(tmp_path / "set.npz", x=IMAGES, y=LABELS)
    write(tmp_path / "labels.txt", "a\nb\nc")
    write(tmp_path / "classes.txt", "a\nb\nc")
    assert format_labels(dp.load(tmp_path).subset([2, 0])) == "c a"


@pytest.mark.parametrize("labels", [["a", "", "b"], ["a", "#N/A", "b"], [1.0, np.nan, 2.0]])
def test_missing_label_in_arrow_table_is_rejected(labels):
    with pytest.raises(dp.DataError, match=r"row 2 .* missing"):
        dp.load(pa.table({"image": IMAGES[:3].tolist(), "label": labels}))


def test_coordinates_beside_pixels_are_not_the_label(tmp_path):
    path = write(tmp_path / "a.csv", format_pixel_csv(IMAGES, x=LABELS, y=LABELS + 5, kind=LABELS))
    assert_holds(dp.load(path))
    write(path, format_pixel_csv(IMAGES, x=LABELS, y=LABELS + 5))
    with pytest.raises(dp.DataError, match="coordinates 'x', 'y'"):
        dp.load(path)


@pytest.mark.parametrize("is_first", [False, True])
def test_headerless_one_hot_columns(is_first, tmp_path):
    pixels, one_hot = make_random_array((12, 64)) % 2, np.eye(3, dtype=int)[LABELS]
    rows = np.hstack([one_hot, pixels] if is_first else [pixels, one_hot])
    write(tmp_path / "digits.data", format_csv(None, rows).replace(",", " "))
    data = dp.load(tmp_path)
    assert_arrays_equal(data.images, np.float32(pixels).reshape(12, 8, 8, 1))
    assert_arrays_equal(data.labels, LABELS)


def test_arbitrary_column_names_are_images_only_if_the_values_show_it(tmp_path):
    digits = dp.load(MNIST, "test").raw_images[:200, 2:26:3, 2:26:3]
    names = [first + second for first in "abcdefgh" for second in "stuvwxyz"]
    for pixels, shape in (
        (digits.reshape(200, 64), (8, 8, 1)),
        (make_random_array((200, 64)), (64,)),
    ):
        rows = np.column_stack([pixels, np.arange(200) % 3])
        data = dp.load(write(tmp_path / "set.tra", format_csv([*names, "class"], rows)))
        assert data.raw_images.shape[1:] == shape
        assert np.array_equal(data.raw_images.reshape(200, 64), pixels)


@pytest.mark.parametrize(
    "columns",
    [
        {"input_ids": TOKENS.tolist()},
        {"input_ids": (TOKENS % 200).tolist()},
        {"x": list(TOKENS)},
        {"x": list(np.int64(TOKENS % 200))},
        {"data": list(np.uint8(TOKENS % 4))},
        {"embedding": list(make_random_array((40, 64), "f4"))},
        {"image_embedding": list(make_random_array((40, 768), "f4"))},
        {"img_resnet": list(make_random_array((40, 64), "f4"))},
        {f"image_feature_{index}": TOKENS[:, index] for index in range(16)},
        {f"feature_{index}": TOKENS[:, index] % 200 for index in range(16)},
        {name: TOKENS[:, index] for index, name in enumerate(["age", "mass", "y1", "rate"])},
    ],
)
def test_rows_that_are_not_images_stay_flat_and_unscaled(columns):
    expected = np.float32(np.column_stack([np.array(column) for column in columns.values()]))
    assert_arrays_equal(dp.load(pa.table({**columns, "label": np.arange(40) % 2})).images, expected)


@pytest.mark.parametrize(
    "values", [TOKENS, TOKENS % 4, np.int64(TOKENS % 200), make_random_array((40, 64), "f4")]
)
def test_flat_arrays_are_images_only_with_image_shape(values, tmp_path):
    np.save(tmp_path / "x.npy", values)
    assert_arrays_equal(dp.load(tmp_path).images, np.float32(values))
    assert dp.load(tmp_path, image_shape=(8, 8)).images.shape == (40, 8, 8, 1)


def test_headerless_feature_table_needs_its_label_column(tmp_path):
    path = write(tmp_path / "a.csv", format_csv(None, make_random_array((20, 16), "f4")))
    with pytest.raises(dp.DataError, match=r"do not look like images.*label_column="):
        dp.load(path)
    assert dp.load(path, label_column=-1).images.shape == (20, 15)


def test_masks_and_split_indices_in_archives_and_tables_are_rejected(tmp_path):
    np.savez(tmp_path / "a.npz", images=IMAGES, masks=IMAGES)
    np.savez(tmp_path / "b.npz", images=IMAGES, train_idx=[0], test_idx=[1])
    table = pa.table({"image": IMAGES.tolist(), "mask": IMAGES.tolist()})
    for source, option, value in [
        (tmp_path / "a.npz", "masks", False),
        (tmp_path / "b.npz", "image_column", "images"),
        (table, "annotations", False),
    ]:
        with pytest.raises(dp.DataError, match=f"{option}={value!r}"):
            dp.load(source)
        assert_holds(dp.load(source, **{option: value}), labels=None)


def test_format_overrides_detection(tmp_path):
    write(tmp_path / "train.csv", format_pixel_csv(IMAGES[:2]))
    np.save(tmp_path / "x.npy", IMAGES[:3])
    with pytest.raises(dp.DataError, match="format="):
        dp.load(tmp_path)
    assert [len(dp.load(tmp_path, format=name)) for name in ("csv", "numpy")] == [2, 3]
    assert len(dp.load((tmp_path / "x.npy").rename(tmp_path / "x.bin"), format="numpy")) == 3
    with pytest.raises(ValueError, match=r"format must be one of .* got 'xls'"):
        dp.load(tmp_path, format="xls")


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\x89HDF\r\n\x1a\n", "HDF5"), (b"MATLAB 7.3", "MATLAB"), (b"7z\xbc\xaf\0\4", "binary")],
)
def test_binary_file_is_named_as_such(content, message, tmp_path):
    with pytest.raises(dp.DataError, match=message):
        dp.load(write(tmp_path / "set.data", content))


def test_header_with_a_missing_name(tmp_path):
    names = [first + second for first in "abcde" for second in "stuvw"]
    pixels, path = IMAGES.reshape(12, 25) // 128, tmp_path / "a.csv"
    for header, rows in [
        ([*names[1:], "class"], np.column_stack([pixels, LABELS])),
        (["class", *names[1:]], np.column_stack([LABELS, pixels])),
        (["class", *names], np.column_stack([range(1, 13), LABELS, pixels])),
    ]:
        data = dp.load(write(path, format_csv(header, rows)))
        assert np.array_equal(data.raw_images, pixels)
        assert_arrays_equal(data.labels, LABELS)
    with pytest.raises(dp.DataError, match="24 names for 25 columns"):
        dp.load(write(path, format_csv(names[1:], pixels)))


@pytest.mark.parametrize(("dtype", "divisor"), [("i8", 1), ("u1", 16), ("i4", 16)])
def test_flat_digits_are_images_in_any_integer_type(dtype, divisor, tmp_path):
    digits = dp.load(MNIST, "test").raw_images[:5] // divisor
    np.save(tmp_path / "x.npy", digits.reshape(5, -1).astype(dtype))
    assert np.array_equal(dp.load(tmp_path).raw_images, digits)


@pytest.mark.parametrize(
    ("name", "is_label"),
    [
        *((name, True) for name in ("true_label", "ClassName", "superclass", "label_id")),
        *((name, False) for name in ("labeler", "label_confidence", "classifier", "pred_label")),
    ],
)
def test_label_word_must_be_head_of_column_name(name, is_label, tmp_path):
    path = write(tmp_path / "a.csv", format_pixel_csv(IMAGES, site=LABELS + 5, **{name: LABELS}))
    if is_label:
        assert_holds(dp.load(path))
    else:
        with pytest.raises(dp.DataError, match="label_column= one of"):
            dp.load(path)


@pytest.mark.parametrize("name", ["pathology", "profile"])
def test_label_name_may_contain_file_word(name, tmp_path):
    assert_holds(dp.load(write(tmp_path / "a.csv", format_pixel_csv(IMAGES, **{name: LABELS}))))


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("image,labels\na.png,x|y\nb.png,y|z", "x|y y|z"),
        ("image,labels\na,x;y\nb,y;z", "x;y y;z"),
        ("a.png,x|y\nb.png,y|z", "x|y y|z"),
        ("a.png x,y\nb.png y,z", "x,y y,z"),
        ("image|labels\na|x,y\nb|y,z", "x,y y,z"),
    ],
)
def test_separator_within_cells_is_not_selected(table, expected, tmp_path):
    assert format_labels(dp.load(write_source(tmp_path, "a b", {"labels.csv": table}))) == expected


def test_cell_that_lists_several_classes_needs_label_column(tmp_path):
    path = write(tmp_path / "a.csv", format_pixel_csv(IMAGES[:2], label=["cat|dog", "cat"]))
    with pytest.raises(dp.DataError, match="lists several classes"):
        dp.load(path)
    assert format_labels(dp.load(path, label_column="label")) == "cat|dog cat"


FLAG_COLUMNS = [
    ({"train": [True, True, False, False]}, ["a b", None, "a b"]),
    ({"train": [1, 0, 0, 0], "val": [0, 1, 0, 0], "test": [0, 0, 1, 1]}, ["a", "b", "a b"]),
    ({"is_train": [1, 1, 0, 0], "is_val": [0, 0, 1, 0]}, ["a b", "a", "b"]),
]


@pytest.mark.parametrize("container", ["csv", "arrow", "sidecar"])
@pytest.mark.parametrize(("flags", "expected"), FLAG_COLUMNS)
def test_flag_columns_give_splits(container, flags, expected, tmp_path):
    columns, source = {"label": list("abab"), **flags}, tmp_path
    if container == "csv":
        write(tmp_path / "data.csv", format_pixel_csv(IMAGES[:4], **columns))
    elif container == "arrow":
        source = pa.table({"image": IMAGES[:4].tolist(), **columns})
    else:
        np.save(tmp_path / "images.npy", IMAGES[:4])
        write(tmp_path / "metadata.csv", format_csv(columns, zip(*columns.values(), strict=True)))
    assert list(map(format_labels, dp.load_splits(source))) == expected


def test_class_column_called_train_gives_no_splits(tmp_path):
    path = write(tmp_path / "a.csv", format_pixel_csv(IMAGES[:2], car=[1, 0], train=[0, 1]))
    assert format_labels(dp.load(path)) == "car train"


@pytest.mark.parametrize("name", ["nose_x", "leftEyeY", "face_x_min", "x_pos"])
def test_lone_coordinate_is_not_the_label(name, tmp_path):
    path = write(tmp_path / "a.csv", format_pixel_csv(IMAGES, **{name: LABELS}))
    write_source(tmp_path / "files", "a b", {"data.csv": f"file,{name}\na.png,3\nb.png,4"})
    for source in path, tmp_path / "files":
        with pytest.raises(dp.DataError, match=r"coordinates.*label_column="):
            dp.load(source)


@pytest.mark.parametrize("name", ["true_y", "y_true", "sex"])
def test_name_with_coordinate_letter_is_the_label(name, tmp_path):
    assert_holds(dp.load(write(tmp_path / "a.csv", format_pixel_csv(IMAGES, **{name: LABELS}))))


@pytest.mark.parametrize("name", ["sample.csv", "sample_submission.csv"])
def test_submission_template_does_not_label_pixel_table(name, tmp_path):
    path = write(tmp_path / "test.csv", format_pixel_csv(IMAGES[:2], id=[7, 8]))
    write(tmp_path / name, "id,label\n7,0\n8,0")
    assert dp.load(path).labels is None


@pytest.mark.parametrize("first_name", ["set", "split_1", "split"])
def test_split_columns_that_disagree_require_one_named_split(first_name, tmp_path):
    columns = {"label": [0, 1], "split_2": ["test", "train"], first_name: ["train", "test"]}
    path = write(tmp_path / "a.csv", format_pixel_csv(IMAGES[:2], **columns))
    if first_name == "split":
        assert dp.load(path, "test").labels.tolist() == [1]
    else:
        with pytest.raises(dp.DataError, match=r"split_2.*different splits: rename"):
            dp.load(path)


def test_full_width_split_name_is_the_same_split(tmp_path):
    full_width = "".join(chr(ord(letter) + 0xFEE0) for letter in "train")
    content = format_pixel_csv(IMAGES[:2], label=[0, 1], split=["train", full_width])
    assert dp.load(write(tmp_path / "a.csv", content)).labels.tolist() == [0, 1]


def test_second_split_column_is_not_the_label(tmp_path):
    content = format_pixel_csv(IMAGES[:2], set=["train", "val"], is_valid=[False, True])
    splits = dp.load_splits(write(tmp_path / "a.csv", content))
    assert list(map(format_labels, splits)) == ["none", "none", None]
