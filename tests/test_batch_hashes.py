"""Batches are bit-identical to the recorded ones.

`python -m tests.test_batch_hashes` records the hashes of new cases.
"""

import hashlib
import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import datapipe as dp
from tests.helpers import MNIST, ROOT, to_numpy
from tests.sources.files import format_pixel_csv, png, write, write_images

HASH_FILE = ROOT / "tests/fixtures/batch-hashes.json"
SAMPLE_COUNT = 23
LABELS = np.arange(SAMPLE_COUNT) % 5

RECIPES = {
    "plain": [],
    "cifar": [dp.RandomCrop(12, 4), dp.RandomFlip(), dp.Normalize(0.4, 0.2)],
    "reflect": [dp.Pad((1, 2, 3, 4), padding_mode="reflect"), dp.RandomFlip(0.3, "vertical")],
    "edge": [dp.RandomCrop((9, 20), 5, padding_mode="edge"), dp.Cutout(4, 0.5, 0.7)],
    "resize": [dp.Resize(9), dp.CenterCrop(7)],
    "resized crop": [dp.RandomResizedCrop((10, 21)), dp.RandomFlip()],
    "affine": [dp.RandomAffine(40, (0.2, 0.1), (0.4, 1.5), (-9, 9, -5, 5), fill=0.3)],
    "brightness": [dp.ColorJitter(0.5), dp.Map(lambda x: x * x + 1)],
    "two resizes": [dp.Resize((20, 25)), dp.MixUp(), dp.RandomResizedCrop(8), dp.MixUp(0.3)],
    "cutmix": [dp.RandomFlip(), dp.CutMix(), dp.LabelSmoothing(0.2)],
    "smoothing first": [dp.LabelSmoothing(), dp.RandomAffine(9), dp.RandomAffine(20), dp.CutMix()],
    "apply": [dp.RandomFlip(), dp.Apply(lambda x, y: (x[:, :1], y))],
}
HEAVY_RECIPE = [
    dp.RandomResizedCrop(11),
    dp.RandomAffine(20),
    dp.ColorJitter(0.4, 0.4, 0.4),
    dp.Normalize(0.5, 0.25),
    dp.CutMix(),
]
OPTIONS = {
    "float16": {"dtype": "float16", "layout": "NCHW", "one_hot": True},
    "bfloat16": {"dtype": "bfloat16", "reshape": True},
    "float64": {"dtype": "float64", "weights": "balanced"},
    "weights": {"weights": np.arange(SAMPLE_COUNT), "num_classes": 9, "one_hot": True},
}


def make_pixels(*shape, dtype="u1"):
    """Return values that depend on no random generator, whose streams may change."""
    values = np.arange(SAMPLE_COUNT * np.prod(shape), dtype=np.uint64) ** 2 * 2654435761 >> 11
    values = values.reshape(SAMPLE_COUNT, *shape)
    return (values % 1024 / 1024 if dtype[0] == "f" else values).astype(dtype)


def write_source(format_name, directory):
    pixels, names = make_pixels(6, 6, 3), [f"class {label}" for label in LABELS]
    if format_name == "images":
        return write_images(directory, [f"{n}/{i}.png" for i, n in enumerate(names)], pixels)
    path = directory / f"train.{format_name}"
    if format_name == "csv":
        write(path, format_pixel_csv(pixels, label=names))
    elif format_name == "parquet":
        parquet.write_table(pa.table({"image": list(map(png, pixels)), "label": names}), path)
    elif format_name == "npz":
        np.savez(path, x=pixels.transpose(0, 3, 1, 2), y=LABELS)
    else:
        dp.DataSet(pixels, names).save(path)
    return path


def create_array_case(shape, input_dtype="u1", **options):
    images = make_pixels(*shape, dtype=input_dtype)
    return lambda _: dp.DataSet(images, LABELS, seed=7, **options)


CASES = {
    **{
        f"{name}, {shape}": create_array_case(shape, transforms=recipe)
        for name, recipe in RECIPES.items()
        for shape in [(14, 17, 3), (14, 17), (17, 14, 6)]
    },
    **{
        f"{name}, {len(recipe)} transforms": create_array_case(
            (14, 17, 3), transforms=recipe, **options
        )
        for name, options in OPTIONS.items()
        for recipe in ([], HEAVY_RECIPE)
    },
    **{
        f"stored {dtype}, {len(recipe)} transforms": create_array_case(
            (14, 17, 3), dtype, transforms=recipe
        )
        for dtype in ("u2", "f4")
        for recipe in ([], HEAVY_RECIPE)
    },
    "uint8": create_array_case((14, 17, 3), transforms=HEAVY_RECIPE[:3], dtype="uint8"),
    "table": lambda _: dp.DataSet(make_pixels(9, dtype="i4"), make_pixels(2, dtype="f4"), seed=7),
    "unlabeled bytes": lambda _: dp.DataSet(
        make_pixels(8, 8), dtype="uint8", transforms=[dp.Resize(5)], seed=7
    ),
    "idx": lambda _: dp.load(MNIST, "test", seed=7).subset(slice(SAMPLE_COUNT)),
    **{
        f"{name}, size {size}": lambda directory, name=name, size=size: dp.load(
            write_source(name, directory), size=size, seed=7
        )
        for name in ("images", "csv", "parquet", "npz", "arrow")
        for size in (None, 4)
    },
}


def compute_hash(data):
    first, second = data.split(0.6, seed=1, stratify=data.num_classes is not None)
    batches = itertools.chain(
        data.batches(5),
        data.batches(8, shuffle=False, drop_last=True),
        [data.next_batch(size) for size in (4, 4, 30)],
        data.shard(1, 3).batches(3),
        first.batches(6),
        second.batches(6),
        [data[[3, 0]], data[5], data.images],
    )
    digest = hashlib.sha256(json.dumps([data.state_dict(), data.class_names]).encode())
    for batch in batches:
        for array in map(to_numpy, batch if isinstance(batch, tuple) else [batch]):
            digest.update(f"{array.shape} {array.dtype}".encode() + array.tobytes())
    return digest.hexdigest()[:16]


@pytest.mark.parametrize("name", CASES)
def test_batches_match_their_recorded_hash(name, tmp_path):
    assert compute_hash(CASES[name](tmp_path)) == json.loads(HASH_FILE.read_text())[name]


@pytest.mark.parametrize(
    "name",
    ["two resizes, (14, 17, 3)", "smoothing first, (17, 14, 6)", "float16, 5 transforms"],
)
def test_cuda_batches_match_the_same_hash(name, cupy, tmp_path):
    data = CASES[name](tmp_path).with_options(device="cuda")
    assert compute_hash(data) == json.loads(HASH_FILE.read_text())[name]


if __name__ == "__main__":
    hashes = json.loads(HASH_FILE.read_text()) if HASH_FILE.exists() else {}
    for case_name in [name for name in CASES if name not in hashes]:
        with tempfile.TemporaryDirectory() as directory:
            hashes[case_name] = compute_hash(CASES[case_name](Path(directory)))
    HASH_FILE.write_text(json.dumps(hashes, indent=2) + "\n")
