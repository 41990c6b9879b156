"""torchvision's `Compose` as `transforms=`, against running it in torchvision."""

import pickle

import numpy as np
import pytest
from PIL import Image

import datapipe as dp
from tests.helpers import assert_arrays_equal, import_optional_module, make_random_array, run_python

torch = import_optional_module("torch")
v1 = import_optional_module("torchvision.transforms")
v2 = import_optional_module("torchvision.transforms.v2")

IMAGES = make_random_array((4, 18, 22, 3))
MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)
TO_FLOAT = v2.ToDtype(torch.float32, scale=True)
NEAREST = v1.InterpolationMode.NEAREST
# Each has fixed parameters, and a tolerance for the roundings of uint8.
RECIPES = {
    "v1": (
        [v1.Pad((1, 2), 200), v1.CenterCrop(20), v1.ToTensor(), v1.Normalize(MEAN, STD, True)],
        1e-6,
    ),
    "v1 resize": ([v1.Resize(9), v1.RandomVerticalFlip(1), v1.ToTensor()], 0.005),
    "Pillow ignores antialias": ([v1.Resize((7, 9), antialias=False), v1.ToTensor()], 0.005),
    "Pillow's nearest": ([v1.Resize((7, 9), NEAREST), v1.PILToTensor()], 0),
    "uint8": ([v2.ToImage(), v2.Pad(1, (9, 99, 255)), v2.RandomSolarize(100, 1)], 0),
    "fill after scaling": (
        [v2.ToImage(), TO_FLOAT, v2.Pad(2, 0.5), v2.RandomSolarize(0.7, 1)],
        1e-6,
    ),
    "fill by type": ([v2.ToImage(), v2.Pad(2, {"others": 51}), TO_FLOAT], 1e-6),
    "uneven padding": (
        [v2.RandomCrop((24, 26), (1, 2, 3, 4), fill=255), v2.ToImage(), TO_FLOAT],
        1e-6,
    ),
    "unscaled": ([v2.ToImage(), v2.ToDtype(torch.float32), v2.Pad(1, 7)], 1e-4),
    "unscaled mean": ([v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize([127], [64])], 1e-5),
    "float16": ([v1.PILToTensor(), v1.ConvertImageDtype(torch.float16)], 1e-3),
    "nearest affine": (
        [v2.ToImage(), v2.RandomAffine((25, 25), scale=(0.6, 0.6), fill=80), TO_FLOAT],
        1e-6,
    ),
    "rotation": ([v1.ToTensor(), v1.RandomRotation((31, 31), fill=1)], 1e-6),
    "gray": ([v1.ToTensor(), v1.Grayscale(), v1.Normalize([0.5], [0.5])], 1e-5),
    "RGB after gray": ([v2.ToImage(), TO_FLOAT, v2.RGB(), v2.Grayscale(), v2.RGB()], 1e-3),
    "noise": ([v2.ToImage(), v2.GaussianNoise(0.2, 0)], 1),
    "nested": (
        [
            v2.RandomApply([v2.Compose([v2.RandomHorizontalFlip(1), v2.RandomInvert(1)])], 1),
            v2.RandomChoice(
                [v2.Compose([v2.Identity(), v2.RandomPosterize(3, 1)]), v2.Identity()], [1, 0]
            ),
            v2.RandomOrder([v2.RandomVerticalFlip(1), v2.RandomInvert(1)]),
            v2.ToImage(),
            v2.ToPureTensor(),
        ],
        0,
    ),
}


@pytest.mark.filterwarnings("ignore:Anti-alias option")
@pytest.mark.parametrize(("transforms", "tolerance"), RECIPES.values(), ids=RECIPES)
def test_batch_equals_torchvisions(transforms, tolerance):
    compose = v1.Compose(transforms)
    actual = dp.DataSet(IMAGES, transforms=compose).next_batch(4, shuffle=False)
    expected = torch.stack([compose(Image.fromarray(image)) for image in IMAGES])
    assert actual.dtype == expected.dtype
    torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=tolerance)


def test_stored_floats_keep_their_units():
    images = (IMAGES / 255).astype(np.float32)
    compose = v2.Compose([v2.Pad(1, 0.5), v2.Normalize(MEAN, STD)])
    actual = dp.DataSet(images, transforms=compose, layout="NCHW")[:]
    expected = compose(torch.from_numpy(images).permute(0, 3, 1, 2))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (
            v2.RandomResizedCrop(8, (0.2, 0.9), interpolation=3),
            dp.RandomResizedCrop(8, (0.2, 0.9), interpolation="bicubic"),
        ),
        (v1.ColorJitter(0.1, 0.2, 0.3, 0.4), dp.ColorJitter(0.1, 0.2, 0.3, 0.4)),
        (v1.RandomErasing(1, value="random"), dp.RandomErasing(1, value="random")),
        (v2.RandomErasing(1, value="random"), dp.RandomErasing(1, value="random")),
        (v2.GaussianBlur((3, 5), (1, 2)), dp.GaussianBlur((3, 5), (1, 2))),
        (v1.RandomPerspective(0.3, 1), dp.RandomPerspective(0.3, 1)),
        (v1.ElasticTransform(30.0, 2.0), dp.ElasticTransform(30, 2)),
        (v1.RandAugment(1, 20), dp.RandAugment(1, 20)),
        (v2.TrivialAugmentWide(fill=1), dp.TrivialAugmentWide(fill=1)),
        (v1.AutoAugment(v1.AutoAugmentPolicy.SVHN), dp.AutoAugment("svhn")),
        (
            v2.RandomChoice([v2.MixUp(alpha=0.2), v2.CutMix()]),
            dp.RandomChoice([[dp.MixUp(0.2)], [dp.CutMix()]], (0.5, 0.5)),
        ),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_random_transform_becomes_ours(transform, expected):
    translated = dp.DataSet(IMAGES, [0, 1, 2, 0], transforms=[v1.ToTensor(), transform])
    assert repr(translated._options.transforms) == repr((expected,))


def test_explicit_options_win_and_units_follow_the_dtype():
    compose = v1.Compose([v1.Pad(1, 255), v1.ToTensor()])
    data = dp.DataSet(IMAGES, transforms=compose, layout="NHWC", framework="numpy")
    assert_arrays_equal(data[0][0, 0], np.ones(3, np.float32))
    assert_arrays_equal(data.with_options(dtype="uint8")[0][0, 0], np.full(3, 255, np.uint8))
    added = dp.DataSet(IMAGES, layout="NHWC").with_options(transforms=compose)[0]
    assert (type(added), added.shape) == (torch.Tensor, (20, 24, 3))


def test_evaluation_sets_and_copies_keep_the_form_of_batches():
    compose = v1.Compose([v1.RandomCrop(9), v1.ToTensor()])
    data = dp.DataSet(IMAGES, transforms=compose, seed=0)
    compose.transforms.clear()
    for dataset in data, data.for_evaluation(), data.with_options(one_hot=True).split(0.5)[1]:
        batch = pickle.loads(pickle.dumps(dataset)).next_batch(2)
        assert (type(batch), batch.shape) == (torch.Tensor, (2, 3, 9, 9))
    evaluation = v2.Compose([v2.Pad(1, 255), v2.PILToTensor()])
    batch = data.with_options(eval_transforms=evaluation).for_evaluation()[:1]
    assert (batch.dtype, batch.shape, batch[0, 0, 0, 0]) == (torch.uint8, (1, 3, 20, 24), 255)


def test_views_take_a_compose_each():
    view = v1.Compose([v1.Pad(1, 255), v1.RandomCrop(20), v1.ToTensor()])
    transforms = [dp.MultiView([view, view]), v1.Normalize([0.5], [0.5])]
    first, second = dp.DataSet(IMAGES, transforms=transforms, seed=0).next_batch(4)
    assert (first.shape, first[:, :, 0].min(), first.equal(second)) == ((4, 3, 20, 20), 1, False)


def test_transforms_before_a_conversion_in_or_after_views_run_on_pillow_images():
    resize, convert = v1.Resize((7, 9), NEAREST), v1.PILToTensor()
    expected = convert(resize(Image.fromarray(IMAGES[0])))
    for transforms in [resize, dp.MultiView([convert])], [dp.MultiView([resize]), convert]:
        [view] = dp.DataSet(IMAGES, transforms=transforms)[0]
        assert view.equal(expected)


def test_views_of_different_dtypes_raise():
    recipes = [[v1.ToTensor(), v1.ConvertImageDtype(d)] for d in (torch.float32, torch.float16)]
    with pytest.raises(ValueError, match="convert their pixels alike"):
        dp.DataSet(IMAGES, transforms=[dp.MultiView(recipes)])


def test_unclipped_noise_keeps_the_units_of_later_fills():
    transforms = [dp.GaussianNoise(clip=False), v1.Pad(1, 255), v1.ToTensor()]
    assert dp.DataSet(IMAGES, transforms=transforms).next_batch(1)[0, 0, 0, 0] == 1


def test_num_classes_of_mixing_sets_the_row_length():
    _, labels = dp.DataSet(IMAGES, [0, 1, 0, 1], transforms=v2.MixUp(num_classes=5)).next_batch(2)
    assert labels.shape == (2, 5)


class CustomCrop(v1.CenterCrop):
    pass


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ([v1.Lambda(abs)], r"Lambda.* Apply\(fn\)"),
        ([v2.JPEG(50)], r"JPEG.* no equivalent.* Apply\(fn\)"),
        ([CustomCrop(4)], r"CustomCrop.* Apply\(fn\)"),
        ([v2.MixUp(labels_getter=abs)], r"MixUp's labels_getter=.* Apply\(fn\)"),
        ([v2.Normalize(MEAN, STD)], "put ToTensor or ToDtype before it"),
        ([v2.ToImage(), v1.ToTensor()], "does not scale a tensor"),
        ([v2.ToDtype(torch.int32)], "uint8 or a float, got int32"),
        ([v2.ToDtype(torch.float32), v2.ColorJitter(0.5)], "scale=True"),
        ([TO_FLOAT, v2.ToDtype(torch.uint8)], "would truncate pixels from 0 to 1"),
        ([TO_FLOAT, v2.Normalize(MEAN, STD), v2.ToPILImage(), v1.ToTensor()], "overflow uint8"),
        ([v2.RandomApply([TO_FLOAT])], "cannot be in RandomApply"),
    ],
)
def test_unknown_transform_or_argument_raises(transforms, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dp.DataSet(IMAGES, [0, 1, 0, 1], transforms=v2.Compose(transforms))


def test_datapipe_does_not_import_torch():
    script = """
        import sys, numpy, datapipe as dp
        dp.DataSet(numpy.zeros((2, 8, 8)), transforms=[dp.Resize(4, "bicubic")]).next_batch(1)
        print({"torch", "torchvision"} & sys.modules.keys())
    """
    assert run_python(script) == "set()"
