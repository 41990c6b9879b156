"""Image directories: classes, splits and decoding."""

import io
import os

import numpy as np
import pytest
from PIL import Image

import datapipe as dp
from datapipe.sources.images import pillow_decoder
from tests.helpers import assert_arrays_equal, make_random_array, run_python
from tests.sources.files import (
    IMAGES,
    assert_holds,
    format_labels,
    png,
    write,
    write_images,
    write_source,
)


def test_files_are_in_natural_order_and_non_images_are_ignored(tmp_path):
    root = write_images(
        tmp_path / "set", ["2/9.png", "2/10.PNG", "10/a.JPG", "10/gray_16_bit/no-suffix"]
    )
    write_images(root, [".hidden/a.png", "2/._9.png", "__MACOSX/2/9.png"])
    for name in "2/Thumbs.db", "notes/readme.txt", "mean.npy":
        write(root / name, "text")
    os.symlink(root, root / "2" / "loop")
    for path in root, tmp_path:
        data = dp.load(path)
        assert_holds(data, IMAGES[:4], [0, 0, 1, 1])
        assert data.class_names == ("2", "10")


@pytest.mark.parametrize("names", [("train", "val", "test"), ("Training", "valid", "t10k-images")])
def test_splits_share_classes_and_channels(names, tmp_path):
    train, validation, test = names
    write_images(
        tmp_path, [f"{train}/cat/a.png", f"{train}/dog/a.png"], make_random_array((2, 5, 5, 3))
    )
    write_images(tmp_path, [f"{validation}/dog/a.png", f"{test}/ant/a.png"])
    splits = dp.load_splits(tmp_path, one_hot=True)
    assert {split.class_names for split in splits} == {("ant", "cat", "dog")}
    for split in splits.validation, dp.load(tmp_path, "val", one_hot=True):
        assert_holds(split, IMAGES[:1].repeat(3, axis=3), [[0, 0, 1]])


def test_class_named_train_is_kept(tmp_path):
    data = dp.load(write_images(tmp_path, ["car/a.png", "train/a.png"]))
    assert data.class_names == ("car", "train")


def test_flat_test_directory_is_unlabeled(tmp_path):
    write_images(tmp_path, ["train/a/1.png", "train/b/1.png", "test/1.png"])
    write(tmp_path / "sample_submission.csv", "id,label\n1.png,a\n")
    assert_holds(dp.load(tmp_path, "test"), IMAGES[2:3], None)


@pytest.mark.parametrize(
    "table",
    [
        "File,ClassId\nb.png,7\na.png,4\n",
        "a.png,4\nb.png,7",
        "My labels\n\n;Label;Name\n0;4;A.PNG\n;;\n1;7;images\\b.png\n",
        "id,width,label\na,5,4\nb,5,7\n",
    ],
)
def test_table_labels_flat_directory(table, tmp_path):
    write_images(tmp_path, ["images/a.png", "images/b.png"])
    write(tmp_path / "labels.csv", table)
    assert_holds(dp.load(tmp_path), IMAGES[:2], [4, 7])


def test_tables_split_flat_directory(tmp_path):
    for directory, tables in [
        ("two", {"train.csv": "file,label\na.png,x\n", "test.csv": "file,label\nb.png,y\n"}),
        ("one", {"all.csv": "file,label,split\na.png,x,train\nb.png,y,Test\n"}),
    ]:
        write_images(tmp_path / directory, ["a.png", "b.png"])
        for name, text in tables.items():
            write(tmp_path / directory / name, text)
        assert_holds(dp.load(tmp_path / directory), IMAGES[:1], [0])
        assert_holds(dp.load(tmp_path / directory, "test"), IMAGES[1:2], [1])


def test_every_unusable_image_is_reported_or_skipped(tmp_path):
    write_images(tmp_path, ["b.png", "c.png", "unlisted.png"])
    write(tmp_path / "a.png", png(IMAGES[0])[:50])
    write(tmp_path / "d.jpg", "")
    write(tmp_path / "labels.csv", "a.png,0\nb.png,1\nc.png,2\nd.jpg,3\ngone.png,4\n")
    with pytest.raises(dp.DataError, match="4 image") as error:
        dp.load(tmp_path)
    assert all(name in str(error.value) for name in ("a.png", "d.jpg", "gone.png", "unlisted.png"))
    for _ in "first", "cached":
        data = dp.load(tmp_path, on_error="skip")
        assert_holds(data, IMAGES[:2], [1, 2])
        assert data.skipped[str(tmp_path / "d.jpg")] == "it is empty"


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["1.png", "2.png", "thumbnails/1.png"], "2 images directly beside"),
        (
            [f"{a}/{b}/1.png" for a in ("gray", "color") for b in ("cat", "dog")],
            "class level is ambiguous",
        ),
        (
            [f"{a}/{b}/1.png" for a in ("val", "valid") for b in ("cat", "dog")],
            "no train split, only val and valid",
        ),
    ],
)
def test_ambiguous_layout_is_rejected(names, message, tmp_path):
    with pytest.raises(dp.DataError, match=message):
        dp.load(write_images(tmp_path, names))


def test_mixed_sizes_require_size_and_keep_aspect_ratio(tmp_path):
    wide = np.zeros((20, 60), np.uint8)
    wide[:, 10:50], wide[:10] = 200, 0
    write_images(tmp_path, ["a.png", "b.png"], [wide, wide.T.copy()])
    with pytest.raises(dp.DataError, match=r"differ in size.*size="):
        dp.load(tmp_path).next_batch(2)
    a, b = dp.load(tmp_path, size=(10, 10)).raw_images[..., 0]
    assert (a[:4] == 0).all()
    assert (a[6:] == 200).all()
    assert_arrays_equal(a, b.T)


def encode_and_load(tmp_path, image, format_name="PNG", background=None, **save_options):
    content = io.BytesIO()
    image.save(content, format_name, **save_options)
    return dp.load(
        write(tmp_path / "a.png", content.getvalue()).parent, background=background
    ).raw_images[0]


@pytest.mark.parametrize("format_name", ["PNG", "TIFF", "WEBP"])
def test_exif_orientation_is_applied(format_name, tmp_path):
    pixels, exif = make_random_array((4, 6, 3)), Image.Exif()
    exif[0x0112] = 6
    assert_arrays_equal(
        encode_and_load(tmp_path, Image.fromarray(pixels), format_name, exif=exif, lossless=True),
        np.rot90(pixels, -1),
    )


def test_palette_cmyk_and_alpha_are_converted(tmp_path):
    palette = Image.fromarray(np.uint8([[0, 1]])).convert("P")
    palette.putpalette([9, 8, 7, 1, 2, 3])
    assert encode_and_load(tmp_path, palette, transparency=1).tolist() == [[[9, 8, 7], [255] * 3]]
    assert encode_and_load(
        tmp_path, Image.new("CMYK", (1, 1), (255, 0, 0, 0)), "TIFF"
    ).tolist() == [[[0, 255, 255]]]
    translucent = Image.new("LA", (1, 1), (100, 128))
    assert encode_and_load(tmp_path, translucent, background=0).tolist() == [[[50]]]
    assert encode_and_load(tmp_path, translucent, background=(200, 0, 0)).tolist() == [
        [[150, 50, 50]]
    ]
    gray_16_bit = Image.fromarray(np.uint16([[1000, 1001]]))
    assert encode_and_load(tmp_path, gray_16_bit, transparency=1001).ravel().tolist() == [
        1000,
        65535,
    ]


def test_image_above_pixel_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(pillow_decoder, "MAX_PIXELS", 24)
    with pytest.raises(dp.DataError, match=r"a\.png: its 5 x 5 pixels exceed the limit"):
        dp.load(write_images(tmp_path, ["a.png"]))


def test_worker_processes_preserve_order_without_main_guard(tmp_path):
    images = make_random_array((600, 4, 4, 1)).repeat(3, axis=3)
    images[-1] = make_random_array((4, 4, 3))
    write_images(
        tmp_path / "é", [f"{n}.png" for n in range(600)], [*images[:-1, ..., :1], images[-1]]
    )
    script = write(
        tmp_path / "script.py", "import datapipe, sys\nprint(len(datapipe.load(sys.argv[1])))"
    )
    launcher = """
    import os, runpy, sys
    os.sched_getaffinity = lambda _: range(3)
    from datapipe.sources.images import decoding
    decoding._MIN_IMAGES_FOR_PROCESSES = 100
    runpy.run_path(sys.argv[2], run_name="__main__")
    """
    assert run_python(launcher, tmp_path / "é", script) == "600"
    assert_holds(dp.load(tmp_path / "é"), images, None)


@pytest.mark.parametrize(
    ("images", "tables", "expected"),
    [
        ("0 1 2", {"t.csv": ",id,label\n0,2,c\n1,1,b\n2,0,a"}, ["a b c", None, None]),
        ("0 1 2", {"t.csv": "label,id\n1,0\n2,1\n0,2"}, ["1 2 0", None, None]),
        ("train/a train/b test/c", {"labels.csv": "id,breed\na,x\nb,y"}, ["x y", None, "none"]),
        (
            "train/n1/images/a train/n2/images/b val/images/c test/images/d",
            {"val/val_annotations.txt": "c.png\tn2\t0\t0\t5\t5\n"},
            ["n1 n2", "n2", "none"],
        ),
        ("train/01/a train/02/a test/b", {"test.csv": "Path;ClassId\nb.png;2"}, ["1 2", None, "2"]),
        ("Train/é/a Train/b/a EvalSet/e\u0301/a", {}, ["b é", "é", None]),
        ("readme images/a/1 images/b/1", {}, ["a b", None, None]),
        ("bus/1 train/1 test_tube/1", {}, ["bus test_tube train", None, None]),
        (
            "a b",
            {
                "metadata.jsonl": '{"file_name": "b.png", "label": 1}\n'
                '{"file_name": "a.png", "label": 5}'
            },
            ["5 1", None, None],
        ),
        ("a/1 b/2", {"labels.txt": "a\nb\n", "all.csv": "id,label\n1,0\n2,7"}, ["a b", None, None]),
    ],
)
def test_common_layout_loads_without_options(images, tables, expected, tmp_path):
    assert (
        list(map(format_labels, dp.load_splits(write_source(tmp_path, images, tables)))) == expected
    )


@pytest.mark.parametrize(
    ("images", "tables", "message"),
    [
        ("train/1 test/1", {"labels.csv": "id,label\n1,x"}, "could be any of"),
        ("0 1", {"t.csv": "a,b\n0,1\n1,0"}, "could each name the images"),
        ("part1/a part1/b part2/c", {"t.csv": "id,label\na,x\nb,y\nc,x"}, "different labels"),
        ("train/Cat/a train/dog/a test/cat/a", {}, "spell a class differently"),
        ("images/a", {"labels.csv": "id,label\nz,1"}, "does not name the images"),
        ("a/1 b/1", {"all.arrow": ""}, "several data sets"),
    ],
)
def test_ambiguous_labels_are_rejected(images, tables, message, tmp_path):
    with pytest.raises(dp.DataError, match=message):
        dp.load_splits(write_source(tmp_path, images, tables))


@pytest.mark.parametrize("shape", [(1, 1), (9, 31), (17, 6, 3)])
def test_simple_png_decoder_matches_pillow(shape):
    content = png(make_random_array(shape).cumsum(axis=0, dtype=np.uint8))
    assert_arrays_equal(
        pillow_decoder._decode_simple_png(content), np.asarray(Image.open(io.BytesIO(content)))
    )
    assert pillow_decoder._decode_simple_png(content[:-20]) is None
