import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

import datapipe as dp
from tests.helpers import import_optional_module, make_random_array
from tests.sources.files import IMAGES, LABELS, assert_holds, hugging_face_table, png, write

FLAT = IMAGES.reshape(12, 25)
COLUMNS = {
    "tensor": {"x": pa.FixedShapeTensorArray.from_numpy_ndarray(IMAGES)},
    "permuted tensor": {
        "x": pa.FixedShapeTensorArray.from_numpy_ndarray(
            IMAGES[..., 0].transpose(0, 2, 1).copy().transpose(0, 2, 1)
        )
    },
    "nested lists": {"x": IMAGES[..., 0].tolist()},
    "flat lists": {"x": pa.array(FLAT.tolist(), pa.list_(pa.uint8(), 25))},
    "binary": {"photo": list(map(png, IMAGES))},
    "wide": {f"x{index}": column.astype(np.int64) for index, column in enumerate(FLAT.T)},
}


@pytest.mark.parametrize("column_type", COLUMNS)
@pytest.mark.parametrize("writer", [None, parquet.write_table, feather.write_feather])
def test_sliced_and_chunked_columns_load(column_type, writer, tmp_path):
    table = pa.table({**COLUMNS[column_type], "label": LABELS})
    source = pa.concat_tables([table.slice(1, 4), table.slice(5)])
    if writer:
        writer(source, source := tmp_path / "set.data")
    assert_holds(dp.load(source), IMAGES[1:], LABELS[1:])


def test_hub_repository_loads_only_with_all_shards(tmp_path):
    (tmp_path / "data").mkdir()
    table = hugging_face_table()
    for index in range(3):
        parquet.write_table(
            table.slice(4 * index, 4), tmp_path / f"data/train-0000{index}-of-00003.parquet"
        )
    parquet.write_table(
        hugging_face_table(labels=[-1] * 12), tmp_path / "data/test-00000-of-00001.parquet"
    )
    train, _, test = dp.load_splits(tmp_path, one_hot=True)
    assert_holds(train.with_options(one_hot=False))
    assert_holds(test, labels=None)
    assert train.class_names == ("a", "b", "c")
    (tmp_path / "data/train-00001-of-00003.parquet").unlink()
    with pytest.raises(dp.DataError, match=r"one of 3 shards.*\[0, 2\]"):
        dp.load(tmp_path)


def test_missing_saved_split_does_not_block_others(tmp_path):
    write(tmp_path / "dataset_dict.json", '{"splits": ["train", "test"]}')
    for split in "train", "test":
        write(
            tmp_path / split / "state.json",
            json.dumps({"_data_files": [{"filename": "data.arrow"}]}),
        )
    table = hugging_face_table()
    with pa.ipc.new_stream(tmp_path / "test/data.arrow", table.schema) as stream:
        stream.write_table(table, max_chunksize=5)
    assert_holds(dp.load(tmp_path, "test"))
    with pytest.raises(dp.DataError, match=r"state\.json names the file data\.arrow"):
        dp.load(tmp_path)


@pytest.mark.filterwarnings("ignore")
def test_hugging_face_datasets_load_with_selection(tmp_path):
    datasets = import_optional_module("datasets")
    features = datasets.Features(
        image=datasets.Image(), label=datasets.ClassLabel(names=list("abc"))
    )
    cells = [{"bytes": png(image), "path": None} for image in IMAGES]
    image_dataset = datasets.Dataset.from_dict({"image": cells, "label": LABELS}, features).select(
        [7, 2, 3]
    )
    image_dataset.save_to_disk(tmp_path)
    arrays = datasets.Features(x=datasets.Array2D((5, 5), "uint8"), label=features["label"])
    array_dataset = datasets.Dataset.from_dict(
        {"x": IMAGES[..., 0], "label": LABELS}, arrays
    ).select([7, 2, 3])
    for source in image_dataset, datasets.DatasetDict(test=image_dataset), tmp_path, array_dataset:
        assert_holds(data := dp.load(source), IMAGES[[7, 2, 3]], LABELS[[7, 2, 3]])
        assert data.class_names == ("a", "b", "c")


def test_class_labels_in_different_orders_are_unified(tmp_path):
    table = hugging_face_table()
    swapped = table.schema.metadata[b"huggingface"].replace(b'"a", "b"', b'"b", "a"')
    parquet.write_table(table, tmp_path / "train.parquet")
    parquet.write_table(
        table.replace_schema_metadata({"huggingface": swapped}), tmp_path / "test.parquet"
    )
    train, _, test = dp.load_splits(tmp_path)
    assert train.class_names == test.class_names == ("a", "b", "c")
    assert_holds(train)
    assert_holds(test, labels=np.array([1, 0, 2])[LABELS])


def test_float_images_and_dictionary_labels_load():
    floats = make_random_array((2, 4), "f4").round()
    data = dp.load(
        pa.table({"image": list(floats), "name": pa.array(["b", "a"]).dictionary_encode()})
    )
    assert_holds(data, floats.reshape(2, 2, 2, 1), [1, 0])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (
            {"image": [png(IMAGES[0]), None, b"junk"]},
            "row 2: it is missing\n  row 3: it is in no format",
        ),
        ({"x": [[1] * 4, None]}, "image in row 2 .* missing"),
        ({"x": [[1] * 4, [1, None, 1, 1]]}, "pixel in row 2 .* missing"),
        ({"x": [[1] * 4, [1] * 4, [1] * 5]}, "row 3 .* 5 values"),
        ({"x": [[1] * 4] * 2, "label": [1, None]}, "label in row 2 .* missing"),
        ({f"p{n}": [1, None if n == 2 else 1] for n in range(4)}, "'p2' in row 2"),
        ({"image": [[1]], "img": [[1]]}, "image_column= one of 'image', 'img'"),
        ({"file": ["cat.png"]}, "no pixels"),
    ],
)
def test_invalid_table_error_names_row(columns, message):
    with pytest.raises(dp.DataError, match=message):
        dp.load(pa.table(columns))


def test_truncated_file_error_names_file(tmp_path):
    parquet.write_table(hugging_face_table(), path := tmp_path / "truncated.parquet")
    with pytest.raises(dp.DataError, match=r"truncated\.parquet cannot be read"):
        dp.load(write(path, path.read_bytes()[:-9]))
