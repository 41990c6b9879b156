import numpy as np
import pytest

import datapipe as dp
from tests.helpers import assert_arrays_equal
from tests.sources.files import IMAGES, LABELS, write


@pytest.fixture
def npz_path(tmp_path):
    np.savez(tmp_path / "set.npz", x_train=IMAGES, y_train=LABELS, x_test=IMAGES[:2], y_test=[0, 5])
    return tmp_path / "set.npz"


def test_splits_share_seed_and_classes_and_only_train_is_augmented(npz_path):
    options = {
        "transforms": [dp.RandomFlip(1)],
        "weights": np.ones(12),
        "dtype": "uint8",
        "one_hot": True,
    }
    train, validation, test = dp.load_splits(npz_path, **options)
    assert (validation, train.seed, train.num_classes) == (None, test.seed, 6)
    assert_arrays_equal(train.next_batch(2, shuffle=False)[0], IMAGES[:2, :, ::-1])
    for data in test, dp.load(npz_path, "test", **options):
        assert_arrays_equal(data.next_batch(2, shuffle=False)[0], IMAGES[:2])


def test_sharding_a_loaded_dataset_requires_a_seed(npz_path):
    with pytest.raises(ValueError, match="seed"):
        dp.load(npz_path).shard(0, 2)
    assert len(dp.load(npz_path, seed=1).shard(0, 2)) == 6


def test_ranks_on_one_host_map_the_same_file(npz_path, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    first, second = (dp.load(npz_path)._table.columns["image"].map_reference for _ in range(2))
    assert first.path == second.path


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "validation"}, "no validation split, only train and test"),
        ({"split": "extra"}, "no extra split"),
        ({"size": (1, 2, 3)}, "size takes 2"),
        ({"on_error": "ignore"}, "on_error"),
        ({"sise": 3}, "unknown option 'sise'"),
        ({"num_classes": 2}, r"set\.npz.*label 2|label 2"),
    ],
)
def test_invalid_load_options_raise(npz_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dp.load(npz_path, **options)


def test_path_without_a_dataset_raises(tmp_path):
    with pytest.raises(dp.DataError, match="does not exist"):
        dp.load(tmp_path / "missing")
    with pytest.raises(dp.DataError, match="zip archive"):
        dp.load(write(tmp_path / "set.zip", b"PK\x03\x04"))
    with pytest.raises(dp.DataError, match=r"no data set.*It contains 'set\.zip'"):
        dp.load(tmp_path)
    with pytest.raises(TypeError, match="DataSet"):
        dp.load(IMAGES)
