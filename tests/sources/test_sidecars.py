"""Files beside the data: label tables, id and split arrays, and class maps."""

import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import datapipe as dp
from tests.sources.files import IMAGES, format_labels, format_pixel_csv, png, write, write_source

IDS, FILENAMES = [7, 3, 5], ["p.png", "q.png", "r.png"]
THREE, TWO = IMAGES[:3], IMAGES[:2]
ENCODED = list(map(png, THREE))
ONE_SPLIT = {"images.npy": THREE}
TWO_SPLITS = {"train_images.npy": THREE, "test_images.npy": TWO}


def write_files(root, files):
    for name, content in files.items():
        path = write(root / name, content if isinstance(content, str) else "")
        if path.suffix == ".parquet":
            parquet.write_table(pa.table(content), path)
        elif path.suffix == ".npz":
            np.savez(path, **content)
        elif path.suffix == ".npy":
            np.save(path, content)
    return root


def format_splits(root):
    return " / ".join(filter(None, map(format_labels, dp.load_splits(root))))


@pytest.mark.parametrize(
    ("files", "sidecar"),
    [
        ({"train.csv": format_pixel_csv(THREE, id=IDS)}, "id,label\n3,b\n9,z\n5,c\n07,a"),
        ({"train.csv": format_pixel_csv(THREE, id=IDS)}, "3,b\n5,c\n7,a"),
        ({"train.csv": format_pixel_csv(THREE, id=IDS)}, "label\na\nb\nc"),
        ({"train.csv": format_pixel_csv(THREE)}, "id,label\n1,a\n2,b\n3,c"),
        ({"train.csv": format_pixel_csv(THREE)}, "file,kind\nz.png,a\ny.png,b\nx.png,c"),
        ({"train.csv": format_pixel_csv(THREE, path=FILENAMES)}, "file,kind\nr,c\nq,b\np,a"),
        ({"train.csv": format_pixel_csv(THREE, sku=IDS)}, "sku,kind\n3,b\n5,c\n7,a"),
        ({"train.csv": format_pixel_csv(THREE, key=list("pqr"))}, "key,y\nq,b\nr,c\np,a"),
        (
            {"train.parquet": {"id": [0, 1, 2], "file_name": FILENAMES, "image": ENCODED}},
            ",file_name,label\n0,r.png,c\n1,q.png,b\n2,p.png,a",
        ),
        (
            {"train.parquet": {"image": [{"bytes": ENCODED[0], "path": n} for n in FILENAMES]}},
            "file_name,label\nr.png,c\nq.png,b\nimages/p.png,a",
        ),
        ({"train.npz": {"images": THREE, "ids": IDS}}, "id,label\n3,b\n5,c\n7,a"),
        ({"train.npz": {"x": THREE, "image_ids": IDS}}, "id,label\n3,b\n5,c\n7,a"),
        ({"train.npz": {"x": THREE, "filenames": FILENAMES}}, "file,y\nq.png,b\nr.png,c\np.png,a"),
        ({"train_x.npy": THREE, "train_image_ids.npy": IDS}, "id,label\n3,b\n5,c\n7,a"),
        ({"images.npy": THREE, "ids.npy": IDS}, "id,label\n3,b\n5,c\n7,a"),
    ],
)
def test_sidecar_joins_on_shared_key_or_else_by_position(files, sidecar, tmp_path):
    write_files(tmp_path, {**files, "train_labels.csv": sidecar})
    for _ in "read", "cached":
        assert format_labels(dp.load(tmp_path)) == "a b c"


@pytest.mark.parametrize(
    ("sidecar", "expected"),
    [
        ("species\na\nb\na", "a b a"),
        ("a\nb\na", "a b a"),
        (",0\n0,4\n1,5\n2,4", "4 5 4"),
        ("a,b\n0,1\n1,0\n0,1", "b a b"),
    ],
)
def test_sidecar_header_is_detected(sidecar, expected, tmp_path):
    write_files(
        tmp_path, {"train_images.csv": format_pixel_csv(THREE), "train_labels.csv": sidecar}
    )
    assert format_labels(dp.load(tmp_path)) == expected


@pytest.mark.parametrize(
    ("data_files", "name", "content", "expected"),
    [
        (ONE_SPLIT, "class_labels.csv", "label\na\nb\na", "a b a"),
        (ONE_SPLIT, "digit_labels.npy", [4, 5, 4], "4 5 4"),
        (ONE_SPLIT, "annotations/labels.csv", "label\na\nb\na", "a b a"),
        (ONE_SPLIT, "info.csv", "age,label\n1,a\n2,b\n3,a", "a b a"),
        (ONE_SPLIT, "classes.csv", "class\na\nb\na", "a b a"),
        ({"digits.npy": THREE}, "labels.npy", [4, 5, 4], "4 5 4"),
        (ONE_SPLIT, "classes.txt", "a\nb\nc", "none"),
        (ONE_SPLIT, "config.json", '{"a": 1, "b": 2, "c": 3}', "none"),
        (ONE_SPLIT, "metadata.json", '{"author": "x", "version": 1}', "none"),
        (ONE_SPLIT, "results.csv", "id,label\n1,a\n2,b\n3,a", "none"),
        (TWO_SPLITS, "my_model.csv", "id,label\n1,a\n2,b", "none / none"),
        (ONE_SPLIT, "history.csv", "epoch,loss\n0,3\n1,2\n2,1", "none"),
        (ONE_SPLIT, "scores.csv", "class,recall\na,1\nb,1", "none"),
        (ONE_SPLIT, "imagenet_labels.txt", "a\nb\nc\nd\ne\nf", "none"),
        ({**ONE_SPLIT, "y.npy": [1, 2, 3]}, "old_labels.csv", "label\n3\n3\n1", "1 2 3"),
        ({**ONE_SPLIT, "y.npy": [1, 2, 3]}, "split.npy", ["train", "test", "train"], "1 3 / 2"),
        ({**ONE_SPLIT, "y.npy": [1, 2, 3]}, "is_test.npy", [False, True, False], "1 3 / 2"),
        (TWO_SPLITS, "labels.csv", "label\na\nb\na", "a b a / none"),
        (TWO_SPLITS, "labels.npy", [4, 5], "none / 4 5"),
        (TWO_SPLITS, "labels/test.csv", "kind\na\nb", "none / a b"),
        (
            TWO_SPLITS,
            "meta.csv",
            "split,y\ntest,a\ntrain,b\nval,c\ntest,d\ntrain,e",
            "b e / c / a d",
        ),
        ({**TWO_SPLITS, "train_y.npy": [1, 2, 3]}, "test_ids.npy", [8, 9], "1 2 3 / none"),
        ({**TWO_SPLITS, "train_y.npy": [1, 2, 3]}, "test_ages.npy", [8, 9], "1 2 3 / none"),
        (
            {"train/x.npy": TWO, "test/x.npy": TWO},
            "train/labels.csv",
            "label\na\nb",
            "a b / none",
        ),
    ],
)
def test_file_beside_arrays_is_used_or_unrelated(data_files, name, content, expected, tmp_path):
    assert format_splits(write_files(tmp_path, {**data_files, name: content})) == expected


@pytest.mark.parametrize(
    ("columns", "sidecars", "message"),
    [
        ({}, {"train_labels.csv": "label\na\nb"}, "has 2 rows"),
        ({}, {"train_labels.csv": "a\nb\na\nb"}, "has 4 rows"),
        ({}, {"digit_labels.csv": "a\nb\na\nb"}, "has 4 rows"),
        ({}, {"split.npy": ["train", "val"]}, "has 2 rows"),
        ({}, {"train_labels.csv": "id,label\n2,a\n0,b\n1,c"}, "shuffled row numbers"),
        ({}, {"train_labels.csv": "label\na\n#N/A\nb"}, "row 2 .* missing"),
        ({}, {"a_labels.csv": "1\n1\n2", "b_labels.csv": "1\n2\n2"}, "contradicts"),
        ({}, {"labels.csv": "1\n1\n2", "test.csv": format_pixel_csv(THREE)}, "either of two"),
        ({"id": IDS}, {"train_labels.csv": "id,label\n7,a\n3,b\n4,c"}, "no row for the id '5'"),
        ({"id": IDS}, {"train_labels.csv": "id,label\n7,a\n3,b\n5,c\n5,a"}, "'5' twice"),
        ({"file": FILENAMES}, {"labels.csv": "file,y\nx,1\ny,2\nz,1"}, "no row for the id 'p.png'"),
        ({"label": list("abc")}, {"train_labels.csv": "label\na\nb\nb"}, "contradicts"),
    ],
)
def test_mismatched_sidecar_is_rejected(columns, sidecars, message, tmp_path):
    write_files(tmp_path, {"train_images.csv": format_pixel_csv(THREE, **columns), **sidecars})
    with pytest.raises(dp.DataError, match=message):
        dp.load(tmp_path)
    assert len(dp.load(tmp_path, annotations=False)) == 3


def test_sidecar_gives_splits_and_requested_column(tmp_path):
    metadata = "size,label,split\n1,a,train\n2,b,test\n3,c,train"
    assert (
        format_splits(write_files(tmp_path, {**ONE_SPLIT, "metadata.csv": metadata})) == "a c / b"
    )
    assert format_labels(dp.load(tmp_path, label_column="size")) == "1 3"


CLASS_MAPS = [
    ("classes.txt", "fox\ndog\ncat"),
    ("classes.txt", "1 dog\n0 fox\n2 cat"),
    ("classes.txt", "cat 2\ndog 1\nfox 0"),
    ("labels.txt", "0: fox\n1: dog\n2: cat"),
    ("meta/class_names.txt", "0\tfox\n1\tdog\n2\tcat"),
    ("classes.csv", "id,name\n2,cat\n1,dog\n0,fox"),
    ("label_map.csv", "wnid;name;index\nn1;fox;0\nn2;dog;1\nn3;cat;2"),
    ("categories.csv", "name\nfox\ndog\ncat"),
    ("id2label.json", json.dumps({"2": "cat", "1": "dog", "0": "fox"})),
    ("class_to_idx.json", json.dumps({"cat": 2, "dog": 1, "fox": 0})),
    ("class_names.npy", ["fox", "dog", "cat"]),
]


@pytest.mark.parametrize(("name", "content"), CLASS_MAPS)
def test_class_map_names_integer_labels(name, content, tmp_path):
    arrays = {"x.npy": IMAGES[:4], "y.npy": [0, 1, 2, 0], name: content}
    assert format_splits(write_files(tmp_path / "arrays", arrays)) == "fox dog cat fox"
    table = "file,label\na.png,0\nb.png,1\nc.png,2\nd.png,0"
    root = write_files(tmp_path / "images", {"test.csv": table, name: content})
    write_source(root, "train/cat/x train/dog/y train/fox/z test/a test/b test/c test/d", {})
    assert format_splits(root) == "cat dog fox / fox dog cat fox"


@pytest.mark.parametrize(
    ("content", "labels", "expected"),
    [
        ("1 dog\n2 cat", [1, 2], ("N/A", "dog", "cat")),
        ("20 km/h\n30 km/h", [0, 1], ("20 km/h", "30 km/h")),
        ("Class 1\nClass 2", [0, 1], ("Class 1", "Class 2")),
        ("tench, Tinca\ngoldfish", [0, 1], ("tench, Tinca", "goldfish")),
        ("a\nb\nc", [1, 2], None),
        ("a\nb", [0, 5], None),
    ],
)
def test_class_list_numbering(content, labels, expected, tmp_path):
    write_files(tmp_path, {"x.npy": TWO, "y.npy": labels, "classes.txt": content})
    assert dp.load(tmp_path).class_names == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [("Dog\nCat", "dog cat"), ("0 owl\n1 dog", "owl dog"), ("1 dog\n2 cat", None), ("x\ny", None)],
)
def test_class_map_must_fit_named_split(content, expected, tmp_path):
    files = {"train.npz": {"x": TWO, "y": ["cat", "dog"]}, "test.npz": {"x": TWO, "y": [0, 1]}}
    write_files(tmp_path, {**files, "classes.txt": content})
    if expected:
        assert format_splits(tmp_path) == f"cat dog / {expected}"
    else:
        with pytest.raises(dp.DataError, match="label_column=False"):
            dp.load(tmp_path, "test")


def test_class_names_in_archives_unify_splits(tmp_path):
    np.savez(tmp_path / "train.npz", x=TWO, y=[0, 1], class_names=["cat", "dog"])
    np.savez(tmp_path / "test.npz", x=TWO, y=[0, 0], classes=["dog"])
    assert dp.load(tmp_path, "test").labels.tolist() == [1, 1]
