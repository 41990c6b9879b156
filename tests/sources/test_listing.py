"""Listing large directories of images."""

import os
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import datapipe as dp
from datapipe.core.sorting import get_natural_sort_key
from datapipe.sources.images import listing
from datapipe.sources.path_list import PathList, concatenate_paths
from tests.sources.photos.helpers import create_photo, encode

AFFIXES = st.text("a01_.", max_size=3)
NUMBERS = st.lists(st.text("0129", min_size=1, max_size=20) | st.integers(0, 200).map(str))


@settings(max_examples=300)
@given(AFFIXES, NUMBERS, AFFIXES, st.lists(AFFIXES, max_size=1))
def test_sort_equals_natural_order(prefix, numbers, suffix, other_names):
    names = [*(prefix + number + suffix for number in numbers), *other_names]
    assert listing.sort_naturally(names) == sorted(names, key=get_natural_sort_key)


@pytest.fixture
def root(tmp_path):
    for name in "a", "b":
        (directory := tmp_path / name).mkdir()
        (directory / "1.jpg").write_bytes(encode(create_photo(8, 8)))
        for index in range(2, 101):
            os.link(directory / "1.jpg", directory / f"{index}.jpg")
    return tmp_path


def list_names(root):
    return [os.path.relpath(path, root) for path in dp.load(root, decode="per_batch").paths]


EXPECTED = [os.path.join(name, f"{index}.jpg") for name in "ab" for index in range(1, 101)]


def test_hidden_files_are_omitted_and_unused_ones_are_listed(root):
    for name in "a/._1.jpg", "b/~$1.jpg", "stray.jpg":
        os.link(root / "a/1.jpg", root / name)
    assert list_names(root) == EXPECTED
    assert list(dp.load(root, decode="per_batch").skipped) == [str(root / "stray.jpg")]


def test_cached_listing_is_used_until_directory_changes(root, monkeypatch):
    for name in "_MIN_CACHED_IMAGE_COUNT", "_MIN_CACHED_DIRECTORY_BYTES", "_MIN_AGE_NS":
        monkeypatch.setattr(listing, name, -(10**9))
    monkeypatch.setattr(listing, "_find_file_system", lambda device: "ext4")
    listed, list_directory = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path) or list_directory(path))
    assert list_names(root) == list_names(root) == EXPECTED
    (root / "b/100.jpg").unlink()
    os.utime(root / "b", (1, 1))  # The clock may not have advanced.
    assert list_names(root) == EXPECTED[:-1]
    assert (listed.count(root / "a"), listed.count(root / "b")) == (1, 2)
    monkeypatch.setattr(listing, "_find_file_system", lambda device: "fuse")
    assert list_names(root) == EXPECTED[:-1]
    assert listed.count(root / "a") == 2


@given(st.lists(st.lists(st.text("a/é\U0001f600\udc80", min_size=1), max_size=4), max_size=4))
def test_path_list_equals_list(parts):
    paths = concatenate_paths([PathList.from_paths([]), *map(PathList.from_paths, parts)])
    expected = [path for part in parts for path in part]
    assert list(paths) == paths[:] == list(pickle.loads(pickle.dumps(paths))) == expected
    assert all(path.startswith(paths.root) for path in expected)


def test_table_labels_and_masks_apply_to_large_directories(root):
    rows = [f"{path},{'xy'[index % 2]}" for index, path in enumerate(EXPECTED)]
    (root / "labels.csv").write_text("\n".join(["file,color", *rows]))
    assert dp.load(root, label_column="color").raw_labels.tolist() == [0, 1] * 100
    os.link(root / "a/1.jpg", root / "a/1_mask.jpg")
    with pytest.raises(dp.DataError, match="mask files"):
        dp.load(root)
