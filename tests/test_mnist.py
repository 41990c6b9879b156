import gzip
import hashlib

import numpy as np
import pytest

import datapipe as dp
from datapipe import mnist as input_data
from tests import reference
from tests.helpers import MNIST, assert_arrays_equal, encode_idx, run_python


@pytest.fixture(scope="module")
def raw_train_arrays():
    def read_idx(name, offset):
        content = gzip.decompress((MNIST / f"{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=offset)

    return read_idx("train-images-idx3", 16).reshape(-1, 784), read_idx("train-labels-idx1", 8)


@pytest.mark.parametrize(
    ("split", "digests"),
    [
        ("train", ["6bbc9ace898e44ae57da46a324031adb", "a25bea736e30d166cdddb491f175f624"]),
        ("test", ["2646ac647ad5339dbf082846283269ea", "27ae3e4e09519cfbb04c329615203637"]),
    ],
)
def test_files_match_the_published_checksums(split, digests):
    data = dp.MnistDataSet(MNIST, split)
    arrays = data.raw_images[..., 0], data.raw_labels
    assert [hashlib.md5(encode_idx(array)).hexdigest() for array in arrays] == digests


def test_tensorflow_tutorial_call_returns_the_expected_batches(raw_train_arrays):
    images, labels = raw_train_arrays
    rng_state = np.random.get_state()[1].copy()
    mnist = input_data.read_data_sets(str(MNIST), False, True, seed=4)
    assert [data.num_examples for data in mnist] == [55_000, 5000, 10_000]
    row_indices = 5000 + reference.compute_order(55_000, 4, 0)[:100]
    x, y = mnist.train.next_batch(100)
    assert_arrays_equal(x, reference.convert_pixels(images[row_indices]))
    assert_arrays_equal(y, reference.encode_one_hot(labels[row_indices], 10))
    assert_arrays_equal(mnist.validation.images, reference.convert_pixels(images[:5000]))
    assert_arrays_equal(mnist.train.images[:10], reference.convert_pixels(images[5000:5010]))
    assert_arrays_equal(np.random.get_state()[1], rng_state)


def test_size_options_select_the_first_rows(raw_train_arrays):
    train, validation, test = dp.read_data_sets(
        MNIST, False, False, np.uint8, False, 2, train_size=5, test_size=1
    )
    assert_arrays_equal(train.images, raw_train_arrays[0][2:5].reshape(3, 28, 28, 1))
    assert_arrays_equal(validation.labels, np.int64([5, 0]))
    assert (len(test), test.num_classes) == (1, 10)


def test_zero_validation_size_omits_the_validation_split():
    train, validation, _ = dp.read_data_sets(MNIST, validation_size=0)
    assert (len(train), validation) == (60_000, None)


@pytest.mark.parametrize(
    "options", [{"validation_size": -1}, {"validation_size": 60_000}, {"test_size": 10_001}]
)
def test_invalid_split_sizes_raise(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        dp.read_data_sets(MNIST, **options)


@pytest.mark.parametrize("fake_batch", [False, True])
def test_fake_data_requires_no_files(fake_batch, device):
    train = dp.read_data_sets("missing", fake_data=True, one_hot=True, device=device).train
    x, y = train.next_batch(3, fake_batch)
    assert train.num_examples == 10_000
    assert_arrays_equal(x, np.ones((3, 784), np.float32))
    assert_arrays_equal(y, reference.encode_one_hot([0, 0, 0], 10))


def test_dense_to_one_hot_encodes_labels_and_rejects_those_out_of_range():
    assert_arrays_equal(
        input_data.dense_to_one_hot(np.uint8([[1], [2]]), 3), reference.encode_one_hot([1, 2], 3)
    )
    with pytest.raises(dp.DataError, match="label 3"):
        input_data.dense_to_one_hot(np.array([3, 0]), 3)


def test_logistic_regression_example_reaches_the_expected_accuracy():
    script = "import runpy; runpy.run_path('examples/logistic_regression.py', run_name='__main__')"
    lines = run_python(script).splitlines()
    assert sum(line.startswith("epoch ") and line.endswith(" ms") for line in lines) == 25
    assert 91.2 < float(lines[-1].split()[-1].rstrip("%")) < 91.6


def test_first_load_overlaps_the_import_and_still_validates_options():
    script = """
        import sys, threading
        from datapipe import read_data_sets

        assert "llvmlite" not in sys.modules
        try:
            read_data_sets(sys.argv[1], layout="CHW")
        except ValueError as error:
            print(error, threading.active_count())
    """
    assert run_python(script, MNIST) == "layout must be 'NHWC' or 'NCHW', got 'CHW' 1"
