"""Loading photos from each kind of source in each mode, and packing them."""

import json
import os
import pickle

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

import datapipe as dp
from datapipe.cli import main
from datapipe.sources.photos import capacity
from datapipe.sources.photos.column import EncodedColumn
from tests.sources.photos.helpers import create_photo, decode_with_pillow, encode

RECIPE = {"seed": 0, "transforms": [dp.RandomResizedCrop(8, scale=(0.3, 1)), dp.RandomFlip()]}
PHOTOS = [encode(create_photo(40 + 3 * i, 70 - i, i), "JPEG" if i else "PNG") for i in range(8)]
UNIFORM = [encode(create_photo(40, 48, index)) for index in range(8)]
LABELS = [0] * 4 + [1] * 4


def write_directory(root, contents):
    for index, content in enumerate(contents):
        (directory := root / str(2 * index // len(contents))).mkdir(parents=True, exist_ok=True)
        (directory / f"{index}.jpg").write_bytes(content)
    return root


def write_arrow(path, table, **options):
    options = pa.ipc.IpcWriteOptions(**options)
    with pa.ipc.new_file(path, table.schema, options=options) as writer:
        writer.write_table(table, 3)
    return path


def create_source(kind, directory, contents):
    root = write_directory(directory / "photos", contents)
    table = pa.table({"image": contents, "label": LABELS})
    match kind:
        case "paths":
            return sorted(root.glob("*/*"))
        case "parquet":
            parquet.write_table(table, path := directory / "a.parquet", row_group_size=3)
            return path
        case "arrow":
            return write_arrow(directory / "a.arrow", table)
        case "compressed arrow":
            return write_arrow(directory / "a.arrow", table, compression="zstd")
        case "structs":
            cells = [
                {"bytes": path.read_bytes() if index % 3 else None, "path": str(path)}
                for index, path in enumerate(sorted(root.glob("*/*")))
            ]
            return write_arrow(directory / "a.arrow", table.set_column(0, "image", [cells]))
        case "packed":
            dp.load(root, decode="per_batch").save(path := directory / "a.arrow")
            return path
    return table if kind == "table" else root


KINDS = "directory", "paths", "parquet", "arrow", "compressed arrow", "structs", "packed", "table"


def read_epoch(data):
    return np.concatenate([x for (x,) in data.with_options(fields=("image",)).batches(3)])


def is_encoded(data):
    return isinstance(data._table.columns["image"], EncodedColumn)


@pytest.mark.parametrize("kind", KINDS)
def test_every_source_and_mode_gives_same_batches(tmp_path, kind):
    source = create_source(kind, tmp_path, PHOTOS)
    expected = read_epoch(dp.load(tmp_path / "photos", decode="per_batch", **RECIPE))
    for decode in "per_batch", "once", "auto", "auto":
        data = dp.load(source, decode=decode, **RECIPE)
        np.testing.assert_array_equal(read_epoch(data), expected)
    np.testing.assert_array_equal(read_epoch(pickle.loads(pickle.dumps(data))), expected)
    for pixels, content in zip(data.raw_images, PHOTOS, strict=True):
        np.testing.assert_array_equal(pixels, decode_with_pillow(content))
    assert kind == "paths" or data.raw_labels.tolist() == LABELS


@pytest.mark.parametrize("kind", ["directory", "parquet"])
@pytest.mark.parametrize(
    ("contents", "options"),
    [
        (UNIFORM, {"seed": 0}),
        (UNIFORM, RECIPE),
        (UNIFORM, {"seed": 0, "transforms": [dp.RandomFlip()]}),
        *((PHOTOS, {"seed": 0, "size": (9, 12), "resize_mode": m}) for m in ("crop", "pad")),
    ],
)
def test_images_of_one_size_are_dense_while_they_fit(
    tmp_path, monkeypatch, kind, contents, options
):
    source = create_source(kind, tmp_path, contents)
    with monkeypatch.context() as patch:
        patch.setenv("DATAPIPE_CACHE", str(tmp_path / "other"))
        patch.setattr(capacity, "read_memory_limit", lambda: 1000)
        datasets = [dp.load(source, **options)]
    datasets += [dp.load(source, decode=mode, **options) for mode in ("per_batch", "once", "auto")]
    assert list(map(is_encoded, datasets)) == [True, True, False, False]
    for data in datasets[:-1]:
        np.testing.assert_array_equal(read_epoch(data), read_epoch(datasets[-1]))


def test_image_outside_sample_may_have_other_size_or_color(tmp_path):
    gray = encode(create_photo(16, 16), mode="L")
    root = write_directory(tmp_path / "photos", [gray, PHOTOS[1], *[gray] * 398])
    expected = read_epoch(dp.load(root, decode="per_batch", **RECIPE))
    assert expected.shape == (400, 8, 8, 3)
    for _ in range(2):
        np.testing.assert_array_equal(read_epoch(dp.load(root, **RECIPE)), expected)
    with pytest.raises(dp.DataError, match=r"1\.jpg cannot be used: its size is 43 x 69"):
        read_epoch(dp.load(root, decode="per_batch"))
    with pytest.raises(dp.DataError, match="differ in size"):
        dp.load(root).next_batch(1)


def test_gray_split_follows_color_split(tmp_path):
    gray = [encode(create_photo(20 + index, 20), mode="L") for index in range(4)]
    assert dp.load(write_directory(tmp_path / "test", gray), **RECIPE).schema["image"].shape[2] == 1
    write_directory(tmp_path / "train", PHOTOS)
    assert dp.load(tmp_path, "test", **RECIPE).next_batch(2)[0].shape == (2, 8, 8, 3)


def test_wide_images_of_different_sizes_require_size(tmp_path):
    for index in range(2):
        Image.fromarray(np.full((4 + index, 4), 999, np.uint16)).save(tmp_path / f"{index}.png")
    with pytest.raises(dp.DataError, match="Pass size="):
        dp.load(tmp_path)
    with pytest.raises(dp.DataError, match="requires 8-bit images"):
        dp.load(tmp_path, size=4, decode="per_batch")
    assert (dp.load(tmp_path, size=4).raw_images == 999).all()


@pytest.mark.parametrize("kind", ["directory", "parquet"])
def test_faulty_file_raises_or_is_skipped(tmp_path, kind):
    source = create_source(kind, tmp_path, [*PHOTOS[:7], PHOTOS[7][:-99]])
    name = r"7\.jpg" if kind == "directory" else r"row 8 of .*a\.parquet"
    for decode, sample_count in ("per_batch", 8), ("auto", 8), ("once", 7):
        with pytest.raises(dp.DataError, match=f"{name} cannot be used: .*truncated"):
            read_epoch(dp.load(source, decode=decode, **RECIPE))
        data = dp.load(source, decode=decode, on_error="skip", **RECIPE)
        assert (len(read_epoch(data)), len(data.skipped)) == (sample_count, 1)
    for options in {}, {"quality": 90}:
        with pytest.raises(dp.DataError, match=name):
            dp.load(source).save(tmp_path / "packed.arrow", **options)
        dp.load(source, on_error="skip").save(tmp_path / "packed.arrow", **options)
        assert dp.load(tmp_path / "packed.arrow").raw_labels.tolist() == LABELS[:7]


def test_arrow_file_is_mapped_and_monitored(tmp_path, cache):
    data = dp.load(path := create_source("arrow", tmp_path, PHOTOS), decode="per_batch", **RECIPE)
    assert not list(cache.glob("*.arrow"))
    os.utime(path, (1, 1))
    with pytest.raises(dp.DataError, match="was modified"):
        read_epoch(data)


@pytest.mark.parametrize("kind", ["files", "array", "ragged arrays"])
@pytest.mark.parametrize("resize_mode", ["crop", "pad", "stretch"])
def test_resize_mode(tmp_path, kind, resize_mode):
    pixels = np.repeat(np.uint8([[50, 200, 200, 50]]), 16, axis=1).repeat(16, axis=0)
    if kind == "files":
        Image.fromarray(pixels).save(tmp_path / "a.png")
    else:
        images = [pixels, pixels.T] if kind == "ragged arrays" else pixels[None, ..., None]
        dp.DataSet(images).save(tmp_path / "a.arrow")
    resized = dp.load(tmp_path, size=8, resize_mode=resize_mode).raw_images[0].squeeze()
    expected = {"crop": (200, 200), "pad": (0, 50), "stretch": (200, 50)}[resize_mode]
    np.testing.assert_allclose((resized[0, 4], resized[4, 0]), expected, atol=2)


@pytest.mark.parametrize("source", ["files", "arrays", "dense"])
@pytest.mark.parametrize("quality", [None, 95])
def test_save_shrinks_to_max_size(tmp_path, source, quality):
    contents = UNIFORM if source == "dense" else PHOTOS
    originals = list(map(decode_with_pillow, contents))
    data = dp.load(write_directory(tmp_path / "photos", contents))
    data = dp.DataSet(originals, LABELS) if source == "arrays" else data
    data.subset([6, 1]).save(path := tmp_path / "a.arrow", max_size=32, quality=quality)
    packed = dp.load(path, **RECIPE)
    assert packed.raw_labels.tolist() == [1, 0]
    for pixels, original in zip(packed.raw_images, (originals[6], originals[1]), strict=True):
        height = round(32 * len(original) / original.shape[1])
        assert abs(pixels - np.int64(Image.fromarray(original).resize((32, height)))).mean() < 9
    expected = read_epoch(dp.load(path, decode="per_batch", **RECIPE))
    np.testing.assert_array_equal(read_epoch(packed), expected)
    packed.save(path := tmp_path / "copy.arrow")
    np.testing.assert_array_equal(read_epoch(dp.load(path, **RECIPE)), expected)
    assert dp.load(path, size=5).next_batch(2)[0].shape == (2, 5, 5, 3)


def test_invalid_options_are_rejected(tmp_path):
    root, path = write_directory(tmp_path / "photos", UNIFORM), tmp_path / "a.arrow"
    with pytest.raises(ValueError, match="decode must be 'auto', 'once' or 'per_batch', got 'x'"):
        dp.load(root, decode="x")
    with pytest.raises(ValueError, match="requires size="):
        dp.load(root, resize_mode="pad")
    with pytest.raises(ValueError, match="quality"):
        dp.load(root).save(path, quality=101)
    with pytest.raises(dp.DataError, match="require uint8"):
        dp.DataSet(np.zeros((2, 8, 8))).save(path, quality=90)
    with pytest.raises(dp.DataError, match="resizes images, but not 'label'"):
        dp.DataSet(np.zeros((2, 8, 8), "u1"), np.zeros((2, 8, 8), "u1")).save(path, max_size=4)


def test_commands_accept_photos(tmp_path, capsys):
    root = str(write_directory(tmp_path / "photos", PHOTOS * 40))
    assert not main(["info", root, "--json"])
    summary = json.loads(capsys.readouterr().out)["splits"]["train"]
    assert (summary["samples"], summary["inspected"], summary["shape"]) == (
        320,
        160,
        [None, None, 3],
    )
    expected = np.concatenate([decode_with_pillow(photo).reshape(-1, 3) for photo in PHOTOS[::2]])
    np.testing.assert_allclose(summary["mean"], expected.mean(axis=0) / 255)
    assert not main(["pack", root, packed := f"{root}.arrow", "--max-size=20", "--quality=80"])
    assert dp.load(packed).image_sizes.max(axis=1).tolist() == [20] * 320
    assert not main(["info", packed])
    assert not main(["show", packed, "--augment=crop", "-o", str(tmp_path / "sheet.png")])
    assert not main(["profile", packed, "--epochs=1"])
