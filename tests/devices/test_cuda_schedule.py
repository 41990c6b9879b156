"""How the CUDA schedule distributes work, and how many operations that takes."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

import datapipe as dp
from datapipe.devices import cuda
from datapipe.devices.cuda import schedule
from datapipe.transforms import F32, AccessPattern, FieldKind, Stage, Transform
from tests.cuda_emulator.operation_counts import OperationCounts
from tests.helpers import assert_arrays_equal, make_random_array

CROP, AFFINE = dp.RandomResizedCrop(64), dp.RandomAffine(15, (0.1, 0.1), (0.9, 1.1))
JITTER, NORMALIZE = dp.ColorJitter(0.4, 0.4, 0.4), dp.Normalize(0.5, 0.25)
CIFAR_RECIPE = [dp.RandomCrop(32, 4), dp.RandomFlip(), NORMALIZE]


def create_dataset(transforms, shape=(8, 64, 64, 3), **options):
    options = {"layout": "NCHW", "device": "cuda", "seed": 0, **options}
    return dp.DataSet(
        make_random_array(shape), np.arange(shape[0]) % 5, transforms=transforms, **options
    )


def count_pixel_operations(emulator, transforms, shape=(8, 64, 64, 3)):
    emulator.state.operation_counts = []
    images, _ = create_dataset(transforms, shape).next_batch(shape[0])
    return OperationCounts(*np.sum(emulator.state.operation_counts, 0) / (images.size // shape[3]))


def assert_devices_agree(transforms, shape, **options):
    actual, expected = (
        create_dataset(transforms, shape, device=name, **options).next_batch(shape[0])
        for name in ("cuda", "cpu")
    )
    for actual_field, expected_field in zip(actual, expected, strict=True):
        assert_arrays_equal(actual_field, expected_field)


def test_crop_and_flip_load_each_value_once_and_store_vectors(emulator):
    counts = count_pixel_operations(emulator, CIFAR_RECIPE, (8, 32, 32, 3))
    assert 3 <= counts.loads < 3.7  # Each thread also loads the run-time parameters.
    assert 0.75 <= counts.stores < 0.8
    assert counts.arithmetic < 45  # The shuffle alone takes hundreds of operations.


@pytest.mark.parametrize(
    "transforms",
    [
        [CROP, AFFINE, JITTER, dp.CutMix()],
        [JITTER, NORMALIZE, AFFINE],
        [AFFINE, dp.MixUp()],
        [dp.MixUp(), CROP],
    ],
    ids=lambda transforms: "-".join(type(t).__name__ for t in transforms),
)
def test_recipe_takes_about_the_operations_of_its_stages(emulator, transforms):
    stage_counts = [count_pixel_operations(emulator, [transform]) for transform in transforms]
    ratios = count_pixel_operations(emulator, transforms) / np.sum(stage_counts, 0)
    assert ratios.max() <= 1.5


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_pointwise_recipe_accesses_images_as_vectors(emulator, layout):
    kernel = create_dataset([NORMALIZE], layout=layout)._plan.steps[-1].kernel
    ptx = cuda.compile_ptx(schedule.lower_kernel(kernel).ir)
    assert re.search(r"st\.global\.v(4\..32|2\..64)", ptx)


@pytest.mark.parametrize("max_blocks", [2, 1 << 16])
@pytest.mark.parametrize("shape", [(11, 6, 10, 3), (5, 30, 50, 3), (3, 60, 172, 1)])
def test_any_grid_gives_the_batches_of_the_cpu(cupy, monkeypatch, shape, max_blocks):
    """A block has eight, two or a third of these images."""
    monkeypatch.setattr(cuda, "_MAX_GRID_BLOCKS", max_blocks)
    assert_devices_agree([dp.RandomFlip(), JITTER, dp.CutMix()], shape)


@pytest.mark.parametrize("shape", [(300, 3), (9, 1000), (2, 20_001)])
def test_rows_of_any_width_match_the_cpu(cupy, shape):
    assert_devices_agree([], shape, layout="NHWC", one_hot=True)


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda value: {"a": [(value,)]}, lambda wrapped: wrapped["a"][0][0]),
        (lambda value: SimpleNamespace(value=value), lambda wrapped: wrapped.value),
        (lambda value: lambda: value, lambda wrapped: wrapped()),
        (lambda value: value.broadcast_lanes(3), lambda wrapped: wrapped.shuffle_lanes([2])),
    ],
    ids=["containers", "object", "closure", "vector"],
)
def test_parameters_of_any_structure_reach_the_emitter(cupy, wrap, unwrap):
    def sample_offset(rng, context):
        return [wrap(rng.sample_unit_interval().cast(F32))]

    def add_offset(context, image, offset):
        return image.map_pixels(lambda pixel: [value + unwrap(offset) for value in pixel])

    class AddOffset(Transform):
        def build_stages(self, spec):
            return [Stage(AccessPattern.POINTWISE, {FieldKind.IMAGE: add_offset}, sample_offset)]

    assert_devices_agree([AddOffset(), dp.MixUp()], (10, 4, 4, 3))
