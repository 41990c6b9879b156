"""A new format is one `SourceFormat` in the registry, and gets every common rule."""

import functools
import json
import re
import subprocess
import sys

import numpy as np
import pytest

import datapipe as dp
from datapipe.core.columns import Column
from datapipe.sources.discovery import FORMATS, find_source
from datapipe.sources.source import (
    Query,
    ReadOptions,
    Source,
    SourceFormat,
    SplitData,
    SplitHandle,
    wrap_images,
    wrap_labels,
)
from datapipe.sources.split_names import find_split_word
from datapipe.sources.split_reader import SplitReader
from tests.helpers import MNIST
from tests.sources.files import IMAGES, assert_holds, format_labels, write

FILENAME = re.compile(r".+\.samples")


def read_split(path, options):
    content = json.loads(path.read_text())
    return SplitData(
        {
            "image": wrap_images(np.array(content["pixels"], np.uint8)),
            "label": wrap_labels(np.array(content["classes"], object)),
            "writer": wrap_labels(np.array(content["writers"], object)),
            "age": Column(np.arange(len(content["pixels"]))),
        }
    )


def find_sources(source_format, listing):
    splits = {
        find_split_word(path.stem) or "train": SplitHandle(
            functools.partial(read_split, path), [path]
        )
        for path in listing.paths
        if FILENAME.fullmatch(path.name)
    }
    return [Source(source_format, "", listing.directory, splits)] if splits else []


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setitem(
        FORMATS, "samples", SourceFormat("samples", "JSON samples", find_sources, FILENAME)
    )
    for split, classes, writers in ("train", "cab", "xyz"), ("test", "cb", "zz"):
        pixels = IMAGES[: len(classes)].tolist()
        content = {"pixels": pixels, "classes": list(classes), "writers": list(writers)}
        write(tmp_path / f"{split}.samples", json.dumps(content))
    return tmp_path


@pytest.mark.parametrize("format_name", [None, "samples"])
def test_registered_format_loads_with_unified_classes(directory, format_name):
    train, _, test = dp.load_splits(directory, format=format_name)
    assert_holds(train, IMAGES[:3], [2, 0, 1])
    assert_holds(test, IMAGES[:2], [2, 1])
    assert_holds(dp.load(directory / "test.samples", format=format_name), IMAGES[:2], [2, 1])


def test_registered_format_opens_a_lone_file(directory):
    (directory / "train.samples").unlink()
    assert format_labels(dp.load(directory / "test.samples")) == "c b"


def test_registered_format_uses_sidecar_tables(directory):
    write(directory / "train_split.csv", "split\ntrain\nval\ntrain")
    assert list(map(format_labels, dp.load_splits(directory))) == ["c b", "a", "c b"]


@pytest.mark.parametrize("rank_count", ["1", "2"])
def test_every_column_is_cached_and_unified(directory, rank_count, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", rank_count)
    table, _ = SplitReader(find_source(directory, Query()), ReadOptions()).load_split("test")
    assert list(table.columns) == ["image", "label", "writer", "age"]
    assert table.schema["writer"].class_names == ("x", "y", "z")
    assert table.read_samples("writer").tolist() == [2, 2]
    assert table.read_samples("age").tolist() == [0, 1]


def test_column_of_unloaded_split_is_not_copied():
    transposed = IMAGES.swapaxes(1, 2)
    data = SplitData({"image": wrap_images(transposed)}).add_columns({"label": None})
    assert np.shares_memory(data.columns["image"].values, IMAGES)


def test_read_data_sets_imports_only_the_idx_format():
    script = (
        f"import sys, datapipe.mnist as mnist; mnist.read_data_sets({str(MNIST)!r});"
        "print(*(name for name in sys.modules if '.formats.' in name or 'pyarrow' in name))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["datapipe.sources.formats.idx"]
