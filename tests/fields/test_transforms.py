"""What transforms do to each kind of field."""

import numpy as np
import pytest

import datapipe as dp
from tests.fields.helpers import SAMPLE_COUNT, make_dataset
from tests.helpers import assert_arrays_equal, make_random_array, to_numpy

IMAGES = make_random_array((SAMPLE_COUNT, 12, 14, 3))
IDENTITY = np.arange(SAMPLE_COUNT)


@pytest.mark.parametrize(
    "transforms",
    [
        [dp.RandomCrop(8, padding=2), dp.RandomFlip(), dp.MixUp()],
        [dp.RandomResizedCrop(7), dp.RandomAffine(30), dp.CutMix()],
    ],
)
def test_image_fields_share_random_parameters(transforms, device):
    depth, options = make_random_array((SAMPLE_COUNT, 12, 14), "f4"), {"seed": 1, "device": device}
    values = {"image": IMAGES, "depth": dp.Image(depth), "label": IDENTITY}
    batch = dp.DataSet(values, transforms=transforms, **options).next_batch(9)
    for name, images in ("image", IMAGES), ("depth", depth):
        x, y = dp.DataSet(images, IDENTITY, transforms=transforms, **options).next_batch(9)
        assert_arrays_equal(batch[name], to_numpy(x))
        assert_arrays_equal(batch["label"], to_numpy(y))


def test_image_fields_of_two_sizes_flip_together_but_reject_crops():
    values = {"image": IMAGES, "small": dp.Image(IMAGES[:, :6, :])}
    batch = dp.DataSet(values, transforms=[dp.RandomFlip()]).next_batch(SAMPLE_COUNT)
    assert_arrays_equal(batch["small"], batch["image"][:, :6])
    with pytest.raises(ValueError, match=r"'image' and 'small' .* \(12, 14\) and \(6, 14\)"):
        dp.DataSet(values, transforms=[dp.RandomCrop(4)])


@pytest.mark.parametrize("transform", [dp.MixUp(), dp.CutMix()])
def test_mixing_blends_labels_and_float_arrays_with_one_weight(transform, device):
    tags, target = (
        make_random_array((SAMPLE_COUNT, 5), "?"),
        make_random_array((SAMPLE_COUNT, 2), "f8"),
    )
    values = {
        "image": IMAGES,
        "label": IDENTITY,
        "coarse": dp.ClassLabel(IDENTITY % 3),
        "tags": dp.ClassLabel(tags),
        "target": target,
        "half": target.astype(np.float16),
    }
    batch = dp.DataSet(values, transforms=[transform], seed=2, device=device).next_batch(12)
    weights = to_numpy(batch["label"])
    assert ((weights > 0).sum(axis=1) == 2).any()
    for name, rows in {"coarse": np.eye(3)[IDENTITY % 3], "tags": tags, "target": target}.items():
        np.testing.assert_allclose(to_numpy(batch[name]), weights @ rows, atol=1e-6)
    np.testing.assert_allclose(to_numpy(batch["half"]), weights @ target, atol=4e-3)
    assert [batch[name].dtype for name in ("tags", "target", "half")] == ["f4", "f8", "f2"]


def test_mixup_blends_a_table_without_images(device):
    features = make_random_array((SAMPLE_COUNT, 4), "f4")
    values = {"features": features, "label": IDENTITY}
    batch = dp.DataSet(values, transforms=[dp.MixUp()], device=device).next_batch(8)
    expected = to_numpy(batch["label"]) @ features
    np.testing.assert_allclose(to_numpy(batch["features"]), expected, atol=1e-6)


def test_labels_are_mixed_alike_without_their_images():
    data = dp.DataSet(IMAGES, IDENTITY, transforms=[dp.CutMix()], seed=0)
    assert_arrays_equal(data.with_options(fields=["label"]).next_batch(8)[0], data.next_batch(8)[1])


def test_label_smoothing_uses_each_fields_class_count(device):
    values = {"label": [0, 3], "other": dp.ClassLabel([1, 0]), "weight": [0.5, 2.0]}
    batch = dp.DataSet(values, transforms=[dp.LabelSmoothing(0.2)], device=device)[0]
    np.testing.assert_allclose(to_numpy(batch["label"]), [0.85, 0.05, 0.05, 0.05], rtol=1e-6)
    np.testing.assert_allclose(to_numpy(batch["other"]), [0.1, 0.9], rtol=1e-6)
    assert float(to_numpy(batch["weight"])) == 0.5


@pytest.mark.parametrize("name", ["codes", "tokens", "tokens_length", "name", "index"])
def test_mixing_rejects_a_field_that_cannot_be_blended(name):
    with pytest.raises(ValueError, match=f"field '{name}': MixUp.. mixes two samples"):
        make_dataset(transforms=[dp.MixUp()], fields=["image", "label", name])


@pytest.mark.parametrize(
    ("labels", "transform", "message"),
    [
        (IDENTITY / 1.0, dp.MixUp(), "Wrap regression targets in Array"),
        (np.ones((SAMPLE_COUNT, 3), int), dp.LabelSmoothing(), "requires class labels"),
        (dp.Array(IDENTITY / 2), dp.LabelSmoothing(), "requires class labels"),
    ],
)
def test_soft_labels_reject_values_that_are_not_classes(labels, transform, message):
    with pytest.raises(ValueError, match=message):
        dp.DataSet(IMAGES, labels, transforms=[transform])


def test_undeclared_array_with_the_images_extent_rejects_geometry():
    masks, transforms = IMAGES[..., 0], [dp.RandomFlip(1)]
    with pytest.raises(dp.DataError, match=r"field 'mask': RandomFlip.* moves the pixels"):
        dp.DataSet({"image": IMAGES, "mask": masks}, transforms=transforms)
    data = dp.DataSet({"image": IMAGES, "mask": dp.Array(masks)}, transforms=transforms)
    assert_arrays_equal(data.next_batch(3, shuffle=False)["mask"], masks[:3])
