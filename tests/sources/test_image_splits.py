"""Which directories, columns and lists split a set of image files, and which are unrelated."""

import pytest

import datapipe as dp
from tests.sources.files import format_csv, format_labels, write_source

CLASSES = "images/cat/a images/cat/b images/dog/c images/dog/d"
FLAT = "images/a images/b images/c images/d"
FILES = ["a.png", "b.png", "c.png", "d.png"]


def format_table(**columns):
    """Return a CSV table of `FILES`. Each column is a string of space-separated cells."""
    return format_csv(
        ["file", *columns], zip(FILES, *map(str.split, columns.values()), strict=True)
    )


def load_labels(root, images, tables):
    return list(map(format_labels, dp.load_splits(write_source(root, images, tables))))


@pytest.mark.parametrize(
    "names",
    [
        "freight_train passenger_train",
        "not_train train",
        "train train_station",
        "bad_test good_test",
        "bullet_train test_tube",
        "invalid valid",
    ],
)
def test_class_names_with_split_words_are_classes(names, tmp_path):
    images = " ".join(f"{name}/1" for name in names.split())
    assert load_labels(tmp_path, images, {}) == [names, None, None]


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        ("seg_train/1 seg_test/1 seg_pred/1", ["none", None, "none"]),
        ("train/1 train_extra/1", ["none", None, None]),
        ("train/1 test_shifted/1", ["none", None, None]),
        ("train/a/1 train/b/1 train_noisy/a/1", ["a b", None, None]),
        ("a/freight_train/1 a/toy_train/1 b/toy_train/1", ["a a b", None, None]),
    ],
)
def test_qualified_split_directories_are_splits(images, expected, tmp_path):
    assert load_labels(tmp_path, images, {}) == expected


@pytest.mark.parametrize("images", [CLASSES, FLAT])
@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"fold": "train test train test_ood"}, ["cat dog", None, "cat"]),
        ({"mode": "train test train other"}, ["cat dog", None, "cat"]),
        ({"group": "train holdout train holdout"}, ["cat dog", None, None]),
        ({"train": "True False True False"}, ["cat dog", None, "cat dog"]),
        ({"is_training_img": "1 0 1 0"}, ["cat dog", None, "cat dog"]),
        ({"for_validation": "no yes no no"}, ["cat dog dog", "cat", None]),
        ({"train": "1 0 1 0", "val": "0 1 0 0", "test": "0 0 0 1"}, ["cat dog", "cat", "dog"]),
        ({"mode": "train bus car bus"}, ["cat cat dog dog", None, None]),
        ({"valid": "1 1 1 0"}, ["cat cat dog dog", None, None]),
        ({"invalid": "0 0 0 1"}, ["cat cat dog dog", None, None]),
        ({"fold": "0 1 0 1"}, ["cat cat dog dog", None, None]),
    ],
)
def test_split_column_is_recognized(images, columns, expected, tmp_path):
    table = format_table(label="cat cat dog dog", **columns)
    assert load_labels(tmp_path, images, {"metadata.csv": table}) == expected


def test_class_column_named_train_is_not_a_split(tmp_path):
    table = format_table(bus="1 0 0 1", train="0 1 1 0")
    assert load_labels(tmp_path, FLAT, {"t.csv": table}) == ["bus train train bus", None, None]


@pytest.mark.parametrize(
    ("images", "tables", "expected"),
    [
        (
            CLASSES,
            {"splits/train/files.txt": "a\nc", "splits/test/files.txt": "b\nd"},
            ["cat dog", None, "cat dog"],
        ),
        (
            FLAT,
            {"train/labels.csv": "a,x\nb,y\nc,x", "test/labels.csv": "id,label\nd,y"},
            ["x y x", None, "y"],
        ),
        (CLASSES, {"test_examples.txt": "b"}, ["cat dog dog", None, None]),
        (CLASSES, {"eval/t.csv": "file,score\na,1\nb,2"}, ["cat cat dog dog", None, None]),
        (CLASSES, {"holdout.txt": "b\nd"}, ["cat dog", None, None]),
        ("train/x/a train/y/b train/y/c", {"held_out.txt": "c"}, ["x y", None, None]),
        (CLASSES, {"trainval.txt": "a\nb\nc", "test.txt": "d"}, ["cat cat dog", None, "dog"]),
        (
            CLASSES,
            {"list_eval_partition.txt": "a.png 0\nb.png 1\nc.png 0\nd.png 2"},
            ["cat dog", "cat", "dog"],
        ),
        (
            FLAT,
            {"train_list": "a.png x\nb.png y", "labels.test": "c.png,y\nd.png,x"},
            ["x y", None, "y x"],
        ),
        (FLAT, {"index.data": "a x\nb y\nc x\nd y"}, ["x y x y", None, None]),
        (
            "images/0034309 images/1025794 images/0056978",
            {
                "images_train.txt": "0034309\n1025794",
                "images_test.txt": "0056978",
                "images_variant_train.txt": "0034309 Boeing 717\n1025794 A300",
                "images_variant_test.txt": "0056978 A300",
            },
            ["Boeing 717 A300", None, "A300"],
        ),
    ],
)
def test_split_and_label_lists_are_used(images, tables, expected, tmp_path):
    assert load_labels(tmp_path, images, tables) == expected


@pytest.mark.parametrize(
    ("images", "tables", "message"),
    [
        ("training/1 testing/1 eating/1 running/1 sitting/1", {}, "label_column='folder'"),
        ("color_train/a/1 color_train/b/1 gray_train/a/1", {}, "only color_train and gray_train"),
        (CLASSES, {"train_10.txt": "a", "train_50.txt": "a\nc"}, "'train_10', 'train_50'"),
        (CLASSES, {"partition.txt": "a.png 0\nb.png 1\nc.png 0\nd.png 1"}, "only 0 and 1"),
        (CLASSES, {"splits.yaml": "train:\n- a.png\ntest:\n- b.png"}, "exported as CSV"),
        (CLASSES, {"t.csv": format_table(is_train="1 1 1 0", is_test="1 0 0 1")}, "row 1 .* one"),
        (CLASSES, {"t.csv": format_table(species="x y x y")}, "different labels"),
        ("part1/a part1/b part2/c part2/d", {"t.csv": format_table(pet="x y x y")}, "different"),
    ],
)
def test_ambiguous_splits_or_labels_are_rejected(images, tables, message, tmp_path):
    with pytest.raises(dp.DataError, match=message):
        dp.load(write_source(tmp_path, images, tables))


def test_list_of_unknown_purpose_requires_annotations(tmp_path):
    write_source(tmp_path, CLASSES, {"reserve.txt": "b.png"})
    with pytest.raises(dp.DataError, match=r"annotations='reserve\.txt'"):
        dp.load(tmp_path)
    assert format_labels(dp.load(tmp_path, annotations="reserve.txt")) == "cat dog dog"
    assert format_labels(dp.load(tmp_path, "reserve", annotations="reserve.txt")) == "cat"
    assert len(dp.load(tmp_path, annotations=False)) == 4


UNRELATED_TABLES = {
    "results.csv": format_table(predicted="dog cat dog dog", confidence="0.5 0.9 0.9 0.9"),
    "runs/test/model.csv": format_table(predicted_label="dog cat dog dog"),
    "test_results.csv": "file,pred\na.png,dog",
    "credits.csv": format_table(artist="x y x y", license="CC0 CC0 CC0 CC-BY"),
    "metadata.csv": format_table(license="CC0 CC-BY CC0 CC-BY") + "\nremoved.png,CC0",
    "info.csv": format_table(width="5 5 5 5", height="5 5 5 5"),
    "duplicates.csv": "first,second\na.png,b.png",
    "extra.txt": "\n".join(FILES),
    "corrupt.txt": "a.png",
    "files.txt": "\n".join(FILES),
    "MD5SUMS": "0f a.png\n1e b.png",
    "download.log": "got a.png\ngot b.png in 2 s",
    "README.md": "![](a.png)",
}


@pytest.mark.parametrize("name", UNRELATED_TABLES)
@pytest.mark.parametrize(("images", "expected"), [(CLASSES, "cat cat dog dog"), (FLAT, "none")])
def test_unrelated_table_that_names_images_is_ignored(name, images, expected, tmp_path):
    assert load_labels(tmp_path, images, {name: UNRELATED_TABLES[name]}) == [expected, None, None]


@pytest.mark.parametrize(
    "table",
    ["file,weather\ncat/1.png,sun\ncat/2.png,sun\ndog/1.png,sun", "file,weather\n1.png,sun"],
)
def test_attribute_table_does_not_contradict_class_directories(table, tmp_path):
    assert load_labels(tmp_path, "cat/1 cat/2 dog/1", {"t.csv": table})[0] == "cat cat dog"


@pytest.mark.parametrize("classes", ["b", "b c"])
@pytest.mark.parametrize("wrapper", ["images", "data/images", "test_images"])
def test_wrapper_directories_in_split_keep_labels(wrapper, classes, tmp_path):
    images = " ".join(f"test/{wrapper}/{name}/1" for name in classes.split())
    expected = ["a b c", None, classes]
    assert load_labels(tmp_path, f"train/a/1 train/b/1 train/c/1 {images}", {}) == expected
    data = dp.load(tmp_path / "test" / wrapper)
    assert (format_labels(data), data.class_names) == (classes, ("a", "b", "c"))


@pytest.mark.parametrize(
    "name", ["sample.csv", "sample_submission.csv", "SampleSub.csv", "results.csv"]
)
@pytest.mark.parametrize(
    ("images", "tables"),
    [
        ("train/cat/a train/dog/b", {}),
        ("train/a train/b", {"train.csv": "id,label\na,cat\nb,dog"}),
    ],
)
def test_submission_template_does_not_label_test_images(name, images, tables, tmp_path):
    tables = {**tables, name: "id,label\nc,cat\nd,cat"}
    assert load_labels(tmp_path, f"{images} test/c test/d", tables) == ["cat dog", None, "none"]
    assert format_labels(dp.load(tmp_path, "test", annotations=name)) == "cat cat"


def test_only_table_gives_labels_despite_template_name(tmp_path):
    assert (
        load_labels(tmp_path, FLAT, {"sample.csv": format_table(label="x y x y")})[0] == "x y x y"
    )


def test_label_word_in_file_name_identifies_numeric_table(tmp_path):
    write_source(tmp_path, "1 2 3 4 5", {"labels_final.csv": "1,x\n2,y\n2,y\n3,x"})
    assert format_labels(dp.load(tmp_path, on_error="skip")) == "x y x"
