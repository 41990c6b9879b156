import numpy as np
import pytest

import datapipe as dp
from tests import reference
from tests.helpers import assert_arrays_equal, import_optional_module, make_random_array

IMAGES = make_random_array((12, 6, 4), np.uint16)


def make_misaligned_copy(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "change_layout",
    [
        lambda a: a[::2],
        lambda a: a[::-1],
        lambda a: a[:, 1:4],
        lambda a: a[:, :, ::2],
        lambda a: a.transpose(0, 2, 1),
        lambda a: np.broadcast_to(a[0], a.shape),
        lambda a: a.astype(">u2"),
        np.asfortranarray,
        make_misaligned_copy,
    ],
)
def test_any_memory_layout_is_converted_correctly(change_layout, device):
    images = change_layout(IMAGES)
    assert_arrays_equal(dp.DataSet(images, device=device).images, reference.convert_pixels(images))


def test_memory_mapped_file_is_not_copied(tmp_path):
    np.save(tmp_path / "images.npy", IMAGES)
    mapped = np.load(tmp_path / "images.npy", mmap_mode="r")
    data = dp.DataSet(mapped)
    assert np.shares_memory(data.raw_images, mapped)
    assert_arrays_equal(data.images, reference.convert_pixels(IMAGES))


def test_lists_are_accepted():
    assert_arrays_equal(dp.DataSet([[1, 2], [3, 400]]).images, np.float32([[1, 2], [3, 400]]))
    assert_arrays_equal(dp.DataSet(list(IMAGES)).images, reference.convert_pixels(IMAGES))


def test_torch_tensors_are_accepted():
    torch = import_optional_module("torch")
    images = torch.arange(12.0, requires_grad=True).reshape(3, 4).T
    for tensor in images, images.bfloat16():
        x, y = dp.DataSet(tensor, torch.arange(4))[:]
        assert_arrays_equal(x, images.detach().numpy())
        assert_arrays_equal(y, np.arange(4))


def test_cupy_arrays_are_accepted(cupy):
    x, y = dp.DataSet(cupy.asarray(IMAGES), cupy.asarray(np.arange(12)))[:]
    assert_arrays_equal(x, reference.convert_pixels(IMAGES))
    assert_arrays_equal(y, np.arange(12))


@pytest.mark.filterwarnings("ignore:Setting the shape")
def test_mutating_input_arrays_cannot_cause_out_of_bounds_access():
    images, labels = IMAGES.copy(), np.arange(12)
    data = dp.DataSet(images, labels, one_hot=True)
    labels[:] = 10**9
    images.shape = (-1,)
    with pytest.raises(ValueError, match="resize"):
        images.resize(1, refcheck=False)
    x, y = data[:]
    assert_arrays_equal(x, reference.convert_pixels(IMAGES))
    assert_arrays_equal(y, np.eye(12, dtype=np.float32))


def test_memory_map_cannot_be_closed_while_a_dataset_uses_it(tmp_path):
    mapped = np.memmap(tmp_path / "images", np.uint8, "w+", shape=(4, 5000))
    data = dp.DataSet(mapped)
    with pytest.raises(BufferError):
        mapped._mmap.close()
    assert_arrays_equal(data.images, np.zeros((4, 5000), np.float32))


def test_uint8_output_requires_integers_from_0_to_255():
    subset = dp.DataSet([[0.5], [2.0]]).subset([1])
    assert_arrays_equal(subset.with_options(dtype="uint8").images, np.uint8([[2]]))
    assert_arrays_equal(dp.DataSet([[0.0, 255.0]], dtype="uint8").images, np.uint8([[0, 255]]))
    for value in 0.5, 256, -1, np.nan:
        with pytest.raises(dp.DataError, match=f"image 1 holds {value}"):
            dp.DataSet([[0], [value]], dtype="uint8")


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([], "empty"),
        (np.zeros((3, 0)), "empty"),
        (5, "first axis"),
        ([[1, 2], [3]], "one shape"),
        (["a.png"], "real numbers"),
        (np.zeros(3, complex), "real numbers"),
        (np.ma.masked_equal([1, 2], 2), "masked"),
    ],
)
def test_invalid_images_raise(images, message):
    with pytest.raises(dp.DataError, match=message):
        dp.DataSet(images)
