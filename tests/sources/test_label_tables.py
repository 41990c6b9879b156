"""Tables that give the labels and splits of image files."""

import io
import json
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import datapipe as dp
from datapipe.sources.images import tree
from tests.helpers import assert_arrays_equal
from tests.sources.files import format_csv, format_labels, write, write_source

CLASSES = "cat/a cat/b dog/c dog/d"
FLAT = "images/a images/b images/c"


def encode_parquet(**columns):
    parquet.write_table(pa.table(columns), content := io.BytesIO())
    return content.getvalue()


def encode_workbook(*cells):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", "".join(f"<t>{cell}</t>" for cell in cells))
    return content.getvalue()


LABEL_TABLES = {
    "many.csv": format_csv(
        ["file", "label", *range(30)], [[n, y, *[1] * 30] for n, y in ["ax", "by", "cx"]]
    ),
    "other_suffix.csv": "file,label\na.jpg,x\nb.JPEG,y\nc.jpg,x",
    "meta/relative.csv": "path,label\n../images/a.png,x\n./images/b.png,y\nC:\\d\\images\\c.png,x",
    "dotted.csv": "image.name,class.label\na.png,x\nb.png,y\nc.png,x",
    "list.txt": "a.png x\nb.png   y\n\nc.png x\n",
    "stems.lst": "a x\nb y\nc x\n",
    "coordinates.csv": "file,x,y,kind\na.png,1,2,x\nb.png,3,4,y\nc.png,5,6,x",
    "quoted.csv": 'file,note,label\na.png,"one\ntwo, ""3""",x\nb.png,,y\nc.png,5" wide,x',
    "utf16.tsv": "file\tlabel\na.png\tx\nb.png\ty\nc.png\tx".encode("utf-16"),
    "columns.csv": "file, y, x\na.png, 0, 1\nb.png, 1, 0\nc.png, 0, 1",
    "mapping.json": json.dumps({"a.png": "x", "b.png": "y", "c.png": "x"}),
    "classes.json": json.dumps({"x": ["a", "c"], "y": ["b"]}),
    "records.json": json.dumps([{"image": n, "label": y} for n, y in ["ax", "by", "cx"]]),
    "metadata.parquet": encode_parquet(file_name=["a.png", "b.png", "c.png"], label=list("xyx")),
}


@pytest.mark.parametrize("name", LABEL_TABLES)
def test_label_table_format_is_read(name, tmp_path):
    write_source(tmp_path, FLAT, {name: LABEL_TABLES[name]})
    for _ in "read", "cached":
        assert format_labels(dp.load(tmp_path)) == "x y x"


UNRELATED_FILES = {
    "metrics.csv": format_csv(
        ["epoch", "loss", "top1", "top5"], [[n, 0.5, 1, 2] for n in range(4)]
    ),
    "train_log.csv": format_csv(["step", "a", "b", "c"], [[n, 0.5, 1, 2] for n in range(9)]),
    "ragged.csv": 'a,b\n1\n1,2,3\n"open',
    "binary.csv": bytes(range(256)),
    "README.txt": "Photos such as 0.png were taken\nin 2020, by us. See the license for terms.",
    "config.json": '{"rate": 0.1, "layers": [1, 2]}',
    "broken.json": "{",
    "results.parquet": encode_parquet(model=["a"], score=[0.5]),
    "budget.xlsx": encode_workbook("rent"),
    "sample_submission.csv": "id,label\n0.png,a\n1.png,a\n2.png,a\n3.png,a",
    "empty.txt": "",
}


@pytest.mark.parametrize("name", UNRELATED_FILES)
@pytest.mark.parametrize(
    ("images", "expected"), [("a/0 a/1 b/2 b/3", "a a b b"), ("0 1 2 3", "none")]
)
def test_unrelated_file_does_not_block_load(name, images, expected, tmp_path):
    write_source(tmp_path, images, {name: UNRELATED_FILES[name]})
    assert format_labels(dp.load(tmp_path)) == expected


@pytest.mark.parametrize(
    ("images", "tables", "expected"),
    [
        (
            CLASSES,
            {"m.csv": "file,Usage\na.png,Train\nb.png,val\nc.png,training\nd.png,test"},
            ["cat dog", "cat", "dog"],
        ),
        (
            CLASSES,
            {"m.csv": "path,is_valid\ncat/a,False\ncat/b,True\ndog/c,False\ndog/d,False"},
            ["cat dog dog", "cat", None],
        ),
        (
            "images/cat/1 images/cat/2 images/dog/1",
            {"meta/train.txt": "cat/1\ndog/1", "meta/test.txt": "cat/2"},
            ["cat dog", None, "cat"],
        ),
        (CLASSES, {"testing_list.txt": "dog/d.png"}, ["cat cat dog", None, "dog"]),
        (
            CLASSES,
            {"split.json": json.dumps({"train": [["a.png", 0], ["c.png", 1]], "val": ["b", "d"]})},
            ["cat dog", "cat dog", None],
        ),
        (
            FLAT,
            {"labels.csv": "id,label\na,x\nb,y\nc,z", "train.txt": "a\nb", "val.txt": "c"},
            ["x y", "z", None],
        ),
        (
            "train/cat/a train/dog/b train/dog/c test/cat/d",
            {"val.csv": "file,label\nc.png,dog"},
            ["cat dog", "dog", "cat"],
        ),
        (
            "train/cat/a train/dog/b val/c val/d",
            {"train.txt": "cat/a.png 1\ndog/b.png 0", "val.txt": "c.png 0\nd.png 1"},
            ["cat dog", "dog cat", None],
        ),
        (
            "train/cat/a train/dog/b val/c val/d",
            {"classes.txt": "dog\ncat", "val.txt": "c.png 0\nd.png 1"},
            ["cat dog", "dog cat", None],
        ),
        (
            "train/1 test/1",
            {"all.csv": "file,label,split\n1.png,x,train\n1.png,y,test"},
            ["x", None, "y"],
        ),
        ("cat/1 dog/1", {"t.csv": "file,label\n1.png,dog\n1.png,cat"}, ["cat dog", None, None]),
        ("cat/train/1 cat/test/1 dog/train/1", {}, ["cat dog", None, "cat"]),
        (
            CLASSES,
            {"t.csv": "file,caption\na,one\nb,two\nc,3\nd,4"},
            ["cat cat dog dog", None, None],
        ),
        (
            FLAT,
            {"labels.csv": "id,label\na,x\nb,y\nc,x", "notes.csv": "id,remark\na,dark\nb,blurred"},
            ["x y x", None, None],
        ),
        (
            "a b",
            {"t.txt": "a.png golden retriever\nb.png pug"},
            ["golden retriever pug", None, None],
        ),
    ],
)
def test_tables_assign_splits_and_labels(images, tables, expected, tmp_path):
    splits = dp.load_splits(write_source(tmp_path, images, tables))
    assert list(map(format_labels, splits)) == expected


@pytest.mark.parametrize(
    ("images", "tables", "message"),
    [
        (CLASSES, {"t.csv": "file,label\na,dog\nb,dog\nc,cat\nd,cat"}, "label_column=.*'folder'"),
        (CLASSES, {"t.csv": "file,n,kind\na,1,cat\nb,2,dog\nc,3,dog"}, "different labels"),
        ("0/a 1/b", {"t.csv": "file,label\na,1\nb,0"}, "different labels"),
        (CLASSES, {"train.txt": "a\nb\nc", "test.txt": "c\nd"}, "c.png is in the test split"),
        (CLASSES, {"train.txt": "a\nb", "test.txt": "c"}, "d.png: it has no row"),
        (CLASSES, {"t.csv": "file,split\na,train\nb,\nc,test\nd,test"}, "split in row 2"),
        (CLASSES, {"train_test_split.txt": "1 0\n2 1\n3 1\n4 0"}, "annotations="),
        (CLASSES, {"t.xlsx": encode_workbook("file", "a.png")}, "exported as CSV"),
        ("train/x/a test/x/b", {"t.csv": "file,split\na,test\nb,test"}, "directory of the train"),
        (FLAT, {"t.csv": "file,x,y\na,1,2\nb,3,4\nc,5,6"}, "coordinates"),
        (FLAT, {"t.csv": "file,class,x1,y1,x2,y2\n" + "a.png,k,1,2,3,4\n" * 2}, "boxes"),
        (FLAT, {"labels.csv": ""}, "has no rows"),
        (FLAT, {"t.csv": "id,split\na,train\nb,trian\nc,test"}, "'trian', but others say 'train'"),
        (FLAT, {"labels.txt": "x\ny\nx"}, "does not name the images"),
        (FLAT, {"imagelabels.mat": b"MATLAB 5.0"}, "exported as CSV"),
        (FLAT, {"t.csv": "file,label\na.png,x\nb.png,y,z\nc.png,x"}, "line 3 .* 3 cells"),
        (FLAT, {"t.jsonl": '{"file_name": "a.png", "objects": {"bbox": []}}'}, "lists or objects"),
        (FLAT, {"1.csv": "id,label\na,x\nb,x\nc,x", "2.csv": "id,label\na,y\nb,x"}, "second label"),
        ("train/a/1 train/b/2 val/3", {"val.txt": "3.png 2"}, "integer labels up to 2"),
        ("p/1 q/2", {"t.csv": "file,label\np/1.png,p\np/2.png,q\nq/2.png,p"}, "different labels"),
    ],
)
def test_ambiguous_or_contradictory_table_is_rejected(images, tables, message, tmp_path):
    with pytest.raises(dp.DataError, match=message):
        dp.load_splits(write_source(tmp_path, images, tables))


@pytest.mark.parametrize("cell", ["", "#N/A", "null", "NULL", "nan", "N/A", "NA", "None", "#REF!"])
def test_missing_label_is_not_a_class(cell, tmp_path):
    write_source(tmp_path, FLAT, {"t.csv": f"file,label\na,cat\nb,{cell}\nc,dog"})
    with pytest.raises(dp.DataError, match=r"b\.png: its label on line 3 .* missing"):
        dp.load(tmp_path)
    assert dp.load(tmp_path, on_error="skip").class_names == ("cat", "dog")


def test_options_resolve_ambiguous_tables(tmp_path):
    tables = {"1.csv": "id,kind,x,y\na,NA,1,2\nb,EU,3,4\nc,NA,5,6\nd,EU,7,8", "test.txt": "d"}
    write_source(tmp_path, CLASSES, tables)
    assert format_labels(dp.load(tmp_path, label_column="kind")) == "NA EU NA"
    assert format_labels(dp.load(tmp_path, label_column="folder")) == "cat cat dog"
    assert format_labels(dp.load(tmp_path, annotations=False)) == "cat cat dog dog"
    assert format_labels(dp.load(tmp_path, "test", annotations="test.txt")) == "dog"
    assert dp.load(tmp_path, "test", label_column=["x", "y"]).labels.tolist() == [[7, 8]]
    with pytest.raises(dp.DataError, match="label_column='breed' is not a column"):
        dp.load(tmp_path, label_column="breed")


def test_class_columns_are_multi_label_in_every_split_if_one_row_has_two(tmp_path):
    tables = {
        "train/_classes.csv": "filename,a,b,c\n1.png,1,0,1\n2.png,0,0,0",
        "test/_classes.csv": "filename,c,a\n1.png,1,0",
    }
    train, _, test = dp.load_splits(write_source(tmp_path, "train/1 train/2 test/1", tables))
    assert train.class_names == test.class_names == ("a", "b", "c")
    assert_arrays_equal(train.labels, np.float32([[1, 0, 1], [0, 0, 0]]))
    assert_arrays_equal(test.labels, np.float32([[0, 0, 1]]))


def test_edited_table_changes_the_cached_labels(tmp_path):
    write_source(tmp_path, "a b", {"t.csv": "id,label\na,x\nb,y"})
    dp.load(tmp_path)
    write(tmp_path / "t.csv", "id,label\na,y\nb,x")
    assert format_labels(dp.load(tmp_path)) == "y x"


def test_matching_equal_file_names_does_constant_work_for_each_row(tmp_path, monkeypatch):
    calls, normalize_path = [], tree._normalize_path
    monkeypatch.setattr(
        tree, "_normalize_path", lambda path: calls.append(path) or normalize_path(path)
    )
    images = [f"{tmp_path}/p{patient}/scan/1.png" for patient in range(5000)]
    index = tree.ImageIndex(tmp_path, images)
    for patient, image in enumerate(images):
        assert index.find_images(f"/elsewhere/p{patient}/scan/1.jpg", str(tmp_path)) == [image]
    assert len(calls) == 2 * len(images)
