import sys

import numpy as np
import pytest

import datapipe as dp
from datapipe.devices.cpu import jit
from tests import reference
from tests.helpers import MNIST, assert_arrays_equal, make_random_array, run_python

IMAGES = make_random_array((8, 10, 12, 3))
RECIPE = [dp.RandomCrop(8, 2), dp.RandomFlip(), dp.Cutout(3), dp.Normalize(0.5, 0.25), dp.MixUp()]


def test_properties_and_indexing_omit_random_transforms(device):
    data = dp.DataSet(IMAGES, np.arange(8), transforms=RECIPE, device=device)
    expected = (reference.convert_pixels(IMAGES)[:, 1:9, 2:10] - 0.5) / 0.25
    assert_arrays_equal(data.images, expected)
    assert_arrays_equal(data[[3, 1]][0], expected[[3, 1]])
    assert_arrays_equal(data.labels, np.arange(8))
    assert_arrays_equal(data.stats(), dp.DataSet(IMAGES).stats())


def test_validation_and_test_splits_omit_random_transforms():
    recipe = [dp.RandomCrop(28, 4), dp.Normalize(0.5, 0.25)]
    train, *evaluation_sets = dp.read_data_sets(
        MNIST, transforms=recipe, train_size=200, validation_size=100, test_size=100
    )
    assert not np.array_equal(train.next_batch(100, shuffle=False)[0], train.images)
    for data in [*evaluation_sets, dp.MnistDataSet(MNIST, "test", transforms=recipe, reshape=True)]:
        expected = (reference.convert_pixels(data.raw_images[:100]).reshape(100, 784) - 0.5) / 0.25
        assert_arrays_equal(data.next_batch(100, shuffle=False)[0], expected)


def test_evaluation_replaces_resized_crop_with_center_crop_and_resize():
    data = dp.DataSet(IMAGES, transforms=[dp.RandomResizedCrop((5, 3))])
    center_cropped = dp.DataSet(IMAGES, transforms=[dp.CenterCrop((10, 6)), dp.Resize((5, 3))])
    assert_arrays_equal(data.for_evaluation().next_batch(8, shuffle=False), center_cropped.images)


@pytest.mark.parametrize(
    ("input_shape", "options", "output_shape"),
    [
        ((5, 6), {"layout": "NCHW"}, (1, 5, 6)),
        ((5, 6), {"transforms": [dp.Pad(1)]}, (7, 8)),
        ((5, 6, 2), {"layout": "NCHW", "reshape": True}, (60,)),
        ((30,), {"transforms": [dp.Normalize(1, 2)]}, (30,)),
    ],
)
def test_output_shape_follows_layout_reshape_and_transforms(input_shape, options, output_shape):
    assert dp.DataSet(make_random_array((2, *input_shape)), **options).next_batch(1).shape == (
        1,
        *output_shape,
    )


def test_new_runtime_parameters_do_not_recompile(monkeypatch):
    dp.DataSet(IMAGES, transforms=[dp.RandomFlip(0.1), dp.Normalize(1, 2)]).next_batch(1)
    monkeypatch.setattr(jit, "NativeCode", None)
    data = dp.DataSet(IMAGES, transforms=[dp.RandomFlip(0), dp.Normalize(0, 4)])
    assert_arrays_equal(data.next_batch(8, shuffle=False), reference.convert_pixels(IMAGES) / 4)


@pytest.mark.parametrize(
    ("transforms", "options", "message"),
    [
        ([dp.RandomCrop(13, 1)], {}, r"RandomCrop.*\(10, 12, 3\).*exceeds the image size \(12, 14"),
        ([dp.CenterCrop(4), dp.RandomCrop(5)], {}, r"RandomCrop\(size=\(5, 5\)\).*\(4, 4, 3\)"),
        ([dp.Pad(10, padding_mode="reflect")], {}, "Pad.*reflected"),
        ([dp.Normalize([1, 2], 1)], {}, "Normalize.*2 values, for 3 channel"),
        ([dp.Normalize(0, [1, 0, 1])], {}, "Normalize.*std must be nonzero"),
        ([dp.Normalize(0, 1)], {"dtype": "uint8"}, "Normalize.*uint8"),
        ([dp.Cutout(2, -1)], {"dtype": "uint8"}, "Cutout.*0 to 255"),
        ([dp.Normalize(0, 1), dp.ColorJitter(0.1)], {}, "ColorJitter.*before Normalize"),
        ([dp.ColorJitter(0.1)], {"images": IMAGES * 1.0}, "ColorJitter.*scale floats"),
        ([dp.MixUp()], {"labels": None}, "MixUp.*class labels"),
        ([dp.CutMix()], {"labels": np.ones(8) / 2}, "CutMix.*class labels"),
        ([dp.CutMix(), dp.RandomCrop(4)], {}, "RandomCrop.*before CutMix"),
        ([dp.CutMix(), dp.CutMix()], {}, "CutMix.*only one"),
        ([dp.Apply(print), dp.RandomFlip()], {}, "RandomFlip.*Apply.*last"),
        ([dp.RandomFlip()], {"images": make_random_array((8, 30))}, r"RandomFlip.*\(30,\).*images"),
        ([dp.Map(lambda x: x - x.mean())], {}, "Map.*elementwise"),
        ([dp.Map(lambda x: x * np.arange(11)[:, None])], {}, "Map.*elementwise"),
        ([dp.Resize(10**5)], {}, "Resize.*at most 67,108,864 pixels"),
    ],
)
def test_invalid_recipe_raises_at_construction(transforms, options, message):
    with pytest.raises(ValueError, match=message):
        dp.DataSet(**{"images": IMAGES, "labels": np.arange(8), **options}, transforms=transforms)


@pytest.mark.parametrize(
    "make_transform",
    [
        lambda: dp.RandomCrop(0),
        lambda: dp.RandomCrop(2.5),
        lambda: dp.Pad((1, 2, 3)),
        lambda: dp.Pad(1, padding_mode="wrap"),
        lambda: dp.RandomFlip(50),
        lambda: dp.RandomAffine(-5),
        lambda: dp.RandomAffine(0, scale=(0, 1)),
        lambda: dp.RandomResizedCrop(8, (1, 0.5)),
        lambda: dp.Normalize(np.nan, 1),
        lambda: dp.MixUp(0),
    ],
)
def test_invalid_argument_error_names_the_transform(make_transform):
    with pytest.raises((TypeError, ValueError), match=make_transform.__code__.co_names[1]):
        make_transform()


def test_repr_omits_default_arguments():
    assert repr(dp.RandomCrop(4)) == "RandomCrop(size=(4, 4))"
    assert repr(dp.RandomResizedCrop(4)) == "RandomResizedCrop(size=(4, 4))"
    assert repr(dp.RandomAffine(fill=[0, 1])) == "RandomAffine(fill=(0.0, 1.0))"


def test_plain_and_untraceable_functions_raise_type_error():
    with pytest.raises(TypeError, match="Apply"):
        dp.DataSet(IMAGES, transforms=[np.flip])
    with pytest.raises(TypeError, match=r"Map.*np\.exp"):
        dp.DataSet(IMAGES, transforms=[dp.Map(np.exp)])


@pytest.mark.skipif(sys.platform != "linux", reason="requires RLIMIT_AS and /proc")
def test_workspace_allocation_failure_raises_memory_error():
    script = """
    import resource, numpy as np, datapipe as dp
    images = np.zeros((1, 8000, 8000, 3), np.uint8)
    data = dp.DataSet(images, transforms=[dp.RandomFlip(), dp.RandomAffine(9), dp.CenterCrop(8)])
    data.next_batch(1)
    with open("/proc/self/statm") as statm:
        resource.setrlimit(resource.RLIMIT_AS, (int(statm.read().split()[0]) * 4096 + 2**28, -1))
    try:
        data.next_batch(1)
    except MemoryError as error:
        print(error)
    """
    assert "to transform an image" in run_python(script)
