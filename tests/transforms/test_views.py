"""`MultiView`."""

import numpy as np
import pytest

import datapipe as dp
from datapipe.devices import cuda
from datapipe.sources.photos import batch as photo_batch
from datapipe.sources.photos import images as photo_images
from tests.helpers import assert_arrays_equal, make_random_array, to_numpy
from tests.pipeline.test_decoding import SIZES, make_photos, make_reference  # noqa: F401

IMAGES, LABELS = make_random_array((10, 20, 24, 3)), np.arange(10)
CROP = [dp.RandomCrop(8), dp.RandomFlip()]


def make_dataset(*transforms, **options):
    return dp.DataSet(IMAGES, LABELS, transforms=transforms, seed=0, **options)


def find_crop(image, crop):
    """Return the (top, left) of `crop` or of its mirror image."""
    windows = np.lib.stride_tricks.sliding_window_view(image, crop.shape)[:, :, 0]
    is_equal = [(windows == c).all(axis=(2, 3, 4)) for c in (crop, crop[:, ::-1])]
    [offset] = np.argwhere(np.logical_or(*is_equal))
    return tuple(offset)


@pytest.mark.parametrize("is_staged", [False, True])
def test_equal_recipes_give_different_views_of_one_sample(is_staged, device, monkeypatch):
    monkeypatch.setattr(cuda.CudaDevice, "has_free_memory", lambda self, size: not is_staged)
    transform = dp.MultiView([CROP, CROP, CROP, [dp.CenterCrop(4)]])
    data = make_dataset(transform, dtype="uint8", device=device)
    expected_batches = make_dataset(transform, dtype="uint8").batches(4)
    for (views, labels), (expected_views, _) in zip(data.batches(4), expected_batches, strict=True):
        assert type(views) is tuple
        images = IMAGES[to_numpy(labels)]
        assert_arrays_equal(views[3], images[:, 8:12, 10:14])
        offsets = {tuple(map(find_crop, images, to_numpy(view))) for view in views[:3]}
        assert len(offsets) == 3
        for view, expected in zip(views, expected_views, strict=True):
            assert_arrays_equal(view, expected)


def test_transforms_around_the_views_keep_their_keys_and_are_shared():
    before, after = dp.RandomCrop(16), dp.RandomFlip()
    views, _ = make_dataset(before, dp.MultiView([[], [dp.Pad(0), dp.Pad(0)]]), after).next_batch(
        10
    )
    expected, _ = make_dataset(before, dp.Pad(0), after).next_batch(10)
    for view in views:
        assert_arrays_equal(view, expected)


def test_mixing_after_the_views_gives_them_one_label():
    views, labels = make_dataset(dp.MultiView([[], []]), dp.CutMix()).next_batch(6)
    expected, expected_labels = make_dataset(dp.Pad(0), dp.CutMix()).next_batch(6)
    assert_arrays_equal(labels, expected_labels)
    assert_arrays_equal(np.stack(views), np.stack([expected] * 2))


def test_every_form_of_batch_nests_the_views():
    transforms = [dp.MultiView([CROP, [dp.RandomResizedCrop(5)]]), dp.Normalize(0, 1)]
    shapes = [(2, 8, 8, 3), (2, 5, 5, 3)]
    assert [v.shape for v in dp.DataSet(IMAGES, transforms=transforms).next_batch(2)] == shapes
    data = dp.DataSet({"image": IMAGES, "name": list("abcdefghij")}, transforms=transforms)
    for batch in next(iter(data.batches(2))), data[:2], data.for_evaluation().next_batch(2):
        assert ([view.shape for view in batch["image"]], len(batch["name"])) == (shapes, 2)
    assert_arrays_equal(data.images[0], IMAGES[:, 6:14, 8:16] * np.float32(1 / 255))


@pytest.mark.parametrize("decode_mode", ["per_batch", "once"])
def test_photo_is_decoded_once_for_all_views(make_photos, decode_mode, device, monkeypatch):  # noqa: F811
    read_rows, read_content = [], photo_images.read_content

    def record_read(store, index):
        read_rows.append(index)
        return read_content(store, index)

    for module in photo_images, photo_batch:
        monkeypatch.setattr(module, "read_content", record_read)
    transforms = [dp.MultiView([CROP, CROP, [dp.RandomResizedCrop(9)]])]
    [(views, _)] = make_photos(decode_mode, transforms=transforms, device=device).batches(
        len(SIZES)
    )
    [(expected, _)] = make_reference(transforms=transforms).batches(len(SIZES))
    assert sorted(read_rows) == list(range(len(SIZES)))
    for view, expected_view in zip(views, expected, strict=True):
        assert_arrays_equal(view, expected_view)


def test_preview_shows_views_side_by_side():
    data = dp.DataSet(IMAGES[:1], transforms=[dp.MultiView([[], [dp.CenterCrop(12)]])])
    sheet = np.asarray(data.preview())
    assert_arrays_equal(sheet[8:88:4, 8:104:4], IMAGES[0])
    assert_arrays_equal(sheet[8:56:4, 106:154:4], IMAGES[0, 4:16, 6:18])


@pytest.mark.parametrize(
    ("create_transforms", "message"),
    [
        (lambda: [dp.MultiView([])], "1 to 64 recipes, got 0"),
        (lambda: [dp.MultiView([[dp.MixUp()]])], "put it after MultiView"),
        (lambda: [dp.MultiView([[dp.Apply(abs)]])], "put it after MultiView"),
        (lambda: [dp.MultiView([[]]), dp.MultiView([[]])], "only once"),
        (lambda: [dp.MultiView([[], CROP]), dp.CutMix()], "must have one size"),
        (lambda: [dp.MultiView([[abs]])], "got <built-in function abs>"),
    ],
)
def test_invalid_views_raise(create_transforms, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_dataset(*create_transforms())
