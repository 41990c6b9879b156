"""The columns of tables, label tables and data frames as fields."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

import datapipe as dp
from tests.helpers import assert_arrays_equal, import_optional_module, make_random_array
from tests.sources.files import (
    IMAGES,
    LABELS,
    format_pixel_csv,
    hugging_face_table,
    png,
    write,
    write_images,
)


def read_field(data, name):
    [values] = data.with_options(fields=(name,)).next_batch(len(data), shuffle=False)
    return values


def read_list(data, name):
    return np.asarray(read_field(data, name)).tolist()


@pytest.mark.parametrize("save", [parquet.write_table, feather.write_feather, None])
def test_every_column_type_survives_cache_pickling_and_source_removal(save, tmp_path):
    tensors = make_random_array((12, 2, 3), "u1")
    extra = {
        "weight": np.linspace(0, 1, 12, dtype="f4"),
        "city": pa.array(["Oslo", "Bern"] * 6).dictionary_encode(),
        "tokens": pa.array([range(n) for n in range(12)], pa.list_(pa.int16())),
        "pose": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors),
        "other": [png(image) for image in IMAGES[::-1]],
        "gap": [1] * 11 + [None],
        "day": pa.array(range(12), pa.int32()).cast(pa.date32()),
    }
    source = hugging_face_table()
    for name, values in extra.items():
        source = source.append_column(name, [values])
    if save:
        save(source, source := tmp_path / "table")
        dp.load(source)
    data = dp.load(source)
    if save:
        source.unlink()
    data = pickle.loads(pickle.dumps(data))
    assert_arrays_equal(read_field(data, "weight"), extra["weight"])
    assert_arrays_equal(read_field(data, "pose"), tensors)
    assert read_field(data, "city") == ["Oslo", "Bern"] * 6
    assert read_field(data, "tokens").dtype == np.int16
    assert read_list(data, "tokens_length") == list(range(12))
    assert np.allclose(read_field(data, "other"), IMAGES[::-1] / 255)
    assert read_list(data, "kind") == LABELS.tolist()
    assert data.schema["kind"].class_names == ("a", "b", "c")
    with pytest.raises(dp.DataError, match=r"'gap' in row 12 .* missing"):
        read_field(data, "gap")
    with pytest.raises(dp.DataError, match=r"'day' in row 1 .* date32"):
        read_field(data, "day")


def test_skipped_rows_keep_columns_and_paths_aligned(tmp_path):
    files = [png(IMAGES[0]), b"junk", png(IMAGES[2])]
    cells = [{"bytes": file, "path": f"{n}.png"} for n, file in enumerate(files)]
    table = pa.table({"img": cells, "label": [0, 1, 0], "age": [10, None, 30]})
    parquet.write_table(table, path := tmp_path / "set.parquet")
    data = dp.load(path, on_error="skip", size=3)
    assert (read_list(data, "age"), data.paths) == ([10, 30], ("0.png", "2.png"))
    assert_arrays_equal(read_field(data, "img"), read_field(data, "image"))


def test_split_column_selects_rows_and_ignores_nulls_of_other_splits(tmp_path):
    path = write(tmp_path / "a.csv", "age,income,split\n1,5,train\n2,,test\n3,7,train\n")
    train = dp.load(path, fields=("age", "income"))
    assert (read_list(train, "income"), train.split_names) == ([5, 7], ("train", "test"))
    with pytest.raises(dp.DataError, match="'income' in row 2"):
        dp.load(path, "test", fields=("income",))


def test_dtypes_agree_across_csv_splits(tmp_path):
    write(tmp_path / "train.csv", "age,code,town\n1,7,a\n2,8,b\n")
    write(tmp_path / "test.csv", "age,code,town\n1.5,x,c\n")
    train, _, test = dp.load_splits(tmp_path)
    assert train.schema == test.schema
    assert_arrays_equal(read_field(train, "age"), np.array([1.0, 2.0]))
    assert read_field(dp.load(tmp_path / "train.csv"), "code") == ["7", "8"]


def test_class_label_columns_are_unified_across_splits():
    def create_table(names):
        features = {"info": {"features": {"kind": {"names": names}}}}
        return pa.table({"kind": [0, 1]}, metadata={"huggingface": json.dumps(features)})

    tables = {"train": create_table(["a", "b"]), "test": create_table(["c", "a"])}
    test = dp.load(tables, "test", fields=("kind",))
    assert (read_list(test, "kind"), test.class_names) == ([2, 0], ("a", "b", "c"))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", " +2"], [1, 2]),
        (["0,5", "1e3"], [0.5, 1000.0]),
        (["007", "12"], ["007", "12"]),
        (["1" * 30, "2"], ["1" * 30, "2"]),
        (["TRUE", "false"], [True, False]),
        (["[1, 2]", "[3, 4]"], [[1, 2], [3, 4]]),
        (["café", "None"], ["café", "None"]),
        (["2024-01-02", "1.2.3"], ["2024-01-02", "1.2.3"]),
        (["1", "1.500,5"], "row 2 .* formatted number"),
        (["(3.5)", "1"], "row 1 .* formatted number"),
        (["1", "NA"], "row 2 .* missing"),
        (["1,234", "5"], "row 1 .* thousands"),
        (["1", "2", "3", "4", "five"], "row 5 .* 'five'"),
    ],
)
def test_csv_cell_types_are_inferred(cells, expected, tmp_path):
    text = "value;town\n" + "".join(f"{cell};a\n" for cell in cells)
    path = write(tmp_path / "a.csv", text.encode("cp1252"))
    if isinstance(expected, str):
        with pytest.raises(dp.DataError, match=expected):
            dp.load(path, fields=("value",))
    else:
        assert repr(read_list(dp.load(path, fields=("value",)), "value")) == repr(expected)


def test_features_that_became_the_image_keep_their_exact_values(tmp_path):
    data = dp.load(
        write(tmp_path / "a.csv", "a,b,c,species\n0.1,2,3,x\n0.7,5,6,y\n"), label_column=3
    )
    assert data.raw_images.shape == (2, 3)
    assert (read_list(data, "a"), read_list(data, "species")) == ([0.1, 0.7], ["x", "y"])


@pytest.mark.parametrize(
    ("name", "shape"), [("a.csv", None), ("a.csv", (3, 5, 5)), ("emnist-digits-train.csv", None)]
)
def test_pixel_columns_are_fields_but_are_stored_once(name, shape, tmp_path):
    pixels = make_random_array((12, 75))
    path = write(tmp_path / name, format_pixel_csv(pixels, label=LABELS, id=range(5, 17)))
    data = dp.load(path, image_shape=shape)
    assert_arrays_equal(read_field(data, "pixel31"), pixels[:, 31].astype(np.int64))
    assert list(data.schema) == ["image", "label", "id"]


def test_label_tables_give_fields_without_a_label(tmp_path):
    write_images(tmp_path, ["1.png", "2.png", "3.png"])
    write(tmp_path / "labels.csv", "file,age,height\n3.png,30,1.5\n1.png,10,2\n2.png,20,1\n")
    write(tmp_path / "metadata.csv", "file,caption\n2.png,b\n1.png,a\n3.png,c\n")
    for _ in "decoded", "cached":
        data = dp.load(tmp_path, fields=("image", "age", "caption"))
        assert data.next_batch(3, shuffle=False)[1].tolist() == [10, 20, 30]
        assert read_field(data, "caption") == ["a", "b", "c"]
        assert data.paths == tuple(str(tmp_path / f"{n}.png") for n in (1, 2, 3))


def test_label_tables_of_splits_share_dtypes_and_report_absent_rows(tmp_path):
    write_images(tmp_path, ["train/a/1.png", "train/b/2.png", "test/a/3.png", "test/b/4.png"])
    parquet.write_table(
        pa.table({"file": ["2.png", "1.png"], "age": pa.array([2, 1], pa.int8())}),
        tmp_path / "train.parquet",
    )
    write(tmp_path / "test.csv", "file,age\n3.png,0.5\n")
    train, _, test = dp.load_splits(tmp_path)
    assert_arrays_equal(read_field(train, "age"), np.array([1.0, 2.0]))
    with pytest.raises(dp.DataError, match=r"no row for sample 1, .*'age'"):
        read_field(test, "age")


@pytest.mark.parametrize("label_name", ["label", "height"])
def test_sidecar_columns_are_joined_on_ids(label_name, tmp_path):
    np.savez(tmp_path / "train.npz", images=IMAGES[:3], ids=[7, 8, 9])
    write(tmp_path / "train_labels.csv", f"id,{label_name},age\n9,0,90\n7,1,70\n8,0,80\n")
    assert read_list(dp.load(tmp_path, fields=("image", "age")), "age") == [70, 80, 90]


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_data_frame_gives_dict_batches(library):
    columns = {
        "age": np.array([200, 3], "u1"),
        "name": ["a", "b"],
        "tokens": [[1], [2, 3]],
        "label": ["dog", "cat"],
    }
    data = dp.load(pytest.importorskip(library).DataFrame(columns))
    batch = data.next_batch(2, shuffle=False)
    assert list(batch) == ["age", "name", "tokens", "tokens_length", "label"]
    assert_arrays_equal(batch["age"], columns["age"])
    assert (batch["tokens"].tolist(), batch["label"].tolist()) == ([[1, 0], [2, 3]], [1, 0])


def test_pandas_columns_are_snapshots_and_fail_only_if_named():
    frame = pytest.importorskip("pandas").DataFrame({"a": [1, 2], "b": [3, 4], "c": [1, "x"]})
    data = dp.load(frame, fields=("a",))
    frame.loc[0, "b"] = 9
    assert read_list(data, "b") == [3, 4]
    with pytest.raises(dp.DataError, match=r"'c' in row 1 .*int and str"):
        read_field(data, "c")


def test_data_frame_of_pixels_gives_images():
    pixels = make_random_array((12, 64))
    frame = pytest.importorskip("pandas").DataFrame(pixels).add_prefix("pixel").assign(label=LABELS)
    assert_arrays_equal(dp.load(frame).raw_images, pixels.reshape(12, 8, 8, 1))


def test_path_list_keeps_order_and_follows_file_changes(tmp_path):
    paths = sorted(write_images(tmp_path, ["a.png", "b.png", "c.png"]).iterdir())
    for order in [2, 0, 0], [0, 2, 0], [2, 0, 0]:
        data = dp.load([paths[index] for index in order])
        assert_arrays_equal(data.raw_images, IMAGES[order])
        assert (data.labels, data.paths) == (None, tuple(str(paths[index]) for index in order))
    paths[0].unlink()
    assert dp.load(paths, on_error="skip").paths == tuple(map(str, paths[1:]))
    with pytest.raises(TypeError, match="item 1 is of type int"):
        dp.load([paths[1], 3])


@pytest.mark.parametrize("test_rows", [[[1, 2], [3, 4]], [[1, 2], [3]]], ids=["dense", "ragged"])
@pytest.mark.parametrize("storage", ["memory", "shards", "csv", "split column"])
def test_list_column_has_one_padded_length_in_all_splits(storage, test_rows, tmp_path):
    rows, source = {"train": [[5], [6, 7, 8]], "test": test_rows}, tmp_path
    if storage == "memory":
        source = {split: pa.table({"tokens": rows[split], "weight": [1, 2]}) for split in rows}
    elif storage == "split column":
        splits = ["train", "train", "test", "test"]
        source = pa.table({"tokens": rows["train"] + test_rows, "split": splits})
    for split, index in [(split, index) for split in rows for index in range(2)]:
        if storage == "shards":
            table = pa.table({"tokens": [rows[split][index]], "weight": [1]})
            parquet.write_table(table, tmp_path / f"{split}-0000{index}-of-00002.parquet")
        elif storage == "csv":
            lines = "".join(f'"{row}",1\n' for row in rows[split])
            (tmp_path / f"{split}.csv").write_text("tokens,weight\n" + lines)
    for split in rows:
        data = dp.load(source, split, fields=("tokens", "tokens_length"))
        tokens, lengths = pickle.loads(pickle.dumps(data))[:]
        assert tokens.tolist() == [row + [0] * (3 - len(row)) for row in rows[split]]
        assert lengths.tolist() == list(map(len, rows[split]))


def test_split_with_equal_list_lengths_has_the_fields_of_a_ragged_split():
    rows = {"train": [[5], [6, 7, 8]], "test": [[1, 2], [3, 4]]}
    tables = {split: pa.table({"tokens": rows[split], "label": ["a", "b"]}) for split in rows}
    train, _, test = dp.load_splits(tables)
    assert train.schema == test.schema
    assert list(test[:]) == ["tokens", "tokens_length", "label"]
    assert_arrays_equal(test[:]["tokens"], np.array([[1, 2, 0], [3, 4, 0]]))


def test_large_integers_are_not_read_back_from_rounded_rows():
    table = pa.table({"hashes": [[2**60 + 1, 3], [4, 5]], "label": [0, 1]})
    assert dp.load(table, fields=("hashes",))[:][0].tolist() == table["hashes"].to_pylist()
    with pytest.raises(dp.DataError, match=r"'hashes'.*rounds integers.*omits 'image'"):
        read_field(dp.load(table), "hashes")


def test_hugging_face_transform_is_rejected_and_other_formats_are_ignored():
    dataset = import_optional_module("datasets").Dataset.from_dict({"age": [1, 2, 3]})
    formatted = dataset.select([2, 0]).with_format("numpy")
    assert dp.load(formatted, fields=("age",))[:][0].tolist() == [3, 1]
    scaled = dataset.with_transform(lambda batch: {"age": [10 * age for age in batch["age"]]})
    with pytest.raises(dp.DataError, match=r"with_transform.*with_format\(None\)"):
        dp.load(scaled, fields=("age",))


def test_narrow_csv_split_without_the_target_is_found(tmp_path):
    (tmp_path / "train.csv").write_text("age,height,score,target\n1,2,3.5,0\n4,5,6.5,1\n")
    (tmp_path / "test.csv").write_text("age,height,score\n7,2,3.5\n8,5,6.5\n")
    assert read_list(dp.load_splits(tmp_path, fields=("age",)).test, "age") == [7, 8]


def test_empty_cell_of_a_feature_table_suggests_fields(tmp_path):
    (path := tmp_path / "people.csv").write_text("age,height,score,label\n1,2,3,a\n4,,6,b\n")
    with pytest.raises(dp.DataError, match=r"line 3 .*'height': the cell is empty.*fields="):
        dp.load(path)
    assert read_list(dp.load(path, fields=("age",)), "age") == [1, 4]


def test_save_warns_about_the_columns_that_it_omits(tmp_path):
    data = dp.load(pa.table({"age": [1, 2], "gap": [1, None], "rank": [2, 1]}), fields=("age",))
    with pytest.warns(UserWarning, match=r"omitted the column\(s\) 'gap': .*row 2"):
        data.save(tmp_path / "people.arrow")
    assert list(dp.load(tmp_path / "people.arrow").schema) == ["age", "rank"]
