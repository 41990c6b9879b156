"""Images of different sizes get the pixels that each would get in a set of its own size."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import datapipe as dp
from datapipe.devices import cuda
from tests.helpers import assert_arrays_equal, import_optional_module, make_random_array, to_numpy

JITTER = dp.ColorJitter(0.4, 0.4, 0.4)
RECIPES = {
    "resized crop": [dp.RandomResizedCrop((9, 20)), dp.RandomFlip(), dp.Normalize(0.5, 0.2)],
    "evaluation": [dp.Resize(18), dp.CenterCrop(16)],
    "flipped crop": [
        dp.RandomFlip(),
        dp.Resize(20),
        dp.RandomFlip(0.5, "vertical"),
        dp.RandomCrop(8),
    ],
    "stretch": [JITTER, dp.Resize((7, 33))],
    "padded crop": [dp.RandomCrop(12, padding=6, fill=0.5), dp.Cutout(3)],
    "edge": [dp.Pad((1, 2, 3, 4), padding_mode="edge"), dp.CenterCrop((40, 17))],
    "two resizes": [dp.Resize(30), JITTER, dp.RandomResizedCrop(10)],
    "nested boxes": [dp.Resize(41), dp.RandomResizedCrop(10)],
    "affine": [dp.RandomAffine(30, (0.2, 0.1), (0.7, 1.2)), dp.Resize(11), dp.CenterCrop(9)],
}
SIZES = [(1, 1), (5, 90), (90, 3), (37, 41), (16, 16), (130, 170)]


def make_images(sizes=SIZES, channels=(3,), dtype="u1"):
    return [make_random_array((*size, *channels), dtype, seed) for seed, size in enumerate(sizes)]


def compute_one_by_one(images, **options):
    """Return the first batch, with each sample from a dense set of copies of its image."""
    return np.stack(
        [
            dp.DataSet(np.stack([image] * len(images)), input_layout="NHWC", **options).next_batch(
                len(images), shuffle=False
            )[index]
            for index, image in enumerate(images)
        ]
    )


@pytest.mark.parametrize("transforms", RECIPES.values(), ids=RECIPES)
def test_pixels_equal_those_of_a_dense_set(transforms, device):
    images, options = make_images(), {"transforms": transforms, "seed": 4}
    actual = dp.DataSet(images, device=device, **options).next_batch(len(images), shuffle=False)
    assert_arrays_equal(actual, compute_one_by_one(images, **options))


@pytest.mark.parametrize(("channels", "dtype"), [((), "u1"), ((1,), "u2"), ((6,), "f4")])
def test_any_channels_and_dtype_equal_a_dense_set(channels, dtype, device):
    images = make_images(SIZES[2:5], channels, dtype)
    options = {"transforms": RECIPES["evaluation"], "layout": "NCHW"}
    assert_arrays_equal(
        dp.DataSet(images, device=device, **options)[:], compute_one_by_one(images, **options)
    )


@settings(max_examples=5)
@given(seed=st.integers(0, 2**32))
@pytest.mark.parametrize("name", RECIPES)
def test_staged_regions_hold_every_pixel_that_is_read(name, seed, cupy, monkeypatch):
    monkeypatch.setattr(cuda.CudaDevice, "has_free_memory", lambda self, size: False)
    images = make_images(np.random.default_rng(seed).integers(1, 150, (6, 2)))
    data = dp.DataSet(images, np.arange(6), transforms=[*RECIPES[name], dp.MixUp()], seed=seed)
    for actual, expected in zip(
        data.with_options(device="cuda").next_batch(9), data.next_batch(9), strict=True
    ):
        assert_arrays_equal(actual, expected)


def test_only_the_crop_is_copied_to_the_device(cupy, monkeypatch):
    copied, start_copy = [], cuda.CudaDevice.start_copy
    monkeypatch.setattr(cuda.CudaDevice, "has_free_memory", lambda self, size: False)
    monkeypatch.setattr(
        cuda.CudaDevice,
        "start_copy",
        lambda self, a: (copied.append(a.nbytes), start_copy(self, a))[1],
    )
    data = dp.DataSet(make_images(SIZES[3:]), transforms=[dp.RandomCrop(10)], device="cuda")
    assert to_numpy(data.next_batch(3)).shape == (3, 10, 10, 3)
    assert copied == [3 * 10 * 10 * 3]


def test_resize_and_center_crop_match_torchvision():
    torch = import_optional_module("torch")
    functional = import_optional_module("torchvision.transforms.v2.functional")
    images = make_images([(375, 500), (333, 500), (500, 281), (100, 120)])
    data = dp.DataSet(images, transforms=[dp.Resize(256), dp.CenterCrop(224)], layout="NCHW")
    for actual, image in zip(data.images, images, strict=True):
        tensor = torch.from_numpy(image).permute(2, 0, 1) / 255
        expected = functional.center_crop(functional.resize(tensor, [256]), [224])
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_center_crop_pads_as_torchvision_does():
    torch = import_optional_module("torch")
    functional = import_optional_module("torchvision.transforms.v2.functional")
    images = make_images([(n, 11 - n) for n in range(1, 11)], ())
    actual = dp.DataSet(images, transforms=[dp.CenterCrop(6)], dtype="uint8").images
    expected = [functional.center_crop(torch.from_numpy(image), [6]) for image in images]
    assert_arrays_equal(actual, np.stack(expected))


def test_very_long_image_is_resized_only_where_it_is_cropped():
    images = [np.full((1, 900), 7, np.uint8), np.full((900, 1), 9, np.uint8)]
    data = dp.DataSet(images, transforms=[dp.Resize(256), dp.CenterCrop(224)], dtype="uint8")
    assert [np.unique(image).tolist() for image in data.images] == [[7], [9]]


def test_evaluation_resizes_the_largest_central_crop():
    images, transforms = make_images(), [dp.RandomResizedCrop((8, 12))]
    expected = [
        dp.DataSet(image[None], transforms=transforms, input_layout="NHWC").images[0]
        for image in images
    ]
    assert_arrays_equal(dp.DataSet(images, transforms=transforms).images, np.stack(expected))


def test_eval_transforms_replace_the_derived_recipe():
    options = {"transforms": RECIPES["resized crop"], "eval_transforms": RECIPES["evaluation"]}
    train, validation = dp.DataSet(make_images(), **options).split(0.5)
    assert (train.next_batch(1).shape, validation.next_batch(1).shape) == (
        (1, 9, 20, 3),
        (1, 16, 16, 3),
    )
    assert validation.with_options(eval_transforms=[dp.CenterCrop(2)])[0].shape == (2, 2, 3)
    with pytest.raises(ValueError, match="eval_transforms must not be random"):
        train.with_options(eval_transforms=[dp.RandomFlip()])
    with pytest.raises(ValueError, match="must end at one"):
        train.with_options(eval_transforms=[dp.Resize(9)])


def test_sizes_statistics_and_preview_need_no_recipe():
    data = dp.DataSet(images := make_images(), seed=0)
    pixels = np.concatenate([image.reshape(-1, 3) for image in images]) / 255
    np.testing.assert_allclose(data.stats(), [pixels.mean(0), pixels.std(0)], rtol=1e-12)
    assert_arrays_equal(data.image_sizes, SIZES)
    assert_arrays_equal(data.subset([4, 1]).shard(1, 2).image_sizes, [SIZES[1]])
    assert_arrays_equal(data.raw_images[3], images[3])
    assert (data.schema["image"].shape, data.preview().mode) == ((None, None, 3), "RGB")
    with pytest.raises(ValueError, match=r"differ in size.* add RandomResizedCrop"):
        data.next_batch(2)


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ([dp.Resize(8)], r"differ in size.* CenterCrop"),
        ([dp.MixUp(), dp.CenterCrop(4)], "requires images of one size"),
        ([dp.RandomCrop(1), dp.RandomCrop(2)], r"size=\(2, 2\) exceeds"),
        ([dp.RandomCrop(4)], r"image 0 .* RandomCrop gets size \(1, 1\), but requires at least"),
        ([dp.Pad(2, padding_mode="reflect"), dp.CenterCrop(4)], r"Pad gets size \(1, 1\)"),
        ([dp.Resize(4000), dp.CenterCrop(4)], "image 1 .* at most 67,108,864 pixels"),
    ],
)
def test_recipe_that_cannot_work_fails_when_it_is_set(transforms, message):
    with pytest.raises(ValueError, match=message):
        dp.DataSet(make_images(), np.arange(6), transforms=transforms)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(3, 9, 8), (3, 7, 5)], "pass input_layout='NCHW'"),
        ([(3, 9, 8), (3, 7, 8)], "pass input_layout='NCHW'"),
        ([(4, 4, 3), (5, 5)], r"for image 1, \(5, 5\)"),
        ([(4, 4), (0, 5)], r"\(0, 5\) for image 1"),
    ],
)
def test_list_of_incompatible_images_raises(shapes, message):
    with pytest.raises(dp.DataError, match=message):
        dp.DataSet([np.zeros(shape, np.uint8) for shape in shapes])


def test_image_fields_of_matching_sizes_share_their_crop():
    images, transforms = make_images(), [dp.RandomResizedCrop(5)]
    values = {"image": images, "red": dp.Image([image[..., 0] for image in images])}
    batch = dp.DataSet(values, transforms=transforms).next_batch(6)
    assert_arrays_equal(batch["red"], batch["image"][..., 0])
    with pytest.raises(ValueError, match=r"one size, got \(1, 1\) and \(130, 170\)"):
        dp.DataSet({"image": images, "other": dp.Image(images[::-1])}, transforms=transforms)
